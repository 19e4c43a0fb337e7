"""Giving loaded tables the types and spellings that a model was trained on.

A file does not say whether `01` was a number to the model, or whether ` Male` kept its space.
`CONVERSIONS` lists the forms that a column may have had. The `attach` package finds the right one
from the model's answers, and records it in `InputValues`. `typed_data` then applies that to every
table, and gives the model's inputs, the private values and the groups.

A category that differs from one of the model's only in letter case or spaces gets the model's
spelling. Where the model does not list its categories, a file's private column gets the declared
spelling, and other inputs are left as they are. Each respelling is recorded as a guess.

A file that is not Unicode does not say which code page it is in, and a table has too little prose
for any detector to be sure: `Łódź` in cp1250 reads as `£ódŸ` in cp1252. A model that ignores
unknown categories takes such text without an error, so every figure would be silently wrong. A
misread group name would go into a signed report, and a file in two encodings would split a group.

The guess is therefore checked against text that did not come from the file: the model's categories
and classes, and the values that the settings declare. A cell that equals one of these confirms the
characters in it. Any other character outside ASCII, in a column that the audit uses, is a serious
finding, which `expected_accuracy` does not settle. Columns that the audit does not use never count.
"""

import datetime
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Number
from typing import Any

import numpy as np
import pandas as pd

from ldpaudit.data import columns
from ldpaudit.data.columns import Vocabularies, as_text, folded, is_missing_word, parsed
from ldpaudit.data.groups import Partition, names_in, partitions
from ldpaudit.data.loading import LoadedData
from ldpaudit.data.rows import Declared, PrivateValues, private_columns, with_values
from ldpaudit.data.tables import Layout, Table
from ldpaudit.domains import Categorical, Numeric, by_input
from ldpaudit.errors import Problems
from ldpaudit.schema.findings import Finding, FindingKind
from ldpaudit.schema.result import DroppedRows
from ldpaudit.text import counted


def _by_folded(values: Iterable[Any]) -> dict[str, list[str]]:
    """Group the text among `values` by its form without letter case and stray spaces."""
    spellings = defaultdict(list)
    for value in values:
        if isinstance(value, str):
            spellings[folded(value)].append(value)
    return spellings


def variants(column: pd.Series) -> list[list[str]]:
    """List each set of cells that differ only in letter case or spaces."""
    return [same for same in _by_folded(column.dropna().unique()).values() if len(same) > 1]


def respelled(table: Table, known: Mapping[str, Iterable[Any]], *, merge: bool = False) -> Table:
    """Give cells the `known` spelling from which they differ only in letter case or spaces.

    Known spellings stay apart however alike they are. With `merge`, variants of a value that is not
    known take their most frequent spelling. Each changed column is recorded as a guess.
    """
    for name, spellings in known.items():
        if name not in table.frame or (column := table.frame[name]).dtype.kind != "O":
            continue
        known_as, counts = _by_folded(spellings), column.value_counts()
        changes: dict[Any, Any] = {}
        for key, cells in _by_folded(counts[counts > 0].index).items():
            targets = list(dict.fromkeys(known_as.get(key, cells[:1] if merge else [])))
            if len(targets) == 1:
                changes |= {cell: targets[0] for cell in cells if cell != targets[0]}
        if changes:
            guess = (
                f"In the column {name}, {counted(int(counts[list(changes)].sum()), 'cell')} "
                "differed from a category only in case or spaces, and counted as that category."
            )
            changed = {name: _replaced(column, changes)}
            table = table.with_columns(changed, guesses=(*table.guesses, guess))
    return table


def _replaced(column: pd.Series, changes: Mapping[Any, Any]) -> pd.Series:
    """Replace some values, keeping the dtype. Categories that become equal are merged."""
    codes, cells = pd.factorize(column)
    values = np.array([*(changes.get(cell, cell) for cell in cells), np.nan], dtype=object)[codes]
    if isinstance(dtype := column.dtype, pd.CategoricalDtype):
        categories = dict.fromkeys(changes.get(cell, cell) for cell in dtype.categories)
        dtype = pd.CategoricalDtype(list(categories), dtype.ordered)
    return pd.Series(values, index=column.index, dtype=dtype)


TRIMMED, AS_TYPED, NUMBERS = "text without spaces around it", "text as typed", "numbers"
EMPTY_AS_TEXT = "text, even where a cell is empty"
# What `pandas.read_csv` takes for missing, in any column.
NOT_AVAILABLE = {"NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None"}


