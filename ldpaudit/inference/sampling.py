"""Utility by sampling, for any model.

Rows get more draws in steps that are fixed beforehand, and the error rate α is split over them.
The limits therefore hold however the draws are steered and whenever they stop.

Regions for a model that can only be queried. They are tested by sampling, never proved.

A box is searched with a few probes at a time, half of them corners, and each change of prediction
is traced back by bisection. The radius and the box then each face a test on fresh uniform draws:
with the audit's confidence, under `TOLERANCE` of their volume changes the prediction.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

import numpy as np
from scipy.special import ndtri

from ldpaudit.attach.subject import Subject
from ldpaudit.inference.regions import TOLERANCE, Regions
from ldpaudit.mechanisms.rule_set import RuleSet
from ldpaudit.numerics import Array, Bools, Floats, Ints, lower_limit, upper_limit
from ldpaudit.progress import Progress
from ldpaudit.schema.estimate import Estimate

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
    regions = Regions.whole(subject, rows, proved=False)
    step = max(1, min(200, _COORDINATES_AT_ONCE // len(subject.domains)))
    for start in range(0, len(rows), step):
        progress("Regions", start, len(rows))
        part = slice(start, start + step)
        _Search(subject, rows[part], 1 - confidence, rng).fill(regions, part)
    progress("Regions", len(rows), len(rows))
    return regions


class _Search:
    """The search for a batch of rows, which move through its steps together."""

    def __init__(
        self, subject: Subject, rows: Ints, alpha: float, rng: np.random.Generator
    ) -> None:
        self.subject, self.rows, self.alpha, self.rng = subject, rows, alpha, rng
        self.centre = np.zeros((len(rows), len(subject.numeric)))
        self.own: dict[str, Bools] = {}
        for axis, (name, domain) in enumerate(subject.numeric.items()):
            values = subject.test.private[name].values[rows]
            self.centre[:, axis] = domain.to_unit(values)
        for name, column in subject.test.private.items():
            if name not in subject.numeric:
                codes = column.values[rows]
                self.own[name] = codes[:, None] == np.arange(len(column.domain.categories))  # type: ignore[union-attr]

    def fill(self, regions: Regions, part: slice) -> None:
        everyone = np.arange(len(self.rows))
        points = self._draw(self._ball(np.zeros(len(everyone))), everyone, 1)
        empty = self._changed(everyone, points)[:, 0]
        live = everyone[~empty]
        radius = self._radius(live)
        boxes = self._ball(radius)
        for name in self.own:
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
        own = {name: allowed.copy() for name, allowed in self.own.items()}
        return _Boxes(np.maximum(self.centre - reach, 0), np.minimum(self.centre + reach, 1), own)

    def _draw(self, boxes: _Boxes, live: Ints, uniform: int, corners: int = 0) -> _Points:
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
            codes = {n: own.repeat(line.shape[1] - 2, axis=1) for n, own in unsafe.codes.items()}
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
        for code in range(boxes.allowed[name].shape[1]):
            points = self._draw(boxes, live, _PROBES, _PROBES)
            points.codes[name][:] = code
            boxes.allowed[name][live, code] |= ~self._changed(live, points).any(axis=1)

    def _grow_side(self, boxes: _Boxes, live: Ints, axis: int, side: Floats, end: float) -> None:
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
            if not self.own[name][row, code]:
                boxes.allowed[name][row, code] = False
                return
        if unit.size:
            offset = unit - self.centre[row]
            axis = np.abs(offset).argmax()
            side = boxes.high if offset[axis] > 0 else boxes.low
            side[row, axis] = self.centre[row, axis] + 0.98 * offset[axis]


AVERAGE_PRECISION = 0.005
WORST_PRECISION = 0.02
ROW_PRECISION = 0.01

_FEWEST_DRAWS = 8
_GROWTH = 1.5
_USUAL_DRAWS = 50_000


class Sampler:
    """Draws one candidate's outputs for test rows, and counts the predicted classes."""

    def __init__(self, subject: Subject, rule_set: RuleSet, rng: np.random.Generator) -> None:
        self._subject, self._rule_set, self._rng = subject, rule_set, rng
        self.clean, self.weights, self.copies = subject.clean, subject.weights, subject.copies
        self.advance: Callable[[float], None] = lambda share: None
        """Told after each batch about how far the work is. Its end is not known beforehand."""
        self._drawn = 0

    def count(self, rows: Ints, draws: Ints) -> Ints:
        subject, width = self._subject, self._subject.classes.width
        counts = np.zeros(len(rows) * width, dtype=np.int64)
        ends = np.cumsum(draws)
        for start in range(0, int(ends[-1]), subject.batch_rows):
            tickets = np.arange(start, min(start + subject.batch_rows, ends[-1]))
            owner = np.searchsorted(ends, tickets, side="right")
            own = rows[owner]
            values = {name: column.values[own] for name, column in subject.test.private.items()}
            classes = subject.predict(own, self._rule_set.sample(values, self._rng))
            counts += np.bincount(owner * width + classes, minlength=len(counts))
            self._drawn += len(tickets)
            self.advance(self._drawn / (self._drawn + max(_USUAL_DRAWS, 10 * len(self.clean))))
        return counts.reshape(len(rows), width)


