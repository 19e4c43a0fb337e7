"""Which group each row is in, and which columns look like identifiers.

A `Partition` splits the rows by one column or by a crossing of several. Groups are formed from the
true values, before any noise, and their columns need not be inputs of the model. Rows with no value
form the group `(missing)`, and `bands` cuts a number into ranges.

This module also recognises identifiers, by their values or their names. An identifier makes no
sense as a group, and one that repeats shows that the rows are not independent. `patient_nbr`,
`userId` and `customer` are named like one, while `zip_code` and `admission_type_id` are not.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from ldpaudit.data.columns import as_text, distinct_values, match, typed_column
from ldpaudit.data.tables import Table
from ldpaudit.errors import InputError, Problems, listing
from ldpaudit.numerics import Ints
from ldpaudit.schema.data_settings import DataOptions

FEW_PEOPLE = 10
"""No output describes fewer people than this, since that would describe individuals."""
MOST_GROUPS = 10_000
MISSING_GROUP = "(missing)"
OTHERS = "(others)"
_MOST_NAMED = 100

# Fewer values than this may be a real list, such as of countries, even in a short table.
LONGEST_USUAL_LIST = 250


def is_identifier(column: pd.Series) -> bool:
    """Whether nearly every row has a different value, or very many values average two rows."""
    rows, values = int(column.count()), column.nunique()
    return values >= max(30, 0.9 * rows) or values >= max(LONGEST_USUAL_LIST, rows / 2)


def refuse_identifier(column: pd.Series, name: str, role: str, remedy: str) -> None:
    """Raise an `InputError`, ending in `remedy`, if the column looks like an identifier."""
    if is_identifier(column):
        raise InputError(
            f"The column {name!r} ({role}) has {column.nunique():,} different values in "
            f"{len(column):,} rows, so it looks like an identifier or a measurement. {remedy}"
        )


_PEOPLE = (
    "account applicant author borrower child citizen client cust customer donor driver emp "
    "employee individual learner member participant pat patient person player pupil resident "
    "respondent speaker student subj subject subscriber user visitor voter worker writer"
).replace(" ", "|")
_ID = "id|identifier|nbr|uuid|guid|uid"
_AFTER_A_PERSON = f"{_ID}|code|hash|idx|key|name|no|nr|num|number|ref"
_NOT_PEOPLE = (
    "area batch branch brand campaign category city class clinic code country county day "
    "department diagnosis disposition district drug fold group hospital index item label level "
    "line location model movie occupation plan postcode product region row school site source "
    "state status store type version week zip"
).replace(" ", "|")
# Patterns for a name's words, each with the fewest values that make such a column an identifier.
# The less the name says, the more values it takes to tell it from a code.
_NAMES = {
    rf"(.* )?({_PEOPLE}) ?({_AFTER_A_PERSON})|({_ID}) ({_PEOPLE})|mrn|ssn|usubjid": 1,
    rf"{_PEOPLE}|{_ID}|pid|eid|e ?mail( address)?": FEW_PEOPLE,
    rf"(?!.*\b({_NOT_PEOPLE})\b).*\b({_ID})\b.*": 30,
}


def name_words(name: str) -> list[str]:
    """Split a column's name into lower-case words: `userId` has "user" and "id"."""
    return re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def _fewest_values(name: str) -> int | None:
    """Return how many values make a column of this name an identifier, or None if none do."""
    words = " ".join(name_words(name))
    return next((fewest for names, fewest in _NAMES.items() if re.fullmatch(names, words)), None)


def repeats_people(name: str, rows_by_value: Ints) -> bool:
    """Whether a column's name and counts suggest that some people have several rows."""
    fewest = _fewest_values(name)
    return fewest is not None and len(rows_by_value) >= fewest and bool(rows_by_value.max() > 1)


def identifier_columns(table: Table, used: Collection[str]) -> Iterator[tuple[str, pd.Series]]:
    """Yield the unused columns, index levels and arrays that are named like identifiers.

    Those whose names most surely mean a person come first.
    """
    frame = table.frame
    levels = [name for name in frame.index.names if isinstance(name, str)]
    columns = [name for name in table.layout.shapes or frame.columns if name in frame]
    names = [name for name in [*columns, *levels, *table.unread] if name not in used]
    fewest = {name: count for name in names if (count := _fewest_values(name))}
    for name in sorted(fewest, key=fewest.__getitem__):
        if name in frame:
            yield name, frame[name]
        elif name in levels:
            yield name, frame.index.get_level_values(name).to_series()
        elif (array := table.unread[name]()) is not None:
            yield name, array.take(frame.index)


