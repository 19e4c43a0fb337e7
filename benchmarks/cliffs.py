"""Audits at ten times the usual columns, categories or classes, against plain sampling.

There is one candidate, which is the worst case: nothing that is found can be shared.

Each audit has 2,000 made-up rows and regions. Its time is divided by what plain sampling takes for
the utility alone. A first audit, which is not timed, loads the libraries and the compiled code.
"""

import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import ldpaudit
from benchmarks.baseline import DRAWS, draw
from benchmarks.figure import Figure

EPSILON = 2.0
SHAPES = {
    "3 columns": (3, 0, 2, 2000),
    "20 columns": (20, 0, 2, 2000),
    "1 column, 100 categories": (1, 100, 2, 2000),
    "1 column, 150 categories": (1, 150, 2, 1000),
    "2 columns, 100 categories": (2, 100, 2, 2000),
    "1 column, 30 classes": (1, 0, 30, 2000),
    "2 columns, 30 classes": (2, 0, 30, 2000),
}
"""Numeric private columns, the categories of another, classes, and rows."""

_ROWS_PER_CALL = 50


def _fitted(
    model: Any, numeric: int, categories: int, classes: int, rows: int
) -> tuple[Any, pd.DataFrame]:
    """The private columns come first, and the categorical one last."""
    rng = np.random.default_rng(0)
    cells = rng.random((rows, numeric + 4))
    scores = (cells - 0.5) @ rng.normal(size=(numeric + 4, classes))
    if categories:
        codes = rng.permutation(rows) % categories
        scores += rng.normal(0, 0.2, (categories, classes))[codes]
        cells = np.column_stack([cells, codes])
        encoder = make_column_transformer((OneHotEncoder(), [numeric + 4]), remainder="passthrough")
        model = make_pipeline(encoder, model)
    labels = (scores + rng.normal(0, 0.2, scores.shape)).argmax(axis=1)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        model.fit(cells, labels)
    return model, pd.DataFrame(cells).add_prefix("x").assign(y=labels)


def _plain_seconds(model: Any, cells: np.ndarray, numeric: int, categories: int) -> float:
    rng, started = np.random.default_rng(0), time.process_time()
    for part in np.split(cells, range(_ROWS_PER_CALL, len(cells), _ROWS_PER_CALL)):
        noisy = np.repeat(part, DRAWS, axis=0)
        for column in range(numeric):
            noisy[:, column] = draw("laplace", EPSILON, part[:, column], rng).ravel()
        if categories:
            changed = rng.random(len(noisy)) < categories / (categories + np.expm1(EPSILON))
            noisy[changed, -1] = rng.integers(categories, size=changed.sum())
        model.predict(noisy)
    return time.process_time() - started


def _audit(model: Any, table: pd.DataFrame, numeric: int, categories: int) -> tuple[float, Any]:
    names = list(table.columns[:-1])
    private: dict[str, Any] = dict.fromkeys(names[:numeric], ldpaudit.Numeric(0, 1))
    private |= {names[-1]: ldpaudit.Categorical(range(categories))} if categories else {}
    started = time.process_time()
    auditor = ldpaudit.Auditor(model, table, label="y", private=private, features=names)
    result = auditor.run(ldpaudit.Inference(mechanisms="laplace", epsilons=EPSILON), jobs=1)
    return time.process_time() - started, result.inference[0]


def measure(data: Path, quick: bool) -> Iterator[Figure]:
    models = {
        "Logistic": LogisticRegression,
        "MLP": lambda: MLPClassifier((64, 64), max_iter=30, random_state=0),
        "LightGBM": lambda: LGBMClassifier(n_estimators=30, n_jobs=1, verbose=-1),
        "Forest": lambda: RandomForestClassifier(30, random_state=0),
    }
    for kind, make in models.items():
        for name, (numeric, categories, classes, rows) in SHAPES.items():
            model, table = _fitted(make(), numeric, categories, classes, rows)
            # Imports are no part of the time. Fewer rows could take a method with other imports.
            _audit(model, table, numeric, categories)
            seconds, candidate = _audit(model, table, numeric, categories)
            cells = table.to_numpy()[:: 10 if quick else 1, :-1]
            plain = _plain_seconds(model, cells, numeric, categories) * rows / len(cells)
            detail = f"{seconds:.2f} s against {plain:.2f} s; {candidate.utility.average.basis}"
            yield Figure(f"{kind}, {name}: time", seconds / plain, 2, detail, at_most=True)
