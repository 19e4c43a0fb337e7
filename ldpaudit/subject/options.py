"""The keys that say what is in the tables."""

from itertools import pairwise
from typing import Annotated, Any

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
