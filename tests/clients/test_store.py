"""A client keeps its answer, and an audit counts the answers that it may draw."""

import functools
import http.server
import json
import runpy
import subprocess
import threading

import pytest

import ldpaudit
from ldpaudit.clients.export import export
from ldpaudit.report.topics import sent, unprotected
from tests.clients.running import attempt, in_chromium, in_node, program, survey
from tests.clients.test_reading import USUAL, auditor_of

RECORD = {"status": "ab", "income": 1}


class Forgetful(dict):
    def __setitem__(self, key, value):
        pass


def python_calls(folder, calls, stored, forgetful=False):
    respond = runpy.run_path(folder / "plan.py")["respond"]
    store = (Forgetful if forgetful else dict)(stored)
    return [attempt(respond, record, store, period) for record, period in calls], store


def javascript_calls(folder, calls, stored, forgetful=False):
    script = """
    const [file, calls, stored, forgetful] = given;
    const { respond } = await import(file), store = new Map(Object.entries(stored));
    if (forgetful) store.set = () => {};
    const found = calls.map(([record, period]) => attempt(() => respond(record, store, period)));
    return [found, Object.fromEntries(store)];
    """
    return in_node(script, [(folder / "plan.mjs").as_uri(), calls, stored, forgetful])


both_clients = pytest.mark.parametrize("run", [python_calls, javascript_calls])


@both_clients
def test_five_calls_give_one_response_and_read_the_record_once(run, tmp_path):
    export(survey(), tmp_path)
    calls = [(RECORD, None), (RECORD, None), (RECORD | {"income": 9e4}, None), ({}, None)]
    (first, *others), store = run(tmp_path, [*calls, (RECORD, "later")], {"theme": "dark"})
    assert others == [first] * 4
    assert (store.pop("theme"), list(store)) == ("dark", [f"ldpaudit:{survey().hash}"])
    for client in (python_calls, javascript_calls):
        assert client(tmp_path, [(RECORD, None)], store)[0] == [first]
    assert run(tmp_path, [(RECORD, None)], {})[0] != [first]


@both_clients
def test_each_new_period_draws_again_until_the_collections_are_spent(run, tmp_path):
    export(survey(collections=3), tmp_path)
    periods = [1, "__proto__", "1", 3, 4, 5, "__proto__", 1.5]
    (*found, refused), _ = run(tmp_path, [(RECORD, period) for period in periods], {})
    assert [found.index(response) for response in found] == [0, 1, 0, 3, 3, 3, 1]
    assert "period" in refused


@both_clients
def test_nothing_is_sent_unless_it_is_kept(run, tmp_path):
    export(survey(), tmp_path)
    (message,), store = run(tmp_path, [(RECORD | {"income": "1,5"}, None)], {})
    assert ("'income'" in message, store) == (True, {})
    assert "did not keep" in run(tmp_path, [(RECORD, None)], {}, forgetful=True)[0][0]
    for damaged in ["", "[]", '[["",[1]]]', '[["",[1,1000]]]', '[["",[1,"2"]]]', "7"]:
        stored = {f"ldpaudit:{survey().hash}": damaged}
        (message,), store = run(tmp_path, [(RECORD, None)], stored)
        assert ("damaged" in message, store) == (True, stored)


def test_a_call_without_a_store_says_what_to_pass(tmp_path):
    export(survey(), tmp_path)
    script = "const { respond } = await import(given); return attempt(() => respond({}));"
    assert "localStorage" in in_node(script, (tmp_path / "plan.mjs").as_uri())
    assert "mapping" in attempt(runpy.run_path(tmp_path / "plan.py")["respond"], RECORD)


def test_a_plan_takes_the_collections_of_its_audit():
    assert "collections" not in auditor_of(USUAL).plan("rr", 1).to_dict()
    assert auditor_of(USUAL, collections=4).plan("rr", 1).to_dict()["collections"] == 4
    by_person = auditor_of(USUAL.assign(who=[0, 0, 0, 1, 2, 3, 4]), person="who")
    assert by_person.plan("rr", 1).collections == 3


@pytest.mark.parametrize(("declared", "counted"), [(None, 4), (2, 4), (6, 6)])
def test_an_audit_counts_at_least_the_collections_of_its_plan(declared, counted):
    plan = auditor_of(USUAL, collections=4).plan("rr", 1)
    gate = ldpaudit.Gate(max_total_epsilon=7)
    auditor = auditor_of(USUAL, collections=declared)
    result = auditor.run(ldpaudit.Inference(plan=plan), gate=gate, jobs=1)
    assert (result.collections, result.setup.collections) == (counted, counted)
    (check,) = (check for check in result.checks if check.name == "max_total_epsilon")
    assert check.estimate.value == pytest.approx(2 * counted, abs=1e-3)
    assert result.verdict == "fail"
    assert "4 responses" in sent(result, result.inference).more[0]
    assert "who did not" in unprotected(result, result.inference).text


PAGE = """<meta charset="utf-8">
<form><input name="status" value="MARIÉ"><input name="income" value="7"></form>
<pre id="result"></pre><script src="bundle.js"></script>"""
APP = """
import { cells, respond } from "./plan.mjs";
const form = new FormData(document.forms[0]);
const response = respond(form, localStorage);
if (sessionStorage.first) {
  const found = [JSON.parse(sessionStorage.first), response, cells(form), localStorage.length];
  document.getElementById("result").textContent = JSON.stringify(found);
} else {
  sessionStorage.first = JSON.stringify(response);
  location.reload();
}
"""


def test_a_bundled_page_sends_the_same_response_after_a_reload(tmp_path):
    esbuild = program("esbuild")
    export(survey(), tmp_path)
    (tmp_path / "index.html").write_text(PAGE, encoding="utf-8")
    (tmp_path / "app.js").write_text(APP)
    subprocess.run([esbuild, "app.js", "--bundle", "--outfile=bundle.js"], cwd=tmp_path, check=True)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            shown = in_chromium(f"http://127.0.0.1:{server.server_port}/", tmp_path)
        finally:
            server.shutdown()
    first, again, cells, stored = json.loads(shown)
    assert (len(first), again, cells, stored) == (2, first, [0, 0], 1)
