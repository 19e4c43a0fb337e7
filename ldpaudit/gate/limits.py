"""The gate's settings. Each figure brings its own limit."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BeforeValidator, create_model

from ldpaudit.errors import suggestion
from ldpaudit.mechanisms.base import check_epsilon
from ldpaudit.mechanisms.registry import MECHANISMS
from ldpaudit.metrics.catalogue.privacy import TOTAL_EPSILON
from ldpaudit.metrics.metric import Metric
from ldpaudit.metrics.registry import LIMITED
from ldpaudit.plans.rule import PLAN
from ldpaudit.schema.candidates import Candidate, Stage
from ldpaudit.schema.options import (
    Epsilon,
    Groups,
    Options,
    Serve,
    Setting,
    describing,
    key,
    plain_value,
)
from ldpaudit.schema.result import Setup
from ldpaudit.schema.settings import Inference

SELECTORS = {"inference": ("mechanism",), "training": ("setting", "training_mechanism", "serve")}
"""For each stage, the keys that select among its candidates, beside `epsilon`."""
SELECTOR_KEYS = (*SELECTORS["inference"], *SELECTORS["training"], "epsilon")


def _gate_epsilon(value: Any) -> float | dict[str, float]:
    if not isinstance(value, Mapping):
        return check_epsilon(plain_value(value))
    for stage in value:
        if stage not in SELECTORS:
            raise ValueError(f"unknown stage {stage!r}. {suggestion(stage, SELECTORS)}")
    return {stage: check_epsilon(epsilon) for stage, epsilon in value.items()}


GateEpsilon = Annotated[
    float | dict[str, float],
    BeforeValidator(_gate_epsilon, json_schema_input_type=Epsilon | dict[Stage, Epsilon]),
]


def _reasons(accepted: Any) -> dict[str, str]:
    if not isinstance(accepted, Mapping):
        raise ValueError('give each code with its reason: { proxy = "why this is acceptable" }.')
    for code, reason in accepted.items():
        if not isinstance(reason, str) or not any(map(str.isalnum, reason)):
            raise ValueError(f"{code!r} has no reason. Say in words why the finding is acceptable.")
    return dict(accepted)


def _limit(figure: Metric) -> tuple[Any, Any]:
    needs = ["`positive`"] * figure.needs_positive + list(figure.stages or [])
    description = figure.definition + (f" Needs {' and '.join(needs)}." if needs else "")
    return figure.limit_type, key(
        figure.default, description, unset="" if figure.default else "off"
    )


_keys: dict[str, Any] = {figure.key: _limit(figure) for figure in LIMITED}
_Limits = create_model("Limits", __base__=Options, **_keys)


@describing()
class Gate(_Limits):
    """The limits, which candidates they judge, and which serious findings are accepted.

    A number makes a check required: it passes only when its whole interval meets the limit.
    `"auto"` is an advisory check, which counts only where its estimate breaks the limit. `False`
    turns a limit off.

    >>> gate = Gate(mechanism="piecewise", epsilon=2, min_utility=0.95)
    >>> gate.min_utility, gate.max_disparity, gate.min_worst_utility
    (0.95, 0.2, False)
    """

    mechanism: str | None = key(None, "Judge this mechanism only, in inference.", unset="all")
    setting: Setting | None = key(None, "Judge this setting only, in training.", unset="all")
    training_mechanism: str | None = key(
        None, 'Judge this mechanism, or `"plan"`, only, in training.', unset="all"
    )
    serve: Serve | None = key(
        None, 'Judge only what is served `"clean"`, or `"private"`, in training.', unset="all"
    )
    epsilon: GateEpsilon | None = key(
        None,
        "Judge this ε only: one number, or one for each stage.",
        unset="all",
        typed="2, or inference=2,training=1",
    )
    groups: Groups | None = key(
        None,
        "The groupings that must pass.",
        unset="the single columns; with crossings alone, those",
        typed="'sex,sex & race'",
    )
    accept: Annotated[dict[str, str], BeforeValidator(_reasons)] = key(
        {},
        "The [serious findings](gate.md#serious-findings) that may stand, by code, each with the "
        "reason that page one prints.",
        unset="none",
        typed="'proxy=Postcodes are public'",
    )
    allow_inconclusive: bool = key(False, "Exit 0 when inconclusive. The verdict stays as it is.")

    if TYPE_CHECKING:

        def __getattr__(self, limit: str) -> Any: ...

    def figures(self, stage: str | None = None) -> list[Metric]:
        """Those with a limit in force; given a stage, those that it has."""
        limited = [f for f in LIMITED if getattr(self, f.key) is not False]
        return [figure for figure in limited if stage is None or figure.applies_to(stage)]

    def is_advisory(self, figure: Metric) -> bool:
        """Whether the figure's limit is "auto", which makes all its checks advisory."""
        return getattr(self, figure.key) == "auto"

    def limit(self, figure: Metric) -> Any:
        """The value of the figure's key, with "auto" replaced by its number."""
        return figure.auto_limit if self.is_advisory(figure) else getattr(self, figure.key)

    def targets(self) -> list[Metric]:
        """The figures that a search for the least ε aims at: those whose limit the user wrote."""
        return [f for f in self.figures() if f.is_target and not self.is_advisory(f)]

    def most_epsilon(self, setup: Setup) -> float:
        """The largest total ε that one collection may spend."""
        limit = self.limit(TOTAL_EPSILON)
        return math.inf if limit is False else limit / setup.collections

    def selects(self, stage: str, choices: Mapping[str, str], epsilon: float) -> bool:
        wanted = self.selectors(stage)
        return all(wanted[key] in (None, own) for key, own in choices.items()) and math.isclose(
            wanted["epsilon"] or epsilon, epsilon
        )

    def judges(self, candidate: Candidate) -> bool:
        return self.selects(candidate.stage, candidate.choices, candidate.epsilon)

    def selectors(self, stage: str) -> dict[str, Any]:
        epsilon = self.epsilon.get(stage) if isinstance(self.epsilon, dict) else self.epsilon
        return {key: getattr(self, key) for key in SELECTORS[stage]} | {"epsilon": epsilon}

    def for_stage(self, inference: Inference | None) -> "Gate":
        """Where a plan has replaced the standard mechanisms, select it in their place.

        The gate's `mechanism` and its ε for inference then name a candidate that is gone.
        """
        is_plan_alone = inference and inference.plan and not inference.audited(any_numeric=True)
        if not is_plan_alone or self.mechanism not in MECHANISMS:
            return self
        training = self.selectors("training")["epsilon"]
        epsilon = {"training": training} if training else None
        return self.model_copy(update={"mechanism": PLAN, "epsilon": epsilon})

    def unselective(self) -> "Gate":
        """The same limits, for whichever candidate they are given."""
        return self.model_copy(update=dict.fromkeys(SELECTOR_KEYS))
