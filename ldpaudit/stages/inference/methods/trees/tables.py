"""Each row's table of cells for a tree model, over the cuts that the row can reach."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise, starmap

import numpy as np

from ldpaudit.arrays import Array, Floats, Ints, spread
from ldpaudit.models.structure import Unreadable
from ldpaudit.stages.inference.cells import CellTables
from ldpaudit.stages.inference.methods.base import Tabulated
from ldpaudit.stages.inference.methods.self_check import checked
from ldpaudit.stages.inference.methods.traced_model import TracedModel
from ldpaudit.stages.inference.methods.trees import costs
from ldpaudit.stages.inference.methods.trees.boxes import Boxes, Forest, Pieces
from ldpaudit.stages.inference.methods.trees.corners import find_corners
from ldpaudit.stages.inference.methods.trees.grids import Grids
from ldpaudit.stages.inference.methods.trees.labelling import Labeller
from ldpaudit.stages.inference.methods.trees.ties import settle
from ldpaudit.stages.inference.methods.trees.walking import WORD, Walker, by_row

MOST_COLUMNS = 60
MOST_TIE_PREDICTIONS = 20_000_000

_NUMBERS_AT_ONCE = 4_000_000
_SCORES_AT_ONCE = 24_000_000
_LINKED_SCORES_AT_ONCE = 2_000_000
_ENCODED_AT_ONCE = 16_000_000
_TRIAL_ROWS = 8


@dataclass(frozen=True)
class _Model:
    """All members together."""

    cuts: dict[str, Floats]
    """Of the last axes. Where there are under two, axes of one cell come before them."""
    offsets: Ints
    pieces: Pieces
    walkers: list[Walker]


class Trees(Tabulated):
    name = "trees"

    def __init__(self, traced: TracedModel) -> None:
        super().__init__(traced.subject)
        self._traced, subject = traced, traced.subject
        if len(subject.domains) > MOST_COLUMNS:
            raise Unreadable(f"the trees have over {MOST_COLUMNS} private columns")
        self._forests = [Forest(trace, traced) for trace in traced.traces]
        self._cuts = {
            name: np.unique(np.concatenate([f.cuts(name, domain) for f in self._forests]))
            for name, domain in subject.numeric.items()
        }
        self._labeller = Labeller(traced, self._forests)
        pattern_of = subject.patterns[1]
        self._rows, self._counts = np.argsort(pattern_of, kind="stable"), np.bincount(pattern_of)
        self._starts = np.cumsum(self._counts) - self._counts
        self._predictions = 0

    def _build(self) -> Iterator[CellTables]:
        return checked(self._batches(), self._subject, at_cuts=True)

    def _batches(self) -> Iterator[CellTables]:
        self._predictions = 0
        step, labeller = self._trial(), self._labeller
        at_once = _SCORES_AT_ONCE if labeller.in_kernel else _LINKED_SCORES_AT_ONCE
        for patterns, grids in self._grids(np.arange(len(self._counts)), step):
            batch = grids.firsts[:-1] * labeller.layers // at_once
            bounds = np.flatnonzero(np.diff(batch, prepend=-1, append=-1))
            for first, stop in pairwise(bounds.tolist()):
                yield self._tabulate(patterns[first:stop], grids.part(first, stop))

    def _trial(self) -> int:
        """Estimate the cost from a few rows. Returns how many to take down the trees at once."""
        subject, labeller, combinations = self._subject, self._labeller, self._traced.combinations
        patterns = np.unique(np.linspace(0, len(self._counts) - 1, _TRIAL_ROWS).astype(np.intp))
        tried = list(self._grids(patterns, max(1, WORD // combinations)))
        cost = cells = numbers = 0.0
        for _, grids in tried:
            words = len(grids.shapes) * combinations * len(self._model.pieces.value) / WORD
            cost += words + costs.of_labelling(
                grids, labeller.layers, linked=not labeller.in_kernel
            )
            cells += grids.cells.sum() / len(patterns)
            numbers += len(grids.pieces) + words + grids.edges.size
        costs.refuse_dear(cost / len(patterns), cells, subject, self._forests)
        cost += sum(costs.of_corners(own, subject) for own in starmap(self._tabulate, tried))
        costs.refuse_dear(cost / len(patterns), cells, subject, self._forests)
        return max(1, int(_NUMBERS_AT_ONCE * len(patterns) / numbers))

    @cached_property
    def _model(self) -> _Model:
        cuts = {name: points for name, points in self._cuts.items() if points.size}
        members = [Boxes(forest, cuts, self._subject.numeric) for forest in self._forests]
        offsets = np.cumsum([0, *(members[0].extent + 1)])
        outputs = len(self._forests[0].start)
        pieces = Pieces(
            (np.concatenate([m.ends for m in members]) + offsets[:-1, None]).astype(np.uint32),
            np.concatenate([m.output + i * outputs for i, m in enumerate(members)]),
            self._labeller.fixed(np.concatenate([m.value for m in members])),
        )
        return _Model(cuts, offsets, pieces, [m.walker for m in members])

    def _grids(self, patterns: Ints, step: int) -> Iterator[tuple[Ints, Grids]]:
        """Up to `step` patterns at a time."""
        subject, traced, combinations = self._subject, self._traced, self._traced.combinations
        # Transformers are slow to call, so they may get more rows at a time than the trees do.
        width = sum(int(forest.nodes.feature.max()) + 1 for forest in self._forests)
        most = max(1, min(subject.batch_rows // 8, _ENCODED_AT_ONCE // (width + 1)) // combinations)
        step = min(step, most)
        block, model = most // step * step, self._model
        for some in np.split(patterns, range(block, len(patterns), block)):
            variants = traced.variants(subject.patterns[0][some])
            encoded = [f.encode(f.trace.prepared(*variants)) for f in self._forests]
            for start in range(0, len(some), step):
                parts = [e[start * combinations : (start + step) * combinations] for e in encoded]
                reached = [w.reach(e) for w, e in zip(model.walkers, parts, strict=True)]
                listed = by_row(reached, len(parts[0]))
                grids = Grids.of(combinations, *listed, model.pieces.ends, model.offsets)
                costs.refuse_large_row(grids.cells.max() * self._labeller.layers)
                yield some[start : start + step], grids

    def _tabulate(self, patterns: Ints, grids: Grids) -> CellTables:
        model = self._model
        labels, doubts = self._labeller.label(grids, model.pieces)
        if self._predictions + np.count_nonzero(doubts[:, 1] < 0) > MOST_TIE_PREDICTIONS:
            raise Unreadable("the classes are tied in too many cells")
        predict = partial(self._predict, patterns, model, grids)
        self._predictions += settle(labels, doubts, self._labeller.ties, predict)
        table, label, sign, *places = find_corners(grids, labels, self._subject.classes.width)
        positions, table_of = spread(self._starts[patterns], self._counts[patterns])
        return CellTables.of_corners(
            self._rows[positions],
            table_of,
            {name: cuts[None] for name, cuts in model.cuts.items()},
            labels[grids.firsts[1:] - 1],
            table,
            label,
            sign,
            [places[0], *places[len(places) - len(model.cuts) :]],
        )

    def _predict(self, patterns: Ints, model: _Model, grids: Grids, cells: Ints) -> Ints:
        """The model's own class at the last point of each cell, which a cut always is."""
        subject = self._subject
        row, combination, places = grids.locate(cells)
        place_of = dict(zip(reversed(model.cuts), reversed(places), strict=False))
        values: dict[str, Array] = {**self._traced.codes(combination)}
        for name, domain in subject.numeric.items():
            place = place_of.get(name, np.full(len(cells), -1))
            values[name] = np.append(self._cuts[name], domain.high)[place]
        rows = subject.patterns[0][patterns[row]]
        return subject.predict(rows, values)
