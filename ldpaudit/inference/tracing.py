"""Follows the numeric private columns through a model's preprocessing, by running it on probe rows.

The exact methods work on the features that reach the final estimator, so they must know how each
private column moves those. A `Trace` accepts only steps whose effect is understood, and otherwise
raises `Unreadable`.

Once a trace is built, each prepared feature depends on at most one numeric private column, and then
on nothing else. Between the column's `breaks` it is monotone, so its values at the ends of those
segments show everything that it does. The `mixed` columns are the exception: they share features,
as after PCA, which are then sums of one term per column.

Categorical private columns are not traced: each combination of them, up to 4,096, is tried in turn.
Any step may act on the other columns. A step that refuses the probe rows ends the reading, with the
finding `model_not_read`.
"""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from ldpaudit.attach.subject import Subject
from ldpaudit.domains import Categorical
from ldpaudit.inference.cells import Combinations, Values, cell_ends
from ldpaudit.models.sklearn import parts
from ldpaudit.models.structure import Effect, Member, Unreadable, apply, call_user_model, dense
from ldpaudit.numerics import Array, Bools, Floats, Ints

_POINTS_PER_CALL = 4096
_MOST_POINTS = 2_000_000
"""The most boundaries that are searched for at once, and the most points in a curve's table."""
_MAGNITUDE = np.int64(2**63 - 1)

Feed = Callable[[Any], Any]
"""From the model's input to the input of one of its steps."""
MOST_COMBINATIONS = 4096
_SAMPLE_ROWS = 64
_FARTHEST_SCORE = 1e12
CURVE_ERROR = 1e-9
"""How closely a curve is tabulated, as a share of its size, unless rounding is coarser."""
NUMBERS_AT_ONCE = 4_000_000


class Mismatch(Unreadable):
    """What was read from the model does not predict as the model does."""

    def __init__(self) -> None:
        super().__init__("the model's own `predict` disagreed with what was read from it")


def confirm(
    subject: Subject, rows: Ints, values: Values, classes: Ints, sure: Bools | bool = True
) -> None:
    """Raise `Mismatch` unless `predict` gives these classes, wherever the reading is `sure`."""
    if (sure & (subject.predict(rows, values) != classes)).any():
        raise Mismatch


def _ranks(values: Floats, integer: bool) -> Ints:
    """Whole numbers that count the outputs: neighbouring floats get neighbouring ranks."""
    if integer:
        return values.astype(np.int64)
    bits = np.ascontiguousarray(values, dtype=float).view(np.int64)
    return np.where(bits < 0, -(bits & _MAGNITUDE), bits)


def _values(ranks: Ints, integer: bool) -> Floats:
    return ranks.astype(float) if integer else np.copysign(np.abs(ranks).view(float), ranks)


