"""Whether the new result's measurements are surely worse than the old one's.

Every metric that either gate limits is compared. So are accuracy, each class's recall, the AUC and
the Brier score, for everyone and in each group. A worse model spoils the clean and the private
values alike, which leaves every loss and gap where it was, so the gate's metrics alone would miss
it.

The two results' sampling errors add in quadrature (Zou and Donner 2008). That is right for
different test rows, and on the safe side for the same rows, whose errors go together. All the
comparisons share one 5% chance of a false alarm (Bonferroni): each stored interval is stretched by
the ratio of the normal quantiles at its share of the 5% and at its audit's confidence.

So a small fall can pass. With 500 rows of a class in a group, a recall of 0.8 must fall by about
0.09 when 12 measurements are compared, and by 0.12 when 500 are. One that is worse by more than the
tolerance, but not surely, is not settled, and neither is one that became undefined. Small groups
and rare classes are compared by their recall, from ten people.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from scipy.special import ndtri

from ldpaudit.comparison.matching import Difference, Pair, is_measured, match_groups, same_rows
from ldpaudit.data.groups import FEW_PEOPLE
from ldpaudit.gate.judging import runs_over_limit
from ldpaudit.metrics.catalogue.utility import POPULATION_UTILITY, UTILITY
from ldpaudit.metrics.measurements import RATES, Measurement, measurement, measurements, rates
from ldpaudit.metrics.metric import Metric
from ldpaudit.numerics import lower_limit, upper_limit
from ldpaudit.report.rounding import format_lower_bound, format_number
from ldpaudit.schema.candidates import Candidate, Group, Grouping
from ldpaudit.schema.estimate import Estimate
from ldpaudit.schema.result import Audit, Setup

FALSE_ALARMS = 0.05
_ALWAYS_COMPARED = "accuracy", "accuracy_private", "auc", "brier"
"""A group's accuracy, and those metrics of the catalogue that are compared without a limit."""
_EXACT_TO = 2e-6
"""How far two exact values of the same quantity can be apart."""
_Rates = dict[tuple[str, str | None], Measurement]
"""One group's rates, by the metric's name and the class."""


@dataclass(frozen=True)
class Reading:
    """One measurement of the new result, with the old result's estimate of the same thing."""

    candidate: str
    old: Estimate | None
    new: Measurement
    behind: str = ""
    """A sentence on the groups or classes behind the new estimate."""
    counts_small_groups: bool = False


def readings(pair: Pair, old: Audit, new: Audit) -> Iterator[Reading]:
    """List everything to compare between a pair of candidates."""
    names = pair.groupings
    for was in measurements(pair.old):
        if _is_compared(was.metric, old, new) and was.grouping in (None, *names):
            now = measurement(pair.new, was.metric, names.get(was.grouping or ""))
            if now.grouping is None:
                yield _overall(pair, was, now, old, new)
            else:
                yield from _across_groups(pair, was, now, old, new)
    for name in [None, *names] if pair.new.classes else [*names]:
        yield from _rates(pair, name, old, new)


def _is_compared(metric: Metric, old: Audit, new: Audit) -> bool:
    """The total ε is left out, since it is compared with no tolerance among the settings."""
    is_limited = any(audit.gate.get(metric.key, False) is not False for audit in (old, new))
    return metric.name in _ALWAYS_COMPARED or (is_limited and metric.name != "epsilon_total")


def _overall(pair: Pair, was: Measurement, now: Measurement, old: Audit, new: Audit) -> Reading:
    """Read a metric for everyone. Utility needs an interval that counts the sampling of rows."""
    if was.metric is UTILITY and all(map(POPULATION_UTILITY.is_stored_in, (pair.old, pair.new))):
        was, now = (measurement(c, POPULATION_UTILITY) for c in (pair.old, pair.new))
    elif was.metric is UTILITY and not same_rows(old, new):
        was = _with_interval(was, old.setup.test_rows, old.setup)
        now = _with_interval(now, new.setup.test_rows, new.setup)
    behind = now.metric.explain_candidate(pair.new) if now.estimate else ""
    return Reading(pair.name, was.estimate, now, behind)


