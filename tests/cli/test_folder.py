import errno
import os

import pytest

from ldpaudit.report import folder

pytestmark = pytest.mark.quick


@pytest.fixture(autouse=True)
def quick_pages(monkeypatch):
    """These tests are about files, so a page need only tell one run from another."""
    for kind in ("html", "pdf"):
        page = (f"report.{kind}", lambda audit, _: f"page of {audit.title}".encode())
        monkeypatch.setitem(folder._FORMATS, kind, page)


def retitle(project):
    project.edit("[model]", 'title = "second"\n[model]')


def in_previous(files):
    return {f"previous/{name}": content for name, content in files.items()}


def test_second_run_replaces_the_first(project):
    project.run("html,pdf")
    retitle(project)
    project.run("html,pdf")
    assert sorted(os.listdir(project.out)) == ["report.html", "report.pdf", "result.json"]
    assert project.files()["report.pdf"] == b"page of second"


def test_page_that_is_not_written_again_does_not_stay_beside_the_new_result(project):
    project.run("html,pdf")
    first = project.files()
    retitle(project)
    project.run("html")
    assert set(project.files()) == {"result.json", "report.html", *in_previous(first)}


def test_failed_runs_leave_the_earlier_report_whole_and_out_of_the_way(project):
    project.run("html,pdf")
    first = project.files()
    project.edit("[8]", "[0]")
    assert "previous" in project.run().stderr
    assert (project.run().exit_code, project.files()) == (2, in_previous(first))


def test_full_disk_leaves_no_part_of_a_report(project, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    project.run("html")
    first = project.files()
    monkeypatch.setattr(os, "fsync", full)
    outcome = project.run("html")
    left = {name: data for name, data in project.files().items() if ".checkpoints/" not in name}
    assert (outcome.exit_code, left) == (2, in_previous(first))
    assert len(list((project.out / ".checkpoints").iterdir())) == 1
    assert "No space left" in outcome.stderr


def test_users_own_files_survive_any_number_of_runs(project):
    (project.out / "previous").mkdir(parents=True)
    names = ["report.html", "result.json", "notes.txt", "previous/report.pdf"]
    for name in names:
        (project.out / name).write_text(f"my {name}")
    assert "report-kept-1.html" in project.run("html,pdf").stderr
    for _ in range(2):
        assert project.run("html,pdf").exit_code == 0
    assert {f"my {name}".encode() for name in names} <= set(project.files().values())


@pytest.mark.parametrize("command", ["run", "report"])
def test_report_that_was_signed_in_place_is_kept(project, command):
    project.run("pdf")
    (project.out / "report.pdf").write_text("signed")
    for _ in range(2):
        project.run("pdf") if command == "run" else project.call("report", project.out)
    kept = {name: text for name, text in project.files().items() if name.startswith("previous")}
    assert kept == {"previous/report-kept-1.pdf": b"signed"}


def test_files_are_staged_with_the_folders_usual_rights(project, monkeypatch):
    """On Windows they keep the rights of the folder in which they were made."""
    modes, replace = [], os.replace

    def noting(source, target):
        if source.name == "result.json":
            modes.append(source.parent.stat().st_mode)
        replace(source, target)

    monkeypatch.setattr(os, "replace", noting)
    project.run()
    assert modes == [project.out.stat().st_mode]


def test_what_a_killed_command_was_writing_is_removed(project):
    (staging := project.out / f".writing-{'0' * 32}").mkdir(parents=True)
    (staging / "result.json").touch()
    project.run()
    assert os.listdir(project.out) == ["result.json"]


def test_bad_input_leaves_no_folder(project):
    project.edit("[8]", "[0]")
    assert project.call("run", project.config, "--out", project.out / "below").exit_code == 2
    assert not project.out.exists()
