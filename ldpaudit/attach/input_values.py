"""Works out, from a model's answers, which form of each input it was trained on.

A CSV file does not say whether `01` was a number to the model, or whether ` Male` kept its space.
An encoder that ignores unknown values accepts either form without an error, so only the output can
tell. A wrong guess would give figures for a model that is blind to that input.

There are two steps. The first finds any forms in which the model accepts the rows at all. The
second keeps the columns that already move the output, and chooses a form for each of the others.

The forms are tried in at most 512 test rows. First come the default form and the spellings of the
model's lists of categories. For a file's text, the `LITERAL` conversions follow, and the
`RESTORING` ones are tried only if the model refuses the first form or does not respond to it. The
form that is found holds for the training table, the declared categories and every file of a folder.
Arrays are given as they are.

The cells `01` and `02` could be given as numbers, as text, or as one of the model's lists of
categories spells them. Each such reading is a `Form`. `InputColumn.choose` gives the model the
column's commonest cells in each form, and compares the answers with its answer to a word that it
cannot know. The form in which it recognises the most values wins.

That takes several calls of the model for each column. For a wide table, `settled_together` first
clears the columns that have only one plausible form, with a few joint calls.

Inputs whose cells can be read in several ways, such as padded text in a CSV file, are still tried
one by one unless the model lists their categories. That cost grows with the square of their number.
"""

import ast
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import compress, islice, product, zip_longest
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from ldpaudit.attach.probing import UNKNOWN_WORD, InputProbe, alike, sample_rows, try_scores
from ldpaudit.data import model_types
from ldpaudit.data.columns import Vocabulary, is_missing_word, parsed, shares_in, value_codes
from ldpaudit.data.model_types import CONVERSIONS, LITERAL, WITH_MISSING_WORDS, InputValues
from ldpaudit.data.rows import Declared, with_values
from ldpaudit.data.tables import Table
from ldpaudit.domains import Categorical, Domain
from ldpaudit.errors import InputError
from ldpaudit.models import Model
from ldpaudit.numerics import Array, Bools, Ints
from ldpaudit.schema.findings import Finding, FindingKind, accuracy_advice

_MOST_CELLS = 48
_MOST_LISTS = 3

Lists = Sequence[Vocabulary]
"""The lists of categories inside a model."""


@dataclass(frozen=True, eq=False)
class Form:
    """A sample of a column in one reading: after a named conversion, or spelled as in a vocabulary.

    With neither, it is the default form, which is what the cells themselves suggest.
    """

    values: pd.Series
    conversion: str | None = None
    vocabulary: Vocabulary | None = None
    rival: "Form | None" = None
    """Another form that the model knows too, but answers differently. It leaves a doubt."""

    @cached_property
    def cells(self) -> list[str]:
        """The values as text. Two forms have equal cells only with equal values and types."""
        return ["" if pd.isna(value) is True else repr(value) for value in self.values.tolist()]


def _is_blank(cells: pd.Series) -> Bools:
    """Mark missing values and empty text. Looking for text among numbers would be slow."""
    return np.asarray(cells.isna() if is_numeric_dtype(cells) else cells.isna() | cells.isin([""]))


