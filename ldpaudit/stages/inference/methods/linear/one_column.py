"""Linear models whose scores move with a single numeric private column.

Along one segment of that column, each class then holds a single interval. The model's own
`predict` finds the ends of those intervals by bisection, ties and all.
"""

from collections.abc import Iterator
from itertools import starmap

import numpy as np

from ldpaudit.arrays import Floats, Ints
from ldpaudit.models.structure import Unreadable
from ldpaudit.parallel.progress import Progress
from ldpaudit.stages.inference.boundaries import after, cell_ends, find_boundaries
from ldpaudit.stages.inference.cells import CellTables
from ldpaudit.stages.inference.methods.base import Tabulated
from ldpaudit.stages.inference.methods.linear.terms import keeps_direction, single_rounding
from ldpaudit.stages.inference.methods.self_check import checked
from ldpaudit.stages.inference.methods.traced_model import TracedModel
from ldpaudit.stages.inference.regions import Regions

_INTERVALS_AT_ONCE = 20_000
_CLEARANCE = 1e-10


class OneColumn(Tabulated):
    name = "linear"

    def __init__(self, traced: TracedModel, name: str, ends: list[Floats]) -> None:
        """`ends` holds each member's weighted segment ends for the column."""
        super().__init__(traced.subject)
        self._traced, self._name = traced, name
        self._breaks = np.unique(np.concatenate([trace.breaks[name] for trace in traced.traces]))
        if not all(keeps_direction(t, name, e) for t, e in zip(traced.traces, ends, strict=True)):
            raise Unreadable(f"the score both rises and falls with {name}")
        if len(traced.subject.classes.values) > 2 and not traced.structure.plain:
            raise Unreadable("calibration of over two classes does not keep each to one interval")
        self._clearance = _CLEARANCE
        """As a share of the range."""
        if rounding := single_rounding(traced, {name: ends[0]}):
            moves = (ends[0][1] - ends[0][0]).sum(axis=1)
            pairs = np.abs(moves if moves.shape[1] == 1 else moves[:, None] - moves[:, :, None])
            self._clearance += min(1.0, 2 * rounding / pairs.min(where=pairs > 0, initial=np.inf))
        if len(ends) > 1:
            pulls = [
                np.sign((e[1] - e[0]).sum(axis=(1, 2))) * self._pull(i) for i, e in enumerate(ends)
            ]
            if np.ptp(np.concatenate(pulls)) > 1:
                raise Unreadable(f"the calibrated models disagree on the direction of {name}")

    def _pull(self, member: int) -> float:
        """Whether a rise in one member's score favours the second class (1) or the first (-1)."""
        scores = [np.zeros((2, 1)) for _ in self._traced.traces]
        scores[member] = np.array([[-1e9], [1e9]])
        merits = self._traced.structure.merits(scores)
        return float(np.sign(np.diff(merits[:, 1] - merits[:, 0])[0]))

    def regions(self, progress: Progress) -> Regions:
        """Sides that lie on the decision boundary are drawn in, as rounding decides there."""
        regions, name, subject = super().regions(progress), self._name, self._subject
        domain = subject.numeric[name]
        if domain.integer:
            return regions
        own = np.clip(subject.test.private[name].values, domain.low, domain.high)
        gap = self._clearance * domain.span + 16 * np.spacing(max(-domain.low, domain.high))
        low, high = regions.low[name], regions.high[name]
        firsts, lasts = cell_ends(self._breaks, domain)
        low[:] = np.where(np.isin(low, firsts), low, np.minimum(low + gap, own))
        high[:] = np.where(np.isin(high, lasts), high, np.maximum(high - gap, own))
        short = regions.radius < 1
        regions.radius[short] = np.maximum(regions.radius[short] - gap / domain.span, 0)
        return regions

    def _build(self) -> Iterator[CellTables]:
        traced = self._traced
        intervals = traced.combinations * (len(self._breaks) + 1)
        size = _INTERVALS_AT_ONCE // (intervals * traced.combinations)
        batches = starmap(self._batch, self._subject.pattern_batches(size))
        # The model's own rounding decides the last bit of a cut, and varies with the batch.
        return checked(batches, self._subject, at_cuts=False)

    def _batch(self, leaders: Ints, rows: Ints, table_of: Ints) -> CellTables:
        traced, name = self._traced, self._name
        subject, domain = traced.subject, traced.subject.numeric[name]
        variants, values = traced.variants(leaders)
        lows, highs = cell_ends(self._breaks, domain)

        def classes(variant: Ints, points: Floats) -> Ints:
            own = {column: line[variant] for column, line in values.items()}
            own[name] = points
            return subject.predict(variants[variant], own)

        interval, found = find_boundaries(
            lambda interval, points: classes(interval // len(lows), points),
            np.tile(lows, len(variants)),
            np.tile(highs, len(variants)),
            integer=domain.integer,
        )
        table = interval // len(lows) // traced.combinations
        counts = np.bincount(table, minlength=len(leaders))
        cuts = np.full((len(leaders), counts.max()), np.inf)
        cuts[table, np.arange(len(table)) - (np.cumsum(counts) - counts)[table]] = found
        cuts = np.sort(np.hstack([cuts, np.tile(self._breaks, (len(leaders), 1))]), axis=1)

        ends = np.minimum(np.hstack([cuts, np.full((len(leaders), 1), np.inf)]), domain.high)
        # At a cut the model's rounding decides, and it varies with the batch. So cells are
        # labelled in the middle.
        starts = np.hstack([np.full((len(leaders), 1), domain.low), after(cuts, domain)])
        middles = (np.minimum(starts, ends) + ends) / 2
        points = np.repeat(np.floor(middles) if domain.integer else middles, traced.combinations, 0)
        labels = classes(np.repeat(np.arange(len(variants)), points.shape[1]), points.ravel())
        shape = [points.shape[1] if column == name else 1 for column in subject.numeric]
        labels = labels.reshape(len(leaders), traced.combinations, *shape)
        lines = {column: cuts if column == name else cuts[:, :0] for column in subject.numeric}
        return CellTables.of_labels(subject, rows, table_of, lines, traced.in_subject_order(labels))
