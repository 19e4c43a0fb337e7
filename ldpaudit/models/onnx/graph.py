"""The nodes before an ONNX model's head, as steps that a private column is traced through.

onnxruntime runs each node by itself, so that features are rounded just as in the whole graph.

Running an ONNX graph, and what it says of its classes and of its inputs' categories.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from ldpaudit.models.sklearn.pipelines import Effect, Step
from ldpaudit.models.structure import Unreadable, apply, call_user_model
from ldpaudit.numerics import Array

RESHAPES = ("Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten")
FULL_FLOATS = {1: "float32", 11: "float64"}
"""By their numbers in `TensorProto`."""
_UNCHANGING = (*RESHAPES, "Cast")


def session(model: bytes, threads: int = 0) -> Any:
    """With 0 threads, onnxruntime chooses."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def attributes(node: Any) -> dict[str, Any]:
    """With texts as `str`, and tensors as arrays."""
    from onnx import helper, numpy_helper

    found = {}
    for attribute in node.attribute:
        value = helper.get_attribute_value(attribute)
        if attribute.type == attribute.TENSOR:
            value = numpy_helper.to_array(value)
        elif attribute.type == attribute.STRINGS:
            value = [text.decode() for text in value]
        found[attribute.name] = value.decode() if isinstance(value, bytes) else value
    return found


def listed(node: Any, prefix: str) -> list[Any]:
    """The texts or whole numbers in the node's attribute whose name starts so."""
    for attribute in node.attribute:
        if attribute.name.startswith(prefix) and (attribute.strings or attribute.ints):
            return [text.decode() for text in attribute.strings] or list(attribute.ints)
    return []


def maker(graph: Any, name: str) -> Any:
    """The node that computes a value, past those that only pass it on; None for an input."""
    makers = {output: node for node in graph.node for output in node.output}
    node = makers.get(name)
    while node is not None and node.op_type in _UNCHANGING:
        node = makers.get(node.input[0])
    return node


def classes(graph: Any, outputs: list[str]) -> list[Any] | None:
    from onnx.numpy_helper import to_array

    for node in (maker(graph, name) for name in outputs):
        if node is not None and (labels := listed(node, "classlabels_")):
            return labels
        if node is not None and node.op_type == "ArrayFeatureExtractor":
            picks = getattr(maker(graph, node.input[1]), "op_type", "") == "ArgMax"
            for tensor in graph.initializer:
                if picks and tensor.name == node.input[0]:
                    return to_array(tensor).ravel().tolist()
    return None


def categories(graph: Any, inputs: list[str]) -> dict[str, list[Any]]:
    """For inputs of one column each, what the encoders that get them unchanged know."""
    from onnx.numpy_helper import to_array

    constants = {tensor.name: tensor for tensor in graph.initializer}
    columns = {name: [name] for name in inputs}
    known: dict[str, list[Any]] = {}
    for node in graph.node:
        if not node.input or node.input[0] not in columns:
            continue
        own = columns[node.input[0]]
        axis = next((a.i for a in node.attribute if a.name == "axis"), 0)
        picks = node.op_type == "ArrayFeatureExtractor" or (node.op_type == "Gather" and axis)
        if node.op_type in _UNCHANGING:
            columns[node.output[0]] = own
        elif node.op_type == "Concat" and axis and all(name in columns for name in node.input):
            columns[node.output[0]] = [c for name in node.input for c in columns[name]]
        elif picks and node.input[1] in constants:
            columns[node.output[0]] = [own[i] for i in np.ravel(to_array(constants[node.input[1]]))]
        elif len(own) == 1:
            values = listed(node, "cats_") or listed(node, "keys_")
            # A lone key is an imputer's mark for a missing value, not a list of categories.
            if len(values) > (0 if node.op_type == "OneHotEncoder" else 1):
                known[own[0]] = values
    return known


Steps = tuple[Step, ...]

_MOST_STEPS = 2000
# The value must be the first input of all but these.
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


class Program:
    """Some nodes of a model, as a function of the values that they take from outside."""

    def __init__(self, flow: "Flow", nodes: Sequence[Any], output: str) -> None:
        self._flow, self._nodes, self._output = flow, nodes, output
        made = {name for node in nodes for name in node.output}
        taken = dict.fromkeys(n for node in nodes for n in node.input if n and n not in made)
        self.inputs = [name for name in taken if name not in flow.constants]
        self._constants = [name for name in taken if name in flow.constants]
        self._session: Any = None

    def __call__(self, *values: Array) -> Array:
        from onnx import ValueInfoProto, helper, numpy_helper

        feeds = dict(zip(self.inputs, values, strict=True))
        if self._session is None:
            ports = [
                helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(v.dtype), None)
                for name, v in feeds.items()
            ]
            fixed = [numpy_helper.from_array(self._flow.constants[n], n) for n in self._constants]
            outputs, whole = [ValueInfoProto(name=self._output)], self._flow.model
            has_standard = any(own.domain in ("", "ai.onnx") for own in whole.opset_import)
            standard = [] if has_standard else [helper.make_opsetid("", 13)]
            part = helper.make_model(
                helper.make_graph(self._nodes, "part", ports, outputs, fixed),
                ir_version=max(4, whole.ir_version),
                opset_imports=[*whole.opset_import, *standard],
                functions=whole.functions,
            )
            self._session = session(part.SerializeToString(), threads=1)
        return np.asarray(self._session.run(None, feeds)[0])


