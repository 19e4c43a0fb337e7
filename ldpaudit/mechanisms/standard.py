"""The built-in mechanisms for a number t that has been scaled to [0, 1], and the encodings.

- `rr` and `exponential` report a point of an evenly spaced grid.
- `laplace` and `gaussian` add noise and clip to [0, 1], so both ends carry mass.
- `piecewise` and `square_wave` have a high density near t and a low one elsewhere.

The last two are Zheng and Hu's variants, whose outputs stay in the input's range. Other libraries
give the same names to different rules, so what must be deployed is a mechanism's `formula`, with a
secure source of randomness. The samplers here are seeded simulations.

Each has a sampler and a closed-form `cdf`, written to stay finite from ε = 0.001 to 1000. Every
class here that sets `name` can be audited by that name, and they are listed in this order.

The encodings are from Wang et al. (2017), and subset selection is from Ye and Barg (2018). These
are the chances that a response supports the true value (`keep`) and each other value (`other`):

    unary          1/2                            1 / (e^ε + 1)
    rappor         e^(ε/2) / (e^(ε/2) + 1)        1 / (e^(ε/2) + 1)
    subset         p = w·e^ε / (w·e^ε + k - w)    (w - p) / (k - 1)
    local_hashing  e^ε / (e^ε + g - 1)            1/g

The subset's size w is k / (e^ε + 1), rounded and at least 1. The number of buckets g is e^ε + 1,
rounded, and stops growing at ε = 22.
"""

import math
from abc import abstractmethod
from functools import lru_cache

import numpy as np
from scipy.special import expit, log_ndtr, ndtr

from ldpaudit.mechanisms.base import Encoding, Mechanism, RandomizedResponse, SmoothMechanism
from ldpaudit.numerics import Bools, Floats, Ints


def nearest_level(t: Floats, levels: int) -> Ints:
    """The number of the grid point that is nearest to t. A tie goes to the even one."""
    return np.rint(np.asarray(t) * (levels - 1)).astype(np.intp)


class _Grid(Mechanism):
    """A mechanism whose outputs are `levels` evenly spaced points, with both ends included."""

    @property
    def support(self) -> Floats:
        return np.arange(self.levels) / (self.levels - 1)

    def _points_up_to(self, x: Floats) -> Ints:
        """Count the grid points that are at or below x."""
        nearest = nearest_level(np.clip(x, 0, 1), self.levels)
        return nearest + (nearest / (self.levels - 1) <= x)


class GridResponse(_Grid):
    """Moves t to the nearest point, then applies randomized response over the points."""

    name = "rr"

    @property
    def _response(self) -> RandomizedResponse:
        return RandomizedResponse(size=self.levels, epsilon=self.epsilon)

    def sample(self, t: Floats, rng: np.random.Generator) -> Floats:
        return self.support[self._response.sample(nearest_level(t, self.levels), rng)]

    def cdf(self, t: Floats, x: Floats) -> Floats:
        points, response = self._points_up_to(x), self._response
        below = points * response.other + (nearest_level(t, self.levels) < points) * response.signal
        return np.where(points == self.levels, 1.0, below)

    @property
    def formula(self) -> str:
        points = f"{self.levels} evenly spaced points from 0 to 1"
        return f"move t to the nearest of {points}, then {self._response.formula}"


