"""XGBoost: the adapter for a `Booster`, its JSON and UBJSON files, and its trees.

An `XGBClassifier` goes through the adapter for scikit-learn, which calls the functions here to find
its categories, to read its trees and to refit it. The two predict differently: the classifier stops
at its best iteration and has a `missing` marker, while a Booster uses every tree.

A file loads as what was saved. It knows its classes as 0, 1 and so on, and does not record a
`missing` marker or that the training matrix was sparse. Such a model must be saved with skops or
joblib. A file does not keep the settings of training either, so it cannot be retrained.

A Booster is cut at a probability of 0.5. Under `binary:logitraw` and `multi:softmax` its
probabilities are the sigmoid or softmax of its margins, and under `binary:hinge` those only rank.

A retrained copy uses the CPU. Before version 3.2, XGBoost then samples rows uniformly, and not by
gradient.
"""

import io
import json
import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from ldpaudit.data.columns import Vocabulary
from ldpaudit.errors import InputError, listing
from ldpaudit.models import trees
from ldpaudit.models.base import Model, as_array, is_instance, library_class, margins_by_class
from ldpaudit.models.source import Format, Source, release
from ldpaudit.models.structure import Nodes, Structure, TreeEnsemble, Unreadable, dense, read_member
from ldpaudit.numerics import Floats, Ints
from ldpaudit.schema.findings import FindingKind

_LOG_ODDS = "binary:logitraw"
# Under these two objectives, `predict` gives labels.
HINGE, _SOFTMAX_LABELS = "binary:hinge", "multi:softmax"
_BINARY = ("binary:logistic", "reg:logistic", HINGE, _LOG_ODDS)
_CLASSIFYING = (*_BINARY, "multi:softprob", _SOFTMAX_LABELS)
_CPU_TWINS = {
    "gpu_hist": "hist",
    "gpu_exact": "exact",
    "grow_gpu_hist": "grow_quantile_histmaker",
    "grow_gpu_approx": "grow_histmaker",
    "gpu_coord_descent": "coord_descent",
}
_JSON = re.compile(rb'(\xef\xbb\xbf)?\s*\{\s*"(learner"|version"\s*:\s*\[)')
_UBJSON = re.compile(rb"\{(L\x00{7}|[iU])\x07learner")
_NUMBERS = {b"i": "i1", b"U": "u1", b"I": "i2", b"l": "i4", b"L": "i8", b"d": "f4", b"D": "f8"}
"""The numpy type for each of UBJSON's marks of a number."""
_PAST_BEST = FindingKind.warning(
    "past_best_iteration",
    "An XGBoost Booster has trees past its best iteration, and all were used",
    "The XGBoost Booster was best after {best} rounds, but like its own `predict` the audit uses "
    "all {rounds}. If it is served with fewer, save `booster[:{best}]`.",
)


class XGBoostBooster(Model):
    """A `Booster`, as `xgboost.train` returns it. Its classes are 0, 1 and so on."""

    def __init__(self, original: Any) -> None:
        super().__init__(original, "XGBoost Booster", original.num_features())
        learner = json.loads(original.save_config())["learner"]
        self._objective = objective = learner["objective"]["name"]
        trees.check_objective(self.description, objective, _CLASSIFYING)
        self._class_count = max(2, int(learner["learner_model_param"]["num_class"]))
        self._threshold = 0.0 if objective == _LOG_ODDS else 0.5

    def input_names(self, columns: Sequence[str]) -> list[str] | None:
        return self.original.feature_names or self.signature

    def vocabularies(self, frame: pd.DataFrame) -> dict[str, Vocabulary]:
        return vocabularies(self.original, frame)

    def classes(self, frame: pd.DataFrame) -> list[Any]:
        return list(range(self._class_count))

    def inputs(self, frame: pd.DataFrame) -> Any:
        return frame if self.original.feature_names else as_array(frame).astype(float)

    def structure(self, frame: pd.DataFrame) -> Structure:
        return read_member([read], self.original, self.inputs(frame))

    def _scores(self, frame: pd.DataFrame) -> Any:
        return self.original.predict(_matrix(self.inputs(frame)))

    def _class_scores(self, frame: pd.DataFrame) -> Any:
        if self._objective not in (HINGE, _SOFTMAX_LABELS):
            return self._scores(frame)
        margins = self.original.predict(_matrix(self.inputs(frame)), output_margin=True)
        return margins_by_class(margins)

    def _are_logits(self, frame: pd.DataFrame, output: Any) -> bool:
        return self._objective in (_LOG_ODDS, _SOFTMAX_LABELS)

    def _predict(self, frame: pd.DataFrame) -> Any:
        scores = self._scores(frame)
        are_labels = scores.ndim == 1 and self._class_count > 2  # As under `multi:softmax`.
        return scores.astype(int) if are_labels else self._best_class(scores)

    def _why_not_refittable(self) -> str:
        return "an XGBoost Booster does not keep all the settings that it was trained with"


