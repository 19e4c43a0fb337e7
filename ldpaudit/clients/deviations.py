"""Reading a client's samples, and testing whether its responses have the plan's chances.

`samples.csv` holds records and what the client answered to each. An honest client's response
depends only on the record's cell. So however the draws are grouped (by cell, by leaf, by input, or
by what the other parts sent), the count of each response in a group has a known mean.

Each count gets a binomial test, and the p-values of one grouping are also combined by Fisher's
method. A Bonferroni correction holds the chance of rejecting an honest client to `ALPHA`. The
responses that point to the true cell are also counted together. Each kind of grouping finds its own
kind of fault:

- All cells pooled: noise that is skipped now and then, or a biased draw.
- Each cell: wrong weights.
- Each leaf: a client that is right on average over a cell, but tells its leaves apart.
- Each distinct input: one wrong cut, a misread value, or a part that reads another's column.
- The other parts' responses: parts that share their randomness.

Under the questions that have k answers, a client that is asked runs one fixed mechanism: randomized
response, with the true answer in the place of the cell. So the samples of a plan that asks are
divided into cases by k, and each case is tested as a fixed plan is.

If a private column is itself called `response_0`, the answer's column is `response_0.1`. If one is
called `question`, the question's column is `question_`.
"""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import csr_array
from scipy.special import betainc, chdtrc

from ldpaudit.clients.export import answering_part, input_names
from ldpaudit.data.columns import value_codes
from ldpaudit.data.readers.base import MISSING
from ldpaudit.data.tables import Table, as_table
from ldpaudit.errors import InputError, Problems, listing
from ldpaudit.numerics import Array, Bools, Floats, Ints
from ldpaudit.plans.columns import Column, read_number, try_read
from ldpaudit.plans.parts import Part, find_cells, leaves, renumbered
from ldpaudit.plans.plan import Plan
from ldpaudit.plans.questions import MOST_CELLS, Questions
from ldpaudit.schema.data_settings import ReadOptions

ALPHA = 0.05
_MOST_COUNTS = 2_000_000
_Shape = tuple[int, int]
_INFINITE = re.compile(r"\s*[-+]?inf(inity)?\s*", re.IGNORECASE)
_READ_REMEDY = (
    "A client refuses such a value, so write what it really got. If it is from an earlier "
    "release's inputs.csv, run ldpaudit export again, and draw the samples anew."
)


@dataclass(frozen=True)
class Samples:
    """The records that a client was given, with any questions, and its responses to them."""

    inputs: Mapping[str, Ints]
    """By column and row, a position in `written`."""
    written: Mapping[str, Sequence[Any]]
    """Each column's distinct values."""
    responses: Floats
    """By row and part. They may be numbers that the plan never sends."""
    notes: Sequence[str] = ()

    def values(self, name: str, column: Column) -> Array:
        """Read a column as the client did. What it would refuse is the file's word for a gap."""
        return try_read(list(self.written[name]), column.categories)[0][self.inputs[name]]

    def only(self, rows: Bools) -> "Samples":
        """Keep the rows that are marked."""
        inputs = {name: codes[rows] for name, codes in self.inputs.items()}
        return Samples(inputs, self.written, self.responses[rows], self.notes)

    def shown(self, row: int, names: Sequence[str]) -> str:
        """Write some of a row's values for a message."""
        return ", ".join(f"{n} = {self.written[n][self.inputs[n][row]]!r}" for n in names)


