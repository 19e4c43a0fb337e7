"""The trainer for scikit-learn, LightGBM and XGBoost models, and for recipes."""

from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn import config_context
from sklearn.pipeline import Pipeline

from ldpaudit.attach.subject import Subject
from ldpaudit.data.rows import Rows
from ldpaudit.models.sklearn import refit as refitting
from ldpaudit.numerics import Array, Floats, Ints
from ldpaudit.schema.findings import Finding
from ldpaudit.training.findings import NEWTON_IN_DOUBT
from ldpaudit.training.forward import Bins, ForwardBoosting, why_no_forward, with_forward_loss
from ldpaudit.training.shortcuts import Newton, ignores_seed, weight_arguments
from ldpaudit.training.trainer import Fitted, Replaced, Trainer, TrainingSet, model_errors

_Classify = Callable[[pd.DataFrame], Ints]


class TabularTrainer(Trainer):
    single_threaded = True

    def __init__(self, subject: Subject) -> None:
        assert subject.train is not None
        self._model, self._train, self._classes = subject.model, subject.train, subject.classes
        self._labels = pd.Series(subject.classes.values).to_numpy()
        distinct, self._pattern_of = subject.test.patterns([])
        self._test, self._distinct = subject.test, subject.test.inputs(distinct, {})

        self._blank = subject.model.blank(0)[0]
        is_pipeline = type(self._blank) is Pipeline  # A subclass may resample, or relabel.
        self.why_no_forward = why_no_forward(self._blank[-1] if is_pipeline else self._blank)
        self._weights = weight_arguments(self._blank)
        self.takes_counts = self._weights is not None
        # Checking a DataFrame can cost more than such a fit, and these models have no use for one.
        is_bare = self.takes_counts and not is_pipeline
        self._numbers = _Numbers.of(self._train, self._distinct) if is_bare else None
        self.ignores_seed = ignores_seed(self._blank, len(self._train))
        self._bins = Bins()
        self._newton: Newton | None = None
        if self._numbers:
            test = self._numbers.matrix(self._distinct)
            self._newton = Newton.of(self._blank, len(self._labels), test)
        self.fits_blocks = self._newton is not None

    def fit(self, data: TrainingSet, seed: int) -> Fitted:
        needs_estimator = self.takes_counts or data.label_noise
        classify = (self._fit_estimator if needs_estimator else self._refit)(data, seed)
        return Fitted(partial(self._predict, classify))

    def _predict(self, classify: _Classify, replaced: Replaced) -> Ints:
        if replaced:
            return classify(self._test.inputs(np.arange(len(self._test)), replaced))
        return classify(self._distinct).take(self._pattern_of)

    def fit_block(self, sets: Sequence[TrainingSet], seeds: Sequence[int]) -> list[Fitted]:
        newton, numbers = self._newton, self._numbers
        assert newton is not None
        assert numbers is not None
        solutions = newton.solve(*numbers.stacked(sets))
        clean = solutions.classify(newton.design(numbers.matrix(self._distinct)))

        def fitted(run: int) -> Fitted:
            own: list[_Classify] = []
            findings: list[Finding] = []

            def classify(test: pd.DataFrame) -> Array:
                found = clean[run]
                if test is not self._distinct:
                    design = newton.design(numbers.matrix(test))
                    (found,) = solutions.classify(design, slice(run, run + 1))
                if found is None and not own:
                    findings.append(NEWTON_IN_DOUBT())
                    own.append(self._fit_estimator(sets[run], seeds[run]))
                return own[0](test) if found is None else found.view(np.uint8)

            return Fitted(partial(self._predict, classify), findings)

        return [fitted(run) for run in range(len(sets))]

    def _refit(self, data: TrainingSet, seed: int) -> _Classify:
        frame = self._train.inputs(data.rows, data.replaced)
        with model_errors(data):
            model = self._model.retrained(frame, self._labels[data.labels], seed)
        doing = "the test rows after retraining"
        return lambda test: self._classes.encode(model.predict(test.copy(), doing))

    def _fit_estimator(self, data: TrainingSet, seed: int) -> _Classify:
        # These models take no class weights, so class positions serve as labels.
        labels, numbers = data.labels, self._numbers
        options: dict[str, Any] = {}
        if numbers:
            estimator, train = copy(self._blank), numbers.train(data)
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
            if numbers:
                finite = bool(np.isfinite(train).all())
                with config_context(skip_parameter_validation=True, assume_finite=finite):
                    estimator.fit(train, labels, **options)
            else:
                refitting.fit(estimator, train, labels, seed, options)

        def classify(test: pd.DataFrame) -> Ints:
            inputs = numbers.matrix(test) if numbers else self._model.training_inputs(test.copy())
            with model_errors(data):
                return np.asarray(estimator.predict(inputs))

        return classify


class _Numbers:
    """All-numeric tables as plain matrices."""

    def __init__(self, train: Rows, test: pd.DataFrame) -> None:
        self._train, self._frame, self._test = _floats(train.features), test, _floats(test)
        self._places = {name: train.features.columns.get_loc(name) for name in train.private}
        # A plan may answer with a missing value, -1, in a column that has none.
        self._pools = {
            n: np.append(_floats(c.pool), np.nan)
            for n, c in train.private.items()
            if c.pool is not None
        }

    @classmethod
    def of(cls, train: Rows, test: pd.DataFrame) -> Self | None:
        if any(column.indicators for column in train.private.values()):
            return None
        pools = [column.pool.dtype for column in train.private.values() if column.pool is not None]
        dtypes = [*train.features.dtypes, *test.dtypes, *pools]
        return cls(train, test) if all(dtype.kind in "biuf" for dtype in dtypes) else None

    def matrix(self, test: pd.DataFrame) -> Floats:
        return self._test if test is self._frame else _floats(test)

    def train(self, data: TrainingSet) -> Floats:
        matrix = self._train[data.rows]
        for name, values in data.replaced.items():
            pool = self._pools.get(name)
            matrix[:, self._places[name]] = values if pool is None else pool[values]
        return matrix

    def stacked(self, sets: Sequence[TrainingSet]) -> tuple[Floats, Floats, Floats]:
        """Features, labels and counts by run and line, padded with zeros."""
        shape = len(sets), max(len(data.labels) for data in sets)
        features, labels, counts = np.zeros((*shape, self._train.shape[1])), *np.zeros((2, *shape))
        for run, data in enumerate(sets):
            own = run, slice(len(data.labels))
            features[own], labels[own], counts[own] = self.train(data), data.labels, data.counts
        return features, labels, counts


def _floats(values: pd.DataFrame | pd.Series) -> Floats:
    return values.to_numpy(float, na_value=np.nan)
