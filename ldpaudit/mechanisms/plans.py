"""Converting between a plan and the `RuleSet` that an audit works with.

`plan_rules` lets a plan be audited like any other candidate. `plan_of` goes the other way: it puts
a standard mechanism on a grid and rounds its chances to whole weights, so that it has a client.
Such a plan has the ε of its weights and no δ, and a missing value has the weights of the `fill`.
"""

import math
from collections.abc import Mapping

import numpy as np

from ldpaudit.domains import Categorical, Domain
from ldpaudit.errors import InputError, listing
from ldpaudit.mechanisms.rule_set import PlanRule, RuleSet, rules_in
from ldpaudit.mechanisms.rules import CategoricalRule, NumericRule
from ldpaudit.numerics import Floats
from ldpaudit.plans.columns import columns_of, read_categories
from ldpaudit.plans.parts import Leaf, Node, Part, Split, whole_weights
from ldpaudit.plans.plan import MOST_WEIGHTS, Origin, Plan

PLAN = "plan"
"""What a plan has in the place of a mechanism's name."""

_MOST_WHOLE_NUMBERS = 256


def plan_epsilon(plan: Plan) -> float:
    """The ε that a gate selects a plan by. Whole weights spend a little under the round number."""
    return round(plan.epsilon_total, 4)


def plan_rules(plan: Plan, domains: Mapping[str, Domain]) -> RuleSet:
    """Make a plan's rules, after checking that it fits the private columns."""
    if plan.columns.keys() != domains.keys():
        raise InputError(
            f"The plan is for the columns {listing(plan.columns)}, and the private columns are "
            f"{listing(domains)}. Declare the plan's as private, or design another plan."
        )
    rules = tuple(rules_in(plan, domains))
    misfits = (_misfit(rule, name) for rule in rules for name in rule.columns)
    if problems := list(filter(None, misfits)):
        raise InputError(*problems)
    return RuleSet(PLAN, plan_epsilon(plan), rules)


def _misfit(rule: PlanRule, name: str) -> str | None:
    """Say why the model cannot take a column's responses in the audit's domain, if that is so."""
    column, domain = rule.plan.columns[name], rule.domains[name]
    remedy = "Declare it as the plan does."
    if isinstance(domain, Categorical) != (column.range is None):
        return f"The plan and the audit disagree on whether {name!r} has categories. {remedy}"
    if not isinstance(domain, Categorical):
        return None
    # A plan that names no indicators leaves them to whoever feeds the model.
    if column.one_hot is not None:
        codes = read_categories(column.categories or (), domain.categories)
        indicators = domain.one_hot and tuple(domain.one_hot[c] if c >= 0 else "" for c in codes)
        if column.one_hot != indicators:
            return f"The plan gives {name!r} other `one_hot` columns than the audit. {remedy}"
    sent = [response[name] for response in rule.tuples if response[name] is not None]
    if min(codes := read_categories(sent, domain.categories), default=0) >= 0:
        return None
    value = sent[codes.index(min(codes))]
    return f"The plan gives the model {value!r} for {name!r}. Add it to that column's categories."


def plan_of(rule_set: RuleSet, provenance: Origin, collections: int) -> Plan:
    """Turn a standard mechanism into a plan that has one part for each column."""
    rules = [rule for rule in rule_set.rules if isinstance(rule, NumericRule | CategoricalRule)]
    sizes = [r.mechanism.levels if isinstance(r, NumericRule) else r.mechanism.size for r in rules]
    if sum(size * (size + 1) for size in sizes) > MOST_WEIGHTS:
        remedy = "Use fewer `levels` or categories, or design a plan."
        raise InputError(f"This plan would have over {MOST_WEIGHTS:,} weights, the limit. {remedy}")
    columns = columns_of({rule.name: rule.domain for rule in rules})
    return Plan.of(columns, list(map(_part, rules)), provenance, collections)


def _grid(rule: NumericRule) -> tuple[Floats, Floats]:
    """The true values that stand for a part's cells, and the values of its responses."""
    domain, levels = rule.domain, rule.mechanism.levels
    if domain.integer and not domain.levels and domain.span < _MOST_WHOLE_NUMBERS:
        inputs = outputs = np.arange(domain.low, domain.high + 1)
    else:
        inputs = np.linspace(domain.low, domain.high, levels)
        outputs = domain.from_grid(np.linspace(0, 1, levels))
    return inputs, np.unique(outputs if rule.grid is None else rule.grid)


def _part(rule: NumericRule | CategoricalRule) -> Part:
    """One column's part: a cell for each category or grid point, and one for a missing value."""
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
        """A balanced tree over the cells from `first` up to `end`."""
        if end - first == 1:
            return Leaf(cell=first)
        middle = (first + end) // 2
        yes, no = tree(first, middle), tree(middle, end)
        test = {"among": values[first:middle]} if cuts is None else {"at_most": cuts[middle - 1]}
        return Split(column=name, missing="no", yes=yes, no=no, **test)

    cells = Split(column=name, missing="no", yes=tree(0, len(chances)), no=Leaf(cell=len(chances)))
    used = chances.max(axis=0) > 0
    # A missing value answers as the column's fill does.
    chances = np.vstack([chances, chances[fill_cell]])[:, used]
    # A plan has no δ, so for a mechanism with one it spends the ε that the grid has without it.
    pure = math.log((chances.max(axis=0) / np.maximum(chances.min(axis=0), 1e-12)).max())
    weights = whole_weights(chances, pure + 1e-6 if rule.delta else rule.epsilon)
    responses = [{name: values[position]} for position in np.flatnonzero(used)]
    return Part.of((name,), cells, responses, weights.tolist())
