"""Refusing two groupings whose figures, set against each other, describe under ten people.

Pooling is no cure for those: `sex` and `gender` that differ in one person would have to become a
single group, which hides the gap that the audit is there to find.
"""

from collections.abc import Iterator, Sequence
from heapq import heappop, heappush
from itertools import combinations

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from ldpaudit.arrays import Ints
from ldpaudit.data.groups import Partition
from ldpaudit.data.pooling import pooled
from ldpaudit.data.sizes import FEW_PEOPLE
from ldpaudit.errors import InputError


class AlikeGroupingsError(InputError):
    later: str
    """The name of the grouping that was listed second."""


def refuse_alike(partitions: Sequence[Partition], persons: Ints | None) -> None:
    """Compares the groups as they would be published, that is, after pooling."""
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
    """From a sample of the rows, which may hold none of the few who differ."""
    graphs = (_shared_people(*pair, None) for pair in _pairs(sampled, None))
    return any(connected_components(graph)[0] > 1 or _has_small_cut(graph) for graph in graphs)


def _pairs(
    partitions: Sequence[Partition], persons: Ints | None
) -> Iterator[tuple[Partition, Partition]]:
    """All but a crossing with its own columns, which pooling settles."""
    published = pooled(partitions, persons) if len(partitions) > 1 else []
    for first, second in combinations([p for p in published if len(p.values) > 1], 2):
        if not (
            set(first.columns) < set(second.columns) or set(second.columns) < set(first.columns)
        ):
            yield first, second


def _shared_people(first: Partition, second: Partition, persons: Ints | None) -> sparse.csr_array:
    """A graph of the groups of both, whose edges count the people that two groups share. A cut of
    it counts those in whom some groups of the one differ from some groups of the other."""
    size = len(first.values) + len(second.values)
    cells = first.codes * size + len(first.values) + second.codes
    if persons is not None:
        cells = np.unique(persons * size**2 + cells) % size**2
    cells, people = np.unique(cells, return_counts=True)
    graph = sparse.csr_array((people, np.divmod(cells, size)), shape=(size, size))
    return graph + graph.T


def _has_small_cut(graph: sparse.csr_array) -> bool:
    """Whether a cut has one to nine people, by Nagamochi and Ibaraki's contraction."""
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
    """Edges that no small cut crosses. The next node to visit is always the one that is most tied
    to those visited, and then no cut between an edge's ends is smaller than that tie."""
    ties, visited, found = [0] * graph.shape[0], set(), []
    queue = [(0, node) for node in range(graph.shape[0])]
    while queue:
        if (node := heappop(queue)[1]) in visited:
            continue
        visited.add(node)
        edges = slice(graph.indptr[node], graph.indptr[node + 1])
        for other, people in zip(
            graph.indices[edges].tolist(), graph.data[edges].tolist(), strict=True
        ):
            if other not in visited:
                ties[other] += people
                heappush(queue, (-ties[other], other))
                if ties[other] >= FEW_PEOPLE:
                    found.append((node, other))
    return found
