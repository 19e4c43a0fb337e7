"""A result in an MLflow run.

A result's figures under flat names, for an experiment tracker.

A name says what its figure is, not where it stands in the result, so runs can be set side by side.
"""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

from ldpaudit.data.groups import FEW_PEOPLE
from ldpaudit.errors import MissingDependencyError
from ldpaudit.metrics.registry import METRICS
from ldpaudit.report.folder import write_report
from ldpaudit.report.small_groups import without_tiny_groups
from ldpaudit.schema.candidates import Candidate, ClassRecall, Grouping, TrainingCandidate
from ldpaudit.schema.estimate import Record
from ldpaudit.schema.result import Audit

Metrics = Iterator[tuple[str, float | None]]
# Three such parts and the fixed words stay within MLflow's 250 characters.
_LONGEST = 32
_PLAIN = re.compile(r"[A-Za-z0-9_]+(-[A-Za-z0-9_]+)*")
_RATES = ("accuracy", "selection_rate", "recall", "false_positive_rate")


def _parts(names: Iterable[Iterable[str]]) -> list[str]:
    """Users' names as parts of a metric's. One that had to be altered ends in its hash, as do
    those that differ only in case, which some stores ignore."""
    texts = [list(name) for name in names]
    folded = Counter(".".join(words).casefold() for words in texts)
    parts = []
    for words in texts:
        part = ".".join(words)
        is_plain = len(part) <= _LONGEST and all(map(_PLAIN.fullmatch, words))
        if not is_plain or folded[part.casefold()] > 1:
            digest = hashlib.sha256(json.dumps(words).encode()).hexdigest()[:10]
            part = re.sub(r"\W+", "_", part)[: _LONGEST - 12] + f"--{digest}"
        parts.append(part)
    return parts


def _under(prefix: str, metrics: Metrics) -> Metrics:
    return ((f"{prefix}/{name}", value) for name, value in metrics)


def flat_metrics(audit: Audit) -> dict[str, float]:
    """Undefined figures are left out."""
    metrics = _audit(without_tiny_groups(audit))
    return {name: float(value) for name, value in metrics if value is not None}


def _audit(audit: Audit) -> Metrics:
    verdicts = Counter(check.verdict for check in audit.checks)
    yield "passed", audit.verdict == "pass"
    yield from ((f"checks/{name}", verdicts[name]) for name in ("pass", "fail", "inconclusive"))
    judged = {check.candidate_key for check in audit.checks}
    seen: Counter[str] = Counter()
    for candidate in audit.candidates:
        seen[(name := _name(candidate)).casefold()] += 1
        if (count := seen[name.casefold()]) > 1:  # Users' own mechanisms may share a name.
            name += f"-{count}"
        yield from _under(name, _candidate(candidate, by_group=candidate.key in judged))
    others = {
        "recommendation": audit.recommendation,
        "design": audit.design,
        "without": audit.without,
    }
    for name, other in others.items():
        if other:
            yield from _under(name, _candidate(other, by_group=False))


def _name(candidate: Candidate) -> str:
    (mechanism,) = _parts([[candidate.mechanism]])
    words = [mechanism]
    if isinstance(candidate, TrainingCandidate):
        words = [candidate.setting, mechanism, candidate.correction, candidate.serve]
    epsilon = f"{candidate.epsilon:.10g}".replace("+", "")
    return "/".join([candidate.stage, *words, f"eps_{epsilon}"])


def _figures(record: Record, stage: str) -> Metrics:
    is_grouping = isinstance(record, Grouping)
    for figure in METRICS.values():
        is_here = figure.of_groupings if is_grouping else figure.of_candidates
        if figure.section and figure.applies_to(stage) and is_here:
            if estimate := figure.read(record):
                yield figure.name, estimate.value
                yield f"{figure.name}_lower", estimate.lower
                yield f"{figure.name}_upper", estimate.upper
            if figure.without_privacy and (clean := figure.read(record, clean=True)):
                yield f"{figure.name}_clean", clean.value


def _recalls(classes: Mapping[str, ClassRecall]) -> Metrics:
    for part, recall in zip(_parts([label] for label in classes), classes.values(), strict=True):
        if recall.rows >= FEW_PEOPLE:
            yield f"class_{part}/recall_clean", recall.clean
            yield f"class_{part}/recall_private", recall.private


def _candidate(candidate: Candidate, *, by_group: bool) -> Metrics:
    yield "epsilon_total", candidate.epsilon_total
    yield "delta_total", candidate.delta_total
    yield "accuracy_clean", candidate.accuracy.clean
    yield from _figures(candidate, candidate.stage)
    yield from _recalls(candidate.classes)
    groupings = candidate.groupings.values()
    for part, grouping in zip(_parts(g.columns for g in groupings), groupings, strict=True):
        yield from _under(f"by_{part}", _figures(grouping, candidate.stage))
        if by_group:
            yield from _under(f"by_{part}", _groups(grouping))


def _groups(grouping: Grouping) -> Metrics:
    for part, group in zip(_parts(g.values for g in grouping.groups), grouping.groups, strict=True):
        for name in (f"{rate}_{side}" for rate in _RATES for side in ("clean", "private")):
            yield f"group_{part}/{name}", getattr(group, name)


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
