import math
from itertools import product

import numpy as np
import pytest
from scipy import stats

import ldpaudit
from ldpaudit.mechanisms import ENCODINGS

pytestmark = pytest.mark.quick

SIZE, TRUE = 5, 1
SUPPORTS = np.array(list(product([False, True], repeat=SIZE)))


def bits(true, other):
    chances = np.where(np.arange(SIZE) == TRUE, true, other)
    return np.where(SUPPORTS, chances, 1 - chances).prod(axis=1)


def hashed(odds):
    """The protocol itself, over every hash function and every reported bucket."""
    buckets = round(odds) + 1
    hashes = np.array(list(product(range(buckets), repeat=SIZE)))
    found = np.zeros(len(SUPPORTS))
    for bucket in range(buckets):
        supports = hashes == bucket
        np.add.at(found, number(supports), np.where(supports[:, TRUE], odds, 1))
    return found


def subsets(odds):
    size = max(1, round(SIZE / (odds + 1)))
    return (SUPPORTS.sum(axis=1) == size) * np.where(SUPPORTS[:, TRUE], odds, 1)


def number(supports):
    return supports @ 2 ** np.arange(SIZE)[::-1]


PUBLISHED = {
    "unary": lambda odds: bits(0.5, 1 / (odds + 1)),
    "rappor": lambda odds: bits(odds**0.5 / (odds**0.5 + 1), 1 / (odds**0.5 + 1)),
    "subset": subsets,
    "local_hashing": hashed,
}


@pytest.mark.parametrize("epsilon", [0.3, 1.2])
@pytest.mark.parametrize("name", ENCODINGS)
def test_responses_have_the_published_distribution(name, epsilon):
    encoding, draws = ENCODINGS[name](size=SIZE, epsilon=epsilon), 100_000
    expected = PUBLISHED[name](math.exp(epsilon))
    expected = expected / expected.sum()
    drawn = encoding.sample(np.full(draws, TRUE), np.random.default_rng(0))
    counts, possible = np.bincount(number(drawn), minlength=len(expected)), expected > 0
    assert not counts[~possible].any()
    assert stats.chisquare(counts[possible], draws * expected[possible]).pvalue > 0.001
    assert (expected @ SUPPORTS)[[TRUE, 0]] == pytest.approx([encoding.keep, encoding.other])


@pytest.mark.parametrize("name", ENCODINGS)
def test_verify_finds_nearly_all_of_epsilon_and_no_more(name):
    encoding, rng = ENCODINGS[name](size=SIZE, epsilon=1), np.random.default_rng(0)
    drawn = [iter(encoding.sample(np.full(20_000, code), rng).astype(int)) for code in range(3)]
    check = ldpaudit.verify(lambda code: next(drawn[code]), range(3), epsilon=1, draws=20_000)
    assert not check.violated
    assert check.epsilon_lower > 0.7


@pytest.mark.parametrize("name", ENCODINGS)
def test_extreme_budgets_give_chances(name):
    for epsilon in (0.001, 1000):
        encoding = ENCODINGS[name](size=2, epsilon=epsilon)
        assert 0 <= encoding.other < encoding.keep <= 1
