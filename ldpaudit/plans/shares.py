"""What the responses to a fixed plan say about how many people are in each of its cells.

If the cells have the shares π, the responses have the chances p = Wᵀπ, where W holds a part's
chances by cell and response. A cell's share is therefore known if it is a linear function of p, as
it is for randomized response. A designed plan often has more cells than responses, and then only
bounds are known. Both cases get their limits from one linear program: the least and the greatest
share among all π whose p lies in a confidence box around the counts.
"""

import math
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from ldpaudit.numerics import Array, Bools, Floats, lower_limit, upper_limit
from ldpaudit.plans.columns import Column
from ldpaudit.plans.parts import Part, Values, leaves

ALPHA = 0.02
"""Well under the 5% that is promised, since at large counts the limits have no other slack."""
_ROUNDING = 1e-7
"""Whole weights round the chances, so smaller differences between cells are no information."""


def value_words(value: Any) -> str:
    """Write a value of a private column for a reader."""
    if value is None:
        return "missing"
    return f"{value:.12g}" if isinstance(value, float) else str(value)


def condition_words(name: str, values: Values, column: Column) -> str:
    """Describe a set of one column's values, as in "age over 30 and up to 50"."""
    if not values.any_present:
        return f"{name} missing"
    if column.categories is None:
        ends = ("over", values.above), ("up to", values.at_most)
        words = " and ".join(f"{word} {end:.12g}" for word, end in ends if math.isfinite(end))
    else:
        inside = [c for code, c in enumerate(column.categories) if code in (values.codes or ())]
        is_negated = 2 * len(inside) > len(column.categories)
        listed = [c for c in column.categories if c not in inside] if is_negated else inside
        words = " or ".join(map(value_words, listed))
        words = f"other than {words}" if words and is_negated else words
    return f"{name} {words or 'present'}{' (or missing)' if values.missing else ''}"


class CellShares:
    """Estimates the share of people in each set of a part's cells that have the same weights."""

    def __init__(self, part: Part, columns: Mapping[str, Column]) -> None:
        cases: dict[tuple[int, ...], list[str]] = {weights: [] for weights in part.weights}
        for cell, path in leaves(part.cells, columns):
            conditions = (condition_words(name, path[name], columns[name]) for name in path)
            cases[part.weights[cell]].append(", ".join(conditions) or "everyone")
        self.words = ["; or ".join(each) for each in cases.values()]
        self._chances = np.array(list(cases)) / sum(part.weights[0])
        self._estimator = np.linalg.pinv(self._chances.T, _ROUNDING)
        self.is_identified = self.identifies(np.eye(len(cases)))
        """By set of cells, whether enough responses would fix its share."""

    def identifies(self, sums: Array) -> Bools:
        """Whether enough responses fix each sum of shares. A row of `sums` marks its terms."""
        return np.abs(sums @ self._estimator @ self._chances.T - sums).max(axis=1) < 1e-6

    def estimate(self, counts: Floats, alpha: float) -> tuple[Floats, Floats, Floats]:
        """Give the shares and their limits, which all hold except with the chance `alpha`.

        `counts` has the number of people who sent each response. A share is NaN where it is not
        identified, or where its standard error is more than the whole population.
        """
        people, tail = counts.sum(), alpha / 2 / len(counts)
        shares = self._estimator @ counts / people
        variances = (self._estimator**2 @ counts / people - shares**2) / people
        shares[~self.is_identified | (variances > 1)] = np.nan
        least, most = lower_limit(counts, people, tail), upper_limit(counts, people, tail)
        low, high = self._chances.min(axis=0), self._chances.max(axis=0)
        is_likelier = self._chances > low + _ROUNDING * (high - low)
        if (is_likelier.sum(axis=0) == 1).all() and (is_likelier.sum(axis=1) == 1).all():
            # Randomized response: each share follows from one response. It stays the unbiased
            # estimate, which noise can take below 0.
            ends = ((np.array([least, most]) - low) / (high - low)).clip(0, 1)
            lower, upper = ends[:, is_likelier.argmax(axis=1)]
            return shares, np.fmin(lower, shares), np.fmax(upper, shares)
        lower, upper = self._extremes(least, most)
        return shares.clip(lower, upper), lower, upper

    def _extremes(self, least: Floats, most: Floats) -> tuple[Floats, Floats]:
        """Find each share's range among the populations whose responses have such chances."""
        from scipy.optimize import LinearConstraint, milp  # It is slow to import.

        cells = len(self._chances)
        scale = self._chances.max(axis=0)  # The solver's tolerance is absolute.
        matrix = np.vstack([(self._chances / scale).T, np.ones(cells)])
        fitting = LinearConstraint(matrix, [*(least / scale), 1], [*(most / scale), 1])
        lower, upper, smallest = np.zeros(cells), np.ones(cells), np.ones(cells)
        for sign, limits in ((-1, upper), (1, lower)):
            for cell in range(cells):
                if sign > 0 and smallest[cell] <= 0:  # An earlier solution had nobody in it.
                    continue
                solution = milp(sign * (np.arange(cells) == cell), constraints=fitting)
                if solution.x is None:
                    warnings.warn(
                        "No population is likely to send these responses, so the limits are 0 and "
                        "1. Unless that is chance, the client does not follow the plan.",
                        stacklevel=5,
                    )
                    return np.zeros(cells), np.ones(cells)
                limits[cell], smallest = solution.x[cell], np.minimum(smallest, solution.x)
        return lower.clip(0, 1), upper.clip(0, 1)
