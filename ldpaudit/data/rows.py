"""`Rows`, a labelled table in the form that the model takes, and its private columns.

A mechanism sees a float, or a position among the declared categories. `PrivateValues` holds a
column in that form, and turns any randomised value back into exactly what the model would have been
given for it. This module also infers a domain that was not declared, and chooses the value that
fills gaps. Both get published, so both are rounded to reveal no single person's value.

A one-hot answer is randomised once, and the model gets its indicator columns in their own types. A
row with one indicator set has that category. A row of zeros has the dropped category, or is missing
if none was dropped. A row of blanks is missing too, but a table may write a gap in only one way.

Both stages of an audit work on `Rows`, from which they build the model's input with some private
values replaced. An audit of a plan speaks for the plan's client only if both read the private cells
alike. But the audit works out a file's number marks and respells categories, while a client gets
one value at a time and does neither. `check_client_reading` refuses rows on which they would
differ.
"""

import datetime
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal, localcontext
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_bool_dtype, is_integer_dtype, is_numeric_dtype

from ldpaudit import domains
from ldpaudit.data import columns
from ldpaudit.data.columns import MISSING, UNKNOWN, Vocabularies, Vocabulary, distinct_values, match
from ldpaudit.data.groups import FEW_PEOPLE, LONGEST_USUAL_LIST, refuse_identifier
from ldpaudit.data.tables import Table
from ldpaudit.domains import Categorical, Domain, Numeric
from ldpaudit.errors import InputError, Problems, listing
from ldpaudit.numerics import Array, Bools, Floats, Ints
from ldpaudit.plans.columns import try_read
from ldpaudit.plans.plan import Plan

_BRIGHTEST_PIXEL = 255
_BIT = Categorical((0, 1))
_MOST_VALUES_FOR_FILL = 2_000_000

Declared = Mapping[str, Domain | None]
"""The private columns, each with its domain, or with None if that is to be inferred."""


@dataclass(frozen=True)
class PrivateValues:
    """One table's private column: floats, or positions among the declared categories."""

    domain: Domain
    values: Array
    pool: Any = None
    """For categories: each as the model gets it, and last, if any, the missing value."""
    whole: bool = False
    """Whether numbers go back to the model as integers."""
    indicators: Mapping[str, "PrivateValues"] = field(default_factory=dict)
    """For a one-hot answer: how the model gets 0 and 1 in each column. They hold no rows."""
    blank: bool = False
    """Whether a missing answer leaves those columns blank, and not 0."""
    written: Sequence[tuple[Any, Any, str]] = field(default=(), repr=False)
    """The distinct cells of the whole table that a plan's client might read in another way.
    Each is as the table has it, then as the audit read it, and last its place."""

    @cached_property
    def missing(self) -> Bools:
        """Marks the rows that have no value."""
        return np.isnan(self.values) if isinstance(self.domain, Numeric) else self.values < 0

    def inputs(self, name: str, values: Array) -> dict[str, Any]:
        """Return the model's columns for these values: one, or a one-hot answer's several."""
        if not self.indicators:
            return {name: self.for_model(values)}
        assert isinstance(self.domain, Categorical)
        bits = domains.indicators_of(values, self.domain.one_hot or (), blank=self.blank)
        return {column: bit.for_model(bits[column]) for column, bit in self.indicators.items()}

    def for_model(self, values: Array) -> Any:
        """Convert numbers or positions to the spelling and dtype that the model takes."""
        if self.pool is None:
            is_whole = self.whole and not (values % 1).any()  # A plan may answer with a gap.
            return values.astype(np.int64) if is_whole else values
        assert isinstance(self.domain, Categorical)
        if len(self.pool) == len(self.domain.categories) and (values < 0).any():
            return self.pool.reindex(values).reset_index(drop=True)
        return self.pool.take(values).reset_index(drop=True)

    def with_written_cells(self, table: Table, name: str) -> "PrivateValues":
        """Add the cells of `table` that `check_client_reading` needs.

        Those are all the distinct cells of a categorical column, or the first numeric cell that a
        client would read differently. Two things belong to the file and never reach a client, so
        they do not count: its word for a missing value, such as `NA`, and the number marks that the
        user declared.
        """
        domain, values, options = self.domain, self.values, table.context.options
        has_marks = table.untyped and options.thousands is not None
        if isinstance(domain, Categorical) and domain.one_hot:
            cells = np.array([*domain.categories, None], dtype=object)[values]
        elif isinstance(domain, Numeric) and (has_marks or table.frame[name].dtype.kind in "iuf"):
            return self
        else:
            cells = table.as_typed(name).to_numpy(dtype=object)
        rows = np.flatnonzero(~pd.Series(cells, dtype=object).duplicated())
        if isinstance(domain, Numeric):  # Every plan reads numbers alike, so one cell will do.
            parsed = pd.to_numeric(pd.Series(cells[rows], dtype=object), errors="coerce")
            rows = rows[(parsed.to_numpy(dtype=float) != values[rows]) | np.isinf(values[rows])]
            numbers, refused = try_read(cells[rows], None)
            same = (numbers == values[rows]) | (np.isnan(numbers) & self.missing[rows])
            belongs_to_file = table.untyped & (self.missing[rows] | (options.decimal == ","))
            rows = rows[np.where(refused, ~belongs_to_file, ~same)][:1]
        written = [(cells[r], values[r], f"{table.name}: {table.place(r)}") for r in rows.tolist()]
        return replace(self, written=written)


