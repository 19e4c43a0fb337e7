"""Robustness regions for a model that can only be queried. They are tested, never proved.

A box is searched with a few probes at a time, half of them corners, and each change of prediction
is traced back by bisection. The radius and the box then each face a test on fresh uniform draws:
with the audit's confidence, under `TOLERANCE` of their volume changes the prediction.
"""

import math
from dataclasses import dataclass
from itertools import count

import numpy as np

from ldpaudit.attach.subject import Subject
from ldpaudit.inference.cells import Combinations, private_values
from ldpaudit.inference.regions import TOLERANCE, Regions
from ldpaudit.numerics import Array, Bools, Floats, Ints
from ldpaudit.progress import Progress

MOST_COLUMNS_GROWN = 64

_COORDINATES_AT_ONCE = 20_000
_POINTS_PER_CALL = 1000
_PROBES = 64
_SEARCH_ROUNDS = 4
_BISECTIONS = 22
_CUTS_BEFORE_HALVING = 8


@dataclass(frozen=True)
class _Boxes:
    """One box per row: numeric sides in unit scale, and a set of values per categorical column."""

    low: Floats
    high: Floats
    allowed: dict[str, Bools]


@dataclass(frozen=True)
class _Points:
    """Points indexed by row and probe: unit coordinates, and a code per categorical column."""

    unit: Floats
    codes: dict[str, Ints]

    def pick(self, rows: Array, probes: Ints) -> "_Points":
        """One probe for each of some rows."""
        codes = {name: values[rows, probes, None] for name, values in self.codes.items()}
        return _Points(self.unit[rows, probes, None], codes)


