import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from ldpaudit import Auditor, Inference, InputError, Numeric, Training
from ldpaudit.training import forward as forward_models
from ldpaudit.training.stage import trainer_for
from ldpaudit.training.trainer import TrainingSet

pytestmark = pytest.mark.quick

X = np.tile([-3.0, -2.0, 2.0, 3.0], 20)
TABLE = pd.DataFrame({"x": X, "y": (X > 0).astype(int)})


def auditor_of(model):
    if hasattr(model, "fit"):
        model.fit(TABLE[["x"]], TABLE.y)
    private = {"x": Numeric(-3, 3)}
    return Auditor(model, TABLE, train=TABLE, label="y", features=["x"], private=private)


@pytest.mark.parametrize(
    ("model", "keys"),
    [
        (LogisticRegression(), {}),
        (make_pipeline(StandardScaler(), LogisticRegression()), {}),
        (RandomForestClassifier(3), {}),
        ("torch", {"epochs": 30, "learning_rate": 0.1}),
    ],
)
def test_a_fitted_copy_predicts_clean_and_replaced_rows(model, keys):
    if model == "torch":
        model = pytest.importorskip("torch").nn.Linear(1, 2)
    trainer = trainer_for(auditor_of(model)._evaluator.subject, Training(**keys))
    fitted = trainer.fit(TrainingSet(np.arange(len(X)), {}, TABLE.y.to_numpy()), 0)
    served = np.random.default_rng(0).permutation(X)
    assert fitted.predict({"x": served}).tolist() == (served > 0).tolist()
    assert fitted.predict({}).tolist() == (X > 0).tolist()


def run(auditor, correction):
    training = Training(settings="labels", epsilons=1, runs=1, correction=correction)
    return auditor.run(Inference(enabled=False), training, jobs=1)


def test_our_bug_inside_a_fit_surfaces_as_itself(monkeypatch):
    monkeypatch.delattr(forward_models, "prior_scores")
    with pytest.raises(NameError, match="prior_scores"):
        run(auditor_of(make_pipeline(StandardScaler(), LogisticRegression())), "forward")


@pytest.mark.parametrize("fit", [lambda self, x, y: self.absent, lambda self, x, y, more: self])
def test_the_models_fault_is_bad_input(fit, monkeypatch):
    auditor = auditor_of(RandomForestClassifier(3))
    monkeypatch.setattr(RandomForestClassifier, "fit", fit)
    with pytest.raises(InputError, match="could not be fitted on the clean training rows"):
        run(auditor, "none")
