"""The forward correction for randomised labels, for logistic regression and LightGBM.

The correction (Carey, Bhaila and Wu, equation 2) fits the model so that its class probabilities p,
after passing through the noise, explain the noisy labels. With the distortion matrix P, the loss is
-log (Pᵀp)[y] for the noisy label y. For randomized response, (Pᵀp)[y] = signal · p[y] + other, and
that sum is taken in log space.

scikit-learn's logistic regression takes no other loss, so `ForwardLogistic` minimises this one with
the same penalty and stopping rule. LightGBM takes it as a custom objective. Its steps use an upper
bound on the curvature, so at a small ε the same number of rounds fits more cautiously. Models that
weigh or resample their classes are left out, because the true classes are not known.
"""

import math
import re
import warnings
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.utils import check_array

from ldpaudit.mechanisms import RandomizedResponse
from ldpaudit.models.lightgbm import BoosterSettings
from ldpaudit.models.sklearn.parts import has_l1_penalty, is_lightgbm, penalty_strength
from ldpaudit.numerics import Array, Floats, Ints

_LARGEST_EXPONENT = 700
_Slopes = tuple[Floats, Floats]
"""A loss's gradient, and a bound on its curvature."""


def class_logits(scores: Floats) -> Floats:
    """Return one column of logits per class. A two-class model's single score follows a 0."""
    scores = scores.reshape(len(scores), -1)
    return np.hstack([np.zeros_like(scores), scores]) if scores.shape[1] == 1 else scores


def forward_loss(
    logits: Floats, labels: Ints, noise: RandomizedResponse
) -> tuple[Floats, Floats, Floats]:
    """Compute each row's loss, its gradient in the logits, and a bound on its curvature in each.

    The gradient is that of plain cross-entropy times r, the probability that the label was reported
    truthfully. The true curvature can be negative. The bound r·p·(1 - p) lies above it, and never
    is.
    """
    log_p, rows = log_softmax(logits, axis=1), np.arange(len(labels))
    truthful = math.log(noise.signal) + log_p[rows, labels]
    log_seen = np.logaddexp(truthful, math.log(noise.keep) - noise.epsilon)
    trust, p = np.exp(truthful - log_seen)[:, None], np.exp(log_p)
    gradient = trust * p
    curvature = gradient * (1 - p)
    gradient[rows, labels] -= trust[:, 0]
    return -log_seen, gradient, curvature


def binary_slopes(scores: Floats, labels: Array, noise: RandomizedResponse) -> _Slopes:
    """Compute `forward_loss`'s gradient and curvature for two classes, with a single `exp`."""
    sign = np.subtract(1, 2 * labels, dtype=float)
    odds = scores * sign  # Against the reported label. In place, since this runs in every round.
    np.exp(np.minimum(odds, _LARGEST_EXPONENT, out=odds), out=odds)
    whole = odds + 1
    divisor = whole * (noise.other / noise.signal)
    divisor += 1  # Now 1 / r.
    odds /= whole
    odds /= divisor
    return np.multiply(odds, sign, out=divisor), np.divide(odds, whole, out=whole)


def prior_scores(labels: Ints, noise: RandomizedResponse, weights: Floats | None = None) -> Floats:
    """Estimate the true classes' shares from noisy labels, as logits for a fit to start from.

    Two classes give a single log-odds.
    """
    counts = np.bincount(labels, weights, noise.size).astype(float)
    # Shares under the estimate's own error are not told apart from it.
    floor = min(1 / noise.size, 1 / (noise.signal * math.sqrt(counts.sum())))
    scores = np.log(np.maximum(noise.invert(counts / counts.sum(), axis=0), floor))
    return np.diff(scores) if noise.size == 2 else scores - scores.mean()


_REWEIGHTING = ("class_weight", "is_unbalance", "unbalance", "unbalanced_sets")
_CLASS_FACTOR = re.compile(r"scale_pos_weight|(pos|neg)_(bagging.*|sub_row|subsample)")
_OBJECTIVES = (None, "binary", "multiclass", "softmax", "cross_entropy")


def is_plain_lightgbm(estimator: Any) -> bool:
    """Say whether this is LightGBM itself. A user's subclass may fit or predict differently."""
    is_plain = is_lightgbm(estimator) and type(estimator).__module__.startswith("lightgbm.")
    return is_plain or isinstance(estimator, BoosterSettings)


