"""CatBoost against brute force."""

import numpy as np
import pytest
from catboost import CatBoostClassifier
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from ldpaudit.models.catboost import exported
from tests.inference.brute_force import Case
from tests.inference.lattice import half_steps, private, tables

COUNTERS = ["Borders", "Buckets", "BinarizedTargetMeanValue", "Counter"]
COMBINED = {"max_ctr_complexity": 3, "model_size_reg": 0, "combinations_ctr": COUNTERS}
KINDS = {
    "one-hot": (2, {"one_hot_max_size": 9, "nan_mode": "Max"}),
    "counters with numeric splits": (2, COMBINED),
    "counters of three classes": (3, COMBINED | {"simple_ctr": COUNTERS}),
    "depthwise": (3, {"grow_policy": "Depthwise", "loss_function": "MultiClassOneVsAll"}),
    "lossguide": (2, {"grow_policy": "Lossguide", "loss_function": "MultiClass"} | COMBINED),
}


def catboost(**settings):
    quiet = {"logging_level": "Silent", "thread_count": 1, "allow_writing_files": False}
    return CatBoostClassifier(16, 0.4, 5, **quiet, **settings)


def check(model, test, *names):
    case = Case(model, test, private(*names), lambda rows: model.predict(rows).ravel())
    case.assert_exact("trees", case.by_cells(half_steps))
    case.assert_regions(half_steps, steps=2)


@pytest.mark.parametrize("kind", KINDS)
def test_categories_and_missing_values(kind):
    classes, settings = KINDS[kind]
    train, y, test = tables(list(KINDS).index(kind), classes, gaps=True, colour=object)
    train, test = (t.fillna({"colour": "red"}).astype({"flag": bool}) for t in (train, test))
    model = catboost(**settings).fit(train, y, cat_features=["colour", "flag", "visits"])
    if kind.startswith("counters"):
        counters = exported(model)["features_info"]["ctrs"]
        assert any("border" in element for counter in counters for element in counter["elements"])
    check(model, test, "age", "colour", "debt")


@pytest.mark.parametrize("classes", [2, 3])
def test_scale_bias_and_threshold(classes):
    train, y, test = tables(7, classes)
    model = catboost().fit(train, y)
    model.set_scale_and_bias(0.6, [0.4] if classes == 2 else [0.3, 0, -0.2])
    model.set_probability_threshold(0.7)
    check(model, test, "age", "visits")


def test_behind_a_scaler_and_a_threshold():
    train, y, test = tables(8)
    model = FixedThresholdClassifier(make_pipeline(StandardScaler(), catboost()), threshold=0.3)
    case = Case(model.fit(train, y), test, private("age"))
    case.assert_exact("trees", case.by_scanning())


def test_a_number_that_is_looked_up_is_not_cut():
    train, y, test = tables(9)
    model = catboost().fit(train, y, cat_features=["visits"])
    case = Case(model, test.assign(visits=np.minimum(test.visits, 6)), private("visits", "age"))
    (found,) = case.audit(["laplace"], [1]).inference
    assert found.method == "sampling"
    assert "visits as categories" in found.method_note
