"""Rules: how a private column or array is randomised, in its own units.

A numeric value is a float, NaN when missing. A categorical value is its position among the
declared categories, -1 when missing. A missing value is replaced by the column's `fill` before the
noise, so it is as private as any other value.

A column that is not collected. The model gets a constant or a random value, at ε = 0.
"""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from ldpaudit.mechanisms.base import BELOW_ONE, Mechanism, RandomizedResponse, SmoothMechanism
from ldpaudit.mechanisms.domains import Categorical, Domain, Numeric
from ldpaudit.mechanisms.registry import MECHANISMS
from ldpaudit.numerics import Array, Bools, Floats, Ints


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


@dataclass(frozen=True, kw_only=True)
class OneNumber(Mechanism):
    name = "uncollected"

    point: float

    def __post_init__(self) -> None:
        """ε = 0 is right here."""

    @property
    def support(self) -> Floats:
        return np.array([self.point])

    def sample(self, t: Floats, rng: np.random.Generator) -> Floats:
        return np.full(np.shape(t), self.point)

    def cdf(self, t: Floats, x: Floats) -> Floats:
        return (x >= self.point) + np.zeros_like(t)


@dataclass(frozen=True, kw_only=True)
class OneCategory(RandomizedResponse):
    code: int

    def __post_init__(self) -> None:
        """ε = 0 is right here."""

    def probabilities(self, codes: Ints) -> Floats:
        return np.eye(self.size)[np.full(np.shape(codes), self.code)]

    def sample(self, codes: Ints, rng: np.random.Generator) -> Ints:
        return np.full(np.shape(codes), self.code)


def tidy_sum(parts: Iterable[float]) -> float:
    """Three times 0.1 is 0.3, not 0.30000000000000004."""
    return float(f"{math.fsum(parts):.15g}")


def fill_formula(domain: Domain) -> str:
    """The sentence that ends a collected column's formula. A label has no fill, and gets none."""
    if domain.fill is None:
        return ""
    value = f"{domain.fill:.12g}" if isinstance(domain, Numeric) else repr(domain.fill)
    return f" A missing value is first replaced by {value}."


@dataclass(frozen=True)
class Rule(ABC):
    """A value that says all there is to say about the randomising of some columns."""

    name: str
    columns: tuple[str, ...]

    @property
    def names(self) -> tuple[str, ...]:
        """Of the private columns, with an array under its own name."""
        return (self.name,)

    @property
    @abstractmethod
    def epsilon(self) -> float:
        """What each column spends."""

    @property
    @abstractmethod
    def epsilon_total(self) -> float: ...

    @property
    def delta(self) -> float:
        return 0.0

    @property
    def delta_total(self) -> float:
        return self.delta * len(self.columns)

    @property
    def constant(self) -> Any:
        """The constant that stands for a column that is not collected."""
        return None

    @property
    def fills(self) -> dict[str, Any]:
        """Such constants by name. None among them is a missing value."""
        return {} if self.constant is None else {self.name: self.constant}

    @abstractmethod
    def draw(self, values: Mapping[str, Array], rng: np.random.Generator) -> dict[str, Array]:
        """An output for each row, in each of its columns."""

    @property
    @abstractmethod
    def formula(self) -> str:
        """The rule to deploy, in words."""

    @property
    @abstractmethod
    def parameters(self) -> dict[str, Any]:
        """The rule as JSON. Later releases may add keys, and never change what one means."""


@dataclass(frozen=True)
class ColumnRule(Rule):
    """For one column, or for the elements of an array, each of which is randomised on its own."""

    @property
    def epsilon_total(self) -> float:
        """By basic composition (Dwork and Roth 2014, theorem 3.16), as is `delta_total`."""
        return (
            self.epsilon if len(self.columns) == 1 else tidy_sum([self.epsilon * len(self.columns)])
        )

    def draw(self, values: Mapping[str, Array], rng: np.random.Generator) -> dict[str, Array]:
        return {column: self.sample(values[column], rng) for column in self.columns}

    @abstractmethod
    def sample(self, values: Array, rng: np.random.Generator) -> Array:
        """An output for each value of one column."""

    @property
    @abstractmethod
    def _formula(self) -> str: ...

    @property
    @abstractmethod
    def _parameters(self) -> dict[str, Any]: ...

    @property
    def formula(self) -> str:
        if len(self.columns) == 1:
            return self._formula
        return (
            f"For each of the {len(self.columns)} elements on its own, at ε = "
            f"{self.epsilon:.12g} ({self.epsilon_total:.12g} for the array): {self._formula}"
        )

    @property
    def parameters(self) -> dict[str, Any]:
        spent = {"epsilon": self.epsilon, "delta": self.delta}
        return {"name": self.name, "elements": len(self.columns), **spent, **self._parameters}


