"""Who each row is about. Identifiers become numbers here, so that no output can hold one."""

import re
from collections.abc import Collection, Iterator, Sequence

import numpy as np
import pandas as pd

from ldpaudit.arrays import Ints
from ldpaudit.data.columns import is_missing_word, typed_column
from ldpaudit.data.sizes import FEW_PEOPLE
from ldpaudit.data.tables import Table
from ldpaudit.data.values import as_text, value_codes
from ldpaudit.errors import InputError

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
