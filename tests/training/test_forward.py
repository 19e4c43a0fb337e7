import lightgbm
import numpy as np
import pandas as pd
import pytest
from scipy.optimize import approx_fprime
from scipy.special import softmax
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_selection import SelectFromModel
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier

from ldpaudit import Auditor, Inference, InputError, Numeric, Training
from ldpaudit.mechanisms import RandomizedResponse
from ldpaudit.training.forward import class_logits, forward_loss, with_forward_loss


@pytest.mark.parametrize("classes", [2, 5])
@pytest.mark.parametrize("epsilon", [0.01, 1, 30])
def test_loss_and_gradient_follow_the_matrix_formula(classes, epsilon):
    rng = np.random.default_rng(0)
    logits, labels = rng.normal(0, 2, (6, classes)), rng.integers(classes, size=6)
    matrix = np.where(np.eye(classes), np.exp(epsilon), 1) / (classes - 1 + np.exp(epsilon))

    def explicit(flat):
        return -np.log((softmax(flat.reshape(6, -1), axis=1) @ matrix)[np.arange(6), labels])

    noise = RandomizedResponse(size=classes, epsilon=epsilon)
    loss, gradient, _ = forward_loss(logits, labels, noise)
    assert loss == pytest.approx(explicit(logits))
    slopes = approx_fprime(logits.ravel(), lambda flat: explicit(flat).sum())
    assert gradient.ravel() == pytest.approx(slopes, abs=1e-6)


def test_loss_is_finite_where_probabilities_underflow():
    noise = RandomizedResponse(size=2, epsilon=1000)
    loss, gradient, _ = forward_loss(np.array([[0.0, 900.0]]), np.array([0]), noise)
    assert loss == pytest.approx([900])
    assert gradient.ravel() == pytest.approx([-1, 1])


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize(
    "estimator",
    [LogisticRegression(), lightgbm.LGBMClassifier(learning_rate=0.4, n_estimators=60, verbose=-1)],
    ids=["logistic", "LightGBM"],
)
def test_only_the_forward_loss_recovers_the_clean_probabilities(estimator, classes):
    rng = np.random.default_rng(0)
    x, grid = rng.integers(-1, 2, (30_000, 1)).astype(float), np.array([[-1.0], [0.0], [1.0]])
    slopes = np.linspace(-1, 1, classes)
    labels = (x * slopes + rng.gumbel(size=(len(x), classes))).argmax(axis=1)
    noise, truth = RandomizedResponse(size=classes, epsilon=1), softmax(grid * slopes, axis=1)
    noisy = noise.sample(labels, rng)

    corrected = with_forward_loss(estimator, noise).fit(x, noisy)
    found = softmax(class_logits(corrected.decision_function(grid)), axis=1)
    assert np.abs(found - truth).max() < 0.035
    assert np.abs(estimator.fit(x, noisy).predict_proba(grid) - truth).max() > 0.15


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:Setting penalty")
@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize(
    "penalty",
    [{}, {"C": 0.1}, {"C": np.inf}, {"alpha": 10}, {"alpha": 0}, {"penalty": None, "C": 0.1}],
    ids=str,
)
def test_without_noise_forward_logistic_regression_is_scikit_learns(classes, penalty):
    if not penalty.keys() <= LogisticRegression().get_params().keys():
        pytest.skip("this version of scikit-learn names the penalty in another way")
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 3))
    labels = (x[:, :classes] + rng.gumbel(size=(300, classes))).argmax(axis=1)
    plain = LogisticRegression(**penalty, tol=1e-8).fit(x, labels)
    forward = with_forward_loss(plain, RandomizedResponse(size=classes, epsilon=50)).fit(x, labels)
    assert pytest.approx(plain.coef_, abs=1e-4) == forward.coef_.T


rng = np.random.default_rng(1)
TABLE = pd.DataFrame(
    {"x": rng.normal(size=5000), "kind": pd.Categorical(rng.choice(list("ab"), 5000))}
)
TABLE["y"] = (TABLE.x + (TABLE.kind == "a") + rng.logistic(0, 0.3, 5000) > 1.3).astype(int)
NUMBERS = TABLE.assign(kind=TABLE.kind.cat.codes)


def train(model, table, **keys):
    auditor = Auditor(
        model, table[4000:], train=table[:4000], label="y", private={"x": Numeric(-4, 4)}
    )
    return auditor.run(Inference(enabled=False), Training(epsilons=2, runs=2, **keys)).training


@pytest.mark.parametrize("kind", ["pipeline", "classifier", "booster"])
def test_auto_uses_forward_on_a_sparse_table_with_noisy_labels(kind):
    table = NUMBERS if kind == "pipeline" else TABLE
    inputs = table[["x", "kind"]]
    if kind == "booster":
        settings = {"objective": "binary", "num_leaves": 4, "verbose": -1}
        model = lightgbm.train(settings, lightgbm.Dataset(inputs, table.y), 40)
    elif kind == "classifier":
        model = lightgbm.LGBMClassifier(num_leaves=4, n_estimators=40, verbose=-1).fit(
            inputs, table.y
        )
    else:
        model = make_pipeline(StandardScaler(), LogisticRegression()).fit(inputs, table.y)
    found = {
        candidate.setting: candidate
        for candidate in train(model, table, settings=["labels", "both"])
    }
    assert [c.correction for c in found.values()] == ["forward", "reconstruct"]
    assert abs(found["labels"].accuracy_loss.value) < 0.015


@pytest.mark.parametrize(
    "model", [RandomForestClassifier(3), LogisticRegression(class_weight="balanced")]
)
def test_forward_is_refused_where_the_loss_cannot_be_replaced(model):
    model.fit(NUMBERS[["x", "kind"]], NUMBERS.y)
    with pytest.raises(InputError, match="`forward` does not apply"):
        train(model, NUMBERS, correction="forward")
    assert train(model, NUMBERS, settings="labels")[0].correction == "none"


class OwnBooster(lightgbm.LGBMClassifier):
    def predict(self, features):
        return (self.predict_proba(features)[:, 1] > 0.9) * 1


@pytest.mark.parametrize(
    "model",
    [
        lightgbm.LGBMClassifier(
            n_estimators=9, pos_bagging_fraction=0.3, subsample_freq=1, verbose=-1
        ),
        OwnBooster(n_estimators=9, verbose=-1),
        DecisionTreeClassifier(max_depth=2, monotonic_cst=np.array([1, 0])),
    ],
    ids=["bagging by class", "subclass", "array setting"],
)
def test_auto_keeps_a_fit_that_the_forward_model_would_change(model):
    model.fit(NUMBERS[["x", "kind"]], NUMBERS.y)
    assert train(model, NUMBERS, settings="labels")[0].correction == "none"


@pytest.mark.parametrize(
    "last", [LogisticRegression(), lightgbm.LGBMClassifier(n_estimators=20, verbose=-1)]
)
def test_a_pipelines_earlier_steps_get_the_classes_by_name(last):
    table = NUMBERS.assign(y=np.array(["low", "mid", "high"])[np.digitize(NUMBERS.x, [-0.5, 0.5])])
    chooser = DecisionTreeClassifier(max_depth=2, class_weight={"low": 1, "mid": 2, "high": 1})
    model = make_pipeline(SelectFromModel(chooser), last).fit(table[["x", "kind"]], table.y)
    (found,) = train(model, table, settings="labels")
    assert found.correction == "forward"
    assert found.accuracy.private.value > 0.9