@dataclass(frozen=True)
class Conversion:
    """One way to turn a column's text into the values that a model gets."""

    of_text: Callable[[str], Any]
    as_typed: bool = False
    """Whether it starts from a file's cells with their spaces and marks."""
    empty: Any = np.nan
    """What an empty cell becomes."""
    dtype: str | None = None
    needs: type = object
    """What every cell must stand for."""


@dataclass(frozen=True)
class InputValues:
    """What is known about the values of a model's inputs. Others are typed by their cells alone."""

    vocabularies: Vocabularies = field(default_factory=dict)
    """For categorical inputs, the categories that the model knows."""
    conversions: Mapping[str, str] = field(default_factory=dict)
    """For inputs that need one, the key of their entry in `CONVERSIONS`."""
    types: Mapping[str, str] = field(default_factory=dict)
    """For columns that the model takes as the test table has them: how to type a file alike."""
    responsive: tuple[str, ...] = ()
    """The inputs that were seen to move the model's output, which need no second trial."""

    def __contains__(self, name: str) -> bool:
        return name in self.vocabularies or name in self.conversions or name in self.types


def _available(text: str) -> Any:
    return np.nan if text in NOT_AVAILABLE else text


def _as_number(then: Callable[[Any], Any], dtype: str | None = None) -> Conversion:
    """Make a conversion that parses a number and applies `then` to it. Other text is kept."""

    def convert(text: str) -> Any:
        if is_missing_word(text):
            return np.nan
        number = float(text) if text in ("inf", "+inf", "-inf") else columns.meaning(text)
        return text if isinstance(number, str) else then(number)

    return Conversion(convert, dtype=dtype, needs=Number)


def _as_parsed(kind: type, then: Callable[[Any], Any] = lambda value: value) -> Conversion:
    """Make a conversion that parses an interval or a timestamp and applies `then` to it."""

    def convert(text: str) -> Any:
        return then(value) if isinstance(value := parsed(text), kind) else _available(text)

    return Conversion(convert, needs=kind)


def _zero_filled(width: int) -> Conversion:
    return Conversion(lambda text: text.zfill(width) if text.isdigit() else text, needs=Number)


WITH_MISSING_WORDS = {
    "text, with words such as NA as missing values": Conversion(_available),
    "text as typed, with words such as NA as missing values": Conversion(_available, as_typed=True),
}
LITERAL = {
    TRIMMED: Conversion(str.strip),
    AS_TYPED: Conversion(str, as_typed=True),
    EMPTY_AS_TEXT: Conversion(str.strip, empty=""),
    **WITH_MISSING_WORDS,
    NUMBERS: _as_number(lambda number: number),
    "intervals": _as_parsed(pd.Interval),
    "timestamps": _as_parsed(pd.Timestamp),
    "dates": _as_parsed(pd.Timestamp, pd.Timestamp.date),
}
"""What a CSV reader can make of the cells. The keys are the words that findings use."""
RESTORING = {
    "text after a space": Conversion(" {}".format),
    "quoted text after a space": Conversion(' "{}"'.format),
    "floats": _as_number(float),
    "integers": _as_number(lambda n: int(n) if float(n).is_integer() else n, dtype="object"),
    "booleans": _as_number(lambda n: bool(n) if n in (0, 1) else n),
    "decimals written as text": _as_number(lambda n: str(float(n))),
    "timestamps written as text": _as_parsed(pd.Timestamp, str),
    "text in lower case": Conversion(str.lower),
    "text in upper case": Conversion(str.upper),
    "text in title case": Conversion(str.title),
    **{f"text filled with zeros to {width} digits": _zero_filled(width) for width in range(2, 6)},
}
"""What the cells may have been before the program that saved them changed their form."""
CONVERSIONS = LITERAL | RESTORING


def kinds_of(cells: pd.Series) -> set[type]:
    """Return the types that the cells stand for, apart from the missing ones."""
    return {type(parsed(text)) for text in map(as_text, cells) if not is_missing_word(text)}


def converted_column(table: Table, name: str, conversion: str) -> pd.Series:
    """Apply the entry of `CONVERSIONS` with this key to a column."""
    way = CONVERSIONS[conversion]
    codes, cells = pd.factorize(table.as_typed(name) if way.as_typed else table.frame[name])
    values = [way.of_text(text) if text else way.empty for text in map(as_text, cells)]
    return columns.spread([*values, way.empty] if (codes < 0).any() else values, codes, way.dtype)


