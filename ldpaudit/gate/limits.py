"""`Gate`: the limits that an audit must meet, and which candidates they apply to.

The limits are not listed here. Each metric in the catalogue that has a `key` becomes a keyword of
`Gate`, with the type, default and description that the metric declares.

A gate may select a candidate that is not audited, or limit a metric that nothing measures. The
`Scope` of an audit is known from its settings alone, so `check_gate` reports such mistakes before
any long work starts.
"""

import json
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.resources import files
from itertools import product
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import BeforeValidator, GetPydanticSchema, create_model

from ldpaudit.data.groups import columns_of
from ldpaudit.errors import InputError, listing, suggestion
from ldpaudit.mechanisms import MECHANISMS
from ldpaudit.mechanisms.base import check_epsilon
from ldpaudit.mechanisms.rule_set import PLAN, plan_epsilon
from ldpaudit.metrics.catalogue.privacy import TOTAL_EPSILON
from ldpaudit.metrics.metric import Metric
from ldpaudit.metrics.registry import LIMITED
from ldpaudit.schema import options
from ldpaudit.schema.candidates import Candidate, StageName
from ldpaudit.schema.findings import KINDS
from ldpaudit.schema.options import Epsilon, Groups, Options, Serve, Setting, describing, key
from ldpaudit.schema.result import Setup, Skipped
from ldpaudit.schema.settings import Inference, Training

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
    """List the findings' codes in the JSON Schema, for editors and for `check_gate`."""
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

    def judges_questions(self, inference: Inference) -> bool:
        """Return whether it selects a plan that asks, which has no scores for a limit to judge."""
        if not (inference.enabled and inference.plan and inference.plan.questions):
            return False
        return self.selects("inference", {"mechanism": PLAN}, plan_epsilon(inference.plan))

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


_Choice = tuple[Mapping[str, str], float]
"""What the gate selects a candidate by: its `choices` and its ε."""
_MOST_SCORED = 4


def settle_stages(
    inference: Inference | None, training: Training | None, *, any_private: bool, has_train: bool
) -> tuple[Inference, Training, list[Skipped]]:
    """Fill in the stages' defaults that depend on the data, and list the stages that won't run."""
    reasons = dict.fromkeys(SELECTORS, "it is turned off")
    if training is None:
        reasons["training"] = "no training set was given"
    inference, training = inference or Inference(), training or Training(enabled=has_train)
    if not any_private:
        if problems := list(_needing_a_private_column(inference, training)):
            raise InputError(*problems)
        reasons["inference"] = "no private column is named, so only the label is randomised"
        inference = inference.model_copy(update={"enabled": False})
        training = training.model_copy(update={"settings": ("labels",)})
    enabled = {"inference": inference.enabled, "training": training.enabled}
    skipped = [Skipped(stage=s, reason=reason) for s, reason in reasons.items() if not enabled[s]]
    return inference, training, skipped


def _needing_a_private_column(inference: Inference, training: Training) -> Iterator[str]:
    """Report the settings that make no sense in an audit that randomises only the label."""
    cause = "no private column is named"
    if inference.enabled and inference.model_fields_set:
        yield f"Inference is asked for, but {cause}. Declare one, or leave its settings out."
    more = [setting for setting in training.settings if setting != "labels"]
    if training.enabled and more and "settings" in training.model_fields_set:
        effect = f"there is nothing for {listing(more)} to randomise beside the label"
        yield f"settings: {cause}, so {effect}. Declare one, or use `labels`."
    if training.enabled and (training.plan or "private" in (training.serve or ())):
        key = "plan" if training.plan else "serve"
        yield f"{key}: {cause}, so no input is randomised. Declare one, or leave this key out."


def _inference_choices(options: Inference, any_numeric: bool) -> Iterator[_Choice]:
    for kind, epsilon in product(options.audited(any_numeric=any_numeric), options.epsilons):
        yield {"mechanism": kind.name}, epsilon
    if options.plan:
        yield {"mechanism": PLAN}, plan_epsilon(options.plan)


def _training_choices(options: Training, any_numeric: bool, both: bool) -> Iterator[_Choice]:
    """List the training candidates. `both` says whether the inference stage runs too."""
    for setting in options.settings:
        served = options.served(setting, with_inference=both)
        names = [kind.name for kind in options.audited(setting, any_numeric=any_numeric)]
        pairs = list(product(names, options.epsilons))
        if plan := options.plan_in(setting):
            epsilons = options.epsilons if setting == "both" else [plan_epsilon(plan)]
            pairs += product([PLAN], epsilons)
        for serve, (name, epsilon) in product(served, pairs):
            yield {"setting": setting, "training_mechanism": name, "serve": serve}, epsilon


@dataclass(frozen=True)
class Scope:
    """The candidates and groupings of an audit, and the settings that some limits depend on."""

    candidates: Mapping[str, Sequence[_Choice]]
    """For each stage that runs."""
    groupings: Sequence[Sequence[str]]
    has_positive: bool
    runs: int = 0
    confidence: float = 0.0
    codes: Collection[str] = ()
    """The codes that a stored result has, which may be those of another release."""
    why_no_scores: str | None = None
    """Why the metrics of scores cannot be measured, if that is known."""

    @classmethod
    def of(cls, inference: Inference, training: Training, any_numeric: bool, **fields: Any) -> Self:
        """Work out the candidates and the runs of these stages. `fields` are the other fields."""
        candidates = {}
        if both := inference.enabled:
            candidates["inference"] = list(_inference_choices(inference, any_numeric))
        if training.enabled:
            candidates["training"] = list(_training_choices(training, any_numeric, both))
        if not candidates:
            raise InputError("Neither stage would run. Enable inference, or give a training set.")
        return cls(candidates, runs=training.runs, **fields)


