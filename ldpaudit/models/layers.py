"""Collecting the operations of a torch or ONNX graph into a plain chain of layers.

The graph is run symbolically. Every tensor that depends on the input is affine in the inputs and in
the activations computed before it, so it is held as an `Affine`, which supports the arithmetic that
keeps it so. Each activation adds new variables. At the end, `NetworkBuilder.network` makes a layer
for each activation, and carries the values of skip connections through the layers that they skip.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from ldpaudit.models.structure import Layer, Network, Unreadable
from ldpaudit.numerics import Array, Floats

MOST_INPUTS = 4096
MOST_UNITS = 8192


class NotByRow(Unreadable):
    """An operation mixes rows, or treats a row as anything but a flat list of features."""

    def __init__(self, operation: str) -> None:
        super().__init__(f"the network's {operation} does not act on a line of features per row")


class Affine:
    """One row of a tensor, as an affine function of the inputs and the earlier activations.

    `matrix` has a column for each element of the row. Its first line is the constant term, and the
    others are the coefficients of each input and then of each activation.
    """

    __array_ufunc__ = None  # So that `array + tensor` comes here.

    def __init__(self, matrix: Floats) -> None:
        self.matrix, self.width = matrix, matrix.shape[1]

    def padded(self, lines: int) -> Floats:
        """Return the matrix with zero coefficients for later activations, up to `lines` lines."""
        return np.pad(self.matrix, ((0, lines - len(self.matrix)), (0, 0)))

    def per_element(self, constant: Any) -> Floats:
        """Broadcast a constant to the row's elements. It must be the same for every row."""
        values = np.asarray(constant, dtype=float)
        if values.size != 1 and not values.size == values.shape[-1] == self.width:
            raise NotByRow("arithmetic")
        return np.broadcast_to(values.ravel(), self.width)

    def __add__(self, other: Any) -> "Affine":
        term = other if isinstance(other, Affine) else Affine(self.per_element(other)[None])
        if term.width != self.width:
            raise NotByRow("sum")
        lines = max(len(self.matrix), len(term.matrix))
        return Affine(self.padded(lines) + term.padded(lines))

    def __mul__(self, factor: Any) -> "Affine":
        return Affine(self.matrix * self.per_element(factor))

    __radd__, __rmul__ = __add__, __mul__

    def __matmul__(self, weights: Array) -> "Affine":
        if weights.ndim not in (1, 2) or len(weights) != self.width:
            raise NotByRow("matrix product")
        return Affine(self.matrix @ weights.reshape(len(weights), -1).astype(float))

    def normalised(self, mean: Any, variance: Any, epsilon: float, factor: Any) -> "Affine":
        """Apply batch normalisation with its stored statistics, up to the final shift."""
        return (self + -mean) * (factor / np.sqrt(np.asarray(variance, dtype=float) + epsilon))


def concatenate(tensors: Sequence[Affine]) -> Affine:
    """Lay the elements of several tensors side by side."""
    lines = max(len(tensor.matrix) for tensor in tensors)
    return Affine(np.hstack([tensor.padded(lines) for tensor in tensors]))


class NetworkBuilder:
    """Keeps the activations of a graph in the order in which a reader meets them."""

    def __init__(self, inputs: int) -> None:
        if inputs > MOST_INPUTS:
            raise Unreadable(f"the network has over {MOST_INPUTS:,} inputs")
        self.inputs = Affine(np.eye(inputs + 1, inputs, -1))
        self._ends = [1 + inputs]
        """The line of a matrix at which the inputs end, and then each activation's units."""
        self._activations: list[tuple[Floats, Floats]] = []

    def activated(self, tensor: Affine, leak: Any) -> Affine:
        """Apply a leaky ReLU whose slope below 0 is `leak`. Its outputs are new variables."""
        start, width = self._ends[-1], tensor.width
        if start - self._ends[0] + width > MOST_UNITS:
            raise Unreadable(f"the network has over {MOST_UNITS:,} units")
        self._activations.append((tensor.padded(start), tensor.per_element(leak)))
        self._ends.append(start + width)
        return Affine(np.eye(start + width, width, -start))

    def network(self, scores: Affine, dtype: str, labels: Sequence[Any] | None = None) -> Network:
        """Make the layers that lead to `scores`, working backwards from the last.

        An earlier value that a later layer needs passes through those between as a unit of slope 1.
        """
        matrix, layers = scores.padded(self._ends[-1]), []
        leak: Floats = np.ones(scores.width)
        stages = zip(pairwise(self._ends), self._activations, strict=True)
        for (start, end), (before, slopes) in reversed(list(stages)):
            skipping = 1 + np.flatnonzero(matrix[1:start].any(axis=1))
            layers.append(Layer(matrix[np.r_[start:end, skipping]], matrix[0], leak))
            passed = (np.arange(start)[:, None] == skipping).astype(float)
            matrix, leak = np.hstack([before, passed]), np.r_[slopes, np.ones(len(skipping))]
        layers.append(Layer(matrix[1:], matrix[0], leak))
        return Network.of(layers[::-1], dtype, labels or range(max(2, scores.width)))
