"""One part of a plan: a decision tree of cells, and whole-number weights for its responses.

The tree puts every record in exactly one cell, and a response is drawn in proportion to that cell's
weights. The part's ε is the largest log ratio of one response's weights between two cells. Weights
are whole numbers so that a client draws with exactly the audited chances, and no floating-point
error can add to ε.

In `plan.json` a leaf is `{"cell": N}`, and any other node is a `Split`. Weights start at 1, and
have the same sum of at most 2^32 in every cell. A missing value has a cell like any other, so it is
protected like any other. A part with one response collects nothing.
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
MOST_DEPTH = 48
_PLACES = 10**7


class Leaf(Frozen):
    """An end of a part's decision tree."""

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
        """Whether each value, as `Column.read` gives it, answers yes."""
        if column.categories is not None:
            missing, yes = values < 0, np.isin(values, list(self.codes(column)))
        else:
            missing = np.isnan(values)
            yes = values <= (math.inf if self.at_most is None else self.at_most)
        return np.where(missing, self.missing == "yes", yes)


def _kind(node: Any) -> str:
    """Tell pydantic which kind of node to validate, so that its errors name the right keys."""
    is_leaf = isinstance(node, Leaf) or (isinstance(node, dict) and "cell" in node)
    return "leaf" if is_leaf else "split"


_Tagged = Annotated[Leaf, Tag("leaf")] | Annotated[Split, Tag("split")]
Node = Annotated[_Tagged, Discriminator(_kind)]
Split.model_rebuild()


def find_cells(node: Node, values: Mapping[str, Array], columns: Mapping[str, Column]) -> Ints:
    """Send each record down the tree to its cell. The values are as `Column.read` gives them."""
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
    """The values of one column that reach a node: an interval or a set of categories."""

    above: float = -math.inf
    at_most: float = math.inf
    codes: frozenset[int] | None = None
    """The positions of the categories; None for a number."""
    missing: bool = True

    @property
    def any_present(self) -> bool:
        """Whether it holds any value but the missing one."""
        return self.above < self.at_most if self.codes is None else bool(self.codes)

    def divided(self, split: Split, column: Column) -> tuple["Values", "Values"]:
        """Divide the values into those that answer yes and those that answer no."""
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
    """Yield each leaf's cell, with the values that reach it in the columns that were asked about.

    It raises `ValueError` for a tree that does not fit the columns, is too deep or has a side that
    no record reaches, so walking a tree also validates it.
    """
    if isinstance(node, Leaf):
        yield node.cell, dict(path)
        return
    name, column = node.column, columns.get(node.column)
    if column is None:
        raise ValueError(f"its cells ask about {name!r}, which is not among its columns")
    if len(path) >= MOST_DEPTH:
        raise ValueError(f"its cells are over {MOST_DEPTH} questions deep")
    categories = column.categories
    is_unknown = any(category not in column.positions for category in node.among or ())
    if is_unknown or (node.among if categories is None else node.at_most) is not None:
        raise ValueError(f"a question about {name!r} does not fit that column's domain")
    everything = Values(codes=None if categories is None else column.codes)
    sides = dict(path).get(name, everything).divided(node, column)
    for child, values in zip((node.yes, node.no), sides, strict=True):
        if not (values.missing or values.any_present):
            raise ValueError(f"no record can reach one side of a question about {name!r}")
        yield from leaves(child, columns, (*path, (name, values)))


def renumbered(node: Node, number: Callable[[int], int]) -> Node:
    """Copy a tree with each leaf's cell mapped by `number`, and drop questions that become idle."""
    if isinstance(node, Leaf):
        return Leaf(cell=number(node.cell))
    yes, no = renumbered(node.yes, number), renumbered(node.no, number)
    return yes if yes == no else node.model_copy(update={"yes": yes, "no": no})


def epsilon_of(weights: Ints | Sequence[Sequence[int]]) -> float:
    """The largest log ratio between two cells' weights for a response, rounded up to 7 decimals."""
    table = np.asarray(weights, dtype=float)
    return math.ceil(float(np.log(table.max(axis=0) / table.min(axis=0)).max()) * _PLACES) / _PLACES


def whole_weights(chances: Floats, epsilon: float) -> Ints:
    """Round chances by cell and response, which spend about ε, to weights that spend no more.

    Rounding can raise a ratio, so the cells are moved toward their mean until none is too high.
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


Weight = Annotated[StrictInt, Field(ge=1, le=MOST_WEIGHT)]


def draw_below(limit: int, count: int, rng: np.random.Generator | None = None) -> Ints:
    """Draw whole numbers below `limit`. With no generator, use the system's secure one.

    Draws past the last full multiple of `limit` are repeated, as they would favour small numbers.
    """
    if rng:
        return rng.integers(limit, size=count)
    drawn = np.frombuffer(os.urandom(4 * count), np.uint32).astype(np.int64)
    if (again := drawn >= MOST_WEIGHT - MOST_WEIGHT % limit).any():
        drawn[again] = draw_below(limit, int(again.sum()))
    return drawn % limit


class Part(Frozen):
    """Columns that are randomised together, into one response."""

    columns: Annotated[tuple[StrictStr, ...], Field(min_length=1)]
    cells: Node
    responses: Annotated[tuple[dict[str, Value | None], ...], Field(min_length=1)]
    """For each response, the value that the model gets for each column; null for a missing one."""
    weights: Annotated[tuple[tuple[Weight, ...], ...], Field(min_length=1)]
    """By cell and response, with the same sum in every cell."""

    @classmethod
    def of(
        cls, columns: Sequence[str], cells: Node, responses: Sequence[Any], weights: list[list[int]]
    ) -> Self:
        """Build a part, and merge the cells whose weights are the same."""
        rows = list(map(tuple, weights))
        numbers = {row: number for number, row in enumerate(dict.fromkeys(rows))}
        cells = renumbered(cells, lambda cell: numbers[rows[cell]])
        return cls(columns=columns, cells=cells, responses=responses, weights=tuple(numbers))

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
        """The probabilities, by cell and response."""
        return np.array(self.weights) / sum(self.weights[0])

    def draw(self, cells: Ints, rng: np.random.Generator | None) -> Ints:
        """Draw a response for each of `cells`. With no generator, use the system's secure one."""
        total, width = sum(self.weights[0]), len(self.responses)
        tickets = draw_below(total, len(cells), rng)
        return np.searchsorted(np.cumsum(self.weights), cells * total + tickets, "right") % width
