"""Judging candidates against a gate: each check, and the audit's verdict.

A check holds one measurement of one candidate to one limit. It passes if its whole interval meets
the limit, fails if none of the interval does, and is otherwise inconclusive. A required check
always counts. An advisory check counts only if its estimate breaks the limit. A serious finding
blocks a pass unless the gate accepts it. The verdict is the worst of all these.

Each interval holds at the audit's confidence by itself. A pass needs them all, so judging more
candidates never makes an unearned pass likelier. It does make a chance fail likelier, for values
near their limit.

Checks are advisory under a limit of "auto", for the groupings that the gate's `groups` leave out,
and for groups and classes of under `min_group_size` people. A class of under ten people in a group
is not judged at all, since chance alone would stall harmless audits on it.

Only stored numbers are read here, so a result can be judged again without its model.

Some findings follow from those numbers too, about things that no check measures:

- `serious_harms` finds harm that no default limit would stop. It fails the audit unless accepted.
- `single_run_findings` finds bad training runs that the mean over runs hides, and
  `runs_over_limit` gives their share.
- `group_findings` notes small groups, and gaps that the model has before any privacy.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from ldpaudit.data.groups import FEW_PEOPLE, is_pool
from ldpaudit.errors import listing
from ldpaudit.gate.limits import Gate, binding_groupings
from ldpaudit.metrics.measurements import Measurement, measurement
from ldpaudit.metrics.metric import Metric
from ldpaudit.metrics.registry import METRICS
from ldpaudit.numerics import lower_limit, upper_limit
from ldpaudit.schema.candidates import Accuracy, Candidate, Grouping, TrainingCandidate
from ldpaudit.schema.estimate import Estimate, SmallGroupGap
from ldpaudit.schema.findings import SEVERITIES, Finding, FindingKind
from ldpaudit.schema.result import Audit, Check, Direction, Setup, Verdict
from ldpaudit.text import counted

Candidates = Sequence[Candidate]
Binding = set[frozenset[str]]
"""The columns of each grouping that must pass."""

_NOTABLE_FALL = 0.1
_NOTABLE_GAP = 0.05
_FOUR_FIFTHS = 0.8
_ROUNDING = 1e-9


def _harm(code: str, meaning: str, template: str) -> FindingKind:
    """Declare a serious finding that words its worst candidate and counts the others."""

    def words(candidate: str, others: int, **facts: Any) -> str:
        rest = f" The same holds for {counted(others, 'more judged candidate')}." if others else ""
        return f"For {candidate}, {template.format(**facts)}{rest}"

    return FindingKind.serious(code, meaning, words)


BELOW_MAJORITY = _harm(
    "below_majority",
    "Privacy takes accuracy below that of always answering the commonest class",
    "accuracy is {private:.3f} ({clean:.3f} without privacy). Always answering the commonest "
    "class gives {majority:.3f}.",
)
SELECTION_RATIO_FELL = _harm(
    "selection_ratio_fell",
    "A judged candidate surely lowers the selection ratio by over 0.1",
    "the ratio of selection rates by {grouping} falls from {clean:.3f} to {private:.3f}.",
)
HARMS = BELOW_MAJORITY, SELECTION_RATIO_FELL


def guards_majority(gate: Gate, accuracy: Accuracy) -> bool:
    """Return whether a fall below the majority class would block a pass."""
    return BELOW_MAJORITY.code not in gate.accept and accuracy.clean > (accuracy.majority or 0)


def _harms(candidate: Candidate) -> Iterator[tuple[FindingKind, float, dict[str, Any]]]:
    """List each harm that the candidate does, with its size and the fields of its finding."""
    clean, private = candidate.accuracy.clean, candidate.accuracy.private.value
    majority = candidate.accuracy.majority or 0
    if private + _ROUNDING < majority < clean - _ROUNDING:
        facts: dict[str, Any] = {"private": private, "clean": clean, "majority": majority}
        yield BELOW_MAJORITY, majority - private, facts
    for name, grouping in candidate.groupings.items():
        before, after = grouping.selection_ratio.clean, grouping.selection_ratio.private
        if before and after and (fall := (before.lower or 0) - (after.upper or 0)) > _NOTABLE_FALL:
            facts = {"grouping": name, "clean": before.value, "private": after.value}
            yield SELECTION_RATIO_FELL, fall, facts


def serious_harms(judged: Candidates) -> Iterator[Finding]:
    """Give one finding for each stage and harm. It words the worst case, and lists all cases."""
    for stage, kind in product(("inference", "training"), HARMS):
        cases = [(c, *harm) for c in judged if c.stage == stage for harm in _harms(c)]
        if cases := [case for case in cases if case[1] is kind]:
            worst, *_, facts = max(cases, key=lambda case: case[2])
            keys = dict.fromkeys(candidate.key for candidate, *_ in cases)
            yield kind(candidate=worst.name, others=len(keys) - 1, **facts).about(*keys)


COLLAPSED_RUNS = FindingKind(
    "collapsed_runs",
    "Runs gave a model that predicts one class",
    lambda judged, **_: "serious" if judged else "warning",
    "For {candidate}, {collapsed} of {runs} runs gave a model that always predicts one class.",
)
RUNS_OVER_LIMIT = FindingKind(
    "runs_over_limit",
    "Single runs exceed the disparity limit, though their mean does not",
    lambda judged, **_: "serious" if judged else "warning",
    "For {candidate}, the disparity by {grouping} is within its limit on average, but {over} of "
    "{runs} single runs exceed it, reaching {largest:.3f}. Set max_runs_over_limit to judge that.",
)


def single_run_findings(candidates: Candidates, gate: Gate, binding: Binding) -> Iterator[Finding]:
    """Find bad single runs."""
    for candidate in (c for c in candidates if isinstance(c, TrainingCandidate)):
        facts: dict[str, Any] = {"candidate": candidate.name, "runs": candidate.runs}
        judged = gate.judges(candidate)
        if collapsed := candidate.collapsed_runs:
            yield COLLAPSED_RUNS(**facts, judged=judged, collapsed=collapsed).about(candidate.key)
        for name, grouping in candidate.groupings.items():
            share, mean = grouping.runs_over_limit, grouping.disparity
            if share and share.value and mean and mean.value <= gate.max_disparity:
                # Where max_runs_over_limit is set, its check says how many such runs are too many.
                counts = frozenset(grouping.columns) in binding and not gate.max_runs_over_limit
                over, runs = round(share.value * candidate.runs), grouping.run_disparities or [0]
                found = facts | {"grouping": name, "over": over, "largest": max(runs)}
                yield RUNS_OVER_LIMIT(**found, judged=counts and judged).about(candidate.key)


def _about_small_groups(grouping: str, small: int, groups: int, pools: list[str], **_: bool) -> str:
    advisory = f"{small} of the {groups} groups of {grouping} are too small for a required check."
    pooled = f"By {grouping}, groups of under {FEW_PEOPLE} people are pooled in {listing(pools)}."
    return " ".join([advisory] * bool(small) + [pooled] * bool(pools))


_SMALL_GROUPS = FindingKind(
    "small_groups",
    "Groups are too small for a required check, or were [pooled](gate.md#advisory-groups)",
    lambda crossing, small, **_: "warning" if small and not crossing else "info",
    _about_small_groups,
)
_SWAMPED_GROUPS = FindingKind(
    "swamped_groups",
    "The noise of an already randomised column leaves groups with no figures",
    lambda crossing, **_: "info" if crossing else "warning",
    "The noise of the randomised responses swamps {swamped} of the {groups} groups of {grouping}, "
    "so no check of that grouping can pass.",
)
_ACCURACY_GAP = FindingKind.info(
    "clean_accuracy_gap",
    "Groups differ by 0.05 or more in accuracy before any privacy",
    "By {grouping}, with no privacy at all, the accuracy of {model} is lower for {lowest} "
    "({low:.3f}) than for {highest} ({high:.3f}). The checks judge only what privacy changes.",
)
_SELECTION_GAP = FindingKind.warning(
    "clean_selection_gap",
    "The selection ratio is under four fifths before any privacy",
    "By {grouping}, with no privacy at all, the lowest selection rate of {model} is {ratio:.3f} of "
    "the highest, which is under four fifths.",
)


def group_findings(candidates: Candidates) -> Iterator[Finding]:
    """Note the small, pooled and swamped groups, and the gaps between groups without noise."""
    # Clean values are the same for all candidates of a stage, and inference comes first.
    first = candidates[0]
    model = "the model" if first.stage == "inference" else "the retrained model"
    for name, grouping in first.groupings.items():
        if not (crossing := len(grouping.columns) > 1):
            yield from _before_privacy(grouping, {"grouping": name, "model": model})
        small = sum(group.small for group in grouping.groups)
        pools = [group.name for group in grouping.groups if is_pool(group.values)]
        facts = {"grouping": name, "crossing": crossing, "groups": len(grouping.groups)}
        if small or pools:
            yield _SMALL_GROUPS(**facts, small=small, pools=pools)
        if swamped := sum(group.swamped for group in grouping.groups):
            yield _SWAMPED_GROUPS(**facts, swamped=swamped)


def _before_privacy(grouping: Grouping, facts: dict[str, str]) -> Iterator[Finding]:
    """Note where groups already differ in accuracy or in selection rate with no noise at all."""
    accuracies = [(a, g.name) for g in grouping.groups if (a := g.accuracy_clean) is not None]
    if accuracies and max(accuracies)[0] - min(accuracies)[0] >= _NOTABLE_GAP:
        (low, lowest), (high, highest) = min(accuracies), max(accuracies)
        yield _ACCURACY_GAP(**facts, lowest=lowest, low=low, highest=highest, high=high)
    ratio = grouping.selection_ratio.clean
    if ratio and ratio.upper is not None and ratio.upper < _FOUR_FIFTHS:
        yield _SELECTION_GAP(**facts, ratio=ratio.value)


def runs_over_limit(grouping: Grouping, limit: float, confidence: float) -> Estimate | None:
    """Return the share of runs whose disparity exceeds `limit`, with a Clopper-Pearson interval.

    Unlike other metrics, it depends on a limit, so it is worked out again when the gate changes.
    """
    if not grouping.run_disparities or limit is False:
        return None
    runs, alpha = len(grouping.run_disparities), (1 - confidence) / 2
    # 0.8 - 0.6 is a little over 0.2 in floats, and a run right at the limit is not over it.
    over = sum(disparity > limit + 1e-12 for disparity in grouping.run_disparities)
    if grouping.corrected:
        # All runs share the noise of the randomised responses, which the interval would ignore.
        return Estimate.approximate(over / runs)
    lower, upper = lower_limit(over, runs, alpha), upper_limit(over, runs, alpha)
    return Estimate.between(over / runs, float(lower), float(upper))


def with_runs_over_limit(
    candidate: TrainingCandidate, gate: Gate, confidence: float
) -> TrainingCandidate:
    """Return the candidate with each grouping's share of runs over this gate's disparity limit."""
    groupings = {}
    for name, grouping in candidate.groupings.items():
        share = runs_over_limit(grouping, gate.max_disparity, confidence)
        groupings[name] = grouping.model_copy(update={"runs_over_limit": share})
    return candidate.model_copy(update={"groupings": groupings})


FAILING_FINDINGS = {*(kind.code for kind in HARMS), "collections_understated", "proxy"}
"""The serious findings that show harm or an untrue privacy claim, and so fail the audit. Every
other one leaves the numbers in doubt, and makes the audit inconclusive."""

BROKEN_WITHOUT_NOISE = FindingKind.warning(
    "broken_without_noise",
    "The model breaks a limit with no noise at all, so more ε cannot mend that",
    lambda model, key, grouping, clean, comparison, limit: (
        f"The {model} breaks {key}{f' by {grouping}' if grouping else ''} with no noise at all: "
        f"its figure is {clean:.3f}, and must be {comparison} {limit:.3f}. More ε cannot mend "
        "that. Change the model, or set a limit that suits what it is for."
    ),
)

GATE_FINDINGS = *HARMS, COLLAPSED_RUNS, RUNS_OVER_LIMIT, BROKEN_WITHOUT_NOISE
"""The findings that `judge` makes, which depend on the gate."""

_COPIED_TO_CHECKS = {"mechanism", "epsilon", "epsilon_total", "setting", "correction", "serve"}
_MOST_TIMES_THE_ROWS = 100
"""A note promises no number of rows if it would take more than this many times the present ones."""


def meets(value: float, comparison: Direction, limit: float) -> bool:
    """Return whether a number is on the right side of a limit."""
    outcomes = {"at most": value <= limit, "at least": value >= limit, "above": value > limit}
    return outcomes[comparison]


def interval_verdict(estimate: Estimate | None, comparison: Direction, limit: float) -> Verdict:
    """Pass when the whole interval meets the limit, and fail when none of it does."""
    if estimate is None or estimate.lower is None or estimate.upper is None:
        return "inconclusive"
    ends = [meets(end, comparison, limit) for end in (estimate.lower, estimate.upper)]
    return "pass" if all(ends) else "inconclusive" if any(ends) else "fail"


def margin(estimate: Estimate | None, comparison: Direction, limit: float) -> float:
    """Return by how much the interval's worse end meets the limit. Only a pass has 0 or more."""
    if estimate is None or estimate.lower is None or estimate.upper is None:
        return -math.inf
    room = limit - estimate.upper if comparison == "at most" else estimate.lower - limit
    passes = interval_verdict(estimate, comparison, limit) == "pass"
    return room if passes else min(room, -math.ulp(1.0))


