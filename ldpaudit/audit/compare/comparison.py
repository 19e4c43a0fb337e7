"""What a user holds after comparing two results."""

import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields
from numbers import Real
from pathlib import Path

import pandas as pd

from ldpaudit.audit.compare import outputs
from ldpaudit.audit.compare.changes import other_changes
from ldpaudit.audit.compare.differences import Difference, Differences
from ldpaudit.audit.compare.figures import readings
from ldpaudit.audit.compare.loosening import loosened_checks, new_findings
from ldpaudit.audit.compare.matching import match, require_related
from ldpaudit.audit.compare.privacy import budgets, protection
from ldpaudit.audit.compare.worsening import judge_figures
from ldpaudit.audit.result import Result, load
from ldpaudit.errors import InputError, Problems, VerdictError
from ldpaudit.schema.result import Audit

Source = Result | str | os.PathLike[str]


@dataclass(frozen=True, repr=False)
class Comparison(Differences):
    """Two results, compared. `regressions` and `unsettled` are rows of `to_frame`, and `changes`
    says what else differs.

    >>> from ldpaudit import Gate
    >>> comparison = compare(result, result.judged(Gate(**result.gate | {"min_utility": 0.5})))
    >>> comparison.verdict, comparison.exit_code, comparison.regressions[0].message
    ('fail', 1, 'min_utility was loosened from 0.8 to 0.5.')
    """

    @property
    def exit_code(self) -> int:
        """0 for a pass, 1 for a fail, and 3 when inconclusive."""
        return {"pass": 0, "fail": 1, "inconclusive": 3}[self.verdict]

    def to_frame(self) -> pd.DataFrame:
        """One row for each thing compared, with the regressions first."""
        columns = [field.name for field in fields(Difference)]
        return pd.DataFrame(map(asdict, self.rows), columns=columns)

    def save(
        self, folder: str | os.PathLike[str], formats: str | Iterable[str] = outputs.FORMATS
    ) -> list[Path]:
        """Write `comparison.md`, `.html` and `.xml` into `folder`, and return their paths."""
        return outputs.write(self, Path(folder), formats)

    def raise_for_verdict(self) -> None:
        """Raise `VerdictError` unless the comparison passed."""
        __tracebackhide__ = True
        if self.exit_code:
            raise VerdictError(str(self))

    def __str__(self) -> str:
        return outputs.render_text(self)

    def __repr__(self) -> str:
        return f"<Comparison {self.title!r}: {self.verdict}, {len(self.regressions)} regressions>"


def compare(old: Source, new: Source, tolerance: float = 0.01) -> Comparison:
    """Whether `new` is worse than `old`. Each is a result, or the path of a stored one.

    It fails where a figure is surely worse by more than `tolerance`, ε or `collections` has risen,
    a check was dropped or loosened, or a serious finding or its acceptance is new. It is
    inconclusive where a figure is worse by over 0.1, but not surely. Results with nothing in common
    raise `InputError`.

    >>> compare(result, result).verdict
    'pass'
    >>> from ldpaudit import Gate, Inference
    >>> dearer = auditor.run(Inference(mechanisms="laplace", epsilons=9), gate=Gate(**result.gate))
    >>> compare(result, dearer).regressions[0].message
    'The total ε rose from 8 to 9.'
    """
    problems, results = Problems(), []
    for name, source in (("old", old), ("new", new)):
        with problems.collect():
            results.append(_opened(source, name))
    if isinstance(tolerance, bool) or not (
        isinstance(tolerance, Real) and 0 <= float(tolerance) <= 1
    ):
        problems.add(f"tolerance is {tolerance!r}. Give a number from 0 to 1, such as 0.01.")
    problems.raise_if_any()
    return _compared(results[0], results[1], float(tolerance))


def _opened(source: object, name: str) -> Audit:
    if isinstance(source, str | os.PathLike):
        return load(source)
    if not isinstance(source, Audit):
        kind = type(source).__name__
        raise InputError(f"{name} is a {kind}. Give a Result, or the path of a result.json.")
    return source


def _compared(old: Audit, new: Audit, tolerance: float) -> Comparison:
    require_related(old, new)
    matching = match(old, new)
    figures = [reading for pair in matching.pairs for reading in readings(pair, old, new)]
    confidences = old.setup.confidence, new.setup.confidence
    rows = [
        *protection(old, new),
        *(row for pair in matching.pairs for row in budgets(pair)),
        *loosened_checks(old, new, matching),
        *new_findings(old, new),
        *sorted(judge_figures(figures, confidences, tolerance), key=_firmest_first),
    ]
    order = "fail", "inconclusive", "pass"
    rows.sort(key=lambda row: (order.index(row.verdict), not row.is_large_but_unsure))
    said = {row.name for row in rows if row.kind != "figure" and row.grouping is None}
    return Comparison(
        title=new.title,
        tolerance=tolerance,
        candidates=len(matching.pairs),
        rows=rows,
        changes=list(other_changes(old, new, matching, said)),
    )


def _firmest_first(row: Difference) -> float:
    return 0.0 if row.verdict == "pass" else -(row.worse_by_lower or 0.0)
