import csv
import datetime
import enum
import json
import math
import os
import runpy
import shutil
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from ldpaudit import Plan
from ldpaudit.cli import app
from ldpaudit.clients.deviations import read_samples
from ldpaudit.clients.export import export
from ldpaudit.clients.verification import check_client
from tests.manual.test_manual import block, commands
from tests.plans.random_plans import (
    odd_records,
    plan_with,
    questions,
    random_plan,
    reached,
)

# Reads [file, function, records, repeats] for each job. JSON has no NaN, Infinity or BigInt.
RUNNER = """
import { readFileSync } from "node:fs";
const revive = (_, v) => (v?.bigint ? BigInt(v.bigint) : v?.float ? Number(v.float) : v);
const done = [];
for (const [file, name, records, repeats] of JSON.parse(readFileSync(0, "utf8"), revive)) {
  const call = (await import(file))[name];
  const given = records.map((r, at) => (at % 3 ? r : new Map(Object.entries(r))));
  done.push(Array.from({ length: repeats }, () => given.map((r) => call(r, new Map()))).flat());
}
console.log(JSON.stringify(done));
"""


def for_json(value):
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": json.dumps(value)}
    return {"bigint": str(value)} if type(value) is int and abs(value) > 2 else value


def run_node(jobs):
    if shutil.which("node") is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("node is not on PATH")
    sent = [
        [(folder / "plan.mjs").as_uri(), name, [{k: for_json(r[k]) for k in r} for r in rows], n]
        for folder, name, rows, n in jobs
    ]
    command = ["node", "--input-type=module", "-e", RUNNER]
    return json.loads(subprocess.check_output(command, input=json.dumps(sent), text=True))


def run_python(jobs):
    calls = [(runpy.run_path(f / "plan.py"), name, rows * n) for f, name, rows, n in jobs]
    return [
        [client["respond"](row, {}) if name == "respond" else client[name](row) for row in rows]
        for client, name, rows in calls
    ]


