"""Attaching a model to its data. Every check that can still run does, so problems come together."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any

import pandas as pd
from pydantic import AfterValidator

from ldpaudit.arrays import Array
from ldpaudit.data.columns import Vocabulary
from ldpaudit.data.groups import Partition, columns_of, partition
from ldpaudit.data.private import PrivateValues, infer_domain, read_private
from ldpaudit.data.rows import Rows
from ldpaudit.data.tables import Table
from ldpaudit.errors import Problems, listing, suggestion
from ldpaudit.mechanisms import Domain
from ldpaudit.models import Model
from ldpaudit.options import Groups, GroupSize, OneOrMore, Options
from ldpaudit.schema import Finding
from ldpaudit.seeds import stream
from ldpaudit.subject import inputs, inspection, labels
from ldpaudit.subject.core import Classes, Subject


def _single_classes(label_map: dict[Any, Any]) -> dict[Any, Any]:
    if not all(map(pd.api.types.is_scalar, label_map.values())):
        raise ValueError(f"{label_map!r} is not valid. Give one class for each label.")
    return label_map


class DataOptions(Options):
    """How to read the tables."""

    label: str
    positive: Any = None
    groups: Groups = ()
    features: OneOrMore[str] | None = None
    label_map: Annotated[dict[Any, Any], AfterValidator(_single_classes)] = {}  # noqa: RUF012
    min_group_size: GroupSize = 30


def attach(
    model: Model | None,
    tables: list[Table],
    options: DataOptions,
    private: Mapping[str, Domain | None],
    problems: Problems,
    group_table: Table | None = None,
) -> Subject:
    """Build the subject from the test table and, if any, the training table, in that order.

    Raises everything in `problems`. That holds what went wrong earlier, which is why `model`
    may be None here.
    """
    label = options.label
    partitions = _partitions(group_table or tables[0], options, problems)
    features = None
    if model is not None:
        with problems.collect():
            features = inputs.choose_features(model, tables[0], label, options.features)
    _require_columns(tables, label, features, private, problems)

    complete = features is not None and all(n in t.frame for t in tables for n in features)
    vocabularies: dict[str, Vocabulary] = {}
    if model is not None and features is not None and complete:
        complete = False
        with problems.collect():
            vocabularies = model.vocabularies(inputs.plain_features(tables[0], features))
            complete = True
    usable = [n for n in features or private if all(n in table.frame for table in tables)]
    frames = [inputs.model_features(table, usable, vocabularies, private) for table in tables]
    columns = _private_columns(tables, frames, private, vocabularies, problems)

    labelled = [table for table in tables if label in table.frame]
    classes = predictions = None
    if model is not None:
        classes, predictions = _classes(model, frames[0], complete, labelled, options, problems)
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

    test, *train = (Rows(*parts) for parts in zip(frames, codes, columns, strict=True))
    subject = Subject(
        model=model,
        classes=classes,
        label=label,
        positive=positive,
        test=test,
        index=tables[0].frame.index,
        train=train[0] if train else None,
        partitions=partitions,
        clean=classes.encode(predictions),
        repeatable=True,
        inferred=frozenset(name for name, domain in private.items() if domain is None),
        findings=[],
    )
    subject = replace(subject, repeatable=inspection.is_repeatable(subject, stream(0, "repeat")))
    findings = list(inspection.inspect(subject, vocabularies))
    if tables[0].untyped:
        findings += inspection.inspect_words(subject, vocabularies)
    if model.reads_by_position and not options.features and not model.input_names(usable):
        findings.append(
            Finding(
                code="assumed_feature_order",
                severity="warning",
                message="The model does not name its inputs, so it got the table's columns in "
                f"their order: {listing(usable)}. Set `features` to confirm it.",
            )
        )
    return replace(subject, findings=findings)


def _partitions(table: Table, options: DataOptions, problems: Problems) -> list[Partition]:
    found: dict[frozenset[str], Partition] = {}
    for columns in map(columns_of, options.groups):
        for name in columns:
            with problems.collect():
                table.require(name, "named in `groups`")
        if all(name in table.frame for name in columns):
            found.setdefault(frozenset(columns), partition(table, columns))
    return list(found.values())


def _require_columns(
    tables: list[Table],
    label: str,
    features: list[str] | None,
    private: Mapping[str, Domain | None],
    problems: Problems,
) -> None:
    roles = dict.fromkeys(features or [], "an input of the model") | {label: "the label"}
    for name in private:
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
                table.require(name, role)


def _private_columns(
    tables: list[Table],
    frames: list[pd.DataFrame],
    private: Mapping[str, Domain | None],
    vocabularies: Mapping[str, Vocabulary],
    problems: Problems,
) -> list[dict[str, PrivateValues]]:
    columns: list[dict[str, PrivateValues]] = [{} for _ in tables]
    for name, domain in private.items():
        if name not in frames[0]:
            continue
        with problems.collect():
            domain = domain or infer_domain(name, pd.concat([frame[name] for frame in frames]))
            for table, frame, found in zip(tables, frames, columns, strict=True):
                with problems.collect():
                    found[name] = read_private(
                        name, frame[name], domain, vocabularies.get(name), table.name
                    )
    return columns


def _classes(
    model: Model,
    frame: pd.DataFrame,
    complete: bool,
    labelled: list[Table],
    options: DataOptions,
    problems: Problems,
) -> tuple[Classes | None, Array | None]:
    """The model's classes and its clean predictions, as far as they can be had."""
    classes = predictions = None
    # With inputs missing, a model's own failure would only repeat that problem.
    with (problems if complete else Problems()).collect():
        if (known := model.classes(frame)) is not None:
            classes = Classes(known, open=False)
        if complete:
            predictions = model.predict(frame.copy(), "the test rows")
            if classes is None and labelled:
                columns = [
                    labels.label_column(t, options.label, options.label_map) for t in labelled
                ]
                classes = labels.open_classes(columns, predictions, mapped=bool(options.label_map))
    return classes, predictions
