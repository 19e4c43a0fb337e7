"""How often intervals miss, over test sets drawn from populations whose truth is known.

A population gives each group's size and its chances of four kinds of row: right with and without
privacy, lost, gained, and wrong both ways.
"""

from collections import Counter

import numpy as np
import pytest
from scipy import stats

from ldpaudit.data.groups import Partition
from ldpaudit.gate.judging import interval_verdict
from ldpaudit.metrics import intervals, measuring
from ldpaudit.metrics.metric import Evidence
from ldpaudit.metrics.sums import Sampling, Scores, Sums
from ldpaudit.metrics.tally import CORRECT, SELECTED, Population, Predictions, Score, Tally

TRIALS = 120
POPULATIONS = {
    "ordinary": [(400, [0.6, 0.2, 0.05, 0.15]), (600, [0.75, 0.05, 0.05, 0.15])],
    "small": [(30, [0.4, 0.4, 0.1, 0.1]), (30, [0.5, 0.1, 0.3, 0.1]), (35, [0.2, 0.2, 0.2, 0.4])],
    "often all right": [(30, [0.95, 0.05, 0, 0]), (2000, [0.999, 0.001, 0, 0])],
    "rarely right": [(200, [0.02, 0.02, 0, 0.96]), (200, [0.04, 0, 0.02, 0.94])],
    "eight alike": [(50, [0.6, 0.15, 0.05, 0.2])] * 8,
}


def measure(codes, labels, scores):
    """Every figure, with the scores standing for both right answers and selections."""
    partition = Partition(("g",), [(str(g),) for g in range(codes.max() + 1)], codes)
    hit = [Score(score.name, lambda *_: 1) for score in (CORRECT, SELECTED)]
    predictions = Predictions(scores.clean.astype(int), lambda _: scores.private, scores.trained)
    tally = Tally.of(Population(labels, ["0", "1"], 1, [partition]), predictions, hit)
    return measuring.measure(tally, "training", Evidence(0.05, 30), {})


def misses(found, sizes, clean, private):
    def missed(estimate, truth):
        return estimate is not None and not estimate.lower - 1e-9 <= truth <= estimate.upper + 1e-9

    grouping, kept, weights = found["groupings"]["g"], private / clean, sizes / sizes.sum()
    changes = zip(grouping.groups, private - clean, strict=True)
    return {
        "changes": any(missed(group.accuracy_change, truth) for group, truth in changes),
        "disparity": missed(grouping.disparity, np.ptp(np.abs(private - clean))),
        "accuracy ratio": missed(grouping.accuracy_ratio, kept.min() / kept.max()),
        "clean selection": missed(grouping.selection_ratio.clean, clean.min() / clean.max()),
        "selection": missed(grouping.selection_ratio.private, private.min() / private.max()),
        "accuracy": missed(found["accuracy"]["private"], weights @ private),
        "balanced": missed(found["balanced_accuracy"], weights @ private),
        "loss": missed(found["accuracy_loss"], weights @ (clean - private)),
    }


def count_misses(name, runs, trials):
    """With `runs`, each run turns a random share of the right answers wrong, 10% on average."""
    rng, counts = np.random.default_rng(0), Counter()
    sizes, chances = (np.array(part) for part in zip(*POPULATIONS[name], strict=True))
    codes = np.repeat(np.arange(len(sizes)), sizes)
    true_clean, true_private = chances[:, 0] + chances[:, 1], chances[:, 0] + chances[:, 2]
    for _ in range(trials):
        kind = (rng.random((len(codes), 1)) > chances.cumsum(axis=1)[codes]).sum(axis=1)
        clean, private = (kind < 2)[None], (kind % 2 == 0)[None]
        if runs:
            damage = rng.beta(1, 9, (runs, len(sizes)))[:, codes]
            clean, private = clean.repeat(runs, 0), private & (rng.random(damage.shape) > damage)
        labels = (rng.random(len(codes)) < 0.15).astype(int)
        found = measure(codes, labels, Scores(clean, private, trained=bool(runs)))
        missed = misses(found, sizes, true_clean, true_private * (0.9 if runs else 1))
        grouping = found["groupings"]["g"]
        missed["failed"] = "fail" in (
            interval_verdict(grouping.disparity, "at most", 0.2),
            interval_verdict(grouping.accuracy_ratio, "at least", 0.8),
        )
        counts.update({figure: int(miss) for figure, miss in missed.items()})
    return counts


@pytest.mark.parametrize("runs", [None, 20], ids=["inference", "training"])
@pytest.mark.parametrize("name", POPULATIONS)
def test_every_kind_of_interval_holds_the_truth(name, runs):
    counts = count_misses(name, runs, TRIALS)
    failed = counts.pop("failed")
    # More misses than this would come from a true rate of 5% under once in a hundred.
    assert max(counts.values()) <= stats.binom.ppf(0.99, TRIALS, 0.05), counts
    assert sum(counts.values()) <= 0.05 * TRIALS * len(counts), counts
    if name == "eight alike":
        assert failed <= 0.05 * TRIALS


