"""The setting `threshold`: checking that a model can take it, and recording it in a plan.

A threshold is part of the decision that is audited. A plan keeps what matters to one decision, so
it records the threshold that it was made under, beside the model's hash.
"""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from ldpaudit.data.columns import as_text, positive_class
from ldpaudit.errors import InputError
from ldpaudit.models import Model, ScoreKind, Threshold
from ldpaudit.models.base import UNUSABLE_SCORES
from ldpaudit.models.sklearn import score_kind_of
from ldpaudit.plans.plan import Origin
from ldpaudit.schema.findings import Finding, FindingKind

_REPLACED = FindingKind(
    "threshold_replaced",
    "The model holds a threshold, and the audit used the setting `threshold` in its place",
    "warning",
    "The model holds a decision threshold, but the audit cut its probabilities at threshold = "
    "{threshold}. If the model is served by its `predict`, leave `threshold` out.",
)
_OTHER_THRESHOLD = FindingKind(
    "plan_for_other_threshold",
    "The plan was made under another `threshold`, or for another positive class",
    "warning",
    "The plan was made for {made_for}, and is audited here for {audited}. The figures are right "
    "for this decision, but a plan that is designed for it may need less ε.",
)


def with_threshold(model: Model, value: float, positive: int | None) -> Model:
    """Return the model that decides by this threshold, or raise if it has no such probability."""
    if model.score_kind is not ScoreKind.PROBABILITIES:
        gives = "scores that are not probabilities" if model.score_kind else "labels alone"
        causes = [f.message for f in model.findings if f.code == UNUSABLE_SCORES.code]
        raise InputError(
            f"threshold: it applies to a probability, but the {model.description} gives {gives}. "
            "Give a model with probabilities, such as a calibrated one, or leave `threshold` out.",
            *causes,
        )
    if (count := len(model.scored_classes or ())) != 2:
        raise InputError(
            f"threshold: it chooses between two classes, and the model has {count}. Leave it out, "
            "and give a function from a DataFrame to labels that makes your decision."
        )
    if model.recipe and score_kind_of(model.recipe.estimator) is not ScoreKind.PROBABILITIES:
        raise InputError(
            "threshold: it applies to retrained copies too, but the recipe has no `predict_proba`. "
            "Give a recipe that has, or leave `threshold` out."
        )
    findings = [_REPLACED(threshold=value)] if model.holds_threshold() else []
    threshold = Threshold(value, 1 if positive is None else positive)
    return model.with_findings(findings).replace(threshold=threshold)


def threshold_record(model: Model) -> dict[str, Any]:
    """Return the keys of a plan's provenance that state the threshold. Without one, it has none."""
    if not (model.threshold and model.scored_classes):
        return {}
    positive = as_text(model.scored_classes[model.threshold.positive])
    return {"threshold": model.threshold.value, "positive": positive}


def with_recorded_threshold(
    model: Model, origin: Origin, frame: pd.DataFrame, classes: list[Any] | None
) -> Model:
    """Return the model that decides by the threshold in a plan's provenance, if that has one."""
    if "threshold" not in (record := origin.model_extra or {}):
        return model
    value, positive = record["threshold"], record.get("positive")
    if not (isinstance(value, float | int) and 0 <= value <= 1):
        raise InputError(f"The plan's threshold is {value!r:.40}. Give the plan as it was written.")
    if classes is None:  # It gives labels alone, which `with_threshold` refuses.
        return with_threshold(model, value, None)
    model = model.with_scores(frame, classes)
    return with_threshold(model, value, positive_class(positive, {}, classes))


def threshold_findings(origin: Origin, model: Model) -> Iterator[Finding]:
    """Yield a finding if the audit made this plan under another threshold than the model has."""
    made_for, audited = _in_words(origin.model_extra or {}), _in_words(threshold_record(model))
    if origin.made_by and made_for != audited:
        yield _OTHER_THRESHOLD(made_for=made_for, audited=audited)


def check_same_threshold(origin: Origin, model: Model) -> None:
    """Refuse to audit a plan that asks under another threshold than its `ask` would follow."""
    made_for, audited = _in_words(origin.model_extra or {}), _in_words(threshold_record(model))
    if made_for != audited:
        raise InputError(
            f"The plan writes its questions for {made_for}, and the audit is for {audited}. Set "
            "`threshold` and `positive` as the plan has them, or design another plan."
        )


def _in_words(record: dict[str, Any]) -> str:
    if "threshold" not in record:
        return "the model's `predict`"
    return f"a threshold of {record['threshold']} on the class {record.get('positive')}"
