"""Checks a table's labels and cells against the model, and names what does not fit.

Labels must be among the model's classes. If the model refuses the rows, its error rarely says which
cell is at fault. So `bad_cells` replaces the odd cells with ordinary ones, and puts them back one
kind at a time to see which the model refuses.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype, is_numeric_dtype

from ldpaudit.attach.probing import sample_rows, try_scores
from ldpaudit.attach.subject import Classes
from ldpaudit.data import columns
from ldpaudit.data.columns import MISSING, UNKNOWN, distinct_values, folded, is_missing_word, match
from ldpaudit.data.tables import Table
from ldpaudit.errors import InputError, Problems, listing
from ldpaudit.models import Model
from ldpaudit.numerics import Array, Bools, Ints


def _mapped(labels: pd.Series, label_map: Mapping[Any, Any]) -> pd.Series:
    """Replace the labels that `label_map` lists, and keep the others."""
    if not label_map:
        return labels
    positions = match(labels, list(label_map))
    targets = np.array(list(label_map.values()), dtype=object)
    return pd.Series(
        np.where(positions >= 0, targets[np.maximum(positions, 0)], labels.astype(object))
    )


def label_column(table: Table, label: str, label_map: Mapping[Any, Any]) -> pd.Series:
    """Read a table's labels, with `label_map` applied. Zero-padded codes such as "01" stay text."""
    return _mapped(columns.typed_column(table, label, codes_as_text=True), label_map)


def classes_from_labels(
    labels: Sequence[pd.Series], predictions: Array, *, mapped: bool
) -> Classes:
    """Infer the classes of a model that does not list them, from the labels and its predictions.

    They stay open, because the model may predict yet another class on noisy rows.

    A model that never predicts some labels, and predicts others that the data lacks, probably
    spells them differently, as with 0 and 1 for 1 and 2. That is refused, unless the user has
    `mapped` the labels. Scores are refused even then, and so are predictions that match no label,
    unless they and the labels are each a single value, both text or both not.
    """
    values = distinct_values(pd.concat([column.astype(object) for column in labels]))
    # A label that differs from a prediction only in case or spaces takes its spelling.
    predicted = [value for value in distinct_values(predictions) if isinstance(value, str)]
    model_spelling = {folded(value): value for value in predicted}
    unmatched = [value for value in values if isinstance(value, str) and value not in predicted]
    respelled = {value: model_spelling.get(folded(value), value) for value in unmatched}
    values = list(dict.fromkeys(respelled.get(value, value) for value in values))
    positions = match(predictions, values)
    unknown = distinct_values(predictions[positions == UNKNOWN])
    if (positions == MISSING).any() or any(isinstance(v, float) and v % 1 for v in unknown):
        raise InputError(
            f"The model gave {listing(unknown or [None], most=3)}, but the labels are "
            f"{listing(values)}. It must give a label for every row, not a score."
        )
    same_type = {isinstance(v, str) for v in unknown} <= {isinstance(v, str) for v in values}
    disjoint = (positions < 0).all() and (len(unknown) > 1 or len(values) > 1 or not same_type)
    shifted = unknown and 0 < len(np.unique(positions[positions >= 0])) < len(values) and not mapped
    if disjoint or shifted:
        raise InputError(
            f"The labels are {listing(values)}, which the model does not know: it predicts "
            f"{listing(distinct_values(predictions))}. Say which is which in `label_map`."
        )
    return Classes([*values, *unknown], open=True)


def encode_labels(
    table: Table, label: str, label_map: Mapping[Any, Any], classes: Sequence[Any]
) -> Ints:
    """Turn a table's labels into positions among the classes. Refuses unknown and missing ones."""
    # If the classes are text, a file's cells are compared as text and not read as numbers first.
    if table.untyped and not label_map and all(isinstance(value, str) for value in classes):
        column = columns.text_column(table, label)
    else:
        column = label_column(table, label, label_map)
    codes = match(column, classes)
    problems = Problems()
    if (unknown := codes == UNKNOWN).any():
        problems.add(
            f"{table.name}: the label column {label!r} holds "
            f"{listing(distinct_values(column[unknown]))}, which the model does not know. Its "
            f"classes are {listing(classes)}. Correct the labels, or map them in `label_map`."
        )
    if (missing := codes == MISSING).any():
        problems.add(
            f"{table.name}: the label column {label!r} is missing in {missing.sum()} rows, the "
            f"first being {table.place(int(missing.argmax()))}. Fill them in, or set "
            "`drop_unlabelled`."
        )
    problems.raise_if_any()
    return codes


def positive_class(positive: Any, label_map: Mapping[Any, Any], classes: Sequence[Any]) -> int:
    """Find the position of the `positive` setting among the classes."""
    position = UNKNOWN
    if pd.api.types.is_scalar(positive):
        position = columns.position_of(_mapped(pd.Series([positive]), label_map).iloc[0], classes)
    if position < 0:
        raise InputError(
            f"positive is {positive!r}, which is not a class. Choose from {listing(classes)}."
        )
    return position


