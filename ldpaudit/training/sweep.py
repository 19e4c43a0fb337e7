"""Performing every run, on workers where that pays."""

import sys
import time
from collections.abc import Iterator, Sequence
from functools import lru_cache

from joblib import Parallel, cpu_count, delayed
from threadpoolctl import ThreadpoolController

from ldpaudit.progress import Progress
from ldpaudit.training.runs import Recipe, Run, Runner

_SECONDS_PER_TASK = 2
_SECONDS_WORTH_WORKERS = 10


@lru_cache(maxsize=1)
def _thread_pools(modules: int) -> ThreadpoolController:
    """Finding the pools takes longer than a small fit. Only an import can add one."""
    return ThreadpoolController()


def _perform(runner: Runner, recipe: Recipe | None, numbers: range) -> list[Run]:
    with _thread_pools(len(sys.modules)).limit(
        limits=1 if runner.trainer.single_threaded else None
    ):
        return [runner.perform(recipe, number) for number in numbers]


def sweep(
    runner: Runner, recipes: Sequence[Recipe], runs: int, jobs: int | None, progress: Progress
) -> Iterator[list[Run]]:
    """The baseline's runs, then each recipe's. With `jobs` None, only long work gets workers."""
    total = runs * (len(recipes) + 1)
    progress("Training", 0, total)
    started = time.perf_counter()
    finished = _perform(runner, None, range(1))
    seconds = time.perf_counter() - started
    if jobs is None:
        is_long = seconds * total > _SECONDS_WORTH_WORKERS
        jobs = cpu_count() if is_long and runner.trainer.single_threaded else 1
    jobs = cpu_count() if jobs == -1 else jobs
    size = max(1, int(_SECONDS_PER_TASK / seconds))
    tasks = [
        delayed(_perform)(runner, recipe, range(first, min(first + size, runs)))
        for recipe in (None, *recipes)
        for first in range(0 if recipe else 1, runs, size)
    ]
    done = 1
    for batch in Parallel(min(jobs, len(tasks)), return_as="generator")(tasks):
        done += len(batch)
        progress("Training", done, total)
        finished += batch
        while len(finished) >= runs:
            yield finished[:runs]
            finished = finished[runs:]
