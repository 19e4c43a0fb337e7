from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from ldpaudit.models import adapt
from ldpaudit.training.torch import loop
from ldpaudit.training.torch.loop import PLAIN, Inputs, Speed, as_inputs, speeds
from tests.training.torch.setups import audit, descend, network, points

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


@pytest.fixture
def gpu_speeds(monkeypatch):
    """The shortcuts of a recent GPU that a CPU can take too."""
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(
        loop, "speeds", lambda _, inputs: [s for s in speeds(GPU, inputs) if not s.graph]
    )


@pytest.mark.parametrize(
    ("cells", "mixed"),
    [
        (torch.rand(4, 5), False),
        (torch.rand(4, 12, 5), False),
        (torch.full((4, 3, 8, 8), 1013.25), False),
        (torch.full((4, 3, 8, 8), 255, dtype=torch.uint8), True),
        (torch.ones(4, 1, 8, 8, dtype=torch.bool), True),
        (torch.rand(4, 3, 8, 8) - 0.5, True),
    ],
)
@pytest.mark.usefixtures("gpu_speeds")
def test_only_pixels_get_bfloat16(cells, mixed):
    fastest, *_, plainest = speeds(GPU, Inputs(cells, CPU, torch.float32))
    assert (fastest.mixed_precision, plainest.mixed_precision) == (mixed, False)


@pytest.mark.usefixtures("gpu_speeds")
def test_a_year_keeps_its_digits(monkeypatch):
    def years(rows=129, seed=0):
        data = points(rows, seed)
        data["x"][:, 0] = 2016 + np.clip(data["x"][:, 0], -3, 3)
        return data

    monkeypatch.setattr("tests.training.torch.setups.points", years)
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2, momentum=1), nn.Linear(2, 2))
    nn.init.eye_(module[0].weight)
    nn.init.zeros_(module[0].bias)
    seen = set()
    module[0].register_forward_hook(
        lambda layer, _, output: seen.update(output[:, 0].tolist() if layer.training else [])
    )
    keys = {"batch_size": 129, "epochs": 60, "weights": "own", "freeze": "0"}
    (full,) = audit(module, **keys).training
    assert full.precision == "float32"
    assert full.accuracy.clean > 0.9
    assert seen == set(years()["x"][:, 0].tolist())

    seen.clear()
    monkeypatch.setattr(loop, "_bears_bfloat16", lambda _: True)
    assert audit(module, **keys).training[0].precision == "bfloat16"
    assert seen == {2016}


def test_the_result_records_the_precision(tmp_path):
    for _ in ("computed", "from checkpoints"):
        assert audit(network().double(), checkpoints=tmp_path).training[0].precision == "float64"
    assert audit(network(), fit=descend).training[0].precision is None


def test_a_fallback_after_the_baseline_records_both_precisions(monkeypatch):
    def train(*given, real=loop.train):
        *_, loss, _, speed = given
        if speed.mixed_precision and loss._noise:
            raise RuntimeError("no such kernel")
        real(*given)

    monkeypatch.setattr(loop, "speeds", lambda *_: [Speed(mixed_precision=True), PLAIN])
    monkeypatch.setattr(loop, "train", train)
    assert audit(network()).training[0].precision == "bfloat16, float32"


def test_the_caller_s_autocast_and_tf32_do_not_reach_the_module(request):
    backends, seen, module = torch.backends, set(), network()
    switches = backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul
    for kernels in switches:
        request.addfinalizer(partial(setattr, kernels, "fp32_precision", kernels.fp32_precision))
        kernels.fp32_precision = "tf32"
    module.register_forward_hook(
        lambda *call: seen.update([call[-1].dtype, *(s.fp32_precision for s in switches)])
    )
    with torch.autocast("cpu", torch.bfloat16):
        audit(module, fit=descend)
    assert seen == {torch.float32, "ieee"}
    assert {kernels.fp32_precision for kernels in switches} == {"tf32"}


@pytest.mark.parametrize("dtype", ["int64", "float64", "Int64"])
def test_a_double_module_gets_every_digit(dtype):
    start = 1_700_000_000
    frame = pd.DataFrame({"seconds": start + np.array([-2, -1, 1, 2])}, dtype=dtype)
    module = nn.Linear(1, 1).double()
    nn.init.ones_(module.weight)
    nn.init.constant_(module.bias, -start)
    assert adapt(module).predict(frame, "rows").tolist() == [0, 0, 1, 1]
    batch = as_inputs(frame, (1,), CPU, torch.float64).take(torch.arange(4))
    assert batch.ravel().tolist() == frame.seconds.tolist()
