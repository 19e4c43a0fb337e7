"""Finds out which inputs a model responds to, by changing them in a sample of rows.

An input that never moves the output may be unused, or the model may be getting it in a form that it
does not know. In the second case, noise on that input would only seem to cost nothing, so the audit
reports it. The exception is an input that the model's trees or weights prove to be unused.

`InputProbe` and `responsive_inputs` also serve `input_values`, which looks for the right form.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype, is_numeric_dtype

from ldpaudit.attach.subject import Subject
from ldpaudit.data.columns import meaning
from ldpaudit.data.rows import with_values
from ldpaudit.domains import Numeric
from ldpaudit.errors import InputError
from ldpaudit.models import Model, structure
from ldpaudit.models.structure import LinearHead
from ldpaudit.numerics import Array, Bools, Floats, Ints
from ldpaudit.schema.findings import Finding, FindingKind, accuracy_advice

UNKNOWN_WORD = "no such category"
"""A model that looks text up answers every value that it does not know as it answers this one."""
_ROWS_PER_CALL = 1024
_FEW_ROWS = 64
_ROWS_FOR_LABELS = 16
_ROWS_FOR_FIRST_TRACE = 512
_CLEAR_MOVE = 0.01
"""A change in a score that is far beyond any rounding error."""

Changed = Callable[[Ints, Mapping[str, Bools]], pd.DataFrame]
"""Builds some rows of a sample, with new values in each named input where its mask is set."""


def sample_rows(count: int, most: int) -> Ints:
    """Pick rows from all over a table, which may be sorted. They do not depend on the seed."""
    return np.random.default_rng(0).choice(count, min(count, most), replace=False)


def try_scores(model: Model, frame: pd.DataFrame) -> Array | InputError:
    """Return the model's scores, one line per row, or the error with which it refuses the rows."""
    with warnings.catch_warnings(action="ignore"):
        try:
            return model.raw_output(frame.reset_index(drop=True).copy()).reshape(len(frame), -1)
        except InputError as error:
            return error


def _same(first: Array, second: Array, tolerance: float | None = None) -> Bools:
    """Compare two answers cell by cell: scores up to rounding, and labels by their meaning."""
    if first.dtype.kind == second.dtype.kind == "f":
        # A row's last digits may depend on its place in the batch.
        tolerance = tolerance or (1e-11 if first.dtype.itemsize > 4 else 1e-6)
        return np.isclose(first, second, rtol=tolerance, atol=tolerance, equal_nan=True)
    if first.dtype.kind in "biuf" and second.dtype.kind in "biuf":
        return np.equal(first, second)
    keys = ([None if pd.isna(v) else meaning(v) for v in side.ravel()] for side in (first, second))
    return np.reshape([one == other for one, other in zip(*keys, strict=True)], first.shape)


def alike(first: Array, second: Array) -> bool:
    """Say whether two answers are the same throughout."""
    return first.shape == second.shape and bool(_same(first, second).all())


