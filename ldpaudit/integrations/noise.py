"""The arguments that say which noise to add: private columns with a mechanism and ε, or a plan."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from ldpaudit.errors import InputError, Problems
from ldpaudit.mechanisms import Domain, GridResponse, Mechanism
from ldpaudit.mechanisms.encoded_rule import encoded
from ldpaudit.mechanisms.encodings import Encoding
from ldpaudit.mechanisms.plans.rule import plan_rules
from ldpaudit.mechanisms.registry import find_for_training
from ldpaudit.mechanisms.rule_set import Budget, RuleSet, make_rule_set
from ldpaudit.schema.options import Delta, Epsilon, Options
from ldpaudit.schema.settings import PlanChoice, TrainingChoice
from ldpaudit.stages.mechanism_checks import checked
from ldpaudit.subject.arguments import private_domains

Private: TypeAlias = Mapping[Any, Domain | None] | Sequence[str] | None


class _Choice(Options):
    mechanism: TrainingChoice
    epsilon: Epsilon | None
    delta: Delta
    budget: Budget
    plan: PlanChoice | None


@dataclass(frozen=True)
class Noise:
    private: dict[str, Domain | None]
    """None for a domain that is to be inferred."""
    choice: _Choice

    @classmethod
    def of(cls, private: Private, **keywords: Any) -> "Noise":
        """Raises every problem that shows without the data."""
        choice, problems = _Choice(**keywords), Problems()
        if (choice.plan is None) == (choice.epsilon is None):
            problems.add("Give either `private` and `epsilon`, or a `plan`, which has its own ε.")
        own = {n: c.domain for n, c in choice.plan.columns.items()} if choice.plan else {}
        with problems.collect():
            if not (given := private_domains(own if private is None else private, trains=True)):
                raise InputError("private: no column is named. Declare one, or give a `plan`.")
        problems.raise_if_any()
        noise = cls({name: domain or own.get(name) for name, domain in given.items()}, choice)
        declared = {name: domain for name, domain in noise.private.items() if domain}
        if len(declared) == len(given):
            noise.rules(declared)
        return noise

    def rules(
        self,
        domains: Mapping[str, Domain],
        fills: Mapping[str, Any] | None = None,
        arrays: Mapping[str, Sequence[str]] | None = None,
    ) -> RuleSet:
        choice = self.choice
        if choice.plan:
            return plan_rules(choice.plan, domains)

        def under(kind: type[Mechanism]) -> RuleSet:
            assert choice.epsilon is not None
            return make_rule_set(
                kind,
                choice.epsilon,
                domains,
                choice.budget,
                arrays=arrays,
                fills=fills,
                delta=choice.delta,
            )

        kind = find_for_training(choice.mechanism)
        if issubclass(kind, Encoding):
            return encoded(under(GridResponse), kind)
        return checked(under(kind))
