"""The adapter for scikit-learn's estimators and pipelines, and for anything with their `predict`.

That includes the classifiers of LightGBM, XGBoost, CatBoost and skorch, alone or inside a pipeline.
The user's `recipe` is here too, as it is always such an estimator. `parts` looks inside a fitted
estimator, `refit` trains copies of it, and `structure` and `pipelines` read it for exact methods.

Probabilities come from `predict_proba`. Without that method, `decision_function` gives scores that
only rank. An estimator has labels alone if it has neither, if it is an `SVC` that scores pairs of
classes, if its objective is `binary:hinge`, or if it is a subclass that overrides `predict` alone.
"""

import inspect
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, is_regressor
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted

from ldpaudit.data.columns import Vocabulary, plain
from ldpaudit.data.tables import Layout
from ldpaudit.errors import InputError, describe
from ldpaudit.models import catboost, lightgbm, user_code, xgboost
from ldpaudit.models.base import Model, ScoreKind, as_array, library_class, margins_by_class
from ldpaudit.models.sklearn import parts, refit
from ldpaudit.models.sklearn.structure import read_structure
from ldpaudit.models.structure import Structure
from ldpaudit.models.torch.adapter import TorchModel
from ldpaudit.numerics import Array
from ldpaudit.schema.findings import FindingKind

_LIBRARIES = ("sklearn", "lightgbm", "xgboost")
"""Their classes keep scikit-learn's conventions, which a user's class need not."""
_SCORING_LIBRARIES = (*_LIBRARIES, "catboost", "imblearn", "skorch")
_USERS_RECIPE = FindingKind.info(
    "own_recipe",
    "Retraining follows the recipe, which the audit cannot compare with the model",
    "Retrained models come from the recipe {recipe}. The audit cannot check it against the model.",
)


