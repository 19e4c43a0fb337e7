"""Paired clean and private scores, folded into sums by group."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from ldpaudit.arrays import Array, Floats, Ints


@dataclass(frozen=True)
class Scores:
    """A score from 0 to 1 per run and row, such as the chance of a right answer."""

    clean: Array
    private: Array
    trained: bool
    """Whether the first axis holds training runs. In inference it has length 1."""
    slack: float = 0.0
    """How far a bounded score may be from the truth. Unlike noise, it does not average out."""

    def only(self, rows: Array) -> "Scores":
        return Scores(self.clean[:, rows], self.private[:, rows], self.trained, self.slack)


@dataclass(frozen=True)
class Sums:
    """All that the intervals need. The last axis of each array is the group."""

    rows: Ints
    clean: Floats
    private: Floats
    """`clean` and `private` are by run."""
    products: Floats
    """Of each row's scores averaged over the runs: clean², clean × private, private²."""
    trained: bool
    slack: float = 0.0

    @classmethod
    def of(cls, scores: Scores, groups: Ints, size: int) -> Self:
        def total(lines: Array | list[Array]) -> Floats:
            return np.array([np.bincount(groups, line, size) for line in lines], dtype=float)

        clean, private = scores.clean.mean(axis=0), scores.private.mean(axis=0)
        products = total([clean * clean, clean * private, private * private])
        rows = np.bincount(groups, minlength=size)
        return cls(
            rows, total(scores.clean), total(scores.private), products, scores.trained, scores.slack
        )

    def only(self, groups: Array) -> "Sums":
        arrays = (self.clean[:, groups], self.private[:, groups], self.products[:, groups])
        return Sums(self.rows[groups], *arrays, self.trained, self.slack)

    def __add__(self, other: "Sums") -> "Sums":
        arrays = self.clean + other.clean, self.private + other.private
        products, slack = self.products + other.products, max(self.slack, other.slack)
        return Sums(self.rows + other.rows, *arrays, products, self.trained, slack)

    def placed(self, places: list[int], size: int) -> "Sums":
        """Among more groups, of which the others have no rows."""
        source = np.full(size, len(places))
        source[places] = np.arange(len(places))
        arrays = [np.pad(a, ((0, 0), (0, 1))) for a in (self.clean, self.private, self.products)]
        padded = Sums(
            np.append(self.rows, 0), arrays[0], arrays[1], arrays[2], self.trained, self.slack
        )
        return padded.only(source)

    def pooled(self) -> "Sums":
        """All groups as one."""
        arrays = [a.sum(axis=-1, keepdims=True) for a in (self.clean, self.private, self.products)]
        return Sums(
            self.rows.sum(keepdims=True), arrays[0], arrays[1], arrays[2], self.trained, self.slack
        )

    def swapped(self) -> "Sums":
        """Clean in the place of private."""
        return Sums(
            self.rows, self.private, self.clean, self.products[::-1], self.trained, self.slack
        )

    @property
    def clean_mean(self) -> Floats:
        return self.clean.mean(axis=0) / self.rows

    @property
    def private_mean(self) -> Floats:
        return self.private.mean(axis=0) / self.rows
