"""Reading ONNX's tree ensembles: the older `TreeEnsembleClassifier` and `TreeEnsembleRegressor`,
and the `TreeEnsemble` that replaces them.

The standard leaves open how a two-class classifier chooses, so this follows onnxruntime: a single
score is compared with 0.5 if no leaf weight is negative, and otherwise with 0. A test for equality
or membership becomes a split on a derived feature that is 1 for the listed values.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ldpaudit.models.onnx.graph import Flow, Subgraph, attributes, listed
from ldpaudit.models.structure import TreeEnsemble, Unreadable, output_of
from ldpaudit.models.trees import TreeSplit, as_single, build
from ldpaudit.numerics import Array, Floats, Ints

_MODES = ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ", "MEMBER")


class _Branch(NamedTuple):
    """An inner node. A child is the number of another branch, or `~line` for a line of leaves."""

    mode: str
    feature: int
    values: tuple[float, ...]
    missing_is_true: bool
    if_true: int
    if_false: int


class _Trees(NamedTuple):
    """The trees of any of the operators, in one form."""

    roots: list[int]
    branches: dict[int, _Branch]
    leaves: Floats
    """By leaf and target, with NaN where the leaf has no weight."""


class _Among(NamedTuple):
    """The feature that is 1 where an input has one of these values, and 0 where it has another."""

    position: int
    values: tuple[float, ...]


def read(flow: Flow, node: Any, sample: Array, *, by_label: bool) -> TreeEnsemble:
    """Read a tree node. `by_label` says that a classifier's label decides, and not its scores."""
    spec = {key.removesuffix("_as_tensor"): value for key, value in attributes(node).items()}
    is_classifier = node.op_type == "TreeEnsembleClassifier"
    count = len(listed(node, "classlabels_")) if is_classifier else spec["n_targets"]
    if sample.ndim != 2 or sample.dtype == np.float16:
        raise Unreadable("the ONNX trees do not take a line of full-precision numbers for each row")
    if (aggregate := spec.get("aggregate_function", "SUM")) not in ("SUM", 1, "AVERAGE", 0):
        raise Unreadable("the ONNX trees are not added up")
    rounded = (lambda values: values) if sample.dtype == np.float64 else as_single
    reader = _by_position if node.op_type == "TreeEnsemble" else _by_id
    trees = reader(spec, count, rounded)
    weights = np.nan_to_num(trees.leaves) / (1 if aggregate in ("SUM", 1) else len(trees.roots))

    # The scores are the targets' sums times `mix`, plus `start`.
    base, threshold = np.asarray(spec.get("base_values", []), dtype=float), 0.0
    mix = np.array([[-1.0], [1.0]]) if count == 2 else np.eye(count)
    if is_classifier and count == 2:
        mix, start, threshold = _two_classes(trees, base, spec.get("post_transform"), by_label)
    else:
        start = np.pad(base, (0, count - len(base))) @ mix
    if is_classifier and count > 2 and len(base) < count and weights.min() < 0:
        _need_weights(trees, range(count))

    looked_up = {b.feature for b in trees.branches.values() if b.mode in _MODES[4:]}
    nodes, features = build(trees.roots, partial(_expand, trees.branches), weights @ mix, looked_up)

    def encode(prepared: Array, wanted: Ints) -> Floats:
        values = np.empty((len(wanted), len(prepared)))
        for line, feature in zip(values, map(features.__getitem__, wanted), strict=True):
            position = feature if isinstance(feature, int) else feature.position
            line[:] = rounded(prepared[:, position].astype(float))
            if isinstance(feature, _Among):
                line[:] = np.where(np.isnan(line), np.nan, np.isin(line, feature.values))
        return np.ascontiguousarray(values.T)

    sums = Subgraph(flow, [_summing(node, count)], node.output[-1])
    return TreeEnsemble(
        nodes=nodes,
        encode=encode,
        scores=lambda rows: output_of(sums, rows) @ mix + start,
        threshold=threshold,
        single_precision=True,
    )


def _two_classes(
    trees: _Trees, base: Floats, transform: str | None, by_label: bool
) -> tuple[Floats, Floats, float]:
    """Work out the one score by which a two-class classifier decides.

    Return the matrix that makes it from the two targets, what is added to it, and its threshold.
    """
    weighted = [not np.isnan(column).all() for column in trees.leaves.T]
    if weighted[1]:
        _need_weights(trees, [1])
    if (weighted[1] and len(base) == 2) or (all(weighted) and not by_label and len(base)):
        raise Unreadable("ONNX does not define the base values of these two-class trees")
    if all(weighted) and not by_label:
        return np.array([[-1.0], [1.0]]), np.zeros(1), 0.0
    is_share = not all(weighted) and np.nanmin(trees.leaves) >= 0
    start = np.zeros(1) if weighted[1] or not len(base) else base[-1:]
    halved = is_share and (by_label or transform in (None, "NONE"))
    return np.eye(2)[int(weighted[1]), :, None], start, 0.5 if halved else 0.0


def _need_weights(trees: _Trees, classes: Iterable[int]) -> None:
    """Raise `Unreadable` unless each of the classes has a weight in every leaf of some tree.

    onnxruntime passes over a class that gets no weight for a row, while a sum would count it as 0.
    """
    sure = np.zeros(trees.leaves.shape[1], dtype=bool)
    for root in trees.roots:
        pending, seen = [root], {root}
        for at in pending:
            children = set(trees.branches[at][-2:]) - seen if at >= 0 else set()
            pending += children
            seen |= children
        sure |= ~np.isnan(trees.leaves[[~at for at in seen if at < 0]]).any(axis=0)
        if sure[list(classes)].all():
            return
    raise Unreadable("some leaves of the ONNX trees leave a class without a score")


