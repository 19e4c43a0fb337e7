"""Turns trees into boxes over the numeric private columns, and finds the boxes that a row reaches.

Each split on a private column is traced back through the preprocessing, by bisection, to the last
bit of the raw value. These cuts divide each column into cells. A leaf then covers a box of cells,
whatever the row. A piece is such a box with one of the leaf's values.

A row's other columns decide only which leaves it can reach. The kernel takes 64 rows down a tree at
once, as the bits of a word. At an ordinary split it divides the bits between the children, and at a
split on a numeric private column it sends all of them both ways.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from ldpaudit.inference.compiling import compiled
from ldpaudit.inference.tracing import Mismatch, Trace, TracedModel, find_boundaries, moves
from ldpaudit.models.structure import Nodes, TreeEnsemble, Unreadable
from ldpaudit.numerics import Bools, Floats, Ints, spread

WORD = 64
_LEAF, _FORK = -1, -2

_Trees = tuple[Ints, Ints, Floats, Bools]
"""The roots, a row of fields for each node, the thresholds, and the sets of categories."""
_Runs = tuple[Ints, Ints, Bools]
"""Runs of cells that go one way at a split: its node, their first cell, and whether it is left."""


def _likely_cuts(thresholds: Floats) -> Floats:
    """The points around each threshold's cut, if the column reaches the trees unchanged.

    The cut is then at the threshold or, in single precision, halfway between the two values that
    enclose it. Starting from these points saves the bisection some fifty steps.
    """
    single = thresholds.astype(np.float32)
    toward = np.where(single > thresholds, -np.inf, np.inf).astype(np.float32)
    halfway = (single.astype(float) + np.nextafter(single, toward)) / 2
    above = np.nextafter([thresholds, halfway], np.inf)
    return np.concatenate([thresholds, halfway, np.nextafter(halfway, -np.inf), *above])


class Forest:
    """One estimator's trees, with the `features` that each numeric private column moves.

    `start` is what the library adds to the leaves, and `tolerance` how far its rounding may move a
    score.
    """

    def __init__(self, trace: Trace, traced: TracedModel) -> None:
        scorer = trace.member.scorer
        assert isinstance(scorer, TreeEnsemble)
        if trace.mixed:
            raise Unreadable("a step mixes the private columns before the trees")
        self.trace, self.scorer, self._domains = trace, scorer, traced.subject.numeric
        feature = scorer.nodes.feature
        self._used = np.union1d(feature[feature >= 0], [0])
        renumbered = np.where(feature < 0, -1, np.searchsorted(self._used, feature))
        self.nodes = replace(scorer.nodes, feature=renumbered)
        ends = trace.at_segment_ends(self.encode)
        self.features = {name: np.flatnonzero(moves(ends[name])) for name in ends}
        self._refuse_numbers_as_categories(traced)
        largest = np.abs(self.nodes.values).max(axis=1)
        self.largest_sum = np.maximum.reduceat(largest, self.nodes.roots).sum()
        self.tolerance = (1e-6 if scorer.single_precision else 1e-10) * (1 + self.largest_sum)
        self.steps = 0.0
        """The splits that a prediction passes, on average."""
        self.start = self._starting_scores(trace.prepared(traced.rows, {}))
        self.tolerance += traced.link_rounding

    def encode(self, prepared: Any) -> Floats:
        """The features that the trees use, as numbers, in the precision that the trees see."""
        return self.scorer.encode(prepared, self._used)

    def _refuse_numbers_as_categories(self, traced: TracedModel) -> None:
        # An encoder inside the model turns unknown numbers into NaN, hence the test rows' own.
        split = np.unique(self.nodes.feature[self.nodes.category_set >= 0])
        for name, domain in self._domains.items() if split.size else []:
            true = traced.subject.test.private[name].values
            points = np.append(np.unique(true[np.isfinite(true)])[:256], [domain.low, domain.high])
            values = self.encode(self.trace.along(name, points))[:, split]
            if moves(values[None]).any():
                raise Unreadable(f"the model splits the numeric column {name} as categories")

    def _starting_scores(self, prepared: Any) -> Floats:
        """Find what the library adds to the leaves, and check that it is the same for all rows."""
        nodes, values = self.nodes, self.encode(prepared)
        at = np.tile(nodes.roots, len(values))
        row = np.repeat(np.arange(len(values)), len(nodes.roots))
        while (moving := np.flatnonzero(nodes.feature[at] >= 0)).size:
            here = at[moving]
            self.steps += len(moving) / len(values)
            left = nodes.goes_left(here, values[row[moving], nodes.feature[here]])
            at[moving] = np.where(left, nodes.left[here], nodes.right[here])
        leaves = nodes.values[at].reshape(len(values), len(nodes.roots), -1).sum(axis=1)
        gaps = self.scorer.scores(prepared) - leaves
        start = np.zeros(gaps.shape[1]) if self.scorer.votes else np.median(gaps, axis=0)
        if not np.abs(gaps - start).max() <= self.tolerance:
            raise Mismatch
        return start

    def cuts(self, name: str) -> Floats:
        """The last value before each point at which a split on the column changes its answer."""
        nodes, features, domain = self.nodes, self.features[name], self._domains[name]
        if not features.size:
            return np.empty(0)
        thresholds = [np.unique(nodes.threshold[nodes.feature == f]) for f in features]

        def sides(_: Ints, points: Floats) -> Floats:
            values = self.encode(self.trace.along(name, points))[:, features]
            ranks = np.column_stack(list(map(np.searchsorted, thresholds, values.T)))
            for marker in nodes.markers:
                ranks = ranks + (values >= marker) + (values > marker)
            return np.where(np.isnan(values), -9, ranks)

        guesses = np.empty(0) if domain.integer else _likely_cuts(np.concatenate(thresholds))
        guesses = guesses[(domain.low < guesses) & (guesses < domain.high)]
        points = np.unique(np.concatenate([*self.trace.ends(name), guesses]))
        _, cuts = find_boundaries(sides, points[:-1], points[1:], domain.integer)
        return np.union1d(self.trace.breaks[name], cuts)

    def turns(self, name: str, cuts: Floats) -> Iterator[_Runs]:
        """For the splits on a column, yield the runs of the column's cells that go one way."""
        nodes, points = self.nodes, np.append(cuts, self._domains[name].high)
        values = self.encode(self.trace.along(name, points))
        segment = np.searchsorted(self.trace.breaks[name], points)
        for feature in self.features[name]:
            splits, line = np.flatnonzero(nodes.feature == feature), values[:, feature]
            # A feature is monotone on each stretch, so a split turns at most once there.
            kind = 4 * segment + 2 * np.isnan(line) + np.isin(line, nodes.markers)
            firsts = np.flatnonzero(np.diff(kind, prepend=-1))
            lasts = np.append(firsts[1:], len(line)) - 1
            node = np.repeat(splits, len(firsts))
            low, high = np.tile(firsts, len(splits)), np.tile(lasts, len(splits))
            way = nodes.goes_left(node, line[low])
            yield node, low, way
            turning = way != nodes.goes_left(node, line[high])
            node, low, high, way = node[turning], low[turning], high[turning], way[turning]
            while (high - low > 1).any():
                middle = (low + high) // 2
                same = nodes.goes_left(node, line[middle]) == way
                low, high = np.where(same, middle, low), np.where(same, high, middle)
            yield node, high, ~way


