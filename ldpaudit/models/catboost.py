"""CatBoost: what a fitted model remembers, how to refit it, its `.cbm` file, and its trees.

The adapter is `sklearn.EstimatorModel`, since CatBoost has scikit-learn's methods. A file keeps the
class names, the probability threshold and the settings, class weights included. A retrained copy
uses one CPU thread, prints nothing and writes no files. It gets no row weights, no probability
threshold, and none of a file's settings that name files or machines.

The trees are read from CatBoost's JSON export. They never split on a category itself. They split on
its hash, one-hot, or on a CTR: a statistic of the training labels, looked up by the hashes of one
or more categories. A CTR's key may also include the sides of numeric splits. The reader puts those
splits above the CTR's node, so that below them the CTR depends on the categories alone, and each
combination of sides is a feature of its own.
"""

import json
import math
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from ldpaudit.errors import InputError
from ldpaudit.models.base import is_instance, library_class
from ldpaudit.models.source import Format, Source
from ldpaudit.models.structure import TreeEnsemble, Unreadable, call_user_model, dense
from ldpaudit.models.trees import Category, TreeSplit, as_single, boosted, build
from ldpaudit.numerics import Array, Floats, Ints

_CLASSIFYING = ("Logloss", "CrossEntropy", "Focal", "MultiClass", "MultiClassOneVsAll")
_CUSTOM_LOSS = "PythonUserDefinedPerObject"
_ROUNDS = ("iterations", "n_estimators", "num_boost_round", "num_trees")
_LOGGING = ("verbose", "verbose_eval", "silent", "logging_level", "metric_period")
_OUTPUTS = ("save_snapshot", "snapshot_file", "output_borders")
_STOPPING = ("use_best_model", "early_stopping_rounds", "od_type", "od_wait", "od_pval")
# CatBoost chooses these by the number of rounds, and by whether there are validation rows.
_CHOSEN = ("learning_rate", "max_ctr_complexity", "leaf_estimation_iterations", "boosting_type")
# A file must not send retraining to other machines, devices or files.
_PLACES = re.compile(r".*(file|_dir|_path|snapshot|node_|gpu|device|pinned).*|(in|out)put_borders")
_JSON = re.compile(rb'\s*\{\s*"(ctr_data|features_info|model_info|oblivious_trees)"')
_TRIAL_SECONDS = 600
_HASH_MULTIPLIER = np.uint64(0x4906BA494954CB65)


def is_estimator(estimator: Any) -> bool:
    """Check whether this is a CatBoost model, or a user's subclass of one."""
    return is_instance(estimator, "catboost", "CatBoost")


def is_plain(estimator: Any) -> bool:
    """Like `is_estimator`, but not for a subclass, which may be built or predict differently."""
    return is_estimator(estimator) and bool(library_class(estimator, "catboost"))


def as_classifier(model: Any) -> Any:
    """Return a CatBoost model as a `CatBoostClassifier`, or refuse one that does not classify."""
    if not model.is_fitted():
        raise InputError("The CatBoost model is not fitted. Call its `fit` first.")
    loss = training_record(model).get("loss_function", {}).get("type")
    if loss not in (*_CLASSIFYING, _CUSTOM_LOSS, None) or not len(model.classes_):
        problem = f"The CatBoost model, whose loss is {loss or 'not recorded'}, does not choose"
        raise InputError(f"{problem} one class per row. Give a classifier with a single label.")
    if type(model).__name__ == "CatBoost":  # From `catboost.train`. It would predict scores.
        state, model = model.__getstate__(), sys.modules["catboost"].CatBoostClassifier()
        model.__setstate__(state)
    return model


def input_names(estimator: Any, columns: Sequence[str]) -> list[str] | None:
    """Return the model's input names, or None if it had none and so calls them 0, 1 and so on."""
    names = estimator.feature_names_ or []
    numbered = names == list(map(str, range(len(names))))
    return names if names and (not numbered or set(names) <= set(columns)) else None


def training_record(estimator: Any) -> dict[str, Any]:
    """Return the parameters in the metadata. A stripped model, or a sum of models, has none."""
    return json.loads(estimator.get_metadata().get("params", "{}"))


