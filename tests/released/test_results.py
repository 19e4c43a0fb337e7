"""Results that releases 1c42546 and 5ad2230 wrote open whole, render, and keep their verdicts."""

import gzip
import json
from xml.etree import ElementTree

import pytest

import ldpaudit
from tests.released.pins import STORED, command, differences

VERDICTS = {
    "fail": ("fail", 1),
    "inconclusive": ("inconclusive", 3),
    "allowed": ("inconclusive", 0),
    "small_group_gap": ("fail", 1),
    "runs_over_limit": ("pass", 0),
    "one_name_twice": ("fail", 1),
    "judged_again": ("pass", 0),
    "no_groups": ("inconclusive", 3),
    **dict.fromkeys(["serious_harms", "repeated", "proxy", "tiny_group", "plan"], ("pass", 0)),
}
each_result = pytest.mark.parametrize("name", VERDICTS)


def unpack(name, folder):
    file = folder / "result.json"
    file.write_bytes(gzip.decompress((STORED / f"results/{name}.json.gz").read_bytes()))
    return file


@each_result
def test_opens_whole(name, tmp_path):
    file = unpack(name, tmp_path)
    ldpaudit.load(file).save(tmp_path / "again", "json")
    stored, saved = (json.loads(f.read_bytes()) for f in (file, tmp_path / "again/result.json"))
    assert differences(stored, saved) == []
    assert ldpaudit.load(tmp_path / "again").verdict == stored["verdict"]


@each_result
def test_renders(name, tmp_path):
    out = tmp_path / "out"
    ran = command("report", unpack(name, tmp_path), "--out", out, "--format", "html,junit,markdown")
    assert ran.exit_code == 0, ran.output
    for page in ("report.html", "summary.md"):
        text = (out / page).read_text("utf-8").replace("\\_", "_")
        assert name in text
        assert VERDICTS[name][0] in text.lower()
    junit = ElementTree.parse(out / "junit.xml")
    assert junit.findall(".//testcase")
    faults = junit.findall(".//failure") + junit.findall(".//error")
    assert bool(faults) == bool(VERDICTS[name][1])


@each_result
def test_keeps_its_verdict(name, tmp_path):
    file, (verdict, code) = unpack(name, tmp_path), VERDICTS[name]
    result = ldpaudit.load(file)
    assert (result.verdict, result.exit_code) == (verdict, code)
    assert result.judged(ldpaudit.Gate(**result.gate)).verdict == verdict
    ran = command("gate", file)
    assert ran.exit_code == code, ran.output
    assert f"Verdict: {verdict.upper()}" in ran.output


@pytest.mark.parametrize(
    "limit", ["max-recall-loss=0.1", "min-accuracy=majority", "min-class-utility=0.5"]
)
def test_a_limit_that_its_figures_cannot_answer_says_to_audit_again(limit, tmp_path):
    ran = command("gate", unpack("fail", tmp_path), f"--{limit}")
    assert (ran.exit_code, "Run the audit again" in ran.output) == (2, True)


def test_it_takes_every_limit_that_its_figures_can_answer(tmp_path):
    result = ldpaudit.load(unpack("fail", tmp_path))
    average = result.inference[0].utility.average
    limits = dict.fromkeys(["min_worst_utility", "min_selection_ratio", "min_accuracy"], 0.0)
    limits |= {
        "max_accuracy_loss": 0.5,
        "max_total_epsilon": 4,
        "min_utility": average.value - 1e-6,
    }
    judged = result.judged(ldpaudit.Gate(**limits))
    assert judged.verdict == "pass"
    assert [check.estimate for check in judged.checks if check.name == "min_utility"] == [average]
    judged.save(tmp_path / "again", ["json", "html"])
    assert ldpaudit.load(tmp_path / "again") == judged


@pytest.mark.parametrize(
    ("name", "code"), [("serious_harms", 1), ("repeated", 1), ("proxy", 1), ("plan", 0)]
)
def test_a_changed_gate_judges_it_by_todays_rules(name, code, tmp_path):
    out = "--out", tmp_path / "out", "--format", "json"
    ran = command("gate", unpack(name, tmp_path), "--max-disparity", 0.19, *out)
    assert ran.exit_code == code, ran.output
    assert ldpaudit.load(tmp_path / "out").exit_code == code


def test_a_limit_that_the_stored_gate_lacks_is_off_whatever_its_default(tmp_path):
    gate = ldpaudit.load(unpack("fail", tmp_path)).gate
    assert (gate["max_recall_loss"], gate["max_total_epsilon"]) == (False, False)
