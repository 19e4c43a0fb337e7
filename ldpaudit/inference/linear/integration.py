"""P[first term + second term > level]: a sum over one term's atoms, and an integral over the rest.

The integral is split wherever either density bends, so that Gauss-Legendre is accurate to about
1e-9 on each piece. A piece's own mass comes from the distribution function, which keeps the sum
right for a stretch too narrow to hold any nodes.

The distribution of one term of a two-class score, once its column is randomised.

Certain bounds on P[sum of any number of terms > level].

Each term is rounded up to a lattice, and the rounded terms are convolved. The true sum lies less
than one step per term below the rounded one. The lattice is refined, row by row, until the mass
in that gap is small enough.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy.signal import fftconvolve

from ldpaudit.inference.linear.terms import Term
from ldpaudit.mechanisms.base import BELOW_ONE, SmoothMechanism
from ldpaudit.mechanisms.rules import NumericRule
from ldpaudit.models.structure import Unreadable
from ldpaudit.numerics import Array, Floats, Ints

_MOST_ATOMS = 4096
_MOST_ATOMS_OVER_ROWS = 50_000_000


@dataclass(frozen=True)
class TermDistribution:
    """`points` are the outputs that can carry mass of their own, and `atoms` the term there.

    They are all the outputs where the law is `finite`, and else the two ends of the range.
    """

    term: Term
    rule: NumericRule
    finite: bool
    points: Floats
    atoms: Floats
    error: float = 0.0
    """How far the term as used here may be from the model's."""

    @property
    def least(self) -> float:
        return float(self.atoms.min())

    @property
    def spread(self) -> float:
        return float(np.ptp(self.atoms))

    def masses(self, values: Floats) -> Floats:
        """By row and atom."""
        distinct, inverse = np.unique(values, return_inverse=True)
        if not self.finite:
            return self.rule.mass(distinct[:, None], self.points, self.points)[inverse]
        below = self.rule.cdf(distinct[:, None], self.points[:-1])
        return np.diff(below, prepend=0.0, append=1.0)[inverse]

    def above(self, values: Floats, levels: Floats) -> Floats:
        """P[term > level], for a line of levels per row, or one line for all."""
        if self.finite:
            order = np.argsort(self.atoms)
            below = np.cumsum(self.masses(values)[:, order], axis=1)
            tails = np.hstack([np.ones((len(values), 1)), 1 - below])
            places = np.searchsorted(self.atoms[order], levels, side="right")
            return np.take_along_axis(tails, places, axis=1)
        below = self.rule.cdf(values[:, None], self.term.inverse(levels))
        return 1 - below if self.term.rises else below


