"""Reading and counting the responses that a server has collected, for `estimate` and `monitor`.

A collection may have tens of millions of rows, and only counts are needed. So it is read a piece at
a time, and each piece is reduced to its distinct rows before anything is checked or typed.

The table has a column `response_N` for each part, `question` if the plan asks, and any group
columns. It should have one row for each response that was drawn, and none for a stored response
that was sent again. Parquet and plain UTF-8 CSV are read quickly and in little memory.

The general readers hold a whole table, and study every cell for signs of how it was saved. A
server's export of ten million responses needs neither, and is read here twenty times as fast. Any
sign that the general reader would read the file otherwise raises `NotPlainError`.
"""

import csv
import io
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from pyarrow.parquet import ParquetFile

from ldpaudit.data.columns import typed_column, value_codes
from ldpaudit.data.groups import FEW_PEOPLE, OTHERS
from ldpaudit.data.parquet_folder import ParquetFolder
from ldpaudit.data.readers import base
from ldpaudit.data.readers.base import ReadContext, Written
from ldpaudit.data.readers.typed_formats import from_arrow, with_needed_names
from ldpaudit.data.tables import Table, as_table
from ldpaudit.errors import InputError, listing
from ldpaudit.numerics import Floats, Ints
from ldpaudit.plans.plan import Plan
from ldpaudit.plans.questions import Questions
from ldpaudit.plans.shares import ALPHA, CellShares
from ldpaudit.plans.tables import check_same_order, never_sent, numbers_in, read_responses
from ldpaudit.schema.data_settings import ReadOptions

BLOCK_BYTES = 2**22
_BATCH_ROWS = 200_000
_EMPTY_ROW = re.compile(rb'(?m)^[ \t\r,;|"]*$')
_THOUSANDS = r"\.\d{3}\b"
_NEEDS_STUDY = r"""^\s|\s$|"|^#|^[-+−]?[\d.]+[, '’][\d., '’]+$"""
"""Matches cells with padding, quotes, a spreadsheet's error, or a decimal or thousands mark."""
_ESTIMATE_COLUMNS = ("part", "cells", "share", "lower", "upper")


@dataclass(frozen=True)
class Collection:
    """The distinct rows of a collected table, with how often each occurs."""

    table: Table
    """Those of the wanted group columns that the table has."""
    outcomes: Ints
    """By row and part, the response. Under a plan that asks, it is the position of the class that
    was decided, plus the number of classes if the person was asked."""
    counts: Floats

    def totals(self, part: int, size: int, groups: Ints, group_count: int) -> Floats:
        """Count a part's outcomes by group. Rows whose group is negative are left out."""
        kept = groups >= 0
        places = groups[kept] * size + self.outcomes[kept, part]
        return np.bincount(places, self.counts[kept], group_count * size).reshape(-1, size) * 1.0


def read_collection(
    plan: Plan,
    source: Any,
    groups: Mapping[str, Sequence[float]],
    reading: ReadOptions | None = None,
) -> Collection:
    """Read the responses to a plan from a table, a file or a folder of Parquet files.

    `groups` has the other columns to keep, each with the edges of its bands if it has any.
    """
    question, reading = [plan.question_name] if plan.questions else [], reading or ReadOptions()
    names = list(dict.fromkeys([*plan.response_names, *question, *groups]))
    folder, is_path = ParquetFolder.at(source), isinstance(source, str | os.PathLike)
    parquet = {part.file: part.keys for part in folder.parts} if folder else {}
    if is_path and os.path.isfile(source) and os.path.getsize(source) > BLOCK_BYTES:
        unusual = suppress(NotPlainError, pa.ArrowInvalid, UnicodeError, csv.Error, OSError)
        with unusual, io.BufferedReader(pa.input_stream(source)) as file:
            if file.peek(4).startswith(b"PAR1"):
                parquet = {Path(source): {}}
            elif reading == ReadOptions():
                numeric = frozenset(filter(groups.get, groups))
                return _counted(plan, _csv_pieces(file, str(source), names, numeric), groups)
    tables: Iterable[Table] = (t for at in parquet for t in _parquet_pieces(at, parquet[at], names))
    if not parquet:
        tables = [as_table(source, "collected", names, reading, verbatim=question)]
    return _counted(plan, tables, groups)


