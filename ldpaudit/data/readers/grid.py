"""Finding the header among rows of text, and turning the cells under it into a clean table.

Exported files often have titles above the header, so the header is the row, among the first 200,
with the most needed names. A file that seems to have none is refused until `columns` names them.

CSV, Excel and JSON Lines are all read into a `Grid` first. `to_frame` then drops empty rows and
repeated headers, refuses rows of totals, units or notes, and takes spreadsheet errors such as
`#DIV/0!` for missing values. It also rewrites `1.234,5`, `1,234.5`, `1 234,5` and `1'234.5` as
1234.5. A column with only cells like `1.234` is read as the other columns show. Failing that, it is
refused if the audit uses it, except that in a comma-separated file a point is the decimal mark.

Some faults cannot be seen. Subtotals among the rows count as data, and percentages and amounts with
a currency sign stay text. Whatever is left out or guessed is recorded in the `ReadContext`.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ldpaudit.data.readers import base
from ldpaudit.data.readers.base import MISSING, ReadContext, UnsettledError, Written
from ldpaudit.errors import listing
from ldpaudit.numerics import Array
from ldpaudit.text import counted

HEAD_ROWS = 200
"""The header is looked for in this many rows."""
_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?")
_TOTAL = re.compile(r"(?i)((grand |sub-?)?totals?|sum|summe|gesamt|totale|totaal|average):?")
_SPREADSHEET_ERROR = r"^#(DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!)$"
WITH_ERROR = "with an error such as #DIV/0!, which was read as a missing value."
_NUMBER_LIKE = r"^[-+−]?[.,]?\d[\d.,'’ \x{a0}\x{202f}\x{2009}]*([eE][-+]?\d+)?$"
_THOUSANDS_MARKS = {",": ",", ".": r"\.", " ": r"[ \x{a0}\x{202f}\x{2009}]", "'": "['’]"}

Row = Sequence[str]
Words = Any
"""A pyarrow array of a column's distinct cells."""


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def extent(row: Row) -> int:
    """Count a row's cells up to the last one that is not empty."""
    return next((at for at in range(len(row), 0, -1) if row[at - 1]), 0)


def _filled(row: Row) -> int:
    return sum(map(bool, row))


def likely_header(head: Sequence[Row], names: Sequence[str]) -> int:
    """Return the position of the row with the most needed names.

    Among equals it is the first that spans the table, which a title does not.
    """
    extents = Counter(extent(row) for row in head if any(row))
    usual = max(extents, key=lambda width: (extents[width], width), default=0)
    wanted = {base.loose(name) for name in set(names)}

    def score(at: int) -> tuple[int, bool, bool]:
        row = head[at]
        spans = extent(row) >= usual and 2 * _filled(row) >= usual
        matching = len(wanted & {base.loose(cell) for cell in row if cell})
        return matching, any(row), spans and (_filled(row) > 1 or usual <= 2)

    return max(range(len(head)), key=score)


def find_header(
    head: Sequence[Row], lines: Sequence[int], context: ReadContext
) -> tuple[list[str], int]:
    """Return the column names, and the position in `head` of the first row under them.

    `head` holds the file's first rows, and `lines` their numbers in the file. The keys `columns`
    and `header_row` override the search.
    """
    options, source, unit = context.options, context.source, context.unit
    if options.header_row is None:
        if options.columns is not None:
            return list(options.columns), 0
        at = likely_header(head, context.names)
        _check_header(head, at, f"{unit} {lines[at]}", context)
    elif options.header_row not in lines or not any(head[at := lines.index(options.header_row)]):
        raise UnsettledError(
            f"{source} has no header in {unit} {options.header_row}. Correct `header_row`, which "
            f"counts every {unit} from 1."
        )
    if above := sum(any(row) for row in head[:at]):
        how = "`header_row` overrides this" if options.header_row is None else "see `header_row`"
        context.guesses.append(
            f"The header is {unit} {lines[at]}, which leaves out {counted(above, unit)} of text "
            f"above it; {how}."
        )
    return list(options.columns or head[at]), at + 1


