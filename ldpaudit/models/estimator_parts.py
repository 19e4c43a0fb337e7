"""Looking inside scikit-learn's pipelines and wrappers."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from sklearn.compose import ColumnTransformer
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.pipeline import Pipeline

from ldpaudit.data.columns import Vocabulary
from ldpaudit.data.values import distinct_values
from ldpaudit.models import lightgbm_facts


def is_lightgbm(estimator: Any) -> bool:
    return "lightgbm" in sys.modules and isinstance(estimator, sys.modules["lightgbm"].LGBMModel)


def wrapped(estimator: Any) -> list[Any]:
    """The fitted estimators to which a wrapper hands its input unchanged."""
    if isinstance(estimator, FrozenEstimator):
        return [estimator.estimator]
    if hasattr(estimator, "calibrated_classifiers_"):
        return [part.estimator for part in estimator.calibrated_classifiers_]
    if hasattr(estimator, "named_estimators_"):
        return list(estimator.estimators_)
    if hasattr(estimator, "best_estimator_"):
        return [estimator.best_estimator_]
    if type(estimator).__name__ in ("FixedThresholdClassifier", "TunedThresholdClassifierCV"):
        return [getattr(estimator, "estimator_", estimator.estimator)]
    return []


def first_reader(estimator: Any) -> Any:
    """The innermost estimator that gets the input first."""
    if isinstance(estimator, Pipeline):
        return first_reader(next(s for _, s in estimator.steps if s not in (None, "passthrough")))
    inner = wrapped(estimator)
    return first_reader(inner[0]) if inner else estimator


def vocabularies(estimator: Any, frame: pd.DataFrame) -> Iterator[tuple[str, Vocabulary]]:
    """The categories known to each part that sees the columns of `frame` as they are."""
    if inner := wrapped(estimator):
        for part in inner:
            yield from vocabularies(part, frame)
    elif isinstance(estimator, Pipeline):
        for _, step in estimator.steps:
            yield from vocabularies(step, frame)
            if step not in (None, "passthrough") and not _keeps_columns(step, frame):
                break
    elif isinstance(estimator, ColumnTransformer):
        for _, part, selection in estimator.transformers_:
            yield from vocabularies(part, frame[selected(selection, list(frame.columns))])
    elif is_lightgbm(estimator):
        yield from lightgbm_facts.vocabularies(estimator.booster_, frame).items()
    elif hasattr(estimator, "categories_"):
        for name, values in zip(frame.columns, estimator.categories_, strict=False):
            yield name, Vocabulary([value for value in values if not pd.isna(value)])
    elif getattr(estimator, "is_categorical_", None) is not None:
        # HistGradientBoosting finds its categories by dtype when it is fitted again.
        encoder = getattr(estimator, "_preprocessor", None)
        known = dict(vocabularies(encoder, frame))
        for name in frame.columns[estimator.is_categorical_]:
            values = known[name].values if name in known else distinct_values(frame[name])
            yield name, Vocabulary(values, estimator.categorical_features == "from_dtype")


def _keeps_columns(step: Any, frame: pd.DataFrame) -> bool:
    return isinstance(step, SimpleImputer) and len(step.get_feature_names_out()) == frame.shape[1]


def selected(selection: Any, columns: list[str]) -> list[str]:
    """The names that a `ColumnTransformer` selection stands for."""
    if isinstance(selection, slice):
        by_name = isinstance(selection.start, str) or isinstance(selection.stop, str)
        names = pd.Series(columns, index=columns)
        return list(names.loc[selection] if by_name else names.iloc[selection])
    items = np.atleast_1d(np.asarray(selection))
    if items.size == 0 or items.dtype.kind in "OUT":
        return [str(item) for item in items]
    return [str(name) for name in np.array(columns, dtype=object)[items]]
