"""The keys of `[data]`: how to read the tables, and what is in them."""

import codecs
from functools import partial
from itertools import pairwise
from typing import Annotated, Any, Literal

import pandas as pd
import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, StrictStr, field_validator

from ldpaudit.domains import Categorical
from ldpaudit.schema import options
from ldpaudit.schema.options import Count, Groups, Number, OneOrMore, Options, key, require


def _one_character(separator: str) -> str:
    separator = "\t" if separator in ("tab", "\\t") else separator
    if separator not in _SEPARATORS:
        raise ValueError('this is not a separator. Give one character, such as ";", or "tab".')
    return separator


def _known_encoding(encoding: str) -> str:
    try:
        "a".encode(codecs.lookup(encoding).name)
    except (LookupError, ValueError):
        raise ValueError('unknown encoding. Give one such as "utf-8" or "cp1252".') from None
    return encoding


_Separator = Annotated[str, AfterValidator(_one_character)]
_Encoding = Annotated[str, AfterValidator(_known_encoding)]
_Position = Annotated[pydantic.StrictInt, Field(ge=1)]
_SEPARATORS = set(map(chr, range(128))) - set('"\r\n\0')
_Thousands = Literal[".", ",", " ", "'", ""]
_detected = partial(key, None, unset="detected")


class ReadOptions(Options):
    """How to read a table's file. Each key that is left out is worked out from the file.

    `header_row` counts empty lines too. `columns` names those of a 2-D array, or of a CSV file or
    sheet with no header. With `header_row`, it replaces the names in that row.
    """

    separator: _Separator | None = _detected('One character between cells, or `"tab"`.')
    decimal: Literal[".", ","] | None = _detected('The decimal mark: `"."` or `","`.')
    thousands: _Thousands | None = _detected('The mark between thousands, or `""` for none.')
    encoding: _Encoding | None = _detected('A text encoding, such as `"cp1251"`.')
    header_row: _Position | None = _detected("The header's line or row, counted from 1.")
    sheet: StrictStr | _Position | None = _detected("A sheet's name, or its number from 1.")
    columns: tuple[str, ...] | None = key(None, "Column names, for a file with no header.")

    @field_validator("thousands")
    @classmethod
    def _not_the_decimal_mark(cls, mark: str | None, info: pydantic.ValidationInfo) -> str | None:
        if mark is not None and mark == info.data.get("decimal"):
            raise ValueError("this is also the decimal mark. Give two different marks.")
        return mark


class SplitColumn(Options):
    """Which values of one column mark the test rows, and which the training rows."""

    column: str = key(..., "The column that marks each row.")
    test: OneOrMore[Any] = key(("test",), "Its values for the test rows.")
    train: OneOrMore[Any] | None = key(None, "Its values for the training rows.")


_Categories = Annotated[tuple[Any, ...], BeforeValidator(lambda v: Categorical(v).categories)]


class AlreadyRandomised(Options):
    """How a test column was collected by randomized response."""

    epsilon: Annotated[Number, Field(ge=0.01)] = key(..., "The ε at which it was collected.")
    categories: _Categories | None = key(None, "Every answer that the mechanism could give.")


def _already_randomised(value: Any) -> Any:
    """Take a bare number for the column's `epsilon`."""
    keys = value if isinstance(value, dict) else {"epsilon": value}
    return value if isinstance(value, AlreadyRandomised) else AlreadyRandomised(**keys)


def _split(value: Any) -> Any:
    """Take a bare name for the split's `column`."""
    keys = {"column": value} if isinstance(value, str) else value
    return SplitColumn(**keys) if isinstance(keys, dict) else keys


def _single_classes(label_map: dict[Any, Any]) -> dict[Any, Any]:
    if not all(map(pd.api.types.is_scalar, label_map.values())):
        raise ValueError(f"{label_map!r} is not valid. Give one class for each label.")
    return label_map


def _rising(edges: tuple[float, ...]) -> tuple[float, ...]:
    if any(low >= high for low, high in pairwise(edges)):
        raise ValueError(f"{list(edges)} is not valid. Give the edges in rising order.")
    return edges


