"""Robustness regions (Zheng and Hu): for each row, a radius and a box that keep its prediction.

The radius comes first: how far all numeric private values can move at once. The box is grown from
there, by categories and then one side at a time.

A region is empty where clipping or rounding alone changes the prediction, and it stops short of any
band in which the model's rounding decides. With no numeric private column there is no radius. An
`integer` column's region covers its whole numbers.

A region's mass is the chance that the randomised row stays in its box. It is a product of
one-column probabilities, so it costs next to nothing at any ε. For Laplace noise at ε = 2 and a
radius of 0.3 it is 1 − e^(−0.6) = 0.4512. That of a proved region is a lower bound on the utility.

There are two ways to prove a region here. Where neither applies, `sampling` estimates one.

- `prove_regions` is for models, such as trees, whose thresholds (cuts) divide the private columns
  into a grid of cells with one class each. It counts, exactly, the cells of a box that are
  *changed*: their class is not the row's clean prediction, the one without noise. `cells` explains
  how a grid is stored, as a background class and the signed corners of the other classes.
- `GrowingBoxes` is for linear models and networks, which can test any one box. It grows the boxes
  by bisection.

`decision_surface` computes the report's picture of a region, around a typical row. That row is made
up from medians and commonest values, so that the picture shows no real person.

Radii and distances are in unit scale, which means as a share of each column's range.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from pandas.api.types import is_any_real_numeric_dtype

from ldpaudit.attach.subject import Subject
from ldpaudit.data.columns import value_codes
from ldpaudit.domains import Categorical, Domain, Numeric
from ldpaudit.errors import InputError
from ldpaudit.inference import cells
from ldpaudit.inference.cells import CellTables, Combinations, RowCorners, after, private_values
from ldpaudit.mechanisms.rule_set import RuleSet
from ldpaudit.numerics import Array, Bools, Floats, Ints
from ldpaudit.schema.estimate import AverageAndWorst, Estimate
from ldpaudit.schema.result import Surface, SurfaceAxis

SAMPLED_ROWS = 200
"""How many test rows get a region by default, where regions have to be sampled."""
TOLERANCE = 0.01
"""The share of a sampled region's volume that may change the prediction."""


class Regions:
    """Closed boxes, in the columns' own units, for some test rows.

    Attributes
    ----------
    proved
        Whether every point of each box is known to keep the prediction, and not only a sample.
    radius
        In unit scale, with categories held at the row's own; 1 where nothing changes it.
    empty
        Whether clipping or rounding alone changes the prediction.
    low, high
        For each numeric column, the boxes' sides.
    allowed
        For each categorical column, by row and category, whether it is in the box.
    """

    def __init__(self, subject: Subject, sampled: Ints | None = None) -> None:
        """Start each box as the whole domain: to be proved for all rows, or `sampled` for some."""
        self.proved = sampled is None
        self.rows = np.arange(len(subject.test)) if sampled is None else sampled
        n, categories = len(self.rows), Combinations(subject).categories
        self.radius, self.empty = np.ones(n), np.zeros(n, dtype=bool)
        self.low = {name: np.full(n, domain.low) for name, domain in subject.numeric.items()}
        self.high = {name: np.full(n, domain.high) for name, domain in subject.numeric.items()}
        self.allowed = {name: np.ones((n, size), dtype=bool) for name, size in categories.items()}

    def grow(self, rows: Ints, combinations: Combinations, inside: Bools, failing: Bools) -> Bools:
        """Add to some rows' boxes every category that brings in no `failing` combination.

        `inside`, `failing` and the result mark combinations by row.
        """
        box, failing = (each.reshape(-1, *combinations.shape) for each in (inside, failing))
        for axis, name in enumerate(combinations.categories, 1):
            others = tuple(other for other in range(1, box.ndim) if other != axis)
            rest = box.any(axis=axis, keepdims=True)
            box = box | (rest & ~(failing & rest).any(axis=others, keepdims=True))
            self.allowed[name][rows] = box.any(axis=others)
        return box.reshape(inside.shape)

    @property
    def radii(self) -> Floats:
        """The radii as they are reported: 0 for an empty region, and NaN with no numeric column."""
        return np.where(self.empty, 0.0, self.radius) if self.low else self.radius * np.nan

    def mass(self, subject: Subject, rule_set: RuleSet) -> Floats:
        """The probability that each randomised row stays in its box."""
        mass, values = np.where(self.empty, 0.0, 1.0), private_values(subject, self.rows)
        for name, rule in rule_set.numeric.items():
            low, high, domain = self.low[name], self.high[name], subject.numeric[name]
            if (cut := np.flatnonzero((low > domain.low) | (high < domain.high))).size:
                mass[cut] *= rule.mass(values[name][cut], low[cut], high[cut])
        for name, response in rule_set.categorical.items():
            inside = (response.probabilities(values[name]) * self.allowed[name]).sum(axis=1)
            mass *= np.minimum(inside, 1.0)
        return mass

    def mass_summary(self, subject: Subject, rule_set: RuleSet) -> AverageAndWorst:
        """Return the weighted average of the rows' masses, and the least one.

        They are marked approximate if the regions were sampled, or if the subject has `copies`:
        rows with signed weights, which correct for a column that was collected with noise.
        """
        mass = self.mass(subject, rule_set)
        estimate = Estimate.exact if self.proved and not subject.copies else Estimate.approximate
        average = np.clip(np.average(mass, weights=subject.weights[self.rows]), 0, 1)
        return AverageAndWorst(average=estimate(float(average)), worst=estimate(mass.min()))

    def to_frame(self, subject: Subject) -> pd.DataFrame:
        """The table that `Auditor.regions` returns."""
        table = {"radius": self.radii, "proved": self.proved, "empty": self.empty}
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
"""One box per row on a grid: for each axis, a mask by row and cell of what is inside.

Axis 0 lists the combinations of categories. Each further axis is a numeric column with cuts.
"""