def breaks_limit(check: Check) -> bool:
    """Return whether the check's estimate is on the wrong side of its limit, surely or not."""
    return bool(check.estimate and not meets(check.estimate.value, check.comparison, check.limit))


def worst_verdict(checks: Sequence[Check], findings: Iterable[Finding] = ()) -> Verdict:
    """Return the worst verdict of the checks and findings. A pass needs a required check."""
    verdicts = {check.verdict for check in checks if not check.advisory or check.verdict != "pass"}
    verdicts |= {finding.blocks for finding in findings if finding.blocks}
    return "fail" if "fail" in verdicts else "pass" if verdicts == {"pass"} else "inconclusive"


def verdict_of(candidate: Candidate, audit: Audit) -> Verdict | None:
    """Return one candidate's verdict, with the findings about it. None if it was not judged."""
    findings = [f for f in audit.findings if not f.candidates or candidate.key in f.candidates]
    return worst_verdict(checks, findings) if (checks := audit.checks_of(candidate)) else None


@dataclass(frozen=True)
class Judgement:
    """The fields of a result that the gate decides. `Audit` describes each of them."""

    verdict: Verdict
    checks: list[Check]
    unsettled: list[Check]
    advisory: list[str]
    findings: list[Finding]


def judge(
    gate: Gate, setup: Setup, candidates: Candidates, findings: Iterable[Finding] = ()
) -> Judgement:
    """Judge the candidates that the gate selects.

    `findings` are those that do not depend on the gate. The judgement holds them together with
    the ones that do, most severe first, each marked with the verdict that it allows.
    """
    binding = binding_groupings(gate, [g.columns for g in candidates[0].groupings.values()])
    judged = [candidate for candidate in candidates if gate.judges(candidate)]
    checks: list[Check] = []
    unsettled: list[Check] = []
    findings = [*findings, *serious_harms(judged), *single_run_findings(candidates, gate, binding)]
    for candidate in judged:
        for check in _checks(gate, setup, candidate, binding):
            counts = not check.advisory or check.verdict != "inconclusive" or breaks_limit(check)
            (checks if counts else unsettled).append(check)
            if breaks_limit(check):
                findings += _broken_without_noise(check, gate, candidate)
    findings = list(dict.fromkeys(_with_effect(finding, gate) for finding in findings))
    findings.sort(key=lambda finding: SEVERITIES.index(finding.severity))
    advisory = list(_advisory(gate, candidates[0], binding))
    return Judgement(worst_verdict(checks, findings), checks, unsettled, advisory, findings)


