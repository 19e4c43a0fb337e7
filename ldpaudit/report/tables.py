"""Tables as plain text in rows. The templates escape the text and lay it out.

Finds the gate's limit for a figure, so that it is drawn and rounded against that limit.

Numbers as text, rounded so that none looks better or surer than it is.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from decimal import ROUND_CEILING, ROUND_FLOOR, ROUND_HALF_EVEN, Context, Decimal

from ldpaudit.metrics.registry import METRICS
from ldpaudit.schema.candidates import Candidate
from ldpaudit.schema.estimate import Estimate
from ldpaudit.schema.result import Audit, Check, Setup, Verdict


def limit_of(figure: str, audit: Audit) -> float | None:
    """None where the figure is shown only."""
    for check in (*audit.checks, *audit.unsettled):
        if check.figure == figure:
            return check.limit
    limit = audit.gate.get(METRICS[figure].key)
    # `false` turns a check off, and is an int to Python.
    return None if isinstance(limit, bool) or not isinstance(limit, int | float) else float(limit)


UNDEFINED = "undefined"

_PLACES = 3
_EXACT_PLACES = 6
_MOST_PLACES = 20
# Limits are nearly always multiples of this, so no figure is rounded onto one.
_ROUND_STEP = Decimal("0.05")
# Wide enough for any float, and independent of the caller's decimal settings.
_CONTEXT = Context(prec=400)


def format_estimate(e: Estimate | None, signed: bool = False, limit: float | None = None) -> str:
    """The value with its interval, such as `0.912 (0.897 to 0.925)`.

    The interval is rounded outward. Given the `limit` that the figure is judged by, every number
    gets as many places as it takes to stay on its own side of that limit.
    """
    value, qualifier = estimate_parts(e, signed, limit)
    return f"{value} ({qualifier})" if qualifier else value


def estimate_parts(
    e: Estimate | None, signed: bool = False, limit: float | None = None
) -> tuple[str, str]:
    """The value, and the words that say how sure it is. A bare interval is a sampled one."""
    if e is None:
        return UNDEFINED, ""
    value = _value(e.value, limit)
    if e.basis in ("exact", "approximate") or e.lower is None or e.upper is None:
        return _text(value, signed), e.basis
    lower = _beside_limit(e.lower, _PLACES, ROUND_FLOOR, limit)
    upper = _beside_limit(e.upper, _PLACES, ROUND_CEILING, limit)
    # An end with extra places can be tighter than the value's own rounding.
    value = min(max(value, lower), upper)
    interval = f"{_text(lower, signed)} to {_text(upper, signed)}"
    return _text(value, signed), interval + (", bounded" if e.basis == "bounded" else "")


def format_number(number: float | None) -> str:
    """A figure that has no interval."""
    return UNDEFINED if number is None else _text(_value(number, None), signed=False)


def format_figure(number: float, limit: float | None) -> str:
    """A figure that has no interval, kept on its own side of a limit."""
    return _text(_value(number, limit), signed=False)


def format_lower_bound(number: float) -> str:
    """Rounded down, so that it is still a lower bound."""
    return _text(_round(number, _PLACES, ROUND_FLOOR), signed=False)


def format_limit(limit: float) -> str:
    """A limit as it was typed; a computed one, such as 1/3, to six places."""
    typed = _round(limit, 12, ROUND_HALF_EVEN)
    shown = typed if float(typed) == limit else _round(limit, _EXACT_PLACES, ROUND_HALF_EVEN)
    return _text(shown.normalize(_CONTEXT), signed=False)


def delta_after(joiner: str, delta: float) -> str:
    """What follows an ε: nothing, unless there is a δ."""
    return f"{joiner}δ = {delta:g}" if delta else ""


def _value(number: float, limit: float | None) -> Decimal:
    for places in range(_PLACES, _EXACT_PLACES + 1):
        shown = _round(number, places, ROUND_HALF_EVEN)
        if _CONTEXT.remainder(shown, _ROUND_STEP) or float(shown) == number:
            return _beside_limit(number, places, ROUND_HALF_EVEN, limit)
    if shown == 1 and number < 1:
        # "Always" is a claim of its own, however near the figure comes to it.
        return _beside_limit(number, _EXACT_PLACES, ROUND_FLOOR, limit)
    # What is left is finer than any figure is computed.
    return _beside_limit(number, _PLACES, ROUND_HALF_EVEN, limit)


def _beside_limit(number: float, places: int, rounding: str, limit: float | None) -> Decimal:
    """Round, adding places until the result compares with the printed limit as the number does."""
    if limit is None:
        return _round(number, places, rounding)
    printed = Decimal(format_limit(limit))
    if number == limit:
        padded = _round(number, places, rounding)
        return padded if padded == printed else printed
    side = 1 if number > limit else -1
    for more in range(places, _MOST_PLACES + 1):
        shown = _round(number, more, rounding)
        if shown.compare(printed) == side:
            return shown
    # The number is nearer to the limit than the limit's own rounding.
    return _CONTEXT.add(printed, Decimal(side).scaleb(-_EXACT_PLACES))


def _round(number: float, places: int, rounding: str) -> Decimal:
    # Through its shortest text, or the float 0.3 would round down to 0.299.
    return Decimal(repr(float(number))).quantize(Decimal(1).scaleb(-places), rounding, _CONTEXT)


def _text(number: Decimal, signed: bool) -> str:
    if number == 0:
        return f"{number.copy_abs():f}"
    return f"{number:+f}" if signed else f"{number:f}"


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
