"""What `inputs.csv` holds, and what `verify` makes of samples that stray from it."""

import csv
import runpy
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ldpaudit import Plan
from ldpaudit.clients.deviations import read_samples
from ldpaudit.clients.export import export, made_up_records
from ldpaudit.errors import InputError
from tests.clients.test_export import call
from tests.clients.test_verdict import banded, check
from tests.plans.random_plans import plan_with

pytestmark = pytest.mark.quick

SAMPLER = Path(__file__).parents[2] / "examples" / "ci" / "sample_client.py"
FORMULAS = ["=1+1", "\t=2", "\r=3", "  =4", "+A1", "-A1", "@SUM(A1)", "\n=5", "\tword"]


def ages(low, high, bands, cells):
    columns = {"age": {"range": [low, high], "integer": True}}
    return Plan.model_validate(plan_with(columns, banded("age", bands, cells)))


def split_by(name, categories):
    """A part in which the first category alone is in cell 0."""
    sides = {"yes": {"cell": 0}, "no": {"cell": 1}}
    question = {"column": name, "among": categories[:1], "missing": "no", **sides}
    return [name], question, [[3, 1], [1, 3]]


def categorical(**columns):
    domains = {name: {"categories": categories} for name, categories in columns.items()}
    return Plan.model_validate(plan_with(domains, *(split_by(*c) for c in columns.items())))


def test_samples_that_miss_62_of_65_leaves_are_inconclusive():
    plan = ages(0, 90, 65, 3)
    every = pd.DataFrame(made_up_records(plan) * 200).replace("", np.nan).astype(float)
    for rows, careless_verdict, honest_verdict in [
        (every[every.age <= 3], "inconclusive", "inconclusive"),
        (every, "fail", "pass"),
    ]:
        honest = plan.respond(rows, seed=0)
        careless = check(plan, rows, np.where(rows > 75, plan.cells(rows), honest))
        assert careless.verdict == careless_verdict
        assert check(plan, rows, honest).verdict == honest_verdict
        if careless_verdict == "inconclusive":
            assert careless.epsilon_upper == np.inf
            assert "62 of the 65 leaves" in careless.reasons[1]
            assert "age = '4'" in careless.reasons[1]


def test_every_value_of_a_whole_number_column_of_up_to_256_is_there():
    def values(high):
        return {record["age"] for record in made_up_records(ages(-5, high, 2, 2))}

    assert values(250) >= set(map(str, range(-5, 251)))
    assert len(values(251)) < 10


def cells_of(file):
    with file.open(encoding="utf-8", newline="") as opened:
        return [cell for row in csv.reader(opened) for cell in row]


def is_live(cell):
    signed = cell.lstrip(" \t\r\n").startswith(tuple("=+-@")) and cell != "-5"
    return signed or cell.startswith(("\t", "\r"))


@pytest.fixture
def run_sampler(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("sampler.py").write_text(SAMPLER.read_text().replace("DRAWS = 2000", "DRAWS = 3"))
    yield lambda: runpy.run_path("sampler.py")
    del sys.modules["client"], sys.modules["client.plan"]


def test_no_formula_is_live_and_the_example_still_feeds_verify(run_sampler):
    plan = categorical(**{name: [*FORMULAS, "-5"] for name in [*FORMULAS[:7], "\xa0x"]})
    for folder in ("exported", "client"):
        export(plan, Path(folder))
    sent = run_sampler()["records"]
    assert not any(map(is_live, cells_of(Path("exported/inputs.csv"))))
    samples = read_samples(plan, Path("samples.csv"))
    for name, column in plan.columns.items():
        read = samples.values(name, column).tolist()
        assert read == column.read([record[name] for record in sent]).tolist() * 3
        assert set(read) == set(range(-1, len(FORMULAS) + 1))


def test_the_example_stops_a_client_that_keeps_no_answer(run_sampler):
    export(categorical(sex=["F", "M"]), Path("exported"))
    Path("client").mkdir()
    forgetful = "respond = lambda record, store: [int(record['sex'] == 'M')]"
    Path("client/plan.py").write_text(forgetful)
    with pytest.raises(SystemExit, match="draws again"):
        run_sampler()


def test_a_category_with_no_safe_spelling_is_left_out_and_verify_names_it(tmp_path):
    plan = categorical(sign=["\t=1", "=1"])
    export(plan, tmp_path)
    cells = cells_of(tmp_path / "inputs.csv")
    assert not any(map(is_live, cells))
    rows = pd.DataFrame({"sign": cells[1:]})
    found = check(plan, rows, plan.respond(rows, seed=0))
    assert (found.verdict, "sign = '\\t=1'" in found.reasons[1]) == ("inconclusive", True)


@pytest.mark.parametrize(
    ("plan", "fine", "refused"),
    [
        (categorical(age=["a", "b"]), "a", "unknown 999"),
        (categorical(age=[1, 2]), "1", "999"),
        (ages(0, 9, 2, 2), "1", "ten"),
    ],
)
def test_a_value_that_a_client_refuses_is_an_error_with_its_row(tmp_path, plan, fine, refused):
    (file := tmp_path / "samples.csv").write_text(f"age,response_0\n{fine},0\n,1\n{refused},0\n")
    done = call("verify", plan.save(tmp_path), file)
    assert done.exit_code == 2
    assert all(words in done.stderr for words in ("line 4", "'age'", "ldpaudit export"))
    with pytest.raises(InputError, match="index 2"):
        read_samples(plan, pd.read_csv(file))