def limits_to_check(
    gate: Gate, candidate: Candidate, *, has_groups: bool
) -> Iterator[tuple[Metric, str | None]]:
    """List a candidate's checks as pairs of a metric and a grouping, which is None for everyone.

    Without `has_groups`, a metric that compares groups is also listed for everyone. It is
    undefined there, so its limit cannot pass for the mere lack of groups.
    """
    metrics = gate.metrics(candidate.stage)
    yield from ((m, name) for name in candidate.groupings for m in metrics if m.of_groupings)
    yield from ((m, None) for m in metrics if not (m.of_candidates or has_groups))
    yield from ((m, None) for m in metrics if m.of_candidates)


def _checks(gate: Gate, setup: Setup, candidate: Candidate, binding: Binding) -> Iterator[Check]:
    """Make one candidate's checks."""
    about = candidate.model_dump(include=_COPIED_TO_CHECKS)
    about.update(stage=candidate.stage, candidate=candidate.name, candidate_id=candidate.id)

    def check(metric: Metric, name: str | None, gap: SmallGroupGap | None = None) -> Check:
        judged, limit = gate.threshold(metric, candidate, setup)
        measured = measurement(candidate, judged, name)
        record = measured.record
        estimate = gap.estimate if gap else judged.judged_estimate(record, setup)
        is_optional = isinstance(record, Grouping) and frozenset(record.columns) not in binding
        return Check(
            name=metric.key,
            figure=metric.name,
            verdict=interval_verdict(estimate, judged.comparison, limit),
            limit=limit,
            comparison=judged.comparison,
            estimate=estimate,
            grouping=name,
            advisory=bool(gap) or is_optional or gate.is_advisory(metric),
            note=_note(replace(measured, estimate=estimate), limit, gap, setup).strip(),
            **about,
        )

    for metric, name in limits_to_check(gate, candidate, has_groups=bool(binding)):
        yield check(metric, name)
        gap = None if name is None else candidate.groupings[name].small_group_gaps.get(metric.name)
        if gap and breaks_limit(with_small_groups := check(metric, name, gap)):
            yield with_small_groups


