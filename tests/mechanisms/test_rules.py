"""Mechanisms in a column's own units, budgets, and a user's own mechanism."""

import math

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from ldpaudit import Auditor, Categorical, Inference, InputError, Mechanism, Numeric
from ldpaudit.mechanisms import MECHANISMS
from ldpaudit.mechanisms.base import check_sampler
from ldpaudit.mechanisms.rule_set import make_rule_set
from ldpaudit.numerics import lower_limit, upper_limit

pytestmark = pytest.mark.quick


def rule_of(name, domain, epsilon=2):
    return make_rule_set(MECHANISMS[name], epsilon, {"x": domain}, "per_column").by_column["x"]


@pytest.mark.parametrize("name", MECHANISMS)
@pytest.mark.parametrize("integer", [False, True])
@pytest.mark.parametrize("value", [-50.0, -3.0, 1.3, 7.0])
def test_a_column_samples_what_it_weighs(name, integer, value):
    rule = rule_of(name, Numeric(-3, 7, levels=21, integer=integer))
    drawn = rule.sample(np.full(20_000, value), np.random.default_rng(0))
    limits = np.arange(-4, 8.1, 0.25)
    assert -3 <= drawn.min() <= drawn.max() <= 7
    assert (drawn == np.round(drawn)).all() == integer
    at_most = (drawn[:, None] <= limits).mean(axis=0)
    assert rule.cdf(np.array(value), limits) == pytest.approx(at_most, abs=0.015)
    within = ((drawn[:, None] >= limits) & (drawn[:, None] <= limits + 2)).mean(axis=0)
    assert rule.mass(np.array(value), limits, limits + 2) == pytest.approx(within, abs=0.015)


def test_rounding_gives_each_integer_the_mass_within_a_half():
    rule, points = rule_of("laplace", Numeric(0, 10, integer=True)), np.arange(11.0)
    edges = stats.laplace.cdf([-np.inf, *(points[:-1] + 0.5), np.inf], loc=3, scale=10 / 2)
    assert rule.mass(np.array(3.0), points, points) == pytest.approx(np.diff(edges))


@pytest.mark.parametrize("name", MECHANISMS)
def test_values_are_clipped_and_filled_first(name):
    rule = rule_of(name, Numeric(0, 10, fill=4))
    outside, ends = (
        rule.sample(np.array(values), np.random.default_rng(0))
        for values in ([-5, np.inf, np.nan], [0, 10, 4])
    )
    np.testing.assert_array_equal(outside, ends)
    of_gap, of_fill = rule.mass(np.array([np.nan, 4]), np.array(4.0), np.array(5.0))
    assert of_gap == of_fill < 1


def test_a_missing_category_has_the_chances_of_the_fill():
    rule = rule_of("laplace", Categorical(["a", "b", "c"], fill="b"), math.log(2))
    assert rule.probabilities(np.array([-1]))[0] == pytest.approx([0.25, 0.5, 0.25])


def test_grid_points_reach_the_model_as_round_numbers():
    assert rule_of("rr", Numeric(17, 90, levels=74)).grid.tolist() == list(range(17, 91))


def auditor(x=None, colour=None, **options):
    table = pd.DataFrame({"x": [0.1, 0.3, 0.7, 0.9], "colour": list("rrgb"), "y": [1, 0, 0, 0]})
    return Auditor(
        lambda frame: (frame["colour"] == "r").astype(int),
        table,
        label="y",
        private={"x": x or Numeric(0, 1), "colour": colour or Categorical(list("rgb"))},
        **options,
    )


@pytest.mark.parametrize(
    ("budget", "expected"),
    [("per_column", {"x": 2, "colour": 2}), ("total", {"x": 1.5, "colour": 0.5})],
)
def test_budgets_are_split_by_share_and_spent_as_shown(budget, expected):
    options = Inference(mechanisms=["rr", "gaussian"], epsilons=2, delta=1e-6, regions=False)
    rr, gaussian = auditor(Numeric(0, 1, share=3), budget=budget).run(options).inference
    assert rr.epsilon_by_column == gaussian.epsilon_by_column == expected
    assert rr.epsilon_total == sum(expected.values())
    assert (rr.delta_total, gaussian.delta_total) == (0, 1e-6)
    e = math.exp(expected["colour"])
    assert rr.utility.worst.value == pytest.approx(e / (e + 2))


