"""The one search, given proposals by a proposer that the package does not have."""

import math

import pandas as pd
import pytest

from ldpaudit import Auditor, Categorical, Gate
from ldpaudit.attach import provenance
from ldpaudit.parallel.checkpoints import Work
from ldpaudit.search.fixed_sequence import FixedSequenceTest, Proposal

pytestmark = pytest.mark.quick


def search(rows, **limits):
    """A test, and a proposer of randomized response, whose utility is 1 / (1 + exp(-ε))."""
    table = pd.DataFrame({"x": [0, 1] * (rows // 2)}).assign(y=lambda table: table.x)
    auditor = Auditor(lambda table: table.x, table, label="y", private={"x": Categorical([0, 1])})
    evaluator, settings = auditor._evaluator, auditor._settings
    gate = Gate(max_disparity=False, min_accuracy_ratio=False, max_recall_loss=False, **limits)
    setup = provenance.setup(evaluator.subject, settings)

    def propose(epsilons):
        return (Proposal(auditor._rules("rr", epsilon, 1e-5), str) for epsilon in epsilons)

    return FixedSequenceTest(evaluator, settings, gate, setup, Work()), propose


def test_it_stops_at_the_first_miss_and_asks_for_no_more():
    test, propose = search(2000, min_utility=0.8)
    epsilons = iter([4, 2, math.log(4) - 0.1, 1.9])
    assert test.run(propose(epsilons)).epsilon_total == 2
    assert list(epsilons) == [1.9]
    assert test.run(propose([1, 4])) is None


def test_only_an_advisory_miss_is_passed_over_at_the_start():
    test, propose = search(2000, min_utility=0.8)  # By default, a total over 10 is advisory.
    assert test.run(propose([12, 4, 11, 3])).epsilon_total == 4


def test_a_target_that_the_first_proposal_cannot_settle_confirms_nothing():
    test, propose = search(40, min_utility=0.95)
    assert test.audit(next(propose([8]))).verdict == "inconclusive"
    answer = test.run(propose([8, 6, 2]))
    assert (answer.epsilon_total, answer.meets_targets, answer.verdict) == (
        6,
        False,
        "inconclusive",
    )


def test_sequences_that_share_the_error_rate_need_more_room():
    test, propose = search(200, min_utility=0.8)
    epsilons = [step / 20 for step in range(60, 20, -1)]
    alone, shared = (each.run(propose(epsilons)) for each in (test, test.shared_by(100)))
    assert math.log(4) < alone.epsilon_total < shared.epsilon_total
    assert shared.utility.average.value == pytest.approx(1 / (1 + math.exp(-shared.epsilon_total)))
