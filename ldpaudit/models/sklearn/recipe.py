"""Training by the user's recipe: an unfitted estimator, of which each run fits a copy."""

from typing import Any

import pandas as pd
from sklearn.base import BaseEstimator, is_regressor

from ldpaudit.data.arrays import Layout
from ldpaudit.errors import InputError, describe
from ldpaudit.models import lightgbm as lightgbm_facts
from ldpaudit.models import xgboost as xgboost_facts
from ldpaudit.models.base import Model, as_array
from ldpaudit.models.sklearn import refit
from ldpaudit.models.sklearn import refit as skorch
from ldpaudit.models.sklearn.adapter import EstimatorModel
from ldpaudit.models.sklearn.parts import first_reader, holds_randomiser, is_lightgbm, parts
from ldpaudit.models.source import name_of, result_of
from ldpaudit.numerics import Array
from ldpaudit.schema.findings import FindingKind

_OWN_RECIPE = FindingKind(
    "own_recipe",
    "Retraining follows the recipe, which the audit cannot compare with the model",
    "info",
    "Any retrained model comes from the recipe {recipe}, not from the audited model. The audit "
    "cannot check that it was trained in that way.",
)


def with_recipe(model: Model, recipe: Any, name: str | None = None) -> Model:
    """`recipe` is an unfitted estimator, or a function that returns one."""
    if callable(recipe) and (isinstance(recipe, type) or not hasattr(recipe, "fit")):
        name, recipe = name_of(recipe), result_of(recipe, "recipe")
    adapter = model.noting([_OWN_RECIPE(recipe=name or type(recipe).__name__)])
    adapter.recipe = EstimatorRecipe(recipe)
    return adapter


class EstimatorRecipe:
    def __init__(self, estimator: Any) -> None:
        if fault := _fault(estimator):
            raise InputError(
                f"The recipe's {type(estimator).__name__} cannot be used: {fault}. Return an "
                "unfitted classifier or pipeline that needs only `fit(features, labels)`."
            )
        self.estimator = refit.clone(estimator)

    def blank(self, seed: int) -> Any:
        return refit.fresh_copy(self.estimator, seed)

    def __call__(self, frame: pd.DataFrame, labels: Array, seed: int, layout: Layout) -> Model:
        copy = self.blank(seed)
        rows = as_array(frame) if layout else frame
        if isinstance(frame, pd.DataFrame) and skorch.takes_array(first_reader(copy), frame):
            rows = skorch.inputs(first_reader(copy), frame, layout)
        names = refit.fit(copy, rows, labels, seed, {})
        return EstimatorModel(copy, names).taking(layout)


def _fault(estimator: Any) -> str | None:
    if isinstance(estimator, type) or not all(
        hasattr(estimator, method) for method in ("fit", "predict", "get_params")
    ):
        return "it is not an estimator with `fit`, `predict` and `get_params`"
    if isinstance(estimator, BaseEstimator) and is_regressor(estimator):
        return "it is a regressor"
    try:
        estimator.get_params()
    except Exception as error:  # The user's own class may fail in any way.
        return f"scikit-learn cannot look into it ({describe(error)})"
    if holds_randomiser(estimator):
        return "it holds a Randomiser, and the training stage adds the noise itself"
    for part in parts(estimator):
        boosts = is_lightgbm(part) or xgboost_facts.is_estimator(part)
        if boosts and any(map(part.get_params().get, lightgbm_facts.EARLY_STOPPING)):
            return "early stopping needs validation rows, so state `n_estimators` instead"
    return refit.why_not_refittable(estimator)
