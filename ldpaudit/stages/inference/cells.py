"""Tables of cells on which the prediction is constant, kept as the signed corners of each class.

Take a class's indicator over a table, and difference it along every axis. What is not zero is a
corner, and the indicator is the signed sum of the boxes from the first cell up to each corner. A
box's chance is a product of distribution functions. Corners depend neither on the mechanism nor
on ε, so they are found once for all candidates, and they are far fewer than the cells.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from ldpaudit.arrays import Array, Floats, Ints
from ldpaudit.mechanisms import Categorical
from ldpaudit.subject import Subject

_NUMBERS_AT_ONCE = 100_000  # So that the lines that are multiplied stay in the processor's cache.


def categories(subject: Subject) -> dict[str, int]:
    """The size of each categorical private column. In a combination, the last changes fastest."""
    domains = subject.domains.items()
    return {name: len(own.categories) for name, own in domains if isinstance(own, Categorical)}


def combination_of(subject: Subject, values: Mapping[str, Array], size: int) -> Ints:
    combination = np.zeros(size, dtype=np.intp)
    for name, count in categories(subject).items():
        combination = combination * count + values[name]
    return combination


def sign_type(shape: Sequence[int]) -> type[np.signedinteger]:
    """Each difference can double a corner's sign."""
    return np.int8 if sum(size > 1 for size in shape) < 8 else np.int32


