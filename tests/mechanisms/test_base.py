"""The test of the ε that a user's own mechanism declares."""

import math
import re

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from ldpaudit import Auditor, Gate, Inference, InputError, Mechanism, Numeric
from ldpaudit.mechanisms import MECHANISMS
from ldpaudit.mechanisms.base import check_epsilon_spent

pytestmark = pytest.mark.quick


class NoNoise(Mechanism):
    name = "no_noise"

    def sample(self, t, rng):
        return t

    def cdf(self, t, x):
        return 1.0 * (x >= t)


class Laplace(Mechanism):
    name, too_narrow = "my_laplace", 1

    def sample(self, t, rng):
        return np.clip(rng.laplace(t, 1 / self.epsilon / self.too_narrow), 0, 1)

    def cdf(self, t, x):
        below = stats.laplace.cdf(x, t, 1 / self.epsilon / self.too_narrow)
        return np.where(x < 0, 0, np.where(x >= 1, 1, below))


class InYears(Laplace):
    too_narrow = 73


class NearlyRight(Laplace):
    too_narrow = 1.02


class Leaky(Laplace):
    """Sends the truth one time in ten thousand."""

    def cdf(self, t, x):
        return 0.9999 * super().cdf(t, x) + 0.0001 * (x >= t)


class LeakyWithDelta(Leaky):
    uses_delta = True


def auditor():
    table = pd.DataFrame({"age": np.arange(17, 91)}).assign(y=lambda t: t["age"] > 50)
    return Auditor(
        lambda rows: rows["age"] > 50, table, label="y", private={"age": Numeric(17, 90)}
    )


@pytest.mark.parametrize("kind", [NoNoise, InYears, NearlyRight, Leaky])
def test_one_that_spends_more_is_refused(kind):
    with pytest.raises(InputError, match="spends more than it declares"):
        auditor().run(Inference(mechanisms=kind, epsilons=1), gate=Gate(min_utility=0.6))
    with pytest.raises(InputError, match="spends more than it declares"):
        auditor().utility(kind, 1)


def test_the_inputs_and_the_output_that_are_named_show_it():
    with pytest.raises(InputError) as raised:
        check_epsilon_spent(NearlyRight(epsilon=1))
    first, second = map(float, re.findall(r"t = ([\d.]+\d|\d)", str(raised.value)))
    assert abs(first - second) * 1.02 > 1
    chances = re.findall(r"(?:chance|and) (\d[\d.e-]*) for", str(raised.value))
    assert float(chances[0]) > math.e * float(chances[1])


@pytest.mark.parametrize("epsilon", [0.01, 1, 8, 26, 40, 800])
@pytest.mark.parametrize("kind", [Laplace, *MECHANISMS.values()])
def test_honest_ones_pass(kind, epsilon):
    assert check_epsilon_spent(kind(epsilon=epsilon)) is None


def test_delta_counts_only_as_far_as_it_is_declared():
    assert check_epsilon_spent(LeakyWithDelta(epsilon=1, delta=2e-4)) is None
    with pytest.raises(InputError, match="δ allows 1e-05"):
        check_epsilon_spent(LeakyWithDelta(epsilon=1, delta=1e-5))


def test_the_doubt_stands_beside_the_privacy_claim(tmp_path):
    (page,) = auditor().run(Inference(mechanisms=Laplace, epsilons=1)).save(tmp_path, "html")[:1]
    claim = page.read_text("utf-8").partition('id="privacy"')[2].partition("</section>")[0]
    assert "cannot prove it" in claim


def test_no_noise_is_refused_even_where_one_cell_cannot_show_it():
    with pytest.raises(InputError, match="spends more than it declares"):
        check_epsilon_spent(NoNoise(epsilon=40))
