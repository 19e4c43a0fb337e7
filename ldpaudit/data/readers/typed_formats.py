"""Reading the sources whose cells have types: Excel, JSON Lines, Parquet, Feather, and the tables
of other Python libraries.

Excel and JSON give a type to each cell, so one column can mix numbers and text. They are turned
into a `Grid` of text and cleaned like a CSV file. The others give a type to each column, and become
a data frame directly.

Of a workbook's sheets, the one with the most needed columns is read, and a tie is refused. Hidden
and filtered rows are read too, and a formula that was never calculated is an empty cell.
"""

import inspect
import io
import json
import re
import zipfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import date, time, timedelta
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow.dataset import IpcFileFormat
from pyarrow.parquet import ParquetFile

from ldpaudit.data.readers import base, grid
from ldpaudit.data.readers.base import ReadContext, UnsettledError
from ldpaudit.errors import InputError, listing
from ldpaudit.numerics import Array
from ldpaudit.text import counted

_FILLED_CELL = re.compile(rb'<(?:\w+:)?c [^>]*?\br="([A-Z]{1,3})(\d{1,9})"[^>/]*>')
_EXACT_INTEGERS = 2**53
_DATES = (date, time, timedelta)
_LIKE_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")
_WRITTEN_NUMBER = re.compile(r"\s*[-+−]?[.,]?\d[\d.,'’\s]*([eE][-+]?\d+)?\s*")


class _PanicError(Exception):
    """The Rust code of calamine, the Excel library, panicked."""


@contextmanager
def _panics_as_errors() -> Iterator[None]:
    """Turn a Rust panic, a `BaseException` that cannot be imported, into `_PanicError`."""
    try:
        yield
    except BaseException as error:
        if type(error).__name__ != "PanicException":
            raise
        raise _PanicError(error) from None


def inspect_sheets(archive: zipfile.ZipFile, context: ReadContext) -> None:
    """Scan a workbook's XML before it is loaded, for what calamine would not tell.

    A sheet whose cells reach too far is refused, since it would be loaded as a full rectangle.
    Cells with an error are counted, since calamine gives them as empty.
    """
    errors = 0
    for name in archive.namelist():
        if not re.fullmatch(r"xl/worksheets/[^/]+\.xml", name):
            continue
        rows, letters, rest = 0, {b"A"}, b""
        with archive.open(name) as stream:
            while chunk := stream.read(2**20):
                text, _, rest = (rest[-1000:] + chunk).rpartition(b"><")
                text, rest = text + b">", b"<" + rest
                errors += text.count(b' t="e"')
                if cells := _FILLED_CELL.findall(text):
                    letters |= {column for column, _ in cells}
                    rows = max(rows, *(int(row) for _, row in cells))
        last = max(letters, key=lambda column: (len(column), column))
        columns = sum((letter - 64) * 26**at for at, letter in enumerate(reversed(last)))
        if rows * columns > base.MAX_SHEET_CELLS:
            raise InputError(
                f"{context.source} has a sheet that reaches to {last.decode()}{rows}, over the "
                f"limit of {base.MAX_SHEET_CELLS:,} cells. Delete stray cells, or save it as CSV."
            )
    if errors:
        context.guesses.append(f"The workbook has {counted(errors, 'cell')} {grid.WITH_ERROR}")


def read_workbook(content: bytes, context: ReadContext) -> grid.Grid:
    """Read the sheet that holds the table. Merged cells under the header are refused."""
    from python_calamine import CalamineError, CalamineWorkbook

    with base.parsing(context.source, "Excel", CalamineError, _PanicError), _panics_as_errors():
        book = CalamineWorkbook.from_filelike(io.BytesIO(content))
        sheet = _open_sheet(book, _choose_sheet(book, context))
        rows = _sheet_rows(sheet, None, context)
    if not rows:
        raise InputError(f"{context.source} is empty: the sheet {sheet.name!r} has no rows.")
    lines, context.unit = range(1, len(rows) + 1), "row"
    head = _head_text(rows[: grid.HEAD_ROWS + (context.options.header_row or 0)])
    header, start = grid.find_header(head, lines, context)
    if len(header) != len(rows[0]):
        raise UnsettledError(
            f"{context.source} has {len(rows[0])} columns, but `columns` names {len(header)}."
        )
    for (top, _), (bottom, _) in sheet.merged_cell_ranges or ():
        if bottom >= start and any(rows[top] if top < len(rows) else ()):
            raise InputError(
                f"{context.source}: row {top + 1} has merged cells, of which all but one would "
                "count as missing. Unmerge them and fill in each cell, or delete the row."
            )
    context.lines, body = lines[start:], rows[start:]
    columns = ([_whole(row[at]) for row in body] for at in range(len(header)))
    return header, [_text_column(at, cells, context) for at, cells in enumerate(columns)]


