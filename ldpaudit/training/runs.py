"""Single training runs: collect, correct, fit a fresh copy, predict the untouched test set."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from ldpaudit.arrays import Ints
from ldpaudit.errors import AuditError, InputError, describe
from ldpaudit.mechanisms.plan import Plan
from ldpaudit.options import Setting
from ldpaudit.seeds import stream
from ldpaudit.subject import Subject
from ldpaudit.training.collection import Collection
from ldpaudit.training.reconstruction import reconstruct


@dataclass(frozen=True)
class Recipe:
    """One candidate of the training stage."""

    setting: Setting
    correction: str
    plan: Plan

    @property
    def name(self) -> str:
        return f"setting {self.setting}, ε = {self.plan.epsilon:g}"


@dataclass(frozen=True)
class Run:
    predictions: Ints
    one_class: bool = False
    """Whether the run's labels had a single class, so that its model is a constant."""
    negative_share: float = 0.0
    warned: tuple[str, ...] = ()
    """The kinds of warning that fitting gave."""


def perform_runs(
    subject: Subject, recipe: Recipe | None, seed: int, numbers: Sequence[int]
) -> list[Run]:
    """The runs so numbered; with no recipe, their baselines on the clean training set."""
    assert subject.train is not None
    collection = recipe and Collection(subject.train, subject.label, recipe.plan)
    runs = []
    with threadpool_limits(1):
        for number in numbers:
            frame, labels, negative = subject.train.features.copy(), subject.train.labels, 0.0
            if recipe and collection:
                # The correction is not in the stream's name, so corrections meet the same noise.
                rng = stream(seed, "training", recipe.setting, recipe.plan.epsilon, number)
                sample = collection.collect(rng)
                if recipe.correction == "reconstruct":
                    sample, negative = reconstruct(collection, sample, rng)
                frame, labels = collection.materialise(sample)
            if (labels == labels[0]).all():
                runs.append(Run(np.full(len(subject.test), labels[0], np.int32), True, negative))
                continue
            model_seed = int(stream(seed, "model", number).integers(2**31 - 1))
            predictions, warned = _fit_and_predict(subject, frame, labels, model_seed, recipe)
            runs.append(Run(predictions, False, negative, warned))
    return runs


def _fit_and_predict(
    subject: Subject, frame: pd.DataFrame, labels: Ints, seed: int, recipe: Recipe | None
) -> tuple[Ints, tuple[str, ...]]:
    data = f"randomised rows ({recipe.name})" if recipe else "the clean training rows"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            model = subject.model.retrained(
                frame, pd.Series(subject.classes.values).to_numpy()[labels], seed
            )
        except AuditError:
            raise
        except (Exception, SystemExit) as error:
            raise InputError(
                f"A copy of the model could not be fitted on {data} ({describe(error)}). Give a "
                "model whose `fit` needs only features and labels, or turn training off."
            ) from error
    predictions = model.predict(
        subject.test.features.copy(), f"the test rows once fitted on {data}"
    )
    warned = tuple(sorted({warning.category.__name__ for warning in caught}))
    return subject.classes.encode(predictions).astype(np.int32), warned
