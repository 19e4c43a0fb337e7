"""`monitor`, on populations whose true drift is known."""

import json
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from typer.testing import CliRunner

import ldpaudit
from ldpaudit.cli import app
from ldpaudit.comparison.monitoring import least_change
from ldpaudit.data import collected
from ldpaudit.schema.candidates import ExpectedResponses
from tests.plans.asking_plans import counting_plan

pytestmark = pytest.mark.quick

PRIVATE = {"x": ldpaudit.Numeric(0, 3, integer=True)}


def people(count, seed):
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame({"x": rng.choice(4, count, p=[0.5, 0.3, 0.15, 0.05])})
    rows["sex"], rows["age"] = rng.choice(["f", "m"], count), rng.integers(20, 60, count)
    rows["town"] = rng.choice(["Ely", "Rye"], count, p=[0.99, 0.01])
    return rows.assign(y=model(rows))


def model(rows):
    return (rows["x"] * 12 + rows["age"] > 55) * 1


def auditor(rows=None, **keys):
    keys = {"groups": ["sex", "town", "age", ["sex", "age"]], "bands": {"age": [40]}} | keys
    rows = people(12_000, 0) if rows is None else rows
    return ldpaudit.Auditor(model, rows, label="y", features=["x", "age"], private=PRIVATE, **keys)


@pytest.fixture(scope="module")
def plan():
    return auditor().plan("rr", 2)


@pytest.fixture(scope="module")
def result(plan):
    return auditor().run(ldpaudit.Inference(plan=plan))


def collect(plan, rows, seed=0):
    return rows.drop(columns=["x", "y"]).assign(response_0=plan.respond(rows, seed)[:, 0])


@pytest.fixture(scope="module")
def steady(plan):
    return collect(plan, people(50_000, 1))


def failing(monitoring):
    return {(row.grouping, row.group) for row in monitoring.regressions}


def test_a_steady_population_passes_and_a_small_group_does_not_stall_it(result, steady):
    monitoring = ldpaudit.monitor(result, steady, 0.08)
    assert (monitoring.verdict, monitoring.exit_code) == ("pass", 0)
    assert [row.group for row in monitoring.unsettled] == ["Rye"]
    assert "means only that" in str(monitoring)


def test_few_responses_or_a_missing_group_are_no_pass(result, steady):
    assert ldpaudit.monitor(result, steady[:200], 0.08).exit_code == 3
    assert ldpaudit.monitor(result, steady.replace({"sex": {"f": "woman"}}), 0.08).exit_code == 3
    respelled = ldpaudit.monitor(result, steady.replace({"town": {"Rye": "RYE-1"}}), 0.08)
    assert (respelled.exit_code, respelled.rows[0].group) == (3, "Rye")


@pytest.mark.parametrize(("column", "value"), [("sex", "f"), ("town", "Rye")])
def test_a_third_of_one_group_moves(plan, result, column, value):
    rows = people(100_000, 1)
    rows.loc[(rows[column] == value) & (rows.index % 3 == 0), "x"] = 3
    monitoring = ldpaudit.monitor(result, collect(plan, rows), 0.08)
    assert monitoring.verdict == "fail"
    assert (column, value) in failing(monitoring)
    assert not failing(monitoring) & {("sex", "m")}
    (row,) = (row for row in monitoring.rows if row.group == value)
    assert row.worse_by_lower <= 0.95 / 3 <= row.worse_by_upper


def test_a_client_that_sends_everyone_to_one_cell_fails(plan, result):
    broken = collect(plan, people(5000, 1).assign(x=0))[["response_0"]]
    monitoring = ldpaudit.monitor(result, broken, 0.1)
    assert failing(monitoring) == {(None, None)}
    assert monitoring.rows[0].worse_by == pytest.approx(0.5, abs=0.03)
    assert "'sex'" in monitoring.changes[-1]


@pytest.mark.parametrize("count", [2, 6, 30])
@pytest.mark.parametrize("moved", [0, 0.2])
def test_the_limits_hold_the_total_variation_distance(count, moved):
    rng = np.random.default_rng(0)
    chances = (np.eye(count) * 8 + 1) / (count + 8)
    before = rng.dirichlet(np.ones(count))
    after = (1 - moved) * before + moved * rng.dirichlet(np.ones(count))
    truth, misses = np.abs(after - before).sum() / 2, 0
    for _ in range(200):
        audited = (rng.multinomial(3000, before) / 10).round() / 300
        expected = chances.min() + audited * np.ptp(chances)
        counts = rng.multinomial(20_000, after @ chances)
        group = ExpectedResponses(
            columns=[], values=[], people=3000, step=1 / 300, shares=[expected]
        )
        _, lower, upper = least_change(chances, group, 0, counts, 1)
        misses += not lower <= truth <= upper
    assert misses <= 10


