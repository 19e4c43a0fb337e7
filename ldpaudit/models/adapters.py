"""Choosing the adapter for a model in memory.

A function from a DataFrame, or from arrays, to labels.
"""

import math
from typing import Any

import numpy as np
import pandas as pd

from ldpaudit.errors import InputError
from ldpaudit.models.base import Model, as_array
from ldpaudit.models.lightgbm import BoosterModel
from ldpaudit.models.mlflow import PyfuncModel
from ldpaudit.models.sklearn.adapter import CatBoostModel, EstimatorModel
from ldpaudit.models.torch.adapter import TorchModel
from ldpaudit.models.xgboost import XGBoostBoosterModel


class FunctionModel(Model):
    @staticmethod
    def accepts(model: Any) -> bool:
        return callable(model)

    @property
    def description(self) -> str:
        return f"function {getattr(self.original, '__name__', type(self.original).__name__)}"

    def fingerprint(self) -> None:
        """A function is pickled by name, which says nothing of what it does."""

    def inputs(self, frame: pd.DataFrame) -> Any:
        """One array in its own shape, or several in a dict. They are the function's to change."""
        if not self.layout:
            return super().inputs(frame)
        arrays, start = {}, 0
        for name, shape in self.layout.shapes.items():
            cells = as_array(frame.iloc[:, start : (start := start + math.prod(shape))])
            arrays[name] = np.array(cells, order="C").reshape(len(frame), *shape)
        return arrays if len(arrays) > 1 else arrays.popitem()[1]

    def _predict(self, frame: pd.DataFrame) -> Any:
        return self.original(self.inputs(frame))


# The first that accepts a model gets it, so the general ones come last.
_ADAPTERS = (
    TorchModel,
    BoosterModel,
    XGBoostBoosterModel,
    CatBoostModel,
    PyfuncModel,
    EstimatorModel,
    FunctionModel,
)


def adapt(model: Any) -> Model:
    if isinstance(model, type):
        raise InputError(f"The model is the class {model.__name__}. Give a fitted instance of it.")
    for adapter in _ADAPTERS:
        if adapter.accepts(model):
            return adapter(model)
    raise InputError(
        f"The model is a {type(model).__name__}, which cannot predict. Give a fitted estimator or "
        "pipeline, a torch module, a function from a DataFrame to labels, or a model file's path."
    )
