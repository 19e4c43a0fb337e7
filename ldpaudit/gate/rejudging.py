"""Judging a finished audit under another gate, from its stored figures alone.

Whether a stored result agrees with itself.

Nothing is judged afresh, since another release may judge in another way. Of what a later release
adds, only each check's own arithmetic can be tested.

Missing values in the results of earlier releases, whose mechanisms passed them on unchanged.

For training, the smallest audited ε that passes.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import TypeVar

from ldpaudit.errors import InputError
from ldpaudit.gate import findings as harms
from ldpaudit.gate import single_runs
from ldpaudit.gate.judging import (
    BROKEN_WITHOUT_NOISE,
    breaks_limit,
    compare,
    judge,
    meets,
    worst_verdict,
)
from ldpaudit.gate.limits import SELECTOR_KEYS, Gate
from ldpaudit.gate.scope import Scope, binding_groupings, check_gate
from ldpaudit.metrics.registry import METRICS
from ldpaudit.schema.candidates import Candidate, TrainingCandidate
from ldpaudit.schema.findings import Finding, FindingKind
from ldpaudit.schema.result import GATE_VERSION, Advice, Audit, Check, Setup, TrainingAdvice
from ldpaudit.text import as_typed, shortened


def stored_gate(audit: Audit) -> Gate:
    """With the keys that this release knows."""
    return Gate(**{key: value for key, value in audit.gate.items() if key in Gate.model_fields})


def later_keys(audit: Audit) -> list[str]:
    """The stored gate's keys that are in force, and that only a later release knows."""
    in_force = [k for k, value in audit.gate.items() if value is not None and value is not False]
    return [key for key in in_force if key not in Gate.model_fields]


def contradictions(audit: Audit) -> Iterator[str]:
    gate, by_key = stored_gate(audit), defaultdict(list)
    if not audit.candidates:
        yield "it has no candidates"
        return
    if audit.verdict != worst_verdict(audit.checks, audit.findings):
        yield "the verdict is not the worst of its checks and findings"
    # Under the first rules, findings and the estimates of advisory checks did not count.
    is_strict = audit.gate_version > 1
    for finding in audit.findings if is_strict else ():
        is_accepted = finding.accepted and finding.accepted == gate.accept.get(finding.code)
        if finding.severity == "serious" and not (finding.blocks or is_accepted):
            yield f"the serious finding {finding.code} neither blocks a pass nor is accepted"
    groupings = audit.candidates[0].groupings.values()
    binding = binding_groupings(gate, [grouping.columns for grouping in groupings])
    for check in audit.unsettled:
        owner = audit.candidate_of(check)
        grouping = owner and owner.groupings.get(check.grouping or "")
        is_optional = grouping and frozenset(grouping.columns) not in binding
        if (
            check.verdict != "inconclusive"
            or not (is_optional or audit.gate.get(check.name) == "auto")
            or (is_strict and breaks_limit(check))
        ):
            yield f"{check.name} for {check.candidate} is set aside, and counts"
    for check in (*audit.checks, *audit.unsettled):
        by_key[check.candidate_key].append(check)
        owners = [c for c in audit.candidates if c.key == check.candidate_key]
        if check.verdict != compare(check.estimate, check.comparison, check.limit):
            yield f"the verdict on {check.name} for {check.candidate} is not that of its interval"
        if not any(_is_about(check, owner, gate, audit.setup) for owner in owners):
            yield f"{check.name} for {check.candidate} has another figure or limit than is stored"
    for candidate in audit.candidates:
        selected = gate.judges(candidate)
        # A later key may be a selector.
        if by_key[candidate.key] or (selected and not later_keys(audit)):
            yield from _missing(candidate, by_key[candidate.key], gate, audit)


def _is_about(check: Check, candidate: Candidate, gate: Gate, setup: Setup) -> bool:
    if (figure := METRICS.get(check.figure)) is None or figure.key != check.name:
        return True
    if (limit := gate.limit(figure)) is False:
        return False
    figure = figure.judged_by(limit, candidate)
    if (check.comparison, check.limit) != (
        figure.comparison,
        figure.threshold(limit, setup, candidate),
    ):
        return False
    if check.grouping is None:
        # A total ε is rounded before it is judged, which the first rules did not do.
        exact = figure.read(candidate) if setup.collections == 1 else None
        return check.estimate in (figure.judged_estimate(candidate, setup), *filter(None, [exact]))
    if (grouping := candidate.groupings.get(check.grouping)) is None:
        return False
    gap = grouping.small_group_gaps.get(figure.name)
    return check.estimate == figure.read(grouping) or bool(gap and check.estimate == gap.estimate)


