"""The interval of the loss of AUC, against DeLong's formula and by simulation."""

import numpy as np
import pytest

from ldpaudit.metrics.ranking import RowScores, ScoredRows
from ldpaudit.metrics.tally import Population
from tests.metrics.auc_trials import CASES

QUICK = ["small", "rare class", "few rows lose", "one noisy copy", "skewed weights", "people"]


@pytest.mark.parametrize("name", [*QUICK, "four classes", "runs"])
def test_neither_end_misses_too_often(name):
    above, below, _ = CASES[name].misses(200)
    assert max(above, below) <= 0.025


def loss(labels, clean, noisy, persons=None):
    people = Population(labels, ["0", "1"], 1, persons=persons)
    clean, noisy = (RowScores.of(np.column_stack([-s, s])) for s in (clean, noisy))
    return ScoredRows.of(people, [clean], [[noisy]]).auc_loss(0.05).estimate()


def test_many_rows_give_delongs_interval_and_a_person_counts_once():
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=3000)
    clean = (labels + rng.normal(size=3000)).round(1)
    noisy = (clean + rng.normal(0, 3, 3000)).round(1)
    pairs = [np.sign(s[labels == 1, None] - s[labels == 0]) / 2 for s in (clean, noisy)]
    lost = pairs[0] - pairs[1]
    error = np.sqrt(sum(means.var() / len(means) for means in (lost.mean(0), lost.mean(1))))
    found = loss(labels, clean, noisy)
    assert found.value == pytest.approx(lost.mean())
    assert 1 < (found.upper - found.lower) / (2 * 1.96 * error) < 1.1
    rows = np.tile(np.arange(3000), 3)
    repeated = loss(labels[rows], clean[rows], noisy[rows], rows)
    assert dict(repeated) == pytest.approx(dict(found))


def test_few_positives_that_lose_nothing_leave_room_for_one_that_does():
    labels = np.arange(2000) < 30
    found = loss(labels * 1, labels * 1.0, labels * 1.0)
    assert found.value == 0
    # Were this share of the positives sent to the bottom, 2.5% of samples would hold none of them.
    assert found.upper >= 1 - 0.025 ** (1 / 30)
