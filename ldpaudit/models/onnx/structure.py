"""Finding the trees, linear head or layers that decide an ONNX model's output.

What may follow an ONNX model's scores without changing which class wins.

An ONNX model's linear head: a `LinearClassifier`, or a matrix product and sums after it.

The layers at the end of an ONNX graph.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ldpaudit.models import builders as layers
from ldpaudit.models.builders import Chain
from ldpaudit.models.onnx import trees
from ldpaudit.models.onnx.graph import FULL_FLOATS, RESHAPES, Flow, Program, attributes
from ldpaudit.models.structure import (
    LinearHead,
    Member,
    Structure,
    Unreadable,
    by_row,
    call_user_model,
)
from ldpaudit.numerics import Array, Floats

SQUASHING = {"Sigmoid": "LOGISTIC", "Softmax": "SOFTMAX", "LogSoftmax": "SOFTMAX"}
"""Each operator's name as a `post_transform`."""


def check_squashes(squashes: Sequence[str], scores: int) -> None:
    """A sigmoid rounds large scores to the same 1, and then the first class wins."""
    kinds = {"SOFTMAX", "LOGISTIC"} if scores == 1 else {"SOFTMAX"}
    if len(squashes) > 1 or not kinds.issuperset(squashes):
        raise Unreadable("the ONNX model's scores are transformed in a way that may tie them")


_MOST_NODES = 16


@dataclass(frozen=True)
class Head:
    flow: Flow
    features: str
    weights: Floats
    """By score and feature."""
    nodes: tuple[Any, ...]

    def scorer(self, sample: Array) -> LinearHead:
        if sample.shape[1:] != self.weights.shape[1:]:
            raise Unreadable("the ONNX model's linear head does not take a line for each row")
        program = Program(self.flow, self.nodes, self.nodes[-1].output[0])
        paired = len(self.weights) == 2

        def scores(rows: Array) -> Floats:
            found = by_row(call_user_model(program, rows))
            return np.diff(found) if paired else found

        return LinearHead(
            weights=np.diff(self.weights, axis=0) if paired else self.weights,
            scores=scores,
            probabilities=None,
            single_precision=call_user_model(program, sample).dtype != np.float64,
        )


def head(flow: Flow, name: str, depth: int = 0) -> Head | None:
    """How a value is linear in the input of the nearest matrix product, if it is."""
    node = flow.makers.get(name)
    if node is None or depth > _MOST_NODES:
        return None
    kind, own = node.op_type, attributes(node)
    if kind == "LinearClassifier":
        return _classifier(flow, node)
    varying = [value for value in node.input if value and value not in flow.constants]
    fixed = [flow.constants[value] for value in node.input if value in flow.constants]
    if kind in ("MatMul", "Gemm"):
        if varying != node.input[:1] or own.get("transA") or fixed[0].ndim > 2:
            return None
        matrix = fixed[0].astype(float) * own.get("alpha", 1.0)
        weights = np.atleast_2d(matrix if own.get("transB") else matrix.T)
        return Head(flow, varying[0], weights, (node,))
    if kind not in ("Add", "Mul", "Neg", "Identity", "Concat"):
        return None
    parts = [part for value in varying if (part := head(flow, value, depth + 1))]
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
    return Head(flow, parts[0].features, weights, (*earlier.values(), node))


def _classifier(flow: Flow, node: Any) -> Head:
    """It computes in single precision, whatever it is given."""
    from onnx import TensorProto, helper

    own = attributes(node)
    weights = np.reshape(own["coefficients"], (len(own["intercepts"]), -1))
    single, raw = node.output[0] + "/features", node.output[0] + "/scores"
    settings = {key: own[key] for key in ("coefficients", "intercepts")}
    nodes = (
        helper.make_node("Cast", node.input, [single], to=TensorProto.FLOAT),
        helper.make_node(
            "LinearRegressor", [single], [raw], domain=node.domain, targets=len(weights), **settings
        ),
    )
    return Head(flow, node.input[0], weights, nodes)


_PRODUCTS = ("MatMul", "Gemm")
_ACTIVATIONS = ("Relu", "LeakyRelu", "PRelu")
_BY_CONSTANTS = (*_PRODUCTS, *_ACTIVATIONS, "Div", "Scaler", "BatchNormalization", "Dropout")
_WORTH_TAKING = (*_PRODUCTS, "BatchNormalization", "Dropout")


