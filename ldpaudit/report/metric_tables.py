"""Chooses what the report's sections on checks, accuracy, disparity and utility show.

The columns of a table come from `metrics.measurements`, so a metric that is added to the catalogue
gets its column in the section that it names. This module picks and orders candidates, groups and
limits. The templates write the headings and lay out the rows.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from statistics import median
from typing import NamedTuple

from ldpaudit.metrics.catalogue.parity import ACCURACY_RATIO, DISPARITY
from ldpaudit.metrics.catalogue.recall import RUNS_OVER_LIMIT
from ldpaudit.metrics.catalogue.utility import UTILITY, WORST_UTILITY
from ldpaudit.metrics.measurements import measurement, measurements
from ldpaudit.metrics.metric import Metric
from ldpaudit.metrics.registry import LIMITED
from ldpaudit.report import charts, wording
from ldpaudit.report.rounding import format_estimate, format_limit, format_number
from ldpaudit.schema.candidates import Candidate, Group, Grouping, TrainingCandidate
from ldpaudit.schema.estimate import Estimate
from ldpaudit.schema.result import Audit, Check

STAGES = ("inference", "training")
_MOST_DETAILED = 6
_MOST_FOLDED_ROWS = 1200
"""The page has tables of groups for further candidates up to this many rows in each stage."""


def limit_of(metric: Metric, audit: Audit) -> float | None:
    """Find the limit that a metric is drawn and rounded against, or None if it has none."""
    for check in (*audit.checks, *audit.unsettled):
        if check.figure == metric.name:
            return check.limit
    limit = audit.gate.get(metric.key)
    # `false` turns a check off, and is an int to Python.
    return None if isinstance(limit, bool) or not isinstance(limit, int | float) else float(limit)


def _limit_words(metric: Metric, limit: float | None) -> str:
    return "no limit set" if limit is None else f"limit {metric.comparison} {format_limit(limit)}"


def _worst_keys(checks: Iterable[Check]) -> list[str]:
    """List the keys of the checks' candidates, starting with the one that has the worst check."""
    return list(dict.fromkeys(check.candidate_key for check in wording.worst_first(checks)))


def detailed_keys(audit: Audit) -> list[str]:
    """Choose the candidates whose rows are not folded away: each stage's worst judged ones."""
    keys = []
    for stage in STAGES:
        judged = _worst_keys(check for check in audit.checks if check.stage == stage)
        keys += (judged or [c.key for c in audit.candidates_of(stage)])[:_MOST_DETAILED]
    return keys


def verdict_counts(checks: Iterable[Check]) -> dict[tuple[str, str], Counter[str]]:
    """Count the verdicts on each metric and limit, over all candidates and groupings."""
    counts: dict[tuple[str, str], Counter[str]] = {}
    for check in checks:
        requirement = wording.metric_words(check.figure), wording.limit_words(check)
        counts.setdefault(requirement, Counter())[check.verdict] += 1
    return counts


def check_grids(checks: Sequence[Check]) -> dict[str, list[dict[str, Check]]]:
    """Arrange each stage's checks in columns, one for each limit, keyed by candidate.

    A row for each check would run to many pages. The stage with the worst check comes first.
    """
    grids: dict[str, dict[tuple[str, str, int], dict[str, Check]]]
    grids = {check.stage: {} for check in wording.worst_first(checks)}
    seen: Counter[tuple[str, ...]] = Counter()
    for check in checks:
        heading, key = (wording.check_title(check), wording.limit_words(check)), check.candidate_key
        # A candidate's second check under the same heading goes into a further column.
        seen[*heading, key] += 1
        grids[check.stage].setdefault((*heading, seen[*heading, key]), {})[key] = check
    return {stage: list(columns.values()) for stage, columns in grids.items()}


class MetricColumn(NamedTuple):
    """One column of a table that has a row for each candidate."""

    metric: Metric
    detail: str
    """The small print under the metric's heading."""
    limit: float | None
    estimates: list[Estimate | None]


