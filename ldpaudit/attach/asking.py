"""The server's side of a plan that asks: from a model and public inputs to questions.

The questions must be those that the audit judged, so the rows are read and typed by the audit's
code. The audit learns the private columns' types from its table, which a server does not have. The
plan's provenance therefore keeps them, in what `input_record` gives. A later audit follows the
table that it is given, so `check_same_inputs` compares the two.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ldpaudit.attach import attaching
from ldpaudit.attach.input_values import with_input_values
from ldpaudit.attach.subject import Subject, rows_per_call
from ldpaudit.data import model_types
from ldpaudit.data.columns import match, positive_class
from ldpaudit.data.groups import FEW_PEOPLE
from ldpaudit.data.model_types import InputValues
from ldpaudit.data.rows import with_values, written_like
from ldpaudit.data.tables import Layout, Table, as_table
from ldpaudit.domains import Categorical, Domain, by_input
from ldpaudit.errors import InputError, listing
from ldpaudit.models import Model, open_model
from ldpaudit.models.preprocessing import PreprocessedModel
from ldpaudit.numerics import Array
from ldpaudit.plans import tables
from ldpaudit.plans.plan import ModelInputs, Origin, Plan, Spelling
from ldpaudit.plans.questions import Questions
from ldpaudit.schema.data_settings import DataOptions

_SAME_FORM = "Use a model and a table with the forms of the design, or design another plan."


def input_record(subject: Subject) -> dict[str, ModelInputs]:
    """Return the key of a plan's provenance that says how the audit fed the model."""
    test, spellings = subject.test, {}
    for name, column in test.private.items():
        for each, read in (column.indicators or {name: column}).items():
            if read.pool is None:
                continue
            values, dtype = read.pool.dropna().tolist(), read.pool.dtype
            levels = dtype.categories.tolist() if isinstance(dtype, pd.CategoricalDtype) else None
            # Dates and intervals have no JSON form, so `ask` finds those from the model's answers.
            if all(isinstance(value, str | int | float) for value in levels or values):
                shown = _publishable(subject, each, read.domain, values)
                spellings[each] = Spelling(
                    values=list(shown.values()),
                    categories=levels and _with_placeholders(levels, shown),
                    ordered=bool(getattr(dtype, "ordered", False)),
                )
    known = subject.model.input_values or InputValues()
    plain = [n for n in subject.unprotected if test.features[n].dtype != "category"]
    inputs = ModelInputs(
        features=tuple(subject.layout.gather(test.features.columns)),
        conversions={n: known.conversions[n] for n in plain if n in known.conversions},
        types={n: known.types[n] for n in plain if n in known.types},
        spellings=spellings,
        floats=tuple(name for name in subject.numeric if not test.private[name].whole),
        preprocess=isinstance(subject.model, PreprocessedModel),
    )
    return {"inputs": inputs}


def _publishable(subject: Subject, name: str, domain: Domain, values: list[Any]) -> dict[Any, Any]:
    """Map each category's spelling to one that is nobody's typing.

    It stays if the model knows it or ten people use it. Any other gives way to the declared
    category, in the form that those spellings have, such as with zeros in front.
    """
    assert isinstance(domain, Categorical)
    vocabulary = (subject.model.input_values or InputValues()).vocabularies.get(name)
    safe = set(vocabulary.values if vocabulary else ())
    for rows in subject.as_reported().tables.values():
        persons = np.arange(len(rows)) if rows.person_hashes is None else rows.person_hashes
        people = pd.Series(persons).groupby(rows.features[name].to_numpy(object)).nunique()
        safe.update(people.index[people >= FEW_PEOPLE])
    declared = written_like([value for value in values if value in safe], domain.categories)
    pairs = zip(values, declared, strict=False)
    return {value: value if value in safe or value == other else other for value, other in pairs}


def _with_placeholders(levels: list[Any], shown: Mapping[Any, Any]) -> list[Any]:
    """Hide the levels of a pandas dtype that are no category, and keep every level's code."""
    if any(isinstance(value, str) for value in shown.values()):
        return [shown.get(level, f"(unused level {code})") for code, level in enumerate(levels)]
    return [shown.get(level, max(shown.values()) + 1 + code) for code, level in enumerate(levels)]


