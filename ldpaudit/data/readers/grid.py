"""From the text cells under a header to a table. No row with content is left out unsaid.

Text for cells that have a type of their own, as in workbooks and JSON.
"""

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ldpaudit.data.readers import base as numbers
from ldpaudit.data.readers import headers
from ldpaudit.data.readers.base import ReadContext, UnsettledError, Written
from ldpaudit.errors import listing
from ldpaudit.numerics import Array, Ints
from ldpaudit.text import counted

_TOTAL = re.compile(r"(?i)((grand |sub-?)?totals?|sum|summe|gesamt|totale|totaal|average):?")
_SPREADSHEET_ERROR = r"^#(DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!)$"


@dataclass(frozen=True)
class TextColumn:
    """Each distinct cell is held, and worked on, once."""

    words: numbers.Words
    codes: Array
    padded: "TextColumn | None" = None
    """The cells with the spaces around them, if any has some."""

    @classmethod
    def of(cls, cells: Any) -> Self:
        """From a chunked pyarrow array of text."""
        encoded = cells.cast(pa.large_string()).combine_chunks().dictionary_encode()
        typed = cls(encoded.dictionary, encoded.indices.to_numpy())
        if (trimmed := pc.utf8_trim_whitespace(typed.words)).equals(typed.words):
            return typed
        encoded = trimmed.dictionary_encode()
        return cls(encoded.dictionary, encoded.indices.to_numpy()[typed.codes], typed)

    def as_typed(self) -> Array:
        own = self.padded or self
        return own.words.to_numpy(zero_copy_only=False)[own.codes]

    def cell(self, row: int) -> str:
        return self.words[int(self.codes[row])].as_py()

    def equals(self, word: str) -> Array:
        return self.codes == pc.index(self.words, word).as_py()

    def matching(self, pattern: str) -> Array:
        found = pc.match_substring_regex(self.words, pattern)
        return found.to_numpy(zero_copy_only=False)[self.codes]

    def is_copy_of(self, other: "TextColumn") -> bool:
        return bool(self.words.take(self.codes).equals(other.words.take(other.codes)))

    def only(self, rows: Array) -> "TextColumn":
        codes, used = pd.factorize(self.codes[rows])
        return TextColumn(self.words.take(used), codes, self.padded and self.padded.only(rows))


@dataclass(frozen=True)
class Grid:
    """`lines` holds each row's number in the file, and `unit` is what the file calls a row."""

    header: Sequence[str]
    columns: Sequence[TextColumn]
    lines: Ints
    unit: str = "line"
    comma_separated: bool = False
    plain: Collection[int] = ()
    """The columns whose numbers were stored as numbers, so that their marks are not in doubt."""


def to_frame(grid: Grid, context: ReadContext) -> pd.DataFrame:
    kept = _data_rows(grid, context)
    columns = grid.columns if kept.all() else [column.only(kept) for column in grid.columns]
    if not kept.any():
        return pd.DataFrame()
    _refuse_other_rows(columns, grid.lines[kept], grid.unit, context)
    used = [at for at, c in enumerate(columns) if grid.header[at] or not c.equals("").all()]
    # pandas' names for columns without one, which a model trained on this file would know.
    names = [grid.header[at] or f"Unnamed: {at}" for at in used]
    if used[0] > 0 and not grid.header[used[0]]:
        names[0] = "Unnamed: 0"
    names = headers.needed_names(
        names, context, lambda a, b: columns[used[a]].is_copy_of(columns[used[b]])
    )
    places = {names[at]: used[at] for at in headers.without_index(names, context)}
    words = {name: _without_errors(name, columns[at], context) for name, at in places.items()}
    written = {name: words[name] for name, at in places.items() if at not in grid.plain}
    written = {name: own for name, own in written.items() if name not in context.verbatim}
    words |= numbers.plain_numbers(written, context, comma_separated=grid.comma_separated)
    tidied = {
        name: columns[at].as_typed()
        for name, at in places.items()
        if columns[at].padded or words[name] is not columns[at].words
    }
    context.written = Written(grid.lines[kept], grid.unit, tidied)
    cells = np.empty((len(places), int(kept.sum())), dtype=object)
    for line, (name, at) in zip(cells, places.items(), strict=True):
        line[:] = words[name].to_numpy(zero_copy_only=False)[columns[at].codes]
    return pd.DataFrame(cells.T, columns=list(places), dtype=object, copy=False)


