"""`junit.xml`: a case for each check and serious finding. Only a pass shows as passed."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal
from xml.etree import ElementTree

from ldpaudit.report import wording
from ldpaudit.report.small_groups import without_tiny_groups
from ldpaudit.schema.checks import Check
from ldpaudit.schema.result import Audit
from ldpaudit.text import one_line

Outcome = Literal["passed", "failure", "error", "skipped"]


@dataclass(frozen=True)
class Case:
    classname: str
    name: str
    outcome: Outcome
    kind: str
    message: str


def render_junit(audit: Audit) -> bytes:
    return junit_file(audit.title, audit.verdict, list(_cases(without_tiny_groups(audit))))


def junit_file(title: str, verdict: str, cases: Sequence[Case]) -> bytes:
    # Jenkins' xUnit schema allows `skipped` on a suite, and not on the root.
    totals = {key: count for key, count in _counts(cases).items() if key != "skipped"}
    root = ElementTree.Element("testsuites", totals, name="ldpaudit")
    suite = ElementTree.SubElement(root, "testsuite", _counts(cases), name=one_line(title))
    properties = ElementTree.SubElement(suite, "properties")
    ElementTree.SubElement(properties, "property", name="verdict", value=verdict)
    seen: Counter[tuple[str, str]] = Counter()
    for case in cases:
        classname, name = key = one_line(case.classname), one_line(case.name)
        seen[key] += 1
        if seen[key] > 1:  # GitLab shows only the first of the cases that share a name.
            name += f" ({seen[key]})"
        element = ElementTree.SubElement(suite, "testcase", classname=classname, name=name)
        message = one_line(case.message)
        if case.outcome == "passed":
            ElementTree.SubElement(element, "system-out").text = message
        else:
            typed = {} if case.outcome == "skipped" else {"type": case.kind}
            ElementTree.SubElement(element, case.outcome, typed, message=message).text = message
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="utf-8", xml_declaration=True) + b"\n"


def _counts(cases: Sequence[Case]) -> dict[str, str]:
    counts = Counter(case.outcome for case in cases)
    return {
        "tests": str(len(cases)),
        "failures": str(counts["failure"]),
        "errors": str(counts["error"]),
        "skipped": str(counts["skipped"]),
    }


def _cases(audit: Audit) -> Iterator[Case]:
    outcomes: dict[str, tuple[Outcome, str]] = {
        "pass": ("passed", ""),
        "fail": ("failure", ""),
        "inconclusive": ("skipped", "Inconclusive, which the gate allows. ")
        if audit.gate.get("allow_inconclusive")
        else ("error", "Inconclusive. "),
    }
    for check in audit.checks:
        yield _of_check(check, audit, *outcomes[check.verdict])
    for finding in (finding for finding in audit.findings if finding.blocks or finding.accepted):
        outcome, opening = outcomes[finding.blocks] if finding.blocks else ("skipped", "")
        message = opening + wording.describe_finding(finding)
        yield Case("findings", finding.code, outcome, finding.blocks or "", message)
    if all(check.advisory for check in audit.checks):
        yield Case("gate", "has checks", "error", "inconclusive", wording.verdict_lines(audit)[0])
    for check in audit.unsettled:
        yield _of_check(check, audit, "skipped", "Inconclusive, but advisory. ")
    for skipped in audit.skipped:
        message = f"The {skipped.stage} stage did not run: {skipped.reason}"
        yield Case(skipped.stage, f"{skipped.stage} stage", "skipped", "skipped", message)


def _of_check(check: Check, audit: Audit, outcome: Outcome, opening: str = "") -> Case:
    name = check.name if check.grouping is None else f"{check.name} by {check.grouping}"
    name += " (advisory)" if check.advisory else ""
    message = opening + wording.describe_check(check, audit)
    return Case(check.candidate, name, outcome, check.verdict, message)
