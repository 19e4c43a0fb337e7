"""A plan knows its model, whether that comes as a file or as the object loaded from it."""

import os
import subprocess
import sys

import joblib
import lightgbm
import pytest
import xgboost
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.pipeline import make_pipeline

import ldpaudit
from ldpaudit.models import adapt
from tests.models.people import AGE, NO_TRAINING, NUMBERS, codes, people

TRAIN, TEST = people(200, 1), people(60, 2)
MAKERS = {
    "forest": lambda trees: make_pipeline(
        make_column_transformer((CountVectorizer(), "job"), ("passthrough", NUMBERS)),
        RandomForestClassifier(trees, max_depth=3, random_state=0),
    ).fit(TRAIN[[*NUMBERS, "job"]], TRAIN.y),
    "lightgbm": lambda trees: lightgbm.LGBMClassifier(n_estimators=trees, verbose=-1).fit(
        TRAIN[NUMBERS], TRAIN.y
    ),
    "xgboost": lambda trees: xgboost.XGBClassifier(n_estimators=trees).fit(TRAIN[NUMBERS], TRAIN.y),
}


@pytest.mark.parametrize("kind", MAKERS)
def test_only_another_model_is_a_finding(kind, tmp_path):
    joblib.dump(MAKERS[kind](2), path := tmp_path / "m", compress=3)

    def auditor(model):
        return ldpaudit.Auditor(model, TEST, label="y", private=AGE)

    def is_other(model, plan):
        inference = ldpaudit.Inference(plan=plan, regions=False)
        return "plan_for_another_model" in codes(auditor(model).run(inference, NO_TRAINING))

    from_file = ldpaudit.load_model(path, trust=True)
    plan = ldpaudit.load_plan(auditor(from_file).plan("rr", 1).save(tmp_path))
    assert not is_other(joblib.load(path), plan)
    assert not is_other(from_file, auditor(joblib.load(path)).plan("rr", 1))
    assert is_other(MAKERS[kind](3), plan)


def test_it_is_the_same_in_another_process_and_after_predicting(tmp_path):
    models = [make(2) for make in MAKERS.values()]
    models[0].columns_seen = set(TRAIN.columns)
    joblib.dump(models, tmp_path / "m")
    program = (
        "import sys, joblib; from ldpaudit.models import adapt\n"
        "for model in joblib.load(sys.argv[1]): print(adapt(model).fingerprint())"
    )
    command, seeded = [sys.executable, "-c", program, tmp_path / "m"], {"PYTHONHASHSEED": "7"}
    printed = subprocess.check_output(command, text=True, env=os.environ | seeded)
    loaded = joblib.load(tmp_path / "m")
    for model in loaded:
        model.predict(TEST[adapt(model).input_names(NUMBERS)])
    assert printed.split() == [adapt(model).fingerprint() for model in loaded]
