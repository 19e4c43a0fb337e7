"""What scikit-learn's transformers do to a number that passes through them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse, special
from sklearn import decomposition, impute, preprocessing
from sklearn.compose import ColumnTransformer
from sklearn.feature_selection import SelectorMixin
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import FeatureUnion

from ldpaudit.models.sklearn.parts import active_steps, is_library_pipeline, selected
from ldpaudit.models.structure import Unreadable, library_insides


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
