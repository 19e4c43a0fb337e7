"""Which pieces a row can reach when its numeric private values may be anything.

Rows go down the trees 64 at a time, as the bits of a word.

A member's trees as boxes over the numeric private columns.

Which box a leaf covers does not depend on the row. The row's other columns decide only whether
the leaf can be reached. Boxes are ranges of cells, numbered along each column's cuts.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from ldpaudit.inference.cells import cell_ends, find_boundaries
from ldpaudit.inference.compiling import compiled
from ldpaudit.inference.tracing import Mismatch, Trace, TracedModel, differ, spaced_rows
from ldpaudit.mechanisms import Numeric
from ldpaudit.models.structure import Nodes, TreeEnsemble, Unreadable
from ldpaudit.numerics import Bools, Floats, Ints, spread

WORD = 64
_LEAF, _FORK = -1, -2


class Walker:
    def __init__(self, nodes: Nodes, is_private: Bools, leaf_of_piece: Ints) -> None:
        """`leaf_of_piece` is in rising order."""
        self._nodes, self._pieces = nodes, len(leaf_of_piece)
        is_leaf = nodes.feature < 0
        pieces = np.searchsorted(leaf_of_piece, np.arange(len(is_leaf) + 1))
        fields = [
            np.where(is_leaf, _LEAF, np.where(is_private, _FORK, nodes.feature)),
            np.where(is_leaf, pieces[:-1], nodes.left),
            np.where(is_leaf, pieces[1:], nodes.right),
            nodes.category_set,
            nodes.missing_left,
            nodes.honours_markers,
        ]
        self._fields = np.ascontiguousarray(np.array(fields, dtype=np.int32).T)

    def reach(self, values: Floats) -> Ints:
        """For rows of encoded features: by block of rows and piece, a bit for each row."""
        nodes, blocks = self._nodes, -(-len(values) // WORD)
        padded = np.zeros((blocks * WORD, values.shape[1]))
        padded[: len(values)] = values
        by_feature = np.ascontiguousarray(padded.reshape(blocks, WORD, -1).transpose(0, 2, 1))
        reached = np.zeros((blocks, self._pieces), dtype=np.uint64)
        _walk(
            by_feature,
            _words(np.arange(blocks * WORD).reshape(blocks, WORD) < len(values)),
            _words(np.isnan(by_feature)),
            _words(np.isin(by_feature, nodes.markers)),
            nodes.roots,
            self._fields,
            nodes.threshold,
            nodes.membership if nodes.sets else np.zeros((0, 0), dtype=bool),
            np.empty(len(self._fields), dtype=np.int64),
            np.empty(len(self._fields), dtype=np.uint64),
            reached,
        )
        return reached


def by_row(members: Sequence[Ints], rows: int) -> tuple[Ints, Ints]:
    """From each member's bits: where each row's pieces start, and their numbers among all."""
    reached = np.hstack(members)
    starts = np.zeros(len(reached) * WORD + 1, dtype=np.int64)
    pieces = np.empty(int(np.bitwise_count(reached).sum()), dtype=np.int32)
    _list(reached, starts, pieces, np.empty(WORD, dtype=np.int64))
    return starts[: rows + 1], pieces


def _words(flags: Bools) -> Ints:
    return np.packbits(flags, bitorder="little").view("<u8").reshape(flags.shape[:-1])


@compiled
def _walk(
    values: Floats,
    present: Ints,
    missing: Ints,
    marked: Ints,
    roots: Ints,
    fields: Ints,
    thresholds: Floats,
    membership: Bools,
    waiting: Ints,
    waiting_rows: Ints,
    reached: Ints,
) -> None:
    """`Nodes.goes_left`, for a word of rows. A split on a private column sends them both ways."""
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
    def emit(context: Any, builder: Any, __: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], context.get_constant(types.boolean, False))

    return types.uint64(word), emit


@compiled
def _list(reached: Ints, starts: Ints, pieces: Ints, filled: Ints) -> None:
    one = np.uint64(1)
    for block in range(len(reached)):
        for i in range(WORD):
            filled[i] = 0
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


class Forest:
    """One member's trees, and which of their splits concern which private column."""

    def __init__(self, trace: Trace, traced: TracedModel) -> None:
        scorer = trace.member.scorer
        assert isinstance(scorer, TreeEnsemble)
        if trace.mixed:
            raise Unreadable("a step mixes the private columns before the trees")
        self.trace, self.scorer = trace, scorer
        feature = scorer.nodes.feature
        self._used = np.union1d(feature[feature >= 0], [0])
        self.nodes = replace(
            scorer.nodes, feature=np.where(feature < 0, -1, np.searchsorted(self._used, feature))
        )
        self.features = {
            name: np.flatnonzero(differ(ends, ends[0, 0]).any(axis=(0, 1)))
            for name, ends in trace.at_segment_ends(self.encode).items()
        }
        self._refuse_numbers_as_categories(traced)
        self.largest_sum = np.maximum.reduceat(
            np.abs(self.nodes.values).max(axis=1), self.nodes.roots
        ).sum()
        self.tolerance = (1e-6 if scorer.single_precision else 1e-10) * (1 + self.largest_sum)
        self.steps = 0.0
        """The splits that a prediction passes, on average."""
        self.start = self._starting_scores(trace.prepared(spaced_rows(traced.subject), {}))
        if scorer.single_precision and not traced.structure.plain and (cut := traced.cut):
            # A threshold reads single-precision probabilities, which are coarse near 0 and 1.
            self.tolerance += 2e-7 * np.exp(min(abs(cut.score), 17.0))

    def encode(self, prepared: Any) -> Floats:
        return self.scorer.encode(prepared, self._used)

    def _refuse_numbers_as_categories(self, traced: TracedModel) -> None:
        # An encoder inside the model turns unknown numbers into NaN, hence the test rows' own.
        split = np.unique(self.nodes.feature[self.nodes.category_set >= 0])
        for name, domain in traced.subject.numeric.items() if split.size else []:
            own = traced.subject.test.private[name].values
            points = np.append(np.unique(own[np.isfinite(own)])[:256], [domain.low, domain.high])
            values = self.encode(self.trace.along(name, points))[:, split]
            if differ(values, values[0]).any():
                raise Unreadable(f"the model splits the numeric column {name} as categories")

    def _starting_scores(self, prepared: Any) -> Floats:
        """What the library adds to the leaves. That it is the same for all rows is a check."""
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

    def cuts(self, name: str, domain: Numeric) -> Floats:
        """The last value before each point at which a split on the column changes its answer."""
        nodes, features = self.nodes, self.features[name]
        if not features.size:
            return np.empty(0)
        thresholds = [np.unique(nodes.threshold[nodes.feature == f]) for f in features]

        def sides(_: Ints, points: Floats) -> Floats:
            values = self.encode(self.trace.along(name, points))[:, features]
            ranks = np.column_stack(
                [np.searchsorted(t, v) for t, v in zip(thresholds, values.T, strict=True)]
            )
            for marker in nodes.markers:
                ranks = ranks + (values >= marker) + (values > marker)
            return np.where(np.isnan(values), -9, ranks)

        breaks = self.trace.breaks[name]
        _, cuts = find_boundaries(sides, *cell_ends(breaks, domain), integer=domain.integer)
        return np.union1d(breaks, cuts)

    def turns(self, name: str, cuts: Floats, domain: Numeric) -> tuple[Ints, Ints, Bools]:
        """For a column's splits, each run of cells that goes one way: node, first cell, way."""
        nodes, points = self.nodes, cell_ends(cuts, domain)[1]
        values = self.encode(self.trace.along(name, points))
        segment = np.searchsorted(self.trace.breaks[name], points)
        found = [(np.empty(0, np.intp), np.empty(0, np.intp), np.empty(0, bool))]
        for feature in self.features[name]:
            splits, line = np.flatnonzero(nodes.feature == feature), values[:, feature]
            # A feature is monotone on each stretch, so a split turns at most once there.
            kind = 4 * segment + 2 * np.isnan(line) + np.isin(line, nodes.markers)
            firsts = np.flatnonzero(np.diff(kind, prepend=-1))
            lasts = np.append(firsts[1:], len(line)) - 1
            node = np.repeat(splits, len(firsts))
            low, high = np.tile(firsts, len(splits)), np.tile(lasts, len(splits))
            way = nodes.goes_left(node, line[low])
            found.append((node, low, way))
            turning = way != nodes.goes_left(node, line[high])
            node, low, high, way = node[turning], low[turning], high[turning], way[turning]
            while (high - low > 1).any():
                middle = (low + high) // 2
                same = nodes.goes_left(node, line[middle]) == way
                low, high = np.where(same, middle, low), np.where(same, high, middle)
            found.append((node, high, ~way))
        node, first, way = (np.concatenate(column) for column in zip(*found, strict=True))
        order = np.lexsort((first, node))
        node, first, way = node[order], first[order], way[order]
        new = (np.diff(node, prepend=-1) != 0) | np.append(True, way[1:] != way[:-1])[: len(way)]
        return node[new], first[new], way[new]