def test_a_steady_population_seldom_fails_even_with_no_tolerance(plan):
    def verdict(seed):
        result = auditor(people(600, seed)).run(ldpaudit.Inference(plan=plan))
        return ldpaudit.monitor(result, collect(plan, people(20_000, 99 + seed), seed), 0).verdict

    assert sum(verdict(seed) == "fail" for seed in range(20)) <= 1


def test_weights_count_as_in_the_audit(plan, steady):
    rows = people(24_000, 0)
    rows = rows[(rows["x"] > 0) | (rows.index % 2 == 0)]
    rows = rows.assign(weight=np.where(rows["x"] > 0, 1, 2))
    result = auditor(rows, weights="weight").run(ldpaudit.Inference(plan=plan))
    assert ldpaudit.monitor(result, steady, 0.08).verdict == "pass"


def test_the_stored_shares_do_not_count_a_few_people(plan):
    def expected(rare):
        rows = people(1000, 0).assign(x=np.repeat([0, 1, 3], [500 - rare, 500, rare]))
        result = auditor(rows, groups=["x"], bands={}).run(ldpaudit.Inference(plan=plan))
        return result.inference[0].expected_responses

    assert expected(1) == expected(4) == expected(9) != expected(20)
    assert [group.columns for group in expected(20)] == [[]]  # A private column is no group here.


@pytest.mark.parametrize("keys", [{"weights": "weight"}, {"person": "name"}])
def test_the_stored_shares_do_not_show_one_heavy_person(plan, keys):
    def expected(value):
        rows = people(1012, 0).assign(x=np.repeat([value, 0, 1], [12, 500, 500]))
        rows = rows.assign(name=np.arange(1012).clip(11), weight=[12] + [1] * 1011)
        rows = rows if "person" in keys else rows.drop(index=range(1, 12))
        result = auditor(rows, groups=[], bands={}, **keys).run(ldpaudit.Inference(plan=plan))
        return result.inference[0].expected_responses[0].shares[0][2:]

    assert expected(2) == expected(3)


def test_under_a_plan_that_asks_the_noise_does_not_hide_a_groups_change():
    plan, rows = counting_plan(4, (0, 1), weights=(5, 2)), people(100_000, 1)
    result = auditor().run(ldpaudit.Inference(plan=plan))
    rows.loc[(rows["sex"] == "f") & (rows.index % 3 == 0), "x"] = 3
    rows["question"] = plan.ask(model, rows[["age"]])
    rows["response_0"] = plan.respond(rows, 0, questions=rows["question"])[:, 0]
    monitoring = ldpaudit.monitor(result, rows, 0.1)
    assert ("sex & question", "f & (asked)") in failing(monitoring)
    assert not any(group.startswith("m") for _, group in failing(monitoring) if group)


def test_a_plan_that_asks_is_judged_by_who_is_asked_and_what_is_decided():
    plan = counting_plan(4, (0, 1))
    result = auditor().run(ldpaudit.Inference(plan=plan))

    def monitored(rows):
        questions = plan.ask(model, rows[["age"]])
        responses = plan.respond(rows, 0, questions=questions)[:, 0]
        table = rows[["sex"]].assign(question=questions, response_0=responses)
        return table, ldpaudit.monitor(result, table, 0.08)

    rows = people(30_000, 1)
    table, monitoring = monitored(rows)
    assert monitoring.verdict == "pass"
    assert ("question", "(asked)") in failing(monitored(rows.assign(x=0))[1])
    assert (None, None) in failing(monitored(rows.assign(age=rows["age"] + 15))[1])
    table.loc[7, "question"] = "ab"
    with pytest.raises(ldpaudit.InputError, match="index 7 has a question"):
        ldpaudit.monitor(result, table)


def save_in_parts(rows, path):
    rows.to_parquet(path, partition_cols=["sex"])


