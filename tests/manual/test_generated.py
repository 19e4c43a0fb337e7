"""What `make generate` writes is current, and follows from the declarations alone."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from jsonschema import Draft202012Validator

ROOT = Path(__file__).parents[2]
FIGURE = """
from typing import Annotated, Literal

from ldpaudit.metrics.metric import Metric
from ldpaudit.schema.options import Limit, Positive

NEW = Metric(
    name="margin", words="margin", heading="Margin", definition="A made-up margin.",
    stored_for="candidate", key="min_margin", comparison="at least",
    limit_type=Limit[Positive | Literal["majority"]],
)
"""
READ_FLAGS = """
import json
from typer.testing import CliRunner
from ldpaudit.cli import app, stored
from ldpaudit import load

def show(path, flags, *rest):
    print(json.dumps(stored.gate_from(load(path), flags, []).min_margin), end="")
    return 0

stored.gate = show
for typed in ("12.5", "majority", "false", "0", "most"):
    done = CliRunner().invoke(app, ["gate", "result.json", "--min-margin", typed])
    print(done.stdout or done.exit_code)
"""


def python(folder, *arguments):
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(folder)},
        capture_output=True,
        text=True,
    )


def test_generated_files_are_current():
    done = python(ROOT, "-m", "scripts.generate", "--check")
    assert done.returncode == 0, done.stderr


def test_a_figure_in_a_new_file_gets_its_flag_schemas_and_rows(tmp_path):
    for folder in ("ldpaudit", "docs", "scripts"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "tests/fixtures/result-format-1.json", tmp_path / "result.json")
    (tmp_path / "ldpaudit/metrics/catalogue/margin.py").write_text(FIGURE)
    assert "configuration.md" in python(tmp_path, "-m", "scripts.generate", "--check").stderr
    assert python(tmp_path, "-m", "scripts.generate").returncode == 0

    assert "| A made-up margin |" in (tmp_path / "docs/configuration.md").read_text("utf-8")
    config, result = (
        json.loads((tmp_path / f"ldpaudit/schemas/{name}.schema.json").read_text())
        for name in ("config", "result")
    )
    gate = Draft202012Validator(config["properties"]["gate"])
    limits = [12.5, "majority", False, 0, "most"]
    assert [gate.is_valid({"min_margin": limit}) for limit in limits] == [1, 1, 1, 0, 0]
    stored = result["$defs"]["TrainingCandidate"]["properties"]["margin"]
    assert stored["description"] == "A made-up margin."
    assert {"$ref": "#/$defs/Estimate"} in stored["anyOf"]
    done = python(tmp_path, "-c", READ_FLAGS)
    assert done.stdout.split() == ["12.5", '"majority"', "false", "2", "2"], done.stderr