def find_boundaries(
    function: Callable[[Ints, Floats], Array], lows: Floats, highs: Floats, integer: bool
) -> tuple[Ints, Floats]:
    """Find, to the last bit, where `function(interval, x)` changes within each interval.

    Returns each last point before a change, with the number of its interval. Within an interval the
    function must never return to a value that it has left: equal values at two points then prove
    that nothing lies between them. A value may be a row of numbers.
    """

    def evaluate(owners: Ints, ranks: Ints) -> Array:
        points = _values(ranks.ravel(), integer)
        return function(np.repeat(owners, ranks.shape[1]), points).reshape(*ranks.shape, -1)

    owners: Ints = np.arange(len(lows))
    ranks = np.column_stack([_ranks(lows, integer), _ranks(highs, integer)])
    values = evaluate(owners, ranks)
    found = []
    while True:
        line, place = np.nonzero((values[:, 1:] != values[:, :-1]).any(axis=2))
        owners, low, high = owners[line], ranks[line, place], ranks[line, place + 1]
        wide = low + 1 < high
        found.append((owners[~wide], low[~wide]))
        if not wide.any():
            break
        if wide.sum() > _MOST_POINTS:
            raise Unreadable("the prediction changes in too many places")
        owners, low, high = owners[wide], low[wide], high[wide]
        # A call has a fixed cost, so few intervals are split many ways.
        ways = int(np.clip(_POINTS_PER_CALL // len(owners), 2, 256))
        width = (high - low).view(np.uint64)[:, None]
        steps = np.maximum(width // np.uint64(ways), 1) * np.arange(1, ways, dtype=np.uint64)
        inner = low[:, None] + np.minimum(steps, width - np.uint64(1)).view(np.int64)
        ranks = np.column_stack([low, inner, high])
        ends = values[line[wide], place[wide], None], values[line[wide], place[wide] + 1, None]
        values = np.concatenate([ends[0], evaluate(owners, inner), ends[1]], axis=1)
    owners, cuts = np.hstack(found)
    order = np.lexsort((cuts, owners))
    return owners[order], _values(cuts[order], integer)


class Trace:
    """How the numeric private columns pass through the steps before one estimator.

    `breaks` has each column's bin edges. `curved` names the columns that pass a non-linear step,
    and `mixed` those that a step combines with other features.
    """

    def __init__(self, member: Member, subject: Subject) -> None:
        self.member, self._subject = member, subject
        self.breaks: dict[str, Floats] = {name: np.empty(0) for name in subject.numeric}
        self.curved: set[str] = set()
        self.mixed: set[str] = set()
        self._forks: list[list[Feed]] = []
        self._follow(member.steps, lambda rows: rows)
        # A sum of two curves of one column need not be monotone.
        for name in sorted(self.mixed & self.curved):
            if any(sum(name in self._reached(feed) for feed in fork) > 1 for fork in self._forks):
                raise Unreadable(f"{name} is transformed in several ways, and then mixed")

    def prepared(self, rows: Ints, replaced: Values) -> Any:
        """The estimator's input for some test rows, with new values in private columns."""
        subject = self._subject
        return apply(self.member.steps, subject.model.inputs(subject.test.inputs(rows, replaced)))

    def along(self, name: str, points: Floats) -> Any:
        """The estimator's input as one column takes each point, the others at their low ends."""
        return apply(self.member.steps, self._probe({name: points}))

    def ends(self, name: str) -> tuple[Floats, Floats]:
        """The first and the last value in each of a column's segments."""
        return cell_ends(self.breaks[name], self._subject.numeric[name])

    def tabulate(self, name: str, curve: Feed, error: float) -> tuple[Floats, Floats]:
        """Approximate a monotone curve of one column by straight lines, to within `error`.

        Each stretch is halved until a straight line meets its middle. Returns the points, which
        include the ends of the column's segments, and the curve's values there.
        """
        domain = self._subject.numeric[name]
        snap: Feed = np.floor if domain.integer else np.asarray
        points = np.union1d(self.ends(name), snap(np.linspace(domain.low, domain.high, 4097)))
        values, unsettled = curve(points), np.arange(len(points) - 1)
        while True:
            low, high = points[unsettled], points[unsettled + 1]
            middle = snap((low + high) / 2)
            # Below 2^-80 of the range, a stretch can hold no mass that matters.
            has_middle = (low < middle) & (middle < high) & (high - low > domain.span * 2.0**-80)
            unsettled, middle = unsettled[has_middle], middle[has_middle]
            if not unsettled.size:
                break
            if len(points) > _MOST_POINTS:
                raise Unreadable(f"a transform of {name} bends too much to be tabulated")
            middles = curve(middle)
            share = ((middle - low[has_middle]) / (high - low)[has_middle])[:, None]
            straight = values[unsettled] * (1 - share) + values[unsettled + 1] * share
            bent = np.abs(middles - straight).max(axis=1) > error
            places = unsettled[bent] + 1
            points = np.insert(points, places, middle[bent])
            values = np.insert(values, places, middles[bent], axis=0)
            unsettled = ((places + np.arange(len(places)))[:, None] + [-1, 0]).ravel()
        # Rounding must not undo the order that inverting the curve relies on.
        sign = np.where(values[-1] >= values[0], 1.0, -1.0)
        return points, sign * np.maximum.accumulate(sign * values, axis=0)

    def at_segment_ends(self, convert: Feed) -> dict[str, Array]:
        """For each column, the estimator's input at the ends of its segments.

        The input is passed through `convert`. Each array is by end (first, last), segment and
        feature.
        """
        return self._at_segment_ends(lambda rows: convert(apply(self.member.steps, rows)))

    def _probe(self, points: Mapping[str, Floats]) -> Any:
        """Copies of the first test row: a block for each column named, in which that one varies."""
        subject, size, start = self._subject, sum(map(len, points.values())), 0
        replaced = {name: np.full(size, domain.low) for name, domain in subject.numeric.items()}
        for name, values in points.items():
            replaced[name][start : start + len(values)] = values
            start += len(values)
        return subject.model.inputs(subject.test.inputs(np.zeros(size, dtype=np.intp), replaced))

    def _at_segment_ends(self, feed: Feed) -> dict[str, Array]:
        points = {name: np.concatenate(self.ends(name)) for name in self.breaks}
        cells = feed(self._probe(points))
        cells = cells.toarray() if sparse.issparse(cells) else call_user_model(np.asarray, cells)
        if cells.shape[:1] != (sum(map(len, points.values())),):
            raise Unreadable("a step does not give a line of features for each row")
        if cells.dtype.kind not in "biuf":  # Dates and text do not compare with numbers.
            cells = cells.astype(object)
        blocks = np.split(cells, np.cumsum([len(values) for values in points.values()])[:-1])
        return {
            name: block.reshape(2, len(block) // 2, block[0].size if block.ndim > 1 else 1)
            for name, block in zip(points, blocks, strict=True)
        }

    def _reached(self, feed: Feed) -> dict[str, Array]:
        """The segment ends of the columns that move a step's input."""
        seen = self._at_segment_ends(feed)
        return {name: ends for name, ends in seen.items() if moves(ends).any()}

    def _follow(self, steps: tuple[Any, ...], start: Feed) -> None:
        """Follow the columns through a chain of steps, and into any steps that those contain."""
        for position, step in enumerate(steps):
            feed = _then(start, partial(apply, steps[:position]))
            if (chain := parts.chain(step)) is not None:
                self._follow(chain, feed)
            elif (branches := parts.branches(step)) is not None:
                self._forks.append([_then(feed, pick) for _, pick in branches])
                for part, pick in branches:
                    self._follow((part,), _then(feed, pick))
            elif seen := self._reached(feed):
                self._record(step, seen, _then(feed, partial(apply, [step])))

    def _record(self, step: Any, seen: dict[str, Array], output: Feed) -> None:
        """Record what a step does to the columns whose segment ends it has `seen`, or refuse it."""
        effect, sloping = parts.effect(step), [n for n in seen if _differ(*seen[n]).any()]
        # After mixing, a feature that is level here may slope for other rows once it is bent.
        bends_mixed = self.mixed & set(seen) and effect not in (Effect.AFFINE, Effect.MIXES)
        if effect is None or (effect is Effect.ENCODES and sloping) or bends_mixed:
            kind = parts.name_of(step)
            raise Unreadable(f"the step {kind} on {next(iter(seen))} is not understood")
        if effect is Effect.MIXES:
            self.mixed.update(seen)
        if effect is Effect.MONOTONE:
            self.curved.update(sloping)
            after = self._at_segment_ends(output)
            for name, ends in seen.items():
                # Both ends may be undefined, and an imputer would fold such a stretch back.
                if (pd.isna(after[name]) & moves(ends)).any():
                    raise Unreadable(f"a transform is undefined on part of the range of {name}")
        for name in sloping if effect is Effect.BINS else []:
            self.breaks[name] = np.union1d(self.breaks[name], self._bin_edges(name, output))

    def _bin_edges(self, name: str, binned: Feed) -> Floats:
        """Find the edges of a binning step, in the column's raw values."""

        def bins(_: Ints, points: Floats) -> Floats:
            return dense(binned(self._probe({name: points})))

        return find_boundaries(bins, *self.ends(name), self._subject.numeric[name].integer)[1]


def _then(first: Feed, second: Feed) -> Feed:
    return lambda rows: second(first(rows))


def _differ(first: Array, second: Array) -> Bools:
    """Compare element by element, with missing values equal to each other."""
    gaps = pd.isna(first), pd.isna(second)
    # The cells are the user's own objects, which need not compare.
    filled = np.where(gaps[0], 0, first), np.where(gaps[1], 0, second)
    return call_user_model(np.not_equal, *filled) | (gaps[0] != gaps[1])


def moves(ends: Array) -> Bools:
    """Mark the features that a column moves, given them at the ends of its segments."""
    return np.asarray(_differ(ends, ends[0, 0]).any(axis=(0, 1)))


class Cut(NamedTuple):
    """A two-class rule on a single score: the class up to `score`, and the class above it."""

    score: float
    below: int
    above: int


class TracedModel:
    """Reads a model's structure, and traces each of its estimators. `scorer` is the first one's.

    `rows` are a few evenly spaced test rows, on which the readers try the model.
    """

    def __init__(self, subject: Subject) -> None:
        self.rows = np.linspace(0, len(subject.test) - 1, _SAMPLE_ROWS).astype(np.intp)
        structure = subject.model.structure(subject.test.inputs(self.rows, {}))
        if threshold := subject.model.threshold:
            sample = subject.model.inputs(subject.test.inputs(self.rows, {}))
            structure = threshold.applied_to(structure, sample, subject.class_scores(self.rows, {}))
        self.subject, self.structure, self.scorer = subject, structure, structure.members[0].scorer
        self.combinations = Combinations(subject)
        if self.combinations.count > MOST_COMBINATIONS:
            raise Unreadable(f"the categories make {self.combinations.count:,} combinations")
        self.traces = [Trace(member, subject) for member in self.structure.members]

    @cached_property
    def cut(self) -> Cut | None:
        """The rule of a model that decides by one score; else None.

        Calibration and thresholds are monotone in the score, so bisection finds where the class
        turns.
        """
        if len(self.traces) > 1 or len(self.subject.classes.values) != 2:
            return None
        if self.structure.plain:
            return Cut(self.scorer.threshold, 0, 1)
        votes, threshold = self.scorer.votes, self.scorer.threshold
        ends = np.r_[0, 2 * threshold] if votes else np.r_[-1, 1] * _FARTHEST_SCORE

        def classes(_: Ints, scores: Floats) -> Ints:
            return self.structure.merits([scores[:, None]]).argmax(axis=1)

        below, above = classes(np.zeros(2, dtype=np.intp), ends)
        _, cuts = find_boundaries(classes, ends[:1], ends[1:], integer=False)
        return Cut(float(cuts[0] if len(cuts) else ends[1]), int(below), int(above))

    @property
    def link_rounding(self) -> float:
        """How far from the `cut` a score may lie and still fall on the other side of it.

        A link may read single-precision probabilities, which are coarse near 0 and 1.
        """
        cut = self.cut if self.scorer.single_precision and not self.structure.plain else None
        return float(2e-7 * np.exp(min(abs(cut.score), 17.0))) if cut else 0.0

    def variants(self, rows: Ints) -> tuple[Ints, dict[str, Array]]:
        """Each row under every combination, with its numeric private values at their low ends."""
        row, combination = np.indices((len(rows), self.combinations.count)).reshape(2, -1)
        return rows[row], self.combinations.values(combination)


def random_values(subject: Subject, rows: Ints, rng: np.random.Generator) -> dict[str, Array]:
    """Draw a point of the domain for each row. One number in five is at an end of its range."""
    values: dict[str, Array] = {}
    for name, domain in subject.domains.items():
        if isinstance(domain, Categorical):
            values[name] = rng.integers(len(domain.categories), size=len(rows))
        else:
            values[name] = domain.from_unit(np.clip(rng.uniform(-0.125, 1.125, len(rows)), 0, 1))
    return values
