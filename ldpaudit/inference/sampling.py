"""Estimates utility, robustness regions and noisy scores by sampling, which works for any model.

The average utility is found to ±0.005 and the worst case to ±0.02. Every row gets the same few
draws, which give the average and the group metrics. Further draws go only to rows that could still
be the worst. A row's draws rise in steps that are fixed beforehand, and the error rate α is split
over those steps. The Clopper-Pearson limits therefore hold however the draws are steered and
whenever they stop. `Auditor.utility` draws until every row is within ±0.01, for all rows at once.

Regions are tested, never proved, so their mass can exceed the utility. A box is searched with a few
probes at a time, half of them corners, and each change of prediction is traced back by bisection.
The radius and the box then each face a test on fresh uniform draws: with the audit's confidence,
under `TOLERANCE` of their volume changes the prediction. Over 64 numeric columns, the box is not
grown beyond the radius.

The AUC and the Brier score follow from `noisy_scores`. Under a plan, each row is scored with every
response, so nothing is left to chance. Under any other mechanism, and for a plan with too many
responses, a few noisy copies of each row are scored. Their error is independent between rows, so
the intervals count it as part of the rows' variance.

There are about 200,000 noisy copies in all, from 1 to 200 of each row. A plan is sampled too if
rows times responses exceed 5 million, and people are drawn at random if there are over a million
rows. With more than two classes, those products count the classes too. `scored_rows` gives the rows
that were used.
"""

import math
from collections.abc import Callable

import numpy as np
import pandas as pd
from numpy.random import Generator
from scipy.special import ndtri

from ldpaudit.attach.subject import Subject
from ldpaudit.inference.cells import Combinations, batches, private_values
from ldpaudit.inference.enumeration import Responses, combinations, response_chances
from ldpaudit.inference.regions import TOLERANCE, Regions
from ldpaudit.mechanisms.rule_set import RuleSet
from ldpaudit.metrics.ranking import MOST_SCORES, RowScores, score_columns
from ldpaudit.numerics import Array, Bools, Floats, Ints, lower_limit, upper_limit
from ldpaudit.progress import Progress
from ldpaudit.schema.estimate import Estimate

AVERAGE_PRECISION = 0.005
WORST_PRECISION = 0.02
ROW_PRECISION = 0.01

_FEWEST_DRAWS = 8
_GROWTH = 1.5
_USUAL_DRAWS = 50_000

_MOST_COLUMNS_GROWN = 64
_COORDINATES_AT_ONCE = 20_000
_POINTS_PER_CALL = 1000
_PROBES = 64
_SEARCH_ROUNDS = 4
_BISECTIONS = 22
_CUTS_BEFORE_HALVING = 8


def _draws_for(precision: float, alpha: float) -> float:
    """The draws that give any proportion to this precision (Hoeffding, 1963, Theorem 1)."""
    return math.log(1 / alpha) / (2 * precision**2)


def _rungs(first: int, last: float) -> Ints:
    """The fixed numbers of draws through which a row rises, from `first` until `last` is met."""
    count = 1 + max(0, math.ceil(math.log(last / first, _GROWTH)))
    return np.ceil(first * _GROWTH ** np.arange(count)).astype(np.int64)


