"""Lining up a table's labels with the model's classes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ldpaudit.arrays import Array, Ints
from ldpaudit.data.columns import text_column, typed_column
from ldpaudit.data.tables import Table
from ldpaudit.data.values import MISSING, UNKNOWN, distinct_values, folded, match, position_of
from ldpaudit.errors import InputError, listing
from ldpaudit.subject.core import Classes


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
