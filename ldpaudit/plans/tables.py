"""The tables that go into and come out of a plan's methods.

The first half takes a user's records in, and writes randomised values back in the table's own types
and spellings, so that their model reads them as before. The second half reads the responses that a
server has collected. It refuses a table whose columns could be matched to the wrong parts.
"""

import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ldpaudit.domains import indicators_of
from ldpaudit.errors import InputError, listing
from ldpaudit.numerics import Bools, Floats, Ints
from ldpaudit.plans.columns import Column, try_read

BIT = Column(categories=(0, 1))


def _needed(frame: pd.DataFrame, columns: Mapping[str, Column]) -> list[str]:
    """The table's columns that the plan reads."""
    return [source for name in columns for source in columns[name].sources(name, frame.columns)]


def as_frame(table: Any, columns: Mapping[str, Column]) -> pd.DataFrame:
    """Turn a table or a list of records into a DataFrame that has every column that is read."""
    frame = table.to_pandas() if hasattr(table, "to_pandas") else table
    if isinstance(frame, list) and all(hasattr(record, "keys") for record in frame):
        records, frame = frame, pd.DataFrame(frame, dtype=object)
        needed = _needed(frame, columns)
        for position, record in enumerate(records):
            if absent := [name for name in needed if name not in record]:
                fault = f"The record at position {position} has no {listing(absent)}"
                raise InputError(f"{fault}. Give every column, None if unanswered.")
        frame = frame if records else frame.reindex(columns=needed)
    if not isinstance(frame, pd.DataFrame):
        raise InputError(f"The rows are a {type(table).__name__}. Give a table or list of records.")
    if wrong := [name for name in _needed(frame, columns) if list(frame.columns).count(name) != 1]:
        raise InputError(f"The plan reads {listing(wrong)}. Give a table with one such column.")
    return frame


def typed(column: Column, values: Sequence[Any]) -> pd.Series:
    """Give values from a plan the dtype in which the model gets them."""
    is_whole = column.integer and None not in values
    dtype = None if column.range is None else int if is_whole else float
    return pd.Series([np.nan if value is None else value for value in values], dtype=dtype)


def model_inputs(name: str, column: Column, answers: pd.Series) -> dict[str, pd.Series]:
    """Write a column's answers as the model's inputs: itself, or a one-hot answer's indicators.

    A missing answer is 0 in every indicator, or NaN where all zeros stand for the dropped category.
    """
    if not column.one_hot:
        return {name: answers}
    indicators = indicators_of(column.read(answers), column.one_hot, blank=None in column.one_hot)
    return {key: pd.Series(bits).where(bits >= 0) for key, bits in indicators.items()}


def set_indicators(frame: pd.DataFrame, name: str, indicators: Mapping[str, pd.Series]) -> None:
    """Put randomised indicators into the table, in the types that it has for them.

    The answer's own column, if there is one, is removed, because it holds the true value.
    """
    for column, bits in indicators.items():
        if column in frame:
            spelled = spelled_like(frame[column], BIT, BIT.read(bits))
            is_cast = frame[column].dtype.kind in "biuf" and not bits.hasnans
            frame[column] = (bits.astype(frame[column].dtype) if is_cast else spelled).array
        else:
            frame.insert(list(frame).index(name), column, bits.array)
    if name in frame:
        del frame[name]


def spelled_like(original: pd.Series, column: Column, codes: Ints) -> pd.Series:
    """Write category codes with the spellings that the original column uses, and its dtype."""
    dtype = original.dtype
    is_categorical = isinstance(dtype, pd.CategoricalDtype)
    seen = list(dtype.categories if is_categorical else original.dropna().unique())
    spellings = dict(zip(try_read(seen, column.categories)[0], seen, strict=True))
    pool = [spellings.get(code, value) for code, value in enumerate(column.categories or ())]
    if is_categorical:
        new = [value for code, value in enumerate(pool) if code not in spellings and code in codes]
        dtype = pd.CategoricalDtype([*dtype.categories, *new], dtype.ordered) if new else dtype
    values = pd.Series([*pool, np.nan], dtype=object).take(codes)
    return values.astype(dtype) if is_categorical else values.infer_objects()


def response_columns(parts: int, private: Collection[str]) -> list[str]:
    """Name the column of each part's response: `response_0`, `response_1` and so on.

    A name that a private column has gets a suffix, as pandas gives a repeated header.
    """

    def unused(name: str) -> str:
        names = (f"{name}.{n}" if n else name for n in itertools.count())
        return next(numbered for numbered in names if numbered not in private)

    return [unused(f"response_{part}") for part in range(parts)]


