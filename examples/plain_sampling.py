"""Utility the plain way, as a check that shares no code with ldpaudit: draw, predict, count."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

Randomiser = Callable[[np.ndarray, float, np.random.Generator], np.ndarray]

_ROWS_PER_CALL = 100_000


def _stretch(t: np.ndarray, width: float, density: float, rng: np.random.Generator) -> np.ndarray:
    """Uniform on a stretch around t, which has the given density, or else uniform off it."""
    start, u = np.clip(t - width / 2, 0, 1 - width), rng.random(t.shape)
    off = u * (1 - width)
    off += width * (off >= start)
    return np.where(rng.random(t.shape) < width * density, start + u * width, off)


def piecewise(t: np.ndarray, epsilon: float, rng: np.random.Generator) -> np.ndarray:
    density = np.exp(epsilon / 2)
    return _stretch(t, 1 / (1 + density), density, rng)


def square_wave(t: np.ndarray, epsilon: float, rng: np.random.Generator) -> np.ndarray:
    odds = np.exp(epsilon)
    return _stretch(t, (odds * (epsilon - 1) + 1) / (odds - 1) ** 2, (odds - 1) / epsilon, rng)


def laplace(t: np.ndarray, epsilon: float, rng: np.random.Generator) -> np.ndarray:
    return np.clip(t + rng.laplace(0, 1 / epsilon, t.shape), 0, 1)


RANDOMISERS: dict[str, Randomiser] = {f.__name__: f for f in (piecewise, square_wave, laplace)}


def _predict(model: Any, inputs: Any) -> np.ndarray:
    if isinstance(inputs, pd.DataFrame):
        return np.asarray(model.predict(inputs))
    import torch

    with torch.no_grad():
        batches = torch.tensor(inputs, dtype=torch.float32).split(2048)
        return np.concatenate([model(batch).argmax(dim=1).numpy() for batch in batches])


def sampled_utility(
    model: Any,
    inputs: Any,
    private: list[str],
    mechanism: str,
    epsilon: float,
    draws: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """For each row of a DataFrame or an array, the share of draws that keep its prediction."""
    randomise, clean, shares = RANDOMISERS[mechanism], _predict(model, inputs), []
    step = max(1, _ROWS_PER_CALL // draws)
    for start in range(0, len(inputs), step):
        rows = np.arange(start, min(start + step, len(inputs))).repeat(draws)
        if isinstance(inputs, pd.DataFrame):
            noisy = inputs.take(rows).reset_index(drop=True)
            noisy[private] = randomise(noisy[private].to_numpy().clip(0, 1), epsilon, rng)
        else:
            noisy = randomise(inputs[rows].astype(float).clip(0, 1), epsilon, rng)
        shares.append((_predict(model, noisy) == clean[rows]).reshape(-1, draws).mean(axis=1))
    return np.concatenate(shares)
