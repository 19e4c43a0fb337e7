"""`Table`, the rows as the user gave them, and `as_table`, which makes one from any source.

A source is a file, a folder of Parquet files, a data frame, named arrays or a torch Dataset. The
cells of a text file stay text here, because only the model can show which types it expects.

The audit works on columns, so each element of an array becomes a column, in row-major order. A
`Layout` remembers which columns belong together, so that the model gets its array back and the
report can use the array's name. Pickled data is never loaded.

The first axis of an array is the rows, and NaN is a missing value. Only the arrays that the audit
names are read. Nothing is scaled, so bytes keep the range from 0 to 255.
"""

import hashlib
import io
import math
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ldpaudit.data.parquet_folder import ParquetFolder
from ldpaudit.data.readers import base, read_table, typed_formats
from ldpaudit.data.readers.base import ReadContext, UnsettledError, Written
from ldpaudit.errors import InputError, Problems, describe, listing, suggestion
from ldpaudit.numerics import Array, Bools
from ldpaudit.schema.data_settings import ReadOptions
from ldpaudit.schema.result import DroppedRows

Shape = tuple[int, ...]

_LEAST_PIXELS = 256
_SUFFIXES = ("_test", "_train")
_REMEDY = "Give a dense array of numbers, booleans or text, whose rows all have the same shape."


def element_names(name: str, shape: Shape) -> list[str]:
    """Name an array's columns `x[0,0]`, `x[0,1]` and so on, or just `x` if it has only one."""
    if math.prod(shape) == 1:
        return [name]
    return [f"{name}[{','.join(map(str, index))}]" for index in np.ndindex(shape)]


@dataclass(frozen=True)
class Layout:
    """Which columns make up which array. It is empty for a table that did not come from arrays."""

    shapes: Mapping[str, Shape] = field(default_factory=dict)
    """The shape of one row of each array."""

    def __bool__(self) -> bool:
        return bool(self.shapes)

    @cached_property
    def wide(self) -> dict[str, list[str]]:
        """The columns of each array that has several elements."""
        several = {name: shape for name, shape in self.shapes.items() if math.prod(shape) > 1}
        return {name: element_names(name, shape) for name, shape in several.items()}

    @cached_property
    def pixels(self) -> frozenset[str]:
        """The columns of the arrays that are images: large, and with several axes to a row."""
        images = [n for n, s in self.shapes.items() if len(s) > 1 and math.prod(s) >= _LEAST_PIXELS]
        return frozenset(self.columns(images))

    @cached_property
    def _owners(self) -> dict[str, str]:
        return {column: name for name, columns in self.wide.items() for column in columns}

    def columns(self, names: Iterable[str]) -> list[str]:
        """Expand the names of arrays into those of their columns. Other names stay."""
        return [column for name in names for column in self.wide.get(name, [name])]

    def gather(self, columns: Iterable[str]) -> dict[str, list[str]]:
        """Group columns under the names that the user knows: an element goes under its array."""
        by_array: dict[str, list[str]] = {}
        for column in columns:
            by_array.setdefault(self._owners.get(column, column), []).append(column)
        return by_array

    def only(self, names: Iterable[str]) -> "Layout":
        """Return the layout of some of the arrays, in the order given."""
        return Layout({name: self.shapes[name] for name in names if name in self.shapes})


@dataclass(frozen=True)
class Table:
    """The rows of one source, with what is known about how they were read."""

    frame: pd.DataFrame
    name: str
    """What messages call it."""
    untyped: bool = False
    """Whether its cells are still a file's text, with "" for an empty one."""
    file_hash: str | None = None
    layout: Layout = field(default_factory=Layout)
    offered: Sequence[str] = ()
    """The names of all the source's arrays, read or not."""
    unread: Mapping[str, Callable[[], pd.Series | None]] = field(default_factory=dict)
    """For each array that was not needed, a function that reads it as a column."""
    guesses: tuple[str, ...] = ()
    """A sentence for each choice in reading it that was not the plain default."""
    dropped: tuple[DroppedRows, ...] = ()
    folder: Path = Path()
    """Where the paths in its cells start from."""
    headless: bool = False
    """Whether the line that was taken for the header has none of the needed names."""
    written: Written | None = None
    context: ReadContext = field(default_factory=lambda: ReadContext(""))
    """The options that it was read with, any doubts about its columns, and a guessed code page."""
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
        if name in self.context.doubts:
            raise InputError(self.context.doubts[name])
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
    names = list(dict.fromkeys(names))
    context = ReadContext(f"The {role} table", names, reading or ReadOptions(), verbatim)
    if isinstance(source, tuple) and len(source) == 2:
        source = dict(zip("xy", source, strict=True))
    if is_dataset(source):
        source = _dataset_arrays(source, f"The {role} Dataset")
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
    if doubts := [context.doubts[name] for name in names if name in context.doubts]:
        raise UnsettledError(*doubts)
    table = replace(table, guesses=tuple(context.guesses), context=context)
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
    if not ParquetFolder.at(path) and _npz_arrays(path, _content(path, role)) is None:
        with suppress(UnsettledError):
            as_table(path, role)


