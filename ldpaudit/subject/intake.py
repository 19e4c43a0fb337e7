"""From the data arguments of `Auditor` to the subject that is audited, and its hashes."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ldpaudit.data.groups import group_columns, names_in
from ldpaudit.data.loading import LoadedData, load_data
from ldpaudit.data.parquet_folder import ParquetFolder
from ldpaudit.data.torch_datasets import is_dataset
from ldpaudit.errors import InputError, Problems
from ldpaudit.mechanisms import Domain
from ldpaudit.mechanisms.domains import by_input
from ldpaudit.models import Model
from ldpaudit.parallel.seeds import stream
from ldpaudit.schema.data_settings import DataOptions
from ldpaudit.schema.settings import Settings
from ldpaudit.subject import Subject, attach
from ldpaudit.subject.effects import refuse_blank_private
from ldpaudit.subject.expected_accuracy import check_accuracy
from ldpaudit.subject.few_people import refuse_alike_groupings, with_pooled_groups
from ldpaudit.subject.people import REPEATED_PEOPLE, people_findings

SAMPLE_ROWS = 20_000


@dataclass(frozen=True)
class Parts:
    """A folder of Parquet files, with what is needed to load each."""

    folder: ParquetFolder
    options: DataOptions
    inputs: list[str]
    classes: list[Any]

    def load(self, number: int | None, problems: Problems) -> LoadedData:
        """One file, or with None all of them as one table."""
        source = self.folder if number is None else self.folder.only(number)
        options, is_part = self.options, number is not None
        data = load_data(
            source, None, options, self.inputs, options.groups, problems, is_part=is_part
        )
        return replace(data, folder_classes=self.classes) if is_part else data


@dataclass(frozen=True)
class Attached:
    subject: Subject
    """With `parts`, it holds a sample of the rows of all of them."""
    settings: Settings
    """As they were given, with the groups, the features and `collections` settled."""
    hashes: dict[str, str | None]
    parts: Parts | None = None
    whole: Callable[[], Subject] | None = None
    """With `parts`, gives the subject with every test row."""


def open_subject(
    model: Model | None, test: Any, train: Any, settings: Settings, groups: Any, problems: Problems
) -> Attached:
    """Raises all of `problems`. `model` is None where it was refused, and `groups` is as given."""
    private, options = dict(settings.private), settings.data
    own_names = model.input_names([]) if model else None
    # The model's input, where the form of the data leaves no doubt about it.
    is_pair = is_dataset(test) or (isinstance(test, tuple) and len(test) == 2)
    implied = options.images or ("x" if is_pair and not private else None)
    if implied and not options.features and not own_names:
        options = options.model_copy(update={"features": (implied,)})
    inputs, folder = names_in([by_input(private), own_names, options.images]), None

    shown = [options.label, options.weights, *by_input(private), *group_columns(groups)]
    if options.person and options.person in shown:
        problems.add(
            f"person: {options.person!r} is also the label, the weights, a private column or in "
            "`groups`, so the report could name people. Take it out there."
        )
        raise problems.as_error()

    # Training, `person`, inferred domains and groups given row by row need the whole table.
    no_groups = groups is None or (isinstance(groups, list | tuple) and not groups)
    declared = private and all(private.values()) and (no_groups or group_columns(groups))
    if not all(own.categories or n in private for n, own in options.already_randomised.items()):
        declared = False
    if declared and train is None and not (options.split or options.images or options.person):
        with suppress(InputError):  # Loading it whole then says what is wrong.
            folder = ParquetFolder.at(test)

    source = folder.sample(SAMPLE_ROWS, stream(settings.audit.seed, "folder")) if folder else test
    earlier = problems.as_error().problems
    try:
        data = load_data(source, train, options, inputs, groups, problems)
        subject = attach(model, data, private, problems)
    except InputError:
        # A sample's row numbers and counts would mislead, so the fault is looked for file by file.
        for part in map(folder.only, range(len(folder.parts))) if folder else ():
            own = Problems()
            for problem in earlier:
                own.add(problem)
            data = load_data(part, None, options, inputs, groups, own, is_part=True)
            if len(data.tables[0].frame):
                attach(model, data, private, own)
        raise
    audit = settings.audit
    about_people = people_findings(subject, data, audit.collections, folder)
    subject = replace(subject, findings=[*subject.findings, *about_people])
    if data.persons and audit.collections is None:
        audit = audit.model_copy(update={"collections": data.most_rows})
    settings = replace(settings, audit=audit, data=data.options)
    refuse_blank_private(subject.findings, by_input(private))
    parts = Parts(folder, data.options, inputs, subject.classes.values) if folder else None
    refuse_alike_groupings(subject, _each(subject, parts) if parts else None)
    if (expected := options.expected_accuracy) is not None:
        check_accuracy(expected, _each(subject, parts) if parts else [subject])
    whole = partial(_whole, subject, parts, private) if parts else None
    return Attached(with_pooled_groups(subject), settings, data.hashes, parts, whole)


def _each(like: Subject, parts: Parts) -> Iterator[Subject]:
    for number in range(len(parts.folder.parts)):
        problems = Problems()
        if len((data := parts.load(number, problems)).tables[0].frame):
            yield attach(like.model, data, like.domains, problems)


def _whole(sample: Subject, parts: Parts, private: Mapping[str, Domain | None]) -> Subject:
    problems = Problems()
    whole = attach(sample.model, parts.load(None, problems), private, problems)
    repeated = [finding for finding in sample.findings if finding.code == REPEATED_PEOPLE.code]
    findings = [*whole.findings, *repeated]
    return replace(with_pooled_groups(whole), fills=sample.fills, findings=findings)
