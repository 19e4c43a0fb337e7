"""Looking inside scikit-learn's pipelines and wrappers, to learn what a fitted estimator expects.

The functions here find the estimators within an estimator, the columns that it drops and the
categories that it was trained on. Three read the settings of a logistic regression by what they do,
because their names change between versions of scikit-learn.

The last ones serve the exact methods, which need to know how a numeric private column reaches the
model's features. Those follow the column through the steps, using `chain` and `branches` to open
containers and `effect` to classify each transformer. Only scikit-learn's own classes are
understood, never a subclass.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse, special
from sklearn.base import BaseEstimator
from sklearn.compose import ColumnTransformer
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline

from ldpaudit.data.columns import Vocabulary, distinct_values
from ldpaudit.models import lightgbm, xgboost
from ldpaudit.models.base import is_instance, library_class
from ldpaudit.models.structure import Effect, Step, Unreadable, library_internals

THRESHOLDED = ("FixedThresholdClassifier", "TunedThresholdClassifierCV")


def is_lightgbm(estimator: Any) -> bool:
    """Check whether this is one of LightGBM's estimators for scikit-learn."""
    return is_instance(estimator, "lightgbm", "LGBMModel")


def is_skorch(estimator: Any) -> bool:
    """Check whether this is a skorch network: a torch module with scikit-learn's methods."""
    return is_instance(estimator, "skorch", "NeuralNet")


def is_sampler(step: Any) -> bool:
    """Check for an imbalanced-learn sampler, which adds or drops rows in training only."""
    return hasattr(step, "fit_resample") and not isinstance(step, Pipeline)


def resamples(estimator: Any) -> bool:
    """Check whether this is a pipeline with a sampler among its steps."""
    return isinstance(estimator, Pipeline) and any(is_sampler(step) for _, step in estimator.steps)


def is_library_pipeline(estimator: Any) -> bool:
    """Check for a pipeline that is not a user's subclass, which might pass rows on differently."""
    return isinstance(estimator, Pipeline) and bool(library_class(estimator, "sklearn", "imblearn"))


def active_steps(steps: Sequence[tuple[str, Any]]) -> tuple[Any, ...]:
    """Return those of a pipeline's named steps that act when it predicts."""
    return tuple(s for _, s in steps if s not in (None, "passthrough") and not is_sampler(s))


def last_step(estimator: Any) -> Any:
    """Return the last step of a pipeline, or any other estimator itself."""
    return estimator[-1] if isinstance(estimator, Pipeline) else estimator


def parts(estimator: Any) -> list[Any]:
    """List the estimator and the values of its settings at every depth, inner estimators too."""
    try:
        return [estimator, *getattr(estimator, "get_params", dict)().values()]
    except AttributeError:  # Saved by an earlier version, it lacks a setting of this one.
        held = _estimators_in(list(vars(estimator).values()))
        return [estimator, *(part for inner in held for part in parts(inner))]


