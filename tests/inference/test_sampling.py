import numpy as np
import pandas as pd
import pytest
from scipy import stats

from ldpaudit import Auditor, Inference, Numeric
from tests.inference.stroke import REFERENCE, auditor_of, logistic_model


@pytest.mark.parametrize("mechanism", REFERENCE["utility"])
def test_a_black_box_gives_the_reference_utility(mechanism):
    model = logistic_model()
    auditor = auditor_of(lambda frame: model.predict(frame))
    for epsilon, truth in zip(REFERENCE["epsilons"], REFERENCE["utility"][mechanism], strict=True):
        row = auditor.utility(mechanism, epsilon=epsilon).iloc[0]
        assert row.basis == ("exact" if mechanism in ("rr", "exponential") else "sampled")
        assert row.lower - 1e-4 <= truth <= row.upper + 1e-4
        assert max(row.value - row.lower, row.upper - row.value) <= 0.01


def step_auditor(x, seed=0, calls=None):
    def model(frame):
        if calls is not None:
            calls.append(len(frame))
        return (frame["x"] > 0.5).astype(int)

    table = pd.DataFrame({"x": x, "y": (x > 0.5).astype(int)}, index=np.arange(len(x)) + 100)
    return Auditor(model, table, label="y", private={"x": Numeric(0, 1)}, seed=seed)


def laplace_utility(x, epsilon):
    return stats.laplace.cdf(np.abs(x - 0.5), scale=1 / epsilon)


def audit(auditor, epsilon):
    inference = Inference(mechanisms=["laplace"], epsilons=[epsilon], regions=False)
    return auditor.run(inference).inference[0]


def test_every_row_is_within_the_default_precision():
    x = np.linspace(0, 1, 60)
    utility = step_auditor(x).utility("laplace", epsilon=3)
    assert list(utility.index) == list(range(100, 160))
    assert np.abs(utility.value - laplace_utility(x, 3)).max() <= 0.01


@pytest.mark.parametrize(
    "x",
    [np.linspace(0.55, 1, 40), np.full(25, 0.6), np.r_[0.52, np.full(300, 0.95)]],
    ids=["spread", "all tied", "one weak row"],
)
def test_average_and_worst_intervals_miss_no_more_than_they_claim(x):
    truth, trials, misses = laplace_utility(x, 4), 40, np.zeros(2)
    for seed in range(trials):
        utility = audit(step_auditor(x, seed), 4).utility
        figures = [(utility.average, truth.mean(), 0.005), (utility.worst, truth.min(), 0.02)]
        for position, (found, true, precision) in enumerate(figures):
            misses[position] += not found.lower <= true <= found.upper
            assert max(found.value - found.lower, found.upper - found.value) <= precision + 1e-12
    assert misses.max() <= stats.binom.ppf(0.99, trials, 0.05)


def test_draws_go_to_the_rows_that_could_be_the_worst():
    calls = []
    auditor = step_auditor(np.r_[0.51, np.full(999, 0.99)], calls=calls)
    calls.clear()
    candidate = audit(auditor, 8)
    assert candidate.method == "sampling"
    assert sum(calls) < 80_000


def test_a_candidate_does_not_depend_on_which_others_are_audited():
    auditor = step_auditor(np.linspace(0, 1, 30))
    several = auditor.run(Inference(mechanisms=["piecewise", "laplace"], epsilons=[1, 2]))
    assert several.inference[3].utility == audit(auditor, 2).utility


def test_a_class_that_only_noise_brings_out_counts_as_a_change():
    table = pd.DataFrame({"x": [0.1, 0.5], "y": ["a", "b"]})

    def model(frame):
        return np.select([frame.x < 0.3, frame.x < 0.7], ["a", "b"], "c")

    utility = Auditor(model, table, label="y", private={"x": Numeric(0, 1)}).utility("laplace", 2)
    assert utility.value[1] == pytest.approx(1 - np.exp(-0.4), abs=0.01)
