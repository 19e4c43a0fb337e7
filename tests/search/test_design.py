import json
import math
import tomllib

import joblib
import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMClassifier
from scipy.optimize import linprog
from sklearn.linear_model import LogisticRegression

import ldpaudit
from ldpaudit import AuditError, Auditor, Categorical, Design, Gate, Inference, InputError, Numeric
from ldpaudit.report.advice import cautions
from ldpaudit.report.page_one import topics_for_logs
from ldpaudit.report.wording import describe_check
from ldpaudit.search.design import PlanSearch
from tests.released.pins import command

TARGETS_ONLY = {"max_disparity": False, "min_accuracy_ratio": False, "max_recall_loss": False}
TARGETS_ONLY["accept"] = {"below_majority": "The targets alone are under test."}
PRIVATE = {"a": Numeric(0, 1), "b": Numeric(0, 1), "c": Categorical(["x", "y", "z"])}
QUICK = Inference(mechanisms="piecewise", epsilons=2, regions=False)


def people(rows, seed=0):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.random((rows, 3)), columns=["a", "b", "open"])
    table["c"], table["g"] = (
        rng.choice(list("xyz"), rows),
        rng.choice(list("AB"), rows, p=[0.8, 0.2]),
    )
    return table.assign(y=np.where(rng.random(rows) < 0.9, rule(table), rng.integers(2, size=rows)))


def rule(rows):
    return 1 * (rows["a"] + rows["b"] / 2 + 0.2 * (rows["c"] == "z") + rows["open"] / 2 > 1.3)


def auditor(table, model=rule, **options):
    return Auditor(model, table, label="y", **{"private": PRIVATE} | options)


def audited(plan, table, gate=None, **options):
    return auditor(table, **options).run(Inference(plan=plan, regions=False), gate=gate)


@pytest.mark.parametrize("seed", range(4))
def test_it_is_near_the_optimum_over_all_mechanisms(seed):
    """The program here has every ratio as a constraint, and each category as a cell."""
    rng, size, epsilon = np.random.default_rng(seed), 6, [0.5, 1, 2, 4][seed]
    answers = rng.integers(3, size=(size, 4))
    table = pd.DataFrame(
        {
            "c": rng.choice(size, 3000, p=rng.dirichlet([8] * size)),
            "open": rng.integers(4, size=3000),
        }
    )
    table["y"] = answers[table["c"], table["open"]]
    agrees = table[["y"]].to_numpy() == answers[:, table["open"]].T
    gain = np.array([agrees[table["c"] == cell].sum(axis=0) for cell in range(size)]) / len(table)
    unit = np.eye(size * size).reshape(size, size, -1)
    ratios = [
        unit[c, r] - math.exp(epsilon) * unit[d, r] for c, d, r in np.ndindex(size, size, size)
    ]
    best = -linprog(
        -gain.ravel(), ratios, np.zeros(len(ratios)), unit.sum(axis=1), np.ones(size)
    ).fun

    options = {
        "model": lambda rows: answers[rows["c"], rows["open"]],
        "private": {"c": Categorical(range(size))},
    }
    plan = auditor(table[:200], train=table, **options).design(epsilon=epsilon)
    assert plan.epsilon_total <= epsilon
    assert (
        best - 0.005
        <= audited(plan, table, **options).inference[0].utility.average.value
        <= best + 1e-6
    )


@pytest.fixture(scope="module")
def result():
    gate = Gate(
        min_utility=0.9, min_class_utility=0.8, max_recall_loss=False, max_total_epsilon=False
    )
    return auditor(people(3000), groups=["g"]).run(QUICK, gate=gate)


