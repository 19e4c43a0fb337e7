"""The decision surface around a made-up typical point, for a picture of a region."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd
from pandas.api.types import is_any_real_numeric_dtype

from ldpaudit.attach.subject import Subject
from ldpaudit.data.columns import value_codes
from ldpaudit.errors import InputError
from ldpaudit.inference.cells import CellTables
from ldpaudit.inference.enumeration import label_outputs
from ldpaudit.inference.regions import Regions, prove_regions
from ldpaudit.mechanisms import Categorical, Numeric
from ldpaudit.numerics import Array, Ints
from ldpaudit.schema.result import Surface, SurfaceAxis

_CELLS = 48
_MOST_CATEGORIES = 24
_FEWEST_ROWS = 30
_FIRST = np.zeros(1, dtype=np.intp)


def decision_surface(subject: Subject) -> Surface | None:
    """Over the first two private columns, numeric ones first. A picture with a boundary is
    preferred: the typical row is tried, then that of each class."""
    names = [
        name
        for name, domain in sorted(
            subject.domains.items(), key=lambda p: p[0] not in subject.numeric
        )
        if isinstance(domain, Numeric) or len(domain.categories) <= _MOST_CATEGORIES
    ][:2]
    first = None
    for rows in _crowds(subject) if names and not subject.layout.wide else ():
        try:
            surface = _surface(_typical(subject, rows, names))
        except InputError:  # A model may refuse a combination of values that nobody has.
            continue
        if np.ptp(surface.classes):
            return surface
        first = first or surface
    return first


def _crowds(subject: Subject) -> Iterator[Ints]:
    """The middle of fewer rows would say too much about one of them."""
    crowds = [np.flatnonzero(subject.clean == label) for label in np.unique(subject.clean)[:4]]
    for rows in (np.arange(len(subject.test)), *crowds):
        if (
            len(rows if subject.persons is None else np.unique(subject.persons[rows]))
            >= _FEWEST_ROWS
        ):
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
    """A subject with one row, each of whose values is its own column's middle."""
    test = subject.test
    middles = {name: rows[[_middle(column.take(rows))]] for name, column in test.features.items()}
    for name, own in test.private.items():
        if own.indicators:  # Each one's own middle would make an answer that nobody gives.
            at = rows[[_middle(pd.Series(own.values[rows], dtype=object))]]
            middles |= dict.fromkeys([name, *own.indicators], at)
    frame = pd.DataFrame(
        {n: column.take(middles[n]).reset_index(drop=True) for n, column in test.features.items()}
    )
    private = {}
    for name in names:
        column, value = test.private[name], test.private[name].values[middles[name]]
        if isinstance(column.domain, Numeric):
            value = _points(column.domain)[
                np.abs(_points(column.domain) - np.nan_to_num(value)).argmin(0, keepdims=True)
            ]
        private[name] = replace(
            column, values=value if name in subject.numeric else np.maximum(value, 0)
        )
    one = replace(subject, test=replace(test, features=frame, labels=_FIRST, private=private))
    return replace(one, clean=one.predict(_FIRST, {n: c.values for n, c in private.items()}))


def _edges(domain: Numeric) -> Array:
    return np.linspace(domain.low, domain.high, _CELLS + 1)


def _points(domain: Numeric) -> Array:
    return domain.from_unit((np.arange(_CELLS) + 0.5) / _CELLS)


def _surface(one: Subject) -> Surface:
    outputs = {
        name: _points(domain) if isinstance(domain, Numeric) else np.arange(len(domain.categories))
        for name, domain in one.domains.items()
    }
    labels = label_outputs(one, outputs, _FIRST)
    # The box is grown on the picture's own cells, whatever their values were rounded to.
    private = dict(one.test.private)
    for name, domain in one.numeric.items():
        cell = np.abs(outputs[name] - private[name].values).argmin(0, keepdims=True)
        centre = _edges(domain)[cell] + domain.span / _CELLS / 2
        private[name] = replace(private[name], domain=replace(domain, integer=False), values=centre)
    one = replace(one, test=replace(one.test, private=private))
    cuts = {name: _edges(domain)[None, 1:-1] for name, domain in one.numeric.items()}
    regions = Regions.whole(one, _FIRST, proved=False)
    prove_regions(CellTables.of_labels(one, _FIRST, _FIRST, cuts, labels), one, regions)
    axes = []
    for name, column in private.items():
        if isinstance(column.domain, Categorical):
            inside = np.flatnonzero(regions.allowed[name][0]).tolist()
        else:
            centres = _points(column.domain)
            inside = np.flatnonzero(
                (regions.low[name] <= centres) & (centres <= regions.high[name])
            ).tolist()
        values = _points(column.domain) if isinstance(column.domain, Numeric) else outputs[name]
        point = int(np.abs(values - column.values).argmin())
        axes.append(SurfaceAxis(column=name, cells=len(values), point=point, box=inside))
    return Surface(axes=axes, classes=labels[0].reshape(labels.shape[1], -1).tolist())
