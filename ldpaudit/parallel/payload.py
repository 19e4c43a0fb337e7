"""What goes to a worker, and the check that the worker gives the same results as this process.

The `Payload` goes to each worker once. It holds the function to run, the object that all tasks
share, and the libraries' global settings, which can change a model's output. Other state cannot be
sent, such as a patched function. So each worker also repeats a small prediction, and the
`WorkerCheck` compares that with this process's before any of the worker's results is used. In
inference that is up to 1,000 test rows, as they are and randomised. In training it is the first
run. The check is a sample, so it can miss a difference that touches few rows.

The settings that travel are scikit-learn's configuration, pandas's options under `mode`, `future`
and `compute`, numpy's error state, and torch's default dtype and float32 matmul precision.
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
_EVERYWHERE = ("builtins", "numpy", "pandas", "scipy", "sklearn")


class ProcessState:
    """The libraries' global settings and the warning filters of this process, as they are now."""

    def __init__(self) -> None:
        self.settings: dict[str, Any] = {"sklearn": get_config(), "numpy": np.geterr()}
        self.settings |= {"pandas": _pandas_options(), "torch": _torch_settings()}
        self.filters = [f for f in warnings.filters if f[2].__module__.split(".")[0] in _EVERYWHERE]

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Apply the state within the block only, since a cluster's worker has other users."""
        with ExitStack() as stack:
            stack.enter_context(config_context(**self.settings["sklearn"]))
            stack.enter_context(np.errstate(**self.settings["numpy"]))
            for name, current in _pandas_options().items():
                if (wanted := self.settings["pandas"].get(name, current)) != current:
                    stack.enter_context(pd.option_context(name, wanted))
            for name, wanted in self.settings["torch"].items():
                import torch

                change = getattr(torch, f"set_{name}")
                stack.callback(change, getattr(torch, f"get_{name}")())
                change(wanted)
            stack.enter_context(warnings.catch_warnings())
            warnings.resetwarnings()
            warnings.filters.extend(self.filters)  # type: ignore[attr-defined]
            yield


def _pandas_options() -> dict[str, Any]:
    names = [f"{g}.{name}" for g in _PANDAS_GROUPS for name in dir(getattr(pd.options, g))]
    with warnings.catch_warnings(action="ignore"):  # Some are deprecated.
        return {name: pd.get_option(name) for name in names}


def _torch_settings() -> dict[str, Any]:
    """Read only the settings that were changed, so that no worker imports torch for nothing."""
    changed = {}
    for name, default in _TORCH_DEFAULTS.items() if sys.modules.get("torch") else ():
        with suppress(RuntimeError):  # A precision that was set by backend has no single value.
            if str(value := getattr(sys.modules["torch"], f"get_{name}")()) != default:
                changed[name] = value
    return changed


Function = Callable[[Any, Any], Any]
"""Computes a task's result from the shared object and the task."""
Predict = Callable[[], Array]
Reply = tuple[int, Any, Array | None]
"""A task's number, its result, and what the worker that did it predicted for the probe."""

# Warning filters and global seeds belong to a process, so its threads must take turns.
_one_at_a_time = threading.Lock()


@dataclass(frozen=True)
class Payload:
    """The pickled `ProcessState`, and the pickled function, shared object and probe.

    The content is unpickled on first use, and that copy of the data lives no longer than this
    object.
    """

    version: str
    state: bytes
    content: bytes

    @classmethod
    def of(cls, function: Function, shared: Any, probe: Predict | None) -> Self:
        """Pickle the work, with the current state of this process."""
        state, content = ProcessState(), (function, shared, probe)
        return cls(__version__, cloudpickle.dumps(state), cloudpickle.dumps(content))

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        """Leave the opened content out, as each worker that Dask copies to must run the probe."""
        return Payload, (self.version, self.state, self.content)

    def __sizeof__(self) -> int:
        """Tell Dask how much memory this takes."""
        return len(self.content)

    @cached_property
    def _opened(self) -> tuple[Function, Any, Array | None]:
        function, shared, probe = _load(self.content)
        return function, shared, probe() if probe else None

    def perform(self, number: int, task: bytes) -> Reply:
        """Run one pickled task on a worker, under the caller's state."""
        if self.version != __version__:
            fault = f"A worker has ldpaudit {__version__}, and this process has {self.version}"
            raise InputError(f"{fault}. Install the same version for both, or use one job.")
        with _one_at_a_time, _load(self.state).applied():
            function, shared, probed = self._opened
            return number, function(shared, pickle.loads(task)), probed


def _load(pickled: bytes) -> Any:
    """Unpickle on a worker, and explain a failure: it lacks some of the caller's code."""
    try:
        return pickle.loads(pickled)
    except (ImportError, AttributeError) as error:
        remedy = "Give the workers the same modules and versions as here, or use one job."
        raise InputError(f"A worker cannot load the model ({describe(error)}). {remedy}") from None


class WorkerCheck:
    """A prediction that each worker repeats once. `expected` is its result here, if it has run."""

    def __init__(self, predict: Predict, expected: Array | None = None) -> None:
        self.predict, self._expected, self._repeatable = predict, expected, True

    def check(self, predicted: Array) -> None:
        """Raise if a worker's predictions differ. Only warn if they vary in this process too."""
        if self._expected is None:
            self._expected = self.predict()
        if not self._repeatable or np.array_equal(predicted, self._expected):
            return
        if np.array_equal(self.predict(), self._expected):
            count = f"{np.sum(predicted != self._expected):,} of {predicted.size:,} rows"
            raise InputError(
                f"A worker's predictions differ from this process's on {count}. It has other code, "
                "libraries or hardware, or lacks a global variable that was set here. Reload any "
                "module that you edited and restart a cluster's workers, or use one job."
            )
        self._repeatable = False
        warnings.warn(
            "The same work gave other predictions the second time, so the workers cannot be "
            "checked and the figures will vary from audit to audit. Seed the model's code.",
            stacklevel=2,
        )