def private_columns(
    tables: Sequence[Table],
    frames: Sequence[pd.DataFrame],
    private: Declared,
    vocabularies: Vocabularies,
    problems: Problems,
) -> list[dict[str, PrivateValues]]:
    """Read the private columns of each table, whose typed inputs are in `frames`.

    A domain of None is inferred from all the tables together. A private array gives an entry for
    each of its elements. A column that is absent is skipped, and other faults go to `problems`.
    """
    by_table: list[dict[str, PrivateValues]] = [{} for _ in tables]
    for name, domain in private.items():
        if isinstance(domain, Categorical) and domain.indicators:
            for table, frame, read in zip(tables, frames, by_table, strict=True):
                if set(domain.indicators) <= set(frame):
                    with problems.collect():
                        read[name] = _read_one_hot(name, frame, domain, vocabularies, table)
            continue
        elements = tables[0].layout.columns([name])
        if elements[0] not in frames[0]:
            continue
        cells = [_end_to_end(frame, elements) for frame in frames]
        with problems.collect():
            domain = domain or infer_domain(name, pd.concat(cells))
            for table, column, read in zip(tables, cells, by_table, strict=True):
                with problems.collect():
                    whole = _read_column(name, column, domain, vocabularies.get(elements[0]), table)
                    parts = zip(elements, whole.values.reshape(len(elements), -1), strict=True)
                    read |= {element: replace(whole, values=values) for element, values in parts}
    return by_table


def _end_to_end(frame: pd.DataFrame, elements: list[str]) -> pd.Series:
    """Join the columns of an array into one, so that they can be read in a single pass."""
    if len(elements) == 1:
        return frame[elements[0]]
    return pd.Series(frame[elements].to_numpy().ravel(order="F"), copy=False)


def _read_column(
    name: str, column: pd.Series, domain: Domain, vocabulary: Vocabulary | None, table: Table
) -> PrivateValues:
    """Read one private column under its domain.

    A value outside the categories is an error, and so are two spellings of one category.
    """
    if isinstance(domain, Numeric):
        return _read_numbers(name, column, domain, table)
    where, categories = f"{table.name}: the private column {name!r}", domain.categories
    if len(categories) > LONGEST_USUAL_LIST:
        _check_size(name, column, len(categories))
    codes = match(column, categories)
    outside = distinct_values(column[codes == UNKNOWN])
    # Blank text that is no category is missing, as an empty cell of a file is.
    if blanks := [value for value in outside if isinstance(value, str) and not value.strip()]:
        return _read_column(name, column.mask(column.isin(blanks)), domain, vocabulary, table)
    if outside:
        count = f"{(codes == UNKNOWN).sum()} {'values' if name in table.layout.wide else 'rows'}"
        raise InputError(
            f"{where} holds {listing(outside)} ({count}), outside its declared categories "
            f"{listing(categories)}. Add to the categories, or correct the data."
        )
    present = distinct_values(column)
    positions = match(np.array(present, dtype=object), categories).tolist()
    spellings = Counter(positions)
    if twice := [value for value, at in zip(present, positions, strict=True) if spellings[at] > 1]:
        raise InputError(
            f"{where} spells one category in several ways ({listing(twice)}), which a model may "
            "tell apart. Keep one, or declare each."
        )
    return PrivateValues(domain, codes, _pool(column, codes, domain, vocabulary))


