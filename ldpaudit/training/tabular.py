"""The trainer for scikit-learn, LightGBM and XGBoost models, and for recipes."""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from sklearn.pipeline import Pipeline

from ldpaudit.arrays import Floats, Ints
from ldpaudit.models import refitting
from ldpaudit.subject import Subject
from ldpaudit.training.forward_models import why_no_forward, with_forward_loss
from ldpaudit.training.trainer import TrainingSet
from ldpaudit.training.weighting import weight_arguments


class TabularTrainer:
    single_threaded = True

    def __init__(self, subject: Subject) -> None:
        assert subject.train is not None
        self._model, self._train, self._classes = subject.model, subject.train, subject.classes
        self._labels = pd.Series(subject.classes.values).to_numpy()
        distinct, self._test_rows = subject.test.patterns([])
        self._test = subject.test.inputs(distinct, {})

        estimator = subject.model.blank(0)[0]
        is_pipeline = isinstance(estimator, Pipeline)
        self.why_no_forward = why_no_forward(estimator[-1] if is_pipeline else estimator)
        self._weights = weight_arguments(estimator)
        self.takes_counts = self._weights is not None
        # Checking a DataFrame can cost more than such a fit, and these models have no use for one.
        frames = (subject.train.features, self._test)
        numeric = all(getattr(d, "kind", "O") in "biuf" for frame in frames for d in frame.dtypes)
        pools = [c.pool for c in subject.train.private.values() if c.pool is not None]
        numeric &= all(pool.dtype.kind in "biuf" for pool in pools)
        self._takes_arrays = self.takes_counts and not is_pipeline and numeric

    @cached_property
    def _matrices(self) -> tuple[Floats, Floats]:
        train, test = (
            f.to_numpy(float, na_value=np.nan) for f in (self._train.features, self._test)
        )
        return train, test

    def _inputs(self, data: TrainingSet) -> tuple[Any, Any]:
        """The training rows and the distinct test rows, as the estimator takes them."""
        if not self._takes_arrays:
            frames = self._train.inputs(data.rows, data.replaced), self._test.copy()
            return self._model.training_inputs(frames[0]), self._model.training_inputs(frames[1])
        train = self._matrices[0][data.rows]
        for name, values in data.replaced.items():
            pool = self._train.private[name].pool
            numbers = values if pool is None else pool.to_numpy(float, na_value=np.nan)[values]
            train[:, self._train.features.columns.get_loc(name)] = numbers
        return train, self._matrices[1]

    def fit_and_predict(self, data: TrainingSet, seed: int) -> Ints:
        if not self.takes_counts and data.label_noise is None:
            frame = self._train.inputs(data.rows, data.replaced)
            model = self._model.retrained(frame, self._labels[data.labels], seed)
            answers = model.predict(self._test.copy(), "the test rows after retraining")
            return self._classes.encode(answers)[self._test_rows]

        # These models take no class weights, so class positions serve as labels.
        estimator, options = self._model.blank(seed)
        if data.label_noise and isinstance(estimator, Pipeline):
            name, last = estimator.steps[-1]
            estimator.steps[-1] = name, with_forward_loss(last, data.label_noise)
        elif data.label_noise:
            estimator = with_forward_loss(estimator, data.label_noise)
        if data.counts is not None:
            options |= dict.fromkeys(self._weights or [], data.counts.astype(float))
        train, test = self._inputs(data)
        refitting.fit(estimator, train, data.labels, seed, options)
        return np.asarray(estimator.predict(test))[self._test_rows]