def exported(estimator: Any, pool: Any = None) -> dict[str, Any]:
    """Return the model in CatBoost's JSON format, with the hashes of the categories in `pool`."""
    with TemporaryDirectory() as folder:
        estimator.save_model(str(path := Path(folder, "model.json")), format="json", pool=pool)
        return json.loads(path.read_bytes())


def lacks_settings(estimator: Any) -> bool:
    """Check whether a fitted model has lost the settings that retraining needs."""
    return estimator.is_fitted() and not training_record(estimator).get("flat_params")


class StandIn:
    """Clones as a CatBoost model, which scikit-learn cannot clone if a setting is a list."""

    def __init__(self, estimator: Any) -> None:
        self._estimator = estimator

    def __sklearn_clone__(self) -> Any:
        settings = self._estimator.get_params()
        if not settings and self._estimator.is_fitted():  # It was loaded from bytes.
            saved = training_record(self._estimator).get("flat_params", {})
            settings = {key: value for key, value in saved.items() if not _PLACES.fullmatch(key)}
        return type(self._estimator)().set_params(**settings)


def _remove_settings(fresh: Any, *keys: str) -> None:
    """Remove settings, which `set_params` cannot do. CatBoost refuses one beside its synonym."""
    for key in keys:
        fresh._init_params.pop(key, None)


def make_repeatable(fresh: Any, seed: int) -> None:
    """Seed an unfitted model, and set it to use one CPU thread, with no output and no files."""
    if fresh.get_params().get("bootstrap_type") == "Poisson":  # Only a GPU has it.
        fresh.set_params(bootstrap_type="Bernoulli")
    _remove_settings(fresh, *_LOGGING, *_OUTPUTS, "random_state")
    fresh.set_params(task_type="CPU", thread_count=1, random_seed=seed)
    fresh.set_params(allow_writing_files=False, logging_level="Silent")


def train_as_before(fitted: Any, fresh: Any) -> None:
    """Give an unfitted copy what the model got through `fit` or a `Pool`, and not as a setting.

    That is which inputs are categories, texts or embeddings. If the model had validation rows, it
    is also the number of trees and the settings that CatBoost chose.
    """
    if not fitted.is_fitted():
        return
    for kind in ("cat", "text", "embedding"):
        positions = getattr(fitted, f"get_{kind}_feature_indices")()
        if positions and not fresh.get_param(f"{kind}_features"):
            # A wrapper clones the copy again, which works with a tuple but not with a list.
            fresh.set_params(**{f"{kind}_features": tuple(positions)})
    used = fitted.get_all_params() if training_record(fitted) else {}
    if any(map(used.get, _STOPPING)):
        _remove_settings(fresh, *_ROUNDS, *_STOPPING, "eta")
        chosen = {key: used[key] for key in _CHOSEN if key in used}
        fresh.set_params(iterations=fitted.tree_count_, **chosen)


def _load(source: Source) -> Any:
    """Load a `.cbm` file. A damaged one can crash CatBoost, so another process tries it first."""
    if _JSON.match(source.content):
        raise source.refusal(
            "is in CatBoost's JSON format, which the audit does not read. Convert it with "
            "`CatBoostClassifier().load_model(path, format='json').save_model('model.cbm')`."
        )
    catboost = source.library("catboost", "catboost")
    run = [sys.executable, "-P", str(Path(__file__).with_name("catboost_trial.py"))]
    trial = subprocess.run(run, input=source.content, capture_output=True, timeout=_TRIAL_SECONDS)
    if trial.returncode:
        lines = trial.stderr.decode(errors="replace").strip().splitlines()
        raise ValueError(lines[-1] if trial.returncode == 1 and lines else "it crashes CatBoost")
    source.note_boosters(source.content)
    return catboost.CatBoostClassifier().load_model(blob=source.content)


FILE = Format("a CatBoost model", _load, lambda file: file.startswith(b"CBM1") or _JSON.match(file))


