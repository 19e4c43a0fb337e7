"""The trainer for scikit-learn, LightGBM and XGBoost models, and for recipes.

In general, a run asks the model's adapter for a retrained copy. The trainer fits the unfitted
estimator itself where it must change the fit: to pass counts as sample weights, or to swap in the
forward loss. Every fit uses one thread, and each distinct clean test row is predicted once.

There are three ways to save fits, each used only where it gives the same predictions.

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
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cache, partial
from numbers import Real
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn import config_context, preprocessing
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import BernoulliNB, CategoricalNB, GaussianNB, MultinomialNB
from sklearn.pipeline import Pipeline
from sklearn.tree import DecisionTreeClassifier

from ldpaudit.attach.subject import Subject
from ldpaudit.data.rows import Rows
from ldpaudit.models import ScoreKind
from ldpaudit.models.sklearn import refit as refitting
from ldpaudit.models.sklearn import score_kind_of
from ldpaudit.models.sklearn.parts import has_l1_penalty, penalty_strength, solver_of
from ldpaudit.models.structure import logistic
from ldpaudit.numerics import Array, Bools, Floats, Ints
from ldpaudit.schema.findings import Finding, FindingKind
from ldpaudit.training import forward
from ldpaudit.training.trainer import Fitted, Replaced, Trainer, TrainingSet, model_errors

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
    if forward.is_plain_lightgbm(estimator):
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

    def classify(self, design: Floats, cut: float, runs: slice = slice(None)) -> list[Bools | None]:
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


_Answer = Callable[[pd.DataFrame], Array]


class _Copy(NamedTuple):
    """A fitted copy, as functions from test rows to class positions and to class scores."""

    classify: _Answer
    score: _Answer


_NEWTON_IN_DOUBT = FindingKind.info(
    "newton_in_doubt",
    "Newton's method might not have predicted as the estimator does, so the estimator was fitted",
    "In some runs the faster solver for logistic regression might not have predicted as the "
    "model's own does, so the model's own was used. That costs time only.",
)


class TabularTrainer(Trainer):
    """Fits copies of a model that is not a torch module."""

    single_threaded = True

    def __init__(self, subject: Subject) -> None:
        assert subject.train is not None
        self._model, self._train, self._classes = subject.model, subject.train, subject.classes
        self._labels = pd.Series(subject.classes.values).to_numpy()
        distinct, self._pattern_of = subject.test.patterns([])
        self._test, self._distinct = subject.test, subject.test.inputs(distinct, {})

        self._blank = subject.model.blank(0)[0]
        self.score_kind = score_kind_of(self._blank) if self._model.recipe else subject.score_kind
        is_pipeline = type(self._blank) is Pipeline  # A subclass may resample, or relabel.
        classifier = self._blank[-1] if is_pipeline else self._blank
        self.why_no_forward = forward.why_no_forward(classifier)
        self._weights = weight_arguments(self._blank)
        self.takes_counts = self._weights is not None
        # Checking a DataFrame can cost more than such a fit, and these models have no use for one.
        is_bare = self.takes_counts and not is_pipeline
        self._matrices = _Matrices.of(self._train, self._distinct) if is_bare else None
        self.ignores_seed = ignores_seed(self._blank, len(self._train))
        self._bins, matrices = forward.Bins(), self._matrices
        self._newton = matrices and Newton.of(self._blank, len(self._labels), matrices.test)
        self.fits_blocks = self._newton is not None

    def fit(self, data: TrainingSet, seed: int) -> Fitted:
        fit = self._fit_estimator if self.takes_counts or data.label_noise else self._refit
        return self._fitted(fit(data, seed))

    def _deciding(self, classify: _Answer, score: _Answer) -> _Copy:
        """Make a copy that decides as the audited model does: by any threshold, or by itself."""
        threshold = self._model.threshold
        return _Copy((lambda test: threshold.decide(score(test))) if threshold else classify, score)

    def _fitted(self, fitted: _Copy, findings: Sequence[Finding] = ()) -> Fitted:
        predict, score = (partial(self._on_test_rows, function) for function in fitted)
        return Fitted(predict, score, findings)

    def _on_test_rows(self, function: _Answer, replaced: Replaced) -> Array:
        """Predict or score every test row. Clean rows that are equal are passed only once."""
        if replaced:
            return function(self._test.inputs(np.arange(len(self._test)), replaced))
        return function(self._distinct).take(self._pattern_of, axis=0)

    def _for_all_classes(self, scores: Array, classes: Ints) -> Floats:
        """Order a copy's columns as the model's classes. One that it never saw scores lowest."""
        lowest = 0.0 if self.score_kind is ScoreKind.PROBABILITIES else np.finfo(scores.dtype).min
        every = np.full((len(scores), len(self._labels)), lowest, scores.dtype)
        every[:, classes] = scores
        return every

    def fit_block(self, sets: Sequence[TrainingSet], seeds: Sequence[int]) -> list[Fitted]:
        """Solve the runs together by Newton's method.

        Where that leaves a test row's class in doubt, the estimator is fitted for that run.
        """
        newton, matrices = self._newton, self._matrices
        assert newton and matrices  # noqa: PT018
        solutions = newton.solve(*matrices.stacked(sets))
        cut = self._model.threshold.log_odds if self._model.threshold else 0.0
        clean = solutions.classify(newton.design(matrices.test), cut)

        def fitted(run: int) -> Fitted:
            findings: list[Finding] = []

            @cache
            def estimator() -> _Copy:
                findings.append(_NEWTON_IN_DOUBT())
                return self._fit_estimator(sets[run], seeds[run])

            def classify(test: pd.DataFrame) -> Array:
                classes = clean[run]
                if test is not self._distinct:
                    design = newton.design(matrices.matrix(test))
                    (classes,) = solutions.classify(design, cut, slice(run, run + 1))
                return estimator().classify(test) if classes is None else classes.view(np.uint8)

            def score(test: pd.DataFrame) -> Floats:
                if clean[run] is None:
                    return estimator().score(test)
                logits = newton.design(matrices.matrix(test)) @ solutions.coefficients[run]
                return logistic(logits[:, None])

            return self._fitted(_Copy(classify, score), findings)

        return [fitted(run) for run in range(len(sets))]

    def _refit(self, data: TrainingSet, seed: int) -> _Copy:
        """Retrain the model in its usual way, on one row per person."""
        frame = self._train.inputs(data.rows, data.replaced)
        with model_errors(data):
            model = self._model.retrained(frame, self._labels[data.labels], seed)
        doing = "the test rows after retraining"

        def score(test: pd.DataFrame) -> Floats:
            classes = model.classes(test) or []
            scoring = model.replace(score_kind=self.score_kind, scored_classes=classes)
            scores = scoring.class_scores(test.copy(), doing)
            return self._for_all_classes(scores, self._classes.encode(np.array(classes, object)))

        def classify(test: pd.DataFrame) -> Ints:
            return self._classes.encode(model.predict(test.copy(), doing))

        return self._deciding(classify, score)

    def _fit_estimator(self, data: TrainingSet, seed: int) -> _Copy:
        """Fit the unfitted estimator directly, with the run's counts or the forward loss."""
        # These models take no class weights, so class positions serve as labels.
        labels, noise, matrices = data.labels, data.label_noise, self._matrices
        options: dict[str, Any] = {}
        if matrices:
            estimator, train = copy(self._blank), matrices.train(data)
            if hasattr(estimator, "random_state"):
                estimator.random_state = seed
        else:
            estimator, options = self._model.blank(seed)
            train = self._model.training_inputs(self._train.inputs(data.rows, data.replaced))
        if noise and isinstance(estimator, Pipeline):
            # The earlier steps may know the classes by name.
            (name, last), labels = estimator.steps[-1], self._labels[labels]
            estimator.steps[-1] = name, forward.with_forward_loss(last, noise, self._labels)
        elif noise:
            estimator = forward.with_forward_loss(estimator, noise)
        # With the forward loss, LightGBM gets every row once and in order.
        has_same_bins = self.ignores_seed and not data.replaced
        if has_same_bins and isinstance(estimator, forward.ForwardBoosting):
            options["bins"] = self._bins
        if data.counts is not None:
            options |= dict.fromkeys(self._weights or [], data.counts.astype(float))
        with model_errors(data):
            if matrices:
                finite = bool(np.isfinite(train).all())
                with config_context(skip_parameter_validation=True, assume_finite=finite):
                    estimator.fit(train, labels, **options)
            else:
                refitting.fit(estimator, train, labels, seed, options)

        def call(method: str, test: pd.DataFrame) -> Array:
            inputs = matrices.matrix(test) if matrices else self._model.training_inputs(test.copy())
            with model_errors(data):
                return np.asarray(getattr(estimator, method)(inputs))

        def score(test: pd.DataFrame) -> Floats:
            return self._for_all_classes(call("predict_proba", test), estimator.classes_)

        return self._deciding(partial(call, "predict"), score)


