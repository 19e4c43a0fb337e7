"""Loaded tables in the types and spellings that a model knows: the model's, else the declared.

One spelling for each category, where a table varies in letter case or spaces.

The ways in which a column's cells may have reached a model when it was trained.
"""

import datetime
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Number
from typing import Any

import numpy as np
import pandas as pd

from ldpaudit.data.arrays import Layout
from ldpaudit.data.columns import (
    UNKNOWN,
    Vocabulary,
    as_text,
    folded,
    is_code,
    is_missing_word,
    match,
    meaning,
    parsed,
    spread,
    text_column,
    typed_column,
    vocabulary_column,
)
from ldpaudit.data.groups import Partition, names_in, partitions
from ldpaudit.data.loading import LoadedData
from ldpaudit.data.private import PrivateValues, private_columns
from ldpaudit.data.rows import with_values, with_written_cells
from ldpaudit.data.tables import Table
from ldpaudit.errors import Problems
from ldpaudit.mechanisms import Categorical, Domain, Numeric
from ldpaudit.mechanisms.domains import by_input
from ldpaudit.schema.findings import Finding, FindingKind
from ldpaudit.schema.result import DroppedRows
from ldpaudit.text import counted


def _by_folded(values: Iterable[Any]) -> dict[str, list[str]]:
    spellings = defaultdict(list)
    for value in values:
        if isinstance(value, str):
            spellings[folded(value)].append(value)
    return spellings


def variants(column: pd.Series) -> list[list[str]]:
    """Each set of cells that differ in case or spaces alone."""
    return [same for same in _by_folded(column.dropna().unique()).values() if len(same) > 1]


def respelled(table: Table, known: Mapping[str, Iterable[Any]], *, merge: bool = False) -> Table:
    """The table with columns in their `known` spellings, which stay apart however alike they are.

    With `merge`, other variants take their most frequent spelling.
    """
    for name, spellings in known.items():
        if name in table.frame:
            table = _respelled(table, name, spellings, merge)
    return table


def _respelled(table: Table, name: str, known: Iterable[Any], merge: bool) -> Table:
    column = table.frame[name]
    if column.dtype.kind != "O":
        return table
    known_as = _by_folded(known)
    changes: dict[Any, Any] = {}
    counts = column.value_counts()
    for key, spellings in _by_folded(counts[counts > 0].index).items():
        targets = list(dict.fromkeys(known_as.get(key, spellings[:1] if merge else [])))
        if len(targets) == 1:
            changes |= {cell: targets[0] for cell in spellings if cell != targets[0]}
    if not changes:
        return table
    codes, cells = pd.factorize(column)
    values = np.array([*(changes.get(cell, cell) for cell in cells), np.nan], dtype=object)[codes]
    dtype = column.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        categories = dict.fromkeys(changes.get(cell, cell) for cell in dtype.categories)
        dtype = pd.CategoricalDtype(list(categories), dtype.ordered)
    frame = table.frame.copy(deep=False)
    frame[name] = pd.Series(values, index=frame.index, dtype=dtype)
    guess = (
        f"In the column {name}, {counted(int(counts[list(changes)].sum()), 'cell')} differed from "
        "a category only in case or spaces, and counted as that category."
    )
    return replace(table, frame=frame, guesses=(*table.guesses, guess))


TRIMMED, AS_TYPED, NUMBERS = "text without spaces around it", "text as typed", "numbers"
EMPTY_AS_TEXT = "text, even where a cell is empty"
# What `pandas.read_csv` takes for missing, in any column.
NOT_AVAILABLE = {"NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None"}


@dataclass(frozen=True)
class Conversion:
    of_text: Callable[[str], Any]
    as_typed: bool = False
    """Whether it starts from a file's cells with their spaces and marks."""
    empty: Any = np.nan
    dtype: str | None = None
    needs: type = object
    """What every cell must stand for."""

    def suits(self, kinds: set[type]) -> bool:
        return all(issubclass(kind, self.needs) for kind in kinds)