def read(model: Any, sample: Any) -> TreeEnsemble | None:
    """Read the trees of a `CatBoostClassifier`, with its probability threshold."""
    if library_class(model, "catboost") != "CatBoostClassifier":
        return None
    if model.get_text_feature_indices() or model.get_embedding_feature_indices():
        raise Unreadable("CatBoost's text and embedding features are not understood")
    document = call_user_model(exported, model)
    trees = _Trees(document)
    leaves = trees.leaves
    # With `classes_count`, a class that training never saw has no leaves and a score of -inf.
    # Here it gets a finite score that is too low to win or to move a probability.
    lowest = -100 - len(trees.roots) * np.abs(leaves).max(initial=0)
    lowest -= np.abs(document["scale_and_bias"][1]).max()
    if 1 < leaves.shape[1] < len(model.classes_):
        leaves = np.zeros((len(leaves), len(model.classes_)))
        leaves[:, document["model_info"]["class_params"]["class_to_label"]] = trees.leaves
    nodes, features = build(trees.roots, trees.expand, leaves, trees.categories.values())

    def margins(rows: Any) -> Floats:
        scores = model.predict(rows, prediction_type="RawFormulaVal")
        return np.where(np.isneginf(scores), lowest, scores)

    ensemble = boosted(nodes, _Encoder(features, trees.categories).encode, margins)
    if leaves.shape[1] > 1:
        return ensemble
    if not 0 < (share := model.get_probability_threshold()) < 1:
        raise Unreadable(f"CatBoost's probability threshold is {share:g}")
    return replace(ensemble, threshold=math.log(share / (1 - share)))


class _Ctr:
    """A statistic of the training rows that share some categories, and sides of some splits."""

    def __init__(self, spec: Mapping[str, Any], table: Mapping[str, Any]) -> None:
        self._elements = spec["elements"]
        numeric = [e for e in self._elements if e["combination_element"] == "float_feature"]
        self.splits = [(element["float_feature_index"], element["border"]) for element in numeric]
        """The numeric features and borders that are part of the key."""
        cells, stride = table["hash_map"], table["hash_stride"]
        keys = np.array([int(key) for key in cells[::stride]], dtype=np.uint64)
        order = np.argsort(keys)
        counts = np.array([cells[i::stride] for i in range(1, stride)], dtype=float).T[order]
        counts = np.vstack([counts, np.zeros(stride - 1)])  # For keys that training never saw.
        kind, border = spec["ctr_type"], spec["target_border_idx"]
        if kind in ("Counter", "FeatureFreq"):
            hits, total = counts[:, 0], np.full(len(counts), table["counter_denominator"])
        elif kind in ("BinarizedTargetMeanValue", "FloatTargetMeanValue"):
            hits, total = counts[:, 0], counts[:, 1]
        elif kind == "Buckets":
            hits, total = counts[:, border], counts.sum(axis=1)
        elif kind == "Borders":
            hits, total = counts[:, border + 1 :].sum(axis=1), counts.sum(axis=1)
        else:
            raise Unreadable(f"CatBoost's counters of the type {kind} are not understood")
        single = np.float32
        numerator = hits.astype(single) + single(spec["prior_numerator"])
        share = numerator / (total.astype(single) + single(spec["prior_denomerator"]))
        self._keys = keys[order]
        self._values = (share + single(spec["shift"])) * single(spec["scale"])

    def values(self, hashes: Mapping[int, Ints], sides: Sequence[bool]) -> Array:
        """Look the statistic up for rows of hashed categories, which are given by feature.

        `sides` says, for each of the `splits`, whether these rows lie above its border.
        """
        key, above = np.zeros(len(next(iter(hashes.values()))), dtype=np.uint64), iter(sides)
        for element in self._elements:
            if element["combination_element"] == "float_feature":
                part = np.full(1, next(above))
            else:
                part = hashes[element["cat_feature_index"]]
                part = part == element["value"] if "value" in element else part
            key = _HASH_MULTIPLIER * (key + _HASH_MULTIPLIER * part.astype(np.uint64))
        place = np.minimum(np.searchsorted(self._keys, key), len(self._keys) - 1)
        return self._values[np.where(self._keys[place] == key, place, -1)]


