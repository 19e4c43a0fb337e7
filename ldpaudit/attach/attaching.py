"""Attaches a model to its data, giving the `Subject` that an audit works on.

`open_subject` loads the data arguments of an `Auditor`. For a folder of Parquet files it loads only
a sample, and keeps what is needed to read the files later. `attach` then chooses the model's
inputs, gives them the types that the model knows, encodes the labels and gathers findings.

A failed check does not stop the checks that can still run, so the user gets all the problems in one
error.

`expected_accuracy` is the user's check that everything was read as they read it. The clean
accuracy, weighted if there are weights, must round to it: 0.912 accepts 0.9115 to 0.9125, and 0.9
accepts 0.895 to 0.905. A match turns the serious findings that doubt the reading into warnings.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np
import pandas as pd

from ldpaudit.attach import inspection, people
from ldpaudit.attach.input_values import with_input_values
from ldpaudit.attach.probing import bad_cells
from ldpaudit.attach.subject import Classes, Subject, corrected
from ldpaudit.data.columns import classes_from_labels, encode_labels, label_column, positive_class
from ldpaudit.data.groups import group_columns, names_in
from ldpaudit.data.loading import LoadedData, load_data
from ldpaudit.data.model_types import InputValues, encoding_findings, model_features, typed_data
from ldpaudit.data.parquet_folder import ParquetFolder
from ldpaudit.data.rows import Declared, Rows, fill_of
from ldpaudit.data.tables import Table, is_dataset
from ldpaudit.domains import Domain, by_input, check_apart, indicators_in
from ldpaudit.errors import InputError, Problems, listing, suggestion
from ldpaudit.models import Model, ScoreKind, Threshold
from ldpaudit.models.base import UNUSABLE_SCORES
from ldpaudit.models.sklearn import score_kind_of
from ldpaudit.numerics import Array, stream
from ldpaudit.schema.data_settings import DataOptions
from ldpaudit.schema.findings import FindingKind, confirmed
from ldpaudit.schema.settings import Settings

SAMPLE_ROWS = 20_000
"""How many rows of a folder are read to check it and to attach the model. They are drawn evenly
from all its files, and also serve the proxies, the picture of a region and the search."""

_REPLACED = FindingKind.warning(
    "threshold_replaced",
    "The model holds a threshold, and the audit used the setting `threshold` in its place",
    "The model holds a decision threshold, but the audit cut its probabilities at threshold = "
    "{threshold}. If the model is served by its `predict`, leave `threshold` out.",
)


@dataclass(frozen=True)
class Parts:
    """A folder of Parquet files that is audited file by file, with what is needed to load each."""

    folder: ParquetFolder
    options: DataOptions
    inputs: list[str]
    classes: list[Any]

    def load(self, number: int | None, problems: Problems) -> LoadedData:
        """Load one file or, if `number` is None, all of them as one table."""
        source = self.folder if number is None else self.folder.only(number)
        groups, is_part = self.options.groups, number is not None
        data = load_data(source, None, self.options, self.inputs, groups, problems, is_part=is_part)
        return replace(data, folder_classes=self.classes) if is_part else data


@dataclass(frozen=True)
class Attached:
    """What `open_subject` gives an `Auditor`."""

    subject: Subject
    """With `parts`, it holds a sample of the rows of all of them."""
    settings: Settings
    """As they were given, with the groups, the features and `collections` settled."""
    hashes: dict[str, str | None]
    parts: Parts | None = None
    whole: Callable[[], Subject] | None = None
    """With `parts`, it reads all the files, and gives the subject with every test row."""


def open_subject(
    model: Model | None, test: Any, train: Any, settings: Settings, groups: Any, problems: Problems
) -> Attached:
    """Load the data and attach the model to it, or raise all the problems together.

    `problems` holds those found so far, and `model` is None if it was one of them. `groups` is as
    the user gave it: column names, or each row's group.
    """
    private, options = dict(settings.private), settings.data
    model_inputs = model.input_names([]) if model else None
    # The model's input, where the form of the data leaves no doubt about it.
    is_pair = is_dataset(test) or (isinstance(test, tuple) and len(test) == 2)
    implied = options.images or ("x" if is_pair and not private else None)
    if implied and not options.features and not model_inputs:
        options = options.model_copy(update={"features": (implied,)})
    inputs = names_in([by_input(private), model_inputs, options.images])

    shown = [options.label, options.weights, *by_input(private), *group_columns(groups)]
    if options.person and options.person in shown:
        problems.add(
            f"person: {options.person!r} is also the label, the weights, a private column or in "
            "`groups`, so the report could name people. Take it out there."
        )
        raise problems.as_error()

    folder = None if train is not None else _folder_to_stream(test, options, private, groups)
    source = folder.sample(SAMPLE_ROWS, stream(settings.audit.seed, "folder")) if folder else test
    earlier = deepcopy(problems)
    try:
        data = load_data(source, train, options, inputs, groups, problems)
        subject = attach(model, data, private, problems)
    except InputError:
        # A sample's row numbers and counts would mislead, so the fault is looked for file by file.
        for part in map(folder.only, range(len(folder.parts))) if folder else ():
            in_file = deepcopy(earlier)
            data = load_data(part, None, options, inputs, groups, in_file, is_part=True)
            if len(data.tables[0].frame):
                attach(model, data, private, in_file)
        raise
    audit = settings.audit
    about_people = people.people_findings(subject, data, audit.collections, folder)
    subject = replace(subject, findings=[*subject.findings, *about_people])
    if data.persons and audit.collections is None:
        audit = audit.model_copy(update={"collections": data.most_rows})
    settings = replace(settings, audit=audit, data=data.options)
    inspection.refuse_blank_private(subject.findings, by_input(private))
    parts = Parts(folder, data.options, inputs, subject.classes.values) if folder else None
    people.refuse_alike_groupings(subject, _each_file(subject, parts) if parts else None)
    if (expected := options.expected_accuracy) is not None:
        _check_accuracy(expected, _each_file(subject, parts) if parts else [subject])
    whole = partial(_whole, subject, parts, private) if parts else None
    return Attached(people.with_pooled_groups(subject), settings, data.hashes, parts, whole)


def _folder_to_stream(
    test: Any, options: DataOptions, private: Declared, groups: Any
) -> ParquetFolder | None:
    """Open `test` as a folder of Parquet files, if it is one and can be audited file by file.

    Splitting, images, `person`, inferred domains and groups given row by row need the whole table.
    """
    no_groups = groups is None or (isinstance(groups, list | tuple) and not groups)
    declared = private and all(private.values()) and (no_groups or group_columns(groups))
    inferred = [n for n, column in options.already_randomised.items() if not column.categories]
    needs_whole = options.split or options.images or options.person or inferred - private.keys()
    if declared and not needs_whole:
        with suppress(InputError):  # Loading it whole then says what is wrong.
            return ParquetFolder.at(test)
    return None


def _each_file(like: Subject, parts: Parts) -> Iterator[Subject]:
    """Attach each file that has rows, with the model and domains of the folder's sample."""
    for number in range(len(parts.folder.parts)):
        problems = Problems()
        if len((data := parts.load(number, problems)).tables[0].frame):
            yield attach(like.model, data, like.domains, problems)


