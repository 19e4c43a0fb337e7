"""Judging a finished audit under another gate, from its stored figures alone."""

import json
from collections.abc import Sequence
from typing import TypeVar

from ldpaudit.options import Gate
from ldpaudit.schema import Advice, Audit, Finding
from ldpaudit.verdict import single_runs
from ldpaudit.verdict.findings import most_severe_first
from ldpaudit.verdict.gate import judge
from ldpaudit.verdict.scope import Scope, check_gate
from ldpaudit.verdict.training_advice import training_advice

AnyAudit = TypeVar("AnyAudit", bound=Audit)

# The search for the least ε does not read these keys.
_NOT_LIMITS = {"mechanism", "setting", "epsilon", "allow_inconclusive"}
_SEARCH_AGAIN = (
    "The limits were changed after the audit, and the search for the least ε needs the model. "
    "Run the audit again under these limits to get a recommendation."
)


def beside_verdict(findings: Sequence[Finding]) -> list[Finding]:
    """Those that even a short summary must show: a changed gate, then the serious ones."""
    changed = [finding for finding in findings if finding.code == "judged_again"]
    return changed + [finding for finding in findings if finding.severity == "serious"]


def _stored_scope(audit: Audit) -> Scope:
    return Scope(
        inference=[(c.mechanism, c.epsilon) for c in audit.inference],
        training=[(c.setting, c.epsilon) for c in audit.training],
        groupings=[grouping.columns for grouping in audit.candidates[0].groupings.values()],
        has_positive=audit.setup.positive is not None,
        runs=min((c.runs for c in audit.training), default=0),
        confidence=audit.setup.confidence,
    )


def _changes(audit: Audit, gate: Gate) -> dict[str, str]:
    """For each key that differs from the stored gate, the change in words."""

    def shown(value: object) -> str:
        return "unset" if value is None else json.dumps(value, ensure_ascii=False)

    old, new = Gate(**audit.gate).model_dump(mode="json"), gate.model_dump(mode="json")
    # Compared as text, since a limit of 0 equals False, which is no limit.
    pairs = {key: (shown(old[key]), shown(new[key])) for key in new}
    return {key: f"{key} from {was} to {now}" for key, (was, now) in pairs.items() if was != now}


def rejudge(audit: AnyAudit, gate: Gate) -> AnyAudit:
    """A copy in which everything that depends on the gate follows this one."""
    check_gate(gate, _stored_scope(audit))
    if not (changes := _changes(audit, gate)):
        return audit.model_copy(update=judge(gate, audit.setup, audit.candidates))

    training = [single_runs.with_shares(c, gate, audit.setup.confidence) for c in audit.training]
    findings = [
        Finding(
            code="judged_again",
            severity="warning",
            message="The gate was changed after the figures were known, when the verdict was "
            f"{audit.verdict}: {'; '.join(changes.values())}.",
        ),
        *(finding for finding in audit.findings if finding.code not in single_runs.CODES),
        *single_runs.about_runs(training, gate),
    ]
    recommendation, advice = audit.recommendation, audit.advice
    if audit.inference and changes.keys() - _NOT_LIMITS:
        recommendation, advice = None, Advice(note=_SEARCH_AGAIN)
    return audit.model_copy(
        update={
            "gate": gate.model_dump(mode="json"),
            # The stored command would give the earlier verdict.
            "provenance": audit.provenance.model_copy(update={"command": None}),
            "training": training,
            "findings": most_severe_first(findings),
            "recommendation": recommendation,
            "advice": advice.model_copy(
                update={"training": training_advice(gate, audit.setup, training)}
            ),
            **judge(gate, audit.setup, [*audit.inference, *training]),
        }
    )
