"""Designers: each makes a sequence of plans with falling ε, from the design rows alone.

The best mechanism for a task is close to randomized response over a few well-chosen outputs
(Kairouz, Oh and Viswanath 2014; Ghazi et al. 2023). So a designer alternates two steps. A tree
groups the private values into cells that favour the same responses. A linear program then gives
each cell's best probabilities, and its dual prices weigh the rows for the next tree.

`JointDesigner` makes one part for all the columns. `ColumnDesigner` makes a part for each column.
`questions.QuestionDesigner` makes plans that ask. A designer has the constraints only as the design
rows estimate them, so it can only guess at which ε the judging rows will refuse a plan.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import numpy as np

from ldpaudit.attach.subject import Subject
from ldpaudit.inference.cells import joint_chances
from ldpaudit.inference.enumeration import Responses, combinations
from ldpaudit.numerics import Array, Ints
from ldpaudit.plans.parts import Leaf, Node, Part, whole_weights
from ldpaudit.plans.questions import Questions
from ldpaudit.search.cells import ResponseMaker, Values, distinct, grow_cells, stored, take
from ldpaudit.search.linear_program import Constraints, LinearProgram, ResponseScores, Solution

MOST_EPSILON = 16.0
"""The most that a part spends. Its whole-number weights could hardly state more."""
_LEAST_EPSILON = 0.05
_MOST_COPIES, _MOST_MADE_UP_ROWS = 8, 12_000


@dataclass
class Designer(ABC):
    """Makes the rules of plans. Call `first_plan`, and then `next_plan` again and again."""

    subject: Subject
    """The design rows."""
    constant: Collection[str]
    """The columns that have the same value in all responses."""
    makes_up_rows: bool
    constraints_for: Callable[[Subject], Constraints]
    rng: np.random.Generator
    advance: Callable[[], None]
    """Reports progress, after each long step."""
    _most_total = MOST_EPSILON

    def __post_init__(self) -> None:
        self._maker = ResponseMaker(self.subject, self.constant, self.rng)
        self._collected = [name for name, domain in self.subject.domains.items() if domain.collect]
        levels = self._maker.levels
        self._uncollected = {name: levels[name] for name in levels if name not in self._collected}
        if self.makes_up_rows:
            self.subject = self._with_made_up_rows()

    def first_plan(self, most: float, *, spends_all: bool) -> list[Part] | Questions:
        """Start the sequence with a plan whose total ε is `most` or less.

        If it `spends_all`, the cells are made for that ε. Otherwise they are made for the least ε
        that is expected to meet the targets, and this plan has ε to spare.
        """
        self._epsilon = min(most, self._most_total)
        self._expected = self._prepare(self._epsilon, spends_all)
        return self._plan_at(self._epsilon)

    def next_plan(self, *, small_step: bool) -> list[Part] | Questions:
        """Step down in ε, in the end to 0. Small steps are smallest where a miss is expected."""
        epsilon, near = self._epsilon, 1.3 * self._expected
        if not small_step:
            lower = 0.7 * epsilon - 0.1
        elif epsilon > near:
            lower = max(epsilon * (0.8 if epsilon > 2 * near else 0.93), near - 0.01)
        else:
            lower = epsilon * (0.975 if epsilon > 0.8 * self._expected else 0.94)
        lower = round(min(lower, epsilon - 0.02), 2)
        self._epsilon = lower if lower >= _LEAST_EPSILON else 0.0
        return self._plan_at(self._epsilon)

    @abstractmethod
    def _prepare(self, most: float, spends_all: bool) -> float:
        """Make the cells that `first_plan` describes, and return the ε that they are made for."""

    @abstractmethod
    def _plan_at(self, epsilon: float) -> list[Part] | Questions:
        """Return the best plan with those cells at this total ε."""

    def _with_made_up_rows(self) -> Subject:
        """Add copies of the rows with other common values, and have the model label them all.

        A plan can overfit a few rows and their labels, above all labels that the model has learnt
        by heart. These rows show it more of the model, and none of the noise in the labels.
        """
        subject, count = self.subject, len(self.subject.test)
        rows = np.tile(np.arange(count), np.clip(_MOST_MADE_UP_ROWS // count, 1, _MOST_COPIES))
        persons = np.arange(count) if subject.persons is None else subject.persons
        copies, values = replace(subject, persons=persons).only(rows), {}
        for name, common in self._maker.common.items():
            changed = (self.rng.random(len(rows)) < 0.5) & (np.arange(len(rows)) >= count)
            others = self.rng.choice(common, len(rows))
            values[name] = np.where(changed, others, copies.test.private[name].values)
        copies = copies.with_values(values)
        return replace(copies, test=replace(copies.test, labels=copies.clean))

    def _use_rows(self, most: int | None = None) -> None:
        """Work on a sample of the rows from now on, or on all, and start with even prices."""
        self._rows = rows = self.subject
        if most:
            self._rows = rows.only(np.sort(self.rng.permutation(len(rows.test))[:most]))
        self._model, self._constraints = Responses(self._rows), self.constraints_for(self._rows)
        self._prices = self._constraints.even_prices

    def _scores_under(self, values: Values) -> ResponseScores:
        """Score the rows that are in use under each of these responses."""
        model = self._model
        return self._constraints.scores(model.labels(values), lambda: model.class_scores(values))

    def _grow(
        self, names: list[str], scores: ResponseScores, leaves: int, last: Solution | None = None
    ) -> tuple[Node, LinearProgram]:
        """Grow cells over these columns at the current prices, and set up their program.

        Given the `last` solution, the cells are for the responses that it used.
        """
        gains = self._constraints.gains(scores, self._prices)
        gains = gains[:, last.responses] if last and len(last.responses) > 1 else gains
        tree, cells = grow_cells(self._rows, names, gains, leaves)
        return tree, LinearProgram(cells, scores, self._constraints, last)

    def _plan(self, solved: list[tuple[Node, Values, Solution]]) -> list[Part]:
        """Make a part from each tree of cells, its possible responses and its solution. Then add
        a constant part for each column that is not collected."""
        parts, domains = [], self.subject.domains
        for tree, values, solution in solved:
            responses = stored(take(values, solution.responses), domains)
            weights = whole_weights(solution.chances, solution.epsilon)
            parts.append(Part.of(list(values), tree, responses, weights.tolist()))
        for name, constant in self._uncollected.items():
            parts.append(Part.of([name], Leaf(cell=0), stored({name: constant}, domains), [[1]]))
        return parts


_SCREENING_ROWS, _ROWS_OF_RAREST_CLASS, _SCREENING_ROUNDS = (1500, 2500), 40, 3
"""The screening takes the more rows, within those bounds, the rarer the rarest class is."""
_SCREENING_LEAVES, _MOST_LEAVES, _ROWS_PER_LEAF = 24, 200, 60


class JointDesigner(Designer):
    """Designs one part for all the collected columns.

    A sample of the rows screens a few useful responses out of some hundreds. All the rows then give
    the cells for those few: up to 200, each with at least 20 rows. Every plan of the sequence has
    those cells, solved at another ε.
    """

    def _plan_at(self, epsilon: float) -> list[Part]:
        values = {name: self._values[name] for name in self._collected}
        return self._plan([(self._tree, values, self._program.simplest(epsilon))])

    def _prepare(self, most: float, spends_all: bool) -> float:
        ceiling = MOST_EPSILON if spends_all else max(most, _LEAST_EPSILON)

        def regrow(values: Values, leaves: int, last: Solution | None) -> Solution:
            scores = self._scores_under(values)
            self._tree, self._program = self._grow(self._collected, scores, leaves, last)
            self.advance()
            return self._program.best(most) if spends_all else self._program.least_epsilon(ceiling)

        sizes = np.unique(self.subject.test.labels, return_counts=True)[1]
        wanted = _ROWS_OF_RAREST_CLASS * sizes.sum() // sizes.min()
        self._use_rows(int(np.clip(wanted, *_SCREENING_ROWS)))
        values = self._maker.first()
        solution = regrow(values, _SCREENING_LEAVES, None)
        for _ in range(_SCREENING_ROUNDS - 1):
            self._prices = (self._prices + solution.prices) / 2
            values = distinct(values, self._maker.near(take(values, solution.responses)))
            solution = regrow(values, _SCREENING_LEAVES, solution)
        # A sequence of plans needs the responses that suit other values of ε too.
        epsilons = [min(ceiling, solution.epsilon * factor) for factor in (2, 1.4, 0.7, 0)]
        useful = [each.responses for each in (solution, *map(self._program.simplest, epsilons))]
        self._values = take(values, np.unique(np.concatenate(useful)))

        self._use_rows()
        leaves = min(max(_SCREENING_LEAVES, len(self._rows.test) // _ROWS_PER_LEAF), 100)
        solution = regrow(self._values, leaves, None)
        self._prices = (self._prices + 3 * solution.prices) / 4
        # Small leaves overfit, so they are used only where larger ones fall far short.
        leaves = _MOST_LEAVES if solution.epsilon > MOST_EPSILON / 2 else leaves
        return regrow(self._values, leaves, solution).epsilon


_COLUMN_ROWS, _COLUMN_LEAVES, _MOST_COMBINATIONS = 3000, 12, 250
_STARTING_EPSILON, _RANKING_EPSILON = 8.0, 3.0
_DECIMALS = 6


def _rounded_down(total: float) -> float:
    """Round a total down to the decimals of a column's ε, so that a descent can arrive at it."""
    nearest = round(total, _DECIMALS)
    return nearest if nearest <= total else round(nearest - 10**-_DECIMALS, _DECIMALS)


