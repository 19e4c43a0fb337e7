from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from fairlearn import metrics as fairlearn
from lightgbm import LGBMClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, balanced_accuracy_score, recall_score
from sklearn.tree import DecisionTreeClassifier

import ldpaudit
from ldpaudit import Auditor, Categorical, Inference, Numeric, Training
from tests.metrics.planted import audit, group, verdicts

pytestmark = pytest.mark.quick

QUICK = Inference(epsilons=1000, regions=False)


@pytest.fixture(scope="module")
def adult():
    table = pd.read_csv(Path(ldpaudit.__file__).parent / "demo" / "adult.csv.gz")
    numbers = table.select_dtypes("number").drop(columns="fnlwgt")
    features = numbers.assign(male=(table["sex"] == "Male").astype(int))
    table = features.assign(sex=table["sex"], race=table["race"], y=table["income"] == ">50K")
    train, test = table[:32_561], table[32_561:]
    model = LGBMClassifier(n_estimators=10, learning_rate=0.4, verbose=-1, n_jobs=1)
    return model.fit(train[features.columns], train["y"]), train, test


def test_clean_figures_are_fairlearns(adult):
    model, _, test = adult
    predicted = model.predict(test[model.feature_names_in_])
    specs = [["sex"], ["race"], ["sex", "race"]]
    private = {"male": Categorical([0, 1])}
    auditor = Auditor(model, test, label="y", positive=True, groups=specs, private=private)
    (candidate,) = auditor.run(QUICK).inference
    assert candidate.accuracy.clean == pytest.approx(accuracy_score(test["y"], predicted))
    balanced = balanced_accuracy_score(test["y"], predicted)
    assert candidate.balanced_accuracy.value == pytest.approx(balanced)
    for columns in specs:
        given = {"y_true": test["y"], "y_pred": predicted, "sensitive_features": test[columns]}
        metrics = [fairlearn.count, accuracy_score, fairlearn.selection_rate, recall_score]
        frame = fairlearn.MetricFrame(metrics=dict(zip("nasr", metrics, strict=True)), **given)
        grouping = candidate.groupings[" & ".join(columns)]
        assert len(grouping.groups) == len(frame.by_group)
        for g in grouping.groups:
            expected = frame.by_group.loc[tuple(g.values) if len(columns) > 1 else g.name]
            found = [g.rows, g.accuracy_clean, g.selection_rate_clean, g.recall_clean]
            positives = test["y"][(test[columns] == g.values).all(axis=1)].sum()
            recall = expected["r"] if positives >= 10 else None
            assert found == pytest.approx([*expected.tolist()[:3], recall])
        assert grouping.selection_ratio.clean.value == pytest.approx(frame.ratio()["s"])


def test_intervals_on_adult_are_narrow_enough_to_use(adult):
    model, train, test = adult
    private = {"age": Numeric(17, 90, levels=10), "male": Categorical([0, 1])}
    result = Auditor(model, test, train=train, label="y", groups=["sex"], private=private).run(
        Inference(mechanisms="rr", epsilons=1, regions=False),
        Training(settings="both", epsilons=1, runs=10),
        jobs=1,
    )
    intervals = [candidate.groupings["sex"].disparity for candidate in result.candidates]
    assert [0 < e.upper - e.lower < 0.05 for e in intervals] == [True] * 3


def test_private_figures_match_a_hand_calculation():
    result = audit(group("A", 1000, exposed=0.8), group("B", 1000, wrong=0.2), positive=1)
    (candidate,) = result.inference
    grouping = candidate.groupings["g"]
    assert [g.accuracy_private for g in grouping.groups] == pytest.approx([0.8, 0.8])
    assert [g.recall_private for g in grouping.groups] == pytest.approx([0.8, 0.8])
    assert [g.accuracy_change.value for g in grouping.groups] == pytest.approx([-0.2, 0])
    assert grouping.disparity.value == pytest.approx(0.2)
    assert grouping.accuracy_ratio.value == pytest.approx(0.8)
    assert grouping.selection_ratio.private.value == pytest.approx(1)
    assert candidate.accuracy_loss.value == pytest.approx(0.1)
    assert candidate.balanced_accuracy.value == pytest.approx(0.8)