def prove_regions(tables: CellTables, subject: Subject, regions: Regions) -> None:
    """Narrow the regions of the tables' rows to boxes that keep their predictions.

    No side of such a box can move further out, though a box of another shape may be larger.
    `regions` holds every test row, starts with the whole domain, and is changed in place.
    """
    # This settles the rows whose whole grid is one class. `_prove_rows` overwrites the others.
    regions.empty[tables.rows] = tables.background[tables.table_of] != subject.clean[tables.rows]
    for corners in tables.by_row(subject):
        _prove_rows(corners, subject, regions)


class _Changes:
    """Counts the cells of a box whose class is not their row's clean prediction.

    Each corner stands for the block of cells from the grid's first cell up to that corner, and the
    signed sum of a class's blocks is that class's cells. So the count is a signed sum of how many
    cells each block shares with the box, and no cell is visited.

    It counts in 32 bits, for speed. A term may wrap around, but the totals fit and so come out
    right.
    """

    def __init__(self, corners: RowCorners, clean: Ints) -> None:
        self._corners, self._background_changed = corners, corners.background != clean
        # If the background is the clean class, every corner adds changed cells (weight 1).
        # Otherwise the whole box counts as changed, less the clean class's cells (weight -1).
        is_clean = corners.label == corners.each(clean)
        weight = corners.each(~self._background_changed).view(np.int8) - is_clean
        self._sign = (corners.sign * weight).astype(np.int32)
        # Two buffers, which every call of `_counts` overwrites.
        self._product, self._factor = np.empty((2, len(weight)), dtype=np.int32)
        self._flat = [corners.flat(axis) for axis in range(len(corners.sizes))]

    def _counts(self, box: Box, without: int | None = None) -> tuple[Ints, Ints]:
        """Return the terms that sum to the box's changed cells: one per corner, and one per row.

        A row's term is the box's size if its background is changed, and otherwise 0. The axis
        `without` is left out of both.
        """
        by_corner, by_row = self._sign, self._background_changed.astype(np.int32)
        for axis, inside in enumerate(box):
            if axis != without and inside.shape[1] > 1:
                up_to = inside.cumsum(axis=1, dtype=np.int32)
                up_to.take(self._flat[axis], out=self._factor, mode="clip")
                by_corner = np.multiply(by_corner, self._factor, out=self._product)
                by_row *= up_to[:, -1]
        return by_corner, by_row

    def any_in(self, box: Box) -> Bools:
        """For each row, whether its box holds a changed cell."""
        by_corner, by_row = self._counts(box)
        return self._corners.total(by_corner) + by_row > 0

    def along(self, axis: int, box: Box) -> Bools:
        """Find the cells of one axis that the box cannot grow into, by row and cell.

        Such a cell holds a change somewhere within the box's extent on the other axes.
        """
        by_corner, by_row = self._counts(box, without=axis)
        by_cell = np.bincount(self._flat[axis], by_corner, box[axis].size).reshape(box[axis].shape)
        # A corner counts for its cell and all before it, so the sum runs from the far end.
        changed = by_cell.astype(np.int64)[:, ::-1].cumsum(axis=1, dtype=np.int32)[:, ::-1]
        return changed + by_row[:, None] > 0


