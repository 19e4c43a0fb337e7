"""What goes to each worker once: the function, what its tasks share, and the probe.

The libraries' global settings, which can change what a model gives and which a worker lacks.

Making sure that a worker's model behaves as the caller's does, whatever might part them.
"""

import pickle
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import cloudpickle
import numpy as np
import pandas as pd
from sklearn import config_context, get_config

from ldpaudit.errors import InputError, describe
from ldpaudit.numerics import Array
from ldpaudit.version import __version__

_PANDAS_GROUPS = ("compute", "future", "mode")
_TORCH_DEFAULTS = {"default_dtype": "torch.float32", "float32_matmul_precision": "highest"}
# A filter is pickled with its category, whose module a worker must be able to import.
_ON_EVERY_WORKER = ("builtins", "numpy", "pandas", "scipy", "sklearn")


@dataclass(frozen=True)
class ProcessState:
    settings: dict[str, dict[str, Any]]
    """By library."""
    warning_filters: list[Any]

    @classmethod
    def current(cls) -> Self:
        settings = {
            "sklearn": get_config(),
            "numpy": dict(np.geterr()),
            "pandas": _pandas_options(),
            "torch": _torch_settings(),
        }
        filters = [
            f for f in warnings.filters if f[2].__module__.partition(".")[0] in _ON_EVERY_WORKER
        ]
        return cls(settings, filters)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """A cluster's worker has other users, so its own settings come back afterwards."""
        with ExitStack() as stack:
            stack.enter_context(config_context(**self.settings["sklearn"]))
            stack.enter_context(np.errstate(**self.settings["numpy"]))
            for name, own in _pandas_options().items():
                if (wanted := self.settings["pandas"].get(name, own)) != own:
                    stack.enter_context(pd.option_context(name, wanted))
            for name, wanted in self.settings["torch"].items():
                import torch

                change = getattr(torch, f"set_{name}")
                stack.callback(change, getattr(torch, f"get_{name}")())
                change(wanted)
            stack.enter_context(warnings.catch_warnings())
            warnings.resetwarnings()
            warnings.filters.extend(self.warning_filters)  # type: ignore[attr-defined]
            yield


def _pandas_options() -> dict[str, Any]:
    names = [f"{g}.{name}" for g in _PANDAS_GROUPS for name in dir(getattr(pd.options, g))]
    with warnings.catch_warnings(action="ignore"):  # Some are deprecated.
        return {name: pd.get_option(name) for name in names}


def _torch_settings() -> dict[str, Any]:
    """Only those that were changed, so that no worker imports torch for nothing."""
    changed = {}
    for name, default in _TORCH_DEFAULTS.items() if sys.modules.get("torch") else ():
        with suppress(RuntimeError):  # A precision that was set by backend has no single value.
            if str(value := getattr(sys.modules["torch"], f"get_{name}")()) != default:
                changed[name] = value
    return changed


Function = Callable[[Any, Any], Any]
Predict = Callable[[], Array]

# Warning filters and global seeds belong to a process, so its threads must take turns.
_one_at_a_time = threading.Lock()


@dataclass(frozen=True)
class Reply:
    number: int
    value: Any
    probed: Array | None
    """What the worker that did this task predicted for the probe."""


@dataclass(frozen=True)
class Payload:
    """It is unpickled on first use, and that copy of the data lives no longer than this object."""

    version: str
    state: bytes
    content: bytes

    @classmethod
    def of(cls, function: Function, shared: Any, probe: Predict | None) -> Self:
        state, content = ProcessState.current(), (function, shared, probe)
        return cls(__version__, cloudpickle.dumps(state), cloudpickle.dumps(content))

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        """Dask copies it between workers, each of which must run the probe itself."""
        return Payload, (self.version, self.state, self.content)

    def __sizeof__(self) -> int:
        return len(self.content)

    @cached_property
    def _opened(self) -> tuple[Function, Any, Array | None]:
        with _loading():
            function, shared, probe = pickle.loads(self.content)
        return function, shared, probe() if probe else None

    def perform(self, number: int, task: bytes) -> Reply:
        if self.version != __version__:
            raise InputError(
                f"A worker has ldpaudit {__version__}, and this process has {self.version}. "
                "Install the same version for both, or use one job."
            )
        with _loading():
            state = pickle.loads(self.state)
        with _one_at_a_time, state.applied():
            function, shared, probed = self._opened
            return Reply(number, function(shared, pickle.loads(task)), probed)


@contextmanager
def _loading() -> Iterator[None]:
    try:
        yield
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"A worker cannot load the model ({describe(error)}). Give the workers the same "
            "modules and versions as here, or use one job."
        ) from None


class Probe:
    def __init__(self, predict: Predict, expected: Array | None = None) -> None:
        """Each worker calls `predict` once. `expected` is what it gave here, if it has run."""
        self.predict, self._expected, self._repeatable = predict, expected, True

    def check(self, found: Array) -> None:
        if self._expected is None:
            self._expected = self.predict()
        if not self._repeatable or np.array_equal(found, self._expected):
            return
        if not np.array_equal(self.predict(), self._expected):
            self._repeatable = False
            warnings.warn(
                "The same work gave other predictions the second time, so the workers cannot be "
                "checked and the figures will vary from audit to audit. Seed the model's code.",
                stacklevel=2,
            )
            return
        raise InputError(
            f"A worker's predictions differ from this process's on "
            f"{np.sum(found != self._expected):,} of {found.size:,} rows, so the audit stops. "
            "The worker has other code, libraries or hardware, or lacks a global variable that "
            "was set here. Reload any module that you edited and restart a cluster's workers, "
            "or use one job."
        )
