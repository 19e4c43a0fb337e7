"""Growing a plan's cells: a regression tree from the private columns to each response's gain.

A plan is published, so its cuts and responses are round numbers that many people share.

The values that a plan might give the model. Each column has an array, with one per response.

A plan is published, so no response is taken from a row. Each is put together column by column,
from values that many people share.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from itertools import count
from typing import Any

import numpy as np
from sklearn.tree import DecisionTreeRegressor

from ldpaudit.attach.subject import Subject
from ldpaudit.data.groups import FEW_PEOPLE
from ldpaudit.data.private import PrivateValues
from ldpaudit.inference.enumeration import combinations
from ldpaudit.mechanisms import Categorical, Domain, Numeric
from ldpaudit.numerics import Array, Bools, Floats, Ints
from ldpaudit.plans.columns import Column
from ldpaudit.plans.parts import Leaf, Node, Split, find_cells

_FEWEST_STEPS = 20
_COARSER_STEPS = [digit * 10**power for power in range(7) for digit in (1, 2, 5)]


def decimals_for(values: Floats, domain: Numeric) -> int:
    """Those that leave 20 to 200 steps over the middle of the values. Whole numbers stay whole."""
    present = np.clip(values[~np.isnan(values)], domain.low, domain.high)
    spread = float(np.ptp(np.quantile(present, [0.1, 0.9]))) if present.size else 0.0
    decimals = -math.floor(math.log10((spread or domain.span / 10) / _FEWEST_STEPS))
    is_whole = domain.integer or (present.size and not (present % 1).any())
    return min(decimals, 0) if is_whole else decimals


def rounded(values: Floats, decimals: int, domain: Numeric) -> Floats:
    return (
        np.clip(
            np.round(np.clip(values, domain.low, domain.high), decimals), domain.low, domain.high
        )
        + 0.0
    )


def is_common(values: Array, persons: Ints | None) -> Array:
    """By row, whether at least ten people hold its value. A value may be a row of a table."""
    codes = np.unique(values, axis=0, return_inverse=True)[1].ravel()
    held = codes if persons is None else np.unique([codes, persons], axis=1)[0]
    return np.bincount(held)[codes] >= FEW_PEOPLE


def common_numbers(values: Floats, persons: Ints | None, domain: Numeric) -> Floats:
    """The round numbers that at least ten people's values round to, in order. Where values are
    sparse, as in a long tail, only coarser steps gather that many."""
    decimals, present = decimals_for(values, domain), ~np.isnan(values)
    values = np.clip(values[present], domain.low, domain.high)
    persons = None if persons is None else persons[present]
    found = []
    for step in np.multiply(_COARSER_STEPS, 10.0**-decimals):
        nearest = np.round(values / step) * step
        found.append(nearest[is_common(nearest, persons)])
    return np.unique(rounded(np.concatenate(found), decimals, domain))


Values = dict[str, Array]

_DRAWN, _TRIED = 1000, 150
_NEIGHBOURS = 60
_QUANTILES = np.array([0.02, 0.07, 0.15, 0.25, 0.35, 0.5, 0.65, 0.75, 0.85, 0.93, 0.98])
_MOST_CATEGORIES = 24
_NEARLY_ALL = 0.8


def taken(values: Mapping[str, Array], places: Ints | Bools) -> Values:
    return {name: column[places] for name, column in values.items()}


def _table(values: Mapping[str, Array]) -> Floats:
    """By response and column, with a gap that equals other gaps."""
    return np.nan_to_num(np.column_stack(list(values.values())).astype(float), nan=np.inf)


def joined(*several: Mapping[str, Array]) -> Values:
    """In order, and each once."""
    values = {name: np.concatenate([some[name] for some in several]) for name in several[0]}
    return taken(values, np.sort(np.unique(_table(values), axis=0, return_index=True)[1]))


def as_stored(value: Any, domain: Domain) -> Any:
    if isinstance(domain, Numeric):
        return None if np.isnan(value) else (int if domain.integer else float)(value)
    return None if value < 0 else domain.categories[value]


def _of_numbers(
    column: PrivateValues, domain: Numeric, persons: Ints | None
) -> tuple[Floats, float, Floats]:
    """The levels, the usual value, and the common value that is nearest to each row's."""
    common = np.union1d(common_numbers(column.values, persons, domain), [domain.low, domain.high])
    nearest = common[np.searchsorted((common[1:] + common[:-1]) / 2, column.values)]
    present = common if column.missing.all() else nearest[~column.missing]
    inner = np.quantile(present, _QUANTILES, method="nearest")
    usual = np.median(inner) if domain.fill is None else domain.fill
    return np.union1d(inner, [domain.low, domain.high]), usual, nearest