def _content(path: Path, role: str) -> bytes:
    """Return a data file's bytes, unless it is over the size limit."""
    with suppress(OSError):  # `read_file` says what is wrong.
        base.check_bytes(path.stat().st_size, str(path))
    return read_file(path, role)


def _of_arrays(stored: Mapping[str, Any], role: str, context: ReadContext) -> Table:
    """Build a table from the needed arrays. The others are read only if someone asks for them."""
    named = _NamedArrays(stored, role, context)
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
    if (arrays := _npz_arrays(path, content)) is not None:
        table = _of_arrays(arrays, role, context)
    else:
        frame, untyped = read_table(content, context)
        headless = untyped and not context.options.columns and not set(context.names) & set(frame)
        table = Table(frame, str(path), untyped, headless=headless, written=context.written)
    if context.code_page:
        # A wrong guess shows up as an unknown column, label or category, so those errors name it.
        name = f"{path} (read as {context.code_page}; if that is wrong, set `encoding`)"
        table = replace(table, name=name)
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


def _npz_arrays(path: Path, content: bytes) -> Mapping[str, Any] | None:
    """Open an `.npz` file, whose arrays are each read only when asked for. Others give None.

    It is a zip archive whose first member is an array, or what is left of one.
    """
    member = content[30 : 30 + int.from_bytes(content[26:28], "little")]
    is_named = path.suffix.lower() == ".npz" or member.endswith(b".npy")
    if not (is_named and b"PK\x03\x04".startswith(content[:4])):
        return None
    with base.parsing(path, "an .npz file"):
        arrays = np.lib.npyio.NpzFile(io.BytesIO(content), allow_pickle=False)
    members = arrays.zip.infolist() if arrays.zip else []
    base.check_bytes(sum(member.file_size for member in members), str(path))
    return arrays


class _NamedArrays:
    """A source's arrays, looked up by the names that the audit uses. Each is read on demand.

    A stored `X` answers to `x`. If the label's array ends in `_test` or `_train`, the source holds
    both sets, and `x` stands for `x_test` or `x_train` according to `role`. Only the label can
    tell, since `blood_test` may be an ordinary name.
    """

    def __init__(self, arrays: Mapping[str, Any], role: str, context: ReadContext) -> None:
        self._arrays, self._role, self._source = arrays, role, context.source
        stored, wanted = list(arrays), []
        for name in context.names:
            spellings = [name + end for end in ("", *_SUFFIXES)]
            wanted += [key for key in spellings if key in stored] or spellings
        self._stored = dict(zip(base.respelled(stored, wanted, context), stored, strict=True))
        label = "".join(context.names[:1]).removesuffix("_test").removesuffix("_train")
        self._has_both = any(label + suffix in self._stored for suffix in _SUFFIXES)
        suffix = f"_{role}" if self._has_both else ""
        self.offered = list(dict.fromkeys(key.removesuffix(suffix) for key in self._stored))

    def as_columns(self, names: Sequence[str]) -> tuple[pd.DataFrame, Layout]:
        """Put those of the named arrays that exist side by side, in the order they are stored."""
        keys, order = self._keys(names), list(self._stored)
        problems, arrays = Problems(), {}
        for name in sorted(keys, key=lambda name: order.index(keys[name])):
            with problems.collect(f"{self._source}: the array {keys[name]!r} "):
                arrays[name] = _load(self._arrays, self._stored[keys[name]])
        if len({len(array) for array in arrays.values()}) > 1:
            lengths = ", ".join(f"{keys[n]!r} has {len(array)}" for n, array in arrays.items())
            problems.add(
                f"{self._source}: the arrays have different numbers of rows ({lengths}). Give each "
                "one entry per person along its first axis."
            )
        problems.raise_if_any()
        layout, blocks = Layout({name: array.shape[1:] for name, array in arrays.items()}), []
        for name, array in arrays.items():
            columns = layout.columns([name])
            # Images are read row by row, and everything else column by column.
            memory_order: Any = "C" if columns[0] in layout.pixels else "F"
            cells = np.array(array.reshape(len(array), len(columns)), order=memory_order)
            blocks.append(pd.DataFrame(cells, columns=columns, copy=False))
        return pd.concat(blocks, axis=1), layout

    def _keys(self, names: Sequence[str]) -> dict[str, str]:
        """Find the array behind each name. Training takes `x_train` even if `x_test` is named."""
        keys, role = {}, self._role
        for name in names:
            stem = name.removesuffix("_test") if role == "train" else name
            choices = [f"{name}_{role}", f"{stem}_{role}", stem, name] if self._has_both else [name]
            if present := [key for key in choices if key in self._stored]:
                keys[name] = present[0]
        if not keys:
            raise InputError(
                f"{self._source} has none of the arrays {listing(dict.fromkeys(names))}. It holds "
                f"{listing(self._stored, most=20) or 'no arrays'}."
            )
        is_mixed = all(any(key.endswith(end) for key in keys.values()) for end in _SUFFIXES)
        if (self._has_both and is_mixed) or len(set(keys.values())) < len(keys):
            raise InputError(
                f"{self._source}: {listing(keys)} stand for {listing(keys.values())}, which mixes "
                "test and training arrays or takes one twice. Give all the same suffix, or none."
            )
        return keys


