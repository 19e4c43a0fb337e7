"""The subject of an audit: a model with its data, checked and ready for both stages.

`corrected` handles test columns that were already collected by randomized response. If the model
takes such a column, each test row gets a copy for each value that could be true. The copies have
signed weights, so that weighted sums over them estimate the figures for the true values.

With such copies, the average utility has the interval of the population's. The worst utility is a
range, from the worst of any row with any value to the worst of the rows when each has its best
value. Region mass is approximate. Radii, `expected_accuracy` and the answers by row are for the
rows as they were given. A plan is designed on those rows, and judged with the correction.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ldpaudit.data.already_randomised import Collected, Copies, copies_of, regrouped
from ldpaudit.data.columns import UNKNOWN, as_text, distinct_values, match
from ldpaudit.data.groups import MISSING_GROUP, Partition
from ldpaudit.data.rows import Rows
from ldpaudit.data.tables import Layout
from ldpaudit.domains import Categorical, Domain, Numeric
from ldpaudit.errors import InputError, Problems, listing, suggestion
from ldpaudit.models import Model, ScoreKind
from ldpaudit.numerics import Array, Bools, Floats, Ints
from ldpaudit.schema.data_settings import DataOptions
from ldpaudit.schema.findings import Finding, FindingKind
from ldpaudit.schema.result import DroppedRows

_CELLS_PER_CALL = 4_000_000


def rows_per_call(inputs: int) -> int:
    """How many rows to predict in one call, for a model with so many inputs."""
    return max(256, min(262_144, _CELLS_PER_CALL // inputs))


@dataclass(frozen=True)
class Classes:
    """The labels that a model can predict. The audit refers to each by its position here.

    A plain function does not list its labels, so its classes are `open`: on noisy rows it may
    predict one that was not seen before.
    """

    values: list[Any]
    open: bool

    @property
    def width(self) -> int:
        """The number of positions. Open classes have one more, shared by all new labels."""
        return len(self.values) + self.open

    def encode(self, predictions: Array) -> Ints:
        """Turn predicted labels into positions. An unknown label is refused, unless open."""
        codes = match(predictions, self.values)
        if (strange := codes < 0).any() and not self.open:
            raise InputError(
                f"The model predicted {listing(distinct_values(predictions[strange]) or [None])}, "
                f"which is not among its classes {listing(self.values)}. Give a classifier."
            )
        return np.where(strange, len(self.values), codes)


@dataclass(frozen=True)
class Subject:
    """A model with its test rows, any training rows, and all that was learnt in attaching them.

    It is never changed. Methods such as `only` and `filled` return a new subject.
    """

    model: Model
    classes: Classes
    label: str
    positive: int | None
    """The position of the positive class, if one is named."""
    test: Rows
    index: pd.Index
    """The row labels of the user's test table."""
    weights: Floats
    """Of the test rows; all 1 unless a column gives them. Those of `copies` may be negative."""
    train: Rows | None
    partitions: list[Partition]
    """Each way of splitting the test rows into groups."""
    clean: Ints
    """The class predicted for each test row as it is."""
    inferred: frozenset[str]
    """The private columns whose domains were inferred from the data."""
    dropped: list[DroppedRows]
    repeatable: bool = True
    """Whether a row always gets the same prediction."""
    findings: list[Finding] = field(default_factory=list)
    train_partitions: list[Partition] = field(default_factory=list)
    bad_training_cells: tuple[str, ...] = ()
    """Errors about training cells that the model refuses, raised if a copy cannot be fitted."""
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
        """The number of people in the user's test table. Without `persons`, each row is one."""
        return self.row_count if self.persons is None else int(self.persons.max(initial=-1)) + 1

    @property
    def reported(self) -> Bools:
        """Marks the test rows that are as the user gave them, and are not copies."""
        return self.copies.reported if self.copies else np.ones(len(self.test), dtype=bool)

    @property
    def person_of_row(self) -> Ints | None:
        """Each test row's person, also for copies. None if each row is a different person."""
        return self.copies.person if self.copies and self.persons is None else self.persons

    @property
    def tables(self) -> dict[str, Rows]:
        """The test rows and any training rows, under the names that findings give them."""
        return {"test": self.test} | ({} if self.train is None else {"training": self.train})

    def rows_of(self, people: Ints) -> Ints:
        """Return all test rows of these people. A split or a sample must keep them together."""
        persons = self.person_of_row
        return people if persons is None else np.flatnonzero(np.isin(persons, people))

    def as_reported(self) -> "Subject":
        """Drop the `copies`, leaving the rows as the user gave them, for output by row."""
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
        """The domain of each private column. Each element of an array counts as a column."""
        return {name: column.domain for name, column in self.test.private.items()}

    @cached_property
    def private(self) -> dict[str, Domain]:
        """Like `domains`, but with an array under its own name, in place of its elements."""
        gathered = self.layout.gather(self.domains)
        return {name: self.domains[columns[0]] for name, columns in gathered.items()}

    @cached_property
    def unprotected(self) -> list[str]:
        """The model's inputs that no private column sets."""
        protected = set(self.test.columns(self.domains))
        return [name for name in self.test.features.columns if name not in protected]

    @cached_property
    def numeric(self) -> dict[str, Numeric]:
        """The numeric ones among `domains`."""
        return {name: d for name, d in self.domains.items() if isinstance(d, Numeric)}

    @property
    def batch_rows(self) -> int:
        """How many rows to predict in one call."""
        return rows_per_call(self.test.features.shape[1])

    @cached_property
    def patterns(self) -> tuple[Ints, Ints]:
        """Group the test rows that agree in every input that is not private.

        This gives each group's first row, and each row's group.
        """
        return self.test.patterns(list(self.domains))

    def only(self, rows: Ints) -> "Subject":
        """Keep some test rows, and no training rows. For figures, pick them with `rows_of`."""
        return replace(
            self,
            test=self.test.only(rows),
            index=self.index[rows],
            weights=self.weights[rows],
            train=None,
            train_partitions=[],
            partitions=[replace(p, codes=p.codes[rows]) for p in self.partitions],
            clean=self.clean[rows],
            copies=self.copies and self.copies.only(rows),
            persons=None if self.persons is None else pd.factorize(self.persons[rows])[0],
        )

    def filled(self, fills: Mapping[str, Any]) -> "Subject":
        """Fill the gaps in these private columns. `clean` keeps the predictions made with gaps."""
        values: dict[str, Array] = {}
        for name, fill in fills.items():
            domain = replace(self.private[name], fill=fill)
            for column in self.layout.columns([name]):
                values[column] = domain.filled(self.test.private[column].values)
        return replace(self, test=self.test.with_private(values))

    def with_values(self, values: Mapping[str, Array]) -> "Subject":
        """Replace the true values of some private columns in the test rows, and predict again."""
        clean = self.predict(np.arange(len(self.test)), values)
        return replace(self, test=self.test.with_private(values), clean=clean)

    def pattern_batches(self, size: int) -> Iterator[tuple[Ints, Ints, Ints]]:
        """Yield `size` of the `patterns` at a time.

        Each batch has the patterns' first rows, all of their rows, and the position of each of
        those rows' pattern within the batch.
        """
        leaders, pattern_of = self.patterns
        order, size = np.argsort(pattern_of, kind="stable"), max(1, size)
        starts = np.searchsorted(pattern_of[order], np.arange(len(leaders) + 1))
        for first in range(0, len(leaders), size):
            rows = order[starts[first] : starts[min(first + size, len(leaders))]]
            yield leaders[first : first + size], rows, pattern_of[rows] - first

    def predict(self, rows: Ints, replaced: Mapping[str, Array]) -> Ints:
        """Predict test rows, which may repeat, with new values in private columns."""
        classes = np.empty(len(rows), dtype=np.intp)
        for part, frame in self._batches(rows, replaced):
            classes[part] = self.classes.encode(self.model.predict(frame, "randomised rows"))
        return classes

    @property
    def score_kind(self) -> ScoreKind:
        """Whether the model gives probabilities, scores that only rank, or labels alone."""
        return self.model.score_kind

    def class_scores(self, rows: Ints, replaced: Mapping[str, Array]) -> Floats:
        """Like `predict`, but give scores by row and class. The model must have some."""
        scores = np.empty((len(rows), len(self.classes.values)))
        for part, frame in self._batches(rows, replaced):
            scores[part] = self.model.class_scores(frame, "randomised rows")
        return scores

    def _batches(self, rows: Ints, replaced: Mapping[str, Array]) -> Iterator[tuple[slice, Any]]:
        """Yield the model's inputs for one call at a time, with their place among the rows."""
        for start in range(0, len(rows), self.batch_rows):
            part = slice(start, start + self.batch_rows)
            yield part, self.test.inputs(rows[part], {n: v[part] for n, v in replaced.items()})


