"""Adds up every score of the test rows by group and class: the one input of all metrics.

A stage turns a candidate into `Predictions`. Each `Score` reads a number per row from those, and a
`Tally` holds their sums for everyone and for each grouping. Tallies of separate people add up.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, Self

import numpy as np
from scipy.sparse import csr_array, identity, kron

from ldpaudit.data.already_randomised import Copies
from ldpaudit.data.columns import meaning
from ldpaudit.data.groups import MISSING_GROUP, Partition
from ldpaudit.metrics.ranking import Runs, ScoredRows
from ldpaudit.metrics.sums import Sampling, Scores, Sums, group_totals, stack
from ldpaudit.numerics import Array, Bools, Floats, Ints

Classes = Literal["all", "positive", "negative"]
_WHOLE_PEOPLE = " with whole people"


@dataclass(frozen=True)
class Population:
    """What metrics need to know of the test rows: their labels, groups, weights and people."""

    labels: Ints
    classes: list[str]
    positive: int | None
    partitions: Sequence[Partition] = ()
    weights: Floats | None = None
    copies: Copies | None = None
    persons: Ints | None = None
    """Each row's person. None where the rows are independent."""
    threshold_class: int | None = None
    """The class that a `threshold` selects, where no positive class is named."""

    @property
    def count(self) -> int:
        """The number of rows. Copies of a row count once."""
        return int(self.copies.reported.sum()) if self.copies else len(self.labels)

    def only(self, rows: Ints) -> "Population":
        """The population of some of the rows."""
        partitions = [replace(each, codes=each.codes[rows]) for each in self.partitions]
        weights = None if self.weights is None else self.weights[rows]
        persons = None if self.persons is None else self.persons[rows]
        some = replace(self, labels=self.labels[rows], partitions=partitions, weights=weights)
        return replace(some, copies=self.copies and self.copies.only(rows), persons=persons)

    def merged_classes(self, score: "Score") -> dict[Classes, Ints]:
        """For each set of classes that needs sums of its own, a class per row that merges the set.

        Where one person may be in several classes, the classes' moments do not add up. Each set of
        classes that is read together is then summed again as one class.
        """
        merged: dict[Classes, Ints] = {}
        if self.persons is not None or (self.copies and score.split_by != "label"):
            merged["all"] = np.zeros_like(self.labels)
        if self.persons is not None and self.positive is not None and len(self.classes) > 2:
            negative = (self.positive + 1) % len(self.classes)
            merged["negative"] = np.where(self.labels == self.positive, self.positive, negative)
        return merged


@dataclass(frozen=True)
class Predictions:
    """A candidate's outcome in any stage: each row's clean class, and its chances under privacy."""

    clean: Ints
    """By run and row. Without training there is one run."""
    chance: Callable[[Ints | int], Array]
    """Given one class, or a class for each row, the chance of predicting it, by run and row."""
    trained: bool
    error_bound: Floats | None = None
    asked: Bools | None = None
    """Marks the rows that are asked. It is given where a tally has a plan that asks."""

    @classmethod
    def of_probabilities(cls, clean: Ints, q: Floats, error_bound: Floats | None = None) -> Self:
        """For inference, where `q` holds the probability of each class for each row."""
        return cls(clean[None], lambda c: q[np.arange(len(q)), c][None], False, error_bound)

    @classmethod
    def of_runs(cls, baseline: Ints, private: Ints) -> Self:
        """For training, from the classes predicted by the clean and the private runs."""
        return cls(baseline, lambda c: private == c, True)


@dataclass(frozen=True)
class Score:
    """A row's score is its chance of getting a target class."""

    name: str
    target: Callable[[Population, Predictions], Ints | int | None]
    """Gives the target class, or one for each row. None where the score does not apply."""
    split_by: Literal["label", "prediction"] = "label"
    """The class under which a row is summed: its true one, or the one predicted for it."""


CORRECT = Score("correct", lambda people, _: people.labels)
SELECTED = Score("selected", lambda people, _: people.positive)
THRESHOLDED = Score("over threshold", lambda people, _: people.threshold_class)
SURVIVED = Score("survived", lambda _, p: None if p.trained else p.clean[0], "prediction")
ASKED = Score("asked", lambda *_: None)
"""It has no target class: a row's score is whether it is asked."""


