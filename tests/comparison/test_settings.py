"""Candidates match by what they are, and an audit that asks less or spends more is caught."""

import pytest

from ldpaudit import Categorical, Gate, InputError, compare
from tests.comparison.audits import PRIVATE, audit, auditor, messages, people, sweep, usual

pytestmark = pytest.mark.quick


def under(**gate):
    return sweep().judged(Gate(**gate))


def test_order_and_further_candidates_do_not_matter():
    new = audit(epsilons=[8, 4, 1, 2], groups=[["side", "region"], "side", "region"])
    comparison = compare(sweep(), new, tolerance=0)
    assert (comparison.verdict, comparison.candidates, comparison.unsettled) == ("pass", 3, [])
    assert comparison.to_frame().worse_by.abs().max() < 1e-9
    assert "Judged candidates added: inference, rr, ε = 8." in comparison.changes


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ({}, {"max_disparity": 0.201}, "max_disparity was loosened from 0.2 to 0.201"),
        ({}, {"min_accuracy_ratio": 0.7}, "min_accuracy_ratio was loosened"),
        ({}, {"better_than_chance": False}, "better_than_chance = true was dropped"),
        ({"max_accuracy_loss": 0}, {}, "max_accuracy_loss = 0.0 was dropped"),
        ({"max_total_epsilon": 8}, {"max_total_epsilon": 9}, "max_total_epsilon was loosened"),
        ({"min_accuracy": "majority"}, {"min_accuracy": 0.4}, "min_accuracy was loosened"),
        ({"min_accuracy": 0.7}, {"min_accuracy": "majority"}, "min_accuracy was loosened"),
        ({}, {"allow_inconclusive": True}, "allow_inconclusive was loosened"),
        ({}, {"epsilon": 4}, "the gate no longer judges it"),
        ({}, {"groups": ["side"]}, "by region had to pass, and are now advisory"),
        ({"groups": ["region", "side", "region & side"]}, {}, "by region & side had to pass"),
    ],
)
def test_a_looser_gate_fails_and_a_tighter_one_passes(old, new, said):
    assert said in messages(compare(under(**old), under(**new)).regressions)
    tightened = compare(under(**new), under(**old))
    assert tightened.verdict == "pass"
    assert any(line.startswith(next(iter(old | new))) for line in tightened.changes)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"confidence": 0.9}, "confidence was loosened from 0.95 to 0.9"),
        ({"min_group_size": 31}, "min_group_size was loosened"),
        ({"groups": ["side"]}, "by region were dropped"),
        ({"epsilons": 2.001}, "total ε rose from 4 to 4.002"),
        ({"private": {"a": PRIVATE["a"]}}, "b was private, and now reaches the model"),
        (
            {"epsilons": 4, "inference": {"budget": "total", "shares": {"a": 3, "b": 1}}},
            "ε of a rose from 2 to 3",
        ),
        (
            {"table": people().query("region != 'east'")},
            "east of region was judged, and now is gone",
        ),
    ],
)
def test_an_audit_that_asks_less_or_spends_more_fails(settings, said):
    assert said in messages(compare(usual(), audit(**settings)).regressions)


def test_selecting_a_larger_epsilon_fails_and_a_smaller_one_is_compared():
    assert messages(compare(under(epsilon=2), under(epsilon=4)).regressions) == (
        "The total ε rose from 4 to 8."
    )
    cheaper = compare(under(epsilon=4), under(epsilon=2))
    assert (cheaper.verdict, cheaper.candidates) == ("pass", 1)
    assert any("was replaced by inference, rr, ε = 2" in line for line in cheaper.changes)


def test_a_plan_can_take_a_candidates_place_unless_its_epsilon_is_larger():
    same, larger = (audit(inference={"plan": auditor().plan("rr", e)}) for e in (2, 3))
    assert compare(usual(), same).verdict == compare(same, usual()).verdict == "pass"
    for old in (usual(), same):
        assert messages(compare(old, larger).regressions) == "The total ε rose from 4 to 6."


def test_a_group_at_the_least_size_may_fall_under_it_by_chance():
    table = people()
    east = table.index[table.region == "east"]
    comparison = compare(audit(table.drop(east[31:])), audit(table.drop(east[29:])))
    assert comparison.verdict == "pass"
    assert "east of region was judged, and now has too few rows" in messages(comparison.unsettled)
    assert "The test data changed." in comparison.changes


def test_other_changes_are_named():
    new = audit(private=PRIVATE | {"a": Categorical([0, 1, 2])}, seed=3)
    versions = new.provenance.versions | {"numpy": "9"}
    provenance = new.provenance.model_copy(update={"versions": versions})
    comparison = compare(usual(), new.model_copy(update={"provenance": provenance}))
    assert (comparison.verdict, comparison.candidates) == ("pass", 1)
    for said in ("domain of a went from 2 categories to 3", "seed went", "version of numpy"):
        assert said in " ".join(comparison.changes)


def test_bad_input_is_listed_at_once(tmp_path):
    with pytest.raises(InputError) as raised:
        compare(tmp_path / "absent.json", {}, tolerance=float("nan"))
    assert len(raised.value.problems) == 3
    other = usual().setup.model_copy(update={"label": "churn", "classes": ["no", "yes"]})
    with pytest.raises(InputError, match="nothing in common: one predicts 'y'"):
        compare(usual(), usual().model_copy(update={"setup": other}))
