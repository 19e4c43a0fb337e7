"""Asking a model how it answers a few rows when a column is given other values."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ldpaudit.arrays import Array, Bools, Ints
from ldpaudit.data.rows import with_values
from ldpaudit.data.values import meaning
from ldpaudit.errors import InputError
from ldpaudit.models import Model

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
