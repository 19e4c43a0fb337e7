"""Measures how well the inputs that are not private give the private ones away.

ε protects a private column only as far as the other inputs do not reveal it. A score runs from 0,
for no better than guessing, to 1, for certainty. It is the best of these predictors:

- A ridge regression on the inputs' bins and numbers, for each input alone and for all together. It
  is fitted on one half of the people and scored on the other.
- A look-up of the other rows with the same value, for a code with many values such as a postcode.
  A row is left out of its own guess, so a code that nobody shares, such as an ID, tells nothing.
- Checks for an input that is the private number in bands or on another scale, or that reveals one
  particular value or whether the value is missing.

A number is scored by the variance explained, and a category by its balanced accuracy, rescaled so
that chance is 0. From 0.3 there is a finding, and from 0.8 the audit fails. The regression takes up
to 6,000 test rows, and the best 100 inputs for the joint fit. The look-up takes up to 200,000, and
counts only where it is clearly the higher. Scoring needs 30 rows, and with under 100 only scores
from 0.8 are reported.

Two parts of a column are also scored on their own, and the highest score stands: whether the value
is missing, and whether it is one particular value that ten people or more hold, as with an input
`is_hiv` beside a private diagnosis. The second counts only from 0.8, and the value is not named.

These predictors are simple, so a determined observer may do better.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import repeat

import numpy as np
import pandas as pd
from pandas.api.types import is_any_real_numeric_dtype, is_datetime64_any_dtype

from ldpaudit.attach.subject import Subject
from ldpaudit.data.columns import value_codes
from ldpaudit.data.groups import FEW_PEOPLE
from ldpaudit.numerics import Array, Bools, Floats, Ints, stream
from ldpaudit.schema.findings import Finding, FindingKind
from ldpaudit.schema.result import PROXY, SURE_PROXY, Exposure, Proxy

_MOST_ROWS = 6000
_MOST_LOOKUP_ROWS = 200_000
_MOST_JOINT_INPUTS = 100
_FEWEST_ROWS = 30
_FEW_ROWS = 100
"""With fewer, chance alone gives middling scores, so only a sure proxy is reported."""
_FEWEST_PER_CATEGORY = 20
_FEWEST_UNUSUAL = 10
"""A number that is the same in all but a few rows may be matched by chance."""
_SAME_ORDER = 0.95
"""The squared rank correlation from which one number is another on a different scale."""
_BINS = 12
_RIDGE = 3.0
_SHRINKAGE = (1e-9, 1, 4, 16)
"""How many rows' worth of the overall mean a code's mean is mixed with. The best is taken."""
_STANDARD_ERRORS = 8
"""An already randomised category is scored only if its estimated size is this many errors."""

_OF_NUMBER, _OF_CATEGORY = "variance explained", "balanced accuracy above chance"
_OF_GAPS = "variance explained of whether it is missing"
_OF_ONE_VALUE = "variance explained of whether it has one particular value"

_Target = tuple[Bools, Array]
"""Marks the rows that can be scored, beside a private column's values in all the rows."""


class _Input:
    """One input that is not private, prepared for every predictor."""

    def __init__(self, column: pd.Series, rows: Ints, lookup_rows: Ints) -> None:
        few, many = column.take(rows), column.take(lookup_rows)
        self.levels: Ints | None = None
        """For numbers and dates, each regression row's place among the sorted values, or -1."""
        self.scaled: Floats | None = None
        """The numbers on a scale that the ridge hardly shrinks, if there are over two of them."""
        if (values := _numbers(few)) is not None:
            places = np.unique(values, return_inverse=True)[1]
            self.levels = levels = np.where(np.isnan(values), -1, places)
            if levels.max() >= 2:
                self.scaled = np.nan_to_num(10 * (values - np.nanmean(values)) / np.nanstd(values))
            if levels.max() >= _BINS:
                at_most = np.bincount(levels[levels >= 0]).cumsum()
                few = pd.Series(np.append(np.ceil(at_most / at_most[-1] * _BINS), np.nan)[levels])
        bins, codes, sortable = value_codes(few), value_codes(many), _numbers(many)
        by_frequency = np.argsort(np.argsort(-np.bincount(bins), kind="stable"))
        self.bins = np.minimum(by_frequency[bins], 2 * _BINS)
        """Each regression row's quantile, or else its value. Rare values share the last bin."""
        self.codes = codes.astype(np.int32)
        """A code for each distinct value, in the look-ups' rows."""
        self.order = np.argsort(codes if sortable is None else sortable).astype(np.int32)
        """The positions that sort the look-ups' rows by this input."""

    def regressors(self, known: Bools) -> Floats:
        """Build its columns of the regression: an indicator for each bin, and its numbers."""
        width = self.bins.max() + 1
        by_bin = np.eye(width, width + (self.scaled is not None), dtype=np.float32)
        matrix: Floats = by_bin.take(self.bins[known], axis=0)
        if self.scaled is not None:
            matrix[:, -1] = self.scaled[known]
        return matrix


