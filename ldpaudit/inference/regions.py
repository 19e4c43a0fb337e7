"""Robustness regions (Zheng and Hu): per row, a radius and a box that keep the prediction.

Regions read off tables of cells that cover the whole domain.

The signed corners count, exactly, the cells of a box in which the prediction has changed.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from ldpaudit.attach.subject import Subject
from ldpaudit.inference.cells import CellTables, RowCorners, after, categories, combination_of
from ldpaudit.mechanisms import Categorical, Numeric
from ldpaudit.mechanisms.rule_set import RuleSet
from ldpaudit.numerics import Bools, Floats, Ints
from ldpaudit.schema.candidates import AverageAndWorst
from ldpaudit.schema.estimate import Estimate

SAMPLED_ROWS = 200
TOLERANCE = 0.01


@dataclass(frozen=True)
class Regions:
    """Closed boxes, in the columns' own units, for some test rows."""

    rows: Ints
    proved: bool
    radius: Floats
    """In unit scale, with categories held at the row's own; 1 where nothing changes it."""
    empty: Bools
    low: dict[str, Floats]
    high: dict[str, Floats]
    allowed: dict[str, Bools]

    @classmethod
    def whole(cls, subject: Subject, rows: Ints, *, proved: bool) -> Self:
        """Each row's box as the whole domain, to be narrowed in place."""
        n = len(rows)
        return cls(
            rows=rows,
            proved=proved,
            radius=np.ones(n),
            empty=np.zeros(n, dtype=bool),
            low={name: np.full(n, domain.low) for name, domain in subject.numeric.items()},
            high={name: np.full(n, domain.high) for name, domain in subject.numeric.items()},
            allowed={
                name: np.ones((n, len(domain.categories)), dtype=bool)
                for name, domain in subject.domains.items()
                if isinstance(domain, Categorical)
            },
        )

    @property
    def radii(self) -> Floats:
        """NaN with no numeric column, where a radius has no meaning."""
        return np.where(self.empty, 0.0, self.radius) if self.low else self.radius * np.nan

    def mass(self, subject: Subject, rule_set: RuleSet) -> Floats:
        """The probability that each randomised row stays in its box."""
        mass = np.where(self.empty, 0.0, 1.0)
        values = {name: column.values[self.rows] for name, column in subject.test.private.items()}
        for name, rule in rule_set.numeric.items():
            mass *= rule.mass(values[name], self.low[name], self.high[name])
        for name, response in rule_set.categorical.items():
            inside = (response.probabilities(values[name]) * self.allowed[name]).sum(axis=1)
            mass *= np.minimum(inside, 1.0)
        return mass

    def mass_summary(self, subject: Subject, rule_set: RuleSet) -> AverageAndWorst:
        mass = self.mass(subject, rule_set)
        estimate = Estimate.exact if self.proved and not subject.copies else Estimate.approximate
        average = np.clip(np.average(mass, weights=subject.weights[self.rows]), 0, 1)
        return AverageAndWorst(average=estimate(float(average)), worst=estimate(mass.min()))

    def to_frame(self, subject: Subject) -> pd.DataFrame:
        table: dict[str, object] = {
            "radius": self.radii,
            "proved": self.proved,
            "empty": self.empty,
        }
        for name, domain in subject.domains.items():
            if isinstance(domain, Categorical):
                table[f"{name}_values"] = [
                    tuple(domain.categories[i] for i in np.flatnonzero(allowed))
                    for allowed in self.allowed[name] & ~self.empty[:, None]
                ]
            else:
                table[f"{name}_lower"] = np.where(self.empty, np.nan, self.low[name])
                table[f"{name}_upper"] = np.where(self.empty, np.nan, self.high[name])
        return pd.DataFrame(table, index=subject.index[self.rows])


Box = Sequence[Bools]
"""For each axis, the cells that are inside, by row."""


def prove_regions(tables: CellTables, subject: Subject, regions: Regions) -> None:
    """Narrow the tables' rows in `regions`, which holds every test row."""
    regions.empty[tables.rows] = tables.background[tables.table_of] != subject.clean[tables.rows]
    for corners in tables.by_row(subject, tables.table_of):
        _prove_rows(corners, tables.rows[corners.positions], subject, regions)


