"""The examples and the manual's blocks run, and the manual names what the code has."""

import random
import re
import runpy
import secrets
import shlex
import shutil
import sys
import tomllib
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
import tomlkit
from PIL import Image
from sklearn.linear_model import LogisticRegression
from typer.testing import CliRunner

import ldpaudit
from ldpaudit.cli import app
from ldpaudit.demo import write_demo
from ldpaudit.schema.settings import AuditOptions
from scripts.json_schemas import SECTIONS

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FLAG = re.compile(r"--[\w-]+")
VERDICT_CODES = (0, 1, 3)
QUICK_INFERENCE = '[inference]\nmechanisms = ["rr"]\nepsilons = [2, 4]\nregions = false\n'
QUICK_TRAINING = '[training]\nsettings = ["labels"]\nepsilons = [2]\nruns = 2\n'


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


def block(page, language, holding):
    (found,) = (one for one in blocks(page, language) if holding in one)
    return found


def commands(page):
    """The arguments of each `ldpaudit` line in a page's shell blocks."""
    lines = (shlex.split(line, comments=True) for line in shell_lines(page))
    return [words[1:] for words in lines if words and Path(words[0]).name == "ldpaudit"]


def shell_lines(page):
    return "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()


def call(arguments):
    """Writes JSON alone where the line asks for no format, since a PDF is slow."""
    if arguments[0] == "run" and "--format" not in arguments:
        arguments = [*arguments, "--format", "json"]
    done = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert done.exit_code in VERDICT_CODES, done.output
    return done.exit_code


def run_config(*tables):
    Path("audit.toml").write_text("\n".join(tables), "utf-8")
    call(["run", "audit.toml", "--trust-model"])
    return ldpaudit.load("reports/result.json")


def small_network():
    import torch

    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.LazyLinear(2))


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """What the demo leaves beside its report, cut to a few hundred rows."""
    folder = write_demo(tmp_path_factory.mktemp("demo"))[0].parent
    shutil.copy(folder / "test.csv", folder / "uncut.csv")
    for table in (folder / "test.csv", folder / "train.csv"):
        table.write_text("".join(table.read_text().splitlines(keepends=True)[:301]))
    return folder


@pytest.fixture
def pictures():
    """Sixty grey pictures of 2 × 2 pixels in [0, 1], and whether each is bright."""
    images = np.random.default_rng(0).random((60, 1, 2, 2), dtype=np.float32)
    return images, (images.mean(axis=(1, 2, 3)) > 0.5).astype(int)


def test_the_readme_commands_run(demo):
    shutil.copytree(demo, "reports/demo")
    for arguments in commands("README.md"):
        call(arguments)
    assert "REVIEW" in Path("audit.toml").read_text("utf-8")
    assert ldpaudit.load("reports/mine/result.json").inference


def test_the_how_to_leads_to_a_verified_client(demo, monkeypatch):
    """The review changes the private columns, and keeps the groups and the limits of `init`."""
    shutil.copy(demo / "model.joblib", ".")
    shutil.copy(demo / "uncut.csv", "test.csv")
    # A right client fails one verification in twenty, so its draws are seeded here.
    monkeypatch.setattr(secrets, "randbelow", random.Random(0).randrange)
    init, first, second, export, verify, _ = commands("docs/how-to.md")
    call(init)
    config = tomlkit.parse(Path("audit.toml").read_text("utf-8"))
    config["private"] = {"education-num": {"range": [1, 16], "integer": True}}
    assert config["gate"]["groups"] == ["age", "sex"]  # By race, half of the rows are too few.
    Path("audit.toml").write_text(tomlkit.dumps(config), "utf-8")
    call(first)
    config["inference"] = tomlkit.parse(block("docs/how-to.md", "toml", "plan"))["inference"]
    Path("audit.toml").write_text(tomlkit.dumps(config), "utf-8")
    assert [call(second), call(export)] == [0, 0]
    sys.path.insert(0, "")
    exec(block("docs/clients.md", "python", "client.plan"), {})
    del sys.modules["client"], sys.modules["client.plan"]
    assert call(verify) == 0


