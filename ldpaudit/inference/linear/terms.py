"""Writes a linear model's scores as a row's offset plus one term per numeric private column.

The offset holds all that the row's other columns and its private categories add. A term is what one
column adds after the preprocessing, so it may be a straight line, a monotone curve or steps.

That form also proves regions. A box is safe when the predicted class leads every rival at the box's
worst point, and as the lead is a sum of terms, that point is found column by column.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np

from ldpaudit.domains import Numeric
from ldpaudit.inference import tracing
from ldpaudit.inference.cells import cell_ends
from ldpaudit.inference.regions import GrowingBoxes, Regions, farthest
from ldpaudit.inference.tracing import Trace, TracedModel
from ldpaudit.models.structure import LinearHead, Unreadable, dense
from ldpaudit.numerics import Bools, Floats, Ints, stream
from ldpaudit.progress import Progress

_CURVE_ERROR = 1e-9
_SINGLE_ERROR = 2.0**-22
_PROBES = 4096
_MOST_OFFSETS = 100_000_000
_BISECTIONS = 44
_NUMBERS_AT_ONCE = 2_000_000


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


def single_rounding(traced: TracedModel, moving: Mapping[str, Floats]) -> float:
    """How far single precision may move a score: a few last bits of all that is added up."""
    trace, subject = traced.traces[0], traced.subject
    if not trace.member.scorer.single_precision:
        return 0.0
    prepared = trace.prepared(tracing.spaced_rows(subject), {})
    sizes = np.abs(dense(prepared)) @ np.abs(head_weights(trace)).T
    scale = float(np.nanmax(sizes + np.abs(trace.member.scorer.scores(prepared)), initial=0))
    for name, ends in moving.items():
        # A value is rounded before it is centred, when it may be far larger than its range.
        domain = subject.numeric[name]
        reach = float(np.abs(ends).sum(axis=2).max())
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
        """The term by point and score, from the preprocessing itself if it is a curve."""
        if self.kind == "curved":
            return _evaluate(self.trace, self.name, self.domain, points)
        return self.at(points)

    def at(self, points: Floats) -> Floats:
        """The term at some points, as tabulated, with a last axis of scores."""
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
    """What points of one column add to the scores, by running the preprocessing on them."""
    weights = head_weights(trace)
    step = max(256, 4_000_000 // weights.shape[1])
    parts = []
    for start in range(0, len(points), step):
        features = dense(trace.along(name, np.append(domain.low, points[start : start + step])))
        parts.append((features[1:] - features[0]) @ weights.T)
    return np.concatenate(parts)


def read_term(trace: Trace, name: str, domain: Numeric, ends: Floats, rounding: float) -> Term:
    """Work out a column's term from its `weighted_ends`. One that is not monotone is refused."""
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
    points, values = tracing.tabulate(curve, name, domain, np.append(lows, highs), error)
    return Term(trace, name, domain, "curved", points, values, 2 * error)


