"""Attaching a model to its data. Every check that can still run does, so problems come together."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import zip_longest

import numpy as np
import pandas as pd

from ldpaudit.arrays import Array
from ldpaudit.data.conversions import InputValues
from ldpaudit.data.fills import fill_of
from ldpaudit.data.loading import LoadedData
from ldpaudit.data.rows import Rows
from ldpaudit.data.tables import Table
from ldpaudit.data.typed import model_features, typed_data
from ldpaudit.errors import InputError, Problems, suggestion
from ldpaudit.mechanisms import Domain
from ldpaudit.mechanisms.domains import by_input, indicators_in
from ldpaudit.models import Model
from ldpaudit.parallel.seeds import stream
from ldpaudit.schema.findings import confirmed
from ldpaudit.subject import inputs, inspection, labels
from ldpaudit.subject.bad_cells import bad_cells
from ldpaudit.subject.core import Classes, Subject
from ldpaudit.subject.correction import corrected
from ldpaudit.subject.input_values import with_input_values


def attach(
    model: Model | None,
    data: LoadedData,
    private: Mapping[str, Domain | None],
    problems: Problems,
    *,
    inspected: bool = True,
) -> Subject:
    """Raises all of `problems`, which holds what went wrong earlier: so `model` may be None.

    Rows that are known to be as the model takes them need not be `inspected`: then it is not probed
    for the form of its inputs, and there are no findings.
    """
    tables, options = data.tables, data.options
    label, layout = options.label, tables[0].layout
    features, declared = None, by_input(private)
    if model is not None:
        with problems.collect():
            features = inputs.choose_features(model, tables[0], options, declared)
    _require_columns(tables, label, features, private, problems)
    _require_same_shapes(tables, problems)

    usable = [name for name in features or declared if _is_alike(tables, name)]
    complete, flat = usable == features, layout.columns(usable)
    if model is not None:
        model = model.taking(layout.only(usable))
    if model is not None and complete and inspected:
        complete = False
        with problems.collect():
            model = with_input_values(model, tables, flat, declared)
            complete = True
    elif model is not None and complete:
        rows = model_features(tables[0], flat, {}, {})
        model = model.knowing(InputValues(model.vocabularies(rows)), [])
    known = (model and model.input_values) or InputValues()
    typed = typed_data(data, flat, known, private, problems)
    tables, frames = typed.tables, typed.features

    labelled = [table for table in tables if label in table.frame]
    classes = predictions = None
    if model is not None:
        classes, predictions = _classes(model, frames[0], complete, labelled, data, problems)
    codes, positive = [], None
    if classes is not None:
        for table in labelled:
            with problems.collect():
                codes.append(labels.encode_labels(table, label, options.label_map, classes.values))
        if options.positive is not None:
            with problems.collect():
                positive = labels.positive_class(
                    options.positive, options.label_map, classes.values
                )
    problems.raise_if_any()
    assert model is not None and classes is not None and predictions is not None  # noqa: PT018

    pixels = model.layout.pixels
    each_table = zip(frames, codes, typed.private, strict=True)
    test, *train = (
        Rows(frame, classes_of_rows, values, pixels, persons)
        for (frame, classes_of_rows, values), persons in zip_longest(each_table, data.persons)
    )
    subject = Subject(
        model=model,
        classes=classes,
        label=label,
        positive=positive,
        test=test,
        index=tables[0].frame.index,
        weights=np.ones(len(test)) if data.weights is None else data.weights,
        train=train[0] if train else None,
        partitions=typed.partitions,
        train_partitions=typed.train_partitions,
        clean=classes.encode(predictions),
        repeatable=True,
        inferred=frozenset(name for name, domain in private.items() if domain is None),
        findings=[],
        dropped=data.dropped,
        persons=pd.factorize(data.persons[0])[0] if data.persons else None,
        fills={
            name: fill_of([test.private[column] for column in columns])
            for name, columns in model.layout.gather(test.private).items()
        },
        bad_training_cells=tuple(bad_cells(model, tables[1], frames[1]) if train else ()),
    )
    subject = replace(subject, repeatable=inspection.is_repeatable(subject, stream(0, "repeat")))
    if not inspected:
        return corrected(subject, options)
    findings = [*model.findings, *inspection.inspect(subject, known.vocabularies)]
    findings += [
        *typed.findings,
        *inspection.inspect_text(subject, known.vocabularies, tables[0].untyped),
    ]
    ordered = options.features or model.input_names(usable) or len(model.layout.shapes) == 1
    if model.reads_by_position and not ordered:
        findings.append(inspection.ASSUMED_ORDER(inputs=usable))
    if options.expected_accuracy is not None:  # The audit stops unless the accuracy matches it.
        findings = list(map(confirmed, findings))
    return corrected(replace(subject, findings=findings), options)


def _require_columns(
    tables: list[Table],
    label: str,
    features: list[str] | None,
    private: Mapping[str, Domain | None],
    problems: Problems,
) -> None:
    roles = dict.fromkeys(features or [], "an input of the model") | {label: "the label"}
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


def _require_same_shapes(tables: list[Table], problems: Problems) -> None:
    test, train = tables[0], tables[-1]
    for name in test.layout.wide | train.layout.wide:
        if test.has(name) and train.has(name) and not _is_alike(tables, name):
            shapes = [table.layout.shapes.get(name, ()) for table in tables]
            problems.add(
                f"A row of {name!r} has the shape {shapes[0]} in the test set and {shapes[1]} in "
                "the training set. Give both the same shape."
            )


def _is_alike(tables: list[Table], name: str) -> bool:
    """Whether every table has this input, with the same elements."""
    columns = tables[0].layout.wide.get(name)
    return all(table.has(name) and table.layout.wide.get(name) == columns for table in tables)


def _clean_predictions(model: Model, table: Table, frame: pd.DataFrame) -> Array:
    try:
        return model.predict(frame.copy(), "the test rows")
    except InputError as error:
        if causes := bad_cells(model, table, frame):
            raise InputError(*causes) from error
        raise


def _classes(
    model: Model,
    frame: pd.DataFrame,
    complete: bool,
    labelled: list[Table],
    data: LoadedData,
    problems: Problems,
) -> tuple[Classes | None, Array | None]:
    """The model's classes and its clean predictions, as far as they can be had."""
    classes = predictions = None
    options = data.options
    # With inputs missing, a model's own failure would only repeat that problem.
    with (problems if complete else Problems()).collect():
        if (known := model.classes(frame)) is not None:
            classes = Classes(known, open=False)
        if complete:
            predictions = _clean_predictions(model, data.tables[0], frame)
            if classes is None and labelled:
                columns = [
                    labels.label_column(t, options.label, options.label_map) for t in labelled
                ]
                # One file may hold a single class, so the sample has judged the labels' spelling.
                columns.append(pd.Series(list(data.folder_classes), dtype=object))
                settled = bool(options.label_map or data.folder_classes)
                classes = labels.open_classes(columns, predictions, mapped=settled)
    return classes, predictions