class _CtrFeature(NamedTuple):
    """The feature that a CTR gives on these sides of its numeric splits."""

    ctr: _Ctr
    sides: tuple[bool, ...]


_Sides = dict[tuple[int, float], bool]
"""By numeric feature and border, whether the rows at a node lie above it."""


class _Trees:
    """The trees of the JSON export, in the form that `build` walks.

    `build` gets each node paired with its `_Sides`. An inner node is the tuple of its split and
    its two children, and a leaf is its line in `leaves`.
    """

    def __init__(self, document: dict[str, Any]) -> None:
        info, (scale, bias) = document["features_info"], document["scale_and_bias"]
        self._numeric = {spec["feature_index"]: spec for spec in info.get("float_features", [])}
        categorical = info.get("categorical_features", [])
        self.categories = {c["feature_index"]: c["flat_feature_index"] for c in categorical}
        """Each categorical feature's position among all the inputs."""
        # Splits are numbered through the numeric borders, the one-hot values, and then the CTRs.
        first = sum(len(spec.get("borders") or []) for spec in self._numeric.values())
        first += sum(len(spec.get("values") or []) for spec in categorical)
        ctrs: list[_Ctr] = []
        for spec in info.get("ctrs", []):
            ctrs += [_Ctr(spec, document["ctr_data"][spec["identifier"]])] * len(spec["borders"])
        self._ctrs = dict(enumerate(ctrs, first))
        self._tracks_sides = any(ctr.splits for ctr in ctrs)

        self._leaves: list[Floats] = []
        self.roots = [(self._oblivious(t), _Sides()) for t in document.get("oblivious_trees", [])]
        self.roots += [(self._nested(tree), _Sides()) for tree in document.get("trees", [])]
        self.leaves = scale * np.array(self._leaves or np.empty((0, np.size(bias))), dtype=float)

    def _oblivious(self, tree: dict[str, Any]) -> Any:
        """Nest a tree with one split for each level. The first is a leaf number's lowest bit."""
        splits, first = tree["splits"] or [], len(self._leaves)
        self._leaves.extend(np.reshape(tree["leaf_values"], (2 ** len(splits), -1)))
        level: list[Any] = list(range(first, len(self._leaves)))
        for split in reversed(splits):
            half = len(level) // 2
            level = [(split, level[i], level[half + i]) for i in range(half)]
        return level[0]

    def _nested(self, node: dict[str, Any]) -> Any:
        """Convert a node of a nested tree and all below it, and collect its leaves."""
        if "split" in node:
            return node["split"], self._nested(node["left"]), self._nested(node["right"])
        self._leaves.append(np.ravel(node["value"]))
        return len(self._leaves) - 1

    def expand(self, state: tuple[Any, _Sides]) -> TreeSplit | int:
        """Describe a node as a split, or as the number of its leaf."""
        node, sides = state
        if isinstance(node, int):
            return node
        split, left, right = node
        if (kind := split["split_type"]) == "FloatFeature":
            return self._split(split["float_feature_index"], split["border"], left, right, sides)
        if kind == "OneHotFeature":
            one_hot = Category(self.categories[split["cat_feature_index"]], (split["value"],))
            return TreeSplit(one_hot, 0.5, True, (left, sides), (right, sides))
        if kind != "OnlineCtr":
            raise Unreadable(f"CatBoost's splits of the type {kind} are not understood")
        ctr = self._ctrs[split["split_index"]]
        for index, border in ctr.splits:
            if (index, border) not in sides:  # Split on it first, and come back to this node.
                return self._split(index, border, node, node, sides)
        feature = _CtrFeature(ctr, tuple(sides[key] for key in ctr.splits))
        return TreeSplit(feature, split["border"], True, (left, sides), (right, sides))

    def _split(self, index: int, border: float, left: Any, right: Any, sides: _Sides) -> TreeSplit:
        """Make a split on a numeric feature, and tell each child which side it is on."""
        spec, below, above = self._numeric[index], sides, sides
        if self._tracks_sides:
            below, above = sides | {(index, border): False}, sides | {(index, border): True}
        nan_left = not (spec["has_nans"] and spec["nan_value_treatment"] == "AsTrue")
        position = spec["flat_feature_index"]
        return TreeSplit(position, border, nan_left, (left, below), (right, above))


