"""Tables from CSV, Parquet and `.npz` files, DataFrames and arrays."""

import csv
import gzip
import hashlib
import io
import os
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow
from charset_normalizer import from_bytes

from ldpaudit.data import array_sources
from ldpaudit.data.elements import Layout
from ldpaudit.data.formats.options import ReadOptions
from ldpaudit.errors import InputError, describe, listing, suggestion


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
    guesses: tuple[str, ...] = ()
    empty_rows: int = 0

    def has(self, name: str) -> bool:
        return name in (self.layout.shapes if self.layout else self.frame.columns)

    def require(self, name: str, role: str, *, single: bool = False) -> None:
        """With `single`, it must also have just one value per row."""
        if not self.has(name):
            kind, known = ("array", self.offered) if self.layout else ("column", self.frame.columns)
            raise InputError(
                f"{self.name} has no {kind} {name!r} ({role}). " + suggestion(name, known)
            )
        if single and name in self.layout.wide:
            raise InputError(
                f"{self.name}: the array {name!r} ({role}) has the shape "
                f"{(len(self.frame), *self.layout.shapes[name])}. Give one value per row; for "
                "one-hot rows, that is their `argmax(axis=1)`."
            )


def as_table(
    source: object, role: str, names: Sequence[str] = (), reading: ReadOptions | None = None
) -> Table:
    """The table in a DataFrame, in arrays or at a path. `role` is "test" or "train".

    Of arrays, only those in `names` are read, of which the first is the label.
    """
    if isinstance(source, tuple) and len(source) == 2:
        source = dict(zip("xy", source, strict=True))
    if isinstance(source, str | os.PathLike):
        table = _read(Path(source), role, names)
    elif isinstance(source, pd.DataFrame):
        table = Table(source.rename(columns=str), f"The {role} table")
    elif isinstance(source, Mapping) and all(isinstance(key, str) for key in source):
        table = _of_arrays(source, names, role, f"The {role} set")
    else:
        raise InputError(
            f"{role} is a {type(source).__name__}. Give a pandas DataFrame, a mapping of names to "
            "arrays, a pair of arrays (x, y), or the path of a CSV, Parquet or .npz file."
        )
    if len(table.frame) == 0:
        raise InputError(f"{table.name} is empty: it has no rows. Give a table with data.")
    repeated = [name for name, count in Counter(table.frame.columns).items() if count > 1]
    if repeated:
        raise InputError(f"{table.name} has two columns named {listing(repeated)}. Rename one.")
    return table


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
    if _is_npz(path, content := read_file(path, role)):
        array_sources.open_npz(content, str(path))
    else:
        as_table(path, role)


def _is_npz(path: Path, content: bytes) -> bool:
    zipped_array = content.startswith(b"PK\x03\x04") and b".npy" in content[:512]
    return zipped_array or path.suffix.lower() == ".npz"


def _of_arrays(arrays: Mapping[str, Any], names: Sequence[str], role: str, source: str) -> Table:
    frame, layout = array_sources.flatten(arrays, names, role, source)
    offered = array_sources.offered_names(list(arrays), names, role)
    return Table(frame, source, layout=layout, offered=offered)


def _read(path: Path, role: str, names: Sequence[str]) -> Table:
    content = read_file(path, role)
    digest = hashlib.sha256(content).hexdigest()
    if content.startswith(b"\x93NUMPY"):
        raise InputError(
            f"{path} holds a single array with no name. Save the inputs and the labels together "
            "with numpy.savez."
        )
    if _is_npz(path, content):
        arrays = array_sources.open_npz(content, str(path))
        return replace(_of_arrays(arrays, names, role, str(path)), file_hash=digest)
    try:
        if content.startswith(b"PAR1"):
            frame = pd.read_parquet(io.BytesIO(content))
            return Table(frame.rename(columns=str), str(path), file_hash=digest)
        if content.startswith(b"\x1f\x8b"):
            content = gzip.decompress(content)
        return Table(_parse_csv(_decode(content)), str(path), untyped=True, file_hash=digest)
    except (ValueError, OSError, EOFError, zlib.error, csv.Error, pyarrow.ArrowException) as error:
        raise InputError(
            f"{path} cannot be read as CSV or Parquet ({describe(error)}). Export it again."
        ) from None


def _decode(content: bytes) -> str:
    if b"\0" not in content:
        with suppress(UnicodeDecodeError):  # What is valid UTF-8 is never left to a guess.
            return content.decode("utf-8-sig")
    best = from_bytes(content, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1.0).best()
    if best is None or "\0" in (text := str(best)):
        raise ValueError("it is not text")
    return text


def _parse_csv(text: str) -> pd.DataFrame:
    """Every cell as text. pandas would pad a short line in silence, so `csv` does the parsing."""
    header_line = text.lstrip().partition("\n")[0]
    separator = max(",;\t|", key=header_line.count)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, strict=True)
    rows: list[list[str]] = []
    for row in reader:
        if not "".join(row).strip():
            continue
        if rows and len(row) != len(rows[0]):
            raise ValueError(
                f"line {reader.line_num} has {len(row)} cells and the header {len(rows[0])}"
            )
        rows.append(row)
    header = [name.strip() for name in rows[0]] if rows else []
    return pd.DataFrame(rows[1:], columns=header, dtype=object)
