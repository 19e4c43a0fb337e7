import math
import random

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import ldpaudit


def unary(rng, size=4, clears=True):
    """Optimised unary encoding at ε = 1, into an array that it uses again."""
    bits = np.zeros(size, dtype=int)

    def encode(value):
        bits[:] = rng.random(size) < 1 / (math.e + 1)
        bits[value] = rng.random() < 0.5 or (bits[value] and not clears)
        return bits

    return encode


@pytest.mark.parametrize("size", [4, 30])
def test_a_unary_encoder_that_never_clears_the_true_bit_is_flagged(size):
    rng = np.random.default_rng(0)
    right, wrong = (
        ldpaudit.verify(unary(rng, size, clears), inputs=[0, 1, 2], epsilon=1, draws=10_000)
        for clears in (True, False)
    )
    assert (right.violated, wrong.violated) == (False, True)
    assert 0.7 < right.epsilon_lower < 1 < 1.2 < wrong.epsilon_lower < math.log(2 + math.e)
    assert "never prove privacy" in str(right)


def laplace(rng):
    return rng.expovariate(1) - rng.expovariate(1)


@pytest.mark.parametrize(
    ("randomise", "true"),
    [
        (lambda r, v: r.choices(["no", None, "?"], [9 - 8 * v, 1 + 8 * v, 1])[0], math.log(9)),
        (lambda r, v: v + laplace(r), 1),
        (lambda r, v: 2 * v + laplace(r), 2),
        (lambda r, v: (v + laplace(r), [laplace(r) - v], "tag"), 2),
        (lambda r, v: {v ^ (r.random() < 0.2), 5, 6} - {0}, math.log(4)),
        # Each element alone says nothing.
        (lambda r, v: (mask := r.randrange(2), mask ^ v ^ (r.random() < 0.2)), math.log(4)),
        (lambda r, v: r.random(), 0),
        (lambda r, v: [], 0),
    ],
)
def test_the_limit_is_near_the_true_epsilon_and_under_it(randomise, true):
    rng = random.Random(0)
    check = ldpaudit.verify(lambda v: randomise(rng, v), [0, 1], epsilon=true, draws=10_000)
    assert 0.75 * true <= check.epsilon_lower <= true


def test_delta_allows_a_rare_leak():
    rng = random.Random(0)

    def leaky(value):
        return value if rng.random() < 0.02 else value + laplace(rng)

    assert ldpaudit.verify(leaky, [0, 1], epsilon=1, draws=10_000).epsilon_lower > 2
    assert not ldpaudit.verify(leaky, [0, 1], epsilon=1, delta=0.02, draws=10_000).violated


def test_no_noise_gives_the_most_that_the_draws_can_show():
    limit = 0.005 ** (1 / 500)
    check = ldpaudit.verify(str, range(9), epsilon=1, draws=1000)
    assert check.epsilon_lower == pytest.approx(math.log(limit / (1 - limit)))


def test_honest_randomisers_are_seldom_flagged():
    rng = random.Random(0)
    checks = [ldpaudit.verify(lambda _: rng.randrange(9), [0, 1], 0, draws=200) for _ in range(100)]
    assert sum(check.violated for check in checks) <= 1


def test_bad_arguments_are_listed():
    with pytest.raises(ldpaudit.InputError, match="5 problems"):
        ldpaudit.verify(None, [0], epsilon=math.nan, delta=1, draws=0.5)
    with pytest.raises(ldpaudit.InputError, match="cannot be compared"):
        ldpaudit.verify(lambda _: object(), [0, 1], epsilon=1)


@pytest.mark.parametrize("table", [pd.DataFrame, pl.DataFrame, pa.table])
def test_the_inputs_of_a_table_are_its_rows(table):
    rows = table({"age": [20, 80], "zone": [1, 1]})
    check = ldpaudit.verify(lambda record: record["age"], rows, epsilon=1, draws=200)
    assert check.violated
    assert sorted(record["age"] for record in check.inputs) == [20, 80]
