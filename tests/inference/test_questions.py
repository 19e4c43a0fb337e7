"""The audit of a plan that asks, against its arithmetic by hand and against a simulation."""

import math

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

import ldpaudit
from ldpaudit import Auditor, Categorical, Gate, Inference, InputError, Numeric, Training
from ldpaudit.inference import stage
from ldpaudit.mechanisms.rule_set import RuleSet
from ldpaudit.plans.plan import Origin
from tests.plans.asking_plans import asking_plan

PRIVATE = {"x": Numeric(0, 5, integer=True), "kind": Categorical(["p", "q"])}
POINTS = {"x": range(6), "kind": ["p", "q"]}
CLASSES = ["high", "low", "middle"]


def people(count=600):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(
        {
            "x": rng.integers(6, size=count),
            "kind": rng.choice(["p", "q"], count),
            "public": rng.integers(-8, 10, size=count),
            "team": rng.choice(["a", "b"], count),
        }
    )
    rows.loc[:11, "team"] = "few"
    return rows.assign(y=grade(rows), weight=rng.uniform(1, 3, count))


def grade(rows):
    points = rows["x"] + (rows["kind"] == "q") + rows["public"]
    return np.select([points > 7, points > 3], ["high", "middle"], "low")


def auditor_of(rows, model=grade, **keys):
    keys = {"features": ["x", "kind", "public"], "groups": ["team"]} | keys
    return Auditor(model, rows, label="y", private=PRIVATE, **keys)


def audit(auditor, plan, **keys):
    return auditor.run(Inference(plan=plan), jobs=1, **keys).inference[0]


def by_hand(rows):
    """Each row's utility with the weights 9 and 1, where everyone with two classes is asked."""
    answers = [grade(rows.assign(x=x, kind=kind)) for x in range(6) for kind in "pq"]
    return 9 / (8 + np.array([len(set(row)) for row in zip(*answers, strict=True)]))


def test_utility_and_the_share_asked_are_exact_with_weights_and_groups():
    rows, plan = people(), asking_plan(PRIVATE, POINTS, CLASSES[::-1])
    auditor, expected = auditor_of(rows, weights="weight"), by_hand(rows)
    assert set(expected) == {1, 9 / 10, 9 / 11}
    assert auditor.utility(plan)["value"].to_numpy() == pytest.approx(expected)
    candidate = audit(auditor, plan)
    assert candidate.utility.average.basis == "exact"
    assert candidate.utility.average.value == pytest.approx(np.average(expected, None, rows.weight))
    assert candidate.utility.worst.value == pytest.approx(9 / 11)
    assert candidate.epsilon_total == pytest.approx(math.log(9))
    assert candidate.asked == pytest.approx(np.average(expected < 1, None, rows.weight))
    asked = {group.name: group.asked for group in candidate.groupings["team"].groups}
    in_a = rows.team == "a"
    assert asked["a"] == pytest.approx(np.average(expected[in_a] < 1, None, rows.weight[in_a]))
    assert asked["few"] is None
    rules = RuleSet.from_dict(candidate.model_dump(mode="json"))
    assert (rules.plan, rules.parameters["rules"]) == (plan, candidate.rules)
    with pytest.raises(InputError, match="needs values"):
        rules.sample({"x": np.zeros(1), "kind": np.zeros(1, int)}, np.random.default_rng(0))


