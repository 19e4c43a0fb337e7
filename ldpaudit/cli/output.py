"""Where a command's result goes: its folder, the terminal and a CI job's summary page."""

import os
import shlex
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from ldpaudit.audit.result import Result
from ldpaudit.cli.terminal import say
from ldpaudit.errors import InputError, Problems, describe
from ldpaudit.keeping import PREVIOUS, check_writable
from ldpaudit.report import folder
from ldpaudit.report.formats.markdown import render_markdown
from ldpaudit.text import one_line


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
