"""The training stage on ACSIncome, against a loop that randomises, reconstructs and fits by row.

The loop works on numpy arrays. ldpaudit's time is the median of three whole audits.
"""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.naive_bayes import GaussianNB

import ldpaudit
from benchmarks.figure import Figure
from examples.acs_setups import acs_income

LABEL, PRIVATE = "PINCP", ["AGEP", "SEX", "RAC1P"]
SETTINGS = {"labels": [LABEL], "features": PRIVATE, "both": [*PRIVATE, LABEL]}
EPSILONS = [0.001, 0.01, 0.1, 0.25, 0.5, 1, 2, 5]


def _plain_run(
    model: Any, train: np.ndarray, test: np.ndarray, noisy: np.ndarray, epsilon: float, seed: int
) -> float:
    """Binary columns with the label last; `noisy` marks the randomised ones."""
    rng, flip, shape = np.random.default_rng(seed), 1 / (1 + np.exp(epsilon)), (2,) * len(noisy)
    collected = train.copy()
    collected[:, noisy] ^= rng.random((len(train), noisy.sum())) < flip
    counts = np.bincount(np.ravel_multi_index(collected.T, shape), minlength=2 ** len(noisy))
    inverse = np.linalg.inv([[1 - flip, flip], [flip, 1 - flip]])
    table = (reduce(np.kron, [inverse if n else np.eye(2) for n in noisy]) @ counts).clip(0)
    cells = np.column_stack(np.unravel_index(np.arange(len(table)), shape))
    rows = np.repeat(cells, np.rint(table / table.sum() * len(train)).astype(int), axis=0)
    if len(np.unique(rows[:, -1])) == 1:
        return float((test[:, -1] == rows[0, -1]).mean())
    return float(
        (clone(model).fit(rows[:, :-1], rows[:, -1]).predict(test[:, :-1]) == test[:, -1]).mean()
    )


@dataclass(frozen=True)
class Sweep:
    name: str
    model: Any
    settings: list[str]
    epsilons: list[float]
    runs: int
    target: float


SWEEPS = [
    Sweep("logistic regression, labels", LogisticRegression(), ["labels"], EPSILONS[2:7], 100, 30),
    Sweep("logistic regression", LogisticRegression(), [*SETTINGS], EPSILONS, 20, 5),
    Sweep("naive Bayes", GaussianNB(), [*SETTINGS], EPSILONS, 20, 5),
]


def _audit_seconds(sweep: Sweep, train: pd.DataFrame, test: pd.DataFrame) -> float:
    started = time.process_time()
    private = dict.fromkeys(PRIVATE, ldpaudit.Categorical([0, 1]))
    auditor = ldpaudit.Auditor(
        sweep.model, test, train=train, label=LABEL, groups=["SEX"], private=private
    )
    training = ldpaudit.Training(
        settings=sweep.settings, epsilons=sweep.epsilons, runs=sweep.runs, correction="reconstruct"
    )
    auditor.run(ldpaudit.Inference(enabled=False), training, jobs=1)
    return time.process_time() - started


def measure(data: Path, quick: bool) -> Iterator[Figure]:
    table = acs_income(data).astype(int)
    columns = [*table.columns.drop(LABEL), LABEL]
    train, test = train_test_split(table[columns], test_size=0.2, random_state=0)
    for sweep in SWEEPS:
        sweep.model.fit(train[columns[:-1]], train[LABEL])
        seconds = median(_audit_seconds(sweep, train, test) for _ in range(3))

        arrays, plain_runs = (train.to_numpy(), test.to_numpy()), sweep.runs // (10 if quick else 1)
        started = time.process_time()
        for setting, epsilon, seed in product(sweep.settings, sweep.epsilons, range(plain_runs)):
            _plain_run(sweep.model, *arrays, np.isin(columns, SETTINGS[setting]), epsilon, seed)
        baseline = (time.process_time() - started) * sweep.runs / plain_runs
        detail = f"{seconds:.2f} s against {baseline:.1f} s"
        yield Figure(f"ACSIncome {sweep.name}: training", baseline / seconds, sweep.target, detail)