class InputColumn:
    """A sample of one input column, and the forms in which a model could get it.

    The sample holds the probe's rows, then one row for each of the commonest cells, and last a
    blank cell if there is one.
    """

    def __init__(
        self, table: Table, default: pd.Series, rows: Ints, domain: Domain | None, lists: Lists
    ) -> None:
        """`default` is the whole column as its cells suggest, and `rows` are the probe's rows."""
        self.name, self.whole = str(default.name), default
        cells = table.as_typed(self.name)
        # The codes rise by one with each new cell, so no sorting is needed.
        codes = value_codes(cells)
        first = np.flatnonzero(np.diff(np.maximum.accumulate(codes), prepend=-1))
        first = first[np.argsort(-np.bincount(codes), kind="stable")]
        is_blank = _is_blank(cells.iloc[first])
        filled = first[~is_blank][:_MOST_CELLS]
        self._rows = np.concatenate([rows, filled, first[is_blank][:1]])
        self._filled = slice(len(rows), len(rows) + len(filled))
        self._source, self._domain, self._lists = table, domain, lists
        self.distinct = int((~is_blank).sum())
        self.default = Form(default.take(self._rows).reset_index(drop=True))
        self.may_be_empty_text = table.untyped and bool(is_blank.any())

    @cached_property
    def _table(self) -> Table:
        return replace(self._source, frame=self._source.frame[[self.name]].take(self._rows))

    @cached_property
    def is_plain(self) -> bool:
        """Whether the default form loses nothing of what was written, as `01` read as 1 would."""
        if not self._source.untyped:
            return True
        written = self._table.as_typed(self.name).iloc[self._filled].tolist()
        values = self.default.values.iloc[self._filled]
        return is_numeric_dtype(values) and written == list(map(str, values.tolist()))

    @cached_property
    def listed(self) -> list[Form]:
        """The column as spelled by each of the model's category lists that covers most of it."""
        if not self._lists:
            return []
        cells = self._table.frame[self.name]
        shares = shares_in(cells[~_is_blank(cells)], self._lists)
        fitting = [(share, self._lists[at]) for at, share in enumerate(shares) if share > 0.5]
        best = sorted(fitting, key=lambda pair: (-pair[0], len(pair[1].values)))[:_MOST_LISTS]
        return [self._spelled(vocabulary) for _, vocabulary in best]

    @cached_property
    def only_reading(self) -> Form | None:
        """The one plausible form, if every reading and every fitting list gives the same cells."""
        if self.is_plain and not self.listed:
            return self.default
        words = self.default.values.iloc[self._filled]
        if not all(isinstance(word, str) and isinstance(parsed(word), str) for word in words):
            return None
        if any(form.cells != self.default.cells for form in self.listed):
            return None
        if not self.is_plain and self.converted(LITERAL):
            return None
        form = self.listed[0] if self.listed else self.default
        return None if form.vocabulary and not words.isin(form.vocabulary.values).all() else form

    def drawn(self, form: Form, count: int, rng: np.random.Generator) -> pd.Series:
        """Draw at random from the commonest cells, in the given form."""
        rows = rng.integers(self._filled.start, self._filled.stop, count)
        return form.values.take(rows).reset_index(drop=True)

    def _spelled(self, vocabulary: Vocabulary) -> Form:
        name = self.name
        table = model_types.respelled(self._table, {name: vocabulary.values})
        frame = model_types.model_features(table, [name], {name: vocabulary}, {name: self._domain})
        return Form(frame[name], vocabulary=vocabulary)

    def converted(self, names: Iterable[str], *, empty: bool = False) -> list[Form]:
        """Apply the named conversions, and keep those that give new values.

        `empty` allows a blank cell to be read as empty text.
        """
        declared = self._domain.categories if isinstance(self._domain, Categorical) else ()
        skipped = set() if empty else {model_types.EMPTY_AS_TEXT}
        if any(map(is_missing_word, declared)):
            skipped.update(WITH_MISSING_WORDS)
        kinds = model_types.kinds_of(self._table.frame[self.name].iloc[self._filled])
        forms = {tuple(self.default.cells): self.default}
        for name in names:
            if name not in skipped and all(issubclass(k, CONVERSIONS[name].needs) for k in kinds):
                form = Form(model_types.converted_column(self._table, self.name, name), name)
                forms.setdefault(tuple(form.cells), form)
        return list(forms.values())[1:]

    def choose(self, probe: InputProbe) -> Form | None:
        """Pick the form in which the model knows the most values, or None if it takes no form.

        Conversions that keep the written text are tried unless the default form is plain and works.
        Those that restore what saving the file may have lost are tried only if nothing else works.
        """
        trial = _Trial(probe, self.name, self._filled)
        empty = self.may_be_empty_text and trial.knows("")
        if empty:
            trial = _Trial(probe, self.name, slice(self._filled.start, None))
        listed = [form for option in self.listed if (form := self._confirmed(option, trial))]
        # Among equals the first wins. A list that changes no value only adds what it knows.
        same = [form for form in listed if form.cells == self.default.cells]
        forms = [*same, self.default, *(form for form in listed if form not in same)]
        responds = trial.merit(self.default).responds or any(map(trial.knows_all, listed))
        if not (responds and self.is_plain):
            words = self._table.as_typed(self.name).iloc[self._filled]
            # A word such as `NA` that the model knows is never read as a missing value.
            known = any(trial.knows(word) for word in words if word in model_types.NOT_AVAILABLE)
            names = [n for n in LITERAL if not (known and n in WITH_MISSING_WORDS)]
            forms += self.converted(names, empty=empty)
        literal = forms.copy()
        if not responds:
            seen = [form.cells for form in forms]
            forms += [f for f in self.converted(model_types.RESTORING) if f.cells not in seen]
        best = max(forms, key=trial.merit)
        if not (merit := trial.merit(best)).responds or best.vocabulary:
            return best if merit.taken else None
        return replace(best, rival=next((f for f in literal if trial.contradicts(f, best)), None))

    def _confirmed(self, form: Form, trial: "_Trial") -> Form | None:
        """Keep a listed form, unless the model shows that the list is not this column's."""
        vocabulary = form.vocabulary
        assert vocabulary is not None
        if is_numeric_dtype(form.values) and trial.measures(form.values):
            return None
        if not all(isinstance(value, str) for value in vocabulary.values):
            return form
        cells = self.default.values.iloc[self._filled].tolist()
        unlisted = [c for c in cells if isinstance(c, str) and c not in vocabulary.values]
        # An imputer may have a word of its own for a missing value.
        markers = [w for w in dict.fromkeys([*unlisted, "?"]) if is_missing_word(w)]
        known = compress(cells, trial.known(self.default))
        if any(cell in unlisted and cell not in markers for cell in known):
            return None
        markers = [w for w in markers if w not in vocabulary.values and trial.knows(w, strict=True)]
        if markers and not vocabulary.category_dtype:
            return self._spelled(replace(vocabulary, values=[*vocabulary.values, *markers]))
        return form


