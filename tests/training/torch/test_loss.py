import numpy as np
import pytest
import torch

from ldpaudit.mechanisms import RandomizedResponse
from ldpaudit.training.forward import class_logits, forward_loss
from ldpaudit.training.torch.loop import Loss


@pytest.mark.parametrize("outputs", [1, 2, 5])
@pytest.mark.parametrize("epsilon", [0.001, 1, 30])
def test_value_and_gradient_match_numpy_and_the_matrix(outputs, epsilon):
    rng = np.random.default_rng(0)
    noise = RandomizedResponse(size=max(2, outputs), epsilon=epsilon)
    raw, labels = 3 * rng.normal(size=(40, outputs)), rng.integers(noise.size, size=40)
    scores = torch.tensor(raw, requires_grad=True)
    value = Loss(noise)(scores, torch.tensor(labels))
    (gradient,) = torch.autograd.grad(value, scores)

    losses, gradients, _ = forward_loss(class_logits(raw), labels, noise)
    assert value.item() == pytest.approx(losses.mean(), rel=1e-12)
    np.testing.assert_allclose(gradient, gradients[:, -outputs:] / 40, atol=1e-14)

    matrix = torch.tensor(noise.probabilities(np.arange(noise.size)))
    p = torch.nn.functional.pad(scores, (noise.size - outputs, 0)).softmax(dim=1)
    explicit = -(p @ matrix)[np.arange(40), labels].log().mean()
    assert value.item() == pytest.approx(explicit.item(), rel=1e-10)
    np.testing.assert_allclose(gradient, torch.autograd.grad(explicit, scores)[0], atol=1e-13)


def test_extreme_logits_and_epsilon_stay_finite():
    scores = torch.tensor([[1e4, -1e4]], requires_grad=True)
    value = Loss(RandomizedResponse(size=2, epsilon=200))(scores, torch.tensor([1]))
    assert value.item() == pytest.approx(200)
    assert torch.autograd.grad(value, scores)[0].isfinite().all()


def test_plain_loss_is_cross_entropy_of_logits_or_probabilities():
    scores, labels = torch.tensor([[1.0, 2, 0], [0, -1, 3]]), torch.tensor([0, 2])
    expected = pytest.approx(torch.nn.functional.cross_entropy(scores, labels).item())
    assert Loss(None)(scores, labels).item() == expected
    assert Loss(None, probabilities=True)(scores.softmax(dim=1), labels).item() == expected


def test_only_the_forward_loss_recovers_clean_probabilities():
    rng, clean = np.random.default_rng(0), np.array([0.7, 0.2, 0.1])
    noise = RandomizedResponse(size=3, epsilon=1)
    labels = torch.tensor(noise.sample(rng.choice(3, 40_000, p=clean), rng))

    def learnt(loss):
        logits = torch.zeros(3, dtype=torch.float64, requires_grad=True)
        optimiser = torch.optim.LBFGS([logits], line_search_fn="strong_wolfe")

        def closure():
            optimiser.zero_grad()
            (value := loss(logits.expand(len(labels), 3), labels)).backward()
            return value

        optimiser.step(closure)
        return logits.detach().softmax(dim=0).numpy()

    assert abs(learnt(Loss(noise)) - clean).max() < 0.02
    assert abs(learnt(Loss(None)) - clean).max() > 0.2