@dataclass(frozen=True)
class Partition:
    """The rows split into groups by a column or a crossing. Empty groups are left out."""

    columns: tuple[str, ...]
    values: list[tuple[str, ...]]
    """Each group's value in each column."""
    codes: Ints
    """Each row's group, as a position in `values`."""
    unmixing: csr_array | None = None
    """Where `codes` are randomised responses: by true group and code, a row's signed weight."""


def columns_of(spec: str | Sequence[str]) -> tuple[str, ...]:
    """Return the columns of one entry of `groups`, which is a name or a crossing of names."""
    return (spec,) if isinstance(spec, str) else tuple(dict.fromkeys(spec))


def names_in(argument: Any) -> list[str]:
    """Collect the strings in an argument that has not been validated, however they are nested."""
    if isinstance(argument, str):
        return [argument]
    several = isinstance(argument, Collection) and getattr(argument, "ndim", 1) == 1
    return [name for item in argument for name in names_in(item)] if several else []


def group_columns(groups: Any) -> list[str]:
    """List the columns that an unvalidated `groups` names.

    A very long list is taken to hold each row's group instead, and so names none.
    """
    named = names_in(groups) if isinstance(groups, str | list | tuple) else []
    return named if len(named) < _MOST_NAMED else []


def partitions(table: Table, options: DataOptions, problems: Problems) -> list[Partition]:
    """Split the rows by each entry of `groups`. An entry that fails goes to `problems`."""
    by_columns: dict[frozenset[str], Partition] = {}
    for name in options.bands.keys() - names_in(options.groups):
        problems.add(f"bands: {name!r} is not in `groups`. Add it there, or drop its bands.")
    for columns in map(columns_of, options.groups):
        for name in columns:
            with problems.collect():
                table.require(name, "named in `groups`", single=True)
        if all(table.has(name) and name in table.frame for name in columns):
            with problems.collect():
                by_columns.setdefault(frozenset(columns), _partition(table, columns, options))
    return list(by_columns.values())


def _partition(table: Table, columns: tuple[str, ...], options: DataOptions) -> Partition:
    """Split the rows by one column, or by a crossing of several."""
    groups, codes, names = np.zeros(len(table.frame), dtype=np.intp), [], []
    for name in columns:
        edges = options.bands.get(name)
        positions, texts = _as_is(table, name) if edges is None else banded(table, name, edges)
        codes.append(np.where(positions < 0, len(texts), positions))
        names.append([*texts, MISSING_GROUP])
        crossed = groups * len(names[-1]) + codes[-1]
        _, first_rows, groups = np.unique(crossed, return_index=True, return_inverse=True)
        if len(first_rows) > MOST_GROUPS:
            raise InputError(
                f"groups: {' & '.join(columns)} makes over {MOST_GROUPS:,} groups, which is the "
                "limit. Use coarser columns, or `bands`."
            )
    labels = [tuple(t[c[row]] for t, c in zip(names, codes, strict=True)) for row in first_rows]
    return Partition(columns, labels, groups)


def _as_is(table: Table, name: str) -> tuple[Ints, list[str]]:
    """Return each row's position among the column's values, and the values as text."""
    column = typed_column(table, name, codes_as_text=True)
    refuse_identifier(column, name, "named in `groups`", "Leave it out, or give it `bands`.")
    values = distinct_values(column)
    return match(column, values), list(map(as_text, values))


def banded(table: Table, name: str, edges: Sequence[float]) -> tuple[Ints, list[str]]:
    """Return each row's band and the bands' names. A value on an edge is in the band above it."""
    column = typed_column(table, name)
    numbers = pd.to_numeric(column.astype(object), errors="coerce").to_numpy(float, na_value=np.nan)
    if words := distinct_values(column[np.isnan(numbers)]):
        raise InputError(
            f"{table.name}: {name!r} has `bands` but holds {listing(words, 4)}. Bands need numbers."
        )
    texts = list(map(as_text, edges))
    between = [f"{low} to under {high}" for low, high in pairwise(texts)]
    codes = np.where(np.isnan(numbers), -1, np.searchsorted(edges, numbers, side="right"))
    return codes, [f"under {texts[0]}", *between, f"{texts[-1]} and over"]
