"""Adds up each row's clean and private score by group, into the sums that intervals need.

Sums of separate people can be added, so a large test set is handled in chunks. In inference all
candidates share the rows, so they are summed and measured together, along a candidate axis.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import csc_array, csr_array

from ldpaudit.data.already_randomised import Copies
from ldpaudit.numerics import Array, Bools, Floats, Ints

# Under this many effective rows, a group's estimated size is within two standard errors of 0.
_FEWEST_EFFECTIVE = 4
# Set by simulation on log-normal weights whose heaviest rows err most.
_TAIL_ALLOWANCE = 4
_arrays = attrgetter("counts", "weight", "clean", "private", "moments", "powers", "error_bound")


def group_totals(values: Array, groups: Ints, size: int, weights: Floats | None = None) -> Floats:
    """Sum `values` over the rows of each group. Its last axis is the row; a first may precede."""
    if values.ndim == 1:
        terms = values if weights is None else values * weights
        return np.bincount(groups, terms, size).astype(float)
    rows = len(groups)
    entries = np.ones(rows) if weights is None else weights
    return (csc_array((entries, groups, np.arange(rows + 1)), (size, rows)) @ values.T).T


def stack(*arrays: Floats) -> Floats:
    """Stack arrays along a new first axis, repeating those that lack the candidate axis."""
    return np.array(np.broadcast_arrays(*arrays))


def weight_skew(weights: Floats, squares: Floats, cubes: Floats) -> Floats:
    """How many times heavier than Kish's size assumes the people who were not drawn may be.

    It takes the sums of their weights' powers. Those who make up the variance weigh Σw³/Σw²,
    against Kish's Σw²/Σw. That ratio is 1 for equal weights. A sample that lacks heavy rows
    understates it, so its logarithm is scaled up.
    """
    return 1 + _TAIL_ALLOWANCE * np.log((cubes / squares) * (weights / squares))


@dataclass(frozen=True)
class Scores:
    """A score from 0 to 1 for each row, such as its chance of a right answer.

    `clean` is the score without privacy, by run and row. `private` is the score with it, and may
    have a candidate axis between those two.
    """

    clean: Array
    private: Array
    trained: bool
    """Whether the first axis holds training runs. In inference it has length 1."""
    error_bound: Floats | None = None
    """By row, how far a score may be from the truth. Unlike noise, it does not average out."""

    @classmethod
    def of_candidates(cls, candidates: Sequence["Scores"]) -> "Scores":
        """Join the scores of inference candidates on the same rows, along a candidate axis."""
        clean = candidates[0].clean
        # Sparse products are fastest with each row's candidates side by side in memory.
        private = np.asfortranarray([scores.private[0] for scores in candidates])
        bounds = [scores.error_bound for scores in candidates]
        if not any(bound is not None and bound.any() for bound in bounds):
            return cls(clean, private[None], False)
        known = [np.zeros(clean.shape[1]) if bound is None else bound for bound in bounds]
        return cls(clean, private[None], False, np.asfortranarray(known))

    @cached_property
    def means(self) -> tuple[Floats, Floats]:
        """Each row's clean and private score, averaged over the runs."""
        both = self.clean, self.private
        clean, private = (runs.mean(axis=0) if len(runs) > 1 else runs[0] for runs in both)
        return np.asarray(clean, float), np.asarray(private, float)


class Sampling(NamedTuple):
    """How the rows stand for people. By default, each row is one person of weight 1."""

    weights: Floats | None = None
    copies: Copies | None = None
    persons: Ints | None = None
    unmixing: csr_array | None = None
    """Where groups are randomised responses, it turns sums by response into sums by true group."""


