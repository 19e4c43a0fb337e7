"""Each faster way to the runs' predictions, against the plain one."""

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMClassifier
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, RobustScaler, StandardScaler
from sklearn.tree import DecisionTreeClassifier

from ldpaudit import Auditor, Categorical, Inference, Training
from ldpaudit.mechanisms import RandomizedResponse
from ldpaudit.training import tabular
from ldpaudit.training.forward import (
    Bins,
    binary_slopes,
    class_logits,
    forward_loss,
    with_forward_loss,
)
from ldpaudit.training.tabular import Newton, ignores_seed

rng = np.random.default_rng(0)
TABLE = pd.DataFrame({"a": rng.integers(0, 3, 1500), "b": rng.integers(0, 4, 1500)})
TABLE["y"] = (TABLE.a + 0.7 * TABLE.b + rng.logistic(size=1500) > 2.2).astype(int)
INPUTS = TABLE[["a", "b"]]


def trees(**settings):
    return LGBMClassifier(n_estimators=4, learning_rate=0.5, verbose=-1, n_jobs=1, **settings)


def audit(model, jobs=1, checkpoints=None, **keys):
    private = {"a": Categorical([0, 1, 2])}
    auditor = Auditor(model.fit(INPUTS, TABLE.y), TABLE, train=TABLE, label="y", private=private)
    training = Training(**{"settings": "labels", "epsilons": 0.3, "runs": 3} | keys)
    return auditor.run(Inference(enabled=False), training, jobs=jobs, checkpoints=checkpoints)


@pytest.fixture
def fits(monkeypatch):
    seen, fit = [], tabular.TabularTrainer.fit
    monkeypatch.setattr(tabular.TabularTrainer, "fit", lambda *a: seen.append(a[1]) or fit(*a))
    return seen


@pytest.mark.parametrize("epsilon", [0.001, 1, 30, 1000])
def test_the_closed_form_is_the_forward_loss_of_two_classes(epsilon):
    scores = np.tile([-800, -30, -2.5, 0, 0.1, 4, 30, 800], 2)
    labels, noise = np.repeat([0, 1], 8), RandomizedResponse(size=2, epsilon=epsilon)
    _, *general = forward_loss(class_logits(scores), labels, noise)
    for found, expected in zip(binary_slopes(scores, labels, noise), general, strict=True):
        assert found == pytest.approx(expected[:, 1], abs=1e-14)


@pytest.mark.filterwarnings("ignore")
def test_newton_answers_only_as_scikit_learn_does_and_only_where_it_converges():
    rng, answered = np.random.default_rng(1), 0
    for _ in range(150):
        width, scale = rng.integers(1, 7), rng.choice([0.1, 1, 1, 1, 30])
        x = (rng.integers(0, 3, (40, width)) + rng.choice([-1, -1, 0, 20])) * scale
        scores = (x - x.mean(axis=0)) / scale @ rng.normal(0, rng.choice([0.1, 1, 3]), width)
        y = np.append([0, 1], scores[2:] + rng.logistic(size=38) > 0)
        counts = rng.geometric(rng.choice([0.5, 0.01]), 40)
        model = LogisticRegression(
            C=rng.choice([1e-3, 1, np.inf]),
            tol=rng.choice([1e-2, 1e-4, 1e-4, 1e-12]),
            fit_intercept=rng.random() < 0.7,
        ).fit(x, y, counts)
        # Rows ever closer to the boundary from both sides, where a wrong bound would show.
        slope, scores = model.coef_[0], np.outer([-1, 1], np.logspace(-7, 1, 40)).ravel()
        rows = x[0] + np.outer(scores - model.decision_function(x[:1]), np.linalg.pinv([slope]))
        newton = Newton.of(model, 2, x)
        solutions = newton.solve(x[None], y[None], counts[None])
        found = [solutions.classify(newton.design(row[None]), 0.0)[0] for row in rows]
        sure = [answer is not None for answer in found]
        assert [answer[0] for answer in found if answer is not None] == list(
            model.predict(rows)[sure]
        )
        assert not any(sure) or model.n_iter_[0] < 50
        answered += any(sure)
    assert answered > 50


@pytest.mark.parametrize(
    "settings",
    [
        {"solver": "liblinear"},
        {"solver": "saga"},
        {"l1_ratio": 1} if LogisticRegression().l1_ratio == 0 else {"penalty": "l1"},
        {"class_weight": "balanced"},
        {"max_iter": 5},
        {"C": 0},
    ],
    ids=str,
)
def test_newton_leaves_other_problems_alone(settings):
    assert Newton.of(LogisticRegression(**settings), 2, np.zeros((4, 2))) is None