def _whole(cell: Any) -> Any:
    """Turn a whole float into an integer, since a workbook stores 3 as 3.0."""
    whole = isinstance(cell, float) and cell.is_integer() and abs(cell) < _EXACT_INTEGERS
    return int(cell) if whole else cell


def _sheet_rows(sheet: Any, most: int | None, context: ReadContext) -> list[list[Any]]:
    """Return the cells of the sheet's first `most` rows, or with None of all its rows."""
    try:
        with _panics_as_errors():
            return sheet.to_python(skip_empty_area=False, nrows=most) if sheet.height else []
    except (_PanicError, OverflowError):
        raise _impossible_date(sheet, context) from None


def _impossible_date(sheet: Any, context: ReadContext) -> UnsettledError:
    """Build the error for a date that calamine cannot convert.

    calamine does not say where it failed, so the row is found by counting those that it does give.
    """
    good = 0
    with suppress(_PanicError, OverflowError), _panics_as_errors():
        for _ in sheet.iter_rows():
            good += 1
    above = sheet.to_python(skip_empty_area=False, nrows=good) if good else []
    dated = {at for row in above for at, cell in enumerate(row) if isinstance(cell, _DATES)}
    numbers = " or ".join(str(at + 1) for at in sorted(dated))
    return UnsettledError(
        f"{context.source}: row {good + 1} of the sheet {sheet.name!r} has a date or time far out "
        f"of range{f', likely in column {numbers}' if dated else ''}. Excel shows it as ####. "
        "Empty that cell, or choose another sheet with `sheet`."
    )


def _head_text(rows: list[list[Any]]) -> list[list[str]]:
    return [[_cell_text(_whole(cell)).strip() for cell in row] for row in rows]


def _open_sheet(book: Any, name: str) -> Any:
    """Load a sheet with its merged cells, which newer calamine is to load only on request."""
    options = inspect.signature(book.get_sheet_by_name).parameters.keys() & {"load_merged_cells"}
    return book.get_sheet_by_name(name, **dict.fromkeys(options, True))


def _choose_sheet(book: Any, context: ReadContext) -> str:
    """Name the sheet that `sheet` asks for, or else the one with the most needed columns."""
    names, wanted = book.sheet_names, context.options.sheet
    if isinstance(wanted, int) and wanted <= len(names):
        return names[wanted - 1]
    if wanted is not None and str(wanted) not in names:
        raise UnsettledError(
            f"{context.source} has no sheet {wanted!r}. Set `sheet` to one of {listing(names)}."
        )
    if wanted is not None or len(names) == 1:
        return names[0] if wanted is None else str(wanted)
    matches = {}
    for name in names:
        if rows := _sheet_rows(_open_sheet(book, name), grid.HEAD_ROWS, context):
            matches[name] = max(base.matches(row, context.names) for row in _head_text(rows))
    if not matches:
        raise InputError(f"{context.source} is empty: no sheet has rows. Give a table with data.")
    best = [name for name, count in matches.items() if count == max(matches.values())]
    if len(best) > 1:
        raise UnsettledError(
            f"{context.source} has several sheets that could hold the table ({listing(best)}). "
            "Choose one with `sheet`."
        )
    if len(matches) > 1:
        context.guesses.append(
            f"The sheet {best[0]!r} was read for its columns; `sheet` overrides this."
        )
    return best[0]


