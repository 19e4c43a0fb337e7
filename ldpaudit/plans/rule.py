"""A standard mechanism on a grid, as a plan.

A plan's parts as rules, for values in the form that an audit holds them.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ldpaudit.errors import InputError, Problems, listing
from ldpaudit.mechanisms.domains import MISSING, NONE_SET, Categorical, Domain
from ldpaudit.mechanisms.rule_set import RuleSet
from ldpaudit.mechanisms.rules import CategoricalRule, NumericRule, Rule
from ldpaudit.numerics import Array, Floats, Ints
from ldpaudit.plans.columns import Column, columns_of, read_categories
from ldpaudit.plans.parts import Leaf, Node, Part, Split, find_cells, whole_weights
from ldpaudit.plans.plan import MOST_WEIGHTS, Origin, Plan

PLAN = "plan"
"""In the place of a mechanism's name."""


@dataclass(frozen=True)
class PartRule(Rule):
    plan: Plan
    part: Part
    domains: Mapping[str, Domain]
    """The audit's own, whose categories may be in another order than the plan's."""

    @property
    def names(self) -> tuple[str, ...]:
        return self.columns

    @cached_property
    def epsilon(self) -> float:
        return self.part.epsilon

    @property
    def epsilon_total(self) -> float:
        return self.epsilon

    @property
    def fills(self) -> dict[str, Any]:
        first, *others = self.part.responses
        return {} if others else first

    def cells(self, values: Mapping[str, Array]) -> Ints:
        read = {name: values[name] for name in self.columns}
        for name in self.columns:
            if isinstance(domain := self.domains[name], Categorical):
                codes = read_categories(domain.categories, self.plan.columns[name].categories or ())
                read[name] = np.array([*codes, MISSING])[values[name]]
        return find_cells(self.part.cells, read, self.plan.columns)

    @cached_property
    def responses(self) -> dict[str, Array]:
        """For each column, its value in each response."""
        found: dict[str, Array] = {}
        for name in self.columns:
            values, domain = [own[name] for own in self.part.responses], self.domains[name]
            if isinstance(domain, Categorical):
                codes = np.array(read_categories(values, domain.categories))
                # As `decode` gives a missing answer.
                has_zeros = domain.one_hot and None not in domain.one_hot
                found[name] = np.where(codes < 0, NONE_SET, codes) if has_zeros else codes
            else:
                found[name] = np.array(values, dtype=float)
        return found

    def draw(self, values: Mapping[str, Array], rng: np.random.Generator) -> dict[str, Array]:
        drawn = self.part.draw(self.cells(values), rng)
        return {name: own[drawn] for name, own in self.responses.items()}

    @property
    def formula(self) -> str:
        part, others = self.part, len(self.columns) - 1
        if len(part.responses) == 1:
            return f"Not collected: the plan {self.plan.hash[:12]} gives everyone the same value."
        return (
            f"Follow the plan {self.plan.hash[:12]}: find the cell among {len(part.weights)}, and "
            f"draw one of {len(part.responses)} responses by its weights"
            + (f", once for all of {', '.join(self.columns)}." if others else ".")
        )

    @property
    def parameters(self) -> dict[str, Any]:
        spent = {"epsilon": self.epsilon, "delta": 0.0}
        return {
            "name": self.name,
            "mechanism": PLAN,
            "columns": list(self.columns),
            **spent,
            "plan": self.plan.hash,
        }


def plan_epsilon(plan: Plan) -> float:
    """What a gate selects it by. Whole weights leave its total a little under the round number."""
    return round(plan.epsilon_total, 4)


def _same_inputs(column: Column, domain: Categorical) -> bool:
    """A plan that names no indicators leaves them to whoever feeds the model."""
    if column.one_hot is None or domain.one_hot is None:
        return column.one_hot is None
    codes = read_categories(column.categories or (), domain.categories)
    return column.one_hot == tuple(domain.one_hot[at] if at >= 0 else "" for at in codes)


