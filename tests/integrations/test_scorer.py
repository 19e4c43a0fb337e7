"""The scorer gives an audit's figures, at the cost of one candidate."""

import pickle
import re

import numpy as np
import pandas as pd
import pytest
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeClassifier

import ldpaudit
from ldpaudit import Categorical, InputError, Numeric, Randomiser, make_scorer
from ldpaudit.metrics.registry import METRICS
from tests.manual.test_manual import block

AGE = {"age": Numeric(0, 100)}
NOISE = {"private": AGE, "mechanism": "laplace", "epsilon": 2}
rng = np.random.default_rng(0)
X = pd.DataFrame(
    {
        "age": rng.integers(18, 90, 400),
        "pay": rng.normal(size=400),
        "sex": rng.choice(["F", "M"], 400),
        "town": rng.choice(["Ayr", "Ely"], 400),
    },
    index=np.arange(400)[::-1],
)
y = (X.age + 15 * X.pay + rng.normal(0, 10, 400) > 50).astype(int)
NUMBERS = X[["age", "pay"]]


@pytest.fixture(scope="module")
def model():
    columns = make_column_transformer(("passthrough", ["age", "pay"]))
    return make_pipeline(columns, LogisticRegression()).fit(X, y)


@pytest.fixture(scope="module")
def auditor(model):
    table = X.assign(y=y)
    return ldpaudit.Auditor(
        model, table, label="y", private=AGE, groups=["sex", "town"], positive=1
    )


def chance_of_right(head):
    """Laplace noise of scale 50 must leave the age on the true class's side of the cut."""
    cut = -(head.intercept_[0] + head.coef_[0, 1] * X.pay) / head.coef_[0, 0]
    tail = np.exp(-abs(cut - X.age) / 50) / 2
    above = np.select([cut < 0, cut > 100, cut > X.age], [1, 0, tail], 1 - tail)
    return np.where(y == 1, above, 1 - above)


def test_accuracy_is_the_formulas(model):
    scorer, right = make_scorer("accuracy", **NOISE), chance_of_right(model[-1])
    assert scorer(model, X, y) == pytest.approx(right.mean())
    weights = np.arange(400) % 3
    assert scorer(model, X, y, weights) == pytest.approx(np.average(right, weights=weights))


def test_every_figure_is_the_audits_and_higher_for_better(model, auditor):
    inference = ldpaudit.Inference(mechanisms="laplace", epsilons=2, regions=False)
    (candidate,) = auditor.run(inference, jobs=1).inference
    for name, figure in METRICS.items():
        if figure.applies_to("inference"):
            records = [candidate] * figure.of_candidates
            records += [*candidate.groupings.values()] * figure.of_groupings
            values = [figure.read(record).value for record in records]
            is_harm = re.search("loss|gap|disparity|epsilon|brier", name)
            score = make_scorer(name, **NOISE, groups=["sex", "town"])(model, X, y)
            assert score == pytest.approx(-max(values) if is_harm else min(values)), name


def test_a_plan_needs_no_private_columns(model, auditor):
    plan = auditor.plan("rr", 2)
    scorer = pickle.loads(pickle.dumps(make_scorer("utility", plan=plan)))
    assert scorer(model, X, y) == pytest.approx(auditor.utility("rr", 2).value.mean(), abs=1e-6)


class ByPosition(ClassifierMixin, BaseEstimator):
    calls = 0

    def fit(self, rows, labels):
        self.classes_ = np.array([0, 1])
        return self

    def predict(self, rows):
        self.calls += 1
        return (rows[:, 0] > 0).astype(int)


def test_arrays_and_numbered_columns():
    for rows in (NUMBERS.to_numpy(), NUMBERS.set_axis([0, 1], axis=1)):
        head = LogisticRegression().fit(rows, y)
        score = make_scorer("accuracy", {0: AGE["age"]}, "laplace", 2)(head, rows, list(y))
        assert score == pytest.approx(chance_of_right(head).mean())


