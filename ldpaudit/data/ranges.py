"""A range for a column that was declared without one."""

import math
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal, localcontext

import numpy as np

from ldpaudit.arrays import Floats
from ldpaudit.data.sizes import FEW_PEOPLE
from ldpaudit.mechanisms import Numeric
from ldpaudit.mechanisms.domains import FEW_WHOLE_NUMBERS

_BRIGHTEST_PIXEL = 255


def outward_range(values: Floats) -> Numeric:
    """Rounded outward, so that the ends are not two people's own values.

    A column of a few whole numbers gets a grid with one point for each.

    >>> salaries = outward_range(np.array([23_456.0, 51_000.0, 187_654.0]))
    >>> salaries.low, salaries.high
    (20000.0, 190000.0)
    """
    values = values[np.isfinite(values)]
    low, high = (values.min(), values.max()) if values.size else (0.0, 0.0)
    few_low, few_high = ((values == end).sum() < FEW_PEOPLE for end in (low, high))
    # Decimals, as 0.3 / 0.1 is under 3 in floats.
    with localcontext(Context(prec=40)):
        lowest, highest = Decimal(repr(float(low))), Decimal(repr(float(high)))
        step = Decimal(1).scaleb((2 * (highest - lowest)).adjusted() - 1)
        bottom, top = -_above(-lowest, step, few_low), _above(highest, step, few_high)
    if high == _BRIGHTEST_PIXEL and (low == 0 or not few_high):  # A byte's end is nobody's.
        top = highest
    low, high = float(bottom) + 0.0, float(top) + 0.0
    if (values % 1 == 0).all() and 0 < math.ceil(high) - math.floor(low) < FEW_WHOLE_NUMBERS:
        first, last = math.floor(low), math.ceil(high)
        return Numeric(first, last, levels=last - first + 1)
    return Numeric(low, high)


def _above(end: Decimal, step: Decimal, strictly: bool) -> Decimal:
    """The next multiple of the step. It keeps the end's sign, since a model may take logarithms."""
    if end < 0:
        step = min(step, Decimal(1).scaleb(end.adjusted()))
    if not strictly or end == 0:
        return (end / step).to_integral_value(ROUND_CEILING) * step
    return ((end / step).to_integral_value(ROUND_FLOOR) + 1) * step or end + step / 10
