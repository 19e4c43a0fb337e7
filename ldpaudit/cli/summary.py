"""The short table and verdict that end a run."""

import sys
from collections import defaultdict

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ldpaudit.cli.terminal import say, write
from ldpaudit.figures.catalogue.utility import UTILITY
from ldpaudit.gate.judging import verdict_of
from ldpaudit.gate.rejudging import beside_verdict
from ldpaudit.report import wording
from ldpaudit.report.advice_words import describe_recommendation
from ldpaudit.report.decision.page_one import told_in_full
from ldpaudit.report.small_groups import without_tiny_groups
from ldpaudit.schema.checks import Check
from ldpaudit.schema.result import Audit
from ldpaudit.text import counted, one_line

_MOST_ROWS = 12
_COLOURS = {"pass": "green", "fail": "red", "inconclusive": "yellow"}


def print_summary(audit: Audit) -> None:
    audit = without_tiny_groups(audit)
    console = Console(width=None if sys.stdout.isatty() else 120, highlight=False)
    with console.capture() as captured:
        console.print()
        if audit.checks:
            console.print(_table(audit))
        console.print(Text(f"Verdict: {audit.verdict.upper()}", f"bold {_COLOURS[audit.verdict]}"))
    write(captured.get().rstrip("\n"))
    lines = [f"{topic.heading}: {topic.text}" for topic in told_in_full(audit)]
    lines += ["", *wording.verdict_lines(audit)]
    if audit.verdict != "pass":
        lines += [
            f"- {wording.describe_check(c, audit)}" for c in wording.deciding_checks(audit, 3)
        ]
    if others := len(audit.findings) - len(beside_verdict(audit.findings)):
        lines.append(f"The report has {counted(others, 'other finding')}.")
    if advice := describe_recommendation(audit):
        lines += [
            "",
            "Recommendation, not covered by the verdict:",
            *(f"- {line}" for line in advice),
        ]
    for line in lines:
        say(one_line(line))


def _table(audit: Audit) -> Table:
    by_candidate: dict[str, list[Check]] = defaultdict(list)
    for check in sorted(audit.checks, key=wording.worst_first):
        by_candidate[check.candidate_key].append(check)
    shown = list(by_candidate.values())[:_MOST_ROWS]
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, caption_justify="left")
    if len(by_candidate) > len(shown):
        table.caption = f"The {len(shown)} weakest of {len(by_candidate)} judged candidates."
    table.add_column("Candidate", overflow="fold")
    for heading in ("ε", "Total ε", "Utility", "Accuracy", "Disparity"):
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("Verdict", no_wrap=True)
    for checks in shown:
        candidate = audit.candidate_of(checks[0])
        verdict = verdict_of(candidate, audit) if candidate else None
        assert candidate is not None and verdict is not None  # noqa: PT018
        name, utility = f"{candidate.stage}, {candidate.series}", UTILITY.read(candidate)
        disparities = [c.estimate.value for c in checks if c.figure == "disparity" and c.estimate]
        table.add_row(
            Text(one_line(name)),
            f"{candidate.epsilon:g}",
            f"{candidate.epsilon_total:g}" + " + δ" * bool(candidate.delta_total),
            f"{utility.value:.3f}" if utility else "-",
            f"{candidate.accuracy.clean:.3f} → {candidate.accuracy.private.value:.3f}",
            f"{max(disparities):.3f}" if disparities else "-",
            Text(verdict, _COLOURS[verdict]),
        )
    return table
