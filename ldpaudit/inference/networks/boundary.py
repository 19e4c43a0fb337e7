"""A network's decision boundary over up to two axes. It does not depend on the candidate.

The kernel that tests boxes against the segments of a network's boundary.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ldpaudit.inference.compiling import compiled
from ldpaudit.inference.networks.pieces import trace_squares
from ldpaudit.inference.networks.restriction import TIE_BREAK, Axis, RestrictedNetwork
from ldpaudit.inference.tracing import Mismatch
from ldpaudit.numerics import Array, Bools, Floats, Ints, spread, stream
from ldpaudit.progress import Progress


@compiled
def inside_one_class(
    segments: Floats, starts: Ints, squares: Ints, low: Floats, high: Floats, labels: Ints
) -> Array:
    """Whether each box is clear of its square's segments. Adds each class's change from the top
    right corner to the box's own to `labels`."""
    clear = np.ones(len(squares), dtype=np.bool_)
    for box, square in enumerate(squares):
        left, bottom, right, top = low[box, 0], low[box, 1], high[box, 0], high[box, 1]
        for line in range(starts[square], starts[square + 1]):
            x0, y0, x1, y1 = (
                segments[line, 0],
                segments[line, 1],
                segments[line, 2],
                segments[line, 3],
            )
            near, dx, dy = segments[line, 4], x1 - x0, y1 - y0
            if (x0 < left) != (x1 < left) and y0 + (left - x0) / dx * dy >= bottom:
                change = int(segments[line, 5] - segments[line, 6])
                labels[box] += change if dx > 0 else -change
            if (
                min(x0, x1) - near <= right
                and max(x0, x1) + near >= left
                and min(y0, y1) - near <= top
                and max(y0, y1) + near >= bottom
            ):
                across = ((left + right) / 2 - x0) * dy - ((bottom + top) / 2 - y0) * dx
                reach = ((right - left) / 2 + near) * abs(dy) + ((top - bottom) / 2 + near) * abs(
                    dx
                )
                clear[box] &= abs(across) > reach
    return clear


_WORK_COST = 0.2
_START_COST = 2
_BATCH_COST = 100_000_000
_TRIAL_SQUARES = 32
_MOST_SEGMENTS = 10_000_000
_NUMBERS_AT_ONCE = 1_000_000
_SEGMENTS_AT_ONCE = 8192
_PROBES = 2048


@dataclass(frozen=True)
class Segments:
    """Those of some rows, in all their cases. With one axis, x is idle and they are level."""

    rows: Ints
    top: Ints
    """By row and case, the class at the top right corner."""
    row: Ints
    """For each segment, its place in `rows`."""
    case: Ints
    x: Floats
    y: Floats
    """By segment and end."""
    near: Floats
    """The distance within which rounding may decide."""
    right: Ints
    left: Ints
    """The class on each side."""


class Tracer:
    """A square is a pattern of the other columns, in one case."""

    def __init__(self, network: RestrictedNetwork) -> None:
        self._network, layers = network, network.layers
        self.squares = len(network.subject.patterns[0]) * network.cases
        widths = np.array([len(layer.bias) for layer in layers])
        biases, leaks, influence = np.zeros((3, len(layers), widths.max()))
        onward = np.ones(widths[-1])
        for place, layer in reversed(list(enumerate(layers))):
            own = place, slice(widths[place])
            biases[own], leaks[own] = layer.bias, layer.leak
            influence[own] = np.abs(1 - layer.leak) * onward
            onward = np.sqrt(layer.weights**2 @ onward**2)
        weights = np.concatenate([np.empty(0), *(layer.weights.ravel() for layer in layers[1:])])
        self._packed = widths, weights, biases, leaks, influence
        self._trial: tuple[float, float] | None = None
        self._tried = 0.0

    def _trace(self, squares: Ints, budget: float) -> tuple[Floats, Ints, Ints, float]:
        network, idle = self._network, 2 - len(self._network.axes)
        pattern, case = np.divmod(squares, network.cases)
        starts = network.starts(network.subject.patterns[0][pattern], case)
        segments, counts, tops, work = trace_squares(
            np.ascontiguousarray(starts.first),
            np.ascontiguousarray(np.pad(network.directions, ((idle, 0), (0, 0)))),
            TIE_BREAK * starts.size,
            network.rounding * starts.size,
            *self._packed,
            budget / _WORK_COST,
        )
        segments[:, 4] += (segments[:, 4] > 0) * sum(axis.error for axis in network.axes)
        segments[:, 5:] = network.classes[segments[:, 5:].astype(np.intp)]
        cost = _WORK_COST * work + _START_COST * network.cost * len(squares)
        return segments, counts, network.classes[tops], cost

    def boundary(self, allowance: float, progress: Progress) -> "Boundary | None":
        """None if a trial of a few squares shows that it would cost more."""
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
            *found, spent = self._trace(np.arange(start, min(start + step, self.squares)), left)
            if (left := left - spent) < 0:
                self._trial = 2 * allowance / self.squares, length
                return None
            parts.append(found)
        progress("Inference: finding the boundary", self.squares, self.squares)
        return Boundary(self._network, *map(np.concatenate, zip(*parts, strict=True)))


