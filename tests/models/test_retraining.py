"""Models whose training needs more than `clone` and `fit`: samplers, groups and skorch."""

import warnings

import pytest
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.model_selection import GridSearchCV, GroupKFold, PredefinedSplit
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler, TargetEncoder
from sklearn.tree import DecisionTreeClassifier

import ldpaudit
from ldpaudit.models import adapt
from tests.models.people import (
    AGE,
    NUMBERS,
    SEX,
    assert_faithful,
    both_stages,
    clean_accuracy,
    in_form,
    inputs,
    people,
    with_categories,
)

TRAIN, TEST = with_categories(people()), with_categories(people(seed=1))
RARE = TRAIN[(TRAIN.y == 0) | (TRAIN.index % 6 == 0)]
TEXT = ["sex", "job", "grade"]


def encoder():
    return make_column_transformer((OneHotEncoder(), TEXT), (StandardScaler(), NUMBERS))


def baseline_accuracy(result):
    return result.training[0].accuracy.clean


@pytest.fixture
def imblearn():
    return pytest.importorskip("imblearn")


def test_smotenc_finds_its_categories_in_a_csv_file(imblearn, tmp_path):
    sampler = imblearn.over_sampling.SMOTENC("auto", random_state=0)
    model = imblearn.pipeline.make_pipeline(sampler, encoder(), LogisticRegression())
    model.fit(inputs(RARE), RARE.y)
    files = in_form(TEST, "csv", tmp_path / "test"), in_form(RARE, "csv", tmp_path / "train")
    from_files, from_frames = both_stages(model, *files, AGE | SEX), both_stages(model, TEST, RARE)
    assert baseline_accuracy(from_files) == pytest.approx(baseline_accuracy(from_frames), abs=0.01)
    assert baseline_accuracy(from_files) == pytest.approx(clean_accuracy(from_files), abs=0.03)


@pytest.mark.parametrize("last", [[], [StandardScaler()]], ids=["sampler last", "scaler last"])
def test_a_sampler_in_preprocess_acts_in_training_alone(imblearn, last):
    sampler = imblearn.under_sampling.NearMiss()  # It draws nothing.
    whole = imblearn.pipeline.make_pipeline(encoder(), sampler, *last, LogisticRegression())
    accuracy = whole.fit(inputs(RARE), RARE.y).score(inputs(TEST), TEST.y)
    unsampled = make_pipeline(encoder(), LogisticRegression()).fit(inputs(RARE), RARE.y)
    assert abs(accuracy - unsampled.score(inputs(TEST), TEST.y)) > 0.02

    result = both_stages(whole[-1], TEST, RARE, correction="auto", preprocess=whole[:-1])
    assert clean_accuracy(result) == baseline_accuracy(result) == pytest.approx(accuracy)
    assert result.inference[0].method == "linear"
    assert result.training[0].accuracy == both_stages(whole, TEST, RARE).training[0].accuracy


def test_a_sampler_in_preprocess_before_a_torch_module(imblearn):
    import torch

    sampler = imblearn.over_sampling.RandomOverSampler()
    front = imblearn.pipeline.make_pipeline(StandardScaler(), sampler).fit(RARE[NUMBERS], RARE.y)
    shares = []

    def fit(module, rows, labels, loss):
        assert len(rows) == len(labels)
        shares.append(labels.float().mean().item())
        loss(module(rows), labels).backward()
        torch.optim.SGD(module.parameters(), lr=0.1).step()

    auditor = ldpaudit.Auditor(torch.nn.Linear(3, 2), TEST, label="y", train=RARE, preprocess=front)
    result = auditor.run(training=ldpaudit.Training(epsilons=[2], runs=2, fit=fit), jobs=1)
    assert set(shares) == {0.5}
    assert result.training[0].correction != "forward"


