"""The kinds of randomiser that the others build on, and the tests of a user's own.

A `Mechanism` randomises a number that has been scaled to [0, 1]. `RandomizedResponse` randomises
one of k categories. Both give exact probabilities as well as samples, so that most figures need no
sampling. An `Encoding` collects a category for training.

Those figures are only as good as the mechanism's description of itself. `check_sampler` and
`check_epsilon_spent` therefore test a class that the user wrote before it is audited. The second
compares 65 inputs over about 1,000 cells of output. Such a grid can refute the declared ε but not
prove it, and a finding says so.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from ldpaudit.domains import check_levels, is_finite_number
from ldpaudit.errors import InputError, Problems
from ldpaudit.numerics import BELOW_ONE, Bools, Floats, Ints


def check_epsilon(epsilon: Any) -> float:
    """Return ε as a float, and refuse anything but a finite number above 0."""
    if not is_finite_number(epsilon) or epsilon <= 0:
        raise InputError(f"epsilon is {epsilon!r}. Give a finite number above 0.")
    return float(epsilon)


@dataclass(frozen=True, kw_only=True)
class Mechanism(ABC):
    """The base class of mechanisms that randomise a value t in [0, 1] to an output in [0, 1].

    To audit a mechanism of your own, subclass this, set `name`, write `sample` and `cdf`, and list
    the class in `Inference(mechanisms=...)`. Also set `support` if the outputs are a finite set,
    and `uses_delta` if the guarantee has a δ. The audit makes one instance for each column and ε,
    and scales the column to [0, 1] and back.

    The samplers are seeded simulations. Do not use them to release real data.

    Parameters
    ----------
    epsilon : float
        The ε that it may spend on one value.
    delta : float, default 1e-5
        The δ that it may spend, which counts only where `uses_delta` is true.
    levels : int, default 100
        The number of points, for a mechanism whose outputs lie on a grid.

    Examples
    --------
    This one reports 1 with a chance that rises with t, and otherwise 0.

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
        """Draw one independent output for each input.

        Parameters
        ----------
        t : ndarray
            The true values, scaled to [0, 1].
        rng : numpy.random.Generator
            The only source of randomness to use, so that a seeded audit repeats.

        Returns
        -------
        ndarray
            Outputs in [0, 1], in the shape of `t`.

        Examples
        --------
        >>> OneBit(epsilon=50).sample(np.array([0.0, 1.0]), np.random.default_rng(0))
        array([0., 1.])
        """

    @abstractmethod
    def cdf(self, t: Floats, x: Floats) -> Floats:
        """Compute P[output <= x] for the input t.

        Parameters
        ----------
        t : ndarray
            The true values, scaled to [0, 1].
        x : ndarray
            The outputs to evaluate it at, which are broadcast against `t`.

        Returns
        -------
        ndarray
            The probabilities, including any mass that lies exactly at x.

        Examples
        --------
        >>> OneBit(epsilon=1).cdf(np.array(0.5), np.array([-1.0, 0.0, 1.0]))
        array([0. , 0.5, 1. ])
        """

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
    """A mechanism with a density inside (0, 1), so a linear model's utility can be integrated."""

    @abstractmethod
    def knots(self, t: Floats) -> Floats:
        """For each t, a row of points from 0 to 1 that cut the density into pieces to integrate.

        Within a piece the log density is smooth, and it changes by only a few units wherever there
        is mass to speak of.
        """

    def log_shape(self, t: Floats, x: Floats) -> Floats:
        """The log density, up to a constant that may differ between one knot and the next.

        Unless a subclass overrides this, the density is flat between the knots.
        """
        return np.zeros_like(x)


@dataclass(frozen=True, kw_only=True)
class _Discrete:
    """An ε-LDP randomiser of k = `size` values, which are numbered from 0."""

    name: ClassVar[str]

    size: int
    epsilon: float

    def __post_init__(self) -> None:
        check_epsilon(self.epsilon)


class RandomizedResponse(_Discrete):
    """Randomized response over k = `size` values, which are numbered from 0.

    It keeps the true value with probability e^ε / (k - 1 + e^ε), and otherwise picks one of the
    others evenly. Every categorical column and every label is collected in this way.
    """

    name = "rr"

    @property
    def keep(self) -> float:
        """The probability of the true value."""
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
        """Tell the truth with probability `signal`, and otherwise draw from all k values."""
        truthful = rng.random(np.shape(codes)) < self.signal
        return np.where(truthful, codes, rng.integers(self.size, size=np.shape(codes)))

    def invert(self, counts: Floats, axis: int) -> Floats:
        """Estimate the true counts from the reported ones, without bias, along one axis.

        This applies the inverse of the distortion matrix, signal·I + other·11ᵀ.
        """
        return (counts - self.other * counts.sum(axis=axis, keepdims=True)) / self.signal

    @property
    def formula(self) -> str:
        return (
            f"report the true one of {self.size} values with probability {self.keep:.10g}, and "
            f"each other with probability {self.other:.10g}"
        )


