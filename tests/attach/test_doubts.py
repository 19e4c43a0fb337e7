"""A finding stops a pass only where it leaves a doubt, and its advice removes the doubt."""

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMClassifier
from sklearn.compose import make_column_transformer
from sklearn.feature_selection import SelectKBest
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier

from ldpaudit import Auditor, Categorical, Inference, Numeric

pytestmark = pytest.mark.quick

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {"x": RNG.random(600), "z": RNG.random(600), "c": RNG.choice(list("abc"), 600)}
).assign(y=lambda table: (table.x > 0.5) * 1, g=np.arange(600) % 2)
Z, C = {"z": Numeric(0, 1)}, {"c": Categorical(list("abc"))}


def audit(model, private, test=TABLE, **keywords):
    auditor = Auditor(model, test, label="y", private=private, groups=["g"], **keywords)
    return auditor.run(Inference(mechanisms="piecewise", epsilons=8, regions=False), jobs=1)


def severities(result):
    return {finding.code: finding.severity for finding in result.findings}


def one_hot(last, *before):
    encoder = OneHotEncoder(handle_unknown="ignore")
    columns = make_column_transformer(
        (make_pipeline(*before, encoder), ["c"]), ("passthrough", ["x"])
    )
    return make_pipeline(columns, last)


def stump():
    return DecisionTreeClassifier(max_depth=1)


def booster():
    return LGBMClassifier(n_estimators=2, num_leaves=2, learning_rate=1, verbose=-1, n_jobs=1)


@pytest.mark.parametrize(
    ("model", "private"),
    [
        (stump(), Z),
        (booster(), Z),
        (booster(), C),
        (one_hot(stump()), C),
        (make_pipeline(SelectKBest(k=1), LogisticRegression()), Z),
    ],
)
def test_a_column_that_the_model_provably_ignores_is_no_doubt(model, private):
    table = TABLE.astype({"c": "category"})
    result = audit(model.fit(table[["x", *private]], table.y), private, table)
    assert (result.verdict, severities(result)["private_column_dropped"]) == ("pass", "warning")
    assert "input_without_effect" not in severities(result)


def test_a_weight_of_zero_is_no_doubt_even_outside_the_range():
    model = make_pipeline(StandardScaler(), LogisticRegression()).fit(TABLE[["x", "z"]], TABLE.y)
    model[-1].coef_[0, 1] = 0
    assert audit(model, {"z": Numeric(0, 0.5)}).verdict == "pass"


def test_a_split_that_the_domain_never_reaches_is_a_doubt():
    train = TABLE.assign(z=100 * TABLE.z, y=TABLE.y & (TABLE.z < 0.5))
    model = DecisionTreeClassifier(max_depth=2).fit(train[["x", "z"]], train.y)
    result = audit(model, Z)
    assert (result.exit_code, severities(result)["input_without_effect"]) == (3, "serious")


def test_categories_that_the_encoder_does_not_know_are_a_doubt():
    train = TABLE.assign(c=TABLE.c.map({"a": "one", "b": "two", "c": "three"}))
    model = one_hot(LogisticRegression(), FunctionTransformer()).fit(train[["x", "c"]], train.y)
    result = audit(model, C)
    assert (result.exit_code, severities(result)["input_without_effect"]) == (3, "serious")


def test_expected_accuracy_lifts_the_doubt_about_a_function():
    def model(frame):
        return (frame.x > 0.5) * 1

    assert audit(model, Z).verdict == "inconclusive"
    assert audit(model, Z, expected_accuracy=1.0).verdict == "pass"


def test_mostly_unseen_categories_are_a_doubt_until_the_accuracy_is_confirmed():
    model = one_hot(LogisticRegression()).fit(TABLE[["x", "c"]], TABLE.y)
    test, private = TABLE.assign(c=TABLE.c.replace({"a": "d", "b": "e"})), {"x": Numeric(0, 1)}
    assert severities(audit(model, private, test))["unseen_category"] == "serious"
    accuracy = round(model.score(test[["x", "c"]], test.y), 3)
    assert audit(model, private, test, expected_accuracy=accuracy).verdict == "pass"


def test_a_blank_input_that_no_tree_splits_on_is_no_doubt():
    model = booster().fit(TABLE[["x", "z"]], TABLE.y)
    result = audit(model, {"x": Numeric(0, 1)}, TABLE.assign(z=np.nan))
    assert (result.verdict, severities(result)["blank_input"]) == ("pass", "warning")


def test_a_lightgbm_file_without_its_categories_is_a_doubt_until_confirmed(tmp_path):
    table, path = TABLE.assign(c=pd.factorize(TABLE.c)[0]), tmp_path / "model.txt"
    model = booster().fit(table[["x", "c"]], table.y, categorical_feature=["c"])
    path.write_text(model.booster_.model_to_string().partition("pandas_categorical")[0])
    private, accuracy = {"x": Numeric(0, 1)}, round(model.score(table[["x", "c"]], table.y), 3)
    result = audit(path, private, table)
    assert (result.exit_code, severities(result)["category_codes"]) == (3, "serious")
    assert audit(path, private, table, expected_accuracy=accuracy).verdict == "pass"


def test_a_test_set_of_one_class_is_a_doubt():
    model = stump().fit(TABLE[["x"]], TABLE.y)
    result = audit(model, {"x": Numeric(0, 1)}, TABLE.assign(y=1))
    assert severities(result)["class_not_in_test"] == "serious"
