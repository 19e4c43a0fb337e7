import hashlib
import io
import subprocess
import sys

import joblib
import pandas as pd
import pytest
from pypdf import PdfReader

import ldpaudit
from ldpaudit.cli.terminal import show_progress
from ldpaudit.report.pages import render_pdf


@pytest.mark.parametrize(
    ("gate", "verdict", "code"),
    [
        ("", "pass", 0),
        ("min_utility = 1", "fail", 1),
        ("min_utility = 1\nallow_inconclusive = true", "fail", 1),
        ("max_disparity = 0.001", "inconclusive", 3),
        ("max_disparity = 0.001\nallow_inconclusive = true", "inconclusive", 0),
    ],
)
def test_exit_code_follows_the_verdict(project, gate, verdict, code):
    project.edit("", f"[gate]\n{gate}")
    outcome = project.run()
    assert (outcome.exit_code, ldpaudit.load(project.out).verdict) == (code, verdict)
    assert f"Verdict: {verdict.upper()}" in outcome.stdout
    assert "\x1b" not in outcome.output
    again = project.call("gate", project.out, "--out", project.folder / "again", "--format", "json")
    for printed in (outcome.stdout, again.stdout):
        before, closing = printed.split(f"Verdict: {verdict.upper()}\n")
        assert "Wrote " in before
        assert closing.startswith("Why: ")
        assert "What to do next: " in closing


def test_result_has_the_models_accuracy_and_the_files_hashes(project):
    outcome = project.run()
    result = ldpaudit.load(project.out)
    accuracy = project.model.score(project.test[["age", "zone"]], project.test.y)
    assert result.inference[0].accuracy.clean == pytest.approx(accuracy)
    assert f"{accuracy:.3f} →" in outcome.stdout
    for key, name in {"model": "model.joblib", "test": "test.csv", "config": "audit.toml"}.items():
        content = (project.folder / name).read_bytes()
        assert result.provenance.hashes[key] == hashlib.sha256(content).hexdigest()


@pytest.mark.parametrize(
    ("error", "code"),
    [
        (ZeroDivisionError, 4),
        (SystemExit(0), 4),
        (SystemExit(1), 4),
        (type("PanicException", (BaseException,), {}), 4),
        (GeneratorExit, 4),
        (KeyboardInterrupt, 130),
    ],
)
def test_crash_is_never_a_verdict(project, monkeypatch, error, code):
    def crash(*_, **__):
        raise error

    project.run()
    monkeypatch.setattr(ldpaudit.Auditor, "run", crash)
    outcome = project.run()
    assert (outcome.exit_code, list(project.files())) == (code, ["previous/result.json"])
    assert "no verdict" in outcome.stderr


def test_crash_that_cannot_be_told_is_no_verdict_either(project, monkeypatch):
    def closed(*_, **__):
        raise ValueError("I/O operation on closed file")

    monkeypatch.setattr(ldpaudit.Auditor, "run", closed)
    monkeypatch.setattr("ldpaudit.cli.terminal.say", closed)
    assert project.run().exit_code == 4


def test_without_pango_the_html_and_the_exit_code_remain(project, monkeypatch):
    def no_pango(name):
        print("WeasyPrint's own advice")
        raise OSError("cannot load library 'libpango-1.0-0'")

    monkeypatch.setattr("ldpaudit.report.pages.import_module", no_pango)
    project.edit("", "[gate]\nmin_utility = 1")
    outcome = project.run("json,html,pdf")
    assert (outcome.exit_code, set(project.files())) == (1, {"result.json", "report.html"})
    assert "report.pdf was not written. The PDF needs the Pango library" in outcome.stderr
    assert "own advice" not in outcome.output


def test_report_renders_from_the_result_alone(project):
    project.edit("", "[gate]\nmin_utility = 1")
    project.run("html")
    for name in ("model.joblib", "test.csv", "audit.toml"):
        (project.folder / name).unlink()
    first, project.out = project.files(), project.folder / "again"
    stored = project.folder / "reports" / "result.json"
    assert project.call("report", stored, "--out", project.out, "--format", "html").exit_code == 0
    assert project.files() == first
    stored.write_text("{")
    assert project.call("report", stored).exit_code == 2


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("stream", "ci", "bar"),
    [(Terminal, "", True), (Terminal, "1", False), (io.StringIO, "", False)],
)
def test_progress_is_a_bar_only_on_a_terminal(monkeypatch, stream, ci, bar):
    monkeypatch.setenv("CI", ci)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", shown := stream())
    with show_progress() as progress:
        for done in range(101):
            progress("Training", done, 100)
    if bar:
        assert "\x1b[" in shown.getvalue()
        assert "100/100" in shown.getvalue()
    else:
        assert shown.getvalue().splitlines() == [f"Training: {n} of 100" for n in range(0, 101, 25)]


def test_help_loads_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "ldpaudit", "--help"]
    outcome = subprocess.run(command, capture_output=True, text=True, check=True)
    loaded = {line.rpartition("|")[2].strip() for line in outcome.stderr.splitlines()}
    heavy = {"numpy", "pandas", "scipy", "sklearn", "lightgbm", "torch", "matplotlib", "weasyprint"}
    assert loaded & {"ldpaudit", *heavy} == {"ldpaudit"}
    assert "demo" in outcome.stdout


def test_demo_goes_from_a_fail_to_a_plan_that_passes_and_never_overwrites_an_edit(project):
    out = project.out
    outcome = project.call("demo", "--out", out, "--format", "json", "--jobs", 1)
    assert outcome.exit_code == 0
    closing = [line.partition(":")[0] for line in outcome.stdout.splitlines()[-3:]]
    assert closing == ["Verdict", "Why", "What to do next"]
    result, test = ldpaudit.load(out), pd.read_csv(out / "test.csv")
    test = test.astype(dict.fromkeys(test.select_dtypes(exclude="number"), "category"))
    accuracy = joblib.load(out / "model.joblib").score(test.drop(columns="income"), test.income)
    assert accuracy > 0.86
    assert result.inference[0].accuracy.clean == pytest.approx(accuracy)
    first, plan = ldpaudit.load(out / "standard"), ldpaudit.load_plan(out)
    assert (first.verdict, result.verdict) == ("fail", "pass")
    assert "max_recall_loss" in {check.name for check in first.checks if check.verdict == "fail"}
    assert plan.epsilon_total < 0.5 * first.recommendation.epsilon_total
    judged = {(check.stage, check.epsilon_total) for check in result.checks}
    assert judged == {("inference", plan.epsilon_total), ("training", 2)}
    rule = {check.stage for check in result.checks if check.name == "min_accuracy_ratio"}
    assert rule == {"inference", "training"}
    assert len({candidate.mechanism for candidate in result.inference}) == 7
    assert result.regions
    assert result.without
    assert (out / "client" / "plan.mjs").is_file()
    pages = PdfReader(io.BytesIO(render_pdf(result))).pages
    assert len(pages) <= 8
    page_one = pages[0].extract_text().split()
    assert len(page_one) < 350
    assert {"Worst", "compliance."} <= set(page_one)

    (out / "audit.toml").write_text("mine")
    before, outcome = project.files(), project.call("demo", "--out", out)
    assert (outcome.exit_code, project.files()) == (2, before)
    assert "overwrite your 'audit.toml'" in outcome.stderr