class _Sample:
    """The test rows on which the predictors are scored, with every input that is not private.

    A person's rows must not predict each other. So they all fall in the same half of the
    regression's `rows`, and `lookup_rows` has only the first of them.
    """

    def __init__(self, subject: Subject, seed: int) -> None:
        features, self.names = subject.test.features, subject.unprotected
        many = stream(seed, "proxies").permutation(len(features))[:_MOST_LOOKUP_ROWS]
        persons = many if subject.persons is None else subject.persons[many]
        is_first = ~pd.Index(persons).duplicated()
        self.rows, self.persons = many[:_MOST_ROWS], persons[:_MOST_ROWS]
        self.is_first, self.lookup_rows = is_first[:_MOST_ROWS], many[is_first]
        """Marks each person's first among the regression's rows. The look-ups start with those."""
        self.inputs = [_Input(features[name], self.rows, self.lookup_rows) for name in self.names]

    def exposure(self, name: str, measure: str, joint: float, single: list[float]) -> Exposure:
        """Record the higher of the inputs' `joint` and `single` scores, and the best three."""
        ranked = sorted(zip(single, self.names, strict=True), reverse=True)[:3]
        top = [Proxy(column=other, score=score, flagged=score >= PROXY) for score, other in ranked]
        best, tried = max(joint, *single), len(single)
        return Exposure(column=name, measure=measure, score=best, proxies=top, inputs_tried=tried)


def _numbers(column: pd.Series) -> Floats | None:
    """Convert numbers and dates to floats, with NaN for a gap. Any other column gives None."""
    if is_datetime64_any_dtype(column):
        column = (column - column.min()).dt.total_seconds()
    if not is_any_real_numeric_dtype(column):
        return None
    values = column.to_numpy(dtype=float, na_value=np.nan)
    return np.where(np.isfinite(values), values, np.nan)


def exposures(subject: Subject, seed: int) -> list[Exposure]:
    """Score how well the other inputs predict each private column, and name the best three.

    Arrays are left out, since their elements are not columns that a reviewer can weigh.
    """
    if subject.layout.wide or not subject.unprotected or len(subject.test) < _FEWEST_ROWS:
        return []
    sample = _Sample(subject, seed)
    return [found for name in subject.domains if (found := _exposure(subject, name, sample))]


def _exposure(subject: Subject, name: str, sample: _Sample) -> Exposure | None:
    """Score a private column's values. If its gaps or one value are revealed more, score those.

    Returns None if there are too few rows to tell.
    """
    column, is_number = subject.test.private[name], name in subject.numeric
    known, values = _target(subject, name, sample.rows)
    targets = values[known] if is_number else _memberships(subject, name, values[known])
    looked_up = _target(subject, name, sample.lookup_rows)
    measure = _OF_NUMBER if is_number else _OF_CATEGORY
    of_values = _scored(sample, name, measure, known, targets, looked_up)
    if of_values and of_values.score >= SURE_PROXY:
        return of_values
    options = [of_values] if of_values else []
    gaps = column.missing[sample.lookup_rows]
    if min(gaps.sum(), (~gaps).sum()) >= FEW_PEOPLE:
        single = [neighbour_score(gaps[other.order].astype(np.intp)) for other in sample.inputs]
        if max(single) >= SURE_PROXY:
            return sample.exposure(name, _OF_GAPS, 0, single)
        targets = column.missing[sample.rows].astype(float)
        everyone, looked_up = np.ones(len(targets), bool), (np.ones_like(gaps), gaps.astype(float))
        of_gaps = _scored(sample, name, _OF_GAPS, everyone, targets, looked_up)
        options += [of_gaps] if of_gaps and of_gaps.score >= PROXY else []
    classes = pd.factorize(column.values[sample.lookup_rows])[0]
    if (np.bincount(classes[~gaps], minlength=1) >= FEW_PEOPLE).any():
        # A gap could hide any value, so those rows are left out.
        orders = (other.order[~gaps[other.order]] for other in sample.inputs)
        single = [neighbour_score(classes[order]) for order in orders]
        if max(single) >= SURE_PROXY:
            options.append(sample.exposure(name, _OF_ONE_VALUE, 0, single))
    return max(options, key=lambda option: option.score, default=None)