def _json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a JSON object, refusing a repeated key, of which `json` would keep the last."""
    if len(row := dict(pairs)) < len(pairs):
        raise ValueError("a key occurs twice")
    return row


def read_json_lines(content: bytes, context: ReadContext) -> grid.Grid:
    """Read one JSON object from each line. A key that a line lacks is a missing value."""
    decoder = json.JSONDecoder(object_pairs_hook=_json_object)
    columns: dict[str, list[Any]] = {}
    lines: list[int] = []
    uneven = set()
    for line, text in enumerate(content.splitlines(), 1):
        if not text.strip():
            context.empty_rows += 1
            continue
        try:
            if not isinstance(row := decoder.decode(text.decode()), dict):
                raise ValueError("it is not an object")
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"{context.source}: line {line} cannot be read as JSON Lines "
                f"({getattr(error, 'msg', error)}). Give one whole JSON object on each line."
            ) from None
        base.check_shape(len(lines) + 1, len(columns.keys() | row.keys()), context.source)
        if row.keys() != columns.keys():
            uneven |= row.keys() ^ columns.keys() if lines else set()
            columns |= {key: [None] * len(lines) for key in row if key not in columns}
        for key, cells in columns.items():
            cells.append(row.get(key))
        lines.append(line)
    if uneven:
        context.guesses.append(
            f"Lines that lack a key ({listing(sorted(uneven))}) were taken to miss that value."
        )
    header, context.lines = [key.strip() for key in columns], lines
    return header, [_text_column(at, cells, context) for at, cells in enumerate(columns.values())]


def _cell_text(cell: Any) -> str:
    if cell is None:
        return ""
    return json.dumps(cell) if isinstance(cell, list | dict) else str(cell)


def _text_column(at: int, cells: list[Any], context: ReadContext) -> grid.TextColumn:
    """Turn the Python values of the column at this position into text, as a CSV file has it.

    The marks of numbers that were stored as numbers are never in doubt.
    """
    words = [_cell_text(cell) for cell in cells]
    if any(_WRITTEN_NUMBER.fullmatch(w) for w in {c for c in cells if isinstance(c, str)}):
        # Among numbers typed as text, a stored 1.234 must never pass for 1234.
        for row, cell in enumerate(cells):
            if isinstance(cell, float) and _LIKE_THOUSANDS.fullmatch(words[row]):
                words[row] += "0"
    else:
        context.plain.add(at)
    with base.parsing(context.source, "text"):  # JSON can spell half of a surrogate pair.
        return grid.TextColumn.of(pa.chunked_array([words], pa.large_string()))


def read_arrow(content: bytes, context: ReadContext) -> pd.DataFrame:
    """Read Parquet, or Feather of version 2, after checking the sizes that the file states."""
    source, kind = context.source, "Parquet" if content.startswith(b"PAR1") else "Feather"
    with base.parsing(source, kind):
        if kind == "Parquet":
            file = ParquetFile(pa.BufferReader(content))
            base.check_shape(file.metadata.num_rows, file.metadata.num_columns, source)
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            base.check_bytes(sum(group.total_byte_size for group in groups), source)
            batches, schema = file.iter_batches(8192), file.schema_arrow
        else:
            file = pa.ipc.open_file(content)
            rows = IpcFileFormat().make_fragment(pa.py_buffer(content)).count_rows()
            base.check_shape(rows, len(file.schema), source)
            batches, schema = map(file.get_batch, range(file.num_record_batches)), file.schema
        frame = from_arrow(join_batches(batches, schema, source))
    needed = {base.folded(name) for name in context.names}
    named = [str(name) for name in frame.index.names if name is not None and name not in frame]
    base.note_saved_index([name for name in named if base.folded(name) not in needed], context)
    return with_needed_names(frame, context)


def join_batches(batches: Any, schema: Any, source: str) -> Any:
    """Join Arrow record batches into a table, stopping as soon as they pass the size limit.

    A file's stated size is not enough to go by, as repeated text grows when it is read.
    """
    kept, size = [], 0
    for batch in batches:
        base.check_bytes(size := size + batch.nbytes, source)
        kept.append(batch)
    return pa.Table.from_batches(kept, schema)


def from_arrow(table: Any) -> pd.DataFrame:
    """Convert a pyarrow table, with decimals as floats and repeated column names kept apart."""
    for at, field in enumerate(table.schema):
        if pa.types.is_decimal(field.type):  # By way of text, which rounds as a CSV file would.
            table = table.set_column(at, field.name, table[at].cast(pa.string()).cast(pa.float64()))
        elif pa.types.is_dictionary(field.type) and field.type.index_type != pa.int32():
            signed = pa.dictionary(pa.int32(), field.type.value_type, field.type.ordered)
            table = table.set_column(at, field.name, table[at].cast(signed))
    names = table.column_names
    if len(set(names)) == len(names):
        return table.to_pandas()
    # By name, pyarrow would give all the columns of one name the same type.
    apart = table.rename_columns([str(at) for at in range(len(names))])
    return apart.to_pandas(ignore_metadata=True).set_axis(names, axis=1)


def from_memory(source: Any, context: ReadContext) -> pd.DataFrame | None:
    """Convert a pandas, numpy, polars or pyarrow table. Return None for any other object."""
    if isinstance(source, pd.DataFrame):
        return source
    if isinstance(source, np.ndarray):
        return _from_numpy(source, context)
    if type(source).__module__.partition(".")[0] == "polars":
        source = source.collect() if hasattr(source, "collect") else source
        source = source.to_arrow() if hasattr(source, "to_arrow") else source
    if isinstance(source, pa.RecordBatch):
        source = pa.Table.from_batches([source])
    return from_arrow(source) if isinstance(source, pa.Table) else None


def _from_numpy(array: Any, context: ReadContext) -> pd.DataFrame:
    """Convert a structured array, or a 2-D array whose names are given in `columns`."""
    names = context.options.columns
    if array.dtype.names and array.ndim == 1:
        columns = {name: array[name] for name in array.dtype.names}
    elif array.ndim == 2 and names is not None and len(names) == array.shape[1]:
        if twice := [name for name, times in Counter(names).items() if times > 1]:
            raise InputError(f"`columns` names {listing(twice)} twice. Rename one.")
        columns = dict(zip(names, np.asanyarray(array).T, strict=True))
    else:
        raise InputError(
            f"{context.source} is an array of the shape {array.shape}. Give a 2-D array with one "
            "name for each column in `columns`, a structured array, or a pair of arrays (x, y)."
        )
    for name, column in columns.items():
        if column.ndim != 1 or np.ma.is_masked(column):
            raise InputError(
                f"{context.source}: the column {name!r} is masked or has several values in a row. "
                "Give one value per row, with NaN where it is missing."
            )
        columns[name] = for_pandas(np.asarray(column))
    return pd.DataFrame(columns).infer_objects()


def for_pandas(array: Array) -> Array:
    """Decode an array of bytes, and give any other the machine's byte order."""
    if array.dtype.kind == "S":
        return np.char.decode(array, "utf-8", "backslashreplace")
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def with_needed_names(frame: pd.DataFrame, context: ReadContext) -> pd.DataFrame:
    """Give a frame's columns the names that the audit knows them by.

    Names become text and near matches are respelled. A saved row index is dropped, and an index
    level that the audit needs becomes a column.
    """
    base.check_shape(0, frame.shape[1], context.source)
    frame = frame.set_axis([str(name) for name in frame.columns], axis=1)
    absent = {*map(base.folded, set(context.names))} - {*map(base.folded, frame.columns)}
    for level, name in enumerate(frame.index.names):
        if name is not None and base.folded(str(name)) in absent:
            frame = frame.assign(**{str(name): frame.index.get_level_values(level)})
            frame = frame.rename_axis([None if n == name else n for n in frame.index.names])
    places = base.named_columns(
        list(frame.columns), context, lambda a, b: frame.iloc[:, a].equals(frame.iloc[:, b])
    )
    kept = frame if len(places) == frame.shape[1] else frame.iloc[:, list(places.values())]
    return kept.set_axis(list(places), axis=1)
