"""What every output says about a plan that asks, as the audited candidate and as the design."""

import io

import numpy as np
import pandas as pd
import pytest
from pypdf import PdfReader

from ldpaudit import Auditor, Design, Gate, Inference, InputError, Numeric, compare
from ldpaudit.report.advice import describe_design
from ldpaudit.report.mlflow import flat_metrics
from ldpaudit.report.page_one import PageOne
from ldpaudit.report.pages import render_html, render_pdf
from ldpaudit.report.plans import ShownPlan, plan_roles
from ldpaudit.report.summary import render_markdown, render_notebook, render_text
from ldpaudit.schema.findings import Finding
from tests.plans.asking_plans import counting_plan

GATE = Gate(min_utility=0.8, max_disparity=False, min_accuracy_ratio=False, max_recall_loss=False)


def model(rows):
    """`x` decides only for those who are `near`."""
    return ((rows.near == 1) & (rows.x >= 2)).astype(int)


@pytest.fixture(scope="module")
def auditor():
    """All of the north is near, a quarter of the south, and none of the east."""
    near = np.r_[np.ones(400), np.arange(400) < 100, np.zeros(200)].astype(int)
    table = pd.DataFrame({"x": np.arange(1000) % 4, "near": near})
    table["region"] = np.repeat(["north", "<south>", "east"], [400, 400, 200])
    table["y"] = model(table)
    private = {"x": Numeric(0, 3, integer=True)}
    return Auditor(
        model, table, label="y", features=["x", "near"], private=private, groups=["region"]
    )


def audit(auditor, plan=None, **keys):
    plan = plan or counting_plan(classes=(0, 1), **keys)
    return auditor.run(Inference(plan=plan, regions=False), gate=GATE, jobs=1)


@pytest.fixture(scope="module")
def asked(auditor):
    return audit(auditor)


def shown_plan(result):
    ((plan, role),) = plan_roles(result).items()
    return ShownPlan(plan, *role)


def topics(result):
    return {topic.heading: topic.text for topic in PageOne(result).topics}


def test_page_one_says_what_is_sent_promised_and_shown(asked):
    said = topics(asked)
    assert asked.verdict == "pass"
    assert "one randomised answer to a question about x" in said["What is sent"]
    assert "50.0% of people are not asked" in said["What is sent"]
    assert "Whatever the server asks" in said["What is sent"]
    assert "shows the device where" in said["Not protected"]
    assert "no scores and no training data" in said["What it costs"]
    assert "A new model needs a new audit" in said["What to do next"]


def test_page_one_names_the_question_though_another_candidate_spends_more(auditor):
    stage = Inference(plan=counting_plan(classes=(0, 1)), mechanisms=["rr"], epsilons=5)
    said = topics(auditor.run(stage, gate=Gate(), jobs=1))["What is sent"]
    assert said.startswith("A person's device sends a randomised x")
    assert "Under the plan, it answers one question. 50.0% of people are not asked." in said


def test_every_output_gives_the_share_not_asked(asked):
    for render in (render_html, render_markdown, render_notebook, render_text):
        assert "50.0% of people are not asked" in render(asked)
    shown = shown_plan(asked)
    shares = {name: share for name, _, share in shown.not_asked}
    assert shares == pytest.approx({"region: north": 0, "region: <south>": 0.75, "region: east": 1})
    page = render_html(asked)
    assert "<south>" not in page
    assert "the true answer with a chance of 90.0%" in page
    logged = [value for name, value in flat_metrics(asked).items() if name.endswith("/asked")]
    assert sorted(logged) == pytest.approx([0, 0.25, 0.5, 1])


def test_a_stored_group_of_under_ten_has_no_share_even_in_a_design(auditor):
    result = auditor.run(Inference(epsilons=1), gate=GATE, design=Design(ask=True), jobs=1)
    assert "A plan that asks" in PageOne(result).better.text
    assert not any("ask = true" in line for line in describe_design(result))
    groups = result.design.groupings["region"].groups
    groups[0] = groups[0].model_copy(update={"rows": 9})
    assert len(shown_plan(result).not_asked) == len(groups) - 1


def test_a_fixed_design_mentions_asking_in_one_line(auditor):
    result = auditor.run(Inference(epsilons=1), gate=GATE, jobs=1)
    assert sum("ask = true" in line for line in describe_design(result)) == 1
    assert "Who is not asked" not in render_html(result)


def test_a_crowded_page_one_is_still_one_page(asked):
    long = " ".join(["a very long name"] * 12)
    wordy = [Finding(code=f"c{n}", severity="serious", message=long * 4) for n in range(6)]
    result = asked.model_copy(update={"findings": wordy, "title": long})
    first = PdfReader(io.BytesIO(render_pdf(result))).pages[0].extract_text()
    assert len(first.split()) < 350
    assert "legal compliance" in " ".join(first.split())


def test_judging_again_works_but_not_by_scores(asked):
    assert asked.judged(Gate(min_utility=0.99)).verdict == "fail"
    with pytest.raises(InputError, match="a plan that asks gives none"):
        asked.judged(Gate(max_auc_loss=0.1))


def test_compare_notices_epsilon_collections_and_the_kind_of_plan(auditor, asked):
    assert compare(asked, asked).verdict == "pass"
    for keys, name in (
        ({"weights": (10, 1)}, "epsilon_total"),
        ({"collections": 2}, "collections"),
    ):
        assert [row.name for row in compare(asked, audit(auditor, **keys)).regressions] == [name]
    unasked = compare(asked, audit(auditor, cut=0.5))
    assert "The share of people asked went from 50.0% to 0.0%." in unasked.changes
    fixed = audit(auditor, auditor.plan("rr", epsilon=3))
    for old, new, words in ((fixed, asked, "now asks"), (asked, fixed, "no longer asks")):
        comparison = compare(old, new)
        assert comparison.candidates == 1
        assert any(words in line for line in comparison.changes)
