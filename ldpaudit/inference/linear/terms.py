"""Writes a linear model's scores as a row's offset plus one term per numeric private column.

The offset holds all that the row's other columns and its private categories add. A term is what one
column adds after the preprocessing, so it may be a straight line, a monotone curve or steps.

That form also proves regions. A box is safe when the predicted class leads every rival at the box's
worst point, and as the lead is a sum of terms, that point is found column by column.
"""

from functools import partial

import numpy as np

from ldpaudit.inference import tracing
from ldpaudit.inference.cells import Values, batches
from ldpaudit.inference.regions import GrowingBoxes, Regions
from ldpaudit.inference.tracing import Trace, TracedModel
from ldpaudit.models.structure import LinearHead, Unreadable, dense
from ldpaudit.numerics import Bools, Floats, Ints, stream
from ldpaudit.progress import Progress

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
        size = _NUMBERS_AT_ONCE // (widest * self.subject.classes.width)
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