class Encoding(_Discrete, ABC):
    """A way to collect a category with a response that can point to several.

    A response "supports" each value that it is evidence for, such as those whose bit is 1. The
    model gets 1 in the indicator column of every supported value, so it must be trained on such
    rows. Unless a subclass overrides `sample`, the response is independent bits.
    """

    @abstractmethod
    def _chances(self) -> tuple[float, float]:
        """Compute `keep` and `other`."""

    @property
    def keep(self) -> float:
        """The chance that the response supports the true value."""
        return self._chances()[0]

    @property
    def other(self) -> float:
        """The chance that it supports any one of the other values."""
        return self._chances()[1]

    def sample(self, codes: Ints, rng: np.random.Generator) -> Bools:
        """Draw a response for each true code: by row and value, whether it supports that value."""
        true = codes[:, None] == np.arange(self.size)
        return rng.random(true.shape) < np.where(true, self.keep, self.other)

    @property
    def formula(self) -> str:
        return (
            f"Unary encoding: send {self.size} bits, drawn independently. The true value's is 1 "
            f"with probability {self.keep:.10g}, and each other with probability {self.other:.10g}"
        )


_INPUTS = 65
_CELLS, _FINE_CELLS = 1024, 2**16
# What rounding in a user's `cdf` may take from a cell. It is multiplied by e^ε.
_CELL_ROUNDING = 1e-14
_TOTAL_ROUNDING = 1e-9


def _named(mechanism: Mechanism) -> str:
    return f"The mechanism {mechanism.name!r} at ε = {mechanism.epsilon:g}"


def check_sampler(mechanism: Mechanism) -> None:
    """Refuse a mechanism whose `sample`, `cdf` and `support` disagree. Figures use all three."""
    draws, rng, who = 20_000, np.random.default_rng(0), _named(mechanism)
    # By the Dvoretzky-Kiefer-Wolfowitz inequality, a correct one is refused once in 10^9.
    allowed = math.sqrt(math.log(2e9) / (2 * draws))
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
            rule = "`sample` must stay in [0, 1] and agree with `cdf`, which is P[output <= x]"
            raise InputError(f"{who}, t = {t:g}: {rule}, and does not.")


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
    excess = np.array([np.maximum(chances - allowed, 0).sum(axis=1) for chances in cells])
    delta = mechanism.delta if mechanism.uses_delta else 0.0
    if (excess <= delta + _TOTAL_ROUNDING).all():
        return _check_fine_cells(mechanism, delta)
    who = _named(mechanism)
    if np.isnan(excess).any():
        raise InputError(f"{who}: `cdf` gives NaN, so its ε cannot be tested. Correct it.")
    first, second = np.unravel_index(excess.argmax(), excess.shape)
    cell = int((cells[first] - allowed[second]).argmax())
    output = f"in ({ends[cell - 1]:.6g}, {ends[cell]:.6g}]" if cell else f"up to {ends[0]:.6g}"
    if ends[cell - 1] == BELOW_ONE:
        output = "of 1"
    raise InputError(
        f"{who} spends more than it declares. An output {output} has the chance "
        f"{cells[first, cell]:.3g} for the input t = {inputs[first]:g}, and "
        f"{max(0.0, cells[second, cell]):.3g} for t = {inputs[second]:g}: over e^ε times as much. "
        f"All such outputs exceed that by {excess.max():.3g}, where δ allows {delta:g}. Add more "
        "noise: t is the value scaled to [0, 1], so the sensitivity is 1."
    )


def _check_fine_cells(mechanism: Mechanism, delta: float) -> None:
    """Test a large ε, where rounding hides the least chance of one cell but not that of many.

    The input 0 must give each cell e^-ε of the chance that the input at the cell's middle gives it.
    """
    factor = math.exp(min(mechanism.epsilon, 700))
    if mechanism.support is not None or factor * _CELL_ROUNDING * _CELLS < 1:
        return
    ends = np.linspace(0.25, 0.75, _FINE_CELLS + 1)
    middles = (ends[1:] + ends[:-1]) / 2
    kept = np.subtract(mechanism.cdf(middles, ends[1:]), mechanism.cdf(middles, ends[:-1]))
    least = np.maximum(kept - delta, 0).sum() / factor
    actual = float(np.ptp(mechanism.cdf(np.zeros(2), ends[[0, -1]])))
    if least > actual * (1 + _TOTAL_ROUNDING) + _CELL_ROUNDING:
        raise InputError(
            f"{_named(mechanism)} spends more than it declares. The inputs from t = 0.25 to 0.75 "
            "come out so nearly unchanged that t = 0 must give an output in that range with a "
            f"chance of at least {least:.3g}, and it has {actual:.3g}. Add more noise."
        )
