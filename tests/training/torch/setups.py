"""Small tables and modules for the tests of torch retraining."""

import numpy as np
import torch
from torch import nn

from ldpaudit import Auditor, Training


def points(rows=129, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, 2)).astype(np.float32)
    return {"x": x, "y": (x[:, 0] > 0).astype(int), "side": (x[:, 1] > 0).astype(int)}


def network(outputs=2):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, outputs))


def audit(module, train=None, jobs=None, private=None, checkpoints=None, **keys):
    auditor = Auditor(
        module,
        points(200, 1),
        train=train or points(),
        label="y",
        features=["x"],
        groups=["side"],
        private=private,
    )
    if "fit" not in keys:
        keys = {"epochs": 8, "batch_size": 32, "learning_rate": 0.03} | keys
    training = Training(**{"runs": 1, "epsilons": 3} | keys)
    return auditor.run(training=training, jobs=jobs, checkpoints=checkpoints)


def descend(module, inputs, labels, loss, steps=20):
    module.train()
    optimiser = torch.optim.Adam(module.parameters(), 0.05)
    for _ in range(steps):
        optimiser.zero_grad()
        loss(module(inputs), labels).backward()
        optimiser.step()
