"""Loaded tables in the types and spellings that a model knows: the model's, else the declared."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from ldpaudit.data.as_written import with_written_cells
from ldpaudit.data.columns import Vocabulary, is_code, text_column, typed_column, vocabulary_column
from ldpaudit.data.conversions import NUMBERS, TRIMMED, WITH_MISSING_WORDS, InputValues, converted
from ldpaudit.data.elements import Layout
from ldpaudit.data.groups import Partition, names_in, partitions
from ldpaudit.data.loading import LoadedData
from ldpaudit.data.private import PrivateValues, private_columns
from ldpaudit.data.rows import with_values
from ldpaudit.data.spelling import respelled
from ldpaudit.data.tables import Table
from ldpaudit.data.values import UNKNOWN, match
from ldpaudit.errors import Problems
from ldpaudit.mechanisms import Categorical, Domain, Numeric
from ldpaudit.mechanisms.domains import by_input
from ldpaudit.schema.findings import Finding, FindingKind
from ldpaudit.schema.setup import DroppedRows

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
