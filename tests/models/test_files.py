"""Each format gives the audit of the model that was saved, and a bad file is refused."""

import json
import os
import pickle
import sys

import joblib
import lightgbm
import numpy as np
import pytest
import skops.io
import xgboost
from sklearn.ensemble import RandomForestClassifier
from sklearn.preprocessing import FunctionTransformer

import ldpaudit
from ldpaudit.models import adapt, open_model
from ldpaudit.models.files import ModelCode, ModelFile
from tests.models.people import NUMBERS, both_stages, infer, inputs, people, with_categories

TRAIN, TEST = people(400, 1), people(120, 2)
TYPED = inputs(with_categories(TRAIN))
FOREST = RandomForestClassifier(3, max_depth=3, random_state=0).fit(TRAIN[NUMBERS], TRAIN.y)
LIGHT = lightgbm.LGBMClassifier(n_estimators=5, verbose=-1).fit(TYPED, TRAIN.y)
STOPPED = xgboost.XGBClassifier(
    n_estimators=40, learning_rate=0.9, early_stopping_rounds=3, enable_categorical=True
).fit(TYPED, TRAIN.y, eval_set=[(inputs(with_categories(TEST)), TEST.y)], verbose=False)
SAVERS = {
    "joblib": (FOREST, lambda path: joblib.dump(FOREST, path, compress=3)),
    "skops": (FOREST, lambda path: skops.io.dump(FOREST, path)),
    "light.skops": (LIGHT, lambda path: skops.io.dump(LIGHT, path)),
    "txt": (LIGHT, LIGHT.booster_.save_model),
    "json": (STOPPED, STOPPED.save_model),
    "ubj": (STOPPED, STOPPED.save_model),
}


def saved(kind, folder):
    SAVERS[kind][1](folder / f"saved.{kind}")
    return (folder / f"saved.{kind}").rename(folder / "model.bin")


def audit(model, test):
    inference = ldpaudit.Inference(mechanisms=["laplace"], epsilons=[2], regions=False)
    auditor = ldpaudit.Auditor(model, test, label="y", private={"age": ldpaudit.Numeric(18, 80)})
    return auditor.run(inference).inference[0]


@pytest.mark.parametrize("kind", SAVERS)
def test_file_gives_the_exact_audit_of_its_model(kind, tmp_path):
    model = SAVERS[kind][0]
    TEST.to_csv(tmp_path / "test.csv", index=False)
    found = audit(ModelFile(saved(kind, tmp_path), kind == "joblib"), tmp_path / "test.csv")
    expected = audit(model, with_categories(TEST))
    assert found.method == "trees"
    assert found.accuracy.clean == expected.accuracy.clean
    assert found.utility.average.value == pytest.approx(expected.utility.average.value)


