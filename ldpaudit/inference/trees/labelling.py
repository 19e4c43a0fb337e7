"""The kernels that label each row's cells from the pieces that it reaches, and find the corners.

Each row gets a grid with only the cuts that its pieces use. The sweep moves along the first axis,
one slab of cells at a time. When a piece enters or leaves, its value is added at its corners on the
other axes, and prefix sums of those marks give the slab's scores, which stay in the processor's
cache. With three axes or more, a mark covers the piece's whole range on the last axis, so that
every loop can use vector instructions.

Scores are fixed-point integers, whose prefix sums are exact. The model itself adds floats, so a
cell near a tie is left to its `predict`. A forest's votes often tie exactly, so those answers are
kept in a hash table and asked for once.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from ldpaudit.inference.cells import sign_type
from ldpaudit.inference.compiling import compiled, inner
from ldpaudit.inference.tracing import TracedModel
from ldpaudit.inference.trees.boxes import Boxes, Forest
from ldpaudit.models.structure import Unreadable
from ldpaudit.numerics import Floats, Ints

FREE, ASKED = -2, -1
_SLOTS_TRIED = 8
_BYTES_PER_WORD = 8
# Votes that are multiples of 1 / this add up without rounding in the model's own floats too.
_EXACT_VOTES = 2**8
_TIES_KEPT = 65_521
_BITS = 60
_MOST_TIE_PREDICTIONS = 20_000_000


class Pieces(NamedTuple):
    """Boxes that each add a fixed-point value to one layer of scores."""

    ends: Ints
    """By piece and axis, the first edge and the last."""
    layer: Ints
    value: Ints


class Grids(NamedTuple):
    """The grid of cells of each of some rows.

    The edges of all the model's cells are numbered in one sequence, axis by axis.
    """

    combinations: int
    starts: Ints
    """By row and combination, where its `pieces` start; then their end."""
    pieces: Ints
    offsets: Ints
    """Each axis's first edge, and the end."""
    shapes: Ints
    """By row and axis."""
    edges: Ints
    """By row, its own number for each of the model's edges that it uses."""
    lasts: Ints
    """By row, from each axis's offset on: the last of the model's cells in each of its own."""

    @property
    def cells(self) -> Floats:
        """By row, under all combinations. The product can pass any integer."""
        return self.combinations * self.shapes.prod(axis=1, dtype=float)

    @property
    def firsts(self) -> Ints:
        """Each row's first cell among those of all rows, and the end."""
        return np.append(0, self.cells.cumsum()).astype(np.int64)

    def part(self, first: int, stop: int) -> Self:
        """The grids of the rows from `first` up to `stop`."""
        starts = self.starts[first * self.combinations : stop * self.combinations + 1]
        shapes, edges, lasts = (a[first:stop] for a in (self.shapes, self.edges, self.lasts))
        return self._replace(starts=starts, shapes=shapes, edges=edges, lasts=lasts)

    def locate(self, cells: Ints) -> tuple[Ints, Ints, list[Ints]]:
        """Each cell's row and combination, and the last of the model's cells in it on each axis.

        The axes come from the last to the first.
        """
        row = np.searchsorted(self.firsts, cells, side="right") - 1
        rest, places = cells - self.firsts[row], []
        for axis in reversed(range(self.shapes.shape[1])):
            rest, cell = np.divmod(rest, self.shapes[row, axis])
            places.append(self.lasts[row, self.offsets[axis] + cell])
        return row, rest, places


@compiled
def _number(grids: Grids, ends: Ints) -> None:
    """Number the edges that each row's pieces use, and fill `shapes`, `edges` and `lasts`."""
    cases, starts, pieces, offsets, shapes, edges, lasts = grids
    for row in range(len(shapes)):
        for i in range(np.uint64(starts[row * cases]), np.uint64(starts[(row + 1) * cases])):
            piece = np.uint64(pieces[i])
            for end in range(ends.shape[1]):
                edges[row, ends[piece, end]] = 1
        for axis in range(shapes.shape[1]):
            first, top, count = offsets[axis], offsets[axis + 1] - 1, 0
            edges[row, first], edges[row, top] = 0, 1
            for edge in range(first + 1, top + 1):
                lasts[row, first + count] = edge - first - 1
                count += edges[row, edge]
                edges[row, edge] = count
            shapes[row, axis] = count