@pytest.mark.parametrize("block", [2**22, 2**12])
@pytest.mark.parametrize(
    "save",
    [
        lambda rows, path: rows.to_csv(path),
        lambda rows, path: rows.to_csv(path, index=False, lineterminator="\r\n", quoting=1),
        lambda rows, path: rows.to_csv(path, index=False, encoding="utf-8-sig"),
        lambda rows, path: rows.to_csv(path, index=False, encoding="utf-16", sep="\t"),
        lambda rows, path: rows.astype({"age": float}).to_csv(path, sep=";", decimal=","),
        lambda rows, path: rows.rename(columns=str.title).to_csv(path, index=False),
        lambda rows, path: rows.assign(note="two\nlines").to_csv(path, index=False),
        lambda rows, path: path.write_text(rows[:9].to_csv() + "\n" + rows[9:].to_csv()),
        lambda rows, path: rows.astype({"response_0": float}).to_csv(path, compression="gzip"),
        lambda rows, path: rows.to_csv(path, sep=";"),
        lambda rows, path: path.write_text(rows.to_csv(index=False).replace(",Ely", ', "Ely"')),
        lambda rows, path: path.write_text(rows.to_csv(index=False) + ",,,\n\n"),
        lambda rows, path: rows.to_parquet(path),
        lambda rows, path: rows.rename(columns=str.title).set_index("Sex").to_parquet(path),
        save_in_parts,
    ],
)
def test_every_form_of_the_table_gives_the_same_figures(
    result, steady, save, block, tmp_path, monkeypatch
):
    monkeypatch.setattr(collected, "BLOCK_BYTES", block)
    steady = steady.assign(age=steady["age"].mask(steady.index % 50 == 0))
    save(steady[:3000], tmp_path / "collected")
    assert ldpaudit.monitor(result, tmp_path / "collected") == ldpaudit.monitor(
        result, steady[:3000]
    )


@pytest.mark.parametrize("block", [2**22, 2**12])
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("f,30,Ely,4", "line 1002 has '4' for response_0"),
        ("f,30,Ely,", "line 1002 has '' for response_0"),
        ("f,30,Ely,0.5", "line 1002"),
        ('f,30,"Ely,1', "line 1002 cannot be read"),
    ],
)
def test_a_bad_row_is_named(result, steady, line, message, block, tmp_path, monkeypatch):
    monkeypatch.setattr(collected, "BLOCK_BYTES", block)
    lines = steady[:2000].to_csv(index=False).splitlines()
    (tmp_path / "rows.csv").write_text("\n".join([*lines[:1001], line, *lines[1001:]]))
    with pytest.raises(ldpaudit.InputError, match=message):
        ldpaudit.monitor(result, tmp_path / "rows.csv")


def test_a_result_or_table_that_cannot_be_monitored_says_why(result, steady, tmp_path):
    stored = result.to_dict()
    del stored["inference"][0]["expected_responses"]
    (tmp_path / "result.json").write_text(json.dumps(stored))
    standard = auditor(people(500, 0)).run(ldpaudit.Inference(mechanisms="rr", epsilons=1))
    for audit, table, message in [
        (tmp_path, steady, "Audit again"),
        (standard, steady, "no plan"),
        (result, steady.assign(response_1=0), "response_1"),
        (result, steady.drop(columns="response_0"), "no column 'response_0'"),
    ]:
        with pytest.raises(ldpaudit.InputError, match=message):
            ldpaudit.monitor(audit, table)


def test_the_scheduled_job_runs_and_writes_beside_a_comparison(
    result, steady, tmp_path, monkeypatch
):
    example = Path(__file__).parents[2] / "examples" / "ci" / "github-monitor.yml"
    job = yaml.safe_load(example.read_text())
    assert job[True]["schedule"]  # YAML reads `on` as true.
    command = job["jobs"]["monitor"]["steps"][3]["run"].splitlines()[-1]
    monkeypatch.chdir(tmp_path)
    result.save("approved", formats="json")
    ldpaudit.compare(result, result).save("reports")
    steady.assign(response_0=3).to_csv("collected.csv", index=False)
    outcome = CliRunner().invoke(app, shlex.split(command)[1:])
    assert (outcome.exit_code, outcome.stdout.splitlines()[0]) == (1, "Monitoring: FAIL")
    assert len(list(Path("reports").glob("monitor.*"))) == 3
    assert "<failure" in Path("reports/monitor.xml").read_text()
    Path("collected.csv").write_text("response_0\n9\n")
    assert CliRunner().invoke(app, shlex.split(command)[1:]).exit_code == 2
    assert {file.stem for file in Path("reports").iterdir()} == {"comparison"}
