import lightgbm
import numpy as np
import pandas as pd
import pytest
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import ldpaudit
from tests.models.people import (
    AGE,
    NUMBERS,
    SEX,
    assert_faithful,
    clean_accuracy,
    infer,
    inputs,
    people,
    with_categories,
)

TRAIN, TEST = with_categories(people(600)), with_categories(people(seed=1))
REORDERED = TEST[TEST.columns[::-1]]
SETTINGS = {"learning_rate": 0.6, "verbose": -1, "min_data_per_group": 5, "num_leaves": 8}


def classifier(rounds=8, **settings):
    return lightgbm.LGBMClassifier(n_estimators=rounds, n_jobs=1, **SETTINGS, **settings)


MODELS = {
    "plain": classifier,
    "in a pipeline": lambda: make_pipeline(classifier()),
    "encoded": lambda: make_pipeline(
        make_column_transformer(
            (OneHotEncoder(), ["sex", "job", "grade"]), remainder="passthrough"
        ),
        classifier(),
    ),
    "passed through": lambda: make_pipeline(
        make_column_transformer((StandardScaler(), NUMBERS), remainder="passthrough").set_output(
            transform="pandas"
        ),
        classifier(),
    ),
    "search": lambda: GridSearchCV(classifier(), {"max_depth": [1, 3]}, cv=2),
    "calibrated": lambda: CalibratedClassifierCV(classifier(), cv=2),
    "threshold": lambda: FixedThresholdClassifier(
        classifier().fit(inputs(TRAIN), TRAIN.y), threshold=0.7
    ),
}


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize("name", MODELS)
def test_classifier_with_native_and_ordered_categories(name, tmp_path):
    model = MODELS[name]().fit(inputs(TRAIN), TRAIN.y)
    assert_faithful(model, model.predict(inputs(TEST)), REORDERED, TRAIN, tmp_path, AGE | SEX)


def test_only_ordered_categories_stay_ordered(tmp_path):
    columns = ["age", "grade", "hours worked"]
    model = classifier(30).fit(TRAIN[columns], TRAIN.y)
    forms = ("frame", "csv", "parquet")
    assert_faithful(model, model.predict(TEST[columns]), TEST, TRAIN, tmp_path, forms=forms)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda m: m,
        lambda m: GridSearchCV(m, {"max_depth": [2]}, cv=2),
        lambda m: CalibratedClassifierCV(m, cv=2),
    ],
    ids=["plain", "search", "calibrated"],
)
def test_integer_column_named_as_a_category_in_fit(wrap, tmp_path):
    model = wrap(classifier()).fit(TRAIN[NUMBERS], TRAIN.y, categorical_feature=["zone"])
    assert_faithful(model, model.predict(TEST[NUMBERS]), TEST, TRAIN, tmp_path, forms=["csv"])


@pytest.mark.filterwarnings("ignore:.*eval_set")
@pytest.mark.parametrize("searched", [False, True])
def test_early_stopping_is_refitted_to_the_same_length(searched, tmp_path):
    model = classifier(200, early_stopping_rounds=3)
    model = GridSearchCV(model, {"max_depth": [4]}, cv=2) if searched else model
    held_out = with_categories(people(seed=2))
    model.fit(inputs(TRAIN), TRAIN.y, eval_set=[(inputs(held_out), held_out.y)])
    assert getattr(model, "best_estimator_", model).best_iteration_ < 50
    assert_faithful(model, model.predict(inputs(TEST)), TEST, TRAIN, tmp_path, forms=["frame"])


@pytest.mark.parametrize("reloaded", [False, True])
@pytest.mark.parametrize("classes", [2, 3])
def test_booster(classes, reloaded, tmp_path):
    train, test, held_out = (
        frame.assign(y=frame.y * (1 + (frame.age > 55) * (classes - 2)))
        for frame in (TRAIN, REORDERED, with_categories(people(seed=2)))
    )
    task = {"objective": "multiclass", "num_class": 3} if classes == 3 else {"objective": "binary"}
    data = lightgbm.Dataset(inputs(train), train.y)
    booster = lightgbm.train(
        SETTINGS | task | {"early_stopping_round": 2},
        data,
        valid_sets=[data.create_valid(inputs(held_out), held_out.y)],
    )
    if reloaded:
        booster = lightgbm.Booster(model_str=booster.model_to_string())
    scores = booster.predict(inputs(TEST))
    predictions = scores.argmax(axis=1) if classes == 3 else scores > 0.5
    assert_faithful(booster, predictions, test, train, tmp_path, AGE | SEX)


def test_booster_from_an_array_gets_values_not_category_codes():
    data = lightgbm.Dataset(TRAIN[NUMBERS].to_numpy(), TRAIN.y)
    booster = lightgbm.train(SETTINGS | {"objective": "binary"}, data, 8)
    expected = np.mean((booster.predict(TEST[NUMBERS].to_numpy()) > 0.5) == TEST.y)
    result = infer(booster, TEST.astype({"zone": "category"}), features=NUMBERS)
    assert clean_accuracy(result) == pytest.approx(expected)


def test_regression_booster_is_refused():
    booster = lightgbm.train(SETTINGS, lightgbm.Dataset(TRAIN[NUMBERS], TRAIN.y), 2)
    with pytest.raises(ldpaudit.InputError, match="objective is 'regression'"):
        infer(booster, TEST)


@pytest.mark.parametrize(
    ("zones", "reloaded"), [([1, 2, 3, 4], False), ([30, 10, 20, 0], True), (list("dacb"), True)]
)
def test_booster_from_a_saved_dataset_gets_category_codes(zones, reloaded, tmp_path):
    train, test = (
        frame.assign(zone=pd.Categorical.from_codes(frame.zone % 4, zones))[[*NUMBERS, "y"]]
        for frame in (TRAIN, TEST)
    )
    lightgbm.Dataset(train[NUMBERS], train.y, params=SETTINGS).save_binary(tmp_path / "rows.bin")
    data = lightgbm.Dataset(tmp_path / "rows.bin")
    booster = lightgbm.train(SETTINGS | {"objective": "binary"}, data, 8)
    if reloaded:
        booster = lightgbm.Booster(model_str=booster.model_to_string())
    private = {"zone": ldpaudit.Categorical(sorted(zones))}
    predictions = booster.predict(test[NUMBERS]) > 0.5
    assert_faithful(booster, predictions, test, train, tmp_path, private, forms=["frame"])

    # Randomised response at ε = 1 keeps a zone with weight e, and gives each other one weight 1.
    utility = 0
    for zone in zones:
        moved = test[NUMBERS].assign(zone=pd.Categorical([zone] * len(test), zones))
        chance = np.where(test.zone == zone, np.e, 1) / (np.e + 3)
        utility += np.mean(chance * ((booster.predict(moved) > 0.5) == predictions))
    assert infer(booster, test, private).inference[0].utility.average.value == pytest.approx(
        utility
    )

    test.to_csv(tmp_path / "test.csv", index=False)
    with pytest.raises(ldpaudit.InputError, match="'zone' only by their codes"):
        infer(booster, tmp_path / "test.csv")
    coded = infer(booster, test.assign(zone=test.zone.cat.codes))
    assert clean_accuracy(coded) == pytest.approx(np.mean(predictions == test.y))