def read_network(flow: Flow, output: str, classes: Sequence[Any] | None) -> Structure | None:
    """None unless an activation lies among the last layers."""
    scores, labels, squash = _before_the_choice(flow, output, classes)
    features, nodes = _layer_nodes(flow, scores)
    if not any(node.op_type in _ACTIVATIONS for node in nodes):
        return None
    steps, sample = flow.steps(features)
    if sample.ndim != 2:
        raise layers.NotByRow("first layer")
    chain = Chain(sample.shape[1])
    tensors = {features: chain.inputs}
    for node in nodes:
        tensors[node.output[0]] = _applied(node, flow, tensors, chain)
    check_squashes([squash] if squash else [], tensors[scores].shape[1])
    casts = [FULL_FLOATS[attributes(node)["to"]] for node in nodes if node.op_type == "Cast"]
    dtype = min([sample.dtype.name, *casts], key=lambda name: np.dtype(name).itemsize)
    return Structure((Member(steps, chain.network(tensors[scores], dtype, labels)),))


def _before_the_choice(
    flow: Flow, name: str, labels: Sequence[Any] | None
) -> tuple[str, Sequence[Any] | None, str | None]:
    """The scores, of which what follows only picks the greatest or cuts a single one at 0; their
    labels; and what squashes them on the way."""
    looked_up, squash = False, None
    while (node := flow.makers.get(name)) is not None:
        kind, options, place = node.op_type, attributes(node), 0
        by_row = options.get("axis", 0 if kind == "ArgMax" else 1) in (1, -1)
        if kind == "ArrayFeatureExtractor" and node.input[0] in flow.constants:
            labels, looked_up, place = flow.constants[node.input[0]].tolist(), True, 1
        elif kind == "ArgMax" and by_row and not options.get("select_last_index"):
            labels = labels if looked_up else None
        elif kind == "Concat" and by_row and _is_chance_and_its_rest(flow, node):
            place = 1
        elif kind in SQUASHING and by_row and not squash:
            squash = SQUASHING[kind]
        elif kind not in (*RESHAPES, "ZipMap") and (kind != "Cast" or squash):
            break
        name = node.input[place]
    return name, labels, squash


def _is_chance_and_its_rest(flow: Flow, node: Any) -> bool:
    """Whether it joins 1 - p and p, for the p of a sigmoid."""
    makers = [flow.makers.get(name) for name in node.input]
    if [getattr(maker, "op_type", None) for maker in makers] != ["Sub", "Sigmoid"]:
        return False
    one, chance = flow.makers[node.input[0]].input
    return chance == node.input[1] and bool(np.all(flow.constants.get(one) == 1))


def _layer_nodes(flow: Flow, scores: str) -> tuple[str, list[Any]]:
    """The features, and the nodes from there to the scores, which start as early as they can."""
    needed, found = {scores}, (scores, 0)
    nodes: list[Any] = []
    for node in reversed(flow.model.graph.node):
        if not needed.intersection(node.output):
            continue
        if node.output[0] not in needed or not _is_layer(flow, node):
            break
        needed = needed - {node.output[0]} | set(_taken(flow, node))
        nodes.append(node)
        if len(needed) == 1 and any(own.op_type in _WORTH_TAKING for own in nodes[found[1] :]):
            found = next(iter(needed)), len(nodes)
    return found[0], nodes[: found[1]][::-1]


def _taken(flow: Flow, node: Any) -> list[str]:
    """The inputs that vary, apart from a shape."""
    inputs = node.input[:1] if node.op_type in RESHAPES else node.input
    return [name for name in inputs if name and name not in flow.constants]


def _is_layer(flow: Flow, node: Any) -> bool:
    kind, options, taken = node.op_type, attributes(node), _taken(flow, node)
    if options.get("transA") or options.get("training_mode"):
        return False
    if kind in (*RESHAPES, *_BY_CONSTANTS) or (kind == "Cast" and options["to"] in FULL_FLOATS):
        return bool(taken == node.input[:1])
    if kind == "Concat":
        return options["axis"] in (1, -1) and taken == node.input[:]
    return kind in ("Add", "Sub") or (kind == "Mul" and len(taken) == 1)


