"""A first guess at an audit's settings, from the model and the data.

Recognising the indicator columns that together hold one answer.
"""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_bool_dtype, is_numeric_dtype

from ldpaudit.attach.attaching import choose_features
from ldpaudit.attach.input_values import with_input_values
from ldpaudit.attach.people import repeated_identifiers
from ldpaudit.data.columns import (
    UNKNOWN,
    Vocabulary,
    as_category,
    distinct_values,
    match,
    typed_column,
)
from ldpaudit.data.groups import FEW_PEOPLE, is_identifier, name_words
from ldpaudit.data.model_types import InputValues, in_known_form, model_features
from ldpaudit.data.private import outward_range
from ldpaudit.data.tables import Table
from ldpaudit.errors import InputError, Problems
from ldpaudit.mechanisms import Categorical, Domain, Numeric
from ldpaudit.mechanisms.domains import UNCLEAR, codes_of, indicators_in
from ldpaudit.models import Model
from ldpaudit.schema.data_settings import DataOptions

_SEPARATOR = re.compile(r"(?<=[^\W_])(_+|[=:.] ?| - | )")
_SEXES = {"m", "f", "male", "female", "man", "woman"}
# Rare flags such as has_cancer and has_asthma may exclude each other by chance.
_FLAGS = {"is", "has", "had", "was", "flag"}


def one_hot_answers(frame: pd.DataFrame, taken: Collection[str]) -> dict[str, Categorical]:
    """Columns of 0 and 1 whose names start alike, and of which no row has two set.

    An answer is named for that start, unless the name is `taken`.
    """
    bits: dict[str, np.ndarray] = {}
    by_start: dict[str, list[str]] = defaultdict(list)
    for name in frame.columns:
        starts = [name[: cut.end()] for cut in _SEPARATOR.finditer(name) if cut.end() < len(name)]
        if starts and (own := _bits(frame[name])) is not None:
            bits[name] = own
            for start in starts:
                by_start[start].append(name)

    answers = {}
    # The most columns first, under the longest start that they all share.
    for start, columns in sorted(by_start.items(), key=lambda p: (-len(p[1]), -len(p[0]))):
        if not bits.keys() >= set(columns):
            continue
        name, values = start.rstrip("_=:.- "), [column[len(start) :] for column in columns]
        cells = np.column_stack([bits[column] for column in columns])
        codes = codes_of(cells, (None, *columns))
        if (codes == UNCLEAR).any():
            continue
        is_whole = not (codes == 0).any() and len(columns) > 1
        is_lone = len(columns) == 1 and values[0].casefold() not in _SEXES
        if not is_whole and (is_lone or name.casefold() in _FLAGS):
            continue
        while name in taken or name in answers:
            name += "_answer"
        other = "other"
        while other in map(str.casefold, values):
            other = f"({other})"
        answers[name] = (
            Categorical(values, one_hot=columns)
            if is_whole
            else Categorical([other, *values], one_hot=[None, *columns])
        )
        for column in columns:
            del bits[column]
    return answers


def _bits(column: pd.Series) -> np.ndarray | None:
    """With NaN for a missing value; None where it holds anything else than 0 and 1."""
    if pd.api.types.infer_dtype(column) in ("mixed", "unknown-array"):
        return None
    if UNKNOWN in match(column.head(100), (0, 1)) or UNKNOWN in (codes := match(column, (0, 1))):
        return None
    return np.where(codes < 0, np.nan, codes)


# Words of column names, the US census's codes among them.
_AGE = {"age", "agep"}
_PROTECTED = {"sex", "gender", "race", "rac1p", "ethnicity", "ethnic", "religion", "disability"}
_SENSITIVE = {"bmi", "salary", "income", "marital", "nationality", "dis", "diagnosis"}
_MOST_PRIVATE = 3
# Rows times combinations of categories, so that a first audit does not take long.
_QUICK_WORK = 4_000_000
_MOST_LISTED = 60


