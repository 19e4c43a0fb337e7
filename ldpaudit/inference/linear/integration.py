"""The chance that a two-class linear model's score exceeds its cut, with several numeric columns.

Each column adds a random term to the score, so this is P[sum of the terms > level].

With two terms, quadrature gives it exactly: a sum over the first term's atoms (the outputs with a
mass of their own), and an integral over the rest. The integral is split wherever either density
bends, so that Gauss-Legendre is accurate to about 1e-9 on each piece. A piece's mass comes from the
distribution function, which keeps the sum right for a stretch too narrow to hold any nodes.

With more terms, convolution bounds it for certain. Each term is rounded up to a lattice, and the
rounded terms are convolved. The true sum lies less than one step per term below the rounded one.
The lattice is refined, row by row, until the mass in that gap is small enough.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy.signal import fftconvolve

from ldpaudit.inference.cells import listed_outputs
from ldpaudit.inference.linear.terms import AdditiveScores, Term
from ldpaudit.inference.method import FREE
from ldpaudit.inference.tracing import Cut
from ldpaudit.mechanisms.base import BELOW_ONE, SmoothMechanism
from ldpaudit.mechanisms.rule_set import RuleSet
from ldpaudit.mechanisms.rules import NumericRule
from ldpaudit.models.structure import Unreadable
from ldpaudit.numerics import Array, Bools, Floats, Ints, spread

_MOST_ATOMS = 4096
_MOST_ATOMS_OVER_ROWS = 50_000_000
WIDTH = 0.001
"""The farthest apart that a row's bounds may be."""
_FINEST = 2**23
_POINTS_AT_ONCE = 2**17
_ROUNDING = 1e-9
_POINT_COST = 25
_LEVEL_COST = 40
_USUAL_GAP = 0.7
_FEW_LEVELS = 4
_NUMBERS_AT_ONCE = 100_000
_NEAR = 1e8
_WORTH_OF_EXACTNESS = 2
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(8)
_PIECE_ERROR = 3e-9
_MOST_HALVINGS = 30
_QUADRATURE_LEVEL_COST, _ATOM_COST, _INTEGRAL_COST, _HALVED_PIECES = 400, 40, 4000, 12


