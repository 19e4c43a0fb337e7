"""CatBoost's trees, read from its JSON format.

A counter may be keyed by numeric splits as well as by categories. Those splits are settled on the
way to its node, so there it depends on the categories alone: each set of sides is one feature.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from ldpaudit.arrays import Array, Floats, Ints
from ldpaudit.models.catboost import facts
from ldpaudit.models.catboost.counters import Counter, Hashes
from ldpaudit.models.structure import (
    TreeEnsemble,
    Unreadable,
    as_single,
    boosted,
    dense,
    foreign,
)
from ldpaudit.models.tree_builder import Category, Split, build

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
    document = foreign(facts.exported, model)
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
