import copy
import subprocess
import sys

import numpy as np
import pytest
import torch
from sklearn.naive_bayes import GaussianNB
from torch import nn

from ldpaudit import InputError, Numeric, Training
from ldpaudit.models import open_model
from ldpaudit.models.files import ModelFile
from ldpaudit.training.torch import loop, trainer
from ldpaudit.training.torch.loop import PLAIN, Speed
from ldpaudit.training.torch.trainer import starting_copy
from tests.training.torch.setups import audit, descend, network, points


@pytest.mark.parametrize(
    ("module", "keys"),
    [
        (network(), {}),
        (network(1), {"optimiser": "adamw"}),
        (network().double(), {"optimiser": "sgd"}),
        (nn.Sequential(network(), nn.Softmax(dim=1)), {}),
        (network().requires_grad_(False), {"weights": "own"}),
    ],
)
def test_copies_learn_and_leave_the_module_and_generators_alone(module, keys):
    before, state = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    threads = torch.get_num_threads()
    (candidate,) = audit(module, **keys).training  # 129 rows in batches of 32 leave one over.
    assert (candidate.setting, candidate.correction) == ("labels", "forward")
    assert min(candidate.accuracy.clean, candidate.accuracy.private.value) > 0.85
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert module.training
    assert all(parameter.grad is None for parameter in module.parameters())
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.get_num_threads() == threads


def test_the_default_takes_a_thousand_steps():
    module, steps = nn.Linear(2, 2), []
    module.register_forward_hook(lambda *_: steps.append(torch.is_grad_enabled()))
    assert audit(module, epochs=None, learning_rate=None).training[0].accuracy.clean > 0.8
    assert sum(steps) == 2 * 1000


def test_batches_cover_every_row_and_none_is_alone():
    assert loop.batch_sizes(9, 4) == [4, 5]
    assert loop.batch_sizes(10, 4) == [4, 4, 2]
    assert loop.batch_sizes(3, 4) == [3]


def test_the_result_does_not_depend_on_jobs():
    one, two = (audit(network(), jobs=jobs, runs=2, epsilons=1).training for jobs in (1, 2))
    assert one == two


def test_randomised_features_reach_the_module():
    result = audit(network(), private={"x": Numeric(-3, 3)}, settings="features", epsilons=0.001)
    accuracy = result.training[0].accuracy
    assert accuracy.private.value < accuracy.clean - 0.1


def test_fresh_weights_owe_nothing_to_the_trained_ones():
    def fresh(value):
        module = nn.Sequential(network(), nn.TransformerEncoderLayer(2, 1, 4))
        for tensor in module.state_dict().values():
            tensor.fill_(value)
        torch.manual_seed(1)
        return starting_copy(module, Training()).state_dict()

    torch.testing.assert_close(fresh(3), fresh(7), rtol=0, atol=0)


def test_a_bare_parameter_is_named_and_refused():
    module = network()
    module.scale = nn.Parameter(torch.ones(1))
    with pytest.raises(InputError, match="nothing re-initialises 'scale'"):
        audit(module)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("kind", ["script", "exported"])
def test_saved_programs_start_only_from_their_saved_weights(kind, tmp_path):
    module, path = network().eval(), tmp_path / "model.pt2"
    if kind == "script":
        torch.jit.script(module).save(path)
    else:
        torch.export.save(torch.export.export(module, (torch.zeros(32, 2),)), path)
    program = open_model(ModelFile(path, True))[0].original
    with pytest.raises(InputError, match=r"nothing re-initialises 'inner\.0\.weight'"):
        audit(program)
    assert audit(program, weights="own").training[0].accuracy.clean > 0.85