def read_responses(
    responses: Any, sizes: Sequence[int], private: Collection[str]
) -> tuple[Ints, pd.Index]:
    """Read and check responses. Return them by row and part, with the rows' index.

    Part N has `sizes[N]` possible responses.
    """
    table = _as_table(responses)
    if table.shape == (0, 0):
        return np.empty((0, len(sizes)), dtype=np.intp), table.index
    table = table.iloc[:, _positions(list(table.columns), len(sizes), private)]
    numbers = np.column_stack([numbers_in(cells) for _, cells in table.items()])
    if (wrong := never_sent(numbers, sizes)).any():
        row, part = np.argwhere(wrong)[0].tolist()
        raise InputError(
            f"These are not responses to this plan: the row with index "
            f"{table.index[[row]].tolist()[0]!r} has {table.iloc[[row], part].tolist()[0]!r:.40} "
            f"for response_{part}, which is a whole number from 0 to {sizes[part] - 1}. Correct or "
            f"drop the {wrong.any(axis=1).sum():,} such row(s), or use the plan that sent them."
        )
    return numbers.astype(np.intp), table.index


def never_sent(numbers: Floats, sizes: Any) -> Bools:
    """Mark the numbers that are no response, where so many responses are possible."""
    return ~((numbers >= 0) & (numbers < sizes) & (numbers == np.floor(numbers)))


def check_same_order(questions: Any, rows: Any, noun: str = "questions") -> None:
    """Refuse pandas objects whose labels say that pairing them by position would mix people up."""
    if isinstance(questions, pd.Series) and isinstance(rows, pd.Series | pd.DataFrame):
        first, second = questions.index, rows.index
        if not first.equals(second) and set(first) == set(second):
            raise InputError(
                f"The {noun} have the same index as the rows, in another order. They are paired "
                f"by position, so sort both alike, or give the {noun} as a list."
            )


def _as_table(responses: Any) -> pd.DataFrame:
    """Turn responses in any tabular form into a DataFrame."""
    data = responses.to_pandas() if hasattr(responses, "to_pandas") else responses
    try:
        if isinstance(data, pd.Series) and any(map(pd.api.types.is_list_like, data.iloc[:1])):
            return pd.DataFrame(data.tolist(), data.index)  # Each cell is what one client sent.
        is_tabular = isinstance(data, pd.DataFrame | pd.Series | np.ndarray | Mapping | list)
        return pd.DataFrame(data if is_tabular else np.asarray(data))
    except (TypeError, ValueError):
        fault = f"The responses, a {type(responses).__name__}, do not form a table"
        raise InputError(f"{fault}. Give a row per person and a column per part.") from None


def _positions(columns: list[Any], parts: int, private: Collection[str]) -> list[int]:
    """Find each part's column by name, or take them in order if none has a response's name."""
    names = [str(column).strip().lower() for column in columns]
    wanted = response_columns(parts, private)
    if not set(wanted) <= set(names):
        wanted, private = response_columns(parts, ()), ()
    named = [n for n in names if n in wanted or re.fullmatch(r"response_\d+", n)]
    if named := [name for name in named if name not in private]:
        if sorted(named) != sorted(wanted):
            raise InputError(
                f"The table has {listing(named)}, and this plan sends {listing(wanted)}. Give one "
                "column for each part, numbered from 0, or use the plan that sent them."
            )
        return [names.index(name) for name in wanted]
    # Names such as r0, r1, r10, r11, r2 say that the columns are not in the order of the parts.
    numbered = [match for name in names if (match := re.fullmatch(r"(\D*)(\d+)\D*", name))]
    order = [int(match[2]) for match in numbered if match[1] == numbered[0][1]]
    if len(names) != parts or (len(order) == parts and order != sorted(order)):
        raise InputError(
            f"These are not responses to this plan: the column(s) {listing(columns)} do not match "
            f"its {parts} part(s). Give a row for each person, with the columns {listing(wanted)}."
        )
    return list(range(parts))


def numbers_in(cells: pd.Series) -> Any:
    """Read numbers or their text. Anything else, even a boolean or a date, gives NaN."""
    if cells.dtype.kind not in "iuf":
        cells = pd.to_numeric(cells.astype(str), errors="coerce")
    return cells.to_numpy(dtype=float, na_value=np.nan)
