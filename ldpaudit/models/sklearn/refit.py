"""Fitting a fresh copy of an estimator, with what `clone` alone would lose.

skorch's networks, which have scikit-learn's methods but hand their rows to a torch module.
"""

import inspect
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

from ldpaudit.data.arrays import Layout
from ldpaudit.errors import describe
from ldpaudit.models import catboost as catboost_facts
from ldpaudit.models import catboost as catboost_refit
from ldpaudit.models import lightgbm as lightgbm_facts
from ldpaudit.models import xgboost as xgboost_facts
from ldpaudit.models.base import is_instance
from ldpaudit.models.sklearn.parts import is_lightgbm, is_sampler, parts, resamples, wrapped
from ldpaudit.models.torch.adapter import TorchModel
from ldpaudit.numerics import Array


def is_network(estimator: Any) -> bool:
    return is_instance(estimator, "skorch", "NeuralNet")


def takes_array(estimator: Any, frame: pd.DataFrame) -> bool:
    """skorch passes a DataFrame's columns to `forward` as keywords, which few modules take."""
    if not is_network(estimator):
        return False
    module = getattr(estimator, "module_", estimator.module)
    instance = [None] if isinstance(module, type) else []
    try:
        inspect.signature(module.forward).bind(*instance, **dict.fromkeys(frame.columns))
    except (AttributeError, TypeError, ValueError):
        return True
    return False


def inputs(network: Any, frame: pd.DataFrame, layout: Layout) -> Array:
    """One array, in the shape and the precision of the module."""
    from ldpaudit.models.torch.programs import numpy_dtype

    module = TorchModel(getattr(network, "module_", None)).taking(layout)
    dtype = numpy_dtype(module.dtype) if network.initialized_ else np.float32
    cells = frame.to_numpy(dtype, copy=True, na_value=np.nan)
    return cells.reshape(len(frame), *module.row_shape(frame))


def targets(network: Any, labels: Array) -> Array:
    """Class positions, in the type that the network's loss takes."""
    if getattr(network, "classes", None) is not None:
        labels = pd.Index(network.classes).get_indexer(labels)
    is_binary = is_instance(network, "skorch", "NeuralNetBinaryClassifier")
    return labels.astype(np.float32 if is_binary else np.int64)


def why_skorch_is_not_refittable(network: Any) -> str | None:
    if network.initialized_ and is_instance(network.module, "torch", "nn.Module"):
        return (
            "skorch was given an instance of the module, so a copy would start from the trained "
            "weights. A `recipe` can give it the module's class"
        )
    callbacks = network.callbacks if isinstance(network.callbacks, list | tuple) else []
    for callback in (item[1] if isinstance(item, tuple) else item for item in callbacks):
        for kind in ("Checkpoint", "TrainEndCheckpoint", "LoadInitState"):
            if is_instance(callback, "skorch", f"callbacks.{kind}"):
                return (
                    f"its {kind} callback would read or overwrite your saved weights in every "
                    "run. A `recipe` can leave that callback out"
                )
    return None


def clone(estimator: Any) -> Any:
    stand_ins = {
        id(part): catboost_refit.StandIn(part)
        for part in parts(estimator)
        if catboost_facts.is_own(part)
    }
    return base.clone(deepcopy(estimator, stand_ins) if stand_ins else estimator)


def _needs_groups(splitter: Any) -> bool:
    is_splitter = hasattr(splitter, "get_n_splits")
    return is_splitter and bool(get_routing_for_object(splitter).consumes("split", ["groups"]))


def with_searches_settled(fitted: Any) -> Any:
    """A search whose folds were tied to its own rows cannot be repeated, so its choice stands."""
    chosen = {
        id(part): part.best_estimator_
        for part in parts(fitted)
        if hasattr(part, "best_estimator_")
        and (
            _needs_groups(folds := getattr(part, "cv", None))
            or isinstance(folds, PredefinedSplit | Iterable)
        )
    }
    return deepcopy(fitted, chosen) if chosen else fitted


def why_not_refittable(estimator: Any) -> str | None:
    chosen = wrapped(estimator)  # A search may pick it from its grid.
    for part in (p for whole in (estimator, *chosen) for p in parts(whole)):
        if isinstance(part, FrozenEstimator) and hasattr(part, "predict"):
            return "it holds a FrozenEstimator, which ignores new training data"
        if xgboost_facts.is_estimator(part) and xgboost_facts.was_reloaded(part):
            return "XGBoost's file format does not keep the settings that it was trained with"
        if catboost_facts.is_estimator(part) and (why := catboost_refit.why_not_refittable(part)):
            return why
        if is_network(part) and (why := why_skorch_is_not_refittable(part)):
            return why
        if _needs_groups(part):
            return (
                f"its {type(part).__name__} needs the `groups` of `fit`, which a copy does not "
                "get. A `recipe` can set `cv` to a number of folds"
            )
    try:
        clone(estimator)
    except (TypeError, RuntimeError) as error:
        return f"scikit-learn cannot clone it ({describe(error)})"
    except AttributeError as error:
        return (
            f"it lacks a setting ({describe(error)}). If another version of scikit-learn saved "
            "it, install that version"
        )
    return None


