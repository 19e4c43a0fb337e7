"""Confidence intervals for group means. `alpha` is the chance that one group's interval misses.

Every mean is the weighted mean of a·private - b·clean over a group's rows, which pairs each row
with itself. Two errors are combined as the root of their summed squares:

- Rows. Wilson's score interval (1927), extended to any bounded score: a limit is the mean after
  moving just enough weight to the end of the range for the seen mean to lie z standard errors
  away. A group whose rows all agree therefore keeps a width of about z²/n. The error of sampled
  probabilities is independent between rows, so it is part of their variance.
  A person's rows are one draw, with their total weight. Under skewed weights, a sample that lacks
  its share of heavy rows also underrates its variance, so the weight that is moved comes in
  heavier rows: see `sums.weight_skew`.
  With signed weights the denominator is an estimate too, and a row can add more than the range
  of its score, so the limits are Fieller's, with Wilson's room for rows that were not seen.
- Runs. They are often skewed, since a few collapse, and Student's t then misses six times too
  often. Each side has the Chebyshev limit that the US EPA's ProUCL uses for skewed data. It cannot
  cover an outcome that no run met.

The intervals assume that the test rows, or with `person` the people, are independent draws from the
population. They describe this training set, and not others like it. Weights are sampling weights:
a mean has its linearised variance, with Kish's effective number of rows, so unequal weights widen
an interval. A weight that counts identical people who were each seen should be repeated rows.

The interval over runs is √(2/α − 1) standard errors, and a single run gives the full range. It
cannot be proved. `tests/metrics/` checks it by simulation at 10 and 20 runs, on normal, exponential
and log-normal runs, and checks each limit for false passes at its boundary. Bad runs that make up
1 − 0.05^(1/runs) of all, which is 26% with 10 runs and 14% with 20, could go unseen. Where that
matters, `max_runs_over_limit` has an exact interval.

The manual's table of the rows that a pass needs comes from 40 simulated test sets in inference.
With five groups in the place of two, each group needs 700 rows for `max_false_positive_gap = 0.1`,
1,000 for `min_selection_ratio = 0.8` and 1,500 for `max_recall_gap = 0.1`, while the other figures
stay.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri, stdtrit

from ldpaudit.metrics.sums import Sums
from ldpaudit.numerics import Bools, Floats
from ldpaudit.schema.estimate import Estimate

Weight = float | Floats
_WAYS = 16
_NEGLIGIBLE = 1e-6
_UNBOUNDED = 1e6


@dataclass(frozen=True)
class Intervals:
    """A value and its limits for each group, and for each candidate where there are several."""

    value: Floats
    lower: Floats
    upper: Floats
    independent: Bools | bool = False
    """By candidate, whether the groups err independently, and about as often on either side."""

    def estimate(self, group: int = 0) -> Estimate:
        """One group's estimate, where there is a single candidate."""
        return self.estimates(group)[0]

    def only(self, groups: Bools) -> "Intervals":
        """The intervals of some groups, where there is a single candidate."""
        value, lower, upper = self.value[groups], self.lower[groups], self.upper[groups]
        return Intervals(value, lower, upper, self.independent)

    def estimates(self, group: int = 0) -> list[Estimate]:
        """One group's estimate for each candidate."""
        return estimates(self.value[..., group], self.lower[..., group], self.upper[..., group])

    def by_candidate(self) -> list["Intervals"]:
        """Split along the candidate axis."""
        arrays = np.atleast_2d(self.value, self.lower, self.upper)
        independent = np.broadcast_to(self.independent, len(arrays[0]))
        return list(map(Intervals, *arrays, independent))

    def absolute(self) -> "Intervals":
        """The intervals of the absolute values."""
        nearest = np.maximum(np.maximum(self.lower, -self.upper), 0.0)
        return Intervals(np.abs(self.value), nearest, np.maximum(-self.lower, self.upper))


