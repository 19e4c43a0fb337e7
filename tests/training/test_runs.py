import math
from typing import ClassVar

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.tree import DecisionTreeClassifier

from ldpaudit import Auditor, Categorical, Inference, Numeric, Training
from tests.training import acs

OFF = Inference(enabled=False)


def table_of(rows):
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 9, rows)
    y = (x + rng.normal(size=rows) > 4.5).astype(int)
    return pd.DataFrame({"x": x, "c": rng.integers(2, size=rows), "y": y})


def auditor_of(model, table, train=None, **options):
    model.fit(table[["x", "c"]], table["y"])
    private = {"x": Numeric(0, 9), "c": Categorical([0, 1], share=2)}
    train = table if train is None else train
    return Auditor(model, table, train=train, label="y", private=private, groups=["c"], **options)


def codes(result):
    return {finding.code for finding in result.findings}


class Spy(DecisionTreeClassifier):
    fitted_on: ClassVar = []

    def fit(self, features, labels):
        self.fitted_on.append(features.assign(y=np.asarray(labels)))
        return super().fit(features, labels)


@pytest.mark.parametrize(
    ("setting", "budget", "expected"),
    [
        ("labels", "total", {"y": 2}),
        ("features", "per_column", {"x": 2, "c": 2}),
        ("both", "total", {"x": 0.5, "c": 1, "y": 0.5}),
    ],
)
def test_each_setting_randomises_its_columns_at_the_epsilon_shown(setting, budget, expected):
    table = table_of(20_000)
    auditor = auditor_of(Spy(max_depth=1), table, budget=budget)
    Spy.fitted_on.clear()
    training = Training(settings=setting, epsilons=2, runs=2, correction="none")
    (candidate,) = auditor.run(OFF, training, jobs=1).training
    assert candidate.epsilon_by_column == expected
    assert candidate.epsilon_total == sum(expected.values())
    baseline, _, first, second = Spy.fitted_on
    assert (baseline == table).all(axis=None)
    assert not first.equals(second)
    for name, size in (("x", 10), ("c", 2), ("y", 2)):
        if name in expected:
            kept = 1 / (1 + (size - 1) * math.exp(-expected[name]))
            assert (first[name] == table[name].round()).mean() == pytest.approx(kept, abs=0.012)
        else:
            assert (first[name] == table[name]).all()


def test_the_seed_alone_decides_the_result():
    def run(seed, jobs):
        auditor = auditor_of(RandomForestClassifier(2, random_state=0), table_of(200), seed=seed)
        training = Training(settings="both", epsilons=1, runs=7)
        return auditor.run(OFF, training, jobs=jobs).training

    alone = run(0, 1)
    assert alone == run(0, 2)
    assert alone != run(1, 1)
    assert len(set(alone[0].groupings["c"].run_disparities)) == 7


def test_the_baseline_shares_each_runs_model_seed():
    auditor = auditor_of(RandomForestClassifier(1, random_state=0), table_of(200))
    training = Training(settings="labels", epsilons=1000, runs=4)
    (candidate,) = auditor.run(OFF, training, jobs=1).training
    assert candidate.groupings["c"].run_disparities == [0, 0, 0, 0]
    assert candidate.accuracy_loss.value == 0


def test_a_run_left_with_one_class_counts_as_a_constant_model():
    table = pd.DataFrame({"x": [0, 9, 0, 9] * 20, "c": [0, 0, 1, 1] * 20, "y": [0, 1] * 40})
    auditor = auditor_of(LogisticRegression(), table, train=table[:2])
    training = Training(settings="labels", epsilons=1, runs=60, correction="none")
    result = auditor.run(OFF, training, jobs=1)
    (candidate,) = result.training
    assert "one_class_runs" in codes(result)
    assert len(candidate.groupings["c"].run_disparities) == 60
    # Each of the two labels that survives earns half. Without the constant runs it would be 0.88.
    assert candidate.accuracy.private.value == pytest.approx(1 / (1 + math.exp(-1)), abs=0.1)


def test_a_training_set_that_the_model_did_not_learn_from_is_noticed():
    table, training = table_of(200), Training(settings="labels", epsilons=1, runs=2)
    matching = auditor_of(LogisticRegression(), table).run(OFF, training, jobs=1)
    other = auditor_of(LogisticRegression(), table, train=table.assign(y=1 - table["y"]))
    assert "few_runs" in codes(matching)
    assert "baseline_differs" in codes(other.run(OFF, training, jobs=1)) - codes(matching)


@pytest.fixture(scope="module")
def income(shared_data):
    return acs.split(shared_data("acs_income_ca2018.csv.gz"))


@pytest.mark.parametrize(
    ("name", "men", "women"),
    [("logistic", 0.722, 0.726), ("bayes", 0.722, 0.727), ("lightgbm", 0.723, 0.727)],
)
def test_acs_income_matches_the_papers_accuracy_and_loses_little(income, name, men, women):
    training = Training(settings="labels", epsilons=1, runs=3, correction="reconstruct")
    result = acs.auditor(name, *income).run(OFF, training, jobs=1)
    (candidate,) = result.training
    clean = {group.name: group.accuracy_clean for group in candidate.groupings["SEX"].groups}
    assert clean == pytest.approx({"1": men, "0": women}, abs=0.015)
    assert candidate.accuracy_loss.value < 0.006
    assert "reconstruction_swamped" not in codes(result)


def test_acs_income_falls_to_chance_at_a_tiny_epsilon(income):
    training = Training(settings="labels", epsilons=0.001, runs=30, correction="reconstruct")
    result = acs.auditor("bayes", *income).run(OFF, training, jobs=1)
    assert result.training[0].accuracy_loss.value == pytest.approx(0.22, abs=0.05)
    assert "reconstruction_swamped" in codes(result)
    assert result.verdict != "pass"
