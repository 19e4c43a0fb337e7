"""Restricts a network to the private columns, with a row's other columns held fixed.

Each combination of the private categories and bins is a case. Every other numeric private column
that matters is an axis, along which the features move in a straight line. For one row and case, the
first layer is then affine in the positions on the axes.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from ldpaudit.domains import Numeric
from ldpaudit.inference import tracing
from ldpaudit.inference.cells import Combinations, batches
from ldpaudit.inference.method import draw_cost
from ldpaudit.models.structure import Layer, Network, Unreadable, dense, forward
from ldpaudit.numerics import Bools, Floats, Ints, stream

_PRODUCT_COST = 0.06
_UNIT_COST = 2.0
TIE_BREAK = 1e-11
"""Each class is set back by this share of the scores' size from the one before, which wins ties."""
_PROBES = 4096
_PROBED_NUMBERS = 2**22
_SAFETY = 8


class FeatureAxis:
    """A column that moves the features along a line, from position 0 to 1 over its range.

    `move` is how each feature changes from one end to the other. The `positions` of the `points`
    never fall, and are linear in between to within `error`.
    """

    def __init__(self, name: str, domain: Numeric, move: Floats, resolution: float) -> None:
        """`resolution` is that of the model's floats."""
        self.name, self.domain, self.move = name, domain, move
        self.points, self.positions = np.r_[domain.low, domain.high], np.r_[0.0, 1.0]
        # A value may be rounded before it is centred, when it is far larger than its range.
        self.error = resolution * max(-domain.low, domain.high) / domain.span

    def bend(self, trace: tracing.Trace, start: Floats, resolution: float) -> None:
        """Tabulate the positions, for a column that passes a non-linear step."""
        feature = np.abs(self.move).argmax(0, keepdims=True)

        def position(points: Floats) -> Floats:
            parts = batches(len(points), tracing.NUMBERS_AT_ONCE // len(self.move))
            values = [dense(trace.along(self.name, points[part]), feature) for part in parts]
            return (np.concatenate(values) - start[feature]) / self.move[feature]

        error = max(tracing.CURVE_ERROR, 2 * self.error, 4 * resolution)
        self.points, positions = trace.tabulate(self.name, position, error)
        self.positions, self.error = positions[:, 0].clip(0, 1), 2 * error

    def position(self, values: Floats) -> Floats:
        return np.interp(values, self.points, self.positions)

    def limit(self, positions: Floats) -> Floats:
        """For each position, the greatest value of the column that lies at or before it."""
        last = np.nextafter(self.domain.high, -np.inf)
        limits = np.minimum(np.interp(positions, self.positions, self.points, -np.inf), last)
        return np.where(positions >= 1, np.inf, limits)


class RestrictedNetwork:
    """A network's layers, with the `axes` and `cases` through which private columns reach them."""

    def __init__(self, traced: tracing.TracedModel, network: Network) -> None:
        self.subject, self._trace = traced.subject, traced.traces[0]
        self.layers, self.classes = _score_per_class(traced, network)
        """Its layers, and the subject's class for each of their scores."""
        weights = self.layers[0].weights
        used = np.asarray(weights.any(axis=1))
        resolution = float(np.finfo(np.float32 if network.single_precision else float).eps)
        self.axes: list[FeatureAxis] = []
        self.bins: dict[str, Floats] = {}
        """For each binned column, the last value in each of its bins."""
        for name, ends in self._trace.at_segment_ends(dense).items():
            self._add_column(name, ends, used, resolution)
        self.axes.sort(key=lambda axis: axis.domain.span if axis.domain.integer else np.inf)
        self.combinations = Combinations(self.subject, self.bins)
        self.cases = self.combinations.count
        if self.cases > tracing.MOST_COMBINATIONS:
            raise Unreadable(f"the categories and bins make {self.cases:,} combinations")
        self._moves = np.reshape([axis.move for axis in self.axes], (-1, len(weights)))
        self.directions = self._moves @ weights
        """By axis and unit of the first layer, what crossing the whole axis adds to the unit."""
        self.widest = max(max(layer.weights.shape) for layer in self.layers)
        work = [_PRODUCT_COST * x.weights.size + _UNIT_COST * len(x.bias) for x in self.layers]
        self.cost = draw_cost(self.subject, len(weights)) + sum(work)
        """The cost of one draw and its prediction."""
        self.rounding = max(_SAFETY * resolution, 4 * len(self.classes) * TIE_BREAK)
        """A lead of this share of the size may be lost to rounding."""
        if self.subject.model.threshold:
            self.rounding += traced.link_rounding
        self._gain = self._checked_gain()

    def _add_column(self, name: str, ends: Floats, used: Bools, resolution: float) -> None:
        """Make a column an axis or a binned one. If it moves no `used` feature, it is neither."""
        trace, domain = self._trace, self.subject.numeric[name]
        moves = np.where(used, ends - ends[0, 0], 0)
        if not np.isfinite(moves).all():
            raise Unreadable(f"a transform of {name} is not finite on all of its range")
        if (moves[0] != moves[1]).any():
            # A mixed column has a single curve, which every feature that it moves follows.
            several = name in trace.curved - trace.mixed and np.count_nonzero(moves[1, 0]) > 1
            if several or len(trace.breaks[name]):
                raise Unreadable(f"{name} is transformed in several ways")
            self.axes.append(FeatureAxis(name, domain, moves[1, 0], resolution))
            if name in trace.curved:
                self.axes[-1].bend(trace, ends[0, 0], resolution)
        elif moves.any():
            self.bins[name] = trace.ends(name)[1]

    def starts(self, rows: Ints, cases: Ints) -> tuple[Floats, Floats]:
        """What the first layer's units get for some rows, each in one case, with every axis at 0.

        Also returns the size of the numbers that make up each row's scores, to which rounding is in
        proportion.
        """
        prepared = self._trace.prepared(rows, self.combinations.values(cases))
        features = prepared.astype(float) if sparse.issparse(prepared) else dense(prepared)
        first = features @ self.layers[0].weights + self.layers[0].bias
        return first, self._gain * self._reach(features)

    def _reach(self, features: Any) -> Floats:
        """For each row, a bound on what its features can add to a unit of the first layer."""
        largest = np.abs(self.layers[0].weights).max(axis=1)
        return 1 + abs(features) @ largest + (np.abs(self._moves) @ largest).sum()

    def _checked_gain(self) -> float:
        """Check at random points that the layers give the model's classes, or raise `Mismatch`.

        Returns how much the later layers magnify the first one's numbers and their rounding.
        Running them in single precision too shows that.
        """
        subject, rng = self.subject, stream(0, "self-check")
        count = max(256, min(_PROBES, _PROBED_NUMBERS // self.widest))
        rows = np.resize(rng.permutation(subject.patterns[0]), count)
        values = tracing.random_values(subject, rows, rng)
        cases = self.combinations.numbers(values, count)
        starts = dense(self._trace.prepared(rows, self.combinations.values(cases)))
        positions = np.reshape([a.position(values[a.name]) for a in self.axes], (-1, count)).T
        features = starts + positions @ self._moves
        scores, reach = forward(self.layers, features), self._reach(starts)
        if not np.isfinite(scores).all():
            raise Unreadable("the network's scores are not finite")
        lost = np.abs(forward(self.layers, features.astype(np.float32)) - scores)
        sizes = 1 + (np.abs(scores) + lost / np.finfo(np.float32).eps).max(axis=1)
        gain, ranked = float((sizes / reach).max()), np.sort(scores, axis=1)
        bent = sum(axis.error for axis in self.axes)
        clear = ranked[:, -1] - ranked[:, -2] > (self.rounding + bent) * gain * reach
        tracing.confirm(subject, rows, values, self.classes[scores.argmax(axis=1)], clear)
        return gain


def _score_per_class(traced: tracing.TracedModel, network: Network) -> tuple[list[Layer], Ints]:
    """The layers, and each score's class. A single score gets a rival that stands at the cut."""
    *hidden, last = network.layers
    if traced.structure.plain:
        level, classes = 0.0, traced.subject.classes.encode(np.asarray(network.labels))
    elif cut := traced.cut:
        level, classes = cut.score, np.array([cut.below, cut.above])
    else:
        raise Unreadable("calibration of several folds or classes bends the boundary")
    if len(last.bias) == 1:
        weights = np.pad(last.weights, ((0, 0), (1, 0)))
        last = replace(last, weights=weights, bias=np.r_[0, last.bias], leak=np.ones(2))
    if level:
        last = replace(last, bias=last.bias - [0, level])
    return [*hidden, last], classes
