"""What an audit will cover, and whether a gate can judge that.

A gate may select a candidate that is not audited, or limit a metric that nothing measures. The
scope is known from the settings alone, so such mistakes are reported before any long work starts.
"""

import json
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from itertools import product
from typing import Any, Self

from ldpaudit.data.groups import columns_of
from ldpaudit.errors import InputError, listing, suggestion
from ldpaudit.gate.limits import SELECTORS, Gate
from ldpaudit.mechanisms.plans import PLAN, plan_epsilon
from ldpaudit.schema.findings import KINDS
from ldpaudit.schema.result import Skipped
from ldpaudit.schema.settings import Inference, Training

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


def judges_questions(gate: Gate, inference: Inference) -> bool:
    """Whether the gate selects a plan that asks, which has no scores for a limit to judge."""
    if not (inference.enabled and inference.plan and inference.plan.questions):
        return False
    return gate.selects("inference", {"mechanism": PLAN}, plan_epsilon(inference.plan))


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
    for key in ("training_mechanism", "serve"):
        if getattr(gate, key) and "training" not in scope.candidates:
            yield f"The gate's {key} needs the training stage. Run it, or drop the key."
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