class _Ladder:
    """Each row's count of surviving predictions, as it climbs through fixed numbers of draws."""

    def __init__(self, sampler: Sampler, first: int, last: float, hits: Ints) -> None:
        rungs = 1 + max(0, math.ceil(math.log(last / first, _GROWTH)))
        self.rungs = np.ceil(first * _GROWTH ** np.arange(rungs)).astype(np.int64)
        self.level = np.zeros(len(hits), dtype=np.intp)
        self.hits = hits.copy()
        self._sampler = sampler

    @property
    def draws(self) -> Ints:
        return self.rungs[self.level]

    def can_climb(self, rows: Ints) -> Ints:
        return rows[self.level[rows] < len(self.rungs) - 1]

    def cost(self, rows: Ints) -> Ints:
        return self.rungs[self.level[rows] + 1] - self.rungs[self.level[rows]]

    def climb(self, rows: Ints) -> None:
        counts = self._sampler.count(rows, self.cost(rows))
        self.hits[rows] += counts[np.arange(len(rows)), self._sampler.clean[rows]]
        self.level[rows] += 1


def _draws_for(precision: float, alpha: float) -> float:
    """Enough for any proportion, by Hoeffding (1963), Theorem 1."""
    return math.log(1 / alpha) / (2 * precision**2)


def sample_candidate(
    sampler: Sampler, confidence: float, *, worst: bool = True
) -> tuple[Floats, Estimate, Estimate | None]:
    """Class shares per row, and the average utility and, if asked for, the worst.

    The shares and the average use the first, equal draws only, so they are unbiased. Draws from
    unequal rows vary less than a binomial's (Hoeffding, 1956, Theorem 4), so its limits hold for
    their sum.
    """
    rows, alpha = np.arange(len(sampler.clean)), (1 - confidence) / 2
    total = (ndtri(alpha) / (2 * AVERAGE_PRECISION)) ** 2 + 3 / AVERAGE_PRECISION
    draws = max(_FEWEST_DRAWS, math.ceil(total / len(rows)))
    counts = sampler.count(rows, np.full(len(rows), draws))
    hits = counts[rows, sampler.clean]
    if np.ptp(sampler.weights):
        shares, average = _weighted_average(sampler, counts, alpha)
    else:
        shares, kept, trials = counts / draws, int(hits.sum()), draws * len(rows)
        low, high = lower_limit(kept, trials, alpha), upper_limit(kept, trials, alpha)
        average = Estimate.between(kept / trials, float(low), float(high))
    if not worst:
        return shares, average, None
    least = average if len(rows) == 1 else _worst(sampler, hits, draws, alpha)
    # Both are estimates, but with no negative weight the truth is never this way round.
    if least.value > average.value and not sampler.copies:
        assert least.lower is not None and least.upper is not None  # noqa: PT018
        least = Estimate.between(average.value, least.lower, least.upper)
    return shares, average, least


