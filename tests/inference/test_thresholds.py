"""With a threshold, exact utility and regions against brute force on a library's probabilities."""

import lightgbm
import numpy as np
import pandas as pd
import pytest
from sklearn import ensemble
from sklearn.calibration import CalibratedClassifierCV
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

from ldpaudit import Auditor, Inference
from tests.inference.brute_force import CANDIDATES, Case
from tests.inference.lattice import half_steps, private, tables

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

TRAIN, Y, TEST = tables(1, rows=6)


def case_of(model, probabilities, names, threshold, positive, **keywords):
    """Brute force cuts the library's probabilities, which are by row and class."""

    def predict(rows):
        return np.where(probabilities(rows)[:, positive] >= threshold, positive, 1 - positive)

    keywords |= {"threshold": threshold, "positive": None if positive else 0}
    return Case(model, TEST, private(*names), predict, **keywords)


def check(method, model, probabilities, threshold, positive, **keywords):
    is_trees = method == "trees"
    names = ["age", "debt"] if is_trees else ["age", "flag"]
    case = case_of(model, probabilities, names, threshold, positive, **keywords)
    case.assert_exact(method, case.by_cells(half_steps) if is_trees else case.by_scanning())
    if is_trees:
        case.assert_regions(half_steps, steps=2)
    else:
        check_regions(case)


def check_regions(case):
    """Both ends of each region are safe, and a small step past an inner end is not."""
    regions, domain = case.auditor.regions(), case.private["age"]
    assert regions.proved.all()
    for row, region in regions[~regions["empty"]].iterrows():
        flags, ends = np.array(region.flag_values), [region.age_lower, region.age_upper]
        beyond = [age for age in np.add(ends, [-0.02, 0.02]) if domain.low < age < domain.high]
        blocks = [(row, {"age": np.array([age]), "flag": flags}) for age in (*ends, *beyond)]
        safe = [(labels == case.clean[row]).all() for labels in case.on_product(blocks)]
        assert safe == [True, True] + [False] * len(beyond)


def both(second):
    return np.column_stack([1 - second, second])


def scaled(model):
    return make_pipeline(StandardScaler(), model)


def network():
    return MLPClassifier((6,), learning_rate_init=0.03, max_iter=40, random_state=0)


def forest(trees=5):
    return ensemble.RandomForestClassifier(trees, random_state=0)


@pytest.mark.parametrize(
    ("method", "model", "threshold", "positive"),
    [
        ("trees", ensemble.GradientBoostingClassifier(n_estimators=10), 0.35, 0),
        ("trees", CalibratedClassifierCV(forest(3), method="isotonic", cv=2), 0.3, 1),
        ("trees", TunedThresholdClassifierCV(forest(3), cv=2), 0.9, 1),
        ("linear", scaled(LogisticRegression()), 0.15, 1),
        ("linear", scaled(CalibratedClassifierCV(LinearSVC(), cv=2)), 0.15, 0),
        ("linear", FixedThresholdClassifier(scaled(LogisticRegression()), threshold=0.8), 0.2, 1),
        ("network", scaled(network()), 0.4, 0),
    ],
    ids=["boosting", "isotonic", "tuned", "logistic", "calibrated", "fixed", "network"],
)
def test_scikit_learn(method, model, threshold, positive):
    model.fit(TRAIN, Y)
    check(method, model, model.predict_proba, threshold, positive)


@pytest.mark.parametrize("positive", [0, 1])
def test_votes_that_equal_the_threshold_reach_it(positive):
    model = forest().fit(TRAIN, Y)
    assert (model.predict_proba(TRAIN)[:, positive] == 0.2).any()
    check("trees", model, model.predict_proba, 0.2, positive)


def test_a_linear_model_with_two_numeric_columns():
    model = FrozenEstimator(scaled(LogisticRegression()).fit(TRAIN, Y))
    case = case_of(model, model.predict_proba, ["age", "debt"], 0.15, 0)
    case.rows, case.table = case.rows[:2], case.table[:2]
    truth = case.by_slices()[0]
    for key in (("laplace", 1.0), ("rr", 6.0)):
        found = case.auditor.utility(*key)[:2]
        assert (found.basis == "exact").all()
        np.testing.assert_allclose(found.value, truth[:, CANDIDATES.index(key)], atol=1e-6)