def _read_one_hot(
    name: str, frame: pd.DataFrame, domain: Categorical, vocabularies: Vocabularies, table: Table
) -> PrivateValues:
    """Read one categorical answer from its indicator columns, refusing unclear rows."""
    where, one_hot, bits = f"{table.name}: the one-hot answer {name!r}", domain.one_hot or (), {}
    for column in domain.indicators:
        if (strange := match(frame[column], _BIT.categories) == UNKNOWN).any():
            raise InputError(
                f"{where} holds {listing(distinct_values(frame[column][strange]), 4)} in "
                f"{column!r}, first in {table.place(int(strange.argmax()))}. Give 0 and 1."
            )
        bits[column] = _read_column(column, frame[column], _BIT, vocabularies.get(column), table)
    cells = np.column_stack([np.where(bit.missing, np.nan, bit.values) for bit in bits.values()])
    codes, blank = domains.codes_of(cells, one_hot), np.isnan(cells[:, 0])
    if (unclear := codes == domains.UNCLEAR).any():
        first = int(unclear.argmax())
        fault = "only some blank" if np.isnan(cells[first]).any() else "more than one set"
        raise InputError(
            f"{where} is unclear in {unclear.sum():,} rows: of {listing(bits)}, "
            f"{table.place(first)} has {fault}. Correct them, or declare each column as private."
        )
    # A model may tell a row of blanks from a row of zeros.
    if blank.any() and (zeros := (codes == MISSING) & ~blank).any():
        raise InputError(
            f"{where} is missing in two ways: blank in {table.place(int(blank.argmax()))}, and all "
            f"0 in {table.place(int(zeros.argmax()))}. Keep one, or declare a dropped category."
        )
    spellings = {column: replace(bit, values=codes[:0]) for column, bit in bits.items()}
    is_blank = None in one_hot or bool(blank.any())
    return PrivateValues(domain, codes, indicators=spellings, blank=is_blank)


def _read_numbers(name: str, column: pd.Series, domain: Numeric, table: Table) -> PrivateValues:
    """Read a private column that has a range, refusing text and categories."""
    if not is_numeric_dtype(column) or is_bool_dtype(column):
        cells = distinct_values(column)
        words = [cell for cell in cells if isinstance(columns.meaning(cell), str)]
        words = [word for word in words if not columns.is_missing_word(word)]
        words = words or [cell for cell in cells if type(cell) not in (int, float)]
        if words or isinstance(column.dtype, pd.CategoricalDtype):
            first = int(column.isin(words or cells).argmax()) % len(table.frame)
            raise InputError(
                f"{table.name}: the private column {name!r} has a range, but holds text or "
                f"categories ({listing(words or cells, most=4)}), first in {table.place(first)}. "
                "Make them numbers, or declare `categories`."
            )
    values = column.to_numpy(dtype=float, na_value=np.nan)
    whole = domain.integer and is_integer_dtype(column) and not np.isnan(values).any()
    return PrivateValues(domain, values, whole=whole)


