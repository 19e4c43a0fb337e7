"""What a pipeline sees of a run, and the examples that set one up."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import ldpaudit
from ldpaudit.search.design import PlanSearch

EXAMPLES = Path(__file__).parents[2] / "examples" / "ci"


def test_step_summary_is_appended_whatever_the_formats(project, monkeypatch):
    (page := project.folder / "page.md").write_text("earlier step")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(page))
    assert project.run("json").exit_code == 0
    assert project.call("report", project.out, "--format", "markdown").exit_code == 0
    assert page.read_bytes() == b"earlier step\n" + project.files()["summary.md"]


def test_unwritable_step_summary_keeps_the_exit_code(project, monkeypatch):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(project.folder))
    passed, failed = project.run(), project.call("gate", project.out, "--min-utility", 1)
    assert (passed.exit_code, failed.exit_code) == (0, 1)
    assert "GITHUB_STEP_SUMMARY was not written" in passed.stderr


def test_stored_command_repeats_the_run(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    project.call("run", "audit.toml", "--trust-model", "--out", "my report", "--format", "json")
    first = ldpaudit.load("my report")
    command = "ldpaudit run audit.toml --out 'my report' --format json --trust-model"
    assert first.provenance.command == command
    assert project.call(*shlex.split(command)[1:]).exit_code == 0
    assert ldpaudit.load("my report").checks == first.checks


def test_own_templates_are_used(project):
    (project.folder / "report.html").write_text("Ours: {{ audit.verdict }}")
    flags = ["--format", "html", "--templates", project.folder]
    assert project.call("run", project.config, "--trust-model", *flags).exit_code == 0
    project.call("report", project.out, "--out", project.out / "again", *flags)
    project.call("gate", project.out, "--out", project.out / "gate", *flags)
    for name in ("report.html", "again/report.html", "gate/report.html"):
        assert project.files()[name].strip() == b"Ours: pass"


def test_an_earlier_verdict_goes_and_another_tools_file_stays(project):
    project.run("junit,markdown")
    (project.out / "junit.xml").write_bytes(theirs := b'<testsuites name="pytest tests"/>')
    project.edit("", "[gate]\nmax_disparity = 0.001")
    project.run("json")
    assert project.files()["junit.xml"] == theirs
    assert "summary.md" not in project.files()
    project.run("junit")
    assert project.files()["previous/junit-kept-1.xml"] == theirs


def job_lines(name):
    """The commands after the install."""
    jobs = yaml.safe_load((EXAMPLES / name).read_text())
    if "jobs" not in jobs:
        return [line for job in jobs.values() for line in job.get("script", [])]
    steps = [step["run"] for step in jobs["jobs"]["audit"]["steps"] if "run" in step]
    return "\n".join(steps[1:]).replace("\n\n", "\n").splitlines()


@pytest.mark.parametrize("name", ["github-actions.yml", "gitlab-ci.yml"])
def test_example_jobs_audit_compare_and_verify_the_plan_that_passed(project, monkeypatch, name):
    def shell(line):
        line = re.sub("^python", shlex.quote(sys.executable), line)
        return subprocess.run(line, shell=True, capture_output=True).returncode

    def exit_code(line):
        program, *words = shlex.split(line.replace("html,pdf,", ""))  # Both are tested elsewhere.
        if program != "ldpaudit":
            return shell(line)
        return project.call(*words, *["--trust-model"] * (words[0] == "run")).exit_code

    monkeypatch.chdir(project.folder)
    for variable in ("MAIN", "CI_DEFAULT_BRANCH"):
        monkeypatch.setenv(variable, "main")
    private = {"age": ldpaudit.Numeric(18, 80, levels=2)}
    auditor = ldpaudit.Auditor(project.model, project.test, label="y", private=private)
    auditor.plan("rr", 1).save("audited.json")
    project.edit('mechanisms = ["rr"]\nepsilons = [8]', 'plan = "audited.json"')
    project.edit("", "[gate]\nmax_disparity = 0.9\nmin_accuracy_ratio = 0.1\n")
    project.call("run", "audit.toml", "--trust-model", "--out", "approved", "--format", "json")
    # Seeded, since an honest client fails one verification in twenty.
    seeded = "import random, secrets; secrets.randbelow = random.Random(0).randrange\n"
    Path("sample_client.py").write_text(seeded + (EXAMPLES / "sample_client.py").read_text())
    commit = "git -c user.name=a -c user.email=a@example.org commit -m approved"
    assert not shell(f"git init -b main && git add approved && {commit} && git remote add origin .")

    auditor.plan("rr", 1.6).save("audited.json")
    project.call("export", "audited.json", "--out", "client")
    auditor.plan("rr", 6.9).save("plan.json")
    codes = {" ".join(line.split()[:2]): exit_code(line) for line in job_lines(name)}
    assert {"ldpaudit run", "ldpaudit verify"} <= codes.keys()
    assert {line: code for line, code in codes.items() if code} == {"ldpaudit compare": 1}
    kept = set(re.findall(r"reports/(\w+\.\w+)", (EXAMPLES / name).read_text()))
    assert kept | {"summary.md", "comparison.md"} <= set(project.files())
    assert "total ε rose from 1 to 1.6" in project.files()["comparison.md"].decode()

    project.call("export", "plan.json", "--out", "client")
    client_lines = [line for line in job_lines(name) if re.search("export|sample", line)]
    assert [exit_code(line) for line in client_lines] == [0, 0, 1, 1]


@pytest.mark.parametrize("name", ["github-actions.yml", "gitlab-ci.yml"])
def test_example_jobs_install_the_users_pins_and_need_nothing_that_a_fork_lacks(name):
    text = (EXAMPLES / name).read_text()
    (install,) = re.findall(r"pip install (.*)", text)
    assert re.fullmatch(r'-r requirements\.txt \S+/ldpaudit"?', install)
    assert not re.search(r"\b(vars|secrets)\.\w", text)
    jobs = yaml.safe_load(text)
    defined = jobs.get("env") or jobs[".ldpaudit"]["variables"]
    assert set(re.findall(r"\$(LDPAUDIT_\w+)", text)) == set(defined)
    assert all(int(major) >= 6 for major in re.findall(r"actions/\S+@v(\d+)", text))  # Node 24.


def test_a_fault_in_the_design_exits_4_and_keeps_the_audit(project, monkeypatch):
    monkeypatch.setattr(PlanSearch, "run", lambda self: 1 / 0)
    project.edit("", "[design]\nepsilon = 1")
    outcome, kept = project.run(), ldpaudit.load(project.out)
    assert (outcome.exit_code, kept.verdict, kept.design) == (4, "pass", None)
    assert "ZeroDivisionError" in outcome.stderr
    assert "ZeroDivisionError" in kept.advice.design_note
    assert kept.provenance.command.startswith("ldpaudit run")


def test_pytest_example_passes_and_a_failure_reads_well(tmp_path):
    strict = "    result.judged(ldpaudit.Gate(min_utility=0.999)).raise_for_verdict()"
    source = f"{(EXAMPLES / 'test_privacy.py').read_text()}\ndef test_strict(result):\n{strict}\n"
    (tmp_path / "test_privacy.py").write_text(source)
    command = [sys.executable, "-m", "pytest", "-q", "--color=no"]
    shown = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert "1 failed, 2 passed" in shown
    assert re.search(r"^E .*average utility.*breaks the limit of at least 0\.999", shown, re.M)
    assert "result.py" not in shown
