import json

import joblib
import numpy as np
import pytest
from catboost import CatBoost, CatBoostClassifier, Pool
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import ldpaudit
from ldpaudit.models import open_model
from ldpaudit.models.catboost import exported
from ldpaudit.models.files import ModelFile
from tests.models.people import NUMBERS, both_stages, clean_accuracy, infer, inputs, people

TRAIN, TEST = people(300, 1), people(60, 2)
CATEGORIES = ["zone", "sex", "job", "grade"]


def catboost(**settings):
    return CatBoostClassifier(8, verbose=0, thread_count=1, allow_writing_files=False, **settings)


def saved(model, folder):
    joblib.dump(model, folder / "model")
    return ModelFile(folder / "model", True)


@pytest.mark.parametrize("wrap", [lambda model: model, make_pipeline])
@pytest.mark.parametrize("classes", [2, 3])
def test_a_pickled_model_gets_its_columns_by_name(wrap, classes, tmp_path):
    train, test = (t.assign(y=t.y + (classes - 2) * (t.age > 65)) for t in (TRAIN, TEST))
    model = catboost(cat_features=["zone", "sex", "job", "grade"]).fit(inputs(train), train.y)
    test.assign(spare=1).iloc[:, ::-1].to_csv(tmp_path / "test.csv", index=False)
    result = infer(saved(wrap(model), tmp_path), tmp_path / "test.csv")
    assert clean_accuracy(result) == np.mean(model.predict(inputs(test)).ravel() == test.y)


def test_a_model_fitted_on_an_array_counts_its_inputs(tmp_path):
    model = catboost(cat_features=[2]).fit(TRAIN[NUMBERS].astype(object).to_numpy(), TRAIN.y)
    file = saved(model, tmp_path)
    expected = model.score(TEST[NUMBERS].astype(object).to_numpy(), TEST.y)
    assert clean_accuracy(infer(file, TEST, features=NUMBERS)) == expected
    with pytest.raises(ldpaudit.InputError, match="takes 3 inputs"):
        infer(file, TEST)


@pytest.mark.parametrize("seed_key", ["random_seed", "random_state"])
def test_a_gpu_model_is_retrained_on_the_cpu_and_leaves_no_files(seed_key, tmp_path, monkeypatch):
    model = catboost(**{seed_key: 1}).fit(TRAIN[NUMBERS], TRAIN.y)
    model._init_params |= {"task_type": "GPU", "devices": "0", "allow_writing_files": True}
    monkeypatch.chdir(tmp_path)
    assert both_stages(model, TEST, TRAIN).training[0].accuracy.clean > 0.6
    assert not list(tmp_path.iterdir())


def retrained_scores(model, seed=0):
    adapter = open_model(model)[0]
    copy = adapter.retrained(inputs(TRAIN), TRAIN.y.to_numpy(), seed).original
    return copy.predict_proba(inputs(TEST))


def reordering():
    steps = ("passthrough", CATEGORIES), (StandardScaler(), ["age"])
    return make_column_transformer(*steps, verbose_feature_names_out=False).set_output(
        transform="pandas"
    )


@pytest.mark.parametrize("given", ["setting", "argument"])
@pytest.mark.parametrize("piped", [False, True])
def test_retraining_repeats_the_categories_quietly(given, piped, tmp_path, monkeypatch, capfd):
    kinds = {"cat_features": CATEGORIES}
    model = catboost(class_weights={0: 1, 1: 3}, **kinds if given == "setting" else {})
    whole = make_pipeline(reordering(), model) if piped else model
    prefix = "catboostclassifier__" * piped
    whole.fit(
        inputs(TRAIN), TRAIN.y, **{prefix + k: kinds[k] for k in kinds if given == "argument"}
    )
    del model._init_params["verbose"], model._init_params["allow_writing_files"]
    monkeypatch.chdir(tmp_path)
    np.testing.assert_array_equal(retrained_scores(whole), whole.predict_proba(inputs(TEST)))
    assert not list(tmp_path.iterdir())
    assert capfd.readouterr() == ("", "")


def test_a_calibrated_model_is_retrained():
    model = CalibratedClassifierCV(catboost(), cv=2)
    model.fit(inputs(TRAIN), TRAIN.y, cat_features=CATEGORIES)
    np.testing.assert_allclose(retrained_scores(model), model.predict_proba(inputs(TEST)))


def test_a_model_that_stopped_early_gets_its_rounds_and_its_rate():
    model = CatBoostClassifier(
        n_estimators=300, depth=2, verbose=0, thread_count=1, allow_writing_files=False
    )
    validation = inputs(TEST), TEST.y ^ (TEST.age < 40)
    model.fit(inputs(TRAIN), TRAIN.y, CATEGORIES, eval_set=validation, early_stopping_rounds=3)
    copy = open_model(model)[0].retrained(inputs(TRAIN), TRAIN.y.to_numpy(), 0).original
    assert copy.tree_count_ == model.tree_count_ < 300
    assert copy.learning_rate_ == model.learning_rate_


