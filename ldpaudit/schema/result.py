"""The contents of `result.json`. Every other output is rendered from these records alone."""

from typing import Any, Literal

from ldpaudit.schema.advice import Advice, DesignedOption, Recommendation
from ldpaudit.schema.candidates import Candidate, InferenceCandidate, TrainingCandidate
from ldpaudit.schema.checks import Check, Verdict
from ldpaudit.schema.findings import Finding
from ldpaudit.schema.groups import SmallGroupGap
from ldpaudit.schema.record import Record
from ldpaudit.schema.setup import Provenance, Setup, Skipped

FORMAT_VERSION = 1
GATE_VERSION = 2
PROXY = 0.3
"""The score from which other inputs are said to partly give a private one away."""
SURE_PROXY = 0.8
"""The score from which they give it away, so that its ε promises nothing."""


class RegionSummary(Record):
    rows: int
    proved_share: float
    empty_share: float
    radius_quantiles: dict[str, float] | None
    """Keyed "0", "0.05", ... "1", in unit scale; null with no numeric private column."""
    tolerance: float | None
    """The share of a sampled box that may change the prediction; null when all are proved."""


class Proxy(Record):
    column: str
    score: float
    flagged: bool


class Exposure(Record):
    """How well the other inputs predict a private one: 0 is guessing, and 1 certainty."""

    column: str
    measure: str
    score: float
    """Of all those inputs together."""
    proxies: list[Proxy]
    """The inputs that do best alone."""
    inputs_tried: int = 100
    """How many of the unprotected inputs were tried. Earlier releases stopped at the first 100."""


class SurfaceAxis(Record):
    """A private column in equal cells over its range, or in a cell per category."""

    column: str
    cells: int
    point: int
    """The cell of the made-up typical point."""
    box: list[int]
    """The cells of its region, grown on this grid."""


class Surface(Record):
    """The predictions around a made-up typical point, over one or two private columns."""

    axes: list[SurfaceAxis]
    classes: list[list[int]]
    """By first and second axis: a position in `setup.classes`, or one past it for any other."""


class Audit(Record):
    """A whole result."""

    format_version: Literal[1] = 1
    title: str
    owner: str | None = None
    purpose: str | None = None
    version: str | None = None
    """Of the model or the review, as the config gives it."""
    lawful_basis: str | None = None
    retention: str | None = None
    collections: int | None = None
    """How many times one person is asked afresh. A candidate's ε and δ are for one of them."""
    epsilon_rationale: str | None = None
    verdict: Verdict
    setup: Setup
    gate: dict[str, Any]
    """The gate's keys as they were in force."""
    gate_version: int = GATE_VERSION
    """The rules that gave the verdict. Under version 1, findings did not count, and an advisory
    check counted only when it failed."""
    provenance: Provenance
    skipped: list[Skipped]
    regions: RegionSummary | None
    inference: list[InferenceCandidate]
    training: list[TrainingCandidate]
    without: TrainingCandidate | None = None
    """The model refitted with the private columns not collected. The gate does not judge it."""
    checks: list[Check]
    """The checks that count. The verdict is the worst of them and of the findings' `blocks`."""
    unsettled: list[Check]
    """Advisory checks that do not count: the estimate meets the limit, but not surely."""
    advisory: list[str]
    """The groupings, small groups and rare classes that have advisory checks only."""
    findings: list[Finding]
    recommendation: Recommendation | None = None
    design: DesignedOption | None = None
    advice: Advice = Advice()
    exposure: list[Exposure] = []
    surface: Surface | None = None

    @property
    def candidates(self) -> list[Candidate]:
        return [*self.inference, *self.training]

    @property
    def collections_per_person(self) -> int:
        """How often one person is asked. Earlier releases' checks counted only one of them."""
        return max(self.setup.collections, self.collections or 1)

    @property
    def blocking_findings(self) -> list[Finding]:
        """The findings that stand in the way of a pass, with those that fail the audit first."""
        blocking = [finding for finding in self.findings if finding.blocks]
        return sorted(blocking, key=lambda finding: finding.blocks != "fail")

    def candidates_of(self, stage: str) -> list[Candidate]:
        return [candidate for candidate in self.candidates if candidate.stage == stage]

    def candidate_of(self, check: Check) -> Candidate | None:
        return next((c for c in self.candidates if c.key == check.candidate_key), None)

    def small_group_gap_of(self, check: Check) -> SmallGroupGap | None:
        """What the check judges, where it is the advisory one of small groups or rare classes."""
        candidate = self.candidate_of(check)
        grouping = candidate.groupings.get(check.grouping or "") if candidate else None
        gap = grouping.small_group_gaps.get(check.figure) if grouping else None
        return gap if gap and gap.estimate == check.estimate else None

    def checks_of(self, candidate: Candidate) -> list[Check]:
        """Those that count. With none, the candidate was not judged."""
        return [check for check in self.checks if check.candidate_key == candidate.key]
