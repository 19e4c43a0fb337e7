"""AUC, the Brier score and precision in whole audits, against scikit-learn on noisy copies."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import brier_score_loss, precision_score, roc_auc_score
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeClassifier

from ldpaudit import (
    Auditor,
    Categorical,
    Design,
    Gate,
    Inference,
    InputError,
    Numeric,
    Training,
    make_scorer,
)
from ldpaudit.plans.plan import Plan

INPUTS, NO_DESIGN = ["x", "z"], Design(enabled=False)
LAPLACE = Inference(mechanisms="laplace", epsilons=2, regions=False)
WEIGHTS = np.array([[6, 3, 1], [1, 3, 6]])
RESPONSES = [0.2, 0.5, 0.8]
PLAN = Plan.model_validate(
    {
        "format_version": 1,
        "epsilon_total": 1.8,
        "columns": {"x": {"range": [0, 1], "integer": False}},
        "parts": [
            {
                "columns": ["x"],
                "cells": {"column": "x", "at_most": 0.5, "missing": "yes"}
                | {"yes": {"cell": 0}, "no": {"cell": 1}},
                "responses": [{"x": x} for x in RESPONSES],
                "weights": WEIGHTS.tolist(),
            }
        ],
    }
)


def people(rows, seed, cuts=(2.5,)):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"x": rng.random(rows), "z": rng.normal(size=rows).round(1)})
    table["y"] = np.digitize(4 * table.x + table.z + rng.logistic(size=rows), cuts)
    return table.assign(g=rng.choice(["a", "b"], rows), w=rng.integers(1, 5, rows))


TRAIN, TEST = people(600, 0), people(900, 1)
LOGISTIC = LogisticRegression().fit(TRAIN[INPUTS], TRAIN.y)
TREE = DecisionTreeClassifier(max_depth=3).fit(TRAIN[INPUTS], TRAIN.y)


def audit(model=LOGISTIC, test=TEST, inference=LAPLACE, training=None, gate=None, **keys):
    keys = {"private": {"x": Numeric(0, 1)}, "groups": "g", "features": INPUTS} | keys
    auditor = Auditor(model, test, label="y", **keys)
    return auditor.run(inference, training, gate, design=NO_DESIGN, jobs=1)


def noisy_copies(table, copies):
    """Laplace noise at ε = 2, clipped to the range."""
    table = pd.concat([table] * copies)
    return table.assign(
        x=(table.x + np.random.default_rng(5).laplace(0, 0.5, len(table))).clip(0, 1)
    )


def by_sklearn(model, table, weights):
    scores, keys = model.predict_proba(table[INPUTS]), {"sample_weight": weights}
    scores = scores[:, 1] if scores.shape[1] == 2 else scores
    auc = roc_auc_score(table.y, scores, multi_class="ovr", **keys)
    return [auc, brier_score_loss(table.y, scores, **keys)]


@pytest.mark.parametrize(("model", "weights"), [(LOGISTIC, None), (TREE, "w")])
def test_the_figures_are_those_of_independent_noisy_copies(model, weights):
    (found,) = audit(model, positive=1, weights=weights).inference
    groups = found.groupings["g"].groups
    for side, table, within in (("clean", TEST, 1e-9), ("private", noisy_copies(TEST, 150), 0.004)):
        figures = [getattr(figure, side) for figure in (found.auc, found.brier)]
        values = [getattr(figure, "value", figure) for figure in figures]
        assert values == pytest.approx(by_sklearn(model, table, table.get(weights)), abs=within)
        for group, (_, rows) in zip(groups, table.groupby("g"), strict=True):
            answers, w = model.predict(rows[INPUTS]), rows.get(weights)
            expected = [
                *by_sklearn(model, rows, w),
                precision_score(rows.y, answers, sample_weight=w),
            ]
            values = [getattr(group, f"{name}_{side}") for name in ("auc", "brier", "precision")]
            assert values == pytest.approx(expected, abs=within)
    assert found.auc_loss.value == pytest.approx(found.auc.clean - found.auc.private.value)


def test_three_classes_give_the_mean_of_each_against_the_rest():
    train, test = people(600, 0, (1, 3.5)), people(900, 1, (1, 3.5))
    model = LogisticRegression().fit(train[INPUTS], train.y)
    (found,) = audit(model, test, weights="w").inference
    noisy = noisy_copies(test, 100)
    assert [found.auc.clean, found.brier.clean] == pytest.approx(by_sklearn(model, test, test.w))
    private = [found.auc.private.value, found.brier.private.value]
    assert private == pytest.approx(by_sklearn(model, noisy, noisy.w), abs=0.004)


@pytest.mark.parametrize("layout", ["table", "chunks", "folder"])
def test_a_plans_figures_are_exact_however_the_rows_are_split(layout, tmp_path, monkeypatch):
    """Each file holds one class or nearly so, and only the last has the two tiny groups."""
    test = TEST.sort_values("y", ignore_index=True)
    test.loc[888:, "g"] = ["c", "d"] * 6
    if layout == "chunks":
        monkeypatch.setattr("ldpaudit.inference.stage.CHUNK_ROWS", 200)
    for start in range(0, 900, 300):
        test[start : start + 300].to_parquet(tmp_path / f"{start}.parquet")
    inference = Inference(plan=PLAN, regions=False)
    found = audit(TREE, tmp_path if layout == "folder" else test, inference, weights="w").inference[
        -1
    ]
    chances = WEIGHTS[(test.x > 0.5) * 1] / 10
    every = pd.concat(test.assign(x=x, w=test.w * chances[:, i]) for i, x in enumerate(RESPONSES))
    private = [found.auc.private.value, found.brier.private.value]
    assert private == pytest.approx(by_sklearn(TREE, every, every.w))
    groups = {group.name: group for group in found.groupings["g"].groups}
    for name in "ab":
        rows, group = every[every.g == name], groups.pop(name)
        assert [group.auc_private, group.brier_private] == pytest.approx(
            by_sklearn(TREE, rows, rows.w)
        )
    assert [(g.rows, g.auc_private, g.brier_private) for g in groups.values()] == [(12, None, None)]


def test_too_many_rows_are_scored_by_a_sample_of_people(monkeypatch):
    monkeypatch.setattr("ldpaudit.metrics.ranking.MOST_SCORED_ROWS", 900)
    monkeypatch.setattr("ldpaudit.inference.stage.CHUNK_ROWS", 1000)
    test = pd.concat([TEST.assign(who=range(900))] * 3)
    (found,) = audit(test=test, person="who").inference
    assert found.scored_rows % 3 == 0
    assert 750 < found.scored_rows < 1050
    truth = by_sklearn(LOGISTIC, noisy_copies(TEST, 20), None)[0]
    assert found.auc.private.lower < truth < found.auc.private.upper


def test_training_gives_the_mean_over_runs_of_each_copys_figures():
    training = Training(
        settings="features", mechanisms="laplace", epsilons=2, runs=12, serve=["clean", "private"]
    )
    result = audit(inference=Inference(enabled=False), training=training, train=TRAIN)
    noisy = noisy_copies(TRAIN, 30)
    copy = LogisticRegression().fit(noisy[INPUTS], noisy.y)
    for found, served in zip(result.training, (TEST, noisy_copies(TEST, 30)), strict=True):
        clean = [found.auc.clean, found.brier.clean]
        assert clean == pytest.approx(by_sklearn(LOGISTIC, TEST, None), abs=1e-4)
        private = [found.auc.private.value, found.brier.private.value]
        assert private == pytest.approx(by_sklearn(copy, served, None), abs=0.01)
        assert found.auc_loss.lower < clean[0] - private[0] < found.auc_loss.upper


def test_a_sweep_has_scores_only_for_a_limit_or_a_few_judged_candidates():
    sweep = Inference(mechanisms="laplace", epsilons=[1, 2, 3, 4, 40], regions=False)
    test = TEST[:400]
    plain, one = (audit(test=test, inference=sweep, gate=g) for g in (None, Gate(epsilon=2)))
    assert [c.scored_rows for c in plain.inference] == [None] * 5
    assert [c.scored_rows for c in one.inference] == [None, 400, None, None, None]
    with pytest.raises(InputError, match="max_auc_loss needs a figure that this result lacks"):
        plain.judged(Gate(max_auc_loss=0.1))
    verdicts = [
        next(
            c.verdict
            for c in one.judged(Gate(epsilon=2, max_auc_loss=limit)).checks
            if c.figure == "auc_loss"
        )
        for limit in (0.01, one.inference[1].auc_loss.value, 0.2)
    ]
    assert verdicts == ["fail", "inconclusive", "pass"]


def test_scores_that_only_rank_have_an_auc_and_no_brier_score():
    model = LinearSVC().fit(TRAIN[INPUTS], TRAIN.y)
    (found,) = audit(model).inference
    expected = roc_auc_score(TEST.y, model.decision_function(TEST[INPUTS]))
    assert (found.auc.clean, found.brier) == (pytest.approx(expected), None)


def test_a_limit_on_auc_that_cannot_be_measured_is_refused():
    gate = Gate(max_auc_loss=0.02)
    with pytest.raises(InputError, match=r"max_auc_loss .* labels alone"):
        audit(lambda frame: (frame.x > 0.5) * 1, gate=gate)
    test = TEST.assign(x=(TEST.x > 0.5) * 1)
    keys = {"private": {"x": Categorical([0, 1])}, "already_randomised": {"x": 2}, "positive": 1}
    with pytest.raises(InputError, match=r"max_auc_loss .* already randomised"):
        audit(test=test, inference=Inference(epsilons=2), gate=gate, **keys)
    result = audit(
        test=test, inference=Inference(epsilons=2), gate=Gate(max_precision_gap=0.9), **keys
    )
    (check,) = (check for check in result.checks if check.figure == "precision_gap")
    assert (check.verdict, result.inference[0].auc) == ("inconclusive", None)


def test_a_class_of_under_ten_people_gives_no_auc_and_no_pass():
    test = pd.concat([TEST[TEST.y == 0], TEST[TEST.y == 1][:9]])
    result = audit(test=test).judged(Gate(max_auc_loss=0.9))
    (check,) = (check for check in result.checks if check.figure == "auc_loss")
    assert (check.verdict, result.inference[0].auc) == ("inconclusive", None)
    assert {group.auc_private for group in result.inference[0].groupings["g"].groups} == {None}


def test_a_class_of_under_ten_people_is_left_out_of_the_mean():
    train, test = people(600, 0, (1, 3.5)), people(900, 1, (1, 3.5))
    model = LogisticRegression().fit(train[INPUTS], train.y)
    test = pd.concat([test[test.y < 2], test.nsmallest(2, "z").assign(y=2, g="a")])

    def of_the_others(rows):
        scores = model.predict_proba(rows[INPUTS])
        return np.mean([roc_auc_score(rows.y == c, scores[:, c]) for c in (0, 1)])

    result = audit(model, test, gate=Gate(max_auc_loss=0.2))
    (found,) = result.inference
    assert found.auc.clean == pytest.approx(of_the_others(test))
    for group in found.groupings["g"].groups:
        assert group.auc_clean == pytest.approx(of_the_others(test[test.g == group.name]))
        assert group.auc_loss.upper - group.auc_loss.lower < 0.15
    (check,) = (check for check in result.checks if check.figure == "auc_loss")
    assert (check.verdict, "class 2 has under 10 people" in check.note) == ("inconclusive", True)
    assert found.auc_loss.value - found.auc_loss.lower < 0.05
    assert 1 / 3 < found.auc_loss.upper < 0.45


def test_the_scorer_gives_the_loss_of_auc_and_follows_a_threshold():
    noise = {"private": {"x": Numeric(0, 1)}, "mechanism": "laplace", "epsilon": 2}
    noisy = noisy_copies(TEST, 150)
    lost = by_sklearn(LOGISTIC, TEST, None)[0] - by_sklearn(LOGISTIC, noisy, None)[0]
    score = make_scorer("auc_loss", **noise)(LOGISTIC, TEST[INPUTS], TEST.y)
    assert score == pytest.approx(-lost, abs=0.003)
    right = (LOGISTIC.predict_proba(noisy[INPUTS])[:, 1] >= 0.15) == noisy.y
    score = make_scorer("accuracy", **noise, threshold=0.15)(LOGISTIC, TEST[INPUTS], TEST.y)
    assert score == pytest.approx(right.mean(), abs=0.003)