@dataclass(frozen=True)
class InputValues:
    """What a model's inputs take. Any other column is typed by its cells alone."""

    vocabularies: Mapping[str, Vocabulary] = field(default_factory=dict)
    conversions: Mapping[str, str] = field(default_factory=dict)
    types: Mapping[str, str] = field(default_factory=dict)
    """For columns that the model takes as the test table has them: how to type a file alike."""
    responsive: tuple[str, ...] = ()
    """The inputs that were seen to move the model's output, which need no second trial."""

    def __contains__(self, name: str) -> bool:
        return name in self.vocabularies or name in self.conversions or name in self.types


def _available(text: str) -> Any:
    return np.nan if text in NOT_AVAILABLE else text


def _number(text: str, then: Callable[[Any], Any] = lambda number: number) -> Any:
    if is_missing_word(text):
        return np.nan
    number = float(text) if text in ("inf", "+inf", "-inf") else meaning(text)
    return text if isinstance(number, str) else then(number)


def _whole(number: float) -> Any:
    return int(number) if float(number).is_integer() else number


def _truth(number: float) -> Any:
    return bool(number) if number in (0, 1) else number


def _parsed_as(kind: type, then: Callable[[Any], Any], text: str) -> Any:
    return then(value) if isinstance(value := parsed(text), kind) else _available(text)


def _zero_filled(width: int, text: str) -> str:
    return text.zfill(width) if text.isdigit() else text


WITH_MISSING_WORDS = {
    "text, with words such as NA as missing values": Conversion(_available),
    "text as typed, with words such as NA as missing values": Conversion(_available, as_typed=True),
}
LITERAL = {
    TRIMMED: Conversion(str.strip),
    AS_TYPED: Conversion(str, as_typed=True),
    EMPTY_AS_TEXT: Conversion(str.strip, empty=""),
    **WITH_MISSING_WORDS,
    NUMBERS: Conversion(_number, needs=Number),
    "intervals": Conversion(
        partial(_parsed_as, pd.Interval, lambda interval: interval), needs=pd.Interval
    ),
    "timestamps": Conversion(
        partial(_parsed_as, pd.Timestamp, lambda moment: moment), needs=pd.Timestamp
    ),
    "dates": Conversion(partial(_parsed_as, pd.Timestamp, pd.Timestamp.date), needs=pd.Timestamp),
}
"""What a reader can make of the cells."""
RESTORING = {
    "text after a space": Conversion(" {}".format),
    "quoted text after a space": Conversion(' "{}"'.format),
    "floats": Conversion(partial(_number, then=float), needs=Number),
    "integers": Conversion(partial(_number, then=_whole), dtype="object", needs=Number),
    "booleans": Conversion(partial(_number, then=_truth), needs=Number),
    "decimals written as text": Conversion(
        partial(_number, then=lambda n: str(float(n))), needs=Number
    ),
    "timestamps written as text": Conversion(
        partial(_parsed_as, pd.Timestamp, str), needs=pd.Timestamp
    ),
    "text in lower case": Conversion(str.lower),
    "text in upper case": Conversion(str.upper),
    "text in title case": Conversion(str.title),
    **{
        f"text filled with zeros to {width} digits": Conversion(
            partial(_zero_filled, width), needs=Number
        )
        for width in range(2, 6)
    },
}
"""What the cells may have been before a program saved them in its own way."""
CONVERSIONS = LITERAL | RESTORING


def kinds_of(cells: pd.Series) -> set[type]:
    """The types that the cells stand for, apart from the missing ones."""
    return {type(parsed(text)) for text in map(as_text, cells) if not is_missing_word(text)}


