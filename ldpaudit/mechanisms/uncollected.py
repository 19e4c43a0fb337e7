"""A column that is not collected. The model gets a random value of its domain, at ε = 0."""

import numpy as np

from ldpaudit.arrays import Floats
from ldpaudit.mechanisms.base import SmoothMechanism
from ldpaudit.mechanisms.response import RandomizedResponse


class AnyNumber(SmoothMechanism):
    name = "uncollected"

    def __post_init__(self) -> None:
        """ε = 0 is right here."""

    def sample(self, t: Floats, rng: np.random.Generator) -> Floats:
        return rng.random(np.shape(t))

    def cdf(self, t: Floats, x: Floats) -> Floats:
        return np.clip(x, 0, 1) + np.zeros_like(t)

    def knots(self, t: Floats) -> Floats:
        return np.tile([0.0, 1.0], (len(t), 1))

    def log_shape(self, t: Floats, x: Floats) -> Floats:
        return np.zeros_like(x)


class AnyCategory(RandomizedResponse):
    def __post_init__(self) -> None:
        """ε = 0 is right here."""
