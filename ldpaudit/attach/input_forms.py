"""The forms in which one column could be given to a model, and the one that it responds to.

Confirming the form of many inputs at once.

Trying one input's forms takes several calls of the model, and a call's cost grows with the number
of inputs. So a few joint trials clear those of a wide table that need no trial of their own.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype, is_string_dtype

from ldpaudit.attach.probing import UNKNOWN_WORD, Probe, alike, ask, replacing
from ldpaudit.data import model_types as conversions
from ldpaudit.data.columns import Vocabulary, is_missing_word, parsed, shares_in, value_codes
from ldpaudit.data.model_types import CONVERSIONS, model_features, respelled
from ldpaudit.data.rows import with_values
from ldpaudit.data.tables import Table
from ldpaudit.errors import InputError
from ldpaudit.mechanisms import Categorical, Domain
from ldpaudit.numerics import Array, Ints

_MOST_CELLS = 48
_MOST_LISTS = 3


@dataclass(frozen=True, eq=False)
class Form:
    """With neither a conversion nor a vocabulary, it is the column as its cells suggest."""

    values: pd.Series
    conversion: str | None = None
    vocabulary: Vocabulary | None = None

    @cached_property
    def cells(self) -> list[str]:
        """Equal for two forms with the same values of the same types."""
        return ["" if pd.isna(value) is True else repr(value) for value in self.values.tolist()]


@dataclass(frozen=True)
class Choice:
    form: Form
    rival: Form | None = None
    """A form that the model knows too, but answers differently."""


class InputColumn:
    """A sample of one input: the probe's rows, and then a row for each of its commonest cells."""

    def __init__(
        self,
        table: Table,
        default: pd.Series,
        rows: Ints,
        domain: Domain | None,
        lists: Sequence[tuple[Vocabulary, frozenset[Hashable]]],
    ) -> None:
        self.name = name = str(default.name)
        cells = table.as_typed(name)
        codes = value_codes(cells)  # They rise by one with each new cell, so no sorting is needed.
        first = np.flatnonzero(np.diff(np.maximum.accumulate(codes), prepend=-1))
        first = first[np.argsort(-np.bincount(codes), kind="stable")]
        is_blank = np.asarray(cells.iloc[first].isna() | cells.iloc[first].isin([""]))
        filled = first[~is_blank][:_MOST_CELLS]
        chosen = np.concatenate([rows, filled, first[is_blank][:1]])
        self.distinct = int((~is_blank).sum())
        self.whole = default
        self.default = Form(default.take(chosen).reset_index(drop=True))
        self._table = replace(table, frame=table.frame[[name]].take(chosen))
        self._filled = slice(len(rows), len(rows) + len(filled))
        self._has_blank, self._domain, self._lists = bool(is_blank.any()), domain, lists

    @cached_property
    def is_plain(self) -> bool:
        """Whether its default form loses nothing of what was written."""
        if not self._table.untyped:
            return True
        typed, values = (
            own.iloc[self._filled].tolist()
            for own in (self._table.as_typed(self.name), self.default.values)
        )
        return is_numeric_dtype(self.default.values) and typed == list(map(str, values))

    @cached_property
    def listed(self) -> list[Form]:
        """In the spelling of each of the model's lists of categories that holds most of it."""
        cells = self._table.frame[self.name]
        cells = cells[cells.notna() & ~cells.isin([""])]
        shares = shares_in(cells, (keys for _, keys in self._lists)) if self._lists else []
        fitting = [(share, self._lists[at][0]) for at, share in enumerate(shares) if share > 0.5]
        best = sorted(fitting, key=lambda pair: (-pair[0], len(pair[1].values)))[:_MOST_LISTS]
        return [self._spelled(vocabulary) for _, vocabulary in best]

    @cached_property
    def only_reading(self) -> Form | None:
        """The form to expect, if every reader and every fitting list spells its cells alike."""
        if self.is_plain and not self.listed:
            return self.default
        words = self.default.values.iloc[self._filled]
        if not all(isinstance(word, str) and isinstance(parsed(word), str) for word in words):
            return None
        if any(form.cells != self.default.cells for form in self.listed):
            return None
        if not self.is_plain and self.converted(conversions.LITERAL):
            return None
        form = self.listed[0] if self.listed else self.default
        return None if form.vocabulary and not words.isin(form.vocabulary.values).all() else form

    @property
    def may_be_empty_text(self) -> bool:
        return self._has_blank and self._table.untyped

    def drawn(self, form: Form, count: int, rng: np.random.Generator) -> pd.Series:
        """Random ones of its commonest cells."""
        rows = rng.integers(self._filled.start, self._filled.stop, count)
        return form.values.take(rows).reset_index(drop=True)

    def _spelled(self, vocabulary: Vocabulary) -> Form:
        name = self.name
        table = respelled(self._table, {name: vocabulary.values})
        frame = model_features(table, [name], {name: vocabulary}, {name: self._domain})
        return Form(frame[name], vocabulary=vocabulary)

    def converted(
        self, names: Iterable[str], *, empty: bool = False, gaps: bool = True
    ) -> list[Form]:
        """The conversions that give other values than the default and than each other."""
        declared = self._domain.categories if isinstance(self._domain, Categorical) else ()
        skipped = set() if empty else {conversions.EMPTY_AS_TEXT}
        if not gaps or any(map(is_missing_word, declared)):
            skipped.update(conversions.WITH_MISSING_WORDS)
        kinds = conversions.kinds_of(self._table.frame[self.name].iloc[self._filled])
        forms = {tuple(self.default.cells): self.default}
        for name in (name for name in names if name not in skipped):
            if conversions.CONVERSIONS[name].suits(kinds):
                form = Form(conversions.converted_column(self._table, self.name, name), name)
                forms.setdefault(tuple(form.cells), form)
        return list(forms.values())[1:]

    def choose(self, probe: Probe) -> Choice | None:
        """The form with the most values that the model tells apart; None if it takes none."""
        trial = _Trial(probe, self.name, self._filled)
        empty = self.may_be_empty_text and trial.knows("")
        if empty:
            trial = _Trial(probe, self.name, slice(self._filled.start, None))
        listed = [form for own in self.listed if (form := self._confirmed(own, trial))]
        # Among equals the first wins. A list that changes no value only adds what it knows.
        same = [form for form in listed if form.cells == self.default.cells]
        forms = [*same, self.default, *(form for form in listed if form not in same)]
        responds = trial.merit(self.default)[1] or any(map(trial.knows_all, listed))
        if not (responds and self.is_plain):
            words = self._table.as_typed(self.name).iloc[self._filled]
            gaps = not any(trial.knows(word) for word in words if word in conversions.NOT_AVAILABLE)
            forms += self.converted(conversions.LITERAL, empty=empty, gaps=gaps)
        literal = forms.copy()
        if not responds:
            seen = [form.cells for form in forms]
            forms += [f for f in self.converted(conversions.RESTORING) if f.cells not in seen]
        best = max(forms, key=trial.merit)
        taken, responds, *_ = trial.merit(best)
        if not responds or best.vocabulary:
            return Choice(best) if taken else None
        return Choice(best, next((f for f in literal if trial.contradicts(f, best)), None))

    def _confirmed(self, form: Form, trial: "_Trial") -> Form | None:
        """The form, unless the model shows that it does not look the column up in that list."""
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
        known = trial.known(self.default)
        if any(
            own and c in unlisted and c not in markers for c, own in zip(cells, known, strict=False)
        ):
            return None
        markers = [w for w in markers if w not in vocabulary.values and trial.knows(w, strict=True)]
        if markers and not vocabulary.category_dtype:
            return self._spelled(replace(vocabulary, values=[*vocabulary.values, *markers]))
        return form


