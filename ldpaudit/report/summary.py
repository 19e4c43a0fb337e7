"""Summarises a result for `str(result)`, a notebook, the terminal and CI systems.

The notebook and the terminal show the same overview of the candidates. The notebook's HTML brings
no styles, so it follows the notebook's theme.

`summary.md` is for a pull request, so it stays under the 65,536 characters of a GitHub comment.
Users' text in it formats nothing, links nowhere and mentions nobody. `junit.xml` has a test case
for each check and each serious finding, and only a pass shows as passed. A case's class is the
candidate, and its name is the gate key with the grouping. A gate with no required check is an error
even under `allow_inconclusive`, as nothing was shown.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from typing import Literal, NamedTuple
from xml.etree import ElementTree

from ldpaudit.gate.judging import verdict_of
from ldpaudit.gate.rejudging import beside_verdict
from ldpaudit.metrics.catalogue.parity import DISPARITY
from ldpaudit.metrics.catalogue.utility import UTILITY
from ldpaudit.report import advice, wording
from ldpaudit.report.page_one import topics_for_logs
from ldpaudit.report.rounding import estimate_parts, format_estimate, format_number
from ldpaudit.report.small_groups import without_tiny_groups
from ldpaudit.schema.candidates import Accuracy, Candidate, Change
from ldpaudit.schema.result import Audit, Check, Verdict
from ldpaudit.text import one_line, printable_toml

_MOST_ROWS, _MOST_CHECKS = 60, 5
"""For the notebook and `str(result)`. The limits below are for `summary.md`."""
_MOST_DECIDING, _MOST_PASSES, _MOST_ITEMS = 10, 3, 8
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


def overview_headings(audit: Audit) -> list[str]:
    """Name the overview's columns. AUC is one of them where any candidate has it."""
    has_auc = any(candidate.auc for candidate in audit.candidates)
    return ["Total ε", "Utility", "Accuracy", *["AUC"] * has_auc, "Disparity"]


def overview(audit: Audit) -> list[tuple[str, list[tuple[str, str]], Verdict | None]]:
    """Give each candidate's name, cells and verdict, ordered by verdict and then by worst check.

    A cell is a value and details that a narrow table can omit. Unjudged candidates have no verdict.
    """
    keys = [check.candidate_key for check in wording.worst_first(audit.checks)]
    keys += [candidate.key for candidate in audit.candidates]
    has_auc, rows = "AUC" in overview_headings(audit), []
    for candidate in sorted(audit.candidates, key=lambda c: keys.index(c.key)):
        epsilon = f"{candidate.epsilon_total:g}" + " + δ" * bool(candidate.delta_total)
        utility = estimate_parts(found) if (found := UTILITY.read(candidate)) else ("-", "")
        changes = [candidate.accuracy, candidate.auc] if has_auc else [candidate.accuracy]
        cells = [(epsilon, wording.delta_after("", candidate)), utility, *map(_change, changes)]
        cells.append(_largest_disparity(candidate, audit))
        rows.append((candidate.name, cells, verdict_of(candidate, audit)))
    return sorted(rows, key=lambda row: wording.WORST_VERDICT_FIRST.index(row[2]))


def _change(figure: Accuracy | Change | None) -> tuple[str, str]:
    if figure is None:
        return "-", ""
    private, interval = estimate_parts(figure.private)
    return f"{format_number(figure.clean)} → {private}", interval


def _largest_disparity(candidate: Candidate, audit: Audit) -> tuple[str, str]:
    """Take it from the checks that count or, if there are none, from all that was measured."""
    checks = [check for check in audit.checks_of(candidate) if check.figure == DISPARITY.name]
    checked = [(check.estimate, check.grouping) for check in checks if check.estimate]
    measured = [(g.disparity, name) for name, g in candidate.groupings.items() if g.disparity]
    if not (disparities := checked if checks else measured):
        return "-", ""
    estimate, grouping = max(disparities, key=lambda pair: pair[0].value)
    value, interval = estimate_parts(estimate, limit=checks[0].limit if checks else None)
    return value, f"{interval}, by {grouping}"


