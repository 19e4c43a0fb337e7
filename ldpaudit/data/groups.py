"""Which group each test row is in."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray

from ldpaudit.arrays import Ints
from ldpaudit.data.columns import typed_column
from ldpaudit.data.elements import Layout
from ldpaudit.data.tables import Table
from ldpaudit.data.values import as_text, distinct_values, match
from ldpaudit.errors import InputError

MISSING_GROUP = "(missing)"


@dataclass(frozen=True)
class Partition:
    """The groups of a column, or of a crossing of columns, that have rows."""

    columns: tuple[str, ...]
    values: list[tuple[str, ...]]
    codes: Ints

    @property
    def name(self) -> str:
        return " & ".join(self.columns)


def columns_of(spec: str | Sequence[str]) -> tuple[str, ...]:
    return (spec,) if isinstance(spec, str) else tuple(dict.fromkeys(spec))


def partition(table: Table, columns: tuple[str, ...]) -> Partition:
    codes, names = [], []
    for name in columns:
        column = typed_column(table, name, codes_as_text=True)
        values = distinct_values(column)
        found = match(column, values)
        codes.append(np.where(found < 0, len(values), found))
        names.append([*map(as_text, values), MISSING_GROUP])
    cells, groups = np.unique(np.column_stack(codes), axis=0, return_inverse=True)
    labels = [tuple(texts[code] for texts, code in zip(names, cell, strict=True)) for cell in cells]
    return Partition(columns, labels, groups.ravel())


def per_row_groups(table: Table, groups: Any) -> Table | None:
    """A one-column table where `groups` holds a value for each row instead of column names."""
    frame = table.frame
    if isinstance(groups, list | tuple | np.ndarray | pd.Index | ExtensionArray):
        if len(groups) != len(frame) or any(np.ndim(item) for item in groups):
            return None
        if len(set(groups)) == len(groups) and any(item in frame.columns for item in groups):
            return None
        groups = pd.Series(list(groups), index=frame.index, dtype=object)
    if not isinstance(groups, pd.Series):
        return None
    if table.layout:  # Arrays have no index to align with: their rows go by position.
        if len(groups) != len(frame):
            raise InputError(
                f"groups has {len(groups)} values and the test set {len(frame)} rows. Give one "
                "value per row, or name an array."
            )
        groups = groups.set_axis(frame.index)
    if not groups.index.equals(frame.index):
        if not (groups.index.is_unique and frame.index.isin(groups.index).all()):
            raise InputError(
                "groups is a Series whose index does not cover the test table's. Give it the same "
                "index, or name a column of the table."
            )
        groups = groups.loc[frame.index]
    name = "group" if groups.name is None else str(groups.name)
    return replace(table, frame=groups.to_frame(name), untyped=False, layout=Layout())
