"""The gate's limits as linear constraints on the design rows' scores.

They only steer. The gate itself judges the plan, on other rows, so the widths here are rough.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import permutations
from typing import Literal

import numpy as np
from scipy import sparse
from scipy.special import ndtri

from ldpaudit.attach.subject import Subject
from ldpaudit.gate.findings import BELOW_MAJORITY
from ldpaudit.gate.limits import Gate
from ldpaudit.gate.scope import binding_groupings
from ldpaudit.metrics.catalogue.recall import RECALL_LOSS
from ldpaudit.metrics.metric import Evidence
from ldpaudit.numerics import Array, Bools, Floats, Ints

Score = Literal["survived", "correct", "selected"]
Scores = dict[Score, Array]
"""By design row and response, the chance of the clean class, the true one, and the positive one."""

_MOST_GROUPS = 10
_FEWEST_TO_STEER = 100
"""A plan steered by a smaller class of a group fits those rows, and does worse on others."""
_MUST, _SHOULD = 20.0, 0.3


@dataclass(frozen=True)
class Constraint:
    """The sum of `weights` times the rows' scores is to be at least `bound`."""

    score: Score
    weights: sparse.csr_array
    bound: float
    width: float
    """The unit of its margin: about how far its interval will reach."""
    penalty: float = 0.0
    """The cost of missing it by one width; 0 for a target."""