class Boxes:
    """A forest's pieces: their `ends`, the `output` that each adds to, and its `value`.

    `cuts` has the private columns that are cut. They are the last of at least two axes.
    """

    def __init__(self, forest: Forest, cuts: dict[str, Floats]) -> None:
        nodes = self._nodes = forest.nodes
        axis_of, runs = np.full(len(nodes.feature), -1), list[_Runs]()
        self.extent = np.array([1] * (2 - len(cuts)) + [len(cuts[name]) + 1 for name in cuts])
        for axis, name in enumerate(cuts, len(self.extent) - len(cuts)):
            runs += forest.turns(name, cuts[name])
            axis_of[np.isin(nodes.feature, forest.features[name])] = axis
        fixed = np.flatnonzero((nodes.feature >= 0) & (axis_of < 0))
        # Any other split leaves the box whole, whichever way it goes.
        runs += [(fixed, np.zeros_like(fixed), np.full(len(fixed), way)) for way in (True, False)]
        table = np.hstack(runs)
        node, first, way = table = table[:, np.lexsort((table[1], table[0]))]
        # Neighbouring runs of a split that go the same way become one.
        node, first, way = table[:, (np.diff(node, prepend=-1) != 0) | (way != np.roll(way, 1))]
        is_last = (np.diff(node, append=-1) != 0) | (axis_of[node] < 0)
        stop = np.where(is_last, np.iinfo(np.intp).max, np.roll(first, -1))
        child = np.where(way, nodes.left[node], nodes.right[node])
        run_counts = np.bincount(node, minlength=len(axis_of))
        run_starts = np.cumsum(run_counts) - run_counts

        at = nodes.roots
        low = np.zeros((len(self.extent), len(at)), dtype=np.intp)
        high, ends = low + self.extent[:, None], []
        while at.size:
            is_leaf = nodes.feature[at] < 0
            ends.append((at[is_leaf], low[:, is_leaf], high[:, is_leaf]))
            run, parent = spread(run_starts[at], run_counts[at])
            axis, each = np.maximum(axis_of[at[parent]], 0), np.arange(len(run))
            low, high = low[:, parent], high[:, parent]
            low[axis, each] = np.maximum(low[axis, each], first[run])
            high[axis, each] = np.minimum(high[axis, each], stop[run])
            kept = low[axis, each] < high[axis, each]
            at, low, high = child[run][kept], low[:, kept], high[:, kept]

        leaf, low, high = (np.concatenate(column, axis=-1) for column in zip(*ends, strict=True))
        order = np.argsort(leaf, kind="stable")
        box, self.output = np.nonzero(nodes.values[leaf[order]])
        box = order[box]
        self.ends = np.ascontiguousarray(np.array([low[:, box], high[:, box]]).T)
        self.value = nodes.values[leaf[box], self.output]
        self._trees = _packed(nodes, axis_of >= 0, leaf[box])

    def reach(self, values: Floats) -> Ints:
        """Take rows down the trees. Returns a word by 64 rows and piece, with a bit per row."""
        nodes, blocks = self._nodes, -(-len(values) // WORD)
        padded = np.zeros((blocks * WORD, values.shape[1]))
        padded[: len(values)] = values
        by_feature = np.ascontiguousarray(padded.reshape(blocks, WORD, -1).transpose(0, 2, 1))
        reached = np.zeros((blocks, len(self.value)), dtype=np.uint64)
        present = _words(np.arange(blocks * WORD).reshape(blocks, WORD) < len(values))
        missing, marked = _words(np.isnan(by_feature)), _words(np.isin(by_feature, nodes.markers))
        _walk(by_feature, present, missing, marked, self._trees, reached)
        return reached


def _packed(nodes: Nodes, is_private: Bools, leaf_of_piece: Ints) -> _Trees:
    """The trees as `_walk` takes them. `leaf_of_piece` is in rising order."""
    is_leaf = nodes.feature < 0
    pieces = np.searchsorted(leaf_of_piece, np.arange(len(is_leaf) + 1))
    feature = np.where(is_leaf, _LEAF, np.where(is_private, _FORK, nodes.feature))
    children = np.where(is_leaf, [pieces[:-1], pieces[1:]], [nodes.left, nodes.right])
    fields = feature, *children, nodes.category_set, nodes.missing_left, nodes.honours_markers
    table = np.column_stack(fields).astype(np.int32)
    return nodes.roots, table, nodes.threshold, nodes.membership


def by_row(members: Sequence[Boxes], encoded: Sequence[Floats]) -> tuple[Ints, Ints]:
    """List the pieces that each row reaches, given each estimator's encoded features.

    Returns where each row starts in the list, and the list, with pieces numbered across all
    estimators.
    """
    reached = np.hstack(list(map(Boxes.reach, members, encoded)))
    starts = np.zeros(len(reached) * WORD + 1, dtype=np.int64)
    pieces = np.empty(int(np.bitwise_count(reached).sum()), dtype=np.int32)
    _list(reached, starts, pieces)
    return starts[: len(encoded[0]) + 1], pieces


def _words(flags: Bools) -> Ints:
    return np.packbits(flags, bitorder="little").view("<u8").reshape(flags.shape[:-1])


@compiled
def _walk(
    values: Floats, present: Ints, missing: Ints, marked: Ints, trees: _Trees, reached: Ints
) -> None:
    """Do what `Nodes.goes_left` does, for a word of rows at a time, and write `reached`.

    `present`, `missing` and `marked` have a bit for each row that exists, lacks a feature, or has a
    value that stands for a missing one.
    """
    roots, fields, thresholds, membership = trees
    waiting, waiting_rows = np.empty(len(fields), np.int64), np.empty(len(fields), np.uint64)
    beyond = membership.shape[1] - 1
    for block in range(len(values)):
        for root in roots:
            waiting[0], waiting_rows[0], depth = root, present[block], 1
            while depth:
                depth -= 1
                node, rows = waiting[depth], waiting_rows[depth]
                feature, first, second = fields[node, 0], fields[node, 1], fields[node, 2]
                if feature == _LEAF:
                    for piece in range(first, second):
                        reached[block, piece] = rows
                    continue
                left = right = rows
                if feature != _FORK:
                    bits, line, threshold = np.uint64(0), fields[node, 3], thresholds[node]
                    if line < 0:
                        for i in range(WORD):
                            goes = values[block, feature, i] <= threshold
                            bits |= np.uint64(goes) << np.uint64(i)
                    else:
                        for i in range(WORD):
                            value = values[block, feature, i]
                            code = int(value) if -1 < value < beyond else beyond
                            bits |= np.uint64(membership[line, code]) << np.uint64(i)
                    gaps = missing[block, feature]
                    if fields[node, 5]:
                        gaps |= marked[block, feature]
                    bits = bits | gaps if fields[node, 4] else bits & ~gaps
                    left, right = rows & bits, rows & ~bits
                waiting[depth], waiting_rows[depth] = second, right
                depth += right != 0
                waiting[depth], waiting_rows[depth] = first, left
                depth += left != 0


@intrinsic  # type: ignore[untyped-decorator]
def _lowest_bit(_: Any, word: Any) -> Any:
    """The position of a word's lowest set bit, as one machine instruction."""

    def emit(context: Any, builder: Any, __: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], context.get_constant(types.boolean, False))

    return types.uint64(word), emit


@compiled
def _list(reached: Ints, starts: Ints, pieces: Ints) -> None:
    """Count each row's set bits to fill `starts`, and then write their numbers into `pieces`."""
    one, filled = np.uint64(1), np.empty(WORD, np.int64)
    for block in range(len(reached)):
        filled[:] = 0
        for piece in range(reached.shape[1]):
            rows = reached[block, piece]
            while rows:
                filled[_lowest_bit(rows)] += 1
                rows &= rows - one
        for i in range(WORD):
            row = block * WORD + i
            starts[row + 1], filled[i] = starts[row] + filled[i], starts[row]
        for piece in range(reached.shape[1]):
            rows = reached[block, piece]
            while rows:
                i = _lowest_bit(rows)
                pieces[np.uint64(filled[i])] = piece
                filled[i] += 1
                rows &= rows - one
