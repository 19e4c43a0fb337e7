"""What a fitted CatBoost model remembers of its inputs and its trees.

The settings with which a copy of a CatBoost model trains as the model did.

CatBoost's `.cbm` files. It follows their indices unchecked, so another process tries first.

CatBoost's features of categories: their hashes, and the counters (CTRs) looked up by those.

CatBoost's trees, read from its JSON format.

A counter may be keyed by numeric splits as well as by categories. Those splits are settled on the
way to its node, so there it depends on the categories alone: each set of sides is one feature.
"""

import json
import math
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from ldpaudit.models.base import is_instance
from ldpaudit.models.builders import Category, Split, build
from ldpaudit.models.source import Source
from ldpaudit.models.structure import (
    TreeEnsemble,
    Unreadable,
    as_single,
    boosted,
    call_user_model,
    dense,
)
from ldpaudit.numerics import Array, Floats, Ints


def is_estimator(estimator: Any) -> bool:
    return is_instance(estimator, "catboost", "CatBoost")


def is_own(estimator: Any) -> bool:
    """Not a user's subclass, which may be built and may predict in a way of its own."""
    return is_estimator(estimator) and type(estimator).__module__.startswith("catboost.")


def input_count(estimator: Any) -> int | None:
    """Its `n_features_in_` is 0 once it has been saved and loaded."""
    return len(estimator.feature_names_ or []) or None


def input_names(estimator: Any, columns: Sequence[str]) -> list[str] | None:
    """CatBoost calls unnamed inputs `0`, `1` and so on."""
    names = estimator.feature_names_ or []
    numbered = names == list(map(str, range(len(names))))
    return names if names and (not numbered or set(names) <= set(columns)) else None


def training_record(estimator: Any) -> dict[str, Any]:
    """Empty where the metadata was stripped, or the model is a sum of others."""
    return json.loads(estimator.get_metadata().get("params", "{}"))


def loss(estimator: Any) -> str | None:
    return training_record(estimator).get("loss_function", {}).get("type")


def exported(estimator: Any, pool: Any = None) -> dict[str, Any]:
    """The model in CatBoost's JSON format, with the hashes of the categories in `pool`."""
    with TemporaryDirectory() as folder:
        estimator.save_model(str(path := Path(folder, "model.json")), format="json", pool=pool)
        return json.loads(path.read_bytes())


_ROUNDS = ("iterations", "n_estimators", "num_boost_round", "num_trees")
_LOGGING = ("verbose", "verbose_eval", "silent", "logging_level", "metric_period")
_STOPPING = ("use_best_model", "early_stopping_rounds", "od_type", "od_wait", "od_pval")
# CatBoost chooses these by the number of rounds, and by whether there are validation rows.
_CHOSEN = ("learning_rate", "max_ctr_complexity", "leaf_estimation_iterations", "boosting_type")
# A file must not send retraining to other machines, devices or files.
_PLACES = re.compile(r".*(file|_dir|_path|snapshot|node_|gpu|device|pinned).*|(in|out)put_borders")


def settings(estimator: Any) -> dict[str, Any]:
    """A model that was loaded from bytes has them only in its metadata."""
    if (own := estimator.get_params()) or not estimator.is_fitted():
        return own
    saved = training_record(estimator).get("flat_params", {})
    return {key: value for key, value in saved.items() if not _PLACES.fullmatch(key)}


def why_not_refittable(estimator: Any) -> str | None:
    if estimator.is_fitted() and not training_record(estimator).get("flat_params"):
        return "the CatBoost model does not hold the settings that it was trained with"
    return None


class StandIn:
    """Clones as a CatBoost model, which scikit-learn cannot clone if a setting is a list."""

    def __init__(self, estimator: Any) -> None:
        self._estimator = estimator

    def __sklearn_clone__(self) -> Any:
        return type(self._estimator)().set_params(**settings(self._estimator))


def _change(fresh: Any, without: tuple[str, ...], **changes: Any) -> None:
    """`set_params` cannot take a setting away, and CatBoost refuses one beside its synonym."""
    for key in without:
        fresh._init_params.pop(key, None)
    fresh.set_params(**changes)


def make_repeatable(fresh: Any, seed: int) -> None:
    """One thread of the CPU, with no output and no files."""
    if fresh.get_params().get("bootstrap_type") == "Poisson":  # Only a GPU has it.
        fresh.set_params(bootstrap_type="Bernoulli")
    _change(
        fresh,
        (*_LOGGING, "random_state", "save_snapshot", "snapshot_file", "output_borders"),
        task_type="CPU",
        thread_count=1,
        allow_writing_files=False,
        logging_level="Silent",
        random_seed=seed,
    )


