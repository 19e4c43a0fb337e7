"""Per-row utility and robustness regions of a torch network. Needs the extra `torch`."""

import pandas as pd
import torch
from sklearn.datasets import make_moons
from sklearn.preprocessing import minmax_scale

import ldpaudit

points, labels = make_moons(400, noise=0.1, random_state=0)
table = pd.DataFrame(minmax_scale(points), columns=["a", "b"]).assign(moon=labels)

torch.manual_seed(0)
network = torch.nn.Sequential(torch.nn.Linear(2, 32), torch.nn.ReLU(), torch.nn.Linear(32, 2))
optimiser = torch.optim.Adam(network.parameters(), lr=0.05)
inputs = torch.tensor(table[["a", "b"]].to_numpy(), dtype=torch.float32)
for _ in range(300):
    optimiser.zero_grad()
    torch.nn.functional.cross_entropy(network(inputs[:380]), torch.tensor(labels[:380])).backward()
    optimiser.step()

auditor = ldpaudit.Auditor(
    network,
    table[380:],
    label="moon",
    features=["a", "b"],
    private={"a": ldpaudit.Numeric(0, 1), "b": ldpaudit.Numeric(0, 1)},
)
summary = auditor.regions()[["radius", "proved"]].assign(
    region_mass=auditor.region_mass("piecewise", epsilon=4)["value"],
    utility=auditor.utility("piecewise", epsilon=4)["value"],
)
print(summary.round(3))
