"""Fitting fresh copies of an estimator, so that they train as the user's model did.

scikit-learn's `clone` is not enough for that. It loses what was passed to `fit` (categorical
inputs, validation rows for early stopping), and keeps what must not be repeated (threads, a GPU,
logging). The functions here restore the first, replace the second, and seed every source of
randomness, so that a run's result depends only on its rows and its seed.
"""

import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from typing import Any

import numpy as np
import pandas as pd
from sklearn import base, config_context
from sklearn.compose import ColumnTransformer
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import PredefinedSplit
from sklearn.pipeline import Pipeline
from sklearn.utils.metadata_routing import get_routing_for_object

from ldpaudit.errors import describe
from ldpaudit.models import catboost, lightgbm, xgboost
from ldpaudit.models.base import is_instance
from ldpaudit.models.sklearn import parts
from ldpaudit.numerics import Array


def why_not_refittable(estimator: Any) -> str | None:
    """Say why a copy of the estimator would not train as it did, or return None if it would."""
    chosen = parts.wrapped(estimator)  # A search may have picked it from its grid.
    for part in (part for whole in (estimator, *chosen) for part in parts.parts(whole)):
        if isinstance(part, FrozenEstimator) and hasattr(part, "predict"):
            return "it holds a FrozenEstimator, which ignores new training data"
        if xgboost.is_estimator(part) and xgboost.was_reloaded(part):
            return "XGBoost's file format does not keep the settings that it was trained with"
        if catboost.is_estimator(part) and catboost.lacks_settings(part):
            return "the CatBoost model does not hold the settings that it was trained with"
        if parts.is_skorch(part) and (why := _why_skorch_is_not_refittable(part)):
            return why
        if _needs_groups(part):
            reason = f"its {type(part).__name__} needs the `groups` of `fit`, which a copy lacks"
            return f"{reason}. A `recipe` can set `cv` to a number of folds"
    try:
        clone(estimator)
    except (TypeError, RuntimeError) as error:
        return f"scikit-learn cannot clone it ({describe(error)})"
    except AttributeError as error:
        remedy = "If another version of scikit-learn saved it, install that version"
        return f"it lacks a setting ({describe(error)}). {remedy}"
    return None


def _why_skorch_is_not_refittable(network: Any) -> str | None:
    if network.initialized_ and is_instance(network.module, "torch", "nn.Module"):
        reason = "skorch was given an instance of the module, so a copy would start out trained"
        return f"{reason}. A `recipe` can give it the module's class"
    callbacks = network.callbacks if isinstance(network.callbacks, list | tuple) else []
    for callback in (item[1] if isinstance(item, tuple) else item for item in callbacks):
        for kind in ("Checkpoint", "TrainEndCheckpoint", "LoadInitState"):
            if is_instance(callback, "skorch", f"callbacks.{kind}"):
                reason = f"its {kind} callback would read or overwrite your saved weights"
                return f"{reason} in every run. A `recipe` can leave that callback out"
    return None


def _needs_groups(splitter: Any) -> bool:
    is_splitter = hasattr(splitter, "get_n_splits")
    return is_splitter and bool(get_routing_for_object(splitter).consumes("split", ["groups"]))


def with_searches_settled(fitted: Any) -> Any:
    """Replace each search whose folds were tied to its training rows by the estimator it chose."""
    chosen = {}
    for search in (part for part in parts.parts(fitted) if hasattr(part, "best_estimator_")):
        folds = getattr(search, "cv", None)
        if _needs_groups(folds) or isinstance(folds, PredefinedSplit | Iterable):
            chosen[id(search)] = search.best_estimator_
    return deepcopy(fitted, chosen) if chosen else fitted


def clone(estimator: Any) -> Any:
    """Like scikit-learn's `clone`, and also for an estimator with CatBoost models in it."""
    stand_ins = {id(p): catboost.StandIn(p) for p in parts.parts(estimator) if catboost.is_plain(p)}
    return base.clone(deepcopy(estimator, stand_ins) if stand_ins else estimator)


def fresh_copy(estimator: Any, seed: int) -> Any:
    """Return an unfitted copy that is seeded and quiet, and uses one thread of the CPU."""
    copy, changes = clone(estimator), {}
    for key, value in copy.get_params().items():
        if isinstance(value, str) and value == "deprecated":
            continue  # Giving it a value would set off its warning.
        if (name := key.rpartition("__")[2]) == "random_state":
            changes[key] = seed
        elif name == "n_jobs" and value:
            changes[key] = 1
    copy.set_params(**changes)
    for part in parts.parts(copy):
        if parts.is_lightgbm(part):
            part.set_params(**lightgbm.repeatable(part.get_params(), seed))
        elif xgboost.is_estimator(part):
            xgboost.make_repeatable(part)
        elif catboost.is_estimator(part):
            catboost.make_repeatable(part, seed)
        elif parts.is_skorch(part):
            part.set_params(verbose=0, device="cpu")
    return copy


