"""`Plan.ask` writes the questions that the audit judged, for every form of model and table."""

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from ldpaudit import (
    Auditor,
    Categorical,
    Gate,
    Inference,
    InputError,
    Numeric,
    Plan,
    Training,
    load_plan,
)
from ldpaudit.attach.asking import input_record
from ldpaudit.attach.provenance import threshold_record
from ldpaudit.clients.export import export
from ldpaudit.mechanisms.rule_set import plan_rules
from ldpaudit.plans.plan import Origin
from tests.plans.asking_plans import asking_plan

PRIVATE = {"age": Numeric(20, 70, integer=True), "diet": Categorical(["veg", "meat", "fish"])}
POINTS = {"age": [22, 33, 45, 56, 68], "diet": ["veg", "meat", "fish"]}
FEATURES = ["town", "age", "code", "diet", "income", "note"]


def people(count=300, seed=0):
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame(
        {
            "town": rng.choice(["Ely", "Bath", "York"], count),
            "age": rng.integers(20, 71, count),
            "code": rng.choice(["01", "02", "10"], count),
            "diet": rng.choice(["fish", "meat", "veg"], count),
            "income": rng.normal(size=count).round(2),
            "note": rng.choice(["feels well", "feels ill", "no note"], count),
        }
    )
    return rows.assign(y=rule(rows))


def rule(rows):
    points = rows.age / 15 + rows.income + (rows.diet == "meat") + (rows.town == "Ely")
    points += 1.0 * (rows.code == "01") + (rows.note == "feels ill")
    return np.where(points > 4.4, "sick", "well")


def pipeline(rows):
    columns = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), ["town", "code", "diet"]),
        (CountVectorizer(), "note"),
        (StandardScaler(), ["age", "income"]),
    )
    return make_pipeline(columns, LogisticRegression()).fit(rows[FEATURES], rows.y)


def boosted(rows):
    lightgbm = pytest.importorskip("lightgbm")
    model = lightgbm.LGBMClassifier(n_estimators=15, min_child_samples=5, verbose=-1, n_jobs=1)
    return model.fit(as_categories(rows)[FEATURES], rows.y)


def as_categories(rows):
    return rows.astype(dict.fromkeys(["town", "code", "diet", "note"], "category"))


def audited(model, table, private=PRIVATE, points=POINTS, **keys):
    """An auditor, a plan with the provenance of a design, and the questions that it audits."""
    auditor = Auditor(model, table, label="y", private=private, **keys)
    subject, analysis = auditor._evaluator.subject, auditor._evaluator.analysis
    origin = Origin(**threshold_record(subject.model), **input_record(subject))
    plan = asking_plan(private, points, subject.classes.values, origin, cut=0.9)
    cells = plan_rules(plan, subject.domains).question.responses
    questions = plan.questions.texts(analysis.responses.labels(cells))
    assert len(set(questions)) > 3
    return auditor, plan, questions


def check_same_questions(plan, questions, model, rows, tmp_path, **keys):
    plan, public = load_plan(plan.save(tmp_path)), rows.drop(columns=[*plan.columns, "y"])
    assert plan.ask(model, public, **keys) == questions
    assert plan.ask(model, rows.assign(**dict.fromkeys(plan.columns, "?")), **keys) == questions
    for row in range(3):
        assert plan.ask(model, public.iloc[[row]], **keys) == questions[row : row + 1]


@pytest.mark.parametrize("fit", [pipeline, boosted, lambda _: rule])
def test_questions_are_the_audited_ones_from_a_frame_a_file_or_records(fit, tmp_path):
    rows, model = people(), fit(people())
    rows.to_csv(file := tmp_path / "rows.csv", index=False)
    _, plan, questions = audited(model, file)
    check_same_questions(plan, questions, model, rows, tmp_path)
    assert plan.ask(model, file) == questions
    public = rows.drop(columns=list(PRIVATE))
    public[:1].to_csv(file, index=False)
    assert plan.ask(model, file) == plan.ask(model, public[:1].to_dict("records")) == questions[:1]
    assert plan.ask(model, public[:0]) == []
    by_hand = asking_plan(PRIVATE, POINTS, plan.questions.classes, cut=0.9)
    assert by_hand.ask(model, public) == questions


def test_a_function_gets_private_columns_in_their_audited_order_dtype_and_spelling(tmp_path):
    rows = as_categories(people().replace({"diet": {"meat": "1", "fish": "2", "veg": "3"}}))

    def model(rows):
        assert list(rows) == FEATURES
        assert rows.age.dtype == float
        return rule(rows.assign(diet=np.array(["meat", "fish", "veg"])[rows.diet.cat.codes]))

    private, points = PRIVATE | {"diet": Categorical([3, 2, 1])}, POINTS | {"diet": [3, 2, 1]}
    _, plan, questions = audited(model, rows.astype({"age": float}), private, points)
    check_same_questions(plan, questions, model, rows, tmp_path)


