"""Looking into an ONNX graph, and running parts of it.

The functions at the top find a graph's classes and its inputs' categories. `Flow` turns the nodes
in front of the model's trees or weights into `Step`s, through which an exact method can follow a
private column as it does through a pipeline. onnxruntime runs each such node by itself, so that
features are rounded just as they are in the whole graph.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from ldpaudit.models.structure import Effect, Step, Unreadable, apply, call_user_model
from ldpaudit.numerics import Array

RESHAPES = ("Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten")
FULL_FLOATS = {1: "float32", 11: "float64"}
"""The float types that are precise enough to read, by their numbers in `TensorProto`."""
_UNCHANGING = (*RESHAPES, "Cast")


def session(model: bytes, threads: int) -> Any:
    """Open a quiet session on the CPU. With 0 threads, onnxruntime chooses their number."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def attributes(node: Any) -> dict[str, Any]:
    """Return a node's attributes by name, with texts as `str` and tensors as arrays."""
    from onnx import helper, numpy_helper

    values = {}
    for attribute in node.attribute:
        value = helper.get_attribute_value(attribute)
        if attribute.type == attribute.TENSOR:
            value = numpy_helper.to_array(value)
        elif attribute.type == attribute.STRINGS:
            value = [text.decode() for text in value]
        values[attribute.name] = value.decode() if isinstance(value, bytes) else value
    return values


def listed(node: Any, prefix: str) -> list[Any]:
    """Return the texts or integers in the node's attribute whose name starts with `prefix`."""
    for attribute in node.attribute:
        if attribute.name.startswith(prefix) and (attribute.strings or attribute.ints):
            return [text.decode() for text in attribute.strings] or list(attribute.ints)
    return []


def maker(graph: Any, name: str | None) -> Any:
    """Find the node that computes a value, past those that only pass it on. An input has none."""
    makers = {output: node for node in graph.node for output in node.output}
    node = makers.get(name)
    while node is not None and node.op_type in _UNCHANGING:
        node = makers.get(node.input[0])
    return node


def classes(graph: Any, outputs: list[str]) -> list[Any] | None:
    """Find the class labels behind any of the outputs: a classifier's, or an ArgMax's lookup."""
    from onnx.numpy_helper import to_array

    for node in filter(None, (maker(graph, name) for name in outputs)):
        if labels := listed(node, "classlabels_"):
            return labels
        if node.op_type == "ArrayFeatureExtractor":
            picks = getattr(maker(graph, node.input[1]), "op_type", "") == "ArgMax"
            for tensor in graph.initializer:
                if picks and tensor.name == node.input[0]:
                    return to_array(tensor).ravel().tolist()
    return None


def categories(graph: Any, inputs: list[str]) -> dict[str, list[Any]]:
    """Find the categories of inputs that hold one column each.

    Each column is followed through the nodes that only move it, as far as an encoder.
    """
    from onnx.numpy_helper import to_array

    constants = {tensor.name: tensor for tensor in graph.initializer}
    columns = {name: [name] for name in inputs}
    known: dict[str, list[Any]] = {}
    for node in graph.node:
        if not node.input or node.input[0] not in columns:
            continue
        held = columns[node.input[0]]
        axis = next((a.i for a in node.attribute if a.name == "axis"), 0)
        picks = node.op_type == "ArrayFeatureExtractor" or (node.op_type == "Gather" and axis)
        if node.op_type in _UNCHANGING:
            columns[node.output[0]] = held
        elif node.op_type == "Concat" and axis and all(name in columns for name in node.input):
            columns[node.output[0]] = [c for name in node.input for c in columns[name]]
        elif picks and node.input[1] in constants:
            positions = np.ravel(to_array(constants[node.input[1]]))
            columns[node.output[0]] = [held[i] for i in positions]
        elif len(held) == 1:
            values = listed(node, "cats_") or listed(node, "keys_")
            # A lone key is an imputer's mark for a missing value, not a list of categories.
            if len(values) > (0 if node.op_type == "OneHotEncoder" else 1):
                known[held[0]] = values
    return known


