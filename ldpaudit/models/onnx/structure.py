"""Finding the trees, linear head or network that decides an ONNX model's output.

Each reader starts at the output and walks backwards, past the nodes that cannot change which class
wins, until it reaches a score function. What lies before that becomes the member's steps.

- A linear head is a `LinearClassifier`, or a `MatMul` or `Gemm` with constants added or multiplied.
- Trees are the older `TreeEnsembleClassifier` and `TreeEnsembleRegressor`, or the `TreeEnsemble`
  that replaces them, summed or averaged.
- After them may come the label, an `ArgMax` into a list of classes, a `ZipMap`, a softmax, or the
  sigmoid of a single score.

The standard leaves open how two-class trees choose, so this follows onnxruntime: a single score is
compared with 0.5 if no leaf weight is negative, and otherwise with 0. A test for equality or
membership becomes a split on a derived feature that is 1 for the listed values.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ldpaudit.models import layers, structure
from ldpaudit.models.layers import Affine, NetworkBuilder
from ldpaudit.models.onnx.graph import FULL_FLOATS, RESHAPES, Flow, Subgraph, attributes, listed
from ldpaudit.models.structure import LinearHead, Member, Structure, Unreadable, single_if_two
from ldpaudit.models.trees import Category, TreeSplit, as_single, build
from ldpaudit.numerics import Array, Floats, Ints

_SQUASHING = {"Sigmoid": "LOGISTIC", "Softmax": "SOFTMAX", "LogSoftmax": "SOFTMAX"}
"""The operators that turn scores into probabilities, each with its name as a `post_transform`."""
_POST_TRANSFORMS = {0: "NONE", 1: "SOFTMAX", 2: "LOGISTIC"}
_TREES = ("TreeEnsembleClassifier", "TreeEnsembleRegressor", "TreeEnsemble")
_MODES = ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ", "MEMBER")
_SIDES = ("true", "false")
_MOST_HEAD_NODES = 16
_PRODUCTS = ("MatMul", "Gemm")
_ACTIVATIONS = ("Relu", "LeakyRelu", "PRelu")
_BY_CONSTANTS = (*_PRODUCTS, *_ACTIVATIONS, "Div", "Scaler", "BatchNormalization", "Dropout")
_STARTS_A_LAYER = (*_PRODUCTS, "BatchNormalization", "Dropout")
_NOT_UNDERSTOOD = "the ONNX model does not end in trees or a linear classifier that is understood"

_PROBABILITY_LINKS: tuple[structure.Link, ...] = (
    lambda scores: structure.logistic(single_if_two(scores[0]), 0.5),
    lambda scores: structure.logistic(scores[0]),
    lambda scores: structure.logistic(single_if_two(scores[0]), 2.0),
    lambda scores: structure.by_class(scores[0]),
    lambda scores: structure.by_class((1 + single_if_two(scores[0])) / 2),
)
"""How converters make two probabilities of the one score that decides.

