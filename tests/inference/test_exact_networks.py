"""Networks against brute force."""

import numpy as np
import pandas as pd
import pytest
from sklearn import preprocessing
from sklearn.calibration import CalibratedClassifierCV
from sklearn.decomposition import PCA
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.pipeline import make_pipeline

from ldpaudit import Auditor, Categorical, Inference, Mechanism, Numeric
from ldpaudit.inference.networks import boundary
from tests.inference.brute_force import CANDIDATES, GRIDS, Case
from tests.inference.lattice import private, tables
from tests.inference.networks import (
    assert_safe_regions,
    on_a_lattice,
    pipeline,
    random_network,
    with_weights,
)

UNIT = Numeric(0, 1, levels=11)


def unit_case(model, names, rows=3, seed=0, domain=UNIT):
    columns = model.feature_names_in_
    frame = pd.DataFrame(np.random.default_rng(seed).random((rows, len(columns))), columns=columns)
    return Case(model, frame.assign(y=model.predict(frame)), dict.fromkeys(names, domain))


@pytest.mark.parametrize(
    ("seed", "classes", "hidden"), [(0, 2, (12, 10)), (1, 4, (16,)), (2, 3, (8, 8, 8))]
)
def test_one_numeric_column_beside_categories_and_gaps(seed, classes, hidden):
    train, y, test = tables(seed, classes, gaps=True, colour=object)
    case = Case(pipeline(train, y, seed, hidden), test, private("colour", "age", "flag"))
    case.assert_exact("network", case.by_scanning())
    case.assert_regions()


@pytest.mark.parametrize(
    "steps",
    [
        [preprocessing.PowerTransformer()],
        [preprocessing.MinMaxScaler(clip=True), PCA(4)],
        [preprocessing.KBinsDiscretizer(4, strategy="uniform", encode="onehot-dense")],
    ],
    ids=["curved", "clipped and mixed", "binned"],
)
def test_transformed_columns(steps):
    train, y, test = tables(3, rows=4)
    domains = {"age": Numeric(10, 90, levels=9), **private("flag")}
    case = Case(pipeline(train, y, 3, steps=steps), test, domains)
    case.assert_exact("network", case.by_scanning())
    assert_safe_regions(case)


def test_a_threshold_and_named_classes():
    train, y, test = tables(4, rows=4)
    names = np.array(["no", "yes"])
    model = FixedThresholdClassifier(FrozenEstimator(pipeline(train, names[y], 4)), threshold=0.6)
    model.fit(train, names[y])
    case = Case(model, test.assign(y=names[test.y]), private("debt"))
    case.assert_exact("network", case.by_scanning())


@pytest.mark.parametrize(("seed", "sizes"), [(0, [3, 20, 20, 1]), (5, [3, 12, 12, 12, 4])])
def test_two_columns_are_bounded_around_brute_force(seed, sizes):
    case = unit_case(random_network(seed, sizes, "abc"), "ab", seed=seed)
    least, most = on_a_lattice(case, 500)
    assert np.median(most - least) < 0.01
    assert ((least > 0.1) & (most < 0.9)).any()
    for position, candidate in enumerate(CANDIDATES):
        found, middle = case.auditor.utility(*candidate), (least + most)[:, position] / 2
        assert "sampled" not in set(found.basis)
        assert (found.upper - found.lower).max() <= (0 if candidate[0] in GRIDS else 0.002)
        assert (found.lower <= most[:, position] + 1e-6).all(), candidate
        assert (found.upper >= least[:, position] - 1e-6).all(), candidate
        if candidate[1] <= 1:  # The lattice's open cells then err evenly.
            assert ((found.lower - 3e-4 <= middle) & (middle <= found.upper + 3e-4)).all()
    case.assert_regions(steps=40)


