"""How each numeric private column moves a network's features."""

from dataclasses import dataclass, replace

import numpy as np

from ldpaudit.arrays import Bools, Floats
from ldpaudit.mechanisms import Numeric
from ldpaudit.models.structure import Unreadable, dense
from ldpaudit.stages.inference.boundaries import cell_ends
from ldpaudit.stages.inference.methods.linear.terms import tabulate
from ldpaudit.stages.inference.methods.tracing import Trace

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
