"""`Rows`, a labelled table in the form that the model takes, and a check on how it was read.

Both stages of an audit work on `Rows`, from which they build the model's input with some private
values replaced. An audit of a plan speaks for the plan's client only if both read the private cells
alike. But the audit works out a file's number marks and respells categories, while a client gets
one value at a time and does neither. `check_client_reading` refuses rows on which they would
differ.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from ldpaudit.data.private import PrivateValues, WrittenCell
from ldpaudit.data.tables import Table
from ldpaudit.domains import Categorical, Numeric
from ldpaudit.errors import Problems
from ldpaudit.numerics import Array, Ints
from ldpaudit.plans.columns import try_read
from ldpaudit.plans.plan import Plan
from ldpaudit.schema.data_settings import ReadOptions

_FEW_COLUMNS = 6
_MISREAD = "that the plan's client would not read as the audit does. Each cell must be blank, or"


@dataclass(frozen=True)
class Rows:
    """The test or training rows: the model's inputs, the labels, and the private values."""

    features: pd.DataFrame
    labels: Ints
    """Positions among the model's classes."""
    private: Mapping[str, PrivateValues]
    pixels: frozenset[str] = frozenset()
    """The columns of images. Two images are taken to differ, without being compared."""
    person_hashes: Ints | None = None
    """With `person`, a hash of each row's identifier, which is the same in every audit."""

    def __len__(self) -> int:
        return len(self.features)

    def columns(self, names: Iterable[str]) -> list[str]:
        """List the features behind these names. A one-hot answer stands for its indicators."""
        answers = {name: c.indicators for name, c in self.private.items() if c.indicators}
        return [column for name in names for column in answers.get(name, [name])]

    def inputs(self, rows: Ints, replaced: Mapping[str, Array]) -> pd.DataFrame:
        """Return the inputs of some rows, repeats allowed, with `replaced` private values."""
        new: dict[str, Any] = {}
        for name, values in replaced.items():
            new |= self.private[name].inputs(name, values)
        return with_values(self.features, rows, new)

    def only(self, rows: Ints) -> "Rows":
        """Keep the rows at these positions."""
        features = self.features.take(rows).reset_index(drop=True)
        private = {name: replace(c, values=c.values[rows]) for name, c in self.private.items()}
        hashes = None if self.person_hashes is None else self.person_hashes[rows]
        return Rows(features, self.labels[rows], private, self.pixels, hashes)

    def with_private(self, values: Mapping[str, Array]) -> "Rows":
        """Return all the rows, with other true values in some private columns."""
        changed = {name: replace(self.private[name], values=values[name]) for name in values}
        features = self.inputs(np.arange(len(self)), values)
        return replace(self, features=features, private={**self.private, **changed})

    def patterns(self, without: list[str], *extra: Array) -> tuple[Ints, Ints]:
        """Group the rows that agree on `extra` and on all columns except `without`.

        Return the first row of each such pattern, and each row's pattern.
        """
        skipped = set(self.columns(without))
        if self.pixels - skipped:
            return np.arange(len(self)), np.arange(len(self))
        key = np.zeros(len(self), dtype=np.int64)
        kept = [self.features[name] for name in self.features.columns if name not in skipped]
        for column in [*kept, *extra]:
            try:
                codes, distinct = pd.factorize(column)
            except TypeError:  # Cells such as lists cannot be compared: keep the rows apart.
                codes = distinct = np.arange(len(self))
            key = pd.factorize(key * (len(distinct) + 1) + codes + 1)[0]
        return np.unique(key, return_index=True)[1], key


def with_values(frame: pd.DataFrame, rows: Ints, new: Mapping[str, Any]) -> pd.DataFrame:
    """Copy some rows of a frame, with a fresh index and the columns in `new` replaced."""
    if len(new) <= _FEW_COLUMNS:
        frame = frame.take(rows).reset_index(drop=True)
        for name, values in new.items():
            frame[name] = values
        return frame
    # pandas is slow at setting many columns one by one, and at joining them again for the model.
    by_dtype: dict[Any, list[str]] = {}
    kept, others = [], {}
    for name in frame.columns.tolist():
        if name not in new:
            kept.append(name)
        elif isinstance(dtype := new[name].dtype, np.dtype) and dtype.kind in "biuf":
            by_dtype.setdefault(dtype, []).append(name)
        else:
            others[name] = new[name]
    parts = []
    for names in by_dtype.values():
        block = np.array([np.asarray(new[name]) for name in names])
        columns = frame.columns if len(names) == frame.shape[1] else names
        parts.append(pd.DataFrame(block.T, columns=columns, copy=False))
    if kept:
        parts.append(frame[kept].take(rows).reset_index(drop=True))
    if others:
        parts.append(pd.DataFrame(others))
    return parts[0] if len(parts) == 1 else pd.concat(parts, axis=1)[frame.columns]


def with_written_cells(
    table: Table, name: str, column: PrivateValues, options: ReadOptions
) -> PrivateValues:
    """Add to a private column the cells of `table` that `check_client_reading` needs.

    Those are all the distinct cells of a categorical column, or the first numeric cell that a
    client would read differently. Two things belong to the file and never reach a client, so they
    do not count: its word for a missing value, such as `NA`, and the number marks that the user
    declared.
    """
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
        parsed = pd.to_numeric(pd.Series(cells[rows], dtype=object), errors="coerce")
        rows = rows[(parsed.to_numpy(dtype=float) != values[rows]) | np.isinf(values[rows])]
        numbers, refused = try_read(cells[rows], None)
        same = (numbers == values[rows]) | (np.isnan(numbers) & column.missing[rows])
        belongs_to_file = table.untyped & (column.missing[rows] | (options.decimal == ","))
        rows = rows[np.where(refused, ~belongs_to_file, ~same)][:1]
    places = {row: f"{table.name}: {table.place(row)}" for row in rows.tolist()}
    return replace(column, written=[WrittenCell(cells[r], values[r], places[r]) for r in places])


def check_client_reading(plan: Plan, private: Mapping[str, PrivateValues]) -> None:
    """Refuse rows that the plan's client would refuse, or would read as another value."""
    problems = Problems()
    for name, column in private.items():
        if not column.written:
            continue
        cells, values, places = zip(*column.written, strict=True)
        if isinstance(column.domain, Numeric):
            problems.add(
                f"{places[0]} has a value of {name!r} {_MISREAD} a plain number with a decimal "
                "point. If only the file writes numbers so, declare its `decimal` and `thousands`."
            )
            continue
        categories = plan.columns[name].categories
        audited = [column.domain.categories[code] if code >= 0 else None for code in values]
        (read, refused), (expected, unknown) = (try_read(v, categories) for v in (cells, audited))
        is_gap = np.array(values) < 0
        if (differs := np.where(refused, ~is_gap, unknown | (read != expected))).any():
            problems.add(
                f"{places[differs.argmax()]} has a value of {name!r} {_MISREAD} one of the plan's "
                "categories. If the plan lacks a category, make a plan that has it."
            )
    problems.raise_if_any()
