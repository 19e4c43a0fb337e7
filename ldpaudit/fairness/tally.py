"""A candidate's sums by class and by group. Tallies of separate rows add up to that of them all."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from ldpaudit.arrays import Floats, Ints
from ldpaudit.data.groups import MISSING_GROUP
from ldpaudit.data.values import as_text, meaning
from ldpaudit.fairness.sums import Scores, Sums
from ldpaudit.subject import Subject


@dataclass(frozen=True)
class Answers:
    """What both stages end in: per row, the chance of the right class and of the positive one."""

    correct: Scores
    selected: Scores | None
    survived: Scores | None = None
    """In inference, the chance of the clean prediction: the utility."""

    @classmethod
    def of_inference(cls, subject: Subject, q: Floats, slack: float = 0.0) -> Self:
        def scores(target: Ints | int) -> Scores:
            private = q[np.arange(len(q)), target]
            return Scores(
                (subject.clean == target)[None], private[None], trained=False, slack=slack
            )

        return replace(cls._of(subject, scores), survived=scores(subject.clean))

    @classmethod
    def of_training(cls, subject: Subject, baseline: Ints, private: Ints) -> Self:
        """From predictions by run and row."""
        return cls._of(subject, lambda c: Scores(baseline == c, private == c, trained=True))

    @classmethod
    def _of(cls, subject: Subject, scores: Callable[[Ints | int], Scores]) -> Self:
        positive = subject.positive
        return cls(scores(subject.test.labels), None if positive is None else scores(positive))


@dataclass(frozen=True)
class GroupSums:
    columns: tuple[str, ...]
    values: list[tuple[str, ...]]
    correct: Sums
    selected: Sums | None = None
    recalled: Sums | None = None
    survived: Sums | None = None

    def __add__(self, other: "GroupSums") -> "GroupSums":
        """Groups are matched by name, since files that are read apart hold different ones."""
        values = self.values
        if other.values != values:
            values = sorted(dict.fromkeys([*values, *other.values]), key=_group_order)
        place = {value: position for position, value in enumerate(values)}

        def added(mine: Sums | None, theirs: Sums | None) -> Any:
            if mine is None or theirs is None:
                return None
            if other.values == self.values:
                return mine + theirs
            own, their = ([place[value] for value in part.values] for part in (self, other))
            return mine.placed(own, len(values)) + theirs.placed(their, len(values))

        pairs = (
            (self.correct, other.correct),
            (self.selected, other.selected),
            (self.recalled, other.recalled),
            (self.survived, other.survived),
        )
        return GroupSums(self.columns, values, *(added(*pair) for pair in pairs))


def _group_order(values: tuple[str, ...]) -> list[tuple[int, float, str]]:
    """Numbers, then text, then the missing."""
    keys = []
    for text in values:
        number = meaning(text)
        is_number = isinstance(number, int | float)
        keys.append(
            (2 if text == MISSING_GROUP else int(not is_number), number if is_number else 0, text)
        )
    return keys  # type: ignore[return-value]


@dataclass(frozen=True)
class Tally:
    by_class: GroupSums
    groupings: list[GroupSums]

    @classmethod
    def of(cls, subject: Subject, answers: Answers) -> Self:
        # A function's classes are the labels, which one file may hold as 1 and another as 1.0.
        labels, classes = subject.test.labels, [(as_text(v),) for v in subject.classes.values]
        by_class = GroupSums((), list(classes), Sums.of(answers.correct, labels, len(classes)))
        groupings = []
        for partition in subject.partitions:
            codes, size = partition.codes, len(partition.values)
            correct = Sums.of(answers.correct, codes, size)
            selected = recalled = survived = None
            if answers.selected:
                positives = labels == subject.positive
                selected = Sums.of(answers.selected, codes, size)
                recalled = Sums.of(answers.selected.only(positives), codes[positives], size)
            if answers.survived:
                survived = Sums.of(answers.survived, codes, size)
            groupings.append(
                GroupSums(
                    partition.columns, partition.values, correct, selected, recalled, survived
                )
            )
        return cls(by_class, groupings)

    def __add__(self, other: "Tally") -> "Tally":
        pairs = zip(self.groupings, other.groupings, strict=True)
        return Tally(self.by_class + other.by_class, [mine + theirs for mine, theirs in pairs])
