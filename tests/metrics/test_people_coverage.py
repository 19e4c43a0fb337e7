"""Intervals where people have several rows, and where weights are skewed."""

import numpy as np
import pytest
from scipy import stats

from ldpaudit.data.already_randomised import Collected, copies_of, regrouped
from ldpaudit.data.groups import Partition
from ldpaudit.metrics import intervals
from ldpaudit.metrics.metric import Evidence
from ldpaudit.metrics.registry import METRICS, SCORES
from ldpaudit.metrics.sums import Sampling, Scores, Sums
from ldpaudit.metrics.tally import CORRECT, SELECTED, Population, Predictions, Tally

# 2.5% on each side, and two standard errors of 2,000 trials.
TRIALS, MOST_MISSES = 2000, 0.032
EVIDENCE = Evidence(0.05, 30)


def assert_covers(found, truth):
    low, high = (found.lower > truth).mean(), (found.upper < truth).mean()
    assert max(low, high) <= MOST_MISSES
    assert low + high <= 0.05


@pytest.mark.parametrize("sizes", ["equal", "geometric", "long tail", "weighted"])
def test_people_with_several_rows_are_covered(sizes):
    """Each of 100 people has their own chance of keeping a right answer."""
    rng, count = np.random.default_rng(0), TRIALS * 100
    rows = {
        "geometric": rng.geometric(0.2, count),
        "long tail": np.ceil(rng.lognormal(0.5, 1.1, count)).astype(int),
    }.get(sizes, np.full(count, 5))
    weight = rng.lognormal(0, 1, count) if sizes == "weighted" else np.ones(count)
    # Those who count most fare worst.
    chance = rng.beta(np.where(rows * weight > 10, 0.3, 0.9), 0.2)
    truth, persons = np.average(chance, weights=rows * weight), np.arange(count).repeat(rows)
    right = (rng.random(len(persons)) < chance[persons])[None]
    scores, trial = Scores(np.ones_like(right), right, False), persons // 100
    sums = Sums.of(scores, trial, TRIALS, Sampling(weight[persons], persons=persons))
    assert (sums.rows == 100).all()
    assert_covers(intervals.level(sums, 0.05), truth)
    assert_covers(intervals.fall(sums, 0.05), 1 - truth)


@pytest.mark.parametrize(("spread", "errors"), [(1, "rising"), (1.5, "rising"), (1.5, "top 1%")])
def test_log_normal_weights_are_covered_on_each_side_where_the_heaviest_err_most(spread, errors):
    def wrong(z):
        return np.minimum(0.05 * np.exp(z), 0.9) if errors == "rising" else 0.05 + 0.75 * (z > 2.33)

    rng, grid = np.random.default_rng(0), np.linspace(-8, 10, 20_001)
    z, trial = rng.normal(size=TRIALS * 1000), np.arange(TRIALS).repeat(1000)
    right = (rng.random(len(z)) > wrong(z))[None]
    sums = Sums.of(Scores(right, right, False), trial, TRIALS, Sampling(np.exp(spread * z)))
    truth = 1 - np.average(wrong(grid), weights=stats.norm.pdf(grid - spread))
    assert_covers(intervals.level(sums, 0.05), truth)


def tally(labels, groups, clean, private, persons=None):
    partition = Partition(("g",), [("a",), ("b",)], groups)
    population = Population(labels, ["0", "1", "2"], 1, [partition], persons=persons)
    return Tally.of(population, Predictions.of_probabilities(clean, private), SCORES)


def random_rows(rng, count):
    labels, clean = rng.integers(3, size=(2, count))
    return labels, rng.integers(2, size=count), clean, rng.dirichlet(np.ones(3), count)


def test_people_with_equal_rows_give_the_figures_of_one_row_each():
    columns, persons = random_rows(np.random.default_rng(0), 300), np.arange(300).repeat(20)
    once, repeated = tally(*columns), tally(*(c[persons] for c in columns), persons)
    compared = 0
    for figure in METRICS.values():
        for measure, both in (
            (figure.overall, (once.everyone, repeated.everyone)),
            (figure.by_groups, (once.groupings[0], repeated.groupings[0])),
        ):
            if measure:
                expected, found = (measure(sums, EVIDENCE)[0].model_dump() for sums in both)
                assert found == pytest.approx(expected), figure.name
                compared += 1
    assert compared >= 12