def test_a_model_of_unnamed_inputs_with_preprocess_one_hot_and_a_threshold(tmp_path):
    rows = pd.get_dummies(people()[["diet", "age", "income", "y"]], columns=["diet"])
    indicators = [f"diet_{diet}" for diet in POINTS["diet"]]
    private = PRIVATE | {"diet": Categorical(POINTS["diet"], one_hot=indicators)}
    inputs = rows.drop(columns="y")
    scaler = StandardScaler().fit(inputs.to_numpy(float))
    model = LogisticRegression().fit(scaler.transform(inputs.to_numpy(float)), rows.y)
    keys = {"preprocess": scaler, "threshold": 0.2, "positive": "sick"}
    _, plan, questions = audited(model, rows, private, **keys)
    assert plan.ask(model, rows[["income"]], preprocess=scaler) == questions
    for array in (inputs.to_numpy(), rows[["income"]].to_numpy()):
        assert plan.ask(model, array, preprocess=scaler) == questions
    assert audited(model, rows, private, preprocess=scaler)[2] != questions
    by_hand = asking_plan(private, POINTS, plan.questions.classes)
    with pytest.raises(InputError, match="`features`"):
        by_hand.ask(model, rows, preprocess=scaler)
    assert by_hand.ask(model, rows, preprocess=scaler, features=list(inputs))


def test_the_exact_audit_agrees_with_a_simulation_also_for_a_retrained_model():
    rows = people()
    _, plan, first = audited(pipeline(rows), rows)
    plan = plan.model_copy(update={"questions": plan.questions.model_copy(update={"cut": 0.7})})
    retrained, repeats = boosted(people(seed=1)), 400
    questions = plan.ask(retrained, rows)
    assert questions != first
    exact = Auditor(retrained, rows, label="y", private=PRIVATE).utility(plan)["value"].to_numpy()
    many = pd.concat([rows] * repeats, ignore_index=True)
    responses = plan.respond(many, questions=questions * repeats, seed=0)
    decided = plan.decide(questions * repeats, responses).reshape(repeats, -1)
    simulated = (decided == retrained.predict(as_categories(rows)[FEATURES])).mean(axis=0)
    assert set(exact.round(6)) == {0, 0.1, 0.9, 1}
    assert (abs(simulated - exact) <= 4.5 * np.sqrt(exact * (1 - exact) / repeats)).all()


def test_rows_and_models_that_do_not_fit_are_refused():
    rows, plan = people(), asking_plan(PRIVATE, POINTS, ["sick", "well"])
    with pytest.raises(InputError, match="'income'"):
        plan.ask(pipeline(rows), rows.drop(columns="income"))
    with pytest.raises(InputError, match="asks only about"):
        plan.ask(lambda rows: np.where(rows.age > 60, "old", "well"), rows)
    with pytest.raises(InputError, match="'diet' is not among the model's inputs"):
        plan.ask(LogisticRegression().fit(rows[["age", "income"]], rows.y), rows)


def test_an_audit_refuses_unnamed_inputs_in_another_order_and_takes_more_named_ones():
    rows, keys = people(), {"label": "y", "private": {"age": PRIVATE["age"]}}
    rows, first, second = (
        rows.assign(z=rows.income**2),
        ["income", "z", "age"],
        ["z", "income", "age"],
    )
    old, new = (LogisticRegression().fit(rows[n].to_numpy(), rows.y) for n in (first, second))
    _, plan, _ = audited(old, rows, keys["private"], {"age": POINTS["age"]}, features=first)
    with pytest.raises(InputError, match="in that order"):
        Auditor(new, rows, features=second, **keys).utility(plan)
    with pytest.raises(InputError, match="in that order"):
        plan.ask(new, rows, features=second)
    assert Auditor(pipeline(rows), rows, **keys).utility(plan)["value"].mean() > 0.8


