"""Checks on the people behind the rows: that none is exposed, and that none is counted twice.

- A group or an inferred category that under ten people hold could identify them. Such groups are
  pooled, and such categories are masked in the result and refused in a plan.
- Test rows that are also training rows make a model look better than it is.
- If one person has several rows and the audit is not told, its intervals are too narrow, and that
  person spends more ε than is reported.

With `person`, the sizes of groups count people, and every split keeps a person's rows on one side.
No output holds an identifier. Test rows that equal training rows are reported from a sure excess of
2% over what duplicates explain. Copies that were made by oversampling before the split look like
chance, and are not found.

Without `person`, a column's name and counts may show that people repeat. `patient_nbr`, `userId`
and `customer` are named like identifiers, while `zip_code` and `admission_type_id` are not.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import binom, gamma, hypergeom

from ldpaudit.attach.subject import Subject
from ldpaudit.data.groups import FEW_PEOPLE, Partition, may_be_alike, pooled, refuse_alike
from ldpaudit.data.loading import LoadedData, rows_by_identifier
from ldpaudit.data.parquet_folder import ParquetFolder
from ldpaudit.data.rows import Rows
from ldpaudit.data.tables import Table
from ldpaudit.domains import Categorical
from ldpaudit.errors import InputError, listing
from ldpaudit.models import Model
from ldpaudit.numerics import Ints
from ldpaudit.schema.data_settings import DataOptions
from ldpaudit.schema.findings import Finding, FindingKind


def with_pooled_groups(subject: Subject) -> Subject:
    """Pool the groups that have too few people to be shown.

    Groups by a column that was already randomised are pooled later, in `measure`, which has their
    estimated sizes.
    """
    if any(column in subject.collected for p in subject.partitions for column in p.columns):
        return subject
    test = pooled(subject.partitions, subject.person_of_row)
    return replace(subject, partitions=test, train_partitions=pooled(subject.train_partitions))


def refuse_alike_groupings(subject: Subject, files: Iterable[Subject] | None) -> None:
    """Refuse groupings so alike that the difference between them would expose a few people.

    With `files`, the subject is only a sample of them. They are read if the sample leaves a doubt.
    """
    if files is None:
        refuse_alike(_true_groupings(subject), subject.person_of_row)
    elif may_be_alike(_true_groupings(subject)):
        by_file = [_true_groupings(file.as_reported()) for file in files]
        refuse_alike(list(map(_joined, zip(*by_file, strict=True))), None)


def _true_groupings(subject: Subject) -> list[Partition]:
    """List the groupings that use no column that was already randomised."""
    return [p for p in subject.partitions if subject.collected.keys().isdisjoint(p.columns)]


def _joined(by_file: Sequence[Partition]) -> Partition:
    """Join one grouping over all files, which may spell a group's name in different ways."""
    places: dict[tuple[str, ...], int] = {}
    codes = []
    for partition in by_file:
        names = [tuple(value.strip().casefold() for value in group) for group in partition.values]
        codes.append(np.array([places.setdefault(n, len(places)) for n in names])[partition.codes])
    return Partition(by_file[0].columns, list(places), np.concatenate(codes))


def without_rare_names(stored: Any, rare: Mapping[str, list[int]]) -> Any:
    """Copy a result's JSON, with placeholders for the names of rare categories.

    `rare` has the positions of those categories, by private column.
    """

    def masked(name: str, column: dict[str, Any]) -> dict[str, Any]:
        stand_ins = {at: f"(rare category {n})" for n, at in enumerate(rare[name], start=1)}
        names = [stand_ins.get(at, text) for at, text in enumerate(column["categories"])]
        return column | {"categories": names}

    if isinstance(stored, list):
        return [without_rare_names(item, rare) for item in stored]
    if not isinstance(stored, dict):
        return stored
    # A plan must list its categories, since its clients read values by them.
    copy = {k: v if k == "plan" else without_rare_names(v, rare) for k, v in stored.items()}
    if setup := copy.get("setup"):
        setup["private"] |= {name: masked(name, setup["private"][name]) for name in rare}
    for was, rule in zip(stored.get("rules", ()), copy.get("rules", ()), strict=True):
        # Where every category is rare, so is the fill.
        if rule != was and "fill" in rule and was["fill"] not in rule["categories"]:
            name = rule["categories"][was["categories"].index(was["fill"])]
            formula = copy["formulas"][rule["name"]].replace(repr(was["fill"]), name)
            rule["fill"], copy["formulas"][rule["name"]] = name, formula
            if rule["name"] in copy.get("fill_by_column", ()):
                copy["fill_by_column"][rule["name"]] = name
    is_rule = "categories" in copy and "mechanism" in copy and copy.get("name") in rare
    return masked(copy["name"], copy) if is_rule else copy


