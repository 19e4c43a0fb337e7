"""The mechanism for a whole record: a `RuleSet`, with a rule for each private column.

Every candidate of an audit is one such value, whether it uses a standard mechanism, an encoding,
constants or a plan. It randomises records, adds up what it spends, and round-trips through JSON.

`make_rule_set` builds one from a mechanism and an ε.
`plan_rules` lets a plan be audited like any other candidate. `plan_of` goes the other way: it puts
a standard mechanism on a grid and rounds its chances to whole weights, so that it has a client.
Such a plan has the ε of its weights and no δ, and a missing value has the weights of the `fill`.

By default ε is per column, and a person spends the sum over the randomised columns, with the label
where that is randomised. With a total budget, ε is that sum, and each column gets a part in
proportion to its `share`. Each element of an array counts as a column, with its own ε, δ and share.
So 49 pixels at ε = 2 cost 98, and under a total of 2 each of them gets 2/49.

A candidate in `result.json` holds its rule set as `rules`, with an entry for each column, array or
part of a plan, and as `plan`. A user's mechanism cannot be stored, so its entry has its name and
`cdf_hash`, which is a hash of its probabilities on a grid.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Literal, Self

import numpy as np

from ldpaudit.domains import INFERENCE_LEVELS, NONE_SET, Categorical, Domain, Numeric, tidy_sum
from ldpaudit.errors import InputError, listing
from ldpaudit.mechanisms import ENCODINGS, MECHANISMS, Encoding, Mechanism, base, find_mechanism
from ldpaudit.mechanisms.rules import CategoricalRule, EncodedRule, NumericRule, Rule, column_rule
from ldpaudit.numerics import Array, Floats, Ints
from ldpaudit.plans.columns import columns_of, read_categories
from ldpaudit.plans.parts import Leaf, Node, Part, Split, find_cells, leaves, whole_weights
from ldpaudit.plans.plan import MOST_WEIGHTS, NEEDS_VALUES, Origin, Plan
from ldpaudit.plans.questions import Questions

Budget = Literal["per_column", "total"]
Arrays = Mapping[str, Sequence[str]]
"""The names of each array's elements."""


@dataclass(frozen=True)
class PlanRule(Rule):
    """A rule that comes from a plan. It translates between the plan's values and the audit's."""

    plan: Plan
    domains: Mapping[str, Domain]
    """The audit's domains, whose categories may be in another order than the plan's."""
    tree: Node
    tuples: Sequence[Mapping[str, Any]]
    """What the model can get for the columns: a part's responses, or the cells' typical values."""

    def cells(self, values: Mapping[str, Array]) -> Ints:
        """Find each record's cell, from its values as the audit holds them."""
        read = {name: values[name] for name in self.columns}
        for name in self.columns:
            if isinstance(domain := self.domains[name], Categorical):
                codes = read_categories(domain.categories, self.plan.columns[name].categories or ())
                read[name] = np.array([*codes, -1])[values[name]]  # A missing value stays -1.
        return find_cells(self.tree, read, self.plan.columns)

    @cached_property
    def responses(self) -> dict[str, Array]:
        """For each column, its value in each of the `tuples`, as the audit holds it."""
        return {name: self._decoded(name) for name in self.columns}

    def _decoded(self, name: str) -> Array:
        values, domain = [response[name] for response in self.tuples], self.domains[name]
        if isinstance(domain, Numeric):
            return np.array(values, dtype=float)
        codes = np.array(read_categories(values, domain.categories))
        # As in `Plan.decode`, a missing answer is 0 in every indicator unless one was dropped.
        has_zeros = domain.one_hot and None not in domain.one_hot
        return np.where(codes < 0, NONE_SET, codes) if has_zeros else codes

    def to_dict(self) -> dict[str, Any]:
        keys = {"name": self.name, "mechanism": "plan", "columns": list(self.columns)}
        return keys | {"epsilon": self.epsilon, "delta": 0.0, "plan": self.plan.hash}


@dataclass(frozen=True)
class PartRule(PlanRule):
    """One part of a plan: finds a record's cell, draws a response, and decodes it for the model."""

    part: Part

    @cached_property
    def epsilon(self) -> float:
        return self.part.epsilon

    @property
    def epsilon_by_name(self) -> dict[str, float]:
        return dict.fromkeys(self.columns, self.epsilon)

    @property
    def constants(self) -> dict[str, Any]:
        first, *others = self.part.responses
        return {} if others else first

    def draw(self, values: Mapping[str, Array], rng: np.random.Generator) -> dict[str, Array]:
        drawn = self.part.draw(self.cells(values), rng)
        return {name: decoded[drawn] for name, decoded in self.responses.items()}

    @property
    def formula(self) -> str:
        plan, cells, responses = self.plan.hash[:12], len(self.part.weights), len(self.tuples)
        if responses == 1:
            return f"Not collected: the plan {plan} gives everyone the same value."
        joint = f", once for all of {', '.join(self.columns)}" if len(self.columns) > 1 else ""
        draw = f"draw one of {responses} responses by its weights{joint}"
        return f"Follow the plan {plan}: find the cell among {cells}, and {draw}."


