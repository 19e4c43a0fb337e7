"""JUnit, Markdown, the notebook's table and the terminal: truthful, and text stays text."""

from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

import ldpaudit
from ldpaudit.report.summary import overview, render_junit, render_markdown, render_notebook
from ldpaudit.schema.estimate import Estimate
from ldpaudit.schema.findings import Finding
from ldpaudit.schema.result import Skipped
from tests.report.audits import AWKWARD_NAMES, around, audit, check, inference, print_summary

STORED = Path(__file__).parents[1] / "fixtures" / "result-format-1.json"
NAMES = [
    *AWKWARD_NAMES,
    *["[a](https://example.org)", "![a](b)", "**a** `b` ~~c~~ _d_", "a\\|b", "&amp;", "]]>"],
    *["# a", "- a", "1. a", "> a", "---", "```", "@someone #1 :smile:", "[red]a[/red]"],
]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags += [] if tag == "span" else [tag]

    def handle_data(self, data):
        self.text += data.replace("\u2060", "")


def markdown_page(result):
    parser = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    return Page(parser.render(render_markdown(result)))


def named(name, times=1):
    return audit(
        checks=[check(estimate=around(0.5), grouping=name, note=name)] * times,
        title=name,
        findings=[Finding(code="x", severity="serious", message=name)] * times,
    )


def outcomes(result):
    root = ElementTree.fromstring(render_junit(result))
    cases = list(root.iter("testcase"))
    found = [case[0].tag.replace("system-out", "passed") for case in cases]
    assert len({(case.get("classname"), case.get("name")) for case in cases}) == len(cases)
    kinds = {"failures": "failure", "errors": "error", "skipped": "skipped"}
    counts = {"tests": str(len(found))} | {key: str(found.count(k)) for key, k in kinds.items()}
    assert root[0].attrib == {"name": result.title, **counts}
    # The xUnit plugin's junit-10.xsd allows name, time, tests, failures and errors on the root.
    del counts["skipped"]
    assert root.attrib == {"name": "ldpaudit", **counts}
    return found


@pytest.mark.parametrize(("allowed", "inconclusive"), [(False, "error"), (True, "skipped")])
def test_junit_shows_only_a_pass_as_passed(allowed, inconclusive):
    checks = [
        check(estimate=around(value), advisory=advisory)
        for advisory in (False, True)
        for value in (0.1, 0.5, 0.2)
    ]
    gate, skipped = {"allow_inconclusive": allowed}, [Skipped(stage="training", reason="off")]
    assert outcomes(audit(checks=checks, gate=gate, skipped=skipped)) == [
        *["passed", "failure", inconclusive],
        *["passed", "failure", "skipped"],
        "skipped",
    ]
    assert outcomes(audit(checks=[], gate=gate)) == ["error"]


@pytest.mark.parametrize("name", NAMES)
def test_names_are_shown_as_typed(name, capsys):
    result, plain = named(name), named("plain")
    assert name in ElementTree.fromstring(render_junit(result)).find(".//failure").text
    for show in (markdown_page, lambda result: Page(render_notebook(result))):
        assert show(result).tags == show(plain).tags
        # The decision's own sentences cut a long name short.
        assert show(result).text.count(name[:39]) >= show(plain).text.count("plain")
        assert show(result).text.count(name) >= show(plain).text.count("plain") - 1
    print_summary(result)
    assert f"Serious: {name}" in capsys.readouterr().out


def test_control_characters_are_spelled_out_and_start_no_line(capsys):
    result = named("a\x00\x1b[2J\r\uffff\u202e\n::error::b")
    print_summary(result)
    for text in (
        capsys.readouterr().out,
        str(ldpaudit.Result(**dict(result))),
        ElementTree.fromstring(render_junit(result)).find(".//failure").text,
        markdown_page(result).text,
        Page(render_notebook(result)).text,
    ):
        assert r"a\x00\x1b[2J\r\uffff\u202e ::error::b" in text
        assert not set(text) & set("\x00\x1b\r\uffff\u202e")


@pytest.mark.parametrize("piece", ["<", "中", "@a"])
def test_summary_is_bounded_and_says_what_it_leaves_out(piece):
    summary = render_markdown(named(piece * 5000, times=200))
    assert len(summary.encode()) < 40_000
    assert "190 more with this verdict" in summary


def test_summary_names_the_groups_and_the_recommendation():
    result = ldpaudit.load(STORED)
    assert result.recommendation.toml.strip() in markdown_page(result).text
    summary = render_markdown(result.judged(ldpaudit.Gate(min_selection_ratio=0.97)))
    assert summary.startswith("## INCONCLUSIVE: Made-up loans")
    for words in ("north", "south", "No recommendation", "The gate was changed"):
        assert words in summary


def test_the_overview_gives_the_disparity_that_was_judged_with_the_worst_candidate_first():
    good, bad, unjudged = (inference(epsilon=epsilon) for epsilon in (1, 2, 4))
    checks = [check(good, around(0.11)), check(bad, Estimate.exact(0.2004))]
    rows = overview(audit([unjudged, good, bad], checks))
    assert [verdict for *_, verdict in rows] == ["fail", "pass", None]
    measured = f"{unjudged.groupings['sex'].disparity.value:.3f}"
    assert [row[1][-1][0] for row in rows] == ["0.2004", "0.110", measured]


def test_notebook_has_a_row_per_candidate():
    result = ldpaudit.load(STORED)
    page = Page(result._repr_html_())
    assert page.tags.count("tr") == 1 + len(result.candidates)
    assert page.text.count("not judged") == 1
    assert "Made-up loans: PASS" in page.text