def refuse_rare_categories(subject: Subject) -> None:
    """Refuse to make a plan that would publish an inferred category that under ten people hold."""
    train = subject.train

    def is_rare_in_training(name: str, category: int) -> bool:
        if train is None or (subject.persons is not None and train.person_hashes is None):
            return True
        rows = np.flatnonzero(train.private[name].values == category)
        people = rows if train.person_hashes is None else np.unique(train.person_hashes[rows])
        return len(people) < FEW_PEOPLE

    rare = [(name, code) for name in subject.private for code in rare_categories(subject, name)]
    if names := dict.fromkeys(name for name, code in rare if is_rare_in_training(name, code)):
        raise InputError(
            f"The categories of {listing(names)} were inferred from the data, and under ten people "
            "hold one of them. A plan would publish it, so declare the column's `categories`."
        )


def rare_categories(subject: Subject, name: str) -> list[int]:
    """List the positions of a column's inferred categories that under ten test people hold."""
    domain = subject.private[name]
    if name not in subject.inferred or not isinstance(domain, Categorical):
        return []
    rows, count = np.flatnonzero(subject.reported), len(domain.categories)
    persons = rows if subject.persons is None else subject.persons[rows]
    codes = np.array([subject.test.private[c].values[rows] for c in subject.layout.columns([name])])
    held = np.unique((persons * count + codes)[codes >= 0]) % count
    return np.flatnonzero(np.bincount(held, minlength=count) < FEW_PEOPLE).tolist()


_MOST_COLUMNS = 256
_LEAST_EXCESS = 0.02
_FALSE_ALARMS = 1e-3

ROWS_IN_TRAINING = FindingKind.serious(
    "test_rows_in_training",
    "More test rows [are training rows](data.md#test-rows-that-are-training-rows) than chance "
    "duplicates explain",
    lambda share, by_chance, identical: (
        (
            "The test set and the training set hold the same rows. "
            if identical
            else f"{share:.0%} of the test rows equal a training row, where chance duplicates "
            f"explain {by_chance:.0%}. "
        )
        + "A model does better on rows that it has seen, so the figures may be too good. Test it "
        "on rows that were kept out of training."
    ),
)


