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
from itertools import chain
from typing import Self

import numpy as np

from ldpaudit.attach.subject import Subject
from ldpaudit.domains import Categorical, Numeric
from ldpaudit.mechanisms.rule_set import RuleSet
from ldpaudit.mechanisms.rules import NumericRule
from ldpaudit.numerics import Array, Floats, Ints
from ldpaudit.progress import Progress, silent

Values = Mapping[str, Array]
"""Some points' values, by private column."""
Cuts = Mapping[str, Floats]
_NUMBERS_AT_ONCE = 400_000
_MOST_CUTS_IN_A_LINE = 16


def batches(count: int, size: int, progress: Progress = silent, step: str = "") -> Iterator[Ints]:
    """Yield the numbers below `count`, `size` or at least one at a time, and report the `step`."""
    for start in range(0, count, size := max(1, size)):
        progress(step, start, count)
        yield np.arange(start, min(start + size, count))
    progress(step, count, count)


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
        self.subject, self._bins, domains = subject, bins or {}, subject.domains.items()
        self.categories = {n: len(d.categories) for n, d in domains if isinstance(d, Categorical)}
        self._sizes = self.categories | {name: len(last) for name, last in self._bins.items()}
        self.shape, self.count = tuple(self._sizes.values()), math.prod(self._sizes.values())

    def codes(self, numbers: Ints) -> dict[str, Ints]:
        """Each column's category or bin in the combinations with these numbers."""
        codes = np.unravel_index(numbers, self.shape) if self._sizes else ()
        return dict(zip(self._sizes, codes, strict=True))

    def values(self, numbers: Ints) -> dict[str, Array]:
        """Every private column's value in those combinations. Other numbers are at the low end."""
        numeric = self.subject.numeric.items()
        values: dict[str, Array] = {name: np.full(len(numbers), d.low) for name, d in numeric}
        for name, codes in self.codes(numbers).items():
            values[name] = self._bins[name][codes] if name in self._bins else codes
        return values

    def numbers(self, values: Values, size: int) -> Ints:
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
            values = self.subject.test.private[name].values[rows]
            if name in self._bins:
                below = rule_set.numeric[name].cdf(values[:, None], self._bins[name][:-1])
                each.append(np.diff(below, prepend=0.0, append=1.0))
            else:
                each.append(rule_set.categorical[name].probabilities(values))
        return joint_chances(each)


def private_values(subject: Subject, rows: Ints | slice = slice(None)) -> dict[str, Array]:
    """The true values of some test rows, or of all, by private column."""
    return {name: column.values[rows] for name, column in subject.test.private.items()}


def listed_outputs(domain: Numeric, grid: Floats | None, most: int) -> Floats | None:
    """A column's possible outputs, if it has a mechanism's `grid` or up to `most` whole numbers."""
    if grid is not None:
        return np.unique(grid)
    return np.arange(domain.low, domain.high + 1) if domain.integer and domain.span < most else None


def label_outputs(subject: Subject, outputs: Values, rows: Ints) -> Ints:
    """Predict some rows with every combination of the columns' outputs. Each gets an axis."""
    shape = [len(values) for values in outputs.values()]
    places = zip(outputs, np.indices(shape), strict=True)
    replaced = {name: np.tile(outputs[name][at.ravel()], len(rows)) for name, at in places}
    return subject.predict(np.repeat(rows, math.prod(shape)), replaced).reshape(-1, *shape)


def sign_type(shape: Sequence[int]) -> type[np.signedinteger]:
    """The smallest type for the signs of a grid's corners. Each axis can double a sign."""
    return np.int8 if sum(size > 1 for size in shape) < 8 else np.int32


