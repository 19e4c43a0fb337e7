"""The values that a plan might give the model. Each column has an array, with one per response.

A plan is published, so no response is taken from a row. Each is put together column by column,
from values that many people share.
"""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from ldpaudit.arrays import Array, Bools, Floats, Ints
from ldpaudit.audit.design.rounding import common_numbers, decimals_for, is_common, rounded
from ldpaudit.data.private import PrivateValues
from ldpaudit.mechanisms import Categorical, Domain, Numeric
from ldpaudit.stages.inference.methods.responses import combinations
from ldpaudit.subject import Subject

Values = dict[str, Array]

_DRAWN, _TRIED = 1000, 150
_NEIGHBOURS = 60
_QUANTILES = np.array([0.02, 0.07, 0.15, 0.25, 0.35, 0.5, 0.65, 0.75, 0.85, 0.93, 0.98])
_MOST_CATEGORIES = 24
_NEARLY_ALL = 0.8


def taken(values: Mapping[str, Array], places: Ints | Bools) -> Values:
    return {name: column[places] for name, column in values.items()}


def _table(values: Mapping[str, Array]) -> Floats:
    """By response and column, with a gap that equals other gaps."""
    return np.nan_to_num(np.column_stack(list(values.values())).astype(float), nan=np.inf)


def joined(*several: Mapping[str, Array]) -> Values:
    """In order, and each once."""
    values = {name: np.concatenate([some[name] for some in several]) for name in several[0]}
    return taken(values, np.sort(np.unique(_table(values), axis=0, return_index=True)[1]))


def as_stored(value: Any, domain: Domain) -> Any:
    if isinstance(domain, Numeric):
        return None if np.isnan(value) else (int if domain.integer else float)(value)
    return None if value < 0 else domain.categories[value]


def _of_numbers(
    column: PrivateValues, domain: Numeric, persons: Ints | None
) -> tuple[Floats, float, Floats]:
    """The levels, the usual value, and the common value that is nearest to each row's."""
    common = np.union1d(common_numbers(column.values, persons, domain), [domain.low, domain.high])
    nearest = common[np.searchsorted((common[1:] + common[:-1]) / 2, column.values)]
    present = common if column.missing.all() else nearest[~column.missing]
    inner = np.quantile(present, _QUANTILES, method="nearest")
    usual = np.median(inner) if domain.fill is None else domain.fill
    return np.union1d(inner, [domain.low, domain.high]), usual, nearest


def _of_categories(
    column: PrivateValues, domain: Categorical, persons: Ints | None
) -> tuple[Ints, int, Ints]:
    """Likewise. The commonest category takes the place of a rare one."""
    common = is_common(column.values, persons) & ~column.missing
    counts = np.bincount(column.values[common], minlength=len(domain.categories))
    # Where no category is common, the declared ones serve in their own order.
    most = min(np.count_nonzero(counts) or len(counts), _MOST_CATEGORIES)
    levels = np.argsort(-counts, kind="stable")[:most]
    usual = levels[0] if domain.fill is None else domain.categories.index(domain.fill)
    return levels, usual, np.where(common, column.values, levels[0])


class Responses:
    def __init__(
        self, subject: Subject, constant: Collection[str], rng: np.random.Generator
    ) -> None:
        """The columns in `constant`, and those that are not collected, have one value in all."""
        self._rng, persons = rng, subject.persons
        self.levels: Values = {}
        """For each column, some values from all over its domain."""
        self.common: Values = {}
        """For each collected column and row, the nearest value that many people share."""
        sources: Values = {}
        records: Values = {}
        for name, column in subject.test.private.items():
            domain, values = column.domain, column.values
            levels: Array
            nearest: Array
            if isinstance(domain, Numeric):
                levels, usual, nearest = _of_numbers(column, domain, persons)
                values = rounded(values, decimals_for(values, domain), domain)
            else:
                levels, usual, nearest = _of_categories(column, domain, persons)
            gaps = column.missing & is_common(column.missing, persons)
            common = sources[name] = np.where(
                gaps, values, np.where(column.missing, usual, nearest)
            )
            self.levels[name] = np.concatenate([levels, values[gaps][:1]])
            if name in constant or not domain.collect:
                self.levels[name], sources[name] = np.array([usual]), np.full(len(values), usual)
            if domain.collect:
                records[name], self.common[name] = values, common
        self._drawn = self._draw(sources, subject)
        self._collected, table = list(records), _table(records)
        self._rare = np.unique(table[~is_common(table, persons)], axis=0)
        # A likeness to somebody means nothing where the domain is small, or where nearly every
        # made-up response has one.
        is_large = math.prod(len(np.unique(column)) for column in table.T) > subject.people
        distances = self._distances(self._drawn)
        self._least_distance = sum(
            is_large and np.mean(distances <= apart) < _NEARLY_ALL for apart in (0, 1)
        )

    def _draw(self, common: Values, subject: Subject) -> Values:
        """For each predicted class alike, with every column drawn apart from the others."""
        clean = subject.clean
        classes = np.unique(clean[is_common(clean, subject.persons)])
        sources = [np.flatnonzero(clean == code) for code in classes] or [np.arange(len(clean))]
        each = math.ceil(_DRAWN / len(sources))
        return {
            name: values[np.ravel([self._rng.choice(rows, each) for rows in sources], order="F")]
            for name, values in common.items()
        }

    def _distances(self, values: Values) -> Ints:
        """In how many columns each response differs from the nearest rare record; 2 at most."""
        table = _table({name: values[name] for name in self._collected})
        return np.array([(self._rare != row).sum(axis=1).min(initial=2) for row in table])

    def _unlike_anybody(self, values: Values) -> Ints:
        """The places of those that do not happen to be a rare record, or one value from it."""
        return np.flatnonzero(self._distances(values) >= self._least_distance)

    def first(self) -> Values:
        """Some made-up responses; and all combinations of the levels, if they are few."""
        found = [taken(self._drawn, self._unlike_anybody(self._drawn)[:_TRIED])]
        if math.prod(map(len, self.levels.values())) <= _TRIED / 2:
            every = combinations([{name: levels} for name, levels in self.levels.items()])
            found.append(taken(every, self._unlike_anybody(every)))
        return joined(*found)

    def near(self, values: Values) -> Values:
        """Some of these, each with another level in one column."""
        count = len(next(iter(values.values())))
        found = [
            taken(values, np.arange(count).repeat(len(levels))) | {name: np.tile(levels, count)}
            for name, levels in self.levels.items()
        ]
        every = joined(*found)
        return taken(every, self._rng.permutation(self._unlike_anybody(every))[:_NEIGHBOURS])
