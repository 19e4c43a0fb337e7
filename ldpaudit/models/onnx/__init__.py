"""ONNX files, and the adapter that runs their graphs with onnxruntime on the CPU.

An ONNX file needs no trust, because only onnxruntime's built-in operators are allowed. The format
does not say which output is the prediction or how columns map to inputs, so the adapter works those
out from the conventions of the usual converters. `graph` looks into the graph, and `structure`
reads it for the exact methods.

Probabilities are a tensor or a list of maps that sums to 1, or a single `Sigmoid`. Other scores are
taken for logits where there is no label output, and only rank beside one. The model has labels
alone if it has no scores, no list of classes beside its label, or several float outputs of which
not exactly one has `prob` in its name. External data must lie within the model's folder.

Trees run on one thread, so that a tie falls the same way in every batch.
"""

import math
import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from ldpaudit.data.columns import Vocabulary, as_text
from ldpaudit.errors import InputError, listing
from ldpaudit.models.base import Model, are_probabilities, cast_exactly, margins_by_class
from ldpaudit.models.onnx import graph
from ldpaudit.models.onnx.structure import read_structure
from ldpaudit.models.source import Format, Source
from ldpaudit.models.structure import Structure, library_internals
from ldpaudit.numerics import Array
from ldpaudit.schema.findings import FindingKind

_DOMAINS = {"", "ai.onnx", "ai.onnx.ml", "com.microsoft"}
# A protocol buffer that starts with its format's version, and then another of its fields.
_START = re.compile(rb"\x08[\x01-\x3f][\x12\x1a\x22\x28\x32\x3a\x42]")
_FLOATS = {"tensor(float)": "float32", "tensor(double)": "float64", "tensor(float16)": "float16"}
_BATCH_ELEMENTS = 2**18
_COMPARED_ROWS = 256
_TOLERANCE = 1e-3
"""How far the user's session may differ. Another provider, such as a GPU's, rounds differently."""
_AS_LOGIT = FindingKind.info(
    "read_as_logit",
    "An ONNX model's single output was cut at 0",
    "The ONNX model's single output was read as a logit: class 1 above 0.",
)


class _Input:
    """One input of the graph. `batch` is its fixed number of rows, if it has one."""

    def __init__(self, port: Any) -> None:
        sizes = [size if isinstance(size, int) and size > 0 else -1 for size in port.shape]
        batch, *shape = sizes or [-1, -1]
        self.name, self.batch = port.name, batch if batch > 0 else None
        self.shape = tuple(shape)
        """The shape of one row, with -1 where the graph leaves a size open."""
        self.dtype = _FLOATS.get(port.type, port.type.removeprefix("tensor(").removesuffix(")"))


class _Runtime:
    """Holds the sessions, which cannot be pickled. A worker opens the graph's session again."""

    users_session: Any = None
    """The `InferenceSession` that the user gave as the model, if any. It stays in this process."""

    def __init__(self, content: bytes, threads: int) -> None:
        self._arguments, self.session = (content, threads), graph.session(content, threads)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Runtime, self._arguments


