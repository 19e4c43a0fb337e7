"""The metrics of a model's scores: the area under the ROC curve (AUC), and the Brier score.

The AUC is the chance that a random row of a class outranks a random row of the other classes, with
ties counting a half. Under privacy each row gets one noisy score, so the chance is over the noise
too. That is lower than the AUC of the rows' mean scores, which averages the noise away. With more
than two classes, it is the unweighted mean of each class against the rest. A class of under ten
people is left out of that mean, which would describe them. They still count among the rest.

A row's *placement* is the chance that it is ranked rightly against a random row of the other side.
The AUC is the mean placement of either side, and its variance follows from the placements (DeLong,
DeLong and Clarke-Pearson 1988). A row is on one side only, so it is never compared with itself.

A placement depends on all other rows, so these metrics cannot be summed chunk by chunk as the rest
are. The chunks' scores are joined instead, and ranked together. A group's AUC ranks its rows among
themselves. In training, each metric is the mean of the runs' values.

For the interval of a loss, the placements are paired by row and added up by person. Wilson's limits
then leave room for a person who was not seen, in the class where one person weighs most. That is
cautious where a class is small: even a loss of 0 needs about 220 people of each class to be surely
within 0.02. `python -m tests.metrics.auc_trials` simulates 14 cases 2,000 times each, with rare
classes, an AUC near 1, rare losses, skewed weights, people and training runs. Neither end misses in
more than 1.1% of a case's trials. The interval is 1.2 times as wide as a normal one for 2,000 rows
with a large loss, and up to 7 times for small samples.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np

from ldpaudit.data.groups import FEW_PEOPLE
from ldpaudit.metrics.intervals import Intervals, from_variance, level
from ldpaudit.metrics.sums import Sampling, Scores, Sums, group_totals, weight_skew
from ldpaudit.numerics import Bools, Floats, Ints

if TYPE_CHECKING:
    from ldpaudit.metrics.tally import Population

MOST_SCORES = 5_000_000
"""About the most scores that are held for one candidate, over its rows, classes and runs."""
MOST_SCORED_ROWS = 1_000_000


def score_columns(classes: int) -> int:
    """The number of scores that are kept for each prediction."""
    return 1 if classes == 2 else classes


def most_scored_rows(classes: int, runs: int = 1) -> int:
    """The most test rows that are scored. From a larger test set, people are drawn at random."""
    return max(1, min(MOST_SCORED_ROWS, MOST_SCORES // (score_columns(classes) * runs)))


@dataclass(frozen=True)
class RowScores:
    """The scores that each row can get from one model. A line is one score with its chance."""

    rows: Ints
    """The row of each line, in rising order. Every row has a line."""
    scores: Floats
    """The scores by line and class. Of two classes, only the second's is kept."""
    chances: Floats
    """Those of a row's lines add up to 1."""

    @classmethod
    def of(
        cls, class_scores: Floats, rows: Ints | None = None, chances: Floats | None = None
    ) -> Self:
        """Make them from a model's scores by class. By default, each row has one line."""
        lines, classes = class_scores.shape
        rows = np.arange(lines) if rows is None else rows
        scores = np.ascontiguousarray(class_scores[:, -score_columns(classes) :])
        return cls(rows, scores, np.ones(lines) if chances is None else chances)

    def __add__(self, other: "RowScores") -> "RowScores":
        """The other's rows follow these."""
        return RowScores(
            np.concatenate([self.rows, other.rows + self.rows[-1] + 1]),
            np.concatenate([self.scores, other.scores]),
            np.concatenate([self.chances, other.chances]),
        )

    def expected(self, values: Floats) -> Floats:
        """Turn a value for each line into its expectation for each row."""
        return np.asarray(np.bincount(self.rows, values * self.chances), float)


Runs = Sequence[RowScores]
"""The scores of each training run. Without training there is one run."""


def placements(scores: Floats, in_class: Bools, weights: Floats, groups: Ints) -> Floats:
    """Return the share of the other side, in its group, against which each score is in order.

    A score of the class should be above the others, and any other score below those of the class.
    In each group, the `weights` of each side must add up to 1, or all be 0.
    """
    order = np.argsort(scores)
    # NumPy sorts small integers in linear time.
    order = order[np.argsort(groups[order].astype(np.min_scalar_type(groups.max())), kind="stable")]
    is_new = np.ones(len(order), dtype=bool)
    in_order = scores[order]
    is_new[1:] = (in_order[1:] != in_order[:-1]) | (np.diff(groups[order]) != 0)
    tie_of, group_of_tie = np.empty_like(order), groups[order[is_new]]
    tie_of[order] = np.cumsum(is_new) - 1

    def share_below(side: Bools) -> Floats:
        tied = np.bincount(tie_of, weights * side)
        whole = np.bincount(group_of_tie, tied)
        return (np.cumsum(tied) - tied / 2 - (np.cumsum(whole) - whole)[group_of_tie])[tie_of]

    return np.where(in_class, share_below(~in_class), 1 - share_below(in_class))


