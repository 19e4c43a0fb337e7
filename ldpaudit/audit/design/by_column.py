"""Designing a part for each column.

With the other parts fixed, one part is a linear program. The sequence starts with much ε for every
column, and takes it away wherever that costs least.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from ldpaudit.arrays import Array, Ints
from ldpaudit.audit.design.cells import grow_cells
from ldpaudit.audit.design.constraints import Scores
from ldpaudit.audit.design.designer import Designer, even_prices
from ldpaudit.audit.design.program import Program, Solution
from ldpaudit.audit.design.responses import joined
from ldpaudit.mechanisms.plans.cells import Node
from ldpaudit.mechanisms.plans.part import Part
from ldpaudit.stages.inference.cells import joint_chances
from ldpaudit.stages.inference.methods.responses import Responses as Predictor
from ldpaudit.stages.inference.methods.responses import combinations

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