class OnnxModel(Model):
    """An ONNX model. `original` is its serialised graph, with any external weights inlined.

    It takes one input for all columns, or one for each. A label output decides if there is one, and
    otherwise the highest score in a list of maps or in a tensor.
    """

    needs_frame = True

    def __init__(self, model: Any, source: Source) -> None:
        content = model.SerializeToString()
        # Threads add trees up in an order that depends on the batch, and so break ties differently.
        has_trees = any(node.op_type.startswith("TreeEnsemble") for node in model.graph.node)
        self.runtime = _Runtime(content, threads=1 if has_trees else 0)
        self._inputs = [_Input(port) for port in self.runtime.session.get_inputs()]
        is_open = any(-1 in port.shape for port in self._inputs)
        count = None if is_open else sum(math.prod(port.shape) for port in self._inputs)
        super().__init__(content, "ONNX model", count)
        self.reads_by_position = True
        wide = [port.name for port in self._inputs if set(port.shape) - {1}]
        if wide and len(self._inputs) > 1:
            problem = f"has several inputs, and {listing(wide)} may take several columns."
            raise source.refusal(f"{problem} Export one input for all columns, or one for each.")
        single_columns = [] if wide else [port.name for port in self._inputs]
        self._categories = graph.categories(model.graph, single_columns)
        types = {port.name: port.type for port in self.runtime.session.get_outputs()}
        maps = [name for name in types if types[name].startswith("seq(map")]
        labels = [name for name in types if name not in maps and types[name] not in _FLOATS]
        choices = labels or maps or list(types)
        choices = [name for name in choices if name in ("label", "output_label")] or choices
        if len(choices) != 1:
            problem = f"has the outputs {listing(choices)}, and it is unclear which decides."
            raise source.refusal(f"{problem} Export it with one output, or with one named `label`.")
        self._output = choices[0]
        self._gives_labels, self._gives_scores = bool(labels), not labels and not maps
        self._classes = graph.classes(model.graph, [self._output, *maps])
        last = getattr(graph.maker(model.graph, self._output), "op_type", "")
        if last.endswith("Regressor"):
            raise source.refusal("is a regressor. Give a classifier.")
        self._threshold = 0.5 if last == "Sigmoid" else 0.0
        scored = maps or [name for name in types if types[name] in _FLOATS]
        scored = [name for name in scored if "prob" in name.lower()] or scored
        scored = scored if labels else choices
        self._score_output = scored[0] if len(scored) == 1 else None
        """The output that holds the class scores, unless there is none or it is unclear which."""
        self._score_maker = getattr(graph.maker(model.graph, self._score_output), "op_type", "")

    def libraries(self) -> list[str]:
        return ["onnxruntime"]

    def input_names(self, columns: Sequence[str]) -> list[str] | None:
        """Match the graph's inputs to columns. Converters store `a b` and `a-b` as `a_b`."""
        names, stored = [], [(column, re.sub(r"\W", "_", column)) for column in columns]
        for port in self._inputs:
            alike = [column for column, name in stored if port.name in (name, "_" + name)]
            names.append(alike[0] if len(alike) == 1 and port.name not in columns else port.name)
        named = len(names) > 1 or (self.input_count == 1 and names[0] in columns)
        return names if named else self.signature

    def vocabularies(self, frame: pd.DataFrame) -> dict[str, Vocabulary]:
        names = self.input_names(list(frame.columns)) or list(frame.columns)
        return {
            name: Vocabulary([value for value in self._categories[port.name] if value != "nan"])
            for name, port in zip(names, self._inputs, strict=False)
            if port.name in self._categories
        }

    def classes(self, frame: pd.DataFrame) -> list[Any] | None:
        """Return the classes that the graph lists, or else count its scores on the rows."""
        shapes, wanted = list(self.layout.shapes.values()), self._inputs[0].shape
        has_axes = len(shapes) == 1 and len(wanted) > 1 and len(shapes[0]) > 1 and -1 not in wanted
        if has_axes and [n for n in shapes[0] if n != 1] != [n for n in wanted if n != 1]:
            problem = f"The ONNX model takes rows of shape {wanted}, and would get {self._shapes()}"
            raise InputError(f"{problem}. Give the array with its axes in the model's order.")
        if self.runtime.users_session and not self._agrees_with_users_session(frame):
            problem = "The InferenceSession answers differently from its file, which has changed."
            raise InputError(f"{problem} Make the session again, or give the file to audit.")
        if not self._gives_scores or self._classes:
            return self._classes
        with self._predicting("the test rows"):
            scores = self._run(frame, self._output).reshape(len(frame), -1)
        if scores.shape[1] == 1 and not self._threshold:
            if scores.min() >= 0:
                problem = "The ONNX model's one output is never negative, so it may not be a logit."
                raise InputError(f"{problem} Export a label, a score per class, or a last Sigmoid.")
            self.findings.append(_AS_LOGIT())
        return list(range(max(2, scores.shape[1])))

    def _agrees_with_users_session(self, frame: pd.DataFrame) -> bool:
        """Compare the two sessions on some rows, as the file may have been overwritten since.

        They are compared by scores where there are any, since a tie may be broken either way.
        """
        rows = frame.take(np.arange(self._inputs[0].batch or _COMPARED_ROWS) % len(frame))
        with self._predicting("the test rows"):
            ours = _all_outputs(self.runtime.session, self._feeds(rows))
            theirs = _all_outputs(self.runtime.users_session, self._feeds(rows))
        if [output.shape for output in ours] != [output.shape for output in theirs]:
            return False
        pairs = list(zip(ours, theirs, strict=True))
        if scores := [(a, b) for a, b in pairs if a.dtype.kind == b.dtype.kind == "f"]:
            return all(np.allclose(a, b, _TOLERANCE, _TOLERANCE, equal_nan=True) for a, b in scores)
        return all(np.array_equal(a, b) for a, b in pairs)

    @library_internals()
    def structure(self, frame: pd.DataFrame) -> Structure:
        feeds = {port.name: partial(self._feed, i) for i, port in enumerate(self._inputs)}
        flow = graph.Flow(self.original, feeds, frame, fixed_batch=bool(self._inputs[0].batch))
        return read_structure(flow, self._output, self._classes, self._gives_labels)

    def _feed(self, position: int, frame: pd.DataFrame) -> Array:
        """Convert columns to the type and shape of one input. An integer is never rounded."""
        port = self._inputs[position]
        frame = frame if len(self._inputs) == 1 else frame.iloc[:, [position]]
        if port.dtype == "string":
            missing = "nan" if "nan" in self._categories.get(port.name, []) else ""
            cells = frame.astype(object).map(lambda v: missing if pd.isna(v) else as_text(v))
            return cells.to_numpy(dtype=object).reshape(len(frame), *port.shape)
        numbers = frame.to_numpy(dtype=float, na_value=np.nan)
        return cast_exactly(numbers, port.dtype, repr(port.name)).reshape(len(frame), *port.shape)

    def _feeds(self, frame: pd.DataFrame) -> dict[str, Array]:
        return {port.name: self._feed(i, frame) for i, port in enumerate(self._inputs)}

    def _run(self, frame: pd.DataFrame, output: str) -> Array:
        """Compute an output in batches. A list of maps becomes an array of them.

        Where the batch size is fixed, the last batch is filled up by repeating its rows.
        """
        feeds, fixed = self._feeds(frame), self._inputs[0].batch
        size, parts = fixed or max(1, _BATCH_ELEMENTS // frame.shape[1]), []
        for start in range(0, len(frame), size):
            count = min(size, len(frame) - start)
            rows = start + np.arange(fixed or count) % count
            batch = {name: cells[rows] for name, cells in feeds.items()}
            (answer,) = self.runtime.session.run([output], batch)
            parts.append(np.asarray(answer[:count]))
        return np.concatenate(parts)

    def _predict(self, frame: pd.DataFrame) -> Any:
        answer = self._run(frame, self._output)
        if self._gives_labels:
            return answer
        if not self._gives_scores:
            return np.array([max(sorted(row), key=row.get) for row in answer])
        if np.isnan(answer).any():
            raise InputError("The ONNX model gave NaN scores. Fill in the missing inputs first.")
        chosen = self._best_class(answer.reshape(len(frame), -1))
        return np.array(self._classes)[chosen] if self._classes else chosen

    def _class_scores(self, frame: pd.DataFrame) -> Any:
        if self._score_output is None:
            return None
        scores = self._run(frame, self._score_output)
        if scores.dtype == object:  # The values of a map are always in single precision.
            return pd.DataFrame(list(scores))[self._classes].to_numpy(np.float32)
        is_margin = self._gives_labels and self._score_maker != "Sigmoid"
        return margins_by_class(scores) if is_margin else scores

    def _are_logits(self, frame: pd.DataFrame, output: Array) -> bool:
        """Read a graph that ends in bare scores as a torch module is read.

        Beside a label, or from a classifier, they may as well be a support vector machine's.
        """
        maker, scores = self._score_maker, output.reshape(len(output), -1)
        if maker == "Sigmoid" or (scores.shape[1] > 1 and are_probabilities(scores)):
            return False
        return maker == "LogSoftmax" or (self._gives_scores and not maker.endswith("Classifier"))

    def _why_not_refittable(self) -> str:
        return "an ONNX file does not say how it was trained"


def _all_outputs(session: Any, feeds: dict[str, Array]) -> list[Array]:
    """Run a session, and make a matrix of each list of maps."""
    outputs = session.run(None, feeds)
    return [pd.DataFrame(out).to_numpy() if isinstance(out, list) else out for out in outputs]


def _load(source: Source) -> OnnxModel:
    """Load an ONNX file, refusing custom operators and reading external weights into the graph."""
    onnx = source.library("onnx", "onnx")
    source.library("onnxruntime", "onnx")
    model = onnx.load_model_from_string(source.content)
    allowed = _DOMAINS | {function.domain for function in model.functions}
    custom, files = set(), {}
    for part in _messages_in(model):
        if isinstance(part, onnx.NodeProto) and part.domain not in allowed:
            custom.add(f"{part.domain}.{part.op_type}")
        elif isinstance(part, onnx.TensorProto) and part.data_location == part.EXTERNAL:
            place = {entry.key: entry.value for entry in part.external_data}
            if (name := place["location"]) not in files:
                files[name] = source.read(source.within(source.path.parent, name))
            start = int(place.get("offset", 0))
            part.raw_data = files[name][start : start + int(place.get("length", len(files[name])))]
            part.data_location = part.DEFAULT
            del part.external_data[:]
    if custom:
        names = listing(sorted(custom))
        raise source.refusal(f"uses the custom operators {names}. Export it with standard ones.")
    return OnnxModel(model, source)


def _messages_in(message: Any) -> Iterator[Any]:
    """Yield every protobuf message within one, so that subgraphs and functions hide nothing."""
    for field, value in message.ListFields():
        if field.message_type is not None:
            for part in [value] if hasattr(value, "ListFields") else value:
                yield part
                yield from _messages_in(part)


FILE = Format("an ONNX model", _load, _START.match)
