"""Limits on AUC and on precision steer the recommendation and the design."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.metrics import precision_score, roc_auc_score

from ldpaudit import Auditor, Gate, Inference, Numeric, Plan, Randomiser
from ldpaudit.inference import stage
from ldpaudit.metrics.catalogue.scores import change_in_auc
from ldpaudit.metrics.gaps import steer_precision
from ldpaudit.metrics.metric import DesignSample, Evidence

INPUTS = ["a", "b", "open"]
PRIVATE = {"a": Numeric(0, 1), "b": Numeric(0, 1)}
QUICK = Inference(mechanisms="piecewise", epsilons=2, regions=False)
TARGETS_ONLY = {"max_recall_loss": False, "max_total_epsilon": False, "better_than_chance": False}
TARGETS_ONLY |= {"max_disparity": False, "min_accuracy_ratio": False}
TARGETS_ONLY["accept"] = {"below_majority": "The targets alone are under test."}


def people(rows, seed, classes=2, offset=-5):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.random((rows, 3)), columns=INPUTS)
    first, second = table @ [4, 2, 3] + offset, table @ [-3, 4, 0] - 0.5
    chances = softmax(np.column_stack([0 * first, first, second][:classes]), axis=1)
    return table.assign(y=(rng.random((rows, 1)) > chances.cumsum(axis=1)).sum(axis=1))


def fitted(kind=LogisticRegression, **options):
    table = people(3000, 0, **options)
    return kind().fit(table[INPUTS], table["y"])


def auc(model, table):
    scores = getattr(model, "predict_proba", model.decision_function)(table[INPUTS])
    columns = scores.reshape(len(table), -1).T[::-1]
    pairs = zip(model.classes_[::-1], columns, strict=False)
    return np.mean([roc_auc_score(table["y"] == label, column) for label, column in pairs])


def fresh_loss(model, randomise, **options):
    fresh = people(40_000, 9, **options)
    return auc(model, fresh) - auc(model, randomise(fresh))


@pytest.mark.parametrize("classes", [2, 3])
def test_the_stand_in_is_the_first_order_change_of_the_weighted_auc(classes):
    rng, rows, step = np.random.default_rng(0), 60, 1e-5
    weights, chances = rng.random(rows) + 0.5, rng.dirichlet([1] * classes, rows)
    clean = rng.dirichlet([1] * classes, rows).round(1)  # With ties.
    noisy = rng.dirichlet([1] * classes, (rows, 1)).round(1)

    def mixed_auc(moved, code):
        """Each row counts on both sides, and has its noisy score with the chance `moved`."""
        scores = np.r_[clean[:, code], noisy[:, 0, code]]
        lines, of_class = (
            np.r_[weights * (1 - moved), weights * moved],
            np.tile(chances[:, code], 2),
        )
        sides = np.r_[lines * of_class, lines * (1 - of_class)]
        return roc_auc_score(np.repeat([1, 0], 2 * rows), np.tile(scores, 2), sample_weight=sides)

    ranked = [1] if classes == 2 else range(classes)
    slope = np.mean([(mixed_auc(step, code) - mixed_auc(0, code)) / step for code in ranked])
    found = np.average(change_in_auc(weights, chances, clean, noisy)[:, 0], weights=weights)
    assert found == pytest.approx(slope, abs=1e-4)


def test_the_constraint_on_precision_follows_the_gap():
    rng, rows = np.random.default_rng(0), 20_000
    in_a, risk, weights = rng.random(rows) < 0.4, rng.random(rows), rng.random(rows) + 0.5
    labels, clean = 1 * (rng.random(rows) < expit(4 * risk - 2 - in_a)), 1 * (risk > 0.5)
    sample = DesignSample(labels, clean, weights, 1, [], Evidence(0.05, 30), 1)
    constraint, _ = steer_precision(sample, 0.1, in_a, ~in_a)
    for selected in (clean, 1 * (risk > np.where(in_a, 0.53, 0.47))):
        a, b = (
            precision_score(labels[g], selected[g], sample_weight=weights[g]) for g in (in_a, ~in_a)
        )
        margin = (constraint.weights @ selected)[0] - constraint.bound - constraint.width / 2
        assert margin == pytest.approx(a - b + 0.1, abs=0.001)


def test_both_searches_meet_a_limit_on_auc_and_the_plan_spends_less():
    model, gate = fitted(), Gate(max_auc_loss=0.03, **TARGETS_ONLY)
    result = Auditor(model, people(2400, 1), label="y", private=PRIVATE).run(QUICK, gate=gate)
    design, standard = result.design, result.recommendation
    assert design.meets_targets
    assert design.epsilon_total < 0.8 * standard.epsilon_total
    plan = Plan.model_validate(design.plan)
    assert 0.01 < fresh_loss(model, lambda rows: plan.randomise(rows, seed=0)) < 0.03

    def by_the_recommendation(rows):
        for name, epsilon in standard.epsilon_by_column.items():
            noise = Randomiser({name: PRIVATE[name]}, standard.mechanism, epsilon, random_state=0)
            rows = noise.fit_transform(rows) if epsilon else rows.assign(**{name: 0.5})
        return rows

    assert 0.005 < fresh_loss(model, by_the_recommendation) < 0.03


@pytest.mark.parametrize(
    ("kind", "classes", "joint"), [(LogisticRegression, 3, True), (RidgeClassifier, 2, False)]
)
def test_it_designs_for_more_classes_for_margins_and_column_by_column(kind, classes, joint):
    model, gate = fitted(kind, classes=classes), Gate(max_auc_loss=0.05, **TARGETS_ONLY)
    auditor = Auditor(model, people(2000, 1, classes), label="y", private=PRIVATE)
    plan = auditor.design(gate, joint=joint)
    loss = fresh_loss(model, lambda rows: plan.randomise(rows, seed=0), classes=classes)
    assert 0.02 < loss < 0.05


def test_at_a_fixed_epsilon_it_keeps_a_ranking_that_no_decision_shows():
    """The class is so rare that the model never predicts it, so a constant keeps every answer."""
    model, gate = fitted(offset=-9), Gate(max_auc_loss=0.1, **TARGETS_ONLY)
    auditor = Auditor(model, people(4000, 1, offset=-9), label="y", private=PRIVATE)
    assert not model.predict(people(4000, 1)[INPUTS]).any()
    plan = auditor.design(gate, epsilon=4)
    assert plan.epsilon_total <= 4
    unasked = fresh_loss(model, lambda rows: rows.assign(a=0.5, b=0.5), offset=-9)
    assert fresh_loss(model, lambda rows: plan.randomise(rows, seed=0), offset=-9) < unasked / 4


@pytest.mark.filterwarnings("ignore:The model breaks max_precision_gap")
def test_a_limit_on_the_gap_in_precision_changes_the_plan():
    """The model wrongly selects the people of group B who lie just above its boundary."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"a": rng.random(6000), "g": rng.choice(["A", "B"], 6000)})
    table["y"] = 1 * (table["a"] > np.where(table["g"] == "A", 0.5, 0.65))
    options = {"label": "y", "private": {"a": Numeric(0, 1)}, "groups": ["g"], "positive": 1}
    auditor, gaps = Auditor(lambda rows: 1 * (rows["a"] > 0.5), table, **options), []
    for limit in (False, 0.1):
        gate = Gate(min_utility=0.7, max_precision_gap=limit, **TARGETS_ONLY)
        noisy = auditor.design(gate, epsilon=3).randomise(pd.concat([table] * 10), seed=0)
        gaps.append(np.ptp(noisy[noisy["a"] > 0.5].groupby("g")["y"].mean()))
    # The constraint is only of first order, and leaves room for the gate's interval.
    assert gaps[0] > 0.25
    assert gaps[1] < 0.17


def test_without_a_limit_on_auc_only_the_chosen_options_are_scored(monkeypatch):
    scored, score = [], stage.noisy_scores

    def counted(subject, rule_set, *rest, **options):
        scored.append(rule_set.epsilon)
        return score(subject, rule_set, *rest, **options)

    monkeypatch.setattr(stage, "noisy_scores", counted)
    auditor = Auditor(fitted(), people(600, 1), label="y", private={"a": PRIVATE["a"]})
    result = auditor.run(QUICK, gate=Gate(min_utility=0.9, **TARGETS_ONLY))
    assert len(scored) == 3  # The audited candidate, the recommendation and the design.
    assert result.design.auc_loss.value > 0
    assert result.recommendation.auc_loss.value > 0
