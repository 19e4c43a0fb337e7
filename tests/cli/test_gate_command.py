import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

import ldpaudit
from ldpaudit.cli import app

FIXTURE = Path(__file__).parents[1] / "fixtures" / "result-format-1.json"


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = Path(shutil.copy(FIXTURE, tmp_path / "result.json"))
    yield path
    assert path.read_bytes() == FIXTURE.read_bytes()


def gate(flags=""):
    arguments = ["gate", "result.json", *shlex.split(flags)]
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def written(flags):
    code = gate(f"{flags} --out new --format json").exit_code
    result = ldpaudit.load("new")
    assert code == result.exit_code
    return result


@pytest.mark.parametrize(
    ("flags", "code"),
    [
        ("", 0),
        ("--min-utility 0.999", 1),
        ("--epsilon inference=1", 1),
        ("--clear epsilon", 1),
        ("--clear epsilon --min-utility false", 0),
        ("--max-disparity 0.01", 3),
        ("--max-disparity 0.01 --allow-inconclusive", 0),
        ("--min-utility 0.999 --allow-inconclusive", 1),
    ],
)
def test_exit_code_follows_the_new_gate_and_nothing_is_written(stored, flags, code):
    assert gate(flags).exit_code == code
    assert list(stored.parent.iterdir()) == [stored]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--max-disparity 20", "from 0 to 1"),
        ("--max-disparity nan", "from 0 to 1"),
        ("--min-utility ''", "from 0 to 1"),
        ("--mechanism laplace", "matches no inference candidate"),
        ("--epsilon 4", "matches no training candidate"),
        ("--epsilon testing=1", "unknown stage"),
        ("--epsilon inference=1,2", "inference=2,training=1"),
        ("--groups 'region & age'", "not audited"),
        ("--max-runs-over-limit 0.1", "cannot be met with 6 runs"),
        ("--clear min_utility", "not a selector"),
        ("--format junit", "only with --out"),
        ("--out .", "never changes"),
        ("--out new --templates none", "was not found"),
    ],
)
def test_bad_flag_gives_no_verdict(flags, message):
    outcome = gate(flags)
    assert (outcome.exit_code, outcome.stdout) == (2, "")
    assert message in outcome.stderr


NOT_STORED = [
    "max_auc_loss",
    "max_precision_gap",
    "max_recall_loss",
    "max_recall_gap",
    "max_false_positive_gap",
    "min_class_utility",
]


@pytest.mark.parametrize("key", NOT_STORED)
def test_a_limit_whose_figure_is_not_stored_asks_for_a_new_audit(key):
    outcome = gate(f"--{key.replace('_', '-')} 0.5")
    assert outcome.exit_code == 2
    assert f"{key} needs a figure that this result lacks" in outcome.stderr


def test_every_gate_key_has_a_flag():
    limits = [key for key in ldpaudit.Gate.model_fields if key.startswith(("min_", "max_"))]
    expected = {key: 0.5 + number / 100 for number, key in enumerate(limits)}
    expected |= dict.fromkeys(NOT_STORED, False)
    flags = " ".join(
        f"--{key.replace('_', '-')} {value}".lower() for key, value in expected.items()
    )
    flags += " --clear mechanism --setting both --epsilon inference=1 --groups region"
    assert written(f"{flags} --no-better-than-chance --allow-inconclusive").gate == expected | {
        "mechanism": None,
        "setting": "both",
        "serve": None,
        "training_mechanism": None,
        "epsilon": {"inference": 1, "training": 2},
        "groups": ["region"],
        "better_than_chance": False,
        "accept": {},
        "allow_inconclusive": True,
    }


def test_other_limits_refresh_what_depends_on_them():
    result = written("--max-disparity 0")
    assert result.training[0].groupings["region"].runs_over_limit.value == 1
    assert [advice.epsilon for advice in result.advice.training] == [None]
    assert (result.recommendation, result.advice.without_column) == (None, {})
    assert "Run the audit again" in result.advice.note
    assert "max_disparity from 0.2 to 0.0" in str(result)
    assert result.provenance.command.endswith(
        "; ldpaudit gate result.json --max-disparity 0 --out new --format json"
    )
    back = result.judged(ldpaudit.Gate(**ldpaudit.load(FIXTURE).gate))
    assert (back.training, back.provenance.command) == (ldpaudit.load(FIXTURE).training, None)


def test_findings_on_single_runs_follow_the_limit():
    result = ldpaudit.load(FIXTURE)
    limit = 0.99 * max(result.training[0].groupings["region"].run_disparities)
    strict = result.judged(ldpaudit.Gate(max_disparity=limit))
    assert "runs_over_limit" in [finding.code for finding in strict.findings]
    assert "runs_over_limit" not in [f.code for f in strict.judged(ldpaudit.Gate()).findings]


def test_only_a_changed_limit_drops_the_recommendation():
    kept = written("--clear epsilon --allow-inconclusive").recommendation
    assert kept == ldpaudit.load(FIXTURE).recommendation
    assert written("--max-accuracy-loss 0").recommendation is None


def test_a_refused_gate_leaves_no_earlier_verdict_and_spares_its_input():
    assert written("").verdict == "pass"
    assert gate("--max-disparity low --out new").exit_code == 2
    assert not Path("new/result.json").exists()
    assert CliRunner().invoke(app, ["gate", "new/previous", "--out", "new"]).exit_code == 2
    assert ldpaudit.load("new/previous").verdict == "pass"


def test_gate_loads_no_model_library(monkeypatch):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "page.md")
    command = [sys.executable, "-X", "importtime", "-m", "ldpaudit", "gate", "result.json"]
    outcome = subprocess.run(command, capture_output=True, text=True, check=True)
    loaded = {line.rpartition("|")[2].strip() for line in outcome.stderr.splitlines()}
    heavy = {"sklearn", "lightgbm", "xgboost", "torch", "joblib", "matplotlib", "weasyprint"}
    assert loaded & {"ldpaudit", *heavy} == {"ldpaudit"}
    assert "deploy piecewise" in outcome.stdout
    assert "## PASS" in Path("page.md").read_text("utf-8")