def _whole(sample: Subject, parts: Parts, private: Declared) -> Subject:
    """Attach all of a folder's rows as one table, keeping the fills chosen from its sample."""
    problems = Problems()
    whole = attach(sample.model, parts.load(None, problems), private, problems)
    repeated = [f for f in sample.findings if f.code == people.REPEATED_PEOPLE.code]
    findings = [*whole.findings, *repeated]
    return replace(people.with_pooled_groups(whole), fills=sample.fills, findings=findings)


def attach(
    model: Model | None,
    data: LoadedData,
    private: Declared,
    problems: Problems,
    *,
    inspected: bool = True,
) -> Subject:
    """Attach a model to data that is already loaded, or raise all the problems together.

    `problems` holds those found so far, and `model` is None if it was one of them. Set `inspected`
    to False for rows that are known to be as the model takes them. The model is then not probed for
    the form of its inputs, and the rows are not inspected.
    """
    tables, options = data.tables, data.options
    layout, features, declared = tables[0].layout, None, by_input(private)
    if model is not None:
        with problems.collect():
            features = choose_features(model, tables[0], options, declared)
    with problems.collect():
        require_columns(tables, features, private, options.label)
    usable = [name for name in features or declared if _all_have(tables, name)]
    complete, flat = usable == features, layout.columns(usable)
    if model is None:
        typed_data(data, flat, InputValues(), private, problems)  # It may find more problems.
        raise problems.as_error()

    model = model.with_layout(layout.only(usable))
    model = model.replace(awaits_threshold=options.threshold is not None)
    if complete and inspected:
        complete = False  # It stays so if probing raises.
        with problems.collect():
            model, complete = with_input_values(model, tables, flat, declared), True
    elif complete:
        rows = model_features(tables[0], flat, {}, {})
        model = model.with_input_values(InputValues(model.vocabularies(rows)), [])
    known = model.input_values or InputValues()
    typed = typed_data(data, flat, known, private, problems)
    tables, frames = typed.tables, typed.features

    labelled = [table for table in tables if options.label in table.frame]
    classes = predictions = None
    # With inputs missing, a model's own failure would only repeat that problem.
    with (problems if complete else Problems()).collect():
        if (listed := model.classes(frames[0])) is not None:
            classes = Classes(listed, open=False)
        if complete:
            predictions = _clean_predictions(model, data.tables[0], frames[0])
            if classes is None and labelled:
                classes = _open_classes(labelled, predictions, data)
    if classes is None:
        raise problems.as_error()
    codes, positive = [], None
    for table in labelled:
        with problems.collect():
            codes.append(encode_labels(table, options, classes.values))
    if options.positive is not None:
        with problems.collect():
            positive = positive_class(options.positive, options.label_map, classes.values)
    problems.raise_if_any()
    assert predictions is not None

    if not classes.open:
        model = model.with_scores(frames[0], classes.values)
    if options.threshold is not None and model.threshold is None:
        model = with_threshold(model, options.threshold, positive)
        predictions = _clean_predictions(model, tables[0], frames[0])
    test, *train = (
        Rows(frame, labels, values, model.layout.pixels, hashes)
        for frame, labels, values, hashes in zip_longest(frames, codes, typed.private, data.persons)
    )
    persons = pd.factorize(data.persons[0])[0] if data.persons else None
    subject = Subject(
        model=model,
        classes=classes,
        label=options.label,
        positive=positive,
        test=test,
        index=tables[0].frame.index,
        weights=np.ones(len(test)) if data.weights is None else data.weights,
        train=train[0] if train else None,
        partitions=typed.partitions,
        train_partitions=typed.train_partitions,
        clean=classes.encode(predictions),
        inferred=frozenset(name for name, domain in private.items() if domain is None),
        dropped=data.dropped,
        persons=persons,
        fills={
            name: fill_of([test.private[column] for column in columns], persons)
            for name, columns in model.layout.gather(test.private).items()
        },
        bad_training_cells=tuple(bad_cells(model, tables[1], frames[1]) if train else ()),
    )
    subject = replace(subject, repeatable=inspection.is_repeatable(subject, stream(0, "repeat")))
    if not inspected:
        return corrected(subject, options)
    findings = [*model.findings, *inspection.inspect(subject, known.vocabularies)]
    findings += typed.findings
    findings += inspection.inspect_text(subject, known.vocabularies, tables[0].untyped)
    if any(t.context.code_page for t in data.tables):  # `category_lists` walks the whole model.
        lists = [*known.vocabularies.values(), *model.category_lists()]
        values = [value for vocabulary in lists for value in vocabulary.values]
        values += list(predictions if classes.open else classes.values)
        findings += encoding_findings(data, flat, private, values)
    ordered = options.features or model.input_names(usable) or len(model.layout.shapes) == 1
    if model.reads_by_position and not ordered:
        findings.append(inspection.ASSUMED_ORDER(inputs=usable))
    if options.expected_accuracy is not None:  # The audit stops unless the accuracy matches it.
        findings = list(map(confirmed, findings))
    return corrected(replace(subject, findings=findings), options)