class Thresholds(NamedTuple):
    """How sums give a class: with one layer by a cut, and with more by the greatest."""

    bases: Ints
    """By layer, what is added to the sums before the greatest is taken."""
    margin: int = 0
    """The greatest must lead by more than this."""
    least: int = 0
    most: int = 0
    """A single sum from `least` to `most` is too near the cut to tell."""
    tie: int = 0
    """One such sum whose class is known all the same."""
    cut: int = 0
    below: int = 0
    above: int = 0
    """The classes up to `cut` and above it. They are right for `tie` too."""


class Ties(NamedTuple):
    """A hash table of the exact votes that were too near a tie, with their classes."""

    inexact: int
    """The bits of a sum that count the values which floats add with rounding."""
    sums: Ints
    labels: Ints
    """`FREE`, `ASKED`, or the class."""


_Swept = tuple[Ints, Ints, Ints]
"""The labels of all cells, the doubts, and the scores by layer and cell."""


@compiled
def sweep(
    grids: Grids, pieces: Pieces, thresholds: Thresholds, ties: Ties, out: _Swept, space: Ints
) -> int:
    """Add up the pieces over each row's cells. Returns the number of cells that are near a tie.

    It fills the scores in `out` if they have room, and else the labels. The doubts get each near
    cell's position and its slot in `ties`, for as many as they can hold.
    """
    combinations, starts, reached, _, shapes, edges, _ = grids
    (ends, layer_of, values), (labels, doubts, scores) = pieces, out
    marks, spots, amounts = space[0], space[3], space[4]
    # For each step along the first axis, a linked list of the pieces that enter or leave there.
    heads, links = np.empty(edges.shape[1], np.int64), np.empty(2 * len(values), np.int64)
    layers, last, position, doubtful = len(thresholds.bases), shapes.shape[1] - 1, 0, 0
    for variant in range(len(starts) - 1):
        row, first, slab = variant // combinations, starts[variant], 1
        for axis in range(1, last + 1):
            slab *= shapes[row, axis]
        line, size = shapes[row, last], layers * slab
        heads[: shapes[row, 0] + 1], marks[: size + 1] = -1, 0
        for i in range(starts[variant + 1] - first):
            for end in range(2):
                edge = np.uint64(edges[row, ends[np.uint64(reached[first + i]), 0, end]])
                links[2 * i + end], heads[edge] = heads[edge], 2 * i + end

        for step in range(shapes[row, 0]):
            event = heads[step]
            while event >= 0:
                piece = np.uint64(reached[np.uint64(first + (event >> 1))])
                spot, amount = np.int64(layer_of[piece]), values[piece] * (1 - 2 * (event & 1))
                event, count = links[np.uint64(event)], 0
                low, high = edges[row, ends[piece, last, 0]], edges[row, ends[piece, last, 1]]
                if last == 1:
                    marks[np.uint64(spot * line + low)] += amount
                    marks[np.uint64(spot * line + high)] -= amount
                    continue
                # One corner is at the low end of every axis between. The others are listed.
                for axis in range(1, last):
                    near, far = edges[row, ends[piece, axis, 0]], edges[row, ends[piece, axis, 1]]
                    extent = shapes[row, axis]
                    for i in range(count):
                        spots[count + i] = spots[i] * extent + far
                        spots[i], amounts[count + i] = spots[i] * extent + near, -amounts[i]
                    spots[2 * count], amounts[2 * count] = spot * extent + far, -amount
                    spot, count = spot * extent + near, count + (count + 1) * (far < extent)
                spots[count], amounts[count] = spot, amount
                for i in range(count + 1):
                    start, amount = spots[i] * line, amounts[i]
                    for j in range(np.uint64(start + low), np.uint64(start + high)):
                        marks[j] += amount

            sums = space[_prefix_sums(space, shapes[row], size)]
            if scores.shape[1]:
                for layer in range(layers):
                    for i in range(slab):
                        scores[layer, position + i] = sums[layer * slab + i]
            elif _decide(sums, thresholds, spots, amounts, labels[position : position + slab]):
                for i in range(slab):
                    if layers == 1:
                        if not thresholds.least <= sums[i] <= thresholds.most:
                            continue
                    elif spots[i] - amounts[i] > thresholds.margin:
                        continue
                    slot = _slot(sums, i, slab, ties)
                    if slot >= 0 and ties.labels[slot] >= 0:
                        labels[position + i] = ties.labels[slot]
                        continue
                    if doubtful < len(doubts):
                        doubts[doubtful, 0], doubts[doubtful, 1] = position + i, slot
                    doubtful += 1
            position += slab
    return doubtful


