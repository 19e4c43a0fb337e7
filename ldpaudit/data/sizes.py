"""How many groups and categories an audit takes, and what too many usually means."""

import pandas as pd

from ldpaudit.errors import InputError

FEW_PEOPLE = 10
"""No output describes fewer people than this, since that would describe individuals."""
MOST_GROUPS = 10_000

# Fewer values than this may be a real list, such as of countries, even in a short table.
LONGEST_USUAL_LIST = 250


def is_identifier(column: pd.Series) -> bool:
    """Whether nearly every row has its own value, or very many share theirs with one at most."""
    rows, values = int(column.count()), column.nunique()
    return values >= max(30, 0.9 * rows) or values >= max(LONGEST_USUAL_LIST, rows / 2)


def refuse_identifier(column: pd.Series, name: str, role: str, remedy: str) -> None:
    if is_identifier(column):
        raise InputError(
            f"The column {name!r} ({role}) has {column.nunique():,} different values in "
            f"{len(column):,} rows, so it looks like an identifier or a measurement. {remedy}"
        )