@pytest.mark.parametrize("form", ["list", "series", "file"])
def test_rows_with_no_group_form_their_own(form, tmp_path):
    names, table = ["a", "a", "b", None] * 10, group("x", 40)
    groups = {"list": names, "series": pd.Series(names), "file": ["g"]}[form]
    if form == "file":
        table.assign(g=names).to_csv(table := tmp_path / "test.csv", index=False)
    auditor = Auditor(
        lambda frame: frame["bit"],
        table,
        label="y",
        groups=groups,
        private={"bit": Categorical([0, 1])},
    )
    (grouping,) = auditor.run(QUICK).inference[0].groupings.values()
    assert {g.name: g.rows for g in grouping.groups} == {"a": 20, "b": 10, "(missing)": 10}


def test_a_constant_model_has_no_selection_ratio_and_does_not_pass():
    parts = [
        group(name, 1000).assign(y=(np.arange(1000) < positives).astype(int))
        for name, positives in (("A", 100), ("B", 300))
    ]
    result = audit(*parts, model=lambda frame: np.zeros(len(frame), int), positive=1)
    grouping = result.inference[0].groupings["g"]
    assert [g.accuracy_private for g in grouping.groups] == pytest.approx([0.9, 0.7])
    assert grouping.selection_ratio.clean is grouping.selection_ratio.private is None
    assert verdicts(result)["better_than_chance"] != "pass"
    assert result.exit_code != 0


def test_the_text_names_the_less_accurate_group():
    result = audit(group("A", 100, wrong=0.1), group("B", 100, wrong=0.3))
    (message,) = [f.message for f in result.findings if f.code == "clean_accuracy_gap"]
    assert "lower for B (0.700) than for A (0.900)" in message


def test_a_gain_beside_an_equal_loss_fails_on_the_ratio():
    gains, loses = group("A", 4000, exposed_wrong=0.3), group("B", 4000, exposed=0.3, wrong=0.3)
    result = audit(gains, loses, epsilons=1e-9)  # Exposed rows become coin flips.
    grouping = result.inference[0].groupings["g"]
    assert [g.accuracy_private for g in grouping.groups] == pytest.approx([0.85, 0.55])
    assert grouping.disparity.value == pytest.approx(0, abs=1e-6)
    assert grouping.accuracy_ratio.value == pytest.approx(0.647, abs=5e-4)
    assert (verdicts(result)["max_disparity"], result.verdict) == ("pass", "fail")


def test_labels_that_look_alike_stay_three_classes(tmp_path):
    table = pd.DataFrame({"x": [0, 1, 2] * 10, "y": ["01", "1", "x"] * 10})
    table.to_csv(tmp_path / "test.csv", index=False)
    model = DecisionTreeClassifier().fit(table[["x"]], table["y"])
    private = {"x": Categorical([0, 1, 2])}
    result = Auditor(model, tmp_path / "test.csv", label="y", private=private).run(QUICK)
    assert result.setup.classes == ["01", "1", "x"]
    assert result.inference[0].accuracy.clean == 1
    assert [c.limit for c in result.checks if c.name == "better_than_chance"] == [1 / 3]


def test_a_class_that_the_test_rows_lack_keeps_its_place():
    table = pd.DataFrame({"x": [0, 1, 2] * 40, "y": ["a", "b", "c"] * 40, "g": "all"})
    model = LogisticRegression(C=100).fit(table[["x"]], table["y"])
    private = {"x": Categorical([0, 1, 2])}
    auditor = Auditor(
        model, table[table["y"] != "a"], label="y", private=private, groups=["g"], positive="c"
    )
    result = auditor.run(Inference(epsilons=np.log(2), regions=False))
    (candidate,) = result.inference
    assert (result.setup.classes, result.setup.classes_in_test) == (["a", "b", "c"], 2)
    assert candidate.balanced_accuracy.value == pytest.approx(0.5)
    assert candidate.groupings["g"].groups[0].selection_rate_private == pytest.approx(0.375)


def test_a_group_that_is_all_right_keeps_a_width():
    grouping = audit(group("A", 30), group("B", 30)).inference[0].groupings["g"]
    # Thirty right answers in a row happen one time in twenty at an error rate of 0.095.
    assert grouping.groups[0].accuracy_change.lower < -0.095
    assert grouping.disparity.upper > 0.095
    assert grouping.accuracy_ratio.lower < 0.905