class _Merit(NamedTuple):
    """How well a form suits the model. Tuples compare in order, so the best form is the largest."""

    taken: bool
    responds: bool = False
    known_values: int = 0
    distinct_answers: int = 0


class _Trial:
    """Asks the model about the forms of one column, on the same rows, and remembers the answers."""

    def __init__(self, probe: InputProbe, name: str, cells: slice) -> None:
        self._probe, self._name, self._cells = probe, name, cells
        self._size = cells.stop - cells.start if cells.stop else _MOST_CELLS
        self._cache: dict[tuple[str, ...], Array | None] = {}

    def _ask(self, values: pd.Series) -> Array | None:
        key = (str(values.dtype), *map(repr, values.tolist()))
        if key not in self._cache:
            self._cache[key] = self._probe.answers(self._name, values, among=self._size)
        return self._cache[key]

    def _answers(self, form: Form) -> Array | None:
        return self._ask(form.values.iloc[self._cells])

    @cached_property
    def _unknown(self) -> Array | None:
        """The answer to a word that the model cannot know, or None if it refuses such words."""
        return self._ask(pd.Series([UNKNOWN_WORD]))

    def knows(self, word: str, *, strict: bool = False) -> bool:
        """Say whether the model answers this word differently from an unknown one.

        If it refuses unknown words, then merely taking this one counts only with `strict`.
        """
        if self._unknown is None:
            return strict and self._ask(pd.Series([word])) is not None
        # On every row of the probe, since one word's effect on the labels may be slight.
        scores = self._probe.answers(self._name, pd.Series([word, UNKNOWN_WORD]))
        return scores is not None and not alike(*scores)

    def known(self, form: Form) -> list[bool]:
        """Mark the cells that the model recognises. If it refuses unknown words, that is all."""
        if (scores := self._answers(form)) is None:
            return []
        return [self._unknown is None or not alike(answer, self._unknown[0]) for answer in scores]

    def measures(self, numbers: pd.Series) -> bool:
        """Say whether the model treats the column as a quantity and not as codes.

        Two numbers far beyond either end would get the same answer if they were unknown codes.
        """
        scores = self._ask(pd.Series([int(numbers.min()) - 1000, int(numbers.max()) + 1000]))
        return scores is not None and not alike(*scores)

    def knows_all(self, form: Form) -> bool:
        return self.merit(form).known_values == len(form.values.iloc[self._cells])

    def contradicts(self, form: Form, best: Form) -> bool:
        """Say whether the model knows a cell in both forms, and answers the two differently."""
        values = [side.values.iloc[self._cells] for side in (form, best)]
        # A form that merges values, as numbers do with 1.1 and 1.10, has lost what was learnt.
        if not self.merit(form).responds or values[0].nunique() < values[1].nunique():
            return False
        one, other = self._answers(form), self._answers(best)
        assert one is not None and other is not None  # noqa: PT018
        both = np.flatnonzero(values[0].notna() & values[1].notna() & np.array(self.known(form)))
        return not alike(one[both], other[both])

    def merit(self, form: Form) -> _Merit:
        """Rate a form by the model's answers to its commonest cells."""
        if (scores := self._answers(form)) is None:
            return _Merit(taken=False)
        distinct: list[Array] = []
        for answer in scores:
            if not any(alike(answer, other) for other in distinct):
                distinct.append(answer)
        known = np.array(self.known(form))
        if len(distinct) == 1 and (self._unknown is None or not known.any()):
            return _Merit(taken=True)
        if form.vocabulary:  # An encoder may give its first category the code of an unknown one.
            known |= form.values.iloc[self._cells].isin(form.vocabulary.values).to_numpy()
        return _Merit(True, True, int(known.sum()), len(distinct))


