"""Inputs that say nothing: those that are blank, and those that the model never responds to."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype, is_numeric_dtype

from ldpaudit.arrays import Array, Bools, Ints
from ldpaudit.data.rows import with_values
from ldpaudit.errors import InputError
from ldpaudit.mechanisms import Numeric
from ldpaudit.schema.findings import Finding, FindingKind, accuracy_advice
from ldpaudit.subject.core import Subject
from ldpaudit.subject.ignored import ignored_inputs
from ldpaudit.subject.probe import UNKNOWN_WORD, Changed, replacing, responding, some_rows

_TRIES = (32, 4096)
_MOST_VALUES = 4_000_000
_ROWS_FOR_PROOF = 1024

NO_EFFECT = FindingKind(
    "input_without_effect",
    "The model's output never moved when a text input or a private column was changed. It is "
    "serious for a private column, unless `expected_accuracy` confirms the reading",
    lambda private, confirmed, **_: "serious" if private and not confirmed else "warning",
    lambda column, private, confirmed: (
        f"The model's output never moved when {column} was changed in a sample of rows. "
        + (
            "Either it hardly uses that input, or it was trained on other values than it gets here"
            + (", and then noise on it only seems to cost nothing. " if private else ". ")
        )
        * (not confirmed)
        + accuracy_advice(confirmed)
    ),
)
BLANK = FindingKind(
    "blank_input",
    "An input is blank throughout a file of a folder, or throughout a table. The second is "
    "serious, unless the model provably ignores the input",
    lambda rows, table_rows, ignored, **_: (
        "serious" if rows == table_rows and not ignored else "warning"
    ),
    lambda column, table, rows, table_rows, **_: (
        f"The input {column} is blank throughout "
        + (
            f"the {table} table"
            if rows == table_rows
            else f"files with {rows:,} of the {table} rows"
        )
        + ", so the figures are those of a model without it. If it holds formulas, have the "
        "workbook calculate them, and save it again."
    ),
    counts=("rows", "table_rows"),
)

Change = Callable[[Subject, list[str], Ints, np.random.Generator], Changed]


def blank_inputs(subject: Subject, dropped: set[str]) -> Iterator[Finding]:
    for role, rows in (("test", subject.test), ("training", subject.train)):
        if rows is None:
            continue
        blank = rows.features.columns[rows.features.head(1).isna().all()]
        blank = {name for name in blank if rows.features[name].isna().all()}
        for name, columns in subject.layout.gather(rows.features.columns if blank else []).items():
            if blank.issuperset(columns):
                ignored = dropped.issuperset(columns) or _ignores_numbers_in(subject, columns)
                counts = {"rows": len(rows), "table_rows": len(rows)}
                yield BLANK(column=name, table=role, ignored=ignored, **counts)


def _rows_for_proof(subject: Subject) -> Ints:
    most = max(_TRIES[0], _MOST_VALUES // subject.test.features.shape[1])
    return np.resize(some_rows(len(subject.test), _ROWS_FOR_PROOF), min(most, _ROWS_FOR_PROOF))


def _ignores_numbers_in(subject: Subject, columns: list[str]) -> bool:
    """Whether the model provably ignores whatever numbers these columns might hold."""
    features, sample = subject.test.features, _rows_for_proof(subject)
    if not all(is_numeric_dtype(features[name]) for name in columns):
        return False
    numbers = dict.fromkeys(columns, np.arange(len(sample), dtype=float))
    filled = {columns[0]: partial(with_values, features, sample, numbers)}
    return bool(ignored_inputs(subject.model, subject.test.inputs(sample, {}), filled))


def refuse_blank_private(findings: Iterable[Finding], private: Iterable[str]) -> None:
    """A missing value is not randomised, so such a column would pass any gate."""
    blank = [f.fields for f in findings if f.code == BLANK.code]
    if problems := [
        f"The private column {own['column']!r} is blank throughout the {own['table']} table, so "
        "there is nothing to randomise. Fill it in; if it holds formulas, have the workbook "
        "calculate them, and save it again."
        for own in blank
        if own["column"] in private and own["rows"] == own["table_rows"]
    ]:
        raise InputError(*problems)


def idle_private_columns(subject: Subject, dropped: set[str]) -> tuple[list[str], set[str]]:
    """The private columns that never move the output: the names of those for which that is
    unexplained, and the columns and elements that the model provably ignores."""
    columns = subject.layout.gather(subject.domains)
    private = [name for name in columns if not dropped.issuperset(columns[name])]
    if not (idle := _idle(subject, private, _noisy)):
        return [], set()
    sample = _rows_for_proof(subject)
    changed = _noisy(subject, idle, sample, np.random.default_rng(0))
    rows, everywhere = np.arange(len(sample)), np.ones(len(sample), dtype=bool)
    changes = {name: partial(changed, rows, {name: everywhere}) for name in idle}
    ignored = ignored_inputs(subject.model, subject.test.inputs(sample, {}), changes)
    unexplained = [name for name in idle if name not in ignored]
    return unexplained, {column for name in ignored for column in columns[name]}


def idle_text_inputs(subject: Subject, dropped: set[str]) -> list[str]:
    """The text inputs that are not private and never move the output, apart from the `dropped`."""
    features = subject.test.features
    known = subject.model.input_values
    unprotected = set(subject.unprotected) - dropped - set(known.responsive if known else ())
    texts = [
        name
        for name in ([] if subject.layout else features.select_dtypes(exclude=["number", "bool"]))
        if name in unprotected and infer_dtype(features[name]) in ("string", "categorical")
    ]
    return _idle(subject, texts, _swapped)


def _idle(subject: Subject, names: list[str], change: Change) -> list[str]:
    """The inputs that never move the output. A model that refuses a value has looked at it."""
    rng, test = np.random.default_rng(0), subject.test
    for size in _TRIES:
        if not names:
            break
        size = min(size, max(_TRIES[0], _MOST_VALUES // test.features.shape[1]))
        changed = change(subject, names, rng.integers(len(test), size=size), rng)
        groups, used = [names], set[str]()
        while groups:
            found, is_complete = responding(subject.model, group := groups.pop(), size, changed)
            used |= found
            rest = [] if is_complete else [name for name in group if name not in found]
            if len(group) == 1:
                used.update(rest)
            elif rest:  # Halving finds the inputs whose values were refused.
                groups += [rest[: len(rest) // 2], rest[len(rest) // 2 :]]
        names = [name for name in names if name not in used]
    return names


def _noisy(subject: Subject, names: list[str], sample: Ints, rng: np.random.Generator) -> Changed:
    columns, new = subject.layout.gather(subject.domains), dict[str, Array]()
    for name in names:
        domain, shape = subject.domains[columns[name][0]], (len(columns[name]), len(sample))
        values: Array
        if isinstance(domain, Numeric):
            values = domain.from_unit(np.clip(rng.uniform(-0.1, 1.1, shape), 0, 1))
        else:
            values = rng.integers(len(domain.categories), size=shape)
        new.update(zip(columns[name], values, strict=True))

    def changed(rows: Ints, masks: Mapping[str, Bools]) -> pd.DataFrame:
        private, test_rows = subject.test.private, sample[rows]
        replaced = {
            column: np.where(mask, new[column][rows], private[column].values[test_rows])
            for name, mask in masks.items()
            for column in columns[name]
        }
        return subject.test.inputs(test_rows, replaced)

    return changed


def _swapped(subject: Subject, names: list[str], sample: Ints, rng: np.random.Generator) -> Changed:
    frame, new = subject.test.inputs(sample, {}), {}
    for name in names:
        column = subject.test.features[name]
        if isinstance(column.dtype, pd.CategoricalDtype):
            values = pd.Series(column.cat.categories, dtype=column.dtype)
        else:
            values = column.drop_duplicates()
            if len(values) == 1:
                values = pd.Series([UNKNOWN_WORD], dtype=column.dtype)
        values = values if len(values) else frame[name]
        new[name] = values.take(rng.integers(len(values), size=len(sample)))
    return replacing(frame, new)
