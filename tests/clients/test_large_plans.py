"""Plans with many categories or parts."""

import json

import numpy as np
import pandas as pd
import pytest

import ldpaudit
from ldpaudit.clients import export as inputs
from ldpaudit.errors import InputError
from tests.clients.test_verdict import banded, check, plan_of
from tests.plans.random_plans import plan_with


def stored(categories):
    return plan_with({"x": {"categories": categories}}, (["x"], {"cell": 0}, [[1]]))


@pytest.mark.parametrize("kind", [int, "word {}".format])
def test_the_categories_are_indexed_a_few_times_however_many_there_are(monkeypatch, kind):
    calls, read = [], inputs.read_categories
    monkeypatch.setattr(inputs, "read_categories", lambda *given: calls.append(1) or read(*given))
    plan = ldpaudit.Plan.model_validate(stored(list(map(kind, range(2000)))))
    records = inputs.made_up_records(plan)
    codes = plan.columns["x"].read([record["x"] for record in records])
    assert codes.tolist() == [*range(2000), -1]
    assert len(calls) <= 3


def test_a_plan_may_have_ten_thousand_categories_and_no_more(tmp_path):
    (file := tmp_path / "plan.json").write_text(json.dumps(stored(list(range(10_000)))))
    assert len(ldpaudit.load_plan(file).columns["x"].categories) == 10_000
    file.write_text(json.dumps(stored(list(range(10_001)))))
    with pytest.raises(InputError, match="10,001 categories, over the limit of 10,000"):
        ldpaudit.load_plan(file)


def test_two_distant_parts_of_many_that_share_their_randomness_fail():
    plan, rng = plan_of(*(banded(f"c{n}", 2, 2) for n in range(12))), np.random.default_rng(0)
    rows = pd.DataFrame(rng.integers(1, 3, (3000, 12)), columns=list(plan.columns))
    flips = rng.random(rows.shape) < plan.parts[0].chances[0, 1]
    assert check(plan, rows, plan.cells(rows) ^ flips).verdict != "fail"
    flips[:, 11] = flips[:, 0]
    found = check(plan, rows, plan.cells(rows) ^ flips)
    assert found.verdict == "fail"
    assert "In part 11, given the other draws of a record, as where part 0 sent" in found.reasons[1]
