"""Rules: how one private column, or one array, is randomised in its own units.

A mechanism works on [0, 1] or on numbered categories. A rule ties it to a column's name and
domain, so it also fills in missing values, clips, scales and rounds. A `RuleSet` holds the rules
for a whole record.

Rules take and give values as an audit holds them. A number is a float, and NaN when missing. A
category is its position among the declared categories, and -1 when missing. A missing value is
replaced by the column's `fill` before the noise, so ε also covers whether a value is missing. The
clean prediction still sees the gap, so a model that reads meaning from gaps loses utility at any ε.
A plan, which has a cell for missing values, serves such a model better.

Rounding an `integer` column's output spends nothing. A column that is not collected spends no ε
and tells the model nothing: it gets `fill` for everyone, or else an even draw from the domain.
"""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from ldpaudit.domains import Categorical, Domain, Numeric, tidy_sum
from ldpaudit.mechanisms import ENCODINGS, MECHANISMS
from ldpaudit.mechanisms.base import Encoding, Mechanism, RandomizedResponse, SmoothMechanism
from ldpaudit.numerics import BELOW_ONE, Array, Bools, Floats, Ints

Columns = tuple[str, ...]


@dataclass(frozen=True)
class Rule(ABC):
    """How some columns of a record are randomised, independently of the record's other columns."""

    name: str
    columns: Columns
    """The columns that it reads and replaces. An array has one for each element."""

    @property
    @abstractmethod
    def epsilon(self) -> float:
        """The ε of one draw, which for an array is that of one element."""

    @property
    def epsilon_total(self) -> float:
        """The ε of all its draws for one record."""
        return self.epsilon

    @property
    def epsilon_by_name(self) -> dict[str, float]:
        """For each private column or array that it covers, the ε of the draws that depend on it."""
        return {self.name: self.epsilon_total}

    @property
    def delta(self) -> float:
        """The δ of one draw."""
        return 0.0

    @property
    @abstractmethod
    def constants(self) -> dict[str, Any]:
        """What everyone gets for the columns that are not collected. None is a missing value."""

    @abstractmethod
    def draw(self, values: Mapping[str, Array], rng: np.random.Generator) -> dict[str, Array]:
        """Randomise the rule's columns among `values`, and return what the model gets for them."""

    @property
    @abstractmethod
    def formula(self) -> str:
        """The rule to deploy, in words."""

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """The rule as JSON. Later releases may add keys, and never change what one means."""


@dataclass(frozen=True)
class ColumnRule(Rule):
    """A rule for one column, or for an array whose elements are each randomised on their own."""

    domain: Domain
    mechanism: Mechanism | RandomizedResponse | Encoding

    @property
    def epsilon(self) -> float:
        return self.mechanism.epsilon

    @property
    def epsilon_total(self) -> float:
        """The elements' ε add up, by basic composition (Dwork and Roth 2014, theorem 3.16)."""
        elements = len(self.columns)
        return self.epsilon if elements == 1 else tidy_sum([self.epsilon * elements])

    @property
    def constant(self) -> Any:
        """The value that everyone gets if the column is not collected, and otherwise None."""
        return None if self.domain.collect else self.domain.fill

    @property
    def constants(self) -> dict[str, Any]:
        return {} if self.constant is None else {self.name: self.constant}

    def draw(self, values: Mapping[str, Array], rng: np.random.Generator) -> dict[str, Array]:
        return {column: self.sample(values[column], rng) for column in self.columns}

    @abstractmethod
    def sample(self, values: Array, rng: np.random.Generator) -> Array:
        """Draw an output for each value of one column."""

    @abstractmethod
    def _in_words(self) -> str:
        """What happens to one element, leaving out constants and missing values."""

    def _domain_keys(self) -> dict[str, Any]:
        """The keys of `to_dict` that depend on the kind of column."""
        if isinstance(domain := self.domain, Categorical):
            return {"categories": list(domain.categories)}
        return {"range": [domain.low, domain.high], "integer": bool(domain.integer)}

    @property
    def formula(self) -> str:
        words, fill = self._in_words(), self.domain.fill
        if fill is not None:  # A label has none.
            shown = f"{fill:.12g}" if isinstance(self.domain, Numeric) else repr(fill)
            words += f" A missing value is first replaced by {shown}."
            if not self.domain.collect:
                words = f"Not collected: use {shown} for everyone."
        if len(self.columns) == 1:
            return words
        spent = f"ε = {self.epsilon:.12g} ({self.epsilon_total:.12g} for the array)"
        return f"For each of the {len(self.columns)} elements on its own, at {spent}: {words}"

    def to_dict(self) -> dict[str, Any]:
        keys = {"name": self.name, "elements": len(self.columns), "epsilon": self.epsilon}
        keys |= {"delta": self.delta, "mechanism": self.mechanism.name, **self._domain_keys()}
        keys |= {"share": float(self.domain.share), "collect": bool(self.domain.collect)}
        return keys if self.domain.fill is None else keys | {"fill": self.domain.fill}