def test_it_needs_far_less_than_a_standard_mechanism_and_holds_for_fresh_rows(result):
    design, plan = result.design, ldpaudit.Plan.model_validate(result.design.plan)
    assert (design.verdict, design.design_rows + design.held_out_rows) == ("pass", 3000)
    assert design.held_out_rows == pytest.approx(1500, abs=100)
    assert design.epsilon_total < 0.6 * result.recommendation.epsilon_total
    assert set(design.epsilon_by_column.values()) == {design.epsilon_total}
    fresh = people(60_000, seed=1)
    kept = rule(plan.randomise(fresh, seed=0)) == rule(fresh)
    assert 0.9 <= kept.mean() <= 0.93
    assert kept.groupby(rule(fresh)).mean().min() >= 0.8
    exact = audited(plan, fresh[:8000]).inference[0].utility.average
    assert (exact.value, exact.basis) == (pytest.approx(kept.mean(), abs=0.006), "exact")


def test_a_plan_is_rounded_and_no_cell_is_about_a_few_people(result):
    plan, numbers = ldpaudit.Plan.model_validate(result.design.plan), []
    json.loads(
        json.dumps(result.design.plan["parts"]),
        parse_float=lambda text: numbers.append(float(text)),
    )
    assert numbers
    assert all(round(number, 2) == number for number in numbers)
    assert np.bincount(plan.cells(people(3000))[:, 0]).min() >= 20


def test_designing_is_seeded_and_changes_no_verdict(result):
    gate, steps = Gate(**result.gate), []
    same = auditor(people(3000), groups=["g"])
    assert (
        same.design(gate, progress=lambda *step: steps.append(step)).to_dict() == result.design.plan
    )
    assert [done for _, done, _ in steps] == sorted(done for _, done, _ in steps)
    assert steps[0][1] == 0 < steps[-1][1] == steps[-1][2]
    assert result.verdict == "fail"
    assert result.judged(Gate(min_utility=0.5)).design is None


def test_the_report_says_what_is_sent(result, tmp_path):
    result.save(tmp_path, ["html", "markdown"])
    assert ldpaudit.load(tmp_path) == result
    assert ldpaudit.load_plan(tmp_path).to_dict() == result.design.plan
    page = " ".join((tmp_path / "report.html").read_text("utf-8").split())
    most = max(map(max, ldpaudit.load_plan(tmp_path).parts[0].chances.tolist()))
    for words in (
        "in the place of a, b and c",
        f"{100 * most:.1f}%",
        "collect nothing",
        "ε does not protect",
        "each one's ε",
        f"a, b, c: {result.design.epsilon_total:g} together",
    ):
        assert words in page
    assert "plan.json" in (tmp_path / "summary.md").read_text("utf-8")


def test_an_audit_says_when_the_plan_is_for_another_model():
    def codes(table, **options):
        return {
            f.code for f in audited(plan, table, **options).findings if f.code.startswith("plan")
        }

    model = LogisticRegression().fit(people(300)[["a", "b"]], people(300)["y"])
    options = {"private": {"a": PRIVATE["a"]}}
    plan = auditor(people(300), model, **options).plan("rr", 1)
    other = LogisticRegression(C=9).fit(people(300)[["a", "b"]], people(300)["y"])
    assert (
        codes(people(300), model=model, **options),
        codes(people(300), model=other, **options),
    ) == (set(), {"plan_for_another_model"})


def test_column_by_column():
    gate, table = Gate(min_utility=0.85, **TARGETS_ONLY), people(2000)
    plan = auditor(table).design(gate, joint=False)
    assert [part.columns for part in plan.parts] == [("a",), ("b",), ("c",)]
    fresh = people(40_000, seed=1)
    assert 0.85 <= (rule(plan.randomise(fresh, seed=0)) == rule(fresh)).mean() <= 0.89
    fixed = auditor(table).design(epsilon=3, joint=False)
    assert 2.9 <= fixed.epsilon_total <= 3
    rival = auditor(table, budget="total").plan("piecewise", 3)
    kept = [(rule(each.randomise(fresh, seed=0)) == rule(fresh)).mean() for each in (fixed, rival)]
    assert kept[0] > kept[1] + 0.05


