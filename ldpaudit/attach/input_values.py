"""Finding out, from a model's answers, which values it was trained on.

A file does not say whether `01` was a number to the model, or whether ` Male` kept its space. An
encoder that ignores unknown values takes either, so only the output can tell.
"""

import ast
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice, product
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from ldpaudit.attach.input_forms import Choice, Form, InputColumn, settled_together
from ldpaudit.attach.probing import Probe, ask, some_rows
from ldpaudit.data.columns import Vocabulary, meanings
from ldpaudit.data.model_types import (
    CONVERSIONS,
    LITERAL,
    InputValues,
    conversion_behind,
    in_known_form,
    model_features,
)
from ldpaudit.data.tables import Table
from ldpaudit.errors import InputError
from ldpaudit.mechanisms import Domain
from ldpaudit.models import Model
from ldpaudit.numerics import Ints
from ldpaudit.schema.findings import Finding, FindingKind, accuracy_advice

_ROWS = 512
_MOST_NUMBER_COLUMNS = 100
_MOST_TRIES = 300

_CONVERTED = FindingKind(
    "input_converted",
    "An input was given to the model in the form that its output responds to",
    lambda had_type, **_: "warning" if had_type else "info",
    "The model got {column} as {form}, which its output shows that it was trained on.",
)
_UNCERTAIN = FindingKind(
    "input_uncertain",
    "The model responds to two forms of an input, so it may have got the wrong one. It is serious "
    "unless `expected_accuracy` confirms the reading",
    lambda confirmed, **_: "warning" if confirmed else "serious",
    lambda column, form, rival, confirmed: (
        f"The model got {column} as {form}, but it also responds to {rival}, with other answers. "
        + "A DataFrame or Parquet file with the training values leaves no doubt. " * (not confirmed)
        + accuracy_advice(confirmed)
    ),
)

Forms = dict[InputColumn, Form]


def with_input_values(
    model: Model,
    tables: Sequence[Table],
    names: Sequence[str],
    private: Mapping[str, Domain | None],
) -> Model:
    """The adapter with its `input_values`. What an earlier file of a folder has settled stays."""
    table = tables[0]
    frame = model_features(table, names, {}, {})
    known = model.input_values or InputValues(model.vocabularies(frame))
    if table.layout:
        return model.knowing(known, [])
    spelled = in_known_form(table, known, private)
    changed = [n for n in names if n in known or n in private]
    for name, column in model_features(spelled, changed, known.vocabularies, private).items():
        frame[name] = column

    rows = _fullest_rows(frame)
    lists = [(vocabulary, meanings(vocabulary.values)) for vocabulary in model.category_lists()]
    sample = frame.take(rows).reset_index(drop=True)
    columns = [
        InputColumn(table, frame[name], rows, private.get(name), lists)
        for name in _unsettled(sample, known, private)
    ]
    columns = [column for column in columns if column.distinct]
    if not columns and model.input_values:
        return model
    if (start := _first_taken(model, sample, columns)) is None:
        return model.knowing(known, [])  # Predicting the test rows then says what is wrong.
    model, forms = start
    choices, moving = _choices(model, sample, {column: forms[column] for column in columns}, tables)
    values, findings = _settled(known, choices, had_type=not table.untyped)
    responsive = tuple(sorted({*known.responsive, *moving}))
    return model.knowing(replace(values, responsive=responsive), findings)


def _fullest_rows(frame: pd.DataFrame) -> Ints:
    """Without gaps where there are enough such rows: a model may take none."""
    rows = some_rows(len(frame), 4 * _ROWS)
    sample = frame.take(rows)
    gaps = (sample.isna() | sample.isin([np.inf, -np.inf])).sum(axis=1).to_numpy()
    return rows[gaps <= np.median(gaps)][:_ROWS]


def _unsettled(sample: pd.DataFrame, known: InputValues, private: Mapping[str, Any]) -> list[str]:
    """Of very many columns of numbers, only those with the fewest values could be codes."""
    names = [n for n in sample if n not in known]
    numbers = [n for n in sample if is_numeric_dtype(sample[n]) and n not in private]
    if len(numbers) > _MOST_NUMBER_COLUMNS:
        measured = set(
            sample[numbers].nunique().sort_values(kind="stable").index[_MOST_NUMBER_COLUMNS:]
        )
        names = [name for name in names if name not in measured]
    kinds = ("mixed", "unknown-array")  # Cells such as lists have one form.
    return [name for name in names if pd.api.types.infer_dtype(sample[name]) not in kinds]


def _in_forms(sample: pd.DataFrame, forms: Forms) -> pd.DataFrame:
    frame = sample.copy(deep=False)
    for column, form in forms.items():
        if form is not column.default:
            frame[column.name] = form.values.head(len(sample))
    return frame


