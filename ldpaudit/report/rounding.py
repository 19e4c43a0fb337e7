"""Writes numbers as text, rounded so that none looks better or more certain than it is.

Ordinary rounding can mislead a reader who compares a number with a limit: 0.2004 would print as
0.200 and seem to meet a limit of 0.2. So intervals are rounded outward, and a number gets more
decimal places whenever it would otherwise land on the limit or on the wrong side of it.
"""

from collections.abc import Iterable
from decimal import ROUND_CEILING, ROUND_FLOOR, ROUND_HALF_EVEN, Context, Decimal

from ldpaudit.schema.estimate import Estimate

UNDEFINED = "undefined"

_PLACES = 3
_EXACT_PLACES = 6
_MOST_PLACES = 20
# Limits are nearly always multiples of this, so no figure is rounded onto one.
_ROUND_STEP = Decimal("0.05")
# Wide enough for any float, and independent of the caller's decimal settings.
_CONTEXT = Context(prec=400)


def format_estimate(estimate: Estimate | None, limit: float | None = None) -> str:
    """Write a value with its interval, such as `0.912 (0.897 to 0.925)`.

    Given the `limit` that the value is judged by, every number gets as many places as it takes to
    stay on its side of that limit.
    """
    value, qualifier = estimate_parts(estimate, limit=limit)
    return f"{value} ({qualifier})" if qualifier else value


def estimate_parts(
    estimate: Estimate | None, signed: bool = False, limit: float | None = None
) -> tuple[str, str]:
    """Write the value and, separately, its interval or the word "exact" or "approximate"."""
    if estimate is None:
        return UNDEFINED, ""
    value, basis = _rounded(estimate.value, limit), estimate.basis
    if basis in ("exact", "approximate") or estimate.lower is None or estimate.upper is None:
        return _text(value, signed), basis
    lower = _beside_limit(estimate.lower, _PLACES, ROUND_FLOOR, limit)
    upper = _beside_limit(estimate.upper, _PLACES, ROUND_CEILING, limit)
    # An end with extra places can be tighter than the rounded value.
    value = min(max(value, lower), upper)
    interval = f"{_text(lower, signed)} to {_text(upper, signed)}"
    return _text(value, signed), interval + (", bounded" if basis == "bounded" else "")


def format_number(number: float | None, limit: float | None = None) -> str:
    """Write a number that has no interval, keeping it on its side of the `limit`."""
    return UNDEFINED if number is None else _text(_rounded(number, limit))


def format_lower_bound(number: float) -> str:
    """Write a lower bound, rounded down so that it remains one."""
    return _text(_round(number, _PLACES, ROUND_FLOOR))


def format_limit(limit: float) -> str:
    """Write a limit as it was typed, or a computed one, such as 1/3, to six places."""
    typed = _round(limit, 12, ROUND_HALF_EVEN)
    shown = typed if float(typed) == limit else _round(limit, _EXACT_PLACES, ROUND_HALF_EVEN)
    return _text(shown.normalize(_CONTEXT))


def format_percentage(share: float) -> str:
    """Write a probability as a percentage that never reads as "always" or "never"."""
    if share > 0.999:
        return "over 99.9%"
    return "under 0.1%" if share < 0.001 else f"{100 * share:.1f}%"


def format_percentages(shares: Iterable[float]) -> str:
    """Write the span of some probabilities, such as "5.9% to 22.0%", or a dash for none."""
    ranked = sorted(shares)
    return " to ".join(dict.fromkeys(map(format_percentage, ranked[:1] + ranked[-1:]))) or "–"


def _rounded(number: float, limit: float | None) -> Decimal:
    """Round to three places, or to more if that would give a round number that it is not."""
    for places in range(_PLACES, _EXACT_PLACES + 1):
        shown = _round(number, places, ROUND_HALF_EVEN)
        if _CONTEXT.remainder(shown, _ROUND_STEP) or float(shown) == number:
            return _beside_limit(number, places, ROUND_HALF_EVEN, limit)
    if shown == 1 and number < 1:
        # 1.000 would claim "always", however near the number comes to it.
        return _beside_limit(number, _EXACT_PLACES, ROUND_FLOOR, limit)
    # The remaining difference is smaller than the error of any computation here.
    return _beside_limit(number, _PLACES, ROUND_HALF_EVEN, limit)


def _beside_limit(number: float, places: int, rounding: str, limit: float | None) -> Decimal:
    """Round, adding places until the result compares with the printed limit as the number does."""
    if limit is None:
        return _round(number, places, rounding)
    printed = Decimal(format_limit(limit))
    if number == limit:
        padded = _round(number, places, rounding)
        return padded if padded == printed else printed
    side = 1 if number > limit else -1
    for more in range(places, _MOST_PLACES + 1):
        shown = _round(number, more, rounding)
        if shown.compare(printed) == side:
            return shown
    # The number is nearer to the limit than the limit's own rounding.
    return _CONTEXT.add(printed, Decimal(side).scaleb(-_EXACT_PLACES))


def _round(number: float, places: int, rounding: str) -> Decimal:
    # Through its shortest text, or the float 0.3 would round down to 0.299.
    return Decimal(repr(float(number))).quantize(Decimal(1).scaleb(-places), rounding, _CONTEXT)


def _text(number: Decimal, signed: bool = False) -> str:
    """Write 0 without a sign, even if it was rounded from below."""
    return f"{number:+f}" if signed and number else f"{number or number.copy_abs():f}"
