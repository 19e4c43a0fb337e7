"""Whether a stored result agrees with itself.

Nothing is judged afresh, since another release may judge in another way. Of what a later release
adds, only each check's own arithmetic can be tested.
"""

from collections import defaultdict
from collections.abc import Iterator

from ldpaudit.figures.registry import FIGURES
from ldpaudit.gate.judging import breaks_limit, compare, meets, worst_verdict
from ldpaudit.gate.limits import Gate
from ldpaudit.gate.scope import binding_groupings
from ldpaudit.schema.candidates import Candidate
from ldpaudit.schema.checks import Check
from ldpaudit.schema.result import Audit
from ldpaudit.schema.setup import Setup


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
    if (figure := FIGURES.get(check.figure)) is None or figure.key != check.name:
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
