"""Mechanisms whose outputs are `levels` evenly spaced points, both ends included."""

import math

import numpy as np

from ldpaudit.mechanisms.base import Mechanism, RandomizedResponse
from ldpaudit.mechanisms.base import nearest_level as nearest_level
from ldpaudit.numerics import Floats, Ints


class _Grid(Mechanism):
    @property
    def support(self) -> Floats:
        return np.arange(self.levels) / (self.levels - 1)

    def _points_up_to(self, x: Floats) -> Ints:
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
        return (
            f"move t to the nearest of {self.levels} evenly spaced points from 0 to 1, then "
            + self._response.formula
        )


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