class _Call(Step):
    def __init__(self, name: str, effect: Effect | None, function: Callable[[Any], Array]) -> None:
        self.name, self.effect, self._function = name, effect, function

    def transform(self, rows: Any) -> Array:
        return self._function(rows)


class _Shaped(_Call):
    """A value that depends on the shape of the batch alone."""

    def __init__(self, steps: Steps) -> None:
        super().__init__("Shape", Effect.AFFINE, partial(apply, steps))


class _Join(Step):
    """A node with several inputs. Unless it only lays out their values, it is not understood."""

    def __init__(self, name: str, program: Program, inputs: Sequence[Steps]) -> None:
        self.name, self._program = name, program
        shared = 0
        while all(len(own) > shared and own[shared] is inputs[0][shared] for own in inputs):
            shared += 1
        self.before, self._inputs = inputs[0][:shared], [own[shared:] for own in inputs]
        varying = [i for i, own in enumerate(inputs) if not isinstance(own[-1], _Shaped)]
        known = name == "Concat" or (name == "Reshape" and varying == [0])
        unknown = () if known else (_Call(name, None, lambda rows: rows),)
        self.branches = [(*self._inputs[i], *unknown) for i in varying]

    def transform(self, rows: Any) -> Array:
        return self._program(*(apply(steps, rows) for steps in self._inputs))


class Flow:
    """How each value of a graph comes from the model's inputs."""

    def __init__(
        self,
        model: Any,
        feeds: Mapping[str, Callable[[Any], Array]],
        sample: pd.DataFrame,
        fixed_batch: bool,
    ) -> None:
        """`feeds` make each of the graph's inputs from rows like those of `sample`."""
        from onnx.numpy_helper import to_array

        self.model, self._feeds, self._sample = model, feeds, sample
        self._fixed_batch = fixed_batch
        self.makers = {name: node for node in model.graph.node for name in node.output}
        self.constants = {tensor.name: to_array(tensor) for tensor in model.graph.initializer}
        for node in model.graph.node:
            if not _has_subgraph(node) and all(n in self.constants for n in node.input if n):
                for name in filter(None, node.output):
                    self.constants[name] = call_user_model(Program(self, [node], name))

    def steps(self, name: str) -> tuple[Steps, Array]:
        """From rows of the model's inputs to a value, and that value for the sample."""
        values = {port: call_user_model(feed, self._sample) for port, feed in self._feeds.items()}
        chains: dict[str, Steps] = {}
        for port, feed in self._feeds.items():
            chains[port] = (_Call("input", Effect.AFFINE, feed),)
            if values[port].dtype == object:  # A number that is written as text is not monotone.
                chains[port] += (_Call("text input", Effect.ENCODES, lambda rows: rows),)
        for output, (node, program) in self._needed(name).items():
            given = [values[own] for own in program.inputs]
            values[output], inputs = (
                call_user_model(program, *given),
                [chains[n] for n in program.inputs],
            )
            if len(inputs) == 1:
                effect = _effect(node, program.inputs[0], given[0], values[output])
                chains[output] = (*inputs[0], _Call(node.op_type, effect, program))
            else:
                join = _Join(node.op_type, program, inputs)
                chains[output] = (*join.before, join)
            if node.op_type == "Shape" or all(isinstance(own[-1], _Shaped) for own in inputs):
                chains[output] = (_Shaped(chains[output]),)
        return chains[name], values[name]

    def _needed(self, name: str) -> dict[str, tuple[Any, Program]]:
        """The values that lead to one, in the order in which they can be computed."""
        found: dict[str, tuple[Any, Program]] = {}
        pending = [name]
        for own in pending:  # A value comes again for each path to it, as in the trace.
            if own in self._feeds:
                continue
            node = self.makers.get(own)
            if node is None or own in self.constants or _has_subgraph(node):
                raise Unreadable(f"the ONNX value {own!r} is not understood")
            if len(pending) > _MOST_STEPS:
                raise Unreadable(f"the ONNX graph takes over {_MOST_STEPS:,} steps")
            shape = self.constants.get(node.input[-1]) if node.op_type == "Reshape" else None
            if self._fixed_batch and shape is not None and shape[0] > 0:
                raise Unreadable("the ONNX graph reshapes a batch of a fixed size")
            found[own] = found.pop(own) if own in found else (node, Program(self, [node], own))
            pending += found[own][1].inputs
        return dict(reversed(found.items()))


def _has_subgraph(node: Any) -> bool:
    return any(attribute.HasField("g") for attribute in node.attribute)


def _effect(node: Any, name: str, given: Array, made: Array) -> Effect | None:
    kind, places = node.op_type, [i for i, own in enumerate(node.input) if own == name]
    if kind != "Concat" and (len(places) > 1 or (places[0] and kind not in _EITHER_SIDE)):
        return None
    from_float, to_float = given.dtype.kind == "f", made.dtype.kind == "f"
    if kind == "Cast":
        if to_float or (not from_float and np.can_cast(given.dtype, made.dtype, "safe")):
            return Effect.AFFINE if made.dtype != object else Effect.ENCODES
        return Effect.BINS if from_float and made.dtype == np.int64 else Effect.ENCODES
    if kind == "Div":
        return Effect.AFFINE if to_float else None
    if kind == "Imputer":
        only_gaps = from_float and np.isnan(attributes(node).get("replaced_value_float", 0.0))
        return Effect.AFFINE if only_gaps else None
    return _EFFECTS.get(kind)
