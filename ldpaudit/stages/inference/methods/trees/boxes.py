"""A member's trees as boxes over the numeric private columns.

Which box a leaf covers does not depend on the row. The row's other columns decide only whether
the leaf can be reached. Boxes are ranges of cells, numbered along each column's cuts.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ldpaudit.arrays import Bools, Floats, Ints, spread
from ldpaudit.mechanisms import Numeric
from ldpaudit.models.structure import TreeEnsemble, Unreadable
from ldpaudit.stages.inference.boundaries import cell_ends, find_boundaries
from ldpaudit.stages.inference.methods.traced_model import Mismatch, TracedModel, spaced_rows
from ldpaudit.stages.inference.methods.tracing import Trace, differ
from ldpaudit.stages.inference.methods.trees.walking import Walker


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
