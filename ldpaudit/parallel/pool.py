"""Running tasks in this process, on local workers or on a Dask cluster.

A task's result must depend only on the job and the task, so that it cannot matter who runs it.
Tasks are made and sent a few at a time, since each may hold many rows.

Local workers start with one audit, and end with it or with its process. joblib's usual pool is not
used, because its workers outlive a call and keep the modules, folder and environment of their first
one. The data goes through pipes, so that no signal can leave it on disk. Unless `jobs` says
otherwise, they are used only for work that would take over ten seconds.

On Ctrl-C, local workers stop at once, and a cluster's finish only the task that they have begun. A
cluster's workers receive raw data, and drop it when the step ends or the caller is gone.

The `Payload` goes to each worker once. It holds the job to run, with the object that all tasks
share, and the libraries' global settings, which can change a model's output. Other state cannot be
sent, such as a patched function. So each worker also repeats a small prediction, and the
`WorkerCheck` compares that with this process's before any of the worker's results is used. In
inference that is up to 1,000 test rows, as they are and randomised. In training it is the first
run. The check is a sample, so it can miss a difference that touches few rows.

The settings that travel are scikit-learn's configuration, pandas's options under `mode`, `future`
and `compute`, numpy's error state, and torch's default dtype and float32 matmul precision.

If the caller is killed outright, local workers see their pipe close and exit, as soon as any native
call that holds Python's interpreter lock returns. Within one process, tasks take turns, so a
cluster's workers should have one thread each.
"""

import os
import pickle
import signal
import sys
import threading
import uuid
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from itertools import islice
from multiprocessing import Pipe
from typing import Any, Self

import cloudpickle
import numpy as np
import pandas as pd
from joblib import cpu_count, effective_n_jobs, parallel_config
from joblib.externals.loky.process_executor import ProcessPoolExecutor, TerminatedWorkerError
from sklearn import config_context, get_config
from threadpoolctl import ThreadpoolController

from ldpaudit.errors import InputError, MissingDependencyError, WorkersLostError, describe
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


Job = Callable[[Any], Any]
"""Computes a task's result. It holds whatever all tasks share."""
Predict = Callable[[], Array]
Reply = tuple[int, Any, Array | None]
"""A task's number, its result, and what the worker that did it predicted for the probe."""

# Warning filters and global seeds belong to a process, so its threads must take turns.
_one_at_a_time = threading.Lock()


@dataclass(frozen=True)
class Payload:
    """The pickled `ProcessState`, and the pickled job and probe.

    The content is unpickled on first use, and that copy of the data lives no longer than this
    object.
    """

    version: str
    state: bytes
    content: bytes

    @classmethod
    def of(cls, job: Job, probe: Predict | None) -> Self:
        """Pickle the work, with the current state of this process."""
        return cls(__version__, cloudpickle.dumps(ProcessState()), cloudpickle.dumps((job, probe)))

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        """Leave the opened content out, as each worker that Dask copies to must run the probe."""
        return Payload, (self.version, self.state, self.content)

    def __sizeof__(self) -> int:
        """Tell Dask how much memory this takes."""
        return len(self.content)

    @cached_property
    def _opened(self) -> tuple[Job, Array | None]:
        job, probe = _load(self.content)
        return job, probe() if probe else None

    def perform(self, number: int, task: bytes) -> Reply:
        """Run one pickled task on a worker, under the caller's state."""
        if self.version != __version__:
            fault = f"A worker has ldpaudit {__version__}, and this process has {self.version}"
            raise InputError(f"{fault}. Install the same version for both, or use one job.")
        with _one_at_a_time, _load(self.state).applied():
            job, probed = self._opened
            return number, job(pickle.loads(task)), probed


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


UNPICKLABLE = (pickle.PickleError, TypeError, AttributeError, ValueError, RuntimeError)
"""How pickle refuses a lambda, a lock, a local class, a pointer or TorchScript."""
_SECONDS_WORTH_WORKERS = 10
_THREAD_LIMITS = (
    *(f"{name}_NUM_THREADS" for name in ("OMP", "OPENBLAS", "MKL", "BLIS", "NUMBA", "NUMEXPR")),
    "VECLIB_MAXIMUM_THREADS",
    "LOKY_MAX_CPU_COUNT",  # LightGBM's estimators ask joblib, and ignore OpenMP's limit.
)

