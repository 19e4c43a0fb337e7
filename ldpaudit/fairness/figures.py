"""A candidate's figures: overall, and for each grouping."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self, TypedDict

import numpy as np

from ldpaudit.arrays import Bools, Floats, Ints
from ldpaudit.data.groups import Partition
from ldpaudit.estimate import Estimate
from ldpaudit.fairness import gaps, intervals
from ldpaudit.fairness.intervals import Intervals
from ldpaudit.fairness.sums import Scores, Sums
from ldpaudit.schema import Accuracy, Group, Grouping, SelectionRatio, SmallGroupGap
from ldpaudit.subject import Subject


@dataclass(frozen=True)
class Answers:
    """What both stages end in: per row, the chance of the right class and of the positive one."""

    correct: Scores
    selected: Scores | None

    @classmethod
    def of_inference(cls, subject: Subject, q: Floats, slack: float = 0.0) -> Self:
        def scores(target: Ints | int) -> Scores:
            private = q[np.arange(len(q)), target]
            return Scores(
                (subject.clean == target)[None], private[None], trained=False, slack=slack
            )

        return cls._of(subject, scores)

    @classmethod
    def of_training(cls, subject: Subject, baseline: Ints, private: Ints) -> Self:
        """From predictions by run and row."""
        return cls._of(subject, lambda c: Scores(baseline == c, private == c, trained=True))

    @classmethod
    def _of(cls, subject: Subject, scores: Callable[[Ints | int], Scores]) -> Self:
        positive = subject.positive
        return cls(scores(subject.test.labels), None if positive is None else scores(positive))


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


def figures(subject: Subject, answers: Answers, confidence: float, min_group_size: int) -> Figures:
    risk = 1 - confidence
    by_class = Sums.of(answers.correct, subject.test.labels, len(subject.classes.values))
    by_class = by_class.only(by_class.rows > 0)
    overall = by_class.pooled()
    return Figures(
        accuracy=Accuracy(
            clean=overall.clean_mean[0], private=intervals.level(overall, risk).estimate()
        ),
        accuracy_loss=accuracy_loss(answers, confidence),
        balanced_accuracy=(
            intervals.mean_of_levels(by_class, risk) if len(by_class.rows) > 1 else None
        ),
        groupings={
            partition.name: _grouping(subject, answers, partition, risk, min_group_size)
            for partition in subject.partitions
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


def _grouping(
    subject: Subject, answers: Answers, partition: Partition, risk: float, min_group_size: int
) -> Grouping:
    codes, size = partition.codes, len(partition.values)
    correct = Sums.of(answers.correct, codes, size)
    full, every = correct.rows >= min_group_size, np.ones(size, dtype=bool)
    comparisons = {
        "disparity": _Comparison(correct, _absolute_change, gaps.difference, every),
        "accuracy_ratio": _Comparison(correct, intervals.kept, gaps.ratio, correct.clean_mean > 0),
    }
    selected = recalled = None
    selection_ratio = SelectionRatio()
    if answers.selected is not None:
        selected = Sums.of(answers.selected, codes, size)
        positives = subject.test.labels == subject.positive
        recalled = Sums.of(answers.selected.only(positives), codes[positives], size)
        comparisons["selection_ratio"] = _Comparison(selected, intervals.level, gaps.ratio, every)
        clean = _Comparison(selected.swapped(), intervals.level, gaps.ratio, every)
        selection_ratio = SelectionRatio(
            clean=clean.among(full, risk), private=comparisons["selection_ratio"].among(full, risk)
        )

    changes = intervals.change(correct, risk / max(1, full.sum()))
    groups = [
        _group(partition, group, correct, changes, selected, recalled)
        if full[group]
        else Group(values=list(values), rows=correct.rows[group], small=True)
        for group, values in enumerate(partition.values)
    ]
    names = [group.name for group in groups]
    by_run = ((correct.private - correct.clean) / correct.rows)[:, full]
    return Grouping(
        columns=list(partition.columns),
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


def _group(
    partition: Partition,
    group: int,
    correct: Sums,
    changes: Intervals,
    selected: Sums | None,
    recalled: Sums | None,
) -> Group:
    def means(sums: Sums | None) -> tuple[float | None, float | None]:
        if sums is None or not sums.rows[group]:
            return None, None
        own = sums.only(np.array([group]))
        return own.clean_mean[0], own.private_mean[0]

    accuracy, selection, recall = means(correct), means(selected), means(recalled)
    return Group(
        values=list(partition.values[group]),
        rows=correct.rows[group],
        small=False,
        accuracy_clean=accuracy[0],
        accuracy_private=accuracy[1],
        accuracy_change=changes.estimate(group),
        selection_rate_clean=selection[0],
        selection_rate_private=selection[1],
        recall_clean=recall[0],
        recall_private=recall[1],
    )
