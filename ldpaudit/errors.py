"""The errors that ldpaudit raises, and the helpers that word them.

`Problems` lets a check carry on after a fault, so that a user sees all the faults at once.
`describe` quotes another library's error without the rows of private data that it may print.
"""

import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from traceback import walk_tb
from typing import Any

_DATA_TYPES = {"DataFrame": "pandas", "Series": "pandas", "ndarray": "numpy", "Tensor": "torch"}
_HIDDEN = "<data>"
_SEARCHED = 2000
"""Characters at each end of a text, which may be a whole table."""
_SHOWN_OF_A_CELL = 40
"""pandas cuts a longer cell short when it prints one."""
_NUMBER = r"(?<![\w.])-?\d+(?:\.\d*)?(?:e[-+]?\d+)?(?!\w|\.\d)"
_COUNTED = re.compile(r" (?:feature|column|input|dimension|channel|positional)")


class AuditError(Exception):
    """The base class of every error that ldpaudit raises on purpose.

    Examples
    --------
    >>> issubclass(InputError, AuditError), issubclass(VerdictError, AuditError)
    (True, True)
    """


class InputError(AuditError, ValueError):
    """The model, the data or the settings cannot be audited. It is also a `ValueError`.

    Parameters
    ----------
    *problems : str
        One message for each problem, with its remedy. They are kept as `problems`.

    Examples
    --------
    >>> from ldpaudit import Gate
    >>> try:
    ...     Gate(min_utility=2, max_disparity=-1)
    ... except InputError as error:
    ...     print(len(error.problems))
    2
    """

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return self.problems[0]
        return "\n".join([f"{len(self.problems)} problems:", *(f"- {p}" for p in self.problems)])


class VerdictError(AuditError, AssertionError):
    """The audit ran and did not pass. `raise_for_verdict` raises it, with the reasons.

    It is also an `AssertionError`, so pytest shows it as a failed test.

    Examples
    --------
    >>> issubclass(VerdictError, AssertionError)
    True
    """


class MissingDependencyError(AuditError):
    """A library that one step needs is not installed. The message says how to get it."""


class WorkersLostError(AuditError):
    """A worker or a scheduler went away during the audit."""


class Problems(dict[str, None]):
    """Gathers input problems, so that a user can mend them all in one go. They are its keys."""

    def add(self, problem: str) -> None:
        """Record a problem, unless the same message is already there."""
        self[problem] = None

    @contextmanager
    def collect(self, prefix: str = "") -> Iterator[None]:
        """Record an `InputError` raised in the block, and carry on after it."""
        try:
            yield
        except InputError as error:
            for problem in error.problems:
                self.add(prefix + problem)

    def as_error(self) -> InputError:
        return InputError(*self)

    def raise_if_any(self) -> None:
        if self:
            raise self.as_error()


def listing(values: Iterable[object], most: int = 8) -> str:
    """Quote the first few values for a message."""
    items = [repr(value) for value in values]
    rest = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + rest


def suggestion(name: object, known: Iterable[object]) -> str:
    """A sentence that offers the nearest known name, or else lists them."""
    by_folded = {str(item).casefold(): item for item in known}
    nearest = get_close_matches(str(name).casefold(), by_folded, n=1)
    if nearest:
        return f"Did you mean {by_folded[nearest[0]]!r}?"
    return f"Choose from {listing(by_folded.values(), most=20)}."


def describe(error: BaseException, *, cells: int = 1) -> str:
    """Another library's error as one short line, with no rows of data in it.

    Libraries and users' code often print the rows that they fail on. If the text has more than
    `cells` values that may come from the data, they are all hidden. The end of a long text is kept,
    because the cause often comes last.
    """
    text = " ".join(str(error).split())
    if is_long := len(text) > 2 * _SEARCHED:
        text = f"{text[:_SEARCHED]} {text[-_SEARCHED:]}"
    spans = _data_in(text, error)
    if is_long and spans:  # All between the first value and the last goes, with any that was cut.
        spans, cells = [(min(spans[0][0], _SEARCHED), max(spans[-1][1], _SEARCHED))], 0
    if len({text[start:end] for start, end in spans}) > cells:
        starts, ends = zip(*spans, strict=True)
        text = _HIDDEN.join(text[a:b] for a, b in zip((0, *ends), (*starts, None), strict=True))
        text = re.sub(rf"{_HIDDEN}(?:(?:[^\w<]|\d|NaN|nan|None)*{_HIDDEN})+", _HIDDEN, text)
    if len(text) > 400:
        text = f"{text[:200]} ... {text[-200:]}"
    return f"{type(error).__name__}: {text}".rstrip(". :")


def _data_in(text: str, error: BaseException) -> list[tuple[int, int]]:
    """Find the (start, end) of each number or text cell in an error's text that may be data.

    It looks at the tables and arrays among the local variables of the code that failed.
    Sizes, the names of columns and the words that the failing code itself spells out are not data.
    """
    frames = [frame for frame, _ in walk_tb(error.__traceback__)]
    held = [value for frame in frames for value in frame.f_locals.values()]
    held += [item for value in held if isinstance(value, dict) for item in value.values()]
    modules = {name: sys.modules.get(library) for name, library in _DATA_TYPES.items()}
    kinds = tuple(getattr(module, name) for name, module in modules.items() if module)
    tables: list[Any] = list({id(item): item for item in held if isinstance(item, kinds)}.values())
    if not tables:
        return []
    literals = (c for c in frames[-1].f_code.co_consts if isinstance(c, str) and " " in c)
    wording = " ".join(literal for literal in literals if " ".join(literal.split()) in text)
    harmless = set(re.findall(r"\w+(?:\.\d+)?", wording))
    values: set[str] = set()
    for table in tables:
        harmless.update(map(str, (*table.shape, *getattr(table, "columns", ()))))
        values.update(_text_cells(table))
    patterns, folded = [], text.lower()
    for value in sorted(values, key=len, reverse=True):
        for shown in (" ".join(value.split()), repr(value)[1:-1]):
            if shown and (start := shown[:_SHOWN_OF_A_CELL]).lower() in folded:
                patterns += [re.escape(shown), re.escape(start) + r".{0,10}?\.\.\."]
    any_cell = "|".join(patterns) or "(?!)"
    return [
        value.span()
        for value in re.finditer(rf"(?<!\w)(?:{any_cell})(?!\w)|{_NUMBER}", text, re.I)
        if value[0].rstrip(".") not in harmless and not _COUNTED.match(text, value.end())
    ]


def _text_cells(table: Any) -> Iterator[str]:
    """Yield every text cell of a table, an array or a tensor, and of a table's index."""
    if hasattr(table, "index") and hasattr(table, "to_numpy"):
        yield from _text_cells(table.index.to_numpy())
        table = (table.select_dtypes(exclude="number") if table.ndim == 2 else table).to_numpy()
    if getattr(table.dtype, "kind", None) in ("O", "U", "T"):
        yield from (str(cell) for cell in table.flat if isinstance(cell, str | bool))