def written_like(present: list[Any], categories: Sequence[Any]) -> list[Any]:
    """Write the categories in the form of the values that are `present` in the column.

    That way a category that no row has still reaches the model with the same type, zeros in front
    or leading space as the others.
    """
    words = [value for value in present if isinstance(value, str)]
    if len(words) < len(present) or not present:
        values = list(categories) if words or not present else list(map(columns.parsed, categories))
        days = any(type(value) is datetime.date for value in present)
        return [v.date() if days and isinstance(v, pd.Timestamp) else v for v in values]
    texts = list(map(str, categories))
    if all(word.isdigit() for word in words) and (padded := [w for w in words if w[0] == "0"]):
        width = max(map(len, padded))
        texts = [v if isinstance(v, str) else str(v).zfill(width) for v in categories]
    if all(word[:1] == " " for word in words):
        texts = [" " + text.lstrip() for text in texts]
    return texts


def _pool(
    column: pd.Series, codes: Array, domain: Categorical, vocabulary: Vocabulary | None
) -> pd.Series:
    """List every declared category in the column's spelling and dtype, then any missing value."""
    present = distinct_values(column)
    values = written_like(present, domain.categories)
    for spellings in (vocabulary.values if vocabulary else [], present):
        positions = match(np.array(list(spellings), dtype=object), domain.categories)
        for spelling, position in zip(spellings, positions, strict=True):
            if position >= 0:
                values[position] = columns.plain(spelling)
    if (codes == MISSING).any():
        values.append(column.iloc[int(np.argmax(codes == MISSING))])

    dtype = column.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        unseen = [v for v in values[: len(domain.categories)] if v not in dtype.categories]
        dtype = pd.CategoricalDtype([*dtype.categories, *unseen], ordered=dtype.ordered)
        return pd.Series(values, dtype=dtype)
    pool = pd.Series(values, dtype=object)
    try:
        typed = pool.astype(dtype)
    except (TypeError, ValueError, OverflowError):
        return pool.infer_objects()
    # A cast may change a value without a word, as 0.5 to an integer does.
    kept = list(typed)[: len(domain.categories)] == values[: len(domain.categories)]
    return typed if kept else pool.infer_objects()


def outward_range(values: Floats) -> Numeric:
    """Return a range that covers the values, rounded outward so that its ends are nobody's.

    A column of a few whole numbers gets a grid with one point for each.

    >>> salaries = outward_range(np.array([23_456.0, 51_000.0, 187_654.0]))
    >>> salaries.low, salaries.high
    (20000.0, 190000.0)
    """
    values = values[np.isfinite(values)]
    low, high = (values.min(), values.max()) if values.size else (0.0, 0.0)
    few_low, few_high = ((values == end).sum() < FEW_PEOPLE for end in (low, high))
    # Decimals, as 0.3 / 0.1 is under 3 in floats.
    with localcontext(Context(prec=40)):
        lowest, highest = Decimal(repr(float(low))), Decimal(repr(float(high)))
        step = Decimal(1).scaleb((2 * (highest - lowest)).adjusted() - 1)
        bottom, top = -_round_up(-lowest, step, few_low), _round_up(highest, step, few_high)
    if high == _BRIGHTEST_PIXEL and (low == 0 or not few_high):  # A byte's end is nobody's.
        top = highest
    low, high = float(bottom) + 0.0, float(top) + 0.0
    is_whole = (values % 1 == 0).all()
    if is_whole and 0 < (steps := math.ceil(high) - math.floor(low)) < domains.FEW_WHOLE_NUMBERS:
        return Numeric(math.floor(low), math.ceil(high), levels=steps + 1)
    return Numeric(low, high)


def _round_up(end: Decimal, step: Decimal, strictly: bool) -> Decimal:
    """Round up to a multiple of `step`, and with `strictly` to one beyond `end` itself.

    The sign is kept, since a model may take logarithms.
    """
    if end < 0:
        step = min(step, Decimal(1).scaleb(end.adjusted()))
    if not strictly or end == 0:
        return (end / step).to_integral_value(ROUND_CEILING) * step
    return ((end / step).to_integral_value(ROUND_FLOOR) + 1) * step or end + step / 10