def _across_groups(
    pair: Pair, was: Measurement, now: Measurement, old: Audit, new: Audit
) -> Iterator[Reading]:
    """Read a metric of a grouping, and read it again with its small groups and rare classes."""
    before, after, metric = was.record, now.record, now.metric
    assert isinstance(before, Grouping) and isinstance(after, Grouping)  # noqa: PT018

    def without_tiny_groups(text: str) -> str:
        return "" if any(g.rows < FEW_PEOPLE and g.name in text for g in after.groups) else text

    if metric.name == "runs_over_limit":  # Both shares must count the runs over the same limit.
        share = runs_over_limit(after, old.gate["max_disparity"], new.setup.confidence)
        now = replace(now, estimate=share)
    behind = without_tiny_groups(metric.explain_grouping(after)) if now.estimate else ""
    yield Reading(pair.name, was.estimate, now, behind)
    # Gate version 1 stored such a gap only if it was sure, so the lack of one says nothing.
    if (gap := after.small_group_gaps.get(metric.name)) and old.gate_version > 1:
        estimate = before.small_group_gaps.get(metric.name, was).estimate
        behind = without_tiny_groups(f"It is {gap.where}.")
        yield Reading(pair.name, estimate, replace(now, estimate=gap.estimate), behind, True)


def _rates(pair: Pair, name: str | None, old: Audit, new: Audit) -> Iterator[Reading]:
    """Read the rates of each group in the old grouping `name`, or else everyone's recalls."""
    new_name = pair.groupings.get(name or "")
    before, after = _by_group(pair.old, name), _by_group(pair.new, new_name)
    groups: Sequence[tuple[Group | None, Group | None]] = [(None, None)]
    if name and new_name:
        pairs = match_groups(pair.old.groupings[name], pair.new.groupings[new_name])
        groups = [(was, now) for was, now in pairs if now and now.rows >= FEW_PEOPLE]
    for old_group, group in groups:
        old_rates = before[old_group.name if old_group else None]
        new_rates = after[group.name if group else None]
        _borrow_class_size(old_rates, new_rates, old.setup)
        _borrow_class_size(new_rates, old_rates, new.setup)
        for key, was in old_rates.items():
            if pair.new.asks and was.metric.needs_scores:
                continue  # The reading for everyone says that there are no scores any more.
            if was.label is not None or (_is_compared(was.metric, old, new) and is_measured(group)):
                absent = replace(was, estimate=None, grouping=new_name, group=group)
                was, now = _bounded(was, old.setup), _bounded(new_rates.get(key, absent), new.setup)
                yield Reading(pair.name, was.estimate, now)


def _by_group(candidate: Candidate, grouping: str | None) -> dict[str | None, _Rates]:
    """Index a candidate's rates by the name of their group, which is None for everyone."""
    by_group: dict[str | None, _Rates] = defaultdict(dict)
    for rate in rates(candidate, grouping):
        by_group[rate.group.name if rate.group else None][rate.metric.name, rate.label] = rate
    return by_group


def _borrow_class_size(group: _Rates, other: _Rates, setup: Setup) -> None:
    """Add the positive class to a group that stores its recall but not the size of that class.

    The class is taken to be the same share of the group as it is in the other result. That holds
    only where rows are simply counted.
    """
    if setup.weights or setup.person:
        return
    positive = setup.positive
    recall, known = group.get(("recall", None)), other.get(("recall", positive))
    if recall and known and known.group and not getattr(recall.record, "corrected", False):
        rows = round(known.rows / known.group.rows * recall.rows)
        if rows >= FEW_PEOPLE:
            group.setdefault(("recall", positive), replace(recall, label=positive, rows=rows))


def _bounded(rate: Measurement, setup: Setup) -> Measurement:
    """Give an accuracy or a recall an interval, if none is stored."""
    is_bare = rate.metric in RATES and rate.estimate and rate.estimate.basis == "approximate"
    return _with_interval(rate, rate.rows, setup) if is_bare else rate


