"""The command, and its files."""

from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from typer.testing import CliRunner

from ldpaudit.cli import app
from tests.comparison.audits import audit, people

pytestmark = pytest.mark.quick

AWKWARD = "<b>*@all*</b> | [x](y)\n# \x1b[31m"
FILES = ["comparison.html", "comparison.md", "comparison.xml"]


def call(*arguments):
    return CliRunner().invoke(app, ["compare", *map(str, arguments)], catch_exceptions=False)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """The new model is worse for an awkward name. One group is tiny, and another becomes so."""
    folder, table = tmp_path_factory.mktemp("results"), people(names=("north", AWKWARD, "shrinks"))
    table.loc[table.query("place == 1 and y == 1").index[:3], "region"] = "hamlet"
    fewer = table.drop(table.index[table.region == "shrinks"][4:])
    audit(table, min_group_size=1).save(folder / "old", "json")
    audit(fewer, min_group_size=1, missed=0.9, title=AWKWARD).save(folder / "new", "json")
    return folder / "old" / "result.json", folder / "new"


def test_files_keep_text_as_text_and_name_no_tiny_group(stored, tmp_path, monkeypatch):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "page"))
    done = call(*stored, "--out", tmp_path / "out")
    page, markdown, junit = ((tmp_path / "out" / name).read_text("utf-8") for name in FILES)
    assert done.exit_code == 1
    assert (tmp_path / "page").read_text("utf-8") == "\n" + markdown
    for text in (page, markdown, junit, done.output):
        assert "for region = " in text
        assert not any(word in text for word in ("hamlet", "\x1b"))
    assert "\n# " not in markdown + done.output
    rendered = MarkdownIt("gfm-like", {"linkify": False}).render(markdown)
    for html in (page, rendered):
        assert "&lt;/b&gt; | [x](y)" in html
        assert not any(tag in html for tag in ("<b>", "<em>", "<a "))
    failures = ElementTree.fromstring(junit).findall(".//failure")
    assert f"{len(failures)} regressions" in done.output


def test_an_earlier_verdict_goes_and_other_files_stay(stored, tmp_path):
    old, new = stored
    assert call(old, new, "--out", tmp_path).exit_code == 1
    assert call(old, old, "--out", tmp_path, "--format", "junit").exit_code == 0
    assert [file.name for file in tmp_path.iterdir()] == ["comparison.xml"]
    assert not ElementTree.parse(tmp_path / "comparison.xml").findall(".//failure")
    (tmp_path / "comparison.md").write_text("My notes")
    refused = call(old, new, "--out", tmp_path)
    assert (refused.exit_code, "did not write" in refused.output) == (2, True)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["My notes"]


def test_bad_input_exits_2_with_every_problem(stored):
    done = call(stored[0], "absent.json", "--tolerance", -1, "--format", "pdf")
    assert (done.exit_code, "4 problems" in done.output) == (2, True)
