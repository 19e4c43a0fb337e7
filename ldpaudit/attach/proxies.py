"""How well the inputs that are not private give the private ones away.

The predictor is a ridge regression on the columns' bins and numbers or, for a code with many
values, a look-up of the other rows with that code. Both are scored on rows that they were not
fitted to. They are simple, so a determined observer may do better.

Guessing each row's value from the other rows that have its code, such as its postcode.

A row is left out of its own guess, so a code that nobody shares, such as an ID, tells nothing.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from pandas.api.types import is_any_real_numeric_dtype, is_datetime64_any_dtype

from ldpaudit.attach.subject import Subject
from ldpaudit.data.columns import value_codes
from ldpaudit.data.groups import FEW_PEOPLE
from ldpaudit.numerics import Array, Bools, Floats, Ints, stream
from ldpaudit.schema.findings import Finding, FindingKind
from ldpaudit.schema.result import PROXY, SURE_PROXY, Exposure, Proxy

# How many rows' worth of the overall mean a code's mean is mixed with. The best is taken.
_SHRINKAGE = (1e-9, 1, 4, 16)


def lookup_score(codes: Ints, values: Array, *, numeric: bool) -> tuple[float, float]:
    """From 0 for guessing to 1 for certainty, and about how far chance moves it."""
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
    """The score of the class that an input reveals best, from the classes sorted by that input.

    How often a member is followed by another, rescaled from chance, estimates the variance
    explained of being a member. A run's last member counts as a miss, so a small class scores high
    only if it is all in one place.
    """
    sizes = np.bincount(classes)
    followed = np.bincount(classes[1:], classes[1:] == classes[:-1], len(sizes))
    is_scored = np.minimum(sizes, len(classes) - sizes) >= FEW_PEOPLE
    sizes, followed = sizes[is_scored], followed[is_scored]
    chance = (sizes - 1) / len(classes)
    return round(float(((followed / sizes - chance) / (1 - chance)).max(initial=0)), 3)


def _variance_explained(codes: Ints, values: Floats) -> float:
    centred = values - values.mean()
    others, total = np.bincount(codes)[codes] - 1, np.bincount(codes, centred)[codes] - centred
    least = min(np.square(centred - total / (others + extra)).mean() for extra in _SHRINKAGE)
    return float(1 - least / centred.var())


def _credit(codes: Ints, classes: Ints, sizes: Ints) -> Floats:
    """1 where the row's class is the likeliest for its size; chance for a row that is alone."""
    # The tilt settles ties, in a way that does not depend on the row's own class.
    weights = (1 + 1e-12 * np.arange(len(sizes))) / sizes
    cell, pairs = pd.factorize(codes * len(sizes) + classes)
    code, own = np.divmod(pairs, len(sizes))
    support = np.bincount(cell) * weights[own]
    best, second = np.zeros((2, codes.max() + 1))
    np.maximum.at(best, code, support)
    leads = support == best[code]
    np.maximum.at(second, code[~leads], support[~leads])
    right = leads & ((np.bincount(cell) - 1) * weights[own] > second[code])
    return np.where(np.bincount(codes)[codes] > 1, right[cell], 1 / len(sizes))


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
_STANDARD_ERRORS = 8

_OF_NUMBER, _OF_CATEGORY = "variance explained", "balanced accuracy above chance"
_OF_GAPS = "variance explained of whether it is missing"
_OF_ONE_VALUE = "variance explained of whether it has one particular value"


@dataclass(frozen=True)
class _Input:
    """An input that is not private, in the regression's rows and then in the look-ups' rows."""

    numbers: pd.Series | None
    bins: Ints
    codes: Ints
    order: Ints
    """The positions that sort the rows by this input."""


@dataclass(frozen=True)
class _Sample:
    """A person's rows must not vouch for each other. They share a half of the regression's rows,
    and the look-ups take only the first of them."""

    rows: Ints
    persons: Ints
    is_first: Bools
    lookup_rows: Ints
    inputs: list[_Input]


@dataclass(frozen=True)
class _Scores:
    measure: str
    joint: float
    single: list[float]

    @property
    def best(self) -> float:
        return max(self.joint, *self.single)


