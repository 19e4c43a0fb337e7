"""Models whose insides differ between versions of scikit-learn are exact on each of them."""

import numpy as np
import pytest
from lightgbm import LGBMClassifier
from sklearn import ensemble, tree
from sklearn.calibration import CalibratedClassifierCV
from sklearn.linear_model import LogisticRegression, SGDClassifier
from sklearn.svm import LinearSVC
from xgboost import XGBClassifier

from tests.inference.brute_force import Case
from tests.inference.lattice import half_steps, private, tables

LINEAR = {
    "logistic": LogisticRegression,
    "margins alone": LinearSVC,
    "modified Huber": lambda: SGDClassifier(loss="modified_huber", alpha=1, random_state=0),
}
TREES = {
    "forest": lambda: ensemble.RandomForestClassifier(3, max_depth=3, random_state=0),
    "lightgbm": lambda: LGBMClassifier(n_estimators=5, learning_rate=0.5, verbose=-1, n_jobs=1),
    "xgboost": lambda: XGBClassifier(n_estimators=4, max_depth=3, n_jobs=1),
}


@pytest.mark.parametrize("kind", LINEAR)
def test_calibrated_linear_models(kind):
    train, y, test = tables(1)
    train, test = (table.assign(age=table.age / 20) for table in (train, test))
    model = CalibratedClassifierCV(LINEAR[kind](), cv=2).fit(train, y)
    case = Case(model, test, private("debt"))
    case.assert_exact("linear", case.by_scanning())


@pytest.mark.parametrize(
    ("kind", "method", "classes"),
    [("forest", "sigmoid", 3), ("lightgbm", "isotonic", 2), ("xgboost", "sigmoid", 2)],
)
def test_calibrated_trees(kind, method, classes):
    train, y, test = tables(2, classes)
    model = CalibratedClassifierCV(TREES[kind](), method=method, cv=2).fit(train, y)
    case = Case(model, test, private("age", "debt"))
    case.assert_exact("trees", case.by_cells(half_steps))


needs_categories = pytest.mark.skipif(
    "categorical_features" not in tree.DecisionTreeClassifier().get_params(),
    reason="trees split on categories since scikit-learn 1.10",
)


@needs_categories
@pytest.mark.parametrize(
    ("kind", "settings", "classes"),
    [
        (tree.DecisionTreeClassifier, {"categorical_features": ["colour", "visits"]}, 2),
        (ensemble.RandomForestClassifier, {"categorical_features": "from_dtype"}, 2),
        (ensemble.ExtraTreesClassifier, {"categorical_features": np.array([2, 5])}, 3),
    ],
)
def test_trees_that_split_on_categories(kind, settings, classes):
    train, y, test = tables(3, classes, gaps=True, colour="category")
    size = {"n_estimators": 4} if "n_estimators" in kind().get_params() else {}
    model = kind(max_depth=5, random_state=0, **settings, **size).fit(train, y)
    trees = [member.tree_ for member in getattr(model, "estimators_", [model])]
    assert any((member.feature == 2).any() for member in trees)
    cuts = np.concatenate([member.threshold[member.feature == 1] for member in trees])
    case = Case(model, test, private("age", "colour"))
    case.assert_exact("trees", case.by_cells(lambda *_: np.r_[cuts, half_steps(0, "age")]))


@needs_categories
def test_bagged_trees_that_each_encode_their_categories():
    train, y, test = tables(4)
    member = tree.DecisionTreeClassifier(max_depth=5, categorical_features=[4])
    model = ensemble.BaggingClassifier(member, 4, random_state=0)
    train, test = (table.assign(visits=table.visits * 3 + 1) for table in (train, test))
    case = Case(model.fit(train, y), test, private("age", "flag"))
    case.assert_exact("trees", case.by_cells(half_steps))
