"""Giving a column its type, and matching values and labels by what they mean.

Saving a table changes how its values look: 1 comes back as 1.0 or "1", and a date as text.
`meaning` and `match` see through that, so that labels, categories and groups line up whatever the
source. `typed_column` and `vocabulary_column` turn a file's text into the values that a model
takes.

In a text file an empty cell is missing. `NA`, `N/A`, `NaN`, `null`, `None` and `?` are missing
among numbers. Among words they are ordinary values, unless the model shows that it does not know
them.
"""

import datetime
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ldpaudit.data.tables import Table
from ldpaudit.errors import InputError, Problems, listing
from ldpaudit.numerics import Array, Ints
from ldpaudit.schema.data_settings import DataOptions

MISSING = -1
"""The code of a missing value."""
UNKNOWN = -2
"""The code of a value that is not among the known ones."""

# These mean "missing" among numbers. Among words they may be a region, or the answer "None".
_MISSING_WORDS = {"", "na", "n/a", "#n/a", "<na>", "nan", "-nan", "null", "none", "?"}
_INTERVAL = re.compile(r"([(\[])([^,]+),([^,]+)([)\]])")
_CLOSED: dict[str, Any] = {"(]": "right", "[)": "left", "[]": "both", "()": "neither"}
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([ T]\d\d:[\d:.+Z-]+)?")


def plain(value: Any) -> Any:
    """Convert a numpy scalar to Python's value. Anything else is returned as it is."""
    if isinstance(value, np.datetime64):  # Its `item` may be a count of nanoseconds.
        return pd.Timestamp(value)
    return value.item() if isinstance(value, np.generic) else value


def as_text(value: Any) -> str:
    """Write a value as a report names it: 1.0 as "1", and a midnight as just its date."""
    value = plain(value)
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


def folded(text: str) -> str:
    """Normalise text, removing letter case, stray spaces, full-width forms and accent encodings."""
    return unicodedata.normalize("NFKC", " ".join(text.split())).casefold()


def meaning(value: Any) -> Hashable:
    """Return a key that is equal for 1, 1.0, "1" and True, and for "Male" and " male"."""
    value = plain(value)
    if not isinstance(value, str):
        return value
    text = folded(value)
    if text in ("true", "false"):
        return text == "true"
    for parse in (int, float):
        with suppress(ValueError):
            number = parse(text)
            if "_" not in text and (parse is int or math.isfinite(number)):
                return number
    return text


def parsed(value: Any) -> Hashable:
    """Like `meaning`, but an interval or a date also equals the text that it is saved as."""
    value = plain(value)
    with suppress(ValueError):  # It only looks like one.
        if isinstance(value, datetime.date):
            return pd.Timestamp(value)
        if isinstance(value, str) and _ISO_DATE.fullmatch(value.strip()):
            return pd.Timestamp(value.strip())
        if isinstance(value, str) and (interval := _INTERVAL.fullmatch(value.strip())):
            opening, *ends, closing = interval.groups()
            low, high = (int(end) if end.strip(" -").isdigit() else float(end) for end in ends)
            return pd.Interval(low, high, _CLOSED[opening + closing])
    return meaning(value)


def as_category(value: Any) -> Any:
    """Turn an interval or a date into text, as a domain holds only text, numbers and booleans."""
    return as_text(value) if isinstance(value, pd.Interval | datetime.date) else value


def match(values: Any, known: Sequence[Any]) -> Ints:
    """Return the position of each value in `known`, or `MISSING`, or `UNKNOWN`.

    An equal value wins. Meaning decides only where it points to one known value, so that "01" and
    "1" stay apart when both are known.
    """
    exact = {plain(value): position for position, value in enumerate(known)}
    by_meaning: dict[Hashable, int] = {}
    for position, value in enumerate(known):
        key = parsed(value)
        by_meaning[key] = UNKNOWN if key in by_meaning else position
    codes, distinct = pd.factorize(np.asarray(values) if isinstance(values, list) else values)
    positions = [exact.get(plain(v), by_meaning.get(parsed(v), UNKNOWN)) for v in distinct]
    return np.array([*positions, MISSING], dtype=np.intp)[codes]


def shares_in(column: pd.Series, lists: Iterable["Vocabulary"]) -> list[float]:
    """For each list of categories, return the share of the column's cells that it holds."""
    codes, distinct = pd.factorize(column)
    counts: Counter[Hashable] = Counter()
    for value, count in zip(distinct, np.bincount(codes + 1)[1:].tolist(), strict=True):
        counts[parsed(value)] += count
    present, cells = frozenset(counts), max(len(column), 1)
    return [sum(counts[key] for key in present & known.meanings) / cells for known in lists]


