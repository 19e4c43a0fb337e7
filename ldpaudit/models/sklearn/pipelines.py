"""Reading a model's structure through scikit-learn's pipelines, searches and other wrappers.

What scikit-learn's transformers do to a number that passes through them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from copy import copy
from enum import Enum, auto
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse, special
from sklearn import decomposition, impute, preprocessing
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import ColumnTransformer
from sklearn.feature_selection import SelectorMixin
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from sklearn.pipeline import FeatureUnion
from sklearn.utils.metaestimators import available_if

from ldpaudit.models.catboost import read as read_catboost
from ldpaudit.models.lightgbm import read as read_lightgbm
from ldpaudit.models.sklearn.parts import active_steps, is_library_pipeline, selected
from ldpaudit.models.sklearn.structure import read as read_sklearn
from ldpaudit.models.structure import (
    Link,
    Structure,
    Unreadable,
    apply,
    call_user_model,
    library_insides,
    read_member,
)
from ldpaudit.models.xgboost import read as read_xgboost
from ldpaudit.numerics import Floats


class Effect(Enum):
    """All but `MIXES` make each output from one input."""

    AFFINE = auto()
    MONOTONE = auto()
    BINS = auto()
    """Constant on each of some intervals, and different between them."""
    ENCODES = auto()
    """Looks the value up, which makes sense once it has been binned."""
    MIXES = auto()
    """Affine in several inputs."""


class Step(ABC):
    """A transformer from another library, which says itself what it does."""

    name: str
    effect: Effect | None = None
    branches: Sequence[tuple["Step", ...]] | None = None
    """The chains that all get its input, and whose outputs it lays side by side."""

    @abstractmethod
    def transform(self, rows: Any) -> Any: ...


def name_of(step: Any) -> str:
    return step.name if isinstance(step, Step) else type(step).__name__


_EFFECTS = {
    preprocessing.StandardScaler: Effect.AFFINE,
    preprocessing.RobustScaler: Effect.AFFINE,
    preprocessing.MinMaxScaler: Effect.AFFINE,
    preprocessing.MaxAbsScaler: Effect.AFFINE,
    impute.SimpleImputer: Effect.AFFINE,
    impute.MissingIndicator: Effect.AFFINE,
    preprocessing.PowerTransformer: Effect.MONOTONE,
    preprocessing.QuantileTransformer: Effect.MONOTONE,
    preprocessing.KBinsDiscretizer: Effect.BINS,
    preprocessing.Binarizer: Effect.BINS,
    preprocessing.OneHotEncoder: Effect.ENCODES,
    preprocessing.OrdinalEncoder: Effect.ENCODES,
    preprocessing.TargetEncoder: Effect.ENCODES,
    decomposition.PCA: Effect.MIXES,
    decomposition.TruncatedSVD: Effect.MIXES,
}
_MONOTONE_FUNCTIONS = (
    *(np.log, np.log1p, np.log2, np.log10, np.sqrt, np.cbrt, np.exp, np.expm1, np.exp2),
    *(np.tanh, np.arctan, np.arcsinh, np.negative, special.expit, special.logit),
)


def effect(step: Any) -> Effect | None:
    """None for a step that is not understood."""
    if isinstance(step, Step):
        return step.effect
    if type(step) is preprocessing.FunctionTransformer:
        if step.func is None:
            return Effect.AFFINE
        monotone = not step.kw_args and any(step.func is known for known in _MONOTONE_FUNCTIONS)
        return Effect.MONOTONE if monotone else None
    if isinstance(step, SelectorMixin) and type(step).__module__.startswith("sklearn."):
        return Effect.AFFINE
    if not pd.isna(getattr(step, "missing_values", None)):
        return None  # One number stands for "missing", and is sent elsewhere.
    found = _EFFECTS.get(type(step))
    return Effect.MONOTONE if found is Effect.AFFINE and getattr(step, "clip", False) else found


def chain(step: Any) -> tuple[Any, ...] | None:
    """The steps that a container applies one after another."""
    if isinstance(step, tuple):
        return step
    if step == "passthrough":
        return ()
    if type(step) is FrozenEstimator:
        return (step.estimator,)
    return active_steps(step.steps) if is_library_pipeline(step) else None


@library_insides()
def branches(step: Any) -> list[tuple[Any, Callable[[Any], Any]]] | None:
    """The steps that a container applies side by side, each with how it picks its input."""
    parts: list[tuple[Any, Any]]
    if isinstance(step, Step) and step.branches:
        parts = [(part, slice(None)) for part in step.branches]
    elif type(step) is FeatureUnion:
        parts = [(part, slice(None)) for _, part in step.transformer_list]
    elif type(step) is ColumnTransformer:
        parts = [(part, columns) for _, part, columns in step.transformers_]
    else:
        return None
    return [(part, partial(_pick, selection=columns)) for part, columns in parts if part != "drop"]


def _pick(rows: Any, selection: Any) -> Any:
    if isinstance(selection, slice) and selection == slice(None):
        return rows
    is_frame = isinstance(rows, pd.DataFrame)
    if not (is_frame or sparse.issparse(rows) or isinstance(rows, np.ndarray)):
        raise Unreadable(f"a step takes a {type(rows).__name__}, which is not understood")
    names = [str(name) for name in (rows.columns if is_frame else range(rows.shape[1]))]
    positions = [names.index(name) for name in selected(selection, names)]
    chosen = positions[0] if np.isscalar(selection) else positions
    if is_frame:
        return rows.iloc[:, chosen]
    return (rows.tocsr() if sparse.issparse(rows) else rows)[:, chosen]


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
        found, actual = link(scorer.scores(rows)), call_user_model(model.predict_proba, rows)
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
        dtype = (
            call_user_model(inner.predict_proba, rows).dtype
            if "predict_proba" in responses
            else float
        )
        fold.estimator = _FromScores(inner, responses, dtype)
        folds.append(fold)
        members.append(member := inside.members[0])
        # A response that is not understood shows now, and not in the middle of the analysis.
        fold.predict_proba(member.scorer.scores(apply(member.steps, sample)))
    if len({type(member.scorer) for member in members}) > 1:
        raise Unreadable("the calibrated models are of different kinds")

    def probabilities(scores: Sequence[Floats]) -> Floats:
        pairs = zip(folds, scores, strict=True)
        return np.mean(
            [call_user_model(fold.predict_proba, values) for fold, values in pairs], axis=0
        )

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
