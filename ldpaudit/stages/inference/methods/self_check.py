"""Checking tables that were derived from a model's insides against its own `predict`."""

from collections.abc import Iterable, Iterator

import numpy as np

from ldpaudit.arrays import Array, Ints
from ldpaudit.parallel.seeds import stream
from ldpaudit.stages.inference.boundaries import after
from ldpaudit.stages.inference.cells import CellTables
from ldpaudit.stages.inference.methods.traced_model import Mismatch, random_values
from ldpaudit.subject import Subject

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
