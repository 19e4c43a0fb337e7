"""Proved regions of a linear model.

A box is safe when the predicted class leads every rival at the box's worst point. The lead is a
sum of one-column terms, so that point is found column by column.

What each numeric private column adds to a linear model's scores.

A linear model's scores as each row's own offset plus a term per numeric private column.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Literal

import numpy as np

from ldpaudit.inference.cells import cell_ends, combination_of, joint_chances
from ldpaudit.inference.regions import Regions
from ldpaudit.inference.tracing import Mismatch, Trace, TracedModel, random_values, spaced_rows
from ldpaudit.mechanisms import Numeric
from ldpaudit.mechanisms.rule_set import RuleSet
from ldpaudit.models.structure import LinearHead, Unreadable, dense
from ldpaudit.numerics import Bools, Floats, Ints, stream
from ldpaudit.progress import Progress

_CURVE_ERROR = 1e-9
_SINGLE_ERROR = 2.0**-22
_MOST_KNOTS = 2_000_000


def _weights(trace: Trace) -> Floats:
    assert isinstance(trace.member.scorer, LinearHead)
    return trace.member.scorer.weights


def weighted_ends(trace: Trace) -> dict[str, Floats]:
    """Per column, what each feature that it moves adds, by end, segment, feature and score."""
    weights, found = _weights(trace), {}
    for name, ends in trace.at_segment_ends(dense).items():
        if not np.isfinite(ends).all():
            raise Unreadable(f"a transform of {name} is not finite on all of its range")
        moved = np.flatnonzero((ends != ends[0, 0]).any(axis=(0, 1)) & weights.any(axis=0))
        found[name] = (ends - ends[0, 0])[:, :, moved, None] * weights.T[moved]
    return found


def single_rounding(traced: TracedModel, moving: Mapping[str, Floats]) -> float:
    """How far single precision may move a score: a few last bits of all that is added up."""
    trace, subject = traced.traces[0], traced.subject
    if not trace.member.scorer.single_precision:
        return 0.0
    prepared = trace.prepared(spaced_rows(subject), {})
    sizes = np.abs(dense(prepared)) @ np.abs(_weights(trace)).T
    scale = float(np.nanmax(sizes + np.abs(trace.member.scorer.scores(prepared)), initial=0))
    for name, ends in moving.items():
        # A value is rounded before it is centred, when it may be far larger than its range.
        domain = subject.numeric[name]
        reach = float(np.abs(ends).sum(axis=2).max())
        scale += reach * (1 + max(-domain.low, domain.high) / domain.span)
    return _SINGLE_ERROR * scale


def keeps_direction(trace: Trace, name: str, ends: Floats) -> bool:
    """Whether, on each segment, every difference between the scores is monotone."""
    moves = ends[1] - ends[0]
    # A mixed column has a single curve, which every feature that it moves follows.
    if name not in trace.curved - trace.mixed or (moves.any(axis=2).sum(axis=1) <= 1).all():
        return True
    mixed_signs = (moves > 0).any(axis=1) & (moves < 0).any(axis=1)
    return moves.shape[2] == 1 and not mixed_signs.any()


@dataclass(frozen=True)
class Term:
    """A column's addition to each score, counted from the low end of its range.

    `steps` has one value on each segment, whose last points are `points`. Otherwise the term is
    monotone, and runs straight from point to point to within `error`.
    """

    trace: Trace
    name: str
    domain: Numeric
    kind: Literal["affine", "curved", "steps"]
    points: Floats
    values: Floats
    error: float = 0.0

    def exactly(self, points: Floats) -> Floats:
        """By point and score."""
        if self.kind == "curved":
            return _evaluate(self.trace, self.name, self.domain, points)
        return self.at(points)

    def at(self, points: Floats) -> Floats:
        """With a last axis of scores."""
        if self.kind == "steps":
            return self.values[np.searchsorted(self.points[:-1], points)]
        return np.stack([np.interp(points, self.points, line) for line in self.values.T], axis=-1)

    @property
    def rises(self) -> bool:
        return bool(self.values[-1, 0] > self.values[0, 0])

    def inverse(self, values: Floats) -> Floats:
        """Where the first score has each value; infinite past the ends of the range."""
        sign = 1.0 if self.rises else -1.0
        return np.interp(sign * values, sign * self.values[:, 0], self.points, -np.inf, np.inf)


def _evaluate(trace: Trace, name: str, domain: Numeric, points: Floats) -> Floats:
    weights = _weights(trace)
    step = max(256, 4_000_000 // weights.shape[1])
    parts = []
    for start in range(0, len(points), step):
        features = dense(trace.along(name, np.append(domain.low, points[start : start + step])))
        parts.append((features[1:] - features[0]) @ weights.T)
    return np.concatenate(parts)


def read_term(trace: Trace, name: str, domain: Numeric, ends: Floats, rounding: float) -> Term:
    totals, (lows, highs) = ends.sum(axis=2), cell_ends(trace.breaks[name], domain)
    if (ends[0] == ends[1]).all():
        return Term(trace, name, domain, "steps", highs, totals[1])
    if name not in trace.curved and len(lows) == 1:
        return Term(trace, name, domain, "affine", np.append(lows, highs), totals[:, 0])
    in_order = np.diff(totals.transpose(1, 0, 2).reshape(-1, totals.shape[2]), axis=0)
    monotone = len(lows) == 1 or (totals.shape[2] == 1 and np.ptp(np.sign(in_order)) <= 1)
    if not (monotone and keeps_direction(trace, name, ends)):
        raise Unreadable(f"the score both rises and falls with {name}")
    error = max(rounding, _CURVE_ERROR * float(np.abs(totals).max()))
    curve = partial(_evaluate, trace, name, domain)
    points, values = tabulate(curve, name, domain, np.append(lows, highs), error)
    return Term(trace, name, domain, "curved", points, values, 2 * error)


def tabulate(
    curve: Callable[[Floats], Floats], name: str, domain: Numeric, start: Floats, error: float
) -> tuple[Floats, Floats]:
    """Halve each stretch until a straight line meets its middle, or it has no middle."""

    def snap(points: Floats) -> Floats:
        return np.floor(points) if domain.integer else points

    points = np.union1d(start, snap(np.linspace(domain.low, domain.high, 4097)))
    values = curve(points)
    unsettled = np.arange(len(points) - 1)
    while True:
        low, high = points[unsettled], points[unsettled + 1]
        middle = snap((low + high) / 2)
        # Below 2^-80 of the range, a stretch can hold no mass that matters.
        has_middle = (low < middle) & (middle < high) & (high - low > domain.span * 2.0**-80)
        unsettled, middle = unsettled[has_middle], middle[has_middle]
        if not unsettled.size:
            break
        if len(points) > _MOST_KNOTS:
            raise Unreadable(f"a transform of {name} bends too much to be tabulated")
        found = curve(middle)
        share = ((middle - low[has_middle]) / (high - low)[has_middle])[:, None]
        straight = values[unsettled] * (1 - share) + values[unsettled + 1] * share
        bent = np.abs(found - straight).max(axis=1) > error
        places = unsettled[bent] + 1
        points = np.insert(points, places, middle[bent])
        values = np.insert(values, places, found[bent], axis=0)
        moved = places + np.arange(len(places))
        unsettled = np.column_stack([moved - 1, moved]).ravel()
    # Rounding must not undo the order that `inverse` relies on.
    sign = np.where(values[-1] >= values[0], 1.0, -1.0)
    return points, sign * np.maximum.accumulate(sign * values, axis=0)


_PROBES = 4096
_MOST_OFFSETS = 100_000_000


class AdditiveScores:
    def __init__(self, traced: TracedModel, moving: dict[str, Floats]) -> None:
        """`moving` holds the weighted segment ends of the columns that move the scores."""
        if traced.cut is None and not traced.structure.plain:
            raise Unreadable("calibration bends the boundary between several numeric columns")
        self.traced, self.subject = traced, traced.subject
        (self._trace,), numeric = traced.traces, traced.subject.numeric
        single = single_rounding(traced, moving)
        self.terms = [read_term(self._trace, n, numeric[n], e, single) for n, e in moving.items()]
        scale = np.abs(self._offsets).max() + sum(np.abs(t.values).max() for t in self.terms)
        self.rounding = max(single, (1e-7 if single else 1e-13) * (float(scale) + 1e-300))
        """Scores this near to a tie may fall either way."""
        self._check()

    @cached_property
    def _offsets(self) -> Floats:
        traced, leaders = self.traced, self.subject.patterns[0]
        if len(leaders) * traced.combinations > _MOST_OFFSETS:
            raise Unreadable("the rows and their combinations of categories are too many")
        step = max(1, self.subject.batch_rows // traced.combinations)
        parts = [
            self._trace.member.scorer.scores(self._trace.prepared(*traced.variants(part)))
            for part in np.split(leaders, range(step, len(leaders), step))
        ]
        return np.concatenate(parts).reshape(len(leaders), traced.combinations, -1)

    def offsets(self, rows: Ints) -> Floats:
        """The scores with every term at 0, by row, combination and score."""
        return self._offsets[self.subject.patterns[1][rows]]

    def combination_weights(self, rows: Ints, rule_set: RuleSet) -> Floats:
        weights: list[Floats] = [np.ones((len(rows), 1))]
        for name in self.traced.categories:
            rule = rule_set.categorical[name]
            weights.append(rule.probabilities(self.subject.test.private[name].values[rows]))
        return joint_chances(weights)

    def _check(self) -> None:
        """At random points, the sums must give the library's scores and the model's classes."""
        subject, traced = self.subject, self.traced
        rows = np.resize(subject.patterns[0], max(_PROBES, len(subject.patterns[0])))
        rng = stream(0, "self-check")
        for part in np.split(rows, range(subject.batch_rows, len(rows), subject.batch_rows)):
            values = random_values(subject, part, rng)
            combination = combination_of(subject, values, len(part))
            scores = self._offsets[subject.patterns[1][part], combination]
            for term in self.terms:
                scores = scores + term.at(values[term.name])
            allowed = 10 * (self.rounding + sum(term.error for term in self.terms))
            actual = self._trace.member.scorer.scores(self._trace.prepared(part, values))
            if cut := traced.cut:
                classes = np.where(scores[:, 0] > cut.score, cut.above, cut.below)
                clear = np.abs(scores[:, 0] - cut.score) > allowed
            else:
                classes, ranked = scores.argmax(axis=1), np.sort(scores, axis=1)
                clear = ranked[:, -1] - ranked[:, -2] > 2 * allowed
            wrong = (subject.predict(part, values) != classes) & clear
            if wrong.any() or not np.abs(actual - scores).max() <= allowed:
                raise Mismatch


_BISECTIONS = 44
_NUMBERS_AT_ONCE = 2_000_000


def linear_regions(additive: AdditiveScores, progress: Progress) -> Regions:
    rows = np.arange(len(additive.subject.test))
    regions = Regions.whole(additive.subject, rows, proved=True)
    widest = max(
        additive.traced.combinations,
        len(additive.terms),
        *(len(t.points) for t in additive.terms if t.kind == "steps"),
    )
    step = max(1, _NUMBERS_AT_ONCE // (widest * additive.subject.classes.width))
    for part in np.split(rows, range(step, len(rows), step)):
        progress("Regions", int(part[0]), len(rows))
        _Growth(additive, part).fill(regions)
    progress("Regions", len(rows), len(rows))
    return regions


def _farthest(safe: Floats, end: Floats | float, is_safe: Callable[[Floats], Bools]) -> Floats:
    """From `safe` toward `end`, the last value that passes; `safe` itself if none does."""
    unsafe = np.broadcast_to(end, safe.shape)
    safe = np.where(is_safe(unsafe), unsafe, safe)
    for _ in range(_BISECTIONS if (safe != unsafe).any() else 0):
        middle = (safe + unsafe) / 2
        passes = is_safe(middle)
        safe, unsafe = np.where(passes, middle, safe), np.where(passes, unsafe, middle)
    return safe


def _outputs_within(term: Term, low: Floats, high: Floats) -> tuple[Floats, Floats]:
    return (np.ceil(low), np.floor(high)) if term.domain.integer else (low, high)


class _Growth:
    def __init__(self, additive: AdditiveScores, rows: Ints) -> None:
        self._additive, self._rows, subject = additive, rows, additive.subject
        self._clean = subject.clean[rows]
        self._margin = 2 * (additive.rounding + sum(term.error for term in additive.terms))
        own = {name: column.values[rows] for name, column in subject.test.private.items()}
        self._centre = {n: np.clip(own[n], d.low, d.high) for n, d in subject.numeric.items()}
        self._start = {
            n: np.rint(v) if subject.numeric[n].integer else v for n, v in self._centre.items()
        }
        self._empty = subject.predict(rows, self._start) != self._clean
        self._allowed = {
            name: own[name][:, None] == np.arange(size)
            for name, size in additive.traced.categories.items()
        }
        offsets = additive.offsets(rows)
        if cut := additive.traced.cut:
            self._offset_leads = self._leads(offsets - cut.score)
        else:
            rivals = self._clean[:, None, None] != np.arange(offsets.shape[2])
            self._offset_leads = np.where(rivals, self._leads(offsets), np.inf)

    def _leads(self, scores: Floats) -> Floats:
        """From scores by row, case and score: the predicted class's lead over each rival."""
        if cut := self._additive.traced.cut:
            is_above = (self._clean == cut.above) & (cut.above != cut.below)
            return np.where(is_above[:, None, None], scores, -scores)
        return np.take_along_axis(scores, self._clean[:, None, None], axis=2) - scores

    def _least(self, term: Term, low: Floats, high: Floats) -> Floats:
        """A term's least lead over each rival between two values."""
        if term.kind == "steps":
            first, last = (np.searchsorted(term.points[:-1], end)[:, None] for end in (low, high))
            steps = np.arange(len(term.points))
            leads = self._leads(np.broadcast_to(term.values, (len(low), *term.values.shape)))
            inside = (first <= steps) & (steps <= last)
            return np.where(inside[..., None], leads, np.inf).min(axis=1)
        return np.minimum(*(self._leads(term.at(end)[:, None])[:, 0] for end in (low, high)))

    def _least_offset(self, allowed: dict[str, Bools]) -> Floats:
        traced = self._additive.traced
        inside = np.ones(self._offset_leads.shape[:2], dtype=bool)
        for name, codes in traced.codes(np.arange(traced.combinations)).items():
            inside &= allowed[name][:, codes]
        return np.where(inside[..., None], self._offset_leads, np.inf).min(axis=1)

    def _is_safe(self, lead: Floats) -> Bools:
        return np.asarray(lead.min(axis=1) > self._margin)

    def _ball(self, term: Term, radius: Floats) -> tuple[Floats, Floats]:
        domain, centre, start = term.domain, self._centre[term.name], self._start[term.name]
        low = np.maximum(centre - radius * domain.span, domain.low)
        high = np.minimum(centre + radius * domain.span, domain.high)
        return np.minimum(low, start), np.maximum(high, start)

    def fill(self, regions: Regions) -> None:
        terms, rows = self._additive.terms, self._rows
        offset = self._least_offset(self._allowed)

        def ball_is_safe(radius: Floats) -> Bools:
            return self._is_safe(
                sum((self._least(t, *self._ball(t, radius)) for t in terms), offset)
            )

        radius = _farthest(np.zeros(len(rows)), 1.0, ball_is_safe)
        sides = [_outputs_within(term, *self._ball(term, radius)) for term in terms]
        leads = [self._least(term, *own) for term, own in zip(terms, sides, strict=True)]
        total = np.sum(leads, axis=0)
        for name, allowed in self._allowed.items():
            for code in range(allowed.shape[1]):
                only = np.broadcast_to(np.arange(allowed.shape[1]) == code, allowed.shape)
                allowed[:, code] |= self._is_safe(
                    total + self._least_offset(self._allowed | {name: only})
                )
            regions.allowed[name][rows] = allowed
        total = total + self._least_offset(self._allowed)
        for term, own, lead in zip(terms, sides, leads, strict=True):
            low, high = self._grow(term, *own, total - lead)
            total = total - lead + self._least(term, low, high)
            regions.low[term.name][rows], regions.high[term.name][rows] = low, high
        regions.radius[rows], regions.empty[rows] = radius, self._empty

    def _grow(self, term: Term, low: Floats, high: Floats, rest: Floats) -> tuple[Floats, Floats]:
        def is_safe(first: Floats, last: Floats) -> Bools:
            return self._is_safe(rest + self._least(term, *_outputs_within(term, first, last)))

        low = _farthest(low, term.domain.low, lambda x: is_safe(x, high))
        high = _farthest(high, term.domain.high, lambda x: is_safe(low, x))
        return _outputs_within(term, low, high)
