"""A result as a notebook shows it. It brings no styles, so it follows the notebook's theme."""

from collections.abc import Iterable
from html import escape

from ldpaudit.gate.judging import verdict_of
from ldpaudit.gate.rejudging import beside_verdict
from ldpaudit.report import wording
from ldpaudit.report.advice import describe_recommendation
from ldpaudit.report.small_groups import without_tiny_groups
from ldpaudit.report.tables import delta_after, format_estimate, format_number
from ldpaudit.schema.candidates import Candidate, InferenceCandidate
from ldpaudit.schema.result import Audit
from ldpaudit.text import one_line

_MOST_ROWS = 60
_MOST_CHECKS = 5
_HEADINGS = (
    "Candidate",
    "Total ε",
    "Utility",
    "Clean accuracy",
    "Private accuracy",
    "Largest disparity",
    "Verdict",
)
_NOT_JUDGED = "not judged"
_ORDER = ("fail", "inconclusive", "pass", _NOT_JUDGED)


def _tags(tag: str, texts: Iterable[str]) -> str:
    # Notebooks typeset what lies between two dollar signs, unless an element parts them.
    escaped = (escape(one_line(text)).replace("$", "<span>$</span>") for text in texts)
    return "".join(f"<{tag}>{text}</{tag}>" for text in escaped)


def render_notebook(audit: Audit) -> str:
    audit = without_tiny_groups(audit)
    rows = sorted((_row(c, audit) for c in audit.candidates), key=lambda r: _ORDER.index(r[-1]))
    notes = wording.verdict_lines(audit)
    if audit.verdict != "pass":
        deciding = wording.deciding_checks(audit, _MOST_CHECKS)
        notes += [wording.describe_check(check, audit) for check in deciding]
    notes += [wording.describe_finding(f) for f in beside_verdict(audit.findings)]
    rest = len(rows) - _MOST_ROWS
    parts = [
        '<div class="tex2jax_ignore mathjax_ignore">',
        _tags("h4", [f"{audit.title}: {audit.verdict.upper()}"]),
        f"<ul>{_tags('li', notes)}</ul>",
        f"<table><thead><tr>{_tags('th', _HEADINGS)}</tr></thead><tbody>",
        *(f"<tr>{_tags('td', row)}</tr>" for row in rows[:_MOST_ROWS]),
        "</tbody></table>",
        _tags("p", [f"to_frame() has {rest:,} more."] if rest > 0 else []),
        _tags("p", describe_recommendation(audit)),
        "</div>",
    ]
    return "\n".join(parts)


def _row(candidate: Candidate, audit: Audit) -> list[str]:
    gaps = [(g.disparity, name) for name, g in candidate.groupings.items() if g.disparity]
    largest = max(gaps, key=lambda gap: gap[0].value, default=None)
    utility = candidate.utility.average if isinstance(candidate, InferenceCandidate) else None
    return [
        candidate.name,
        f"{candidate.epsilon_total:g}" + delta_after(", ", candidate.delta_total),
        format_estimate(utility) if utility else "-",
        format_number(candidate.accuracy.clean),
        format_estimate(candidate.accuracy.private),
        f"{format_estimate(largest[0])} by {largest[1]}" if largest else "-",
        verdict_of(candidate, audit) or _NOT_JUDGED,
    ]