def train_as_before(fitted: Any, fresh: Any) -> None:
    """Kinds of input and validation rows were arguments of `fit`, or parts of a `Pool`."""
    if not fitted.is_fitted():
        return
    kinds = {
        "cat_features": fitted.get_cat_feature_indices(),
        "text_features": fitted.get_text_feature_indices(),
        "embedding_features": fitted.get_embedding_feature_indices(),
    }
    # A wrapper clones the copy again, which works with tuples.
    fresh.set_params(**{k: tuple(v) for k, v in kinds.items() if v and not fresh.get_param(k)})
    if not training_record(fitted):
        return
    used = fitted.get_all_params()
    if any(map(used.get, _STOPPING)):
        chosen = {key: used[key] for key in _CHOSEN if key in used}
        _change(fresh, (*_ROUNDS, *_STOPPING, "eta"), iterations=fitted.tree_count_, **chosen)


NAME = "a CatBoost model"

_TRIAL = Path(__file__).with_name("catboost_trial.py")
_MOST_SECONDS = 600
_JSON = re.compile(rb'\s*\{\s*"(ctr_data|features_info|model_info|oblivious_trees)"')


def matches(content: bytes) -> bool:
    return content.startswith(b"CBM1") or bool(_JSON.match(content))


def load(source: Source) -> Any:
    if _JSON.match(source.content):
        raise source.refusal(
            "is in CatBoost's JSON format, which the audit does not read. Save the model as a .cbm "
            "file, with `model.save_model('model.cbm')`. To convert this file, first load it with "
            "`model = CatBoostClassifier().load_model(path, format='json')`."
        )
    catboost = source.library("catboost", "catboost")
    trial = subprocess.run(
        [sys.executable, "-P", _TRIAL],
        input=source.content,
        capture_output=True,
        timeout=_MOST_SECONDS,
        check=False,
    )
    if trial.returncode:
        lines = trial.stderr.decode(errors="replace").strip().splitlines()
        raise ValueError(lines[-1] if trial.returncode == 1 and lines else "it crashes CatBoost")
    source.note_boosters(source.content)
    return catboost.CatBoostClassifier().load_model(blob=source.content)


_MULTIPLIER = np.uint64(0x4906BA494954CB65)


@cache
def _smallest_model() -> Any:
    """CatBoost shows its hash of a category only when it exports a model, whichever that is."""
    model = sys.modules["catboost"].CatBoostClassifier(
        1, depth=1, logging_level="Silent", thread_count=1, allow_writing_files=False
    )
    return model.fit([["a"], ["b"]] * 2, [0, 1] * 2, cat_features=[0])


def _hashed(values: Sequence[Any]) -> dict[str, int]:
    pool = call_user_model(
        sys.modules["catboost"].Pool, [[value] for value in values], cat_features=[0]
    )
    pairs = exported(_smallest_model(), pool)["features_info"]["cat_features_hash"]
    return {pair["value"]: (pair["hash"] + 2**31) % 2**32 - 2**31 for pair in pairs}


class Hashes:
    """Of one input's categories, as signed 32-bit numbers."""

    def __init__(self) -> None:
        self._known: dict[Any, int] = {}

    def of(self, column: Any) -> Ints:
        codes, distinct = pd.factorize(column, use_na_sentinel=False)
        values = distinct.tolist()
        if plain := [v for v in values if v not in self._known and type(v) in (str, int)]:
            found = _hashed(plain)
            self._known |= {value: found[str(value)] for value in plain}
        for value in values:
            if value not in self._known:  # How CatBoost spells it is not known.
                (self._known[value],) = _hashed([value]).values()
        return np.array([self._known[value] for value in values], dtype=np.intp)[codes]