They put a sigmoid or a softmax on it, or on it and its negative. In a forest, the score is the
second class's share of the votes, or that share's lead over the first.
"""

Labels = Sequence[Any] | None


def read_structure(flow: Flow, output: str, classes: Labels, is_label: bool) -> Structure:
    """Read the model behind `output`, which holds labels if `is_label`, and otherwise scores."""
    if network := _read_network(flow, output, classes):
        return Structure((network,), probability_links=_PROBABILITY_LINKS)
    name, node = _origin(flow, output, "Cast" if is_label else "")
    if is_label and node.op_type == "ArrayFeatureExtractor":
        name, node = _origin(flow, node.input[1], "Cast")
    by_label = is_label and node.op_type.endswith("Classifier")
    if is_label and not by_label:
        if node.op_type != "ArgMax" or not classes:
            raise Unreadable(_NOT_UNDERSTOOD)
        name, node = _origin(flow, node.input[0])
    squashes = []
    while node.op_type in _SQUASHING:
        squashes.append(_SQUASHING[node.op_type])
        name, node = _origin(flow, node.input[0])
    transform = attributes(node).get("post_transform", "NONE")
    if not by_label and (transform := _POST_TRANSFORMS.get(transform, transform)) != "NONE":
        squashes.append(transform)

    if node.op_type in _TREES:
        steps, sample = flow.steps(node.input[0])
        scorer: structure.ScoreFunction = _read_trees(flow, node, sample, by_label=by_label)
    elif head := _head(flow, name):
        steps, sample = flow.steps(head.features)
        scorer = _linear_scorer(flow, head, sample)
    else:
        raise Unreadable(_NOT_UNDERSTOOD)
    _check_squashes(squashes, scorer.scores(sample).shape[1])
    return Structure((Member(steps, scorer),), probability_links=_PROBABILITY_LINKS)


def _origin(flow: Flow, name: str, also: str = "") -> tuple[str, Any]:
    """Walk back past the nodes that only pass a value on, and those of the type `also`.

    Return the value that is reached, and the node that computes it.
    """
    while (node := flow.makers.get(name)) is not None:
        widens = node.op_type == "Cast" and attributes(node)["to"] in FULL_FLOATS
        if not (widens or node.op_type in (*RESHAPES, "ZipMap", also)):
            return name, node
        name = node.input[0]
    raise Unreadable(_NOT_UNDERSTOOD)


def _check_squashes(squashes: Sequence[str], score_count: int) -> None:
    """Allow one softmax after the scores, or one sigmoid after a single score.

    A sigmoid on several scores rounds large ones to the same 1, and then the first class wins.
    """
    kinds = {"SOFTMAX", "LOGISTIC"} if score_count == 1 else {"SOFTMAX"}
    if len(squashes) > 1 or not kinds.issuperset(squashes):
        raise Unreadable("the ONNX model's scores are transformed in a way that may tie them")


class _Head(NamedTuple):
    """A value that `nodes` compute linearly from the value named `features`."""

    features: str
    weights: Floats
    """By score and feature."""
    nodes: tuple[Any, ...]


def _head(flow: Flow, name: str, depth: int = 0) -> _Head | None:
    """Work out how a value is linear in the input of the nearest matrix product, if it is."""
    node = flow.makers.get(name)
    if node is None or depth > _MOST_HEAD_NODES:
        return None
    kind, options, varying = node.op_type, attributes(node), _varying(flow, node)
    if kind == "LinearClassifier":
        return _classifier_head(node)
    fixed = [flow.constants[value] for value in node.input if value in flow.constants]
    if kind in _PRODUCTS:
        if varying != node.input[:1] or options.get("transA") or fixed[0].ndim > 2:
            return None
        matrix = fixed[0].astype(float) * options.get("alpha", 1.0)
        weights = np.atleast_2d(matrix if options.get("transB") else matrix.T)
        return _Head(varying[0], weights, (node,))
    if kind not in ("Add", "Mul", "Neg", "Identity", "Concat"):
        return None
    parts = [part for value in varying if (part := _head(flow, value, depth + 1))]
    if len(parts) != len(varying) or len({part.features for part in parts}) != 1:
        return None
    weights = parts[0].weights
    if kind == "Concat" and not fixed:
        weights = np.vstack([part.weights for part in parts])
    elif kind == "Concat" or len(parts) > 1 or any(c.size not in (1, len(weights)) for c in fixed):
        return None
    elif kind in ("Mul", "Neg"):
        weights = weights * (fixed[0].reshape(-1, 1) if fixed else -1)
    earlier = {other.output[0]: other for part in parts for other in part.nodes}
    return _Head(parts[0].features, weights, (*earlier.values(), node))


def _classifier_head(node: Any) -> _Head:
    """Restate a `LinearClassifier` as a regressor, which gives the raw scores.

    The classifier computes in single precision whatever it is given, so a cast comes first.
    """
    from onnx import TensorProto, helper

    settings = {key: attributes(node)[key] for key in ("coefficients", "intercepts")}
    weights = np.reshape(settings["coefficients"], (len(settings["intercepts"]), -1))
    settings |= {"domain": node.domain, "targets": len(weights)}
    single, raw = node.output[0] + "/features", node.output[0] + "/scores"
    cast = helper.make_node("Cast", node.input, [single], to=TensorProto.FLOAT)
    product = helper.make_node("LinearRegressor", [single], [raw], **settings)
    return _Head(node.input[0], weights, (cast, product))


def _linear_scorer(flow: Flow, head: _Head, sample: Array) -> LinearHead:
    if sample.shape[1:] != head.weights.shape[1:]:
        raise Unreadable("the ONNX model's linear head does not take a line for each row")
    subgraph = Subgraph(flow, head.nodes, head.nodes[-1].output[0])
    return LinearHead(
        weights=single_if_two(head.weights.T).T,
        scores=lambda rows: single_if_two(structure.output_of(subgraph, rows)),
        single_precision=structure.call_user_model(subgraph, sample).dtype != np.float64,
    )


def _read_network(flow: Flow, output: str, classes: Labels) -> Member | None:
    """Read the layers at the end of the graph, or return None if they have no activation."""
    scores, labels, squashes = _before_the_choice(flow, output, classes)
    features, nodes = _layer_nodes(flow, scores)
    if not any(node.op_type in _ACTIVATIONS for node in nodes):
        return None
    steps, sample = flow.steps(features)
    if sample.ndim != 2:
        raise layers.NotByRow("first layer")
    builder = NetworkBuilder(sample.shape[1])
    tensors = {features: builder.inputs}
    for node in nodes:
        tensors[node.output[0]] = _applied(node, flow, tensors, builder)
    _check_squashes(squashes, tensors[scores].width)
    casts = [FULL_FLOATS[attributes(node)["to"]] for node in nodes if node.op_type == "Cast"]
    dtype = min([sample.dtype.name, *casts], key=lambda name: np.dtype(name).itemsize)
    return Member(steps, builder.network(tensors[scores], dtype, labels))


def _before_the_choice(flow: Flow, name: str, labels: Labels) -> tuple[str, Labels, list[str]]:
    """Walk back past the nodes that only pick the greatest score, or cut a single one at 0.

    Return the name of the scores, their labels, and the sigmoid or softmax on the way, if any.
    """
    looked_up, squashes = False, list[str]()
    while (node := flow.makers.get(name)) is not None:
        kind, options, place = node.op_type, attributes(node), 0
        by_row = options.get("axis", 0 if kind == "ArgMax" else 1) in (1, -1)
        if kind == "ArrayFeatureExtractor" and node.input[0] in flow.constants:
            labels, looked_up, place = flow.constants[node.input[0]].tolist(), True, 1
        elif kind == "ArgMax" and by_row and not options.get("select_last_index"):
            labels = labels if looked_up else None
        elif kind == "Concat" and by_row and _joins_complement(flow, node):
            place = 1
        elif kind in _SQUASHING and by_row and not squashes:
            squashes = [_SQUASHING[kind]]
        elif kind not in (*RESHAPES, "ZipMap") and (kind != "Cast" or squashes):
            break
        name = node.input[place]
    return name, labels, squashes


def _joins_complement(flow: Flow, node: Any) -> bool:
    """Check whether a Concat node joins 1 - p and p, for the p of a sigmoid."""
    makers = [flow.makers.get(name) for name in node.input]
    if [getattr(maker, "op_type", None) for maker in makers] != ["Sub", "Sigmoid"]:
        return False
    one, probability = flow.makers[node.input[0]].input
    return probability == node.input[1] and bool(np.all(flow.constants.get(one) == 1))


def _layer_nodes(flow: Flow, scores: str) -> tuple[str, list[Any]]:
    """Find the longest run of layers that leads from a single value to the scores.

    Return that value's name, and the nodes in the order in which they run.
    """
    needed, features, length = {scores}, scores, 0
    nodes: list[Any] = []
    for node in reversed(flow.model.graph.node):
        if not needed.intersection(node.output):
            continue
        if node.output[0] not in needed or not _is_layer(flow, node):
            break
        needed = needed - {node.output[0]} | set(_varying(flow, node))
        nodes.append(node)
        if len(needed) == 1 and any(new.op_type in _STARTS_A_LAYER for new in nodes[length:]):
            (features,), length = needed, len(nodes)
    return features, nodes[:length][::-1]


def _varying(flow: Flow, node: Any) -> list[str]:
    """List the node's inputs that are not constants, apart from a shape."""
    inputs = node.input[:1] if node.op_type in RESHAPES else node.input
    return [name for name in inputs if name and name not in flow.constants]


