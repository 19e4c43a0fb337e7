import itertools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.tree import DecisionTreeClassifier

from ldpaudit import Auditor, Categorical, Inference, Numeric

pytestmark = pytest.mark.quick


def test_the_slides_example_has_a_region_mass_of_0_4512():
    table = pd.DataFrame({"x": [0.5], "y": [1]})
    auditor = Auditor(
        lambda frame: np.where((frame.x - 0.5).abs() <= 0.3, 1, 2),
        table,
        label="y",
        private={"x": Numeric(0, 1)},
    )
    region = auditor.regions().iloc[0]
    assert [region.radius, region.x_lower, region.x_upper] == pytest.approx([0.3, 0.2, 0.8], 1e-5)
    assert not region.proved
    mass = auditor.region_mass("laplace", epsilon=2).iloc[0]
    assert round(mass.value, 4) == 0.4512
    assert mass.basis == "approximate"
    stored = auditor.run(Inference(mechanisms=["laplace"], epsilons=[2])).inference[0].region_mass
    assert (round(stored.average.value, 4), stored.average.lower) == (0.4512, None)


def test_a_sampled_box_meets_a_slanted_boundary_and_fills_the_other_sides():
    table = pd.DataFrame({"a": [20.0, 90.0], "b": [0.3, 0.9], "y": [0, 1]})
    private = {"a": Numeric(0, 100), "b": Numeric(0, 1)}
    auditor = Auditor(lambda f: (f.a / 100 + f.b > 1) * 1, table, label="y", private=private)
    regions = auditor.regions()
    np.testing.assert_allclose(regions.radius, [0.25, 0.4], atol=1e-4)
    box = regions[["a_lower", "a_upper", "b_lower", "b_upper"]] / [100, 100, 1, 1]
    np.testing.assert_allclose(box, [[0, 0.45, 0, 0.55], [0.5, 1, 0.5, 1]], atol=1e-4)


def test_sampled_boxes_keep_their_tolerance_on_a_curved_boundary():
    def model(frame):
        wave = np.sin(9 * frame.a) * np.cos(7 * frame.b) + 0.5 * (frame.c == "v")
        return (wave > 0.2).astype(int)

    rng = np.random.default_rng(1)
    table = pd.DataFrame({"a": rng.random(300), "b": rng.random(300)})
    table["c"] = rng.choice(["u", "v"], 300)
    table["y"] = model(table)
    private = {"a": Numeric(0, 1), "b": Numeric(0, 1), "c": Categorical(["u", "v"])}
    regions = Auditor(model, table, label="y", private=private).regions(sampled_rows=60)
    assert len(regions) == 60
    assert (regions.radius > 0).all()
    shares = []
    for row, box in regions.iterrows():
        inside = pd.DataFrame(
            {n: rng.uniform(box[f"{n}_lower"], box[f"{n}_upper"], 4000) for n in "ab"}
        )
        inside["c"] = rng.choice(box.c_values, 4000)
        shares.append((model(inside) != table.y[row]).mean())
    assert np.mean(np.array(shares) > 0.01) <= 0.05


@pytest.mark.parametrize("integer", [False, True])
def test_the_region_is_empty_where_clipping_alone_changes_the_prediction(integer):
    table = pd.DataFrame({"x": [15, 3], "y": [1, 0]})
    private = {"x": Numeric(0, 10, integer=integer)}
    auditor = Auditor(lambda frame: (frame.x > 12) * 1, table, label="y", private=private)
    assert list(auditor.regions()["empty"]) == [True, False]
    assert list(auditor.regions().radius) == [0, 1]
    assert list(auditor.region_mass("piecewise", 2).value) == [0, 1]
    assert list(auditor.utility("piecewise", 2).value) == [0, 1]


@given(st.integers(0, 10_000))
def test_enumerated_boxes_are_safe_cannot_grow_and_bound_the_utility(seed):
    rng = np.random.default_rng(seed)
    answers = (rng.random((7, 5, 3)) < 0.12).astype(int)
    table = pd.DataFrame(rng.integers(0, [7, 5, 3], (6, 3)), columns=list("abc"))
    table["y"] = [0, 1] * 3
    private = {
        "a": Numeric(0, 6, integer=True),
        "c": Categorical([0, 1, 2]),
        "b": Numeric(0, 4, integer=True),
    }
    auditor = Auditor(lambda f: answers[f.a, f.b, f.c], table, label="y", private=private)
    for row, box in zip(table.itertuples(), auditor.regions().itertuples(), strict=True):
        same = answers == answers[row.a, row.b, row.c]
        sides = [
            list(range(int(box.a_lower), int(box.a_upper) + 1)),
            list(range(int(box.b_lower), int(box.b_upper) + 1)),
            list(box.c_values),
        ]
        assert box.proved
        assert same[np.ix_(*sides)].all()
        for axis, side in enumerate(sides):
            neighbours = range(3) if axis == 2 else (side[0] - 1, side[-1] + 1)
            for value in set(neighbours) & set(range(same.shape[axis])) - set(side):
                assert not same[np.ix_(*sides[:axis], [value], *sides[axis + 1 :])].all()
        for a, b in itertools.product(range(7), range(5)):
            if max(abs(a - row.a) / 6, abs(b - row.b) / 4) <= box.radius:
                assert same[a, b, row.c]
    for mechanism in ("laplace", "exponential"):
        mass = auditor.region_mass(mechanism, 2).value
        assert (mass <= auditor.utility(mechanism, 2).value + 1e-12).all()


def test_a_wide_image_gets_the_box_of_its_radius():
    images = np.full((2, 10, 10), 0.2)
    auditor = Auditor(
        lambda x: (x[:, 0, 0] > 0.5).astype(int),
        (images, np.array([0, 1])),
        label="y",
        private={"x": Numeric(0, 1)},
    )
    regions = auditor.regions()
    np.testing.assert_allclose(regions.radius, 0.3, atol=1e-4)
    np.testing.assert_allclose(regions.filter(like="_upper"), 0.5, atol=1e-4)


def test_a_small_tree_on_many_pixels_is_exact():
    images = np.random.default_rng(0).random((200, 49))
    labels = (images[:, 5] > 0.5).astype(int)
    model = DecisionTreeClassifier().fit(images, labels)
    auditor = Auditor(model, (images, labels), label="y", private={"x": Numeric(0, 1)})
    distance = np.abs(images[:, 5] - model.tree_.threshold[0])
    utility = auditor.utility("laplace", 3)
    assert set(utility.basis) == {"exact"}
    np.testing.assert_allclose(utility.value, 1 - np.exp(-3 * distance) / 2, atol=1e-6)
    np.testing.assert_allclose(auditor.regions().radius, distance, atol=1e-6)
