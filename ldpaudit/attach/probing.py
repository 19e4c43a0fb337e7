"""Asking a model how it answers a few rows when a column is given other values.

Showing from a model's trees or weights that it ignores an input.

Inputs that say nothing: those that are blank, and those that the model never responds to.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype, is_numeric_dtype

from ldpaudit.attach.subject import Subject
from ldpaudit.data.columns import meaning
from ldpaudit.data.rows import with_values
from ldpaudit.errors import InputError
from ldpaudit.mechanisms import Numeric
from ldpaudit.models import Model
from ldpaudit.models.structure import (
    LinearHead,
    Member,
    Network,
    TreeEnsemble,
    Unreadable,
    apply,
    call_user_model,
    dense,
)
from ldpaudit.numerics import Array, Bools, Floats, Ints
from ldpaudit.schema.findings import Finding, FindingKind, accuracy_advice


def ignored_inputs(
    model: Model, rows: pd.DataFrame, changed: Mapping[str, Callable[[], pd.DataFrame]]
) -> set[str]:
    """The inputs that reach no split and no weight. None do if the model cannot be read.

    For each input to try, `changed` gives the `rows` with other values in it.
    """
    if not changed:
        return set()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The model's own `predict` has given them already.
        try:
            members, before = model.structure(rows).members, model.inputs(rows)
        except Unreadable:
            return set()
        return {
            name
            for name, change in changed.items()
            if all(_ignores(member, before, model.inputs(change())) for member in members)
        }


def _ignores(member: Member, before: Any, after: Any) -> bool:
    try:
        prepared = [apply(member.steps, rows.copy()) for rows in (before, after)]
        used_before, used_after = map(partial(_used_features, member), prepared)
        if not np.array_equal(used_before, used_after, equal_nan=True):
            return False
        # Values that an encoder does not know leave its features constant too. So either no used
        # feature is constant, or the change must be seen to arrive in the unused ones.
        filled = np.nan_to_num(used_before, nan=-np.inf)
        if (filled != filled[0]).any(axis=0).all():
            return True
        numbers_before, numbers_after = map(_numbers, prepared)
        return not np.array_equal(numbers_before, numbers_after, equal_nan=True)
    except Unreadable:
        return False


def _used_features(member: Member, prepared: Any) -> Floats:
    """The prepared features that some tree splits on, or that have a weight other than 0."""
    scorer = member.scorer
    if isinstance(scorer, TreeEnsemble):
        split = np.unique(scorer.nodes.feature[scorer.nodes.feature >= 0])
        return np.asarray(call_user_model(scorer.encode, prepared, split), dtype=float)
    assert isinstance(scorer, LinearHead | Network)
    weights = scorer.layers[0].weights.T if isinstance(scorer, Network) else scorer.weights
    return dense(prepared, np.flatnonzero(weights.any(axis=0)))


def _numbers(prepared: Any) -> Floats:
    is_frame = isinstance(prepared, pd.DataFrame)
    return dense(prepared.select_dtypes(["number", "bool"]) if is_frame else prepared)


UNKNOWN_WORD = "no such category"
"""A model that looks text up answers every value that it does not know as it answers this one."""
_ROWS_PER_CALL = 1024
_FEW_ROWS = 64
_ROWS_FOR_LABELS = 16

Changed = Callable[[Ints, Mapping[str, Bools]], pd.DataFrame]
"""Gives some rows of a sample, with new values in each named input where its mask is set."""


def some_rows(count: int, most: int) -> Ints:
    """Spread over the table, which may be sorted, and the same at every seed."""
    return np.random.default_rng(0).choice(count, min(count, most), replace=False)


def ask(model: Model, frame: pd.DataFrame) -> Array | InputError:
    """A line of scores for each row. To a trial, a refusal is an answer too."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return model.scores(frame.reset_index(drop=True).copy()).reshape(len(frame), -1)
        except InputError as error:
            return error


def _same(first: Array, second: Array) -> Bools:
    if first.dtype.kind == second.dtype.kind == "f":
        # A row's last digits may depend on its place in the batch.
        tolerance = 1e-11 if first.dtype.itemsize > 4 else 1e-6
        return np.isclose(first, second, rtol=tolerance, atol=tolerance, equal_nan=True)
    if first.dtype.kind in "biuf" and second.dtype.kind in "biuf":
        return np.equal(first, second)
    keys = ([None if pd.isna(v) else meaning(v) for v in own.ravel()] for own in (first, second))
    return np.reshape([one == other for one, other in zip(*keys, strict=True)], first.shape)