def estimates(value: Floats, lower: Floats, upper: Floats) -> list[Estimate]:
    """An estimate for each candidate, from its value and limits."""
    return list(map(Estimate.between, *(np.ravel(part).tolist() for part in (value, lower, upper))))


def wilson_reach(room: Floats, variance: Floats, n: Weight, z: float, skew: Weight) -> Floats:
    """The root x of n x² = z² (1 - x / room) (variance + skew x room)."""
    room = np.maximum(room, 1e-12)
    slope, curve = z * z * (skew * room - variance / room), n + skew * z * z
    return (slope + np.sqrt(slope**2 + 4 * curve * z * z * variance)) / (2 * curve)


def _fieller_reach(slope: Floats, variance: Floats, n: Floats, z: float) -> Floats:
    """The root x of n x² = z² (variance + x slope + x²), where it has one."""
    curve = np.maximum(n / (z * z) - 1, 1 / _UNBOUNDED)
    root = (slope + np.sqrt(slope**2 + 4 * curve * variance)) / (2 * curve)
    return np.where(n > z * z, root, _UNBOUNDED)


def _row_errors(sums: Sums, a: Weight, b: Weight, alpha: float) -> tuple[Floats, Floats, Floats]:
    """The mean, and how far below and above it the truth may be because rows are a sample."""
    mean = a * sums.private_mean - b * sums.clean_mean
    if sums.signed:  # Those means are clipped to [0, 1].
        mean = (a * sums.private.mean(axis=0) - b * sums.clean.mean(axis=0)) / sums.divisor
    _, c, p, cc, cp, pp = sums.moments / sums.moments[0]
    # The linearised variance of a weighted mean is this over n.
    square = b * b * cc - 2 * a * b * cp + a * a * pp - 2 * mean * (a * p - b * c) + mean**2
    variance, z, skew = np.maximum(square, 0.0), -ndtri(alpha / 2), sums.weight_skew
    n = np.where(sums.swamped, 1 / _UNBOUNDED, sums.weight**2 / sums.squared_weight)  # Kish's size
    if sums.signed:
        # At a true mean of mean + x, the variance is square - 2 x covariance + x². A mean outside
        # its range moves to the end, and takes its limits along.
        covariance, mean = a * p - b * c - mean, np.clip(mean, 0.0 - b, a)
        slopes = skew * (mean + b) + 2 * covariance, skew * (a - mean) - 2 * covariance
        below, above = (_fieller_reach(slope, variance, n, z) for slope in slopes)
    else:
        below, above = (wilson_reach(room, variance, n, z, skew) for room in (mean + b, a - mean))
    half_a_row = skew * np.maximum(a, b) / (2 * n)
    return mean, below + half_a_row, above + half_a_row


def _run_error(by_run: Floats, trained: bool, alpha: float) -> Floats:
    """How far from the mean the truth may be because runs are a sample."""
    runs = len(by_run)
    if runs == 1:
        return np.full(by_run.shape[1:], np.inf if trained else 0.0)
    # With two or three runs their spread is itself so unsure that t is the wider.
    errors = max(math.sqrt(2 / alpha - 1), -stdtrit(runs - 1, alpha / 2))
    return errors * by_run.std(axis=0, ddof=1) / math.sqrt(runs)


def _contrast(sums: Sums, a: Weight, b: Weight, alpha: float) -> Intervals:
    """The intervals of a·private - b·clean, with the errors of rows, runs and computation."""
    mean, below, above = _row_errors(sums, a, b, alpha)
    if sums.trained:
        runs = _run_error((a * sums.private - b * sums.clean) / sums.divisor, True, alpha)
        below, above = np.hypot(below, runs), np.hypot(above, runs)
    bound = np.maximum(a, b) * sums.error_bound / sums.divisor
    lower, upper = mean - below - bound, mean + above + bound
    return Intervals(mean, np.maximum(lower, 0.0 - b), np.minimum(upper, a), are_independent(sums))