@dataclass
class Proposal:
    features: list[str] | None = None
    """Set where the model does not name its inputs."""
    private: dict[str, Domain] = field(default_factory=dict)
    groups: list[str] = field(default_factory=list)
    bands: dict[str, list[int]] = field(default_factory=dict)
    label_map: dict[Any, Any] = field(default_factory=dict)
    positive: Any = None
    unlabelled: int = 0
    person: str | None = None
    unlisted: list[str] = field(default_factory=list)
    """The private columns whose categories are not to be written, as under ten people hold one."""
    stray_labels: list[Any] = field(default_factory=list)
    """Likewise the keys of `label_map` that are rare spellings of a class."""


def _words(name: str) -> set[str]:
    return set(name_words(name))


def propose(model: Model, tables: list[Table], label: str, features: list[str] | None) -> Proposal:
    table, proposal = tables[0], Proposal()
    table.require(label, "the label", single=True)
    if table.layout:
        name = features[0] if features else next(n for n in table.layout.shapes if n != label)
        cells = table.frame[table.layout.columns([name])].to_numpy(dtype=float)
        proposal.private[name] = outward_range(cells)
        proposal.features = features
        proposal.person = _likely_person(model, table, label, features or [name])
        return proposal

    features = features or _likely_features(model, table, label)
    names = choose_features(model, table, DataOptions(label=label, features=features), [])
    problems = Problems()
    for own in tables:
        for name in names:
            with problems.collect():
                own.require(name, "an input of the model")
    problems.raise_if_any()
    proposal.features = None if model.input_names(list(table.frame.columns)) else names
    model = with_input_values(model, [table], names, {})
    values = model.input_values or InputValues()
    known = dict(values.vocabularies)
    frames = [model_features(in_known_form(own, values, {}), names, known, {}) for own in tables]
    answers = one_hot_answers(pd.concat(frames), [*names, label])
    proposal.private = _private(frames, known, model.dropped_inputs(names), answers)
    _propose_groups(proposal, table, label)
    person = _likely_person(model, table, label, names)
    proposal.person = None if person in [*proposal.private, *proposal.groups] else person
    _propose_labels(proposal, model, table, label, frames[0])
    persons = table.frame[proposal.person].to_numpy() if proposal.person else None
    proposal.unlisted = [n for n in proposal.private if _has_rare_text(n, frames, persons)]
    return proposal


def _has_rare_text(name: str, frames: list[pd.DataFrame], persons: Any) -> bool:
    """Whether under ten people hold a category of text. Codes are listed, or would be a range."""
    if name not in frames[0] or is_numeric_dtype(frames[0][name].astype(object).infer_objects()):
        return False
    people = pd.concat([frame[name].astype(object) for frame in frames]).value_counts()
    if persons is not None:
        by_value = pd.Series(persons).groupby(frames[0][name].to_numpy(object)).nunique()
        people = by_value.reindex(people.index, fill_value=0)
    return len(people) > 1 and bool(people.min() < FEW_PEOPLE)


def _likely_person(model: Model, table: Table, label: str, features: list[str]) -> str | None:
    """A column with gaps cannot be `person`. The audit's finding then says what to do."""
    found = repeated_identifiers(model, features, table, DataOptions(label=label))
    return next((name for name, counts in found if counts["rows"] == len(table.frame)), None)


def _likely_features(model: Model, table: Table, label: str) -> list[str] | None:
    """For a model that only counts its inputs: the numeric columns, if they are as many."""
    others = [name for name in table.frame.columns if name != label]
    if model.input_names(others) is not None or model.input_count == len(others):
        return None
    if not model.reads_by_position:
        return others
    numeric = [name for name in others if is_numeric_dtype(typed_column(table, name))]
    if model.input_count not in (None, len(numeric)):
        raise InputError(
            f"The model takes {model.input_count} inputs without names, and {table.name} has "
            f"{len(others)} other columns than the label. List them, in order, with --features."
        )
    return numeric


