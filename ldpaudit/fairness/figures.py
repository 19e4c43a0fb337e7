"""A candidate's figures: overall, and for each grouping."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypedDict

import numpy as np

from ldpaudit.arrays import Bools
from ldpaudit.estimate import Estimate
from ldpaudit.fairness import gaps, intervals
from ldpaudit.fairness.intervals import Intervals
from ldpaudit.fairness.sums import Sums
from ldpaudit.fairness.tally import Answers, GroupSums, Tally
from ldpaudit.schema import Accuracy, Group, Grouping, SelectionRatio, SmallGroupGap


class Figures(TypedDict):
    accuracy: Accuracy
    accuracy_loss: Estimate
    balanced_accuracy: Estimate | None
    groupings: dict[str, Grouping]


def accuracy_loss(answers: Answers, confidence: float) -> Estimate:
    everyone = np.zeros(answers.correct.clean.shape[1], dtype=np.intp)
    return intervals.change(
        Sums.of(answers.correct, everyone, 1).swapped(), 1 - confidence
    ).estimate()


def figures(tally: Tally, confidence: float, min_group_size: int) -> Figures:
    risk, by_class = 1 - confidence, tally.by_class.correct
    by_class = by_class.only(by_class.rows > 0)
    overall = by_class.pooled()
    return Figures(
        accuracy=Accuracy(
            clean=overall.clean_mean[0], private=intervals.level(overall, risk).estimate()
        ),
        accuracy_loss=intervals.change(overall.swapped(), risk).estimate(),
        balanced_accuracy=(
            intervals.mean_of_levels(by_class, risk) if len(by_class.rows) > 1 else None
        ),
        groupings={
            " & ".join(sums.columns): _grouping(sums, risk, min_group_size)
            for sums in tally.groupings
        },
    )


@dataclass(frozen=True)
class _Comparison:
    """One figure that sets groups against each other."""

    sums: Sums
    by_group: Callable[[Sums, float], Intervals]
    gap: gaps.Gap
    defined: Bools
    """The groups for which the figure has a value."""

    def _intervals(self, groups: Bools, risk: float) -> Intervals:
        return self.by_group(self.sums.only(groups), risk / groups.sum())

    def among(self, groups: Bools, risk: float) -> Estimate | None:
        if groups.sum() < 2 or not self.defined[groups].all():
            return None
        return self.gap(self._intervals(groups, risk))

    def small_group_gap(self, small: Bools, names: list[str], risk: float) -> SmallGroupGap | None:
        if self.defined.sum() < 2 or not small.any():
            return None
        found = gaps.firmest_pair(self._intervals(self.defined, risk))
        if found is None:
            return None
        pair, estimate = np.flatnonzero(self.defined)[found[0]], self.gap(found[1])
        if estimate is None or not small[pair].any():
            return None
        return SmallGroupGap(groups=[names[group] for group in pair], estimate=estimate)


def _absolute_change(sums: Sums, risk: float) -> Intervals:
    return intervals.change(sums, risk).absolute()


def _grouping(sums: GroupSums, risk: float, min_group_size: int) -> Grouping:
    correct, selected, size = sums.correct, sums.selected, len(sums.values)
    full, every = correct.rows >= min_group_size, np.ones(size, dtype=bool)
    comparisons = {
        "disparity": _Comparison(correct, _absolute_change, gaps.difference, every),
        "accuracy_ratio": _Comparison(correct, intervals.kept, gaps.ratio, correct.clean_mean > 0),
    }
    selection_ratio = SelectionRatio()
    if selected is not None:
        comparisons["selection_ratio"] = _Comparison(selected, intervals.level, gaps.ratio, every)
        clean = _Comparison(selected.swapped(), intervals.level, gaps.ratio, every)
        selection_ratio = SelectionRatio(
            clean=clean.among(full, risk), private=comparisons["selection_ratio"].among(full, risk)
        )

    changes = intervals.change(correct, risk / max(1, full.sum()))
    groups = [
        _group(sums, group, changes)
        if full[group]
        else Group(values=list(values), rows=correct.rows[group], small=True)
        for group, values in enumerate(sums.values)
    ]
    names = [group.name for group in groups]
    by_run = ((correct.private - correct.clean) / correct.rows)[:, full]
    return Grouping(
        columns=list(sums.columns),
        disparity=comparisons["disparity"].among(full, risk),
        accuracy_ratio=comparisons["accuracy_ratio"].among(full, risk),
        selection_ratio=selection_ratio,
        run_disparities=gaps.run_disparities(by_run)
        if correct.trained and full.sum() > 1
        else None,
        small_group_gaps={
            figure: gap
            for figure, comparison in comparisons.items()
            if (gap := comparison.small_group_gap(~full, names, risk))
        },
        groups=groups,
    )


def _group(whole: GroupSums, group: int, changes: Intervals) -> Group:
    def means(sums: Sums | None) -> tuple[float | None, float | None]:
        if sums is None or not sums.rows[group]:
            return None, None
        own = sums.only(np.array([group]))
        return own.clean_mean[0], own.private_mean[0]

    accuracy, selection, recall = means(whole.correct), means(whole.selected), means(whole.recalled)
    return Group(
        values=list(whole.values[group]),
        rows=whole.correct.rows[group],
        small=False,
        accuracy_clean=accuracy[0],
        accuracy_private=accuracy[1],
        accuracy_change=changes.estimate(group),
        selection_rate_clean=selection[0],
        selection_rate_private=selection[1],
        recall_clean=recall[0],
        recall_private=recall[1],
        utility=means(whole.survived)[1],
    )
