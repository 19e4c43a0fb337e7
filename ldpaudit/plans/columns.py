"""A plan's columns, and the rules by which a record's values are read.

The exported clients follow the same rules, so that an audit and a device put a value in the same
cell.

- A numeric column takes a number, a boolean, or the text of either, with a decimal point and no
  thousands marks. A value outside the range is compared as it is.
- A categorical column takes the category that is exactly the same. Failing that, it takes the one
  that differs only in letter case, Unicode form (NFKC) or outer spaces, and then the one that is
  the same number, with true as 1 and false as 0. A date is read as its text.
- A blank, a null, NaN and the text "NaN" are missing, unless they are a category.
- Anything else is refused, not guessed at: "76,705.00", "N/A", an unknown category, or a value
  that fits two. The error names the column and never the value.

A record must have every column, since an absent key is usually a typing mistake. A one-hot answer
is read under its name, unless the table has its indicator columns.
"""

import math
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from datetime import date
from decimal import Decimal
from functools import cached_property
from numbers import Real
from typing import Annotated, Any, Self

import numpy as np
import pandas as pd
import pydantic
from pydantic import Field, StrictBool, StrictInt, StrictStr

from ldpaudit import domains
from ldpaudit.domains import MISSING, UNCLEAR, Categorical, Domain, Numeric
from ldpaudit.errors import InputError
from ldpaudit.numerics import Array, Bools

Number = Annotated[float, Field(strict=True)]
Value = StrictStr | StrictBool | StrictInt | Number

_NUMBER = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)(E[+-]?[0-9]+)?")
_RAISED_OR_LOWERED = re.compile("[\xb2\xb3\xb9\u2070-\u209f]")  # NFKC would make 102 of 10².
_SPACES = " \t\n\v\f\r\x85\u1680\u2028\u2029"  # NFKC turns the others into " ".
_BOOLEANS = {"TRUE": 1.0, "FALSE": 0.0}


