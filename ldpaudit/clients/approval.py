"""The plan that an audit approved."""

from pydantic import ValidationError

from ldpaudit.errors import InputError
from ldpaudit.mechanisms.plans.plan import Plan
from ldpaudit.schema.candidates import Candidate
from ldpaudit.schema.result import Audit


def approved_plan(audit: Audit, name: str) -> Plan:
    """The one plan that the audit judged, if the audit passed. Messages call the audit `name`."""
    judged = [c for c in audit.candidates if c.plan and audit.checks_of(c)]
    if not judged:
        raise InputError(f"{name} judged no plan, so it approves none. {_how_to_adopt(audit)}")
    if audit.verdict != "pass":
        allowed = audit.verdict == "inconclusive" and audit.gate.get("allow_inconclusive")
        raise InputError(
            f"{name} did not pass: its verdict is {audit.verdict}"
            + (", and allow_inconclusive changes only the exit code" if allowed else "")
            + ". Resolve what its report names, and audit again. To try a client that no audit "
            "has approved, give the plan's own file."
        )
    plans = {plan.hash: plan for plan in (_plan_of(candidate, name) for candidate in judged)}
    if len(plans) > 1:
        raise InputError(
            f"{name} judged {len(plans)} different plans, and a client runs one. Name the same "
            "plan in [inference] and [training], or audit each on its own."
        )
    return plans.popitem()[1]


def _how_to_adopt(audit: Audit) -> str:
    if audited := next((c for c in audit.candidates if c.plan), None):
        key = "mechanism" if audited.stage == "inference" else "training_mechanism"
        return (
            f'Its plan was only shown for comparison. Set {key} = "plan" in [gate], with no key '
            "there that selects other candidates, and audit again."
        )
    adopt = 'as plan = "..." in [inference], in the place of the mechanisms, and audit again.'
    if audit.design:
        return f"Its verdict does not cover the plan that it designed. Name that plan.json {adopt}"
    return (
        "Design one, by giving [gate] a target, or make one from a standard mechanism with "
        f"Auditor.plan. Name its file {adopt}"
    )


def _plan_of(candidate: Candidate, name: str) -> Plan:
    damaged = InputError(
        f"The plan in {name} is not the one that was audited. Give a result.json as ldpaudit "
        "wrote it, or audit again."
    )
    try:
        plan = Plan.model_validate(candidate.plan)
    except ValidationError:
        raise damaged from None
    if any(rule.get("plan", plan.hash) != plan.hash for rule in candidate.rules):
        raise damaged
    return plan