def test_the_default_limit_on_recall_steers_it():
    audit = auditor(people(3000), train=people(6000, 10), groups=["g"])
    guarded, free = (
        audited(audit.design(Gate(min_utility=0.8, max_recall_loss=limit)), people(20_000, seed=5))
        .inference[0]
        .recall_loss.value
        for limit in ("auto", False)
    )
    assert 0.05 < guarded <= 0.1 < free


def test_made_up_rows_find_a_plan_where_the_design_rows_are_too_few():
    plan = auditor(people(3000, 3), groups=["g"]).design(Gate(min_utility=0.8))
    fresh = people(40_000, seed=9)
    right = [rule(rows) == fresh["y"] for rows in (fresh, plan.randomise(fresh, seed=0))]
    assert (1 * right[0] - right[1]).groupby([fresh["g"], fresh["y"]]).mean().max() < 0.12
    assert plan.epsilon_total < 7


def test_a_groups_recall_steers_it():
    """The small group's answers rest on `b`, which the average alone would give up first."""

    def model(rows):
        return 1 * np.where(rows["g"] == "A", rows["a"] > 0.5, rows["b"] > 0.7)

    train, test = (people(4000, seed).assign(y=model) for seed in (0, 1))
    audit = auditor(test, model, train=train, groups=["g"])
    loose, strict = (
        audited(
            audit.design(Gate(min_utility=0.8, **TARGETS_ONLY | {"max_recall_loss": limit})),
            test,
            model=model,
            groups=["g"],
        ).inference[0]
        for limit in (False, 0.25)
    )
    assert loose.groupings["g"].recall_loss.value > 0.5
    assert strict.groupings["g"].recall_loss.upper <= 0.25
    assert strict.epsilon_total < 2.6


def test_missing_is_a_cell_and_can_be_a_response():
    table = people(1200)[["a", "open", "y"]]
    table.loc[table["y"] == 0, "a"] = np.nan
    model = LGBMClassifier(n_estimators=5, verbose=-1).fit(
        table[["a", "open"]].assign(open=0), table["y"]
    )
    options = {"model": model, "private": {"a": Numeric(0, 1)}}
    plan = auditor(table, **options).design(epsilon=2)
    assert sorted(response["a"] is None for response in plan.parts[0].responses) == [False, True]
    kept = audited(plan, table, **options).inference[0].utility.average.value
    assert kept == pytest.approx(1 / (1 + math.exp(-2)), abs=0.01)


def test_a_column_that_is_not_needed_or_not_collected_spends_nothing():
    private = PRIVATE | {"c": Categorical(["x", "y", "z"], collect=False, fill="y")}
    plan = auditor(people(600), lambda rows: 1 * (rows["open"] > 0.5), private=private).design(
        Gate(min_utility=0.9)
    )
    assert (plan.epsilon_total, [len(part.responses) for part in plan.parts]) == (0, [1, 1])
    assert plan.parts[1].responses == ({"c": "y"},)


def test_where_no_plan_is_accepted_it_says_how_near_it_came():
    audit, gate = auditor(people(600)), Gate(min_utility=0.95, max_total_epsilon=1, **TARGETS_ONLY)
    with pytest.raises(
        AuditError,
        match=r"min_utility = 0.95. The closest was plan at a total ε of 1, .* 0\.[78]",
    ):
        audit.design(gate)
    found = audit.run(QUICK, gate=gate)
    assert (found.design, "min_utility" in found.advice.design_note) == (None, True)
    assert (
        audit.run(QUICK, gate=Gate(max_disparity=False), design=Design(epsilon=1)).design.epsilon
        == 1
    )