class Counter:
    """A statistic of the training rows that share some categories, and sides of some splits."""

    def __init__(self, spec: Mapping[str, Any], table: Mapping[str, Any]) -> None:
        self._elements = spec["elements"]
        self.splits: tuple[tuple[int, float], ...] = tuple(
            (element["float_feature_index"], element["border"])
            for element in self._elements
            if element["combination_element"] == "float_feature"
        )
        """The numeric features and borders that are part of the key."""
        cells, stride = table["hash_map"], table["hash_stride"]
        keys = np.array([int(key) for key in cells[::stride]], dtype=np.uint64)
        order = np.argsort(keys)
        counts = np.array([cells[i::stride] for i in range(1, stride)], dtype=float).T[order]
        # The last line is for keys that training never saw.
        hits, total = _shares(spec, table, np.vstack([counts, np.zeros(stride - 1)]))
        single = np.float32
        share = (hits.astype(single) + single(spec["prior_numerator"])) / (
            total.astype(single) + single(spec["prior_denomerator"])
        )
        self._keys = keys[order]
        self._values = (share + single(spec["shift"])) * single(spec["scale"])

    def values(self, hashes: Mapping[int, Ints], sides: Sequence[bool]) -> Array:
        """For rows of categories, by feature, that lie above or below each of the `splits`."""
        key, above = np.zeros(len(next(iter(hashes.values()))), dtype=np.uint64), iter(sides)
        for element in self._elements:
            part: Any
            if element["combination_element"] == "float_feature":
                part = np.full(1, next(above))
            else:
                part = hashes[element["cat_feature_index"]]
                part = part == element["value"] if "value" in element else part
            key = _MULTIPLIER * (key + _MULTIPLIER * part.astype(np.uint64))
        place = np.minimum(np.searchsorted(self._keys, key), len(self._keys) - 1)
        return self._values[np.where(self._keys[place] == key, place, -1)]


def _shares(
    spec: Mapping[str, Any], table: Mapping[str, Any], counts: Floats
) -> tuple[Floats, Floats]:
    kind, border = spec["ctr_type"], spec["target_border_idx"]
    if kind in ("Counter", "FeatureFreq"):
        return counts[:, 0], np.full(len(counts), table["counter_denominator"])
    if kind in ("BinarizedTargetMeanValue", "FloatTargetMeanValue"):
        return counts[:, 0], counts[:, 1]
    if kind == "Buckets":
        return counts[:, border], counts.sum(axis=1)
    if kind == "Borders":
        return counts[:, border + 1 :].sum(axis=1), counts.sum(axis=1)
    raise Unreadable(f"CatBoost's counters of the type {kind} are not understood")


_Sides = dict[tuple[int, float], bool]
"""By numeric feature and border, whether the rows at a node lie above it."""


@dataclass(frozen=True)
class _OneHot:
    feature: int
    value: int


@dataclass(frozen=True)
class _Counted:
    counter: Counter
    sides: tuple[bool, ...]


def read(model: Any, sample: Any) -> TreeEnsemble | None:
    if type(model).__name__ != "CatBoostClassifier":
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
    encoder = _Encoder(features, trees.categories)

    def margins(rows: Any) -> Floats:
        scores = model.predict(rows, prediction_type="RawFormulaVal")
        return np.where(np.isneginf(scores), lowest, scores)

    ensemble = boosted(nodes, encoder.encode, margins)
    if leaves.shape[1] > 1:
        return ensemble
    if not 0 < (share := model.get_probability_threshold()) < 1:
        raise Unreadable(f"CatBoost's probability threshold is {share:g}")
    return replace(ensemble, threshold=math.log(share / (1 - share)))


