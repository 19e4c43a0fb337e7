"""What may lead to another method, and what may not."""

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from ldpaudit import Auditor, Inference, Numeric
from ldpaudit.inference import analysis
from ldpaudit.inference.method import ClassProbabilities, Method

pytestmark = pytest.mark.quick

X = pd.DataFrame({"x": np.linspace(0, 1, 100), "z": np.arange(100) % 7})
Y = (X.x > 0.5).astype(int)
TREES = HistGradientBoostingClassifier(max_iter=3).fit(X, Y)


def audit(model, features=X):
    auditor = Auditor(model, features.assign(y=Y), label="y", private={"x": Numeric(0, 1)})
    result = auditor.run(Inference(mechanisms=["laplace"], epsilons=[2], regions=False))
    return result.inference[0], {finding.code: finding for finding in result.findings}


@pytest.mark.parametrize(
    "place",
    [
        "models.sklearn.structure.one_output",
        "models.sklearn.structure.dense",
        "inference.trees.boxes.find_boundaries",
        "inference.method.Weighing",
    ],
)
@pytest.mark.parametrize(
    ("bug", "error"),
    [
        (lambda *_, **__: undefined, NameError),  # noqa: F821
        (lambda: None, TypeError),
        (lambda *_, **__: analysis.Outcome(*[None] * 4).misspelt, AttributeError),
        (lambda *_, **__: X.misspelt, AttributeError),
    ],
)
def test_a_bug_of_our_own_surfaces(monkeypatch, place, bug, error):
    monkeypatch.setattr(f"ldpaudit.{place}", bug)
    with pytest.raises(error):
        audit(TREES)


def test_a_library_with_other_insides_is_sampled_with_a_finding(monkeypatch):
    monkeypatch.setattr("ldpaudit.models.sklearn.structure._histogram_boosting", lambda m: m._gone)
    candidate, findings = audit(TREES)
    assert candidate.method == "sampling"
    assert "_gone" in findings["model_not_read"].fields["reason"]
    assert findings["model_not_read"].fields["reason"] in candidate.method_note


def test_a_step_that_refuses_probe_rows_is_sampled_with_a_finding():
    def picky(frame):
        if len(frame) == 2:  # The two ends of the range.
            raise TypeError("too few rows")
        return frame

    steps = make_column_transformer((FunctionTransformer(picky), ["z"]), remainder="passthrough")
    candidate, findings = audit(make_pipeline(steps, LogisticRegression()).fit(X, Y))
    assert candidate.method == "sampling"
    assert "too few rows" in candidate.method_note
    assert findings["model_not_read"].severity == "warning"


def test_a_public_column_of_dates_does_not_stop_the_reading():
    features = X.assign(z=pd.to_datetime(X.z, unit="D"))
    days = FunctionTransformer(lambda frame: frame.z.dt.day.to_frame())
    steps = make_column_transformer((days, ["z"]), remainder="passthrough")
    candidate, _ = audit(make_pipeline(steps, LogisticRegression()).fit(features, Y), features)
    assert candidate.method == "linear"


class Coin(Method):
    name = "enumeration"

    def solve(self, rule_sets, progress, draws):
        return [ClassProbabilities(np.full((len(X), 2), 0.5), np.full(len(X), 0.1))] * len(
            rule_sets
        )


def test_a_listed_method_serves_what_the_earlier_ones_cannot(monkeypatch):
    monkeypatch.setattr(analysis, "METHODS", [*analysis.METHODS, lambda *_: Coin()])
    assert audit(TREES)[0].method == "trees"
    average = audit(lambda frame: TREES.predict(frame))[0].utility.average
    assert (average.lower, average.upper) == pytest.approx((0.4, 0.6))
    assert average.basis == "bounded"