def _numbers(column: pd.Series) -> pd.Series | None:
    """Numbers and dates as floats, with NaN for a gap. None for any other column."""
    if is_datetime64_any_dtype(column):
        column = (column - column.min()).dt.total_seconds()
    if not is_any_real_numeric_dtype(column):
        return None
    values = column.to_numpy(dtype=float, na_value=np.nan)
    return pd.Series(np.where(np.isfinite(values), values, np.nan))


def _regressors(column: _Input) -> Floats:
    """A column's bins as indicators, and its numbers on a scale that the ridge hardly shrinks."""
    regressors = [column.bins[:, None] == np.arange(column.bins.max() + 1)]
    if column.numbers is not None and column.numbers.nunique() > 2:
        numbers = column.numbers.to_numpy()
        regressors.append(np.nan_to_num(10 * (numbers - np.nanmean(numbers)) / np.nanstd(numbers)))
    return np.column_stack(regressors).astype(np.float32)


def _binned(column: pd.Series, numbers: pd.Series | None) -> Ints:
    """Quantiles of numbers, or the commonest values; the rest share bins."""
    if numbers is not None and numbers.nunique() > _BINS:
        column = (numbers.rank(pct=True, method="max") * _BINS).apply(np.ceil)
    codes = value_codes(column)
    by_frequency = np.argsort(np.argsort(-np.bincount(codes), kind="stable"))
    return np.minimum(by_frequency[codes], 2 * _BINS)


def _sample(subject: Subject, seed: int) -> _Sample:
    features = subject.test.features
    many = stream(seed, "proxies").permutation(len(features))[:_MOST_LOOKUP_ROWS]
    persons = many if subject.persons is None else subject.persons[many]
    rows, is_first = many[:_MOST_ROWS], ~pd.Index(persons).duplicated()
    lookup_rows, inputs = many[is_first], []
    for name in subject.unprotected:
        few, column = features[name].take(rows), features[name].take(lookup_rows)
        numbers, codes, sortable = _numbers(few), value_codes(column), _numbers(column)
        order = np.argsort(codes if sortable is None else sortable.to_numpy())
        bins = _binned(few, numbers)
        inputs.append(_Input(numbers, bins, codes.astype(np.int32), order.astype(np.int32)))
    return _Sample(rows, persons[:_MOST_ROWS], is_first[:_MOST_ROWS], lookup_rows, inputs)


def exposures(subject: Subject, seed: int) -> list[Exposure]:
    """Arrays are left out: their elements are not columns that a reviewer can weigh."""
    others = subject.unprotected
    if subject.layout.wide or not others or len(subject.test) < _FEWEST_ROWS:
        return []
    sample, found = _sample(subject, seed), []
    for name in subject.test.private:
        if scores := _column_scores(subject, name, sample):
            ranked = sorted(zip(scores.single, others, strict=True), reverse=True)[:3]
            found.append(
                Exposure(
                    column=name,
                    measure=scores.measure,
                    score=scores.best,
                    proxies=[Proxy(column=n, score=s, flagged=s >= PROXY) for s, n in ranked],
                    inputs_tried=len(others),
                )
            )
    return found


def _column_scores(subject: Subject, name: str, sample: _Sample) -> _Scores | None:
    """Those of the column's values, unless its gaps or a single value are given away more."""
    column, is_number = subject.test.private[name], name in subject.numeric
    known, values = _target(subject, name, sample.rows)
    targets = values[known] if is_number else _memberships(subject, name, values[known])
    looked_up = _target(subject, name, sample.lookup_rows)
    scores = _scores(sample, _OF_NUMBER if is_number else _OF_CATEGORY, known, targets, *looked_up)
    if scores and scores.best >= SURE_PROXY:
        return scores
    found = [scores] if scores else []
    gaps = column.missing[sample.lookup_rows]
    has_gaps = min(gaps.sum(), (~gaps).sum()) >= FEW_PEOPLE
    if has_gaps:
        single = [neighbour_score(gaps[other.order].astype(np.intp)) for other in sample.inputs]
        if max(single) >= SURE_PROXY:
            return _Scores(_OF_GAPS, 0, single)
        targets = column.missing[sample.rows].astype(float)
        everyone, looked_up = np.ones(len(targets), bool), (np.ones_like(gaps), gaps.astype(float))
        of_gaps = _scores(sample, _OF_GAPS, everyone, targets, *looked_up)
        found += [of_gaps] if of_gaps and of_gaps.best >= PROXY else []
    classes = pd.factorize(column.values[sample.lookup_rows])[0]
    if (np.bincount(classes[~gaps], minlength=1) >= FEW_PEOPLE).any():
        # A gap could hide any value, so those rows are left out.
        orders = (other.order[~gaps[other.order]] for other in sample.inputs)
        single = [neighbour_score(classes[order]) for order in orders]
        found += [_Scores(_OF_ONE_VALUE, 0, single)] if max(single) >= SURE_PROXY else []
    return max(found, key=lambda scores: scores.best, default=None)


