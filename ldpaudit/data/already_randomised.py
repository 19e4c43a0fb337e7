"""Correcting for test columns that were themselves collected by randomized response.

Taken as true, such responses mix the groups and hide the gaps between them. If P holds the
mechanism's probabilities, a row with the response r is instead counted once for each value g, with
the signed weight (P⁻¹)[g, r]. On average that weight is 1 for the row's true value and 0 for the
others, so every sum is unbiased.

The mechanism must have been randomized response over exactly the given categories, column by
column. A missing value is taken to be truly missing. The label cannot be corrected, and the
training rows are taken as true.

A share that comes out below 0 or above 1 is shown as 0 or 1. A group's size is then an estimate
too. The group is small only if it is so with three standard errors and three rows added, and it is
swamped if its size is within about two standard errors of 0. A single run's disparity has no
interval, so `max_runs_over_limit` is inconclusive for such groups.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from ldpaudit.data.columns import MISSING, UNKNOWN, as_text, match
from ldpaudit.data.groups import MISSING_GROUP, MOST_GROUPS, Partition, numbered
from ldpaudit.errors import InputError, listing
from ldpaudit.mechanisms.base import RandomizedResponse
from ldpaudit.numerics import Bools, Floats, Ints

_NEGLIGIBLE = 1e-12


@dataclass(frozen=True)
class Collected:
    """The categories and the ε with which one column was collected."""

    categories: tuple[Any, ...]
    epsilon: float

    def unmixing(self) -> Floats:
        """Return the signed weights, indexed by response and true value.

        The last row and column are for the missing value, which stays missing.
        """
        size = len(self.categories)
        inverse = np.eye(size + 1)
        response = RandomizedResponse(size=size, epsilon=self.epsilon)
        inverse[:size, :size] = response.invert(np.eye(size), axis=1)
        return inverse


@dataclass(frozen=True)
class Copies:
    """Weighted copies of the rows, one for each value that a person may truly have."""

    person: Ints
    """Numbered from 0, with no gaps."""
    factor: Floats
    """The signed weight. A person's add up to 1."""
    reported: Bools
    """Marks each person's one copy that holds the responses."""

    def only(self, rows: Ints) -> "Copies":
        """Keep some of the copies, and number their persons anew."""
        person = np.unique(self.person[rows], return_inverse=True)[1]
        return Copies(person, self.factor[rows], self.reported[rows])

    def highest(self, values: Floats) -> Floats:
        """Return each person's highest value over their copies."""
        highest = np.full(self.person.max() + 1, -np.inf)
        np.maximum.at(highest, self.person, values)
        return highest


def copies_of(
    responses: Mapping[str, Ints], columns: Mapping[str, Collected]
) -> tuple[Copies, dict[str, Ints]]:
    """Copy each row for every combination of true values, and return those values too.

    Responses and values are positions among the column's categories.
    """
    person = np.arange(len(next(iter(responses.values()))))
    factor, values = np.ones(len(person)), dict(responses)
    for name in responses:
        weights = columns[name].unmixing()[values[name]]
        source, value = np.nonzero(np.abs(weights) > _NEGLIGIBLE)
        person, factor = person[source], factor[source] * weights[source, value]
        values = {other: codes[source] for other, codes in values.items()}
        values[name] = np.where(value < len(columns[name].categories), value, MISSING)
    reported = np.all([values[name] == codes[person] for name, codes in responses.items()], axis=0)
    return Copies(person, factor, reported), values


def regrouped(
    partition: Partition, person: Ints, values: Mapping[str, Ints], columns: Mapping[str, Collected]
) -> Partition:
    """Turn a partition of the rows into one of their copies.

    `person` is each copy's row, and `values` holds the copies' values in the columns that the model
    takes. The other randomised columns change no prediction, so no copies are made for them. Their
    correction is the partition's `unmixing` matrix, which is applied to the groups' sums.
    """
    if columns.keys().isdisjoint(partition.columns):
        return replace(partition, codes=partition.codes[person])
    names, codes_by_column = [], []
    for place, name in enumerate(partition.columns):
        texts = [group[place] for group in partition.values]
        if name in columns:
            names.append([*map(as_text, columns[name].categories), MISSING_GROUP])
            codes = _positions(name, texts, columns[name])
        else:
            distinct, codes = numbered(texts)
            names.append(distinct)
        codes_by_column.append(values[name] if name in values else codes[partition.codes[person]])
    # Missing, at -1, comes last.
    sizes = np.array(list(map(len, names)))
    seen, codes = np.unique(np.column_stack(codes_by_column) % sizes, axis=0, return_inverse=True)
    groups, unmixing = seen, None
    unused = columns.keys() - values.keys()
    unexpanded = {name: at for at, name in enumerate(partition.columns) if name in unused}
    known = len(np.unique(np.delete(seen, list(unexpanded.values()), axis=1), axis=0))
    if known * math.prod(len(columns[name].categories) for name in unexpanded) > MOST_GROUPS:
        raise InputError(
            f"groups: {' & '.join(partition.columns)} may hold over {MOST_GROUPS:,} groups once "
            "its responses are corrected, which is the limit. Use coarser columns."
        )
    if unexpanded:
        copies, true = copies_of({name: seen[:, at] for name, at in unexpanded.items()}, columns)
        table = seen[copies.person]
        for name, at in unexpanded.items():
            table[:, at] = true[name] % sizes[at]
        groups, target = np.unique(table, axis=0, return_inverse=True)
        target = target.ravel()
        as_reported = target[(table == seen[copies.person]).all(axis=1)]
        places = target, as_reported[copies.person]
        unmixing = csr_array((copies.factor, places), (len(groups), len(groups)))
        codes = as_reported[codes]
    labels = [tuple(t[code] for t, code in zip(names, group, strict=True)) for group in groups]
    return Partition(partition.columns, labels, codes.ravel(), unmixing)


def _positions(name: str, texts: list[str], column: Collected) -> Ints:
    """Find each group name among a column's categories, refusing any that is not there."""
    cells = np.array([None if text == MISSING_GROUP else text for text in texts], dtype=object)
    codes = match(cells, column.categories)
    if (outside := codes == UNKNOWN).any():
        raise InputError(
            f"already_randomised: {name!r} holds {listing(dict.fromkeys(cells[outside]))}, outside "
            f"its declared categories {listing(column.categories)}. List every possible response."
        )
    return codes