def _matrix(rows: Any) -> Any:
    return sys.modules["xgboost"].DMatrix(rows, enable_categorical=True)


def categories(booster: Any) -> dict[str, list[Any]]:
    """Return the training categories by input. XGBoost keeps and recodes to them from 3.1 on."""
    if "c" not in (booster.feature_types or []) or not hasattr(booster, "get_categories"):
        return {}
    stored = booster.get_categories(export_to_arrow=True)
    pairs = [] if stored.empty() else stored.to_arrow()
    return {name: values.to_pylist() for name, values in pairs if values is not None}


def vocabularies(booster: Any, frame: pd.DataFrame) -> dict[str, Vocabulary]:
    """Return the categories that the booster holds. For any others, the frame needs the dtype."""
    known = categories(booster)
    kinds = zip(booster.feature_names or [], booster.feature_types or [], strict=False)
    lost = [name for name, kind in kinds if kind == "c" and name in frame and name not in known]
    if untyped := [name for name in lost if frame[name].dtype != "category"]:
        problem = f"The XGBoost model does not hold the categories of {listing(untyped)}."
        raise InputError(f"{problem} {trees.GIVE_DTYPES}, or train on XGBoost 3.1 or later.")
    return {name: Vocabulary(known[name], category_dtype=True) for name in known if name in frame}


def is_estimator(estimator: Any) -> bool:
    """Check whether this is one of XGBoost's estimators for scikit-learn."""
    return is_instance(estimator, "xgboost", "XGBModel")


def was_reloaded(estimator: Any) -> bool:
    """Check whether an estimator came from XGBoost's `load_model`, and so lost its settings.

    That method fills in the kind of booster and the base score, and nothing else.
    """
    filled = estimator.booster is not None and estimator.base_score is not None
    if not filled or not estimator.__sklearn_is_fitted__() or estimator.n_estimators is not None:
        return False
    are_defaults = estimator.max_depth is None and estimator.learning_rate is None
    return are_defaults or isinstance(estimator.base_score, list)


def make_repeatable(fresh: Any) -> None:
    """Set an unfitted estimator to use one CPU thread, wherever the model was trained."""
    extra = getattr(fresh, "kwargs", {})
    # These older names would override `device`, `n_jobs` and `random_state`.
    for key in ("gpu_id", "n_gpus", "predictor", "nthread", "seed"):
        extra.pop(key, None)
    if updaters := extra.get("updater"):
        extra["updater"] = ",".join(_CPU_TWINS.get(name, name) for name in updaters.split(","))
    fresh.tree_method = _CPU_TWINS.get(fresh.tree_method, fresh.tree_method)
    fresh.device, fresh.n_jobs = "cpu", 1
    if release(sys.modules["xgboost"].__version__) < (3, 2):
        fresh.sampling_method = None  # Until then, only a GPU could sample rows by their gradients.


def train_as_before(fitted: Any, fresh: Any) -> None:
    """Replace early stopping, which needs validation rows, by the rounds that it chose."""
    stopper = sys.modules["xgboost"].callback.EarlyStopping
    if (best := getattr(fitted, "best_iteration", None)) is not None:
        fresh.n_estimators, fresh.early_stopping_rounds = best + 1, None
        fresh.callbacks = [c for c in fresh.callbacks or [] if not isinstance(c, stopper)] or None


