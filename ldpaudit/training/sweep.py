"""Planning the training stage, and spreading its runs over workers."""

import math
import time
from collections.abc import Iterator, Sequence

from joblib import Parallel, cpu_count, delayed

from ldpaudit.errors import InputError, Problems
from ldpaudit.mechanisms.plan import Budget
from ldpaudit.options import Setting, Training
from ldpaudit.progress import Progress
from ldpaudit.subject import Subject
from ldpaudit.training import reconstruction
from ldpaudit.training.collection import Collection, training_plan
from ldpaudit.training.runs import Recipe, Run, perform_runs

NO_TRAINING_SET = (
    "Training is asked for, but there is no training set. Give one as `train`, or set `enabled` "
    "to false for training."
)

_RUNS_PER_TASK = 5
_SECONDS_WORTH_WORKERS = 10


def plan_training(subject: Subject, options: Training, budget: Budget) -> list[Recipe]:
    if subject.train is None:
        raise InputError(NO_TRAINING_SET)
    if reason := subject.model.why_not_retrainable():
        raise InputError(
            f"A training set is given, but the model cannot be retrained: {reason}. Give a "
            "scikit-learn, LightGBM or XGBoost estimator, name a `recipe` under [model], leave "
            "`train` out, or set `enabled` to false for training."
        )
    problems, recipes = Problems(), []
    for setting in options.settings:
        with problems.collect():
            plans = [training_plan(subject, setting, e, budget) for e in options.epsilons]
            collection = Collection(subject.train, subject.label, plans[0])
            corrections = [_resolve(choice, collection, setting) for choice in options.correction]
            recipes += [Recipe(setting, c, p) for c in dict.fromkeys(corrections) for p in plans]
    problems.raise_if_any()
    return recipes


def _resolve(choice: str, collection: Collection, setting: Setting) -> str:
    if choice == "auto":
        return "reconstruct" if reconstruction.is_dense(collection) else "none"
    if choice == "reconstruct":
        cells = math.prod(reconstruction.table_shape(collection))
        if cells > reconstruction.MOST_CELLS:
            size = f"{cells:,}" if cells < 10**18 else f"about 10^{math.log10(cells):.0f}"
            raise InputError(
                f"correction: `reconstruct` needs {size} cells in the setting {setting!r}, over "
                f"the limit of {reconstruction.MOST_CELLS:,}. Use `auto`, or fewer `levels`."
            )
    return choice


def sweep(
    subject: Subject,
    recipes: Sequence[Recipe],
    runs: int,
    seed: int,
    jobs: int | None,
    progress: Progress,
) -> Iterator[list[Run]]:
    """The baseline's runs, then each recipe's. With `jobs` None, only long work gets workers."""
    total = runs * (len(recipes) + 1)
    progress("Training", 0, total)
    started = time.perf_counter()
    finished = perform_runs(subject, None, seed, [0])
    if jobs is None:
        is_long = (time.perf_counter() - started) * total > _SECONDS_WORTH_WORKERS
        jobs = cpu_count() if is_long else 1
    jobs = cpu_count() if jobs == -1 else jobs
    tasks = [
        delayed(perform_runs)(
            subject, recipe, seed, range(first, min(first + _RUNS_PER_TASK, runs))
        )
        for recipe in (None, *recipes)
        for first in range(0 if recipe else 1, runs, _RUNS_PER_TASK)
    ]
    done = 1
    for batch in Parallel(min(jobs, len(tasks)), return_as="generator")(tasks):
        done += len(batch)
        progress("Training", done, total)
        finished += batch
        while len(finished) >= runs:
            yield finished[:runs]
            finished = finished[runs:]
