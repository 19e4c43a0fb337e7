"""Computes the report's picture of a region: the decision surface around a typical row.

The row is made up from medians and commonest values, so that the picture shows no real person.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd
from pandas.api.types import is_any_real_numeric_dtype

from ldpaudit.attach.subject import Subject
from ldpaudit.data.columns import value_codes
from ldpaudit.domains import Domain, Numeric
from ldpaudit.errors import InputError
from ldpaudit.inference.cells import CellTables, Combinations
from ldpaudit.inference.enumeration import label_outputs
from ldpaudit.inference.regions import Regions, prove_regions
from ldpaudit.numerics import Array, Ints
from ldpaudit.schema.result import Surface, SurfaceAxis

_CELLS = 48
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
    cells = {name: column.take(middles[name]) for name, column in test.features.items()}
    frame = pd.DataFrame({name: cell.reset_index(drop=True) for name, cell in cells.items()})
    private = {name: test.private[name] for name in names}
    private = {name: replace(c, values=c.values[middles[name]]) for name, c in private.items()}
    return replace(subject, test=replace(test, features=frame, labels=_FIRST, private=private))


def _points(domain: Domain) -> Array:
    """The centres of a numeric column's cells, or the codes of a categorical one."""
    if isinstance(domain, Numeric):
        return domain.from_unit((np.arange(_CELLS) + 0.5) / _CELLS)
    return np.arange(len(domain.categories))


def _surface(one: Subject) -> Surface:
    """Predict the only row of a subject in each cell, and grow its box from the nearest cell."""
    outputs = {name: _points(domain) for name, domain in one.domains.items()}
    labels, private, point, cuts = label_outputs(one, outputs, _FIRST), {}, {}, {}
    for name, column in one.test.private.items():
        point[name] = np.abs(outputs[name] - np.nan_to_num(column.values)).argmin(0, keepdims=True)
        private[name] = replace(column, values=point[name])
        if isinstance(domain := column.domain, Numeric):
            # The box is grown on the picture's cells, whatever their values were rounded to.
            edges = np.linspace(domain.low, domain.high, _CELLS + 1)
            cuts[name], centre = edges[None, 1:-1], edges[point[name]] + domain.span / _CELLS / 2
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
