"""What a user holds after an audit."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

import pandas as pd
from pydantic import ValidationError

from ldpaudit.audit.migration import migrated
from ldpaudit.data.tables import read_file
from ldpaudit.errors import InputError, VerdictError
from ldpaudit.gate.judging import verdict_of
from ldpaudit.gate.limits import Gate
from ldpaudit.gate.rejudging import beside_verdict, contradictions, rejudge
from ldpaudit.metrics.registry import METRICS
from ldpaudit.report import wording
from ldpaudit.report.advice import cautions, describe_design, describe_recommendation
from ldpaudit.report.folder import DEFAULT_FORMATS, write_report
from ldpaudit.report.mlflow import flat_metrics, log_to_mlflow
from ldpaudit.report.notebook import render_notebook
from ldpaudit.report.small_groups import without_tiny_groups
from ldpaudit.schema.candidates import Candidate
from ldpaudit.schema.estimate import Estimate
from ldpaudit.schema.result import FORMAT_VERSION, Audit
from ldpaudit.text import one_line

_MOST_CHECKS = 5


class Result(Audit):
    """A finished audit. Its attributes are the keys of `result.json`.

    >>> result.verdict, result.exit_code, result.inference[0].mechanism
    ('pass', 0, 'laplace')
    >>> result.judged(Gate(min_utility=0.99)).verdict
    'fail'
    >>> result.metrics()["inference/laplace/eps_8/epsilon_total"]
    8.0
    """

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json")

    def to_frame(self) -> pd.DataFrame:
        """One row per candidate. `verdict` is missing for those that the gate did not judge."""
        return pd.DataFrame([self._row(c) for c in self.candidates])

    def _row(self, candidate: Candidate) -> dict[str, Any]:
        row: dict[str, Any] = {
            "stage": candidate.stage,
            "mechanism": candidate.mechanism,
            "setting": getattr(candidate, "setting", None),
            "correction": getattr(candidate, "correction", None),
            "serve": getattr(candidate, "serve", None),
            "epsilon": candidate.epsilon,
            "epsilon_total": candidate.epsilon_total,
            "delta_total": candidate.delta_total,
            "verdict": verdict_of(candidate, self),
            "accuracy_clean": candidate.accuracy.clean,
        }
        figures: dict[str, Estimate | None] = {}
        own = [f for f in METRICS.values() if f.section and f.applies_to(candidate.stage)]
        own = [f for f in own if self.setup.positive is not None or not f.needs_positive]
        figures |= {f.name: f.read(candidate) for f in own if f.of_candidates}
        for name, grouping in candidate.groupings.items():
            figures |= {f"{f.name}[{name}]": f.read(grouping) for f in own if f.of_groupings}
        for name, estimate in figures.items():
            for suffix, field in (("", "value"), ("_lower", "lower"), ("_upper", "upper")):
                row[name + suffix] = getattr(estimate, field, float("nan"))
        return row

    def save(
        self,
        folder: str | os.PathLike[str],
        formats: str | Iterable[str] = DEFAULT_FORMATS,
        *,
        templates: str | os.PathLike[str] | None = None,
    ) -> list[Path]:
        """Write `result.json` and the reports into `folder`, and return their paths.

        The files in the folder `templates` replace the report's templates of the same name.
        """
        own = None if templates is None else Path(templates)
        return write_report(self, Path(folder), formats, own)

    def metrics(self) -> dict[str, float]:
        """The figures as finite numbers, under names that MLflow accepts."""
        return flat_metrics(self)

    def log_mlflow(self, formats: str | Iterable[str] = DEFAULT_FORMATS) -> None:
        """Log `metrics()`, the tag `ldpaudit.verdict` and the files of `save` to the active run.

        With no active run, MLflow starts one.
        """
        log_to_mlflow(self, formats)

    def judged(self, gate: Gate) -> Self:
        """The same figures under another gate, which replaces the stored one whole.

        Nothing is computed again, so other limits leave no recommendation.
        """
        if not isinstance(gate, Gate):
            raise InputError(f"gate is {gate!r}. Give ldpaudit.Gate(...).")
        return rejudge(self, gate)

    @property
    def exit_code(self) -> int:
        """0 for a pass, 1 for a fail, 3 when inconclusive (0 with `allow_inconclusive`)."""
        if self.verdict == "inconclusive":
            return 0 if self.gate.get("allow_inconclusive") else 3
        return 0 if self.verdict == "pass" else 1

    def raise_for_verdict(self) -> None:
        """Raise `VerdictError` where the command line would exit with an error."""
        __tracebackhide__ = True
        if self.exit_code:
            raise VerdictError(str(self))

    def __str__(self) -> str:
        shown = without_tiny_groups(self)
        lines = [f"{self.title}: {self.verdict.upper()}", *wording.verdict_lines(shown)]
        deciding = wording.deciding_checks(shown, most=len(self.checks))
        lines += [f"- {wording.describe_check(c, self)}" for c in deciding[:_MOST_CHECKS]]
        if self.verdict != "pass" and (rest := len(deciding) - _MOST_CHECKS) > 0:
            lines.append(f"- And {rest:,} more with this verdict.")
        lines += [wording.describe_finding(f) for f in beside_verdict(self.findings)]
        if self.recommendation:
            lines.append(f"Recommendation: {describe_recommendation(self)[0]}")
            lines += cautions(self.recommendation, self)
        lines += describe_design(self)[:1]
        return "\n".join(map(one_line, lines))

    def _repr_html_(self) -> str:
        return render_notebook(self)

    def __repr__(self) -> str:
        return f"<Result {self.title!r}: {self.verdict}, {len(self.checks)} checks>"


def load(path: str | os.PathLike[str]) -> Result:
    """Open a stored `result.json`, or the folder that holds one.

    >>> from tempfile import TemporaryDirectory
    >>> with TemporaryDirectory() as folder:
    ...     _ = result.save(folder, "json")
    ...     load(folder).verdict
    'pass'
    """
    file = Path(path) / "result.json" if Path(path).is_dir() else Path(path)
    content, remedy = read_file(file, "result"), "Give a result.json as ldpaudit wrote it."
    try:
        stored = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not JSON ({error}). {remedy}") from None
    version = stored.get("format_version") if isinstance(stored, dict) else None
    if not isinstance(version, int):
        raise InputError(f"{file} has no format_version, so it is not a result. {remedy}")
    if version > FORMAT_VERSION:
        raise InputError(f"{file} has format_version {version}. Upgrade ldpaudit to open it.")
    try:
        result = Result.model_validate(migrated(stored))
    except ValidationError as error:
        fault = error.errors()[0]
        place = ".".join(map(str, fault["loc"]))
        raise InputError(f"{file} is damaged at {place}: {fault['msg']}. {remedy}") from None
    try:
        contradiction = next(contradictions(result), None)
    except InputError as error:
        raise InputError(f"{file} is damaged at gate.{error.problems[0]} {remedy}") from None
    if contradiction:
        raise InputError(
            f"The verdicts in {file} do not follow from its figures: {contradiction}. {remedy}"
        )
    return result