@dataclass(frozen=True)
class Breakdown:
    """One grouping's sums, by group and class. With no columns, everyone is in one group."""

    columns: tuple[str, ...]
    groups: list[tuple[str, ...]]
    classes: list[str]
    positive: str | None
    sums: dict[str, Sums]
    """By score: the classes of the first group, then those of the second, and so on."""
    scored_groups: Ints | None = None
    """The group of each of the tally's scored rows, if it has any."""

    @property
    def names(self) -> list[str]:
        return [" & ".join(values) for values in self.groups]

    @property
    def candidates(self) -> int:
        return next(iter(self.sums.values())).candidates

    def has(self, score: Score) -> bool:
        return score.name in self.sums

    def by_cell(self, score: Score) -> Sums:
        """The sums of each class within each group."""
        return self.sums[score.name]

    def by_group(self, score: Score, classes: Classes = "all") -> Sums:
        """The sums of each group, over its rows of those classes."""
        if (key := (score.name, classes)) not in self._by_group:
            positive = np.array([name == self.positive for name in self.classes])
            wanted = {"all": slice(None), "positive": positive, "negative": ~positive}[classes]
            shape = len(self.groups), len(self.classes)
            cells = self.sums.get(f"{score.name} of {classes}", self.by_cell(score))
            groups = cells.map(
                lambda array: array.reshape(*array.shape[:-1], *shape)[..., wanted].sum(axis=-1)
            )
            # Someone who is in several classes of one group does not tie two groups together.
            whole_groups = self.sums.get(f"{score.name} of all", cells)
            self._by_group[key] = replace(groups, share_people=whole_groups.share_people)
        return self._by_group[key]

    def products_with_whole_people(self) -> Floats:
        """By class, the sum over people of their weight in that class times their whole weight,
        and times their whole weighted chance of a right answer. For the sums of everyone."""
        return self.sums.get(CORRECT.name + _WHOLE_PEOPLE, self.by_cell(CORRECT)).moments[[0, 2]]

    @cached_property
    def _by_group(self) -> dict[tuple[str, Classes], Sums]:
        return {}

    def __add__(self, other: "Breakdown") -> "Breakdown":
        """Groups and classes are matched by name, since separate files may hold different ones."""
        groups, classes = self.groups, self.classes
        if other.groups != groups:
            groups = sorted({*groups, *other.groups}, key=lambda group: list(map(_in_order, group)))
        if other.classes != classes:
            classes = sorted({*classes, *other.classes}, key=_in_order)
        position_of = {group: at for at, group in enumerate(groups)}
        placed, scored, size = [], [], len(groups) * len(classes)
        for part in (self, other):
            positions = np.array([position_of[group] for group in part.groups])
            places = np.add.outer(positions * len(classes), list(map(classes.index, part.classes)))
            placed.append({name: s.placed(places.ravel(), size) for name, s in part.sums.items()})
            if part.scored_groups is not None:
                scored.append(positions[part.scored_groups])
        sums = {score: placed[0][score] + placed[1][score] for score in self.sums}
        scored_groups = np.concatenate(scored) if scored else None
        return replace(self, groups=groups, classes=classes, sums=sums, scored_groups=scored_groups)


def _in_order(text: str) -> tuple[int, float, str]:
    """A sort key that puts numbers first, then text, then missing values."""
    if isinstance(number := meaning(text), int | float):
        return 0, float(number), text
    return 2 if text == MISSING_GROUP else 1, 0.0, text


def _products_with_whole_people(people: Population, persons: Ints, scores: Scores) -> Floats:
    """Like the first three moments by class, but the second factor covers all a person's rows."""
    weights = np.ones(len(persons)) if people.weights is None else people.weights
    count, width = int(persons.max(initial=-1)) + 1, len(people.classes)
    terms = np.ones(len(persons)), *scores.means
    totals = (group_totals(term, persons, count, weights)[..., persons] for term in terms)
    return stack(*(group_totals(total, people.labels, width, weights) for total in totals))


