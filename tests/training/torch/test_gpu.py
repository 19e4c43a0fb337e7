"""Retraining on a real GPU. These tests skip where there is none."""

import numpy as np
import pytest
import torch
from torch import nn

from ldpaudit import Auditor, Inference, Numeric, Training
from tests.training.torch.setups import audit, descend, network

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

PEOPLE = {"label": "y", "features": ["x"], "groups": ["side"]}


def images(rows, seed):
    """The label says whether the top half of an image is brighter than the bottom half."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(2, size=rows)
    pixels = rng.random((rows, 3, 8, 8), dtype=np.float32)
    pixels[:, :, :4] += np.where(labels, 0.3, -0.3).astype(np.float32)[:, None, None, None]
    return {"x": pixels, "y": labels, "side": rng.integers(2, size=rows)}


def convolutional(*first_layers):
    torch.manual_seed(0)
    body = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(144, 2)
    return nn.Sequential(*first_layers, *body)


def audit_images(module, **keys):
    auditor = Auditor(module, images(400, 1), train=images(700, 0), **PEOPLE)
    settings = {"runs": 2, "epsilons": 2, "epochs": 6, "batch_size": 64, "learning_rate": 0.01}
    return auditor.run(training=Training(**settings | keys))


def fallbacks(result):
    return [finding for finding in result.findings if finding.code == "training_shortcut_failed"]


class ReadsBack(nn.Module):
    def forward(self, inputs):
        return inputs if inputs.sum().item() < 1e30 else -inputs


class DrawsOnTheCpu(nn.Module):
    def forward(self, inputs):
        return inputs + 0.01 * float(np.random.random())  # noqa: NPY002


@pytest.mark.parametrize("optimiser", ["adam", "adamw", "sgd"])
def test_images_train_in_a_graph_as_well_as_on_the_cpu(optimiser):
    on_gpu = audit_images(convolutional(), optimiser=optimiser)
    on_cpu = audit_images(convolutional(), optimiser=optimiser, device="cpu")
    assert not fallbacks(on_gpu)
    gpu, cpu = on_gpu.training[0], on_cpu.training[0]
    assert (gpu.precision, cpu.precision) == ("bfloat16", "float32")
    assert gpu.accuracy.clean > 0.97
    assert gpu.accuracy.private.value == pytest.approx(cpu.accuracy.private.value, abs=0.04)


def test_a_table_keeps_its_precision():
    result = audit(network())
    assert not fallbacks(result)
    assert result.training[0].precision == "float32"
    assert result.training[0].accuracy.clean > 0.85


@pytest.mark.parametrize("layer", [ReadsBack, DrawsOnTheCpu])
def test_a_step_that_no_graph_can_replay_is_trained_without_one(layer):
    result = audit_images(convolutional(layer()))
    assert len(fallbacks(result)) == 1
    assert result.training[0].accuracy.clean > 0.97
    assert not fallbacks(audit_images(convolutional()))


def test_the_callers_module_and_generator_are_left_as_they_were():
    module = convolutional().cuda()
    weights = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    generator = torch.cuda.get_rng_state()
    audit_images(module)
    assert all(torch.equal(weights[name], now) for name, now in module.state_dict().items())
    assert torch.equal(generator, torch.cuda.get_rng_state())
    assert torch.cuda.current_stream() == torch.cuda.default_stream()


def test_a_users_training_function_gets_its_rows_on_the_gpu():
    def fit(module, inputs, labels, loss):
        assert inputs.is_cuda
        assert labels.is_cuda
        descend(module, inputs, labels, loss)

    assert audit(network(), fit=fit).training[0].accuracy.clean > 0.85


def test_a_module_on_the_gpu_has_the_inference_figures_of_its_cpu_twin():
    def utility(module):
        rng = np.random.default_rng(0)
        rows = {"x": rng.random((200, 2), dtype=np.float32), "y": rng.integers(2, size=200)}
        auditor = Auditor(module, rows, label="y", features=["x"], private={"x": Numeric(0, 1)})
        result = auditor.run(inference=Inference(epsilons=2, mechanisms="laplace"))
        return result.inference[0].utility

    on_cpu, on_gpu = utility(network().eval()), utility(network().eval().cuda())
    assert on_gpu.average.value == pytest.approx(on_cpu.average.value, abs=0.01)
