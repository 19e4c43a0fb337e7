import datetime
import json
import math
from decimal import Decimal
from importlib.resources import files

import jsonschema
import numpy as np
import pandas as pd
import pytest
from scipy.stats import chisquare
from sklearn.naive_bayes import GaussianNB

import ldpaudit
from ldpaudit.plans.columns import Column
from ldpaudit.plans.parts import leaves, whole_weights
from tests.plans.random_plans import odd_records, plan_with, random_plan, reached, spent

PLANS = [random_plan(seed) for seed in range(40)]
SCHEMA = json.loads(files("ldpaudit").joinpath("schemas/plan.schema.json").read_text("utf-8"))


def holds(values, value):
    if values.codes is not None:
        return values.missing if value < 0 else value in values.codes
    if math.isnan(value):
        return values.missing
    return (values.above < value or values.above == -math.inf) and value <= values.at_most


def test_every_record_falls_in_exactly_one_leaf():
    for plan in PLANS:
        records = odd_records(plan)
        read = {n: c.read([record.get(n) for record in records]) for n, c in plan.columns.items()}
        for part, found in zip(plan.parts, plan.cells(records).T, strict=True):
            cells, meets = reached(plan, part, records)
            assert cells[meets.argmax(axis=1)].tolist() == found.tolist()
            boxes = [box for _, box in leaves(part.cells, plan.columns)]
            for row, expected in enumerate(meets):
                inside = [all(holds(v, read[n][row]) for n, v in box.items()) for box in boxes]
                assert sum(inside) == 1
                assert inside == expected.tolist()


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (
            Column(range=(0, 9)),
            [
                (" 1e1\n", 10),
                ("TRUE", 1),
                (np.True_, 1),
                (Decimal("2.5"), 2.5),
                (10**400, math.inf),
            ],
        ),
        (Column(range=(0, 9)), [(v, math.nan) for v in ("", "\xa0", "NaN", pd.NA, None)]),
        (
            Column(categories=("01", "1", " a", "a", "NA", "2024-01-31", "(0, 1]")),
            [("1", 1), ("01 ", 0), (" 1", 1), ("a", 3), (" a", 2), ("NA", 4), ("na", 4), (" ", -1)],
        ),
        (
            Column(categories=("2024-01-31", "(0, 1]")),
            [
                (datetime.date(2024, 1, 31), 0),
                (pd.Timestamp("2024-01-31"), 0),
                (pd.Interval(0, 1), 1),
                (pd.NaT, -1),
            ],
        ),
    ],
)
def test_values_are_read_as_the_manual_says(column, expected):
    values, read = zip(*expected, strict=True)
    np.testing.assert_array_equal(column.read(list(values)), read)


def test_a_plan_states_what_it_spends():
    for plan in PLANS:
        assert 0 <= plan.epsilon_total - spent(plan) + 1e-12 < 1e-6


def test_whole_weights_never_spend_more_and_stay_near():
    rng = np.random.default_rng(0)
    for epsilon in [0, 1e-6, 0.01, 0.5, 1, 2, 3.5, 8, 16, 22, 40] * 10:
        shape = rng.integers(1, 20, 2)
        chances = np.exp(epsilon / 2 * rng.random(shape)) * rng.dirichlet(np.ones(shape[1]))
        if rng.random() < 0.5:  # Randomized response, which spends all of it.
            chances = np.exp(epsilon * np.eye(shape[0]))
        chances /= chances.sum(axis=1, keepdims=True)
        weights = whole_weights(chances, epsilon)
        (total,) = set(weights.sum(axis=1))
        assert weights.min() >= 1
        assert total <= 2**32
        assert np.log(weights.max(axis=0) / weights.min(axis=0)).max() <= epsilon + 1e-12
        np.testing.assert_allclose(weights / total, chances, atol=1e-5)


@pytest.fixture(scope="module")
def auditor():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"x": rng.random(200), "n": rng.integers(9, size=200)})
    rows = rows.assign(c=rng.integers(3, size=200), y=rows.x > 0.5)
    private = {
        "x": ldpaudit.Numeric(0, 1, levels=12),
        "n": ldpaudit.Numeric(0, 8, integer=True),
        "c": ldpaudit.Categorical([0, 1, 2]),
    }
    model = GaussianNB().fit(rows[list(private)], rows.y)
    return ldpaudit.Auditor(model, rows, label="y", private=private)


@pytest.mark.parametrize("epsilon", [0.1, 2, 30])
@pytest.mark.parametrize(
    "mechanism", ["laplace", "gaussian", "piecewise", "square_wave", "rr", "exponential"]
)
def test_a_standard_plan_spends_no_more_than_it_states(auditor, mechanism, epsilon):
    plan = auditor.plan(mechanism, epsilon)
    assert spent(plan) <= plan.epsilon_total + 1e-12
    if mechanism != "gaussian":  # Its δ becomes ε.
        assert plan.epsilon_total <= 3 * epsilon + 1e-12


def test_plans_fit_the_published_schema_and_open_as_saved(auditor, tmp_path):
    validator = jsonschema.Draft202012Validator(SCHEMA)
    for plan in [*PLANS[:20], auditor.plan("laplace", 1)]:
        validator.validate(json.loads(plan.save(tmp_path).read_text()))
        assert ldpaudit.load_plan(tmp_path).to_json() == plan.to_json()
    assert not validator.is_valid(PLANS[0].to_dict() | {"code": "print()"})
    assert not validator.is_valid(plan_with({"a": {"range": [0, 1]}}, (["a"], {"cell": 0}, [[0]])))


@pytest.mark.parametrize("seed", [0, None])
def test_responses_have_the_weights_chances(seed):
    # With a sum of 3 × 2^30, a plain remainder would give the first third half of the draws.
    weights = [[2**30, 2**30, 2**30], [2**29, 2**29, 2**31]]
    cut = {"column": "a", "at_most": 0.5, "missing": "no", "yes": {"cell": 0}, "no": {"cell": 1}}
    plan = ldpaudit.Plan.model_validate(plan_with({"a": {"range": [0, 1]}}, (["a"], cut, weights)))
    responses = plan.respond(pd.DataFrame({"a": [0, 1] * 30_000}), seed).reshape(-1, 2)
    for sent, row in zip(responses.T, weights, strict=True):
        assert chisquare(np.bincount(sent), np.divide(row, sum(row)) * 30_000).pvalue > 1e-9


def test_randomise_is_respond_and_then_decode():
    for plan in PLANS:
        frame = pd.DataFrame(odd_records(plan, 30), dtype=object).assign(other=range(30))[::-1]
        before, responses = frame.copy(), plan.respond(frame, seed=1)
        decoded, noisy = plan.decode(responses), plan.randomise(frame, seed=1)
        pd.testing.assert_frame_equal(frame, before)
        pd.testing.assert_series_equal(noisy.other, frame.other)
        for part, numbers in zip(plan.parts, responses.T, strict=True):
            for name in part.columns:
                read = plan.columns[name].read
                expected = read([part.responses[number][name] for number in numbers])
                np.testing.assert_array_equal(read(decoded[name]), expected)
                np.testing.assert_array_equal(read(noisy[name]), expected)


@pytest.mark.parametrize("wrong", [-1, 99, 0.5, math.nan, "x"])
def test_decode_refuses_what_is_no_response(wrong):
    with pytest.raises(ldpaudit.InputError, match="not responses"):
        PLANS[0].decode([[wrong] * len(PLANS[0].parts)])