def converted_column(table: Table, name: str, conversion: str) -> pd.Series:
    way = CONVERSIONS[conversion]
    codes, cells = pd.factorize(table.as_typed(name) if way.as_typed else table.frame[name])
    values = [way.of_text(text) if text else way.empty for text in map(as_text, cells)]
    return spread([*values, way.empty] if (codes < 0).any() else values, codes, way.dtype)


def conversion_behind(column: pd.Series) -> str | None:
    """The conversion that gives another table's cells the type of this column, if there is one."""
    if pd.api.types.is_numeric_dtype(column):
        return NUMBERS
    if not len(values := column.dropna().unique()):
        return None
    if all(isinstance(value, str) for value in values):
        return TRIMMED if all(value == value.strip() for value in values) else AS_TYPED
    kinds = {pd.Interval: "intervals", datetime.datetime: "timestamps", datetime.date: "dates"}
    return next((name for kind, name in kinds.items() if isinstance(values[0], kind)), None)


def converted(table: Table, conversions: Mapping[str, str]) -> Table:
    columns = {
        name: converted_column(table, name, conversion).set_axis(table.frame.index)
        for name, conversion in conversions.items()
        if name in table.frame
    }
    if not columns:
        return table
    frame = table.frame.copy(deep=False)
    for name, column in columns.items():
        frame[name] = column
    return replace(table, frame=frame, converted=table.converted.union(columns))


_GUESS = FindingKind(
    "input_guess",
    "Something about a table was guessed: its dialect, a header, a spelling",
    "info",
    "{table} data: {guess}",
)
_DROPPED = FindingKind(
    "rows_dropped",
    "Rows were left out",
    lambda reason, **_: "info" if reason == "they are empty" else "warning",
    "{rows:,} rows of the {table} table are left out: {reason}.",
    counts=("rows",),
)


@dataclass(frozen=True)
class TypedData:
    """The first three have an entry for the test rows and, if any, one for the training rows."""

    tables: list[Table]
    features: list[pd.DataFrame]
    private: list[dict[str, PrivateValues]]
    partitions: list[Partition]
    findings: list[Finding]
    train_partitions: list[Partition]


def typed_data(
    data: LoadedData,
    features: Sequence[str],
    inputs: InputValues,
    private: Mapping[str, Domain | None],
    problems: Problems,
) -> TypedData:
    vocabularies, layout = inputs.vocabularies, data.tables[0].layout
    declared = by_input(private)
    tables = [in_known_form(table, inputs, declared) for table in data.tables]
    domains = {column: d for name, d in declared.items() for column in layout.columns([name])}
    frames = [model_features(table, features, vocabularies, domains) for table in tables]
    columns = private_columns(tables, frames, private, vocabularies, problems)
    for table, read in zip(data.tables, columns, strict=True):
        read |= {
            n: with_written_cells(table, n, read[n], data.options) for n in private if n in read
        }

    # Variants of one name are one group, unless the model or the domain tells them apart.
    known = _known_spellings(inputs, private)
    grouped = {name: known.get(name, ()) for name in names_in(data.options.groups)}
    groups = respelled(
        data.groups or with_answers(data.tables[0], private, columns[0]), grouped, merge=True
    )
    if (
        groups.untyped
    ):  # Text such as 1.10 or true is no number or boolean in a group's name either.
        text = [n for n in grouped if n in frames[0] and _is_text(frames[0][n])]
        gaps = {n: c for n in text if (c := inputs.conversions.get(n, "")) in WITH_MISSING_WORDS}
        groups = converted(groups, dict.fromkeys(text, TRIMMED) | gaps)
    found = partitions(groups, data.options, problems)

    # A training set need not have the groups. Where it does, they steer a design.
    of_train = []
    if len(tables) > 1 and not data.groups:
        train = respelled(with_answers(data.tables[1], private, columns[1]), grouped, merge=True)
        of_train = partitions(train, data.options, Problems())

    if layout:
        frames = list(map(_typed_as_noisy, frames, columns))
    roles = [*zip(("Test", "Training"), tables, strict=False), ("Test", groups)]
    guesses = [_GUESS(table=role, guess=guess) for role, table in roles for guess in table.guesses]
    return TypedData(
        tables, frames, columns, found, guesses + dropped_findings(data.dropped), of_train
    )