def _columns(
    candidates: Sequence[Candidate], audit: Audit, section: str, grouping: str | None = None
) -> list[MetricColumn]:
    """Make a column for each of a section's metrics, for everyone or across one grouping."""
    # A metric that is judged in another's stead, as the population's utility is, has that limit.
    judged_for = {m.judged_by(audit.gate.get(m.key), candidates[0]): m for m in LIMITED}
    columns = []
    # In a sweep, only the judged candidates may have the metrics of scores.
    for first in measurements(max(candidates, key=lambda c: c.scored_rows is not None)):
        metric = first.metric
        lacks_positive = metric.needs_positive and audit.setup.positive is None
        if (metric.section, first.grouping) != (section, grouping):
            continue
        if (lacks_positive or metric.needs_scores) and not first.estimate:
            continue
        cells = [measurement(candidate, metric, grouping) for candidate in candidates]
        limit = limit_of(judged_for.get(metric, metric), audit)
        detail = metric.detail if grouping is None else _limit_words(metric, limit)
        if metric.needs_scores and first.clean:
            detail += f"; clean is {format_number(first.clean.value)}"
        if metric.without_privacy:
            detail = "private" if limit is None else f"private, {detail}"
            clean = [cell.clean for cell in cells]
            if len(clean) > 2 and clean.count(first.clean) == len(clean):
                detail += f"; clean is {format_estimate(first.clean, limit)}"
            else:
                columns.append(MetricColumn(metric, "clean", limit, clean))
        columns.append(MetricColumn(metric, detail, limit, [cell.estimate for cell in cells]))
    return columns


def chart_series(
    candidates: Iterable[Candidate], metric: Metric, grouping: str | None = None
) -> list[charts.Series]:
    """Make a line of the metric for each set of candidates that differ only in ε."""
    lines = []
    for name, alike in wording.by_series(candidates).items():
        delta = max(candidate.delta_total for candidate in alike)
        points = [
            charts.Point(c.epsilon, c.epsilon_total, measurement(c, metric, grouping).estimate)
            for c in alike
        ]
        lines.append(charts.Series(f"{name} (total δ {delta:g})" if delta else name, points))
    return lines


def _charts(
    candidates: Sequence[Candidate], audit: Audit, *metrics: Metric, grouping: str | None = None
) -> list[charts.Chart]:
    unit = "element" if any(c.epsilon_per_element for c in candidates) else "column"
    drawn = []
    for metric in metrics:
        limit, series = limit_of(metric, audit), chart_series(candidates, metric, grouping)
        title = metric.heading + ("" if grouping is None else f", {_limit_words(metric, limit)}")
        drawn.append(charts.line_chart(title, series, limit, unit=unit))
    return list(filter(None, drawn))


def _in_table_order(candidates: Iterable[wording.AnyCandidate]) -> list[wording.AnyCandidate]:
    return list(chain.from_iterable(wording.by_series(candidates).values()))


class RunSpread(NamedTuple):
    """The disparities of single training runs."""

    smallest: float
    median: float
    largest: float
    total: int
    over_limit: int | None
    """How many of the runs exceed `max_disparity`, if that is set."""


def _run_spread(grouping: Grouping) -> RunSpread | None:
    if not (runs := grouping.run_disparities):
        return None
    # Rounded, or float error would put a run that is at the limit over it.
    low, middle, high = (round(value, 12) for value in (min(runs), median(runs), max(runs)))
    over = round(share.value * len(runs)) if (share := grouping.runs_over_limit) else None
    return RunSpread(low, middle, high, len(runs), over)


class GroupTable(NamedTuple):
    """One candidate's effect on each full-size group of one grouping."""

    candidate: Candidate
    is_judged: bool
    grouping: Grouping
    groups: list[Group]
    scale: charts.Scale
    """For the bars of the change in accuracy. It has 0 in the middle."""
    runs: RunSpread | None