def conversion_behind(column: pd.Series) -> str | None:
    """Name the conversion that would give a file's cells this column's type, if any does."""
    if pd.api.types.is_numeric_dtype(column):
        return NUMBERS
    if not len(values := column.dropna().unique()):
        return None
    if all(isinstance(value, str) for value in values):
        return TRIMMED if all(value == value.strip() for value in values) else AS_TYPED
    kinds = {pd.Interval: "intervals", datetime.datetime: "timestamps", datetime.date: "dates"}
    return next((name for kind, name in kinds.items() if isinstance(values[0], kind)), None)


def _converted(table: Table, conversions: Mapping[str, str]) -> Table:
    """Apply the named conversion to each of these columns that the table has."""
    names = [name for name in conversions if name in table.frame]
    new = {n: converted_column(table, n, conversions[n]).set_axis(table.frame.index) for n in names}
    return table.with_columns(new, converted=table.converted.union(new)) if new else table


_GUESS = FindingKind.info(
    "input_guess",
    "Something about a table was guessed: its dialect, a header, a spelling",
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
    """The data as the model takes it.

    The first three lists have an entry for the test rows and, if there are any, one for the
    training rows.
    """

    tables: list[Table]
    features: list[pd.DataFrame]
    private: list[dict[str, PrivateValues]]
    partitions: list[Partition]
    findings: list[Finding]
    train_partitions: list[Partition]


def typed_data(
    data: LoadedData, names: list[str], inputs: InputValues, private: Declared, problems: Problems
) -> TypedData:
    """Give the loaded tables the model's types, read the private columns, and form the groups.

    `names` are the model's input columns.
    """
    vocabularies, layout, options = inputs.vocabularies, data.tables[0].layout, data.options
    declared = by_input(private)
    tables = [in_known_form(table, inputs, declared) for table in data.tables]
    domains = {column: d for name, d in declared.items() for column in layout.columns([name])}
    frames = [model_features(table, names, vocabularies, domains) for table in tables]
    values = private_columns(tables, frames, private, vocabularies, problems)
    for table, read in zip(data.tables, values, strict=True):
        read |= {n: read[n].with_written_cells(table, n) for n in private if n in read}

    # Variants of one name are one group, unless the model or the domain tells them apart.
    known = _known_spellings(inputs, private)
    grouped = {name: known.get(name, ()) for name in names_in(options.groups)}
    groups = data.groups or _with_answers(data.tables[0], private, values[0])
    groups = respelled(groups, grouped, merge=True)
    if groups.untyped:
        # What the model gets as text, such as 1.10 or true, is text in a group's name too.
        text = [n for n in grouped if n in frames[0] and _is_text(frames[0][n])]
        gaps = {n: c for n in text if (c := inputs.conversions.get(n, "")) in WITH_MISSING_WORDS}
        groups = _converted(groups, dict.fromkeys(text, TRIMMED) | gaps)
    of_test = partitions(groups, options, problems)

    # A training set need not have the groups. Where it does, they steer a design.
    of_train = []
    if len(tables) > 1 and not data.groups:
        train = respelled(_with_answers(data.tables[1], private, values[1]), grouped, merge=True)
        of_train = partitions(train, options, Problems())

    # Clean numbers in arrays get the dtype that they have once randomised. Arithmetic on uint8
    # wraps around, so a model could otherwise be one function on clean pixels and another on noisy.
    for at, read in enumerate(values if layout else []):
        numeric = [name for name in read if isinstance(read[name].domain, Numeric)]
        numbers = {name: read[name].for_model(read[name].values) for name in numeric}
        frames[at] = with_values(frames[at], np.arange(len(frames[at])), numbers)
    roles = [*zip(("Test", "Training"), tables, strict=False), ("Test", groups)]
    guesses = [_GUESS(table=role, guess=guess) for role, table in roles for guess in table.guesses]
    findings = guesses + dropped_findings(data.dropped)
    return TypedData(tables, frames, values, of_test, findings, of_train)


def _is_text(column: pd.Series) -> bool:
    return any(isinstance(value, str) for value in column.dropna().head(1))


def _with_answers(table: Table, private: Declared, read: Mapping[str, PrivateValues]) -> Table:
    """Add a column for each one-hot answer, so that it can form groups.

    A column of that name that the table already has is kept instead.
    """
    for name, domain in private.items():
        if isinstance(domain, Categorical) and domain.one_hot and not table.has(name):
            # An answer that could not be read has been reported.
            codes = read[name].values if name in read else np.full(len(table.frame), -1)
            answers = {name: np.array([*domain.categories, np.nan], dtype=object)[codes]}
            layout = Layout({**table.layout.shapes, name: ()}) if table.layout else table.layout
            table = table.with_columns(answers, layout=layout, converted=table.converted | {name})
    return table


def _known_spellings(inputs: InputValues, private: Declared) -> dict[str, Sequence[Any]]:
    """Return each column's categories: the model's, or else the declared ones."""
    declared = {name: d.categories for name, d in private.items() if isinstance(d, Categorical)}
    return {**declared, **{name: known.values for name, known in inputs.vocabularies.items()}}


def in_known_form(table: Table, inputs: InputValues, private: Declared) -> Table:
    """Respell a table's categories as the model or the settings do, and apply conversions."""
    # A DataFrame is what the model is given, but a file has been through other hands.
    spellings = {
        name: values
        for name, values in _known_spellings(inputs, private).items()
        if name in inputs.vocabularies or (table.file_hash and name not in inputs.conversions)
    }
    types = {n: kind for n, kind in inputs.types.items() if table.untyped and kind != NUMBERS}
    return _converted(respelled(table, spellings), {**types, **inputs.conversions})


def dropped_findings(dropped: Sequence[DroppedRows]) -> list[Finding]:
    """Make a finding for each record of rows that were left out."""
    return [_DROPPED(**dict(rows)) for rows in dropped]


def model_features(
    table: Table, features: Sequence[str], vocabularies: Vocabularies, domains: Declared
) -> pd.DataFrame:
    """Return the model's inputs in its order, with the categories and dtypes that it knows."""
    if table.layout and not vocabularies:
        return table.frame[list(features)]
    typed = {}
    for name in features:
        declared = domain.categories if isinstance(domain := domains.get(name), Categorical) else ()
        if vocabulary := vocabularies.get(name):
            if declared:  # A declared category is never read as a missing value.
                values = pd.Series(declared, dtype=object)
                extra = values[columns.match(values, vocabulary.values) == columns.UNKNOWN]
                vocabulary = replace(vocabulary, values=[*vocabulary.values, *extra])
            typed[name] = columns.vocabulary_column(table, name, vocabulary)
        elif table.is_untyped(name) and any(map(columns.is_code, declared)):
            typed[name] = columns.text_column(table, name)
        else:
            typed[name] = columns.typed_column(table, name)
    return pd.DataFrame(typed)


_UNCONFIRMED = FindingKind.serious(
    "encoding_unconfirmed",
    "A file's code page was guessed, and no known category confirms the text of a column in use",
    lambda table, encoding, columns, character: (
        f"The {table} file's encoding was guessed to be {encoding}. Neither the model's categories "
        f"nor the declared ones confirm that for {', '.join(columns)}, which then holds the "
        f"character {character!r}. If that character is wrong, so is the guess. Save the file "
        "as UTF-8, or set its `encoding`. Excel's is cp1252 in Western Europe and the Americas."
    ),
)


def unconfirmed_characters(table: Table, known: Iterable[Any]) -> dict[str, set[str]]:
    """Find, by column, the characters that depend on a guessed code page and nothing confirms.

    A character is confirmed once it occurs in a cell, of any column, that equals one of the
    `known` values apart from letter case and spaces.
    """
    texts = {folded(value) for value in known if isinstance(value, str)}
    cells = (cell for column in table.context.non_ascii.values() for cell in column)
    confirmed = set("".join(cell for cell in cells if folded(cell) in texts))
    held = {name: set("".join(column)) for name, column in table.context.non_ascii.items()}
    doubtful = {name: {c for c in held[name] - confirmed if not c.isascii()} for name in held}
    return {name: characters for name, characters in doubtful.items() if characters}


def encoding_findings(
    data: LoadedData, features: Sequence[str], private: Declared, known: list[Any]
) -> Iterator[Finding]:
    """Yield a finding for each file whose guessed code page is unconfirmed where it matters.

    That is in the model's `features`, the label, the groups, and the columns of `split` and
    `person`. `known` has the model's categories and classes, and must not come from the file.
    """
    options, split = data.options, data.options.split
    for column in [*private.values(), *options.already_randomised.values()]:
        known = [*known, *(getattr(column, "categories", None) or ())]
    used = names_in([features, options.label, options.groups, options.person])
    if split:
        known, used = [*known, *split.test, *(split.train or ())], [*used, split.column]
    for role, table in zip(("test", "training"), data.tables, strict=False):
        unconfirmed = unconfirmed_characters(table, known)
        # `init` copies the keys of `label_map` from the file, so they vouch for no other column.
        if options.label not in unconfirmed_characters(table, [*known, *options.label_map]):
            unconfirmed.pop(options.label, None)
        if columns := [name for name in unconfirmed if name in used]:
            doubt = {"columns": columns, "character": min(unconfirmed[columns[0]])}
            yield _UNCONFIRMED(table=role, encoding=table.context.code_page, **doubt)
