"""From a tally to the figures of a candidate's record."""

from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from ldpaudit.data.groups import FEW_PEOPLE, Partition
from ldpaudit.data.pooling import Values, pooled
from ldpaudit.metrics import gaps, intervals
from ldpaudit.metrics.intervals import Intervals
from ldpaudit.metrics.metric import Evidence, Metric
from ldpaudit.metrics.registry import METRICS
from ldpaudit.metrics.sums import Sums
from ldpaudit.metrics.tally import CORRECT, SELECTED, SURVIVED, Breakdown, Tally
from ldpaudit.schema.candidates import ClassRecall, Group, Grouping

Fields = dict[str, Any]


def measure(tally: Tally, stage: str, evidence: Evidence, given: Fields) -> Fields:
    """The `given` fields of a candidate, with its figures among them."""
    everyone, figures = tally.everyone, [f for f in METRICS.values() if f.applies_to(stage)]
    correct = everyone.by_group(CORRECT)
    majority = everyone.by_cell(CORRECT).weight.max() / correct.weight[0]
    fields = given | {"accuracy": {"clean": correct.clean_mean[0], "majority": majority}}
    fields["classes"] = _classes(everyone, 0, FEW_PEOPLE, evidence.alpha)
    fields["rare_classes"] = [
        label
        for label, people in zip(everyone.classes, everyone.by_cell(CORRECT).rows, strict=True)
        if 0 < people < FEW_PEOPLE
    ]
    if everyone.has(SURVIVED):
        predicted = everyone.by_cell(SURVIVED)
        labels = np.flatnonzero(predicted.rows >= FEW_PEOPLE)
        fields["utility_by_class"] = {
            everyone.classes[label]: utility
            for label, utility in zip(labels, predicted.only(labels).private_mean, strict=True)
        }
    for figure in figures:
        if figure.overall:
            value = figure.overall(everyone, evidence) if everyone.has(figure.score) else None
            _put(fields, figure.path(), value)
    groupings = {
        " & ".join(sums.columns): _grouping(sums, figures, evidence)
        for sums in _with_pools(tally.groupings, evidence)
    }
    return fields | {"groupings": groupings}


def _with_pools(groupings: list[Breakdown], evidence: Evidence) -> list[Breakdown]:
    """A table's groups are pooled as it is attached. This pools those whose sizes only the sums
    show: in a folder that was read file by file, and in columns that were already randomised."""
    counted = []
    for sums in groupings:
        correct = sums.by_group(CORRECT)
        is_unknown = correct.swamped & (correct.rows >= evidence.min_group_size)
        sizes = np.where(is_unknown, correct.rows, correct.size)
        counted.append((sums.columns, tuple(sums.groups), tuple(sizes.tolist())))
    if all(min(sizes) >= FEW_PEOPLE for *_, sizes in counted):
        return groupings
    merged = []
    for sums, partition in zip(groupings, _pools(tuple(counted)), strict=True):
        width = len(sums.classes)
        places = np.add.outer(partition.codes * width, np.arange(width)).ravel()
        size = len(partition.values) * width
        by_score = {score: cells.placed(places, size) for score, cells in sums.sums.items()}
        merged.append(replace(sums, groups=partition.values, sums=by_score))
    return merged


@lru_cache(maxsize=1)  # An audit's candidates all have the same groups.
def _pools(
    counted: tuple[tuple[Values, tuple[Values, ...], tuple[int, ...]], ...],
) -> list[Partition]:
    partitions = [
        Partition(columns, list(groups), np.arange(len(groups))) for columns, groups, _ in counted
    ]
    return pooled(partitions, sizes=[np.array(sizes) for *_, sizes in counted])


def _cells(sums: Breakdown, group: int) -> Sums:
    return sums.by_cell(CORRECT).only(group * len(sums.classes) + np.arange(len(sums.classes)))


def _swamped_classes(sums: Breakdown, group: int, fewest_rows: int) -> list[str]:
    cells = _cells(sums, group)
    return [sums.classes[c] for c in np.flatnonzero(cells.swamped & (cells.rows >= fewest_rows))]


def _limits(sums: Sums, alpha: float) -> list[tuple[float, float]]:
    level = intervals.level(sums, alpha)
    return list(zip(level.lower.tolist(), level.upper.tolist(), strict=True))


