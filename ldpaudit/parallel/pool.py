"""The one way to spread work: over local cores, or a Dask cluster.

A task's result must depend on the shared object and the task alone, so that it cannot matter who
performs it. A probe tests that on every worker before any of its results is used.

Worker processes on this machine. They start with one audit, and end with it or its process.

joblib's own pool is not used, since its workers outlive a call, with the modules, folder and
environment of their first one. The data goes through pipes, so that no signal can leave it on disk.

The workers of a Dask cluster.
"""

import os
import pickle
import signal
import sys
import threading
import uuid
import warnings
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import islice
from multiprocessing import Pipe
from typing import TYPE_CHECKING, Any

import cloudpickle
from joblib import cpu_count, effective_n_jobs, parallel_config
from joblib.externals.loky.process_executor import ProcessPoolExecutor, TerminatedWorkerError
from threadpoolctl import ThreadpoolController

from ldpaudit.errors import InputError, MissingDependencyError, WorkersLostError, describe
from ldpaudit.parallel.payload import Function, Payload, Probe, Reply

if TYPE_CHECKING:
    from ldpaudit.parallel.payload import Payload, Reply

_THREAD_LIMITS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMBA_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "LOKY_MAX_CPU_COUNT",  # LightGBM's estimators ask joblib, and ignore OpenMP's limit.
)

_held: dict[str, "Payload"] = {}


def _follow(lifeline: Any) -> None:
    """Nothing is ever sent: the system closes the caller's end, however its process ends."""

    def watch() -> None:
        with suppress(EOFError, OSError):
            lifeline.recv_bytes()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the caller's to act on.
    threading.Thread(target=watch, daemon=True).start()


def _perform(key: str, payload: "Payload | None", number: int, task: bytes) -> "Reply | None":
    """None where this worker has yet to get the payload."""
    if key not in _held:
        if payload is None:
            return None
        _held.clear()
        _held[key] = payload
    with parallel_config("threading"):  # A model's own `n_jobs` must start no further processes.
        return _held[key].perform(number, task)


class Cores:
    def __init__(self) -> None:
        self._executor: Any = None
        self._jobs = 0

    def _start(self, jobs: int) -> None:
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
                initializer=_follow,
                initargs=(self._lifeline[0],),
                env={name: os.environ.get(name, threads) for name in _THREAD_LIMITS},
            )
        self._jobs = jobs

    def close(self) -> None:
        if self._jobs:
            self._jobs = 0
            self._executor.shutdown(kill_workers=True)
            for end in self._lifeline:
                end.close()

    def replies(
        self, jobs: int, payload: "Payload", tasks: Iterator[tuple[int, bytes]]
    ) -> Generator["Reply", None, None]:
        if jobs != self._jobs:
            self._start(jobs)
        key = uuid.uuid4().hex
        running: dict[Future[Reply | None], tuple[int, bytes]] = {}

        def submit(task: tuple[int, bytes], *, with_payload: bool) -> None:
            sent = payload if with_payload else None
            running[self._executor.submit(_perform, key, sent, *task)] = task

        try:
            for place, task in enumerate(islice(tasks, 2 * jobs)):
                submit(task, with_payload=place < jobs)
            while running:
                # On Windows, Ctrl-C cannot interrupt a wait that has no end.
                for future in wait(running, timeout=1, return_when=FIRST_COMPLETED).done:
                    task = running.pop(future)
                    if (reply := future.result()) is None:
                        submit(task, with_payload=True)
                        continue
                    for following in islice(tasks, 1):
                        submit(following, with_payload=False)
                    yield reply
        except TerminatedWorkerError:
            raise WorkersLostError(
                "A worker process was killed or crashed, so there is no verdict. The usual cause "
                "is too little memory, which fewer `jobs` would mend."
            ) from None


@contextmanager
def connected(scheduler: str) -> Iterator[Any]:
    try:
        from distributed import Client
    except ImportError:
        raise MissingDependencyError(
            "A scheduler needs Dask. Install ldpaudit with its extra `dask`."
        ) from None
    try:
        client = Client(scheduler, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot reach the Dask scheduler at {scheduler} ({describe(error)}). Check "
            "the address."
        ) from None
    with client:
        if not client.nthreads():
            warnings.warn("The Dask cluster has no workers yet. Waiting for one.", stacklevel=2)
        yield client