def _scores(
    sample: _Sample,
    measure: str,
    known: Bools,
    targets: Floats,
    lookup_known: Bools,
    lookup_values: Array,
) -> _Scores | None:
    """`targets` has a number, or a weight for each category, for each of the `known` rows."""
    numeric, first_half = targets.ndim == 1, pd.factorize(sample.persons[known])[0] % 2 == 0
    if known.sum() < _FEWEST_ROWS or first_half.all():
        return None
    if np.ptp(targets) == 0 if numeric else targets.shape[1] < 2:
        return None
    halves = (first_half, ~first_half)
    lookup_values = lookup_values[lookup_known]
    can_look_up = len(lookup_values) >= _FEWEST_ROWS and np.ptp(lookup_values) > 0
    single, fits = [], []
    for other in sample.inputs:
        design = _regressors(other)[known]
        guesses, fit = _guesses([design, design], targets, halves)
        score = _score(guesses, targets, halves)
        if measure == _OF_NUMBER:
            is_first = sample.is_first
            codes, values = other.codes[: is_first.sum()], targets[is_first[known]]
            numbers = None if other.numbers is None else other.numbers[is_first]
            score = max(score, _copy_score(codes, numbers, known[is_first], values))
        # Bins merge the values of such an input, and a postcode's neighbour says nothing about it.
        if can_look_up and other.codes.max() > other.bins.max():
            looked_up, error = lookup_score(
                other.codes[lookup_known], lookup_values, numeric=numeric
            )
            # The better of two scores would be too high by chance, so this one must be clearly so.
            score = round(looked_up, 3) if looked_up - 3 * error > score else score
        single.append(score)
        fits.append(fit)
    # Each half picks its inputs. Picking on all rows would let noise predict the other half.
    picks = np.sort(np.argsort(-np.array(fits), axis=0, kind="stable")[:_MOST_JOINT_INPUTS], axis=0)
    regressors = {place: _regressors(sample.inputs[place])[known] for place in np.unique(picks)}
    designs = [np.hstack([regressors[place] for place in places]) for places in picks.T]
    guesses = _guesses(designs, targets, halves)[0]
    scores = _Scores(measure, _score(guesses, targets, halves), single)
    if not numeric and scores.best < SURE_PROXY:  # Several inputs may reveal a category together.
        errors = np.square(guesses.clip(targets.min(), targets.max()) - targets).mean(axis=0)
        if (explained := 1 - (errors / targets.var(axis=0)).min()) >= SURE_PROXY:
            return _Scores(_OF_ONE_VALUE, round(float(explained), 3), single)
    return None if known.sum() < _FEW_ROWS and scores.best < SURE_PROXY else scores


def _copy_score(codes: Ints, numbers: pd.Series | None, known: Bools, values: Floats) -> float:
    """The score of an input that is the private number in bands or on another scale, and else 0.

    The regression misses those where its bins have few rows, or the scale is far from linear.
    `values` are those of the `known` rows.
    """
    ranks = pd.Series(values).rank()
    if ranks.empty or len(ranks) - ranks.value_counts().max() < _FEWEST_UNUSUAL:
        return 0.0
    # The ranks must be predicted too, or two outliers that share a code would be enough.
    targets = (values, ranks.to_numpy())
    banded = min(lookup_score(codes[known], target, numeric=True)[0] for target in targets)
    scores = [banded] if banded >= SURE_PROXY else []
    if numbers is not None and numbers[known].nunique() > 1:
        order = numbers[known].rank()
        rescaled = np.corrcoef(ranks, order.fillna(order.mean()))[0, 1] ** 2
        scores += [rescaled] if rescaled >= _SAME_ORDER else []
    return round(float(max(scores, default=0)), 3)


