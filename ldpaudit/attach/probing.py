"""Finds out how a model treats its inputs, by changing them in a sample of rows.

`responsive_inputs` finds the inputs that move the output, and `InputProbe` tries other values in
one column. Both read probabilities or scores where the model has them, and labels otherwise. They
serve `input_values`, which looks for the right form of each input, and `inspection`.

If the model refuses the rows, its error rarely says which cell is at fault. So `bad_cells` replaces
the odd cells with ordinary ones, and puts them back one kind at a time to see which are refused.
"""

import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype, is_numeric_dtype, is_string_dtype

from ldpaudit.data.columns import is_missing_word, meaning
from ldpaudit.data.rows import with_values
from ldpaudit.data.tables import Table
from ldpaudit.errors import InputError
from ldpaudit.models import Model
from ldpaudit.numerics import Array, Bools, Ints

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

    def knows(self, names: Sequence[str], word: str) -> bool | None:
        """Say whether the model tells a word from an unknown one in any of these inputs.

        Returns None if it refuses both.
        """
        if not names:
            return False
        coded = [name for name in names if not is_string_dtype(self.rows[name].dtype)]
        sample, rng = self.rows.astype(dict.fromkeys(coded, object)), np.random.default_rng(0)
        masks = {name: rng.random(len(sample)) < 0.5 for name in names}
        answers = []
        for text in (word, UNKNOWN_WORD):
            changed = replacing(sample, dict.fromkeys(names, pd.Series([text] * len(sample))))
            answers.append(try_scores(self.model, changed(np.arange(len(sample)), masks)))
        first, second = answers
        if isinstance(first, InputError) or isinstance(second, InputError):
            return None if type(first) is type(second) else True
        return not alike(first, second)

    def moving(self, names: Sequence[str]) -> set[str]:
        """Find the columns that move the output when each row takes its neighbour's value."""
        others = np.roll(np.arange(len(self.rows)), 1)
        changed = replacing(self.rows, {name: self.rows[name].take(others) for name in names})
        return responsive_inputs(self.model, names, len(self.rows), changed)[0]


_TRIAL_ROWS = 32
"""How many rows the model is tried on, to see whether it refuses a kind of cell."""
_MOST_SUSPECTS = 40
_AMOUNT = re.compile(r"[-+−(]?[^\d\s]{0,3}\s?[-+−]?\d[\d.,'’\s]*[^\d\s]{0,3}\)?")
"""A number with a unit, a currency sign or separators, such as `$1,200`, `5 kg` or `(30)`."""


def bad_cells(model: Model, table: Table, frame: pd.DataFrame) -> list[str]:
    """Describe each kind of odd cell that makes the model refuse the rows.

    This explains a refusal of the test rows. For training rows it runs in advance, and the messages
    are kept in case a refit fails. `frame` holds the model's inputs, as read from `table`.

    The list is empty if the model refuses the rows even without those cells, and for array data.
    """
    suspects = [(name, *odd) for name in frame for odd in _odd_cells(frame[name])][:_MOST_SUSPECTS]
    if table.layout or not suspects:
        return []
    mended, rows = frame.copy(deep=False), sample_rows(len(frame), _TRIAL_ROWS)
    for name, _, _ in suspects:
        mended[name] = _mended(frame[name])
    if isinstance(try_scores(model, mended.take(rows)), InputError):
        return []
    problems = []
    for name, message, is_odd in suspects:
        # The first odd cell is put back. So are the others, if words have made the column text.
        chosen = np.append(rows[~is_odd[rows]], is_odd.argmax())
        trial, cells = mended.take(chosen), frame[name].take(chosen)
        if cells.dtype == mended[name].dtype:
            cells = cells.where(is_odd[chosen], trial[name].array)
        trial[name] = cells.array
        if isinstance(try_scores(model, trial), InputError):
            example = _first_cell(table, name, is_odd)
            problems.append(f"{table.name}: the column {name!r} {message.format(example)}")
    return problems


def _first_cell(table: Table, name: str, rows: Bools) -> str:
    """Quote the first of the marked cells, with its place in the file."""
    row, others = int(rows.argmax()), int(rows.sum()) - 1
    cell = table.as_typed(name).iloc[row : row + 1].tolist()[0]
    shown = "an empty cell" if pd.isna(cell) or not str(cell).strip() else repr(cell)
    return f"{shown} in {table.place(row)}" + (f" (and the like in {others:,} more)" * bool(others))


def _odd_cells(column: pd.Series) -> list[tuple[str, Bools]]:
    """Mark each kind of odd cell in a column, whether or not the model would refuse it.

    Each kind comes with its message, which has `{}` for an example.
    """
    missing = "holds {}, and the model takes no missing value. Fill it in, or delete the row."
    kinds = {missing: column.isna()}
    if is_numeric_dtype(column):
        infinite = "holds {}, and the model takes no infinite value. Correct it."
        kinds = {infinite: column.isin([np.inf, -np.inf])} | kinds
    elif (numbers := _as_numbers(column)) is not None:
        words = numbers.isna() & column.notna() & ~column.map(is_missing_word).astype(bool)
        opening = "is mostly numbers, but holds" if words.mean() < 0.5 else "holds"
        remedy = "Write plain numbers, with no unit or currency sign."
        kinds = {f"{opening} {{}}, so the model got it as text. {remedy}": words}
    return [(message, rows.to_numpy(dtype=bool)) for message, rows in kinds.items() if rows.any()]


def _mended(column: pd.Series) -> pd.Series:
    """Replace a column's odd cells by its first ordinary value, or by 0 if it has none."""
    if is_numeric_dtype(column):
        infinite = column.isin([np.inf, -np.inf])
        column = column.mask(infinite) if infinite.any() else column
    elif (numbers := _as_numbers(column)) is not None:
        column = numbers
    present = column.dropna()
    return column.fillna(present.iloc[0]) if len(present) else pd.Series(0.0, column.index)


def _as_numbers(column: pd.Series) -> pd.Series | None:
    """Read a text column as numbers, if nearly all its cells are numbers or amounts such as `$5`.

    Cells that are not plain numbers become NaN. Any other column gives None, and so does one that
    holds only plain numbers and missing values, as it has no word to blame.
    """
    if column.dtype.kind != "O" or infer_dtype(column) != "string":
        return None
    counts = column.value_counts()
    values = {cell: meaning(cell) for cell in counts.index if not is_missing_word(cell)}
    words = [cell for cell, value in values.items() if isinstance(value, str)]
    others = [word for word in words if not _AMOUNT.fullmatch(word)]
    if not words or counts[others].sum() > 0.1 * counts.sum():
        return None
    numbers = {cell: value for cell, value in values.items() if not isinstance(value, str)}
    return column.map(numbers).astype(float)
