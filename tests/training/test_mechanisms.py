"""Any mechanism, or a plan, collects the training set's features."""

import math
from typing import ClassVar

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.tree import DecisionTreeClassifier

import ldpaudit
from ldpaudit import Auditor, Categorical, Gate, Inference, InputError, Numeric, Training
from ldpaudit.plans.plan import Plan

OFF = Inference(enabled=False)
rng = np.random.default_rng(0)
TABLE = pd.DataFrame({"x": rng.uniform(0, 9, 6000), "c": rng.integers(2, size=6000)})
TABLE["y"] = (TABLE.x + 2 * TABLE.c + rng.normal(size=6000) > 5.5).astype(int)
PRIVATE = {"x": Numeric(0, 9), "c": Categorical([0, 1])}
PLAN = Plan.model_validate(
    {
        "format_version": 1,
        "epsilon_total": 1.0986123,
        "columns": {"x": {"range": [0, 9]}, "c": {"categories": [0, 1]}},
        "parts": [
            {
                "columns": ["x", "c"],
                "cells": {
                    "column": "x",
                    "at_most": 4.5,
                    "missing": "yes",
                    "yes": {"cell": 0},
                    "no": {"cell": 1},
                },
                "responses": [{"x": 2, "c": 0}, {"x": 7, "c": None}],
                "weights": [[3, 1], [1, 3]],
            }
        ],
    }
)


class Spy(DecisionTreeClassifier):
    seen: ClassVar = []

    def fit(self, features, labels):
        self.seen.append(features.assign(y=np.asarray(labels)))
        return super().fit(features, labels)


class OneBit(ldpaudit.Mechanism):
    name = "one_bit"
    support = np.array([0.0, 1.0])
    spends = 1

    def chance(self, t):
        return 0.5 + (t - 0.5) * math.tanh(self.spends * self.epsilon / 2)

    def sample(self, t, rng):
        return (rng.random(t.shape) < self.chance(t)).astype(float)

    def cdf(self, t, x):
        return np.where(x < 0, 0, np.where(x < 1, 1 - self.chance(t), 1))


def audit(gate=None, model=Spy, budget="per_column", **training):
    fitted = model(max_depth=2).fit(TABLE[["x", "c"]], TABLE.y)
    auditor = Auditor(fitted, TABLE[:400], train=TABLE, label="y", private=PRIVATE, budget=budget)
    Spy.seen.clear()
    return auditor.run(OFF, Training(**{"runs": 1, "epsilons": 2} | training), gate, jobs=1)


def test_a_number_gets_the_mechanism_and_the_others_randomized_response():
    (candidate,) = audit(mechanisms="laplace", settings="both").training
    assert candidate.name == "training, both by laplace, ε = 2, correction none"
    assert (candidate.mechanism, candidate.epsilon_total) == ("laplace", 6)
    noisy = Spy.seen[-1]
    x = np.tile(TABLE.x, 10)
    by_hand = np.clip(x + np.random.default_rng(1).laplace(0, 9 / 2, len(x)), 0, 9)
    assert stats.ks_2samp(noisy.x - TABLE.x, by_hand - x, method="asymp").pvalue > 0.001
    for name in ("c", "y"):
        assert (noisy[name] == TABLE[name]).mean() == pytest.approx(1 / (1 + math.e**-2), abs=0.015)


def test_labels_are_audited_once_and_a_candidate_does_not_depend_on_the_others():
    six = ["piecewise", "square_wave", "laplace", "gaussian", "rr", "exponential"]
    result = audit(mechanisms=six, settings=["labels", "features"], delta=1e-3)
    pairs = [(c.setting, c.mechanism) for c in result.training]
    assert pairs == [("labels", "rr"), *(("features", name) for name in six)]
    assert len({c.id for c in result.training}) == len(result.advice.training) == 7
    assert [c.delta_total for c in result.training if c.delta_total] == [1e-3]
    (alone,) = audit(settings="features").training
    only_for_few = {"scored_rows", "auc", "auc_loss", "brier"}
    assert alone.model_dump(exclude=only_for_few) == result.training[5].model_dump(
        exclude=only_for_few
    )


