"""How well the inputs that are not private give the private ones away.

The predictor is a ridge regression on the columns' bins and numbers or, for a code with many
values, a look-up of the other rows with that code. Both are scored on rows that they were not
fitted to. They are simple, so a determined observer may do better.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise, starmap

import numpy as np
import pandas as pd
from pandas.api.types import is_any_real_numeric_dtype, is_datetime64_any_dtype

from ldpaudit.arrays import Array, Bools, Floats, Ints
from ldpaudit.data.values import value_codes
from ldpaudit.parallel.seeds import stream
from ldpaudit.schema.findings import Finding, FindingKind
from ldpaudit.schema.result import MOST_PROXIES_TRIED, PROXY, SURE_PROXY, Exposure, Proxy
from ldpaudit.subject import Subject
from ldpaudit.subject.lookup import lookup_score

_MOST_ROWS = 6000
_MOST_LOOKUP_ROWS = 200_000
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


def _numbers(column: pd.Series) -> pd.Series | None:
    """Numbers and dates as floats, with NaN for a gap. None for any other column."""
    if is_datetime64_any_dtype(column):
        column = (column - column.min()).dt.total_seconds()
    if not is_any_real_numeric_dtype(column):
        return None
    values = column.to_numpy(dtype=float, na_value=np.nan)
    return pd.Series(np.where(np.isfinite(values), values, np.nan))


def _regressors(bins: Ints, numbers: pd.Series | None) -> Floats:
    """A column's bins as indicators, and its numbers on a scale that the ridge hardly shrinks."""
    regressors = [bins[:, None] == np.arange(bins.max() + 1)]
    if numbers is not None and numbers.nunique() > 2:
        scaled = 10 * (numbers - numbers.mean()) / numbers.std()
        regressors.append(scaled.fillna(0).to_numpy())
    return np.column_stack(regressors).astype(np.float32)


def _binned(column: pd.Series, numbers: pd.Series | None) -> Ints:
    """Quantiles of numbers, or the commonest values; the rest share bins."""
    if numbers is not None and numbers.nunique() > _BINS:
        column = (numbers.rank(pct=True, method="max") * _BINS).apply(np.ceil)
    codes = value_codes(column)
    by_frequency = np.argsort(np.argsort(-np.bincount(codes), kind="stable"))
    return np.minimum(by_frequency[codes], 2 * _BINS)


def exposures(subject: Subject, seed: int) -> list[Exposure]:
    """Arrays are left out: their elements are not columns that a reviewer can weigh."""
    features = subject.test.features
    others = subject.unprotected[:MOST_PROXIES_TRIED]
    if subject.layout.wide or not others or len(features) < _FEWEST_ROWS:
        return []
    many = stream(seed, "proxies").permutation(len(features))[:_MOST_LOOKUP_ROWS]
    # A person's rows must not vouch for each other. They share a half of the regression's rows, and
    # the look-ups take only the first of them.
    persons = many if subject.persons is None else subject.persons[many]
    rows, is_first = many[:_MOST_ROWS], ~pd.Index(persons).duplicated()
    persons, many, is_first = persons[:_MOST_ROWS], many[is_first], is_first[:_MOST_ROWS]
    numbers = [_numbers(features[name].take(rows)) for name in others]
    first_numbers = [None if column is None else column[is_first] for column in numbers]
    bins = list(map(_binned, (features[name].take(rows) for name in others), numbers))
    regressors = list(map(_regressors, bins, numbers))
    design = np.hstack(regressors)
    ends = np.cumsum([0, *(block.shape[1] for block in regressors)])
    parts = [slice(None), *starmap(slice, pairwise(ends))]
    codes = {name: value_codes(features[name].take(many)) for name in others}
    # Bins merge the values of these, and a postcode's neighbour says nothing about it.
    merged = {
        n: codes[n] for n, own in zip(others, bins, strict=True) if codes[n].max() > own.max()
    }
    found = []
    for name in subject.test.private:
        domain = subject.numeric.get(name)
        known, values = _target(subject, name, rows)
        if known.sum() < _FEWEST_ROWS or np.ptp(values[known]) == 0:
            continue
        is_small = known.sum() < _FEW_ROWS
        targets = values[known] if domain else _memberships(subject, name, values[known])
        if not domain and targets.shape[1] < 2:
            continue
        half = pd.factorize(persons[known])[0] % 2
        if np.ptp(half) == 0:
            continue
        joint, *single = (
            _score(guesses, targets, numeric=bool(domain))
            for guesses in _guesses(design[known], parts, targets, half == 0, numeric=bool(domain))
        )
        for place, other in enumerate(others if domain else []):
            first_codes, first_values = codes[other][: is_first.sum()], values[is_first]
            copied = _copy_score(first_codes, first_numbers[place], known[is_first], first_values)
            single[place] = max(single[place], copied)
        known, values = _target(subject, name, many)
        can_look_up = known.sum() >= _FEWEST_ROWS and np.ptp(values[known]) > 0
        for other, own in merged.items() if can_look_up else ():
            score, error = lookup_score(own[known], values[known], numeric=bool(domain))
            # The better of two scores would be too high by chance, so this one must be clearly so.
            if score - 3 * error > single[others.index(other)]:
                single[others.index(other)] = round(score, 3)
        if is_small and max(joint, *single) < SURE_PROXY:
            continue
        ranked = sorted(zip(single, others, strict=True), reverse=True)[:3]
        found.append(
            Exposure(
                column=name,
                measure="variance explained" if domain else "balanced accuracy above chance",
                score=max(joint, *single),
                proxies=[Proxy(column=n, score=s, flagged=s >= PROXY) for s, n in ranked],
            )
        )
    return found