def _broken_without_noise(check: Check, gate: Gate, candidate: Candidate) -> Iterator[Finding]:
    """Give a finding if the model breaks the check's limit by itself, with no noise."""
    judged = METRICS[check.figure].judged_by(gate.limit(METRICS[check.figure]), candidate)
    clean = measurement(candidate, judged, check.grouping).clean
    if clean and not meets(clean.value, check.comparison, check.limit):
        model = "model" if candidate.stage == "inference" else "retrained model"
        facts = check.model_dump(include={"grouping", "comparison", "limit"})
        yield BROKEN_WITHOUT_NOISE(model=model, key=check.name, clean=clean.value, **facts)


def _with_effect(finding: Finding, gate: Gate) -> Finding:
    """Mark a serious finding as accepted, or with the verdict that it forces."""
    if finding.severity != "serious":
        return finding
    reason = gate.accept.get(finding.code)
    blocks = "fail" if finding.code in FAILING_FINDINGS else "inconclusive"
    return finding.model_copy(update={"blocks": None if reason else blocks, "accepted": reason})


def _advisory(gate: Gate, candidate: Candidate, binding: Binding) -> Iterator[str]:
    """Name the groupings, small groups and rare classes that have no required check."""
    groupings = candidate.groupings.items()
    groups = [(f"{name} = {g.name}", g) for name, grouping in groupings for g in grouping.groups]
    yield from (name for name, grouping in groupings if frozenset(grouping.columns) not in binding)
    yield from (name for name, group in groups if group.small)
    yield from (f"class {label}" for label in candidate.rare_classes)
    if any(metric.by_class for metric in gate.metrics()):
        for name, group in ((name, g) for name, g in groups if not (g.small or g.swamped)):
            judged = {*(group.classes or {}), *group.swamped_classes}
            yield from (f"{name}, class {c}" for c in candidate.classes if c not in judged)


