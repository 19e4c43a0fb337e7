"""Domains: the values that a private column is declared to take.

A mechanism's guarantee holds over a domain, so the user declares one for each private column: a
`Numeric` range or a `Categorical` set. The domain also says how the column is scaled, what replaces
a missing value, and what share of a total ε it gets.

A category may reach the model as several indicator columns (one-hot). It is still one answer,
randomised once, and the functions at the end convert between its code and its indicators.
"""

import math
import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from numbers import Integral, Real
from typing import Any

import numpy as np

from ldpaudit.errors import InputError, Problems, listing
from ldpaudit.numerics import Array, Floats, Ints

OneHot = tuple[str | None, ...]
"""The indicator column of each category, or None for the one whose column was dropped."""

MISSING = -1
"""The code of a missing answer. A category's code is its position, from 0."""
UNCLEAR = -2
"""The code of a value that names no category, or several."""
NONE_SET = -3
"""The code of a missing answer that is 0 in every indicator, however a table marks its gaps."""


MOST_CATEGORIES = 10_000
INFERENCE_LEVELS = 100
TRAINING_LEVELS = 10
FEW_WHOLE_NUMBERS = 32
"""A column with up to this many whole numbers has a level for each, even in training."""


def is_finite_number(value: object) -> bool:
    """Whether the value is a real number that a float can hold. A boolean is not."""
    if isinstance(value, int):  # One that is too large for a float makes `isfinite` raise.
        return not isinstance(value, bool) and abs(value) <= sys.float_info.max
    return isinstance(value, Real) and math.isfinite(value)


def check_levels(levels: object) -> None:
    if not isinstance(levels, Integral) or not 2 <= int(levels) <= 1_000_000:
        raise InputError(f"levels is {levels!r}. Give a whole number from 2 to 1,000,000.")


def tidy_sum(parts: Iterable[float]) -> float:
    """Add up budgets so that three times 0.1 is 0.3, and not 0.30000000000000004."""
    return float(f"{math.fsum(parts):.15g}")


def _check_share(share: float) -> None:
    if not is_finite_number(share) or share <= 0:
        raise InputError(f"share is {share!r}. Give a number above 0.")


@dataclass(frozen=True)
class Numeric:
    """Declare a private column as a number within a range.

    Parameters
    ----------
    low, high : float
        The ends of the range. A value outside it is clipped before it is randomised.
    levels : int, optional
        The number of grid points for `rr` and `exponential`. The default is 100 in inference and
        10 in training.
    integer : bool, default False
        Whether to round the output. The default grid then has a point for each whole number, if
        there are at most 100 (32 in training).
    share : float, default 1
        The column's weight when a total ε is split among the columns.
    collect : bool, default True
        If false, the column is not collected and spends no ε. The model then gets `fill` for
        everyone, or a random value if there is no `fill`.
    fill : float, optional
        What replaces a missing value before the noise. An audit's default is the rounded median.

    Examples
    --------
    >>> age = Numeric(20, 70, integer=True)
    >>> age.span
    50.0
    """

    low: float
    high: float
    _: KW_ONLY
    levels: int | None = None
    integer: bool = False
    share: float = 1.0
    collect: bool = True
    fill: float | None = None

    def __post_init__(self) -> None:
        problems, ends = Problems(), [self.low, self.high]
        if not all(map(is_finite_number, ends)) or not 0 < float(self.high) - self.low < math.inf:
            problems.add(f"range is {ends!r}. Give two finite numbers, the lower one first.")
        elif self.integer and any(end != round(end) for end in ends):
            problems.add(f"range is {ends!r}, but `integer` needs whole numbers at both ends.")
        else:
            vars(self).update(low=float(self.low), high=float(self.high))
        if self.levels is not None:
            with problems.collect():
                check_levels(self.levels)
        with problems.collect():
            _check_share(self.share)
        problems.raise_if_any()
        if (fill := self.fill) is not None:
            inside = is_finite_number(fill) and self.low <= fill <= self.high
            if not inside or (self.integer and fill != round(fill)):
                wanted = f"{'whole ' * self.integer}number from {self.low:.12g} to {self.high:.12g}"
                raise InputError(f"fill is {fill!r}. Give a {wanted}.")
            vars(self).update(fill=float(fill))

    def with_share(self, share: float, fill: Any = None) -> "Numeric":
        """Copy the domain with another share of the budget.

        Parameters
        ----------
        share : float
            The new share. With 0, the column is not collected.
        fill : optional
            The new fill. Without one, a collected column keeps its fill, and any other has none.

        Returns
        -------
        Numeric
            The copy.

        Examples
        --------
        >>> age.with_share(0, fill=40).collect
        False
        """
        fill = self.fill if share and fill is None else fill
        return replace(self, share=share or 1.0, collect=share > 0, fill=fill)

    def filled(self, values: Floats) -> Floats:
        """Replace each missing value by `fill`, or by the range's low end if there is no fill.

        Parameters
        ----------
        values : ndarray
            Numbers, with NaN for a missing one.

        Returns
        -------
        ndarray
            A copy with no NaN.

        Examples
        --------
        >>> age.filled(np.array([30, np.nan]))
        array([30., 20.])
        """
        return np.where(np.isnan(values), self.low if self.fill is None else self.fill, values)

    @property
    def span(self) -> float:
        """The width of the range."""
        return self.high - self.low

    def grid_levels(self, default: int) -> int:
        """Choose the number of grid points. More than one for each whole number would only add
        noise.

        Parameters
        ----------
        default : int
            The stage's default.

        Returns
        -------
        int
            `levels` if it is set, else the count of whole numbers if they are few, else `default`.

        Examples
        --------
        >>> age.grid_levels(100), age.grid_levels(10)
        (51, 10)
        """
        is_few = self.integer and self.span < max(default, FEW_WHOLE_NUMBERS)
        return self.levels or (int(self.span) + 1 if is_few else default)

    def to_unit(self, values: Floats) -> Floats:
        """Clip values to the range and scale them to [0, 1].

        Parameters
        ----------
        values : ndarray
            Numbers in the column's units.

        Returns
        -------
        ndarray
            The inputs t for a mechanism.

        Examples
        --------
        >>> age.to_unit(np.array([18, 45, 70]))
        array([0. , 0.5, 1. ])
        """
        return (np.clip(values, self.low, self.high) - self.low) / self.span

    def from_unit(self, t: Floats) -> Floats:
        """Scale a mechanism's outputs back to the range, and round them if `integer` is set.

        Parameters
        ----------
        t : ndarray
            Outputs in [0, 1].

        Returns
        -------
        ndarray
            The values that reach the model.

        Examples
        --------
        >>> age.from_unit(np.array([0.0, 0.505]))
        array([20., 45.])
        """
        values = np.where(t >= 1, self.high, np.minimum(self.low + t * self.span, self.high))
        return np.rint(values) if self.integer else values

    def from_grid(self, t: Floats) -> Floats:
        """Scale grid points back as `from_unit` does, and remove the floating-point error.

        Scaling can leave 30 as 29.999999999999996, which may be on the other side of a model's cut.

        Parameters
        ----------
        t : ndarray
            Points of a grid in [0, 1].

        Returns
        -------
        ndarray
            The values that reach the model.

        Examples
        --------
        >>> Numeric(0, 100).from_grid(np.array([0.29])).tolist()
        [29.0]
        """
        values = self.from_unit(t)
        decimals = 13 - math.ceil(math.log10(max(abs(self.low), abs(self.high))))
        tidy = np.round(values, max(-300, min(decimals, 300)))
        rounding_only = np.abs(tidy - values) <= 4 * np.spacing(max(-self.low, self.high))
        inside = (t > 0) & (t < 1)
        return np.where(rounding_only & inside, np.clip(tidy, self.low, self.high), values)


