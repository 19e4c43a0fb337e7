"""The three-way gate. It reads stored figures only, so a result can be judged again.

A required check passes when its whole interval meets the limit. An advisory check fails when it
surely breaks the limit, is inconclusive when its estimate does, and otherwise does not count. A
serious finding blocks a pass unless the gate accepts it. The verdict is the worst of all these.

The sentences beside a check that did not pass: why, and what would settle it.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from ldpaudit.gate import findings as harms
from ldpaudit.gate.limits import Gate
from ldpaudit.gate.scope import binding_groupings
from ldpaudit.gate.single_runs import single_run_findings
from ldpaudit.metrics.metric import Metric
from ldpaudit.metrics.registry import METRICS
from ldpaudit.schema.candidates import Candidate, Grouping, SmallGroupGap
from ldpaudit.schema.estimate import Estimate
from ldpaudit.schema.findings import Finding, FindingKind, most_severe_first
from ldpaudit.schema.result import Audit, Check, Comparison, Setup, Verdict

_NEAR_THE_LIMIT = 100
"""From this many times the rows, no number is promised."""

BROKEN_WITHOUT_NOISE = FindingKind(
    "broken_without_noise",
    "The model breaks a limit with no noise at all, so more ε cannot mend that",
    "warning",
    lambda model, key, grouping, clean, comparison, limit: (
        f"The {model} breaks {key}{f' by {grouping}' if grouping else ''} with no noise at all: "
        f"its figure is {clean:.3f}, and must be {comparison} {limit:.3f}. More ε cannot mend "
        "that. Change the model, or set a limit that suits what it is for."
    ),
)


def why_undefined(figure: Metric, record: Candidate | Grouping, min_group_size: int) -> str:
    grouping = record if isinstance(record, Grouping) else None
    if grouping is None and not figure.of_candidates:
        return "No groups were given to judge. Name them in `groups`."
    if not figure.is_stored_in(record):
        return "This result does not hold the figure. Run the audit again."
    if grouping and not figure.by_class and sum(not group.small for group in grouping.groups) < 2:
        return f"Under two groups have {min_group_size} people or more. Add test rows."
    return figure.if_undefined


def about_small_group(gap: SmallGroupGap, grouping: Grouping, verdict: Verdict) -> str:
    """Name the small group or rare class behind an advisory check."""
    note = f"The gap is {gap.where}, of which at least one has few rows."
    if gap.label is not None:
        note = f"The loss is {gap.where}, which has few rows."
    if recall := grouping.recall_behind(gap):
        note = (
            f"Recall goes from {recall.clean:.3f} to {recall.private:.3f} {gap.where}, which has "
            f"{recall.rows:,} people."
        )
    return note + " Add test rows of theirs to settle it." * (verdict == "inconclusive")


def about_noise(figure: Metric, grouping: Grouping | None, estimate: Estimate | None) -> str | None:
    """Where the noise in an already randomised column keeps a check from passing."""
    if grouping is None or not grouping.corrected:
        return None
    names = [
        group.name if group.swamped else f"the class {group.swamped_classes[0]} of {group.name}"
        for group in grouping.groups
        if group.swamped or (figure.by_class and group.swamped_classes)
    ]
    if names:
        more = f" and {len(names) - 1:,} more" if names[1:] else ""
        return (
            f"The noise of the randomised responses swamps {names[0]}{more}. Add test rows, or "
            "audit rows whose true values are known."
        )
    if estimate and estimate.basis == "approximate":
        return "A single run's figure has no interval where true values are estimated."
    return None


def what_would_settle(figure: Metric, estimate: Estimate, limit: float, runs: int | None) -> str:
    """`runs` is None in inference."""
    if figure.if_inconclusive:
        return figure.if_inconclusive
    if runs == 1:
        return "One training run cannot show how much runs vary. Raise `runs`."
    more = "test rows" if runs is None else "test rows and training runs"
    if (times := times_the_rows(estimate, limit)) > _NEAR_THE_LIMIT:
        return f"The figure is so near the limit that even many more {more} may not settle it."
    return f"If the figure holds, about {times:.0f} times the {more} would settle it."


def times_the_rows(estimate: Estimate, limit: float) -> float:
    """How many times the rows would move the interval clear of the limit, if the estimate holds.

    An interval narrows with the square root of the data.
    """
    end = estimate.upper if estimate.value < limit else estimate.lower
    if end is None or estimate.value == limit:
        return math.inf
    return max(2, round(((end - estimate.value) / (limit - estimate.value)) ** 2))


def thinnest(figure: Metric, record: Candidate | Grouping, estimate: Estimate, limit: float) -> str:
    """Name the judged group or class that has the fewest rows, and the rows that it needs."""
    if isinstance(record, Candidate):
        classes = record.classes if figure.by_class else {}
        sizes = {f"the class {label}": recall.rows for label, recall in classes.items()}
    elif figure.by_class:
        sizes = {
            f"the class {label} of {group.name}": recall.rows
            for group in record.groups
            for label, recall in (group.classes or {}).items()
        }
    else:
        sizes = {group.name: group.rows for group in record.groups if not group.small}
    if not sizes or figure.if_inconclusive:
        return ""
    name, times = min(sizes, key=lambda name: sizes[name]), times_the_rows(estimate, limit)
    needed = f", and would need about {times * sizes[name]:,.0f}" * (times <= _NEAR_THE_LIMIT)
    return f" The fewest rows are in {name}, which has {sizes[name]:,}{needed}."


_COPIED = {"mechanism", "epsilon", "epsilon_total", "setting", "correction", "serve"}

FAILING_FINDINGS = {*harms.CODES, "collections_understated", "proxy"}
"""The serious findings that show harm or an untrue privacy claim, and so fail the audit. Every
other one leaves the figures in doubt, and makes the audit inconclusive."""


@dataclass(frozen=True)
class Judgement:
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
        candidate, figure = by_key[check.candidate_key], METRICS[check.figure]
        record = candidate.groupings[check.grouping] if check.grouping else candidate
        clean = figure.judged_by(gate.limit(figure), candidate).without_noise(record)
        if clean is not None and not meets(clean, check.comparison, check.limit):
            yield BROKEN_WITHOUT_NOISE(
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
    def check(figure: Metric, name: str | None = None, gap: SmallGroupGap | None = None) -> Check:
        given = gate.limit(figure)
        judged = figure.judged_by(given, candidate)
        limit = judged.threshold(given, setup, candidate)
        grouping = None if name is None else candidate.groupings[name]
        estimate = gap.estimate if gap else judged.judged_estimate(grouping or candidate, setup)
        verdict = compare(estimate, judged.comparison, limit)
        if verdict == "inconclusive" and (noise := about_noise(judged, grouping, estimate)):
            note = noise
        elif estimate is None:
            note = why_undefined(judged, grouping or candidate, setup.min_group_size)
        elif gap and grouping:
            note = about_small_group(gap, grouping, verdict)
        elif judged.per_collection and setup.collections > 1:
            note = f"That is the sum over a person's {setup.collections:,} collections."
        else:
            note = judged.behind(grouping) if grouping else judged.behind_overall(candidate)
            if verdict == "inconclusive":
                runs = getattr(candidate, "runs", None)
                note += " " + what_would_settle(judged, estimate, limit, runs)
                note += thinnest(judged, grouping or candidate, estimate, limit)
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