def require_columns(
    tables: list[Table], features: list[str] | None, private: Declared, label: str | None = None
) -> None:
    """Check that private columns are inputs, and that every table has the inputs and any `label`.

    An array must have the same shape per row in the test set and the training set.
    """
    problems, roles = Problems(), dict.fromkeys(features or [], "an input of the model")
    roles |= {} if label is None else {label: "the label"}
    for name, domain in private.items():
        if indicators_in(domain) and name in roles:
            problems.add(
                f"The private answer {name!r} has `one_hot`, but a column of that name is "
                f"{roles[name]}. Give the answer another name."
            )
    for name in by_input(private):
        if name == label:
            problems.add(
                f"The private column {name!r} is the label. Take it out: the training settings "
                "`labels` and `both` randomise it."
            )
        elif features is not None and name not in features:
            problems.add(
                f"The private column {name!r} is not among the model's inputs. "
                + suggestion(name, features)
            )
        else:
            roles.setdefault(name, "a private column")
    for table in tables:
        for name, role in roles.items():
            with problems.collect():
                table.require(name, role, single=name == label)
    test, train = tables[0], tables[-1]
    for name in test.layout.wide | train.layout.wide:
        if test.has(name) and train.has(name) and not _all_have(tables, name):
            shapes = [table.layout.shapes.get(name, ()) for table in tables]
            problems.add(
                f"A row of {name!r} has the shape {shapes[0]} in the test set and {shapes[1]} in "
                "the training set. Give both the same shape."
            )
    problems.raise_if_any()


