"""Tables as plain text in rows. The templates escape the text and lay it out."""

from collections.abc import Collection
from dataclasses import dataclass, field

from ldpaudit.report.rounding import delta_after, estimate_parts
from ldpaudit.schema.candidates import Candidate
from ldpaudit.schema.checks import Check, Verdict
from ldpaudit.schema.estimate import Estimate
from ldpaudit.schema.setup import Setup


@dataclass(frozen=True)
class Bar:
    """An interval drawn inside a cell. Positions are percentages of the cell."""

    lower: float
    value: float
    upper: float
    mark: float | None = 50
    """The upright stroke: 0 or a limit."""


@dataclass(frozen=True)
class Cell:
    text: str
    detail: str = ""
    """Shown fainter, after the text."""
    verdict: Verdict | None = None
    bar: Bar | None = None


@dataclass(frozen=True)
class Column:
    head: str
    width: float
    """Relative to the table's other columns."""
    detail: str = ""


@dataclass(frozen=True)
class Table:
    columns: list[Column]
    rows: list[list[Cell]] = field(default_factory=list)
    caption: str = ""
    keys: list[str] = field(default_factory=list)
    """Where the rows are candidates, each one's key."""

    def only(self, keys: Collection[str]) -> "Table":
        rows = [row for key, row in zip(self.keys, self.rows, strict=True) if key in keys]
        return Table(self.columns, rows, self.caption)

    @property
    def percentages(self) -> list[float]:
        total = sum(column.width for column in self.columns)
        return [round(100 * column.width / total, 2) for column in self.columns]


def span_of(estimate: Estimate) -> tuple[float, float, float]:
    """For a bar: the lower limit, the value and the upper limit. Without limits, a point."""
    value, lower, upper = estimate.value, estimate.lower, estimate.upper
    return value if lower is None else lower, value, value if upper is None else upper


def estimate_cell(
    estimate: Estimate | None,
    *,
    signed: bool = False,
    limit: float | None = None,
    verdict: Verdict | None = None,
) -> Cell:
    value, qualifier = estimate_parts(estimate, signed, limit)
    return Cell(value, f"({qualifier})" if qualifier else "", verdict)


def check_cell(check: Check) -> Cell:
    return estimate_cell(check.estimate, limit=check.limit, verdict=check.verdict)


def by_series(candidates: list[Candidate]) -> list[Candidate]:
    """Each series together, in the order audited, with ε rising."""
    names = list(dict.fromkeys(candidate.series for candidate in candidates))
    return sorted(candidates, key=lambda c: (names.index(c.series), c.epsilon))


def total_budget(candidate: Candidate) -> str:
    delta = f", δ {candidate.delta_total:g}" if candidate.delta_total else ""
    return f"total {candidate.epsilon_total:g}{delta}"


def candidate_title(candidate: Candidate) -> str:
    delta = delta_after(" and ", candidate.delta_total)
    return f"{candidate.name} (total ε = {candidate.epsilon_total:g}{delta} per person)"


def budget_unit(setup: Setup) -> str:
    """What one ε is spent on, unless it is the total."""
    return "element" if setup.has_arrays else "column"


def candidate_columns(stage: str, setup: Setup) -> list[Column]:
    """The heads of `candidate_cells`."""
    first = Column("Mechanism", 13) if stage == "inference" else Column("Setting, correction", 19)
    unit = "per person" if setup.budget_of(stage) == "total" else f"per {budget_unit(setup)}"
    return [first, Column(f"ε {unit}", 20 if stage == "inference" else 14)]


def candidate_cells(candidate: Candidate) -> list[Cell]:
    return [
        Cell(candidate.series),
        Cell(f"{candidate.epsilon:g}", f"({total_budget(candidate)})"),
    ]