def expect_classes(fresh: Any, count: int) -> None:
    """Clear the settings that a fit on another number of classes left behind."""
    extra = getattr(fresh, "kwargs", {})
    if extra.get("num_class") != count:
        extra.pop("num_class", None)
        if count == 2 and str(fresh.objective).startswith("multi:"):
            fresh.objective = "binary:logistic"


def read(model: Any, sample: Any) -> TreeEnsemble | None:
    """Read the trees of a Booster or a classifier, as its `predict` uses them.

    `sample` shows the form of the prepared rows: in a sparse matrix, an absent entry is missing.
    """
    kind = library_class(model, "xgboost")
    if kind not in ("Booster", "XGBClassifier", "XGBRFClassifier"):
        return None
    is_booster = kind == "Booster"
    booster = model if is_booster else model.get_booster()
    learner = json.loads(booster.save_raw("json"))["learner"]
    if (objective := learner["objective"]["name"]) not in _CLASSIFYING:
        raise Unreadable(f"XGBoost's objective {objective} is not understood")
    marker = np.nan if is_booster or model.missing is None else float(np.float32(model.missing))
    markers = {m for m in (marker, 0.0 if sparse.issparse(sample) else np.nan) if not np.isnan(m)}
    best = None if is_booster else getattr(model, "best_iteration", None)
    nodes, known = trees.join(_trees(learner, best), markers), categories(booster)

    def encode(prepared: Any, features: Ints) -> Floats:
        if isinstance(prepared, pd.DataFrame):
            prepared = trees.with_codes(prepared, known)
        if marker != 0 and sparse.issparse(prepared):
            # A stored zero is not missing, so it becomes a tiny value to keep it apart.
            stored = prepared.tocsr()[:, features].astype(float)
            single = trees.as_single(stored.data)
            stored.data = np.where(single == 0, np.copysign(np.finfo(float).tiny, single), single)
            return stored.toarray()
        return trees.as_single(dense(prepared, features))

    def margins(rows: Any) -> Any:
        return model.predict(_matrix(rows) if is_booster else rows, output_margin=True)

    # The classifier cuts any single output at 0.5, even if it is log-odds.
    cut = 0.5 if objective == _LOG_ODDS and not is_booster else 0.0
    return replace(trees.boosted(nodes, encode, margins), threshold=cut, single_precision=True)


def _trees(learner: dict[str, Any], best: int | None) -> list[Nodes]:
    """Convert the trees of the JSON format up to the iteration `best`, with DART's weights."""
    outer = learner["gradient_booster"]
    if outer["name"] == "gblinear":
        raise Unreadable("XGBoost's linear booster is not understood")
    stored = outer.get("gbtree", outer)["model"]
    count = len(stored["trees"]) if best is None else stored["iteration_indptr"][best + 1]
    outputs = max(1, int(learner["learner_model_param"]["num_class"]))
    weights = outer.get("weight_drop") or stored.get("weight_drop") or [1.0] * count
    used = zip(stored["trees"][:count], stored["tree_info"], weights, strict=False)
    return [_tree(tree, output, outputs, weight) for tree, output, weight in used]


def _tree(tree: dict[str, Any], output: int, outputs: int, weight: float) -> Nodes:
    """Convert one tree. XGBoost stores a leaf's value in the place of a split's threshold."""
    if int(tree["tree_param"]["size_leaf_vector"]) > 1:
        raise Unreadable("XGBoost's multi-output trees are not understood")
    left, right = np.array(tree["left_children"]), np.array(tree["right_children"])
    conditions = np.array(tree["split_conditions"], dtype=np.float32)
    leaves = np.where(left < 0, conditions, 0).astype(float) * weight
    codes = np.array(tree["categories"], dtype=np.intp)
    spans = zip(*(tree[f"categories_{key}"] for key in ("nodes", "segments", "sizes")), strict=True)
    sets = {node: codes[start : start + size] for node, start, size in spans}
    # XGBoost sends the listed categories right, so those splits are mirrored.
    mirrored = np.isin(np.arange(len(left)), list(sets))
    return Nodes(
        feature=np.where(left < 0, -1, tree["split_indices"]),
        # XGBoost goes left on "less than", in single precision.
        threshold=np.nextafter(conditions, np.float32(-np.inf)),
        left=np.where(mirrored, right, left),
        right=np.where(mirrored, left, right),
        missing_left=np.array(tree["default_left"], dtype=bool) ^ mirrored,
        values=trees.one_output(leaves, output, outputs),
        sets=sets,
    )