def test_runs_in_blocks_equal_the_estimators(monkeypatch, fits):
    keys = {"settings": "both", "serve": ["clean", "private"], "runs": 12}
    keys["correction"] = ["none", "reconstruct"]
    fast = audit(LogisticRegression(tol=2e-4), **keys)
    assert len(fits) == 1
    monkeypatch.setattr(Newton, "of", lambda *_: None)
    plain = audit(LogisticRegression(tol=2e-4), **keys)
    assert len(fits) == 1 + 1 + 3 * 12
    for ours, theirs in zip(
        [*fast.training, fast.without], [*plain.training, plain.without], strict=True
    ):
        # The labels are the same, and the probabilities agree to the solver's tolerance.
        assert ours.model_dump(exclude={"brier"}) == theirs.model_dump(exclude={"brier"})
        assert ours.brier.private.value == pytest.approx(theirs.brier.private.value, abs=1e-4)


def test_a_run_in_doubt_is_fitted_by_the_estimator_and_recorded(monkeypatch):
    fast = audit(LogisticRegression(tol=0.03))
    assert "newton_in_doubt" in {finding.code for finding in fast.findings}
    monkeypatch.setattr(Newton, "of", lambda *_: None)
    assert fast.training == audit(LogisticRegression(tol=0.03)).training


@pytest.mark.parametrize(("model", "runs"), [(LogisticRegression(), 60), (trees(), 3)])
def test_resuming_changes_nothing(model, runs, tmp_path):
    keys = {"runs": runs, "correction": "none" if runs == 60 else "forward"}
    whole = audit(model, checkpoints=tmp_path, **keys)
    for file in sorted(tmp_path.iterdir())[::2]:
        file.unlink()
    assert audit(model, checkpoints=tmp_path, **keys).training == whole.training


def test_workers_bin_and_fit_the_baseline_themselves():
    keys = {"correction": "forward", "runs": 4}
    assert audit(trees(), jobs=2, **keys).training == audit(trees(), **keys).training


@pytest.mark.parametrize(
    "model",
    [
        LogisticRegression(solver="newton-cholesky"),
        GaussianNB(),
        trees(),
        make_pipeline(
            make_column_transformer((RobustScaler(), ["a"]), remainder=SimpleImputer()), trees()
        ),
    ],
    ids=["logistic", "bayes", "LightGBM", "pipeline"],
)
def test_a_baseline_that_ignores_its_seed_is_fitted_once(model, monkeypatch, fits):
    keys = {"settings": ["labels", "both"], "serve": "private", "correction": "auto"}
    fast = audit(model, **keys)
    assert sum("clean" in data.description for data in fits) == 1
    monkeypatch.setattr(tabular, "ignores_seed", lambda *_: False)
    assert fast.training == audit(model, **keys).training
    assert sum("clean" in data.description for data in fits) == 1 + 3


@pytest.mark.parametrize("classes", [2, 3])
def test_kept_bins_give_the_same_model_as_new_ones(classes):
    noise, bins = RandomizedResponse(size=classes, epsilon=1), Bins()
    features = INPUTS.astype({"a": "category"})
    for seed in range(3):
        labels = noise.sample((TABLE.a + TABLE.y).to_numpy() % classes, np.random.default_rng(seed))
        kept, new = (
            with_forward_loss(trees(random_state=seed), noise)
            .fit(features, labels, bins=cached)
            .decision_function(features)
            for cached in (bins, None)
        )
        assert np.array_equal(kept, new)


@pytest.mark.parametrize(
    "model",
    [
        trees(subsample=0.5, subsample_freq=1),
        trees(colsample_bytree=0.5),
        trees(sub_feature=0.5),
        trees(extra_trees=True),
        trees(boosting_type="dart"),
        trees(data_sample_strategy="goss"),
        trees(subsample_for_bin=1000),
        LogisticRegression(solver="saga"),
        DecisionTreeClassifier(),
        RandomForestClassifier(),
        make_pipeline(StandardScaler(), FunctionTransformer(abs), GaussianNB()),
    ],
    ids=lambda model: " ".join(str(model).split())[-50:],
)
def test_a_model_that_may_draw_is_fitted_for_each_seed(model):
    assert not ignores_seed(clone(model), len(TABLE))


@pytest.mark.parametrize("settings", [{}, {"solver": "lbfgs"}], ids=str)
def test_the_default_solver_gets_every_shortcut_under_any_name(settings, fits):
    audit(LogisticRegression(tol=2e-4, **settings), runs=4, correction="none")
    assert len(fits) == 1
