"""The sections on disparity and on other options."""

import pytest

from ldpaudit.report.advice import describe_recommendation
from ldpaudit.report.metric_tables import DisparitySection
from ldpaudit.schema.result import Advice
from tests.report import audits
from tests.report.audits import advised, around, audit, check, group, grouping, inference, training
from tests.report.test_html import Page

pytestmark = pytest.mark.quick


def test_the_recommendation_keeps_its_verdict_apart_from_the_audits():
    deploy, verdict, passing, failing = describe_recommendation(advised(audit(), "inconclusive"))
    assert "total ε of 3.5 per person: 2.5 for age; 1 for sex." in deploy
    assert "a random value for hours" in deploy
    assert "is inconclusive, which is not a pass" in verdict
    assert "separate from the audit's verdict (pass)" in verdict
    assert "1 (total 4) with randomised labels and features" in passing
    assert "no audited ε passes with randomised labels, correction forward" in failing


def test_the_closest_option_is_not_offered_for_adoption():
    advice = Advice(note="Nothing was found.", closest=audits.option({"age": 9}, "fail"))
    text = Page(audit(advice=advice)).text
    assert "No recommendation for inference. Nothing was found." in text.split("What was judged")[0]
    assert "Closest tried, not recommended" in text
    assert "breaks the limit" in text
    assert "how to adopt" not in text


def test_what_stands_beside_the_verdict_is_shown_as_text():
    result = advised(audit())
    page = Page(result)
    for part in ("Risk <team>", "</pre><img src=x>", "<u>education</u> (0.610)", "run a.toml"):
        assert part in page.text
    assert "Proxies were not measured for age; hours." in page.text
    assert "img" not in page.tags


def test_each_stage_shows_its_worst_check_and_an_unjudged_one_has_no_verdict():
    good, bad, trained = (inference(epsilon=1), inference(epsilon=2), training())
    checks = [check(good, around(0.11)), check(bad, around(0.31))]
    result = audit([good, bad, trained], checks)
    worst = DisparitySection(result).worst
    assert worst["inference", "sex"][1] == (bad, checks[1].estimate, checks[1])
    sex = trained.groupings["sex"]
    assert worst["training", "sex"] == [
        (trained, sex.accuracy_ratio, None),
        (trained, sex.disparity, None),
    ]
    # The ratio has no check, and is worst where it is lowest.
    assert worst["inference", "sex"][0] == (good, good.groupings["sex"].accuracy_ratio, None)
    text = Page(result).text.split("who bears the cost")[1]
    assert "fail 0.310 (0.290 to 0.330) piecewise, ε = 2" in text
    assert "worst audited, not judged" in text


def test_single_runs_stay_on_their_side_of_the_limit():
    runs = grouping([group("A"), group("B")], run_disparities=[0.01, 0.8 - 0.6, 0.2004])
    text = Page(audit([training(groupings={"sex": runs})])).text
    assert "from 0.010 to 0.2004, with a median of 0.200." in text
