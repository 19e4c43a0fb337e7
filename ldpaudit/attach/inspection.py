"""Inspects a model with its data, for what a reviewer should know before trusting any figure.

For example, a model may answer at random, give every row one class, or ignore a private column. The
data may hold categories that the model never saw, or values outside a declared range. Each of these
becomes a finding, and a serious one stops a pass.

An input that never moves the output in 4,096 tries may be unused, or the model may be getting it in
a form that it does not know. In the second case, noise on that input would only seem to cost
nothing, so the audit reports it. The exception is an input that the model's trees or weights prove
to be unused.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import reduce
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
from numpy.random import Generator
from pandas.api.types import infer_dtype, is_numeric_dtype

from ldpaudit.attach.people import overlap_findings
from ldpaudit.attach.probing import UNKNOWN_WORD, Changed, replacing, responsive_inputs, sample_rows
from ldpaudit.attach.subject import Subject
from ldpaudit.data.columns import UNKNOWN, Vocabularies, as_text, distinct_values, is_missing_word
from ldpaudit.data.model_types import variants
from ldpaudit.data.rows import with_values
from ldpaudit.domains import Numeric
from ldpaudit.errors import InputError, listing
from ldpaudit.models import structure
from ldpaudit.models.structure import LinearHead
from ldpaudit.numerics import Array, Bools, Floats, Ints
from ldpaudit.schema.findings import KINDS, Finding, FindingKind, accuracy_advice, merged

_PROBES = 2048
_TRIES = (32, 4096)
"""The sizes of the samples in which an input may show an effect, one after the other."""
_MOST_VALUES = 4_000_000
_ROWS_FOR_PROOF = 1024
_IF_FORMULAS = "If it holds formulas, have the workbook calculate them, and save it again."


def _no_effect_message(column: str, private: bool, confirmed: bool) -> str:
    doubt = "Either it hardly uses that input, or it was trained on other values than it gets here"
    doubt += ", and then noise on it only seems to cost nothing. " if private else ". "
    seen = f"The model's output never moved when {column} was changed in a sample of rows. "
    return seen + ("" if confirmed else doubt) + accuracy_advice(confirmed)


def _blank_message(column: str, table: str, rows: int, table_rows: int, ignored: bool) -> str:
    files = f"files with {rows:,} of the {table} rows"
    where = f"the {table} table" if rows == table_rows else files
    blank = f"The input {column} is blank throughout {where}"
    return f"{blank}, so the figures are those of a model without it. {_IF_FORMULAS}"


_RANDOM = FindingKind.serious(
    "random_predictions",
    "The same row got different predictions",
    "The model's predictions are random, or depend on the other rows of a batch: the same row got "
    "different answers. Utility is sampled and counts that randomness as a change of prediction, "
    "and no robustness regions are given. Give a model that answers each row by itself, with any "
    "randomness turned off.",
)
_CONSTANT = FindingKind.serious(
    "constant_predictions",
    "The model gives every test row one class",
    "The model predicts {label} for every test row, so high utility or low disparity says nothing "
    "in its favour. Check that it gets its inputs in the form that it was trained on.",
)
ASSUMED_ORDER = FindingKind.warning(
    "assumed_feature_order",
    "The model does not name its inputs, and `features` is not set",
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
_MISSING_WORDS = FindingKind.warning(
    "missing_words_as_text",
    "Words such as `NA` were kept as text, and the model could not say whether they are missing",
    lambda column, words: (
        f"{column} holds {listing(words)}, which the model got as text. If it was "
        "trained with those as missing values, empty the cells or give a Parquet file."
    ),
)
_MIXED_SPELLINGS = FindingKind.warning(
    "mixed_spellings",
    "An input mixes spellings, and the model does not say which it knows",
    "{column} holds values that differ only in case or spaces. The model does not list its "
    "categories, so it got them as they are.",
)
_PRIVATE_DROPPED = FindingKind.warning(
    "private_column_dropped",
    "The model provably ignores a private column, or elements of an array: its pipeline drops it, "
    "no tree splits on it, or its weights are 0",
    lambda column, dropped, elements: (
        f"The model ignores {column}, so randomising that column changes nothing. It need not be "
        "collected."
        if dropped == elements
        else f"The model drops {dropped} of the {elements} elements of {column} before it "
        "predicts. They count toward the total ε, and randomising them changes nothing."
    ),
)
_INFERRED = FindingKind.warning(
    "inferred_domain",
    "A domain came from the data; a deployment must fix it beforehand",
    "The domain of {column} was inferred from the data. A deployment must fix it before collecting "
    "anything, or the domain itself gives values away.",
)
_MISSING_VALUES = FindingKind.info(
    "missing_private_values",
    "A private column has [missing values](mechanisms.md#missing-values)",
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
_NO_EFFECT = FindingKind(
    "input_without_effect",
    "The model's output never moved when a text input or a private column was changed. It is "
    "serious for a private column, unless `expected_accuracy` confirms the reading",
    lambda private, confirmed, **_: "serious" if private and not confirmed else "warning",
    _no_effect_message,
)
_BLANK = FindingKind(
    "blank_input",
    "An input is blank throughout a file of a folder, or throughout a table. The second is "
    "serious, unless the model provably ignores the input",
    lambda rows, table_rows, ignored, **_: (
        "serious" if rows == table_rows and not ignored else "warning"
    ),
    _blank_message,
    counts=("rows", "table_rows"),
)


def is_repeatable(subject: Subject, rng: Generator) -> bool:
    """Say whether rows keep their predictions when they are asked again, in other batches."""

    def differs(rows: Ints) -> bool:
        return bool((subject.predict(rows, {}) != subject.clean[rows]).any())

    rows = rng.integers(len(subject.test), size=_PROBES)
    # Rows of one class alone expose a model that ranks or scales within its batch.
    alike = rows[subject.clean[rows] == subject.clean[rows[0]]]
    return not (differs(rows) or differs(alike))


def inspect(subject: Subject, vocabularies: Vocabularies) -> Iterator[Finding]:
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
    features, private = subject.test.features, subject.layout.gather(subject.domains)
    dropped = set(subject.model.dropped_inputs(list(features.columns)))
    # A model that drops only some of an answer's indicators still takes the answer.
    dropped |= {n for n in subject.domains if dropped.issuperset(subject.test.columns([n]))}
    if subject.repeatable:
        used = [name for name, columns in private.items() if not dropped.issuperset(columns)]
        idle = _idle(subject, used, _random_private)
        ignored = _ignored_private(subject, idle)
        for name in [*idle, *_idle(subject, _text_inputs(subject, dropped), _random_text)]:
            if name not in ignored:
                yield _NO_EFFECT(column=name, private=name in idle, confirmed=False)
        dropped.update(subject.layout.columns(ignored))
    for name in private:
        yield from _inspect_private(subject, name, dropped)
    yield from _blank_inputs(subject, dropped)
    if subject.train is not None:
        yield from overlap_findings(subject.test, subject.train)
    for name, columns in subject.layout.gather(vocabularies).items():
        if unseen := _rows_with(_is_unseen(features[c], vocabularies) for c in columns):
            yield _UNSEEN(column=name, rows=unseen, table_rows=len(subject.test), confirmed=False)


def _is_unseen(column: pd.Series, vocabularies: Vocabularies) -> Bools:
    """Mark the cells whose category the model does not know. Missing cells are not marked."""
    codes, values = pd.factorize(column)
    positions = vocabularies[column.name].positions(list(values))
    return np.append(np.equal(positions, UNKNOWN), False)[codes]


def _rows_with(marks: Iterable[Bools]) -> int:
    """Count the rows that are marked in any column."""
    return int(reduce(np.logical_or, marks).sum())


def inspect_text(subject: Subject, vocabularies: Vocabularies, untyped: bool) -> Iterator[Finding]:
    """Report text that may be misread, in the columns whose categories the model does not list.

    `untyped` says that the test rows came from a text file.
    """
    for name, column in subject.test.features.items():
        if name in vocabularies or column.dtype.kind != "O":
            continue
        is_private, is_text = name in subject.domains, infer_dtype(column) == "string"
        if is_text and not is_private and variants(column):
            yield _MIXED_SPELLINGS(column=name)
        undeclared = untyped and (not is_private or name in subject.inferred)
        if undeclared and (words := list(filter(is_missing_word, distinct_values(column)))):
            yield _MISSING_WORDS(column=name, words=words)


def _inspect_private(subject: Subject, name: str, dropped: set[str]) -> Iterator[Finding]:
    """Report on one private column, or on one array with all its elements."""
    domain, columns = subject.private[name], subject.layout.columns([name])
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
    for kind in (_NO_EFFECT, _CONSTANT):
        whole += [f for f in by_file[0] if f.code == kind.code and all(f in g for g in by_file)]
    absent = [f.fields for findings in by_file for f in findings if f.code == _ABSENT_CLASS.code]
    if len(absent) == len(by_file):
        labels = [name for name in absent[0]["labels"] if all(name in f["labels"] for f in absent)]
        classes = max(fields["classes"] for fields in absent)
        whole += [_ABSENT_CLASS(labels=labels, classes=classes)] if labels else []
    combined = {each.code for each in counted}
    combined |= {_NO_EFFECT.code, _CONSTANT.code, _ABSENT_CLASS.code}
    return [*dict.fromkeys(f for f in every if f.code not in combined), *whole]


def _blank_inputs(subject: Subject, dropped: set[str]) -> Iterator[Finding]:
    """Report each input that is missing in every row of the test or training table."""
    for role, rows in subject.tables.items():
        suspects = rows.features.columns[rows.features.head(1).isna().all()]
        blank = {name for name in suspects if rows.features[name].isna().all()}
        for name, columns in subject.layout.gather(rows.features.columns if blank else []).items():
            if blank.issuperset(columns):
                ignored = dropped.issuperset(columns) or _ignores_numbers_in(subject, columns)
                counts = {"rows": len(rows), "table_rows": len(rows)}
                yield _BLANK(column=name, table=role, ignored=ignored, **counts)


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
    return any(_provably_ignored(subject, sample, [with_values(features, sample, numbers)]))


def refuse_blank_private(findings: Iterable[Finding], private: Iterable[str]) -> None:
    """Refuse a private column with no values. It has nothing to randomise, so it would pass."""
    if problems := [
        f"The private column {blank['column']!r} is blank throughout the {blank['table']} table, "
        f"so there is nothing to randomise. Fill it in. {_IF_FORMULAS}"
        for blank in (finding.fields for finding in findings if finding.code == _BLANK.code)
        if blank["column"] in private and blank["rows"] == blank["table_rows"]
    ]:
        raise InputError(*problems)


def _ignored_private(subject: Subject, names: list[str]) -> list[str]:
    """Find those of these private columns or arrays that the model provably ignores."""
    if not names:
        return []
    sample = _rows_for_proof(subject)
    changed = _random_private(subject, names, sample, np.random.default_rng(0))
    rows, everywhere = np.arange(len(sample)), np.ones(len(sample), dtype=bool)
    proofs = _provably_ignored(subject, sample, (changed(rows, {n: everywhere}) for n in names))
    return list(compress(names, proofs))


def _text_inputs(subject: Subject, dropped: set[str]) -> list[str]:
    """List the public text inputs that are not `dropped`, nor yet seen to move the output."""
    features, known = subject.test.features, subject.model.input_values
    unprotected = set(subject.unprotected) - dropped - set(known.responsive if known else ())
    others = [] if subject.layout else features.select_dtypes(exclude=["number", "bool"])
    kinds = ("string", "categorical")
    return [name for name in others if name in unprotected and infer_dtype(features[name]) in kinds]


def _idle(subject: Subject, names: list[str], change: Callable[..., Changed]) -> list[str]:
    """Find the inputs that never move the output. A model that refuses a value has used it.

    `change` draws their new values, for a sample of the test rows.
    """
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


def _random_private(subject: Subject, names: list[str], sample: Ints, rng: Generator) -> Changed:
    """Change private columns to uniform draws from their domains, with extra weight on the ends."""
    columns, new = subject.layout.gather(subject.domains), dict[str, Array]()
    for name in names:
        domain, shape = subject.domains[columns[name][0]], (len(columns[name]), len(sample))
        if isinstance(domain, Numeric):
            values: Array = domain.from_unit(np.clip(rng.uniform(-0.1, 1.1, shape), 0, 1))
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


def _random_text(subject: Subject, names: list[str], sample: Ints, rng: Generator) -> Changed:
    """Change text inputs to other values of their column, or to an unknown word if it has one."""
    frame, new = subject.test.inputs(sample, {}), {}
    for name in names:
        column = subject.test.features[name]
        if isinstance(column.dtype, pd.CategoricalDtype):
            values = pd.Series(column.cat.categories, dtype=column.dtype)
        elif len(values := column.drop_duplicates()) == 1:
            values = pd.Series([UNKNOWN_WORD], dtype=column.dtype)
        values = values if len(values) else frame[name]
        new[name] = values.take(rng.integers(len(values), size=len(sample)))
    return replacing(frame, new)


def _provably_ignored(subject: Subject, sample: Ints, frames: Iterable[pd.DataFrame]) -> list[bool]:
    """Say for each change whether it reaches no split of a tree and no weight other than 0.

    Each of the `frames` is the `sample` of test rows with other values in one input. The list is
    empty for a model whose structure cannot be read.
    """
    model, rows = subject.model, subject.test.inputs(sample, {})
    with warnings.catch_warnings(action="ignore"):  # The model's `predict` has given them already.
        try:
            members, before = model.structure(rows).members, model.inputs(rows)
        except structure.Unreadable:
            return []
        return [all(_ignores(m, before, model.inputs(frame)) for m in members) for frame in frames]


def _ignores(member: structure.Member, before: Any, after: Any) -> bool:
    """Say whether one member of the model uses the same features before and after a change."""
    try:
        prepared = [structure.apply(member.steps, rows.copy()) for rows in (before, after)]
        used_before, used_after = (_used_features(member, rows) for rows in prepared)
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