def infer_domain(name: str, column: pd.Series) -> Domain:
    """Infer a range for a column of more than two numbers, and else list its categories."""
    if is_numeric_dtype(column) and column.nunique() > 2:
        return outward_range(column.to_numpy(dtype=float, na_value=np.nan))
    values = distinct_values(column)
    if len(values) < 2:
        raise InputError(
            f"The private column {name!r} has under two different values, so no domain can be "
            "inferred. Declare its range or its categories."
        )
    _check_size(name, column, len(values))
    return Categorical(map(columns.as_category, values))


def _check_size(name: str, column: pd.Series, categories: int) -> None:
    """Refuse a categorical private column that is an identifier or has too many categories."""
    refuse_identifier(column, name, "private, with categories", "Leave it out, or give a `range`.")
    if categories > domains.MOST_CATEGORIES:
        raise InputError(
            f"The private column {name!r} has {categories:,} categories, over the limit of "
            f"{domains.MOST_CATEGORIES:,}. Merge some."
        )


def rounded_in_range(points: Floats, domain: Numeric, *, coarser: int = 0) -> Floats:
    """Round to between a hundredth and a thousandth of the range, or `coarser` digits fewer."""
    digits = 2 - math.floor(math.log10(domain.span))
    digits = (min(0, digits) if domain.integer else digits) - coarser
    return np.clip(np.round(points, digits), domain.low, domain.high) + 0.0


def fill_of(
    elements: Sequence[PrivateValues], persons: Ints | None = None, fewest: int = FEW_PEOPLE
) -> Any:
    """Return the declared `fill`, or else the rounded median or the commonest category.

    `elements` is one column, or all the elements of an array. The fill is published, so if under
    `fewest` people have a value it is the middle of the range, or the first category. `persons`
    numbers each row's person, where rows share one.
    """
    domain = elements[0].domain
    if domain.fill is not None:
        return domain.fill
    present = [column.values[~column.missing] for column in elements]

    def people(rows: Bools) -> int:
        return int(rows.sum()) if persons is None else len(np.unique(persons[rows]))

    has_enough = any(people(~column.missing) >= fewest for column in elements)
    step = 1 + sum(map(len, present)) // _MOST_VALUES_FOR_FILL if len(elements) > 1 else 1
    values = np.concatenate([part[::step] for part in present])
    if isinstance(domain, Categorical):
        return domain.categories[int(np.bincount(values).argmax()) if has_enough else 0]
    values = np.clip(values, domain.low, domain.high)
    middle = np.array(np.median(values) if has_enough else domain.low + domain.span / 2)
    fill = rounded_in_range(middle, domain)
    holders = people(elements[0].values == fill) if len(elements) == 1 else (values == fill).sum()
    if has_enough and holders == 1:  # It is still one person's value.
        fill = rounded_in_range(middle, domain, coarser=1)
    return float(fill)


_FEW_COLUMNS = 6
_MISREAD = "that the plan's client would not read as the audit does. Each cell must be blank, or"


