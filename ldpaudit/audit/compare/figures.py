"""The figures of two candidates, side by side."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ldpaudit.audit.compare import levels
from ldpaudit.audit.compare.matching import (
    GroupingPair,
    Pair,
    has_figures,
    same_rows,
    shared_groupings,
)
from ldpaudit.data.sizes import FEW_PEOPLE
from ldpaudit.figures.catalogue.accuracy import ACCURACY
from ldpaudit.figures.catalogue.privacy import TOTAL_EPSILON
from ldpaudit.figures.catalogue.runs import RUNS_OVER_LIMIT
from ldpaudit.figures.catalogue.utility import POPULATION_UTILITY, UTILITY
from ldpaudit.figures.figure import Figure
from ldpaudit.figures.registry import LIMITED
from ldpaudit.gate.single_runs import runs_over_limit
from ldpaudit.schema.estimate import Estimate
from ldpaudit.schema.groups import ClassRecall
from ldpaudit.schema.result import Audit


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


def _reading(figure: Figure, pair: Pair, was: Estimate | None, now: Estimate | None) -> Reading:
    return Reading(
        candidate=pair.name,
        name=figure.name,
        words=figure.words,
        old=was,
        new=now,
        lower_is_better=figure.comparison == "at most",
    )


def _overall(figure: Figure, pair: Pair, old: Audit, new: Audit) -> Reading:
    if figure is UTILITY and all(map(POPULATION_UTILITY.is_stored_in, (pair.old, pair.new))):
        figure = POPULATION_UTILITY
    was, now = figure.read(pair.old), figure.read(pair.new)
    if figure is UTILITY and was and now and not same_rows(old, new):
        # An average is exact for its own rows only.
        was = levels.mean_of(was.value, old.setup.test_rows, pair.old, old.setup)
        now = levels.mean_of(now.value, new.setup.test_rows, pair.new, new.setup)
    behind = figure.behind_overall(pair.new) if now else ""
    return replace(_reading(figure, pair, was, now), behind=behind)


def _gap(figure: Figure, groupings: GroupingPair, pair: Pair, old: Audit, new: Audit) -> Reading:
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
    figures: list[Figure], groupings: GroupingPair, pair: Pair, old: Audit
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
                old=levels.recall_of(recall, pair.old, old.setup),
                new=levels.recall_of(now[label], pair.new, new.setup) if label in now else None,
            )


def _by_group(groupings: GroupingPair, pair: Pair, old: Audit, new: Audit) -> Iterator[Reading]:
    for was, now in groupings.groups():
        if now is None or min(was.rows, now.rows) < FEW_PEOPLE:
            continue
        accuracies = [
            _reading(
                ACCURACY,
                pair,
                levels.accuracy_of(was, pair.old, old.setup),
                levels.accuracy_of(now, pair.new, new.setup),
            )
        ] * has_figures(now)
        before = levels.classes_of(was, now, groupings.old, old.setup)
        after = levels.classes_of(now, was, groupings.new, new.setup)
        for reading in (*accuracies, *_recalls(before, after, pair, old, new)):
            words = f"{reading.words} for {groupings.name} = {now.name}"
            yield replace(reading, words=words, grouping=groupings.name, group=now.name)
