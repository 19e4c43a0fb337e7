"""What `ldpaudit export` writes for the server: the data of `server.py`, and `decode.sql`.

Both hold the values that `Plan.decode` or `Plan.ask` gives the model, looked up here in advance, so
the generated code has no typing rules that could differ from the library's. Names and categories
appear only as JSON, quoted SQL identifiers and SQL literals, and never in a comment.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ldpaudit.data.columns import plain, position_of
from ldpaudit.errors import InputError
from ldpaudit.plans.plan import ModelInputs, Plan
from ldpaudit.plans.questions import LEAST_SHARE

_SQL_OPENING = """\
-- A server written by ldpaudit export, for {about}.
-- Each table has a row for each response of one part. Join it to your responses on response_N.
-- Decoded values are inputs for the model, and no facts about the person.
-- This is standard SQL. In MySQL, first set sql_mode to ANSI_QUOTES,NO_BACKSLASH_ESCAPES.
"""


def _records(columns: Mapping[str, pd.Series]) -> list[dict[str, Any]]:
    """Turn columns into a record of plain values for each row, with None for a missing one."""
    lists = ([None if pd.isna(v) else plain(v) for v in each.tolist()] for each in columns.values())
    return [dict(zip(columns, row, strict=True)) for row in zip(*lists, strict=True)]


def _decoded(plan: Plan) -> Iterator[list[dict[str, Any]]]:
    """For each part, yield the model's inputs under each of its responses."""
    for number, part in enumerate(plan.parts):
        responses = np.zeros((len(part.responses), len(plan.parts)), dtype=int)
        responses[:, number] = range(len(responses))
        decoded = plan.decode(responses)
        names = [n for name in part.columns for n in plan.columns[name].indicators or [name]]
        yield _records({name: decoded[name] for name in names})


def server_data(plan: Plan) -> dict[str, Any]:
    """The JSON that `server.py` holds."""
    if (questions := plan.questions) is None:
        columns = list(plan.decode([[0] * len(plan.parts)]))
        return {"columns": columns, "parts": list(_decoded(plan))}
    made_for, threshold = plan.provenance.model_extra or {}, None
    if "threshold" in made_for:
        if (positive := position_of(made_for.get("positive"), questions.classes)) < 0:
            raise InputError("The plan's threshold is for no class. Give it as it was written.")
        threshold = made_for["threshold"], positive
    return questions.model_dump(include={"classes", "class_weights", "cut"}) | {
        "features": (plan.provenance.inputs or ModelInputs()).features,
        "private": list(plan.columns),
        "cells": _records(plan.cell_inputs()),
        "shares": [max(share, LEAST_SHARE) for share in questions.shares],
        "letters": questions.letters,
        "threshold": threshold,
    }


def decode_sql(plan: Plan, about: str) -> str:
    """The statements that make a look-up table for each part of a fixed plan.

    A table's name has the plan's hash in it, so that loading a new plan leaves the old one's.
    """
    statements = [_SQL_OPENING.format(about=about)]
    for number, records in enumerate(_decoded(plan)):
        table = f"plan_{plan.hash[:8]}_part_{number}"
        columns = [list(range(len(records))), *zip(*(r.values() for r in records), strict=True)]
        kinds, literals = zip(*map(_sql_column, columns), strict=True)
        names = _identifiers([plan.response_names[number], *records[0]])
        declared = [f"{name} {kind}" for name, kind in zip(names, kinds, strict=True)]
        rows = ",\n".join(f"  ({', '.join(row)})" for row in zip(*literals, strict=True))
        statements += [
            f"DROP TABLE IF EXISTS {table};",
            f"CREATE TABLE {table} ({', '.join(declared)}, PRIMARY KEY ({names[0]}));",
            f"INSERT INTO {table} VALUES\n{rows};\n",
        ]
    if "\0" in (text := "\n".join(statements)):
        raise InputError("SQL cannot hold the NUL character in a name or category. Remove it.")
    return text


def _identifiers(names: Sequence[str]) -> list[str]:
    """Quote column names. SQL ignores their letter case, so one that is taken gets a `_`."""
    used: dict[str, str] = {"": ""}
    for name in names:
        while name.lower() in used:
            name += "_"
        used[name.lower()] = name
    return ['"' + name.replace('"', '""') + '"' for name in used.values() if name]


def _sql_column(values: Sequence[Any]) -> tuple[str, list[str]]:
    """Choose the SQL type that holds all the values, and write each as a literal."""
    present = [value for value in values if value is not None]
    kinds = set(map(type, present))
    if kinds == {bool}:
        kind, texts = "BOOLEAN", [json.dumps(value).upper() for value in values]
    elif kinds == {int} and max(map(abs, present)) < 2**63:
        kind, texts = "BIGINT", list(map(str, values))
    elif kinds <= {int, float}:  # With an exponent, it is not first read as a decimal.
        kind = "DOUBLE PRECISION"
        texts = [np.format_float_scientific(value or 0.0, trim="0") for value in values]
    else:
        kind, texts = "TEXT", ["'" + str(value).replace("'", "''") + "'" for value in values]
    return kind, ["NULL" if v is None else text for v, text in zip(values, texts, strict=True)]
