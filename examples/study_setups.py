"""The data and models of `utility_studies.py`, whose docstring describes the files."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split

import ldpaudit


@dataclass(frozen=True)
class Study:
    """A fitted model and its test rows. Every private value has the domain [0, 1]."""

    title: str
    model: Any
    inputs: Any
    """A DataFrame, or an array of images."""
    labels: np.ndarray
    private: list[str]

    def auditor(self) -> ldpaudit.Auditor:
        tabular = isinstance(self.inputs, pd.DataFrame)
        test = self.inputs.assign(y=self.labels) if tabular else (self.inputs, self.labels)
        domains = dict.fromkeys(self.private, ldpaudit.Numeric(0, 1))
        return ldpaudit.Auditor(self.model, test, label="y", private=domains)


_TABLES = {
    "stroke": ("stroke_prepared.csv.gz", "stroke", ["age", "bmi"]),
    "bank": ("bank_prepared.csv.gz", "Exited", ["Age", "EstimatedSalary"]),
}
STUDIES = ("stroke-logistic", "stroke-forest", "bank-logistic", "bank-forest", "mnist")


def data_file(name: str, folder: Path) -> Path:
    return folder / ("mnist.npz" if name == "mnist" else _TABLES[name.partition("-")[0]][0])


def load_study(name: str, folder: Path, rows: int) -> Study:
    """Train the study's model, and keep the first `rows` rows of its test set."""
    if name == "mnist":
        network, images, digits = mnist_network(data_file(name, folder))
        return Study(
            "MNIST 7×7, convolutional network", network, images[:rows], digits[:rows], ["x"]
        )
    data, _, kind = name.partition("-")
    _, label, private = _TABLES[data]
    table = pd.read_csv(data_file(name, folder))
    inputs, labels = table.drop(columns=label).select_dtypes("number"), table[label].to_numpy()
    train, test, train_labels, test_labels = train_test_split(
        inputs, labels, test_size=0.2, stratify=labels, random_state=42
    )
    if kind == "forest":
        title, model = "random forest", RandomForestClassifier(100, random_state=42)
    else:
        title, model = "logistic regression", LogisticRegression()
    model.fit(train, train_labels)
    return Study(f"{data.title()}, {title}", model, test[:rows], test_labels[:rows], private)


def pool_images(images: np.ndarray) -> np.ndarray:
    """From bytes of shape (n, 28, 28), the means of 4×4 blocks in [0, 1]: shape (n, 1, 7, 7)."""
    return images.reshape(-1, 1, 7, 4, 7, 4).mean(axis=(3, 5), dtype=np.float32) / 255


def mnist_network(
    path: Path, *, train_rows: int | None = None, epochs: int = 3, seed: int = 0
) -> tuple[Any, np.ndarray, np.ndarray]:
    """A small convolutional network trained on pooled MNIST, with test images and their digits."""
    import torch
    from torch import nn

    with np.load(path) as file:
        images = torch.from_numpy(pool_images(file["x_train"][:train_rows]))
        digits = torch.from_numpy(file["y_train"][:train_rows].astype(np.int64))
        test_images, test_digits = pool_images(file["x_test"]), file["y_test"]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        network = nn.Sequential(
            nn.Conv2d(1, 8, 3),
            nn.ReLU(),
            nn.Conv2d(8, 16, 3),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(16 * 3 * 3, 10),
        )
        optimiser = torch.optim.Adam(network.parameters(), lr=0.01)
        for _ in range(epochs):
            for batch in torch.randperm(len(images)).split(128):
                optimiser.zero_grad()
                nn.functional.cross_entropy(network(images[batch]), digits[batch]).backward()
                optimiser.step()
    return network.eval(), test_images, test_digits
