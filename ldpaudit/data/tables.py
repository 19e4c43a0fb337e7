"""`Table`, the rows as the user gave them, and `as_table`, which makes one from any source.

A source is a file, a folder of Parquet files, a data frame, named arrays or a torch Dataset. The
cells of a text file stay text here, because only the model can show which types it expects.
"""

import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ldpaudit.data import arrays
from ldpaudit.data.parquet_folder import ParquetFolder
from ldpaudit.data.readers import read_table, typed_formats
from ldpaudit.data.readers.base import ReadContext, UnsettledError, Written, check_bytes
from ldpaudit.errors import InputError, suggestion
from ldpaudit.numerics import Bools
from ldpaudit.schema.data_settings import ReadOptions
from ldpaudit.schema.result import DroppedRows


@dataclass(frozen=True)
class Table:
    """The rows of one source, with what is known about how they were read."""

    frame: pd.DataFrame
    name: str
    """What messages call it."""
    untyped: bool = False
    """Whether its cells are still a file's text, with "" for an empty one."""
    file_hash: str | None = None
    layout: arrays.Layout = field(default_factory=arrays.Layout)
    offered: Sequence[str] = ()
    """The names of all the source's arrays, read or not."""
    unread: Mapping[str, Callable[[], pd.Series | None]] = field(default_factory=dict)
    """For each array that was not needed, a function that reads it as a column."""
    guesses: tuple[str, ...] = ()
    """A sentence for each choice in reading it that was not the plain default."""
    dropped: tuple[DroppedRows, ...] = ()
    doubts: Mapping[str, str] = field(default_factory=dict)
    """Columns that could be read in two ways, each with the message that `require` raises."""
    folder: Path = Path()
    """Where the paths in its cells start from."""
    headless: bool = False
    """Whether the line that was taken for the header has none of the needed names."""
    written: Written | None = None
    code_page: str | None = None
    """The file's text encoding, if it was guessed and is none of Unicode's."""
    non_ascii: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """With a `code_page`, each column's distinct cells that depend on that guess."""
    converted: frozenset[str] = frozenset()
    """The columns that hold a model's values already, even if the table is `untyped`."""

    def is_untyped(self, name: str) -> bool:
        """Whether this column still holds a file's text."""
        return self.untyped and name not in self.converted

    def as_typed(self, name: str) -> pd.Series:
        """Return a column with the spaces, number marks and errors that reading took out."""
        if self.written is None or name not in self.written.cells:
            return self.frame[name]
        return pd.Series(self.written.cells[name][self.frame.index], self.frame.index, dtype=object)

    def place(self, row: int) -> str:
        """Say where a user finds the row at this position, as in "line 12"."""
        if self.written:
            return f"{self.written.unit} {self.written.lines[self.frame.index[row]]}"
        if self.file_hash and self.frame.index.dtype.kind != "i":
            return f"data row {row + 1}"
        return f"the row with index {self.frame.index[row : row + 1].tolist()[0]!r}"

    def noting_dropped(self, rows: int, role: str, reason: str) -> "Table":
        """Return the table with a record that `rows` rows were left out, if any were."""
        dropped = [DroppedRows(table=role, rows=rows, reason=reason)] if rows else []
        return replace(self, dropped=(*self.dropped, *dropped))

    def keeping(self, rows: Bools, role: str, reason: str) -> "Table":
        """Keep the marked rows, and record the `reason` for leaving out the others."""
        noted = self.noting_dropped(int((~rows).sum()), role, reason)
        return replace(noted, frame=self.frame[rows])

    def with_columns(self, columns: Mapping[str, Any], **changes: Any) -> "Table":
        """Return the table with these columns replaced or added, and any other fields changed."""
        frame = self.frame.copy(deep=False)
        for name, column in columns.items():
            frame[name] = column
        return replace(self, frame=frame, **changes)

    def has(self, name: str) -> bool:
        """Whether it has a column, or an array, of this name."""
        return name in (self.layout.shapes if self.layout else self.frame.columns)

    def require(self, name: str, role: str, *, single: bool = False) -> None:
        """Raise an `InputError` unless the table has this column and can read it in only one way.

        `role` says in the message why it is needed. With `single`, an array must have one value per
        row.
        """
        if not self.has(name):
            kind, known = ("array", self.offered) if self.layout else ("column", self.frame.columns)
            remedy = " If the file has no header, name its columns with `columns`." * self.headless
            raise InputError(
                f"{self.name} has no {kind} {name!r} ({role}). {suggestion(name, known)}{remedy}"
            )
        if name in self.doubts:
            raise InputError(self.doubts[name])
        if single and name in self.layout.wide:
            raise InputError(
                f"{self.name}: the array {name!r} ({role}) has the shape "
                f"{(len(self.frame), *self.layout.shapes[name])}. Give one value per row; for "
                "one-hot rows, that is their `argmax(axis=1)`."
            )


