"""How a command ends when it reaches no verdict: on an error, a crash or a signal."""

import signal
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

import typer

from ldpaudit.cli.terminal import say
from ldpaudit.errors import AuditError
from ldpaudit.parallel.interrupts import Handler, handlers_replaced

BAD_INPUT = 2
INTERNAL_ERROR = 4
_BY_SIGNAL = 128
"""Plus the signal's number, as shells report it."""


class _Signalled(KeyboardInterrupt):
    """Libraries let an interrupt through, and clean up after it."""

    def __init__(self, number: int) -> None:
        self.number = number


def _interrupt(number: int, _frame: object) -> NoReturn:
    raise _Signalled(number)


def _as_ctrl_c(number: int, handler: object) -> Handler | None:
    is_default = handler is signal.SIG_DFL  # `nohup` ignores one.
    return _interrupt if is_default and number != signal.SIGINT else None


def _explain(error: BaseException) -> None:
    if isinstance(error, AuditError):
        say("\n".join([f"Error: {error}", *getattr(error, "__notes__", [])]), error=True)
    elif isinstance(error, KeyboardInterrupt):
        say("Interrupted. There is no verdict.", error=True)
    else:
        say("".join(traceback.format_exception(error)).rstrip(), error=True)
        is_kept = hasattr(error, "audit_result")
        outcome = "there is no plan, but the audit is saved" if is_kept else "there is no verdict"
        say(f"Internal error, so {outcome}. Please report the lines above.", error=True)


def _code(error: BaseException) -> int:
    if isinstance(error, KeyboardInterrupt):
        return _BY_SIGNAL + (error.number if isinstance(error, _Signalled) else signal.SIGINT)
    return BAD_INPUT if isinstance(error, AuditError) else INTERNAL_ERROR


@contextmanager
def exit_codes() -> Iterator[None]:
    """Whatever goes wrong, the exit code is never that of a verdict."""
    try:
        with handlers_replaced(_as_ctrl_c), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say(f"Warning: {message}", error=True)
            yield
    except BaseException as error:  # A Rust panic and `sys.exit` are no `Exception`.
        try:
            _explain(error)
        finally:  # The user's code may have closed the stream.
            raise typer.Exit(_code(error)) from None
