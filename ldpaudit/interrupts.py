"""Handling Ctrl-C and the other signals that end a run.

An interrupted audit must stop its workers and must never report a half-trained model, so some
blocks of code replace the signal handlers while they run.
"""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FrameType
from typing import Any

Handler = Callable[[int, FrameType | None], object]

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


@contextmanager
def handlers_replaced(choose: Callable[[int, Any], Handler | None]) -> Iterator[None]:
    """Replace the handlers of the ending signals inside the block, and restore them after it.

    `choose` gets each signal and its present handler. It returns the new handler, or None to keep
    the present one. Python allows this on the main thread only, so elsewhere nothing changes.
    """
    on_main_thread = threading.current_thread() is threading.main_thread()
    with ExitStack() as stack:
        for number in _SIGNALS if on_main_thread else ():
            if new := choose(number, old := signal.getsignal(number)):
                stack.callback(signal.signal, number, old)
                signal.signal(number, new)
        yield


@contextmanager
def interrupts_kept() -> Iterator[None]:
    """Raise an interrupt again at the end of the block, if code in the block swallowed it.

    `MLPClassifier.fit`, for example, catches an interrupt and returns a half-trained model.
    """
    raised: list[BaseException] = []

    def recording(handler: Handler, number: int, frame: FrameType | None) -> None:
        try:
            handler(number, frame)
        except BaseException as error:
            raised.append(error)
            raise

    with handlers_replaced(lambda _, old: partial(recording, old) if callable(old) else None):
        yield
    if raised:
        raise raised[0]
