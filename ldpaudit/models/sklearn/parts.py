"""Looking inside scikit-learn's pipelines and wrappers.

What the settings of a `LogisticRegression` do, whichever version of scikit-learn names them.

Version 1.8 replaced `penalty` with `l1_ratio` and an infinite `C`, and 1.10 replaced `C` with its
inverse, `alpha`. While a setting is on its way out, its default is the word "deprecated".
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.compose import ColumnTransformer
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline

from ldpaudit.data.columns import Vocabulary, distinct_values
from ldpaudit.models import lightgbm as lightgbm_facts
from ldpaudit.models import xgboost as xgboost_facts
from ldpaudit.models.base import is_instance


def penalty_strength(estimator: Any) -> float:
    """The factor of the penalty beside the summed loss: `alpha`, or 1 / `C`."""
    settings = estimator.get_params()
    if settings.get("penalty", "deprecated") is None:
        return 0.0
    inverse = settings.get("C", "deprecated")
    if inverse == "deprecated":
        return settings["alpha"]
    return 1 / inverse if inverse else math.inf


def has_l1_penalty(estimator: Any) -> bool:
    penalty = estimator.get_params().get("penalty")
    l1_share = {"l1": 1, "l2": 0}.get(penalty, estimator.l1_ratio)
    return bool(l1_share and penalty_strength(estimator))


def solver_of(estimator: Any) -> str:
    """With an L1 penalty, "auto" depends on the shape of the data, and stays "auto" here."""
    is_lbfgs = estimator.solver == "auto" and not has_l1_penalty(estimator)
    return "lbfgs" if is_lbfgs else estimator.solver


def is_lightgbm(estimator: Any) -> bool:
    return is_instance(estimator, "lightgbm", "LGBMModel")


def parts(estimator: Any) -> list[Any]:
    """The estimator, and all that its settings hold."""
    try:
        return [estimator, *getattr(estimator, "get_params", dict)().values()]
    except AttributeError:  # Saved by an earlier version, it lacks a setting of this one.
        held = _nested(list(vars(estimator).values()))
        return [estimator, *(part for inner in held for part in parts(inner))]


def wrapped(estimator: Any) -> list[Any]:
    """The fitted estimators to which a wrapper hands its input unchanged."""
    if isinstance(estimator, FrozenEstimator):
        return [estimator.estimator]
    if hasattr(estimator, "calibrated_classifiers_"):
        return [part.estimator for part in estimator.calibrated_classifiers_]
    if hasattr(estimator, "named_estimators_") or type(estimator).__name__ == "OneVsRestClassifier":
        return list(estimator.estimators_)
    if hasattr(estimator, "best_estimator_"):
        return [estimator.best_estimator_]
    if type(estimator).__name__ in ("FixedThresholdClassifier", "TunedThresholdClassifierCV"):
        return [getattr(estimator, "estimator_", estimator.estimator)]
    return []


def holds_randomiser(estimator: Any, seen: tuple[int, ...] = ()) -> bool:
    """At any depth. The class is known by name, since its package lies above this one."""
    if is_instance(estimator, "ldpaudit.integrations.randomiser", "Randomiser"):
        return True
    if not isinstance(estimator, BaseEstimator) or id(estimator) in seen:
        return False
    # A search may have dropped the step, so what it chose counts, and not what it was given.
    held = getattr(estimator, "best_estimator_", list(vars(estimator).values()))
    return any(holds_randomiser(part, (*seen, id(estimator))) for part in _nested(held))


def _nested(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        yield from (part for item in value for part in _nested(item))
    elif isinstance(value, BaseEstimator):
        yield value


def is_sampler(step: Any) -> bool:
    """imbalanced-learn's samplers add or drop rows, and act in training only."""
    return hasattr(step, "fit_resample") and not isinstance(step, Pipeline)


def resamples(estimator: Any) -> bool:
    return isinstance(estimator, Pipeline) and any(is_sampler(step) for _, step in estimator.steps)


def active_steps(steps: Sequence[tuple[str, Any]]) -> tuple[Any, ...]:
    """The steps of a pipeline that act when it predicts."""
    return tuple(
        step for _, step in steps if step not in (None, "passthrough") and not is_sampler(step)
    )


