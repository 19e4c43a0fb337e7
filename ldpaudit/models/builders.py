"""Gathering the operations of a graph into a chain of layers.

Every tensor that depends on the input is affine in the inputs and the activations before it. It is
held as a matrix with a column for each of a row's elements: first the constant, then a line for
each input and each earlier activation.

Laying out trees as `Nodes`, from a function that says what each node does.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from ldpaudit.models.structure import Layer, Network, Nodes, Unreadable
from ldpaudit.numerics import Array, Floats

MOST_NODES = 5_000_000


class Split(NamedTuple):
    feature: Hashable
    threshold: float
    missing_left: bool
    left: Any
    right: Any


@dataclass(frozen=True)
class Category:
    """An input that the model looks up. Its splits are on features that are derived from it."""

    position: int


def build(
    roots: Iterable[Any],
    expand: Callable[[Any], Split | int],
    leaves: Floats,
    categories: Iterable[int],
) -> tuple[Nodes, Sequence[Any]]:
    """The trees, and their features in order. `expand` gives a split, or a line of `leaves`.

    Each of the `categories` gets a split that adds nothing. That tells the analysis that the input
    is no number, which its derived features may not show at the rows that are probed.
    """
    numbers: dict[Hashable, int] = {}
    lines: list[tuple[int, float, bool, int]] = []
    starts = []
    for root in roots:
        start, pending = len(lines), [root]
        starts.append(start)
        for node in pending:
            if isinstance(found := expand(node), Split):
                number = numbers.setdefault(found.feature, len(numbers))
                lines.append((number, found.threshold, found.missing_left, start + len(pending)))
                pending += (found.left, found.right)
            else:
                lines.append((-1, 0.0, False, found))
            if len(lines) > MOST_NODES:
                raise Unreadable(f"the trees have over {MOST_NODES:,} nodes")
    if not numbers:
        raise Unreadable("the model's trees have no splits")
    marks = []
    for position in sorted(set(categories)):
        marks.append(len(lines))
        number = numbers.setdefault(Category(position), len(numbers))
        lines += [(number, 0.0, False, len(lines) + 1), *[(-1, 0.0, False, len(leaves))] * 2]

    feature, threshold, missing_left, target = map(np.array, zip(*lines, strict=True))
    is_leaf, category_set = feature < 0, np.full(len(lines), -1)
    category_set[marks] = 0
    leaves = np.vstack([leaves, np.zeros(leaves.shape[1])])
    nodes = Nodes(
        feature=feature,
        threshold=threshold,
        left=np.where(is_leaf, -1, target),
        right=np.where(is_leaf, -1, target + 1),
        missing_left=missing_left,
        honours_markers=np.zeros(len(lines), dtype=bool),
        category_set=category_set,
        values=leaves[np.where(is_leaf, target, -1)],
        roots=np.array(starts + marks),
        sets=[np.zeros(1, dtype=np.intp)] if marks else [],
    )
    return nodes, list(numbers)


MOST_INPUTS = 4096
MOST_UNITS = 8192


class NotByRow(Unreadable):
    def __init__(self, operation: str) -> None:
        super().__init__(f"the network's {operation} does not act on a line of features per row")


def _padded(tensor: Floats, lines: int) -> Floats:
    return np.pad(tensor, ((0, lines - len(tensor)), (0, 0)))


def _per_element(constant: Any, tensor: Floats) -> Floats:
    """A constant that is the same for every row."""
    values = np.asarray(constant, dtype=float)
    if values.size != 1 and not values.size == values.shape[-1] == tensor.shape[1]:
        raise NotByRow("arithmetic")
    return np.broadcast_to(values.ravel(), tensor.shape[1])


def times(tensor: Floats, matrix: Array) -> Floats:
    if matrix.ndim not in (1, 2) or len(matrix) != tensor.shape[1]:
        raise NotByRow("matrix product")
    return tensor @ matrix.reshape(len(matrix), -1).astype(float)


def scaled(tensor: Floats, factor: Any = 1.0, shift: Any = 0.0) -> Floats:
    found = tensor * _per_element(factor, tensor)
    found[0] += _per_element(shift, tensor)
    return found


def normalised(
    tensor: Floats, mean: Any, variance: Any, epsilon: float, factor: Any, shift: Any
) -> Floats:
    """Batch norm, by its stored statistics."""
    spread = np.sqrt(np.asarray(variance, dtype=float) + epsilon)
    return scaled(scaled(tensor, shift=-mean), factor / spread, shift)


def added(first: Floats, second: Floats) -> Floats:
    if first.shape[1] != second.shape[1]:
        raise NotByRow("sum")
    lines = max(len(first), len(second))
    return _padded(first, lines) + _padded(second, lines)


def joined(tensors: Sequence[Floats]) -> Floats:
    return np.hstack([_padded(tensor, max(map(len, tensors))) for tensor in tensors])


class Chain:
    def __init__(self, inputs: int) -> None:
        if inputs > MOST_INPUTS:
            raise Unreadable(f"the network has over {MOST_INPUTS:,} inputs")
        self.inputs: Floats = np.eye(inputs + 1, inputs, -1)
        self._ends = [1 + inputs]
        self._activations: list[tuple[Floats, Floats]] = []

    def activated(self, tensor: Floats, leak: Any) -> Floats:
        """`leak` is the slope below 0."""
        start, width = self._ends[-1], tensor.shape[1]
        if start - self._ends[0] + width > MOST_UNITS:
            raise Unreadable(f"the network has over {MOST_UNITS:,} units")
        self._activations.append((_padded(tensor, start), _per_element(leak, tensor)))
        self._ends.append(start + width)
        return np.eye(start + width, width, -start)

    def network(self, scores: Floats, dtype: str, labels: Sequence[Any] | None = None) -> Network:
        """What skips a layer passes through it as units of slope 1."""
        tensor, layers = _padded(scores, self._ends[-1]), []
        leak: Floats = np.ones(scores.shape[1])
        stages = zip(pairwise(self._ends), self._activations, strict=True)
        for (start, end), (before, slopes) in reversed(list(stages)):
            skipping = 1 + np.flatnonzero(tensor[1:start].any(axis=1))
            layers.append(Layer(tensor[np.r_[start:end, skipping]], tensor[0], leak))
            passed = (np.arange(start)[:, None] == skipping).astype(float)
            tensor, leak = np.hstack([before, passed]), np.r_[slopes, np.ones(len(skipping))]
        layers.append(Layer(tensor[1:], tensor[0], leak))
        return Network.of(layers[::-1], dtype, labels or range(max(2, scores.shape[1])))
