"""Comparing the audit's reading of private cells with the reading of a plan's client.

The audit works out a file's number marks, and gives cells the form that the model knows. A client
gets one value at a time, and does neither. Two things belong to the file and never reach a client:
its word for a missing value, such as `NA`, and the number marks that the user has declared.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from ldpaudit.data.private import PrivateValues, WrittenCell
from ldpaudit.data.tables import Table
from ldpaudit.errors import Problems
from ldpaudit.mechanisms import Categorical, Numeric
from ldpaudit.mechanisms.plans.columns import try_read
from ldpaudit.mechanisms.plans.plan import Plan
from ldpaudit.schema.data_settings import ReadOptions


def with_written_cells(
    table: Table, name: str, column: PrivateValues, options: ReadOptions
) -> PrivateValues:
    """With the cells that `check_client_reading` needs. `table` is as it was read."""
    domain, values = column.domain, column.values
    has_marks = table.untyped and options.thousands is not None
    if isinstance(domain, Categorical) and domain.one_hot:
        cells = np.array([*domain.categories, None], dtype=object)[values]
    elif isinstance(domain, Numeric) and (has_marks or table.frame[name].dtype.kind in "iuf"):
        return column
    else:
        cells = table.as_typed(name).to_numpy(dtype=object)
    rows = np.flatnonzero(~pd.Series(cells, dtype=object).duplicated())
    if isinstance(domain, Numeric):  # Every plan reads numbers alike, so one difference will do.
        quickly = pd.to_numeric(pd.Series(cells[rows], dtype=object), errors="coerce")
        rows = rows[(quickly.to_numpy(dtype=float) != values[rows]) | np.isinf(values[rows])]
        numbers, refused = try_read(cells[rows], None)
        same = (numbers == values[rows]) | (np.isnan(numbers) & column.missing[rows])
        is_the_files = table.untyped & (column.missing[rows] | (options.decimal == ","))
        rows = rows[np.where(refused, ~is_the_files, ~same)][:1]
    written = [
        WrittenCell(cells[row], values[row], f"{table.name}: {table.place(row)}")
        for row in rows.tolist()
    ]
    return replace(column, written=written)


def check_client_reading(plan: Plan, private: Mapping[str, PrivateValues]) -> None:
    """Refuses rows that the plan's client would refuse, or would read as another value."""
    problems = Problems()
    for name, column in private.items():
        if not column.written:
            continue
        cells, values, places = zip(*column.written, strict=True)
        if isinstance(column.domain, Numeric):
            problems.add(
                f"{places[0]} has a value of {name!r} that the plan's client would not read as "
                "the audit does. Write that column as a client must get it: plain numbers with a "
                "decimal point and no thousands marks, and a blank for a missing value. If only "
                "the file writes numbers so, declare its `decimal` and `thousands`."
            )
            continue
        categories = plan.columns[name].categories
        audited = [column.domain.categories[code] if code >= 0 else None for code in values]
        (found, refused), (expected, unknown) = (try_read(v, categories) for v in (cells, audited))
        is_gap = np.array(values) < 0
        if (differs := np.where(refused, ~is_gap, unknown | (found != expected))).any():
            problems.add(
                f"{places[differs.argmax()]} has a value of {name!r} that the plan's client would "
                "not read as the audit does. Write that column as a client must get it: one of "
                "the plan's categories, or a blank for a missing value. If the plan lacks a "
                "category, make a plan that has it."
            )
    problems.raise_if_any()