@dataclass(frozen=True)
class CellTables:
    """The predicted class in every cell, for some test rows.

    A table has an axis for the combinations of categories, and one for each numeric column that
    is cut. Cuts c make the cells (-inf, c[0]], (c[0], c[1]], ..., (c[-1], inf).
    """

    rows: Ints
    table_of: Ints
    """For each of `rows`, its table. Rows that differ only in private columns share one."""
    cuts: Mapping[str, Floats]
    """A line per table, padded with inf. The cells that padding makes repeat the last real one."""
    background: Ints
    """By table, the class that has no corners, and holds every cell that the others leave."""
    starts: Ints
    """Each table's first corner, and the end. A table's corners are in the order of classes."""
    label: Ints
    sign: Ints
    places: Sequence[Ints]
    """By axis, each corner's cell."""

    @classmethod
    def of_labels(
        cls, subject: Subject, rows: Ints, table_of: Ints, cuts: Mapping[str, Floats], labels: Ints
    ) -> Self:
        """`labels` has an axis of tables, then one per private column in the subject's order.

        Each numeric column has a line of `cuts` per table, or one for all.
        """
        axis_of = {name: axis for axis, name in enumerate(subject.domains, 1)}
        cuts = {name: cuts[name] for name in subject.numeric if cuts[name].size}
        labels = labels.transpose(0, *map(axis_of.get, [*categories(subject), *subject.numeric]))
        labels = labels.reshape(len(labels), -1, *(own.shape[1] + 1 for own in cuts.values()))
        background = labels.reshape(len(labels), -1)[:, -1]
        in_front = labels != background.reshape(-1, *[1] * (labels.ndim - 1))
        found = [np.empty((3, 0), dtype=np.intp)]
        for label in np.flatnonzero(np.bincount(labels[in_front])):
            signs = (in_front & (labels == label)).astype(sign_type(labels.shape[1:]))
            for axis in range(1, labels.ndim):
                signs = -np.diff(signs, axis=axis, append=signs.dtype.type(0))
            at = np.flatnonzero(signs)
            found.append(np.stack([at, np.full(len(at), label), signs.ravel()[at]]))
        corners = np.hstack(found)
        at, label, sign = corners[:, np.argsort(corners[0] // labels[0].size, kind="stable")]
        table, *places = np.unravel_index(at, labels.shape)
        return cls.of_corners(rows, table_of, cuts, background, table, label, sign, places)

    @classmethod
    def of_corners(
        cls,
        rows: Ints,
        table_of: Ints,
        cuts: Mapping[str, Floats],
        background: Ints,
        table: Ints,
        label: Ints,
        sign: Ints,
        places: Sequence[Ints],
    ) -> Self:
        """From corners in the order of their `table`. Only the cuts that have a corner are kept."""
        count, kept_cuts, kept_places = len(background), {}, [_narrow(places[0])]
        for (name, lines), place in zip(cuts.items(), places[1:], strict=True):
            size = lines.shape[1] + 1
            lines = np.broadcast_to(lines, (count, size - 1))
            flat, used = table.astype(np.intp) * size + place, np.zeros((count, size), dtype=bool)
            used.ravel()[flat] = True
            used[:, -1] = False
            owner, cut = np.divmod(np.flatnonzero(used), size)
            real = np.isfinite(lines[owner, cut])
            owner, cut = owner[real], cut[real]
            if not owner.size:
                continue
            rank = np.arange(len(owner)) - np.searchsorted(owner, np.arange(count))[owner]
            width = int(rank.max()) + 1
            kept_cuts[name] = np.full((count, width), np.inf)
            kept_cuts[name][owner, rank] = lines[owner, cut]
            ranks = np.full((count, size), width, dtype=np.min_scalar_type(width))
            ranks[owner, cut] = rank
            kept_places.append(ranks.ravel()[flat])
        starts = np.searchsorted(table, np.arange(count + 1))
        sign = sign.astype(np.min_scalar_type(-1 - int(np.abs(sign).max(initial=0))))
        return cls(rows, table_of, kept_cuts, background, starts, _narrow(label), sign, kept_places)

    @property
    def nbytes(self) -> int:
        return sum(own.nbytes for own in (*self.cuts.values(), *self.places, self.label, self.sign))

    def by_row(self, subject: Subject, table_of: Ints) -> Iterator["RowCorners"]:
        """In parts, those of some tables that have more than one class. Repeats are allowed."""
        counts = np.diff(self.starts)[table_of]
        varied = np.flatnonzero(counts)
        combinations = math.prod(categories(subject).values())
        cells = combinations + sum(own.shape[1] for own in self.cuts.values())
        load = np.maximum(counts[varied], cells)
        firsts = np.flatnonzero(np.diff((np.cumsum(load) - load) // _NUMBERS_AT_ONCE, prepend=-1))
        for part in np.split(varied, firsts)[1:]:
            yield RowCorners(self, part, table_of[part], combinations)

    def labels_at(self, subject: Subject, table_of: Ints, values: Mapping[str, Array]) -> Ints:
        """The class of one point in each of some tables."""
        labels = self.background[table_of].astype(np.intp)
        combination = combination_of(subject, values, len(table_of))
        for own in self.by_row(subject, table_of):
            cells = [combination[own.positions]] + [
                (cuts < values[name][own.positions, None]).sum(axis=1)
                for name, cuts in own.cuts.items()
            ]
            signs = own.sign.copy()
            for place, cell in zip(own.places, cells, strict=True):
                signs *= place >= own.each(cell.astype(np.min_scalar_type(cell.max())))
            held = own.total(signs.astype(np.int32))
            labels[own.positions] += own.total(np.multiply(signs, own.label, dtype=np.int32))
            labels[own.positions] -= held * own.background
        return labels


def _narrow(numbers: Ints) -> Ints:
    return numbers.astype(np.min_scalar_type(numbers.max(initial=0)))


class RowCorners:
    """Some rows' corners in one line, row after row."""

    def __init__(
        self, tables: CellTables, positions: Ints, table_of: Ints, combinations: int
    ) -> None:
        self.positions, self.background = positions, tables.background[table_of]
        self._counts = tables.starts[table_of + 1] - tables.starts[table_of]
        self._firsts = np.cumsum(self._counts) - self._counts
        shifts = tables.starts[table_of] - self._firsts
        corners: Ints | slice = slice(shifts[0], shifts[0] + self._counts.sum())
        if np.ptp(shifts):  # Some rows share a table.
            corners = np.arange(self._counts.sum()) + self.each(shifts)
        self.label, self.sign = tables.label[corners], tables.sign[corners]
        self.cuts: dict[str, Floats] = {}
        self.places, self.sizes = [tables.places[0][corners]], [combinations]
        for (name, lines), place in zip(tables.cuts.items(), tables.places[1:], strict=True):
            lines = lines[table_of]
            if width := int(np.isfinite(lines.min(axis=0)).sum()):
                self.cuts[name] = lines[:, :width]
                self.places.append(np.minimum(place[corners], width))
                self.sizes.append(width + 1)

    def each(self, by_row: Array) -> Array:
        return np.repeat(by_row, self._counts)

    def total(self, by_corner: Array) -> Array:
        return np.add.reduceat(by_corner, self._firsts)

    def flat(self, axis: int) -> Ints:
        """Each corner's position in an array by row and cell of one axis."""
        flat = self.each(np.arange(len(self.positions)) * self.sizes[axis])
        return np.add(flat, self.places[axis], out=flat)


def joint_chances(parts: Sequence[Floats]) -> Floats:
    """By row and combination, from each part's chances by row and value."""
    chances = parts[0]
    for own in parts[1:]:
        chances = (chances[:, :, None] * own[:, None, :]).reshape(len(own), -1)
    return chances
