"""Talks to the terminal or a CI log: plain lines, progress, and errors with their exit codes.

Users' text is never read as markup or as a control sequence. A command that ends on an error, a
crash or a signal never exits with the code of a verdict.
"""

import os
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NoReturn

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, TextColumn, TimeElapsedColumn
from rich.progress import Progress as Bars

from ldpaudit.errors import AuditError
from ldpaudit.interrupts import Handler, handlers_replaced
from ldpaudit.progress import Progress
from ldpaudit.text import one_line, printable

_INSTANT_SECONDS = 0.2
"""Progress that is reported this soon after a step starts is taken to be earlier work."""
_LONG_SECONDS = 10
"""A forecast is printed only if more time than this is left."""
_STEADY_REPORTS, _STEADY_SECONDS = 4, 4
"""A pace is steady once it has been measured over this many reports and this many seconds."""
_SLOW_SECONDS = 60
"""If the first piece of work takes this long, start-up time is too small to distort a forecast."""


def write(text: str, *, error: bool = False) -> None:
    """Print text unescaped, for output with colour codes. Use `say` for anything else.

    After a closed pipe, as with `| head`, or a full disk, the stream's output is discarded.
    Raising the error would replace the exit code of the verdict.
    """
    stream = sys.stderr if error else sys.stdout
    try:
        print(text, file=stream, flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def say(text: str, *, error: bool = False) -> None:
    """Print text with its control characters spelled out, to stderr if `error` is set."""
    write(printable(text), error=error)


@dataclass
class _Pace:
    """Measures how fast one step goes, leaving out its start-up and any work that was resumed.

    Progress is counted in the step's units, such as test rows or training runs.
    """

    since: float
    """When the measurement started."""
    done_at_start: int
    """How many units were done at that time."""
    latest: int
    """How many were done at the last report."""
    reports: int = 0
    """How many reports of progress the measurement covers."""
    warm: bool = False
    """Whether the start-up is over."""
    end: float | None = None
    """When the step will end, according to the last forecast that was printed."""

    def seconds_each(self, now: float, done: int) -> float | None:
        """Record that `done` units are done. Return the seconds per unit, or None if too early."""
        if done == self.latest:
            return None
        self.latest, elapsed = done, now - self.since
        if not self.reports and elapsed < _INSTANT_SECONDS:
            # These units came from checkpoints or an earlier fit, so they say nothing of the pace.
            self.done_at_start = done
            return None
        self.reports += 1
        if not self.warm and self.reports == 2:
            # The first piece is done alone, and the second waits for the workers to start.
            self.since, self.done_at_start, self.reports, self.warm = now, done, 0, True
            return None
        is_steady = self.warm and self.reports >= _STEADY_REPORTS and elapsed >= _STEADY_SECONDS
        is_slow = not self.warm and elapsed >= _SLOW_SECONDS
        return elapsed / (done - self.done_at_start) if is_steady or is_slow else None


class Forecast:
    """Prints how long a long step will take, and prints it again if that proves far off."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._paces: dict[str, _Pace] = {}

    def __call__(self, step: str, done: int, total: int) -> None:
        now = self._clock()
        if (pace := self._paces.get(step)) is None or done < pace.latest:  # It may start again.
            pace = self._paces[step] = _Pace(now, done, done)
        if (each := pace.seconds_each(now, done)) is None:
            return
        left = each * (total - done)
        if pace.end is not None:
            shorter, longer = sorted((left, max(pace.end - now, 0)))
            if longer < 1.5 * shorter + 2 * _LONG_SECONDS:  # The last forecast is close enough.
                return
        if left > _LONG_SECONDS:
            pace.end = now + left
            say(f"{step}: {total:,} in all. At this pace, {_duration(left)} more.", error=True)


def _duration(seconds: float) -> str:
    for size, unit in ((3600, "hours"), (60, "minutes")):
        if seconds >= 2 * size:
            return f"about {seconds / size:.0f} {unit}"
    return f"about {seconds:.0f} seconds"


@contextmanager
def show_progress() -> Iterator[Progress]:
    """Yield a progress callback. It draws bars on a terminal, and in a log prints each quarter."""
    is_log, forecast = not sys.stderr.isatty() or os.environ.get("CI"), Forecast()
    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn()
    bars = Bars(*columns, TimeElapsedColumn(), console=Console(stderr=True))
    bar_of = cache(bars.add_task)
    shown: dict[str, int] = {}

    def report(step: str, done: int, total: int) -> None:
        forecast(step, done, total)
        if not is_log:
            bars.update(bar_of(step), completed=done, total=total)
        elif shown.get(step) != (quarter := 4 * done // total):
            shown[step] = quarter
            say(f"{step}: {done:,} of {total:,}", error=True)

    with nullcontext() if is_log else bars:
        yield report


def say_files_written(written: Sequence[Path]) -> None:
    """Print one line that names the files that a command wrote, if it wrote any."""
    if written:
        say(one_line("Wrote " + ", ".join(map(str, written))))


BAD_INPUT = 2
INTERNAL_ERROR = 4
_BY_SIGNAL = 128
"""A command that a signal ends exits with this plus the signal's number, as in shells."""


class _Signalled(KeyboardInterrupt):
    """A signal such as SIGTERM, raised like Ctrl-C because libraries clean up after that.

    Its argument is the signal's number.
    """


def _interrupt(number: int, _frame: object) -> NoReturn:
    raise _Signalled(number)


def _as_ctrl_c(number: int, handler: object) -> Handler | None:
    """Choose the handler for a signal that ends a run, so that SIGTERM or SIGHUP acts like Ctrl-C.

    None keeps the present handler: for Ctrl-C itself, and for a signal that is ignored or handled.
    """
    is_default = handler is signal.SIG_DFL  # Under `nohup`, SIGHUP stays ignored.
    return _interrupt if is_default and number != signal.SIGINT else None


def _explain(error: BaseException) -> None:
    """Tell the user why the command stopped. Only an unexpected error gets a traceback."""
    if isinstance(error, AuditError):
        say("\n".join([f"Error: {error}", *getattr(error, "__notes__", [])]), error=True)
    elif isinstance(error, KeyboardInterrupt):
        say("Interrupted. There is no verdict.", error=True)
    else:
        say("".join(traceback.format_exception(error)).rstrip(), error=True)
        # If only the design of a plan crashed, the error holds the audit, which `run` has saved.
        is_saved = hasattr(error, "audit_result")
        outcome = "there is no plan, but the audit is saved" if is_saved else "there is no verdict"
        say(f"Internal error, so {outcome}. Please report the lines above.", error=True)


def _exit_code(error: BaseException) -> int:
    if isinstance(error, KeyboardInterrupt):
        return _BY_SIGNAL + (int(error.args[0]) if isinstance(error, _Signalled) else signal.SIGINT)
    return BAD_INPUT if isinstance(error, AuditError) else INTERNAL_ERROR


@contextmanager
def exit_codes() -> Iterator[None]:
    """Wrap a command, so that any error is printed and exits with a code that no verdict uses.

    Inside the block, SIGTERM and SIGHUP act like Ctrl-C, and warnings print without their source.
    """
    try:
        with handlers_replaced(_as_ctrl_c), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say(f"Warning: {message}", error=True)
            yield
    except BaseException as error:  # A Rust panic and `sys.exit` are no `Exception`.
        try:
            _explain(error)
        finally:  # The user's code may have closed the stream.
            raise typer.Exit(_exit_code(error)) from None