@dataclass(frozen=True)
class Pieces:
    """Boxes that each add a fixed-point value to one layer of scores."""

    ends: Ints
    """By piece and axis, the first cell and the one after the last."""
    layer: Ints
    value: Ints


class Boxes:
    """A forest's pieces.

    `cuts` has the private columns that are cut. They are the last of at least two axes.
    """

    def __init__(
        self, forest: Forest, cuts: Mapping[str, Floats], domains: Mapping[str, Numeric]
    ) -> None:
        nodes = forest.nodes
        size = len(nodes.feature)
        axis_of = np.full(size, -1)
        runs: list[tuple[Ints, Ints, Bools]] = [
            (np.empty(0, np.intp), np.empty(0, np.intp), np.empty(0, bool))
        ]
        self.extent = np.array([1] * (2 - len(cuts)) + [len(own) + 1 for own in cuts.values()])
        for axis, name in enumerate(cuts, len(self.extent) - len(cuts)):
            runs.append(forest.turns(name, cuts[name], domains[name]))
            axis_of[runs[-1][0]] = axis
        fixed = np.flatnonzero((nodes.feature >= 0) & (axis_of < 0))
        # Any other split leaves the box whole, whichever way it goes.
        runs += [(fixed, np.zeros_like(fixed), np.full(len(fixed), way)) for way in (True, False)]
        node, first, way = (np.concatenate(column) for column in zip(*runs, strict=True))
        order = np.argsort(node, kind="stable")
        node, first, way = node[order], first[order], way[order]
        is_last = np.append(node[1:] != node[:-1], True)[: len(node)] | (axis_of[node] < 0)
        stop = np.where(is_last, np.iinfo(np.intp).max, np.roll(first, -1))
        child = np.where(way, nodes.left[node], nodes.right[node])
        run_counts = np.bincount(node, minlength=size)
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
        self.walker = Walker(nodes, axis_of >= 0, leaf[box])
