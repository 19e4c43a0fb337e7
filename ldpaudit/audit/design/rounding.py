"""A plan is published, so its cuts and responses are round numbers that many people share."""

import math

import numpy as np

from ldpaudit.arrays import Array, Floats, Ints
from ldpaudit.data.sizes import FEW_PEOPLE
from ldpaudit.mechanisms import Numeric

_FEWEST_STEPS = 20
_COARSER_STEPS = [digit * 10**power for power in range(7) for digit in (1, 2, 5)]


def decimals_for(values: Floats, domain: Numeric) -> int:
    """Those that leave 20 to 200 steps over the middle of the values. Whole numbers stay whole."""
    present = np.clip(values[~np.isnan(values)], domain.low, domain.high)
    spread = float(np.ptp(np.quantile(present, [0.1, 0.9]))) if present.size else 0.0
    decimals = -math.floor(math.log10((spread or domain.span / 10) / _FEWEST_STEPS))
    is_whole = domain.integer or (present.size and not (present % 1).any())
    return min(decimals, 0) if is_whole else decimals


def rounded(values: Floats, decimals: int, domain: Numeric) -> Floats:
    return (
        np.clip(
            np.round(np.clip(values, domain.low, domain.high), decimals), domain.low, domain.high
        )
        + 0.0
    )


def is_common(values: Array, persons: Ints | None) -> Array:
    """By row, whether at least ten people hold its value. A value may be a row of a table."""
    codes = np.unique(values, axis=0, return_inverse=True)[1].ravel()
    held = codes if persons is None else np.unique([codes, persons], axis=1)[0]
    return np.bincount(held)[codes] >= FEW_PEOPLE


def common_numbers(values: Floats, persons: Ints | None, domain: Numeric) -> Floats:
    """The round numbers that at least ten people's values round to, in order. Where values are
    sparse, as in a long tail, only coarser steps gather that many."""
    decimals, present = decimals_for(values, domain), ~np.isnan(values)
    values = np.clip(values[present], domain.low, domain.high)
    persons = None if persons is None else persons[present]
    found = []
    for step in np.multiply(_COARSER_STEPS, 10.0**-decimals):
        nearest = np.round(values / step) * step
        found.append(nearest[is_common(nearest, persons)])
    return np.unique(rounded(np.concatenate(found), decimals, domain))
