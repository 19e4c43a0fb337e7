"""A mechanism bound to one column, in the column's own units.

A numeric value is a float, NaN when missing. A categorical value is its position among the
declared categories, -1 when missing. A missing value stays missing.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ldpaudit.arrays import Bools, Floats, Ints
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

    def _locate(self, limits: Floats) -> tuple[Floats, Bools, Bools]:
        """The limits in unit scale, and which of them lie below every output, or above."""
        domain = self.domain
        if self.grid is not None:
            support = np.concatenate([[0.0], np.asarray(self.mechanism.support)])
            points = np.searchsorted(self.grid, limits, side="right")
            return support[points], points == 0, points == len(self.grid)
        x = domain.to_unit(np.floor(limits) + 0.5 if domain.integer else limits)
        return np.minimum(x, _BELOW_ONE), limits < domain.low, limits >= domain.high

    def cdf(self, values: Floats, limits: Floats) -> Floats:
        """P[output <= limit], broadcast. A missing value is given the range's low end."""
        x, none, every = self._locate(limits)
        return np.where(none, 0.0, np.where(every, 1.0, self.mechanism.cdf(self._unit(values), x)))

    def mass(self, values: Floats, low: Floats, high: Floats) -> Floats:
        """P[low <= output <= high]; 1 for a missing value."""
        mass = self.cdf(values, high) - self.cdf(values, np.nextafter(low, -np.inf))
        return np.where(np.isnan(values), 1.0, np.maximum(mass, 0.0))

    @property
    def formula(self) -> str:
        domain = self.domain
        if not self.epsilon:
            rounded = ", rounded" if domain.integer else ""
            ends = f"[{domain.low:.12g}, {domain.high:.12g}]"
            return f"Not collected: use a uniform draw from {ends}{rounded}."
        return (
            f"Clip to [{domain.low:.12g}, {domain.high:.12g}] and scale to t in [0, 1]; "
            f"{self.mechanism.formula}; scale back{' and round' if domain.integer else ''}."
        )


def cell_probabilities(channels: Sequence[NumericChannel], values: Floats, cuts: Floats) -> Floats:
    """By value, channel and cell, for channels of one column and a line of cuts per value."""
    t, located = channels[0]._unit(values)[:, None], {}
    below = np.zeros((len(values), cuts.shape[1] + 2))
    below[:, -1], inner = 1.0, below[:, 1:-1]
    cells = np.empty((len(values), len(channels), cuts.shape[1] + 1))
    for channel, own in zip(channels, cells.swapaxes(0, 1), strict=True):
        key = None if channel.grid is None else np.asarray(channel.mechanism.support).tobytes()
        if key not in located:
            located[key] = channel._locate(cuts)
        x, none, every = located[key]
        inner[:] = channel.mechanism.cdf(t, x)
        np.copyto(inner, 0.0, where=none)
        np.copyto(inner, 1.0, where=every)
        np.subtract(below[:, 1:], below[:, :-1], out=own)
    return cells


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
        if not self.epsilon:
            return f"Not collected: use one of the {self.response.size} values, drawn evenly."
        return f"Randomized response: {self.response.formula}."


Channel = NumericChannel | CategoricalChannel
