"""`monitor` and `estimate` on ten million responses, against pandas reading the same CSV file."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

import ldpaudit
from benchmarks.figure import Figure
from ldpaudit.demo import write_demo

ROWS = 10_000_000
_COPIES = 100
_TIMED = """
import time
import pandas, ldpaudit
monitor, plan = ldpaudit.monitor, ldpaudit.load_plan("plan.json")
started = time.perf_counter()
{}
seconds = time.perf_counter() - started
print(seconds, next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1])
"""


def _run(folder: Path, statement: str) -> tuple[float, float]:
    """Time a statement in a new process. Returns the seconds, and the peak memory in GB."""
    command = [sys.executable, "-c", _TIMED.format(statement)]
    seconds, kilobytes = subprocess.check_output(command, cwd=folder).split()
    return float(seconds), float(kilobytes) / 1e6


def _write_collection(folder: Path, ask: bool, groups: list[str], rows: int) -> None:
    """Design and audit a plan for the demo's model, and write what it would collect."""
    model = ldpaudit.load_model(folder / "model.joblib", trust=True)
    test = pd.read_csv(folder / "test.csv")
    private = {
        "age": ldpaudit.Numeric(17, 90, integer=True),
        "education-num": ldpaudit.Numeric(1, 16, integer=True),
        "marital-status": ldpaudit.Categorical(sorted(set(test["marital-status"]))),
    }
    keys = {"label": "income", "groups": ["sex", "race"], "private": private}
    auditor = ldpaudit.Auditor(model, test, train=folder / "train.csv", **keys)
    (plan := auditor.design(epsilon=2.7, ask=ask)).save(folder)
    training = ldpaudit.Training(enabled=False)
    auditor.run(ldpaudit.Inference(plan=plan), training).save(folder / "audit", formats="json")
    picked = np.random.default_rng(0).integers(len(test), size=rows // _COPIES)
    people, table = test.take(picked), test.take(picked)[groups]
    if ask:
        table["question"] = np.array(plan.ask(model, test))[picked]
    table[plan.response_names] = plan.respond(people, 0, questions=table.get("question"))
    header, body = table.to_csv(index=False).split("\n", 1)
    with (folder / "collected.csv").open("w") as file:
        file.writelines([header + "\n", *[body] * _COPIES])


def measure(data: Path, quick: bool) -> Iterator[Figure]:
    monitor = 'monitor("audit", "collected.csv")'
    with tempfile.TemporaryDirectory() as name:
        write_demo(folder := Path(name))
        for case, ask, groups, statement in [
            ("monitor, responses alone", False, [], monitor),
            ("monitor, two group columns", False, ["sex", "race"], monitor),
            ("estimate by sex", False, ["sex"], 'plan.estimate("collected.csv", by="sex")'),
            ("monitor, a plan that asks", True, ["sex", "race"], monitor),
        ]:
            rows = ROWS // 5 if quick and ask else ROWS
            _write_collection(folder, ask, groups, rows)
            plain, _ = _run(folder, 'pandas.read_csv("collected.csv")')
            seconds, gigabytes = _run(folder, statement)
            detail = f"{seconds:.2f} s against {plain:.2f} s for {rows:,} rows"
            yield Figure(f"{case}: time", seconds / plain, 3, detail, at_most=True)
            yield Figure(f"{case}: memory, of 1 GB", gigabytes, 1, "", at_most=True)
