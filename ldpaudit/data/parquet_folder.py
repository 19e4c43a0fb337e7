"""A folder of Parquet files that together make one table.

Such a test set may not fit in memory, so a `ParquetFolder` holds only what the files' footers say,
and can be narrowed to one file or to a sample of rows before it is read. Subfolders named
`name=value` (Hive partitioning) add a column.

Such a column comes after those of the files, and counts toward the hash. It holds numbers or
booleans if all its values do, unless one has a leading zero or pandas noted that it was text. Every
file must be Parquet with the same columns, except those whose names start with `.` or `_`.
"""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self
from urllib.parse import unquote

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
from pyarrow.parquet import ParquetFile

from ldpaudit.data.readers.base import parsing
from ldpaudit.data.readers.typed_formats import from_arrow, join_batches
from ldpaudit.errors import InputError, describe, listing
from ldpaudit.numerics import Ints

_LOGS = {
    "_delta_log": "a Delta table",
    "metadata/*.metadata.json*": "an Iceberg table",
    ".hoodie*": "a Hudi table",
    "_spark_metadata": "the output of a Spark stream",
}
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"
_NO_NUMBER = {None, "NULL", "nan", "NaN"}
# A leading zero marks a code, which pyarrow's own inference would turn into a number.
_WHOLE = r"-?(0|[1-9]\d{0,17})"
_TYPES = {
    _WHOLE: pa.int64(),
    rf"{_WHOLE}(\.\d+)?([eE][-+]?\d+)?": pa.float64(),
    "true|false|True|False": pa.bool_(),
}


def _refuse_logged_tables(path: Path, files: Iterable[Path]) -> None:
    """Refuse Delta, Iceberg, Hudi and Spark-stream tables, in or around `path`.

    Their files keep deleted and replaced rows, and only their log says which rows are live.
    """
    inner = {path / parent for file in files for parent in file.relative_to(path).parents}
    outer = [path.resolve()]
    while "=" in outer[-1].name or outer[-1].name == "data":
        outer.append(outer[-1].parent)
    for folder in [*outer, *sorted(inner)]:
        for pattern, kind in _LOGS.items():
            if any(folder.glob(pattern)):
                raise InputError(
                    f"{folder} is {kind}: only its log says which rows are live. Read it with that "
                    "format's library, and save the rows as plain Parquet somewhere else."
                )


def _hive_keys(file: Path, folder: Path) -> dict[str, str | None]:
    """Parse the `name=value` folders that lie between `folder` and `file`."""
    pairs = (name.split("=", 1) for name in file.relative_to(folder).parts[:-1] if "=" in name)
    return {unquote(name): None if text == _NO_VALUE else unquote(text) for name, text in pairs}


def _text_columns(schema: Any) -> set[str]:
    """Return the columns that were text in pandas, which notes that even for Hive keys."""
    columns = (schema.pandas_metadata or {}).get("columns", [])
    kinds = {"unicode", "string", "str"}
    return {c["name"] for c in columns if {c["pandas_type"], c["numpy_type"]} & kinds}


def _typed_key(texts: Sequence[str | None], is_text: bool) -> Any:
    """Convert one Hive key's value in each file to numbers or booleans, if they all are.

    The result is one pyarrow array, so that the column has the same type in every file.
    """
    values = {text for text in texts if text not in _NO_NUMBER and text is not None}
    for pattern, kind in _TYPES.items():
        if values and not is_text and all(re.fullmatch(pattern, v) for v in values):
            typed = pa.array([text if text in values else None for text in texts]).cast(kind)
            if len(typed.drop_null().unique()) == len(values):  # 1.1 and 1.10 are two codes.
                return typed
    return pa.array(texts, pa.string())


@dataclass(frozen=True)
class FolderFile:
    """One Parquet file of a folder."""

    file: Path
    rows: int
    keys: dict[str, Any]
    """The columns that its folders' names give, as pyarrow scalars."""
    picked: Ints | None = None
    """The only rows to read, in rising order."""

    def read(self, types: Mapping[str, Any]) -> pd.DataFrame:
        """Read the picked rows, with the Hive keys as columns.

        A column that is empty in this file has no type of its own, and gets the one in `types`.
        """
        with ParquetFile(self.file) as file:
            table = join_batches(self._batches(file), file.schema_arrow, str(self.file))
        for at, field in enumerate(table.schema):
            if pa.types.is_null(field.type) and field.name in types:
                table = table.set_column(at, field.name, pa.nulls(len(table), types[field.name]))
        for name, value in self.keys.items():
            table = table.append_column(name, pa.repeat(value, len(table)))
        return from_arrow(table)

    def _batches(self, file: Any) -> Iterator[Any]:
        start, picked = 0, self.picked
        for batch in file.iter_batches():
            end = start + len(batch)
            if picked is not None:
                batch = batch.take(picked[(start <= picked) & (picked < end)] - start)
            yield batch
            start = end


