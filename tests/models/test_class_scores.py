"""Class scores against each library's own, and the three kinds of model."""

import lightgbm
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.multiclass import OutputCodeClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, LinearSVC

from ldpaudit import Auditor, Numeric
from ldpaudit.models import ScoreKind

pytestmark = pytest.mark.quick

ROWS = pd.DataFrame(np.random.default_rng(0).normal(size=(90, 2)), columns=["a", "b"])
TWO = (ROWS.a > ROWS.b).to_numpy(int)
THREE = np.digitize(ROWS.a + ROWS.b, [-0.5, 0.5])


def subject_of(model, labels=TWO, **keywords):
    private = {"a": Numeric(-4, 4)}
    auditor = Auditor(model, ROWS.assign(y=labels), label="y", private=private, **keywords)
    return auditor._evaluator.subject


def check(model, labels, kind, expected, **keywords):
    """`expected` gives the scores of a frame. The rows are scored with new values of `a`."""
    subject, values = subject_of(model, labels, **keywords), ROWS.a.to_numpy()[::-1]
    assert subject.score_kind is kind
    scores = subject.class_scores(np.arange(len(ROWS)), {"a": values})
    np.testing.assert_allclose(scores, expected(ROWS.assign(a=values)), atol=1e-5)


def test_a_pipeline_with_named_classes():
    labels = np.array(["low", "high", "middle"])[THREE]
    model = make_pipeline(StandardScaler(), LogisticRegression()).fit(ROWS, labels)
    check(model, labels, ScoreKind.PROBABILITIES, model.predict_proba)


@pytest.mark.parametrize("model", [LinearSVC(), RidgeClassifier(alpha=1e6)])
def test_margins_only_rank_even_where_they_are_small(model):
    model.fit(ROWS, TWO)
    check(model, TWO, ScoreKind.RANKING, lambda r: np.outer(model.decision_function(r), [-1, 1]))


class PreparesInPredict(LogisticRegression):
    def predict(self, rows):
        return super().predict(-rows)


@pytest.mark.parametrize(
    "model",
    [
        OutputCodeClassifier(LogisticRegression(), random_state=0),
        SVC(decision_function_shape="ovo"),
        PreparesInPredict(),
        make_pipeline(StandardScaler(), PreparesInPredict()),
    ],
)
def test_models_with_labels_alone(model):
    assert subject_of(model.fit(ROWS, THREE), THREE).score_kind is ScoreKind.LABELS


def test_scores_that_fail_are_reported_and_the_labels_are_audited():
    class Unfinished(LogisticRegression):
        def predict_proba(self, rows):
            raise NotImplementedError("no probabilities yet")

    subject = subject_of(Unfinished().fit(ROWS, TWO))
    assert subject.score_kind is ScoreKind.LABELS
    (finding,) = (f for f in subject.findings if f.code == "unusable_scores")
    assert "no probabilities yet" in finding.message


@pytest.mark.parametrize(
    ("objective", "kind"),
    [("multiclass", ScoreKind.PROBABILITIES), ("multiclassova", ScoreKind.RANKING)],
)
def test_lightgbm_boosters(objective, kind):
    settings = {"objective": objective, "num_class": 3, "verbose": -1, "num_threads": 1}
    booster = lightgbm.train(settings, lightgbm.Dataset(ROWS, THREE), 10)
    check(booster, THREE, kind, booster.predict)


@pytest.mark.parametrize(
    ("objective", "kind", "link"),
    [
        ("binary:logitraw", ScoreKind.PROBABILITIES, lambda m: expit(np.outer(m, [-1, 1]))),
        ("binary:hinge", ScoreKind.RANKING, lambda m: np.outer(m, [-1, 1])),
        ("multi:softmax", ScoreKind.PROBABILITIES, lambda m: softmax(m, axis=1)),
    ],
)
def test_xgboost_boosters_whose_predict_gives_no_probabilities(objective, kind, link):
    xgboost = pytest.importorskip("xgboost")
    labels, extra = (THREE, {"num_class": 3}) if "multi" in objective else (TWO, {})
    settings = {"objective": objective, "nthread": 1} | extra
    booster = xgboost.train(settings, xgboost.DMatrix(ROWS, labels), 3)

    def expected(rows):
        return link(booster.predict(xgboost.DMatrix(rows), output_margin=True))

    check(booster, labels, kind, expected)


def test_catboost_with_named_classes():
    quiet = {"verbose": 0, "thread_count": 1, "allow_writing_files": False}
    labels = np.array(["low", "high", "middle"])[THREE]
    model = pytest.importorskip("catboost").CatBoostClassifier(4, **quiet).fit(ROWS, labels)
    check(model, labels, ScoreKind.PROBABILITIES, model.predict_proba)


def test_a_sigmoid_for_each_class_only_ranks():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Sigmoid()).requires_grad_(False)
    check(module, THREE, ScoreKind.RANKING, lambda r: module(torch.tensor(r.to_numpy("float32"))))


def test_skorch():
    torch, skorch = pytest.importorskip("torch"), pytest.importorskip("skorch")
    loss = torch.nn.CrossEntropyLoss
    network = skorch.NeuralNetClassifier(torch.nn.Linear(2, 3), criterion=loss, classes=[0, 1, 2])
    network.initialize()

    def expected(rows):
        return network.predict_proba(rows.to_numpy("float32"))

    check(network, THREE, ScoreKind.PROBABILITIES, expected)


@pytest.mark.parametrize("zipmap", [False, True])
def test_onnx_probabilities_and_margins(zipmap, tmp_path):
    to_onnx, path = pytest.importorskip("skl2onnx").to_onnx, tmp_path / "model.onnx"
    sample, labels = ROWS.to_numpy("float32"), np.array(["low", "high", "middle"])[THREE]
    model = LogisticRegression().fit(sample, labels)
    path.write_bytes(to_onnx(model, sample[:1], options={"zipmap": zipmap}).SerializeToString())
    check(path, labels, ScoreKind.PROBABILITIES, lambda r: model.predict_proba(r.to_numpy()))
    model = LinearSVC().fit(sample, TWO)
    path.write_bytes(to_onnx(model, sample[:1]).SerializeToString())
    margins = model.decision_function
    check(path, TWO, ScoreKind.RANKING, lambda r: np.outer(margins(r.to_numpy()), [-1, 1]))
