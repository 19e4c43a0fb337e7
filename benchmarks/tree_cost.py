"""What a whole audit of boosted trees costs, in predictions, on the bank data.

The unit is P, the processor time of one batched `model.predict` of the same rows. The audits have
regions, one grouping and one job, and their time is the median of three. The private columns are
the first one, two or three of `Age`, `EstimatedSalary` and `CreditScore`.
"""

import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier

import ldpaudit
from benchmarks.figure import Figure

LABEL = "Exited"
PRIVATE = ["Age", "EstimatedSalary", "CreditScore"]
WORK = {
    "one column": (1, 100_000, 8),
    "two columns": (2, 100_000, 15),
    "three columns": (3, 5_000, 200),
}
"""Private columns, rows, and the most time in P: one batched `predict` of those rows."""


def distinct_rows(table: pd.DataFrame, rows: int) -> pd.DataFrame:
    """Rows drawn again, with their continuous columns moved a little so that no two are alike."""
    rng = np.random.default_rng(0)
    drawn = table.iloc[rng.integers(len(table), size=rows)].reset_index(drop=True)
    for name in table.columns[table.nunique() > 100]:
        drawn[name] = (drawn[name] + rng.normal(0, 0.005, rows)).clip(0, 1)
    return drawn


def _seconds(work: Callable[[], object]) -> float:
    """The median of three."""
    times = []
    for _ in range(3):
        started = time.process_time()
        work()
        times.append(time.process_time() - started)
    return float(np.median(times))


def audit(model: LGBMClassifier, test: pd.DataFrame, columns: int) -> None:
    private = {name: ldpaudit.Numeric(0, 1) for name in PRIVATE[:columns]}
    auditor = ldpaudit.Auditor(model, test, label=LABEL, groups=["Gender"], private=private)
    inference = ldpaudit.Inference(mechanisms=["piecewise", "laplace"], epsilons=[1, 2, 4, 8])
    assert {found.method for found in auditor.run(inference, jobs=1).inference} == {"trees"}


def measure(data: Path, quick: bool) -> Iterator[Figure]:
    table = pd.read_csv(data / "bank_prepared.csv.gz")
    inputs = table.select_dtypes("number").columns.drop(LABEL)
    model = LGBMClassifier(n_jobs=1, verbose=-1).fit(table[inputs], table[LABEL])
    for name, (columns, rows, target) in WORK.items():
        test = distinct_rows(table, rows)
        floor = _seconds(partial(model.predict, test[inputs]))
        seconds = _seconds(partial(audit, model, test, columns))
        detail = f"{seconds:.2f} s for {len(test):,} rows; P is {floor / len(test) * 1e6:.1f} µs"
        yield Figure(f"Bank LightGBM, {name}: time in P", seconds / floor, target, detail, True)
