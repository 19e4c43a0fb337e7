"""ONNX files. They run no code of their own: only onnxruntime's operators are allowed.

An ONNX graph, run by onnxruntime on the CPU.

An `onnxruntime.InferenceSession`. It cannot be read or sent to a worker, but its graph can.
"""

import copy
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ldpaudit.data.columns import Vocabulary, as_text
from ldpaudit.errors import InputError, listing
from ldpaudit.models.base import Model, is_instance
from ldpaudit.models.onnx import graph as onnx_graph
from ldpaudit.models.onnx import structure as onnx_structure
from ldpaudit.models.onnx.graph import Flow
from ldpaudit.models.source import Source
from ldpaudit.models.structure import Structure, library_insides
from ldpaudit.numerics import Array
from ldpaudit.schema.findings import FindingKind

_BATCH_ELEMENTS = 2**18
_FLOATS = {"tensor(float)": "float32", "tensor(double)": "float64", "tensor(float16)": "float16"}
_AS_LOGIT = FindingKind(
    "read_as_logit",
    "An ONNX model's single output was cut at 0",
    "info",
    "The ONNX model's single output was read as a logit: class 1 above 0.",
)


@dataclass(frozen=True)
class _Input:
    name: str
    dtype: str
    batch: int | None
    shape: tuple[int, ...]
    """Of one row, with -1 where the graph leaves a size open."""

    @classmethod
    def of(cls, port: Any) -> "_Input":
        sizes = [size if isinstance(size, int) and size > 0 else -1 for size in port.shape]
        batch, *shape = sizes or [-1, -1]
        dtype = _FLOATS.get(port.type, port.type.removeprefix("tensor(").removesuffix(")"))
        return cls(port.name, dtype, None if batch < 0 else batch, tuple(shape))

    def cells(self, frame: pd.DataFrame, missing_text: str) -> Array:
        if self.dtype == "string":
            cells = frame.astype(object).map(lambda v: missing_text if pd.isna(v) else as_text(v))
            return cells.to_numpy(dtype=object).reshape(len(frame), *self.shape)
        numbers = frame.to_numpy(dtype=float, na_value=np.nan)
        with np.errstate(invalid="ignore"):
            cells = numbers.astype(self.dtype)
        if cells.dtype.kind != "f" and (cells != numbers).any():
            raise InputError(
                f"The ONNX model's input {self.name!r} is {self.dtype}, which cannot hold "
                f"{numbers[cells != numbers][0]:g}. Export it with a float input, or set "
                "`integer` for the private column."
            )
        return cells.reshape(len(frame), *self.shape)


