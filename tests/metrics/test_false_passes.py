"""With each limit set at the population's true figure, any pass is a false one."""

from collections import Counter

import numpy as np
import pytest

from ldpaudit import Auditor, Categorical, Inference
from ldpaudit.data.groups import Partition
from ldpaudit.gate.judging import interval_verdict, runs_over_limit
from ldpaudit.metrics import measuring
from ldpaudit.metrics.metric import Evidence
from ldpaudit.metrics.registry import LIMITED, METRICS, SCORES
from ldpaudit.metrics.tally import Population, Predictions, Tally
from ldpaudit.schema.candidates import Grouping
from ldpaudit.schema.estimate import Record
from tests.metrics.planted import group, model, planted_gate

TRIALS, ROWS = 200, 600
PEOPLE = np.array([[0.3, 0.15], [0.35, 0.2]])
"""The share of everyone, by group and true class. So are the next two."""
RIGHT = np.array([[0.9, 0.7], [0.85, 0.8]])
FLIPPED = np.array([[0.05, 0.25], [0.03, 0.08]])
RUNS = {
    "normal": lambda rng, runs: rng.normal(1, 0.25, runs),
    "exponential": lambda rng, runs: rng.exponential(1, runs),
    "log-normal": lambda rng, runs: rng.lognormal(-0.5, 1, runs),
}
"""What multiplies a run's chance of a flip. Each has the mean 1."""


def truths(flipped):
    private = RIGHT * (1 - flipped) + (1 - RIGHT) * flipped

    def mean(values, axis=None):
        return (PEOPLE * values).sum(axis) / PEOPLE.sum(axis)

    kept = mean(private, 1) / mean(RIGHT, 1)
    selected = mean(np.column_stack([1 - private[:, 0], private[:, 1]]), 1)
    predicted = [np.column_stack([RIGHT[:, 0], 1 - RIGHT[:, 1]])]
    predicted.append(1 - predicted[0])
    return {
        "accuracy_private": mean(private),
        "accuracy_loss": mean(RIGHT - private),
        "balanced_accuracy": mean(private, 0).mean(),
        "recall_loss": mean(RIGHT - private, 0).max(),
        "population_utility": mean(1 - flipped),
        "worst_class_utility": min(mean(rows * (1 - flipped)) / mean(rows) for rows in predicted),
    }, {
        "disparity": np.ptp(np.abs(mean(RIGHT - private, 1))),
        "accuracy_ratio": kept.min() / kept.max(),
        "selection_ratio": selected.min() / selected.max(),
        "recall_loss": (RIGHT - private).max(),
        "recall_gap": np.ptp(private[:, 1]),
        "false_positive_gap": np.ptp(private[:, 0]),
        "precision_gap": np.ptp(PEOPLE[:, 1] * private[:, 1] / PEOPLE.sum(1) / selected),
    }


def draw(rng, flipped, weighted, by_run=None, people=PEOPLE):
    """With weights, group 0 is drawn a third as often as it occurs, and weighs three times."""
    weight = np.array([3.0, 1.0]) if weighted else np.ones(2)
    chances = (people / weight[:, None]).ravel()
    codes, labels = np.divmod(rng.choice(4, ROWS, p=chances / chances.sum()), 2)
    clean = np.where(rng.random(ROWS) < RIGHT[codes, labels], labels, 1 - labels)
    chance = flipped[codes, labels]
    if by_run is None:
        # Half of the rows bear all of it.
        chance = np.where(chance < 0.5, 2 * chance * (rng.random(ROWS) < 0.5), chance)
        q = np.abs(clean - chance)
        predictions = Predictions.of_probabilities(clean, np.column_stack([1 - q, q]))
    else:
        flips = rng.random((len(by_run), ROWS)) < by_run[:, None] * chance
        predictions = Predictions.of_runs(np.tile(clean, (len(by_run), 1)), clean ^ flips)
    partition = Partition(("g",), [("a",), ("b",)], codes)
    tally = Tally.of(
        Population(labels, ["0", "1"], 1, [partition], weight[codes]), predictions, SCORES
    )
    stage = "inference" if by_run is None else "training"
    return measuring.measure(tally, stage, Evidence(0.05, 10), {})


