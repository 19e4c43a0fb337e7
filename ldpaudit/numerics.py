"""Small numerical tools that every layer uses.

They are the array types of our signatures, exact confidence limits for a proportion, and random
streams. A stream is named for the piece of work that draws from it, so a seeded audit gives the
same figures whatever the order of the work or the number of workers.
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

BELOW_ONE = np.nextafter(1.0, 0.0)
"""The largest float under 1. A `cdf` there leaves out only the mass that clipping puts at 1."""


def spread(starts: Ints, counts: Ints) -> tuple[Ints, Ints]:
    """Concatenate `range(starts[i], starts[i] + counts[i])` over all i, without a Python loop.

    Returns the elements, and for each of them the i of the range that it came from.
    """
    owners = np.repeat(np.arange(len(counts)), counts)
    return np.arange(len(owners)) + (starts - np.cumsum(counts) + counts)[owners], owners


def lower_limit(hits: ArrayLike, trials: ArrayLike, alpha: float) -> Floats:
    """The Clopper-Pearson lower limit of a proportion, too high with probability at most alpha."""
    hits, trials = np.broadcast_arrays(hits, trials)
    # Many rows share their counts, and the beta quantile is slow.
    pairs, inverse = np.unique(hits.ravel() + 1j * trials.ravel(), return_inverse=True)
    limits = betaincinv(np.maximum(pairs.real, 1), pairs.imag - pairs.real + 1, alpha)
    return np.where(pairs.real == 0, 0.0, limits)[inverse].reshape(hits.shape)


def upper_limit(hits: ArrayLike, trials: ArrayLike, alpha: float) -> Floats:
    """The Clopper-Pearson upper limit of a proportion, too low with probability at most alpha."""
    return 1 - lower_limit(np.subtract(trials, hits), trials, alpha)


def stream(seed: int, *work: str | int | float) -> np.random.Generator:
    """A random generator for the named piece of work. Equal names give equal draws."""
    name = "\x1f".join(part if isinstance(part, str) else repr(float(part)) for part in work)
    words = np.frombuffer(hashlib.sha256(name.encode()).digest(), dtype="<u4")
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=words.tolist()))
