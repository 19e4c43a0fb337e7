"""Reading CSV and its relatives: guessing the separator, finding the header, and parsing the rows.

The parser is Python's `csv`. pyarrow's is quicker, but it lets an unclosed quote swallow rows, and
does not accept a quote after a space.

Cells may be separated by commas, semicolons, tabs, vertical bars or runs of spaces. A row with too
few or too many cells is refused. A file that was cut at a line end, or inside a row's last cell,
cannot be told from a shorter table.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ldpaudit.data.readers import base, grid
from ldpaudit.data.readers.base import ReadContext, UnsettledError

_SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "vertical bars", " ": "spaces"}
_DECLARATION = re.compile(rb'"?sep=([^\r\n"])"?(?=[\r\n])', re.IGNORECASE)
_HEAD_BYTES = 2**21
_CHUNK_CELLS = 20_000
_LONGEST_CELL = 2**21

Row = list[str]


@contextmanager
def _long_cells() -> Iterator[None]:
    """Raise the csv module's limit on a cell's length, and restore it, as it is process-wide."""
    before = csv.field_size_limit(_LONGEST_CELL)
    try:
        yield
    finally:
        csv.field_size_limit(before)


@_long_cells()
def read_delimited(content: bytes, context: ReadContext) -> grid.Grid:
    """Split UTF-8 text, which must not be blank, into a header and columns of text cells."""
    separator = context.options.separator
    if declared := _DECLARATION.match(content):  # Excel's own first line.
        separator = separator or declared[1].decode()
        content = content[declared.end() :]
    context.separator = separator = separator or _guess_separator(content, context)
    if separator == " ":
        content = _without_padding(content, context)
    head, lines = _head(content, separator, context)
    if not head:
        raise _unreadable(context, 1, "a cell is too long, or a quote is never closed")
    base.check_shape(0, max(map(len, head)), context.source)
    header, start = grid.find_header(head, lines, context)
    if separator == " ":
        header = header[: grid.extent(header)]
    width = len(header) if separator == " " else _row_width(header, head[start:])
    base.check_shape(max(map(content.count, (b"\n", b"\r"))), width, context.source)
    rows = _rows(_reader(content, separator, strict=True), start, width, context)
    blocks, row_type = [], pa.list_(pa.string())
    while block := list(islice(rows, max(200, _CHUNK_CELLS // width))):
        blocks.append(pa.array(block, row_type))
    cells = pa.chunked_array(blocks, row_type)
    columns = [grid.TextColumn.of(pc.list_element(cells, at)) for at in range(width)]
    for column in columns[len(header) :]:
        if (filled := ~column.equals("")).any():
            raise _ragged(context, context.lines[int(filled.argmax())], width, len(header))
    return (header + [""] * width)[:width], columns


def _without_padding(content: bytes, context: ReadContext) -> bytes:
    """Prepare text whose cells are separated by spaces.

    Spaces at the end of a line are removed if they look like padding. In a file with single spaces
    they stay, because there they mark an empty last cell.
    """
    content = content.replace(b"\t", b" ")
    head, _ = _head(content, " ", context)
    width = max(map(grid.extent, head), default=0)
    if b"  " in content or any(len(row) > width for row in head):
        return b"\n".join(line.rstrip(b" ") for line in content.splitlines())
    return content


def _reader(content: bytes, separator: str, *, strict: bool) -> Any:
    """Return a `csv.reader`. Unless it is `strict`, it tolerates text that was cut off anywhere."""
    errors = "strict" if strict else "ignore"
    text = io.TextIOWrapper(io.BytesIO(content), "utf-8", errors, newline="")
    # A model may have learnt the spaces before a cell, so they stay unless they hide a quote.
    spaced_quote = rb'(?m)(^|%b) +"' % re.escape(separator.encode())
    skip = separator == " " or (b' "' in content and bool(re.search(spaced_quote, content)))
    return csv.reader(text, delimiter=separator, skipinitialspace=skip, strict=strict)


def _head(content: bytes, separator: str, context: ReadContext) -> tuple[list[Row], list[int]]:
    """Parse the first rows, in which the header is looked for, and return each one's line too."""
    reader = _reader(content[:_HEAD_BYTES], separator, strict=False)
    rows, lines = [], [1]
    with suppress(csv.Error):  # The strict pass reports it.
        for row in islice(reader, grid.HEAD_ROWS + (context.options.header_row or 0)):
            rows.append([cell.strip() for cell in row])
            lines.append(reader.line_num + 1)
    return rows, lines[:-1]