def scoring_gate(gate: Gate, scope: Scope) -> Gate | None:
    """Return a gate that selects the candidates whose scores are measured, or None for none.

    Scores cost further predictions. A limit on them needs every candidate's, since the advice
    judges them all. Otherwise a sweep is spared that cost, unless the gate selects a few from it.
    """
    if gate.needs_scores:
        return gate.unselective()
    judged = sum(gate.selects(stage, *c) for stage, each in scope.candidates.items() for c in each)
    return gate if judged <= _MOST_SCORED else None


def binding_groupings(gate: Gate, groupings: Sequence[Sequence[str]]) -> set[frozenset[str]]:
    """Return the columns of each grouping whose checks are required, and not only advisory.

    Those are the groupings that the gate names. By default they are the single columns or, if
    there are none, the crossings.
    """
    audited = {" & ".join(columns): frozenset(columns) for columns in groupings}
    if gate.groups is None:
        return {columns for columns in audited.values() if len(columns) == 1} or {*audited.values()}
    return {audited.get(str(spec)) or frozenset(columns_of(spec)) for spec in gate.groups}


def check_gate(gate: Gate, scope: Scope) -> None:
    """Raise one `InputError` for everything in the gate that the audit cannot answer."""
    problems = [*_unmatched(gate, scope), *_unanswerable(gate, scope), *_misspelt(gate, scope)]
    if problems:
        raise InputError(*problems)


def check_limits(gate: Gate, groupings: Sequence[Sequence[str]], **fields: Any) -> None:
    """Check a gate for designing a plan, which uses the limits of inference and no selectors.

    `fields` are those of `Scope`.
    """
    limits = gate.unselective().model_copy(update={"max_runs_over_limit": False})
    check_gate(limits, Scope({"inference": [({}, 1.0)]}, groupings, **fields))


def _misspelt(gate: Gate, scope: Scope) -> Iterator[str]:
    """Report each code in `accept` that no finding has.

    `KINDS` lacks the findings of modules that are not imported, and some of those need a model
    library. The shipped JSON Schema lists them all.
    """
    for code in gate.accept:
        schema = json.loads((files("ldpaudit") / "schemas/config.schema.json").read_bytes())
        shipped = schema["properties"]["gate"]["properties"]["accept"]["propertyNames"]["enum"]
        if code not in (codes := sorted({*shipped, *KINDS, *scope.codes})):
            yield f"accept: no finding has the code {code!r}. {suggestion(code, codes)}"


def _unmatched(gate: Gate, scope: Scope) -> Iterator[str]:
    """Report each selector that matches no candidate, and each grouping that is not audited."""
    for stage, candidates in scope.candidates.items():
        if not any(gate.selects(stage, *candidate) for candidate in candidates):
            wanted = {k: f"{k} = {v!r}" for k, v in gate.selectors(stage).items() if v is not None}
            first, *others = keys = SELECTORS[stage]
            values = {key: listing(dict.fromkeys(c[key] for c, _ in candidates)) for key in keys}
            more = "".join(f", with {key} {values[key]}" for key in others if key in wanted)
            epsilons = listing(dict.fromkeys(epsilon for _, epsilon in candidates))
            problem = f"The gate's {' and '.join(wanted.values())} matches no {stage} candidate."
            offer = f"That stage has the {first}s {values[first]} at epsilons {epsilons}{more}."
            yield f"{problem} {offer} Select among them, or audit more."
    for name in ("training_mechanism", "serve"):
        if getattr(gate, name) and "training" not in scope.candidates:
            yield f"The gate's {name} needs the training stage. Run it, or drop the key."
    audited = {frozenset(columns) for columns in scope.groupings}
    for columns in sorted(map(sorted, binding_groupings(gate, scope.groupings) - audited)):
        remedy = "Add it to the data's `groups`."
        yield f"The gate's groups name {' & '.join(columns)!r}, which is not audited. {remedy}"


def _unanswerable(gate: Gate, scope: Scope) -> Iterator[str]:
    """Report each limit whose metric is not measured, or that the runs could never meet."""
    for metric in gate.metrics():
        if not any(map(metric.applies_to, scope.candidates)):
            stages = " or ".join(metric.stages or ())
            yield f"The gate's {metric.key} needs the {stages} stage. Run it, or drop the limit."
        if metric.needs_positive and not scope.has_positive:
            yield f"The gate's {metric.key} needs `positive`. Name the class that is a selection."
        if metric.needs_scores and scope.why_no_scores:
            yield f"The gate's {metric.key} cannot be judged: {scope.why_no_scores} Or drop it."
    limit = gate.max_runs_over_limit
    if limit is False or "training" not in scope.candidates:
        return
    if gate.max_disparity is False:
        yield "The gate's max_runs_over_limit counts the runs over max_disparity. Set that too."
    elif limit == 0:
        yield "No number of runs can show max_runs_over_limit = 0. Give a share such as 0.2."
    elif limit < 1:
        # With no run over the limit, the share's upper limit is 1 - alpha^(1 / runs).
        needed = math.ceil(math.log((1 - scope.confidence) / 2) / math.log1p(-limit))
        if scope.runs < needed:
            problem = f"max_runs_over_limit = {limit:g} cannot be met with {scope.runs} runs"
            yield f"The gate's {problem}. Set `runs` to at least {needed}, or raise the limit."
