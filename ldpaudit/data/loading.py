"""From what the user gave as `test` and `train` to the rows that are audited.

Every step that can still run does, so that one error lists all the problems.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ldpaudit.arrays import Floats, Ints
from ldpaudit.data.groups import group_columns, per_row_groups
from ldpaudit.data.hashes import table_hash
from ldpaudit.data.images import with_images
from ldpaudit.data.people import read_persons, rows_by_identifier
from ldpaudit.data.selection import labelled_rows, split_table
from ldpaudit.data.tables import Table, as_table
from ldpaudit.data.weights import read_weights, weighing_rows
from ldpaudit.errors import Problems
from ldpaudit.schema.data_settings import DataOptions
from ldpaudit.schema.options import Groups, Options
from ldpaudit.schema.setup import DroppedRows


class _GroupNames(Options):
    groups: Groups = ()


@dataclass(frozen=True)
class LoadedData:
    tables: list[Table]
    """The test rows and, if any, the training rows."""
    groups: Table | None
    """Each test row's group, where that came apart from the table."""
    options: DataOptions
    """With the groups settled."""
    hashes: dict[str, str | None]
    weights: Floats | None = None
    folder_classes: Sequence[Any] = ()
    """For one file of a folder, the classes in the sample of all its files."""
    persons: Sequence[Ints] = ()
    """With `person`, its hash for each test row and, if that table says, each training row."""
    most_rows: int = 1
    """The most rows that one person has in a table, with those that the audit leaves out."""

    @property
    def dropped(self) -> list[DroppedRows]:
        return [rows for table in self.tables for rows in table.dropped]


def load_data(
    test: Any,
    train: Any,
    options: DataOptions,
    inputs: Sequence[str],
    groups: Any,
    problems: Problems,
    *,
    is_part: bool = False,
) -> LoadedData:
    """`inputs` are the columns known to be needed beside the options', and `groups` is as given.

    One file of a folder `is_part`, and may be left with no rows.
    """
    split, tables = options.split, {}
    names = [options.label, *inputs, *(options.features or ()), *([split.column] if split else [])]
    person = options.person or None
    # A reader would otherwise take an identifier such as 1,234 for a number, and quote it.
    verbatim = [person] if person and person not in names else []
    names += verbatim
    with problems.collect():
        of_test = [*group_columns(groups), *([options.weights] if options.weights else [])]
        tables["test"] = as_table(test, "test", names + of_test, options, verbatim=verbatim)
    if train is not None:
        with problems.collect():
            tables["train"] = as_table(train, "train", names, options, verbatim=verbatim)
    if "test" not in tables:
        raise problems.as_error()
    hashes = {r: table_hash(tables[r]) if r in tables else None for r in ("test", "train")}

    # Only the table shows whether `groups` holds names or the rows' values.
    by_row = None
    with problems.collect():
        by_row = per_row_groups(tables["test"], groups)
        named = _GroupNames.salvage({"groups": list(by_row.frame) if by_row else groups}, problems)
        options = options.model_copy(update={"groups": named.groups if named else ()})
    if by_row and (split or options.drop_unlabelled):
        problems.add("With `split` or `drop_unlabelled`, `groups` must name columns of the table.")
    elif split and "train" in tables:
        problems.add("Both `split` and `train` give the training rows. Keep one.")
    elif split:
        with problems.collect():
            tables = split_table(tables["test"], split)
    identifiers = [table.frame[person] for table in tables.values() if person in table.frame]
    for role, table in tables.items():
        if options.drop_unlabelled and options.label in table.frame:
            with problems.collect():
                tables[role] = labelled_rows(table, options.label, role, may_be_empty=is_part)
    weights = None
    if options.weights:
        with problems.collect():
            given = read_weights(tables["test"], options.weights)
            tables["test"] = weighing_rows(tables["test"], given, may_be_empty=is_part)
            weights = given[given > 0]
            if by_row and len(by_row.frame) == len(given):
                by_row = replace(by_row, frame=by_row.frame[given > 0])
    persons: list[Ints] = []
    if person:
        with problems.collect():
            naming = [t for role, t in tables.items() if role == "test" or t.has(person)]
            persons = read_persons(naming, person)
    rows_by_person: list[Ints] = [np.unique(people, return_counts=True)[1] for people in persons]
    rows_by_person += map(rows_by_identifier, identifiers)
    most_rows = max((int(rows.max(initial=1)) for rows in rows_by_person), default=1)

    if column := options.images:
        if options.features != (column,):
            problems.add("With `images`, the image is the model's one input. Leave `features` out.")
        size, channels = options.image_size, options.image_channels or 3
        for role, table in tables.items():
            with problems.collect():
                tables[role], files = with_images(table, column, size, channels)
                source = role if hashes[role] else "test"  # Rows split off it count toward it.
                hashes[source] = hashlib.sha256(f"{hashes[source]}{files}".encode()).hexdigest()
        problems.raise_if_any()  # A model's failure on the paths would only mislead.
    elif options.image_size or options.image_channels:
        problems.add("`image_size` and `image_channels` need `images`. Name that column.")
    return LoadedData(
        list(tables.values()),
        by_row,
        options,
        hashes,
        weights,
        persons=persons,
        most_rows=most_rows,
    )
