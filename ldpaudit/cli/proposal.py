"""A first guess at an audit's settings, from the model and the data, for `ldpaudit init`.

Private columns and groups are guessed from their names, such as age, sex and race. Domains, the
label map and the column that identifies people are guessed from the values. The config is likely to
be committed, so nothing goes into it that would describe under ten people.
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

from ldpaudit.attach.attaching import choose_features, require_columns
from ldpaudit.attach.input_values import with_input_values
from ldpaudit.attach.people import name_words, repeated_identifiers
from ldpaudit.data import columns, model_types
from ldpaudit.data.columns import UNKNOWN, Vocabulary, distinct_values, match
from ldpaudit.data.groups import FEW_PEOPLE, is_identifier
from ldpaudit.data.model_types import InputValues, in_known_form, model_features
from ldpaudit.data.rows import outward_range
from ldpaudit.data.tables import Table
from ldpaudit.domains import UNCLEAR, Categorical, Domain, Numeric, codes_of, indicators_in
from ldpaudit.errors import InputError
from ldpaudit.models import Model
from ldpaudit.schema.data_settings import DataOptions

_SEPARATOR = re.compile(r"(?<=[^\W_])(_+|[=:.] ?| - | )")
_SEXES = {"m", "f", "male", "female", "man", "woman"}
# Rare flags such as has_cancer and has_asthma may exclude each other by chance.
_FLAGS = {"is", "has", "had", "was", "flag"}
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
    """The guessed settings. Most fields are keys of `[data]`."""

    features: list[str] | None = None
    """Set where the model does not name its inputs."""
    private: dict[str, Domain] = field(default_factory=dict)
    groups: list[str] = field(default_factory=list)
    bands: dict[str, list[int]] = field(default_factory=dict)
    label_map: dict[Any, Any] = field(default_factory=dict)
    positive: Any = None
    unlabelled: int = 0
    """The number of test rows with no label."""
    person: str | None = None
    is_encoding_guessed: bool = False
    """Whether the text encoding of the files had to be guessed."""
    unlisted: dict[str, str] = field(default_factory=dict)
    """The private columns whose categories are not to be written down, each with the reason."""
    stray_labels: list[Any] = field(default_factory=list)
    """The keys of `label_map` that are not to be written down, as under ten rows have them."""

    def keywords(self) -> dict[str, Any]:
        """Give the guesses as keywords of `Auditor`."""
        keys = {k: v for k, v in vars(self).items() if k in ("private", *DataOptions.model_fields)}
        return keys | {"drop_unlabelled": bool(self.unlabelled)}


def _words(name: str) -> set[str]:
    return set(name_words(name))


def propose(model: Model, tables: list[Table], label: str, features: list[str] | None) -> Proposal:
    """Guess the settings for a model and its test table, which a training table may follow.

    For arrays, only the private input and the person are guessed.
    """
    table = tables[0]
    proposal = Proposal(is_encoding_guessed=any(t.context.code_page for t in tables))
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
    require_columns(list(tables), names, {})
    proposal.features = None if model.input_names(list(table.frame.columns)) else names
    model = with_input_values(model, [table], names, {})
    values = model.input_values or InputValues()
    known = dict(values.vocabularies)
    frames = [model_features(in_known_form(t, values, {}), names, known, {}) for t in tables]
    answers = _one_hot_answers(pd.concat(frames), [*names, label])
    proposal.private = _likely_private(frames, known, model.dropped_inputs(names), answers)
    _propose_groups(proposal, table, label)
    person = _likely_person(model, table, label, names)
    proposal.person = None if person in [*proposal.private, *proposal.groups] else person
    _propose_labels(proposal, model, table, label, frames[0])
    persons = table.frame[proposal.person].to_numpy() if proposal.person else None
    # Categories copied from a misread file would go on to confirm that very reading.
    categories = [value for vocabulary in known.values() for value in vocabulary.values]
    for name in proposal.private:
        if _has_rare_text(name, frames, persons):
            proposal.unlisted[name] = "one of them would describe under ten people"
        elif any(name in model_types.unconfirmed_characters(t, categories) for t in tables):
            proposal.unlisted[name] = "they depend on the file's encoding, which was guessed"
    return proposal


def _has_rare_text(name: str, frames: list[pd.DataFrame], persons: Any) -> bool:
    """Whether under ten people hold one of a column's categories of text.

    Numeric codes do not count, since a column of them that was not listed would be given a range.
    """
    if name not in frames[0] or is_numeric_dtype(frames[0][name].astype(object).infer_objects()):
        return False
    people = pd.concat([frame[name].astype(object) for frame in frames]).value_counts()
    if persons is not None:
        by_value = pd.Series(persons).groupby(frames[0][name].to_numpy(object)).nunique()
        people = by_value.reindex(people.index, fill_value=0)
    return len(people) > 1 and bool(people.min() < FEW_PEOPLE)


def _likely_person(model: Model, table: Table, label: str, features: list[str]) -> str | None:
    """Find an identifier that repeats and has no gaps. For one with gaps, the audit advises."""
    repeated = repeated_identifiers(model, features, table, DataOptions(label=label))
    return next((name for name, counts in repeated if counts["rows"] == len(table.frame)), None)


def _likely_features(model: Model, table: Table, label: str) -> list[str] | None:
    """Guess the inputs of a model that does not name them, or None if there is no need.

    For a model that reads by position they are the numeric columns, if those are as many as it
    takes.
    """
    others = [name for name in table.frame.columns if name != label]
    if model.input_names(others) is not None or model.input_count == len(others):
        return None
    if not model.reads_by_position:
        return others
    numeric = [name for name in others if is_numeric_dtype(columns.typed_column(table, name))]
    if model.input_count not in (None, len(numeric)):
        raise InputError(
            f"The model takes {model.input_count} inputs without names, and {table.name} has "
            f"{len(others)} other columns than the label. List them, in order, with --features."
        )
    return numeric


def _likely_private(
    frames: list[pd.DataFrame],
    known: dict[str, Vocabulary],
    dropped: set[str],
    answers: dict[str, Categorical],
) -> dict[str, Domain]:
    """Choose up to three private columns whose names sound sensitive, or else one input.

    `dropped` holds the inputs that the model ignores, and `answers` the one-hot answers among the
    rest.
    """
    domains: dict[str, Domain] = {}
    answer_of = {column: name for name, domain in answers.items() for column in domain.indicators}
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
    """Guess a column's range or categories. None if it is constant or has too many categories."""
    values = distinct_values(column)
    coded = _words(name) & _PROTECTED and len(values) <= _MOST_LISTED
    is_number = is_numeric_dtype(column) and not is_bool_dtype(column)
    if is_number and len(values) > 2 and not coded and vocabulary is None:
        numbers = column.to_numpy(dtype=float, na_value=np.nan)
        return outward_range(numbers) if sum(map(math.isfinite, values)) > 1 else None
    values += [value for value in (vocabulary.values if vocabulary else []) if value not in values]
    values = list(map(columns.as_category, values))
    listable = all(isinstance(value, str | int | float) for value in values)
    return Categorical(values) if listable and 2 <= len(values) <= _MOST_LISTED else None


