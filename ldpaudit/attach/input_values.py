"""Works out, from a model's answers, which form of each input it was trained on.

A CSV file does not say whether `01` was a number to the model, or whether ` Male` kept its space.
An encoder that ignores unknown values accepts either form without an error, so only the output can
tell. A wrong guess would give figures for a model that is blind to that input.

There are two steps. The first finds any forms in which the model accepts the rows at all. The
second keeps the columns that already move the output, and lets `input_forms` choose a form for each
of the others.

The forms are tried in at most 512 test rows. First come the default form and the spellings of the
model's lists of categories. For a file's text, the `LITERAL` conversions follow, and the
`RESTORING` ones are tried only if the model refuses the first form or does not respond to it. The
form that is found holds for the training table, the declared categories and every file of a folder.
Arrays are given as they are.
"""

import ast
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import islice, product, zip_longest
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from ldpaudit.attach.input_forms import Form, Forms, InputColumn, settled_together
from ldpaudit.attach.probing import InputProbe, sample_rows
from ldpaudit.data import model_types
from ldpaudit.data.columns import meanings
from ldpaudit.data.model_types import InputValues
from ldpaudit.data.private import Declared
from ldpaudit.data.tables import Table
from ldpaudit.errors import InputError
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


def with_input_values(
    model: Model, tables: Sequence[Table], names: Sequence[str], private: Declared
) -> Model:
    """Return the adapter with its `input_values` set, and with findings about any conversions.

    `names` are the input columns, and the first of the `tables` is probed. Columns that an earlier
    file of a folder has settled are not probed again.
    """
    table = tables[0]
    frame = model_types.model_features(table, names, {}, {})
    known = model.input_values or InputValues(model.vocabularies(frame))
    if table.layout:
        return model.with_input_values(known, [])
    spelled = model_types.in_known_form(table, known, private)
    changed = [n for n in names if n in known or n in private]
    respelled = model_types.model_features(spelled, changed, known.vocabularies, private)
    for name, column in respelled.items():
        frame[name] = column

    rows = _fullest_rows(frame)
    lists = [(vocabulary, meanings(vocabulary.values)) for vocabulary in model.category_lists()]
    sample = frame.take(rows).reset_index(drop=True)
    unsettled = _unsettled(sample, known, private)
    columns = [InputColumn(table, frame[n], rows, private.get(n), lists) for n in unsettled]
    columns = [column for column in columns if column.distinct]
    if not columns and model.input_values:
        return model
    if (start := _first_accepted(model, sample, columns)) is None:
        return model.with_input_values(known, [])  # Predicting the rows then says what is wrong.
    probe, forms = start
    # A model that answers at random responds to anything, so it keeps the forms that it accepted.
    moving = _improve(probe, forms, tables) if probe.is_repeatable() else set()
    values, findings = _settled(known, forms, had_type=not table.untyped)
    responsive = tuple(sorted({*known.responsive, *moving}))
    return probe.model.with_input_values(replace(values, responsive=responsive), findings)


def _fullest_rows(frame: pd.DataFrame) -> Ints:
    """Pick sample rows with few missing or infinite values, since a model may accept none."""
    rows = sample_rows(len(frame), 4 * _ROWS)
    sample = frame.take(rows)
    gaps = (sample.isna() | sample.isin([np.inf, -np.inf])).sum(axis=1).to_numpy()
    return rows[gaps <= np.median(gaps)][:_ROWS]


def _unsettled(sample: pd.DataFrame, known: InputValues, private: Declared) -> list[str]:
    """List the columns whose form is still to be found.

    Of very many numeric columns, only those with the fewest distinct values are tried, as only they
    could be codes.
    """
    names = [n for n in sample if n not in known]
    numbers = [n for n in sample if is_numeric_dtype(sample[n]) and n not in private]
    if len(numbers) > _MOST_NUMBER_COLUMNS:
        by_distinct_values = sample[numbers].nunique().sort_values(kind="stable").index
        measured = set(by_distinct_values[_MOST_NUMBER_COLUMNS:])
        names = [name for name in names if name not in measured]
    kinds = ("mixed", "unknown-array")  # Cells such as lists have one form.
    return [name for name in names if pd.api.types.infer_dtype(sample[name]) not in kinds]


def _in_forms(sample: pd.DataFrame, forms: Forms) -> pd.DataFrame:
    """Return the sample with its columns in these forms."""
    frame = sample.copy(deep=False)
    for column, form in forms.items():
        if form is not column.default:
            frame[column.name] = form.values.head(len(sample))
    return frame


