"""What must stop a comparison though no figure is surely worse."""

from xml.etree import ElementTree

import numpy as np
import pytest

from ldpaudit import VerdictError, compare
from tests.comparison.audits import audit, people, usual
from tests.metrics import planted
from tests.released.pins import command

pytestmark = pytest.mark.quick


def with_recall(hits, positives=38, **options):
    """Group B has few positives, of which the model finds only so many."""
    b = planted.group("B", 1000, exposed=0.1)
    missed = b[b["y"] == 1][-positives:].assign(copy=1 * (np.arange(positives) < hits))
    return planted.audit(planted.group("A", 4000, exposed=0.1), b[b["y"] == 0], missed, **options)


@pytest.mark.parametrize(("positives", "before", "after"), [(38, 34, 23), (19, 17, 12)])
def test_a_large_fall_that_is_not_sure_is_inconclusive(positives, before, after, tmp_path):
    old, new = with_recall(before, positives), with_recall(after, positives)
    comparison = compare(old, new)
    assert (comparison.verdict, comparison.exit_code, comparison.regressions) == (
        "inconclusive",
        3,
        [],
    )
    assert max(row.worse_by for row in comparison.unsettled) == pytest.approx(
        (before - after) / positives
    )
    with pytest.raises(VerdictError):
        comparison.raise_for_verdict()
    old.save(tmp_path / "old", "json"), new.save(tmp_path / "new", "json")
    for _ in range(2):  # The second run replaces the files of the first.
        assert (
            command("compare", tmp_path / "old", tmp_path / "new", "--out", tmp_path).exit_code == 3
        )
    assert ElementTree.parse(tmp_path / "comparison.xml").findall(".//error")
    assert compare(new, old).verdict == "pass"


def test_a_small_fall_that_is_not_sure_passes():
    comparison = compare(with_recall(34), with_recall(32))
    assert (comparison.exit_code, bool(comparison.unsettled)) == (0, True)


def test_a_few_people_who_join_a_group_do_not_hide_it_from_the_comparison():
    table = people()
    joined = table.assign(region=table["region"].mask(table.index == 0, "hamlet"))
    new = audit(joined)
    assert any(g.name.endswith("and others") for g in new.inference[0].groupings["region"].groups)
    comparison = compare(usual(), new)
    assert (comparison.verdict, comparison.unsettled) == ("pass", [])
    assert len(comparison.rows) == len(compare(usual(), usual()).rows)


def test_taking_rows_for_people_is_a_regression():
    table = people().assign(who=np.arange(2400) // 2)
    old, new = (audit(table, person=person, collections=2) for person in ("who", False))
    assert [row.name for row in compare(old, new).regressions] == ["person"]


def test_more_collections_are_a_regression():
    twice = audit(collections=2)
    assert [(r.name, r.old, r.new) for r in compare(usual(), twice).regressions] == [
        ("collections", 1, 2)
    ]
    assert compare(twice, usual()).verdict == "pass"


def test_a_new_acceptance_is_a_regression_and_a_new_reason_is_not():
    accepting = audit(gate={"accept": {"proxy": "One reason."}})
    assert [row.name for row in compare(usual(), accepting).regressions] == ["accept"]
    assert compare(accepting, audit(gate={"accept": {"proxy": "Another."}})).verdict == "pass"
    assert compare(accepting, usual()).verdict == "pass"


def test_a_new_serious_finding_is_a_regression_even_where_it_was_accepted_before():
    result = with_recall(34)
    assert "proxy" in {finding.code for finding in result.findings if finding.accepted}
    others = [finding for finding in result.findings if finding.code != "proxy"]
    without = result.model_copy(update={"findings": others})
    assert [(r.kind, r.name) for r in compare(without, result).regressions] == [
        ("finding", "proxy")
    ]
    assert compare(result, without).verdict == "pass"


@pytest.mark.parametrize(
    ("was", "now", "verdict"),
    [(0.1, "auto", "fail"), ("auto", 0.2, "fail"), ("auto", False, "fail"), ("auto", 0.1, "pass")],
)
def test_an_advisory_limit_is_looser_than_a_required_one(was, now, verdict):
    old, new = (audit(gate={"max_recall_loss": limit}) for limit in (was, now))
    assert compare(old, new).verdict == verdict