def _private(
    frames: list[pd.DataFrame],
    known: dict[str, Vocabulary],
    dropped: set[str],
    answers: dict[str, Categorical],
) -> dict[str, Domain]:
    domains: dict[str, Domain] = {}
    answer_of = {column: name for name, own in answers.items() for column in own.indicators}
    for name in frames[0].columns.difference(list(dropped), sort=False):
        if answer := answer_of.get(name):
            domains[answer] = answers[answer]
        elif domain := _domain(name, pd.concat([f[name] for f in frames]), known.get(name)):
            domains[name] = domain
    likely = [n for words in (_AGE, _PROTECTED, _SENSITIVE) for n in domains if _words(n) & words]
    measured = [name for name, domain in domains.items() if isinstance(domain, Numeric)]
    chosen: list[str] = []
    work = len(frames[0])
    for name in dict.fromkeys(likely or (measured or list(domains))[:1]):
        size = len(getattr(domains[name], "categories", [None]))
        if not chosen or (len(chosen) < _MOST_PRIVATE and work * size <= _QUICK_WORK):
            chosen.append(name)
            work *= size
    if not chosen:
        raise InputError("None of the model's inputs varies in this data. Give more rows.")
    return {name: domains[name] for name in chosen}


def _domain(name: str, column: pd.Series, vocabulary: Vocabulary | None) -> Domain | None:
    values = distinct_values(column)
    coded = _words(name) & _PROTECTED and len(values) <= _MOST_LISTED
    is_number = is_numeric_dtype(column) and not is_bool_dtype(column)
    if is_number and len(values) > 2 and not coded and vocabulary is None:
        numbers = column.to_numpy(dtype=float, na_value=np.nan)
        return outward_range(numbers) if sum(map(math.isfinite, values)) > 1 else None
    values += [value for value in (vocabulary.values if vocabulary else []) if value not in values]
    values = list(map(as_category, values))
    listable = all(isinstance(value, str | int | float) for value in values)
    return Categorical(values) if listable and 2 <= len(values) <= _MOST_LISTED else None


def _propose_groups(proposal: Proposal, table: Table, label: str) -> None:
    answer_of = {c: name for name, own in proposal.private.items() for c in indicators_in(own)}
    for name in dict.fromkeys(answer_of.get(c, c) for c in table.frame.columns.drop(label)):
        if not _words(name) & (_PROTECTED | _AGE):
            continue
        if name not in table.frame:
            proposal.groups.append(name)
            continue
        column = typed_column(table, name, codes_as_text=True)
        if _words(name) & _AGE and is_numeric_dtype(column) and column.min() < 40 <= column.max():
            proposal.bands[name] = [40]
        elif is_identifier(column) or not 2 <= column.nunique() <= _MOST_LISTED:
            continue
        proposal.groups.append(name)


def _propose_labels(
    proposal: Proposal, model: Model, table: Table, label: str, frame: pd.DataFrame
) -> None:
    column = typed_column(table, label, codes_as_text=True)
    labels, predictions = distinct_values(column), model.predict(frame.copy(), "the test rows")
    classes = model.classes(frame)
    proposal.unlabelled = int(column.isna().sum())
    if classes is not None:
        maps = _label_maps(labels, classes)
        found, predicted = match(column, labels), match(predictions, classes)

        def agreement(targets: list[int]) -> float:
            return float((np.array([*targets, -1])[found] == predicted).mean())

        if maps:
            best = max(maps, key=agreement)
            proposal.label_map = {own: classes[at] for own, at in zip(labels, best, strict=True)}
            rows = np.bincount(found[found >= 0], minlength=len(labels))
            common = {at for at, count in zip(best, rows, strict=True) if count >= FEW_PEOPLE}
            proposal.stray_labels = [
                value
                for value, at, count in zip(labels, best, rows, strict=True)
                if count < FEW_PEOPLE and at in common
            ]
    if len(classes or labels) == 2:
        proposal.positive = (classes or labels)[1]
        # `positive` is spelled as a label, and passes through the map like one.
        mapped = [own for own, to in proposal.label_map.items() if to == proposal.positive]
        mapped = [value for value in mapped if value not in proposal.stray_labels]
        proposal.positive = mapped[0] if mapped else proposal.positive


def _label_maps(labels: Sequence[Any], classes: Sequence[Any]) -> list[list[int]]:
    """Where some labels are not classes: the usual ways in which they became them in training."""
    found = match(np.array(labels, dtype=object), classes).tolist()
    if UNKNOWN not in found or len(labels) > _MOST_LISTED:
        return []
    maps = []
    if len(labels) == len(classes):
        maps += [list(range(len(classes)))] + ([[1, 0]] if len(classes) == 2 else [])
    if len(rest := set(range(len(classes))) - set(found)) == 1:
        maps.append([min(rest) if at == UNKNOWN else at for at in found])
    return maps
