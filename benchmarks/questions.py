"""The total ε of a plan that asks, against three rivals, and what such a plan costs in time.

The tasks, rows and limits are those of `plans`. Each plan is then run with `ask`, `respond` and
`decide` on up to 6,000 fresh rows. The rivals are the fixed plan, the model on the device with
randomized response on its prediction, and an estimate of the limit. The last two leave no margin
for the gate's intervals, as both plans must. Where nearly everyone is asked, the model on the
device needs somewhat less ε than a plan that asks.
"""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier

from benchmarks.figure import Figure
from benchmarks.plan_tasks import Task, tasks, with_five_columns
from ldpaudit import AuditError, Categorical, Numeric, Plan

_CLASS_UTILITY, _DRAWS = 0.8, 20
_Result = TypeVar("_Result")


def _timed(work: Callable[[], _Result]) -> tuple[_Result, float]:
    started = time.process_time()
    return work(), time.process_time() - started


def _on_the_device(task: Task, classes: int) -> float:
    """The ε at which randomized response on the model's own answer keeps the task's utility."""
    kept = max(task.utility, _CLASS_UTILITY)
    return math.log((classes - 1) * kept / (1 - kept))


def _limit(task: Task, model: Any, train: pd.DataFrame, fresh: pd.DataFrame) -> float:
    """Estimate the least ε of any mechanism that gives a class, with no margin for the gate.

    Every device knows its exact class. The server has learnt each class's chance from the public
    inputs, and has each person randomise over as many of the likeliest classes as serves best.
    The classes' weights are chosen on the very rows that are scored.
    """
    inputs = task.table.columns[:-1]
    public = inputs.difference(list(task.private))
    learner = LGBMClassifier(num_leaves=12, min_child_samples=50, verbose=-1, n_jobs=1)
    chances = learner.fit(train[public], model.predict(train[inputs])).predict_proba(fresh[public])
    answers = np.searchsorted(learner.classes_, model.predict(fresh[inputs]))
    count = len(learner.classes_)
    least = math.inf
    for weights in product(np.geomspace(1 / 8, 8, 61 if count == 2 else 21), repeat=count - 1):
        weighted = np.asarray(chances) * [1, *weights]
        order = np.argsort(-weighted, axis=1)
        covered = np.take_along_axis(weighted, order, axis=1).cumsum(axis=1)
        place = (order == answers[:, None]).argmax(axis=1)
        for epsilon in np.arange(min(least, _on_the_device(task, count) + 0.01), 0, -0.01):
            kept = 1 / (1 + np.arange(count) * math.exp(-epsilon))
            last = (covered * kept).argmax(axis=1)
            utility = np.where(place <= last, kept[last], 0)
            by_class = np.bincount(answers, utility) / np.bincount(answers)
            if utility.mean() >= task.utility and by_class.min() >= _CLASS_UTILITY:
                least = epsilon
            elif epsilon < least - 0.1:
                break
    return min(least, _on_the_device(task, count))


def _on_fresh_rows(task: Task, plan: Plan, model: Any, fresh: pd.DataFrame) -> tuple[bool, str]:
    """Run the plan as a server and its devices would. Say whether the limits hold within two
    standard errors, and what was kept."""
    rows = fresh[task.table.columns[:-1]]
    clean, questions = model.predict(rows), plan.ask(model, rows)
    responses = (plan.respond(rows, questions=questions, seed=seed) for seed in range(_DRAWS))
    kept = pd.Series(np.mean([plan.decide(questions, r) == clean for r in responses], axis=0))
    by_class = kept.groupby(clean)
    holds = kept.mean() + 2 * kept.sem() >= task.utility
    holds &= (by_class.mean() + 2 * by_class.sem()).min() >= _CLASS_UTILITY
    asked = np.mean([len(question) > 1 for question in questions])
    detail = f"fresh rows keep {kept.mean():.3f}/{by_class.mean().min():.3f}; {asked:.0%} are asked"
    return bool(holds), detail


def _compared(task: Task) -> tuple[Figure, float]:
    """Return the ε against the fixed plan's, and its ratio to the limit."""
    model, train, choosing, fresh = task.fitted()
    auditor = task.auditor(model, choosing)
    plan, fixed = (auditor.design(task.gate, ask=ask) for ask in (True, False))
    holds, kept = _on_fresh_rows(task, plan, model, fresh)
    device, limit = _on_the_device(task, len(model.classes_)), _limit(task, model, train, fresh)
    epsilon = plan.epsilon_total if holds else math.inf
    detail = f"{plan.epsilon_total:.2f} against {fixed.epsilon_total:.2f} fixed, {device:.2f} on "
    detail += f"the device and a limit of {limit:.2f}; {kept}"
    ratio = epsilon / fixed.epsilon_total
    return Figure(f"{task.name}: ε of asking", ratio, 1, detail, at_most=True), epsilon / limit


def _costs(task: Task) -> Iterator[Figure]:
    model, _, choosing, fresh = task.fitted(10_000)
    plan, asking = _timed(lambda: task.auditor(model, choosing).design(task.gate, ask=True))
    rival, fixed = _timed(lambda: task.auditor(model, choosing).design(task.gate))
    detail = f"{asking:.1f} s against {fixed:.1f} s; "
    detail += f"ε = {plan.epsilon_total:.2f} against {rival.epsilon_total:.2f}"
    yield Figure("Design of 5 columns: time against fixed", asking / fixed, 2, detail, at_most=True)
    rows = fresh[task.table.columns[:-1]]
    seconds = _timed(lambda: plan.ask(model, rows))[1]
    prediction = median(_timed(lambda: model.predict(rows))[1] for _ in range(9))
    detail = f"{seconds / len(rows) * 1000:.2f} ms"
    yield Figure("A question: time against a prediction", seconds / prediction, 400, detail, True)


def _with_eight_columns(five: Task) -> Figure:
    """The target is met by a plan that holds on fresh rows, or by advice to use a fixed one."""
    jobs = {n: Categorical(five.table[n].cat.categories) for n in ("workclass", "occupation")}
    task = replace(five, private=five.private | jobs | {"capital-loss": Numeric(0, 4356)})
    model, _, choosing, fresh = task.fitted()
    auditor, name = task.auditor(model, choosing), "Adult with 8 columns: ε of asking"
    try:
        plan = auditor.design(task.gate, ask=True)
    except AuditError as error:
        ratio = 1 if "A fixed plan does better" in str(error) else math.inf
        return Figure(name, ratio, 1, str(error), at_most=True)
    fixed = auditor.design(task.gate).epsilon_total
    holds, kept = _on_fresh_rows(task, plan, model, fresh)
    detail = f"{plan.epsilon_total:.2f} against {fixed:.2f} fixed; {kept}"
    return Figure(name, plan.epsilon_total / fixed if holds else math.inf, 1, detail, at_most=True)


def measure(data: Path, quick: bool) -> Iterator[Figure]:
    every, to_fixed, to_limit = list(tasks(data)), [], []
    for figure, ratio in map(_compared, every):
        yield figure
        to_fixed.append(figure.ratio)
        to_limit.append(ratio)
    yield Figure("The median against the fixed plan", median(to_fixed), 0.8, "", at_most=True)
    yield Figure("The median against the limit", median(to_limit), 1.3, "", at_most=True)
    yield from _costs(five := with_five_columns(every[1]))
    yield _with_eight_columns(five)
