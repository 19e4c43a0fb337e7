"""A model that another version of its library saved is read rightly, or has a serious finding."""

import io
import json
import pickle
import warnings
import zipfile

import joblib
import lightgbm
import numpy as np
import pytest
import sklearn.base
import skops.io
import xgboost
from sklearn.calibration import CalibratedClassifierCV
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import ldpaudit
from ldpaudit.models import open_model
from tests.models.people import NUMBERS, clean_accuracy, infer, people

TRAIN, TEST = people(300, 1), people(100, 2)
X = TRAIN[NUMBERS]
CALIBRATED = CalibratedClassifierCV(LogisticRegression(), method="isotonic", cv=2).fit(X, TRAIN.y)
SAVERS = {
    "pickle": lambda model, path: path.write_bytes(pickle.dumps(model)),
    "joblib": lambda model, path: joblib.dump(model, path, compress=3),
    "skops": skops.io.dump,
}


def version(library, minor=0, patch=0):
    numbers = [int(number) for number in library.__version__.split(".")[:3]]
    return [numbers[0], numbers[1] + minor, numbers[2] + patch]


def dotted(numbers):
    return ".".join(map(str, numbers))


def severities(findings):
    return {(f.fields["library"], f.severity) for f in findings if f.code == "model_version"}


def of_file(path):
    return severities(ldpaudit.load_model(path, trust=True).adapter.findings)


def saved_by(numbers, model, path, monkeypatch, kind="pickle"):
    with monkeypatch.context() as patch:
        patch.setattr("sklearn.base.__version__", dotted(numbers))
        SAVERS[kind](model, path)
    return path


@pytest.mark.parametrize("kind", SAVERS)
@pytest.mark.parametrize(
    ("minor", "patch", "severity"), [(-1, 0, "serious"), (1, 0, "serious"), (0, 1, "warning")]
)
def test_a_pickle_from_another_minor_version_is_serious(
    kind, minor, patch, severity, tmp_path, monkeypatch
):
    path = saved_by(version(sklearn, minor, patch), CALIBRATED, tmp_path / "m", monkeypatch, kind)
    assert of_file(path) == {("scikit-learn", severity)}


@pytest.mark.parametrize("in_parts", [False, True])
def test_only_the_right_expected_accuracy_confirms_it(in_parts, tmp_path, monkeypatch):
    path = saved_by(version(sklearn, -1), CALIBRATED, tmp_path / "m", monkeypatch)
    model, accuracy = ldpaudit.load_model(path, trust=True), CALIBRATED.score(TEST[NUMBERS], TEST.y)
    test = tmp_path / "parts" if in_parts else TEST
    if in_parts:
        test.mkdir()
        TEST[:50].to_parquet(test / "a.parquet", index=False)
        TEST[50:].to_parquet(test / "b.parquet", index=False)
    confirmed = infer(model, test, expected_accuracy=accuracy)
    assert severities(confirmed.findings) == {("scikit-learn", "warning")}
    assert severities(infer(model, test).findings) == {("scikit-learn", "serious")}
    with pytest.raises(ldpaudit.InputError, match="expected_accuracy"):
        infer(model, test, expected_accuracy=accuracy - 0.1)


def test_an_object_that_the_user_unpickled_is_recognised(tmp_path, monkeypatch):
    scaler = StandardScaler().fit(X)
    path = saved_by(version(sklearn, -1), scaler, tmp_path / "m", monkeypatch)
    monkeypatch.setattr(sklearn.base, "__warningregistry__", {}, raising=False)
    with warnings.catch_warnings(record=True):
        warnings.simplefilter("default")
        scaler = joblib.load(path)
    assert of_file(saved_by(version(sklearn, -1), CALIBRATED, tmp_path / "other", monkeypatch))
    last = LogisticRegression().fit(scaler.transform(X), TRAIN.y)
    for model, _ in (open_model(make_pipeline(scaler, last)), open_model(last, preprocess=scaler)):
        assert severities(model.findings) == {("scikit-learn", "serious")}
    assert not open_model(CALIBRATED)[0].findings


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", SAVERS)
def test_a_booster_within_a_pickle_tells_its_version(kind, tmp_path, monkeypatch):
    model = make_pipeline(StandardScaler(), xgboost.XGBClassifier(n_estimators=2)).fit(X, TRAIN.y)
    SAVERS[kind](model, tmp_path / "m")
    assert not of_file(tmp_path / "m")
    monkeypatch.setattr(xgboost, "__version__", dotted(version(xgboost, 1)))
    assert of_file(tmp_path / "m") == {("xgboost", "serious")}


