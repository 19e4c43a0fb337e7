"""Figures that take the extremes of several groups or classes.

Each has two limits that answer different questions. That all are within a limit is an
intersection-union test (Berger 1982): it takes the worst of the `each` intervals, at the audit's
own confidence. That one is beyond a limit takes intervals that hold `together`, by Bonferroni.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ldpaudit.data.groups import FEW_PEOPLE
from ldpaudit.metrics.intervals import Intervals
from ldpaudit.metrics.metric import Evidence
from ldpaudit.metrics.sums import Sums
from ldpaudit.metrics.tally import Breakdown, Classes, Score
from ldpaudit.numerics import Bools, Floats
from ldpaudit.schema.candidates import SmallGroupGap
from ldpaudit.schema.estimate import Estimate

Interval = Callable[[Sums, float], Intervals]


def _over_pairs(table: Floats) -> Floats:
    """A group is not set against itself."""
    return table[~np.eye(len(table), dtype=bool)]


def difference(each: Intervals, together: Intervals) -> Estimate:
    """The largest value minus the smallest.

    Independent errors add in quadrature: the MOVER of Zou and Donner (2008).
    """
    up, down = (each.upper - each.value)[:, None], each.value - each.lower
    reach = np.hypot(up, down) if each.independent else up + down
    possible = _over_pairs(each.value[:, None] - each.value + reach).max()
    certain = max(0.0, together.lower.max() - together.upper.min())
    return Estimate.between(float(np.ptp(each.value)), certain, possible)


def ratio(each: Intervals, together: Intervals) -> Estimate | None:
    """The smallest value over the largest; undefined where all are 0.

    With independent errors, the MOVER for a ratio of Donner and Zou (2012).
    """
    value, lower, upper = each.value, each.lower, each.upper
    if value.max() <= 0:
        return None
    least = lower[:, None] / upper
    if each.independent:
        product, low = np.outer(value, value), (lower * (2 * value - lower))[:, None]
        root = np.sqrt(np.maximum(product**2 - low * upper * (2 * value - upper), 0))
        least = np.maximum(least, low / np.maximum(product + root, 1e-300))
    most = together.upper.min() / max(together.lower.max(), together.upper.min())
    return Estimate.between(value.min() / value.max(), _over_pairs(least).min(), most)


_WORST: dict[Callable[..., Estimate | None], float] = {difference: 1.0, ratio: 0.0}


def _known(each: Intervals, sums: Sums) -> Floats:
    return each.value if sums.swamped.all() else each.value[~sums.swamped]


def highest(sums: Sums, interval: Interval, alpha: float) -> Estimate:
    each, together = interval(sums, alpha), interval(sums, alpha / len(sums.rows))
    return Estimate.between(_known(each, sums).max(), together.lower.max(), each.upper.max())


def lowest(sums: Sums, interval: Interval, alpha: float) -> Estimate:
    each, together = interval(sums, alpha), interval(sums, alpha / len(sums.rows))
    return Estimate.between(_known(each, sums).min(), each.lower.min(), together.upper.min())


def over_classes(
    extreme: Callable[[Sums, Interval, float], Estimate],
    classes: Sums,
    interval: Interval,
    alpha: float,
) -> Estimate | None:
    """The `highest` or `lowest` of everyone's classes, among those with ten people.

    A rarer class has no figure, so the interval then reaches the worst that a share can be.
    """
    if not (shown := classes.rows >= FEW_PEOPLE).any():
        return None
    found = extreme(classes.only(shown), interval, alpha)
    if not classes.rows[~shown].any():
        return found
    assert found.lower is not None and found.upper is not None  # noqa: PT018
    ends = (found.lower, 1.0) if extreme is highest else (0.0, found.upper)
    return Estimate.between(found.value, *ends)


def run_disparities(changes: Floats) -> list[float]:
    """From accuracy changes by run and group."""
    return np.ptp(np.abs(changes), axis=1).tolist()


@dataclass(frozen=True)
class Gap:
    """A figure that sets groups against each other."""

    score: Score
    by_group: Interval
    combine: Callable[[Intervals, Intervals], Estimate | None]
    classes: Classes = "all"
    """The rows that count, by their true class."""
    is_defined: Callable[[Sums], Bools] = lambda sums: sums.rows > 0

    def _together(self, sums: Sums, groups: Bools, alpha: float) -> Intervals:
        return self.by_group(sums.only(groups), alpha / groups.sum())

    def __call__(self, sums: Breakdown, evidence: Evidence) -> Estimate | None:
        own = sums.by_group(self.score, self.classes)
        full = own.rows >= evidence.min_group_size
        unknown, full = full & own.swamped, full & ~own.swamped
        if full.sum() < 2 or not self.is_defined(own)[full].all():
            return None
        each = self.by_group(own.only(full), evidence.alpha)
        found = self.combine(each, self._together(own, full, evidence.alpha))
        if found and unknown.any():  # The other groups can still show a fail, but never a pass.
            assert found.lower is not None and found.upper is not None  # noqa: PT018
            ends = found.lower, found.upper, _WORST[self.combine]
            return Estimate.between(found.value, min(ends), max(ends))
        return found

    def small_group_gap(self, sums: Breakdown, evidence: Evidence) -> SmallGroupGap | None:
        groups = sums.by_group(self.score, self.classes)
        judged = (groups.rows >= FEW_PEOPLE) & self.is_defined(groups) & ~groups.swamped
        small = groups.rows[judged] < evidence.min_group_size
        if len(small) < 2 or not small.any():
            return None
        each = self.by_group(groups.only(judged), evidence.alpha)
        together = self._together(groups, judged, evidence.alpha)
        pair = [each.value.argmin(), each.value.argmax()]
        if not small[pair].any() and together.upper.min() < together.lower.max():
            pair = [together.upper.argmin(), together.lower.argmax()]
        if pair[0] == pair[1] or not small[pair].any():
            return None
        names = [sums.names[group] for group in np.flatnonzero(judged)[pair]]
        estimate = self.combine(each, together)
        return SmallGroupGap(groups=names, estimate=estimate) if estimate else None


@dataclass(frozen=True)
class HighestCell:
    """The highest value among all classes of all groups."""

    score: Score
    by_cell: Interval

    def __call__(self, sums: Breakdown, evidence: Evidence) -> Estimate | None:
        cells = sums.by_cell(self.score)
        full = cells.rows >= evidence.min_group_size
        known = (full & ~cells.swamped).any()
        return highest(cells.only(full), self.by_cell, evidence.alpha) if known else None

    def small_group_gap(self, sums: Breakdown, evidence: Evidence) -> SmallGroupGap | None:
        cells = sums.by_cell(self.score)
        judged = (cells.rows >= FEW_PEOPLE) & ~cells.swamped
        if not (places := np.flatnonzero(judged & (cells.rows < evidence.min_group_size))).size:
            return None
        rare = cells.only(places)
        each = self.by_cell(rare, evidence.alpha)
        together = self.by_cell(rare, evidence.alpha / judged.sum())
        worst = each.value.argmax()
        group, label = divmod(places[worst], len(sums.classes))
        return SmallGroupGap(
            groups=[sums.names[group]],
            label=sums.classes[label],
            estimate=Estimate.between(each.value[worst], together.lower.max(), each.upper.max()),
        )
