"""The declared set of values of a private column.

One answer as indicator columns. None among the columns stands for one that was dropped.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np

from ldpaudit.errors import InputError, Problems, listing
from ldpaudit.mechanisms.base import check_levels, is_finite_number
from ldpaudit.numerics import Array, Floats, Ints

OneHot = tuple[str | None, ...]

MISSING = -1
UNCLEAR = -2
NONE_SET = -3
"""A missing answer that is 0 in every column, however a table writes its own."""


def checked_one_hot(columns: Any, categories: int) -> OneHot:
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
        raise InputError(
            f"one_hot is [{listing(names)}]. Give each column once, and drop at most one."
        )
    return names


def check_apart(inputs: Mapping[str, Sequence[str]]) -> None:
    """From each private name's indicator columns, if any. One set twice would spend ε twice."""
    uses = Counter(column for name, own in inputs.items() for column in {name, *own})
    if shared := [column for column, count in uses.items() if count > 1]:
        raise InputError(
            f"More than one private answer covers {listing(shared)}. A column in `one_hot` is "
            "private already: declare it there alone."
        )
    if named := [name for name, own in inputs.items() if name in own]:
        raise InputError(
            f"{listing(named)} names both an answer and one of its `one_hot` columns. Give the "
            "answer another name."
        )


def codes_of(indicators: Floats, one_hot: OneHot) -> Ints:
    """Each row's category, from its values in the columns that are there.

    It is `MISSING` where all are NaN, or all are 0 with no column dropped.
    """
    places = np.array([place for place, name in enumerate(one_hot) if name])
    ones, clean = (indicators == 1).sum(axis=1), np.isin(indicators, (0, 1)).all(axis=1)
    none = one_hot.index(None) if None in one_hot else MISSING
    return np.select(
        [clean & (ones == 1), clean & (ones == 0), np.isnan(indicators).all(axis=1)],
        [places[(indicators == 1).argmax(axis=1)], none, MISSING],
        UNCLEAR,
    )


def indicators_of(codes: Array, one_hot: OneHot, *, blank: bool) -> dict[str, Ints]:
    """Each column's 0 or 1. A missing answer is -1 in all of them if `blank`, and else 0.

    In the place of a code, a row may have 1 for each of several categories.
    """
    marks = codes == 1 if codes.ndim == 2 else codes[:, None] == np.arange(len(one_hot))
    gaps = codes == MISSING if blank and codes.ndim == 1 else False
    return {name: np.where(gaps, MISSING, marks[:, at]) for at, name in enumerate(one_hot) if name}


MOST_CATEGORIES = 10_000
INFERENCE_LEVELS = 100
TRAINING_LEVELS = 10
FEW_WHOLE_NUMBERS = 32
"""A column with up to this many whole numbers has a level for each, even in training."""


def tidy_sum(parts: Iterable[float]) -> float:
    """Add up budgets so that three times 0.1 is 0.3, and not 0.30000000000000004."""
    return float(f"{math.fsum(parts):.15g}")


def check_share(share: float) -> None:
    if not is_finite_number(share) or share <= 0:
        raise InputError(f"share is {share!r}. Give a number above 0.")


