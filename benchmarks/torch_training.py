"""One run of ResNet-18 on CI-MNIST, against a plain DataLoader loop on the same GPU.

Both must reach the same accuracy. It needs torchvision, and has never been run on a GPU.
"""

import time
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

import ldpaudit
from benchmarks.figure import Figure
from examples.image_setups import ci_mnist, network, split

BATCH = 256
ACCURACY_SLACK = 0.01


def _why_not() -> str | None:
    if missing := [name for name in ("torch", "torchvision") if not find_spec(name)]:
        return f"{missing[0]} is not installed"
    import torch

    return None if torch.cuda.is_available() else "there is no GPU"


def _plain_loop(train: dict[str, Any], test: dict[str, Any], epochs: int) -> float:
    import torch
    from torch.utils.data import DataLoader, TensorDataset

    torch.manual_seed(0)
    module = network("resnet18").cuda().train()
    optimiser = torch.optim.Adam(module.parameters())
    rows = TensorDataset(torch.tensor(train["x"]).float(), torch.tensor(train["y"]).long())
    for _ in range(epochs):
        for inputs, labels in DataLoader(rows, BATCH, shuffle=True):
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(module(inputs.cuda()), labels.cuda()).backward()
            optimiser.step()
    module.eval()
    with torch.no_grad():
        parts = [module(part.cuda()) for part in torch.tensor(test["x"]).float().split(BATCH)]
    return float(np.mean(torch.cat(parts).argmax(dim=1).cpu().numpy() == test["y"]))


def measure(data: Path, quick: bool) -> Iterator[Figure]:
    if reason := _why_not():
        print(f"ResNet-18 on CI-MNIST is not measured: {reason}.")
        return
    train, test = split(ci_mnist(data))
    epochs = 2 if quick else 5
    auditor = ldpaudit.Auditor(
        network("resnet18").cuda(), test, train=train, label="y", features=["x"]
    )

    def audit(epochs: int) -> ldpaudit.Result:
        training = ldpaudit.Training(epsilons=1, runs=1, epochs=epochs, batch_size=BATCH)
        return auditor.run(training=training)

    audit(1)  # Both sides load their kernels before they are timed.
    _plain_loop(train, test, 1)
    started = time.perf_counter()
    accuracy = audit(epochs).training[0].accuracy
    ours = (time.perf_counter() - started) / 2  # The clean baseline is a run too.
    started = time.perf_counter()
    plain_accuracy = _plain_loop(train, test, epochs)
    plain = time.perf_counter() - started
    detail = f"{ours:.1f} s against {plain:.1f} s for {epochs} epochs"
    yield Figure("ResNet-18, CI-MNIST: faster runs", plain / ours, 6, detail)
    detail = (
        f"{accuracy.clean:.3f} against {plain_accuracy:.3f}; {accuracy.private.value:.3f} at ε = 1"
    )
    ratio = accuracy.clean / plain_accuracy
    yield Figure("ResNet-18, CI-MNIST: clean accuracy", ratio, 1 - ACCURACY_SLACK, detail)
