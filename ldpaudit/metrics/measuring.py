"""Computes every metric from a tally, and fills in the fields of the candidates' records.

All candidates of a tally are measured in the same vectorised steps. Which groups and classes are
large enough to show depends only on the test rows, so it is the same for all of them.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from ldpaudit.data.groups import FEW_PEOPLE, Partition, Values, pooled
from ldpaudit.metrics import intervals
from ldpaudit.metrics.gaps import counts_in_gap, is_shown, precision
from ldpaudit.metrics.metric import Evidence, Metric
from ldpaudit.metrics.ranking import ScoredRows
from ldpaudit.metrics.registry import METRICS
from ldpaudit.metrics.tally import ASKED, CORRECT, SELECTED, SURVIVED, THRESHOLDED, Breakdown, Tally
from ldpaudit.numerics import Bools, Floats
from ldpaudit.schema.candidates import ClassRecall, Grouping
from ldpaudit.schema.estimate import Estimate

Fields = dict[str, Any]
"""The keyword arguments of one record."""
_GroupSizes = tuple[Values, tuple[Values, ...], tuple[int, ...]]
"""A grouping's columns, its groups, and the size of each."""


def measure(tally: Tally, stage: str, evidence: Evidence, fields: Fields) -> Fields:
    """Add the metrics to the `fields` of a tally's only candidate."""
    return measure_all(tally, stage, evidence, [fields])[0]


def measure_all(
    tally: Tally, stage: str, evidence: Evidence, candidates: Sequence[Fields]
) -> list[Fields]:
    """Add the metrics to the fields of each of a tally's candidates."""
    everyone, metrics = tally.everyone, [m for m in METRICS.values() if m.applies_to(stage)]
    correct, classes = everyone.by_group(CORRECT), everyone.by_cell(CORRECT)
    rare = _labels(everyone, (classes.rows > 0) & (classes.rows < FEW_PEOPLE))
    clean, majority = correct.clean_mean.flat[0], classes.weight.max() / correct.weight[0]
    records = [fields | {"rare_classes": rare, "groupings": {}} for fields in candidates]
    _put(records, ["accuracy"], [{"clean": clean, "majority": majority} for _ in records])
    # Everyone's classes are of known size, however small.
    _put(records, ["classes"], _recalls(everyone, classes.rows >= FEW_PEOPLE, evidence.alpha)[0])
    if everyone.has(SURVIVED):
        predicted = everyone.by_cell(SURVIVED)
        shown = predicted.rows >= FEW_PEOPLE
        labels, means = _labels(everyone, shown), _by_candidate(predicted.only(shown).private_mean)
        _put(records, ["utility_by_class"], [dict(zip(labels, m, strict=True)) for m in means])
    for score in filter(everyone.has, (SELECTED, THRESHOLDED)):
        selected = everyone.by_group(score)
        _put(records, ["selection_rate", "clean"], selected.clean_mean.ravel().tolist())
        rates = intervals.level(selected, evidence.alpha).estimates()
        _put(records, ["selection_rate", "private"], rates)
    for metric in metrics:
        if metric.overall:
            values = metric.overall(everyone, evidence) if everyone.has(metric.score) else None
            _put(records, metric.path(), values)
    asking = [at for at, fields in enumerate(records) if "questions" in (fields.get("plan") or ())]
    for at in asking:
        (records[at]["asked"],) = _shares_asked(everyone, at)
    if scored := tally.scored:
        _put_clean_scores(scored_records := [records[at] for at in tally.scored_candidates], scored)
        for metric in metrics:
            if metric.of_scores and any(values := metric.of_scores(scored, evidence)):
                _put(scored_records, metric.path(), values)
    for sums in _with_pools(tally.groupings, evidence):
        groups = _groups(sums, evidence)
        for at in asking:
            for group, share in zip(groups[at], _shares_asked(sums, at), strict=True):
                group["asked"] = None if group["small"] or group["swamped"] else share
        if scored:
            with_scores = [groups[at] for at in tally.scored_candidates]
            _put_group_scores(with_scores, scored, sums, evidence)
        path = ["groupings", " & ".join(sums.columns)]
        _put(records, path, _groupings(sums, groups, metrics, evidence))
    return records


