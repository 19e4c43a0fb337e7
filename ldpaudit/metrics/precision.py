"""Precision by group: of those who are selected, the share that is truly of the positive class.

It is the expected number of true positives over the expected number selected. Its denominator
depends on the noise, so which groups have enough rows for it differs between candidates. It is not
measured for already randomised columns, whose signed weights can bring that denominator to 0.

Its interval has the linearised variance of the ratio, with Wilson's room for a selected person who
was not seen. A group counts toward the gap where `min_group_size` people are selected, with the
noise or without. If such a group has no precision that may be shown, the check cannot pass.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np

from ldpaudit.data.groups import FEW_PEOPLE
from ldpaudit.metrics import gaps, intervals
from ldpaudit.metrics.intervals import Intervals
from ldpaudit.metrics.metric import Constraint, DesignSample, Estimates, Evidence, SmallGaps
from ldpaudit.metrics.sums import Sums
from ldpaudit.metrics.tally import SELECTED, Breakdown, Classes
from ldpaudit.numerics import Bools, Floats

_TINY = 1e-12


def _selections(sums: Breakdown, classes: Classes, clean: bool) -> Sums:
    """The sums of the selections in each group, with the wanted side as the private one."""
    selected = sums.by_group(SELECTED, classes)
    return selected.swapped() if clean else selected


def selected_people(sums: Breakdown, *, clean: bool = False) -> Floats:
    """By candidate and group, about how many people are selected; 0 where that is not known.

    A few heavy rows can make a high rate, so it is at most Kish's size of the selected rows.
    """
    selected = _selections(sums, "all", clean)
    weight = selected.private.mean(axis=0)
    kish = weight**2 / np.maximum(selected.moments[5], np.finfo(float).tiny)
    people = np.minimum(selected.rows * selected.private_mean, kish)
    return np.atleast_2d(people.round(6)) * (not selected.signed)


def is_shown(sums: Breakdown, *, clean: bool = False) -> Bools:
    """By candidate, mark the groups whose precision describes no fewer than ten people.

    With the share selected, it gives away the rates of a side that is too small to have them shown.
    """
    true, false = sums.by_group(SELECTED, "positive"), sums.by_group(SELECTED, "negative")
    sides = np.array([true.rows, false.rows])
    has_few = ((sides > 0) & (sides < FEW_PEOPLE)).any(axis=0)
    return (selected_people(sums, clean=clean) >= FEW_PEOPLE) & ~has_few


def precision(sums: Breakdown, alpha: float, *, clean: bool = False) -> Intervals:
    """The precision by candidate and group. It means nothing where nobody is selected."""
    sides: tuple[Classes, ...] = "all", "positive", "negative"
    selected, true, false = (_selections(sums, classes, clean) for classes in sides)
    weight = np.maximum(selected.private.mean(axis=0), _TINY * abs(selected.divisor))
    value = np.clip(true.private.mean(axis=0) / weight, 0, 1)
    # The ratio is linearised, for runs and for people. A person may have rows of both sides.
    by_run = value + (true.private - value * selected.private) / weight
    both = selected.moments[5] - true.moments[5] - false.moments[5]
    square = (1 - value) ** 2 * true.moments[5] + value**2 * false.moments[5]
    variance = np.maximum(square - value * (1 - value) * both, 0) / weight**2
    # Someone who was not seen may be selected for certain, however unsure the others are.
    leverage = selected.weight_skew * selected.moments[0] / selected.divisor / weight
    found = intervals.from_variance(by_run, variance, leverage, 0, selected.trained, alpha)
    bound = selected.error_bound / np.maximum(weight - selected.error_bound, _TINY * weight)
    lower, upper = np.maximum(found.lower - bound, 0), np.minimum(found.upper + bound, 1)
    return Intervals(value, lower, upper, intervals.are_independent(selected))


def counts_in_gap(sums: Breakdown, evidence: Evidence, *, clean: bool = False) -> Bools:
    """By candidate, mark the groups in which enough people are selected for a required check.

    Under privacy, either side's selections count, so that losing them excuses no group.
    """
    people = np.maximum(selected_people(sums, clean=True), selected_people(sums, clean=clean))
    return people >= evidence.min_group_size


@dataclass(frozen=True)
class PrecisionGap:
    """The highest group's precision minus the lowest, under privacy or for `clean` predictions."""

    clean: bool = False

    def _intervals(self, sums: Breakdown, wanted: Bools, alpha: float) -> Iterator[list[Intervals]]:
        """For each candidate, its wanted groups' intervals alone and together, if there are two."""
        among = cache(lambda count: precision(sums, alpha / count, clean=self.clean).by_candidate())
        for candidate, groups in enumerate(wanted):
            counts = (1, int(groups.sum())) if groups.sum() > 1 else ()
            yield [among(count)[candidate].only(groups) for count in counts]

    def __call__(self, sums: Breakdown, evidence: Evidence) -> Estimates:
        """For each candidate, the gap between the groups that count.

        One whose precision is not shown stays out of the value, and rules out a pass.
        """
        counted = counts_in_gap(sums, evidence, clean=self.clean)
        known = is_shown(sums, clean=self.clean)
        each = self._intervals(sums, counted & known, evidence.alpha)
        found = [gaps.difference(*both) if both else None for both in each]
        pairs = zip(found, counted & ~known, strict=True)
        return [gaps.reaching(gap, 1.0) if gap and unknown.any() else gap for gap, unknown in pairs]

    def small_group_gap(self, sums: Breakdown, evidence: Evidence) -> SmallGaps:
        """For each candidate, the gap with the other groups too, if one of them is behind it."""
        known = is_shown(sums)
        small, names = known & ~counts_in_gap(sums, evidence), np.array(sums.names, dtype=object)
        each = self._intervals(sums, known & small.any(axis=1, keepdims=True), evidence.alpha)
        return [
            gaps.behind_small_groups(gaps.difference, names[at], few[at], *both) if both else None
            for both, at, few in zip(each, known, small, strict=True)
        ]


def steer_precision_gap(
    sample: DesignSample, limit: float, a: Bools, b: Bools
) -> Iterator[Constraint]:
    """Keep the precision of group `a` within `limit` below that of group `b`.

    The designer's linear program needs sums over rows, so the ratio is expanded to first order
    about the clean model. Selecting one more row moves its group's precision toward that row's
    label, by the row's share of those selected. The rows that the clean model selects add up to no
    move at all.
    """
    selected, is_positive = sample.clean == sample.positive, sample.labels == sample.positive
    if not (sample.is_full_size(a & selected) and sample.is_full_size(b & selected)):
        return
    gap, weights = 0.0, np.zeros(len(selected))
    for sign, group in ((1, a), (-1, b)):
        precision = sample.mean(group & selected) @ is_positive
        gap += sign * precision
        share_selected = sample.mean(group) @ selected
        weights += sign * sample.mean(group) * (is_positive - precision) / share_selected
    if weights.any():
        # The interval's width comes from the selected rows alone.
        variance = float(np.average(selected, weights=weights**2))
        yield from sample.guard(SELECTED, weights, -limit - gap, limit, variance)
