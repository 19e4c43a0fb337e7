"""Tables whose columns have types: Parquet, Feather, and those of other Python libraries.

Excel workbooks.

JSON Lines: one object for each row.
"""

import io
import json
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import date, time, timedelta
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from ldpaudit.data.readers import base as limits
from ldpaudit.data.readers import headers
from ldpaudit.data.readers.base import ReadContext, UnsettledError
from ldpaudit.data.readers.grid import Grid, as_text, typed_grid
from ldpaudit.errors import InputError, listing
from ldpaudit.text import counted

OLD_EXCEL = b"\xd0\xcf\x11\xe0"
_FILLED_CELL = re.compile(rb'<(?:\w+:)?c [^>]*?\br="([A-Z]{1,3})(\d{1,9})"[^>/]*>')
_EXACT_INTEGERS = 2**53
_DATES = (date, time, timedelta)


class _PanicError(Exception):
    pass


@contextmanager
def _panics_as_errors() -> Iterator[None]:
    """A panic in calamine's Rust is a `BaseException`, of a class that cannot be imported."""
    try:
        yield
    except BaseException as error:
        if type(error).__name__ != "PanicException":
            raise
        raise _PanicError(error) from None


def inspect_sheets(archive: zipfile.ZipFile, context: ReadContext) -> None:
    """Look at what calamine would not tell: how far the cells reach, and which hold errors."""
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
                if found := _FILLED_CELL.findall(text):
                    letters |= {column for column, _ in found}
                    rows = max(rows, *(int(row) for _, row in found))
        last = max(letters, key=lambda column: (len(column), column))
        columns = sum((letter - 64) * 26**at for at, letter in enumerate(reversed(last)))
        if rows * columns > limits.MAX_SHEET_CELLS:
            raise InputError(
                f"{context.source} has a sheet that reaches to {last.decode()}{rows}, and the "
                f"limit is {limits.MAX_SHEET_CELLS:,} cells. Delete stray cells far from the "
                "table, or save it as CSV."
            )
    if errors:
        context.guesses.append(
            f"The workbook has {counted(errors, 'cell')} with an error such as #DIV/0!, which "
            "was read as a missing value."
        )


def read_workbook(content: bytes, context: ReadContext) -> Grid:
    from python_calamine import CalamineError, CalamineWorkbook

    with context.parsing("an Excel workbook", CalamineError, _PanicError), _panics_as_errors():
        sheet = _choose(CalamineWorkbook.from_filelike(io.BytesIO(content)), context)
        rows = _rows(sheet, None, context)
    if not rows:
        raise InputError(f"{context.source} is empty: the sheet {sheet.name!r} has no rows.")
    lines = range(1, len(rows) + 1)
    head = _text(rows[: headers.HEAD_ROWS + (context.options.header_row or 0)])
    header, start = headers.find_header(head, lines, context, "row")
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
    columns = [[_whole(row[at]) for row in rows[start:]] for at in range(len(header))]
    return typed_grid(header, columns, lines[start:], "row", context)


def _whole(cell: Any) -> Any:
    """A workbook stores 3 as 3.0."""
    whole = isinstance(cell, float) and cell.is_integer() and abs(cell) < _EXACT_INTEGERS
    return int(cell) if whole else cell


def _rows(sheet: Any, most: int | None, context: ReadContext) -> list[list[Any]]:
    try:
        with _panics_as_errors():
            return sheet.to_python(skip_empty_area=False, nrows=most) if sheet.height else []
    except (_PanicError, OverflowError):
        raise _impossible_date(sheet, context) from None


def _impossible_date(sheet: Any, context: ReadContext) -> UnsettledError:
    """calamine does not say where it failed, so the rows that it does give are counted."""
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


def _text(rows: list[list[Any]]) -> list[list[str]]:
    return [[as_text(_whole(cell)).strip() for cell in row] for row in rows]


def _choose(book: Any, context: ReadContext) -> Any:
    names, wanted = book.sheet_names, context.options.sheet
    if isinstance(wanted, int) and wanted <= len(names):
        return book.get_sheet_by_index(wanted - 1)
    if wanted is not None:
        if str(wanted) not in names:
            raise UnsettledError(
                f"{context.source} has no sheet {wanted!r}. Set `sheet` to one of {listing(names)}."
            )
        return book.get_sheet_by_name(str(wanted))
    if len(names) == 1:
        return book.get_sheet_by_index(0)
    found = {}
    for name in names:
        if head := _text(_rows(book.get_sheet_by_name(name), headers.HEAD_ROWS, context)):
            found[name] = max(headers.matches(row, context.names) for row in head)
    if not found:
        raise InputError(f"{context.source} is empty: no sheet has rows. Give a table with data.")
    best = [name for name, count in found.items() if count == max(found.values())]
    if len(best) > 1:
        raise UnsettledError(
            f"{context.source} has several sheets that could hold the table ({listing(best)}). "
            "Choose one with `sheet`."
        )
    if len(found) > 1:
        context.guesses.append(
            f"The sheet {best[0]!r} was read, as it has the most of the needed columns; `sheet` "
            "overrides this."
        )
    return book.get_sheet_by_name(best[0])


