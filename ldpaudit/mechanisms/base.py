"""What every mechanism on the unit interval provides.

Randomized response over k values, numbered from 0.

Tests of a user's own mechanism.
"""

import math
import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, ClassVar

import numpy as np

from ldpaudit.errors import InputError, Problems
from ldpaudit.numerics import Floats, Ints

BELOW_ONE = np.nextafter(1.0, 0.0)


def is_finite_number(value: object) -> bool:
    if isinstance(value, int):  # One that is too large for a float makes `isfinite` raise.
        return not isinstance(value, bool) and abs(value) <= sys.float_info.max
    return isinstance(value, Real) and math.isfinite(value)


def check_epsilon(epsilon: Any) -> float:
    if not is_finite_number(epsilon) or epsilon <= 0:
        raise InputError(f"epsilon is {epsilon!r}. Give a finite number above 0.")
    return float(epsilon)


def check_levels(levels: object) -> None:
    if not isinstance(levels, Integral) or not 2 <= int(levels) <= 1_000_000:
        raise InputError(f"levels is {levels!r}. Give a whole number from 2 to 1,000,000.")


@dataclass(frozen=True, kw_only=True)
class Mechanism(ABC):
    """Randomises a value t in [0, 1] to an output in [0, 1].

    To audit a mechanism of your own, subclass this, set `name`, write `sample` and `cdf`, and
    list the class in `Inference(mechanisms=...)`. The audit makes one instance per column and ε.
    The samplers are seeded simulations. Do not use them to release real data.

    This one reports 1 with a chance that rises with t, and otherwise 0:

    >>> class OneBit(Mechanism):
    ...     name = "one_bit"
    ...     support = np.array([0.0, 1.0])
    ...
    ...     def chance(self, t):
    ...         return 0.5 + (t - 0.5) * math.tanh(self.epsilon / 2)
    ...
    ...     def sample(self, t, rng):
    ...         return (rng.random(t.shape) < self.chance(t)).astype(float)
    ...
    ...     def cdf(self, t, x):
    ...         return np.where(x < 0, 0, np.where(x < 1, 1 - self.chance(t), 1))
    >>> OneBit(epsilon=math.log(3)).cdf(np.array([0.0, 1.0]), np.array(0.5)).round(2)
    array([0.75, 0.25])
    """

    name: ClassVar[str]
    uses_delta: ClassVar[bool] = False

    epsilon: float
    delta: float = 1e-5
    levels: int = 100

    def __post_init__(self) -> None:
        problems = Problems()
        with problems.collect():
            check_epsilon(self.epsilon)
        with problems.collect():
            check_levels(self.levels)
        if not 0 < self.delta < 1:
            problems.add(f"delta is {self.delta!r}. Give a number between 0 and 1.")
        problems.raise_if_any()

    @abstractmethod
    def sample(self, t: Floats, rng: np.random.Generator) -> Floats:
        """One independent output for each element of `t`."""

    @abstractmethod
    def cdf(self, t: Floats, x: Floats) -> Floats:
        """P[output <= x] for input `t`, broadcast over both."""

    @property
    def support(self) -> Floats | None:
        """The possible outputs in rising order, or None where they are not a finite set."""
        return None

    @property
    def pure_epsilon(self) -> float:
        """A bound on the log odds between two inputs that holds for every output, with no δ."""
        return math.inf if self.uses_delta else self.epsilon

    @property
    def formula(self) -> str:
        """The rule to deploy, in words."""
        return f"the mechanism {self.name!r} at ε = {self.epsilon:.10g}"


class SmoothMechanism(Mechanism):
    """One with a density inside (0, 1), which lets a linear model's utility be integrated."""

    @abstractmethod
    def knots(self, t: Floats) -> Floats:
        """For each t, a line of points from 0 to 1. Between two, the log density is smooth, and
        it changes by only a few units wherever there is mass to speak of."""

    def log_shape(self, t: Floats, x: Floats) -> Floats:
        """The log density, up to a constant that may differ between one knot and the next.

        Unless a subclass overrides this, the density is flat between the knots.
        """
        return np.zeros_like(x)