@dataclass(frozen=True)
class NumericRule(ColumnRule):
    domain: Numeric
    mechanism: Mechanism

    @property
    def epsilon(self) -> float:
        return self.mechanism.epsilon

    @property
    def delta(self) -> float:
        return self.mechanism.delta if self.mechanism.uses_delta else 0.0

    @property
    def constant(self) -> float | None:
        return None if self.domain.collect else self.domain.fill

    @cached_property
    def grid(self) -> Floats | None:
        """The mechanism's support as the model sees it; None for continuous outputs."""
        if self.constant is not None:
            return np.array([self.constant])
        support = self.mechanism.support
        return None if support is None else self.domain.from_grid(np.asarray(support, float))

    def sample(self, values: Floats, rng: np.random.Generator) -> Floats:
        if self.constant is not None:
            return np.full(np.shape(values), self.constant)
        domain, values = self.domain, self.domain.filled(values)
        t = domain.to_unit(values)
        drawn = self.mechanism.sample(t, rng)
        if self.grid is not None:
            return domain.from_grid(drawn)
        if domain.integer:
            return domain.from_unit(drawn)
        # Scaling there and back must not move a value that the noise left alone.
        kept = np.clip(values, domain.low, domain.high)
        return np.where(drawn == t, kept, domain.from_unit(drawn))

    def _locate(self, limits: Floats) -> tuple[Floats, Bools, Bools]:
        """The limits in unit scale, and which of them lie below every output, or above."""
        domain = self.domain
        if self.grid is not None:
            support = np.concatenate([[0.0], np.asarray(self.mechanism.support)])
            points = np.searchsorted(self.grid, limits, side="right")
            return support[points], points == 0, points == len(self.grid)
        x = domain.to_unit(np.floor(limits) + 0.5 if domain.integer else limits)
        return np.minimum(x, BELOW_ONE), limits < domain.low, limits >= domain.high

    def cdf(self, values: Floats, limits: Floats) -> Floats:
        """P[output <= limit], broadcast."""
        return next(self.cdfs([self], self.domain.filled(values), limits))

    def mass(self, values: Floats, low: Floats, high: Floats) -> Floats:
        """P[low <= output <= high]."""
        mass = self.cdf(values, high) - self.cdf(values, np.nextafter(low, -np.inf))
        return np.maximum(mass, 0.0)

    @classmethod
    def cdfs(cls, rules: Sequence[Self], values: Floats, limits: Floats) -> Iterator[Floats]:
        """`cdf` for several rules of one column, which share their work. No value is missing."""
        t, located = rules[0].domain.to_unit(values), {}
        for rule in rules:
            key = (
                None
                if rule.grid is None
                else np.asarray(rule.mechanism.support).tobytes() + rule.grid.tobytes()
            )
            if key not in located:
                located[key] = rule._locate(limits)
            x, none, every = located[key]
            below = np.empty(np.broadcast_shapes(t.shape, x.shape))
            below[...] = rule.mechanism.cdf(t, x)
            np.copyto(below, 0.0, where=none)
            np.copyto(below, 1.0, where=every)
            yield below

    @property
    def _parameters(self) -> dict[str, Any]:
        domain, mechanism = self.domain, self.mechanism
        found = {
            "mechanism": mechanism.name,
            "range": [domain.low, domain.high],
            "integer": bool(domain.integer),
            "levels": int(mechanism.levels),
            "share": float(domain.share),
            "collect": bool(domain.collect),
            **({} if domain.fill is None else {"fill": domain.fill}),
        }
        if domain.collect and mechanism.name not in MECHANISMS:
            # A user's class cannot be stored, and its name may be another's too.
            t, x = np.meshgrid(np.linspace(0, 1, 17), np.linspace(0, 1, 101))
            below = np.round(np.asarray(mechanism.cdf(t.ravel(), x.ravel()), float), 9) + 0.0
            found["cdf_hash"] = hashlib.sha256(below.tobytes()).hexdigest()[:16]
        return found

    @property
    def _formula(self) -> str:
        domain = self.domain
        if self.constant is not None:
            return f"Not collected: use {self.constant:.12g} for everyone."
        if not self.epsilon:
            rounded = ", rounded" if domain.integer else ""
            ends = f"[{domain.low:.12g}, {domain.high:.12g}]"
            return f"Not collected: use a uniform draw from {ends}{rounded}."
        return (
            f"Clip to [{domain.low:.12g}, {domain.high:.12g}] and scale to t in [0, 1]; "
            f"{self.mechanism.formula}; scale back{' and round' if domain.integer else ''}."
            + fill_formula(domain)
        )


@dataclass(frozen=True)
class CategoricalRule(ColumnRule):
    domain: Categorical
    response: RandomizedResponse

    @property
    def epsilon(self) -> float:
        return self.response.epsilon

    @property
    def constant(self) -> Any:
        return None if self.domain.collect else self.domain.fill

    def sample(self, codes: Ints, rng: np.random.Generator) -> Ints:
        return self.response.sample(self.domain.filled(codes), rng)

    def probabilities(self, codes: Ints) -> Floats:
        """A row per value, summing to 1."""
        return self.response.probabilities(self.domain.filled(codes))

    @property
    def _parameters(self) -> dict[str, Any]:
        domain = self.domain
        return {
            "mechanism": "rr" if domain.collect else "uncollected",
            "categories": list(domain.categories),
            "share": float(domain.share),
            "collect": bool(domain.collect),
            **({} if domain.fill is None else {"fill": domain.fill}),
        }

    @property
    def _formula(self) -> str:
        if self.constant is not None:
            return f"Not collected: use {self.constant!r} for everyone."
        if not self.epsilon:
            return f"Not collected: use one of the {self.response.size} values, drawn evenly."
        return f"Randomized response: {self.response.formula}.{fill_formula(self.domain)}"
