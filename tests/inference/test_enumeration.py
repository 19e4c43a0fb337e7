import itertools
import math

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from ldpaudit import Auditor, Categorical, Inference, Numeric

pytestmark = pytest.mark.quick

COLOURS = ["red", "green", "blue"]


def model(frame):
    score = frame["n"].fillna(2) + 2 * (frame["colour"] == "red") + frame["other"]
    return np.digitize(score, [3.5, 6.5])


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "n": rng.integers(0, 6, 40).astype(float),
            "colour": rng.choice(COLOURS, 40),
            "other": rng.integers(0, 3, 40),
        }
    )
    frame.loc[[1, 2], "n"] = np.nan
    frame.loc[[2, 3], "colour"] = None
    frame.loc[4, "n"] = 9
    return frame.assign(y=rng.integers(0, 3, 40))


def class_probabilities(row, epsilon):
    """Rounded Laplace noise on n and randomized response on colour, written out in full."""
    edges = np.r_[-np.inf, np.arange(5) + 0.5, np.inf]
    n, colour = 2 if np.isnan(row.n) else row.n, COLOURS[1] if pd.isna(row.colour) else row.colour
    numbers = list(enumerate(np.diff(stats.laplace.cdf(edges, min(n, 5), 5 / epsilon))))
    weights = np.array([math.exp(epsilon) if c == colour else 1 for c in COLOURS])
    colours = list(zip(COLOURS, weights / weights.sum(), strict=True))
    cells = [(n, c, p * q) for (n, p), (c, q) in itertools.product(numbers, colours)]
    frame = pd.DataFrame(cells, columns=["n", "colour", "p"]).assign(other=row.other)
    return np.bincount(model(frame), frame.p, 3)


def test_mixed_columns_with_gaps_equal_the_sum_over_all_outputs(table):
    private = {
        "n": Numeric(0, 5, integer=True, fill=2),
        "colour": Categorical(COLOURS, fill=COLOURS[1]),
    }
    auditor = Auditor(model, table, label="y", private=private)
    q = np.array([class_probabilities(row, 1.5) for row in table.itertuples()])
    utility = q[np.arange(40), model(table)]

    found = auditor.utility("laplace", 1.5)
    assert set(found.basis) == {"exact"}
    np.testing.assert_allclose(found.value, utility, atol=1e-12)

    candidate = auditor.run(Inference(mechanisms=["laplace"], epsilons=[1.5])).inference[0]
    assert candidate.method == "enumeration"
    assert candidate.epsilon_total == 3
    assert candidate.utility.average.value == pytest.approx(utility.mean())
    assert candidate.utility.worst.value == pytest.approx(utility.min())
    assert candidate.accuracy.private.value == pytest.approx(q[np.arange(40), table.y].mean())


def test_too_many_outputs_are_sampled_and_the_result_says_why():
    table = pd.DataFrame(np.random.default_rng(0).random((10, 3)), columns=list("abc"))
    auditor = Auditor(
        lambda frame: (frame.a > 0.5).astype(int),
        table.assign(y=[0, 1] * 5),
        label="y",
        private={name: Numeric(0, 1) for name in "abc"},
    )
    candidate = auditor.run(Inference(mechanisms=["rr"], epsilons=[1], regions=False)).inference[0]
    assert candidate.utility.average.basis == "sampled"
    assert "1,000,000 outputs" in candidate.method_note


def test_grid_points_reach_the_model_as_round_numbers():
    seen = set()

    def record(frame):
        seen.update(frame.age)
        return (frame.age >= 30).astype(int)

    table = pd.DataFrame({"age": [20, 40], "y": [0, 1]})
    auditor = Auditor(record, table, label="y", private={"age": Numeric(17, 90, levels=74)})
    seen.clear()  # The input checks try values of their own.
    auditor.utility("rr", 1)
    assert seen == set(range(17, 91))
