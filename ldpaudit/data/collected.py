"""Reading and counting the responses that a server has collected, for `estimate` and `monitor`.

A collection may have tens of millions of rows, and only counts are needed. So it is read a piece at
a time, and each piece is reduced to its distinct rows before anything is checked or typed.

The table has a column `response_N` for each part, `question` if the plan asks, and any group
columns. It should have one row for each response that was drawn, and none for a stored response
that was sent again. UTF-8 CSV with commas is read fastest, and only that and a folder of Parquet
files are read in little memory.
"""

import csv
import io
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from ldpaudit.data.columns import typed_column, value_codes
from ldpaudit.data.groups import FEW_PEOPLE, OTHERS
from ldpaudit.data.parquet_folder import ParquetFolder
from ldpaudit.data.readers import base
from ldpaudit.data.tables import Table, as_table
from ldpaudit.errors import InputError, listing
from ldpaudit.numerics import Floats, Ints
from ldpaudit.plans.plan import Plan
from ldpaudit.plans.questions import Questions
from ldpaudit.plans.shares import ALPHA, CellShares
from ldpaudit.plans.tables import numbers_in, read_responses
from ldpaudit.schema.data_settings import ReadOptions

_BLOCK_BYTES = 2**22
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
    plan: Plan, source: Any, groups: Sequence[str], reading: ReadOptions | None = None
) -> Collection:
    """Read the responses to a plan from a table, a file or a folder of Parquet files."""
    question = [plan.question_name] if plan.questions else []
    names = list(dict.fromkeys([*plan.response_names, *question, *groups]))
    is_path = isinstance(source, str | os.PathLike)
    is_large = is_path and os.path.isfile(source) and os.path.getsize(source) > _BLOCK_BYTES
    if is_large and reading in (None, ReadOptions()):
        # If anything is unusual, the general reader below either reads it or says what is wrong.
        with suppress(InputError, pa.ArrowInvalid, UnicodeError, csv.Error, OSError):
            return _counted(plan, _plain_csv_blocks(Path(source), names), groups)
    folder = ParquetFolder.at(source)
    pieces = map(folder.only, range(len(folder.parts))) if folder else [source]
    tables = (as_table(piece, "collected", names, reading, verbatim=question) for piece in pieces)
    return _counted(plan, tables, groups)


def _plain_csv_blocks(path: Path, names: Sequence[str]) -> Iterator[Table]:
    """Read UTF-8 text with commas, a header, and one row on each line, or raise `InputError`.

    Servers write such files, and pyarrow reads them twenty times as fast as the general reader.
    """
    unusual = InputError(f"{path} is not plain CSV.")
    with io.BufferedReader(pa.input_stream(path)) as file:
        header = next(csv.reader([file.readline(_BLOCK_BYTES).decode("utf-8-sig")]))
        # The names of other responses are kept too, so that another plan's table is refused.
        wanted = [name for name in header if name in names or name.startswith("response_")]
        is_exact = base.matches(header, names) == len(set(names) & set(header))
        if not (wanted and is_exact) or len(set(map(base.folded, header))) < len(header):
            raise unusual
        types = dict.fromkeys(wanted, pa.dictionary(pa.int32(), pa.string()))
        converting = pyarrow.csv.ConvertOptions(column_types=types, include_columns=wanted)
        reading = pyarrow.csv.ReadOptions(column_names=header, block_size=2 * _BLOCK_BYTES)
        while block := file.read(_BLOCK_BYTES) + file.readline(_BLOCK_BYTES):
            if block := block.strip(b"\r\n"):
                rows = pyarrow.csv.read_csv(pa.BufferReader(block), reading, None, converting)
                lines = np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")) + 1
                if len(rows) != lines:  # A quote that is not closed swallows rows.
                    raise unusual
                yield Table(rows.to_pandas(), str(path), untyped=True)


def _counted(plan: Plan, tables: Iterable[Table], groups: Sequence[str]) -> Collection:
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
        first_rows, repeats = _distinct_rows(table.frame, [*needed, *present])
        distinct = replace(table, frame=table.frame.take(first_rows))
        outcomes.append(_outcomes(plan, distinct))
        frames.append(distinct.frame[present].astype(object))
        counts.append(repeats)
    if table is None:
        raise InputError("The collected table has no rows.")
    joined = Table(pd.concat(frames, ignore_index=True), table.name, table.untyped)
    return Collection(joined, np.concatenate(outcomes), np.concatenate(counts).astype(float))


def _distinct_rows(frame: pd.DataFrame, names: Sequence[str]) -> tuple[Ints, Ints]:
    """Find the first row with each combination of these columns' values, and how many have it."""
    codes, size = np.zeros(len(frame), dtype=np.int64), 1
    for name in names:
        column = frame[name]
        values = column.cat.codes.to_numpy() if column.dtype == "category" else value_codes(column)
        width = int(values.max()) + 2  # A missing category has the code -1.
        codes, size = codes * width + values + 1, size * width
        if size > len(frame):
            codes, size = pd.factorize(codes)[0], len(frame)
    counts, first = np.bincount(codes), np.full(size, len(frame))
    np.minimum.at(first, codes, np.arange(len(frame)))
    first_rows = np.sort(first[first < len(frame)])
    return first_rows, counts[codes[first_rows]]


def _outcomes(plan: Plan, table: Table) -> Ints:
    """Check each row's responses, and give them as `Collection.outcomes` has them."""
    numbers = np.column_stack([numbers_in(table.frame[name]) for name in plan.response_names])
    sizes: Any = [len(part.responses) for part in plan.parts]
    if plan.questions:
        asked, answers = _answers(plan.questions, table, plan.question_name)
        sizes = np.array(list(map(len, answers)))[asked, None]
    sizes = np.broadcast_to(sizes, numbers.shape)
    if (wrong := ~((numbers >= 0) & (numbers < sizes) & (numbers == np.floor(numbers)))).any():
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
    is_named = isinstance(by, str) or (isinstance(by, list | tuple) and _are_names(by, responses))
    names = [] if by is None else [by] if isinstance(by, str) else list(by) if is_named else []
    if not isinstance(responses, str | os.PathLike) and not names:
        sizes = [len(part.responses) for part in plan.parts]
        numbers, index = read_responses(responses, sizes, plan.columns)
        responses = pd.DataFrame(numbers, index, plan.response_names)
    if by is not None and not is_named:
        if np.ndim(by) != 1 or not isinstance(responses, pd.DataFrame) or len(by) != len(responses):
            raise InputError("Give `by` as names of columns, or as one group for each response.")
        names = [by.name if isinstance(getattr(by, "name", None), str) else "group"]
        is_labelled = isinstance(by, pd.Series) and set(by.index) == set(responses.index)
        responses[names[0]] = by if is_labelled else list(by)
    if taken := [name for name in names if name in (*_ESTIMATE_COLUMNS, *plan.response_names)]:
        raise InputError(f"by: the estimate has a column {taken[0]!r} itself. Rename yours.")
    collection = read_collection(plan, responses, names)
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


def _are_names(by: Sequence[Any], responses: Any) -> bool:
    """Whether a list names columns of the responses, and is not a group for each of them."""
    if isinstance(responses, str | os.PathLike):
        return True
    columns = getattr(responses, "column_names", None) or getattr(responses, "columns", ())
    is_text = all(isinstance(name, str) for name in by)
    return is_text and (len(by) != len(responses) or set(by) <= set(columns))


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