def _prove_rows(corners: RowCorners, subject: Subject, regions: Regions) -> None:
    """Find the radius and the box of a batch of rows, and write them into `regions`.

    A box starts as `home`, the cell that holds the row itself. It grows to the radius, then by
    categories, and then along each numeric column.
    """
    rows, combinations = corners.rows, Combinations(subject)
    values, changes = private_values(subject, rows), _Changes(corners, subject.clean[rows])
    home, distances = [combinations.numbers(values, len(rows))], []
    for name, cuts in corners.cuts.items():
        cell, distance = _distances(values[name], cuts, subject.numeric[name])
        home.append(cell)
        distances.append(distance)
    box = [np.arange(size) == cell[:, None] for size, cell in zip(corners.sizes, home, strict=True)]
    regions.empty[rows] = empty = changes.any_in(box)
    radius = _radius(changes, box[0], distances)
    for inside, distance in zip(box[1:], distances, strict=True):
        inside |= distance < radius[:, None]
    regions.radius[rows[~empty]] = np.minimum(radius[~empty], 1.0)

    # A side that is blocked stays blocked as the box grows, so one pass makes it maximal.
    if combinations.categories:
        box[0] = regions.grow(rows, combinations, box[0], changes.along(0, box))
    for axis, (name, cuts) in enumerate(corners.cuts.items(), 1):
        blocked, cell = changes.along(axis, box), np.arange(cuts.shape[1] + 1)
        first = np.where(blocked & (cell < home[axis][:, None]), cell + 1, 0).max(axis=1)
        last = np.where(blocked & (cell > home[axis][:, None]), cell - 1, cell[-1]).min(axis=1)
        box[axis] = (first[:, None] <= cell) & (cell <= last[:, None])
        below, above = ~empty & (first > 0), ~empty & (last < cell[-1])
        regions.low[name][rows[below]] = after(cuts[below, first[below] - 1], subject.numeric[name])
        regions.high[name][rows[above]] = cuts[above, last[above]]


def _radius(changes: _Changes, combination: Bools, distances: Sequence[Floats]) -> Floats:
    """Find how far all numeric values can move at once before they reach a changed cell.

    It bisects over the cells' distances, with the categories held at `combination`. A row with no
    changed cell in reach gets inf.
    """
    rows = np.arange(len(combination))
    radii = np.sort(np.hstack([*distances, np.full((len(rows), 1), np.inf)]), axis=1)
    low, high = np.zeros_like(rows), np.isfinite(radii).sum(axis=1)
    while (low < high).any():
        middle = (low + high) // 2
        reach = radii[rows, middle, None]
        hit = changes.any_in([combination, *(distance <= reach for distance in distances)])
        low, high = np.where(hit, low, np.minimum(middle + 1, high)), np.where(hit, middle, high)
    return radii[rows, high]


def _distances(values: Floats, cuts: Floats, domain: Numeric) -> tuple[Ints, Floats]:
    """Return each value's cell, and its distance in unit scale to every cell of the column."""
    values = np.clip(values, domain.low, domain.high)[:, None]
    is_below = cuts < (np.rint(values) if domain.integer else values)
    gaps = np.zeros((len(cuts), cuts.shape[1] + 1))
    gaps[:, :-1] = np.where(is_below, values - after(cuts, domain), 0.0)
    gaps[:, 1:] += np.where(is_below, 0.0, cuts - values)
    return is_below.sum(axis=1), np.maximum(gaps, 0.0) / domain.span


_Test = Callable[[Ints, Floats], Bools]


def _farthest(safe: Floats, end: float, passes: _Test, halvings: int) -> Floats:
    """For each row, bisect from `safe` toward `end` for the last value that passes a test.

    `passes` gets the positions of some rows and a value for each. Where nothing passes, the
    result is `safe` itself. Here and below, `live` holds the positions of the rows being tested.
    """
    live, last = np.flatnonzero(safe != end), np.full(len(safe), end)
    live = live[~passes(live, last[live])]
    # Many cannot move at all, as the radius has already taken a side up to the boundary.
    last[live] = safe[live]
    live = live[passes(live, safe[live] + (end - safe[live]) / 2**halvings)]
    near, far = safe[live], np.full(len(live), end)
    for _ in range(halvings if live.size else 0):
        middle = (near + far) / 2
        passed = passes(live, middle)
        near, far = np.where(passed, middle, near), np.where(passed, far, middle)
    last[live] = near
    return last


