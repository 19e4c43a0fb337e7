"""Writes a linear model's scores as a row's offset plus one term per numeric private column.

The offset holds all that the row's other columns and its private categories add. A term is what one
column adds after the preprocessing, so it may be a straight line, a monotone curve or steps.

That form also proves regions. A box is safe when the predicted class leads every rival at the box's
worst point, and as the lead is a sum of terms, that point is found column by column.

Under noise each term is random, so with two classes `ChanceAbove` finds P[sum of terms > level].

With two terms, quadrature gives it exactly: a sum over the first term's atoms (the outputs with a
mass of their own), and an integral over the rest. The integral is split wherever either density
bends, so that Gauss-Legendre is accurate to about 1e-9 on each piece. A piece's mass comes from the
distribution function, which keeps the sum right for a stretch too narrow to hold any nodes.

With more terms, convolution bounds it for certain. Each term is rounded up to a lattice, and the
rounded terms are convolved. The true sum lies less than one step per term below the rounded one.
The lattice is refined, row by row, until the mass in that gap is small enough.

Quadrature may take 1.3 times the time of plain sampling, and twice that of a convolution. So many
categories, or a user's mechanism, which has no density, lead to bounds even for two terms.
Convolution may also take 1.3 times the time of plain sampling, and with over about four columns
only small test sets fit.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np

from ldpaudit.inference import tracing
from ldpaudit.inference.cells import Values, batches, listed_outputs, private_values
from ldpaudit.inference.method import FREE, TOO_NEAR, ClassProbabilities
from ldpaudit.inference.regions import GrowingBoxes, Regions
from ldpaudit.inference.tracing import Cut, Trace, TracedModel
from ldpaudit.mechanisms.base import SmoothMechanism
from ldpaudit.mechanisms.rule_set import RuleSet
from ldpaudit.mechanisms.rules import NumericRule
from ldpaudit.models.structure import LinearHead, Unreadable, dense
from ldpaudit.numerics import BELOW_ONE, Array, Bools, Floats, Ints, spread, stream
from ldpaudit.progress import Progress

_SINGLE_ERROR = 2.0**-22
_PROBES = 4096
_MOST_OFFSETS = 100_000_000
_BISECTIONS = 44
_LEADS_AT_ONCE = 2_000_000


def head_weights(trace: Trace) -> Floats:
    """The linear model's coefficients, by score and feature."""
    assert isinstance(trace.member.scorer, LinearHead)
    return trace.member.scorer.weights


def weighted_ends(trace: Trace) -> dict[str, Floats]:
    """For each column, what the features that it moves add to the scores at its segments' ends.

    Each array is by end, segment, feature and score, and counts from the low end of the range.
    """
    weights, added = head_weights(trace), {}
    for name, ends in trace.at_segment_ends(dense).items():
        if not np.isfinite(ends).all():
            raise Unreadable(f"a transform of {name} is not finite on all of its range")
        moved = np.flatnonzero((ends != ends[0, 0]).any(axis=(0, 1)) & weights.any(axis=0))
        added[name] = (ends - ends[0, 0])[:, :, moved, None] * weights.T[moved]
    return added


def single_rounding(traced: TracedModel, moving: dict[str, Floats]) -> float:
    """How far single precision may move a score: a few last bits of all that is added up."""
    if not traced.scorer.single_precision:
        return 0.0
    prepared = traced.traces[0].prepared(traced.rows, {})
    sizes = np.abs(dense(prepared)) @ np.abs(head_weights(traced.traces[0])).T
    scale = float(np.nanmax(sizes + np.abs(traced.scorer.scores(prepared)), initial=0))
    for name, ends in moving.items():
        # A value is rounded before it is centred, when it may be far larger than its range.
        domain, reach = traced.subject.numeric[name], float(np.abs(ends).sum(axis=2).max())
        scale += reach * (1 + max(-domain.low, domain.high) / domain.span)
    return _SINGLE_ERROR * scale + traced.link_rounding


def keeps_direction(trace: Trace, name: str, ends: Floats) -> bool:
    """Whether, on each segment, every difference between the scores is monotone."""
    moves = ends[1] - ends[0]
    # A mixed column has a single curve, which every feature that it moves follows.
    if name not in trace.curved - trace.mixed or (moves.any(axis=2).sum(axis=1) <= 1).all():
        return True
    mixed_signs = (moves > 0).any(axis=1) & (moves < 0).any(axis=1)
    return moves.shape[2] == 1 and not mixed_signs.any()