@dataclass(frozen=True)
class Numeric:
    """A range of numbers. Values outside it are clipped before they are randomised.

    `levels` is the grid of `rr` and `exponential`: 100 points in inference and 10 in training
    unless set. `integer` rounds the output, and gives each whole number one point if there are at
    most 100 (32 in training). `share` weighs the column in a total budget.
    `fill` replaces a missing value before the noise; unless set, it is the rounded median.
    With `collect` false, the column is not collected: the model gets `fill` for everyone, or
    else a random value, at ε = 0.

    >>> Numeric(20, 70, integer=True).to_unit(np.array([18, 45, 70]))
    array([0. , 0.5, 1. ])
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
        problems = Problems()
        ends = [self.low, self.high]
        if not all(map(is_finite_number, ends)) or not 0 < float(self.high) - self.low < math.inf:
            problems.add(f"range is {ends!r}. Give two finite numbers, the lower one first.")
        elif self.integer and any(end != round(end) for end in ends):
            problems.add(f"range is {ends!r}, but `integer` needs whole numbers at both ends.")
        else:
            object.__setattr__(self, "low", float(self.low))
            object.__setattr__(self, "high", float(self.high))
        if self.levels is not None:
            with problems.collect():
                check_levels(self.levels)
        with problems.collect():
            check_share(self.share)
        problems.raise_if_any()
        if (fill := self.fill) is not None:
            inside = is_finite_number(fill) and self.low <= fill <= self.high
            if not inside or (self.integer and fill != round(fill)):
                raise InputError(
                    f"fill is {fill!r}. Give a {'whole ' * self.integer}number from "
                    f"{self.low:.12g} to {self.high:.12g}."
                )
            object.__setattr__(self, "fill", float(fill))

    def with_share(self, share: float, fill: Any = None) -> "Numeric":
        """A share of 0 is not collected. A collected column keeps its fill unless given another."""
        fill = self.fill if share and fill is None else fill
        return replace(self, share=share or 1.0, collect=share > 0, fill=fill)

    def filled(self, values: Floats) -> Floats:
        """The values with `fill`, or else the range's low end, in place of each missing one."""
        return np.where(np.isnan(values), self.low if self.fill is None else self.fill, values)

    @property
    def span(self) -> float:
        return self.high - self.low

    def grid_levels(self, default: int) -> int:
        """More points than whole numbers would add noise and protect nothing more."""
        is_few = self.integer and self.span < max(default, FEW_WHOLE_NUMBERS)
        return self.levels or (int(self.span) + 1 if is_few else default)

    def to_unit(self, values: Floats) -> Floats:
        return (np.clip(values, self.low, self.high) - self.low) / self.span

    def from_unit(self, t: Floats) -> Floats:
        """The value that reaches the model."""
        values = np.where(t >= 1, self.high, np.minimum(self.low + t * self.span, self.high))
        return np.rint(values) if self.integer else values

    def from_grid(self, t: Floats) -> Floats:
        """Like `from_unit`, for outputs from a finite set.

        Scaling leaves 30 as 29.999999999999996, which may be the other side of a model's cut.
        """
        values = self.from_unit(t)
        decimals = 13 - math.ceil(math.log10(max(abs(self.low), abs(self.high))))
        tidy = np.round(values, max(-300, min(decimals, 300)))
        rounding_only = np.abs(tidy - values) <= 4 * np.spacing(max(-self.low, self.high))
        inside = (t > 0) & (t < 1)
        return np.where(rounding_only & inside, np.clip(tidy, self.low, self.high), values)


@dataclass(frozen=True, init=False)
class Categorical:
    """A set of values, randomised by randomized response. The keywords are `Numeric`'s.

    Unless it is set, `fill` is the commonest category.

    With `one_hot`, it is one answer that the model takes as these indicator columns, in the
    categories' order, and its own name is no column. None stands for a column that was dropped.

    >>> Categorical(["single", "married"], share=2)
    Categorical(categories=('single', 'married'), share=2, collect=True, fill=None, one_hot=None)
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
                raise InputError(
                    "categories is a set, which has no order. With one_hot, give a list."
                )
            values = tuple(sorted(values, key=str))
        if not all(isinstance(value, str | bool) or is_finite_number(value) for value in values):
            raise InputError(
                f"categories are {listing(values)}. Give text, finite numbers or booleans; a "
                "missing value is not a category, and is replaced by `fill`."
            )
        if len(values) < 2 or len(set(values)) < len(values):
            raise InputError(
                f"categories are [{listing(values)}]. Give two or more values, each once."
            )
        check_share(share)
        if fill is not None:
            if not np.isscalar(fill) or fill not in values:
                raise InputError(f"fill is {fill!r}. Give one of {listing(values)}.")
            fill = values[values.index(fill)]
        columns = None if one_hot is None else checked_one_hot(one_hot, len(values))
        object.__setattr__(self, "one_hot", columns)
        object.__setattr__(self, "fill", fill)
        object.__setattr__(self, "categories", values)
        object.__setattr__(self, "share", share)
        object.__setattr__(self, "collect", collect)

    def with_share(self, share: float, fill: Any = None) -> "Categorical":
        fill = self.fill if share and fill is None else fill
        return replace(self, share=share or 1.0, collect=share > 0, fill=fill)

    def filled(self, codes: Ints) -> Ints:
        """The codes with that of `fill`, or else the first, in place of each missing one."""
        code = 0 if self.fill is None else self.categories.index(self.fill)
        return np.where(codes < 0, code, codes)

    @property
    def indicators(self) -> tuple[str, ...]:
        """The columns of `one_hot` that are there."""
        return tuple(filter(None, self.one_hot or ()))


Domain = Numeric | Categorical


def indicators_in(domain: Domain | None) -> tuple[str, ...]:
    return domain.indicators if isinstance(domain, Categorical) else ()


def by_input(private: Mapping[str, Domain | None]) -> dict[str, Domain | None]:
    """With each one-hot answer's columns, which have no domain of their own, in its place."""
    found: dict[str, Domain | None] = {}
    for name, domain in private.items():
        found |= dict.fromkeys(indicators_in(domain)) or {name: domain}
    return found
