"""The signals that end a run, and their handlers for the length of a block."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FrameType
from typing import Any

Handler = Callable[[int, FrameType | None], object]

_SIGNALS = [
    getattr(signal, name)
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")
    if hasattr(signal, name)
]


@contextmanager
def handlers_replaced(choose: Callable[[int, Any], Handler | None]) -> Iterator[None]:
    """`choose` gets each signal and its present handler, and gives None to leave it alone."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    with ExitStack() as stack:
        for number in _SIGNALS if on_main_thread else ():
            if new := choose(number, old := signal.getsignal(number)):
                stack.callback(signal.signal, number, old)
                signal.signal(number, new)
        yield


@contextmanager
def interrupts_kept() -> Iterator[None]:
    """What a handler raises in the block is raised again at its end. `MLPClassifier.fit`, for one,
    catches an interrupt and returns a half-trained model."""
    raised: list[BaseException] = []

    def noting(handler: Handler, number: int, frame: FrameType | None) -> None:
        try:
            handler(number, frame)
        except BaseException as error:
            raised.append(error)
            raise

    with handlers_replaced(lambda _, old: partial(noting, old) if callable(old) else None):
        yield
    if raised:
        raise raised[0]