class EstimatorModel(Model):
    """A fitted estimator, which error messages call `noun`.

    `names` are the labels of an estimator that knows its classes only by position.
    """

    def __init__(self, original: Any, names: Array | None = None, noun: str = "model") -> None:
        last = parts.last_step(original)
        description = ("" if last is original else "Pipeline ending in ") + type(last).__name__
        subject = f"The {noun} {description}"
        if isinstance(original, BaseEstimator) and is_regressor(original):
            raise InputError(f"{subject} is a regressor. Give a classifier.")
        if not _may_be_fitted(original):
            raise InputError(f"{subject} is not fitted. Call its `fit` first.")
        if parts.holds_randomiser(original):
            remedy = "Give it as it is served, without that step: `pipeline[1:]` if it is first."
            raise InputError(f"{subject} holds a Randomiser, so rows get noise twice. {remedy}")
        self._first = first = parts.first_estimator(original)
        count = getattr(first, "n_features_in_", None)
        if catboost.is_estimator(first):  # Its `n_features_in_` is 0 once it has been reloaded.
            count = len(first.feature_names_ or []) or None
        super().__init__(original, description, count)
        self.reads_by_position |= parts.is_skorch(first)
        self._class_names = names
        if parts.is_skorch(last) and getattr(last, "classes", None) is not None:
            self._class_names = np.asarray(last.classes)  # Its `predict` gives positions.
        is_unnamed = count is not None and self.input_names([]) is None
        has_categories = getattr(getattr(first, "booster_", None), "pandas_categorical", None)
        self._takes_array = is_unnamed and library_class(first, *_LIBRARIES) and not has_categories

    def libraries(self) -> list[str]:
        inner = [part for part in parts.parts(self.original) if hasattr(part, "fit")]
        return super().libraries() + [type(part).__module__.partition(".")[0] for part in inner]

    def input_names(self, columns: Sequence[str]) -> list[str] | None:
        if parts.is_lightgbm(self._first):
            return lightgbm.input_names(self._first.booster_, columns) or self.signature
        if catboost.is_estimator(self._first):
            return catboost.input_names(self._first, columns) or self.signature
        for part in (self.original, self._first):
            if (names := getattr(part, "feature_names_in_", None)) is not None:
                return [str(name) for name in names]
        return self.signature

    def holds_threshold(self) -> bool:
        if catboost.is_estimator(last := parts.last_step(self.original)):
            return bool(last.get_probability_threshold() != 0.5)
        return type(last).__name__ in parts.THRESHOLDED

    def dropped_inputs(self, columns: list[str]) -> set[str]:
        return parts.dropped(self.original, columns)

    def vocabularies(self, frame: pd.DataFrame) -> dict[str, Vocabulary]:
        return dict(parts.vocabularies(self.original, frame))

    def category_lists(self) -> list[Vocabulary]:
        return list(parts.category_lists(self.original, set()))

    def classes(self, frame: pd.DataFrame) -> list[Any] | None:
        if (classes := self._class_names) is None:
            classes = getattr(self.original, "classes_", None)
        if classes is not None and any(np.ndim(value) for value in classes):
            raise InputError("The model predicts several targets. Give one with a single label.")
        return None if classes is None else [plain(value) for value in classes]

    def inputs(self, frame: pd.DataFrame) -> Any:
        """Give an array to an estimator that was fitted on one, and otherwise the frame."""
        if catboost.is_estimator(self._first) and self.input_count:
            # It matches columns by name, and one array would make floats of its categories.
            return frame.set_axis(self._first.feature_names_, axis=1)
        if _is_skorch_on_arrays(self._first, frame):
            return _skorch_array(self._first, frame, self.layout)
        flat = self._takes_array or (self.layout and self.input_names([]) is None)
        return as_array(frame) if flat and not self.column_labels else super().inputs(frame)

    def structure(self, frame: pd.DataFrame) -> Structure:
        return read_structure(self.original, self.inputs(frame))

    def _predict(self, frame: pd.DataFrame) -> Any:
        answer = self._call("predict", frame)
        return answer if self._class_names is None else self._class_names[answer]

    def _class_scores(self, frame: pd.DataFrame) -> Any:
        kind = score_kind_of(self.original)
        if kind is ScoreKind.RANKING:
            return margins_by_class(np.asarray(self._call("decision_function", frame)))
        return self._call("predict_proba", frame) if kind is ScoreKind.PROBABILITIES else None

    def _call(self, method: str, frame: pd.DataFrame) -> Any:
        """Call a method of the estimator on the rows, without the warnings that noise sets off."""
        with warnings.catch_warnings():
            # LightGBM names the columns of an array itself, and scikit-learn then misses them.
            warnings.filterwarnings("ignore", "X does not have valid feature names")
            warnings.filterwarnings("ignore", "Found unknown categories")
            return getattr(self.original, method)(self.inputs(frame))

    def _scores(self, frame: pd.DataFrame) -> Any:
        """Ask only the libraries' classes, since a user's may prepare rows in `predict` alone."""
        if catboost.is_plain(self.original):
            return self.original.predict(self.inputs(frame), prediction_type="RawFormulaVal")
        for method in ("decision_function", "predict_proba"):
            if library_class(self.original, *_LIBRARIES) and hasattr(self.original, method):
                return getattr(self.original, method)(self.inputs(frame))
        return None

    def _why_not_refittable(self) -> str | None:
        if not hasattr(self.original, "fit") or not hasattr(self.original, "get_params"):
            return super()._why_not_refittable()
        return refit.why_not_refittable(refit.with_searches_settled(self.original))

    def _blank(self, seed: int) -> tuple[Any, dict[str, Any]]:
        return refit.blank_like(refit.with_searches_settled(self.original), seed)

    def _refitted(self, frame: pd.DataFrame, labels: Array, seed: int) -> Model:
        copy, options = self._blank(seed)
        names = refit.fit(copy, self.inputs(frame), labels, seed, options)
        return EstimatorModel(copy, names).with_columns_of(self)


def score_kind_of(estimator: Any) -> ScoreKind:
    """Say what scores an estimator offers, by its methods. It need not be fitted."""
    last = parts.last_step(estimator)
    if xgboost.is_estimator(last) and last.objective == xgboost.HINGE:
        return ScoreKind.LABELS  # Its `predict_proba` gives only 0 and 1.
    if _offers(estimator, "predict_proba") and _offers(last, "predict_proba"):
        return ScoreKind.PROBABILITIES
    by_pairs = any(map(_scores_pairs, (last, *parts.wrapped(last))))
    ranks = _offers(estimator, "decision_function") and _offers(last, "decision_function")
    return ScoreKind.RANKING if ranks and not by_pairs else ScoreKind.LABELS


def _scores_pairs(estimator: Any) -> bool:
    """Check for an `SVC` whose `decision_function` has a column for each pair of classes."""
    shape = getattr(parts.last_step(estimator), "decision_function_shape", "")
    return shape == "ovo" and len(getattr(estimator, "classes_", ())) > 2


def _offers(estimator: Any, method: str) -> bool:
    """Check that an estimator has a method, and that this belongs with its `predict`.

    A user's subclass that overrides `predict` alone may prepare its rows there, and the inherited
    method would then score other rows.
    """
    for kind in type(estimator).__mro__:
        if method in vars(kind) or kind.__module__.partition(".")[0] in _SCORING_LIBRARIES:
            break
        if "predict" in vars(kind):
            return False
    return hasattr(estimator, method)


