"""Summarises a result in a few lines, for `str(result)`, a notebook and the terminal.

The notebook and the terminal show the same overview of the candidates. The notebook's HTML brings
no styles, so it follows the notebook's theme.
"""

from collections.abc import Iterable
from html import escape

from ldpaudit.gate.judging import verdict_of
from ldpaudit.gate.rejudging import beside_verdict
from ldpaudit.metrics.catalogue.parity import DISPARITY
from ldpaudit.metrics.catalogue.utility import UTILITY
from ldpaudit.report import advice, wording
from ldpaudit.report.rounding import estimate_parts, format_number
from ldpaudit.report.small_groups import without_tiny_groups
from ldpaudit.schema.candidates import Accuracy, Candidate, Change
from ldpaudit.schema.result import Audit, Verdict
from ldpaudit.text import one_line

_MOST_ROWS = 60
_MOST_CHECKS = 5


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
    headings, rows = overview_headings(audit), []
    for candidate in sorted(audit.candidates, key=lambda c: keys.index(c.key)):
        epsilon = f"{candidate.epsilon_total:g}" + " + δ" * bool(candidate.delta_total)
        cells = {
            "Total ε": (epsilon, wording.delta_after("", candidate)),
            "Utility": estimate_parts(found) if (found := UTILITY.read(candidate)) else ("-", ""),
            "Accuracy": _change(candidate.accuracy),
            "AUC": _change(candidate.auc),
            "Disparity": _largest_disparity(candidate, audit),
        }
        rows.append((candidate.name, [cells[h] for h in headings], verdict_of(candidate, audit)))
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