def _applied(node: Any, flow: Flow, tensors: dict[str, Floats], chain: Chain) -> Floats:
    kind, options = node.op_type, attributes(node)
    tensor, *others = (tensors[name] for name in _taken(flow, node))
    if kind in (*RESHAPES, "Dropout", "Cast"):
        return tensor
    fixed = [flow.constants[name].astype(float) for name in node.input if name in flow.constants]
    match kind:
        case "Relu":
            return chain.activated(tensor, 0.0)
        case "LeakyRelu":
            return chain.activated(tensor, options.get("alpha", np.float32(0.01)))
        case "PRelu":
            return chain.activated(tensor, fixed[0])
        case "MatMul" | "Gemm":
            product = layers.times(tensor, fixed[0].T if options.get("transB") else fixed[0])
            shift = options.get("beta", 1.0) * sum(fixed[1:])
            return layers.scaled(product, options.get("alpha", 1.0), shift)
        case "Scaler":
            centred = layers.scaled(tensor, shift=np.negative(options.get("offset", 0.0)))
            return layers.scaled(centred, options.get("scale", 1.0))
        case "BatchNormalization":
            factor, shift, mean, variance = fixed
            epsilon = options.get("epsilon", 1e-5)
            return layers.normalised(tensor, mean, variance, epsilon, factor, shift)
        case "Mul" | "Div":
            return layers.scaled(tensor, fixed[0] if kind == "Mul" else 1 / fixed[0])
        case "Concat":
            return layers.joined([tensor, *others])
    sign = 1.0 if kind == "Add" else -1.0
    if others:
        return layers.added(tensor, sign * others[0])
    if node.input[0] not in flow.constants:
        return layers.scaled(tensor, shift=sign * fixed[0])
    return layers.scaled(tensor, sign, fixed[0])


_TREES = ("TreeEnsembleClassifier", "TreeEnsembleRegressor", "TreeEnsemble")
_POST_TRANSFORMS = {0: "NONE", 1: "SOFTMAX", 2: "LOGISTIC"}
_NOT_UNDERSTOOD = "the ONNX model does not end in trees or a linear classifier that is understood"


def read(flow: Flow, output: str, classes: Sequence[Any] | None, *, is_label: bool) -> Structure:
    """`output` holds labels, or else scores, of which a single one is cut at a chance of a half."""
    if structure := read_network(flow, output, classes):
        return structure
    name, node = _source(flow, output, "Cast" if is_label else "")
    if is_label and node.op_type == "ArrayFeatureExtractor":
        name, node = _source(flow, node.input[1], "Cast")
    by_label = is_label and node.op_type.endswith("Classifier")
    if is_label and not by_label:
        if node.op_type != "ArgMax" or not classes:
            raise Unreadable(_NOT_UNDERSTOOD)
        name, node = _source(flow, node.input[0])
    squashes = []
    while node.op_type in SQUASHING:
        squashes.append(SQUASHING[node.op_type])
        name, node = _source(flow, node.input[0])
    transform = attributes(node).get("post_transform", "NONE")
    if not by_label and (transform := _POST_TRANSFORMS.get(transform, transform)) != "NONE":
        squashes.append(transform)

    if node.op_type in _TREES:
        steps, sample = flow.steps(node.input[0])
        scorer: Any = trees.read(flow, node, sample, by_label=by_label)
    elif (linear := head(flow, name)) is not None:
        steps, sample = flow.steps(linear.features)
        scorer = linear.scorer(sample)
    else:
        raise Unreadable(_NOT_UNDERSTOOD)
    check_squashes(squashes, scorer.scores(sample).shape[1])
    return Structure((Member(steps, scorer),))


def _source(flow: Flow, name: str, also: str = "") -> tuple[str, Any]:
    """A value and its node, past the nodes that only pass it on."""
    while (node := flow.makers.get(name)) is not None:
        widens = node.op_type == "Cast" and attributes(node)["to"] in FULL_FLOATS
        if not (widens or node.op_type in (*RESHAPES, "ZipMap", also)):
            return name, node
        name = node.input[0]
    raise Unreadable(_NOT_UNDERSTOOD)
