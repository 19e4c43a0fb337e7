"""Matching values by what they mean, since files turn 1 into 1.0 or "1"."""

import datetime
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from ldpaudit.arrays import Ints

MISSING = -1
UNKNOWN = -2

_INTERVAL = re.compile(r"([(\[])([^,]+),([^,]+)([)\]])")
_CLOSED: dict[str, Any] = {"(]": "right", "[)": "left", "[]": "both", "()": "neither"}
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([ T]\d\d:[\d:.+Z-]+)?")


def plain(value: Any) -> Any:
    """Python's own value for a numpy scalar."""
    if isinstance(value, np.datetime64):  # Its `item` may be a count of nanoseconds.
        return pd.Timestamp(value)
    return value.item() if isinstance(value, np.generic) else value


def as_text(value: Any) -> str:
    value = plain(value)
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


def folded(text: str) -> str:
    """Without letter case, stray spaces, full-width forms, or the way an accent is encoded."""
    return unicodedata.normalize("NFKC", " ".join(text.split())).casefold()


def meaning(value: Any) -> Hashable:
    """A key that is equal for 1, 1.0, "1" and True, and for "Male" and " male"."""
    value = plain(value)
    if not isinstance(value, str):
        return value
    text = folded(value)
    if text in ("true", "false"):
        return text == "true"
    for parse in (int, float):
        try:
            number = parse(text)
        except ValueError:
            continue
        if "_" not in text and (parse is int or math.isfinite(number)):
            return number
    return text


def parsed(value: Any) -> Hashable:
    """Like `meaning`, and equal too for an interval or a date and the text that it is saved as."""
    with suppress(ValueError):  # It only looks like one.
        if isinstance(value, datetime.date):
            return pd.Timestamp(value)
        if isinstance(value, str) and _ISO_DATE.fullmatch(value.strip()):
            return pd.Timestamp(value.strip())
        if isinstance(value, str) and (found := _INTERVAL.fullmatch(value.strip())):
            ends = [
                int(end) if end.strip(" -").isdigit() else float(end) for end in found.group(2, 3)
            ]
            return pd.Interval(ends[0], ends[1], _CLOSED[found[1] + found[4]])
    return meaning(value)


def as_category(value: Any) -> Any:
    """A domain holds text, numbers and booleans, so an interval or a date goes by its text."""
    return as_text(value) if isinstance(value, pd.Interval | datetime.date) else value


def match(values: Any, known: Sequence[Any]) -> Ints:
    """The position of each value in `known`, or `MISSING`, or `UNKNOWN`.

    An equal value wins. Meaning decides only where it points to one known value, so that "01"
    and "1" stay apart when both are known.
    """
    exact = {plain(value): position for position, value in enumerate(known)}
    by_meaning: dict[Hashable, int] = {}
    for position, value in enumerate(known):
        key = parsed(plain(value))
        by_meaning[key] = UNKNOWN if key in by_meaning else position
    codes, distinct = pd.factorize(np.asarray(values) if isinstance(values, list) else values)
    found = [exact.get(plain(v), by_meaning.get(parsed(plain(v)), UNKNOWN)) for v in distinct]
    return np.array([*found, MISSING], dtype=np.intp)[codes]


def meanings(known: Iterable[Any]) -> frozenset[Hashable]:
    return frozenset(parsed(plain(value)) for value in known)


def shares_in(column: pd.Series, lists: Iterable[frozenset[Hashable]]) -> list[float]:
    """The share of the cells that each list of `meanings` holds. The column is read only once."""
    codes, distinct = pd.factorize(column)
    counts: Counter[Hashable] = Counter()
    for value, count in zip(distinct, np.bincount(codes + 1)[1:].tolist(), strict=True):
        counts[parsed(plain(value))] += count
    present = frozenset(counts)
    return [sum(counts[key] for key in present & keys) / max(len(column), 1) for keys in lists]


def position_of(value: Any, known: Sequence[Any]) -> int:
    return int(match(np.array([value], dtype=object), known)[0])


def value_codes(column: pd.Series) -> Ints:
    """A number for each distinct cell of any kind, missing ones included."""
    try:
        return pd.factorize(column, use_na_sentinel=False)[0]
    except TypeError:  # Cells such as lists have no hash.
        return pd.factorize(column.map(repr))[0]


def distinct_values(column: Any) -> list[Any]:
    """The values that occur, numbers first and in order, without the missing ones."""
    values = [plain(value) for value in pd.factorize(column)[1]]
    return sorted(values, key=lambda v: (0, v) if isinstance(v, int | float) else (1, str(v)))
