"""Serious findings block a pass until the gate accepts them by name, and page one says so."""

import json
import subprocess
import sys
import tomllib
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from sklearn.tree import DecisionTreeClassifier

import ldpaudit
from ldpaudit import Auditor, Categorical, Gate, Inference, InputError, Training
from ldpaudit.gate.judging import judge
from ldpaudit.report.page_one import PageOne
from ldpaudit.schema.findings import Finding
from tests.metrics.planted import audit, group, planted_gate
from tests.released.pins import command

pytestmark = pytest.mark.quick

PARTS = group("A", 500, exposed=0.2), group("B", 500, exposed=0.2)
BIT = Categorical([0, 1])
REASON = "<b>The copy</b> is public anyway."


@pytest.fixture(scope="module")
def with_proxy():
    return audit(*PARTS, gate={"accept": {}, "max_recall_loss": "auto"})


def topics(result):
    return {topic.heading: topic.text for topic in PageOne(result).topics}


def test_a_proxy_fails_the_audit_though_every_check_passes(with_proxy, tmp_path):
    assert {check.verdict for check in with_proxy.checks} == {"pass"}
    assert (with_proxy.verdict, with_proxy.exit_code) == ("fail", 1)
    assert with_proxy.to_frame()["verdict"].tolist() == ["fail"]
    assert "proxy" in topics(with_proxy)["What to do next"]
    with_proxy.save(tmp_path, ["json", "junit"])
    (case,) = ElementTree.parse(tmp_path / "junit.xml").findall(".//testcase[failure]")
    assert case.get("name") == "proxy"
    assert ldpaudit.load(tmp_path) == with_proxy


def test_a_finding_that_leaves_the_figures_in_doubt_is_inconclusive(with_proxy):
    doubts = [Finding(code=level, severity=level, message="") for level in ("serious", "warning")]
    verdicts = [
        judge(Gate(), with_proxy.setup, with_proxy.candidates, [doubt]).verdict for doubt in doubts
    ]
    assert verdicts == ["inconclusive", "pass"]


def test_accepting_lifts_that_finding_alone_and_page_one_prints_the_reason(with_proxy, tmp_path):
    assert with_proxy.judged(Gate(accept={"below_majority": REASON})).verdict == "fail"
    accepted = with_proxy.judged(Gate(accept={"proxy": REASON}))
    assert accepted.verdict == "pass"
    assert REASON in topics(accepted)["Accepted findings"]
    accepted.save(tmp_path, ["json", "html"])
    page_one = (tmp_path / "report.html").read_text("utf-8").partition("<nav")[0]
    assert "&lt;b&gt;The copy&lt;/b&gt; is public anyway." in page_one
    assert ldpaudit.load(tmp_path).judged(Gate()).verdict == "fail"


def test_the_gate_command_accepts_and_clears(with_proxy, tmp_path):
    with_proxy.save(tmp_path, "json")
    out = "--out", tmp_path / "new", "--format", "json"
    assert command("gate", tmp_path, "--accept", "proxy=a = b, c", *out).exit_code == 0
    assert ldpaudit.load(tmp_path / "new").gate["accept"] == {"proxy": "a = b, c"}
    assert command("gate", tmp_path / "new", "--clear", "accept").exit_code == 1
    for typed in ("proxy", "proxy= ", "proxi=Why not"):
        assert command("gate", tmp_path, "--accept", typed).exit_code == 2


@pytest.mark.parametrize(
    "accept", [{"proxy": ""}, {"proxy": " \n\u200b"}, {"proxy": True}, ["proxy"], "proxy"]
)
def test_a_finding_is_not_accepted_without_a_reason(accept):
    with pytest.raises(InputError, match=r"accept: .*reason"):
        Gate(accept=accept)


def test_an_unknown_code_is_refused():
    with pytest.raises(InputError, match="Did you mean 'proxy'"):
        audit(*PARTS, gate={"accept": {"proxi": REASON}})


