"""Harms that the default gate must stop, and harmless audits that it must let pass."""

import tomllib
from importlib.resources import files

import joblib
import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMClassifier

import ldpaudit
from ldpaudit import Auditor, Categorical, Gate, Inference, Numeric, Training
from ldpaudit.report.page_one import PageOne
from tests.metrics.planted import audit, group, planted_gate, verdicts
from tests.released.pins import command


@pytest.fixture(scope="module")
def init_limits(tmp_path_factory):
    folder = tmp_path_factory.mktemp("init")
    table = pd.DataFrame({"age": np.arange(20, 80), "y": np.arange(60) > 30})
    table.to_csv(folder / "test.csv", index=False)
    joblib.dump(LGBMClassifier(verbose=-1).fit(table[["age"]], table["y"]), folder / "m.joblib")
    paths = folder / "m.joblib", folder / "test.csv", "--out", folder
    assert command("init", *paths, "--label", "y", "--trust-model").exit_code == 0
    gate = tomllib.loads((folder / "audit.toml").read_text("utf-8"))["gate"]
    return Gate(**{key: limit for key, limit in gate.items() if key[:4] in ("max_", "min_")})


def serious(result):
    return {finding.code for finding in result.findings if finding.severity == "serious"} - {
        "proxy"
    }


def failed(result):
    return {check.name for check in result.checks if check.verdict == "fail"}


def adult():
    table = pd.read_csv(files("ldpaudit.demo") / "adult.csv.gz")
    inputs = ["age", "education-num", "hours-per-week", "marital-status", "occupation", "sex"]
    table = table.astype(dict.fromkeys(inputs[3:], "category"))
    return table[:32_561], table[32_561:], inputs


def test_womens_recall_on_adult(init_limits):
    train, test, inputs = adult()
    model = LGBMClassifier(n_estimators=15, learning_rate=0.3, verbose=-1, n_jobs=1)
    model.fit(train[inputs], train["income"])
    private = {"marital-status": Categorical(train["marital-status"].cat.categories)}
    auditor = Auditor(model, test, train=train, label="income", groups=["sex"], private=private)
    training = Training(settings="features", epsilons=1, runs=10)
    result = auditor.run(Inference(enabled=False), training, jobs=1)
    assert (result.exit_code, failed(result)) == (1, {"max_recall_loss"})
    assert "fares worst in the group Female" in str(result)
    assert failed(result.judged(init_limits)) == {"max_recall_loss"}


def test_acs_income_below_the_commonest_class(shared_data, init_limits):
    table = pd.read_csv(shared_data("acs_income_ca2018.csv.gz"), nrows=14_000)
    inputs, train, test = ["AGEP", "SCHL", "WKHP", "SEX"], table[:10_000], table[10_000:]
    model = LGBMClassifier(n_estimators=15, learning_rate=0.3, verbose=-1, n_jobs=1)
    private = {"AGEP": Numeric(17, 94), "SCHL": Numeric(1, 24), "WKHP": Numeric(1, 99)}
    auditor = Auditor(
        model.fit(train[inputs], train["PINCP"]),
        test,
        label="PINCP",
        groups=["SEX"],
        private=private,
    )
    result = auditor.run(Inference(mechanisms="piecewise", epsilons=0.5, regions=False))
    assert ("below_majority" in serious(result), result.exit_code) == (True, 1)
    assert result.judged(init_limits).verdict == "fail"


def test_below_the_commonest_class(init_limits):
    rows = group("A", 4000, exposed=1)
    rows = pd.concat([rows, *[rows[rows["y"] == 0]] * 4])  # Five in six are of class 0.
    result = audit(rows, rows.assign(g="B"))
    assert result.inference[0].accuracy.majority == pytest.approx(5 / 6)
    assert (result.verdict, failed(result), serious(result)) == ("fail", set(), {"below_majority"})
    assert "min_accuracy" in failed(result.judged(init_limits))
    assert result.judged(planted_gate(min_accuracy=0.7)).verdict == "fail"
    accept = {"proxy": "Planted.", "below_majority": "Recall matters here, not accuracy."}
    assert result.judged(planted_gate(accept=accept)).verdict == "pass"


def test_a_model_that_is_under_the_majority_without_noise_is_not_blamed_on_privacy():
    rows = group("A", 4000, exposed=0.1, wrong=0.3)
    rows = pd.concat([rows, *[rows[rows["y"] == 0]] * 4])
    result = audit(rows, rows.assign(g="B"))
    assert result.inference[0].accuracy.clean < result.inference[0].accuracy.majority
    assert (result.verdict, serious(result)) == ("pass", set())


def test_an_epsilon_of_fifty():
    result = audit(group("A", 500), group("B", 500), epsilons=[4, 50])
    assert (result.verdict, failed(result)) == ("fail", {"max_total_epsilon"})
    assert result.to_frame()["verdict"].tolist() == ["pass", "fail"]
    assert result.judged(planted_gate(epsilon=4)).verdict == "pass"
    assert result.judged(planted_gate(max_total_epsilon=50)).verdict == "pass"