def blank_like(fitted: Any, seed: int) -> tuple[Any, dict[str, Any]]:
    """Return a `fresh_copy` that repeats what fitting settled, and the arguments for its `fit`."""
    copy, fit_options = fresh_copy(fitted, seed), {}
    for old, new, route in _counterparts(fitted, copy, ""):
        if isinstance(new, ColumnTransformer):
            # A selector goes by dtype, and a file or the noise changes dtypes.
            chosen = {name: columns for name, _, columns in old.transformers_}
            new.transformers = [
                (name, part, chosen[name] if callable(columns) else columns)
                for name, part, columns in new.transformers
            ]
        elif parts.is_sampler(new) and hasattr(old, "categorical_features_"):
            # SMOTENC's "auto" goes by dtype too.
            new.set_params(categorical_features=old.categorical_features_.tolist())
        elif parts.is_lightgbm(new):
            # Early stopping and categories were arguments of `fit`.
            if old.best_iteration_:
                new.set_params(n_estimators=old.best_iteration_)
            if (categories := lightgbm.categorical_inputs(old.booster_)) and route is not None:
                fit_options[route + "categorical_feature"] = categories
            elif categories and not old.booster_.pandas_categorical:
                new.set_params(cat_feature=categories)
        elif xgboost.is_estimator(new):
            xgboost.train_as_before(old, new)
        elif catboost.is_estimator(new):
            catboost.train_as_before(old, new)
    return copy, fit_options


def _counterparts(old: Any, new: Any, route: str | None) -> Iterator[tuple[Any, Any, str | None]]:
    """Yield each fitted part, its fresh copy, and the prefix that routes an argument to its `fit`.

    The prefix is None where no argument can reach the part.
    """
    if type(old) is not type(new):
        return
    yield old, new, route
    if isinstance(old, Pipeline):
        for (name, step), (_, fresh) in zip(old.steps, new.steps, strict=True):
            yield from _counterparts(step, fresh, None if route is None else f"{route}{name}__")
    elif isinstance(old, ColumnTransformer):
        for name, fresh, _ in new.transformers:
            yield from _counterparts(old.named_transformers_.get(name), fresh, None)
    elif hasattr(old, "named_estimators_"):
        for name, fresh in new.estimators:
            yield from _counterparts(old.named_estimators_[name], fresh, None)
    elif inner := parts.wrapped(old):
        # A search may swap a step for one that does not take the argument.
        tried = getattr(old, "best_params_", None)
        forwards = tried is not None and not any(hasattr(v, "fit") for v in tried.values())
        yield from _counterparts(inner[0], new.estimator, route if forwards else None)


def fit(copy: Any, inputs: Any, labels: Array, seed: int, options: dict[str, Any]) -> Array | None:
    """Fit a fresh copy in place, with `options` as the arguments of its `fit`.

    XGBoost takes only the labels 0, 1, ... with no gap. If the labels were renumbered for it,
    return the label that each number stands for.
    """
    names, held = None, parts.parts(copy)
    if boosters := [part for part in held if xgboost.is_estimator(part)]:
        present, positions = np.unique(labels, return_inverse=True)
        for part in boosters:
            xgboost.expect_classes(part, len(present))
        # Other wrappers, such as a vote, encode the labels themselves.
        last = parts.last_step(copy)
        if last in boosters or getattr(last, "estimator", None) in boosters:
            names, labels = present, positions
    if networks := [part for part in held if parts.is_skorch(part)]:
        # skorch takes class positions, in the type that its loss needs.
        if (classes := getattr(networks[0], "classes", None)) is not None:
            labels = pd.Index(classes).get_indexer(labels)
        is_binary = is_instance(networks[0], "skorch", "NeuralNetBinaryClassifier")
        labels = labels.astype(np.float32 if is_binary else np.int64)
    # The options are named `step__argument`, a form that metadata routing refuses.
    routing = {"enable_metadata_routing": False} if options else {}
    for pipeline in (part for part in held if options and isinstance(part, Pipeline)):
        pipeline.transform_input = None  # It needs routing, and names arguments that are not given.
    with _global_seed(seed, torch=bool(networks)), config_context(**routing):
        copy.fit(inputs, labels, **options)
    return names


def fit_transform(copy: Any, inputs: Any, labels: Array, seed: int) -> tuple[Any, Array]:
    """Fit a transformer in place, and return the rows and labels that a pipeline would hand on.

    That is not the same as `fit` and then `transform`. A sampler changes rows and labels, and a
    target encoder's `fit_transform` keeps each row's label out of that row's encoding.
    """
    with _global_seed(seed):
        for step in [step for _, step in copy.steps] if parts.resamples(copy) else [copy]:
            if parts.is_sampler(step):
                inputs, labels = step.fit_resample(inputs, labels)
            elif hasattr(step, "fit_transform"):
                inputs = step.fit_transform(inputs, labels)
            elif step not in (None, "passthrough"):
                step.fit(inputs, labels)
                inputs = step.transform(inputs)
    return inputs, labels


@contextmanager
def _global_seed(seed: int, *, torch: bool = False) -> Iterator[None]:
    """Seed numpy's global generator within the block, and with `torch`, that library's too.

    A shuffling splitter, or an estimator in a search's grid, draws on numpy's global state. A
    skorch network draws on torch's, and also gets a single thread.
    """
    with ExitStack() as stack:
        stack.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        np.random.seed(seed)  # noqa: NPY002
        if torch:
            library = sys.modules["torch"]
            stack.enter_context(library.random.fork_rng(devices=[]))
            stack.callback(library.set_num_threads, library.get_num_threads())
            library.set_num_threads(1)
            library.default_generator.manual_seed(seed)
        yield
