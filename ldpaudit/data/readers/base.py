"""What a reader is asked for, and what it notes on the way.

How large a table may be. Each limit is checked before the table is built.

Decimal and thousands marks. A column's cells must agree, and other columns settle `1.234`.
"""

import lzma
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ldpaudit.errors import InputError, describe, listing
from ldpaudit.numerics import Array, Ints
from ldpaudit.schema.data_settings import ReadOptions

MAX_BYTES = 4 * 2**30
MAX_COLUMNS = 20_000
MAX_CELLS = 500_000_000
MAX_SHEET_CELLS = 100_000_000
"""Lower, since a sheet is loaded as a full rectangle of objects, empty cells included."""


def check_bytes(size: int, source: str) -> None:
    if size > MAX_BYTES:
        raise InputError(
            f"{source} holds more than {MAX_BYTES / 2**30:g} GiB when unpacked, which is the "
            "limit. Give a sample of its rows, or only the columns that the audit needs."
        )


def check_shape(rows: int, columns: int, source: str) -> None:
    if columns > MAX_COLUMNS:
        raise InputError(
            f"{source} has {columns:,} columns, and the limit is {MAX_COLUMNS:,}. Keep only the "
            "columns that the audit needs, or give wide inputs as arrays in an .npz file."
        )
    if rows * columns > MAX_CELLS:
        raise InputError(
            f"{source} has {rows:,} rows of {columns:,} columns, and the limit is {MAX_CELLS:,} "
            "cells. Give a sample of its rows, or only the columns that the audit needs."
        )


_DAMAGE = (ValueError, OSError, EOFError, NotImplementedError, pa.ArrowException)
_DAMAGED_PACKING = (zlib.error, lzma.LZMAError, zipfile.BadZipFile)


class UnsettledError(InputError):
    """A fault that a reading key, or knowing the needed columns, may remove."""


@dataclass(frozen=True)
class Written:
    """Each row's number in its file, and the cells of the columns that reading has tidied."""

    lines: Ints
    unit: str
    cells: Mapping[str, Array]


@dataclass
class ReadContext:
    """`source` starts each message. `doubts` holds why a column must not be used, by its name."""

    source: str
    names: Sequence[str]
    options: ReadOptions
    guesses: list[str] = field(default_factory=list)
    doubts: dict[str, str] = field(default_factory=dict)
    empty_rows: int = 0
    written: Written | None = None
    verbatim: Sequence[str] = ()
    """Columns that are known to hold text, in which a comma is no decimal or thousands mark."""

    @contextmanager
    def parsing(self, kind: str, *errors: type[Exception]) -> Iterator[None]:
        """Blames the file for a library's failure, so it goes around that library's calls only."""
        try:
            yield
        except InputError:
            raise
        except (*_DAMAGE, *_DAMAGED_PACKING, *errors) as error:
            raise InputError(
                f"{self.source} cannot be read as {kind} ({describe(error)}). It may be cut "
                "short: copy or export it again."
            ) from None


Words = Any
"""A pyarrow array of a column's distinct cells."""

MISSING = r"(?i)^(|na|n/a|#n/a|<na>|-?nan|null|none|\?|[-+]?inf)$"
NUMBER_LIKE = r"^[-+−]?[.,]?\d[\d.,'’ \x{a0}\x{202f}\x{2009}]*([eE][-+]?\d+)?$"
_GROUPING = {",": ",", ".": r"\.", " ": r"[ \x{a0}\x{202f}\x{2009}]", "'": "['’]"}
_OTHER = {".": ",", ",": "."}
_NAME = {".": "point", ",": "comma"}


def _groupings(decimal: str, thousands: str | None) -> list[str]:
    return [
        pattern
        for mark, pattern in _GROUPING.items()
        if mark != decimal and thousands in (None, mark)
    ]


def _fits(words: Words, decimal: str, thousands: str | None) -> Any:
    # The second form of grouping is India's: 12,50,000.
    grouped = "".join(
        rf"|[1-9]\d{{0,2}}({mark}\d{{3}})+|[1-9]\d?({mark}\d\d)+{mark}\d{{3}}"
        for mark in _groupings(decimal, thousands)
    )
    pattern = rf"^[-+−]?((\d+{grouped})([{decimal}]\d*)?|[{decimal}]\d+)([eE][-+]?\d+)?$"
    return pc.match_substring_regex(words, pattern)