def test_the_plan_file_loads():
    Path("plan.json").write_text(block("docs/plans.md", "json", "parts"))
    plan = ldpaudit.load_plan("plan.json")
    assert plan.epsilon_total == pytest.approx(np.log(3))
    assert plan.cells([{"age": 40}, {"age": 46}]).tolist() == [[0], [1]]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_config_snippets_have_known_keys(page):
    for snippet in map(tomllib.loads, blocks(page, "toml")):
        for section in snippet.keys() & SECTIONS.keys():
            tables = snippet[section].values() if section == "private" else [snippet[section]]
            assert {key for table in tables for key in table} <= set(SECTIONS[section].model_fields)


def test_the_plan_snippet_runs(demo):
    shutil.copytree(demo, "reports/demo")
    shutil.copy(demo / "uncut.csv", "reports/demo/test.csv")
    exec(block("docs/plans.md", "python", "auditor.design"), {})
    assert list(ldpaudit.load_plan("reports/plan.json").columns) == ["education-num"]


def test_the_short_config_runs_and_is_judged_again(demo):
    shutil.copytree(demo, ".", dirs_exist_ok=True)
    (config,) = blocks("docs/configuration.md", "toml")
    Path("audit.toml").write_text(config + QUICK_INFERENCE, "utf-8")
    for arguments in commands("docs/how-to.md")[-1:] + commands("docs/command-line.md"):
        call(arguments)
    assert Path("reports/summary.md").is_file()
    assert Path("reports/at-4/junit.xml").is_file()


def test_the_recipe_runs(demo):
    model, code = blocks("docs/models.md", "toml")[-1], blocks("docs/models.md", "python")[-1]
    Path("train.py").write_text(code)
    table = pd.read_csv(demo / "test.csv")[["age", "income"]]
    table = table.assign(income=(table.income == ">50K").astype(int))
    table.to_csv("rows.csv", index=False)
    fitted = runpy.run_path("train.py")["build"]().fit(table[["age"]], table.income)
    fitted.save_model(tomllib.loads(model)["model"]["path"])
    data = '[data]\ntest = "rows.csv"\ntrain = "rows.csv"\nlabel = "income"\n'
    try:
        assert run_config(model, data, QUICK_TRAINING).training
    finally:
        sys.modules.pop("train", None)


def test_the_array_snippet_runs(pictures):
    import torch

    images, digits = pictures
    names = {"ldpaudit": ldpaudit, "network": small_network(), "images": images, "digits": digits}
    names["network"](torch.from_numpy(images))
    exec("\n".join(blocks("docs/data.md", "python")), names)
    assert len(names["auditor"].utility("laplace", 2, precision=0.2)) == len(images)


def test_the_npz_config_runs(pictures):
    images, labels = (pictures[0] * 255).astype(np.uint8), pictures[1]
    np.savez("digits.npz", x_test=images, y_test=labels)
    joblib.dump(LogisticRegression(max_iter=1000).fit(images.reshape(60, -1), labels), "model")
    config = block("docs/data.md", "toml", "digits.npz")
    inference = '[inference]\nmechanisms = ["laplace"]\nepsilons = 2\nregions = false\n'
    assert run_config('[model]\npath = "model"', config, inference).inference


def test_the_image_files_config_runs(pictures):
    import torch

    Path("faces").mkdir()
    images, labels = pictures
    files = [f"{number}.png" for number in range(8)]
    for file, image in zip(files, images, strict=False):
        Image.fromarray((image[0] * 255).astype(np.uint8)).save(f"faces/{file}")
    table = pd.DataFrame({"file": files, "adult": labels[:8], "sex": ["f", "m"] * 4})
    for role in ("test", "train"):
        table.to_csv(f"faces/{role}.csv", index=False)
    (network := small_network())(torch.zeros(1, 3, 64, 64))
    torch.save(network, "model")
    config = block("docs/data.md", "toml", "image_size")
    assert run_config('[model]\npath = "model"', config, QUICK_TRAINING, "epochs = 1").training


def test_the_torch_snippets_run(pictures):
    import torch

    images, labels = pictures
    colours = np.arange(len(labels)) % 2
    names = {"ldpaudit": ldpaudit, "torch": torch, "network": small_network()}
    names |= {"images": images, "labels": labels, "colours": colours}
    names |= {"held_out": {"x": images, "y": labels, "colour": colours}}
    names["network"](torch.from_numpy(images))
    exec("\n".join(blocks("docs/training.md", "python")), names)
    assert names["result"].training
    by_function = ldpaudit.Training(fit=names["training"].fit, epsilons=[2], runs=2)
    assert names["auditor"].run(training=by_function).training


