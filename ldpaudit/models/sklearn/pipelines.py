"""What each transformer of a pipeline does to a number that passes through it.

An exact method needs to know how a numeric private column reaches the model's features. It follows
the column through the steps, using `chain` and `branches` to open containers and `effect` to
classify each transformer. Only scikit-learn's own classes are understood, never a subclass.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse, special

from ldpaudit.models.base import is_instance, library_class
from ldpaudit.models.sklearn.parts import active_steps, is_library_pipeline, selected
from ldpaudit.models.structure import Unreadable, library_internals


class Effect(Enum):
    """How a step's outputs depend on its inputs. All but `MIXES` make each from a single input."""

    AFFINE = auto()
    MONOTONE = auto()
    BINS = auto()
    """Constant on each of some intervals, and different between them."""
    ENCODES = auto()
    """Looks the value up as a category, which makes sense for a number once it has been binned."""
    MIXES = auto()
    """Affine in several inputs."""


@dataclass(frozen=True, eq=False)
class Step:
    """A transformer from outside scikit-learn, such as an ONNX node, with its effect stated."""

    name: str
    effect: Effect | None
    transform: Callable[[Any], Any]
    branches: Sequence[tuple["Step", ...]] = ()
    """The chains that all get its input, and whose outputs it lays side by side."""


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
    parts: list[tuple[Any, Any]]
    if isinstance(step, Step) and step.branches:
        parts = [(part, slice(None)) for part in step.branches]
    elif library_class(step, "sklearn") == "FeatureUnion":
        parts = [(part, slice(None)) for _, part in step.transformer_list]
    elif library_class(step, "sklearn") == "ColumnTransformer":
        parts = [(part, columns) for _, part, columns in step.transformers_]
    else:
        return None
    return [(part, partial(_pick, selection=columns)) for part, columns in parts if part != "drop"]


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