@pytest.mark.parametrize("kind", SAVERS)
def test_file_cut_short_is_refused(kind, tmp_path):
    content = (path := saved(kind, tmp_path)).read_bytes()
    for size in [*range(0, len(content) - 40, len(content) // 23), len(content) - 30]:
        path.write_bytes(content[:size])
        with pytest.raises(ldpaudit.InputError, match=r"model\.bin"):
            open_model(ModelFile(path, True))


def test_lightgbm_file_with_windows_line_ends_is_retrained(tmp_path):
    path = saved("txt", tmp_path)
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    result = both_stages(ModelFile(path, False), TEST, TRAIN)
    expected = LIGHT.score(inputs(with_categories(TEST)), TEST.y)
    assert result.training[0].accuracy.clean == pytest.approx(expected)


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("name", ["m.skops", "m.onnx", "m.json", "m.txt", "m.safetensors"])
@pytest.mark.parametrize("packing", [0, 1, 5, "zlib", "gzip", "bz2", "xz", "lzma"])
def test_untrusted_pickle_never_runs(name, packing, tmp_path):
    payload = MakesFolder(tmp_path / "ran")
    if isinstance(packing, int):
        (tmp_path / name).write_bytes(pickle.dumps(payload, packing))
    else:
        joblib.dump(payload, tmp_path / name, compress=(packing, 1))
    with pytest.raises(ldpaudit.InputError, match="--trust-model"):
        open_model(ModelFile(tmp_path / name, False))
    assert not (tmp_path / "ran").exists()


def test_skops_names_the_types_that_it_refuses(tmp_path):
    skops.io.dump(FunctionTransformer(json.dumps), tmp_path / "m")
    with pytest.raises(ldpaudit.InputError, match=r"json\.dumps.*--trust-model"):
        open_model(ModelFile(tmp_path / "m", False))


def test_missing_library_names_its_extra(tmp_path, monkeypatch):
    path = saved("json", tmp_path)
    monkeypatch.setitem(sys.modules, "xgboost", None)
    with pytest.raises(ldpaudit.InputError, match=r"ldpaudit\[xgboost\]"):
        open_model(ModelFile(path, False))


def test_another_version_is_a_finding(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("sklearn.base.__version__", "1.0.2")
        path = saved("joblib", tmp_path)
    model, _ = open_model(ModelFile(path, True))
    assert [f.code for f in model.findings] == ["model_version"]
    assert "1.0.2" in model.findings[0].message


def test_old_xgboost_file_keeps_its_class_names(tmp_path):
    document = json.loads((path := saved("json", tmp_path)).read_text())
    meta = {"type": "XGBClassifier", "_le": {"classes_": ["no", "yes"]}}
    document["learner"]["attributes"]["scikit_learn"] = json.dumps(meta)
    path.write_text(json.dumps(document, indent=1))
    found = audit(ModelFile(path, False), TEST.assign(y=TEST.y.map({0: "no", 1: "yes"})))
    assert found.method == "trees"
    assert found.accuracy.clean == audit(STOPPED, TEST).accuracy.clean


def test_xgboost_booster_stays_a_booster(tmp_path):
    STOPPED.get_booster().save_model(tmp_path / "m.ubj")
    model, _ = open_model(ModelFile(tmp_path / "m.ubj", False))
    assert type(model.original) is xgboost.Booster
    assert [f.code for f in model.findings] == ["past_best_iteration"]


def test_xgboost_file_is_retrained_only_by_a_trusted_recipe(tmp_path):
    path = saved("ubj", tmp_path)
    with pytest.raises(ldpaudit.InputError, match=r"cannot be retrained.*`recipe`"):
        both_stages(ModelFile(path, False), TEST, TRAIN)
    (tmp_path / "my_recipes.py").write_text(
        "import xgboost\ndef build():\n    return xgboost.XGBClassifier(learning_rate=0.9, "
        f"n_estimators={STOPPED.best_iteration + 1}, enable_categorical=True)"
    )
    code = ModelCode(tmp_path, recipe="my_recipes:build")
    with pytest.raises(ldpaudit.InputError, match="--trust-model"):
        open_model(ModelFile(path, False, code))
    assert "my_recipes" not in sys.modules
    for model in (ModelFile(path, True, code), STOPPED):
        result = both_stages(model, TEST, TRAIN)
        assert result.training[0].accuracy.clean == pytest.approx(
            result.inference[0].accuracy.clean
        )


def test_xgboost_is_retrained_on_a_run_that_lacks_a_class():
    frame, labels = TRAIN[NUMBERS], np.digitize(TRAIN.age, [35, 60])
    model = adapt(xgboost.XGBClassifier(n_estimators=5).fit(frame, labels))
    kept = labels != 1
    retrained = model.retrained(frame[kept], labels[kept], 0)
    assert (retrained.predict(frame[kept], "rows") == labels[kept]).all()


def test_mlflow_signature_orders_the_inputs_and_code_needs_trust(tmp_path):
    model = xgboost.XGBClassifier(n_estimators=5).fit(TRAIN[NUMBERS].to_numpy(), TRAIN.y)
    model.save_model(tmp_path / "model.ubj")
    columns = json.dumps([{"name": name, "type": "double"} for name in NUMBERS])

    def write(extra):
        (tmp_path / "MLmodel").write_text(
            f"signature:\n  inputs: '{columns}'\n"
            f"flavors:\n  xgboost:\n    xgb_version: 2.0.3\n{extra}"
        )

    write("    data: model.ubj\n    code: null")
    result = infer(ModelFile(tmp_path, False), TEST.iloc[:, ::-1])
    assert result.inference[0].accuracy.clean == model.score(TEST[NUMBERS].to_numpy(), TEST.y)
    assert "2.0.3" in open_model(ModelFile(tmp_path, False))[0].findings[0].message
    for extra, message in [
        ("    data: model.ubj\n    code: code", "--trust-model"),
        ("    data: ../model.ubj", "outside its folder"),
        ("    da", "damaged"),
    ]:
        write(extra)
        with pytest.raises(ldpaudit.InputError, match=message):
            open_model(ModelFile(tmp_path, False))
