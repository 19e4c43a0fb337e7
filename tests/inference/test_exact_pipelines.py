"""Exact analysis through transformers and wrappers, and the reasons given where it stops."""

import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from scipy import special
from sklearn import preprocessing as prep
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import ColumnTransformer, make_column_selector, make_column_transformer
from sklearn.decomposition import PCA
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier
from sklearn.feature_selection import SelectKBest, VarianceThreshold
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import (
    FixedThresholdClassifier,
    GridSearchCV,
    TunedThresholdClassifierCV,
)
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline, make_union

from ldpaudit import Numeric
from tests.inference.brute_force import Case
from tests.inference.lattice import half_steps, private, tables

NUMBERS = ["age", "debt", "other", "visits"]
ENDS = {
    "forest": lambda: RandomForestClassifier(6, max_depth=5, random_state=0),
    "boosting": lambda: GradientBoostingClassifier(n_estimators=6, learning_rate=0.5),
    "lightgbm": lambda: lightgbm.LGBMClassifier(
        n_estimators=6, learning_rate=0.4, verbose=-1, n_jobs=1
    ),
    "xgboost": lambda: xgboost.XGBClassifier(n_estimators=6, max_depth=3, n_jobs=1),
    "logistic": lambda: LogisticRegression(max_iter=1000),
}


def method_of(end):
    return "linear" if end == "logistic" else "trees"


def by_type(*numeric, **options):
    text = make_pipeline(
        SimpleImputer(strategy="most_frequent"),
        prep.OneHotEncoder(handle_unknown="ignore", sparse_output=bool(options)),
    )
    return ColumnTransformer(
        [
            ("numbers", make_pipeline(SimpleImputer(add_indicator=True), *numeric), NUMBERS),
            ("text", text, ["colour"]),
        ],
        remainder="passthrough",
        **options,
    )


PREPARATIONS = {
    "scaled": lambda: by_type(prep.StandardScaler()),
    "pandas": lambda: make_pipeline(
        by_type(prep.RobustScaler()), VarianceThreshold(), SelectKBest(k=8)
    ).set_output(transform="pandas"),
    "sparse": lambda: make_pipeline(by_type(sparse_threshold=1.0), prep.MaxAbsScaler()),
    "binned": lambda: by_type(prep.KBinsDiscretizer(5, strategy="uniform"), sparse_threshold=1.0),
    "union": lambda: by_type(make_union(prep.PowerTransformer(), prep.Binarizer(threshold=0.3))),
    "selectors": lambda: make_pipeline(
        make_column_transformer(
            (
                prep.OrdinalEncoder(encoded_missing_value=-1),
                make_column_selector(dtype_exclude="number"),
            ),
            remainder=SimpleImputer(strategy="median"),
        ),
        "passthrough",
        make_column_transformer((prep.MinMaxScaler(), slice(1, 5)), ("passthrough", [0, -1])),
    ),
}


@pytest.mark.parametrize("end", ["forest", "lightgbm", "xgboost", "logistic"])
@pytest.mark.parametrize("preparation", PREPARATIONS)
def test_pipelines(preparation, end):
    train, y, test = tables(11, gaps=True, colour="str", rows=7)
    model = make_pipeline(PREPARATIONS[preparation](), ENDS[end]()).fit(train, y)
    case = Case(model, test, private("colour", "debt"))
    case.assert_exact(method_of(end), case.by_scanning())
    case.assert_regions(steps=101)


WRAPPERS = {
    "search": lambda model: GridSearchCV(model, {"random_state": [0, 1]}, cv=2),
    "fixed threshold": lambda model: FixedThresholdClassifier(model, threshold=0.35),
    "first class": lambda model: FixedThresholdClassifier(
        model, threshold=0.35, pos_label=0, response_method="predict_proba"
    ),
    "tuned threshold": lambda model: TunedThresholdClassifierCV(model, cv=2),
    "threshold on calibration": lambda model: FixedThresholdClassifier(
        CalibratedClassifierCV(model, cv=2), threshold=0.55
    ),
}


@pytest.mark.parametrize("end", ["forest", "xgboost", "logistic"])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_wrappers(wrapper, end):
    train, y, test = tables(12, rows=5)
    case = Case(WRAPPERS[wrapper](ENDS[end]()).fit(train, y), test, private("age", "flag"))
    truth = case.by_scanning() if end == "logistic" else case.by_cells(half_steps)
    case.assert_exact(method_of(end), truth)
    case.assert_regions(half_steps)


@pytest.mark.parametrize(
    ("end", "classes", "ensemble"),
    [
        ("forest", 2, True),
        ("forest", 2, False),
        ("forest", 3, True),
        ("boosting", 3, False),
        ("lightgbm", 2, True),
        ("xgboost", 2, False),
        ("xgboost", 3, True),
        ("logistic", 2, True),
    ],
)
@pytest.mark.parametrize("method", ["sigmoid", "isotonic", "temperature"])
def test_calibration(method, end, classes, ensemble):
    train, y, test = tables(13, classes, rows=5)
    model = CalibratedClassifierCV(ENDS[end](), method=method, ensemble=ensemble, cv=2)
    names = ["age", "flag" if end == "logistic" else "debt"]
    case = Case(model.fit(train, y), test, private(*names))
    truth = case.by_scanning() if end == "logistic" else case.by_cells(half_steps)
    case.assert_exact(method_of(end), truth)
    case.assert_regions(half_steps)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: CalibratedClassifierCV(model, method="isotonic"),
        lambda model: FixedThresholdClassifier(
            model, threshold=0.8, pos_label=0, response_method="decision_function"
        ),
    ],
)
def test_a_frozen_linear_pipeline_with_two_columns(wrap):
    train, y, test = tables(14, rows=3)
    inner = make_pipeline(prep.StandardScaler(), LogisticRegression()).fit(train, y)
    case = Case(wrap(FrozenEstimator(inner)).fit(train, y), test, private("age", "debt"))
    case.assert_exact("linear", case.by_slices())
    case.assert_regions()