def _counted(
    plan: Plan, tables: Iterable[Table], groups: Mapping[str, Sequence[float]]
) -> Collection:
    """Reduce each piece of a collection to its distinct rows, and join those."""
    needed = [*plan.response_names, plan.question_name] if plan.questions else plan.response_names
    frames, outcomes, counts, table = [], [], [], None
    for table in tables:
        for name in needed:
            table.require(name, "the plan's responses need it", single=True)
        extra = f"response_{len(plan.response_names)}"
        if table.has(extra) and extra not in plan.columns:
            raise InputError(
                f"{table.name} has the column {extra!r}, and this plan sends only "
                f"{listing(plan.response_names)}. Use the plan that sent these responses."
            )
        present = list(filter(table.has, groups))
        columns = [table.frame[name] for name in [*needed, *present]]
        edges = [*[()] * len(needed), *map(groups.__getitem__, present)]
        first_rows, repeats = _distinct_rows(map(_cell_codes, columns, edges), len(table.frame))
        distinct = replace(table, frame=table.frame.take(first_rows))
        outcomes.append(_outcomes(plan, distinct))
        frames.append(distinct.frame[present].astype(object))
        counts.append(repeats)
    if table is None:
        raise InputError("The collected table has no rows.")
    joined = replace(table, frame=pd.concat(frames, ignore_index=True), written=None)
    return Collection(joined, np.concatenate(outcomes), np.concatenate(counts).astype(float))


def _cell_codes(column: pd.Series, edges: Sequence[float]) -> Ints:
    """Number a column's distinct cells from 0. Numbers in one band count as the same cell."""
    if edges and column.dtype.kind in "iuf":
        return np.where(column.isna(), 0, 1 + np.searchsorted(edges, numbers_in(column), "right"))
    codes = column.cat.codes.to_numpy() if column.dtype == "category" else value_codes(column)
    return codes.astype(np.int64) + 1


def _distinct_rows(columns: Iterable[Ints], rows: int) -> tuple[Ints, Ints]:
    """Find the first row with each combination of the columns' codes, and how many have it."""
    codes = np.zeros(rows, dtype=np.int64)
    for column in columns:
        codes = codes * (column.max() + 1) + column
        codes = pd.factorize(codes)[0] if codes.max() >= rows else codes
    first = np.full(codes.max() + 1, rows)
    np.minimum.at(first, codes, np.arange(rows))
    first_rows = np.sort(first[first < rows])
    return first_rows, np.bincount(codes)[codes[first_rows]]


def _outcomes(plan: Plan, table: Table) -> Ints:
    """Check each row's responses, and give them as `Collection.outcomes` has them."""
    numbers = np.column_stack([numbers_in(table.frame[name]) for name in plan.response_names])
    sizes: Any = [len(part.responses) for part in plan.parts]
    if plan.questions:
        asked, answers = _answers(plan.questions, table, plan.question_name)
        sizes = np.array(list(map(len, answers)))[asked, None]
    sizes = np.broadcast_to(sizes, numbers.shape)
    if (wrong := never_sent(numbers, sizes)).any():
        row, part = np.argwhere(wrong)[0].tolist()
        name = plan.response_names[part]
        raise InputError(
            f"{table.name}: {table.place(row)} has {table.frame[name].tolist()[row]!r:.40} for "
            f"{name}, which is a whole number from 0 to {sizes[row, part] - 1}. Correct or drop "
            "that row, or use the plan that sent it."
        )
    responses = numbers.astype(np.intp)
    if not plan.questions:
        return responses
    starts = np.cumsum([0, *map(len, answers)])[asked, None]
    return np.concatenate(answers)[starts + responses] + len(plan.questions.classes) * (sizes > 1)


