"""Three ways to save fits, each used only where it gives the same predictions.

- `ignores_seed` finds estimators whose baseline needs one fit, not one per seed. Two seeds that
  agree would prove nothing, since a tree may break a tie the same way twice. So only known kinds
  with known settings count.
- `weight_arguments` finds estimators that fit the same on distinct rows with counts as on repeated
  rows. Each kind listed has a test of that. Many others do not: LightGBM and histogram boosting
  bin by rows, and forests draw rows.
- `Newton` solves many small two-class logistic regressions at once. scikit-learn's L-BFGS stops
  short of the optimum, at some point where no slope exceeds `tol`. So a row is classified here
  only if every such point gives it the same class, which is proved for each run. The problem's
  condition number must also leave L-BFGS ample steps to get there, which is an estimate. Otherwise
  the estimator fits that run, and a finding says so. The baseline is always the estimator's fit.
"""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any, Self

import numpy as np
from scipy.special import expit
from sklearn import preprocessing
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import BernoulliNB, CategoricalNB, GaussianNB, MultinomialNB
from sklearn.pipeline import Pipeline
from sklearn.tree import DecisionTreeClassifier

from ldpaudit.models.sklearn.parts import has_l1_penalty, penalty_strength, solver_of
from ldpaudit.numerics import Bools, Floats
from ldpaudit.training.forward import is_plain_lightgbm

_NAIVE_BAYES = (BernoulliNB, CategoricalNB, GaussianNB, MultinomialNB)
_ENCODERS = (preprocessing.OneHotEncoder, preprocessing.OrdinalEncoder)
_RANGE_SCALERS = (preprocessing.MaxAbsScaler, preprocessing.MinMaxScaler)
_SCALERS = (*_RANGE_SCALERS, preprocessing.RobustScaler, preprocessing.StandardScaler)
_FULL_BATCH_SOLVERS = ("lbfgs", "newton-cg", "newton-cholesky")

_ROWS_FOR_BINS = 200_000
"""With more rows than this, LightGBM by default places its bins from a random sample."""
# LightGBM draws nothing if it has a usual objective, any values of these settings, and the listed
# values of the next ones. Any other setting might draw.
_LIGHTGBM_ANY_VALUE = {
    *("n_estimators", "learning_rate", "num_leaves", "max_depth", "max_bin", "num_class"),
    *("min_child_samples", "min_child_weight", "min_data_in_leaf", "min_split_gain"),
    *("reg_alpha", "reg_lambda", "lambda_l1", "lambda_l2", "monotone_constraints"),
    *("class_weight", "is_unbalance", "scale_pos_weight", "cat_feature", "subsample_for_bin"),
    *("importance_type", "metric", "n_jobs", "random_state", "verbose"),
    *("deterministic", "force_col_wise", "force_row_wise"),
}
_NO_SAMPLING = {"boosting_type": "gbdt", "colsample_bytree": 1, "subsample": 1, "subsample_freq": 0}


def ignores_seed(estimator: Any, rows: int) -> bool:
    """Say whether an unfitted estimator, or a step of one, draws nothing on this many rows."""
    kind = type(estimator)
    if kind is Pipeline:
        return all(ignores_seed(step, rows) for _, step in estimator.steps)
    if kind is ColumnTransformer:
        steps = [estimator.remainder, *(step for _, step, _ in estimator.transformers)]
        by_code = any(callable(columns) for *_, columns in estimator.transformers)
        return not by_code and all(ignores_seed(step, rows) for step in steps)
    if kind is LogisticRegression:
        return solver_of(estimator) in _FULL_BATCH_SOLVERS
    if kind is SimpleImputer:
        return isinstance(estimator.strategy, str)
    if is_plain_lightgbm(estimator):
        settings = {k: value for k, value in estimator.get_params().items() if value is not None}
        is_usual = settings.pop("objective", "binary") in ("binary", "multiclass")
        is_small = rows <= settings.get("subsample_for_bin", _ROWS_FOR_BINS)
        others = {key: settings[key] for key in settings.keys() - _LIGHTGBM_ANY_VALUE}
        return is_usual and is_small and others.items() <= _NO_SAMPLING.items()
    return estimator is None or kind in (str, *_NAIVE_BAYES, *_ENCODERS, *_SCALERS)


