"""Class probabilities and regions for networks of linear layers and ReLU-like units.

With a row's other columns fixed (`restriction`), such a network is piecewise linear in its numeric
private columns. For up to two of those, `pieces` finds the decision boundary as straight segments,
and `boundary` keeps it and weighs it under each mechanism. A binned column does not count, but its
bins join the categories, which may make 4,096 combinations. Finding the boundary may take the time
of plain sampling and 10 million segments, and weighing it that time again for each candidate. The
self-check has 2,048 further probes beside the boundary.

Single precision blurs the boundary by about a millionth of the range. `predict` settles the grid
points, whole numbers and range ends in that band. Between those, the figures are for exact
arithmetic.

Regions are the largest boxes that pass a test, found by bisection. With the boundary, the test is
that no segment touches the box. Without it, bounds are propagated through the layers, which works
for any number of columns but gives smaller boxes. Those are grown beyond the radius only within
about 1,000 predictions a row, which for two classes means up to six columns.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import numpy as np

from ldpaudit.inference import method
from ldpaudit.inference.cells import batches
from ldpaudit.inference.enumeration import MOST_OUTPUTS, Enumeration
from ldpaudit.inference.method import Answers, ClassProbabilities
from ldpaudit.inference.networks.boundary import WIDTH, Atoms, Boundary, Lines, Outlines, Tracer
from ldpaudit.inference.networks.restriction import RestrictedNetwork
from ldpaudit.inference.regions import GrowingBoxes, Regions
from ldpaudit.inference.tracing import NUMBERS_AT_ONCE, TracedModel
from ldpaudit.mechanisms.rule_set import RuleSet
from ldpaudit.models.structure import Network
from ldpaudit.numerics import Bools, Floats, Ints
from ldpaudit.progress import Progress

_MOST_LINES = 4096
_CROSSING_COST = 60
_SEGMENT_COST = 400

# Up to here, the units' own ranges follow each axis. Beyond, they come from intervals.
_MOST_FOLLOWED = 12
_BOUNDS_AT_ONCE = 2**16


_HALVINGS = 24
_BOUNDED_RADIUS_HALVINGS = 12
_BOUNDED_SIDE_HALVINGS = 5
_PREDICTIONS_PER_ROW = 1000
_BOXES_AT_ONCE = 50_000
_BATCH_COST = 1e9

_Kind = type[Lines | Outlines]
_Weighing = tuple[_Kind, Atoms, Atoms]
"""How to turn the boundary into probabilities, with the atoms of x and of y."""


class PiecewiseLinear(method.Method):
    """The method for networks. It also serves some linear models, under their `name`."""

    def __init__(self, traced: TracedModel, network: Network, name: str) -> None:
        self.name, self._subject = name, traced.subject
        self._network = RestrictedNetwork(traced, network)
        self._tracer = Tracer(self._network) if len(self._network.axes) <= 2 else None
        self._kept = method.Cache[Lines | Outlines](method.BYTES_KEPT)

    def _traced(self, progress: Progress, draws: int, candidates: int) -> Boundary | None:
        """The boundary, if it was found before or is worth finding for so many candidates."""
        allowance = method.allowance(self._subject, self._network.cost, draws, candidates)
        return self._tracer.boundary(allowance, progress) if self._tracer else None

    def regions(self, progress: Progress) -> Regions | None:
        network, boundary = self._network, self._traced(progress, method.AUDIT_DRAWS, 1)
        if not boundary and Enumeration(self._subject).whole():
            return None  # Enumeration proves larger ones.
        boxes = _BOXES_AT_ONCE if boundary else NUMBERS_AT_ONCE // network.widest
        affordable = np.inf if boundary else _BATCH_COST / (_PREDICTIONS_PER_ROW * network.cost)
        regions, size = Regions(self._subject), int(min(boxes / network.cases, affordable))
        for rows in batches(len(self._subject.test), size, progress, "Regions"):
            _NetworkBoxes(boundary or Propagation(network, rows), regions, rows).grow()
        return regions

    def solve(self, rule_sets: Sequence[RuleSet], progress: Progress, draws: int) -> Answers:
        if not self._tracer:
            return ["a network has over two numeric private columns"] * len(rule_sets)
        if not (boundary := self._traced(progress, draws, len(rule_sets))):
            return ["the boundary would cost more to find than sampling"] * len(rule_sets)
        allowance = method.allowance_each(self._subject, self._network.cost, draws, len(rule_sets))
        alike = defaultdict(list)
        for position, rule_set in enumerate(rule_sets):
            alike[_weighing(boundary, rule_set, allowance)].append(position)
        count, step = len(self._subject.test), f"Inference by {self.name}"
        q = np.zeros((len(rule_sets), count, self._subject.classes.width))
        errors = np.zeros(q.shape[:2])

        for rows in boundary.row_batches():
            progress(step, int(rows[0]), count)
            for weighing in filter(None, alike):
                lazy = (kind(boundary, rows, xs, ys) for kind, xs, ys in [weighing])
                (prepared,) = self._kept.get((rows[0], *weighing), lazy)
                for i in alike[weighing]:
                    q[i, rows], errors[i, rows] = prepared.probabilities(rule_sets[i])
        progress(step, count, count)
        refusals = dict.fromkeys(alike[None], "the boundary would cost more to weigh than sampling")
        refusals |= dict.fromkeys(np.flatnonzero(2 * errors.max(axis=1) > WIDTH), method.TOO_NEAR)
        answers = map(ClassProbabilities, q.clip(0, 1, q), errors)
        return [refusals.get(position, answer) for position, answer in enumerate(answers)]


def _weighing(boundary: Boundary, rule_set: RuleSet, allowance: float) -> _Weighing | None:
    """Choose the exact way if it applies and is affordable, else the bounded one, else none."""
    xs = Atoms.of(boundary.x, rule_set, _MOST_LINES)
    if xs.finite and _CROSSING_COST * len(xs.values) * boundary.run <= allowance:
        return Lines, xs, Atoms.of(boundary.y, rule_set, MOST_OUTPUTS)
    if boundary.x and _SEGMENT_COST * boundary.lengths.sum() <= allowance:
        return Outlines, xs, Atoms.of(boundary.y, rule_set, _MOST_LINES)
    return None


class _NetworkBoxes(GrowingBoxes):
    """Grows the boxes of some rows. In its methods, `live` holds positions among those rows."""

    def __init__(self, test: "Boundary | Propagation", regions: Regions, rows: Ints) -> None:
        self._test, network = test, test.network
        names = [*(axis.name for axis in network.axes), *network.bins]
        super().__init__(regions, rows, names, network.combinations)

    def failing(self, live: Ints, sides: Floats, cases: Bools) -> Bools:
        """By row and case, where a box fails the test, among the `cases` that are marked."""
        network, sides = self._test.network, self.outputs(sides)
        for column, (name, last) in enumerate(network.bins.items(), len(network.axes)):
            low, high = np.searchsorted(last[:-1], sides[:, :, column, None])
            cases = cases & (low <= self.codes[name]) & (self.codes[name] <= high)
        positions = np.empty((2, len(live), len(network.axes)))
        for column, axis in enumerate(network.axes):
            positions[:, :, column] = axis.position(sides[:, :, column])
        (box, case), failed = np.nonzero(cases), np.zeros_like(cases)
        failed[box, case] = ~self._test.holds(self.rows[live[box]], case, *positions.take(box, 1))
        return failed

    def passes(self, live: Ints, sides: Floats) -> Bools:
        return np.logical_not(self.failing(live, sides, self.inside[live]).any(axis=1))

    def _passes_along(self, column: int, live: Ints, low: Floats, high: Floats) -> Bools:
        sides = self.sides[:, live]
        sides[:, :, column] = low, high
        return self.passes(live, sides)

    def grow(self) -> None:
        """Grow the boxes and write them. Without the boundary, they grow as their cost allows."""
        network, exact = self._test.network, isinstance(self._test, Boundary)
        tests = np.inf if exact else _PREDICTIONS_PER_ROW // _test_cost(network) // network.cases
        self.grow_ball(self.passes, _HALVINGS if exact else _BOUNDED_RADIUS_HALVINGS)
        if tests and network.combinations.categories:
            everyone = np.arange(len(self.rows))
            self.grow_categories(self.failing(everyone, self.sides, np.ones_like(self.inside)))
        halvings, columns = _HALVINGS if exact else _BOUNDED_SIDE_HALVINGS, len(self.domains)
        for column in range(columns if tests >= 2 * columns * (halvings + 1) else 0):
            self.grow_column(column, partial(self._passes_along, column), halvings)
        self.finish()


def _test_cost(network: RestrictedNetwork) -> int:
    """What bound propagation costs for one box, in predictions."""
    return 4 + len(network.classes) + len(network.axes) * (len(network.axes) <= _MOST_FOLLOWED)


class Propagation:
    """Tests boxes of some consecutive test rows by bound propagation.

    Each activation is enclosed between two parallel lines, and the predicted class's lead is
    carried back through them to the box (Weng et al., 2018, "Fast-Lin").
    """

    def __init__(self, network: RestrictedNetwork, rows: Ints) -> None:
        self.network, self._first_row, cases = network, rows[0], np.arange(network.cases)
        rows, cases = np.repeat(rows, len(cases)), np.tile(cases, len(rows))
        self._first, self._size = network.starts(rows, cases)

    def holds(self, rows: Ints, cases: Ints, low: Floats, high: Floats) -> Bools:
        """Whether each box of positions is sure to keep its row's prediction."""
        size = max(16, _BOUNDS_AT_ONCE // (self.network.widest * _test_cost(self.network) // 4))
        holding = np.empty(len(rows), dtype=bool)
        for part in batches(len(rows), size):
            holding[part] = self._holds(rows[part], cases[part], low[part], high[part])
        return holding

    def _holds(self, rows: Ints, cases: Ints, low: Floats, high: Floats) -> Bools:
        network, directions = self.network, self.network.directions
        start, clean = (rows - self._first_row) * network.cases + cases, network.subject.clean[rows]
        reach = (high - low) / 2 + [axis.error for axis in network.axes]
        middle = self._first[start] + ((low + high) / 2) @ directions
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
        sure = lead.min(axis=1) > network.rounding * self._size[start]
        return sure & (network.classes[best] == clean)

    def _enclose(self, middle: Floats, reach: Floats) -> tuple[list[Floats], list[Floats]]:
        """Enclose each hidden layer's activations, over boxes with this middle and reach.

        Returns for each layer the slope of the two lines, and half the gap from the one through 0
        to the other.
        """
        network, slopes, gaps = self.network, [], []
        *hidden, _ = network.layers
        if len(network.axes) <= _MOST_FOLLOWED:
            moves, error = reach[:, :, None] * network.directions, np.zeros_like(middle)
        else:
            moves, error = middle[:, None][:, :0], reach @ np.abs(network.directions)
        for place, layer in enumerate(hidden, 1):
            radius = np.abs(moves).sum(axis=1) + error
            least, most = np.minimum(middle - radius, 0), np.maximum(middle + radius, 0)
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
    """Multiply a stack of matrices as one product, which is much faster than one for each box."""
    return (stacked.reshape(-1, len(matrix)) @ matrix).reshape(*stacked.shape[:2], matrix.shape[1])


def _dot(stacked: Floats, lines: Floats) -> Floats:
    return np.einsum("bkw,bw->bk", stacked, lines)
