"""Metrics that take the extremes of several groups or classes, such as the largest gap.

Each has two limits that answer different questions. That all are within a limit is an
intersection-union test (Berger 1982): it takes the worst of the `each` intervals, at the audit's
own confidence. That one is beyond a limit takes intervals that hold `together`, by Bonferroni.

Toward a pass, the errors of a pair of groups combine by Zou and Donner's MOVER where they are
independent, as in inference. Where groups share people or training runs, they add in full.

A grouping's own value is for its groups of full size. `small_group_gap` computes it again with the
small groups and rare classes of ten people or more, and that is what their advisory check judges.

Precision is the expected number of true positives over the expected number selected. Its
denominator depends on the noise, so which groups have enough rows for it differs between
candidates, and `PrecisionGap` stands apart from `Gap`. It is not measured for already randomised
columns, whose signed weights can bring that denominator to 0.

Its interval has the linearised variance of the ratio, with Wilson's room for a selected person who
was not seen. A group counts toward the gap where `min_group_size` people are selected, with the
noise or without. If such a group has no precision that may be shown, the check cannot pass.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import compress

import numpy as np

from ldpaudit.data.groups import FEW_PEOPLE
from ldpaudit.metrics.intervals import Intervals, are_independent, change, estimates, from_variance
from ldpaudit.metrics.metric import Constraint, DesignSample, Estimates, Evidence, SmallGaps
from ldpaudit.metrics.sums import Sums
from ldpaudit.metrics.tally import CORRECT, SELECTED, Breakdown, Classes, Score
from ldpaudit.numerics import Bools, Floats
from ldpaudit.schema.candidates import Group, Grouping
from ldpaudit.schema.estimate import Estimate, SmallGroupGap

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


def explain_rate(rate: str, grouping: Grouping) -> str:
    """Name the groups with the lowest and the highest value of a rate, such as "recall"."""

    def value(group: Group) -> float | None:
        return getattr(group, f"{rate}_private") if group.counts_in_gap(rate) else None

    low, high = ends(grouping, value, ".3f")
    return f"The {rate.replace('_', ' ')} is lowest for {low} and highest for {high}."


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
    found = from_variance(by_run, variance, leverage, 0, selected.trained, alpha)
    bound = selected.error_bound / np.maximum(weight - selected.error_bound, _TINY * weight)
    lower, upper = np.maximum(found.lower - bound, 0), np.minimum(found.upper + bound, 1)
    return Intervals(value, lower, upper, are_independent(selected))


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
        found = [difference(*both) if both else None for both in each]
        pairs = zip(found, counted & ~known, strict=True)
        return [reaching(gap, 1.0) if gap and unknown.any() else gap for gap, unknown in pairs]

    def small_group_gap(self, sums: Breakdown, evidence: Evidence) -> SmallGaps:
        """For each candidate, the gap with the other groups too, if one of them is behind it."""
        known = is_shown(sums)
        small, names = known & ~counts_in_gap(sums, evidence), np.array(sums.names, dtype=object)
        each = self._intervals(sums, known & small.any(axis=1, keepdims=True), evidence.alpha)
        return [
            behind_small_groups(difference, names[at], few[at], *both) if both else None
            for both, at, few in zip(each, known, small, strict=True)
        ]


def steer_precision(sample: DesignSample, limit: float, a: Bools, b: Bools) -> Iterator[Constraint]:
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
