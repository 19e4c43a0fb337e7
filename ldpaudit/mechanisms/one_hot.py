"""One answer as indicator columns. None among the columns stands for one that was dropped."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ldpaudit.arrays import Array, Floats, Ints
from ldpaudit.errors import InputError, listing

OneHot = tuple[str | None, ...]

MISSING = -1
UNCLEAR = -2
NONE_SET = -3
"""A missing answer that is 0 in every column, however a table writes its own."""


def checked_one_hot(columns: Any, categories: int) -> OneHot:
    if isinstance(columns, str | set | frozenset | Mapping) or not isinstance(columns, Iterable):
        raise InputError(f"one_hot is {columns!r}. Give a list of columns, one for each category.")
    # TOML has no None, and the audit names every column by text.
    names = tuple(None if name is None else str(name) or None for name in columns)
    if len(names) != categories:
        raise InputError(
            f"one_hot has {len(names)} entries for {categories} categories. Give a column for "
            'each, in their order, with None (in TOML, "") for one that was dropped.'
        )
    if len(set(names)) < len(names):
        raise InputError(
            f"one_hot is [{listing(names)}]. Give each column once, and drop at most one."
        )
    return names


def check_apart(inputs: Mapping[str, Sequence[str]]) -> None:
    """From each private name's indicator columns, if any. One set twice would spend ε twice."""
    uses = Counter(column for name, own in inputs.items() for column in {name, *own})
    if shared := [column for column, count in uses.items() if count > 1]:
        raise InputError(
            f"More than one private answer covers {listing(shared)}. A column in `one_hot` is "
            "private already: declare it there alone."
        )
    if named := [name for name, own in inputs.items() if name in own]:
        raise InputError(
            f"{listing(named)} names both an answer and one of its `one_hot` columns. Give the "
            "answer another name."
        )


def codes_of(indicators: Floats, one_hot: OneHot) -> Ints:
    """Each row's category, from its values in the columns that are there.

    It is `MISSING` where all are NaN, or all are 0 with no column dropped.
    """
    places = np.array([place for place, name in enumerate(one_hot) if name])
    ones, clean = (indicators == 1).sum(axis=1), np.isin(indicators, (0, 1)).all(axis=1)
    none = one_hot.index(None) if None in one_hot else MISSING
    return np.select(
        [clean & (ones == 1), clean & (ones == 0), np.isnan(indicators).all(axis=1)],
        [places[(indicators == 1).argmax(axis=1)], none, MISSING],
        UNCLEAR,
    )


def indicators_of(codes: Array, one_hot: OneHot, *, blank: bool) -> dict[str, Ints]:
    """Each column's 0 or 1. A missing answer is -1 in all of them if `blank`, and else 0.

    In the place of a code, a row may have 1 for each of several categories.
    """
    marks = codes == 1 if codes.ndim == 2 else codes[:, None] == np.arange(len(one_hot))
    gaps = codes == MISSING if blank and codes.ndim == 1 else False
    return {name: np.where(gaps, MISSING, marks[:, at]) for at, name in enumerate(one_hot) if name}
