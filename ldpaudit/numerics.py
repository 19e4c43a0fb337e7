"""Random streams that belong to a piece of work, not to a worker or an order of calls.

Names for the array types in signatures, and the one operation that numpy lacks.

Exact limits for a proportion (Clopper and Pearson 1934). Each is wrong with chance `alpha`.
"""

import hashlib
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import betaincinv

Array = NDArray[Any]
Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]
Bools = NDArray[np.bool_]


def spread(starts: Ints, counts: Ints) -> tuple[Ints, Ints]:
    """The ranges starts[i], ..., starts[i] + counts[i] - 1 in a line, and the i of each element."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return np.arange(len(owners)) + (starts - np.cumsum(counts) + counts)[owners], owners


def lower_limit(hits: ArrayLike, trials: ArrayLike, alpha: float) -> Floats:
    hits, trials = np.broadcast_arrays(hits, trials)
    # Many rows share their counts, and the beta quantile is slow.
    pairs, inverse = np.unique(hits.ravel() + 1j * trials.ravel(), return_inverse=True)
    limits = betaincinv(np.maximum(pairs.real, 1), pairs.imag - pairs.real + 1, alpha)
    return np.where(pairs.real == 0, 0.0, limits)[inverse].reshape(hits.shape)


def upper_limit(hits: ArrayLike, trials: ArrayLike, alpha: float) -> Floats:
    return 1 - lower_limit(np.subtract(trials, hits), trials, alpha)


def stream(seed: int, *work: str | int | float) -> np.random.Generator:
    """The generator for the work so named. The same names always give the same draws."""
    name = "\x1f".join(part if isinstance(part, str) else repr(float(part)) for part in work)
    words = np.frombuffer(hashlib.sha256(name.encode()).digest(), dtype="<u4")
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=words.tolist()))