def sample_regions(
    subject: Subject, rows: Ints, confidence: float, rng: np.random.Generator, progress: Progress
) -> Regions:
    """Search for the regions of some test rows, a batch at a time."""
    regions = Regions.whole(subject, rows, proved=False)
    step = max(1, min(200, _COORDINATES_AT_ONCE // len(subject.domains)))
    for start in range(0, len(rows), step):
        progress("Regions", start, len(rows))
        part = slice(start, start + step)
        _BoxSearch(subject, rows[part], 1 - confidence, rng).fill(regions, part)
    progress("Regions", len(rows), len(rows))
    return regions


class _BoxSearch:
    """The search for a batch of rows, which move through its steps together.

    In its methods, `live` holds the positions in the batch of the rows that are still being
    searched.
    """

    def __init__(
        self, subject: Subject, rows: Ints, alpha: float, rng: np.random.Generator
    ) -> None:
        self.subject, self.rows, self.alpha, self.rng = subject, rows, alpha, rng
        self.centre = np.zeros((len(rows), len(subject.numeric)))
        values, sizes = private_values(subject, rows), Combinations(subject).categories
        for axis, (name, domain) in enumerate(subject.numeric.items()):
            self.centre[:, axis] = domain.to_unit(values[name])
        self.is_true = {name: values[name][:, None] == np.arange(sizes[name]) for name in sizes}
        """For each categorical column, marks each row's true category."""

    def fill(self, regions: Regions, part: slice) -> None:
        """Run the search, and write the boxes into that `part` of `regions`."""
        everyone = np.arange(len(self.rows))
        points = self._draw(self._ball(np.zeros(len(everyone))), everyone, 1)
        empty = self._changed(everyone, points)[:, 0]
        live = everyone[~empty]
        radius = self._radius(live)
        boxes = self._ball(radius)
        for name in self.is_true:
            self._grow_categories(boxes, live, name)
        # Each side takes its own search, which for a whole image would take hours.
        columns = self.centre.shape[1]
        for axis in range(columns if columns <= MOST_COLUMNS_GROWN else 0):
            self._grow_side(boxes, live, axis, boxes.low, 0.0)
            self._grow_side(boxes, live, axis, boxes.high, 1.0)
        self._test(boxes, live)

        room = np.minimum(
            np.where(boxes.low > 0, self.centre - boxes.low, 1.0),
            np.where(boxes.high < 1, boxes.high - self.centre, 1.0),
        )
        regions.radius[part] = np.minimum(radius, room.min(axis=1, initial=1.0))
        regions.empty[part] = empty
        for axis, (name, domain) in enumerate(self.subject.numeric.items()):
            regions.low[name][part] = domain.from_unit(boxes.low[:, axis])
            regions.high[name][part] = domain.from_unit(boxes.high[:, axis])
        for name, allowed in boxes.allowed.items():
            regions.allowed[name][part] = allowed

    def _ball(self, radius: Floats) -> _Boxes:
        reach = radius[:, None]
        true = {name: marks.copy() for name, marks in self.is_true.items()}
        return _Boxes(np.maximum(self.centre - reach, 0), np.minimum(self.centre + reach, 1), true)

    def _draw(self, boxes: _Boxes, live: Ints, uniform: int, corners: int = 0) -> _Points:
        """Draw random points in each box: first some of its corners, then uniform ones."""
        shape = (len(live), corners + uniform)
        shares = self.rng.random((*shape, self.centre.shape[1]))
        shares[:, :corners] = shares[:, :corners].round()
        unit = boxes.low[live, None] * (1 - shares) + boxes.high[live, None] * shares
        codes: dict[str, Ints] = {}
        for name, allowed in boxes.allowed.items():
            ranked = np.argsort(~allowed[live], axis=1, kind="stable")
            ranks = self.rng.integers(allowed[live].sum(axis=1, keepdims=True), size=shape)
            codes[name] = np.take_along_axis(ranked, ranks, axis=1)
        return _Points(unit, codes)

    def _changed(self, live: Ints, points: _Points) -> Bools:
        """Whether each point changes its row's prediction."""
        subject, rows = self.subject, self.rows[live]
        drawn: dict[str, Array] = dict(points.codes)
        for axis, (name, domain) in enumerate(subject.numeric.items()):
            drawn[name] = domain.from_unit(points.unit[:, :, axis])
        drawn = {name: values.ravel() for name, values in drawn.items()}
        classes = subject.predict(np.repeat(rows, points.unit.shape[1]), drawn)
        return classes.reshape(points.unit.shape[:2]) != subject.clean[rows, None]

    def _nearest_change(
        self, live: Ints, points: _Points, distance: Floats
    ) -> tuple[Ints, _Points]:
        """The rows with a probe that changes the prediction, and the nearest such probe."""
        changed = self._changed(live, points)
        hit = np.flatnonzero(changed.any(axis=1))
        return live[hit], points.pick(hit, np.where(changed, distance, np.inf).argmin(axis=1)[hit])

    def _last_safe(self, live: Ints, safe: Floats, unsafe: _Points) -> Floats:
        """Bisect each row's line from a safe point to one that changes the prediction.

        A call has a fixed cost, so with few rows it asks for all that the next steps could need.
        """
        if not live.size:
            return safe
        room = min(_POINTS_PER_CALL, 2 * _COORDINATES_AT_ONCE // len(self.subject.domains))
        ahead = int(np.clip(math.log2(room / len(live) + 1), 1, 6))
        line, each = np.hstack([safe[:, None], unsafe.unit]), np.arange(len(live))
        for left in range(_BISECTIONS, 0, -ahead):
            steps = range(min(ahead, left))
            for _ in steps:
                middles = (line[:, :-1] + line[:, 1:]) / 2
                line = np.insert(line, range(1, line.shape[1]), middles, axis=1)
            codes = {n: code.repeat(line.shape[1] - 2, axis=1) for n, code in unsafe.codes.items()}
            changed, last = self._changed(live, _Points(line[:, 1:-1], codes)), np.zeros_like(each)
            for step in reversed(steps):
                last += ~changed[each, last + (1 << step) - 1] * (1 << step)
            line = line[each[:, None], last[:, None] + np.arange(2)]
        return line[:, 0]

    def _test_size(self, attempt: int) -> int:
        """Draws for a test that may be one of many: attempt j gets 1/(j (j + 1)) of α."""
        alpha = self.alpha / 2 / (attempt * (attempt + 1))
        return math.ceil(math.log(alpha) / math.log1p(-TOLERANCE))

    def _radius(self, live: Ints) -> Floats:
        """Shrink each radius to the nearest change, until a batch of draws finds none."""
        radius = np.ones(len(self.rows))
        for attempt in count(1):
            if not live.size or not self.centre.size:
                break
            points = self._draw(self._ball(radius), live, self._test_size(attempt), _PROBES)
            distance = np.abs(points.unit - self.centre[live, None]).max(axis=2)
            live, nearest = self._nearest_change(live, points, distance)
            safe = self._last_safe(live, self.centre[live], nearest)
            radius[live] = np.abs(safe - self.centre[live]).max(axis=1)
            if attempt > _CUTS_BEFORE_HALVING:
                radius[live] /= 2
            live = live[radius[live] > 0]
        return radius

    def _grow_categories(self, boxes: _Boxes, live: Ints, name: str) -> None:
        """Add each of a column's categories to the boxes where no probe objects."""
        for code in range(boxes.allowed[name].shape[1]):
            points = self._draw(boxes, live, _PROBES, _PROBES)
            points.codes[name][:] = code
            boxes.allowed[name][live, code] |= ~self._changed(live, points).any(axis=1)

    def _grow_side(self, boxes: _Boxes, live: Ints, axis: int, side: Floats, end: float) -> None:
        """Push one side of the boxes to the `end` of its range, and pull it back from changes."""
        face = side[:, axis].copy()
        side[live, axis] = end
        for _ in range(_SEARCH_ROUNDS):
            live = live[np.abs(side[live, axis] - face[live]) > 1e-6]
            if not live.size:
                return
            slab = _Boxes(boxes.low.copy(), boxes.high.copy(), boxes.allowed)
            (slab.high if end == 0 else slab.low)[:, axis] = face
            points = self._draw(slab, live, _PROBES // 2, _PROBES // 2)
            distance = np.abs(points.unit[:, :, axis] - face[live, None])
            live, nearest = self._nearest_change(live, points, distance)
            start = nearest.unit[:, 0].copy()
            start[:, axis] = face[live]
            side[live, axis] = self._last_safe(live, start, nearest)[:, axis]

    def _test(self, boxes: _Boxes, live: Ints) -> None:
        """Shrink each box until a whole batch of fresh draws keeps the prediction."""
        for attempt in count(1):
            if not live.size:
                return
            points = self._draw(boxes, live, self._test_size(attempt))
            distance = np.abs(points.unit - self.centre[live, None]).max(axis=2, initial=0.0)
            live, nearest = self._nearest_change(live, points, distance)
            for position, row in enumerate(live):
                codes = {name: int(codes[position, 0]) for name, codes in nearest.codes.items()}
                self._exclude(boxes, row, nearest.unit[position, 0], codes)
            if attempt > _CUTS_BEFORE_HALVING:
                boxes.low[live] = (boxes.low[live] + self.centre[live]) / 2
                boxes.high[live] = (boxes.high[live] + self.centre[live]) / 2
            if attempt > 64:  # Nothing but the point itself is left.
                return

    def _exclude(self, boxes: _Boxes, row: int, unit: Floats, codes: dict[str, int]) -> None:
        """Cut one point out of a box: by a category not the row's own, else its farthest side."""
        for name, code in codes.items():
            if not self.is_true[name][row, code]:
                boxes.allowed[name][row, code] = False
                return
        if unit.size:
            offset = unit - self.centre[row]
            axis = np.abs(offset).argmax()
            side = boxes.high if offset[axis] > 0 else boxes.low
            side[row, axis] = self.centre[row, axis] + 0.98 * offset[axis]