def _load(arrays: Mapping[str, Any], key: str) -> Array:
    """Read and check one array. An error's text continues a sentence that names the array."""
    try:
        value = arrays[key]
    except Exception as error:  # A damaged member fails in zlib, zipfile or numpy's own parser.
        if "allow_pickle" in str(error):
            raise InputError(
                "has the dtype object. Reading it could run code, so it is never loaded. Save it "
                "with a numeric or text dtype."
            ) from None
        raise InputError(f"cannot be read ({describe(error)}). Save the file again.") from None
    if isinstance(value, pd.DataFrame):
        raise InputError(
            "is a DataFrame, whose column names would be lost. Give one DataFrame that also "
            "holds the label, or give its `to_numpy()`."
        )
    if np.ma.is_masked(value):
        raise InputError("has masked values. Fill them with NaN, which counts as missing.")
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"is not a regular array ({describe(error)}). {_REMEDY}") from None
    kind = array.dtype.kind
    words = kind == "O" and array.ndim == 1 and pd.api.types.infer_dtype(array) == "string"
    if kind not in "biufUS" and not words:
        raise InputError(f"has the dtype {array.dtype}. {_REMEDY}")
    if array.ndim == 0 or 0 in array.shape[1:]:
        raise InputError(f"has the shape {array.shape}. Give it a value, or several, for each row.")
    is_double = kind == "f" and array.itemsize != 4
    return array.astype(np.float64, copy=False) if is_double else typed_formats.for_pandas(array)


def is_dataset(source: object) -> bool:
    """Whether it is a torch Dataset. This never imports torch."""
    data = sys.modules.get("torch.utils.data")
    return data is not None and isinstance(source, data.Dataset)


def _dataset_arrays(dataset: Any, source: str) -> dict[str, Array]:
    """Read a torch Dataset into the arrays `x`, `y` and, for items of three parts, `group`.

    It must fit in memory. It is read once under a fixed seed, so a random transform is drawn once
    and is repeatable.
    """
    torch = sys.modules["torch"]
    streamed = isinstance(dataset, torch.utils.data.IterableDataset)
    items: list[list[Array]] = []
    try:  # The Dataset is the user's code, and may raise anything.
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            for item in dataset if streamed else (dataset[row] for row in range(len(dataset))):
                parts = item if isinstance(item, tuple | list) else ()
                parts = [p.detach().cpu().numpy() if torch.is_tensor(p) else p for p in parts]
                if len(parts) not in (2, 3):
                    raise TypeError(f"item {len(items)} is not (x, y) or (x, y, group)")
                # Copied, since a Dataset may fill the same buffer for every item.
                items.append(list(map(np.array, parts)))
        stacked = list(map(np.stack, zip(*items, strict=True)))
    except Exception as error:
        raise InputError(
            f"{source} cannot be read ({describe(error)}). Give a Dataset with a length whose "
            "items all have the same parts, in the same shapes."
        ) from error
    if not items:
        raise InputError(f"{source} is empty: it has no items. Give a Dataset with data.")
    return dict(zip(("x", "y", "group"), stacked, strict=False))