def read_samples(plan: Plan, source: object, reading: ReadOptions | None = None) -> Samples:
    """Read samples from a file or table, which needs the plan's columns and a response per part.

    Cells are read as a client would read them, except that the decimal and thousands marks of a
    column of numbers are worked out, and that words such as NA are missing unless they are
    categories. What a client would have refused is an error, since it cannot have answered it.
    """
    answers = plan.response_names
    textual = [n for n, c in plan.columns.items() if str in map(type, c.categories or ())]
    textual += [plan.question_name] if plan.questions else []
    table = as_table(source, "samples", [*answers, *input_names(plan)], reading, verbatim=textual)
    problems = Problems()
    for name in [*input_names(plan), *answers]:
        with problems.collect():
            table.require(name, "the client's answer" if name in answers else "the plan reads it")
    if table.has(extra := f"response_{len(answers)}") and extra not in plan.columns:
        problem = f"{table.name} has the column {extra!r}, but the plan has {len(answers)} part(s)"
        problems.add(f"{problem}, numbered from 0. Give the plan that this client runs.")
    problems.raise_if_any()
    responses = np.column_stack([_responses(table, name) for name in answers])
    inputs, written, notes = {}, {}, list(table.guesses)
    kept = np.ones(len(responses), dtype=bool)
    for name, column in plan.columns.items():
        inputs[name], written[name] = _inputs(table, name, name in textual)
        wanted = "one of its categories" if column.categories else "a plain number"
        fault = f"a value for {name!r} that is not {wanted}"
        _refuse(table, _unreadable(column, written[name])[inputs[name]], fault, _READ_REMEDY)
        if column.range is not None:
            unclear = [isinstance(v, str) and bool(_INFINITE.fullmatch(v)) for v in written[name]]
            kept &= ~np.array(unclear)[inputs[name]]
    if not kept.all():
        reason = "the file does not show whether the client got a number or text"
        notes.append(f"{(~kept).sum():,} row(s) with inf are left out: {reason}.")
    if plan.questions:
        name = plan.question_name
        inputs[name], written[name] = _inputs(table, name, is_text=True)
        wrong = np.array([not _is_question(plan.questions, text) for text in written[name]])
        remedy = "Write the one that the client really got, or give the plan that it runs."
        _refuse(table, wrong[inputs[name]], "a question that is not one of this plan's", remedy)
    return Samples(inputs, written, responses, notes).only(kept)


def _refuse(table: Table, is_wrong: Bools, fault: str, remedy: str) -> None:
    """Raise an error that names the first row with this fault, if any has it."""
    if (rows := np.flatnonzero(is_wrong)).size:
        problem = f"{table.place(rows[0])} has {fault}, as {len(rows):,} row(s) do in all"
        raise InputError(f"{table.name}: {problem}. {remedy}")


def _is_question(questions: Questions, text: Any) -> bool:
    try:
        questions.read([text], 1)
    except InputError:
        return False
    return True


def _unreadable(column: Column, cells: Sequence[Any]) -> Bools:
    """Mark the cells that a client refuses. Words such as NA are how the file wrote a gap."""
    refused = try_read(list(cells), column.categories)[1]
    for at in np.flatnonzero(refused).tolist():
        refused[at] = not (isinstance(cells[at], str) and re.match(MISSING, cells[at].strip()))
    return refused


def _distinct(cells: pd.Series) -> tuple[Ints, Ints]:
    """Number each row by its distinct value, and find the first row that has each."""
    codes = value_codes(cells)
    return codes, np.flatnonzero(~pd.Series(codes).duplicated())


def _inputs(table: Table, name: str, is_text: bool) -> tuple[Ints, list[Any]]:
    """Return each row's code and the distinct values of a column, as the client got them.

    They are not trimmed, but they lose any marks that a spreadsheet gave them.
    """
    typed = table.as_typed(name)
    codes, rows = _distinct(typed)
    cells = typed.iloc[rows].tolist()
    if table.untyped and not is_text:
        tidied = table.frame[name].iloc[rows]
        cells = [c if c.strip() == tidy else tidy for c, tidy in zip(cells, tidied, strict=True)]
    return codes, cells


def _responses(table: Table, name: str) -> Floats:
    """Read one part's responses, and refuse a row that has no number."""
    cells = table.frame[name]
    codes, rows = _distinct(cells)
    numbers = np.array([read_number(cell) for cell in cells.iloc[rows]])[codes]
    first = cells[np.isnan(numbers)].head(1).tolist()
    remedy = "A client answers every record, one with missing values too: give what it sent."
    _refuse(table, np.isnan(numbers), f"{listing(first)} for {name} in place of a number", remedy)
    return numbers


