"""Designing a part for each column.

With the other parts fixed, one part is a linear program. The sequence starts with much ε for every
column, and takes it away wherever that costs least.

What the two ways to design have in common.

Designing one part for all the columns.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np

from ldpaudit.attach.subject import Subject
from ldpaudit.inference.cells import joint_chances
from ldpaudit.inference.enumeration import Responses as Predictor
from ldpaudit.inference.enumeration import combinations
from ldpaudit.numerics import Array, Floats, Ints
from ldpaudit.plans.parts import Leaf, Node, Part, whole_weights
from ldpaudit.search.cells import Responses, as_stored, grow_cells, joined, taken
from ldpaudit.search.constraints import Constraints, Scores
from ldpaudit.search.linear_program import Program, Solution

MOST_EPSILON = 16.0
"""Of a part. Its weights could hardly state more."""
_MOST_COPIES, _MOST_MADE_UP_ROWS = 8, 12_000


class Designer(ABC):
    """It sees the design rows alone."""

    def __init__(
        self,
        subject: Subject,
        constant: Collection[str],
        steer: Callable[[Subject], Constraints],
        rng: np.random.Generator,
        advance: Callable[[], None],
        *,
        made_up: bool,
    ) -> None:
        """The columns in `constant` have one value in all responses. `steer` gives the constraints
        for some rows, and `advance` follows each long step."""
        self._subject, self._steer, self._rng, self._advance = subject, steer, rng, advance
        self._responses = Responses(subject, constant, rng)
        self._collected = [name for name, domain in subject.domains.items() if domain.collect]
        if made_up:
            self._subject = self._made_up_rows()

    def _made_up_rows(self) -> Subject:
        """The rows, and copies with other common values, all labelled by the model itself.

        A plan can fit the chance in few rows and their labels, above all in labels that the model
        learnt by heart. These rows show it more of the model, and none of that chance.
        """
        subject, count = self._subject, len(self._subject.test)
        rows = np.tile(np.arange(count), np.clip(_MOST_MADE_UP_ROWS // count, 1, _MOST_COPIES))
        persons = np.arange(count) if subject.persons is None else subject.persons
        copies, values = replace(subject, persons=persons).only(rows), {}
        for name, common in self._responses.common.items():
            changed = (self._rng.random(len(rows)) < 0.5) & (np.arange(len(rows)) >= count)
            others = self._rng.choice(common, len(rows))
            values[name] = np.where(changed, others, copies.test.private[name].values)
        copies = copies.with_values(values)
        return replace(copies, test=replace(copies.test, labels=copies.clean))

    @abstractmethod
    def best(self, epsilon: float) -> list[Part]: ...

    @abstractmethod
    def dearest(self, most: float) -> list[Part]:
        """The first of a sequence of plans, which spends no more than that."""

    @abstractmethod
    def cheaper(self, *, finely: bool) -> list[Part]:
        """The next of the sequence, which ends in collecting nothing."""

    def _some_rows(self, most: int) -> Subject:
        return self._subject.only(np.sort(self._rng.permutation(len(self._subject.test))[:most]))

    def _part(self, cells: Node, values: Mapping[str, Array], solution: Solution) -> Part:
        """`values` are those of all possible responses."""
        weights = whole_weights(solution.chances, solution.epsilon)
        return Part.of(
            list(values),
            cells,
            [self._stored(values, r) for r in solution.responses],
            weights.tolist(),
        )

    def _stored(self, values: Mapping[str, Array], response: int) -> dict[str, object]:
        return {
            name: as_stored(own[response], self._subject.domains[name])
            for name, own in values.items()
        }

    def _uncollected(self) -> list[Part]:
        levels = self._responses.levels
        names = [name for name in levels if name not in self._collected]
        return [Part.of([n], Leaf(cell=0), [self._stored({n: levels[n]}, 0)], [[1]]) for n in names]


def even_prices(constraints: Constraints) -> Floats:
    """Before any program has been solved, each target counts alike."""
    return (constraints.penalties == 0) / constraints.count_of_targets


_SCREENING_ROWS = 2500
_SCREENING_ROUNDS = 3
_SCREENING_LEAVES, _MOST_LEAVES = 24, 200
_ROWS_PER_LEAF = 60
_LEAST_EPSILON = 0.05


class JointDesigner(Designer):
    """Some rows pick a few responses out of many. All rows then give the cells for those few."""

    def _prepare(self, epsilon: float | None, most: float) -> Solution:
        def solved(program: Program) -> Solution:
            return program.best(epsilon) if epsilon else program.least(most)

        subject = self._some_rows(_SCREENING_ROWS)
        predictor, constraints = Predictor(subject), self._steer(subject)
        values, prices, found = self._responses.first(), even_prices(constraints), None
        for _ in range(_SCREENING_ROUNDS):
            if found:
                values = joined(values, self._responses.near(taken(values, found.responses)))
            scores = constraints.scores(predictor.labels(values))
            found = solved(
                program := self._grown(
                    subject, constraints, scores, prices, found, _SCREENING_LEAVES
                )
            )
            prices = (prices + found.prices) / 2
            self._advance()
        assert found is not None
        # A sequence of plans needs the responses of other budgets too.
        others = [
            program.simplest(min(most, found.epsilon * factor)) for factor in (2, 1.4, 0.7, 0)
        ]
        useful = np.unique(np.concatenate([own.responses for own in (found, *others)]))
        self._values = taken(values, useful)

        subject, found = self._subject, None
        constraints = self._steer(subject)
        scores, prices = (
            constraints.scores(Predictor(subject).labels(self._values)),
            even_prices(constraints),
        )
        for _ in range(2):
            # Small leaves overfit, so they are used only where larger ones fall far short.
            falls_short: bool = found is not None and found.epsilon > MOST_EPSILON / 2
            usual = min(max(_SCREENING_LEAVES, len(subject.test) // _ROWS_PER_LEAF), 100)
            leaves = _MOST_LEAVES if falls_short else usual
            self._program = self._grown(subject, constraints, scores, prices, found, leaves)
            found = solved(self._program)
            prices = (prices + 3 * found.prices) / 4
            self._advance()
        assert found is not None
        return found

    def _grown(
        self,
        subject: Subject,
        constraints: Constraints,
        scores: Scores,
        prices: Floats,
        like: Solution | None,
        leaves: int,
    ) -> Program:
        gains = constraints.gains(scores, prices)
        focus = gains[:, like.responses] if like and len(like.responses) > 1 else gains
        self._cells, rows = grow_cells(subject, self._collected, focus, leaves)
        return Program(rows, scores, constraints, like)

    def _at(self, epsilon: float) -> list[Part]:
        self._epsilon = epsilon
        values = {name: self._values[name] for name in self._collected}
        return [
            self._part(self._cells, values, self._program.simplest(epsilon)),
            *self._uncollected(),
        ]

    def best(self, epsilon: float) -> list[Part]:
        self._foreseen = epsilon = min(epsilon, MOST_EPSILON)
        self._prepare(epsilon, MOST_EPSILON)
        return self._at(epsilon)

    def dearest(self, most: float) -> list[Part]:
        most = min(most, MOST_EPSILON)
        self._foreseen = self._prepare(None, max(most, _LEAST_EPSILON)).epsilon
        return self._at(most)

    def cheaper(self, *, finely: bool) -> list[Part]:
        near = 1.3 * self._foreseen
        if not finely:
            epsilon = 0.7 * self._epsilon - 0.1
        elif self._epsilon > near:
            epsilon = max(self._epsilon * (0.8 if self._epsilon > 2 * near else 0.93), near - 0.01)
        else:
            epsilon = self._epsilon * (0.975 if self._epsilon > 0.8 * self._foreseen else 0.94)
        epsilon = round(min(epsilon, self._epsilon - 0.02), 2)
        return self._at(epsilon if epsilon >= _LEAST_EPSILON else 0.0)


_ROWS = 3000
_MOST_COMBINATIONS = 250
_LEAVES = 12
_DECIMALS = 6
_START, _USUAL = 8.0, 3.0


def _on_grid(total: float) -> float:
    """Rounded down to the decimals of a column's ε, so that a descent can arrive at it."""
    nearest = round(total, _DECIMALS)
    return nearest if nearest <= total else round(nearest - 10**-_DECIMALS, _DECIMALS)