def alike(first: Array, second: Array) -> bool:
    return first.shape == second.shape and bool(_same(first, second).all())


def _moved_rows(before: Array | InputError, after: Array | InputError) -> Ints | None:
    if isinstance(before, InputError) or isinstance(after, InputError):
        return None
    is_comparable = before.shape == after.shape
    return np.flatnonzero(~_same(before, after).all(axis=1)) if is_comparable else None


def responding(
    model: Model, names: Sequence[str], size: int, changed: Changed
) -> tuple[set[str], bool]:
    """The inputs whose change alone moves the model's answer, in a sample of `size` rows, and
    whether that is all of them: the search stops if the model refuses a change.

    A call for each input would make the cost quadratic, as a call's own cost grows with the inputs.
    So all are changed at once. If no row moves, none of them matters. Otherwise some rows that
    moved are changed one input at a time, and the search goes on without the inputs that moved one.
    """

    def answers(rows: Ints, counts: Ints) -> Array | InputError:
        """Each row has the first `counts` of the inputs that are left changed."""
        masks = {name: counts > place for place, name in enumerate(left)}
        return ask(model, changed(rows, dict.fromkeys(names, np.zeros(len(rows), bool)) | masks))

    left, sample, found = list(names), np.arange(size), set[str]()
    if not left:
        return found, True
    unchanged, rng = answers(sample, np.zeros(size, int)), np.random.default_rng(0)
    while left:
        if (moved := _moved_rows(unchanged, answers(sample, np.full(size, len(left))))) is None:
            return found, False
        if not moved.size:
            break
        if len(left) == 1:
            return found | set(left), True
        # Each row comes once for each count of changed inputs, and its neighbours differ in one.
        # Scores show every input that matters in one row, and labels show few.
        at_least = 1 if np.asarray(unchanged).dtype.kind == "f" else _ROWS_FOR_LABELS
        rows = rng.permutation(moved)[: max(at_least, _ROWS_PER_CALL // len(left))]
        counts = np.tile(np.arange(len(left) + 1), len(rows))
        if isinstance(traced := answers(rows.repeat(len(left) + 1), counts), InputError):
            return found, False
        moved = _moved_rows(traced[counts < len(left)], traced[counts > 0])
        if moved is None or not moved.size:
            return found, False
        found.update(left[step] for step in moved % len(left))
        left = [name for name in left if name not in found]
    return found, True


def replacing(sample: pd.DataFrame, new: Mapping[str, pd.Series]) -> Changed:
    """`new` has a value for each row of the sample."""
    both = {name: pd.concat([sample[name], values]).array for name, values in new.items()}

    def changed(rows: Ints, masks: Mapping[str, Bools]) -> pd.DataFrame:
        columns = {}
        for name, mask in masks.items():
            if mask.any():  # With its dtype, or pandas would infer another for text.
                values = both[name].take(rows + len(sample) * mask)
                columns[name] = pd.Series(values, dtype=sample[name].dtype)
        return with_values(sample, rows, columns)

    return changed


@dataclass(frozen=True)
class Probe:
    model: Model
    rows: pd.DataFrame
    """Rows that the model takes."""

    def answers(self, name: str, values: pd.Series, *, among: int = 0) -> Array | None:
        """Scores by value, row and class; None if one is refused.

        Calls with the same number of values, or the same `among`, are on the same rows.
        """
        count = min(len(self.rows), max(1, _ROWS_PER_CALL // (among or len(values))))
        frame = self.rows.take(np.tile(np.arange(count), len(values))).reset_index(drop=True)
        frame[name] = values.repeat(count).reset_index(drop=True)
        found = ask(self.model, frame)
        return None if isinstance(found, InputError) else found.reshape(len(values), count, -1)

    def is_repeatable(self) -> bool:
        """Whether rows that come twice in a call get the same answers. A refusal shows nothing."""
        rows = self.rows.head(_FEW_ROWS)
        found = ask(self.model, pd.concat([rows, rows]))
        return isinstance(found, InputError) or alike(*np.split(found, 2))

    def moving(self, names: Sequence[str]) -> set[str]:
        """The columns that are seen to matter when the rows swap them."""
        others = np.roll(np.arange(len(self.rows)), 1)
        changed = replacing(self.rows, {name: self.rows[name].take(others) for name in names})
        return responding(self.model, names, len(self.rows), changed)[0]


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
