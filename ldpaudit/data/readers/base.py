"""What all readers share: the limits on a table's size, and the record of one reading.

Each limit is checked before the table is built, so that a huge or damaged file ends in a clear
error and not in running out of memory.
"""

import lzma
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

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
    names: Sequence[str]
    """The columns that the audit needs. They help to find the header and the sheet."""
    options: ReadOptions
    guesses: list[str] = field(default_factory=list)
    """A sentence for each choice that was not the plain default."""
    doubts: dict[str, str] = field(default_factory=dict)
    """For each column that could be read in two ways, the error to raise if it is used."""
    code_page: str | None = None
    """The text encoding, if it was guessed and is none of Unicode's."""
    non_ascii: dict[str, list[str]] = field(default_factory=dict)
    """With a `code_page`, each column's distinct cells that depend on that guess."""
    empty_rows: int = 0
    written: Written | None = None
    verbatim: Sequence[str] = ()
    """Columns that are known to hold text, in which a comma is no decimal or thousands mark."""

    @contextmanager
    def parsing(self, kind: str, *errors: type[Exception]) -> Iterator[None]:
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
                f"{self.source} cannot be read as {kind} ({describe(error)}). It may be cut "
                "short: copy or export it again."
            ) from None


def note_saved_index(names: Sequence[str], context: ReadContext) -> None:
    """Record that these columns, if any, were taken for a saved row index and left out."""
    if names:
        context.guesses.append(
            f"A saved row index ({listing(names)}) was left out; naming it in `features` keeps it."
        )
