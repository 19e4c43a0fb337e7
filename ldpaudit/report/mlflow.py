"""Flattens a result's metrics into named numbers, and logs them to an MLflow run.

A name says what the number is, as in `inference/rr/eps_2/by_sex/disparity`, and not where it stands
in the result. So the same name means the same thing in every run, and runs can be compared.
"""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from ldpaudit.errors import MissingDependencyError
from ldpaudit.metrics.measurements import Measurement, measurements, rates
from ldpaudit.report.folder import write_report
from ldpaudit.report.small_groups import without_tiny_groups
from ldpaudit.schema.candidates import Candidate
from ldpaudit.schema.result import Audit

_Numbers = Iterator[tuple[str, float | None]]
# Three such parts and the fixed words stay within MLflow's 250 characters.
_LONGEST = 32
_PLAIN = re.compile(r"[A-Za-z0-9_]+(-[A-Za-z0-9_]+)*")


def _safe_names(names: Iterable[Sequence[str]]) -> dict[tuple[str, ...], str]:
    """Turn users' names, each of one or more words, into distinct parts that MLflow accepts.

    A name that had to be altered ends in its hash. So do names that differ only in case, which
    some of MLflow's stores ignore.
    """
    parts = {tuple(words): ".".join(words) for words in names}
    folded = Counter(part.casefold() for part in parts.values())
    for words, part in parts.items():
        is_plain = len(part) <= _LONGEST and all(map(_PLAIN.fullmatch, words))
        if not is_plain or folded[part.casefold()] > 1:
            digest = hashlib.sha256(json.dumps(words).encode()).hexdigest()[:10]
            parts[words] = re.sub(r"\W+", "_", part)[: _LONGEST - 12] + f"--{digest}"
    return parts


def flat_metrics(audit: Audit) -> dict[str, float]:
    """Give the result's numbers by name. Undefined ones are left out."""
    audit = without_tiny_groups(audit)
    verdicts = Counter(check.verdict for check in audit.checks)
    numbers = {"passed": float(audit.verdict == "pass")}
    numbers |= {f"checks/{v}": float(verdicts[v]) for v in ("pass", "fail", "inconclusive")}
    for prefix, candidate, by_group in _named_candidates(audit):
        found = _candidate_numbers(candidate, by_group)
        numbers |= {f"{prefix}/{name}": float(value) for name, value in found if value is not None}
    return numbers


def _named_candidates(audit: Audit) -> Iterator[tuple[str, Candidate, bool]]:
    """Yield each candidate and option with its prefix, and whether to log its single groups."""
    paths = ["inference/{}" for _ in audit.inference]
    paths += [f"training/{c.setting}/{{}}/{c.correction}/{c.serve}" for c in audit.training]
    seen: Counter[str] = Counter()
    for path, candidate in zip(paths, audit.candidates, strict=True):
        (mechanism,) = _safe_names([[candidate.mechanism]]).values()
        prefix = path.replace("{}", mechanism) + f"/eps_{candidate.epsilon:.10g}".replace("+", "")
        seen[prefix.casefold()] += 1
        if (count := seen[prefix.casefold()]) > 1:  # Users' mechanisms may share a name.
            prefix += f"-{count}"
        yield prefix, candidate, bool(audit.checks_of(candidate))
    for prefix in ("recommendation", "design", "without"):
        if option := getattr(audit, prefix):
            yield prefix, option, False


def _candidate_numbers(candidate: Candidate, by_group: bool) -> _Numbers:
    yield "epsilon_total", candidate.epsilon_total
    yield "delta_total", candidate.delta_total
    yield "accuracy_clean", candidate.accuracy.clean
    yield "asked", candidate.asked
    columns = _safe_names(grouping.columns for grouping in candidate.groupings.values())
    prefixes = {name: f"by_{columns[tuple(g.columns)]}/" for name, g in candidate.groupings.items()}
    for measured in (m for m in measurements(candidate) if m.metric.section):
        name = prefixes.get(measured.grouping or "", "") + measured.metric.name
        if estimate := measured.estimate:
            yield name, estimate.value
            yield f"{name}_lower", estimate.lower
            yield f"{name}_upper", estimate.upper
        if measured.metric.without_privacy and measured.clean:
            yield f"{name}_clean", measured.clean.value
    classes = _safe_names([label] for label in candidate.classes)
    for rate in rates(candidate):
        yield from _clean_and_private(f"class_{classes[(rate.label or '',)]}", rate)
    for name, grouping in candidate.groupings.items() if by_group else ():
        groups = _safe_names(group.values for group in grouping.groups)
        for shown in grouping.groups:
            yield f"{prefixes[name]}group_{groups[tuple(shown.values)]}/asked", shown.asked
        for rate in rates(candidate, name):
            if rate.group and rate.label is None:
                group = groups[tuple(rate.group.values)]
                yield from _clean_and_private(f"{prefixes[name]}group_{group}", rate)


def _clean_and_private(prefix: str, rate: Measurement) -> _Numbers:
    for side, estimate in (("clean", rate.clean), ("private", rate.estimate)):
        yield f"{prefix}/{rate.metric.name}_{side}", estimate.value if estimate else None


def log_to_mlflow(audit: Audit, formats: str | Iterable[str]) -> None:
    """Log the report's files, the metrics and the verdict to the active run, or to a new one."""
    try:
        import mlflow
    except ModuleNotFoundError as error:
        remedy = "Install the extra ldpaudit[mlflow]: in the clone, pip install '.[mlflow]'"
        raise MissingDependencyError(f"Logging needs MLflow ({error}). {remedy}") from None

    with TemporaryDirectory() as folder:
        write_report(audit, Path(folder), formats)
        mlflow.log_artifacts(folder, "ldpaudit")
    mlflow.log_metrics(flat_metrics(audit))
    # Last, so that a run with a verdict has all of its metrics.
    mlflow.set_tag("ldpaudit.verdict", audit.verdict)