def _classes(sums: Breakdown, group: int, fewest_rows: int, alpha: float) -> dict[str, ClassRecall]:
    cells = _cells(sums, group)
    # Everyone's classes are of known size, however small.
    labels = np.flatnonzero((cells.rows >= fewest_rows) & ~(cells.swamped & bool(sums.columns)))
    cells = cells.only(labels)
    limits = _limits(cells, alpha)
    return {
        sums.classes[label]: ClassRecall(
            rows=rows, clean=clean, private=private, private_limits=own
        )
        for label, rows, clean, private, own in zip(
            labels, cells.size, cells.clean_mean, cells.private_mean, limits, strict=True
        )
    }


def _group_classes(sums: Breakdown, group: int, evidence: Evidence, *, is_full: bool) -> Fields:
    """A group's `classes` and its `small_classes`."""
    recalls = _classes(sums, group, FEW_PEOPLE, evidence.alpha)
    rows = dict(zip(sums.classes, _cells(sums, group).rows, strict=True))
    small = {c: recall for c, recall in recalls.items() if rows[c] < evidence.min_group_size}
    full = {label: recall for label, recall in recalls.items() if label not in small}
    return {"classes": full if is_full else None, "small_classes": small}


def _put(fields: Fields, path: list[str], value: Any) -> None:
    for key in path[:-1]:
        fields = fields.setdefault(key, {})
    fields[path[-1]] = value


def _grouping(sums: Breakdown, figures: list[Metric], evidence: Evidence) -> Grouping:
    fields: Fields = {"columns": list(sums.columns), "small_group_gaps": {}}
    for figure in figures:
        scored = sums.has(figure.score)
        for clean, own in ((False, figure.by_groups), (True, figure.without_privacy)):
            if own:
                _put(fields, figure.path(clean=clean), own(sums, evidence) if scored else None)
        if (
            scored
            and figure.by_groups
            and (gap := figure.by_groups.small_group_gap(sums, evidence))
        ):
            fields["small_group_gaps"][figure.name] = gap
    correct = sums.by_group(CORRECT)
    full = correct.rows >= evidence.min_group_size
    swamped, size, fewest = full & correct.swamped, correct.size, evidence.min_group_size
    shown = full & ~swamped
    if correct.trained and full.sum() > 1 and not swamped.any():
        changes = (correct.private - correct.clean) / correct.divisor
        fields["run_disparities"] = gaps.run_disparities(changes[:, full])
    means = {"accuracy": correct}
    if sums.has(SELECTED):
        means["selection_rate"] = sums.by_group(SELECTED)
        means["recall"] = sums.by_group(SELECTED, "positive")
        means["false_positive_rate"] = sums.by_group(SELECTED, "negative")
    survived = sums.by_group(SURVIVED).private_mean if sums.has(SURVIVED) else None
    change = intervals.change(correct, evidence.alpha / max(1, full.sum()))
    limits = _limits(correct, evidence.alpha)
    groups = [
        Group(
            values=list(values),
            rows=size[group],
            small=not full[group],
            swamped=bool(swamped[group]),
            swamped_classes=_swamped_classes(sums, group, fewest) if correct.signed else [],
            **_group_classes(sums, group, evidence, is_full=shown[group]),
            accuracy_private_limits=limits[group] if shown[group] else None,
            **(_group_figures(group, means, change, survived, evidence) if shown[group] else {}),
        )
        for group, values in enumerate(sums.groups)
    ]
    return Grouping(**fields, corrected=correct.signed, groups=groups)


def _group_figures(
    group: int, means: dict[str, Sums], change: Intervals, utility: Any, evidence: Evidence
) -> Fields:
    fields: Fields = {"accuracy_change": change.estimate(group)}
    fields["utility"] = None if utility is None else utility[group]
    fields["rare_rates"] = []
    for name, sums in means.items():
        own = sums.only(np.array([group]))
        if own.rows[0] < evidence.min_group_size:
            fields["rare_rates"].append(name)
        if own.rows[0] >= FEW_PEOPLE and not own.swamped[0]:
            fields |= {f"{name}_clean": own.clean_mean[0], f"{name}_private": own.private_mean[0]}
    return fields