@dataclass(frozen=True)
class _Draft:
    """One column's part."""

    values: Array
    tree: Node
    cells: Ints
    solution: Solution

    @property
    def chances(self) -> Array:
        """By design row and possible response."""
        chances = np.zeros((len(self.solution.chances), len(self.values)), dtype=np.float32)
        chances[:, self.solution.responses] = self.solution.chances
        return chances[self.cells]


class ColumnDesigner(Designer):
    def _prepare(self, epsilon: float | None) -> None:
        self._rows = self._some_rows(_ROWS)
        self._constraints = self._steer(self._rows)
        self._prices = even_prices(self._constraints)
        self._constants = {
            n: own for n, own in self._responses.levels.items() if n not in self._collected
        }
        ranked = {name: self._alone(name) for name in self._collected}
        while math.prod(map(len, ranked.values())) > _MOST_COMBINATIONS:
            name = min((n for n in ranked if len(ranked[n]) > 1), key=lambda n: ranked[n][-1][0])
            ranked[name].pop()
        values = {name: np.array([value for _, value in own]) for name, own in ranked.items()}
        every = combinations([{name: own} for name, own in (values | self._constants).items()])
        self._scores = self._constraints.scores(Predictor(self._rows).labels(every))
        self._advance()

        self._drafts: dict[str, _Draft] = {}
        self._values = values
        for _ in range(2):
            for name in values:
                self._regrow(name, _START)
        # A rough descent finds the budgets for which the cells should be grown.
        while self._total > (epsilon or 0) and (epsilon or self._margin > 0):
            self._descend(0.35, epsilon or 0)
        self._foreseen = self._total
        for name, draft in self._drafts.items():
            self._regrow(name, max(draft.solution.epsilon, 0.5))
        budgets = {name: draft.solution.epsilon for name, draft in self._drafts.items()}
        for name in values:
            self._drafts[name] = self._solved(
                name, self._program(name), min(2 * _START, 2 + 2 * budgets[name])
            )
        self._advance()

    def _alone(self, name: str) -> list[tuple[float, float]]:
        """A column's responses and their worth, best first, were all others sent as they are."""
        subject, levels = self._rows, joined({name: self._responses.levels[name]})[name]
        rows = np.arange(len(subject.test))
        replaced = {
            n: np.repeat(own, len(rows) * len(levels)) for n, own in self._constants.items()
        }
        labels = subject.predict(
            rows.repeat(len(levels)), replaced | {name: np.tile(levels, len(rows))}
        )
        scores = self._constraints.scores(labels.reshape(len(rows), -1))
        gains = self._constraints.gains(scores, self._prices)
        _, cells = grow_cells(subject, [name], gains, _LEAVES)
        program = Program(cells, scores, self._constraints)
        constant, best = program.constant(), program.simplest(_USUAL)
        worth = (np.bincount(cells) @ best.chances) * abs(best.objective - constant.objective)
        ranked = {int(constant.responses[0]): math.inf}
        for place in np.argsort(-worth):
            ranked.setdefault(int(best.responses[place]), float(worth[place]))
        return [(own, levels[response]) for response, own in ranked.items()]

    def _scores_of(self, name: str) -> Scores:
        """By row and that column's response, averaged over the others' responses."""
        rows, sizes = len(self._rows.test), {n: len(own) for n, own in self._values.items()}
        others = [
            self._drafts[n].chances
            if n in self._drafts
            else np.full((rows, size), 1 / size, np.float32)
            for n, size in sizes.items()
            if n != name
        ]
        before = math.prod(list(sizes.values())[: list(sizes).index(name)])
        chances = joint_chances([np.ones((rows, 1), np.float32), *others]).reshape(rows, before, -1)
        shape = rows, before, sizes[name], -1
        return {
            s: np.einsum("iarb,iab->ir", own.reshape(shape), chances)
            for s, own in self._scores.items()
        }

    def _regrow(self, name: str, epsilon: float) -> None:
        scores = self._scores_of(name)
        gains = self._constraints.gains(scores, self._prices)
        tree, cells = grow_cells(self._rows, [name], gains, _LEAVES)
        solution = Program(cells, scores, self._constraints).best(epsilon)
        self._drafts[name], self._latest = (
            _Draft(self._values[name], tree, cells, solution),
            solution,
        )
        self._prices = 0.8 * self._prices + 0.2 * solution.prices

    def _program(self, name: str) -> Program:
        draft = self._drafts[name]
        like = replace(self._latest, responses=np.arange(len(draft.values)))
        return Program(draft.cells, self._scores_of(name), self._constraints, like)

    def _solved(self, name: str, program: Program, epsilon: float) -> _Draft:
        solution = program.best(epsilon) if epsilon else program.constant()
        if len(solution.responses) == 1:
            solution = replace(solution, epsilon=0.0)
        self._latest = solution
        return replace(self._drafts[name], solution=solution)

    @property
    def _total(self) -> float:
        return round(sum(draft.solution.epsilon for draft in self._drafts.values()), _DECIMALS)

    @property
    def _margin(self) -> float:
        return self._latest.margin

    def _descend(self, share: float, least: float = 0.0) -> None:
        """Take about that share of one column's ε, or all of it, but leave a total of `least`."""
        now, spare, moves = self._latest, self._total - least, []
        for name, draft in self._drafts.items():
            if epsilon := draft.solution.epsilon:
                program = self._program(name)
                step = min(max(round(share * epsilon, 2), share), spare, epsilon)
                for less in {step, epsilon if epsilon <= spare else step}:
                    moved = self._solved(name, program, round(epsilon - less, _DECIMALS))
                    moves.append(
                        ((now.objective - moved.solution.objective) / less, -less, name, moved)
                    )
        *_, name, moved = min(moves, key=lambda move: move[:3])
        self._drafts[name], self._latest = moved, moved.solution

    def _parts(self) -> list[Part]:
        drafts = self._drafts.items()
        return [
            *(self._part(d.tree, {n: d.values}, d.solution) for n, d in drafts),
            *self._uncollected(),
        ]

    def best(self, epsilon: float) -> list[Part]:
        self._prepare(epsilon := _on_grid(epsilon))
        while self._total > epsilon:
            self._descend(0.3 if self._total > 1.5 * epsilon else 0.1, epsilon)
        return self._parts()

    def dearest(self, most: float) -> list[Part]:
        self._prepare(None)
        while self._total > most:
            self._descend(0.2, _on_grid(most))
        return self._parts()

    def cheaper(self, *, finely: bool) -> list[Part]:
        goal = self._total * (1 if finely else 0.7)
        self._descend(0.07 if finely and self._total < 1.4 * self._foreseen + 0.5 else 0.25)
        while self._total > goal:
            self._descend(0.4)
        return self._parts()
