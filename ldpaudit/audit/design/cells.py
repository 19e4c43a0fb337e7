"""Growing a plan's cells: a regression tree from the private columns to each response's gain."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import Any

import numpy as np
from sklearn.tree import DecisionTreeRegressor

from ldpaudit.arrays import Floats, Ints
from ldpaudit.audit.design.rounding import common_numbers, decimals_for, is_common
from ldpaudit.data.private import PrivateValues
from ldpaudit.data.sizes import FEW_PEOPLE
from ldpaudit.mechanisms import Categorical, Numeric
from ldpaudit.mechanisms.plans.cells import Leaf, Node, Split, find_cells
from ldpaudit.mechanisms.plans.columns import Column
from ldpaudit.subject import Subject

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
