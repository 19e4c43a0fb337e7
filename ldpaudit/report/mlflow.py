"""A result in an MLflow run."""

from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory

from ldpaudit.errors import MissingDependencyError
from ldpaudit.report.folder import write_report
from ldpaudit.report.metrics import flat_metrics
from ldpaudit.schema.result import Audit


def log_to_mlflow(audit: Audit, formats: str | Iterable[str]) -> None:
    try:
        import mlflow
    except ModuleNotFoundError as error:
        raise MissingDependencyError(
            f"Logging needs MLflow ({error}). Install the extra ldpaudit[mlflow]: in the clone, "
            "pip install '.[mlflow]'"
        ) from None

    with TemporaryDirectory() as folder:
        write_report(audit, Path(folder), formats)
        mlflow.log_artifacts(folder, "ldpaudit")
    mlflow.log_metrics(flat_metrics(audit))
    # Last, so that a run with a verdict has all of its figures.
    mlflow.set_tag("ldpaudit.verdict", audit.verdict)