class OnnxModel(Model):
    """`original` is the serialised graph, with any external weights in it."""

    needs_frame = True

    def __init__(self, original: bytes, graph: Any) -> None:
        super().__init__(original)
        # Threads add trees up in an order that depends on the batch, and so break ties differently.
        self._threads = int(any(node.op_type.startswith("TreeEnsemble") for node in graph.node))
        self._inputs = [_Input.of(port) for port in self._session.get_inputs()]
        wide = [port.name for port in self._inputs if set(port.shape) - {1}]
        if wide and len(self._inputs) > 1:
            raise InputError(
                f"The ONNX model has several inputs, and {listing(wide)} may take several "
                "columns. Export it with one input for all columns, or one for each."
            )
        self._categories = onnx_graph.categories(
            graph, [] if wide else [port.name for port in self._inputs]
        )
        outputs = self._session.get_outputs()
        maps = [port for port in outputs if port.type.startswith("seq(map")]
        scores = [port for port in outputs if port.type in _FLOATS]
        labels = [port for port in outputs if port not in (*maps, *scores)]
        choices = [port.name for port in labels or maps or scores]
        choices = [name for name in choices if name in ("label", "output_label")] or choices
        if len(choices) != 1:
            raise InputError(
                f"The ONNX model has the outputs {listing(choices)}, and it is unclear which "
                "decides. Export it with one output, or with one that is named `label`."
            )
        self._output, self._gives_scores = choices[0], not labels and not maps
        self._gives_labels = bool(labels)
        self._classes = onnx_graph.classes(graph, [self._output, *(port.name for port in maps)])
        last = getattr(onnx_graph.maker(graph, self._output), "op_type", "")
        if last.endswith("Regressor"):
            raise InputError("The ONNX model is a regressor. Give a classifier.")
        self._cut = 0.5 if last == "Sigmoid" else 0.0

    @cached_property
    def _session(self) -> Any:
        return onnx_graph.session(self.original, self._threads)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_session"}

    @property
    def description(self) -> str:
        return "ONNX model"

    @property
    def input_count(self) -> int | None:
        if any(-1 in port.shape for port in self._inputs):
            return None
        return sum(math.prod(port.shape) for port in self._inputs)

    @property
    def reads_by_position(self) -> bool:
        return True

    def libraries(self) -> list[str]:
        return ["onnxruntime"]

    def input_names(self, columns: Sequence[str]) -> list[str] | None:
        """Converters store `a b` and `a-b` as `a_b`."""
        names = []
        for port in self._inputs:
            alike = [c for c in columns if port.name in (_stored(c), "_" + _stored(c))]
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
        shapes, own = list(self.layout.shapes.values()), self._inputs[0].shape
        has_axes = len(shapes) == 1 and len(own) > 1 and len(shapes[0]) > 1 and -1 not in own
        if has_axes and [n for n in shapes[0] if n != 1] != [n for n in own if n != 1]:
            raise InputError(
                f"The ONNX model takes rows of shape {own}, and would get {self._shapes()}. "
                "Give the array with its axes in the model's order."
            )
        if not self._gives_scores or self._classes:
            return self._classes
        with self._predicting("the test rows"):
            scores = self._run(frame).reshape(len(frame), -1)
        if scores.shape[1] == 1 and not self._cut:
            if scores.min() >= 0:
                raise InputError(
                    "The ONNX model's single output is never negative, so it may not be a logit. "
                    "Export it with a label output, a score per class, or a last Sigmoid."
                )
            self.findings.append(_AS_LOGIT())
        return list(range(max(2, scores.shape[1])))

    @library_insides()
    def structure(self, frame: pd.DataFrame) -> Structure:
        import onnx

        feeds = {port.name: partial(self._feed, i) for i, port in enumerate(self._inputs)}
        model = onnx.load_model_from_string(self.original)
        flow = Flow(model, feeds, frame, fixed_batch=self._inputs[0].batch is not None)
        return onnx_structure.read(flow, self._output, self._classes, is_label=self._gives_labels)

    def _feed(self, position: int, frame: pd.DataFrame) -> Array:
        port = self._inputs[position]
        return port.cells(
            frame if len(self._inputs) == 1 else frame.iloc[:, [position]],
            "nan" if "nan" in self._categories.get(port.name, []) else "",
        )

    def _run(self, frame: pd.DataFrame) -> Array:
        feeds = {port.name: self._feed(i, frame) for i, port in enumerate(self._inputs)}
        fixed = self._inputs[0].batch
        size, parts = fixed or max(1, _BATCH_ELEMENTS // frame.shape[1]), []
        for start in range(0, len(frame), size):
            count = min(size, len(frame) - start)
            rows = start + np.arange(fixed or count) % count
            (answer,) = self._session.run([self._output], {k: v[rows] for k, v in feeds.items()})
            if isinstance(answer, list):
                answer = np.array([max(sorted(row), key=row.get) for row in answer])
            parts.append(answer[:count])
        return np.concatenate(parts)

    def _predict(self, frame: pd.DataFrame) -> Any:
        answer = self._run(frame)
        if not self._gives_scores:
            return answer
        scores = answer.reshape(len(frame), -1)
        if np.isnan(scores).any():
            raise InputError("The ONNX model gave NaN scores. Fill in the missing inputs first.")
        chosen = scores.argmax(axis=1) if scores.shape[1] > 1 else 1 * (scores[:, 0] > self._cut)
        return np.array(self._classes)[chosen] if self._classes else chosen

    def _why_not_refittable(self) -> str:
        return "an ONNX file does not say how it was trained"


def _stored(column: str) -> str:
    return re.sub(r"\W", "_", column)


_ROWS = 256
_TOLERANCE = 1e-3
"""Another provider, such as a GPU's, rounds otherwise."""


def is_session(model: Any) -> bool:
    return is_instance(model, "onnxruntime", "InferenceSession")


def origin_of(session: Any) -> Path | bytes:
    """onnxruntime keeps what it was made from, to start again under another provider."""
    if content := getattr(session, "_model_bytes", None):
        return content
    if path := getattr(session, "_model_path", None):
        return Path(path)
    raise InputError("The InferenceSession does not hold its graph. Give the ONNX file's path.")


@dataclass(frozen=True)
class _InThisProcess:
    session: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _InThisProcess, ()


class SessionModel(OnnxModel):
    """The graph from a session's file, which may have been written over since."""

    def __init__(self, from_file: OnnxModel, session: Any) -> None:
        vars(self).update(vars(copy.copy(from_file)))
        self._given = _InThisProcess(session)

    def classes(self, frame: pd.DataFrame) -> list[Any] | None:
        classes = super().classes(frame)
        if self._given.session:
            rows = frame.take(np.arange(self._inputs[0].batch or _ROWS) % len(frame))
            with self._predicting("the test rows"):
                feeds = {port.name: self._feed(i, rows) for i, port in enumerate(self._inputs)}
                own, given = (s.run(None, feeds) for s in (self._session, self._given.session))
            if not _agree(own, given):
                raise InputError(
                    "The InferenceSession answers otherwise than its file, which must have changed "
                    "since. Make the session again, or give the file of the model to audit."
                )
        return classes


def _agree(own: list[Any], given: list[Any]) -> bool:
    """By the scores where there are any, since a tie may be broken either way."""
    sides = [
        [pd.DataFrame(out).to_numpy() if isinstance(out, list) else out for out in outputs]
        for outputs in (own, given)
    ]
    if [out.shape for out in sides[0]] != [out.shape for out in sides[1]]:
        return False
    pairs = list(zip(*sides, strict=True))
    if scores := [(a, b) for a, b in pairs if a.dtype.kind == b.dtype.kind == "f"]:
        return all(np.allclose(*pair, _TOLERANCE, _TOLERANCE, equal_nan=True) for pair in scores)
    return all(np.array_equal(*pair) for pair in pairs)


NAME = "an ONNX model"

_DOMAINS = {"", "ai.onnx", "ai.onnx.ml", "com.microsoft"}


def matches(content: bytes) -> bool:
    """A protocol buffer that starts with its format's version, and then another of its fields."""
    return re.match(rb"\x08[\x01-\x3f][\x12\x1a\x22\x28\x32\x3a\x42]", content) is not None


def load(source: Source) -> OnnxModel:
    onnx = source.library("onnx", "onnx")
    source.library("onnxruntime", "onnx")
    model = onnx.load_model_from_string(source.content)
    allowed = _DOMAINS | {function.domain for function in model.functions}
    custom, files = set(), {}
    for part in _parts(model):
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
        raise source.refusal(
            f"uses the custom operators {listing(sorted(custom))}. Export it with standard ones."
        )
    try:
        return OnnxModel(model.SerializeToString(), model.graph)
    except InputError as error:
        raise InputError(f"{source.path}: {error}") from None


def _parts(message: Any) -> Iterator[Any]:
    """Every message within, so that subgraphs and functions hide nothing."""
    for field, value in message.ListFields():
        if field.message_type is not None:
            for part in [value] if hasattr(value, "ListFields") else value:
                yield part
                yield from _parts(part)