class Constraints:
    def __init__(
        self, subject: Subject, gate: Gate | None, evidence: Evidence, judging_rows: int
    ) -> None:
        self._subject, self._evidence = subject, evidence
        self._judged_per_row = judging_rows / len(subject.test)
        self._everyone = np.ones(len(subject.test), dtype=bool)
        self._right = subject.clean == subject.test.labels
        targets = list(self._targets(gate)) if gate else []
        utility = self._mean(self._everyone)
        self.average = Constraint("survived", _row(utility), 0.0, 0.01)
        """The one target where the gate has none, and otherwise what settles ties."""
        others = list(self._others(gate)) if gate else []
        # A plan for a given ε has no targets, and then the average alone steers it.
        targets += self._advisory(gate) if gate and targets else ()
        self.all = [*(targets or [self.average]), *others]
        self.count_of_targets = len(targets) or 1
        self.bounds, self.widths, self.penalties = (
            np.array([getattr(own, name) for own in self.all])
            for name in ("bound", "width", "penalty")
        )
        self._by_score = {
            score: (places, sparse.vstack([self.all[place].weights for place in places], "csr"))
            for score in dict.fromkeys(own.score for own in self.all)
            if (places := [i for i, own in enumerate(self.all) if own.score == score])
        }

    def scores(self, labels: Ints) -> Scores:
        """From the classes predicted by row and response."""
        subject = self._subject
        wanted = {
            "survived": subject.clean,
            "correct": subject.test.labels,
            "selected": subject.positive,
        }
        names: list[Score] = ["survived", *self._by_score]
        return {n: (labels == np.reshape(wanted[n], (-1, 1))).astype(np.float32) for n in names}  # type: ignore[arg-type]

    def margins(self, by_row: Scores) -> Floats:
        """In widths, from each row's scores."""
        found = np.empty(len(self.all))
        for score, (places, weights) in self._by_score.items():
            found[places] = weights @ by_row[score]
        return (found - self.bounds) / self.widths

    def gains(self, scores: Scores, prices: Floats) -> Floats:
        """By row and response, what is gained at these prices for each constraint's margin."""
        worth = prices / self.widths
        each = (
            (worth[p] @ weights)[:, None] * scores[s] for s, (p, weights) in self._by_score.items()
        )
        return sum(each, np.zeros(scores["survived"].shape))

    def _mean(self, rows: Bools) -> Floats:
        weights = self._subject.weights * rows
        return weights / weights.sum()

    def _reach(self, mean: Floats, variance: float) -> float:
        rows, z = self._judged_per_row / (mean**2).sum(), -ndtri(self._evidence.alpha / 2)
        return float(z * np.sqrt(variance / rows) + (z * z + 1) / (2 * rows))

    def _target(
        self, score: Score, rows: Bools, bound: float, best: float, reaches: float = 1
    ) -> Constraint:
        """`best` is the figure with no privacy. The bound is cleared by so many `reaches`."""
        mean, room = self._mean(rows), max(best - bound, 0.002)
        reach = min(self._reach(mean, 0.5 * min(room, 0.25)), 0.7 * room)
        return Constraint(score, _row(mean), bound + reaches * reach, reach)

    def _of_each(self, codes: Ints, within: Bools) -> list[Bools]:
        return [within & (codes == code) for code in np.unique(codes[within])]

    def _full_size(self, groups: list[Bools]) -> list[Bools]:
        least = self._evidence.min_group_size / self._judged_per_row
        return [
            rows
            for rows in groups
            if rows.sum() >= max(least, 10) and self._subject.weights @ rows > 0
        ]

    def _groupings(self, gate: Gate) -> Iterator[list[Bools]]:
        partitions = self._subject.partitions
        binding = binding_groupings(gate, [own.columns for own in partitions])
        for own in (own for own in partitions if frozenset(own.columns) in binding):
            largest = np.argsort(-np.bincount(own.codes), kind="stable")[:_MOST_GROUPS]
            yield self._full_size([own.codes == code for code in largest])

    def _accuracy(self, rows: Bools) -> float:
        return float(self._mean(rows) @ self._right)

    def _targets(self, gate: Gate) -> Iterator[Constraint]:
        subject, everyone = self._subject, self._everyone
        labels, accuracy = subject.test.labels, self._accuracy(everyone)
        if gate.min_utility is not False:
            yield self._target("survived", everyone, gate.min_utility, 1)
        if gate.min_class_utility is not False:
            for rows in self._of_each(subject.clean, everyone):
                yield self._target("survived", rows, gate.min_class_utility, 1)
        if gate.max_accuracy_loss is not False:
            yield self._target("correct", everyone, accuracy - gate.max_accuracy_loss, accuracy)
        if (least := gate.min_accuracy) is not False:
            majority = np.bincount(labels, self._mean(everyone)).max()
            yield self._target(
                "correct", everyone, majority if least == "majority" else least, accuracy
            )
        if RECALL_LOSS in gate.targets():
            groups = [rows for grouping in self._groupings(gate) for rows in grouping]
            cells = self._full_size([own for rows in groups for own in self._of_each(labels, rows)])
            for rows in (*self._of_each(labels, everyone), *cells):
                recall = self._accuracy(rows)
                yield self._target("correct", rows, recall - gate.max_recall_loss, recall)
        if gate.min_worst_utility is not False:
            each = sparse.eye_array(len(labels), format="csr")
            for row in range(len(labels)):
                yield Constraint("survived", each[[row]], gate.min_worst_utility + 0.005, 0.01)

    def _other(
        self, score: Score, weights: Floats, bound: float, room: float, variance: float
    ) -> Iterator[Constraint]:
        """It must not fail, and should pass where its interval leaves room for that."""
        reach = self._reach(weights, variance)
        yield Constraint(score, _row(weights), bound - reach / 2, reach, _MUST)
        if reach < room:
            yield Constraint(score, _row(weights), bound + reach, reach, _SHOULD)

    def _advisory(self, gate: Gate) -> Iterator[Constraint]:
        """The limits that are judged on estimates: the default one on recall, and the accuracy of
        the majority class. Half a reach allows for the judging rows being others."""
        subject, everyone = self._subject, self._everyone
        labels, bounds = subject.test.labels, []
        if gate.is_advisory(RECALL_LOSS):
            limit = gate.limit(RECALL_LOSS)
            groups = [rows for grouping in self._groupings(gate) for rows in grouping]
            cells = [cell for rows in groups for cell in self._of_each(labels, rows)]
            steering = [cell for cell in cells if cell.sum() >= _FEWEST_TO_STEER]
            steering += self._of_each(labels, everyone)
            bounds = [
                (rows, self._accuracy(rows) - limit) for rows in steering if subject.weights @ rows
            ]
        majority = np.bincount(labels, self._mean(everyone)).max()
        if BELOW_MAJORITY.code not in gate.accept and self._accuracy(everyone) > majority:
            bounds.append((everyone, majority))
        for rows, bound in bounds:
            yield self._target("correct", rows, bound, self._accuracy(rows), reaches=0.5)

    def _others(self, gate: Gate) -> Iterator[Constraint]:
        subject = self._subject
        classes = self._of_each(subject.test.labels, self._everyone)
        if gate.better_than_chance and len(classes) > 1:
            balanced = np.mean(list(map(self._mean, classes)), axis=0)
            room = balanced @ self._right - 1 / len(classes)
            yield from self._other("correct", balanced, 1 / len(classes), room, 0.1)
        is_positive = subject.test.labels == subject.positive
        for groups in self._groupings(gate):
            for one, other in permutations(map(self._mean, groups), 2):
                if (limit := gate.max_disparity) is not False:
                    # Holding the changes together holds their sizes together too.
                    yield from self._other(
                        "correct", one - other, (one - other) @ self._right - limit, limit, 0.05
                    )
                clean = one @ self._right, other @ self._right
                if (limit := gate.min_accuracy_ratio) is not False and all(clean):
                    yield from self._other(
                        "correct", one / clean[0] - limit * other / clean[1], 0, 1 - limit, 0.05
                    )
                if (limit := gate.min_selection_ratio) is not False:
                    rate = other @ (subject.clean == subject.positive)
                    yield from self._other(
                        "selected", one - limit * other, 0, (1 - limit) * rate, 0.15
                    )
            for limit, rows in (
                (gate.max_recall_gap, is_positive),
                (gate.max_false_positive_gap, ~is_positive),
            ):
                means = map(self._mean, self._full_size([own & rows for own in groups]))
                for one, other in permutations(means, 2) if limit is not False else ():
                    yield from self._other("selected", one - other, -limit, limit, 0.15)


def _row(weights: Floats) -> sparse.csr_array:
    return sparse.csr_array(weights[None])
