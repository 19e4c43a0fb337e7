"""Turns a network's boundary into class probabilities. F is a column's distribution function.

`Lines` is exact, where x takes few values or is unused. Each value of x makes a line along y.
Starting from the class at its top, every crossing of the boundary moves the chance of the outputs
below it, F(crossing), from one class to another.

`Outlines` gives certain bounds over two continuous axes. By Green's theorem, a class's chance is ∮
F_y dF_x around its outline. Both functions are monotone along a segment, so the segment's part of
the integral is off by at most the chance of the box that it spans. Segments are divided until the
chances of each row's boxes add up to `WIDTH` or less.
"""

from dataclasses import dataclass, field

import numpy as np

from ldpaudit.inference.cells import listed_outputs, private_values
from ldpaudit.inference.networks.boundary import Boundary, Segments
from ldpaudit.inference.networks.restriction import FeatureAxis
from ldpaudit.mechanisms.rule_set import RuleSet
from ldpaudit.mechanisms.rules import NumericRule
from ldpaudit.numerics import Array, Floats, Ints, spread

WIDTH = 0.002
"""The farthest apart that a row's bounds may be."""
_AIM = 0.9 * WIDTH
_MOST_PARTS = 256
_ROUNDS = 8
_ROUNDING = 1e-9


@dataclass(frozen=True)
class Atoms:
    """The outputs of an axis that have a chance of their own."""

    values: Floats = field(compare=False)
    positions: Floats = field(compare=False)
    finite: bool
    """Whether they are all its outputs. Otherwise they are the ends of the range."""
    key: bytes = b""
    """The values, in a form that makes equal atoms compare equal."""

    @classmethod
    def of(cls, axis: FeatureAxis | None, rule_set: RuleSet, most: int) -> "Atoms":
        """List up to `most` outputs. An axis that is not used has a single one."""
        if axis is None:
            return cls(np.zeros(1), np.zeros(1), True)
        domain, grid = axis.domain, rule_set.numeric[axis.name].grid
        listed = listed_outputs(domain, None if grid is None or len(grid) > most else grid, most)
        values = np.array([domain.low, domain.high]) if listed is None else listed
        return cls(values, axis.position(values), listed is not None, values.tobytes())


def _near_lines(
    along: Floats, across: Floats, near: Floats, lines: Floats
) -> tuple[Ints, Ints, Floats, Floats]:
    """Find where segments come so `near` to lines that rounding decides the class.

    `lines` are positions on the axis of `along`. Returns each such stretch's segment, its line, and
    its two ends on the other axis.
    """
    first = np.searchsorted(lines, along.min(axis=1) - near)
    line, segment = spread(first, np.searchsorted(lines, along.max(axis=1) + near, "right") - first)
    start, run, reach = along[segment, 0], np.diff(along)[segment, 0], near[segment]
    with np.errstate(divide="ignore", invalid="ignore"):
        shares = (lines[line] - start + np.array([-reach, reach])) / run
    shares = np.where(run == 0, [[0], [1]], shares).clip(0, 1)
    ends = across[segment, 0] + shares * np.diff(across)[segment, 0]
    return segment, line, ends.min(axis=0) - reach, ends.max(axis=0) + reach


