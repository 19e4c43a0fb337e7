"""From the user's `test` and `train` arguments to the rows that are audited.

`load_data` reads the tables and applies the keys of `[data]` that choose or describe rows: `split`,
`drop_unlabelled`, `weights`, `person` and `images`. Every row that is left out is counted. After a
fault, each step that can still run does, so that one error lists all the problems.

An image is read as float32 from 0 to 1, with the shape (channels, height, width). Its path starts
from the table's folder, or for a table in memory from the working directory. Resizing is bilinear
and does not keep the aspect ratio, and transparency and EXIF rotation are ignored. The contents of
the image files count in their table's hash.
"""

import hashlib
import io
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray

from ldpaudit.data import columns
from ldpaudit.data.groups import group_columns, names_in
from ldpaudit.data.tables import Layout, Table, as_table, element_names, read_file, table_hash
from ldpaudit.errors import InputError, Problems, describe, listing
from ldpaudit.numerics import Array, Floats, Ints
from ldpaudit.schema.data_settings import DataOptions, SplitColumn
from ldpaudit.schema.result import DroppedRows

_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_MOST_PROBLEMS = 5
# The intervals cube each person's total weight, which must not overflow or vanish.
_LEAST, _MOST = 1e-100, 1e90

Size = tuple[int, int] | None
"""The height and width to which images are resized, if they are."""


@dataclass(frozen=True)
class LoadedData:
    """The chosen rows, before they are given the types that the model takes."""

    tables: list[Table]
    """The test rows and, if any, the training rows."""
    groups: Table | None
    """Each test row's group, where that came apart from the table."""
    options: DataOptions
    """With the groups settled."""
    hashes: dict[str, str | None]
    weights: Floats | None = None
    persons: Sequence[Ints] = ()
    """With `person`, its hash for each test row and, if that table says, each training row."""
    most_rows: int = 1
    """The most rows that one person has in a table, with those that the audit leaves out."""
    folder_classes: Sequence[Any] = ()
    """For one file of a folder, the classes in the sample of all its files."""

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
    """Read the test and training sources, and keep the rows that the audit is to use.

    `inputs` are the columns known to be needed beside those that `options` names, and `groups` is
    the user's argument, not yet validated. With `is_part`, `test` is one file of a folder, and may
    be left with no rows. Faults go to `problems`, which is raised only if nothing more can be done.
    """
    label, split, person = options.label, options.split, options.person or None
    tables: dict[str, Table] = {}
    names = names_in([label, inputs, options.features, split and split.column])
    # A reader would otherwise take an identifier such as 1,234 for a number, and quote it.
    verbatim = [person] if person and person not in names else []
    test_names = names_in([names, verbatim, group_columns(groups), options.weights or None])
    with problems.collect():
        tables["test"] = as_table(test, "test", test_names, options, verbatim=verbatim)
    if train is not None:
        with problems.collect():
            tables["train"] = as_table(train, "train", names + verbatim, options, verbatim=verbatim)
    if "test" not in tables:
        raise problems.as_error()
    hashes = {r: table_hash(tables[r]) if r in tables else None for r in ("test", "train")}

    # Only the table shows whether `groups` holds names or the rows' values.
    by_row = None
    with problems.collect():
        by_row = _per_row_groups(tables["test"], groups)
        keys = {"label": label, "groups": list(by_row.frame) if by_row else groups}
        named = DataOptions.salvage(keys, problems)
        options = options.model_copy(update={"groups": named.groups if named else ()})
    if by_row and (split or options.drop_unlabelled):
        problems.add("With `split` or `drop_unlabelled`, `groups` must name columns of the table.")
    elif split and "train" in tables:
        problems.add("Both `split` and `train` give the training rows. Keep one.")
    elif split:
        with problems.collect():
            tables = _split_table(tables["test"], split)

    identifiers = [table.frame[person] for table in tables.values() if person in table.frame]
    for role, table in tables.items():
        if options.drop_unlabelled and label in table.frame:
            kept = columns.typed_column(table, label, codes_as_text=True).notna().to_numpy()
            if kept.any() or is_part:
                tables[role] = table.keeping(kept, role, "they have no label")
            else:
                problems.add(f"{table.name}: the label column {label!r} is empty. Name another.")
    weights = None
    if options.weights:
        with problems.collect():
            # A row of weight 0 stands for nobody, so it counts toward no size or worst case.
            weights = _read_weights(tables["test"], options.weights, may_be_empty=is_part)
            kept, weights = weights > 0, weights[weights > 0]
            tables["test"] = tables["test"].keeping(kept, "test", "their weight is 0")
            if by_row and len(by_row.frame) == len(kept):
                by_row = replace(by_row, frame=by_row.frame[kept])
    persons: list[Ints] = []
    if person:
        with problems.collect():
            naming = [t for role, t in tables.items() if role == "test" or t.has(person)]
            persons = [_read_persons(table, person) for table in naming]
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
    return LoadedData(list(tables.values()), by_row, options, hashes, weights, persons, most_rows)


