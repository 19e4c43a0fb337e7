"""Exact tests of whether a client's responses have a plan's chances.

Reading `samples.csv`: records, and what a client answered to each.
"""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.sparse import csr_array
from scipy.special import betainc, chdtrc

from ldpaudit.data.columns import value_codes
from ldpaudit.data.readers.base import MISSING
from ldpaudit.data.tables import Table, as_table
from ldpaudit.errors import InputError, Problems
from ldpaudit.numerics import Array, Bools, Floats, Ints
from ldpaudit.plans.columns import Column, read_number, try_read
from ldpaudit.plans.parts import Leaf, Node, Part, find_cells, leaves
from ldpaudit.plans.plan import Plan
from ldpaudit.plans.tables import response_columns
from ldpaudit.schema.data_settings import ReadOptions

_INFINITE = re.compile(r"\s*[-+]?inf(inity)?\s*", re.IGNORECASE)


@dataclass(frozen=True)
class Samples:
    inputs: Mapping[str, Ints]
    """By column and row, a position in `written`."""
    written: Mapping[str, Sequence[Any]]
    """Each column's distinct values."""
    responses: Floats
    """By row and part. They may be numbers that the plan never sends."""
    notes: Sequence[str] = ()

    def values(self, name: str, column: Column) -> Array:
        """What is left of the values that a client refuses are a file's words for missing."""
        return try_read(list(self.written[name]), column.categories)[0][self.inputs[name]]

    def shown(self, row: int, names: Sequence[str]) -> str:
        return ", ".join(f"{n} = {self.written[n][self.inputs[n][row]]!r}" for n in names)


def response_names(plan: Plan) -> list[str]:
    return response_columns(len(plan.parts), plan.columns)


def read_samples(plan: Plan, source: object, reading: ReadOptions | None = None) -> Samples:
    answers = response_names(plan)
    worded = [n for n, c in plan.columns.items() if str in map(type, c.categories or ())]
    table = as_table(source, "samples", [*answers, *plan.columns], reading, verbatim=worded)
    problems = Problems()
    for name in [*plan.columns, *answers]:
        with problems.collect():
            table.require(name, "the client's answer" if name in answers else "the plan reads it")
    if table.has(extra := f"response_{len(answers)}") and extra not in plan.columns:
        problems.add(
            f"{table.name} has the column {extra!r}, but the plan has {len(answers)} part(s), "
            "numbered from 0. Give the plan that this client runs."
        )
    problems.raise_if_any()
    responses = np.column_stack([_responses(table, name) for name in answers])
    inputs, written, notes = {}, {}, list(table.guesses)
    kept = np.ones(len(responses), dtype=bool)
    for name, column in plan.columns.items():
        inputs[name], written[name] = _inputs(table, name, name in worded)
        _check_readable(table, name, column, inputs[name], written[name])
        if column.range is not None:
            unclear = [isinstance(v, str) and bool(_INFINITE.fullmatch(v)) for v in written[name]]
            kept &= ~np.array(unclear)[inputs[name]]
    if not kept.all():
        notes.append(
            f"{(~kept).sum():,} row(s) with inf are left out: the file does not show whether the "
            "client got a number or text."
        )
    return Samples({n: codes[kept] for n, codes in inputs.items()}, written, responses[kept], notes)


def _check_readable(
    table: Table, name: str, column: Column, codes: Ints, cells: Sequence[Any]
) -> None:
    """A client answers no value that it cannot read, so an answered NA stood for a missing one."""
    refused = try_read(list(cells), column.categories)[1]
    for at in np.flatnonzero(refused).tolist():
        refused[at] = not (isinstance(cells[at], str) and re.match(MISSING, cells[at].strip()))
    if (rows := np.flatnonzero(refused[codes])).size:
        wanted = "one of its categories" if column.categories else "a plain number"
        raise InputError(
            f"{table.name}: {table.place(rows[0])} has a value for {name!r} that is not {wanted}, "
            f"as {len(rows):,} row(s) do in all. A client refuses such a value, so write what it "
            "really got. If it comes from an earlier release's inputs.csv, run ldpaudit export "
            "again, and draw the samples anew with the new client and inputs.csv."
        )


def _distinct(cells: pd.Series) -> tuple[Ints, Ints]:
    """Each row's number among the distinct cells, and the first row of each."""
    codes = value_codes(cells)
    return codes, np.flatnonzero(~pd.Series(codes).duplicated())


def _inputs(table: Table, name: str, worded: bool) -> tuple[Ints, list[Any]]:
    """As the client got them, so untrimmed, but without the marks that a spreadsheet gave them."""
    typed = table.as_typed(name)
    codes, rows = _distinct(typed)
    cells = typed.iloc[rows].tolist()
    if table.untyped and not worded:
        tidied = table.frame[name].iloc[rows]
        cells = [c if c.strip() == tidy else tidy for c, tidy in zip(cells, tidied, strict=True)]
    return codes, cells