@pytest.mark.parametrize("classes", [2, 3])
def test_two_columns_of_whole_numbers_are_exact(classes):
    train, y, test = tables(6, classes, gaps=True, colour=object)
    domains = {"age": Numeric(18, 82, levels=9, integer=True), **private("colour", "visits")}
    case = Case(pipeline(train, y, 6), test, domains)
    case.assert_exact("network", case.by_cells(lambda row, name: []))
    assert_safe_regions(case)


def test_rows_with_gaps_are_exact():
    train, y, test = tables(7, gaps=True)
    model = pipeline(train, y, 7)
    one = Case(model, test, private("age", "flag"))
    truth = one.by_scanning()[0, :, CANDIDATES.index(("laplace", 1.0))]
    np.testing.assert_allclose(one.auditor.utility("laplace", 1.0).value, truth, rtol=0, atol=1e-6)
    both = Case(model, test, private("age", "debt"))
    truth = both.by_cells(lambda row, name: [])[0, :, CANDIDATES.index(("rr", 1.0))]
    np.testing.assert_allclose(both.auditor.utility("rr", 1.0).value, truth, rtol=0, atol=1e-6)
    assert_safe_regions(both)


TIES = {
    "a flat tie up to a kink": ([[[1], [0]], [[1]]], [[-0.5], [0]]),
    "a diagonal through the grid": ([[[1, -1], [1, -1]], [[1], [-1]]], [[-1, 1], [0]]),
    "a diamond": ([[[1, -1, 0, 0], [0, 0, 1, -1]], [[-1]] * 4], [[-0.5, 0.5, -0.5, 0.5], [0.3]]),
    "a corner": ([[[1, 0], [0, 1]], [[1], [1]]], [[0, 0], [0]]),
}


@pytest.mark.parametrize("names", ["a", "ab"])
@pytest.mark.parametrize("shape", TIES)
def test_outputs_on_a_tie_go_as_predict_says(shape, names):
    model = with_weights(*TIES[shape], "ab")
    rows = pd.DataFrame({"a": [0.5, 0.23, 0.0, 0.7], "b": [0.5, 0.6, 0.0, 0.3]})
    case = Case(model, rows.assign(y=model.predict(rows)), dict.fromkeys(names, UNIT))
    grid = np.arange(11) / 10
    kept = case.on_product([(row, dict.fromkeys(names, grid)) for row in rows.index])
    found = case.auditor.utility("rr", 1e-9)
    assert set(found.basis) == {"exact"}
    shares = [(drawn == clean).mean() for drawn, clean in zip(kept, case.clean, strict=True)]
    np.testing.assert_allclose(found.value, shares, atol=1e-8)


class Tilted(Mechanism):
    """The density is a straight line that leans toward the input."""

    name = "tilted"

    def sample(self, t, rng):
        first, second = rng.random((2, *np.shape(t)))
        leaning = np.where(t > 0.5, np.maximum(first, second), np.minimum(first, second))
        return np.where(rng.random(np.shape(t)) < 0.8 * np.abs(t - 0.5), leaning, first)

    def cdf(self, t, x):
        x = np.clip(x, 0, 1)
        return x + 0.8 * (t - 0.5) * (x * x - x)


def test_a_mechanism_of_the_users_own_is_bounded():
    model = with_weights(*TIES["a diamond"], "ab")
    rows = pd.DataFrame({"a": [0.6], "b": [0.55], "y": [1]})
    found = Case(model, rows, dict.fromkeys("ab", UNIT)).auditor.utility(Tilted, 1).iloc[0]
    # The diamond is symmetric, so the tilt cancels and its area remains.
    assert found.lower <= 0.18 <= found.upper <= found.lower + 0.002


@pytest.mark.parametrize(
    ("columns", "sizes"), [(3, [16, 16, 1]), (5, [10, 10, 10, 3]), (20, [16, 8, 2])]
)
def test_more_columns_are_sampled_but_their_regions_are_proved(columns, sizes):
    names = [f"x{i}" for i in range(columns)]
    case = unit_case(random_network(columns, [columns, *sizes], names), names, rows=20)
    (candidate,) = case.audit(["laplace"], [4]).inference
    assert candidate.method == "sampling"
    assert "over two numeric" in candidate.method_note
    assert_safe_regions(case)


