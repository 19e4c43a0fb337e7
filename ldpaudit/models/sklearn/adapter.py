"""scikit-learn estimators and pipelines, and whatever else has a `predict` like theirs.

A CatBoost classifier by itself. Inside a pipeline, it is a part like any other.
"""

import sys
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, is_regressor
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from ldpaudit.data.columns import Vocabulary, plain
from ldpaudit.errors import InputError
from ldpaudit.models import catboost as catboost_facts
from ldpaudit.models import catboost as facts
from ldpaudit.models import lightgbm as lightgbm_facts
from ldpaudit.models.base import Model, as_array
from ldpaudit.models.sklearn import parts
from ldpaudit.models.sklearn import refit as skorch
from ldpaudit.models.sklearn.pipelines import read_structure
from ldpaudit.models.sklearn.refit import blank_like, fit, why_not_refittable, with_searches_settled
from ldpaudit.models.structure import Structure
from ldpaudit.numerics import Array


def _is_library(part: Any) -> bool:
    return type(part).__module__.startswith(("sklearn.", "lightgbm.", "xgboost."))


class EstimatorModel(Model):
    noun = "model"

    def __init__(self, original: Any, class_names: Array | None = None) -> None:
        """`class_names` are for an estimator that knows its classes only by position."""
        super().__init__(original)
        self._class_names = class_names
        if isinstance(original, BaseEstimator) and is_regressor(original):
            raise InputError(f"The model {self.description} is a regressor. Give a classifier.")
        # Users' own classes need not mark themselves as fitted: there, `predict` will tell.
        if _is_library(original[-1] if isinstance(original, Pipeline) else original):
            try:
                check_is_fitted(original)
            except NotFittedError:
                raise InputError(
                    f"The {self.noun} {self.description} is not fitted. Call its `fit` first."
                ) from None
        if parts.holds_randomiser(original):
            raise InputError(
                f"The {self.noun} {self.description} holds a Randomiser, so rows would get noise "
                "twice: from that step and from the audit. Give, or save, it as it is "
                "served, without that step: `pipeline[1:]` where it is the first."
            )
        self._reader = parts.first_reader(original)
        last = original[-1] if isinstance(original, Pipeline) else original
        if skorch.is_network(last) and getattr(last, "classes", None) is not None:
            self._class_names = np.asarray(last.classes)  # Its `predict` gives positions.
        if skorch.is_network(self._reader) and not self._reader.initialized_:
            raise InputError(f"The model {self.description} is not fitted. Call its `fit` first.")
        self._takes_array = (
            self.input_count is not None
            and self.input_names([]) is None
            and _is_library(self._reader)
            and not getattr(getattr(self._reader, "booster_", None), "pandas_categorical", None)
        )

    @staticmethod
    def accepts(model: Any) -> bool:
        return callable(getattr(model, "predict", None))

    @property
    def description(self) -> str:
        if isinstance(self.original, Pipeline):
            return f"Pipeline ending in {type(self.original[-1]).__name__}"
        return super().description

    @property
    def input_count(self) -> int | None:
        if catboost_facts.is_estimator(self._reader):
            return catboost_facts.input_count(self._reader)
        return getattr(self._reader, "n_features_in_", None)

    @property
    def reads_by_position(self) -> bool:
        return skorch.is_network(self._reader) or super().reads_by_position

    def libraries(self) -> list[str]:
        inner = [
            type(part).__module__.partition(".")[0]
            for part in parts.parts(self.original)
            if hasattr(part, "fit")
        ]
        return super().libraries() + inner

    def input_names(self, columns: Sequence[str]) -> list[str] | None:
        if parts.is_lightgbm(self._reader):
            return lightgbm_facts.input_names(self._reader.booster_, columns) or self.signature
        if catboost_facts.is_estimator(self._reader):
            return catboost_facts.input_names(self._reader, columns) or self.signature
        for part in (self.original, self._reader):
            if (names := getattr(part, "feature_names_in_", None)) is not None:
                return [str(name) for name in names]
        return self.signature

    def dropped_inputs(self, columns: list[str]) -> set[str]:
        return parts.dropped(self.original, columns)

    def vocabularies(self, frame: pd.DataFrame) -> dict[str, Vocabulary]:
        return dict(parts.vocabularies(self.original, frame))

    def category_lists(self) -> list[Vocabulary]:
        return list(parts.category_lists(self.original, set()))

    def classes(self, frame: pd.DataFrame) -> list[Any] | None:
        classes = getattr(self.original, "classes_", None)
        if self._class_names is not None:
            classes = self._class_names
        if classes is not None and any(np.ndim(value) for value in classes):
            raise InputError("The model predicts several targets. Give one with a single label.")
        return None if classes is None else [plain(value) for value in classes]

    def inputs(self, frame: pd.DataFrame) -> Any:
        if catboost_facts.is_estimator(self._reader) and self.input_count:
            # It matches columns by name, and one array would make floats of its categories.
            return frame.set_axis(self._reader.feature_names_, axis=1)
        if skorch.takes_array(self._reader, frame):
            return skorch.inputs(self._reader, frame, self.layout)
        flat = self._takes_array or (self.layout and self.input_names([]) is None)
        return as_array(frame) if flat and not self.labels else super().inputs(frame)

    def structure(self, frame: pd.DataFrame) -> Structure:
        return read_structure(self.original, self.inputs(frame))

    def _predict(self, frame: pd.DataFrame) -> Any:
        with warnings.catch_warnings():
            # LightGBM names the columns of an array itself, and scikit-learn then misses them.
            warnings.filterwarnings("ignore", "X does not have valid feature names")
            warnings.filterwarnings("ignore", "Found unknown categories")
            answer = self.original.predict(self.inputs(frame))
        return answer if self._class_names is None else self._class_names[answer]

    def _scores(self, frame: pd.DataFrame) -> Any | None:
        """A user's own class may prepare its rows in `predict` alone."""
        for method in ("decision_function", "predict_proba") if _is_library(self.original) else ():
            if hasattr(self.original, method):
                return getattr(self.original, method)(self.inputs(frame))
        return None

    def _why_not_refittable(self) -> str | None:
        if not hasattr(self.original, "fit") or not hasattr(self.original, "get_params"):
            return super()._why_not_refittable()
        return why_not_refittable(with_searches_settled(self.original))

    def _blank(self, seed: int) -> tuple[Any, dict[str, Any]]:
        return blank_like(with_searches_settled(self.original), seed)

    def _refitted(self, frame: pd.DataFrame, labels: Array, seed: int) -> Model:
        copy, options = self._blank(seed)
        names = fit(copy, self.inputs(frame), labels, seed, options)
        return EstimatorModel(copy, names).taking(self.layout).labelled(self.labels)


# A user's own objective is recorded as `PythonUserDefinedPerObject`.
_LOSSES = (
    *("Logloss", "CrossEntropy", "Focal", "MultiClass", "MultiClassOneVsAll"),
    *("PythonUserDefinedPerObject", None),
)


class CatBoostModel(EstimatorModel):
    def __init__(self, original: Any) -> None:
        catboost = sys.modules["catboost"]
        if not original.is_fitted():
            raise InputError("The CatBoost model is not fitted. Call its `fit` first.")
        if (loss := facts.loss(original)) not in _LOSSES or not len(original.classes_):
            raise InputError(
                f"The CatBoost model, whose loss is {loss or 'not recorded'}, does not choose one "
                "class per row. Give a classifier with a single label."
            )
        if type(original) is catboost.CatBoost:  # From `catboost.train`. It would predict scores.
            state, original = original.__getstate__(), catboost.CatBoostClassifier()
            original.__setstate__(state)
        super().__init__(original)

    @staticmethod
    def accepts(model: Any) -> bool:
        return facts.is_own(model)

    def _scores(self, frame: pd.DataFrame) -> Any:
        return self.original.predict(self.inputs(frame), prediction_type="RawFormulaVal")
