"""One row's table: add up the pieces that it reaches, and turn the scores into classes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ldpaudit.arrays import Bools, Floats, Ints
from ldpaudit.inference.reading import Reading
from ldpaudit.inference.trees.boxes import Forest

# Votes that are multiples of 1 / this add up without rounding, in any order.
_EXACT_SCALE = 2.0**20


@dataclass(frozen=True)
class Reached:
    """Pieces over a row's own cells. `layer` numbers the pairs of a score and a combination."""

    low: Ints
    high: Ints
    layer: Ints
    value: Floats


def add_up(pieces: Reached, values: Floats, layers: int, shape: Sequence[int]) -> Floats:
    """The sum of the values over each cell: marks at the boxes' corners, then prefix sums."""
    padded = [size + 1 for size in shape]
    corners, signs = [pieces.layer], [values]
    for axis, size in enumerate(padded):
        corners = [c * size + end for c in corners for end in (pieces.low[axis], pieces.high[axis])]
        signs = [signed for value in signs for signed in (value, -value)]
    marks = np.bincount(np.concatenate(corners), np.concatenate(signs), layers * math.prod(padded))
    table = marks.astype(float, copy=False).reshape(layers, *padded)
    for axis in range(1, table.ndim):
        np.cumsum(table, axis=axis, out=table)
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

    def label(self, reached: Sequence[Reached], shape: Sequence[int]) -> Table:
        combinations = self._reading.combinations
        layers, full = self._outputs * combinations, (self._outputs, combinations, *shape)
        sums = [add_up(own, own.value, layers, shape).reshape(full) for own in reached]
        labels, unsure = self._decide(sums)
        doubtful = np.flatnonzero(unsure) if unsure is not None else np.empty(0, dtype=np.intp)
        keys = np.full((len(doubtful), len(sums) * self._outputs), -1)
        if self._votes and doubtful.size:
            # A forest's votes often tie exactly, and all such cells get the same prediction.
            cells: tuple[Any, ...] = (slice(None), *np.unravel_index(doubtful, labels.shape))
            keys = np.rint(np.concatenate([own[cells] for own in sums]).T * _EXACT_SCALE).astype(
                int
            )
            for own in reached:
                if (rounded := (own.value * _EXACT_SCALE) % 1 != 0).any():
                    count = add_up(own, rounded.astype(float), layers, shape).reshape(full)
                    keys[count[cells].any(axis=0)] = -1
        return Table(labels, doubtful, keys)

    def _decide(self, sums: list[Floats]) -> tuple[Ints, Bools | None]:
        if cut := self._reading.cut:
            scores, level = sums[0][0], cut.score - self._forests[0].start[0]
            above, near = scores > level + self._tolerance, scores >= level - self._tolerance
            labels = np.where(above, self._dtype.type(cut.above), self._dtype.type(cut.below))
            return labels, near ^ above
        head, shape = self._reading.head, sums[0].shape[1:]
        scores_by_member = [
            own.reshape(self._outputs, -1).T + forest.start
            for own, forest in zip(sums, self._forests, strict=True)
        ]
        merits = np.ascontiguousarray(head.merits(scores_by_member).T)
        # Calibration can be steep, and magnifies rounding as much.
        near_best = merits >= merits.max(axis=0) - self._tolerance * (2 if head.plain else 100)
        labels = near_best.argmax(axis=0).astype(self._dtype)
        return labels.reshape(shape), near_best.sum(axis=0) > 1


def without_idle_cuts(labels: Ints) -> tuple[Ints, list[Ints]]:
    """Merge neighbouring slices that are equal. Returns the cuts kept on each numeric axis."""
    if labels.min() == labels.max():
        return labels[(slice(None), *[slice(1)] * (labels.ndim - 1))], [np.empty(0, np.intp)] * (
            labels.ndim - 1
        )
    kept: list[Ints] = []
    for axis in range(1, labels.ndim):
        slices = np.moveaxis(labels, axis, 0)
        changes = np.flatnonzero((slices[1:] != slices[:-1]).any(axis=tuple(range(1, labels.ndim))))
        labels = labels.take(np.append(changes, len(slices) - 1), axis=axis)
        kept.append(changes)
    return labels, kept
