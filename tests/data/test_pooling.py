"""No sum over fewer than ten people follows from the published groups."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest

from ldpaudit.data.groups import Partition, pooled

pytestmark = pytest.mark.quick


def partitions(table, groupings):
    found = []
    for columns in groupings:
        codes, values = pd.MultiIndex.from_frame(table[list(columns)]).factorize(sort=True)
        found.append(Partition(tuple(columns), list(values), codes))
    return found


def table_of(counts, columns="ab"):
    cells = [cell.split() for cell, count in counts.items() for _ in range(count)]
    return pd.DataFrame(cells, columns=list(columns))


def sizes(partition):
    names = map(" & ".join, partition.values)
    return dict(zip(names, np.bincount(partition.codes).tolist(), strict=True))


def recoverable(table, published):
    """By brute force: a set of under ten people whose indicator is in the groups' span."""
    _, first, people = np.unique(table.to_numpy(str), axis=0, return_index=True, return_counts=True)
    groups = np.hstack([np.eye(len(p.values))[p.codes[first]] for p in published])
    outside_span = np.eye(len(first)) - groups @ np.linalg.pinv(groups)
    for count in range(1, 5):
        for cells in map(list, combinations(np.flatnonzero(people < 10), count)):
            if people[cells].sum() < 10 and np.allclose(outside_span[cells].sum(axis=0), 0):
                return cells
    return None


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ({"F": 60, "M": 40, "X": 1}, {"F": 60, "M and others": 41}),
        ({"F": 60, "M": 40, "X": 4, "Y": 6}, {"F": 60, "M": 40, "(others)": 10}),
        ({"F": 60, "M": 10}, {"F": 60, "M": 10}),
        ({"X": 4}, {"(others)": 4}),
    ],
)
def test_tiny_groups_are_pooled_with_the_next_smallest(counts, expected):
    (partition,) = pooled(partitions(table_of(counts, "a"), ["a"]))
    assert sizes(partition) == expected


def test_a_crossing_keeps_the_cells_that_hide_nobody():
    counts = {"F p": 3, "F q": 20, "F r": 300, "M p": 15, "M q": 25, "M r": 400, "X r": 1}
    sex, _, crossing = pooled(partitions(table_of(counts), ["a", "b", "ab"]))
    assert sizes(sex) == {"F and others": 324, "M": 440}
    assert sizes(crossing) == {
        "F and others & q and others": 23,
        "F and others & r": 301,
        "M & q and others": 40,
        "M & r": 400,
    }


def test_a_region_minus_its_towns_isolates_nobody():
    table = table_of({"N a": 2, "N b": 50, "N c": 70, "S d": 12, "S e": 40})
    published = pooled(partitions(table, ["b", "a"]))
    assert recoverable(table, published) is None
    assert sizes(published[0]) == {"b and others": 52, "c": 70, "d": 12, "e": 40}


def test_people_count_once_however_many_rows_and_groups_they_have():
    table = table_of({"A": 40, "B": 50, "X": 24, "Y": 24}, "a")
    persons = np.concatenate([np.arange(90), 90 + np.arange(48) % 6])
    (partition,) = pooled(partitions(table, ["a"]), persons)
    assert sizes(partition) == {"A and others": 88, "B": 50}


@pytest.mark.parametrize(
    ("shape", "groupings"),
    [
        ((2, 5), ["a", "b", "ab"]),
        ((4, 4), ["ab", "b", "a"]),
        ((3, 4), ["a", "ab"]),
        ((2, 3, 3), ["a", "b", "c", "abc"]),
        ((2, 3, 3), ["a", "b", "c", "ab", "ac", "abc"]),
    ],
)
def test_no_subtraction_isolates_under_ten_people(shape, groupings):
    rng, leaked_before, checked = np.random.default_rng(len(groupings)), 0, 0
    for _ in range(12):
        counts = rng.choice([0, 1, 2, 4, 7, 12, 30, 80], size=shape)
        cells = {" ".join(map(str, cell)): count for cell, count in np.ndenumerate(counts)}
        table = table_of(cells, "abc"[: len(shape)])
        given = partitions(table, groupings)
        published = pooled(given)
        leaked_before += recoverable(table, given) is not None
        # Columns that differ in only a few people are refused instead.
        if recoverable(table, [p for p in published if len(p.columns) == 1]) is None:
            checked += 1
            assert recoverable(table, published) is None, counts
    assert min(leaked_before, checked) > 8