def _scored(
    sample: _Sample, name: str, measure: str, known: Bools, targets: Floats, lookups: _Target
) -> Exposure | None:
    """Score each input alone and all of them jointly, or return None if there are too few rows.

    `targets` holds a number, or a weight for each category, for each of the regression's `known`
    rows. `lookups` has the known ones among the look-ups' rows, and all those rows' values.
    """
    numeric, first_half = targets.ndim == 1, pd.factorize(sample.persons[known])[0] % 2 == 0
    if known.sum() < _FEWEST_ROWS or first_half.all():
        return None
    if np.ptp(targets) == 0 if numeric else targets.shape[1] < 2:
        return None
    lookup_known, lookup_values = lookups
    lookup_values = lookup_values[lookup_known]
    can_look_up = len(lookup_values) >= _FEWEST_ROWS and np.ptp(lookup_values) > 0
    single, fits = [], []
    copies = _copy_scores(sample, known, targets) if measure == _OF_NUMBER else repeat(0.0)
    for other, copy_score in zip(sample.inputs, copies, strict=False):
        design = other.regressors(known)
        guesses, fit = _guesses([design, design], targets, first_half)
        score = max(_score(guesses, targets, first_half), copy_score)
        # Bins merge the values of such an input, and a postcode's neighbour says nothing about it.
        if can_look_up and other.codes.max() > other.bins.max():
            codes = other.codes[lookup_known]
            looked_up, error = lookup_score(codes, lookup_values, numeric=numeric)
            # The better of two scores would be too high by chance, so this one must be clearly so.
            score = round(looked_up, 3) if looked_up - 3 * error > score else score
        single.append(score)
        fits.append(fit)
    # Each half picks its inputs. Picking on all rows would let noise predict the other half.
    picks = np.sort(np.argsort(-np.array(fits), axis=0, kind="stable")[:_MOST_JOINT_INPUTS], axis=0)
    regressors = {place: sample.inputs[place].regressors(known) for place in np.unique(picks)}
    designs = [np.hstack([regressors[place] for place in places]) for places in picks.T]
    guesses = _guesses(designs, targets, first_half)[0]
    found = sample.exposure(name, measure, _score(guesses, targets, first_half), single)
    if not numeric and found.score < SURE_PROXY:  # Several inputs may reveal a category together.
        errors = np.square(guesses.clip(targets.min(), targets.max()) - targets).mean(axis=0)
        if (explained := 1 - (errors / targets.var(axis=0)).min()) >= SURE_PROXY:
            return sample.exposure(name, _OF_ONE_VALUE, round(float(explained), 3), single)
    return None if known.sum() < _FEW_ROWS and found.score < SURE_PROXY else found


def _copy_scores(sample: _Sample, known: Bools, targets: Floats) -> Iterator[float]:
    """Score each input that is the private number in bands or on another scale. Others get 0.

    The regression misses such a copy where its bins have few rows, or the scale is far from linear.
    `targets` are the private numbers of the `known` rows.
    """
    values = targets[sample.is_first[known]]
    _, levels, counts = np.unique(values, return_inverse=True, return_counts=True)
    if len(values) - counts.max(initial=0) < _FEWEST_UNUSUAL:
        yield from repeat(0.0, len(sample.inputs))
        return
    ranks, places = _ranks(levels), np.flatnonzero(known[sample.is_first])
    scored = sample.is_first & known
    for other in sample.inputs:
        codes, score = other.codes[places], 0.0
        # The ranks must be predicted too, or two outliers that share a code would be enough.
        if (banded := _variance_explained(codes, values)) >= SURE_PROXY:
            banded = min(banded, _variance_explained(codes, ranks))
            score = banded if banded >= SURE_PROXY else 0.0
        if other.levels is not None and np.ptp(order := _ranks(other.levels[scored])):
            rescaled = np.corrcoef(ranks, order)[0, 1] ** 2
            score = max(score, rescaled) if rescaled >= _SAME_ORDER else score
        yield round(float(score), 3)


