"""Estimating the true table of counts from a randomised one (the paper's equation 1)."""

import math

import numpy as np

from ldpaudit.arrays import Floats
from ldpaudit.training.collection import Collection, Sample

MOST_CELLS = 20_000_000
DENSE_ROWS_PER_CELL = 10


def table_shape(collection: Collection) -> tuple[int, ...]:
    """The patterns of the other columns that occur, then each randomised column."""
    return (len(collection.patterns[0]), *(axis.length for axis in collection.axes))


def is_dense(collection: Collection) -> bool:
    cells = math.prod(table_shape(collection))
    return cells <= MOST_CELLS and len(collection.train) >= DENSE_ROWS_PER_CELL * cells


def unbiased_counts(collection: Collection, sample: Sample) -> Floats:
    """Invert each column's matrix along its own axis. Cells may come out negative.

    That equals multiplying by the Kronecker product of the inverses, which is never built.
    """
    shape = table_shape(collection)
    # Wrapping sends a missing value's -1 to the last place of its axis.
    cells = np.ravel_multi_index([collection.patterns[1], *sample.codes], shape, mode="wrap")
    counts = np.bincount(cells, minlength=math.prod(shape)).reshape(shape).astype(float)
    for position, axis in enumerate(collection.axes, start=1):
        answered = np.moveaxis(counts, position, 0)[: axis.response.size]
        answered[:] = axis.response.invert(answered, axis=0)
    return counts


def reconstruct(
    collection: Collection, sample: Sample, rng: np.random.Generator
) -> tuple[Sample, float]:
    """As many rows as were collected, and the negative counts cut off, as a share of them."""
    counts, n = unbiased_counts(collection, sample), len(sample.rows)
    cumulative = np.cumsum(np.maximum(counts, 0))
    # Evenly spaced draws give each cell its share of rows, rounded up or down without bias.
    positions = (np.arange(n) + rng.random()) * (cumulative[-1] / n)
    positions = np.minimum(positions, np.nextafter(cumulative[-1], 0))
    cells = rng.permutation(np.searchsorted(cumulative, positions, side="right"))
    pattern, *places = np.unravel_index(cells, counts.shape)
    codes = [
        np.where(place < axis.response.size, place, -1)
        for axis, place in zip(collection.axes, places, strict=True)
    ]
    return Sample(collection.patterns[0][pattern], codes), float(cumulative[-1] / n - 1)
