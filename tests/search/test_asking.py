"""Designing plans that ask."""

import math

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

from ldpaudit import AuditError, Auditor, Categorical, Design, Gate, InputError, Numeric, Plan
from ldpaudit.plans.parts import leaves
from ldpaudit.search import questions as designer
from tests.search.test_design import QUICK, TARGETS_ONLY, auditor, people, rule


@pytest.fixture(autouse=True)
def few_points(monkeypatch):
    monkeypatch.setattr(designer, "_POINTS", 1500)
    monkeypatch.setattr(designer, "_MOST_LEAVES", 150)
    monkeypatch.setattr(designer, "_MOST_CELLS", 48)


def simulated(plan, model, rows):
    """Each row's class, after a round of questions and responses."""
    questions = plan.ask(model, rows)
    return np.asarray(plan.decide(questions, plan.respond(rows, questions=questions, seed=0)))


def visitors(rows, seed=0):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"visits": rng.integers(6, size=rows), "open": rng.random(rows)})
    return table.assign(y=by_visits(table))


def by_visits(rows):
    return 1 * (rows["visits"].fillna(9) > 5 * rows["open"])


def test_the_worst_case_costs_what_no_mechanism_can_beat():
    table, private = visitors(1000), {"visits": Numeric(0, 5, integer=True)}
    gate = Gate(min_worst_utility=0.9, **TARGETS_ONLY)
    plan = Auditor(by_visits, table, label="y", private=private).design(gate, ask=True)
    assert math.log(9) <= plan.epsilon_total <= math.log(9) + 0.1
    assert [cell["visits"] for cell in plan.questions.values] == list(range(6))
    assert plan.questions.cut == 1


def test_each_of_few_combinations_is_a_cell_and_so_is_a_common_gap():
    table = visitors(600).assign(kind=list("xyz") * 200)
    table["visits"] = table["visits"].where(table.index % 7 > 0)
    private = {"visits": Numeric(0, 5, integer=True), "kind": Categorical(list("xyz"), fill="y")}
    plan = Auditor(by_visits, table, label="y", private=private).design(epsilon=2, ask=True)
    values = list(plan.questions.values)
    assert len(values) == 7 * 3
    assert plan.cells(values)[:, 0].tolist() == list(range(21))
    assert values[plan.cells([{"visits": 2, "kind": None}])[0, 0]] == {"visits": 2, "kind": "y"}
    assert 2 - 1e-6 < plan.epsilon_total <= 2


def test_it_meets_the_limits_on_fresh_rows_with_less_than_the_model_on_the_device():
    gate = Gate(min_utility=0.9, min_class_utility=0.8, **TARGETS_ONLY)
    private = {"open": Numeric(0, 1), "c": Categorical(list("xyz"))}
    result = auditor(people(5000), private=private).run(
        QUICK, gate=gate, design=Design(ask=True), jobs=1
    )
    plan, fresh = Plan.model_validate(result.design.plan), people(20_000, seed=1)
    assert result.design.meets_targets
    assert plan.epsilon_total < math.log(9)
    kept = simulated(plan, rule, fresh) == rule(fresh)
    assert kept.mean() >= 0.9
    assert kept.groupby(rule(fresh)).mean().min() >= 0.8


def test_a_limit_on_the_rare_class_steers_who_is_asked():
    def rare(rows):
        return 1 * (rows["visits"] + 4 * rows["open"] > 6.5)

    table, private = visitors(3000), {"visits": Numeric(0, 5, integer=True)}
    designer = Auditor(rare, table.assign(y=rare(table)), label="y", private=private)
    fresh, kept = visitors(10_000, seed=1), []
    for gate in (None, Gate(min_class_utility=0.8, **TARGETS_ONLY)):
        classes = simulated(designer.design(gate, epsilon=0.7, ask=True), rare, fresh)
        kept.append(classes[rare(fresh) == 1].mean())
    assert kept[0] < 0.5
    assert kept[1] > 0.75


def test_three_classes_with_scores(monkeypatch):
    monkeypatch.setattr(designer, "_MOST_LEAVES", 700)
    monkeypatch.setattr(designer, "_POINTS", 4000)
    table = people(1200)
    inputs = table[["a", "b", "open"]]
    labels = pd.cut(inputs.sum(axis=1), [0, 1.2, 1.8, 3], labels=["low", "mid", "high"]).astype(str)
    model = LogisticRegression(C=100).fit(inputs, labels)
    private = dict.fromkeys("ab", Numeric(0, 1))
    plan = auditor(inputs.assign(y=labels), model, private=private).design(epsilon=3, ask=True)
    fresh = people(4000, seed=1)[inputs.columns]
    kept = np.mean(simulated(plan, model, fresh) == model.predict(fresh))
    assert kept > math.exp(3) / (math.exp(3) + 2) - 0.04


