"""Randomized response over k values, numbered from 0."""

import math
from dataclasses import dataclass

import numpy as np

from ldpaudit.arrays import Floats, Ints
from ldpaudit.mechanisms.base import check_epsilon


@dataclass(frozen=True, kw_only=True)
class RandomizedResponse:
    """Keeps the true value with probability e^ε / (k - 1 + e^ε), else picks another evenly."""

    size: int
    epsilon: float

    def __post_init__(self) -> None:
        check_epsilon(self.epsilon)

    @property
    def keep(self) -> float:
        return 1 / (1 + (self.size - 1) * math.exp(-self.epsilon))

    @property
    def other(self) -> float:
        """The probability of each value that is not the true one."""
        return self.keep * math.exp(-self.epsilon)

    @property
    def signal(self) -> float:
        """`keep - other`, without the cancellation at small ε."""
        return self.keep * -math.expm1(-self.epsilon)

    def probabilities(self, codes: Ints) -> Floats:
        """One row of k probabilities for each true value."""
        return np.where(np.asarray(codes)[..., None] == np.arange(self.size), self.keep, self.other)

    def sample(self, codes: Ints, rng: np.random.Generator) -> Ints:
        truthful = rng.random(np.shape(codes)) < self.signal
        return np.where(truthful, codes, rng.integers(self.size, size=np.shape(codes)))

    def invert(self, counts: Floats, axis: int) -> Floats:
        """Apply the inverse of the distortion matrix, signal·I + other·11ᵀ, along one axis."""
        return (counts - self.other * counts.sum(axis=axis, keepdims=True)) / self.signal

    @property
    def formula(self) -> str:
        return (
            f"report the true one of {self.size} values with probability {self.keep:.10g}, and "
            f"each other with probability {self.other:.10g}"
        )
