"""The records of `result.json`, apart from the candidates and the findings.

`Audit` is the whole file, and every other output is rendered from it alone. The docstrings of the
records and of their fields also become the descriptions in the JSON Schema.
"""

from typing import Any, Literal

from ldpaudit.schema.candidates import Candidate, InferenceCandidate, StageName, TrainingCandidate
from ldpaudit.schema.estimate import AverageAndWorst, Estimate, Record, SmallGroupGap
from ldpaudit.schema.findings import Finding

FORMAT_VERSION = 1
GATE_VERSION = 2
PROXY = 0.3
"""The score from which other inputs are said to partly give a private one away."""
SURE_PROXY = 0.8
"""The score from which they give it away, so that its ε promises nothing."""


class Skipped(Record):
    """A stage that did not run, and why."""

    stage: str
    reason: str


class PrivateColumn(Record):
    """A declared domain: `range` or `categories`."""

    range: tuple[float, float] | None = None
    integer: bool = False
    categories: list[str] | None = None
    inferred: bool = False
    elements: int = 1
    """Over 1 for an array, whose elements are each randomised on their own."""
    shape: list[int] | None = None
    """Of one row of such an array."""
    one_hot: list[str | None] | None = None
    """For one answer that the model takes as indicators: each category's, or null if dropped."""


class DroppedRows(Record):
    """How many rows of a table were left out, and why."""

    table: str
    rows: int
    reason: str


class Setup(Record):
    """What was audited."""

    model: str
    features: list[str]
    label: str
    classes: list[str]
    classes_in_test: int
    positive: str | None
    threshold: float | None = None
    """The model answers `positive`, or else the second class, when that class's probability is at
    least this. Null where its `predict` gives the answer."""
    has_scores: bool | None = None
    """Whether the model gives class probabilities, and not labels alone. Null in a result of an
    earlier release, which did not ask."""
    test_rows: int
    train_rows: int | None
    person: str | Literal[False] | None = None
    """The column that says who each row is about; false where rows were declared independent."""
    test_people: int | None = None
    """With such a column, the people in the test rows. Every `rows` of a group or a class then
    counts people too."""
    dropped_rows: list[DroppedRows] = []
    private: dict[str, PrivateColumn]
    budget: Literal["per_column", "total"]
    inference_budget: Literal["per_column", "total"] | None = None
    """Where inference has a budget of its own."""
    weights: str | None = None
    """The column that weighs the test rows."""
    already_randomised: dict[str, float] = {}
    """The ε of each test column that was collected by randomized response."""
    collections: int = 1
    """How many collections from one person the check of the total ε counts."""
    confidence: float
    min_group_size: int

    def budget_of(self, stage: str) -> str:
        """Return whether the stage's ε is per column or a total."""
        return (self.inference_budget if stage == "inference" else None) or self.budget

    @property
    def unprotected(self) -> list[str]:
        """The model's inputs that get no noise."""
        covered = {c for name, column in self.private.items() for c in column.one_hot or [name]}
        return [name for name in self.features if name not in covered]

    @property
    def has_arrays(self) -> bool:
        return any(column.elements > 1 for column in self.private.values())


class Provenance(Record):
    """What it takes to repeat the audit, and when it ran."""

    versions: dict[str, str]
    seed: int
    hashes: dict[str, str | None]
    """SHA-256 of `model`, `test`, `train` and `config`: of the file where there is one."""
    time: str
    command: str | None = None
    """What repeats the audit, if it came from the command line."""


Verdict = Literal["pass", "fail", "inconclusive"]
Direction = Literal["at most", "at least", "above"]


class Check(Record):
    """One limit, judged for one candidate and, where it concerns groups, one grouping."""

    name: str
    """The gate key, such as `max_disparity`."""
    figure: str
    """What was measured, such as `disparity`."""
    verdict: Verdict
    limit: float
    comparison: Direction
    estimate: Estimate | None
    stage: StageName
    candidate: str
    candidate_id: str | None = None
    mechanism: str
    epsilon: float
    epsilon_total: float
    setting: str | None = None
    correction: str | None = None
    serve: str | None = None
    grouping: str | None = None
    advisory: bool = False
    note: str = ""
    """The groups behind the figure and, when inconclusive, what would settle it."""

    @property
    def candidate_key(self) -> str:
        return self.candidate_id or self.candidate


