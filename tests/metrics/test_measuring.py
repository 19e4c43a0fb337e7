"""Candidates that are measured together get what each would get alone."""

import numpy as np
import pytest
from pydantic_core import to_jsonable_python
from scipy.sparse import csr_array

from ldpaudit.data.already_randomised import Collected, copies_of
from ldpaudit.data.groups import Partition
from ldpaudit.metrics.measuring import measure, measure_all
from ldpaudit.metrics.metric import Evidence
from ldpaudit.metrics.registry import SCORES
from ldpaudit.metrics.tally import Population, Predictions, Tally

ROWS, EVIDENCE = 600, Evidence(0.05, 30)


def leaves(value, path=()):
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {k: v for key, item in items for k, v in leaves(item, (*path, key)).items()}
    return {path: value}


def population(kind, rng):
    labels = rng.choice(3, ROWS, p=[0.6, 0.3, 0.1])
    codes = rng.choice(4, ROWS, p=[0.55, 0.3, 0.11, 0.04])
    weights = rng.lognormal(0, 0.5, ROWS) if "weights" in kind else None
    persons = np.arange(ROWS) // 2 if "people" in kind else None
    unmixing = csr_array(1.2 * np.eye(4) - 0.05) if "randomised groups" in kind else None
    copies = None
    if "copies" in kind:
        copies, _ = copies_of({"c": labels % 2}, {"c": Collected((0, 1), 2.0)})
        labels, codes, weights = labels[copies.person], codes[copies.person], copies.factor
    groups = Partition(("g",), [(name,) for name in "abcd"], codes, unmixing=unmixing)
    return Population(labels, list("xyz"), 1, [groups], weights, copies, persons)


@pytest.mark.parametrize(
    "kind",
    ["plain", "weights", "people", "copies", "randomised groups", "people in randomised groups"],
)
def test_candidates_measured_together_equal_those_measured_alone(kind):
    rng = np.random.default_rng(0)
    people = population(kind, rng)
    rows = len(people.labels)
    clean = np.where(rng.random(rows) < 0.8, people.labels, rng.integers(3, size=rows))
    chances = [
        kept * np.eye(3)[clean] + (1 - kept) * rng.dirichlet([1, 1, 1], rows) for kept in (0.9, 0.4)
    ]
    candidates = [
        Predictions.of_probabilities(clean, chances[0]),
        Predictions.of_probabilities(clean, chances[1], np.full(rows, 0.001)),
        Predictions.of_probabilities(clean, np.eye(3)[np.zeros(rows, int)]),  # Selects nobody.
    ]
    tally = Tally.of_candidates(people, candidates, SCORES)
    together = measure_all(tally, "inference", EVIDENCE, [{}, {}, {}])
    for predictions, record in zip(candidates, together, strict=True):
        alone = measure(Tally.of(people, predictions, SCORES), "inference", EVIDENCE, {})
        expected = leaves(to_jsonable_python(alone))
        assert leaves(to_jsonable_python(record)) == pytest.approx(expected, abs=1e-9)
    assert together[0]["groupings"]["g"].selection_ratio.private is not None
    assert together[2]["groupings"]["g"].selection_ratio.private is None
