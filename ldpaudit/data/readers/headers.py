"""Finding a table's header row, and matching its names to the ones that the audit needs.

Exported files often have titles above the header, a saved row index, or names in another letter
case than the model's. Every such choice is recorded as a guess.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import count

from ldpaudit.data.readers.base import ReadContext, UnsettledError, note_saved_index
from ldpaudit.errors import InputError, listing
from ldpaudit.text import counted

HEAD_ROWS = 200
"""The header is looked for in this many rows."""

Row = Sequence[str]
_INDEX = re.compile(r"Unnamed: 0(\.\d+)*|__index_level_\d+__")
_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?")


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def folded(name: str) -> str:
    """Normalise a name, so that letter case and spaces that are hard to see make no difference."""
    name = unicodedata.normalize("NFC", name).replace("\u200b", "").replace("\ufeff", "")
    return " ".join(name.casefold().split())


def _loose(name: str) -> str:
    """Like `folded`, but spaces also equal underscores, since LightGBM stores `a b` as `a_b`."""
    return folded(name).replace(" ", "_")


def extent(row: Row) -> int:
    """Count a row's cells up to the last one that is not empty."""
    return next((at for at in range(len(row), 0, -1) if row[at - 1]), 0)


def _filled(row: Row) -> int:
    return sum(map(bool, row))


def matches(row: Row, names: Sequence[str]) -> int:
    """Count how many of `names` the row holds, in any spelling."""
    return len({_loose(cell) for cell in row if cell} & {_loose(name) for name in set(names)})


def likely_header(head: Sequence[Row], names: Sequence[str]) -> int:
    """Return the position of the row with the most needed names.

    Among equals it is the first that spans the table, which a title does not.
    """
    extents = Counter(extent(row) for row in head if any(row))
    usual = max(extents, key=lambda width: (extents[width], width), default=0)
    wanted = {_loose(name) for name in set(names)}

    def score(at: int) -> tuple[int, bool, bool]:
        row = head[at]
        spans = extent(row) >= usual and 2 * _filled(row) >= usual
        matching = len(wanted & {_loose(cell) for cell in row if cell})
        return matching, any(row), spans and (_filled(row) > 1 or usual <= 2)

    return max(range(len(head)), key=score)


def find_header(
    head: Sequence[Row], lines: Sequence[int], context: ReadContext, unit: str
) -> tuple[list[str], int]:
    """Return the column names, and the position in `head` of the first row under them.

    `head` holds the file's first rows, `lines` their numbers in the file, and `unit` is what
    messages call a row. The keys `columns` and `header_row` override the search.
    """
    options, source = context.options, context.source
    if options.header_row is None and options.columns is not None:
        return list(options.columns), 0
    if options.header_row is None:
        at = likely_header(head, context.names)
        _check_header(head, at, f"{unit} {lines[at]}", context)
    elif options.header_row in lines and any(head[lines.index(options.header_row)]):
        at = lines.index(options.header_row)
    else:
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
    if numbers and not numbered and not matches(header, context.names):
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


def respelled(columns: Sequence[str], names: Sequence[str], context: ReadContext) -> list[str]:
    """Rename the columns that differ from one of `names` only in case, spaces or underscores.

    A column with the exact name always wins, and two near matches for one name are an error.
    """
    result, needed = list(columns), dict.fromkeys(names)
    for key in (folded, _loose):
        present = {*result, *(column.replace(" ", "_") for column in result)}
        free: dict[str, list[int]] = {}
        for at, column in enumerate(result):
            if column not in needed:
                free.setdefault(key(column), []).append(at)
        for name in needed:
            if name in result or (key is _loose and name in present):
                continue
            near = free.pop(key(name), [])
            if len(near) > 1:
                raise InputError(
                    f"{context.source} has the columns {listing(columns[at] for at in near)}, "
                    f"and each could be {name!r}. Rename one."
                )
            if near:
                result[near[0]] = name
    if changed := [(old, new) for old, new in zip(columns, result, strict=True) if old != new]:
        old, new = zip(*changed, strict=True)
        context.guesses.append(
            f"{listing(old)} in the header {'was' if len(old) == 1 else 'were'} taken to mean "
            f"{listing(new)}; a column with the exact name overrides this."
        )
    return result


def without_index(columns: Sequence[str], context: ReadContext) -> list[int]:
    """Return the positions of all columns but a saved row index that the audit does not need."""
    needed = set(map(_loose, context.names))
    index = [
        name
        for at, name in enumerate(columns)
        if (_INDEX.fullmatch(name) or (at == 0 and not name)) and _loose(name) not in needed
    ]
    note_saved_index(index, context)
    return [at for at, name in enumerate(columns) if name not in index]


def needed_names(
    columns: Sequence[str], context: ReadContext, are_equal: Callable[[int, int], bool]
) -> list[str]:
    """Number repeated names as pandas does (`a`, `a.1`), and then respell near matches.

    A repeated name is recorded as in doubt, unless the numbered ones are needed too, or `are_equal`
    says that the columns at those positions hold the same cells.
    """
    names, taken = list(columns), set(columns)
    places: dict[str, list[int]] = {}
    for at, name in enumerate(columns):
        if earlier := places.setdefault(name, []):
            numbered = (f"{name}.{number}" for number in count(len(earlier)))
            names[at] = next(new for new in numbered if new not in taken)
            taken.add(names[at])
        earlier.append(at)
    names = respelled(names, context.names, context)
    for name, (first, *others) in places.items():
        if not any(names[at] in context.names for at in others) and not all(
            are_equal(first, at) for at in others
        ):
            context.doubts[names[first]] = (
                f"{context.source} has two columns named {name!r} that differ (columns "
                f"{first + 1} and {others[-1] + 1}). Rename the one that is not meant."
            )
    return names
