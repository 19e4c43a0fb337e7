"""Class probabilities from nothing but a model's `predict` and the mechanisms' definitions."""

import itertools
import math
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
from scipy import optimize, special

from ldpaudit import Auditor, Categorical, Inference

MECHANISMS = ("piecewise", "square_wave", "laplace", "gaussian", "rr", "exponential")
EPSILONS = (0.001, 1.0, 6.0, 1000.0)
CANDIDATES = list(itertools.product(MECHANISMS, EPSILONS))
STRETCHES = ("piecewise", "square_wave")
GRIDS = ("rr", "exponential")


@cache
def sigma(epsilon):
    def spare(s):
        tail = math.exp(epsilon + special.log_ndtr(-0.5 / s - epsilon * s))
        return special.ndtr(0.5 / s - epsilon * s) - tail - 1e-5

    return optimize.brentq(spare, 1e-3, 1e6, xtol=1e-14)


def below(mechanism, epsilon, t, x):
    """P[output <= x] in unit scale, before clipping."""
    if mechanism == "laplace":
        return 0.5 - 0.5 * np.sign(x - t) * np.expm1(-epsilon * np.abs(x - t))
    if mechanism == "gaussian":
        return special.ndtr((x - t) / sigma(epsilon))
    floor, start, width = stretch(mechanism, epsilon, t)
    on_stretch = np.where(x >= 1, 1, np.clip((x - start) / width, 0, 1))
    return floor * np.clip(x, 0, 1) + (1 - floor) * on_stretch


def stretch(mechanism, epsilon, t):
    """The density off the stretch, and where the stretch starts and how wide it is."""
    e = min(epsilon, 600.0)
    if mechanism == "piecewise":
        floor, width = math.exp(-e / 2), 1 / (1 + math.exp(e / 2))
    else:
        floor = -math.expm1(-epsilon) / epsilon
        width = (e - 1 + math.exp(-e)) * math.exp(-e) / math.expm1(-e) ** 2
    width = max(width, 1e-13)
    return floor, min(max(t - width / 2, 0), 1 - width), width


def bends(domain, value):
    """The outputs at which some candidate's density jumps or bends."""
    t = unit(domain, value)
    stretches = [stretch(*candidate, t) for candidate in CANDIDATES if candidate[0] in STRETCHES]
    ends = [end for _, start, width in stretches for end in (start, start + width)]
    return domain.low + domain.span * np.unique([0, t, 1, *ends]).clip(0, 1)


def grid_weights(mechanism, epsilon, t, levels):
    steps = np.arange(levels)
    if mechanism == "rr":
        return special.softmax(epsilon * (steps == round(t * (levels - 1))))
    return special.softmax(-epsilon * np.abs(steps / (levels - 1) - t))


def unit(domain, values):
    return (np.clip(values, domain.low, domain.high) - domain.low) / domain.span


def outputs(domain, value, edges):
    """Points that stand for all of a column's outputs, and their weights by candidate."""
    if isinstance(domain, Categorical):
        is_true = np.array([category == value for category in domain.categories])
        return np.array(domain.categories), np.array(
            [special.softmax(epsilon * is_true) for _, epsilon in CANDIDATES]
        )
    grid = np.linspace(domain.low, domain.high, domain.levels)
    if domain.integer:
        points, grid = np.arange(domain.low, domain.high + 1), np.rint(grid)
        edges = points[:-1] + 0.5
    else:
        edges = np.unique(np.clip(np.r_[domain.low, edges, domain.high], domain.low, domain.high))
        points = np.r_[domain.low, (edges[1:] + edges[:-1]) / 2, domain.high]
    t, weights = unit(domain, float(value)), np.zeros((len(CANDIDATES), len(points) + len(grid)))
    for line, (mechanism, epsilon) in zip(weights, CANDIDATES, strict=True):
        if mechanism in GRIDS:
            line[len(points) :] = grid_weights(mechanism, epsilon, t, len(grid))
        else:
            cdf = below(mechanism, epsilon, t, unit(domain, edges))
            line[: len(points)] = np.diff(cdf, prepend=0, append=1)
    return np.r_[points, grid], weights


def fill_for(domain):
    """Off the lattice of the models' cuts, like the test rows' own values."""
    if isinstance(domain, Categorical):
        return domain.categories[1]
    fill = domain.low + 0.371 * domain.span
    return round(fill) if domain.integer else fill