def _of_categories(
    column: PrivateValues, domain: Categorical, persons: Ints | None
) -> tuple[Ints, int, Ints]:
    """Likewise. The commonest category takes the place of a rare one."""
    common = is_common(column.values, persons) & ~column.missing
    counts = np.bincount(column.values[common], minlength=len(domain.categories))
    # Where no category is common, the declared ones serve in their own order.
    most = min(np.count_nonzero(counts) or len(counts), _MOST_CATEGORIES)
    levels = np.argsort(-counts, kind="stable")[:most]
    usual = levels[0] if domain.fill is None else domain.categories.index(domain.fill)
    return levels, usual, np.where(common, column.values, levels[0])


class Responses:
    def __init__(
        self, subject: Subject, constant: Collection[str], rng: np.random.Generator
    ) -> None:
        """The columns in `constant`, and those that are not collected, have one value in all."""
        self._rng, persons = rng, subject.persons
        self.levels: Values = {}
        """For each column, some values from all over its domain."""
        self.common: Values = {}
        """For each collected column and row, the nearest value that many people share."""
        sources: Values = {}
        records: Values = {}
        for name, column in subject.test.private.items():
            domain, values = column.domain, column.values
            levels: Array
            nearest: Array
            if isinstance(domain, Numeric):
                levels, usual, nearest = _of_numbers(column, domain, persons)
                values = rounded(values, decimals_for(values, domain), domain)
            else:
                levels, usual, nearest = _of_categories(column, domain, persons)
            gaps = column.missing & is_common(column.missing, persons)
            common = sources[name] = np.where(
                gaps, values, np.where(column.missing, usual, nearest)
            )
            self.levels[name] = np.concatenate([levels, values[gaps][:1]])
            if name in constant or not domain.collect:
                self.levels[name], sources[name] = np.array([usual]), np.full(len(values), usual)
            if domain.collect:
                records[name], self.common[name] = values, common
        self._drawn = self._draw(sources, subject)
        self._collected, table = list(records), _table(records)
        self._rare = np.unique(table[~is_common(table, persons)], axis=0)
        # A likeness to somebody means nothing where the domain is small, or where nearly every
        # made-up response has one.
        is_large = math.prod(len(np.unique(column)) for column in table.T) > subject.people
        distances = self._distances(self._drawn)
        self._least_distance = sum(
            is_large and np.mean(distances <= apart) < _NEARLY_ALL for apart in (0, 1)
        )

    def _draw(self, common: Values, subject: Subject) -> Values:
        """For each predicted class alike, with every column drawn apart from the others."""
        clean = subject.clean
        classes = np.unique(clean[is_common(clean, subject.persons)])
        sources = [np.flatnonzero(clean == code) for code in classes] or [np.arange(len(clean))]
        each = math.ceil(_DRAWN / len(sources))
        return {
            name: values[np.ravel([self._rng.choice(rows, each) for rows in sources], order="F")]
            for name, values in common.items()
        }

    def _distances(self, values: Values) -> Ints:
        """In how many columns each response differs from the nearest rare record; 2 at most."""
        table = _table({name: values[name] for name in self._collected})
        return np.array([(self._rare != row).sum(axis=1).min(initial=2) for row in table])

    def _unlike_anybody(self, values: Values) -> Ints:
        """The places of those that do not happen to be a rare record, or one value from it."""
        return np.flatnonzero(self._distances(values) >= self._least_distance)

    def first(self) -> Values:
        """Some made-up responses; and all combinations of the levels, if they are few."""
        found = [taken(self._drawn, self._unlike_anybody(self._drawn)[:_TRIED])]
        if math.prod(map(len, self.levels.values())) <= _TRIED / 2:
            every = combinations([{name: levels} for name, levels in self.levels.items()])
            found.append(taken(every, self._unlike_anybody(every)))
        return joined(*found)

    def near(self, values: Values) -> Values:
        """Some of these, each with another level in one column."""
        count = len(next(iter(values.values())))
        found = [
            taken(values, np.arange(count).repeat(len(levels))) | {name: np.tile(levels, count)}
            for name, levels in self.levels.items()
        ]
        every = joined(*found)
        return taken(every, self._rng.permutation(self._unlike_anybody(every))[:_NEIGHBOURS])


FEWEST_ROWS = 20
_MOST_DEPTH = 24
_DIRECTIONS = 12
_ORDERS = 2

