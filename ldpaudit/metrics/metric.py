"""How a metric is declared: one `Metric` value in a module of `catalogue/`.

The declaration says how to measure the metric, where a result stores it, which gate key limits it,
and how that limit steers the design of a plan. The gate, the command line, both searches, `compare`
and the report read the declarations, so a new metric needs no change to them.

Steering works through a linear program. Under a plan, a row's expected score (such as its chance
of a correct answer) is linear in the plan's probabilities. A metric therefore states its limit as
`Constraint`s on weighted sums of the design rows' scores, which `DesignSample` helps to build. The
constraints only steer. The gate judges each plan on other rows, so rough ones cost ε but never give
a pass that was not earned.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Protocol

import numpy as np
from scipy.sparse import csr_array
from scipy.special import ndtri

from ldpaudit.metrics.ranking import ScoredRows
from ldpaudit.metrics.tally import CORRECT, Breakdown, Score
from ldpaudit.numerics import Array, Bools, Floats, Ints
from ldpaudit.schema.candidates import Candidate, Grouping
from ldpaudit.schema.estimate import Estimate, Record, SmallGroupGap
from ldpaudit.schema.options import ShareLimit
from ldpaudit.schema.result import Direction, Setup

_ABSENT = object()
_FAILURE_PENALTY, _INCONCLUSIVE_PENALTY = 20.0, 0.3

Estimates = Sequence[Estimate | None]
"""One for each candidate of a tally. None where the metric is undefined."""
SmallGaps = Sequence[SmallGroupGap | None]
"""One for each candidate. None unless a small group or a rare class decides the value."""


@dataclass(frozen=True)
class Evidence:
    """How much evidence an audit asks for before it states a value."""

    alpha: float
    """One minus the confidence of its intervals."""
    min_group_size: int
    """The fewest people that a group needs for a required check."""


class GroupMeasure(Protocol):
    """Combines the groups of one grouping into one number, such as their largest gap."""

    def __call__(self, sums: Breakdown, evidence: Evidence) -> Estimates:
        """Measure it over the groups of full size."""

    def small_group_gap(self, sums: Breakdown, evidence: Evidence) -> SmallGaps:
        """Measure it with the small groups too."""


FromClassScores = Callable[[Floats, Floats, Floats, Array], Array]
"""A score of the design rows that follows from the model's class scores, and not from its answers.

It takes the rows' weights, each row's probability of truly being in each class, the clean scores by
row and class, and the scores by row, response and class. It gives a value by row and response.
"""
RowScore = Score | FromClassScores


@dataclass(frozen=True)
class Constraint:
    """A demand on a plan: the design rows' scores, times `weights`, add up to `bound` or more."""

    score: RowScore
    weights: csr_array
    """One row, with an entry for each design row."""
    bound: float
    width: float
    """The unit in which its margin is counted: about half the width of the gate's interval."""
    penalty: float = 0.0
    """The cost of missing it by one width. It is 0 for a target, whose margin is maximised."""


