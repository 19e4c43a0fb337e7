"""One part of a plan: its cells, its responses, and drawing by its weights.

Whole-number weights, and the ε that they spend.

The decision tree that puts every record in one cell.
"""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Discriminator, Field, StrictInt, StrictStr, Tag, model_validator

from ldpaudit.numerics import Array, Bools, Floats, Ints
from ldpaudit.plans.columns import Column, Frozen, Number, Value

MOST_WEIGHT = 2**32
_PLACES = 10**7


def epsilon_of(weights: Ints | Sequence[Sequence[int]]) -> float:
    """The largest log ratio within a column, rounded up to seven decimals."""
    table = np.asarray(weights, dtype=float)
    return math.ceil(float(np.log(table.max(axis=0) / table.min(axis=0)).max()) * _PLACES) / _PLACES


def whole_weights(chances: Floats, epsilon: float) -> Ints:
    """From chances by cell and response that spend about ε, weights that spend no more.

    Rounding can raise a ratio, so the cells are drawn toward their mean until none is too high.
    """
    epsilon = math.floor(epsilon * _PLACES + 1e-3) / _PLACES
    chances = np.maximum(chances, chances.max(axis=0) * math.exp(-epsilon))
    chances = chances / chances.sum(axis=1, keepdims=True)
    mean, rows = chances.mean(axis=0), np.arange(len(chances))
    for share in (0.0, *np.geomspace(1e-10, 1, 41)):
        mixed = (1 - share) * chances + share * mean
        weights = np.maximum(np.rint(mixed * MOST_WEIGHT), 1).astype(np.int64)
        weights[rows, weights.argmax(axis=1)] += MOST_WEIGHT - weights.sum(axis=1)
        if epsilon_of(weights) <= epsilon:
            break
    return weights // np.gcd.reduce(weights, axis=None)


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


_Weight = Annotated[StrictInt, Field(ge=1, le=MOST_WEIGHT)]


def _secure_below(limit: int, count: int) -> Ints:
    """Whole numbers from the system's secure generator. Those past the last full round of `limit`
    are drawn again, as they would favour the small ones."""
    drawn = np.frombuffer(os.urandom(4 * count), np.uint32).astype(np.int64)
    if (again := drawn >= MOST_WEIGHT - MOST_WEIGHT % limit).any():
        drawn[again] = _secure_below(limit, int(again.sum()))
    return drawn % limit


class Part(Frozen):
    """Columns that are randomised together, into one response."""

    columns: Annotated[tuple[StrictStr, ...], Field(min_length=1)]
    cells: Node
    responses: Annotated[tuple[dict[str, Value | None], ...], Field(min_length=1)]
    """For each response, the value that the model gets for each column; null for a missing one."""
    weights: Annotated[tuple[tuple[_Weight, ...], ...], Field(min_length=1)]
    """By cell and response, with the same sum in every cell."""

    @classmethod
    def of(
        cls,
        columns: Sequence[str],
        cells: Node,
        responses: Sequence[Mapping[str, Any]],
        weights: list[list[int]],
    ) -> Self:
        """With one cell for all the leaves whose weights are the same."""
        rows = list(map(tuple, weights))
        numbers = {row: number for number, row in enumerate(dict.fromkeys(rows))}
        cells = renumbered(cells, lambda cell: numbers[rows[cell]])
        return cls(
            columns=tuple(columns),
            cells=cells,
            responses=tuple(map(dict, responses)),
            weights=tuple(numbers),
        )

    @model_validator(mode="after")
    def _weights_fit(self) -> Self:
        if any(len(row) != len(self.responses) for row in self.weights):
            raise ValueError("every cell needs one weight for each response")
        sums = set(map(sum, self.weights))
        if len(sums) > 1 or max(sums) > MOST_WEIGHT:
            raise ValueError("the weights of every cell must have the same sum, of at most 2^32")
        return self

    @property
    def epsilon(self) -> float:
        return epsilon_of(self.weights)

    @property
    def chances(self) -> Array:
        """By cell and response."""
        return np.array(self.weights) / sum(self.weights[0])

    def draw(self, cells: Ints, rng: np.random.Generator | None) -> Ints:
        """A response for each cell given. With no generator, the system's secure one is used."""
        total, width = sum(self.weights[0]), len(self.responses)
        tickets = rng.integers(total, size=len(cells)) if rng else _secure_below(total, len(cells))
        return np.searchsorted(np.cumsum(self.weights), cells * total + tickets, "right") % width