@pytest.mark.parametrize(
    ("rows", "keywords", "words"),
    [
        (100, {}, "needs `epsilon`, or a gate"),
        (100, {"epsilon": 0}, "epsilon"),
        (100, {"gate": {"min_utility": 0.9}}, "Give ldpaudit.Gate"),
        (100, {"gate": Gate(min_utility=0.9, max_recall_gap=0.1)}, "needs `positive`"),
        (30, {"epsilon": 1}, "needs 20 rows"),
    ],
)
def test_what_cannot_be_designed_is_refused(rows, keywords, words):
    with pytest.raises(InputError, match=words):
        auditor(people(rows)).design(**keywords)


def test_arrays_get_a_note():
    x = np.random.default_rng(0).random((200, 3))
    audit = Auditor(
        lambda x: 1 * (x[:, 0] > 0.5),
        (x, 1 * (x[:, 0] > 0.5)),
        label="y",
        private={"x": Numeric(0, 1)},
    )
    found = audit.run(
        Inference(mechanisms="rr", epsilons=1, regions=False), gate=Gate(min_utility=0.1)
    )
    assert (found.design, "'x' is an array" in found.advice.design_note) == (None, True)


def test_the_command_writes_a_plan_and_never_overwrites_one_that_it_was_given(tmp_path):
    for name, seed in (("test", 0), ("train", 1)):
        people(800, seed).to_csv(tmp_path / f"{name}.csv", index=False)
    joblib.dump(
        LogisticRegression(C=50).fit(people(800, 1)[["a", "open"]], people(800, 1)["y"]),
        tmp_path / "m.joblib",
    )
    start = """
        model.path = "m.joblib"
        data = { test = "test.csv", train = "train.csv", label = "y", groups = ["g"] }
        private.a.range = [0, 1]
        training.enabled = false
        gate.min_utility = 0.85
    """
    config, out = tmp_path / "audit.toml", tmp_path / "out"

    def run(more):
        config.write_text(start + more)
        return command("run", config, "--trust-model", "--out", out, "--format", "html").exit_code

    assert run('inference = { mechanisms = "laplace", epsilons = 0.5 }') == 1
    design, written = ldpaudit.load(out).design, (out / "plan.json").read_bytes()
    assert (design.designed_on, tomllib.loads(design.toml)["gate"]["mechanism"]) == (
        "train",
        "plan",
    )
    assert run('inference.plan = "out/plan.json"\ngate.mechanism = "plan"') == 0
    adopted = ldpaudit.load(out)
    assert ([c.id for c in adopted.inference], adopted.design) == ([design.id], None)
    assert adopted.inference[0].utility == design.utility
    assert (out / "plan.json").read_bytes() == written
    # A later design does not lose the plan that may have been approved.
    run("design.epsilon = 1")
    assert [file.read_bytes() for file in out.glob("previous/plan*")] == [written]


@pytest.mark.parametrize(
    ("gate", "options", "most"),
    [
        (None, {"epsilon": 2 / 3, "joint": False}, 2 / 3),
        (Gate(max_total_epsilon=1), {"epsilon": 3}, 1),
        (Gate(max_total_epsilon=0), {"epsilon": 3, "joint": False}, 0),
    ],
)
def test_it_spends_no_more_than_is_asked_or_allowed(gate, options, most):
    audit = auditor(people(300), private={"a": Numeric(0, 1), "b": Numeric(0, 1)})
    assert 0.99 * most <= audit.design(gate, **options).epsilon_total <= most


def test_the_answer_is_the_cheapest_plan_before_the_first_miss():
    """Also where only far dearer plans settle the checks that are no targets."""
    gate = Gate(min_utility=0.8, **TARGETS_ONLY)
    table = people(500)
    plain = auditor(table).design(gate).epsilon_total
    gate = Gate(min_utility=0.8, **TARGETS_ONLY | {"min_accuracy_ratio": 0.75})
    found = auditor(table, groups="g").run(QUICK, gate=gate)
    missed = max(point.epsilon_total for point in found.advice.plans if not point.meets_targets)
    dearer = min(
        point.epsilon_total for point in found.advice.plans if point.epsilon_total > missed
    )
    assert found.design.epsilon_total == dearer < 2 * plain


