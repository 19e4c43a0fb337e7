"""Inputs that say nothing: those that are blank, and those that the model never responds to."""

from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype

from ldpaudit.arrays import Array, Bools, Ints
from ldpaudit.errors import InputError
from ldpaudit.mechanisms import Numeric
from ldpaudit.schema.findings import Finding, FindingKind
from ldpaudit.subject.core import Subject
from ldpaudit.subject.probe import UNKNOWN_WORD, Changed, replacing, responding

_TRIES = (32, 4096)
_MOST_VALUES = 4_000_000

NO_EFFECT = FindingKind(
    "input_without_effect",
    "The model's output never moved when a text input or a private column was changed",
    lambda private, **_: "serious" if private else "warning",
    lambda column, private: (
        f"The model's output never moved when {column} was changed in a sample of rows. Either it "
        "hardly uses that input, or it was trained on other values than it gets here"
        + (", and then noise on it only seems to cost nothing. " if private else ". ")
        + "Set `expected_accuracy` to rule out the second."
    ),
)
BLANK = FindingKind(
    "blank_input",
    "An input is blank throughout a table, or throughout a file of a folder",
    lambda rows, table_rows, **_: "serious" if rows == table_rows else "warning",
    lambda column, table, rows, table_rows: (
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


def blank_inputs(subject: Subject) -> Iterator[Finding]:
    for role, rows in (("test", subject.test), ("training", subject.train)):
        if rows is None:
            continue
        blank = rows.features.columns[rows.features.head(1).isna().all()]
        blank = {name for name in blank if rows.features[name].isna().all()}
        for name, columns in subject.layout.gather(rows.features.columns if blank else []).items():
            if blank.issuperset(columns):
                yield BLANK(column=name, table=role, rows=len(rows), table_rows=len(rows))


def refuse_blank_private(findings: Iterable[Finding], private: Iterable[str]) -> None:
    """A missing value is not randomised, so such a column would pass any gate."""
    blank = [f.fields for f in findings if f.code == BLANK.code and f.severity == "serious"]
    if problems := [
        f"The private column {own['column']!r} is blank throughout the {own['table']} table, so "
        "there is nothing to randomise. Fill it in; if it holds formulas, have the workbook "
        "calculate them, and save it again."
        for own in blank
        if own["column"] in private
    ]:
        raise InputError(*problems)


def inputs_without_effect(subject: Subject, dropped: set[str]) -> Iterator[Finding]:
    """The `dropped` inputs are known to have none."""
    features, columns = subject.test.features, subject.layout.gather(subject.domains)
    private = [name for name in columns if not dropped.issuperset(columns[name])]
    yield from (NO_EFFECT(column=name, private=True) for name in _idle(subject, private, _noisy))
    unprotected = set(subject.unprotected) - dropped
    texts = [
        name
        for name in ([] if subject.layout else features.select_dtypes(exclude=["number", "bool"]))
        if name in unprotected and infer_dtype(features[name]) in ("string", "categorical")
    ]
    yield from (NO_EFFECT(column=name, private=False) for name in _idle(subject, texts, _swapped))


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
