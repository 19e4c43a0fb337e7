"""A candidate is its parameters, whatever it is called."""

import json
import math

import numpy as np
import pandas as pd
import pytest

import ldpaudit
from ldpaudit import Auditor, Categorical, Gate, Inference, Mechanism, Numeric
from ldpaudit.gate.rejudging import beside_verdict
from ldpaudit.report.summary import render_markdown

pytestmark = pytest.mark.quick

TABLE = pd.DataFrame({"x": [0.0, 10.0] * 200, "kind": list("aabb") * 100, "y": [0, 1] * 200})
NO_GROUPS = {
    "max_disparity": False,
    "min_accuracy_ratio": False,
    "max_recall_loss": False,
    "accept": {"input_without_effect": "Unused."},
}


def audit(mechanisms="rr", epsilons=2, x=None, gate=None, **options):
    private = {"x": x or Numeric(0, 10), "kind": Categorical(["a", "b"])}
    auditor = Auditor(lambda rows: 1 * (rows.x > 5), TABLE, label="y", private=private, **options)
    inference = Inference(mechanisms=mechanisms, epsilons=epsilons, regions=False)
    return auditor.run(inference, gate=gate)


def test_the_rules_are_stored_as_data():
    x = Numeric(0, 10, levels=11, integer=True, share=3)
    (candidate,) = audit(x=x, budget="total").to_dict()["inference"]
    common = {"elements": 1, "delta": 0, "mechanism": "rr", "collect": True}
    assert candidate["rules"] == [
        {"name": "x", "epsilon": 1.5, "range": [0, 10], "integer": True, "levels": 11, "share": 3}
        | {"fill": 5}
        | common,
        {"name": "kind", "epsilon": 0.5, "categories": ["a", "b"], "share": 1, "fill": "a"}
        | common,
    ]


def test_an_id_follows_the_parameters_and_nothing_else():
    first = audit().inference[0].id
    assert audit(["exponential", "rr"], [1, 2.0], seed=5, title="Other").inference[3].id == first
    others = [
        audit("exponential"),
        audit(epsilons=2.0000001),
        audit(budget="total"),
        audit(x=Numeric(0, 11)),
        audit(x=Numeric(0, 10, levels=5)),
        audit(x=Numeric(0, 10, integer=True)),
        audit(x=Numeric(0, 10, collect=False)),
    ]
    assert len({first, *(result.inference[0].id for result in others)}) == 1 + len(others)


def ends(reach):
    class Ends(Mechanism):
        name = "ends"
        support = np.array([0.0, 1.0])

        def high(self, t):
            return 0.5 + reach * (t - 0.5) * math.tanh(self.epsilon / 2)

        def sample(self, t, rng):
            return (rng.random(np.shape(t)) < self.high(t)).astype(float)

        def cdf(self, t, x):
            return np.where(x < 0, 0, np.where(x < 1, 1 - self.high(t), 1))

    return Ends


def test_two_mechanisms_of_one_name_are_kept_apart(tmp_path):
    result = audit([ends(1), ends(0.2)], 4, gate=Gate(max_accuracy_loss=0.1, **NO_GROUPS))
    result.save(tmp_path, "json")
    for each in (result, ldpaudit.load(tmp_path)):
        assert list(each.to_frame().verdict) == ["pass", "fail"]
        assert [c.series for c in each.inference] == ["ends", "ends (2)"]
        failed = [line for line in render_markdown(each).splitlines() if line.startswith("| fail")]
        assert len(failed) == 1
        assert "ends (2)" in failed[0]


@pytest.fixture
def later():
    """A result as a later release might store it."""
    stored = audit(gate=Gate(**NO_GROUPS)).to_dict()
    figure = {"value": 0.5, "lower": 0.4, "upper": 0.6, "basis": "sampled", "draws": 7}
    stored |= {"signature": {"by": "a key"}, "verdict": "fail"}
    stored["gate"] |= {"max_novelty": 0.1, "max_other": False}
    stored["inference"][0] |= {"novelty": figure}
    check = {"name": "max_novelty", "figure": "novelty", "comparison": "at most", "limit": 0.1}
    stored["checks"].append(stored["checks"][0] | check | {"estimate": figure, "verdict": "fail"})
    return stored


def opened(stored, folder):
    (folder / "result.json").write_text(json.dumps(stored))
    return ldpaudit.load(folder)


def test_keys_of_a_later_release_are_kept_and_shown(later, tmp_path):
    result = opened(later, tmp_path)
    assert (result.to_dict(), result.exit_code) == (later, 1)
    assert "the novelty is 0.500" in str(result)


def test_dropping_a_later_limit_is_said(later, tmp_path):
    again = opened(later, tmp_path).judged(Gate(**NO_GROUPS))
    assert beside_verdict(again.findings)[0].fields["changes"] == {
        "max_novelty": "max_novelty from 0.1 to unset"
    }


def test_a_later_check_must_still_follow_from_its_interval(later, tmp_path):
    later["checks"][-1]["verdict"] = later["verdict"] = "pass"
    with pytest.raises(ldpaudit.InputError, match="not that of its interval"):
        opened(later, tmp_path)


def test_a_stored_result_is_not_judged_afresh(tmp_path, monkeypatch):
    result = audit(gate=Gate(**NO_GROUPS))
    monkeypatch.setattr("ldpaudit.gate.judging._checks", None)
    assert opened(result.to_dict(), tmp_path).judged(Gate(**NO_GROUPS)) == result
