"""Designing one part for all the columns."""

import numpy as np

from ldpaudit.arrays import Floats
from ldpaudit.audit.design.cells import grow_cells
from ldpaudit.audit.design.constraints import Constraints, Scores
from ldpaudit.audit.design.designer import MOST_EPSILON, Designer, even_prices
from ldpaudit.audit.design.program import Program, Solution
from ldpaudit.audit.design.responses import joined, taken
from ldpaudit.mechanisms.plans.part import Part
from ldpaudit.stages.inference.methods.responses import Responses as Predictor
from ldpaudit.subject import Subject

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
