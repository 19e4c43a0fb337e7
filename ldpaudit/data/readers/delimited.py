"""CSV and its relatives.

The parser is Python's. pyarrow's is quicker, but lets an unclosed quote swallow rows, and takes no
quote after a space.

Turning a file's bytes into UTF-8.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any

import chardet
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ldpaudit.data.readers import base as limits
from ldpaudit.data.readers import headers
from ldpaudit.data.readers.base import ReadContext, UnsettledError
from ldpaudit.data.readers.grid import Grid, TextColumn

_DETECTED = ["utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1250", "cp1251", "cp1252"]
_DETECTED += ["cp1253", "gb18030", "cp932", "cp949"]
_CONTROLS = re.compile(rb"[\x00-\x08\x0e-\x19]")
_SAMPLE_BYTES = 2**20
_WORD = re.compile(rb"[@-~\x80-\xff]+")
_ACCENT_WITHIN = re.compile(rb"[\x80-\xff].")
_ALIKE = bytes(
    byte
    for byte in range(256)
    if bytes([byte]).decode("cp1250", "replace") == bytes([byte]).decode("cp1252", "replace")
)
# Without such a word chardet can only guess, and turns "España" into "Espańa" and "città" into
# Cyrillic. Nor does it tell Œ from Ś, œ from ś, ï from ď or ñ from ń.
_TELLING = re.compile(rb"[^%b\x8c\x9c\xef\xf1].|[\x80-\xff]{2}" % re.escape(_ALIKE))
_UTF8_ACCENT = re.compile(rb"\xc3[\x80-\xbf]|\A\xef\xbb\xbf")
# A letter that both code pages share would not show the reader a wrong choice.
_TO_CHECK = re.compile(f"[^{re.escape(_ALIKE.decode('cp1252', 'replace'))}]")


def as_utf8(content: bytes, context: ReadContext) -> bytes:
    if encoding := context.options.encoding:
        content = _decoded(content, encoding, context).encode()
    elif not _is_utf8(content):
        content = _detected(content, context).encode()
    if odd := _CONTROLS.search(content, 0, 4096) or re.search(rb"\0", content):
        line = content.count(b"\n", 0, odd.start()) + 1
        raise _not_text(context, f" (line {line} has a control character)")
    return content.removeprefix("\ufeff".encode())


def _is_utf8(content: bytes) -> bool:
    with suppress(UnicodeDecodeError):
        # UTF-16 with no mark can pass as UTF-8, but has zero bytes throughout.
        sparse = content.count(b"\0", 0, 4096) * 10 < min(len(content), 4096)
        return not content or (sparse and (content.isascii() or bool(content.decode())))
    return False


def _decoded(content: bytes, encoding: str, context: ReadContext) -> str:
    try:
        return content.decode(encoding)
    except UnicodeError as error:
        line = content[: getattr(error, "start", 0)].decode(encoding, "replace").count("\n") + 1
        raise UnsettledError(
            f"{context.source} is not text in {encoding}: see line {line}. Set `encoding` to the "
            "one that it was saved in, or save it as UTF-8."
        ) from None


def _sample(content: bytes) -> bytes:
    """chardet knows prose, so it gets the distinct accented words without the table around them."""
    if b"\0" in content or not (first := re.search(rb"[\x80-\xff]", content)):
        return content
    window = content[max(0, first.start() - 50) : first.start() + _SAMPLE_BYTES]
    words = list(filter(_ACCENT_WITHIN.search, dict.fromkeys(_WORD.findall(window))))
    return b" %b " % b" ".join(words) if any(map(_TELLING.search, words)) else b""


def _detected(content: bytes, context: ReadContext) -> str:
    encoding = chardet.detect(
        _sample(content), include_encodings=_DETECTED, empty_input_encoding="cp1252"
    )["encoding"]
    if encoding is None or (_CONTROLS.search(content, 0, 4096) and "utf" not in encoding.lower()):
        raise _not_text(context)
    text, name = _decoded(content, encoding, context), encoding.replace("cp125", "Windows-125")
    if name.upper().startswith("UTF"):
        if not re.search("[\r\n]", text):  # Any even bytes pass as UTF-16.
            raise _not_text(context)
        name = name[:6].upper()
    elif name in ("Windows-1250", "Windows-1252") and (odd := _UTF8_ACCENT.search(content)):
        line = content.count(b"\n", 0, odd.start()) + 1
        raise UnsettledError(
            f"{context.source} mixes two encodings: line {line} is in UTF-8, and others are not. "
            "Save all of it as UTF-8, or set `encoding`."
        )
    elif accent := _TO_CHECK.search(text) or re.search(r"[^\x00-\x7f]", text):
        name += f", so that it holds the character {accent[0]!r}"
    context.guesses.append(f"The text was read as {name}; `encoding` overrides this.")
    return text


def _not_text(context: ReadContext, cause: str = "") -> UnsettledError:
    return UnsettledError(
        f"{context.source} is not a table: it is not Parquet, Feather or Excel, nor clean "
        f"text{cause}. Check the path and the file; for a rare encoding, set `encoding`."
    )


_SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "vertical bars", " ": "spaces"}
_DECLARATION = re.compile(rb'"?sep=([^\r\n"])"?(?=[\r\n])', re.IGNORECASE)
_HEAD_BYTES = 2**21
_CHUNK_CELLS = 20_000
_LONGEST_CELL = 2**21

Head = tuple[list[list[str]], list[int]]


@contextmanager
def _long_cells() -> Iterator[None]:
    """The csv module has one limit for the whole process, so it is put back."""
    before = csv.field_size_limit(_LONGEST_CELL)
    try:
        yield
    finally:
        csv.field_size_limit(before)


@_long_cells()
def read_delimited(content: bytes, context: ReadContext) -> Grid:
    """`content` is UTF-8, and not blank."""
    separator = context.options.separator
    if declared := _DECLARATION.match(content):  # Excel's own first line.
        separator = separator or declared[1].decode()
        content = content[declared.end() :]
    separator = separator or _separator(content, context)
    if separator == " ":
        content = _without_padding(content, context)
    head, lines = _head(content, separator, context)
    if not head:
        raise _unreadable(context, 1, "a cell is too long, or a quote is never closed")
    limits.check_shape(0, max(map(len, head)), context.source)
    header, start = headers.find_header(head, lines, context, "line")
    if separator == " ":
        header = header[: headers.extent(header)]
    width = len(header) if separator == " " else _width(header, head[start:])
    limits.check_shape(max(map(content.count, (b"\n", b"\r"))), width, context.source)
    starts: list[int] = []
    rows = _rows(_reader(content, separator, strict=True), start, width, starts, context)
    blocks, row_type = [], pa.list_(pa.string())
    while block := list(islice(rows, max(200, _CHUNK_CELLS // width))):
        blocks.append(pa.array(block, row_type))
    cells, numbered = pa.chunked_array(blocks, row_type), np.array(starts, dtype=int)
    columns = [TextColumn.of(pc.list_element(cells, at)) for at in range(width)]
    for column in columns[len(header) :]:
        if (filled := ~column.equals("")).any():
            raise _ragged(context, numbered[filled][0], width, len(header))
    header = (header + [""] * width)[:width]
    return Grid(header, columns, numbered, comma_separated=separator == ",")


def _without_padding(content: bytes, context: ReadContext) -> bytes:
    """With single spaces, one at a line's end stands before an empty cell, unless it is padding."""
    content = content.replace(b"\t", b" ")
    head, _ = _head(content, " ", context)
    width = max(map(headers.extent, head), default=0)
    if b"  " in content or any(len(row) > width for row in head):
        return b"\n".join(line.rstrip(b" ") for line in content.splitlines())
    return content


