"""An XGBoost `Booster`, as `xgboost.train` returns it. Like its `predict`, it uses every tree.

Reading Universal Binary JSON, as far as XGBoost writes it.

What a fitted XGBoost model remembers of its inputs and its training.

XGBoost's trees, read from its JSON format.

XGBoost's JSON and UBJSON files, loaded as the classifier or the Booster that was saved.
"""

import json
import re
import struct
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from ldpaudit.data.columns import Vocabulary
from ldpaudit.errors import InputError, listing
from ldpaudit.models.base import Model, as_array, is_instance
from ldpaudit.models.source import Source, check_tree, release
from ldpaudit.models.structure import (
    Nodes,
    Structure,
    TreeEnsemble,
    Unreadable,
    as_single,
    boosted,
    dense,
    one_output,
    read_member,
    with_codes,
)
from ldpaudit.numerics import Floats, Ints
from ldpaudit.schema.findings import FindingKind

_NUMBERS = {b"i": "b", b"U": "B", b"I": "h", b"l": "i", b"L": "q", b"d": "f", b"D": "d"}
_CONSTANTS = {b"Z": None, b"T": True, b"F": False}


def loads(content: bytes) -> Any:
    return _Reader(content).value()


class _Reader:
    def __init__(self, content: bytes) -> None:
        self.content, self.at = content, 0

    def take(self, count: int) -> bytes:
        if not 0 <= count <= len(self.content) - self.at:
            raise ValueError("its end is missing")
        self.at += count
        return self.content[self.at - count : self.at]

    def skip(self, mark: bytes) -> bool:
        found = self.content.startswith(mark, self.at)
        self.at += found
        return found

    def numbers(self, mark: bytes, count: int) -> list[Any]:
        content = self.take(count * struct.calcsize(">" + _NUMBERS[mark]))
        return list(struct.unpack(f">{count}{_NUMBERS[mark]}", content))

    def text(self) -> str:
        return self.take(self.value()).decode()

    def value(self) -> Any:
        mark = self.take(1)
        if mark in _NUMBERS:
            return self.numbers(mark, 1)[0]
        if mark == b"S":
            return self.text()
        if mark == b"[":
            return self.array()
        if mark == b"{":
            entries = {}
            while not self.skip(b"}"):
                key = self.text()
                entries[key] = self.value()
            return entries
        return _CONSTANTS[mark]

    def array(self) -> list[Any]:
        kind = self.take(1) if self.skip(b"$") else None
        if self.skip(b"#"):
            count = self.value()
            return self.numbers(kind, count) if kind else [self.value() for _ in range(count)]
        items = []
        while not self.skip(b"]"):
            items.append(self.value())
        return items


LOG_ODDS = "binary:logitraw"
OBJECTIVES = (
    *("binary:logistic", "reg:logistic", "binary:hinge", LOG_ODDS),
    *("multi:softprob", "multi:softmax"),
)
# These would override `device`, `n_jobs` and `random_state`.
_OLDER_KEYS = ("gpu_id", "n_gpus", "predictor", "nthread", "seed")
_CPU_TWINS = {
    "gpu_hist": "hist",
    "gpu_exact": "exact",
    "grow_gpu_hist": "grow_quantile_histmaker",
    "grow_gpu_approx": "grow_histmaker",
    "gpu_coord_descent": "coord_descent",
}


def matrix(rows: Any) -> Any:
    return sys.modules["xgboost"].DMatrix(rows, enable_categorical=True)


def is_estimator(estimator: Any) -> bool:
    return is_instance(estimator, "xgboost", "XGBModel")


def categories(booster: Any) -> dict[str, list[Any]]:
    """From version 3.1, XGBoost keeps the categories it was trained on and recodes to them."""
    if "c" not in (booster.feature_types or []) or not hasattr(booster, "get_categories"):
        return {}
    stored = booster.get_categories(export_to_arrow=True)
    pairs = [] if stored.empty() else stored.to_arrow()
    return {name: values.to_pylist() for name, values in pairs if values is not None}


