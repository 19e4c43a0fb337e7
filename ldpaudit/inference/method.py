"""Checking tables that were derived from a model's insides against its own `predict`.

What a method may cost: about as much as plain sampling would.

Costs are estimated from sizes, in nanoseconds of a typical core. They are never timed, so the
choice of a method is the same on every machine.

What a way to get class probabilities without sampling must give.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ldpaudit.attach.subject import Subject
from ldpaudit.inference.cells import CellTables, Weighing, after, weighings
from ldpaudit.inference.regions import Regions, prove_regions
from ldpaudit.inference.tracing import Mismatch, random_values
from ldpaudit.mechanisms.rule_set import RuleSet
from ldpaudit.numerics import Array, Floats, Ints, stream
from ldpaudit.progress import Progress

PLAIN_DRAWS = 2000
FREE = 300_000_000
"""So little is always worth an exact answer."""

_DRAW = 20
_FEATURE = 3
# The audit's own sampling is far cheaper than the plain kind, and many candidates would hide that.
_MOST_CANDIDATES = 8


def plain_predictions(subject: Subject, draws: int, candidates: int = 1) -> int:
    """`draws` counts where a question needs more of them than usual."""
    return len(subject.test) * max(draws, PLAIN_DRAWS) * min(candidates, _MOST_CANDIDATES)


def draw_cost(subject: Subject, features: int) -> float:
    """Of randomising a row, and preparing so many features from it."""
    return _DRAW * len(subject.domains) + _FEATURE * features


def allowance(subject: Subject, each: float, draws: int, candidates: int = 1) -> float:
    """`each` is the cost of one draw with its prediction."""
    return max(FREE, each * plain_predictions(subject, draws, candidates))


def allowance_each(subject: Subject, each: float, draws: int, candidates: int) -> float:
    """For work that the candidates cannot share."""
    return allowance(subject, each, draws, candidates) / min(candidates, _MOST_CANDIDATES)


AUDIT_DRAWS = 500
_BYTES_KEPT = 256_000_000
_WEIGHING_BYTES_KEPT = 128_000_000


@dataclass(frozen=True)
class ClassProbabilities:
    """By row and class, each within its row's `error_bound` of the truth."""

    probabilities: Floats
    error_bound: Floats


Answers = Sequence[ClassProbabilities | str]
"""For each candidate, its probabilities or the reason that a method cannot give them."""


class Method(ABC):
    """Raising `Unreadable`, at any time, takes a method out of use for the subject."""

    name: str

    @abstractmethod
    def solve(self, rule_sets: Sequence[RuleSet], progress: Progress, draws: int) -> Answers:
        """`draws` is about what sampling would cost instead, in predictions per row."""

    def regions(self, progress: Progress) -> Regions | None:
        """Proved regions for every row, where this method has them."""
        return None