def _reader(content: bytes, separator: str, *, strict: bool) -> Any:
    errors = "strict" if strict else "ignore"
    text = io.TextIOWrapper(io.BytesIO(content), "utf-8", errors, newline="")
    # A model may have learnt the spaces before a cell, so they stay unless they hide a quote.
    quoted = b' "' in content and re.search(
        rb'(?m)(^|%b) +"' % re.escape(separator.encode()), content
    )
    skip = separator == " " or bool(quoted)
    return csv.reader(text, delimiter=separator, skipinitialspace=skip, strict=strict)


def _head(content: bytes, separator: str, context: ReadContext) -> Head:
    """The first rows, and the line on which each starts."""
    reader = _reader(content[:_HEAD_BYTES], separator, strict=False)
    rows, lines = [], [1]
    with suppress(csv.Error):  # The strict pass reports it.
        for row in islice(reader, headers.HEAD_ROWS + (context.options.header_row or 0)):
            rows.append([cell.strip() for cell in row])
            lines.append(reader.line_num + 1)
    return rows, lines[:-1]


def _separator(content: bytes, context: ReadContext) -> str:
    def merit(separator: str) -> tuple[int, int, int]:
        start = content[:_HEAD_BYTES]
        start = _without_padding(start, context) if separator == " " else start
        head, _ = _head(start, separator, context)
        if not head:
            return 0, 0, 0
        if separator != " ":
            limits.check_shape(0, len(head[0]), context.source)
        header = context.options.columns or head[headers.likely_header(head, context.names)]
        alike = sum(len(row) == len(header) for row in head) if len(header) > 1 else 0
        return headers.matches(header, context.names), alike, len(header)

    merits = {separator: merit(separator) for separator in _SEPARATORS}
    spaces = merits.pop(" ")
    best = max(merits, key=merits.__getitem__)
    # Cells and titles hold spaces too, so these must do clearly better.
    names, alike, _ = merits[best]
    if spaces[0] > names or (spaces[0] == names and spaces[1] > 2 * alike):
        best = " "
    if best != ",":
        context.guesses.append(
            f"Cells were taken to be separated by {_SEPARATORS[best]}; `separator` overrides this."
        )
    return best


def _width(header: list[str], rows: list[list[str]]) -> int:
    """The cells in every row. All rows may end in a separator, but one alone may be shifted."""
    named = headers.extent(header)
    lengths = Counter(
        len(row)
        for row in rows
        if any(row) and len(row) >= named and headers.extent(row) <= len(header)
    )
    return max(lengths, key=lambda n: (lengths[n], n == len(header)), default=len(header))


def _rows(
    reader: Any, start: int, width: int, lines: list[int], context: ReadContext
) -> Iterator[list[str]]:
    line = 1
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
    cause = (
        "The file may be cut short, or the line may be a note: complete or delete it"
        if cells < width
        else "Put quotes around cells that hold the separator"
    )
    return UnsettledError(
        f"{context.source}: line {line} has {cells} cells where the table has {width}. {cause}. "
        "If the layout was misjudged, set `separator`, `header_row` or `columns`."
    )
