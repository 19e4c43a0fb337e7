"""Page one, and the same story in the terminal and the Markdown."""

import io
import math

import pandas as pd
import pytest
from pypdf import PdfReader

from ldpaudit.report.page_one import PageOne
from ldpaudit.report.pages import render_pdf
from ldpaudit.report.summary import render_markdown
from ldpaudit.report.topics import cost, losers, worst_case
from ldpaudit.schema.candidates import Change
from ldpaudit.schema.estimate import AverageAndWorst, Estimate
from ldpaudit.schema.findings import Finding
from ldpaudit.schema.result import DroppedRows
from tests.metrics.planted import PLANTED, audit, group, planted_gate
from tests.report import audits
from tests.report.audits import print_summary


@pytest.fixture(scope="module")
def harmful():
    """A quarter of the answers for B's class 1 flip. Nobody else is touched."""
    b = group("B", 2000)
    parts = group("A", 6000), b.assign(exposed=b["y"]), group("C", 12)
    return audit(*parts, gate={"max_recall_loss": 0.1}, designs=True, positive=1)


def topics(result):
    return {topic.heading: topic.text for topic in PageOne(result).topics}


def test_a_fail_says_what_it_costs_and_who_bears_it(harmful):
    said = topics(harmful)
    assert "bit randomised by rr, at a total ε of 1.099 per person" in said["What was judged"]
    assert "loss of recall by g is 0.250" in said["Why"]
    assert "No odds are promised for bit." in said["What is sent"]
    assert "They give away bit." in said["Not protected"]
    assert "1,000 get the right answer without privacy and 969 with it" in said["What it costs"]
    assert (
        "g B and y 1: 100 in 100 get the right answer without privacy, and 75 with it"
        in said["Who loses most"]
    )
    assert "Too few rows to judge reliably: g C." in said["Who loses most"]
    assert said["What to do next"].startswith("Do not deploy this.")
    # The model has a copy of the bit, so the search too finds that it need not be collected.
    assert "meets the same limits" in said["Not asking"]
    assert PageOne(harmful).better is None
    better = PageOne(harmful.model_copy(update={"without": None})).better
    assert "Collecting no private column at all passes" in better.text


def test_only_a_pass_may_be_approved(harmful):
    accept = PLANTED | {"selection_ratio_fell": "It is planted."}
    passed, unsettled = (
        harmful.judged(planted_gate(max_recall_loss=limit, accept=accept)) for limit in (0.5, 0.25)
    )
    assert (passed.verdict, unsettled.verdict) == ("pass", "inconclusive")
    assert ["What may be approved" in topics(r) for r in (passed, unsettled, harmful)] == [
        True,
        False,
        False,
    ]
    assert topics(passed)["What to do next"].startswith("Do not sign yet.")
    unrivalled = passed.model_copy(update={"without": None})
    assert topics(unrivalled)["What to do next"].startswith("Weigh the findings")
    assert "The gate was changed" in topics(passed)["Serious findings"]
    assert topics(unsettled)["What to do next"].startswith("Do not approve it yet.")


def test_rows_that_were_left_out_and_unprotected_groups_are_on_page_one(harmful):
    dropped = [
        DroppedRows(table=t, rows=n, reason="") for t, n in (("test", 1200), ("training", 7))
    ]
    features = [*"uvwxz", "g", "bit"]
    setup = harmful.setup.model_copy(update={"dropped_rows": dropped, "features": features})
    said = topics(harmful.model_copy(update={"setup": setup}))
    assert "That leaves out 1,200 rows of the test table." in said["What it costs"]
    assert "6 other inputs: g, u and 4 more" in said["Not protected"]
    assert "leaves out" not in topics(harmful)["What it costs"]


@pytest.mark.parametrize(
    ("verdict", "opening"), [("fail", "A better"), ("inconclusive", "Another")]
)
def test_an_option_that_spends_more_is_better_only_than_a_fail(harmful, verdict, opening):
    spends_more = harmful.recommendation.model_copy(update={"epsilon_total": 5.0})
    changed = {"verdict": verdict, "recommendation": spends_more, "design": None}
    better = PageOne(harmful.model_copy(update=changed)).better
    assert better.heading.startswith(opening)


def test_the_terminal_and_the_markdown_tell_the_same_story(harmful, capsys):
    print_summary(harmful)
    terminal, markdown = capsys.readouterr().out, render_markdown(harmful).replace("\\", "")
    for heading, text in topics(harmful).items():
        if heading != "Serious findings":
            assert f"{heading}: {text}" in terminal
            assert f"**{heading}:** {text}" in markdown.replace("\u2060", "")


@pytest.mark.parametrize("width", [1, 200])
def test_the_terminal_ends_with_the_decision_on_one_screen(harmful, width, capsys):
    checks = [
        c.model_copy(update={"estimate": None, "note": "a b c " * width}) for c in harmful.checks
    ]
    print_summary(harmful.model_copy(update={"checks": checks, "without": None}), ["report.pdf"])
    before, closing = capsys.readouterr().out.split("Verdict: FAIL\n")
    assert before.endswith("Wrote report.pdf\n\n")
    lines = closing.splitlines()
    assert [line[:8] for line in lines] == ["Why: The", "What to ", "A better"]
    assert sum(math.ceil(len(line) / 80) for line in lines) <= 21