class Exponential(_Grid):
    """Picks the point g with probability proportional to exp(-ε |t - g|).

    There is no factor 1/2 in the exponent: on [0, 1] the textbook form spends only half its ε.
    The weights fall geometrically on both sides of t, so sums and draws have closed forms.
    """

    name = "exponential"

    @property
    def _decay(self) -> float:
        return self.epsilon / (self.levels - 1)

    def _series(self, terms: Ints) -> Floats:
        """1 + r + ... + r^(terms - 1), for r = exp(-decay)."""
        return np.expm1(-self._decay * terms) / math.expm1(-self._decay)

    def _sides(self, t: Floats) -> tuple[Ints, Floats, Floats]:
        """The points at or left of t, and the probabilities of the nearest point on each side."""
        position = np.asarray(t) * (self.levels - 1)
        points = np.minimum(position.astype(np.intp), self.levels - 2) + 1
        to_left, to_right = position - (points - 1), points - position
        nearest = np.minimum(to_left, to_right)
        left = np.exp(-self._decay * (to_left - nearest))
        right = np.exp(-self._decay * (to_right - nearest))
        total = left * self._series(points) + right * self._series(self.levels - points)
        return points, left / total, right / total

    def sample(self, t: Floats, rng: np.random.Generator) -> Floats:
        """Choose a side of t, and then a truncated geometric number of steps along it."""
        points, left, _ = self._sides(t)
        goes_left = rng.random(np.shape(t)) < left * self._series(points)
        room = np.where(goes_left, points, self.levels - points)
        steps = -np.log1p(rng.random(np.shape(t)) * np.expm1(-self._decay * room)) / self._decay
        whole = np.minimum(steps.astype(np.intp), room - 1)
        return self.support[np.where(goes_left, points - 1 - whole, points + whole)]

    def cdf(self, t: Floats, x: Floats) -> Floats:
        points, left, right = self._sides(t)
        beyond = self._points_up_to(x) - points
        series = self._series(np.arange(self.levels + 1))
        on_left = left * (series[points] - series[np.maximum(-beyond, 0)])
        below = np.minimum(on_left + right * series[np.maximum(beyond, 0)], 1.0)
        return np.where(beyond + points == self.levels, 1.0, below)

    @property
    def formula(self) -> str:
        return (
            f"report one of {self.levels} evenly spaced points g from 0 to 1, with probability "
            f"proportional to exp(−{self.epsilon:.10g}·|t − g|)"
        )


def _knots_around(t: Floats, offsets: Floats) -> Floats:
    """The ends of [0, 1], and the points between them at the given offsets from each t."""
    near = offsets[np.abs(offsets) < 1]
    return np.clip(t[:, None] + np.concatenate([[-1.0], near, [1.0]]), 0, 1)


def _clipped_cdf(x: Floats, inside: Floats) -> Floats:
    """Turn the `cdf` before clipping, `inside`, into the one after. It overwrites `inside`."""
    below = np.asarray(inside)
    np.copyto(below, 0.0, where=x < 0)
    np.copyto(below, 1.0, where=x >= 1)
    return below


class Laplace(SmoothMechanism):
    """Adds Laplace noise of scale 1/ε."""

    name = "laplace"

    def sample(self, t: Floats, rng: np.random.Generator) -> Floats:
        return np.clip(t + rng.laplace(0, 1 / self.epsilon, np.shape(t)), 0, 1)

    def cdf(self, t: Floats, x: Floats) -> Floats:
        offset = x - t
        tail = 0.5 * np.exp(-self.epsilon * np.abs(offset))
        return _clipped_cdf(x, np.abs((offset >= 0) - tail))

    def knots(self, t: Floats) -> Floats:
        return _knots_around(t, np.arange(-24, 25, 4) / self.epsilon)

    def log_shape(self, t: Floats, x: Floats) -> Floats:
        return -self.epsilon * np.abs(x - t)

    @property
    def formula(self) -> str:
        return f"add Laplace noise of scale {1 / self.epsilon:.10g} to t, then clip to [0, 1]"


