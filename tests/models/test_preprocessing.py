"""A model with `preprocess` is audited as the pipeline of the two is."""

import sys

import joblib
import lightgbm
import numpy as np
import pandas as pd
import pytest
import skops.io
import xgboost
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler, TargetEncoder
from sklearn.tree import DecisionTreeClassifier
from typer.testing import CliRunner

import ldpaudit
from ldpaudit import Auditor, InputError
from ldpaudit.cli import app
from tests.models.people import AGE, NO_INFERENCE, RR, both_stages, codes, infer, inputs, people

NUMBERS = ["age", "hours worked"]
TEST, TRAIN = (frame[[*NUMBERS, "job", "y"]] for frame in (people(200), people(300, 1)))


def encoder(**keywords):
    steps = (StandardScaler(), NUMBERS), (OneHotEncoder(), ["job"])
    return make_column_transformer(*steps, **keywords).fit(inputs(TRAIN))


PREPROCESS = encoder()
PREPARED = PREPROCESS.transform(TRAIN)
HEAD = LogisticRegression().fit(PREPARED, TRAIN.y)


def utility(model, **keywords):
    return Auditor(model, TEST, label="y", private=AGE, **keywords).utility("laplace", 2)


def accuracies(result):
    return [(c.accuracy.clean, c.accuracy.private.value) for c in result.candidates]


def as_module(head):
    import torch

    layer = torch.nn.Linear(head.coef_.shape[1], 1).double()
    layer.weight.data, layer.bias.data = torch.tensor(head.coef_), torch.tensor(head.intercept_)
    return layer


@pytest.mark.parametrize(
    ("head", "correction"),
    [(LogisticRegression(), "forward"), (DecisionTreeClassifier(max_depth=4), "none")],
)
def test_both_stages_are_those_of_the_pipeline(head, correction):
    whole = make_pipeline(clone(PREPROCESS), head).fit(inputs(TRAIN), TRAIN.y)
    expected = both_stages(whole, TEST, TRAIN, correction=correction)
    found = both_stages(whole[1], TEST, TRAIN, correction=correction, preprocess=whole[0])
    assert found.candidates == expected.candidates
    assert codes(found) == codes(expected)
    assert found.inference[0].method in ("trees", "linear")


def test_a_target_encoder_keeps_each_rows_label_out():
    steps = make_column_transformer(("passthrough", NUMBERS), (TargetEncoder(), ["job"]))
    whole = make_pipeline(steps, DecisionTreeClassifier()).fit(inputs(TRAIN), TRAIN.y)
    found = both_stages(whole[1], TEST, TRAIN, preprocess=whole[0])
    assert found.training == both_stages(whole, TEST, TRAIN).training


def test_sparse_output_stays_sparse():
    sparse = encoder(sparse_threshold=1)
    head = xgboost.XGBClassifier(n_estimators=5, n_jobs=1).fit(sparse.transform(TRAIN), TRAIN.y)
    rows = sparse.transform(TEST)
    assert (head.predict(rows) != head.predict(rows.toarray())).any()
    expected = accuracies(infer(make_pipeline(sparse, head), TEST))
    assert expected[0][0] == (head.predict(rows) == TEST.y).mean()
    for model in (head, head.get_booster()):
        assert accuracies(infer(model, TEST, preprocess=sparse)) == expected


@pytest.mark.parametrize("correction", ["none", "forward"])
def test_a_booster_is_read_and_retrained(correction):
    settings = {"objective": "binary", "verbose": -1, "num_threads": 1}
    booster = lightgbm.train(settings, lightgbm.Dataset(PREPARED, TRAIN.y), 5)
    result = both_stages(booster, TEST, TRAIN, correction=correction, preprocess=PREPROCESS)
    expected = ((booster.predict(PREPROCESS.transform(TEST)) > 0.5) == TEST.y).mean()
    assert [clean for clean, _ in accuracies(result)] == pytest.approx([expected] * 3)
    assert result.inference[0].method == "trees"


def test_exact_analysis_sees_through_to_an_onnx_graph():
    from onnxruntime import InferenceSession
    from skl2onnx import to_onnx

    graph = to_onnx(HEAD, PREPARED[:1].astype(np.float32)).SerializeToString()
    found = utility(InferenceSession(graph), preprocess=PREPROCESS)
    assert set(found.basis) <= {"exact", "bounded"}
    assert np.allclose(found.value, utility(make_pipeline(PREPROCESS, HEAD)).value, atol=1e-4)


def test_a_function_that_sorts_its_rows_is_put_back_in_order():
    def by_age(table):
        return table[NUMBERS].sort_values("age")

    head = LogisticRegression().fit(TRAIN[NUMBERS], TRAIN.y)
    found = both_stages(head, TEST, TRAIN, correction="forward", preprocess=by_age)
    expected = both_stages(head, TEST, TRAIN, correction="forward")
    assert np.allclose(accuracies(found), accuracies(expected))
    assert found.provenance.hashes["model"] is None


