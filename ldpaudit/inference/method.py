"""What the methods that replace sampling have in common: their interface, budget, cache and check.

A method may cost about as much as plain sampling would. That is 2,000 draws a row (20,000 in
`Auditor.utility`) for each candidate that shares the work, up to eight. A third of a second is
always allowed. Each method's module gives its budget in these terms. Rows that differ only in
private columns count once, and on a large test set a budget applies to each chunk.

Costs are estimated from sizes and from a trial on a few rows, in nanoseconds of a typical core.
They are never timed, so the same audit gets the same method, and the same figures, on every
machine.

What is read from a model is always compared with its own `predict`, at some thousands of points
spread over the rows. On any mismatch the reading is dropped, with the finding `self_check_failed`.
Probes can miss a small region where an altered `predict` differs.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.random import Generator

from ldpaudit.attach.subject import Subject
from ldpaudit.inference.cells import CellTables, Weighing, after, private_values
from ldpaudit.inference.regions import Regions, prove_regions
from ldpaudit.inference.tracing import confirm, random_values
from ldpaudit.mechanisms.rule_set import RuleSet
from ldpaudit.numerics import Array, Bools, Floats, Ints, stream
from ldpaudit.progress import Progress

PLAIN_DRAWS = 2000
AUDIT_DRAWS = 500
"""Draws per row and candidate: in plain sampling, and roughly in the audit's adaptive sampling."""
FREE = 300_000_000
FREE_PREDICTIONS = 1_000_000
"""So little time, or so few predictions, are always worth an exact answer."""
BYTES_KEPT = 256_000_000
TOO_NEAR = "too much mass lies on the decision boundary to bound it"

_DRAW_COST = 20
_FEATURE_COST = 3
# The audit's own sampling is far cheaper than the plain kind, and many candidates would hide that.
_MOST_CANDIDATES = 8
_PROBES = 6000
_MOST_CORNERS_PROBED = 10_000_000


def plain_predictions(subject: Subject, draws: int, candidates: int = 1) -> int:
    """The predictions that plain sampling makes. `draws` counts only if it is above the usual."""
    return len(subject.test) * max(draws, PLAIN_DRAWS) * min(candidates, _MOST_CANDIDATES)


def draw_cost(subject: Subject, features: int) -> float:
    """The cost of randomising a row, and preparing so many features from it."""
    return _DRAW_COST * len(subject.domains) + _FEATURE_COST * features


def allowance(subject: Subject, each: float, draws: int, candidates: int = 1) -> float:
    """What work that all candidates share may cost, if a draw with its prediction costs `each`."""
    return max(FREE, each * plain_predictions(subject, draws, candidates))


def allowance_each(subject: Subject, each: float, draws: int, candidates: int) -> float:
    """What the work for a single one of the candidates may cost."""
    return allowance(subject, each, draws, candidates) / min(candidates, _MOST_CANDIDATES)


_Item = TypeVar("_Item", bound=Any)


class Cache(Generic[_Item]):
    """Keeps what does not depend on the candidate, as far as its `nbytes` fit in `room`."""

    def __init__(self, room: int) -> None:
        self._room = room
        self._kept: dict[object, list[_Item]] = {}

    def get(self, key: object, lazy: Iterable[_Item]) -> Iterator[_Item]:
        """Yield the items under a key: from `lazy`, unless an earlier call could keep them all."""
        if key in self._kept:
            yield from self._kept[key]
            return
        items, size = [], 0
        for item in lazy:
            yield item
            items.append(item)
            if (size := size + item.nbytes) > self._room:
                items.clear()
        if size <= self._room:
            self._kept[key], self._room = items, self._room - size


@dataclass(frozen=True)
class ClassProbabilities:
    """Probabilities by row and class, each within its row's `error_bound` of the truth."""

    probabilities: Floats
    error_bound: Floats
    asked: Bools | None = None
    """Under a plan that asks, it marks the rows that are asked."""


Answer = ClassProbabilities | str
"""A candidate's probabilities, or the reason that a method cannot give them."""
Answers = Sequence[Answer]


class Method(ABC):
    """A way to compute class probabilities without sampling, for one subject.

    Raising `Unreadable`, at any time, takes it out of use for that subject.
    """

    name: str

    @abstractmethod
    def solve(self, rule_sets: Sequence[RuleSet], progress: Progress, draws: int) -> Answers:
        """Answer for each candidate. Sampling would take about `draws` predictions per row."""

    def regions(self, progress: Progress) -> Regions | None:
        """Proved regions for every row, where this method has them."""
        return None