@dataclass(frozen=True)
class _Draft:
    """One column's part, while it is being designed."""

    tree: Node
    cells: Ints
    """Each design row's cell."""
    solution: Solution


class ColumnDesigner(Designer):
    """Designs a part for each column, by coordinate descent.

    With the other parts fixed, one part is a linear program, over up to 12 cells. The sequence
    starts with much ε for every column, and each step takes some from where that costs least.
    """

    _most_total = math.inf

    def next_plan(self, *, small_step: bool) -> list[Part]:
        goal = self._total * (1 if small_step else 0.7)
        self._descend(0.07 if small_step and self._total < 1.4 * self._expected + 0.5 else 0.25)
        while self._total > goal:
            self._descend(0.4)
        return self._plan_at(self._total)

    def _plan_at(self, epsilon: float) -> list[Part]:
        while self._total > epsilon:
            self._descend(0.3 if self._total > 1.5 * epsilon else 0.1, _rounded_down(epsilon))
        drafts = self._drafts.items()
        return self._plan([(d.tree, {name: self._values[name]}, d.solution) for name, d in drafts])

    @property
    def _total(self) -> float:
        return round(sum(draft.solution.epsilon for draft in self._drafts.values()), _DECIMALS)

    def _prepare(self, most: float, spends_all: bool) -> float:
        """Choose each column's responses and cells. It ends with ε to spare in every column."""
        self._use_rows(_COLUMN_ROWS)
        ranked = {name: self._ranked_responses(name) for name in self._collected}
        # The model must predict every combination of responses, so the least useful ones go.
        while math.prod(map(len, ranked.values())) > _MOST_COMBINATIONS:
            min((r for r in ranked.values() if len(r) > 1), key=lambda r: r[-1][0]).pop()
        self._values = {name: np.array([value for _, value in r]) for name, r in ranked.items()}
        every = combinations([{n: v} for n, v in (self._values | self._uncollected).items()])
        self._scores = self._scores_under(every)
        self.advance()

        self._drafts: dict[str, _Draft] = {}
        for name in self._collected * 2:
            self._regrow(name, _STARTING_EPSILON)
        # A rough descent finds the budgets for which the cells should be grown.
        least = _rounded_down(most) if spends_all else 0
        while self._total > least and (spends_all or self._latest.margin > 0):
            self._descend(0.35, least)
        expected = self._total
        for name, draft in self._drafts.items():
            self._regrow(name, max(draft.solution.epsilon, 0.5))
        for name, draft in self._drafts.items():
            generous = min(2 * _STARTING_EPSILON, 2 + 2 * draft.solution.epsilon)
            self._drafts[name] = self._solved(name, self._program(name), generous)
        self.advance()
        return expected

    def _ranked_responses(self, name: str) -> list[tuple[float, float]]:
        """Return the worth and the value of a column's useful responses, with the best first.

        They are rated as if all other collected columns were sent with no noise.
        """
        subject, levels = self._rows, distinct({name: self._maker.levels[name]})[name]
        rows = np.arange(len(subject.test)).repeat(len(levels))
        replaced = {other: fill.repeat(len(rows)) for other, fill in self._uncollected.items()}
        replaced[name], shape = np.resize(levels, len(rows)), (len(subject.test), len(levels))
        scores = self._constraints.scores(
            subject.predict(rows, replaced).reshape(shape),
            lambda: subject.class_scores(rows, replaced).reshape(*shape, -1),
        )
        _, program = self._grow([name], scores, _COLUMN_LEAVES)
        constant, best = program.best(0), program.simplest(_RANKING_EPSILON)
        worth = program.use(best) * abs(best.objective - constant.objective)
        ranked = {int(constant.responses[0]): math.inf}
        for place in np.argsort(-worth):
            ranked.setdefault(int(best.responses[place]), float(worth[place]))
        return [(gain, levels[response]) for response, gain in ranked.items()]

    def _chances(self, name: str) -> Array:
        """Return a column's probabilities by row and response. They start out even."""
        size = len(self._values[name])
        if (draft := self._drafts.get(name)) is None:
            return np.full((len(self._rows.test), size), 1 / size, np.float32)
        chances = np.zeros((len(draft.solution.chances), size), np.float32)
        chances[:, draft.solution.responses] = draft.solution.chances
        return chances[draft.cells]

    def _scores_of(self, name: str) -> ResponseScores:
        """Return the scores by row and one column's response, averaged over the other columns'."""
        rows, names = len(self._rows.test), self._collected
        others = [self._chances(other) for other in names if other != name]
        before = math.prod(len(self._values[other]) for other in names[: names.index(name)])
        chances = joint_chances([np.ones((rows, 1), np.float32), *others]).reshape(rows, before, -1)
        shape = rows, before, len(self._values[name]), -1
        scores = {score: values.reshape(shape) for score, values in self._scores.items()}
        return {s: np.einsum("iarb,iab->ir", values, chances) for s, values in scores.items()}

    def _regrow(self, name: str, epsilon: float) -> None:
        """Grow new cells for one column, and solve its part at this ε."""
        tree, program = self._grow([name], self._scores_of(name), _COLUMN_LEAVES)
        self._latest = program.best(epsilon)
        self._drafts[name] = _Draft(tree, program.cells, self._latest)
        self._prices = 0.8 * self._prices + 0.2 * self._latest.prices

    def _program(self, name: str) -> LinearProgram:
        """Set up one column's program, with the other columns' parts as they are now."""
        start, cells = np.arange(len(self._values[name])), self._drafts[name].cells
        latest = replace(self._latest, responses=start)
        return LinearProgram(cells, self._scores_of(name), self._constraints, latest)

    def _solved(self, name: str, program: LinearProgram, epsilon: float) -> _Draft:
        """Return a column's draft at another ε. One that needs a single response spends none."""
        self._latest = program.best(epsilon)
        if len(self._latest.responses) == 1:
            self._latest = replace(self._latest, epsilon=0.0)
        return replace(self._drafts[name], solution=self._latest)

    def _descend(self, share: float, least: float = 0.0) -> None:
        """Take about that share of one column's ε, or all of it, but leave a total of `least`.

        The move that loses the least objective for each unit of ε is the one that is made.
        """
        objective, spare, moves = self._latest.objective, self._total - least, []
        for name, draft in self._drafts.items():
            if epsilon := draft.solution.epsilon:
                program = self._program(name)
                step = min(max(round(share * epsilon, 2), share), spare, epsilon)
                for cut in {step, epsilon if epsilon <= spare else step}:
                    moved = self._solved(name, program, round(epsilon - cut, _DECIMALS))
                    moves.append(((objective - moved.solution.objective) / cut, -cut, name, moved))
        *_, name, moved = min(moves, key=lambda move: move[:3])
        self._drafts[name], self._latest = moved, moved.solution
