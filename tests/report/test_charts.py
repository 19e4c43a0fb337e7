"""Where the pictures put things, and that the page draws them there."""

import re

import pytest

from ldpaudit.report.charts import Chart, Point, Scale, Series, SurfacePicture
from ldpaudit.schema.estimate import Estimate
from ldpaudit.schema.result import Surface, SurfaceAxis
from tests.report.audits import around, audit, inference
from tests.report.test_html import Page


def series(*totals, columns=1):
    return Series("rr", [Point(total / columns, total, around(0.5)) for total in totals])


@pytest.mark.parametrize(
    ("low", "high", "labels"),
    [
        (-0.03, 1.03, ["0.0", "0.5", "1.0"]),
        (0.78, 0.99, ["0.80", "0.85", "0.90", "0.95"]),
        (-0.027, 0.028, ["-0.02", "0.00", "0.02"]),
    ],
)
def test_ticks_are_round_numbers_in_their_places(low, high, labels):
    ticks = Scale(low, high).ticks
    assert [label for _, label in ticks] == labels
    for place, label in ticks:
        assert low + place / 100 * (high - low) == pytest.approx(float(label), abs=1e-3)


def test_the_scale_holds_the_limit_and_never_magnifies_a_trivial_difference():
    scale = Chart("", [series(1)], limit=0.9, unit="column").scale
    assert 0 < scale.place(0.48) < scale.place(0.9) < 100
    flat = Scale.around([Estimate.exact(0.5), Estimate.exact(0.501)])
    assert flat.high - flat.low > 0.05


def test_epsilon_is_logarithmic_with_zero_a_step_to_the_left():
    chart = Chart("", [series(0, 1, 2, 4)], None, unit="column")
    assert chart.lines[0][1] == pytest.approx([8, 36, 64, 92])
    assert [label for _, label in chart.x_ticks] == ["0", "1", "2", "4"]


def test_epsilon_per_column_is_labelled_only_where_all_series_share_it():
    shared = Chart("", [series(3, 6, columns=3)] * 2, None, unit="column")
    assert [label for _, label in shared.x_ticks] == ["1 (3)", "2 (6)"]
    mixed = Chart("", [series(3, 6, columns=3), series(1, 2)], None, unit="column")
    assert mixed.x_label == "total ε per person"
    beside_a_plan = Chart("", [series(3, 6, columns=3), series(2.5)], None, unit="column")
    assert beside_a_plan.x_label == "total ε per person"


def test_one_dot_makes_no_chart():
    assert "<figcaption>Average utility" not in Page(audit()).source


def test_the_page_draws_each_value_at_the_height_of_its_axis():
    candidates = [inference(epsilon=epsilon, groups={}) for epsilon in (0.5, 2, 8)]
    source = Page(audit(candidates)).source
    svg = source.split("<figcaption>Average utility")[1].split("</svg>")[0]
    ticks = re.findall(r'd="M32 ([\d.]+)H248"[^>]*>\s*<text[^>]*>([\d.]+)<', svg)
    (y0, v0), (y1, v1) = (map(float, tick) for tick in (ticks[0], ticks[-1]))
    line = re.search(r'd="(M[^"]*L[^"]*)"', svg)[1]
    drawn = [v0 + (float(y) - y0) * (v1 - v0) / (y1 - y0) for y in re.findall(r" ([\d.]+)", line)]
    assert drawn == pytest.approx([c.utility.average.value for c in candidates], abs=1e-3)


def test_the_picture_puts_cells_box_and_point_in_their_places():
    axes = [
        SurfaceAxis(column="age", cells=4, point=1, box=[0, 1]),
        SurfaceAxis(column="sex", cells=2, point=1, box=[1]),
    ]
    surface = Surface(axes=axes, classes=[[0, 1], [0, 1], [0, 0], [2, 0]])
    picture = SurfacePicture(surface, audit().setup)
    assert picture.names == ["<=50K", ">50K", "any other class"]
    assert picture.box == picture.shades[1][1] == "M0.00 55.00H120.00V0.00H0.00Z"
    assert (picture.point, picture.predicted) == ((90, 27.5), ">50K")
    assert list(picture.extents) == ["from about 17 to 53.5", "“Male”"]
    light, middle, dark = (sum(bytes.fromhex(fill[1:])) for fill, _ in picture.shades.values())
    assert light > middle + 100 > dark + 200


def test_one_axis_and_an_empty_region_are_drawn():
    axis = SurfaceAxis(column="sex", cells=2, point=0, box=[])
    text = Page(audit(surface=Surface(axes=[axis], classes=[[0], [1]]))).text
    assert "The dot is made up" in text
    assert "as sex varies and all else stays fixed. Its region is empty." in text
