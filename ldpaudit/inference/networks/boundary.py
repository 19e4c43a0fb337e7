"""Finds a network's decision boundary over up to two axes, and weighs it into class probabilities.

A square is the range of both axes, for one row in one case. Rows that differ only in private
columns share theirs. The boundary does not depend on the candidate, so it serves every mechanism
and ε. The class at any point follows from the class at the square's top right corner: go along the
top and then down, and change class at each segment that is crossed. A box keeps one class when no
segment touches it.

With F for a column's distribution function, there are two ways to weigh the boundary.

- `Lines` is exact, where x takes at most 4,096 values or is unused. Each value of x makes a line
  along y. Starting from the class at its top, every crossing of the boundary moves the chance of
  the outputs below it, F(crossing), from one class to another.
- `Outlines` gives certain bounds over two continuous axes. By Green's theorem, a class's chance is
  ∮ F_y dF_x around its outline. Both functions are monotone along a segment, so the segment's part
  of the integral is off by at most the chance of the box that it spans. Segments are divided until
  the chances of each row's boxes add up to `WIDTH` or less.
"""

from dataclasses import dataclass, field

import numpy as np

from ldpaudit.inference.cells import batches, listed_outputs, private_values
from ldpaudit.inference.compiling import compiled
from ldpaudit.inference.networks.pieces import pack, trace_squares
from ldpaudit.inference.networks.restriction import TIE_BREAK, FeatureAxis, RestrictedNetwork
from ldpaudit.inference.tracing import confirm, random_values
from ldpaudit.mechanisms.rule_set import RuleSet
from ldpaudit.numerics import Array, Bools, Floats, Ints, spread, stream
from ldpaudit.progress import Progress

_WORK_COST = 0.2
_START_COST = 2
_BATCH_COST = 100_000_000
_TRIAL_SQUARES = 32
_MOST_SEGMENTS = 10_000_000
_NUMBERS_AT_ONCE = 1_000_000
_SEGMENTS_AT_ONCE = 8192
_PROBES = 2048

WIDTH = 0.002
"""The farthest apart that a row's bounds may be."""
_AIM = 0.9 * WIDTH
_MOST_PARTS = 256
_ROUNDS = 8
_ROUNDING = 1e-9


@compiled
def inside_one_class(
    segments: Floats, starts: Ints, squares: Ints, boxes: Floats, labels: Ints
) -> Array:
    """Whether each box is clear of its square's segments. `boxes` is by end, box and axis.

    `labels` comes in as the class at each square's top right corner, and leaves as that at the
    box's bottom left.
    """
    clear, low, high = np.ones(len(squares), dtype=np.bool_), boxes[0], boxes[1]
    for box, square in enumerate(squares):
        left, bottom, right, top = low[box, 0], low[box, 1], high[box, 0], high[box, 1]
        for line in range(starts[square], starts[square + 1]):
            x0, y0 = segments[line, 0], segments[line, 1]
            x1, y1 = segments[line, 2], segments[line, 3]
            near, dx, dy = segments[line, 4], x1 - x0, y1 - y0
            if (x0 < left) != (x1 < left) and y0 + (left - x0) / dx * dy >= bottom:
                change = int(segments[line, 5] - segments[line, 6])
                labels[box] += change if dx > 0 else -change
            is_beside = min(x0, x1) - near > right or max(x0, x1) + near < left
            if not is_beside and min(y0, y1) - near <= top and max(y0, y1) + near >= bottom:
                across = ((left + right) / 2 - x0) * dy - ((bottom + top) / 2 - y0) * dx
                half_width, half_height = (right - left) / 2 + near, (top - bottom) / 2 + near
                clear[box] &= abs(across) > half_width * abs(dy) + half_height * abs(dx)
    return clear


