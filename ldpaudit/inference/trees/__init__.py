"""Exact class probabilities for tree ensembles, which are constant between their cut points.

For each row and each combination of private categories, `boxes` finds the leaves that the row can
reach when its numeric private values may be anything. `labelling` adds up those leaves over a grid
of cells, and reduces the cells' classes to signed corners. From there on the work is that of any
table of cells.

Rows that differ only in private columns have the same pattern, and share a table. The number of
cells multiplies with each column, so a trial on a few rows first decides whether sampling would be
cheaper. The budget is an estimated second, or the time of sampling one candidate with 2,000 draws a
row if that is more, up to 200 seconds. There may be 40 million cells per row, 60 private columns,
and 20 million predictions near ties.

The trees are cut exactly where their own precision cuts them, so rounding changes nothing. Most of
the self-check's probes lie on either side of a cut, and every row is also checked at its values.
"""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise, starmap

import numpy as np

from ldpaudit.inference import method
from ldpaudit.inference.cells import CellTables, batches
from ldpaudit.inference.tracing import NUMBERS_AT_ONCE, TracedModel
from ldpaudit.inference.trees.boxes import WORD, Boxes, Forest, by_row
from ldpaudit.inference.trees.labelling import Grids, Labeller, find_corners
from ldpaudit.models.structure import Unreadable
from ldpaudit.numerics import Ints, spread

MOST_SCORES_PER_ROW = 40_000_000

# In nanoseconds, as in `method`.
_FREE, _MOST = 1e9, 2e11
_PIECE_COST, _LINKED_SCORE_COST, _CORNER_COST, _SPLIT_COST = 20.0, 30.0, 50.0, 6.0
_DRAW_COST, _FEATURE_COST = 30.0, 5.0

MOST_COLUMNS = 60

_SCORES_AT_ONCE = 24_000_000
_LINKED_SCORES_AT_ONCE = 2_000_000
_ENCODED_AT_ONCE = 16_000_000
_TRIAL_ROWS = 8


