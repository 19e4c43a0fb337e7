import numpy as np
import pandas as pd
import pytest

from ldpaudit.data.rows import infer_domain, outward_range

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("values", "ends"),
    [
        ([23_456, 50_000, 187_654], (20_000, 190_000)),
        ([20_000, 51_234, 190_000], (10_000, 200_000)),  # Round, and still one person's.
        ([1_234, 50_000, 187_654], (1_000, 190_000)),  # Still positive.
        ([1_000, 50_000, 187_654], (900, 190_000)),
        ([-187_654, -50_000, -1_234], (-190_000, -1_000)),
        ([-0.31, 0, 0.42], (-0.4, 0.5)),
        ([0, 3, 97.5, np.nan, np.inf], (0, 100)),
        ([0.1, 0.2, 0.3] * 10, (0.1, 0.3)),
        ([1, 2, 3, 4, 5] * 10, (1, 5)),
        ([0, 17, 255] * 10, (0, 255)),
    ],
)
def test_an_inferred_range_is_rounded_outward(values, ends):
    domain = infer_domain("x", pd.Series(values))
    assert (domain.low, domain.high) == ends


def test_it_holds_every_value_with_little_to_spare_at_any_scale():
    rng = np.random.default_rng(0)
    for _ in range(300):
        values = (rng.normal(size=9) + rng.choice([0, 3, -1e4])) * 10.0 ** rng.integers(-12, 13)
        domain = outward_range(values)
        assert domain.low < values.min() < values.max() < domain.high
        assert domain.span <= 1.4 * np.ptp(values)