class Tracer:
    """Runs the kernel over all squares, if a trial shows that it is affordable."""

    def __init__(self, network: RestrictedNetwork) -> None:
        self._network, self._packed = network, pack(network.layers)
        self._squares = len(network.subject.patterns[0]) * network.cases
        self._found: Boundary | None = None
        self._tried, self._cost, self._length = 0.0, np.inf, 0.0
        """The allowance of the last trial, and a square's cost and segments in it."""

    def _trace(self, squares: Ints, budget: float) -> tuple[Floats, Ints, Ints, float]:
        """Return what `trace_squares` does for some squares, with the cost in nanoseconds."""
        network, idle = self._network, 2 - len(self._network.axes)
        pattern, case = np.divmod(squares, network.cases)
        first, size = network.starts(network.subject.patterns[0][pattern], case)
        directions = np.ascontiguousarray(np.pad(network.directions, ((idle, 0), (0, 0))))
        start = np.ascontiguousarray(first), directions, TIE_BREAK * size, network.rounding * size
        segments, counts, tops, work = trace_squares(*start, self._packed, budget / _WORK_COST)
        segments[:, 4] += (segments[:, 4] > 0) * sum(axis.error for axis in network.axes)
        segments[:, 5:] = network.classes[segments[:, 5:].astype(np.intp)]
        cost = _WORK_COST * work + _START_COST * network.cost * len(squares)
        return segments, counts, network.classes[tops], cost

    def boundary(self, allowance: float, progress: Progress) -> "Boundary | None":
        """The whole boundary, if it was found before or costs no more than the allowance."""
        squares, count = self._squares, min(self._squares, _TRIAL_SQUARES)
        if self._cost == np.inf and allowance > self._tried:
            tried = stream(0, "trial").choice(squares, count, replace=False)
            segments, _, _, cost = self._trace(tried, allowance * count / squares)
            self._tried, self._cost, self._length = allowance, cost / count, len(segments) / count
        fits = self._cost * squares <= allowance and self._length * squares <= _MOST_SEGMENTS
        if self._found or not fits:
            return self._found
        size = min(_NUMBERS_AT_ONCE // self._network.widest, int(_BATCH_COST / self._cost))
        parts, left = [], 2 * allowance
        for some in batches(squares, size, progress, "Inference: finding the boundary"):
            *traced, spent = self._trace(some, left)
            if (left := left - spent) < 0:
                self._cost = 2 * allowance / squares
                return None
            parts.append(traced)
        self._found = Boundary(self._network, *map(np.concatenate, zip(*parts, strict=True)))
        return self._found


class Boundary:
    """The segments of every square, checked against the model's own `predict`.

    `x` and `y` are the axes. A single axis is `y`.
    """

    def __init__(
        self, network: RestrictedNetwork, segments: Floats, counts: Ints, tops: Ints
    ) -> None:
        self.network, self.segments, self.tops = network, segments, tops
        self.starts, (leaders, pattern_of) = np.r_[0, np.cumsum(counts)], network.subject.patterns
        self.lengths = counts.reshape(len(leaders), -1).sum(axis=1)[pattern_of]
        """The number of each test row's segments."""
        self.run = np.abs(segments[:, 2] - segments[:, 0]).sum() * len(pattern_of) / len(leaders)
        """About how far all rows' segments run along x, and so how often they cross a line."""
        axes: list[FeatureAxis | None] = [None, None, *network.axes]
        self.x, self.y = axes[-2:]
        self._check()

    def square(self, rows: Ints, cases: Ints) -> Ints:
        return self.network.subject.patterns[1][rows] * self.network.cases + cases

    def row_batches(self) -> list[Ints]:
        """Split the test rows into batches whose segments fit the processor's cache."""
        batch = np.cumsum(self.lengths + self.network.cases / 8) // _SEGMENTS_AT_ONCE
        return np.split(np.arange(len(batch)), np.flatnonzero(np.diff(batch)) + 1)

    def classes(self, rows: Ints, cases: Ints, low: Floats, high: Floats) -> tuple[Ints, Bools]:
        """For boxes of positions by axis: the class at a corner, and whether it holds all over."""
        squares, boxes = self.square(rows, cases), np.zeros((2, len(rows), 2))
        boxes[0, :, 2 - low.shape[1] :], boxes[1, :, 2 - low.shape[1] :] = low, high
        labels = self.tops[squares]
        return labels, inside_one_class(self.segments, self.starts, squares, boxes, labels)

    def holds(self, rows: Ints, cases: Ints, low: Floats, high: Floats) -> Bools:
        """Whether each box keeps its row's prediction."""
        labels, clear = self.classes(rows, cases, low, high)
        return clear & (labels == self.network.subject.clean[rows])

    def _check(self) -> None:
        """`predict` must agree at random points, and on both sides of some segments."""
        network, rng = self.network, stream(0, "self-check")
        leaders, axes = network.subject.patterns[0], network.axes
        rows = np.resize(rng.permutation(leaders), _PROBES)
        along = random_values(network.subject, rows, rng)
        cases = rng.integers(network.cases, size=len(rows))
        if len(self.segments):
            lines = rng.integers(len(self.segments), size=_PROBES)
            squares, table = np.searchsorted(self.starts, lines, "right") - 1, self.segments[lines]
            pattern, case = np.divmod(squares, network.cases)
            rows, cases = np.r_[rows, leaders[pattern]], np.r_[cases, case]
            points = table[:, :2] + rng.random((_PROBES, 1)) * (table[:, 2:4] - table[:, :2])
            points += rng.uniform(-4, 4, (_PROBES, 2)) * table[:, 4:5]
            for axis, positions in zip(axes[::-1], points.T[::-1], strict=False):
                domain, values = axis.domain, axis.limit(positions)
                values = np.rint(values) if domain.integer else values
                along[axis.name] = np.r_[along[axis.name], values.clip(domain.low, domain.high)]
        at = np.reshape([axis.position(along[axis.name]) for axis in axes], (-1, len(rows))).T
        labels, clear = self.classes(rows, cases, at, at)
        probes = network.combinations.values(cases) | {axis.name: along[axis.name] for axis in axes}
        confirm(network.subject, rows, probes, labels, clear)


class _Segments:
    """The boundary of some `rows`, in all their cases. With one axis, every segment is level.

    `top` has the class at the top right corner, by row and case. Each segment has its `row` among
    the rows, its `case`, the positions `x` and `y` of its two ends, the classes on its `right` and
    `left`, and the distance `near` within which rounding may decide.
    """

    def __init__(self, boundary: Boundary, rows: Ints) -> None:
        self.network, self.rows, cases = boundary.network, rows, boundary.network.cases
        squares = boundary.square(rows[:, None], np.arange(cases))
        first, self.top = boundary.starts[squares.ravel()], boundary.tops[squares]
        lines, owner = spread(first, boundary.starts[squares.ravel() + 1] - first)
        table, (self.row, self.case) = boundary.segments[lines], np.divmod(owner, cases)
        self.x, self.y, self.near = table[:, [0, 2]], table[:, [1, 3]], table[:, 4]
        self.right, self.left = table[:, 5:].T.astype(np.intp)


@dataclass(frozen=True)
class Atoms:
    """The outputs of an axis that have a chance of their own."""

    axis: FeatureAxis | None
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
            return cls(None, np.zeros(1), np.zeros(1), True)
        domain, grid = axis.domain, rule_set.numeric[axis.name].grid
        listed = listed_outputs(domain, None if grid is None or len(grid) > most else grid, most)
        values = np.array([domain.low, domain.high]) if listed is None else listed
        return cls(axis, values, axis.position(values), listed is not None, values.tobytes())


def _near_lines(along: Floats, across: Floats, near: Floats, lines: Floats) -> tuple[Array, ...]:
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

    def __init__(self, boundary: Boundary, rows: Ints, xs: Atoms, ys: Atoms) -> None:
        self._network, self._rows, self._xs, self._ys = boundary.network, rows, xs, ys
        segments = _Segments(boundary, rows)
        self._top, self._values = segments.top, private_values(boundary.network.subject, rows)
        x, y, where = segments.x, segments.y, np.array([segments.row, segments.case])
        first, last = (np.searchsorted(xs.positions, end, "right") for end in np.sort(x).T)
        line, segment = spread(first, (last - first) * (segments.right != segments.left))
        run = np.diff(x)[segment, 0]
        height = y[segment, 0] + (xs.positions[line] - x[segment, 0]) / run * np.diff(y)[segment, 0]
        if ys.finite or ys.axis is None:
            self._limits = np.r_[-np.inf, ys.values]
            limit = np.searchsorted(ys.positions, height, "right")
        else:
            ends = -np.inf, ys.values[0], np.nextafter(ys.values[1], -np.inf), np.inf
            self._limits = np.r_[ends, ys.axis.limit(height)]
            limit = 4 + np.arange(len(height))
        below = np.where(run > 0, segments.right[segment], segments.left[segment])
        above = segments.right[segment] + segments.left[segment] - below
        self._crossings = np.array([*where[:, segment], line, limit, below, above])
        """Each one's row, case and line, its place in `_limits`, and the classes on both sides."""

        segment, line, low, high = _near_lines(x, y, segments.near, xs.positions)
        stretches, near = np.array([*where[:, segment], line]), segments.near[segment]
        self._settle(stretches, low, high)
        # Along a line, rounding may decide for more than a negligible stretch.
        is_parallel = np.abs(np.diff(x))[segment, 0] <= near
        long = (high - low > 200 * near) & is_parallel & (not ys.finite)
        self._doubts = stretches[:, long], low[long], high[long]
        self.nbytes = self._crossings.nbytes + self._limits.nbytes + self._top.nbytes

    def _settle(self, lines: Ints, low: Floats, high: Floats) -> None:
        """Let `predict` decide the atoms near a tie. One that it moves gets two new crossings."""
        network, xs, ys = self._network, self._xs, self._ys
        first = np.searchsorted(ys.positions, low)
        atom, stretch = spread(first, np.searchsorted(ys.positions, high, "right") - first)
        if not atom.size:
            return
        row, case, line, atom = np.unique(np.vstack([lines[:, stretch], atom]), axis=1)
        along = {of.axis.name: of.values[at] for of, at in ((xs, line), (ys, atom)) if of.axis}
        actual = network.subject.predict(self._rows[row], network.combinations.values(case) | along)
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
        chances, y = self._network.combinations.chances(self._rows, rule_set), self._ys.axis

        def cdf(axis: FeatureAxis | None, row: Ints, limits: Floats, limit: Ints) -> Floats:
            """P[output <= limits[limit]] for each row, through a table if that is less work."""
            if axis is None:
                return 1.0 * (limits >= 0)[limit]
            rule, values = rule_set.numeric[axis.name], self._values[axis.name]
            distinct, place = np.unique(values, return_inverse=True)
            if len(distinct) * len(limits) < 3 * limit.size:
                return rule.cdf(distinct[:, None], limits)[place[row], limit]
            return rule.cdf(values[row], limits[limit])

        def on_line(row: Ints, case: Ints, line: Ints) -> Floats:
            """The chance that each row's output has this case, and on x is that of the line."""
            limits = np.r_[-np.inf, self._xs.values]
            up_to, before = cdf(self._xs.axis, row, limits, np.array([line + 1, line]))
            return (up_to - before) * chances[row, case]

        row, case, line, limit, below, above = self._crossings
        moved = on_line(row, case, line) * cdf(y, row, self._limits, limit)
        width = self._network.subject.classes.width
        q = _by_class(self._top, chances, width, row, below, above, moved)
        (row, case, line), low, high = self._doubts
        if y is None or not row.size:
            return q, np.zeros(len(q))
        rule, values = rule_set.numeric[y.name], self._values[y.name]
        doubt = rule.mass(values[row], y.limit(low), y.limit(high))
        return q, np.bincount(row, doubt * on_line(row, case, line), len(q)).astype(float)


def _by_class(top: Ints, chances: Floats, classes: int, *moves: Array) -> Floats:
    """Give each case's chance to the class at its `top`, and then move some between classes.

    `moves` has an array each of their rows, their new and old classes, and their chances.
    """
    (row, to, source, moved), size = moves, len(top) * classes
    q = np.bincount((np.arange(len(top))[:, None] * classes + top).ravel(), chances.ravel(), size)
    q = q + np.bincount(row * classes + to, moved, size)
    return (q - np.bincount(row * classes + source, moved, size)).reshape(-1, classes).astype(float)


class Outlines:
    """The outlines of the classes for some rows, for every candidate with these atoms."""

    def __init__(self, boundary: Boundary, rows: Ints, xs: Atoms, ys: Atoms) -> None:
        segments = self._segments = _Segments(boundary, rows)
        self._axes, self._ends = boundary.network.axes, (segments.x, segments.y)
        # A line that has a chance of its own may run along the boundary, where rounding decides.
        self._doubts: list[tuple[Ints, Floats, Floats, Floats]] = []
        for side, atoms in enumerate((xs, ys)):
            along, across = self._ends[side], self._ends[1 - side]
            segment, line, *ends = _near_lines(along, across, segments.near, atoms.positions)
            low, high = map(self._axes[1 - side].limit, ends)
            self._doubts.append((segment, atoms.values[line], low, high))
        self._limits = [self._axes[side].limit(self._ends[side].ravel()) for side in (0, 1)]
        self.nbytes = 6 * segments.x.nbytes + 4 * sum(each.nbytes for each, *_ in self._doubts)

    def probabilities(self, rule_set: RuleSet) -> tuple[Floats, Floats]:
        """One candidate's probabilities by row and class, and each row's error bound."""
        segments, network = self._segments, self._segments.network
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
            parts = np.r_[wanted.clip(1, _MOST_PARTS), 1].astype(np.intp)
            parts *= again[segments.row[segment]]
            step, source = spread(np.zeros_like(parts), parts)
            gap, new = np.diff(share, append=0.0) / np.maximum(parts, 1), np.flatnonzero(step)
            segment, share = segment[source], share[source] + step * gap[source]
            divided, below = segment[new], [line[source] for line in below]
            for side, (axis, ends) in enumerate(zip(self._axes, self._ends, strict=True)):
                first, last = ends[:, 0][divided], ends[:, 1][divided]
                limits = axis.limit(first + share[new] * (last - first))
                below[side][new] = rules[side].cdf(values[side][divided], limits)

        moves = segments.row, segments.right, segments.left, integrals
        q = _by_class(segments.top, chances, network.subject.classes.width, *moves)
        return q, width / 2 + doubt