@dataclass(frozen=True)
class QuestionRule(PlanRule):
    """A plan that asks: one draw for the whole record, which gives a class and no values."""

    questions: Questions

    @property
    def epsilon(self) -> float:
        return self.questions.epsilon

    @cached_property
    def epsilon_by_name(self) -> dict[str, float]:
        """No response depends on a column that the cells do not divide, so its ε is 0."""
        read = {name for _, path in leaves(self.tree, self.plan.columns) for name in path}
        return {name: self.epsilon * (name in read) for name in self.columns}

    @property
    def constants(self) -> dict[str, Any]:
        unread = ((n, value) for n, value in self.tuples[0].items() if not self.epsilon_by_name[n])
        return {n: value for n, value in unread if all(cell[n] == value for cell in self.tuples)}

    def draw(self, values: Mapping[str, Array], rng: np.random.Generator) -> dict[str, Array]:
        raise InputError(f"Randomising a record {NEEDS_VALUES}")

    @property
    def formula(self) -> str:
        true, other = self.questions.weights
        return (
            f"Follow the plan {self.plan.hash[:12]}: find the cell among {len(self.tuples)}, and "
            f"answer the server's one question, with the weight {true} for that cell's class and "
            f"{other} for each other class in the question."
        )


def rules_in(plan: Plan, domains: Mapping[str, Domain]) -> list[PlanRule]:
    """Make a rule of each of a plan's parts, or of its questions."""

    def about(columns: tuple[str, ...]) -> tuple[str, tuple[str, ...], Plan, dict[str, Domain]]:
        return " & ".join(columns), columns, plan, dict(domains)

    if asks := plan.questions:
        return [QuestionRule(*about(tuple(plan.columns)), asks.cells, asks.values, asks)]
    return [PartRule(*about(part.columns), part.cells, part.responses, part) for part in plan.parts]


@dataclass(frozen=True)
class RuleSet:
    """What a candidate does to a record. Its rules draw independently, so their ε and δ add up."""

    mechanism: str
    """The name of its mechanism or encoding, or "plan"."""
    epsilon: float
    """As it was asked for: per column, or the total."""
    rules: tuple[Rule, ...]

    def sample(self, values: Mapping[str, Array], rng: np.random.Generator) -> dict[str, Array]:
        """Randomise records, given by column, and return the columns as the model gets them."""
        return {n: drawn for rule in self.rules for n, drawn in rule.draw(values, rng).items()}

    @cached_property
    def by_column(self) -> dict[str, Rule]:
        """Each column's rule. An array is listed under the names of its elements."""
        return {column: rule for rule in self.rules for column in rule.columns}

    @cached_property
    def numeric(self) -> dict[str, NumericRule]:
        """Those of `by_column` that randomise one number on its own."""
        return {c: rule for c, rule in self.by_column.items() if isinstance(rule, NumericRule)}

    @cached_property
    def categorical(self) -> dict[str, CategoricalRule]:
        """Those of `by_column` that apply randomized response to one category."""
        return {c: rule for c, rule in self.by_column.items() if isinstance(rule, CategoricalRule)}

    @property
    def parts(self) -> list[PartRule]:
        """The rules of a fixed plan. In training, a rule for the label may be beside them."""
        return [rule for rule in self.rules if isinstance(rule, PartRule)]

    @property
    def question(self) -> QuestionRule | None:
        """The only rule of a plan that asks, and otherwise None."""
        return next((rule for rule in self.rules if isinstance(rule, QuestionRule)), None)

    @property
    def plan(self) -> Plan | None:
        """The plan that it follows, if any."""
        return next((rule.plan for rule in self.rules if isinstance(rule, PlanRule)), None)

    @property
    def custom_mechanisms(self) -> list[Mechanism]:
        """For each column or array that a user's own class randomises, the instance that does."""
        return [r.mechanism for r in self.rules if isinstance(r, NumericRule) and r.is_custom]

    def checked(self) -> Self:
        """Return it, after testing that any mechanism of the user's own does as it declares."""
        for mechanism in self.custom_mechanisms:
            base.check_sampler(mechanism)
            base.check_epsilon_spent(mechanism)
        return self

    @cached_property
    def fills(self) -> dict[str, Any]:
        """By name, what replaces a missing value, or the whole column if it is not collected.

        A plan's columns have none, since its cells cover missing values.
        """
        return {rule["name"]: rule["fill"] for rule in self.parameters["rules"] if "fill" in rule}

    @property
    def epsilon_total(self) -> float:
        return tidy_sum(rule.epsilon_total for rule in self.rules)

    @property
    def delta_total(self) -> float:
        return tidy_sum(rule.delta * len(rule.columns) for rule in self.rules)

    @cached_property
    def parameters(self) -> dict[str, Any]:
        """The JSON that identifies it, in which a plan appears only by its hash."""
        rules = [rule.to_dict() for rule in self.rules]
        return {"mechanism": self.mechanism, "epsilon": self.epsilon, "rules": rules}

    def to_dict(self) -> dict[str, Any]:
        """The keys `mechanism`, `epsilon`, `rules` and `plan` of a candidate in `result.json`."""
        return self.parameters | {"plan": self.plan and self.plan.to_dict()}

    @classmethod
    def from_dict(
        cls, stored: Mapping[str, Any], mechanisms: Sequence[Any] = (), arrays: Arrays | None = None
    ) -> Self:
        """Load what `to_dict` gave, or a whole stored candidate.

        JSON cannot hold a user's own mechanism, so its class must be among `mechanisms`. `arrays`
        names each array's elements, which are otherwise `x[0]`, `x[1]` and so on. The categories
        of a plan's columns are numbered in the plan's order.
        """
        if not stored.get("rules"):
            raise InputError("This candidate was stored without its `rules`. Audit it again.")
        plan = Plan.model_validate(stored["plan"]) if stored.get("plan") else None
        parts = rules_in(plan, plan.domains) if plan else []
        # The parts come first, each with the hash of the plan that was audited.
        hashes = [rule["plan"] for rule in stored["rules"] if "plan" in rule]
        if hashes != ([plan.hash] * len(parts) if plan else []):
            raise InputError("This candidate's `plan` is not the one that its `rules` name.")
        rules: list[Rule] = [*parts]
        for entry in stored["rules"][len(parts) :]:
            if not (rule := load_rule(entry, mechanisms, (arrays or {}).get(entry["name"], ()))):
                fault = f"The mechanism {entry['mechanism']!r} for {entry['name']!r}"
                remedy = "Give its class in `mechanisms`, with the `cdf` that was audited."
                raise InputError(f"{fault} is not built in. {remedy}")
            rules.append(rule)
        return cls(stored["mechanism"], stored["epsilon"], tuple(rules))


