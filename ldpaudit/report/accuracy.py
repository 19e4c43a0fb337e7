"""The report's sections on accuracy, overall and by group, for either stage."""

from dataclasses import dataclass

from ldpaudit.estimate import Estimate
from ldpaudit.report.charts import Chart, Pen, chart_of, legend_of
from ldpaudit.report.groups import GroupDetail, group_detail
from ldpaudit.report.limits import limit_of
from ldpaudit.report.rounding import format_estimate, format_limit, format_number
from ldpaudit.report.tables import (
    AnyCandidate,
    Cell,
    Column,
    Table,
    by_series,
    candidate_cells,
    candidate_columns,
    candidate_title,
    estimate_cell,
)
from ldpaudit.report.wording import worst_first
from ldpaudit.schema import Audit, Group, Stage, TrainingCandidate

# For each grouping, the PDF details up to this many candidates, while their rows stay this few.
_FEATURED_CANDIDATES = 2
_FEATURED_ROWS = 12
# The page folds further candidates away, up to this many rows in each stage.
_FOLDED_ROWS = 1200


@dataclass(frozen=True)
class GroupingSection:
    name: str
    advisory: bool
    charts: list[Chart]
    table: Table | None
    featured: list[GroupDetail]
    folded: list[GroupDetail]
    left_out: int
    small: list[Group]


@dataclass(frozen=True)
class AccuracySection:
    stage: Stage
    legend: list[tuple[str, Pen]]
    overall: Table
    groupings: list[GroupingSection]


def accuracy_section(stage: Stage, audit: Audit) -> AccuracySection | None:
    candidates = by_series(list(audit.inference if stage == "inference" else audit.training))
    if not candidates:
        return None
    names = list(dict.fromkeys(name for candidate in candidates for name in candidate.groupings))
    return AccuracySection(
        stage=stage,
        legend=legend_of(candidates),
        overall=_overall(stage, candidates, audit),
        groupings=[
            _grouping(name, stage, candidates, audit, _FOLDED_ROWS // len(names)) for name in names
        ],
    )


def _overall(stage: Stage, candidates: list[AnyCandidate], audit: Audit) -> Table:
    loss, chance = limit_of("accuracy_loss", audit), limit_of("balanced_accuracy", audit)
    table = Table(
        [
            *candidate_columns(stage, audit.setup),
            *(
                [Column("Runs", 14 if any(c.collapsed_runs for c in audit.training) else 6)]
                if stage == "training"
                else []
            ),
            Column("Accuracy", 10, "clean"),
            Column("Accuracy", 22, "private"),
            Column("Accuracy loss", 23, "clean minus private"),
            Column("Balanced accuracy", 22, "private"),
        ]
    )
    for candidate in candidates:
        table.rows.append(
            [
                *candidate_cells(candidate),
                *([_runs_cell(candidate)] if isinstance(candidate, TrainingCandidate) else []),
                Cell(format_number(candidate.accuracy.clean)),
                estimate_cell(candidate.accuracy.private),
                estimate_cell(candidate.accuracy_loss, limit=loss),
                estimate_cell(candidate.balanced_accuracy, limit=chance),
            ]
        )
    return table


def _runs_cell(candidate: TrainingCandidate) -> Cell:
    collapsed = candidate.collapsed_runs
    return Cell(str(candidate.runs), f"({collapsed} gave all rows one class)" if collapsed else "")


def _grouping(
    name: str, stage: Stage, candidates: list[AnyCandidate], audit: Audit, folded_rows: int
) -> GroupingSection:
    def chart(title: str, figure: str, comparison: str) -> Chart | None:
        def estimate(candidate: AnyCandidate) -> Estimate | None:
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
    featured = min(max(1, _FEATURED_ROWS // max(1, full_size)), _FEATURED_CANDIDATES)
    judged = {check.candidate for check in (*audit.checks, *audit.unsettled)}
    featured = min(featured, max(1, sum(c.name in judged for c in ranked)))
    shown = ranked[: featured + folded_rows // max(1, full_size)]
    details = [group_detail(candidate_title(c), c.groupings[name], c.name in judged) for c in shown]
    return GroupingSection(
        name=name,
        advisory=name in audit.advisory,
        charts=[drawn for drawn in charts if drawn],
        table=_gaps(name, stage, present, audit) if full_size > 1 else None,
        featured=details[:featured],
        folded=details[featured:],
        left_out=len(ranked) - len(shown),
        small=[group for group in groups if group.small],
    )


def _most_telling_first(
    name: str, candidates: list[AnyCandidate], audit: Audit
) -> list[AnyCandidate]:
    """Judged candidates by their worst check on this grouping, then the rest by disparity."""
    checks = sorted((*audit.checks, *audit.unsettled), key=worst_first)
    on_grouping = list(dict.fromkeys(c.candidate for c in checks if c.grouping == name))
    place = {candidate: index for index, candidate in enumerate(on_grouping)}
    judged = {check.candidate for check in checks}

    def rank(candidate: AnyCandidate) -> tuple[int, bool, float]:
        disparity = candidate.groupings[name].disparity
        return (
            place.get(candidate.name, len(place)),
            candidate.name not in judged,
            -disparity.value if disparity else 0.0,
        )

    return sorted(candidates, key=rank)


def _gaps(name: str, stage: Stage, candidates: list[AnyCandidate], audit: Audit) -> Table:
    most, least = limit_of("disparity", audit), limit_of("accuracy_ratio", audit)
    fifths = limit_of("selection_ratio", audit)
    ratios = [candidate.groupings[name].selection_ratio for candidate in candidates]
    selects = audit.setup.positive is not None or any(r.clean or r.private for r in ratios)
    shared = len(ratios) > 2 and all(ratio.clean == ratios[0].clean for ratio in ratios)
    table = Table(
        [
            *candidate_columns(stage, audit.setup),
            Column("Disparity", 22, _limit_text("at most", most)),
            Column("Ratio of kept accuracy", 22, _limit_text("at least", least)),
        ]
    )
    if selects:
        limit = "" if fifths is None else f", {_limit_text('at least', fifths)}"
        if shared:
            limit += f"; clean is {format_estimate(ratios[0].clean, limit=fifths)}"
        else:
            table.columns.append(Column("Ratio of selection rates", 22, "clean"))
        table.columns.append(Column("Ratio of selection rates", 24, f"private{limit}"))
    for candidate, ratio in zip(candidates, ratios, strict=True):
        grouping = candidate.groupings[name]
        row = [
            *candidate_cells(candidate),
            estimate_cell(grouping.disparity, limit=most),
            estimate_cell(grouping.accuracy_ratio, limit=least),
        ]
        if selects:
            parts = [ratio.private] if shared else [ratio.clean, ratio.private]
            row += [estimate_cell(part, limit=fifths) for part in parts]
        table.rows.append(row)
    return table


def _limit_text(comparison: str, limit: float | None) -> str:
    return "no limit set" if limit is None else f"limit {comparison} {format_limit(limit)}"