def plan_rules(plan: Plan, domains: Mapping[str, Domain]) -> RuleSet:
    """Refuses a plan that is not for these private columns."""
    if plan.columns.keys() != domains.keys():
        raise InputError(
            f"The plan is for the columns {listing(plan.columns)}, and the private columns are "
            f"{listing(domains)}. Declare the plan's as private, or design another plan."
        )
    problems = Problems()
    for part in plan.parts:
        for name in part.columns:
            domain = domains[name]
            sent = [own[name] for own in part.responses if own[name] is not None]
            if isinstance(domain, Categorical) != (plan.columns[name].range is None):
                problems.add(
                    f"The plan and the audit disagree on whether {name!r} has a range or "
                    f"categories. Declare it as the plan does."
                )
            elif isinstance(domain, Categorical) and not _same_inputs(plan.columns[name], domain):
                problems.add(
                    f"The plan gives the model {name!r} as other `one_hot` columns than the audit "
                    "does. Declare it as the plan does."
                )
            elif isinstance(domain, Categorical) and (
                min(codes := read_categories(sent, domain.categories), default=0) < 0
            ):
                problems.add(
                    f"The plan gives the model {sent[codes.index(min(codes))]!r} for {name!r}. "
                    "Add it to that column's categories."
                )
    problems.raise_if_any()
    rules = (PartRule(" & ".join(p.columns), p.columns, plan, p, dict(domains)) for p in plan.parts)
    return RuleSet(PLAN, plan_epsilon(plan), tuple(rules))


def parts_of(rule_set: RuleSet) -> list[PartRule]:
    """Empty unless it is a plan's."""
    return [rule for rule in rule_set.rules if isinstance(rule, PartRule)]


_MOST_WHOLE_NUMBERS = 256


def plan_of(rule_set: RuleSet, provenance: Origin, collections: int) -> Plan:
    rules: dict[str, NumericRule | CategoricalRule] = {**rule_set.numeric, **rule_set.categorical}
    rules = {name: rules[name] for name in rule_set.by_column}
    sizes = (
        len(r.domain.categories) if isinstance(r, CategoricalRule) else r.mechanism.levels
        for r in rules.values()
    )
    if sum(size * (size + 1) for size in sizes) > MOST_WEIGHTS:
        raise InputError(
            f"This plan would have over {MOST_WEIGHTS:,} weights, which is the limit. Use fewer "
            "`levels` or categories, or design a plan."
        )
    columns = columns_of({name: rule.domain for name, rule in rules.items()})
    return Plan.of(columns, list(map(_part, rules.values())), provenance, collections)


def _grid(rule: NumericRule) -> tuple[Floats, Floats]:
    """The inputs and the outputs."""
    domain, levels = rule.domain, rule.mechanism.levels
    if domain.integer and not domain.levels and domain.span < _MOST_WHOLE_NUMBERS:
        inputs = outputs = np.arange(domain.low, domain.high + 1)
    else:
        inputs = np.linspace(domain.low, domain.high, levels)
        outputs = domain.from_grid(np.linspace(0, 1, levels))
    return inputs, np.unique(outputs if rule.grid is None else rule.grid)


def _part(rule: NumericRule | CategoricalRule) -> Part:
    name = rule.name
    if isinstance(rule, CategoricalRule):
        values, cuts = list(rule.domain.categories), None
        chances = rule.probabilities(np.arange(len(values)))
        fill_cell = rule.domain.filled(np.array(-1))
    else:
        inputs, outputs = _grid(rule)
        values = outputs.tolist()
        cuts = [float(f"{cut:.15g}") for cut in (inputs[1:] + inputs[:-1]) / 2]
        fill_cell = np.searchsorted(cuts, rule.domain.filled(np.array(np.nan)))
        below = rule.cdf(inputs[:, None], (outputs[1:] + outputs[:-1]) / 2)
        chances = np.maximum(np.diff(below, prepend=0.0, append=1.0), 0)

    def tree(first: int, end: int) -> Node:
        if end - first == 1:
            return Leaf(cell=first)
        middle = (first + end) // 2
        yes, no = tree(first, middle), tree(middle, end)
        if cuts is None:
            return Split(
                column=name, among=tuple(values[first:middle]), missing="no", yes=yes, no=no
            )
        return Split(column=name, at_most=cuts[middle - 1], missing="no", yes=yes, no=no)

    cells = Split(column=name, missing="no", yes=tree(0, len(chances)), no=Leaf(cell=len(chances)))
    used = chances.max(axis=0) > 0
    # A missing value answers as the column's fill does.
    chances = np.vstack([chances, chances[fill_cell]])[:, used]
    # With a δ, the grid's own ε stands in the place of the declared one.
    pure = math.log((chances.max(axis=0) / np.maximum(chances.min(axis=0), 1e-12)).max())
    weights = whole_weights(chances, pure + 1e-6 if rule.delta else rule.epsilon)
    return Part.of(
        (name,),
        cells,
        [{name: v} for v, kept in zip(values, used, strict=True) if kept],
        weights.tolist(),
    )
