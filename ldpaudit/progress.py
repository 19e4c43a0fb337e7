"""Progress reports from long work.

The command line turns them into a progress bar, and a caller in Python may pass any function.
"""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]
"""Called with the name of a step, the units done, and the units in all."""


def silent(step: str, done: int, total: int) -> None:
    """Report nothing."""


class Meter:
    """Reports the progress of one step, which has `tasks` tasks of `units` units each."""

    def __init__(self, progress: Progress, step: str, tasks: int, units: int) -> None:
        self._progress, self._step, self._units, self._total = progress, step, units, tasks * units
        self._start = self._done = 0
        if tasks:
            progress(step, 0, self._total)

    def advance(self, share: float) -> None:
        """Report the share of the current task that is done. The count never goes back."""
        reached = self._start + min(int(share * self._units), self._units - 1)
        self._done = max(self._done, reached)
        self._progress(self._step, self._done, self._total)

    def finish(self) -> None:
        """Report that the current task is done, and start counting the next."""
        self._start = self._done = self._start + self._units
        self._progress(self._step, self._done, self._total)
