"""Puts candidates, checks, findings and the verdict into words.

The report, the terminal, Markdown, JUnit and the notebook all take these sentences and this order
of checks from here, so that they cannot disagree.
"""

import math
from collections.abc import Iterable, Sequence
from typing import TypeVar

from ldpaudit.metrics.registry import METRICS
from ldpaudit.report.rounding import format_estimate, format_limit, format_percentage
from ldpaudit.schema.candidates import Candidate
from ldpaudit.schema.findings import Finding
from ldpaudit.schema.result import Audit, Check, Option
from ldpaudit.text import counted, end_with_period, shortened

AnyCandidate = TypeVar("AnyCandidate", bound=Candidate)

WORST_VERDICT_FIRST = ("fail", "inconclusive", "pass", None)
_STAGE_HEADINGS = {"inference": "Inference", "training": "Training (setting, correction)"}
_OUTCOMES = {"pass": "meets", "fail": "breaks", "inconclusive": "may or may not meet"}


def brief(name: str, width: int = 40) -> str:
    """Cut a user's name to `width` characters, and to one word for every eight of those."""
    words = name.split()
    short = " ".join(words[: width // 8]) if len(words) > width // 8 else name
    return short[: width - 1] + "…" if len(short) > width or short != name else name


def name_list(names: Sequence[str], most: int = 4) -> str:
    """Join names for use in a sentence, as in "age, sex and 3 more"."""
    shown = list(map(brief, names if len(names) <= most else names[: most - 1]))
    if rest := len(names) - len(shown):
        shown.append(f"{rest:,} more")
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def first_few(lines: Sequence[str], most: int) -> list[str]:
    """Keep the first lines of a list, and count the others in a last line."""
    rest = len(lines) - most
    return [*lines[:most], *[f"And {rest:,} more, in the report."] * (rest > 0)]


def delta_after(joiner: str, candidate: Candidate) -> str:
    """Write the candidate's total δ to follow its ε, or nothing if δ is 0."""
    return f"{joiner}δ = {candidate.delta_total:g}" if candidate.delta_total else ""


def total_budget(candidate: Candidate) -> str:
    """Write what a candidate spends per person, briefly enough for a table."""
    return f"total {candidate.epsilon_total:g}{delta_after(', ', candidate)}"


def candidate_title(candidate: Candidate) -> str:
    """Name a candidate in full, with what it spends per person."""
    return candidate.name + budget_words(candidate)


def budget_words(candidate: Candidate) -> str:
    """Say, in brackets that follow a candidate's name, what it spends per person."""
    return f" (total ε = {candidate.epsilon_total:g}{delta_after(' and ', candidate)} per person)"


def by_series(candidates: Iterable[AnyCandidate]) -> dict[str, list[AnyCandidate]]:
    """Group the candidates that differ only in ε, in the order audited and with ε rising."""
    series: dict[str, list[AnyCandidate]] = {}
    for candidate in candidates:
        series.setdefault(candidate.series, []).append(candidate)
    return {name: sorted(alike, key=lambda c: c.epsilon) for name, alike in series.items()}


def describe_candidates(candidates: Iterable[Candidate]) -> list[str]:
    """List the candidates briefly, with one line for all of a stage's series that share budgets."""
    names: dict[tuple[str, str], list[str]] = {}
    for name, alike in by_series(candidates).items():
        epsilons = ", ".join(f"{c.epsilon:g}" for c in alike)
        totals = ", ".join(f"{c.epsilon_total:g}" for c in alike)
        deltas = ", ".join(dict.fromkeys(f"{c.delta_total:g}" for c in alike if c.delta_total))
        budgets = f"ε = {epsilons} (total {totals}{deltas and f'; δ {deltas}'})"
        names.setdefault((_STAGE_HEADINGS[alike[0].stage], budgets), []).append(name)
    return [f"{stage}: {'; '.join(names[stage, budgets])} at {budgets}" for stage, budgets in names]


def judged_among(candidates: Iterable[AnyCandidate], audit: Audit) -> list[AnyCandidate]:
    """Keep the candidates that have a check that counts. The others were only measured."""
    keys = {check.candidate_key for check in audit.checks}
    return [candidate for candidate in candidates if candidate.key in keys]


def judged_or_all(candidates: Sequence[AnyCandidate], audit: Audit) -> list[AnyCandidate]:
    return judged_among(candidates, audit) or list(candidates)


def not_asked_words(candidate: Candidate) -> str:
    """Say how many people a plan that asks leaves unasked."""
    assert candidate.asked is not None
    if candidate.asked > 1 - 1e-9:
        return "Every tested person is asked."
    return f"{format_percentage(1 - candidate.asked)} of people are not asked."


def candidate_of(check: Check, audit: Audit) -> Candidate:
    """Find the candidate that a check judged. `load` refuses a result that lacks it."""
    candidate = audit.candidate_of(check)
    assert candidate is not None
    return candidate


def metric_words(name: str) -> str:
    """Name a metric in plain English, such as "ratio of kept accuracy" for `accuracy_ratio`."""
    return METRICS[name].words if name in METRICS else name.replace("_", " ")


def check_title(check: Check, name: str | None = None) -> str:
    """Say what a check measures and across which groups. `name` replaces the metric's words."""
    grouping = "" if check.grouping is None else f" by {check.grouping}"
    return (name or metric_words(check.figure)) + grouping + " (advisory)" * check.advisory


def limit_words(check: Check) -> str:
    return f"{check.comparison} {format_limit(check.limit)}"


def describe_check(check: Check, audit: Audit, option: Option | None = None) -> str:
    """Explain a check of the audit in a sentence, or a check of `option` if that is given."""
    sentence = (
        f"For {candidate_title(option or candidate_of(check, audit))}, the {check_title(check)} is "
        f"{format_estimate(check.estimate, check.limit)}, which {_OUTCOMES[check.verdict]} the "
        f"limit of {limit_words(check)}."
    )
    # The note may open with a group's name, so its case is left alone.
    return f"{sentence} {end_with_period(check.note)}" if check.note.strip() else sentence


def finding_text(finding: Finding) -> str:
    """Give a finding's message, its effect on the verdict and the code that `accept` takes."""
    if finding.accepted:
        return f"{finding.message} Accepted: {end_with_period(finding.accepted)}"
    effects = {"fail": "fails the audit", "inconclusive": "blocks a pass"}
    effect = f" [{finding.code}: {effects[finding.blocks]}]" if finding.blocks else ""
    return finding.message + effect


def describe_finding(finding: Finding) -> str:
    return f"{finding.severity.capitalize()}: {finding_text(finding)}"


def worst_first(checks: Iterable[Check]) -> list[Check]:
    """Sort checks by verdict, and then by how far the value is on the wrong side of its limit."""
    return sorted(checks, key=lambda c: (WORST_VERDICT_FIRST.index(c.verdict), _headroom(c)))


def not_passed(checks: Iterable[Check]) -> list[Check]:
    return worst_first(check for check in checks if check.verdict != "pass")


def _headroom(check: Check) -> float:
    if (estimate := check.estimate) is None:
        return -math.inf
    at_most = check.comparison == "at most"
    weak_end = estimate.upper if at_most else estimate.lower
    # A pass is only as firm as the end of its interval that is nearer the limit.
    value = weak_end if check.verdict == "pass" and weak_end is not None else estimate.value
    return check.limit - value if at_most else value - check.limit


def deciding_checks(audit: Audit, most: int | None = None) -> list[Check]:
    """List the checks that have the audit's verdict, worst first or nearest their limit first."""
    return worst_first(check for check in audit.checks if check.verdict == audit.verdict)[:most]


def verdict_lines(audit: Audit) -> list[str]:
    """Count the checks, and say what the verdict leaves out, such as a stage that did not run."""
    skipped = (f"The {s.stage} stage did not run: {s.reason}" for s in audit.skipped)
    lines = [_count_checks(audit), *map(end_with_period, skipped)]
    if audit.advisory:
        names = shortened(audit.advisory, most=4)
        lines.append(f"Too few rows or not required to pass, so advisory: {names}.")
    if count := len(audit.unsettled):
        verbs = "is inconclusive and does" if count == 1 else "are inconclusive and do"
        lines.append(f"{counted(count, 'advisory check')} {verbs} not count.")
    if audit.verdict == "inconclusive" and audit.gate.get("allow_inconclusive"):
        lines.append("allow_inconclusive is on, so this does not stop a pipeline. It is no pass.")
    return lines


def _count_checks(audit: Audit) -> str:
    if all(check.advisory and check.verdict == "pass" for check in audit.checks):
        return "There were no required checks, so nothing has been shown to pass."
    verdicts: list[str] = [check.verdict for check in audit.checks]
    passed, failed, unsure = map(verdicts.count, ("pass", "fail", "inconclusive"))
    judged = len({check.candidate_key for check in audit.checks})
    over = counted(judged, "candidate")
    if (audited := len({candidate.key for candidate in audit.candidates})) > judged:
        over = f"{judged:,} of the {audited:,} audited candidates"
    tally = f"{passed:,} passed, {failed:,} failed, {unsure:,} inconclusive"
    return f"{counted(len(audit.checks), 'check')} over {over}: {tally}."
