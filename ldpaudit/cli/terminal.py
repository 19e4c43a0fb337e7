"""Writing to the terminal or a CI log. Users' text is never markup or a control sequence."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, TaskID, TextColumn, TimeElapsedColumn
from rich.progress import Progress as Bars

from ldpaudit.progress import Progress
from ldpaudit.verdict.text import printable


def write(text: str, *, error: bool = False) -> None:
    """A reader that has gone, as after `| head`, or a full log, must not change the exit code."""
    stream = sys.stderr if error else sys.stdout
    try:
        print(text, file=stream, flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def say(text: str, *, error: bool = False) -> None:
    write(printable(text), error=error)


@contextmanager
def show_progress() -> Iterator[Progress]:
    """A bar for each step on a terminal; elsewhere a plain line for each quarter of a step."""
    if not sys.stderr.isatty() or os.environ.get("CI"):
        shown: dict[str, int] = {}

        def plain(step: str, done: int, total: int) -> None:
            if shown.get(step) != (quarter := 4 * done // total):
                shown[step] = quarter
                say(f"{step}: {done:,} of {total:,}", error=True)

        yield plain
        return

    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn()
    with Bars(*columns, TimeElapsedColumn(), console=Console(stderr=True)) as bars:
        tasks: dict[str, TaskID] = {}

        def bar(step: str, done: int, total: int) -> None:
            if step not in tasks:
                tasks[step] = bars.add_task(step)
            bars.update(tasks[step], completed=done, total=total)

        yield bar
