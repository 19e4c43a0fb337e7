"""Splitting test rows by a keyed hash, so that a later audit finds the same split in any order.

A row's side depends on the key, its own values and its place among its duplicates, or else on its
person. The key comes from the seed, so a plan that holds it says nothing about any row.
"""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from pandas.util import hash_array, hash_pandas_object

from ldpaudit.arrays import Array, Bools, Floats
from ldpaudit.data.values import as_text, parsed, value_codes
from ldpaudit.mechanisms.plans.plan import RowSplit
from ldpaudit.parallel.seeds import stream
from ldpaudit.subject import Subject

_MOST_PUBLIC_COLUMNS = 64
_PROBED_ROWS = 2_000


def new_split(subject: Subject, person: str | None, design_share: float, seed: int) -> RowSplit:
    rng = stream(seed, "row split")
    key = int(rng.integers(2**31))
    if person:
        return RowSplit(key=key, design_share=design_share, person=person)
    columns = (*subject.test.columns(subject.domains), *_used_public_columns(subject, rng))
    return RowSplit(key=key, design_share=design_share, columns=columns)


def _used_public_columns(subject: Subject, rng: np.random.Generator) -> list[str]:
    """Those that change some prediction, since a model may be handed row numbers that it ignores.
    A spread of the columns is enough to tell wide rows apart."""
    names = subject.unprotected
    if len(names) > _MOST_PUBLIC_COLUMNS:
        # These are too many to try, so what may be a row number is left out untried.
        spread = subject.test.features[names[:: len(names) // _MOST_PUBLIC_COLUMNS]]
        return [name for name in spread if not _may_number_rows(spread[name])]
    rows, others = rng.integers(len(subject.test), size=(2, _PROBED_ROWS))
    frame, other = (subject.test.inputs(some, {}) for some in (rows, others))

    def is_used(name: str) -> bool:
        changed = frame.copy()
        changed[name] = other[name]
        classes = subject.classes.encode(subject.model.predict(changed, "randomised rows"))
        return bool((classes != subject.clean[rows]).any())

    return list(filter(is_used, names))


def _may_number_rows(column: pd.Series) -> bool:
    return column.is_unique and (column.dtype.kind != "f" or bool((column % 1 == 0).all()))


def obstacle_to(split: RowSplit, subject: Subject, person: str | None) -> str | None:
    """Why the split cannot be found again in these rows, if it cannot. `person` is the audit's."""
    if split.person and split.person != person:
        return f"it was split by {split.person!r}, and `person` does not name that column"
    if absent := [name for name in split.columns if name not in subject.test.features]:
        return f"it was split by the column {absent[0]!r}, which this model does not take"
    if not split.person and subject.people < subject.row_count:
        return "it was split by row, so a person with several rows may be on both sides"
    return None


def design_side(split: RowSplit, subject: Subject) -> Bools:
    """Marks the test rows that may have designed the plan. All others are held out."""
    given = subject.as_reported()
    identities = [given.test.person_hashes] if split.person else _row_identities(split, given)
    hashes = _combined([np.full(len(given.test), split.key), *identities])
    designs = hashes / 2.0**64 < split.design_share
    if subject.copies is None:
        return designs
    # The copies of an already randomised row go with it.
    return np.isin(subject.copies.person, subject.copies.person[subject.reported][designs])


def _row_identities(split: RowSplit, subject: Subject) -> list[Array]:
    """Each row's hash, and its place among the rows with that hash."""
    test = subject.test
    labels = _cell_hashes(pd.Series(subject.classes.values, dtype=object))[test.labels]
    hashes = _combined([labels, *(_cell_hashes(test.features[name]) for name in split.columns)])
    # Duplicates may still differ in group or weight. Sorting by those makes their order fixed.
    groups = [
        np.unique(list(map(repr, partition.values)), return_inverse=True)[1][partition.codes]
        for partition in subject.partitions
    ]
    in_order = pd.Series(hashes).take(np.lexsort([subject.weights, *groups[::-1]]))
    return [hashes, in_order.groupby(in_order).cumcount().sort_index().to_numpy(np.int64)]


def _combined(columns: Iterable[Array | None]) -> Array:
    table = pd.DataFrame(dict(enumerate(columns)))
    return hash_array(hash_pandas_object(table, index=False).to_numpy())


def _cell_hashes(column: pd.Series) -> Array:
    """Equal for a value in any dtype or file format, such as 1, 1.0, "1" and True."""
    if column.dtype.kind in "biuf":
        return _number_hashes(column.to_numpy(float, na_value=np.nan))
    codes = value_codes(column)
    distinct = column.iloc[np.unique(codes, return_index=True)[1]]
    values = [
        np.nan if is_missing else parsed(value)
        for value, is_missing in zip(distinct, distinct.isna(), strict=True)
    ]
    is_number = [isinstance(value, int | float) for value in values]
    cells = np.array([as_text(value) for value in values], dtype=object)
    numbers = np.array([v if kept else 0 for v, kept in zip(values, is_number, strict=True)], float)
    return np.where(is_number, _number_hashes(numbers), hash_array(cells))[codes]


def _number_hashes(numbers: Floats) -> Array:
    """Fractions count to about five digits, as a file may have been saved with fewer."""
    with np.errstate(over="ignore"):
        single = numbers.astype(np.float32) + np.float32(0)
    bits = single.view(np.uint32).astype(np.uint64)
    coarse = (bits + np.uint64(128)) >> np.uint64(8) << np.uint64(8)
    kept = np.where(single == np.round(single), bits, coarse)
    return hash_array(np.where(np.isnan(single), np.uint64(1), kept))