class AdditiveScores:
    """A linear model's scores as offsets and `terms`, checked against the model itself.

    `error` is how far a score in this form may be from the model's.
    """

    def __init__(self, traced: TracedModel, moving: dict[str, Floats]) -> None:
        """`moving` holds the weighted segment ends of the columns that move the scores."""
        if traced.cut is None and not traced.structure.plain:
            raise Unreadable("calibration bends the boundary between several numeric columns")
        self.traced, self.subject = traced, traced.subject
        (self._trace,), numeric = traced.traces, traced.subject.numeric
        single = single_rounding(traced, moving)
        self.terms = [read_term(self._trace, n, numeric[n], e, single) for n, e in moving.items()]
        self._offsets = self._read_offsets()
        scale = np.abs(self._offsets).max() + sum(np.abs(t.values).max() for t in self.terms)
        self.rounding = max(single, (1e-7 if single else 1e-13) * (float(scale) + 1e-300))
        """Scores this near to a tie may fall either way."""
        self.error = self.rounding + sum(term.error for term in self.terms)
        self._check()

    def _read_offsets(self) -> Floats:
        traced, leaders, count = (
            self.traced,
            self.subject.patterns[0],
            self.traced.combinations.count,
        )
        if len(leaders) * count > _MOST_OFFSETS:
            raise Unreadable("the rows and their combinations of categories are too many")
        step = max(1, self.subject.batch_rows // count)
        parts = [
            self._trace.member.scorer.scores(self._trace.prepared(*traced.variants(part)))
            for part in np.split(leaders, range(step, len(leaders), step))
        ]
        return np.concatenate(parts).reshape(len(leaders), count, -1)

    def offsets(self, rows: Ints) -> Floats:
        """The scores with every term at 0, by row, combination and score."""
        return self._offsets[self.subject.patterns[1][rows]]

    def _check(self) -> None:
        """At random points, the sums must give the library's scores and the model's classes."""
        subject, traced = self.subject, self.traced
        rows = np.resize(subject.patterns[0], max(_PROBES, len(subject.patterns[0])))
        rng = stream(0, "self-check")
        for part in np.split(rows, range(subject.batch_rows, len(rows), subject.batch_rows)):
            values = tracing.random_values(subject, part, rng)
            combination = traced.combinations.numbers(values, len(part))
            scores = self._offsets[subject.patterns[1][part], combination]
            for term in self.terms:
                scores = scores + term.at(values[term.name])
            allowed = 10 * self.error
            actual = self._trace.member.scorer.scores(self._trace.prepared(part, values))
            if cut := traced.cut:
                classes = np.where(scores[:, 0] > cut.score, cut.above, cut.below)
                clear = np.abs(scores[:, 0] - cut.score) > allowed
            else:
                classes, ranked = scores.argmax(axis=1), np.sort(scores, axis=1)
                clear = ranked[:, -1] - ranked[:, -2] > 2 * allowed
            wrong = (subject.predict(part, values) != classes) & clear
            if wrong.any() or not np.abs(actual - scores).max() <= allowed:
                raise tracing.Mismatch


def linear_regions(additive: AdditiveScores, progress: Progress) -> Regions:
    """Prove a region for every test row."""
    rows = np.arange(len(additive.subject.test))
    regions = Regions.whole(additive.subject, rows, proved=True)
    steps = (len(term.points) for term in additive.terms if term.kind == "steps")
    widest = max(additive.traced.combinations.count, len(additive.terms), *steps)
    step = max(1, _NUMBERS_AT_ONCE // (widest * additive.subject.classes.width))
    for part in np.split(rows, range(step, len(rows), step)):
        progress("Regions", int(part[0]), len(rows))
        _LinearBoxes(additive, part).fill(regions)
    progress("Regions", len(rows), len(rows))
    return regions


class _LinearBoxes(GrowingBoxes):
    """Grows the boxes of some rows. In its methods, `live` holds positions among those rows."""

    def __init__(self, additive: AdditiveScores, rows: Ints) -> None:
        self._terms, self._cut, subject = additive.terms, additive.traced.cut, additive.subject
        super().__init__(subject, rows, [t.name for t in self._terms], additive.traced.combinations)
        self._clean, self._margin = subject.clean[rows], 2 * additive.error
        self._all, offsets = np.arange(len(rows)), additive.offsets(rows)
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

    def _least_by_term(self, live: Ints, sides: Floats) -> list[Floats]:
        return [self._least(live, term, *sides[:, :, i]) for i, term in enumerate(self._terms)]

    def _least_offset(self) -> Floats:
        return np.where(self.inside[..., None], self._offset_leads, np.inf).min(axis=1)

    def _is_safe(self, leads: Floats) -> Bools:
        return np.asarray(leads.min(axis=-1) > self._margin)

    def fill(self, regions: Regions) -> None:
        offset = self._least_offset()

        def passes(live: Ints, sides: Floats) -> Bools:
            return self._is_safe(sum(self._least_by_term(live, sides), offset[live]))

        self.grow_ball(passes, _BISECTIONS)
        leads = self._least_by_term(self._all, self.sides)
        total = np.sum(leads, axis=0)
        self.grow_categories(~self._is_safe(total[:, None] + self._offset_leads))
        total = total + self._least_offset()
        for column, lead in enumerate(leads):
            total = total - lead + self._grow_column(column, total - lead)
        super().fill(regions)

    def _grow_column(self, column: int, rest: Floats) -> Floats:
        """Push out both sides of a column, given the `rest` of the lead. Returns its new part."""
        term, (low, high) = self._terms[column], self.sides[:, :, column]

        def least(live: Ints, first: Floats, last: Floats) -> Floats:
            ends = (np.ceil(first), np.floor(last)) if term.domain.integer else (first, last)
            return self._least(live, term, *ends)

        def passes(live: Ints, first: Floats, last: Floats) -> Bools:
            return self._is_safe(rest[live] + least(live, first, last))

        low[:] = farthest(low, term.domain.low, lambda i, x: passes(i, x, high[i]), _BISECTIONS)
        high[:] = farthest(high, term.domain.high, lambda i, x: passes(i, low[i], x), _BISECTIONS)
        return least(self._all, low, high)