def are_independent(sums: Sums) -> Bools:
    """By candidate, whether the groups' errors are independent.

    They are not where groups share training runs, the copies of a row or some people, nor where
    the scores are only bounded, as that error may be against both groups of a pair.
    """
    shared = sums.trained or sums.signed or sums.share_people
    return np.asarray((sums.error_bound <= _NEGLIGIBLE * sums.weight).all(axis=-1) & (not shared))


def from_variance(
    by_run: Floats, variance: Floats, leverage: Floats, lowest: float, trained: bool, alpha: float
) -> Intervals:
    """The intervals of a statistic that is no plain mean, and lies between `lowest` and 1.

    `variance` is its linearised variance over the rows. `leverage` is the share of its range by
    which one person can move it, which is 1/n for a mean. Wilson's limits then leave room for
    people who were not seen, as they do for a mean.
    """
    value, z, n = by_run.mean(axis=0), -ndtri(alpha / 2), 1 / np.maximum(leverage, 1e-12)
    rows = (wilson_reach(room, n * variance, n, z, 1.0) for room in (value - lowest, 1 - value))
    runs = _run_error(by_run, trained, alpha)
    below, above = (np.hypot(reach + leverage / 2, runs) for reach in rows)
    return Intervals(value, np.maximum(value - below, lowest), np.minimum(value + above, 1))


def level(sums: Sums, alpha: float) -> Intervals:
    """The private mean."""
    return _contrast(sums, 1.0, 0.0, alpha)


def change(sums: Sums, alpha: float) -> Intervals:
    """The private mean minus the clean one."""
    return _contrast(sums, 1.0, 1.0, alpha)


def fall(sums: Sums, alpha: float) -> Intervals:
    """The clean mean minus the private one."""
    return change(sums.swapped(), alpha)


def clean_level(sums: Sums, alpha: float) -> Intervals:
    """The clean mean."""
    return level(sums.swapped(), alpha)


def kept(sums: Sums, alpha: float) -> Intervals:
    """The private mean over the clean one, which must not be 0.

    Fieller's method (1954): the interval holds each r for which private - r·clean may have mean 0.
    The search runs on u = r / (1 + r), and ends on the outer side.
    """
    private, clean, groups = sums.private_mean, sums.clean_mean, len(sums.weight)
    # A call's cost is mostly fixed, so each tries several values for both limits of each group.
    tried = sums.only(np.tile(np.arange(groups), 2 * (_WAYS - 1)))
    inside = np.tile(private / (private + clean), 2)[..., None, :]
    outside, places = np.repeat([0, 1 - 1e-9], groups), np.arange(1, _WAYS)[:, None]
    for _ in range(6):
        step = (outside - inside) / _WAYS
        u = (inside + places * step).reshape(tried.error_bound.shape)
        test = _contrast(tried, 1 - u, u, alpha)
        plausible = ((test.lower <= 0) & (test.upper >= 0)).reshape(*u.shape[:-1], _WAYS - 1, -1)
        last = (places * plausible).max(axis=-2, keepdims=True)
        inside, outside = inside + last * step, outside - (_WAYS - 1 - last) * step
    lower, upper = np.split((outside / (1 - outside))[..., 0, :], 2, axis=-1)
    return Intervals(private / clean, lower, upper, are_independent(sums))


def mean_of_levels(sums: Sums, alpha: float) -> list[Estimate]:
    """For each candidate, the unweighted mean of the groups' private means.

    Their errors add in quadrature, unless the groups share people: then they may all err the same
    way, and add in full.
    """
    means, below, above = _row_errors(sums, 1.0, 0.0, alpha)
    runs = _run_error((sums.private / sums.weight).mean(axis=-1), sums.trained, alpha)
    mean, bound = means.mean(axis=-1), (sums.error_bound / sums.weight).mean(axis=-1)
    rows = np.linalg.norm([below, above], 1 if sums.share_people else 2, axis=-1) / len(sums.weight)
    down, up = np.hypot(rows, runs) + bound
    return estimates(mean, np.maximum(mean - down, 0), np.minimum(mean + up, 1))