def load_rule(
    stored: Mapping[str, Any], mechanisms: Sequence[Any] = (), elements: Sequence[str] = ()
) -> Rule | None:
    """Rebuild the rule of one column or array from its entry in a candidate's `rules`.

    The result is None where the mechanism is neither built in nor among `mechanisms`, and for a
    plan's part, which needs the plan. `elements` names an array's columns.
    """
    if "range" not in stored and "categories" not in stored:
        return None
    name, count = stored["name"], stored.get("elements", 1)
    columns = tuple(elements or ([f"{name}[{i}]" for i in range(count)] if count > 1 else [name]))
    options = {key: stored[key] for key in ("share", "collect", "fill", "integer") if key in stored}
    keys = {"epsilon": stored["epsilon"], "delta": stored.get("delta") or Mechanism.delta}
    if "categories" in stored:
        domain: Domain = Categorical(stored["categories"], **options)
    else:
        domain, keys["levels"] = Numeric(*stored["range"], **options), stored["levels"]
    kinds: list[Any] = [*MECHANISMS.values(), *ENCODINGS.values(), *map(find_mechanism, mechanisms)]
    for kind in kinds:
        if kind.name == stored["mechanism"] or not domain.collect:
            rule = column_rule(name, columns, domain, kind, **keys)
            if rule.to_dict().get("cdf_hash") == stored.get("cdf_hash"):
                return rule
    return None


def make_rule_set(
    mechanism: type[Mechanism] | type[Encoding],
    epsilon: float,
    domains: Mapping[str, Domain],
    budget: Budget,
    *,
    arrays: Arrays | None = None,
    fills: Mapping[str, Any] | None = None,
    delta: float = 1e-5,
    levels: int = INFERENCE_LEVELS,
) -> RuleSet:
    """Give each private column a rule: `mechanism` for a number, and `rr` for a category.

    An encoding applies to the one-hot answers instead, and the other columns then get `rr`. With a
    total budget, `epsilon` is split among the collected columns by their shares. `arrays` names
    the elements of each array in `domains`, and `fills` has the fill of each collected column
    whose domain declares none. `levels` is the size of a grid that the domain leaves open.
    """
    epsilon = base.check_epsilon(epsilon)
    kind = mechanism if issubclass(mechanism, Mechanism) else MECHANISMS["rr"]
    has_grid = kind.support is not Mechanism.support
    columns = {name: tuple((arrays or {}).get(name, [name])) for name in domains}
    shares = math.fsum(d.share for name, d in domains.items() if d.collect for _ in columns[name])

    def rule_for(name: str, domain: Domain) -> Rule:
        spent = epsilon * domain.share / (shares or 1) if budget == "total" else epsilon
        if fills and domain.collect and domain.fill is None:
            domain = replace(domain, fill=fills.get(name))
        make = partial(column_rule, name, columns[name], domain, epsilon=spent, delta=delta)
        if isinstance(domain, Categorical):
            return make(mechanism if domain.one_hot else kind)
        points = domain.grid_levels(levels) if has_grid else domain.levels or levels
        return make(kind, levels=points)

    rules = tuple(map(rule_for, domains, domains.values()))
    if kind is not mechanism and not any(isinstance(rule, EncodedRule) for rule in rules):
        raise InputError(
            f"mechanisms: `{mechanism.name}` gives the model several of an answer's indicators at "
            "once, and no private column that is collected has `one_hot`. Declare one, or use `rr`."
        )
    return RuleSet(mechanism.name, epsilon, rules)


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
