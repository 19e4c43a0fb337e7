"""Networks from torch and ONNX, against their own predictions."""

import numpy as np
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from skl2onnx import to_onnx
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from torch import nn

from ldpaudit import Auditor, Inference
from ldpaudit.models import ModelFile
from ldpaudit.models.structure import Unreadable
from ldpaudit.models.torch.adapter import TorchModel
from tests.inference.brute_force import CANDIDATES, Case
from tests.inference.lattice import private, tables
from tests.inference.networks import assert_safe_regions

TRAIN, Y, TEST = tables(0, 3, rows=5)
CELLS = torch.tensor(TRAIN.to_numpy(), dtype=torch.float32)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", CELLS.mean(0))
        self.first, self.second, self.last = nn.Linear(5, 8), nn.Linear(8, 8), nn.Linear(10, 1)

    def forward(self, x):
        x = (x - self.mean) / (0.2 * self.mean.abs() + 1)
        hidden = torch.relu(self.first(x))
        hidden = hidden - 2 * nn.functional.dropout(self.second(hidden).relu(), 0.5, self.training)
        return self.last(torch.cat([1 - hidden, x[:, 1:3]], dim=1)).squeeze(-1)


class Then(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.layer, self.function = nn.Linear(5, 5), function

    def forward(self, x):
        return self.function(self.layer(x))


def trained(make):
    torch.manual_seed(0)
    module = make()
    optimiser = torch.optim.Adam(module.parameters(), 0.03)
    for _ in range(20):
        optimiser.zero_grad()
        scores = module(CELLS)
        if scores.ndim == 1:
            nn.functional.binary_cross_entropy_with_logits(
                scores, torch.tensor(Y > 0) * 1.0
            ).backward()
        else:
            nn.functional.cross_entropy(scores, torch.tensor(Y)).backward()
        optimiser.step()
    return module


def sequential():
    first = nn.BatchNorm1d(5, momentum=1.0), nn.Linear(5, 12), nn.LeakyReLU(0.2), nn.Dropout()
    second = nn.Linear(12, 8, bias=False), nn.PReLU(8), nn.Linear(8, 8), nn.ReLU(inplace=True)
    return nn.Sequential(nn.Flatten(), *first, *second, nn.Linear(8, 3), nn.LogSoftmax(dim=1))


def assert_exact(model, table, domains, predict, **options):
    """Single precision moves a cut by a few last bits."""
    case = Case(lambda frame: predict(frame), table, domains, predict)
    truth = case.by_scanning()[0]
    assert ((truth > 0.01) & (truth < 0.99)).any()
    case.auditor = Auditor(model, table, label="y", private=case.private, **options)
    for found in case.audit(epsilons=[1.0, 6.0]).inference:
        assert (found.method, found.utility.worst.basis) == ("network", "exact"), found.method_note
        expected = truth[:, CANDIDATES.index((found.mechanism, found.epsilon))]
        assert found.utility.average.value == pytest.approx(expected.mean(), abs=1e-5)
    assert_safe_regions(case)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    ("make", "form"),
    [(sequential, "module"), (Residual, "module"), (sequential, "script"), (Residual, "exported")],
)
def test_torch(make, form, tmp_path):
    model = module = trained(make)
    if form == "script":
        torch.jit.script(module).save(model := tmp_path / "model.pt")
    elif form == "exported":
        torch.export.save(
            torch.export.export(module, (CELLS[:7],)), model := tmp_path / "model.pt2"
        )
    adapter, table = TorchModel(module), TEST.assign(y=TEST.y % 2)
    model = module if form == "module" else ModelFile(model, True)
    assert_exact(model, table, private("age", "flag"), adapter._predict, features=list(TRAIN))
    assert module.training