def count_table(rows: Ints, columns: Ints, shape: _Shape, repeats: Ints | None = None) -> Ints:
    """Count each pair of a row code and a column code, `repeats` times each if that is given."""
    counts = np.bincount(rows * shape[1] + columns, repeats, minlength=shape[0] * shape[1])
    return counts.astype(np.intp, copy=False).reshape(shape)


class Draws:
    """What a client answered in one part of the plan. Arrays have an entry for each sample."""

    def __init__(self, plan: Plan, part: Part, number: int, samples: Samples) -> None:
        self.number, self.part, self.samples = number, part, samples
        tree, chances, counter = part.cells, part.chances, itertools.count()
        values = {name: samples.values(name, plan.columns[name]) for name in part.columns}
        self.leaves = find_cells(renumbered(tree, lambda _: next(counter)), values, plan.columns)
        self.cell_of_leaf = np.array([cell for cell, _ in leaves(tree, plan.columns)])
        self.draws_by_leaf = np.bincount(self.leaves, minlength=len(self.cell_of_leaf))
        # Each sample's row of `chances`, and the words for this part and for such a row.
        self.cells = self.cell_of_leaf[self.leaves]
        self.place, self.cell_words = f"In part {number}", "in cell"
        if plan.questions:
            name = plan.question_name
            self.cells = _true_answers(samples.inputs[name], samples.written[name], self.cells)
            self.place = f"Under questions with {len(chances)} possible answer(s)"
            self.cell_words = "where the true answer is"
        # A response that the plan lacks fails the client before any of these is counted.
        self.responses = samples.responses[:, number].clip(0, chances.shape[1] - 1).astype(np.intp)
        # One number for each pair of a cell and a response.
        self.outcomes = self.cells * chances.shape[1] + self.responses
        self.outcome_count = chances.size
        # A cell favours the responses that point to it. Too little noise shows as too many of them.
        favours = chances > (chances.max(axis=0) + chances.min(axis=0)) / 2
        self.favoured = favours[self.cells, self.responses].astype(np.intp)
        # By cell, the chance of each response, and last that of any favoured one.
        self.chances = np.column_stack([chances, (chances * favours).sum(axis=1)])

    def tally(self, codes: Ints, code_count: int) -> tuple[Ints, Ints]:
        """Merge the rows that have the same code, cell and response into one row and a count.

        Every part is tested against every other, so a pair must cost only one pass over the rows.
        """
        keys, rows = codes * self.outcome_count + self.outcomes, np.arange(len(codes))
        if code_count * self.outcome_count > len(keys):  # Too few would be alike.
            return rows, np.ones_like(rows)
        counts = np.bincount(keys)
        examples = np.empty_like(counts)
        examples[keys] = rows
        return examples[counts > 0], counts[counts > 0]