class _Trees:
    """A node is a nested tree's own, or an oblivious tree's splits still to come and first leaf."""

    def __init__(self, document: dict[str, Any]) -> None:
        info, (scale, bias) = document["features_info"], document["scale_and_bias"]
        self._numeric = {own["feature_index"]: own for own in info.get("float_features", [])}
        categorical = info.get("categorical_features", [])
        self.categories = {own["feature_index"]: own["flat_feature_index"] for own in categorical}
        # Splits are numbered through the numeric borders, the one-hot values, and then counters.
        first = sum(len(own.get("borders") or []) for own in self._numeric.values())
        first += sum(len(own.get("values") or []) for own in categorical)
        self._counters: dict[int, Counter] = {}
        for spec in info.get("ctrs", []):
            counter = Counter(spec, document["ctr_data"][spec["identifier"]])
            self._counters |= dict.fromkeys(range(first, first + len(spec["borders"])), counter)
            first += len(spec["borders"])

        self._values: list[float] = []
        self.roots: list[tuple[Any, _Sides]] = []
        self._outputs = 0
        for tree in document.get("oblivious_trees", []):
            splits, values = tree["splits"] or [], tree["leaf_values"]
            self._outputs = len(values) >> len(splits)
            self.roots.append(((splits, len(splits), len(self._values) // self._outputs), {}))
            self._values += values
        self.roots += [(self._numbered(tree), {}) for tree in document.get("trees", [])]
        self.leaves = scale * np.reshape(self._values, (-1, self._outputs or np.size(bias)))
        self._tracks_sides = any(counter.splits for counter in self._counters.values())

    def _numbered(self, node: dict[str, Any]) -> Any:
        if "split" in node:
            return [node["split"], self._numbered(node["left"]), self._numbered(node["right"])]
        values = np.ravel(node["value"]).tolist()
        self._outputs = len(values)
        self._values += values
        return (), 0, len(self._values) // self._outputs - 1

    def expand(self, state: tuple[Any, _Sides]) -> Split | int:
        node, sides = state
        if isinstance(node, list):
            split, left, right = node
        else:
            splits, depth, leaf = node
            if not depth:
                return leaf
            # The file lists an oblivious tree's splits by the bits of a leaf's number.
            bit = len(splits) - depth
            split, left = splits[bit], (splits, depth - 1, leaf)
            right = splits, depth - 1, leaf + (1 << bit)
        kind = split["split_type"]
        if kind == "FloatFeature":
            return self._on_number(
                split["float_feature_index"], split["border"], left, right, sides
            )
        if kind == "OneHotFeature":
            feature = _OneHot(split["cat_feature_index"], split["value"])
            return Split(feature, 0.5, True, (left, sides), (right, sides))
        if kind != "OnlineCtr":
            raise Unreadable(f"CatBoost's splits of the type {kind} are not understood")
        counter = self._counters[split["split_index"]]
        for unsettled in counter.splits:
            if unsettled not in sides:
                return self._on_number(*unsettled, node, node, sides)
        counted = _Counted(counter, tuple(sides[own] for own in counter.splits))
        return Split(counted, split["border"], True, (left, sides), (right, sides))

    def _on_number(self, index: int, border: float, left: Any, right: Any, sides: _Sides) -> Split:
        own, below, above = self._numeric[index], sides, sides
        if self._tracks_sides:
            below, above = sides | {(index, border): False}, sides | {(index, border): True}
        missing_left = not (own["has_nans"] and own["nan_value_treatment"] == "AsTrue")
        return Split(own["flat_feature_index"], border, missing_left, (left, below), (right, above))


class _Encoder:
    def __init__(self, features: Any, categories: dict[int, int]) -> None:
        self._features, self._categories = features, categories
        self._hashes = {position: Hashes() for position in categories.values()}
        self._latest: tuple[bytes, Array] = b"", np.empty(0)

    def encode(self, prepared: Any, wanted: Ints) -> Floats:
        features = [self._features[i] for i in wanted]
        is_number = np.array([isinstance(feature, int) for feature in features], dtype=bool)
        if is_number.all():
            values = np.empty((prepared.shape[0], len(features)))
        else:
            values = self._of_categories(prepared, wanted)
        positions = np.array([f for f in features if isinstance(f, int)], dtype=np.intp)
        values[:, is_number] = as_single(dense(prepared, positions))
        return values

    def _of_categories(self, prepared: Any, wanted: Ints) -> Floats:
        columns = [own.of(_column(prepared, position)) for position, own in self._hashes.items()]
        distinct, line = np.unique(np.column_stack(columns), axis=0, return_inverse=True)
        # A search for cuts asks again and again with the same categories.
        if (key := distinct.tobytes() + wanted.tobytes()) != self._latest[0]:
            hashes = dict(zip(self._categories, distinct.T, strict=True))
            table = np.zeros((len(wanted), len(distinct)))
            for values, feature in zip(table, map(self._features.__getitem__, wanted), strict=True):
                if isinstance(feature, _Counted):
                    values[:] = feature.counter.values(hashes, feature.sides)
                elif isinstance(feature, _OneHot):
                    values[:] = hashes[feature.feature] == feature.value
                elif isinstance(feature, Category):
                    values[:] = distinct[:, list(self._hashes).index(feature.position)]
            self._latest = key, np.ascontiguousarray(table.T)
        return self._latest[1][line.ravel()]


def _column(prepared: Any, position: int) -> Any:
    if isinstance(prepared, pd.DataFrame):
        return prepared.iloc[:, position]
    if sparse.issparse(prepared):
        return prepared.tocsr()[:, [position]].toarray().ravel()
    return np.asarray(prepared)[:, position]