def _check_header(head: Sequence[Row], at: int, place: str, context: ReadContext) -> None:
    """Refuse a guessed header that looks like data, or that has data above it."""
    header = head[at]
    numbers = [cell for cell in header if is_number(cell)]
    numbered = numbers == [str(n) for n in range(len(numbers))] and len(numbers) > 2
    if numbers and not numbered and not base.matches(header, context.names):
        below = next((row for row in head[at + 1 :] if any(row)), header)
        if [is_number(cell) for cell in below] == [is_number(cell) for cell in header]:
            raise UnsettledError(
                f"{context.source} seems to have no header: {place} holds {listing(header, 4)}. "
                "Name the columns with `columns`, or give the header's place with `header_row`."
            )
    width = _filled(header)
    if width > 2 and any(_filled(row) >= width and any(map(is_number, row)) for row in head[:at]):
        raise UnsettledError(
            f"{context.source} has what looks like data above its header in {place}. Move the "
            f"header to the top, or set `header_row` to leave out all that is above it."
        )


@dataclass(frozen=True)
class TextColumn:
    """A column of text, stored as its distinct trimmed cells (`words`) and each row's position
    among them (`codes`), so that each distinct cell is worked on only once.
    """

    words: Words
    codes: Array
    padded: "TextColumn | None" = None
    """The cells with the spaces around them, if any has some."""

    @classmethod
    def of(cls, cells: Any) -> Self:
        """Build it from a chunked pyarrow array of text."""
        encoded = cells.cast(pa.large_string()).combine_chunks().dictionary_encode()
        typed = cls(encoded.dictionary, encoded.indices.to_numpy())
        if (trimmed := pc.utf8_trim_whitespace(typed.words)).equals(typed.words):
            return typed
        encoded = trimmed.dictionary_encode()
        return cls(encoded.dictionary, encoded.indices.to_numpy()[typed.codes], typed)

    def as_typed(self) -> Array:
        """Return each row's cell with the spaces around it."""
        original = self.padded or self
        return original.words.to_numpy(zero_copy_only=False)[original.codes]

    def non_ascii(self) -> list[str]:
        """Return the distinct cells, as they were typed, that hold a character outside ASCII."""
        words = (self.padded or self).words
        return words.filter(pc.invert(pc.string_is_ascii(words))).to_pylist()

    def cell(self, row: int) -> str:
        return self.words[int(self.codes[row])].as_py()

    def equals(self, word: str) -> Array:
        """Mark the rows whose cell is this word."""
        return self.codes == pc.index(self.words, word).as_py()

    def matching(self, pattern: str) -> Array:
        """Mark the rows whose cell matches a regular expression."""
        matches = pc.match_substring_regex(self.words, pattern)
        return matches.to_numpy(zero_copy_only=False)[self.codes]

    def is_copy_of(self, other: "TextColumn") -> bool:
        return bool(self.words.take(self.codes).equals(other.words.take(other.codes)))

    def only(self, rows: Array) -> "TextColumn":
        """Keep the rows that a boolean mask marks."""
        codes, used = pd.factorize(self.codes[rows])
        return TextColumn(self.words.take(used), codes, self.padded and self.padded.only(rows))


Grid = tuple[Row, list[TextColumn]]
"""A header and the columns under it. The reader notes the rows' numbers in `ReadContext.lines`."""


def to_frame(header: Row, columns: list[TextColumn], context: ReadContext) -> pd.DataFrame:
    """Clean a `Grid`, and return it as a data frame of text with "" for an empty cell."""
    if not (kept := _data_rows(header, columns, context)).any():
        return pd.DataFrame()
    columns = columns if kept.all() else [column.only(kept) for column in columns]
    context.lines = np.asarray(context.lines)[kept]
    _refuse_other_rows(columns, context)
    used = [at for at, c in enumerate(columns) if header[at] or not c.equals("").all()]
    # pandas' names for columns without one, which a model trained on this file would know.
    names = [header[at] or f"Unnamed: {at}" for at in used]
    if used[0] > 0 and not header[used[0]]:
        names[0] = "Unnamed: 0"
    found = base.named_columns(
        names, context, lambda a, b: columns[used[a]].is_copy_of(columns[used[b]])
    )
    places = {name: used[at] for name, at in found.items()}
    named = {name: columns[at] for name, at in places.items()}
    words = {name: _without_errors(name, column, context) for name, column in named.items()}
    typed = [n for n, at in places.items() if at not in context.plain and n not in context.verbatim]
    numbers = _plain_numbers({name: words[name] for name in typed}, context)
    words |= numbers
    if context.code_page:
        context.non_ascii = {name: named[name].non_ascii() for name in named if name not in numbers}
    tidied = {n: c.as_typed() for n, c in named.items() if c.padded or words[n] is not c.words}
    context.written = Written(context.lines, context.unit, tidied)
    cells = np.empty((len(named), int(kept.sum())), dtype=object)
    for position, (name, column) in enumerate(named.items()):
        cells[position] = words[name].to_numpy(zero_copy_only=False)[column.codes]
    return pd.DataFrame(cells.T, columns=list(named), dtype=object, copy=False)