def _is_layer(flow: Flow, node: Any) -> bool:
    """Check whether `_applied` can follow the node."""
    kind, options, varying = node.op_type, attributes(node), _varying(flow, node)
    if options.get("transA") or options.get("training_mode"):
        return False
    if kind in (*RESHAPES, *_BY_CONSTANTS) or (kind == "Cast" and options["to"] in FULL_FLOATS):
        return bool(varying == node.input[:1])
    if kind == "Concat":
        return options["axis"] in (1, -1) and varying == node.input[:]
    return kind in ("Add", "Sub") or (kind == "Mul" and len(varying) == 1)


def _applied(node: Any, flow: Flow, tensors: dict[str, Any], builder: NetworkBuilder) -> Affine:
    """Apply one node of a network symbolically."""
    kind, options = node.op_type, attributes(node)
    if kind in (*RESHAPES, "Dropout", "Cast"):
        return tensors[node.input[0]]
    first, *rest = (tensors.get(n) or flow.constants[n].astype(float) for n in node.input if n)
    match kind:
        case "Relu" | "PRelu":
            return builder.activated(first, rest[0] if rest else 0.0)
        case "LeakyRelu":
            return builder.activated(first, options.get("alpha", np.float32(0.01)))
        case "MatMul" | "Gemm":
            product = first @ (rest[0].T if options.get("transB") else rest[0])
            return product * options.get("alpha", 1.0) + options.get("beta", 1.0) * sum(rest[1:])
        case "Scaler":
            return (first + np.negative(options.get("offset", 0.0))) * options.get("scale", 1.0)
        case "BatchNormalization":
            factor, shift, mean, variance = rest
            return first.normalised(mean, variance, options.get("epsilon", 1e-5), factor) + shift
        case "Mul" | "Div":
            return first * (rest[0] if kind == "Mul" else 1 / rest[0])
        case "Concat":
            return layers.concatenate([first, *rest])
    return first + rest[0] * (1.0 if kind == "Add" else -1.0)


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


