"""One row's table: add up the pieces that it reaches, and turn the scores into classes.

Scores are summed as fixed-point integers. Their prefix sums are exact, and several times faster
than those of floats.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from ldpaudit.arrays import Bools, Floats, Ints
from ldpaudit.inference.reading import Reading
from ldpaudit.inference.trees.boxes import Forest

# Votes that are multiples of 1 / this add up without rounding in the model's own floats too.
_EXACT_VOTES = 2**20
_WORTH_A_LOOP = 128


@dataclass(frozen=True)
class Reached:
    """Pieces over a row's own cells. `layer` numbers the pairs of a score and a combination."""

    low: Ints
    high: Ints
    layer: Ints
    value: Ints


def add_up(pieces: Reached, values: Ints, layers: int, shape: Sequence[int]) -> Ints:
    """The sum of the values over each cell: marks at the boxes' corners, then prefix sums."""
    padded = [size + 1 for size in shape]
    added: list[Ints] = [pieces.layer]
    taken: list[Ints] = []
    for size, low, high in zip(padded, pieces.low, pieces.high, strict=True):
        plus, minus = [line * size for line in added], [line * size for line in taken]
        added = [line + low for line in plus] + [line + high for line in minus]
        taken = [line + high for line in plus] + [line + low for line in minus]
    table = np.zeros(layers * math.prod(padded), dtype=np.int64)
    for plus_corner, minus_corner in zip(added, taken, strict=True):
        np.add.at(table, plus_corner, values)
        np.subtract.at(table, minus_corner, values)
    # The marks of each line cancel, so one pass serves all lines of the last axis.
    table = np.cumsum(table, out=table).reshape(layers, *padded)
    for axis in range(1, table.ndim - 1):
        if table.size < _WORTH_A_LOOP * table.shape[axis]:
            np.cumsum(table, axis=axis, out=table)
            continue
        # numpy's own cumsum strides down one line at a time; whole slices add much faster.
        slices = list(table.swapaxes(0, axis).squeeze()[:-1])
        for earlier, later in pairwise(slices):
            later += earlier
    return table[(slice(None), *(slice(size) for size in shape))]


@dataclass
class Table:
    """Classes by combination and cell, with the cells that only `predict` can settle."""

    labels: Ints
    doubtful: Ints
    """Flat positions."""
    keys: Ints
    """Per doubtful cell, a line that is equal where predictions must be; -1 where none is known."""


class Labeller:
    def __init__(self, reading: Reading, forests: Sequence[Forest]) -> None:
        self._reading, self._forests = reading, forests
        self._outputs = len(forests[0].start)
        self._votes = all(forest.core.votes for forest in forests)
        self._tolerance = max(forest.tolerance for forest in forests)
        self._dtype = np.min_scalar_type(reading.subject.classes.width)
        largest = max(np.abs(f.nodes.values).max() * len(f.nodes.roots) for f in forests)
        self._scale = 2.0 ** (60 - math.ceil(math.log2(1 + largest)))

    def fixed_point(self, values: Floats) -> Ints:
        return np.rint(values * self._scale).astype(np.int64)

    def label(self, reached: Sequence[Reached], shape: Sequence[int]) -> Table:
        combinations = self._reading.combinations
        layers, full = self._outputs * combinations, (self._outputs, combinations, *shape)
        sums = [add_up(own, own.value, layers, shape).reshape(full) for own in reached]
        labels, unsure = self._decide(sums)
        doubtful = np.flatnonzero(unsure)
        if not (self._votes and doubtful.size):
            return Table(labels, doubtful, np.full((len(doubtful), len(sums) * self._outputs), -1))
        # A forest's votes often tie exactly, and all such cells get the same prediction.
        cells: tuple[Any, ...] = (slice(None), *np.unravel_index(doubtful, labels.shape))
        keys = np.concatenate([own[cells] for own in sums]).T
        for own in reached:
            if (inexact := own.value & (int(self._scale) // _EXACT_VOTES - 1) != 0).any():
                count = add_up(own, inexact.astype(np.int64), layers, shape).reshape(full)
                keys[count[cells].any(axis=0)] = -1
        return Table(labels, doubtful, keys)

    def _decide(self, sums: list[Ints]) -> tuple[Ints, Bools]:
        """Each cell's class, and whether it is too near a tie to be sure."""
        if cut := self._reading.cut:
            level = cut.score - float(self._forests[0].start[0])
            above = sums[0][0] > int((level + self._tolerance) * self._scale)
            near = sums[0][0] >= int((level - self._tolerance) * self._scale)
            labels = above.view(np.uint8)
            if (cut.below, cut.above) != (0, 1):
                labels = np.where(above, np.uint8(cut.above), np.uint8(cut.below))
            return labels, near ^ above
        head, shape = self._reading.head, sums[0].shape[1:]
        scores = [
            own.reshape(self._outputs, -1).T / self._scale + forest.start
            for own, forest in zip(sums, self._forests, strict=True)
        ]
        merits = np.ascontiguousarray(head.merits(scores).T)
        # Calibration can be steep, and magnifies rounding as much.
        near_best = merits >= merits.max(axis=0) - self._tolerance * (2 if head.plain else 100)
        labels = near_best.argmax(axis=0).astype(self._dtype)
        return labels.reshape(shape), near_best.sum(axis=0) > 1


def without_idle_cuts(labels: Ints) -> tuple[Ints, list[Ints]]:
    """Merge neighbouring slices that are equal. Returns the cuts kept on each numeric axis."""
    kept: list[Ints] = []
    others = tuple(range(1, labels.ndim))
    for axis in others:
        slices = labels.swapaxes(0, axis)
        is_last = np.ones(len(slices), dtype=bool)
        (slices[1:] != slices[:-1]).any(axis=others, out=is_last[:-1])
        (lasts,) = is_last.nonzero()
        labels = labels.take(lasts, axis=axis)
        kept.append(lasts[:-1])
    return labels, kept
