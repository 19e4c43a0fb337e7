"""The rival that asks nothing: how it is made, and what page one then advises."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import brier_score_loss, roc_auc_score
from sklearn.model_selection import GridSearchCV
from sklearn.naive_bayes import GaussianNB
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder

import ldpaudit
from ldpaudit import Auditor, Design, Gate, Inference, Numeric, Training
from ldpaudit.audit import without as rival
from ldpaudit.report.metric_tables import BothEndsSection
from ldpaudit.report.page_one import PageOne
from ldpaudit.report.pages import render_html
from ldpaudit.training.tabular import TabularTrainer
from tests.report.audits import print_summary

INPUTS, THRESHOLD = ["age", "history"], 0.15
NO_TRAINING, NO_DESIGN = Training(enabled=False), Design(enabled=False)


def borrowers(rows, seed, effect):
    """About one in ten defaults. `effect` is the weight of the private column, age."""
    rng = np.random.default_rng(seed)
    age, history = rng.random(rows), rng.normal(size=rows)
    risk = -3.3 + 1.8 * history + effect * (age - 0.5) + rng.logistic(size=rows)
    table = pd.DataFrame({"age": age, "history": history, "default": (risk > 0).astype(int)})
    return table.assign(branch=rng.choice(["north", "south"], rows))


def audit(effect=1.0, epsilon=1, model=None, gate=None, rows=8000, **data):
    train, test = borrowers(rows, 0, effect), borrowers(rows, 1, effect)
    model = (model or LogisticRegression()).fit(train[INPUTS], train.default)
    given = {"train": train, "threshold": THRESHOLD, "positive": 1, "groups": ["branch"]} | data
    auditor = Auditor(model, test, label="default", private={"age": Numeric(0, 1)}, **given)
    inference = Inference(mechanisms="piecewise", epsilons=epsilon, regions=False)
    return auditor.run(inference, NO_TRAINING, gate, design=NO_DESIGN)


lender = cache(audit)


def page(result):
    return {topic.heading: topic.text for topic in PageOne(result).topics}


def codes(result):
    return {finding.code for finding in result.findings}


def test_the_refitted_rival_agrees_with_scikit_learn():
    train, test, without = borrowers(8000, 0, 1.0), borrowers(8000, 1, 1.0), lender().without
    risk, full = (
        LogisticRegression().fit(train[names], train.default).predict_proba(test[names])[:, 1]
        for names in (["history"], INPUTS)
    )
    selected = risk >= THRESHOLD
    assert (without.method, without.train_rows, without.epsilon_total) == ("refit", 8000, 0)
    found = [without.accuracy.private, without.auc.private, without.brier.private]
    found += [without.selection_rate.private, without.utility.average]
    expected = [(selected == test.default).mean(), roc_auc_score(test.default, risk)]
    expected += [brier_score_loss(test.default, risk), selected.mean()]
    expected += [(selected == (full >= THRESHOLD)).mean()]
    assert [estimate.value for estimate in found] == pytest.approx(expected, abs=5e-4)
    assert without.auc.clean == pytest.approx(roc_auc_score(test.default, full))


def test_a_lender_is_told_that_not_asking_does_as_well(tmp_path):
    result = lender()
    said = page(result)
    assert (result.verdict, result.exit_code) == ("pass", 0)
    assert result.without.auc.private.value > result.inference[0].auc.private.value
    assert "no_gain" in codes(result)
    assert "at threshold 0.15" in said["What may be approved"]
    assert f"to {result.inference[0].auc.private.value:.3f}" in said["What it costs"]
    assert f"AUC {result.without.auc.private.value:.3f}" in said["Not asking"]
    assert "That does as well, and meets the same limits." in said["Not asking"]
    assert said["What to do next"].startswith("Do not sign yet. First consider not asking")
    assert "Not asking" in str(result)
    result.save(tmp_path, "json")
    assert page(ldpaudit.load(tmp_path)) == said


def test_where_the_columns_help_the_next_step_is_to_sign():
    result = lender(8.0, 8)
    assert result.verdict == "pass"
    assert "no_gain" not in codes(result)
    assert "That breaks max_recall_loss" in page(result)["Not asking"]
    assert page(result)["What to do next"].startswith("Sign on the last page")


def test_a_plan_that_keeps_the_decision_but_not_the_ranking_is_said_to(capsys):
    table = borrowers(4000, 1, 8.0)
    model = LogisticRegression().fit(table[["age"]], table.default)
    private = {"age": Numeric(0, 1)}
    auditor = Auditor(model, table, label="default", private=private, threshold=THRESHOLD)
    plan = auditor.design(epsilon=4)
    result = auditor.run(Inference(plan=plan, regions=False))
    print_summary(result)
    (candidate,), terminal = result.inference, capsys.readouterr().out
    assert "The plan keeps the decision but not the ranking." in terminal
    assert "predicting default 1 at threshold 0.15" in terminal
    assert f"{candidate.auc.clean:.3f} → " in terminal
    assert "Brier score" in render_html(result)
    assert "ranking" not in page(lender())["What it costs"]


def test_the_rival_is_judged_again_with_the_result():
    result = lender(2.0, 4)
    kept, rivals = (c.utility.average.value for c in (result.inference[0], result.without))
    strict = result.judged(Gate(min_utility=(kept + rivals) / 2))
    assert strict.verdict == "pass"
    assert "no_gain" not in codes(strict)
    assert "breaks min_utility" in page(strict)["Not asking"]
    assert "then sign" in page(strict)["What to do next"]
    loose = page(strict.judged(Gate(min_utility=0.8)))
    assert "meets the same limits" in loose["Not asking"]
    assert loose["What to do next"].startswith("Do not sign yet.")
    assert [f.code for f in lender().judged(Gate(max_disparity=0.3)).findings].count("no_gain") == 1


def test_a_rival_that_never_answers_the_rare_class_is_not_as_good():
    table = borrowers(6000, 0, 0).assign(default=lambda t: (t.age > 0.98).astype(int))
    private = {"age": Numeric(0, 1)}
    auditor = Auditor(lambda t: 1 * (t.age > 0.98), table, label="default", private=private)
    off = Gate(better_than_chance=False, max_recall_loss=False)
    result = auditor.run(Inference(mechanisms="laplace", epsilons=8, regions=False), gate=off)
    assert result.without.accuracy.private.value > result.inference[0].accuracy.private.value
    assert "no_gain" not in codes(result)
    assert "The model gives labels alone" in page(result)["What it costs"]


@pytest.mark.filterwarnings("ignore:.*hasn't converged", "ignore:The model breaks")
@pytest.mark.parametrize(
    ("model", "data", "reason"),
    [
        (LogisticRegression(), {"train": None}, "no training rows"),
        (MLPClassifier(2, max_iter=3, random_state=0), {}, "neural network"),
        (GridSearchCV(GaussianNB(), {"var_smoothing": [1e-9]}, cv=2), {}, "search"),
    ],
)
def test_a_model_that_cannot_be_refitted_cheaply_gets_constants(model, data, reason):
    result = audit(model=model, rows=600, **data)
    without, test = result.without, borrowers(600, 1, 1.0)
    assert (without.method, without.train_rows) == ("constants", None)
    assert reason in without.method_note
    risk = model.predict_proba(test[INPUTS].assign(**without.fill_by_column))[:, 1]
    right = (risk >= THRESHOLD) == test.default
    assert without.accuracy.private.value == pytest.approx(right.mean())
    assert without.auc.private.value == pytest.approx(roc_auc_score(test.default, risk))
    assert without.method_note in render_html(result)


def test_a_better_constant_than_the_median_is_found():
    """The model says 1 for a good history unless the age is near the median."""
    table = borrowers(1000, 0, 0)

    def model(rows):
        return 1 * ((rows.history > 0) & ((rows.age - 0.5).abs() > 0.05))

    table = table.assign(default=model(table))
    auditor = Auditor(
        model, table[[*INPUTS, "default"]], label="default", private={"age": Numeric(0, 1)}
    )
    result = auditor.run(Inference(mechanisms="rr", epsilons=1, regions=False))
    assert result.without.accuracy.private.value > 0.9


def test_the_fill_is_not_left_for_a_constant_that_is_worse_overall():
    """A higher age keeps more of the few selections, at the cost of more of the other answers."""
    single, sweep = (audit(2.0, e, rows=6000, train=None) for e in (0.5, [0.5, 2, 3, 4, 5]))
    assert single.without.fill_by_column == sweep.without.fill_by_column == {"age": 0.5}


def test_a_sweep_says_that_auc_was_not_measured():
    sweep = audit(epsilon=[1, 2, 3, 4, 5], rows=2000)
    for result in (sweep, sweep.judged(Gate(epsilon=1))):
        (finding,) = (f for f in result.findings if f.code == "no_gain")
        for text in (finding.message, page(result)["Not asking"]):
            assert "AUC was not measured. To compare it" in text
            assert "any AUC" not in text
            assert "as well" not in text


@pytest.mark.parametrize("training", [NO_TRAINING, Training(runs=2, epsilons=1, serve="private")])
def test_constants_replace_a_refit_that_does_not_reproduce_the_model(training):
    train, test = borrowers(3000, 0, 0), borrowers(3000, 1, 0)
    weights = np.where(train.default, 8, 1)
    model = LogisticRegression().fit(train[INPUTS], train.default, sample_weight=weights)
    given = {"label": "default", "private": {"age": Numeric(0, 1)}, "groups": ["branch"]}
    inference = Inference(mechanisms="piecewise", epsilons=2, regions=False)
    auditor = Auditor(model, test, train=train, **given)
    result = auditor.run(inference, training, design=NO_DESIGN, jobs=1)
    assert (result.without.method, "no_gain" in codes(result)) == ("constants", True)
    assert result.without.utility.average.value > 0.98
    assert "Sign" not in page(result)["What to do next"]
    assert "takes the place of a model refitted" in render_html(result)
    if training.enabled:
        refit = LogisticRegression().fit(train[["history"]], train.default)
        accuracy = pytest.approx(refit.score(test[["history"]], test.default), abs=1e-3)
        best = (section := BothEndsSection(result, result.without)).best
        assert best.accuracy.private.value - best.gain.value == accuracy
        assert section.accuracies["not collected", "not collected"].value == accuracy


@pytest.mark.filterwarnings("ignore:The model breaks")
@pytest.mark.parametrize("common", [200, 3], ids=["one rare job", "only rare jobs"])
def test_the_refits_constants_describe_nobody(common):
    table = borrowers(400, 0, 1.0).assign(pay=np.nan)
    table["job"] = (["Clerk"] * common + ["Zoologist"] * 2 + [None] * 400)[:400]
    table.loc[5, "pay"] = 73.0
    steps = make_column_transformer((OneHotEncoder(), ["job"]), (SimpleImputer(), ["pay"]))
    model = make_pipeline(steps, LogisticRegression()).fit(table[["job", "pay"]], table.default)
    for private in (["job"], {"pay": Numeric(0, 100)}):
        auditor = Auditor(model, table, label="default", private=private, train=table)
        inference = Inference(mechanisms="rr", epsilons=1, regions=False)
        result = auditor.run(inference, NO_TRAINING, design=NO_DESIGN)
        job = "Clerk" if common > 9 else "(rare category 1)"
        assert result.without.method == "refit"
        assert result.without.fill_by_column in ({"job": job}, {"pay": 50})
        stored = result.model_dump_json()
        assert ("Zoologist" in stored, "Clerk" in stored and common < 10) == (False, False)


def test_a_folder_gives_the_rival_of_all_its_rows(tmp_path):
    table = borrowers(900, 1, 1.0)
    model = LogisticRegression().fit(table[INPUTS], table.default)
    for start in (0, 450):
        table[start : start + 450].to_parquet(tmp_path / f"{start}.parquet")
    auditor = Auditor(model, tmp_path, label="default", private={"age": Numeric(0, 1)})
    without = auditor.run(Inference(mechanisms="rr", epsilons=1, regions=False), jobs=1).without
    right = model.predict(table[INPUTS].assign(**without.fill_by_column)) == table.default
    assert without.accuracy.private.value == pytest.approx(right.mean())


def test_the_refit_uses_a_limited_number_of_rows(monkeypatch):
    sizes, fit = [], TabularTrainer.fit
    monkeypatch.setattr(rival, "MOST_TRAINING_ROWS", 300)
    monkeypatch.setattr(
        TabularTrainer, "fit", lambda self, *a: sizes.append(len(a[0].rows)) or fit(self, *a)
    )
    assert audit(model=GaussianNB(), rows=600).without.train_rows == 300
    assert sizes == [300]


class Once(GaussianNB):
    """Can be fitted only on the rows that it first saw."""

    def fit(self, features, labels):
        if np.corrcoef(features.age, borrowers(600, 0, 1.0).age)[0, 1] > 0.999:
            return super().fit(features, labels)
        raise ValueError("other rows")


@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_failed_refit_gives_constants_and_a_finding():
    result = audit(model=make_pipeline(FunctionTransformer(), Once()), rows=600)
    assert result.without.method == "constants"
    (finding,) = (f for f in result.findings if f.code == "without_not_refitted")
    assert "other rows" in finding.message
    assert "without_random_values" not in codes(result)


def test_an_unexpected_error_in_the_refit_is_raised(monkeypatch):
    monkeypatch.setattr(TabularTrainer, "fit", lambda *_: {}["bug"])
    with pytest.raises(KeyError, match="bug"):
        audit(rows=600)
