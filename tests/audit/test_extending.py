"""A metric is one new file, and a mechanism one class. Tests add them to a copy of the package."""

import json
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import joblib
import pandas as pd
import pytest
from sklearn.tree import DecisionTreeClassifier

import ldpaudit

ROOT = Path(__file__).parents[2]

GAP_METRIC = """
from ldpaudit.metrics import gaps, intervals
from ldpaudit.metrics.metric import Metric
from ldpaudit.metrics.tally import Score

ANSWERED_FIRST = Score("answered_first", lambda people, predictions: 0)

FIRST_CLASS_GAP = Metric(
    name="first_class_gap",
    words="gap in the first class's rate",
    heading="Gap in the first class",
    definition="The highest group's rate of the first class, minus the lowest.",
    score=ANSWERED_FIRST,
    by_groups=gaps.Gap(ANSWERED_FIRST, intervals.level, gaps.difference),
    key="max_first_class_gap",
    comparison="at most",
)
"""

TARGET_METRIC = """
from ldpaudit.metrics import intervals
from ldpaudit.metrics.metric import Metric
from ldpaudit.metrics.tally import Score

ANSWERED_FIRST = Score("answered_first", lambda people, predictions: 0)

FIRST_CLASS_RECALL = Metric(
    name="first_class_recall",
    words="recall of the first class",
    definition="The share of the first class that is predicted rightly under privacy.",
    score=ANSWERED_FIRST,
    overall=lambda sums, evidence: intervals.level(
        sums.by_cell(ANSWERED_FIRST), evidence.alpha
    ).estimates(0),
    key="min_first_class_recall",
    comparison="at least",
    is_target=True,
    constraints=lambda sample, limit: [sample.target(ANSWERED_FIRST, sample.labels == 0, limit, 1)],
)
"""

# It runs in the extended package. Each audit has the candidate rr alone.
THREE_AUDITS = """
import json, joblib, ldpaudit

auditor = ldpaudit.Auditor(
    joblib.load("model.joblib"), "test.csv", label="y", private={"x": ldpaudit.Categorical([0, 1])}
)
gate = dict.fromkeys(["max_recall_loss", "max_disparity", "min_accuracy_ratio"], False)
gate["min_utility"] = 0.6

def audit(epsilon, **limits):
    inference = ldpaudit.Inference(epsilons=epsilon, regions=False)
    return auditor.run(inference, gate=ldpaudit.Gate(**gate, **limits), jobs=1)

without = audit(1)
failing, passing = (audit(epsilon, min_first_class_recall=0.9) for epsilon in (1, 4))
failing.save("reports", "html")
worse = [row.name for row in ldpaudit.compare(passing, failing).regressions]
print(json.dumps([without.to_dict(), failing.to_dict(), passing.verdict, worse]))
"""

MECHANISM = """
import math

import numpy as np

from ldpaudit.mechanisms.base import Mechanism


class Ends(Mechanism):
    name = "ends"
    support = np.array([0.0, 1.0])

    def _high(self, t):
        return (1 + t * math.expm1(self.epsilon)) / (1 + math.exp(self.epsilon))

    def sample(self, t, rng):
        return (rng.random(np.shape(t)) < self._high(t)).astype(float)

    def cdf(self, t, x):
        return np.where(x < 0, 0, np.where(x < 1, 1 - self._high(t), 1))
"""

CONFIG = """
[model]
path = "model.joblib"
[data]
test = "test.csv"
label = "y"
groups = ["team"]
[private.x]
range = [0, 1]
[inference]
epsilons = {epsilon}
regions = false
"""


def python(folder, *arguments):
    """Runs Python on the copy of the package in that folder."""
    environment = os.environ | {"PYTHONPATH": str(folder)}
    done = subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode in (0, 1), done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done.stdout


