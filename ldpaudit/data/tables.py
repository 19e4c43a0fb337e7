"""The SHA-256 of a table: of its file where there is one.

Tables from files, data frames and arrays.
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

from ldpaudit.data import arrays as array_sources
from ldpaudit.data import arrays as torch_datasets
from ldpaudit.data.arrays import Layout
from ldpaudit.data.parquet_folder import ParquetFolder
from ldpaudit.data.readers import base as limits
from ldpaudit.data.readers import typed_formats as frames
from ldpaudit.data.readers.base import ReadContext, UnsettledError, Written
from ldpaudit.data.readers.detect import read_table
from ldpaudit.errors import InputError, suggestion
from ldpaudit.schema.data_settings import ReadOptions
from ldpaudit.schema.result import DroppedRows


@dataclass(frozen=True)
class Table:
    """Rows as they were given. `untyped` cells are still the file's text, with "" for empty."""

    frame: pd.DataFrame
    name: str
    untyped: bool = False
    file_hash: str | None = None
    layout: Layout = field(default_factory=Layout)
    offered: Sequence[str] = ()
    """The names of all the source's arrays, read or not."""
    unread: Mapping[str, Callable[[], pd.Series | None]] = field(default_factory=dict)
    """For each array that was not needed, what reads it as a column."""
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
    converted: frozenset[str] = frozenset()
    """The columns that hold a model's values already, even if the table is `untyped`."""

    def is_untyped(self, name: str) -> bool:
        return self.untyped and name not in self.converted

    def as_typed(self, name: str) -> pd.Series:
        """A column with the spaces, marks and errors that reading a file takes out."""
        if self.written is None or name not in self.written.cells:
            return self.frame[name]
        return pd.Series(self.written.cells[name][self.frame.index], self.frame.index, dtype=object)

    def place(self, row: int) -> str:
        """Where a user finds the row at this position."""
        if self.written:
            return f"{self.written.unit} {self.written.lines[self.frame.index[row]]}"
        if self.file_hash and self.frame.index.dtype.kind != "i":
            return f"data row {row + 1}"
        return f"the row with index {self.frame.index[row : row + 1].tolist()[0]!r}"

    def noting_dropped(self, rows: int, role: str, reason: str) -> "Table":
        """With a record of rows that were left out, if there were any."""
        dropped = [DroppedRows(table=role, rows=rows, reason=reason)] if rows else []
        return replace(self, dropped=(*self.dropped, *dropped))

    def has(self, name: str) -> bool:
        return name in (self.layout.shapes if self.layout else self.frame.columns)

    def require(self, name: str, role: str, *, single: bool = False) -> None:
        """With `single`, it must also have just one value per row."""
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
    """The table in a data frame, in arrays or at a path. `role` is "test" or "train".

    `names` are columns that the audit needs, the label first. They find the header and the sheet,
    and settle the spelling of the header. Of named arrays, only these are read.
    """
    context = ReadContext(f"The {role} table", list(dict.fromkeys(names)), reading or ReadOptions())
    context.verbatim = verbatim
    if isinstance(source, tuple) and len(source) == 2:
        source = dict(zip("xy", source, strict=True))
    if torch_datasets.is_dataset(source):
        source = torch_datasets.dataset_arrays(source, f"The {role} Dataset")
    if folder := ParquetFolder.at(source):
        context.source = str(folder.path)
        whole = frames.with_needed_names(folder.read(context), context)
        table = Table(whole, context.source, file_hash=folder.file_hash, folder=folder.path)
    elif isinstance(source, str | os.PathLike):
        context.source = str(Path(source))
        table = replace(_read(Path(source), role, context), folder=Path(source).parent)
    elif isinstance(source, Mapping) and all(isinstance(key, str) for key in source):
        context.source = f"The {role} set"
        table = _of_arrays(source, role, context)
    elif (frame := frames.from_memory(source, context)) is not None:
        table = Table(frames.with_needed_names(frame, context), context.source)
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
    if needed := [context.doubts[name] for name in context.names if name in context.doubts]:
        raise UnsettledError(*needed)
    table = replace(table, guesses=tuple(context.guesses), doubts=context.doubts)
    return table.noting_dropped(context.empty_rows, role, "they are empty")


def read_file(path: Path, role: str) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        raise InputError(f"The {role} file {path} does not exist. Correct the path.") from None
    except OSError as error:
        raise InputError(
            f"The {role} file {path} cannot be read ({error.strerror}). Give a readable file."
        ) from None


def check_file(path: Path, role: str) -> None:
    """Raise what can be found wrong with a file before it is known what to take from it."""
    if ParquetFolder.at(path):
        return
    if _is_npz(path, content := _content(path, role)):
        array_sources.open_npz(content, str(path))
    else:
        with suppress(UnsettledError):
            as_table(path, role)


def _content(path: Path, role: str) -> bytes:
    with suppress(OSError):  # `read_file` says what is wrong.
        limits.check_bytes(path.stat().st_size, str(path))
    return read_file(path, role)


def _is_npz(path: Path, content: bytes) -> bool:
    """Whether it is a zip archive whose first member is an array, or what is left of one."""
    if path.suffix.lower() == ".npz" and b"PK\x03\x04".startswith(content[:4]):
        return True
    name = content[30 : 30 + int.from_bytes(content[26:28], "little")]
    return content.startswith(b"PK\x03\x04") and name.endswith(b".npy")


def _of_arrays(arrays: Mapping[str, Any], role: str, context: ReadContext) -> Table:
    arrays = array_sources.Respelled(arrays, context)
    frame, layout = array_sources.flatten(arrays, context.names, role, context.source)
    offered = array_sources.offered_names(list(arrays), context.names, role)

    def column(name: str) -> pd.Series | None:
        with suppress(InputError):  # The audit does not need it, so it may be of any kind.
            return array_sources.flatten(arrays, [context.names[0], name], role, "")[0].get(name)
        return None

    unread = {name: partial(column, name) for name in offered if name not in layout.shapes}
    return Table(frame, context.source, layout=layout, offered=offered, unread=unread)


def _read(path: Path, role: str, context: ReadContext) -> Table:
    content = _content(path, role)
    digest = hashlib.sha256(content).hexdigest()
    if content.startswith(b"\x93NUMPY"):
        raise InputError(
            f"{path} holds a single array with no name. Save the inputs and the labels together "
            "with numpy.savez."
        )
    if _is_npz(path, content):
        arrays = array_sources.open_npz(content, str(path))
        return replace(_of_arrays(arrays, role, context), file_hash=digest)
    frame, untyped = read_table(content, context)
    headless = untyped and not context.options.columns and not set(context.names) & set(frame)
    return Table(
        frame,
        str(path),
        untyped=untyped,
        file_hash=digest,
        headless=headless,
        written=context.written,
    )


def table_hash(table: Table) -> str:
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
    """An array at a time, since images have too many columns to take one by one."""
    digest = hashlib.sha256()
    for name, shape in table.layout.shapes.items():
        part = table.frame[table.layout.columns([name])]
        cells = part.to_numpy()
        digest.update(repr((name, len(cells), shape, cells.dtype.str)).encode())
        if cells.dtype.kind not in "biuf":
            cells = pd.util.hash_pandas_object(part, index=False).to_numpy()
        digest.update(np.ascontiguousarray(cells).data)
    return digest.hexdigest()