def test_chunks_and_other_candidates_change_no_figure(monkeypatch):
    rows, plan = people().assign(who=np.arange(600) // 2), asking_plan(PRIVATE, POINTS, CLASSES)
    whole = audit(auditor_of(rows, person="who"), plan)
    monkeypatch.setattr(stage, "CHUNK_ROWS", 250)
    inference = Inference(plan=plan, mechanisms="rr", epsilons=1, regions=False)
    standard, chunked = auditor_of(rows, person="who").run(inference, jobs=1).inference
    assert standard.asked is None
    assert {group.asked for group in standard.groupings["team"].groups} == {None}
    assert chunked.asked == pytest.approx(whole.asked)
    assert chunked.accuracy.private.lower == pytest.approx(whole.accuracy.private.lower)


def test_plans_with_the_same_cells_share_their_predictions():
    predicted = []

    def counted(rows):
        predicted.append(len(rows))
        return grade(rows)

    private = PRIVATE | {"x": Numeric(0, 5)}
    points = POINTS | {"x": np.linspace(0, 5, 300).tolist()}
    auditor = Auditor(counted, people(60)[["x", "kind", "public", "y"]], label="y", private=private)
    auditor.utility(asking_plan(private, points, CLASSES))
    predicted.clear()
    auditor.utility(asking_plan(private, points, CLASSES, cut=0.7, weights=(5, 2)))
    assert not predicted


def test_a_column_that_no_cell_depends_on_spends_nothing():
    candidate = audit(auditor_of(people()), asking_plan(PRIVATE, POINTS | {"kind": ["q"]}, CLASSES))
    assert candidate.epsilon_by_column == {"x": candidate.epsilon_total, "kind": 0}
    assert candidate.fill_by_column == {"kind": "q"}
    assert candidate.utility.worst.value < 0.2


def test_the_plan_may_have_more_classes_than_the_model_but_not_fewer():
    rows = people()
    wider = asking_plan(PRIVATE, POINTS, ["unused", *CLASSES])
    assert auditor_of(rows).utility(wider)["value"].to_numpy() == pytest.approx(by_hand(rows))
    with pytest.raises(InputError, match="a class that the plan or the test labels lack"):
        auditor_of(rows).utility(asking_plan(PRIVATE, POINTS, CLASSES[:2]))


def test_a_model_that_answers_at_random_is_refused():
    rng = np.random.default_rng(0)
    auditor = auditor_of(people(), lambda rows: rng.choice(CLASSES, len(rows)))
    with pytest.raises(InputError, match="predictions are random"):
        audit(auditor, asking_plan(PRIVATE, POINTS, CLASSES))


@pytest.fixture(scope="module")
def linear():
    rows = people()[["x", "public"]].assign(y=lambda rows: (rows.x + rows.public > 4).astype(int))
    return LogisticRegression(C=0.01).fit(rows[["x", "public"]], rows.y), rows, {"x": PRIVATE["x"]}


def test_scores_and_training_do_not_apply_and_say_so(linear):
    model, rows, private = linear
    plan = asking_plan(private, {"x": range(6)})
    auditor = Auditor(model, rows[:300], train=rows[300:], label="y", private=private)
    result = auditor.run(Inference(plan=plan), Training(epsilons=8, runs=2), jobs=1)
    assert result.training
    assert result.inference[0].auc is None
    refused = {
        "no score": [
            lambda: audit(auditor, plan, gate=Gate(max_auc_loss=0.1)),
            lambda: ldpaudit.make_scorer("auc", plan=plan),
        ],
        "needs values": [
            lambda: auditor.run(training=Training(plan=plan)),
            lambda: ldpaudit.Randomiser(plan=plan).fit(rows),
        ],
        "asks only about": [
            lambda: audit(auditor, asking_plan(private, {"x": range(6)}, ["a", "b"]))
        ],
        "or a plan alone": [lambda: auditor.utility(plan, 1), lambda: auditor.utility("rr")],
    }
    for words, calls in refused.items():
        for call in calls:
            with pytest.raises(InputError, match=words):
                call()
    score = ldpaudit.make_scorer("accuracy", plan=plan)(
        model, rows[["x", "public"]][:300], rows.y[:300]
    )
    assert score == pytest.approx(result.inference[0].accuracy.private.value)


def test_an_audit_under_another_threshold_than_the_plan_asks_by_is_refused(linear):
    model, rows, private = linear
    plan = asking_plan(private, {"x": range(6)}, origin=Origin(threshold=0.2, positive="1"))
    with pytest.raises(InputError, match="writes its questions for a threshold"):
        audit(Auditor(model, rows, label="y", private=private), plan)
