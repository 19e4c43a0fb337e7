"""Rules that collect a one-hot answer by an encoding, in the place of randomized response."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ldpaudit.arrays import Array
from ldpaudit.errors import InputError
from ldpaudit.mechanisms.domains import Categorical
from ldpaudit.mechanisms.encodings import Encoding
from ldpaudit.mechanisms.rule_set import RuleSet
from ldpaudit.mechanisms.rules import CategoricalRule, Rule, fill_formula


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
