"""Every key of release 1c42546's `audit.toml` is still read, and its configs mean the same."""

import json
import shutil
from pathlib import Path

import pytest

import ldpaudit
from ldpaudit.search.design import Designed
from tests.released.audits import write_files
from tests.released.pins import STORED, TOLERANCE, command, differences, outline, read

LEAST = {
    "": {},
    "model": {"path": '"absent.joblib"'},
    "data": {"test": '"absent.csv"', "label": '"y"'},
}
# For each key, a value that the release accepted, as TOML.
KEYS = {
    "": {
        "title": '"A"',
        "owner": '"B"',
        "purpose": '"C"',
        "version": '"1"',
        "seed": "3",
        "confidence": "0.9",
        "budget": '"total"',
    },
    "model": {"path": '"absent.joblib"', "factory": '"nets:build"', "recipe": '"nets:blank"'},
    "data": {
        "test": '"absent.csv"',
        "train": '"absent-train.csv"',
        "label": '"y"',
        "positive": "1",
        "groups": '["a", ["a", "b"]]',
        "features": '["a", "b"]',
        "label_map": "{ yes = 1, no = 0 }",
        "bands": "{ a = [40, 65] }",
        "split": '{ column = "part", test = "t", train = ["u", "v"] }',
        "drop_unlabelled": "true",
        "min_group_size": "10",
        "images": '"file"',
        "image_size": "[8, 8]",
        "image_channels": "1",
        "separator": '"tab"',
        "decimal": '","',
        "thousands": '"."',
        "encoding": '"cp1251"',
        "header_row": "2",
        "sheet": "1",
        "columns": '["a", "b", "y"]',
    },
    "private.a": {
        "range": "[0, 9]",
        "levels": "10",
        "integer": "true",
        "share": "2",
        "collect": "true",
    },
    "private.b": {"categories": '["x", "y"]', "share": "1", "collect": "false"},
    "inference": {
        "enabled": "true",
        "mechanisms": '["piecewise", "square_wave", "laplace", "gaussian", "rr", "exponential"]',
        "epsilons": "[1, 2.5]",
        "delta": "1e-6",
        "regions": "false",
    },
    "training": {
        "enabled": "true",
        "settings": '["labels", "features", "both"]',
        "epsilons": "1",
        "runs": "20",
        "correction": '["auto", "reconstruct", "forward", "none"]',
        "weights": '"own"',
        "freeze": '["conv1"]',
        "device": '"cpu"',
        "epochs": "2",
        "batch_size": "16",
        "optimiser": '"sgd"',
        "learning_rate": "0.1",
    },
    "gate": {
        "mechanism": '"rr"',
        "setting": '"labels"',
        "epsilon": "{ inference = 2.5, training = 1 }",
        "groups": '["a", ["a", "b"]]',
        "max_disparity": "0.1",
        "min_accuracy_ratio": "false",
        "better_than_chance": "false",
        "min_selection_ratio": "0.8",
        "max_accuracy_loss": "0.1",
        "min_utility": "0.9",
        "min_worst_utility": "0.5",
        "max_runs_over_limit": "0.5",
        "allow_inconclusive": "true",
    },
}


def complaints(tables, folder):
    """The lines of `run`'s refusal that are not about the absent files."""
    lines = []
    for table, keys in tables.items():
        lines += [f"[{table}]"] * bool(table) + [f"{key} = {value}" for key, value in keys.items()]
    (folder / "audit.toml").write_text("\n".join(lines), "utf-8")
    ran = command("run", folder / "audit.toml", "--trust-model")
    assert ran.exit_code == 2, ran.output
    assert "absent" in ran.output
    return [x for x in ran.output.splitlines() if "absent" not in x and "problems:" not in x]


@pytest.mark.parametrize("left_out", ["split", "train"])
def test_run_accepts_every_key(left_out, tmp_path):
    data = {key: value for key, value in KEYS["data"].items() if key != left_out}
    assert complaints(KEYS | {"data": data}, tmp_path) == []


@pytest.mark.parametrize("table", KEYS)
def test_run_names_a_key_that_it_does_not_know(table, tmp_path):
    tables = LEAST | {table: LEAST.get(table, {}) | {"no_such_key": "1"}}
    assert any("no_such_key" in line for line in complaints(tables, tmp_path))


def _forms(node, schema):
    """A node and whatever it stands for, however the schema is factored."""
    yield node
    if "$ref" in node:
        yield from _forms(schema["$defs"][node["$ref"].rpartition("/")[2]], schema)
    for inner in (*node.get("anyOf", ()), *node.get("oneOf", ()), *node.get("allOf", ())):
        yield from _forms(inner, schema)


@pytest.mark.parametrize("table", KEYS)
def test_the_schema_lists_every_key(table):
    file = Path(ldpaudit.__file__).parent / "schemas" / "config.schema.json"
    schema = json.loads(file.read_text("utf-8"))
    nodes = list(_forms(schema, schema))
    for step in filter(None, table.split(".")):
        inner = [n.get("properties", {}).get(step, n.get("additionalProperties")) for n in nodes]
        nodes = [form for n in inner if isinstance(n, dict) for form in _forms(n, schema)]
    assert set(KEYS[table]) <= {key for node in nodes for key in node.get("properties", ())}


@pytest.mark.parametrize("name", ["init", "demo", "init-5ad2230"])
def test_a_stored_config_keeps_its_candidates_and_checks(name, tmp_path, monkeypatch):
    if name != "demo":  # A design changes no candidate or check, and takes most of the time.
        monkeypatch.setattr("ldpaudit.search.design.PlanSearch.run", lambda _: Designed())
    write_files(tmp_path)
    config = shutil.copy(STORED / f"configs/{name}.toml", tmp_path)
    ran = command("run", config, "--trust-model", "--format", "json", "--jobs", 1)
    assert ran.exit_code in (0, 1, 3), ran.output
    result = ldpaudit.load(tmp_path / "reports")
    assert {check.serve for check in result.checks} >= {"clean", "private"}
    now = outline(result)
    assert differences(read(f"configs/{name}.json"), now, TOLERANCE) == []