def _target(subject: Subject, name: str, rows: Ints) -> tuple[Bools, Array]:
    """Which of the rows can be scored, and the private column's values."""
    column = subject.test.private[name]
    known, values = ~column.missing[rows], column.values[rows]
    if domain := subject.numeric.get(name):
        return known, domain.to_unit(values)
    fewest = _FEWEST_PER_CATEGORY if len(rows) >= _FEW_ROWS else _FEWEST_UNUSUAL
    return known & (np.bincount(values + 1)[values + 1] >= fewest), values


def _memberships(subject: Subject, name: str, values: Ints) -> Floats:
    """By row and category. Responses that were already randomised would make a proxy look weak, so
    they get their signed weights, and a category that the noise nearly swamps is left out."""
    if name not in subject.collected:
        return (values[:, None] == np.unique(values)).astype(float)
    signed = subject.collected[name].unmixing()[values]
    return signed[:, signed.sum(axis=0) > _STANDARD_ERRORS * np.linalg.norm(signed, axis=0)]


def _guesses(
    designs: list[Floats], targets: Floats, halves: Sequence[Bools]
) -> tuple[Floats, list[float]]:
    """Those of a ridge regression on the other half of the rows, and how well each half is fitted,
    beyond what so many regressors achieve by chance."""
    guesses, fits = np.empty(targets.shape), []
    for design, fitted in zip(designs, halves, strict=True):
        seen, seen_targets = design[fitted], targets[fitted]
        middle, mean = seen.mean(axis=0, dtype=float), seen_targets.mean(axis=0)
        seen = seen - middle
        moments = seen.T @ seen_targets
        weights = np.linalg.solve(seen.T @ seen + _RIDGE * np.eye(len(middle)), moments)
        guesses[~fitted] = design[~fitted] @ weights + (mean - middle @ weights)
        by_chance = len(middle) * np.square(seen_targets - mean).sum() / len(seen)
        fits.append(float((weights * moments).sum() - by_chance))
    return guesses, fits


def _score(guesses: Floats, targets: Floats, halves: Sequence[Bools]) -> float:
    """From 0, no better than guessing, to 1, fully given away."""
    if targets.ndim == 1:
        # An outlier among the inputs must not spoil the score with one wild guess.
        guesses = guesses.clip(targets.min(), targets.max())
        score = 1 - np.square(guesses - targets).mean() / targets.var()
    else:
        # Balanced accuracy is best served by the category that is most likely for its size.
        likeliest = np.empty(len(targets), dtype=np.intp)
        for fitted in halves:
            shares = np.maximum(targets[fitted].mean(axis=0), 1e-9)
            likeliest[~fitted] = (guesses[~fitted] / shares).argmax(axis=1)
        guessed = likeliest[:, None] == np.arange(targets.shape[1])
        recalls = (guessed * targets).sum(axis=0) / targets.sum(axis=0)
        chance = 1 / targets.shape[1]
        score = (recalls.mean() - chance) / (1 - chance)
    return float(np.clip(score, 0, 1).round(3))


def _words(column: str, score: float, proxies: dict[str, float], measure: str) -> str:
    target = {
        _OF_GAPS: f"whether {column} is missing",
        _OF_ONE_VALUE: f"who has one of the values of {column}",
    }.get(measure, column)
    flagged = ", ".join(f"{name} ({own:.2f})" for name, own in proxies.items())
    alone = f" Even alone, these give it away in part: {flagged}." if flagged else ""
    advice = (
        f" If they are computed from {column}, compute them in `preprocess`, which comes after "
        "the noise. Otherwise declare them private too, or leave them out of the model."
    )
    return (
        f"The inputs that are not private predict {target} with a score of {score:.2f}, where 0 is "
        f"guessing and 1 is certainty. ε does not cover that.{alone}"
        + advice
        * (score >= SURE_PROXY)
    )


_PROXY = FindingKind(
    "proxy",
    "The other inputs [give a private one away](data.md#proxies). It is serious from a score of "
    f"{SURE_PROXY}",
    lambda score, **_: "serious" if score >= SURE_PROXY else "warning",
    _words,
)


def about_proxies(found: Sequence[Exposure]) -> Iterator[Finding]:
    for exposure in found:
        if exposure.score >= PROXY:
            flagged = {proxy.column: proxy.score for proxy in exposure.proxies if proxy.flagged}
            yield _PROXY(
                column=exposure.column,
                score=exposure.score,
                proxies=flagged,
                measure=exposure.measure,
            )
