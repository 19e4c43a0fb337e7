"""Attaching a wide table takes few calls of the model, and still finds what is wrong."""

import numpy as np
import pandas as pd
import pytest
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from ldpaudit import Auditor, Categorical, Numeric
from ldpaudit.attach import input_values

AGE = {"age": Numeric(0, 1)}
WORDS = ["Red", "Green", "Blue"]


def table(count, values=WORDS):
    rng = np.random.default_rng(0)
    columns = {f"t{number}": rng.choice(values, 300) for number in range(count)}
    return pd.DataFrame(columns).assign(age=rng.random(300), y=rng.integers(2, size=300))


def voting(words, calls=None, refusing=None):
    """A model that gives labels alone, and counts one word in each of some inputs."""

    def model(frame):
        if calls is not None:
            calls.append(len(frame))
        if refusing and (frame[refusing] != "Red").any():
            raise ValueError("unknown category")
        votes = sum((frame[name] == word).to_numpy() for name, word in words.items())
        return (votes + (frame.age.to_numpy() > 0.5)) % 2

    return model


def found(model, test, private=AGE):
    subject = Auditor(model, test, label="y", private=private)._evaluator.subject
    idle = {f.fields["column"] for f in subject.findings if f.code == "input_without_effect"}
    return subject, idle


@pytest.mark.parametrize("values", [WORDS, [1, 2, 3]])
def test_calls_do_not_grow_with_the_inputs(values):
    counts = []
    for count in (8, 24):
        model = voting({"t1": values[0], "t5": values[1]}, calls := [])
        _, idle = found(model, table(count, values))
        unused = {f"t{number}" for number in range(count)} - {"t1", "t5"}
        assert idle == (unused if values is WORDS else set())
        counts.append(len(calls))
    assert counts[1] <= 1.2 * counts[0]


def test_inputs_that_clearly_matter_take_one_call_for_each_check():
    test, calls = table(3, [1, 2, 3]), []
    test["y"] = (test.age + test.t0 + test.t1 - test.t2 > 2.5).astype(int)

    class Counting(LogisticRegression):
        def decision_function(self, rows):
            calls.append(len(rows))
            return super().decision_function(rows)

    assert found(Counting().fit(test.drop(columns="y"), test.y), test)[1] == set()
    # Two for the inputs' forms, one for the test rows, two to repeat them, one for `age`, and one
    # for the kind of scores.
    assert len(calls) == 7


def test_rounding_that_depends_on_the_place_in_a_batch_is_not_a_response():
    test = table(1, [1, 2, 3])

    class Rounding(ClassifierMixin, BaseEstimator):
        classes_ = np.array([0, 1])

        def fit(self, rows, labels):
            self.feature_names_in_ = np.array(rows.columns, dtype=object)
            return self

        def predict_proba(self, rows):
            second = rows.t0.to_numpy() / 3.5 + 1e-5 * (np.arange(len(rows)) % 3)
            return np.column_stack([1 - second, second])

        def predict(self, rows):
            return self.predict_proba(rows).argmax(axis=1)

    assert found(Rounding().fit(test.drop(columns="y"), test.y), test)[1] == {"age"}


def test_idle_private_columns_are_told_from_the_others():
    private = AGE | {f"t{number}": Categorical(WORDS) for number in range(8)}
    _, idle = found(voting({"t0": "Red", "t3": "Blue", "t7": "Red"}), table(8), private)
    assert idle == {"t1", "t2", "t4", "t5", "t6"}


def test_an_input_whose_change_is_refused_hides_no_other():
    model = voting({"t1": "Red"}, refusing="t2")
    assert found(model, table(5).assign(t2="Red"))[1] == {"t0", "t3", "t4"}


def test_the_few_inputs_that_were_saved_in_another_form_are_restored():
    words = {"t1": "Red", "t4": "red", "t9": " Blue"}
    subject, idle = found(voting(words), table(12))
    conversions = subject.model.input_values.conversions
    assert conversions == {"t4": "text in lower case", "t9": "text after a space"}
    assert not idle & set(words)


@pytest.mark.parametrize(
    ("unknown", "gap"), [("error", None), ("ignore", None), ("ignore", ""), ("error", "?")]
)
def test_joint_trials_settle_what_single_ones_do(tmp_path, monkeypatch, unknown, gap):
    test = table(7)
    test["t2"] = test.t2.mask(test.index % 5 == 0, gap or "") if gap is not None else test.t2
    imputer = SimpleImputer(missing_values="?", strategy="most_frequent")
    encoder = make_pipeline(imputer, OneHotEncoder(handle_unknown=unknown))
    inputs = test.drop(columns="y")
    columns = make_column_transformer((encoder, list(inputs)[:-1]), remainder="passthrough")
    model = make_pipeline(columns, LogisticRegression()).fit(inputs, test.y)
    test.to_csv(tmp_path / "test.csv", index=False)
    together, _ = found(model, tmp_path / "test.csv")
    monkeypatch.setattr(input_values, "_FEWEST_INPUTS", 100)
    singly, _ = found(model, tmp_path / "test.csv")
    assert together.model.input_values == singly.model.input_values
    assert together.clean.tolist() == model.predict(inputs).tolist()