def _note(measured: Measurement, limit: float, gap: SmallGroupGap | None, setup: Setup) -> str:
    """Write a check's note: who is behind its number and, if it is inconclusive, what to do."""
    metric, record, estimate = measured.metric, measured.record, measured.estimate
    grouping = record if isinstance(record, Grouping) else None
    is_unsure = interval_verdict(estimate, metric.comparison, limit) == "inconclusive"
    if is_unsure and grouping and grouping.corrected:
        if swamped := list(_swamped(metric, grouping)):
            names = swamped[0] + f" and {len(swamped) - 1:,} more" * (len(swamped) > 1)
            remedy = "Add test rows, or audit rows whose true values are known."
            return f"The noise of the randomised responses swamps {names}. {remedy}"
        if estimate and estimate.basis == "approximate":
            return "A single run's figure has no interval where true values are estimated."
    if estimate is None:
        return _undefined_note(metric, record, setup.min_group_size)
    if gap and grouping:
        return _gap_note(gap, grouping) + " Add test rows of theirs to settle it." * is_unsure
    if metric.per_collection and setup.collections > 1:
        return f"That is the sum over a person's {setup.collections:,} collections."
    behind = metric.explain_grouping(grouping) if grouping else metric.explain_candidate(record)
    return f"{behind} {_remedy(measured, times_the_rows(estimate, limit))}" if is_unsure else behind