class Trees(method.Tabulated):
    """The method for tree ensembles, and for several of them behind a calibration."""

    name = "trees"

    def __init__(self, traced: TracedModel) -> None:
        super().__init__(traced.subject)
        self._traced, subject = traced, traced.subject
        if len(subject.domains) > MOST_COLUMNS:
            raise Unreadable(f"the trees have over {MOST_COLUMNS} private columns")
        self._forests = [Forest(trace, traced) for trace in traced.traces]
        cuts = {name: np.hstack([f.cuts(name) for f in self._forests]) for name in subject.numeric}
        self._cuts = {name: np.unique(points) for name, points in cuts.items() if points.size}
        """Of the last axes. Where there are under two, axes of one cell come before them."""
        self._members = [Boxes(forest, self._cuts) for forest in self._forests]
        self._labeller = Labeller(traced, self._forests, self._members)
        pattern_of = subject.patterns[1]
        self._rows, self._counts = np.argsort(pattern_of, kind="stable"), np.bincount(pattern_of)
        self._starts = np.cumsum(self._counts) - self._counts

    def _build(self) -> Iterator[CellTables]:
        return method.self_checked(self._batches(), self._subject, at_cuts=True)

    def _batches(self) -> Iterator[CellTables]:
        """Yield the tables of all rows, with so few cells at a time that they fit in memory."""
        self._labeller.predictions = 0
        step, labeller = self._trial(), self._labeller
        at_once = _SCORES_AT_ONCE if labeller.in_kernel else _LINKED_SCORES_AT_ONCE
        for patterns, grids in self._grids(np.arange(len(self._counts)), step):
            batch = grids.firsts[:-1] * labeller.layers // at_once
            bounds = np.flatnonzero(np.diff(batch, prepend=-1, append=-1))
            for first, stop in pairwise(bounds.tolist()):
                yield self._tabulate(patterns[first:stop], grids.part(first, stop))

    def _trial(self) -> int:
        """Estimate the cost from a few rows. Returns how many to take down the trees at once."""
        labeller, combinations = self._labeller, self._traced.combinations.count
        patterns = np.unique(np.linspace(0, len(self._counts) - 1, _TRIAL_ROWS).astype(np.intp))
        tried = list(self._grids(patterns, max(1, WORD // combinations)))
        cost = cells = numbers = 0.0
        for _, grids in tried:
            words = len(grids.shapes) * combinations * len(labeller.pieces.value) / WORD
            # Each further axis is a further pass over the scores, along shorter lines.
            score = 0.1 * (grids.shapes > 1).sum(axis=1) ** 2
            score += 0 if labeller.in_kernel else _LINKED_SCORE_COST
            scoring = (grids.cells @ score) * labeller.layers
            cost += words + scoring + _PIECE_COST * len(grids.pieces)
            cells += grids.cells.sum() / len(patterns)
            numbers += len(grids.pieces) + words + grids.edges.size
        self._check_budget(cost / len(patterns), cells)
        # Rows that share a table each weigh its corners, and each find a region among them.
        corners = sum(len(t.sign) * len(t.cuts) for t in starmap(self._tabulate, tried))
        cost += _CORNER_COST * corners * self._counts.mean()
        self._check_budget(cost / len(patterns), cells)
        return max(1, int(NUMBERS_AT_ONCE * len(patterns) / numbers))

    def _check_budget(self, cost: float, cells: float) -> None:
        """Raise `Unreadable` if tables with this average cost and size are not worth finding."""
        subject, tables, draws = self._subject, len(self._counts), method.PLAIN_DRAWS
        each = _DRAW_COST * len(subject.domains) + _FEATURE_COST * subject.test.features.shape[1]
        each += _SPLIT_COST * sum(forest.steps for forest in self._forests)
        cut = f"the trees cut the private columns into about {cells * tables:.1e} cells in all"
        if cost * tables > max(_FREE, method.allowance(subject, each, draws)):
            raise Unreadable(f"{cut}, which would take longer than {draws:,} draws a row")
        if cost * tables > _MOST:
            raise Unreadable(cut)

    def _grids(self, patterns: Ints, step: int) -> Iterator[tuple[Ints, Grids]]:
        """Take up to `step` patterns at a time down the trees, and yield them with their grids."""
        subject, traced, combinations = self._subject, self._traced, self._traced.combinations.count
        # Transformers are slow to call, so they may get more rows at a time than the trees do.
        width = sum(int(forest.nodes.feature.max()) + 1 for forest in self._forests)
        most = max(1, min(subject.batch_rows // 8, _ENCODED_AT_ONCE // (width + 1)) // combinations)
        step = min(step, most)
        for block in batches(len(patterns), most // step * step):
            variants = traced.variants(subject.patterns[0][patterns[block]])
            encoded = [f.encode(f.trace.prepared(*variants)) for f in self._forests]
            for start in range(0, len(block), step):
                parts = [e[start * combinations : (start + step) * combinations] for e in encoded]
                grids = self._labeller.grids(*by_row(self._members, parts))
                if grids.cells.max() * self._labeller.layers > MOST_SCORES_PER_ROW:
                    raise Unreadable("the trees cut one row's private columns into too many cells")
                yield patterns[block[start : start + step]], grids

    def _tabulate(self, patterns: Ints, grids: Grids) -> CellTables:
        """Label the cells of some patterns' grids, and turn them into tables."""
        labels = self._labeller.label(grids, partial(self._predict, patterns, grids))
        corners = find_corners(grids, labels, self._subject.classes.width)
        wanted = [*corners[:4], *corners[len(corners) - len(self._cuts) :]]
        positions, table_of = spread(self._starts[patterns], self._counts[patterns])
        cuts = {name: points[None] for name, points in self._cuts.items()}
        background = labels[grids.firsts[1:] - 1]
        return CellTables(self._rows[positions], table_of, cuts, background, wanted)

    def _predict(self, patterns: Ints, grids: Grids, cells: Ints) -> Ints:
        """The model's own class at the last point of each cell, which a cut always is."""
        subject, (row, combination, places) = self._subject, grids.locate(cells)
        values = self._traced.combinations.values(combination)
        values |= {name: np.full(len(cells), d.high) for name, d in subject.numeric.items()}
        for name, place in zip(reversed(self._cuts), places, strict=False):
            values[name] = np.append(self._cuts[name], subject.numeric[name].high)[place]
        return subject.predict(subject.patterns[0][patterns[row]], values)