def _propose_groups(proposal: Proposal, table: Table, label: str) -> None:
    """Propose as groups the columns named like protected attributes, with age cut at 40."""
    answer_of = {c: n for n, domain in proposal.private.items() for c in indicators_in(domain)}
    for name in dict.fromkeys(answer_of.get(c, c) for c in table.frame.columns.drop(label)):
        if not _words(name) & (_PROTECTED | _AGE):
            continue
        if name not in table.frame:
            proposal.groups.append(name)
            continue
        column = columns.typed_column(table, name, codes_as_text=True)
        if _words(name) & _AGE and is_numeric_dtype(column) and column.min() < 40 <= column.max():
            proposal.bands[name] = [40]
        elif is_identifier(column) or not 2 <= column.nunique() <= _MOST_LISTED:
            continue
        proposal.groups.append(name)


def _propose_labels(
    proposal: Proposal, model: Model, table: Table, label: str, frame: pd.DataFrame
) -> None:
    """Propose the positive class and, if the labels are not the model's classes, a map.

    Of the plausible maps, it takes the one under which the model is most accurate.
    """
    column = columns.typed_column(table, label, codes_as_text=True)
    labels, predictions = distinct_values(column), model.predict(frame.copy(), "the test rows")
    classes = model.classes(frame)
    proposal.unlabelled = int(column.isna().sum())
    if classes is not None and (maps := _label_maps(labels, classes)):
        actual, predicted = match(column, labels), match(predictions, classes)
        best = max(maps, key=lambda to: (np.array([*to, -1])[actual] == predicted).mean())
        proposal.label_map = {value: classes[at] for value, at in zip(labels, best, strict=True)}
        # A rare label is left out only where a common one leads to the same class.
        is_rare = np.bincount(actual[actual >= 0], minlength=len(labels)) < FEW_PEOPLE
        is_stray = is_rare & np.isin(best, np.array(best)[~is_rare])
        proposal.stray_labels = [labels[at] for at in np.flatnonzero(is_stray)]
    if len(classes or labels) == 2:
        positive = (classes or labels)[1]
        # `positive` is spelled as a label, and passes through the map like one.
        kept = (pair for pair in proposal.label_map.items() if pair[0] not in proposal.stray_labels)
        proposal.positive = next((value for value, to in kept if to == positive), positive)


