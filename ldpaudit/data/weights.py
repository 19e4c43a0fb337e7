"""The test rows' weights."""

from dataclasses import replace

import numpy as np
import pandas as pd

from ldpaudit.arrays import Floats
from ldpaudit.data.columns import typed_column
from ldpaudit.data.tables import Table
from ldpaudit.errors import InputError, listing

# The intervals cube each person's total weight.
_LEAST, _MOST = 1e-100, 1e90


def read_weights(table: Table, name: str) -> Floats:
    table.require(name, "the weights", single=True)
    column = typed_column(table, name)
    is_time = column.dtype.kind in "mM"
    numbers = pd.to_numeric(column.astype(str) if is_time else column, errors="coerce")
    weights = numbers.to_numpy(dtype=float, na_value=np.nan)
    if (wrong := ~((weights == 0) | ((weights >= _LEAST) & (weights <= _MOST)))).any():
        cells = table.frame[name][wrong].unique().tolist()
        raise InputError(
            f"{table.name}: the weights in {name!r} hold {listing(cells, most=4)} "
            f"({wrong.sum():,} rows). Give each row a number from {_LEAST:g} to {_MOST:g}, or 0 "
            "to leave it out."
        )
    return weights


def weighing_rows(table: Table, weights: Floats, *, may_be_empty: bool) -> Table:
    """A row of weight 0 stands for nobody, so it counts toward no group's size or worst case."""
    if not weights.any() and not may_be_empty:
        raise InputError(f"{table.name}: every row has the weight 0. Name another column.")
    table = replace(table, frame=table.frame[weights > 0])
    return table.noting_dropped(int((weights == 0).sum()), "test", "their weight is 0")
