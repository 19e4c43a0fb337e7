"""The keys of `[data]`: how to read the tables, and what is in them."""

import codecs
from functools import partial
from itertools import pairwise
from typing import Annotated, Any, Literal

import pandas as pd
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    StrictInt,
    StrictStr,
    ValidationInfo,
    field_validator,
)

from ldpaudit.mechanisms import Categorical
from ldpaudit.schema.options import Count, Groups, Number, OneOrMore, Options, key

_Position = Annotated[StrictInt, Field(ge=1)]
_detected = partial(key, None, unset="detected")


class ReadOptions(Options):
    """Each key that is left out is worked out from the file."""

    separator: str | None = _detected('One character between cells, or `"tab"`.')
    decimal: Literal[".", ","] | None = _detected('The decimal mark: `"."` or `","`.')
    thousands: Literal[".", ",", " ", "'", ""] | None = _detected(
        """The mark between thousands: `","`, `"."`, `" "`, `"'"`, or `""` for none."""
    )
    encoding: str | None = _detected('Python\'s name for a text encoding, such as `"cp1251"`.')
    header_row: _Position | None = _detected(
        "The header's line, or its row in a sheet, counted from 1 with empty ones included."
    )
    sheet: StrictStr | _Position | None = _detected("A sheet's name, or its number from 1.")
    columns: tuple[str, ...] | None = key(
        None,
        "Names for a 2-D array, or for a CSV file or sheet with no header. With `header_row`, "
        "they replace that row's names.",
    )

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


class Split(Options):
    """Which values of one column mark the test rows, and which the training rows."""

    column: str = key(..., "The column that marks each row.")
    test: OneOrMore[Any] = key(("test",), "Its values for the test rows.")
    train: OneOrMore[Any] | None = key(None, "Its values for the training rows.")


def _categories(given: Any) -> Any:
    return None if given is None else Categorical(given).categories


class AlreadyRandomised(Options):
    """How a test column was collected by randomized response."""

    epsilon: Annotated[Number, Field(ge=0.01)] = key(..., "The ε at which it was collected.")
    categories: Annotated[tuple[Any, ...] | None, BeforeValidator(_categories)] = key(
        None, "Every answer that the mechanism could give."
    )


def _already_randomised(given: Any) -> Any:
    if isinstance(given, AlreadyRandomised):
        return given
    return AlreadyRandomised(**(given if isinstance(given, dict) else {"epsilon": given}))


_AlreadyRandomised = Annotated[
    AlreadyRandomised,
    BeforeValidator(_already_randomised, json_schema_input_type=float | AlreadyRandomised),
]


def _column_of_weights(given: Any) -> Any:
    if not isinstance(given, str | None):
        raise ValueError(
            "this is not a column's name. Put the weights in a column of the test table, and give "
            "its name."
        )
    return given


def _column_of_people(given: Any) -> Any:
    if not (given is None or given is False or (isinstance(given, str) and given)):
        raise ValueError(
            "this is not a column's name. Name the column that says who each row is about, or "
            "give false if the rows are independent."
        )
    return given


def _single_classes(label_map: dict[Any, Any]) -> dict[Any, Any]:
    if not all(map(pd.api.types.is_scalar, label_map.values())):
        raise ValueError(f"{label_map!r} is not valid. Give one class for each label.")
    return label_map


def _rising(edges: tuple[float, ...]) -> tuple[float, ...]:
    if any(low >= high for low, high in pairwise(edges)):
        raise ValueError(f"{list(edges)} is not valid. Give the edges in rising order.")
    return edges


def _split(given: Any) -> Any:
    given = {"column": given} if isinstance(given, str) else given
    return Split(**given) if isinstance(given, dict) else given


def _height_and_width(given: Any) -> Any:
    sides = tuple(given) if isinstance(given, list | tuple) else (given, given)
    if len(sides) != 2 or not all(type(side) is int and side > 0 for side in sides):
        raise ValueError(f"{given!r} is not valid. Give a number of pixels, or [height, width].")
    return sides


_ImageSize = Annotated[
    tuple[int, int],
    BeforeValidator(_height_and_width, json_schema_input_type=Count | tuple[Count, Count]),
]


class DataOptions(ReadOptions):
    label: str = key(..., "The column of true labels.")
    positive: Any = key(
        None, "The class that counts as being selected; needed for selection rates and recall."
    )
    groups: Groups = key((), 'Columns and crossings: `["sex", "race", ["sex", "race"]]`.')
    bands: dict[str, Annotated[OneOrMore[Number], AfterValidator(_rising)]] = key(
        {}, "For each numeric group column, the edges at which to cut it: `{ age = [40, 65] }`."
    )
    weights: Annotated[str | None, BeforeValidator(_column_of_weights)] = key(
        None,
        "The column of the test rows' [sampling weights](gate.md#weights).",
        unset="all alike",
    )
    person: Annotated[str | Literal[False] | None, BeforeValidator(_column_of_people)] = key(
        None,
        "The column that says [who each row is about](data.md#people-with-several-rows), or "
        "`false` if the rows are independent.",
        unset="independent, unless an identifier repeats",
    )
    already_randomised: dict[str, _AlreadyRandomised] = key(
        {},
        "The test columns that were [collected by randomized "
        "response](data.md#already-randomised), each with its ε, as in `{ sex = 1.0 }`, or with "
        "its `epsilon` and `categories`.",
    )
    features: OneOrMore[str] | None = key(
        None,
        "The model's inputs in order, where it does not name them.",
        unset="see [Models](models.md)",
    )
    label_map: Annotated[dict[Any, Any], AfterValidator(_single_classes)] = key(
        {},
        "The model's class for each label that is spelled another way: "
        '`{ ">50K" = 1, "<=50K" = 0 }`.',
    )
    expected_accuracy: Annotated[Number, Field(ge=0, le=1)] | None = key(
        None,
        "The accuracy that you measured on the test rows. [Any other](data.md#expected-accuracy) "
        "is an error.",
    )
    drop_unlabelled: bool = key(
        False, "Leave out, and count, the rows with no label. Otherwise they are an error."
    )
    split: Annotated[Split | None, BeforeValidator(_split, json_schema_input_type=str | Split)] = (
        key(
            None,
            'The column that [splits](data.md#labels-and-rows) `test` into "test" and "train" '
            "rows; or that `column` with its values for `test` and `train`.",
        )
    )
    min_group_size: Count = key(
        30,
        "Smaller groups are [advisory](gate.md#advisory-groups), and get no figures of their own. "
        "Those of under ten people are pooled, whatever this is.",
    )
    images: str | None = key(
        None, "The column of [image files](data.md#image-files) that are the model's input."
    )
    image_size: _ImageSize | None = key(
        None, "A side in pixels, or `[height, width]`, to resize the images to.", unset="as stored"
    )
    image_channels: Literal[1, 3] | None = key(None, "3 for colour, 1 for grey.", unset="3")
