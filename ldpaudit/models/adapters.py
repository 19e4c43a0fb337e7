"""Choosing the adapter for a model in memory."""

from typing import Any

from ldpaudit.errors import InputError
from ldpaudit.models.base import Model
from ldpaudit.models.catboost.adapter import CatBoostModel
from ldpaudit.models.formats.pyfunc import PyfuncModel
from ldpaudit.models.function import FunctionModel
from ldpaudit.models.lightgbm.adapter import BoosterModel
from ldpaudit.models.sklearn.adapter import EstimatorModel
from ldpaudit.models.torch.adapter import TorchModel
from ldpaudit.models.xgboost.adapter import XGBoostBoosterModel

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
