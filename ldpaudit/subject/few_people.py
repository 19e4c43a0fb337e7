"""Keeping the groups and the inferred categories of under ten people out of every output."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ldpaudit.arrays import Ints
from ldpaudit.data.alike_groupings import may_be_alike, refuse_alike
from ldpaudit.data.groups import Partition
from ldpaudit.data.pooling import pooled
from ldpaudit.data.sizes import FEW_PEOPLE
from ldpaudit.errors import InputError, listing
from ldpaudit.mechanisms import Categorical
from ldpaudit.subject.core import Subject


def with_pooled_groups(subject: Subject) -> Subject:
    """Groups of randomised responses are left to `measure`, which has their estimated sizes."""
    if any(column in subject.collected for p in subject.partitions for column in p.columns):
        return subject
    return replace(
        subject,
        partitions=pooled(subject.partitions, _persons(subject)),
        train_partitions=pooled(subject.train_partitions),
    )


def refuse_alike_groupings(subject: Subject, files: Iterable[Subject] | None) -> None:
    """With `files`, the subject is a sample of them, and they are read if it leaves a doubt."""
    if files is None:
        refuse_alike(_true_groupings(subject), _persons(subject))
    elif may_be_alike(_true_groupings(subject)):
        by_file = [_true_groupings(file.as_reported()) for file in files]
        refuse_alike(list(map(_joined, zip(*by_file, strict=True))), None)


def _persons(subject: Subject) -> Ints | None:
    return subject.copies.person if subject.copies and subject.persons is None else subject.persons


def _true_groupings(subject: Subject) -> list[Partition]:
    return [p for p in subject.partitions if subject.collected.keys().isdisjoint(p.columns)]


def _joined(by_file: Sequence[Partition]) -> Partition:
    """One grouping over all files, which may spell a group's name in different ways."""
    places: dict[tuple[str, ...], int] = {}
    codes = []
    for partition in by_file:
        names = [tuple(value.strip().casefold() for value in group) for group in partition.values]
        codes.append(np.array([places.setdefault(n, len(places)) for n in names])[partition.codes])
    return Partition(by_file[0].columns, list(places), np.concatenate(codes))


def without_rare_names(stored: Any, rare: Mapping[str, list[int]]) -> Any:
    """A result's JSON, with stand-ins for the categories at these positions of each column."""

    def masked(name: str, column: dict[str, Any]) -> dict[str, Any]:
        stand_ins = {at: f"(rare category {n})" for n, at in enumerate(rare[name], start=1)}
        names = [stand_ins.get(at, text) for at, text in enumerate(column["categories"])]
        return column | {"categories": names}

    if isinstance(stored, list):
        return [without_rare_names(item, rare) for item in stored]
    if not isinstance(stored, dict):
        return stored
    # A plan must list its categories, since its clients read values by them.
    found = {k: v if k == "plan" else without_rare_names(v, rare) for k, v in stored.items()}
    if setup := found.get("setup"):
        setup["private"] |= {name: masked(name, setup["private"][name]) for name in rare}
    for was, rule in zip(stored.get("rules", ()), found.get("rules", ()), strict=True):
        # Where every category is rare, so is the fill.
        if rule != was and "fill" in rule and was["fill"] not in rule["categories"]:
            name = rule["categories"][was["categories"].index(was["fill"])]
            formula = found["formulas"][rule["name"]].replace(repr(was["fill"]), name)
            rule["fill"], found["formulas"][rule["name"]] = name, formula
    is_rule = "categories" in found and "mechanism" in found and found.get("name") in rare
    return masked(found["name"], found) if is_rule else found


def refuse_rare_categories(subject: Subject) -> None:
    """A plan lists its categories, so it must not list one that only shows who is in the data."""
    train = subject.train

    def is_rare_in_training(name: str, category: int) -> bool:
        if train is None or (subject.persons is not None and train.person_hashes is None):
            return True
        rows = np.flatnonzero(train.private[name].values == category)
        people = rows if train.person_hashes is None else np.unique(train.person_hashes[rows])
        return len(people) < FEW_PEOPLE

    if names := [
        name
        for name in subject.private
        if any(is_rare_in_training(name, category) for category in rare_categories(subject, name))
    ]:
        raise InputError(
            f"The categories of {listing(names)} were inferred from the data, and under ten people "
            "hold one of them. A plan would publish it, so declare the `categories` that your "
            "question offers."
        )


def rare_categories(subject: Subject, name: str) -> list[int]:
    """The positions of the categories that were inferred and that under ten test people hold."""
    domain = subject.private[name]
    if name not in subject.inferred or not isinstance(domain, Categorical):
        return []
    rows, count = np.flatnonzero(subject.reported), len(domain.categories)
    persons = rows if subject.persons is None else subject.persons[rows]
    codes = np.array([subject.test.private[c].values[rows] for c in subject.layout.columns([name])])
    held = np.unique((persons * count + codes)[codes >= 0]) % count
    return np.flatnonzero(np.bincount(held, minlength=count) < FEW_PEOPLE).tolist()
