"""What `load` adds to a result of an earlier release."""

import json

import pytest

import ldpaudit
from ldpaudit.mechanisms.rule_set import load_rule
from tests.comparison.audits import audit, people
from tests.released.test_results import VERDICTS, unpack

pytestmark = pytest.mark.quick


def reopened(stored, folder):
    (folder / "result.json").write_text(json.dumps(stored))
    return ldpaudit.load(folder)


def test_a_groups_rates_give_back_its_classes(tmp_path):
    table = people(900)
    for place, positives in ((1, 25), (2, 9)):
        table = table.drop(table.query(f"place == {place} and y == 1").index[positives:])
    result = audit(table, gate={"max_recall_loss": False})
    (candidate,) = (stored := result.to_dict())["inference"]
    del candidate["unprotected_missing"]
    for group in candidate["groupings"]["region"]["groups"]:
        del group["classes"], group["small_classes"]
    measured, implied = (
        {
            (group.name, key, label): pytest.approx((recall.rows, recall.clean, recall.private))
            for group in one.inference[0].groupings["region"].groups
            for key in ("classes", "small_classes")
            for label, recall in (getattr(group, key) or {}).items()
        }
        for one in (result, reopened(stored, tmp_path))
    )
    assert {group for group, *_ in implied} == {"north", "south"}
    assert ("south", "small_classes", "1") in implied
    assert all(measured[key] == recall.expected for key, recall in implied.items())


def test_the_first_release_gets_rules_and_its_unprotected_columns(tmp_path):
    result = ldpaudit.load(unpack("runs_over_limit", tmp_path))
    for candidate in result.candidates:
        private = [name for name in candidate.epsilon_by_column if name in result.setup.private]
        assert candidate.unprotected_missing == private
    (rule,) = result.inference[0].rules
    assert (rule["name"], rule["mechanism"], rule["epsilon"]) == ("age", "piecewise", 4)
    assert load_rule(rule).formula.startswith(result.inference[0].formulas["age"][:40])


@pytest.mark.parametrize("name", VERDICTS)
def test_a_result_is_migrated_once(name, tmp_path):
    result = ldpaudit.load(unpack(name, tmp_path))
    assert reopened(result.to_dict(), tmp_path) == result
