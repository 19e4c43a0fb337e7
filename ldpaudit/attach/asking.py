"""The server's side of a plan that asks: from a model and public inputs to questions.

The questions must be those that the audit judged, so the rows are read and typed by the audit's
code. The audit learns the private columns' types from its table, which a server does not have. The
plan's provenance therefore keeps them, in what `input_record` gives.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ldpaudit.attach.attaching import choose_features, named_by_text
from ldpaudit.attach.input_values import with_input_values
from ldpaudit.attach.subject import Subject, rows_per_call
from ldpaudit.attach.threshold import with_recorded_threshold
from ldpaudit.data import model_types
from ldpaudit.data.arrays import Layout
from ldpaudit.data.columns import match
from ldpaudit.data.model_types import InputValues
from ldpaudit.data.rows import with_values
from ldpaudit.data.tables import Table, as_table
from ldpaudit.domains import by_input
from ldpaudit.errors import InputError, listing, suggestion
from ldpaudit.models import Model, open_model
from ldpaudit.plans import tables
from ldpaudit.plans.columns import Column
from ldpaudit.plans.plan import ModelInputs, Plan, Spelling
from ldpaudit.plans.questions import Questions
from ldpaudit.schema.data_settings import DataOptions

_BIT = Column(categories=(0, 1))


def input_record(subject: Subject) -> dict[str, ModelInputs]:
    """Return the key of a plan's provenance that says how the audit fed the model."""
    test, spellings = subject.test, {}
    for name, column in test.private.items():
        for each, read in (column.indicators or {name: column}).items():
            if read.pool is None:
                continue
            values, dtype = read.pool.dropna().tolist(), read.pool.dtype
            listed = dtype.categories.tolist() if isinstance(dtype, pd.CategoricalDtype) else None
            # Dates and intervals have no JSON form, so `ask` finds those from the model's answers.
            if all(isinstance(value, str | int | float) for value in listed or values):
                ordered = bool(getattr(dtype, "ordered", False))
                spellings[each] = Spelling(values=values, categories=listed, ordered=ordered)
    known = subject.model.input_values or InputValues()
    plain = [n for n in subject.unprotected if test.features[n].dtype != "category"]
    inputs = ModelInputs(
        features=tuple(subject.layout.gather(test.features.columns)),
        conversions={n: known.conversions[n] for n in plain if n in known.conversions},
        types={n: known.types[n] for n in plain if n in known.types},
        spellings=spellings,
        floats=tuple(name for name in subject.numeric if not test.private[name].whole),
    )
    return {"inputs": inputs}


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
    private = _cell_inputs(plan, questions, recorded)
    named = model.input_names(list(private))
    features = named_by_text(features) or (None if named else recorded.features) or None
    if model.reads_by_position and not (named or features):
        raise InputError("The model does not name its inputs. List them, in order, in `features`.")
    options = DataOptions(label="(none)", features=features)
    table = _public_table(rows, options.features or named or [], {*private, *plan.columns})
    count = len(table.frame)
    # One table holds both: its first rows are the people, and its first private values the cells.
    table = _beside_cells(table, private, max(count, cells))
    model = model.replace(awaits_threshold="threshold" in (plan.provenance.model_extra or {}))
    model, frame = _as_model_takes(model, table, options, plan, recorded)
    classes = model.classes(frame)
    check_classes(questions, classes or [])
    model = with_recorded_threshold(model, plan.provenance, frame, classes)

    texts, step = [], max(1, rows_per_call(frame.shape[1]) // cells)
    for start in range(0, count, step):
        some = np.arange(start, min(start + step, count))
        in_turn = np.tile(np.arange(cells), len(some))
        values = {name: frame[name].take(in_turn).array for name in private}
        labels = model.predict(with_values(frame, some.repeat(cells), values), "the plan's cells")
        positions = match(labels, questions.classes)
        check_classes(questions, labels[positions < 0][:1].tolist())
        texts += questions.texts(positions.reshape(len(some), cells))
    return texts


def _cell_inputs(plan: Plan, questions: Questions, recorded: ModelInputs) -> dict[str, pd.Series]:
    """Each private input's value in every cell, in its audited type and spelling."""
    inputs = {}
    for name, column in plan.columns.items():
        typical = tables.typed(column, [cell[name] for cell in questions.values])
        each = tables.indicator_columns(column, typical) if column.one_hot else {name: typical}
        for key, values in each.items():
            inputs[key] = values.astype(float) if key in recorded.floats else values
            domain, spelling = _BIT if column.one_hot else column, recorded.spellings.get(key)
            if spelling and len(spelling.values) >= len(domain.codes) > 0:
                pool = pd.Series([*spelling.values, np.nan], dtype=object)
                inputs[key] = pool.take(domain.read(values)).infer_objects()
                if spelling.categories:
                    dtype = pd.CategoricalDtype(list(spelling.categories), spelling.ordered)
                    inputs[key] = inputs[key].astype(dtype)
    return inputs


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
    features = choose_features(model, table, options, ())
    if unused := [name for name in domains if name not in features]:
        raise InputError(
            f"The plan's column {unused[0]!r} is not among the model's inputs. "
            + suggestion(unused[0], features)
        )
    for name in features:
        table.require(name, "an input of the model")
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
