"""The ways in which a column's cells may have reached a model when it was trained."""

import datetime
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Number
from typing import Any

import numpy as np
import pandas as pd

from ldpaudit.data.columns import Vocabulary, is_missing_word, spread
from ldpaudit.data.tables import Table
from ldpaudit.data.values import as_text, meaning, parsed

TRIMMED, AS_TYPED, NUMBERS = "text without spaces around it", "text as typed", "numbers"
EMPTY_AS_TEXT = "text, even where a cell is empty"
# What `pandas.read_csv` takes for missing, in any column.
NOT_AVAILABLE = {"NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None"}


@dataclass(frozen=True)
class Conversion:
    of_text: Callable[[str], Any]
    as_typed: bool = False
    """Whether it starts from a file's cells with their spaces and marks."""
    empty: Any = np.nan
    dtype: str | None = None
    needs: type = object
    """What every cell must stand for."""

    def suits(self, kinds: set[type]) -> bool:
        return all(issubclass(kind, self.needs) for kind in kinds)


@dataclass(frozen=True)
class InputValues:
    """What a model's inputs take. Any other column is typed by its cells alone."""

    vocabularies: Mapping[str, Vocabulary] = field(default_factory=dict)
    conversions: Mapping[str, str] = field(default_factory=dict)
    types: Mapping[str, str] = field(default_factory=dict)
    """For columns that the model takes as the test table has them: how to type a file alike."""
    responsive: tuple[str, ...] = ()
    """The inputs that were seen to move the model's output, which need no second trial."""

    def __contains__(self, name: str) -> bool:
        return name in self.vocabularies or name in self.conversions or name in self.types


def _available(text: str) -> Any:
    return np.nan if text in NOT_AVAILABLE else text


def _number(text: str, then: Callable[[Any], Any] = lambda number: number) -> Any:
    if is_missing_word(text):
        return np.nan
    number = float(text) if text in ("inf", "+inf", "-inf") else meaning(text)
    return text if isinstance(number, str) else then(number)


def _whole(number: float) -> Any:
    return int(number) if float(number).is_integer() else number


def _truth(number: float) -> Any:
    return bool(number) if number in (0, 1) else number


def _parsed_as(kind: type, then: Callable[[Any], Any], text: str) -> Any:
    return then(value) if isinstance(value := parsed(text), kind) else _available(text)


def _zero_filled(width: int, text: str) -> str:
    return text.zfill(width) if text.isdigit() else text


WITH_MISSING_WORDS = {
    "text, with words such as NA as missing values": Conversion(_available),
    "text as typed, with words such as NA as missing values": Conversion(_available, as_typed=True),
}
LITERAL = {
    TRIMMED: Conversion(str.strip),
    AS_TYPED: Conversion(str, as_typed=True),
    EMPTY_AS_TEXT: Conversion(str.strip, empty=""),
    **WITH_MISSING_WORDS,
    NUMBERS: Conversion(_number, needs=Number),
    "intervals": Conversion(
        partial(_parsed_as, pd.Interval, lambda interval: interval), needs=pd.Interval
    ),
    "timestamps": Conversion(
        partial(_parsed_as, pd.Timestamp, lambda moment: moment), needs=pd.Timestamp
    ),
    "dates": Conversion(partial(_parsed_as, pd.Timestamp, pd.Timestamp.date), needs=pd.Timestamp),
}
"""What a reader can make of the cells."""
RESTORING = {
    "text after a space": Conversion(" {}".format),
    "quoted text after a space": Conversion(' "{}"'.format),
    "floats": Conversion(partial(_number, then=float), needs=Number),
    "integers": Conversion(partial(_number, then=_whole), dtype="object", needs=Number),
    "booleans": Conversion(partial(_number, then=_truth), needs=Number),
    "decimals written as text": Conversion(
        partial(_number, then=lambda n: str(float(n))), needs=Number
    ),
    "timestamps written as text": Conversion(
        partial(_parsed_as, pd.Timestamp, str), needs=pd.Timestamp
    ),
    "text in lower case": Conversion(str.lower),
    "text in upper case": Conversion(str.upper),
    "text in title case": Conversion(str.title),
    **{
        f"text filled with zeros to {width} digits": Conversion(
            partial(_zero_filled, width), needs=Number
        )
        for width in range(2, 6)
    },
}
"""What the cells may have been before a program saved them in its own way."""
CONVERSIONS = LITERAL | RESTORING


def kinds_of(cells: pd.Series) -> set[type]:
    """The types that the cells stand for, apart from the missing ones."""
    return {type(parsed(text)) for text in map(as_text, cells) if not is_missing_word(text)}


def converted_column(table: Table, name: str, conversion: str) -> pd.Series:
    way = CONVERSIONS[conversion]
    codes, cells = pd.factorize(table.as_typed(name) if way.as_typed else table.frame[name])
    values = [way.of_text(text) if text else way.empty for text in map(as_text, cells)]
    return spread([*values, way.empty] if (codes < 0).any() else values, codes, way.dtype)


def conversion_behind(column: pd.Series) -> str | None:
    """The conversion that gives another table's cells the type of this column, if there is one."""
    if pd.api.types.is_numeric_dtype(column):
        return NUMBERS
    if not len(values := column.dropna().unique()):
        return None
    if all(isinstance(value, str) for value in values):
        return TRIMMED if all(value == value.strip() for value in values) else AS_TYPED
    kinds = {pd.Interval: "intervals", datetime.datetime: "timestamps", datetime.date: "dates"}
    return next((name for kind, name in kinds.items() if isinstance(values[0], kind)), None)


def converted(table: Table, conversions: Mapping[str, str]) -> Table:
    columns = {
        name: converted_column(table, name, conversion).set_axis(table.frame.index)
        for name, conversion in conversions.items()
        if name in table.frame
    }
    if not columns:
        return table
    frame = table.frame.copy(deep=False)
    for name, column in columns.items():
        frame[name] = column
    return replace(table, frame=frame, converted=table.converted.union(columns))