class GrowingBoxes:
    """The boxes of some test rows, for a method that grows them by testing one box after another.

    A subclass supplies the test. It calls `grow_ball`, then `grow_categories`, then `grow_column`
    for each column, and ends with `finish`. What it finds is written into `regions`.

    `names` are the numeric private columns to grow along; the others keep their whole range.
    `sides` is by end (low, high), row and column of `names`, in the columns' own units. `inside`
    says which `combinations` have their categories in each row's box. `codes` gives each column's
    category or bin in every combination.
    """

    def __init__(
        self, regions: Regions, rows: Ints, names: list[str], combinations: Combinations
    ) -> None:
        self.rows, self._names, self._combinations = rows, names, combinations
        self._regions, subject = regions, combinations.subject
        values, self.domains = private_values(subject, rows), [subject.numeric[n] for n in names]
        # The radius is measured from the clipped value, the centre. The box starts at the output
        # that no noise would give, which in an integer column is the centre rounded.
        centres = {n: np.clip(values[n], d.low, d.high) for n, d in subject.numeric.items()}
        starts = {n: np.rint(v) if subject.numeric[n].integer else v for n, v in centres.items()}
        regions.empty[rows] = subject.predict(rows, starts) != subject.clean[rows]
        self._centre = np.reshape([centres[name] for name in names], (-1, len(rows))).T
        self._integer = np.array([domain.integer for domain in self.domains], dtype=bool)
        self._start = np.where(self._integer, np.rint(self._centre), self._centre)
        self.codes = combinations.codes(np.arange(combinations.count))
        self.inside = np.ones((len(rows), combinations.count), dtype=bool)
        for name, size in combinations.categories.items():
            self.inside &= values[name][:, None] == self.codes[name]
            regions.allowed[name][rows] = values[name][:, None] == np.arange(size)

    def outputs(self, sides: Floats) -> Floats:
        """Round the sides of `integer` columns inward, to values that a mechanism can output."""
        if not self._integer.any():
            return sides
        return np.where(self._integer, [np.ceil(sides[0]), np.floor(sides[1])], sides)

    def _ball(self, live: Ints, radius: Floats) -> Floats:
        """Return the sides of the L∞ ball (a cube) around some rows, clipped to the domains."""
        low, high = np.reshape([[d.low, d.high] for d in self.domains], (-1, 2)).T
        centre, start, reach = self._centre[live], self._start[live], radius[:, None] * (high - low)
        return np.array([np.clip(centre - reach, low, start), np.clip(centre + reach, start, high)])

    def grow_ball(self, passes: _Test, halvings: int) -> None:
        """Find each radius, and start the box there. `passes` tests some rows with their sides."""
        none = np.zeros(len(self.rows))
        radius = _farthest(none, 1.0, lambda live, r: passes(live, self._ball(live, r)), halvings)
        self._regions.radius[self.rows] = radius
        self.sides = self.outputs(self._ball(np.arange(len(self.rows)), radius))

    def grow_categories(self, failing: Bools) -> None:
        """Add every category that can be added. `failing` is by row and combination."""
        self.inside = self._regions.grow(self.rows, self._combinations, self.inside, failing)

    def grow_column(self, column: int, passes: Callable[..., Bools], halvings: int) -> None:
        """Push out both sides of a column. `passes` tests some rows with their two sides on it."""
        domain, (low, high) = self.domains[column], self.sides[:, :, column]
        # An integer column's sides are rounded inward.
        up, down = (np.ceil, np.floor) if domain.integer else (np.positive, np.positive)
        low[:] = up(_farthest(low, domain.low, lambda i, x: passes(i, up(x), high[i]), halvings))
        end = _farthest(high, domain.high, lambda i, x: passes(i, low[i], down(x)), halvings)
        high[:] = down(end)

    def finish(self) -> None:
        """Write the boxes' sides into the regions."""
        for name, low, high in zip(self._names, self.sides[0].T, self.sides[1].T, strict=True):
            self._regions.low[name][self.rows], self._regions.high[name][self.rows] = low, high


_PIXELS = 48
_MOST_CATEGORIES = 24
_FEWEST_ROWS = 30
_FIRST = np.zeros(1, dtype=np.intp)