@dataclass(frozen=True)
class DesignSample:
    """The rows that design a plan, as a metric sees them when it states its constraints.

    A set of rows, such as a group or a class, is a boolean mask over the design rows.
    """

    labels: Ints
    clean: Ints
    """The class that the model predicts for each row with no noise."""
    weights: Floats
    positive: int | None
    groupings: list[list[Bools]]
    """For each grouping that must pass, its largest groups."""
    evidence: Evidence
    judged_per_row: float
    """The number of people who will judge the plan, for each design row."""

    @cached_property
    def everyone(self) -> Bools:
        return np.ones(len(self.labels), dtype=bool)

    @cached_property
    def is_correct(self) -> Bools:
        """Marks the rows that the model gets right with no noise."""
        return self.clean == self.labels

    @property
    def majority(self) -> float:
        """The accuracy of always answering the commonest class."""
        return np.bincount(self.labels, self.mean(self.everyone)).max()

    def mean(self, rows: Bools) -> Floats:
        """Return the weights that average a score over these rows."""
        weights = self.weights * rows
        return weights / weights.sum()

    def accuracy(self, rows: Bools) -> float:
        """Return the model's accuracy on these rows, with no noise."""
        return float(self.mean(rows) @ self.is_correct)

    def by_class(self, rows: Bools) -> list[Bools]:
        """Split these rows by their true class."""
        return [rows & (self.labels == label) for label in np.unique(self.labels[rows])]

    def is_full_size(self, rows: Bools) -> bool:
        """Whether the judging rows should hold enough rows like these for a required check."""
        fewest = max(self.evidence.min_group_size / self.judged_per_row, 10)
        return bool(rows.sum() >= fewest and self.weights @ rows > 0)

    def target(
        self, score: RowScore, rows: Bools, bound: float, best: float, widths: float = 1
    ) -> Constraint:
        """Ask that the mean score of these rows is surely at least `bound`.

        `best` is that mean with no noise. The gate passes only a whole interval, so the bound is
        raised by `widths` times the expected half-width of that interval.
        """
        mean, room = self.mean(rows), max(best - bound, 0.002)
        width = min(self._half_width(mean, 0.5 * min(room, 0.25)), 0.7 * room)
        return Constraint(score, csr_array(mean[None]), bound + widths * width, width)

    def guard(
        self, score: Score, weights: Floats, bound: float, room: float, variance: float
    ) -> Iterator[Constraint]:
        """Ask that a weighted sum of scores is at least `bound`, for a limit that is no target.

        Failing the limit is costly. Leaving it inconclusive costs a little, provided that the
        interval fits in the `room` that the limit leaves. `variance` is a guess, for one row.
        """
        width, row = self._half_width(weights, variance), csr_array(weights[None])
        yield Constraint(score, row, bound - width / 2, width, _FAILURE_PENALTY)
        if width < room:
            yield Constraint(score, row, bound + width, width, _INCONCLUSIVE_PENALTY)

    def _half_width(self, weights: Floats, variance: float) -> float:
        """Estimate how far the gate's interval for this weighted sum will reach from its value."""
        rows, z = self.judged_per_row / (weights**2).sum(), -ndtri(self.evidence.alpha / 2)
        return float(z * np.sqrt(variance / rows) + (z * z + 1) / (2 * rows))