def as_table(
    source: object,
    role: str,
    names: Sequence[str] = (),
    reading: ReadOptions | None = None,
    *,
    verbatim: Sequence[str] = (),
) -> Table:
    """Read a data frame, arrays, a Dataset, a file or a folder. `role` is "test" or "train".

    `names` are the columns that the audit needs, the label first. They help to find the header and
    the sheet, and settle the header's spelling. Of named arrays, only these are read. The
    `verbatim` columns are known to be text, so their cells are never rewritten as numbers.
    """
    context = ReadContext(f"The {role} table", list(dict.fromkeys(names)), reading or ReadOptions())
    context.verbatim = verbatim
    if isinstance(source, tuple) and len(source) == 2:
        source = dict(zip("xy", source, strict=True))
    if arrays.is_dataset(source):
        source = arrays.dataset_arrays(source, f"The {role} Dataset")
    if folder := ParquetFolder.at(source):
        context.source = str(folder.path)
        whole = typed_formats.with_needed_names(folder.read(), context)
        table = Table(whole, context.source, file_hash=folder.file_hash, folder=folder.path)
    elif isinstance(source, str | os.PathLike):
        context.source = str(Path(source))
        table = _of_file(Path(source), role, context)
    elif isinstance(source, Mapping) and all(isinstance(key, str) for key in source):
        context.source = f"The {role} set"
        table = _of_arrays(source, role, context)
    elif (frame := typed_formats.from_memory(source, context)) is not None:
        table = Table(typed_formats.with_needed_names(frame, context), context.source)
        if isinstance(source, np.ndarray) and source.dtype.kind in "US":
            table = replace(table, frame=table.frame.map(str.strip).astype(object), untyped=True)
    else:
        raise InputError(
            f"{role} is a {type(source).__name__}. Give a pandas DataFrame, a polars or pyarrow "
            "table, a numpy array, a mapping of names to arrays, a pair of arrays (x, y), a torch "
            "Dataset, or the path of a file."
        )
    if len(table.frame) == 0:
        raise InputError(f"{table.name} is empty: it has no rows. Give a table with data.")
    if doubts := [context.doubts[name] for name in context.names if name in context.doubts]:
        raise UnsettledError(*doubts)
    table = replace(table, guesses=tuple(context.guesses), doubts=context.doubts)
    return table.noting_dropped(context.empty_rows, role, "they are empty")


def read_file(path: Path, role: str) -> bytes:
    """Return a file's bytes. `role` says in an error which file it is."""
    try:
        return path.read_bytes()
    except OSError as error:
        is_absent = isinstance(error, FileNotFoundError)
        fault = "does not exist" if is_absent else f"cannot be read ({error.strerror})"
        raise InputError(f"The {role} file {path} {fault}. Correct the path.") from None


def check_file(path: Path, role: str) -> None:
    """Raise the faults of a data file that show without knowing which columns are needed."""
    if ParquetFolder.at(path):
        return
    if _is_npz(path, content := _content(path, role)):
        arrays.open_npz(content, str(path))
    else:
        with suppress(UnsettledError):
            as_table(path, role)


def _content(path: Path, role: str) -> bytes:
    """Return a data file's bytes, unless it is over the size limit."""
    with suppress(OSError):  # `read_file` says what is wrong.
        check_bytes(path.stat().st_size, str(path))
    return read_file(path, role)


def _is_npz(path: Path, content: bytes) -> bool:
    """Whether it is a zip archive whose first member is an array, or what is left of one."""
    if path.suffix.lower() == ".npz" and b"PK\x03\x04".startswith(content[:4]):
        return True
    name = content[30 : 30 + int.from_bytes(content[26:28], "little")]
    return content.startswith(b"PK\x03\x04") and name.endswith(b".npy")


def _of_arrays(stored: Mapping[str, Any], role: str, context: ReadContext) -> Table:
    """Build a table from the needed arrays. The others are read only if someone asks for them."""
    named = arrays.NamedArrays(stored, role, context)
    frame, layout = named.as_columns(context.names)

    def column(name: str) -> pd.Series | None:
        with suppress(InputError):  # The audit does not need it, so it may be of any kind.
            return named.as_columns([context.names[0], name])[0].get(name)
        return None

    unread = {name: partial(column, name) for name in named.offered if name not in layout.shapes}
    return Table(frame, context.source, layout=layout, offered=named.offered, unread=unread)


def _of_file(path: Path, role: str, context: ReadContext) -> Table:
    """Read the arrays or the table in a file."""
    content = _content(path, role)
    if _is_npz(path, content):
        table = _of_arrays(arrays.open_npz(content, str(path)), role, context)
    else:
        frame, untyped = read_table(content, context)
        headless = untyped and not context.options.columns and not set(context.names) & set(frame)
        table = Table(frame, str(path), untyped, headless=headless, written=context.written)
    if context.code_page:
        # A wrong guess shows up as an unknown column, label or category, so those errors name it.
        name = f"{path} (read as {context.code_page}; if that is wrong, set `encoding`)"
        table = replace(table, name=name, code_page=context.code_page, non_ascii=context.non_ascii)
    return replace(table, file_hash=hashlib.sha256(content).hexdigest(), folder=path.parent)


def table_hash(table: Table) -> str:
    """Return the SHA-256 of the table's file, or of its names and cells if it has no file."""
    if table.file_hash is not None:
        return table.file_hash
    if table.layout.pixels:
        return _arrays_hash(table)
    try:
        cells = pd.util.hash_pandas_object(table.frame, index=False)
    except TypeError:  # Cells such as lists have no hash of their own.
        cells = pd.util.hash_pandas_object(table.frame.astype(str), index=False)
    return hashlib.sha256(repr(list(table.frame)).encode() + cells.to_numpy().tobytes()).hexdigest()


def _arrays_hash(table: Table) -> str:
    """Hash one array at a time, since images have too many columns to take one by one."""
    digest = hashlib.sha256()
    for name, shape in table.layout.shapes.items():
        part = table.frame[table.layout.columns([name])]
        cells = part.to_numpy()
        digest.update(repr((name, len(cells), shape, cells.dtype.str)).encode())
        if cells.dtype.kind not in "biuf":
            cells = pd.util.hash_pandas_object(part, index=False).to_numpy()
        digest.update(np.ascontiguousarray(cells).data)
    return digest.hexdigest()
