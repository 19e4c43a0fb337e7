"""Metrics that take the extremes of several groups or classes, such as the largest gap.

Each has two limits that answer different questions. That all are within a limit is an
intersection-union test (Berger 1982): it takes the worst of the `each` intervals, at the audit's
own confidence. That one is beyond a limit takes intervals that hold `together`, by Bonferroni.

Toward a pass, the errors of a pair of groups combine by Zou and Donner's MOVER where they are
independent, as in inference. Where groups share people or training runs, they add in full.

A grouping's own value is for its groups of full size. `small_group_gap` computes it again with the
small groups and rare classes of ten people or more, and that is what their advisory check judges.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from ldpaudit.data.groups import FEW_PEOPLE
from ldpaudit.metrics.intervals import Intervals, change, estimates
from ldpaudit.metrics.metric import Estimates, Evidence, SmallGaps
from ldpaudit.metrics.sums import Sums
from ldpaudit.metrics.tally import CORRECT, Breakdown, Classes, Score
from ldpaudit.numerics import Bools, Floats
from ldpaudit.schema.candidates import Group, Grouping, SmallGroupGap
from ldpaudit.schema.estimate import Estimate

Interval = Callable[[Sums, float], Intervals]
Combine = Callable[[Intervals, Intervals], Estimate | None]
"""Compares one candidate's groups, from their intervals alone and those that hold together."""


def _over_pairs(table: Floats) -> Floats:
    """The entries of a table by group and group, without those of a group with itself."""
    return table[~np.eye(len(table), dtype=bool)]


def difference(each: Intervals, together: Intervals) -> Estimate:
    """For one candidate, the largest value minus the smallest.

    Independent errors add in quadrature: the MOVER of Zou and Donner (2008).
    """
    up, down = (each.upper - each.value)[:, None], each.value - each.lower
    reach = np.hypot(up, down) if each.independent else up + down
    possible = _over_pairs(each.value[:, None] - each.value + reach).max()
    certain = max(0.0, together.lower.max() - together.upper.min())
    return Estimate.between(float(np.ptp(each.value)), certain, possible)


def ratio(each: Intervals, together: Intervals) -> Estimate | None:
    """For one candidate, the smallest value over the largest; undefined where all are 0.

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


_WORST: dict[Combine, float] = {difference: 1.0, ratio: 0.0}


def _extreme(sums: Sums, interval: Interval, alpha: float, *, highest: bool) -> list[Estimate]:
    """For each candidate, the highest of the groups' values, or else the lowest."""
    each, together = interval(sums, alpha), interval(sums, alpha / len(sums.rows))
    known = each.value if sums.swamped.all() else each.value[..., ~sums.swamped]
    if highest:
        return estimates(*(part.max(axis=-1) for part in (known, together.lower, each.upper)))
    return estimates(*(part.min(axis=-1) for part in (known, each.lower, together.upper)))


def reaching(estimate: Estimate, worst: float) -> Estimate:
    """Widen an interval to the worst value possible, so that it can show a fail but no pass."""
    assert estimate.lower is not None and estimate.upper is not None  # noqa: PT018
    return Estimate.between(estimate.value, min(estimate.lower, worst), max(estimate.upper, worst))


def worst_class(
    score: Score, interval: Interval, sums: Breakdown, evidence: Evidence, *, highest: bool
) -> Estimates:
    """For each candidate, the highest or else the lowest value among the classes with ten people.

    A rarer class has no value, so the interval then reaches the worst that a share can be.
    """
    classes = sums.by_cell(score)
    if not (shown := classes.rows >= FEW_PEOPLE).any():
        return [None] * classes.candidates
    worst = _extreme(classes.only(shown), interval, evidence.alpha, highest=highest)
    has_rare = classes.rows[~shown].any()
    return [reaching(estimate, float(highest)) for estimate in worst] if has_rare else worst


def against_majority(sums: Breakdown, evidence: Evidence) -> list[Estimate]:
    """Private accuracy, with the interval of its distance from always answering one class.

    The majority's share comes from the same rows, so each row is paired with itself: a constant
    answer takes the place of the clean score, for each class in turn.
    """
    present = sums.by_cell(CORRECT).rows > 0
    classes = sums.by_cell(CORRECT).only(present)
    everyone = sums.by_group(CORRECT).only(np.zeros(present.sum(), dtype=np.intp))
    moments = everyone.moments.copy()
    moments[[1, 4]] = sums.products_with_whole_people()[..., present]
    moments[3] = classes.moments[0]
    constant = np.broadcast_to(classes.weight, everyone.clean.shape)
    paired = replace(everyone, clean=constant, moments=moments)
    gains = _extreme(paired, change, evidence.alpha, highest=False)
    limits = paired.clean_mean.max() + np.array([[gain.lower, gain.upper] for gain in gains]).T
    return estimates(everyone.private_mean[..., 0], limits[0].clip(min=0), limits[1].clip(max=1))


