"""The report's sections on accuracy, overall and by group, for either stage.

One candidate's effect on each group of one grouping.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from statistics import median

from ldpaudit.metrics.metric import Metric
from ldpaudit.metrics.registry import METRICS
from ldpaudit.report.charts import Chart, Pen, chart_of, legend_of
from ldpaudit.report.tables import (
    Bar,
    Cell,
    Column,
    Table,
    by_series,
    candidate_cells,
    candidate_columns,
    candidate_title,
    estimate_cell,
    format_estimate,
    format_limit,
    format_number,
    limit_of,
    span_of,
)
from ldpaudit.report.wording import figure_name, worst_first
from ldpaudit.schema.candidates import Candidate, Group, Grouping, Stage, TrainingCandidate
from ldpaudit.schema.estimate import Estimate, Record
from ldpaudit.schema.result import Audit
from ldpaudit.text import counted, shortened

# Bars reach at least this far, so that a trivial change is not drawn as a large one.
_SCALE_STEP = 0.05


@dataclass(frozen=True)
class GroupDetail:
    title: str
    judged: bool
    sentences: list[str]
    table: Table


def group_detail(title: str, grouping: Grouping, judged: bool, counts_people: bool) -> GroupDetail:
    """The table has the full-size groups. The template names the small ones."""
    groups = [group for group in grouping.groups if not group.small]
    return GroupDetail(
        title,
        judged,
        _sentences(grouping, groups),
        _table(groups, grouping.corrected, "People" if counts_people else "Rows"),
    )


def _table(groups: list[Group], corrected: bool, size: str) -> Table:
    changes = [span_of(group.accuracy_change) for group in groups if group.accuracy_change]
    reach = max((abs(end) for ends in changes for end in ends), default=0.0)
    scale = max(1, math.ceil(reach / _SCALE_STEP)) * _SCALE_STEP
    pairs = {"accuracy": "Accuracy"}
    for field, head in (("selection_rate", "Selection rate"), ("recall", "Recall")):
        if any(getattr(group, f"{field}_clean") is not None for group in groups):
            pairs[field] = head
    table = Table(
        [
            Column("Group", 22),
            Column(size, 10, "estimated") if corrected else Column(size, 8),
            Column("Change in accuracy", 25, "private minus clean"),
            Column("Loss | gain", 18, f"-{scale:.2f} to +{scale:.2f}"),
            *(Column(head, 15, "clean / private") for head in pairs.values()),
        ]
    )
    for group in groups:
        change = group.accuracy_change
        bar = Bar(*(round(50 + 50 * end / scale, 1) for end in span_of(change))) if change else None
        table.rows.append(
            [
                Cell(group.name),
                Cell("unknown" if group.swamped else f"{group.rows:,}"),
                estimate_cell(change, signed=True),
                Cell("", bar=bar),
                *(_clean_and_private(group, field) for field in pairs),
            ]
        )
    return table


def _clean_and_private(group: Group, field: str) -> Cell:
    figures = attrgetter(f"{field}_clean", f"{field}_private")(group)
    if None in figures and field in group.rare_rates:
        return Cell("too few people")
    return Cell(" / ".join(format_number(figure) for figure in figures))


def _sentences(grouping: Grouping, groups: list[Group]) -> list[str]:
    sentences = []
    accuracies = [(g.accuracy_private, g.name) for g in groups if g.accuracy_private is not None]
    if len(accuracies) > 1:
        (low, lowest), (high, highest) = min(accuracies), max(accuracies)
        if format_number(low) == format_number(high):
            sentences.append(f"With privacy, accuracy is {format_number(low)} in every group.")
        else:
            lower, higher = ("lower", "higher") if len(accuracies) == 2 else ("lowest", "highest")
            sentences.append(
                f"With privacy, accuracy is {lower} for “{lowest}” at {format_number(low)} "
                f"and {higher} for “{highest}” at {format_number(high)}."
            )
    if swamped := [f"“{group.name}”" for group in groups if group.swamped]:
        sentences.append(f"The noise of the randomised responses swamps {shortened(swamped, 8)}.")
    for figure, gap in grouping.small_group_gaps.items():
        if gap.label is not None:
            sentences.append(
                f"Counting classes with few rows, the {figure_name(figure)} among them is "
                f"{format_number(gap.estimate.value)}, {gap.where}."
            )
    if runs := grouping.run_disparities:
        sentences.append(
            f"Over {counted(len(runs), 'training run')}, a single run's disparity ranged from "
            f"{format_number(min(runs))} to {format_number(max(runs))}, with a median of "
            f"{format_number(median(runs))}."
        )
        if share := grouping.runs_over_limit:
            sentences.append(
                f"{round(share.value * len(runs))} of {len(runs)} were over the limit."
            )
    return sentences


# The page folds further candidates away, up to this many rows in each stage.
_FOLDED_ROWS = 1200
_WIDEST = 95

_Filled = tuple[Column, list[Cell]]


@dataclass(frozen=True)
class GroupingSection:
    name: str
    advisory: bool
    charts: list[Chart]
    table: Table | None
    more: list[Table]
    """The figures that `table` has no room for."""
    featured: list[GroupDetail]
    folded: list[GroupDetail]
    left_out: int
    small: list[Group]


@dataclass(frozen=True)
class AccuracySection:
    stage: Stage
    legend: list[tuple[str, Pen]]
    overall: Table
    more: list[Table]
    groupings: list[GroupingSection]
    unseen: str | None


def accuracy_section(stage: Stage, audit: Audit) -> AccuracySection | None:
    candidates = by_series(audit.candidates_of(stage))
    if not candidates:
        return None
    names = list(dict.fromkeys(name for candidate in candidates for name in candidate.groupings))
    overall, *more = _overall(stage, candidates, audit)
    return AccuracySection(
        stage=stage,
        legend=legend_of(candidates),
        overall=overall,
        unseen=_unseen_runs(audit) if stage == "training" else None,
        more=more,
        groupings=[
            _grouping(name, stage, candidates, audit, _FOLDED_ROWS // len(names)) for name in names
        ],
    )


def _unseen_runs(audit: Audit) -> str:
    runs = min(candidate.runs for candidate in audit.training)
    share = math.ceil(100 * (1 - 0.05 ** (1 / runs)))
    return (
        f"The ranges cannot cover a kind of run that did not occur. With {counted(runs, 'run')}, "
        f"bad ones that make up as much as {share}% of all could have gone unseen."
    )


def _figures(stage: Stage, record: Record, audit: Audit) -> list[Metric]:
    """Those of this section that the result holds."""
    return [
        figure
        for figure in METRICS.values()
        if figure.section == "accuracy" and figure.applies_to(stage) and figure.is_stored_in(record)
        if audit.setup.positive is not None or not figure.needs_positive or figure.read(record)
    ]


def _tables(
    stage: Stage, candidates: list[Candidate], columns: Sequence[_Filled], audit: Audit
) -> list[Table]:
    """As many as the columns need, each with a row for every candidate."""
    tables, room = [], 0.0
    for column, cells in columns:
        if column.width > room:
            rows = list(map(candidate_cells, candidates))
            tables.append(
                Table(candidate_columns(stage, audit.setup), rows, keys=[c.key for c in candidates])
            )
            room = _WIDEST
        room -= column.width
        tables[-1].columns.append(column)
        for row, cell in zip(tables[-1].rows, cells, strict=True):
            row.append(cell)
    return tables


def _overall(stage: Stage, candidates: list[Candidate], audit: Audit) -> list[Table]:
    columns: list[_Filled] = []
    if trained := [c for c in candidates if isinstance(c, TrainingCandidate)]:
        width = 14 if any(c.collapsed_runs for c in trained) else 6
        columns.append((Column("Runs", width), list(map(_runs_cell, trained))))
    accuracies = [candidate.accuracy for candidate in candidates]
    clean = [Cell(format_number(accuracy.clean)) for accuracy in accuracies]
    columns.append((Column("Accuracy", 10, "clean"), clean))
    for figure in _figures(stage, candidates[0], audit):
        if figure.of_candidates:
            limit = limit_of(figure.name, audit)
            cells = [estimate_cell(figure.read(c), limit=limit) for c in candidates]
            columns.append((Column(figure.heading, 22, figure.detail), cells))
    return _tables(stage, candidates, columns, audit)


def _runs_cell(candidate: TrainingCandidate) -> Cell:
    collapsed = candidate.collapsed_runs
    return Cell(str(candidate.runs), f"({collapsed} gave all rows one class)" if collapsed else "")


def _grouping(
    name: str, stage: Stage, candidates: list[Candidate], audit: Audit, folded_rows: int
) -> GroupingSection:
    def chart(title: str, figure: str, comparison: str) -> Chart | None:
        def estimate(candidate: Candidate) -> Estimate | None:
            return getattr(candidate.groupings.get(name), figure, None)

        limit = limit_of(figure, audit)
        return chart_of(f"{title}, {_limit_text(comparison, limit)}", candidates, estimate, limit)

    charts = [
        chart("Disparity", "disparity", "at most"),
        chart("Ratio of kept accuracy", "accuracy_ratio", "at least"),
    ]
    present = [candidate for candidate in candidates if name in candidate.groupings]
    groups = present[0].groupings[name].groups
    full_size = sum(not group.small for group in groups)
    ranked = _most_telling_first(name, present, audit) if full_size else []
    judged = {check.candidate_key for check in (*audit.checks, *audit.unsettled)}
    shown = ranked[: 1 + folded_rows // max(1, full_size)]
    details = [
        group_detail(
            candidate_title(c), c.groupings[name], c.key in judged, bool(audit.setup.person)
        )
        for c in shown
    ]
    tables = _gaps(name, stage, present, audit) if full_size > 1 else []
    return GroupingSection(
        name=name,
        advisory=name in audit.advisory,
        charts=[drawn for drawn in charts if drawn],
        table=tables[0] if tables else None,
        more=tables[1:],
        featured=details[:1],
        folded=details[1:],
        left_out=len(ranked) - len(shown),
        small=[group for group in groups if group.small],
    )


def _most_telling_first(name: str, candidates: list[Candidate], audit: Audit) -> list[Candidate]:
    """Judged candidates by their worst check on this grouping, then the rest by disparity."""
    checks = sorted((*audit.checks, *audit.unsettled), key=worst_first)
    on_grouping = list(dict.fromkeys(c.candidate_key for c in checks if c.grouping == name))
    place = {candidate: index for index, candidate in enumerate(on_grouping)}
    judged = {check.candidate_key for check in checks}

    def rank(candidate: Candidate) -> tuple[int, bool, float]:
        disparity = candidate.groupings[name].disparity
        return (
            place.get(candidate.key, len(place)),
            candidate.key not in judged,
            -disparity.value if disparity else 0.0,
        )

    return sorted(candidates, key=rank)


def _gaps(name: str, stage: Stage, candidates: list[Candidate], audit: Audit) -> list[Table]:
    groupings = [candidate.groupings[name] for candidate in candidates]
    columns: list[_Filled] = []
    for figure in _figures(stage, groupings[0], audit):
        limit = limit_of(figure.name, audit)
        detail = _limit_text(figure.comparison, limit)
        if figure.without_privacy:
            detail = "private" if limit is None else f"private, {detail}"
            clean = [figure.read(grouping, clean=True) for grouping in groupings]
            if len(clean) > 2 and all(own == clean[0] for own in clean):
                detail += f"; clean is {format_estimate(clean[0], limit=limit)}"
            else:
                cells = [estimate_cell(own, limit=limit) for own in clean]
                columns.append((Column(figure.heading, 22, "clean"), cells))
        cells = [estimate_cell(figure.read(grouping), limit=limit) for grouping in groupings]
        columns.append((Column(figure.heading, 23, detail), cells))
    return _tables(stage, candidates, columns, audit)


def _limit_text(comparison: str, limit: float | None) -> str:
    return "no limit set" if limit is None else f"limit {comparison} {format_limit(limit)}"
