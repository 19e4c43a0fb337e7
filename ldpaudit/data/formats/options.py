"""The keys that settle how a table is read."""

import codecs
from typing import Annotated, Literal

from pydantic import Field, StrictInt, StrictStr, ValidationInfo, field_validator

from ldpaudit.options import Options

_Position = Annotated[StrictInt, Field(ge=1)]


class ReadOptions(Options):
    """Each key that is left out is worked out from the file."""

    separator: str | None = None
    decimal: Literal[".", ","] | None = None
    thousands: Literal[".", ",", " ", "'", ""] | None = None
    encoding: str | None = None
    header_row: _Position | None = None
    sheet: StrictStr | _Position | None = None
    columns: tuple[str, ...] | None = None

    @field_validator("separator")
    @classmethod
    def _one_character(cls, separator: str | None) -> str | None:
        separator = "\t" if separator in ("tab", "\\t") else separator
        if separator is not None and not (
            len(separator) == 1 and separator.isascii() and separator not in '"\r\n\0'
        ):
            raise ValueError('this is not a separator. Give one character, such as ";", or "tab".')
        return separator

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, encoding: str | None) -> str | None:
        try:
            if encoding is not None:
                "a".encode(codecs.lookup(encoding).name)
        except (LookupError, ValueError):
            raise ValueError('unknown encoding. Give one such as "utf-8" or "cp1252".') from None
        return encoding

    @field_validator("thousands")
    @classmethod
    def _not_the_decimal_mark(cls, thousands: str | None, given: ValidationInfo) -> str | None:
        if thousands is not None and thousands == given.data.get("decimal"):
            raise ValueError("this is also the decimal mark. Give two different marks.")
        return thousands