def vocabularies(booster: Any, frame: pd.DataFrame) -> dict[str, Vocabulary]:
    known = categories(booster)
    kinds = zip(booster.feature_names or [], booster.feature_types or [], strict=False)
    lost = [name for name, kind in kinds if kind == "c" and name in frame and name not in known]
    if untyped := [name for name in lost if frame[name].dtype != "category"]:
        raise InputError(
            f"The XGBoost model does not hold the categories of {listing(untyped)}. Give a "
            "DataFrame or Parquet file with the training dtypes, or train on XGBoost 3.1 or later."
        )
    return {name: Vocabulary(known[name], category_dtype=True) for name in known if name in frame}


def was_reloaded(estimator: Any) -> bool:
    """`load_model` fills in the kind of booster and the base score, and no other setting."""
    filled = estimator.booster is not None and estimator.base_score is not None
    stated = (estimator.n_estimators, estimator.max_depth, estimator.learning_rate)
    return (
        filled
        and estimator.__sklearn_is_fitted__()
        and estimator.n_estimators is None
        and (isinstance(estimator.base_score, list) or all(value is None for value in stated))
    )


def make_repeatable(fresh: Any) -> None:
    """One thread of the CPU, wherever the model was trained."""
    extra = getattr(fresh, "kwargs", {})
    for key in _OLDER_KEYS:
        extra.pop(key, None)
    if updaters := extra.get("updater"):
        extra["updater"] = ",".join(_CPU_TWINS.get(name, name) for name in updaters.split(","))
    fresh.tree_method = _CPU_TWINS.get(fresh.tree_method, fresh.tree_method)
    fresh.device, fresh.n_jobs = "cpu", 1
    version = tuple(map(int, sys.modules["xgboost"].__version__.split(".")[:2]))
    if version < (3, 2):  # Until then, only a GPU could sample rows by their gradients.
        fresh.sampling_method = None


def stop_as_before(fitted: Any, fresh: Any) -> None:
    """Early stopping needs validation rows, so the copy gets the rounds that it once chose."""
    stopper = sys.modules["xgboost"].callback.EarlyStopping
    if (best := getattr(fitted, "best_iteration", None)) is not None:
        fresh.n_estimators, fresh.early_stopping_rounds = best + 1, None
        fresh.callbacks = [c for c in fresh.callbacks or [] if not isinstance(c, stopper)] or None


def expect_classes(fresh: Any, count: int) -> None:
    """Fitting on three classes leaves settings behind that fail on two."""
    extra = getattr(fresh, "kwargs", {})
    if extra.get("num_class") != count:
        extra.pop("num_class", None)
        if count == 2 and str(fresh.objective).startswith("multi:"):
            fresh.objective = "binary:logistic"


def read(model: Any, sample: Any) -> TreeEnsemble | None:
    """`sample` shows the form of the prepared rows: in a sparse matrix, a zero is missing."""
    kind = type(model).__name__
    if kind not in ("Booster", "XGBClassifier", "XGBRFClassifier"):
        return None
    is_booster = kind == "Booster"
    booster = model if is_booster else model.get_booster()
    learner = json.loads(booster.save_raw("json"))["learner"]
    if (objective := learner["objective"]["name"]) not in OBJECTIVES:
        raise Unreadable(f"XGBoost's objective {objective} is not understood")
    marker = np.nan if is_booster or model.missing is None else float(np.float32(model.missing))
    markers = {m for m in (marker, 0.0 if sparse.issparse(sample) else np.nan) if not np.isnan(m)}
    # The classifier stops at the best iteration. Its own booster does not.
    rounds = None if is_booster else getattr(model, "best_iteration", None)
    nodes = Nodes.joined(_trees(learner, rounds), markers)
    known = categories(booster)

    def encode(prepared: Any, features: Ints) -> Floats:
        if isinstance(prepared, pd.DataFrame):
            prepared = with_codes(prepared, known)
        if marker != 0 and sparse.issparse(prepared):
            # Only an absent entry is missing. A stored zero is kept apart by a tiny value.
            stored = prepared.tocsr()[:, features].astype(float)
            single = as_single(stored.data)
            stored.data = np.where(single == 0, np.copysign(np.finfo(float).tiny, single), single)
            return stored.toarray()
        return as_single(dense(prepared, features))

    def margins(rows: Any) -> Any:
        return model.predict(matrix(rows) if is_booster else rows, output_margin=True)

    ensemble = boosted(nodes, encode, margins, single_precision=True)
    # The classifier cuts any single output at 0.5, log-odds too.
    cuts_log_odds = objective == LOG_ODDS and not is_booster
    return replace(ensemble, threshold=0.5) if cuts_log_odds else ensemble


