"""The three-way gate. It reads stored figures only, so a result can be judged again.

A required check passes when its whole interval meets the limit. An advisory check fails when it
surely breaks the limit, is inconclusive when its estimate does, and otherwise does not count. A
serious finding blocks a pass unless the gate accepts it. The verdict is the worst of all these.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TypedDict

from ldpaudit.figures.figure import Figure
from ldpaudit.figures.registry import FIGURES
from ldpaudit.gate import harms, notes
from ldpaudit.gate.limits import Gate
from ldpaudit.gate.scope import binding_groupings
from ldpaudit.gate.single_runs import single_run_findings
from ldpaudit.schema.candidates import Candidate
from ldpaudit.schema.checks import Check, Comparison, Verdict
from ldpaudit.schema.estimate import Estimate
from ldpaudit.schema.findings import Finding, most_severe_first
from ldpaudit.schema.groups import SmallGroupGap
from ldpaudit.schema.result import Audit
from ldpaudit.schema.setup import Setup

_COPIED = {"mechanism", "epsilon", "epsilon_total", "setting", "correction", "serve"}

FAILING_FINDINGS = {*harms.CODES, "collections_understated", "proxy"}
"""The serious findings that show harm or an untrue privacy claim, and so fail the audit. Every
other one leaves the figures in doubt, and makes the audit inconclusive."""


class Judgement(TypedDict):
    verdict: Verdict
    checks: list[Check]
    unsettled: list[Check]
    advisory: list[str]
    findings: list[Finding]


def meets(value: float, comparison: Comparison, limit: float) -> bool:
    return {"at most": value <= limit, "at least": value >= limit, "above": value > limit}[
        comparison
    ]


def compare(estimate: Estimate | None, comparison: Comparison, limit: float) -> Verdict:
    """Pass when the whole interval meets the limit, and fail when none of it does."""
    if estimate is None or estimate.lower is None or estimate.upper is None:
        return "inconclusive"
    ends = [meets(end, comparison, limit) for end in (estimate.lower, estimate.upper)]
    return "pass" if all(ends) else "inconclusive" if any(ends) else "fail"


def breaks_limit(check: Check) -> bool:
    """Whether the check's estimate is on the wrong side of its limit, surely or not."""
    return bool(check.estimate and not meets(check.estimate.value, check.comparison, check.limit))


def worst_verdict(checks: Sequence[Check], findings: Iterable[Finding] = ()) -> Verdict:
    """The worst of the checks and the findings. A pass needs at least one required check."""
    verdicts = {check.verdict for check in checks if not check.advisory or check.verdict != "pass"}
    verdicts |= {finding.blocks for finding in findings if finding.blocks}
    return "fail" if "fail" in verdicts else "pass" if verdicts == {"pass"} else "inconclusive"


def verdict_of(candidate: Candidate, audit: Audit) -> Verdict | None:
    """One candidate's verdict, with the findings that bear on it. None if it was not judged."""
    findings = [f for f in audit.findings if not f.candidates or candidate.key in f.candidates]
    return worst_verdict(checks, findings) if (checks := audit.checks_of(candidate)) else None


def margin(estimate: Estimate | None, comparison: Comparison, limit: float) -> float:
    """By how much the weak end of the interval meets the limit; negative unless it passes."""
    if estimate is None or estimate.lower is None or estimate.upper is None:
        return -math.inf
    room = limit - estimate.upper if comparison == "at most" else estimate.lower - limit
    return room if compare(estimate, comparison, limit) == "pass" else min(room, -math.ulp(1.0))


def judge(
    gate: Gate, setup: Setup, candidates: Sequence[Candidate], findings: Iterable[Finding] = ()
) -> Judgement:
    """Judge the candidates that the gate selects.

    `findings` are those that do not depend on the gate. The judgement holds them together with
    the ones that do, each marked with the verdict that it allows.
    """
    groupings = candidates[0].groupings
    binding = binding_groupings(gate, [grouping.columns for grouping in groupings.values()])
    judged = [candidate for candidate in candidates if gate.judges(candidate)]
    checks: list[Check] = []
    unsettled: list[Check] = []
    for check in (c for candidate in judged for c in _checks(gate, setup, candidate, binding)):
        counts = not check.advisory or check.verdict != "inconclusive" or breaks_limit(check)
        (checks if counts else unsettled).append(check)
    found = (
        *findings,
        *harms.serious_harms(judged),
        *single_run_findings(candidates, gate, binding),
        *_broken_without_noise(checks, gate, judged),
    )
    findings = most_severe_first(_with_effect(finding, gate) for finding in found)
    advisory = [name for name, g in groupings.items() if frozenset(g.columns) not in binding]
    advisory += [
        f"{name} = {group.name}"
        for name, grouping in groupings.items()
        for group in grouping.groups
        if group.small
    ]
    advisory += [f"class {label}" for label in candidates[0].rare_classes]
    advisory += _rare_classes(gate, candidates[0])
    return Judgement(
        verdict=worst_verdict(checks, findings),
        checks=checks,
        unsettled=unsettled,
        advisory=advisory,
        findings=findings,
    )