def test_judging_again_knows_every_code_without_the_model_libraries(with_proxy, tmp_path):
    with pytest.raises(InputError, match="Did you mean 'proxy'"):
        with_proxy.judged(Gate(accept={"proxi": REASON}))
    with_proxy.save(tmp_path, "json")
    program = (
        "import sys; from ldpaudit import Gate, load\n"
        "load(sys.argv[1]).judged(Gate(accept={'own_weights': 'Trained on other people.'}))\n"
        "assert not {'sklearn', 'torch', 'ldpaudit.training'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)


@pytest.mark.parametrize("effect", [{"blocks": None}, {"blocks": None, "accepted": "Forged."}])
def test_a_stored_finding_cannot_be_lifted_without_its_gate(with_proxy, tmp_path, effect):
    stored = with_proxy.to_dict() | {"verdict": "pass"}
    stored["findings"][0] |= effect
    (tmp_path / "result.json").write_text(json.dumps(stored))
    with pytest.raises(InputError, match="neither blocks a pass nor is accepted"):
        ldpaudit.load(tmp_path)


def test_page_one_names_every_default_that_was_loosened_and_no_other(with_proxy):
    tighter = Gate(max_disparity=0.1, max_recall_loss=0.1, max_total_epsilon=5)
    assert "Loosened limits" not in topics(with_proxy.judged(tighter))
    looser = {
        "max_disparity": 0.3,
        "min_accuracy_ratio": 0.5,
        "better_than_chance": False,
        "max_recall_loss": False,
        "max_total_epsilon": 11,
        "allow_inconclusive": True,
    }
    said = topics(with_proxy.judged(Gate(**looser)))["Loosened limits"]
    assert all(key in said for key in looser)


def test_page_one_says_which_candidates_pass_and_how_to_select_one():
    parts = [group(name, 2000, exposed=1) for name in "AB"]
    result = audit(*parts, epsilons=[1, 4, 6, 50], gate={"max_recall_loss": "auto"})
    said = topics(result)["Which candidates pass"]
    assert "2 of 4: rr at ε = 4, 6." in said
    assert result.judged(planted_gate(**offered(result))).verdict == "pass"


def offered(result):
    lines = topics(result)["Which candidates pass"].partition("[gate]: ")[2].removesuffix(".")
    return tomllib.loads(lines.replace("; ", "\n"))


def test_page_one_never_offers_to_stop_judging_both_ends():
    """A bit that is nearly random teaches a tree the truth, and tells it nothing when served."""
    table = pd.DataFrame({"bit": np.arange(6000) % 2, "g": np.arange(6000) // 3000})
    table["y"] = table["bit"]
    model, private = DecisionTreeClassifier().fit(table[["bit"]], table["y"]), {"bit": BIT}
    auditor = Auditor(
        model, table[::3], train=table[2::3][100:], label="y", groups="g", private=private
    )
    training = Training(settings="features", epsilons=[1, 6], runs=10, correction="none")
    result = auditor.run(Inference(epsilons=8, regions=False), training, Gate(), jobs=1)
    assert result.to_frame()["verdict"].tolist().count("fail") == 1
    assert offered(result) == {
        "setting": "features",
        "training_mechanism": "rr",
        "epsilon": {"training": 6},
    }
    assert result.judged(Gate(**offered(result))).verdict == "pass"
    clean = result.judged(Gate(serve="clean"))
    assert "both ends was not judged" in topics(clean)["Loosened limits"]


def test_the_defaults_constrain_a_search_and_do_not_start_one():
    """Flipping the bit with the chance 0.1, at ε = ln 9, loses just the recall that is allowed."""
    parts = [group(name, 3000, exposed=1) for name in "AB"]
    unasked = audit(*parts, gate={"max_recall_loss": "auto"}, designs=True)
    assert (unasked.recommendation, unasked.design) == (None, None)
    result = audit(*parts, gate={"max_recall_loss": "auto", "min_utility": 0.7}, designs=True)
    for option in (result.recommendation, result.design):
        assert option.verdict == "pass"
        assert np.log(9) - 1e-3 <= option.epsilon_total < np.log(9) + 0.4


def test_a_search_stays_within_what_all_collections_may_spend():
    parts, gate = [group(name, 3000, exposed=1) for name in "AB"], {"min_utility": 0.9}
    result = audit(*parts, gate=gate, collections=5, designs=True)
    assert result.recommendation is None
    assert result.design is None or not result.design.meets_targets
