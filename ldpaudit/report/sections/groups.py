"""One candidate's effect on each group of one grouping."""

import math
from dataclasses import dataclass
from operator import attrgetter
from statistics import median

from ldpaudit.report.rounding import format_number
from ldpaudit.report.tables import Bar, Cell, Column, Table, estimate_cell, span_of
from ldpaudit.report.wording import figure_name
from ldpaudit.schema.groups import Group, Grouping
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
