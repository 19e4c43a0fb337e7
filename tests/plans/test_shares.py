"""`Plan.estimate`, against the textbook estimator and the truth."""

import numpy as np
import pandas as pd
import pytest

import ldpaudit
from ldpaudit.data import collected
from ldpaudit.plans.shares import ALPHA, CellShares
from tests.plans.asking_plans import counting_plan
from tests.plans.random_plans import plan_with

pytestmark = pytest.mark.quick

JOBS = ["clerk", "farmer", "nurse", "pilot"]
SHARES = np.array([0.6, 0.3, 0.1, 0.0])


@pytest.fixture(scope="module")
def plan():
    rows = pd.DataFrame({"job": JOBS * 20, "y": [0, 1] * 40})
    private = {"job": ldpaudit.Categorical(JOBS, fill="clerk")}
    auditor = ldpaudit.Auditor(
        lambda t: (t["job"] == "nurse") * 1, rows, label="y", private=private
    )
    return auditor.plan("rr", 1)


def plan_of(weights):
    tree = {"cell": len(weights) - 1}
    for cell in reversed(range(len(weights) - 1)):
        tree = {"column": "x", "at_most": cell, "missing": "no", "yes": {"cell": cell}, "no": tree}
    return ldpaudit.Plan.model_validate(plan_with({"x": {"range": [0, 9]}}, (["x"], tree, weights)))


def test_randomized_response_gives_the_textbook_estimate(plan):
    jobs = np.random.default_rng(0).choice(JOBS, 5000, p=SHARES)
    responses = plan.respond(pd.DataFrame({"job": jobs}), seed=0)
    table = plan.estimate(responses)
    p, q = np.e / (np.e + 3), 1 / (np.e + 3)
    textbook = (np.bincount(responses[:, 0]) / 5000 - q) / (p - q)
    assert list(table) == ["part", "cells", "share", "lower", "upper"]
    assert table["share"].to_numpy() == pytest.approx(textbook, abs=1e-6)
    assert list(table["cells"]) == ["job clerk; or job missing", *(f"job {j}" for j in JOBS[1:])]
    assert (table["upper"] - table["lower"]).max() < 0.14


@pytest.mark.parametrize(
    ("weights", "truth", "identified"),
    [
        ([[3, 1, 1], [1, 3, 1], [1, 1, 3]], [0.7, 0.3, 0], [True] * 3),
        ([[6, 3, 1], [3, 4, 3], [1, 2, 7]], [0.5, 0.2, 0.3], [True] * 3),
        ([[8, 1, 1], [1, 8, 1], [1, 1, 8], [1, 4, 5]], [0.4, 0.1, 0.2, 0.3], [1, 0, 0, 0]),
        ([[4, 1], [3, 2], [1, 4]], [0.9, 0, 0.1], [False] * 3),
    ],
)
def test_the_limits_cover_all_true_shares_together(weights, truth, identified):
    plan, rng = plan_of(weights), np.random.default_rng(0)
    shares, covered = CellShares(plan.parts[0], plan.columns), 0
    for counts in rng.multinomial(2000, truth @ plan.parts[0].chances, size=100):
        share, lower, upper = shares.estimate(counts, ALPHA)
        covered += ((lower - 1e-9 <= truth) & (truth <= upper + 1e-9)).all()
        assert list(~np.isnan(share)) == identified
    assert covered >= 95


def test_limits_span_just_what_the_responses_allow():
    # Response 0 has the share 0.8a + 0.6b + 0.2c = 0.7, so b is at most a half and c a sixth.
    table = plan_of([[4, 1], [3, 2], [1, 4]]).estimate(np.repeat([0, 1], [700_000, 300_000]))
    assert table["share"].isna().all()
    assert table["lower"].to_numpy() == pytest.approx([1 / 2, 0, 0], abs=0.01)
    assert table["upper"].to_numpy() == pytest.approx([5 / 6, 1 / 2, 1 / 6], abs=0.01)


def test_responses_that_no_population_sends_give_no_limits():
    with pytest.warns(UserWarning, match="does not follow the plan"):
        table = plan_of([[4, 1], [3, 2], [1, 4]]).estimate([0] * 1000)
    assert (list(table["lower"]), list(table["upper"])) == ([0] * 3, [1] * 3)


def test_by_gives_each_group_its_own_estimate_and_names_no_tiny_one(plan, tmp_path):
    towns = np.repeat(["Ely", "Hull", "Looe", "Rye"], [500, 300, 40, 3])
    rows = pd.DataFrame(
        {"response_0": np.random.default_rng(0).integers(4, size=843), "town": towns}
    )
    rows.to_csv(tmp_path / "rows.csv", index=False)
    table = plan.estimate(rows, by="town")
    assert list(table["town"].unique()) == ["Ely", "Hull", "(others)"]
    alone = plan.estimate(rows[rows["town"] == "Hull"])
    pd.testing.assert_frame_equal(table[4:8].drop(columns="town").reset_index(drop=True), alone)
    pd.testing.assert_frame_equal(plan.estimate(tmp_path / "rows.csv", by=["town"]), table)
    pd.testing.assert_frame_equal(plan.estimate(rows["response_0"], by=rows["town"]), table)
    pd.testing.assert_frame_equal(plan.estimate(rows, by=["town", "town"]), table)
    mixed = rows.sample(frac=1, random_state=0)
    pd.testing.assert_frame_equal(plan.estimate(mixed["response_0"].tolist(), mixed["town"]), table)
    with pytest.raises(ldpaudit.InputError, match="another order"):
        plan.estimate(rows["response_0"], by=mixed["town"])
    by_list = plan.estimate(rows[["response_0"]].to_numpy(), by=list(towns))
    pd.testing.assert_frame_equal(by_list.rename(columns={"group": "town"}), table)


def test_large_files_give_the_groups_that_small_ones_do(plan, tmp_path, monkeypatch):
    rows = pd.DataFrame({"response_0": [0, 1, 2] * 400, "price": ["1.500", "2.500"] * 600})
    rows["code"] = pd.array([2**53, 2**53 + 1, None] * 400, "Int64")
    rows.to_parquet(tmp_path / "rows.parquet")
    rows.to_csv(tmp_path / "rows.csv", sep=";")
    monkeypatch.setattr(collected, "BLOCK_BYTES", 100)
    assert len(plan.estimate(tmp_path / "rows.parquet", by="code")) == 3 * len(JOBS)
    assert len(plan.estimate(tmp_path / "rows.parquet", by=[])) == len(JOBS)
    with pytest.raises(ldpaudit.InputError, match="decimal"):
        plan.estimate(tmp_path / "rows.csv", by="price")


def test_bad_input_is_refused(plan):
    for responses, by, message in [
        ([0, 1, 4], None, "index 2 has 4"),
        ([], None, "no rows"),
        (pd.DataFrame({"response_0": [0] * 20}), "town", "no column 'town'"),
        ([0] * 20, [1, 2], "one group for each"),
        ("rows.csv", [1, 2], "one group for each"),
    ]:
        with pytest.raises(ldpaudit.InputError, match=message):
            plan.estimate(responses, by)
    with pytest.raises(ldpaudit.InputError, match="different questions"):
        counting_plan().estimate([0, 1])
