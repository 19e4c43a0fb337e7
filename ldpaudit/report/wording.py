"""Checks and the verdict in words, for the report, the terminal and `raise_for_verdict`."""

import math
from collections import Counter

from ldpaudit.metrics.registry import METRICS
from ldpaudit.report.tables import delta_after, format_estimate, format_limit
from ldpaudit.schema.findings import Finding
from ldpaudit.schema.result import Audit, Check, Option
from ldpaudit.text import counted, end_with_period, shortened

_OUTCOMES = {
    "pass": "meets the limit of",
    "fail": "breaks the limit of",
    "inconclusive": "does not settle the limit of",
}
_RANK = {"fail": 0, "inconclusive": 1, "pass": 2}


def figure_name(figure: str) -> str:
    """Plain English for `Check.figure`, in lower case."""
    return METRICS[figure].words if figure in METRICS else figure.replace("_", " ")


def limit_words(check: Check) -> str:
    return f"{check.comparison} {format_limit(check.limit)}"


def describe_check(check: Check, audit: Audit, option: Option | None = None) -> str:
    """One check in plain words: one of the audit's own, or of the `option`."""
    candidate = option or audit.candidate_of(check)
    budget = f"total ε = {check.epsilon_total:g}"
    if candidate:
        budget += delta_after(" and ", candidate.delta_total)
    where = "" if check.grouping is None else f" by {check.grouping}"
    if check.advisory:
        where += " (advisory)"
    name = option.name if option else check.candidate
    opening = f"For {name} ({budget} per person), the {figure_name(check.figure)}{where}"
    outcome = f"{_OUTCOMES[check.verdict]} {limit_words(check)}."
    sentence = f"{opening} is {format_estimate(check.estimate, limit=check.limit)}, which {outcome}"
    # The note may open with a group's name, so its case is left alone.
    return f"{sentence} {end_with_period(check.note)}" if check.note.strip() else sentence


def finding_text(finding: Finding) -> str:
    """A finding's message, with what it does to the verdict and the code that `accept` takes."""
    if finding.accepted:
        return f"{finding.message} Accepted: {end_with_period(finding.accepted)}"
    effects = {"fail": "fails the audit", "inconclusive": "blocks a pass"}
    effect = f" [{finding.code}: {effects[finding.blocks]}]" if finding.blocks else ""
    return finding.message + effect


def describe_finding(finding: Finding) -> str:
    return f"{finding.severity.capitalize()}: {finding_text(finding)}"


def worst_first(check: Check) -> tuple[int, float]:
    """A sort key: by verdict, then by how far the figure is on the wrong side of its limit."""
    estimate = check.estimate
    if estimate is None:
        return _RANK[check.verdict], -math.inf
    at_most = check.comparison == "at most"
    weak_end = estimate.upper if at_most else estimate.lower
    # A pass is as firm as the weak end of its interval.
    figure = weak_end if check.verdict == "pass" and weak_end is not None else estimate.value
    return _RANK[check.verdict], check.limit - figure if at_most else figure - check.limit


def deciding_checks(audit: Audit, most: int) -> list[Check]:
    """The checks behind the verdict, worst first; for a pass, those nearest their limit."""
    behind = [check for check in audit.checks if check.verdict == audit.verdict]
    return sorted(behind, key=worst_first)[:most]


def verdict_lines(audit: Audit) -> list[str]:
    """What a reader must know to take the verdict rightly."""
    lines = [_tally(audit)]
    lines += [
        f"The {s.stage} stage did not run: {end_with_period(s.reason)}" for s in audit.skipped
    ]
    if audit.advisory:
        names = shortened(audit.advisory, most=4)
        lines.append(f"Too few rows or not required to pass, so advisory: {names}.")
    if audit.unsettled:
        count = len(audit.unsettled)
        verbs = "is not settled and does" if count == 1 else "are not settled and do"
        lines.append(f"{counted(count, 'advisory check')} {verbs} not count.")
    if audit.verdict == "inconclusive" and audit.gate.get("allow_inconclusive"):
        lines.append(
            "allow_inconclusive is on, so this result does not stop a pipeline. It is not a pass."
        )
    return lines


def _tally(audit: Audit) -> str:
    if all(check.advisory and check.verdict == "pass" for check in audit.checks):
        return "There were no required checks, so nothing has been shown to pass."
    counts = Counter(check.verdict for check in audit.checks)
    judged = len({check.candidate_key for check in audit.checks})
    audited = len({candidate.key for candidate in audit.candidates})
    over = counted(judged, "candidate")
    if audited > judged:
        over = f"{judged:,} of the {audited:,} audited candidates"
    return (
        f"{counted(len(audit.checks), 'check')} over {over}: {counts['pass']:,} passed, "
        f"{counts['fail']:,} failed, {counts['inconclusive']:,} inconclusive."
    )
