"""Guessing each row's value from the other rows that have its code, such as its postcode.

A row is left out of its own guess, so a code that nobody shares, such as an ID, tells nothing.
"""

import math

import numpy as np
import pandas as pd

from ldpaudit.arrays import Array, Floats, Ints
from ldpaudit.data.sizes import FEW_PEOPLE

# How many rows' worth of the overall mean a code's mean is mixed with. The best is taken.
_SHRINKAGE = (1e-9, 1, 4, 16)


def lookup_score(codes: Ints, values: Array, *, numeric: bool) -> tuple[float, float]:
    """From 0 for guessing to 1 for certainty, and about how far chance moves it."""
    if numeric:
        return _variance_explained(codes, values), 1 / math.sqrt(len(values))
    classes = pd.factorize(values)[0]
    sizes = np.bincount(classes)
    chance = 1 / len(sizes)
    recalls = np.bincount(classes, _credit(codes, classes, sizes)) / sizes
    # A recall's variance is at most 1/4n, and twice that where rows vouch for each other in pairs.
    error = math.sqrt((0.5 / sizes).sum()) * chance
    return float(recalls.mean() - chance) / (1 - chance), error / (1 - chance)


def neighbour_score(classes: Ints) -> float:
    """The score of the class that an input reveals best, from the classes sorted by that input.

    How often a member is followed by another, rescaled from chance, estimates the variance
    explained of being a member. A run's last member counts as a miss, so a small class scores high
    only if it is all in one place.
    """
    sizes = np.bincount(classes)
    followed = np.bincount(classes[1:], classes[1:] == classes[:-1], len(sizes))
    is_scored = np.minimum(sizes, len(classes) - sizes) >= FEW_PEOPLE
    sizes, followed = sizes[is_scored], followed[is_scored]
    chance = (sizes - 1) / len(classes)
    return round(float(((followed / sizes - chance) / (1 - chance)).max(initial=0)), 3)


def _variance_explained(codes: Ints, values: Floats) -> float:
    centred = values - values.mean()
    others, total = np.bincount(codes)[codes] - 1, np.bincount(codes, centred)[codes] - centred
    least = min(np.square(centred - total / (others + extra)).mean() for extra in _SHRINKAGE)
    return float(1 - least / centred.var())


def _credit(codes: Ints, classes: Ints, sizes: Ints) -> Floats:
    """1 where the row's class is the likeliest for its size; chance for a row that is alone."""
    # The tilt settles ties, in a way that does not depend on the row's own class.
    weights = (1 + 1e-12 * np.arange(len(sizes))) / sizes
    cell, pairs = pd.factorize(codes * len(sizes) + classes)
    code, own = np.divmod(pairs, len(sizes))
    support = np.bincount(cell) * weights[own]
    best, second = np.zeros((2, codes.max() + 1))
    np.maximum.at(best, code, support)
    leads = support == best[code]
    np.maximum.at(second, code[~leads], support[~leads])
    right = leads & ((np.bincount(cell) - 1) * weights[own] > second[code])
    return np.where(np.bincount(codes)[codes] > 1, right[cell], 1 / len(sizes))
