"""What the audit needs from a model, whatever its library.

Rows that come from the user's own code, as the frame that an adapter takes.
"""

import copy
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np
import pandas as pd
from joblib.hashing import NumpyHasher
from scipy import sparse

from ldpaudit.data.arrays import Layout
from ldpaudit.data.columns import Vocabulary
from ldpaudit.data.model_types import InputValues
from ldpaudit.errors import AuditError, InputError, describe, listing
from ldpaudit.models.source import importable
from ldpaudit.models.structure import Structure, Unreadable
from ldpaudit.numerics import Array
from ldpaudit.schema.findings import Finding


def as_array(frame: pd.DataFrame) -> Array:
    """The values, never a category's code, and with NaN where pandas has its own `NA`."""
    cells = frame.to_numpy()
    return np.where(pd.isna(cells), np.nan, cells) if cells.dtype == object else cells


def _as_given(rows: Any) -> Any:
    return rows


def is_instance(model: Any, library: str, path: str) -> bool:
    """A model of a library that nobody has imported cannot exist, so none is imported here."""
    module = sys.modules.get(library)
    return module is not None and isinstance(model, attrgetter(path)(module))


def in_order(answer: Any, index: pd.Index) -> Any:
    """A model that sorts or groups its rows still says, by its index, which answer is whose."""
    if not isinstance(answer, pd.Series | pd.DataFrame) or answer.index.equals(index):
        return answer
    same_rows = len(answer) == len(index) and index.isin(answer.index).all()
    return answer.loc[index] if same_rows else answer


class _Hasher(NumpyHasher):  # type: ignore[misc]
    def save(self, item: Any) -> None:
        if type(item) is dict and "_stop_words_id" in item:  # A text vectoriser notes an address.
            item = {key: value for key, value in item.items() if key != "_stop_words_id"}
        elif isinstance(item, np.ndarray) and item.dtype.names:  # The gaps in a tree's nodes vary.
            item = {name: np.ascontiguousarray(item[name]) for name in item.dtype.names}
        elif is_instance(item, "torch", "Tensor") and not item.is_sparse:  # It pickles its address.
            item = item.detach().cpu().double().numpy()
        super().save(item)


def content_hash(item: Any) -> str:
    """Unlike the hash of a pickle, it is the same for equal objects in every process."""
    return str(_Hasher(hash_name="sha256").hash(item))


class TrainingRecipe(Protocol):
    estimator: Any

    def blank(self, seed: int) -> Any: ...

    def __call__(self, frame: pd.DataFrame, y: Array, seed: int, layout: Layout, /) -> "Model": ...