def overlap_findings(test: Rows, train: Rows) -> Iterator[Finding]:
    """Report if more test rows equal a training row than chance duplicates explain.

    In an honest split, a test row has a twin among the training rows about as often as a training
    row has one among the others. A training table that was repeated whole counts once.
    """
    patterns = _patterns(test, train)
    in_test = np.bincount(patterns[: len(test)], minlength=patterns.max() + 1)
    in_train = np.bincount(patterns) - in_test
    matched, identical = int(in_test[in_train > 0].sum()), np.array_equal(in_test, in_train)
    share = matched / len(test)
    for by_chance, p_value in (
        _by_duplicates(matched, in_test, in_train // np.gcd.reduce(in_train)),
        _by_distinct_rows(matched, in_test, int((in_train > 0).sum())),
    ):
        if identical or (share - by_chance >= _LEAST_EXCESS and p_value < _FALSE_ALARMS):
            yield ROWS_IN_TRAINING(share=share, by_chance=by_chance, identical=identical)
            return


def _by_duplicates(matched: int, in_test: Ints, in_train: Ints) -> tuple[float, float]:
    """Return the share of matches that the tables' duplicates explain, and `matched`'s p-value.

    `in_test` and `in_train` count how often each distinct row occurs in each table.
    """
    test_rows, train_rows = in_test.sum(), in_train.sum()
    # The test set's own rate of duplicates stands in where the training set's were removed.
    by_chance = max(counts[counts > 1].sum() / counts.sum() for counts in (in_train, in_test))
    # Fisher's exact test. Duplicates are not independent, so the training rows count for fewer, by
    # the variance of Good and Turing's estimate (Esty, 1983).
    singles, doubles = (in_train == 1).sum(), (in_train == 2).sum()
    inflation = max(2, 1 + 2 * doubles / max(1, singles * (1 - singles / train_rows)))
    effective = int(train_rows / inflation)
    twins = round(by_chance * effective)
    return by_chance, hypergeom.sf(matched - 1, test_rows + effective, matched + twins, test_rows)


def _by_distinct_rows(matched: int, in_test: Ints, distinct_in_train: int) -> tuple[float, float]:
    """Do as `_by_duplicates`, with a bound that oversampling the training rows cannot inflate.

    Common rows turn up first, so a table's chance of holding a new row's twin grows at most in
    proportion to its distinct rows. The twins within the test set, which come in pairs, give the
    rate.
    """
    test_rows = in_test.sum()
    most_twins = 2 * gamma.isf(_FALSE_ALARMS, in_test[in_test > 1].sum() / 2 + 1)
    scale = max(1, distinct_in_train / np.count_nonzero(in_test))
    by_chance = min(1.0, float(scale * most_twins / test_rows))
    return by_chance, binom.sf(matched - 1, test_rows, by_chance)


def _patterns(test: Rows, train: Rows) -> Ints:
    """Number the test rows and then the training rows, so that equal rows share a number.

    The labels count too. For wide rows, such as images, an even spread of the columns is enough.
    """
    step = -(-test.features.shape[1] // _MOST_COLUMNS)
    features = pd.concat([rows.features.iloc[:, ::step] for rows in (test, train)])
    with np.errstate(over="ignore"):  # One table may have been saved in single precision.
        features = features.astype(dict.fromkeys(features.select_dtypes("float64"), "float32"))
    labels = np.concatenate([test.labels, train.labels])
    return Rows(features, labels, {}).patterns([], labels)[1]


_PEOPLE = (
    "account applicant author borrower child citizen client cust customer donor driver emp "
    "employee individual learner member participant pat patient person player pupil resident "
    "respondent speaker student subj subject subscriber user visitor voter worker writer"
).replace(" ", "|")
_ID = "id|identifier|nbr|uuid|guid|uid"
_AFTER_A_PERSON = f"{_ID}|code|hash|idx|key|name|no|nr|num|number|ref"
_NOT_PEOPLE = (
    "area batch branch brand campaign category city class clinic code country county day "
    "department diagnosis disposition district drug fold group hospital index item label level "
    "line location model movie occupation plan postcode product region row school site source "
    "state status store type version week zip"
).replace(" ", "|")
# Patterns for a name's words, each with the fewest values that make such a column an identifier.
# The less the name says, the more values it takes to tell it from a code.
_NAMES = {
    rf"(.* )?({_PEOPLE}) ?({_AFTER_A_PERSON})|({_ID}) ({_PEOPLE})|mrn|ssn|usubjid": 1,
    rf"{_PEOPLE}|{_ID}|pid|eid|e ?mail( address)?": FEW_PEOPLE,
    rf"(?!.*\b({_NOT_PEOPLE})\b).*\b({_ID})\b.*": 30,
}


def name_words(name: str) -> list[str]:
    """Split a column's name into lower-case words: `userId` has "user" and "id"."""
    return re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def _fewest_values(name: str) -> int | None:
    """Return how many values make a column of this name an identifier, or None if none do."""
    words = " ".join(name_words(name))
    return next((fewest for names, fewest in _NAMES.items() if re.fullmatch(names, words)), None)


def repeats_people(name: str, rows_by_value: Ints) -> bool:
    """Whether a column's name and counts suggest that some people have several rows."""
    fewest = _fewest_values(name)
    return fewest is not None and len(rows_by_value) >= fewest and bool(rows_by_value.max() > 1)


def _identifier_columns(table: Table, used: Collection[str]) -> Iterator[tuple[str, pd.Series]]:
    """Yield the unused columns, index levels and arrays that are named like identifiers.

    Those whose names most surely mean a person come first.
    """
    frame = table.frame
    levels = [name for name in frame.index.names if isinstance(name, str)]
    columns = [name for name in table.layout.shapes or frame.columns if name in frame]
    names = [name for name in [*columns, *levels, *table.unread] if name not in used]
    fewest = {name: count for name in names if (count := _fewest_values(name))}
    for name in sorted(fewest, key=fewest.__getitem__):
        if name in frame:
            yield name, frame[name]
        elif name in levels:
            yield name, frame.index.get_level_values(name).to_series()
        elif (array := table.unread[name]()) is not None:
            yield name, array.take(frame.index)


REPEATED_PEOPLE = FindingKind.serious(
    "repeated_people",
    "A column looks like it [names people](data.md#people-with-several-rows), its values repeat, "
    "and `person` is not set",
    "The column {column} looks like an identifier, and has {people:,} values in {rows:,} rows of "
    "the {table} table. If these are people, the intervals are too narrow and one person spends ε "
    "up to {most_rows:,} times. Set `person` to this column, or to false if the rows are "
    "independent.",
)
PEOPLE_IN_TRAINING = FindingKind.serious(
    "people_in_training",
    "Some people have both test rows and training rows, or the training table does not say",
    lambda column, people, test_people: (
        f"The training table has no column {column}, so it may hold the test rows' people. Add "
        "that column."
        if people is None
        else f"By {column}, the training table holds {people:,} of the {test_people:,} people in "
        "the test rows, so the figures may flatter the model. Split the data by person."
    ),
)
_COLLECTIONS_UNDERSTATED = FindingKind.serious(
    "collections_understated",
    "`collections` is smaller than the number of rows that one person has",
    "`collections` is {collections:,}, but one person has {most_rows:,} rows, and each spends ε "
    "again. Leave `collections` out, or raise it to {most_rows:,}.",
)


def repeated_identifiers(
    model: Model,
    features: list[str],
    table: Table,
    options: DataOptions,
    folder: ParquetFolder | None = None,
) -> Iterator[tuple[str, dict[str, int]]]:
    """Find the columns that seem to identify people with several rows, each with its counts.

    With `folder`, the table is a sample of it. A person may have one row in each file, so these
    columns are then read whole.
    """
    used = {options.label, options.weights or "", options.split.column if options.split else ""}
    # A function that names no inputs is handed every column, whether it takes it or not.
    knows_inputs = options.features or model.input_count or model.input_names([])
    for name, column in _identifier_columns(table, used):
        if knows_inputs and name in features and name not in model.dropped_inputs(features):
            continue
        whole = folder.column(name) if folder and folder.has(name) else column
        rows = rows_by_identifier(whole)
        if repeats_people(name, rows):
            yield name, {"people": len(rows), "rows": int(rows.sum()), "most_rows": int(rows.max())}


def people_findings(
    subject: Subject, data: LoadedData, collections: int | None, folder: ParquetFolder | None
) -> Iterator[Finding]:
    """Report undeclared repeated people, too low a `collections`, and people in both tables."""
    options, features = data.options, list(subject.layout.gather(subject.test.features.columns))
    if options.person is None:
        by_column: dict[str, Finding] = {}
        for role, table in zip(("test", "training"), data.tables, strict=False):
            repeated = repeated_identifiers(subject.model, features, table, options, folder)
            for name, counts in repeated:
                by_column.setdefault(name, REPEATED_PEOPLE(column=name, table=role, **counts))
        yield from by_column.values()
    if not data.persons:
        return
    if collections is not None and collections < data.most_rows:
        yield _COLLECTIONS_UNDERSTATED(collections=collections, most_rows=data.most_rows)
    test, *train = data.persons
    shared = len(np.intersect1d(test, train[0])) if train else None
    if len(data.tables) > 1 and shared != 0:
        yield PEOPLE_IN_TRAINING(column=options.person, people=shared, test_people=subject.people)
