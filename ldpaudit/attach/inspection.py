"""Inspects a model with its data, for what a reviewer should know before trusting any figure.

For example, a model may answer at random, give every row one class, or ignore a private column. The
data may hold categories that the model never saw, or values outside a declared range. Each of these
becomes a finding, and a serious one stops a pass.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import reduce

import numpy as np
import pandas as pd

from ldpaudit.attach import probing
from ldpaudit.attach.people import overlap_findings
from ldpaudit.attach.subject import Subject
from ldpaudit.data.columns import UNKNOWN, Vocabulary, as_text, distinct_values, is_missing_word
from ldpaudit.data.model_types import variants
from ldpaudit.domains import Numeric
from ldpaudit.errors import listing
from ldpaudit.numerics import Bools, Ints
from ldpaudit.schema.findings import KINDS, Finding, FindingKind, accuracy_advice, merged

_PROBES = 2048

_RANDOM = FindingKind(
    "random_predictions",
    "The same row got different predictions",
    "serious",
    "The model's predictions are random, or depend on the other rows of a batch: the same row got "
    "different answers. Utility is sampled and counts that randomness as a change of prediction, "
    "and no robustness regions are given. Give a model that answers each row by itself, with any "
    "randomness turned off.",
)
_CONSTANT = FindingKind(
    "constant_predictions",
    "The model gives every test row one class",
    "serious",
    "The model predicts {label} for every test row, so high utility or low disparity says nothing "
    "in its favour. Check that it gets its inputs in the form that it was trained on.",
)
ASSUMED_ORDER = FindingKind(
    "assumed_feature_order",
    "The model does not name its inputs, and `features` is not set",
    "warning",
    lambda inputs: (
        "The model does not name its inputs, so it got the table's columns in their "
        f"order: {listing(inputs)}. Set `features` to confirm it."
    ),
)
_ABSENT_CLASS = FindingKind(
    "class_not_in_test",
    "A class has no test row. It is serious where only one class has any",
    lambda labels, classes: "serious" if classes - len(labels) == 1 else "warning",
    lambda labels, classes: (
        f"No test row has the label {listing(labels)}, so nothing shows what noise costs such "
        "people. Balanced accuracy and its chance level cover the other classes. Add test rows."
    ),
)
_UNSEEN = FindingKind(
    "unseen_category",
    "The data holds categories that the model was not trained on. It is serious in over half of "
    "the rows, unless `expected_accuracy` confirms the reading",
    lambda rows, table_rows, confirmed, **_: (
        "serious"
        if rows > 0.5 * table_rows and not confirmed
        else ("warning" if rows > 0.01 * table_rows else "info")
    ),
    lambda column, rows, table_rows, confirmed: (
        f"In {rows} test rows, {column} holds a category that the model was not trained on."
        + f" {accuracy_advice(confirmed)}" * (rows > 0.5 * table_rows)
    ),
    counts=("rows", "table_rows"),
)
_MISSING_WORDS = FindingKind(
    "missing_words_as_text",
    "Words such as `NA` were kept as text, and the model could not say whether they are missing",
    "warning",
    lambda column, words: (
        f"{column} holds {listing(words)}, which the model got as text. If it was "
        "trained with those as missing values, empty the cells or give a Parquet file."
    ),
)
_MIXED_SPELLINGS = FindingKind(
    "mixed_spellings",
    "An input mixes spellings, and the model does not say which it knows",
    "warning",
    "{column} holds values that differ only in case or spaces. The model does not list its "
    "categories, so it got them as they are.",
)
_PRIVATE_DROPPED = FindingKind(
    "private_column_dropped",
    "The model provably ignores a private column, or elements of an array: its pipeline drops it, "
    "no tree splits on it, or its weights are 0",
    "warning",
    lambda column, dropped, elements: (
        f"The model ignores {column}, so randomising that column changes nothing. It need not be "
        "collected."
        if dropped == elements
        else f"The model drops {dropped} of the {elements} elements of {column} before it "
        "predicts. They count toward the total ε, and randomising them changes nothing."
    ),
)
_INFERRED = FindingKind(
    "inferred_domain",
    "A domain came from the data; a deployment must fix it beforehand",
    "warning",
    "The domain of {column} was inferred from the data. A deployment must fix it before collecting "
    "anything, or the domain itself gives values away.",
)
_MISSING_VALUES = FindingKind(
    "missing_private_values",
    "A private column has [missing values](mechanisms.md#missing-values)",
    "info",
    "{what} is missing in {rows} of {table_rows} {table} rows. A standard mechanism replaces such "
    "a value by the column's `fill` before the noise, and a plan has a cell for it.",
    counts=("rows", "table_rows"),
)
_CLIPPED = FindingKind(
    "values_clipped",
    "Values lie outside a declared range. It is serious in over a quarter of the rows, unless the "
    "model provably ignores the column",
    lambda rows, table_rows, ignored, **_: (
        "serious" if rows > 0.25 * table_rows and not ignored else "warning"
    ),
    "{what} lies outside its range [{low:g}, {high:g}] in {rows} of {table_rows} {table} rows, and "
    "is clipped before it is randomised. Check the units, or widen the range.",
    counts=("rows", "table_rows"),
)


def is_repeatable(subject: Subject, rng: np.random.Generator) -> bool:
    """Say whether rows keep their predictions when they are asked again, in other batches."""

    def differs(rows: Ints) -> bool:
        return bool((subject.predict(rows, {}) != subject.clean[rows]).any())

    rows = rng.integers(len(subject.test), size=_PROBES)
    # Rows of one class alone expose a model that ranks or scales within its batch.
    alike = rows[subject.clean[rows] == subject.clean[rows[0]]]
    return not (differs(rows) or differs(alike))


def inspect(subject: Subject, vocabularies: Mapping[str, Vocabulary]) -> Iterator[Finding]:
    """Report on the predictions, the private columns, the training rows and unseen categories.

    `vocabularies` has the categories that the model knows, by input.
    """
    if not subject.repeatable:
        yield _RANDOM()
    if len(np.unique(subject.clean)) == 1:
        yield _CONSTANT(label=as_text(subject.classes.values[subject.clean[0]]))
    tested = set(np.unique(subject.test.labels))
    if absent := [as_text(v) for i, v in enumerate(subject.classes.values) if i not in tested]:
        yield _ABSENT_CLASS(labels=absent, classes=len(subject.classes.values))
    dropped = subject.model.dropped_inputs(list(subject.test.features.columns))
    # A model that drops only some of an answer's indicators still takes the answer.
    dropped = dropped | {
        name for name in subject.domains if dropped.issuperset(subject.test.columns([name]))
    }
    if subject.repeatable:
        unexplained, ignored = probing.idle_private_columns(subject, dropped)
        for name in [*unexplained, *probing.idle_text_inputs(subject, dropped)]:
            yield probing.NO_EFFECT(column=name, private=name in unexplained, confirmed=False)
        dropped |= ignored
    for name, columns in subject.layout.gather(subject.domains).items():
        yield from _inspect_private(subject, name, columns, dropped)
    yield from probing.blank_inputs(subject, dropped)
    if subject.train is not None:
        yield from overlap_findings(subject.test, subject.train)
    for name, columns in subject.layout.gather(vocabularies).items():
        strange = [_is_unseen(subject.test.features[c], vocabularies[c]) for c in columns]
        if unseen := _rows_with(strange):
            yield _UNSEEN(column=name, rows=unseen, table_rows=len(subject.test), confirmed=False)


def _is_unseen(column: pd.Series, vocabulary: Vocabulary) -> Bools:
    """Mark the cells whose category the model does not know. Missing cells are not marked."""
    codes, values = pd.factorize(column)
    return np.append(np.equal(vocabulary.positions(list(values)), UNKNOWN), False)[codes]


def _rows_with(marks: Iterable[Bools]) -> int:
    """Count the rows that are marked in any column."""
    return int(reduce(np.logical_or, marks).sum())


def inspect_text(
    subject: Subject, vocabularies: Mapping[str, Vocabulary], from_text_file: bool
) -> Iterator[Finding]:
    """Report text that may be misread, in the columns whose categories the model does not list."""
    for name, column in subject.test.features.items():
        if name in vocabularies or column.dtype.kind != "O":
            continue
        is_private, is_text = name in subject.domains, pd.api.types.infer_dtype(column) == "string"
        if is_text and not is_private and variants(column):
            yield _MIXED_SPELLINGS(column=name)
        undeclared = from_text_file and (not is_private or name in subject.inferred)
        if undeclared and (words := list(filter(is_missing_word, distinct_values(column)))):
            yield _MISSING_WORDS(column=name, words=words)


def _inspect_private(
    subject: Subject, name: str, columns: list[str], dropped: set[str]
) -> Iterator[Finding]:
    """Report on one private column, or on one array with all its elements."""
    domain = subject.domains[columns[0]]
    what = name if len(columns) == 1 else f"An element of {name}"
    if lost := len(dropped.intersection(columns)):
        yield _PRIVATE_DROPPED(column=name, dropped=lost, elements=len(columns))
    if name in subject.inferred:
        yield _INFERRED(column=name)
    for role, rows in subject.tables.items():
        where = {"column": name, "what": what, "table": role, "table_rows": len(rows)}
        parts = [rows.private[column] for column in columns]
        if missing := _rows_with(part.missing for part in parts):
            yield _MISSING_VALUES(rows=missing, **where)
        if isinstance(domain, Numeric) and (
            outside := _rows_with((p.values < domain.low) | (p.values > domain.high) for p in parts)
        ):
            ignored = lost == len(columns)
            yield _CLIPPED(rows=outside, low=domain.low, high=domain.high, ignored=ignored, **where)


def merged_over_parts(parts: Sequence[tuple[int, list[Finding]]]) -> list[Finding]:
    """Combine the findings of a folder's files, each given with its number of rows.

    Counts of rows are added up. An input without effect, constant predictions and an absent class
    hold for the whole test set only if they hold in every file. Other findings are kept once.
    """
    every = [finding for _, findings in parts for finding in findings]
    counted = [f for f in every if f.code in KINDS and KINDS[f.code].counts]
    total = {"table_rows": sum(rows for rows, _ in parts)}  # Files without the finding count too.
    whole = [
        KINDS[f.code](**f.fields | total) if "table_rows" in f.fields else f
        for f in merged(counted)
    ]
    by_file = [findings for rows, findings in parts if rows]
    for kind in (probing.NO_EFFECT, _CONSTANT):
        whole += [f for f in by_file[0] if f.code == kind.code and all(f in g for g in by_file)]
    absent = [f.fields for findings in by_file for f in findings if f.code == _ABSENT_CLASS.code]
    if len(absent) == len(by_file):
        labels = [name for name in absent[0]["labels"] if all(name in f["labels"] for f in absent)]
        classes = max(fields["classes"] for fields in absent)
        whole += [_ABSENT_CLASS(labels=labels, classes=classes)] if labels else []
    combined = {each.code for each in counted}
    combined |= {probing.NO_EFFECT.code, _CONSTANT.code, _ABSENT_CLASS.code}
    return [*dict.fromkeys(f for f in every if f.code not in combined), *whole]
