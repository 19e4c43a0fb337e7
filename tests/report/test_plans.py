"""The map of a plan's responses, and the statistics that it gives up."""

import re

import numpy as np
import pandas as pd
import pytest

from ldpaudit import Auditor, Categorical, Numeric
from ldpaudit.plans.columns import Column
from ldpaudit.plans.parts import Leaf, Part, Split
from ldpaudit.plans.plan import Origin, Plan
from ldpaudit.report.plans import ResponseMap, given_up

COLUMNS = {
    "age": Column(range=(0.0, 100.0)),
    "years": Column(range=(1.0, 16.0), integer=True),
    "town": Column(categories=("a", "b", "c")),
    "car": Column(categories=("no", "yes")),
}
RESPONSES = [{"age": age, "years": 9, "town": "a", "car": "no"} for age in (20, 50, 80)]
WEIGHTS = [[8, 1, 1], [1, 8, 1], [1, 1, 8], [1, 5, 4]]


def split(column, answer, yes, no, missing="no"):
    key = "among" if isinstance(answer, tuple) else "at_most"
    yes, no = (Leaf(cell=side) if isinstance(side, int) else side for side in (yes, no))
    return Split(column=column, missing=missing, yes=yes, no=no, **{key: answer})


def response_map(cells):
    return ResponseMap(Part.of(list(COLUMNS), cells, RESPONSES, WEIGHTS), COLUMNS)


def painted(picture):
    """Read the codes back from the paths, by horizontal and vertical step."""
    across, up = picture.step
    grid = np.full((round(picture.width / across), round(picture.height / up)), -1)
    for code, (_, path) in picture.shades.items():
        for box in re.findall(r"M(\S+) (\S+?)H(\S+?)V(\S+?)H", path):
            left, low, right, high = map(float, box)
            rows = slice(*(round((picture.height - y) / up) for y in (low, high)))
            grid[round(left / across) : round(right / across), rows] = code
    return grid.tolist()


def test_the_map_has_a_step_for_each_cut_and_for_missing_and_joins_panels_that_look_alike():
    by_age = split("age", 30.0, 0, split("age", 30.001, 3, split("years", 9.0, 1, 2)), "yes")
    drawn = response_map(split("town", ("b",), by_age, 0))
    assert [axis.column for axis in drawn.axes] == ["age", "years"]
    assert [label for _, label in drawn.axes[0].ticks] == ["?", "30", "30.001", "100"]
    assert [names for names, _ in drawn.panels] == [["a", "c", "missing"], ["b"]]
    assert painted(drawn.panels[0][1]) == [[0, 0, 0]] * 4
    assert painted(drawn.panels[1][1]) == [[0, 0, 0], [0, 0, 0], [1, 1, 1], [2, 1, 2]]
    assert [row[3:] for row in drawn.legend] == [
        ("80.0%", "10.0%"),
        ("50.0% to 80.0%", "10.0%"),
        ("80.0%", "10.0% to 40.0%"),
    ]


def test_a_fourth_column_is_held_at_a_value_that_is_named():
    by_car = split("car", ("no",), 1, 2)
    drawn = response_map(
        split("age", 30.0, 0, split("years", 9.0, 3, split("town", ("a",), 0, by_car)))
    )
    assert drawn.held == "car no"
    assert {code for _, picture in drawn.panels for code in picture.shades} == {0, 1}


def test_a_column_that_would_make_the_map_too_large_is_held_too():
    columns = {name: Column(categories=tuple(range(300))) for name in "ab"}
    cells = split("a", (0,), 0, split("b", (0,), 1, 2))
    drawn = ResponseMap(Part.of(["a", "b"], cells, [{"a": 0, "b": 0}] * 3, WEIGHTS), columns)
    assert ([axis.column for axis in drawn.axes], drawn.held) == (["a"], "b 0")
    assert len(drawn.axes[0].ticks) == 26


def test_categories_alone_and_a_part_with_one_cell_are_drawn():
    drawn = response_map(
        split("town", ("a",), split("car", ("no",), 1, 2), split("car", ("yes",), 3, 0))
    )
    assert painted(drawn.panels[0][1]) == [[0, 0, 1], [2, 1, 2], [0, 0, 1], [0, 0, 1]]
    assert painted(response_map(Leaf(cell=0)).panels[0][1]) == [[0], [0]]


def test_a_column_of_a_joint_part_can_be_kept_where_not_every_cell_is_known():
    columns = {"car": Column(categories=("no", "yes")), "age": Column(range=(0, 90))}
    cells = split("car", ("no",), 0, split("age", 30.0, 1, split("age", 60.0, 2, 3)))
    weights = [[8, 1, 1], [1, 8, 1], [1, 4, 5], [1, 1, 8]]
    part = Part.of(list(columns), cells, [{"car": "no", "age": 1}] * 3, weights)
    words = given_up(Plan.of(columns, [part], Origin()))
    assert "each value of car" in words
    assert "the distribution of age cannot" in words


def test_a_map_shows_large_cuts_whole_and_a_cut_that_changes_only_the_chances():
    columns = {"time": Column(range=(1_700_000_000, 1_700_009_000))}
    cells = split("time", 1_700_003_000.0, 0, 1)
    drawn = ResponseMap(
        Part.of(["time"], cells, [{"time": None}] * 2, [[99, 1], [60, 40]]), columns
    )
    assert "1700003000" in dict(drawn.axes[0].ticks).values()
    assert (drawn.is_relative, set(drawn.panels[0][1].shades)) == (True, {0, 1})


@pytest.mark.parametrize(
    ("domain", "is_kept"),
    [
        (Categorical([1, 2, 3]), True),
        (Numeric(1, 3, integer=True), True),
        (Numeric(1, 9, integer=True, levels=3), False),
        (Numeric(1, 3, levels=3), False),
    ],
)
def test_a_distribution_is_given_up_unless_each_value_has_different_chances(domain, is_kept):
    table = pd.DataFrame({"x": [1, 2, 3] * 20, "y": [0, 1, 1] * 20})
    auditor = Auditor(lambda rows: (rows.x > 1) * 1, table, label="y", private={"x": domain})
    words = given_up(auditor.plan("rr", 2))
    assert ("each value of x" in words) == is_kept
    assert ("the distribution of x cannot" in words) != is_kept