def is_json(content: bytes) -> bool:
    return re.match(rb'\s*(\[\s*)?\{\s*["}]', content) is not None


def _row(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(row := dict(pairs)) < len(pairs):
        raise ValueError("a key occurs twice")
    return row


def read_json_lines(content: bytes, context: ReadContext) -> Grid:
    decoder = json.JSONDecoder(object_pairs_hook=_row)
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
        limits.check_shape(len(lines) + 1, len(columns.keys() | row.keys()), context.source)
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
    header = [key.strip() for key in columns]
    return typed_grid(header, list(columns.values()), lines, "line", context)


PARQUET = b"PAR1"
FEATHER = b"ARROW1"


def read_parquet(content: bytes, context: ReadContext) -> pd.DataFrame:
    from pyarrow.parquet import ParquetFile

    file = ParquetFile(pa.BufferReader(content))
    about = file.metadata
    limits.check_shape(about.num_rows, about.num_columns, context.source)
    groups = [about.row_group(at) for at in range(about.num_row_groups)]
    limits.check_bytes(sum(group.total_byte_size for group in groups), context.source)
    return _from_batches(file.iter_batches(8192), file.schema_arrow, context)


def read_feather(content: bytes, context: ReadContext) -> pd.DataFrame:
    from pyarrow.dataset import IpcFileFormat

    file = pa.ipc.open_file(content)
    rows = IpcFileFormat().make_fragment(pa.py_buffer(content)).count_rows()
    limits.check_shape(rows, len(file.schema), context.source)
    return _from_batches(map(file.get_batch, range(file.num_record_batches)), file.schema, context)


def _from_batches(batches: Any, schema: Any, context: ReadContext) -> pd.DataFrame:
    """Stated sizes leave out what repeated text grows to, so the batches are measured too."""
    kept, size = [], 0
    for batch in batches:
        limits.check_bytes(size := size + batch.nbytes, context.source)
        kept.append(batch)
    frame = from_arrow(pa.Table.from_batches(kept, schema))
    needed = {headers.folded(name) for name in context.names}
    named = [str(name) for name in frame.index.names if name is not None and name not in frame]
    if unused := [name for name in named if headers.folded(name) not in needed]:
        context.guesses.append(
            f"A saved row index ({listing(unused)}) was left out; naming it in `features` keeps it."
        )
    return frame


def from_arrow(table: Any) -> pd.DataFrame:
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
    """The table in a Python object, or None if it is not one."""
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
    names = context.options.columns
    if array.dtype.names and array.ndim == 1:
        columns = {name: array[name] for name in array.dtype.names}
    elif array.ndim == 2 and names is not None and len(names) == array.shape[1]:
        headers.check_distinct(names, context.source)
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
        column = np.asarray(column)
        if column.dtype.kind == "S":
            column = np.char.decode(column, "utf-8", "backslashreplace")
        columns[name] = column.astype(column.dtype.newbyteorder("="), copy=False)
    return pd.DataFrame(columns).infer_objects()


def with_needed_names(frame: pd.DataFrame, context: ReadContext) -> pd.DataFrame:
    """The frame with text for names, without a saved index, and with a needed index as a column."""
    limits.check_shape(0, frame.shape[1], context.source)
    columns = [str(name) for name in frame.columns]
    frame = frame.set_axis(columns, axis=1)
    absent = {*map(headers.folded, set(context.names))} - {*map(headers.folded, columns)}
    for level, name in enumerate(frame.index.names):
        if name is not None and headers.folded(str(name)) in absent:
            frame = frame.assign(**{str(name): frame.index.get_level_values(level)})
            frame = frame.rename_axis([None if n == name else n for n in frame.index.names])
    columns = headers.needed_names(
        list(frame.columns), context, lambda a, b: frame.iloc[:, a].equals(frame.iloc[:, b])
    )
    kept = headers.without_index(columns, context)
    frame = frame.set_axis(columns, axis=1)
    return frame if len(kept) == len(columns) else frame.iloc[:, kept]