def ends(grouping: Grouping, value: Callable[[Group], float | None], spec: str) -> list[str]:
    """Word the full-size groups whose `value` is least and most in size, as in "Male (0.250)"."""
    full = (group for group in grouping.groups if not (group.small or group.swamped))
    known = [(number, group.name) for group in full if (number := value(group)) is not None]
    known.sort(key=lambda pair: abs(pair[0]))
    return [f"{name} ({number:{spec}})" for number, name in (known[0], known[-1])]


def behind_small_groups(
    combine: Combine, names: Sequence[str], small: Bools, each: Intervals, together: Intervals
) -> SmallGroupGap | None:
    """For one candidate, the gap between some groups, if one of the `small` ones decides it."""
    pair = [each.value.argmin(), each.value.argmax()]
    if not small[pair].any() and together.upper.min() < together.lower.max():
        pair = [together.upper.argmin(), together.lower.argmax()]
    if pair[0] == pair[1] or not small[pair].any():
        return None
    estimate, behind = combine(each, together), [names[int(group)] for group in pair]
    return SmallGroupGap(groups=behind, estimate=estimate) if estimate else None


@dataclass(frozen=True)
class Gap:
    """A metric that compares groups: `by_group` measures each, and `combine` compares them."""

    score: Score
    by_group: Interval
    combine: Combine
    classes: Classes = "all"
    """The rows that count, by their true class."""
    is_defined: Callable[[Sums], Bools] = lambda sums: sums.rows > 0
    """Which groups have a value. It must not depend on the private scores."""

    def _defined(self, groups: Sums) -> Bools:
        return np.atleast_2d(self.is_defined(groups))[0]

    def _intervals(self, groups: Sums, alpha: float) -> list[tuple[Intervals, Intervals]]:
        """For each candidate, the intervals for each group alone, and those that hold together."""
        alphas = alpha, alpha / len(groups.rows)
        each, together = (self.by_group(groups, level).by_candidate() for level in alphas)
        return list(zip(each, together, strict=True))

    def __call__(self, sums: Breakdown, evidence: Evidence) -> Estimates:
        """For each candidate, the gap between the full-size groups."""
        groups = sums.by_group(self.score, self.classes)
        full = groups.rows >= evidence.min_group_size
        unknown, full = full & groups.swamped, full & ~groups.swamped
        if full.sum() < 2 or not self._defined(groups)[full].all():
            return [None] * sums.candidates
        gaps = [self.combine(*both) for both in self._intervals(groups.only(full), evidence.alpha)]
        return [reaching(g, _WORST[self.combine]) if g and unknown.any() else g for g in gaps]

    def small_group_gap(self, sums: Breakdown, evidence: Evidence) -> SmallGaps:
        """For each candidate, the gap with small groups included, if one of them is behind it."""
        groups = sums.by_group(self.score, self.classes)
        judged = (groups.rows >= FEW_PEOPLE) & self._defined(groups) & ~groups.swamped
        small = groups.rows[judged] < evidence.min_group_size
        if len(small) < 2 or not small.any():
            return [None] * sums.candidates
        names = list(compress(sums.names, judged))
        each = self._intervals(groups.only(judged), evidence.alpha)
        return [behind_small_groups(self.combine, names, small, *both) for both in each]


@dataclass(frozen=True)
class HighestCell:
    """A metric that takes the highest value among all classes of all groups."""

    score: Score
    by_cell: Interval

    def __call__(self, sums: Breakdown, evidence: Evidence) -> Estimates:
        """For each candidate, the highest value among the full-size cells."""
        cells = sums.by_cell(self.score)
        full = cells.rows >= evidence.min_group_size
        if not (full & ~cells.swamped).any():
            return [None] * sums.candidates
        return _extreme(cells.only(full), self.by_cell, evidence.alpha, highest=True)

    def small_group_gap(self, sums: Breakdown, evidence: Evidence) -> SmallGaps:
        """For each candidate, the highest value among the small cells, and where it is."""
        cells = sums.by_cell(self.score)
        judged = (cells.rows >= FEW_PEOPLE) & ~cells.swamped
        if not (places := np.flatnonzero(judged & (cells.rows < evidence.min_group_size))).size:
            return [None] * sums.candidates
        small, names = cells.only(places), sums.names
        each = self.by_cell(small, evidence.alpha)
        together = self.by_cell(small, evidence.alpha / judged.sum())
        worst = estimates(*(x.max(axis=-1) for x in (each.value, together.lower, each.upper)))
        groups, labels = np.divmod(places[each.value.argmax(axis=-1).ravel()], len(sums.classes))
        return [
            SmallGroupGap(groups=[names[group]], label=sums.classes[label], estimate=estimate)
            for group, label, estimate in zip(groups, labels, worst, strict=True)
        ]