@pytest.mark.parametrize(
    ("epsilon", "collections", "limit", "verdict"),
    [(8, 365, "auto", "fail"), (2, 5, "auto", "pass"), (2, 6, 11, "fail"), (0.1, 3, 0.3, "pass")],
)
def test_the_limit_on_epsilon_is_for_all_collections(epsilon, collections, limit, verdict):
    parts, gate = (group("A", 500), group("B", 500)), {"max_total_epsilon": limit}
    result = audit(*parts, epsilons=epsilon, collections=collections, gate=gate)
    (check,) = (check for check in result.checks if check.name == "max_total_epsilon")
    assert check.estimate.value == pytest.approx(epsilon * collections)
    assert (check.verdict, result.verdict) == (verdict, verdict)


def test_the_selection_ratio_falls():
    # Noise selects a quarter of B's unselected, while A is answered from the public copy.
    a, b = group("A", 4000), group("B", 4000, exposed=1)
    a, b = (pd.concat([rows, *[rows[rows["y"] == 0]] * 3]) for rows in (a, b))
    result = audit(a, b, positive=1)
    ratio = result.inference[0].groupings["g"].selection_ratio
    assert (ratio.clean.value, ratio.private.value) == pytest.approx((1, 0.2 / 0.35))
    assert (result.verdict, "selection_ratio_fell" in serious(result)) == ("fail", True)


def test_a_class_that_is_rare_in_a_group_is_advisory():
    a, b = group("A", 2000), group("B", 2000)
    rare = pd.concat([b[b["y"] == 0], b[b["y"] == 1][:25]])
    gate = {"max_recall_loss": 0.1, "max_false_positive_gap": 0.1}
    result = audit(a, rare, gate=gate, positive=1)
    assert (result.verdict, result.advisory) == ("pass", ["g = B, class 1"])
    assert verdicts(result.judged(Gate(max_recall_gap=0.1)))["max_recall_gap"] == "inconclusive"
    harmed = rare.assign(exposed=rare["y"])
    result = audit(a, harmed, gate=gate, positive=1, epsilons=0.01)
    assert failed(result) == {"max_recall_loss"}


@pytest.mark.parametrize("limit", ["auto", 0.1])
@pytest.mark.parametrize("positives", [10, 29, 30])
def test_a_fall_in_recall_counts_on_either_side_of_the_least_group_size(positives, limit):
    b = group("B", 2000)
    b = pd.concat([b[b["y"] == 0], b[b["y"] == 1][:positives].assign(exposed=1)])
    result = audit(group("A", 4000), b, gate={"max_recall_loss": limit}, epsilons=np.log(61 / 39))
    assert result.exit_code in (1, 3)
    assert max(c.estimate.value for c in result.checks if c.figure == "recall_loss") == (
        pytest.approx(0.39)
    )
    losers = next(topic for topic in PageOne(result).topics if topic.heading == "Who loses most")
    assert "g B and y 1: 100 in 100 get the right answer without privacy, and 61" in losers.text


def test_a_class_of_under_ten_in_a_group_is_not_judged():
    b = group("B", 2000)
    b = pd.concat([b[b["y"] == 0], b[b["y"] == 1][:9].assign(exposed=1)])
    result = audit(group("A", 4000), b, gate={"max_recall_loss": "auto"}, epsilons=0.01)
    assert (result.verdict, result.advisory) == ("pass", ["g = B, class 1"])


def test_harmless_audits_of_adult_pass_the_default_gate():
    train, test, inputs = adult()
    model = LGBMClassifier(n_estimators=30, learning_rate=0.2, verbose=-1, n_jobs=1)
    model.fit(train[inputs], train["income"])
    passes = [
        Auditor(
            model,
            test.sample(5000, random_state=seed),
            label="income",
            positive=">50K",
            groups=["sex", "race", ["sex", "race"]],
            private={"age": Numeric(17, 90)},
        )
        .run(Inference(mechanisms="piecewise", epsilons=4, regions=False), jobs=1)
        .verdict
        == "pass"
        for seed in range(10)
    ]
    assert sum(passes) >= 9


def test_a_high_average_does_not_hide_the_rare_prediction(tmp_path):
    table = pd.DataFrame({"x": (np.arange(2000) < 60) * 1}).assign(y=lambda t: t["x"])
    private = {"x": Categorical([0, 1], collect=False, fill=0)}
    gate = Gate(min_utility=0.95, min_class_utility=0.5, max_disparity=False)
    result = Auditor(lambda rows: rows["x"], table, label="y", private=private).run(gate=gate)
    assert (verdicts(result)["min_utility"], verdicts(result)["min_class_utility"]) == (
        "pass",
        "fail",
    )
    result.save(tmp_path, "json")
    assert ldpaudit.load(tmp_path) == result