def _per_row_groups(table: Table, groups: Any) -> Table | None:
    """Make a one-column table of `groups` if it holds a value for each row.

    Return None if it names columns instead. A Series is aligned with the table by its index.
    """
    frame = table.frame
    if isinstance(groups, list | tuple | np.ndarray | pd.Index | ExtensionArray):
        if len(groups) != len(frame) or any(np.ndim(item) for item in groups):
            return None
        if len(set(groups)) == len(groups) and any(item in frame.columns for item in groups):
            return None
        groups = pd.Series(list(groups), index=frame.index, dtype=object)
    if not isinstance(groups, pd.Series):
        return None
    if table.layout:  # Arrays have no index to align with: their rows go by position.
        if len(groups) != len(frame):
            sizes = f"{len(groups)} values and the test set {len(frame)} rows"
            raise InputError(f"groups has {sizes}. Give one value per row, or name an array.")
        groups = groups.set_axis(frame.index)
    if not groups.index.equals(frame.index):
        if not (groups.index.is_unique and frame.index.isin(groups.index).all()):
            raise InputError("groups: its index does not cover the test table's. Use that index.")
        groups = groups.loc[frame.index]
    name = "group" if groups.name is None else str(groups.name)
    return replace(table, frame=groups.to_frame(name), untyped=False, layout=Layout(), guesses=())


def _split_table(table: Table, split: SplitColumn) -> dict[str, Table]:
    """Split a table into its "test" rows and, if it has any, its "train" rows."""
    table.require(split.column, "named in `split`", single=True)
    frame, column = table.frame, columns.typed_column(table, split.column, codes_as_text=True)
    test = columns.match(column, split.test) >= 0
    train = columns.match(column, split.train or ("train",)) >= 0
    problems = [
        f"{table.name}: no row has {listing(values)} in the column {split.column!r}, which holds "
        f"{listing(columns.distinct_values(column))}. Correct `{role}` in `split`."
        for role, values, rows in (("test", split.test, test), ("train", split.train, train))
        if values and not rows.any()
    ]
    if split.train is not None and (test & train).any():
        problems.append("split: `test` and `train` share a value. Give them different values.")
    if problems:
        raise InputError(*problems)
    train &= ~test
    reason = f"their {split.column} marks them as neither test nor training rows"
    noted = table.noting_dropped(int((~test & ~train).sum()), "test", reason)
    parts = {"test": replace(noted, frame=frame[test], name=f"{table.name} (test rows)")}
    if train.any():  # What was noted about the file is reported once, with the test rows.
        table = replace(table, guesses=(), dropped=(), context=replace(table.context, non_ascii={}))
        parts["train"] = replace(table, frame=frame[train], name=f"{table.name} (training rows)")
    return parts


def _read_weights(table: Table, name: str, *, may_be_empty: bool) -> Floats:
    """Read the column of sampling weights, which must be positive numbers or 0."""
    table.require(name, "the weights", single=True)
    column = columns.typed_column(table, name)
    is_time = column.dtype.kind in "mM"
    numbers = pd.to_numeric(column.astype(str) if is_time else column, errors="coerce")
    weights = numbers.to_numpy(dtype=float, na_value=np.nan)
    if (wrong := ~((weights == 0) | ((weights >= _LEAST) & (weights <= _MOST)))).any():
        cells = table.frame[name][wrong].unique().tolist()
        raise InputError(
            f"{table.name}: the weights in {name!r} hold {listing(cells, most=4)} ({wrong.sum():,} "
            f"rows). Give each row a number from {_LEAST:g} to {_MOST:g}, or 0 to leave it out."
        )
    if not weights.any() and not may_be_empty:
        raise InputError(f"{table.name}: every row has the weight 0. Name another column.")
    return weights


def rows_by_identifier(column: pd.Series) -> Ints:
    """Count the rows that have each value. Blanks and words such as "NA" are left out."""
    column = column.dropna()
    rows = np.bincount(codes := columns.value_codes(column))
    if column.dtype.kind in "iuf":
        return rows
    values = column.iloc[np.unique(codes, return_index=True)[1]]
    return rows[[not columns.is_missing_word(value) for value in values]]


def _read_persons(table: Table, name: str) -> Ints:
    """Hash each row's identifier, so that no output can hold one.

    An identifier has the same hash in every table and audit, whether it is 17, 17.0 or "17".
    """
    table.require(name, "named in `person`", single=True)
    column = columns.typed_column(table, name, codes_as_text=True)
    codes = columns.value_codes(column)
    first_rows = np.unique(codes, return_index=True)[1]
    texts = [columns.as_text(value).strip() for value in column.iloc[first_rows].tolist()]
    is_word = np.array(list(map(columns.is_missing_word, texts)), bool)
    if (missing := column.isna().to_numpy() | is_word[codes]).any():
        raise InputError(
            f"{table.name}: the column {name!r} (named in `person`) is empty in {missing.sum():,} "
            f"of the rows, such as {table.place(int(missing.argmax()))}. Fill in or remove those."
        )
    return pd.util.hash_array(np.array(texts, dtype=object)).view(np.int64)[codes]


def with_images(table: Table, column: str, size: Size, channels: int) -> tuple[Table, str]:
    """Replace a column of image paths by an array of the images' pixels.

    Return the new table, and a SHA-256 of the image files in the order of the rows.
    """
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
                pixels = np.empty((len(table.frame), *image.shape), np.float32)
            if image.shape != pixels.shape[1:]:
                raise InputError(
                    f"{path} has the height and width {image.shape[1:]}, and the first image "
                    f"{pixels.shape[2:]}. Set `image_size`."
                )
            pixels[row] = image
            digest.update(hashlib.sha256(content).digest())
        except MemoryError:
            raise InputError("The images do not fit in memory. Lower `image_size`.") from None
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


def _decode(content: bytes, path: Path, size: Size, channels: int) -> Array:
    """Decode an image to float32 in [0, 1], with the shape (channels, height, width)."""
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
