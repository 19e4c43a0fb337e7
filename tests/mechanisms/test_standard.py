"""Each mechanism against its definition, written out a second time."""

import math

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from scipy import integrate, special, stats

from ldpaudit import InputError
from ldpaudit.mechanisms import MECHANISMS, RandomizedResponse
from ldpaudit.mechanisms.standard import Exponential, Gaussian, GridResponse

pytestmark = pytest.mark.quick

every_mechanism = pytest.mark.parametrize("name", MECHANISMS)
any_epsilon = st.floats(-3, 3).map(lambda power: 10**power)
# Differences of a distribution function cannot resolve probabilities much below e^-12.
moderate_epsilon = st.floats(-3, 1).map(lambda power: 10**power)
unit = st.floats(0, 1)
levels = st.integers(2, 120)


def cell_masses(mechanism, t):
    """By input, the chance of each output point, or of each of 1,000 stretches and of 0."""
    edges = np.linspace(0, 1, 1001) if mechanism.support is None else mechanism.support
    return np.diff(mechanism.cdf(np.asarray(t)[:, None], edges), prepend=0, axis=1)


@every_mechanism
@given(epsilon=any_epsilon, t=unit, levels=levels)
@example(epsilon=1e3, t=0.3, levels=2)
@example(epsilon=1e-3, t=1.0, levels=100)
def test_probabilities_are_finite_and_sum_to_one(name, epsilon, t, levels):
    mechanism = MECHANISMS[name](epsilon=epsilon, levels=levels)
    with np.errstate(over="raise", invalid="raise", divide="raise"):
        masses = cell_masses(mechanism, [0, t, 1])
    assert masses.min() >= -1e-12
    assert masses.sum(axis=1) == pytest.approx(1, abs=1e-12)
    assert mechanism.cdf(np.array(t), np.array(-1e-9)) == 0


@every_mechanism
@given(epsilon=any_epsilon, t=unit, levels=levels)
@example(epsilon=1e3, t=0.5, levels=2)
@example(epsilon=2, t=0.0, levels=5)
def test_the_sampler_follows_the_probabilities(name, epsilon, t, levels):
    mechanism, draws = MECHANISMS[name](epsilon=epsilon, levels=levels), 20_000
    outputs = np.sort(mechanism.sample(np.full(draws, t), np.random.default_rng(0)))
    x = np.linspace(0, 1, 201) if mechanism.support is None else mechanism.support
    if mechanism.support is None:
        x = x[np.abs(x - t) > 1e-12]  # A very narrow stretch rounds to t itself.
    else:
        assert np.isin(outputs, x).all()
    seen = np.searchsorted(outputs, x, side="right") / draws
    assert 0 <= outputs[0] <= outputs[-1] <= 1
    assert np.abs(seen - mechanism.cdf(np.array(t), x)).max() < 0.016


def stretch_of(name, epsilon):
    """Width, and the densities on and off the stretch."""
    e = math.exp(epsilon)
    if name == "piecewise":
        return 1 / (1 + math.sqrt(e)), math.sqrt(e), 1 / math.sqrt(e)
    return (e * (epsilon - 1) + 1) / (e - 1) ** 2, (e - 1) / epsilon, (e - 1) / epsilon / e


@pytest.mark.parametrize("name", ["piecewise", "square_wave"])
@given(epsilon=moderate_epsilon, t=unit, x=unit)
def test_a_stretch_integrates_its_density(name, epsilon, t, x):
    width, high, low = stretch_of(name, epsilon)
    start = min(max(t - width / 2, 0), 1 - width)
    expected, _ = integrate.quad(
        lambda y: high if start <= y <= start + width else low,
        0,
        x,
        points=[p for p in (start, start + width) if 0 < p < x] or None,
    )
    found = MECHANISMS[name](epsilon=epsilon).cdf(np.array(t), np.array(x))
    assert found == pytest.approx(expected, abs=1e-7)