def check_same_inputs(
    plan: Plan, questions: Questions, subject: Subject, cells: Mapping[str, Array]
) -> None:
    """Refuse an audit that feeds its model otherwise than `ask` would.

    `cells` has the private values of each cell, as the audit holds them.
    """
    if (recorded := plan.provenance.inputs) is None:
        return
    model, frame = subject.model, subject.test.features
    features = list(subject.layout.gather(frame.columns))
    _check_as_designed(recorded, model, None if model.input_names(features) else features)
    known, vocabularies = model.input_values or InputValues(), model.vocabularies(frame)
    for name in (name for name in subject.unprotected if name not in vocabularies):
        designed = recorded.conversions.get(name) or recorded.types.get(name)
        audited = known.conversions.get(name) or known.types.get(name)
        is_converted = name in recorded.conversions or name in known.conversions
        forms = {designed, audited}
        is_alike = None in forms or forms == {model_types.TRIMMED, model_types.AS_TYPED}
        if designed != audited and (is_converted or not is_alike):
            raise InputError(
                f"The plan's `ask` gives the model {name!r} as {designed or 'it comes'}, and this "
                f"audit gives it as {audited or 'it comes'}. {_SAME_FORM}"
            )
    # `ask` respells the recorded values as the model's categories have them.
    table = as_table(pd.DataFrame(plan.cell_inputs()), "public", [])
    table = model_types.in_known_form(table, InputValues(vocabularies), {})
    asked = model_types.model_features(table, list(table.frame), vocabularies, {})
    inputs = subject.test.inputs(np.zeros(len(asked), dtype=int), cells)
    names = subject.test.columns(plan.columns)
    settled = [n for n in names if n in recorded.spellings or n in subject.numeric]
    if differing := [name for name in settled if not _is_same(asked[name], inputs[name])]:
        # Most such differences, as of integers from floats, mean nothing to most models.
        other = inputs[names].assign(**{name: asked[name] for name in differing})
        both = (_predictions(model, frame, each, len(frame)) for each in (inputs[names], other))
        with suppress(InputError):  # A model that refuses one form answers differently.
            if all(map(np.array_equal, *both)):
                return
        raise InputError(
            f"The plan's `ask` gives the model {listing(differing)} in another spelling or dtype "
            f"than this audit does, and the model answers differently. {_SAME_FORM} A plan "
            "records a spelling that under ten people use only if the category is declared so."
        )


def _is_same(one: pd.Series, other: pd.Series) -> bool:
    """Whether two columns have the same values and dtype, and any levels in the same order."""
    is_equal = one.equals(other)
    return is_equal and (one.dtype != "category" or one.cat.categories.equals(other.cat.categories))


def _check_as_designed(recorded: ModelInputs, model: Model, unnamed: Sequence[str] | None) -> None:
    """Refuse a `preprocess`, or a list of unnamed inputs, that differs from the design's."""
    if recorded.preprocess != isinstance(model, PreprocessedModel):
        raise InputError(
            "The plan was designed with `preprocess`. Give it here too, or design another plan."
            if recorded.preprocess
            else "The plan was designed without `preprocess`. Leave it out, or design another plan."
        )
    if unnamed and recorded.features and tuple(unnamed) != recorded.features:
        raise InputError(
            f"The model does not name its inputs, so the plan gives it {listing(recorded.features)}"
            f" in that order, and not {listing(unnamed)}. If it takes the plan's, list those in "
            "`features`. Otherwise fit it on a DataFrame, or design another plan."
        )