def _missing(candidate: Candidate, checks: list[Check], gate: Gate, audit: Audit) -> Iterator[str]:
    made = {(check.name, check.grouping) for check in checks}
    for figure in gate.figures(candidate.stage):
        names: list[str | None] = [*candidate.groupings] if figure.of_groupings else []
        for name in names + [None] * (figure.of_candidates or not names):
            if (figure.key, name) not in made:
                yield f"{candidate.name} lacks a check of {figure.key}"
        limit = figure.threshold(gate.limit(figure), audit.setup, candidate)
        for grouping in candidate.groupings.values():
            if not (gap := grouping.small_group_gaps.get(figure.name)):
                continue
            counts = compare(gap.estimate, figure.comparison, limit) == "fail" or (
                audit.gate_version > 1 and not meets(gap.estimate.value, figure.comparison, limit)
            )
            if counts and all(check.estimate != gap.estimate for check in checks):
                yield f"{candidate.name} lacks a small group's check of {figure.key}"


GAPS_UNPROTECTED = FindingKind(
    "gaps_unprotected",
    "A result of an earlier release was judged again, and its rules pass missing values on",
    "serious",
    lambda columns: (
        f"An earlier release made these rules, and their ε does not cover whether a value is "
        f"missing in {shortened(columns, most=8)}. The model gets that as it is, and may owe its "
        "figures to it. Run the audit again."
    ),
)


def unprotected_gaps(candidate: Candidate, setup: Setup) -> list[str]:
    """The private columns in which the candidate's stored rules leave a missing value missing.

    Those are the collected columns with no `fill`. The first release stored no rules, and kept the
    gaps even of a column that is not collected.
    """
    planned = candidate.plan["columns"] if candidate.plan else ()
    filled = {rule["name"] for rule in candidate.rules if "fill" in rule or not rule["epsilon"]}
    return [
        name
        for name in candidate.epsilon_by_column
        if name in setup.private and name not in planned and name not in filled
    ]


def gap_findings(audit: Audit, candidates: Iterable[Candidate]) -> list[Finding]:
    """Against those candidates that leave unprotected a column in which the data has gaps."""
    # The first release's findings have no fields, so theirs count for every column and table.
    gaps = [
        finding.fields for finding in audit.findings if finding.code == "missing_private_values"
    ]
    keys: dict[tuple[str, ...], list[str]] = {}
    for candidate in candidates:
        met = [g for g in gaps if candidate.stage == "training" or g.get("table") != "training"]
        columns = tuple(
            name
            for name in unprotected_gaps(candidate, audit.setup)
            if any(gap.get("column", name) == name for gap in met)
        )
        if columns:
            keys.setdefault(columns, []).append(candidate.key)
    return [GAPS_UNPROTECTED(columns=columns).about(*alike) for columns, alike in keys.items()]


def training_advice(
    gate: Gate, setup: Setup, candidates: Sequence[TrainingCandidate]
) -> list[TrainingAdvice]:
    advice: dict[str, TrainingAdvice] = {}
    for candidate in sorted(candidates, key=lambda candidate: candidate.epsilon):
        key = candidate.series
        if key in advice and advice[key].epsilon is not None:
            continue
        passes = judge(gate.unselective(), setup, [candidate]).verdict == "pass"
        advice[key] = TrainingAdvice(
            setting=candidate.setting,
            correction=candidate.correction,
            mechanism=candidate.numbered_mechanism,
            serve=candidate.serve,
            epsilon=candidate.epsilon if passes else None,
            epsilon_total=candidate.epsilon_total if passes else None,
        )
    return list(advice.values())


AnyAudit = TypeVar("AnyAudit", bound=Audit)