_TRIAL_ROWS = 32
"""How many rows the model is tried on, to see whether it refuses a kind of cell."""
_MOST_SUSPECTS = 40
_AMOUNT = re.compile(r"[-+−(]?[^\d\s]{0,3}\s?[-+−]?\d[\d.,'’\s]*[^\d\s]{0,3}\)?")
"""A number with a unit, a currency sign or separators, such as `$1,200`, `5 kg` or `(30)`."""


@dataclass(frozen=True)
class _Suspect:
    """Odd cells of one kind in one column: infinities, missing values, or words among numbers."""

    name: str
    rows: Bools
    mended: pd.Series
    """The column with ordinary values in place of its odd cells of every kind."""
    message: str
    """The error message, with `{}` for an example cell and its place."""


def bad_cells(model: Model, table: Table, frame: pd.DataFrame) -> list[str]:
    """Describe each kind of odd cell that makes the model refuse the rows.

    This explains a refusal of the test rows. For training rows it runs in advance, and the messages
    are kept in case a refit fails. `frame` holds the model's inputs, as read from `table`.

    The list is empty if the model refuses the rows even without those cells, and for array data.
    """
    suspects = [suspect for name in frame for suspect in _suspects(frame[name])][:_MOST_SUSPECTS]
    if table.layout or not suspects:
        return []
    mended = frame.copy(deep=False)
    for suspect in suspects:
        mended[suspect.name] = suspect.mended
    rows = sample_rows(len(frame), _TRIAL_ROWS)
    if isinstance(try_scores(model, mended.take(rows)), InputError):
        return []

    def is_refused(suspect: _Suspect) -> bool:
        """Try the model on the mended rows, with the suspect's first odd cell put back."""
        chosen = np.append(rows[~suspect.rows[rows]], suspect.rows.argmax())
        trial, cells = mended.take(chosen), frame[suspect.name].take(chosen)
        # Only this kind of cell comes back, unless words have made the whole column text.
        if cells.dtype == suspect.mended.dtype:
            cells = cells.where(suspect.rows[chosen], trial[suspect.name].array)
        trial[suspect.name] = cells.array
        return isinstance(try_scores(model, trial), InputError)

    return [_problem(suspect, table) for suspect in suspects if is_refused(suspect)]


def _problem(suspect: _Suspect, table: Table) -> str:
    """Word the error for a suspect, with its first cell and that cell's place in the file."""
    row, others = int(suspect.rows.argmax()), int(suspect.rows.sum()) - 1
    cell = table.as_typed(suspect.name).iloc[row : row + 1].tolist()[0]
    shown = "an empty cell" if pd.isna(cell) or not str(cell).strip() else repr(cell)
    more = f" (and the like in {others:,} more)" if others else ""
    where = f"{shown} in {table.place(row)}{more}"
    return f"{table.name}: the column {suspect.name!r} {suspect.message.format(where)}"


def _suspects(column: pd.Series) -> Iterator[_Suspect]:
    """Find each kind of odd cell in a column, whether or not the model would refuse it."""
    rows_by_message: dict[str, Any] = {}
    if is_numeric_dtype(column):
        infinite = column.isin([np.inf, -np.inf])
        rows_by_message["holds {}, and the model takes no infinite value. Correct it."] = infinite
        mended = _filled(column.mask(infinite) if infinite.any() else column)
    elif (numbers := _as_numbers(column)) is not None:
        words = numbers.isna() & column.notna() & ~column.map(is_missing_word).astype(bool)
        opening = "is mostly numbers, but holds" if words.mean() < 0.5 else "holds"
        remedy = "Write plain numbers, with no unit or currency sign."
        rows_by_message[f"{opening} {{}}, so the model got it as text. {remedy}"] = words
        mended = _filled(numbers)
    else:
        mended = _filled(column) if column.hasnans else column
    if is_numeric_dtype(column) or not rows_by_message:
        message = "holds {}, and the model takes no missing value. Fill it in, or delete the row."
        rows_by_message[message] = column.isna()
    for message, rows in rows_by_message.items():
        if rows.any():
            yield _Suspect(str(column.name), rows.to_numpy(dtype=bool), mended, message)


def _filled(column: pd.Series) -> pd.Series:
    """Fill a column's gaps with its first value, or with 0 if it has none."""
    present = column.dropna()
    return column.fillna(present.iloc[0]) if len(present) else pd.Series(0.0, column.index)


def _as_numbers(column: pd.Series) -> pd.Series | None:
    """Read a text column as numbers, if nearly all its cells are numbers or amounts such as `$5`.

    Cells that are not plain numbers become NaN. Any other column gives None, and so does one that
    holds only plain numbers and missing values, as it has no word to blame.
    """
    if column.dtype.kind != "O" or infer_dtype(column) != "string":
        return None
    counts = column.value_counts()
    values = {cell: columns.meaning(cell) for cell in counts.index if not is_missing_word(cell)}
    words = [cell for cell, value in values.items() if isinstance(value, str)]
    others = [word for word in words if not _AMOUNT.fullmatch(word)]
    if not words or counts[others].sum() > 0.1 * counts.sum():
        return None
    numbers = {cell: value for cell, value in values.items() if not isinstance(value, str)}
    return column.map(numbers).astype(float)
