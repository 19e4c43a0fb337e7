"""Logistic regression and LightGBM, fitted with the forward loss."""

import re
import warnings
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.optimize import minimize
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.utils import check_array

from ldpaudit.arrays import Array, Floats, Ints
from ldpaudit.mechanisms import RandomizedResponse
from ldpaudit.models.lightgbm.adapter import BoosterSettings
from ldpaudit.models.sklearn.logistic import has_l1_penalty, penalty_strength
from ldpaudit.models.sklearn.parts import is_lightgbm
from ldpaudit.stages.training.forward import binary_slopes, class_logits, forward_loss, prior_scores

_REWEIGHTING = ("class_weight", "is_unbalance", "unbalance", "unbalanced_sets")
_CLASS_FACTOR = re.compile(r"scale_pos_weight|(pos|neg)_(bagging.*|sub_row|subsample)")
_OBJECTIVES = (None, "binary", "multiclass", "softmax", "cross_entropy")


def is_plain_lightgbm(estimator: Any) -> bool:
    """A user's subclass may fit or predict in its own way, which the forward model would skip."""
    is_plain = is_lightgbm(estimator) and type(estimator).__module__.startswith("lightgbm.")
    return is_plain or isinstance(estimator, BoosterSettings)


def why_no_forward(estimator: Any) -> str | None:
    if type(estimator) is not LogisticRegression and not is_plain_lightgbm(estimator):
        return f"{type(estimator).__name__} has no loss that can be replaced"
    settings = estimator.get_params()
    factors = [value for key, value in settings.items() if _CLASS_FACTOR.fullmatch(key)]
    if any(map(settings.get, _REWEIGHTING)) or any(f not in (None, 1) for f in factors):
        return "it weighs its classes, and the true classes are not known"
    if is_plain_lightgbm(estimator):
        kinds = {settings.get("boosting_type"), settings.get("boosting")}
        plain = settings.get("objective") in _OBJECTIVES and not kinds & {"rf", "random_forest"}
        return None if plain else "its objective or boosting type cannot be replaced"
    return "it has an L1 penalty" if has_l1_penalty(estimator) else None


class _Forward(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """Takes its settings from an unfitted `estimator`, and predicts positions among the classes.

    The labels are positions too, unless `classes` lists what they are.
    """

    def __init__(self, estimator: Any, noise: RandomizedResponse, classes: Array | None) -> None:
        self.estimator, self.noise, self.classes = estimator, noise, classes

    def _positions(self, labels: Array) -> Ints:
        return labels if self.classes is None else pd.Index(self.classes).get_indexer(labels)

    def decision_function(self, features: Any) -> Floats:
        raise NotImplementedError

    def predict(self, features: Any) -> Ints:
        return class_logits(self.decision_function(features)).argmax(axis=1)


class ForwardLogistic(_Forward):
    def fit(self, features: Any, labels: Array, sample_weight: Floats | None = None) -> Self:
        labels = self._positions(labels)
        x = check_array(features, accept_sparse="csr", dtype=float)
        weights = np.ones(len(labels)) if sample_weight is None else sample_weight
        settings, noise = self.estimator.get_params(), self.noise
        penalty = penalty_strength(self.estimator)
        prior = prior_scores(labels, noise, weights)
        start = np.vstack([np.zeros((x.shape[1], len(prior))), prior * settings["fit_intercept"]])
        # The loss flattens as the square of the signal, and the solver would stop at once.
        scale = 1 / (weights.sum() * noise.signal**2)

        def objective(flat: Floats) -> tuple[float, Floats]:
            coefficients, intercept = np.split(flat.reshape(start.shape), [-1])
            logits = class_logits(x @ coefficients + intercept)
            loss, gradient, _ = forward_loss(logits, labels, noise)
            gradient = gradient[:, -len(prior) :] * weights[:, None]
            slopes = [
                x.T @ gradient + penalty * coefficients,
                gradient.sum(axis=0) * settings["fit_intercept"],
            ]
            total = (
                weights @ (loss - np.log(noise.size)) + penalty / 2 * np.square(coefficients).sum()
            )
            return scale * total, scale * np.vstack(slopes).ravel()

        stopping = {"maxiter": settings["max_iter"], "gtol": settings["tol"], "ftol": 1e-13}
        found = minimize(objective, start.ravel(), jac=True, method="L-BFGS-B", options=stopping)
        if found.status == 1:
            warnings.warn("The forward loss did not converge.", ConvergenceWarning, stacklevel=2)
        self.coef_, self.intercept_ = np.split(found.x.reshape(start.shape), [-1])
        return self

    def decision_function(self, features: Any) -> Floats:
        x = check_array(features, accept_sparse="csr", dtype=float)
        return x @ self.coef_ + self.intercept_


def boosting_objective(
    noise: RandomizedResponse, scores: Floats, data: Any
) -> tuple[Floats, Floats]:
    if noise.size == 2:
        return binary_slopes(scores, data.get_label(), noise)
    _, gradient, curvature = forward_loss(scores, data.get_label().astype(np.intp), noise)
    return gradient, curvature * noise.size / (noise.size - 1)  # As LightGBM's own softmax does.


class Bins:
    """Keeps LightGBM's binned features for fits that differ in their labels alone."""

    dataset: Any = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Bins, ()  # They lie in the native library's memory.


class ForwardBoosting(_Forward):
    def fit(
        self,
        features: Any,
        labels: Array,
        categorical_feature: Any = "auto",
        bins: Bins | None = None,
    ) -> Self:
        import lightgbm

        labels = self._positions(labels)
        unused = ("n_estimators", "importance_type", "class_weight", "num_classes", "metric")
        given = self.estimator.get_params()
        params = {k: v for k, v in given.items() if v is not None and k not in unused}
        self.start_ = prior_scores(labels, self.noise)
        params |= {"objective": partial(boosting_objective, self.noise), "metric": "None"}
        params |= {"num_class": len(self.start_), "feature_pre_filter": False}
        start = np.tile(self.start_, (len(labels), 1)).squeeze()
        bins = bins or Bins()
        if bins.dataset is None:
            bins.dataset = lightgbm.Dataset(features, categorical_feature=categorical_feature)
        data = bins.dataset.set_label(labels).set_init_score(start)
        self.booster_ = lightgbm.train(
            params, data, num_boost_round=given["n_estimators"], keep_training_booster=True
        )
        return self

    def decision_function(self, features: Any) -> Floats:
        scores = self.booster_.predict(features, raw_score=True)
        return scores.reshape(len(scores), -1) + self.start_


def with_forward_loss(
    estimator: Any, noise: RandomizedResponse, classes: Array | None = None
) -> Any:
    return (ForwardBoosting if is_plain_lightgbm(estimator) else ForwardLogistic)(
        estimator, noise, classes
    )