def _shares_asked(sums: Breakdown, candidate: int) -> list[float]:
    """The share of each group that the candidate at this position asks."""
    return _by_candidate(sums.by_group(ASKED).private_mean.clip(0, 1))[candidate]


def _put_clean_scores(records: list[Fields], scored: ScoredRows) -> None:
    """Add the metrics of the model's clean scores, over all rows."""
    for fields in records:
        fields["scored_rows"] = len(scored.labels)
        if scored.are_probabilities:
            fields["brier"] = {"clean": scored.clean_brier[0]}
        if scored.has_auc[0]:
            fields["auc"] = {"clean": scored.clean_auc[0]}


def _put_group_scores(
    by_candidate: list[list[Fields]], scored: ScoredRows, sums: Breakdown, evidence: Evidence
) -> None:
    """Add the scores' metrics to the full-size groups, unless their column was randomised."""
    if sums.scored_groups is None or sums.by_group(CORRECT).signed:
        return
    present, codes = np.unique(sums.scored_groups, return_inverse=True)
    scored, alpha = scored.by(codes), evidence.alpha
    auc, loss, has_auc = scored.auc(alpha), scored.auc_loss(alpha), scored.has_auc
    brier = scored.brier(alpha) if scored.are_probabilities else None
    for at in np.flatnonzero(scored.people >= evidence.min_group_size).tolist():
        records = [groups[present[at]] for groups in by_candidate]
        if has_auc[at]:
            _put(records, ["auc_loss"], loss.estimates(at))
            _put_rate(records, "auc", scored.clean_auc[at], auc.estimates(at))
        if brier:
            _put_rate(records, "brier", scored.clean_brier[at], brier.estimates(at))


def _put_rate(records: list[Fields], name: str, clean: float, private: list[Estimate]) -> None:
    """Store a rate in each candidate's record of one group."""
    for fields, estimate in zip(records, private, strict=True):
        fields[f"{name}_clean"], fields[f"{name}_private"] = clean, estimate.value
        fields[f"{name}_private_limits"] = estimate.lower, estimate.upper


def _put(records: Sequence[Fields], path: list[str], values: Iterable[Any] | None) -> None:
    """Set a nested field in each candidate's record to that candidate's value, or to None."""
    for fields, value in zip(records, values or [None] * len(records), strict=True):
        for key in path[:-1]:
            fields = fields.setdefault(key, {})
        fields[path[-1]] = value


def _by_candidate(values: Floats) -> list[list[float]]:
    return np.atleast_2d(values).tolist()


def _labels(sums: Breakdown, wanted: Bools) -> list[str]:
    return [sums.classes[label] for label in np.flatnonzero(wanted)]


def _with_pools(groupings: list[Breakdown], evidence: Evidence) -> list[Breakdown]:
    """Pool the groups that only the sums show to be too small to name.

    A table's groups are pooled as it is attached. That cannot be done for a folder that is read
    file by file, nor for columns that were already randomised.
    """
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
        scored = None if sums.scored_groups is None else partition.codes[sums.scored_groups]
        merged.append(replace(sums, groups=partition.values, sums=by_score, scored_groups=scored))
    return merged


@lru_cache(maxsize=1)  # Training candidates are measured one by one, and have the same groups.
def _pools(counted: tuple[_GroupSizes, ...]) -> list[Partition]:
    partitions = [Partition(by, list(groups), np.arange(len(groups))) for by, groups, _ in counted]
    return pooled(partitions, sizes=[np.array(sizes) for *_, sizes in counted])


def _recalls(sums: Breakdown, shown: Bools, alpha: float) -> list[list[Fields]]:
    """By group and candidate, the recall of each class whose cell is `shown`."""
    recalls: list[list[Fields]] = [[{} for _ in range(sums.candidates)] for _ in sums.groups]
    cells = sums.by_cell(CORRECT).only(shown)
    level, sizes = intervals.level(cells, alpha), cells.size
    numbers = np.stack([cells.clean_mean, cells.private_mean, level.lower, level.upper], axis=-1)
    for cell, place in enumerate(np.flatnonzero(shown)):
        group, label = divmod(place, len(sums.classes))
        for candidate, (clean, private, *limits) in enumerate(_by_candidate(numbers[..., cell, :])):
            recalls[group][candidate][sums.classes[label]] = ClassRecall(
                rows=sizes[cell], clean=clean, private=private, private_limits=limits
            )
    return recalls


