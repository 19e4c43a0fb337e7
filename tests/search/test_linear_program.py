"""The design's linear program, which keeps one model in the solver while ε and responses change."""

import math

import numpy as np
import pandas as pd
import pytest
from highspy import Highs
from scipy.optimize import linprog

from ldpaudit import AuditError, Auditor, Categorical
from ldpaudit.search.linear_program import Constraints, LinearProgram
from ldpaudit.stage import evidence_of

pytestmark = pytest.mark.quick

SHARES = np.array([0.4, 0.3, 0.2, 0.1])


@pytest.fixture
def program():
    """The model answers the one private category, and the average utility is the one target."""
    values = np.repeat(np.arange(4), (200 * SHARES).astype(int))
    table = pd.DataFrame({"x": values, "y": values})
    auditor = Auditor(lambda rows: rows.x, table, label="y", private={"x": Categorical(range(4))})
    constraints = Constraints(None, evidence_of(auditor._settings), 200, auditor._evaluator.subject)
    scores = constraints.scores(np.tile(np.arange(4), (200, 1)))
    return LinearProgram(values, scores, constraints, None)


def best_utility(epsilon):
    """Solve the textbook program, with a constraint for each response and pair of cells."""
    cells = np.eye(4)
    pairs = [a - math.exp(epsilon) * b for a in cells for b in cells]
    ratios, sums = np.kron(pairs, cells), np.kron(cells, np.ones(4))
    return -linprog(-np.diag(SHARES).ravel(), ratios, np.zeros(len(ratios)), sums, np.ones(4)).fun


def test_each_solution_is_private_and_optimal_whatever_came_before(program):
    for epsilon in [2, 0.3, 12, 0, 1, 0.1, 5, 2]:
        solution = program.best(epsilon)
        chances = solution.chances
        assert (chances.max(axis=0) <= math.exp(epsilon) * (chances.min(axis=0) + 1e-7)).all()
        kept = SHARES[solution.responses] @ chances[solution.responses].diagonal()
        assert kept == pytest.approx(best_utility(epsilon), abs=5e-4)


def test_a_failed_solve_is_tried_once_more_and_then_reported(program, monkeypatch):
    run, skipped = Highs.run, iter([True])
    monkeypatch.setattr(Highs, "run", lambda highs: next(skipped, False) or run(highs))
    assert len(program.best(5).responses) == 4
    monkeypatch.setattr(Highs, "run", lambda highs: None)
    with pytest.raises(AuditError, match="not solved"):
        program.best(1)
