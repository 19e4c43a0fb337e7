import numpy as np
import pytest
import torch
from torch import nn

import ldpaudit
from tests.models.people import AGE, NUMBERS, RR, both_stages, clean_accuracy, codes, infer, people

TEST = people()[[*NUMBERS, "y"]]
TENSOR = torch.tensor(TEST[NUMBERS].to_numpy(), dtype=torch.float32)


def network(outputs):
    torch.manual_seed(0)
    module = nn.Sequential(nn.BatchNorm1d(3, momentum=1), nn.Dropout(0.5), nn.Linear(3, outputs))
    module(TENSOR)
    return module


class Then(nn.Module):
    def __init__(self, inner, last):
        super().__init__()
        self.inner, self.last = inner, last

    def forward(self, batch):
        return self.last(self.inner(batch))


@pytest.mark.parametrize("outputs", [1, 2, 3])
def test_module_left_in_training_mode_is_audited_in_eval_mode_and_unchanged(outputs):
    module = network(outputs)
    state = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    result = infer(module, TEST[TEST.columns[::-1]], features=NUMBERS)

    assert all(layer.training for layer in module.modules())
    assert all(torch.equal(state[name], now) for name, now in module.state_dict().items())
    scores = module.eval()(TENSOR).detach().numpy()
    expected = scores[:, 0] > 0 if outputs == 1 else scores.argmax(axis=1)
    assert clean_accuracy(result) == pytest.approx(np.mean(expected == TEST.y))
    assert result.setup.classes == ["0", "1", "2"][: max(2, outputs)]
    assert not codes(result) & {"random_predictions", "assumed_feature_order"}


def test_text_labels_need_a_map_and_an_assumed_order_is_said():
    module, test = network(2), TEST.assign(y=TEST.y.map({0: "no", 1: "yes"}))
    with pytest.raises(ldpaudit.InputError, match="label_map"):
        infer(module, test)
    result = infer(module, test, label_map={"no": 0, "yes": 1}, positive="yes")
    assert clean_accuracy(result) == clean_accuracy(infer(module, TEST))
    assert result.setup.positive == "1"
    assert "assumed_feature_order" in codes(result)


@pytest.mark.parametrize(
    ("outputs", "last", "message"),
    [
        (1, nn.Sigmoid(), "without its last sigmoid"),
        (1, torch.sigmoid, "without its last sigmoid"),
        (3, lambda scores: scores.argmax(1), "gives labels"),
        (2, lambda scores: scores * torch.nan, "NaN"),
    ],
)
def test_outputs_that_would_be_misread_are_refused(outputs, last, message):
    with pytest.raises(ldpaudit.InputError, match=message):
        infer(Then(network(outputs), last), TEST)


def test_logit_that_happens_to_lie_between_0_and_1_is_accepted():
    module = Then(network(1), lambda scores: 0.5 + scores / 20)
    assert clean_accuracy(infer(module, TEST)) == pytest.approx(TEST.y.mean())


def test_module_without_parameters_cannot_be_retrained():
    with pytest.raises(ldpaudit.InputError, match=r"cannot be retrained.*leave `train` out"):
        both_stages(nn.Identity(), TEST, TEST)


class WithoutCudnn(Then):
    def forward(self, batch):
        torch.get_float32_matmul_precision()
        with torch.backends.cudnn.flags(enabled=False), torch.backends.mkldnn.flags(enabled=False):
            return self.inner(batch)


@pytest.mark.parametrize("precision", ["highest", "high"])
def test_a_module_that_sets_backend_flags_is_audited_and_trained(precision, request):
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision(precision)
    module = WithoutCudnn(network(2), None).eval()
    accuracy = np.mean(module(TENSOR).argmax(dim=1).numpy() == TEST.y)
    auditor = ldpaudit.Auditor(module, TEST, label="y", private=AGE, train=TEST[:40])
    training = ldpaudit.Training(settings=["labels"], epsilons=[2], runs=2, epochs=1)
    result = auditor.run(RR, training, jobs=1)
    assert clean_accuracy(result) == pytest.approx(accuracy)
    assert result.training
    assert torch.backends.cudnn.allow_tf32
    assert torch.get_float32_matmul_precision() == precision
