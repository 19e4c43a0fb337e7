"""Renders the two files that CI systems read: `summary.md` and `junit.xml`.

`summary.md` is for a pull request, so it stays under the 65,536 characters of a GitHub comment.
Users' text in it formats nothing, links nowhere and mentions nobody. `junit.xml` has a test case
for each check and each serious finding, and only a pass shows as passed. A case's class is the
candidate, and its name is the gate key with the grouping. A gate with no required check is an error
even under `allow_inconclusive`, as nothing was shown.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple
from xml.etree import ElementTree

from ldpaudit.report import wording
from ldpaudit.report.advice import describe_recommendation
from ldpaudit.report.page_one import topics_for_logs
from ldpaudit.report.rounding import format_estimate
from ldpaudit.report.small_groups import without_tiny_groups
from ldpaudit.schema.result import Audit, Check
from ldpaudit.text import one_line, printable_toml

_MOST_CHECKS, _MOST_PASSES, _MOST_ITEMS = 10, 3, 8
_SENTENCE_BYTES, _NAME_BYTES, _TOML_BYTES = 1200, 300, 4000

_MARKUP = re.compile(
    r"[\\`*\[\]|~$#]"
    r"|(?<![^\W_])_|_(?![^\W_])"  # Within a word, an underscore is not emphasis.
    r"|:(?=//)|(?<=www)\.",  # Bare addresses become links.
    re.IGNORECASE,
)
_LIST_MARK = re.compile(r"^(\d*)([-+=]|(?<=\d)[.)](?= |$))")
# Hosts find mentions, references and emoji after parsing, so only an unseen joiner stops them.
_HOST_MARK = re.compile(r"[@#](?=\w)|!(?=\d)|:(?=[\w+-]+:)")


def _escaped(text: str) -> str:
    text = _HOST_MARK.sub("\\g<0>\u2060", text)
    text = _LIST_MARK.sub(r"\1\\\2", _MARKUP.sub(r"\\\g<0>", text))
    return re.sub(r"&(?! )", "&amp;", text).replace("<", "&lt;").replace(">", "&gt;")


def as_markdown(text: str, most: int = _SENTENCE_BYTES) -> str:
    """Escape text so that Markdown shows it as typed, and cut it to at most `most` bytes."""
    text = one_line(text).strip()
    kept = min(len(text), most)
    while len((shown := _escaped(text[:kept]) + "…" * (kept < len(text))).encode()) > most:
        kept = kept * 9 // 10
    return shown


def render_markdown(audit: Audit) -> str:
    """Write `summary.md`: page one, the deciding checks and the recommendation."""
    audit = without_tiny_groups(audit)
    blocks = [
        f"## {audit.verdict.upper()}: {as_markdown(audit.title, _NAME_BYTES)}",
        "\n".join(f"- **{t.heading}:** {as_markdown(t.text)}" for t in topics_for_logs(audit)),
        "### Checks",
        _bullets(wording.verdict_lines(audit)),
        *_check_blocks(audit),
        *_recommendation_blocks(audit),
    ]
    return "\n\n".join(blocks) + "\n"


def _bullets(lines: Sequence[str]) -> str:
    return "\n".join(f"- {as_markdown(line)}" for line in wording.first_few(lines, _MOST_ITEMS))


def _check_blocks(audit: Audit) -> Iterator[str]:
    passed, deciding = audit.verdict == "pass", wording.deciding_checks(audit)
    if not (shown := deciding[: _MOST_PASSES if passed else _MOST_CHECKS]):
        return
    yield "### Checks nearest their limit" if passed else "### Deciding checks"
    head = ["| Verdict | Check | Candidate | Metric | Limit | Note |", "|---" * 6 + "|"]
    yield "\n".join(head + [_check_row(check, audit) for check in shown])
    if not passed and (rest := len(deciding) - len(shown)):
        yield f"The report has {rest:,} more with this verdict."


def _check_row(check: Check, audit: Audit) -> str:
    candidate = wording.candidate_of(check, audit)
    cells = [
        check.verdict,
        as_markdown(wording.check_title(check), _NAME_BYTES),
        as_markdown(candidate.name, _NAME_BYTES) + wording.budget_words(candidate),
        format_estimate(check.estimate, check.limit),
        wording.limit_words(check),
        as_markdown(check.note),
    ]
    return f"| {' | '.join(cells)} |"


def _recommendation_blocks(audit: Audit) -> Iterator[str]:
    if lines := describe_recommendation(audit):
        yield f"### Recommendation\n\n{_bullets(lines)}"
    if audit.recommendation is None:
        return
    toml = printable_toml(audit.recommendation.toml).strip()
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", toml))])
    block = f"{fence}toml\n{toml}\n{fence}"
    if len(block.encode()) <= _TOML_BYTES:
        yield f"To adopt it, set these in `audit.toml`:\n\n{block}"
    else:
        yield "The lines of `audit.toml` that adopt it are in the report."


Outcome = Literal["passed", "failure", "error", "skipped"]


class Case(NamedTuple):
    """One JUnit test case. `kind` becomes the `type` of a failure or an error."""

    classname: str
    name: str
    outcome: Outcome
    kind: str
    message: str


def render_junit(audit: Audit) -> bytes:
    """Write `junit.xml` for an audit."""
    return junit_file(audit.title, audit.verdict, list(_cases(without_tiny_groups(audit))))


def junit_file(title: str, verdict: str, cases: Sequence[Case]) -> bytes:
    """Write test cases as one suite, in the schema of Jenkins' xUnit plugin."""
    counts = Counter(case.outcome for case in cases)
    totals = {"tests": len(cases), "failures": counts["failure"], "errors": counts["error"]}
    attributes = {key: str(count) for key, count in totals.items()}
    root = ElementTree.Element("testsuites", attributes, name="ldpaudit")
    # The schema allows `skipped` on a suite, and not on the root.
    attributes["skipped"] = str(counts["skipped"])
    suite = ElementTree.SubElement(root, "testsuite", attributes, name=one_line(title))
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


def _cases(audit: Audit) -> Iterator[Case]:
    outcomes: dict[str, tuple[Outcome, str]] = {
        "pass": ("passed", ""),
        "fail": ("failure", ""),
        "inconclusive": ("error", "Inconclusive. "),
    }
    if audit.gate.get("allow_inconclusive"):
        outcomes["inconclusive"] = "skipped", "Inconclusive, which the gate allows. "
    for check in audit.checks:
        yield _check_case(check, audit, *outcomes[check.verdict])
    for finding in (finding for finding in audit.findings if finding.blocks or finding.accepted):
        outcome, opening = outcomes[finding.blocks] if finding.blocks else ("skipped", "")
        message = opening + wording.describe_finding(finding)
        yield Case("findings", finding.code, outcome, finding.blocks or "", message)
    if all(check.advisory for check in audit.checks):
        yield Case("gate", "has checks", "error", "inconclusive", wording.verdict_lines(audit)[0])
    for check in audit.unsettled:
        yield _check_case(check, audit, "skipped", "Inconclusive, but advisory. ")
    for skipped in audit.skipped:
        message = f"The {skipped.stage} stage did not run: {skipped.reason}"
        yield Case(skipped.stage, f"{skipped.stage} stage", "skipped", "skipped", message)


def _check_case(check: Check, audit: Audit, outcome: Outcome, opening: str) -> Case:
    name, message = wording.check_title(check, check.name), wording.describe_check(check, audit)
    return Case(check.candidate, name, outcome, check.verdict, opening + message)
