"""`ldpaudit.verify`: testing the ε of any randomiser from its outputs alone.

If a randomiser is (ε, δ)-LDP, then P[S | a] <= e^ε P[S | b] + δ for any two inputs and any set S of
outputs. The test looks for the inputs and the set that come nearest to breaking this.

A quarter of the draws fit scores, such as likelihood ratios, that tell two inputs apart. Another
quarter chooses a score and a threshold, which define S. The other half, which played no part in
that choice, gives Clopper-Pearson limits for both chances P and P′, and so a lower limit for
ε = log((P − δ) / P′), with 99% confidence.

This can show a violation, and can never prove privacy. It does not see other inputs, events too
rare for the draws, or leaks in a float's last bits. A randomiser by local hashing must return the
values that a response supports, since a seed and a hash say nothing until they are decoded.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Set
from copy import deepcopy
from dataclasses import dataclass
from functools import reduce
from itertools import permutations, zip_longest
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

from ldpaudit.clients.deviations import count_table
from ldpaudit.domains import is_finite_number
from ldpaudit.errors import InputError, Problems
from ldpaudit.numerics import Array, Floats, Ints, lower_limit, upper_limit

_PLAIN = {int, float, str, bool, type(None)}
_MOST_CATEGORIES = 2000
_LEAST_REPEATS = 10
# Bins get narrower toward the tails, where noise that is too light shows.
_QUANTILES = expit(np.linspace(-7, 7, 43))
_ALPHA = 0.01
# Stricter in choosing, so that a rare event is not chosen for its luck.
_CHOOSING_ALPHA = 1e-4
_MOST_PAIRS = 40
_SMOOTHING = 5
_THRESHOLDS = expit(np.linspace(-8, 8, 81))


@dataclass(frozen=True)
class RandomiserCheck:
    """What `verify` found against a claimed `epsilon` and `delta`."""

    epsilon: float
    delta: float
    epsilon_lower: float
    """With 99% confidence, the randomiser spends at least this."""
    inputs: tuple[Any, Any]
    """The two that were best told apart."""
    shares: tuple[float, float]
    """How often each gave the chosen event, in the draws that did not choose it."""

    @property
    def violated(self) -> bool:
        """Whether the draws show that the randomiser spends more than it claims."""
        return self.epsilon_lower > self.epsilon

    def __str__(self) -> str:
        claim = f"ε = {self.epsilon:g}" + f", δ = {self.delta:g}" * bool(self.delta)
        return (
            f"{'Violated' if self.violated else 'No violation found'}: the claim is {claim}, and "
            f"with {1 - _ALPHA:.0%} confidence ε is at least "
            f"{math.floor(self.epsilon_lower * 1000) / 1000:.3f}. One set of outputs came in "
            f"{self.shares[0]:.2%} of the draws for {self.inputs[0]!r}, and in "
            f"{self.shares[1]:.2%} for {self.inputs[1]!r}. This test can show a violation, but "
            "can never prove privacy."
        )

    __repr__ = __str__


def verify(
    randomise: Callable[[Any], Any],
    inputs: Iterable[Any],
    epsilon: float,
    delta: float = 0,
    draws: int = 100_000,
) -> RandomiserCheck:
    """Look for a violation of (ε, δ) local differential privacy. This can never prove privacy.

    Half the draws choose two inputs and the set of outputs that best tells them apart. The other
    half bound that set's chances, which gives a lower limit for ε with 99% confidence.

    Parameters
    ----------
    randomise : callable
        Maps one value to a category, a number or a vector.
    inputs : iterable or table
        Two or more values that must look alike. A table's rows are passed as dicts.
    epsilon : float
        The ε that is claimed.
    delta : float, default 0
        The δ that is claimed.
    draws : int, default 100,000
        How many times to call `randomise` for each input.

    Returns
    -------
    RandomiserCheck
        Its `epsilon_lower` is the lower limit, and `violated` says whether that is over `epsilon`.
        `inputs` and `shares` give the two inputs, and how often each gave an output in the set.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> def mostly_true(bit):
    ...     return bit if rng.random() < 0.9 else 1 - bit
    >>> check = verify(mostly_true, inputs=[0, 1], epsilon=1, draws=10_000)
    >>> check.violated, round(check.epsilon_lower)
    (True, 2)
    """
    table = inputs.to_pandas() if hasattr(inputs, "to_pandas") else inputs
    if isinstance(table, pd.DataFrame):  # To iterate over it would give the columns' names.
        table = table.to_dict("records")
    values = list(table) if isinstance(table, Iterable) else []
    _check(randomise, values, epsilon, delta, draws)
    outputs = _as_frame(randomise(deepcopy(value)) for value in values for _ in range(draws))
    rows = np.arange(len(values) * draws).reshape(len(values), draws)
    # Within the first half too, a score is fitted and then tried on other draws.
    fitting, choosing, bounding = np.split(rows, [draws // 4, draws // 2], axis=1)
    best = (-math.inf, 0, 1, np.zeros(2))
    for first, second, score in _scores(outputs, fitting):
        tried = np.sort(score(choosing[[first, second]]), axis=1)
        cuts = np.unique(np.quantile(tried[0], _THRESHOLDS, method="lower"))
        hits = np.array([len(scores) - np.searchsorted(scores, cuts) for scores in tried])
        ratios = _least_ratio(hits, tried.shape[1], delta, _CHOOSING_ALPHA)
        if ratios.max() > best[0]:
            held_out = score(bounding[[first, second]]) >= cuts[ratios.argmax()]
            best = (ratios.max(), first, second, held_out.sum(axis=1))
    _, first, second, hits = best
    trials = bounding.shape[1]
    lower = math.log(max(float(_least_ratio(hits, trials, delta, _ALPHA)), 1))
    shares = (float(hits[0] / trials), float(hits[1] / trials))
    pair = (values[first], values[second])
    return RandomiserCheck(float(epsilon), float(delta), lower, pair, shares)


def _check(randomise: object, values: list[Any], epsilon: float, delta: float, draws: int) -> None:
    """Raise every problem with the arguments of `verify` at once."""
    problems = Problems()
    if not callable(randomise):
        problems.add(f"randomise is a {type(randomise).__name__}. Give a function of one value.")
    if len(values) < 2:
        problems.add("inputs has under two values. Give a list of those that must look alike.")
    if not is_finite_number(epsilon) or epsilon < 0:
        problems.add(f"epsilon is {epsilon!r}. Give a finite number from 0.")
    if not is_finite_number(delta) or not 0 <= delta < 1:
        problems.add(f"delta is {delta!r}. Give a number from 0, below 1.")
    if not isinstance(draws, Integral) or draws < 4:
        problems.add(f"draws is {draws!r}. Give a whole number from 4, such as 100_000.")
    problems.raise_if_any()


def _least_ratio(hits: Array, trials: int, delta: float, alpha: float) -> Floats:
    """The lower confidence limit of (P - δ) / P', from the two inputs' `hits`."""
    likely = lower_limit(hits[0], trials, alpha / 2)
    return (likely - delta) / upper_limit(hits[1], trials, alpha / 2)


def _as_frame(outputs: Iterable[Any]) -> pd.DataFrame:
    """Lay outputs of any kind out as a table, with a row for each and a column per element."""
    rows = [output.flatten() if _is_numeric(output) else _elements(output) for output in outputs]
    if all(type(row) is np.ndarray and len(row) == len(rows[0]) for row in rows):
        return pd.DataFrame(np.array(rows))
    lists = (row if isinstance(row, list) else row.tolist() for row in rows)
    return pd.DataFrame(dict(enumerate(map(list, zip_longest(*lists)))), range(len(rows)))


def _is_numeric(output: Any) -> bool:
    return type(output) is np.ndarray and output.dtype.kind in "biuf"


def _elements(output: Any) -> list[Any]:
    """Flatten an output into a new list, since a randomiser may fill the same array each time."""
    if type(output) in _PLAIN:
        return [output]
    if hasattr(output, "tolist"):
        output = output.tolist()
    elif isinstance(output, Mapping | Set):
        output = sorted(output.items() if isinstance(output, Mapping) else output, key=repr)
    if isinstance(output, list | tuple | bytearray):
        if _PLAIN.issuperset(map(type, output)):
            return list(output)
        return [element for item in output for element in _elements(item)]
    by_identity = isinstance(output, Hashable) and hash(output) == object.__hash__(output)
    if by_identity or not isinstance(output, Hashable):
        problem = f"randomise returned a {type(output).__name__}, whose values cannot be compared."
        raise InputError(f"{problem} Return a category, a number or a vector.")
    return [output]


def _numbers_in(column: pd.Series) -> Floats:
    """A column's values as floats, with NaN for those that are not numbers."""
    if column.dtype.kind in "biuf":
        return column.to_numpy(dtype=float)
    codes, distinct = pd.factorize(column, use_na_sentinel=False)
    return np.array([float(v) if isinstance(v, Real) else np.nan for v in distinct])[codes]