def test_a_cbm_file_is_audited_and_retrained_without_trust(tmp_path, monkeypatch):
    train, test = (t.assign(y=t.y.map({0: "no", 1: "yes"})) for t in (TRAIN, TEST))
    model = catboost(class_weights={"no": 1, "yes": 2}, monotone_constraints={"age": 1})
    model.fit(inputs(train), train.y, cat_features=CATEGORIES)
    record = json.loads(model.get_metadata()["params"])
    record["flat_params"] |= {"input_borders": "absent", "train_dir": "logs", "node_type": "Master"}
    model.get_metadata()["params"] = json.dumps(record)
    model.save_model(tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    adapter = open_model(ModelFile(tmp_path / "model", False))[0]
    copy = adapter.retrained(inputs(train), train.y.to_numpy(), 0).original
    np.testing.assert_array_equal(*(m.predict_proba(inputs(test)) for m in (copy, model)))
    result = both_stages(adapter.original, test, train)
    assert clean_accuracy(result) == model.score(inputs(test), test.y)
    assert result.inference[0].method == "trees"
    assert not adapter.findings
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_a_damaged_cbm_file_is_refused(tmp_path):
    model = catboost().fit(TRAIN[NUMBERS], TRAIN.y)
    model.save_model(tmp_path / "model")
    content = (tmp_path / "model").read_bytes()
    trees = exported(model)["oblivious_trees"]
    splits = np.int32([split["split_index"] for split in trees[0]["splits"]]).tobytes()
    assert splits in content
    for damaged in (content[:-100], content.replace(splits, b"\x70" * len(splits))):
        (tmp_path / "model").write_bytes(damaged)
        with pytest.raises(ldpaudit.InputError, match="cut short or damaged"):
            open_model(ModelFile(tmp_path / "model", False))


def test_a_model_from_train_predicts_classes_and_other_kinds_are_refused():
    quiet = {"iterations": 4, "verbose": 0, "allow_writing_files": False, "thread_count": 1}
    pool = Pool(TRAIN[NUMBERS], TRAIN.y)
    model = CatBoost(quiet | {"loss_function": "Logloss"}).fit(pool)
    expected = np.mean((model.predict(TEST[NUMBERS]) > 0) == TEST.y)
    assert clean_accuracy(infer(model, TEST)) == expected
    assert type(model) is CatBoost
    labels = np.c_[TRAIN.y, TRAIN.age > 50]
    for other, message in [
        (CatBoost(quiet).fit(pool), "RMSE"),
        (catboost(loss_function="MultiLogloss").fit(TRAIN[NUMBERS], labels), "single label"),
        (catboost(), "not fitted"),
    ]:
        with pytest.raises(ldpaudit.InputError, match=message):
            open_model(other)


@pytest.mark.parametrize("seen", [[0, 1, 2], [0, 1, 3], [1, 3, 3]])
def test_classes_that_training_never_saw_are_never_predicted(seen):
    train, test = (t.assign(y=np.take(seen, t.y + (t.age > 65))) for t in (TRAIN, TEST))
    test.iloc[:4, -1] = range(4)
    model = catboost(classes_count=4, loss_function="MultiClass").fit(train[NUMBERS], train.y)
    laplace = ldpaudit.Inference(mechanisms=["laplace"], epsilons=[2], regions=False)
    private = {"age": ldpaudit.Numeric(18, 80, integer=False)}
    found = ldpaudit.Auditor(model, test, label="y", private=private).run(laplace).inference[0]
    assert found.method == "trees"
    assert found.accuracy.clean == np.mean(model.predict(test[NUMBERS]).ravel() == test.y)
    rows = test[NUMBERS].iloc[np.tile(np.arange(len(test)), 500)]
    noisy = np.clip(rows.age + np.random.default_rng(0).laplace(0, 31, len(rows)), 18, 80)
    kept = np.mean(model.predict(rows.assign(age=noisy)) == model.predict(rows))
    assert found.utility.average.value == pytest.approx(kept, abs=0.01)
    retrained = both_stages(model, test, train).training[0]
    assert retrained.accuracy.clean == pytest.approx(found.accuracy.clean, abs=0.1)


@pytest.mark.parametrize("categories", [[], CATEGORIES])
def test_the_json_format_is_named_and_its_advice_works(categories, tmp_path):
    columns = ["age", *categories]
    model = catboost(cat_features=categories).fit(TRAIN[columns], TRAIN.y)
    model.save_model(path := str(tmp_path / "m.json"), format="json")
    with pytest.raises(ldpaudit.InputError, match=r"CatBoost's JSON format.*\.cbm"):
        ldpaudit.load_model(path)
    CatBoostClassifier().load_model(path, format="json").save_model(tmp_path / "m.cbm")
    converted = ldpaudit.load_model(tmp_path / "m.cbm")
    assert converted.predict(TEST[columns]).tolist() == model.predict(TEST[columns]).tolist()