def _guess_separator(content: bytes, context: ReadContext) -> str:
    """Choose the separator under which the header has the most needed names.

    Ties go to the one with the most rows as wide as the header, and then to the most columns.
    """

    def score(separator: str) -> tuple[int, int, int]:
        start = content[:_HEAD_BYTES]
        start = _without_padding(start, context) if separator == " " else start
        head, _ = _head(start, separator, context)
        if not head:
            return 0, 0, 0
        if separator != " ":
            base.check_shape(0, len(head[0]), context.source)
        header = context.options.columns or head[grid.likely_header(head, context.names)]
        same_width = sum(len(row) == len(header) for row in head) if len(header) > 1 else 0
        return base.matches(header, context.names), same_width, len(header)

    scores = {separator: score(separator) for separator in _SEPARATORS}
    spaces = scores.pop(" ")
    best = max(scores, key=scores.__getitem__)
    # Cells and titles hold spaces too, so these must do clearly better.
    names, same_width, _ = scores[best]
    if spaces[0] > names or (spaces[0] == names and spaces[1] > 2 * same_width):
        best = " "
    if best != ",":
        context.guesses.append(
            f"Cells were taken to be separated by {_SEPARATORS[best]}; `separator` overrides this."
        )
    return best


def _row_width(header: Row, rows: list[Row]) -> int:
    """Return the usual number of cells in a row.

    That may be more than the header has, as some programs end every row with a separator. A single
    row that is longer is then refused, since its cells may have shifted.
    """
    lengths = Counter(len(row) for row in rows if 0 < grid.extent(row) <= len(header))
    usual = [length for length in lengths if length >= grid.extent(header)]
    return max(usual, key=lambda n: (lengths[n], n == len(header)), default=len(header))


def _rows(reader: Any, start: int, width: int, context: ReadContext) -> Iterator[Row]:
    """Yield the data rows from position `start`, and note their line numbers in `context`.

    Empty rows are counted there too, and a row of another width is an error.
    """
    line, lines = 1, list[int]()
    context.lines = lines
    try:
        for at, row in enumerate(reader):
            if len(row) == width + 1 and not row[-1] and reader.dialect.delimiter == " ":
                row.pop()
            if at >= start and len(row) == width:
                lines.append(line)
                yield row
            elif at >= start:
                if "".join(row).strip():
                    raise _ragged(context, line, len(row), width)
                context.empty_rows += 1
            line = reader.line_num + 1
    except csv.Error as error:
        raise _unreadable(context, line, str(error)) from None


def _unreadable(context: ReadContext, line: int, cause: str) -> UnsettledError:
    return UnsettledError(
        f"{context.source}: line {line} cannot be read as CSV ({cause}). Look there for a quote "
        "that is not closed, or for the end of a file that was cut short."
    )


def _ragged(context: ReadContext, line: int, cells: int, width: int) -> UnsettledError:
    too_few = "The file may be cut short, or the line may be a note: complete or delete it"
    cause = too_few if cells < width else "Put quotes around cells that hold the separator"
    return UnsettledError(
        f"{context.source}: line {line} has {cells} cells where the table has {width}. {cause}. "
        "If the layout was misjudged, set `separator`, `header_row` or `columns`."
    )
