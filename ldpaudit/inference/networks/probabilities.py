"""Class probabilities and regions from a network's boundary, where that is worth its cost.

Exact class probabilities, where x takes few values or is idle.

Each value makes a line along y. From the class at its top, every crossing of the boundary moves the
chance of the outputs below it from one class to another.

Certain bounds on class probabilities over two continuous axes.

By Green's theorem, a class's chance is ∮ F_y dF_x around its outline. Both distribution functions
are monotone along a segment, so its part of the integral is known to within the chance of the box
that it spans. Segments are divided until each row's boxes hold little enough.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ldpaudit.inference import method as costs
from ldpaudit.inference.enumeration import MOST_OUTPUTS, lists_all_outputs
from ldpaudit.inference.method import AUDIT_DRAWS, Answers, ClassProbabilities, Method
from ldpaudit.inference.networks.boundary import Boundary, Segments, Tracer
from ldpaudit.inference.networks.regions import network_regions
from ldpaudit.inference.networks.restriction import Axis, RestrictedNetwork
from ldpaudit.inference.regions import Regions
from ldpaudit.inference.tracing import TracedModel
from ldpaudit.mechanisms.rule_set import RuleSet
from ldpaudit.mechanisms.rules import NumericRule
from ldpaudit.models.structure import Network
from ldpaudit.numerics import Array, Floats, Ints, spread
from ldpaudit.progress import Progress

MOST_LINES = 4096


@dataclass(frozen=True)
class Atoms:
    """The outputs of an axis that have a chance of their own."""

    values: Floats
    positions: Floats
    finite: bool
    """Whether they are all its outputs. Otherwise they are the ends of the range."""

    @classmethod
    def of(cls, axis: Axis | None, rule_set: RuleSet, most: int = MOST_OUTPUTS) -> "Atoms":
        if axis is None:
            return cls(np.zeros(1), np.zeros(1), True)
        domain, grid = axis.domain, rule_set.numeric[axis.name].grid
        if grid is not None and len(grid) <= most:
            values, finite = np.unique(grid), True
        elif finite := domain.integer and domain.span < most:
            values = np.arange(domain.low, domain.high + 1)
        else:
            values = np.array([domain.low, domain.high])
        return cls(values, axis.position(values), finite)

    @property
    def key(self) -> tuple[bytes, bool]:
        return self.values.tobytes(), self.finite


def near_lines(
    along: Floats, across: Floats, near: Floats, lines: Floats
) -> tuple[Ints, Ints, Floats, Floats]:
    """The stretches of lines on which rounding decides: each one's segment, line and two ends."""
    first = np.searchsorted(lines, along.min(axis=1) - near)
    line, segment = spread(first, np.searchsorted(lines, along.max(axis=1) + near, "right") - first)
    start, run, reach = along[segment, 0], np.diff(along)[segment, 0], near[segment]
    with np.errstate(divide="ignore", invalid="ignore"):
        shares = (lines[line] - start + np.array([-reach, reach])) / run
    shares = np.where(run == 0, [[0], [1]], shares).clip(0, 1)
    ends = across[segment, 0] + shares * np.diff(across)[segment, 0]
    return segment, line, ends.min(axis=0) - reach, ends.max(axis=0) + reach