def _weighted_average(sampler: Sampler, counts: Ints, alpha: float) -> tuple[Floats, Estimate]:
    """Heavy rows get more draws, by their weight alone. The limits are Hoeffding's, Theorem 2."""
    rows, weights = np.arange(len(counts)), sampler.weights / sampler.weights.sum()
    share = np.abs(weights) / np.abs(weights).sum() if sampler.copies else weights
    wanted = np.ceil(share * _draws_for(AVERAGE_PRECISION, alpha)).astype(np.int64)
    counts = counts + sampler.count(rows, np.maximum(wanted - counts.sum(axis=1), 0))
    draws = counts.sum(axis=1)
    shares = counts / draws[:, None]
    mean = float(np.clip(weights @ shares[rows, sampler.clean], 0, 1))
    reach = math.sqrt(math.log(1 / alpha) * (weights**2 / draws).sum() / 2)
    return shares, Estimate.between(mean, max(0.0, mean - reach), min(1.0, mean + reach))


def _worst(sampler: Sampler, hits: Ints, draws: int, alpha: float) -> Estimate:
    """The least utility of any row, with further draws only for rows that could still have it.

    The least of the lower limits is wrong only if the truly worst row's own is. The least of the
    upper limits is wrong if any row's is, so that side splits its α over the rows too.
    """
    rows = np.arange(len(hits))
    ladder = _Ladder(sampler, draws, _draws_for(WORST_PRECISION / 2, alpha / len(rows) / 50), hits)
    lower_alpha = alpha / len(ladder.rungs)
    upper_alpha = lower_alpha / len(rows)
    lower, upper = lower_limit(hits, draws, lower_alpha), upper_limit(hits, draws, upper_alpha)
    spent = 0
    while (open_rows := ladder.can_climb(rows[lower < upper.min() - 2 * WORST_PRECISION])).size:
        # The lowest rows go first: once one is pinned down, most others need nothing more.
        open_rows = open_rows[np.argsort((ladder.hits / ladder.draws)[open_rows], kind="stable")]
        costs = np.cumsum(ladder.cost(open_rows))
        chosen = open_rows[: 1 + np.searchsorted(costs, max(2048, spent // 6))]
        leader = ladder.can_climb(np.array([upper.argmin()]))
        if leader.size and 2 * ladder.cost(leader)[0] < costs[-1]:
            chosen = np.union1d(chosen, leader)
        spent += int(ladder.cost(chosen).sum())
        ladder.climb(chosen)
        counted = ladder.hits[chosen], ladder.draws[chosen]
        lower[chosen] = np.maximum(lower[chosen], lower_limit(*counted, lower_alpha))
        upper[chosen] = np.minimum(upper[chosen], upper_limit(*counted, upper_alpha))
    low, high = sorted((lower.min(), upper.min()))
    seen = (ladder.hits / ladder.draws)[upper.argmin()]
    value = np.clip(seen, max(low, high - WORST_PRECISION), min(high, low + WORST_PRECISION))
    if sampler.copies:  # Any copy may be the true one, and one of each person's is.
        high = max(high, sampler.copies.highest(upper).min())
    return Estimate.between(value, low, high)


def sample_rows(
    sampler: Sampler, confidence: float, precision: float
) -> tuple[Floats, Floats, Floats]:
    """Each row's utility and its limits, to ±`precision` for all rows at once."""
    rows, first = np.arange(len(sampler.clean)), 256
    # A table of a few rows gets the care of a hundred: its draws are cheap.
    alpha = (1 - confidence) / 2 / max(len(rows), 100)
    hits = sampler.count(rows, np.full(len(rows), first))[rows, sampler.clean]
    ladder = _Ladder(sampler, first, _draws_for(precision, alpha / 50), hits)
    alpha /= len(ladder.rungs)
    while True:
        value = ladder.hits / ladder.draws
        lower = lower_limit(ladder.hits, ladder.draws, alpha)
        upper = upper_limit(ladder.hits, ladder.draws, alpha)
        wide = ladder.can_climb(rows[np.maximum(value - lower, upper - value) > precision])
        if not wide.size:
            return value, lower, upper
        ladder.climb(wide)