@inner
def _prefix_sums(space: Ints, shape: Ints, size: int) -> int:
    """Turn the marks in `space[0]` into a slab's sums, and return the row of `space` with those."""
    if len(shape) == 2:  # The marks of each layer cancel, so one total serves all.
        total = 0
        for j in range(size):
            total += space[0, j]
            space[1, j] = total
    source, target, stride = 0, 1, shape[-1]
    for axis in range(len(shape) - 2, 0, -1):
        old, new, block = space[source], space[target], stride * shape[axis]
        for start in range(0, size, block):
            for j in range(np.uint64(start), np.uint64(start + stride)):
                new[j] = old[j]
            for at in range(start + stride, start + block, stride):
                here, before = np.uint64(at), np.uint64(at - stride)
                for j in range(np.uint64(stride)):
                    new[here + j] = old[here + j] + new[before + j]
        source, target, stride = target, 3 - target, block
    return max(source, 1)


@inner
def _decide(sums: Ints, thresholds: Thresholds, best: Ints, second: Ints, labels: Ints) -> bool:
    """Label one slab, and say whether any of its cells is near a tie.

    With several layers, `best` and `second` get each cell's two greatest scores.
    """
    bases, margin, least, most, tie, cut, below, above = thresholds
    cells, near, far = np.uint64(len(labels)), False, -1
    if len(bases) == 1:
        # Sign bits are faster than comparisons here. That of `far` stays set until a cell is near.
        for i in range(cells):
            total = sums[i]
            labels[i] = below + ((cut - total) >> 63 & (above - below))
            far &= (total - least) | (most - total) | -np.int64(total == tie)
        return bool(far >= 0)
    for i in range(cells):
        best[i], labels[i] = sums[i] + bases[0], 0
        second[i] = best[i] - margin - 1
    for layer in range(1, len(bases)):
        first, base = np.uint64(layer * len(labels)), bases[layer]
        for i in range(cells):
            score, leader = sums[first + i] + base, best[i]
            labels[i] = layer if score > leader else labels[i]
            best[i], second[i] = max(score, leader), max(second[i], min(score, leader))
    for i in range(cells):
        near |= best[i] - second[i] <= margin
    return near


@compiled
def _slot(sums: Ints, cell: int, slab: int, ties: Ties) -> int:
    """Find or claim the slot of a cell's exact votes in `ties`. Returns -1 if there is none."""
    layers, code = ties.sums.shape[1], np.uint64(0)
    for layer in range(layers):
        votes = sums[layer * slab + cell]
        if votes & ties.inexact:
            return -1
        code = (code ^ np.uint64(votes)) * np.uint64(0x9E3779B97F4A7C15)
        code ^= code >> np.uint64(48)
    for probe in range(_SLOTS_TRIED if len(ties.labels) else 0):
        slot = np.int64((code + np.uint64(probe)) % np.uint64(len(ties.labels)))
        if ties.labels[slot] == FREE:
            ties.labels[slot] = ASKED
            for layer in range(layers):
                ties.sums[slot, layer] = sums[layer * slab + cell]
        same = True
        for layer in range(layers):
            same &= ties.sums[slot, layer] == sums[layer * slab + cell]
        if same:
            return int(slot)
    return -1


@compiled
def find_slots(sums: Ints, cells: int, ties: Ties, doubts: Ints) -> None:
    """Fill in the slots of doubtful cells that were found outside the sweep."""
    for i in range(len(doubts)):
        doubts[i, 1] = _slot(sums, doubts[i, 0], cells, ties)