def _ranks(levels: Ints) -> Floats:
    """Turn places among sorted values into ranks, without sorting again.

    Ties share their mean rank, and a gap, which is -1, gets the mean of all ranks.
    """
    counts = np.bincount(levels[levels >= 0], minlength=1)
    return np.append(counts.cumsum() - (counts - 1) / 2, (counts.sum() + 1) / 2)[levels]


def _target(subject: Subject, name: str, rows: Ints) -> _Target:
    """Return which of these rows can be scored, and the private column's values in all of them.

    Missing values and rare categories cannot be scored.
    """
    column = subject.test.private[name]
    known, values = ~column.missing[rows], column.values[rows]
    if domain := subject.numeric.get(name):
        return known, domain.to_unit(values)
    fewest = _FEWEST_PER_CATEGORY if len(rows) >= _FEW_ROWS else _FEWEST_UNUSUAL
    return known & (np.bincount(values + 1)[values + 1] >= fewest), values


def _memberships(subject: Subject, name: str, values: Ints) -> Floats:
    """Build indicators by row and category, as the regression's targets.

    Responses that were already randomised would make a proxy look weak. So they get the signed
    weights that undo the noise, and a category that the noise nearly swamps is left out.
    """
    if name not in subject.collected:
        return (values[:, None] == np.unique(values)).astype(float)
    signed = subject.collected[name].unmixing()[values]
    return signed[:, signed.sum(axis=0) > _STANDARD_ERRORS * np.linalg.norm(signed, axis=0)]


def _guesses(designs: list[Floats], targets: Floats, half: Bools) -> tuple[Floats, list[float]]:
    """Fit a ridge regression on each half of the rows, and predict the other half with it.

    Also returns how well each half was fitted, beyond what so many regressors achieve by chance.
    """
    guesses, fits = np.empty(targets.shape), []
    for design, fitted in zip(designs, (half, ~half), strict=True):
        seen, seen_targets = design[fitted], targets[fitted]
        middle, mean = seen.mean(axis=0, dtype=float), seen_targets.mean(axis=0)
        seen = seen - middle
        moments = seen.T @ seen_targets
        weights = np.linalg.solve(seen.T @ seen + _RIDGE * np.eye(len(middle)), moments)
        guesses[~fitted] = design[~fitted] @ weights + (mean - middle @ weights)
        by_chance = len(middle) * np.square(seen_targets - mean).sum() / len(seen)
        fits.append(float((weights * moments).sum() - by_chance))
    return guesses, fits


def _score(guesses: Floats, targets: Floats, half: Bools) -> float:
    """Score the guesses from 0 to 1, by variance explained or balanced accuracy above chance."""
    if targets.ndim == 1:
        # An outlier among the inputs must not spoil the score with one wild guess.
        guesses = guesses.clip(targets.min(), targets.max())
        score = 1 - np.square(guesses - targets).mean() / targets.var()
    else:
        # Balanced accuracy is best served by the category that is most likely for its size.
        likeliest = np.empty(len(targets), dtype=np.intp)
        for fitted in (half, ~half):
            shares = np.maximum(targets[fitted].mean(axis=0), 1e-9)
            likeliest[~fitted] = (guesses[~fitted] / shares).argmax(axis=1)
        guessed = likeliest[:, None] == np.arange(targets.shape[1])
        recalls = (guessed * targets).sum(axis=0) / targets.sum(axis=0)
        chance = 1 / targets.shape[1]
        score = (recalls.mean() - chance) / (1 - chance)
    return float(np.clip(score, 0, 1).round(3))


