"""`Gate`: the limits that an audit must meet, and which candidates they apply to.

The limits are not listed here. Each metric in the catalogue that has a `key` becomes a keyword of
`Gate`, with the type, default and description that the metric declares.
"""

import math
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BeforeValidator, GetPydanticSchema, create_model

from ldpaudit.errors import suggestion
from ldpaudit.mechanisms.base import check_epsilon
from ldpaudit.mechanisms.plans import PLAN
from ldpaudit.mechanisms.registry import MECHANISMS
from ldpaudit.metrics.catalogue.privacy import TOTAL_EPSILON
from ldpaudit.metrics.metric import Metric
from ldpaudit.metrics.registry import LIMITED
from ldpaudit.schema import options
from ldpaudit.schema.candidates import Candidate, StageName
from ldpaudit.schema.findings import KINDS
from ldpaudit.schema.options import Epsilon, Groups, Options, Serve, Setting, describing, key
from ldpaudit.schema.result import Setup
from ldpaudit.schema.settings import Inference

SELECTORS = {"inference": ("mechanism",), "training": ("setting", "training_mechanism", "serve")}
"""For each stage, the keys that select among its candidates, beside `epsilon`."""
SELECTOR_KEYS = (*SELECTORS["inference"], *SELECTORS["training"], "epsilon")


def _gate_epsilon(value: Any) -> float | dict[str, float]:
    """Validate one ε for both stages, or a mapping from stage to ε."""
    if not isinstance(value, Mapping):
        return check_epsilon(options.plain_value(value))
    for stage in value:
        if stage not in SELECTORS:
            raise ValueError(f"unknown stage {stage!r}. {suggestion(stage, SELECTORS)}")
    return {stage: check_epsilon(epsilon) for stage, epsilon in value.items()}


def _reasons(accepted: Any) -> dict[str, str]:
    """Validate `accept`, in which every code needs a reason."""
    if not isinstance(accepted, Mapping):
        raise ValueError('give each code with its reason: { proxy = "why this is acceptable" }.')
    for code, reason in accepted.items():
        if not isinstance(reason, str) or not any(map(str.isalnum, reason)):
            raise ValueError(f"{code!r} has no reason. Say in words why the finding is acceptable.")
    return dict(accepted)


def _with_codes(core: Any, describe: Any) -> dict[str, Any]:
    """List the findings' codes in the JSON Schema, for editors and for `scope.check_gate`."""
    return describe(core) | {"propertyNames": {"enum": sorted(KINDS)}}


def _limit_field(metric: Metric) -> Any:
    """Return the type and the key of a metric's limit."""
    needs = ["`positive`"] * metric.needs_positive + list(metric.stages or [])
    needs += ["a model with scores"] * metric.needs_scores
    text = metric.definition + (f" Needs {' and '.join(needs)}." if needs else "")
    return metric.limit_type, key(metric.default, text, unset="" if metric.default else "off")


_Limits = create_model("Limits", __base__=Options, **{m.key: _limit_field(m) for m in LIMITED})
_ONE_OR_BY_STAGE = BeforeValidator(_gate_epsilon, Epsilon | dict[StageName, Epsilon])
_CODES = GetPydanticSchema(get_pydantic_json_schema=_with_codes)
_selector = partial(key, None, unset="all")