def nearest_level(t: Floats, levels: int) -> Ints:
    """The number of the grid point that is nearest to t. A tie goes to the even one."""
    return np.rint(np.asarray(t) * (levels - 1)).astype(np.intp)


def knots_around(t: Floats, offsets: Floats) -> Floats:
    """The ends of [0, 1], and the points at the given offsets from each t that fall between."""
    near = offsets[np.abs(offsets) < 1]
    return np.clip(t[:, None] + np.concatenate([[-1.0], near, [1.0]]), 0, 1)


def clipped_cdf(x: Floats, inside: Floats) -> Floats:
    """The distribution function of an output that is clipped to [0, 1]. Reuses `inside`."""
    below = np.asarray(inside)
    np.copyto(below, 0.0, where=x < 0)
    np.copyto(below, 1.0, where=x >= 1)
    return below


@dataclass(frozen=True, kw_only=True)
class RandomizedResponse:
    """Keeps the true value with probability e^ε / (k - 1 + e^ε), else picks another evenly."""

    size: int
    epsilon: float

    def __post_init__(self) -> None:
        check_epsilon(self.epsilon)

    @property
    def keep(self) -> float:
        return 1 / (1 + (self.size - 1) * math.exp(-self.epsilon))

    @property
    def other(self) -> float:
        """The probability of each value that is not the true one."""
        return self.keep * math.exp(-self.epsilon)

    @property
    def signal(self) -> float:
        """`keep - other`, without the cancellation at small ε."""
        return self.keep * -math.expm1(-self.epsilon)

    def probabilities(self, codes: Ints) -> Floats:
        """One row of k probabilities for each true value."""
        return np.where(np.asarray(codes)[..., None] == np.arange(self.size), self.keep, self.other)

    def sample(self, codes: Ints, rng: np.random.Generator) -> Ints:
        truthful = rng.random(np.shape(codes)) < self.signal
        return np.where(truthful, codes, rng.integers(self.size, size=np.shape(codes)))

    def invert(self, counts: Floats, axis: int) -> Floats:
        """Apply the inverse of the distortion matrix, signal·I + other·11ᵀ, along one axis."""
        return (counts - self.other * counts.sum(axis=axis, keepdims=True)) / self.signal

    @property
    def formula(self) -> str:
        return (
            f"report the true one of {self.size} values with probability {self.keep:.10g}, and "
            f"each other with probability {self.other:.10g}"
        )


_INPUTS = 65
_CELLS, _FINE_CELLS = 1024, 2**16
# What rounding in a user's `cdf` may take from a cell. It is multiplied by e^ε.
_CELL_ROUNDING = 1e-14
_TOTAL_ROUNDING = 1e-9


def check_sampler(mechanism: Mechanism) -> None:
    """Refuse a mechanism whose sampler, probabilities and support disagree: figures use all."""
    draws, rng = 20_000, np.random.default_rng(0)
    # By the Dvoretzky-Kiefer-Wolfowitz inequality, a right one is refused once in 10^9.
    allowed = math.sqrt(math.log(2e9) / (2 * draws))
    who = f"The mechanism {mechanism.name!r} at ε = {mechanism.epsilon:g}"
    support = None if mechanism.support is None else np.asarray(mechanism.support, float)
    if support is not None and not (
        support.size and support[0] >= 0 and support[-1] <= 1 and (np.diff(support) > 0).all()
    ):
        raise InputError(f"{who}: `support` must be in rising order within [0, 1], and is not.")
    # Only a point that carries mass shows a `cdf` that has < in the place of <=.
    x = np.concatenate([(np.arange(97) + 0.5) / 97, [0, 1], [] if support is None else support])
    for t in (0.0, 0.31, 0.5, 0.77, 1.0):
        outputs = np.sort(mechanism.sample(np.full(draws, t), rng))
        if support is not None:
            nearest = support[np.searchsorted((support[1:] + support[:-1]) / 2, outputs)]
            if not np.abs(outputs - nearest).max() <= 1e-9:
                raise InputError(f"{who}, t = {t:g}: `sample` gave a value outside `support`.")
            outputs = nearest
        seen = np.searchsorted(outputs, x, side="right") / draws
        gap = np.abs(seen - mechanism.cdf(np.full_like(x, t), x)).max()
        if not (outputs[0] >= 0 and outputs[-1] <= 1 and gap <= allowed):
            raise InputError(
                f"{who}, t = {t:g}: `sample` must stay in [0, 1] and agree with `cdf`, and does "
                "not. `cdf` is the chance of an output at or below x."
            )


