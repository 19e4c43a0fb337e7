"""Exact utility against sampling, on the stroke data: 1,000 rows, 6 mechanisms, 8 values of ε.

The baseline is vectorised numpy with 2,000 draws for each row and candidate, and a batched
`predict`. The forest has 100 trees. With regions, an audit may take three times as long as without.
"""

import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split

import ldpaudit
from benchmarks.baseline import sampled_utility
from benchmarks.figure import Figure

PRIVATE = ["age", "bmi"]


def _audit(model: Any, table: pd.DataFrame, *, regions: bool) -> tuple[float, ldpaudit.Result]:
    """The median time of five whole audits, from attaching to the verdict."""
    private, times = {name: ldpaudit.Numeric(0, 1) for name in PRIVATE}, []
    for _ in range(5):
        started = time.process_time()
        auditor = ldpaudit.Auditor(model, table, label="stroke", private=private)
        result = auditor.run(ldpaudit.Inference(epsilons=range(1, 9), regions=regions))
        times.append(time.process_time() - started)
    return float(np.median(times)), result


def measure(data: Path, quick: bool) -> Iterator[Figure]:
    table = pd.read_csv(data / "stroke_prepared.csv.gz").drop(columns="gender")
    train, _ = train_test_split(table, test_size=0.2, stratify=table["stroke"], random_state=42)
    inputs = table.drop(columns="stroke")
    sampled = inputs.to_numpy()[:: 20 if quick else 1]
    columns = [inputs.columns.get_loc(name) for name in PRIVATE]
    models = {
        "forest": (RandomForestClassifier(random_state=42), 700),
        "LightGBM": (LGBMClassifier(n_jobs=1, verbose=-1), 300),
        "logistic regression": (LogisticRegression(), 10),
    }
    for name, (model, target) in models.items():
        model.fit(train[inputs.columns], train["stroke"])
        seconds, result = _audit(model, table, regions=False)
        with_regions, _ = _audit(model, table, regions=True)

        rng, gap, started = np.random.default_rng(0), 0.0, time.process_time()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "X does not have valid feature names")
            for found in result.inference:
                shares = sampled_utility(
                    model.predict, sampled, columns, found.mechanism, found.epsilon, rng
                )
                gap = max(gap, abs(shares.mean() - found.utility.average.value))
        baseline = (time.process_time() - started) * len(inputs) / len(sampled)

        agreement = "" if quick else f"; averages agree to {gap:.4f}"
        detail = f"{seconds:.2f} s against {baseline:.0f} s{agreement}"
        yield Figure(f"Stroke {name}: speed", baseline / seconds, target, detail)
        yield Figure(
            f"Stroke {name}: time with regions", with_regions / seconds, 3, "", at_most=True
        )
