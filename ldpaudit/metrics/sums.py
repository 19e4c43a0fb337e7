"""Paired clean and private scores, folded into sums by group."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from ldpaudit.data.already_randomised import Copies
from ldpaudit.numerics import Array, Bools, Floats, Ints

# Under this many effective rows, a group's estimated size is within two standard errors of 0.
_FEWEST_EFFECTIVE = 4
# Set by simulation on log-normal weights whose heaviest rows err most.
_TAIL_ALLOWANCE = 4


@dataclass(frozen=True)
class Scores:
    """A score from 0 to 1 per run and row, such as the chance of a right answer."""

    clean: Array
    private: Array
    trained: bool
    """Whether the first axis holds training runs. In inference it has length 1."""
    error_bound: Floats | None = None
    """By row, how far a score may be from the truth. Unlike noise, it does not average out."""

    @cached_property
    def means(self) -> tuple[Floats, Floats]:
        """Each row's clean and private score over the runs."""
        c, p = (own.mean(axis=0) if len(own) > 1 else own[0] for own in (self.clean, self.private))
        return np.asarray(c, float), np.asarray(p, float)


@dataclass(frozen=True)
class Sums:
    """All that the intervals need. The last axis of each array is the group."""

    counts: Floats
    """Of people, of their signed weights, and of those squared. Unless `signed`, all are alike."""
    weight: Floats
    clean: Floats
    private: Floats
    """`clean` and `private` are weighted, and by run."""
    moments: Floats
    """Of 1, c, p, c², cp and p² under the squared weights, where c and p are a row's clean and
    private score averaged over the runs. A person's rows count as one row with their mean scores
    and their total weight."""
    weight_powers: Floats
    """Of people's sampling weights, their squares and their cubes, before any signed factor."""
    error_bound: Floats
    trained: bool
    signed: bool = False
    """Whether they are corrected for randomised columns, by weights of either sign."""
    share_people: bool = False
    """Whether someone has rows in several of the groups, which then do not err independently."""

    @classmethod
    def of(
        cls,
        scores: Scores,
        groups: Ints,
        size: int,
        weights: Floats | None = None,
        copies: Copies | None = None,
        persons: Ints | None = None,
        unmixing: csr_array | None = None,
    ) -> "Sums":
        """Where `groups` are randomised responses, `unmixing` has a line for each true group."""
        w = np.ones(len(groups)) if weights is None else weights

        def total(lines: Iterable[Array | float], factor: Floats) -> Floats:
            return np.array([np.bincount(groups, line * factor, size) for line in lines])

        def by_run(lines: Array) -> Floats:
            """Runs often predict alike, and then one is summed for all."""
            if lines.dtype != bool:
                return total(lines, w)
            keys = [line.tobytes() for line in np.packbits(lines, axis=1)]
            distinct = dict(zip(keys, lines, strict=True))
            sums = dict(zip(distinct, total(distinct.values(), w), strict=True))
            return np.array([sums[key] for key in keys])

        c, p = scores.means
        (weight,), clean, private = total([1.0], w), by_run(scores.clean), by_run(scores.private)
        bound = scores.error_bound
        is_plain = copies is None and weights is None and scores.clean.dtype == bool
        if copies or persons is not None:
            # A person's responses may differ, so they are unmixed before they are added up.
            by_row = None if persons is None else unmixing
            counts, moments, powers = _by_person(scores, groups, size, w, copies, persons, by_row)
        elif is_plain and len(clean) == len(private) == 1:  # Four of the moments are at hand.
            counts = powers = np.array([weight] * 3)
            moments = np.vstack([weight, clean, private, clean, total([c, p], p)])
        else:
            counts = np.tile(np.bincount(groups, minlength=size).astype(float), (3, 1))
            moments = total([1.0, c, p, c * c, c * p, p * p], w * w)
            powers = (
                counts if weights is None else np.vstack([weight, moments[0], total([w * w], w)])
            )
        error = np.zeros(size) if bound is None or not bound.any() else total([bound], abs(w))[0]
        sums = cls(
            counts, weight, clean, private, moments, powers, error, scores.trained, bool(copies)
        )
        if unmixing is not None:
            sums = sums._unmixed(unmixing)
        if persons is None:
            return sums
        share_people = bool(counts[0].sum() > np.count_nonzero(np.bincount(persons)))
        return replace(
            sums, counts=counts, moments=moments, weight_powers=powers, share_people=share_people
        )

    def _unmixed(self, weights: csr_array) -> "Sums":
        """From groups of responses to true ones. `weights` has a line for each true group."""
        people, size, squares = self.counts
        squared, involved = weights.power(2), weights != 0
        return Sums(
            np.array([involved @ people, weights @ size, squared @ squares]),
            weights @ self.weight,
            (weights @ self.clean.T).T,
            (weights @ self.private.T).T,
            (squared @ self.moments.T).T,
            (involved @ self.weight_powers.T).T,
            abs(weights) @ self.error_bound,
            self.trained,
            signed=True,
        )

    def map(self, change: Callable[..., Array], *others: "Sums") -> "Sums":
        """Do the same to each array, or to it and its like in the others."""
        arrays = map(change, self._arrays, *(own._arrays for own in others))
        share_people = any(sums.share_people for sums in (self, *others))
        fields: list[Any] = [*arrays, self.trained, self.signed, share_people]
        return Sums(*fields)

    @property
    def _arrays(self) -> tuple[Floats, ...]:
        totals = self.counts, self.weight, self.clean, self.private
        return *totals, self.moments, self.weight_powers, self.error_bound

    def only(self, groups: Array) -> "Sums":
        return self.map(lambda array: array[..., groups])

    def __add__(self, other: "Sums") -> "Sums":
        return self.map(np.add, other)

    def placed(self, places: Ints, size: int) -> "Sums":
        """Among more groups, of which the others have no rows. Groups with one place merge."""

        def place(array: Array) -> Array:
            placed = np.zeros((*array.shape[:-1], size), array.dtype)
            np.add.at(placed.T, places, array.T)
            return placed

        return self.map(place)

    def swapped(self) -> "Sums":
        """Clean in the place of private."""
        return replace(
            self, clean=self.private, private=self.clean, moments=self.moments[[0, 2, 1, 5, 4, 3]]
        )

    @property
    def size(self) -> Ints:
        """The number of people; where `signed`, its estimate."""
        return np.rint(np.clip(self.counts[1], 0, self.counts[0])).astype(np.intp)

    @cached_property
    def rows(self) -> Ints:
        """The number of people; where `signed`, the most that is plausible, so that noise never
        makes a group small: three standard errors over the estimate, and three people more."""
        people, size, squares = self.counts
        most = np.maximum(size, 0) + 3 * np.sqrt(np.maximum(squares - size, 0)) + 3
        return np.minimum(people, most).astype(np.intp)

    @cached_property
    def swamped(self) -> Bools:
        """Whether noise leaves the denominator too near 0 for a mean to say anything."""
        return self.signed & (self.weight < np.sqrt(_FEWEST_EFFECTIVE * self.moments[0]))

    @property
    def divisor(self) -> Floats:
        """The weight, kept from 0 and below. Only a swamped group's is changed."""
        if not self.signed:
            return self.weight
        return np.maximum(self.weight, 1e-3 * np.sqrt(self.moments[0]))

    def _share(self, by_run: Floats) -> Floats:
        mean = by_run.sum(axis=0) / len(by_run) / self.divisor
        return np.clip(mean, 0, 1) if self.signed else mean

    @cached_property
    def effective_rows(self) -> Floats:
        """Kish's effective sample size. With equal weights it is the number of people."""
        return self.weight**2 / self.moments[0]

    @cached_property
    def weight_skew(self) -> Floats:
        """How many times heavier than Kish's size assumes the people who were not drawn may be.

        Those who make up the variance weigh Σw³/Σw², against Kish's Σw²/Σw. That ratio is 1 for
        equal weights. A sample that lacks heavy rows understates it, so its logarithm is scaled up.
        """
        weights, squares, cubes = self.weight_powers
        return 1 + _TAIL_ALLOWANCE * np.log((cubes / squares) * (weights / squares))

    @cached_property
    def clean_mean(self) -> Floats:
        return self._share(self.clean)

    @cached_property
    def private_mean(self) -> Floats:
        return self._share(self.private)