def distribution_of(term: Term, rule: NumericRule, rows: int) -> TermDistribution:
    domain = term.domain
    if term.kind == "steps":
        points = term.points
    elif rule.grid is not None:
        points = np.unique(rule.grid)
    elif domain.integer and domain.span < max(
        _MOST_ATOMS, min(_MOST_ATOMS_OVER_ROWS // rows, 2**18)
    ):
        points = np.arange(domain.low, domain.high + 1)
    else:
        error = term.error
        if domain.integer:  # Too many to list: rounding moves the term by half a step at most.
            error += float(np.abs(np.diff(term.values[:, 0]) / np.diff(term.points)).max()) / 2
            rule = replace(rule, domain=replace(domain, integer=False))
        return TermDistribution(
            term, rule, False, term.points[[0, -1]], term.values[[0, -1], 0], error
        )
    return TermDistribution(term, rule, True, points, term.exactly(points)[:, 0])


WIDTH = 0.001

_FINEST = 2**23
_POINTS_AT_ONCE = 2**17
_ROUNDING = 1e-9
_POINT_COST = 25
_LEVEL_COST = 40
_USUAL_GAP = 0.7
_FEW_LEVELS = 4


def _cost(terms: int, points: float, levels: int) -> float:
    """For one row. Terms are convolved in pairs, then pairs of pairs, and so on."""
    return _POINT_COST * points * (1 + np.log2(terms)) + _LEVEL_COST * levels


def usual_cost(terms: int, levels: int) -> float:
    return _cost(terms, _USUAL_GAP * terms / WIDTH, levels)


class Convolver:
    """`budget` is what all calls together may cost."""

    def __init__(self, budget: float, advance: Callable[[float], None]) -> None:
        self._budget, self._advance, self._spent = budget, advance, 0.0

    def exceeds(
        self,
        dists: list[TermDistribution],
        values: list[Floats],
        levels: Floats,
        weights: Floats,
        margin: float,
    ) -> tuple[Floats, Floats]:
        """Bounds for each row on the weighted sum over its line of levels.

        A sum within `margin` of a level counts as undecided.
        """
        lower, upper = np.zeros(len(levels)), np.ones(len(levels))
        sizes = np.full(len(levels), 2 ** int(np.ceil(np.log2(32 * len(dists)))))
        while sizes.any():
            size = int(sizes[sizes > 0].min())
            rows = np.flatnonzero(sizes == size)
            ahead = self._afford(len(dists), sizes[sizes > 0], levels.shape[1])
            parts = min(len(rows), 1 + size * len(rows) // _POINTS_AT_ONCE)
            for done, part in enumerate(rows[start::parts] for start in range(parts)):
                low, high = _bounds(dists, [v[part] for v in values], levels[part], margin, size)
                lower[part], upper[part] = ((b * weights[part]).sum(axis=1) for b in (low, high))
                self._spent += len(part) * _cost(len(dists), size, levels.shape[1])
                if not done:  # The first rows show what the others will need.
                    needed = size * (upper[part] - lower[part]) / WIDTH
                    ahead += self._afford(len(dists), np.tile(needed[needed > size], parts), 0)
                self._advance(self._spent / (self._spent + ahead * (1 - done / parts)))
            excess = (upper[rows] - lower[rows]) / WIDTH
            if size >= _FINEST and (excess > 1).any():
                raise Unreadable("too much mass lies on the decision boundary to bound it")
            # The gap's mass is in proportion to the step, once the lattice is fine enough.
            growth = 2 ** np.clip(np.ceil(np.log2(np.maximum(excess, 1))), 1, 6).astype(int)
            sizes[rows] = np.where(excess > 1, np.minimum(size * growth, _FINEST), 0)
        return lower, upper

    def _afford(self, terms: int, sizes: Array, levels: int) -> float:
        cost = _cost(terms, float(sizes.sum()), levels * len(sizes))
        if self._spent + cost > self._budget:
            raise Unreadable(f"bounds for {terms} numeric columns are over the budget")
        return cost


def _bounds(
    dists: list[TermDistribution], values: list[Floats], levels: Floats, margin: float, size: int
) -> tuple[Floats, Floats]:
    step = max(sum(dist.spread for dist in dists), 1e-300) / (size - 2 * len(dists))
    masses = []
    for dist, own in zip(dists, values, strict=True):
        edges = dist.least + step * np.arange(1, int(dist.spread / step) + 1)
        masses.append(-np.diff(dist.above(own, edges[None]), prepend=1.0, append=0.0))
    # For a few levels, a sum over one term's cells is cheaper than the last convolution.
    while len(masses) > (2 if levels.shape[1] <= _FEW_LEVELS else 1):
        masses.sort(key=lambda mass: mass.shape[1])
        masses = [*masses[2:], fftconvolve(masses[0], masses[1], axes=1)]
    short, long = sorted([np.ones((len(levels), 1)), *masses][-2:], key=lambda mass: mass.shape[1])
    # In cell k of the result, the sum is from k to k + len(dists) steps above its least.
    tails = np.hstack([np.cumsum(long[:, ::-1], axis=1)[:, ::-1], np.zeros((len(levels), 1))])
    position = (levels - sum(dist.least for dist in dists)) / step

    def from_cell(first: Floats) -> Floats:
        cells = np.clip(first, -1, 2 * size).astype(np.intp)[:, :, None] - np.arange(short.shape[1])
        beyond = np.take_along_axis(tails[:, None], cells.clip(0, tails.shape[1] - 1), axis=2)
        return np.einsum("rlc,rc->rl", beyond, short)

    lower = from_cell(np.floor(position + margin / step) + 1) - _ROUNDING
    upper = from_cell(np.ceil(position - margin / step) - len(dists)) + _ROUNDING
    return np.clip(lower, 0, 1), np.clip(upper, 0, 1)


_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(8)
_PIECE_ERROR = 3e-9
_MOST_HALVINGS = 30
_QUADRATURE_LEVEL_COST, _ATOM_COST, _INTEGRAL_COST, _HALVED_PIECES = 400, 40, 4000, 12


def applies(dists: list[TermDistribution]) -> bool:
    """A user's own mechanism gives no density to integrate."""
    return len(dists) <= 2 and (
        len(dists) < 2
        or any(dist.finite for dist in dists)
        or all(isinstance(dist.rule.mechanism, SmoothMechanism) for dist in dists)
    )


def cost(dists: list[TermDistribution]) -> float:
    """For one row and level."""
    if len(dists) < 2 or any(dist.finite for dist in dists):
        atoms = sum(len(dist.atoms) for dist in dists if dist.finite)
        return _QUADRATURE_LEVEL_COST + _ATOM_COST * atoms
    is_affine = all(dist.term.kind == "affine" for dist in dists)
    return _INTEGRAL_COST * (1 if is_affine else _HALVED_PIECES)


def exceeds(dists: list[TermDistribution], values: list[Floats], levels: Floats) -> Floats:
    """For up to two terms, with one private value per term and one level for each row."""
    if len(dists) < 2:
        return dists[0].above(values[0], levels[:, None])[:, 0] if dists else (levels < 0) * 1.0
    first = min((0, 1), key=lambda i: (not dists[i].finite, len(dists[i].atoms)))
    outer, inner, own, other = dists[first], dists[1 - first], values[first], values[1 - first]
    beyond = inner.above(other, levels[:, None] - outer.atoms)
    if outer.finite:
        return (outer.masses(own) * beyond).sum(axis=1)
    return _Integral(outer, inner, own, other, levels).total(beyond)


class _Integral:
    def __init__(
        self,
        outer: TermDistribution,
        inner: TermDistribution,
        own: Floats,
        other: Floats,
        levels: Floats,
    ) -> None:
        first, second = outer.rule.mechanism, inner.rule.mechanism
        assert isinstance(first, SmoothMechanism) and isinstance(second, SmoothMechanism)  # noqa: PT018
        self._outer, self._inner, self._mechanism = outer, inner, first
        self._t, self._other, self._levels = outer.rule.domain.to_unit(own), other, levels
        domain = inner.rule.domain
        bends = inner.term.at(domain.from_unit(second.knots(domain.to_unit(other))))[..., 0]
        images = outer.rule.domain.to_unit(outer.term.inverse(levels[:, None] - bends))
        self._knots = np.minimum(np.sort(np.hstack([first.knots(self._t), images])), BELOW_ONE)

    def total(self, beyond_at_ends: Floats) -> Floats:
        below = self._mechanism.cdf(self._t[:, None], self._knots)
        total = below[:, 0] * beyond_at_ends[:, 0] + (1 - below[:, -1]) * beyond_at_ends[:, 1]
        row, place = np.nonzero(np.diff(below) > 0)
        low, high = self._knots[row, place], self._knots[row, place + 1]
        whole = self._pieces(row, low, high)
        if self._outer.term.kind == self._inner.term.kind == "affine":
            return total + np.bincount(row, whole, len(total))
        # A curved term may have kinks of its own: halve pieces until that changes nothing.
        for halving in range(_MOST_HALVINGS):
            middle = (low + high) / 2
            left, right = self._pieces(row, low, middle), self._pieces(row, middle, high)
            again = np.abs(left + right - whole) > _PIECE_ERROR
            again = (again | (halving < 2)) & (halving < _MOST_HALVINGS - 1)
            total += np.bincount(row[~again], (left + right)[~again], len(total))
            row, whole = np.tile(row[again], 2), np.append(left[again], right[again])
            low, high = np.append(low[again], middle[again]), np.append(middle[again], high[again])
            if not row.size:
                break
        return total

    def _pieces(self, row: Ints, low: Floats, high: Floats) -> Floats:
        t, mechanism, outer = self._t[row], self._mechanism, self._outer
        nodes = low[:, None] + (high - low)[:, None] * (_NODES + 1) / 2
        log_density = mechanism.log_shape(t[:, None], nodes)
        weights = _WEIGHTS * np.exp(log_density - log_density.max(axis=1, keepdims=True))
        terms = outer.term.at(outer.rule.domain.from_unit(nodes))[..., 0]
        beyond = self._inner.above(self._other[row], self._levels[row, None] - terms)
        mean = (weights * beyond).sum(axis=1) / weights.sum(axis=1)
        return (mechanism.cdf(t, high) - mechanism.cdf(t, low)) * mean
