"""What all readers share: the limits on size, the record of a reading, and columns' names.

Each limit is checked before the table is built, so that a huge or damaged file ends in a clear
error and not in running out of memory. Only the arrays of an `.npz` file may have more columns.

A header that differs from a needed name only in letter case or stray spaces is taken for that name,
unless another column has the exact one. A saved row index (an unnamed first column, `Unnamed: 0` or
`__index_level_0__`) is left out unless the audit needs it. A repeated name is numbered as pandas
numbers it. Each guess other than the plain default is recorded, without quoting any cell.
"""

import lzma
import re
import unicodedata
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count

import pyarrow as pa

from ldpaudit.errors import InputError, describe, listing
from ldpaudit.numerics import Array, Ints
from ldpaudit.schema.data_settings import ReadOptions

MAX_BYTES = 4 * 2**30
MAX_COLUMNS = 20_000
MAX_CELLS = 500_000_000
MAX_SHEET_CELLS = 100_000_000
"""Lower, since a sheet is loaded as a full rectangle of objects, empty cells included."""

MISSING = r"(?i)^(|na|n/a|#n/a|<na>|-?nan|null|none|\?|[-+]?inf)$"
"""Matches the cells that may stand among numbers without making the column text."""
_INDEX = re.compile(r"Unnamed: 0(\.\d+)*|__index_level_\d+__")


def check_bytes(size: int, source: str) -> None:
    """Refuse a table that takes more than `MAX_BYTES` when unpacked."""
    if size > MAX_BYTES:
        raise InputError(
            f"{source} holds more than {MAX_BYTES / 2**30:g} GiB when unpacked, which is the "
            "limit. Give a sample of its rows, or only the columns that the audit needs."
        )


def check_shape(rows: int, columns: int, source: str) -> None:
    """Refuse a table with too many columns or cells."""
    if columns > MAX_COLUMNS:
        raise InputError(
            f"{source} has {columns:,} columns, and the limit is {MAX_COLUMNS:,}. Keep only the "
            "columns that the audit needs, or give wide inputs as arrays in an .npz file."
        )
    if rows * columns > MAX_CELLS:
        raise InputError(
            f"{source} has {rows:,} rows of {columns:,} columns, and the limit is {MAX_CELLS:,} "
            "cells. Give a sample of its rows, or only the columns that the audit needs."
        )


_DAMAGE = (ValueError, OSError, EOFError, NotImplementedError, pa.ArrowException)
_DAMAGED_ARCHIVE = (zlib.error, lzma.LZMAError, zipfile.BadZipFile)


@contextmanager
def parsing(source: object, kind: str, *errors: type[Exception]) -> Iterator[None]:
    """Report a library's failure as a file that cannot be read as `kind`.

    Put it around that library's calls only, so that a bug in ldpaudit is not blamed on the
    file.
    """
    try:
        yield
    except InputError:
        raise
    except (*_DAMAGE, *_DAMAGED_ARCHIVE, *errors) as error:
        raise InputError(
            f"{source} cannot be read as {kind} ({describe(error)}). It may be cut "
            "short: copy or export it again."
        ) from None


class UnsettledError(InputError):
    """A file that might be readable with a key such as `separator`, or once it is known which
    columns are needed.
    """


@dataclass(frozen=True)
class Written:
    """How a table looked in its file, so that a message can point to a line and a model can get a
    cell exactly as it was typed.
    """

    lines: Ints
    """Each row's number in the file."""
    unit: str
    """What the file calls a row: "line" in a text file, and "row" in a sheet."""
    cells: Mapping[str, Array]
    """The original cells of the columns in which reading removed spaces, marks or errors."""


@dataclass
class ReadContext:
    """What a reader is asked for, and what it notes while it reads one table."""

    source: str
    """What messages call the table."""
    names: Sequence[str] = ()
    """The columns that the audit needs. They help to find the header and the sheet."""
    options: ReadOptions = field(default_factory=ReadOptions)
    verbatim: Sequence[str] = ()
    """Columns that are known to hold text, in which a comma is no decimal or thousands mark."""
    guesses: list[str] = field(default_factory=list)
    """A sentence for each choice that was not the plain default."""
    doubts: dict[str, str] = field(default_factory=dict)
    """For each column that could be read in two ways, the error to raise if it is used."""
    code_page: str | None = None
    """The text encoding, if it was guessed and is none of Unicode's."""
    non_ascii: dict[str, list[str]] = field(default_factory=dict)
    """With a `code_page`, each column's distinct cells that depend on that guess."""
    empty_rows: int = 0
    separator: str | None = None
    plain: set[int] = field(default_factory=set)
    """The positions of the columns that were stored as numbers, whose marks are not in doubt."""
    unit: str = "line"
    lines: Sequence[int] | Ints = ()
    """While a grid of text is read: each row's number in the file, which calls a row a `unit`."""
    written: Written | None = None