def _all_have(tables: list[Table], name: str) -> bool:
    """Say whether every table has this input, with the same elements."""
    columns = tables[0].layout.wide.get(name)
    return all(table.has(name) and table.layout.wide.get(name) == columns for table in tables)


def _clean_predictions(model: Model, table: Table, frame: pd.DataFrame) -> Array:
    """Predict the test rows. If the model refuses them, try to name the cells at fault."""
    try:
        return model.predict(frame.copy(), "the test rows")
    except InputError as error:
        if causes := bad_cells(model, table, frame):
            raise InputError(*causes) from error
        raise


def with_threshold(model: Model, value: float, positive: int | None) -> Model:
    """Return the model that decides by this threshold, or raise if it has no such probability."""
    if model.score_kind is not ScoreKind.PROBABILITIES:
        gives = "scores that are not probabilities" if model.score_kind else "labels alone"
        causes = [f.message for f in model.findings if f.code == UNUSABLE_SCORES.code]
        raise InputError(
            f"threshold: it applies to a probability, but the {model.description} gives {gives}. "
            "Give a model with probabilities, such as a calibrated one, or leave `threshold` out.",
            *causes,
        )
    if (count := len(model.scored_classes or ())) != 2:
        raise InputError(
            f"threshold: it chooses between two classes, and the model has {count}. Leave it out, "
            "and give a function from a DataFrame to labels that makes your decision."
        )
    if model.recipe and score_kind_of(model.recipe.estimator) is not ScoreKind.PROBABILITIES:
        raise InputError(
            "threshold: it applies to retrained copies too, but the recipe has no `predict_proba`. "
            "Give a recipe that has, or leave `threshold` out."
        )
    findings = [_REPLACED(threshold=value)] if model.holds_threshold() else []
    threshold = Threshold(value, 1 if positive is None else positive)
    return model.with_findings(findings).replace(threshold=threshold)


def _open_classes(labelled: list[Table], predictions: Array, data: LoadedData) -> Classes:
    """Infer the classes of a model that does not list them, which therefore stay open."""
    labels = [label_column(table, data.options) for table in labelled]
    # One file may hold a single class, so the sample has judged the labels' spelling.
    labels.append(pd.Series(list(data.folder_classes), dtype=object))
    mapped = bool(data.options.label_map or data.folder_classes)
    return Classes(classes_from_labels(labels, predictions, mapped=mapped), open=True)


