"""A small table with every kind of column, and checks that an audit reads a model rightly."""

import pickle

import numpy as np
import pandas as pd
import pytest

import ldpaudit

NUMBERS = ["age", "hours worked", "zone"]
GRADES = ["low", "mid", "high", "top"]
AGE = {"age": ldpaudit.Numeric(18, 80, levels=5)}
SEX = {"sex": ldpaudit.Categorical(["F", "M"])}
NO_TRAINING = ldpaudit.Training(enabled=False)
NO_INFERENCE = ldpaudit.Inference(enabled=False)
NO_DESIGN = ldpaudit.Design(enabled=False)
RR = ldpaudit.Inference(mechanisms=["rr"], epsilons=[1], regions=False)


def people(rows=300, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "age": rng.integers(18, 81, rows),
            "hours worked": rng.integers(0, 240, rows) / 4,
            "zone": rng.integers(10, 16, rows),
            "sex": rng.choice(["F", "M"], rows),
            "job": rng.choice(["clerk", "nurse", "?", "smith"], rows),
            "grade": rng.choice(GRADES, rows),
        }
    )
    score = (
        (frame.age - 49) / 18
        + (frame["hours worked"] - 30) / 25
        + 1.5 * (frame.zone % 2 - 0.5)
        + 1.5 * (frame.job.isin(["?", "nurse"]) - 0.5)
        + (frame.sex == "M")
        + (frame.grade.map(GRADES.index) % 3 - 1.25)
        + rng.normal(size=rows)
    )
    frame["y"] = (score > 0).astype(int)
    return frame.set_axis(rng.permutation(rows) + 1000)


def with_categories(frame):
    kinds = {
        "sex": pd.CategoricalDtype(["M", "F"]),
        "job": pd.CategoricalDtype(["smith", "?", "nurse", "clerk"]),
        "grade": pd.CategoricalDtype(GRADES, ordered=True),
    }
    return frame.astype(kinds)


def inputs(frame):
    return frame.drop(columns="y")


def in_form(frame, form, path):
    if form == "frame":
        return frame
    path = path.with_suffix(f".{form}")
    getattr(frame, f"to_{form}")(path, index=False)
    return path


def infer(model, test, private=AGE, **keywords):
    keywords.setdefault("label", "y")
    return ldpaudit.Auditor(model, test, private=private, **keywords).run(RR, NO_TRAINING)


def clean_accuracy(result):
    return result.inference[0].accuracy.clean


def codes(result):
    return {finding.code for finding in result.findings}


def both_stages(model, test, train, private=AGE, correction="none", **keywords):
    auditor = ldpaudit.Auditor(model, test, label="y", private=private, train=train, **keywords)
    training = ldpaudit.Training(settings=["both"], epsilons=[2], runs=2, correction=correction)
    return auditor.run(RR, training, jobs=1)


def assert_faithful(model, predictions, test, train, folder, private=AGE, forms=("frame", "csv")):
    """For a model whose fit has no randomness: the audit and its baseline both reproduce it."""
    before, copies = pickle.dumps(model), (test.copy(deep=True), train.copy(deep=True))
    expected = np.mean(predictions == test.y.to_numpy())
    results = [
        both_stages(
            model,
            in_form(test, form, folder / "test"),
            in_form(train, form, folder / "train"),
            private,
        )
        for form in forms
    ]
    for result in results:
        assert clean_accuracy(result) == pytest.approx(expected, abs=1e-12)
        assert result.training[0].accuracy.clean == pytest.approx(expected, abs=1e-12)
        assert result.candidates == results[0].candidates
        assert not codes(result) & {"random_predictions", "unseen_category"}
    assert pickle.dumps(model) == before
    pd.testing.assert_frame_equal(test, copies[0])
    pd.testing.assert_frame_equal(train, copies[1])
