"""Each row's table of cells for a tree model, over the cuts that the row can reach.

The signed corners of each class in rows' labelled cells, whose grids differ in shape.

Letting the model's own `predict` label the cells that are near a tie.

Whether the trees' cells are worth labelling, or sampling would be cheaper.

Costs are rough nanoseconds, worked out from sizes. Timing them would let the method, and so the
figures, differ from one run to the next.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise, starmap

import numpy as np

from ldpaudit.attach.subject import Subject
from ldpaudit.inference.cells import CellTables, sign_type
from ldpaudit.inference.compiling import compiled
from ldpaudit.inference.method import PLAIN_DRAWS, Tabulated, checked
from ldpaudit.inference.tracing import TracedModel
from ldpaudit.inference.trees.boxes import WORD, Boxes, Forest, Pieces, Walker, by_row
from ldpaudit.inference.trees.labelling import ASKED, Grids, Labeller, Ties
from ldpaudit.models.structure import Unreadable
from ldpaudit.numerics import Array, Floats, Ints, spread

_WORD = 8


def find_corners(grids: Grids, labels: Ints, classes: int) -> Ints:
    """Lines of each corner's row, class, sign and combination, and its cell on each axis."""
    shapes = np.column_stack([np.full(len(grids.shapes), grids.combinations), grids.shapes])
    size = int(grids.cells.max()) // _WORD * _WORD + _WORD
    space = np.empty((2, size), dtype=sign_type(shapes.max(axis=0)))
    room = 64 * len(shapes) + len(labels) // 64
    while True:
        found = np.empty((3 + shapes.shape[1], room), dtype=np.int32)
        words = space.view(np.uint64)
        count = _find(labels, classes, shapes, grids.offsets, grids.lasts, space, words, found)
        if count <= room:
            return found[:, :count]
        room = count


@compiled
def _find(
    labels: Ints,
    classes: int,
    shapes: Ints,
    offsets: Ints,
    lasts: Ints,
    space: Ints,
    words: Ints,
    found: Ints,
) -> int:
    """Count the corners, and write those that fit. A row's last cell gives its background."""
    per_word, stop, count = space.shape[1] // words.shape[1], 0, 0
    for row in range(len(shapes)):
        cells = 1
        for axis in range(shapes.shape[1]):
            cells *= shapes[row, axis]
        first, stop = stop, stop + cells
        for label in range(classes):
            if label == labels[stop - 1]:
                continue
            side = 0
            if not _indicate(labels[first:stop], label, space[0]):
                continue
            stride = 1
            for axis in range(shapes.shape[1] - 1, -1, -1):
                block = stride * shapes[row, axis]
                if block > stride:
                    _difference(space[side], space[1 - side], cells, stride, block)
                    side, stride = 1 - side, block
            for word in range((cells + per_word - 1) // per_word):
                if not words[side, word]:
                    continue
                for cell in range(word * per_word, min((word + 1) * per_word, cells)):
                    if not space[side, cell]:
                        continue
                    if count < found.shape[1]:
                        rest = np.uint32(cell)  # Division is fastest on these.
                        for axis in range(shapes.shape[1] - 1, 0, -1):
                            size = np.uint32(shapes[row, axis])
                            own, rest = np.uint32(rest % size), np.uint32(rest // size)
                            found[3 + axis, count] = lasts[row, offsets[axis - 1] + own]
                        found[0, count], found[1, count] = row, label
                        found[2, count], found[3, count] = space[side, cell], rest
                    count += 1
    return count


@compiled
def _indicate(labels: Ints, label: int, inside: Ints) -> bool:
    """Mark the cells of one class, and say whether there are any."""
    wanted, found = labels.dtype.type(label), np.uint8(0)
    for i in range(len(labels)):
        inside[i] = same = np.uint8(labels[i] == wanted)
        found = np.uint8(found | same)
    return bool(found)


@compiled
def _difference(old: Ints, new: Ints, cells: int, stride: int, block: int) -> None:
    """Each cell less the next along one axis. One long loop is fastest; the ends come after."""
    step = np.uint64(stride)
    for i in range(np.uint64(cells - stride)):
        new[i] = old[i] - old[i + step]
    if stride == 1:
        for i in range(np.uint64(block - 1), np.uint64(cells), np.uint64(block)):
            new[i] = old[i]
        return
    for end in range(block, cells + 1, block):
        for i in range(np.uint64(end - stride), np.uint64(end)):
            new[i] = old[i]


def settle(labels: Ints, doubts: Ints, ties: Ties, predict: Callable[[Ints], Ints]) -> int:
    """Label the doubtful cells, once for all with the same exact votes; count the predictions."""
    cells, slots = doubts.T
    alone, shared, slots = cells[slots < 0], cells[slots >= 0], slots[slots >= 0]
    new, first = np.unique(slots, return_index=True)
    is_open = ties.labels[new] == ASKED
    asked = np.concatenate([alone, shared[first[is_open]]])
    if asked.size:
        labels[alone], ties.labels[new[is_open]] = np.split(predict(asked), [len(alone)])
    labels[shared] = ties.labels[slots]
    return len(asked)


MOST_SCORES_PER_ROW = 40_000_000

_FREE, _MOST = 1e9, 2e11
_PIECE, _LINKED_SCORE, _CORNER = 20.0, 30.0, 50.0
_STEP, _DRAW, _FEATURE = 6.0, 30.0, 5.0


def of_labelling(grids: Grids, layers: int, *, linked: bool) -> float:
    """Each further axis is a further pass over the scores, along shorter lines."""
    score = 0.1 * (grids.shapes > 1).sum(axis=1) ** 2 + _LINKED_SCORE * linked
    return float(grids.cells @ score) * layers + _PIECE * len(grids.pieces)


def of_corners(tables: CellTables, subject: Subject) -> float:
    """Weighing them, and finding the regions. Rows that share a table each do both."""
    sharing = len(subject.test) / len(subject.patterns[0])
    return _CORNER * len(tables.sign) * len(tables.cuts) * sharing


def refuse_large_row(scores: float) -> None:
    if scores > MOST_SCORES_PER_ROW:
        raise Unreadable("the trees cut one row's private columns into too many cells")


def refuse_dear(cost: float, cells: float, subject: Subject, forests: Sequence[Forest]) -> None:
    """`cost` and `cells` are those of an average table."""
    tables = len(subject.patterns[0])
    draw = _DRAW * len(subject.domains) + _FEATURE * subject.test.features.shape[1]
    sampling = PLAIN_DRAWS * len(subject.test) * (draw + _STEP * sum(f.steps for f in forests))
    cut = f"the trees cut the private columns into about {cells * tables:.1e} cells in all"
    if cost * tables > max(_FREE, sampling):
        raise Unreadable(f"{cut}, which would take longer than {PLAIN_DRAWS:,} draws a row")
    if cost * tables > _MOST:
        raise Unreadable(cut)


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
            cost += words + of_labelling(grids, labeller.layers, linked=not labeller.in_kernel)
            cells += grids.cells.sum() / len(patterns)
            numbers += len(grids.pieces) + words + grids.edges.size
        refuse_dear(cost / len(patterns), cells, subject, self._forests)
        cost += sum(of_corners(own, subject) for own in starmap(self._tabulate, tried))
        refuse_dear(cost / len(patterns), cells, subject, self._forests)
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
                refuse_large_row(grids.cells.max() * self._labeller.layers)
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
