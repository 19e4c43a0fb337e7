"""Every kind of tree model against brute force."""

import lightgbm
import numpy as np
import pytest
import xgboost
from sklearn import ensemble, tree

from tests.inference.brute_force import Case
from tests.inference.lattice import half_steps, private, tables

LIGHT = {"n_estimators": 8, "num_leaves": 6, "learning_rate": 0.4, "verbose": -1, "n_jobs": 1}
XG = {"n_estimators": 8, "max_depth": 3, "enable_categorical": True, "n_jobs": 1}
SCIKIT = {
    "tree": lambda: tree.DecisionTreeClassifier(max_depth=6),
    "forest": lambda: ensemble.RandomForestClassifier(6),
    "weighted forest": lambda: ensemble.RandomForestClassifier(
        6, max_depth=4, class_weight="balanced"
    ),
    "extra trees": lambda: ensemble.ExtraTreesClassifier(4, max_depth=4),
    "bagging": lambda: ensemble.BaggingClassifier(
        n_estimators=6, max_features=0.8, bootstrap_features=True
    ),
    "boosting": lambda: ensemble.GradientBoostingClassifier(n_estimators=8, learning_rate=0.4),
}
WITH_CATEGORIES = {
    "histogram": lambda: ensemble.HistGradientBoostingClassifier(max_iter=6, learning_rate=0.4),
    "lightgbm": lambda: lightgbm.LGBMClassifier(**LIGHT),
    "lightgbm rf": lambda: lightgbm.LGBMClassifier(
        boosting_type="rf", subsample=0.6, subsample_freq=1, **LIGHT
    ),
    "lightgbm dart": lambda: lightgbm.LGBMClassifier(boosting_type="dart", skip_drop=0, **LIGHT),
    "xgboost": lambda: xgboost.XGBClassifier(**XG),
    "xgboost dart": lambda: xgboost.XGBClassifier(booster="dart", rate_drop=0.4, **XG),
    "xgboost forest": lambda: xgboost.XGBRFClassifier(**XG),
    "xgboost reg:logistic": lambda: xgboost.XGBClassifier(objective="reg:logistic", **XG),
    "xgboost hinge": lambda: xgboost.XGBClassifier(objective="binary:hinge", **XG),
    "xgboost log-odds": lambda: xgboost.XGBClassifier(objective="binary:logitraw", **XG),
}
KINDS = SCIKIT | WITH_CATEGORIES
SHAPES = [
    (2, ["age", "colour", "debt"]),
    (3, ["colour", "age"]),
    (2, ["visits", "debt", "age"]),
    (3, ["debt", "flag", "visits"]),
]


def check(case, edges=half_steps):
    case.assert_exact("trees", case.by_cells(edges))
    case.assert_regions(edges, steps=2)


@pytest.mark.parametrize("shape", range(len(SHAPES)))
@pytest.mark.parametrize("kind", KINDS)
def test_trees_agree_with_brute_force(kind, shape):
    (classes, names), seed = SHAPES[shape], 10 * list(KINDS).index(kind) + shape
    colour = "category" if kind in WITH_CATEGORIES else None
    train, y, test = tables(seed, classes, gaps=kind != "boosting", colour=colour)
    model = KINDS[kind]().set_params(random_state=seed).fit(train, y)
    names = [name if name in train else "flag" for name in names]

    def drawn_cuts(row, name):
        column = list(train).index(name)
        return np.concatenate([t.tree_.threshold[t.tree_.feature == column] for t in model])

    check(Case(model, test, private(*names)), drawn_cuts if kind == "extra trees" else half_steps)


def classes_of(scores):
    return scores.argmax(axis=1) if scores.ndim == 2 else (scores > 0.5).astype(int)


@pytest.mark.parametrize(
    ("classes", "settings"),
    [
        (2, {"objective": "binary", "sigmoid": 0.7}),
        (2, {"objective": "cross_entropy"}),
        (2, {"objective": "multiclass", "num_class": 2}),
        (3, {"objective": "multiclassova", "num_class": 3}),
    ],
)
def test_lightgbm_boosters(classes, settings):
    train, y, test = tables(1, classes, gaps=True, colour="category")
    settings = settings | {"verbose": -1, "learning_rate": 0.4, "min_data_per_group": 5}
    booster = lightgbm.train(settings, lightgbm.Dataset(train, y), 6)
    domains = private("age", "debt", "colour")
    check(Case(booster, test, domains, lambda rows: classes_of(booster.predict(rows))))


@pytest.mark.parametrize(
    ("classes", "settings"),
    [
        (2, {"objective": "binary:logistic", "max_cat_to_onehot": 1}),
        (2, {"objective": "reg:logistic"}),
        (2, {"objective": "binary:hinge"}),
        (2, {"objective": "binary:logitraw"}),
        (2, {"objective": "multi:softprob", "num_class": 2}),
        (3, {"objective": "multi:softmax", "num_class": 3, "gamma": 1}),
    ],
)
def test_xgboost_boosters(classes, settings):
    train, y, test = tables(2, classes, gaps=True, colour="category")
    booster = xgboost.train(settings, xgboost.DMatrix(train, y, enable_categorical=True), 6)

    def predict(rows):
        scores = booster.predict(xgboost.DMatrix(rows, enable_categorical=True))
        if settings["objective"] == "binary:logitraw":
            scores = 1 / (1 + np.exp(-scores))
        return scores if settings["objective"] == "multi:softmax" else classes_of(scores)

    check(Case(booster, test, private("age", "debt", "colour"), predict))


def test_text_labels_and_single_precision_columns():
    train, y, test = tables(3)
    names, single = np.array(["no", "yes"]), {"age": "float32", "other": "float32"}
    model = ensemble.RandomForestClassifier(5, random_state=0).fit(train.astype(single), names[y])
    check(Case(model, test.astype(single).assign(y=names[test.y]), private("age", "debt")))