def as_record(fields):
    return Record(**{k: as_record(v) if isinstance(v, dict) else v for k, v in fields.items()})


def false_passes(trials, flipped):
    (overall, by_groups), counts = truths(flipped), Counter()
    for found in map(as_record, trials):
        for record, figures in ((found, overall), (found.groupings.g, by_groups)):
            for name, truth in figures.items():
                if estimate := METRICS[name].read(record):
                    verdict = interval_verdict(estimate, METRICS[name].comparison, truth)
                    counts[name, record is found] += verdict == "pass"
    return counts


@pytest.mark.parametrize("weighted", [False, True])
def test_inference(weighted):
    rng = np.random.default_rng(0)
    counts = false_passes((draw(rng, FLIPPED, weighted) for _ in range(TRIALS)), FLIPPED)
    assert len(counts) == 13
    assert max(counts.values()) <= 0.05 * TRIALS, counts


@pytest.mark.parametrize("runs", [10, 20])
@pytest.mark.parametrize("name", RUNS)
def test_training(name, runs):
    # Small enough that no run's chance of a flip is cut off at 1.
    rng, flipped, trials = np.random.default_rng(0), FLIPPED / 4, TRIALS // 2
    drawn = (draw(rng, flipped, False, RUNS[name](rng, runs)) for _ in range(trials))
    counts = false_passes(drawn, flipped)
    assert len(counts) == 11
    assert max(counts.values()) <= 0.05 * trials, counts


def test_majority():
    """The chance of a flip at which accuracy is exactly that of always answering 0."""
    rng, majority, clean = np.random.default_rng(0), PEOPLE[:, 0].sum(), (PEOPLE * RIGHT).sum()
    flipped = np.full((2, 2), (clean - majority) / (2 * clean - 1))
    assert truths(flipped)[0]["accuracy_private"] == pytest.approx(majority)
    found = [draw(rng, flipped, False)["accuracy"] for _ in range(TRIALS)]
    verdicts = [
        interval_verdict(record["against_majority"], "above", record["majority"])
        for record in found
    ]
    assert verdicts.count("pass") <= 0.05 * TRIALS
    assert verdicts.count("fail") <= 0.05 * TRIALS


def test_runs_over_limit():
    rng, blank = np.random.default_rng(0), Grouping.model_construct()
    each = (
        blank.model_copy(update={"run_disparities": list(rng.random(30))}) for _ in range(TRIALS)
    )
    verdicts = [interval_verdict(runs_over_limit(runs, 0.7, 0.95), "at most", 0.3) for runs in each]
    assert verdicts.count("pass") <= 0.05 * TRIALS


def test_no_limit_is_left_out():
    """The total ε is exact, and the worst case and the AUC have simulations of their own."""
    overall, by_groups = truths(FLIPPED)
    elsewhere = {"epsilon_total", "worst_utility", "runs_over_limit", "auc_loss"}
    simulated = {name.removeprefix("population_") for name in (*overall, *by_groups)}
    assert {figure.name for figure in LIMITED} == simulated | elsewhere


def test_five_alike_groups_of_seventy_mostly_pass():
    """Every answer rests on one binary column at ε = 2, and is right with the chance 0.85."""
    rng, passes, trials = np.random.default_rng(0), 0, 40
    for _ in range(trials):
        table = group("", 350, exposed=1).assign(g=np.arange(350) // 70)
        table["y"] ^= rng.random(350) < 0.15
        private = {"bit": Categorical([0, 1])}
        auditor = Auditor(model, table, label="y", groups=["g"], private=private)
        result = auditor.run(
            Inference(epsilons=2, regions=False), gate=planted_gate(max_disparity=False)
        )
        passes += result.verdict == "pass"
    assert passes > 0.5 * trials