@describing()
class Gate(_Limits):
    """The limits, which candidates they judge, and which serious findings are accepted.

    A number makes a check required: it passes only when its whole interval meets the limit.
    `"auto"` is an advisory check, which counts only where its estimate breaks the limit. `False`
    turns a limit off. Without `groups`, the single columns must pass or, if there are none, the
    crossings.

    Examples
    --------
    >>> gate = Gate(mechanism="piecewise", epsilon=2, min_utility=0.95)
    >>> gate.min_utility, gate.max_disparity, gate.min_worst_utility
    (0.95, 0.2, False)
    """

    mechanism: str | None = _selector("Judge only this mechanism in inference.")
    setting: Setting | None = _selector("Judge only this setting in training.")
    training_mechanism: str | None = _selector("Judge only this mechanism in training.")
    serve: Serve | None = _selector('Judge only `"clean"` or `"private"` serving in training.')
    epsilon: Annotated[float | dict[str, float], _ONE_OR_BY_STAGE] | None = _selector(
        "Judge only this ε, or one for each stage.", typed="2, or inference=2,training=1"
    )
    groups: Groups | None = key(
        None, "The groupings that must pass.", unset="the single columns", typed="'sex,sex & race'"
    )
    accept: Annotated[dict[str, str], BeforeValidator(_reasons), _CODES] = key(
        {},
        "A reason for each [serious finding](gate.md#serious-findings) that may stand, by code.",
        typed="'proxy=Postcodes are public'",
    )
    allow_inconclusive: bool = key(False, "Exit 0 when the verdict is inconclusive.")

    if TYPE_CHECKING:

        def __getattr__(self, limit: str) -> Any: ...

    def metrics(self, stage: str | None = None) -> list[Metric]:
        """List the metrics whose limit is on. With a `stage`, list only those that it measures."""
        limited = [metric for metric in LIMITED if getattr(self, metric.key) is not False]
        return [metric for metric in limited if stage is None or metric.applies_to(stage)]

    @property
    def needs_scores(self) -> bool:
        """Whether one of its limits is on a metric of the model's scores."""
        return any(metric.needs_scores for metric in self.metrics())

    def is_advisory(self, metric: Metric) -> bool:
        """Return whether the metric's limit is "auto", which makes all its checks advisory."""
        return getattr(self, metric.key) == "auto"

    def limit(self, metric: Metric) -> Any:
        """Return the value of the metric's key, with "auto" replaced by its number."""
        return metric.auto_limit if self.is_advisory(metric) else getattr(self, metric.key)

    def threshold(self, metric: Metric, candidate: Candidate, setup: Setup) -> tuple[Metric, float]:
        """Return the metric that is judged for this limit, and the number that it is held to.

        These can depend on the candidate. `min_accuracy="majority"`, for one, compares a paired
        estimate of accuracy with the share of the commonest class.
        """
        judged = metric.judged_by(self.limit(metric), candidate)
        return judged, judged.threshold(self.limit(metric), setup, candidate)

    def targets(self) -> list[Metric]:
        """List the metrics that a search for the least ε aims at: those with a required limit."""
        return [m for m in self.metrics() if m.is_target and not self.is_advisory(m)]

    def most_epsilon(self, setup: Setup, requested: float | None = None) -> float:
        """Return the largest total ε that one of a person's collections may spend.

        A `requested` total lowers that. It also overrides the advisory limit, "auto".
        """
        limit = self.limit(TOTAL_EPSILON)
        is_free = limit is False or (requested and self.is_advisory(TOTAL_EPSILON))
        return min(requested or math.inf, math.inf if is_free else limit / setup.collections)

    def selectors(self, stage: str) -> dict[str, Any]:
        """Return the keys that select among a stage's candidates, with None where any will do."""
        epsilon = self.epsilon.get(stage) if isinstance(self.epsilon, dict) else self.epsilon
        return {key: getattr(self, key) for key in SELECTORS[stage]} | {"epsilon": epsilon}

    def selects(self, stage: str, choices: Mapping[str, str], epsilon: float) -> bool:
        """Return whether the selectors match a candidate with these `choices` and this ε."""
        wanted = self.selectors(stage)
        matches = all(wanted[key] in (None, choice) for key, choice in choices.items())
        return matches and math.isclose(wanted["epsilon"] or epsilon, epsilon)

    def judges(self, candidate: Candidate) -> bool:
        """Return whether the selectors match the candidate."""
        return self.selects(candidate.stage, candidate.choices, candidate.epsilon)

    def for_stage(self, inference: Inference | None) -> "Gate":
        """Return a gate that selects the plan, if a plan has replaced the standard mechanisms.

        The gate's `mechanism` and its ε for inference would otherwise name a candidate that is no
        longer audited. In any other case, this returns the gate as it is.
        """
        is_plan_alone = inference and inference.plan and not inference.audited(any_numeric=True)
        if not is_plan_alone or self.mechanism not in MECHANISMS:
            return self
        training = self.selectors("training")["epsilon"]
        epsilon = {"training": training} if training else None
        return self.model_copy(update={"mechanism": PLAN, "epsilon": epsilon})

    def unselective(self) -> "Gate":
        """Return a gate with the same limits and no selectors, which judges any candidate."""
        return self.model_copy(update=dict.fromkeys(SELECTOR_KEYS))
