"""The keys that settle how a table is read."""

import codecs
from typing import Annotated, Literal, Self

from pydantic import Field, StrictInt, StrictStr, field_validator, model_validator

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
            raise ValueError('give one character, such as "," or ";", or the word "tab"')
        return separator

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, encoding: str | None) -> str | None:
        try:
            if encoding is not None:
                "a".encode(codecs.lookup(encoding).name)
        except (LookupError, ValueError):
            raise ValueError('give a text encoding, such as "utf-8" or "cp1252"') from None
        return encoding

    @model_validator(mode="after")
    def _distinct_marks(self) -> Self:
        if self.decimal is not None and self.decimal == self.thousands:
            raise ValueError("decimal and thousands must be different marks")
        return self
