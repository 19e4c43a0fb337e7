import math

import pytest

from ldpaudit.report.advice import describe_recommendation
from ldpaudit.report.sections.privacy import odds_bound, privacy_section
from ldpaudit.report.sections.training import stages_section
from ldpaudit.report.sections.utility import surface_picture
from ldpaudit.schema.result import Advice, PrivateColumn, Surface, SurfaceAxis
from tests.report import audits
from tests.report.audits import advised, around, audit, check, group, grouping, inference, training
from tests.report.test_html import Page


def texts(row):
    return [f"{cell.text} {cell.detail}".strip() for cell in row]


@pytest.mark.parametrize(
    ("epsilon", "factor", "meaning"),
    [
        (1, "2.72 times", "73.2% sure"),
        (0.01, "1.02 times", "50.3% sure"),
        (10, "22,027 times", "all but certain"),
        (1e5, "over a million times", "next to no protection"),
        (0, "nothing", "no value is collected"),
    ],
)
def test_the_odds_bound_is_rounded_up(epsilon, factor, meaning):
    cell = odds_bound(epsilon)
    assert cell.text == factor
    assert meaning in cell.detail


def test_the_claim_names_what_a_candidate_leaves_unprotected():
    result = advised(audit([training("labels", math.log(3), groups={})]))
    labels, recommended = map(texts, privacy_section(result).table.rows)
    assert labels[1].endswith("unprotected: age; hours; sex")
    assert labels[3] == "income: 75.0%"
    assert recommended[1:3] == ["age: 2.5; hours: not collected; sex: 1", "3.5 δ = 0"]
    # Piecewise has the density e^(ε/2) near the truth, here over 1% or 2% of the range.
    assert recommended[3] == "age: 3.5% to 7.0% (±0.73); sex: 73.1%"
    assert recommended[5] == "35"


def test_an_array_is_kept_per_element_and_its_odds_use_the_total():
    pixels = PrivateColumn(categories=["off", "on"], elements=4)
    budget = {"epsilon_by_column": {"x": 4}, "epsilon_per_element": {"x": 1}, "epsilon_total": 4}
    setup = audit().setup.model_copy(update={"private": {"x": pixels}})
    (row,) = privacy_section(audit([inference(groups={}, **budget)], setup=setup)).table.rows
    assert [cell.text for cell in row[3:5]] == ["x: 73.1% per element", "54.60 times"]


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
    _, judged, drawn, unjudged, _ = stages_section(audit([good, bad, trained], checks)).table.rows[
        0
    ]
    assert (judged.verdict, judged.text) == ("fail", "0.310 (0.290 to 0.330)")
    assert drawn.bar.mark < drawn.bar.lower < drawn.bar.upper < 100
    assert unjudged.verdict is None
    assert "not judged" in unjudged.detail


def test_single_runs_stay_on_their_side_of_the_limit():
    runs = grouping([group("A"), group("B")], run_disparities=[0.01, 0.8 - 0.6, 0.2004])
    (row,) = stages_section(audit([training(groupings={"sex": runs})])).runs.rows
    assert texts(row)[2:6] == ["3", "0.010", "0.200", "0.2004"]


def test_the_picture_puts_cells_box_and_point_in_their_places():
    axes = [
        SurfaceAxis(column="age", cells=4, point=1, box=[0, 1]),
        SurfaceAxis(column="sex", cells=2, point=1, box=[1]),
    ]
    surface = Surface(axes=axes, classes=[[0, 1], [0, 1], [0, 0], [2, 0]])
    picture = surface_picture(audit(surface=surface))
    assert [shade.name for shade in picture.shades] == ["<=50K", ">50K", "any other class"]
    assert picture.box == picture.shades[1].path == "M0.00 55.00H120.00V0.00H0.00Z"
    assert (picture.point, picture.predicted) == ((90, 27.5), ">50K")
    assert [axis.region for axis in picture.axes] == ["from about 17 to 53.5", "“Male”"]
    light, middle, dark = (sum(bytes.fromhex(shade.fill[1:])) for shade in picture.shades)
    assert light > middle + 100 > dark + 200


def test_one_axis_and_an_empty_region_are_drawn():
    axis = SurfaceAxis(column="sex", cells=2, point=0, box=[])
    text = Page(audit(surface=Surface(axes=[axis], classes=[[0], [1]]))).text
    assert "The dot is made up" in text
    assert "as sex varies and all else stays fixed. Its region is empty." in text
