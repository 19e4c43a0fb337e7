"""Estimating the true table of counts from a randomised one (Carey, Bhaila and Wu, equation 1)."""

import math

import numpy as np

from ldpaudit.arrays import Floats
from ldpaudit.stages.training.collection import Collection, Responses

MOST_CELLS = 20_000_000
DENSE_ROWS_PER_CELL = 10


def is_dense(collection: Collection) -> bool:
    return (
        collection.has_rows_per_cell(DENSE_ROWS_PER_CELL)
        and math.prod(collection.shape) <= MOST_CELLS
    )


def unbiased_counts(collection: Collection, responses: Responses) -> Floats:
    """Invert each column's matrix along its own axis. Cells may come out negative.

    That equals multiplying by the Kronecker product of the inverses, which is never built.
    """
    counts = collection.table(responses).astype(float)
    for position, column in enumerate(collection.columns, start=1):
        counts = column.response.invert(counts, axis=position)
    return counts


def reconstruct(
    collection: Collection, responses: Responses, rng: np.random.Generator
) -> tuple[Responses, float]:
    """As many people as were collected, and the negative counts cut off, as a share of them."""
    counts, n = unbiased_counts(collection, responses), len(collection.train)
    cumulative = np.cumsum(np.maximum(counts, 0))
    # One shared offset rounds each cell's share up or down without bias, and keeps the total.
    people = np.minimum(np.floor(cumulative / cumulative[-1] * n + rng.random()), n)
    whole = np.diff(people, prepend=0).astype(np.int64).reshape(counts.shape)
    return collection.from_table(whole), float(cumulative[-1] / n - 1)