class Case:
    """A model on a few test rows. `table` has the label `y`; `predict` takes the other columns."""

    def __init__(self, model, table, private, predict=None, **keywords):
        self.table, self.private = table.reset_index(drop=True), private
        self.rows, self.predict = self.table.drop(columns="y"), predict or model.predict
        fills = {name: fill_for(d) for name, d in private.items() if self.rows[name].hasnans}
        self.private = private | {name: replace(private[name], fill=fills[name]) for name in fills}
        self.auditor = Auditor(model, self.table, label="y", private=self.private, **keywords)
        # The clean prediction sees the gaps, and the mechanisms start from the fills.
        self.clean = np.asarray(self.predict(self.rows))
        for name, fill in fills.items():
            self.rows[name] = self.rows[name].where(self.rows[name].notna(), fill)

    def on_product(self, blocks):
        """For each (row, points by column), the predictions on every combination of the points."""
        meshes = [np.meshgrid(*points.values(), indexing="ij") for _, points in blocks]
        sizes = [mesh[0].size for mesh in meshes]
        frame = self.rows.iloc[np.repeat([row for row, _ in blocks], sizes)].reset_index(drop=True)
        for axis, (name, domain) in enumerate(self.private.items()):
            dtype = self.rows[name].dtype if isinstance(domain, Categorical) else float
            kind = object if isinstance(domain, Categorical) else float
            values = np.concatenate([mesh[axis].ravel() for mesh in meshes], dtype=kind)
            frame[name] = pd.Series(values).astype(dtype)
        found = np.split(np.asarray(self.predict(frame)), np.cumsum(sizes)[:-1])
        return [flat.reshape(mesh[0].shape) for flat, mesh in zip(found, meshes, strict=True)]

    def by_cells(self, edges):
        """The chances of the clean class and of the true one, by row and candidate.

        `edges(row, name)` must hold every value at which the prediction can change.
        """
        columns = [
            {n: outputs(d, self.rows[n][row], edges(row, n)) for n, d in self.private.items()}
            for row in self.rows.index
        ]
        blocks = [
            (row, {n: o[0] for n, o in by_name.items()}) for row, by_name in enumerate(columns)
        ]
        chances = np.zeros((2, len(blocks), len(CANDIDATES)))
        for row, labels in enumerate(self.on_product(blocks)):
            first, *others = (weights for _, weights in columns[row].values())
            for kind, wanted in enumerate((self.clean[row], self.table.y[row])):
                total = np.tensordot(first, (labels == wanted) * 1.0, 1)
                for weights in others:
                    total = np.einsum("cs,cs...->c...", weights, total)
                chances[kind, row] = total
        return chances

    def by_scanning(self):
        """For one numeric column: find where the prediction changes on finer and finer grids."""
        ((name, domain),) = [p for p in self.private.items() if not isinstance(p[1], Categorical)]
        axis = list(self.private).index(name)
        others = {n: np.array(getattr(d, "categories", [])) for n, d in self.private.items()}
        spans = [(row, domain.low, domain.high) for row in self.rows.index]
        for steps in (601, 200, 200, 200):
            blocks = []
            for row, low, high in spans:
                blocks.append((row, others | {name: np.linspace(low, high, steps)}))
            spans = []
            for (row, points), labels in zip(
                blocks, self.on_product(blocks) if blocks else [], strict=True
            ):
                lines = np.moveaxis(labels, axis, 0).reshape(steps, -1)
                changes = np.flatnonzero((lines[1:] != lines[:-1]).any(axis=1))
                spans += [(row, *points[name][i : i + 2]) for i in changes]
        return self.by_cells(lambda row, _: [low for owner, low, _ in spans if owner == row])

    def _crossing(self, frame, name, halvings):
        """Where each row's prediction changes along a column, and the classes at its two ends."""
        domain = self.private[name]
        low, high = np.full(len(frame), domain.low), np.full(len(frame), domain.high)
        start, end = (self.predict(frame.assign(**{name: x})) for x in (low, high))
        for _ in range(halvings):
            middle = (low + high) / 2
            same = self.predict(frame.assign(**{name: middle})) == start
            low, high = np.where(same, middle, low), np.where(same, high, middle)
        return (low + high) / 2, start, end

    def by_slices(self):
        """For two numeric columns and a prediction that changes at most once along the second."""
        (first, outer), (second, inner) = self.private.items()
        chances = np.zeros((2, len(self.rows), len(CANDIDATES)))
        near = np.r_[0, np.geomspace(1e-10, 0.1, 80), np.linspace(0, 0.012, 120)] * outer.span
        for row in self.rows.index:
            true = np.clip(self.rows[first][row], outer.low, outer.high)
            lines = bends(inner, self.rows[second][row])
            frame = self.rows.iloc[[row] * len(lines)].assign(**{second: lines})
            edges = np.r_[self._crossing(frame, first, 36)[0], bends(outer, true)]
            edges = np.r_[edges, np.linspace(outer.low, outer.high, 2001), true - near, true + near]
            edges = np.unique(edges.clip(outer.low, outer.high))
            # The midpoint rule at two resolutions, combined so that their errors cancel.
            coarse = outputs(outer, true, edges)
            fine = outputs(outer, true, np.r_[edges, (edges[1:] + edges[:-1]) / 2])
            points, weights = np.r_[fine[0], coarse[0]], np.hstack([4 * fine[1], -coarse[1]]) / 3
            frame = self.rows.iloc[[row] * len(points)].assign(**{first: points})
            crossing, start, end = self._crossing(frame, second, 32)
            grid = np.linspace(inner.low, inner.high, inner.levels)
            (on_grid,) = self.on_product([(row, {first: points, second: grid})])
            t, cut = unit(inner, self.rows[second][row]), unit(inner, crossing)
            for kind, wanted in enumerate((self.clean[row], self.table.y[row])):
                for position, candidate in enumerate(CANDIDATES):
                    if candidate[0] in GRIDS:
                        chance = (on_grid == wanted) @ grid_weights(*candidate, t, len(grid))
                    else:
                        share = below(*candidate, t, cut)
                        chance = share * (start == wanted) + (1 - share) * (end == wanted)
                    chances[kind, row, position] = weights[position] @ chance
        return chances

    def audit(self, mechanisms=MECHANISMS, epsilons=EPSILONS, regions=False):
        return self.auditor.run(
            Inference(mechanisms=mechanisms, epsilons=epsilons, regions=regions)
        )

    def assert_exact(self, method, chances):
        utility, accuracy = chances
        assert ((utility > 0.01) & (utility < 0.99)).any(), "the private columns do not matter"
        found = {(c.mechanism, c.epsilon): c for c in self.audit(regions=True).inference}
        for position, key in enumerate(CANDIDATES):
            candidate, truth = found[key], utility[:, position]
            assert (candidate.method, candidate.method_note) == (method, None)
            assert candidate.utility.worst.basis == "exact", key
            assert abs(candidate.utility.average.value - truth.mean()) < 1e-6, key
            assert abs(candidate.utility.worst.value - truth.min()) < 1e-6, key
            assert abs(candidate.accuracy.private.value - accuracy[:, position].mean()) < 1e-6, key
            assert candidate.region_mass.average.value <= truth.mean() + 1e-6, key
        for key in (("laplace", 1.0), ("rr", 6.0)):
            truth = utility[:, CANDIDATES.index(key)]
            np.testing.assert_allclose(self.auditor.utility(*key).value, truth, rtol=0, atol=1e-6)
            assert (self.auditor.region_mass(*key).value <= truth + 1e-6).all()

    def assert_regions(self, edges=lambda row, name: [], steps=9):
        """Boxes and balls are safe, and a step past any side of a box is not."""
        regions = self.auditor.regions()
        assert regions.proved.all()
        probes = []
        for row, region in regions.iterrows():
            probes += self._probes(row, region, edges, steps)
        labels = self.on_product([(row, points) for row, points, _, _ in probes])
        for (row, _, safe, what), found in zip(probes, labels, strict=True):
            assert (found == self.clean[row]).all() == safe, (what, regions.iloc[row].to_dict())

    def _probes(self, row, region, edges, steps):
        def line(name, low, high):
            cuts = np.unique(edges(row, name))
            points = np.r_[np.linspace(low, high, steps), cuts, (cuts[1:] + cuts[:-1]) / 2]
            points = points[(low <= points) & (points <= high)]
            if self.private[name].integer:
                return np.arange(np.ceil(low), np.floor(high) + 1)
            return points

        centre, box, ball, beyond = {}, {}, {}, []
        for name, domain in self.private.items():
            true = self.rows[name][row]
            centre[name] = box[name] = ball[name] = np.array([true])
            if isinstance(domain, Categorical):
                box[name] = np.array(region[f"{name}_values"])
                beyond += [(name, [c]) for c in domain.categories if c not in box[name]]
                assert region["empty"] or true in box[name]
                continue
            true = np.clip(float(true), domain.low, domain.high)
            centre[name] = np.array([np.rint(true) if domain.integer else true])
            if region["empty"]:
                continue
            low, high = region[f"{name}_lower"], region[f"{name}_upper"]
            assert low <= centre[name][0] <= high
            reach = max(0, region.radius - 1e-12) * domain.span
            box[name] = line(name, low, high)
            within = line(name, max(true - reach, domain.low), min(true + reach, domain.high))
            ball[name] = np.r_[centre[name], within]
            step = 1 if domain.integer else 1e-6 * domain.span
            for side, way, end in ((low, -1, domain.low), (high, 1, domain.high)):
                if side != end:
                    # What blocks a side may be a single point.
                    nearest = [] if domain.integer else [np.nextafter(side, end)]
                    beyond.append((name, [*nearest, side + way * step]))
        if region["empty"]:
            return [(row, centre, False, "centre")]
        grown = [(row, box | {name: np.array(x)}, False, (name, x)) for name, x in beyond]
        return [(row, box, True, "box"), (row, ball, True, "ball"), *grown]
