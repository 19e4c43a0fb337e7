"""Linear models against brute force, closed forms and the reference record."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm
from sklearn import linear_model, preprocessing, svm
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from ldpaudit import Mechanism, Numeric
from tests.inference.brute_force import CANDIDATES, GRIDS, Case, sigma
from tests.inference.lattice import half_steps, private, tables
from tests.inference.stroke import REFERENCE, auditor_of, logistic_model

KINDS = {
    "logistic": LogisticRegression,
    "ridge": linear_model.RidgeClassifier,
    "sgd": lambda: linear_model.SGDClassifier(alpha=0.05, random_state=0),
    "linear svc": svm.LinearSVC,
    "discriminant": LinearDiscriminantAnalysis,
}


def with_weights(weights, intercept=0.0):
    model = LogisticRegression()
    model.coef_, model.intercept_ = np.array([list(weights.values())], float), np.array([intercept])
    model.classes_, model.n_features_in_ = np.array([0, 1]), len(weights)
    model.feature_names_in_ = np.array(list(weights), dtype=object)
    return model


def on_columns(step, columns):
    return make_column_transformer((step, columns), remainder="passthrough")


def logistic_after(*steps):
    return make_pipeline(*steps, LogisticRegression(max_iter=1000))


@pytest.mark.parametrize("mechanism", REFERENCE["utility"])
def test_the_reference_record(mechanism):
    auditor = auditor_of(logistic_model())
    for epsilon, truth in zip(REFERENCE["epsilons"], REFERENCE["utility"][mechanism], strict=True):
        row = auditor.utility(mechanism, epsilon).iloc[0]
        assert (row.basis, row.value) == ("exact", pytest.approx(truth, abs=1e-4))


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("kind", KINDS)
def test_one_numeric_column(kind, classes):
    train, y, test = tables(classes, classes, gaps=True)
    steps = SimpleImputer(add_indicator=True), preprocessing.StandardScaler(), KINDS[kind]()
    case = Case(make_pipeline(*steps).fit(train, y), test, private("flag", "age"))
    case.assert_exact("linear", case.by_scanning())
    case.assert_regions()


def test_rounding_that_varies_with_the_batch_moves_no_cell_and_no_edge():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.normal(size=(300, 40))).add_prefix("x")
    weights = dict(zip(rows, np.r_[9, rng.normal(size=39)], strict=True))
    model = with_weights(weights)
    case = Case(model, rows.assign(y=model.predict(rows)), {"x0": Numeric(-5, 5)})
    assert case.audit(["laplace"], [2]).inference[0].method == "linear"
    distance = np.abs(model.decision_function(rows)) / 90
    truth = 1 - 0.5 * np.exp(-2 * distance)
    np.testing.assert_allclose(case.auditor.utility("laplace", 2).value, truth, atol=1e-9)
    regions = case.auditor.regions()
    for edge in (regions.x0_lower, regions.x0_upper):
        moved = rows.assign(x0=edge)
        for layout in (np.ascontiguousarray, np.asfortranarray):
            assert np.array_equal(layout(moved) @ model.coef_[0] > 0, case.clean)


TWO_COLUMNS = {
    "bare": logistic_after,
    "svc": lambda: make_pipeline(preprocessing.StandardScaler(), svm.SVC(kernel="linear")),
    "log": lambda: logistic_after(on_columns(preprocessing.FunctionTransformer(np.log), ["age"])),
    "power": lambda: logistic_after(preprocessing.PowerTransformer()),
    "clipped": lambda: logistic_after(preprocessing.MinMaxScaler(clip=True)),
    "components": lambda: logistic_after(preprocessing.StandardScaler(), PCA(4, whiten=True)),
    "power, then components": lambda: logistic_after(preprocessing.PowerTransformer(), PCA(4)),
    "quantiles": lambda: logistic_after(preprocessing.QuantileTransformer(n_quantiles=20)),
}


@pytest.mark.parametrize("kind", TWO_COLUMNS)
def test_two_numeric_columns(kind):
    train, y, test = tables(5, rows=2)
    rng = np.random.default_rng(0)
    train["age"], train["debt"] = train.age + rng.random(300), 0.8 * train.debt + rng.random(300)
    case = Case(TWO_COLUMNS[kind]().fit(train, y), test, private("age", "debt"))
    case.assert_exact("linear", case.by_slices())
    case.assert_regions()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_model_fitted_in_either_precision(dtype):
    train, y, test = tables(6, rows=3)
    model = logistic_after(preprocessing.StandardScaler()).fit(train.astype(dtype), y)
    case = Case(model, test.astype(dict.fromkeys(train, dtype)), private("age", "debt"))
    case.rows = case.rows.astype(float)
    case.assert_exact("linear", case.by_slices())


@pytest.mark.parametrize("weights", [(1, 1, -1), (1, -1, 0), (-1, -2, 1), (2, 1, -2), (0, -2, 1)])
def test_ties_on_grids_and_at_clipped_corners(weights):
    model = with_weights({"a": weights[0], "b": weights[1]}, float(weights[2]))
    rows = pd.DataFrame({"a": [0.3, 0.9, 1.4], "b": [0.45, 0.22, 1.1], "y": [0, 1, 1]})
    case = Case(model, rows, dict.fromkeys("ab", Numeric(0, 1, levels=5)))
    case.assert_exact("linear", case.by_slices())


@pytest.mark.parametrize("epsilon", [10, 30, 45, 60, 1000])
def test_a_row_on_the_boundary_under_a_very_narrow_stretch(epsilon):
    rows = pd.DataFrame({"a": [0.5, 0.1], "b": [0.5, 0.2], "y": [1, 0]})
    case = Case(with_weights({"a": 1, "b": 1}, -1.0), rows, dict.fromkeys("ab", Numeric(0, 1)))
    row = case.auditor.utility("piecewise", epsilon).iloc[0]
    if row.basis == "sampled":
        assert "boundary" in case.audit(["piecewise"], [epsilon]).inference[0].method_note
    else:
        assert row.lower - 1e-6 <= 0.5 <= row.upper + 1e-6
        assert row.upper - row.lower <= 0.001


@pytest.mark.parametrize("names", [("age", "debt", "colour"), ("visits", "flag", "age")])
def test_binned_and_integer_columns_with_categories_and_gaps(names):
    train, y, test = tables(7, gaps=True, colour="str", rows=12)
    bins = preprocessing.KBinsDiscretizer(4, strategy="uniform")
    prepare = make_column_transformer(
        (make_pipeline(SimpleImputer(), bins), ["age", "debt", "visits"]),
        (preprocessing.OneHotEncoder(), ["colour"]),
        remainder=SimpleImputer(),
    )
    case = Case(logistic_after(prepare).fit(train, y), test, private(*names))
    case.assert_exact("linear", case.by_cells(half_steps))
    case.assert_regions(half_steps)


def test_boxes_over_two_integer_columns_cannot_grow():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.integers(0, 21, (30, 2)), columns=["a", "b"]).assign(y=[0, 1] * 15)
    domains = dict.fromkeys("ab", Numeric(0, 20, integer=True, levels=6))
    case = Case(with_weights({"a": 0.31, "b": -1.07}, 7.003), rows, domains)
    case.assert_exact("linear", case.by_cells(half_steps))
    case.assert_regions()


def test_three_columns_are_bounded_around_brute_force():
    train, y, test = tables(8, rows=3)
    model = logistic_after().fit(train, y)
    case = Case(model, test, private("age", "debt", "visits"))
    on_grids = case.by_cells(half_steps)[0]
    for position, candidate in enumerate(CANDIDATES):
        found = case.auditor.utility(*candidate)
        assert "sampled" not in set(found.basis)
        assert (found.upper - found.lower).max() <= 0.001
        if candidate[0] in GRIDS:
            truth = on_grids[:, position]
            assert (found.lower - 1e-6 <= truth).all() and (truth <= found.upper + 1e-6).all()  # noqa: PT018
    case.assert_regions()


@pytest.mark.parametrize("columns", [3, 6, 10])
def test_many_columns_are_bounded_around_the_normal_law(columns):
    rng = np.random.default_rng(columns)
    weights = {f"x{i}": weight for i, weight in enumerate(rng.normal(size=columns))}
    # So far from the ends of the range, clipping never happens and the score is normal.
    rows = pd.DataFrame(rng.uniform(-3, 3, (4, columns)), columns=list(weights))
    model = with_weights(weights, 0.3)
    case = Case(model, rows.assign(y=[0, 1] * 2), dict.fromkeys(weights, Numeric(-50, 50)))
    spread = 100 * sigma(300) * np.linalg.norm(model.coef_)
    truth = norm.cdf(np.abs(model.decision_function(rows)) / spread)
    found = case.auditor.utility("gaussian", 300)
    assert set(found.basis) == {"bounded"}
    assert (found.upper - found.lower).max() <= 0.001
    assert ((found.lower <= truth) & (truth <= found.upper)).all()
    case.assert_regions(steps=2)


class KeepOrUniform(Mechanism):
    name = "keep_or_uniform"
    uses_delta = True

    def sample(self, t, rng):
        return np.where(rng.random(np.shape(t)) < 0.5, t, rng.random(np.shape(t)))

    def cdf(self, t, x):
        return 0.5 * (x >= t) + 0.5 * np.clip(x, 0, 1)


def test_a_mechanism_of_the_users_own_is_bounded():
    rows = pd.DataFrame({"a": [0.2, 0.9], "b": [0.3, 0.6], "y": [0, 1]})
    case = Case(with_weights({"a": 1, "b": 1}, -1.0), rows, dict.fromkeys("ab", Numeric(0, 1)))
    truth = np.array([1 + 0.8 + 0.7 + 0.5, 1 + 0.9 + 0.6 + 0.5]) / 4
    found = case.auditor.utility(KeepOrUniform, 1, delta=0.5)
    assert set(found.basis) == {"bounded"}
    assert (found.upper - found.lower).max() <= 0.001
    assert ((found.lower <= truth) & (truth <= found.upper)).all()


def test_several_classes_and_columns_are_sampled_but_their_regions_are_proved():
    train, y, test = tables(9, 3, gaps=True)
    model = logistic_after(SimpleImputer(), preprocessing.PowerTransformer()).fit(train, y)
    case = Case(model, test, private("age", "flag", "debt", "visits"))
    (candidate,) = case.audit(["laplace"], [4]).inference
    assert candidate.method == "sampling"
    assert "over two classes" in candidate.method_note
    case.assert_regions()