@pytest.mark.parametrize("classes", ["all", "positive", "negative"])
def test_a_group_has_the_moments_of_its_people_whatever_their_classes(classes):
    rng = np.random.default_rng(1)
    (labels, groups, clean, private), persons = random_rows(rng, 600), rng.integers(80, size=600)
    (grouping,) = tally(labels, groups, clean, private, persons).groupings
    sums = grouping.by_group(SELECTED, classes)
    wanted = {"all": labels >= 0, "positive": labels == 1, "negative": labels != 1}[classes]
    rows = wanted & (groups == 1)
    totals = [private[rows & (persons == person), 1].sum() for person in range(80)]
    assert sums.rows[1] == len(set(persons[rows]))
    assert sums.moments[5, 1] == pytest.approx(np.square(totals).sum())
    assert not intervals.level(sums, 0.05).independent


def test_groups_that_share_no_people_still_err_independently():
    rng = np.random.default_rng(2)
    (labels, _, clean, private), persons = random_rows(rng, 600), rng.integers(80, size=600)
    (grouping,) = tally(labels, persons % 2, clean, private, persons).groupings
    assert intervals.level(grouping.by_group(SELECTED, "positive"), 0.05).independent


def test_figures_across_classes_are_covered_where_people_are_in_every_class():
    """A person's rows are all right or all wrong, and most have the person's usual class."""
    rng, persons, trials = np.random.default_rng(3), np.arange(150).repeat(12), 200
    misses = dict.fromkeys(["balanced_accuracy", "accuracy_against_majority"], 0)
    for _ in range(trials):
        usual = rng.choice(3, 150, p=[0.7, 0.15, 0.15])[persons]
        labels = np.where(rng.random(len(persons)) < 0.4, usual, np.arange(len(persons)) % 3)
        answers = (labels + (rng.random(150) > 0.7)[persons]) % 3
        everyone = tally(labels, persons % 2, labels, np.eye(3)[answers], persons).everyone
        # The second interval is that of the distance from the majority, whose true share is 0.48.
        truths = 0.7, 0.7 - 0.48 + (labels == 0).mean()
        for name, truth in zip(misses, truths, strict=True):
            found = METRICS[name].overall(everyone, EVIDENCE)[0]
            misses[name] += not found.lower <= truth <= found.upper
    assert max(misses.values()) <= 0.05 * trials


@pytest.mark.parametrize("is_input", [False, True])
@pytest.mark.parametrize("asked_afresh", [False, True])
def test_people_whose_group_was_already_randomised_are_covered(is_input, asked_afresh):
    """Each trial is a group of its own, crossed with the randomised column."""
    rng, trials, people, rows = np.random.default_rng(4), 500, 120, 3
    columns, persons = {"sex": Collected(("F", "M"), 2.0)}, np.arange(trials * people).repeat(rows)
    sex = rng.integers(2, size=trials * people)
    right = (rng.random(len(sex)) < np.where(sex, 0.9, 0.6))[persons]
    flipped = rng.random(len(persons)) < 1 / (1 + np.exp(2.0))
    told = sex[persons] ^ (flipped if asked_afresh else flipped[persons])
    copies, values = copies_of({"sex": told}, columns) if is_input else (None, {})
    source = copies.person if is_input else np.arange(len(told))
    names = [(str(trial), value) for trial in range(trials) for value in "FM"]
    partition = Partition(("trial", "sex"), names, persons // people * 2 + told)
    partitions = [regrouped(partition, source, values, columns)]
    labels, weights = np.zeros(len(source), int), copies and copies.factor
    population = Population(labels, ["0"], None, partitions, weights, copies, persons[source])
    predictions = Predictions.of_probabilities(labels, right[source, None].astype(float))
    sums = Tally.of(population, predictions, [CORRECT]).groupings[0].by_group(CORRECT)
    assert sums.size.mean() == pytest.approx(people / 2, abs=1)
    assert_covers(intervals.level(sums, 0.05), np.tile([0.6, 0.9], trials))