def _first_accepted(
    model: Model, sample: pd.DataFrame, columns: list[InputColumn]
) -> tuple[InputProbe, Forms] | None:
    """Search for column labels and forms that the model accepts. None means that all tries failed.

    The search starts from the default forms and changes one column at a time. An error message that
    it has not seen before counts as progress, and columns that the message names are tried first.
    """
    default = {column: column.default for column in columns}
    listed = {column: column.listed[0] for column in columns if column.listed}
    worded = {c: form for c, form in listed.items() if not is_numeric_dtype(c.default.values)}
    labels = _original_labels(list(sample.columns))
    adapters = [model, model.with_column_labels(labels)] if labels else [model]
    tries = deque((each, default | more) for more in ({}, listed, worded) for each in adapters)
    other_forms = cache(lambda: _other_forms(columns))
    errors: set[str] = set()
    for _ in range(_MOST_TRIES):
        if not tries:
            break
        adapter, forms = tries.popleft()
        probe = InputProbe(adapter, _in_forms(sample, forms))
        if not isinstance(answer := probe.baseline, InputError):
            return probe, forms
        # The library's own text is never shown. It names the cells that the audit's message hides.
        if (cause := str(answer.__cause__ or answer)[:300]) not in errors:
            errors.add(cause)
            tries.extend((adapter, forms | {c: f}) for c, f in other_forms() if f is not forms[c])
            named = [(c, f) for c, f in other_forms() if _is_blamed(c, forms[c], cause)]
            tries.extendleft((adapter, forms | {c: f}) for c, f in reversed(named))
    for forms in islice(_combinations(columns), _MOST_TRIES):
        probe = InputProbe(model, _in_forms(sample, forms))
        if not isinstance(probe.baseline, InputError):
            return probe, forms
    return None


def _combinations(columns: list[InputColumn]) -> Iterator[Forms]:
    """List joint changes, for columns that all cause the same error.

    The columns that are likeliest to be misread vary fastest.
    """
    columns = sorted(columns, key=lambda c: (c.is_plain, c.distinct), reverse=True)
    options = [[c.default, *c.listed[:1], *c.converted(model_types.LITERAL)] for c in columns]
    return (dict(zip(columns, forms, strict=True)) for forms in product(*options))


def _other_forms(columns: list[InputColumn]) -> list[tuple[InputColumn, Form]]:
    """List every column's other forms, with each column's likeliest form first."""
    columns = sorted(columns, key=lambda column: column.is_plain)
    by_column = [[*c.listed, *c.converted(model_types.CONVERSIONS)] for c in columns]
    pairs = (pair for rank in zip_longest(*by_column) for pair in zip(columns, rank, strict=True))
    return [(column, form) for column, form in pairs if form]


def _is_blamed(column: InputColumn, form: Form, error: str) -> bool:
    """Say whether an error names a column that has its default form, or its cells."""
    words = (repr(column.name), *(cell for cell in form.cells if len(cell) > 2))
    return form is column.default and any(word in error for word in words)


def _original_labels(names: list[str]) -> dict[str, Any]:
    """Recover labels that were numbers or tuples before the audit named every column by text."""
    labels = {}
    for name in names:
        with suppress(ValueError, SyntaxError, TypeError):
            label = ast.literal_eval(name) if name[:1] in "(-0123456789" else None
            if isinstance(label, int | float | tuple) and str(label) == name:
                labels[name] = label
    return labels


def _improve(probe: InputProbe, forms: Forms, tables: Sequence[Table]) -> set[str]:
    """Put each input's best form in `forms`, and return the inputs that already move the output."""
    plain = [c for c in forms if c.is_plain and forms[c] is c.default and not c.listed]
    moving = probe.moving([column.name for column in plain])
    doubtful = [column for column in forms if column.name not in moving]
    # While one column is misread, the labels may not respond to another: so look twice.
    for _ in range(2):
        again = []
        settled = settled_together(probe, {column: forms[column] for column in doubtful}, tables)
        forms |= settled
        for place, column in enumerate(doubtful):
            if column not in settled and (form := column.choose(probe)):
                if form.cells != forms[column].cells:
                    again = [*doubtful[:place], *settled]
                forms[column], rows = form, probe.rows.copy(deep=False)
                rows[column.name] = form.values.head(len(rows))
                probe = InputProbe(probe.model, rows)
        doubtful = list(dict.fromkeys(again))
    return moving


def _settled(known: InputValues, forms: Forms, had_type: bool) -> tuple[InputValues, list[Finding]]:
    """Add the chosen forms to what is known, and report conversions and remaining doubts."""
    vocabularies, conversions = dict(known.vocabularies), dict(known.conversions)
    types, findings = dict(known.types), []
    for column, form in forms.items():
        name = column.name
        if form.vocabulary:
            vocabularies[name] = form.vocabulary
        elif form.conversion:
            conversions[name] = form.conversion
            findings.append(_CONVERTED(column=name, form=form.conversion, had_type=had_type))
        elif behind := model_types.conversion_behind(column.whole):
            types[name] = behind
        if form.rival:
            both = {"form": _form_name(form), "rival": _form_name(form.rival)}
            findings.append(_UNCERTAIN(column=name, **both, confirmed=False))
    return InputValues(vocabularies, conversions, types), findings


def _form_name(form: Form) -> str:
    """Describe a form, to complete the words "The model got it as"."""
    if form.vocabulary:
        return "one of its lists of categories spells it"
    return form.conversion or model_types.conversion_behind(form.values) or "it is"