class Tabulated(Method):
    """Tables of cells. They are kept while they are small, so that a further ε costs little."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._kept: list[CellTables] | None = None
        self._weighings: dict[int, list[Weighing]] = {}
        """By batch of tables, for as many as there is room."""
        self._room = _WEIGHING_BYTES_KEPT

    @abstractmethod
    def _build(self) -> Iterator[CellTables]:
        """The same batches each time."""

    def _tables(self, progress: Progress, step: str) -> Iterator[CellTables]:
        subject, kept, size, done = self._subject, [], 0, 0
        progress(step, 0, len(subject.test))
        for tables in self._kept or self._build():
            yield tables
            kept.append(tables)
            if (size := size + tables.nbytes) > _BYTES_KEPT:
                kept.clear()
            done += len(tables.rows)
            progress(step, done, len(subject.test))
        self._kept = kept or None

    def _weighed(self, batch: int, tables: CellTables) -> Iterator[Weighing]:
        if batch in self._weighings:
            yield from self._weighings[batch]
            return
        kept = []
        for weighing in weighings(tables, self._subject):
            yield weighing
            self._room -= weighing.nbytes
            kept += [weighing] * (self._room >= 0)
        if self._room >= 0:
            self._weighings[batch] = kept

    def solve(self, rule_sets: Sequence[RuleSet], progress: Progress, draws: int) -> Answers:
        subject = self._subject
        q = np.zeros((len(rule_sets), len(subject.test), subject.classes.width))
        for batch, tables in enumerate(self._tables(progress, f"Inference by {self.name}")):
            q[:, tables.rows, tables.background[tables.table_of]] = 1.0
            for weighing in self._weighed(batch, tables):
                weighing.fill(q, rule_sets)
        return [ClassProbabilities(own, np.zeros(len(own))) for own in q]

    def regions(self, progress: Progress) -> Regions:
        regions = Regions.whole(self._subject, np.arange(len(self._subject.test)), proved=True)
        for tables in self._tables(progress, "Regions"):
            prove_regions(tables, self._subject, regions)
        return regions


_PROBES = 6000
_MOST_CORNERS = 10_000_000

_Probes = tuple[Ints, dict[str, Array], Ints]
"""Test rows, their private values, and the classes that the tables give there."""


def checked(
    batches: Iterable[CellTables], subject: Subject, *, at_cuts: bool
) -> Iterator[CellTables]:
    """Pass the tables on, and raise `Mismatch`, by the end at the latest, if a probe disagrees.

    Probes are spread evenly over the tables, at random points. With `at_cuts` most lie on either
    side of a cut, and every row is also checked at its own values.
    """
    rng = stream(0, "self-check")
    waiting: list[_Probes] = []
    for tables in batches:
        waiting.append(_probes(tables, subject, at_cuts, rng))
        if at_cuts:
            waiting.append(_at_own_values(tables, subject))
        if sum(len(rows) for rows, _, _ in waiting) >= subject.batch_rows // 8:
            _compare(waiting, subject)
            waiting = []
        yield tables
    _compare(waiting, subject)


def _probes(
    tables: CellTables, subject: Subject, at_cuts: bool, rng: np.random.Generator
) -> _Probes:
    first = np.unique(tables.table_of, return_index=True)[1]
    # Looking a point up takes a pass over its table's corners.
    wanted = np.clip(_MOST_CORNERS * len(first) / (len(tables.sign) + 1), _PROBES / 10, _PROBES)
    count = int(np.ceil(wanted * len(first) / len(subject.patterns[0])))
    chosen = first[np.arange(count) * len(first) // count]
    rows, table = tables.rows[chosen], tables.table_of[chosen]
    values = random_values(subject, rows, rng)
    for name, lines in tables.cuts.items() if at_cuts else ():
        cuts = lines[table]
        place = rng.random(count) * np.isfinite(cuts).sum(axis=1)
        cut = cuts[np.arange(count), place.astype(np.intp)]
        edge = np.where(rng.random(count) < 0.5, cut, after(cut, subject.numeric[name]))
        values[name] = np.where(np.isfinite(cut) & (rng.random(count) < 0.6), edge, values[name])
    return rows, values, tables.labels_at(subject, table, values)


def _at_own_values(tables: CellTables, subject: Subject) -> _Probes:
    """The clean predictions answer for most rows. Clipping or rounding may explain the others."""
    private = subject.test.private
    values = {name: column.values[tables.rows] for name, column in private.items()}
    moved = np.zeros(len(tables.rows), dtype=bool)
    for name, domain in subject.numeric.items():
        own = values[name]
        values[name] = np.clip(np.rint(own) if domain.integer else own, domain.low, domain.high)
        moved |= np.abs(values[name] - own) > 0
    labels = tables.labels_at(subject, tables.table_of, values)
    asked = moved | (labels != subject.clean[tables.rows])
    return tables.rows[asked], {name: own[asked] for name, own in values.items()}, labels[asked]


def _compare(probes: list[_Probes], subject: Subject) -> None:
    if probes:
        rows, values, expected = zip(*probes, strict=True)
        joined = {name: np.concatenate([part[name] for part in values]) for name in subject.domains}
        if (subject.predict(np.concatenate(rows), joined) != np.concatenate(expected)).any():
            raise Mismatch