SCRIPT_LINES = [
    (script[0], line)
    for page in PAGES
    for line in shell_lines(page)
    if (script := re.search(r"examples/\w+\.py", line))
]


def test_the_manual_has_commands_for_the_scripts_that_take_flags():
    scripts = (ROOT / "examples").glob("*.py")
    with_flags = {f"examples/{s.name}" for s in scripts if "def main(arg" in s.read_text("utf-8")}
    assert with_flags
    assert with_flags == {script for script, _ in SCRIPT_LINES}


@pytest.mark.parametrize(("script", "line"), SCRIPT_LINES)
def test_the_scripts_and_flags_in_commands_exist(script, line, monkeypatch, capsys):
    """These need data that is not shipped, so other tests run them where it is at hand."""
    monkeypatch.syspath_prepend(ROOT / "examples")
    with pytest.raises(SystemExit, match=r"^0$"):
        runpy.run_path(str(ROOT / script))["main"](["--help"])
    assert set(FLAG.findall(line)) <= set(FLAG.findall(capsys.readouterr().out))


@pytest.mark.parametrize(
    ("script", "printed"),
    [("pipeline_audit", "PASS"), ("own_mechanism", "one_bit"), ("torch_module", "region_mass")],
)
def test_example_runs(script, printed, capsys):
    runpy.run_path(str(ROOT / "examples" / f"{script}.py"), run_name="__main__")
    assert printed in capsys.readouterr().out


def test_the_example_retrains_its_model_and_the_how_to_runs_on_it(capsys):
    names = runpy.run_path(str(ROOT / "examples" / "one_question.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert printed.count("verdict is pass") == 2
    assert [int(share) > 90 for share in re.findall(r"(\d+)% get", printed)] == [True, True]
    assert printed.endswith("unchanged: True\n")

    names |= {"gate": names["GATE"], "record": {"debts": 3}, "store": {}}
    names["public_row"] = pd.DataFrame({"credit_score": [0.0]})
    designing, serving = blocks("docs/questions.md", "python")
    exec(designing, names)
    (exporting,) = commands("docs/questions.md")
    call(exporting)
    sys.path.insert(0, "")
    exec(serving, names)
    del sys.modules["client"], sys.modules["client.plan"]
    assert (names["decision"] in ("yes", "no"), len(names["store"])) == (True, 1)


def test_the_python_page_runs(monkeypatch, capsys):
    save = ldpaudit.Result.save
    monkeypatch.setattr(ldpaudit.Result, "save", lambda r, to: save(r, to, formats=["json"]))
    exec(block("docs/python.md", "python", "auditor.regions"), {})
    printed = capsys.readouterr().out
    assert printed.startswith(ldpaudit.load("reports").verdict)
    assert "radius" in printed


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name}) |" not in readme] == []


def test_the_map_of_the_code_follows_the_layers():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    layers = project["tool"]["importlinter"]["contracts"][0]["layers"]
    page = (ROOT / "docs" / "contributing.md").read_text("utf-8")
    rows = re.findall(r"^\| (`.*?) \|", page, re.MULTILINE)
    assert [re.findall(r"\w+", row) for row in rows] == [re.split(" [|:] ", one) for one in layers]
    modules = {path.stem for path in (ROOT / "ldpaudit").glob("[a-z]*.py")}
    modules |= {path.parent.name for path in (ROOT / "ldpaudit").glob("*/__init__.py")}
    assert modules == set(re.findall(r"\w+", " ".join(layers)))


def test_the_map_names_files_that_exist():
    page = (ROOT / "docs" / "contributing.md").read_text("utf-8")
    for name in re.findall(r"`([\w/]+\.py)`", page):
        assert (ROOT / name).is_file() or (ROOT / "ldpaudit" / name).is_file(), name


@pytest.mark.parametrize("section", ["Top level", *SECTIONS])
def test_every_key_is_documented(section):
    parts = (ROOT / "docs" / "configuration.md").read_text("utf-8").split("\n## ")
    (part,) = (part for part in parts if part.lstrip("`[").startswith(section))
    documented = re.findall(r"^\| `(\w+)` \| .+ \| .+ \|$", part, re.MULTILINE)
    assert sorted(documented) == sorted(SECTIONS.get(section, AuditOptions).model_fields)


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