def test_a_catboost_file_is_serious_if_newer_and_its_pickle_if_other(tmp_path, monkeypatch):
    catboost = pytest.importorskip("catboost")
    model = catboost.CatBoostClassifier(2, verbose=0, allow_writing_files=False).fit(X, TRAIN.y)
    model.save_model(tmp_path / "m.cbm")
    joblib.dump(model, tmp_path / "m.joblib")
    older, newer = dotted(version(catboost, -1)), dotted(version(catboost, 1))
    monkeypatch.setattr(catboost, "__version__", newer)
    assert of_file(tmp_path / "m.joblib") == {("catboost", "serious")}
    monkeypatch.setattr(catboost, "__version__", older)
    assert of_file(tmp_path / "m.cbm") == {("catboost", "serious")}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("minor", "severity"), [(-1, "warning"), (2, "serious")])
def test_dart_keeps_its_weights_wherever_the_file_has_them(minor, severity, tmp_path):
    model = xgboost.XGBClassifier(n_estimators=12, booster="dart", rate_drop=0.5, random_state=0)
    model.fit(X, TRAIN.y).save_model(path := tmp_path / "m.json")
    document = json.loads(path.read_text()) | {"version": version(xgboost, minor)}
    dart = document["learner"]["gradient_booster"]
    if minor > 0 and "gbtree" in dart:  # The layout of XGBoost 3.4.
        dart["gbtree"]["model"]["weight_drop"] = dart["weight_drop"]
        document["learner"]["gradient_booster"] = dart["gbtree"]
    path.write_text(json.dumps(document))
    loaded = ldpaudit.load_model(path)
    np.testing.assert_allclose(loaded.adapter.raw_output(X), model.predict_proba(X), atol=1e-6)
    result = infer(loaded, TEST)
    assert clean_accuracy(result) == model.score(TEST[NUMBERS], TEST.y)
    assert severities(result.findings) == {("xgboost", severity)}


def test_a_newer_file_that_cannot_be_loaded_names_the_version_to_install(tmp_path):
    xgboost.XGBClassifier(n_estimators=2).fit(X, TRAIN.y).save_model(path := tmp_path / "m.json")
    document = json.loads(path.read_text()) | {"version": [99, 1, 0]}
    del document["learner"]["objective"]
    path.write_text(json.dumps(document))
    with pytest.raises(ldpaudit.InputError, match=r"Install version 99\.1\.0"):
        ldpaudit.load_model(path)


def test_newer_formats_of_lightgbm_and_skops_are_refused(tmp_path):
    model = lightgbm.LGBMClassifier(n_estimators=2, verbose=-1).fit(X, TRAIN.y)
    for content in (model.booster_.model_to_string().encode(), pickle.dumps(model)):
        (tmp_path / "m").write_bytes(content.replace(b"version=v4", b"version=v5"))
        with pytest.raises(ldpaudit.InputError, match="LightGBM format after v4"):
            of_file(tmp_path / "m")
    saved = zipfile.ZipFile(io.BytesIO(skops.io.dumps(CALIBRATED)))
    schema = json.loads(saved.read("schema.json")) | {"protocol": 99, "_skops_version": "9.0"}
    with zipfile.ZipFile(tmp_path / "m", "w") as archive:
        archive.writestr("schema.json", json.dumps(schema))
    with pytest.raises(ldpaudit.InputError, match=r"skops>=9\.0"):
        of_file(tmp_path / "m")
