"""Chooses what the report's sections on checks, accuracy, disparity and utility show.

The columns of a table come from `metrics.measurements`, so a metric that is added to the catalogue
gets its column in the section that it names. This module picks and orders candidates, groups and
limits. The templates write the headings and lay out the rows.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import median
from typing import NamedTuple

from ldpaudit.metrics.catalogue.parity import ACCURACY_RATIO, DISPARITY
from ldpaudit.metrics.catalogue.utility import UTILITY, WORST_UTILITY
from ldpaudit.metrics.measurements import measurement, measurements
from ldpaudit.metrics.metric import Metric
from ldpaudit.metrics.registry import LIMITED
from ldpaudit.report import charts, wording
from ldpaudit.report.rounding import format_estimate, format_limit, format_number
from ldpaudit.schema.candidates import Candidate
from ldpaudit.schema.estimate import Estimate
from ldpaudit.schema.result import Audit, Check, NotAsking

STAGES = ("inference", "training")
_MOST_DETAILED, _MOST_DESIGNS = 6, 14
_MOST_FOLDED_ROWS = 1200
"""The page has tables of groups for further candidates up to this many rows in each stage."""


def limit_of(metric: Metric, audit: Audit) -> float | None:
    """Find the limit that a metric is drawn and rounded against, or None if it has none."""
    checked = (c.limit for c in (*audit.checks, *audit.unsettled) if c.figure == metric.name)
    limit = next(checked, audit.gate.get(metric.key))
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


def check_rows(checks: Iterable[Check]) -> list[dict[str, Check]]:
    """Arrange checks in rows, one for each limit and the worst first, keyed by candidate."""
    rows: dict[tuple[str, str, int], dict[str, Check]] = {}
    seen: Counter[tuple[str, ...]] = Counter()
    for check in wording.worst_first(checks):
        heading, key = (wording.check_title(check), wording.limit_words(check)), check.candidate_key
        # A candidate's second check under the same heading goes into a further row.
        seen[*heading, key] += 1
        rows.setdefault((*heading, seen[*heading, key]), {})[key] = check
    return list(rows.values())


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
        is_unmeasured = (lacks_positive or metric.needs_scores) and not first.estimate
        if is_unmeasured or (metric.section, first.grouping) != (section, grouping):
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


def _charts(
    candidates: Sequence[Candidate], audit: Audit, *metrics: Metric, grouping: str | None = None
) -> list[charts.Chart]:
    """Chart each metric, with a line for each set of candidates that differ only in ε.

    The chart of utility also has the plans that the search tried. One dot makes no chart.
    """
    unit = "element" if any(c.epsilon_per_element for c in candidates) else "column"
    drawn = []
    for metric in metrics:
        lines, tried = [], audit.advice.plans if metric is UTILITY else []
        for name, alike in wording.by_series(candidates).items():
            delta = max(candidate.delta_total for candidate in alike)
            points = [
                charts.Point(c.epsilon, c.epsilon_total, measurement(c, metric, grouping).estimate)
                for c in alike
            ]
            label = name + f" (total δ {delta:g})" * bool(delta)
            lines.append(charts.Series(label, points, prominent=bool(alike[0].plan and not tried)))
        baseline = next((plan.utility.value for plan in tried if not plan.epsilon_total), None)
        if tried := [plan for plan in tried if plan.epsilon_total]:
            shown = (tried[place] for place in charts.evenly_spaced(len(tried), _MOST_DESIGNS))
            points = [charts.Point(p.epsilon_total, p.epsilon_total, p.utility) for p in shown]
            lines.append(charts.Series("designed plans", points, prominent=True))
        if sum(bool(point.estimate) for line in lines for point in line.points) > 1:
            limit = limit_of(metric, audit)
            title = metric.heading + f", {_limit_words(metric, limit)}" * (grouping is not None)
            drawn.append(charts.Chart(title, lines, limit, unit, baseline))
    return drawn


def _in_table_order(candidates: Iterable[wording.AnyCandidate]) -> list[wording.AnyCandidate]:
    return [candidate for alike in wording.by_series(candidates).values() for candidate in alike]


class GroupTable:
    """One candidate's effect on each full-size group of one grouping."""

    def __init__(self, candidate: Candidate, name: str, is_judged: bool) -> None:
        self.candidate, self.is_judged = candidate, is_judged
        self.grouping = grouping = candidate.groupings[name]
        self.groups = [group for group in grouping.groups if not group.small]
        runs = grouping.run_disparities
        # Rounded, or float error would put a run that is at the limit over it.
        self.runs = runs and [round(value, 12) for value in (min(runs), median(runs), max(runs))]
        """The smallest, the median and the largest disparity of single training runs."""
        changes = filter(None, (group.accuracy_change for group in self.groups))
        ends = [abs(end) for change in changes for end in charts.interval_of(change)]
        step = charts.NARROWEST_SCALE
        reach = step * math.ceil(max([step, *ends]) / step)
        self.scale = charts.Scale(-reach, reach)
        """For the bars of the change in accuracy. It has 0 in the middle."""


