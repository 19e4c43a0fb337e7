"""Which group each row is in, and how tiny groups are pooled so that no figure exposes a few.

A `Partition` splits the rows by one column or by a crossing of several. Groups are formed from the
true values, before any noise, and their columns need not be inputs of the model. Rows with no value
form the group `(missing)`, and `bands` cuts a number into ranges.

An identifier makes no sense as a group, so a column with a different value in nearly every row is
refused.

No published figure, or difference of figures, may describe under ten people.
`pooled` merges a grouping's tiny groups into a pool. That alone is not enough, because coarser
groupings are published too, and subtracting the groups outside the pool from them gives sums over
parts of the pool. A linear program finds the smallest part that can be isolated in this way, and
the pool takes in more groups, smallest first, until every such part has ten people.

`refuse_alike` handles groupings that are not nested but nearly the same, such as `sex` and `gender`
that differ in one person. It looks for a small cut in the graph of the people that their groups
share. Pooling is no cure there: they would have to become a single group, which hides the gap that
the audit is there to find.

A pool is named `(others)`, or `Male and others` if a larger group had to join it. A crossing is
formed from its pooled columns, so `Female & (others)` is the women in that pool.

The figures themselves have no noise. Two audits of nearly the same rows can still be set against
each other, as can a group and its other classes, or three or more groupings taken together.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from heapq import heappop, heappush
from itertools import combinations, pairwise
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.linalg import qr
from scipy.optimize import linprog
from scipy.sparse.csgraph import connected_components

from ldpaudit.data.columns import as_text, distinct_values, match, typed_column
from ldpaudit.data.tables import Table
from ldpaudit.errors import InputError, Problems, listing
from ldpaudit.numerics import Bools, Floats, Ints
from ldpaudit.schema.data_settings import DataOptions

FEW_PEOPLE = 10
"""No output describes fewer people than this, since that would describe individuals."""
MOST_GROUPS = 10_000
MISSING_GROUP = "(missing)"
OTHERS = "(others)"
_MOST_NAMED = 100

# Fewer values than this may be a real list, such as of countries, even in a short table.
LONGEST_USUAL_LIST = 250


def is_identifier(column: pd.Series) -> bool:
    """Whether nearly every row has a different value, or very many values average two rows."""
    rows, values = int(column.count()), column.nunique()
    return values >= max(30, 0.9 * rows) or values >= max(LONGEST_USUAL_LIST, rows / 2)


def refuse_identifier(column: pd.Series, name: str, role: str, remedy: str) -> None:
    """Raise an `InputError`, ending in `remedy`, if the column looks like an identifier."""
    if is_identifier(column):
        raise InputError(
            f"The column {name!r} ({role}) has {column.nunique():,} different values in "
            f"{len(column):,} rows, so it looks like an identifier or a measurement. {remedy}"
        )


@dataclass(frozen=True)
class Partition:
    """The rows split into groups by a column or a crossing. Empty groups are left out."""

    columns: tuple[str, ...]
    values: list[tuple[str, ...]]
    """Each group's value in each column."""
    codes: Ints
    """Each row's group, as a position in `values`."""
    unmixing: sparse.csr_array | None = None
    """Where `codes` are randomised responses: by true group and code, a row's signed weight."""


def columns_of(spec: str | Sequence[str]) -> tuple[str, ...]:
    """Return the columns of one entry of `groups`, which is a name or a crossing of names."""
    return (spec,) if isinstance(spec, str) else tuple(dict.fromkeys(spec))


def names_in(argument: Any) -> list[str]:
    """Collect the strings in an argument that has not been validated, however they are nested."""
    if isinstance(argument, str):
        return [argument]
    several = isinstance(argument, Collection) and getattr(argument, "ndim", 1) == 1
    return [name for item in argument for name in names_in(item)] if several else []


def group_columns(groups: Any) -> list[str]:
    """List the columns that an unvalidated `groups` names.

    A very long list is taken to hold each row's group instead, and so names none.
    """
    named = names_in(groups) if isinstance(groups, str | list | tuple) else []
    return named if len(named) < _MOST_NAMED else []


