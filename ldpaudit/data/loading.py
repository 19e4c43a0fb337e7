"""From what the user gave as `test` and `train` to the rows that are audited.

Every step that can still run does, so that one error lists all the problems.

A table's column of image files, read into an array under the column's name.

Choosing a table's rows. Whatever is left out is counted.

The test rows' weights.
"""

import hashlib
import io
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ldpaudit.data.arrays import Layout, element_names
from ldpaudit.data.columns import distinct_values, match, typed_column
from ldpaudit.data.groups import group_columns, per_row_groups, read_persons, rows_by_identifier
from ldpaudit.data.tables import Table, as_table, read_file, table_hash
from ldpaudit.errors import InputError, Problems, describe, listing
from ldpaudit.numerics import Array, Floats, Ints
from ldpaudit.schema.data_settings import DataOptions, Split
from ldpaudit.schema.options import Groups, Options
from ldpaudit.schema.result import DroppedRows

_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_MOST_PROBLEMS = 5


def with_images(
    table: Table, column: str, size: tuple[int, int] | None, channels: int
) -> tuple[Table, str]:
    """The table with pixels in place of the paths, and a SHA-256 of the files, row by row."""
    if table.layout.wide:
        raise InputError(f"images: {table.name} holds arrays. Give a table, or leave `images` out.")
    table.require(column, "named in `images`")
    digest, problems = hashlib.sha256(), []
    pixels: Array | None = None
    for row, cell in enumerate(table.frame[column]):
        try:
            if not isinstance(cell, str | Path) or not str(cell).strip():
                raise InputError(f"{column!r} holds {cell!r}. Give the path of an image.")
            path = table.folder / str(cell).strip()
            content = read_file(path, "image")
            image = _decode(content, path, size, channels)
            if pixels is None:
                pixels = _room(len(table.frame), image)
            if image.shape != pixels.shape[1:]:
                raise InputError(
                    f"{path} has the height and width {image.shape[1:]}, and the first image "
                    f"{pixels.shape[2:]}. Set `image_size`."
                )
            pixels[row] = image
            digest.update(hashlib.sha256(content).digest())
        except InputError as error:
            problems.append(f"{table.name}, data row {row + 1}: {error}")
            if len(problems) == _MOST_PROBLEMS:
                break
    if problems or pixels is None:
        raise InputError(*problems)
    others, names = table.frame.drop(columns=column), element_names(column, pixels.shape[1:])
    block = pd.DataFrame(pixels.reshape(len(pixels), -1), others.index, names, copy=False)
    layout = Layout(dict.fromkeys(others.columns, ()) | {column: pixels.shape[1:]})
    frame = pd.concat([others, block], axis=1)
    return replace(table, frame=frame, layout=layout, offered=[*layout.shapes]), digest.hexdigest()


def _room(rows: int, image: Array) -> Array:
    try:
        return np.empty((rows, *image.shape), np.float32)
    except MemoryError:
        raise InputError(
            f"{rows:,} images of shape {image.shape} do not fit in memory. Lower `image_size`."
        ) from None


def _decode(content: bytes, path: Path, size: tuple[int, int] | None, channels: int) -> Array:
    from PIL import Image

    try:
        image: Image.Image = Image.open(io.BytesIO(content), formats=_FORMATS)
        if image.mode.startswith("I;16"):  # Pillow would clip these to 255.
            image = Image.fromarray(np.asarray(image, np.float32) / np.float32(257))
        elif image.mode in ("I", "F"):
            raise ValueError("32-bit pixels have no fixed range")
        else:
            image = image.convert("RGB" if channels == 3 else "L")
        if size is not None:
            image = image.resize(size[::-1], Image.Resampling.BILINEAR)
    except Exception as error:  # Each decoder has errors of its own.
        raise InputError(
            f"{path} cannot be read as an image ({describe(error)}). Give an 8-bit or 16-bit file "
            f"in one of the formats {', '.join(_FORMATS)}."
        ) from None
    cells = np.atleast_3d(np.asarray(image, np.float32)).transpose(2, 0, 1) / np.float32(255)
    return np.broadcast_to(cells.clip(0, 1), (channels, *cells.shape[1:]))


def split_table(table: Table, split: Split) -> dict[str, Table]:
    """The test rows and, if any, the training rows: by default those marked `train`."""
    table.require(split.column, "named in `split`", single=True)
    column = typed_column(table, split.column, codes_as_text=True)
    test = match(column, split.test) >= 0
    train = match(column, split.train or ("train",)) >= 0
    problems = [
        f"{table.name}: no row has {listing(values)} in the column {split.column!r}, which holds "
        f"{listing(distinct_values(column))}. Correct `{role}` in `split`."
        for role, values, rows in (("test", split.test, test), ("train", split.train, train))
        if values and not rows.any()
    ]
    if split.train is None:
        train &= ~test
    if (test & train).any():
        problems.append("split: `test` and `train` share a value. Give each its own.")
    if problems:
        raise InputError(*problems)
    parts = {"test": replace(table, frame=table.frame[test], name=f"{table.name} (test rows)")}
    if train.any():
        name = f"{table.name} (training rows)"
        parts["train"] = replace(table, frame=table.frame[train], name=name, guesses=(), dropped=())
    reason = f"their {split.column} marks them as neither test nor training rows"
    return parts | {
        "test": parts["test"].noting_dropped(int((~test & ~train).sum()), "test", reason)
    }


def labelled_rows(table: Table, label: str, role: str, *, may_be_empty: bool) -> Table:
    unlabelled = np.asarray(typed_column(table, label, codes_as_text=True).isna())
    if unlabelled.all() and not may_be_empty:
        raise InputError(f"{table.name}: the label column {label!r} is empty. Name another.")
    table = replace(table, frame=table.frame[~unlabelled])
    return table.noting_dropped(int(unlabelled.sum()), role, "they have no label")


# The intervals cube each person's total weight.
_LEAST, _MOST = 1e-100, 1e90


def read_weights(table: Table, name: str) -> Floats:
    table.require(name, "the weights", single=True)
    column = typed_column(table, name)
    is_time = column.dtype.kind in "mM"
    numbers = pd.to_numeric(column.astype(str) if is_time else column, errors="coerce")
    weights = numbers.to_numpy(dtype=float, na_value=np.nan)
    if (wrong := ~((weights == 0) | ((weights >= _LEAST) & (weights <= _MOST)))).any():
        cells = table.frame[name][wrong].unique().tolist()
        raise InputError(
            f"{table.name}: the weights in {name!r} hold {listing(cells, most=4)} "
            f"({wrong.sum():,} rows). Give each row a number from {_LEAST:g} to {_MOST:g}, or 0 "
            "to leave it out."
        )
    return weights


def weighing_rows(table: Table, weights: Floats, *, may_be_empty: bool) -> Table:
    """A row of weight 0 stands for nobody, so it counts toward no group's size or worst case."""
    if not weights.any() and not may_be_empty:
        raise InputError(f"{table.name}: every row has the weight 0. Name another column.")
    table = replace(table, frame=table.frame[weights > 0])
    return table.noting_dropped(int((weights == 0).sum()), "test", "their weight is 0")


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