Steps = tuple[Step, ...]

_MOST_STEPS = 2000
# The varying value must be the first input of a node, except in these.
_EITHER_SIDE = ("Add", "Sub", "Mul", "Min", "Max")
_EFFECTS = {
    **dict.fromkeys(RESHAPES, Effect.AFFINE),
    **dict.fromkeys(("ArrayFeatureExtractor", "Gather", "Slice", "Split"), Effect.AFFINE),
    **dict.fromkeys(("Concat", "Scaler", "Add", "Sub", "Mul", "Neg"), Effect.AFFINE),
    **dict.fromkeys(("Clip", "Min", "Max"), Effect.MONOTONE),
    **dict.fromkeys(("OneHotEncoder", "LabelEncoder", "CategoryMapper"), Effect.ENCODES),
    **dict.fromkeys(("MatMul", "Gemm"), Effect.MIXES),
    "Binarizer": Effect.BINS,
}


class Subgraph:
    """Some nodes of a model, callable with the values of `inputs`: those from outside that vary.

    The session opens at the first call, when the types of those values are known.
    """

    def __init__(self, flow: "Flow", nodes: Sequence[Any], output: str) -> None:
        self._flow, self._nodes, self._output = flow, nodes, output
        made = {name for node in nodes for name in node.output}
        taken = dict.fromkeys(n for node in nodes for n in node.input if n and n not in made)
        self.inputs = [name for name in taken if name not in flow.constants]
        self._constants = [name for name in taken if name in flow.constants]
        self._session: Any = None

    def __call__(self, *values: Array) -> Array:
        feeds = dict(zip(self.inputs, values, strict=True))
        self._session = self._session or session(self._as_model(feeds), threads=1)
        return np.asarray(self._session.run(None, feeds)[0])

    def _as_model(self, feeds: dict[str, Array]) -> bytes:
        """Serialise the nodes as a model that takes such feeds, with the whole one's opsets."""
        from onnx import ValueInfoProto, helper, numpy_helper

        types = {name: helper.np_dtype_to_tensor_dtype(feeds[name].dtype) for name in feeds}
        ports = [helper.make_tensor_value_info(name, types[name], None) for name in feeds]
        fixed = [numpy_helper.from_array(self._flow.constants[n], n) for n in self._constants]
        outputs, whole = [ValueInfoProto(name=self._output)], self._flow.model
        graph = helper.make_graph(self._nodes, "part", ports, outputs, fixed)
        part = helper.make_model(graph, opset_imports=whole.opset_import, functions=whole.functions)
        part.ir_version = max(4, whole.ir_version)
        if not any(opset.domain in ("", "ai.onnx") for opset in whole.opset_import):
            part.opset_import.append(helper.make_opsetid("", 13))
        return part.SerializeToString()