_Feature = tuple[str, Floats, Callable[[float], dict[str, Any]]]
"""A column, each row's rank in it, and the question that a threshold on the ranks stands for."""


def _main_directions(table: Floats, most: int) -> Floats:
    """The table along the directions in which its rows differ most."""
    table = table - table.mean(axis=0)
    return table @ np.linalg.eigh(table.T @ table)[1][:, ::-1][:, :most]


def _of_number(name: str, column: PrivateValues, domain: Numeric, persons: Ints | None) -> _Feature:
    decimals, values = (
        decimals_for(column.values, domain),
        np.clip(column.values, domain.low, domain.high),
    )
    common = common_numbers(column.values, persons, domain)
    # The next step up separates values that were rounded down from those above them.
    cuts = np.unique(np.round([common, common + 10.0**-decimals], decimals)) + 0.0
    cuts = cuts[(cuts >= domain.low) & (cuts < domain.high)]
    # As a float32, 6.4 is 6.4000001. A client that gets "6.4" must find it on the same side.
    is_straddled = np.isin(narrow := cuts.astype(np.float32).astype(float), values) & (
        narrow > cuts
    )
    cuts = np.where(is_straddled, np.round(cuts + 10.0 ** -(decimals + 1), decimals + 1), cuts)

    def question(rank: float) -> dict[str, Any]:
        return {"at_most": float(cuts[int(rank)])} if rank < len(cuts) else {}

    return name, np.where(column.missing, np.nan, np.searchsorted(cuts, values)), question


def _of_category(
    name: str, column: PrivateValues, domain: Categorical, gains: Floats, persons: Ints | None
) -> list[_Feature]:
    """Ordered by their mean gain, a threshold finds the best subset (Breiman et al. 1984).

    Rare categories go together, in the middle, so that no question is about a few people.
    """
    size, codes = len(domain.categories), column.values[~column.missing]
    counts, sums = np.bincount(codes, minlength=size), np.zeros((size, gains.shape[1]))
    np.add.at(sums, codes, gains[~column.missing])
    common = np.isin(np.arange(size), column.values[is_common(column.values, persons)])
    means = np.where(common[:, None], sums / np.maximum(counts, 1)[:, None], 0.0)

    def question(ranks: Ints, rank: float) -> dict[str, Any]:
        among = tuple(domain.categories[code] for code in np.flatnonzero(ranks <= rank))
        return {"among": among} if len(among) < size else {}

    orders = [
        np.unique(own.round(9), return_inverse=True)[1]
        for own in _main_directions(means, _ORDERS).T
    ]
    return [
        (name, np.where(column.missing, np.nan, ranks[column.values]), partial(question, ranks))
        for ranks in orders
    ]


def grow_cells(
    subject: Subject, names: Sequence[str], gains: Floats, most: int
) -> tuple[Node, Ints]:
    """The tree, with a cell for each leaf, and each row's cell. `gains` is by row and response."""
    private, persons = {name: subject.test.private[name] for name in names}, subject.persons
    # Only the differences between a row's responses bear on the choice among them.
    gains = gains - gains.mean(axis=1, keepdims=True)
    gains = _main_directions(gains / (np.abs(gains).max() or 1.0), _DIRECTIONS)
    features: list[_Feature] = []
    for name, column in private.items():
        if isinstance(column.domain, Numeric):
            features.append(_of_number(name, column, column.domain, persons))
        else:
            features += _of_category(name, column, column.domain, gains, persons)
    # Each person weighs 1 in all, so that no cell is one person's many rows.
    weights = np.ones(len(gains)) if persons is None else 1 / np.bincount(persons)[persons]
    grower = DecisionTreeRegressor(
        max_leaf_nodes=most,
        max_depth=_MOST_DEPTH,
        min_samples_leaf=FEWEST_ROWS,
        min_weight_fraction_leaf=min(0.5, FEW_PEOPLE / subject.people),
        min_impurity_decrease=1e-12,
        random_state=0,
    )
    tree = grower.fit(np.column_stack([ranks for _, ranks, _ in features]), gains, weights).tree_
    columns, numbers = {name: Column.of(own.domain) for name, own in private.items()}, count()

    def node(place: int) -> Node:
        if tree.children_left[place] < 0:
            return Leaf(cell=next(numbers))
        name, _, question = features[tree.feature[place]]
        return Split(
            column=name,
            **question(tree.threshold[place]),
            missing="yes" if tree.missing_go_to_left[place] else "no",
            yes=node(tree.children_left[place]),
            no=node(tree.children_right[place]),
        )

    root = node(0)
    return root, find_cells(root, {name: own.values for name, own in private.items()}, columns)
