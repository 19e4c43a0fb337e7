"""A user's table as a plan reads it, and randomised values in that table's own form."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from ldpaudit.arrays import Ints
from ldpaudit.errors import InputError, listing
from ldpaudit.mechanisms.one_hot import indicators_of
from ldpaudit.mechanisms.plans.columns import Column, try_read


def _needed(frame: pd.DataFrame, columns: Mapping[str, Column]) -> list[str]:
    return [own for name, column in columns.items() for own in column.sources(name, frame.columns)]


def as_frame(table: Any, columns: Mapping[str, Column]) -> pd.DataFrame:
    frame = table.to_pandas() if hasattr(table, "to_pandas") else table
    if isinstance(frame, list) and all(hasattr(record, "keys") for record in frame):
        records, frame = frame, pd.DataFrame(frame, dtype=object)
        needed = _needed(frame, columns)
        for position, record in enumerate(records):
            if absent := [name for name in needed if name not in record]:
                raise InputError(
                    f"The record at position {position} has no {listing(absent)}. Give every "
                    "column, None if unanswered."
                )
        frame = frame if records else frame.reindex(columns=needed)
    if not isinstance(frame, pd.DataFrame):
        raise InputError(
            f"The rows are a {type(table).__name__}. Give a table, or a list of records."
        )
    if wrong := [name for name in _needed(frame, columns) if list(frame.columns).count(name) != 1]:
        raise InputError(f"The plan reads {listing(wrong)}. Give a table with one such column.")
    return frame


def indicator_columns(column: Column, answers: pd.Series) -> dict[str, pd.Series]:
    """A missing answer is all 0, or all NaN where that stands for a dropped column."""
    one_hot = column.one_hot or ()
    found = indicators_of(column.read(answers), one_hot, blank=None in one_hot)
    return {name: pd.Series(bits).where(bits >= 0) for name, bits in found.items()}


def set_indicators(frame: pd.DataFrame, name: str, indicators: Mapping[str, pd.Series]) -> None:
    """In the place of the answer's own column, if there is one: that holds the true value."""
    bit = Column(categories=(0, 1))
    for column, bits in indicators.items():
        if column in frame:
            spelled = spelled_like(frame[column], bit, bit.read(bits))
            is_cast = frame[column].dtype.kind in "biuf" and not bits.hasnans
            frame[column] = (bits.astype(frame[column].dtype) if is_cast else spelled).array
        else:
            frame.insert(list(frame).index(name), column, bits.array)
    if name in frame:
        del frame[name]


def spelled_like(original: pd.Series, column: Column, codes: Ints) -> pd.Series:
    dtype = original.dtype
    is_categorical = isinstance(dtype, pd.CategoricalDtype)
    seen = list(dtype.categories if is_categorical else original.dropna().unique())
    spellings = dict(zip(try_read(seen, column.categories)[0], seen, strict=True))
    pool = [spellings.get(code, own) for code, own in enumerate(column.categories or ())]
    if is_categorical:
        new = [own for code, own in enumerate(pool) if code not in spellings and code in codes]
        dtype = pd.CategoricalDtype([*dtype.categories, *new], dtype.ordered) if new else dtype
    values = pd.Series([*pool, np.nan], dtype=object).take(codes)
    return values.astype(dtype) if is_categorical else values.infer_objects()
