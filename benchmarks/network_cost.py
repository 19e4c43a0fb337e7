"""What a whole audit of a network costs, in predictions: bank data, 6 mechanisms, 8 values of ε.

The unit is P, the processor time of one batched `model.predict` of the same rows. The audits have
regions, one grouping and one job, and their time is the median of three. The private columns are
the first one, two or three of `Age`, `EstimatedSalary` and `CreditScore`.
"""

import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier

import ldpaudit
from benchmarks.figure import Figure

LABEL = "Exited"
PRIVATE = ["Age", "EstimatedSalary"]


def timed(work: Callable[[], Any], times: int = 3) -> tuple[float, Any]:
    """The median processor time, and the result."""
    seconds = []
    for _ in range(times):
        started = time.process_time()
        found = work()
        seconds.append(time.process_time() - started)
    return float(np.median(seconds)), found


def audit(model: MLPClassifier, test: pd.DataFrame, columns: int) -> ldpaudit.Result:
    private = {name: ldpaudit.Numeric(0, 1) for name in PRIVATE[:columns]}
    auditor = ldpaudit.Auditor(model, test, label=LABEL, groups=["Gender"], private=private)
    return auditor.run(ldpaudit.Inference(epsilons=range(1, 9)), jobs=1)


def measure(data: Path, quick: bool) -> Iterator[Figure]:
    table = pd.read_csv(data / "bank_prepared.csv.gz")
    inputs = table.select_dtypes("number").drop(columns=LABEL)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        model = MLPClassifier((64, 64), random_state=0).fit(inputs, table[LABEL])
    floor = timed(partial(model.predict, inputs), 21)[0] / len(inputs)
    for name, columns, rows, target in (
        ("one column", 1, 10_000, 100),
        ("two columns", 2, 2000, 2000),
    ):
        seconds, result = timed(partial(audit, model, table[:rows], columns))
        assert {found.method for found in result.inference} == {"network"}
        averages = [found.utility.average for found in result.inference]
        width = max(average.upper - average.lower for average in averages)
        assert width <= (0.002 if columns > 1 else 0)
        detail = (
            f"{seconds:.2f} s; P is {floor * 1e6:.2f} µs; the greatest mean width is {width:.4f}"
        )
        yield Figure(f"Bank MLP, {name}: time in P", seconds / rows / floor, target, detail, True)