def _has_defaults(step: Any, *keys: str) -> bool:
    settings, default = step.get_params(), type(step)().get_params()
    return all(np.array_equal(settings.get(key), default.get(key)) for key in keys)


def _fits_counts(classifier: Any) -> bool:
    """Say whether a classifier fits the same on counted rows as on repeated ones."""
    if type(classifier) is LogisticRegression:
        return solver_of(classifier) == "lbfgs" and _has_defaults(classifier, "class_weight")
    if type(classifier) is DecisionTreeClassifier:
        by_rows = "min_samples_split", "min_samples_leaf", "class_weight"
        others = "splitter", "max_features", "monotonic_cst", "categorical_features"
        return _has_defaults(classifier, *by_rows, *others)
    return type(classifier) in _NAIVE_BAYES and _has_defaults(classifier, "var_smoothing")


def _ignores_counts(step: Any) -> bool:
    """Say whether a transformer learns only which values occur, however often each does."""
    if type(step) is ColumnTransformer:
        parts = [step.remainder, *(part for _, part, _ in step.transformers)]
        return all(map(_ignores_counts, parts))
    if type(step) in _ENCODERS:
        return _has_defaults(step, "min_frequency", "max_categories")
    return step in (None, "drop", "passthrough") or type(step) in _RANGE_SCALERS


def weight_arguments(estimator: Any) -> list[str] | None:
    """Name the arguments of `fit` that must get the counts. None means that rows must repeat."""
    if type(estimator) is not Pipeline:
        return ["sample_weight"] if _fits_counts(estimator) else None
    *steps, (last, classifier) = estimator.steps
    counting = [name for name, step in steps if not _ignores_counts(step)]
    scalers_only = all(type(estimator[name]) is preprocessing.StandardScaler for name in counting)
    if not (scalers_only and _fits_counts(classifier)):
        return None
    return [f"{name}__sample_weight" for name in (*counting, last)]


# With more, the estimator's overhead matters less, and some test row is nearly always too close.
_MOST_COLUMNS, _MOST_PATTERNS = 20, 200
_MOST_STEPS = 12
_TINY = 1e-30
_LEAST_ITERATIONS = 100
_STALLED_SLOPE = 1e-6
"""Below this slope, times the root of the curvature, L-BFGS may stop as the loss has stalled."""


@dataclass(frozen=True)
class Solutions:
    """The optima of several runs, and how far from them scikit-learn's answers could lie.

    The first axis of each array is the run.
    """

    coefficients: Floats
    inverse: Floats
    """The inverse of the Hessian."""
    slope: Floats
    """The most that a partial derivative can differ between here and where the estimator stops."""
    remainder: Floats
    """Times a row's norm under `inverse`, it bounds the error of taking the Hessian as constant."""
    converges: Bools

    def classify(
        self, design: Floats, runs: slice = slice(None), cut: float = 0.0
    ) -> list[Bools | None]:
        """For each run, mark the rows that get the second class, with log-odds above `cut`.

        A run gives None if the estimator could classify any of the rows differently.
        """
        scores, moves = self.coefficients[runs] @ design.T - cut, design @ self.inverse[runs]
        norms = np.sqrt((moves * design).sum(axis=2))
        doubt = self.slope[runs, None] * np.abs(moves).sum(axis=2)
        doubt += self.remainder[runs, None] * norms
        sure = self.converges[runs] & (np.abs(scores) >= doubt).all(axis=1)
        return [scores[run] > 0 if is_sure else None for run, is_sure in enumerate(sure)]