class Model(ABC):
    """An adapter. It never changes the user's object."""

    needs_frame = False
    """Whether it converts a frame itself, and does not hand `inputs` on to the user's object."""

    def __init__(self, original: Any) -> None:
        self.original = original
        self.layout = Layout()
        self.findings: list[Finding] = []
        self.signature: list[str] | None = None
        """The names of its inputs, where they were saved beside a model that has none."""
        self.recipe: TrainingRecipe | None = None
        """The user's way to train it, which replaces any that the model remembers."""
        self.code_folders: list[Path] = []
        """Where the modules lie that its own code may import as it runs."""
        self.input_values: InputValues | None = None
        """What it was found to be trained on, once it has met the data."""
        self.labels: dict[str, Any] = {}
        """Its own labels for columns, where those are not text."""

    def taking(self, layout: Layout) -> Self:
        """This adapter, for frames whose columns are the elements of these arrays, in order."""
        adapter = copy.copy(self)
        adapter.layout = layout
        return adapter

    def knowing(self, values: InputValues, findings: list[Finding]) -> Self:
        adapter = self.noting(findings)
        adapter.input_values = values
        return adapter

    def noting(self, findings: list[Finding]) -> Self:
        adapter = copy.copy(self)
        adapter.findings = [*self.findings, *findings]
        return adapter

    def taking_rows_as_given(self) -> Self:
        """For a transformer's output, whose form matters: to XGBoost, a sparse 0 is missing."""
        adapter = copy.copy(self)
        adapter.inputs = _as_given  # type: ignore[method-assign,assignment]
        return adapter

    def labelled(self, labels: dict[str, Any]) -> Self:
        adapter = copy.copy(self)
        adapter.labels = labels
        return adapter

    @property
    def description(self) -> str:
        return type(self.original).__name__

    @property
    def input_count(self) -> int | None:
        return None

    @property
    def reads_by_position(self) -> bool:
        """Whether, without names for its inputs, it would take them in any order unawares."""
        return self.input_count is not None

    def dropped_inputs(self, columns: list[str]) -> set[str]:
        """The inputs that the model is known to throw away."""
        return set()

    def libraries(self) -> list[str]:
        """The top-level modules that the model comes from."""
        return [kind.__module__.partition(".")[0] for kind in type(self.original).__mro__]

    def fingerprint(self) -> str | None:
        """A SHA-256 of the model as it is in memory, where it can be serialised."""
        try:
            return content_hash(self.original)
        except Exception:  # An object's own `__reduce__` may refuse with any error.
            return None

    def input_names(self, columns: Sequence[str]) -> list[str] | None:
        """The model's inputs in order, spelled as in `columns`; None if it does not name them."""
        return self.signature

    def vocabularies(self, frame: pd.DataFrame) -> dict[str, Vocabulary]:
        """The categories that the model knows, by input."""
        return {}

    def category_lists(self) -> list[Vocabulary]:
        """The categories that any part of it knows. Only its answers show for which input."""
        return []

    def classes(self, frame: pd.DataFrame) -> list[Any] | None:
        """The labels that `predict` can give; None where only its answers can tell."""
        return None

    def inputs(self, frame: pd.DataFrame) -> Any:
        """The rows in the form that the user's object takes."""
        return frame.rename(columns=self.labels) if self.labels else frame

    def structure(self, frame: pd.DataFrame) -> Structure:
        """Its trees, linear head or layers, and what surrounds them, from a few sample rows."""
        raise Unreadable(f"{self.description} is not a tree or linear model that is understood")

    @abstractmethod
    def _predict(self, frame: pd.DataFrame) -> Any: ...

    def predict(self, frame: pd.DataFrame, doing: str) -> Array:
        """One label per row. `doing` tells the user, on a failure, which rows these were."""
        index = frame.index
        with self._predicting(doing):
            labels = np.asarray(in_order(self._predict(frame), index))
        if labels.shape not in ((len(index),), (len(index), 1)):
            raise InputError(
                f"The model gave an answer of shape {labels.shape} for {len(index)} rows. It must "
                "give one label per row, not probabilities."
            )
        return labels.ravel()

    def _scores(self, frame: pd.DataFrame) -> Any | None:
        return None

    def scores(self, frame: pd.DataFrame) -> Array:
        """Its finest output, which shows a change that is too small to move a label."""
        with self._predicting("a trial"):
            scores = self._scores(frame)
        return scores if isinstance(scores, np.ndarray) else self.predict(frame, "a trial")

    @contextmanager
    def _predicting(self, doing: str) -> Iterator[None]:
        try:
            with importable(self.code_folders):
                yield
        except AuditError:
            raise
        except (Exception, SystemExit) as error:
            given = f"the arrays {self._shapes()}" if self.layout else "these columns"
            raise InputError(
                f"The model failed to predict {doing} ({describe(error)}). Check that it takes "
                f"{given}, and every value of the private columns' domains."
            ) from error

    def _shapes(self) -> str:
        return ", ".join(
            f"{name!r} of shape ({', '.join(['rows', *map(str, shape)])})"
            for name, shape in self.layout.shapes.items()
        )

    def why_not_retrainable(self) -> str | None:
        return None if self.recipe else self._why_not_refittable()

    def _why_not_refittable(self) -> str | None:
        return f"{self.description} has no training recipe that can be repeated"

    def retrained(self, frame: pd.DataFrame, labels: Array, seed: int) -> "Model":
        """A fresh copy fitted on one thread, so that no result depends on the number of cores."""
        with importable(self.code_folders):
            if self.recipe:
                return self.recipe(frame, labels, seed, self.layout)
            return self._refitted(frame, labels, seed)

    def blank(self, seed: int) -> tuple[Any, dict[str, Any]]:
        """An unfitted estimator that trains as the model did, and the arguments of its `fit`."""
        return (self.recipe.blank(seed), {}) if self.recipe else self._blank(seed)

    def _blank(self, seed: int) -> tuple[Any, dict[str, Any]]:
        raise InputError(f"The model cannot be retrained: {self.why_not_retrainable()}.")

    def training_inputs(self, frame: pd.DataFrame) -> Any:
        """The rows in the form that a `blank` estimator takes."""
        if self.recipe:
            return as_array(frame) if self.layout else frame
        return self.inputs(frame)

    def _refitted(self, frame: pd.DataFrame, labels: Array, seed: int) -> "Model":
        raise InputError(f"The model cannot be retrained: {self.why_not_retrainable()}.")


def as_frame(model: Model, rows: Any, source: str) -> tuple[pd.DataFrame, Layout]:
    """A table goes by the names of the model's inputs, if it has any, and an array by position."""
    rows, layout = rows.to_pandas() if hasattr(rows, "to_pandas") else rows, Layout()
    if isinstance(rows, pd.DataFrame):
        frame = rows.set_axis([str(name) for name in rows.columns], axis=1).reset_index(drop=True)
        names = model.input_names(list(frame.columns)) or list(frame.columns)
        if absent := [name for name in names if name not in frame]:
            raise InputError(f"The model takes {listing(absent)}, which {source} lacks. Add them.")
        frame = frame[names]
    else:
        cells = rows.toarray() if sparse.issparse(rows) else np.asarray(rows)
        if not cells.ndim:
            raise InputError(f"{source} is a {type(rows).__name__}. Give a table or an array.")
        layout = Layout({"x": cells.shape[1:]}) if cells.ndim > 2 else layout
        frame = pd.DataFrame(cells.reshape(len(cells), -1), copy=False).infer_objects()
        names = model.input_names([]) or []
        frame.columns = names if len(names) == frame.shape[1] else frame.columns.map(str)
    if model.input_count not in (None, frame.shape[1]):
        raise InputError(
            f"The model takes {model.input_count} inputs, and {source} has {frame.shape[1]}. Give "
            "those that it was trained with, in order."
        )
    return frame, layout
