"""Rules: how one private column, or one array, is randomised in its own units.

A mechanism works on [0, 1] or on numbered categories. A rule ties it to a column's name and
domain, so it also fills in missing values, clips, scales and rounds. A `RuleSet` holds the rules
for a whole record.

Rules take and give values as an audit holds them. A number is a float, and NaN when missing. A
category is its position among the declared categories, and -1 when missing. A missing value is
replaced by the column's `fill` before the noise, so it is as private as any other value.
"""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from ldpaudit.domains import Categorical, Domain, Numeric, tidy_sum
from ldpaudit.mechanisms.base import BELOW_ONE, Mechanism, RandomizedResponse, SmoothMechanism
from ldpaudit.mechanisms.encodings import Encoding
from ldpaudit.mechanisms.registry import MECHANISMS
from ldpaudit.numerics import Array, Bools, Floats, Ints

Columns = tuple[str, ...]


@dataclass(frozen=True)
class Rule(ABC):
    """How some columns of a record are randomised, independently of the record's other columns."""

    name: str
    columns: Columns
    """The columns that it reads and replaces. An array has one for each element."""

    @property
    def names(self) -> tuple[str, ...]:
        """The private columns as the user declared them, so one name for a whole array."""
        return (self.name,)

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
        """For each of its `names`, the ε of the draws that depend on that column."""
        return dict.fromkeys(self.names, self.epsilon_total)

    @property
    def delta(self) -> float:
        """The δ of one draw."""
        return 0.0

    @property
    def constant(self) -> Any:
        """The value that everyone gets for a column that is not collected, and otherwise None."""
        return None

    @property
    def constants(self) -> dict[str, Any]:
        """Such constants by column name. A plan's may be None, which is a missing value."""
        return {} if self.constant is None else {self.name: self.constant}

    @property
    def is_coded(self) -> bool:
        """Whether it is randomized response over a column's values, or collects nothing.

        Training can simulate such a rule on a table of counts. Any other draws for each person.
        """
        return False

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

    @property
    def epsilon_total(self) -> float:
        """The elements' ε add up, by basic composition (Dwork and Roth 2014, theorem 3.16)."""
        elements = len(self.columns)
        return self.epsilon if elements == 1 else tidy_sum([self.epsilon * elements])

    @property
    def constant(self) -> Any:
        return None if self.domain.collect else self.domain.fill

    def draw(self, values: Mapping[str, Array], rng: np.random.Generator) -> dict[str, Array]:
        return {column: self.sample(values[column], rng) for column in self.columns}

    @abstractmethod
    def sample(self, values: Array, rng: np.random.Generator) -> Array:
        """Draw an output for each value of one column."""

    @abstractmethod
    def _in_words(self) -> str:
        """What happens to one element, leaving out constants and missing values."""

    @abstractmethod
    def _mechanism_keys(self) -> dict[str, Any]:
        """The keys of `to_dict` that depend on the kind of column."""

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
        return (
            f"For each of the {len(self.columns)} elements on its own, at ε = "
            f"{self.epsilon:.12g} ({self.epsilon_total:.12g} for the array): {words}"
        )

    def to_dict(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "elements": len(self.columns),
            "epsilon": self.epsilon,
            "delta": self.delta,
            **self._mechanism_keys(),
            "share": float(self.domain.share),
            "collect": bool(self.domain.collect),
            **({} if self.domain.fill is None else {"fill": self.domain.fill}),
        }