def _coded(column: pd.Series, fitting: Ints) -> Ints:
    """Turn a column of outputs into small codes that can be counted.

    Each value that is common in the `fitting` rows gets a code. Other numbers are put in bins by
    quantile, and all remaining values share one code.
    """
    codes, distinct = pd.factorize(column, use_na_sentinel=False)
    counts = np.bincount(codes[fitting], minlength=len(distinct))
    common = np.argsort(-counts, kind="stable")[:_MOST_CATEGORIES]
    common = common[counts[common] >= _LEAST_REPEATS]
    places = np.full(len(distinct), len(common))
    places[common] = np.arange(len(common))
    numbers, bins = _numbers_in(column), places[codes]
    rare = (bins == len(common)) & ~np.isnan(numbers)
    if (seen := numbers[fitting][rare[fitting]]).size:
        edges = np.unique(np.quantile(seen, _QUANTILES, method="lower"))
        bins[rare] += 1 + np.searchsorted(edges, numbers[rare])
    return bins.astype(np.int16)


Score = Callable[[Ints], Array]


def _scores(outputs: pd.DataFrame, fitting: Ints) -> Iterator[tuple[int, int, Score]]:
    """Yield pairs of inputs, each with a score of rows that is high where the first is likelier."""
    columns = [_coded(outputs[name], fitting.ravel()) for name in outputs]
    # Score a vector by its elements as if they were independent, and also as a whole.
    if columns:
        yield from _likelihood_ratios(columns, fitting)
    if len(columns) > 1:
        whole, _ = pd.factorize(np.array([r.tobytes() for r in np.column_stack(columns)], object))
        codes = _coded(pd.Series(whole).astype(str), fitting.ravel())
        yield from _likelihood_ratios([codes], fitting)
    if len(columns) == 1:  # A number's size needs no fitting, which counts in the far tails.
        numbers = np.nan_to_num(_numbers_in(outputs[0]))
        order = np.argsort(np.median(numbers[fitting], axis=1))
        low, high = int(order[0]), int(order[-1])
        yield high, low, lambda rows: numbers[rows]
        yield low, high, lambda rows: -numbers[rows]


def _likelihood_ratios(columns: list[Ints], fitting: Ints) -> Iterator[tuple[int, int, Score]]:
    """Yield smoothed naive Bayes log likelihood ratios for the most distinguishable pairs."""
    inputs, fitted = np.arange(len(fitting)).repeat(fitting.shape[1]), fitting.ravel()
    counts = (count_table(inputs, c[fitted], (len(fitting), int(c.max()) + 1)) for c in columns)
    logs = [np.log(by_input + _SMOOTHING) for by_input in counts]

    def score(first: int, second: int) -> Score:
        ratios = [(codes, logs[i][first] - logs[i][second]) for i, codes in enumerate(columns)]
        return lambda rows: sum((ratio[codes[rows]] for codes, ratio in ratios), np.zeros(()))

    table = np.zeros((len(fitting), len(fitting)))  # How well each pair could be told apart.
    for by_input in logs:
        table += reduce(np.maximum, (np.subtract.outer(code, code) for code in by_input.T))
    pairs = sorted(permutations(range(len(fitting)), 2), key=lambda pair: -table[pair])
    for first, second in pairs[:_MOST_PAIRS]:
        yield first, second, score(first, second)