def _without_errors(name: str, column: TextColumn, context: ReadContext) -> numbers.Words:
    if count := int(column.matching(_SPREADSHEET_ERROR).sum()):
        context.guesses.append(
            f"The column {name!r} has {counted(count, 'cell')} with an error such as #DIV/0!, "
            "which was read as a missing value."
        )
        return pc.replace_substring_regex(column.words, _SPREADSHEET_ERROR, "")
    return column.words


def _data_rows(grid: Grid, context: ReadContext) -> Array:
    empty = np.ones(len(grid.lines), dtype=bool)
    repeated = np.full(len(grid.lines), sum(map(bool, grid.header)) > 1)
    for at, (name, column) in enumerate(zip(grid.header, grid.columns, strict=True)):
        empty &= column.equals("")
        # Files that were joined keep their byte-order marks.
        repeated &= column.equals(name) | (at == 0 and column.equals("\ufeff" + name))
    if all(headers.is_number(name) for name in grid.header if name):
        repeated[:] = False  # Under the header 0, 1 such a row is data.
    context.empty_rows += int(empty.sum())
    if repeated.any():
        context.guesses.append(
            f"The header is repeated in {counted(int(repeated.sum()), grid.unit)} (first in "
            f"{grid.unit} {grid.lines[repeated][0]}), which did not count as data."
        )
    return ~(empty | repeated)


def _refuse_other_rows(
    columns: Sequence[TextColumn], lines: Ints, unit: str, context: ReadContext
) -> None:
    """Units, totals and notes would pass for people, and turn columns of numbers into text."""
    if len(lines) < 3:
        return

    def refuse(row: int, kind: str) -> UnsettledError:
        cells = [cell for column in columns if (cell := column.cell(row))]
        return UnsettledError(
            f"{context.source}: {unit} {lines[row]} looks like {kind}, not like data "
            f"({listing(cells, most=4)}). Delete it from the file."
        )

    last = [(column, cell) for column in columns if (cell := column.cell(-1))]
    column, cell = last[0]
    if column.equals(cell).sum() == 1:
        if _TOTAL.fullmatch(cell) and all(headers.is_number(other) for _, other in last[1:]):
            raise refuse(-1, "a row of totals")
        if len(last) == 1 and len(columns) > 2 and not headers.is_number(cell):
            raise refuse(-1, "a note under the table")
    if _starts_with_words(columns):
        raise refuse(0, "units or a second header")


def _starts_with_words(columns: Sequence[TextColumn]) -> bool:
    """Whether the first row has no number at all, and words above two columns of numbers."""
    if any(headers.is_number(column.cell(0)) for column in columns):
        return False
    above_numbers = 0
    for column in columns:
        number = column.matching(numbers.NUMBER_LIKE)
        fine = number | column.matching(numbers.MISSING)
        above_numbers += bool(not fine[0] and fine[1:].all() and number.any())
    return above_numbers > 1


_LIKE_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")
_WRITTEN_NUMBER = re.compile(r"\s*[-+−]?[.,]?\d[\d.,'’\s]*([eE][-+]?\d+)?\s*")


def as_text(cell: Any) -> str:
    if cell is None:
        return ""
    return json.dumps(cell) if isinstance(cell, list | dict) else str(cell)


def typed_grid(
    header: Sequence[str],
    columns: Sequence[Sequence[Any]],
    lines: Sequence[int],
    unit: str,
    context: ReadContext,
) -> Grid:
    built, plain = [], set()
    for at, cells in enumerate(columns):
        words = [as_text(cell) for cell in cells]
        if any(_WRITTEN_NUMBER.fullmatch(w) for w in {c for c in cells if isinstance(c, str)}):
            # Among numbers typed as text, a stored 1.234 must never pass for 1234.
            words = [
                word + "0" if isinstance(cell, float) and _LIKE_THOUSANDS.fullmatch(word) else word
                for cell, word in zip(cells, words, strict=True)
            ]
        else:
            plain.add(at)
        with context.parsing("text"):  # JSON can spell half of a surrogate pair.
            encoded = pa.chunked_array([words], pa.large_string())
        built.append(TextColumn.of(encoded))
    return Grid(header, built, np.array(lines, dtype=int), unit, plain=plain)
