"""Proved regions of a linear model.

A box is safe when the predicted class leads every rival at the box's worst point. The lead is a
sum of one-column terms, so that point is found column by column.
"""

from collections.abc import Callable

import numpy as np

from ldpaudit.arrays import Bools, Floats, Ints
from ldpaudit.parallel.progress import Progress
from ldpaudit.stages.inference.methods.linear.additive import AdditiveScores
from ldpaudit.stages.inference.methods.linear.terms import Term
from ldpaudit.stages.inference.regions import Regions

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
