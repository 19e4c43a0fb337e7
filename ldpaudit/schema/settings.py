"""The settings of an audit and of its stages. Their keywords are the config's keys."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import pydantic
from pydantic import BeforeValidator, StrictBool, ValidationInfo, WithJsonSchema, field_validator

from ldpaudit import mechanisms as registry
from ldpaudit.domains import Domain
from ldpaudit.mechanisms.base import Encoding, Mechanism
from ldpaudit.mechanisms.rule_set import Budget
from ldpaudit.plans.plan import Plan, load_plan
from ldpaudit.schema import options
from ldpaudit.schema.data_settings import DataOptions
from ldpaudit.schema.options import Count, Epsilon, OneOrMore, Options, Rate, Serve, Setting, key


def _loaded(plan: Any) -> Plan:
    if not isinstance(plan, Plan | str | os.PathLike):
        raise ValueError(f"{plan!r} is not valid. Give a Plan, or the path of a plan.json.")
    return plan if isinstance(plan, Plan) else load_plan(plan)


# The registry's look-ups raise an error of their own for an unknown mechanism.
MechanismChoice = Annotated[
    str | type[Mechanism],
    options.require(registry.find_mechanism, "unknown mechanism."),
    WithJsonSchema({"enum": list(registry.MECHANISMS)}),
]
TrainingChoice = Annotated[
    str | type[Mechanism],
    options.require(registry.find_for_training, "unknown mechanism."),
    WithJsonSchema({"enum": [*registry.MECHANISMS, *registry.ENCODINGS]}),
]
PlanChoice = Annotated[Plan, pydantic.PlainValidator(_loaded), WithJsonSchema({"type": "string"})]
_NAME_OR_NAMES = BeforeValidator(lambda v: (v,) if isinstance(v, str) else v, str | list[str])


class AuditOptions(Options):
    """The settings that both stages share."""

    title: str = key("Local differential privacy audit", "The report's heading.")
    owner: str | None = key(None, "Who answers for the model.")
    purpose: str | None = key(None, "What the model is for.")
    version: str | None = key(None, "The version of the model or the review.")
    lawful_basis: str | None = key(None, "On what ground the data is collected.")
    retention: str | None = key(None, "How long the data is kept.")
    collections: Count | None = key(
        None,
        "How many times one person is asked, as [ε adds up](report.md#the-impact-assessment).",
        unset="the most rows of one `person`",
    )
    epsilon_rationale: str | None = key(None, "Why this ε was chosen.")
    seed: options.Seed = key(0, "The same seed gives the same result.")
    confidence: options.Confidence = key(0.95, "The confidence of every sampled interval.")
    budget: Budget = key("per_column", '`"total"` makes each ε a [sum](mechanisms.md#budgets).')


@dataclass(frozen=True)
class Settings:
    """What holds for every run of one `Auditor`. Each part was validated when it was made."""

    audit: AuditOptions
    data: DataOptions
    private: Mapping[str, Domain | None]
    """None for a domain that is to be inferred."""


@options.describing()
class Inference(Options):
    """Which mechanisms and ε to audit for inputs that arrive randomised.

    The model stays as it was trained. Each mechanism at each ε is one candidate. With no numeric
    private column, only `rr` is audited. A plan is the only candidate, unless `mechanisms` is named
    too. `shares` and `fill` map columns to values, as in `{"age": 1, "sex": 0}`.

    Examples
    --------
    >>> Inference(mechanisms="laplace", epsilons=[1, 2]).epsilons
    (1.0, 2.0)
    """

    enabled: bool = key(True, "Run this stage.")
    mechanisms: OneOrMore[MechanismChoice] = key(
        registry.DEFAULT_MECHANISMS, "The [mechanisms](mechanisms.md) to audit."
    )
    epsilons: OneOrMore[Epsilon] = key((0.5, 1.0, 2.0, 4.0, 8.0), "The values of ε to audit.")
    delta: options.Delta = key(1e-5, "Each column's δ, for `gaussian`.")
    regions: bool = key(True, "Find [robustness regions](inference.md#robustness-regions).")
    plan: PlanChoice | None = key(None, "A [plan](plans.md) to audit, alone or with `mechanisms`.")
    budget: Budget | None = key(None, "The budget of this stage alone.", unset="the top level's")
    shares: dict[str, options.NotNegative] = key({}, "Columns' `share` here, or 0 not to collect.")
    fill: dict[str, Any] = key({}, "Columns' `fill` in this stage alone: `{ age = 40 }`.")

    def audited(self, *, any_numeric: bool) -> list[type[Mechanism]]:
        """List the mechanisms that this stage audits, apart from a plan.

        Parameters
        ----------
        any_numeric : bool
            Whether any private column is numeric. Categorical columns always use randomized
            response, so without a numeric one there is no other mechanism to audit.

        Returns
        -------
        list of Mechanism classes

        Examples
        --------
        >>> [kind.name for kind in Inference(mechanisms="laplace").audited(any_numeric=False)]
        ['rr']
        """
        if self.plan and "mechanisms" not in self.model_fields_set:
            return []
        choices = self.mechanisms if any_numeric else ["rr"]
        return list(dict.fromkeys(map(registry.find_mechanism, choices)))


@options.describing()
class Design(Options):
    """Whether and how an audit designs a plan. That never changes its verdict.

    A plan is a mechanism that is made for this model, to meet the gate's targets with less ε. One
    is designed where the gate has a target or `epsilon` is set. With `joint=False`, each column is
    randomised by itself, for values that are collected at different times. With `ask=True`, the
    server makes each person one question from their public inputs. That needs less ε, and gives a
    class but no values or scores.

    Examples
    --------
    >>> Design(epsilon=2, joint=False).enabled
    True
    """

    enabled: StrictBool = key(True, "Design a [plan](plans.md), given a target or `epsilon`.")
    epsilon: Epsilon | None = key(None, "The plan's total ε.", unset="the least that passes")
    joint: StrictBool = key(True, "Randomise the columns together, and not one at a time.")
    ask: StrictBool = key(False, "Design a [plan that asks](questions.md) each person a question.")


_LOOP_KEYS = ("epochs", "batch_size", "optimiser", "learning_rate")
TORCH_KEYS = (*_LOOP_KEYS, "weights", "freeze", "device", "fit")


@options.describing()
class Training(Options):
    """How to simulate training on data that is collected under local differential privacy.

    Each run randomises the training rows afresh and fits a copy of the model on them. The keys
    from `weights` on are for torch modules only, and `fit` replaces the four after it.

    With no private column, `settings` defaults to "labels" alone. A plan is the only candidate,
    unless `mechanisms` or `settings` is named too. `serve` defaults to both values where inference
    runs too, and otherwise to "clean".

    Examples
    --------
    >>> Training(settings="labels", epsilons=[1, 2], runs=10).settings
    ('labels',)
    """

    enabled: bool = key(True, "Run this stage.")
    settings: OneOrMore[Setting] = key(("labels", "features", "both"), "What is randomised.")
    epsilons: OneOrMore[Epsilon] = key((0.5, 1.0, 2.0, 4.0), "The values of ε to audit.")
    runs: Count = key(20, "Collections and fits per candidate.")
    correction: OneOrMore[options.Correction] = key(
        ("auto",), "A [correction](training.md#corrections), or a list to compare them."
    )
    serve: OneOrMore[Serve] | None = key(
        None,
        'Test on `"clean"` or [`"private"`](training.md#noise-at-both-ends) rows.',
        unset='both with inference, else `"clean"`',
    )
    mechanisms: OneOrMore[TrainingChoice] = key(
        ("rr",), "The [mechanisms](training.md#mechanisms-and-plans) that collect the features."
    )
    delta: options.Delta = key(1e-5, "Each column's δ, for `gaussian`.")
    plan: PlanChoice | None = key(None, "A [plan](plans.md) that collects the features.")

    # The checks below can see only the keys that are declared before the one they check.
    weights: Literal["fresh", "own"] = key("fresh", 'Start `"fresh"`, or from its `"own"` weights.')
    freeze: Annotated[tuple[str, ...], _NAME_OR_NAMES] = key(
        (), 'With `"own"` weights, the layers that stay as they are: `["conv1", "layer1.0"]`.'
    )
    device: options.Device = key("auto", '`"cpu"`, `"cuda"`, `"cuda:N"`, or `"auto"` for any GPU.')
    fit: options.Function | None = key(
        None, "In Python, [your training function](training.md#your-own-training-function)."
    )
    epochs: Count | None = key(None, "Passes over the rows.", unset="enough for 1,000 steps")
    batch_size: Count = key(128, "Rows per step.")
    optimiser: Literal["adam", "adamw", "sgd"] = key(
        "adam", '`"adam"`, `"adamw"`, or `"sgd"` with momentum 0.9.'
    )
    learning_rate: Rate | None = key(None, "The constant rate.", unset="0.001; 0.01 for `sgd`")

    @field_validator("plan", "freeze", *_LOOP_KEYS)
    @classmethod
    def _fits_the_earlier_keys(cls, value: Any, info: ValidationInfo) -> Any:
        if info.field_name == "plan" and value and info.data.get("settings") == ("labels",):
            raise ValueError('a plan collects features. Add "features" or "both" to `settings`.')
        if info.field_name == "freeze" and value and info.data.get("weights") == "fresh":
            raise ValueError('fresh layers would stay random if frozen. Set `weights` to "own".')
        if info.field_name in _LOOP_KEYS and value is not None and info.data.get("fit"):
            raise ValueError("`fit` replaces the loop that this key sets. Keep one of them.")
        return value

    def audited(self, setting: Setting, *, any_numeric: bool) -> list[type[Mechanism | Encoding]]:
        """List the mechanisms that this stage audits in one setting, apart from a plan.

        Parameters
        ----------
        setting : {"labels", "features", "both"}
            What is randomised. The label always uses randomized response.
        any_numeric : bool
            Whether any private column is numeric. Categorical columns use randomized response,
            unless an encoding is named.

        Returns
        -------
        list of Mechanism or Encoding classes

        Examples
        --------
        >>> training = Training(mechanisms="laplace")
        >>> [kind.name for kind in training.audited("labels", any_numeric=True)]
        ['rr']
        """
        chosen_by = "settings" if setting == "labels" else "mechanisms"
        if self.plan and not self.model_fields_set & {"mechanisms", chosen_by}:
            return []
        choices = ["rr"] if setting == "labels" else self.mechanisms
        applied = (
            choice if any_numeric or choice in registry.ENCODINGS else "rr" for choice in choices
        )
        return list(dict.fromkeys(map(registry.find_for_training, applied)))

    def served(self, setting: Setting, *, with_inference: bool) -> tuple[Serve, ...]:
        """List the kinds of test rows on which the refitted models of one setting are scored.

        Parameters
        ----------
        setting : {"labels", "features", "both"}
            What is randomised.
        with_inference : bool
            Whether the inference stage runs too. Randomised features are then, by default, also
            judged with noise at both ends.

        Returns
        -------
        tuple of "clean" and "private"

        Examples
        --------
        >>> Training().served("features", with_inference=True)
        ('clean', 'private')
        """
        both_ends = with_inference and setting != "labels"
        return self.serve or (("clean", "private") if both_ends else ("clean",))

    def plan_in(self, setting: Setting) -> Plan | None:
        """Return the plan if it is audited in `setting`, and otherwise None.

        A plan is audited in "features", and in "both" only if `settings` names that.

        Examples
        --------
        >>> Training().plan_in("labels") is None
        True
        """
        is_named = setting == "both" and "settings" in self.model_fields_set
        return self.plan if setting == "features" or is_named else None

    @property
    def torch_keys(self) -> list[str]:
        """The keys that were set and that apply to torch modules only."""
        named = [name for name in TORCH_KEYS if name in self.model_fields_set]
        return [name for name in named if getattr(self, name) not in (None, ())]