def partitions(table: Table, options: DataOptions, problems: Problems) -> list[Partition]:
    """Split the rows by each entry of `groups`. An entry that fails goes to `problems`."""
    by_columns: dict[frozenset[str], Partition] = {}
    for name in options.bands.keys() - names_in(options.groups):
        problems.add(f"bands: {name!r} is not in `groups`. Add it there, or drop its bands.")
    for columns in map(columns_of, options.groups):
        for name in columns:
            with problems.collect():
                table.require(name, "named in `groups`", single=True)
        if all(table.has(name) and name in table.frame for name in columns):
            with problems.collect():
                by_columns.setdefault(frozenset(columns), _partition(table, columns, options))
    return list(by_columns.values())


def _partition(table: Table, columns: tuple[str, ...], options: DataOptions) -> Partition:
    """Split the rows by one column, or by a crossing of several."""
    groups, codes, names = np.zeros(len(table.frame), dtype=np.intp), [], []
    for name in columns:
        edges = options.bands.get(name)
        positions, texts = _as_is(table, name) if edges is None else banded(table, name, edges)
        codes.append(np.where(positions < 0, len(texts), positions))
        names.append([*texts, MISSING_GROUP])
        crossed = groups * len(names[-1]) + codes[-1]
        _, first_rows, groups = np.unique(crossed, return_index=True, return_inverse=True)
        if len(first_rows) > MOST_GROUPS:
            raise InputError(
                f"groups: {' & '.join(columns)} makes over {MOST_GROUPS:,} groups, which is the "
                "limit. Use coarser columns, or `bands`."
            )
    labels = [tuple(t[c[row]] for t, c in zip(names, codes, strict=True)) for row in first_rows]
    return Partition(columns, labels, groups)


def _as_is(table: Table, name: str) -> tuple[Ints, list[str]]:
    """Return each row's position among the column's values, and the values as text."""
    column = typed_column(table, name, codes_as_text=True)
    refuse_identifier(column, name, "named in `groups`", "Leave it out, or give it `bands`.")
    values = distinct_values(column)
    return match(column, values), list(map(as_text, values))


def banded(table: Table, name: str, edges: Sequence[float]) -> tuple[Ints, list[str]]:
    """Return each row's band and the bands' names. A value on an edge is in the band above it."""
    column = typed_column(table, name)
    numbers = pd.to_numeric(column.astype(object), errors="coerce").to_numpy(float, na_value=np.nan)
    if words := distinct_values(column[np.isnan(numbers)]):
        raise InputError(
            f"{table.name}: {name!r} has `bands` but holds {listing(words, 4)}. Bands need numbers."
        )
    texts = list(map(as_text, edges))
    between = [f"{low} to under {high}" for low, high in pairwise(texts)]
    codes = np.where(np.isnan(numbers), -1, np.searchsorted(edges, numbers, side="right"))
    return codes, [f"under {texts[0]}", *between, f"{texts[-1]} and over"]


_AND_OTHERS = " and others"
_TOLERANCE = 1e-6

Values = tuple[str, ...]


@dataclass(frozen=True)
class _Pooling:
    """A grouping after pooling."""

    published: Partition
    code_of: dict[Values, int]
    """For each original group, its position among the published ones."""


_Margin = tuple[_Pooling, Ints]
"""A coarser grouping, and its group for each of a finer grouping's."""


def is_pool(values: Sequence[str]) -> bool:
    """Whether a group's name shows that several groups were merged into it."""
    return any(value == OTHERS or value.endswith(_AND_OTHERS) for value in values)


def unpooled(value: str) -> str:
    """Remove from a group's value the mark that says that tiny groups have joined it."""
    return value.removesuffix(_AND_OTHERS)


