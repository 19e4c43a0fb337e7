"""Precision by group and its gap: which groups count, and how often the interval misses."""

import numpy as np
import pytest

from ldpaudit.data.groups import Partition
from ldpaudit.metrics.gaps import precision
from ldpaudit.metrics.measuring import measure
from ldpaudit.metrics.metric import Evidence
from ldpaudit.metrics.registry import SCORES
from ldpaudit.metrics.tally import SELECTED, Population, Predictions, Tally


def tally(codes, labels, clean, chance, scores=SCORES, **keys):
    partition = Partition(("g",), [(str(code),) for code in range(codes.max() + 1)], codes)
    predictions = Predictions.of_probabilities(clean, np.column_stack([1 - chance, chance]))
    return Tally.of(Population(labels, ["0", "1"], 1, [partition], **keys), predictions, scores)


def grouping(*groups):
    """Each group has 200 rows: so many selected, so many of them rightly, and a share kept."""
    rows = np.arange(200)
    clean = np.concatenate([rows < selected for selected, _, _ in groups]) * 1
    labels = np.concatenate([rows < right for _, right, _ in groups]) * 1
    codes = np.repeat(np.arange(len(groups)), 200)
    chance = clean * np.array([kept for *_, kept in groups], float)[codes]
    found = measure(tally(codes, labels, clean, chance), "inference", Evidence(0.05, 30), {})
    return found["groupings"]["g"]


def test_a_group_with_few_selections_is_advisory_and_one_with_under_ten_is_not_shown():
    found = grouping((100, 80, 1), (100, 70, 1), (25, 10, 1), (9, 0, 1))
    assert [g.precision_private for g in found.groups] == pytest.approx([0.8, 0.7, 0.4, None])
    assert found.precision_gap.private.value == pytest.approx(0.1)
    small = found.small_group_gaps["precision_gap"]
    assert (small.groups, small.estimate.value) == (["2", "0"], pytest.approx(0.4))


@pytest.mark.parametrize("group", [(40, 3, 1), (100, 195, 1)])
def test_a_group_with_few_people_of_one_class_has_no_precision_not_even_by_subtraction(group):
    found = grouping((100, 80, 1), (100, 70, 1), group)
    assert (found.groups[2].precision_clean, found.groups[2].precision_private) == (None, None)
    gap = found.precision_gap.private
    assert (gap.value, gap.upper) == (pytest.approx(0.1), 1)
    assert "precision_gap" not in found.small_group_gaps


def test_a_group_that_the_noise_stops_selecting_rules_out_a_pass():
    gap = grouping((100, 80, 1), (100, 80, 1), (100, 80, 0.05)).precision_gap
    assert (gap.private.value, gap.private.upper) == (pytest.approx(0), 1)
    assert gap.clean.upper < 0.2


@pytest.mark.parametrize(("repeats", "spread"), [(1, 0), (1, 1), (3, 0)])
def test_the_interval_covers_with_weights_and_with_people(repeats, spread):
    """A tenth of the people are sure to be selected, and the others have a chance of 0.05."""
    rng, count = np.random.default_rng(0), 1000 * 200
    persons = np.repeat(np.arange(count), rng.geometric(1 / repeats, count))
    is_sure = (rng.random(count) < 0.1)[persons]
    rate = np.where(is_sure, (rng.random(count) < 0.8)[persons] * 0.9, 0.1)
    labels, weights = (rng.random(len(persons)) < rate) * 1, rng.lognormal(0, spread, count)
    keys = {"weights": weights[persons], "persons": persons}
    sums = tally(
        persons // 200, labels, is_sure * 1, np.where(is_sure, 1, 0.05), [SELECTED], **keys
    )
    found, truth = precision(sums.groupings[0], 0.05), (0.1 * 0.72 + 0.045 * 0.1) / 0.145
    assert max((found.lower > truth).mean(), (found.upper < truth).mean()) <= 0.025
