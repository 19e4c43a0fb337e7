"""A network as a function of the private columns alone.

The categorical and the binned columns are listed, and each combination of their values is a case.
For a row and a case, the features are then affine in the positions on the axes.

How each numeric private column moves a network's features.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from ldpaudit.inference.cells import cell_ends, joint_chances
from ldpaudit.inference.linear.terms import tabulate
from ldpaudit.inference.method import draw_cost
from ldpaudit.inference.tracing import (
    MOST_COMBINATIONS,
    Mismatch,
    Trace,
    TracedModel,
    random_values,
)
from ldpaudit.mechanisms import Numeric
from ldpaudit.mechanisms.rule_set import RuleSet
from ldpaudit.models.structure import Layer, Network, Unreadable, dense, forward
from ldpaudit.numerics import Array, Bools, Floats, Ints, stream

_CURVE_ERROR = 1e-9
_NUMBERS_AT_ONCE = 4_000_000


@dataclass(frozen=True)
class Axis:
    """A column that moves the features along a line, from position 0 to 1 over its range."""

    name: str
    domain: Numeric
    move: Floats
    """From one end of the range to the other, by feature."""
    points: Floats
    positions: Floats
    """They never fall, and run straight from point to point to within `error`."""
    error: float

    def position(self, values: Floats) -> Floats:
        return np.interp(values, self.points, self.positions)

    def limit(self, positions: Floats) -> Floats:
        """The values that lie at or before each position are those up to its limit."""
        last = np.nextafter(self.domain.high, -np.inf)
        limits = np.minimum(np.interp(positions, self.positions, self.points, -np.inf), last)
        return np.where(positions >= 1, np.inf, limits)


def read_axes(
    trace: Trace, domains: dict[str, Numeric], used: Bools, resolution: float
) -> tuple[list[Axis], dict[str, Floats]]:
    """The axes, and the last value in each bin of the binned columns.

    A column that moves no `used` feature is neither. `resolution` is that of the model's floats.
    """
    axes, bins = [], {}
    for name, ends in trace.at_segment_ends(dense).items():
        domain, moves = domains[name], np.where(used, ends - ends[0, 0], 0)
        if not np.isfinite(moves).all():
            raise Unreadable(f"a transform of {name} is not finite on all of its range")
        if not moves.any():
            continue
        if (moves[0] == moves[1]).all():
            bins[name] = cell_ends(trace.breaks[name], domain)[1]
            continue
        move, curved = moves[1, 0], name in trace.curved
        # A mixed column has a single curve, which every feature that it moves follows.
        several = curved and name not in trace.mixed and np.count_nonzero(move) > 1
        if several or len(trace.breaks[name]):
            raise Unreadable(f"{name} is transformed in several ways")
        # A value may be rounded before it is centred, when it is far larger than its range.
        error = resolution * max(-domain.low, domain.high) / domain.span
        axis = Axis(name, domain, move, np.r_[domain.low, domain.high], np.r_[0.0, 1.0], error)
        axes.append(_curved(trace, axis, ends[0, 0], resolution) if curved else axis)
    return axes, bins


def _curved(trace: Trace, axis: Axis, start: Floats, resolution: float) -> Axis:
    name, move, feature = axis.name, axis.move, np.abs(axis.move).argmax(0, keepdims=True)

    def position(points: Floats) -> Floats:
        parts = np.array_split(points, 1 + len(points) * len(move) // _NUMBERS_AT_ONCE)
        found = np.concatenate([dense(trace.along(name, part), feature) for part in parts])
        return (found - start[feature]) / move[feature]

    error = max(_CURVE_ERROR, 2 * axis.error, 4 * resolution)
    points, positions = tabulate(position, name, axis.domain, axis.points, error)
    return replace(axis, points=points, positions=positions[:, 0].clip(0, 1), error=2 * error)


PRODUCT_COST = 0.06
UNIT_COST = 2.0
TIE_BREAK = 1e-11
"""Each class is set back by this share of the scores' size from the one before, which wins ties."""

_PROBES = 4096
_PROBED_NUMBERS = 2**22
_SAFETY = 8


@dataclass(frozen=True)
class Starts:
    """Some rows, each in one case, with every axis at 0."""

    first: Floats
    """What the first layer's units get."""
    size: Floats
    """Of the numbers that make up the scores, to which rounding is in proportion."""