def check_epsilon_spent(mechanism: Mechanism) -> None:
    """Refuse a mechanism that spends more than it declares, as far as a grid can show.

    (ε, δ) holds when, for any two inputs, the sum over outputs of max(0, P - e^ε P') is at most δ
    (Barthe and Olmedo 2013). Merging outputs into cells can only lower that sum.
    """
    ends = np.append(np.linspace(0, 1, _CELLS + 1)[:-1], [BELOW_ONE, 1.0])
    if mechanism.support is not None:
        support = np.asarray(mechanism.support, float)
        ends = np.append(((support[1:] + support[:-1]) / 2)[:: 1 + len(support) // _CELLS], 1.0)
    inputs = np.linspace(0, 1, _INPUTS)
    t, x = (grid.ravel() for grid in np.meshgrid(inputs, ends, indexing="ij"))
    cells = np.diff(np.asarray(mechanism.cdf(t, x), float).reshape(_INPUTS, -1), prepend=0.0)
    allowed = math.exp(min(mechanism.epsilon, 700)) * (np.maximum(cells, 0) + _CELL_ROUNDING)
    excess = np.array([np.maximum(own - allowed, 0).sum(axis=1) for own in cells])
    delta = mechanism.delta if mechanism.uses_delta else 0.0
    who = f"The mechanism {mechanism.name!r} at ε = {mechanism.epsilon:g}"
    if (excess <= delta + _TOTAL_ROUNDING).all():
        _check_fine_cells(mechanism, delta, who)
        return
    if np.isnan(excess).any():
        raise InputError(f"{who}: `cdf` gives NaN, so its ε cannot be tested. Correct it.")
    first, second = np.unravel_index(excess.argmax(), excess.shape)
    cell = int((cells[first] - allowed[second]).argmax())
    output = f"{ends[cell]:.6g} or less"
    if cell:
        only_one = ends[cell - 1] == BELOW_ONE
        output = "of 1" if only_one else f"above {ends[cell - 1]:.6g} and up to {ends[cell]:.6g}"
    raise InputError(
        f"{who} spends more than it declares. An output {output} has the chance "
        f"{cells[first, cell]:.3g} for the input t = {inputs[first]:g}, and "
        f"{max(0.0, cells[second, cell]):.3g} for t = {inputs[second]:g}: over e^ε times as much. "
        f"All such outputs exceed that by {excess.max():.3g}, where δ allows {delta:g}. Add more "
        "noise: t is the value scaled to [0, 1], so the sensitivity is 1."
    )


def _check_fine_cells(mechanism: Mechanism, delta: float, who: str) -> None:
    """For a large ε, where one cell's least chance is lost in rounding but that of many is not.

    The input 0 must give each cell e^-ε of the chance that the input at its middle gives it.
    """
    factor = math.exp(min(mechanism.epsilon, 700))
    if mechanism.support is not None or factor * _CELL_ROUNDING * _CELLS < 1:
        return
    ends = np.linspace(0.25, 0.75, _FINE_CELLS + 1)
    middles = (ends[1:] + ends[:-1]) / 2
    kept = np.subtract(mechanism.cdf(middles, ends[1:]), mechanism.cdf(middles, ends[:-1]))
    least = np.maximum(kept - delta, 0).sum() / factor
    given = float(np.ptp(mechanism.cdf(np.zeros(2), ends[[0, -1]])))
    if least > given * (1 + _TOTAL_ROUNDING) + _CELL_ROUNDING:
        raise InputError(
            f"{who} spends more than it declares. The inputs from t = 0.25 to 0.75 come out so "
            f"nearly unchanged that t = 0 must give an output in that range with a chance of at "
            f"least {least:.3g}, and it has {given:.3g}. Add more noise."
        )
