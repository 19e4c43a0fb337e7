"""Findings about people who have several rows."""

from collections.abc import Iterator

import numpy as np

from ldpaudit.data.loading import LoadedData
from ldpaudit.data.parquet_folder import ParquetFolder
from ldpaudit.data.people import identifier_columns, repeats_people, rows_by_identifier
from ldpaudit.data.tables import Table
from ldpaudit.models import Model
from ldpaudit.schema.data_settings import DataOptions
from ldpaudit.schema.findings import Finding, FindingKind
from ldpaudit.subject.core import Subject

REPEATED_PEOPLE = FindingKind(
    "repeated_people",
    "A column looks like it [names people](data.md#people-with-several-rows), its values repeat, "
    "and `person` is not set",
    "serious",
    "The column {column} looks like an identifier, and has {people:,} values in {rows:,} rows of "
    "the {table} table. If these are people, the intervals are too narrow and one person spends ε "
    "up to {most_rows:,} times. Set `person` to this column, or to false if the rows are "
    "independent.",
)
PEOPLE_IN_TRAINING = FindingKind(
    "people_in_training",
    "Some people have both test rows and training rows, or the training table does not say",
    "serious",
    lambda column, people, test_people: (
        f"The training table has no column {column}, so it may hold the test rows' people. Add "
        "that column."
        if people is None
        else f"By {column}, the training table holds {people:,} of the {test_people:,} people in "
        "the test rows, so the figures may flatter the model. Split the data by person."
    ),
)
_COLLECTIONS_UNDERSTATED = FindingKind(
    "collections_understated",
    "`collections` is smaller than the number of rows that one person has",
    "serious",
    "`collections` is {collections:,}, but one person has {most_rows:,} rows, and each spends ε "
    "again. Leave `collections` out, or raise it to {most_rows:,}.",
)


def repeated_identifiers(
    model: Model,
    features: list[str],
    table: Table,
    options: DataOptions,
    folder: ParquetFolder | None = None,
) -> Iterator[tuple[str, dict[str, int]]]:
    """The columns that seem to name people with several rows, each with its counts.

    With `folder`, the table is a sample of it. A person may have one row in each file, so these
    columns are then read whole.
    """
    used = {options.label, options.weights or "", options.split.column if options.split else ""}
    # A function that names no inputs is handed every column, whether it takes it or not.
    knows_inputs = options.features or model.input_count or model.input_names([])
    for name, column in identifier_columns(table, used):
        if knows_inputs and name in features and name not in model.dropped_inputs(features):
            continue
        rows = rows_by_identifier(folder.column(name) if folder and folder.has(name) else column)
        if repeats_people(name, rows):
            yield name, {"people": len(rows), "rows": int(rows.sum()), "most_rows": int(rows.max())}


def people_findings(
    subject: Subject, data: LoadedData, collections: int | None, folder: ParquetFolder | None
) -> Iterator[Finding]:
    options, features = data.options, list(subject.layout.gather(subject.test.features.columns))
    if options.person is None:
        found: dict[str, Finding] = {}
        for role, table in zip(("test", "training"), data.tables, strict=False):
            for name, counts in repeated_identifiers(
                subject.model, features, table, options, folder
            ):
                found.setdefault(name, REPEATED_PEOPLE(column=name, table=role, **counts))
        yield from found.values()
    if not data.persons:
        return
    if collections is not None and collections < data.most_rows:
        yield _COLLECTIONS_UNDERSTATED(collections=collections, most_rows=data.most_rows)
    test, *train = data.persons
    shared = len(np.intersect1d(test, train[0])) if train else None
    if len(data.tables) > 1 and shared != 0:
        yield PEOPLE_IN_TRAINING(column=options.person, people=shared, test_people=subject.people)
