"""LightGBM's text format. It is checked first, as LightGBM aborts the process on a damaged one."""

import json
import re
from typing import Any

from ldpaudit.models.lightgbm import facts
from ldpaudit.models.source import Source, check_tree
from ldpaudit.schema.findings import FindingKind, accuracy_advice

NAME = "a LightGBM text model"

# A file must not send retraining to other machines, devices or files.
_PLACES = re.compile(
    r".*(machine|file|gpu|_port|device).*|tree_learner|time_out|data|valid|(in|out)put_.*"
)
_CODES = FindingKind(
    "category_codes",
    "A LightGBM file does not list its categories, so values were taken as codes. It is serious "
    "unless `expected_accuracy` confirms the reading",
    lambda confirmed: "warning" if confirmed else "serious",
    lambda confirmed: (
        "The LightGBM file splits on categories but does not list them, so the data's values were "
        "taken as their codes. If it was trained from pandas, the file is cut short. "
        + accuracy_advice(confirmed)
    ),
)
_NO_WEIGHTS = FindingKind(
    "weights_not_saved",
    "A LightGBM text file holds no class or row weights for retraining",
    "info",
    "A LightGBM file keeps its settings, but no `class_weight` or row weights. If the model had "
    "any, retraining repeats them only with a `recipe`.",
)


def matches(content: bytes) -> bool:
    return re.match(rb"(\xef\xbb\xbf)?tree\r?\n", content) is not None


def load(source: Source) -> Any:
    lightgbm = source.library("lightgbm", None)
    text = source.content.decode("utf-8-sig").replace("\r\n", "\n")
    _, ended, tail = text.partition("\nend of trees\n")[2].partition("\nend of parameters\n")
    if not ended:
        raise ValueError("its end is missing")
    source.note_boosters(source.content)
    header, *blocks = facts.sections(text)
    if len(header["tree_sizes"].split()) != len(blocks):
        raise ValueError("some trees are missing")
    for block in blocks:
        _check(block, int(header["max_feature_idx"]) + 1)
    if tail := tail.strip():
        json.loads(tail.rpartition("pandas_categorical:")[2])
    # Without the sizes, LightGBM parses on one thread, where a fault is an exception.
    booster = lightgbm.Booster(model_str=re.sub(r"\ntree_sizes=.*", "", text, count=1))
    if booster.params.get("forcedsplits_filename") or booster.params.get("forcedbins_filename"):
        booster.params = {}
    booster.params = {k: v for k, v in booster.params.items() if not _PLACES.fullmatch(k)}
    if not tail and facts.categorical_inputs(booster):
        source.findings.append(_CODES(confirmed=False))
    source.findings.append(_NO_WEIGHTS())
    return booster


def _check(tree: dict[str, str], feature_count: int) -> None:
    leaves = int(tree["num_leaves"])
    splits = ("left_child", "right_child", "split_feature", "threshold", "decision_type")
    if len(tree["leaf_value"].split()) != leaves or any(
        len(tree[key].split()) != leaves - 1 for key in splits
    ):
        raise ValueError("a tree is incomplete")
    left, right, features = ([int(word) for word in tree[key].split()] for key in splits[:3])
    if min((*left, *right), default=0) < -leaves:
        raise ValueError("a tree refers to leaves that it does not have")
    check_tree(left, right, features, feature_count)