class Frozen(pydantic.BaseModel):
    """The base of a plan's records. An unknown key could change a client, so it is refused."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


def _folded(text: str) -> str:
    """Normalise text for comparison, by dropping its letter case, Unicode form and outer spaces.

    JavaScript has no `casefold`. Lower case and then upper case is the same in both languages, and
    joins the same letters, such as ß and ss. It would also join the dotless i with i, so that
    letter is left alone.
    """
    pieces = unicodedata.normalize("NFKC", text).strip(_SPACES).split("\u0131")
    return "\u0131".join(piece.lower().upper() for piece in pieces)


def read_number(value: Any) -> float:
    """Read a number, a boolean or the text of either as a float. Anything else gives NaN."""
    if isinstance(value, str):
        text = _folded(value)
        is_plain = _NUMBER.fullmatch(text) and not _RAISED_OR_LOWERED.search(value)
        return float(text) if is_plain else _BOOLEANS.get(text, math.nan)
    if isinstance(value, int) and value.bit_length() > 1023:
        return math.inf if value > 0 else -math.inf
    is_number = isinstance(value, Real | Decimal | np.bool_)
    return float(value) if is_number and not isinstance(value, np.timedelta64) else math.nan


def _is_missing(value: Any) -> bool:
    if isinstance(value, str):
        return _folded(value) in ("", "NAN")
    is_nan = isinstance(value, Real | Decimal | np.datetime64) and value != value
    return bool(is_nan) or value is None or value is pd.NA or value is pd.NaT


def _keys(value: Any) -> Iterator[tuple[str, Any]]:
    """Yield the forms in which a value is compared with categories, starting with the strictest."""
    if isinstance(value, np.datetime64) and value == value:
        value = value.astype("datetime64[us]").item()
    if isinstance(value, pd.Interval | date) and value is not pd.NaT:
        value = str(value).removesuffix(" 00:00:00")
    if isinstance(value, str):
        yield "exact", value
        if text := _folded(value):
            yield "folded", text
    if not math.isnan(number := read_number(value)):
        if not isinstance(value, str):
            yield "exact", number
        yield "number", number


def read_categories(values: Iterable[Any], categories: Sequence[Any]) -> list[int]:
    """Find each value's position among the categories.

    A missing value gives `MISSING`, and one that matches no category or several gives `UNCLEAR`.
    """
    positions: dict[tuple[str, Any], int] = {}
    for position, category in enumerate(categories):
        for key in _keys(category):
            positions[key] = UNCLEAR if key in positions else position

    def position_of(value: Any) -> int:
        for form, key in _keys(value):
            if form == "number" and ("exact", key) in positions:  # 1 comes before "1" and "01".
                return positions["exact", key]
            if (form, key) in positions:
                return positions[form, key]
        return MISSING if _is_missing(value) else UNCLEAR

    return list(map(position_of, values))


def try_read(values: Any, categories: Sequence[Any] | None) -> tuple[Array, Bools]:
    """Read a column as a client would, and mark the values that a client would refuse.

    With no `categories` the values are read as floats, and otherwise as positions. A missing or
    refused value is NaN or -1.
    """
    cells = pd.Series(values, dtype=getattr(values, "dtype", object))
    if categories is not None:
        codes = np.array(read_categories(cells, categories), dtype=np.intp)
        return np.maximum(codes, MISSING), codes == UNCLEAR
    refused = np.zeros(len(cells), dtype=bool)
    if cells.dtype.kind in "biuf":
        return cells.to_numpy(dtype=float, na_value=np.nan), refused
    numbers = np.array([read_number(cell) for cell in cells], dtype=float)
    refused[np.isnan(numbers)] = [not _is_missing(cell) for cell in cells[np.isnan(numbers)]]
    return numbers, refused


def _refuse(refused: Bools, name: str, wanted: str) -> None:
    """Raise if any value was refused. The error omits the value, since errors get logged."""
    if refused.any():
        raise InputError(
            f"The value of {name!r} cannot be read in {refused.sum():,} row(s), first at position "
            f"{refused.argmax()}. Give {wanted}, or a blank."
        )


class Column(Frozen):
    """A private column's domain: `range` or `categories`."""

    range: tuple[Number, Number] | None = None
    integer: StrictBool = False
    """Whether the model gets whole numbers."""
    categories: tuple[Value, ...] | None = None
    one_hot: tuple[Annotated[StrictStr, Field(min_length=1)] | None, ...] | None = None
    """Where the model takes indicators: each category's column, or null for one that was dropped.
    A client ignores it."""

    @classmethod
    def of(cls, domain: Domain) -> Self:
        """Keep the parts of an audit's domain that a plan needs."""
        if isinstance(domain, Numeric):
            return cls(range=(domain.low, domain.high), integer=bool(domain.integer))
        return cls(categories=domain.categories, one_hot=domain.one_hot)

    @property
    def domain(self) -> Domain:
        """The column as an audit declares it."""
        if self.range is not None:
            return Numeric(*self.range, integer=self.integer)
        return Categorical(self.categories or (), one_hot=self.one_hot)

    @property
    def indicators(self) -> list[str]:
        """The columns of `one_hot`, without the one that was dropped."""
        return list(filter(None, self.one_hot or ()))

    @cached_property
    def positions(self) -> dict[Value, int]:
        """Each category's position."""
        return {category: position for position, category in enumerate(self.categories or ())}

    @cached_property
    def codes(self) -> frozenset[int]:
        """The positions of all categories."""
        return frozenset(self.positions.values())

    @pydantic.model_validator(mode="after")
    def _is_one_domain(self) -> Self:
        if (self.range is None) == (self.categories is None) or (self.integer and not self.range):
            raise ValueError("a column has a `range`, perhaps with `integer`, or `categories`")
        if self.range and self.one_hot is not None:
            raise ValueError("`one_hot` needs `categories`")
        if (count := len(self.categories or ())) > (most := domains.MOST_CATEGORIES):
            raise ValueError(f"it has {count:,} categories, over the limit of {most:,}")
        if isinstance(domain := self.domain, Categorical):  # Making the domain also checks it.
            codes = read_categories(domain.categories, domain.categories)
            if twins := [c for i, c in enumerate(domain.categories) if codes[i] != i]:
                raise ValueError(f"a client could not tell the category {twins[0]!r} from another")
        return self

    def holds(self, value: Any) -> bool:
        """Whether a response's value lies in this domain."""
        if self.range is None:
            return value in self.positions
        low, high = self.range
        is_number = type(value) in (int, float)
        return is_number and low <= value <= high and not (self.integer and value % 1)

    def sources(self, name: str, present: Collection[Any]) -> list[str]:
        """The table's columns that hold this one: a one-hot answer's indicators, or `name`."""
        is_present = [column in present for column in self.indicators]
        has_indicators = any(is_present) and (all(is_present) or name not in present)
        return self.indicators if has_indicators else [name]

    def read_from(self, frame: pd.DataFrame, name: str) -> Array:
        """Like `read`, from the table's column of this name or from its indicators."""
        if self.sources(name, frame.columns) == [name]:
            return self.read(frame[name], name)
        bits, refused = zip(*(try_read(frame[c], None) for c in self.indicators), strict=True)
        codes = domains.codes_of(np.column_stack(bits), self.one_hot or ())
        wanted = "indicators of 0 and 1 that name one category"
        _refuse((codes == UNCLEAR) | np.any(refused, axis=0), name, wanted)
        return codes

    def read(self, values: Any, name: str = "the column") -> Array:
        """Read values as floats or positions, and refuse those that a client would refuse.

        A missing value is NaN or -1.
        """
        read, refused = try_read(values, self.categories)
        _refuse(refused, name, "one of its categories" if self.categories else "a plain number")
        return read


def columns_of(private: Mapping[str, Domain]) -> dict[str, Column]:
    """Turn an audit's domains into a plan's columns, and refuse any that a client cannot read."""
    columns = {}
    for name, domain in private.items():
        try:
            columns[name] = Column.of(domain)
        except pydantic.ValidationError as error:
            reason = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise InputError(f"No plan can read {name!r}: {reason}. Rename it.") from None
    return columns
