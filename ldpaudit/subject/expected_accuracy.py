"""The user's own figure for the test rows, as a check that all was read rightly."""

from collections.abc import Iterable
from decimal import Decimal

from ldpaudit.errors import InputError
from ldpaudit.subject.core import Subject


def check_accuracy(expected: float, parts: Iterable[Subject]) -> None:
    """The clean accuracy must round to `expected` at its own number of decimals, from 2 to 6."""
    right = total = 0.0
    for part in map(Subject.as_reported, parts):
        right += part.weights[part.clean == part.test.labels].sum()
        total += part.weights.sum()
    decimals = min(max(2, -int(Decimal(repr(expected)).as_tuple().exponent)), 6)
    if abs(right / total - expected) > 0.5 * 10**-decimals + 1e-12:
        raise InputError(
            f"expected_accuracy is {expected!r}, but the model's accuracy on the test rows is "
            f"{right / total:.{decimals + 1}f}. Check that these are the rows, the labels and the "
            "model that you measured. If so, the model gets other values here than it was trained "
            "on, or another version of its library reads it: give the very DataFrame or a Parquet "
            "file of it, and install the versions that the model was saved with."
        )
