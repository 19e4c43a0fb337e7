"""The setting `threshold`: its errors, and that retraining, plans and checkpoints follow it."""

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMClassifier
from sklearn.base import clone
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

from ldpaudit import Auditor, Gate, Inference, InputError, Numeric, Training
from ldpaudit.mechanisms import RandomizedResponse
from ldpaudit.models import Threshold
from ldpaudit.training.stage import trainer_for
from ldpaudit.training.trainer import TrainingSet

pytestmark = pytest.mark.quick

RNG = np.random.default_rng(0)
ROWS = pd.DataFrame({"x": RNG.integers(-3, 4, 600) * 1.0, "z": RNG.integers(0, 2, 600) * 1.0})
CODES = (ROWS.x + ROWS.z + RNG.logistic(size=600) > 0).to_numpy(int)
LABELS = np.array(["no", "yes"])[CODES]
MODEL = LogisticRegression().fit(ROWS, LABELS)
CLEAN = TrainingSet(np.arange(600), {}, CODES)


def auditor_of(model=MODEL, labels=LABELS, **keywords):
    table = ROWS.assign(y=labels)
    return Auditor(model, table, label="y", private={"x": Numeric(-3, 3)}, **keywords)


def trainer_of(model, training=None, labels=LABELS, **keywords):
    auditor = auditor_of(model, labels, train=ROWS.assign(y=labels), **keywords)
    return trainer_for(auditor._evaluator.subject, training or Training())


def codes_of(result):
    return {finding.code for finding in result.findings}


@pytest.mark.parametrize("value", [0, 1, -0.1, 15, True, "0.2", float("nan")])
def test_a_value_that_is_no_probability_is_refused(value):
    with pytest.raises(InputError, match=r"threshold: .* above 0 and below 1"):
        auditor_of(threshold=value)


def test_models_that_cannot_take_a_threshold_are_refused():
    with pytest.raises(InputError, match="scores that are not probabilities"):
        auditor_of(LinearSVC().fit(ROWS, LABELS), threshold=0.2)
    with pytest.raises(InputError, match="labels alone"):
        auditor_of(lambda rows: MODEL.predict(rows), threshold=0.2)
    with pytest.raises(InputError, match="the recipe has no `predict_proba`"):
        auditor_of(recipe=LinearSVC(), threshold=0.2)
    three = np.arange(600) % 3
    with pytest.raises(InputError, match="the model has 3"):
        auditor_of(LogisticRegression().fit(ROWS, three), three, threshold=0.2)


def test_a_single_precision_probability_reaches_the_threshold_that_it_stands_for():
    probabilities = np.array([[0.65, 0.35]], np.float32)
    assert float(probabilities[0, 1]) < 0.35
    assert Threshold(0.35, 1).decide(probabilities).tolist() == [1]


def test_the_share_selected_is_that_of_the_thresholds_class_where_none_is_named():
    inference = Inference(mechanisms="laplace", epsilons=4, regions=False)
    rate = auditor_of(threshold=0.1).run(inference, jobs=1).inference[0].selection_rate
    named = auditor_of(threshold=0.1, positive=MODEL.classes_[1]).run(inference, jobs=1)
    assert rate == named.inference[0].selection_rate
    assert rate.clean == pytest.approx(np.mean(MODEL.predict_proba(ROWS)[:, 1] >= 0.1))


def test_expected_accuracy_is_that_of_the_threshold():
    accuracy = np.mean((MODEL.predict_proba(ROWS)[:, 1] >= 0.1) == CODES)
    auditor_of(threshold=0.1, expected_accuracy=round(accuracy, 3))
    with pytest.raises(InputError, match="expected_accuracy"):
        auditor_of(threshold=0.1, expected_accuracy=round(MODEL.score(ROWS, LABELS), 3))


@pytest.mark.parametrize("positive", ["no", "yes"])
@pytest.mark.parametrize(
    "model",
    [
        LogisticRegression(),
        make_pipeline(StandardScaler(), LogisticRegression()),
        RandomForestClassifier(5, random_state=0),
        LGBMClassifier(n_estimators=30, verbose=-1),
    ],
    ids=["counts and blocks", "pipeline", "forest", "LightGBM"],
)
def test_retrained_copies_are_cut_at_the_threshold(model, positive):
    model, place = clone(model).fit(ROWS, LABELS), int(positive == "yes")
    trainer = trainer_of(model, threshold=0.15, positive=positive)
    copies = [trainer.fit(CLEAN, 0)]
    if trainer.fits_blocks:
        copies += trainer.fit_block([TrainingSet(CLEAN.rows, {}, CODES, np.ones(600, int))], [0])
    for replaced in ({}, {"x": ROWS.x.to_numpy()[::-1]}):
        probabilities = model.predict_proba(ROWS.assign(**replaced))
        expected = np.where(probabilities[:, place] >= 0.15, place, 1 - place)
        assert (expected != probabilities.argmax(axis=1)).any()
        for copy in copies:
            assert copy.predict(replaced).tolist() == expected.tolist()
            np.testing.assert_allclose(copy.class_scores(replaced), probabilities, atol=2e-3)


