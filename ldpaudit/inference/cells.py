"""Tables of cells on which the prediction is constant, and the class probabilities that they give.

Trees, linear models with one column, and any model with finitely many outputs all cut a row's
private columns into a grid of cells with one class each. Then

    P[class c] = Σ over the cells of class c of Π_j P[column j's output lies in the cell].

Most cells need not be kept. Take a class's indicator over the grid, and difference it along every
axis. What is not zero is a signed corner, and the indicator is the signed sum of the boxes from the
first cell up to each corner. A box's chance is a product of distribution functions, so

    P[class c] = Σ over the corners k of class c of sign_k · Π_j P[column j's output ≤ k_j].

Corners are far fewer than cells, and depend neither on the mechanism nor on ε. They are found once,
and each candidate costs only that sum.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from ldpaudit.attach.subject import Subject
from ldpaudit.domains import Categorical, Numeric
from ldpaudit.mechanisms.rule_set import RuleSet
from ldpaudit.mechanisms.rules import NumericRule
from ldpaudit.numerics import Array, Floats, Ints

Corners = Sequence[Ints]
_NUMBERS_AT_ONCE = 400_000
_MOST_CUTS_IN_A_LINE = 16


def after(cuts: Floats, domain: Numeric) -> Floats:
    """The least output above each cut."""
    return cuts + 1 if domain.integer else np.nextafter(cuts, np.inf)


def cell_ends(cuts: Floats, domain: Numeric) -> tuple[Floats, Floats]:
    """The first and the last output in each of the cells that the cuts make of the domain."""
    return np.append(domain.low, after(cuts, domain)), np.append(cuts, domain.high)


def joint_chances(parts: Sequence[Floats]) -> Floats:
    """Multiply independent chances by row and value into chances by row and combination."""
    chances = parts[0]
    for part in parts[1:]:
        chances = (chances[:, :, None] * part[:, None, :]).reshape(len(part), -1)
    return chances


class Combinations:
    """Numbers every combination of the private categories. The last column changes fastest.

    Binned numeric columns can be listed too: `bins` has the last value in each of their bins.
    """

    def __init__(self, subject: Subject, bins: Mapping[str, Floats] | None = None) -> None:
        self._subject, self._bins, domains = subject, bins or {}, subject.domains.items()
        self.categories = {n: len(d.categories) for n, d in domains if isinstance(d, Categorical)}
        self._sizes = self.categories | {name: len(last) for name, last in self._bins.items()}
        self.count = math.prod(self._sizes.values())

    def codes(self, numbers: Ints) -> dict[str, Ints]:
        """Each column's category or bin in the combinations with these numbers."""
        codes = np.unravel_index(numbers, tuple(self._sizes.values())) if self._sizes else ()
        return dict(zip(self._sizes, codes, strict=True))

    def values(self, numbers: Ints) -> dict[str, Array]:
        """Every private column's value in those combinations. Other numbers are at the low end."""
        numeric = self._subject.numeric.items()
        values: dict[str, Array] = {name: np.full(len(numbers), d.low) for name, d in numeric}
        for name, codes in self.codes(numbers).items():
            values[name] = self._bins[name][codes] if name in self._bins else codes
        return values

    def numbers(self, values: Mapping[str, Array], size: int) -> Ints:
        """The combination of each of `size` points, from their private values."""
        numbers, bins = np.zeros(size, dtype=np.intp), self._bins
        for name, count in self._sizes.items():
            codes = np.searchsorted(bins[name][:-1], values[name]) if name in bins else values[name]
            numbers = numbers * count + codes
        return numbers

    def chances(self, rows: Ints, rule_set: RuleSet) -> Floats:
        """For some test rows, the chance that each combination is the randomised one."""
        each: list[Floats] = [np.ones((len(rows), 1))]
        for name in self._sizes:
            values = self._subject.test.private[name].values[rows]
            if name in self._bins:
                below = rule_set.numeric[name].cdf(values[:, None], self._bins[name][:-1])
                each.append(np.diff(below, prepend=0.0, append=1.0))
            else:
                each.append(rule_set.categorical[name].probabilities(values))
        return joint_chances(each)


def private_values(subject: Subject, rows: Ints) -> dict[str, Array]:
    """The true values of some test rows, by private column."""
    return {name: column.values[rows] for name, column in subject.test.private.items()}


def listed_outputs(domain: Numeric, grid: Floats | None, most: int) -> Floats | None:
    """A column's possible outputs, if it has a mechanism's `grid` or up to `most` whole numbers."""
    if grid is not None:
        return np.unique(grid)
    return np.arange(domain.low, domain.high + 1) if domain.integer and domain.span < most else None