class _Trial:
    """The model's answers to the forms of one column, all on the same rows."""

    def __init__(self, probe: Probe, name: str, cells: slice) -> None:
        self._probe, self._name, self._cells = probe, name, cells
        self._size = cells.stop - cells.start if cells.stop else _MOST_CELLS
        self._found: dict[tuple[str, ...], Array | None] = {}

    def _ask(self, values: pd.Series) -> Array | None:
        key = (str(values.dtype), *map(repr, values.tolist()))
        if key not in self._found:
            self._found[key] = self._probe.answers(self._name, values, among=self._size)
        return self._found[key]

    def _answers(self, form: Form) -> Array | None:
        return self._ask(form.values.iloc[self._cells])

    def _is_known(self, answer: Array) -> bool:
        """A model that refuses an unknown word knows whatever it takes."""
        return self._unknown is None or not alike(answer, self._unknown[0])

    @cached_property
    def _unknown(self) -> Array | None:
        return self._ask(pd.Series([UNKNOWN_WORD]))

    @property
    def _refuses_unknown(self) -> bool:
        return self._unknown is None

    def knows(self, word: str, *, strict: bool = False) -> bool:
        """Without `strict`, the model must take unknown words too, and answer them otherwise."""
        if self._refuses_unknown:
            return strict and self._ask(pd.Series([word])) is not None
        # On every row of the probe, since one word's effect on the labels may be slight.
        found = self._probe.answers(self._name, pd.Series([word, UNKNOWN_WORD]))
        return found is not None and not alike(*found)

    def known(self, form: Form) -> list[bool]:
        found = self._answers(form)
        return [] if found is None else list(map(self._is_known, found))

    def measures(self, numbers: pd.Series) -> bool:
        """Whether numbers beyond either end get different answers, as no unknown category does."""
        found = self._ask(pd.Series([int(numbers.min()) - 1000, int(numbers.max()) + 1000]))
        return found is not None and not alike(*found)

    def knows_all(self, form: Form) -> bool:
        return self.merit(form)[2] == len(form.values.iloc[self._cells])

    def contradicts(self, form: Form, best: Form) -> bool:
        """Whether the model knows a cell in both forms, and answers the two differently."""
        values = [own.values.iloc[self._cells] for own in (form, best)]
        # A form that merges values, as numbers do with 1.1 and 1.10, has lost what was learnt.
        if not self.merit(form)[1] or values[0].nunique() < values[1].nunique():
            return False
        one, other = self._answers(form), self._answers(best)
        assert one is not None and other is not None  # noqa: PT018
        both = np.flatnonzero(values[0].notna() & values[1].notna() & np.array(self.known(form)))
        return not alike(one[both], other[both])

    def merit(self, form: Form) -> tuple[bool, bool, int, int]:
        """Whether it is taken and responded to; then its known values, and its distinct answers."""
        if (found := self._answers(form)) is None:
            return False, False, 0, 0
        distinct: list[Array] = []
        for answer in found:
            if not any(alike(answer, other) for other in distinct):
                distinct.append(answer)
        known = np.array(self.known(form))
        if len(distinct) == 1 and (self._refuses_unknown or not known.any()):
            return True, False, 0, 0
        if form.vocabulary:  # An encoder may give its first category the code of an unknown one.
            known |= form.values.iloc[self._cells].isin(form.vocabulary.values).to_numpy()
        return True, True, int(known.sum()), len(distinct)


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
