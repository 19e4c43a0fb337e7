"""Rows and settings that flatter a model stop a pass, and their harmless twins do not."""

from importlib.resources import files

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.tree import DecisionTreeClassifier

from ldpaudit import Auditor, Categorical, Gate, Inference, Numeric, Training
from ldpaudit.attach.people import overlap_findings
from ldpaudit.data.rows import Rows

pytestmark = pytest.mark.quick

AGE = {"age": Numeric(18, 90, integer=True)}
INPUTS = ["age", "hours"]
MILD = Inference(mechanisms="piecewise", epsilons=8, regions=False)
OFF = Training(enabled=False)


def people(rows, seed):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"age": rng.integers(18, 91, rows), "hours": rng.normal(40, 10, rows)})
    score = (table.age - 54) / 20 + (table.hours - 40) / 10 + rng.normal(0, 0.4, rows)
    return table.assign(y=(score > 0).astype(int), g=np.arange(rows) % 2)


TRAIN, TEST = people(1500, 0), people(1000, 1)
MODEL = LogisticRegression().fit(TRAIN[INPUTS], TRAIN.y)


def audit(test, inference=MILD, training=OFF, gate=None, model=MODEL, **keywords):
    auditor = Auditor(model, test, label="y", private=AGE, groups=["g"], **keywords)
    return auditor.run(inference, training, gate, jobs=1)


def blocking(result):
    return {finding.code for finding in result.findings if finding.blocks}


@pytest.mark.parametrize(
    "test",
    [
        TRAIN,
        TRAIN.sample(500, random_state=0),
        pd.concat([TEST[:800], TRAIN[:200]]),
        TRAIN[:500].astype({"hours": "float32", "age": float}),
    ],
    ids=["one table", "a shuffled part", "a fifth", "other dtypes"],
)
def test_training_rows_among_the_test_rows_stop_a_pass(test):
    result = audit(test, train=TRAIN)
    assert (result.verdict, blocking(result)) == ("inconclusive", {"test_rows_in_training"})


@pytest.mark.parametrize(("leaked", "verdict"), [(0, "pass"), (250, "inconclusive")])
def test_a_split_is_checked_too(leaked, verdict):
    test = pd.concat([TEST, TRAIN[:leaked]])
    table = pd.concat([TRAIN.assign(part="train"), test.assign(part="test")])
    assert audit(table, split="part").verdict == verdict


def overlaps(test, train):
    rows = (Rows(t.iloc[:, :-1], t.iloc[:, -1].to_numpy(), {}) for t in (test, train))
    return bool(list(overlap_findings(*rows)))


@pytest.mark.parametrize("columns", [3, 8, 12])
def test_chance_duplicates_of_binary_columns_are_no_overlap(columns):
    for seed in range(20):
        table = pd.DataFrame(np.random.default_rng(seed).integers(2, size=(1500, columns)))
        assert not overlaps(table[:500], table[500:])
    assert overlaps(table, table)


def test_duplicates_that_were_removed_from_the_training_set_alone_are_no_overlap():
    table = pd.DataFrame(np.random.default_rng(0).integers(2, size=(1500, 5)))
    assert not overlaps(table[:500], table[500:].drop_duplicates())


@pytest.mark.parametrize(
    ("copies", "rows"),
    [(TRAIN, 100), (TRAIN, 1000), (TRAIN.sample(4000, replace=True, random_state=0), 500)],
    ids=["twice, few test rows", "twice", "at random"],
)
def test_an_oversampled_training_set_hides_no_overlap(copies, rows):
    train = pd.concat([TRAIN, copies])
    assert overlaps(TRAIN[:rows], train)
    assert not overlaps(TEST[:rows], train)


@pytest.mark.parametrize("rows", [30, 300])
@pytest.mark.parametrize("ones", [0.5, 0.1])
@pytest.mark.parametrize("columns", [3, 8, 12, 16])
def test_chance_duplicates_in_an_oversampled_training_set_are_no_overlap(columns, ones, rows):
    for seed in range(3):
        table = pd.DataFrame(np.random.default_rng(seed).random((4000, columns)) < ones)
        assert not overlaps(table[:rows], pd.concat([table[rows:]] * 2))