def decision_surface(subject: Subject) -> Surface | None:
    """The predicted classes over the first two private columns, numeric ones first.

    A picture with a boundary in it is preferred: the typical row of the whole test set is tried,
    and then that of each predicted class. Returns None where no picture can be made.
    """
    sizes = Combinations(subject).categories
    names = [*subject.numeric, *(name for name in sizes if sizes[name] <= _MOST_CATEGORIES)][:2]
    first = None
    for rows in _row_sets(subject) if names and not subject.layout.wide else ():
        try:
            surface = _surface(_typical(subject, rows, names))
        except InputError:  # A model may refuse a combination of values that nobody has.
            continue
        if np.ptp(surface.classes):
            return surface
        first = first or surface
    return first


def _row_sets(subject: Subject) -> Iterator[Ints]:
    """Yield the sets of rows to take a typical row from. A small set would reveal too much."""
    by_class = [np.flatnonzero(subject.clean == label) for label in np.unique(subject.clean)[:4]]
    for rows in (np.arange(len(subject.test)), *by_class):
        people = rows if subject.persons is None else np.unique(subject.persons[rows])
        if len(people) >= _FEWEST_ROWS:
            yield rows


def _middle(column: pd.Series) -> int:
    """The position of the median, or of the commonest value."""
    if is_any_real_numeric_dtype(column):
        present = np.flatnonzero(column.notna())
        numbers, half = column.to_numpy(float, na_value=np.nan)[present], len(present) // 2
        return int(present[np.argpartition(numbers, half)[half]]) if len(present) else 0
    codes = value_codes(column)
    return int(np.argmax(codes == np.bincount(codes).argmax()))


def _typical(subject: Subject, rows: Ints, names: list[str]) -> Subject:
    """A subject with one made-up row, which has each column's median or commonest value.

    Only the columns in `names` stay private. Its `clean` predictions are still the whole subject's.
    """
    test = subject.test
    middles = {name: rows[[_middle(column.take(rows))]] for name, column in test.features.items()}
    for name, answer in test.private.items():
        if answer.indicators:  # Each one's own middle would make an answer that nobody gives.
            at = rows[[_middle(pd.Series(answer.values[rows], dtype=object))]]
            middles |= dict.fromkeys([name, *answer.indicators], at)
    taken = {name: column.take(middles[name]) for name, column in test.features.items()}
    frame = pd.DataFrame({name: cell.reset_index(drop=True) for name, cell in taken.items()})
    private = {name: test.private[name] for name in names}
    private = {name: replace(c, values=c.values[middles[name]]) for name, c in private.items()}
    return replace(subject, test=replace(test, features=frame, labels=_FIRST, private=private))


def _points(domain: Domain) -> Array:
    """The centres of a numeric column's cells, or the codes of a categorical one."""
    if isinstance(domain, Numeric):
        return domain.from_unit((np.arange(_PIXELS) + 0.5) / _PIXELS)
    return np.arange(len(domain.categories))


def _surface(one: Subject) -> Surface:
    """Predict the only row of a subject in each cell, and grow its box from the nearest cell."""
    outputs = {name: _points(domain) for name, domain in one.domains.items()}
    labels, private, point, cuts = cells.label_outputs(one, outputs, _FIRST), {}, {}, {}
    for name, column in one.test.private.items():
        point[name] = np.abs(outputs[name] - np.nan_to_num(column.values)).argmin(0, keepdims=True)
        private[name] = replace(column, values=point[name])
        if isinstance(domain := column.domain, Numeric):
            # The box is grown on the picture's cells, whatever their values were rounded to.
            edges = np.linspace(domain.low, domain.high, _PIXELS + 1)
            cuts[name], centre = edges[None, 1:-1], edges[point[name]] + domain.span / _PIXELS / 2
            private[name] = replace(column, domain=replace(domain, integer=False), values=centre)
    one = replace(one, test=replace(one.test, private=private), clean=labels[0, *point.values()])
    regions, axes = Regions(one), []
    categories_first = np.moveaxis(labels, 1, -1) if len(cuts) == 1 else labels
    prove_regions(CellTables.of_labels(_FIRST, _FIRST, cuts, categories_first), one, regions)
    for name, domain in one.domains.items():
        at, inside = _points(domain), regions.allowed.get(name)
        if inside is None:
            inside = (regions.low[name] <= at) & (at <= regions.high[name])
        box = np.flatnonzero(inside).tolist()
        axes.append(SurfaceAxis(column=name, cells=len(at), point=point[name].item(), box=box))
    return Surface(axes=axes, classes=labels[0].reshape(labels.shape[1], -1).tolist())