def test_a_fault_in_the_design_is_raised_with_the_finished_audit(monkeypatch):
    def broken(self):
        raise FloatingPointError("overflow")

    monkeypatch.setattr(PlanSearch, "run", broken)
    with pytest.raises(FloatingPointError) as raised:
        auditor(people(200)).run(QUICK, gate=Gate(**TARGETS_ONLY), design=Design(epsilon=1))
    found = raised.value.audit_result
    assert (found.verdict, found.design) == ("pass", None)
    assert "FloatingPointError: overflow" in found.advice.design_note


def test_a_plan_in_a_stage_that_is_off_still_turns_designing_off():
    audit = auditor(people(200))
    training = ldpaudit.Training(enabled=False, plan=audit.plan("rr", 1))
    assert audit.run(QUICK, training, design=Design(epsilon=1)).design is None


def test_an_audited_plan_is_kept_beside_the_leftovers_of_the_report_that_designed_it(tmp_path):
    audit = auditor(people(200))
    audit.run(QUICK, design=Design(epsilon=1)).save(tmp_path, "markdown")
    approved = (tmp_path / "plan.json").read_bytes()
    audit.run(Inference(plan=tmp_path / "plan.json", regions=False)).save(tmp_path, "json")
    with pytest.warns(UserWarning, match="is kept as"):
        audit.run(QUICK, design=Design(epsilon=2)).save(tmp_path, "json")
    assert [file.read_bytes() for file in tmp_path.glob("previous/plan*")] == [approved]


def test_nothing_says_that_a_plan_leaves_missingness_unprotected():
    table = people(200).assign(a=lambda t: t["a"].where(t["open"] > 0.2))
    found = auditor(table).run(QUICK, design=Design(epsilon=8))
    assert not [line for line in cautions(found.design, found) if "missing" in line]


def test_collecting_nothing_is_not_called_a_mechanism():
    audit = auditor(people(200), private={"c": PRIVATE["c"]})
    found = audit.run(
        QUICK, gate=Gate(min_utility=0.5, **TARGETS_ONLY), design=Design(enabled=False)
    )
    option = found.recommendation
    assert (option.epsilon_total, option.series) == (0, "collecting nothing")
    assert "0.01" not in describe_check(option.checks[0], found, option).partition(", the")[0]


def test_page_one_keeps_the_label_apart_from_the_plan():
    table = people(200)
    model = LogisticRegression().fit(table[["a", "open"]], table["y"])
    audit = auditor(table, model, train=people(200, 1), private={"a": Numeric(0, 1)})
    training = ldpaudit.Training(
        plan=audit.plan("rr", 1), settings="both", epsilons=1, runs=2, serve=["clean", "private"]
    )
    text = topics_for_logs(audit.run(Inference(enabled=False), training, jobs=1))[0].text
    assert "a randomised by plan" in text
    assert "and y by rr" in text
    assert "assumed to be used on clean data" not in text


def test_too_few_design_rows_are_named_as_the_cause():
    with pytest.raises(AuditError, match="there are only 20"):
        auditor(people(40), train=people(20, 1)).design(Gate(min_utility=0.9))


def test_weights_must_be_named():
    with pytest.raises(InputError, match="weights: this is not a column's name"):
        auditor(people(40), weights=np.ones(40))


def test_labels_that_mislead_the_design_do_not_cost_the_plan():
    """In the design rows, the label is 0 wherever `a` is high, against the model's answers."""
    train, test = people(2000, 1), people(3000, 2)
    train.loc[train["a"] > 0.7, "y"] = 0
    gate = Gate(max_accuracy_loss=0.1, **TARGETS_ONLY)
    plan = auditor(test, train=train).design(gate=gate)
    assert audited(plan, people(6000, 3), gate).verdict == "pass"