def _group_table(candidate: Candidate, name: str, is_judged: bool) -> GroupTable:
    grouping = candidate.groupings[name]
    groups = [group for group in grouping.groups if not group.small]
    ends = [
        end for g in groups if g.accuracy_change for end in charts.interval_of(g.accuracy_change)
    ]
    step = charts.NARROWEST_SCALE
    reach = step * max(1, math.ceil(max(map(abs, ends), default=0) / step))
    scale = charts.Scale(-reach, reach)
    return GroupTable(candidate, is_judged, grouping, groups, scale, _run_spread(grouping))


@dataclass(frozen=True)
class GroupingSection:
    """What one stage's candidates do to the groups of one column or crossing."""

    name: str
    candidates: list[Candidate]
    columns: list[MetricColumn]
    """Empty if there are not two full-size groups to compare."""
    charts: list[charts.Chart]
    tables: list[GroupTable]
    """Judged candidates by their worst check on this grouping, then the rest by disparity."""
    left_out: int
    """The number of candidates that have no table."""
    small: list[Group]


def _grouping_section(
    name: str, candidates: list[Candidate], audit: Audit, most_rows: int
) -> GroupingSection:
    candidates = [candidate for candidate in candidates if name in candidate.groupings]
    groups = candidates[0].groupings[name].groups
    full_size = sum(not group.small for group in groups)
    checks = [*audit.checks, *audit.unsettled]
    worst, judged = _worst_keys(c for c in checks if c.grouping == name), _worst_keys(checks)

    def rank(candidate: Candidate) -> tuple[int, bool, float]:
        disparity, key = candidate.groupings[name].disparity, candidate.key
        place = worst.index(key) if key in worst else len(worst)
        return place, key not in judged, -disparity.value if disparity else 0.0

    ranked = sorted(candidates, key=rank) if full_size else []
    shown = ranked[: 1 + most_rows // max(1, full_size)]
    return GroupingSection(
        name=name,
        candidates=candidates,
        columns=_columns(candidates, audit, "accuracy", name) if full_size > 1 else [],
        charts=_charts(candidates, audit, DISPARITY, ACCURACY_RATIO, grouping=name),
        tables=[_group_table(c, name, c.key in judged) for c in shown],
        left_out=len(ranked) - len(shown),
        small=[group for group in groups if group.small],
    )


def _grouping_names(candidates: Iterable[Candidate]) -> list[str]:
    return list(dict.fromkeys(name for candidate in candidates for name in candidate.groupings))


class AccuracySection(NamedTuple):
    """One stage's accuracy, overall and by group."""

    stage: str
    candidates: list[Candidate]
    columns: list[MetricColumn]
    groupings: list[GroupingSection]


def accuracy_section(stage: str, audit: Audit) -> AccuracySection | None:
    if not (candidates := _in_table_order(audit.candidates_of(stage))):
        return None
    names = _grouping_names(candidates)
    groupings = [
        _grouping_section(name, candidates, audit, _MOST_FOLDED_ROWS // len(names))
        for name in names
    ]
    return AccuracySection(stage, candidates, _columns(candidates, audit, "accuracy"), groupings)


def unseen_percentage(runs: int) -> int:
    """How common a kind of training run can be and still, one time in 20, be in none of `runs`."""
    return math.ceil(100 * (1 - 0.05 ** (1 / runs)))


class WorstDisparity(NamedTuple):
    """A stage's worst disparity across one grouping. Only a check gives it a verdict."""

    candidate: Candidate
    estimate: Estimate | None
    check: Check | None


def _worst_disparity(name: str, stage: str, audit: Audit) -> WorstDisparity | None:
    """Take the worst check or, where there is no check, the largest disparity that was measured."""
    for check in wording.worst_first([*audit.checks, *audit.unsettled]):
        if (check.figure, check.stage, check.grouping) == (DISPARITY.name, stage, name):
            return WorstDisparity(wording.candidate_of(check, audit), check.estimate, check)
    measured = [
        (estimate.value, WorstDisparity(candidate, estimate, None))
        for candidate in audit.candidates_of(stage)
        if name in candidate.groupings and (estimate := candidate.groupings[name].disparity)
    ]
    return max(measured, key=lambda pair: pair[0])[1] if measured else None


@dataclass(frozen=True)
class DisparitySection:
    """The disparity of both stages side by side, and how far single training runs stray."""

    worst: dict[str, dict[str, WorstDisparity | None]]
    """By grouping and stage."""
    scale: charts.Scale
    limit: float | None
    runs: list[tuple[RunSpread, TrainingCandidate, str]]
    """For each training candidate and grouping, the largest disparity first."""
    runs_limit: float | None
    """The limit on the share of runs that exceed `limit`."""


def disparity_section(audit: Audit) -> DisparitySection | None:
    if not (names := _grouping_names(audit.candidates)):
        return None
    limit = limit_of(DISPARITY, audit)
    worst = {name: {s: _worst_disparity(name, s, audit) for s in STAGES} for name in names}
    estimates = (cell.estimate for row in worst.values() for cell in row.values() if cell)
    ends = [max(charts.interval_of(estimate)) for estimate in estimates if estimate]
    scale = charts.Scale(0, 1.1 * max(charts.NARROWEST_SCALE, limit or 0.0, *ends))
    runs = [
        (spread, candidate, name)
        for candidate in wording.judged_among(audit.training, audit) or audit.training
        for name, grouping in candidate.groupings.items()
        if (spread := _run_spread(grouping))
    ]
    runs.sort(key=lambda row: -row[0].largest)
    return DisparitySection(worst, scale, limit, runs, limit_of(RUNS_OVER_LIMIT, audit))


@dataclass(frozen=True)
class BothEndsSection:
    """Accuracy with noise in training, in serving and in both, beside not collecting at all."""

    candidates: list[TrainingCandidate]
    """Those that have noise at both ends."""
    judged: list[TrainingCandidate]
    best: TrainingCandidate
    """The most accurate judged candidate or, if none was judged, the most accurate of all."""
    accuracies: dict[tuple[str, str], Estimate]
    """The best candidate's, by what it was trained on and what it was served."""
    scale: charts.Scale


def both_ends_section(audit: Audit) -> BothEndsSection | None:
    candidates = [candidate for candidate in audit.training if candidate.one_end]
    judged = wording.judged_among(candidates, audit)
    best = max(judged or candidates, key=lambda c: c.accuracy.private.value, default=None)
    if not (best and best.one_end and audit.without):
        return None
    refitted = audit.without.accuracy.private
    if best.gain and audit.without.method != "refit":  # The gain is over any refit all the same.
        refitted = Estimate.approximate(best.accuracy.private.value - best.gain.value)
    accuracies = {
        ("clean", "clean"): Estimate.approximate(best.accuracy.clean),
        ("clean", "randomised"): best.one_end.serving,
        ("randomised", "clean"): best.one_end.training,
        ("randomised", "randomised"): best.accuracy.private,
        ("not collected", "not collected"): refitted,
    }
    scale = charts.Scale.around(accuracies.values())
    return BothEndsSection(_in_table_order(candidates), judged, best, accuracies, scale)


class UtilitySection(NamedTuple):
    """How often a prediction survives randomised inputs."""

    candidates: Sequence[Candidate]
    columns: list[MetricColumn]
    charts: list[charts.Chart]
    lowest: Candidate
    """The judged candidate with the least average utility, whose groups are shown."""


def utility_section(audit: Audit) -> UtilitySection | None:
    if not (candidates := _in_table_order(audit.inference)):
        return None
    judged = wording.judged_among(audit.inference, audit)
    return UtilitySection(
        candidates,
        _columns(candidates, audit, "utility"),
        _charts(candidates, audit, UTILITY, WORST_UTILITY),
        min(judged or audit.inference, key=lambda candidate: candidate.utility.average.value),
    )
