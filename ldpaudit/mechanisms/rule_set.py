"""What a candidate randomises: one mechanism and one ε, spread over the private columns.

Rules that collect a one-hot answer by an encoding, in the place of randomized response.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from ldpaudit.errors import InputError
from ldpaudit.mechanisms.base import Mechanism, RandomizedResponse, check_epsilon
from ldpaudit.mechanisms.domains import INFERENCE_LEVELS, Categorical, Domain
from ldpaudit.mechanisms.encodings import Encoding
from ldpaudit.mechanisms.rules import (
    AnyCategory,
    AnyNumber,
    CategoricalRule,
    NumericRule,
    OneCategory,
    OneNumber,
    Rule,
    fill_formula,
    tidy_sum,
)
from ldpaudit.numerics import Array

Budget = Literal["per_column", "total"]


@dataclass(frozen=True)
class RuleSet:
    """The rules draw independently, so their ε and δ add up."""

    mechanism: str
    epsilon: float
    """As it was asked for: per column, or the total."""
    rules: tuple[Rule, ...]

    @cached_property
    def by_column(self) -> dict[str, Rule]:
        return {column: rule for rule in self.rules for column in rule.columns}

    @cached_property
    def numeric(self) -> dict[str, NumericRule]:
        return {c: rule for c, rule in self.by_column.items() if isinstance(rule, NumericRule)}

    @cached_property
    def categorical(self) -> dict[str, CategoricalRule]:
        return {c: rule for c, rule in self.by_column.items() if isinstance(rule, CategoricalRule)}

    @cached_property
    def fills(self) -> dict[str, Any]:
        """By name, what replaces a collected column's missing value or a column not collected."""
        return {rule["name"]: rule["fill"] for rule in self.parameters["rules"] if "fill" in rule}

    @property
    def epsilon_total(self) -> float:
        return tidy_sum(rule.epsilon_total for rule in self.rules)

    @property
    def delta_total(self) -> float:
        return tidy_sum(rule.delta_total for rule in self.rules)

    @cached_property
    def parameters(self) -> dict[str, Any]:
        """As JSON."""
        rules = [rule.parameters for rule in self.rules]
        return {"mechanism": self.mechanism, "epsilon": self.epsilon, "rules": rules}

    def sample(self, values: Mapping[str, Array], rng: np.random.Generator) -> dict[str, Array]:
        return {name: own for rule in self.rules for name, own in rule.draw(values, rng).items()}


def _response(domain: Categorical, epsilon: float) -> RandomizedResponse:
    size = len(domain.categories)
    if domain.collect:
        return RandomizedResponse(size=size, epsilon=epsilon)
    if domain.fill is None:
        return AnyCategory(size=size, epsilon=0.0)
    return OneCategory(size=size, epsilon=0.0, code=domain.categories.index(domain.fill))


def make_rule_set(
    mechanism: type[Mechanism],
    epsilon: float,
    domains: Mapping[str, Domain],
    budget: Budget,
    *,
    arrays: Mapping[str, Sequence[str]] | None = None,
    fills: Mapping[str, Any] | None = None,
    delta: float = 1e-5,
    default_levels: int = INFERENCE_LEVELS,
) -> RuleSet:
    """`arrays` has the elements of those names in `domains` that are no single column.

    `fills` has the fill of each collected column whose domain declares none.
    """
    epsilon = check_epsilon(epsilon)
    columns = {name: tuple((arrays or {}).get(name, [name])) for name in domains}
    shares = math.fsum(d.share for name, d in domains.items() if d.collect for _ in columns[name])

    def rule(name: str, domain: Domain) -> Rule:
        own = epsilon * domain.share / (shares or 1) if budget == "total" else epsilon
        if fills and domain.collect and domain.fill is None:
            domain = replace(domain, fill=fills.get(name))
        if isinstance(domain, Categorical):
            return CategoricalRule(name, columns[name], domain, _response(domain, own))
        has_grid = mechanism.support is not Mechanism.support
        levels = domain.grid_levels(default_levels) if has_grid else domain.levels or default_levels
        if domain.collect:
            drawn = mechanism(epsilon=own, delta=delta, levels=levels)
        elif domain.fill is not None:
            point = float(domain.to_unit(np.array(domain.fill)))
            drawn = OneNumber(epsilon=0.0, levels=levels, point=point)
        else:
            drawn = AnyNumber(epsilon=0.0, levels=levels)
        return NumericRule(name, columns[name], domain, drawn)

    return RuleSet(mechanism.name, epsilon, tuple(map(rule, domains, domains.values())))


@dataclass(frozen=True)
class EncodedRule(Rule):
    domain: Categorical
    encoding: Encoding

    @property
    def epsilon(self) -> float:
        return self.encoding.epsilon

    @property
    def epsilon_total(self) -> float:
        return self.epsilon

    def draw(self, values: Mapping[str, Array], rng: np.random.Generator) -> dict[str, Array]:
        """By row and category, 1 where the response supports it."""
        codes = self.domain.filled(values[self.name])
        return {self.name: self.encoding.sample(codes, rng).astype(np.int8)}

    @property
    def formula(self) -> str:
        sent = f"{self.encoding.formula}. The model gets 1 for each value that this supports."
        return sent + fill_formula(self.domain)

    @property
    def parameters(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "elements": 1,
            "epsilon": self.epsilon,
            "delta": 0.0,
            "mechanism": self.encoding.name,
            "categories": list(self.domain.categories),
            "share": float(self.domain.share),
            "collect": True,
            "fill": self.domain.fill,
        }


def encoded(rule_set: RuleSet, kind: type[Encoding]) -> RuleSet:
    """With the encoding, at the same ε, for each one-hot answer that is collected."""

    def own(rule: Rule) -> Rule:
        if not (isinstance(rule, CategoricalRule) and rule.domain.one_hot and rule.epsilon):
            return rule
        encoding = kind(size=rule.response.size, epsilon=rule.epsilon)
        return EncodedRule(rule.name, rule.columns, rule.domain, encoding)

    if (rules := tuple(map(own, rule_set.rules))) == rule_set.rules:
        raise InputError(
            f"mechanisms: `{kind.name}` gives the model several of an answer's indicators at once, "
            "and no private column that is collected has `one_hot`. Declare one, or use `rr`."
        )
    return replace(rule_set, mechanism=kind.name, rules=rules)