def _answers(questions: Questions, table: Table, name: str) -> tuple[Ints, list[list[int]]]:
    """Number each row's question, and list for each number the classes that can be answered."""
    codes, texts = pd.factorize(table.frame[name], use_na_sentinel=False)
    places = {letter: place for place, letter in enumerate(questions.letters)}
    answers = []
    for code, text in enumerate(texts.tolist()):
        text = text.strip() if isinstance(text, str) else ""
        if len(text) not in (1, len(questions.values)) or not (found := set(text)) <= places.keys():
            raise InputError(
                f"{table.name}: {table.place(int((codes == code).argmax()))} has a question that "
                "is not one of this plan's. Give it as `ask` wrote it, or drop that row."
            )
        answers.append(sorted(map(places.__getitem__, found)))
    return codes, answers


def estimate(plan: Plan, responses: Any, by: Any) -> pd.DataFrame:
    """Estimate the shares of a fixed plan's cells. `Plan.estimate` explains the arguments."""
    by = None if isinstance(by, list | tuple) and not by else by
    names = _names_in(by, responses)
    if not isinstance(responses, str | os.PathLike) and not names:
        check_same_order(by, responses, "groups in `by`")
        sizes = [len(part.responses) for part in plan.parts]
        numbers, _ = read_responses(responses, sizes, plan.columns)
        responses = pd.DataFrame(numbers, columns=plan.response_names)
    if by is not None and not names:
        if np.ndim(by) != 1 or not isinstance(responses, pd.DataFrame) or len(by) != len(responses):
            raise InputError("Give `by` as names of columns, or as one group for each response.")
        names = [by.name if isinstance(getattr(by, "name", None), str) else "group"]
        responses[names[0]] = pd.Series(by).array
    if taken := [name for name in names if name in (*_ESTIMATE_COLUMNS, *plan.response_names)]:
        raise InputError(f"by: the estimate has a column {taken[0]!r} itself. Rename yours.")
    collection = read_collection(plan, responses, dict.fromkeys(names, ()))
    groups, values = _groups(collection, names)
    tables = []
    for number, part in enumerate(plan.parts):
        shares = CellShares(part, plan.columns)
        totals = collection.totals(number, len(part.responses), groups, len(values))
        for group, counts in enumerate(totals):
            figures = number, shares.words, *shares.estimate(counts, ALPHA / len(plan.parts))
            columns = zip([*names, *_ESTIMATE_COLUMNS], [*values[group], *figures], strict=True)
            tables.append(pd.DataFrame(dict(columns)))
    return pd.concat(tables, ignore_index=True)


def _names_in(by: Any, responses: Any) -> list[str]:
    """Give the columns that `by` names, or none if it holds a group for each response."""
    if not (isinstance(by, list | tuple) and all(isinstance(name, str) for name in by)):
        return [by] if isinstance(by, str) else []
    columns = getattr(responses, "column_names", None) or getattr(responses, "columns", ())
    is_path = isinstance(responses, str | os.PathLike)
    are_names = is_path or len(by) != len(responses) or set(by) <= set(columns)
    return list(dict.fromkeys(by)) if are_names else []


def _groups(collection: Collection, names: Sequence[str]) -> tuple[Ints, list[tuple[Any, ...]]]:
    """Number each row's group, and give the groups' values. Those of under ten are pooled."""
    if not names:
        return np.zeros(len(collection.counts), dtype=np.intp), [()]
    table = collection.table
    if absent := [name for name in names if not table.has(name)]:
        raise InputError(f"{table.name} has no column {absent[0]!r} (named in `by`).")
    frame = pd.DataFrame({name: typed_column(table, name, codes_as_text=True) for name in names})
    codes = frame.groupby(list(names), dropna=False).ngroup().to_numpy()
    values = list(frame.take(np.unique(codes, return_index=True)[1]).itertuples(False, None))
    people = np.bincount(codes, collection.counts)
    in_pool = people < FEW_PEOPLE
    if 0 < people[in_pool].sum() < FEW_PEOPLE:  # The pool takes in the next smallest group.
        in_pool[np.where(in_pool, np.inf, people).argmin()] = True
    kept = [group for group, is_pooled in zip(values, in_pool, strict=True) if not is_pooled]
    places = np.where(in_pool, len(kept), np.cumsum(~in_pool) - 1)
    return places[codes], kept + [(OTHERS,) * len(names)] * bool(in_pool.any())