def test_adult_overlaps_only_where_rows_leak():
    adult = pd.read_csv(files("ldpaudit.demo") / "adult.csv.gz").drop(columns="fnlwgt")
    adult["income"] = pd.factorize(adult.pop("income"))[0]
    train, test = adult[:32_561], adult[32_561:]
    assert not overlaps(test, train)
    assert overlaps(pd.concat([test[:4000], train[:1000]]), train)
    oversampled = pd.concat([train, train, train[train.income == 1]])
    assert not overlaps(test, oversampled)
    assert overlaps(train[:4000], oversampled)


def test_a_plans_decoded_output_is_no_test_set(tmp_path):
    auditor = Auditor(MODEL, TEST, label="y", private=AGE, train=TRAIN)
    plan = auditor.design(epsilon=6)
    inference = Inference(plan=plan, regions=False)
    assert audit(TEST, inference).verdict == "pass"
    plan.randomise(TEST, seed=0).to_csv(tmp_path / "decoded.csv", index=False)
    result = audit(tmp_path / "decoded.csv", inference)
    assert (result.verdict, blocking(result)) == ("inconclusive", {"decoded_rows"})


@pytest.mark.parametrize("domain", [Numeric(18, 90, levels=73), Categorical(range(18, 91))])
def test_responses_that_cover_the_domain_are_natural(domain):
    auditor = Auditor(MODEL, TEST, label="y", private={"age": domain}, groups=["g"])
    result = auditor.run(Inference(plan=auditor.plan("rr", 9), regions=False), jobs=1)
    assert result.verdict == "pass"


def test_both_ends_are_judged_where_both_stages_run():
    def judged(inference, gate=None, **keywords):
        training = Training(settings=["labels", "features"], epsilons=1, runs=2, **keywords)
        result = audit(TEST[:300], inference, training, gate, train=TRAIN[:300])
        assert "labels_served_clean" not in {finding.code for finding in result.findings}
        return [(c.setting, c.serve) for c in result.training if result.checks_of(c)]

    one_end = [("labels", "clean"), ("features", "clean")]
    assert judged(MILD) == [*one_end, ("features", "private")]
    assert judged(MILD, serve="clean") == judged(Inference(enabled=False)) == one_end
    selecting = Gate(mechanism="piecewise", setting="features", epsilon={"training": 1})
    assert judged(MILD, selecting) == [("features", "clean"), ("features", "private")]


def test_a_loss_that_only_both_ends_show_fails():
    training = {"settings": "features", "epsilons": 3, "runs": 10, "correction": "none"}
    gate = Gate(min_accuracy_ratio=0.9, max_recall_loss=False)
    one_end, both_ends = (
        audit(TEST, MILD, Training(**training, **serve), gate, train=TRAIN)
        for serve in ({"serve": "clean"}, {})
    )
    assert one_end.verdict == "pass"
    assert both_ends.exit_code != 0
    assert {check.serve for check in both_ends.checks if check.verdict != "pass"} == {"private"}


def test_a_copy_that_surely_differs_stops_a_pass_until_a_recipe_repeats_the_fit():
    training = Training(settings="labels", epsilons=8, runs=3, correction="none")
    weighted = LogisticRegression().fit(TRAIN[INPUTS], TRAIN.y, sample_weight=1 + 14 * TRAIN.y)
    given = {"training": training, "model": weighted, "train": TRAIN}
    result = audit(TEST, **given)
    assert (result.verdict, blocking(result)) == ("inconclusive", {"baseline_differs"})
    assert audit(TEST, **given, recipe=LogisticRegression(class_weight={1: 15})).verdict == "pass"


def test_a_copy_that_may_differ_by_chance_is_a_warning():
    tree = DecisionTreeClassifier(max_depth=1).fit(TRAIN[INPUTS], TRAIN.y)
    training = Training(settings="labels", epsilons=8, runs=3, correction="none")
    result = audit(TEST[:30], MILD, training, model=tree, train=TRAIN, recipe=LogisticRegression())
    assert [f.severity for f in result.findings if f.code == "baseline_differs"] == ["warning"]