@pytest.fixture
def extended(tmp_path):
    """Adds code, and audits a model that answers 0 for the red team and 1 for the blue."""
    for folder in ("ldpaudit", "templates"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    table = pd.DataFrame({"team": ["red", "blue"] * 200, "x": [0.0, 1.0] * 200, "y": [0, 1] * 200})
    table.to_csv(tmp_path / "test.csv", index=False)
    joblib.dump(DecisionTreeClassifier().fit(table[["x"]], table.y), tmp_path / "model.joblib")

    def run(file, code, keys, formats="html"):
        with (tmp_path / "ldpaudit" / file).open("a", encoding="utf-8") as module:
            module.write(code)
        (tmp_path / "audit.toml").write_text(CONFIG.format(epsilon=math.log(3)) + keys)
        command = f"ldpaudit run audit.toml --trust-model --format {formats} --jobs 1"
        python(tmp_path, "-m", *command.split())
        out = tmp_path / "reports"
        stored = json.loads((out / "result.json").read_text("utf-8"))
        return stored, (out / "report.html").read_text("utf-8") if formats == "html" else None

    return run


def test_a_metric_reaches_the_gate_the_result_and_the_report(extended, tmp_path):
    gate = '[gate]\nmechanism = "laplace"\nmax_first_class_gap = 0.1\nmax_recall_loss = false\n'
    stored, page = extended("metrics/catalogue/first_class.py", GAP_METRIC, gate)
    (laplace,) = (c for c in stored["inference"] if c["mechanism"] == "laplace")
    # Noise of scale 1 / ln 3 crosses the middle with the chance exp(-ln 3 / 2) / 2.
    gap = laplace["groupings"]["team"]["first_class_gap"]
    assert gap["value"] == pytest.approx(1 - 3**-0.5)
    (failed,) = (check for check in stored["checks"] if check["verdict"] != "pass")
    assert (failed["name"], failed["estimate"]) == ("max_first_class_gap", gap)
    assert stored["verdict"] == "fail"
    assert "Gap in the first class" in page
    assert "gap in the first class&#39;s rate by team is 0.423" in page
    # To the package as it is, that result comes from a later release.
    assert ldpaudit.load(tmp_path / "reports").to_dict() == stored


@pytest.mark.usefixtures("extended")
def test_a_target_reaches_the_gate_both_searches_the_comparison_and_the_report(tmp_path):
    (tmp_path / "ldpaudit/metrics/catalogue/first_class.py").write_text(TARGET_METRIC)
    without, failing, verdict, worse = json.loads(python(tmp_path, "-c", THREE_AUDITS))

    (failed,) = (check for check in failing["checks"] if check["verdict"] != "pass")
    assert (failed["name"], failing["verdict"], verdict) == (
        "min_first_class_recall",
        "fail",
        "pass",
    )
    assert failed["estimate"]["value"] == pytest.approx(1 / (1 + math.exp(-1)))

    # Randomized response keeps nine in ten from an ε of ln 9.
    totals = [stored["recommendation"]["epsilon_total"] for stored in (without, failing)]
    assert totals[0] < math.log(9) < totals[1]

    def recalls(stored):
        """The model answers x, so a class's recall is its chance of sending its true x."""
        plan = ldpaudit.Plan.model_validate(stored["design"]["plan"])
        (part,), cells = plan.parts, plan.cells(pd.DataFrame({"x": [0, 1]}))[:, 0]
        return [part.chances[cells[x], part.responses.index({"x": x})] for x in (0, 1)]

    # A plan that only stopped at a higher ε would favour neither class.
    assert max(recalls(without)) < 0.9 <= recalls(failing)[0]
    assert recalls(failing)[1] < 0.6
    assert failing["design"]["verdict"] == "pass"
    assert failing["design"]["epsilon_total"] < totals[1]

    assert "first_class_recall" in worse
    assert "Recall of the first class" in (tmp_path / "reports/report.html").read_text("utf-8")


def test_a_mechanism_reaches_the_gate_the_result_and_the_report(extended):
    keys = 'mechanisms = ["ends"]\n[gate]\nmechanism = "ends"\nmin_utility = 0.7\n'
    keys += "[design]\nenabled = false\n"
    stored, page = extended("mechanisms/standard.py", MECHANISM, keys)
    (candidate,) = stored["inference"]
    assert candidate["utility"]["average"]["value"] == pytest.approx(0.75)
    assert candidate["rules"][0]["mechanism"] == "ends"
    assert {check["candidate_id"] for check in stored["checks"]} == {candidate["id"]}
    assert "min_utility" in {check["name"] for check in stored["checks"]}
    assert "own_mechanism" not in {finding["code"] for finding in stored["findings"]}
    assert "inference, ends, ε = 1.09861" in page


def test_a_new_mechanism_is_not_among_the_defaults(extended):
    stored, _ = extended("mechanisms/standard.py", MECHANISM, "", "json")
    six = ["piecewise", "square_wave", "laplace", "gaussian", "rr", "exponential"]
    assert [candidate["mechanism"] for candidate in stored["inference"]] == six