def _predictions(
    model: Model, frame: pd.DataFrame, cells: pd.DataFrame, count: int
) -> Iterator[Array]:
    """Predict the first `count` rows in every cell. Yields labels by row and cell, in batches."""
    step = max(1, rows_per_call(frame.shape[1]) // len(cells))
    for start in range(0, count, step):
        some = np.arange(start, min(start + step, count))
        in_turn = np.tile(np.arange(len(cells)), len(some))
        values = {name: cells[name].take(in_turn).array for name in cells}
        yield model.predict(with_values(frame, some.repeat(len(cells)), values), "the plan's cells")


def check_classes(questions: Questions, classes: Sequence[Any]) -> None:
    """Refuse a model with a class that has no letter. It may lack some of the plan's classes."""
    positions = match(list(classes), questions.classes)
    if unknown := [label for label, at in zip(classes, positions, strict=True) if at < 0]:
        raise InputError(
            f"The model has the class(es) {listing(unknown)}, and the plan asks only about "
            f"{listing(questions.classes)}. Design a plan for this model."
        )


def ask(
    plan: Plan, questions: Questions, source: Any, rows: Any, preprocess: Any, features: Any
) -> list[str]:
    """Predict each row in every cell, and write its question. `Plan.ask` explains the arguments."""
    model, _ = open_model(source, preprocess=preprocess, hashed=False)
    if isinstance(rows, list | pd.DataFrame) and not len(rows):
        return []
    recorded, cells = plan.provenance.inputs or ModelInputs(), len(questions.values)
    private = plan.cell_inputs()
    named = model.input_names(list(private))
    features = attaching.named_by_text(features) or (None if named else recorded.features) or None
    if model.reads_by_position and not (named or features):
        raise InputError("The model does not name its inputs. List them, in order, in `features`.")
    options = DataOptions(label="(none)", features=features)
    if plan.provenance.inputs:
        _check_as_designed(recorded, model, None if named else options.features)
    table = _public_table(rows, options.features or named or [], {*private, *plan.columns})
    count = len(table.frame)
    # One table holds both: its first rows are the people, and its first private values the cells.
    table = _beside_cells(table, private, max(count, cells))
    model = model.replace(awaits_threshold="threshold" in (plan.provenance.model_extra or {}))
    model, frame = _as_model_takes(model, table, options, plan, recorded)
    classes = model.classes(frame)
    check_classes(questions, classes or [])
    model = _with_recorded_threshold(model, plan.provenance, frame, classes)

    texts = []
    for labels in _predictions(model, frame, frame[list(private)].head(cells), count):
        positions = match(labels, questions.classes)
        check_classes(questions, labels[positions < 0][:1].tolist())
        texts += questions.texts(positions.reshape(-1, cells))
    return texts


def _public_table(rows: Any, features: Sequence[str], private: set[str]) -> Table:
    """Read the rows, and drop their private columns before anything looks at them."""
    if isinstance(rows, list):
        rows = tables.as_frame(rows, {}).infer_objects()
    needed = [name for name in features if name not in private]
    if isinstance(rows, np.ndarray) and rows.ndim == 2:
        if not (names := [n for n in (features, needed) if len(n) == rows.shape[1]]):
            raise InputError(f"The array must have the columns {listing(needed)}, in that order.")
        rows = pd.DataFrame(rows, columns=list(names[0])).infer_objects()
    table = as_table(rows, "public", needed)
    if table.dropped:
        raise InputError(
            f"{table.name} has empty rows, which would get no question. Give a DataFrame."
        )
    if written := table.written:
        cells = {name: column for name, column in written.cells.items() if name not in private}
        table = replace(table, written=replace(written, cells=cells))
    return replace(table, frame=table.frame.drop(columns=list(private), errors="ignore"))


def _beside_cells(table: Table, private: dict[str, pd.Series], size: int) -> Table:
    """Repeat the table's rows and the cells' private values, each up to `size` rows."""
    rows = np.arange(size)
    columns = {name: values.take(rows % len(values)).array for name, values in private.items()}
    shapes = {**table.layout.shapes, **dict.fromkeys(private, ())}
    return replace(table, frame=table.frame.take(rows % len(table.frame))).with_columns(
        columns,
        converted=table.converted.union(private),
        layout=Layout(shapes) if table.layout else table.layout,
        offered=[*table.offered, *private] if table.offered else (),
    )


def _as_model_takes(
    model: Model, table: Table, options: DataOptions, plan: Plan, recorded: ModelInputs
) -> tuple[Model, pd.DataFrame]:
    """Choose the model's inputs and give them its types, as `attach` does for an audit."""
    domains = by_input(plan.domains)
    features = attaching.choose_features(model, table, options, ())
    attaching.require_columns([table], features, domains)
    model, names = model.with_layout(table.layout.only(features)), table.layout.columns(features)
    frame = model_types.model_features(table, names, {}, {})
    vocabularies = model.vocabularies(frame)

    def applicable(forms: dict[str, str]) -> dict[str, str]:
        usable = (n for n in forms if n in frame and n not in vocabularies)
        return {n: forms[n] for n in usable if forms[n] in model_types.CONVERSIONS}

    # What the audit settled is not probed again. That is slow, and a few rows might not show it.
    types = {
        name: kind
        for name, kind in applicable(recorded.types).items()
        if table.untyped or kind == model_types.conversion_behind(frame[name])
    }
    ranges = [name for name, column in plan.columns.items() if column.range]
    types |= dict.fromkeys([*recorded.spellings, *ranges], model_types.NUMBERS)  # No change.
    known = InputValues(vocabularies, applicable(recorded.conversions), types)
    model = with_input_values(model.replace(input_values=known), [table], names, {})
    known = model.input_values or known
    table = model_types.in_known_form(table, known, {})
    return model, model_types.model_features(table, names, known.vocabularies, domains)


def _with_recorded_threshold(
    model: Model, origin: Origin, frame: pd.DataFrame, classes: list[Any] | None
) -> Model:
    """Return the model that decides by the threshold in a plan's provenance, if that has one."""
    if "threshold" not in (record := origin.model_extra or {}):
        return model
    value, positive = record["threshold"], record.get("positive")
    if not (isinstance(value, float | int) and 0 <= value <= 1):
        raise InputError(f"The plan's threshold is {value!r:.40}. Give the plan as it was written.")
    if classes is None:  # It gives labels alone, which `with_threshold` refuses.
        return attaching.with_threshold(model, value, None)
    model = model.with_scores(frame, classes)
    return attaching.with_threshold(model, value, positive_class(positive, {}, classes))
