"""Correcting a subject for the columns in `already_randomised`."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ldpaudit.data.groups import MISSING_GROUP
from ldpaudit.data.randomised import Collected, copies_of, regrouped
from ldpaudit.data.values import UNKNOWN, as_text, match
from ldpaudit.errors import InputError, Problems, listing, suggestion
from ldpaudit.mechanisms import Categorical
from ldpaudit.schema.data_settings import AlreadyRandomised, DataOptions
from ldpaudit.schema.findings import Finding, FindingKind
from ldpaudit.subject.core import Subject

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