_MOST_COPIES = 100
_MOST_CATEGORIES = 1_000

_CORRECTED = FindingKind.warning(
    "already_randomised",
    "A test column [was collected by randomized response](data.md#already-randomised), and the "
    "figures are corrected for it",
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
_INFERRED = FindingKind.warning(
    "inferred_categories",
    "The categories of a column that was already randomised came from the data",
    "The categories of {column} were inferred from its responses. If the mechanism had others, the "
    "correction is wrong: declare them.",
)


def corrected(subject: Subject, options: DataOptions) -> Subject:
    """Correct the subject's rows and groups for the columns in `already_randomised`."""
    problems, columns = Problems(), {}
    for name, declared in options.already_randomised.items():
        with problems.collect("already_randomised: "):
            columns[name] = Collected(_categories(subject, name, options), declared.epsilon)
    problems.raise_if_any()
    if not columns:
        return subject
    findings, trains = list(subject.findings), subject.train is not None
    for name, column in columns.items():
        is_input = name in subject.domains
        facts = {"epsilon": column.epsilon, "categories": list(map(as_text, column.categories))}
        findings.append(_CORRECTED(column=name, **facts, is_input=is_input, trains=trains))
        is_declared = is_input and name not in subject.inferred
        if not (is_declared or options.already_randomised[name].categories):
            findings.append(_INFERRED(column=name))
    inputs = {n: subject.test.private[n].values for n in columns if n in subject.domains}
    if (count := math.prod(len(columns[name].categories) for name in inputs)) > _MOST_COPIES:
        raise InputError(
            f"already_randomised: the model takes {listing(inputs)}, so each row needs {count:,} "
            f"predictions, over the limit of {_MOST_COPIES}. Audit rows with true values."
        )
    copies, values = copies_of(inputs, columns) if inputs else (None, {})
    person = copies.person if copies else np.arange(len(subject.test))
    partitions = [regrouped(partition, person, values, columns) for partition in subject.partitions]
    if copies:
        whole = subject.only(person).with_values(values)
        # A model that answers at random must keep the answers that were inspected.
        clean = np.where(copies.reported, subject.clean[person], whole.clean)
        weights = whole.weights * copies.factor
        whole = replace(whole, clean=clean, weights=weights, copies=copies)
        subject = replace(whole, train=subject.train, train_partitions=subject.train_partitions)
    return replace(subject, partitions=partitions, findings=findings, collected=columns)


def _categories(subject: Subject, name: str, options: DataOptions) -> tuple[object, ...]:
    """Check that a column can be corrected, and find the categories it was randomised among."""
    declared = options.already_randomised[name].categories
    inputs = subject.layout.gather(subject.test.features.columns)
    grouped = {column: p for p in subject.partitions for column in p.columns}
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
        positions = match(np.array(declared or (), dtype=object), domain.categories)
        if declared and (len(declared) != len(domain.categories) or UNKNOWN in positions):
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
    categories = declared or tuple(text for text in seen if text != MISSING_GROUP)
    if not 2 <= len(categories) <= _MOST_CATEGORIES:
        raise InputError(
            f"{name!r} needs from 2 to {_MOST_CATEGORIES:,} categories, and has "
            f"{len(categories):,}. Declare those among which it was randomised."
        )
    return categories
