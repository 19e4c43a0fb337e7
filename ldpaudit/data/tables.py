"""Tables from CSV files, Parquet files and DataFrames."""

import csv
import gzip
import hashlib
import io
import os
import zlib
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import pyarrow
from charset_normalizer import from_bytes

from ldpaudit.errors import InputError, describe, listing, suggestion


@dataclass(frozen=True)
class Table:
    """Rows as they were given. `untyped` cells are still the file's text, with "" for empty."""

    frame: pd.DataFrame
    name: str
    untyped: bool = False
    file_hash: str | None = None

    def require(self, column: str, role: str) -> None:
        if column not in self.frame.columns:
            raise InputError(
                f"{self.name} has no column {column!r} ({role}). "
                + suggestion(column, self.frame.columns)
            )


def as_table(source: object, role: str) -> Table:
    """The table in a DataFrame or at a path. `role` is "test" or "train"."""
    if isinstance(source, str | os.PathLike):
        table = _read(Path(source), role)
    elif isinstance(source, pd.DataFrame):
        table = Table(source.rename(columns=str), f"The {role} table")
    else:
        raise InputError(
            f"{role} is a {type(source).__name__}. Give a pandas DataFrame, or the path of a CSV "
            "or Parquet file."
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


def _read(path: Path, role: str) -> Table:
    content = read_file(path, role)
    digest = hashlib.sha256(content).hexdigest()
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