def pooled(
    partitions: Sequence[Partition],
    persons: Ints | None = None,
    sizes: Sequence[Ints] | None = None,
) -> list[Partition]:
    """Return the partitions with their tiny groups pooled, working from coarse to fine.

    `persons` is each row's person, or None where each row is one. Where the rows are not at hand,
    let each group be one row of its partition, and give the groups' numbers of people as `sizes`.
    """
    requested, partitions = partitions, list(partitions)
    # Two crossings each add up to the columns that they share, so those count as published.
    for (place, first), (_, second) in combinations(enumerate(requested), 2):
        shared = tuple(column for column in first.columns if column in second.columns)
        if shared and all(set(shared) != set(other.columns) for other in partitions):
            places = [first.columns.index(column) for column in shared]
            groups, group_of = numbered([tuple(v[at] for at in places) for v in first.values])
            partitions.append(Partition(shared, groups, group_of[first.codes]))
            sizes = sizes and [*sizes, sizes[place]]
    done: dict[int, _Pooling] = {}
    shapes = [(len(partition.columns), len(partition.values)) for partition in partitions]
    for place in sorted(range(len(partitions)), key=shapes.__getitem__):
        partition = partitions[place]
        nested = ((c, _parents(partition, c, has_rows=sizes is None)) for c in done.values())
        margins = [(coarse, parents) for coarse, parents in nested if parents is not None]
        done[place] = _pooling(partition, margins, persons, sizes[place] if sizes else None)
    return [done[place].published for place in range(len(requested))]


def _parents(fine: Partition, coarse: _Pooling, *, has_rows: bool) -> Ints | None:
    """Find the published coarse group that holds each fine group. None if they are not nested."""
    columns = coarse.published.columns
    if set(columns) < set(fine.columns):
        # A group that was pooled before may span several coarse groups, and so has none: -1.
        places = [fine.columns.index(column) for column in columns]
        return np.array([coarse.code_of.get(tuple(v[i] for i in places), -1) for v in fine.values])
    if not has_rows:
        return None
    # Different columns can be nested too, as towns are in regions.
    parents, of_rows = np.full(len(fine.values), -1), coarse.published.codes
    parents[fine.codes] = of_rows
    return parents if (parents[fine.codes] == of_rows).all() else None


def _pooling(
    partition: Partition, margins: list[_Margin], persons: Ints | None, sizes: Ints | None
) -> _Pooling:
    """Pool one grouping, given the coarser ones (`margins`) that are published beside it.

    A crossing's cells are first formed from its pooled columns, and then pooled in their turn.
    """
    alone = [(column,) for column in partition.columns]
    columns = [(c, parents) for c, parents in margins if c.published.columns in alone]
    names = np.array(partition.values, dtype=object)
    for column, parents in columns:
        known, place = parents >= 0, partition.columns.index(column.published.columns[0])
        names[known, place] = [column.published.values[parent][0] for parent in parents[known]]
    cells, cell_of = numbered(list(map(tuple, names)))
    people = _count_people(cell_of[partition.codes], len(cells), persons, sizes)
    parents = np.zeros((len(cells), 1 + len(margins)), dtype=np.intp)  # The total comes first.
    for place, (_, of_groups) in enumerate(margins, start=1):
        parents[cell_of, place] = of_groups
    in_pool = _safe_pool(people, parents)

    # The pool's share of each group of a published column is known anyway, so it is published.
    part_of = np.zeros(len(cells), dtype=np.intp)
    if columns:
        part_of[cell_of] = columns[0][1]
    renamed = list(cells)
    for part in np.unique(part_of[in_pool]):
        members = np.flatnonzero(in_pool & (part_of == part))
        name = _pool_name([cells[cell] for cell in members], people[members])
        for cell in members:
            renamed[cell] = name
    for cell in np.flatnonzero(people == 0):  # A sample of the rows may leave a group empty.
        renamed[cell] = renamed[people.argmax()]
    groups, group_of = numbered(renamed)
    published = replace(partition, values=groups, codes=group_of[cell_of][partition.codes])
    return _Pooling(published, dict(zip(partition.values, group_of[cell_of], strict=True)))


def numbered(names: list[Any]) -> tuple[list[Any], Ints]:
    """Return the different names in their order, and each name's position among them."""
    position = {name: at for at, name in enumerate(dict.fromkeys(names))}
    return list(position), np.array([position[name] for name in names], dtype=np.intp)


