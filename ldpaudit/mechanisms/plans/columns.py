"""A plan's columns, and how a record's values are read. The exported clients read them alike."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from datetime import date
from decimal import Decimal
from functools import cached_property
from numbers import Real
from typing import Annotated, Any, Self

import numpy as np
import pandas as pd
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    StrictBool,
    StrictInt,
    StrictStr,
    ValidationError,
    model_validator,
)

from ldpaudit.arrays import Array
from ldpaudit.errors import InputError
from ldpaudit.mechanisms.domains import MOST_CATEGORIES, Categorical, Domain, Numeric
from ldpaudit.mechanisms.one_hot import MISSING, codes_of

Number = Annotated[float, Field(strict=True)]
Value = StrictStr | StrictBool | StrictInt | Number

_NUMBER = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?")
_SPACES = " \t\r\n"
_BOOLEANS = {"true": 1.0, "false": 0.0}


class Frozen(BaseModel):
    """A key that is not known could change what a client does, so it is refused."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


def read_number(value: Any) -> float:
    """NaN for all but a number, a boolean, or the text of either."""
    if isinstance(value, str):
        text = value.strip(_SPACES).lower()
        return float(text) if _NUMBER.fullmatch(text) else _BOOLEANS.get(text, math.nan)
    if isinstance(value, int) and value.bit_length() > 1023:
        return math.inf if value > 0 else -math.inf
    return float(value) if isinstance(value, Real | Decimal | np.bool_) else math.nan


def _read_numbers(cells: pd.Series) -> Array:
    if cells.dtype.kind in "biuf":
        return cells.to_numpy(dtype=float, na_value=np.nan)
    return np.array([read_number(cell) for cell in cells], dtype=float)


def read_categories(values: Sequence[Any], categories: Sequence[Any]) -> list[int]:
    """Each value's position, or -1: the same text, else the same once trimmed, else the first
    category that is the same number."""
    texts = [(c, i) for i, c in enumerate(categories) if isinstance(c, str)][::-1]
    exact, trimmed = dict(texts), {text.strip(_SPACES): i for text, i in texts}
    numbers = {read_number(c): i for i, c in reversed(list(enumerate(categories)))}

    def position(value: Any) -> int:
        number = read_number(value)
        by_number = -1 if math.isnan(number) else numbers.get(number, -1)
        if isinstance(value, str):
            return exact.get(value, trimmed.get(value.strip(_SPACES), by_number))
        return by_number

    return list(map(position, values))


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
        if isinstance(domain, Numeric):
            return cls(range=(domain.low, domain.high), integer=bool(domain.integer))
        return cls(categories=domain.categories, one_hot=domain.one_hot)

    @property
    def domain(self) -> Domain:
        if self.range is not None:
            return Numeric(*self.range, integer=self.integer)
        return Categorical(self.categories or (), one_hot=self.one_hot)

    @property
    def indicators(self) -> list[str]:
        return list(filter(None, self.one_hot or ()))

    @cached_property
    def positions(self) -> dict[Value, int]:
        return {category: position for position, category in enumerate(self.categories or ())}

    @cached_property
    def codes(self) -> frozenset[int]:
        """The positions of all categories."""
        return frozenset(self.positions.values())

    @model_validator(mode="after")
    def _is_one_domain(self) -> Self:
        if (self.range is None) == (self.categories is None) or (self.integer and not self.range):
            raise ValueError("a column has a `range`, perhaps with `integer`, or `categories`")
        if self.range and self.one_hot is not None:
            raise ValueError("`one_hot` needs `categories`")
        if (count := len(self.categories or ())) > MOST_CATEGORIES:
            raise ValueError(f"it has {count:,} categories, over the limit of {MOST_CATEGORIES:,}")
        domain = self.domain
        if isinstance(domain, Categorical):
            found = read_categories(domain.categories, domain.categories)
            if twins := [c for i, c in enumerate(domain.categories) if found[i] != i]:
                raise ValueError(f"a client could not tell the category {twins[0]!r} from another")
        return self

    def holds(self, value: Any) -> bool:
        if self.range is None:
            return value in self.positions
        low, high = self.range
        is_number = type(value) in (int, float)
        return is_number and low <= value <= high and not (self.integer and value % 1)

    def sources(self, name: str, present: Collection[Any]) -> list[str]:
        """A table holds a one-hot answer in its indicators or, without those, under its name."""
        has = [column in present for column in self.indicators]
        return self.indicators if any(has) and (all(has) or name not in present) else [name]

    def read_from(self, frame: pd.DataFrame, name: str) -> Array:
        """Like `read`. Indicators that name no single category are missing."""
        if self.sources(name, frame.columns) == [name]:
            return self.read(frame[name])
        cells = np.column_stack([_read_numbers(frame[column]) for column in self.indicators])
        return np.maximum(codes_of(cells, self.one_hot or ()), MISSING)

    def read(self, values: Any) -> Array:
        """Floats with NaN, or positions with -1, for what is missing or unknown."""
        cells = pd.Series(values, dtype=getattr(values, "dtype", object))
        if self.categories is None:
            return _read_numbers(cells)
        # A band or a date is known by its text.
        known = (
            str(c).removesuffix(" 00:00:00") if isinstance(c, pd.Interval | date) else c
            for c in cells
        )
        return np.array(read_categories(list(known), self.categories), dtype=np.intp)


def columns_of(domains: Mapping[str, Domain]) -> dict[str, Column]:
    found = {}
    for name, domain in domains.items():
        try:
            found[name] = Column.of(domain)
        except ValidationError as error:
            reason = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise InputError(f"No plan can read {name!r}: {reason}. Rename it.") from None
    return found