Tasks = Iterator[tuple[int, bytes]]
"""Pickled tasks, each with its number."""

_held: dict[str, Payload] = {}
"""In a local worker, the payload of the current call, by that call's key."""


def _exit_with_caller(lifeline: Any) -> None:
    """Make this worker exit when the caller's process ends, however it ends.

    Nothing is ever sent through the pipe `lifeline`. The system closes the caller's end.
    """

    def watch() -> None:
        with suppress(EOFError, OSError):
            lifeline.recv_bytes()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the caller's to act on.
    threading.Thread(target=watch, daemon=True).start()


def _perform(key: str, payload: Payload | None, number: int, task: bytes) -> Reply | None:
    """Run a task in a local worker, or return None if the worker has yet to get the payload."""
    if key not in _held:
        if payload is None:
            return None
        _held.clear()
        _held[key] = payload
    with parallel_config("threading"):  # A model's `n_jobs` must start no further processes.
        return _held[key].perform(number, task)


class Cores:
    """Worker processes on this machine. They start when they are first needed."""

    def __init__(self) -> None:
        self._executor: Any = None
        self._jobs = 0

    def _start(self, jobs: int) -> None:
        """Start `jobs` workers, and share the machine's threads among them."""
        self.close()
        threads = str(max(1, cpu_count() // jobs))
        self._lifeline = Pipe(duplex=False)
        with ExitStack() as stack:
            # loky starts a process that cleans up after us. With this mask it outlasts a hang-up.
            if sys.platform != "win32":
                mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
                stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
            self._executor = ProcessPoolExecutor(
                jobs,
                initializer=_exit_with_caller,
                initargs=(self._lifeline[0],),
                env={name: os.environ.get(name, threads) for name in _THREAD_LIMITS},
            )
        self._jobs = jobs

    def close(self) -> None:
        """Kill the workers, if there are any."""
        if self._jobs:
            self._jobs = 0
            self._executor.shutdown(kill_workers=True)
            for end in self._lifeline:
                end.close()

    def replies(self, jobs: int, payload: Payload, tasks: Tasks) -> Generator[Reply, None, None]:
        """Run the tasks, and yield the replies as they finish.

        A task cannot be aimed at one worker. So the first few carry the payload, and a later one
        is sent again with it if it reaches a worker that has none.
        """
        if jobs != self._jobs:
            self._start(jobs)
        key = uuid.uuid4().hex
        running: dict[Future[Reply | None], tuple[int, bytes]] = {}

        def submit(task: tuple[int, bytes], sent: Payload | None) -> None:
            running[self._executor.submit(_perform, key, sent, *task)] = task

        try:
            for place, task in enumerate(islice(tasks, 2 * jobs)):
                submit(task, payload if place < jobs else None)
            while running:
                # On Windows, Ctrl-C cannot interrupt a wait that has no end.
                for future in wait(running, timeout=1, return_when=FIRST_COMPLETED).done:
                    task = running.pop(future)
                    if (reply := future.result()) is None:
                        submit(task, payload)
                        continue
                    for following in islice(tasks, 1):
                        submit(following, None)
                    yield reply
        except TerminatedWorkerError:
            raise WorkersLostError(
                "A worker process was killed or crashed, so there is no verdict. The usual cause "
                "is too little memory, which fewer `jobs` would mend."
            ) from None


def _cluster_replies(client: Any, payload: Payload, tasks: Tasks) -> Generator[Reply, None, None]:
    """Run the tasks on a Dask cluster, and yield the replies as they finish."""
    from distributed import KilledWorker, as_completed
    from distributed.comm import CommClosedError

    def submit(work: Any, *arguments: Any) -> Any:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            futures.add(future := client.submit(work, *arguments, pure=False))
        return future

    def start(count: int) -> list[Any]:
        return [submit(Payload.perform, shared, *task) for task in islice(tasks, count)]

    futures: set[Any] = set()
    try:
        try:
            # The payload is a task, since scattered data dies with the workers that hold it. The
            # scheduler can repeat a task, and drops its result once it is released.
            shared = submit(partial(Payload, payload.version), payload.state, payload.content)
            finishing = as_completed(start(2 * max(2, len(client.nthreads()))), loop=client.loop)
            for future in finishing:
                futures.remove(future)
                yield future.result()
                finishing.update(start(1))
        finally:
            for future in futures:
                future.release()
    except KilledWorker:
        raise WorkersLostError(
            "Dask's workers kept dying on one piece of work, so there is no verdict. "
            "The usual cause is too little memory: see their logs, and give them more."
        ) from None
    except Exception as error:
        # What a client without a scheduler raises depends on the call that finds out.
        if client.status == "running" and not isinstance(error, CancelledError | CommClosedError):
            raise
        raise WorkersLostError(
            f"The Dask scheduler was lost, or cancelled the work ({describe(error)}), so there is "
            "no verdict. Start it again, or use local workers."
        ) from None


@dataclass(frozen=True)
class Pool:
    """Where tasks run. Get one that has workers from `open_pool`, which also ends them."""

    jobs: int | None = 1
    """Local processes: -1 for every core, or None for every core if the work is long."""
    client: Any = None
    """A Dask client. If there is one, its cluster gets all the work."""
    cores: Cores = field(default_factory=Cores)

    def map(
        self, job: Job, tasks: Iterable[Any], count: int, seconds: float, probe: WorkerCheck | None
    ) -> Generator[tuple[int, Any], None, None]:
        """Yield each task's number and `job(task)`, in the order that they finish.

        `count` is the number of tasks, and `seconds` is a guess at the time for all of them. Work
        that cannot be pickled is done here, with a warning.
        """
        jobs, payload = 1 if self.client else self._local_jobs(count, seconds), None
        if jobs > 1 or (self.client and count):
            try:
                payload = Payload.of(job, probe.predict if probe else None)
            except UNPICKLABLE as error:
                failure = f"The model cannot be sent to workers ({describe(error)})"
                warnings.warn(f"{failure}, so none are used.", stacklevel=2)
        if payload is None:
            yield from ((number, job(task)) for number, task in enumerate(tasks))
            return
        # Tasks go as bytes, since Dask would search their dataclasses for futures and rebuild them.
        pickled = enumerate(map(cloudpickle.dumps, tasks))
        if self.client:
            replies = _cluster_replies(self.client, payload, pickled)
        else:
            replies = self.cores.replies(jobs, payload, pickled)
        with closing(replies):
            for number, value, probed in replies:
                if probe and probed is not None:
                    probe.check(probed)
                yield number, value

    def _local_jobs(self, count: int, seconds: float) -> int:
        jobs = self.jobs or (-1 if seconds > _SECONDS_WORTH_WORKERS else 1)
        with parallel_config("loky"):  # It gives 1, and warns, in a process that may start none.
            return effective_n_jobs(max(1, min(count, cpu_count() if jobs == -1 else jobs)))


@contextmanager
def open_pool(jobs: int | None, scheduler: str | None) -> Iterator[Pool]:
    """Give a pool for the block, and end its workers or its connection afterwards.

    The pool uses a cluster if `scheduler` names one, or if a Dask client is active and `jobs` is
    not given.
    """
    with ExitStack() as stack:
        client = None if scheduler is None else stack.enter_context(_connect(scheduler))
        if client and not client.nthreads():
            warnings.warn("The Dask cluster has no workers yet. Waiting for one.", stacklevel=2)
        if not client and not jobs:
            with suppress(KeyError, ValueError):  # Dask is not imported, or no client is active.
                client = sys.modules["distributed"].default_client()
        yield Pool(jobs, client, stack.enter_context(closing(Cores())))


def _connect(scheduler: str) -> Any:
    """Return a Dask client for the scheduler at this address."""
    try:
        from distributed import Client
    except ImportError:
        raise MissingDependencyError("A scheduler needs Dask. Install the extra `dask`.") from None
    try:
        return Client(scheduler, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        failure = f"Cannot reach the Dask scheduler at {scheduler} ({describe(error)})"
        raise InputError(f"{failure}. Check the address.") from None


def one_thread(user_api: str | None = None) -> Any:
    """Return a context in which native libraries, or those of one kind, use one thread."""
    return _thread_pools(len(sys.modules)).limit(limits=1, user_api=user_api)


@lru_cache(maxsize=1)
def _thread_pools(modules: int) -> ThreadpoolController:
    """Find the native thread pools, which takes longer than a small fit.

    Only an import can add a pool, so the answer is cached by the number of imported modules.
    """
    return ThreadpoolController()
