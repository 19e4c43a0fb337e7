"""Planted disparities, from the files to the exit code of `ldpaudit run`."""

import json
import math

import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn.dummy import DummyClassifier
from sklearn.tree import DecisionTreeClassifier
from typer.testing import CliRunner

from ldpaudit.cli import app
from tests.metrics import planted
from tests.metrics.planted import group

pytestmark = pytest.mark.quick

FEATURES = ["exposed", "bit", "copy"]
# The bit is flipped 40% of the time, so a group loses 0.4 of its exposed share.
CONFIG = f"""
[model]
path = "model.joblib"
[data]
test = "test.csv"
label = "y"
groups = ["g"]
[private.bit]
categories = [0, 1]
[inference]
epsilons = [{math.log(1.5)}]
[gate]
max_recall_loss = false
accept = {{ proxy = "The public copy is planted." }}
"""


@pytest.fixture
def run(tmp_path):
    def go(*parts, model=None, gate=""):
        every = pd.DataFrame(np.indices((2, 2, 2)).reshape(3, -1).T, columns=FEATURES)
        fitted = (model or DecisionTreeClassifier()).fit(every, planted.model(every))
        joblib.dump(fitted, tmp_path / "model.joblib")
        pd.concat(parts).to_csv(tmp_path / "test.csv", index=False)
        (tmp_path / "audit.toml").write_text(CONFIG + gate)
        arguments = ["run", str(tmp_path / "audit.toml"), "--trust-model", "--format", "json"]
        code = CliRunner().invoke(app, arguments).exit_code
        result = json.loads((tmp_path / "reports" / "result.json").read_text())
        return code, {check["name"]: check for check in result["checks"]}

    return go


def test_a_planted_disparity_fails_with_its_value(run):
    code, checks = run(group("A", 2000, exposed=1), group("B", 2000, exposed=0.25))
    assert (code, checks["max_disparity"]["verdict"]) == (1, "fail")
    assert checks["max_disparity"]["estimate"]["value"] == pytest.approx(0.3)
    assert "most for A (-0.400) and least for B (-0.100)" in checks["max_disparity"]["note"]


def test_its_fair_twin_passes(run):
    code, checks = run(group("A", 2000, exposed=0.625), group("B", 2000, exposed=0.625))
    assert code == 0
    assert checks["max_disparity"]["estimate"]["value"] == pytest.approx(0)


@pytest.mark.parametrize("shares", [(1, 0.25), (0.625, 0.625)], ids=["planted", "fair"])
def test_twenty_rows_settle_nothing(run, shares):
    code, checks = run(group("A", 10, exposed=shares[0]), group("B", 10, exposed=shares[1]))
    assert code == 3
    assert "Add test rows" in checks["max_disparity"]["note"]


@pytest.mark.parametrize(("gate", "expected"), [("", 3), ("allow_inconclusive = true", 0)])
def test_a_disparity_at_the_limit_is_inconclusive(run, gate, expected):
    code, checks = run(group("A", 5000, exposed=0.5), group("B", 5000), gate=gate)
    assert (code, checks["max_disparity"]["verdict"]) == (expected, "inconclusive")
    assert checks["max_disparity"]["estimate"]["value"] == pytest.approx(0.2)
    assert "near the limit" in checks["max_disparity"]["note"]


def test_a_coin_flip_does_not_pass(run):
    coin = DummyClassifier(strategy="uniform", random_state=1)
    code, checks = run(group("A", 2000), group("B", 2000), model=coin)
    assert code in (1, 3)
    assert checks["better_than_chance"]["verdict"] != "pass"
