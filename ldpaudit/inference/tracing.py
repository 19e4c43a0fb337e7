"""A model's structure, with the subject's private columns traced through it.

Following the numeric private columns through a member's transformers.

Once a trace is built, each prepared feature depends on at most one of those columns, and then on
nothing else. Between the column's `breaks` it is monotone, so its values at the ends of those
segments show everything that it does. The `mixed` columns are the exception: they share features,
which are then sums of one term per column.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from ldpaudit.attach.subject import Subject
from ldpaudit.inference.cells import categories, cell_ends, find_boundaries
from ldpaudit.mechanisms import Categorical
from ldpaudit.models.sklearn import pipelines as transformers
from ldpaudit.models.sklearn.pipelines import Effect
from ldpaudit.models.structure import Member, Structure, Unreadable, apply, call_user_model, dense
from ldpaudit.numerics import Array, Bools, Floats, Ints

Feed = Callable[[Any], Any]
"""From the model's input to the input of one of its steps."""


class Trace:
    def __init__(self, member: Member, subject: Subject) -> None:
        self.member, self._subject = member, subject
        self.breaks: dict[str, Floats] = {name: np.empty(0) for name in subject.numeric}
        self.curved: set[str] = set()
        self.mixed: set[str] = set()
        self._forks: list[list[Feed]] = []
        self._follow_chain(member.steps, lambda rows: rows)
        # A sum of two curves of one column need not be monotone.
        for name in sorted(self.mixed & self.curved):
            if any(sum(name in self._reached(feed) for feed in fork) > 1 for fork in self._forks):
                raise Unreadable(f"{name} is transformed in several ways, and then mixed")

    def prepared(self, rows: Ints, replaced: Mapping[str, Array]) -> Any:
        """Test rows with new private values, as the member's scorer takes them."""
        subject = self._subject
        return apply(self.member.steps, subject.model.inputs(subject.test.inputs(rows, replaced)))

    def along(self, name: str, points: Floats) -> Any:
        """One prepared row, with a column set to each point and the others to their low ends."""
        return apply(self.member.steps, self._probe({name: points}))

    def at_segment_ends(self, convert: Feed) -> dict[str, Array]:
        """Per column, converted prepared features by end (first, last), segment and feature."""
        return self._at_segment_ends(lambda rows: convert(apply(self.member.steps, rows)))

    def _probe(self, points: Mapping[str, Floats]) -> Any:
        """A block of rows for each column named."""
        subject, start = self._subject, 0
        size = sum(map(len, points.values()))
        replaced = {name: np.full(size, domain.low) for name, domain in subject.numeric.items()}
        for name, values in points.items():
            replaced[name][start : start + len(values)] = values
            start += len(values)
        return subject.model.inputs(subject.test.inputs(np.zeros(size, dtype=np.intp), replaced))

    def _at_segment_ends(self, feed: Feed) -> dict[str, Array]:
        points = {
            name: np.concatenate(cell_ends(self.breaks[name], domain))
            for name, domain in self._subject.numeric.items()
        }
        cells = feed(self._probe(points))
        cells = cells.toarray() if sparse.issparse(cells) else call_user_model(np.asarray, cells)
        if cells.shape[:1] != (sum(map(len, points.values())),):
            raise Unreadable("a step does not give a line of features for each row")
        if cells.dtype.kind not in "biuf":  # Dates and text do not compare with numbers.
            cells = cells.astype(object)
        blocks = np.split(cells, np.cumsum([len(values) for values in points.values()])[:-1])
        return {
            name: block.reshape(2, len(block) // 2, block[0].size if block.ndim > 1 else 1)
            for name, block in zip(points, blocks, strict=True)
        }

    def _reached(self, feed: Feed) -> dict[str, Array]:
        """The segment ends of the columns that move a step's input."""
        seen = self._at_segment_ends(feed)
        return {name: ends for name, ends in seen.items() if differ(ends, ends[0, 0]).any()}

    def _follow_chain(self, steps: tuple[Any, ...], feed: Feed) -> None:
        for position, step in enumerate(steps):
            self._follow(step, _then(feed, partial(apply, steps[:position])))

    def _follow(self, step: Any, feed: Feed) -> None:
        if (steps := transformers.chain(step)) is not None:
            return self._follow_chain(steps, feed)
        if (branches := transformers.branches(step)) is not None:
            self._forks.append([_then(feed, pick) for _, pick in branches])
            for part, pick in branches:
                self._follow(part, _then(feed, pick))
            return None

        seen = self._reached(feed)
        reached = list(seen)
        sloping = [name for name in reached if differ(*seen[name]).any()]
        effect = transformers.effect(step)
        # After mixing, a feature that is level here may slope for other rows once it is bent.
        if reached and (
            effect is None
            or (effect is Effect.ENCODES and sloping)
            or (self.mixed & set(reached) and effect not in (Effect.AFFINE, Effect.MIXES))
        ):
            kind = transformers.name_of(step)
            raise Unreadable(f"the step {kind} on {reached[0]} is not understood")
        if effect is Effect.MIXES:
            self.mixed.update(reached)
        if effect is Effect.MONOTONE and reached:
            self.curved.update(sloping)
            after = self._at_segment_ends(_then(feed, partial(apply, [step])))
            for name, ends in seen.items():
                # Both ends may be undefined, and an imputer would fold such a stretch back.
                if (pd.isna(after[name]) & differ(ends, ends[0, 0]).any(axis=(0, 1))).any():
                    raise Unreadable(f"a transform is undefined on part of the range of {name}")
        for name in sloping if effect is Effect.BINS else []:
            self._add_breaks(name, _then(feed, partial(apply, [step])))
        return None

    def _add_breaks(self, name: str, binned: Feed) -> None:
        domain = self._subject.numeric[name]
        _, cuts = find_boundaries(
            lambda _, points: dense(binned(self._probe({name: points}))),
            *cell_ends(self.breaks[name], domain),
            integer=domain.integer,
        )
        self.breaks[name] = np.union1d(self.breaks[name], cuts)


def _then(first: Feed, second: Feed) -> Feed:
    return lambda rows: second(first(rows))


def differ(first: Array, second: Array) -> Bools:
    """Element by element, with missing values equal to each other."""
    gaps = pd.isna(first), pd.isna(second)
    # The cells are the user's own objects, which need not compare.
    unequal = call_user_model(
        np.not_equal, np.where(gaps[0], 0, first), np.where(gaps[1], 0, second)
    )
    return unequal | (gaps[0] != gaps[1])


MOST_COMBINATIONS = 4096
_SAMPLE_ROWS = 64
_FARTHEST_SCORE = 1e12


class Mismatch(Unreadable):
    """What was read from the model does not predict as the model does."""

    def __init__(self) -> None:
        super().__init__("the model's own `predict` disagreed with what was read from it")


@dataclass(frozen=True)
class Cut:
    """A two-class rule on a single score."""

    score: float
    below: int
    above: int


def spaced_rows(subject: Subject) -> Ints:
    return np.linspace(0, len(subject.test) - 1, _SAMPLE_ROWS).astype(np.intp)


class TracedModel:
    """Categorical private columns are not traced: each combination of them is tried in turn."""

    def __init__(self, subject: Subject, structure: Structure) -> None:
        self.subject, self.structure = subject, structure
        self.categories = categories(subject)
        self.combinations = math.prod(self.categories.values())
        if self.combinations > MOST_COMBINATIONS:
            raise Unreadable(f"the categories make {self.combinations:,} combinations")
        self.traces = [Trace(member, subject) for member in self.structure.members]

    @cached_property
    def cut(self) -> Cut | None:
        """Where one score decides alone. Every rule that wraps it is monotone in it."""
        scorer = self.structure.members[0].scorer
        if len(self.traces) > 1 or len(self.subject.classes.values) != 2:
            return None
        if self.structure.plain:
            return Cut(scorer.threshold, 0, 1)
        ends = np.array(
            [0, 2 * scorer.threshold] if scorer.votes else [-_FARTHEST_SCORE, _FARTHEST_SCORE]
        )

        def classes(_: Ints, scores: Floats) -> Ints:
            return self.structure.merits([scores[:, None]]).argmax(axis=1)

        below, above = classes(np.zeros(2, dtype=np.intp), ends)
        _, cuts = find_boundaries(classes, ends[:1], ends[1:], integer=False)
        return Cut(float(cuts[0] if len(cuts) else ends[1]), int(below), int(above))

    def codes(self, combinations: Ints) -> dict[str, Ints]:
        """Each categorical column's value in the combinations so numbered."""
        if not self.categories:
            return {}
        values = np.unravel_index(combinations, tuple(self.categories.values()))
        return dict(zip(self.categories, values, strict=True))

    def variants(self, rows: Ints) -> tuple[Ints, dict[str, Array]]:
        """Each row under every combination, with its numeric private values at their low ends."""
        repeated = np.repeat(rows, self.combinations)
        values: dict[str, Array] = {**self.codes(np.arange(len(repeated)) % self.combinations)}
        for name, domain in self.subject.numeric.items():
            values[name] = np.full(len(repeated), domain.low)
        return repeated, values

    def in_subject_order(self, table: Array) -> Array:
        """Split an axis of combinations, which follows the first axis, and order the columns."""
        table = table.reshape(len(table), *self.categories.values(), *table.shape[2:])
        axes = {
            name: axis for axis, name in enumerate([*self.categories, *self.subject.numeric], 1)
        }
        return np.ascontiguousarray(
            table.transpose(0, *map(axes.__getitem__, self.subject.domains))
        )


def random_values(subject: Subject, rows: Ints, rng: np.random.Generator) -> dict[str, Array]:
    """A point of the domain for each row; one coordinate in five is at an end of its range."""
    values: dict[str, Array] = {}
    for name, domain in subject.domains.items():
        if isinstance(domain, Categorical):
            values[name] = rng.integers(len(domain.categories), size=len(rows))
        else:
            values[name] = domain.from_unit(np.clip(rng.uniform(-0.125, 1.125, len(rows)), 0, 1))
    return values