def note_saved_index(names: Sequence[str], context: ReadContext) -> None:
    """Record that these columns, if any, were taken for a saved row index and left out."""
    if names:
        context.guesses.append(
            f"A saved row index ({listing(names)}) was left out; naming it in `features` keeps it."
        )


def folded(name: str) -> str:
    """Normalise a name, so that letter case and spaces that are hard to see make no difference."""
    name = unicodedata.normalize("NFC", name).replace("\u200b", "").replace("\ufeff", "")
    return " ".join(name.casefold().split())


def loose(name: str) -> str:
    """Like `folded`, but spaces also equal underscores, since LightGBM stores `a b` as `a_b`."""
    return folded(name).replace(" ", "_")


def matches(row: Sequence[str], names: Sequence[str]) -> int:
    """Count how many of `names` the row holds, in any spelling."""
    return len({loose(cell) for cell in row if cell} & {loose(name) for name in set(names)})


def respelled(columns: Sequence[str], names: Sequence[str], context: ReadContext) -> list[str]:
    """Rename the columns that differ from one of `names` only in case, spaces or underscores.

    A column with the exact name always wins, and two near matches for one name are an error.
    """
    result, needed = list(columns), dict.fromkeys(names)
    for key in (folded, loose):
        present = {*result, *(column.replace(" ", "_") for column in result)}
        free: dict[str, list[int]] = {}
        for at, column in enumerate(result):
            if column not in needed:
                free.setdefault(key(column), []).append(at)
        for name in needed:
            if name in result or (key is loose and name in present):
                continue
            if len(near := free.pop(key(name), [])) > 1:
                raise InputError(
                    f"{context.source} has the columns {listing(columns[at] for at in near)}, "
                    f"and each could be {name!r}. Rename one."
                )
            if near:
                result[near[0]] = name
    if changed := [(old, new) for old, new in zip(columns, result, strict=True) if old != new]:
        old, new = zip(*changed, strict=True)
        context.guesses.append(
            f"{listing(old)} in the header {'was' if len(old) == 1 else 'were'} taken to mean "
            f"{listing(new)}; a column with the exact name overrides this."
        )
    return result


def named_columns(
    columns: Sequence[str], context: ReadContext, are_equal: Callable[[int, int], bool]
) -> dict[str, int]:
    """Return each column's position, under the name that the audit knows it by.

    Repeated names are numbered as pandas does (`a`, `a.1`), and then near matches are respelled. A
    saved row index is left out, unless the audit needs it.

    A repeated name is recorded as in doubt, unless the numbered ones are needed too, or `are_equal`
    says that the columns at those positions hold the same cells.
    """
    names, taken = list(columns), set(columns)
    places: dict[str, list[int]] = {}
    for at, name in enumerate(columns):
        if earlier := places.setdefault(name, []):
            numbered = (f"{name}.{number}" for number in count(len(earlier)))
            names[at] = next(new for new in numbered if new not in taken)
            taken.add(names[at])
        earlier.append(at)
    names = respelled(names, context.names, context)
    for name, (first, *others) in places.items():
        is_told_apart = any(names[at] in context.names for at in others)
        if not (is_told_apart or all(are_equal(first, at) for at in others)):
            context.doubts[names[first]] = (
                f"{context.source} has two columns named {name!r} that differ (columns "
                f"{first + 1} and {others[-1] + 1}). Rename the one that is not meant."
            )
    needed = set(map(loose, context.names))
    index = [n for at, n in enumerate(names) if _INDEX.fullmatch(n) or (at == 0 and not n)]
    index = [name for name in index if loose(name) not in needed]
    note_saved_index(index, context)
    return {name: at for at, name in enumerate(names) if name not in index}