def test_propagated_bounds_are_tight_where_no_unit_bends_and_take_categories():
    model = with_weights([np.eye(4), [[1], [1], [1], [0.2]]], [np.ones(4), [-4.7]], "abck")
    rows = pd.DataFrame({"a": [0.7], "b": [0.7], "c": [0.7], "k": [0], "y": [1]})
    domains = dict.fromkeys("abc", UNIT) | {"k": Categorical([0, 1, -1])}
    region = Case(model, rows, domains).auditor.regions().iloc[0]
    assert 0.199 < region.radius < 0.2
    assert (region.k_values, region.a_upper) == ((0, 1), 1)


@pytest.mark.parametrize("names", ["a", "ab", "abc"])
def test_the_self_check_catches_a_predict_that_differs_from_the_layers(names):
    model = random_network(1, [3, 8, 1], "abc")
    honest = model.predict
    model.predict = lambda rows: honest(rows) ^ rows["a"].between(0.4, 0.42).to_numpy()
    case = unit_case(model, names)
    result = case.audit(["laplace"], [30])
    assert result.inference[0].method == "sampling"
    assert "self_check_failed" in [finding.code for finding in result.findings]
    assert not case.auditor.regions().proved.any()


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_what_is_not_understood_is_sampled_with_its_reason():
    train, y, test = tables(8, rows=2)
    for model, reason in [
        (pipeline(train, y, 8, activation="tanh"), "tanh, is not piecewise linear"),
        (CalibratedClassifierCV(pipeline(train, y, 8), cv=2).fit(train, y), "calibration"),
    ]:
        (candidate,) = Case(model, test, private("age")).audit(["laplace"], [30]).inference
        assert candidate.method == "sampling"
        assert reason in candidate.method_note


def test_the_boundary_is_found_once_for_every_epsilon(monkeypatch):
    model, calls, kernel = random_network(0, [3, 8, 1], "abc"), [], boundary.trace_squares
    case = unit_case(model, "ab")
    case.audit(["laplace"], [1])
    monkeypatch.setattr(boundary, "trace_squares", lambda *a: calls.append(1) or kernel(*a))
    assert case.auditor.utility("gaussian", 3).basis[0] != "sampled"
    assert case.auditor.regions().proved.all()
    assert not calls


def test_rows_that_share_their_other_columns_keep_their_own_chances():
    model = with_weights(*TIES["a flat tie up to a kink"], "ab")
    rows = pd.DataFrame({"a": np.linspace(0, 1, 20_000), "b": 0.0})
    auditor = Auditor(model, rows.assign(y=model.predict(rows)), label="y", private={"a": UNIT})
    assert auditor.run(Inference(mechanisms="laplace", epsilons=2)).inference[0].method == "network"
    truth = 1 - np.exp(-2 * np.abs(rows.a - 0.5)) / 2
    np.testing.assert_allclose(auditor.utility("laplace", 2).value, truth, atol=1e-8)


def test_predict_settles_a_near_tie_where_every_private_number_is_binned():
    rows = pd.DataFrame({"a": [0.0, 0.25, 0.75, 1.0]})
    bins = preprocessing.KBinsDiscretizer(2, encode="ordinal", strategy="uniform").fit(rows)
    model = make_pipeline(bins, with_weights([[[1]], [[1.5e-11]]], [[0], [0]]))
    auditor = Auditor(model, rows.assign(y=model.predict(rows)), label="y", private={"a": UNIT})
    assert auditor.run(Inference(mechanisms="laplace", epsilons=2)).inference[0].method == "network"
    truth = 1 - np.exp(-2 * np.abs(rows.a - 0.5)) / 2
    np.testing.assert_allclose(auditor.utility("laplace", 2).value, truth, atol=1e-8)