@given(epsilon=any_epsilon, t=unit, x=st.floats(0, 1, exclude_max=True))
def test_added_noise_is_scipys_with_mass_at_both_ends(epsilon, t, x):
    laplace, gaussian = (MECHANISMS[name](epsilon=epsilon) for name in ("laplace", "gaussian"))
    t, x = np.array(t), np.array(x)
    with np.errstate(over="ignore"):
        assert laplace.cdf(t, x) == pytest.approx(stats.laplace.cdf(x, t, 1 / epsilon))
    assert gaussian.cdf(t, x) == pytest.approx(stats.norm.cdf(x, t, gaussian.sigma))


@given(epsilon=any_epsilon, t=unit, levels=levels)
def test_grid_mechanisms_weigh_their_points_as_defined(epsilon, t, levels):
    distance = np.abs(t - np.linspace(0, 1, levels))
    found = cell_masses(Exponential(epsilon=epsilon, levels=levels), [t])[0]
    assert found == pytest.approx(special.softmax(-epsilon * distance), abs=1e-9)

    found = cell_masses(GridResponse(epsilon=epsilon, levels=levels), [t])[0]
    assert distance[found.argmax()] == pytest.approx(distance.min(), abs=1e-12)
    expected = special.softmax(epsilon * (np.arange(levels) == found.argmax()))
    assert found == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("name", [name for name in MECHANISMS if name != "gaussian"])
@given(epsilon=moderate_epsilon, t=unit, levels=levels)
def test_the_largest_privacy_loss_is_exactly_epsilon(name, epsilon, t, levels):
    mechanism = MECHANISMS[name](epsilon=epsilon, levels=levels)
    masses = cell_masses(mechanism, [t, *np.linspace(0, 1, 41)])
    if name in ("piecewise", "square_wave"):
        # The first thousandth may be wider than the stretch, and 0 itself carries nothing.
        masses[:, 0] = mechanism.cdf(np.array([t, *np.linspace(0, 1, 41)]), np.array(1e-5))
    loss = np.log(masses.max(axis=0) / masses.min(axis=0)).max()
    assert loss == pytest.approx(epsilon, rel=1e-5)


@given(epsilon=any_epsilon, delta=st.sampled_from([1e-10, 1e-5, 1e-2]))
@example(epsilon=1e3, delta=1e-5)
@example(epsilon=1e-3, delta=1e-5)
def test_gaussian_noise_spends_exactly_delta(epsilon, delta):
    sigma = Gaussian(epsilon=epsilon, delta=delta).sigma
    # In standard units, the privacy loss is over ε beyond this point and grows by 1/σ per unit.
    start = epsilon * sigma - 0.5 / sigma
    spent, _ = integrate.quad(
        lambda z: math.exp(-z * z / 2) / math.sqrt(2 * math.pi) * -math.expm1((start - z) / sigma),
        start,
        start + 15,
        epsabs=0,
    )
    assert spent == pytest.approx(delta, rel=1e-6)


def test_three_values_at_log_two_are_reported_half_quarter_quarter():
    response = RandomizedResponse(size=3, epsilon=math.log(2))
    drawn = response.sample(np.zeros(100_000, int), np.random.default_rng(0))
    assert response.probabilities(np.array(0)) == pytest.approx([0.5, 0.25, 0.25])
    assert np.bincount(drawn) / len(drawn) == pytest.approx([0.5, 0.25, 0.25], abs=0.005)


@given(epsilon=any_epsilon, size=st.integers(2, 30))
def test_randomized_response_and_its_inverse(epsilon, size):
    response = RandomizedResponse(size=size, epsilon=epsilon)
    matrix = special.softmax(epsilon * np.eye(size), axis=1)
    assert response.probabilities(np.arange(size)) == pytest.approx(matrix, abs=1e-12)
    assert response.invert(matrix, axis=0) == pytest.approx(np.eye(size), abs=1e-9)


@every_mechanism
@pytest.mark.parametrize("epsilon", [0, -1, math.nan, math.inf, True, "1"])
def test_a_bad_epsilon_is_refused(name, epsilon):
    with pytest.raises(InputError, match="epsilon"):
        MECHANISMS[name](epsilon=epsilon)