# For fewer inputs, the joint trials take as many calls as they save.
_FEWEST_INPUTS = 6
_JOINT_ROWS = 1024
_MARKER = "?"

Forms = dict[InputColumn, Form]


def settled_together(probe: InputProbe, forms: Forms, tables: Sequence[Table]) -> Forms:
    """Find the inputs for which `InputColumn.choose` would only confirm their one plausible form.

    `forms` are those in which the probe's rows hold the inputs now.
    """
    expected = {}
    for column, held in forms.items():
        form = column.only_reading
        if form and (form.cells, form.values.dtype) == (held.cells, held.values.dtype):
            expected[column] = form
    if len(expected) < _FEWEST_INPUTS:
        return {}
    blank = [column.name for column in expected if column.may_be_empty_text]
    unclear = set() if probe.knows(blank, "") is False else set(blank)
    # An imputer may take the marker for a missing value, although no list of categories has it.
    lists = {c.name: form.vocabulary for c, form in expected.items() if form.vocabulary}
    listed = [n for n in lists if not lists[n].category_dtype and _MARKER not in lists[n].values]
    if probe.knows(listed, _MARKER):
        unclear.update(listed)
    unclear.update(n for n in listed for table in tables if table.frame[n].isin([_MARKER]).any())
    moving = probe.moving([column.name for column in expected if column.name not in unclear])
    decided = unclear | moving
    unclear |= _misread(probe, [column for column in expected if column.name not in decided])
    return {column: form for column, form in expected.items() if column.name not in unclear}


def _misread(probe: InputProbe, idle: Sequence[InputColumn]) -> set[str]:
    """Among inputs that move nothing in their present form, find those that may in another.

    Each conversion is tried on all the inputs at once, and a group that moves the output is halved.
    """
    if not idle:
        return set()
    rng, rows = np.random.default_rng(0), np.arange(_JOINT_ROWS) % len(probe.rows)
    by_conversion: dict[str | None, dict[str, pd.Series]] = defaultdict(dict)
    for column in idle:
        for form in column.converted(CONVERSIONS):
            by_conversion[form.conversion][column.name] = column.drawn(form, _JOINT_ROWS, rng)
    before, suspects = try_scores(probe.model, probe.rows.take(rows)), set[str]()
    for values in by_conversion.values():
        groups = [[name for name in values if name not in suspects]]
        while groups and (names := groups.pop()):
            new = {name: values[name] for name in names}
            after = try_scores(probe.model, with_values(probe.rows, rows, new))
            if isinstance(before, InputError) or isinstance(after, InputError):
                suspects.update(names)
            elif not alike(before, after):
                if len(names) < _FEWEST_INPUTS:
                    suspects.update(names)
                else:
                    groups += [names[: len(names) // 2], names[len(names) // 2 :]]
    return suspects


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

    rows, lists = _fullest_rows(frame), model.category_lists()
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
