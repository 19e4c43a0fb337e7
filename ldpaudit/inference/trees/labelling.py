"""Labelling rows' cells from the pieces that they reach.

Scores are summed as fixed-point integers, whose prefix sums are exact.

Each row's own grid of cells, which has only the cuts that its pieces use.

The kernel that adds up each row's pieces over its cells, and turns the sums into classes.

It sweeps the first axis. A piece enters and leaves as marks at its corners on the other axes, and
prefix sums of the marks give one slab's scores, which stay in the processor's cache.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from ldpaudit.inference.compiling import compiled
from ldpaudit.inference.tracing import TracedModel
from ldpaudit.inference.trees.boxes import Forest, Pieces
from ldpaudit.numerics import Floats, Ints


@dataclass(frozen=True)
class Grids:
    """For some rows. The edges of all the model's cells are numbered in one line, axis by axis."""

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

    @classmethod
    def of(cls, combinations: int, starts: Ints, pieces: Ints, ends: Ints, offsets: Ints) -> Self:
        """`ends` has each piece's two edges on each axis."""
        rows = (len(starts) - 1) // combinations
        shapes = np.empty((rows, len(offsets) - 1), dtype=np.int64)
        edges, lasts = np.zeros((2, rows, offsets[-1]), dtype=np.int32)
        by_row = np.array(starts[::combinations])
        _number(
            by_row, pieces, ends.reshape(-1, 2 * shapes.shape[1]), offsets, shapes, edges, lasts
        )
        return cls(combinations, starts, pieces, offsets, shapes, edges, lasts)

    @cached_property
    def cells(self) -> Floats:
        """By row, under all combinations. The product can pass any integer."""
        return self.combinations * self.shapes.prod(axis=1, dtype=float)

    @cached_property
    def firsts(self) -> Ints:
        """Each row's first cell among those of all rows, and the end."""
        return np.append(0, self.cells.cumsum()).astype(np.int64)

    def part(self, first: int, stop: int) -> Self:
        starts = self.starts[first * self.combinations : stop * self.combinations + 1]
        own = (array[first:stop] for array in (self.shapes, self.edges, self.lasts))
        return type(self)(self.combinations, starts, self.pieces, self.offsets, *own)

    def locate(self, cells: Ints) -> tuple[Ints, Ints, list[Ints]]:
        """Each cell's row and combination, and on each axis the last of the model's cells in it."""
        row = np.searchsorted(self.firsts, cells, side="right") - 1
        rest, places = cells - self.firsts[row], []
        for axis in reversed(range(self.shapes.shape[1])):
            rest, own = np.divmod(rest, self.shapes[row, axis])
            places.append(self.lasts[row, self.offsets[axis] + own])
        return row, rest, places[::-1]


@compiled
def _number(
    starts: Ints, pieces: Ints, ends: Ints, offsets: Ints, shapes: Ints, edges: Ints, lasts: Ints
) -> None:
    for row in range(len(shapes)):
        for i in range(np.uint64(starts[row]), np.uint64(starts[row + 1])):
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


FREE, ASKED = -2, -1
_PROBES = 8


class Decision(NamedTuple):
    """How sums give a class. With one layer, by `least` and `most`; with more, by the greatest."""

    least: int = 0
    most: int = 0
    below: int = 0
    above: int = 0
    tie: int = 0
    tied: int = 0
    """A sum between `least` and `most` whose class is known, and that class."""
    margin: int = 0
    """The greatest must lead by more than this."""


class Ties(NamedTuple):
    """A hash table of the exact votes that were too near a tie, with their classes."""

    inexact: int
    """The bits of a sum that count the values which floats add with rounding."""
    sums: Ints
    labels: Ints
    """`FREE`, `ASKED`, or the class."""


