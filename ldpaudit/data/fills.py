"""The constant that replaces a private column's missing values where none is declared."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ldpaudit.arrays import Floats
from ldpaudit.data.private import PrivateValues
from ldpaudit.data.sizes import FEW_PEOPLE
from ldpaudit.mechanisms import Categorical, Numeric

_MOST_VALUES = 2_000_000


def rounded_in_range(points: Floats, domain: Numeric, *, coarser: int = 0) -> Floats:
    """Round to between a hundredth and a thousandth of the range, or `coarser` digits fewer."""
    digits = 2 - math.floor(math.log10(domain.span))
    digits = (min(0, digits) if domain.integer else digits) - coarser
    return np.clip(np.round(points, digits), domain.low, domain.high) + 0.0


def fill_of(columns: Sequence[PrivateValues], fewest: int = FEW_PEOPLE) -> Any:
    """The declared `fill`, or else the rounded median or the commonest category.

    `columns` is one column, or all the elements of an array. The fill is published, so with under
    `fewest` rows that have a value it is the middle of the range, or the first category.
    """
    domain = columns[0].domain
    if domain.fill is not None:
        return domain.fill
    present = [column.values[~column.missing] for column in columns]
    has_enough = max(map(len, present)) >= fewest
    step = 1 + sum(map(len, present)) // _MOST_VALUES if len(columns) > 1 else 1
    values = np.concatenate([part[::step] for part in present])
    if isinstance(domain, Categorical):
        return domain.categories[int(np.bincount(values).argmax()) if has_enough else 0]
    values = np.clip(values, domain.low, domain.high)
    middle = np.array(np.median(values) if has_enough else domain.low + domain.span / 2)
    fill = rounded_in_range(middle, domain)
    if has_enough and np.count_nonzero(values == fill) == 1:  # It is still one person's own value.
        fill = rounded_in_range(middle, domain, coarser=1)
    return float(fill)
