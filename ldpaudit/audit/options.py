"""Judging a way to deploy by the gate's targets, for the recommendation and the design alike."""

from collections.abc import Sequence

from ldpaudit.figures.registry import FIGURES, TARGETS
from ldpaudit.gate.judging import judge, margin
from ldpaudit.gate.limits import Gate
from ldpaudit.report.rounding import format_estimate, format_limit
from ldpaudit.schema.advice import Option
from ldpaudit.schema.candidates import InferenceCandidate
from ldpaudit.schema.checks import Check
from ldpaudit.schema.setup import Setup

TARGET_KEYS = ", ".join(figure.key for figure in TARGETS)


def binding(checks: Sequence[Check]) -> list[Check]:
    """The required checks of the targets, what fails, and advisory checks that block a pass."""
    return [
        check
        for check in checks
        if check.verdict == "fail"
        or (check.verdict != "pass" if check.advisory else FIGURES[check.figure].is_target)
    ]


def option_of(candidate: InferenceCandidate, gate: Gate, setup: Setup, toml: str) -> Option:
    judged = judge(gate.unselective(), setup, [candidate])
    findings = [finding for finding in judged["findings"] if finding.blocks]
    return Option(
        **dict(candidate),
        verdict=judged["verdict"],
        meets_targets=not findings and all(c.verdict == "pass" for c in binding(judged["checks"])),
        checks=judged["checks"],
        findings=findings,
        toml=toml,
    )


def obstacle(closest: Option, most: float, held_out: int) -> str:
    """Why nothing was found."""
    opening = f"Nothing was found that meets the targets, up to a total ε of {most:g}."
    nearest = f"The closest was {closest.series} at a total ε of {closest.epsilon_total:g}"
    blocking = [check for check in binding(closest.checks) if check.verdict != "pass"]
    if closest.findings and not blocking:
        return f"{opening} {nearest}. {closest.findings[0].message}"
    if not blocking:
        return (
            f"{opening} {nearest}. It meets them on all rows, but some of those chose it, and the "
            f"other {held_out:,} do not confirm it. Add test rows."
        )
    check = min(
        blocking,
        key=lambda c: (c.advisory, c.verdict != "fail", margin(c.estimate, c.comparison, c.limit)),
    )
    where = f" by {check.grouping}" if check.grouping else ""
    remedy = f" {check.note}" if check.verdict == "inconclusive" else ""
    return (
        f"{opening} The limit in the way is {check.name} = {format_limit(check.limit)}. {nearest}, "
        f"where the {FIGURES[check.figure].words}{where} is "
        f"{format_estimate(check.estimate, limit=check.limit)}.{remedy}"
    )


def unmet_targets(option: Option) -> list[Check]:
    """The required checks that keep an option from meeting the targets."""
    return [c for c in binding(option.checks) if c.verdict != "pass" and not c.advisory]


def is_blocked(option: Option) -> bool:
    """Whether an advisory check or a finding stands in its way."""
    return bool(option.findings) or any(c.advisory and c.verdict != "pass" for c in option.checks)


def has_target(gate: Gate | None) -> bool:
    return gate is not None and bool(gate.targets())