@compiled
def sweep(
    starts: Ints,
    pieces: Ints,
    shapes: Ints,
    edges: Ints,
    ends: Ints,
    layer_of: Ints,
    values: Ints,
    bases: Ints,
    decision: Decision,
    ties: Ties,
    space: Ints,
    heads: Ints,
    links: Ints,
    labels: Ints,
    doubts: Ints,
    scores: Ints,
) -> int:
    """Fill `labels`, or `scores` if it has room, and count the doubtful cells.

    `doubts` gets each one's position and its slot in `ties`, for as many as it can hold.
    """
    marks, sums, spots, amounts = space[0], space[1], space[2], space[3]
    layers, last = len(bases), shapes.shape[1] - 1
    combinations, position, doubtful = (len(starts) - 1) // len(shapes), 0, 0
    for variant in range(len(starts) - 1):
        row, first, slab = variant // combinations, starts[variant], 1
        for axis in range(1, last + 1):
            slab *= shapes[row, axis]
        line, size = shapes[row, last], layers * slab
        for i in range(shapes[row, 0] + 1):
            heads[i] = -1
        for i in range(size + 1):
            marks[i] = 0
        for i in range(starts[variant + 1] - first):
            for end in range(2):
                edge = np.uint64(edges[row, ends[np.uint64(pieces[first + i]), 0, end]])
                links[2 * i + end], heads[edge] = heads[edge], 2 * i + end

        for step in range(shapes[row, 0]):
            event = heads[step]
            while event >= 0:
                piece = np.uint64(pieces[np.uint64(first + (event >> 1))])
                spot, amount = np.int64(layer_of[piece]), values[piece] * (1 - 2 * (event & 1))
                event, count = links[np.uint64(event)], 0
                low, high = edges[row, ends[piece, last, 0]], edges[row, ends[piece, last, 1]]
                # One corner is at the low end of every axis between. The others are listed.
                for axis in range(1, last):
                    near, far = edges[row, ends[piece, axis, 0]], edges[row, ends[piece, axis, 1]]
                    extent = shapes[row, axis]
                    for i in range(count):
                        spots[count + i] = spots[i] * extent + far
                        spots[i], amounts[count + i] = spots[i] * extent + near, -amounts[i]
                    spots[2 * count], amounts[2 * count] = spot * extent + far, -amount
                    spot, count = spot * extent + near, count + (count + 1) * (far < extent)
                while True:
                    marks[np.uint64(spot * line + low)] += amount
                    marks[np.uint64(spot * line + high)] -= amount
                    if not count:
                        break
                    count -= 1
                    spot, amount = spots[np.uint64(count)], amounts[np.uint64(count)]

            # The marks of each line cancel, so one total serves all lines of the last axis.
            total, back = 0, np.uint64(line)
            stride = line * shapes[row, last - 1] if last > 1 else line
            for start in range(0, size, stride):
                for j in range(np.uint64(start), np.uint64(start + line)):
                    total += marks[j]
                    sums[j] = total
                for j in range(np.uint64(start + line), np.uint64(start + stride)):
                    total += marks[j]
                    sums[j] = total + sums[j - back]
            for axis in range(last - 2, 0, -1):
                block = stride * shapes[row, axis]
                for start in range(0, size, block):
                    for at in range(start + stride, start + block, stride):
                        here, before = np.uint64(at), np.uint64(at - stride)
                        for j in range(np.uint64(stride)):
                            sums[here + j] += sums[before + j]
                stride = block

            if scores.shape[1]:
                for layer in range(layers):
                    for i in range(slab):
                        scores[layer, position + i] = sums[layer * slab + i]
            elif _decide(sums, slab, bases, decision, spots, amounts, labels, position):
                for i in range(slab):
                    if layers == 1:
                        if not decision.least <= sums[i] <= decision.most:
                            continue
                    elif spots[i] - amounts[i] > decision.margin:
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


@compiled
def _decide(
    sums: Ints,
    slab: int,
    bases: Ints,
    decision: Decision,
    best: Ints,
    second: Ints,
    labels: Ints,
    position: int,
) -> bool:
    """Label one slab, and say whether any of its cells is near a tie."""
    least, most, below, above, tie, tied, margin = decision
    at, cells, near = np.uint64(position), np.uint64(slab), 0
    if len(bases) == 1:
        for i in range(cells):
            own = sums[i]
            labels[at + i] = below + (own > most) * (above - below) + (own == tie) * (tied - below)
            near += (own >= least) & (own <= most) & (own != tie)
        return near > 0
    for i in range(cells):
        best[i], labels[at + i] = sums[i] + bases[0], 0
        second[i] = best[i] - margin - 1
    for layer in range(1, len(bases)):
        first, base = np.uint64(layer * slab), bases[layer]
        for i in range(cells):
            score, leader = sums[first + i] + base, best[i]
            labels[at + i] = layer if score > leader else labels[at + i]
            best[i], second[i] = max(score, leader), max(second[i], min(score, leader))
    for i in range(cells):
        near += best[i] - second[i] <= margin
    return near > 0


@compiled
def _slot(sums: Ints, cell: int, slab: int, ties: Ties) -> int:
    """Where a cell's exact votes are kept, or are from now on; -1 if they cannot be."""
    layers, code = ties.sums.shape[1], np.uint64(0)
    for layer in range(layers):
        own = sums[layer * slab + cell]
        if own & ties.inexact:
            return -1
        code = (code ^ np.uint64(own)) * np.uint64(0x9E3779B97F4A7C15)
        code ^= code >> np.uint64(48)
    for probe in range(_PROBES if len(ties.labels) else 0):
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
    """For doubtful cells that were found outside the sweep."""
    for i in range(len(doubts)):
        doubts[i, 1] = _slot(sums, doubts[i, 0], cells, ties)