def test_a_threshold_on_single_precision_probabilities_near_one():
    train, y, test = tables(19, rows=20)
    inner = xgboost.XGBClassifier(n_estimators=30, learning_rate=1, min_child_weight=0, n_jobs=1)
    inner.fit(train, y)
    # Each threshold is a probability that the model really gives, so rounding decides there.
    for threshold in np.sort(inner.predict_proba(test.drop(columns="y"))[:, 1])[-3:]:
        model = FixedThresholdClassifier(FrozenEstimator(inner), threshold=float(threshold))
        case = Case(model.fit(train, y), test, private("age", "flag"))
        case.assert_exact("trees", case.by_cells(half_steps))


def test_a_step_that_is_not_understood_is_harmless_on_other_columns():
    train, y, test = tables(15)
    prepare = make_column_transformer(
        (prep.SplineTransformer(), ["other"]), remainder="passthrough"
    )
    case = Case(make_pipeline(prepare, ENDS["forest"]()).fit(train, y), test, private("age"))
    case.assert_exact("trees", case.by_cells(half_steps))


class OwnForest(RandomForestClassifier):
    pass


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (KNeighborsClassifier(), "KNeighborsClassifier is not"),
        (OwnForest(3), "OwnForest is not"),
        (make_pipeline(prep.PolynomialFeatures(), ENDS["forest"]()), "PolynomialFeatures on age"),
        (make_pipeline(prep.Normalizer(), LogisticRegression()), "Normalizer on age"),
        (make_pipeline(prep.FunctionTransformer(np.sin), LogisticRegression()), "FunctionTrans"),
        (make_pipeline(PCA(3), ENDS["forest"]()), "mixes the private columns"),
        (CalibratedClassifierCV(ENDS["logistic"](), cv=2), "calibration bends"),
        (make_pipeline(PCA(3), prep.PowerTransformer(), LogisticRegression()), "PowerTransformer"),
        (
            make_pipeline(
                make_union("passthrough", prep.PowerTransformer()), PCA(6), ENDS["logistic"]()
            ),
            "age is transformed in several ways",
        ),
    ],
)
def test_what_is_not_understood_is_sampled_with_its_reason(model, reason):
    train, y, test = tables(16, rows=2)
    result = Case(model.fit(train, y), test, private("age", "debt")).audit(["laplace"], [30])
    (candidate,) = result.inference
    assert (candidate.method, candidate.utility.average.basis) == ("sampling", "sampled")
    assert reason in candidate.method_note
    assert "self_check_failed" not in [finding.code for finding in result.findings]


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("function", [np.sqrt, special.logit])
def test_a_transform_that_is_undefined_on_part_of_the_range_is_not_taken_for_monotone(function):
    rows = pd.DataFrame({"x": np.linspace(0.001, 0.999, 200)})
    y = (rows.x < 0.01).astype(int)
    steps = prep.FunctionTransformer(function), SimpleImputer(), RandomForestClassifier(3)
    model = make_pipeline(*steps).fit(rows, y)
    case = Case(model, rows.assign(y=y)[::100], {"x": Numeric(-5000, 5000, fill=0.5)})
    (candidate,) = case.audit(["laplace"], [1]).inference
    assert candidate.method == "sampling"
    assert "undefined on part of the range of x" in candidate.method_note


@pytest.mark.parametrize(("end", "names"), [("forest", 2), ("logistic", 1), ("logistic", 2)])
def test_the_self_check_catches_a_predict_that_differs_from_the_insides(end, names):
    train, y, test = tables(17, rows=3)
    model = ENDS[end]().fit(train, y)
    honest = model.predict
    model.predict = lambda rows: honest(rows) ^ rows["age"].between(40, 43).to_numpy()
    case = Case(model, test, private(*["age", "debt"][:names]))
    result = case.audit(["laplace"], [30])
    assert result.inference[0].method == "sampling"
    assert "disagreed" in result.inference[0].method_note
    assert "self_check_failed" in [finding.code for finding in result.findings]
    assert not case.auditor.regions().proved.any()


def test_too_many_cells_are_sampled():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.random((600, 6)), columns=list("abcdef"))
    y = rng.integers(0, 2, 600)
    model = RandomForestClassifier(5, random_state=0).fit(rows, y)
    case = Case(model, rows.assign(y=y)[:4], dict.fromkeys(rows, Numeric(0, 1)))
    (candidate,) = case.audit(["laplace"], [1]).inference
    assert candidate.method == "sampling"
    assert "cells" in candidate.method_note


def test_linear_bounds_past_their_budget_are_sampled(monkeypatch):
    monkeypatch.setattr("ldpaudit.inference.method.allowance", lambda *_: 100)
    train, y, test = tables(18, rows=3)
    case = Case(ENDS["logistic"]().fit(train, y), test, private("age", "debt", "visits"))
    (candidate,) = case.audit(["laplace"], [1]).inference
    assert candidate.method == "sampling"
    assert "over the budget" in candidate.method_note