def with_answers(
    table: Table, private: Mapping[str, Domain | None], read: Mapping[str, PrivateValues]
) -> Table:
    """With a column for each one-hot answer, to form groups. One of the table's own stays."""
    for name, domain in private.items():
        if isinstance(domain, Categorical) and domain.one_hot and not table.has(name):
            # An answer that could not be read has been reported.
            codes = read[name].values if name in read else np.full(len(table.frame), -1)
            frame = table.frame.copy(deep=False)
            frame[name] = np.array([*domain.categories, np.nan], dtype=object)[codes]
            layout = Layout({**table.layout.shapes, name: ()}) if table.layout else table.layout
            table = replace(table, frame=frame, layout=layout, converted=table.converted | {name})
    return table


def _is_text(column: pd.Series) -> bool:
    return any(isinstance(value, str) for value in column.dropna().head(1))


def _known_spellings(
    inputs: InputValues, private: Mapping[str, Domain | None]
) -> dict[str, Sequence[Any]]:
    declared = {name: d.categories for name, d in private.items() if isinstance(d, Categorical)}
    return {**declared, **{name: own.values for name, own in inputs.vocabularies.items()}}


def in_known_form(table: Table, inputs: InputValues, private: Mapping[str, Domain | None]) -> Table:
    """With the conversions that the model needs, and in its spellings or else the declared ones."""
    # A DataFrame is what the model is given, but a file has been through other hands.
    spellings = {
        name: values
        for name, values in _known_spellings(inputs, private).items()
        if name in inputs.vocabularies or (table.file_hash and name not in inputs.conversions)
    }
    types = {n: own for n, own in inputs.types.items() if table.untyped and own != NUMBERS}
    return converted(respelled(table, spellings), {**types, **inputs.conversions})


def dropped_findings(dropped: Sequence[DroppedRows]) -> list[Finding]:
    return [_DROPPED(**dict(rows)) for rows in dropped]


def model_features(
    table: Table,
    features: Sequence[str],
    vocabularies: Mapping[str, Vocabulary],
    domains: Mapping[str, Domain | None],
) -> pd.DataFrame:
    """The columns in the model's order, with the categories and dtypes that it knows."""
    if table.layout and not vocabularies:
        return table.frame[list(features)]
    columns = {}
    for name in features:
        domain, vocabulary = domains.get(name), vocabularies.get(name)
        if isinstance(domain, Categorical) and vocabulary is not None:
            # A declared category is never read as a missing value.
            declared = pd.Series(domain.categories, dtype=object)
            extra = declared[match(declared, vocabulary.values) == UNKNOWN]
            vocabulary = replace(vocabulary, values=[*vocabulary.values, *extra])
        if vocabulary is not None:
            columns[name] = vocabulary_column(table, name, vocabulary)
        elif table.is_untyped(name) and _has_codes(domain):
            columns[name] = text_column(table, name)
        else:
            columns[name] = typed_column(table, name)
    return pd.DataFrame(columns)


def _has_codes(domain: Domain | None) -> bool:
    return isinstance(domain, Categorical) and any(map(is_code, domain.categories))


def _typed_as_noisy(frame: pd.DataFrame, private: Mapping[str, PrivateValues]) -> pd.DataFrame:
    """Clean numbers in the dtype that they have once randomised.

    Arithmetic on uint8 wraps around, so a model could else be one function on clean pixels and
    another on noisy ones.
    """
    numbers = {
        name: column.for_model(column.values)
        for name, column in private.items()
        if isinstance(column.domain, Numeric)
    }
    return with_values(frame, np.arange(len(frame)), numbers)
