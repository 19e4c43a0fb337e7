"""The decision tree that puts every record in one cell."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Discriminator, Field, StrictInt, StrictStr, Tag

from ldpaudit.arrays import Array, Bools, Ints
from ldpaudit.mechanisms.plans.columns import Column, Frozen, Number, Value

MOST_DEPTH = 48


class Leaf(Frozen):
    cell: Annotated[StrictInt, Field(ge=0)]
    """A row of `weights`. Several leaves may share one."""


class Split(Frozen):
    """A question about one column. With neither `at_most` nor `among`, any value answers yes."""

    column: StrictStr
    at_most: Number | None = None
    among: tuple[Value, ...] | None = None
    missing: Literal["yes", "no"]
    """The answer for a value that is missing."""
    yes: "Node"
    no: "Node"

    def codes(self, column: Column) -> frozenset[int]:
        """The positions of the categories that answer yes."""
        if self.among is None:
            return column.codes
        return frozenset(column.positions[category] for category in self.among)

    def answers(self, values: Array, column: Column) -> Bools:
        if column.categories is not None:
            missing, yes = values < 0, np.isin(values, list(self.codes(column)))
        else:
            missing = np.isnan(values)
            yes = values <= (math.inf if self.at_most is None else self.at_most)
        return np.where(missing, self.missing == "yes", yes)


def _kind(node: Any) -> str:
    return (
        "leaf" if isinstance(node, Leaf) or (isinstance(node, dict) and "cell" in node) else "split"
    )


Node = Annotated[
    Annotated[Leaf, Tag("leaf")] | Annotated[Split, Tag("split")], Discriminator(_kind)
]
Split.model_rebuild()


def find_cells(node: Node, values: Mapping[str, Array], columns: Mapping[str, Column]) -> Ints:
    """From values as `Column.read` gives them."""
    cells = np.empty(len(next(iter(values.values()))), dtype=np.intp)
    pending = [(node, np.arange(len(cells)))]
    while pending:
        node, rows = pending.pop()
        if isinstance(node, Leaf):
            cells[rows] = node.cell
        elif rows.size:
            yes = node.answers(values[node.column][rows], columns[node.column])
            pending += [(node.yes, rows[yes]), (node.no, rows[~yes])]
    return cells


@dataclass(frozen=True)
class Values:
    """The values of one column that reach a leaf."""

    above: float = -math.inf
    at_most: float = math.inf
    codes: frozenset[int] | None = None
    """The positions of the categories; None for a number."""
    missing: bool = True

    @property
    def any_present(self) -> bool:
        return self.above < self.at_most if self.codes is None else bool(self.codes)

    def parted(self, split: Split, column: Column) -> tuple["Values", "Values"]:
        yes = replace(self, missing=self.missing and split.missing == "yes")
        no = replace(self, missing=self.missing and split.missing == "no")
        if self.codes is not None:
            codes = split.codes(column)
            return replace(yes, codes=self.codes & codes), replace(no, codes=self.codes - codes)
        cut = math.inf if split.at_most is None else split.at_most
        return replace(yes, at_most=min(self.at_most, cut)), replace(no, above=max(self.above, cut))


def leaves(
    node: Node, columns: Mapping[str, Column], path: tuple[tuple[str, Values], ...] = ()
) -> Iterator[tuple[int, dict[str, Values]]]:
    """Each leaf's cell, and the values that reach it for the columns that were asked about."""
    if isinstance(node, Leaf):
        yield node.cell, dict(path)
        return
    name, column = node.column, columns.get(node.column)
    if column is None:
        raise ValueError(f"its cells ask about {name!r}, which is not among its columns")
    if len(path) >= MOST_DEPTH:
        raise ValueError(f"its cells are over {MOST_DEPTH} questions deep")
    categories = column.categories
    strange = any(category not in column.positions for category in node.among or ())
    if strange or (node.among if categories is None else node.at_most) is not None:
        raise ValueError(f"a question about {name!r} does not fit that column's domain")
    everything = Values(codes=None if categories is None else column.codes)
    parts = dict(path).get(name, everything).parted(node, column)
    for child, values in zip((node.yes, node.no), parts, strict=True):
        if not (values.missing or values.any_present):
            raise ValueError(f"no record can reach one side of a question about {name!r}")
        yield from leaves(child, columns, (*path, (name, values)))


def renumbered(node: Node, number: Callable[[int], int]) -> Node:
    """With other cells, and without the questions that then make no difference."""
    if isinstance(node, Leaf):
        return Leaf(cell=number(node.cell))
    yes, no = renumbered(node.yes, number), renumbered(node.no, number)
    return yes if yes == no else node.model_copy(update={"yes": yes, "no": no})