def _swamped(metric: Metric, grouping: Grouping) -> Iterator[str]:
    """Name the groups or classes that the noise of an already randomised column hides."""
    for group in grouping.groups:
        if group.swamped:
            yield group.name
        elif metric.by_class and group.swamped_classes:
            yield f"the class {group.swamped_classes[0]} of {group.name}"


def _undefined_note(metric: Metric, record: Candidate | Grouping, min_group_size: int) -> str:
    """Say why a check has no estimate."""
    if isinstance(record, Candidate) and not metric.of_candidates:
        return "No groups were given to judge. Name them in `groups`."
    if not metric.is_stored_in(record):
        return "This result does not hold the figure. Run the audit again."
    compares_groups = not metric.by_class and isinstance(record, Grouping)
    if compares_groups and len(_judged_sizes(metric, record)) < 2:
        return f"Under two groups have {min_group_size} people or more. Add test rows."
    return metric.if_undefined


def _gap_note(gap: SmallGroupGap, grouping: Grouping) -> str:
    """Name the small group or rare class behind an advisory check."""
    if gap.label is None:
        return f"The gap is {gap.where}, of which at least one has few rows."
    for group in grouping.groups:
        if group.name == gap.groups[0] and (recall := group.small_classes.get(gap.label)):
            return f"Recall goes {recall.change} {gap.where}, which has {recall.rows:,} people."
    return f"The loss is {gap.where}, which has few rows."


def times_the_rows(estimate: Estimate, limit: float) -> float:
    """Return how many times the rows would move the interval clear of the limit.

    This assumes that the estimate holds, and that the interval narrows with the root of the rows.
    """
    end = estimate.upper if estimate.value < limit else estimate.lower
    if end is None or estimate.value == limit:
        return math.inf
    return max(2, round(((end - estimate.value) / (limit - estimate.value)) ** 2))


def _remedy(measured: Measurement, times: float) -> str:
    """Say what would settle an inconclusive check that needs `times` as much data."""
    if measured.metric.if_inconclusive:
        return measured.metric.if_inconclusive
    runs, is_in_reach = getattr(measured.candidate, "runs", None), times <= _MOST_TIMES_THE_ROWS
    more = "test rows" if runs is None else "test rows and training runs"
    if runs == 1:
        note = "One training run cannot show how much runs vary. Raise `runs`."
    elif is_in_reach:
        note = f"If the figure holds, about {times:.0f} times the {more} would settle it."
    else:
        note = f"The figure is so near the limit that even many more {more} may not settle it."
    if sizes := _judged_sizes(measured.metric, measured.record):
        name, rows = min(sizes.items(), key=lambda item: item[1])
        needed = f", and would need about {times * rows:,.0f}" * is_in_reach
        note += f" The fewest rows are in {name}, which has {rows:,}{needed}."
    return note


def _judged_sizes(metric: Metric, record: Candidate | Grouping) -> dict[str, int]:
    """Count the rows of each group or class that the metric is taken over."""
    if isinstance(record, Candidate):
        return {f"the class {c}": r.rows for c, r in record.classes.items() if metric.by_class}
    if not metric.by_class:
        return {group.name: group.rows for group in record.groups if not group.small}
    return {f"the class {label} of {group}": recall.rows for group, label, recall in record.cells}