class _Matrices:
    """The training and test rows as float matrices, which are quicker to fit than DataFrames."""

    def __init__(self, train: Rows, test: pd.DataFrame) -> None:
        self._train, self._frame, self.test = _floats(train.features), test, _floats(test)
        self._places = {name: train.features.columns.get_loc(name) for name in train.private}
        # A plan may answer with a missing value, -1, in a column that has none.
        pools = {name: c.pool for name, c in train.private.items() if c.pool is not None}
        self._pools = {name: np.append(_floats(pool), np.nan) for name, pool in pools.items()}

    @classmethod
    def of(cls, train: Rows, test: pd.DataFrame) -> Self | None:
        """Convert the tables, or return None unless every input is a plain numeric column."""
        if any(column.indicators for column in train.private.values()):
            return None
        pools = [column.pool.dtype for column in train.private.values() if column.pool is not None]
        dtypes = [*train.features.dtypes, *test.dtypes, *pools]
        return cls(train, test) if all(dtype.kind in "biuf" for dtype in dtypes) else None

    def matrix(self, test: pd.DataFrame) -> Floats:
        """Convert test rows. The clean ones were converted once, at the start."""
        return self.test if test is self._frame else _floats(test)

    def train(self, data: TrainingSet) -> Floats:
        """Build a run's feature matrix, with its randomised values in place."""
        matrix = self._train[data.rows]
        for name, values in data.replaced.items():
            pool = self._pools.get(name)
            matrix[:, self._places[name]] = values if pool is None else pool[values]
        return matrix

    def stacked(self, sets: Sequence[TrainingSet]) -> tuple[Floats, Floats, Floats]:
        """Stack several runs' features, labels and counts, padding shorter runs with zeros."""
        shape = len(sets), max(len(data.labels) for data in sets)
        features, labels, counts = np.zeros((*shape, self._train.shape[1])), *np.zeros((2, *shape))
        for run, data in enumerate(sets):
            lines = run, slice(len(data.labels))
            features[lines] = self.train(data)
            labels[lines], counts[lines] = data.labels, data.counts
        return features, labels, counts


def _floats(values: pd.DataFrame | pd.Series) -> Floats:
    return values.to_numpy(float, na_value=np.nan)
