"""Mechanisms with a high density on a stretch around the input and a low one elsewhere.

Mechanisms that add noise and clip to [0, 1], so that both ends carry mass.
"""

import math
from abc import abstractmethod
from functools import lru_cache

import numpy as np
from scipy.special import log_ndtr, ndtr

from ldpaudit.mechanisms.base import SmoothMechanism, clipped_cdf, knots_around
from ldpaudit.numerics import Floats


class Laplace(SmoothMechanism):
    """Laplace noise of scale 1/ε."""

    name = "laplace"

    def sample(self, t: Floats, rng: np.random.Generator) -> Floats:
        return np.clip(t + rng.laplace(0, 1 / self.epsilon, np.shape(t)), 0, 1)

    def cdf(self, t: Floats, x: Floats) -> Floats:
        offset = x - t
        tail = 0.5 * np.exp(-self.epsilon * np.abs(offset))
        return clipped_cdf(x, np.abs((offset >= 0) - tail))

    def knots(self, t: Floats) -> Floats:
        return knots_around(t, np.arange(-24, 25, 4) / self.epsilon)

    def log_shape(self, t: Floats, x: Floats) -> Floats:
        return -self.epsilon * np.abs(x - t)

    @property
    def formula(self) -> str:
        return f"add Laplace noise of scale {1 / self.epsilon:.10g} to t, then clip to [0, 1]"


class Gaussian(SmoothMechanism):
    """The least normal noise that gives (ε, δ) at sensitivity 1."""

    name = "gaussian"
    uses_delta = True

    @property
    def sigma(self) -> float:
        return _calibrate(self.epsilon, self.delta)

    @property
    def pure_epsilon(self) -> float:
        """Clipping removes the tails that need a δ. The most telling output is then an end, which
        has the chance 1/2 from itself and Φ(-1/σ) from the other end."""
        return float(-math.log(2) - log_ndtr(-1 / self.sigma))

    def sample(self, t: Floats, rng: np.random.Generator) -> Floats:
        return np.clip(t + rng.normal(0, self.sigma, np.shape(t)), 0, 1)

    def cdf(self, t: Floats, x: Floats) -> Floats:
        return clipped_cdf(x, ndtr((x - t) / self.sigma))

    def knots(self, t: Floats) -> Floats:
        return knots_around(t, np.arange(-7, 8, 2) * self.sigma)

    def log_shape(self, t: Floats, x: Floats) -> Floats:
        return -0.5 * ((x - t) / self.sigma) ** 2

    @property
    def formula(self) -> str:
        return (
            f"add normal noise of standard deviation {self.sigma:.10g} to t, then clip to "
            f"[0, 1] (δ = {self.delta:g})"
        )


@lru_cache(maxsize=1024)
def _calibrate(epsilon: float, delta: float) -> float:
    """Solve δ = Φ(1/2σ - εσ) - e^ε Φ(-1/2σ - εσ) (Balle and Wang, 2018) for σ.

    The right side falls as σ grows. Bisection returns the end with more noise, the safe one.
    """

    def spent(sigma: float) -> float:
        centre, half = -epsilon * sigma, 0.5 / sigma
        return ndtr(centre + half) - math.exp(min(0.0, epsilon + log_ndtr(centre - half)))

    too_little = enough = 1.0
    while spent(enough) > delta:
        enough *= 2
    while spent(too_little) <= delta:
        too_little /= 2
    for _ in range(80):
        middle = math.sqrt(too_little * enough)
        too_little, enough = (middle, enough) if spent(middle) > delta else (too_little, middle)
    return enough


# Narrower stretches would underflow to a point.
_NARROWEST = 1e-300


class _Stretch(SmoothMechanism):
    """Density `floor` everywhere and e^ε times that on the stretch.

    That is a mixture: uniform on [0, 1] with probability `floor`, else uniform on the stretch.
    The mixture never needs e^ε, which overflows.
    """

    @property
    @abstractmethod
    def floor(self) -> float:
        """The density off the stretch."""

    @property
    @abstractmethod
    def width(self) -> float:
        """The length of the stretch."""

    def _start(self, t: Floats) -> Floats:
        """Where the stretch begins, as an offset from t, since t + width may round to t."""
        return np.minimum(np.maximum(-self.width / 2, -t), (1 - t) - self.width)

    def sample(self, t: Floats, rng: np.random.Generator) -> Floats:
        position = rng.random(np.shape(t))
        anywhere = rng.random(np.shape(t)) < self.floor
        near = np.clip(t + (self._start(t) + position * self.width), 0, 1)
        return np.where(anywhere, position, near)

    def cdf(self, t: Floats, x: Floats) -> Floats:
        floor, width = self.floor, self.width
        on_stretch = np.clip((x - t) - self._start(t), 0, width)
        return clipped_cdf(x, floor * x + (1 - floor) / width * on_stretch)

    def knots(self, t: Floats) -> Floats:
        # A little outside the stretch, so that even the narrowest lies between two floats.
        start = t + self._start(t)
        ends = [0 * t, start - 1e-15, start + self.width + 1e-15, 0 * t + 1]
        return np.clip(np.column_stack(ends), 0, 1)

    def log_shape(self, t: Floats, x: Floats) -> Floats:
        return np.zeros_like(x)

    @property
    def formula(self) -> str:
        return (
            f"with probability {self.floor:.10g} draw uniformly from [0, 1]; otherwise draw "
            f"uniformly from a stretch of width {self.width:.10g} centred on t, shifted to lie "
            "inside [0, 1]"
        )


class Piecewise(_Stretch):
    """Density e^(ε/2) on a stretch of width 1 / (1 + e^(ε/2)), and e^(-ε/2) elsewhere."""

    name = "piecewise"

    @property
    def floor(self) -> float:
        return math.exp(-self.epsilon / 2)

    @property
    def width(self) -> float:
        return max(_NARROWEST, self.floor / (1 + self.floor))


class SquareWave(_Stretch):
    """Density (e^ε - 1) / ε on a stretch of width (e^ε (ε - 1) + 1) / (e^ε - 1)²."""

    name = "square_wave"

    @property
    def floor(self) -> float:
        return -math.expm1(-self.epsilon) / self.epsilon

    @property
    def width(self) -> float:
        """From floor + floor (e^ε - 1) width = 1."""
        narrowing = math.exp(-self.epsilon) / -math.expm1(-self.epsilon)
        return min(1.0, max(_NARROWEST, (1 - self.floor) / self.floor * narrowing))
