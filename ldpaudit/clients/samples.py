"""Reading `samples.csv`: records, and what a client answered to each."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ldpaudit.arrays import Array, Floats, Ints
from ldpaudit.data.readers.numbers import MISSING
from ldpaudit.data.tables import Table, as_table
from ldpaudit.data.values import value_codes
from ldpaudit.errors import InputError, Problems
from ldpaudit.mechanisms.plans.columns import Column, read_number, try_read
from ldpaudit.mechanisms.plans.plan import Plan
from ldpaudit.mechanisms.plans.responses import response_columns
from ldpaudit.schema.data_settings import ReadOptions

_INFINITE = re.compile(r"\s*[-+]?inf(inity)?\s*", re.IGNORECASE)


@dataclass(frozen=True)
class Samples:
    inputs: Mapping[str, Ints]
    """By column and row, a position in `written`."""
    written: Mapping[str, Sequence[Any]]
    """Each column's distinct values."""
    responses: Floats
    """By row and part. They may be numbers that the plan never sends."""
    notes: Sequence[str] = ()

    def values(self, name: str, column: Column) -> Array:
        """What is left of the values that a client refuses are a file's words for missing."""
        return try_read(list(self.written[name]), column.categories)[0][self.inputs[name]]

    def shown(self, row: int, names: Sequence[str]) -> str:
        return ", ".join(f"{n} = {self.written[n][self.inputs[n][row]]!r}" for n in names)


def response_names(plan: Plan) -> list[str]:
    return response_columns(len(plan.parts), plan.columns)


def read_samples(plan: Plan, source: object, reading: ReadOptions | None = None) -> Samples:
    answers = response_names(plan)
    worded = [n for n, c in plan.columns.items() if str in map(type, c.categories or ())]
    table = as_table(source, "samples", [*answers, *plan.columns], reading, verbatim=worded)
    problems = Problems()
    for name in [*plan.columns, *answers]:
        with problems.collect():
            table.require(name, "the client's answer" if name in answers else "the plan reads it")
    if table.has(extra := f"response_{len(answers)}") and extra not in plan.columns:
        problems.add(
            f"{table.name} has the column {extra!r}, but the plan has {len(answers)} part(s), "
            "numbered from 0. Give the plan that this client runs."
        )
    problems.raise_if_any()
    responses = np.column_stack([_responses(table, name) for name in answers])
    inputs, written, notes = {}, {}, list(table.guesses)
    kept = np.ones(len(responses), dtype=bool)
    for name, column in plan.columns.items():
        inputs[name], written[name] = _inputs(table, name, name in worded)
        _check_readable(table, name, column, inputs[name], written[name])
        if column.range is not None:
            unclear = [isinstance(v, str) and bool(_INFINITE.fullmatch(v)) for v in written[name]]
            kept &= ~np.array(unclear)[inputs[name]]
    if not kept.all():
        notes.append(
            f"{(~kept).sum():,} row(s) with inf are left out: the file does not show whether the "
            "client got a number or text."
        )
    return Samples({n: codes[kept] for n, codes in inputs.items()}, written, responses[kept], notes)


def _check_readable(
    table: Table, name: str, column: Column, codes: Ints, cells: Sequence[Any]
) -> None:
    """A client answers no value that it cannot read, so an answered NA stood for a missing one."""
    refused = try_read(list(cells), column.categories)[1]
    for at in np.flatnonzero(refused).tolist():
        refused[at] = not (isinstance(cells[at], str) and re.match(MISSING, cells[at].strip()))
    if (rows := np.flatnonzero(refused[codes])).size:
        wanted = "one of its categories" if column.categories else "a plain number"
        raise InputError(
            f"{table.name}: {table.place(rows[0])} has a value for {name!r} that is not {wanted}, "
            f"as {len(rows):,} row(s) do in all. A client refuses such a value, so write what it "
            "really got. If it comes from an earlier release's inputs.csv, run ldpaudit export "
            "again, and draw the samples anew with the new client and inputs.csv."
        )


def _distinct(cells: pd.Series) -> tuple[Ints, Ints]:
    """Each row's number among the distinct cells, and the first row of each."""
    codes = value_codes(cells)
    return codes, np.flatnonzero(~pd.Series(codes).duplicated())


def _inputs(table: Table, name: str, worded: bool) -> tuple[Ints, list[Any]]:
    """As the client got them, so untrimmed, but without the marks that a spreadsheet gave them."""
    typed = table.as_typed(name)
    codes, rows = _distinct(typed)
    cells = typed.iloc[rows].tolist()
    if table.untyped and not worded:
        tidied = table.frame[name].iloc[rows]
        cells = [c if c.strip() == tidy else tidy for c, tidy in zip(cells, tidied, strict=True)]
    return codes, cells


def _responses(table: Table, name: str) -> Floats:
    cells = table.frame[name]
    codes, rows = _distinct(cells)
    numbers = np.array([read_number(cell) for cell in cells.iloc[rows]])[codes]
    if (wrong := np.flatnonzero(np.isnan(numbers))).size:
        raise InputError(
            f"{table.name}: {table.place(wrong[0])} has {cells.iloc[wrong[:1]].tolist()[0]!r} for "
            f"{name}, and {len(wrong):,} row(s) in all have no number there. A client answers "
            "every record, one with missing values too: give the number that it sent."
        )
    return numbers