def active_client() -> Any:
    try:
        return sys.modules["distributed"].default_client()
    except (KeyError, ValueError):
        return None


def cluster_replies(
    client: Any, payload: Payload, tasks: Iterator[tuple[int, bytes]]
) -> Generator[Reply, None, None]:
    from distributed import KilledWorker
    from distributed.comm import CommClosedError

    try:
        yield from _replies(client, payload, tasks)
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


def _replies(client: Any, payload: Payload, tasks: Iterator[tuple[int, bytes]]) -> Iterator[Reply]:
    from distributed import as_completed

    def submit(work: Any, *arguments: Any) -> Any:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            return client.submit(work, *arguments, pure=False)

    # Scattered data dies with the workers that hold it. The scheduler can repeat a task, and it
    # has the workers drop the result once this client releases it or is gone.
    shared = submit(partial(Payload, payload.version), payload.state, payload.content)

    def start(count: int) -> list[Any]:
        return [submit(Payload.perform, shared, *task) for task in islice(tasks, count)]

    running: set[Any] = set()
    try:
        running.update(start(2 * max(2, len(client.nthreads()))))
        finishing = as_completed(running, loop=client.loop)
        for future in finishing:
            running.remove(future)
            yield future.result()
            finishing.update(following := start(1))
            running.update(following)
    finally:
        for future in (shared, *running):
            future.release()


Results = Generator[tuple[int, Any], None, None]

UNPICKLABLE = (pickle.PickleError, TypeError, AttributeError, ValueError, RuntimeError)
"""How pickle refuses a lambda, a lock, a local class, a C pointer and TorchScript."""

_SECONDS_WORTH_WORKERS = 10


@lru_cache(maxsize=1)
def _thread_pools(modules: int) -> ThreadpoolController:
    """Finding the pools takes longer than a small fit. Only an import can add one."""
    return ThreadpoolController()


def one_thread(user_api: str | None = None) -> Any:
    """A context in which native libraries, or those of one kind, use one thread."""
    return _thread_pools(len(sys.modules)).limit(limits=1, user_api=user_api)


def _payload(function: Function, shared: Any, probe: Probe | None) -> Payload | None:
    try:
        return Payload.of(function, shared, probe.predict if probe else None)
    except UNPICKLABLE as error:
        message = f"The model cannot be sent to workers ({describe(error)}), so none are used."
        warnings.warn(message, stacklevel=2)
        return None


@dataclass(frozen=True)
class Pool:
    """Get one that has workers from `open_pool`, which ends them."""

    jobs: int | None = 1
    """Local processes: -1 for every core, or None for every core where the work is long."""
    client: Any = None
    cores: Cores = field(default_factory=Cores)

    def _local_jobs(self, count: int, seconds: float) -> int:
        jobs = self.jobs or (-1 if seconds > _SECONDS_WORTH_WORKERS else 1)
        with parallel_config("loky"):  # It gives 1, and warns, in a process that may start none.
            return effective_n_jobs(max(1, min(count, cpu_count() if jobs == -1 else jobs)))

    def map(
        self,
        function: Function,
        shared: Any,
        tasks: Iterable[Any],
        count: int,
        seconds: float,
        probe: Probe | None = None,
    ) -> Results:
        """Each task's number and result, as they finish. `seconds` is a guess at all the work."""
        jobs = 1 if self.client else self._local_jobs(count, seconds)
        payload = _payload(function, shared, probe) if jobs > 1 or (self.client and count) else None
        if payload is None:
            yield from ((number, function(shared, task)) for number, task in enumerate(tasks))
            return
        # As bytes, since Dask would search a task's dataclasses for futures, and rebuild them.
        pickled = enumerate(map(cloudpickle.dumps, tasks))
        replies = (
            cluster_replies(self.client, payload, pickled)
            if self.client
            else self.cores.replies(jobs, payload, pickled)
        )
        with closing(replies):
            for reply in replies:
                if probe and reply.probed is not None:
                    probe.check(reply.probed)
                yield reply.number, reply.value


@contextmanager
def open_pool(jobs: int | None, scheduler: str | None) -> Iterator[Pool]:
    """A cluster where one is named, or a Dask client is active and `jobs` is not given."""
    if scheduler is not None:
        with connected(scheduler) as client:
            yield Pool(jobs, client)
    else:
        with closing(Cores()) as cores:
            yield Pool(jobs, None if jobs else active_client(), cores)
