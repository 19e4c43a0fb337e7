"""The habits in which tree libraries differ from each other."""

import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from sklearn import ensemble
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeClassifier

from ldpaudit import Auditor, Numeric
from tests.inference.brute_force import CANDIDATES, Case
from tests.inference.lattice import half_steps, private, tables, with_rounding


def light(**settings):
    return lightgbm.LGBMClassifier(
        n_estimators=6, learning_rate=0.5, verbose=-1, n_jobs=1, **settings
    )


LIBRARIES = {
    "tree": lambda: DecisionTreeClassifier(max_depth=6, random_state=0),
    "histogram": lambda: ensemble.HistGradientBoostingClassifier(max_iter=6, learning_rate=0.5),
    "lightgbm": light,
    "xgboost": lambda: xgboost.XGBClassifier(n_estimators=6),
}


def check(case, edges=half_steps):
    case.assert_exact("trees", case.by_cells(edges))
    case.assert_regions(edges)


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize(("low", "high"), [(0.0, 4.0), (2.0, 4.0), (0.0, 3.0), (0.0, 2.0)])
def test_a_grid_point_or_an_end_of_the_range_on_a_cut(library, low, high):
    train = pd.DataFrame({"x": [1.0, 3.0] * 50})
    model = LIBRARIES[library]().fit(train, [0, 1] * 50)
    test = pd.DataFrame({"x": [low + 0.7, high - 0.3], "y": [0, 1]})
    case = Case(model, test, {"x": Numeric(low, high, levels=int(high - low) + 1)})
    truth = case.by_cells(lambda row, name: with_rounding([2, 3]))[0]
    found = case.audit().inference
    assert {candidate.method for candidate in found} == {"trees"}
    for position, candidate in enumerate(CANDIDATES):
        utility = case.auditor.utility(*candidate).value
        np.testing.assert_allclose(utility, truth[:, position], rtol=0, atol=1e-6)
    case.assert_regions()


@pytest.mark.parametrize(
    ("model", "tie"),
    [
        (DecisionTreeClassifier(), 0),
        (ensemble.RandomForestClassifier(3, bootstrap=False), 0),
        (ensemble.GradientBoostingClassifier(n_estimators=3), 1),
        (FixedThresholdClassifier(DecisionTreeClassifier()), 1),
    ],
)
def test_a_tie_goes_where_predict_sends_it(model, tie):
    train = pd.DataFrame({"x": [0.0, 0.0, 1.0, 1.0, 2.0, 2.0]})
    model.fit(train, [0, 0, 0, 1, 1, 1])
    test = pd.DataFrame({"x": [0.1, 1.1, 1.9], "y": [0, 0, 1]})
    case = Case(model, test, {"x": Numeric(0, 2, levels=3)})
    assert case.clean[1] == tie
    check(case, lambda row, name: [0.5, 1.5])


def test_a_threshold_over_several_calibrated_forests():
    train, y, test = tables(20)
    forests = CalibratedClassifierCV(ensemble.RandomForestClassifier(3, random_state=0), cv=3)
    model = FixedThresholdClassifier(forests, threshold=0.65).fit(train, y)
    assert (model.predict(train) != model.predict_proba(train).argmax(axis=1)).any()
    check(Case(model, test, private("age", "debt")))


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("learned", [False, True])
def test_gaps_in_the_other_columns(library, learned):
    train, y, test = tables(21)
    if learned:
        train.loc[(y == 1) & (train.index % 3 == 0), ["other", "debt"]] = np.nan
    test.loc[::2, "other"] = test.loc[::3, "debt"] = np.nan
    check(Case(LIBRARIES[library]().fit(train, y), test, private("age")))


def marking(marker):
    return xgboost.XGBClassifier(n_estimators=6, missing=marker)