@dataclass(frozen=True)
class Rows:
    """The test or training rows: the model's inputs, the labels, and the private values."""

    features: pd.DataFrame
    labels: Ints
    """Positions among the model's classes."""
    private: Mapping[str, PrivateValues]
    pixels: frozenset[str] = frozenset()
    """The columns of images. Two images are taken to differ, without being compared."""
    person_hashes: Ints | None = None
    """With `person`, a hash of each row's identifier, which is the same in every audit."""

    def __len__(self) -> int:
        return len(self.features)

    def columns(self, names: Iterable[str]) -> list[str]:
        """List the features behind these names. A one-hot answer stands for its indicators."""
        answers = {name: c.indicators for name, c in self.private.items() if c.indicators}
        return [column for name in names for column in answers.get(name, [name])]

    def inputs(self, rows: Ints, replaced: Mapping[str, Array]) -> pd.DataFrame:
        """Return the inputs of some rows, repeats allowed, with `replaced` private values."""
        new: dict[str, Any] = {}
        for name, values in replaced.items():
            new |= self.private[name].inputs(name, values)
        return with_values(self.features, rows, new)

    def only(self, rows: Ints) -> "Rows":
        """Keep the rows at these positions."""
        features = self.features.take(rows).reset_index(drop=True)
        private = {name: replace(c, values=c.values[rows]) for name, c in self.private.items()}
        hashes = None if self.person_hashes is None else self.person_hashes[rows]
        return Rows(features, self.labels[rows], private, self.pixels, hashes)

    def with_private(self, values: Mapping[str, Array]) -> "Rows":
        """Return all the rows, with other true values in some private columns."""
        changed = {name: replace(self.private[name], values=values[name]) for name in values}
        features = self.inputs(np.arange(len(self)), values)
        return replace(self, features=features, private={**self.private, **changed})

    def patterns(self, without: list[str], *extra: Array) -> tuple[Ints, Ints]:
        """Group the rows that agree on `extra` and on all columns except `without`.

        Return the first row of each such pattern, and each row's pattern.
        """
        skipped = set(self.columns(without))
        if self.pixels - skipped:
            return np.arange(len(self)), np.arange(len(self))
        key = np.zeros(len(self), dtype=np.int64)
        kept = [self.features[name] for name in self.features.columns if name not in skipped]
        for column in [*kept, *extra]:
            try:
                codes, distinct = pd.factorize(column)
            except TypeError:  # Cells such as lists cannot be compared: keep the rows apart.
                codes = distinct = np.arange(len(self))
            key = key * (len(distinct) + 1) + codes + 1
            if key.max(initial=0) > 2**62 // (len(self) + 1):  # One more column might overflow.
                key = pd.factorize(key)[0]
        key = pd.factorize(key)[0]  # A pattern's first row is where a new number appears.
        return np.flatnonzero(np.diff(np.maximum.accumulate(key), prepend=-1)), key


def with_values(frame: pd.DataFrame, rows: Ints, new: Mapping[str, Any]) -> pd.DataFrame:
    """Copy some rows of a frame, with a fresh index and the columns in `new` replaced."""
    if len(new) <= _FEW_COLUMNS:
        frame = frame.take(rows).reset_index(drop=True)
        for name, values in new.items():
            frame[name] = values
        return frame
    # pandas is slow at setting many columns one by one, and at joining them again for the model.
    by_dtype: dict[Any, list[str]] = {}
    kept, others = [], {}
    for name in frame.columns.tolist():
        if name not in new:
            kept.append(name)
        elif isinstance(dtype := new[name].dtype, np.dtype) and dtype.kind in "biuf":
            by_dtype.setdefault(dtype, []).append(name)
        else:
            others[name] = new[name]
    parts = []
    for names in by_dtype.values():
        block = np.array([np.asarray(new[name]) for name in names])
        columns = frame.columns if len(names) == frame.shape[1] else names
        parts.append(pd.DataFrame(block.T, columns=columns, copy=False))
    if kept:
        parts.append(frame[kept].take(rows).reset_index(drop=True))
    if others:
        parts.append(pd.DataFrame(others))
    return parts[0] if len(parts) == 1 else pd.concat(parts, axis=1)[frame.columns]


def check_client_reading(plan: Plan, private: Mapping[str, PrivateValues]) -> None:
    """Refuse rows that the plan's client would refuse, or would read as another value."""
    problems = Problems()
    for name, column in private.items():
        if not column.written:
            continue
        cells, values, places = zip(*column.written, strict=True)
        if isinstance(column.domain, Numeric):
            problems.add(
                f"{places[0]} has a value of {name!r} {_MISREAD} a plain number with a decimal "
                "point. If only the file writes numbers so, declare its `decimal` and `thousands`."
            )
            continue
        categories = plan.columns[name].categories
        audited = [column.domain.categories[code] if code >= 0 else None for code in values]
        (read, refused), (expected, unknown) = (try_read(v, categories) for v in (cells, audited))
        is_gap = np.array(values) < 0
        if (differs := np.where(refused, ~is_gap, unknown | (read != expected))).any():
            problems.add(
                f"{places[differs.argmax()]} has a value of {name!r} {_MISREAD} one of the plan's "
                "categories. If the plan lacks a category, make a plan that has it."
            )
    problems.raise_if_any()
