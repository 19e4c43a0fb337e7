"""Finding the header row, and giving columns the names that the audit knows them by."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import count

from ldpaudit.data.readers.base import ReadContext, UnsettledError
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
    """Equal for names that differ only in letter case and in spaces that are hard to see."""
    name = unicodedata.normalize("NFC", name).replace("\u200b", "").replace("\ufeff", "")
    return " ".join(name.casefold().split())


def _loose(name: str) -> str:
    """LightGBM stores `a b` as `a_b`."""
    return folded(name).replace(" ", "_")


def extent(row: Row) -> int:
    """How many cells there are up to the last that is not empty."""
    return next((at for at in range(len(row), 0, -1) if row[at - 1]), 0)


def _filled(row: Row) -> int:
    return sum(map(bool, row))


def matches(row: Row, names: Sequence[str]) -> int:
    return len({_loose(cell) for cell in row if cell} & {_loose(name) for name in set(names)})


def likely_header(head: Sequence[Row], names: Sequence[str]) -> int:
    """The first row with the most needed names, or else the first that spans the table."""
    extents = Counter(extent(row) for row in head if any(row))
    usual = max(extents, key=lambda width: (extents[width], width), default=0)
    wanted = {_loose(name) for name in set(names)}

    def merit(at: int) -> tuple[int, bool, bool]:
        row = head[at]
        spans = extent(row) >= usual and 2 * _filled(row) >= usual
        found = len(wanted & {_loose(cell) for cell in row if cell})
        return found, any(row), spans and (_filled(row) > 1 or usual <= 2)

    return max(range(len(head)), key=merit)


def find_header(
    head: Sequence[Row], lines: Sequence[int], context: ReadContext, unit: str
) -> tuple[list[str], int]:
    """The columns' names, and the position of the first row under them."""
    options, source = context.options, context.source
    if options.header_row is None and options.columns is not None:
        return list(options.columns), 0
    if options.header_row is None:
        at = likely_header(head, context.names)
        _check_found(head, at, f"{unit} {lines[at]}", context)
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


def _check_found(head: Sequence[Row], at: int, place: str, context: ReadContext) -> None:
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
    """The columns, with those that nearly have a needed name given that name."""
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
    """The positions of the columns that are not a saved row index."""
    needed = {_loose(name) for name in set(context.names)}
    index = [
        name
        for at, name in enumerate(columns)
        if (_INDEX.fullmatch(name) or (at == 0 and not name)) and _loose(name) not in needed
    ]
    if index:
        context.guesses.append(
            f"A saved row index ({listing(index)}) was left out; naming it in `features` keeps it."
        )
    return [at for at, name in enumerate(columns) if name not in index]


def needed_names(
    columns: Sequence[str], context: ReadContext, are_equal: Callable[[int, int], bool]
) -> list[str]:
    """The columns respelled, and repeats numbered as pandas does it: `a`, `a.1`, `a.2`.

    A repeated name is in doubt, unless its columns are equal or the numbered ones are asked for.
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


def check_distinct(columns: Sequence[str], source: str) -> None:
    if repeated := [name for name, times in Counter(columns).items() if times > 1]:
        raise InputError(f"{source} has two columns named {listing(repeated)}. Rename one.")
