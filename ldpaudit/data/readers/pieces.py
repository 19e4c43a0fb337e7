"""Reading a few columns of a very large CSV or Parquet file, a piece at a time.

The general readers hold a whole table, and study every cell for signs of how it was saved. A
server's export of ten million responses needs neither, and is read here twenty times as fast. Any
sign that the general reader would read the file otherwise raises `NotPlainError`.
"""

import csv
import io
import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from pyarrow.parquet import ParquetFile

from ldpaudit.data.readers import base
from ldpaudit.data.readers.typed_formats import from_arrow, with_needed_names

BLOCK_BYTES = 2**22
_Piece = tuple[pd.DataFrame, base.Written]
_BATCH_ROWS = 200_000
_EMPTY_ROW = re.compile(rb'(?m)^[ \t\r,;|"]*$')
_THOUSANDS = r"\.\d{3}\b"
_NEEDS_STUDY = r"""^\s|\s$|"|^#|^[-+−]?[\d.]+[, '’][\d., '’]+$"""
"""Matches cells with padding, quotes, a spreadsheet's error, or a decimal or thousands mark."""


class NotPlainError(Exception):
    """The file needs the general reader, which either reads it or says what is wrong."""


def _wanted(columns: Sequence[str], names: Sequence[str]) -> list[str]:
    """Pick the named columns in any spelling, and every response, to show another plan's table."""
    return [c for c in columns if base.matches([c], names) or c.startswith("response_")]


def csv_pieces(path: Path, names: Sequence[str], numeric: Collection[str]) -> Iterator[_Piece]:
    """Yield the cells of UTF-8 CSV that has a header, and then one row on each line.

    They are text, except in the `numeric` columns.
    """
    try:
        with io.BufferedReader(pa.input_stream(path)) as file:
            yield from _blocks(file, names, numeric)
    except (pa.ArrowInvalid, UnicodeError, csv.Error, OSError) as error:
        raise NotPlainError from error


def _blocks(file: Any, names: Sequence[str], numeric: Collection[str]) -> Iterator[_Piece]:
    first = file.readline(BLOCK_BYTES).decode("utf-8-sig")
    separator = max(",;\t|", key=first.count)
    header, line = next(csv.reader([first], delimiter=separator)), 2
    wanted = _wanted(header, names)
    is_exact = base.matches(header, names) == len(set(names) & set(header))
    if names[0] not in header or not is_exact or len(set(map(base.loose, wanted))) < len(wanted):
        raise NotPlainError
    text = pa.dictionary(pa.int32(), pa.string())
    types = {name: pa.float64() if name in numeric else text for name in wanted}
    options = (
        pyarrow.csv.ReadOptions(column_names=header, block_size=2 * BLOCK_BYTES),
        pyarrow.csv.ParseOptions(delimiter=separator),
        pyarrow.csv.ConvertOptions(column_types=types, include_columns=wanted),
    )
    needs_study = _NEEDS_STUDY + f"|{_THOUSANDS}" * (separator != ",")
    while block := file.read(BLOCK_BYTES) + file.readline(BLOCK_BYTES):
        if not (filled := block.rstrip(b"\r\n")):
            continue
        rows = pyarrow.csv.read_csv(pa.BufferReader(filled), *options).combine_chunks()
        breaks = np.count_nonzero(np.frombuffer(filled, np.uint8) == ord("\n"))
        words = [rows[name].chunk(0).dictionary for name in wanted if name not in numeric]
        responses = rows[names[0]].chunk(0).dictionary.to_pylist()
        if (
            len(rows) != breaks + 1  # A quote that is not closed swallows rows.
            or any(pc.any(pc.match_substring_regex(each, needs_study)).as_py() for each in words)
            or any(cell.endswith(names[0]) for cell in responses)  # The header is repeated.
            or (numeric and separator != "," and re.search(_THOUSANDS.encode(), filled))
            or ("" in responses and _EMPTY_ROW.search(filled))
        ):
            raise NotPlainError
        yield rows.to_pandas(), base.Written(np.arange(line, line + len(rows)), "line", {})
        line += breaks + block.count(b"\n", len(filled))


def parquet_pieces(
    path: Path, keys: Mapping[str, Any], context: base.ReadContext
) -> Iterator[pd.DataFrame]:
    """Yield batches of a file's rows, numbered from 0, with its folders' `keys` as columns."""
    with base.parsing(path, "Parquet"), ParquetFile(path) as file:
        start, columns = 0, _wanted(file.schema_arrow.names, context.names)
        if not base.matches(columns, context.names[:1]):  # The error then lists all the columns.
            columns = file.schema_arrow.names
        # pandas' types are kept, but a saved index is read as ordinary columns.
        types = file.schema_arrow.pandas_metadata
        metadata = types and {"pandas": json.dumps(types | {"index_columns": []})}
        for batch in file.iter_batches(_BATCH_ROWS, columns=columns):
            table = pa.table(batch).replace_schema_metadata(metadata)
            for name, value in keys.items():
                table = table.append_column(name, pa.repeat(value, len(table)))
            frame = from_arrow(table).set_axis(pd.RangeIndex(start, start := start + len(table)))
            yield with_needed_names(frame, context)