def lookup_score(codes: Ints, values: Array, *, numeric: bool) -> tuple[float, float]:
    """Score guessing each row's value from the other rows with its code.

    Returns the score, and roughly its standard error.
    """
    if numeric:
        return _variance_explained(codes, values), 1 / math.sqrt(len(values))
    classes = pd.factorize(values)[0]
    sizes = np.bincount(classes)
    chance = 1 / len(sizes)
    recalls = np.bincount(classes, _credit(codes, classes, sizes)) / sizes
    # A recall's variance is at most 1/4n, and twice that where rows vouch for each other in pairs.
    error = math.sqrt((0.5 / sizes).sum()) * chance
    return float(recalls.mean() - chance) / (1 - chance), error / (1 - chance)


def neighbour_score(classes: Ints) -> float:
    """Score the class that an input reveals best, given the rows' classes sorted by that input.

    How often a member of a class is followed by another, rescaled from chance, estimates the
    variance explained of being a member. A run's last member counts as a miss, so a small class
    scores high only if it is all in one place.
    """
    sizes = np.bincount(classes)
    followed = np.bincount(classes[1:], classes[1:] == classes[:-1], len(sizes))
    is_scored = np.minimum(sizes, len(classes) - sizes) >= FEW_PEOPLE
    sizes, followed = sizes[is_scored], followed[is_scored]
    chance = (sizes - 1) / len(classes)
    return round(float(((followed / sizes - chance) / (1 - chance)).max(initial=0)), 3)


def _variance_explained(codes: Ints, values: Floats) -> float:
    """Compute the R² of predicting a value by the shrunk mean of the other rows with its code."""
    centred = values - values.mean()
    others, total = np.bincount(codes)[codes] - 1, np.bincount(codes, centred)[codes] - centred
    least = min(np.square(centred - total / (others + extra)).mean() for extra in _SHRINKAGE)
    return float(1 - least / centred.var())


def _credit(codes: Ints, classes: Ints, sizes: Ints) -> Floats:
    """Give 1 to each row whose class is the likeliest among the other rows with its code.

    Classes are weighted equally, whatever their size. A row that shares its code with no other gets
    the credit of a random guess.
    """
    # The tilt settles ties, in a way that does not depend on the row's own class.
    weights = (1 + 1e-12 * np.arange(len(sizes))) / sizes
    cell, pairs = pd.factorize(codes * len(sizes) + classes)
    code, class_of = np.divmod(pairs, len(sizes))
    support = np.bincount(cell) * weights[class_of]
    best, second = np.zeros((2, codes.max() + 1))
    np.maximum.at(best, code, support)
    leads = support == best[code]
    np.maximum.at(second, code[~leads], support[~leads])
    right = leads & ((np.bincount(cell) - 1) * weights[class_of] > second[code])
    return np.where(np.bincount(codes)[codes] > 1, right[cell], 1 / len(sizes))


def _words(column: str, score: float, proxies: dict[str, float], measure: str) -> str:
    targets = {_OF_GAPS: "whether {} is missing", _OF_ONE_VALUE: "who has one of the values of {}"}
    words = (
        f"The inputs that are not private predict {targets.get(measure, '{}').format(column)} with "
        f"a score of {score:.2f}, where 0 is guessing and 1 is certainty. ε does not cover that."
    )
    if flagged := ", ".join(f"{name} ({single:.2f})" for name, single in proxies.items()):
        words += f" Even alone, these give it away in part: {flagged}."
    advice = (
        f" If they are computed from {column}, compute them in `preprocess`, which comes after "
        "the noise. Otherwise declare them private too, or leave them out of the model."
    )
    return words + advice if score >= SURE_PROXY else words


_PROXY = FindingKind(
    "proxy",
    "The other inputs [give a private one away](data.md#proxies). It is serious from a score of "
    f"{SURE_PROXY}",
    lambda score, **_: "serious" if score >= SURE_PROXY else "warning",
    _words,
)


def proxy_findings(exposed: Sequence[Exposure]) -> Iterator[Finding]:
    """Report each private column whose score is high enough to matter."""
    for each in exposed:
        if each.score >= PROXY:
            alone = {proxy.column: proxy.score for proxy in each.proxies if proxy.flagged}
            yield _PROXY(column=each.column, score=each.score, proxies=alone, measure=each.measure)
