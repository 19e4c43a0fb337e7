"""The examples run, and the manual names what the code has."""

import re
import runpy
from pathlib import Path

import pytest

import ldpaudit
from ldpaudit.stages import AuditOptions
from ldpaudit.subject import DataOptions

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    ("script", "printed"),
    [("pipeline_audit", "PASS"), ("own_mechanism", "one_bit"), ("torch_module", "region_mass")],
)
def test_example_runs(script, printed, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "examples" / f"{script}.py"), run_name="__main__")
    assert printed in capsys.readouterr().out


def test_the_python_page_runs(capsys):
    page = (ROOT / "docs" / "python.md").read_text()
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {})
    assert "radius" in capsys.readouterr().out


def test_every_key_is_documented():
    page = (ROOT / "docs" / "configuration.md").read_text()
    kinds = (AuditOptions, DataOptions, ldpaudit.Inference, ldpaudit.Training, ldpaudit.Gate)
    assert [key for kind in kinds for key in kind.model_fields if f"| `{key}` |" not in page] == []


def test_every_finding_is_documented():
    source = "".join(path.read_text() for path in (ROOT / "ldpaudit").rglob("*.py"))
    listed = (ROOT / "docs" / "results.md").read_text().partition("## Findings")[2]
    documented = set(re.findall(r"^\| `(\w+)` \|", listed, re.MULTILINE))
    assert set(re.findall(r'(?:\bcode=|\.note\(\s*)"(\w+)"', source)) == documented


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
