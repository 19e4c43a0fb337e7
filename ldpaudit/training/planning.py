"""Turns the training settings into a trainer and a list of conditions to run.

A condition is a setting (labels, features or both), the rules that collect them at one ε, and a
correction. Every problem with the settings is raised here, before any model is fitted.

The correction `auto` is resolved for each candidate. It is `reconstruct` where that applies, the
table of counts averages at least ten rows per cell and the served rows are clean. Otherwise it is
`forward` where the labels are noisy and the model allows it, and otherwise `none`. A model that
will be served noisy features must learn how little to trust them, and reconstruction hides that.
The forward loss corrects labels only, so in the setting `features` it is named `none`.
"""

import math
from collections.abc import Mapping
from functools import partial
from itertools import product
from typing import Any

from ldpaudit.attach.subject import Subject
from ldpaudit.data.columns import as_text
from ldpaudit.data.rows import check_client_reading
from ldpaudit.domains import TRAINING_LEVELS, Categorical, Domain
from ldpaudit.errors import InputError, Problems, listing
from ldpaudit.mechanisms import GridResponse
from ldpaudit.mechanisms.plans import PLAN, plan_epsilon, plan_rules
from ldpaudit.mechanisms.rule_set import Budget, RuleSet, make_rule_set
from ldpaudit.models.preprocessing import PreprocessedModel
from ldpaudit.models.torch.adapter import TorchModel
from ldpaudit.plans.plan import Plan
from ldpaudit.schema.options import Serve, Setting
from ldpaudit.schema.settings import Training
from ldpaudit.stage import refuse_arrays
from ldpaudit.training.runs import UNCOLLECTED, Collection, Condition
from ldpaudit.training.tabular import TabularTrainer
from ldpaudit.training.trainer import Trainer

_MOST_CELLS = 20_000_000
"""The largest table of counts that is reconstructed."""
_DENSE_ROWS_PER_CELL = 10
"""`auto` reconstructs only a table whose cells average this many rows."""

NO_TRAINING_SET = (
    "Training is asked for, but there is no training set. Give one as `train`, or set `enabled` "
    "to false for training."
)


def plan_training(
    subject: Subject, options: Training, budget: Budget, with_inference: bool
) -> tuple[Trainer, list[Condition]]:
    """Choose the trainer and list every condition, or raise all the problems together."""
    if subject.train is None:
        raise InputError(NO_TRAINING_SET)
    trainer, problems, conditions = trainer_for(subject, options), Problems(), []
    for setting in options.settings:
        served = options.served(setting, with_inference=with_inference)
        with problems.collect():
            for rule_sets in _rule_sets(subject, setting, options, budget):
                collection = Collection(subject.train, subject.label, rule_sets[0])
                # One fit serves both kinds of test rows, where they get the same correction.
                serves: dict[str, dict[Serve, None]] = {}
                for choice, serve in product(options.correction, served):
                    correction = _correction(choice, collection, setting, serve, trainer)
                    serves.setdefault(correction, {})[serve] = None
                for (correction, ways), rule_set in product(serves.items(), rule_sets):
                    conditions.append(Condition(setting, correction, rule_set, tuple(ways)))
    problems.raise_if_any()
    return trainer, conditions


def trainer_for(subject: Subject, options: Training) -> Trainer:
    """Return the trainer for the subject's model, or say why the model cannot be retrained."""
    model = subject.model
    inner = model.inner if isinstance(model, PreprocessedModel) else model
    if isinstance(inner, TorchModel) and not model.recipe:
        from ldpaudit.training.torch.trainer import TorchTrainer

        return TorchTrainer(subject, options)
    if keys := options.torch_keys:
        trained = "a recipe" if model.recipe else model.description
        fault = f"The training keys {listing(keys)} are for torch modules, and not for {trained}"
        raise InputError(f"{fault}. Leave them out.")
    if reason := model.why_not_retrainable():
        raise InputError(
            f"A training set is given, but the model cannot be retrained: {reason}. Give a "
            "scikit-learn, LightGBM or XGBoost estimator or a torch module, give a `recipe` (in a "
            "config, under [model]), leave `train` out, or set `enabled` to false for training."
        )
    return TabularTrainer(subject)


