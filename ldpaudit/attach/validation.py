"""Naming the cells that a model does not take, where its own error would not.

Lining up a table's labels with the model's classes.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype, is_numeric_dtype

from ldpaudit.attach.probing import ask, some_rows
from ldpaudit.attach.subject import Classes
from ldpaudit.data.columns import (
    MISSING,
    UNKNOWN,
    distinct_values,
    folded,
    is_missing_word,
    match,
    meaning,
    position_of,
    text_column,
    typed_column,
)
from ldpaudit.data.tables import Table
from ldpaudit.errors import InputError, listing
from ldpaudit.models import Model
from ldpaudit.numerics import Array, Bools, Ints


def _mapped(labels: pd.Series, label_map: Mapping[Any, Any]) -> pd.Series:
    if not label_map:
        return labels
    found = match(labels, list(label_map))
    targets = np.array(list(label_map.values()), dtype=object)
    return pd.Series(np.where(found >= 0, targets[np.maximum(found, 0)], labels.astype(object)))


def label_column(table: Table, label: str, label_map: Mapping[Any, Any]) -> pd.Series:
    return _mapped(typed_column(table, label, codes_as_text=True), label_map)


def open_classes(labels: Sequence[pd.Series], predictions: Array, *, mapped: bool) -> Classes:
    """A function's classes: the labels in the data, and what else it predicts.

    One that misses some labels and predicts others is taken to spell them differently, as with
    0 and 1 for 1 and 2, unless the user has `mapped` the labels.
    """
    values = distinct_values(pd.concat([column.astype(object) for column in labels]))
    # A label that differs from a prediction only in case or spaces takes its spelling.
    predicted = [value for value in distinct_values(predictions) if isinstance(value, str)]
    spelled = {folded(value): value for value in predicted}
    values = [
        spelled.get(folded(v), v) if isinstance(v, str) and v not in predicted else v
        for v in values
    ]
    values = list(dict.fromkeys(values))
    found = match(predictions, values)
    others = distinct_values(predictions[found == UNKNOWN])
    if (found == MISSING).any() or any(isinstance(v, float) and v % 1 for v in others):
        raise InputError(
            f"The model gave {listing(others or [None], most=3)}, but the labels are "
            f"{listing(values)}. It must give a label for every row, not a score."
        )
    same_kind = {isinstance(v, str) for v in others} <= {isinstance(v, str) for v in values}
    disjoint = (found < 0).all() and (len(others) > 1 or len(values) > 1 or not same_kind)
    shifted = others and 0 < len(np.unique(found[found >= 0])) < len(values) and not mapped
    if disjoint or shifted:
        raise InputError(
            f"The labels are {listing(values)}, which the model does not know: it predicts "
            f"{listing(distinct_values(predictions))}. Say which is which in `label_map`."
        )
    return Classes([*values, *others], open=True)


def encode_labels(
    table: Table, label: str, label_map: Mapping[Any, Any], classes: Sequence[Any]
) -> Ints:
    if table.untyped and not label_map and all(isinstance(value, str) for value in classes):
        column = text_column(table, label)
    else:
        column = label_column(table, label, label_map)
    codes = match(column, classes)
    problems = []
    if (unknown := codes == UNKNOWN).any():
        problems.append(
            f"{table.name}: the label column {label!r} holds "
            f"{listing(distinct_values(column[unknown]))}, which the model does not know. Its "
            f"classes are {listing(classes)}. Correct the labels, or map them in `label_map`."
        )
    if (missing := codes == MISSING).any():
        problems.append(
            f"{table.name}: the label column {label!r} is missing in {missing.sum()} rows, the "
            f"first being data row {missing.argmax() + 1}. Fill them in, or set `drop_unlabelled`."
        )
    if problems:
        raise InputError(*problems)
    return codes


def positive_class(positive: Any, label_map: Mapping[Any, Any], classes: Sequence[Any]) -> int:
    position = UNKNOWN
    if pd.api.types.is_scalar(positive):
        position = position_of(_mapped(pd.Series([positive]), label_map).iloc[0], classes)
    if position < 0:
        raise InputError(
            f"positive is {positive!r}, which is not a class. Choose from {listing(classes)}."
        )
    return position


_ROWS = 32
_MOST_SUSPECTS = 40
_AMOUNT = re.compile(r"[-+−(]?[^\d\s]{0,3}\s?[-+−]?\d[\d.,'’\s]*[^\d\s]{0,3}\)?")


@dataclass(frozen=True)
class _Suspect:
    """Cells of one kind in one column, and the column with ordinary values in place of all such."""

    name: str
    rows: Bools
    mended: pd.Series
    cause: str


def bad_cells(model: Model, table: Table, frame: pd.DataFrame) -> list[str]:
    """For each column that the model refuses only until its odd cells are replaced, a problem."""
    suspects = [own for name in frame for own in _suspects(frame[name])][:_MOST_SUSPECTS]
    if table.layout or not suspects:
        return []
    mended = frame.copy(deep=False)
    for own in suspects:
        mended[own.name] = own.mended
    rows = some_rows(len(frame), _ROWS)
    if isinstance(ask(model, mended.take(rows)), InputError):
        return []

    def is_refused(own: _Suspect) -> bool:
        chosen = np.append(rows[~own.rows[rows]], own.rows.argmax())
        trial, cells = mended.take(chosen), frame[own.name].take(chosen)
        # Only this kind of cell comes back, unless words have made the whole column text.
        same = cells.dtype == own.mended.dtype
        trial[own.name] = (
            cells.where(own.rows[chosen], trial[own.name].array) if same else cells
        ).array
        return isinstance(ask(model, trial), InputError)

    return [_problem(own, table) for own in suspects if is_refused(own)]


def _problem(suspect: _Suspect, table: Table) -> str:
    row, others = int(suspect.rows.argmax()), int(suspect.rows.sum()) - 1
    cell = table.as_typed(suspect.name).iloc[row : row + 1].tolist()[0]
    shown = "an empty cell" if pd.isna(cell) or not str(cell).strip() else repr(cell)
    more = f" (and the like in {others:,} more)" if others else ""
    where = f"{shown} in {table.place(row)}{more}"
    return f"{table.name}: the column {suspect.name!r} {suspect.cause.format(where)}"


def _suspects(column: pd.Series) -> Iterator[_Suspect]:
    kinds: dict[str, Any] = {}
    if is_numeric_dtype(column):
        infinite = column.isin([np.inf, -np.inf])
        kinds["holds {}, and the model takes no infinite value. Correct it."] = infinite
        mended = _filled(column.mask(infinite) if infinite.any() else column)
    elif (numbers := _as_numbers(column)) is not None:
        words = numbers.isna() & column.notna() & ~column.map(is_missing_word).astype(bool)
        cause = "is mostly numbers, but holds" if words.mean() < 0.5 else "holds"
        remedy = "Write plain numbers, with no unit or currency sign."
        kinds[f"{cause} {{}}, so the model got it as text. {remedy}"] = words
        mended = _filled(numbers)
    else:
        mended = _filled(column) if column.hasnans else column
    if is_numeric_dtype(column) or not kinds:
        cause = "holds {}, and the model takes no missing value. Fill it in, or delete the row."
        kinds[cause] = column.isna()
    for cause, rows in kinds.items():
        if rows.any():
            yield _Suspect(str(column.name), rows.to_numpy(dtype=bool), mended, cause)


def _filled(column: pd.Series) -> pd.Series:
    present = column.dropna()
    return column.fillna(present.iloc[0]) if len(present) else pd.Series(0.0, column.index)


def _as_numbers(column: pd.Series) -> pd.Series | None:
    """The plain numbers in a column of text that is nearly all numbers or amounts."""
    if column.dtype.kind != "O" or infer_dtype(column) != "string":
        return None
    counts = column.value_counts()
    values = {cell: meaning(cell) for cell in counts.index if not is_missing_word(cell)}
    words = [cell for cell, value in values.items() if isinstance(value, str)]
    others = [word for word in words if not _AMOUNT.fullmatch(word)]
    if not words or counts[others].sum() > 0.1 * counts.sum():
        return None
    numbers = {cell: value for cell, value in values.items() if not isinstance(value, str)}
    return column.map(numbers).astype(float)