@pytest.mark.parametrize(
    ("worst", "plan", "words"),
    [
        (Estimate.exact(0), {"parts": []}, "At least one tested person never gets the same answer"),
        (Estimate.exact(0), None, "as without privacy under 0.1% of the time."),
        (Estimate.between(0, 0, 0.02), {"parts": []}, "under 0.1% to 2.0% of the time."),
        (Estimate.exact(0.731), {"parts": []}, "as without privacy 73.1% of the time."),
        (Estimate.approximate(0.5), None, "about 50.0% of the time."),
    ],
)
def test_the_worst_case_says_never_only_where_that_is_known(worst, plan, words):
    utility = AverageAndWorst(average=Estimate.exact(0.9), worst=worst)
    candidate = audits.inference(epsilon=8, utility=utility, plan=plan)
    assert words in worst_case([candidate]).text
    better = audits.inference(utility=utility.model_copy(update={"worst": Estimate.exact(0.8)}))
    assert worst_case([better, candidate]).text.startswith("Under piecewise at ε = 8:")


def test_page_one_stays_short_and_the_pdf_is_tagged_and_archival():
    long = " ".join(["a very long name"] * 12)
    parts = [group(f"{long} {number}", 400, exposed=number / 4) for number in range(5)]
    result = audit(
        pd.concat(parts),
        gate={"max_recall_loss": 0.1},
        designs=True,
        title=long * 3,
        epsilons=[0.5, 20],
    )
    wordy = [Finding(code=f"c{n}", severity="serious", message=long * 4) for n in range(6)]
    result = result.model_copy(update={"findings": wordy + result.findings})
    pdf = PdfReader(io.BytesIO(render_pdf(result)))
    first = pdf.pages[0].extract_text()
    assert len(first.split()) < 350
    assert "more serious findings" in " ".join(first.split())
    assert "legal compliance" in " ".join(first.split())
    assert pdf.root_object["/MarkInfo"]["/Marked"]
    assert "/OutputIntents" in pdf.root_object
    assert b"pdfaid" in pdf.root_object["/Metadata"].get_data()


def test_with_several_candidates_the_least_private_and_the_costliest_are_named():
    said = topics(audits.default_audit())
    assert "any of" in next(iter(said.values()))
    assert said["What it costs"].startswith("At worst (")


def test_repeated_collection_is_on_page_one():
    said = topics(audit(group("A", 100), epsilons=2, collections=12))
    assert "12 of them spend ε = 24" in said["What is sent"]


def test_the_worst_cost_is_given_though_another_candidate_fails():
    """At ε = 1 a bit flips with chance 1 / (1 + e)."""
    result = audit(group("A", 4000, exposed=1), epsilons=[1, 8], gate={"max_total_epsilon": 5})
    said = topics(result)
    assert "total ε" in said["Why"]
    assert "ε = 1), of 1,000 people, 1,000 get" in said["What it costs"]
    assert "and 731 with it" in said["What it costs"]
    assert "ε = 1), people with" in said["Who loses most"]


def test_those_who_lose_most_are_sought_under_every_judged_candidate(harmful):
    (first,) = harmful.inference
    grouping = first.groupings["g"]
    a, *rest = grouping.groups
    classes = a.classes | {"0": a.classes["0"].model_copy(update={"private": 0.4})}
    groups = [a.model_copy(update={"classes": classes}), *rest]
    second = first.model_copy(
        update={"epsilon": 7, "groupings": {"g": grouping.model_copy(update={"groups": groups})}}
    )
    judged = [first, second]
    said = losers(harmful, judged)[0].text
    assert "ε = 7), people with g A and y 0: 100 in 100" in said
    assert "and 40 with it" in said


def test_a_class_too_rare_for_any_group_can_lose_most():
    parts = [group(name, 600) for name in "ABC"]
    parts = [p.assign(exposed=1 * (p.index < 8), y=1 * (p.index < 8)) for p in parts]
    said = topics(audit(*(p.assign(bit=p["y"], copy=p["y"]) for p in parts)))
    assert "People with y 1: 100 in 100" in said["Who loses most"]
    assert "and 75 with it" in said["Who loses most"]


def test_inputs_that_give_a_column_away_only_together_are_named(harmful):
    together = harmful.exposure[0].model_copy(update={"score": 0.77, "proxies": []})
    said = topics(harmful.model_copy(update={"exposure": [together]}))
    assert "They partly give away bit." in said["Not protected"]
    assert "75.0% sure" in said["What is sent"] or "75.1% sure" in said["What is sent"]


def with_auc(candidate, private, **changes):
    auc = Change(clean=0.9, private=audits.around(private))
    return candidate.model_copy(
        update={"auc": auc, "auc_loss": audits.around(0.9 - private)} | changes
    )


def test_the_largest_loss_of_auc_is_given_though_another_candidate_costs_more_accuracy():
    judged = [with_auc(audits.inference(epsilon=e), auc) for e, auc in ((1, 0.88), (4, 0.85))]
    said = cost(audits.audit(judged), judged).text
    assert "ε = 1), of 1,000 people" in said
    assert "ε = 4), AUC goes from 0.900 to 0.850." in said
    assert "0.880" not in said


@pytest.mark.parametrize(("auc", "warns"), [(0.86, True), (0.89, False)])
def test_a_better_plan_that_loses_the_ranking_says_so(harmful, auc, warns):
    changes = {"epsilon_total": 0.5, "verdict": "pass", "plan": {"parts": []}}
    design = with_auc(harmful.recommendation, auc, **changes)
    result = harmful.model_copy(update={"design": design, "recommendation": None})
    warning = f"Its AUC is {auc:.3f}. The plan keeps the decision but not the ranking."
    assert (warning in PageOne(result).better.text) == warns
