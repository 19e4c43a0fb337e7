"""Judging a finished audit under another gate, from its stored figures alone."""

from collections.abc import Sequence
from itertools import groupby
from typing import TypeVar

from ldpaudit.errors import InputError
from ldpaudit.gate import harms, single_runs
from ldpaudit.gate.consistency import stored_gate
from ldpaudit.gate.judging import judge
from ldpaudit.gate.limits import SELECTOR_KEYS, Gate
from ldpaudit.gate.notes import BROKEN_WITHOUT_NOISE
from ldpaudit.gate.scope import Scope, check_gate
from ldpaudit.gate.stored_gaps import GAPS_UNPROTECTED, gap_findings
from ldpaudit.gate.training_advice import training_advice
from ldpaudit.schema.advice import Advice
from ldpaudit.schema.findings import Finding, FindingKind
from ldpaudit.schema.result import GATE_VERSION, Audit
from ldpaudit.text import as_typed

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
        judge(gate.unselective(), setup, [option], gap_findings(audit, [option]))["verdict"]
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
            **judge(gate, setup, [*audit.inference, *training], findings),
        }
    )