def _true_answers(codes: Ints, questions: Sequence[str], cells: Ints) -> Ints:
    """Find the position of each sample's true answer among those of its question."""
    pairs, pair_of_row = np.unique(codes * MOST_CELLS + cells, return_inverse=True)
    # A question of one letter gives that letter to every cell.
    asked = ((questions[pair // MOST_CELLS], pair % MOST_CELLS) for pair in pairs.tolist())
    answers = [sorted(set(text)).index(text[cell % len(text)]) for text, cell in asked]
    return np.array(answers, dtype=np.intp)[pair_of_row]


def draws_by_case(plan: Plan, samples: Samples) -> list[list[Draws]]:
    """Divide the samples into cases that one fixed mechanism should explain, and those by part.

    A fixed plan is one case. A plan that asks has one for each number of answers, in rising order.
    """
    if not (questions := plan.questions):
        return [[Draws(plan, part, number, samples) for number, part in enumerate(plan.parts)]]
    name = plan.question_name
    counts = np.array([len(set(text)) for text in samples.written[name]])[samples.inputs[name]]
    return [
        [Draws(plan, answering_part(plan, questions, count), 0, samples.only(counts == count))]
        for count in np.unique(counts).tolist()
    ]


@dataclass(frozen=True)
class _Grouping:
    """A way to group a part's draws that, for an honest client, tells no more than their cells."""

    kind: str
    rows: Ints
    counts: Ints
    """How many samples each of `rows` stands for."""
    groups: Ints
    """The group of each of `rows`."""
    name: Callable[[int], str]
    """Describes a row's group in words."""


@dataclass(frozen=True)
class _Tested:
    """The outcome of testing a batch of groupings."""

    tests: int
    least_p: float
    words: str
    """The clearest deviation, as a sentence."""


def rejected(parts: Sequence[Draws], alpha: float) -> list[str]:
    """Describe the clearest significant deviation for each kind of grouping, if there is one.

    The kinds share `alpha` evenly, and a kind's tests share its part, so at most `alpha` of honest
    clients show any.
    """
    records = _joined(*parts[0].samples.inputs.values())
    parts = [draws for draws in parts if len(draws.part.responses) > 1]
    tests: Counter[str] = Counter()
    clearest: dict[str, _Tested] = {}
    for draws in parts:
        for batch in _batches(draws, _groupings(draws, parts, records)):
            if tested := _test(draws, batch):
                kind = batch[0].kind
                tests[kind] += tested.tests
                clearest[kind] = min(clearest.get(kind, tested), tested, key=lambda t: t.least_p)
    found = (t for kind, t in clearest.items() if t.least_p * tests[kind] * len(tests) <= alpha)
    return [tested.words for tested in sorted(found, key=lambda tested: tested.least_p)]


def _joined(first: Ints, *others: Ints) -> Ints:
    """Give each combination of codes a small number, renumbering early only to avoid overflow."""
    size = int(first.max(initial=0)) + 1
    for codes in others:
        width = int(codes.max(initial=0)) + 1
        if size * width >= 2**62:
            first, size = pd.factorize(first)[0], len(first)
        first, size = first * width + codes, size * width
    return pd.factorize(first)[0] if size > len(first) else first


def _groupings(draws: Draws, parts: Sequence[Draws], records: Ints) -> Iterator[_Grouping]:
    """Yield every grouping to test for one part. `records` numbers the distinct records."""
    samples, cells = draws.samples, draws.cells
    read, every = draws.part.columns, list(samples.inputs)

    def record(names: Sequence[str], row: int) -> str:
        return f"for {samples.shown(row, names)}"

    def beside(others: Sequence[Draws], row: int) -> str:
        sent = " and ".join(f"part {other.number} sent {other.responses[row]}" for other in others)
        return f"given the other draws of a record, as where {sent} {record(every, row)}"

    def by(kind: str, codes: Ints, name: Callable[[int], str]) -> _Grouping:
        rows, counts = draws.tally(codes, int(codes.max(initial=0)) + 1)
        return _Grouping(kind, rows, counts, codes[rows], name)

    yield by("pooled", np.zeros_like(cells), lambda _: "over all cells")
    yield by("cell", cells, lambda row: f"{draws.cell_words} {cells[row]}")
    if len(draws.cell_of_leaf) > len(draws.part.weights):
        yield by("leaf", draws.leaves, lambda row: f"in the leaf of {samples.shown(row, read)}")
    yield by("input", _joined(*(samples.inputs[name] for name in read)), partial(record, read))
    if len(every) > len(read):
        yield by("input", records, partial(record, every))
    if len(every) > 1:  # Among real records, few share all their values.
        yield from (by("input", samples.inputs[name], partial(record, [name])) for name in every)
    # Parts that share their randomness can each look right, and together give a record away.
    earlier = [other for other in parts if other.number < draws.number]
    for other in earlier:
        rows, counts = draws.tally(other.outcomes, other.outcome_count)
        with_cells = _joined(cells[rows], other.outcomes[rows])
        for groups in (other.responses[rows], other.favoured[rows], with_cells):
            yield _Grouping("parts", rows, counts, groups, partial(beside, [other]))
    if len(earlier) > 1:
        yield by("parts", _joined(*(o.responses for o in earlier)), partial(beside, earlier))
        yield by("parts", _joined(*(o.favoured for o in earlier)), partial(beside, earlier))


def _batches(draws: Draws, groupings: Iterable[_Grouping]) -> Iterator[list[_Grouping]]:
    """Gather groupings of one kind to test together, as a plan with many parts has thousands."""
    batch: list[_Grouping] = []
    rows, most = 0, _MOST_COUNTS // draws.chances.shape[1]
    for grouping in groupings:
        if batch and (grouping.kind != batch[0].kind or rows + len(grouping.groups) > most):
            yield batch
            batch, rows = [], 0
        batch.append(grouping)
        rows += len(grouping.groups)
    yield batch


def _test(draws: Draws, batch: Sequence[_Grouping]) -> _Tested | None:
    """Test every response in the batch's groups, and describe the clearest deviation.

    Groups of one draw are skipped, and so are the smallest if there are too many to count. The
    result is None if no group is left.
    """
    cell_count, events = draws.chances.shape
    starts = np.cumsum([0, *(grouping.groups.max(initial=0) + 1 for grouping in batch)])
    groups = np.concatenate([grouping.groups + starts[at] for at, grouping in enumerate(batch)])
    rows = np.concatenate([grouping.rows for grouping in batch])
    repeats = np.concatenate([grouping.counts for grouping in batch])
    sizes = np.bincount(groups, repeats).astype(np.intp)
    largest = np.argsort(-sizes, kind="stable")[: min((sizes > 1).sum(), _MOST_COUNTS // events)]
    if not (count := len(largest)):
        return None
    place_of = np.full(len(sizes), count)  # One more place takes the groups that are not tested.
    place_of[largest] = np.arange(count)
    places, trials = place_of[groups], sizes[largest, None]
    hits = count_table(places, draws.responses[rows], (count + 1, events), repeats)[:count]
    hits[:, -1] = np.bincount(places, draws.favoured[rows] * repeats)[:count]
    by_cell = csr_array((repeats, (places, draws.cells[rows])), (count + 1, cell_count))
    chances = np.minimum((by_cell @ draws.chances)[:count] / trials, 1)
    p = _two_sided(hits, trials, chances)
    # Fisher's combination finds small deviations that many groups have, in either direction.
    grouping_of = np.searchsorted(starts, largest, side="right") - 1
    members = csr_array((np.ones(count), (grouping_of, np.arange(count))), (len(batch), count))
    counts = np.bincount(grouping_of, minlength=len(batch))
    combined = chdtrc(2 * counts[:, None], -2 * (members @ np.log(np.maximum(p, 1e-300))))
    least = np.where(counts > 0, combined.min(axis=1), np.inf)
    np.minimum.at(least, grouping_of, p.min(axis=1))

    clearest = int(least.argmin())
    p_of_clearest = np.where((grouping_of == clearest)[:, None], p, np.inf)
    surprise = np.abs(hits - trials * chances) / np.sqrt(trials * chances * (1 - chances) + 1)
    is_least = p_of_clearest == p_of_clearest.min()
    group, event = np.unravel_index(np.where(is_least, surprise, -1).argmax(), p.shape)
    what = f"response {event}" if event < events - 1 else "a response that points to the true cell"
    where = batch[clearest].name(int(rows[places == group].min()))
    seen = f"{100 * hits[group, event] / trials[group, 0]:.4g}% of {trials[group, 0]:,} draws"
    planned = f"{100 * chances[group, event]:.4g}%"
    words = f"{draws.place}, {where}, {what} came in {seen}, where the plan gives {planned}."
    if least[clearest] < p_of_clearest.min() and counts[clearest] > 1:
        words += " Other groups like it differ too."
    return _Tested(p.size + events * int(np.count_nonzero(counts)), float(least.min()), words)


def _two_sided(hits: Array, trials: Array, chances: Floats) -> Floats:
    """Two-sided binomial p-values. A group that mixes cells varies less, so they stay valid."""
    misses = trials - hits
    high = hits > trials * chances
    beyond, rest = np.where(high, hits, misses), np.where(high, misses, hits)
    tail = betainc(np.maximum(beyond, 1), rest + 1, np.where(high, chances, 1 - chances))
    return np.where(beyond == 0, 1, np.minimum(2 * tail, 1))
