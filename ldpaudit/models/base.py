"""`Model`, the interface through which the audit uses a classifier from any library.

The rest of the package holds rows as a DataFrame with one column per model input. An adapter turns
that frame into whatever the user's object takes, and turns the object's answer into one label per
row. Every label that the audit sees comes from `Model.predict`, every score from
`Model.class_scores`, and everything that an exact method knows from `Model.structure`.

Class scores are a matrix by row and class. They are probabilities where the model has those, and
otherwise numbers that only rank the rows, such as the margins of a support vector machine. Scores
that do not sum to 1 for each row only rank, even if they come from `predict_proba`. If asking for
scores fails or gives the wrong shape, a finding quotes the error, and the audit uses labels alone.

A threshold is compared in the library's precision, as `predict_proba(rows)[:, 1] >= 0.15` is in
numpy, so three votes of twenty reach 0.15. Retrained copies are cut at the same probability, and no
threshold is tuned again.
"""

import copy
import hashlib
import math
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager
from enum import IntEnum
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
from joblib.hashing import NumpyHasher
from scipy import sparse

from ldpaudit.data.columns import Vocabulary
from ldpaudit.data.model_types import InputValues
from ldpaudit.data.tables import Layout
from ldpaudit.errors import InputError, listing
from ldpaudit.models import user_code
from ldpaudit.models.structure import Structure, Threshold, Unreadable, by_class, logistic
from ldpaudit.numerics import Array
from ldpaudit.schema.findings import Finding, FindingKind

if TYPE_CHECKING:
    from ldpaudit.models.sklearn import EstimatorRecipe

_SCALARS = {str, int, float, bool, type(None)}
_PROBED_ROWS = 64
ROUNDING = 0.01
"""How far probabilities may stray from [0, 1], and their sum from 1, even in half precision."""
LABELLING_FUNCTION = "a function from a DataFrame to labels"
"""What a user can always give in place of a model that is refused."""
UNUSABLE_SCORES = FindingKind.info(
    "unusable_scores",
    "The model's scores could not be used, so it was audited by its labels alone",
    "The model is audited by its labels alone, since its scores could not be used. {error}",
)


class ScoreKind(IntEnum):
    """How much a model tells about a row. Each kind supports all that the lower ones do."""

    LABELS = 0
    """Only the label, so there is no AUC."""
    RANKING = 1
    """Scores that order the rows. They have an AUC, but no Brier score and no threshold."""
    PROBABILITIES = 2


