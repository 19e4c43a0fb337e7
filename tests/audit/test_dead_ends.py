"""An audit that cannot pass says why, and the way out is never to stop judging a group."""

import tomllib
import warnings

import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

import ldpaudit
from ldpaudit import Auditor, Design, Gate, Inference, InputError, Numeric
from ldpaudit.report.page_one import PageOne
from tests.metrics.planted import auditor, group, planted_gate
from tests.released.pins import command


def people(rows, positive_share, seed=0):
    """The race "c" has about 150 people in 4,000."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"age": rng.integers(18, 80, rows), "x": rng.normal(size=rows)})
    risk = table["age"] / 40 + table["x"] + rng.normal(size=rows)
    return table.assign(
        sex=rng.choice(["f", "m"], rows),
        race=rng.choice(["a", "b", "c"], rows, p=[0.6, 0.36, 0.04]),
        y=1 * (risk > risk.quantile(1 - positive_share)),
    )


def fitted(table):
    """With a rare class, it flags many more people than have it, and so is under the majority."""
    return LogisticRegression(class_weight="balanced").fit(table[["age", "x"]], table["y"])


def initialised(table, folder):
    table.to_csv(folder / "test.csv", index=False)
    joblib.dump(fitted(table), folder / "m.joblib")
    paths = folder / "m.joblib", folder / "test.csv", "--out", folder
    assert command("init", *paths, "--label", "y", "--trust-model").exit_code == 0
    return tomllib.loads((folder / "audit.toml").read_text("utf-8"))


def test_a_limit_that_the_model_itself_breaks_is_named_before_the_work():
    table, steps = people(1000, 0.05), []
    audited = Auditor(fitted(table), table, label="y", private={"age": Numeric(18, 80)})
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        result = audited.run(
            Inference(mechanisms="piecewise", epsilons=8, regions=False),
            gate=Gate(min_accuracy="majority"),
            design=Design(enabled=False),
            progress=lambda *_: steps.append(len(said)),
        )
    (finding,) = (f for f in result.findings if f.code == "broken_without_noise")
    assert (result.verdict, finding.fields["key"]) == ("fail", "min_accuracy")
    assert finding.fields["clean"] == pytest.approx(
        fitted(table).score(table[["age", "x"]], table["y"])
    )
    assert (str(said[0].message), steps[0]) == (finding.message, 1)
    assert "no noise" in PageOne(result).topics[-1].text
    assert "broken_without_noise" not in {f.code for f in result.judged(Gate()).findings}


def test_init_leaves_out_a_limit_that_the_model_breaks(tmp_path):
    gate = initialised(people(1000, 0.05), tmp_path)["gate"]
    assert "min_accuracy" not in gate
    assert gate["max_recall_loss"] == "auto"


def test_init_requires_the_groupings_with_enough_rows_and_its_plan_can_be_adopted(tmp_path):
    config = initialised(people(4000, 0.4), tmp_path)
    assert config["data"]["groups"] == ["age", "sex", "race"]
    limits = {key: config["gate"][key] for key in ("groups", "max_recall_loss", "min_accuracy")}
    assert limits == {"groups": ["age", "sex"], "max_recall_loss": 0.1, "min_accuracy": "majority"}

    file = tmp_path / "audit.toml"
    audited = Auditor(
        joblib.load(tmp_path / "m.joblib"),
        people(600, 0.4, seed=1),
        label="y",
        private={"age": Numeric(18, 80)},
    )
    audited.plan("piecewise", 8).save(tmp_path)
    file.write_text(
        file.read_text("utf-8").replace("[inference]", '[inference]\nplan = "plan.json"'), "utf-8"
    )
    ran = command("run", file, "--trust-model", "--format", "json")
    assert ran.exit_code == 0, ran.output
    assert {check.mechanism for check in ldpaudit.load(tmp_path / "reports").checks} == {"plan"}


def test_a_gate_that_selects_a_plan_by_another_epsilon_is_still_refused():
    audited = auditor(group("A", 100, exposed=1))
    with pytest.raises(InputError, match="matches no inference candidate"):
        audited.run(Inference(plan=audited.plan("rr", 6)), gate=Gate(mechanism="plan", epsilon=2))


def test_a_design_that_lacks_only_rows_gives_its_plan_the_group_and_the_rows_needed():
    """No interval on 35 rows is narrower than 0.1."""
    parts = group("A", 3000, exposed=1), group("B", 70, exposed=1)
    audited = auditor(*parts, train=group("A", 2000, exposed=0.9))
    gate = planted_gate(max_recall_loss=0.1, accept={"proxy": "Planted."})
    with pytest.warns(UserWarning, match=r"class 0 of B, which has 35, and would need about \d+"):
        plan = audited.design(gate)
    assert np.log(9) < plan.epsilon_total < 4
    result = audited.run(Inference(epsilons=3), ldpaudit.Training(enabled=False), gate)
    assert (result.design.verdict, result.design.meets_targets) == ("inconclusive", False)
    assert all(c.estimate.value <= 0.1 for c in result.design.checks if c.figure == "recall_loss")
    assert "of B" in result.advice.design_note