def sign_type(shape: Sequence[int]) -> type[np.signedinteger]:
    """The smallest type for the signs of a grid's corners. Each axis can double a sign."""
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
        cls, rows: Ints, table_of: Ints, cuts: Mapping[str, Floats], labels: Ints
    ) -> Self:
        """Find the corners from the class of every cell.

        `labels` is by table, combination of categories, and cell along each column of `cuts`.
        Each of those has a row of cuts per table, or one for all.
        """
        cuts = {name: lines for name, lines in cuts.items() if lines.size}
        labels = labels.reshape(len(labels), -1, *(lines.shape[1] + 1 for lines in cuts.values()))
        background = labels.reshape(len(labels), -1)[:, -1]
        in_front = labels != background.reshape(-1, *[1] * (labels.ndim - 1))
        parts = [np.empty((3, 0), dtype=np.intp)]
        for label in np.flatnonzero(np.bincount(labels[in_front])):
            signs = (in_front & (labels == label)).astype(sign_type(labels.shape[1:]))
            for axis in range(1, labels.ndim):
                signs = -np.diff(signs, axis=axis, append=signs.dtype.type(0))
            at = np.flatnonzero(signs)
            parts.append(np.stack([at, np.full(len(at), label), signs.ravel()[at]]))
        corners = np.hstack(parts)
        at, label, sign = corners[:, np.argsort(corners[0] // labels[0].size, kind="stable")]
        table, *places = np.unravel_index(at, labels.shape)
        return cls.of_corners(rows, table_of, cuts, background, [table, label, sign, *places])

    @classmethod
    def of_corners(
        cls,
        rows: Ints,
        table_of: Ints,
        cuts: Mapping[str, Floats],
        background: Ints,
        corners: Corners,
    ) -> Self:
        """Pack corners into small types, and keep only the cuts that have a corner.

        `corners` has an array each of their tables (in rising order), classes, signs, combinations
        of categories, and cells along each column of `cuts`.
        """
        table, label, sign, *places = corners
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
        return sum(a.nbytes for a in (*self.cuts.values(), *self.places, self.label, self.sign))

    def by_row(self, subject: Subject, table_of: Ints) -> Iterator["RowCorners"]:
        """Yield the corners of the tables in `table_of`, in batches of bounded size.

        A table may be asked for several times. Those with a single class have no corners, and are
        skipped.
        """
        counts = np.diff(self.starts)[table_of]
        varied = np.flatnonzero(counts)
        combinations = Combinations(subject).count
        cells = combinations + sum(lines.shape[1] for lines in self.cuts.values())
        load = np.maximum(counts[varied], cells)
        firsts = np.flatnonzero(np.diff((np.cumsum(load) - load) // _NUMBERS_AT_ONCE, prepend=-1))
        for part in np.split(varied, firsts)[1:]:
            yield RowCorners(self, part, table_of[part], combinations)

    def labels_at(self, subject: Subject, table_of: Ints, values: Mapping[str, Array]) -> Ints:
        """Look up the class of one point, given by `values`, in each table of `table_of`."""
        labels = self.background[table_of].astype(np.intp)
        combination = Combinations(subject).numbers(values, len(table_of))
        for corners in self.by_row(subject, table_of):
            cells = [combination[corners.positions]] + [
                (cuts < values[name][corners.positions, None]).sum(axis=1)
                for name, cuts in corners.cuts.items()
            ]
            signs = corners.sign.copy()
            for place, cell in zip(corners.places, cells, strict=True):
                signs *= place >= corners.each(cell.astype(np.min_scalar_type(cell.max())))
            held = corners.total(signs.astype(np.int32))
            labels[corners.positions] += corners.total(
                np.multiply(signs, corners.label, dtype=np.int32)
            )
            labels[corners.positions] -= held * corners.background
        return labels


def _narrow(numbers: Ints) -> Ints:
    return numbers.astype(np.min_scalar_type(numbers.max(initial=0)))


class RowCorners:
    """The corners of several rows' tables in flat arrays, one row after another.

    `positions` says which of the requested tables the rows are. `sizes` has the number of cells on
    each axis.
    """

    def __init__(
        self, tables: CellTables, positions: Ints, table_of: Ints, combinations: int
    ) -> None:
        self.positions, self.background = positions, tables.background[table_of]
        self._counts = tables.starts[table_of + 1] - tables.starts[table_of]
        self._firsts = np.cumsum(self._counts) - self._counts
        shifts = tables.starts[table_of] - self._firsts
        arrays, count = (tables.label, tables.sign, *tables.places), self._counts.sum()
        if np.ptp(shifts):  # Some rows share a table.
            corners = np.arange(count) + self.each(shifts)
            self.label, self.sign, *places = (array.take(corners) for array in arrays)
        else:
            self.label, self.sign, *places = (array[shifts[0] :][:count] for array in arrays)
        self.cuts: dict[str, Floats] = {}
        self.places, self.sizes = places[:1], [combinations]
        for (name, lines), place in zip(tables.cuts.items(), places[1:], strict=True):
            lines = lines[table_of]
            if width := int(np.isfinite(lines.min(axis=0)).sum()):
                self.cuts[name] = lines[:, :width]
                self.places.append(np.minimum(place, width))
                self.sizes.append(width + 1)

    def each(self, by_row: Array) -> Array:
        """Repeat each row's value for each of its corners."""
        return np.repeat(by_row, self._counts)

    def total(self, by_corner: Array) -> Array:
        """Sum a value over each row's corners."""
        return np.add.reduceat(by_corner, self._firsts, dtype=by_corner.dtype)

    def flat(self, axis: int) -> Ints:
        """Each corner's position in an array by row and cell of one axis."""
        flat = self.each(np.arange(len(self.positions)) * self.sizes[axis])
        return np.add(flat, self.places[axis], out=flat)


class _NumericAxis:
    """Gives each corner the chance that one numeric column's output is at most its cut.

    Each pair of a true value and a cut is evaluated once, however many rows and corners have it.
    `positions` says where each corner finds its pair in an array from `chances`.
    """

    def __init__(self, corners: RowCorners, axis: int, name: str, values: Floats) -> None:
        self._name, cuts = name, corners.cuts[name]
        row, place = np.nonzero(np.isfinite(cuts))
        values, value_of = np.unique(values, return_inverse=True)
        limits, limit_of = np.unique(cuts[row, place], return_inverse=True)
        pairs, pair_of = np.unique(value_of[row] * len(limits) + limit_of, return_inverse=True)
        value, limit = np.divmod(pairs, len(limits))
        # A value's cuts come in short lines, which share the work that depends on it alone.
        width = int(np.clip(len(pairs) // len(values) // 2, 1, _MOST_CUTS_IN_A_LINE))
        rank = (np.arange(len(pairs)) - np.searchsorted(value, value)) % width
        line = np.cumsum(rank == 0) - 1
        self._values = values[value[rank == 0]]
        self._cuts = np.full((width, len(self._values)), np.inf)
        self._cuts[rank, line] = limits[limit]
        positions = np.full((len(cuts), corners.sizes[axis]), self._cuts.size, dtype=np.int32)
        positions[row, place] = (rank * len(self._values) + line)[pair_of]
        self.positions: Ints = positions.take(corners.flat(axis))
        self.nbytes = self.positions.nbytes + self._cuts.nbytes + self._values.nbytes

    def chances(self, rule_sets: Sequence[RuleSet]) -> Iterator[Floats]:
        rules = [rule_set.numeric[self._name] for rule_set in rule_sets]
        for below in NumericRule.cdfs(rules, self._values, self._cuts):
            yield np.append(below, 1.0)


class _CombinationAxis:
    """Gives each corner the chance of the combinations of categories up to its own.

    Rows with the same true categories share their chances.
    """

    def __init__(self, corners: RowCorners, rows: Ints, subject: Subject) -> None:
        self._combinations = Combinations(subject)
        numbers = self._combinations.numbers(private_values(subject, rows), len(rows))
        _, first, line = np.unique(numbers, return_index=True, return_inverse=True)
        self._rows = rows[first]
        positions = corners.each(line) * corners.sizes[0] + corners.places[0]
        self.positions: Ints = positions.astype(np.int32)
        self.nbytes = self.positions.nbytes

    def chances(self, rule_sets: Sequence[RuleSet]) -> Iterator[Floats]:
        for rule_set in rule_sets:
            yield self._combinations.chances(self._rows, rule_set).cumsum(axis=1)


class Weighing:
    """Computes class probabilities from the corners of some test rows, for any candidate.

    Where each corner looks up its chances does not depend on the candidate, so that is worked out
    once.
    """

    def __init__(self, corners: RowCorners, rows: Ints, subject: Subject) -> None:
        self._rows, self._background, self._sign = rows, corners.background, corners.sign
        self._width = subject.classes.width
        entry = corners.each(np.arange(len(rows)) * self._width) + corners.label
        self._firsts = np.flatnonzero(np.append(True, entry[1:] != entry[:-1]))
        self._entries = entry[self._firsts]
        self._axes: list[_NumericAxis | _CombinationAxis] = [
            _NumericAxis(corners, axis, name, subject.test.private[name].values[rows])
            for axis, name in enumerate(corners.cuts, 1)
        ]
        if corners.sizes[0] > 1:
            self._axes.append(_CombinationAxis(corners, rows, subject))
        self.nbytes = self._sign.nbytes + sum(axis.nbytes for axis in self._axes)

    def fill(self, q: Floats, rule_sets: Sequence[RuleSet]) -> None:
        """Write its rows' probabilities into `q`, which is by candidate, test row and class."""
        sign, count = self._sign.astype(float), len(rule_sets)
        axes = [(axis.chances(rule_sets), axis.positions.astype(np.intp)) for axis in self._axes]
        totals = np.zeros((count, len(self._rows), self._width))
        weights, factor = np.empty((2, len(sign)))
        for line in totals.reshape(count, -1):
            product = sign
            for chances, positions in axes:
                next(chances).take(positions, out=factor, mode="clip")
                product = np.multiply(product, factor, out=weights)
            line[self._entries] = np.add.reduceat(product, self._firsts)
        totals[:, np.arange(len(self._rows)), self._background] = 1 - totals.sum(axis=2)
        q[:, self._rows] = np.clip(totals, 0, 1, out=totals)


def weighings(tables: CellTables, subject: Subject) -> Iterator[Weighing]:
    """Yield the weighings of all rows whose tables have more than one class."""
    for corners in tables.by_row(subject, tables.table_of):
        yield Weighing(corners, tables.rows[corners.positions], subject)