@dataclass(frozen=True)
class ParquetFolder:
    """The files of a folder, checked to have the same columns but not yet read."""

    path: Path
    """What messages call it."""
    parts: list[FolderFile]
    """The files that have rows, in the order of their names."""
    types: Mapping[str, Any]
    """Each column's type, for files in which it is empty and has none."""
    file_hash: str

    @classmethod
    def at(cls, source: Any) -> Self | None:
        """Open the folder at a path, or return None if `source` is no folder.

        Every file is hashed, but only its footer is parsed.
        """
        if isinstance(source, cls):
            return source
        if not isinstance(source, str | os.PathLike) or not (path := Path(source)).is_dir():
            return None
        # It skips names that start with a dot or an underscore. With a schema, it opens no file.
        try:
            files = sorted(map(Path, pyarrow.dataset.dataset(path, pa.schema([]), "parquet").files))
        except OSError as error:
            raise InputError(f"{path} cannot be listed ({describe(error)}). Check it.") from None
        _refuse_logged_tables(path, files)
        digest, parts = hashlib.sha256(), []
        types: dict[str, Any] = {}
        first: set[str] | None = None
        text: set[str] = set()
        for file in files:
            rows, schema, content_hash = _footer(file)
            keys = _hive_keys(file, path)
            keys = {name: keys[name] for name in keys if name not in schema.names}
            digest.update(content_hash + (repr(keys).encode() if keys else b""))
            columns = {name for name in [*schema.names, *keys] if not name.startswith("__index")}
            if odd := sorted((first := first or columns) ^ columns):
                raise InputError(
                    f"{file} and {files[0]} differ in the columns {listing(odd)}. Give all the "
                    "files of a folder the same columns."
                )
            if rows:
                parts.append(FolderFile(file.resolve(), rows, keys))
                types |= {c.name: c.type for c in schema if not pa.types.is_null(c.type)}
                text |= _text_columns(schema) if keys else set()
        if not parts:
            raise InputError(f"{path} is a folder with no Parquet rows in it. Give a data file.")
        for name in {name for part in parts for name in part.keys}:
            values = _typed_key([part.keys.get(name) for part in parts], name in text)
            for part, value in zip(parts, values, strict=True):
                if name in part.keys:
                    part.keys[name] = value
        return cls(path, parts, types, digest.hexdigest())

    @property
    def rows(self) -> int:
        return sum(part.rows for part in self.parts)

    def only(self, number: int) -> Self:
        """Narrow the folder to one of its files."""
        return replace(self, path=self.parts[number].file, parts=[self.parts[number]])

    def sample(self, most: int, rng: np.random.Generator) -> Self:
        """Narrow it to at most `most` rows, drawn uniformly and without replacement."""
        rows = np.sort(rng.choice(self.rows, min(most, self.rows), replace=False))
        starts = np.cumsum([0, *(part.rows for part in self.parts)])
        by_file = np.split(rows, np.searchsorted(rows, starts[1:-1]))
        pieces = zip(self.parts, by_file, starts[:-1], strict=True)
        parts = [replace(part, picked=some - start) for part, some, start in pieces if len(some)]
        return replace(self, parts=parts)

    def has(self, name: str) -> bool:
        return name in self.types or name in self.parts[0].keys

    def column(self, name: str) -> pd.Series:
        """Read one column of all the files, without reading the others."""

        def of_part(part: FolderFile) -> pd.Series:
            if name in part.keys:
                return pa.repeat(part.keys[name], part.rows).to_pandas()
            with ParquetFile(part.file) as file:
                return file.read([name])[name].to_pandas()

        return pd.concat(map(of_part, self.parts), ignore_index=True)

    def read(self) -> pd.DataFrame:
        """Read all its rows into one data frame."""
        frames = []
        for part in self.parts:
            with parsing(part.file, "Parquet"):
                frames.append(part.read(self.types))
        # A named index may be a column that the audit needs.
        frame = pd.concat(frames, ignore_index=not any(frames[0].index.names))
        # Joining parts with different categories loses the dtype.
        return frame.astype(dict.fromkeys(frames[0].select_dtypes("category"), "category"))


def _footer(file: Path) -> tuple[int, Any, bytes]:
    """Return the file's number of rows, its schema and the hash of its content."""
    try:
        with file.open("rb") as content, ParquetFile(file) as parquet:
            content_hash = hashlib.file_digest(content, "sha256").digest()
            return parquet.metadata.num_rows, parquet.schema_arrow, content_hash
    except (OSError, pa.ArrowException) as error:
        raise InputError(
            f"{file} is not a whole Parquet file ({describe(error)}). A folder of data must hold "
            "nothing else: remove it, or write it again."
        ) from None
