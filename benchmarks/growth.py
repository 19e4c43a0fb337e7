"""How the time of attaching, exporting and verifying grows with ten times the inputs or parts.

It makes up its own data. Three cases are known to grow faster than their size. A function that
gives labels alone takes many rows to show that a weak input matters. An exported plan's tree is
deeper at 10,000 categories, so it lists 13 times as many. Every pair of parts is tested for shared
randomness.
"""

import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier
from sklearn.compose import make_column_transformer
from sklearn.exceptions import ConvergenceWarning
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import ldpaudit
from benchmarks.figure import Figure
from ldpaudit.clients.deviations import read_samples
from ldpaudit.clients.export import export
from ldpaudit.clients.verification import check_client

ROWS, DRAWS = 4000, 20_000
Work = Callable[[], object]


def _attaching(kind: str, _folder: Path, count: int) -> Work:
    """Only five of the text inputs bear on the label, and each has its own five words."""
    rng = np.random.default_rng(0)
    codes, names = rng.integers(5, size=(ROWS, count)), [f"t{n}" for n in range(count)]
    inputs = pd.DataFrame({n: [f"{n} {c}" for c in codes[:, at]] for at, n in enumerate(names)})
    inputs = inputs.assign(age=rng.uniform(18, 80, ROWS))
    labels = (inputs.age - 50) / 10 + (codes[:, :5] - 2).sum(axis=1) / 2 > rng.normal(size=ROWS)
    model: Any
    if kind == "LightGBM":
        inputs = inputs.astype(dict.fromkeys(names, "category"))
        model = LGBMClassifier(n_estimators=20, n_jobs=1, verbose=-1)
    else:
        encoder = OneHotEncoder(handle_unknown="ignore")
        if kind == "imputer and encoder":
            encoder = make_pipeline(SimpleImputer(strategy="most_frequent"), encoder)
        columns = make_column_transformer((encoder, names), remainder="passthrough")
        model = make_pipeline(columns, LogisticRegression(max_iter=30))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        model.fit(inputs, labels)
    given = (lambda frame: model.predict(frame)) if kind == "function" else model
    table, private = inputs.assign(y=labels), {"age": ldpaudit.Numeric(18, 80)}
    return partial(ldpaudit.Auditor, given, table, label="y", private=private)


def _plan(names: list[str], categories: int, cells: int, one_hot: bool = False) -> ldpaudit.Plan:
    """A part for each name, with a leaf for each category, and randomized response over cells."""
    words = [f"word {number}" for number in range(categories)]

    def tree(name: str, first: int, end: int) -> dict[str, Any]:
        if end - first == 1:
            return {"cell": first % cells}
        middle = (first + end) // 2
        sides = {"yes": tree(name, first, middle), "no": tree(name, middle, end)}
        return {"column": name, "among": words[first:middle], "missing": "no", **sides}

    parts = [
        {
            "columns": [name],
            "cells": tree(name, 0, categories),
            "responses": [{name: word} for word in words[:cells]],
            "weights": (1 + 6 * np.eye(cells, dtype=int)).tolist(),
        }
        for name in names
    ]
    columns = {name: {"categories": words, "one_hot": words if one_hot else None} for name in names}
    stored = {"format_version": 1, "epsilon_total": 1000, "columns": columns, "parts": parts}
    return ldpaudit.Plan.model_validate(stored)


def _exporting(folder: Path, categories: int) -> Work:
    file = _plan(["x"], categories, 4).save(folder)
    return lambda: export(ldpaudit.load_plan(file), folder / "client")


def _verifying(plan: ldpaudit.Plan, folder: Path) -> Work:
    rng, file = np.random.default_rng(0), folder / "samples.csv"
    rows = pd.DataFrame({n: rng.choice(c.categories or (), DRAWS) for n, c in plan.columns.items()})
    responses = pd.DataFrame(plan.respond(rows, seed=0), columns=plan.response_names)
    rows.join(responses).to_csv(file, index=False)
    return lambda: check_client(plan, read_samples(plan, file))


def _verifying_parts(folder: Path, count: int) -> Work:
    return _verifying(_plan([f"x{number}" for number in range(count)], 4, 4), folder)


def _verifying_one_hot(folder: Path, count: int) -> Work:
    return _verifying(_plan(["x"], count, count, one_hot=True), folder)


def _verifying_vectors(_folder: Path, length: int) -> Work:
    rng = np.random.default_rng(0)

    def unary(value: int) -> np.ndarray:
        return (rng.random(length) < np.where(np.arange(length) == value, 0.5, 0.27)).astype(int)

    return partial(ldpaudit.verify, unary, [0, 1], epsilon=1, draws=DRAWS)


def _seconds(prepare: Callable[[Path, int], Work], size: int, repeats: int) -> float:
    with TemporaryDirectory() as folder:
        work, times = prepare(Path(folder), size), []
        for _ in range(repeats):
            started = time.process_time()
            work()
            times.append(time.process_time() - started)
    return min(times)


def measure(data: Path, quick: bool) -> Iterator[Figure]:
    kinds = ("encoder", "imputer and encoder", "LightGBM", "function")
    jobs: dict[str, tuple[Callable[[Path, int], Work], int]] = {
        **{f"Attach, {kind}: text inputs": (partial(_attaching, kind), 20) for kind in kinds},
        "Export: categories": (_exporting, 1000),
        "Verify: parts": (_verifying_parts, 5),
        "Verify: one-hot categories": (_verifying_one_hot, 30),
        "Verify: a randomiser's bits": (_verifying_vectors, 30),
    }
    for name, (prepare, size) in jobs.items():
        small = _seconds(prepare, size, 2 if quick else 3)  # The first pays for imports.
        large = _seconds(prepare, 10 * size, 1 if quick else 3)
        detail = f"{large:.2f} s for {10 * size:,} against {small:.2f} s for {size:,}"
        yield Figure(name, large / small, 12, detail, at_most=True)