def why_no_forward(estimator: Any) -> str | None:
    """Say why the forward loss cannot replace an estimator's loss, or return None if it can."""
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
    """A classifier with the settings of an unfitted `estimator`, fitted with the forward loss.

    It predicts positions among the classes, from a subclass's `decision_function`. The labels are
    positions too, unless `classes` lists their values.
    """

    def __init__(self, estimator: Any, noise: RandomizedResponse, classes: Array | None) -> None:
        self.estimator, self.noise, self.classes = estimator, noise, classes

    def _positions(self, labels: Array) -> Ints:
        return labels if self.classes is None else pd.Index(self.classes).get_indexer(labels)

    def predict(self, features: Any) -> Ints:
        return class_logits(self.decision_function(features)).argmax(axis=1)

    def predict_proba(self, features: Any) -> Floats:
        """Give the probabilities of the true classes, before any noise."""
        return softmax(class_logits(self.decision_function(features)), axis=1)

    @property
    def classes_(self) -> Ints:
        return np.arange(self.noise.size)


class ForwardLogistic(_Forward):
    """Logistic regression with an L2 penalty and the forward loss, fitted by L-BFGS."""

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
            intercept_slopes = gradient.sum(axis=0) * settings["fit_intercept"]
            slopes = [x.T @ gradient + penalty * coefficients, intercept_slopes]
            ridge = penalty / 2 * np.square(coefficients).sum()
            total = weights @ (loss - np.log(noise.size)) + ridge
            return scale * total, scale * np.vstack(slopes).ravel()

        stopping = {"maxiter": settings["max_iter"], "gtol": settings["tol"], "ftol": 1e-13}
        solution = minimize(objective, start.ravel(), jac=True, method="L-BFGS-B", options=stopping)
        if solution.status == 1:
            warnings.warn("The forward loss did not converge.", ConvergenceWarning, stacklevel=2)
        self.coef_, self.intercept_ = np.split(solution.x.reshape(start.shape), [-1])
        return self

    def decision_function(self, features: Any) -> Floats:
        x = check_array(features, accept_sparse="csr", dtype=float)
        return x @ self.coef_ + self.intercept_


def _objective(noise: RandomizedResponse, scores: Floats, data: Any) -> _Slopes:
    """Compute the forward loss's gradient and curvature, as LightGBM asks of an objective."""
    if noise.size == 2:
        return binary_slopes(scores, data.get_label(), noise)
    _, gradient, curvature = forward_loss(scores, data.get_label().astype(np.intp), noise)
    return gradient, curvature * noise.size / (noise.size - 1)  # As LightGBM's own softmax does.


class Bins:
    """Keeps LightGBM's binned features for fits that differ in their labels alone."""

    dataset: Any = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Bins, ()  # The dataset is in LightGBM's memory, so a worker starts empty.


class ForwardBoosting(_Forward):
    """LightGBM with the forward loss as its objective, starting from the estimated class shares."""

    def fit(
        self, rows: Any, labels: Array, categorical_feature: Any = "auto", bins: Bins | None = None
    ) -> Self:
        import lightgbm

        labels = self._positions(labels)
        unused = ("n_estimators", "importance_type", "class_weight", "num_classes", "metric")
        settings = self.estimator.get_params()
        params = {k: v for k, v in settings.items() if v is not None and k not in unused}
        self.start_ = prior_scores(labels, self.noise)
        params |= {"objective": partial(_objective, self.noise), "metric": "None"}
        params |= {"num_class": len(self.start_), "feature_pre_filter": False}
        start = np.tile(self.start_, (len(labels), 1)).squeeze()
        bins = bins or Bins()
        if bins.dataset is None:
            bins.dataset = lightgbm.Dataset(rows, categorical_feature=categorical_feature)
        data = bins.dataset.set_label(labels).set_init_score(start)
        rounds = settings["n_estimators"]
        self.booster_ = lightgbm.train(params, data, rounds, keep_training_booster=True)
        return self

    def decision_function(self, features: Any) -> Floats:
        scores = self.booster_.predict(features, raw_score=True)
        return scores.reshape(len(scores), -1) + self.start_


def with_forward_loss(blank: Any, noise: RandomizedResponse, classes: Array | None = None) -> Any:
    """Wrap an unfitted estimator that `why_no_forward` accepts."""
    kind = ForwardBoosting if is_plain_lightgbm(blank) else ForwardLogistic
    return kind(blank, noise, classes)