class Option(InferenceCandidate):
    """A way to deploy, audited under the gate's limits. A column's ε of 0 is not collected."""

    verdict: Verdict
    meets_targets: bool
    """Whether the targets pass, no other check fails, and no advisory check or finding blocks."""
    checks: list[Check]
    findings: list[Finding] = []
    """The serious findings about this option's own figures."""
    toml: str
    """The lines of `audit.toml` that adopt it."""

    @property
    def kind(self) -> str:
        """Where nothing is collected, the mechanism and `epsilon` only fill their keys."""
        return super().kind if self.epsilon_total else "collecting nothing"

    @property
    def name(self) -> str:
        return super().name if self.epsilon_total else f"{self.stage}, {self.kind}"


class Recommendation(Option):
    """The option with the least total ε that was found to meet the targets."""

    even_split_total: float | None
    """The least total found with the same ε for every column."""
    held_out_rows: int | None = None
    """The rows that confirmed its targets, where others chose it. Null where no rows chose it."""


class DesignedOption(Option):
    """A plan designed for the model. Its figures are for rows that the design did not see."""

    design_rows: int
    designed_on: Literal["train", "test"]
    held_out_rows: int


class NotAsking(TrainingCandidate):
    """The rival that collects no private column, measured on the same rows as the candidates.

    Its clean figures are those of the user's model where inference ran, and otherwise those of the
    copies that were trained on clean rows.
    """

    method: Literal["refit", "constants"] = "refit"
    """Whether the model was refitted without the columns, or is the user's model given the
    constants in `fill_by_column`."""
    method_note: str | None = None
    """Why it is not a refit."""
    train_rows: int | None = None
    """The rows on which it was refitted, even if the model given constants was then chosen."""
    utility: AverageAndWorst | None = None
    """Where inference ran, how often it gives the answer of the user's model."""


class TrainingAdvice(Record):
    """The smallest audited ε that passes; null where none does."""

    setting: str
    correction: str
    mechanism: str = "rr"
    serve: str = "clean"
    epsilon: float | None
    epsilon_total: float | None


class PlanPoint(Record):
    """One of the plans that were tried, on the rows that judged the design."""

    epsilon_total: float
    utility: Estimate
    meets_targets: bool


class Advice(Record):
    """The alternatives to the recommendation and the design, and why either is missing."""

    note: str | None = None
    """Why there is no recommendation."""
    closest: Option | None = None
    """Where nothing meets the targets, the best that was tried. Its checks show what blocks it."""
    without_column: dict[str, Option] = {}
    """Each column not collected: the least ε that then meets the targets, or else the
    recommended ε for the other columns."""
    training: list[TrainingAdvice] = []
    design_note: str | None = None
    """Why there is no design, or which rows it lacks to be confirmed."""
    plans: list[PlanPoint] = []
    """By rising ε, from collecting nothing."""


class RegionSummary(Record):
    """The robustness regions of the test rows: boxes in which a prediction stays the same."""

    rows: int
    proved_share: float
    empty_share: float
    radius_quantiles: dict[str, float] | None
    """Keyed "0", "0.05", ... "1", in unit scale; null with no numeric private column."""
    tolerance: float | None
    """The share of a sampled box that may change the prediction; null when all are proved."""


class Proxy(Record):
    """How well one unprotected input predicts a private one."""

    column: str
    score: float
    flagged: bool


class Exposure(Record):
    """How well the other inputs predict a private one: 0 is guessing, and 1 certainty."""

    column: str
    measure: str
    score: float
    """The score of all those inputs together."""
    proxies: list[Proxy]
    """The inputs that do best alone."""
    inputs_tried: int = 100
    """How many of the unprotected inputs were tried, counted from the first."""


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
    """A whole result: what was audited, what was measured, and how it was judged."""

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
    without: NotAsking | None = None
    """The model with no private column collected. It is no part of the verdict."""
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
        """How often one person is asked, even if the stored checks counted fewer collections."""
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
        """Return what the check judges, if it is the one for small groups and rare classes."""
        candidate = self.candidate_of(check)
        grouping = candidate.groupings.get(check.grouping or "") if candidate else None
        gap = grouping.small_group_gaps.get(check.figure) if grouping else None
        return gap if gap and gap.estimate == check.estimate else None

    def checks_of(self, candidate: Candidate) -> list[Check]:
        """Return the candidate's checks that count. With none, it was not judged."""
        return [check for check in self.checks if check.candidate_key == candidate.key]
