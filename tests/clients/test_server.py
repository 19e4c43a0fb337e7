"""`server.py` and `decode.sql` against the library."""

import itertools
import runpy
import sqlite3
import subprocess
import sys

import duckdb
import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

import ldpaudit
from ldpaudit.clients.export import export
from tests.plans.asking_plans import counting_plan
from tests.plans.random_plans import random_plan

pytestmark = pytest.mark.quick

ODD = ["it's", 'say "a"; --', "x'); DROP TABLE people; --", "back\\", "l\nm", "NULL", "😀"]


def server_of(plan, folder):
    export(plan, folder)
    return runpy.run_path(folder / "server.py")


def rows_of(frame):
    return frame.astype(object).where(frame.notna(), None).to_dict("records")


def odd_plan():
    names = ['a"; DROP TABLE people; --', "b'c;", "B'C;", "RESPONSE_0"]
    rows = pd.DataFrame(dict.fromkeys(names, ODD * 10) | {"y": [0, 1] * 35})
    rows[["red", "green"]] = np.resize([[1, 0], [0, 1], [0, 0]], (70, 2))
    rows["share"] = 0.5
    private = dict.fromkeys(names, ldpaudit.Categorical(ODD)) | {
        "colour": ldpaudit.Categorical(["r", "g", "b"], one_hot=["red", "green", None]),
        "share": ldpaudit.Numeric(0, 1 / 3 + 1, levels=7),
    }
    auditor = ldpaudit.Auditor(lambda table: table["red"], rows, label="y", private=private)
    return auditor.plan("rr", 1)


@pytest.fixture(scope="module", params=["odd", *range(12)])
def plan(request):
    return odd_plan() if request.param == "odd" else random_plan(request.param)


def every_response(plan):
    sizes = [len(part.responses) for part in plan.parts]
    if np.prod(sizes) > 1000:
        return [[(at + part) % size for part, size in enumerate(sizes)] for at in range(max(sizes))]
    return list(map(list, itertools.product(*map(range, sizes))))


def test_decode_agrees_with_the_library(plan, tmp_path):
    decode, responses = server_of(plan, tmp_path)["decode"], every_response(plan)
    expected = rows_of(plan.decode(responses))
    assert [list(decode(r).items()) for r in responses] == [list(row.items()) for row in expected]


@pytest.mark.parametrize("engine", [sqlite3, duckdb])
def test_sql_agrees_with_the_library(plan, engine, tmp_path):
    export(plan, tmp_path)
    database = engine.connect(":memory:")
    database.execute("CREATE TABLE people (id INTEGER)")
    for _ in range(2):
        run = database.executescript if engine is sqlite3 else database.execute
        run((tmp_path / "decode.sql").read_bytes().decode())
    assert database.execute("SELECT count(*) FROM people").fetchall() == [(0,)]
    for number, part in enumerate(plan.parts):
        responses = np.zeros((len(part.responses), len(plan.parts)), dtype=int)
        responses[:, number] = range(len(responses))
        names = [n for name in part.columns for n in plan.columns[name].indicators or [name]]
        cursor = database.execute(f"SELECT * FROM plan_{plan.hash[:8]}_part_{number} ORDER BY 1")
        assert [column[0].rstrip("_") for column in cursor.description][1:] == [
            name.rstrip("_") for name in names
        ]
        expected = rows_of(plan.decode(responses)[names])
        for at, (found, row) in enumerate(zip(cursor.fetchall(), expected, strict=True)):
            # A column that mixes text and numbers can only be text.
            wanted = zip(found[1:], row.values(), strict=True)
            assert found == (at, *(str(v) if isinstance(f, str) else v for f, v in wanted))


@pytest.mark.parametrize("bad", [[-1], [99], [True], [0.0], ["0"], [], [0] * 9, "0", None, {0: 0}])
def test_a_bad_response_is_refused(bad, tmp_path):
    rows = pd.DataFrame({"x": ["a", "b"] * 20, "y": [0, 1] * 20})
    auditor = ldpaudit.Auditor(lambda t: (t["x"] == "b") * 1, rows, label="y", private=["x"])
    with pytest.raises(ValueError, match="integer"):
        server_of(auditor.plan("rr", 1), tmp_path)["decode"](bad)


@pytest.mark.parametrize("cut", [1.0, 0.7, 0.5])
def test_ask_and_decide_agree_with_the_library(cut, tmp_path):
    classes = list("abcdefghij")
    plan = counting_plan(10, classes, cut=cut, class_weights=np.linspace(1, 2, 10).tolist())
    server = server_of(plan, tmp_path)

    def model(table):
        return np.array(classes)[(table["x"] * table["slope"]).astype(int) % 10]

    public = pd.DataFrame({"slope": np.linspace(0, 1.2, 40)})
    questions = plan.ask(model, public)
    assert len({len(question) for question in questions}) == 2
    for record, question in zip(public.to_dict("records"), questions, strict=True):
        assert server["ask"](lambda rows: model(pd.DataFrame(rows)), record | {"x": 3}) == question
        for response in range(len(set(question))):
            assert server["decide"](question, [response]) == plan.decide([question], [response])[0]
        with pytest.raises(ValueError, match="integer"):
            server["decide"](question, [len(set(question))])


def test_ask_follows_the_threshold_and_refuses_labels_in_its_place(tmp_path):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"x": rng.integers(0, 8, 1500), "z": rng.normal(0, 2, 1500)})
    labels = np.where(rows["x"] + rows["z"] + rng.normal(size=1500) > 4, "high", "low")
    model = LogisticRegression().fit(rows, labels)
    private = {"x": ldpaudit.Numeric(0, 7, integer=True)}
    keys = {"label": "y", "positive": "high", "threshold": 0.15, "private": private}
    plan = ldpaudit.Auditor(model, rows.assign(y=labels), **keys).design(epsilon=2, ask=True)
    ask, public = server_of(plan, tmp_path)["ask"], rows[["z"]][:60]

    def probability(records):
        return model.predict_proba(pd.DataFrame(records))[:, 0]

    assert [ask(probability, row) for row in public.to_dict("records")] == plan.ask(model, public)
    with pytest.raises(ValueError, match="probability of the class 'high'"):
        ask(lambda records: model.predict(pd.DataFrame(records)), {"z": 0.0})


def test_the_server_needs_only_python(tmp_path):
    export(plan := random_plan(0), tmp_path)
    code = f"import server; print(len(server.decode([0] * {len(plan.parts)})))"
    done = subprocess.run([sys.executable, "-S", "-c", code], cwd=tmp_path, capture_output=True)
    assert int(done.stdout) == len(plan.columns)


def test_export_keeps_the_users_server_and_leaves_no_stale_sql(tmp_path):
    export(random_plan(0), tmp_path)
    export(counting_plan(), tmp_path)
    assert not (tmp_path / "decode.sql").exists()
    (tmp_path / "server.py").write_text("mine")
    with pytest.raises(ldpaudit.InputError, match=r"server\.py"):
        export(counting_plan(), tmp_path)
    assert (tmp_path / "server.py").read_text() == "mine"