class Sampler:
    """Draws one candidate's outputs for the test rows, and counts the predicted classes.

    `advance` gets the share of the work that is done. That is a guess, as the end is not known.
    """

    def __init__(self, subject: Subject, rule_set: RuleSet, rng: Generator) -> None:
        self._subject, self._rule_set, self._rng = subject, rule_set, rng
        self._rows, self._drawn = np.arange(len(subject.test)), 0
        self.advance: Callable[[float], None] = lambda share: None

    def _count(self, rows: Ints, draws: Ints) -> Ints:
        """Randomise each row as often as `draws` says, and count its predictions by class."""
        subject, width, ends = self._subject, self._subject.classes.width, np.cumsum(draws)
        counts = np.zeros(len(rows) * width, dtype=np.int64)
        for tickets in batches(int(ends[-1]), subject.batch_rows):
            owner = np.searchsorted(ends, tickets, side="right")
            drawn = self._rule_set.sample(private_values(subject, rows[owner]), self._rng)
            classes = subject.predict(rows[owner], drawn)
            counts += np.bincount(owner * width + classes, minlength=len(counts))
            self._drawn += len(tickets)
            self.advance(self._drawn / (self._drawn + max(_USUAL_DRAWS, 10 * len(self._rows))))
        return counts.reshape(len(rows), width)

    def _hits(self, rows: Ints, draws: Ints) -> Ints:
        """Like `_count`, but count only the draws that keep the clean prediction."""
        return self._count(rows, draws)[np.arange(len(rows)), self._subject.clean[rows]]

    def candidate(self, confidence: float, worst: bool) -> tuple[Floats, Estimate, Estimate | None]:
        """Class shares per row, and the average utility and, if asked for, the worst.

        The shares and the average use the first, equal draws only, so they are unbiased. Draws from
        unequal rows vary less than a binomial's (Hoeffding, 1956, Theorem 4), so its limits hold
        for their sum.
        """
        subject, rows, alpha = self._subject, self._rows, (1 - confidence) / 2
        total = (ndtri(alpha) / (2 * AVERAGE_PRECISION)) ** 2 + 3 / AVERAGE_PRECISION
        draws = max(_FEWEST_DRAWS, math.ceil(total / len(rows)))
        counts = self._count(rows, np.full(len(rows), draws))
        hits = counts[rows, subject.clean]
        if np.ptp(subject.weights):
            shares, average = self._weighted_average(counts, alpha)
        else:
            shares, kept, trials = counts / draws, int(hits.sum()), draws * len(rows)
            low, high = lower_limit(kept, trials, alpha), upper_limit(kept, trials, alpha)
            average = Estimate.between(kept / trials, float(low), float(high))
        if not worst or len(rows) == 1:
            return shares, average, average if worst else None
        return shares, average, self._worst(hits, draws, alpha, average.value)

    def _weighted_average(self, counts: Ints, alpha: float) -> tuple[Floats, Estimate]:
        """Estimate the class shares and the average utility where rows have unequal weights.

        Heavy rows get more draws, by their weight alone. The limits are Hoeffding's (1963,
        Theorem 2).
        """
        subject, weights = self._subject, self._subject.weights / self._subject.weights.sum()
        share = np.abs(weights) / np.abs(weights).sum() if subject.copies else weights
        wanted = np.ceil(share * _draws_for(AVERAGE_PRECISION, alpha)).astype(np.int64)
        counts = counts + self._count(self._rows, np.maximum(wanted - counts.sum(axis=1), 0))
        draws = counts.sum(axis=1)
        shares = counts / draws[:, None]
        mean = float(np.clip(weights @ shares[self._rows, subject.clean], 0, 1))
        reach = math.sqrt(math.log(1 / alpha) * (weights**2 / draws).sum() / 2)
        return shares, Estimate.between(mean, max(0.0, mean - reach), min(1.0, mean + reach))

    def _worst(self, hits: Ints, first: int, alpha: float, average: float) -> Estimate:
        """The least utility of any row, with further draws only for rows that could still have it.

        The least of the lower limits is wrong only if the truly worst row's is. The least of the
        upper limits is wrong if any row's is, so that side splits its α over the rows too.
        """
        rows, level, spent = self._rows, np.zeros_like(self._rows), 0
        rungs = _rungs(first, _draws_for(WORST_PRECISION / 2, alpha / len(rows) / 50))
        cost = np.diff(rungs, append=rungs[-1])  # Of the next rung. It is 0 on the last.
        lower_alpha, upper_alpha = alpha / len(rungs), alpha / len(rungs) / len(rows)
        lower, upper = lower_limit(hits, first, lower_alpha), upper_limit(hits, first, upper_alpha)
        while (live := rows[(lower < upper.min() - 2 * WORST_PRECISION) & (cost[level] > 0)]).size:
            # The lowest rows go first: once one is pinned down, most others need nothing more.
            live = live[np.argsort(hits[live] / rungs[level[live]], kind="stable")]
            costs = np.cumsum(cost[level[live]])
            chosen = live[: 1 + np.searchsorted(costs, max(2048, spent // 6))]
            if 0 < 2 * cost[level[upper.argmin()]] < costs[-1]:
                chosen = np.union1d(chosen, [upper.argmin()])
            spent += int(cost[level[chosen]].sum())
            hits[chosen] += self._hits(chosen, cost[level[chosen]])
            level[chosen] += 1
            counted = hits[chosen], rungs[level[chosen]]
            lower[chosen] = np.maximum(lower[chosen], lower_limit(*counted, lower_alpha))
            upper[chosen] = np.minimum(upper[chosen], upper_limit(*counted, upper_alpha))
        low, high = sorted((lower.min(), upper.min()))
        seen = (hits / rungs[level])[upper.argmin()]
        value = np.clip(seen, max(low, high - WORST_PRECISION), min(high, low + WORST_PRECISION))
        if copies := self._subject.copies:  # Any copy may be the true one; one of each person's is.
            return Estimate.between(value, low, max(high, copies.highest(upper).min()))
        # Both are estimates, but with no negative weight the worst is never above the average.
        return Estimate.between(min(value, average), low, high)

    def each_row(self, confidence: float, precision: float) -> tuple[Floats, Floats, Floats]:
        """Each row's utility and its limits, to ±`precision` for all rows at once."""
        # A table of a few rows gets the care of a hundred: its draws are cheap.
        alpha = (1 - confidence) / 2 / max(len(self._rows), 100)
        rungs, live = _rungs(256, _draws_for(precision, alpha / 50)), self._rows
        (hits, draws), alpha = np.zeros((2, len(live)), dtype=np.int64), alpha / len(rungs)
        for rung in rungs:
            hits[live] += self._hits(live, rung - draws[live])
            draws[live] = rung
            lower, upper = lower_limit(hits, draws, alpha), upper_limit(hits, draws, alpha)
            reach = np.maximum(hits / draws - lower, upper - hits / draws)
            if not (live := np.flatnonzero(reach > precision)).size:
                break
        return hits / draws, lower, upper


def sample_regions(
    subject: Subject, rows: Ints, confidence: float, rng: Generator, progress: Progress
) -> Regions:
    """Search for the regions of some test rows, a batch at a time."""
    regions = Regions(subject, rows)
    size = min(200, _COORDINATES_AT_ONCE // len(subject.domains))
    for part in batches(len(rows), size, progress, "Regions"):
        _BoxSearch(subject, rows[part], 1 - confidence, rng).fill(regions, part)
    return regions


class _BoxSearch:
    """The search for a batch of rows, which move through its steps together.

    A box has `sides` in unit scale, by end (low, high), row and numeric column, and the `allowed`
    values of each categorical column. A point lists its numeric values in unit scale, and then the
    codes of its categories. `live` holds the positions in the batch of the rows that are still
    being searched.
    """

    def __init__(self, subject: Subject, rows: Ints, alpha: float, rng: Generator) -> None:
        self.subject, self.rows, self.alpha, self.rng = subject, rows, alpha, rng
        self.true, sizes = private_values(subject, rows), Combinations(subject).categories
        unit = [domain.to_unit(self.true[name]) for name, domain in subject.numeric.items()]
        self.centre, self.numbers = np.reshape(unit, (-1, len(rows))).T, slice(len(unit))
        self.sides = np.array([self.centre, self.centre])
        self.allowed = {name: self.true[name][:, None] == np.arange(sizes[name]) for name in sizes}

    def fill(self, regions: Regions, part: Ints) -> None:
        """Run the search, and write the boxes into that `part` of `regions`."""
        everyone, columns = np.arange(len(self.rows)), self.centre.shape[1]
        empty = self._changed(everyone, self._draw(everyone, self.sides, 1))[:, 0]
        live = everyone[~empty]
        radius = self._radius(live)
        low, high = self.sides = self._ball(radius)
        for place, allowed in enumerate(self.allowed.values(), columns):
            for code in range(allowed.shape[1]):  # A category is added where no probe objects.
                points = self._draw(live, self.sides, _PROBES, _PROBES)
                points[:, :, place] = code
                allowed[live, code] |= ~self._changed(live, points).any(axis=1)
        # Each side takes a search of its own, which for a whole image would take hours.
        for column, end in np.ndindex(columns if columns <= _MOST_COLUMNS_GROWN else 0, 2):
            self._grow_side(live, column, end)
        self._test(live)

        room = np.where([low > 0, high < 1], [self.centre - low, high - self.centre], 1.0)
        regions.radius[part] = np.minimum(radius, room.min(axis=(0, 2), initial=1.0))
        regions.empty[part] = empty
        for column, (name, domain) in enumerate(self.subject.numeric.items()):
            regions.low[name][part] = domain.from_unit(low[:, column])
            regions.high[name][part] = domain.from_unit(high[:, column])
        for name, allowed in self.allowed.items():
            regions.allowed[name][part] = allowed

    def _ball(self, radius: Floats) -> Floats:
        return np.clip([self.centre - radius[:, None], self.centre + radius[:, None]], 0, 1)

    def _draw(self, live: Ints, sides: Floats, uniform: int, corners: int = 0) -> Floats:
        """Draw points by row and probe: first some corners of each box, then uniform ones."""
        shape = (len(live), corners + uniform)
        shares = self.rng.random((*shape, self.centre.shape[1]))
        shares[:, :corners] = shares[:, :corners].round()
        parts: list[Array] = [sides[0, live, None] * (1 - shares) + sides[1, live, None] * shares]
        for allowed in self.allowed.values():
            ranked = np.argsort(~allowed[live], axis=1, kind="stable")
            ranks = self.rng.integers(allowed[live].sum(axis=1, keepdims=True), size=shape)
            parts.append(np.take_along_axis(ranked, ranks, axis=1))
        return np.dstack(parts)

    def _changed(self, live: Ints, points: Floats) -> Bools:
        """Whether each point changes its row's prediction."""
        subject, rows = self.subject, self.rows[live]
        columns = iter(np.moveaxis(points, 2, 0))
        values = {name: d.from_unit(next(columns)).ravel() for name, d in subject.numeric.items()}
        codes = {name: next(columns).astype(np.intp).ravel() for name in self.allowed}
        classes = subject.predict(np.repeat(rows, points.shape[1]), codes | values)
        return classes.reshape(points.shape[:2]) != subject.clean[rows, None]

    def _nearest_change(
        self, live: Ints, points: Floats, columns: slice, origin: Floats
    ) -> tuple[Ints, Floats]:
        """The rows with a probe that changes the prediction, and the nearest such probe of each.

        Distances are measured along some `columns`, from each row's `origin` on those.
        """
        changed = self._changed(live, points)
        distance = np.abs(points[:, :, columns] - origin[live, None]).max(axis=2, initial=0.0)
        hit = np.flatnonzero(changed.any(axis=1))
        return live[hit], points[hit, np.where(changed, distance, np.inf).argmin(axis=1)[hit]]

    def _last_safe(self, live: Ints, unsafe: Floats, columns: slice, origin: Floats) -> Floats:
        """Bisect along some columns, from each row's `origin` to a point that changes its class.

        A call has a fixed cost, so with few rows it asks for all that the next steps could need.
        """
        room = min(_POINTS_PER_CALL, 2 * _COORDINATES_AT_ONCE // len(self.subject.domains))
        ahead = int(np.clip(math.log2(room / max(1, len(live)) + 1), 1, 6))
        line, each = np.stack([unsafe, unsafe], axis=1), np.arange(len(live))
        line[:, 0, columns] = origin[live]
        for left in range(_BISECTIONS if live.size else 0, 0, -ahead):
            steps = range(min(ahead, left))
            for _ in steps:
                middles = (line[:, :-1] + line[:, 1:]) / 2
                line = np.insert(line, range(1, line.shape[1]), middles, axis=1)
            changed, last = self._changed(live, line[:, 1:-1]), np.zeros_like(each)
            for step in reversed(steps):
                last += ~changed[each, last + (1 << step) - 1] * (1 << step)
            line = line[each[:, None], last[:, None] + np.arange(2)]
        return line[:, 0, columns]

    def _test_size(self, attempt: int) -> int:
        """Draws for a test that may be one of many: attempt j gets 1/(j (j + 1)) of α."""
        alpha = self.alpha / 2 / (attempt * (attempt + 1))
        return math.ceil(math.log(alpha) / math.log1p(-TOLERANCE))

    def _radius(self, live: Ints) -> Floats:
        """Shrink each radius to the nearest change, until a batch of draws finds none."""
        radius, attempt = np.ones(len(self.rows)), 1
        while live.size and self.centre.size:
            points = self._draw(live, self._ball(radius), self._test_size(attempt), _PROBES)
            live, nearest = self._nearest_change(live, points, self.numbers, self.centre)
            safe = self._last_safe(live, nearest, self.numbers, self.centre)
            radius[live] = np.abs(safe - self.centre[live]).max(axis=1)
            if attempt > _CUTS_BEFORE_HALVING:
                radius[live] /= 2
            live, attempt = live[radius[live] > 0], attempt + 1
        return radius

    def _grow_side(self, live: Ints, column: int, end: int) -> None:
        """Push one side of the boxes to the `end` of its range, and pull it back from changes."""
        along, side = slice(column, column + 1), self.sides[end, :, column]
        face = side[:, None].copy()
        side[live] = end
        for _ in range(_SEARCH_ROUNDS):
            live = live[np.abs(side[live] - face[live, 0]) > 1e-6]
            if not live.size:
                return
            slab = self.sides.copy()
            slab[1 - end, :, along] = face
            points = self._draw(live, slab, _PROBES // 2, _PROBES // 2)
            live, nearest = self._nearest_change(live, points, along, face)
            side[live] = self._last_safe(live, nearest, along, face)[:, 0]

    def _test(self, live: Ints) -> None:
        """Shrink each box until a whole batch of fresh draws keeps the prediction."""
        for attempt in range(1, 66):  # After that, nothing but the point itself is left.
            if not live.size:
                return
            points = self._draw(live, self.sides, self._test_size(attempt))
            live, nearest = self._nearest_change(live, points, self.numbers, self.centre)
            for row, point in zip(live, nearest, strict=True):
                self._exclude(row, point)
            if attempt > _CUTS_BEFORE_HALVING:
                self.sides[:, live] = (self.sides[:, live] + self.centre[live]) / 2

    def _exclude(self, row: int, point: Floats) -> None:
        """Cut a point out of a box: by a category that is not the row's, else its farthest side."""
        offset = point[self.numbers] - self.centre[row]
        for name, code in zip(self.allowed, point[len(offset) :].astype(np.intp), strict=True):
            if code != self.true[name][row]:
                self.allowed[name][row, code] = False
                return
        if offset.size:
            column = np.abs(offset).argmax()
            side = self.centre[row, column] + 0.98 * offset[column]
            self.sides[int(offset[column] > 0), row, column] = side


PREDICTIONS = 200_000
"""The noisy copies that are scored for one candidate, unless there are more rows than that."""
_MOST_COPIES = 200
_MOST_COMPARED_COLUMNS = 8


def clean_scores(subject: Subject) -> RowScores:
    """Score the test rows as they are."""
    return RowScores.of(subject.class_scores(np.arange(len(subject.test)), {}))


def noisy_scores(
    subject: Subject,
    rule_set: RuleSet,
    rng: np.random.Generator,
    total_rows: int | None = None,
    predictions: int = PREDICTIONS,
    kept: Responses | None = None,
) -> RowScores:
    """Score the test rows under a candidate's noise.

    Where they are one chunk of `total_rows` that are scored, they get their share of the budget.
    `kept` may hold the scores of these rows under the responses of earlier plans.
    """
    count = len(subject.test)
    share, most = count / (total_rows or count), MOST_SCORES / score_columns(subject.classes.width)
    responses = math.prod(len(rule.part.responses) for rule in rule_set.parts)
    if rule_set.parts and subject.repeatable and responses * count <= most * share:
        return _over_responses(subject, rule_set, kept or Responses(subject))
    # A row's copies follow its weight within its class, as its effect on the AUC does.
    labels = subject.test.labels
    effect = subject.weights / np.bincount(labels, subject.weights)[labels]
    wanted = np.ceil(min(predictions, most) * share * effect / effect.sum())
    copies = wanted.clip(1, _MOST_COPIES).astype(np.intp)
    rows = np.repeat(np.arange(count), copies)
    batches = np.array_split(rows, math.ceil(len(rows) / subject.batch_rows))
    scores = [
        _scores_of(subject, batch, rule_set.sample(private_values(subject, batch), rng))
        for batch in batches
    ]
    return RowScores.of(np.concatenate(scores), rows, 1 / copies[rows])


def _scores_of(subject: Subject, rows: Ints, values: dict[str, Array]) -> Floats:
    """Score noisy copies of rows. Where the values are discrete, many copies are equal, and the
    model scores each only once."""
    is_discrete = all(domain.integer for domain in subject.numeric.values())
    if not (subject.repeatable and is_discrete and len(values) <= _MOST_COMPARED_COLUMNS):
        return subject.class_scores(rows, values)
    keys = [subject.patterns[1][rows], *values.values()]
    kinds = pd.Series(rows).groupby(keys, sort=False, dropna=False).ngroup().to_numpy()
    first = np.unique(kinds, return_index=True)[1]
    return subject.class_scores(rows[first], {n: v[first] for n, v in values.items()})[kinds]


def _over_responses(subject: Subject, rule_set: RuleSet, responses: Responses) -> RowScores:
    """Score each row with every response of a plan, and give each its chance."""
    rows = np.arange(len(subject.test))
    values = combinations([rule.responses for rule in rule_set.parts])
    scores = responses.class_scores(values)
    chances = response_chances(subject, rule_set.parts)(rows)
    lines = np.repeat(rows, chances.shape[1])
    return RowScores.of(scores.reshape(len(lines), -1), lines, chances.ravel())