@dataclass(frozen=True, init=False)
class Categorical:
    """Declare a private column as one of a set of values, randomised by randomized response.

    Parameters
    ----------
    categories : iterable of str, number or bool
        Two or more distinct values.
    share : float, default 1
        The column's weight when a total ε is split among the columns.
    collect : bool, default True
        If false, the column is not collected and spends no ε. The model then gets `fill` for
        everyone, or a random value if there is no `fill`.
    fill : optional
        The category that replaces a missing value before the noise. An audit's default is the
        commonest one.
    one_hot : iterable of str or None, optional
        For an answer that the model takes as indicator columns, the column of each category in
        order, with None for one that was dropped. The answer's name is then not a column.

    Examples
    --------
    >>> status = Categorical(["single", "married"], fill="married")
    >>> status.categories
    ('single', 'married')
    >>> Categorical(["F", "M"], one_hot=[None, "sex_M"]).indicators
    ('sex_M',)
    """

    categories: tuple[Any, ...]
    share: float
    collect: bool
    fill: Any
    one_hot: OneHot | None

    def __init__(
        self,
        categories: Iterable[Any],
        *,
        share: float = 1.0,
        collect: bool = True,
        fill: Any = None,
        one_hot: Iterable[str | None] | None = None,
    ) -> None:
        if isinstance(categories, str) or not isinstance(categories, Iterable):
            raise InputError(f"categories is {categories!r}. Give a list of values.")
        values = tuple(v.item() if isinstance(v, np.generic) else v for v in categories)
        if isinstance(categories, set | frozenset):
            if one_hot is not None:
                raise InputError("categories is a set, and one_hot needs an order. Give a list.")
            values = tuple(sorted(values, key=str))
        if not all(isinstance(value, str | bool) or is_finite_number(value) for value in values):
            raise InputError(
                f"categories are {listing(values)}. Give text, finite numbers or booleans; a "
                "missing value is not a category, and is replaced by `fill`."
            )
        if len(values) < 2 or len(set(values)) < len(values):
            raise InputError(f"categories are [{listing(values)}]. Give two or more, each once.")
        _check_share(share)
        if fill is not None:
            if not np.isscalar(fill) or fill not in values:
                raise InputError(f"fill is {fill!r}. Give one of {listing(values)}.")
            fill = values[values.index(fill)]
        one_hot = None if one_hot is None else _checked_one_hot(one_hot, len(values))
        vars(self).update(categories=values, fill=fill, one_hot=one_hot)
        vars(self).update(share=share, collect=collect)

    def with_share(self, share: float, fill: Any = None) -> "Categorical":
        """Copy the domain with another share of the budget.

        Parameters
        ----------
        share : float
            The new share. With 0, the column is not collected.
        fill : optional
            The new fill. Without one, a collected column keeps its fill, and any other has none.

        Returns
        -------
        Categorical
            The copy.

        Examples
        --------
        >>> status.with_share(2).share
        2
        """
        fill = self.fill if share and fill is None else fill
        return replace(self, share=share or 1.0, collect=share > 0, fill=fill)

    def filled(self, codes: Ints) -> Ints:
        """Replace each missing answer by `fill`, or by the first category if there is no fill.

        Parameters
        ----------
        codes : ndarray
            Positions among the categories, with a negative number for a missing answer.

        Returns
        -------
        ndarray
            A copy with none missing.

        Examples
        --------
        >>> status.filled(np.array([0, -1]))
        array([0, 1])
        """
        code = 0 if self.fill is None else self.categories.index(self.fill)
        return np.where(codes < 0, code, codes)

    @property
    def indicators(self) -> tuple[str, ...]:
        """The columns of `one_hot`, without the one that was dropped."""
        return tuple(filter(None, self.one_hot or ()))