def test_a_lightgbm_booster_with_a_steeper_sigmoid():
    settings = {"objective": "binary", "sigmoid": 2.0, "verbose": -1, "num_threads": 1}
    booster = lightgbm.train(settings, lightgbm.Dataset(TRAIN, Y), 8)
    check("trees", booster, lambda rows: both(booster.predict(rows)), 0.35, 1)


def test_an_xgboost_booster():
    xgboost = pytest.importorskip("xgboost")
    settings = {"objective": "binary:logistic", "max_depth": 3, "nthread": 1}
    booster = xgboost.train(settings, xgboost.DMatrix(TRAIN, Y), 8)
    check("trees", booster, lambda rows: both(booster.predict(xgboost.DMatrix(rows))), 0.2, 0)


def test_catboost_and_its_onnx_export(tmp_path):
    quiet = {"verbose": 0, "thread_count": 1, "allow_writing_files": False}
    model = pytest.importorskip("catboost").CatBoostClassifier(8, 0.4, 3, **quiet).fit(TRAIN, Y)
    model.save_model(tmp_path / "model.onnx", format="onnx")
    check("trees", tmp_path / "model.onnx", by_onnxruntime(tmp_path / "model.onnx"), 0.25, 1)
    model.set_probability_threshold(0.7)
    check("trees", model, model.predict_proba, 0.25, 1)


def by_onnxruntime(path):
    session = pytest.importorskip("onnxruntime").InferenceSession(path)

    def probabilities(rows):
        output = session.run(None, {session.get_inputs()[0].name: rows.to_numpy(np.float32)})[1]
        return pd.DataFrame(output).to_numpy(np.float32)

    return probabilities


@pytest.mark.parametrize(
    ("method", "model", "zipmap", "threshold", "positive"),
    [
        ("trees", forest(), True, 0.2, 1),
        ("trees", forest(), False, 0.4, 0),
        ("trees", ensemble.GradientBoostingClassifier(n_estimators=10), False, 0.35, 1),
        ("linear", LogisticRegression(), True, 0.15, 0),
        ("network", network(), False, 0.4, 1),
    ],
    ids=["forest", "forest's first class", "boosting", "logistic", "network"],
)
def test_onnx(method, model, zipmap, threshold, positive, tmp_path):
    rows = TRAIN.to_numpy(np.float32)
    whole = (model if method == "trees" else scaled(model)).fit(rows, Y)
    options = {id(model): {"zipmap": zipmap}}
    graph = pytest.importorskip("skl2onnx").to_onnx(whole, rows[:1], options=options)
    (path := tmp_path / "model.onnx").write_bytes(graph.SerializeToString())
    check(method, path, by_onnxruntime(path), threshold, positive)


@pytest.mark.parametrize(
    ("outputs", "ending", "positive"),
    [(1, None, 1), (1, "Sigmoid", 0), (2, None, 0), (2, "Softmax", 1), (2, "LogSoftmax", 1)],
)
def test_torch_behind_preprocess(outputs, ending, positive):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    nn, scaler = torch.nn, StandardScaler().fit(TRAIN)
    body = nn.Sequential(nn.Linear(5, 6), nn.ReLU(), nn.Linear(6, outputs)).requires_grad_(False)
    body[2].weight *= 4
    last = [getattr(nn, ending)(*[1] * (outputs - 1))] if ending else []

    def probabilities(rows):
        logits = body(torch.tensor(scaler.transform(rows), dtype=torch.float32))
        return logits.softmax(1).numpy() if outputs == 2 else both(logits.sigmoid().numpy())

    threshold = round(float(probabilities(TEST.drop(columns="y"))[:, positive].mean()), 2)
    assert threshold != 0.5
    module = nn.Sequential(*body, *last)
    check("network", module, probabilities, threshold, positive, preprocess=scaler)


def test_probabilities_that_are_not_a_known_function_of_the_scores_are_not_analysed():
    class Squared(LogisticRegression):
        def predict_proba(self, rows):
            return both(super().predict_proba(rows)[:, 1] ** 2)

    model = Squared(max_iter=300).fit(TRAIN, Y)
    auditor = Auditor(model, TEST, label="y", private=private("age"), threshold=0.3)
    (candidate,) = auditor.run(Inference(mechanisms="laplace", epsilons=1)).inference
    assert candidate.method == "sampling"
