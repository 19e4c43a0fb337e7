"""The designer of plans that ask each person one question.

Every plan of its sequence has the same cells, so the model predicts each row in each cell only
once. What is left to choose at each ε is who is not asked. Such a person gets the likeliest class
with no noise, which leaves room to randomise the others more. A grid of values for `cut` and
`class_weights` is scored exactly on the design rows, under the constraints that the gate's metrics
state, and the best is taken.
"""

from itertools import product

import numpy as np
from scipy.special import expit

from ldpaudit.attach.subject import Subject
from ldpaudit.errors import InputError
from ldpaudit.numerics import Floats, Ints
from ldpaudit.plans.columns import columns_of
from ldpaudit.plans.parts import find_cells
from ldpaudit.plans.questions import Questions, answer_weights
from ldpaudit.search.cells import as_stored
from ldpaudit.search.designers import MOST_EPSILON, Designer, next_epsilon
from ldpaudit.search.question_cells import cell_shares, question_cells

_MOST_ROWS = 4000
_CUTS = [1.0, *expit(np.arange(5, 0, -0.25)).round(3).tolist(), 0.0]
"""From asking everyone who has two classes to asking nobody. The first of equals is taken."""
_LOG_WEIGHTS = [0.25, -0.25, 0.5, -0.5, 0.75, 1, -1, 1.25, 1.5, -1.5, 2, -2, 2.5, 3]
_MOST_FAVOURED = 3
"""How many of the rarest classes are tried with a weight that the others lack."""


class QuestionDesigner(Designer):
    """Designs the questions for all the collected columns."""

    def initial_plan(self, most: float) -> Questions:
        self._prepare()
        low, self._expected = 0.0, MOST_EPSILON
        while self._expected - low > 0.1:
            middle = (low + self._expected) / 2
            is_met = self._best_at(middle)[1] >= 0
            low, self._expected = (low, middle) if is_met else (middle, self._expected)
        return self._solved_at(min(most, MOST_EPSILON))

    def plan_at(self, epsilon: float) -> Questions:
        self._prepare()
        self._expected = min(epsilon, MOST_EPSILON)
        return self._solved_at(self._expected)

    def reduce_epsilon(self, *, small_step: bool) -> Questions:
        return self._solved_at(next_epsilon(self._epsilon, self._expected, small_step=small_step))

    def _solved_at(self, epsilon: float) -> Questions:
        self._epsilon = epsilon
        best, named = self._best_at(epsilon)[0], self._named_classes
        classes = tuple(best.classes[code] for code in named)
        class_weights = tuple(best.class_weights[code] for code in named)
        return Questions(**dict(best) | {"classes": classes, "class_weights": class_weights})

    def _prepare(self) -> None:
        """Grow the cells, and work out whom each option of the grid would ask."""
        subject, domains = self.subject, self.subject.domains
        tree, values = question_cells(subject, self._maker, self.rng)
        self.advance()
        typical = [
            {
                name: as_stored(value, domains[name])
                for name, value in zip(values, cell, strict=True)
            }
            for cell in zip(*values.values(), strict=True)
        ]

        def cells_of(rows: Subject) -> Ints:
            private = {name: column.values for name, column in rows.test.private.items()}
            return find_cells(tree, private, columns_of(domains))

        width = len(subject.classes.values)
        self._everyone_asked = everyone = Questions(
            cells=tree,
            values=tuple(typical),
            shares=tuple(cell_shares(subject, cells_of(subject), len(typical)).tolist()),
            weights=(1, 1),
            classes=tuple(subject.classes.values),
            class_weights=(1.0,) * width,
            cut=1.0,
        )
        self._use_rows(_MOST_ROWS)
        classes = self._model.labels(values)
        if (classes >= width).any():
            raise InputError(
                "With other private values, the model gives a class that is no label and that it "
                "gives no test row, so no question can name it. Add test rows with that class."
            )
        # A function's classes come from the labels, and a rare one could describe somebody.
        answered = np.union1d(classes, subject.clean)
        self._named_classes = answered if subject.classes.open else np.arange(width)
        if len(self._named_classes) < 2:
            raise InputError("The model gives everyone one class, so there is nothing to ask.")
        self._answers = classes[np.arange(len(classes)), cells_of(self._rows)]
        self._class_shares = everyone.class_shares(classes)
        self._scores = self._constraints.scores(np.tile(np.arange(width), (len(classes), 1)))
        self._options = [
            everyone.model_copy(update={"cut": cut, "class_weights": tuple(weights)})
            for cut, weights in product(_CUTS, self._class_weights().tolist())
        ]
        is_asked, likeliest = [], []
        for option in self._options:
            possible = option.possible(self._class_shares)
            is_asked.append(possible.sum(axis=1) > 1)
            likeliest.append(possible.argmax(axis=1))
        self._is_asked = np.column_stack(is_asked)
        self._unasked_scores = self._constraints.scores(np.column_stack(likeliest))
        self.advance()

    def _class_weights(self) -> Floats:
        """Return the class weights to try, by option and class, with equal ones first.

        The others favour one class, or each class by its rarity.
        """
        width = len(self.subject.classes.values)
        rarity = -np.log1p(np.bincount(self._rows.clean, minlength=width)[:width])
        directions = np.eye(width)[np.argsort(-rarity, kind="stable")[:_MOST_FAVOURED]]
        by_rarity = (rarity - rarity.min()) / (np.ptp(rarity) or 1)
        directions = directions[:1] if width == 2 else np.vstack([directions, by_rarity])
        logs = np.vstack([np.zeros(width), *(size * directions for size in _LOG_WEIGHTS)])
        return np.exp(logs).round(1)

    def _best_at(self, epsilon: float) -> tuple[Questions, float]:
        """Return the best option at this ε, and about the margin of its tightest target."""
        weights = {"weights": answer_weights(epsilon, len(self._everyone_asked.classes))}
        everyone = self._everyone_asked.model_copy(update=weights)
        chances = everyone.probabilities(self._class_shares > 0, self._answers)
        row_scores = {
            score: np.where(
                self._is_asked, (chances * self._scores[score]).sum(axis=1, keepdims=True), unasked
            )
            for score, unasked in self._unasked_scores.items()
        }
        margins = self._constraints.margins(row_scores)
        objectives = self._constraints.objective(margins)
        # An answer that is all noise is not worth asking for.
        is_sensible = [bool(epsilon) or not option.cut for option in self._options]
        best = int(np.where(is_sensible, objectives.round(9), -np.inf).argmax())
        tightest = margins[best, self._constraints.is_target].min()
        return self._options[best].model_copy(update=weights), tightest