def _by_person(
    scores: Scores,
    groups: Ints,
    size: int,
    weights: Floats,
    copies: Copies | None,
    persons: Ints | None,
    unmixing: csr_array | None,
) -> list[Floats]:
    """The counts, moments and weight powers, where a person's rows and their copies in a group are
    added up before they are squared."""
    source = copies.person if copies else np.arange(len(groups))
    factor = copies.factor if copies else np.ones(len(groups))
    persons = source if persons is None else persons
    clean, private = scores.means
    lines = [factor, weights, weights * clean, weights * private]
    sampling_weights = weights / factor
    if unmixing is not None:
        entries = unmixing.T.tocsr()[groups].tocoo()
        rows, groups = entries.row, entries.col
        lines = [line[rows] * entries.data for line in lines]
        source, persons, sampling_weights = source[rows], persons[rows], sampling_weights[rows]
    pairs, pair_of = np.unique(persons * size + groups, return_inverse=True)
    f, u, c, p = np.array([np.bincount(pair_of, line) for line in lines], dtype=float)
    group_of_pair = pairs % size

    def totals(*terms: Floats) -> Floats:
        return np.array([np.bincount(group_of_pair, term, size) for term in terms], dtype=float)

    moments = totals(u * u, u * c, u * p, c * c, c * p, p * p)
    if persons is source and (sampling_weights == 1).all():  # Everyone has one row of weight 1.
        counts = totals(np.ones(len(f)), f, f * f)
        return [counts, moments, counts[[0, 0, 0]]]
    if copies:  # Several copies of one row may be in one group, and the row counts once.
        first = ~pd.Index(source * size + groups).duplicated()
        pair_of, sampling_weights = pair_of[first], sampling_weights[first]
    f, v = f / np.bincount(pair_of), np.bincount(pair_of, sampling_weights).astype(float)
    return [totals(np.ones(len(f)), f, f * f), moments, totals(v, v * v, v * v * v)]
