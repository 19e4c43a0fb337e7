"""What an audit suggests beside its verdict."""

from typing import Literal

from ldpaudit.schema.candidates import InferenceCandidate
from ldpaudit.schema.checks import Check, Verdict
from ldpaudit.schema.estimate import Estimate
from ldpaudit.schema.findings import Finding
from ldpaudit.schema.record import Record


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
    """What stands beside the recommendation."""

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
