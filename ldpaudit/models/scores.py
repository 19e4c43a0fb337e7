"""What a model says about a row besides its label: a score for each class.

Class scores are a matrix by row and class. They are probabilities where the model has those, and
otherwise numbers that only rank the rows, such as the margins of a support vector machine.
"""

from enum import IntEnum

import numpy as np

from ldpaudit.numerics import Array

ROUNDING = 0.01
"""How far probabilities may stray from [0, 1], and their sum from 1, even in half precision."""


class ScoreKind(IntEnum):
    """How much a model tells about a row. Each kind supports all that the lower ones do."""

    LABELS = 0
    """Only the label, so there is no AUC."""
    RANKING = 1
    """Scores that order the rows. They have an AUC, but no Brier score and no threshold."""
    PROBABILITIES = 2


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
