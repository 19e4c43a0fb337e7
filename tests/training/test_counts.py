import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMClassifier
from scipy import stats
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import BernoulliNB, CategoricalNB, GaussianNB, MultinomialNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    MaxAbsScaler,
    MinMaxScaler,
    OneHotEncoder,
    OrdinalEncoder,
    StandardScaler,
)
from sklearn.tree import DecisionTreeClassifier
from xgboost import XGBClassifier

from ldpaudit import Auditor, Categorical, Gate, Inference, Training
from ldpaudit.report.pages import render_html
from ldpaudit.training.runs import Collection
from ldpaudit.training.stage import training_rules
from ldpaudit.training.tabular import TabularTrainer, weight_arguments

rng = np.random.default_rng(0)
TABLE = pd.DataFrame({"a": rng.integers(0, 3, 3000), "b": rng.binomial(3, 0.3, 3000)})
TABLE["y"] = (TABLE.a + TABLE.b + rng.logistic(size=3000) > 2.5).astype(int)
INPUTS = TABLE[["a", "b"]]


def auditor_of(model, table=TABLE, **keys):
    return Auditor(
        model, table, train=table, label="y", private={"a": Categorical([0, 1, 2])}, **keys
    )


@pytest.mark.parametrize(
    "model",
    [
        LogisticRegression(C=0.01, tol=1e-8),
        BernoulliNB(),
        CategoricalNB(),
        GaussianNB(),
        MultinomialNB(),
        DecisionTreeClassifier(max_depth=2),
        make_pipeline(StandardScaler(), LogisticRegression(C=0.01, tol=1e-8)),
        make_pipeline(OrdinalEncoder(), MaxAbsScaler(), GaussianNB()),
        make_pipeline(
            make_column_transformer((OneHotEncoder(), ["a"]), remainder=MinMaxScaler()),
            BernoulliNB(),
        ),
    ],
    ids=lambda model: " ".join(str(model).split())[:40],
)
def test_counted_rows_fit_as_repeated_rows_do(model):
    distinct = TABLE.value_counts().reset_index()
    weights = dict.fromkeys(weight_arguments(model), distinct["count"].to_numpy(float))
    counted = clone(model).fit(distinct[["a", "b"]], distinct.y, **weights)
    repeated = clone(model).fit(INPUTS, TABLE.y)
    assert counted.predict_proba(INPUTS) == pytest.approx(repeated.predict_proba(INPUTS), abs=1e-6)
    found = auditor_of(repeated).run(Inference(enabled=False), Training(epsilons=50, runs=2))
    for candidate in found.training:
        assert candidate.accuracy.clean == pytest.approx(repeated.score(INPUTS, TABLE.y))
        assert candidate.accuracy_loss.value == pytest.approx(0)


@pytest.mark.parametrize(
    "model",
    [
        LGBMClassifier(),
        HistGradientBoostingClassifier(),
        RandomForestClassifier(),
        MLPClassifier(),
        KNeighborsClassifier(),
        XGBClassifier(),
        DecisionTreeClassifier(min_samples_leaf=5),
        LogisticRegression(class_weight="balanced"),
        make_pipeline(OneHotEncoder(min_frequency=5), LogisticRegression()),
        make_pipeline(make_column_transformer((StandardScaler(), ["a"])), LogisticRegression()),
    ],
    ids=lambda model: " ".join(str(model).split())[:40],
)
def test_other_models_get_repeated_rows(model):
    assert weight_arguments(model) is None


def test_weights_are_whole_positive_counts_even_when_noise_swamps_the_table(monkeypatch):
    seen, fit = [], TabularTrainer.fit
    monkeypatch.setattr(
        TabularTrainer,
        "fit",
        lambda s, data, seed: seen.append(data.counts) or fit(s, data, seed),
    )
    auditor = auditor_of(GaussianNB().fit(INPUTS, TABLE.y))
    auditor.run(Inference(enabled=False), Training(epsilons=0.01, runs=5, correction="reconstruct"))
    assert len(seen) > 10
    assert all(counts.min() >= 1 and counts.sum() == len(TABLE) for counts in seen)


def test_counts_drawn_directly_have_the_law_of_people_randomised_one_by_one():
    subject = auditor_of(GaussianNB().fit(INPUTS, TABLE.y))._evaluator.subject
    collection = Collection(subject.train, "y", training_rules(subject, "both", 1, "per_column"))
    draws = [collection.collect(np.random.default_rng(seed)) for seed in range(500)]
    assert draws[0].counts is not None
    counts = np.array([collection.table(sample).sum(axis=0).ravel() for sample in draws])
    a, y = (np.where(np.eye(k), np.e, 1) / (k - 1 + np.e) for k in (3, 2))
    chances = np.kron(a, y)[TABLE.a * 2 + TABLE.y]
    mean, variance = chances.sum(axis=0), (chances * (1 - chances)).sum(axis=0)
    assert np.abs(counts.mean(axis=0) - mean).max() < 4 * np.sqrt(variance.max() / 500)
    assert counts.var(axis=0) == pytest.approx(variance, rel=0.25)


def test_single_runs_show_what_their_mean_hides():
    # Either constant model costs one group everything, and the other nothing.
    y = np.arange(400) % 2
    table = pd.DataFrame({"a": y, "y": y, "g": np.where(y, "odd", "even")})
    auditor = auditor_of(BernoulliNB().fit(table[["a"]], y), table, groups=["g"])
    training = Training(settings="labels", epsilons=0.001, runs=60, correction="none")
    result = auditor.run(Inference(enabled=False), training, Gate(max_disparity=0.3))
    candidate = result.training[0]
    grouping = candidate.groupings["g"]
    over = grouping.run_disparities.count(1.0)
    assert grouping.disparity.value < 0.3 < over / 60
    assert candidate.collapsed_runs == over
    exact = stats.binomtest(over, 60).proportion_ci()
    share = grouping.runs_over_limit
    assert (share.value, share.lower, share.upper) == pytest.approx((over / 60, *exact))
    assert {"runs_over_limit", "collapsed_runs"} <= {finding.code for finding in result.findings}
    assert f"{over} of 60" in render_html(result)