def test_a_bare_sampler_is_refused_and_the_advice_runs(imblearn):
    sampler, model = imblearn.over_sampling.SMOTE(), GaussianNB().fit(RARE[NUMBERS], RARE.y)
    with pytest.raises(ldpaudit.InputError, match="`recipe`"):
        both_stages(model, TEST, RARE, preprocess=sampler)
    recipe = imblearn.pipeline.make_pipeline(sampler, GaussianNB())
    result = both_stages(model, TEST, RARE, recipe=recipe)
    assert baseline_accuracy(result) > clean_accuracy(result)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("folds", ["groups", "listed", "predefined"])
def test_a_search_whose_folds_belong_to_its_rows_keeps_its_choice(folds, nested, tmp_path):
    splitter = {
        "groups": GroupKFold(3),
        "listed": list(GroupKFold(3).split(TRAIN, groups=TRAIN.zone)),
        "predefined": PredefinedSplit(TRAIN.zone % 3),
    }[folds]
    search = GridSearchCV(GaussianNB(), {"var_smoothing": [1e-3, 10]}, cv=splitter)
    model = make_pipeline(StandardScaler(), search) if nested else search
    groups = {"gridsearchcv__groups" if nested else "groups": TRAIN.zone}
    model.fit(TRAIN[NUMBERS], TRAIN.y, **(groups if folds == "groups" else {}))
    assert_faithful(model, model.predict(TEST[NUMBERS]), TEST, TRAIN, tmp_path, forms=["frame"])
    assert baseline_accuracy(both_stages(model, TEST, TRAIN[:200])) > 0.6


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_other_uses_of_groups_are_refused_and_the_advice_runs():
    model = CalibratedClassifierCV(GaussianNB(), cv=2).fit(TRAIN[NUMBERS], TRAIN.y)
    with pytest.raises(ldpaudit.InputError, match=r"GroupKFold.*`cv` to a number"):
        both_stages(model.set_params(cv=GroupKFold(2)), TEST, TRAIN)
    with pytest.raises(ldpaudit.InputError, match=r"GroupKFold.*`cv` to a number"):
        both_stages(model, TEST, TRAIN, recipe=LogisticRegressionCV(cv=GroupKFold(2)))
    recipe = CalibratedClassifierCV(GaussianNB(), cv=2)
    result = both_stages(model, TEST, TRAIN, recipe=recipe)
    assert baseline_accuracy(result) == clean_accuracy(result)


def test_a_copy_sets_no_deprecated_setting_and_is_still_seeded():
    model = make_pipeline(TargetEncoder(), LogisticRegression()).fit(TRAIN[TEXT], TRAIN.y)
    with warnings.catch_warnings(action="error", category=FutureWarning):
        copies = [adapt(model).retrained(TRAIN[TEXT], TRAIN.y, seed) for seed in (1, 1, 2)]
    first, again, other = (copy.original[-1].coef_.tolist() for copy in copies)
    assert first == again != other


@pytest.mark.parametrize("chosen", [["zone"], "from_dtype"], ids=str)
def test_a_tree_keeps_its_categorical_features(chosen, tmp_path):
    if "categorical_features" not in DecisionTreeClassifier().get_params():
        pytest.skip("trees split on categories since scikit-learn 1.10")
    columns = [*NUMBERS, *TEXT] if chosen == "from_dtype" else NUMBERS
    model = DecisionTreeClassifier(max_depth=3, categorical_features=chosen)
    model.fit(TRAIN[columns], TRAIN.y)
    assert_faithful(model, model.predict(TEST[columns]), TEST, TRAIN, tmp_path)


@pytest.mark.parametrize("piped", [False, True])
def test_a_model_saved_before_a_setting_existed_is_audited_and_needs_a_recipe(piped):
    head = LogisticRegression()
    model = (make_pipeline(StandardScaler(), head) if piped else head).fit(TRAIN[NUMBERS], TRAIN.y)
    accuracy = model.score(TEST[NUMBERS], TEST.y)
    del head.tol
    with pytest.raises(ldpaudit.InputError, match="install that version"):
        both_stages(model, TEST, TRAIN)
    result = both_stages(model, TEST, TRAIN, recipe=GaussianNB())
    assert clean_accuracy(result) == pytest.approx(accuracy)