def position_of(value: Any, known: Sequence[Any]) -> int:
    """Apply `match` to a single value."""
    return int(match(np.array([value], dtype=object), known)[0])


def value_codes(column: pd.Series) -> Ints:
    """Number the distinct cells from 0 in order of appearance, missing ones included."""
    try:
        return pd.factorize(column, use_na_sentinel=False)[0]
    except TypeError:  # Cells such as lists have no hash.
        return pd.factorize(column.map(repr))[0]


def distinct_values(column: Any) -> list[Any]:
    """List the values that occur, without missing ones: numbers in order, then the rest."""
    values = [plain(value) for value in pd.factorize(column)[1]]
    return sorted(values, key=lambda v: (0, v) if isinstance(v, int | float) else (1, str(v)))


@dataclass(frozen=True)
class Vocabulary:
    """The categories that a model knows for one input."""

    values: Sequence[Any]
    category_dtype: bool = False
    """Whether the model needs the column in pandas' `category` dtype."""
    ordered: bool = False

    @cached_property
    def meanings(self) -> frozenset[Hashable]:
        """The `parsed` keys of its values."""
        return frozenset(map(parsed, self.values))

    def positions(self, cells: Sequence[Any]) -> list[int]:
        """Like `match`, but text must be spelled exactly: to a model, "male" is not "Male"."""
        positions = match(np.array(cells, dtype=object), self.values).tolist()
        for row, (cell, at) in enumerate(zip(cells, positions, strict=True)):
            if at >= 0 and isinstance(cell, str) and isinstance(self.values[at], str):
                positions[row] = at if cell == self.values[at] else UNKNOWN
        return positions


Vocabularies = Mapping[str, Vocabulary]
"""The categories that a model knows, by input."""


def is_missing_word(cell: Any) -> bool:
    """Whether the cell is text such as "NA" or "?", which often stands for no value."""
    return isinstance(cell, str) and cell.strip().casefold() in _MISSING_WORDS


def is_code(value: Any) -> bool:
    """Whether reading this text as a number would lose it, as with "01" and "NA"."""
    return isinstance(value, str) and (_is_zero_padded(value) or is_missing_word(value))


def _numbers(words: Sequence[str]) -> list[Any] | None:
    """Parse the words as numbers or booleans, or return None unless they all are."""
    values = [np.nan if is_missing_word(w) else meaning(w) for w in words]
    values = [float(v) if v in ("inf", "-inf", "+inf") else v for v in values]
    if any(isinstance(value, str) for value in values):
        return None
    return values if any(v == v for v in values) or not "".join(words).strip() else None


def spread(values: list[Any], codes: Any, dtype: str | None = None) -> pd.Series:
    """Build a column from its distinct values and each row's position among them."""
    return pd.Series(values, dtype=dtype).take(codes).reset_index(drop=True)


def typed_column(table: Table, name: str, *, codes_as_text: bool = False) -> pd.Series:
    """Return a column, with a file's text as numbers if every cell is one.

    With `codes_as_text`, a cell such as "01" makes the whole column text.
    """
    column = table.frame[name].reset_index(drop=True)
    if not table.is_untyped(name):
        return column
    codes, words = pd.factorize(column)
    values = _numbers(list(words))
    if values is None or (codes_as_text and any(_is_zero_padded(word) for word in words)):
        return text_column(table, name)
    return spread(values, codes)


def text_column(table: Table, name: str) -> pd.Series:
    """Return a file's cells as text, in which only an empty cell is missing."""
    codes, words = pd.factorize(table.frame[name])
    return spread([word if word.strip() else np.nan for word in words], codes)


def _is_zero_padded(word: str) -> bool:
    word = word.strip()
    return len(word) > 1 and word[0] == "0" and word.isdigit()


def vocabulary_column(table: Table, name: str, vocabulary: Vocabulary) -> pd.Series:
    """Return a column with the model's spelling and dtype for its categories.

    In a file, `NA` or `None` is a category if the model knows it as one, and else a missing value.
    Other values that the model does not know are kept.
    """
    column = table.frame[name].reset_index(drop=True)
    known, untyped = [plain(value) for value in vocabulary.values], table.is_untyped(name)
    if table.written and name in table.written.cells:
        typed = table.as_typed(name).reset_index(drop=True)
        column = typed.where(typed.isin([v for v in known if isinstance(v, str)]), column)
    codes, distinct = pd.factorize(column)
    cells = [plain(value) for value in distinct]
    if untyped:  # Spaces around a cell may be the file's layout.
        cells = [cell if cell in known else cell.strip() for cell in cells]
    positions = vocabulary.positions(cells)
    numeric = not any(isinstance(value, str) for value in known)

    def spelled(cell: Any, position: int) -> Any:
        if position != UNKNOWN:
            return known[position]
        if untyped and is_missing_word(cell):
            return np.nan
        return parsed(cell) if untyped and numeric else cell

    values = [spelled(cell, position) for cell, position in zip(cells, positions, strict=True)]
    if untyped or values != cells:
        column = spread([*values, np.nan] if (codes < 0).any() else values, codes)
    if not numeric and column.dtype.kind == "f":  # With every cell missing, it is still text.
        column = column.astype(object)
    if vocabulary.category_dtype and not isinstance(column.dtype, pd.CategoricalDtype):
        unseen = [v for v in dict.fromkeys(values) if v == v and v not in known]
        column = column.astype(pd.CategoricalDtype([*known, *unseen], vocabulary.ordered))
    return column