class Boundary:
    def __init__(
        self, network: RestrictedNetwork, segments: Floats, counts: Ints, tops: Ints
    ) -> None:
        self.network, self._segments, self._tops = network, segments, tops
        self._starts = np.r_[0, np.cumsum(counts)]
        self.x: Axis | None
        self.y: Axis | None
        self.x, self.y = [None, None, *network.axes][-2:]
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
        return (
            lines
            * self._run
            * len(self.network.subject.test)
            / len(self.network.subject.patterns[0])
        )

    @cached_property
    def _run(self) -> float:
        return float(np.abs(self._segments[:, 2] - self._segments[:, 0]).sum())

    def batches(self) -> Iterator[Ints]:
        """The test rows, with so few segments at a time that they stay in the cache."""
        batch = np.cumsum(self.lengths + self.network.cases / 8) // _SEGMENTS_AT_ONCE
        yield from np.split(np.arange(len(batch)), np.flatnonzero(np.diff(batch)) + 1)

    def of(self, rows: Ints) -> Segments:
        cases = self.network.cases
        squares = (self._square(rows, 0)[:, None] + np.arange(cases)).ravel()
        first = self._starts[squares]
        lines, owner = spread(first, self._starts[squares + 1] - first)
        own, top = self._segments[lines], self._tops[squares].reshape(len(rows), cases)
        right, left = own[:, 5:].T.astype(np.intp)
        row, case = np.divmod(owner, cases)
        return Segments(
            rows, top, row, case, own[:, [0, 2]], own[:, [1, 3]], own[:, 4], right, left
        )

    def classes(self, rows: Ints, cases: Ints, low: Floats, high: Floats) -> tuple[Ints, Bools]:
        """For boxes of positions by axis: the class at a corner, and whether it holds all over."""
        squares, idle = self._square(rows, cases), ((0, 0), (2 - low.shape[1], 0))
        labels = self._tops[squares]
        low, high = (np.ascontiguousarray(np.pad(ends, idle)) for ends in (low, high))
        return labels, inside_one_class(self._segments, self._starts, squares, low, high, labels)

    def holds(self, rows: Ints, cases: Ints, low: Floats, high: Floats) -> Bools:
        """Whether each box keeps its row's prediction."""
        labels, clear = self.classes(rows, cases, low, high)
        return clear & (labels == self.network.subject.clean[rows])

    def _check(self) -> None:
        """`predict` must agree at random points, and on both sides of some segments."""
        network, rng = self.network, stream(0, "self-check")
        leaders, axes = network.subject.patterns[0], network.axes
        rows = np.resize(rng.permutation(leaders), _PROBES)
        cases, along = network.random_points(rows, rng)
        if len(self._segments):
            lines = rng.integers(len(self._segments), size=_PROBES)
            pattern, case = np.divmod(
                np.searchsorted(self._starts, lines, "right") - 1, network.cases
            )
            rows, cases, own = (
                np.r_[rows, leaders[pattern]],
                np.r_[cases, case],
                self._segments[lines],
            )
            points: Array = own[:, :2] + rng.random((_PROBES, 1)) * (own[:, 2:4] - own[:, :2])
            points += rng.uniform(-4, 4, (_PROBES, 2)) * own[:, 4:5]
            for axis, positions in zip(axes[::-1], points.T[::-1], strict=False):
                domain, values = axis.domain, axis.limit(positions)
                values = np.clip(
                    np.rint(values) if domain.integer else values, domain.low, domain.high
                )
                along[axis.name] = np.r_[along[axis.name], values]
        at = np.reshape([axis.position(along[axis.name]) for axis in axes], (-1, len(rows))).T
        labels, clear = self.classes(rows, cases, at, at)
        if (
            clear & (labels != network.subject.predict(rows, network.values(rows, cases, along)))
        ).any():
            raise Mismatch
