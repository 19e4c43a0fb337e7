"""A mechanism bound to one column, in the column's own units.

A numeric value is a float, NaN when missing. A categorical value is its position among the
declared categories, -1 when missing. A missing value stays missing.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ldpaudit.arrays import Floats, Ints
from ldpaudit.mechanisms.base import Mechanism
from ldpaudit.mechanisms.domains import Numeric
from ldpaudit.mechanisms.response import RandomizedResponse

_BELOW_ONE = np.nextafter(1.0, 0.0)


@dataclass(frozen=True)
class NumericChannel:
    domain: Numeric
    mechanism: Mechanism

    @property
    def epsilon(self) -> float:
        return self.mechanism.epsilon

    @property
    def delta(self) -> float:
        return self.mechanism.delta if self.mechanism.uses_delta else 0.0

    @cached_property
    def grid(self) -> Floats | None:
        """The mechanism's support as the model sees it; None for continuous outputs."""
        support = self.mechanism.support
        return None if support is None else self.domain.from_grid(np.asarray(support, float))

    def _unit(self, values: Floats) -> Floats:
        return np.nan_to_num(self.domain.to_unit(values))

    def sample(self, values: Floats, rng: np.random.Generator) -> Floats:
        t = self._unit(values)
        drawn = self.mechanism.sample(t, rng)
        if self.grid is not None:
            outputs = self.domain.from_grid(drawn)
        else:
            outputs = self.domain.from_unit(drawn)
            if not self.domain.integer:
                # Scaling there and back must not move a value that the noise left alone.
                kept = np.clip(values, self.domain.low, self.domain.high)
                outputs = np.where(drawn == t, kept, outputs)
        return np.where(np.isnan(values), np.nan, outputs)

    def cdf(self, values: Floats, limits: Floats) -> Floats:
        """P[output <= limit], broadcast. A missing value is given the range's low end."""
        domain = self.domain
        if self.grid is not None:
            support = np.concatenate([[0.0], np.asarray(self.mechanism.support)])
            points = np.searchsorted(self.grid, limits, side="right")
            x, none, every = support[points], points == 0, points == len(self.grid)
        else:
            x = domain.to_unit(np.floor(limits) + 0.5 if domain.integer else limits)
            x, none, every = np.minimum(x, _BELOW_ONE), limits < domain.low, limits >= domain.high
        return np.where(none, 0.0, np.where(every, 1.0, self.mechanism.cdf(self._unit(values), x)))

    def mass(self, values: Floats, low: Floats, high: Floats) -> Floats:
        """P[low <= output <= high]; 1 for a missing value."""
        mass = self.cdf(values, high) - self.cdf(values, np.nextafter(low, -np.inf))
        return np.where(np.isnan(values), 1.0, np.maximum(mass, 0.0))

    @property
    def formula(self) -> str:
        domain = self.domain
        return (
            f"Clip to [{domain.low:.12g}, {domain.high:.12g}] and scale to t in [0, 1]; "
            f"{self.mechanism.formula}; scale back{' and round' if domain.integer else ''}."
        )


@dataclass(frozen=True)
class CategoricalChannel:
    response: RandomizedResponse
    delta = 0.0

    @property
    def epsilon(self) -> float:
        return self.response.epsilon

    def sample(self, codes: Ints, rng: np.random.Generator) -> Ints:
        return np.where(codes < 0, -1, self.response.sample(codes, rng))

    def probabilities(self, codes: Ints) -> Floats:
        """A row per value, summing to 1. A missing value is given the first category's."""
        return self.response.probabilities(np.maximum(codes, 0))

    @property
    def formula(self) -> str:
        return f"Randomized response: {self.response.formula}."


Channel = NumericChannel | CategoricalChannel