def fresh_copy(estimator: Any, seed: int) -> Any:
    """Unfitted, seeded, and on one thread of the CPU."""
    copy = clone(estimator)
    # To give a deprecated setting a value would set off its warning.
    settings = {
        key: value
        for key, value in copy.get_params().items()
        if not (isinstance(value, str) and value == "deprecated")
    }
    copy.set_params(
        **{key: seed for key in settings if key.rpartition("__")[2] == "random_state"},
        **{key: 1 for key in settings if key.rpartition("__")[2] == "n_jobs" and settings[key]},
    )
    for part in parts(copy):
        if is_lightgbm(part):
            part.set_params(**lightgbm_facts.repeatable(part.get_params(), seed))
        elif xgboost_facts.is_estimator(part):
            xgboost_facts.make_repeatable(part)
        elif catboost_facts.is_estimator(part):
            catboost_refit.make_repeatable(part, seed)
        elif is_network(part):
            part.set_params(verbose=0, device="cpu")
    return copy


def fit(copy: Any, inputs: Any, labels: Array, seed: int, options: dict[str, Any]) -> Array | None:
    """XGBoost takes only the labels 0, 1, ... with no gap. Returns what they then stand for."""
    names = None
    if boosters := [part for part in parts(copy) if xgboost_facts.is_estimator(part)]:
        present, positions = np.unique(labels, return_inverse=True)
        for part in boosters:
            xgboost_facts.expect_classes(part, len(present))
        last = copy[-1] if isinstance(copy, Pipeline) else copy
        # Other wrappers, such as a vote, encode the labels themselves.
        if last in boosters or getattr(last, "estimator", None) in boosters:
            names, labels = present, positions
    if networks := [part for part in parts(copy) if is_network(part)]:
        labels = targets(networks[0], labels)
    # The options are named `step__argument`, a form that metadata routing refuses.
    routing = {"enable_metadata_routing": False} if options else {}
    for part in parts(copy) if options else ():
        if isinstance(part, Pipeline):
            part.transform_input = None  # It needs routing, and names arguments that are not given.
    with _global_seed(seed, torch=bool(networks)), config_context(**routing):
        copy.fit(inputs, labels, **options)
    return names


def fit_transform(copy: Any, inputs: Any, labels: Array, seed: int) -> tuple[Any, Array]:
    """The rows and labels that a pipeline would hand on. A sampler changes both, and a target
    encoder's `fit_transform` keeps each row's own label out."""
    with _global_seed(seed):
        for step in [step for _, step in copy.steps] if resamples(copy) else [copy]:
            if is_sampler(step):
                inputs, labels = step.fit_resample(inputs, labels)
            elif hasattr(step, "fit_transform"):
                inputs = step.fit_transform(inputs, labels)
            elif step not in (None, "passthrough"):
                step.fit(inputs, labels)
                inputs = step.transform(inputs)
    return inputs, labels


def blank_like(fitted: Any, seed: int) -> tuple[Any, dict[str, Any]]:
    """An unfitted copy, and the arguments that its `fit` needs."""
    copy = fresh_copy(fitted, seed)
    fit_options = {}
    for old, new, route in _counterparts(fitted, copy, ""):
        if isinstance(new, ColumnTransformer):
            # A selector goes by dtype, and a file or the noise changes dtypes.
            chosen = {name: columns for name, _, columns in old.transformers_}
            new.transformers = [
                (name, part, chosen[name] if callable(columns) else columns)
                for name, part, columns in new.transformers
            ]
        elif is_sampler(new) and hasattr(old, "categorical_features_"):
            # SMOTENC's "auto" goes by dtype too.
            new.set_params(categorical_features=old.categorical_features_.tolist())
        elif is_lightgbm(new):
            # Early stopping and categories were arguments of `fit`.
            if old.best_iteration_:
                new.set_params(n_estimators=old.best_iteration_)
            if categories := lightgbm_facts.categorical_inputs(old.booster_):
                if route is not None:
                    fit_options[route + "categorical_feature"] = categories
                elif not old.booster_.pandas_categorical:
                    new.set_params(cat_feature=categories)
        elif xgboost_facts.is_estimator(new):
            xgboost_facts.stop_as_before(old, new)
        elif catboost_facts.is_estimator(new):
            catboost_refit.train_as_before(old, new)
    return copy, fit_options


def _counterparts(old: Any, new: Any, route: str | None) -> Iterator[tuple[Any, Any, str | None]]:
    """Each fitted part, its fresh copy, and the prefix that gets an argument to its `fit`."""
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
    elif inner := wrapped(old):
        # A search may swap a step for one that does not take the argument.
        tried = getattr(old, "best_params_", None)
        forwards = tried is not None and not any(hasattr(v, "fit") for v in tried.values())
        yield from _counterparts(inner[0], new.estimator, route if forwards else None)


@contextmanager
def _global_seed(seed: int, *, torch: bool = False) -> Iterator[None]:
    """A shuffling splitter, or an estimator in a search's grid, draws on numpy's global state.
    A skorch network draws on torch's."""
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