def _label_maps(labels: Sequence[Any], classes: Sequence[Any]) -> list[list[int]]:
    """List the usual ways in which labels that are not classes became classes in training.

    Each is a list of positions in `classes`: in sorted order, swapped, or with the unknown labels
    all going to the one class that is left.
    """
    positions = match(np.array(labels, dtype=object), classes).tolist()
    if UNKNOWN not in positions or len(labels) > _MOST_LISTED:
        return []
    maps = []
    if len(labels) == len(classes):
        maps += [list(range(len(classes)))] + ([[1, 0]] if len(classes) == 2 else [])
    if len(rest := set(range(len(classes))) - set(positions)) == 1:
        maps.append([min(rest) if at == UNKNOWN else at for at in positions])
    return maps


def _one_hot_answers(frame: pd.DataFrame, taken: Collection[str]) -> dict[str, Categorical]:
    """Find the indicator columns that hold one answer, such as `sex_F` and `sex_M`.

    They hold 0 and 1, their names start alike, and no row has two of them set. An answer is named
    after that start, with a suffix if the name is `taken`.
    """
    bits: dict[str, np.ndarray] = {}
    by_start: dict[str, list[str]] = defaultdict(list)
    for name in frame.columns:
        starts = [name[: cut.end()] for cut in _SEPARATOR.finditer(name) if cut.end() < len(name)]
        if starts and (cells := _bits(frame[name])) is not None:
            bits[name] = cells
            for start in starts:
                by_start[start].append(name)

    answers = {}
    # The most columns first, under the longest start that they all share.
    for start, indicators in sorted(by_start.items(), key=lambda p: (-len(p[1]), -len(p[0]))):
        if not bits.keys() >= set(indicators):
            continue
        name, values = start.rstrip("_=:.- "), [column[len(start) :] for column in indicators]
        cells = np.column_stack([bits[column] for column in indicators])
        codes = codes_of(cells, (None, *indicators))
        if (codes == UNCLEAR).any():
            continue
        is_whole = not (codes == 0).any() and len(indicators) > 1
        is_lone = len(indicators) == 1 and values[0].casefold() not in _SEXES
        if not is_whole and (is_lone or name.casefold() in _FLAGS):
            continue
        while name in taken or name in answers:
            name += "_answer"
        other = "other"
        while other in map(str.casefold, values):
            other = f"({other})"
        if is_whole:
            answers[name] = Categorical(values, one_hot=indicators)
        else:
            answers[name] = Categorical([other, *values], one_hot=[None, *indicators])
        for column in indicators:
            del bits[column]
    return answers


def _bits(column: pd.Series) -> np.ndarray | None:
    """Return a column of 0 and 1 as floats, with NaN for gaps. None if it holds anything else."""
    if pd.api.types.infer_dtype(column) in ("mixed", "unknown-array"):
        return None
    if UNKNOWN in match(column.head(100), (0, 1)) or UNKNOWN in (codes := match(column, (0, 1))):
        return None
    return np.where(codes < 0, np.nan, codes)
