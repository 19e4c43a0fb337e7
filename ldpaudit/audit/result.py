"""`Result`, which an audit returns, and `load`, which opens a stored one."""

import json
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

import pandas as pd
from pydantic import ValidationError

from ldpaudit.audit.migration import contradictions, migrated
from ldpaudit.data.tables import read_file
from ldpaudit.errors import InputError, VerdictError
from ldpaudit.gate.judging import verdict_of
from ldpaudit.gate.limits import Gate
from ldpaudit.gate.rejudging import rejudge
from ldpaudit.metrics.measurements import measurements
from ldpaudit.report.folder import DEFAULT_FORMATS, write_report
from ldpaudit.report.mlflow import flat_metrics, log_to_mlflow
from ldpaudit.report.summary import render_notebook, render_text
from ldpaudit.schema.candidates import Candidate
from ldpaudit.schema.result import FORMAT_VERSION, Audit

EXIT_CODES = {"pass": 0, "fail": 1, "inconclusive": 3}
_CHOICES = ("stage", "mechanism", "setting", "correction", "serve")
_BUDGET = ("epsilon", "epsilon_total", "delta_total")


class Result(Audit):
    """A finished audit, as `Auditor.run` and `load` return it.

    Its attributes are the keys of `result.json`. Printing it gives a short summary, and a notebook
    shows it as a table.

    Attributes
    ----------
    verdict : {"pass", "fail", "inconclusive"}
        The worst of the checks and of the serious findings.
    inference, training : list
        The audited candidates of each stage, with their metrics.
    checks : list
        Each limit as it was judged, for one candidate and grouping.
    findings : list
        What else a reviewer should know, most severe first.
    recommendation, design
        The standard mechanism and the designed plan with the least ε that was found to meet the
        gate's targets, or None.
    gate : dict
        The gate's keys as they were in force.

    Examples
    --------
    >>> result.verdict, result.exit_code, result.inference[0].mechanism
    ('pass', 0, 'laplace')
    """

    def to_dict(self) -> dict[str, Any]:
        """Return the contents of `result.json`, as plain Python values.

        Examples
        --------
        >>> result.to_dict()["inference"][0]["epsilon"]
        8.0
        """
        return self.model_dump(mode="json")

    def to_frame(self) -> pd.DataFrame:
        """Make a table with one row for each candidate.

        Returns
        -------
        pandas.DataFrame
            Each metric has a column, with the ends of its interval in `NAME_lower` and
            `NAME_upper`. A metric that compares groups is named like `disparity[sex]`. `verdict`
            is missing for the candidates that the gate did not judge.

        Examples
        --------
        >>> result.to_frame().loc[0, ["mechanism", "verdict"]].tolist()
        ['laplace', 'pass']
        """
        return pd.DataFrame([self._row(candidate) for candidate in self.candidates])

    def _row(self, candidate: Candidate) -> dict[str, Any]:
        row = {name: getattr(candidate, name, None) for name in (*_CHOICES, *_BUDGET)}
        row |= {"verdict": verdict_of(candidate, self), "accuracy_clean": candidate.accuracy.clean}
        for measured in measurements(candidate):
            metric, grouping = measured.metric, measured.grouping
            if metric.section and (self.setup.positive is not None or not metric.needs_positive):
                name = metric.name if grouping is None else f"{metric.name}[{grouping}]"
                for suffix, field in (("", "value"), ("_lower", "lower"), ("_upper", "upper")):
                    row[name + suffix] = getattr(measured.estimate, field, math.nan)
        return row

    def save(
        self,
        folder: str | os.PathLike[str],
        formats: str | Iterable[str] = DEFAULT_FORMATS,
        *,
        templates: str | os.PathLike[str] | None = None,
    ) -> list[Path]:
        """Write `result.json`, the reports and any designed plan into a folder.

        Parameters
        ----------
        folder : path
            It is made if it does not exist.
        formats : str or list of str
            Any of "json", "html", "pdf", "junit" and "markdown". The default is the first three,
            and `result.json` is always written.
        templates : path, optional
            A folder whose files replace the report's templates of the same name.

        Returns
        -------
        list of Path
            The files that were written.

        Examples
        --------
        >>> from tempfile import TemporaryDirectory
        >>> with TemporaryDirectory() as folder:
        ...     sorted(file.name for file in result.save(folder, "markdown"))
        ['plan.json', 'result.json', 'summary.md']
        """
        overrides = None if templates is None else Path(templates)
        return write_report(self, Path(folder), formats, overrides)

    def metrics(self) -> dict[str, float]:
        """Return the measurements as finite numbers, under flat names that MLflow accepts.

        Examples
        --------
        >>> result.metrics()["inference/laplace/eps_8/epsilon_total"]
        8.0
        """
        return flat_metrics(self)

    def log_mlflow(self, formats: str | Iterable[str] = DEFAULT_FORMATS) -> None:
        """Log `metrics()`, the tag `ldpaudit.verdict` and the files of `save` to MLflow.

        They go to the active run. If there is none, MLflow starts one.

        Parameters
        ----------
        formats : str or list of str
            The files to log, as for `save`.
        """
        log_to_mlflow(self, formats)

    def judged(self, gate: Gate) -> Self:
        """Judge the same measurements under another gate.

        Nothing is measured again. The searches behind the recommendation and the design need the
        model, so a change of limits drops both.

        Parameters
        ----------
        gate : Gate
            It replaces the stored gate whole. To change one key, start from `result.gate`.

        Returns
        -------
        Result
            With the new checks and verdict, and a finding that says how the gate was changed.

        Examples
        --------
        >>> result.judged(Gate(**result.gate | {"min_utility": 0.99})).verdict
        'fail'
        """
        if not isinstance(gate, Gate):
            raise InputError(f"gate is {gate!r}. Give ldpaudit.Gate(...).")
        return rejudge(self, gate)

    @property
    def exit_code(self) -> int:
        """0 for a pass, 1 for a fail, 3 when inconclusive (0 with `allow_inconclusive`)."""
        is_allowed = self.verdict == "inconclusive" and self.gate.get("allow_inconclusive")
        return 0 if is_allowed else EXIT_CODES[self.verdict]

    def raise_for_verdict(self) -> None:
        """Raise `VerdictError`, with the reasons, unless `exit_code` is 0. It is meant for tests.

        Examples
        --------
        >>> result.raise_for_verdict()
        """
        __tracebackhide__ = True
        if self.exit_code:
            raise VerdictError(str(self))

    def __str__(self) -> str:
        return render_text(self)

    def _repr_html_(self) -> str:
        return render_notebook(self)

    def __repr__(self) -> str:
        return f"<Result {self.title!r}: {self.verdict}, {len(self.checks)} checks>"


def load(path: str | os.PathLike[str]) -> Result:
    """Open a stored result, which keeps the verdict that it was given.

    A file that is damaged, or whose verdict does not follow from its own checks, raises
    `InputError`. Neither the model nor the data is needed.

    Parameters
    ----------
    path : path
        A `result.json`, or the folder that holds one.

    Returns
    -------
    Result

    Examples
    --------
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
        result = migrated(Result.model_validate(stored))
        contradiction = next(contradictions(result), None)
    except ValidationError as error:
        fault = error.errors()[0]
        place = ".".join(map(str, fault["loc"]))
        raise InputError(f"{file} is damaged at {place}: {fault['msg']}. {remedy}") from None
    except InputError as error:
        raise InputError(f"{file} is damaged at gate.{error.problems[0]} {remedy}") from None
    if contradiction:
        problem = f"The verdicts in {file} do not follow from its figures: {contradiction}."
        raise InputError(f"{problem} {remedy}")
    return result