def _without_errors(name: str, column: TextColumn, context: ReadContext) -> Words:
    """Return the column's words with spreadsheet errors, such as #DIV/0!, made empty."""
    if count := int(column.matching(_SPREADSHEET_ERROR).sum()):
        context.guesses.append(f"The column {name!r} has {counted(count, 'cell')} {WITH_ERROR}")
        return pc.replace_substring_regex(column.words, _SPREADSHEET_ERROR, "")
    return column.words


def _data_rows(header: Row, columns: list[TextColumn], context: ReadContext) -> Array:
    """Mark the rows that are neither empty nor a repeat of the header."""
    empty = np.ones(len(context.lines), dtype=bool)
    repeated = np.full(len(context.lines), sum(map(bool, header)) > 1)
    for at, (name, column) in enumerate(zip(header, columns, strict=True)):
        empty &= column.equals("")
        # Files that were joined keep their byte-order marks.
        repeated &= column.equals(name) | (at == 0 and column.equals("\ufeff" + name))
    if all(is_number(name) for name in header if name):
        repeated[:] = False  # Under the header 0, 1 such a row is data.
    context.empty_rows += int(empty.sum())
    if repeated.any():
        context.guesses.append(
            f"The header is repeated in {counted(int(repeated.sum()), context.unit)} (first in "
            f"{context.unit} {context.lines[int(repeated.argmax())]}), which did not count as data."
        )
    return ~(empty | repeated)


def _refuse_other_rows(columns: list[TextColumn], context: ReadContext) -> None:
    """Refuse a first row of units, and a last row that holds totals or a note.

    Such rows would be counted as people, and would turn columns of numbers into text.
    """
    if len(context.lines) < 3:
        return
    last = [(column, cell) for column in columns if (cell := column.cell(-1))]
    column, cell = last[0]
    is_unique = column.equals(cell).sum() == 1
    if is_unique and _TOTAL.fullmatch(cell) and all(is_number(other) for _, other in last[1:]):
        row, kind = -1, "a row of totals"
    elif is_unique and len(last) == 1 and len(columns) > 2 and not is_number(cell):
        row, kind = -1, "a note under the table"
    elif _starts_with_words(columns):
        row, kind = 0, "units or a second header"
    else:
        return
    cells = [cell for column in columns if (cell := column.cell(row))]
    raise UnsettledError(
        f"{context.source}: {context.unit} {context.lines[row]} looks like {kind}, not like data "
        f"({listing(cells, most=4)}). Delete it from the file."
    )


def _starts_with_words(columns: Sequence[TextColumn]) -> bool:
    """Whether the first row has no number at all, and words above two columns of numbers."""
    if any(is_number(column.cell(0)) for column in columns):
        return False
    above_numbers = 0
    for column in columns:
        number = column.matching(_NUMBER_LIKE)
        fine = number | column.matching(MISSING)
        above_numbers += bool(not fine[0] and fine[1:].all() and number.any())
    return above_numbers > 1


