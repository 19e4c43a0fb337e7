"""Proved regions of a network: the largest boxes that pass a test, by bisection.

Bounds on a network's scores over boxes of any number of axes.

Each activation is enclosed between two parallel lines, and the predicted class's lead is carried
back through them to the box (Weng et al., 2018, "Fast-Lin").
"""

from collections.abc import Callable

import numpy as np

from ldpaudit.inference.networks.boundary import Boundary
from ldpaudit.inference.networks.restriction import RestrictedNetwork, Starts
from ldpaudit.inference.regions import Regions
from ldpaudit.numerics import Bools, Floats, Ints
from ldpaudit.progress import Progress

# Up to here, the units' own ranges follow each axis. Beyond, they come from intervals.
_MOST_FOLLOWED = 12
_BOUNDS_AT_ONCE = 2**16


class Propagation:
    """For some test rows, in all their cases."""

    def __init__(self, network: RestrictedNetwork, rows: Ints) -> None:
        self._network, self._first_row, cases = network, rows[0], np.arange(network.cases)
        self._starts = network.starts(np.repeat(rows, len(cases)), np.tile(cases, len(rows)))

    @staticmethod
    def passes(network: RestrictedNetwork) -> int:
        """What one box costs, in predictions."""
        axes = len(network.axes)
        return 4 + len(network.classes) + axes * (axes <= _MOST_FOLLOWED)

    def holds(self, rows: Ints, cases: Ints, low: Floats, high: Floats) -> Bools:
        """Whether each box of positions is sure to keep its row's prediction."""
        network, starts = self._network, self._starts
        step = max(16, _BOUNDS_AT_ONCE // (network.widest * self.passes(network) // 4))
        found = np.empty(len(rows), dtype=bool)
        for start in range(0, len(rows), step):
            part = slice(start, start + step)
            own = (rows[part] - self._first_row) * network.cases + cases[part]
            some = Starts(starts.first[own], starts.size[own])
            found[part] = self._holds(
                some, network.subject.clean[rows[part]], low[part], high[part]
            )
        return found

    def _holds(self, starts: Starts, clean: Ints, low: Floats, high: Floats) -> Bools:
        network, directions = self._network, self._network.directions
        reach = (high - low) / 2 + [axis.error for axis in network.axes]
        middle = starts.first + ((low + high) / 2) @ directions
        slopes, gaps = self._enclose(middle, reach)

        scores = np.eye(len(network.classes))
        best = (network.classes == clean[:, None]).argmax(axis=1)
        rivals = np.arange(len(scores) - 1) + (np.arange(len(scores) - 1) >= best[:, None])
        weights, lead = scores[best, None] - scores[rivals], np.zeros(rivals.shape)
        for layer, slope, gap in reversed(list(zip(network.layers[1:], slopes, gaps, strict=True))):
            lead += weights @ layer.bias
            weights = _times(weights, layer.weights.T)
            lead += _dot(weights, gap) - _dot(np.abs(weights), np.abs(gap))
            weights *= slope[:, None]
        lead += _dot(weights, middle) - _dot(np.abs(_times(weights, directions.T)), reach)
        sure = lead.min(axis=1) > network.rounding * starts.size
        return sure & (network.classes[best] == clean)

    def _enclose(self, middle: Floats, reach: Floats) -> tuple[list[Floats], list[Floats]]:
        """For each hidden layer: the lines' slope, and half the gap from the one through 0."""
        network, slopes, gaps = self._network, [], []
        *hidden, _ = network.layers
        if len(network.axes) <= _MOST_FOLLOWED:
            moves, error = reach[:, :, None] * network.directions, np.zeros_like(middle)
        else:
            moves, error = (
                np.zeros((len(middle), 0, middle.shape[1])),
                reach @ np.abs(network.directions),
            )
        for place, layer in enumerate(hidden, 1):
            radius = np.abs(moves).sum(axis=1) + error
            least = np.minimum(middle - radius, 0)
            most = np.maximum(middle + radius, 0)
            negative = least / np.minimum(least - most, -1e-300)
            slopes.append(1 - (1 - layer.leak) * negative)
            gaps.append((layer.leak - slopes[-1]) * least / 2)
            if place < len(hidden):
                weights, slope = hidden[place].weights, slopes[-1]
                middle = (slope * middle + gaps[-1]) @ weights + hidden[place].bias
                moves = _times(moves * slope[:, None], weights)
                error = (np.abs(slope) * error + np.abs(gaps[-1])) @ np.abs(weights)
        return slopes, gaps


def _times(stacked: Floats, matrix: Floats) -> Floats:
    """As one product, which is much faster than one for each box."""
    return (stacked.reshape(-1, len(matrix)) @ matrix).reshape(*stacked.shape[:2], matrix.shape[1])


def _dot(stacked: Floats, lines: Floats) -> Floats:
    return np.einsum("bkw,bw->bk", stacked, lines)


Test = Callable[[Ints, Ints, Floats, Floats], Bools]
"""From rows, cases and boxes of positions by axis: whether each is sure to keep the prediction."""

_HALVINGS = 24
_BOUNDED_RADIUS_HALVINGS = 12
_BOUNDED_SIDE_HALVINGS = 5
_PREDICTIONS_PER_ROW = 1000
_BOXES_AT_ONCE = 50_000
_NUMBERS_AT_ONCE = 4_000_000
_BATCH_COST = 1e9


def network_regions(
    network: RestrictedNetwork, boundary: Boundary | None, progress: Progress
) -> Regions:
    """Without the boundary, bounds are propagated, and a box grows as far as its cost allows."""
    count = len(network.subject.test)
    regions = Regions.whole(network.subject, np.arange(count), proved=True)
    boxes = _BOXES_AT_ONCE if boundary else _NUMBERS_AT_ONCE // network.widest
    rows_at_once = np.inf if boundary else _BATCH_COST / (_PREDICTIONS_PER_ROW * network.cost)
    step = max(1, int(min(boxes / network.cases, rows_at_once)))
    tests = _PREDICTIONS_PER_ROW // Propagation.passes(network) // network.cases
    sides = 2 * (len(network.axes) + len(network.bins)) * (_BOUNDED_SIDE_HALVINGS + 1)
    for start in range(0, count, step):
        progress("Regions", start, count)
        rows = np.arange(start, min(start + step, count))
        growth = _Growth(network, rows, (boundary or Propagation(network, rows)).holds)
        growth.grow_ball(_HALVINGS if boundary else _BOUNDED_RADIUS_HALVINGS)
        if boundary or tests:
            growth.grow_categories()
        if boundary or tests >= sides:
            growth.grow_sides(_HALVINGS if boundary else _BOUNDED_SIDE_HALVINGS)
        growth.fill(regions)
    progress("Regions", count, count)
    return regions


def _farthest(
    safe: Floats, end: float, passes: Callable[[Ints, Floats], Bools], halvings: int
) -> Floats:
    """From `safe` toward `end`, the last value that passes; `safe` itself if none does."""
    live, found = np.flatnonzero(safe != end), np.full(len(safe), end)
    live = live[~passes(live, found[live])]
    # The radius has already taken a side up to the boundary.
    found[live] = safe[live]
    live = live[passes(live, safe[live] + (end - safe[live]) / 2**halvings)]
    near, far = safe[live], np.full(len(live), end)
    for _ in range(halvings if live.size else 0):
        middle = (near + far) / 2
        passed = passes(live, middle)
        near, far = np.where(passed, middle, near), np.where(passed, far, middle)
    found[live] = near
    return found


class _Growth:
    """Boxes are by row and moving column, in the columns' own units."""

    def __init__(self, network: RestrictedNetwork, rows: Ints, test: Test) -> None:
        self._network, self._rows, self._test, subject = network, rows, test, network.subject
        own = {name: column.values[rows] for name, column in subject.test.private.items()}
        centres = {n: np.clip(own[n], d.low, d.high) for n, d in subject.numeric.items()}
        starts = {n: np.rint(v) if subject.numeric[n].integer else v for n, v in centres.items()}
        self._empty = subject.predict(rows, starts) != subject.clean[rows]
        self._names = [*(axis.name for axis in network.axes), *network.bins]
        self._domains = [subject.numeric[name] for name in self._names]
        self._centre, self._start = (
            np.reshape([values[name] for name in self._names], (-1, len(rows))).T
            for values in (centres, starts)
        )
        self._allowed = {
            name: own[name][:, None] == np.arange(size)
            for name, size in network.listed.items()
            if name not in network.bins
        }
        self._codes = network.codes(np.arange(network.cases))
        self._radius: Floats = np.zeros(len(rows))
        self._sides: Floats = np.array([self._start, self._start])
        self._cases = self._with_categories(self._allowed)

    def _with_categories(self, allowed: dict[str, Bools]) -> Bools:
        """By row and case."""
        inside = np.ones((len(self._rows), self._network.cases), dtype=bool)
        for name, own in allowed.items():
            inside &= own[:, self._codes[name]]
        return inside

    def _outputs(self, sides: Floats) -> Floats:
        whole = np.array([domain.integer for domain in self._domains], dtype=bool)
        return (
            np.where(whole, [np.ceil(sides[0]), np.floor(sides[1])], sides)
            if whole.any()
            else sides
        )

    def _failures(self, live: Ints, sides: Floats, cases: Bools) -> tuple[Ints, Ints]:
        """Of some rows' boxes and cases, those that do not pass."""
        network, sides = self._network, self._outputs(sides)
        for column, (name, last) in enumerate(network.bins.items(), len(network.axes)):
            low, high = np.searchsorted(last[:-1], sides[:, :, column, None])
            cases = cases & (low <= self._codes[name]) & (self._codes[name] <= high)
        positions = np.empty((2, len(live), len(network.axes)))
        for column, axis in enumerate(network.axes):
            positions[:, :, column] = axis.position(sides[:, :, column])
        box, case = np.nonzero(cases)
        failed = ~self._test(self._rows[live[box]], case, *positions[:, box])
        return box[failed], case[failed]

    def _passes(self, live: Ints, sides: Floats) -> Bools:
        return (
            np.bincount(self._failures(live, sides, self._cases[live])[0], minlength=len(live)) == 0
        )

    def _ball(self, live: Ints, radius: Floats) -> Floats:
        low, high = np.reshape([[d.low, d.high] for d in self._domains], (-1, 2)).T
        centre, start, reach = self._centre[live], self._start[live], radius[:, None] * (high - low)
        return np.array([np.clip(centre - reach, low, start), np.clip(centre + reach, start, high)])

    def grow_ball(self, halvings: int) -> None:
        def passes(live: Ints, radius: Floats) -> Bools:
            return self._passes(live, self._ball(live, radius))

        self._radius = _farthest(self._radius, 1.0, passes, halvings)
        self._sides = self._outputs(self._ball(np.arange(len(self._rows)), self._radius))

    def grow_categories(self) -> None:
        if not self._allowed:
            return
        box, case = self._failures(
            np.arange(len(self._rows)), self._sides, np.ones_like(self._cases)
        )
        for name, allowed in self._allowed.items():
            others = {other: own for other, own in self._allowed.items() if other != name}
            counts = self._with_categories(others)[box, case]
            blocked = np.zeros_like(allowed)
            blocked[box[counts], self._codes[name][case[counts]]] = True
            allowed |= ~blocked
        self._cases = self._with_categories(self._allowed)

    def grow_sides(self, halvings: int) -> None:
        for column, domain in enumerate(self._domains):
            self._grow_side(0, column, domain.low, halvings)
            self._grow_side(1, column, domain.high, halvings)

    def _grow_side(self, side: int, column: int, end: float, halvings: int) -> None:
        def passes(live: Ints, values: Floats) -> Bools:
            sides = self._sides[:, live]
            sides[side, :, column] = values
            return self._passes(live, sides)

        self._sides[side, :, column] = _farthest(
            self._sides[side, :, column], end, passes, halvings
        )

    def fill(self, regions: Regions) -> None:
        rows, (low, high) = self._rows, self._outputs(self._sides)
        regions.radius[rows], regions.empty[rows] = self._radius, self._empty
        for column, name in enumerate(self._names):
            regions.low[name][rows], regions.high[name][rows] = low[:, column], high[:, column]
        for name, allowed in self._allowed.items():
            regions.allowed[name][rows] = allowed