def test_an_audit_refuses_other_spellings_and_forms_only_where_they_change_the_questions():
    def utility(model, table):
        return Auditor(model, table, label="y", private=PRIVATE).utility(plan)["value"].tolist()

    rows = people()
    _, plan, _ = audited(rule, rows)
    capitals = rows.assign(diet=rows.diet.str.upper())
    with pytest.raises(InputError, match="'diet' in another spelling"):
        utility(lambda rows: rule(rows.assign(diet=rows.diet.map({"MEAT": "meat"}))), capitals)
    with pytest.raises(InputError, match=r"'code' as text .* as numbers"):
        utility(
            lambda rows: rule(rows.assign(code=rows.code.map({1: "01"}))),
            rows.astype({"code": int}),
        )
    assert utility(rule, rows.astype({"age": float, "diet": "category"})) == utility(rule, rows)
    assert utility(pipeline(capitals), capitals) == utility(pipeline(rows), rows)
    assert plan.ask(pipeline(capitals), rows) == plan.ask(pipeline(rows), rows)


def test_preprocess_is_given_if_and_only_if_the_design_had_one():
    rows = people()
    for designed, later in ((pd.DataFrame.copy, None), (None, pd.DataFrame.copy)):
        _, plan, _ = audited(rule, rows, preprocess=designed)
        with pytest.raises(InputError, match=r"designed with(out)? `preprocess`"):
            plan.ask(rule, rows, preprocess=later)
        with pytest.raises(InputError, match=r"designed with(out)? `preprocess`"):
            Auditor(rule, rows, label="y", private=PRIVATE, preprocess=later).utility(plan)


def test_a_plan_holds_no_unused_level_and_nobodys_typing():
    rows = people()
    rows.loc[0, ["diet", "town"]] = " RAW  ", "SECRET town"
    levels = ["SECRET", "fish", " RAW  ", "meat", "veg"]
    rows = as_categories(rows).astype({"diet": pd.CategoricalDtype(levels)})
    diets = [*POINTS["diet"], "raw"]

    def model(rows):
        return rule(rows.assign(diet=np.where(rows.diet.cat.codes == 3, "meat", "")))

    private, points = PRIVATE | {"diet": Categorical(diets)}, POINTS | {"diet": diets}
    auditor, plan, questions = audited(model, rows, private, points)
    shown = plan.provenance.inputs.spellings["diet"]
    assert shown.categories == ("(unused level 0)", "fish", "raw", "meat", "veg")
    assert "SECRET" not in plan.to_json()
    assert "RAW" not in plan.to_json()
    assert plan.ask(model, rows) == questions
    assert len(auditor.utility(plan)) == len(rows)


def test_the_hash_covers_what_ask_follows_and_the_client_does_not(tmp_path):
    stored = asking_plan(PRIVATE, POINTS).to_dict()
    cuts = (0.2, "1"), (0.9, "1"), (0.9, "0")
    origins = [{}, *({"threshold": value, "positive": positive} for value, positive in cuts)]
    origins += [{"inputs": {}}, {"inputs": {"preprocess": True}}, {"made_by": "anyone"}]
    plans = [Plan.model_validate(stored | {"provenance": origin}) for origin in origins]
    assert len({plan.hash for plan in plans}) == len(plans) - 1
    assert plans[0].hash == plans[-1].hash
    assert all(load_plan(plan.save(tmp_path)).hash == plan.hash for plan in plans)
    for plan in plans[:-1]:
        export(plan, tmp_path / plan.hash)
    assert len({(tmp_path / plan.hash / "plan.py").read_text() for plan in plans}) == 1


def test_an_old_training_set_as_the_test_set_is_a_serious_finding():
    def findings(test):
        auditor = Auditor(pipeline(new), test, train=new, label="y", private=PRIVATE)
        result = auditor.run(Inference(plan=plan), Training(enabled=False))
        return {finding.code: finding.message for finding in result.findings}

    old, new = people(), people(200, seed=1)
    plan = asking_plan(PRIVATE, POINTS, ["sick", "well"], Origin(model="0" * 64, design_rows=300))
    assert "test_rows_may_be_design_rows" in findings(old)
    fresh = findings(people(250, seed=2))
    assert "test_rows_may_be_design_rows" not in fresh
    assert "none of them is a test row" in fresh["plan_for_another_model"]


def test_a_limit_on_auc_is_refused_only_where_the_gate_selects_the_plan():
    rows = people()
    auditor, plan, _ = audited(pipeline(rows), rows)
    stages = Inference(plan=plan, mechanisms=["rr"], epsilons=[9]), Training(enabled=False)
    gate = Gate(mechanism="rr", max_auc_loss=0.05, min_utility=False, max_disparity=False)
    result = auditor.run(*stages, gate=gate)
    assert [candidate.auc is None for candidate in result.inference] == [False, True]
    assert any("auc" in check.model_dump_json() for check in result.checks)
    with pytest.raises(InputError, match="no score"):
        auditor.run(*stages, gate=Gate(mechanism="plan", max_auc_loss=0.05))
