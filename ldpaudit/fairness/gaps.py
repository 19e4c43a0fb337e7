"""The gap between the highest and the lowest group, from intervals that hold for all at once."""

from collections.abc import Callable

import numpy as np

from ldpaudit.arrays import Floats
from ldpaudit.estimate import Estimate
from ldpaudit.fairness.intervals import Intervals

Gap = Callable[[Intervals], Estimate | None]


def _farthest_pairs(groups: Intervals) -> list[tuple[float, float]]:
    """Lower and upper limits that may be farthest apart. A group is not set against itself."""
    lowest, highest = np.argsort(groups.lower)[:2], np.argsort(-groups.upper)[:2]
    return [(groups.lower[i], groups.upper[j]) for i in lowest for j in highest if i != j]


def difference(groups: Intervals) -> Estimate:
    """The largest value minus the smallest."""
    certain = max(0.0, groups.lower.max() - groups.upper.min())
    possible = max(high - low for low, high in _farthest_pairs(groups))
    return Estimate.between(float(np.ptp(groups.value)), certain, possible)


def ratio(groups: Intervals) -> Estimate | None:
    """The smallest value over the largest; undefined where all are 0."""
    if groups.value.max() <= 0:
        return None
    least = min(low / high for low, high in _farthest_pairs(groups))
    most = groups.upper.min() / max(groups.lower.max(), groups.upper.min())
    return Estimate.between(groups.value.min() / groups.value.max(), least, most)


def firmest_pair(groups: Intervals) -> tuple[list[int], Intervals] | None:
    """The two groups whose intervals lie farthest apart, lower first; None if all overlap."""
    pair = [int(groups.upper.argmin()), int(groups.lower.argmax())]
    if groups.upper[pair[0]] >= groups.lower[pair[1]]:
        return None
    return pair, Intervals(groups.value[pair], groups.lower[pair], groups.upper[pair])


def run_disparities(changes: Floats) -> list[float]:
    """From accuracy changes by run and group."""
    return np.ptp(np.abs(changes), axis=1).tolist()
