"""Which candidates and groupings a gate judges, and whether it can judge them at all."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Self

from ldpaudit.data.groups import columns_of
from ldpaudit.errors import InputError, listing
from ldpaudit.gate.limits import SELECTORS, Gate
from ldpaudit.plans.rule import PLAN, plan_epsilon
from ldpaudit.schema.candidates import Stage
from ldpaudit.schema.result import Skipped
from ldpaudit.schema.settings import Inference, Training

_Choice = tuple[Mapping[str, str], float]
"""What the gate selects a candidate by: its `choices` and its ε."""


def settle_stages(
    inference: Inference | None, training: Training | None, *, any_private: bool, has_train: bool
) -> tuple[Inference, Training, list[Skipped]]:
    """The stages with the defaults that depend on the data, and why any is left out."""
    reasons: dict[Stage, str] = {
        "inference": "it is turned off",
        "training": "it is turned off" if training else "no training set was given",
    }
    inference, training = inference or Inference(), training or Training(enabled=has_train)
    if not any_private:
        _check_labels_only(inference, training)
        reasons["inference"] = "no private column is named, so only the label is randomised"
        inference = inference.model_copy(update={"enabled": False})
        training = training.model_copy(update={"settings": ("labels",)})
    enabled = {"inference": inference.enabled, "training": training.enabled}
    skipped = [Skipped(stage=s, reason=reason) for s, reason in reasons.items() if not enabled[s]]
    return inference, training, skipped


def _check_labels_only(inference: Inference, training: Training) -> None:
    problems = []
    if inference.enabled and inference.model_fields_set:
        problems.append(
            "Inference is asked for, but no private column is named. Declare one, or leave the "
            "inference settings out."
        )
    more = [setting for setting in training.settings if setting != "labels"]
    if training.enabled and more and "settings" in training.model_fields_set:
        problems.append(
            f"settings: no private column is named, so there is nothing for {listing(more)} to "
            "randomise beside the label. Declare one, or use `labels`."
        )
    if training.enabled and (training.plan or "private" in (training.serve or ())):
        problems.append(
            f"{'plan' if training.plan else 'serve'}: no private column is named, so no input is "
            "randomised. Declare one, or leave this key out."
        )
    if problems:
        raise InputError(*problems)


def _inference_choices(options: Inference, any_numeric: bool) -> Iterator[_Choice]:
    for kind, epsilon in product(options.audited(any_numeric=any_numeric), options.epsilons):
        yield {"mechanism": kind.name}, epsilon
    if options.plan:
        yield {"mechanism": PLAN}, plan_epsilon(options.plan)


def _training_choices(
    options: Training, any_numeric: bool, with_inference: bool
) -> Iterator[_Choice]:
    for setting in options.settings:
        served = options.served(setting, with_inference=with_inference)
        names = [kind.name for kind in options.audited(setting, any_numeric=any_numeric)]
        pairs = list(product(names, options.epsilons))
        if plan := options.plan_in(setting):
            epsilons = options.epsilons if setting == "both" else [plan_epsilon(plan)]
            pairs += product([PLAN], epsilons)
        for serve, (name, epsilon) in product(served, pairs):
            yield {"setting": setting, "training_mechanism": name, "serve": serve}, epsilon


@dataclass(frozen=True)
class Scope:
    """What an audit covers. It is known before any work, so a gate's faults come out early."""

    candidates: Mapping[str, Sequence[_Choice]]
    """For each stage that runs."""
    groupings: Sequence[Sequence[str]]
    has_positive: bool
    runs: int
    confidence: float

    @classmethod
    def of(
        cls,
        inference: Inference,
        training: Training,
        *,
        any_numeric: bool,
        groupings: Sequence[Sequence[str]],
        has_positive: bool,
        confidence: float,
    ) -> Self:
        if not inference.enabled and not training.enabled:
            raise InputError(
                "Neither stage would run. Enable inference, or train on a training set."
            )
        candidates = {}
        if inference.enabled:
            candidates["inference"] = list(_inference_choices(inference, any_numeric))
        if training.enabled:
            candidates["training"] = list(
                _training_choices(training, any_numeric, inference.enabled)
            )
        return cls(
            candidates=candidates,
            groupings=groupings,
            has_positive=has_positive,
            runs=training.runs,
            confidence=confidence,
        )


def binding_groupings(gate: Gate, groupings: Sequence[Sequence[str]]) -> set[frozenset[str]]:
    """Those that the gate names; else the single columns; else, with none, the crossings."""
    audited = {frozenset(columns) for columns in groupings}
    if gate.groups is None:
        return {columns for columns in audited if len(columns) == 1} or audited
    by_name = {" & ".join(columns): frozenset(columns) for columns in groupings}
    return {
        by_name[spec] if spec in by_name else frozenset(columns_of(spec)) for spec in gate.groups
    }


def check_gate(gate: Gate, scope: Scope) -> None:
    if problems := [*_unmatched(gate, scope), *_unanswerable(gate, scope)]:
        raise InputError(*problems)


def check_limits(gate: Gate, groupings: Sequence[Sequence[str]], *, has_positive: bool) -> None:
    """For a design, which follows the limits of inference and has no use for the selectors."""
    limits = gate.unselective().model_copy(update={"max_runs_over_limit": False})
    scope = Scope({"inference": [({}, 1.0)]}, groupings, has_positive, runs=0, confidence=0.0)
    check_gate(limits, scope)


def _unmatched(gate: Gate, scope: Scope) -> Iterator[str]:
    for stage, candidates in scope.candidates.items():
        if not any(gate.selects(stage, *candidate) for candidate in candidates):
            given = {k: v for k, v in gate.selectors(stage).items() if v is not None}
            first, *others = SELECTORS[stage]
            found = {
                k: listing(dict.fromkeys(c[k] for c, _ in candidates)) for k in SELECTORS[stage]
            }
            more = "".join(f", with {key} {found[key]}" for key in others if key in given)
            yield (
                f"The gate's {' and '.join(f'{k} = {v!r}' for k, v in given.items())} "
                f"matches no {stage} candidate. That stage has the {first}s {found[first]} at "
                f"epsilons {listing(dict.fromkeys(e for _, e in candidates))}{more}. Select among "
                "them, or audit more."
            )
    for key in ("training_mechanism", "serve"):
        if getattr(gate, key) and "training" not in scope.candidates:
            yield f"The gate's {key} needs the training stage. Run it, or drop the key."
    audited = {frozenset(columns) for columns in scope.groupings}
    for columns in sorted(map(sorted, binding_groupings(gate, scope.groupings) - audited)):
        yield (
            f"The gate's groups name {' & '.join(columns)!r}, which is not audited. Add it to "
            "the data's `groups`."
        )


def _unanswerable(gate: Gate, scope: Scope) -> Iterator[str]:
    for figure in gate.figures():
        if not any(map(figure.applies_to, scope.candidates)):
            stages = " or ".join(figure.stages or ())
            yield f"The gate's {figure.key} needs the {stages} stage. Run it, or drop the limit."
        if figure.needs_positive and not scope.has_positive:
            yield f"The gate's {figure.key} needs `positive`. Name the class that is a selection."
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
            yield (
                f"The gate's max_runs_over_limit = {limit:g} cannot be met with {scope.runs} runs. "
                f"Set `runs` to at least {needed}, or raise the limit."
            )