def is_library_pipeline(estimator: Any) -> bool:
    """A user's subclass may pass rows along in its own way."""
    module = type(estimator).__module__
    return isinstance(estimator, Pipeline) and module.startswith(("sklearn.", "imblearn."))


def _first_step(pipeline: Pipeline) -> Any:
    return next(iter(active_steps(pipeline.steps)), pipeline[0])


def first_reader(estimator: Any) -> Any:
    """The innermost estimator that gets the input first."""
    if isinstance(estimator, Pipeline):
        return first_reader(_first_step(estimator))
    inner = wrapped(estimator)
    return first_reader(inner[0]) if inner else estimator


def dropped(estimator: Any, columns: list[str]) -> set[str]:
    """The columns that a leading `ColumnTransformer` hands to nothing."""
    if inner := wrapped(estimator):
        return set.intersection(*(dropped(part, columns) for part in inner))
    if isinstance(estimator, Pipeline):
        return dropped(_first_step(estimator), columns)
    if not isinstance(estimator, ColumnTransformer):
        return set()
    used = (
        selected(names, columns) for _, part, names in estimator.transformers_ if part != "drop"
    )
    return set(columns).difference(*used)


def vocabularies(estimator: Any, frame: pd.DataFrame) -> Iterator[tuple[str, Vocabulary]]:
    """The categories known to each part that sees the columns of `frame` as they are."""
    if inner := wrapped(estimator):
        for part in inner:
            yield from vocabularies(part, frame)
    elif isinstance(estimator, Pipeline):
        yield from vocabularies(_first_step(estimator), frame)
    elif isinstance(estimator, ColumnTransformer):
        for _, part, selection in estimator.transformers_:
            if names := selected(selection, list(frame.columns)):  # Else it was never fitted.
                yield from vocabularies(part, frame[names])
    elif is_lightgbm(estimator):
        yield from lightgbm_facts.vocabularies(estimator.booster_, frame).items()
    elif xgboost_facts.is_estimator(estimator):
        yield from xgboost_facts.vocabularies(estimator.get_booster(), frame).items()
    elif hasattr(estimator, "categories_"):
        for name, values in zip(frame.columns, estimator.categories_, strict=False):
            yield name, Vocabulary([value for value in values if not pd.isna(value)])
    elif getattr(estimator, "is_categorical_", None) is not None:
        # Trees and HistGradientBoosting may find their categories by dtype when fitted again.
        encoder = getattr(estimator, "_preprocessor", None)
        known = dict(vocabularies(encoder, frame))
        for name in frame.columns[estimator.is_categorical_]:
            values = known[name].values if name in known else distinct_values(frame[name])
            yield name, Vocabulary(values, str(estimator.categorical_features) == "from_dtype")


def category_lists(part: Any, seen: set[int]) -> Iterator[Vocabulary]:
    """The categories that a fitted estimator holds at any depth, whatever holds them."""
    if id(part) in seen:
        return
    seen.add(id(part))
    if is_lightgbm(part):
        yield from (
            lightgbm_facts.category_lists(part.booster_) if part.__sklearn_is_fitted__() else ()
        )
    elif xgboost_facts.is_estimator(part):
        known = xgboost_facts.categories(part.get_booster()) if part.__sklearn_is_fitted__() else {}
        yield from (Vocabulary(values, category_dtype=True) for values in known.values())
    elif isinstance(part, list | tuple):
        for item in part:
            yield from category_lists(item, seen)
    elif hasattr(part, "transform") or hasattr(part, "predict"):
        own = getattr(part, "__dict__", {})
        for values in own["categories_"] if isinstance(own.get("categories_"), list) else ():
            if np.ndim(values) == 1:
                yield Vocabulary([value for value in values if not pd.isna(value)])
        # HistGradientBoosting finds its categories by dtype when it is fitted again.
        by_dtype = str(own.get("categorical_features")) == "from_dtype"
        for item in own.values():
            for found in category_lists(item, seen):
                yield replace(found, category_dtype=True) if by_dtype else found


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
