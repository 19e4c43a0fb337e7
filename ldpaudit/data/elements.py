"""Arrays as table columns: one column per element, in row-major order."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

Shape = tuple[int, ...]

_LEAST_PIXELS = 256


def element_names(name: str, shape: Shape) -> list[str]:
    """`x[0,0]`, `x[0,1]` and so on. An array with one value per row keeps its own name."""
    if math.prod(shape) == 1:
        return [name]
    return [f"{name}[{','.join(map(str, index))}]" for index in np.ndindex(shape)]


@dataclass(frozen=True)
class Layout:
    """Which columns make up which array. It is empty for a table that did not come from arrays."""

    shapes: Mapping[str, Shape] = field(default_factory=dict)
    """The shape of one row of each array."""

    def __bool__(self) -> bool:
        return bool(self.shapes)

    @cached_property
    def wide(self) -> dict[str, list[str]]:
        """The columns of each array that has several elements."""
        several = {name: shape for name, shape in self.shapes.items() if math.prod(shape) > 1}
        return {name: element_names(name, shape) for name, shape in several.items()}

    @cached_property
    def pixels(self) -> frozenset[str]:
        """The columns of the arrays that are images: large, and with several axes to a row."""
        images = [n for n, s in self.shapes.items() if len(s) > 1 and math.prod(s) >= _LEAST_PIXELS]
        return frozenset(self.columns(images))

    @cached_property
    def _owners(self) -> dict[str, str]:
        return {column: name for name, columns in self.wide.items() for column in columns}

    def columns(self, names: Iterable[str]) -> list[str]:
        return [column for name in names for column in self.wide.get(name, [name])]

    def gather(self, columns: Iterable[str]) -> dict[str, list[str]]:
        """The columns under the names that the user knows them by."""
        found: dict[str, list[str]] = {}
        for column in columns:
            found.setdefault(self._owners.get(column, column), []).append(column)
        return found

    def only(self, names: Iterable[str]) -> "Layout":
        """The layout of some of the arrays, in the order given."""
        return Layout({name: self.shapes[name] for name in names if name in self.shapes})