class NotPlainError(Exception):
    """The file needs the general reader, which either reads it or says what is wrong."""


def _wanted(columns: Sequence[str], names: Sequence[str]) -> list[str]:
    """Pick the named columns in any spelling, and every response, to show another plan's table."""
    return [c for c in columns if base.matches([c], names) or c.startswith("response_")]


def _csv_pieces(file: Any, name: str, names: list[str], numeric: frozenset[str]) -> Iterator[Table]:
    """Yield the rows of UTF-8 CSV that has a header, and then one row on each line.

    The cells are text, except in the `numeric` columns.
    """
    first = file.readline(BLOCK_BYTES).decode("utf-8-sig")
    separator = max(",;\t|", key=first.count)
    header, line = next(csv.reader([first], delimiter=separator)), 2
    wanted = _wanted(header, names)
    is_exact = base.matches(header, names) == len(set(names) & set(header))
    if names[0] not in header or not is_exact or len(set(map(base.loose, wanted))) < len(wanted):
        raise NotPlainError
    text = pa.dictionary(pa.int32(), pa.string())
    types = {column: pa.float64() if column in numeric else text for column in wanted}
    options = (
        pyarrow.csv.ReadOptions(column_names=header, block_size=BLOCK_BYTES // 2),
        pyarrow.csv.ParseOptions(delimiter=separator),
        pyarrow.csv.ConvertOptions(column_types=types, include_columns=wanted),
    )
    needs_study = _NEEDS_STUDY + f"|{_THOUSANDS}" * (separator != ",")
    # pyarrow parses the parts of a block side by side. Few columns mean many rows, so less is read.
    while block := file.read(min(len(header), 4) * BLOCK_BYTES) + file.readline(BLOCK_BYTES):
        if not (filled := block.rstrip(b"\r\n")):
            continue
        rows = pyarrow.csv.read_csv(pa.BufferReader(filled), *options).combine_chunks()
        breaks = np.count_nonzero(np.frombuffer(filled, np.uint8) == ord("\n"))
        words = [rows[column].chunk(0).dictionary for column in wanted if column not in numeric]
        responses = rows[names[0]].chunk(0).dictionary.to_pylist()
        if (
            len(rows) != breaks + 1  # A quote that is not closed swallows rows.
            or any(pc.any(pc.match_substring_regex(each, needs_study)).as_py() for each in words)
            or any(cell.endswith(names[0]) for cell in responses)  # The header is repeated.
            or (numeric and separator != "," and re.search(_THOUSANDS.encode(), filled))
            or ("" in responses and _EMPTY_ROW.search(filled))
        ):
            raise NotPlainError
        lines = Written(np.arange(line, line + len(rows)), "line", {})
        yield Table(rows.to_pandas(), name, untyped=True, written=lines, converted=numeric)
        line += breaks + block.count(b"\n", len(filled))


def _parquet_pieces(path: Path, keys: Mapping[str, Any], names: list[str]) -> Iterator[Table]:
    """Yield batches of a file's rows, numbered from 0, with its folders' `keys` as columns."""
    with base.parsing(path, "Parquet"), ParquetFile(path) as file:
        start, columns = 0, _wanted(file.schema_arrow.names, names)
        if not base.matches(columns, names[:1]):  # The error then lists all the columns.
            columns = file.schema_arrow.names
        # pandas' types are kept, but a saved index is read as ordinary columns.
        types = file.schema_arrow.pandas_metadata
        metadata = types and {"pandas": json.dumps(types | {"index_columns": []})}
        for batch in file.iter_batches(_BATCH_ROWS, columns=columns):
            table = pa.table(batch).replace_schema_metadata(metadata)
            for name, value in keys.items():
                table = table.append_column(name, pa.repeat(value, len(table)))
            frame = from_arrow(table).set_axis(pd.RangeIndex(start, start := start + len(table)))
            context = ReadContext(str(path), names, ReadOptions())
            yield Table(with_needed_names(frame, context), str(path))