class Model:
    """An adapter around the user's model object, which it never changes.

    A subclass implements `_scores`, or `_predict` if the object chooses its labels itself. That is
    enough for inference by enumeration or sampling. AUC and thresholds come from `_class_scores`.
    The other methods have defaults that mean "not known", and a subclass overrides those that its
    library can answer.
    """

    needs_frame = False
    """Whether the adapter has to convert a frame itself, as it does for torch. If not, it passes
    `inputs(frame)` to the user's object, and could pass a transformer's output just as well."""
    _threshold = 0.0
    """Where `_scores` gives a single score, the second class wins above this value."""

    def __init__(self, original: Any, description: str, input_count: int | None = None) -> None:
        self.original, self.description, self.input_count = original, description, input_count
        self.reads_by_position = input_count is not None
        """Whether the model, if it has no input names, would accept misordered columns silently."""
        self.layout = Layout()
        """For array data, which of a frame's columns make up which array."""
        self.findings: list[Finding] = []
        self.signature: list[str] | None = None
        """Input names that were saved beside a model that has none, as MLflow does."""
        self.recipe: EstimatorRecipe | None = None
        """If set, retraining follows this and not the settings that the model holds."""
        self.code_folders: list[Path] = []
        """The folders from which the model's code may import modules while it runs."""
        self.input_values: InputValues | None = None
        """The values that its inputs had in training, as worked out when the data was attached."""
        self.column_labels: dict[str, Any] = {}
        """The column labels that the model expects, by our name, where they are not strings."""
        self.score_kind = ScoreKind.LABELS
        """What `class_scores` gives. `with_scores` works it out, as the data is attached."""
        self.scored_classes: list[Any] | None = None
        """The label of each column of `class_scores`, once `with_scores` has been called."""
        self.gives_logits = False
        """Whether a sigmoid or a softmax has to turn the model's output into probabilities."""
        self.threshold: Threshold | None = None
        """If set, `predict` applies it to the probabilities, and ignores the model's labels."""
        self.awaits_threshold = False
        """Whether a `threshold` is going to be set, so that a lone probability is no fault."""

    def replace(self, **attributes: Any) -> Self:
        """Return a shallow copy of the adapter with some attributes changed."""
        adapter = copy.copy(self)
        vars(adapter).update(attributes)
        return adapter

    def with_findings(self, findings: list[Finding]) -> Self:
        """Return a copy that has these findings as well as its earlier ones."""
        return self.replace(findings=[*self.findings, *findings])

    def with_layout(self, layout: Layout) -> Self:
        """Return a copy for frames whose columns are the elements of these arrays, in order."""
        return self.replace(layout=layout)

    def with_input_values(self, values: InputValues, findings: list[Finding]) -> Self:
        """Return a copy with `input_values` set, and the findings from working them out."""
        return self.with_findings(findings).replace(input_values=values)

    def with_column_labels(self, labels: dict[str, Any]) -> Self:
        """Return a copy that renames columns to these labels before the model sees them."""
        return self.replace(column_labels=labels)

    def with_columns_of(self, other: "Model") -> Self:
        """Return a copy that has the layout and the column labels of another adapter."""
        return self.replace(layout=other.layout, column_labels=other.column_labels)

    def with_scores(self, frame: pd.DataFrame, classes: list[Any]) -> Self:
        """Return a copy that knows its `score_kind`, from its output on some of these rows.

        That is decided once, so that every later batch and file is read in the same way.
        """
        if self.scored_classes is not None:
            return self
        rows = frame.iloc[:: max(1, len(frame) // _PROBED_ROWS)].reset_index(drop=True)
        model = self.replace(scored_classes=classes)
        try:
            with self._predicting("the scores of the test rows"):
                if (output := self._class_scores(rows.copy())) is None:
                    return model
                model.gives_logits = self._are_logits(rows.copy(), output)
            scores = model._checked_scores(output, rows.index)
        except InputError as error:
            return model.with_findings([UNUSABLE_SCORES(error=str(error))])
        kind = ScoreKind.PROBABILITIES if are_probabilities(scores) else ScoreKind.RANKING
        return model.replace(score_kind=kind)

    def libraries(self) -> list[str]:
        """List the top-level modules that the model comes from, for the result's provenance."""
        return [kind.__module__.partition(".")[0] for kind in type(self.original).__mro__]

    def fingerprint(self) -> str | None:
        """Return a SHA-256 of the model as it is in memory, or None if it cannot be serialised."""
        try:
            return content_hash(self.original)
        except Exception:  # An object's `__reduce__` may refuse with any error.
            return None

    def input_names(self, columns: Sequence[str]) -> list[str] | None:
        """Return the model's inputs in order, spelled as in `columns`, or None if unnamed."""
        return self.signature

    def holds_threshold(self) -> bool:
        """Say whether the model was saved with a decision threshold that somebody chose."""
        return False

    def dropped_inputs(self, columns: list[str]) -> set[str]:
        """Return those of the input columns that the model is known to throw away."""
        return set()

    def vocabularies(self, frame: pd.DataFrame) -> dict[str, Vocabulary]:
        """Return the categories that the model was trained on, for each input where it says so."""
        return {}

    def category_lists(self) -> list[Vocabulary]:
        """List the categories held by any part of the model, without saying for which input."""
        return []

    def classes(self, frame: pd.DataFrame) -> list[Any] | None:
        """List the labels that `predict` can give, or return None if the model does not say.

        This is the first call that sees rows, so adapters also check here that the model can
        take them.
        """
        return None

    def inputs(self, frame: pd.DataFrame) -> Any:
        """Convert the rows to the form that the user's object takes."""
        return frame.rename(columns=self.column_labels) if self.column_labels else frame

    def predict(self, frame: pd.DataFrame, doing: str) -> Array:
        """Predict one label per row. `doing` names the rows in an error, as "the test rows"."""
        if self.threshold:
            chosen = self.threshold.decide(self.class_scores(frame, doing))
            return np.array(self.scored_classes)[chosen]
        index = frame.index
        with self._predicting(doing):
            labels = np.asarray(in_order(self._predict(frame), index))
        if labels.shape not in ((len(index),), (len(index), 1)):
            problem = f"The model gave an answer of shape {labels.shape} for {len(index)} rows."
            raise InputError(f"{problem} It must give one label per row, not probabilities.")
        return labels.ravel()

    def class_scores(self, frame: pd.DataFrame, doing: str) -> Array:
        """Score the rows by class, in the order of `scored_classes` and the model's precision.

        The scores are of the `score_kind`. Each column rises with its class.
        """
        index = frame.index
        with self._predicting(f"the scores of {doing}"):
            output = self._class_scores(frame)
        scores = self._checked_scores(output, index)
        if self.score_kind < ScoreKind.PROBABILITIES:
            # Between two classes, it is the difference of their scores that decides.
            return margins_by_class(np.diff(scores) / 2) if scores.shape[1] == 2 else scores
        if scores.min() < -ROUNDING or scores.max() > 1 + ROUNDING:
            problem = f"The model's probabilities for {doing} are not all between 0 and 1."
            raise InputError(f"{problem} Correct them, or give {LABELLING_FUNCTION}.")
        return scores.clip(0, 1)

    def _checked_scores(self, output: Any, index: pd.Index) -> Array:
        """Turn what `_class_scores` gave for these rows into a number for each row and class."""
        scores, classes = np.asarray(in_order(output, index)), self.scored_classes or ()
        if scores.dtype.kind in "biuf" and scores.shape[:1] == index.shape:
            scores = scores.reshape(len(index), -1)
            scores = scores if scores.dtype.kind == "f" else scores.astype(float)
            scores = logistic(scores.astype(float)) if self.gives_logits else by_class(scores)
            if scores.shape[1] == len(classes) and not np.isnan(scores).any():
                return scores
        wanted = f"a number for each of {len(index)} rows and {len(classes)} classes"
        raise InputError(f"The model's scores, of shape {np.shape(output)}, are not {wanted}.")

    def raw_output(self, frame: pd.DataFrame) -> Array:
        """Return the model's continuous output if it has one, and otherwise its labels.

        The scale is the library's: probabilities, margins or logits. The input checks use this to
        notice a change that is too small to move a label.
        """
        with self._predicting("a trial"):
            scores = self._scores(frame)
        return scores if isinstance(scores, np.ndarray) else self.predict(frame, "a trial")

    def structure(self, frame: pd.DataFrame) -> Structure:
        """Read the model's trees, weights or layers, or raise `Unreadable`.

        `frame` holds a few sample rows, which show the form that data takes inside the model.
        """
        raise Unreadable(f"{self.description} is not a tree or linear model that is understood")

    def _scores(self, frame: pd.DataFrame) -> Any:
        return None

    def _class_scores(self, frame: pd.DataFrame) -> Any:
        """Return a score for each class, or the second class's probability or logit, or None."""
        return self._scores(frame)

    def _are_logits(self, frame: pd.DataFrame, output: Any) -> bool:
        """Say whether `_class_scores` gives logits, knowing its `output` for these rows."""
        return False

    def _predict(self, frame: pd.DataFrame) -> Any:
        return self._best_class(self._scores(frame))

    def _best_class(self, scores: Array) -> Array:
        """Choose each row's class position by its greatest score, or by cutting a single score."""
        if scores.ndim == 2 and scores.shape[1] > 1:
            return scores.argmax(axis=1)
        return (scores.ravel() > self._threshold).astype(int)

    def _predicting(self, doing: str) -> AbstractContextManager[None]:
        """Return a context in which a failure of the model becomes an `InputError`."""
        inputs = f"the arrays {self._shapes()}" if self.layout else "these columns"
        advice = f"Check that it takes {inputs}, and every value of the private columns' domains."
        return user_code.running(f"The model failed to predict {doing}", advice, self.code_folders)

    def _shapes(self) -> str:
        """Describe the arrays of the layout for an error message."""
        sizes = {name: ", ".join(map(str, ["rows", *s])) for name, s in self.layout.shapes.items()}
        return ", ".join(f"{name!r} of shape ({size})" for name, size in sizes.items())

    def why_not_retrainable(self) -> str | None:
        """Say why the model cannot be retrained, as a clause, or return None if it can."""
        return None if self.recipe else self._why_not_refittable()

    def retrained(self, frame: pd.DataFrame, labels: Array, seed: int) -> "Model":
        """Fit a fresh copy, on one thread so that no result depends on the number of cores."""
        with user_code.importable(self.code_folders):
            if self.recipe:
                return self.recipe.fit(frame, labels, seed, self.layout)
            return self._refitted(frame, labels, seed)

    def blank(self, seed: int) -> tuple[Any, dict[str, Any]]:
        """Return an unfitted estimator that trains as the model did, and its `fit` arguments."""
        return (self.recipe.blank(seed), {}) if self.recipe else self._blank(seed)

    def training_inputs(self, frame: pd.DataFrame) -> Any:
        """Convert the rows to the form that the estimator from `blank` takes."""
        if self.recipe:
            return as_array(frame) if self.layout else frame
        return self.inputs(frame)

    # A subclass overrides these three to retrain from the settings that the model holds.

    def _why_not_refittable(self) -> str | None:
        return f"{self.description} has no training recipe that can be repeated"

    def _blank(self, seed: int) -> tuple[Any, dict[str, Any]]:
        raise InputError(f"The model cannot be retrained: {self.why_not_retrainable()}.")

    def _refitted(self, frame: pd.DataFrame, labels: Array, seed: int) -> "Model":
        raise InputError(f"The model cannot be retrained: {self.why_not_retrainable()}.")


class FunctionModel(Model):
    """A plain function from a DataFrame, or from arrays, to labels."""

    def __init__(self, original: Any) -> None:
        super().__init__(original, f"function {user_code.name_of(original)}")

    def fingerprint(self) -> None:
        """Return None: a function is pickled by name, which says nothing of what it does."""

    def inputs(self, frame: pd.DataFrame) -> Any:
        """Rebuild array data as one array, or a dict of several. The function gets copies."""
        if not self.layout:
            return super().inputs(frame)
        arrays, start = {}, 0
        for name, shape in self.layout.shapes.items():
            cells = as_array(frame.iloc[:, start : (start := start + math.prod(shape))])
            arrays[name] = np.array(cells, order="C").reshape(len(frame), *shape)
        return arrays if len(arrays) > 1 else arrays.popitem()[1]

    def _predict(self, frame: pd.DataFrame) -> Any:
        return self.original(self.inputs(frame))


def margins_by_class(margins: Array) -> Array:
    """Give the first class the negative of a lone margin, which rises with the second class."""
    columns = margins.reshape(len(margins), -1)
    return np.hstack([-columns, columns]) if columns.shape[1] == 1 else columns


def are_probabilities(scores: Array) -> bool:
    """Check whether each row of class scores is a probability distribution, up to rounding."""
    return bool(scores.min() >= -ROUNDING and np.allclose(scores.sum(axis=1), 1, atol=ROUNDING))


def in_order(answer: Any, index: pd.Index) -> Any:
    """Put a pandas answer back in the order of `index`, in case the model sorted its rows."""
    if not isinstance(answer, pd.Series | pd.DataFrame) or answer.index.equals(index):
        return answer
    same_rows = len(answer) == len(index) and index.isin(answer.index).all()
    return answer.loc[index] if same_rows else answer


def as_array(frame: pd.DataFrame) -> Array:
    """Return the frame's values (never a category's code), with NaN in place of pandas' `NA`."""
    cells = frame.to_numpy()
    return np.where(pd.isna(cells), np.nan, cells) if cells.dtype == object else cells


def cast_exactly(cells: Any, dtype: Any, name: str) -> Any:
    """Cast numbers to the type of the input that `name` names, never rounding to an integer."""
    with np.errstate(invalid="ignore"):
        cast = cells.astype(dtype)
    if cast.dtype.kind != "f" and (cast != cells).any():
        problem = f"The model takes {dtype} for {name}, which cannot hold some of the values."
        raise InputError(f"{problem} Make it a float, or set `integer` if the column is private.")
    return cast


def as_frame(model: Model, rows: Any, source: str) -> tuple[pd.DataFrame, Layout]:
    """Convert rows from the user's code to the frame that an adapter takes, and its layout.

    A table's columns are matched to the model's inputs by name, if it has names, and an array's by
    position. `source` names the rows in an error.
    """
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
        problem = f"The model takes {model.input_count} inputs, and {source} has {frame.shape[1]}."
        raise InputError(f"{problem} Give those that it was trained with, in order.")
    return frame, layout


def is_instance(item: Any, library: str, path: str) -> bool:
    """Check `isinstance(item, library.path)` without importing the library.

    If nobody has imported a library, no object of its classes can exist.
    """
    module = sys.modules.get(library)
    return module is not None and isinstance(item, attrgetter(path)(module))


def library_class(item: Any, *libraries: str) -> str:
    """Return the name of the item's class if one of the libraries defines it, and otherwise "".

    A user's subclass gives "", because it may predict in a way that its parent does not.
    """
    return type(item).__name__ if type(item).__module__.partition(".")[0] in libraries else ""


class _Hasher(NumpyHasher):  # type: ignore[misc]
    """joblib's hasher, leaving out the memory addresses and padding that some objects hold."""

    def save(self, item: Any) -> None:
        if type(item) in _SCALARS:  # Most items are. This writes the same bytes, with fewer checks.
            return self.dispatch[type(item)](self, item)
        if type(item) is dict and "_stop_words_id" in item:  # A text vectoriser notes an address.
            item = {key: value for key, value in item.items() if key != "_stop_words_id"}
        elif isinstance(item, np.ndarray) and item.dtype.names:  # A tree's nodes have padding.
            item = {name: item[name].copy() for name in item.dtype.names}
        elif type(item) is np.ndarray and item.dtype.kind in "biuf":  # joblib pickles each dtype.
            item = f"{item.dtype.str} {item.shape} {hashlib.sha256(item.tobytes()).hexdigest()}"
        elif is_instance(item, "torch", "Tensor") and not item.is_sparse:  # It pickles its address.
            item = item.detach().cpu().double().numpy()
        return super().save(item)


def content_hash(item: Any) -> str:
    """Return a SHA-256 that, unlike a pickle's, is the same for equal objects in every process."""
    return str(_Hasher(hash_name="sha256").hash(item))