def test_the_plan_describes_nobody():
    table = people(400)
    table.loc[:3, "c"], table.loc[4, "a"] = "rare", 73.21
    private = {"a": Numeric(0, 100), "b": Numeric(0, 1), "c": Categorical([*"xyz", "rare"])}
    designer = auditor(people(300, seed=1), private=private, train=table)
    plan = designer.design(epsilon=2, ask=True)
    values, shares = pd.DataFrame(plan.questions.values), np.array(plan.questions.shares)
    assert "rare" not in set(values["c"])
    assert not values["a"].between(1, 100, "neither").any()
    assert values[["a", "b"]].round(2).equals(values[["a", "b"]])
    for _, reached in leaves(plan.questions.cells, plan.columns):
        assert "a" not in reached or not 1.1 < reached["a"].at_most < math.inf
    counts = np.bincount(plan.cells(table)[:, 0], minlength=len(shares))
    for share in set(shares):
        assert counts[shares == share].sum() >= 10
    assert len(set(shares[counts < 10])) == 1
    assert np.allclose(shares[counts > 10], counts[counts > 10] / 400, rtol=0.05)


def test_a_lone_small_cell_is_pooled_with_the_next():
    subject = auditor(people(100))._evaluator.subject
    shares = designer.cell_shares(subject, np.repeat([0, 1, 2], [70, 3, 27]), 3)
    assert shares.tolist() == [0.7, 0.15, 0.15]


def test_settings_that_asking_cannot_follow_are_refused():
    table = people(200)[["a", "b", "y"]]
    model = LogisticRegression().fit(table[["a", "b"]], table["y"])
    designer = auditor(table, model, private={"a": Numeric(0, 1)})
    with pytest.raises(InputError, match="max_auc_loss cannot be judged with `ask`"):
        designer.design(Gate(max_auc_loss=0.05), ask=True)
    with pytest.raises(InputError, match="`joint` cannot be false"):
        designer.run(QUICK, design=Design(ask=True, joint=False, epsilon=1), jobs=1)


@pytest.mark.parametrize(
    ("most", "advice"), [(10, "A fixed plan does better"), (0.1, "No fixed plan")]
)
def test_a_miss_says_whether_a_fixed_plan_passes(monkeypatch, most, advice):
    monkeypatch.setattr(designer, "_MOST_CELLS", 1)
    gate = Gate(min_utility=0.9, max_total_epsilon=most, **TARGETS_ONLY)
    with pytest.raises(AuditError, match=advice):
        auditor(people(600), private={"a": Numeric(0, 1)}).design(gate, ask=True)


@pytest.mark.parametrize("collects_a_number", [True, False])
def test_gaps_people_and_a_column_that_is_not_collected(collects_a_number):
    def model(rows):
        return rule(rows.fillna({"a": 1.0})) > 0

    table = people(900).assign(who=np.arange(900) // 2)
    table = table.assign(a=table["a"].where(table.index % 9 > 0), y=table["y"] > 0)
    private = {"b": Numeric(0, 1, collect=False, fill=0.5), "c": Categorical(list("xyz"))}
    private |= {"a": Numeric(0, 1)} if collects_a_number else {}
    plan = auditor(table, model, private=private, person="who").design(epsilon=8, ask=True)
    assert {cell["b"] for cell in plan.questions.values} == {0.5}
    rows = table.assign(b=0.5)
    kept = simulated(plan, model, rows) == model(rows)
    assert kept.mean() > 0.93
    assert kept[rows["a"].isna()].mean() > 0.9


def test_a_cell_whose_points_all_resemble_somebody_borrows_other_values(monkeypatch):
    monkeypatch.setattr(designer, "_MOST_CELLS", 150)
    rng, rows = np.random.default_rng(0), 1500
    table = pd.DataFrame({"open": rng.normal(size=rows), "job": rng.choice(list("pqrstu"), rows)})
    table["age"] = rng.normal(45, 12, rows).round().clip(18, 90)
    table["children"] = rng.poisson(1.5, rows).clip(0, 9)
    table["hours"] = rng.choice([20, 30, 35, 40, 45, 50, 60], rows)

    def model(rows):
        score = rows.open + (rows.age + rows.hours - 90) / 15 - rows.children / 2
        return 1 * (score + (rows.job == "p") > 0)

    ranges = {"age": (18, 90), "children": (0, 9), "hours": (0, 80)}
    private = {name: Numeric(*ends, integer=True) for name, ends in ranges.items()}
    private["job"] = Categorical(list("pqrstu"))
    table["y"] = model(table)
    test = table[:300].assign(open=rng.normal(size=300))
    plan = Auditor(model, test, train=table, label="y", private=private).design(epsilon=3, ask=True)
    assert pd.DataFrame(plan.questions.values).merge(table, on=list(private)).empty


def test_a_label_that_the_model_never_gives_is_not_published():
    table = visitors(600)
    table.loc[0, "y"] = 7
    private = {"visits": Numeric(0, 5, integer=True)}
    plan = Auditor(by_visits, table, label="y", private=private).design(epsilon=2, ask=True)
    assert plan.questions.classes == (0, 1)