def _correction(
    choice: str, collection: Collection, setting: Setting, serve: Serve, trainer: Trainer
) -> str:
    """Resolve `auto` to a correction, and refuse a named correction that cannot be applied."""
    if choice == "auto":
        suits = serve != "private" or setting == "labels"
        is_dense = suits and collection.has_rows_per_cell(_DENSE_ROWS_PER_CELL)
        if is_dense and not _why_no_reconstruction(collection, setting):
            return "reconstruct"
        choice = "none" if trainer.why_no_forward else "forward"
    if choice == "forward" and setting == "features":
        return "none"
    if choice == "forward" and trainer.why_no_forward:
        raise InputError(
            f"correction: `forward` does not apply to this model: {trainer.why_no_forward}. It "
            "serves torch, LightGBM and logistic regression. Use `auto`."
        )
    if choice == "reconstruct" and (reason := _why_no_reconstruction(collection, setting)):
        raise InputError(f"correction: `reconstruct` {reason}. Use `auto`.")
    return choice


def _why_no_reconstruction(collection: Collection, setting: Setting) -> str | None:
    """Say why the true counts cannot be estimated, or return None if they can."""
    if collection.drawn_rules:
        name = collection.rule_set.mechanism
        return f"inverts randomized response column by column, and `{name}` is not that"
    if not all(response.epsilon for response in collection.responses.values()):
        return "cannot bring back a column that is not collected"
    if (cells := math.prod(collection.shape)) <= _MOST_CELLS:
        return None
    size = f"{cells:,}" if cells < 10**18 else f"about 10^{math.log10(cells):.0f}"
    return f"needs {size} cells for {setting!r}, and fewer `levels` to stay within {_MOST_CELLS:,}"


def training_rules(
    subject: Subject, setting: Setting, epsilon: float, budget: Budget, **keys: Any
) -> RuleSet:
    """Build the rules that collect the label, the private columns or both, at one ε.

    `keys` may have a `mechanism` other than `rr`, and its `delta`.
    """
    domains: dict[str, Domain] = {} if setting == "labels" else dict(subject.private)
    if setting != "features":
        domains[subject.label] = Categorical(map(as_text, subject.classes.values))
    mechanism = keys.pop("mechanism", GridResponse)
    keys |= {"arrays": subject.layout.wide, "fills": subject.fills}
    return make_rule_set(mechanism, epsilon, domains, budget, levels=TRAINING_LEVELS, **keys)


def _rule_sets(
    subject: Subject, setting: Setting, options: Training, budget: Budget
) -> list[list[RuleSet]]:
    """List a setting's rule sets: for each mechanism and for any plan, a list over ε."""
    sweeps = []
    for mechanism in options.audited(setting, any_numeric=bool(subject.numeric)):
        make = partial(training_rules, subject, setting, mechanism=mechanism, delta=options.delta)
        sweeps.append([make(epsilon, budget).checked() for epsilon in options.epsilons])
    if plan := options.plan_in(setting):
        plan.require_fixed("Training on a plan")
        refuse_arrays(subject)
        if setting == "both":
            sweeps.append([_plan_and_label(subject, plan, e, budget) for e in options.epsilons])
        else:
            sweeps.append([plan_rules(plan, subject.domains)])
        for rows in filter(None, (subject.train, subject.test)):
            check_client_reading(plan, rows.private)
    return sweeps


def _plan_and_label(subject: Subject, plan: Plan, epsilon: float, budget: Budget) -> RuleSet:
    """Add a rule for the label to a plan's rules.

    The plan's ε is fixed, so the label gets `epsilon`, or what the plan leaves of a total.
    """
    if budget == "total" and epsilon <= plan_epsilon(plan):
        raise InputError(
            f"epsilons: the plan spends {plan_epsilon(plan):g}, so a total of {epsilon:g} leaves "
            "nothing for the label in the setting 'both'. Give larger totals."
        )
    left = epsilon - plan.epsilon_total if budget == "total" else epsilon
    label = training_rules(subject, "labels", left, budget)
    return RuleSet(PLAN, epsilon, plan_rules(plan, subject.domains).rules + label.rules)


def uncollected_rules(subject: Subject, constants: Mapping[str, Any]) -> RuleSet:
    """Build rules that collect no private column: each gets its constant, or else random values."""
    domains = {name: d.with_share(0, constants.get(name)) for name, d in subject.private.items()}
    arrays = subject.layout.wide
    made = make_rule_set(GridResponse, 1, domains, "total", arrays=arrays, levels=TRAINING_LEVELS)
    return RuleSet(UNCOLLECTED, 0.0, made.rules)
