"""Utility by sampling, as a skilled user would write it: numpy, and `predict` in large batches."""

from collections.abc import Callable

import numpy as np

from ldpaudit.mechanisms import Gaussian

DRAWS = 2000
LEVELS = 100

_ROWS_PER_CALL = 50


def draw(name: str, epsilon: float, t: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """`DRAWS` outputs for each value in [0, 1], along a new last axis."""
    t, shape = t[..., None], (*t.shape, DRAWS)
    if name == "laplace":
        return np.clip(t + rng.laplace(0, 1 / epsilon, shape), 0, 1)
    if name == "gaussian":
        return np.clip(t + rng.normal(0, Gaussian(epsilon=epsilon).sigma, shape), 0, 1)
    if name == "rr":
        truthful = rng.random(shape) < np.expm1(epsilon) / (LEVELS + np.expm1(epsilon))
        levels = np.where(truthful, np.rint(t * (LEVELS - 1)), rng.integers(LEVELS, size=shape))
        return levels / (LEVELS - 1)
    if name == "exponential":
        grid = np.linspace(0, 1, LEVELS)
        weights = np.exp(-epsilon * np.abs(t - grid)).reshape(-1, LEVELS)
        counts = rng.multinomial(DRAWS, weights / weights.sum(axis=1, keepdims=True))
        ordered = np.repeat(np.tile(grid, len(counts)), counts.ravel()).reshape(shape)
        return rng.permuted(ordered, axis=-1)
    if name == "piecewise":
        floor, width = np.exp(-epsilon / 2), 1 / (1 + np.exp(epsilon / 2))
    else:
        floor = -np.expm1(-epsilon) / epsilon
        width = (np.exp(epsilon) * (epsilon - 1) + 1) / np.expm1(epsilon) ** 2
    uniform = rng.random(shape)
    near = np.clip(t - width / 2, 0, 1 - width) + width * uniform
    return np.where(rng.random(shape) < floor, uniform, near)


def sampled_utility(
    predict: Callable[[np.ndarray], np.ndarray],
    rows: np.ndarray,
    private: list[int],
    mechanism: str,
    epsilon: float,
    rng: np.random.Generator,
) -> np.ndarray:
    """Each row's share of draws that keep its prediction. `private` holds column positions."""
    clean, shares = predict(rows), []
    for start in range(0, len(rows), _ROWS_PER_CALL):
        part = slice(start, start + _ROWS_PER_CALL)
        noisy = np.repeat(rows[part], DRAWS, axis=0)
        for column in private:
            noisy[:, column] = draw(mechanism, epsilon, rows[part, column].clip(0, 1), rng).ravel()
        shares.append((predict(noisy).reshape(-1, DRAWS) == clean[part, None]).mean(axis=1))
    return np.concatenate(shares)
