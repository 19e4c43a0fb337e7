"""Estimates utility by sampling, which works for any model.

Every row gets the same few draws, which give the average and the group metrics. Further draws go
only to rows that could still be the worst. A row's draws rise in steps that are fixed beforehand,
and the error rate α is split over those steps. The Clopper-Pearson limits therefore hold however
the draws are steered and whenever they stop.
"""

import math
from collections.abc import Callable

import numpy as np
from scipy.special import ndtri

from ldpaudit.attach.subject import Subject
from ldpaudit.inference.cells import private_values
from ldpaudit.mechanisms.rule_set import RuleSet
from ldpaudit.numerics import Floats, Ints, lower_limit, upper_limit
from ldpaudit.schema.estimate import Estimate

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
        """Gets the share of the work that is done. That is a guess, as the end is not known."""
        self._drawn = 0

    def count(self, rows: Ints, draws: Ints) -> Ints:
        """Randomise each row as often as `draws` says, and count its predictions by class."""
        subject, width = self._subject, self._subject.classes.width
        counts = np.zeros(len(rows) * width, dtype=np.int64)
        ends = np.cumsum(draws)
        for start in range(0, int(ends[-1]), subject.batch_rows):
            tickets = np.arange(start, min(start + subject.batch_rows, ends[-1]))
            owner = np.searchsorted(ends, tickets, side="right")
            drawn = self._rule_set.sample(private_values(subject, rows[owner]), self._rng)
            classes = subject.predict(rows[owner], drawn)
            counts += np.bincount(owner * width + classes, minlength=len(counts))
            self._drawn += len(tickets)
            self.advance(self._drawn / (self._drawn + max(_USUAL_DRAWS, 10 * len(self.clean))))
        return counts.reshape(len(rows), width)


class _Ladder:
    """Each row's count of surviving predictions, as its draws rise through fixed steps.

    `rungs` are the numbers of draws, from `first` until `last` is reached. `level` is each row's
    rung.
    """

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
        """Those of the rows that are not yet on the last rung."""
        return rows[self.level[rows] < len(self.rungs) - 1]

    def cost(self, rows: Ints) -> Ints:
        """The draws that each row needs to reach its next rung."""
        return self.rungs[self.level[rows] + 1] - self.rungs[self.level[rows]]

    def climb(self, rows: Ints) -> None:
        """Draw enough to take each row to its next rung."""
        counts = self._sampler.count(rows, self.cost(rows))
        self.hits[rows] += counts[np.arange(len(rows)), self._sampler.clean[rows]]
        self.level[rows] += 1


def _draws_for(precision: float, alpha: float) -> float:
    """The draws that give any proportion to this precision (Hoeffding, 1963, Theorem 1)."""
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
    """Estimate the class shares and the average utility where rows have unequal weights.

    Heavy rows get more draws, by their weight alone. The limits are Hoeffding's (1963, Theorem 2).
    """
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
