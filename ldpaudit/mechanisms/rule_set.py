"""The mechanism for a whole record: a `RuleSet`, with a rule for each private column.

Every candidate of an audit is one such value, whether it uses a standard mechanism, an encoding,
constants or a plan. It randomises records, adds up what it spends, and round-trips through JSON.

`make_rule_set` builds one from a mechanism and an ε, and `plan_rules` builds one from a plan.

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
from ldpaudit.errors import InputError
from ldpaudit.mechanisms.base import Mechanism, check_epsilon, check_epsilon_spent, check_sampler
from ldpaudit.mechanisms.encodings import ENCODINGS, Encoding
from ldpaudit.mechanisms.registry import MECHANISMS, find_mechanism
from ldpaudit.mechanisms.rules import CategoricalRule, EncodedRule, NumericRule, Rule, column_rule
from ldpaudit.numerics import Array, Ints
from ldpaudit.plans.columns import read_categories
from ldpaudit.plans.parts import Node, Part, find_cells, leaves
from ldpaudit.plans.plan import NEEDS_VALUES, Plan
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
            check_sampler(mechanism)
            check_epsilon_spent(mechanism)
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
                raise InputError(
                    f"The mechanism {entry['mechanism']!r} for {entry['name']!r} is not built in. "
                    "Give its class in `mechanisms`, with the `cdf` that was audited."
                )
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
    epsilon = check_epsilon(epsilon)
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
