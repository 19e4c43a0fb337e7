"""A randomiser's outputs, of any kind, as rows of small codes that can be counted."""

from collections.abc import Hashable, Iterable, Mapping, Set
from itertools import zip_longest
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

from ldpaudit.arrays import Floats, Ints
from ldpaudit.errors import InputError

_PLAIN = {int, float, str, bool, type(None)}
_MOST_CATEGORIES = 2000
_LEAST_REPEATS = 10
# Bins get narrower toward the tails, where noise that is too light shows.
_QUANTILES = expit(np.linspace(-7, 7, 43))


def as_frame(outputs: Iterable[Any]) -> pd.DataFrame:
    """A row for each output, and a column for each element."""
    rows = [output.flatten() if _is_numeric(output) else _elements(output) for output in outputs]
    if all(type(row) is np.ndarray and len(row) == len(rows[0]) for row in rows):
        return pd.DataFrame(np.array(rows))
    lists = (row if isinstance(row, list) else row.tolist() for row in rows)
    return pd.DataFrame(dict(enumerate(map(list, zip_longest(*lists)))), range(len(rows)))


def _is_numeric(output: Any) -> bool:
    return type(output) is np.ndarray and output.dtype.kind in "biuf"


def _elements(output: Any) -> list[Any]:
    """A flat copy, since a randomiser may fill the same array each time."""
    if type(output) in _PLAIN:
        return [output]
    if hasattr(output, "tolist"):
        output = output.tolist()
    elif isinstance(output, Mapping | Set):
        output = sorted(output.items() if isinstance(output, Mapping) else output, key=repr)
    if isinstance(output, list | tuple | bytearray):
        if _PLAIN.issuperset(map(type, output)):
            return list(output)
        return [element for item in output for element in _elements(item)]
    by_identity = isinstance(output, Hashable) and hash(output) == object.__hash__(output)
    if by_identity or not isinstance(output, Hashable):
        raise InputError(
            f"randomise returned a {type(output).__name__}, whose values cannot be compared. "
            "Return a category, a number or a vector."
        )
    return [output]


def numbers_in(column: pd.Series) -> Floats:
    if column.dtype.kind in "biuf":
        return column.to_numpy(dtype=float)
    codes, distinct = pd.factorize(column, use_na_sentinel=False)
    return np.array([float(v) if isinstance(v, Real) else np.nan for v in distinct])[codes]


def coded(column: pd.Series, fitting: Ints) -> Ints:
    """A code for each value that is common in the `fitting` rows, and bins for other numbers."""
    codes, distinct = pd.factorize(column, use_na_sentinel=False)
    counts = np.bincount(codes[fitting], minlength=len(distinct))
    common = np.argsort(-counts, kind="stable")[:_MOST_CATEGORIES]
    common = common[counts[common] >= _LEAST_REPEATS]
    places = np.full(len(distinct), len(common))
    places[common] = np.arange(len(common))
    numbers, found = numbers_in(column), places[codes]
    rare = (found == len(common)) & ~np.isnan(numbers)
    if (seen := numbers[fitting][rare[fitting]]).size:
        edges = np.unique(np.quantile(seen, _QUANTILES, method="lower"))
        found[rare] += 1 + np.searchsorted(edges, numbers[rare])
    return found.astype(np.int16)