class Lines:
    """The crossings of some rows, for every candidate with these atoms."""

    def __init__(self, boundary: Boundary, segments: Segments, xs: Atoms, ys: Atoms) -> None:
        self._boundary, self._xs, self._ys = boundary, xs, ys
        self._rows, self._top = segments.rows, segments.top
        x, y = segments.x, segments.y
        first, last = (np.searchsorted(xs.positions, end, "right") for end in np.sort(x).T)
        line, own = spread(first, (last - first) * (segments.right != segments.left))
        run = np.diff(x)[own, 0]
        height = y[own, 0] + (xs.positions[line] - x[own, 0]) / run * np.diff(y)[own, 0]
        if ys.finite:
            self._limits = np.r_[-np.inf, ys.values]
            limit = np.searchsorted(ys.positions, height, "right")
        else:
            assert boundary.y is not None
            self._limits = np.r_[-np.inf, ys.values[0], np.nextafter(ys.values[1], -np.inf), np.inf]
            self._limits = np.r_[self._limits, boundary.y.limit(height)]
            limit = 4 + np.arange(len(height))
        below = np.where(run > 0, segments.right[own], segments.left[own])
        above = segments.right[own] + segments.left[own] - below
        self._crossings = np.array(
            [segments.row[own], segments.case[own], line, limit, below, above]
        )

        own, line, low, high = near_lines(x, y, segments.near, xs.positions)
        self._settle(np.array([segments.row[own], segments.case[own], line]), low, high)
        # Along a line, rounding may decide for more than a negligible stretch.
        long = (high - low > 200 * segments.near[own]) & (
            np.abs(np.diff(x))[own, 0] <= segments.near[own]
        )
        long &= not ys.finite
        self._doubts = (
            np.array([segments.row[own], segments.case[own], line])[:, long],
            low[long],
            high[long],
        )

    @property
    def nbytes(self) -> int:
        return self._crossings.nbytes + self._limits.nbytes + self._top.nbytes

    def _settle(self, lines: Ints, low: Floats, high: Floats) -> None:
        """`predict` decides for the atoms near a tie. One that it moves gets two crossings."""
        boundary, network, xs, ys = self._boundary, self._boundary.network, self._xs, self._ys
        first = np.searchsorted(ys.positions, low)
        atom, stretch = spread(first, np.searchsorted(ys.positions, high, "right") - first)
        if not atom.size:
            return
        row, case, line, atom = np.unique(np.vstack([lines[:, stretch], atom]), axis=1)
        rows = self._rows[row]
        along: dict[str, Floats] = {}
        for axis, values in ((boundary.x, xs.values[line]), (boundary.y, ys.values[atom])):
            along |= {axis.name: values} if axis else {}
        actual = network.subject.predict(rows, network.values(rows, case, along))
        read = self._class_at(row, case, line, ys.values[atom])
        before = atom if ys.finite else 2 * atom
        added = [
            [row, case, line, before + 1, actual, read],
            [row, case, line, before, read, actual],
        ]
        self._crossings = np.hstack([self._crossings, *np.array(added)[:, :, actual != read]])

    def _class_at(self, row: Ints, case: Ints, line: Ints, values: Floats) -> Ints:
        shape = (*self._top.shape, len(self._xs.values))
        keys = np.asarray(np.ravel_multi_index(tuple(self._crossings[:3]), shape))
        order, wanted = (
            np.argsort(keys, kind="stable"),
            np.ravel_multi_index((row, case, line), shape),
        )
        first, last = (np.searchsorted(keys[order], wanted, side) for side in ("left", "right"))
        place, point = spread(first, last - first)
        limit, below, above = self._crossings[3:, order[place]]
        changes = (below - above) * (values[point] <= self._limits[limit])
        return self._top[row, case] + np.bincount(point, changes, len(row)).astype(np.intp)

    def probabilities(self, rule_set: RuleSet) -> tuple[Floats, Floats]:
        """By row and class, and each row's error bound."""
        boundary, network = self._boundary, self._boundary.network
        chances = network.chances(self._rows, rule_set)
        q = from_the_top(self._top, chances, network.subject.classes.width)
        row, case, line, limit, below, above = self._crossings
        if boundary.y is None:
            return q, np.zeros(len(q))
        rule, values = rule_set.numeric[boundary.y.name], self._values(boundary.y)
        moved = self._weights(rule_set, chances, row, case, line) * _cdf(
            rule, values, row, self._limits, limit
        )
        move(q, row, below, above, moved)
        (row, case, line), low, high = self._doubts
        if not row.size:
            return q, np.zeros(len(q))
        doubt = rule.mass(values[row], boundary.y.limit(low), boundary.y.limit(high))
        doubt *= self._weights(rule_set, chances, row, case, line)
        return q, np.bincount(row, doubt, len(q)).astype(float)

    def _values(self, axis: Axis) -> Floats:
        return self._boundary.network.own_values(axis, self._rows)

    def _weights(
        self, rule_set: RuleSet, chances: Floats, row: Ints, case: Ints, line: Ints
    ) -> Floats:
        """The chance of each line."""
        if (axis := self._boundary.x) is None:
            return chances[row, case]
        rule, values, limits = (
            rule_set.numeric[axis.name],
            self._values(axis),
            np.r_[-np.inf, self._xs.values],
        )
        up_to, before = _cdf(rule, values, row, limits, np.array([line + 1, line]))
        return chances[row, case] * (up_to - before)


