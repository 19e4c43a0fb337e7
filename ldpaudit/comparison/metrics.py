"""The figures of two candidates, side by side.

Accuracy and recall under privacy, with their intervals.

A loss or a gap stays put when a worse model lowers clean and private figures alike, so these are
compared whatever the gate judges.

Whether a figure is surely worse, among all that are compared.

The two results' errors add in quadrature (Zou and Donner 2008). That is right for different test
rows, and on the safe side for the same rows, whose errors go together. Each stored interval is
stretched by the ratio of normal quantiles to its share of the 5% (Bonferroni).
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from scipy.special import ndtri

from ldpaudit.comparison.matching import (
    Difference,
    GroupingPair,
    Pair,
    has_figures,
    same_rows,
    shared_groupings,
)
from ldpaudit.data.groups import FEW_PEOPLE
from ldpaudit.gate.single_runs import runs_over_limit
from ldpaudit.metrics.catalogue.accuracy import ACCURACY
from ldpaudit.metrics.catalogue.privacy import TOTAL_EPSILON
from ldpaudit.metrics.catalogue.recall import RUNS_OVER_LIMIT
from ldpaudit.metrics.catalogue.utility import POPULATION_UTILITY, UTILITY
from ldpaudit.metrics.metric import Metric
from ldpaudit.metrics.registry import LIMITED
from ldpaudit.numerics import lower_limit, upper_limit
from ldpaudit.report.tables import format_lower_bound, format_number
from ldpaudit.schema.candidates import Candidate, ClassRecall, Group, Grouping
from ldpaudit.schema.estimate import Estimate
from ldpaudit.schema.result import Audit, Setup, Verdict


def mean_of(value: float, rows: float, candidate: Candidate, setup: Setup) -> Estimate:
    """Limits for a mean score that has none stored. Scores of 0 and 1 vary most, by row or run."""
    if runs := getattr(candidate, "runs", None):
        rows = 1 / (1 / rows + 1 / runs)
    trials, alpha = max(1, math.floor(rows)), (1 - setup.confidence) / 2
    hits = min(max(value, 0), 1) * trials
    lower = lower_limit(math.floor(hits), trials, alpha)
    return Estimate.between(value, float(lower), float(upper_limit(math.ceil(hits), trials, alpha)))


def accuracy_of(group: Group, candidate: Candidate, setup: Setup) -> Estimate | None:
    if group.accuracy_private is None:
        return None
    if group.accuracy_private_limits:
        return Estimate.between(group.accuracy_private, *group.accuracy_private_limits)
    return mean_of(group.accuracy_private, group.rows, candidate, setup)


def recall_of(recall: ClassRecall, candidate: Candidate, setup: Setup) -> Estimate:
    if recall.private_limits:
        return Estimate.between(recall.private, *recall.private_limits)
    return mean_of(recall.private, recall.rows, candidate, setup)


def classes_of(
    group: Group, other: Group, grouping: Grouping, setup: Setup
) -> dict[str, ClassRecall]:
    """A group's classes of ten people or more, with those that an older result's rates imply.

    `other` is the same group in the other result.
    """
    is_counted = not (setup.weights or setup.person or grouping.corrected)
    classes = (_implied(group, other, setup) if is_counted else {}) | (group.classes or {})
    classes |= group.small_classes
    return {label: own for label, own in classes.items() if own.rows >= FEW_PEOPLE}


def _implied(group: Group, other: Group, setup: Setup) -> dict[str, ClassRecall]:
    clean, private, positive = group.recall_clean, group.recall_private, setup.positive
    if clean is None or private is None or positive is None:
        return {}
    share = _positive_share(group) if len(setup.classes) == 2 else None
    if share is None and (known := (other.classes or {}).get(positive)):
        share = known.rows / other.rows
    if share is None:
        return {}
    rows = round(share * group.rows)
    found = {positive: ClassRecall(rows=rows, clean=clean, private=private)}
    if len(setup.classes) == 2 and rows < group.rows:
        sides = {
            "clean": (group.accuracy_clean, clean),
            "private": (group.accuracy_private, private),
        }
        rest = {
            side: min(max(((accuracy or 0) - share * recall) / (1 - share), 0), 1)
            for side, (accuracy, recall) in sides.items()
        }
        (negative,) = set(setup.classes) - {positive}
        found[negative] = ClassRecall.model_validate({"rows": group.rows - rows, **rest})
    return found


def _positive_share(group: Group) -> float | None:
    """With two classes, accuracy = 1 - selection rate + share × (2 × recall - 1)."""
    for accuracy, selected, recall in (
        (group.accuracy_clean, group.selection_rate_clean, group.recall_clean),
        (group.accuracy_private, group.selection_rate_private, group.recall_private),
    ):
        if accuracy is None or selected is None or recall is None or abs(recall - 0.5) < 1e-6:
            continue
        share = (accuracy + selected - 1) / (2 * recall - 1)
        return share if 0 < round(share * group.rows) <= group.rows else None
    return None


@dataclass(frozen=True, kw_only=True)
class Reading:
    """One figure in both results. None where it is undefined."""

    candidate: str
    name: str
    words: str
    old: Estimate | None
    new: Estimate | None
    lower_is_better: bool = False
    grouping: str | None = None
    group: str | None = None
    label: str | None = None
    behind: str = ""
    """The groups behind the new figure."""


def readings(pair: Pair, old: Audit, new: Audit) -> Iterator[Reading]:
    """Those that either gate judges, and accuracy and recall for everyone and in each group."""
    figures = [
        figure
        for figure in LIMITED
        if figure is not TOTAL_EPSILON and figure.applies_to(pair.old.stage)
        if figure is ACCURACY or any(a.gate.get(figure.key, False) is not False for a in (old, new))
        if figure.is_stored_for(pair.old)
    ]
    yield from (_overall(figure, pair, old, new) for figure in figures if figure.of_candidates)
    if pair.new.classes:
        yield from _recalls(pair.old.classes, pair.new.classes, pair, old, new)
    for groupings in shared_groupings(pair):
        yield from (_gap(f, groupings, pair, old, new) for f in figures if f.of_groupings)
        yield from _by_group(groupings, pair, old, new)
        yield from _small_groups(figures, groupings, pair, old)


def _reading(figure: Metric, pair: Pair, was: Estimate | None, now: Estimate | None) -> Reading:
    return Reading(
        candidate=pair.name,
        name=figure.name,
        words=figure.words,
        old=was,
        new=now,
        lower_is_better=figure.comparison == "at most",
    )


def _overall(figure: Metric, pair: Pair, old: Audit, new: Audit) -> Reading:
    if figure is UTILITY and all(map(POPULATION_UTILITY.is_stored_in, (pair.old, pair.new))):
        figure = POPULATION_UTILITY
    was, now = figure.read(pair.old), figure.read(pair.new)
    if figure is UTILITY and was and now and not same_rows(old, new):
        # An average is exact for its own rows only.
        was = mean_of(was.value, old.setup.test_rows, pair.old, old.setup)
        now = mean_of(now.value, new.setup.test_rows, pair.new, new.setup)
    behind = figure.behind_overall(pair.new) if now else ""
    return replace(_reading(figure, pair, was, now), behind=behind)


def _gap(figure: Metric, groupings: GroupingPair, pair: Pair, old: Audit, new: Audit) -> Reading:
    was, now = figure.read(groupings.old), figure.read(groupings.new)
    if figure is RUNS_OVER_LIMIT and was:  # Both shares must count the runs over one limit.
        now = runs_over_limit(groupings.new, old.gate["max_disparity"], new.setup.confidence)
    behind = figure.behind(groupings.new) if now else ""
    return replace(
        _reading(figure, pair, was, now),
        words=f"{figure.words} by {groupings.name}",
        grouping=groupings.name,
        behind="" if groupings.names_few_people(behind) else behind,
    )


def _small_groups(
    figures: list[Metric], groupings: GroupingPair, pair: Pair, old: Audit
) -> Iterator[Reading]:
    """The figures that count small groups and rare classes, where one of those is behind them."""
    for figure in figures if old.gate_version > 1 else ():  # Earlier results kept sure gaps only.
        was, now = (g.small_group_gaps.get(figure.name) for g in (groupings.old, groupings.new))
        if now:
            before = was.estimate if was else figure.read(groupings.old)
            yield replace(
                _reading(figure, pair, before, now.estimate),
                name=f"{figure.name} with small groups",
                words=f"{figure.words} by {groupings.name}, counting small groups",
                grouping=groupings.name,
                behind=f"It is {now.where}.",
            )


def _recalls(
    was: dict[str, ClassRecall], now: dict[str, ClassRecall], pair: Pair, old: Audit, new: Audit
) -> Iterator[Reading]:
    for label, recall in was.items():
        if recall.rows >= FEW_PEOPLE:
            yield Reading(
                candidate=pair.name,
                name="recall_private",
                words=f"recall of the class {label} under privacy",
                label=label,
                old=recall_of(recall, pair.old, old.setup),
                new=recall_of(now[label], pair.new, new.setup) if label in now else None,
            )


def _by_group(groupings: GroupingPair, pair: Pair, old: Audit, new: Audit) -> Iterator[Reading]:
    for was, now in groupings.groups():
        if now is None or min(was.rows, now.rows) < FEW_PEOPLE:
            continue
        accuracies = [
            _reading(
                ACCURACY,
                pair,
                accuracy_of(was, pair.old, old.setup),
                accuracy_of(now, pair.new, new.setup),
            )
        ] * has_figures(now)
        before = classes_of(was, now, groupings.old, old.setup)
        after = classes_of(now, was, groupings.new, new.setup)
        for reading in (*accuracies, *_recalls(before, after, pair, old, new)):
            words = f"{reading.words} for {groupings.name} = {now.name}"
            yield replace(reading, words=words, grouping=groupings.name, group=now.name)


FALSE_ALARMS = 0.05
_EXACT_TO = 2e-6


def judge_figures(
    readings: Sequence[Reading], confidences: tuple[float, float], tolerance: float
) -> Iterator[Difference]:
    sampled = sum(
        r.old.basis == "sampled" or r.new.basis == "sampled" for r in readings if r.old and r.new
    )
    z = max(-ndtri(FALSE_ALARMS / max(sampled, 1)), -ndtri(FALSE_ALARMS / 2))
    stretches = [z / ndtri((1 + confidence) / 2) for confidence in confidences]
    for reading in readings:
        if reading.old:
            yield _judged(reading, reading.old, stretches, tolerance + _EXACT_TO)


def _reach(ends: Sequence[tuple[Estimate, float | None]], stretches: Sequence[float]) -> float:
    """How far the difference may be out, toward one end of each estimate."""
    random, certain = [], 0.0
    for (estimate, end), stretch in zip(ends, stretches, strict=True):
        if end is None:
            return math.inf
        if estimate.basis == "sampled":
            random.append(stretch * abs(end - estimate.value))
        else:
            certain += abs(end - estimate.value)
    return math.hypot(*random) + certain


def _judged(reading: Reading, old: Estimate, stretches: Sequence[float], most: float) -> Difference:
    new, opening = reading.new, f"The {reading.words}"
    verdict: Verdict = "inconclusive"
    worse_by = lower = upper = None
    if new is None:
        message = f"{opening} was {format_number(old.value)}, and the new result has none."
    else:
        rise = new.value - old.value
        least = rise - _reach([(old, old.upper), (new, new.lower)], stretches)
        largest = rise + _reach([(old, old.lower), (new, new.upper)], stretches)
        worse_by, lower, upper = (
            (rise, least, largest) if reading.lower_is_better else (-rise, -largest, -least)
        )
        message = f"{opening} went from {format_number(old.value)} to {format_number(new.value)}"
        if lower > most:
            verdict = "fail"
            message += f": worse by at least {format_lower_bound(lower)}. {reading.behind}"
        elif worse_by > most:
            message += ", which may be chance." if math.isfinite(lower) else ", with no interval."
        else:
            verdict, message = "pass", message + "."
    return Difference(
        verdict=verdict,
        kind="figure",
        candidate=reading.candidate,
        name=reading.name,
        grouping=reading.grouping,
        group=reading.group,
        label=reading.label,
        old=old.value,
        new=new.value if new else None,
        worse_by=worse_by,
        worse_by_lower=lower,
        worse_by_upper=upper,
        message=message.strip(),
    )
