"""Pooling groups, so that none that is published describes fewer than ten people.

A grouping's tiny groups form a pool. Its coarser groupings are published too, and subtracting the
groups outside the pool from them gives sums over parts of the pool. So the pool takes in more
groups, smallest first, until every such part has ten people.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np
from scipy import sparse
from scipy.linalg import qr
from scipy.optimize import linprog

from ldpaudit.arrays import Bools, Floats, Ints
from ldpaudit.data.groups import Partition
from ldpaudit.data.sizes import FEW_PEOPLE

OTHERS = "(others)"
_AND_OTHERS = " and others"
_TOLERANCE = 1e-6

Values = tuple[str, ...]


@dataclass(frozen=True)
class _Pooling:
    """What became of one grouping."""

    original: Partition
    groups: list[Values]
    new_codes: Ints
    """For each original group, its position in `groups`."""


def is_pool(values: Sequence[str]) -> bool:
    return any(value == OTHERS or value.endswith(_AND_OTHERS) for value in values)


def unpooled(value: str) -> str:
    """A group's value, without the mark that says that tiny groups have joined it."""
    return value.removesuffix(_AND_OTHERS)


def pooled(
    partitions: Sequence[Partition],
    persons: Ints | None = None,
    sizes: Sequence[Ints] | None = None,
) -> list[Partition]:
    """The partitions, with their tiny groups pooled.

    `persons` is each row's person, or None where each row is one. Where the rows are not at hand,
    let each group be one row of its partition, and give the groups' numbers of people as `sizes`.
    """
    given, partitions = partitions, list(partitions)
    # Two crossings each add up to the columns that they share, so those count as published.
    for (place, first), (_, second) in combinations(enumerate(given), 2):
        shared = tuple(column for column in first.columns if column in second.columns)
        if shared and all(set(shared) != set(other.columns) for other in partitions):
            places = [first.columns.index(column) for column in shared]
            groups, group_of = _distinct([tuple(v[at] for at in places) for v in first.values])
            partitions.append(Partition(shared, groups, group_of[first.codes]))
            sizes = sizes and [*sizes, sizes[place]]
    done: dict[int, _Pooling] = {}
    shapes = [(len(partition.columns), len(partition.values)) for partition in partitions]
    for place in sorted(range(len(partitions)), key=shapes.__getitem__):
        partition = partitions[place]
        margins = [
            (coarse, parents)
            for coarse in done.values()
            if (parents := _parents(partition, coarse, has_rows=sizes is None)) is not None
        ]
        done[place] = _pooling(partition, margins, persons, sizes[place] if sizes else None)
    return [
        replace(partition, values=done[place].groups, codes=done[place].new_codes[partition.codes])
        for place, partition in enumerate(given)
    ]


def _parents(fine: Partition, coarse: _Pooling, *, has_rows: bool) -> Ints | None:
    """The published coarse group that holds each fine group. None if they are not nested."""
    columns = coarse.original.columns
    if set(columns) < set(fine.columns):
        # A group that was pooled before may span several coarse groups, and so has none: -1.
        code_of = dict(zip(coarse.original.values, coarse.new_codes, strict=True))
        places = [fine.columns.index(column) for column in columns]
        return np.array([code_of.get(tuple(v[at] for at in places), -1) for v in fine.values])
    if not has_rows:
        return None
    # Different columns can be nested too, as towns are in regions.
    parents, of_rows = np.full(len(fine.values), -1), coarse.new_codes[coarse.original.codes]
    parents[fine.codes] = of_rows
    return parents if (parents[fine.codes] == of_rows).all() else None


def _pooling(
    partition: Partition,
    margins: list[tuple[_Pooling, Ints]],
    persons: Ints | None,
    sizes: Ints | None,
) -> _Pooling:
    """A crossing's cells are formed from its pooled columns, and then pooled in their turn."""
    columns = [(c, parents) for c, parents in margins if c.original.columns[0] in partition.columns]
    columns = [(c, parents) for c, parents in columns if len(c.original.columns) == 1]
    names = np.array(partition.values, dtype=object)
    for column, parents in columns:
        known, place = parents >= 0, partition.columns.index(column.original.columns[0])
        names[known, place] = [column.groups[parent][0] for parent in parents[known]]
    cells, cell_of = _distinct(list(map(tuple, names)))
    people = _people(cell_of[partition.codes], len(cells), persons, sizes)
    parents = np.zeros((len(cells), 1 + len(margins)), dtype=np.intp)  # The total comes first.
    for place, (_, of_groups) in enumerate(margins, start=1):
        parents[cell_of, place] = of_groups
    in_pool = _safe_pool(people, parents)

    # The pool's share of each group of a published column is known anyway, so it is published.
    part_of = np.zeros(len(cells), dtype=np.intp)
    if columns:
        part_of[cell_of] = columns[0][1]
    parts = defaultdict(list)
    for cell in np.flatnonzero(in_pool):
        parts[part_of[cell]].append(cell)
    renamed = list(cells)
    for members in parts.values():
        name = _name([cells[cell] for cell in members], people[members])
        for cell in members:
            renamed[cell] = name
    for cell in np.flatnonzero(people == 0):  # A sample of the rows may leave a group empty.
        renamed[cell] = renamed[people.argmax()]
    groups, group_of = _distinct(renamed)
    return _Pooling(partition, groups, group_of[cell_of])


def _distinct(names: list[Values]) -> tuple[list[Values], Ints]:
    """The different names in their order, and the position of each name among them."""
    position = {name: at for at, name in enumerate(dict.fromkeys(names))}
    return list(position), np.array([position[name] for name in names], dtype=np.intp)


def _people(cells: Ints, count: int, persons: Ints | None, sizes: Ints | None) -> Floats:
    """The people in each cell. A person in several tiny cells is shared out among them, so that
    a sum over tiny cells is never more than the people whom they hold together."""
    if persons is None:
        return np.bincount(cells, sizes, count).astype(float)
    persons, cells = np.divmod(np.unique(persons * count + cells), count)
    is_tiny = (np.bincount(cells, minlength=count) < FEW_PEOPLE)[cells]
    tiny_cells = np.bincount(persons, is_tiny)[persons]
    return np.bincount(cells, 1 / np.where(is_tiny, tiny_cells, 1), count).astype(float)


def _name(members: list[Values], people: Floats) -> Values:
    """A pool is named after its largest member, if that one is large enough to be named."""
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
    """Marks the cells to pool. `parents` holds each cell's group in each coarser grouping."""
    in_pool = (people > 0) & (people < FEW_PEOPLE)
    if not in_pool.any():
        return in_pool
    # Cells with the same parents cannot be told apart by subtraction, so they count as one.
    kinds, kind_of = np.unique(parents, axis=0, return_inverse=True)
    kind_of = kind_of.ravel()
    membership = sparse.hstack(
        [sparse.csr_array((np.ones(len(c)), (np.arange(len(c)), c + 1))) for c in kinds.T]
    ).tocsr()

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
    """Factors for the coarse groups, whose combination holds the pooled cells of this `kind` and
    under ten people of the pool in all. None if there are no such factors.

    The linear program finds the fewest people. For a crossing of two columns it is a minimum cut.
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
    solution = linprog(
        np.concatenate([np.zeros(groups), people[pool], people[pool]]),
        A_eq=sparse.hstack([membership[pool], -identity, identity]),
        b_eq=np.zeros(count),
        bounds=bounds,
    )
    return solution.x[:groups] if solution.fun < FEW_PEOPLE - _TOLERANCE else None
