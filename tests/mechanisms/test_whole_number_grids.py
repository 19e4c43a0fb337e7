"""A grid on a column of whole numbers has one point for each."""

import math

import numpy as np
import pandas as pd
import pytest
from sklearn.tree import DecisionTreeClassifier

import ldpaudit
from ldpaudit import Numeric

TABLE = pd.DataFrame({"x": np.arange(420) % 21}).assign(y=lambda table: table.x % 2)
MODEL = DecisionTreeClassifier().fit(TABLE[["x"]], TABLE.y)
WHOLE = Numeric(0, 20, integer=True)
KEPT = math.exp(3) / (math.exp(3) + 20)


def auditor(domain, **more):
    return ldpaudit.Auditor(MODEL, TABLE, label="y", private={"x": domain}, **more)


@pytest.mark.parametrize("domain", [WHOLE, None])
def test_utility_is_that_of_a_point_for_each_value(domain):
    values = np.arange(21)
    same_class = values % 2 == values[:, None] % 2
    distances = np.abs(values - values[:, None])
    for name, weights in (
        ("rr", np.exp(3 * (distances == 0))),
        ("exponential", np.exp(-3 * distances / 20)),
    ):
        expected = (weights * same_class).sum(axis=1) / weights.sum(axis=1)
        assert auditor(domain).utility(name, 3).value[:21].tolist() == pytest.approx(expected)


def test_the_plan_and_the_randomiser_keep_a_value_as_often_as_the_audit_says():
    chances = auditor(WHOLE).plan("rr", 3).parts[0].chances
    assert np.diag(chances).tolist() == pytest.approx([KEPT] * 21, abs=1e-5)
    rows = pd.concat([TABLE[["x"]]] * 20, ignore_index=True)
    randomiser = ldpaudit.Randomiser({"x": WHOLE}, mechanism="rr", epsilon=3, random_state=0)
    assert (randomiser.fit_transform(rows).x == rows.x).mean() == pytest.approx(KEPT, abs=0.02)


@pytest.mark.parametrize(
    ("domain", "levels"),
    [
        (WHOLE, [21, 21]),
        (Numeric(0, 4, integer=True), [5, 5]),
        (Numeric(0, 62, integer=True), [63, 10]),
        (Numeric(0, 100, integer=True), [100, 10]),
        (Numeric(0, 20, integer=True, levels=7), [7, 7]),
        (Numeric(0, 20), [100, 10]),
    ],
)
def test_levels_in_inference_and_in_training(domain, levels):
    result = auditor(domain, train=TABLE).run(
        ldpaudit.Inference(mechanisms="rr", epsilons=3, regions=False),
        ldpaudit.Training(settings="features", epsilons=3, runs=2),
        jobs=1,
    )
    found = (result.inference[0], result.training[0])
    assert [candidate.rules[0]["levels"] for candidate in found] == levels
