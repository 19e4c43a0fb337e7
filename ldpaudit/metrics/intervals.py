"""Intervals for group means. `alpha` is the chance that one group's interval misses.

Every figure is the weighted mean of a·private - b·clean over a group's rows, which pairs each row
with itself. Two errors are combined as the root of their summed squares:

- Rows. Wilson's score interval (1927), extended to any bounded score: a limit is the mean after
  moving just enough weight to the end of the range for the seen mean to lie z standard errors
  away. A group whose rows all agree therefore keeps a width of about z²/n. The error of sampled
  probabilities is independent between rows, so it is part of their variance.
  A person's rows are one draw, with their total weight. Under skewed weights, a sample that lacks
  its share of heavy rows also underrates its variance, so the weight that is moved comes in
  heavier rows: see `Sums.weight_skew`.
  With signed weights the denominator is an estimate too, and a row can add more than the range
  of its score, so the limits are Fieller's, with Wilson's room for rows that were not seen.
- Runs. They are often skewed, since a few collapse, and Student's t then misses six times too
  often. Each side has the Chebyshev limit that the US EPA's ProUCL uses for skewed data. It cannot
  cover an outcome that no run met.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri, stdtrit

from ldpaudit.metrics.sums import Sums
from ldpaudit.numerics import Floats
from ldpaudit.schema.estimate import Estimate

Weight = float | Floats
_WAYS = 16
_NEGLIGIBLE = 1e-6
_UNBOUNDED = 1e6


@dataclass(frozen=True)
class Intervals:
    """One per group."""

    value: Floats
    lower: Floats
    upper: Floats
    independent: bool = False
    """Whether the groups err apart, and about as often on either side."""

    def estimate(self, group: int = 0) -> Estimate:
        return Estimate.between(self.value[group], self.lower[group], self.upper[group])

    def absolute(self) -> "Intervals":
        nearest = np.maximum(np.maximum(self.lower, -self.upper), 0.0)
        return Intervals(np.abs(self.value), nearest, np.maximum(-self.lower, self.upper))


def _wilson_reach(room: Floats, variance: Floats, n: Floats, z: float, skew: Floats) -> Floats:
    """The root x of n x² = z² (1 - x / room) (variance + skew x room)."""
    room = np.maximum(room, 1e-12)
    slope, curve = z * z * (skew * room - variance / room), n + skew * z * z
    return (slope + np.sqrt(slope**2 + 4 * curve * z * z * variance)) / (2 * curve)


def _fieller_reach(slope: Floats, variance: Floats, n: Floats, z: float) -> Floats:
    """The root x of n x² = z² (variance + x slope + x²), where it has one."""
    curve = np.maximum(n / (z * z) - 1, 1 / _UNBOUNDED)
    root = (slope + np.sqrt(slope**2 + 4 * curve * variance)) / (2 * curve)
    return np.where(n > z * z, root, _UNBOUNDED)


def _signed_errors(sums: Sums, a: Weight, b: Weight, alpha: float) -> tuple[Floats, Floats, Floats]:
    """Like `_row_errors`. A mean outside its range moves to the end, and takes its limits along."""
    mean = (a * sums.private.mean(axis=0) - b * sums.clean.mean(axis=0)) / sums.divisor
    _, c, p, cc, cp, pp = sums.moments / sums.moments[0]
    square = b * b * cc - 2 * a * b * cp + a * a * pp - 2 * mean * (a * p - b * c) + mean**2
    # At a true mean of mean + x, the variance is square - 2 x covariance + x².
    covariance, inside = a * p - b * c - mean, np.clip(mean, 0.0 - b, a)
    n, z = np.where(sums.swamped, 1 / _UNBOUNDED, sums.effective_rows), -ndtri(alpha / 2)
    skew = sums.weight_skew
    below, above = (
        _fieller_reach(slope, np.maximum(square, 0.0), n, z) + skew * np.maximum(a, b) / (2 * n)
        for slope in (skew * (inside + b) + 2 * covariance, skew * (a - inside) - 2 * covariance)
    )
    return inside, below, above


def _row_errors(sums: Sums, a: Weight, b: Weight, alpha: float) -> tuple[Floats, Floats, Floats]:
    """The mean, and how far below and above it the truth may be for want of rows."""
    if sums.signed:
        return _signed_errors(sums, a, b, alpha)
    mean, n = a * sums.private_mean - b * sums.clean_mean, sums.effective_rows
    _, c, p, cc, cp, pp = sums.moments / sums.moments[0]
    # The linearised variance of a weighted mean is this over n.
    square = b * b * cc - 2 * a * b * cp + a * a * pp - 2 * mean * (a * p - b * c) + mean**2
    variance, z = np.maximum(square, 0.0), -ndtri(alpha / 2)
    skew = sums.weight_skew
    half_a_row = skew * np.maximum(a, b) / (2 * n)
    below, above = (
        _wilson_reach(room, variance, n, z, skew) + half_a_row for room in (mean + b, a - mean)
    )
    return mean, below, above


def _run_error(by_run: Floats, trained: bool, alpha: float) -> Floats:
    """How far from the mean the truth may be for want of runs."""
    runs = len(by_run)
    if runs == 1:
        return np.full(by_run.shape[1], np.inf if trained else 0.0)
    # With two or three runs their spread is itself so unsure that t is the wider.
    errors = max(math.sqrt(2 / alpha - 1), -stdtrit(runs - 1, alpha / 2))
    return errors * by_run.std(axis=0, ddof=1) / math.sqrt(runs)


def _contrast(sums: Sums, a: Weight, b: Weight, alpha: float) -> Intervals:
    mean, below, above = _row_errors(sums, a, b, alpha)
    if sums.trained:
        runs = _run_error((a * sums.private - b * sums.clean) / sums.divisor, True, alpha)
        below, above = np.hypot(below, runs), np.hypot(above, runs)
    bound = np.maximum(a, b) * sums.error_bound / sums.divisor
    lower, upper = mean - below - bound, mean + above + bound
    return Intervals(mean, np.maximum(lower, 0.0 - b), np.minimum(upper, a), _independent(sums))


def _independent(sums: Sums) -> bool:
    """Groups may share their training runs, the copies of a row or some people, and a bound's error
    may be against both of a pair."""
    shared = sums.trained or sums.signed or sums.share_people
    return not shared and bool((sums.error_bound <= _NEGLIGIBLE * sums.weight).all())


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
    return level(sums.swapped(), alpha)


def kept(sums: Sums, alpha: float) -> Intervals:
    """The private mean over the clean one, which must not be 0.

    Fieller's method (1954): the interval holds each r for which private - r·clean may have mean 0.
    The search runs on u = r / (1 + r), and ends on the outer side.
    """
    private, clean = sums.private_mean, sums.clean_mean
    # A call's cost is mostly fixed, so each tries several values.
    tried = sums.only(np.tile(np.arange(len(clean)), 2 * (_WAYS - 1)))
    inside, outside = np.tile(private / (private + clean), 2), np.repeat([0, 1 - 1e-9], len(clean))
    places = np.arange(1, _WAYS)[:, None]
    for _ in range(6):
        step = (outside - inside) / _WAYS
        u = (inside + places * step).ravel()
        test = _contrast(tried, 1 - u, u, alpha)
        plausible = ((test.lower <= 0) & (test.upper >= 0)).reshape(_WAYS - 1, -1)
        last = (places * plausible).max(axis=0)
        inside, outside = inside + last * step, outside - (_WAYS - 1 - last) * step
    lower, upper = np.split(outside / (1 - outside), 2)
    return Intervals(private / clean, lower, upper, _independent(sums))


def mean_of_levels(sums: Sums, alpha: float) -> Estimate:
    """The unweighted mean of the groups' private means. Their errors add in quadrature, unless
    the groups share people: then they may all err the same way, and add in full."""
    mean, below, above = _row_errors(sums, 1.0, 0.0, alpha)
    by_run = (sums.private / sums.weight).mean(axis=1, keepdims=True)
    runs = _run_error(by_run, sums.trained, alpha)
    bound = (sums.error_bound / sums.weight).mean()
    rows = np.linalg.norm([below, above], 1 if sums.share_people else 2, axis=1) / len(mean)
    down, up = np.hypot(rows, runs) + bound
    return Estimate.between(mean.mean(), max(mean.mean() - down, 0), min(mean.mean() + up, 1))