def _plain_numbers(columns: dict[str, Words], context: ReadContext) -> dict[str, Words]:
    """Rewrite numbers such as `1.234,5` as `1234.5`, and return the columns that needed it.

    All the cells of a column must fit one decimal mark. Where both marks fit, as with `1.234`, the
    other columns decide. A column that stays unclear is recorded in `context.doubts`.
    """
    thousands = context.options.thousands
    declared = context.options.decimal or {".": ",", ",": "."}.get(thousands or "")
    marked = {n: cells for n, words in columns.items() if len(cells := _marked_numbers(words))}
    fitting = {
        name: [mark for mark in ".," if pc.all(_fits(words, mark, thousands)).as_py()]
        for name, words in marked.items()
    }
    shown = {marks[0] for marks in fitting.values() if len(marks) == 1}
    respelled: dict[str, Words] = {}
    by_mark: dict[str, list[str]] = {}
    for name, marks in fitting.items():
        words = marked[name]
        if not marks:
            _doubt_mixed_marks(name, words, context)
        elif declared and declared not in marks:
            if marks == ["."]:
                context.guesses.append(f"{name!r} does not fit `decimal` and was left as written.")
        elif not (decimal := declared or _decimal_mark(words, marks, shown, context.separator)):
            context.doubts[name] = (
                f"{context.source}: the column {name!r} holds {listing(words[:3].to_pylist())}, "
                'and nothing shows which mark is the decimal one. Set `decimal` to "." or ",".'
            )
        elif decimal == "," or pc.any(pc.match_substring_regex(words, r"[^-+.\deE]")).as_py():
            respelled[name] = _without_marks(columns[name], decimal, thousands)
            by_mark.setdefault(decimal, []).append(name)
    for decimal, names in by_mark.items():
        # The example has a cell's form but other digits, as the cell is someone's value.
        before = pc.replace_substring_regex(marked[names[0]], r"\d", "9")
        after = _without_marks(before, decimal, thousands)
        at = pc.index(pc.equal(before, after), False).as_py()
        if at >= 0 and not (declared and thousands is not None):
            context.guesses.append(
                f"Numbers in {listing(names)} were read with a decimal "
                f"{'point' if decimal == '.' else 'comma'}, so that {before[at].as_py()!r} is "
                f"{after[at]}; `decimal` and `thousands` override this."
            )
    return respelled


def _marked_numbers(words: Words) -> Words:
    """Return the cells that have a mark in them, or none unless all cells look like numbers."""
    words = words.filter(pc.invert(pc.match_substring_regex(words, MISSING)))
    for sample in (words[:50], words):  # The first few rule out most text quickly.
        if not pc.all(pc.match_substring_regex(sample, _NUMBER_LIKE)).as_py():
            return words[:0]
    return words.filter(pc.match_substring_regex(words, r"[^-+\deE]"))


def _thousands_patterns(decimal: str, thousands: str | None) -> list[str]:
    """Return a pattern for each thousands mark that is possible beside this decimal mark."""
    marks = _THOUSANDS_MARKS.items()
    return [pattern for mark, pattern in marks if mark != decimal and thousands in (None, mark)]


def _fits(words: Words, decimal: str, thousands: str | None) -> Any:
    """Mark the cells that are well-formed numbers under this decimal mark."""
    # The second form of grouping is India's: 12,50,000.
    grouped = "".join(
        rf"|[1-9]\d{{0,2}}({mark}\d{{3}})+|[1-9]\d?({mark}\d\d)+{mark}\d{{3}}"
        for mark in _thousands_patterns(decimal, thousands)
    )
    pattern = rf"^[-+−]?((\d+{grouped})([{decimal}]\d*)?|[{decimal}]\d+)([eE][-+]?\d+)?$"
    return pc.match_substring_regex(words, pattern)


def _without_marks(words: Words, decimal: str, thousands: str | None) -> Words:
    """Rewrite numbers with a decimal point, an ASCII minus and no thousands marks."""
    for mark in _thousands_patterns(decimal, thousands):
        words = pc.replace_substring_regex(words, mark, "")
    return pc.replace_substring(pc.replace_substring(words, decimal, "."), "−", "-")


def _decimal_mark(words: Words, marks: Row, shown: set[str], separator: str | None) -> str | None:
    """Choose among the `marks` that fit a column, or return None if the file does not show it.

    `shown` holds the decimal marks of the columns that only one mark fits.
    """
    if marks == [","] and separator == "," and "." in shown:
        return None  # Beside decimal points, a quoted "1,2" may well be a list of codes.
    if len(marks) == 1:
        return marks[0]
    points, commas = (pc.any(pc.match_substring(words, mark)).as_py() for mark in ".,")
    if not points and not commas:
        return "."
    if separator == "," and not commas:
        return None if "," in shown and "." not in shown else "."
    return next(iter(shown)) if len(shown) == 1 else None


def _doubt_mixed_marks(name: str, words: Words, context: ReadContext) -> None:
    """Record a doubt if some cells need a decimal point and the others a decimal comma.

    Cells that are no number under either mark, such as dates, just make the column text.
    """
    point, comma = (_fits(words, mark, context.options.thousands) for mark in ".,")
    if pc.all(pc.or_(point, comma)).as_py():
        examples = [words.filter(pc.invert(fits))[0].as_py() for fits in (comma, point)]
        context.doubts[name] = (
            f"{context.source}: the column {name!r} mixes decimal points and commas "
            f"({listing(examples)}). Write all its numbers in one way."
        )
