"""XGBoost's JSON and UBJSON files, loaded as the classifier or the Booster that was saved."""

import json
import re
from typing import Any

import numpy as np

from ldpaudit.models.source import Source, check_tree, release
from ldpaudit.models.xgboost import ubjson
from ldpaudit.schema.findings import FindingKind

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
        document = ubjson.loads(content)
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
