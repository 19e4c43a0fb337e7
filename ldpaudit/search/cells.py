"""The two raw materials of a plan: its possible responses, and its cells.

A response is a tuple of private values that the model gets in place of the true ones. A cell is a
set of private values that share their response probabilities. The cells are the leaves of a
regression tree from the private columns to what each response is worth for a row.

A plan is published, so it must describe nobody. No response is taken from a row: each is put
together column by column, from categories and round numbers that at least ten people share. The
tree's cuts lie at such numbers too, or one step above. A response that happens to equal a record of
under ten people, or to be one value away from it, is not used, unless the domain is so small that
such a likeness is usual. ε does not protect the design rows: a plan is still a statistic of them.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import pandas as pd
from sklearn.tree import DecisionTreeRegressor

from ldpaudit.attach.subject import Subject
from ldpaudit.data.groups import FEW_PEOPLE
from ldpaudit.data.rows import PrivateValues
from ldpaudit.domains import Categorical, Domain, Numeric
from ldpaudit.inference.enumeration import combinations
from ldpaudit.numerics import Array, Floats, Ints
from ldpaudit.plans.columns import columns_of
from ldpaudit.plans.parts import Leaf, Node, Split, find_cells

Values = dict[str, Array]
"""Some responses: for each column, an array with its value or category code in each response."""

FEWEST_ROWS = 20
"""The fewest design rows in a cell."""
_FEWEST_STEPS = 20
_COARSER_STEPS = [digit * 10**power for power in range(7) for digit in (1, 2, 5)]
_DRAWN, _TRIED, _NEIGHBOURS = 1000, 150, 60
"""How many responses are made up, how many are tried at first, and how many in a later round."""
_QUANTILES = np.array([0.02, 0.07, 0.15, 0.25, 0.35, 0.5, 0.65, 0.75, 0.85, 0.93, 0.98])
_MOST_CATEGORIES = 24
_NEARLY_ALL = 0.8
_MOST_DEPTH, _DIRECTIONS, _CATEGORY_ORDERS = 24, 12, 2


def _decimals(values: Floats, domain: Numeric) -> int:
    """Return the decimals that leave 20 to 200 steps over the middle 80% of the values.

    Whole numbers stay whole.
    """
    present = np.clip(values[~np.isnan(values)], domain.low, domain.high)
    spread = float(np.ptp(np.quantile(present, [0.1, 0.9]))) if present.size else 0.0
    decimals = -math.floor(math.log10((spread or domain.span / 10) / _FEWEST_STEPS))
    is_whole = domain.integer or (present.size and not (present % 1).any())
    return min(decimals, 0) if is_whole else decimals


def _rounded(values: Floats, decimals: int, domain: Numeric) -> Floats:
    """Round the values within their domain. Adding 0 turns -0.0 into 0.0."""
    return values.clip(domain.low, domain.high).round(decimals).clip(domain.low, domain.high) + 0.0


def _is_common(values: Array, persons: Ints | None) -> Array:
    """Mark the rows whose value at least ten people hold."""
    codes = pd.factorize(values, use_na_sentinel=False)[0]
    held = codes if persons is None else np.unique([codes, persons], axis=1)[0]
    return np.bincount(held)[codes] >= FEW_PEOPLE


def common_numbers(values: Floats, persons: Ints | None, domain: Numeric) -> Floats:
    """Return the round numbers that at least ten people's values round to, in order.

    Where values are sparse, as in a long tail, only coarser steps gather that many.
    """
    decimals, present = _decimals(values, domain), ~np.isnan(values)
    values = np.clip(values[present], domain.low, domain.high)
    persons = None if persons is None else persons[present]
    grids = (np.round(values / s) * s for s in np.multiply(_COARSER_STEPS, 10.0**-decimals))
    common = [pd.unique(nearest[_is_common(nearest, persons)]) for nearest in grids]
    return np.unique(_rounded(np.concatenate(common), decimals, domain))


def size_of(values: Values) -> int:
    """Count the responses."""
    return len(next(iter(values.values())))


def take(values: Values, places: Ints) -> Values:
    """Return the responses at these positions."""
    return {name: column[places] for name, column in values.items()}


def _table(values: Values) -> Floats:
    """Return the responses as the rows of a table, in which all missing values are equal."""
    return np.nan_to_num(np.column_stack(list(values.values())).astype(float), nan=np.inf)


def distinct(*several: Values) -> Values:
    """Join sets of responses, keeping the first of any that are equal."""
    values = {name: np.concatenate([some[name] for some in several]) for name in several[0]}
    return take(values, np.sort(np.unique(_table(values), axis=0, return_index=True)[1]))


def _as_stored(value: Any, domain: Domain) -> Any:
    """Turn a number or a category code into its value in `plan.json`, with None for missing."""
    if isinstance(domain, Numeric):
        return None if np.isnan(value) else (int if domain.integer else float)(value)
    return None if value < 0 else domain.categories[value]


def stored(values: Values, domains: Mapping[str, Domain]) -> list[dict[str, Any]]:
    """Return the responses as `plan.json` lists them."""
    places = range(size_of(values))
    return [{name: _as_stored(v[i], domains[name]) for name, v in values.items()} for i in places]


def _nearest_common(
    column: PrivateValues, domain: Numeric, persons: Ints | None, numbers: Floats
) -> Floats:
    """Move each number to the nearest of a column's common numbers and its domain's ends."""
    common = np.union1d(common_numbers(column.values, persons, domain), [domain.low, domain.high])
    return common[np.searchsorted((common[1:] + common[:-1]) / 2, numbers)]


def _common_values(column: PrivateValues, persons: Ints | None) -> tuple[Array, Any, Array]:
    """Return some common values from all over a column, its usual value, and for each row the
    nearest common value. The commonest category takes the place of a rare one."""
    domain, values = column.domain, column.values
    if isinstance(domain, Numeric):
        ends = np.array([domain.low, domain.high], float)
        nearest = _nearest_common(column, domain, persons, values)
        present = ends if column.missing.all() else nearest[~column.missing]
        inner = np.quantile(present, _QUANTILES, method="nearest")
        usual = np.median(inner) if domain.fill is None else domain.fill
        return np.union1d(inner, ends), usual, nearest
    is_common = _is_common(values, persons) & ~column.missing
    counts = np.bincount(values[is_common], minlength=len(domain.categories))
    # Where no category is common, the declared ones serve in their own order.
    most = min(np.count_nonzero(counts) or len(counts), _MOST_CATEGORIES)
    levels = np.argsort(-counts, kind="stable")[:most]
    code = levels[0] if domain.fill is None else domain.categories.index(domain.fill)
    return levels, code, np.where(is_common, values, levels[0])


class ResponseMaker:
    """Makes up responses from common values, and drops any that resembles a rare record."""

    def __init__(
        self, subject: Subject, constant: Collection[str], rng: np.random.Generator
    ) -> None:
        """The columns in `constant`, and those that are not collected, always have one value."""
        self._subject, self._rng, persons = subject, rng, subject.persons
        self.levels: Values = {}
        """For each column, some common values from all over its domain."""
        self.common: Values = {}
        """For each collected column and row, the nearest value that many people share."""
        self.usual: dict[str, Any] = {}
        """For each column, its fill, or else its median or its commonest category."""
        self.missing: dict[str, Any] = {}
        """For each column in which many people have no value, what stands for that."""
        sources, records = {}, {}
        for name, column in subject.test.private.items():
            domain, values = column.domain, column.values
            levels, usual, nearest = _common_values(column, persons)
            if isinstance(domain, Numeric):
                values = _rounded(values, _decimals(values, domain), domain)
            # A missing value may be a response too, if many people have one.
            gaps = column.missing & _is_common(column.missing, persons)
            sources[name] = np.where(gaps, values, np.where(column.missing, usual, nearest))
            self.levels[name] = np.concatenate([levels, values[gaps][:1]])
            self.usual[name] = usual
            if gaps.any():
                self.missing[name] = values[gaps][0]
            if domain.collect:
                records[name], self.common[name] = values, sources[name]
            if name in constant or not domain.collect:
                self.levels[name], sources[name] = np.array([usual]), np.full(len(values), usual)
        self._drawn, table = self.draw(sources, _DRAWN), _table(records)
        is_rare = ~_is_common(np.unique(table, axis=0, return_inverse=True)[1].ravel(), persons)
        self._rare = np.asfortranarray(np.unique(table[is_rare], axis=0))
        # A likeness to somebody means nothing where the domain is small, or where nearly every
        # made-up response has one.
        is_large = math.prod(len(np.unique(column)) for column in table.T) > subject.people
        distances = self._distances(self._drawn)
        is_unusual = [np.mean(distances <= apart) < _NEARLY_ALL for apart in (0, 1)]
        self._least_distance = sum(is_unusual) if is_large else 0

    def first(self) -> Values:
        """Return some made-up responses, and all combinations of the levels if those are few."""
        responses = [take(self._drawn, self.unlike_anybody(self._drawn)[:_TRIED])]
        if math.prod(map(len, self.levels.values())) <= _TRIED / 2:
            every = combinations([{name: levels} for name, levels in self.levels.items()])
            responses.append(take(every, self.unlike_anybody(every)))
        return distinct(*responses)

    def near(self, values: Values) -> Values:
        """Return some neighbours of these responses, which have another level in one column."""
        size = size_of(values)
        changed = [
            take(values, np.arange(size).repeat(len(levels))) | {name: np.tile(levels, size)}
            for name, levels in self.levels.items()
        ]
        every = distinct(*changed)
        return take(every, self._rng.permutation(self.unlike_anybody(every))[:_NEIGHBOURS])

    def draw(self, common: Values, size: int) -> Values:
        """Draw about `size` responses, as many for each predicted class, and every column from a
        different row."""
        clean = self._subject.clean
        classes = np.unique(clean[_is_common(clean, self._subject.persons)])
        sources = [np.flatnonzero(clean == code) for code in classes] or [np.arange(len(clean))]
        each = math.ceil(size / len(sources))
        return {
            name: values[np.ravel([self._rng.choice(rows, each) for rows in sources], order="F")]
            for name, values in common.items()
        }

    def rounded(self, values: Values) -> Values:
        """Move each number of a collected column to the nearest one that a plan may publish."""
        subject, rounded = self._subject, dict(values)
        for name in subject.numeric.keys() & self.common:
            column, domain = subject.test.private[name], subject.numeric[name]
            nearest = _nearest_common(column, domain, subject.persons, values[name])
            rounded[name] = np.where(np.isnan(values[name]), np.nan, nearest)
        return rounded

    def _distances(self, values: Values) -> Ints:
        """Count the columns, up to 2, that part each response from the nearest rare record."""
        table = _table({name: values[name] for name in self.common})
        return np.array([(self._rare != row).sum(axis=1).min(initial=2) for row in table])

    def unlike_anybody(self, values: Values) -> Ints:
        """Return the positions of the responses that are far enough from every rare record."""
        return np.flatnonzero(self._distances(values) >= self._least_distance)


_Feature = tuple[str, Floats, Callable[[float], Mapping[str, Any]]]
"""An input of the tree: its column, each row's rank, and a function that turns a threshold on the
ranks into the question that a plan asks."""


def _principal_components(table: Floats, most: int) -> Floats:
    table = table - table.mean(axis=0)
    return table @ np.linalg.eigh(table.T @ table)[1][:, ::-1][:, :most]


def _numeric_feature(
    name: str, values: Floats, domain: Numeric, persons: Ints | None, points: Floats
) -> _Feature:
    """Rank the points by the round numbers at which a plan may cut a column with these values."""
    decimals, common = _decimals(values, domain), common_numbers(values, persons, domain)
    values = np.clip(values, domain.low, domain.high)
    # The next step up separates values that were rounded down from those above them.
    cuts = np.unique(np.round([common, common + 10.0**-decimals], decimals)) + 0.0
    cuts = cuts[(cuts >= domain.low) & (cuts < domain.high)]
    # As a float32, 6.4 is 6.4000001. A client that gets "6.4" must find it on the same side.
    narrow = cuts.astype(np.float32).astype(float)
    is_straddled = np.isin(narrow, values) & (narrow > cuts)
    cuts = np.where(is_straddled, np.round(cuts + 10.0 ** -(decimals + 1), decimals + 1), cuts)

    def question(rank: float) -> dict[str, float]:
        return {"at_most": float(cuts[int(rank)])} if rank < len(cuts) else {}

    ranks = np.searchsorted(cuts, np.clip(points, domain.low, domain.high))
    return name, np.where(np.isnan(points), np.nan, ranks), question


def _categorical_features(
    name: str, values: Ints, domain: Categorical, persons: Ints | None, points: Ints, gains: Floats
) -> Iterator[_Feature]:
    """Rank the categories by their points' mean gain, once for each of its main directions.

    A threshold on such ranks finds the best subset (Breiman et al. 1984). Rare categories go
    together, in the middle, so that no question is about a few people.
    """
    size, codes = len(domain.categories), points[points >= 0]
    counts, sums = np.bincount(codes, minlength=size), np.zeros((size, gains.shape[1]))
    np.add.at(sums, codes, gains[points >= 0])
    is_common = np.isin(np.arange(size), values[_is_common(values, persons)])
    means = np.where(is_common[:, None], sums / np.maximum(counts, 1)[:, None], 0.0)

    def question(ranks: Ints, rank: float) -> dict[str, tuple[object, ...]]:
        among = tuple(domain.categories[code] for code in np.flatnonzero(ranks <= rank))
        return {"among": among} if len(among) < size else {}

    for component in _principal_components(means, _CATEGORY_ORDERS).T:
        ranks = np.unique(component.round(9), return_inverse=True)[1]
        yield name, np.where(points < 0, np.nan, ranks[points]), partial(question, ranks)


def grow_cells(
    subject: Subject, names: Sequence[str], gains: Floats, most: int, made_up: Values | None = None
) -> tuple[Node, Ints]:
    """Grow a tree of at most `most` cells over these columns. Return it, and each row's cell.

    `gains` says what each response is worth for each row. Points that are `made_up` take the rows'
    place. They describe nobody, so their cells may be small, but the rows still say where a cut may
    lie.
    """
    private, persons = {name: subject.test.private[name] for name in names}, subject.persons
    # Only the differences between a row's responses bear on the choice among them.
    gains = gains - gains.mean(axis=1, keepdims=True)
    gains = _principal_components(gains / (np.abs(gains).max() or 1.0), _DIRECTIONS)
    points = made_up or {name: column.values for name, column in private.items()}
    features: list[_Feature] = []
    for name, column in private.items():
        values, domain = column.values, column.domain
        if isinstance(domain, Numeric):
            features.append(_numeric_feature(name, values, domain, persons, points[name]))
        else:
            features += _categorical_features(name, values, domain, persons, points[name], gains)
    # Each person weighs 1 in all, so that no cell is one person's many rows.
    weights = None if made_up or persons is None else 1 / np.bincount(persons)[persons]
    regressor = DecisionTreeRegressor(
        max_leaf_nodes=most,
        max_depth=_MOST_DEPTH,
        min_samples_leaf=1 if made_up else FEWEST_ROWS,
        min_weight_fraction_leaf=0 if made_up else min(0.5, FEW_PEOPLE / subject.people),
        min_impurity_decrease=1e-12,
        random_state=0,
    )
    tree = regressor.fit(np.column_stack([ranks for _, ranks, _ in features]), gains, weights).tree_
    cell_numbers = count()

    def node(place: int) -> Node:
        if tree.children_left[place] < 0:
            return Leaf(cell=next(cell_numbers))
        name, _, question = features[tree.feature[place]]
        return Split(
            column=name,
            **question(tree.threshold[place]),
            missing="yes" if tree.missing_go_to_left[place] else "no",
            yes=node(tree.children_left[place]),
            no=node(tree.children_right[place]),
        )

    root = node(0)
    return root, find_cells(root, points, columns_of(subject.domains))