def test_reconstruction_is_for_randomized_response():
    result = audit(mechanisms=["rr", "exponential"], settings="features")
    assert [c.correction for c in result.training] == ["reconstruct", "none"]
    for collector in ({"mechanisms": "exponential"}, {"plan": PLAN}):
        with pytest.raises(InputError, match=r"`reconstruct` inverts randomized response.*`auto`"):
            audit(correction="reconstruct", **collector)


def test_a_custom_mechanism_is_tested():
    result = audit(mechanisms=OneBit, settings="features")
    assert set(Spy.seen[-1].x) == {0, 9}
    assert "own_mechanism" in {finding.code for finding in result.findings}
    with pytest.raises(InputError, match="spends more than it declares"):
        audit(mechanisms=type("Leaky", (OneBit,), {"spends": 2}))
    twin = type("Twin", (OneBit,), {"spends": 0.5})
    kinds = [c.kind for c in audit(mechanisms=[OneBit, twin], settings="features").training]
    assert kinds == ["features by one_bit", "features by one_bit (2)"]


def test_a_plan_is_the_only_candidate_and_its_weights_are_followed():
    (candidate,) = audit(plan=PLAN).training
    assert (candidate.mechanism, candidate.setting, candidate.epsilon) == (
        "plan",
        "features",
        1.0986,
    )
    assert candidate.plan == PLAN.to_dict()
    noisy = Spy.seen[-1]
    assert ((noisy.x == 7) == (TABLE.x > 4.5)).mean() == pytest.approx(0.75, abs=0.02)
    assert (noisy.c.isna() == (noisy.x == 7)).all()


def test_a_missing_response_reaches_a_model_that_is_fitted_on_a_matrix(monkeypatch):
    seen, fit = [], DecisionTreeClassifier.fit
    monkeypatch.setattr(
        DecisionTreeClassifier, "fit", lambda s, x, *a, **k: seen.append(x) or fit(s, x, *a, **k)
    )
    audit(plan=PLAN, model=DecisionTreeClassifier)
    assert (np.isnan(seen[-1][:, 1]) == (seen[-1][:, 0] == 7)).all()


@pytest.mark.parametrize(("budget", "label"), [("per_column", 2), ("total", 2 - math.log(3))])
def test_beside_a_plan_the_label_gets_epsilon_or_the_rest_of_it(budget, label):
    gate = Gate(training_mechanism="plan", epsilon=2)
    (candidate,) = audit(gate, plan=PLAN, settings="both", budget=budget).training
    assert candidate.epsilon_total == pytest.approx(math.log(3) + label)
    kept = (Spy.seen[-1].y == TABLE.y).mean()
    assert kept == pytest.approx(1 / (1 + math.exp(-label)), abs=0.02)


def test_a_plan_that_cannot_be_used_is_refused():
    with pytest.raises(InputError, match="leaves nothing for the label"):
        audit(plan=PLAN, settings="both", budget="total", epsilons=1)
    with pytest.raises(InputError, match="a plan collects features"):
        Training(plan=PLAN, settings="labels")


def test_the_gate_has_a_selector_for_each_stage():
    result = audit(
        Gate(mechanism="laplace"), mechanisms=["rr", "laplace"], plan=PLAN, settings="features"
    )
    assert {check.mechanism for check in result.checks} == {"rr", "laplace", "plan"}
    for name in ("laplace", "plan"):
        assert {c.mechanism for c in result.judged(Gate(training_mechanism=name)).checks} == {name}
    with pytest.raises(InputError, match="with training_mechanism 'rr', 'laplace'"):
        result.judged(Gate(training_mechanism="gaussian"))
