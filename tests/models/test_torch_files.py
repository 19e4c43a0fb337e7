import pickle
from zipfile import ZipFile

import pytest
import safetensors.torch
import torch

import ldpaudit
from ldpaudit.models import open_model
from ldpaudit.models.files import ModelCode, ModelFile
from ldpaudit.models.torch import programs as torch_programs
from tests.models.people import NUMBERS, people

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")

FRAME = people(50)[NUMBERS] - [49, 30, 12]
ROWS = torch.tensor(FRAME.to_numpy(), dtype=torch.float32)
DYNAMIC = ({0: torch.export.Dim("rows", max=16)},)


def build():
    layers = torch.nn.Linear(3, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout()
    return torch.nn.Sequential(*layers, torch.nn.Linear(8, 3))


def export(module, path, shapes=None):
    with path.open("wb") as file:
        torch.export.save(torch.export.export(module, (ROWS[:4],), dynamic_shapes=shapes), file)


SAVERS = {
    "whole": torch.save,
    "old": lambda m, path: torch.save(m, path, _use_new_zipfile_serialization=False),
    "script": lambda m, path: torch.jit.script(m).save(path),
    "trace": lambda m, path: torch.jit.trace(m.eval(), ROWS).save(path),
    "fixed, training": export,
    "dynamic": lambda m, path: export(m.eval(), path, DYNAMIC),
    "weights": lambda m, path: torch.save(m.state_dict(), path),
    "safe weights": lambda m, path: safetensors.torch.save_file(m.state_dict(), path),
}


@pytest.mark.parametrize("kind", SAVERS)
def test_file_predicts_as_its_module(kind, tmp_path):
    torch.manual_seed(0)
    SAVERS[kind](module := build(), path := tmp_path / "model")
    factory = "tests.models.test_torch_files:build" if "weights" in kind else None
    code = ModelCode(tmp_path, factory)
    with pytest.raises(ldpaudit.InputError, match="--trust-model"):
        open_model(ModelFile(path, False, code))
    model, _ = open_model(ModelFile(path, True, code))
    expected = module.eval()(ROWS).argmax(1).tolist()
    assert len(set(expected)) > 1
    assert pickle.loads(pickle.dumps(model)).predict(FRAME, "rows").tolist() == expected
    found = [(finding.code, finding.severity) for finding in model.findings]
    assert found == [("exported_in_training", "serious")] * ("training" in kind)
    if factory:
        with pytest.raises(ldpaudit.InputError, match="`factory`"):
            open_model(ModelFile(path, True))
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ldpaudit.InputError, match="cut short"):
        open_model(ModelFile(path, True, code))


def test_trace_in_training_mode_is_refused(tmp_path):
    torch.jit.trace(build(), ROWS, check_trace=False).save(tmp_path / "model")
    with pytest.raises(ldpaudit.InputError, match="training mode"):
        open_model(ModelFile(tmp_path / "model", True))


class MakesTensors(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.scale = build(), torch.tensor([1.0, 2.0, 3.0])

    def forward(self, rows):
        return self.layers(rows * self.scale) + torch.arange(3, device=rows.device)


def test_exported_program_moves_with_its_graph_and_constants(tmp_path):
    export(MakesTensors(), path := tmp_path / "model")
    program = open_model(ModelFile(path, True))[0].original
    program.inner.get_parameter("layers.0.weight").requires_grad_(False)
    before = {name: p.requires_grad for name, p in program.named_parameters()}
    program.to("meta")  # The one other device that every machine has.
    assert "cpu" not in program.inner.code
    assert not any(torch_programs._switch_off_training(n) for n in program.inner.graph.nodes)
    assert {name: p.requires_grad for name, p in program.named_parameters()} == before
    scores = program(ROWS.to("meta"))
    assert (scores.device.type, scores.shape) == ("meta", (50, 3))
    scores.sum().backward()
    assert {name: p.grad is not None for name, p in program.named_parameters()} == before


def test_program_exported_on_a_gpu_is_not_called_damaged(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    export(build().eval(), tmp_path / "cpu")
    with ZipFile(tmp_path / "cpu") as old, ZipFile(tmp_path / "gpu", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b'"cpu"', b'"cuda"'))
    with pytest.raises(ldpaudit.InputError, match=r"exported on a GPU.*`cpu\(\)`"):
        open_model(ModelFile(tmp_path / "gpu", True))
