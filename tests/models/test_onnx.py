import pickle

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from skl2onnx import to_onnx
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import ldpaudit
from ldpaudit.models import open_model
from ldpaudit.models.files import ModelFile
from tests.models.people import NUMBERS, clean_accuracy, infer, people

TRAIN, TEST = (f.assign(y=f.y.map({0: "no", 1: "yes"})) for f in (people(300, 1), people(101, 2)))
CELLS = TRAIN[NUMBERS].to_numpy(np.float32)


def saved(graph, folder, **options):
    onnx.save(graph, folder / "model", **options)
    return ModelFile(folder / "model", False)


@pytest.mark.parametrize("zipmap", [True, False])
@pytest.mark.parametrize("label", [True, False])
def test_labels_maps_and_tensors_agree(zipmap, label, tmp_path):
    model = LogisticRegression().fit(CELLS, TRAIN.y)
    graph = to_onnx(model, CELLS[:1], options={"zipmap": zipmap})
    if not label:
        del graph.graph.output[0]
    result = infer(saved(graph, tmp_path), TEST, features=NUMBERS)
    assert clean_accuracy(result) == pytest.approx(model.score(TEST[NUMBERS].to_numpy(), TEST.y))


def test_one_input_per_column(tmp_path):
    frame = TRAIN[["job", "hours worked", "sex", "age"]]
    frame = frame.astype({"job": object, "sex": object, "hours worked": "float32"})
    steps = (OneHotEncoder(), [0, 2]), (StandardScaler(), [1]), (StandardScaler(), [3])
    model = make_pipeline(make_column_transformer(*steps), LogisticRegression()).fit(frame, TRAIN.y)
    file = saved(to_onnx(model, frame[:1]), tmp_path)
    assert clean_accuracy(infer(file, TEST, {"sex": None})) == pytest.approx(
        model.score(TEST, TEST.y)
    )
    adapter = pickle.loads(pickle.dumps(open_model(file)[0]))
    assert adapter.vocabularies(frame)["sex"].values == ["F", "M"]
    with pytest.raises(ldpaudit.InputError, match="cannot hold"):
        adapter.predict(frame.assign(age=20.5), "rows")


def network(last="Sigmoid", domain=""):
    graph = helper.make_graph(
        [
            helper.make_node("MatMul", ["x", "w"], ["z"]),
            helper.make_node(last, ["z"], ["p"], domain=domain),
        ],
        "network",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, [4, 3])],
        [helper.make_tensor_value_info("p", TensorProto.FLOAT, [4, 1])],
        [numpy_helper.from_array(np.array([[1], [-1], [0]], np.float32), "w")],
    )
    return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)])


@pytest.mark.parametrize("last", ["Sigmoid", "Identity"])
def test_single_score_with_a_fixed_batch_and_external_weights(last, tmp_path):
    file = saved(network(last), tmp_path, save_as_external_data=True, size_threshold=0)
    test = TEST.assign(y=1 * (TEST.age > TEST["hours worked"]))
    assert clean_accuracy(infer(file, test, features=NUMBERS)) == 1


def test_refusals(tmp_path):
    outside = network()
    onnx.external_data_helper.set_external_data(outside.graph.initializer[0], "../weights")
    regressor = to_onnx(LinearRegression().fit(CELLS, TRAIN.age), CELLS[:1])
    for content, message in [
        (network("Own", "example").SerializeToString(), "custom operators"),
        (outside.SerializeToString(), "outside its folder"),
        (regressor.SerializeToString(), "regressor"),
        (network().SerializeToString()[:60], "cut short"),
    ]:
        (tmp_path / "model").write_bytes(content)
        with pytest.raises(ldpaudit.InputError, match=message):
            open_model(ModelFile(tmp_path / "model", False))