@dataclass(frozen=True)
class Sums:
    """The weighted sums of one score, from which every interval is computed.

    The last axis of each array is the group. Where several candidates are summed together,
    `clean`, `private`, `moments` and `error_bound` have a candidate axis just before it.
    """

    counts: Floats
    """Of people, of their signed weights, and of those squared. Unless `signed`, all are alike."""
    weight: Floats
    clean: Floats
    private: Floats
    """`clean` and `private` are the weighted sums of the scores, by run."""
    moments: Floats
    """Of 1, c, p, c², cp and p² under the squared weights, where c and p are a row's clean and
    private score averaged over the runs. A person's rows count as one row with their mean scores
    and their total weight."""
    powers: Floats
    """Of people's sampling weights, their squares and their cubes, before any signed factor."""
    error_bound: Floats
    trained: bool
    signed: bool = False
    """Whether they are corrected for already randomised columns, by weights of either sign."""
    share_people: bool = False
    """Whether someone has rows in several of the groups, which then do not err independently."""

    @classmethod
    def of(cls, scores: Scores, groups: Ints, size: int, rows: Sampling | None = None) -> "Sums":
        """Sum the scores of the rows in each of `size` groups."""
        weights, copies, persons, unmixing = sampling = rows or Sampling()
        w = np.ones(len(groups)) if weights is None else weights

        def total(values: Array, factor: Floats = w) -> Floats:
            return group_totals(values, groups, size, factor)

        def by_run(runs: Array) -> Floats:
            """Runs often predict alike, and then one is summed for all."""
            if runs.dtype != bool:
                return np.array([total(run) for run in runs])
            keys = [run.tobytes() for run in np.packbits(runs, axis=-1)]
            sums = {key: total(run) for key, run in dict(zip(keys, runs, strict=True)).items()}
            return np.array([sums[key] for key in keys])

        c, p = scores.means
        weight = total(np.ones(len(w)))
        clean, private = by_run(scores.clean), by_run(scores.private)
        if private.ndim > clean.ndim:
            clean = np.repeat(clean[:, None], len(p), axis=1)
        if copies or persons is not None:
            counts, moments, powers = _by_person(scores, groups, size, w, sampling)
        elif weights is None and scores.clean.dtype == bool and len(clean) == len(private) == 1:
            counts = powers = np.array([weight] * 3)  # Four of the moments are at hand too.
            moments = stack(weight, clean[0], private[0], clean[0], total(p, c), total(p * p))
        else:
            counts = np.tile(np.bincount(groups, minlength=size).astype(float), (3, 1))
            terms = np.ones(len(w)), c, p, c * c, c * p, p * p
            moments = stack(*(total(term, w * w) for term in terms))
            powers = np.array([weight, total(w), total(w * w)])
        bound = scores.error_bound
        error = np.zeros(private.shape[1:]) if bound is None else total(bound, abs(w))
        kind = scores.trained, bool(copies)
        sums = cls(counts, weight, clean, private, moments, powers, error, *kind)
        if unmixing is not None:
            sums = sums._unmixed(unmixing)
        if persons is None:
            return sums
        shared = bool(counts[0].sum() > np.count_nonzero(np.bincount(persons)))
        return replace(sums, counts=counts, moments=moments, powers=powers, share_people=shared)

    def _unmixed(self, weights: csr_array) -> "Sums":
        """Turn sums by response into sums by true group. `weights` has a row for each of those."""

        def mix(matrix: csr_array, sums: Floats) -> Floats:
            return (matrix @ sums.reshape(-1, sums.shape[-1]).T).T.reshape(*sums.shape[:-1], -1)

        people, size, squares = self.counts
        squared, involved = weights.power(2), weights != 0
        return Sums(
            np.array([involved @ people, weights @ size, squared @ squares]),
            weights @ self.weight,
            mix(weights, self.clean),
            mix(weights, self.private),
            mix(squared, self.moments),
            mix(involved, self.powers),
            mix(abs(weights), self.error_bound),
            self.trained,
            signed=True,
        )

    def map(self, change: Callable[..., Array], *others: "Sums") -> "Sums":
        """Apply `change` to each array, together with the matching arrays of the `others`."""
        arrays = map(change, _arrays(self), *map(_arrays, others))
        share_people = any(sums.share_people for sums in (self, *others))
        fields: list[Any] = [*arrays, self.trained, self.signed, share_people]
        return Sums(*fields)

    def only(self, groups: Array) -> "Sums":
        """The sums of some groups, picked by a mask or by their positions."""
        return self.map(lambda array: array[..., groups])

    def __add__(self, other: "Sums") -> "Sums":
        return self.map(np.add, other)

    def placed(self, places: Ints, size: int) -> "Sums":
        """Move each group to its place among `size` groups. Groups with the same place merge."""

        def place(array: Array) -> Array:
            placed = np.zeros((*array.shape[:-1], size), array.dtype)
            np.add.at(placed.T, places, array.T)
            return placed

        return self.map(place)

    def swapped(self) -> "Sums":
        """The same sums, with the clean and the private scores exchanged."""
        moments = self.moments[[0, 2, 1, 5, 4, 3]]
        return replace(self, clean=self.private, private=self.clean, moments=moments)

    @property
    def candidates(self) -> int:
        """The number of candidates, which is 1 where there is no candidate axis."""
        return len(np.atleast_2d(self.error_bound))

    @cached_property
    def squared_weight(self) -> Floats:
        return np.atleast_2d(self.moments[0])[0]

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
        return self.signed & (self.weight < np.sqrt(_FEWEST_EFFECTIVE * self.squared_weight))

    @property
    def divisor(self) -> Floats:
        """The weight, kept from 0 and below. Only a swamped group's is changed."""
        if not self.signed:
            return self.weight
        return np.maximum(self.weight, 1e-3 * np.sqrt(self.squared_weight))

    def _share(self, by_run: Floats) -> Floats:
        mean = by_run.sum(axis=0) / len(by_run) / self.divisor
        return np.clip(mean, 0, 1) if self.signed else mean

    @cached_property
    def weight_skew(self) -> Floats:
        return weight_skew(*self.powers)

    @cached_property
    def clean_mean(self) -> Floats:
        return self._share(self.clean)

    @cached_property
    def private_mean(self) -> Floats:
        return self._share(self.private)


