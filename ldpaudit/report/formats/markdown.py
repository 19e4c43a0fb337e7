"""`summary.md`, for a pull request. It stays under the 65,536 characters of a GitHub comment."""

import re
from collections.abc import Iterator, Sequence

from ldpaudit.report import wording
from ldpaudit.report.advice_words import describe_recommendation
from ldpaudit.report.decision.page_one import told_in_full
from ldpaudit.report.formats.markdown_text import as_markdown as _text
from ldpaudit.report.rounding import delta_after, format_estimate
from ldpaudit.report.small_groups import without_tiny_groups
from ldpaudit.schema.checks import Check
from ldpaudit.schema.result import Audit
from ldpaudit.text import printable_toml

_MOST_CHECKS = 10
_MOST_PASSES = 3
_MOST_ITEMS = 8
_NAME_BYTES = 300
_TOML_BYTES = 4000


def _items(lines: Sequence[str]) -> str:
    items = [f"- {_text(line)}" for line in lines[:_MOST_ITEMS]]
    if len(lines) > _MOST_ITEMS:
        items.append(f"- And {len(lines) - _MOST_ITEMS:,} more, in the report.")
    return "\n".join(items)


def render_markdown(audit: Audit) -> str:
    audit = without_tiny_groups(audit)
    blocks = [
        f"## {audit.verdict.upper()}: {_text(audit.title, _NAME_BYTES)}",
        "\n".join(f"- **{t.heading}:** {_text(t.text)}" for t in told_in_full(audit)),
        "### Checks",
        _items(wording.verdict_lines(audit)),
        *_checks(audit),
        *_recommendation(audit),
    ]
    return "\n\n".join(blocks) + "\n"


def _checks(audit: Audit) -> Iterator[str]:
    passed = audit.verdict == "pass"
    deciding = wording.deciding_checks(audit, most=len(audit.checks))
    if not (shown := deciding[: _MOST_PASSES if passed else _MOST_CHECKS]):
        return
    yield "### Checks nearest their limit" if passed else "### Deciding checks"
    head = ["| Verdict | Check | Candidate | Figure | Limit | Note |", "|---" * 6 + "|"]
    yield "\n".join(head + [_row(check, audit) for check in shown])
    if not passed and (rest := len(deciding) - len(shown)):
        yield f"The report has {rest:,} more with this verdict."


def _row(check: Check, audit: Audit) -> str:
    name = wording.figure_name(check.figure)
    name += " (advisory)" if check.advisory else ""
    name += "" if check.grouping is None else f" by {check.grouping}"
    budget = f"total ε = {check.epsilon_total:g}"
    if candidate := audit.candidate_of(check):
        budget += delta_after(", ", candidate.delta_total)
    cells = [
        check.verdict,
        _text(name, _NAME_BYTES),
        f"{_text(check.candidate, _NAME_BYTES)} ({budget})",
        format_estimate(check.estimate, limit=check.limit),
        wording.limit_words(check),
        _text(check.note),
    ]
    return f"| {' | '.join(cells)} |"


def _recommendation(audit: Audit) -> Iterator[str]:
    if lines := describe_recommendation(audit):
        yield "### Recommendation"
        yield _items(lines)
    if audit.recommendation is None:
        return
    toml = printable_toml(audit.recommendation.toml).strip()
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", toml))])
    block = f"{fence}toml\n{toml}\n{fence}"
    if len(block.encode()) <= _TOML_BYTES:
        yield "To adopt it, set these in `audit.toml`:"
        yield block
    else:
        yield "The lines of `audit.toml` that adopt it are in the report."
