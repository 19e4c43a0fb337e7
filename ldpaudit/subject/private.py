"""Reading the private columns of each table. An array is read whole, under its one domain."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from ldpaudit.data.columns import Vocabulary
from ldpaudit.data.private import PrivateValues, infer_domain, read_private
from ldpaudit.data.rows import with_values
from ldpaudit.data.tables import Table
from ldpaudit.errors import Problems
from ldpaudit.mechanisms import Domain, Numeric


def private_columns(
    tables: Sequence[Table],
    frames: Sequence[pd.DataFrame],
    private: Mapping[str, Domain | None],
    vocabularies: Mapping[str, Vocabulary],
    problems: Problems,
) -> list[dict[str, PrivateValues]]:
    found: list[dict[str, PrivateValues]] = [{} for _ in tables]
    for name, domain in private.items():
        columns = tables[0].layout.columns([name])
        if columns[0] not in frames[0]:
            continue
        cells = [_in_a_line(frame, columns) for frame in frames]
        with problems.collect():
            domain = domain or infer_domain(name, pd.concat(cells))
            for table, line, own in zip(tables, cells, found, strict=True):
                with problems.collect():
                    whole = read_private(
                        name,
                        line,
                        domain,
                        vocabularies.get(columns[0]),
                        table.name,
                        unit="rows" if len(columns) == 1 else "values",
                    )
                    parts = whole.values.reshape(len(columns), -1)
                    for column, values in zip(columns, parts, strict=True):
                        own[column] = replace(whole, values=values)
    return found


def _in_a_line(frame: pd.DataFrame, columns: list[str]) -> pd.Series:
    if len(columns) == 1:
        return frame[columns[0]]
    return pd.Series(frame[columns].to_numpy().ravel(order="F"), copy=False)


def typed_as_noisy(frame: pd.DataFrame, private: Mapping[str, PrivateValues]) -> pd.DataFrame:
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
