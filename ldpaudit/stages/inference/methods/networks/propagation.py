"""Bounds on a network's scores over boxes of any number of axes.

Each activation is enclosed between two parallel lines, and the predicted class's lead is carried
back through them to the box (Weng et al., 2018, "Fast-Lin").
"""

import numpy as np

from ldpaudit.arrays import Bools, Floats, Ints
from ldpaudit.stages.inference.methods.networks.restricted import RestrictedNetwork, Starts

# Up to here, the units' own ranges follow each axis. Beyond, they come from intervals.
_MOST_FOLLOWED = 12
_NUMBERS_AT_ONCE = 2**16


class Propagation:
    """For some test rows, in all their cases."""

    def __init__(self, network: RestrictedNetwork, rows: Ints) -> None:
        self._network, self._first_row, cases = network, rows[0], np.arange(network.cases)
        self._starts = network.starts(np.repeat(rows, len(cases)), np.tile(cases, len(rows)))

    @staticmethod
    def passes(network: RestrictedNetwork) -> int:
        """What one box costs, in predictions."""
        axes = len(network.axes)
        return 4 + len(network.classes) + axes * (axes <= _MOST_FOLLOWED)

    def holds(self, rows: Ints, cases: Ints, low: Floats, high: Floats) -> Bools:
        """Whether each box of positions is sure to keep its row's prediction."""
        network, starts = self._network, self._starts
        step = max(16, _NUMBERS_AT_ONCE // (network.widest * self.passes(network) // 4))
        found = np.empty(len(rows), dtype=bool)
        for start in range(0, len(rows), step):
            part = slice(start, start + step)
            own = (rows[part] - self._first_row) * network.cases + cases[part]
            some = Starts(starts.first[own], starts.size[own])
            found[part] = self._holds(
                some, network.subject.clean[rows[part]], low[part], high[part]
            )
        return found

    def _holds(self, starts: Starts, clean: Ints, low: Floats, high: Floats) -> Bools:
        network, directions = self._network, self._network.directions
        reach = (high - low) / 2 + [axis.error for axis in network.axes]
        middle = starts.first + ((low + high) / 2) @ directions
        slopes, gaps = self._enclose(middle, reach)

        scores = np.eye(len(network.classes))
        best = (network.classes == clean[:, None]).argmax(axis=1)
        rivals = np.arange(len(scores) - 1) + (np.arange(len(scores) - 1) >= best[:, None])
        weights, lead = scores[best, None] - scores[rivals], np.zeros(rivals.shape)
        for layer, slope, gap in reversed(list(zip(network.layers[1:], slopes, gaps, strict=True))):
            lead += weights @ layer.bias
            weights = _times(weights, layer.weights.T)
            lead += _dot(weights, gap) - _dot(np.abs(weights), np.abs(gap))
            weights *= slope[:, None]
        lead += _dot(weights, middle) - _dot(np.abs(_times(weights, directions.T)), reach)
        sure = lead.min(axis=1) > network.rounding * starts.size
        return sure & (network.classes[best] == clean)

    def _enclose(self, middle: Floats, reach: Floats) -> tuple[list[Floats], list[Floats]]:
        """For each hidden layer: the lines' slope, and half the gap from the one through 0."""
        network, slopes, gaps = self._network, [], []
        *hidden, _ = network.layers
        if len(network.axes) <= _MOST_FOLLOWED:
            moves, error = reach[:, :, None] * network.directions, np.zeros_like(middle)
        else:
            moves, error = (
                np.zeros((len(middle), 0, middle.shape[1])),
                reach @ np.abs(network.directions),
            )
        for place, layer in enumerate(hidden, 1):
            radius = np.abs(moves).sum(axis=1) + error
            least = np.minimum(middle - radius, 0)
            most = np.maximum(middle + radius, 0)
            negative = least / np.minimum(least - most, -1e-300)
            slopes.append(1 - (1 - layer.leak) * negative)
            gaps.append((layer.leak - slopes[-1]) * least / 2)
            if place < len(hidden):
                weights, slope = hidden[place].weights, slopes[-1]
                middle = (slope * middle + gaps[-1]) @ weights + hidden[place].bias
                moves = _times(moves * slope[:, None], weights)
                error = (np.abs(slope) * error + np.abs(gaps[-1])) @ np.abs(weights)
        return slopes, gaps


def _times(stacked: Floats, matrix: Floats) -> Floats:
    """As one product, which is much faster than one for each box."""
    return (stacked.reshape(-1, len(matrix)) @ matrix).reshape(*stacked.shape[:2], matrix.shape[1])


def _dot(stacked: Floats, lines: Floats) -> Floats:
    return np.einsum("bkw,bw->bk", stacked, lines)
