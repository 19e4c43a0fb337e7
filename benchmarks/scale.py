"""Time and memory from 100,000 to 1,000,000 distinct rows.

The data is made up, with ten inputs. The model is a default LightGBM, and the audit has one numeric
private column, eight candidates and regions, in one process. The peak memory includes the table.
"""

import resource
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier

import ldpaudit
from benchmarks.figure import Figure

PRIVATE = {"x0": ldpaudit.Numeric(0, 1)}


def people(rows: int, seed: int) -> pd.DataFrame:
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.random((rows, 10)), columns=[f"x{i}" for i in range(10)])
    score = (table - 0.5) @ np.linspace(4, 1, 10) + 6 * (table.x0 - 0.5) * (table.x1 - 0.5)
    return table.assign(g=rng.integers(4, size=rows), y=score + rng.logistic(size=rows) > 0)


def fitted_model(train: pd.DataFrame) -> LGBMClassifier:
    return LGBMClassifier(n_jobs=1, verbose=-1).fit(train.drop(columns=["g", "y"]), train.y)


def _inference(rows: int) -> tuple[float, float]:
    """Processor seconds, and the process's peak memory in GB, with all the work in one process."""
    model, test = fitted_model(people(20_000, 0)), people(rows, 1)
    started = time.process_time()
    auditor = ldpaudit.Auditor(model, test, label="y", groups=["g"], private=PRIVATE)
    inference = ldpaudit.Inference(mechanisms=["piecewise", "laplace"], epsilons=[1, 2, 4, 8])
    assert auditor.run(inference, jobs=1).inference[0].method == "trees"
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return time.process_time() - started, peak * (1 if sys.platform == "darwin" else 1024) / 1e9


def _in_a_new_process(rows: int) -> tuple[float, float]:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(_inference, rows).result()


def measure(data: Path, quick: bool) -> Iterator[Figure]:
    rows = 10_000 if quick else 100_000
    (small, _), (large, memory) = _in_a_new_process(rows), _in_a_new_process(10 * rows)
    name, detail = f"{10 * rows:,} rows", f"{large:.0f} s against {small:.1f} s"
    yield Figure(f"{name}: time against a tenth", large / small, 12, detail, at_most=True)
    yield Figure(
        f"{name}: peak memory against 2 GB", memory / 2, 1, f"{memory:.2f} GB", at_most=True
    )