def _trees(learner: dict[str, Any], best: int | None) -> list[Nodes]:
    outer = learner["gradient_booster"]
    if outer["name"] == "gblinear":
        raise Unreadable("XGBoost's linear booster is not understood")
    stored = outer.get("gbtree", outer)["model"]
    count = len(stored["trees"]) if best is None else stored["iteration_indptr"][best + 1]
    outputs = max(1, int(learner["learner_model_param"]["num_class"]))
    weights = outer.get("weight_drop") or stored.get("weight_drop") or [1.0] * count
    return [
        _tree(tree, output, outputs, weight)
        for tree, output, weight in zip(
            stored["trees"][:count], stored["tree_info"], weights, strict=False
        )
    ]


def _tree(tree: dict[str, Any], output: int, outputs: int, weight: float) -> Nodes:
    if int(tree["tree_param"]["size_leaf_vector"]) > 1:
        raise Unreadable("XGBoost's multi-output trees are not understood")
    left, right = np.array(tree["left_children"]), np.array(tree["right_children"])
    conditions = np.array(tree["split_conditions"], dtype=np.float32)
    sets = {
        node: np.array(tree["categories"][start : start + size], dtype=np.intp)
        for node, start, size in zip(
            tree["categories_nodes"],
            tree["categories_segments"],
            tree["categories_sizes"],
            strict=True,
        )
    }
    # Listed categories go right, so those splits are mirrored.
    mirrored = np.isin(np.arange(len(left)), list(sets))
    return Nodes.tree(
        feature=np.where(left < 0, -1, tree["split_indices"]),
        # XGBoost goes left on "less than", in single precision.
        threshold=np.nextafter(conditions, np.float32(-np.inf)),
        left=np.where(mirrored, right, left),
        right=np.where(mirrored, left, right),
        missing_left=np.array(tree["default_left"], dtype=bool) ^ mirrored,
        values=one_output(
            np.where(left < 0, conditions, 0).astype(float) * weight, output, outputs
        ),
        sets=sets,
    )


NAME = "an XGBoost model"

_JSON = re.compile(rb'(\xef\xbb\xbf)?\s*\{\s*"(learner"|version"\s*:\s*\[)')
_UBJSON = re.compile(rb"\{(L\x00{7}|[iU])\x07learner")
_PAST_BEST = FindingKind(
    "past_best_iteration",
    "An XGBoost Booster has trees past its best iteration, and all were used",
    "warning",
    "The XGBoost Booster was best after {best} rounds, but like its own `predict` the audit uses "
    "all {rounds}. If it is served with fewer, save `booster[:{best}]`.",
)


def matches(content: bytes) -> bool:
    return bool(_JSON.match(content) or _UBJSON.match(content))