def _by_person(
    scores: Scores, groups: Ints, size: int, weights: Floats, sampling: Sampling
) -> list[Floats]:
    """Compute the counts, moments and weight powers where rows are not independent.

    Within a group, a person's rows and their copies are added up before they are squared.
    """
    _, copies, persons, unmixing = sampling
    source = copies.person if copies else np.arange(len(groups))
    factor = copies.factor if copies else np.ones(len(groups))
    persons = source if persons is None else persons
    clean, private = scores.means
    lines = [factor, weights, weights * clean, weights * private]
    sampling_weights = weights / factor
    # A person's responses may differ, so they are unmixed before they are added up.
    if unmixing is not None and sampling.persons is not None:
        entries = unmixing.T.tocsr()[groups].tocoo()
        rows, groups = entries.row, entries.col
        lines = [line[..., rows] * entries.data for line in lines]
        source, persons, sampling_weights = source[rows], persons[rows], sampling_weights[rows]
    pairs, pair_of = np.unique(persons * size + groups, return_inverse=True)
    f, u, c, p = (group_totals(line, pair_of, len(pairs)) for line in lines)
    group_of_pair = pairs % size

    def totals(*terms: Floats) -> Floats:
        return stack(*(group_totals(term, group_of_pair, size) for term in terms))

    moments = totals(u * u, u * c, u * p, c * c, c * p, p * p)
    if persons is source and (sampling_weights == 1).all():  # Everyone has one row of weight 1.
        counts = totals(np.ones(len(f)), f, f * f)
        return [counts, moments, counts[[0, 0, 0]]]
    if copies:  # Several copies of one row may be in one group, and the row counts once.
        first = ~pd.Index(source * size + groups).duplicated()
        pair_of, sampling_weights = pair_of[first], sampling_weights[first]
    f, v = f / np.bincount(pair_of), np.bincount(pair_of, sampling_weights).astype(float)
    return [totals(np.ones(len(f)), f, f * f), moments, totals(v, v * v, v * v * v)]
