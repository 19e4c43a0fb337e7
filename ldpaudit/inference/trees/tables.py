"""Each row's table of cells for a tree model, over the cuts that the row can reach."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ldpaudit.arrays import Array, Floats, Ints
from ldpaudit.inference.cells import CellTables
from ldpaudit.inference.packing import Packer
from ldpaudit.inference.reading import Reading, keep_missing
from ldpaudit.inference.trees.boxes import Boxes, Forest
from ldpaudit.inference.trees.labelling import Labeller, Reached, Table, without_idle_cuts
from ldpaudit.models.structure.cores import Unreadable

MOST_CELLS_PER_ROW = 40_000_000
MOST_CELLS = 20_000_000_000
MOST_TIE_PREDICTIONS = 20_000_000

_PIECES_AT_ONCE = 100_000
_TRIAL_ROWS = 8


@dataclass(frozen=True)
class _Row:
    """What one pattern of the other columns reaches."""

    cuts: list[Floats]
    reached: list[Reached]

    @property
    def shape(self) -> list[int]:
        return [len(cuts) + 1 for cuts in self.cuts]


class TreeTables:
    def __init__(self, reading: Reading) -> None:
        self._reading, self._subject = reading, reading.subject
        self._forests = [Forest(trace, reading) for trace in reading.traces]
        self._cuts = {
            name: np.unique(np.concatenate([f.cuts(name, domain) for f in self._forests]))
            for name, domain in self._subject.numeric.items()
        }
        self._labeller = Labeller(reading, self._forests)
        self._layers = reading.combinations * sum(len(forest.start) for forest in self._forests)
        self._boxes: dict[bytes, list[Boxes]] = {}
        self._tie_predictions = 0

    def __iter__(self) -> Iterator[CellTables]:
        subject = self._subject
        leaders = subject.patterns[0]
        trial = leaders[np.unique(np.linspace(0, len(leaders) - 1, _TRIAL_ROWS).astype(np.intp))]
        tried = [row for _, row in self._rows(trial, _TRIAL_ROWS)]
        if (cells := np.mean([self._cells(row) for row in tried]) * len(leaders)) > MOST_CELLS:
            raise Unreadable(
                f"the trees cut the private columns into about {cells:.0e} cells in all"
            )
        pieces = np.mean([sum(len(own.value) for own in row.reached) for row in tried])
        step = max(1, int(_PIECES_AT_ONCE / (pieces + 10 * self._reading.combinations)))

        self._tie_predictions = 0
        packer = Packer(self._reading)
        waiting: list[tuple[int, _Row, Table]] = []
        held = 0
        for count, (pattern, row) in enumerate(self._rows(leaders, step), start=1):
            held += self._cells(row)
            waiting.append((pattern, row, self._labeller.label(row.reached, row.shape)))
            if held > MOST_CELLS_PER_ROW or len(waiting) >= 2048 or count == len(leaders):
                self._settle(waiting)
                for pattern, row, table in waiting:
                    labels, kept = without_idle_cuts(table.labels)
                    packer.add(pattern, [c[k] for c, k in zip(row.cuts, kept, strict=True)], labels)
                waiting, held = [], 0
                yield from packer.batches(final=count == len(leaders))

    def _cells(self, row: _Row) -> int:
        cells = self._layers * math.prod(size + 1 for size in row.shape)
        if cells > MOST_CELLS_PER_ROW:
            raise Unreadable(f"the trees cut one row's private columns into {cells:.0e} cells")
        return cells

    def _rows(self, leaders: Ints, step: int) -> Iterator[tuple[int, _Row]]:
        """Each leader's position and reach. Leaders with the same gaps share their boxes."""
        subject, reading = self._subject, self._reading
        gaps = np.column_stack([subject.test.private[name].missing[leaders] for name in self._cuts])
        kinds, kind_of = np.unique(gaps, axis=0, return_inverse=True)
        for kind, missing in enumerate(kinds):
            if missing.tobytes() not in self._boxes:
                pairs = zip(subject.numeric.items(), missing, strict=True)
                present = {name: domain for (name, domain), gap in pairs if not gap}
                self._boxes[missing.tobytes()] = [
                    Boxes(f, self._cuts, present) for f in self._forests
                ]
            alike = np.flatnonzero(kind_of.ravel() == kind)
            # Transformers are slow to call, so they get more rows at a time than the trees do.
            block = max(step, subject.batch_rows // 8 // reading.combinations)
            for positions in np.split(alike, range(block, len(alike), block)):
                variants = reading.variants(leaders[positions])
                encoded = [f.encode(f.trace.prepared(*variants)) for f in self._forests]
                for start in range(0, len(positions), step):
                    part = slice(
                        start * reading.combinations, (start + step) * reading.combinations
                    )
                    rows = self._reach(self._boxes[missing.tobytes()], [e[part] for e in encoded])
                    yield from zip(positions[start : start + step].tolist(), rows, strict=True)

    def _reach(self, boxes: list[Boxes], encoded: list[Floats]) -> Iterator[_Row]:
        combinations = self._reading.combinations
        count = len(encoded[0]) // combinations
        members = []
        for own, values in zip(boxes, encoded, strict=True):
            variant, piece = own.reach(values)
            order = np.argsort(variant.astype(np.min_scalar_type(len(values))), kind="stable")
            variant, piece, all_pieces = variant[order], piece[order], own.pieces
            layer = all_pieces.output[piece] * combinations + variant % combinations
            low, high = all_pieces.low.take(piece, axis=1), all_pieces.high.take(piece, axis=1)
            value = self._labeller.fixed_point(all_pieces.value[piece])
            members.append((variant // combinations, Reached(low, high, layer, value)))

        # Number the cells along each axis anew, by the edges that each row's boxes use.
        used_cuts = []
        for axis, cuts in enumerate(self._cuts.values()):
            width, whole = len(cuts) + 2, boxes[0].extent[axis]
            used = np.zeros((count, width), dtype=bool)
            used[:, [0, whole]] = True
            ends = [
                (row * width + end[axis], end)
                for row, own in members
                for end in (own.low, own.high)
            ]
            for flat, _ in ends:
                used.ravel()[flat] = True
            numbers = (used.cumsum(axis=1) - 1).ravel()
            for flat, end in ends:
                end[axis] = numbers[flat]
            used_cuts.append((cuts[: whole - 1], used[:, 1:whole]))

        bounds = [np.searchsorted(row, np.arange(count + 1)).tolist() for row, _ in members]
        for row in range(count):
            parts = [
                (own, slice(*at[row : row + 2]))
                for (_, own), at in zip(members, bounds, strict=True)
            ]
            yield _Row(
                [cuts[used[row]] for cuts, used in used_cuts],
                [Reached(o.low[:, p], o.high[:, p], o.layer[p], o.value[p]) for o, p in parts],
            )

    def _settle(self, waiting: list[tuple[int, _Row, Table]]) -> None:
        """Let `predict` label the cells near a tie; once for all with the same exact votes."""
        doubtful = [entry for entry in waiting if entry[2].doubtful.size]
        if not doubtful:
            return
        tables = [table for _, _, table in doubtful]
        owner = np.repeat(np.arange(len(tables)), [len(table.doubtful) for table in tables])
        cells = np.concatenate([table.doubtful for table in tables])
        keys = np.concatenate([table.keys for table in tables])
        exact = np.flatnonzero(keys[:, 0] >= 0)
        lines = np.ascontiguousarray(keys[exact]).view(f"V{keys.shape[1] * keys.itemsize}").ravel()
        _, first, same = np.unique(lines, return_index=True, return_inverse=True)
        stands_for = np.arange(len(cells))
        stands_for[exact] = exact[first][same]
        asked, answer_of = np.unique(stands_for, return_inverse=True)
        self._tie_predictions += len(asked)
        if self._tie_predictions > MOST_TIE_PREDICTIONS:
            raise Unreadable("the classes are tied in too many cells")

        askers, starts = np.unique(owner[asked], return_index=True)
        points = [
            self._points(doubtful[asker][1], tables[asker], own)
            for asker, own in zip(askers, np.split(cells[asked], starts[1:]), strict=True)
        ]
        rows = self._subject.patterns[0][[doubtful[i][0] for i in owner[asked]]]
        values = {name: np.concatenate([own[name] for own in points]) for name in points[0]}
        answers = self._subject.predict(rows, keep_missing(self._subject, rows, values))[answer_of]
        for table, own in zip(
            tables, np.split(answers, np.flatnonzero(np.diff(owner)) + 1), strict=True
        ):
            table.labels.flat[table.doubtful] = own

    def _points(self, row: _Row, table: Table, cells: Ints) -> dict[str, Array]:
        """A point in each of some cells: its last, which a cut always is."""
        combination, *places = np.unravel_index(cells, table.labels.shape)
        points: dict[str, Array] = {**self._reading.codes(combination)}
        for (name, domain), cuts, place in zip(
            self._subject.numeric.items(), row.cuts, places, strict=True
        ):
            points[name] = np.append(cuts, domain.high)[place]
        return points
