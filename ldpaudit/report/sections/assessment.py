"""What an impact assessment asks for, and which hazards this result leaves to the team."""

from dataclasses import dataclass

from ldpaudit.gate.judging import worst_verdict
from ldpaudit.metrics.catalogue.privacy import TOTAL_EPSILON
from ldpaudit.metrics.registry import TARGETS
from ldpaudit.report.sections.privacy import spent_after
from ldpaudit.report.sections.scope import split_by_gate
from ldpaudit.report.tables import Cell, Column, Table
from ldpaudit.schema.candidates import Candidate
from ldpaudit.schema.result import Audit, Check
from ldpaudit.text import counted, shortened

_MOST_NAMES = 4
_LIMITS_ON_LOSS = {figure.key for figure in TARGETS}

_Status = tuple[bool, str]
"""Whether a hazard was checked here, and what was found or is left to do."""


@dataclass(frozen=True)
class AssessmentSection:
    total: str | None
    """What the dearest judged candidate spends in all; None where nothing was judged."""
    hazards: Table


def assessment_section(audit: Audit) -> AssessmentSection:
    judged, _ = split_by_gate(audit)
    columns = [Column("Hazard", 33), Column("Section", 10), Column("Status", 14)]
    rows = [
        [
            Cell(hazard),
            Cell(sections),
            Cell("Checked here" if checked else "Left to the team"),
            Cell(note),
        ]
        for hazard, sections, (checked, note) in _hazards(audit, judged)
    ]
    return AssessmentSection(
        total=_total(judged, audit.collections) if judged else None,
        hazards=Table([*columns, Column("In this audit", 50)], rows),
    )


def _total(judged: list[Candidate], collections: int | None) -> str:
    dearest = max(judged, key=lambda c: (c.epsilon_total, c.delta_total))
    epsilon, delta = spent_after(collections or 1, dearest)
    when = f"after {counted(collections, 'collection')}" if collections else "for each collection"
    which = "the dearest judged candidate" if len(judged) > 1 else "the judged candidate"
    words = f"ε = {epsilon:g} and δ = {delta:g} {when}, under {which} ({dearest.name})."
    if (most := max(spent_after(collections or 1, c)[1] for c in judged)) > delta:
        words += f" Under another, δ reaches {most:g}."
    if len({candidate.stage for candidate in judged}) > 1:
        words += " Taking part in the other stage too spends more."
    return words


def _hazards(audit: Audit, judged: list[Candidate]) -> list[tuple[str, str, _Status]]:
    """The sections are those of NIST SP 800-226's initial public draft."""
    return [
        ("A large ε protects little", "2.2", _epsilon(audit, judged)),
        ("δ above 0 allows rare, outright failure", "2.3", _delta(audit, judged)),
        ("ε may cover one event, not the person", "2.4", _repeats(audit.collections)),
        ("Data without noise keeps its risks", "2.6", _unprotected(audit)),
        ("Noise skews results and costs accuracy", "3.2, 3.3.3", _loss(audit, judged)),
        ("Noise can create or widen bias", "3.3.1", _bias(audit, judged)),
        ("Categories and ranges drawn from data leak", "3.4.1, 3.4.2", _domains(audit)),
        (
            "The assumed trust may not hold",
            "4.2",
            (False, "Make sure that values are randomised before they leave the device."),
        ),
        (
            "Code leaks by rounding, timing or errors",
            "4.3",
            (False, "Review and test the code that is deployed."),
        ),
        (
            "Breaches, and collecting more than is needed",
            "4.4, 4.5",
            (False, "Guard raw copies, such as this audit's data. Ask only for what is needed."),
        ),
    ]


def _cover(checks: list[Check], judged: list[Candidate]) -> bool:
    """Whether each judged candidate has one of these checks, with a figure that can hold it."""
    covered = {c.candidate_key for c in checks if c.estimate is not None and not c.advisory}
    return bool(judged) and all(candidate.key in covered for candidate in judged)


def _epsilon(audit: Audit, judged: list[Candidate]) -> _Status:
    checks = [check for check in audit.checks if check.name == TOTAL_EPSILON.key]
    if not checks:
        return False, "No limit on ε was checked."
    verdict = "fail" if any(check.verdict == "fail" for check in checks) else "pass"
    counted_in = counted(audit.setup.collections, "collection")
    note = f"At most {checks[0].limit:g} in {counted_in}: {verdict}."
    return True, note + " That is the default limit." * checks[0].advisory


def _delta(audit: Audit, judged: list[Candidate]) -> _Status:
    if not judged:
        return False, "No candidate was judged."
    if delta := max(candidate.delta_total for candidate in judged):
        return False, f"Decide whether δ = {delta:g} in one collection is small enough."
    if any(finding.code == "own_mechanism" for finding in audit.findings):
        return False, "δ is 0 as declared, which is unproved for a mechanism of your own."
    return True, "δ is 0 for all that was judged."


def _repeats(collections: int | None) -> _Status:
    most = counted(collections, "collection") if collections else "a set number of collections"
    return False, f"Hold each person to {most}."


def _unprotected(audit: Audit) -> _Status:
    if not (names := audit.setup.unprotected):
        return False, "Assess anything else that is collected or released."
    return False, f"Assess the {counted(len(names), 'unprotected input')}, and any other release."


def _loss(audit: Audit, judged: list[Candidate]) -> _Status:
    checks = [check for check in audit.checks if check.name in _LIMITS_ON_LOSS]
    if not _cover(checks, judged):
        return False, "The loss is reported, but no limit on it covers all that was judged."
    return True, f"This model's predictions, and no other statistic: {worst_verdict(checks)}."


def _bias(audit: Audit, judged: list[Candidate]) -> _Status:
    checks = [check for check in audit.checks if check.grouping is not None]
    if not _cover(checks, judged):
        return False, "No limit on groups covers all that was judged."
    compared = (c.grouping for c in checks if c.estimate is not None and not c.advisory)
    names = list(dict.fromkeys(filter(None, compared)))
    note = f"For the groups of {shortened(names, _MOST_NAMES)}: {worst_verdict(checks)}."
    return True, note + " Advisory groups may hide more." * bool(audit.advisory)


def _domains(audit: Audit) -> _Status:
    if inferred := [name for name, column in audit.setup.private.items() if column.inferred]:
        return False, f"Fix beforehand those inferred for {shortened(inferred, _MOST_NAMES)}."
    # `init` copies domains from the data into the config, so a declared one proves nothing.
    return False, "Confirm that those declared did not come from people's values."