def _may_be_fitted(estimator: Any) -> bool:
    """Return False if it is known to be unfitted. For a user's class, only `predict` can tell."""
    try:
        if library_class(parts.last_step(estimator), *_LIBRARIES):
            check_is_fitted(estimator)
    except NotFittedError:
        return False
    first = parts.first_estimator(estimator)
    return not parts.is_skorch(first) or first.initialized_


def _is_skorch_on_arrays(estimator: Any, frame: Any) -> bool:
    """Check whether this is a skorch network to which the frame must go as one array.

    skorch passes a DataFrame's columns to `forward` as keywords, which few modules take.
    """
    if not parts.is_skorch(estimator) or not isinstance(frame, pd.DataFrame):
        return False
    module = getattr(estimator, "module_", estimator.module)
    instance = [None] if isinstance(module, type) else []
    try:
        inspect.signature(module.forward).bind(*instance, **dict.fromkeys(frame.columns))
    except (AttributeError, TypeError, ValueError):
        return True
    return False


def _skorch_array(network: Any, frame: pd.DataFrame, layout: Layout) -> Array:
    """Convert the frame to one array, in the shape and the precision of the network's module."""
    from ldpaudit.models.torch.programs import numpy_dtype

    module = TorchModel(getattr(network, "module_", None)).with_layout(layout)
    dtype = numpy_dtype(module.dtype) if network.initialized_ else np.float32
    cells = frame.to_numpy(dtype, copy=True, na_value=np.nan)
    return cells.reshape(len(frame), *module.row_shape(frame))


def with_recipe(model: Model, recipe: Any, name: str | None = None) -> Model:
    """Make the model retrain by `recipe`: an unfitted estimator, or a function that returns one."""
    if callable(recipe) and (isinstance(recipe, type) or not hasattr(recipe, "fit")):
        name, recipe = user_code.name_of(recipe), user_code.call(recipe, "recipe")
    finding = _USERS_RECIPE(recipe=name or type(recipe).__name__)
    return model.with_findings([finding]).replace(recipe=EstimatorRecipe(recipe))


class EstimatorRecipe:
    """The user's unfitted estimator, of which each training run fits a copy.

    Every run, the clean baseline included, clones it, sets each `random_state`, and calls
    `fit(features, labels)`. The features are a DataFrame of the model's inputs, flat rows for array
    data, or the output of `preprocess`. There are no validation rows.
    """

    def __init__(self, estimator: Any) -> None:
        if fault := _why_not_a_recipe(estimator):
            problem = f"The recipe's {type(estimator).__name__} cannot be used: {fault}."
            raise InputError(f"{problem} Give an unfitted classifier that needs only `fit(X, y)`.")
        self.estimator = refit.clone(estimator)

    def blank(self, seed: int) -> Any:
        """Return a seeded, unfitted copy."""
        return refit.fresh_copy(self.estimator, seed)

    def fit(self, frame: pd.DataFrame, labels: Array, seed: int, layout: Layout) -> Model:
        """Fit a copy and return its adapter. `frame` may also be any output of `preprocess`."""
        copy = self.blank(seed)
        rows = as_array(frame) if layout else frame
        if _is_skorch_on_arrays(first := parts.first_estimator(copy), frame):
            rows = _skorch_array(first, frame, layout)
        return EstimatorModel(copy, refit.fit(copy, rows, labels, seed, {})).with_layout(layout)


def _why_not_a_recipe(estimator: Any) -> str | None:
    methods = ("fit", "predict", "get_params")
    if isinstance(estimator, type) or not all(hasattr(estimator, name) for name in methods):
        return "it is not an estimator with `fit`, `predict` and `get_params`"
    if isinstance(estimator, BaseEstimator) and is_regressor(estimator):
        return "it is a regressor"
    try:
        estimator.get_params()
    except Exception as error:  # A user's class may fail in any way.
        return f"scikit-learn cannot look into it ({describe(error)})"
    if parts.holds_randomiser(estimator):
        return "it holds a Randomiser, and the training stage adds the noise itself"
    for part in parts.parts(estimator):
        params = part.get_params() if parts.is_lightgbm(part) or xgboost.is_estimator(part) else {}
        if any(params[key] for key in params if lightgbm.EARLY_STOPPING.fullmatch(key)):
            return "early stopping needs validation rows, so state `n_estimators` instead"
    return refit.why_not_refittable(estimator)