class Gaussian(SmoothMechanism):
    """Adds the least normal noise that gives (ε, δ) at sensitivity 1."""

    name = "gaussian"
    uses_delta = True

    @property
    def sigma(self) -> float:
        return _calibrate(self.epsilon, self.delta)

    @property
    def pure_epsilon(self) -> float:
        """The ε that holds with no δ, since clipping removes the tails that need one.

        The most telling output is then an end, which has the chance 1/2 from itself and Φ(-1/σ)
        from the other end. At ε = 1 and δ = 1e-5 that gives 0.24, far less than the name says.
        """
        return float(-math.log(2) - log_ndtr(-1 / self.sigma))

    def sample(self, t: Floats, rng: np.random.Generator) -> Floats:
        return np.clip(t + rng.normal(0, self.sigma, np.shape(t)), 0, 1)

    def cdf(self, t: Floats, x: Floats) -> Floats:
        return _clipped_cdf(x, ndtr((x - t) / self.sigma))

    def knots(self, t: Floats) -> Floats:
        return _knots_around(t, np.arange(-7, 8, 2) * self.sigma)

    def log_shape(self, t: Floats, x: Floats) -> Floats:
        return -0.5 * ((x - t) / self.sigma) ** 2

    @property
    def formula(self) -> str:
        noise = f"normal noise of standard deviation {self.sigma:.10g}"
        return f"add {noise} to t, then clip to [0, 1] (δ = {self.delta:g})"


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
    """A mechanism with the density `floor` on [0, 1], and e^ε times that on a stretch around t.

    That is a mixture: uniform on [0, 1] with probability `floor`, and otherwise uniform on the
    stretch. Written so, it never needs e^ε, which overflows.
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
        return _clipped_cdf(x, floor * x + (1 - floor) / width * on_stretch)

    def knots(self, t: Floats) -> Floats:
        # A little outside the stretch, so that even the narrowest lies between two floats.
        start = t + self._start(t)
        ends = [0 * t, start - 1e-15, start + self.width + 1e-15, 0 * t + 1]
        return np.clip(np.column_stack(ends), 0, 1)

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
        """The width at which the density integrates to 1: floor + floor (e^ε - 1) width = 1."""
        narrowing = math.exp(-self.epsilon) / -math.expm1(-self.epsilon)
        return min(1.0, max(_NARROWEST, (1 - self.floor) / self.floor * narrowing))


# Up to here, the best number of hash values fits 32 bits.
_MOST_HASH_EPSILON = 22


class OptimisedUnary(Encoding):
    """Unary encoding with the chances that give frequency estimates the least variance."""

    name = "unary"

    def _chances(self) -> tuple[float, float]:
        return 0.5, float(expit(-self.epsilon))


class SymmetricUnary(Encoding):
    """Unary encoding that flips every bit with the same chance: basic RAPPOR, used once."""

    name = "rappor"

    def _chances(self) -> tuple[float, float]:
        return float(expit(self.epsilon / 2)), float(expit(-self.epsilon / 2))


class SubsetSelection(Encoding):
    """Sends a subset of a fixed size, which is e^ε times as likely if it has the true value."""

    name = "subset"

    @property
    def chosen(self) -> int:
        """The size of the subset."""
        return max(1, round(self.size * float(expit(-self.epsilon))))

    def _chances(self) -> tuple[float, float]:
        keep = 1 / (1 + (self.size / self.chosen - 1) * math.exp(-self.epsilon))
        return keep, (self.chosen - keep) / (self.size - 1)

    def sample(self, codes: Ints, rng: np.random.Generator) -> Bools:
        """Take the first few values in a random order, with the true one put first or last."""
        keys = rng.random((len(codes), self.size))
        keys[np.arange(len(codes)), codes] = np.where(rng.random(len(codes)) < self.keep, -1, 2)
        return keys.argsort(axis=1).argsort(axis=1) < self.chosen

    @property
    def formula(self) -> str:
        return (
            f"Subset selection: send {self.chosen} of the {self.size} values. The true one is "
            f"among them with probability {self.keep:.10g}, and the rest are drawn evenly from "
            "the others"
        )


class LocalHashing(Encoding):
    """Hashes the value into a few buckets, and applies randomized response to the bucket.

    A hash drawn from all functions puts each other value in the reported bucket independently, so
    the supported values can be simulated as independent bits.
    """

    name = "local_hashing"

    @property
    def buckets(self) -> int:
        return round(math.exp(min(self.epsilon, _MOST_HASH_EPSILON))) + 1

    def _chances(self) -> tuple[float, float]:
        return RandomizedResponse(size=self.buckets, epsilon=self.epsilon).keep, 1 / self.buckets

    @property
    def formula(self) -> str:
        return (
            f"Local hashing: draw a random hash function from the {self.size} values to "
            f"{self.buckets} buckets. Send it, and the true value's bucket with probability "
            f"{self.keep:.10g}, else another drawn evenly"
        )