def _groupings(
    sums: Breakdown, groups: list[list[Fields]], metrics: list[Metric], evidence: Evidence
) -> list[Grouping]:
    """One grouping's record for each candidate, around that candidate's `groups`."""
    records: list[Fields] = [{"small_group_gaps": {}, "groups": each} for each in groups]
    for metric in metrics:
        scored = sums.has(metric.score)
        for clean, compare in ((False, metric.by_groups), (True, metric.without_privacy)):
            if compare:
                _put(records, metric.path(clean=clean), compare(sums, evidence) if scored else None)
        if scored and metric.by_groups:
            small_gaps = metric.by_groups.small_group_gap(sums, evidence)
            for fields, gap in zip(records, small_gaps, strict=True):
                fields["small_group_gaps"] |= {metric.name: gap} if gap else {}
    correct = sums.by_group(CORRECT)
    full = correct.rows >= evidence.min_group_size
    if correct.trained and full.sum() > 1 and not correct.swamped[full].any():
        changes = (correct.private - correct.clean) / correct.divisor
        _put(records, ["run_disparities"], [np.ptp(np.abs(changes[:, full]), axis=1).tolist()])
    return [Grouping(**r, columns=list(sums.columns), corrected=correct.signed) for r in records]


def _groups(sums: Breakdown, evidence: Evidence) -> list[list[Fields]]:
    """The fields of each group, by candidate and group. A small group gets no metrics."""
    correct, cells, fewest = sums.by_group(CORRECT), sums.by_cell(CORRECT), evidence.min_group_size
    full, sizes = correct.rows >= fewest, correct.size
    known, large = (cells.rows >= FEW_PEOPLE) & ~cells.swamped, cells.rows >= fewest
    classes = _recalls(sums, known & large, evidence.alpha)
    small_classes = _recalls(sums, known & ~large, evidence.alpha)
    swamped_classes = (cells.swamped & large).reshape(len(sums.groups), -1)
    level = intervals.level(correct, evidence.alpha)
    change = intervals.change(correct, evidence.alpha / max(1, full.sum()))
    limits, rates = np.stack([level.lower, level.upper], axis=-1), {"accuracy": correct}
    arrays: Fields = {}  # The fields that are computed at once, by candidate and group.
    if sums.has(SURVIVED):
        arrays["utility"] = np.atleast_2d(sums.by_group(SURVIVED).private_mean)
    if sums.has(SELECTED):
        rates["selection_rate"] = sums.by_group(SELECTED)
        rates["recall"] = sums.by_group(SELECTED, "positive")
        rates["false_positive_rate"] = sums.by_group(SELECTED, "negative")
        arrays["few_selected"] = ~counts_in_gap(sums, evidence)
        for side, clean in (("clean", True), ("private", False)):
            shown, found = is_shown(sums, clean=clean), precision(sums, evidence.alpha, clean=clean)
            arrays[f"precision_{side}"] = np.where(shown, found.value, np.array(None))
    by_candidate: list[list[Fields]] = [[] for _ in range(sums.candidates)]
    for group, values in enumerate(sums.groups):
        shared: Fields = {"values": list(values), "rows": sizes[group], "small": not full[group]}
        shared["swamped"] = bool(full[group] and correct.swamped[group])
        shared["swamped_classes"] = _labels(sums, swamped_classes[group])
        varying: dict[str, Sequence[Any]] = {"small_classes": small_classes[group]}
        if full[group] and not correct.swamped[group]:
            shared["rare_rates"] = [name for name in rates if rates[name].rows[group] < fewest]
            varying["classes"], varying["accuracy_change"] = classes[group], change.estimates(group)
            varying["accuracy_private_limits"] = _by_candidate(limits[..., group, :])
            varying |= {name: array[:, group].tolist() for name, array in arrays.items()}
            for name, rate in rates.items():
                if rate.rows[group] >= FEW_PEOPLE and not rate.swamped[group]:
                    alone = rate.only(np.array([group]))  # Another group may have no such rows.
                    varying[f"{name}_clean"] = alone.clean_mean.ravel().tolist()
                    varying[f"{name}_private"] = alone.private_mean.ravel().tolist()
        for at, groups in enumerate(by_candidate):
            groups.append(shared | {name: each[at] for name, each in varying.items()})
    return by_candidate
