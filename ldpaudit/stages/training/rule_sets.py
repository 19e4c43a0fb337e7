"""The rules that collect a training set."""

from dataclasses import replace

import numpy as np

from ldpaudit.data.as_written import check_client_reading
from ldpaudit.data.values import as_text
from ldpaudit.errors import InputError
from ldpaudit.mechanisms import Categorical, Domain, GridResponse, Mechanism, Numeric
from ldpaudit.mechanisms.domains import TRAINING_LEVELS
from ldpaudit.mechanisms.encoded_rule import encoded
from ldpaudit.mechanisms.encodings import Encoding
from ldpaudit.mechanisms.plans.plan import Plan
from ldpaudit.mechanisms.plans.rule import plan_epsilon, plan_rules
from ldpaudit.mechanisms.rule_set import Budget, RuleSet, make_rule_set
from ldpaudit.schema.options import Setting
from ldpaudit.schema.settings import Training
from ldpaudit.stages.mechanism_checks import checked, refuse_arrays
from ldpaudit.subject import Subject

UNCOLLECTED = "not collected"
"""In the place of a mechanism's name."""


def training_rules(
    subject: Subject,
    setting: Setting,
    epsilon: float,
    budget: Budget,
    mechanism: type[Mechanism] | type[Encoding] = GridResponse,
    delta: float = 1e-5,
) -> RuleSet:
    if issubclass(mechanism, Encoding):
        return encoded(training_rules(subject, setting, epsilon, budget), mechanism)
    domains: dict[str, Domain] = {} if setting == "labels" else dict(subject.private)
    if setting != "features":
        domains[subject.label] = Categorical(map(as_text, subject.classes.values))
    return make_rule_set(
        mechanism,
        epsilon,
        domains,
        budget,
        arrays=subject.layout.wide,
        fills=subject.fills,
        delta=delta,
        default_levels=TRAINING_LEVELS,
    )


def sweeps(
    subject: Subject, setting: Setting, options: Training, budget: Budget
) -> list[list[RuleSet]]:
    """For each mechanism of a setting, and for the plan, the rule sets by ε."""
    found = [
        [
            checked(training_rules(subject, setting, epsilon, budget, mechanism, options.delta))
            for epsilon in options.epsilons
        ]
        for mechanism in options.audited(setting, any_numeric=bool(subject.numeric))
    ]
    if plan := options.plan_in(setting):
        refuse_arrays(subject)
        found.append(
            [_plan_and_label(subject, plan, epsilon, budget) for epsilon in options.epsilons]
            if setting == "both"
            else [plan_rules(plan, subject.domains)]
        )
        for rows in filter(None, (subject.train, subject.test)):
            check_client_reading(plan, rows.private)
    return found


def _plan_and_label(subject: Subject, plan: Plan, epsilon: float, budget: Budget) -> RuleSet:
    """The plan's ε is fixed, so the label gets ε, or what is left of a total."""
    if budget == "total" and epsilon <= plan_epsilon(plan):
        raise InputError(
            f"epsilons: the plan spends {plan_epsilon(plan):g}, so a total of {epsilon:g} leaves "
            "nothing for the label in the setting 'both'. Give larger totals."
        )
    left = epsilon - plan.epsilon_total if budget == "total" else epsilon
    parts, label = (
        plan_rules(plan, subject.domains),
        training_rules(subject, "labels", left, budget),
    )
    return replace(parts, epsilon=epsilon, rules=parts.rules + label.rules)


def uncollected_rules(subject: Subject, *, constant: bool) -> RuleSet:
    """No private column is collected. The model gets constants, or else random values."""
    domains = {
        name: domain.with_share(0, _usual_value(subject, name) if constant else None)
        for name, domain in subject.private.items()
    }
    rule_set = make_rule_set(
        GridResponse,
        1,
        domains,
        "per_column",
        arrays=subject.layout.wide,
        default_levels=TRAINING_LEVELS,
    )
    return replace(rule_set, mechanism=UNCOLLECTED, epsilon=0.0)


def _usual_value(subject: Subject, name: str) -> object:
    """Any constant tells nothing, but one far from the data would slow a solver."""
    assert subject.train is not None
    domain = subject.private[name]
    if not isinstance(domain, Numeric):
        return domain.categories[-1]
    columns = [subject.train.private[column] for column in subject.layout.columns([name])]
    median = np.median(np.concatenate([own.values[~own.missing] for own in columns]))
    return float(domain.from_grid(domain.to_unit(median).round(2)))