def check_lines(audit: Audit, most: int, bullet: str = "- ") -> list[str]:
    """Describe the first few deciding checks. Unless the audit passed, also count the rest."""
    checks = wording.deciding_checks(audit, most if audit.verdict == "pass" else None)
    lines = [wording.describe_check(check, audit) for check in checks]
    return [bullet + line for line in wording.first_few(lines, most)]


def _summary_lines(audit: Audit, bullet: str) -> list[str]:
    lines = [*wording.verdict_lines(audit), *check_lines(audit, _MOST_CHECKS, bullet)]
    lines += map(wording.describe_finding, beside_verdict(audit.findings))
    for candidate in wording.judged_among(audit.inference, audit):
        lines += advice.describe_asking(candidate)
    found = advice.stored_rivalry(audit)
    topic = advice.not_asking_topic(audit, found)
    if topic and found and (found.passes or found.matched):
        lines.append(str(topic))
    return lines


def render_text(audit: Audit) -> str:
    """Write the verdict, the checks and findings behind it, and the advice, as plain text."""
    audit = without_tiny_groups(audit)
    lines = [f"{audit.title}: {audit.verdict.upper()}", *_summary_lines(audit, bullet="- ")]
    if audit.recommendation:
        lines.append(f"Recommendation: {advice.describe_recommendation(audit)[0]}")
        lines += advice.cautions(audit.recommendation, audit)
    return "\n".join(map(one_line, lines + advice.describe_design(audit)[:1]))


def render_notebook(audit: Audit) -> str:
    """Write the verdict, the checks and findings, the overview and the advice, as HTML."""
    audit = without_tiny_groups(audit)
    rows = []
    for name, cells, verdict in overview(audit):
        texts = [f"{value} ({details})" if details else value for value, details in cells]
        rows.append(f"<tr>{_tags('td', [name, *texts, verdict or 'not judged'])}</tr>")
    headings, rest = ["Candidate", *overview_headings(audit), "Verdict"], len(rows) - _MOST_ROWS
    parts = [
        '<div class="tex2jax_ignore mathjax_ignore">',
        _tags("h4", [f"{audit.title}: {audit.verdict.upper()}"]),
        f"<ul>{_tags('li', _summary_lines(audit, bullet=''))}</ul>",
        f"<table><thead><tr>{_tags('th', headings)}</tr></thead>",
        f"<tbody>{''.join(rows[:_MOST_ROWS])}</tbody></table>",
        _tags("p", [f"to_frame() has {rest:,} more."] if rest > 0 else []),
        _tags("p", advice.describe_recommendation(audit)),
        "</div>",
    ]
    return "\n".join(parts)


def _tags(tag: str, texts: Iterable[str]) -> str:
    """Escape each text and wrap it in the tag."""
    # Notebooks typeset what lies between two dollar signs, unless an element separates them.
    escaped = (escape(one_line(text)).replace("$", "<span>$</span>") for text in texts)
    return "".join(f"<{tag}>{text}</{tag}>" for text in escaped)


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
    ]
    passed, deciding = audit.verdict == "pass", wording.deciding_checks(audit)
    if shown := deciding[: _MOST_PASSES if passed else _MOST_DECIDING]:
        blocks.append("### Checks nearest their limit" if passed else "### Deciding checks")
        head = ["| Verdict | Check | Candidate | Metric | Limit | Note |", "|---" * 6 + "|"]
        blocks.append("\n".join(head + [_check_row(check, audit) for check in shown]))
    if not passed and (rest := len(deciding) - len(shown)):
        blocks.append(f"The report has {rest:,} more with this verdict.")
    if lines := advice.describe_recommendation(audit):
        blocks += ["### Recommendation", _bullets(lines)]
    if audit.recommendation:
        blocks.append(_how_to_adopt(printable_toml(audit.recommendation.toml).strip()))
    return "\n\n".join(blocks) + "\n"


def _bullets(lines: Sequence[str]) -> str:
    return "\n".join(f"- {as_markdown(line)}" for line in wording.first_few(lines, _MOST_ITEMS))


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


def _how_to_adopt(toml: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", toml))])
    block = f"{fence}toml\n{toml}\n{fence}"
    if len(block.encode()) <= _TOML_BYTES:
        return f"To adopt it, set these in `audit.toml`:\n\n{block}"
    return "The lines of `audit.toml` that adopt it are in the report."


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