def _cdf(rule: NumericRule, values: Floats, row: Ints, limits: Floats, limit: Ints) -> Floats:
    """From a table of distinct values by limits, where that is the smaller job."""
    distinct, place = np.unique(values, return_inverse=True)
    if len(distinct) * len(limits) < 3 * limit.size:
        return rule.cdf(distinct[:, None], limits)[place[row], limit]
    return rule.cdf(values[row], limits[limit])


def from_the_top(top: Ints, chances: Floats, classes: int) -> Floats:
    """By row and class, as if each case had the class of its top right corner all over."""
    places = np.arange(len(top))[:, None] * classes + top
    totals = np.bincount(places.ravel(), chances.ravel(), len(top) * classes)
    return totals.reshape(-1, classes).astype(float)


def move(q: Array, row: Ints, to: Ints, source: Ints, chance: Floats) -> None:
    for labels, sign in ((to, 1), (source, -1)):
        q += sign * np.bincount(row * q.shape[1] + labels, chance, q.size).reshape(q.shape)


WIDTH = 0.002

_AIM = 0.9 * WIDTH
_MOST_PARTS = 256
_ROUNDS = 8
_ROUNDING = 1e-9


class Outlines:
    def __init__(self, boundary: Boundary, segments: Segments, xs: Atoms, ys: Atoms) -> None:
        assert boundary.x is not None and boundary.y is not None  # noqa: PT018
        self._network, self._segments = boundary.network, segments
        self._axes, self._ends = (boundary.x, boundary.y), (segments.x, segments.y)
        # A line that has a chance of its own may run along the boundary, where rounding decides.
        self._doubts: list[tuple[Ints, Floats, Floats, Floats]] = []
        for side, atoms in enumerate((xs, ys)):
            along, across = self._ends[side], self._ends[1 - side]
            own, line, *ends = near_lines(along, across, segments.near, atoms.positions)
            low, high = map(self._axes[1 - side].limit, ends)
            self._doubts.append((own, atoms.values[line], low, high))
        self._limits = [
            axis.limit(ends.ravel()) for axis, ends in zip(self._axes, self._ends, strict=True)
        ]

    @property
    def nbytes(self) -> int:
        return 6 * self._segments.x.nbytes + 4 * sum(own.nbytes for own, *_ in self._doubts)

    def probabilities(self, rule_set: RuleSet) -> tuple[Floats, Floats]:
        """By row and class, and each row's error bound."""
        segments, network = self._segments, self._network
        chances, count = network.chances(segments.rows, rule_set), len(segments.rows)
        weights = chances[segments.row, segments.case] * (segments.right != segments.left)
        rules = [rule_set.numeric[axis.name] for axis in self._axes]
        values = [network.own_values(axis, segments.rows)[segments.row] for axis in self._axes]

        doubt = np.full(count, _ROUNDING)
        for side, (own, atom, low, high) in enumerate(self._doubts):
            mass = rules[side].mass(values[side][own], atom, atom)
            mass *= rules[1 - side].mass(values[1 - side][own], low, high)
            row = segments.row[own]
            doubt += np.bincount(row, mass * chances[row, segments.case[own]], count)

        # Points along the segments, in order: their segment, their share of it, and F there.
        own = np.repeat(np.arange(len(weights)), 2)
        share = np.tile([0.0, 1.0], len(weights))
        below = [
            rule.cdf(v[own], at) for rule, v, at in zip(rules, values, self._limits, strict=True)
        ]
        integrals, width = np.zeros(len(weights)), np.zeros(count)
        for attempt in range(_ROUNDS, 0, -1):
            start, row = own[:-1], segments.row[own[:-1]]
            rise = np.diff(below[0]) * (start == own[1:]) * weights[start]
            boxes = np.abs(rise * np.diff(below[1]))
            total = np.bincount(row, boxes, count)
            again = (total + 2 * doubt > WIDTH) & (attempt > 1)
            done = ~again[row]
            width += total * ~again
            integrals += np.bincount(
                start, done * rise * (below[1][:-1] + below[1][1:]) / 2, len(weights)
            )
            if done.all():
                break
            # For the fewest points, each box is divided in proportion to the root of its chance.
            roots = np.sqrt(boxes)
            wanted = np.ceil(roots * np.bincount(row, roots, count)[row] / _AIM)
            parts = np.r_[wanted.clip(1, _MOST_PARTS), 1].astype(np.intp) * again[segments.row[own]]
            step, source = spread(np.zeros(len(parts), dtype=np.intp), parts)
            gap = np.diff(share, append=0.0) / np.maximum(parts, 1)
            own, share, new = own[source], share[source] + step * gap[source], np.flatnonzero(step)
            segment, below = own[new], [line[source] for line in below]
            for side, (axis, ends) in enumerate(zip(self._axes, self._ends, strict=True)):
                first, last = ends[:, 0][segment], ends[:, 1][segment]
                limits = axis.limit(first + share[new] * (last - first))
                below[side][new] = rules[side].cdf(values[side][segment], limits)

        q = from_the_top(segments.top, chances, network.subject.classes.width)
        move(q, segments.row, segments.right, segments.left, integrals)
        return q, width / 2 + doubt


