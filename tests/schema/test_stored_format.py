"""A result that an earlier version wrote, and the schemas that describe the files."""

import json
import tomllib
from importlib.resources import files
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

import ldpaudit
from ldpaudit.cli.config import Config
from ldpaudit.errors import Problems
from tests.plans.random_plans import random_plan

STORED = Path(__file__).parents[1] / "fixtures" / "result-format-1.json"
DEMO = files("ldpaudit.demo").joinpath("audit.toml").read_text("utf-8")
LEAST = '[model]\npath = "m"\n[data]\ntest = "t"\nlabel = "y"\n'


def shipped(name):
    return json.loads((files("ldpaudit") / "schemas" / name).read_text("utf-8"))


def faults(kind, document):
    validator = Draft202012Validator(shipped(f"{kind}.schema.json"))
    return [error.message for error in validator.iter_errors(document)]


def leaves(value, path=()):
    if isinstance(value, dict | list) and value:
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(inner, (*path, key))
    else:
        yield path, repr(value)


@pytest.mark.filterwarnings("ignore:report.pdf was not written")
def test_format_1_opens_whole_and_renders(tmp_path):
    stored, result = json.loads(STORED.read_text("utf-8")), ldpaudit.load(STORED)
    assert all(stored[key] for key in ("inference", "training", "recommendation"))
    written = result.save(tmp_path, "html,pdf,junit,markdown")
    assert set(leaves(stored)) <= set(leaves(json.loads(written[-1].read_text("utf-8"))))
    for name in ("report.html", "junit.xml", "summary.md"):
        assert "Made-up loans" in (tmp_path / name).read_text("utf-8")
    assert all(path.read_bytes().startswith(b"%PDF") for path in written if path.suffix == ".pdf")


def test_format_1_is_judged_again():
    result = ldpaudit.load(STORED)
    assert result.judged(ldpaudit.Gate(**result.gate)) == result
    assert result.judged(ldpaudit.Gate(min_utility=0.999)).verdict == "fail"
    assert result.verdict == "pass"


@pytest.mark.parametrize("name", ["result.schema.json", "config.schema.json"])
def test_shipped_schema_is_a_schema(name):
    Draft202012Validator.check_schema(shipped(name))


def test_results_meet_their_schema():
    stored = json.loads(STORED.read_text("utf-8"))
    assert faults("result", stored) == []
    assert faults("result", ldpaudit.load(STORED).judged(ldpaudit.Gate()).to_dict()) == []
    assert faults("result", stored | {"verdict": "fine"})
    assert faults("result", {k: v for k, v in stored.items() if k != "format_version"})


@pytest.mark.parametrize(
    ("text", "valid"),
    [
        (DEMO, True),
        (LEAST + 'groups = "a"\nsplit = "part"\nimage_size = 8\nbands = {age = 40}', True),
        (LEAST + 'split = {column = "part", test = 1}\nfeatures = "a"\nsheet = 2', True),
        (LEAST + '[private.a]\n[inference]\nmechanisms = "rr"\nepsilons = 1', True),
        (LEAST + '[training]\nsettings = "both"\nweights = "own"\nfreeze = "a"', True),
        (LEAST + "[gate]\nepsilon = {training = 1}\nmax_disparity = false", True),
        ("titel = 1\n" + DEMO, False),
        *[
            (f"{LEAST}{table}\nunknown = 1", False)
            for table in ("", "[private.a]", "[inference]", "[training]", "[gate]")
        ],
        (LEAST + "[gate]\nmax_disparity = 20", False),
        (LEAST + "[gate]\nmax_disparity = true", False),
        (LEAST + "[gate]\nepsilon = {testing = 1}", False),
        (LEAST + '[inference]\nmechanisms = ["coin"]', False),
        (LEAST + '[training]\nfit = "train"', False),
        (LEAST.replace('label = "y"', ""), False),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_config_schema_agrees_with_the_reader(text, valid, tmp_path):
    (tmp_path / "audit.toml").write_text(text, "utf-8")
    random_plan(0).save(tmp_path / "plan.json")
    assert Config(tmp_path / "audit.toml", Problems()).sound == valid
    assert (faults("config", tomllib.loads(text)) == []) == valid
