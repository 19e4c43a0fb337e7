"""The linear program that gives the best chances for fixed cells.

A response's chance is x + u·e^(−ε) in each cell, with 0 ≤ x ≤ (1 − e^(−ε))·u: exactly ε-LDP.
The program widens the margin of the tightest target. Responses join it when their prices say that
they would help, and constraints when they are broken, so it stays small.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.optimize import linprog

from ldpaudit.errors import AuditError
from ldpaudit.numerics import Floats, Ints
from ldpaudit.search.constraints import Constraint, Constraints, Scores

_TIE_BREAK = 0.01
_NEGLIGIBLE = 0.01
"""In widths, as is the next: the most that is given up for a plan with fewer responses."""
_FOR_SIMPLICITY = 0.25
_MOST_ROUNDS = 12
_MOST_RESPONSES = 40


@dataclass(frozen=True)
class Solution:
    epsilon: float
    responses: Ints
    chances: Floats
    """By cell, and by each of those responses."""
    margin: float
    """In widths. From 0, the gate is expected to accept it."""
    objective: float
    prices: Floats
    """Of each constraint."""
    worth: Floats
    """Of each possible response, were it to join."""


class Program:
    def __init__(
        self, cells: Ints, scores: Scores, constraints: Constraints, like: Solution | None = None
    ) -> None:
        """`cells` has each design row's. The search starts from what served `like`."""
        self._cells, self._scores, self._constraints = cells, scores, constraints
        rows = np.arange(len(cells))
        self._members = sparse.csr_array((np.ones(len(cells)), (cells, rows)))
        self._tables: dict[int, Floats] = {}
        self._average = self._table(constraints.average)
        self._responses = like.responses.tolist() if like else [int(self._average.sum(0).argmax())]
        self._active = sorted({0, *(np.flatnonzero(like.prices > 0).tolist() if like else ())})

    def _table(self, constraint: Constraint) -> Floats:
        """By cell and response, what it adds to the constraint's margin."""
        weighted = self._members.multiply(constraint.weights).tocsr()
        return weighted @ self._scores[constraint.score] / constraint.width

    def _solve_over(self, epsilon: float, responses: Sequence[int]) -> Solution:
        constraints, active, floor = self._constraints, self._active, math.exp(-epsilon)
        for place in (place for place in active if place not in self._tables):
            self._tables[place] = self._table(constraints.all[place])
        tables = np.array([self._tables[place] for place in active])
        cells, count = len(self._average), len(responses)

        def over_variables(table: Floats) -> Floats:
            own = table[..., responses]
            return np.concatenate([own.reshape(*own.shape[:-2], -1), floor * own.sum(axis=-2)], -1)

        # The variables: x by cell and response, u by response, the margin, and each shortfall.
        penalties, eye = constraints.penalties[active], sparse.eye_array
        is_target, shortfalls = penalties == 0, np.eye(len(active))[:, penalties > 0]
        rest = 1 + shortfalls.shape[1]
        ceilings = sparse.kron(np.ones((cells, 1)), eye(count)) * (floor - 1)
        private = sparse.hstack(
            [eye(cells * count), ceilings, sparse.csr_array((cells * count, rest))]
        )
        limits = np.column_stack([-over_variables(tables), is_target, -shortfalls])
        sums = [
            sparse.kron(eye(cells), np.ones((1, count))),
            np.full((cells, count), floor),
            np.zeros((cells, rest)),
        ]
        found = linprog(
            np.concatenate(
                [-_TIE_BREAK * over_variables(self._average), [-1], penalties[~is_target]]
            ),
            sparse.vstack([sparse.csr_array(limits), private]),
            np.append(-(constraints.bounds / constraints.widths)[active], np.zeros(cells * count)),
            sparse.hstack(list(map(sparse.csr_array, sums))),
            np.ones(cells),
            [(0, None)] * ((cells + 1) * count) + [(None, None)] + [(0, None)] * (rest - 1),
        )
        if not found.success:
            raise AuditError(f"The design's linear program was not solved: {found.message}")
        x, u, (margin, *missed) = np.split(found.x, [cells * count, (cells + 1) * count])
        chances = np.maximum(x.reshape(cells, count) + floor * u, 0)
        prices = np.zeros(len(constraints.all))
        prices[active] = -found.ineqlin.marginals[: len(active)]
        gain = np.tensordot(prices[active], tables, 1) + _TIE_BREAK * self._average
        gain += found.eqlin.marginals[:, None]
        used = chances.max(axis=0) > 1e-7
        fails = np.array(missed)[penalties[~is_target] > 1].max(initial=0)
        return Solution(
            epsilon,
            np.array(responses)[used],
            chances[:, used] / chances[:, used].sum(axis=1, keepdims=True),
            min(margin, -fails) if fails > _NEGLIGIBLE else margin,
            -found.fun,
            prices,
            np.where(gain > 0, gain, floor * gain).sum(axis=0),
        )

    def _broken(self, solution: Solution) -> list[int]:
        """The constraints outside the program that it meets least well."""
        chances, constraints = solution.chances[self._cells], self._constraints
        by_row = {
            s: (own[:, solution.responses] * chances).sum(1) for s, own in self._scores.items()
        }
        margins, is_target = constraints.margins(by_row), constraints.penalties == 0
        margins[is_target] -= margins[self._active][is_target[self._active]].min()
        margins[self._active] = 0
        # Rows that fare alike are nearly always one constraint.
        values, places = np.unique(margins.round(6), return_index=True)
        return places[values < -_NEGLIGIBLE][:20].tolist()

    def _improved(self, epsilon: float, responses: list[int], *, grow: bool) -> Solution:
        for _ in range(_MOST_ROUNDS):
            found = self._solve_over(epsilon, responses)
            best = [
                r for r in np.argsort(-found.worth)[:6].tolist() if found.worth[r] > _NEGLIGIBLE
            ]
            joining = [r for r in best if r not in responses] if grow else []
            if len(responses) + len(joining) > _MOST_RESPONSES:
                responses = found.responses.tolist()
                joining = joining[: max(0, _MOST_RESPONSES - len(responses))]
            broken = self._broken(found)
            if not (joining or broken):
                break
            responses, self._active = responses + joining, self._active + broken
        return found

    def best(self, epsilon: float) -> Solution:
        found = self._improved(epsilon, self._responses, grow=True)
        self._responses = found.responses.tolist()
        return found

    def simplest(self, epsilon: float) -> Solution:
        """Nearly the best, without the rarest responses."""
        if not epsilon:
            return self.constant()
        found = best = self.best(epsilon)
        while len(found.responses) > 1:
            use = np.bincount(self._cells) @ found.chances
            fewer = np.delete(found.responses, use.argmin()).tolist()
            simpler = self._improved(epsilon, fewer, grow=False)
            if simpler.objective < best.objective - _FOR_SIMPLICITY:
                break
            found = simpler
        return found

    def constant(self) -> Solution:
        """The best single response, which collects nothing."""
        constraints = self._constraints

        def objective(response: int) -> float:
            margins = constraints.margins({s: own[:, response] for s, own in self._scores.items()})
            missed = constraints.penalties @ np.maximum(-margins, 0)
            return (
                margins[constraints.penalties == 0].min()
                - missed
                + _TIE_BREAK * self._average[:, response].sum()
            )

        return self._improved(0.0, [max(range(self._average.shape[1]), key=objective)], grow=False)

    def least(self, most: float) -> Solution:
        """Near the least ε whose margin is 0; the most where none is."""
        low, found = most / 256, self.best(most)
        while found.margin >= 0 and found.epsilon > 1.03 * low:
            middle = self.best(math.sqrt(low * found.epsilon))
            low, found = (low, middle) if middle.margin >= 0 else (middle.epsilon, found)
        return found