@dataclass(frozen=True)
class TermDistribution:
    """The distribution of one term, once its column is randomised.

    `points` are the outputs that can have a mass of their own, and `atoms` the term's values there.
    They are all the outputs where those are `finite`, and otherwise the two ends of the range.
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
        """The chance of each atom, for each true value."""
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


Terms = list[TermDistribution]


def distribution_of(term: Term, rule: NumericRule, rows: int) -> TermDistribution:
    """A term's distribution under a rule. With fewer `rows`, more whole numbers are listed."""
    domain, most = term.domain, max(_MOST_ATOMS, min(_MOST_ATOMS_OVER_ROWS // rows, 2**18))
    points = term.points if term.kind == "steps" else listed_outputs(domain, rule.grid, most)
    if points is not None:
        return TermDistribution(term, rule, True, points, term.exactly(points)[:, 0])
    error, ends = term.error, [0, -1]
    if domain.integer:  # Too many to list: rounding moves the term by half a step at most.
        error += float(np.abs(np.diff(term.values[:, 0]) / np.diff(term.points)).max()) / 2
        rule = replace(rule, domain=replace(domain, integer=False))
    return TermDistribution(term, rule, False, term.points[ends], term.values[ends, 0], error)


def _convolution_cost(terms: int, points: float, levels: int) -> float:
    """The cost for one row. Terms are convolved in pairs, then pairs of pairs, and so on."""
    return _POINT_COST * points * (1 + np.log2(terms)) + _LEVEL_COST * levels


class Convolver:
    """Bounds chances by convolution, and gives up before it would cost more than `budget`."""

    def __init__(self, budget: float, advance: Callable[[float], None]) -> None:
        self._budget, self._advance, self._spent = budget, advance, 0.0

    def exceeds(
        self, dists: Terms, values: list[Floats], levels: Floats, weights: Floats, margin: float
    ) -> tuple[Floats, Floats]:
        """For each row, bound the weighted sum of the chances that the terms exceed its levels.

        `values` has the true values by term and row. A sum within `margin` of a level counts as
        undecided.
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
                self._spent += len(part) * _convolution_cost(len(dists), size, levels.shape[1])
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
        """The cost of lattices of these sizes. Raises `Unreadable` if it is over the budget."""
        cost = _convolution_cost(terms, float(sizes.sum()), levels * len(sizes))
        if self._spent + cost > self._budget:
            raise Unreadable(f"bounds for {terms} numeric columns are over the budget")
        return cost


def _bounds(
    dists: Terms, values: list[Floats], levels: Floats, margin: float, size: int
) -> tuple[Floats, Floats]:
    """Bound P[sum of the terms > level], by row and level, on a lattice of `size` points."""
    step = max(sum(dist.spread for dist in dists), 1e-300) / (size - 2 * len(dists))
    masses = []
    for dist, true in zip(dists, values, strict=True):
        edges = dist.least + step * np.arange(1, int(dist.spread / step) + 1)
        masses.append(-np.diff(dist.above(true, edges[None]), prepend=1.0, append=0.0))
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


def _prefers_quadrature(dists: Terms, undecided: Bools, budget: float) -> bool:
    """Whether quadrature applies, and is worth its cost for these rows and combinations.

    It is exact, but pays for each combination of categories, while one convolution serves all.
    """
    if len(dists) > 2:
        return False
    if atoms := sum(len(dist.atoms) for dist in dists if dist.finite):
        each = _QUADRATURE_LEVEL_COST + _ATOM_COST * atoms
    elif all(isinstance(dist.rule.mechanism, SmoothMechanism) for dist in dists):
        is_affine = all(dist.term.kind == "affine" for dist in dists)
        each = _INTEGRAL_COST * (1 if is_affine else _HALVED_PIECES)
    else:  # A user's own mechanism gives no density to integrate.
        return False
    usual = (
        _convolution_cost(2, _USUAL_GAP * 2 / WIDTH, undecided.shape[1])
        * undecided.any(axis=1).sum()
    )
    return bool(each * undecided.sum() <= max(FREE, min(budget, _WORTH_OF_EXACTNESS * usual)))


def _quadrature(dists: Terms, values: list[Floats], levels: Floats) -> Floats:
    """P[sum of two terms > level], with one level and one true value per term for each row."""
    first = min((0, 1), key=lambda i: (not dists[i].finite, len(dists[i].atoms)))
    outer, inner, true, other = dists[first], dists[1 - first], values[first], values[1 - first]
    beyond = inner.above(other, levels[:, None] - outer.atoms)
    if outer.finite:
        return (outer.masses(true) * beyond).sum(axis=1)
    return _Integral([outer, inner], [true, other], levels).total(beyond)


class _Integral:
    """Integrates P[inner term > level - outer term] over the outer term's density."""

    def __init__(self, dists: Terms, values: list[Floats], levels: Floats) -> None:
        (outer, inner), (true, other) = dists, values
        first, second = outer.rule.mechanism, inner.rule.mechanism
        assert isinstance(first, SmoothMechanism) and isinstance(second, SmoothMechanism)  # noqa: PT018
        self._outer, self._inner, self._mechanism = outer, inner, first
        self._t, self._other, self._levels = outer.rule.domain.to_unit(true), other, levels
        domain = inner.rule.domain
        bends = inner.term.at(domain.from_unit(second.knots(domain.to_unit(other))))[..., 0]
        images = outer.rule.domain.to_unit(outer.term.inverse(levels[:, None] - bends))
        self._knots = np.minimum(np.sort(np.hstack([first.knots(self._t), images])), BELOW_ONE)

    def total(self, beyond_at_ends: Floats) -> Floats:
        """Each row's chance, given the integrand at the two ends of the outer term's range."""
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
        """The integral over each piece, from `low` to `high` in the outer column's unit scale."""
        t, mechanism, outer = self._t[row], self._mechanism, self._outer
        nodes = low[:, None] + (high - low)[:, None] * (_NODES + 1) / 2
        log_density = mechanism.log_shape(t[:, None], nodes)
        weights = _WEIGHTS * np.exp(log_density - log_density.max(axis=1, keepdims=True))
        terms = outer.term.at(outer.rule.domain.from_unit(nodes))[..., 0]
        beyond = self._inner.above(self._other[row], self._levels[row, None] - terms)
        mean = (weights * beyond).sum(axis=1) / weights.sum(axis=1)
        return (mechanism.cdf(t, high) - mechanism.cdf(t, low)) * mean


class ChanceAbove:
    """For one candidate, the chance that each test row's score ends up above the cut."""

    def __init__(self, additive: AdditiveScores, cut: Cut, rule_set: RuleSet) -> None:
        self._subject, self._cut, self._rounding = additive.subject, cut, additive.rounding
        self._combinations, rows = additive.traced.combinations, np.arange(len(self._subject.test))
        self._levels = cut.score - additive.offsets(rows)[:, :, 0]
        """By row and combination of categories, what the terms must exceed together."""
        self._weights, size = self._combinations.chances(rows, rule_set), self._levels.size
        self._dists = [distribution_of(t, rule_set.numeric[t.name], size) for t in additive.terms]
        self._margin = additive.rounding + sum(dist.error for dist in self._dists)

    def bounds(self, budget: float, advance: Callable[[float], None]) -> tuple[Floats, Floats]:
        """Each row's lower and upper bound. Raises `Unreadable` where they cannot be made tight."""
        dists, levels, weights, margin = self._dists, self._levels, self._weights, self._margin
        least = sum(dist.least for dist in dists)
        always = levels < least - margin
        undecided = ~always & (levels <= least + sum(dist.spread for dist in dists) + margin)
        lower, upper = np.tile((weights * always).sum(axis=1), (2, 1))
        if _prefers_quadrature(dists, undecided, budget):
            rows, combination = np.nonzero(undecided)
            step = max(1, _NUMBERS_AT_ONCE // max([64, *(len(dist.atoms) for dist in dists)]))
            for start in range(0, len(rows), step):
                advance(start / len(rows))
                part = rows[start : start + step], combination[start : start + step]
                for total, bound in zip((lower, upper), self._integrated(*part), strict=True):
                    np.add.at(total, part[0], weights[part] * bound)
        else:
            rows = np.flatnonzero(undecided.any(axis=1))
            lower[rows], upper[rows] = Convolver(budget, advance).exceeds(
                dists, self._values(rows), levels[rows], weights[rows], margin
            )
        if np.abs(upper - lower).max() > WIDTH:
            raise Unreadable("too much mass lies on the decision boundary to bound it")
        return np.clip(np.minimum(lower, upper), 0, 1), np.clip(np.maximum(lower, upper), 0, 1)

    def _values(self, rows: Ints) -> list[Floats]:
        return [self._subject.test.private[dist.term.name].values[rows] for dist in self._dists]

    def _integrated(self, rows: Ints, combination: Ints) -> tuple[Floats, Floats]:
        """Bounds by quadrature, for some rows with one combination of categories each."""
        dists, margin, values = self._dists, self._margin, self._values(rows)
        levels = self._levels[rows, combination]
        lower = _quadrature(dists, values, levels + margin)
        upper = lower.copy()
        # Rounding alone holds no mass to speak of, unless a row itself is all but tied.
        without_noise = sum(
            dist.term.at(np.clip(v, dist.term.domain.low, dist.term.domain.high))[:, 0]
            for dist, v in zip(dists, values, strict=True)
        )
        wide = (np.abs(levels - without_noise) < _NEAR * margin) | (margin > self._rounding)
        if wide.any():
            upper[wide] = _quadrature(dists, [v[wide] for v in values], levels[wide] - margin)
        tied, won = self._ties(rows, combination)
        return lower + won, upper + (won - tied * wide)

    def _ties(self, rows: Ints, combination: Ints) -> tuple[Floats, Floats]:
        """The mass of atoms that tie with the cut, and the part that `predict` puts above it."""
        first, second = dists = sorted(self._dists, key=lambda dist: len(dist.atoms))
        order = np.argsort(second.atoms)
        wanted = (self._levels[rows, combination, None] - first.atoms).ravel()
        start = np.searchsorted(second.atoms[order], wanted - self._margin, side="right")
        counts = np.searchsorted(second.atoms[order], wanted + self._margin, side="right") - start
        if not counts.any():
            return np.zeros(len(rows)), np.zeros(len(rows))
        place, pair = spread(start, counts)
        row, first_atom = np.divmod(pair, len(first.atoms))
        points, mass = self._combinations.values(combination[row]), np.ones(len(row))
        for dist, atom in zip(dists, (first_atom, order[place]), strict=True):
            points[dist.term.name] = dist.points[atom]
            mass *= dist.masses(self._subject.test.private[dist.term.name].values[rows])[row, atom]
        won = mass * (self._subject.predict(rows[row], points) == self._cut.above)
        tied_by_row, won_by_row = (
            np.bincount(row, m, len(rows)).astype(float) for m in (mass, won)
        )
        return tied_by_row, won_by_row