class CellTables:
    """The predicted class in every cell, for some test rows.

    A table has an axis for the combinations of categories, and one for each numeric column that
    is cut. Cuts c make the cells (-inf, c[0]], (c[0], c[1]], ..., (c[-1], inf).

    Attributes
    ----------
    rows, table_of
        The test rows, and each one's table. Rows that differ only in private columns share one.
    cuts
        A line per table, padded with inf. The cells that padding makes repeat the last real one.
    background
        By table, the class that has no corners, and holds every cell that the others leave.
    starts
        Each table's first corner, and the end. A table's corners are in the order of classes.
    label, sign, places
        Each corner's class, its sign and, by axis, its cell.
    """

    def __init__(
        self, rows: Ints, table_of: Ints, cuts: Cuts, background: Ints, corners: Sequence[Ints]
    ) -> None:
        """Pack corners into small types, and keep only the cuts that have a corner.

        `corners` has an array each of their tables (in rising order), classes, signs, combinations
        of categories, and cells along each column of `cuts`.
        """
        table, label, sign, combination, *places = corners
        self.rows, self.table_of, self.background = rows, table_of, background
        self.cuts, self.places, count = {}, [_narrow(combination)], len(background)
        for (name, lines), place in zip(cuts.items(), places, strict=True):
            size = lines.shape[1] + 1
            flat, used = table.astype(np.intp) * size + place, np.zeros((count, size), dtype=bool)
            used.ravel()[flat] = True
            used &= np.isfinite(np.pad(lines, ((0, 0), (0, 1)), constant_values=np.inf))
            owner, cut = np.divmod(np.flatnonzero(used), size)
            if not owner.size:
                continue
            rank = np.arange(len(owner)) - np.searchsorted(owner, np.arange(count))[owner]
            width = int(rank.max()) + 1
            self.cuts[name] = np.full((count, width), np.inf)
            self.cuts[name][owner, rank] = np.broadcast_to(lines, (count, size - 1))[owner, cut]
            ranks = np.full((count, size), width, dtype=np.min_scalar_type(width))
            ranks[owner, cut] = rank
            self.places.append(ranks.ravel()[flat])
        self.starts, self.label = np.searchsorted(table, np.arange(count + 1)), _narrow(label)
        self.sign = sign.astype(np.min_scalar_type(-1 - int(np.abs(sign).max(initial=0))))
        arrays = *self.cuts.values(), *self.places, self.label, self.sign
        self.nbytes = sum(array.nbytes for array in arrays)

    @classmethod
    def of_labels(cls, rows: Ints, table_of: Ints, cuts: Cuts, labels: Ints) -> Self:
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
        return cls(rows, table_of, cuts, background, [table, label, sign, *places])

    def by_row(self, subject: Subject) -> Iterator["RowCorners"]:
        """Yield the rows' corners, in batches of bounded size.

        Rows whose table has a single class have no corners, and are skipped.
        """
        counts, combinations = np.diff(self.starts)[self.table_of], Combinations(subject).count
        varied = np.flatnonzero(counts)
        cells = combinations + sum(lines.shape[1] for lines in self.cuts.values())
        load = np.maximum(counts[varied], cells)
        firsts = np.flatnonzero(np.diff((np.cumsum(load) - load) // _NUMBERS_AT_ONCE, prepend=-1))
        for positions in np.split(varied, firsts)[1:]:
            yield RowCorners(self, positions, combinations)

    def labels_at(self, subject: Subject, values: Values) -> Ints:
        """Look up the class of one point for each of `rows`, given its private `values`."""
        labels = self.background[self.table_of].astype(np.intp)
        combination = Combinations(subject).numbers(values, len(labels))
        for corners in self.by_row(subject):
            some, signs = corners.positions, corners.sign.copy()
            cells = [(cuts < values[n][some, None]).sum(axis=1) for n, cuts in corners.cuts.items()]
            for place, cell in zip(corners.places, [combination[some], *cells], strict=True):
                signs *= place >= corners.each(_narrow(cell))
            labels[some] += corners.total(np.multiply(signs, corners.label, dtype=np.int32))
            labels[some] -= corners.total(signs.astype(np.int32)) * corners.background
        return labels


def _narrow(numbers: Ints) -> Ints:
    return numbers.astype(np.min_scalar_type(numbers.max(initial=0)))


class RowCorners:
    """The corners of several rows' tables in flat arrays, one row after another.

    `rows` are the test rows, and `positions` their places among the tables' rows. `sizes` has the
    number of cells on each axis.
    """

    def __init__(self, tables: CellTables, positions: Ints, combinations: int) -> None:
        table_of, self.rows = tables.table_of[positions], tables.rows[positions]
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


def _distinct_pairs(values: Floats, cuts: Floats) -> tuple[Floats, Floats, Ints]:
    """List each pair of a row's true value and one of its cuts once, however many rows have it.

    Returns the values, and a short column of cuts for each, which share the work that depends on
    the value alone. The third array has each pair's flat position, by row and cell. That of a last
    cell lies one past the end.
    """
    row, place = np.nonzero(np.isfinite(cuts))
    values, value_of = np.unique(values, return_inverse=True)
    limits, limit_of = np.unique(cuts[row, place], return_inverse=True)
    pairs, pair_of = np.unique(value_of[row] * len(limits) + limit_of, return_inverse=True)
    value, limit = np.divmod(pairs, len(limits))
    height = int(np.clip(len(pairs) // len(values) // 2, 1, _MOST_CUTS_IN_A_LINE))
    rank = (np.arange(len(pairs)) - np.searchsorted(value, value)) % height
    column = np.cumsum(rank == 0) - 1
    table = np.full((height, column[-1] + 1), np.inf)
    table[rank, column] = limits[limit]
    positions = np.full((len(cuts), cuts.shape[1] + 1), table.size, dtype=np.int32)
    positions[row, place] = (rank * table.shape[1] + column)[pair_of]
    return values[value[rank == 0]], table, positions


class Weighing:
    """Computes class probabilities from the corners of some test rows, for any candidate.

    For each axis, a candidate gives a table of the chances that the output is at most a cell. Where
    each corner looks up its chances does not depend on the candidate, so that is worked out once.
    """

    def __init__(self, corners: RowCorners, subject: Subject) -> None:
        self._rows, self._background, self._sign = corners.rows, corners.background, corners.sign
        self._combinations, values = Combinations(subject), private_values(subject, corners.rows)
        entry = corners.each(np.arange(len(self._rows)) * subject.classes.width) + corners.label
        self._firsts = np.flatnonzero(np.append(True, entry[1:] != entry[:-1]))
        self._entries = entry[self._firsts]
        self._pairs: dict[str, list[Floats]] = {}
        self._lookups: list[Ints] = []
        for axis, (name, cuts) in enumerate(corners.cuts.items(), 1):
            *self._pairs[name], positions = _distinct_pairs(values[name], cuts)
            self._lookups.append(positions.take(corners.flat(axis)))
        if (count := corners.sizes[0]) > 1:  # Rows with the same categories share their chances.
            numbers = self._combinations.numbers(values, len(self._rows))
            _, first, line = np.unique(numbers, return_index=True, return_inverse=True)
            self._leaders = self._rows[first]
            self._lookups.append((corners.each(line) * count + corners.places[0]).astype(np.int32))
        kept = chain([self._sign], self._lookups, *self._pairs.values())
        self.nbytes = sum(array.nbytes for array in kept)

    def fill(self, q: Floats, rule_sets: Sequence[RuleSet]) -> None:
        """Write its rows' probabilities into `q`, which is by candidate, test row and class."""
        sign, lookups = self._sign.astype(float), [each.astype(np.intp) for each in self._lookups]
        cdfs = [
            NumericRule.cdfs([rule_set.numeric[name] for rule_set in rule_sets], *pairs)
            for name, pairs in self._pairs.items()
        ]
        totals = np.zeros((len(q), len(self._rows), q.shape[2]))
        weights, factor = np.empty((2, len(sign)))
        for line, rule_set in zip(totals.reshape(len(q), -1), rule_sets, strict=True):
            product, tables = sign, [np.append(next(cdf), 1.0) for cdf in cdfs]
            if self._combinations.count > 1:
                tables.append(self._combinations.chances(self._leaders, rule_set).cumsum(axis=1))
            for table, lookup in zip(tables, lookups, strict=True):
                table.take(lookup, out=factor, mode="clip")
                product = np.multiply(product, factor, out=weights)
            line[self._entries] = np.add.reduceat(product, self._firsts)
        totals[:, np.arange(len(self._rows)), self._background] = 1 - totals.sum(axis=2)
        q[:, self._rows] = np.clip(totals, 0, 1, out=totals)