def responsive_inputs(
    model: Model, names: Sequence[str], size: int, changed: Changed
) -> tuple[set[str], bool]:
    """Find the inputs whose change moves the model's output, in a sample of `size` rows.

    Also returns whether the search was complete. It stops early if the model refuses a change.

    One call per input would make the cost quadratic, as a call's cost grows with the inputs too.
    Instead, a *trace* repeats each row with 0, 1, 2, ... inputs changed, so that neighbouring lines
    differ in one input and a single call tests them all. A trace of a few rows usually shows that
    every input clearly matters. Any that are left are changed all at once in the whole sample. If
    no row moves, none of them matters. Otherwise some rows that moved are traced, and so on.
    """

    def answers(rows: Ints, counts: Ints) -> Array | InputError:
        """Score the rows, each with the first `counts` of the remaining inputs changed."""
        masks = dict.fromkeys(names, np.zeros(len(rows), bool))
        masks |= {name: counts > place for place, name in enumerate(remaining)}
        return try_scores(model, changed(rows, masks))

    def trace(rows: Ints, tolerance: float | None = None) -> set[str]:
        counts = np.tile(np.arange(len(remaining) + 1), len(rows))
        if isinstance(scores := answers(rows.repeat(len(remaining) + 1), counts), InputError):
            return set()
        same = _same(scores[counts < len(remaining)], scores[counts > 0], tolerance).all(axis=1)
        return {remaining[step] for step in np.flatnonzero(~same) % len(remaining)}

    remaining, sample, rng = list(names), np.arange(size), np.random.default_rng(0)
    first_rows = sample[: max(1, _ROWS_FOR_FIRST_TRACE // (len(names) + 1))]
    responsive = trace(first_rows, _CLEAR_MOVE) if names else set()
    before = None
    while remaining := [name for name in names if name not in responsive]:
        before = answers(sample, np.zeros(size, int)) if before is None else before
        after = answers(sample, np.full(size, len(remaining)))
        if isinstance(before, InputError) or isinstance(after, InputError):
            return responsive, False
        if before.shape != after.shape:
            return responsive, False
        if not (moved := np.flatnonzero(~_same(before, after).all(axis=1))).size:
            break
        # In one row, scores show every input that matters, but labels show few.
        at_least = 1 if before.dtype.kind == "f" else _ROWS_FOR_LABELS
        rows = rng.permutation(moved)[: max(at_least, _ROWS_PER_CALL // len(remaining))]
        if not (movers := trace(rows) if len(remaining) > 1 else set(remaining)):
            return responsive, False
        responsive |= movers
    return responsive, True


def replacing(sample: pd.DataFrame, new: Mapping[str, pd.Series]) -> Changed:
    """Make a `Changed` that takes its new values from `new`, which has one for each sample row."""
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
class InputProbe:
    """A model and a sample of rows, on which other values are tried for a column."""

    model: Model
    rows: pd.DataFrame

    @cached_property
    def baseline(self) -> Array | InputError:
        """The answer to the rows as they are, after a copy of the first few for `is_repeatable`."""
        return try_scores(self.model, pd.concat([self.rows.head(_FEW_ROWS), self.rows]))

    def is_repeatable(self) -> bool:
        """Say whether rows that come twice in one call get the same scores."""
        scores, count = self.baseline, min(len(self.rows), _FEW_ROWS)
        return isinstance(scores, InputError) or alike(scores[:count], scores[count : 2 * count])

    def answers(self, name: str, values: pd.Series, *, among: int = 0) -> Array | None:
        """Put each value in a column, and return the scores by value, row and class.

        Returns None if the model refuses a value. Calls with the same number of values, or with the
        same `among`, use the same rows, so their scores can be compared.
        """
        count = min(len(self.rows), max(1, _ROWS_PER_CALL // (among or len(values))))
        frame = self.rows.take(np.tile(np.arange(count), len(values))).reset_index(drop=True)
        frame[name] = values.repeat(count).reset_index(drop=True)
        scores = try_scores(self.model, frame)
        return None if isinstance(scores, InputError) else scores.reshape(len(values), count, -1)

    def moving(self, names: Sequence[str]) -> set[str]:
        """Find the columns that move the output when each row takes its neighbour's value."""
        others = np.roll(np.arange(len(self.rows)), 1)
        changed = replacing(self.rows, {name: self.rows[name].take(others) for name in names})
        return responsive_inputs(self.model, names, len(self.rows), changed)[0]


_TRIES = (32, 4096)
"""The sizes of the samples in which an input may show an effect, one after the other."""
_MOST_VALUES = 4_000_000
_ROWS_FOR_PROOF = 1024


def _no_effect_message(column: str, private: bool, confirmed: bool) -> str:
    doubt = "Either it hardly uses that input, or it was trained on other values than it gets here"
    doubt += ", and then noise on it only seems to cost nothing. " if private else ". "
    seen = f"The model's output never moved when {column} was changed in a sample of rows. "
    return seen + ("" if confirmed else doubt) + accuracy_advice(confirmed)


def _blank_message(column: str, table: str, rows: int, table_rows: int, ignored: bool) -> str:
    files = f"files with {rows:,} of the {table} rows"
    where = f"the {table} table" if rows == table_rows else files
    return (
        f"The input {column} is blank throughout {where}, so the figures are those of a model "
        "without it. If it holds formulas, have the workbook calculate them, and save it again."
    )


NO_EFFECT = FindingKind(
    "input_without_effect",
    "The model's output never moved when a text input or a private column was changed. It is "
    "serious for a private column, unless `expected_accuracy` confirms the reading",
    lambda private, confirmed, **_: "serious" if private and not confirmed else "warning",
    _no_effect_message,
)
BLANK = FindingKind(
    "blank_input",
    "An input is blank throughout a file of a folder, or throughout a table. The second is "
    "serious, unless the model provably ignores the input",
    lambda rows, table_rows, ignored, **_: (
        "serious" if rows == table_rows and not ignored else "warning"
    ),
    _blank_message,
    counts=("rows", "table_rows"),
)

Change = Callable[[Subject, list[str], Ints, np.random.Generator], Changed]
"""Draws new values for some inputs, in a sample of the test rows."""


def blank_inputs(subject: Subject, dropped: set[str]) -> Iterator[Finding]:
    """Report each input that is missing in every row of the test or training table."""
    for role, rows in subject.tables.items():
        suspects = rows.features.columns[rows.features.head(1).isna().all()]
        blank = {name for name in suspects if rows.features[name].isna().all()}
        for name, columns in subject.layout.gather(rows.features.columns if blank else []).items():
            if blank.issuperset(columns):
                ignored = dropped.issuperset(columns) or _ignores_numbers_in(subject, columns)
                counts = {"rows": len(rows), "table_rows": len(rows)}
                yield BLANK(column=name, table=role, ignored=ignored, **counts)


def _rows_for_proof(subject: Subject) -> Ints:
    """Pick the test rows on which to show that an input is ignored. A wide table gets fewer."""
    most = max(_TRIES[0], _MOST_VALUES // subject.test.features.shape[1])
    return np.resize(sample_rows(len(subject.test), _ROWS_FOR_PROOF), min(most, _ROWS_FOR_PROOF))


def _ignores_numbers_in(subject: Subject, columns: list[str]) -> bool:
    """Say whether the model provably ignores whatever numbers these columns might hold."""
    features, sample = subject.test.features, _rows_for_proof(subject)
    if not all(is_numeric_dtype(features[name]) for name in columns):
        return False
    numbers = dict.fromkeys(columns, np.arange(len(sample), dtype=float))
    filled = {columns[0]: partial(with_values, features, sample, numbers)}
    return bool(_provably_ignored(subject, sample, filled))


def refuse_blank_private(findings: Iterable[Finding], private: Iterable[str]) -> None:
    """Refuse a private column with no values. It has nothing to randomise, so it would pass."""
    if problems := [
        f"The private column {blank['column']!r} is blank throughout the {blank['table']} table, "
        "so there is nothing to randomise. Fill it in; if it holds formulas, have the workbook "
        "calculate them, and save it again."
        for blank in (finding.fields for finding in findings if finding.code == BLANK.code)
        if blank["column"] in private and blank["rows"] == blank["table_rows"]
    ]:
        raise InputError(*problems)


def idle_private_columns(subject: Subject, dropped: set[str]) -> tuple[list[str], set[str]]:
    """Find the private columns that never move the output, apart from those already `dropped`.

    Returns the names of those for which that is unexplained, and the columns or array elements that
    the model provably ignores.
    """
    columns = subject.layout.gather(subject.domains)
    private = [name for name in columns if not dropped.issuperset(columns[name])]
    if not (idle := _idle(subject, private, _random_private_values)):
        return [], set()
    sample = _rows_for_proof(subject)
    changed = _random_private_values(subject, idle, sample, np.random.default_rng(0))
    rows, everywhere = np.arange(len(sample)), np.ones(len(sample), dtype=bool)
    changes = {name: partial(changed, rows, {name: everywhere}) for name in idle}
    ignored = _provably_ignored(subject, sample, changes)
    unexplained = [name for name in idle if name not in ignored]
    return unexplained, {column for name in ignored for column in columns[name]}


def idle_text_inputs(subject: Subject, dropped: set[str]) -> list[str]:
    """Find the text inputs that never move the output, apart from private and `dropped` ones."""
    features = subject.test.features
    known = subject.model.input_values
    unprotected = set(subject.unprotected) - dropped - set(known.responsive if known else ())
    texts = [
        name
        for name in ([] if subject.layout else features.select_dtypes(exclude=["number", "bool"]))
        if name in unprotected and infer_dtype(features[name]) in ("string", "categorical")
    ]
    return _idle(subject, texts, _random_text_values)


def _idle(subject: Subject, names: list[str], change: Change) -> list[str]:
    """Find the inputs that never move the output. A model that refuses a value has used it."""
    rng, test = np.random.default_rng(0), subject.test
    for size in _TRIES:
        if not names:
            break
        size = min(size, max(_TRIES[0], _MOST_VALUES // test.features.shape[1]))
        changed = change(subject, names, rng.integers(len(test), size=size), rng)
        groups, used = [names], set[str]()
        while groups:
            group = groups.pop()
            responsive, is_complete = responsive_inputs(subject.model, group, size, changed)
            used |= responsive
            rest = [] if is_complete else [name for name in group if name not in responsive]
            if len(group) == 1:
                used.update(rest)
            elif rest:  # Halving finds the inputs whose values were refused.
                groups += [rest[: len(rest) // 2], rest[len(rest) // 2 :]]
        names = [name for name in names if name not in used]
    return names


def _random_private_values(
    subject: Subject, names: list[str], sample: Ints, rng: np.random.Generator
) -> Changed:
    """Change private columns to uniform draws from their domains, with extra weight on the ends."""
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


def _random_text_values(
    subject: Subject, names: list[str], sample: Ints, rng: np.random.Generator
) -> Changed:
    """Change text inputs to other values of their column, or to an unknown word if it has one."""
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


def _provably_ignored(
    subject: Subject, sample: Ints, changes: Mapping[str, Callable[[], pd.DataFrame]]
) -> set[str]:
    """Find the inputs that reach no split of a tree and no weight other than 0.

    For each input to try, `changes` builds the `sample` of test rows with other values in it.
    Nothing is proved for a model whose structure cannot be read.
    """
    model, rows = subject.model, subject.test.inputs(sample, {})
    with warnings.catch_warnings(action="ignore"):  # The model's `predict` has given them already.
        try:
            members, before = model.structure(rows).members, model.inputs(rows)
        except structure.Unreadable:
            return set()
        return {
            name
            for name, change in changes.items()
            if all(_ignores(member, before, model.inputs(change())) for member in members)
        }


def _ignores(member: structure.Member, before: Any, after: Any) -> bool:
    """Say whether one member of the model uses the same features before and after a change."""
    try:
        prepared = [structure.apply(member.steps, rows.copy()) for rows in (before, after)]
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
    except structure.Unreadable:
        return False


def _used_features(member: structure.Member, prepared: Any) -> Floats:
    """Return the prepared features that a tree splits on, or that have a weight other than 0."""
    scorer = member.scorer
    if isinstance(scorer, structure.TreeEnsemble):
        split = np.unique(scorer.nodes.feature[scorer.nodes.feature >= 0])
        return np.asarray(structure.call_user_model(scorer.encode, prepared, split), dtype=float)
    assert isinstance(scorer, LinearHead | structure.Network)
    weights = scorer.weights if isinstance(scorer, LinearHead) else scorer.layers[0].weights.T
    return structure.dense(prepared, np.flatnonzero(weights.any(axis=0)))


def _numbers(prepared: Any) -> Floats:
    """Return the numeric columns of a pipeline's output as a dense matrix."""
    is_frame = isinstance(prepared, pd.DataFrame)
    return structure.dense(prepared.select_dtypes(["number", "bool"]) if is_frame else prepared)