def _broken_without_noise(
    checks: Sequence[Check], gate: Gate, judged: Sequence[Candidate]
) -> Iterator[Finding]:
    """The limits that the model itself breaks, so that raising ε is no way out."""
    by_key = {candidate.key: candidate for candidate in judged}
    for check in filter(breaks_limit, checks):
        candidate, figure = by_key[check.candidate_key], FIGURES[check.figure]
        record = candidate.groupings[check.grouping] if check.grouping else candidate
        clean = figure.judged_by(gate.limit(figure), candidate).without_noise(record)
        if clean is not None and not meets(clean, check.comparison, check.limit):
            yield notes.BROKEN_WITHOUT_NOISE(
                model="model" if candidate.stage == "inference" else "retrained model",
                key=check.name,
                grouping=check.grouping,
                clean=clean,
                comparison=check.comparison,
                limit=check.limit,
            )


def _with_effect(finding: Finding, gate: Gate) -> Finding:
    if finding.severity != "serious":
        return finding
    reason = gate.accept.get(finding.code)
    blocks = "fail" if finding.code in FAILING_FINDINGS else "inconclusive"
    return finding.model_copy(update={"blocks": None if reason else blocks, "accepted": reason})


def _checks(
    gate: Gate, setup: Setup, candidate: Candidate, binding: set[frozenset[str]]
) -> Iterator[Check]:
    def check(figure: Figure, name: str | None = None, gap: SmallGroupGap | None = None) -> Check:
        given = gate.limit(figure)
        judged = figure.judged_by(given, candidate)
        limit = judged.threshold(given, setup, candidate)
        grouping = None if name is None else candidate.groupings[name]
        estimate = gap.estimate if gap else judged.judged_estimate(grouping or candidate, setup)
        verdict = compare(estimate, judged.comparison, limit)
        if verdict == "inconclusive" and (noise := notes.about_noise(judged, grouping, estimate)):
            note = noise
        elif estimate is None:
            note = notes.why_undefined(judged, grouping or candidate, setup.min_group_size)
        elif gap and grouping:
            note = notes.about_small_group(gap, grouping, verdict)
        elif judged.per_collection and setup.collections > 1:
            note = f"That is the sum over a person's {setup.collections:,} collections."
        else:
            note = judged.behind(grouping) if grouping else judged.behind_overall(candidate)
            if verdict == "inconclusive":
                runs = getattr(candidate, "runs", None)
                note += " " + notes.what_would_settle(judged, estimate, limit, runs)
                note += notes.thinnest(judged, grouping or candidate, estimate, limit)
        is_optional = grouping is not None and frozenset(grouping.columns) not in binding
        return Check(
            name=figure.key,
            figure=figure.name,
            verdict=verdict,
            limit=limit,
            comparison=judged.comparison,
            estimate=estimate,
            stage=candidate.stage,
            candidate=candidate.name,
            candidate_id=candidate.id,
            grouping=name,
            advisory=bool(gap) or is_optional or gate.is_advisory(figure),
            note=note.strip(),
            **candidate.model_dump(include=_COPIED),
        )

    figures = gate.figures(candidate.stage)
    for name, grouping in candidate.groupings.items():
        for figure in (figure for figure in figures if figure.of_groupings):
            yield check(figure, name)
            gap = grouping.small_group_gaps.get(figure.name)
            if gap and breaks_limit(small_group_check := check(figure, name, gap)):
                yield small_group_check
    if not binding:
        yield from (check(figure) for figure in figures if not figure.of_candidates)
    yield from (check(figure) for figure in figures if figure.of_candidates)


def _rare_classes(gate: Gate, candidate: Candidate) -> Iterator[str]:
    """The classes of full-size groups that have too few rows for a required check."""
    if any(figure.by_class for figure in gate.figures()):
        for name, grouping in candidate.groupings.items():
            for group in (g for g in grouping.groups if not (g.small or g.swamped)):
                judged = {*(group.classes or {}), *group.swamped_classes}
                rare = [label for label in candidate.classes if label not in judged]
                yield from (f"{name} = {group.name}, class {label}" for label in rare)