# Votes that are multiples of 1 / this add up without rounding in the model's own floats too.
_EXACT_VOTES = 2**8
_TIES_KEPT = 65_521
_BITS = 60


class Labeller:
    def __init__(self, traced: TracedModel, forests: Sequence[Forest]) -> None:
        self._traced, self._forests = traced, forests
        self.layers = sum(len(forest.start) for forest in forests)
        """One for each score of each member."""
        self.in_kernel = traced.cut is not None or (traced.structure.plain and self.layers > 1)
        """Otherwise the sums are handed to the model's link, such as its calibration."""
        trees = max(len(forest.nodes.roots) for forest in forests)
        largest = max(forest.largest_sum + np.abs(forest.start).max() for forest in forests)
        self._scale = 2.0 ** (_BITS - math.ceil(math.log2(1 + largest)))
        self._step = 2 ** trees.bit_length()
        rounding = 2 * trees * self._step / self._scale
        self._tolerance = max(forest.tolerance for forest in forests) + rounding
        # A forest's votes often tie exactly, and all such cells get the same prediction.
        slots = _TIES_KEPT * all(forest.scorer.votes for forest in forests)
        sums = np.zeros((slots, self.layers), dtype=np.int64)
        self.ties = Ties(self._step - 1, sums, np.full(slots, FREE))
        self._doubts = np.empty((100_000, 2), dtype=np.int64)

    def fixed(self, values: Floats) -> Ints:
        """In the low bits, a sum of these counts the values that are not exact votes."""
        votes = values * _EXACT_VOTES
        whole = np.rint(values * self._scale / self._step).astype(np.int64)
        return whole * self._step + (votes != np.rint(votes))

    def label(self, grids: Grids, pieces: Pieces) -> tuple[Ints, Ints]:
        """Every cell's class; and the position and slot of each that only `predict` can settle."""
        cells, width = int(grids.firsts[-1]), self._traced.subject.classes.width
        labels = np.empty(cells, dtype=np.min_scalar_type(width))
        scores = np.empty((self.layers, 0 if self.in_kernel else cells), dtype=np.int64)
        starts = np.concatenate([forest.start for forest in self._forests])
        slab = int(grids.shapes[:, 1:].prod(axis=1).max())
        while True:
            doubtful = sweep(
                grids.starts,
                grids.pieces,
                grids.shapes,
                grids.edges,
                pieces.ends,
                pieces.layer,
                pieces.value,
                np.rint(starts * self._scale).astype(np.int64),
                self._decision(),
                self.ties,
                np.empty((4, (self.layers + 1) * slab + 1), dtype=np.int64),
                np.empty(grids.shapes[:, 0].max() + 1, dtype=np.int64),
                np.empty(2 * np.diff(grids.starts).max(), dtype=np.int64),
                labels,
                self._doubts,
                scores,
            )
            if doubtful <= len(self._doubts):
                break
            self._doubts = np.empty((doubtful, 2), dtype=np.int64)
        return labels, self._doubts[:doubtful] if self.in_kernel else self._link(scores, labels)

    def _decision(self) -> Decision:
        if (cut := self._traced.cut) is None:
            return Decision(margin=math.ceil(2 * self._tolerance * self._scale))
        level = cut.score - float(self._forests[0].start[0])
        ends = (level + np.array([-self._tolerance, self._tolerance])) * self._scale
        least, most = np.clip(ends, -(2.0 ** (_BITS + 1)), 2.0 ** (_BITS + 1))
        tie = math.floor(least) - 1, cut.below
        if (known := np.flatnonzero(self.ties.labels >= 0)).size:
            tie = int(self.ties.sums[known[0], 0]), int(self.ties.labels[known[0]])
        return Decision(math.floor(least), math.ceil(most), cut.below, cut.above, *tie)

    def _link(self, sums: Ints, labels: Ints) -> Ints:
        members = zip(np.split(sums, len(self._forests)), self._forests, strict=True)
        scores = [own.T / self._scale + forest.start for own, forest in members]
        merits = np.ascontiguousarray(self._traced.structure.merits(scores).T)
        # Calibration can be steep, and magnifies rounding as much.
        near_best = merits >= merits.max(axis=0) - 100 * self._tolerance
        labels[:] = near_best.argmax(axis=0)
        doubts = np.repeat(np.flatnonzero(near_best.sum(axis=0) > 1)[:, None], 2, axis=1)
        find_slots(sums.ravel(), len(labels), self.ties, doubts)
        return doubts