def _copy_score(codes: Ints, numbers: pd.Series | None, known: Bools, values: Floats) -> float:
    """The score of an input that is the private number in bands or on another scale, and else 0.

    The regression misses those where its bins have few rows, or the scale is far from linear.
    """
    ranks = pd.Series(values[known]).rank()
    if ranks.empty or len(ranks) - ranks.value_counts().max() < _FEWEST_UNUSUAL:
        return 0.0
    # The ranks must be predicted too, or two outliers that share a code would be enough.
    targets = (values[known], ranks.to_numpy())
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
    design: Floats, parts: list[slice], targets: Floats, first_half: Bools, *, numeric: bool
) -> Iterator[Floats]:
    """For each part of the design, those of a ridge regression on the other half of the rows."""
    halves = []
    for fitted in (first_half, ~first_half):  # All parts share these products.
        middle, mean = design[fitted].mean(axis=0, dtype=float), targets[fitted].mean(axis=0)
        seen = design[fitted] - middle
        gram = seen.T @ seen + _RIDGE * np.eye(len(middle))
        halves.append((~fitted, middle, mean, gram, seen.T @ targets[fitted]))
    for part in parts:
        guesses = np.empty(targets.shape)
        for unseen, middle, mean, gram, moments in halves:
            weights = np.linalg.solve(gram[part, part], moments[part])
            own = design[unseen, part] @ weights + (mean - middle[part] @ weights)
            # Balanced accuracy is best served by the category that is most likely for its size.
            guesses[unseen] = own if numeric else own / np.maximum(mean, 1e-9)
        # An outlier among the inputs must not spoil the score with one wild guess.
        yield guesses.clip(targets.min(), targets.max()) if numeric else guesses


def _score(guesses: Floats, targets: Floats, *, numeric: bool) -> float:
    """From 0, no better than guessing, to 1, fully given away."""
    if numeric:
        score = 1 - np.square(guesses - targets).mean() / targets.var()
    else:
        guessed = guesses.argmax(axis=1)[:, None] == np.arange(targets.shape[1])
        recalls = (guessed * targets).sum(axis=0) / targets.sum(axis=0)
        chance = 1 / targets.shape[1]
        score = (recalls.mean() - chance) / (1 - chance)
    return float(np.clip(score, 0, 1).round(3))


def _words(column: str, score: float, proxies: dict[str, float]) -> str:
    flagged = ", ".join(f"{name} ({own:.2f})" for name, own in proxies.items())
    alone = f" Even alone, these give it away in part: {flagged}." if flagged else ""
    advice = (
        f" If they are computed from {column}, compute them in `preprocess`, which comes after "
        "the noise. Otherwise declare them private too, or leave them out of the model."
    )
    return (
        f"The inputs that are not private predict {column} with a score of {score:.2f}, where 0 is "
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
            yield _PROXY(column=exposure.column, score=exposure.score, proxies=flagged)
