"""Every file is written to the side and renamed, so a failed write loses nothing."""

import ast
import errno
import os
import stat
from importlib import import_module
from pathlib import Path

import pytest

import ldpaudit
from ldpaudit import atomic_files
from ldpaudit.demo import write_without_loss
from ldpaudit.errors import InputError
from tests.plans.random_plans import random_plan

PACKAGE = Path(ldpaudit.__file__).parent
posix = pytest.mark.skipif(os.name != "posix", reason="It needs links and permissions.")


def everything_in(folder):
    paths = (path for path in folder.rglob("*") if path.name != atomic_files.PREVIOUS)
    return {path: path.is_file() and path.read_bytes() for path in paths}


def fail_once(patch, name, after):
    """Make the function `name` of `os` report a full disk once, after some good calls."""
    function, calls = getattr(os, name), []

    def failing(*arguments):
        calls.append(arguments)
        if len(calls) == after + 1:
            raise OSError(errno.ENOSPC, "No space left on device")
        return function(*arguments)

    patch.setattr(os, name, failing)


@pytest.fixture
def writers(project):
    """For each command, a function that writes one of two versions of its files."""
    out = project.folder / "out"

    def command(*words):
        if (outcome := project.call(*words, "--out", out)).exit_code == 2:
            raise InputError(outcome.stderr)

    def export(version):
        command("export", project.folder / f"{version}.json")

    def compare(version):
        command("compare", project.out, project.out, "--tolerance", version / 10)

    for version in (1, 2):
        random_plan(version).save(project.folder / f"{version}.json")
    return {
        "save": lambda version: random_plan(version).save(out / "plan.json"),
        "export": export,
        "compare": compare,
        "demo": lambda version: write_without_loss(out, dict.fromkeys("abc", bytes(version))),
    }


@pytest.mark.parametrize("step", ["fsync", "replace"])
@pytest.mark.parametrize(
    ("name", "files"), {"save": 1, "export": 3, "compare": 3, "demo": 4}.items()
)
def test_a_full_disk_leaves_the_old_files_and_the_retry_works(
    project, writers, monkeypatch, name, files, step
):
    if name == "compare":
        project.run()
    writers[name](1)
    before = everything_in(project.folder)
    with monkeypatch.context() as patch:
        fail_once(patch, step, after=files - 1)
        with pytest.raises(InputError, match="No space left"):
            writers[name](2)
    after = everything_in(project.folder)
    assert {path: after[path] for path in after if "-kept-" not in path.name} == before
    writers[name](2)
    assert before.items() - everything_in(project.folder).items()


def test_a_set_that_fails_leaves_none_of_its_new_files(tmp_path, monkeypatch):
    fail_once(monkeypatch, "replace", after=1)
    with pytest.raises(InputError):
        atomic_files.write_files(tmp_path, {"a": b"1", "b": b"2"})
    assert not os.listdir(tmp_path)


def run_init(project):
    files = [project.folder / "model.joblib", project.folder / "test.csv"]
    out = project.folder / "new.toml"
    return project.call("init", *files, "--label", "y", "--trust-model", "--out", out), out


def test_init_can_be_tried_again_after_a_full_disk(project, monkeypatch):
    before = everything_in(project.folder)
    fail_once(monkeypatch, "fsync", after=0)
    assert "No space left" in run_init(project)[0].stderr
    assert everything_in(project.folder) == before
    assert run_init(project)[0].exit_code == 0


def test_init_keeps_a_file_that_appears_while_it_works(project, monkeypatch):
    def text(*_):
        (project.folder / "new.toml").write_text("mine")
        return "proposed"

    monkeypatch.setattr(import_module("ldpaudit.cli.init"), "_config_text", text)
    outcome, out = run_init(project)
    assert (outcome.exit_code, out.read_text()) == (2, "mine")


@posix
def test_a_saved_plan_keeps_links_and_permissions(tmp_path):
    real, link = tmp_path / "real.json", tmp_path / "link.json"
    (usual := tmp_path / "usual").touch()
    assert random_plan(1).save(real).stat().st_mode == usual.stat().st_mode
    real.chmod(0o640)
    link.symlink_to(real.name)
    random_plan(2).save(link)
    assert (link.is_symlink(), stat.S_IMODE(real.stat().st_mode)) == (True, 0o640)
    assert ldpaudit.load_plan(real) == random_plan(2)


@posix
def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(InputError, match="not an ordinary file"):
        random_plan(1).save(pipe)
    assert pipe.is_fifo()


@pytest.mark.skipif(os.name == "posix" and os.getuid() == 0, reason="Root may write any file.")
def test_a_read_only_plan_is_not_replaced(tmp_path):
    (file := random_plan(1).save(tmp_path)).chmod(0o444)
    with pytest.raises(InputError, match="read-only"):
        random_plan(2).save(file)
    assert ldpaudit.load_plan(file) == random_plan(1)


ALWAYS_WRITE = {"write_text", "write_bytes", "touch", "tofile", "copyfile", "copy2", "copytree"}
ALWAYS_WRITE |= {"mkstemp", "NamedTemporaryFile", "save_model", "ExcelWriter", "write_table"}
WRITE_TO_AN_ARGUMENT = {"dump", "savez", "savez_compressed", "savetxt", "savefig", "write_pdf"}
WRITE_TO_AN_ARGUMENT |= {f"to_{kind}" for kind in ("csv", "json", "parquet", "pickle", "excel")}
WRITE_TO_AN_ARGUMENT |= {"np.save", "torch.save", "shutil.copy", "shutil.move", "os.open"}


def writing_calls(source):
    for call in (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call)):
        full = ast.unparse(call.func)
        name = full.rpartition(".")[2]
        given = [*call.args, *(keyword.value for keyword in call.keywords)]
        texts = [set(node.value) for node in given if type(getattr(node, "value", 0)) is str]
        opens = name.endswith(("open", "File")) and any(
            text <= set("rwaxbt+") and text & set("wax+") for text in texts
        )
        is_given_a_place = call.args and {name, full} & WRITE_TO_AN_ARGUMENT
        if opens or is_given_a_place or name in ALWAYS_WRITE:
            yield name


def test_only_one_module_writes_files():
    sample = "open(p, 'w'); p.open(mode='xb'); p.write_text(t); t.to_csv(p); t.to_csv(); open(p)"
    assert list(writing_calls(sample)) == ["open", "open", "write_text", "to_csv"]
    found = {
        (file.relative_to(PACKAGE).as_posix(), name)
        for file in PACKAGE.rglob("*.py")
        if file != Path(atomic_files.__file__)
        for name in writing_calls(file.read_text("utf-8"))
    }
    into_memory = {
        ("demo/__init__.py", "dump"),
        ("models/pickles.py", "dump"),
        ("parallel/checkpoints.py", "dump"),
        ("parallel/checkpoints.py", "savez"),
        ("report/charts.py", "savefig"),
    }
    # CatBoost describes a model only through a file, which goes in a temporary folder.
    scratch = {(f"models/{name}.py", "save_model") for name in ("catboost", "catboost_trial")}
    # The null device, and the CI runner's summary page, which other steps append to as well.
    not_ours = {("cli/terminal.py", "open"), ("cli/output.py", "open")}
    assert found - into_memory - scratch - not_ours == set()