class Term:
    """A column's addition to each score, counted from the low end of its range.

    A term of the `kind` "steps" has one of its `values` on each segment, whose last points are
    `points`. An "affine" or "curved" one is monotone, and runs straight from point to point to
    within `error`.
    """

    def __init__(self, traced: TracedModel, name: str, ends: Floats, rounding: float) -> None:
        """Work out the term from its `weighted_ends`. One that is not monotone is refused."""
        trace = self._trace = traced.traces[0]
        totals, (lows, highs) = ends.sum(axis=2), trace.ends(name)
        self.name, self.domain, self.error = name, traced.subject.numeric[name], 0.0
        if (ends[0] == ends[1]).all():
            self.kind, self.points, self.values = "steps", highs, totals[1]
        elif name not in trace.curved and len(lows) == 1:
            self.kind, self.points, self.values = "affine", np.append(lows, highs), totals[:, 0]
        else:
            signs = np.sign(np.diff(totals[:, :, 0].T.ravel()))
            monotone = len(lows) == 1 or (totals.shape[2] == 1 and np.ptp(signs) <= 1)
            if not (monotone and keeps_direction(trace, name, ends)):
                raise Unreadable(f"the score both rises and falls with {name}")
            error = max(rounding, tracing.CURVE_ERROR * float(np.abs(totals).max()))
            self.kind, self.error = "curved", 2 * error
            self.points, self.values = trace.tabulate(name, self.exactly, error)
        self.rises = bool(self.values[-1, 0] > self.values[0, 0])

    def exactly(self, points: Floats) -> Floats:
        """The term by point and score, from the preprocessing itself if it is a curve."""
        if self.kind != "curved":
            return self.at(points)
        weights, parts = head_weights(self._trace), []
        for part in batches(len(points), max(256, tracing.NUMBERS_AT_ONCE // weights.shape[1])):
            features = dense(self._trace.along(self.name, np.append(self.domain.low, points[part])))
            parts.append((features[1:] - features[0]) @ weights.T)
        return np.concatenate(parts)

    def at(self, points: Floats) -> Floats:
        """The tabulated term, with a last axis of scores. Points are clipped to the range."""
        if self.kind == "steps":
            return self.values[np.searchsorted(self.points[:-1], points)]
        return np.stack([np.interp(points, self.points, line) for line in self.values.T], axis=-1)

    def inverse(self, values: Floats) -> Floats:
        """Where the first score has each value; infinite past the ends of the range."""
        sign = 1.0 if self.rises else -1.0
        return np.interp(sign * values, sign * self.values[:, 0], self.points, -np.inf, np.inf)


class AdditiveScores:
    """A linear model's scores as `offsets` and `terms`, checked against the model itself.

    The offsets are the scores with every term at 0, by pattern of rows, combination and score.
    Scores within `rounding` of a tie may fall either way, and `error` is how far a score in this
    form may be from the model's.
    """

    def __init__(self, traced: TracedModel, moving: dict[str, Floats]) -> None:
        """`moving` holds the weighted segment ends of the columns that move the scores."""
        if traced.cut is None and not traced.structure.plain:
            raise Unreadable("calibration bends the boundary between several numeric columns")
        self.traced, self.subject, single = traced, traced.subject, single_rounding(traced, moving)
        self.terms = [Term(traced, name, ends, single) for name, ends in moving.items()]
        leaders, count = self.subject.patterns[0], traced.combinations.count
        if len(leaders) * count > _MOST_OFFSETS:
            raise Unreadable("the rows and their combinations of categories are too many")
        parts = batches(len(leaders), self.subject.batch_rows // count)
        scores = [self._scores(*traced.variants(leaders[part])) for part in parts]
        self.offsets = np.concatenate(scores).reshape(len(leaders), count, -1)
        scale = np.abs(self.offsets).max() + sum(np.abs(t.values).max() for t in self.terms)
        self.rounding = max(single, (1e-7 if single else 1e-13) * (float(scale) + 1e-300))
        self.error = self.rounding + sum(term.error for term in self.terms)
        rng = stream(0, "self-check")
        for part in batches(max(_PROBES, len(leaders)), self.subject.batch_rows):
            self._check(part % len(leaders), rng)

    def _scores(self, rows: Ints, values: Values) -> Floats:
        return self.traced.scorer.scores(self.traced.traces[0].prepared(rows, values))

    def _check(self, patterns: Ints, rng: np.random.Generator) -> None:
        """At random points, the sums must give the library's scores and the model's classes."""
        rows, allowed = self.subject.patterns[0][patterns], 10 * self.error
        values = tracing.random_values(self.subject, rows, rng)
        offsets = self.offsets[patterns, self.traced.combinations.numbers(values, len(rows))]
        scores = sum((term.at(values[term.name]) for term in self.terms), offsets)
        if not np.abs(self._scores(rows, values) - scores).max() <= allowed:
            raise tracing.Mismatch
        if cut := self.traced.cut:
            classes = np.where(scores[:, 0] > cut.score, cut.above, cut.below)
            clear = np.abs(scores[:, 0] - cut.score) > allowed
        else:
            classes, ranked = scores.argmax(axis=1), np.sort(scores, axis=1)
            clear = ranked[:, -1] - ranked[:, -2] > 2 * allowed
        tracing.confirm(self.subject, rows, values, classes, clear)

    def regions(self, progress: Progress) -> Regions:
        """Prove a region for every test row."""
        steps = (len(term.points) for term in self.terms if term.kind == "steps")
        widest = max(self.traced.combinations.count, len(self.terms), *steps)
        size = _LEADS_AT_ONCE // (widest * self.subject.classes.width)
        regions = Regions(self.subject)
        for rows in batches(len(self.subject.test), size, progress, "Regions"):
            _LinearBoxes(self, regions, rows).grow()
        return regions


class _LinearBoxes(GrowingBoxes):
    """Grows the boxes of some rows. In its methods, `live` holds positions among those rows."""

    def __init__(self, additive: AdditiveScores, regions: Regions, rows: Ints) -> None:
        self._terms, self._cut, subject = additive.terms, additive.traced.cut, additive.subject
        super().__init__(regions, rows, [t.name for t in self._terms], additive.traced.combinations)
        self._clean, self._margin = subject.clean[rows], 2 * additive.error
        self._all, offsets = np.arange(len(rows)), additive.offsets[subject.patterns[1][rows]]
        if self._cut:
            self._offset_leads = self._leads(self._all, offsets - self._cut.score)
        else:
            rivals = self._clean[:, None, None] != np.arange(offsets.shape[2])
            self._offset_leads = np.where(rivals, self._leads(self._all, offsets), np.inf)

    def _leads(self, live: Ints, scores: Floats) -> Floats:
        """From scores by row, case and class, the predicted class's lead over each rival."""
        clean = self._clean[live, None, None]
        if cut := self._cut:
            return np.where((clean == cut.above) & (cut.above != cut.below), scores, -scores)
        return np.take_along_axis(scores, clean, axis=2) - scores

    def _least(self, live: Ints, term: Term, low: Floats, high: Floats) -> Floats:
        """The least that a term adds to the lead over each rival, between two values."""
        if term.kind == "steps":
            first, last = (np.searchsorted(term.points[:-1], end)[:, None] for end in (low, high))
            steps = np.arange(len(term.points))
            leads = self._leads(live, np.broadcast_to(term.values, (len(low), *term.values.shape)))
            inside = (first <= steps) & (steps <= last)
            return np.where(inside[..., None], leads, np.inf).min(axis=1)
        return np.minimum(*(self._leads(live, term.at(end)[:, None])[:, 0] for end in (low, high)))

    def _is_safe(self, leads: Floats) -> Bools:
        return np.asarray(leads.min(axis=-1) > self._margin)

    def _least_offset(self) -> Floats:
        return np.where(self.inside[..., None], self._offset_leads, np.inf).min(axis=1)

    def _least_by_term(self, live: Ints, sides: Floats) -> list[Floats]:
        return [self._least(live, term, *sides[:, :, i]) for i, term in enumerate(self._terms)]

    def grow(self) -> None:
        offset = self._least_offset()

        def passes(live: Ints, sides: Floats) -> Bools:
            return self._is_safe(sum(self._least_by_term(live, sides), offset[live]))

        def passes_along(term: Term, rest: Floats, live: Ints, low: Floats, high: Floats) -> Bools:
            return self._is_safe(rest[live] + self._least(live, term, low, high))

        self.grow_ball(passes, _BISECTIONS)
        leads = self._least_by_term(self._all, self.sides)
        total = np.sum(leads, axis=0)
        self.grow_categories(~self._is_safe(total[:, None] + self._offset_leads))
        total = total + self._least_offset()
        for column, term in enumerate(self._terms):
            rest = total - leads[column]
            self.grow_column(column, partial(passes_along, term, rest), _BISECTIONS)
            total = rest + self._least(self._all, term, *self.sides[:, :, column])
        self.finish()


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


class NoBounds(Exception):
    """One candidate's chances cannot be bounded tightly within the budget."""


class TermDistribution:
    """The distribution of one term for each test row, once its column is randomised.

    `points` are the outputs that can have a mass of their own, and `atoms` the term's values there.
    They are all the outputs where those are `finite`, and otherwise the two ends of the range.
    `error` is how far the term as used here may be from the model's.
    """

    def __init__(self, term: Term, rule: NumericRule, true: Floats, levels: int) -> None:
        """With fewer `levels` to weigh over all rows, more whole numbers are listed."""
        domain, most = term.domain, max(_MOST_ATOMS, min(_MOST_ATOMS_OVER_ROWS // levels, 2**18))
        listed = term.points if term.kind == "steps" else listed_outputs(domain, rule.grid, most)
        self.term, self.rule, self.true, self.finite = term, rule, true, listed is not None
        if listed is not None:
            self.points, self.atoms = listed, term.exactly(listed)[:, 0]
        else:
            self.points, self.atoms = term.points[[0, -1]], term.values[[0, -1], 0]
        self.error = 0.0 if self.finite else term.error
        if listed is None and domain.integer:  # Rounding moves the term by half a step at most.
            self.error += float(np.abs(np.diff(term.values[:, 0]) / np.diff(term.points)).max()) / 2
            self.rule = replace(rule, domain=replace(domain, integer=False))
        self.least, self.spread = float(self.atoms.min()), float(np.ptp(self.atoms))

    def masses(self, rows: Ints) -> Floats:
        """The chance of each atom, for each of some test rows."""
        distinct, inverse = np.unique(self.true[rows], return_inverse=True)
        if not self.finite:
            return self.rule.mass(distinct[:, None], self.points, self.points)[inverse]
        below = self.rule.cdf(distinct[:, None], self.points[:-1])
        return np.diff(below, prepend=0.0, append=1.0)[inverse]

    def above(self, rows: Ints, levels: Floats) -> Floats:
        """P[term > level], for a line of levels per row, or one line for all."""
        if self.finite:
            order = np.argsort(self.atoms)
            below = np.cumsum(self.masses(rows)[:, order], axis=1)
            tails = np.hstack([np.ones((len(rows), 1)), 1 - below])
            places = np.searchsorted(self.atoms[order], levels, side="right")
            return np.take_along_axis(tails, places, axis=1)
        below = self.rule.cdf(self.true[rows, None], self.term.inverse(levels))
        return 1 - below if self.term.rises else below


Terms = list[TermDistribution]


def _convolution_cost(terms: int, points: float, levels: int) -> float:
    """The cost for one row. Terms are convolved in pairs, then pairs of pairs, and so on."""
    return _POINT_COST * points * (1 + np.log2(terms)) + _LEVEL_COST * levels


def _bounds(dists: Terms, rows: Ints, levels: Floats, margin: float, size: int) -> Floats:
    """Bound P[sum of the terms > level], by end, row and level, on a lattice of `size` points."""
    from scipy.signal import fftconvolve  # It is slow to import, and most audits never need it.

    step = max(sum(dist.spread for dist in dists), 1e-300) / (size - 2 * len(dists))
    masses = []
    for dist in dists:
        edges = dist.least + step * np.arange(1, int(dist.spread / step) + 1)
        masses.append(-np.diff(dist.above(rows, edges[None]), prepend=1.0, append=0.0))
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
    return np.clip([lower, upper], 0, 1)


def _quadrature(dists: Terms, rows: Ints, levels: Floats) -> Floats:
    """P[sum of two terms > level], with one level for each row.

    It is P[inner term > level - outer term], summed over the outer term's atoms and integrated over
    its density.
    """
    outer, inner = sorted(dists, key=lambda dist: (not dist.finite, len(dist.atoms)))
    at_atoms = inner.above(rows, levels[:, None] - outer.atoms)
    if outer.finite:
        return (outer.masses(rows) * at_atoms).sum(axis=1)
    first, second = (cast(SmoothMechanism, dist.rule.mechanism) for dist in (outer, inner))
    domain, other = outer.rule.domain, inner.rule.domain
    true = domain.to_unit(outer.true[rows])

    def pieces(row: Ints, low: Floats, high: Floats) -> Floats:
        """The integral over each piece, from `low` to `high` in the outer column's unit scale."""
        nodes = low[:, None] + (high - low)[:, None] * (_NODES + 1) / 2
        log_density = first.log_shape(true[row, None], nodes)
        weights = _WEIGHTS * np.exp(log_density - log_density.max(axis=1, keepdims=True))
        terms = outer.term.at(domain.from_unit(nodes))[..., 0]
        beyond = inner.above(rows[row], levels[row, None] - terms)
        mean = (weights * beyond).sum(axis=1) / weights.sum(axis=1)
        return (first.cdf(true[row], high) - first.cdf(true[row], low)) * mean

    bends = inner.term.at(other.from_unit(second.knots(other.to_unit(inner.true[rows]))))[..., 0]
    images = domain.to_unit(outer.term.inverse(levels[:, None] - bends))
    knots = np.minimum(np.sort(np.hstack([first.knots(true), images])), BELOW_ONE)
    below = first.cdf(true[:, None], knots)
    total = below[:, 0] * at_atoms[:, 0] + (1 - below[:, -1]) * at_atoms[:, 1]
    row, place = np.nonzero(np.diff(below) > 0)
    low, high = knots[row, place], knots[row, place + 1]
    whole = pieces(row, low, high)
    if outer.term.kind == inner.term.kind == "affine":
        return total + np.bincount(row, whole, len(total))
    # A curved term may have kinks too: halve pieces until that changes nothing.
    for halving in range(_MOST_HALVINGS):
        middle = (low + high) / 2
        left, right = pieces(row, low, middle), pieces(row, middle, high)
        again = np.abs(left + right - whole) > _PIECE_ERROR
        again = (again | (halving < 2)) & (halving < _MOST_HALVINGS - 1)
        total += np.bincount(row[~again], (left + right)[~again], len(total))
        row, whole = np.tile(row[again], 2), np.append(left[again], right[again])
        low, high = np.append(low[again], middle[again]), np.append(middle[again], high[again])
        if not row.size:
            break
    return total


class ChanceAbove:
    """For one candidate, the chance that each test row's score ends up above the cut.

    `_levels` has what the terms must exceed together, by row and combination of categories, and
    `_weights` the combinations' chances. A sum within `_margin` of a level counts as undecided.
    """

    def __init__(self, additive: AdditiveScores, cut: Cut, rules: RuleSet, budget: float) -> None:
        subject, self._combinations = additive.subject, additive.traced.combinations
        self._subject, self._cut, self._rounding = subject, cut, additive.rounding
        self._levels = cut.score - additive.offsets[subject.patterns[1], :, 0]
        self._weights = self._combinations.chances(np.arange(len(subject.test)), rules)
        true, size, self._budget = private_values(subject), self._levels.size, budget
        self._dists = [
            TermDistribution(t, rules.numeric[t.name], true[t.name], size) for t in additive.terms
        ]
        self._margin = additive.rounding + sum(dist.error for dist in self._dists)

    def probabilities(self, advance: Callable[[float], None]) -> ClassProbabilities:
        """Bound each row's chances of the two classes, or raise `NoBounds`."""
        dists, levels, weights, margin = self._dists, self._levels, self._weights, self._margin
        least = sum(dist.least for dist in dists)
        always = levels < least - margin
        undecided = ~always & (levels <= least + sum(dist.spread for dist in dists) + margin)
        bounds = np.tile((weights * always).sum(axis=1), (2, 1))
        if self._prefers_quadrature(undecided):
            cases, atoms = np.argwhere(undecided), max(len(dist.atoms) for dist in dists)
            for part in batches(len(cases), _NUMBERS_AT_ONCE // max(64, atoms)):
                advance(part[0] / len(cases))
                rows, combination = cases[part].T
                for total, bound in zip(bounds, self._integrated(rows, combination), strict=True):
                    np.add.at(total, rows, weights[rows, combination] * bound)
        else:
            self._convolve(undecided, bounds, advance)
        if np.ptp(bounds, axis=0).max() > WIDTH:
            raise NoBounds(TOO_NEAR)
        lower, upper = np.sort(bounds, axis=0).clip(0, 1)
        q = np.zeros((len(lower), 2))
        q[:, self._cut.above] += (lower + upper) / 2
        q[:, self._cut.below] += 1 - (lower + upper) / 2
        return ClassProbabilities(q, (upper - lower) / 2)

    def _prefers_quadrature(self, undecided: Bools) -> bool:
        """Whether quadrature applies, and is worth its cost for these rows and combinations.

        It is exact, but pays for each combination of categories, while one convolution serves all.
        """
        if len(dists := self._dists) > 2:
            return False
        if atoms := sum(len(dist.atoms) for dist in dists if dist.finite):
            each = _QUADRATURE_LEVEL_COST + _ATOM_COST * atoms
        elif all(isinstance(dist.rule.mechanism, SmoothMechanism) for dist in dists):
            is_affine = all(dist.term.kind == "affine" for dist in dists)
            each = _INTEGRAL_COST * (1 if is_affine else _HALVED_PIECES)
        else:  # A user's mechanism gives no density to integrate.
            return False
        usual = _convolution_cost(2, _USUAL_GAP * 2 / WIDTH, undecided.shape[1])
        worth = _WORTH_OF_EXACTNESS * usual * undecided.any(axis=1).sum()
        return bool(each * undecided.sum() <= max(FREE, min(self._budget, worth)))

    def _convolve(self, undecided: Bools, bounds: Floats, advance: Callable[[float], None]) -> None:
        """Write the `bounds` of the undecided rows. It gives up before it passes the budget."""
        dists, (lower, upper), levels, spent = self._dists, bounds, self._levels.shape[1], 0.0

        def afford(sizes: Array, levels: int) -> float:
            cost = _convolution_cost(len(dists), float(sizes.sum()), levels * len(sizes))
            if spent + cost > self._budget:
                raise NoBounds(f"bounds for {len(dists)} numeric columns are over the budget")
            return cost

        sizes = undecided.any(axis=1) * 2 ** int(np.ceil(np.log2(32 * len(dists))))
        while sizes.any():
            size = int(sizes[sizes > 0].min())
            rows, ahead = np.flatnonzero(sizes == size), afford(sizes[sizes > 0], levels)
            parts = min(len(rows), 1 + size * len(rows) // _POINTS_AT_ONCE)
            for done, part in enumerate(rows[start::parts] for start in range(parts)):
                by_level = _bounds(dists, part, self._levels[part], self._margin, size)
                bounds[:, part] = (by_level * self._weights[part]).sum(axis=2)
                spent += len(part) * _convolution_cost(len(dists), size, levels)
                if not done:  # The first rows show what the others will need.
                    needed = size * (upper[part] - lower[part]) / WIDTH
                    ahead += afford(np.tile(needed[needed > size], parts), 0)
                advance(spent / (spent + ahead * (1 - done / parts)))
            excess = (upper[rows] - lower[rows]) / WIDTH
            if size >= _FINEST and (excess > 1).any():
                raise NoBounds(TOO_NEAR)
            # The gap's mass is in proportion to the step, once the lattice is fine enough.
            growth = 2 ** np.clip(np.ceil(np.log2(np.maximum(excess, 1))), 1, 6).astype(int)
            sizes[rows] = np.where(excess > 1, np.minimum(size * growth, _FINEST), 0)

    def _integrated(self, rows: Ints, combination: Ints) -> tuple[Floats, Floats]:
        """Bounds by quadrature, for some rows with one combination of categories each."""
        dists, margin, levels = self._dists, self._margin, self._levels[rows, combination]
        lower = _quadrature(dists, rows, levels + margin)
        upper = lower.copy()
        # Rounding alone holds no mass to speak of, unless a row itself is all but tied.
        without_noise = sum(dist.term.at(dist.true[rows])[:, 0] for dist in dists)
        wide = (np.abs(levels - without_noise) < _NEAR * margin) | (margin > self._rounding)
        if wide.any():
            upper[wide] = _quadrature(dists, rows[wide], levels[wide] - margin)
        tied, won = self._ties(rows, combination)
        return lower + won, upper + (won - tied * wide)

    def _ties(self, rows: Ints, combination: Ints) -> tuple[Array, Array]:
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
            mass *= dist.masses(rows)[row, atom]
        won = mass * (self._subject.predict(rows[row], points) == self._cut.above)
        return np.bincount(row, mass, len(rows)), np.bincount(row, won, len(rows))