@dataclass(frozen=True)
class _Ranking:
    """How well one model ranks the rows of each group."""

    by_run: Floats
    """The AUC, by run and group."""
    influence: Floats
    """What each row adds to the error of its group's AUC, averaged over the runs."""


@dataclass(frozen=True)
class ScoredRows:
    """Test rows with their clean scores, and their noisy scores under some candidates.

    Each metric comes as `Intervals` by candidate and group. Everyone is in one group, unless `by`
    gives others.
    """

    labels: Ints
    weights: Floats
    persons: Ints
    groups: Ints
    clean: Runs
    private: Sequence[Runs]
    """By candidate."""
    trained: bool = False
    are_probabilities: bool = True
    """Scores that only rank have no Brier score."""

    @classmethod
    def of(cls, people: "Population", clean: Runs, private: Sequence[Runs], **kind: bool) -> Self:
        """Put the scores with the labels, weights and people of their rows.

        `kind` may set `trained` and `are_probabilities`.
        """
        count = len(people.labels)
        weights = np.ones(count) if people.weights is None else people.weights
        persons = np.arange(count) if people.persons is None else people.persons
        groups = np.zeros(count, dtype=np.intp)
        return cls(people.labels, weights, persons, groups, clean, private, **kind)

    def __add__(self, other: "ScoredRows") -> "ScoredRows":
        """Join the rows of separate people."""

        def joined(first: Runs, second: Runs) -> Runs:
            return list(map(RowScores.__add__, first, second))

        return replace(
            self,
            labels=np.concatenate([self.labels, other.labels]),
            weights=np.concatenate([self.weights, other.weights]),
            persons=np.concatenate([self.persons, other.persons + self.persons.max() + 1]),
            groups=np.concatenate([self.groups, other.groups]),
            clean=joined(self.clean, other.clean),
            private=list(map(joined, self.private, other.private)),
        )

    def by(self, groups: Ints) -> "ScoredRows":
        """The same rows, to be measured within these groups, which are numbered with no gaps."""
        return replace(self, groups=groups)

    @cached_property
    def _size(self) -> int:
        return int(self.groups.max()) + 1

    @cached_property
    def _classes(self) -> range:
        """The class of each column of the scores."""
        columns = self.clean[0].scores.shape[1]
        return range(1, 2) if columns == 1 else range(columns)

    def _total(self, values: Floats) -> Floats:
        return group_totals(values, self.groups, self._size)

    @cached_property
    def _members(self) -> tuple[Ints, Ints]:
        """Number each person within each group. Gives each number's group, and each row's."""
        pairs, member_of = np.unique(self.persons * self._size + self.groups, return_inverse=True)
        return pairs % self._size, member_of

    @cached_property
    def people(self) -> Ints:
        """The number of people in each group."""
        return np.bincount(self._members[0])

    @cached_property
    def _cells(self) -> tuple[Ints, Ints]:
        """List each member once for each of their classes, and number that group and class."""
        (group_of, member_of), width = self._members, self._classes.stop
        members, labels = np.divmod(np.unique(member_of * width + self.labels), width)
        return members, group_of[members] * width + labels

    @cached_property
    def _class_sizes(self) -> Ints:
        """The number of people, by group and class."""
        sizes = np.bincount(self._cells[1], minlength=self._size * self._classes.stop)
        return sizes.reshape(self._size, -1)

    def _shares(self, label: int) -> Floats:
        """Each row's share of its side in its group, for one class against the rest.

        It is 0 in a group that has under ten people of the class, or nobody on the other side.
        """
        sides = 2 * self.groups + (self.labels == label)
        totals = group_totals(self.weights, sides, 2 * self._size)
        has_both = (totals[::2] > 0) & (totals[1::2] > 0)
        is_ranked = has_both & (self._class_sizes[:, label] >= FEW_PEOPLE)
        return self.weights / totals[sides] * is_ranked[self.groups]

    @cached_property
    def _ranked_classes(self) -> Floats:
        """For each group, the number of classes whose AUCs are averaged; at least 1."""
        return np.maximum(np.rint(self._total(self._summed_shares) / 2), 1)

    @cached_property
    def _summed_shares(self) -> Floats:
        return sum(map(self._shares, self._classes), np.zeros(len(self.labels)))

    @cached_property
    def _leverage(self) -> Floats:
        """For each group, how much one more person could move the AUC, in the worst ranked class.

        A person's leverage is the most that their rows can add to the AUC. The typical one in a
        class is Kish's mean, Σl²/Σl, raised for skewed weights as in `weight_skew`.
        """
        (group_of, member_of), (members, cells) = self._members, self._cells
        by_member = np.bincount(member_of, self._summed_shares) / self._ranked_classes[group_of]
        sizes = self._class_sizes
        powers = [group_totals(by_member[members] ** k, cells, sizes.size) for k in (1, 2, 3)]
        with np.errstate(invalid="ignore"):  # A group may lack a class.
            leverage = np.nan_to_num(powers[1] / powers[0] * weight_skew(*powers))
        return np.asarray((leverage.reshape(sizes.shape) * (sizes >= FEW_PEOPLE)).max(axis=1))

    @property
    def has_auc(self) -> Bools:
        """Marks the groups in which two classes have ten people, as an AUC describes both."""
        return np.asarray((self._class_sizes >= FEW_PEOPLE).sum(axis=1) >= 2)

    @property
    def share_left_out(self) -> Floats:
        """For each group, the share of its classes that have too few people to be ranked."""
        sizes = self._class_sizes
        return np.asarray(1 - (sizes >= FEW_PEOPLE).sum(axis=1) / (sizes > 0).sum(axis=1))

    def _rank(self, runs: Runs) -> _Ranking:
        by_run, influence = np.zeros((len(runs), self._size)), np.zeros(len(self.labels))
        for column, label in enumerate(self._classes):
            shares, in_class = self._shares(label), self.labels == label
            for auc, run in zip(by_run, runs, strict=True):
                lines = in_class[run.rows], shares[run.rows] * run.chances, self.groups[run.rows]
                placed = run.expected(placements(run.scores[:, column], *lines))
                auc += (of_class := self._total(shares * placed * in_class))
                influence += shares * (placed - of_class[self.groups]) / len(runs)
        classes = self._ranked_classes
        return _Ranking(np.clip(by_run / classes, 0, 1), influence / classes[self.groups])

    @cached_property
    def _rankings(self) -> list[_Ranking]:
        """The clean scores' ranking, and then each candidate's."""
        return list(map(self._rank, [self.clean, *self.private]))

    def _intervals(self, rankings: list[_Ranking], lowest: float, alpha: float) -> Intervals:
        """The intervals of AUCs or their differences, which lie between `lowest` and 1."""
        group_of, member_of = self._members
        by_run = np.stack([ranking.by_run for ranking in rankings], axis=1)
        by_member = np.array([np.bincount(member_of, ranking.influence) for ranking in rankings])
        variance = group_totals(by_member**2, group_of, self._size)
        return from_variance(by_run, variance, self._leverage, lowest, self.trained, alpha)

    @property
    def clean_auc(self) -> Floats:
        """By group."""
        return self._rankings[0].by_run.mean(axis=0)

    def auc(self, alpha: float) -> Intervals:
        """The AUC under privacy."""
        return self._intervals(self._rankings[1:], 0, alpha)

    def auc_loss(self, alpha: float) -> Intervals:
        """The clean AUC minus the private one, paired by row and by run."""
        clean, *private = self._rankings
        losses = [_Ranking(clean.by_run - p.by_run, clean.influence - p.influence) for p in private]
        return self._intervals(losses, -1, alpha)

    @property
    def _most_error(self) -> int:
        """The worst Brier score. As in scikit-learn, it is 1 for two classes and 2 for more."""
        return min(len(self._classes), 2)

    @cached_property
    def _errors(self) -> Sums:
        """The sums of each row's expected squared error, as a share of the worst possible."""

        def errors(run: RowScores) -> Floats:
            truth = self.labels[run.rows, None] == np.array(self._classes)
            return run.expected(((run.scores - truth) ** 2).sum(axis=1)) / self._most_error

        clean = np.array(list(map(errors, self.clean)))
        private = np.stack([list(map(errors, runs)) for runs in self.private], axis=1)
        sampling = Sampling(self.weights, persons=self.persons)
        return Sums.of(Scores(clean, private, self.trained), self.groups, self._size, sampling)

    @property
    def clean_brier(self) -> Floats:
        """By group."""
        return self._errors.clean_mean[0] * self._most_error

    def brier(self, alpha: float) -> Intervals:
        """The Brier score under privacy."""
        share, most = level(self._errors, alpha), self._most_error
        return Intervals(share.value * most, share.lower * most, share.upper * most)
