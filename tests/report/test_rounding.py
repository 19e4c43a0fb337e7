from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ldpaudit.report.rounding import (
    estimate_parts,
    format_estimate,
    format_limit,
    format_lower_bound,
)
from ldpaudit.schema.estimate import Estimate

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("estimate", "text"),
    [
        (None, "undefined"),
        (Estimate.exact(0.9124), "0.912 (exact)"),
        (Estimate.exact(1), "1.000 (exact)"),
        (Estimate.exact(0.99996), "0.99996 (exact)"),
        (Estimate.exact(1 - 1e-12), "0.999999 (exact)"),
        (Estimate.exact(0.20004), "0.20004 (exact)"),
        (Estimate.exact(-1e-17), "0.000 (exact)"),
        (Estimate.approximate(0.4512), "0.451 (approximate)"),
        (Estimate.between(0.512, 0.4999, 0.5201), "0.512 (0.499 to 0.521)"),
        (Estimate.between(0.31, 0.3, 0.7, "bounded"), "0.310 (0.300 to 0.700, bounded)"),
    ],
)
def test_an_estimate_says_how_sure_it_is(estimate, text):
    assert format_estimate(estimate) == text


def test_a_signed_interval_rounds_outward_on_both_sides_of_zero():
    change = Estimate.between(0.012, -0.0101, 0.0301)
    assert estimate_parts(change, signed=True) == ("+0.012", "-0.011 to +0.031")


def test_a_failing_interval_does_not_seem_to_touch_its_limit():
    estimate = Estimate.between(0.14, 0.12304, 0.15)
    assert format_estimate(estimate, limit=0.123) == "0.140 (0.12304 to 0.150)"


def test_a_lower_bound_is_never_rounded_up():
    assert format_lower_bound(0.4519) == "0.451"


@settings(max_examples=300, deadline=None)
@given(
    limit=st.sampled_from([0.0, 0.123, 0.2, 1 / 3, 2 / 3, 0.8, 1.0]),
    offsets=st.lists(st.floats(-1, 1), min_size=3, max_size=3),
    power=st.integers(0, 17),
)
def test_every_number_stays_on_its_own_side_of_the_limit(limit, offsets, power):
    lower, value, upper = sorted(limit + offset / 10**power for offset in offsets)
    shown, interval = estimate_parts(Estimate.between(value, lower, upper), limit=limit)
    printed = [Decimal(text) for text in (shown, *interval.split(" to "))]
    assert printed[1] <= printed[0] <= printed[2]
    for number, text in zip((value, lower, upper), printed, strict=True):
        assert text.compare(Decimal(format_limit(limit))) == (number > limit) - (number < limit)
        assert abs(float(text) - number) < 0.00101