def named_by_text(names: Any) -> Any:
    """Turn column numbers into text. A frame may number its columns, but the audit names them."""
    if isinstance(names, list | tuple | range):
        return [named_by_text(item) for item in names]
    return str(names) if type(names) is int else names


def private_domains(private: Any, *, trains: bool) -> dict[str, Domain | None]:
    """Check the `private` argument, and return each column's domain, or None to infer it.

    With no private column, only labels could be randomised, so that is allowed only if the audit
    `trains`.
    """
    if isinstance(private, str):
        private = [private]
    if not isinstance(private, Iterable | None):
        raise InputError(f"private is {private!r}. Give each private column's name and domain.")
    if not isinstance(private, Mapping):
        private = dict.fromkeys(private if isinstance(private, Iterable) else [])
    if not private and not trains:
        raise InputError(
            "private: no column is named. Declare at least one private column, or give a training "
            "set to randomise only its labels."
        )
    remedy = "Give ldpaudit.Numeric(low, high) or ldpaudit.Categorical([...])."
    if wrong := {name: d for name, d in private.items() if not isinstance(d, Domain | None)}:
        raise InputError(*(f"private: {n!r} has the domain {wrong[n]!r}. {remedy}" for n in wrong))
    check_apart({str(name): indicators_in(domain) for name, domain in private.items()})
    return {str(name): domain for name, domain in private.items()}


def choose_features(
    model: Model, table: Table, options: DataOptions, private: Iterable[str]
) -> list[str]:
    """List the columns or arrays that the model gets, in order.

    They are those that the model names, or else the `features` setting. Without either, they are
    the private arrays, or all of a table's columns but the label and the bookkeeping ones.
    """
    layout, label, features = table.layout, options.label, options.features
    not_inputs = [label, options.split.column] if options.split else [label]
    names = list(layout.shapes or table.frame.columns)
    # A model that counts as many inputs as there are columns takes these too.
    for name in (options.person, options.weights):
        if name and name in names and model.input_count != len(names) - len(not_inputs):
            not_inputs.append(name)
    named = model.input_names(table.offered or names)
    if named is not None and (wide := [n for n in features or private if n in layout.wide]):
        raise InputError(
            f"The model names its inputs ({listing(named)}), but the elements of the array "
            f"{wide[0]!r} have no names. Give a table with those columns, or fit it on an array."
        )
    if named is not None and features is not None and set(features) != set(named):
        raise InputError(
            f"features lists {listing(features)}, but the model names its inputs "
            f"{listing(named)}. Leave `features` out."
        )
    if layout:
        names = [*(n for n in names if n in private), *(n for n in private if n not in names)]
    chosen = named or list(features or (name for name in names if name not in not_inputs))
    if label in chosen:
        raise InputError(f"The label {label!r} is one of the model's inputs. Name another label.")
    if layout and not all(map(table.has, chosen)):
        return chosen  # An array that is missing has no size to count, and is reported anyway.
    count = len(layout.columns(chosen))
    if not chosen or model.input_count not in (None, count):
        raise InputError(
            f"The model takes {model.input_count or 'unnamed'} inputs and would get "
            f"{count} ({listing(chosen)}). List its inputs, in order, in `features`."
        )
    return chosen


def _check_accuracy(expected: float, parts: Iterable[Subject]) -> None:
    """Check `expected_accuracy`, which shows that the model and the data were read correctly.

    The clean accuracy must round to it, at as many decimals as it was given with, from 2 to 6.
    """
    right = total = 0.0
    for part in map(Subject.as_reported, parts):
        right += part.weights[part.clean == part.test.labels].sum()
        total += part.weights.sum()
    decimals = min(max(2, -int(Decimal(repr(expected)).as_tuple().exponent)), 6)
    if abs(right / total - expected) > 0.5 * 10**-decimals + 1e-12:
        raise InputError(
            f"expected_accuracy is {expected!r}, but the model's accuracy on the test rows is "
            f"{right / total:.{decimals + 1}f}. Check that these are the rows, labels and model "
            "that you measured. If so, give the very DataFrame or a Parquet file of it, and "
            "install the versions of the libraries that the model was saved with."
        )
