import re
import tomllib
from html.parser import HTMLParser

import pytest

from ldpaudit.report.pages import render_html
from ldpaudit.schema.estimate import AverageAndWorst, CleanAndPrivate, Estimate
from ldpaudit.schema.result import PrivateColumn, Surface, SurfaceAxis
from tests.report import audits
from tests.report.audits import around, audit, check, group, grouping, inference, training


class Page(HTMLParser):
    def __init__(self, result):
        super().__init__()
        self.source = render_html(result)
        self.tags, self.attributes, self.parts = set(), [], []
        self.feed(self.source)
        self.text = " ".join("".join(self.parts).split())

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes += attrs
        if tag in ("td", "th"):
            self.parts.append(" ")

    def handle_data(self, data):
        self.parts.append(data)


def with_groups(*groups, **changes):
    return audit([inference(groupings={"sex": grouping(list(groups), **changes)})])


def test_user_text_stays_text_and_nothing_is_fetched():
    result = audits.awkward_audit()
    page = Page(result)
    for text in [*audits.AWKWARD_NAMES, result.title, result.findings[0].message, "$mine_<i>"]:
        assert text in page.text
    assert not page.tags & {"script", "img", "link", "iframe"}
    targets = [value for name, value in page.attributes if name.endswith(("href", "src"))]
    ids = {f"#{value}" for name, value in page.attributes if name == "id"}
    assert targets
    assert set(targets) <= ids


def test_control_characters_are_spelled_out_in_the_page_and_its_picture():
    name, shown = "\x1b\u202e\u200f\x85", r"\x1b\u202e\u200f\x85"
    result = audits.advised(audit([inference(groups={name: [name, "B"]})], title=name))
    private = {"sex": PrivateColumn(categories=["a\x1b", "b"])}
    axis = SurfaceAxis(column="sex", cells=2, point=0, box=[0])
    toml = f'categories = ["{name[1:]}"]'
    changes = {
        "setup": result.setup.model_copy(update={"private": private, "classes": [name, "b"]}),
        "surface": Surface(axes=[axis], classes=[[0], [1]]),
        "recommendation": result.recommendation.model_copy(update={"toml": toml}),
    }
    page = Page(result.model_copy(update=changes))
    assert not set(page.source) & set(name)
    assert f"“{shown}”" in page.text
    assert r">a\x1b</text>" in page.source
    pasted = next(part for part in page.parts if part.startswith("categories = "))
    assert tomllib.loads(pasted) == {"categories": [name[1:]]}


def test_a_default_audit_is_small_and_shows_every_check_once():
    result = audits.default_audit()
    page = Page(result)
    assert len(page.source.encode()) < 1_000_000
    counting, unsettled = page.source.split("Every check that counts, worst")[1].split("not count<")
    marks = re.findall(r'<td class="(\w+)">', counting)
    assert marks.index("fail") < 3
    assert sorted(marks) == sorted(c.verdict for c in result.checks)
    assert unsettled.count('<td class="inconclusive">') == len(result.unsettled) > 0
    for candidate in (*result.inference, *result.training):
        assert all(formula in page.text for formula in candidate.formulas.values())


def test_two_checks_under_one_head_are_both_shown():
    page = Page(audit(checks=[check(estimate=around(0.111)), check(estimate=around(0.122))]))
    grid = page.text.split("Every check that counts, worst")[1]
    assert "pass 0.111" in grid
    assert "pass 0.122" in grid


def test_the_text_names_the_group_with_the_lower_accuracy():
    page = Page(with_groups(group("A", 0.9, 0.9), group("B", 0.7, 0.7)))
    assert "lower for “B” at 0.700 and higher for “A” at 0.900" in page.text


def test_a_group_row_is_signed_and_a_small_group_has_no_figures():
    small = group("Few", 0.8, 0.4321, rows=17, small=True)
    gain = group("A", 0.7, 0.85, accuracy_change=Estimate.between(0.15, 0.11, 0.19))
    text = Page(with_groups(gain, group("B"), small)).text
    assert "A 1,200 +0.150 (+0.110 to +0.190) 0.700 / 0.850" in text
    assert "“Few” has 17" in text
    assert "0.432" not in text


@pytest.mark.parametrize(
    ("mass", "cell"),
    [
        (Estimate.exact(0.4516), "0.451 (lower bound)"),
        (Estimate.approximate(0.4516), "0.452 (estimate)"),
    ],
)
def test_region_mass_is_a_bound_only_when_exact(mass, cell):
    masses = AverageAndWorst(average=mass, worst=mass)
    text = Page(audit([inference(groups={}, region_mass=masses)])).text
    assert cell in text
    assert ("lower bound" in text) == (mass.basis == "exact")


def test_the_utility_that_is_judged_stays_on_its_side_of_the_limit():
    exact, population = Estimate.exact(0.934), Estimate.between(0.934, 0.9306, 0.937)
    utility = AverageAndWorst(average=exact, worst=exact, population=population)
    result = audit([inference(groups={}, utility=utility)], gate={"min_utility": 0.93})
    assert "0.934 (0.9306 to 0.937)" in Page(result).text


def test_the_summary_tells_judged_candidates_from_audited_ones():
    judged, other = inference("gaussian", groups={}), inference("laplace", groups={})
    text = Page(audit([judged, other], audits.checks_of(judged))).text
    summary = text.split("Verdict: ")[-1].split("A smaller ε is more private")[0]
    assert "by gaussian, at a total ε of 6 and δ = 2e-05" in summary
    assert "laplace" not in summary
    assert "Audited, not judged Inference: laplace" in text
    assert "not itself private" in text


def test_a_total_budget_is_never_called_per_column():
    candidate = inference(groups={}, epsilon_total=2.0)
    setup = audit().setup.model_copy(update={"budget": "total"})
    assert "per column" not in Page(audit([candidate], setup=setup)).text


def test_a_check_that_is_off_draws_no_limit():
    result = audit([inference(epsilon=1), inference()], [], gate={"max_disparity": False})
    assert "Disparity, no limit set" in Page(result).text


UNDEFINED = grouping(
    [group("A", accuracy_change=None, recall_clean=None), group("B")],
    accuracy_ratio=None,
    selection_ratio=CleanAndPrivate(),
    run_disparities=[0.01, 0.31],
).model_copy(update={"disparity": None})


@pytest.mark.parametrize(
    ("candidates", "expected"),
    [
        ([], "There were no required checks"),
        ([training(groups={})], "No groups were named"),
        ([inference(groups={"sex": ["A"]}, region_mass=None)], "cannot be compared"),
        ([training(groupings={"sex": UNDEFINED}, balanced_accuracy=None)], "0.010 to 0.310"),
    ],
)
def test_absent_parts_are_said_to_be_absent(candidates, expected):
    text = Page(audit(candidates, regions=None, findings=[])).text
    assert expected in text
    assert not re.search(r"\b(None|nan)\b", text)