class Flow:
    """How each value of a graph comes from the model's inputs.

    `feeds` make each of the graph's inputs from rows like those of `sample`. `makers` has the node
    that computes each value, and `constants` has every value that does not depend on the inputs.
    """

    def __init__(
        self, content: bytes, feeds: Mapping[str, Any], sample: pd.DataFrame, fixed_batch: bool
    ) -> None:
        from onnx import load_model_from_string, numpy_helper

        self.model = load_model_from_string(content)
        self._feeds, self._sample, self._fixed_batch = feeds, sample, fixed_batch
        graph = self.model.graph
        self.makers = {name: node for node in graph.node for name in node.output}
        self.constants = {t.name: numpy_helper.to_array(t) for t in graph.initializer}
        for node in graph.node:
            if not _has_subgraph(node) and all(n in self.constants for n in node.input if n):
                for name in filter(None, node.output):
                    self.constants[name] = call_user_model(Subgraph(self, [node], name))

    def steps(self, name: str) -> tuple[Steps, Array]:
        """Return the steps from the model's rows to a value, and that value for the sample."""
        values = {port: call_user_model(feed, self._sample) for port, feed in self._feeds.items()}
        chains: dict[str, Steps] = {}
        for port, feed in self._feeds.items():
            chains[port] = (Step("input", Effect.AFFINE, feed),)
            if values[port].dtype == object:  # A number that is written as text is not monotone.
                chains[port] += (Step("text input", Effect.ENCODES, lambda rows: rows),)
        for output, subgraph in self._needed(name).items():
            node, inputs = self.makers[output], subgraph.inputs
            values[output] = call_user_model(subgraph, *(values[n] for n in inputs))
            if len(inputs) == 1:
                effect = _effect(node, inputs[0], values[inputs[0]], values[output])
                chains[output] = (*chains[inputs[0]], Step(node.op_type, effect, subgraph))
            else:
                chains[output] = _joined(node.op_type, subgraph, [chains[n] for n in inputs])
            # A value that depends only on the shape of the batch becomes one step, named "Shape".
            if node.op_type == "Shape" or all(chains[n][-1].name == "Shape" for n in inputs):
                chains[output] = (Step("Shape", Effect.AFFINE, partial(apply, chains[output])),)
        return chains[name], values[name]

    def _needed(self, target: str) -> dict[str, Subgraph]:
        """Return the values that lead to `target`, in an order in which they can be computed."""
        needed: dict[str, Subgraph] = {}
        pending = [target]
        for name in pending:  # A value comes again for each path to it, as it will in the trace.
            if name in self._feeds:
                continue
            node = self.makers.get(name)
            if node is None or name in self.constants or _has_subgraph(node):
                raise Unreadable(f"the ONNX value {name!r} is not understood")
            if len(pending) > _MOST_STEPS:
                raise Unreadable(f"the ONNX graph takes over {_MOST_STEPS:,} steps")
            shape = self.constants.get(node.input[-1]) if node.op_type == "Reshape" else None
            if self._fixed_batch and shape is not None and shape[0] > 0:
                raise Unreadable("the ONNX graph reshapes a batch of a fixed size")
            needed[name] = needed.pop(name) if name in needed else Subgraph(self, [node], name)
            pending += needed[name].inputs
        return dict(reversed(needed.items()))


def _joined(name: str, subgraph: Subgraph, inputs: Sequence[Steps]) -> Steps:
    """Return the steps to a node with several inputs: those they share, then one with branches.

    Unless the node only lays out the values, each branch ends in a step that is not understood.
    """
    shared = 0
    while all(len(steps) > shared and steps[shared] is inputs[0][shared] for steps in inputs):
        shared += 1
    varying = [i for i, steps in enumerate(inputs) if steps[-1].name != "Shape"]
    lays_out = name == "Concat" or (name == "Reshape" and varying == [0])
    ending = () if lays_out else (Step(name, None, lambda rows: rows),)

    def transform(rows: Any) -> Array:
        return subgraph(*(apply(steps[shared:], rows) for steps in inputs))

    branches = [(*inputs[i][shared:], *ending) for i in varying]
    return (*inputs[0][:shared], Step(name, None, transform, branches))


def _has_subgraph(node: Any) -> bool:
    """Check whether the node holds a graph, as `If` and `Loop` do."""
    return any(attribute.HasField("g") for attribute in node.attribute)


def _effect(node: Any, name: str, before: Array, after: Array) -> Effect | None:
    """Classify a node whose only varying input is `name`, from a sample's input and output."""
    kind, places = node.op_type, [i for i, other in enumerate(node.input) if other == name]
    if kind != "Concat" and (len(places) > 1 or (places[0] and kind not in _EITHER_SIDE)):
        return None
    from_float, to_float = before.dtype.kind == "f", after.dtype.kind == "f"
    if kind == "Cast":
        if to_float or (not from_float and np.can_cast(before.dtype, after.dtype, "safe")):
            return Effect.AFFINE if after.dtype != object else Effect.ENCODES
        return Effect.BINS if from_float and after.dtype == np.int64 else Effect.ENCODES
    if kind == "Div":
        return Effect.AFFINE if to_float else None
    if kind == "Imputer":
        only_gaps = from_float and np.isnan(attributes(node).get("replaced_value_float", 0.0))
        return Effect.AFFINE if only_gaps else None
    return _EFFECTS.get(kind)