def _height_and_width(size: Any) -> Any:
    sides = tuple(size) if isinstance(size, list | tuple) else (size, size)
    if len(sides) != 2 or not all(type(side) is int and side > 0 for side in sides):
        raise ValueError(f"{size!r} is not valid. Give a number of pixels, or [height, width].")
    return sides


_NAMES_WEIGHTS = require(
    lambda name: isinstance(name, str | None),
    "this is not a column's name. Put the weights in a column of the test table, and name it.",
)
_NAMES_PEOPLE = require(
    lambda name: name is None or name is False or (isinstance(name, str) and name),
    "this is not a column's name. Name who each row is about, or give false for independent rows.",
)
_EPSILON_OR_TABLE = BeforeValidator(_already_randomised, float | AlreadyRandomised)
_COLUMN_OR_TABLE = BeforeValidator(_split, str | SplitColumn)
_SIDE_OR_SIDES = BeforeValidator(_height_and_width, Count | tuple[Count, Count])


class TableOptions(ReadOptions):
    """What the tables hold: the label, the groups, the people and the model's inputs.

    `person = false` says that the rows are independent. An entry of `already_randomised` is an ε,
    as in `{ sex = 1.0 }`, or a table of `epsilon` and `categories`. `split` is a column whose
    values are "test" and "train", or a table of `column`, `test` and `train`.
    """

    label: str = key(..., "The column of true labels.")
    positive: Any = key(None, "The class that counts as being selected.")
    groups: Groups = key((), 'Columns and crossings: `["sex", "race", ["sex", "race"]]`.')
    bands: dict[str, Annotated[OneOrMore[Number], AfterValidator(_rising)]] = key(
        {}, "Where to cut numeric group columns: `{ age = [40, 65] }`."
    )
    weights: Annotated[str | None, _NAMES_WEIGHTS] = key(
        None, "The column of the test rows' [sampling weights](gate.md#weights)."
    )
    person: Annotated[str | Literal[False] | None, _NAMES_PEOPLE] = key(
        None, "The column of [who each row is about](data.md#people-with-several-rows), or `false`."
    )
    already_randomised: dict[str, Annotated[AlreadyRandomised, _EPSILON_OR_TABLE]] = key(
        {}, "The ε of each [already randomised](data.md#already-randomised) test column."
    )
    features: OneOrMore[str] | None = key(None, "The inputs in order, if the model names none.")
    label_map: Annotated[dict[Any, Any], AfterValidator(_single_classes)] = key(
        {}, 'The model\'s class for each label: `{ ">50K" = 1, "<=50K" = 0 }`.'
    )
    expected_accuracy: Annotated[Number, Field(ge=0, le=1)] | None = key(
        None, "The test accuracy that you measured, [as a check](data.md#expected-accuracy)."
    )
    drop_unlabelled: bool = key(False, "Leave out rows with no label, instead of refusing them.")
    split: Annotated[SplitColumn | None, _COLUMN_OR_TABLE] = key(
        None, "The column that [splits](data.md#labels-and-rows) `test` into test and train rows."
    )
    min_group_size: Count = key(30, "Smaller groups are [advisory](gate.md#advisory-groups).")
    images: str | None = key(None, "The column of the model's [image files](data.md#image-files).")
    image_size: Annotated[tuple[int, int], _SIDE_OR_SIDES] | None = key(
        None, "A side in pixels, or `[height, width]`, to resize images to.", unset="as stored"
    )
    image_channels: Literal[1, 3] | None = key(None, "3 for colour, 1 for grey.", unset="3")


class DecisionOptions(Options):
    """How the model's output becomes an answer. In a config, this is part of `[model]`."""

    threshold: options.Probability | None = key(
        None, "The [least probability](models.md#thresholds) at which the answer is `positive`."
    )


class DataOptions(DecisionOptions, TableOptions):
    """All that is needed to attach a model to its tables."""