def _mapped(labels: pd.Series, label_map: Mapping[Any, Any]) -> pd.Series:
    """Replace the labels that `label_map` lists, and keep the others."""
    if not label_map:
        return labels
    positions = match(labels, list(label_map))
    targets = np.array(list(label_map.values()), dtype=object)[np.maximum(positions, 0)]
    return pd.Series(np.where(positions >= 0, targets, labels.astype(object)))


def label_column(table: Table, options: DataOptions) -> pd.Series:
    """Read a table's labels, with `label_map` applied. Zero-padded codes such as "01" stay text."""
    return _mapped(typed_column(table, options.label, codes_as_text=True), options.label_map)


def classes_from_labels(labels: list[pd.Series], predictions: Array, *, mapped: bool) -> list[Any]:
    """Infer the classes of a model that does not list them, from the labels and its predictions.

    A model that never predicts some labels, and predicts others that the data lacks, probably
    spells them differently, as with 0 and 1 for 1 and 2. That is refused, unless the user has
    `mapped` the labels. Scores are refused even then, and so are predictions that match no label,
    unless they and the labels are each a single value, both text or both not.
    """
    values = distinct_values(pd.concat([column.astype(object) for column in labels]))
    # A label that differs from a prediction only in case or spaces takes its spelling.
    predicted = [value for value in distinct_values(predictions) if isinstance(value, str)]
    model_spelling = {folded(value): value for value in predicted}
    unmatched = [value for value in values if isinstance(value, str) and value not in predicted]
    respelled = {value: model_spelling.get(folded(value), value) for value in unmatched}
    values = list(dict.fromkeys(respelled.get(value, value) for value in values))
    positions = match(predictions, values)
    unknown = distinct_values(predictions[positions == UNKNOWN])
    if (positions == MISSING).any() or any(isinstance(v, float) and v % 1 for v in unknown):
        raise InputError(
            f"The model gave {listing(unknown or [None], most=3)}, but the labels are "
            f"{listing(values)}. It must give a label for every row, not a score."
        )
    same_type = {isinstance(v, str) for v in unknown} <= {isinstance(v, str) for v in values}
    disjoint = (positions < 0).all() and (len(unknown) > 1 or len(values) > 1 or not same_type)
    shifted = unknown and 0 < len(np.unique(positions[positions >= 0])) < len(values) and not mapped
    if disjoint or shifted:
        raise InputError(
            f"The labels are {listing(values)}, which the model does not know: it predicts "
            f"{listing(distinct_values(predictions))}. Say which is which in `label_map`."
        )
    return [*values, *unknown]


def encode_labels(table: Table, options: DataOptions, classes: Sequence[Any]) -> Ints:
    """Turn a table's labels into positions among the classes. Refuses unknown and missing ones."""
    # If the classes are text, a file's cells are compared as text and not read as numbers first.
    is_text = table.untyped and not options.label_map and all(isinstance(c, str) for c in classes)
    column = text_column(table, options.label) if is_text else label_column(table, options)
    codes = match(column, classes)
    problems, where = Problems(), f"{table.name}: the label column {options.label!r}"
    if unknown := distinct_values(column[codes == UNKNOWN]):
        problems.add(
            f"{where} holds {listing(unknown)}, which the model does not know. Its classes are "
            f"{listing(classes)}. Correct the labels, or map them in `label_map`."
        )
    if (missing := codes == MISSING).any():
        problems.add(
            f"{where} is missing in {missing.sum()} rows, the first being "
            f"{table.place(int(missing.argmax()))}. Fill them in, or set `drop_unlabelled`."
        )
    problems.raise_if_any()
    return codes


def positive_class(positive: Any, label_map: Mapping[Any, Any], classes: Sequence[Any]) -> int:
    """Find the position of the `positive` setting among the classes."""
    if pd.api.types.is_scalar(positive):
        position = position_of(_mapped(pd.Series([positive]), label_map).iloc[0], classes)
        if position >= 0:
            return position
    raise InputError(
        f"positive is {positive!r}, which is not a class. Choose from {listing(classes)}."
    )
