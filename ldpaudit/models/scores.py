"""What a model says about a row besides its label: a score for each class.

Class scores are a matrix by row and class. They are probabilities where the model has those, and
otherwise numbers that only rank the rows, such as the margins of a support vector machine. A
`Threshold` makes a decision from the probabilities of two classes, in place of the model's labels.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

import numpy as np
from scipy.special import logit

from ldpaudit.models.structure import Structure, Unreadable, apply, reaching
from ldpaudit.numerics import Array, Floats, Ints

ROUNDING = 0.01
"""How far probabilities may stray from [0, 1], and their sum from 1, even in half precision."""
_LINK_TOLERANCE = 1e-5
"""How far a link may be from the library's probabilities, which may be in single precision."""


class ScoreKind(IntEnum):
    """How much a model tells about a row. Each kind supports all that the lower ones do."""

    LABELS = 0
    """Only the label, so there is no AUC."""
    RANKING = 1
    """Scores that order the rows. They have an AUC, but no Brier score and no threshold."""
    PROBABILITIES = 2


@dataclass(frozen=True)
class Threshold:
    """A decision between two classes: `positive`, once its probability is at least `value`."""

    value: float
    positive: int
    """A position among the classes."""

    def decide(self, probabilities: Array) -> Ints:
        """Choose each row's class position from its probabilities by class.

        They are compared in the precision that they have, as `p >= 0.35` does in numpy. So the
        float32 that stands for 0.35 reaches it, although it is a little less.
        """
        reached = probabilities[:, self.positive] >= self.value
        return np.where(reached, self.positive, 1 - self.positive)

    @property
    def log_odds(self) -> float:
        """The log-odds of the second class above which that class is chosen."""
        level = logit(self.value)
        return float(np.nextafter(level, -np.inf) if self.positive else -level)

    def applied_to(self, structure: Structure, rows: Any, probabilities: Array) -> Structure:
        """Make a model's structure choose its class by this threshold.

        The link is the one that gives the model's `probabilities` for these sample `rows`, which
        are in the form that the structure takes.
        """
        scores = [member.scorer.scores(apply(member.steps, rows)) for member in structure.members]
        links = [
            link
            for link in structure.probability_links
            if np.allclose(link(scores), probabilities, rtol=0, atol=_LINK_TOLERANCE)
        ]
        if len(links) != 1:
            raise Unreadable("the way from the model's scores to its probabilities is not known")

        def merits(scores: Sequence[Floats]) -> Floats:
            return reaching(links[0](scores)[:, self.positive], self.value, self.positive)

        return replace(structure, link=merits)


def by_class(probabilities: Array) -> Array:
    """Put the first class's probability before a lone one, which is the second class's."""
    columns = probabilities.reshape(len(probabilities), -1)
    return np.hstack([1 - columns, columns]) if columns.shape[1] == 1 else columns


def margins_by_class(margins: Array) -> Array:
    """Give the first class the negative of a lone margin, which rises with the second class."""
    columns = margins.reshape(len(margins), -1)
    return np.hstack([-columns, columns]) if columns.shape[1] == 1 else columns


def are_probabilities(scores: Array) -> bool:
    """Check whether each row of class scores is a probability distribution, up to rounding."""
    return bool(scores.min() >= -ROUNDING and np.allclose(scores.sum(axis=1), 1, atol=ROUNDING))