def test_a_copy_gives_no_probability_to_a_class_that_it_never_saw():
    three = np.digitize(ROWS.x, [-1.5, 1.5])
    trainer = trainer_of(RandomForestClassifier(3).fit(ROWS, three), labels=three)
    kept = np.flatnonzero(three != 1)
    scores = trainer.fit(TrainingSet(kept, {}, three[kept]), 0).class_scores({})
    assert (scores[:, 1] == 0).all()
    assert scores[kept].argmax(axis=1).tolist() == three[kept].tolist()


@pytest.mark.parametrize("model", [MODEL, make_pipeline(StandardScaler(), LogisticRegression())])
def test_the_forward_loss_is_cut_on_the_true_classes_probabilities(model):
    model, noise = clone(model).fit(ROWS, LABELS), RandomizedResponse(epsilon=12.0, size=2)
    data = TrainingSet(CLEAN.rows, {}, CODES, label_noise=noise)
    copy, probabilities = trainer_of(model, threshold=0.15).fit(data, 0), model.predict_proba(ROWS)
    np.testing.assert_allclose(copy.class_scores({}), probabilities, atol=2e-3)
    assert copy.predict({}).tolist() == (probabilities[:, 1] >= 0.15).tolist()


@pytest.mark.parametrize("with_sigmoid", [False, True])
def test_torch_copies_are_cut_at_the_threshold(with_sigmoid):
    nn = pytest.importorskip("torch").nn
    module = nn.Sequential(nn.Linear(2, 1), *[nn.Sigmoid()] * with_sigmoid)
    training = Training(epochs=120, batch_size=600, learning_rate=0.1, device="cpu")
    copy = trainer_of(module, training, CODES, threshold=0.15).fit(CLEAN, 0)
    probabilities = copy.class_scores({})
    np.testing.assert_allclose(probabilities, MODEL.predict_proba(ROWS), atol=0.02)
    assert copy.predict({}).tolist() == (probabilities[:, 1] >= 0.15).tolist()


def test_replacing_the_models_threshold_is_reported():
    model = FixedThresholdClassifier(LogisticRegression(), threshold=0.8).fit(ROWS, LABELS)
    inference = Inference(mechanisms="rr", epsilons=4)
    assert "threshold_replaced" in codes_of(auditor_of(model, threshold=0.2).run(inference))
    assert "threshold_replaced" not in codes_of(auditor_of(threshold=0.2).run(inference))


@pytest.mark.parametrize(
    ("keywords", "differs"),
    [
        ({"threshold": 0.15}, False),
        ({"threshold": 0.15, "positive": "yes"}, False),
        ({"threshold": 0.15, "positive": "no"}, True),
        ({"threshold": 0.3}, True),
        ({}, True),
    ],
)
def test_a_plan_remembers_the_decision_that_it_was_made_for(keywords, differs):
    plan = auditor_of(threshold=0.15).plan("piecewise", 4)
    result = auditor_of(**keywords).run(Inference(plan=plan))
    assert ("plan_for_other_threshold" in codes_of(result)) == differs
    assert result.setup.threshold == keywords.get("threshold")


def test_checkpoints_of_another_threshold_are_not_reused(tmp_path):
    def utility(threshold, checkpoints):
        inference = Inference(mechanisms="laplace", epsilons=2, regions=False)
        result = auditor_of(threshold=threshold).run(inference, checkpoints=checkpoints)
        return result.inference[0].utility.average.value

    # The two give the same clean answers, so only the setting tells their work apart.
    second = MODEL.predict_proba(ROWS)[:, 1]
    assert ((second >= 0.15) == (second >= 0.16)).all()
    assert utility(0.15, tmp_path) != utility(0.16, tmp_path) == utility(0.16, None)


def test_a_design_keeps_the_answers_of_the_threshold():
    rng = np.random.default_rng(1)
    rows = pd.DataFrame({"x": rng.uniform(-3, 3, 4000), "z": 0.0})
    answers = np.where(MODEL.predict_proba(rows)[:, 1] >= 0.15, "yes", "no")
    keywords = {"label": "y", "private": {"x": Numeric(-3, 3)}, "threshold": 0.15}
    auditor = Auditor(MODEL, rows.assign(y=answers), **keywords)
    plan = auditor.design(Gate(max_accuracy_loss=0.05))
    result = auditor.run(Inference(plan=plan, regions=False))
    # One question, on which side of the cut a person lies, needs about ε = log(0.95 / 0.05).
    assert plan.epsilon_total < 3.5
    assert result.inference[0].accuracy.private.value > 0.94
    assert "plan_for_other_threshold" not in codes_of(result)