def _load(source: Source) -> Any:
    """Check a JSON or UBJSON file, and load it as what was saved: a classifier or a Booster."""
    xgboost = source.library("xgboost", "xgboost")
    content = source.content.removeprefix(b"\xef\xbb\xbf")
    if _JSON.match(content):
        # XGBoost tells JSON from UBJSON by the second byte.
        document, content = json.loads(content), b"{" + content.lstrip()[1:].lstrip()
    else:
        document = _read_ubjson(io.BytesIO(content))
    learner = document["learner"]
    source.saved_by("xgboost", ".".join(map(str, document["version"])))
    _check(learner)
    gbtree = learner["gradient_booster"]
    is_newer = tuple(document["version"][:2]) > release(xgboost.__version__)
    if is_newer and "weight_drop" in gbtree.get("model", {}):
        # Older versions look for DART's weights beside the trees, and ignore them in here.
        weights = gbtree["model"].pop("weight_drop")
        learner["gradient_booster"] = {"name": "dart", "gbtree": gbtree, "weight_drop": weights}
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
    # Only files from before version 2 keep the marker for missing values and the classes' names.
    missing, names = saved.get("missing"), saved.get("_le", {}).get("classes_")
    model = xgboost.XGBClassifier(missing=np.nan if missing is None else missing)
    model.load_model(bytearray(content))
    if names := names or saved.get("classes_"):
        source.class_names = np.array(names)
    return model


def _check(learner: dict[str, Any]) -> None:
    """Raise a `ValueError` unless a saved model has one target and its indices are in range."""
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
            trees.check_tree(left, right, features, int(sizes["num_feature"]))


def _read_ubjson(file: io.BytesIO, mark: bytes = b"") -> Any:
    """Read the next value in the Universal Binary JSON that XGBoost writes, to check a file.

    A value starts with a byte that marks its type. `mark` is that byte, if it is read already.
    """
    mark = mark or _take(file)
    if mark in _NUMBERS:
        return _take_numbers(file, mark, 1)[0]
    if mark == b"S":
        return _take(file, _read_ubjson(file)).decode()
    if mark == b"{":  # A key is a text without the mark of its type.
        keys = (_take(file, _read_ubjson(file, m)) for m in iter(lambda: _take(file), b"}"))
        return {key.decode(): _read_ubjson(file) for key in keys}
    if mark != b"[":
        return {b"Z": None, b"T": True, b"F": False}[mark]
    # An array may state its items' type ("$d#") and their number, and then has no closing mark.
    if (mark := _take(file)) == b"$":
        return _take_numbers(file, _take(file, 2)[:1], _read_ubjson(file))
    if mark == b"#":
        return [_read_ubjson(file) for _ in range(_read_ubjson(file))]
    file.seek(-1, io.SEEK_CUR)
    return [_read_ubjson(file, mark) for mark in iter(lambda: _take(file), b"]")]


def _take(file: io.BytesIO, count: int = 1) -> bytes:
    if len(content := file.read(count)) != count:
        raise ValueError("its end is missing")
    return content


def _take_numbers(file: io.BytesIO, mark: bytes, count: int) -> list[Any]:
    dtype = np.dtype(">" + _NUMBERS[mark])
    return np.frombuffer(_take(file, count * dtype.itemsize), dtype).tolist()


FILE = Format("an XGBoost model", _load, lambda file: _JSON.match(file) or _UBJSON.match(file))
