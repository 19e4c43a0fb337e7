"""Seeded trials on the demo, whose test rows are the population, with sex randomised.

`python -m tests.metrics.test_randomised_groups TRIALS ROWS` prints the table of the manual.
"""

import math
import sys
from collections import Counter
from importlib.resources import files

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binom

from ldpaudit.data.already_randomised import Collected, copies_of, regrouped
from ldpaudit.data.groups import Partition
from ldpaudit.gate.judging import interval_verdict
from ldpaudit.metrics.metric import Evidence
from ldpaudit.metrics.registry import METRICS, SCORES
from ldpaudit.metrics.tally import Population, Predictions, Tally

EVIDENCE = Evidence(0.05, 30)
BY_GROUPS = [figure for figure in METRICS.values() if figure.by_groups]
OVERALL = [METRICS[name] for name in ("accuracy_loss", "population_utility", "worst_class_utility")]


def adult():
    """Labels, sex, and by model the answers for each sex: as given, and with another's age."""
    from lightgbm import LGBMClassifier

    with (files("ldpaudit.demo") / "adult.csv.gz").open("rb") as file:
        table = pd.read_csv(file, compression="gzip").drop(columns=["fnlwgt", "education"])
    table = table.apply(lambda c: c if c.dtype.kind == "i" else pd.factorize(c, sort=True)[0])
    labels, test = table.pop("income").to_numpy(), table[32_561:]
    aged = test.assign(age=np.random.default_rng(0).permutation(test.age))
    answers = {}
    for takes in (False, True):
        inputs = [name for name in table if takes or name != "sex"]
        model = LGBMClassifier(n_estimators=30, learning_rate=0.25, n_jobs=1, verbose=-1)
        model.fit(table[inputs][:32_561], labels[:32_561])
        answers[takes] = np.array(
            [[model.predict(table.assign(sex=g)[inputs]) for g in (0, 1)] for table in (test, aged)]
        )
    return labels[32_561:], test.sex.to_numpy(), answers


def estimates(people, answers, sex, rows):
    clean, noisy = answers[:, sex, rows]
    chance = (clean + noisy) / 2
    predictions = Predictions.of_probabilities(clean, np.column_stack([1 - chance, chance]))
    tally = Tally.of(people, predictions, SCORES)
    found = {
        f"{f.name} by sex": (f, f.by_groups(tally.groupings[0], EVIDENCE)[0]) for f in BY_GROUPS
    }
    return found | {f.name: (f, f.overall(tally.everyone, EVIDENCE)[0]) for f in OVERALL}


def by_sex(codes):
    return Partition(("sex",), [("0",), ("1",)], codes)


def trials(data, epsilon, takes, count, size):
    """By figure: intervals that miss the truth, passes with the limit at the truth, and widths."""
    labels, sex, answers = data[0], data[1], data[2][takes]
    everyone = Population(labels, ["0", "1"], 1, [by_sex(sex)])
    truth = estimates(everyone, answers, sex, np.arange(len(sex)))
    rng, columns = np.random.default_rng([takes, size]), {"sex": Collected((0, 1), epsilon)}
    misses, passes, widths = Counter(), Counter(), Counter()
    for _ in range(count):
        rows = rng.integers(len(sex), size=size)
        told = sex[rows] ^ (rng.random(size) < 1 / (1 + math.exp(epsilon)))
        copies, values = copies_of({"sex": told}, columns) if takes else (None, {})
        person = copies.person if takes else np.arange(size)
        groups, rows = [regrouped(by_sex(told), person, values, columns)], rows[person]
        people = Population(labels[rows], ["0", "1"], 1, groups, copies and copies.factor, copies)
        for name, (figure, estimate) in estimates(
            people, answers, values.get("sex", told), rows
        ).items():
            true = truth[name][1].value
            misses[name] += estimate is not None and not estimate.lower <= true <= estimate.upper
            passes[name] += interval_verdict(estimate, figure.comparison, true) == "pass"
            widths[name] += (estimate.upper - estimate.lower if estimate else 1) / count
    return misses, passes, widths


@pytest.fixture(scope="module")
def data():
    pytest.importorskip("lightgbm")
    return adult()


@pytest.mark.parametrize("takes", [False, True])
@pytest.mark.parametrize("epsilon", [0.5, 1, 2])
def test_intervals_cover_the_true_figures_and_no_pass_is_unearned(data, epsilon, takes):
    count = 30
    misses, passes, widths = trials(data, epsilon, takes, count, 8000)
    assert len(misses) == len(BY_GROUPS) + len(OVERALL)
    assert max(misses.values()) <= binom.ppf(0.99, count, 0.05)
    assert max(passes.values()) <= binom.ppf(0.99, count, 0.025)
    # Narrow enough to show that the true ratio, about 0.32, is under four fifths.
    assert widths["selection_ratio by sex"] < {0.5: 0.65, 1: 0.35, 2: 0.2}[epsilon]


if __name__ == "__main__":
    loaded, (count, size) = adult(), map(int, sys.argv[1:])
    for takes in (False, True):
        for epsilon in (0.5, 1, 2):
            misses, passes, widths = trials(loaded, epsilon, takes, count, size)
            ratio = "selection_ratio by sex"
            sys.stdout.write(
                f"takes sex: {takes}, ε = {epsilon}: covered {1 - misses[ratio] / count:.1%}, "
                f"width {widths[ratio]:.2f}; most misses {misses.most_common(1)}, "
                f"most false passes {passes.most_common(1)}, by sex "
                f"{max(n for name, n in passes.items() if name.endswith('sex'))}\n"
            )
