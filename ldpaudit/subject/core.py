"""A model and its data, checked and ready for both stages."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ldpaudit.arrays import Array, Bools, Floats, Ints
from ldpaudit.data.elements import Layout
from ldpaudit.data.groups import Partition
from ldpaudit.data.randomised import Collected, Copies
from ldpaudit.data.rows import Rows
from ldpaudit.data.values import distinct_values, match
from ldpaudit.errors import InputError, listing
from ldpaudit.mechanisms import Domain, Numeric
from ldpaudit.models import Model
from ldpaudit.schema.findings import Finding
from ldpaudit.schema.setup import DroppedRows

_CELLS_PER_CALL = 4_000_000


@dataclass(frozen=True)
class Classes:
    """The model's labels. A function's are `open`: noise may draw out one not seen before."""

    values: list[Any]
    open: bool

    @property
    def width(self) -> int:
        """The number of codes: one more when open, shared by all labels not seen before."""
        return len(self.values) + self.open

    def encode(self, predictions: Array) -> Ints:
        codes = match(predictions, self.values)
        if (strange := codes < 0).any() and not self.open:
            raise InputError(
                f"The model predicted {listing(distinct_values(predictions[strange]) or [None])}, "
                f"which is not among its classes {listing(self.values)}. Give a classifier."
            )
        return np.where(strange, len(self.values), codes)


@dataclass(frozen=True)
class Subject:
    model: Model
    classes: Classes
    label: str
    positive: int | None
    test: Rows
    index: pd.Index
    """The test table's own row labels."""
    weights: Floats
    """Of the test rows; all 1 unless a column gives them. Those of `copies` may be negative."""
    train: Rows | None
    partitions: list[Partition]
    clean: Ints
    """The class predicted for each test row as it is."""
    repeatable: bool
    """Whether a row always gets the same prediction."""
    inferred: frozenset[str]
    findings: list[Finding]
    dropped: list[DroppedRows]
    train_partitions: list[Partition] = field(default_factory=list)
    bad_training_cells: tuple[str, ...] = ()
    """Those that the model refuses, in words. They matter only if a copy cannot be fitted."""
    fills: Mapping[str, Any] = field(default_factory=dict)
    """For each private column or array, the value that replaces a missing one before the noise."""
    collected: Mapping[str, Collected] = field(default_factory=dict)
    """The test columns that were already randomised."""
    copies: Copies | None = None
    """Where the model takes such a column, each row has a copy for each of its values."""
    persons: Ints | None = None
    """Each test row's person, numbered from 0 with no gaps. None where the rows are independent."""

    @property
    def row_count(self) -> int:
        """The number of rows in the user's test table."""
        return int(self.reported.sum())

    @property
    def people(self) -> int:
        """The number of people in it. Without `persons`, each row is one."""
        return self.row_count if self.persons is None else int(self.persons.max(initial=-1)) + 1

    @property
    def reported(self) -> Bools:
        """Marks the test rows that are as the user gave them, and are not copies."""
        return self.copies.reported if self.copies else np.ones(len(self.test), dtype=bool)

    def rows_of(self, people: Ints) -> Ints:
        """All test rows of some of the `people`. A split or a sample must not part them."""
        persons = self.copies.person if self.copies and self.persons is None else self.persons
        return people if persons is None else np.flatnonzero(np.isin(persons, people))

    def as_reported(self) -> "Subject":
        """With the responses in the place of their copies, for what describes single rows."""
        if self.copies is None:
            return self
        rows = np.flatnonzero(self.copies.reported)
        weights = self.weights[rows] / self.copies.factor[rows]
        return replace(self.only(rows), weights=weights, copies=None)

    @property
    def layout(self) -> Layout:
        """The arrays behind the inputs. To the analysis, each element is an ordinary column."""
        return self.model.layout

    @cached_property
    def domains(self) -> dict[str, Domain]:
        return {name: column.domain for name, column in self.test.private.items()}

    @cached_property
    def private(self) -> dict[str, Domain]:
        """Like `domains`, but with an array under its own name, in place of its elements."""
        return {
            name: self.domains[own[0]] for name, own in self.layout.gather(self.domains).items()
        }

    @cached_property
    def unprotected(self) -> list[str]:
        """The model's inputs that no private column sets."""
        protected = set(self.test.columns(self.domains))
        return [name for name in self.test.features.columns if name not in protected]

    @cached_property
    def numeric(self) -> dict[str, Numeric]:
        return {name: d for name, d in self.domains.items() if isinstance(d, Numeric)}

    @property
    def batch_rows(self) -> int:
        """How many rows to predict in one call."""
        return max(256, min(262_144, _CELLS_PER_CALL // self.test.features.shape[1]))

    @cached_property
    def patterns(self) -> tuple[Ints, Ints]:
        """Test rows that are alike once randomised: each set's first row, and each row's set."""
        return self.test.patterns(list(self.domains))

    def only(self, rows: Ints) -> "Subject":
        """Some of the test rows, for inference. For figures, pick them with `rows_of`."""
        test = self.test
        features = test.features.take(rows).reset_index(drop=True)
        private = {
            name: replace(own, values=own.values[rows]) for name, own in test.private.items()
        }
        hashes = None if test.person_hashes is None else test.person_hashes[rows]
        return replace(
            self,
            test=Rows(features, test.labels[rows], private, test.pixels, hashes),
            index=self.index[rows],
            weights=self.weights[rows],
            train=None,
            train_partitions=[],
            partitions=[replace(own, codes=own.codes[rows]) for own in self.partitions],
            clean=self.clean[rows],
            copies=self.copies and self.copies.only(rows),
            persons=None if self.persons is None else pd.factorize(self.persons[rows])[0],
        )

    def filled(self, fills: Mapping[str, Any]) -> "Subject":
        """With the gaps of these private columns filled. `clean` has still seen the gaps."""
        values: dict[str, Array] = {}
        for name, fill in fills.items():
            domain = replace(self.private[name], fill=fill)
            for column in self.layout.columns([name]):
                values[column] = domain.filled(self.test.private[column].values)
        return replace(self, test=self.test.with_private(values))

    def with_values(self, values: Mapping[str, Array]) -> "Subject":
        """With other true values in some private columns of the test rows."""
        clean = self.predict(np.arange(len(self.test)), values)
        return replace(self, test=self.test.with_private(values), clean=clean)

    def pattern_batches(self, size: int) -> Iterator[tuple[Ints, Ints, Ints]]:
        """A few patterns at a time: their first rows, all their rows, and those rows' patterns."""
        leaders, pattern_of = self.patterns
        order, size = np.argsort(pattern_of, kind="stable"), max(1, size)
        starts = np.searchsorted(pattern_of[order], np.arange(len(leaders) + 1))
        for first in range(0, len(leaders), size):
            rows = order[starts[first] : starts[min(first + size, len(leaders))]]
            yield leaders[first : first + size], rows, pattern_of[rows] - first

    def predict(self, rows: Ints, replaced: Mapping[str, Array]) -> Ints:
        """The classes of test rows, repeats allowed, with new values in private columns."""
        classes = np.empty(len(rows), dtype=np.intp)
        for start in range(0, len(rows), self.batch_rows):
            part = slice(start, start + self.batch_rows)
            frame = self.test.inputs(rows[part], {n: v[part] for n, v in replaced.items()})
            classes[part] = self.classes.encode(self.model.predict(frame, "randomised rows"))
        return classes