class _Encoder:
    """Computes the features that the trees split on, from prepared rows."""

    def __init__(self, features: Sequence[Any], categories: dict[int, int]) -> None:
        self._features, self._categories = features, categories
        self._hashes: dict[int, dict[Any, int]] = {at: {} for at in categories.values()}
        """For the position of each categorical input, the hashes of the values seen so far."""
        self._latest: tuple[bytes, Array] = b"", np.empty(0)

    def encode(self, prepared: Any, wanted: Ints) -> Floats:
        """Return the `wanted` features, by row."""
        features = [self._features[i] for i in wanted]
        is_number = np.array([isinstance(feature, int) for feature in features], dtype=bool)
        if is_number.all():
            values = np.empty((prepared.shape[0], len(features)))
        else:
            values = self._from_categories(prepared, wanted)
        positions = np.array([f for f in features if isinstance(f, int)], dtype=np.intp)
        values[:, is_number] = as_single(dense(prepared, positions))
        return values

    def _from_categories(self, prepared: Any, wanted: Ints) -> Floats:
        """Compute the derived features once for each distinct row of categories. Numbers get 0."""
        columns = [self._hashed(prepared, position) for position in self._hashes]
        distinct, line = np.unique(np.column_stack(columns), axis=0, return_inverse=True)
        # A search for cuts asks again and again with the same categories.
        if (key := distinct.tobytes() + wanted.tobytes()) != self._latest[0]:
            hashes = dict(zip(self._categories, distinct.T, strict=True))
            table = np.zeros((len(wanted), len(distinct)))
            for values, feature in zip(table, map(self._features.__getitem__, wanted), strict=True):
                if isinstance(feature, _CtrFeature):
                    values[:] = feature.ctr.values(hashes, feature.sides)
                elif isinstance(feature, Category):
                    column = distinct[:, list(self._hashes).index(feature.position)]
                    values[:] = column if feature.among is None else column == feature.among[0]
            self._latest = key, np.ascontiguousarray(table.T)
        return self._latest[1][line.ravel()]

    def _hashed(self, prepared: Any, position: int) -> Ints:
        """Return CatBoost's hash of each row's category in one input."""
        if isinstance(prepared, pd.DataFrame):
            column = prepared.iloc[:, position]
        elif sparse.issparse(prepared):
            column = prepared.tocsr()[:, [position]].toarray().ravel()
        else:
            column = np.asarray(prepared)[:, position]
        codes, distinct = pd.factorize(column, use_na_sentinel=False)
        values, known = distinct.tolist(), self._hashes[position]
        if plain := [v for v in values if v not in known and type(v) in (str, int)]:
            by_text = _hash_categories(plain)
            known |= {value: by_text[str(value)] for value in plain}
        for value in values:
            if value not in known:  # How CatBoost spells it is not known, so it goes alone.
                (known[value],) = _hash_categories([value]).values()
        return np.array([known[value] for value in values], dtype=np.intp)[codes]


def _hash_categories(values: Sequence[Any]) -> dict[str, int]:
    """Ask CatBoost for the signed 32-bit hash of each value, keyed by its spelling as text."""
    rows = [[value] for value in values]
    pool = call_user_model(sys.modules["catboost"].Pool, rows, cat_features=[0])
    pairs = exported(_smallest_model(), pool)["features_info"]["cat_features_hash"]
    return {pair["value"]: (pair["hash"] + 2**31) % 2**32 - 2**31 for pair in pairs}


@cache
def _smallest_model() -> Any:
    """Fit a one-split model. CatBoost shows hashes only in an export, and any model will do."""
    quiet = {"logging_level": "Silent", "allow_writing_files": False}
    model = sys.modules["catboost"].CatBoostClassifier(1, depth=1, thread_count=1, **quiet)
    return model.fit([["a"], ["b"]] * 2, [0, 1] * 2, cat_features=[0])
