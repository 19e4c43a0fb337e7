"""The flat view of a result, and a metric that only some candidates hold."""

import pytest

from ldpaudit import Estimate, Gate, Result, compare
from ldpaudit.metrics.measurements import measurement, measurements, rates
from ldpaudit.metrics.metric import Metric
from ldpaudit.metrics.registry import METRICS
from tests.comparison.audits import sweep, usual

pytestmark = pytest.mark.quick


def test_measurements_are_the_stored_estimates():
    (candidate,) = usual().inference
    listed = {(m.metric.name, m.grouping): m for m in measurements(candidate)}
    ratio, stored = listed["selection_ratio", "region"], candidate.groupings["region"]
    assert dict(stored.selection_ratio) == {"clean": ratio.clean, "private": ratio.estimate}
    accuracy = listed["accuracy_private", None]
    assert (accuracy.estimate, accuracy.clean.value) == (
        candidate.accuracy.private,
        candidate.accuracy.clean,
    )
    assert ("runs_over_limit", "region") not in listed


def test_rates_leave_out_a_group_or_class_of_under_ten():
    stored = usual().to_dict()
    east, north, _ = stored["inference"][0]["groupings"]["region"]["groups"]
    east["rows"] = north["classes"]["0"]["rows"] = 9
    listed = {(m.group.name, m.label) for m in rates(Result(**stored).inference[0], "region")}
    assert listed == {("north", None), ("north", "1"), *(("south", c) for c in (None, "0", "1"))}


@pytest.fixture
def lift(monkeypatch):
    texts = {"words": "Lift", "heading": "Lift", "definition": "", "key": "min_lift"}
    metric = Metric(name="lift", stored_for="candidate", comparison="at least", **texts)
    monkeypatch.setitem(METRICS, "lift", metric)
    return metric


def with_lift(value):
    """Only the first candidate has it, overall and by region."""
    stored = sweep().judged(Gate()).to_dict()
    stored["gate"]["min_lift"] = 0.5
    stored["inference"][0]["lift"] = Estimate.exact(value).model_dump()
    for group in stored["inference"][0]["groupings"]["region"]["groups"]:
        group |= {"lift_private": value, "lift_private_limits": [value - 0.01, value + 0.01]}
    return Result(**stored)


def test_a_new_metric_reaches_the_frame_the_tracker_and_the_comparison(lift):
    result = with_lift(0.9)
    assert measurement(result.inference[1], lift).estimate is None
    assert result.to_frame()["lift"].fillna(-1).tolist() == [0.9, -1, -1]
    assert result.metrics()["inference/rr/eps_1/lift"] == 0.9
    regressions = {(row.name, row.group) for row in compare(result, with_lift(0.7)).regressions}
    assert regressions == {("lift", group) for group in (None, "north", "south", "east")}
