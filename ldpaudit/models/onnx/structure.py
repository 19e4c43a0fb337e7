"""Finding the trees, linear head or network that decides an ONNX model's output.

Each reader starts at the output and walks backwards, past the nodes that cannot change which class
wins, until it reaches a score function. What lies before that becomes the member's steps.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ldpaudit.models import layers, structure
from ldpaudit.models.layers import Affine, NetworkBuilder
from ldpaudit.models.onnx import trees
from ldpaudit.models.onnx.graph import FULL_FLOATS, RESHAPES, Flow, Subgraph, attributes
from ldpaudit.models.scores import by_class
from ldpaudit.models.structure import LinearHead, Member, Structure, Unreadable, single_if_two
from ldpaudit.numerics import Array, Floats

_SQUASHING = {"Sigmoid": "LOGISTIC", "Softmax": "SOFTMAX", "LogSoftmax": "SOFTMAX"}
"""The operators that turn scores into probabilities, each with its name as a `post_transform`."""
_POST_TRANSFORMS = {0: "NONE", 1: "SOFTMAX", 2: "LOGISTIC"}
_TREES = ("TreeEnsembleClassifier", "TreeEnsembleRegressor", "TreeEnsemble")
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
    lambda scores: by_class(scores[0]),
    lambda scores: by_class((1 + single_if_two(scores[0])) / 2),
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
        scorer: structure.ScoreFunction = trees.read(flow, node, sample, by_label=by_label)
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
        case "Relu":
            return builder.activated(first, 0.0)
        case "LeakyRelu":
            return builder.activated(first, options.get("alpha", np.float32(0.01)))
        case "PRelu":
            return builder.activated(first, rest[0])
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