def test_a_torch_module_is_retrained_behind_a_transformer_fitted_afresh():
    means = []

    def fit(module, rows, labels, loss):
        means.append(float(rows[:, 0].mean()))
        module.load_state_dict(as_module(HEAD).state_dict())

    training = ldpaudit.Training(settings="features", epsilons=0.5, runs=2, fit=fit, serve="clean")
    young = TRAIN[TRAIN.age < 40]
    keywords = {"label": "y", "private": AGE, "train": young}
    result = Auditor(as_module(HEAD), TEST, preprocess=PREPROCESS, **keywords).run(RR, training)
    assert means == pytest.approx([0] * 4, abs=1e-6)
    assert accuracies(result)[0] == pytest.approx(
        accuracies(infer(make_pipeline(PREPROCESS, HEAD), TEST))[0]
    )
    refitted = clone(PREPROCESS).fit(inputs(young))
    assert result.training[0].accuracy.clean == HEAD.score(refitted.transform(TEST), TEST.y)

    keywords["train"] = young[young.job != "nurse"]
    with pytest.raises(InputError, match="gives 5 columns, and the torch module takes 6"):
        Auditor(as_module(HEAD), TEST, preprocess=PREPROCESS, **keywords).run(RR, training)
    frozen = Auditor(as_module(HEAD), TEST, preprocess=FrozenEstimator(PREPROCESS), **keywords)
    kept = frozen.run(NO_INFERENCE, training).training[0]
    assert kept.accuracy.clean == result.inference[0].accuracy.clean


def test_a_function_may_give_a_module_images():
    import torch

    images = np.random.default_rng(0).integers(256, size=(40, 2, 2))
    module = torch.nn.Sequential(torch.nn.Conv2d(1, 2, 2), torch.nn.Flatten())
    labels = module(torch.tensor(images[:, None] / 255 - 0.5).float()).argmax(1).numpy()
    private = {"x": ldpaudit.Numeric(0, 255, levels=2)}
    result = infer(module, (images, labels), private, preprocess=lambda x: x[:, None] / 255 - 0.5)
    assert result.inference[0].accuracy.clean == 1


def test_a_recipe_gets_the_transformers_output():
    expected = both_stages(HEAD, TEST, TRAIN, preprocess=PREPROCESS).training
    recipe = LogisticRegression()
    found = both_stages(HEAD.predict, TEST, TRAIN, preprocess=PREPROCESS, recipe=recipe)
    assert found.training == expected
    assert "own_recipe" in codes(found)


def test_the_hash_and_the_checkpoints_cover_it(tmp_path):
    def run(preprocess):
        auditor = Auditor(HEAD, TEST, label="y", private=AGE, preprocess=preprocess)
        return auditor.run(RR, jobs=1, checkpoints=tmp_path)

    other = clone(PREPROCESS).fit(inputs(TRAIN).assign(age=TRAIN.age + 0.01))
    first, kept = run(PREPROCESS), set(tmp_path.glob("*.npz"))
    second = run(other)
    assert first.provenance.hashes["model"] != second.provenance.hashes["model"]
    assert kept
    assert kept < set(tmp_path.glob("*.npz"))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"preprocess": StandardScaler()}, "`preprocess` StandardScaler is not fitted"),
        ({"preprocess": StandardScaler}, "Give a fitted transformer"),
        ({"preprocess": lambda table: table.agee}, "`preprocess` failed .*agee"),
        ({"preprocess": lambda table: table[1:]}, "drop no row"),
        ({"preprocess": "steps:prepare"}, "import the function"),
        ({"preprocess": ldpaudit.Randomiser(AGE, epsilon=1).fit(TRAIN)}, "noise twice"),
        ({"preprocess": PREPROCESS, "recipe": lambda rows: None}, "without arguments"),
    ],
)
def test_what_cannot_be_used_is_named(keywords, message):
    with pytest.raises(InputError, match=message):
        utility(HEAD, **keywords)


CONFIG = """\
[model]
path = "model.skops"
preprocess = "{}"
[data]
test = "test.csv"
label = "y"
[private.age]
range = [18, 80]
levels = 5
[inference]
mechanisms = "rr"
epsilons = 1
regions = false
"""
STEPS = """\
import pathlib, joblib

def build():
    return joblib.load(pathlib.Path(__file__).with_name("steps.joblib"))

FITTED = build()

def prepare(table):
    return FITTED.transform(table)
"""


@pytest.mark.parametrize(
    "name", ["steps.skops", "steps.joblib", "my_steps:build", "my_steps:prepare"]
)
def test_a_config_names_a_file_or_a_function_and_grants_no_trust(name, tmp_path, request):
    request.addfinalizer(lambda: sys.modules.pop("my_steps", None))
    skops.io.dump(HEAD, tmp_path / "model.skops")
    skops.io.dump(PREPROCESS, tmp_path / "steps.skops")
    joblib.dump(PREPROCESS, tmp_path / "steps.joblib")
    (tmp_path / "my_steps.py").write_text(STEPS)
    (tmp_path / "audit.toml").write_text(CONFIG.format(name))
    TEST.to_csv(tmp_path / "test.csv", index=False)
    command = ["run", str(tmp_path / "audit.toml"), "--out", str(tmp_path), "--format", "json"]
    done = CliRunner().invoke(app, command)
    if name != "steps.skops":
        assert done.exit_code == 2
        assert "--trust-model" in done.output
        assert "my_steps" not in sys.modules
        CliRunner().invoke(app, [*command, "--trust-model"], catch_exceptions=False)
    result = ldpaudit.load(tmp_path / "result.json")
    expected = infer(make_pipeline(PREPROCESS, HEAD), TEST)
    assert np.allclose(accuracies(result), accuracies(expected))
    assert result.provenance.hashes["model"] not in (
        None,
        ldpaudit.load_model(tmp_path / "model.skops").hash,
    )


def test_in_python_a_transformers_file_is_never_trusted(tmp_path):
    skops.io.dump(PREPROCESS, tmp_path / "steps.skops")
    found = utility(HEAD, preprocess=tmp_path / "steps.skops")
    pd.testing.assert_frame_equal(found, utility(make_pipeline(PREPROCESS, HEAD)))
    joblib.dump(PREPROCESS, tmp_path / "steps.joblib")
    with pytest.raises(InputError, match="load it yourself"):
        utility(HEAD, preprocess=tmp_path / "steps.joblib")