def _responses(table: Table, name: str) -> Floats:
    cells = table.frame[name]
    codes, rows = _distinct(cells)
    numbers = np.array([read_number(cell) for cell in cells.iloc[rows]])[codes]
    if (wrong := np.flatnonzero(np.isnan(numbers))).size:
        raise InputError(
            f"{table.name}: {table.place(wrong[0])} has {cells.iloc[wrong[:1]].tolist()[0]!r} for "
            f"{name}, and {len(wrong):,} row(s) in all have no number there. A client answers "
            "every record, one with missing values too: give the number that it sent."
        )
    return numbers


ALPHA = 0.05
_MOST_COUNTS = 2_000_000


def count_table(
    rows: Ints, columns: Ints, shape: tuple[int, int], repeats: Ints | None = None
) -> Ints:
    counts = np.bincount(rows * shape[1] + columns, repeats, minlength=shape[0] * shape[1])
    return counts.astype(np.intp, copy=False).reshape(shape)


@dataclass(frozen=True)
class Draws:
    """By row, what a client answered in one part."""

    number: int
    part: Part
    leaves: Ints
    cell_of_leaf: Ints
    responses: Ints

    @classmethod
    def of(cls, number: int, part: Part, columns: Mapping[str, Column], samples: Samples) -> Self:
        numbers = itertools.count()

        def apart(node: Node) -> Node:
            if isinstance(node, Leaf):
                return Leaf(cell=next(numbers))
            return node.model_copy(update={"yes": apart(node.yes), "no": apart(node.no)})

        values = {name: samples.values(name, columns[name]) for name in part.columns}
        reached = find_cells(apart(part.cells), values, columns)
        cell_of_leaf = np.array([cell for cell, _ in leaves(part.cells, columns)])
        return cls(
            number, part, reached, cell_of_leaf, samples.responses[:, number].astype(np.intp)
        )

    @cached_property
    def cells(self) -> Ints:
        return self.cell_of_leaf[self.leaves]

    @cached_property
    def draws_by_leaf(self) -> Ints:
        return np.bincount(self.leaves, minlength=len(self.cell_of_leaf))

    @cached_property
    def outcomes(self) -> Ints:
        """One number for each pair of a cell and a response."""
        return self.cells * len(self.part.responses) + self.responses

    @property
    def outcome_count(self) -> int:
        return len(self.part.weights) * len(self.part.responses)

    @cached_property
    def _favoured(self) -> Bools:
        """By cell, the responses that point to it. Too little noise shows as too many of them."""
        chances = self.part.chances
        return chances > (chances.max(axis=0) + chances.min(axis=0)) / 2

    @cached_property
    def favoured(self) -> Ints:
        return self._favoured[self.cells, self.responses].astype(np.intp)

    @cached_property
    def chances(self) -> Floats:
        """By cell, of each response and then of a favoured one."""
        chances = self.part.chances
        return np.column_stack([chances, (chances * self._favoured).sum(axis=1)])


@dataclass(frozen=True)
class _Tally:
    """The draws of a part, with one row standing for all that a test cannot tell from it.

    Every part is tested against every other, so each pair must cost only one pass over the rows.
    """

    rows: Ints
    counts: Ints

    @classmethod
    def of(cls, draws: Draws, codes: Ints, code_count: int) -> Self:
        """Rows are alike if they have the same code, cell and response."""
        keys, rows = codes * draws.outcome_count + draws.outcomes, np.arange(len(codes))
        if code_count * draws.outcome_count > len(keys):  # Too few would be alike.
            return cls(rows, np.ones_like(rows))
        counts = np.bincount(keys)
        examples = np.empty_like(counts)
        examples[keys] = rows
        return cls(examples[counts > 0], counts[counts > 0])


@dataclass(frozen=True)
class _Grouping:
    """Groups that tell nothing more of an honest draw than its cell."""

    kind: str
    tally: _Tally
    groups: Ints
    """For each row of the tally."""
    name: Callable[[int], str]
    """A row's group in words."""


@dataclass(frozen=True)
class _Tested:
    tests: int
    least_p: float
    words: str


def deviations(parts: Sequence[Draws], samples: Samples) -> list[str]:
    """The clearest deviation of each kind. Of honest clients, at most `ALPHA` show any.

    The kinds of grouping share `ALPHA` evenly, and a kind's tests share its part (Bonferroni).
    """
    parts = [draws for draws in parts if len(draws.part.responses) > 1]
    tests: Counter[str] = Counter()
    clearest: dict[str, _Tested] = {}
    records = _joined(*samples.inputs.values())
    for draws in parts:
        for batch in _batches(
            draws, itertools.starmap(_Grouping, _groupings(draws, parts, samples, records))
        ):
            if tested := _test(draws, batch):
                kind = batch[0].kind
                tests[kind] += tested.tests
                clearest[kind] = min(clearest.get(kind, tested), tested, key=lambda t: t.least_p)
    found = (t for kind, t in clearest.items() if t.least_p * tests[kind] * len(tests) <= ALPHA)
    return [tested.words for tested in sorted(found, key=lambda tested: tested.least_p)]


