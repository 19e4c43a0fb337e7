"""Where a command's result goes: its folder, the terminal and a CI job's summary page.

The short table and verdict that end a run.
"""

import os
import shlex
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ldpaudit.atomic_files import PREVIOUS, check_writable
from ldpaudit.audit.result import Result
from ldpaudit.cli.terminal import say, write
from ldpaudit.errors import InputError, Problems, describe
from ldpaudit.gate.judging import verdict_of
from ldpaudit.gate.rejudging import beside_verdict
from ldpaudit.metrics.catalogue.utility import UTILITY
from ldpaudit.report import folder, wording
from ldpaudit.report.advice import describe_recommendation
from ldpaudit.report.ci import render_markdown
from ldpaudit.report.page_one import told_in_full
from ldpaudit.report.small_groups import without_tiny_groups
from ldpaudit.schema.result import Audit, Check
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


@dataclass(frozen=True)
class Output:
    out: Path
    formats: str
    templates: Path | None

    def check(self, problems: Problems) -> None:
        with problems.collect():
            folder.parse_formats(self.formats)
        with problems.collect():
            check_writable(self.out)
        with problems.collect():
            folder.check_templates(self.templates)

    def flags(self) -> list[object]:
        """The flags that ask for the same files."""
        words: list[object] = ["--out", self.out]
        if self.formats != ",".join(folder.DEFAULT_FORMATS):
            words += ["--format", self.formats]
        return words + (["--templates", self.templates] if self.templates else [])

    def locked(self) -> AbstractContextManager[None]:
        try:
            check_writable(self.out)
        except InputError:  # `check` lists this with the other problems.
            return nullcontext()
        return folder.locked(self.out)

    @contextmanager
    def replacing(self) -> Iterator[None]:
        """Entered early, so that not even a killed command leaves an earlier verdict in place."""
        had_report = folder.set_aside(self.out)
        try:
            yield
        except BaseException as error:
            if had_report:
                previous = self.out / PREVIOUS
                error.add_note(f"The earlier report is not this run's: it is now in {previous}.")
            raise

    def save(self, result: Result) -> list[Path]:
        return result.save(self.out, self.formats, templates=self.templates)


def command_line(*words: object) -> str:
    return one_line(shlex.join(["ldpaudit", *map(str, words)]))


def with_command(result: Result, command: str) -> Result:
    provenance = result.provenance.model_copy(update={"command": command})
    return result.model_copy(update={"provenance": provenance})


def append_step_summary(result: Result) -> None:
    append_step_page(lambda: render_markdown(result))


def append_step_page(render: Callable[[], str]) -> None:
    """The file is the CI runner's, so it is appended to, and a failed write is only a warning."""
    if not (path := os.environ.get("GITHUB_STEP_SUMMARY")):
        return
    content = f"\n{render()}".encode()
    try:
        with open(path, "ab") as file:
            file.write(content)
    except OSError as error:
        say(f"Warning: GITHUB_STEP_SUMMARY was not written ({describe(error)}).", error=True)