@pytest.mark.parametrize(
    ("model", "marker"), [(light(zero_as_missing=True), 0), (marking(0), 0), (marking(-1), -1)]
)
def test_a_marker_of_missing_values_is_a_separate_cell(model, marker):
    train, y, test = tables(22)
    model.fit(train, np.where(train.debt == marker, 1, y * (train.debt > 1)))
    near = test.drop(columns="y").iloc[[2] * 3].assign(debt=marker + np.array([-0.01, 0, 0.01]))
    assert list(model.predict(near)) == [0, 1, 0]
    case = Case(model, test, private("debt"))
    case.assert_exact("trees", case.by_cells(half_steps))
    regions = case.auditor.regions()
    holds_marker = (regions.debt_lower <= marker) & (regions.debt_upper >= marker)
    assert not (holds_marker & (case.clean == 0)).any()


@pytest.mark.parametrize("marker", [-1, -999, 0.1, 3])
@pytest.mark.parametrize("is_sparse", [False, True])
def test_xgboost_s_marker_in_any_column(marker, is_sparse):
    train, y, test = tables(27, gaps=True, colour="str")
    train.loc[(y == 1) & (train.index % 2 == 0), "other"] = test.loc[::2, "other"] = marker
    columns = make_column_transformer(
        (OneHotEncoder(), ["colour"]), remainder="passthrough", sparse_threshold=int(is_sparse)
    )
    model = make_pipeline(columns, marking(marker)).fit(train, y)
    assert model[0].sparse_output_ == is_sparse
    check(Case(model, test, private("debt", "visits")))


@pytest.mark.parametrize("as_booster", [False, True])
def test_lightgbm_gets_its_categories_order_and_names_back(as_booster):
    train, y, test = tables(23, colour="category")
    rename = {"age": "age now"}
    train["colour"] = train.colour.cat.reorder_categories(["red", "blue", "green"])
    model = light(min_data_per_group=5).fit(train.rename(columns=rename), y)
    test["colour"] = test.colour.astype(train.colour.dtype)
    domains = {rename.get(name, name): d for name, d in private("age", "colour").items()}
    case = Case(model, test.rename(columns=rename), domains)
    shuffled = case.table.astype({"colour": "str"}).iloc[:, ::-1]
    given = model.booster_ if as_booster else model
    case.auditor = Auditor(given, shuffled, label="y", private=domains)
    check(case, lambda row, name: half_steps(row, "age"))


@pytest.mark.parametrize(
    "model",
    [
        ensemble.HistGradientBoostingClassifier(max_iter=6, categorical_features=["visits"]),
        ensemble.BaggingClassifier(n_estimators=7, max_features=3, random_state=0),
    ],
)
def test_renumbered_features(model):
    train, y, test = tables(24)
    check(Case(model.fit(train, y), test, private("age", "debt")))


@pytest.mark.parametrize(
    "model",
    [
        light(linear_tree=True),
        ensemble.GradientBoostingClassifier(n_estimators=3, init=LogisticRegression(max_iter=999)),
    ],
)
def test_models_that_vary_inside_a_cell_are_sampled(model):
    train, y, test = tables(25, rows=3)
    (candidate,) = Case(model.fit(train, y), test, private("age")).audit(["laplace"], [9]).inference
    assert candidate.method == "sampling"
    assert "within a cell" in candidate.method_note


@pytest.mark.parametrize("classes", [2, 3])
def test_xgboost_stops_early_and_its_booster_does_not(classes):
    train, y, test = tables(26, classes)
    model = xgboost.XGBClassifier(n_estimators=40, learning_rate=0.9, early_stopping_rounds=6)
    model.fit(train[:200], y[:200], eval_set=[(train[200:], y[200:])], verbose=False)
    booster = model.get_booster()

    def by_booster(rows):
        scores = booster.predict(xgboost.DMatrix(rows))
        return scores.argmax(axis=1) if classes > 2 else (scores > 0.5).astype(int)

    assert (by_booster(train) != model.predict(train)).any()
    check(Case(model, test, private("age", "debt")))
    check(Case(booster, test, private("age", "debt"), by_booster))
