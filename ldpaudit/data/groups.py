"""Which group each test row is in.

How many groups and categories an audit takes, and what too many usually means.

Who each row is about. Identifiers become numbers here, so that no output can hold one.
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray
from scipy.sparse import csr_array

from ldpaudit.data.arrays import Layout
from ldpaudit.data.columns import (
    as_text,
    distinct_values,
    is_missing_word,
    match,
    typed_column,
    value_codes,
)
from ldpaudit.data.tables import Table
from ldpaudit.errors import InputError, Problems, listing
from ldpaudit.numerics import Ints
from ldpaudit.schema.data_settings import DataOptions

FEW_PEOPLE = 10
"""No output describes fewer people than this, since that would describe individuals."""
MOST_GROUPS = 10_000

# Fewer values than this may be a real list, such as of countries, even in a short table.
LONGEST_USUAL_LIST = 250


def is_identifier(column: pd.Series) -> bool:
    """Whether nearly every row has its own value, or very many share theirs with one at most."""
    rows, values = int(column.count()), column.nunique()
    return values >= max(30, 0.9 * rows) or values >= max(LONGEST_USUAL_LIST, rows / 2)


def refuse_identifier(column: pd.Series, name: str, role: str, remedy: str) -> None:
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
    """The words of a column's name, in lower case: `userId` has "user" and "id"."""
    return re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def _fewest_values(name: str) -> int | None:
    words = " ".join(name_words(name))
    return next((fewest for names, fewest in _NAMES.items() if re.fullmatch(names, words)), None)


def named_like_identifiers(names: Collection[str]) -> list[str]:
    """Those that most surely name a person come first."""
    fewest = {name: count for name in names if (count := _fewest_values(name))}
    return sorted(fewest, key=fewest.__getitem__)


def rows_by_identifier(column: pd.Series) -> Ints:
    """How many rows have each value. Blanks and words such as "NA" identify nobody."""
    column = column.dropna()
    rows = np.bincount(codes := value_codes(column))
    values = column.iloc[np.unique(codes, return_index=True)[1]]
    return rows if column.dtype.kind in "iuf" else rows[[not is_missing_word(v) for v in values]]


def repeats_people(name: str, rows_by_value: Ints) -> bool:
    """Whether a column with this name and these counts looks like people who have several rows."""
    fewest = _fewest_values(name)
    return fewest is not None and len(rows_by_value) >= fewest and bool(rows_by_value.max() > 1)


def identifier_columns(table: Table, used: Collection[str]) -> Iterator[tuple[str, pd.Series]]:
    """The table's columns, index levels and unread arrays that are named like identifiers."""
    frame = table.frame
    levels = [name for name in frame.index.names if isinstance(name, str)]
    columns = [name for name in table.layout.shapes or frame.columns if name in frame]
    for name in named_like_identifiers([*columns, *levels, *table.unread]):
        if name in used:
            continue
        if name in frame:
            yield name, frame[name]
        elif name in levels:
            yield name, frame.index.get_level_values(name).to_series()
        elif (array := table.unread[name]()) is not None:
            yield name, array.take(frame.index)


def read_persons(tables: Sequence[Table], name: str) -> list[Ints]:
    """A hash of each row's person, by table. An identifier has the same one in every table and
    audit, whether it is stored as 17, 17.0 or "17"."""
    found: list[Ints] = []
    for table in tables:
        table.require(name, "named in `person`", single=True)
        column = typed_column(table, name, codes_as_text=True)
        codes = value_codes(column)
        first_rows = np.unique(codes, return_index=True)[1]
        texts = [as_text(value).strip() for value in column.iloc[first_rows].tolist()]
        missing = (
            column.isna().to_numpy() | np.array(list(map(is_missing_word, texts)), bool)[codes]
        )
        if missing.any():
            raise InputError(
                f"{table.name}: the column {name!r} (named in `person`) is empty in "
                f"{missing.sum():,} of the rows, such as {table.place(int(missing.argmax()))}. "
                "Say who each row is about, or remove those rows."
            )
        found.append(pd.util.hash_array(np.array(texts, dtype=object)).view(np.int64)[codes])
    return found


MISSING_GROUP = "(missing)"
_MOST_NAMED = 100


@dataclass(frozen=True)
class Partition:
    """The groups of a column, or of a crossing of columns, that have rows."""

    columns: tuple[str, ...]
    values: list[tuple[str, ...]]
    codes: Ints
    unmixing: csr_array | None = None
    """Where `codes` are randomised responses: by true group and code, a row's signed weight."""


def columns_of(spec: str | Sequence[str]) -> tuple[str, ...]:
    return (spec,) if isinstance(spec, str) else tuple(dict.fromkeys(spec))