@dataclass(frozen=True)
class NumericRule(ColumnRule):
    """Clips a number to its range, randomises it on the scale of [0, 1], and scales it back."""

    domain: Numeric
    mechanism: Mechanism

    @classmethod
    def of(
        cls, name: str, columns: Columns, domain: Numeric, kind: type[Mechanism], **keys: Any
    ) -> Self:
        """Make the mechanism `kind(**keys)`, or a stand-in if the column is not collected."""
        if domain.collect:
            mechanism = kind(**keys)
        elif domain.fill is None:
            mechanism = AnyNumber(epsilon=0.0, levels=keys["levels"])
        else:
            point = float(domain.to_unit(np.array(domain.fill)))
            mechanism = _OneNumber(epsilon=0.0, levels=keys["levels"], point=point)
        return cls(name, columns, domain, mechanism)

    @property
    def epsilon(self) -> float:
        return self.mechanism.epsilon

    @property
    def delta(self) -> float:
        return self.mechanism.delta if self.mechanism.uses_delta else 0.0

    @property
    def is_coded(self) -> bool:
        return self.mechanism.name == "rr" or not self.epsilon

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
        mass = self.cdf(values, high) - self.cdf(values, np.nextafter(low, -np.inf))
        return np.maximum(mass, 0.0)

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

    def _mechanism_keys(self) -> dict[str, Any]:
        keys = {
            "mechanism": self.mechanism.name,
            "range": [self.domain.low, self.domain.high],
            "integer": bool(self.domain.integer),
            "levels": int(self.mechanism.levels),
        }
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
    response: RandomizedResponse
    is_coded = True

    @classmethod
    def of(cls, name: str, columns: Columns, domain: Categorical, epsilon: float) -> Self:
        """Spend `epsilon` on the column, or nothing if it is not collected."""
        size = len(domain.categories)
        if domain.collect:
            response = RandomizedResponse(size=size, epsilon=epsilon)
        elif domain.fill is None:
            response = AnyCategory(size=size, epsilon=0.0)
        else:
            code = domain.categories.index(domain.fill)
            response = _OneCategory(size=size, epsilon=0.0, code=code)
        return cls(name, columns, domain, response)

    @property
    def epsilon(self) -> float:
        return self.response.epsilon

    def sample(self, codes: Ints, rng: np.random.Generator) -> Ints:
        return self.response.sample(self.domain.filled(codes), rng)

    def probabilities(self, codes: Ints) -> Floats:
        """For each true category, a row with the chance of each output."""
        return self.response.probabilities(self.domain.filled(codes))

    def _in_words(self) -> str:
        if not self.epsilon:
            return f"Not collected: use one of the {self.response.size} values, drawn evenly."
        return f"Randomized response: {self.response.formula}."

    def _mechanism_keys(self) -> dict[str, Any]:
        name = "rr" if self.domain.collect else "uncollected"
        return {"mechanism": name, "categories": list(self.domain.categories)}


@dataclass(frozen=True)
class EncodedRule(ColumnRule):
    """Collects a one-hot answer by an encoding, which can set several indicators at once."""

    domain: Categorical
    encoding: Encoding

    @property
    def epsilon(self) -> float:
        return self.encoding.epsilon

    def sample(self, codes: Ints, rng: np.random.Generator) -> Ints:
        """By row and category, 1 where the response supports that category."""
        return self.encoding.sample(self.domain.filled(codes), rng).astype(np.int8)

    def _in_words(self) -> str:
        return f"{self.encoding.formula}. The model gets 1 for each value that this supports."

    def _mechanism_keys(self) -> dict[str, Any]:
        return {"mechanism": self.encoding.name, "categories": list(self.domain.categories)}


class AnyNumber(SmoothMechanism):
    """For a number that is not collected and has no fill: a uniform draw, whatever the input."""

    name = "uncollected"

    def __post_init__(self) -> None:
        """Skip the check that ε is above 0."""

    def sample(self, t: Floats, rng: np.random.Generator) -> Floats:
        return rng.random(np.shape(t))

    def cdf(self, t: Floats, x: Floats) -> Floats:
        return np.clip(x, 0, 1) + np.zeros_like(t)

    def knots(self, t: Floats) -> Floats:
        return np.tile([0.0, 1.0], (len(t), 1))


@dataclass(frozen=True, kw_only=True)
class _OneNumber(Mechanism):
    """For a number that is not collected and has a fill: always that point."""

    name = "uncollected"

    point: float

    def __post_init__(self) -> None:
        """Skip the check that ε is above 0."""

    @property
    def support(self) -> Floats:
        return np.array([self.point])

    def sample(self, t: Floats, rng: np.random.Generator) -> Floats:
        return np.full(np.shape(t), self.point)

    def cdf(self, t: Floats, x: Floats) -> Floats:
        return (x >= self.point) + np.zeros_like(t)


class AnyCategory(RandomizedResponse):
    """For a category that is not collected and has no fill: randomized response at ε = 0."""

    def __post_init__(self) -> None:
        """Skip the check that ε is above 0."""


@dataclass(frozen=True, kw_only=True)
class _OneCategory(AnyCategory):
    """For a category that is not collected and has a fill: always the one at position `code`."""

    code: int

    def probabilities(self, codes: Ints) -> Floats:
        return np.eye(self.size)[np.full(np.shape(codes), self.code)]

    def sample(self, codes: Ints, rng: np.random.Generator) -> Ints:
        return np.full(np.shape(codes), self.code)
