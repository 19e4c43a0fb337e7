"""The transformer: its noise against the mechanisms' formulas, and scikit-learn's conventions."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks

import ldpaudit
from ldpaudit import Categorical, InputError, Numeric, Randomiser

pytestmark = pytest.mark.quick

AGE = {"age": Numeric(0, 100)}
RULED_OUT = {
    "check_methods_subset_invariance": "A row gets other noise in another batch.",
    "check_methods_sample_order_invariance": "A row gets other noise in another place.",
}


@pytest.fixture
def people():
    rng = np.random.default_rng(0)
    sex = rng.choice(["F", "M"], 4000)
    return pd.DataFrame(
        {
            "age": rng.integers(18, 90, 4000).astype("int16"),
            "sex": pd.Categorical(sex),
            "town": rng.choice(["Ayr", "Ely"], 4000),
            "pay": rng.random(4000).astype("float32"),
            "visits": pd.array([None, *rng.integers(0, 9, 3999)], dtype="Int8"),
            "is_F": sex == "F",
            "is_M": sex == "M",
        },
        index=np.arange(4000)[::-1] * 2,
    )


@pytest.mark.filterwarnings("ignore:X .* feature names")
def test_only_the_checks_that_randomness_rules_out_fail():
    randomiser = Randomiser({0: Numeric(-200, 200)}, "piecewise", epsilon=2, random_state=0)
    results = estimator_checks.check_estimator(
        randomiser, expected_failed_checks=RULED_OUT, on_skip=None
    )
    assert {check["check_name"] for check in results if check["status"] == "xfail"} == set(
        RULED_OUT
    )
    # scikit-learn runs these on its own transformers, beside `check_estimator`.
    for check in (
        estimator_checks.check_dataframe_column_names_consistency,
        estimator_checks.check_transformer_get_feature_names_out,
        estimator_checks.check_transformer_get_feature_names_out_pandas,
        estimator_checks.check_set_output_transform,
        estimator_checks.check_set_output_transform_pandas,
        estimator_checks.check_set_output_transform_polars,
        estimator_checks.check_global_output_transform_pandas,
    ):
        check("Randomiser", randomiser)


def test_the_noise_is_the_mechanisms(people):
    private = {"age": Numeric(0, 100), "sex": Categorical(["F", "M"])}
    randomiser = Randomiser(private, "laplace", 4, random_state=0, budget="total")
    noisy = randomiser.fit_transform(people.assign(age=50))
    assert randomiser.epsilon_total_ == 4
    assert (noisy.sex == people.sex).mean() == pytest.approx(1 / (1 + np.exp(-2)), abs=0.02)
    assert (noisy.age > 80).mean() == pytest.approx(np.exp(-2 * 0.3) / 2, abs=0.025)


def test_names_index_and_dtypes_stay(people):
    private = {
        "age": Numeric(0, 100, integer=True),
        "pay": Numeric(0, 1),
        "visits": Numeric(0, 8, integer=True),
        "sex": None,
        "town": Categorical(["Ayr", "Ely", "Rye"]),
        "answer": Categorical(["F", "M"], one_hot=["is_F", "is_M"]),
    }
    before = people.copy()
    noisy = Randomiser(private, epsilon=1, random_state=0).fit_transform(people)
    pd.testing.assert_frame_equal(people, before)
    pd.testing.assert_series_equal(noisy.dtypes, people.dtypes)
    assert noisy.index.equals(people.index)
    assert not noisy.isna().any(axis=None)
    assert (noisy.is_F != noisy.is_M).all()
    assert (noisy.is_F == people.is_F).mean() == pytest.approx(np.e / (1 + np.e), abs=0.025)
    assert set(noisy.town) == {"Ayr", "Ely", "Rye"}


@pytest.mark.parametrize(
    ("domain", "dtype"), [(Numeric(0, 100), "float64"), (Numeric(0, 1e5, integer=True), "int64")]
)
def test_a_dtype_that_cannot_hold_the_outputs_is_widened(people, domain, dtype):
    noisy = Randomiser({"age": domain}, epsilon=1).fit_transform(people)
    assert noisy.age.dtype == dtype
    assert noisy.age.between(domain.low, domain.high).all()


def test_fills_and_encodings(people):
    private = {
        "visits": Numeric(0, 8, collect=False, fill=3),
        "answer": Categorical(["F", "M"], one_hot=["is_F", "is_M"]),
    }
    noisy = Randomiser(private, "unary", 1, random_state=0).fit_transform(people)
    assert (noisy.visits == 3).all()
    assert noisy.is_F[people.is_F].mean() == pytest.approx(0.5, abs=0.04)
    assert noisy.is_F[people.is_M].mean() == pytest.approx(1 / (1 + np.e), abs=0.04)


def test_a_seed_repeats_a_table_and_no_other(people):
    same_ages = people.assign(age=50).reset_index(drop=True)
    first, second = same_ages[:2000], same_ages[2000:].reset_index(drop=True)
    randomiser = Randomiser(AGE, "laplace", 4, random_state=7).fit(first)
    noisy = randomiser.transform(first)
    for other in (randomiser, pickle.loads(pickle.dumps(randomiser)), clone(randomiser).fit(first)):
        pd.testing.assert_frame_equal(other.transform(first), noisy)
        assert abs(noisy.age.corr(other.transform(second).age)) < 0.08
    ages = Randomiser(AGE, epsilon=1, random_state=7).fit(same_ages[["age"]])
    assert len({ages.transform(same_ages[["age"]][i : i + 1]).age.item() for i in range(9)}) == 9


@pytest.mark.parametrize("state", [None, np.random.RandomState(0), np.random.default_rng(0)])
def test_without_a_seed_every_call_draws_anew(people, state):
    randomiser = Randomiser(AGE, epsilon=1, random_state=state).fit(people)
    assert (randomiser.transform(people).age != randomiser.transform(people).age).all()


def test_a_batch_spells_a_category_as_the_training_rows_did():
    rows = pd.DataFrame({"code": ["07", "1.0"] * 50})
    randomiser = Randomiser({"code": Categorical([7, 1])}, epsilon=0.1, random_state=0).fit(rows)
    assert set(randomiser.transform(rows[::2]).code) == {"07", "1.0"}


def test_a_plan_and_its_file(people, tmp_path):
    table = people[["age"]].assign(old=people.age > 50)
    model = LogisticRegression().fit(table[["age"]], table.old)
    private = {"age": Numeric(0, 100, integer=True, levels=3)}
    plan = ldpaudit.Auditor(model, table, label="old", private=private).plan("rr", 1)
    rows = people.assign(age=np.int16(50))
    noisy = clone(Randomiser(plan=plan, random_state=0)).fit_transform(rows)
    assert (noisy.age == 50).mean() == pytest.approx(np.e / (2 + np.e), abs=0.025)
    pd.testing.assert_series_equal(noisy.dtypes, people.dtypes)
    from_file = Randomiser(plan=plan.save(tmp_path), random_state=0)
    pd.testing.assert_frame_equal(from_file.fit_transform(rows), noisy)


def test_arrays_polars_and_set_output(people):
    table = people[["age", "town"]].reset_index(drop=True)
    mixed = Randomiser({0: AGE["age"]}, epsilon=1).fit_transform(table.to_numpy())
    assert isinstance(mixed[0, 0], float)
    assert list(mixed[:, 1]) == list(table.town)
    numbers = Randomiser({1: Numeric(0, 9)}, epsilon=1).set_output(transform="pandas")
    assert list(numbers.fit_transform(np.ones((3, 2), int))) == ["x0", "x1"]
    randomiser = Randomiser(AGE, epsilon=1).set_output(transform="polars")
    noisy = randomiser.fit_transform(pl.from_pandas(table))
    assert noisy.schema == {"age": pl.Float64, "town": pl.String}
    assert Randomiser(AGE, epsilon=1).fit(table).transform(table[:0]).shape == (0, 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"private": AGE}, "`epsilon`"),
        ({"epsilon": 1}, "no column is named"),
        ({"private": AGE, "epsilon": -1}, "epsilon"),
        ({"private": AGE, "epsilon": 1, "mechanism": "laplas"}, "Did you mean 'laplace'"),
        ({"private": AGE, "epsilon": 1, "budget": "all"}, "budget"),
        ({"private": ["Age"], "epsilon": 1}, "Did you mean 'age'"),
        ({"private": {"town": Categorical(["Ayr", "Rye"])}, "epsilon": 1}, "holds 'Ely'"),
    ],
)
def test_bad_settings_are_named(people, arguments, message):
    with pytest.raises(InputError, match=message):
        Randomiser(**arguments).fit_transform(people)


def test_an_audit_refuses_to_add_noise_twice(people):
    table = people[["age"]].assign(old=people.age > 50)[:200]
    first = make_pipeline(Randomiser(AGE, epsilon=2), LogisticRegression())
    within = make_pipeline(make_column_transformer((first[0], ["age"])), LogisticRegression())
    for pipeline in (first, within):
        pipeline.fit(table[["age"]], table.old)
    for model in (first, within, FrozenEstimator(first)):
        with pytest.raises(InputError, match="noise twice"):
            ldpaudit.Auditor(model, table, label="old", private=AGE)
    served = ldpaudit.Auditor(first[1:], table, label="old", private=AGE)
    assert set(served.utility("piecewise", 2).basis) == {"exact"}


@pytest.mark.parametrize("names", [["id", "id"], [None, 0], ["age", "age"]], ids=str)
def test_an_index_whose_levels_share_a_name_stays(people, names):
    table = people.set_axis(pd.MultiIndex.from_arrays([people.index, people.town], names=names))
    noisy = Randomiser(AGE, epsilon=1, random_state=0).fit_transform(table)
    pd.testing.assert_frame_equal(noisy.drop(columns="age"), table.drop(columns="age"))
    assert (noisy.age.to_numpy() != table.age.to_numpy()).mean() > 0.9
