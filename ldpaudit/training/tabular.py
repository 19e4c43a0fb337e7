"""The trainer for scikit-learn, LightGBM and XGBoost models, and for recipes.

In general, a run asks the model's adapter for a retrained copy. The trainer fits the unfitted
estimator itself where it must change the fit: to pass counts as sample weights, or to swap in the
forward loss. Small logistic regressions are solved many at a time. `shortcuts` says where these
faster ways give the same model. Every fit uses one thread, and each distinct clean test row is
predicted once.
"""

from collections.abc import Callable, Sequence
from copy import copy
from functools import cache, partial
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from sklearn import config_context
from sklearn.pipeline import Pipeline

from ldpaudit.attach.subject import Subject
from ldpaudit.data.rows import Rows
from ldpaudit.models import ScoreKind
from ldpaudit.models.sklearn import refit as refitting
from ldpaudit.models.sklearn import score_kind_of
from ldpaudit.models.structure import logistic
from ldpaudit.numerics import Array, Floats, Ints
from ldpaudit.schema.findings import Finding, FindingKind
from ldpaudit.training.forward import Bins, ForwardBoosting, why_no_forward, with_forward_loss
from ldpaudit.training.shortcuts import Newton, ignores_seed, weight_arguments
from ldpaudit.training.trainer import Fitted, Replaced, Trainer, TrainingSet, model_errors

_Answer = Callable[[pd.DataFrame], Array]


class _Copy(NamedTuple):
    """A fitted copy, as functions from test rows to class positions and to class scores."""

    classify: _Answer
    score: _Answer


_NEWTON_IN_DOUBT = FindingKind(
    "newton_in_doubt",
    "Newton's method might not have predicted as the estimator does, so the estimator was fitted",
    "info",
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
        self.why_no_forward = why_no_forward(self._blank[-1] if is_pipeline else self._blank)
        self._weights = weight_arguments(self._blank)
        self.takes_counts = self._weights is not None
        # Checking a DataFrame can cost more than such a fit, and these models have no use for one.
        is_bare = self.takes_counts and not is_pipeline
        self._matrices = _Matrices.of(self._train, self._distinct) if is_bare else None
        self.ignores_seed = ignores_seed(self._blank, len(self._train))
        self._bins, matrices = Bins(), self._matrices
        self._newton = matrices and Newton.of(self._blank, len(self._labels), matrices.test)
        self.fits_blocks = self._newton is not None

    def fit(self, data: TrainingSet, seed: int) -> Fitted:
        needs_estimator = self.takes_counts or data.label_noise
        return self._fitted((self._fit_estimator if needs_estimator else self._refit)(data, seed))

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
        clean = solutions.classify(newton.design(matrices.test), cut=cut)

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
                    (classes,) = solutions.classify(design, slice(run, run + 1), cut)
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
        labels, matrices = data.labels, self._matrices
        options: dict[str, Any] = {}
        if matrices:
            estimator, train = copy(self._blank), matrices.train(data)
            if hasattr(estimator, "random_state"):
                estimator.random_state = seed
        else:
            estimator, options = self._model.blank(seed)
            train = self._model.training_inputs(self._train.inputs(data.rows, data.replaced))
        if data.label_noise and isinstance(estimator, Pipeline):
            # The earlier steps may know the classes by name.
            (name, last), labels = estimator.steps[-1], self._labels[labels]
            estimator.steps[-1] = name, with_forward_loss(last, data.label_noise, self._labels)
        elif data.label_noise:
            estimator = with_forward_loss(estimator, data.label_noise)
            # With the forward loss, LightGBM gets every row once and in order.
            if isinstance(estimator, ForwardBoosting) and self.ignores_seed and not data.replaced:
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
