"""Predictions that a network costs at the default precision: MNIST 7×7, 1,000 rows, 49 pixels."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

import ldpaudit
from benchmarks.baseline import DRAWS
from benchmarks.figure import Figure
from examples.study_setups import mnist_network
from ldpaudit.mechanisms import MECHANISMS

ROWS = 1000


def measure(data: Path, quick: bool) -> Iterator[Figure]:
    network, images, digits = mnist_network(data / "mnist.npz")
    calls: list[int] = []
    network.register_forward_hook(lambda _, inputs, __: calls.append(len(inputs[0])))
    auditor = ldpaudit.Auditor(
        network, (images[:ROWS], digits[:ROWS]), label="y", private={"x": ldpaudit.Numeric(0, 1)}
    )
    counts = []
    for mechanism in MECHANISMS:
        for epsilon in (1, 4, 8) if quick else range(1, 9):
            calls.clear()
            auditor.run(ldpaudit.Inference(mechanisms=mechanism, epsilons=epsilon, regions=False))
            counts.append(sum(calls))
    ratios = ROWS * DRAWS / np.array(counts)
    detail = f"single candidates from {ratios.min():.1f}× to {ratios.max():.1f}×"
    yield Figure("MNIST network: fewer predictions", ROWS * DRAWS / np.mean(counts), 7, detail)
