"""Finds and keeps a network's decision boundary over up to two axes, for every test row.

A square is the range of both axes, for one row in one case. Rows that differ only in private
columns share theirs. The boundary does not depend on the candidate, so it serves every mechanism
and ε.

The class at any point follows from the class at the square's top right corner: go along the top and
then down, and change class at each segment that is crossed. A box keeps one class when no segment
touches it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ldpaudit.inference.compiling import compiled
from ldpaudit.inference.networks.pieces import Packed, trace_squares
from ldpaudit.inference.networks.restriction import TIE_BREAK, FeatureAxis, RestrictedNetwork
from ldpaudit.inference.tracing import Mismatch, random_values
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


@dataclass(frozen=True)
class Segments:
    """The boundary of some rows, in all their cases. With one axis, every segment is level."""

    rows: Ints
    top: Ints
    """By row and case, the class at the top right corner."""
    row: Ints
    """For each segment, its place in `rows`."""
    case: Ints
    x: Floats
    y: Floats
    """The positions of each segment's two ends."""
    near: Floats
    """The distance within which rounding may decide."""
    right: Ints
    left: Ints
    """The class on each side."""


class Tracer:
    """Runs the kernel over all squares, if a trial shows that it is affordable."""

    def __init__(self, network: RestrictedNetwork) -> None:
        self._network, layers = network, network.layers
        self.squares = len(network.subject.patterns[0]) * network.cases
        widths = np.array([len(layer.bias) for layer in layers])
        biases, leaks, influence = np.zeros((3, len(layers), widths.max()))
        onward = np.ones(widths[-1])
        for place, layer in reversed(list(enumerate(layers))):
            units = place, slice(widths[place])
            biases[units], leaks[units] = layer.bias, layer.leak
            influence[units] = np.abs(1 - layer.leak) * onward
            onward = np.sqrt(layer.weights**2 @ onward**2)
        weights = np.concatenate([np.empty(0), *(layer.weights.ravel() for layer in layers[1:])])
        self._packed = Packed(widths, weights, biases, leaks, influence)
        self._trial: tuple[float, float] | None = None
        self._tried = 0.0

    def _trace(self, squares: Ints, budget: float) -> tuple[Floats, Ints, Ints, float]:
        """Return what `trace_squares` does for some squares, with the cost in nanoseconds."""
        network, idle = self._network, 2 - len(self._network.axes)
        pattern, case = np.divmod(squares, network.cases)
        first, size = network.starts(network.subject.patterns[0][pattern], case)
        directions = np.ascontiguousarray(np.pad(network.directions, ((idle, 0), (0, 0))))
        ties, margins = TIE_BREAK * size, network.rounding * size
        segments, counts, tops, work = trace_squares(
            np.ascontiguousarray(first),
            directions,
            ties,
            margins,
            self._packed,
            budget / _WORK_COST,
        )
        segments[:, 4] += (segments[:, 4] > 0) * sum(axis.error for axis in network.axes)
        segments[:, 5:] = network.classes[segments[:, 5:].astype(np.intp)]
        cost = _WORK_COST * work + _START_COST * network.cost * len(squares)
        return segments, counts, network.classes[tops], cost

    def boundary(self, allowance: float, progress: Progress) -> "Boundary | None":
        """Find the whole boundary, or return None if that would cost more than the allowance."""
        if self._trial is None and allowance > self._tried:
            count = min(self.squares, _TRIAL_SQUARES)
            tried = stream(0, "trial").choice(self.squares, count, replace=False)
            segments, _, _, cost = self._trace(tried, allowance * count / self.squares)
            self._tried = allowance
            self._trial = (cost / count, len(segments) / count) if cost < np.inf else None
        cost, length = self._trial or (np.inf, np.inf)
        if cost * self.squares > allowance or length * self.squares > _MOST_SEGMENTS:
            return None
        step = max(1, min(_NUMBERS_AT_ONCE // self._network.widest, int(_BATCH_COST / cost)))
        parts, left = [], 2 * allowance
        for start in range(0, self.squares, step):
            progress("Inference: finding the boundary", start, self.squares)
            *traced, spent = self._trace(np.arange(start, min(start + step, self.squares)), left)
            if (left := left - spent) < 0:
                self._trial = 2 * allowance / self.squares, length
                return None
            parts.append(traced)
        progress("Inference: finding the boundary", self.squares, self.squares)
        return Boundary(self._network, *map(np.concatenate, zip(*parts, strict=True)))


class Boundary:
    """The segments of every square, checked against the model's own `predict`.

    `x` and `y` are the axes. A single axis is `y`.
    """

    def __init__(
        self, network: RestrictedNetwork, segments: Floats, counts: Ints, tops: Ints
    ) -> None:
        self.network, self._segments, self._tops = network, segments, tops
        self._starts = np.r_[0, np.cumsum(counts)]
        axes: list[FeatureAxis | None] = [None, None, *network.axes]
        self.x, self.y = axes[-2:]
        self._check()

    def _square(self, rows: Ints, cases: Ints | int) -> Ints:
        return self.network.subject.patterns[1][rows] * self.network.cases + cases

    @cached_property
    def lengths(self) -> Ints:
        """The number of each test row's segments."""
        first = self._square(np.arange(len(self.network.subject.test)), 0)
        return self._starts[first + self.network.cases] - self._starts[first]

    def crossings(self, lines: int) -> float:
        """About how often all rows' segments cross so many evenly spaced lines along y."""
        subject = self.network.subject
        return lines * self._run * len(subject.test) / len(subject.patterns[0])

    @cached_property
    def _run(self) -> float:
        return float(np.abs(self._segments[:, 2] - self._segments[:, 0]).sum())

    def batches(self) -> Iterator[Ints]:
        """Split the test rows into batches whose segments fit the processor's cache."""
        batch = np.cumsum(self.lengths + self.network.cases / 8) // _SEGMENTS_AT_ONCE
        yield from np.split(np.arange(len(batch)), np.flatnonzero(np.diff(batch)) + 1)

    def of(self, rows: Ints) -> Segments:
        """The segments of some test rows."""
        cases = self.network.cases
        squares = (self._square(rows, 0)[:, None] + np.arange(cases)).ravel()
        first = self._starts[squares]
        lines, owner = spread(first, self._starts[squares + 1] - first)
        table, top = self._segments[lines], self._tops[squares].reshape(len(rows), cases)
        x, y, (right, left) = table[:, [0, 2]], table[:, [1, 3]], table[:, 5:].T.astype(np.intp)
        row, case = np.divmod(owner, cases)
        return Segments(rows, top, row, case, x, y, table[:, 4], right, left)

    def classes(self, rows: Ints, cases: Ints, low: Floats, high: Floats) -> tuple[Ints, Bools]:
        """For boxes of positions by axis: the class at a corner, and whether it holds all over."""
        squares, boxes = self._square(rows, cases), np.zeros((2, len(rows), 2))
        boxes[0, :, 2 - low.shape[1] :], boxes[1, :, 2 - low.shape[1] :] = low, high
        labels = self._tops[squares]
        return labels, inside_one_class(self._segments, self._starts, squares, boxes, labels)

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
        if len(self._segments):
            lines = rng.integers(len(self._segments), size=_PROBES)
            squares, table = (
                np.searchsorted(self._starts, lines, "right") - 1,
                self._segments[lines],
            )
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
        if (clear & (labels != network.subject.predict(rows, probes))).any():
            raise Mismatch