def names_in(given: Any) -> list[str]:
    """The names in an argument that has not been checked yet."""
    if isinstance(given, str):
        return [given]
    several = isinstance(given, Collection) and getattr(given, "ndim", 1) == 1
    return [name for item in given for name in names_in(item)] if several else []


def group_columns(groups: Any) -> list[str]:
    """The columns that an unchecked `groups` names. Very many names are the rows' values."""
    named = names_in(groups) if isinstance(groups, str | list | tuple) else []
    return named if len(named) < _MOST_NAMED else []


def partitions(table: Table, options: DataOptions, problems: Problems) -> list[Partition]:
    found: dict[frozenset[str], Partition] = {}
    grouped = [name for spec in options.groups for name in columns_of(spec)]
    for name in options.bands.keys() - grouped:
        problems.add(f"bands: {name!r} is not in `groups`. Add it there, or drop its bands.")
    for columns in map(columns_of, options.groups):
        for name in columns:
            with problems.collect():
                table.require(name, "named in `groups`", single=True)
        if all(table.has(name) and name in table.frame for name in columns):
            with problems.collect():
                found.setdefault(frozenset(columns), partition(table, columns, options.bands))
    return list(found.values())


def partition(
    table: Table, columns: tuple[str, ...], bands: Mapping[str, Sequence[float]]
) -> Partition:
    groups, codes, names = np.zeros(len(table.frame), dtype=np.intp), [], []
    for name in columns:
        found, texts = _banded(table, name, bands[name]) if name in bands else _as_is(table, name)
        codes.append(np.where(found < 0, len(texts), found))
        names.append([*texts, MISSING_GROUP])
        _, first, groups = np.unique(
            groups * len(names[-1]) + codes[-1], return_index=True, return_inverse=True
        )
        if len(first) > MOST_GROUPS:
            raise InputError(
                f"groups: {' & '.join(columns)} makes over {MOST_GROUPS:,} groups, which is the "
                "limit. Use coarser columns, or `bands`."
            )
    labels = [tuple(t[c[row]] for t, c in zip(names, codes, strict=True)) for row in first]
    return Partition(columns, labels, groups)


def _as_is(table: Table, name: str) -> tuple[Ints, list[str]]:
    column = typed_column(table, name, codes_as_text=True)
    refuse_identifier(column, name, "named in `groups`", "Leave it out, or give it `bands`.")
    values = distinct_values(column)
    return match(column, values), list(map(as_text, values))


def _banded(table: Table, name: str, edges: Sequence[float]) -> tuple[Ints, list[str]]:
    """A value on an edge belongs to the band above it."""
    column = typed_column(table, name)
    numbers = pd.to_numeric(column.astype(object), errors="coerce").to_numpy(float, na_value=np.nan)
    if words := distinct_values(column[np.isnan(numbers)]):
        raise InputError(
            f"{table.name}: the column {name!r} has `bands`, but holds {listing(words, most=4)}. "
            "Bands need numbers."
        )
    texts = list(map(as_text, edges))
    between = [f"{low} to under {high}" for low, high in pairwise(texts)]
    codes = np.where(np.isnan(numbers), -1, np.searchsorted(edges, numbers, side="right"))
    return codes, [f"under {texts[0]}", *between, f"{texts[-1]} and over"]


def per_row_groups(table: Table, groups: Any) -> Table | None:
    """A one-column table where `groups` holds a value for each row instead of column names."""
    frame = table.frame
    if isinstance(groups, list | tuple | np.ndarray | pd.Index | ExtensionArray):
        if len(groups) != len(frame) or any(np.ndim(item) for item in groups):
            return None
        if len(set(groups)) == len(groups) and any(item in frame.columns for item in groups):
            return None
        groups = pd.Series(list(groups), index=frame.index, dtype=object)
    if not isinstance(groups, pd.Series):
        return None
    if table.layout:  # Arrays have no index to align with: their rows go by position.
        if len(groups) != len(frame):
            raise InputError(
                f"groups has {len(groups)} values and the test set {len(frame)} rows. Give one "
                "value per row, or name an array."
            )
        groups = groups.set_axis(frame.index)
    if not groups.index.equals(frame.index):
        if not (groups.index.is_unique and frame.index.isin(groups.index).all()):
            raise InputError(
                "groups is a Series whose index does not cover the test table's. Give it the same "
                "index, or name a column of the table."
            )
        groups = groups.loc[frame.index]
    name = "group" if groups.name is None else str(groups.name)
    return replace(table, frame=groups.to_frame(name), untyped=False, layout=Layout(), guesses=())