def _joined(first: Ints, *others: Ints) -> Ints:
    """A small number for each combination of codes. They are renumbered only before an overflow."""
    size = int(first.max(initial=0)) + 1
    for codes in others:
        width = int(codes.max(initial=0)) + 1
        if size * width >= 2**62:
            first, size = pd.factorize(first)[0], len(first)
        first, size = first * width + codes, size * width
    return pd.factorize(first)[0] if size > len(first) else first


def _groupings(
    draws: Draws, parts: Sequence[Draws], samples: Samples, records: Ints
) -> Iterator[tuple[str, _Tally, Ints, Callable[[int], str]]]:
    """The fields of each `_Grouping`. `records` numbers the distinct records."""
    own, every, cells = draws.part.columns, list(samples.inputs), draws.cells

    def record(names: Sequence[str]) -> Callable[[int], str]:
        return lambda row: f"for {samples.shown(row, names)}"

    def beside(*others: Draws) -> Callable[[int], str]:
        return lambda row: (
            "given the other draws of a record, as where "
            + " and ".join(f"part {o.number} sent {o.responses[row]}" for o in others)
            + f" for {samples.shown(row, every)}"
        )

    def by(codes: Ints) -> tuple[_Tally, Ints]:
        tally = _Tally.of(draws, codes, int(codes.max(initial=0)) + 1)
        return tally, codes[tally.rows]

    yield "pooled", *by(np.zeros_like(cells)), lambda _: "over all cells"
    yield "cell", *by(cells), lambda row: f"in cell {cells[row]}"
    if len(draws.cell_of_leaf) > len(draws.part.weights):
        yield "leaf", *by(draws.leaves), lambda row: f"in the leaf of {samples.shown(row, own)}"
    yield "input", *by(_joined(*(samples.inputs[name] for name in own))), record(own)
    if len(every) > len(own):
        yield "input", *by(records), record(every)
    if len(every) > 1:  # Among real records, few share all their values.
        for name in every:
            yield "input", *by(samples.inputs[name]), record([name])
    # Parts that share their randomness can each look right, and together give a record away.
    earlier = [other for other in parts if other.number < draws.number]
    for other in earlier:
        tally = _Tally.of(draws, other.outcomes, other.outcome_count)
        rows = tally.rows
        yield "parts", tally, other.responses[rows], beside(other)
        yield "parts", tally, other.favoured[rows], beside(other)
        yield "parts", tally, _joined(cells[rows], other.outcomes[rows]), beside(other)
    if len(earlier) > 1:
        yield "parts", *by(_joined(*(other.responses for other in earlier))), beside(*earlier)
        yield "parts", *by(_joined(*(other.favoured for other in earlier))), beside(*earlier)


def _batches(draws: Draws, groupings: Iterable[_Grouping]) -> Iterator[list[_Grouping]]:
    """Small groupings of one kind are tested in one go, as many parts have thousands of them."""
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
    cell_count, events = draws.chances.shape
    starts = np.cumsum([0, *(grouping.groups.max(initial=0) + 1 for grouping in batch)])
    groups = np.concatenate([grouping.groups + starts[at] for at, grouping in enumerate(batch)])
    rows = np.concatenate([grouping.tally.rows for grouping in batch])
    repeats = np.concatenate([grouping.tally.counts for grouping in batch])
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
    words = (
        f"In part {draws.number}, {where}, {what} came in "
        f"{100 * hits[group, event] / trials[group, 0]:.4g}% of {trials[group, 0]:,} draws, where "
        f"the plan gives {100 * chances[group, event]:.4g}%."
    )
    if least[clearest] < p_of_clearest.min() and counts[clearest] > 1:
        words += " Other groups like it differ too."
    return _Tested(p.size + events * int(np.count_nonzero(counts)), float(least.min()), words)


def _two_sided(hits: Array, trials: Array, chances: Floats) -> Floats:
    """Binomial p-values. Where a group mixes cells, its count varies less, so they are safe."""
    misses = trials - hits
    high = hits > trials * chances
    beyond, rest = np.where(high, hits, misses), np.where(high, misses, hits)
    tail = betainc(np.maximum(beyond, 1), rest + 1, np.where(high, chances, 1 - chances))
    return np.where(beyond == 0, 1, np.minimum(2 * tail, 1))