def _count_people(cells: Ints, count: int, persons: Ints | None, sizes: Ints | None) -> Floats:
    """Count the people in each cell.

    A person in several tiny cells is shared out among them, so that a sum over tiny cells is never
    more than the people whom they hold together.
    """
    if persons is None:
        return np.bincount(cells, sizes, count).astype(float)
    persons, cells = np.divmod(np.unique(persons * count + cells), count)
    is_tiny = (np.bincount(cells, minlength=count) < FEW_PEOPLE)[cells]
    tiny_cells = np.bincount(persons, is_tiny)[persons]
    return np.bincount(cells, 1 / np.where(is_tiny, tiny_cells, 1), count).astype(float)


def _pool_name(members: list[Values], people: Floats) -> Values:
    """Name a pool after its largest member, or "(others)" if that is too small to be named."""
    is_tiny = people.max() < FEW_PEOPLE
    if people.sum() < FEW_PEOPLE - _TOLERANCE:  # The whole table has no more.
        return (OTHERS,) * len(members[0])
    name = []
    for place, value in enumerate(members[people.argmax()]):
        if any(member[place] != value for member in members):
            value = OTHERS if is_tiny else value + _AND_OTHERS * (not is_pool([value]))
        name.append(value)
    return tuple(name)


def _safe_pool(people: Floats, parents: Ints) -> Bools:
    """Mark the cells to pool: the tiny ones, and enough others that subtraction exposes none.

    `parents` holds each cell's group in each coarser grouping.
    """
    in_pool = (people > 0) & (people < FEW_PEOPLE)
    if not in_pool.any():
        return in_pool
    # Cells with the same parents cannot be told apart by subtraction, so they count as one.
    kinds, kind_of = np.unique(parents, axis=0, return_inverse=True)
    kind_of = kind_of.ravel()
    blocks = [sparse.csr_array((np.ones(len(c)), (np.arange(len(c)), c + 1))) for c in kinds.T]
    membership = sparse.hstack(blocks).tocsr()

    def pooled_people() -> Floats:
        return np.bincount(kind_of, people * in_pool).astype(float)

    # A combination of groups that is 0 on a basis of the tiny kinds is 0 on all of them.
    tiny = np.flatnonzero((pooled_people() > 0) & (pooled_people() < FEW_PEOPLE))
    triangle, order = qr(membership[tiny].toarray().T, mode="r", pivoting=True)
    for kind in tiny[order[: (abs(triangle.diagonal()) > _TOLERANCE).sum()]]:
        while (factors := _exposure(kind, membership, pooled_people())) is not None:
            subtracted = (abs(membership @ factors) > _TOLERANCE)[kind_of] & (people > 0)
            if not (options := np.flatnonzero(subtracted & ~in_pool)).size:
                break  # The coarser groupings show this by themselves.
            # A cell that brings another coarse group into the pool needs covering in its turn.
            is_new = membership.T @ pooled_people() == 0
            new_groups = (membership @ is_new.astype(float))[kind_of[options]]
            in_pool[options[np.lexsort((people[options], new_groups))[0]]] = True
    return in_pool


def _exposure(kind: int, membership: sparse.csr_array, people: Floats) -> Floats | None:
    """Look for a weighted sum of coarse groups that isolates under ten people of the pool.

    The sum must hold the pooled cells of this `kind`. Return its weights, or None if there is no
    such sum. The linear program minimises the people in it, which for a crossing of two columns is
    a minimum cut.
    """
    if people[kind] >= FEW_PEOPLE:
        return None
    pool = np.flatnonzero(people)
    count, groups = len(pool), membership.shape[1]
    identity = sparse.identity(count, format="csr")
    # The variables are the factors, and the positive and negative part of each cell's weight.
    bounds = np.array([(-np.inf, np.inf)] * groups + [(0, np.inf)] * 2 * count)
    place = groups + np.searchsorted(pool, kind)
    bounds[place], bounds[place + count] = 1, 0
    bounds[:groups][membership.T @ people == 0] = 0
    costs = np.concatenate([np.zeros(groups), people[pool], people[pool]])
    equations = sparse.hstack([membership[pool], -identity, identity])
    solution = linprog(costs, A_eq=equations, b_eq=np.zeros(count), bounds=bounds)
    return solution.x[:groups] if solution.fun < FEW_PEOPLE - _TOLERANCE else None


