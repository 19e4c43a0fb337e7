import numpy as np
import pandas as pd
import pytest
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, VotingClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import (
    FixedThresholdClassifier,
    GridSearchCV,
    KFold,
    TunedThresholdClassifierCV,
)
from sklearn.multiclass import OneVsRestClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier

import ldpaudit
from tests.models.people import (
    AGE,
    NUMBERS,
    SEX,
    assert_faithful,
    both_stages,
    clean_accuracy,
    codes,
    in_form,
    infer,
    inputs,
    people,
    with_categories,
)

TRAIN, TEST = with_categories(people()), with_categories(people(seed=1))
TEXT = ["sex", "job", "grade"]


def encoded(text=TEXT, numbers=NUMBERS, encoder=None):
    columns = make_column_transformer(
        (encoder or OneHotEncoder(handle_unknown="ignore"), text), (StandardScaler(), numbers)
    )
    return make_pipeline(columns, LogisticRegression())


def by_dtype():
    return encoded(
        make_column_selector(dtype_include="category"), make_column_selector(dtype_include="int64")
    )


def boosted():
    return HistGradientBoostingClassifier(max_iter=4, learning_rate=0.5)


MODELS = {
    "pipeline": encoded,
    "by position": lambda: encoded([3, 4, 5], slice(0, 3)),
    "by dtype": by_dtype,
    "imputed marker": lambda: encoded(
        encoder=make_pipeline(
            SimpleImputer(missing_values="?", strategy="most_frequent"), OneHotEncoder()
        )
    ),
    "search": lambda: GridSearchCV(by_dtype(), {"logisticregression__C": [0.001, 1]}, cv=2),
    "calibrated": lambda: CalibratedClassifierCV(encoded(), cv=2),
    "fixed threshold": lambda: FixedThresholdClassifier(encoded(), threshold=0.8),
    "tuned threshold": lambda: TunedThresholdClassifierCV(encoded(), cv=2, thresholds=5),
    "voting": lambda: VotingClassifier([("a", by_dtype()), ("b", boosted())], voting="soft"),
    "one against the rest": lambda: OneVsRestClassifier(encoded()),
    "boosted categories": boosted,
    "categories passed through": lambda: make_pipeline(
        make_column_transformer((StandardScaler(), NUMBERS), remainder="passthrough").set_output(
            transform="pandas"
        ),
        boosted(),
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_audit_and_baseline_reproduce_the_model(name, tmp_path):
    model = MODELS[name]().fit(inputs(TRAIN), TRAIN.y)
    shuffled = TEST[TEST.columns[::-1]]
    assert_faithful(model, model.predict(inputs(TEST)), shuffled, TRAIN, tmp_path, AGE | SEX)


@pytest.mark.parametrize(
    "classes",
    [("no", "yes"), (False, True), (-1, 1), (0.0, 1.0), ("01", "1", "x"), ("1", "2", "None")],
    ids=str,
)
def test_kinds_of_label(classes, tmp_path):
    def labelled(frame):
        position = frame.y * (1 + (frame.age > 55) * (len(classes) - 2))
        return frame[NUMBERS].assign(y=[classes[i] for i in position])

    train, test = labelled(TRAIN), labelled(TEST)
    model = GaussianNB().fit(inputs(train), train.y)
    forms = ("frame", "csv", "parquet")
    assert_faithful(model, model.predict(inputs(test)), test, train, tmp_path, forms=forms)


def test_array_model_takes_nullable_columns_in_the_order_of_features():
    cells = TRAIN[NUMBERS].to_numpy()
    model = make_pipeline(SimpleImputer(), GaussianNB()).fit(cells, TRAIN.y)
    test = TEST[[*NUMBERS, "y"]].assign(zone=TEST.zone.mask(TEST.age < 30))
    expected = model.score(inputs(test).to_numpy(), test.y)
    nullable = test.convert_dtypes()

    assumed = infer(model, nullable)
    named = infer(model, nullable[nullable.columns[::-1]], features=NUMBERS)
    assert clean_accuracy(assumed) == clean_accuracy(named) == pytest.approx(expected)
    assert codes(assumed) - codes(named) == {"assumed_feature_order"}
    with pytest.raises(ldpaudit.InputError, match=r"takes 3 inputs and would get 6.*`features`"):
        infer(model, TEST)


@pytest.mark.parametrize("text", ["str", "string", "object", "category"])
def test_missing_values_in_any_dtype(text, tmp_path):
    def with_gaps(frame):
        frame = frame.assign(age=frame.age.mask(frame.zone == 10).astype("Int64"))
        return frame.assign(sex=frame.sex.astype(text).mask(frame.zone == 11))

    train, test = with_gaps(people()), with_gaps(people(seed=1))
    marker = pd.NA if text == "string" else np.nan
    fill = SimpleImputer(missing_values=marker, strategy="constant", fill_value="unsaid")
    columns = make_column_transformer(
        (make_pipeline(fill, OrdinalEncoder()), ["sex"]), (SimpleImputer(), NUMBERS)
    )
    model = make_pipeline(columns, GaussianNB()).fit(inputs(train), train.y)
    assert_faithful(model, model.predict(inputs(test)), test, train, tmp_path, AGE | SEX)


def test_read_only_frame():
    cells = TEST[[*NUMBERS, "y"]].to_numpy()
    cells.flags.writeable = False
    test = pd.DataFrame(cells, columns=[*NUMBERS, "y"], copy=False)
    model = make_pipeline(StandardScaler(copy=False), GaussianNB()).fit(TRAIN[NUMBERS], TRAIN.y)
    expected = model.score(TEST[NUMBERS], TEST.y)
    assert clean_accuracy(infer(model, test)) == pytest.approx(expected)


@pytest.mark.parametrize("form", ["frame", "csv"])
def test_text_in_another_case_gets_the_models_spelling_and_a_finding(form, tmp_path):
    model = encoded().fit(inputs(TRAIN), TRAIN.y)
    test = TEST.assign(grade=TEST.grade.str.upper())
    assert model.score(inputs(test), test.y) < model.score(inputs(TEST), TEST.y)
    result = infer(model, in_form(test, form, tmp_path / "test"))
    assert clean_accuracy(result) == pytest.approx(model.score(inputs(TEST), TEST.y))
    assert "input_guess" in codes(result)


def test_private_column_that_the_pipeline_drops_is_a_warning():
    model = encoded(text=["job"]).fit(inputs(TRAIN), TRAIN.y)
    findings = infer(model, TEST, AGE | SEX).findings
    [found] = [f for f in findings if f.code == "private_column_dropped"]
    assert (found.severity, found.fields["column"]) == ("warning", "sex")


def test_unseeded_splitter_is_seeded_and_the_global_state_is_left_alone():
    model = CalibratedClassifierCV(
        DecisionTreeClassifier(), cv=KFold(2, shuffle=True), ensemble=True
    ).fit(TRAIN[NUMBERS], TRAIN.y)
    results = []
    for seed in (1, 2):
        np.random.seed(seed)  # noqa: NPY002
        results.append(both_stages(model, TEST, TRAIN).training)
        assert np.random.rand() == np.random.RandomState(seed).rand()  # noqa: NPY002
    assert results[0] == results[1]


@pytest.mark.parametrize("wrap", [lambda m: m, CalibratedClassifierCV, make_pipeline])
def test_frozen_model_is_audited_but_never_retrained(wrap):
    frozen = FrozenEstimator(GaussianNB().fit(TRAIN[NUMBERS], TRAIN.y))
    model = wrap(frozen).fit(TRAIN[NUMBERS], TRAIN.y)
    assert clean_accuracy(infer(model, TEST)) == pytest.approx(model.score(TEST[NUMBERS], TEST.y))
    with pytest.raises(ldpaudit.InputError, match=r"cannot be retrained.*FrozenEstimator"):
        both_stages(model, TEST, TRAIN)


class UsersWrapper(ClassifierMixin, BaseEstimator):
    def fit(self, frame, labels):
        self.inner = GaussianNB().fit(frame[NUMBERS], labels)
        return self

    def predict(self, frame):
        return self.inner.predict(frame[NUMBERS])


def test_a_users_class_need_not_mark_itself_fitted(tmp_path):
    model = UsersWrapper().fit(TRAIN, TRAIN.y)
    assert_faithful(model, model.predict(TEST), TEST, TRAIN, tmp_path, forms=["frame"])


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (GaussianNB(), "not fitted"),
        (encoded(), "not fitted"),
        (GaussianNB, "fitted instance"),
        ({"model": None}, "dict, which cannot predict"),
        (LinearRegression().fit(TRAIN[NUMBERS], TRAIN.y), "regressor"),
        (DecisionTreeClassifier().fit(TRAIN[NUMBERS], TRAIN[["y", "zone"]]), "several targets"),
        (GaussianNB().fit(TRAIN[["age", "y"]], TRAIN.y), "label 'y' is one of the model's inputs"),
    ],
)
def test_what_is_not_a_fitted_classifier_is_refused(model, message):
    with pytest.raises(ldpaudit.InputError, match=message):
        infer(model, TEST)
