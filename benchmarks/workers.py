"""A LightGBM training sweep on two workers against one, by the clock, their start included."""

import time
from collections.abc import Iterator
from pathlib import Path

import ldpaudit
from benchmarks.figure import Figure
from benchmarks.scale import PRIVATE, fitted_model, people


def measure(data: Path, quick: bool) -> Iterator[Figure]:
    train, seconds = people(20_000, 0), []
    auditor = ldpaudit.Auditor(
        fitted_model(train), people(5000, 1), train=train, label="y", groups=["g"], private=PRIVATE
    )
    for jobs in (1, 2):
        started = time.perf_counter()
        auditor.run(
            ldpaudit.Inference(enabled=False), ldpaudit.Training(runs=4 if quick else 20), jobs=jobs
        )
        seconds.append(time.perf_counter() - started)
    detail = f"{seconds[1]:.0f} s against {seconds[0]:.0f} s"
    yield Figure("Training sweep: two workers against one", seconds[0] / seconds[1], 1.6, detail)
