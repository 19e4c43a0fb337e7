"""A folder of Parquet files that together make one table."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
from pyarrow.parquet import ParquetFile

from ldpaudit.arrays import Ints
from ldpaudit.data import partitions
from ldpaudit.data.readers import limits
from ldpaudit.data.readers.context import ReadContext
from ldpaudit.data.readers.frames import from_arrow
from ldpaudit.errors import InputError, describe, listing


@dataclass(frozen=True)
class Part:
    file: Path
    rows: int
    keys: Mapping[str, Any]
    """The columns that its folders' names give, as pyarrow scalars."""
    picked: Ints | None = None
    """The only rows to read, in rising order."""

    def read(self, types: Mapping[str, Any]) -> pd.DataFrame:
        batches, start, size = [], 0, 0
        with ParquetFile(self.file) as file:
            for batch in file.iter_batches():
                end = start + len(batch)
                if self.picked is not None:
                    batch = batch.take(
                        self.picked[(start <= self.picked) & (self.picked < end)] - start
                    )
                limits.check_bytes(size := size + batch.nbytes, str(self.file))
                batches.append(batch)
                start = end
            table = pa.Table.from_batches(batches, file.schema_arrow)
        for at, field in enumerate(table.schema):
            if pa.types.is_null(field.type) and field.name in types:
                table = table.set_column(at, field.name, pa.nulls(len(table), types[field.name]))
        for name, value in self.keys.items():
            table = table.append_column(name, pa.repeat(value, len(table)))
        return from_arrow(table)


@dataclass(frozen=True)
class ParquetFolder:
    path: Path
    """What messages call it."""
    parts: list[Part]
    """The files that have rows, in the order of their names."""
    types: Mapping[str, Any]
    """Each column's type, for files in which it is empty and has none."""
    file_hash: str

    @classmethod
    def at(cls, source: Any) -> Self | None:
        """None where the source is not a folder. Only the files' footers are parsed."""
        if isinstance(source, cls):
            return source
        if not isinstance(source, str | os.PathLike) or not (path := Path(source)).is_dir():
            return None
        # It skips names that start with a dot or an underscore. With a schema, it opens no file.
        try:
            files = sorted(map(Path, pyarrow.dataset.dataset(path, pa.schema([]), "parquet").files))
        except OSError as error:
            raise InputError(f"{path} cannot be listed ({describe(error)}). Check it.") from None
        partitions.refuse_logged_tables(path, files)
        digest, parts = hashlib.sha256(), []
        types: dict[str, Any] = {}
        first: set[str] | None = None
        text: set[str] = set()
        for file in files:
            rows, schema, content_hash = _footer(file)
            keys = partitions.hive_keys(file, path)
            keys = {name: keys[name] for name in keys if name not in schema.names}
            digest.update(content_hash + (repr(keys).encode() if keys else b""))
            columns = {name for name in [*schema.names, *keys] if not name.startswith("__index")}
            if odd := sorted((first := first or columns) ^ columns):
                raise InputError(
                    f"{file} and {files[0]} differ in the columns {listing(odd)}. Give all the "
                    "files of a folder the same columns."
                )
            if rows:
                parts.append(Part(file.resolve(), rows, keys))
                types |= {own.name: own.type for own in schema if not pa.types.is_null(own.type)}
                text |= partitions.text_columns(schema) if keys else set()
        if not parts:
            raise InputError(f"{path} is a folder with no Parquet rows in it. Give a data file.")
        return cls(path, _with_typed_keys(parts, text), types, digest.hexdigest())

    @property
    def rows(self) -> int:
        return sum(part.rows for part in self.parts)

    def only(self, number: int) -> Self:
        """One of its files."""
        return replace(self, path=self.parts[number].file, parts=[self.parts[number]])

    def sample(self, most: int, rng: np.random.Generator) -> Self:
        """Rows drawn without replacement, each with the same chance whatever its file."""
        rows = np.sort(rng.choice(self.rows, min(most, self.rows), replace=False))
        starts = np.cumsum([0, *(part.rows for part in self.parts)])
        each = np.split(rows, np.searchsorted(rows, starts[1:-1]))
        parts = [
            replace(part, picked=own - start)
            for part, own, start in zip(self.parts, each, starts[:-1], strict=True)
            if len(own)
        ]
        return replace(self, parts=parts)

    def has(self, name: str) -> bool:
        return name in self.types or name in self.parts[0].keys

    def column(self, name: str) -> pd.Series:
        """One column of all the files, without reading the others."""

        def of_part(part: Part) -> pd.Series:
            if name in part.keys:
                return pa.repeat(part.keys[name], part.rows).to_pandas()
            with ParquetFile(part.file) as file:
                return file.read([name])[name].to_pandas()

        return pd.concat(map(of_part, self.parts), ignore_index=True)

    def read(self, context: ReadContext) -> pd.DataFrame:
        frames = []
        for part in self.parts:
            with replace(context, source=str(part.file)).parsing("Parquet"):
                frames.append(part.read(self.types))
        # A named index may be a column that the audit needs.
        frame = pd.concat(frames, ignore_index=not any(frames[0].index.names))
        # Joining parts with different categories loses the dtype.
        return frame.astype(dict.fromkeys(frames[0].select_dtypes("category"), "category"))


def _footer(file: Path) -> tuple[int, Any, bytes]:
    """The file's row count, its schema and its hash."""
    try:
        with file.open("rb") as content, ParquetFile(file) as parquet:
            content_hash = hashlib.file_digest(content, "sha256").digest()
            return parquet.metadata.num_rows, parquet.schema_arrow, content_hash
    except (OSError, pa.ArrowException) as error:
        raise InputError(
            f"{file} is not a whole Parquet file ({describe(error)}). A folder of data must hold "
            "nothing else: remove it, or write it again."
        ) from None


def _with_typed_keys(parts: list[Part], text: set[str]) -> list[Part]:
    typed = {
        name: partitions.typed_keys(name, [part.keys.get(name) for part in parts], text)
        for name in {name for part in parts for name in part.keys}
    }
    return [
        replace(part, keys={name: typed[name][at] for name in part.keys})
        for at, part in enumerate(parts)
    ]
