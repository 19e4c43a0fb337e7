"""The training stage on ACSIncome, against a loop that randomises, reconstructs and fits by row."""

import time
from collections.abc import Iterator
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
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


def measure(data: Path, quick: bool) -> Iterator[Figure]:
    table, runs = acs_income(data).astype(int), 20
    columns = [*table.columns.drop(LABEL), LABEL]
    train, test = train_test_split(table[columns], test_size=0.2, random_state=0)
    for name, model in {
        "logistic regression": LogisticRegression(),
        "naive Bayes": GaussianNB(),
    }.items():
        model.fit(train[columns[:-1]], train[LABEL])
        started = time.process_time()
        private = dict.fromkeys(PRIVATE, ldpaudit.Categorical([0, 1]))
        auditor = ldpaudit.Auditor(
            model, test, train=train, label=LABEL, groups=["SEX"], private=private
        )
        training = ldpaudit.Training(epsilons=EPSILONS, runs=runs, correction="reconstruct")
        auditor.run(ldpaudit.Inference(enabled=False), training, jobs=1)
        seconds = time.process_time() - started

        arrays, plain_runs = (train.to_numpy(), test.to_numpy()), 2 if quick else runs
        started = time.process_time()
        for names in SETTINGS.values():
            for epsilon in EPSILONS:
                for seed in range(plain_runs):
                    _plain_run(model, *arrays, np.isin(columns, names), epsilon, seed)
        baseline = (time.process_time() - started) * runs / plain_runs
        detail = f"{seconds:.2f} s against {baseline:.1f} s"
        yield Figure(f"ACSIncome {name}: training speed", baseline / seconds, 5, detail)