class RestrictedNetwork:
    def __init__(self, traced: TracedModel, network: Network) -> None:
        self.subject, self._trace = traced.subject, traced.traces[0]
        self.layers, self.classes = _with_a_score_per_class(traced, network)
        """Its layers, and the subject's class for each of their scores."""
        weights = self.layers[0].weights
        used = np.asarray(weights.any(axis=1))
        resolution = float(np.finfo(np.float32 if network.single_precision else float).eps)
        self.axes, self.bins = read_axes(self._trace, self.subject.numeric, used, resolution)
        self.axes.sort(key=lambda axis: axis.domain.span if axis.domain.integer else np.inf)
        self.listed = traced.categories | {name: len(last) for name, last in self.bins.items()}
        self.cases = math.prod(self.listed.values())
        if self.cases > MOST_COMBINATIONS:
            raise Unreadable(f"the categories and bins make {self.cases:,} combinations")
        self._moves = np.reshape([axis.move for axis in self.axes], (-1, len(weights)))
        self.directions = self._moves @ weights
        """By axis and unit of the first layer."""
        self.widest = max(max(layer.weights.shape) for layer in self.layers)
        self.cost = draw_cost(self.subject, len(weights)) + sum(
            PRODUCT_COST * layer.weights.size + UNIT_COST * len(layer.bias) for layer in self.layers
        )
        """Of one draw and its prediction."""
        self.rounding = max(_SAFETY * resolution, 4 * len(self.classes) * TIE_BREAK)
        """A lead of this share of the size may be lost to rounding."""
        self._gain = self._checked_gain()

    def codes(self, cases: Ints) -> dict[str, Ints]:
        """Each listed column's category or bin."""
        if not self.listed:
            return {}
        codes = np.unravel_index(cases, tuple(self.listed.values()))
        return dict(zip(self.listed, codes, strict=True))

    def values(self, rows: Ints, cases: Ints, along: Mapping[str, Floats]) -> dict[str, Array]:
        """Of every private column. An axis that is not in `along` is at its low end."""
        values = {n: np.full(len(rows), d.low) for n, d in self.subject.numeric.items()}
        for name, codes in self.codes(cases).items():
            values[name] = self.bins[name][codes] if name in self.bins else codes
        return values | dict(along)

    def own_values(self, axis: Axis, rows: Ints) -> Floats:
        return self.subject.test.private[axis.name].values[rows]

    def chances(self, rows: Ints, rule_set: RuleSet) -> Floats:
        """By row and case."""
        each: list[Floats] = [np.ones((len(rows), 1))]
        for name in self.listed:
            values = self.subject.test.private[name].values[rows]
            if name in self.bins:
                below = rule_set.numeric[name].cdf(values[:, None], self.bins[name][:-1])
                each.append(np.diff(below, prepend=0.0, append=1.0))
            else:
                each.append(rule_set.categorical[name].probabilities(values))
        return joint_chances(each)

    def starts(self, rows: Ints, cases: Ints) -> Starts:
        features = dense(self._trace.prepared(rows, self.values(rows, cases, {})))
        first = features @ self.layers[0].weights + self.layers[0].bias
        return Starts(first, self._gain * self._reach(features))

    def _reach(self, features: Floats) -> Floats:
        """More than the features can add to any unit of the first layer."""
        largest = np.abs(self.layers[0].weights).max(axis=1)
        return 1 + np.abs(features) @ largest + (np.abs(self._moves) @ largest).sum()

    def random_points(self, rows: Ints, rng: np.random.Generator) -> tuple[Ints, dict[str, Floats]]:
        """A case for each row, and a value on each axis."""
        values = random_values(self.subject, rows, rng)
        along = {axis.name: values[axis.name] for axis in self.axes}
        return rng.integers(self.cases, size=len(rows)), along

    def _checked_gain(self) -> float:
        """At random points, the layers must give the model's classes.

        Running them in single precision too shows how far rounding carries to the scores.
        """
        subject, rng = self.subject, stream(0, "self-check")
        count = max(256, min(_PROBES, _PROBED_NUMBERS // self.widest))
        rows = np.resize(rng.permutation(subject.patterns[0]), count)
        values, cases = random_values(subject, rows, rng), np.zeros(count, dtype=np.intp)
        for name, size in self.listed.items():
            own = values[name]
            code = np.searchsorted(self.bins[name][:-1], own) if name in self.bins else own
            cases = cases * size + code
        starts = dense(self._trace.prepared(rows, self.values(rows, cases, {})))
        positions = np.reshape([a.position(values[a.name]) for a in self.axes], (-1, count)).T
        features = starts + positions @ self._moves
        scores, reach = forward(self.layers, features), self._reach(starts)
        if not np.isfinite(scores).all():
            raise Unreadable("the network's scores are not finite")
        lost = np.abs(forward(self.layers, features.astype(np.float32)) - scores)
        sizes = 1 + (np.abs(scores) + lost / np.finfo(np.float32).eps).max(axis=1)
        gain, ranked = float((sizes / reach).max()), np.sort(scores, axis=1)
        bent = sum(a.error for a in self.axes)
        clear = ranked[:, -1] - ranked[:, -2] > (self.rounding + bent) * gain * reach
        if (clear & (subject.predict(rows, values) != self.classes[scores.argmax(axis=1)])).any():
            raise Mismatch
        return gain


def _with_a_score_per_class(traced: TracedModel, network: Network) -> tuple[list[Layer], Ints]:
    """A single score gets a rival that stands at the cut."""
    *hidden, last = network.layers
    if traced.structure.plain:
        level, classes = 0.0, traced.subject.classes.encode(np.asarray(network.labels))
    elif cut := traced.cut:
        level, classes = cut.score, np.array([cut.below, cut.above])
    else:
        raise Unreadable("calibration of several folds or classes bends the boundary")
    if len(last.bias) == 1:
        weights = np.pad(last.weights, ((0, 0), (1, 0)))
        last = replace(last, weights=weights, bias=np.r_[0, last.bias - level], leak=np.ones(2))
    return [*hidden, last], classes