def _marked_numbers(words: Words) -> Words | None:
    """The cells that have any mark in them, if there are some and all cells look like numbers."""
    words = words.filter(pc.invert(pc.match_substring_regex(words, MISSING)))
    for sample in (words[:50], words):
        if not pc.all(pc.match_substring_regex(sample, NUMBER_LIKE)).as_py():
            return None
    marked = words.filter(pc.match_substring_regex(words, r"[^-+\deE]"))
    return marked if len(marked) else None


def _plain(words: Words, decimal: str, thousands: str | None) -> Words:
    plain = words
    for mark in _groupings(decimal, thousands):
        plain = pc.replace_substring_regex(plain, mark, "")
    plain = pc.replace_substring(pc.replace_substring(plain, decimal, "."), "−", "-")
    return plain


def plain_numbers(
    columns: Mapping[str, Words], context: ReadContext, *, comma_separated: bool
) -> dict[str, Words]:
    """The columns of numbers that had to be respelled. Unclear ones go to `context.doubts`."""
    thousands = context.options.thousands
    given = context.options.decimal or _OTHER.get(thousands or "")
    marked = {n: m for n, words in columns.items() if (m := _marked_numbers(words)) is not None}
    fitting = {
        name: [mark for mark in ".," if pc.all(_fits(words, mark, thousands)).as_py()]
        for name, words in marked.items()
    }
    evidence = {marks[0] for marks in fitting.values() if len(marks) == 1}
    respelled: dict[str, Words] = {}
    by_mark: dict[str, list[str]] = {}
    for name, marks in fitting.items():
        words = marked[name]
        if not marks:
            _doubt_mixed(name, words, context)
            continue
        if given and given not in marks:
            if marks == ["."]:
                context.guesses.append(
                    f"The column {name!r} does not fit `decimal` and was left as written."
                )
            continue
        decimal = given or _decimal(words, marks, evidence, comma_separated)
        if decimal is None:
            context.doubts[name] = (
                f"{context.source}: the column {name!r} holds {listing(words[:3].to_pylist())}, "
                "and the file does not show which mark is the decimal one. Set `decimal` to "
                '"." or ",".'
            )
        elif decimal == "," or pc.any(pc.match_substring_regex(words, r"[^-+.\deE]")).as_py():
            respelled[name] = _plain(columns[name], decimal, thousands)
            by_mark.setdefault(decimal, []).append(name)
    for decimal, names in by_mark.items():
        before = marked[names[0]]
        changed = before.filter(pc.not_equal(before, _plain(before, decimal, thousands)))[:1]
        if len(changed) and not (given and thousands is not None):
            # The example has the cell's form and other digits, as the cell is someone's value.
            changed = pc.replace_substring_regex(changed, r"\d", "9")
            context.guesses.append(
                f"Numbers in {listing(names)} were read with a decimal {_NAME[decimal]}, so that "
                f"{changed[0].as_py()!r} is {_plain(changed, decimal, thousands)[0].as_py()}; "
                "`decimal` and `thousands` override this."
            )
    return respelled


def _decimal(
    words: Words, marks: list[str], evidence: Collection[str], comma_separated: bool
) -> str | None:
    if marks == [","] and comma_separated and "." in evidence:
        return None  # Beside decimal points, a quoted "1,2" may well be a list of codes.
    if len(marks) == 1:
        return marks[0]
    points, commas = (pc.any(pc.match_substring(words, mark)).as_py() for mark in ".,")
    if not points and not commas:
        return "."
    if comma_separated and not commas:
        return None if "," in evidence and "." not in evidence else "."
    return next(iter(evidence)) if len(evidence) == 1 else None


def _doubt_mixed(name: str, words: Words, context: ReadContext) -> None:
    """Cells that are no number under either mark, such as dates, make the column plain text."""
    point, comma = (_fits(words, mark, context.options.thousands) for mark in ".,")
    if pc.all(pc.or_(point, comma)).as_py():
        examples = [words.filter(pc.invert(fits))[0].as_py() for fits in (comma, point)]
        context.doubts[name] = (
            f"{context.source}: the column {name!r} mixes decimal points and commas "
            f"({listing(examples)}). Write all its numbers in one way."
        )