def _estimators_in(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        yield from (part for item in value for part in _estimators_in(item))
    elif isinstance(value, BaseEstimator):
        yield value


def holds_randomiser(estimator: Any, seen: tuple[int, ...] = ()) -> bool:
    """Search at every depth for a `Randomiser`, by name as its package lies above this one."""
    if is_instance(estimator, "ldpaudit.integrations.randomiser", "Randomiser"):
        return True
    if not isinstance(estimator, BaseEstimator) or id(estimator) in seen:
        return False
    # A search may have dropped the step, so what it chose counts, and not what it was given.
    held = getattr(estimator, "best_estimator_", list(vars(estimator).values()))
    return any(holds_randomiser(part, (*seen, id(estimator))) for part in _estimators_in(held))


def wrapped(estimator: Any) -> list[Any]:
    """List the fitted estimators to which a wrapper, such as a vote, hands its input unchanged."""
    if isinstance(estimator, FrozenEstimator):
        return [estimator.estimator]
    if hasattr(estimator, "calibrated_classifiers_"):
        return [part.estimator for part in estimator.calibrated_classifiers_]
    if hasattr(estimator, "named_estimators_") or type(estimator).__name__ == "OneVsRestClassifier":
        return list(estimator.estimators_)
    if hasattr(estimator, "best_estimator_"):
        return [estimator.best_estimator_]
    if type(estimator).__name__ in THRESHOLDED:
        return [getattr(estimator, "estimator_", estimator.estimator)]
    return []


def _receivers(estimator: Any) -> list[Any]:
    """Like `wrapped`, and for a pipeline, its first active step."""
    if isinstance(estimator, Pipeline):
        return [next(iter(active_steps(estimator.steps)), estimator[0])]
    return wrapped(estimator)


def first_estimator(estimator: Any) -> Any:
    """Return the innermost estimator that gets the input first."""
    inner = _receivers(estimator)
    return first_estimator(inner[0]) if inner else estimator


def dropped(estimator: Any, columns: list[str]) -> set[str]:
    """Return the columns that a leading `ColumnTransformer` hands to nothing."""
    if inner := _receivers(estimator):
        return set.intersection(*(dropped(part, columns) for part in inner))
    if not isinstance(estimator, ColumnTransformer):
        return set()
    used = [selection for _, part, selection in estimator.transformers_ if part != "drop"]
    return set(columns).difference(*(selected(selection, columns) for selection in used))


def selected(selection: Any, columns: list[str]) -> list[str]:
    """Resolve a `ColumnTransformer` selection (names, positions, a mask or a slice) to names."""
    if isinstance(selection, slice):
        by_name = isinstance(selection.start, str) or isinstance(selection.stop, str)
        names = pd.Series(columns, index=columns)
        return list(names.loc[selection] if by_name else names.iloc[selection])
    items = np.atleast_1d(np.asarray(selection))
    if items.size == 0 or items.dtype.kind in "OUT":
        return [str(item) for item in items]
    return [str(name) for name in np.array(columns, dtype=object)[items]]


def vocabularies(estimator: Any, frame: pd.DataFrame) -> Iterator[tuple[str, Vocabulary]]:
    """Yield (column, categories) from each part that gets the frame's columns unchanged."""
    if inner := _receivers(estimator):
        for part in inner:
            yield from vocabularies(part, frame)
    elif isinstance(estimator, ColumnTransformer):
        for _, part, selection in estimator.transformers_:
            if names := selected(selection, list(frame.columns)):  # Otherwise it was never fitted.
                yield from vocabularies(part, frame[names])
    elif is_lightgbm(estimator):
        yield from lightgbm.vocabularies(estimator.booster_, frame).items()
    elif xgboost.is_estimator(estimator):
        yield from xgboost.vocabularies(estimator.get_booster(), frame).items()
    elif hasattr(estimator, "categories_"):
        for name, values in zip(frame.columns, estimator.categories_, strict=False):
            yield name, Vocabulary([value for value in values if not pd.isna(value)])
    elif getattr(estimator, "is_categorical_", None) is not None:
        # Trees and HistGradientBoosting may find their categories by dtype when fitted again.
        known = dict(vocabularies(getattr(estimator, "_preprocessor", None), frame))
        for name in frame.columns[estimator.is_categorical_]:
            values = known[name].values if name in known else distinct_values(frame[name])
            yield name, Vocabulary(values, str(estimator.categorical_features) == "from_dtype")


def category_lists(part: Any, seen: set[int]) -> Iterator[Vocabulary]:
    """Yield every list of categories that a fitted estimator holds, at any depth.

    Unlike `vocabularies`, this reaches encoders behind other steps, but cannot say which input a
    list belongs to. `seen` collects the ids of the objects that have been searched.
    """
    if id(part) in seen:
        return
    seen.add(id(part))
    if is_lightgbm(part):
        yield from lightgbm.category_lists(part.booster_) if part.__sklearn_is_fitted__() else ()
    elif xgboost.is_estimator(part):
        known = xgboost.categories(part.get_booster()) if part.__sklearn_is_fitted__() else {}
        yield from (Vocabulary(values, category_dtype=True) for values in known.values())
    elif isinstance(part, list | tuple):
        for item in part:
            yield from category_lists(item, seen)
    elif hasattr(part, "transform") or hasattr(part, "predict"):
        state = getattr(part, "__dict__", {})
        for values in state["categories_"] if isinstance(state.get("categories_"), list) else ():
            if np.ndim(values) == 1:
                yield Vocabulary([value for value in values if not pd.isna(value)])
        # HistGradientBoosting finds its categories by dtype when it is fitted again.
        by_dtype = str(state.get("categorical_features")) == "from_dtype"
        for item in state.values():
            for inner in category_lists(item, seen):
                yield replace(inner, category_dtype=True) if by_dtype else inner


def penalty_strength(estimator: Any) -> float:
    """Return the weight of a logistic regression's penalty against its summed loss.

    Version 1.8 replaced `penalty=None` with an infinite `C`, and 1.10 replaced `C` with its
    inverse, `alpha`. While a setting is on its way out, its default is the word "deprecated".
    """
    settings = estimator.get_params()
    if settings.get("penalty", "deprecated") is None:
        return 0.0
    if (inverse := settings.get("C", "deprecated")) == "deprecated":
        return settings["alpha"]
    return 1 / inverse if inverse else math.inf


def has_l1_penalty(estimator: Any) -> bool:
    """Check whether a logistic regression has an L1 term, by `penalty` or by `l1_ratio`."""
    l1_share = {"l1": 1, "l2": 0}.get(estimator.get_params().get("penalty"), estimator.l1_ratio)
    return bool(l1_share and penalty_strength(estimator))


def solver_of(estimator: Any) -> str:
    """Name a logistic regression's solver. With an L1 term, "auto" goes by the data, and stays."""
    is_lbfgs = estimator.solver == "auto" and not has_l1_penalty(estimator)
    return "lbfgs" if is_lbfgs else estimator.solver


_EFFECTS = {
    **dict.fromkeys(("StandardScaler", "RobustScaler", "MinMaxScaler"), Effect.AFFINE),
    **dict.fromkeys(("MaxAbsScaler", "SimpleImputer", "MissingIndicator"), Effect.AFFINE),
    **dict.fromkeys(("PowerTransformer", "QuantileTransformer"), Effect.MONOTONE),
    **dict.fromkeys(("KBinsDiscretizer", "Binarizer"), Effect.BINS),
    **dict.fromkeys(("OneHotEncoder", "OrdinalEncoder", "TargetEncoder"), Effect.ENCODES),
    **dict.fromkeys(("PCA", "TruncatedSVD"), Effect.MIXES),
}
_MONOTONE_FUNCTIONS = (
    *(np.log, np.log1p, np.log2, np.log10, np.sqrt, np.cbrt, np.exp, np.expm1, np.exp2),
    *(np.tanh, np.arctan, np.arcsinh, np.negative, special.expit, special.logit),
)


def name_of(step: Any) -> str:
    """Name a step in a message."""
    return step.name if isinstance(step, Step) else type(step).__name__


def effect(step: Any) -> Effect | None:
    """Classify a transformer, or return None if it is not understood."""
    if isinstance(step, Step):
        return step.effect
    kind = library_class(step, "sklearn")
    if kind == "FunctionTransformer":
        if step.func is None:
            return Effect.AFFINE
        monotone = not step.kw_args and any(step.func is known for known in _MONOTONE_FUNCTIONS)
        return Effect.MONOTONE if monotone else None
    if kind and is_instance(step, "sklearn.feature_selection", "SelectorMixin"):
        return Effect.AFFINE
    if not pd.isna(getattr(step, "missing_values", None)):
        return None  # One number stands for "missing", and is sent elsewhere.
    is_clipped = _EFFECTS.get(kind) is Effect.AFFINE and getattr(step, "clip", False)
    return Effect.MONOTONE if is_clipped else _EFFECTS.get(kind)


def chain(step: Any) -> tuple[Any, ...] | None:
    """Return the steps that a container applies one after another, or None for any other step."""
    if isinstance(step, tuple):
        return step
    if step == "passthrough":
        return ()
    if library_class(step, "sklearn") == "FrozenEstimator":
        return (step.estimator,)
    return active_steps(step.steps) if is_library_pipeline(step) else None


@library_internals()
def branches(step: Any) -> list[tuple[Any, Callable[[Any], Any]]] | None:
    """Return the steps that a container applies side by side, or None for any other step.

    Each comes with the function that picks its input from the container's.
    """
    kind = library_class(step, "sklearn")
    if kind == "ColumnTransformer":
        held = [(part, columns) for _, part, columns in step.transformers_]
    elif kind == "FeatureUnion":
        held = [(part, slice(None)) for _, part in step.transformer_list]
    elif isinstance(step, Step) and step.branches:
        held = [(part, slice(None)) for part in step.branches]
    else:
        return None
    return [(part, partial(_pick, selection=columns)) for part, columns in held if part != "drop"]


def _pick(rows: Any, selection: Any) -> Any:
    """Take columns from a frame, an array or a sparse matrix, as a `ColumnTransformer` would."""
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
