"""The record that declares a figure. The gate's key, the flag, the stored value and the report's
column all follow from it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from ldpaudit.metrics.tally import CORRECT, Breakdown, Score
from ldpaudit.schema.candidates import Candidate, Grouping, SmallGroupGap
from ldpaudit.schema.estimate import Estimate, Record
from ldpaudit.schema.options import ShareLimit
from ldpaudit.schema.result import Comparison, Setup

_ABSENT = object()

Estimates = Sequence[Estimate | None]
"""One for each candidate of a tally. None where the metric is undefined."""


@dataclass(frozen=True)
class Evidence:
    """How much it takes to state a figure."""

    alpha: float
    """One minus the confidence."""
    min_group_size: int


class GroupMeasure(Protocol):
    """How the groups of a grouping combine into one figure."""

    def __call__(self, sums: Breakdown, evidence: Evidence) -> Estimates:
        """Over the full-size groups."""

    def small_group_gap(
        self, sums: Breakdown, evidence: Evidence
    ) -> Sequence[SmallGroupGap | None]:
        """Over the small groups too, where one of them is behind the figure."""


@dataclass(frozen=True, kw_only=True)
class Metric:
    name: str
    words: str
    """Its name within a sentence."""
    heading: str
    detail: str = ""
    """Under the heading of its column."""
    definition: str
    """For `--help`, the schemas and the manual."""

    score: Score = CORRECT
    overall: Callable[[Breakdown, Evidence], Estimates] | None = None
    """From the sums of everyone."""
    by_groups: GroupMeasure | None = None
    without_privacy: GroupMeasure | None = None
    """Stored and shown beside `by_groups`, as `clean` and `private`."""
    clean_overall: Callable[[Candidate], float | None] = lambda _: None
    """A candidate's figure with no noise, where the model alone can break a limit on it."""
    by_class: bool = False
    """Whether a class that is rare in a group is left out, and so advisory."""
    given_for: Literal["candidate", "grouping"] | None = None
    """Set in the place of a measure, where a stage or the gate works the figure out."""
    stored_as: str = ""
    """Its path in a candidate or a grouping, where that is not its name."""
    stages: tuple[str, ...] | None = None
    """None for all."""
    needs_positive: bool = False
    section: str | None = "accuracy"
    """The report's section that shows it. That on accuracy has a column for each of its own."""

    key: str = ""
    """Empty for a figure with no limit of its own."""
    comparison: Comparison
    default: float | bool | Literal["auto"] = False
    auto_limit: float | None = None
    """The limit of the advisory check that the key's value "auto" stands for."""
    per_collection: bool = False
    """Whether it adds up over a person's collections, in which case the limit is on the sum."""
    limit_type: Any = ShareLimit
    threshold: Callable[[Any, Setup, Candidate], float] = lambda limit, *_: limit
    """From the key's value to the number that the figure is compared with."""
    stand_in: Callable[[Any, Candidate], "Metric | None"] = lambda *_: None
    """From the key's value to another figure, where that one is judged in its place."""
    is_target: bool = False
    """Whether the search for the least ε aims at it."""

    behind: Callable[[Grouping], str] = lambda _: ""
    """A sentence that names the groups behind a grouping's figure."""
    behind_overall: Callable[[Any], str] = lambda _: ""
    """The like for a candidate's figure."""
    if_undefined: str = "The test rows leave it undefined."
    if_inconclusive: str | None = None
    """What would settle it, where that is not more rows."""

    @property
    def of_candidates(self) -> bool:
        return bool(self.overall) or self.given_for == "candidate"

    @property
    def of_groupings(self) -> bool:
        return bool(self.by_groups) or self.given_for == "grouping"

    def judged_by(self, limit: Any, candidate: Candidate) -> "Metric":
        return self.stand_in(limit, candidate) or self

    def judged_estimate(self, record: Record, setup: Setup) -> Estimate | None:
        """The estimate that is held against the limit, from a candidate or a grouping."""
        estimate = self.read(record)
        if estimate and self.per_collection:
            # Rounded, so that three collections at 0.1 meet a limit of 0.3.
            return Estimate.exact(round(estimate.value * setup.collections, 10))
        return estimate

    def without_noise(self, record: Candidate | Grouping) -> float | None:
        """Its value for the clean model. None for a figure that only measures what noise does."""
        if isinstance(record, Candidate):
            return self.clean_overall(record)
        clean = self.read(record, clean=True) if self.without_privacy else None
        return clean.value if clean else None

    def applies_to(self, stage: str) -> bool:
        return self.stages is None or stage in self.stages

    def path(self, *, clean: bool = False) -> list[str]:
        side = ["clean" if clean else "private"] if self.without_privacy else []
        return [*(self.stored_as or self.name).split("."), *side]

    def _find(self, record: Record, clean: bool = False) -> Any:
        found: Any = record
        for key in self.path(clean=clean):
            found = getattr(found, key, _ABSENT)
        return found

    def is_stored_for(self, candidate: Candidate) -> bool:
        records = [candidate] if self.of_candidates else candidate.groupings.values()
        return all(map(self.is_stored_in, records))

    def is_stored_in(self, record: Record) -> bool:
        """A result from before the figure lacks it."""
        return self._find(record) is not _ABSENT

    def read(self, record: Record, *, clean: bool = False) -> Estimate | None:
        """From a candidate or a grouping. None where it is undefined, or not stored."""
        found = self._find(record, clean)
        if isinstance(found, float):
            return Estimate.exact(found)
        return found if isinstance(found, Estimate) else None
