"""Tables of cells on which the prediction is constant, kept as the signed corners of each class.

Take a class's indicator over a table, and difference it along every axis. What is not zero is a
corner, and the indicator is the signed sum of the boxes from the first cell up to each corner. A
box's chance is a product of distribution functions. Corners depend neither on the mechanism nor
on ε, so they are found once for all candidates, and they are far fewer than the cells.

Finding, to the last bit, where a function of one number changes.

Class probabilities from signed corners: each weighs the product of its columns' chances.

Where each corner finds its chances does not depend on the candidate, so it is worked out once.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from ldpaudit.attach.subject import Subject
from ldpaudit.mechanisms import Categorical, Numeric
from ldpaudit.mechanisms.rule_set import RuleSet
from ldpaudit.mechanisms.rules import NumericRule
from ldpaudit.models.structure import Unreadable
from ldpaudit.numerics import Array, Floats, Ints

_POINTS_PER_CALL = 4096
_MOST_BOUNDARIES = 2_000_000
_MAGNITUDE = np.int64(2**63 - 1)


def after(cuts: Floats, domain: Numeric) -> Floats:
    """The least output above each cut."""
    return cuts + 1 if domain.integer else np.nextafter(cuts, np.inf)


def cell_ends(cuts: Floats, domain: Numeric) -> tuple[Floats, Floats]:
    """The first and the last output in each of the cells that the cuts make of the domain."""
    return np.append(domain.low, after(cuts, domain)), np.append(cuts, domain.high)


def _ranks(values: Floats, integer: bool) -> Ints:
    """Whole numbers that count the outputs: neighbouring floats get neighbouring ranks."""
    if integer:
        return values.astype(np.int64)
    bits = np.ascontiguousarray(values, dtype=float).view(np.int64)
    return np.where(bits < 0, -(bits & _MAGNITUDE), bits)


def _values(ranks: Ints, integer: bool) -> Floats:
    return ranks.astype(float) if integer else np.copysign(np.abs(ranks).view(float), ranks)


def find_boundaries(
    function: Callable[[Ints, Floats], Array], lows: Floats, highs: Floats, *, integer: bool
) -> tuple[Ints, Floats]:
    """Each last point before a change in `function(interval, x)`, with the number of its interval.

    Within an interval the function must never return to a value that it has left. Equal values
    at two points then prove that nothing lies between them. A value may be a line of numbers.
    """

    def evaluate(owners: Ints, ranks: Ints) -> Array:
        points = _values(ranks.ravel(), integer)
        return np.asarray(function(np.repeat(owners, ranks.shape[1]), points)).reshape(
            *ranks.shape, -1
        )

    owners: Ints = np.arange(len(lows))
    ranks = np.column_stack([_ranks(lows, integer), _ranks(highs, integer)])
    values = evaluate(owners, ranks)
    found_owners, found_ranks = [], []
    while True:
        line, place = np.nonzero((values[:, 1:] != values[:, :-1]).any(axis=2))
        owners, low, high = owners[line], ranks[line, place], ranks[line, place + 1]
        wide = low + 1 < high
        found_owners.append(owners[~wide])
        found_ranks.append(low[~wide])
        if not wide.any():
            break
        if wide.sum() > _MOST_BOUNDARIES:
            raise Unreadable("the prediction changes in too many places")
        owners, low, high = owners[wide], low[wide], high[wide]
        line, place = line[wide], place[wide]
        # A call has a fixed cost, so few intervals are split many ways.
        ways = int(np.clip(_POINTS_PER_CALL // len(owners), 2, 256))
        width = (high - low).view(np.uint64)[:, None]
        steps = np.maximum(width // np.uint64(ways), 1) * np.arange(1, ways, dtype=np.uint64)
        inner = low[:, None] + np.minimum(steps, width - np.uint64(1)).view(np.int64)
        ranks = np.column_stack([low, inner, high])
        ends = values[line, place, None], values[line, place + 1, None]
        values = np.concatenate([ends[0], evaluate(owners, inner), ends[1]], axis=1)
    owners, cuts = np.concatenate(found_owners), np.concatenate(found_ranks)
    order = np.lexsort((cuts, owners))
    return owners[order], _values(cuts[order], integer)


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


_MOST_CUTS_IN_A_LINE = 16


class _NumericAxis:
    """Each pair of a value and a cut is evaluated once, however many rows and corners have it."""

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
    """Rows with the same categories share their chances."""

    def __init__(self, corners: RowCorners, rows: Ints, subject: Subject) -> None:
        codes = {name: subject.test.private[name].values[rows] for name in categories(subject)}
        combination = combination_of(subject, codes, len(rows))
        _, first, line = np.unique(combination, return_index=True, return_inverse=True)
        self._codes = {name: own[first] for name, own in codes.items()}
        positions = corners.each(line) * corners.sizes[0] + corners.places[0]
        self.positions: Ints = positions.astype(np.int32)
        self.nbytes = self.positions.nbytes

    def chances(self, rule_sets: Sequence[RuleSet]) -> Iterator[Floats]:
        for rule_set in rule_sets:
            each = [rule_set.categorical[n].probabilities(own) for n, own in self._codes.items()]
            yield joint_chances(each).cumsum(axis=1)


class Weighing:
    """The corners of some test rows, ready for any candidate."""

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
        """Its rows of `q`, which is indexed by candidate, test row and class."""
        sign, count = self._sign.astype(float), len(rule_sets)
        axes = [(axis.chances(rule_sets), axis.positions.astype(np.intp)) for axis in self._axes]
        found = np.zeros((count, len(self._rows), self._width))
        weights, factor = np.empty((2, len(sign)))
        for line in found.reshape(count, -1):
            product = sign
            for chances, positions in axes:
                next(chances).take(positions, out=factor, mode="clip")
                product = np.multiply(product, factor, out=weights)
            line[self._entries] = np.add.reduceat(product, self._firsts)
        found[:, np.arange(len(self._rows)), self._background] = 1 - found.sum(axis=2)
        q[:, self._rows] = np.clip(found, 0, 1, out=found)


def weighings(tables: CellTables, subject: Subject) -> Iterator[Weighing]:
    """For the rows whose tables have more than one class."""
    for corners in tables.by_row(subject, tables.table_of):
        yield Weighing(corners, tables.rows[corners.positions], subject)