def _changed_through_a_view(x):
    x[:, :2].relu_()
    return x


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (torch.tanh, "tanh is not understood"),
        (torch.sigmoid, "sigmoid is not understood"),
        (lambda x: x * x, "mul of two varying"),
        (lambda x: x if x[:, 0].sum() > 0 else -x, "sum is not understood"),
        (lambda x: x.softmax(1) * torch.arange(5), "softmax is not understood"),
        (lambda x: x.softmax(0), "softmax is not understood"),
        (lambda x: x[torch.arange(len(x)).flip(0)], "line of features"),
        (_changed_through_a_view, "outside torch"),
        (lambda x: x.half(), "float16"),
    ],
)
def test_what_torch_does_otherwise_is_named(function, reason):
    with pytest.raises(Unreadable, match=reason):
        TorchModel(Then(function)).structure(TRAIN[:8])


def saved(graph, tmp_path):
    (tmp_path / "model.onnx").write_bytes(graph.SerializeToString())
    file = ModelFile(tmp_path / "model.onnx", False)
    return file, file.open()[0]._predict


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(("classes", "zipmap"), [(2, True), (3, False)])
def test_a_converted_pipeline(classes, zipmap, tmp_path):
    train, y, test = tables(1, classes, colour=object, rows=5)
    test.loc[2, "age"] = np.nan
    columns, names = ["age", "colour", "debt", "other"], np.array([7, 3, 5])
    train = train[columns].astype(dict.fromkeys(["age", "debt", "other"], "float32"))
    numbers = make_pipeline(SimpleImputer(), StandardScaler())
    steps = make_column_transformer((numbers, [0, 2, 3]), (OneHotEncoder(), [1]))
    network = MLPClassifier((10, 10), learning_rate_init=0.03, max_iter=15, random_state=0)
    model = make_pipeline(steps, network).fit(train, names[y])
    file, predict = saved(to_onnx(model, train[:1], options={"zipmap": zipmap}), tmp_path)
    assert_exact(file, test[columns].assign(y=names[test.y]), private("age", "colour"), predict)


def graph_of(activation, scores=1):
    rng = np.random.default_rng(3)
    constants = {
        "mean": TRAIN.mean().to_numpy(),
        "variance": TRAIN.var().to_numpy(),
        "scale": rng.uniform(1, 2, 5),
        **{
            name: rng.normal(size=shape)
            for name, shape in {"shift": 5, "w": (5, 5), "b": 5}.items()
        },
        "v": rng.normal(size=(5, scores)),
    }
    nodes = [
        helper.make_node("BatchNormalization", ["x", "scale", "shift", "mean", "variance"], ["n"]),
        helper.make_node("Gemm", ["n", "w", "b"], ["z"], transB=1, alpha=0.5, beta=2.0),
        helper.make_node(activation, ["z"], ["a"]),
        helper.make_node("Dropout", ["a"], ["d"]),
        helper.make_node("Sub", ["d", "n"], ["r"]),
        helper.make_node("MatMul", ["r", "v"], ["s"]),
        helper.make_node("Sigmoid", ["s"], ["p"]),
    ]
    graph = helper.make_graph(
        nodes,
        "network",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, [None, 5])],
        [helper.make_tensor_value_info("p", TensorProto.FLOAT, [None, scores])],
        [numpy_helper.from_array(value.astype("float32"), n) for n, value in constants.items()],
    )
    return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)])


def test_an_onnx_graph_with_batch_norm_and_a_skip(tmp_path):
    file, predict = saved(graph_of("LeakyRelu"), tmp_path)
    table = TEST.assign(y=TEST.y % 2)
    assert_exact(file, table, private("age"), predict, features=list(TRAIN))
    file, _ = saved(graph_of("Tanh"), tmp_path)
    auditor = Auditor(file, table, label="y", private=private("age"), features=list(TRAIN))
    found = auditor.run(Inference(mechanisms="laplace", epsilons=30, regions=False)).inference[0]
    assert found.method == "sampling"
    assert "not understood" in found.method_note


def test_a_sigmoid_over_several_scores_may_tie_them(tmp_path):
    file, _ = saved(graph_of("Relu", scores=3), tmp_path)
    with pytest.raises(Unreadable, match="may tie them"):
        file.open()[0].structure(TRAIN[:8])