def outside(found, truth):
    return (truth < found.lower - 1e-12) | (truth > found.upper + 1e-12)


@pytest.mark.parametrize("rows", [1, 5, 30, 200])
@pytest.mark.parametrize("alpha", [0.05, 0.05 / 8])
def test_the_exact_miss_rate_of_a_share_is_within_the_risk(rows, alpha):
    """Every possible count is a group, so this is a sum of binomial terms, not a simulation."""
    hits, truths = np.arange(rows + 1), np.linspace(0.001, 0.999, 999)[:, None]
    right = (np.arange(rows) < hits[:, None]).reshape(1, -1)
    sums = Sums.of(Scores(np.ones_like(right), right, False), hits.repeat(rows), rows + 1)
    chance = stats.binom.pmf(hits, rows, truths)
    for method, shift in ((intervals.level, 0), (intervals.change, -1), (intervals.kept, 0)):
        assert (chance * outside(method(sums, alpha), truths + shift)).sum(axis=1).max() <= alpha


RUN_LOSSES = {
    "normal": (lambda rng, shape: rng.normal(0.1, 0.02, shape), 0.1),
    "exponential": (lambda rng, shape: rng.exponential(0.03, shape), 0.03),
    "log-normal": (lambda rng, shape: 0.005 * rng.lognormal(0, 1, shape), 0.005 * np.exp(0.5)),
    "squared normal": (lambda rng, shape: 0.02 * rng.chisquare(1, shape), 0.02),
    "one run in three collapses": (lambda rng, shape: 0.4 * (rng.random(shape) < 1 / 3), 0.4 / 3),
}


@pytest.mark.parametrize("runs", [10, 20])
@pytest.mark.parametrize("name", RUN_LOSSES)
def test_skewed_runs_are_covered_where_rows_leave_no_slack(name, runs):
    (draw, truth), trials = RUN_LOSSES[name], 5000
    private, rows = 1 - draw(np.random.default_rng(0), (runs, trials)), np.full(trials, 1e8)
    mean, one = private.mean(axis=0), np.ones(trials)
    moments = rows * np.array([one, one, mean, one, mean, mean**2])
    counts, clean = np.tile(rows, (3, 1)), np.tile(rows, (runs, 1))
    sums = Sums(counts, rows, clean, rows * private, moments, counts, 0 * one, True)
    assert outside(intervals.change(sums, 0.05), -truth).mean() <= 0.05
    assert outside(intervals.kept(sums, 0.05), 1 - truth).mean() <= 0.05


@pytest.mark.parametrize("spread", [0.5, 1.5])
def test_weighted_means_are_covered_where_heavy_rows_differ(spread):
    """Log-normal weights, and rows over the median weight are right less often."""
    rng, trials, rows = np.random.default_rng(0), 4000, 150
    z = rng.normal(size=trials * rows)
    right = (rng.random(len(z)) < np.where(z > 0, 0.7, 0.95))[None]
    heavy = stats.norm.cdf(spread)  # Their share of the weight.
    groups = np.arange(trials).repeat(rows)
    sums = Sums.of(
        Scores(np.ones_like(right), right, False), groups, trials, Sampling(np.exp(spread * z))
    )
    assert outside(intervals.level(sums, 0.05), 0.7 * heavy + 0.95 * (1 - heavy)).mean() <= 0.05


@pytest.mark.parametrize("draws", [None, 8], ids=["exact", "sampled"])
def test_probabilities_in_the_place_of_answers_are_covered(draws):
    rng, trials, rows = np.random.default_rng(0), 4000, 60
    clean = rng.random((1, trials * rows)) < 0.8
    q = np.where(clean, rng.beta(4.5, 0.5, clean.shape), rng.beta(0.5, 4.5, clean.shape))
    q = rng.binomial(draws, q) / draws if draws else q
    sums = Sums.of(Scores(clean, q, False), np.arange(trials).repeat(rows), trials)
    assert outside(intervals.level(sums, 0.05), 0.74).mean() <= 0.05
    assert outside(intervals.change(sums, 0.05), -0.06).mean() <= 0.05
    assert outside(intervals.kept(sums, 0.05), 0.74 / 0.8).mean() <= 0.05


@pytest.mark.parametrize(
    ("sizes", "recalls"),
    [
        ([5, 2000], [0.9, 0.9]),
        ([300, 300], [0.5, 0.5]),
        ([10] * 10, [0.9] * 10),
        ([3] * 60, [0.8] * 60),
    ],
    ids=["a rare class", "a coin flip", "ten classes", "many tiny classes"],
)
def test_balanced_accuracy_is_covered(sizes, recalls):
    rng, trials, missed = np.random.default_rng(0), 1500, 0
    labels = np.repeat(np.arange(len(sizes)), sizes)
    for _ in range(trials):
        right = rng.random((1, len(labels))) < np.array(recalls)[labels]
        sums = Sums.of(Scores(right, right, False), labels, len(sizes))
        missed += outside(intervals.mean_of_levels(sums, 0.05)[0], np.mean(recalls))
    assert missed <= 0.05 * trials