def test_the_model_is_not_probed_column_by_column():
    rows = rng.integers(2, size=(100, 60))
    model, kept = ByPosition().fit(rows, rows[:, 0]), 1 / (1 + np.exp(-1))
    scorer = make_scorer("accuracy", {0: Categorical([0, 1])}, epsilon=1)
    assert scorer(model, rows, rows[:, 0]) == pytest.approx(kept)
    assert model.calls <= 5


def test_a_sampled_model_gets_the_audits_draws():
    model = GaussianNB().fit(NUMBERS, y)
    auditor = ldpaudit.Auditor(model, NUMBERS.assign(y=y), label="y", private=AGE)
    inference = ldpaudit.Inference(mechanisms="laplace", epsilons=2, regions=False)
    (candidate,) = auditor.run(inference, jobs=1).inference
    for name, field in {"utility": "average", "worst_utility": "worst"}.items():
        score = make_scorer(name, **NOISE)(model, NUMBERS, y)
        assert score == getattr(candidate.utility, field).value


def test_a_search_in_workers_trains_with_the_noise_and_scores_it_once():
    pipeline = make_pipeline(Randomiser(**NOISE, random_state=0), DecisionTreeClassifier())
    grid = {"decisiontreeclassifier__max_depth": [2, None], "randomiser__epsilon": [2]}
    scorer = make_scorer("accuracy", **NOISE)
    search = GridSearchCV(pipeline, grid, scoring=scorer, cv=2, n_jobs=2, error_score="raise")
    best = clone(search).fit(NUMBERS, y).best_estimator_
    assert best[-1].max_depth == 2
    many = pd.concat([NUMBERS] * 100, ignore_index=True)
    simulated = best.score(many, np.tile(y, 100))
    assert scorer(best, NUMBERS, y) == pytest.approx(simulated, abs=0.01)


def test_a_randomiser_of_other_columns_is_refused():
    pipeline = make_pipeline(Randomiser(["age", "pay"], epsilon=2), LogisticRegression())
    with pytest.raises(InputError, match="also randomises 'pay'"):
        make_scorer("accuracy", **NOISE)(pipeline.fit(NUMBERS, y), NUMBERS, y)


@pytest.mark.parametrize(
    ("figure", "more", "message"),
    [
        ("acuracy", {}, "Did you mean 'accuracy'"),
        ("runs_over_limit", {}, "no figure of the inference stage"),
        ("disparity", {}, "`groups`"),
        ("accuracy", {"epsilon": None}, "`epsilon`"),
        ("accuracy", {"mechanism": "unary"}, "only a model trained on them"),
    ],
)
def test_bad_settings_are_refused_before_a_search_could_hide_them(figure, more, message):
    with pytest.raises(InputError, match=message):
        make_scorer(figure, **NOISE | more)


def test_groups_too_small_give_no_score(model):
    with pytest.raises(InputError, match="min_group_size"):
        make_scorer("disparity", **NOISE, groups="sex")(model, X[:40], y[:40])


def test_the_manuals_search_runs(capsys):
    exec(block("docs/python.md", "python", "GridSearchCV"), {})
    assert "max_depth': 3" in capsys.readouterr().out


def test_labels_and_weights_may_be_tables_of_one_column(model):
    scorer, weights = make_scorer("accuracy", **NOISE), np.arange(400) % 3
    expected = np.average(chance_of_right(model[-1]), weights=weights)
    assert scorer(model, X, y.to_frame(), weights[:, None]) == pytest.approx(expected)
    for wrong in (NUMBERS, y[:5], None):
        with pytest.raises(ldpaudit.InputError, match="one value for each"):
            scorer(model, X, wrong)


def test_columns_may_have_two_levels_of_names():
    table = pd.concat({"person": NUMBERS}, axis=1)
    head = LogisticRegression().fit(table, y)
    scorer = make_scorer("accuracy", {str(("person", "age")): AGE["age"]}, "laplace", 2)
    assert scorer(head, table, y) == pytest.approx(chance_of_right(head).mean())