class _Changes:
    """The cells whose class is not their row's clean one."""

    def __init__(self, corners: RowCorners, clean: Ints) -> None:
        self._corners, self._in_background = corners, corners.background != clean
        # Where the background has changed, so has all but what the clean class's corners hold.
        is_clean = corners.label == corners.each(clean)
        factor = corners.each(~self._in_background).view(np.int8) - is_clean
        self._sign = (corners.sign * factor).astype(float)
        self._product, self._factor = np.empty((2, len(factor)))
        self._flat = [corners.flat(axis) for axis in range(len(corners.sizes))]

    def _counts(self, box: Box, without: int | None = None) -> tuple[Floats, Floats]:
        """The changed cells that each corner adds, and those of each row's background."""
        by_corner, by_row = self._sign, self._in_background.astype(float)
        for axis, inside in enumerate(box):
            if axis != without and inside.shape[1] > 1:
                up_to = inside.cumsum(axis=1, dtype=float)
                up_to.take(self._flat[axis], out=self._factor, mode="clip")
                by_corner = np.multiply(by_corner, self._factor, out=self._product)
                by_row *= up_to[:, -1]
        return by_corner, by_row

    def any_in(self, box: Box) -> Bools:
        by_corner, by_row = self._counts(box)
        return self._corners.total(by_corner) + by_row > 0

    def along(self, axis: int, box: Box) -> Bools:
        """By row and cell of one axis, whether the box, moved there, would hold a change."""
        by_corner, by_row = self._counts(box, without=axis)
        steps = np.bincount(self._flat[axis], by_corner, box[axis].size).reshape(box[axis].shape)
        return steps[:, ::-1].cumsum(axis=1)[:, ::-1] + by_row[:, None] > 0


def _prove_rows(corners: RowCorners, rows: Ints, subject: Subject, regions: Regions) -> None:
    values = {name: column.values[rows] for name, column in subject.test.private.items()}
    changes = _Changes(corners, subject.clean[rows])
    own, distances = [combination_of(subject, values, len(rows))], []
    for name, cuts in corners.cuts.items():
        cell, distance = _distances(values[name], cuts, subject.numeric[name])
        own.append(cell)
        distances.append(distance)
    box = [np.arange(size) == cell[:, None] for size, cell in zip(corners.sizes, own, strict=True)]
    regions.empty[rows] = empty = changes.any_in(box)
    radius = _radius(changes, box[0], distances)
    for inside, distance in zip(box[1:], distances, strict=True):
        inside |= distance < radius[:, None]
    kept = rows[~empty]
    regions.radius[kept] = np.minimum(radius[~empty], 1.0)

    # A side that is blocked stays blocked as the box grows, so one pass makes it maximal.
    if sizes := categories(subject):
        blocked = changes.along(0, box).reshape(len(rows), *sizes.values())
        inside = box[0].reshape(blocked.shape)
        for axis, name in enumerate(sizes, 1):
            others = tuple(other for other in range(1, blocked.ndim) if other != axis)
            rest = inside.any(axis=axis, keepdims=True)
            allowed = ~(blocked & rest).any(axis=others, keepdims=True)
            inside = rest & allowed
            regions.allowed[name][kept] = allowed.reshape(len(rows), -1)[~empty]
        box[0] = inside.reshape(len(rows), -1)
    for axis, (name, cuts) in enumerate(corners.cuts.items(), 1):
        blocked, cells, domain = (
            changes.along(axis, box),
            np.arange(cuts.shape[1] + 1),
            subject.numeric[name],
        )
        first = np.where(blocked & (cells < own[axis][:, None]), cells + 1, 0).max(axis=1)
        last = np.where(blocked & (cells > own[axis][:, None]), cells - 1, cells[-1]).min(axis=1)
        box[axis] = (first[:, None] <= cells) & (cells <= last[:, None])
        (below,), (above,) = (
            np.nonzero(~empty & (first > 0)),
            np.nonzero(~empty & (last < cells[-1])),
        )
        regions.low[name][rows[below]] = after(cuts[below, first[below] - 1], domain)
        regions.high[name][rows[above]] = cuts[above, last[above]]


def _radius(changes: _Changes, combination: Bools, distances: Sequence[Floats]) -> Floats:
    """The distance of the nearest change, by bisection over those of the cells; else inf."""
    each = np.arange(len(combination))
    steps = np.sort(np.hstack([*distances, np.full((len(each), 1), np.inf)]), axis=1)
    low, high = np.zeros_like(each), np.isfinite(steps).sum(axis=1)
    while (low < high).any():
        middle = (low + high) // 2
        reach = steps[each, middle, None]
        hit = changes.any_in([combination, *(distance <= reach for distance in distances)])
        low, high = np.where(hit, low, np.minimum(middle + 1, high)), np.where(hit, middle, high)
    return steps[each, high]


def _distances(values: Floats, cuts: Floats, domain: Numeric) -> tuple[Ints, Floats]:
    """Each value's cell, and how far it can move, in unit scale, and keep out of each cell."""
    values = np.clip(values, domain.low, domain.high)[:, None]
    is_below = cuts < (np.rint(values) if domain.integer else values)
    gaps = np.zeros((len(cuts), cuts.shape[1] + 1))
    gaps[:, :-1] = np.where(is_below, values - after(cuts, domain), 0.0)
    gaps[:, 1:] += np.where(is_below, 0.0, cuts - values)
    return is_below.sum(axis=1), np.maximum(gaps, 0.0) / domain.span
