"""Proved regions of a network: the largest boxes that pass a test, by bisection."""

from collections.abc import Callable

import numpy as np

from ldpaudit.arrays import Bools, Floats, Ints
from ldpaudit.parallel.progress import Progress
from ldpaudit.stages.inference.methods.networks.boundary import Boundary
from ldpaudit.stages.inference.methods.networks.propagation import Propagation
from ldpaudit.stages.inference.methods.networks.restricted import RestrictedNetwork
from ldpaudit.stages.inference.regions import Regions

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
