"""The keys that say what is in the tables."""

from itertools import pairwise
from typing import Annotated, Any, Literal

import pandas as pd
from pydantic import AfterValidator, BeforeValidator

from ldpaudit.data.formats.options import ReadOptions
from ldpaudit.data.selection import Split
from ldpaudit.options import Groups, GroupSize, Number, OneOrMore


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


class DataOptions(ReadOptions):
    label: str
    positive: Any = None
    groups: Groups = ()
    bands: dict[str, Annotated[OneOrMore[Number], AfterValidator(_rising)]] = {}  # noqa: RUF012
    features: OneOrMore[str] | None = None
    label_map: Annotated[dict[Any, Any], AfterValidator(_single_classes)] = {}  # noqa: RUF012
    drop_unlabelled: bool = False
    split: Annotated[Split | None, BeforeValidator(_split)] = None
    min_group_size: GroupSize = 30
    images: str | None = None
    image_size: Annotated[tuple[int, int], BeforeValidator(_height_and_width)] | None = None
    image_channels: Literal[1, 3] | None = None
