"""Reading a model's structure through scikit-learn's pipelines, searches and other wrappers."""

from collections.abc import Sequence
from copy import copy
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.calibration import CalibratedClassifierCV
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from sklearn.utils.metaestimators import available_if

from ldpaudit.arrays import Floats
from ldpaudit.models.catboost.structure import read as read_catboost
from ldpaudit.models.lightgbm.structure import read as read_lightgbm
from ldpaudit.models.sklearn.parts import active_steps, is_library_pipeline
from ldpaudit.models.sklearn.structure import read as read_sklearn
from ldpaudit.models.structure import (
    Link,
    Structure,
    Unreadable,
    apply,
    foreign,
    library_insides,
    read_member,
)
from ldpaudit.models.xgboost.structure import read as read_xgboost

_READERS = {
    "sklearn": read_sklearn,
    "lightgbm": read_lightgbm,
    "xgboost": read_xgboost,
    "catboost": read_catboost,
}


@library_insides()
def read_structure(model: Any, sample: Any) -> Structure:
    """`sample` is a few rows as the model takes them."""
    return _read(model, sample, ())[0]


def _read(model: Any, sample: Any, steps: tuple[Any, ...]) -> tuple[Structure, dict[str, Link]]:
    """With its `predict_proba` and `decision_function`, where they are understood."""
    kind = type(model)
    if is_library_pipeline(model):
        return _read(model.steps[-1][1], sample, steps + active_steps(model.steps[:-1]))
    if kind is FrozenEstimator:
        return _read(model.estimator, sample, steps)
    if kind.__module__.startswith("sklearn.") and hasattr(model, "best_estimator_"):
        return _read(model.best_estimator_, sample, steps)
    if kind is CalibratedClassifierCV:
        structure = _calibrated(model, sample, steps)
        return structure, {"predict_proba": structure.merits}
    if kind in (FixedThresholdClassifier, TunedThresholdClassifierCV):
        return _thresholded(model, sample, steps)
    structure = read_member(_READERS, model, sample, steps)
    scorer = structure.members[0].scorer
    link = scorer.probabilities
    responses: dict[str, Link] = {} if scorer.votes else {"decision_function": lambda own: own[0]}
    if link and hasattr(model, "predict_proba"):
        rows = apply(steps, sample)
        found, actual = link(scorer.scores(rows)), foreign(model.predict_proba, rows)
        if scorer.votes or np.allclose(found, actual, rtol=0, atol=1e-6):
            responses["predict_proba"] = lambda scores: link(scores[0])
    return structure, responses


def _response(model: Any, responses: dict[str, Link], methods: Sequence[str]) -> tuple[str, Link]:
    """The first of the methods that the model has, as scikit-learn's wrappers choose it."""
    method = next(name for name in methods if hasattr(model, name))
    if method not in responses:
        raise Unreadable(f"the {method} of {type(model).__name__} is not understood")
    return method, responses[method]


class _FromScores(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """Answers as `model` does, but from its scores in the place of its rows."""

    def __init__(self, model: Any, responses: dict[str, Link], dtype: Any) -> None:
        self.model, self.responses, self.dtype = model, responses, dtype
        self.classes_ = model.classes_

    def _answer(self, method: str, scores: Floats) -> Floats:
        return _response(self.model, self.responses, [method])[1]([scores])

    @available_if(lambda self: hasattr(self.model, "predict_proba"))  # type: ignore[untyped-decorator]
    def predict_proba(self, scores: Floats) -> Floats:
        return self._answer("predict_proba", scores).astype(self.dtype, copy=False)

    @available_if(lambda self: hasattr(self.model, "decision_function"))  # type: ignore[untyped-decorator]
    def decision_function(self, scores: Floats) -> Floats:
        values = self._answer("decision_function", scores)
        return values[:, 0] if values.shape[1] == 1 else values


def _calibrated(model: Any, sample: Any, steps: tuple[Any, ...]) -> Structure:
    """Versions differ in which response they calibrate, and on what scale. So each fold's own
    `predict_proba` does the work, around a stand-in for its estimator."""
    rows, folds, members = apply(steps, sample), [], []
    for fold in map(copy, model.calibrated_classifiers_):
        inner = fold.estimator
        inside, responses = _read(inner, sample, steps)
        if list(inner.classes_) != list(model.classes_) or not inside.plain:
            raise Unreadable("a calibrated model lacks a class, or is itself a wrapper")
        # Probabilities are clipped to their own precision before they become log-odds.
        dtype = foreign(inner.predict_proba, rows).dtype if "predict_proba" in responses else float
        fold.estimator = _FromScores(inner, responses, dtype)
        folds.append(fold)
        members.append(member := inside.members[0])
        # A response that is not understood shows now, and not in the middle of the analysis.
        fold.predict_proba(member.scorer.scores(apply(member.steps, sample)))
    if len({type(member.scorer) for member in members}) > 1:
        raise Unreadable("the calibrated models are of different kinds")

    def probabilities(scores: Sequence[Floats]) -> Floats:
        pairs = zip(folds, scores, strict=True)
        return np.mean([foreign(fold.predict_proba, values) for fold, values in pairs], axis=0)

    return Structure(tuple(members), probabilities)


def _thresholded(
    model: Any, sample: Any, steps: tuple[Any, ...]
) -> tuple[Structure, dict[str, Link]]:
    inner, wanted = getattr(model, "estimator_", model.estimator), model.response_method
    inside, responses = _read(inner, sample, steps)
    methods = ["predict_proba", "decision_function"] if wanted == "auto" else [wanted]
    method, response = _response(inner, responses, methods)
    if type(model) is FixedThresholdClassifier:
        threshold, positive = model.threshold, model.pos_label
    else:
        threshold, positive = model.best_threshold_, model._curve_scorer._get_pos_label()
    if threshold == "auto":
        threshold = 0.5 if method == "predict_proba" else 0.0
    chosen = 1 if positive is None else list(inner.classes_).index(positive)

    def merits(scores: Sequence[Floats]) -> Floats:
        values = response(scores)
        own = values[:, chosen] if method == "predict_proba" else values[:, 0] * (2 * chosen - 1)
        # Reaching the threshold is enough.
        both = np.full((len(own), 2), np.nextafter(float(threshold), -np.inf))
        both[:, chosen] = own
        return both

    return Structure(inside.members, merits), responses
