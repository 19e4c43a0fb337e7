"""Names for the array types in signatures, and the one operation that numpy lacks."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]
Bools = NDArray[np.bool_]


def spread(starts: Ints, counts: Ints) -> tuple[Ints, Ints]:
    """The ranges starts[i], ..., starts[i] + counts[i] - 1 in a line, and the i of each element."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return np.arange(len(owners)) + (starts - np.cumsum(counts) + counts)[owners], owners