class Tabulated(Method):
    """A method that finds tables of cells. Small tables are kept, so a further ε costs little."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._kept_tables = Cache[CellTables](BYTES_KEPT)
        self._kept_weighings = Cache[Weighing](BYTES_KEPT // 2)

    @abstractmethod
    def _build(self) -> Iterator[CellTables]:
        """Lazily yield the tables of all test rows, in the same batches each time."""

    def _tables(self, progress: Progress, step: str) -> Iterator[CellTables]:
        done, rows = 0, len(self._subject.test)
        progress(step, done, rows)
        for tables in self._kept_tables.get(None, self._build()):
            yield tables
            done += len(tables.rows)
            progress(step, done, rows)

    def solve(self, rule_sets: Sequence[RuleSet], progress: Progress, draws: int) -> Answers:
        subject = self._subject
        q = np.zeros((len(rule_sets), len(subject.test), subject.classes.width))
        for batch, tables in enumerate(self._tables(progress, f"Inference by {self.name}")):
            q[:, tables.rows, tables.background[tables.table_of]] = 1.0
            weighings = (Weighing(corners, subject) for corners in tables.by_row(subject))
            for weighing in self._kept_weighings.get(batch, weighings):
                weighing.fill(q, rule_sets)
        return [ClassProbabilities(each, np.zeros(len(each))) for each in q]

    def regions(self, progress: Progress) -> Regions:
        regions = Regions(self._subject)
        for tables in self._tables(progress, "Regions"):
            prove_regions(tables, self._subject, regions)
        return regions


_Probes = tuple[Ints, dict[str, Array], Ints]
"""Test rows, their private values, and the classes that the tables give there."""


def self_checked(
    batches: Iterable[CellTables], subject: Subject, *, at_cuts: bool
) -> Iterator[CellTables]:
    """Pass tables on while comparing them with the model's own `predict`, at probe points.

    A disagreement raises `Mismatch`, after the last batch at the latest. Probes are spread evenly
    over the tables, at random points. With `at_cuts` most lie on either side of a cut, and every
    row is also checked at its true values.
    """
    rng, waiting = stream(0, "self-check"), []
    for tables in batches:
        waiting.append(_probes(tables, subject, at_cuts, rng))
        if at_cuts:
            waiting.append(_at_true_values(tables, subject))
        if sum(len(rows) for rows, _, _ in waiting) >= subject.batch_rows // 8:
            _compare(waiting, subject)
            waiting = []
        yield tables
    _compare(waiting, subject)


def _probes(tables: CellTables, subject: Subject, at_cuts: bool, rng: Generator) -> _Probes:
    """Pick a batch's share of the random probe points, and look up their classes."""
    first = np.unique(tables.table_of, return_index=True)[1]
    # Looking a point up takes a pass over its table's corners.
    affordable = _MOST_CORNERS_PROBED * len(first) / (len(tables.sign) + 1)
    wanted = np.clip(affordable, _PROBES / 10, _PROBES)
    count = int(np.ceil(wanted * len(first) / len(subject.patterns[0])))
    chosen = first[np.arange(count) * len(first) // count]
    tables = copy(tables)
    tables.rows, tables.table_of = tables.rows[chosen], tables.table_of[chosen]
    values = random_values(subject, tables.rows, rng)
    for name, lines in tables.cuts.items() if at_cuts else ():
        cuts = lines[tables.table_of]
        place = rng.random(count) * np.isfinite(cuts).sum(axis=1)
        cut = cuts[np.arange(count), place.astype(np.intp)]
        edge = np.where(rng.random(count) < 0.5, cut, after(cut, subject.numeric[name]))
        values[name] = np.where(np.isfinite(cut) & (rng.random(count) < 0.6), edge, values[name])
    return tables.rows, values, tables.labels_at(subject, values)


def _at_true_values(tables: CellTables, subject: Subject) -> _Probes:
    """The rows whose true values must be put to `predict`.

    The clean prediction already confirms a row, unless it differs from the table's, or clipping or
    rounding moves the row.
    """
    values = private_values(subject, tables.rows)
    moved = np.zeros(len(tables.rows), dtype=bool)
    for name, domain in subject.numeric.items():
        true = values[name]
        values[name] = np.clip(np.rint(true) if domain.integer else true, domain.low, domain.high)
        moved |= np.abs(values[name] - true) > 0
    labels = tables.labels_at(subject, values)
    asked = moved | (labels != subject.clean[tables.rows])
    return tables.rows[asked], {name: values[name][asked] for name in values}, labels[asked]


def _compare(probes: list[_Probes], subject: Subject) -> None:
    """Raise `Mismatch` unless the model predicts the expected class at every probe."""
    if probes:
        rows, values, expected = zip(*probes, strict=True)
        joined = {name: np.concatenate([part[name] for part in values]) for name in subject.domains}
        confirm(subject, np.concatenate(rows), joined, np.concatenate(expected))
