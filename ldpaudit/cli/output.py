"""Sends a command's result to its folder, the terminal and a CI job's summary page."""

import os
import shlex
import sys
import textwrap
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ldpaudit.atomic_files import PREVIOUS, check_writable
from ldpaudit.audit.result import Result
from ldpaudit.cli.terminal import say, say_files_written, write
from ldpaudit.errors import InputError, Problems, describe
from ldpaudit.gate.rejudging import beside_verdict
from ldpaudit.report import folder, summary, wording
from ldpaudit.report.advice import describe_recommendation
from ldpaudit.report.page_one import topics_for_logs
from ldpaudit.report.small_groups import without_tiny_groups
from ldpaudit.schema.result import Audit
from ldpaudit.text import counted, one_line

_MOST_ROWS = 12
_CLOSING = "Why", "What to do next", "A better option", "Another option"
"""The topics of page one that a command prints last, by the start of their headings."""
_CLOSING_WIDTH = 480
"""Three topics of this many characters fit on a screen of 24 by 80, with the verdict."""
_COLOURS = {"pass": "green", "fail": "red", "inconclusive": "yellow"}


def conclude(result: Result) -> int:
    """End a command that judged an audit: tell the CI job and the user, and give the exit code."""
    append_step_summary(lambda: summary.render_markdown(result))
    print_decision(result)
    return result.exit_code


def print_details(audit: Audit, written: Sequence[Path]) -> None:
    """Print the judged candidates, page one's topics, the checks and the recommendation."""
    audit = without_tiny_groups(audit)
    if audit.checks:
        _print_styled(_table(audit))
    topics = (topic for topic in topics_for_logs(audit) if not topic.heading.startswith(_CLOSING))
    lines = [*map(str, topics), "", *wording.verdict_lines(audit)]
    if audit.verdict != "pass":
        lines += summary.check_lines(audit, most=3)
    if others := len(audit.findings) - len(beside_verdict(audit.findings)):
        lines.append(f"The report has {counted(others, 'other finding')}.")
    if advice := [f"- {line}" for line in describe_recommendation(audit)]:
        lines += ["", "Recommendation, not covered by the verdict:", *advice]
    say("\n".join(map(one_line, lines)))
    say_files_written(written)


def print_decision(audit: Audit) -> None:
    """Print the verdict, its reason and the next step, within one screen."""
    audit = without_tiny_groups(audit)
    _print_styled(Text(f"\nVerdict: {audit.verdict.upper()}", f"bold {_COLOURS[audit.verdict]}"))
    lines = [str(topic) for topic in topics_for_logs(audit) if topic.heading.startswith(_CLOSING)]
    if not lines[0].startswith("Why"):
        lines.insert(0, f"Why: {wording.verdict_lines(audit)[0]}")
    for line in lines:
        say(textwrap.shorten(one_line(line), _CLOSING_WIDTH, placeholder="…"))


def _print_styled(content: Table | Text) -> None:
    console = Console(width=None if sys.stdout.isatty() else 120, highlight=False)
    with console.capture() as captured:
        console.print(content)
    write(captured.get().rstrip("\n"))


def _table(audit: Audit) -> Table:
    """Lay out the overview's worst judged candidates, without the intervals."""
    rows = [(name, cells, verdict) for name, cells, verdict in summary.overview(audit) if verdict]
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, caption_justify="left")
    if len(rows) > _MOST_ROWS:
        table.caption = f"The {_MOST_ROWS} weakest of {len(rows)} judged candidates."
    table.add_column("Candidate", overflow="fold")
    for heading in summary.overview_headings(audit):
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("Verdict", no_wrap=True)
    for name, cells, verdict in rows[:_MOST_ROWS]:
        values = (value for value, _ in cells)
        table.add_row(Text(one_line(name)), *values, Text(verdict, _COLOURS[verdict]))
    return table


@dataclass(frozen=True)
class Output:
    """The flags `--out`, `--format` and `--templates`, which say what files a command writes."""

    out: Path
    formats: str | None
    templates: Path | None

    def check(self, problems: Problems) -> None:
        """Add whatever is wrong with the three flags to `problems`."""
        with problems.collect():
            folder.parse_formats(self.formats)
        with problems.collect():
            check_writable(self.out)
        with problems.collect():
            folder.check_templates(self.templates)

    def flags(self) -> list[object]:
        """Give the words of a command line that asks for the same files."""
        words: list[object] = ["--out", self.out]
        if self.formats not in (None, ",".join(folder.DEFAULT_FORMATS)):
            words += ["--format", self.formats]
        return words + (["--templates", self.templates] if self.templates else [])

    def locked(self) -> AbstractContextManager[None]:
        """Keep other ldpaudit commands from writing to the folder."""
        try:
            check_writable(self.out)
        except InputError:  # `check` lists this with the other problems.
            return nullcontext()
        return folder.locked(self.out)

    @contextmanager
    def replacing(self) -> Iterator[None]:
        """Move an earlier report to `previous/`, and say so in any error that follows.

        Commands enter this early, so that not even a killed one leaves an old verdict in place.
        """
        had_report = folder.set_aside(self.out)
        try:
            yield
        except BaseException as error:
            if had_report:
                previous = self.out / PREVIOUS
                error.add_note(f"The earlier report is not this run's: it is now in {previous}.")
            raise

    def save(self, result: Result, **provenance: object) -> list[Path]:
        """Write the result's files, with any new fields of its provenance, such as `command`."""
        recorded = result.provenance.model_copy(update=provenance)
        result = result.model_copy(update={"provenance": recorded})
        return folder.write_report(result, self.out, self.formats, self.templates)


def command_line(*words: object) -> str:
    """Quote the words as an `ldpaudit` command that can be pasted into a shell."""
    return one_line(shlex.join(["ldpaudit", *map(str, words)]))


def append_step_summary(render: Callable[[], str]) -> None:
    """Append the Markdown from `render` to the file that `GITHUB_STEP_SUMMARY` names, if it is set.

    The file belongs to the CI runner, so a failed write is only a warning.
    """
    if not (path := os.environ.get("GITHUB_STEP_SUMMARY")):
        return
    content = f"\n{render()}".encode()
    try:
        with open(path, "ab") as file:
            file.write(content)
    except OSError as error:
        say(f"Warning: GITHUB_STEP_SUMMARY was not written ({describe(error)}).", error=True)
