"""A model's structure, with the subject's private columns traced through it."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ldpaudit.arrays import Array, Floats, Ints
from ldpaudit.mechanisms import Categorical
from ldpaudit.models.structure import Structure, Unreadable
from ldpaudit.stages.inference.boundaries import find_boundaries
from ldpaudit.stages.inference.cells import categories
from ldpaudit.stages.inference.methods.tracing import Trace
from ldpaudit.subject import Subject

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