@dataclass(frozen=True)
class NumericRule(ColumnRule):
    """Clips a number to its range, randomises it on the scale of [0, 1], and scales it back."""

    domain: Numeric
    mechanism: Mechanism

    @property
    def delta(self) -> float:
        return self.mechanism.delta if self.mechanism.uses_delta else 0.0

    @property
    def is_custom(self) -> bool:
        """Whether its mechanism is a class that the user wrote."""
        return self.domain.collect and self.mechanism.name not in MECHANISMS

    @cached_property
    def grid(self) -> Floats | None:
        """The possible outputs in the column's units, or None where they are continuous."""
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

    def cdf(self, values: Floats, limits: Floats) -> Floats:
        """P[output <= limit] for each true value, broadcast over both arguments."""
        return next(self.cdfs([self], self.domain.filled(values), limits))

    def mass(self, values: Floats, low: Floats, high: Floats) -> Floats:
        """P[low <= output <= high] for each true value, broadcast likewise."""
        return np.maximum(self.cdf(values, high) - self.cdf(values, np.nextafter(low, -np.inf)), 0)

    @classmethod
    def cdfs(cls, rules: Sequence[Self], values: Floats, limits: Floats) -> Iterator[Floats]:
        """Yield `cdf` for several rules of one column. No value may be missing.

        The values are scaled once, and the limits are located once for each distinct grid.
        """
        t, located = rules[0].domain.to_unit(values), {}
        for rule in rules:
            key = None
            if rule.grid is not None:
                key = np.asarray(rule.mechanism.support).tobytes() + rule.grid.tobytes()
            if key not in located:
                located[key] = rule._locate(limits)
            x, below_all, above_all = located[key]
            chances = np.empty(np.broadcast_shapes(t.shape, x.shape))
            chances[...] = rule.mechanism.cdf(t, x)
            np.copyto(chances, 0.0, where=below_all)
            np.copyto(chances, 1.0, where=above_all)
            yield chances

    def _locate(self, limits: Floats) -> tuple[Floats, Bools, Bools]:
        """Scale the limits to [0, 1], and mark those below every output and those above."""
        domain = self.domain
        if self.grid is not None:
            support = np.concatenate([[0.0], np.asarray(self.mechanism.support)])
            points = np.searchsorted(self.grid, limits, side="right")
            return support[points], points == 0, points == len(self.grid)
        x = domain.to_unit(np.floor(limits) + 0.5 if domain.integer else limits)
        return np.minimum(x, BELOW_ONE), limits < domain.low, limits >= domain.high

    def _in_words(self) -> str:
        domain = self.domain
        ends = f"[{domain.low:.12g}, {domain.high:.12g}]"
        if not self.epsilon:
            return f"Not collected: use a uniform draw from {ends}{', rounded' * domain.integer}."
        back = "scale back and round" if domain.integer else "scale back"
        return f"Clip to {ends} and scale to t in [0, 1]; {self.mechanism.formula}; {back}."

    def _domain_keys(self) -> dict[str, Any]:
        keys = super()._domain_keys() | {"levels": int(self.mechanism.levels)}
        if self.is_custom:
            # A user's class cannot be stored, and two may share a name, so a hash identifies it.
            t, x = np.meshgrid(np.linspace(0, 1, 17), np.linspace(0, 1, 101))
            chances = np.round(np.asarray(self.mechanism.cdf(t.ravel(), x.ravel()), float), 9) + 0.0
            keys["cdf_hash"] = hashlib.sha256(chances.tobytes()).hexdigest()[:16]
        return keys