def _read_trees(flow: Flow, node: Any, sample: Array, *, by_label: bool) -> structure.TreeEnsemble:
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
            if isinstance(feature, Category) and feature.among is not None:
                line[:] = np.where(np.isnan(line), np.nan, np.isin(line, feature.among))
        return np.ascontiguousarray(values.T)

    sums = Subgraph(flow, [_summing(node, count)], node.output[-1])
    return structure.TreeEnsemble(
        nodes=nodes,
        encode=encode,
        scores=lambda rows: structure.output_of(sums, rows) @ mix + start,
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
        return TreeSplit(Category(feature, values), 0.5, True, if_true, if_false)
    # Converters write a set of categories as a chain of tests that share their true child.
    while (other := branches.get(if_false)) and other[:2] == (mode, feature):
        if (other.if_true, other.missing_is_true) != (if_true, missing_is_true):
            break
        values, if_false = values + other.values, other.if_false
        if len(values) > len(branches):  # The chain is a loop.
            break
    return TreeSplit(Category(feature, values), 0.5, not missing_is_true, if_false, if_true)


def _branches(spec: dict[str, Any], modes: list[str], values: Any, *children: Any) -> Any:
    """Put together each inner node's mode, values, and true and false child, by its number."""
    missing = map(bool, spec.get("nodes_missing_value_tracks_true") or [0] * len(modes))
    lines = zip(modes, spec["nodes_featureids"], values, missing, *children, strict=False)
    return {i: _Branch(*line) for i, line in enumerate(lines) if line[0] != "LEAF"}


def _by_id(spec: dict[str, Any], count: int, rounded: Callable[[Floats], Floats]) -> _Trees:
    """Read the older operators, which name a node by its tree and an id. A root comes first."""
    ids = list(zip(spec["nodes_treeids"], spec["nodes_nodeids"], strict=True))
    modes = [mode.removeprefix("BRANCH_") for mode in spec["nodes_modes"]]
    if not {*_MODES[:-1], "LEAF"}.issuperset(modes):
        raise Unreadable("the ONNX trees have a kind of node that is not understood")
    place = {key: ~i if modes[i] == "LEAF" else i for i, key in enumerate(ids)}
    values = [(value,) for value in rounded(np.asarray(spec["nodes_values"], dtype=float)).tolist()]
    children = (zip(spec["nodes_treeids"], spec[f"nodes_{s}nodeids"], strict=True) for s in _SIDES)
    branches = _branches(spec, modes, values, *(map(place.get, keys) for keys in children))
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
    sets = (part[:-1].tolist() for part in np.split(members, np.flatnonzero(np.isnan(members)) + 1))
    splits = rounded(spec["nodes_splits"].astype(float)).tolist()
    modes = [_MODES[mode] for mode in spec["nodes_modes"]]
    values = [tuple(next(sets)) if m == "MEMBER" else (splits[i],) for i, m in enumerate(modes)]
    ids = [(np.array(spec[f"nodes_{side}nodeids"]), spec[f"nodes_{side}leafs"]) for side in _SIDES]
    children = (np.where(is_leaf, ~at, at).tolist() for at, is_leaf in ids)
    leaves = np.full((len(spec["leaf_weights"]), count), np.nan)
    leaves[np.arange(len(leaves)), spec["leaf_targetids"]] = spec["leaf_weights"]
    return _Trees(spec["tree_roots"], _branches(spec, modes, values, *children), leaves)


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