def inputs_in(folder):
    with (folder / "inputs.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def save_samples(plan, folder, records, responses):
    with (folder / "samples.csv").open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow([*records[0], *(f"response_{n}" for n in range(len(plan.parts)))])
        writer.writerows([*r.values(), *sent] for r, sent in zip(records, responses, strict=True))
    return folder / "samples.csv"


def call(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    found = [(random_plan(seed), tmp_path_factory.mktemp("client")) for seed in range(40)]
    for plan, folder in found:
        export(plan, folder)
    return found


@pytest.fixture
def plan():
    """With a sum of 3 × 2^30, a plain remainder would favour the first response."""
    age = {"column": "age", "at_most": 30, "missing": "yes", "yes": {"cell": 0}, "no": {"cell": 1}}
    weights = [[2**31, 2**30], [2**30, 2**31]]
    columns = {"age": {"range": [0, 99]}, "job": {"categories": ["NA", "01"]}}
    stored = plan_with(columns, (["age"], age, weights), (["job"], {"cell": 0}, [[1]]))
    return Plan.model_validate(stored)


@pytest.mark.parametrize("run", [run_python, run_node])
def test_a_client_finds_the_plans_cell_for_every_input(exported, run):
    jobs = [(folder, "cells", inputs_in(folder) + odd_records(p), 1) for p, folder in exported]
    for (plan, _), job, cells in zip(exported, jobs, run(jobs), strict=True):
        assert cells == plan.cells(job[2]).tolist()


def test_the_python_client_reads_the_values_of_numpy_and_pandas(tmp_path):
    among = {"among": ["2024-01-31", "(0, 1]", 1], "yes": {"cell": 0}, "no": {"cell": 1}}
    columns = {"a": {"categories": ["x", *among["among"]]}}
    part = (["a"], {"column": "a", "missing": "no", **among}, [[1, 2], [2, 1]])
    export(plan := Plan.model_validate(plan_with(columns, part)), tmp_path)
    known = [np.True_, np.int8(1), np.float32(1), Decimal(1), pd.Interval(0, 1), np.str_("1")]
    known += [pd.Timestamp("2024-01-31"), datetime.date(2024, 1, 31)]
    known += [np.datetime64("2024-01-31"), np.datetime64("2024-01-31", "ns")]
    known += [enum.IntEnum("Code", "ONE").ONE, enum.StrEnum("Day", {"LAST": "2024-01-31"}).LAST]
    records = [{"a": value} for value in [*known, pd.NA, pd.NaT, np.datetime64("NaT", "ns")]]
    expected = [[0]] * len(known) + [[1]] * 3
    assert run_python([(tmp_path, "cells", records, 1)]) == [expected]
    assert plan.cells(records).tolist() == expected


@pytest.mark.parametrize("run", [run_python, run_node])
def test_a_client_passes_verify(plan, tmp_path, run):
    export(plan, tmp_path)
    records, verdicts = inputs_in(tmp_path), []
    # Secure draws have no seed, and an honest client may fail one trial in twenty.
    while "pass" not in verdicts and len(verdicts) < 6:
        (responses,) = run([(tmp_path, "respond", records, 1500)])
        samples = read_samples(plan, save_samples(plan, tmp_path, records * 1500, responses))
        verdicts.append(check_client(plan, samples).verdict)
    assert "pass" in verdicts


def test_the_clients_are_short_and_need_nothing(exported):
    for name in ("plan.py", "plan.mjs"):
        code = (exported[0][1] / name).read_text("ascii")
        assert len(code.splitlines()) < 190
    assert all("</" not in (folder / "plan.mjs").read_text() for _, folder in exported)
    blank = ascii(dict.fromkeys(exported[0][0].columns))
    bare = [sys.executable, "-S", "-c", f"import plan; print(len(plan.respond({blank}, {{}})))"]
    assert int(subprocess.check_output(bare, cwd=exported[0][1])) == len(exported[0][0].parts)


def test_the_inputs_reach_every_leaf_however_they_are_read(exported):
    for plan, folder in exported:
        for records in (inputs_in(folder), pd.read_csv(folder / "inputs.csv").to_dict("records")):
            assert len(records) == len(inputs_in(folder))
            for part in plan.parts:
                assert reached(plan, part, records)[1].any(axis=0).all()


def test_the_inputs_show_any_cut_that_is_moved(exported):
    for plan, folder in exported[:20]:
        records, stored = inputs_in(folder), plan.to_dict()
        for name, column in plan.columns.items():
            texts = [record[name] for record in records if record[name]]
            assert column.range is None or np.isfinite(list(map(float, texts))).all()
            assert not any(text.startswith("=") for text in texts)
        for part, written in zip(plan.parts, stored["parts"], strict=True):
            for question in (q for q in questions(written["cells"]) if "at_most" in q):
                column, cut = plan.columns[question["column"]], question["at_most"]
                values = column.read([record[question["column"]] for record in records])
                near = 1 if column.integer else np.ptp(column.range) / 500
                assert ((cut - near <= values) & (values <= cut)).any(), part
                assert ((cut < values) & (values <= cut + near)).any(), part


def test_samples_made_from_the_inputs_are_read_as_the_client_read_them(exported):
    for plan, folder in exported:
        records = inputs_in(folder) * 2
        responses = plan.respond(records, seed=0)
        samples = read_samples(plan, save_samples(plan, folder, records, responses))
        np.testing.assert_array_equal(samples.responses, responses)
        for name, column in plan.columns.items():
            expected = column.read([record[name] for record in records])
            np.testing.assert_array_equal(samples.values(name, column), expected)
    assert any("response_0.1" in plan.response_names for plan, _ in exported)


def test_no_file_of_the_users_is_lost(plan, tmp_path):
    stored, out = plan.save(tmp_path), tmp_path / "client"
    for _ in range(2):
        assert call("export", stored, "--out", out).exit_code == 0
    files = ["decode.sql", "inputs.csv", "plan.mjs", "plan.py", "server.py"]
    assert sorted(os.listdir(out)) == files
    (out / "plan.py").write_text(edited := (out / "plan.py").read_text() + "# mine\n")
    assert "plan-kept-1.py" in call("export", stored, "--out", out).output
    assert (out / "previous" / "plan-kept-1.py").read_text() == edited
    (tmp_path / "inputs.csv").write_text("mine")
    done = call("export", stored)
    assert (done.exit_code, (tmp_path / "inputs.csv").read_text()) == (2, "mine")
    assert not (tmp_path / "plan.py").exists()
    assert call("export", stored, "--out", stored).exit_code == 2


def test_the_manuals_page_runs(plan, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    plan.save(Path())
    exporting, verifying = (
        [word.replace("reports/result.json", "plan.json") for word in words]
        for words in commands("docs/clients.md")
    )
    assert call(*exporting).exit_code == 0
    exec(block("docs/clients.md", "python", "client.plan"), {})
    exec(block("docs/clients.md", "python", "def coin").replace("100_000", "2000"), {})
    del sys.modules["client"], sys.modules["client.plan"]
    assert capsys.readouterr().out.endswith("True\n")
    assert "Verdict" in call(*verifying).output
