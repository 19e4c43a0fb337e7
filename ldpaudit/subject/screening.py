"""Confirming the form of many inputs at once.

Trying one input's forms takes several calls of the model, and a call's cost grows with the number
of inputs. So a few joint trials clear those of a wide table that need no trial of their own.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from pandas.api.types import is_string_dtype

from ldpaudit.data.conversions import CONVERSIONS
from ldpaudit.data.rows import with_values
from ldpaudit.data.tables import Table
from ldpaudit.errors import InputError
from ldpaudit.subject.input_forms import Form, InputColumn
from ldpaudit.subject.probe import UNKNOWN_WORD, Probe, alike, ask, replacing

# For fewer inputs, the joint trials take as many calls as they save.
_FEWEST_INPUTS = 6
_ROWS = 1024
_MARKER = "?"


def settled_together(
    probe: Probe, forms: Mapping[InputColumn, Form], tables: Sequence[Table]
) -> dict[InputColumn, Form]:
    """The inputs for which `InputColumn.choose` would only confirm their one reading.

    `forms` are those in which the probe's rows hold the inputs.
    """
    expected = {
        column: form
        for column, current in forms.items()
        if (form := column.only_reading)
        and (form.cells, form.values.dtype) == (current.cells, current.values.dtype)
    }
    if len(expected) < _FEWEST_INPUTS:
        return {}
    blank = [column.name for column in expected if column.may_be_empty_text]
    unclear = set() if _knows(probe, blank, "") is False else set(blank)
    # An imputer may take the marker for a missing value, although no list of categories has it.
    listed = [
        column.name
        for column, form in expected.items()
        if form.vocabulary and not form.vocabulary.category_dtype
        if _MARKER not in form.vocabulary.values
    ]
    if _knows(probe, listed, _MARKER):
        unclear.update(listed)
    unclear.update(
        name for name in listed for table in tables if table.frame[name].isin([_MARKER]).any()
    )
    moving = probe.moving([column.name for column in expected if column.name not in unclear])
    decided = unclear | moving
    unclear |= _misread(probe, [column for column in expected if column.name not in decided])
    return {column: form for column, form in expected.items() if column.name not in unclear}


def _knows(probe: Probe, names: Sequence[str], word: str) -> bool | None:
    """Whether any input's answer to the word differs from that to an unknown one. None if the model
    refuses both."""
    if not names:
        return False
    coded = [name for name in names if not is_string_dtype(probe.rows[name].dtype)]
    sample, rng = probe.rows.astype(dict.fromkeys(coded, object)), np.random.default_rng(0)
    masks = {name: rng.random(len(sample)) < 0.5 for name in names}
    answers = []
    for text in (word, UNKNOWN_WORD):
        changed = replacing(sample, dict.fromkeys(names, pd.Series([text] * len(sample))))
        answers.append(ask(probe.model, changed(np.arange(len(sample)), masks)))
    first, second = answers
    if isinstance(first, InputError) or isinstance(second, InputError):
        return None if type(first) is type(second) else True
    return not alike(first, second)


def _misread(probe: Probe, idle: Sequence[InputColumn]) -> set[str]:
    """Of inputs that move nothing as they are, those that may do so in another form."""
    if not idle:
        return set()
    rng, rows = np.random.default_rng(0), np.arange(_ROWS) % len(probe.rows)
    by_conversion: dict[str | None, dict[str, pd.Series]] = defaultdict(dict)
    for column in idle:
        for form in column.converted(CONVERSIONS):
            by_conversion[form.conversion][column.name] = column.drawn(form, _ROWS, rng)
    before, suspects = ask(probe.model, probe.rows.take(rows)), set[str]()
    for values in by_conversion.values():
        groups = [[name for name in values if name not in suspects]]
        while groups and (names := groups.pop()):
            new = {name: values[name] for name in names}
            after = ask(probe.model, with_values(probe.rows, rows, new))
            if isinstance(before, InputError) or isinstance(after, InputError):
                suspects.update(names)
            elif not alike(before, after):
                if len(names) < _FEWEST_INPUTS:
                    suspects.update(names)
                else:
                    groups += [names[: len(names) // 2], names[len(names) // 2 :]]
    return suspects