class Lines:
    """Where the boundary of some rows crosses the lines, for every candidate with these atoms."""

    def __init__(self, boundary: Boundary, segments: Segments, xs: Atoms, ys: Atoms) -> None:
        self._boundary, self._xs, self._ys = boundary, xs, ys
        self._rows, self._top = segments.rows, segments.top
        self._values = private_values(boundary.network.subject, segments.rows)
        x, y, where = segments.x, segments.y, np.array([segments.row, segments.case])
        first, last = (np.searchsorted(xs.positions, end, "right") for end in np.sort(x).T)
        line, segment = spread(first, (last - first) * (segments.right != segments.left))
        run = np.diff(x)[segment, 0]
        height = y[segment, 0] + (xs.positions[line] - x[segment, 0]) / run * np.diff(y)[segment, 0]
        if ys.finite:
            self._limits = np.r_[-np.inf, ys.values]
            limit = np.searchsorted(ys.positions, height, "right")
        else:
            assert boundary.y is not None
            self._limits = np.r_[-np.inf, ys.values[0], np.nextafter(ys.values[1], -np.inf), np.inf]
            self._limits = np.r_[self._limits, boundary.y.limit(height)]
            limit = 4 + np.arange(len(height))
        below = np.where(run > 0, segments.right[segment], segments.left[segment])
        above = segments.right[segment] + segments.left[segment] - below
        self._crossings = np.array([*where[:, segment], line, limit, below, above])
        """Each one's row, case and line, its place in `_limits`, and the classes on both sides."""

        segment, line, low, high = _near_lines(x, y, segments.near, xs.positions)
        stretches, near = np.array([*where[:, segment], line]), segments.near[segment]
        self._settle(stretches, low, high)
        # Along a line, rounding may decide for more than a negligible stretch.
        long = (
            (high - low > 200 * near) & (np.abs(np.diff(x))[segment, 0] <= near) & (not ys.finite)
        )
        self._doubts = stretches[:, long], low[long], high[long]

    @property
    def nbytes(self) -> int:
        return self._crossings.nbytes + self._limits.nbytes + self._top.nbytes

    def _settle(self, lines: Ints, low: Floats, high: Floats) -> None:
        """Let `predict` decide the atoms near a tie. One that it moves gets two new crossings."""
        boundary, network, xs, ys = self._boundary, self._boundary.network, self._xs, self._ys
        first = np.searchsorted(ys.positions, low)
        atom, stretch = spread(first, np.searchsorted(ys.positions, high, "right") - first)
        if not atom.size:
            return
        row, case, line, atom = np.unique(np.vstack([lines[:, stretch], atom]), axis=1)
        rows = self._rows[row]
        along: dict[str, Floats] = {}
        for axis, values in ((boundary.x, xs.values[line]), (boundary.y, ys.values[atom])):
            along |= {axis.name: values} if axis else {}
        actual = network.subject.predict(rows, network.combinations.values(case) | along)
        read = self._class_at(row, case, line, ys.values[atom])
        before = atom if ys.finite else 2 * atom
        moved = [row, case, line, before + 1, actual, read], [row, case, line, before, read, actual]
        self._crossings = np.hstack([self._crossings, *np.array(moved)[:, :, actual != read]])

    def _class_at(self, row: Ints, case: Ints, line: Ints, values: Floats) -> Ints:
        """The class that the crossings give at a value of y on each of some lines."""
        shape = (*self._top.shape, len(self._xs.values))
        keys = np.asarray(np.ravel_multi_index(tuple(self._crossings[:3]), shape))
        order, wanted = keys.argsort(kind="stable"), np.ravel_multi_index((row, case, line), shape)
        first, last = (np.searchsorted(keys[order], wanted, side) for side in ("left", "right"))
        place, point = spread(first, last - first)
        limit, below, above = self._crossings[3:, order[place]]
        changes = (below - above) * (values[point] <= self._limits[limit])
        return self._top[row, case] + np.bincount(point, changes, len(row)).astype(np.intp)

    def probabilities(self, rule_set: RuleSet) -> tuple[Floats, Floats]:
        """One candidate's probabilities by row and class, and each row's error bound."""
        boundary, network = self._boundary, self._boundary.network
        chances = network.combinations.chances(self._rows, rule_set)
        q = _from_the_top(self._top, chances, network.subject.classes.width)
        row, case, line, limit, below, above = self._crossings
        if boundary.y is None:
            return q, np.zeros(len(q))
        rule, values = rule_set.numeric[boundary.y.name], self._values[boundary.y.name]
        up_to = _cdf(rule, values, row, self._limits, limit)
        _move(
            q,
            row,
            below,
            above,
            self._line_chances(rule_set, row, line) * chances[row, case] * up_to,
        )
        (row, case, line), low, high = self._doubts
        if not row.size:
            return q, np.zeros(len(q))
        doubt = rule.mass(values[row], boundary.y.limit(low), boundary.y.limit(high))
        doubt *= self._line_chances(rule_set, row, line) * chances[row, case]
        return q, np.bincount(row, doubt, len(q)).astype(float)

    def _line_chances(self, rule_set: RuleSet, row: Ints, line: Ints) -> Floats | float:
        """The chance that each row's output on x is that of the line."""
        if (axis := self._boundary.x) is None:
            return 1.0
        rule, limits = rule_set.numeric[axis.name], np.r_[-np.inf, self._xs.values]
        up_to, before = _cdf(rule, self._values[axis.name], row, limits, np.array([line + 1, line]))
        return up_to - before


def _cdf(rule: NumericRule, values: Floats, row: Ints, limits: Floats, limit: Ints) -> Floats:
    """P[output <= limits[limit]] for each values[row], through a table if that is less work."""
    distinct, place = np.unique(values, return_inverse=True)
    if len(distinct) * len(limits) < 3 * limit.size:
        return rule.cdf(distinct[:, None], limits)[place[row], limit]
    return rule.cdf(values[row], limits[limit])


def _from_the_top(top: Ints, chances: Floats, classes: int) -> Floats:
    """The probabilities by row and class if each case had its top right class all over."""
    places = np.arange(len(top))[:, None] * classes + top
    totals = np.bincount(places.ravel(), chances.ravel(), len(top) * classes)
    return totals.reshape(-1, classes).astype(float)