# The search for the least ε does not read these keys.
_NOT_LIMITS = {*SELECTOR_KEYS, "allow_inconclusive", "accept"}
# Findings that depend on the gate. The last two are stored by results of the first rules, and
# are checks now.
_OF_THE_GATE = {
    *single_runs.CODES,
    *harms.CODES,
    BROKEN_WITHOUT_NOISE.code,
    GAPS_UNPROTECTED.code,
    "recall_lost",
    "weak_privacy",
}
_JUDGED_AGAIN = FindingKind(
    "judged_again",
    "The gate was changed after the figures were known",
    "warning",
    lambda verdict, changes: (
        "The gate was changed after the figures were known, when the verdict "
        f"was {verdict}: {'; '.join(changes.values())}."
    ),
)
_SEARCH_AGAIN = (
    "The limits were changed after the audit, and the search for the least ε needs the model. "
    "Run the audit again under these limits to get a recommendation."
)


def beside_verdict(findings: Sequence[Finding]) -> list[Finding]:
    """Those that even a short summary must show: a changed gate, then the serious ones."""
    changed = [finding for finding in findings if finding.code == _JUDGED_AGAIN.code]
    return changed + [finding for finding in findings if finding.severity == "serious"]


def _stored_scope(audit: Audit) -> Scope:
    return Scope(
        candidates={
            stage: [(c.choices, c.epsilon) for c in own]
            for stage, own in groupby(audit.candidates, lambda c: c.stage)
        },
        groupings=[grouping.columns for grouping in audit.candidates[0].groupings.values()],
        has_positive=audit.setup.positive is not None,
        runs=min((c.runs for c in audit.training), default=0),
        confidence=audit.setup.confidence,
    )


def _changes(audit: Audit, gate: Gate) -> dict[str, str]:
    """For each key that differs from the stored gate, the change in words."""
    old, new = audit.gate | stored_gate(audit).model_dump(mode="json"), gate.model_dump(mode="json")
    # A later release's key is dropped, which is a change unless it was off.
    new |= {key: None for key, was in old.items() if key not in new and was is not False}
    pairs = {key: (as_typed(old[key]), as_typed(new[key])) for key in new}
    return {key: f"{key} from {was} to {now}" for key, (was, now) in pairs.items() if was != now}


def _check_figures(audit: Audit, gate: Gate) -> None:
    lacking = {
        figure.key: f"The gate's {figure.key} needs a figure that this result lacks, since an "
        "earlier release made it. Run the audit again."
        for candidate in audit.candidates
        for figure in gate.figures(candidate.stage)
        if not gate.is_advisory(figure)
        and not figure.judged_by(gate.limit(figure), candidate).is_stored_for(candidate)
    }
    if lacking:
        raise InputError(*lacking.values())


def rejudge(audit: AnyAudit, gate: Gate) -> AnyAudit:
    """Everything that depends on the gate follows this one. Its own gate changes nothing."""
    if not (changes := _changes(audit, gate)):
        return audit
    check_gate(gate, _stored_scope(audit))
    _check_figures(audit, gate)

    training = [single_runs.with_shares(c, gate, audit.setup.confidence) for c in audit.training]
    findings = [
        _JUDGED_AGAIN(verdict=audit.verdict, changes=changes),
        *(finding for finding in audit.findings if finding.code not in _OF_THE_GATE),
        *gap_findings(audit, filter(gate.judges, audit.candidates)),
    ]
    setup = audit.setup.model_copy(update={"collections": audit.collections_per_person})
    recommendation, design, advice = audit.recommendation, audit.design, audit.advice
    # A default limit or an acceptance leaves the search's answers, if they keep their verdicts.
    automatic = {
        f.key for f in gate.figures() if gate.is_advisory(f) and audit.gate[f.key] is False
    }
    still_hold = all(
        judge(gate.unselective(), setup, [option], gap_findings(audit, [option])).verdict
        == option.verdict
        for option in filter(None, [recommendation, design])
    )
    if audit.inference and (changes.keys() - _NOT_LIMITS - automatic or not still_hold):
        recommendation, design, advice = None, None, Advice(note=_SEARCH_AGAIN)
    return audit.model_copy(
        update={
            "gate": gate.model_dump(mode="json"),
            # The stored command would give the earlier verdict.
            "provenance": audit.provenance.model_copy(update={"command": None}),
            "training": training,
            "gate_version": GATE_VERSION,
            "setup": setup,
            "recommendation": recommendation,
            "design": design,
            "advice": advice.model_copy(
                update={"training": training_advice(gate, setup, training)}
            ),
            **vars(judge(gate, setup, [*audit.inference, *training], findings)),
        }
    )