@dataclass(frozen=True)
class CategoricalRule(ColumnRule):
    """Randomized response over a column's categories."""

    domain: Categorical
    mechanism: RandomizedResponse

    def sample(self, codes: Ints, rng: np.random.Generator) -> Ints:
        if self.constant is not None:
            return np.full(np.shape(codes), self.domain.categories.index(self.constant))
        return self.mechanism.sample(self.domain.filled(codes), rng)

    def probabilities(self, codes: Ints) -> Floats:
        """For each true category, a row with the chance of each output."""
        if self.constant is not None:  # Everyone gets what a missing answer is filled with.
            return np.eye(self.mechanism.size)[self.domain.filled(np.full(np.shape(codes), -1))]
        return self.mechanism.probabilities(self.domain.filled(codes))

    def _in_words(self) -> str:
        if not self.epsilon:
            return f"Not collected: use one of the {self.mechanism.size} values, drawn evenly."
        return f"Randomized response: {self.mechanism.formula}."


@dataclass(frozen=True)
class EncodedRule(ColumnRule):
    """Collects a one-hot answer by an encoding, which can set several indicators at once."""

    domain: Categorical
    mechanism: Encoding

    def sample(self, codes: Ints, rng: np.random.Generator) -> Ints:
        """By row and category, 1 where the response supports that category."""
        return self.mechanism.sample(self.domain.filled(codes), rng).astype(np.int8)

    def _in_words(self) -> str:
        return f"{self.mechanism.formula}. The model gets 1 for each value that this supports."


@dataclass(frozen=True, kw_only=True)
class _Uncollected(SmoothMechanism):
    """Stands in for the mechanism of a number that is not collected, at ε = 0.

    Whatever the input, it reports `point`, or a uniform draw if there is none.
    """

    name = "uncollected"

    point: float | None

    def __post_init__(self) -> None:
        """Skip the check that ε is above 0."""

    @property
    def support(self) -> Floats | None:
        return None if self.point is None else np.array([self.point])

    def sample(self, t: Floats, rng: np.random.Generator) -> Floats:
        return rng.random(np.shape(t)) if self.point is None else np.full(np.shape(t), self.point)

    def cdf(self, t: Floats, x: Floats) -> Floats:
        return (np.clip(x, 0, 1) if self.point is None else x >= self.point) + np.zeros_like(t)

    def knots(self, t: Floats) -> Floats:
        return np.tile([0.0, 1.0], (len(t), 1))


class AnyCategory(RandomizedResponse):
    """Stands in for the mechanism of a category that is not collected: a draw at ε = 0."""

    name = "uncollected"

    def __post_init__(self) -> None:
        """Skip the check that ε is above 0."""


def column_rule(name: str, columns: Columns, domain: Domain, kind: Any, **keys: Any) -> ColumnRule:
    """Make the rule of one column or array. `kind` is the class of a mechanism or an encoding.

    `keys` are a mechanism's `epsilon`, `delta` and `levels`. A category gets randomized response
    unless `kind` is an encoding, and a column that is not collected gets a stand-in.
    """
    if isinstance(domain, Numeric):
        if domain.collect:
            return NumericRule(name, columns, domain, kind(**keys))
        point = None if domain.fill is None else float(domain.to_unit(np.array(domain.fill)))
        stand_in = _Uncollected(epsilon=0.0, levels=keys["levels"], point=point)
        return NumericRule(name, columns, domain, stand_in)
    size, epsilon = len(domain.categories), keys["epsilon"]
    if not domain.collect:
        return CategoricalRule(name, columns, domain, AnyCategory(size=size, epsilon=0.0))
    if kind in ENCODINGS.values():
        return EncodedRule(name, columns, domain, kind(size=size, epsilon=epsilon))
    return CategoricalRule(name, columns, domain, RandomizedResponse(size=size, epsilon=epsilon))