@dataclass(frozen=True)
class Newton:
    """Newton's method for the problem that an unfitted `LogisticRegression` would solve."""

    penalty: float
    intercept: bool
    tolerance: float
    iterations: int

    @classmethod
    def of(cls, estimator: Any, classes: int, test: Floats) -> Self | None:
        """Read an estimator's settings. It gives None for a large problem, or another kind.

        `test` holds the distinct test rows.
        """
        is_small = len(test) <= _MOST_PATTERNS and test.shape[1] <= _MOST_COLUMNS
        if type(estimator) is not LogisticRegression or classes != 2 or not is_small:
            return None
        settings, strength = estimator.get_params(), penalty_strength(estimator)
        if (
            solver_of(estimator) == "lbfgs"
            and not has_l1_penalty(estimator)
            and settings["class_weight"] is None
            and settings.get("multi_class") != "multinomial"  # That halves the penalty.
            and all(isinstance(settings[key], Real) for key in ("tol", "max_iter"))
            and 0 <= strength < math.inf
            and settings["max_iter"] >= _LEAST_ITERATIONS
        ):
            return cls(strength, settings["fit_intercept"], settings["tol"], settings["max_iter"])
        return None

    def design(self, features: Floats) -> Floats:
        """Append a column of ones for the intercept, if there is one."""
        ones = np.ones((*features.shape[:-1], 1))
        return np.concatenate([features, ones], axis=-1) if self.intercept else features

    def solve(self, features: Floats, labels: Floats, counts: Floats) -> Solutions:
        """Solve every run. The arrays are by run and line, and a count of 0 marks padding."""
        is_finite = np.abs(features).max(axis=(1, 2)) < 1 / _TINY
        design = self.design(np.where(is_finite[:, None, None], features, 0))
        people, identity = counts.sum(axis=1)[:, None, None], np.eye(design.shape[2])
        weighted = design.swapaxes(1, 2) * (counts[:, None] / people)
        ridge = identity * (self.penalty / people)
        ridge[:, -1, -1] *= not self.intercept
        coefficients, target = np.zeros((*ridge.shape[:2], 1)), weighted @ labels[..., None]

        def derivatives() -> tuple[Floats, Floats, Floats]:
            chances = expit(design @ coefficients)
            gradient = weighted @ chances - target + ridge @ coefficients
            hessian = weighted @ (design * (chances * (1 - chances))) + ridge
            return gradient, hessian, np.abs(gradient).max(axis=(1, 2))

        gradient, hessian, residual = derivatives()
        steepest = np.linalg.eigvalsh(hessian)[:, -1]  # Nowhere is the curvature greater than at 0.
        tolerance = np.maximum(self.tolerance, _STALLED_SLOPE * np.sqrt(steepest)) + _TINY
        # On a quadratic, conjugate gradients need at most √(condition number) times this many
        # steps. L-BFGS does about as well, so it must have that many and half as many again.
        steps = np.log(2 + 2 * residual / tolerance) / 2
        flattest = steepest * (1.5 * steps / self.iterations) ** 2 + _TINY
        damping = identity * (flattest / 1000)[:, None, None]  # There may be no single optimum.
        for _ in range(_MOST_STEPS):
            if not (moving := residual > tolerance / 100).any():
                break
            coefficients[moving] -= np.linalg.solve(hessian + damping, gradient)[moving]
            gradient, hessian, residual = derivatives()

        converges = is_finite & (np.linalg.eigvalsh(hessian)[:, 0] > flattest)
        inverse = np.linalg.inv(np.where(converges[:, None, None], hessian, identity))
        # Where no training row's score moves by over R, the Hessian changes by at most a factor
        # e^R. From that follows e^R ≤ 1 / (1 - reach).
        slope = tolerance + residual
        norm = slope * np.sqrt(np.abs(inverse).sum(axis=(1, 2)))
        reach = norm * np.sqrt((design @ inverse * design).sum(axis=2).max(axis=1))
        remainder = norm * reach / (1 - np.minimum(reach, 0.5)) ** 2
        return Solutions(coefficients[..., 0], inverse, slope, remainder, converges & (reach < 0.5))