def _with_interval(mean: Measurement, rows: float, setup: Setup) -> Measurement:
    """Give a mean over `rows` the interval of scores that are 0 or 1, which vary the most."""
    if mean.estimate is None:
        return mean
    if runs := getattr(mean.candidate, "runs", None):
        rows = 1 / (1 / rows + 1 / runs)
    value, trials, alpha = mean.estimate.value, max(1, math.floor(rows)), (1 - setup.confidence) / 2
    hits = min(max(value, 0), 1) * trials
    lower = float(lower_limit(math.floor(hits), trials, alpha))
    upper = float(upper_limit(math.ceil(hits), trials, alpha))
    return replace(mean, estimate=Estimate.between(value, lower, upper))


def judge_readings(
    readings: Sequence[Reading], confidences: tuple[float, float], tolerance: float
) -> Iterator[Difference]:
    """Judge each reading that has an old estimate. `confidences` are the two audits'."""
    pairs = [(reading.old, reading.new.estimate) for reading in readings]
    sampled = sum("sampled" in (old.basis, new.basis) for old, new in pairs if old and new)
    quantile = -ndtri(FALSE_ALARMS / max(sampled, 2))
    stretches = [quantile / ndtri((1 + confidence) / 2) for confidence in confidences]
    return (_judged(r, r.old, stretches, tolerance + _EXACT_TO) for r in readings if r.old)


def _error(ends: Sequence[tuple[Estimate, float | None]], stretches: Sequence[float]) -> float:
    """Return how far a difference may be out, toward the given end of each of its two estimates.

    Sampling errors add in quadrature. Bounds that hold for certain add in full.
    """
    random, certain = [], 0.0
    for (estimate, end), stretch in zip(ends, stretches, strict=True):
        distance = math.inf if end is None else abs(end - estimate.value)
        if estimate.basis == "sampled":
            random.append(stretch * distance)
        else:
            certain += distance
    return math.hypot(*random) + certain


def _judged(reading: Reading, old: Estimate, stretches: Sequence[float], most: float) -> Difference:
    """Fail a reading that is surely worse by more than `most`, and pass one that is not worse."""
    (name, words), place, new = _describe(reading), reading.new, reading.new.estimate
    row = partial(Difference, kind="figure", candidate=reading.candidate, name=name, old=old.value)
    group = place.group.name if place.group else None
    row = partial(row, grouping=place.grouping, group=group, label=place.label)
    if new is None:
        message = f"The {words} was {format_number(old.value)}, and the new result has none."
        return row(verdict="inconclusive", message=message)
    worse_by = new.value - old.value
    lower = worse_by - _error([(old, old.upper), (new, new.lower)], stretches)
    upper = worse_by + _error([(old, old.lower), (new, new.upper)], stretches)
    if place.metric.comparison != "at most":
        worse_by, lower, upper = -worse_by, -upper, -lower
    row = partial(row, new=new.value, worse_by=worse_by, worse_by_lower=lower, worse_by_upper=upper)
    went = f"The {words} went from {format_number(old.value)} to {format_number(new.value)}"
    if lower > most:
        message = f"{went}: worse by at least {format_lower_bound(lower)}. {reading.behind}"
        return row(verdict="fail", message=message.strip())
    if worse_by > most:
        doubt = "which may be chance" if math.isfinite(lower) else "with no interval"
        return row(verdict="inconclusive", message=f"{went}, {doubt}.")
    return row(verdict="pass", message=f"{went}.")


def _describe(reading: Reading) -> tuple[str, str]:
    """Return a reading's name in the frame, and the words for it in a sentence."""
    place = reading.new
    name, words = place.metric.name, place.metric.words
    if place.metric in RATES:
        of_class = "" if place.label is None else f" of the class {place.label}"
        name, words = f"{name}_private", f"{words}{of_class} under privacy"
    if place.group:
        return name, f"{words} for {place.grouping} = {place.group.name}"
    if reading.counts_small_groups:
        return f"{name} with small groups", f"{words} by {place.grouping}, counting small groups"
    return name, f"{words} by {place.grouping}" if place.grouping else words