class AlikeGroupingsError(InputError):
    """Two groupings differ in so few people that their figures would describe them."""

    later: str
    """The name of the grouping that was listed second."""


def refuse_alike(partitions: Sequence[Partition], persons: Ints | None) -> None:
    """Raise an `AlikeGroupingsError` if two groupings, once pooled, differ in 1 to 9 people."""
    for first, second in _pairs(partitions, persons):
        if _has_small_cut(_shared_people(first, second, persons)):
            earlier, later = (" & ".join(partition.columns) for partition in (first, second))
            error = AlikeGroupingsError(
                f"groups: some groups of {earlier!r} and of {later!r} hold the same people but for "
                "fewer than ten, so subtracting their figures would describe those few. Correct "
                "or leave out their rows, which a cross-tabulation of the two shows."
            )
            error.later = later
            raise error


def may_be_alike(sampled: Sequence[Partition]) -> bool:
    """Whether a sample of the rows leaves it possible that two groupings are nearly the same.

    The sample may hold none of the few people who differ, so an exact match counts too.
    """
    graphs = (_shared_people(first, second, None) for first, second in _pairs(sampled, None))
    return any(connected_components(graph)[0] > 1 or _has_small_cut(graph) for graph in graphs)


def _pairs(partitions: Sequence[Partition], persons: Ints | None) -> Iterator[list[Partition]]:
    """Yield the pairs of pooled groupings to compare: all but a crossing with its columns."""
    published = pooled(partitions, persons) if len(partitions) > 1 else []
    for first, second in combinations([p for p in published if len(p.values) > 1], 2):
        one, other = set(first.columns), set(second.columns)
        if not (one < other or other < one):
            yield [first, second]


def _shared_people(first: Partition, second: Partition, persons: Ints | None) -> sparse.csr_array:
    """Build a graph of both groupings' groups, whose edges count the people that two share.

    A cut of it counts the people in whom some groups of the one differ from some groups of the
    other.
    """
    size = len(first.values) + len(second.values)
    cells = first.codes * size + len(first.values) + second.codes
    if persons is not None:
        cells = np.unique(persons * size**2 + cells) % size**2
    cells, people = np.unique(cells, return_counts=True)
    graph = sparse.csr_array((people, np.divmod(cells, size)), shape=(size, size))
    return graph + graph.T


def _has_small_cut(graph: sparse.csr_array) -> bool:
    """Whether some cut has one to nine people, by Nagamochi and Ibaraki's contraction.

    Each round merges the ends of the edges that no small cut crosses, until a node's total is small
    or no edge is left.
    """
    while graph.nnz:
        degrees = graph.sum(axis=0)
        if ((degrees > 0) & (degrees < FEW_PEOPLE)).any():
            return True
        ends = tuple(np.transpose(_inseparable(graph)))
        joined = sparse.csr_array((np.ones(len(ends[0])), ends), shape=graph.shape)
        count, merged = connected_components(joined, directed=False)
        edges = graph.tocoo()
        kept = merged[edges.row] != merged[edges.col]
        ends = merged[edges.row[kept]], merged[edges.col[kept]]
        graph = sparse.csr_array((edges.data[kept], ends), shape=(count, count))
    return False


def _inseparable(graph: sparse.csr_array) -> list[tuple[int, int]]:
    """Find edges that no small cut crosses, by visiting nodes in maximum-adjacency order.

    The next node is always the one with the most people shared with those visited. No cut between
    an edge's ends is then smaller than that number.
    """
    ties, visited, inseparable = [0] * graph.shape[0], set(), []
    queue = [(0, node) for node in range(graph.shape[0])]
    while queue:
        if (node := heappop(queue)[1]) in visited:
            continue
        visited.add(node)
        edges = slice(graph.indptr[node], graph.indptr[node + 1])
        others, shared = graph.indices[edges].tolist(), graph.data[edges].tolist()
        for other, people in zip(others, shared, strict=True):
            if other not in visited:
                ties[other] += people
                heappush(queue, (-ties[other], other))
                if ties[other] >= FEW_PEOPLE:
                    inseparable.append((node, other))
    return inseparable