def load(source: Source) -> Any:
    xgboost = source.library("xgboost", "xgboost")
    content = source.content.removeprefix(b"\xef\xbb\xbf")
    if _JSON.match(content):
        # XGBoost tells JSON from UBJSON by the second byte.
        document, content = json.loads(content), b"{" + content.lstrip()[1:].lstrip()
    else:
        document = loads(content)
    learner = document["learner"]
    source.saved_by("xgboost", ".".join(map(str, document["version"])))
    _check(learner)
    trees = learner["gradient_booster"]
    is_newer = tuple(document["version"][:2]) > release(xgboost.__version__)
    if is_newer and "weight_drop" in trees.get("model", {}):
        # Older versions look for DART's weights beside the trees, and ignore them in here.
        weights = trees["model"].pop("weight_drop")
        learner["gradient_booster"] = {"name": "dart", "gbtree": trees, "weight_drop": weights}
        content = json.dumps(document, ensure_ascii=False).encode()
    attributes = learner.get("attributes", {})
    if "scikit_learn" not in attributes:
        booster = xgboost.Booster(model_file=bytearray(content))
        rounds = booster.num_boosted_rounds()
        if (best := int(attributes.get("best_iteration", rounds)) + 1) < rounds:
            source.findings.append(_PAST_BEST(best=best, rounds=rounds))
        return booster
    saved = json.loads(attributes["scikit_learn"])
    kind = saved.get("_estimator_type") or saved.get("type", "classifier")
    if "classifier" not in kind.lower():
        raise source.refusal(f"holds an XGBoost {kind}. Give a classifier.")
    # Only files from before version 2 keep the mark for missing values and the classes' names.
    model = xgboost.XGBClassifier(
        missing=np.nan if saved.get("missing") is None else saved["missing"]
    )
    model.load_model(bytearray(content))
    names = saved.get("_le", {}).get("classes_") or saved.get("classes_")
    source.class_names = np.array(names) if names else None
    return model


def _check(learner: dict[str, Any]) -> None:
    outer, sizes = learner["gradient_booster"], learner["learner_model_param"]
    model = outer.get("gbtree", outer)["model"]
    if int(sizes.get("num_target", 1)) > 1:
        raise ValueError("it predicts several targets, and the audit takes one")
    if not all(0 <= i < max(1, int(sizes["num_class"])) for i in model.get("tree_info", [])):
        raise ValueError("a tree belongs to no class")
    for tree in model.get("trees", []):
        left, right = tree["left_children"], tree["right_children"]
        # A pruned node stays in the file, with an index that stands for no input.
        features = [f if c >= 0 else 0 for f, c in zip(tree["split_indices"], left, strict=True)]
        if int(tree["tree_param"]["size_leaf_vector"]) <= 1:
            check_tree(left, right, features, int(sizes["num_feature"]))


class XGBoostBoosterModel(Model):
    def __init__(self, original: Any) -> None:
        super().__init__(original)
        learner = json.loads(original.save_config())["learner"]
        self._class_count = max(2, int(learner["learner_model_param"]["num_class"]))
        if (objective := learner["objective"]["name"]) not in OBJECTIVES:
            raise InputError(
                f"The XGBoost Booster's objective is {objective!r}, so its classes are unknown. "
                "Give a logistic or multiclass one, or a function from a DataFrame to labels."
            )
        self._cut = 0.0 if objective == LOG_ODDS else 0.5

    @staticmethod
    def accepts(model: Any) -> bool:
        return is_instance(model, "xgboost", "Booster")

    @property
    def description(self) -> str:
        return "XGBoost Booster"

    @property
    def input_count(self) -> int:
        return self.original.num_features()

    def input_names(self, columns: Sequence[str]) -> list[str] | None:
        return self.original.feature_names or self.signature

    def vocabularies(self, frame: pd.DataFrame) -> dict[str, Vocabulary]:
        return vocabularies(self.original, frame)

    def _why_not_refittable(self) -> str:
        return "an XGBoost Booster does not keep all the settings that it was trained with"

    def classes(self, frame: pd.DataFrame) -> list[Any]:
        return list(range(self._class_count))

    def inputs(self, frame: pd.DataFrame) -> Any:
        return frame if self.original.feature_names else as_array(frame).astype(float)

    def structure(self, frame: pd.DataFrame) -> Structure:
        return read_member({"xgboost": read}, self.original, self.inputs(frame))

    def _scores(self, frame: pd.DataFrame) -> Any:
        return self.original.predict(matrix(self.inputs(frame)))

    def _predict(self, frame: pd.DataFrame) -> Any:
        scores = self._scores(frame)
        if scores.ndim == 2:
            return scores.argmax(axis=1)
        return (scores > self._cut if self._class_count == 2 else scores).astype(int)