def _first_taken(
    model: Model, sample: pd.DataFrame, columns: list[InputColumn]
) -> tuple[Model, Forms] | None:
    """Column labels and forms with which the model predicts at all.

    It changes one column at a time, and takes an error that it has not met before for progress.
    """
    default = {column: column.default for column in columns}
    if not isinstance(ask(model, _in_forms(sample, default)), InputError):
        return model, default
    listed = {column: column.listed[0] for column in columns if column.listed}
    worded = {c: form for c, form in listed.items() if not is_numeric_dtype(c.default.values)}
    labels = _own_labels(list(sample.columns))
    adapters = [model, model.labelled(labels)] if labels else [model]
    tries = deque((own, default | more) for more in ({}, listed, worded) for own in adapters)
    others: list[tuple[InputColumn, Form]] | None = None
    errors: set[str] = set()
    for _ in range(_MOST_TRIES):
        if not tries:
            break
        adapter, forms = tries.popleft()
        answer = ask(adapter, _in_forms(sample, forms))
        if not isinstance(answer, InputError):
            return adapter, forms
        # The library's own text is never shown. It names the cells that the audit's message hides.
        if (cause := str(answer.__cause__ or answer)[:300]) not in errors:
            errors.add(cause)
            others = _other_forms(columns) if others is None else others
            named = [(c, f) for c, f in others if _is_named(c, forms[c], cause)]
            tries.extend((adapter, forms | {c: f}) for c, f in others if f is not forms[c])
            tries.extendleft(
                (adapter, forms | {c: f}) for c, f in reversed(named) if forms[c] is c.default
            )
    for forms in islice(_combinations(columns), _MOST_TRIES):
        if not isinstance(ask(model, _in_forms(sample, forms)), InputError):
            return model, forms
    return None


def _combinations(columns: list[InputColumn]) -> Iterator[Forms]:
    """For columns that all cause one error. The likeliest to be misread vary fastest."""
    columns = sorted(columns, key=lambda own: (own.is_plain, own.distinct), reverse=True)
    each = [[own.default, *own.listed[:1], *own.converted(LITERAL)] for own in columns]
    return (dict(zip(columns, forms, strict=True)) for forms in product(*each))


def _other_forms(columns: list[InputColumn]) -> list[tuple[InputColumn, Form]]:
    """Each column's likeliest first."""
    ranked = [
        (column.is_plain, rank, column, form)
        for column in columns
        for rank, form in enumerate([*column.listed, *column.converted(CONVERSIONS)])
    ]
    return [(c, form) for *_, c, form in sorted(ranked, key=lambda own: (own[1], own[0]))]


def _is_named(column: InputColumn, form: Form, error: str) -> bool:
    words = (repr(column.name), *(cell for cell in form.cells if len(cell) > 2))
    return any(word in error for word in words)


def _own_labels(names: list[str]) -> dict[str, Any]:
    """The audit names every column by text, but a frame may have had numbers or tuples."""
    labels = {}
    for name in names:
        with suppress(ValueError, SyntaxError, TypeError):
            label = ast.literal_eval(name) if name[:1] in "(-0123456789" else None
            if isinstance(label, int | float | tuple) and str(label) == name:
                labels[name] = label
    return labels


def _choices(
    model: Model, sample: pd.DataFrame, forms: Forms, tables: Sequence[Table]
) -> tuple[dict[InputColumn, Choice], set[str]]:
    """Each input's form, and the inputs that move the model's output as they are."""
    choices = {column: Choice(form) for column, form in forms.items()}
    probe = Probe(model, _in_forms(sample, forms))
    if not probe.is_repeatable():  # A model that answers at random responds to anything.
        return choices, set()
    plain = [c for c in forms if c.is_plain and forms[c] is c.default and not c.listed]
    moving = probe.moving([column.name for column in plain])
    doubtful = [column for column in forms if column.name not in moving]
    # While one column is misread, the labels may not respond to another: so look twice.
    for _ in range(2):
        changed = []
        settled = settled_together(probe, {column: forms[column] for column in doubtful}, tables)
        for column in doubtful:
            if choice := Choice(settled[column]) if column in settled else column.choose(probe):
                if choice.form.cells != forms[column].cells:
                    changed.append(column)
                choices[column], forms[column] = choice, choice.form
                if column not in settled:
                    rows = probe.rows.copy(deep=False)
                    rows[column.name] = choice.form.values.head(len(rows))
                    probe = Probe(model, rows)
        earlier = doubtful[: doubtful.index(changed[-1])] if changed else []
        doubtful = list(dict.fromkeys([*earlier, *settled])) if changed else []
    return choices, moving


def _settled(
    known: InputValues, choices: Mapping[InputColumn, Choice], *, had_type: bool
) -> tuple[InputValues, list[Finding]]:
    vocabularies: dict[str, Vocabulary] = dict(known.vocabularies)
    conversions, types, findings = dict(known.conversions), dict(known.types), []
    for column, choice in choices.items():
        name, form = column.name, choice.form
        if form.vocabulary:
            vocabularies[name] = form.vocabulary
        elif form.conversion:
            conversions[name] = form.conversion
            findings.append(_CONVERTED(column=name, form=form.conversion, had_type=had_type))
        elif behind := conversion_behind(column.whole):
            types[name] = behind
        if choice.rival:
            forms = {"form": _named(form), "rival": _named(choice.rival)}
            findings.append(_UNCERTAIN(column=name, **forms, confirmed=False))
    return InputValues(vocabularies, conversions, types), findings


def _named(form: Form) -> str:
    if form.vocabulary:
        return "one of its lists of categories spells it"
    return form.conversion or conversion_behind(form.values) or "it is"