Domain = Numeric | Categorical


def _checked_one_hot(columns: Any, categories: int) -> OneHot:
    """Return `one_hot` as a tuple, after checking that it has one column for each category."""
    if isinstance(columns, str | set | frozenset | Mapping) or not isinstance(columns, Iterable):
        raise InputError(f"one_hot is {columns!r}. Give a list of columns, one for each category.")
    # TOML has no None, and the audit names every column by text.
    names = tuple(None if name is None else str(name) or None for name in columns)
    if len(names) != categories:
        raise InputError(
            f"one_hot has {len(names)} entries for {categories} categories. Give a column for "
            'each, in their order, with None (in TOML, "") for one that was dropped.'
        )
    if len(set(names)) < len(names):
        raise InputError(f"one_hot is [{listing(names)}]. Give each once, and drop at most one.")
    return names


def check_apart(inputs: Mapping[str, Sequence[str]]) -> None:
    """Refuse a column that belongs to two private answers, since it would spend ε twice.

    `inputs` maps each private name to its indicator columns, if it has any.
    """
    uses = Counter(column for name, indicators in inputs.items() for column in {name, *indicators})
    if shared := [column for column, count in uses.items() if count > 1]:
        raise InputError(
            f"More than one private answer covers {listing(shared)}. A column in `one_hot` is "
            "private already: declare it there alone."
        )
    if named := [name for name, indicators in inputs.items() if name in indicators]:
        fault = f"{listing(named)} names both an answer and one of its `one_hot` columns"
        raise InputError(f"{fault}. Give the answer another name.")


def codes_of(indicators: Floats, one_hot: OneHot) -> Ints:
    """Read each row's category from its indicator columns.

    The code is `MISSING` where all are NaN, or where all are 0 and no column was dropped. It is
    `UNCLEAR` for any other row that does not name exactly one category.
    """
    places = np.array([place for place, name in enumerate(one_hot) if name])
    ones, clean = (indicators == 1).sum(axis=1), np.isin(indicators, (0, 1)).all(axis=1)
    all_zeros = one_hot.index(None) if None in one_hot else MISSING
    cases = [clean & (ones == 1), clean & (ones == 0), np.isnan(indicators).all(axis=1)]
    return np.select(cases, [places[(indicators == 1).argmax(axis=1)], all_zeros, MISSING], UNCLEAR)


def indicators_of(codes: Array, one_hot: OneHot, *, blank: bool) -> dict[str, Ints]:
    """Write categories as indicator columns of 0 and 1.

    A missing answer is -1 in all of them if `blank`, and otherwise 0. `codes` may also be an
    encoding's table, whose rows have 1 for each of several categories.
    """
    marks = codes == 1 if codes.ndim == 2 else codes[:, None] == np.arange(len(one_hot))
    gaps = codes == MISSING if blank and codes.ndim == 1 else False
    return {name: np.where(gaps, MISSING, marks[:, at]) for at, name in enumerate(one_hot) if name}


def indicators_in(domain: Domain | None) -> tuple[str, ...]:
    """The domain's indicator columns. Only a one-hot answer has any."""
    return domain.indicators if isinstance(domain, Categorical) else ()


def by_input(private: Mapping[str, Domain | None]) -> dict[str, Domain | None]:
    """Key the domains by the model's inputs. A one-hot answer's indicators each have None."""
    inputs: dict[str, Domain | None] = {}
    for name, domain in private.items():
        inputs |= dict.fromkeys(indicators_in(domain)) or {name: domain}
    return inputs
