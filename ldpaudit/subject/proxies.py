"""How well the inputs that are not private give the private ones away.

The predictor is a ridge regression on binned columns or, for a code with many values, a look-up of
the other rows with that code. Both are scored on rows that they were not fitted to. They are
simple, so a determined observer may do better.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise, starmap

import numpy as np
import pandas as pd
from pandas.api.types import is_any_real_numeric_dtype

from ldpaudit.arrays import Array, Bools, Floats, Ints
from ldpaudit.data.values import value_codes
from ldpaudit.parallel.seeds import stream
from ldpaudit.schema.findings import Finding, FindingKind
from ldpaudit.schema.result import MOST_PROXIES_TRIED, PROXY, SURE_PROXY, Exposure, Proxy
from ldpaudit.subject import Subject
from ldpaudit.subject.lookup import lookup_score

_MOST_ROWS = 6000
_MOST_LOOKUP_ROWS = 200_000
_FEWEST_ROWS = 100
_FEWEST_PER_CATEGORY = 20
_BINS = 12
_RIDGE = 3.0
_STANDARD_ERRORS = 8


def _binned(column: pd.Series) -> Ints:
    """Quantiles of numbers, or the commonest values; the rest share bins."""
    if is_any_real_numeric_dtype(column) and column.nunique() > _BINS:
        column = (column.rank(pct=True, method="max") * _BINS).apply(np.ceil)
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
    rows = many[:_MOST_ROWS]
    bins = [_binned(features[name].take(rows)) for name in others]
    design = np.hstack([own[:, None] == np.arange(own.max() + 1) for own in bins])
    ends = np.cumsum([0, *(own.max() + 1 for own in bins)])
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
        targets = values[known] if domain else _memberships(subject, name, values[known])
        if not domain and targets.shape[1] < 2:
            continue
        joint, *single = (
            _score(guesses, targets, numeric=bool(domain))
            for guesses in _guesses(design[known], parts, targets, numeric=bool(domain))
        )
        known, values = _target(subject, name, many)
        for other, own in merged.items():
            score, error = lookup_score(own[known], values[known], numeric=bool(domain))
            # The better of two scores would be too high by chance, so this one must be clearly so.
            if score - 3 * error > single[others.index(other)]:
                single[others.index(other)] = round(score, 3)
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


def _target(subject: Subject, name: str, rows: Ints) -> tuple[Bools, Array]:
    """Which of the rows can be scored, and the private column's values."""
    column = subject.test.private[name]
    known, values = ~column.missing[rows], column.values[rows]
    if domain := subject.numeric.get(name):
        return known, domain.to_unit(values)
    return known & (np.bincount(values + 1)[values + 1] >= _FEWEST_PER_CATEGORY), values


def _memberships(subject: Subject, name: str, values: Ints) -> Floats:
    """By row and category. Responses that were already randomised would make a proxy look weak, so
    they get their signed weights, and a category that the noise nearly swamps is left out."""
    if name not in subject.collected:
        return (values[:, None] == np.unique(values)).astype(float)
    signed = subject.collected[name].unmixing()[values]
    return signed[:, signed.sum(axis=0) > _STANDARD_ERRORS * np.linalg.norm(signed, axis=0)]


def _guesses(
    design: Bools, parts: list[slice], targets: Floats, *, numeric: bool
) -> Iterator[Floats]:
    """For each part of the design, those of a ridge regression on the other half of the rows."""
    even, halves = np.arange(len(targets)) % 2 == 0, []
    for fitted in (even, ~even):  # All parts share these products.
        middle, mean = design[fitted].mean(axis=0), targets[fitted].mean(axis=0)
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
        yield guesses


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
    return (
        f"The inputs that are not private predict {column} with a score of {score:.2f}, where 0 is "
        f"guessing and 1 is certainty. ε does not cover that.{alone}"
    )


_PROXY = FindingKind(
    "proxy",
    "The other inputs [give a private one away](data.md#proxies)",
    lambda score, **_: "serious" if score >= SURE_PROXY else "warning",
    _words,
)


def about_proxies(found: Sequence[Exposure]) -> Iterator[Finding]:
    for exposure in found:
        if exposure.score >= PROXY:
            flagged = {proxy.column: proxy.score for proxy in exposure.proxies if proxy.flagged}
            yield _PROXY(column=exposure.column, score=exposure.score, proxies=flagged)