def _expand(branches: dict[int, _Branch], at: int) -> TreeSplit | int:
    """Describe a node to `build`, restating its test as "at most the threshold goes left"."""
    if at < 0:
        return ~at
    mode, feature, values, missing_is_true, if_true, if_false = branches[at]
    if mode in ("LEQ", "LT", "GTE", "GT"):
        threshold = values[0] if mode in ("LEQ", "GT") else np.nextafter(values[0], -np.inf)
        if mode in ("LEQ", "LT"):
            return TreeSplit(feature, threshold, missing_is_true, if_true, if_false)
        return TreeSplit(feature, threshold, not missing_is_true, if_false, if_true)
    if mode == "NEQ":  # NaN differs from every number.
        return TreeSplit(_Among(feature, values), 0.5, True, if_true, if_false)
    # Converters write a set of categories as a chain of tests that share their true child.
    while (other := branches.get(if_false)) and other[:2] == (mode, feature):
        if (other.if_true, other.missing_is_true) != (if_true, missing_is_true):
            break
        values, if_false = values + other.values, other.if_false
        if len(values) > len(branches):  # The chain is a loop.
            break
    return TreeSplit(_Among(feature, values), 0.5, not missing_is_true, if_false, if_true)


def _by_id(spec: dict[str, Any], count: int, rounded: Callable[[Floats], Floats]) -> _Trees:
    """Read the older operators, which name a node by its tree and an id. A root comes first."""
    ids = list(zip(spec["nodes_treeids"], spec["nodes_nodeids"], strict=True))
    modes = [mode.removeprefix("BRANCH_") for mode in spec["nodes_modes"]]
    if not {*_MODES[:-1], "LEAF"}.issuperset(modes):
        raise Unreadable("the ONNX trees have a kind of node that is not understood")
    place = {key: ~i if modes[i] == "LEAF" else i for i, key in enumerate(ids)}
    values = rounded(np.asarray(spec["nodes_values"], dtype=float)).tolist()
    missing = spec.get("nodes_missing_value_tracks_true") or [0] * len(ids)
    branches = {}
    for i, (tree, _) in enumerate(ids):
        if modes[i] != "LEAF":
            children = (place[tree, spec[f"nodes_{side}nodeids"][i]] for side in ("true", "false"))
            test = modes[i], spec["nodes_featureids"][i], (values[i],), bool(missing[i])
            branches[i] = _Branch(*test, *children)
    prefix = "class" if "class_ids" in spec else "target"
    owners = zip(spec[f"{prefix}_treeids"], spec[f"{prefix}_nodeids"], strict=True)
    lines = np.array([~place[key] for key in owners])
    cells = lines[lines >= 0], np.array(spec[f"{prefix}_ids"])[lines >= 0]
    leaves = np.full((len(ids), count), np.nan)
    leaves[cells] = 0
    np.add.at(leaves, cells, np.asarray(spec[f"{prefix}_weights"], dtype=float)[lines >= 0])
    firsts = np.unique(spec["nodes_treeids"], return_index=True)[1]
    return _Trees([place[ids[i]] for i in firsts], branches, leaves)


def _by_position(spec: dict[str, Any], count: int, rounded: Callable[[Floats], Floats]) -> _Trees:
    """Read `TreeEnsemble`, which lists branches and leaves apart, and ends each set with a NaN."""
    members = rounded(np.asarray(spec.get("membership_values", []), dtype=float))
    sets = iter(np.split(members, np.flatnonzero(np.isnan(members)) + 1))
    splits = rounded(spec["nodes_splits"].astype(float)).tolist()
    missing = spec.get("nodes_missing_value_tracks_true") or [0] * len(splits)

    def child(side: str, i: int) -> int:
        at = spec[f"nodes_{side}nodeids"][i]
        return ~at if spec[f"nodes_{side}leafs"][i] else at

    branches = {}
    for i, mode in enumerate(spec["nodes_modes"]):
        values = tuple(next(sets)[:-1].tolist()) if _MODES[mode] == "MEMBER" else (splits[i],)
        test = _MODES[mode], spec["nodes_featureids"][i], values, bool(missing[i])
        branches[i] = _Branch(*test, child("true", i), child("false", i))
    leaves = np.full((len(spec["leaf_weights"]), count), np.nan)
    leaves[np.arange(len(leaves)), spec["leaf_targetids"]] = spec["leaf_weights"]
    return _Trees(spec["tree_roots"], branches, leaves)


def _summing(node: Any, count: int) -> Any:
    """Copy the node as a plain regressor, which gives the sums of its trees unchanged."""
    from onnx import helper

    kind = node.op_type.replace("Classifier", "Regressor")
    copy = helper.make_node(kind, node.input, node.output[-1:], domain=node.domain, n_targets=count)
    for attribute in node.attribute:
        if not attribute.name.startswith(("classlabels", "base_values", "post_", "n_targets")):
            copy.attribute.append(attribute)
            copy.attribute[-1].name = attribute.name.replace("class_", "target_")
    return copy
