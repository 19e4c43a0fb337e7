"""A model and its data, checked and ready for both stages.

Correcting a subject for the columns in `already_randomised`.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ldpaudit.data.already_randomised import Collected, Copies, copies_of, regrouped
from ldpaudit.data.arrays import Layout
from ldpaudit.data.columns import UNKNOWN, as_text, distinct_values, match
from ldpaudit.data.groups import MISSING_GROUP, Partition
from ldpaudit.data.rows import Rows
from ldpaudit.errors import InputError, Problems, listing, suggestion
from ldpaudit.mechanisms import Categorical, Domain, Numeric
from ldpaudit.models import Model
from ldpaudit.numerics import Array, Bools, Floats, Ints
from ldpaudit.schema.data_settings import AlreadyRandomised, DataOptions
from ldpaudit.schema.findings import Finding, FindingKind
from ldpaudit.schema.result import DroppedRows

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


_MOST_COPIES = 100
_MOST_CATEGORIES = 1_000

_CORRECTED = FindingKind(
    "already_randomised",
    "A test column [was collected by randomized response](data.md#already-randomised), and the "
    "figures are corrected for it",
    "warning",
    lambda column, epsilon, categories, is_input, trains: (
        f"The test rows hold {column} as collected by randomized response at ε = {epsilon:g} over "
        f"{listing(categories)}. The figures and the sizes of groups are estimates of those for "
        "the true values, and are right only if that is how it was collected."
        + " The model takes it, so the clean figures are those that true values would give, and "
        f"the deployed system is the candidate rr with ε = {epsilon:g} for {column}."
        * is_input
        + " The training rows are taken as true." * (is_input and trains)
    ),
)
_INFERRED = FindingKind(
    "inferred_categories",
    "The categories of a column that was already randomised came from the data",
    "warning",
    "The categories of {column} were inferred from its responses. If the mechanism had others, the "
    "correction is wrong: declare them.",
)


def corrected(subject: Subject, options: DataOptions) -> Subject:
    """With a copy of each row for every value of the inputs among those columns."""
    problems, columns = Problems(), {}
    for name, given in options.already_randomised.items():
        with problems.collect("already_randomised: "):
            columns[name] = Collected(_categories(subject, name, given, options), given.epsilon)
    problems.raise_if_any()
    if not columns:
        return subject
    findings = [*subject.findings, *_findings(subject, columns, options)]
    inputs = {n: subject.test.private[n].values for n in columns if n in subject.domains}
    if (count := math.prod(len(columns[name].categories) for name in inputs)) > _MOST_COPIES:
        raise InputError(
            f"already_randomised: the model takes {listing(inputs)}, so each row would be "
            f"predicted {count:,} times, over the limit of {_MOST_COPIES}. Their noise would swamp "
            "every figure: audit rows whose true values are known."
        )
    copies, values = copies_of(inputs, columns) if inputs else (None, {})
    person = copies.person if copies else np.arange(len(subject.test))
    partitions = [
        regrouped(own, person, values, columns)
        if columns.keys() & own.columns
        else replace(own, codes=own.codes[person])
        for own in subject.partitions
    ]
    if copies:
        whole = subject.only(person).with_values(values)
        # A model that answers at random must keep the answers that were inspected.
        clean = np.where(copies.reported, subject.clean[person], whole.clean)
        weights = whole.weights * copies.factor
        subject = replace(
            subject,
            test=whole.test,
            index=whole.index,
            clean=clean,
            weights=weights,
            copies=copies,
            persons=whole.persons,
        )
    return replace(subject, partitions=partitions, findings=findings, collected=columns)


def _categories(
    subject: Subject, name: str, given: AlreadyRandomised, options: DataOptions
) -> tuple[object, ...]:
    inputs = list(subject.layout.gather(subject.test.features.columns))
    grouped = {column: own for own in subject.partitions for column in own.columns}
    if name == subject.label:
        raise InputError(f"{name!r} is the label, which cannot be corrected. Give true labels.")
    if name in options.bands:
        raise InputError(f"{name!r} has `bands`. Drop them: its categories are its groups.")
    if name in subject.private or name in inputs:
        domain = subject.domains.get(name)
        if not isinstance(domain, Categorical):
            raise InputError(
                f"the model takes {name!r}, so it must be a private column with categories. "
                "Declare those among which it was randomised."
            )
        if parts := [column for column in domain.indicators if column in grouped]:
            raise InputError(
                f"`groups` names {listing(parts)}, which would be taken as true. Name the answer "
                f"{name!r} there in their place."
            )
        if given.categories and (
            len(given.categories) != len(domain.categories)
            or UNKNOWN in match(np.array(given.categories, dtype=object), domain.categories)
        ):
            raise InputError(
                f"{name!r} has other categories here than as a private column. Leave these out."
            )
        return domain.categories
    if name not in grouped:
        raise InputError(
            f"{name!r} is neither in `groups` nor an input of the model, so no figure depends on "
            f"it. {suggestion(name, [*grouped, *subject.private])}"
        )
    place = grouped[name].columns.index(name)
    seen = dict.fromkeys(group[place] for group in grouped[name].values)
    categories = given.categories or tuple(text for text in seen if text != MISSING_GROUP)
    if not 2 <= len(categories) <= _MOST_CATEGORIES:
        raise InputError(
            f"{name!r} needs from 2 to {_MOST_CATEGORIES:,} categories, and has "
            f"{len(categories):,}. Declare those among which it was randomised."
        )
    return categories


def _findings(
    subject: Subject, columns: dict[str, Collected], options: DataOptions
) -> Iterator[Finding]:
    for name, column in columns.items():
        is_input = name in subject.domains
        yield _CORRECTED(
            column=name,
            epsilon=column.epsilon,
            categories=list(map(as_text, column.categories)),
            is_input=is_input,
            trains=subject.train is not None,
        )
        declared = is_input and name not in subject.inferred
        if not (declared or options.already_randomised[name].categories):
            yield _INFERRED(column=name)