def _move(q: Array, row: Ints, to: Ints, source: Ints, chance: Floats) -> None:
    """Move some chance from one class to another, in the rows' probabilities `q`."""
    for labels, sign in ((to, 1), (source, -1)):
        q += sign * np.bincount(row * q.shape[1] + labels, chance, q.size).reshape(q.shape)


class Outlines:
    """The outlines of the classes for some rows, for every candidate with these atoms."""

    def __init__(self, boundary: Boundary, segments: Segments, xs: Atoms, ys: Atoms) -> None:
        assert boundary.x is not None and boundary.y is not None  # noqa: PT018
        self._network, self._segments = boundary.network, segments
        self._axes, self._ends = (boundary.x, boundary.y), (segments.x, segments.y)
        # A line that has a chance of its own may run along the boundary, where rounding decides.
        self._doubts: list[tuple[Ints, Floats, Floats, Floats]] = []
        for side, atoms in enumerate((xs, ys)):
            along, across = self._ends[side], self._ends[1 - side]
            segment, line, *ends = _near_lines(along, across, segments.near, atoms.positions)
            low, high = map(self._axes[1 - side].limit, ends)
            self._doubts.append((segment, atoms.values[line], low, high))
        self._limits = boundary.x.limit(segments.x.ravel()), boundary.y.limit(segments.y.ravel())

    @property
    def nbytes(self) -> int:
        return 6 * self._segments.x.nbytes + 4 * sum(segment.nbytes for segment, *_ in self._doubts)

    def probabilities(self, rule_set: RuleSet) -> tuple[Floats, Floats]:
        """One candidate's probabilities by row and class, and each row's error bound."""
        segments, network = self._segments, self._network
        chances, count = network.combinations.chances(segments.rows, rule_set), len(segments.rows)
        weights = chances[segments.row, segments.case] * (segments.right != segments.left)
        rules = [rule_set.numeric[axis.name] for axis in self._axes]
        true = private_values(network.subject, segments.rows[segments.row])
        values = [true[axis.name] for axis in self._axes]

        doubt = np.full(count, _ROUNDING)
        for side, (segment, atom, low, high) in enumerate(self._doubts):
            mass = rules[side].mass(values[side][segment], atom, atom)
            mass *= rules[1 - side].mass(values[1 - side][segment], low, high)
            row = segments.row[segment]
            doubt += np.bincount(row, mass * chances[row, segments.case[segment]], count)

        # Points along the segments, in order: their segment, their share of it, and F there.
        segment = np.repeat(np.arange(len(weights)), 2)
        share = np.tile([0.0, 1.0], len(weights))
        below = [rules[side].cdf(values[side][segment], self._limits[side]) for side in (0, 1)]
        integrals, width = np.zeros(len(weights)), np.zeros(count)
        for attempt in range(_ROUNDS, 0, -1):
            start, row = segment[:-1], segments.row[segment[:-1]]
            rise = np.diff(below[0]) * (start == segment[1:]) * weights[start]
            boxes = np.abs(rise * np.diff(below[1]))
            total = np.bincount(row, boxes, count)
            again = (total + 2 * doubt > WIDTH) & (attempt > 1)
            done = ~again[row]
            width += total * ~again
            trapezoids = done * rise * (below[1][:-1] + below[1][1:]) / 2
            integrals += np.bincount(start, trapezoids, len(weights))
            if done.all():
                break
            # For the fewest points, each box is divided in proportion to the root of its chance.
            roots = np.sqrt(boxes)
            wanted = np.ceil(roots * np.bincount(row, roots, count)[row] / _AIM)
            parts = (
                np.r_[wanted.clip(1, _MOST_PARTS), 1].astype(np.intp) * again[segments.row[segment]]
            )
            step, source = spread(np.zeros(len(parts), dtype=np.intp), parts)
            gap = np.diff(share, append=0.0) / np.maximum(parts, 1)
            segment, share, new = (
                segment[source],
                share[source] + step * gap[source],
                np.flatnonzero(step),
            )
            divided, below = segment[new], [line[source] for line in below]
            for side, (axis, ends) in enumerate(zip(self._axes, self._ends, strict=True)):
                first, last = ends[:, 0][divided], ends[:, 1][divided]
                limits = axis.limit(first + share[new] * (last - first))
                below[side][new] = rules[side].cdf(values[side][divided], limits)

        q = _from_the_top(segments.top, chances, network.subject.classes.width)
        _move(q, segments.row, segments.right, segments.left, integrals)
        return q, width / 2 + doubt
