"""An MLflow folder that has only the `python_function` flavour."""

import pickle
import shutil

import numpy as np
import pytest

import ldpaudit
from tests.models.people import NO_TRAINING, NUMBERS, clean_accuracy, codes, people

TEST = people(100, 2)
ACCURACY = np.mean((TEST.age > 50) == TEST.y)
WHOLE = {"age": ldpaudit.Numeric(18, 80, integer=True)}
LAPLACE = ldpaudit.Inference(mechanisms=["laplace"], epsilons=[2], regions=False)
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        import mlflow.pyfunc

        class OverFifty(mlflow.pyfunc.PythonModel):
            def predict(self, context, model_input, params=None):
                return (model_input["age"] > 50).astype(int)

        rows = TEST[[*NUMBERS, "job"]].astype({"age": "int32", "zone": float})
        mlflow.pyfunc.save_model(
            path := tmp_path_factory.mktemp("pyfunc") / "model",
            python_model=OverFifty(),
            signature=mlflow.models.infer_signature(rows),
            pip_requirements=[],
        )
        yield path


def audit(model, private=WHOLE):
    return ldpaudit.Auditor(model, TEST, label="y", private=private).run(LAPLACE, NO_TRAINING)


def test_it_is_audited_with_trust_in_the_types_of_its_signature(folder):
    with pytest.raises(ldpaudit.InputError, match="trust=True"):
        ldpaudit.load_model(folder)
    model = ldpaudit.load_model(folder, trust=True)
    result = audit(model)
    assert clean_accuracy(result) == ACCURACY
    assert result.setup.features == [*NUMBERS, "job"]
    assert "model_version" not in codes(result)
    in_worker = pickle.loads(pickle.dumps(model))
    assert in_worker.predict(TEST).tolist() == (TEST.age > 50).tolist()


def test_a_whole_number_column_needs_integer(folder):
    import mlflow.pyfunc

    for model in (ldpaudit.load_model(folder, trust=True), mlflow.pyfunc.load_model(folder)):
        with pytest.raises(ldpaudit.InputError, match=r"'age'.*`integer`") as refusal:
            audit(model, {"age": ldpaudit.Numeric(18, 80, integer=False)})
        assert "clerk" not in str(refusal.value)


def test_a_refusal_by_mlflow_shows_its_cause_and_no_rows(folder):
    with pytest.raises(ldpaudit.InputError, match=r"Error: .* column zone") as refusal:
        ldpaudit.load_model(folder, trust=True).predict(TEST.assign(zone=TEST.grade))
    assert not any(cell in str(refusal.value) for cell in ("clerk", "nurse", str(TEST.index[0])))


def test_its_requirements_tell_the_versions_and_its_files_make_its_hash(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    (copy / "requirements.txt").write_text("scikit-learn==1.0.2\n")
    model = ldpaudit.load_model(copy, trust=True)
    assert [(f.code, f.severity) for f in model.adapter.findings] == [("model_version", "serious")]
    assert model.hash != ldpaudit.load_model(folder, trust=True).hash