_BYTES_KEPT = 256_000_000
_CROSSING_COST = 60
_SEGMENT_COST = 400


class PiecewiseLinear(Method):
    def __init__(self, traced: TracedModel, network: Network, name: str) -> None:
        self.name, self._subject = name, traced.subject
        self._network = RestrictedNetwork(traced, network)
        self._tracer = Tracer(self._network) if len(self._network.axes) <= 2 else None
        self._boundary: Boundary | None = None
        self._kept: dict[tuple[object, ...], Lines | Outlines] = {}
        self._room = _BYTES_KEPT

    def _traced(self, progress: Progress, draws: int, candidates: int) -> Boundary | None:
        if self._tracer and not self._boundary:
            allowance = costs.allowance(self._subject, self._network.cost, draws, candidates)
            self._boundary = self._tracer.boundary(allowance, progress)
        return self._boundary

    def regions(self, progress: Progress) -> Regions | None:
        boundary = self._traced(progress, AUDIT_DRAWS, 1)
        if not boundary and lists_all_outputs(self._subject):
            return None  # Enumeration proves larger ones.
        return network_regions(self._network, boundary, progress)

    def solve(self, rule_sets: Sequence[RuleSet], progress: Progress, draws: int) -> Answers:
        if not self._tracer:
            return ["a network has over two numeric private columns"] * len(rule_sets)
        if not (boundary := self._traced(progress, draws, len(rule_sets))):
            return ["the boundary would cost more to find than sampling"] * len(rule_sets)
        allowance = costs.allowance_each(self._subject, self._network.cost, draws, len(rule_sets))
        plans = [self._plan(boundary, rule_set, allowance) for rule_set in rule_sets]
        count, step = len(self._subject.test), f"Inference by {self.name}"
        q = np.zeros((len(rule_sets), count, self._subject.classes.width))
        errors = np.zeros(q.shape[:2])
        for rows in boundary.batches():
            progress(step, int(rows[0]), count)
            made: dict[tuple[object, ...], Lines | Outlines] = {}
            part = slice(rows[0], rows[-1] + 1)
            for position, plan in enumerate(plans):
                if plan is None:
                    continue
                kind, xs, ys = plan
                if (key := (part.start, kind, xs.key, ys.key)) not in made:
                    made[key] = self._kept.get(key) or kind(boundary, boundary.of(rows), xs, ys)
                q[position, part], errors[position, part] = made[key].probabilities(
                    rule_sets[position]
                )
            for name, new in made.items():
                if name not in self._kept and new.nbytes <= self._room:
                    self._kept[name], self._room = new, self._room - new.nbytes
        progress(step, count, count)
        answers: list[ClassProbabilities | str] = []
        for plan, own, error in zip(plans, q.clip(0, 1, out=q), errors, strict=True):
            if plan is None:
                answers.append("the boundary would cost more to weigh than sampling")
            elif 2 * error.max() > WIDTH:
                answers.append("too much mass lies on the decision boundary to bound it")
            else:
                answers.append(ClassProbabilities(own, error))
        return answers

    def _plan(
        self, boundary: Boundary, rule_set: RuleSet, allowance: float
    ) -> tuple[type[Lines | Outlines], Atoms, Atoms] | None:
        """The exact way if it applies and is affordable, else the bounded one."""
        xs = Atoms.of(boundary.x, rule_set, MOST_LINES)
        if xs.finite and _CROSSING_COST * boundary.crossings(len(xs.values)) <= allowance:
            return Lines, xs, Atoms.of(boundary.y, rule_set)
        if boundary.x and _SEGMENT_COST * boundary.lengths.sum() <= allowance:
            return Outlines, xs, Atoms.of(boundary.y, rule_set, MOST_LINES)
        return None
