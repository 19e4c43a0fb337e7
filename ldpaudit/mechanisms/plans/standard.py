"""A standard mechanism on a grid, as a plan."""

import math

import numpy as np

from ldpaudit.arrays import Floats
from ldpaudit.errors import InputError
from ldpaudit.mechanisms.plans.cells import Leaf, Node, Split
from ldpaudit.mechanisms.plans.columns import columns_of
from ldpaudit.mechanisms.plans.part import Part
from ldpaudit.mechanisms.plans.plan import MOST_WEIGHTS, Origin, Plan
from ldpaudit.mechanisms.plans.weights import whole_weights
from ldpaudit.mechanisms.rule_set import RuleSet
from ldpaudit.mechanisms.rules import CategoricalRule, NumericRule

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