class GroupingSection:
    """What one stage's candidates do to the groups of one column or crossing."""

    def __init__(self, name: str, audited: list[Candidate], audit: Audit, most_rows: int) -> None:
        self.name = name
        self.candidates = candidates = [c for c in audited if name in c.groupings]
        groups = candidates[0].groupings[name].groups
        self.small = [group for group in groups if group.small]
        full_size = len(groups) - len(self.small)
        self.columns = _columns(candidates, audit, "accuracy", name) if full_size > 1 else []
        self.charts = _charts(candidates, audit, DISPARITY, ACCURACY_RATIO, grouping=name)
        checks = [*audit.checks, *audit.unsettled]
        worst, judged = _worst_keys(c for c in checks if c.grouping == name), _worst_keys(checks)

        def rank(candidate: Candidate) -> tuple[int, bool, float]:
            disparity, key = candidate.groupings[name].disparity, candidate.key
            place = worst.index(key) if key in worst else len(worst)
            return place, key not in judged, -disparity.value if disparity else 0.0

        ranked = sorted(candidates, key=rank) if full_size else []
        shown = ranked[: 1 + most_rows // max(1, full_size)]
        self.tables = [GroupTable(c, name, c.key in judged) for c in shown]
        """Judged candidates by their worst check on this grouping, then the rest by disparity."""
        self.left_out = len(ranked) - len(shown)


def _grouping_names(candidates: Iterable[Candidate]) -> list[str]:
    return list(dict.fromkeys(name for candidate in candidates for name in candidate.groupings))


class AccuracySection:
    """The accuracy of a stage that ran, overall and by group."""

    def __init__(self, stage: str, audit: Audit) -> None:
        self.stage, self.candidates = stage, _in_table_order(audit.candidates_of(stage))
        self.columns = _columns(self.candidates, audit, "accuracy")
        names = _grouping_names(self.candidates)
        most_rows = _MOST_FOLDED_ROWS // max(1, len(names))
        self.groupings = [GroupingSection(n, self.candidates, audit, most_rows) for n in names]


def unseen_percentage(runs: int) -> int:
    """How common a kind of training run can be and still, one time in 20, be in none of `runs`."""
    return math.ceil(100 * (1 - 0.05 ** (1 / runs)))


def _worst(
    metric: Metric, name: str, stage: str, audit: Audit
) -> tuple[Candidate, Estimate | None, Check | None] | None:
    """Find a stage's worst check across a grouping or, with no check, its worst measured value."""
    for check in wording.worst_first([*audit.checks, *audit.unsettled]):
        if (check.figure, check.stage, check.grouping) == (metric.name, stage, name):
            return wording.candidate_of(check, audit), check.estimate, check
    candidates = (c for c in audit.candidates_of(stage) if name in c.groupings)
    measured = [(c, found, None) for c in candidates if (found := metric.read(c.groupings[name]))]
    choose = max if metric.comparison == "at most" else min
    return choose(measured, key=lambda entry: entry[1].value) if measured else None


class DisparitySection:
    """The two figures of the 80% rule, at their worst in each stage and grouping."""

    def __init__(self, audit: Audit) -> None:
        self.limits = {metric: limit_of(metric, audit) for metric in (ACCURACY_RATIO, DISPARITY)}
        self.worst = {
            (stage, name): [_worst(metric, name, stage, audit) for metric in self.limits]
            for stage in STAGES
            for name in _grouping_names(audit.candidates_of(stage))
        }


class BothEndsSection:
    """Accuracy with noise in training, in serving and in both, beside not collecting at all."""

    def __init__(self, audit: Audit, rival: NotAsking) -> None:
        self.candidates = _in_table_order(c for c in audit.training if c.one_end)
        self.judged = wording.judged_among(self.candidates, audit)
        best = max(self.judged or self.candidates, key=lambda c: c.accuracy.private.value)
        assert best.one_end
        self.best, refitted = best, rival.accuracy.private
        if best.gain and rival.method != "refit":  # The gain is over any refit all the same.
            refitted = Estimate.approximate(best.accuracy.private.value - best.gain.value)
        self.accuracies = {
            ("clean", "clean"): Estimate.approximate(best.accuracy.clean),
            ("clean", "randomised"): best.one_end.serving,
            ("randomised", "clean"): best.one_end.training,
            ("randomised", "randomised"): best.accuracy.private,
            ("not collected", "not collected"): refitted,
        }
        """The best candidate's, by what it was trained on and what it was served."""
        self.scale = charts.Scale.around(self.accuracies.values())


class UtilitySection:
    """How often a prediction survives randomised inputs, where inference ran."""

    def __init__(self, audit: Audit) -> None:
        self.candidates = _in_table_order(audit.inference)
        self.columns = _columns(self.candidates, audit, "utility")
        self.charts = _charts(self.candidates, audit, UTILITY, WORST_UTILITY)
        judged = wording.judged_or_all(audit.inference, audit)
        self.lowest = min(judged, key=lambda candidate: candidate.utility.average.value)
        """The judged candidate with the least average utility, whose groups are shown."""