def test_a_huge_epsilon_keeps_the_clean_accuracy():
    for candidate in auditor().run(Inference(epsilons=1000, regions=False)).inference:
        assert candidate.accuracy.private.value == pytest.approx(candidate.accuracy.clean)
        assert candidate.utility.average.value == pytest.approx(1)


@pytest.mark.parametrize("epsilon", [0, -1, math.nan])
def test_a_bad_epsilon_is_an_input_error(epsilon):
    with pytest.raises(InputError, match="above 0"):
        auditor().utility("laplace", epsilon)
    with pytest.raises(InputError, match="above 0"):
        Inference(epsilons=[1, epsilon])


class OneBit(Mechanism):
    name = "one_bit"

    @property
    def support(self):
        return np.array([0.0, 1.0])

    def chance_of_one(self, t):
        return (1 + t * math.expm1(self.epsilon)) / (1 + math.exp(self.epsilon))

    def sample(self, t, rng):
        return (rng.random(np.shape(t)) < self.chance_of_one(t)).astype(float)

    def cdf(self, t, x):
        return np.where(x < 0, 0, np.where(x < 1, 1 - self.chance_of_one(t), 1))


class Biased(OneBit):
    def sample(self, t, rng):
        return super().sample(t * t, rng)


class StrictlyBelow(OneBit):
    def cdf(self, t, x):
        return super().cdf(t, x - 1e-9)


class WrongSupport(OneBit):
    support = np.array([0.0, 0.9])


class FallingSupport(OneBit):
    support = np.array([1.0, 0.0])


def threshold_auditor():
    table = pd.DataFrame({"x": [2.0, 9.0], "y": [0, 1]})
    return Auditor(
        lambda frame: (frame["x"] > 5).astype(int), table, label="y", private={"x": Numeric(0, 10)}
    )


def test_a_custom_mechanism_is_audited_exactly_and_flagged():
    utility = threshold_auditor().utility(OneBit, math.log(3))
    assert utility["value"].tolist() == pytest.approx([1 - 1.4 / 4, 2.8 / 4])
    assert set(utility["basis"]) == {"exact"}
    result = threshold_auditor().run(Inference(mechanisms=[OneBit], epsilons=1, regions=False))
    assert "own_mechanism" in {finding.code for finding in result.findings}


@pytest.mark.parametrize(
    ("mechanism", "words"),
    [
        (Biased, "agree with `cdf`"),
        (StrictlyBelow, "agree with `cdf`"),
        (WrongSupport, "outside `support`"),
        (FallingSupport, "rising order"),
        (Mechanism, "must set `name`"),
        (OneBit(epsilon=1), "not an instance"),
        (type("Impostor", (OneBit,), {"name": "laplace"}), "built-in name"),
    ],
)
def test_a_faulty_custom_mechanism_is_refused(mechanism, words):
    with pytest.raises(InputError, match=words):
        threshold_auditor().utility(mechanism, 1)


@pytest.mark.parametrize("name", MECHANISMS)
@pytest.mark.parametrize("epsilon", [1e-3, 1, 20])
def test_a_sound_custom_mechanism_is_accepted(name, epsilon):
    assert check_sampler(MECHANISMS[name](epsilon=epsilon)) is None


@pytest.mark.parametrize(("hits", "trials"), [(0, 1), (0, 20), (1, 20), (13, 20), (20, 20)])
def test_binomial_limits_are_scipys_exact_ones(hits, trials):
    expected = stats.binomtest(hits, trials).proportion_ci(0.95, "exact")
    found = lower_limit(hits, trials, 0.025), upper_limit(hits, trials, 0.025)
    assert found == pytest.approx(tuple(expected), abs=1e-9)
