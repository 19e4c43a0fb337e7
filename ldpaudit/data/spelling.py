"""One spelling for each category, where a table varies in letter case or spaces."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ldpaudit.data.tables import Table
from ldpaudit.data.values import folded
from ldpaudit.text import counted


def _by_folded(values: Iterable[Any]) -> dict[str, list[str]]:
    spellings = defaultdict(list)
    for value in values:
        if isinstance(value, str):
            spellings[folded(value)].append(value)
    return spellings


def variants(column: pd.Series) -> list[list[str]]:
    """Each set of cells that differ in case or spaces alone."""
    return [same for same in _by_folded(column.dropna().unique()).values() if len(same) > 1]


def respelled(table: Table, known: Mapping[str, Iterable[Any]], *, merge: bool = False) -> Table:
    """The table with columns in their `known` spellings, which stay apart however alike they are.

    With `merge`, other variants take their most frequent spelling.
    """
    for name, spellings in known.items():
        if name in table.frame:
            table = _respelled(table, name, spellings, merge)
    return table


def _respelled(table: Table, name: str, known: Iterable[Any], merge: bool) -> Table:
    column = table.frame[name]
    if column.dtype.kind != "O":
        return table
    known_as = _by_folded(known)
    changes: dict[Any, Any] = {}
    counts = column.value_counts()
    for key, spellings in _by_folded(counts[counts > 0].index).items():
        targets = list(dict.fromkeys(known_as.get(key, spellings[:1] if merge else [])))
        if len(targets) == 1:
            changes |= {cell: targets[0] for cell in spellings if cell != targets[0]}
    if not changes:
        return table
    codes, cells = pd.factorize(column)
    values = np.array([*(changes.get(cell, cell) for cell in cells), np.nan], dtype=object)[codes]
    dtype = column.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        categories = dict.fromkeys(changes.get(cell, cell) for cell in dtype.categories)
        dtype = pd.CategoricalDtype(list(categories), dtype.ordered)
    frame = table.frame.copy(deep=False)
    frame[name] = pd.Series(values, index=frame.index, dtype=dtype)
    guess = (
        f"In the column {name}, {counted(int(counts[list(changes)].sum()), 'cell')} differed from "
        "a category only in case or spaces, and counted as that category."
    )
    return replace(table, frame=frame, guesses=(*table.guesses, guess))