def test_frozen_layers_keep_their_weights_and_statistics():
    module, trained = network(), []

    def fit(copied, *rest):
        descend(copied, *rest)
        trained.append(copied.state_dict())

    result = audit(module, weights="own", freeze=["0", "1"], fit=fit)
    changed = [k for k, v in module.state_dict().items() if not torch.equal(v, trained[1][k])]
    assert changed == ["3.weight", "3.bias"]
    blocks = {finding.code: finding.blocks for finding in result.findings}
    assert (blocks["own_weights"], blocks["own_fit"]) == ("inconclusive", None)


def test_divergence_stops_the_audit():
    with pytest.raises(InputError, match="diverged"):
        audit(network(), optimiser="sgd", learning_rate=1e37)


def test_missing_training_inputs_are_refused():
    train = points()
    train["x"][3, 0] = np.nan
    with pytest.raises(InputError, match="missing or infinite inputs"):
        audit(network(), train)


def fail_graphs(monkeypatch, error):
    monkeypatch.setattr(loop, "speeds", lambda *_: [Speed(graph=True), PLAIN])
    monkeypatch.setattr(loop, "_optimiser", lambda m, o, _, real=loop._optimiser: real(m, o, PLAIN))

    def failing(step, _):
        def once(*batch):
            step(*batch)
            raise error

        return once

    monkeypatch.setattr(loop, "GraphedStep", failing)


def test_a_failing_shortcut_starts_the_run_again_and_is_on_record(monkeypatch, tmp_path):
    plain = audit(network()).training
    fail_graphs(monkeypatch, RuntimeError("capture failed"))
    for _ in ("computed", "from checkpoints"):
        result = audit(network(), checkpoints=tmp_path)
        assert result.training == plain
        (found,) = (f for f in result.findings if f.code == "training_shortcut_failed")
        assert found.fields == {"shortcuts": "graph", "error": "RuntimeError: capture failed"}
        monkeypatch.setattr(trainer.TorchTrainer, "fit", None)


def test_our_bug_in_a_shortcut_is_no_fallback(monkeypatch):
    monkeypatch.setattr(loop, "speeds", lambda *_: [Speed(graph=True), PLAIN])
    monkeypatch.delattr(loop, "GraphedStep")
    with pytest.raises(NameError, match="GraphedStep"):
        audit(network())


def test_mixed_precision_channels_last_and_fused_learn(monkeypatch):
    monkeypatch.setattr(loop, "speeds", lambda *_: [Speed(True, True, True)])
    assert audit(network()).training[0].accuracy.clean > 0.85


def _ignores_the_loss(module, inputs, labels, _):
    descend(module, inputs, labels, nn.functional.cross_entropy)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"fit": lambda *_: None}, "changed none"),
        ({"fit": lambda *_: network()}, "another module"),
        ({"fit": lambda: None}, "is called as"),
        ({"fit": _ignores_the_loss}, "never called the `loss`"),
        ({"fit": descend, "epochs": 2}, "replaces the loop"),
        ({"fit": "train:fit"}, "only Python"),
        ({"freeze": "0"}, 'Set `weights` to "own"'),
        ({"weights": "own", "freeze": "head"}, "no layer 'head'"),
        ({"weights": "own", "freeze": ["0", "1", "3"]}, "no parameter is left"),
        ({"device": "cuda:99"}, "is absent"),
        ({"learning_rate": 0}, "above 0"),
        ({"settings": "both"}, "no private column"),
    ],
)
def test_faults_are_named(keys, message):
    with pytest.raises(InputError, match=message):
        audit(network(), **keys)


def test_torch_keys_are_refused_for_other_models():
    with pytest.raises(InputError, match=r"'epochs'.*are for torch modules"):
        audit(GaussianNB().fit(points()["x"], points()["y"]))


def test_other_audits_never_import_torch():
    script = (
        "import sys, numpy, ldpaudit; from sklearn.naive_bayes import GaussianNB\n"
        "data = numpy.arange(20.0)[:, None], numpy.arange(20) // 10\n"
        "auditor = ldpaudit.Auditor(GaussianNB().fit(*data), data, train=data, label='y')\n"
        "auditor.run(training=ldpaudit.Training(runs=1)); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