class Labeller:
    """Runs the sweep over one model's `pieces`, and keeps what `predict` has said about ties.

    `predictions` counts the cells that `predict` was asked about.
    """

    def __init__(self, traced: TracedModel, forests: list[Forest], members: list[Boxes]) -> None:
        self._traced, self._forests = traced, forests
        self.layers = sum(len(forest.start) for forest in forests)
        """One for each score of each member."""
        self.in_kernel = traced.cut is not None or (traced.structure.plain and self.layers > 1)
        """Otherwise the sums are handed to the model's link, such as its calibration."""
        trees = max(len(forest.nodes.roots) for forest in forests)
        largest = max(forest.largest_sum + np.abs(forest.start).max() for forest in forests)
        self._scale = 2.0 ** (_BITS - math.ceil(math.log2(1 + largest)))
        step = 2 ** trees.bit_length()
        self._tolerance = max(f.tolerance for f in forests) + 2 * trees * step / self._scale
        # A forest's votes often tie exactly, and all such cells get the same prediction.
        slots = _TIES_KEPT * all(forest.scorer.votes for forest in forests)
        self._ties = Ties(step - 1, np.zeros((slots, self.layers), np.int64), np.full(slots, FREE))
        self._doubts, self.predictions = np.empty((100_000, 2), dtype=np.int64), 0

        self._offsets, outputs = np.cumsum([0, *(members[0].extent + 1)]), len(forests[0].start)
        ends = np.concatenate([boxes.ends for boxes in members]) + self._offsets[:-1, None]
        layers = np.concatenate([boxes.output + i * outputs for i, boxes in enumerate(members)])
        values = np.concatenate([boxes.value for boxes in members])
        # In its low bits, a sum of fixed-point values counts those that are not exact votes.
        whole, votes = np.rint(values * self._scale / step).astype(np.int64), values * _EXACT_VOTES
        self.pieces = Pieces(ends.astype(np.uint32), layers, whole * step + (votes % 1 != 0))

    def grids(self, starts: Ints, reached: Ints) -> Grids:
        """Build the rows' grids from the pieces that they reach, as `by_row` lists them."""
        combinations, offsets = self._traced.combinations.count, self._offsets
        shapes = np.empty(((len(starts) - 1) // combinations, len(offsets) - 1), dtype=np.int64)
        edges, lasts = np.zeros((2, len(shapes), offsets[-1]), dtype=np.int32)
        grids = Grids(combinations, starts, reached, offsets, shapes, edges, lasts)
        _number(grids, self.pieces.ends.reshape(-1, 2 * shapes.shape[1]))
        return grids

    def label(self, grids: Grids, predict: Callable[[Ints], Ints]) -> Ints:
        """Find every cell's class. `predict` gives the model's answer for cells near a tie."""
        cells, width = int(grids.firsts[-1]), self._traced.subject.classes.width
        labels = np.empty(cells, dtype=np.min_scalar_type(width))
        scores = np.empty((self.layers, 0 if self.in_kernel else cells), dtype=np.int64)
        slab = int(grids.shapes[:, 1:].prod(axis=1).max())
        space = np.empty((5, (self.layers + 1) * slab + 1), dtype=np.int64)
        while True:  # It runs again if the doubts had too little room.
            out = labels, self._doubts, scores
            doubtful = sweep(grids, self.pieces, self._thresholds(), self._ties, out, space)
            if doubtful <= len(self._doubts):
                break
            self._doubts = np.empty((doubtful, 2), dtype=np.int64)
        doubts = self._doubts[:doubtful] if self.in_kernel else self._link(scores, labels)
        return self._settled(labels, doubts, predict)

    def _settled(self, labels: Ints, doubts: Ints, predict: Callable[[Ints], Ints]) -> Ints:
        """Have `predict` label the doubtful cells, given by their positions and slots.

        Of the cells with the same exact votes, it is asked about one only.
        """
        (cells, slots), known = doubts.T, self._ties.labels
        alone, shared, slots = cells[slots < 0], cells[slots >= 0], slots[slots >= 0]
        if self.predictions + len(alone) > _MOST_TIE_PREDICTIONS:
            raise Unreadable("the classes are tied in too many cells")
        new, first = np.unique(slots, return_index=True)
        is_open = known[new] == ASKED
        if (asked := np.concatenate([alone, shared[first[is_open]]])).size:
            labels[alone], known[new[is_open]] = np.split(predict(asked), [len(alone)])
        labels[shared], self.predictions = known[slots], self.predictions + len(asked)
        return labels

    def _thresholds(self) -> Thresholds:
        starts = np.concatenate([forest.start for forest in self._forests])
        bases = np.rint(starts * self._scale).astype(np.int64)
        if (cut := self._traced.cut) is None:
            return Thresholds(bases, margin=math.ceil(2 * self._tolerance * self._scale))
        ends = (cut.score - starts[0] + np.array([-self._tolerance, self._tolerance])) * self._scale
        low, high = np.clip(ends, -(2.0 ** (_BITS + 1)), 2.0 ** (_BITS + 1))
        tie = last_below = math.floor(low) - 1
        if (known := np.flatnonzero(np.isin(self._ties.labels, [cut.below, cut.above]))).size:
            tie = int(self._ties.sums[known[0], 0])
            last_below = tie - int(self._ties.labels[known[0]] == cut.above)
        near = math.floor(low), math.ceil(high)
        return Thresholds(bases, 0, *near, tie, last_below, cut.below, cut.above)

    def _link(self, sums: Ints, labels: Ints) -> Ints:
        """Label the cells through the model's link, such as a calibration. Returns the doubts."""
        members = zip(np.split(sums, len(self._forests)), self._forests, strict=True)
        scores = [layers.T / self._scale + forest.start for layers, forest in members]
        merits = np.ascontiguousarray(self._traced.structure.merits(scores).T)
        # Calibration can be steep, and magnifies rounding as much.
        near_best = merits >= merits.max(axis=0) - 100 * self._tolerance
        labels[:] = near_best.argmax(axis=0)
        doubts = np.repeat(np.flatnonzero(near_best.sum(axis=0) > 1)[:, None], 2, axis=1)
        find_slots(sums.ravel(), len(labels), self._ties, doubts)
        return doubts


def find_corners(grids: Grids, labels: Ints, classes: int) -> Ints:
    """Find the signed corners of the rows' labelled cells, as `CellTables` takes them.

    This is `CellTables.of_labels` for grids that differ in shape.
    """
    shapes = np.column_stack([np.full(len(grids.shapes), grids.combinations), grids.shapes])
    size = int(grids.cells.max()) // _BYTES_PER_WORD * _BYTES_PER_WORD + _BYTES_PER_WORD
    space = np.empty((2, size), dtype=sign_type(shapes.max(axis=0)))
    room, count = 0, 64 * len(shapes) + len(labels) // 64
    while count > room:  # The first count is a guess.
        room, corners = count, np.empty((3 + shapes.shape[1], count), dtype=np.int32)
        count = _find(labels, classes, shapes, grids, space, space.view(np.uint64), corners)
    return corners[:, :count]


@compiled
def _find(
    labels: Ints, classes: int, shapes: Ints, grids: Grids, space: Ints, words: Ints, out: Ints
) -> int:
    """Count the corners, and write those that fit. A row's last cell gives its background.

    `words` is a view of `space`, through which cells with no corner are skipped several at a time.
    """
    offsets, lasts, busy = grids.offsets, grids.lasts, np.empty(words.shape[1], np.int64)
    per_word, stop, count = space.shape[1] // words.shape[1], 0, 0
    for row in range(len(shapes)):
        cells = 1
        for axis in range(shapes.shape[1]):
            cells *= shapes[row, axis]
        first, stop = stop, stop + cells
        for label in range(classes):
            if label == labels[stop - 1] or not _indicate(labels[first:stop], label, space[0]):
                continue
            side, stride = 0, 1
            for axis in range(shapes.shape[1] - 1, -1, -1):
                block = stride * shapes[row, axis]
                if block > stride:
                    _difference(space[side], space[1 - side], cells, stride, block)
                    side, stride = 1 - side, block
            for word in busy[: _list_nonzero(words[side, : -(-cells // per_word)], busy)]:
                for cell in range(word * per_word, min((word + 1) * per_word, cells)):
                    if not space[side, cell]:
                        continue
                    if count < out.shape[1]:
                        rest = np.uint32(cell)  # Division is fastest on these.
                        for axis in range(shapes.shape[1] - 1, 0, -1):
                            size = np.uint32(shapes[row, axis])
                            place, rest = np.uint32(rest % size), np.uint32(rest // size)
                            out[3 + axis, count] = lasts[row, offsets[axis - 1] + place]
                        out[0, count], out[1, count] = row, label
                        out[2, count], out[3, count] = space[side, cell], rest
                    count += 1
    return count


@inner
def _list_nonzero(words: Ints, positions: Ints) -> int:
    """Write the positions of the words that are not 0, without branching, and count them."""
    count = 0
    for i in range(len(words)):
        positions[np.uint64(count)] = i
        count += words[i] != 0
    return count


@inner
def _indicate(labels: Ints, label: int, inside: Ints) -> bool:
    """Mark the cells of one class, and say whether there are any."""
    wanted, any_inside = labels.dtype.type(label), np.uint8(0)
    for i in range(len(labels)):
        inside[i] = same = np.uint8(labels[i] == wanted)
        any_inside = np.uint8(any_inside | same)
    return bool(any_inside)


@inner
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