_ByScore = dict[Score, tuple[Scores, Ints]]
"""For each score that applies: its values, and the class under which each row is summed."""


def _score_rows(people: Population, predictions: Predictions, scores: Iterable[Score]) -> _ByScore:
    scored = {}
    for score in scores:
        if (target := score.target(people, predictions)) is not None:
            clean, private = predictions.clean == target, predictions.chance(target)
            values = Scores(clean, private, predictions.trained, predictions.error_bound)
            classes = people.labels if score.split_by == "label" else predictions.clean[0]
            scored[score] = values, classes
    if predictions.asked is not None:
        asked = predictions.asked[None].astype(float)
        scored[ASKED] = Scores(asked, asked, trained=False), people.labels
    return scored


@dataclass(frozen=True)
class Tally:
    """The sums of every score, for one candidate or for several together."""

    everyone: Breakdown
    groupings: list[Breakdown]
    scored: ScoredRows | None = None
    """The model's scores by row, where the metrics that need them are wanted."""
    scored_candidates: Sequence[int] = ()
    """The positions of the candidates whose scores those are."""

    @classmethod
    def of(cls, people: Population, predictions: Predictions, scores: Iterable[Score]) -> Self:
        """Tally one candidate."""
        return cls._summed(people, _score_rows(people, predictions, scores))

    @classmethod
    def of_candidates(
        cls, people: Population, candidates: Iterable[Predictions], scores: Collection[Score]
    ) -> Self:
        """Tally inference candidates together. Only their scores are held at the same time."""
        each = [_score_rows(people, predictions, scores) for predictions in candidates]
        joined = {
            score: (Scores.of_candidates([scored[score][0] for scored in each]), classes)
            for score, (_, classes) in each[0].items()
        }
        return cls._summed(people, joined)

    @classmethod
    def _summed(cls, people: Population, scored: _ByScore) -> Self:
        by_name = {}
        for score, (values, classes) in scored.items():
            by_name[score.name] = values, classes
            for name, merged in people.merged_classes(score).items():
                by_name[f"{score.name} of {name}"] = values, merged
        width = len(people.classes)
        positive = None if people.positive is None else people.classes[people.positive]

        def breakdown(partition: Partition) -> Breakdown:
            first, size = partition.codes * width, len(partition.values) * width
            if (unmixing := partition.unmixing) is not None:
                unmixing = csr_array(kron(unmixing, identity(width), format="csr"))
            sampling = Sampling(people.weights, people.copies, people.persons, unmixing)
            sums = {
                name: Sums.of(values, first + classes, size, sampling)
                for name, (values, classes) in by_name.items()
            }
            if people.persons is not None and not partition.columns and CORRECT.name in sums:
                correct = by_name[CORRECT.name][0]
                products = _products_with_whole_people(people, people.persons, correct)
                sums[CORRECT.name + _WHOLE_PEOPLE] = replace(sums[CORRECT.name], moments=products)
            return Breakdown(partition.columns, partition.values, people.classes, positive, sums)

        everyone = Partition((), [()], np.zeros(len(people.labels), dtype=np.intp))
        return cls(breakdown(everyone), list(map(breakdown, people.partitions)))

    def with_scores(
        self, people: Population, clean: Runs, private: Mapping[int, Runs], **kind: bool
    ) -> "Tally":
        """Add the model's scores by run: the clean ones, and those of some candidates by position.

        `people` are the rows that were scored, which may be a sample of those that were summed.
        `kind` is as for `ScoredRows.of`.
        """
        scored = ScoredRows.of(people, clean, list(private.values()), **kind)
        pairs = zip(self.groupings, people.partitions, strict=True)
        groupings = [replace(sums, scored_groups=partition.codes) for sums, partition in pairs]
        return Tally(self.everyone, groupings, scored, list(private))

    def __add__(self, other: "Tally") -> "Tally":
        groupings = [a + b for a, b in zip(self.groupings, other.groupings, strict=True)]
        # A small file may have no row in the sample that is scored.
        scored = self.scored and other.scored and self.scored + other.scored
        scored = scored or self.scored or other.scored
        candidates = self.scored_candidates or other.scored_candidates
        return Tally(self.everyone + other.everyone, groupings, scored, candidates)