@dataclass(frozen=True, kw_only=True)
class Metric:
    """The declaration of one metric. Its fields fall into five sections, marked below."""

    # What it is called.
    name: str
    words: str
    """Its name within a sentence."""
    heading: str = ""
    """The heading of its column in the report. By default it is `words`, with a capital."""
    detail: str = ""
    """A few words that go under that heading."""
    definition: str
    """For `--help`, the schemas and the manual."""

    # How it is measured and stored.
    score: Score = CORRECT
    """The score of each row that it is computed from."""
    overall: Callable[[Breakdown, Evidence], Estimates] | None = None
    """Computes each candidate's value from the sums over all rows."""
    of_scores: Callable[[ScoredRows, Evidence], Estimates] | None = None
    """Computes it from the model's scores instead, for the candidates that have those."""
    by_groups: GroupMeasure | None = None
    """Computes a grouping's value from the sums of its groups."""
    without_privacy: GroupMeasure | None = None
    """Does so for the clean predictions. The two are then stored as `clean` and `private`."""
    clean_overall: Callable[[Candidate], float | None] = lambda _: None
    """Gives a candidate's value with no noise, if the model alone can break a limit on it."""
    by_class: bool = False
    """Whether it leaves out a class that is rare in a group, which gets an advisory check."""
    stored_for: Literal["candidate", "grouping"] | None = None
    """Where it is stored, for a metric that a stage or the gate computes in its own way."""
    is_worst_row: bool = False
    """Whether it is the lowest utility of any test row, which no sum over rows can give."""
    stored_as: str = ""
    """Its dotted path in a candidate or a grouping, where that is not its name."""
    stages: tuple[str, ...] | None = None
    """The stages that have it, or None for all."""
    needs_positive: bool = False
    section: str | None = "accuracy"
    """The section of the report that shows it. The one on accuracy gives each metric a column."""

    # How the gate limits it.
    key: str = ""
    """The gate's key. It is empty for a metric that has no limit."""
    comparison: Direction = "at least"
    """The side of a limit that passes. For a key that starts with "max_", it is "at most"."""
    default: float | bool | Literal["auto"] = False
    """The key's default value. False means that the limit is off."""
    auto_limit: float | None = None
    """The limit of the advisory check that the value "auto" stands for."""
    per_collection: bool = False
    """Whether it adds up over a person's collections, in which case the limit is on the sum."""
    limit_type: Any = ShareLimit
    """The pydantic type that validates the key's value."""
    threshold: Callable[[Any, Setup, Candidate], float] = lambda limit, *_: limit
    """Turns the key's value into the number that the metric is compared with."""
    stand_in: Callable[[Any, Candidate], "Metric | None"] = lambda *_: None
    """Gives the metric that is judged in its place under that value, if there is one."""

    # How its limit steers the searches.
    is_target: bool = False
    """Whether a limit on it starts a search for the least ε, which must then pass that limit."""
    constraints: Callable[[DesignSample, Any], Iterable[Constraint]] = lambda *_: ()
    """States the limit for the designer, given the key's value as the user wrote it."""
    pair_constraints: Callable[..., Iterable[Constraint]] = lambda *_: ()
    """Does so for a limit on a gap. It also takes the rows of each of an ordered pair of groups."""
    steering_order: int = 0
    """Lower goes first in the linear program. The order settles ties, so seeded plans follow it."""

    # What is said beside a check of it.
    explain_grouping: Callable[[Grouping], str] = lambda _: ""
    """Explains a grouping's value, in a sentence that names the groups which decide it."""
    explain_candidate: Callable[[Any], str] = lambda _: ""
    """Explains a candidate's value, in a sentence."""
    if_undefined: str = "The test rows leave it undefined."
    if_inconclusive: str | None = None
    """What would settle an inconclusive check, where more rows would not."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "heading", self.heading or self.words[0].upper() + self.words[1:])
        if self.key.startswith("max_"):
            object.__setattr__(self, "comparison", "at most")

    @property
    def of_candidates(self) -> bool:
        """Whether each candidate has a value of it over all rows."""
        return bool(self.overall or self.of_scores) or self.stored_for == "candidate"

    @property
    def of_groupings(self) -> bool:
        """Whether each grouping of a candidate has a value of it."""
        return bool(self.by_groups) or self.stored_for == "grouping"

    @property
    def needs_scores(self) -> bool:
        """Whether it needs the model's probabilities, and not only its answers."""
        return self.of_scores is not None

    @property
    def uses_labels(self) -> bool:
        """Whether its score is summed by true class, and not by the clean prediction."""
        return self.score.split_by == "label"

    def applies_to(self, stage: str) -> bool:
        return self.stages is None or stage in self.stages

    def judged_by(self, limit: Any, candidate: Candidate) -> "Metric":
        """Return the metric that the gate holds against this limit: itself, or its stand-in."""
        return self.stand_in(limit, candidate) or self

    def judged_estimate(self, record: Record, setup: Setup) -> Estimate | None:
        """Return the estimate that is held against the limit, from a candidate or a grouping."""
        estimate = self.read(record)
        if estimate and self.per_collection:
            # Rounded, so that three collections at 0.1 meet a limit of 0.3.
            return Estimate.exact(round(estimate.value * setup.collections, 10))
        return estimate

    def path(self, *, clean: bool = False) -> list[str]:
        """Return the keys that lead from a stored candidate or grouping to its value."""
        side = ["clean" if clean else "private"] if self.without_privacy else []
        return [*(self.stored_as or self.name).split("."), *side]

    def read(self, record: Record, *, clean: bool = False) -> Estimate | None:
        """Return its value in a candidate or a grouping; None if undefined or not stored."""
        value = self._find(record, clean)
        if isinstance(value, float):
            return Estimate.exact(value)
        return value if isinstance(value, Estimate) else None

    def _find(self, record: Record, clean: bool = False) -> Any:
        value: Any = record
        for key in self.path(clean=clean):
            value = getattr(value, key, _ABSENT)
        return value

    def is_stored_in(self, record: Record) -> bool:
        """Whether a candidate or a grouping has an entry for it, even an undefined one."""
        if self.needs_scores:
            return getattr(record, "scored_rows", None) is not None
        return self._find(record) is not _ABSENT
