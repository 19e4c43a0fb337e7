import io
import re
import sys

import pytest
from pypdf import PdfReader

import ldpaudit
from ldpaudit.errors import MissingDependencyError
from ldpaudit.report.pages import render_html, render_pdf
from tests.released.test_results import unpack
from tests.report import audits
from tests.report.test_small_groups import AGE, older, people


@pytest.fixture(scope="module")
def long_pdf():
    names = ["<img src=x>", "$10k-$20k", "_other", "=1+1", "a|b", "Q" * 150]
    names += [f"group {number}" for number in range(80)]
    result = audits.audit([audits.inference(groups={"band": names})])
    return PdfReader(io.BytesIO(render_pdf(result)))


def test_page_one_stands_alone(long_pdf):
    text = long_pdf.pages[0].extract_text()
    for part in ("Income model", "Verdict: pass", "LGBMClassifier", "A range was inferred"):
        assert part in text
    assert f"Page 1 of {len(long_pdf.pages)}" in text


def test_sections_are_bookmarked(long_pdf):
    titles = [entry.title for entry in long_pdf.outline[1] if not isinstance(entry, list)]
    assert {"Checks", "Findings", "Formulas to deploy", "Scope and provenance"} <= set(titles)


def test_a_long_table_keeps_its_names_and_repeats_its_head(long_pdf):
    pages = [page.extract_text() for page in long_pdf.pages]
    with_rows = [text for text in pages if "1,200" in text]
    assert len(with_rows) > 1
    assert all("Change in accuracy" in text for text in with_rows)
    joined = "".join(with_rows).replace("\n", "")
    for name in ("<img src=x>", "$10k-$20k", "_other", "=1+1", "a|b", "Q" * 150, "group 79"):
        assert name in joined


def test_a_character_in_no_font_is_a_warning():
    with pytest.warns(UserWarning, match="No installed font has .*Install a font"):
        render_pdf(audits.audit([], title="Unassigned \u0378"))


def test_without_pango_the_error_says_what_to_install(tmp_path, monkeypatch, capsys):
    (tmp_path / "weasyprint.py").write_text("print('advice')\nraise OSError('no library')\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "weasyprint", raising=False)
    with pytest.raises(MissingDependencyError, match=r"Install it with: .*pango"):
        render_pdf(audits.audit([]))
    assert capsys.readouterr().out == ""
    assert "Verdict: inconclusive" in render_html(audits.audit([]))


def test_the_pdf_carries_the_saved_result_and_each_plan(tmp_path):
    auditor = ldpaudit.Auditor(older, people(0), label="y", private=AGE)
    judged, other = auditor.plan("rr", 1), auditor.plan("rr", 2)
    result = auditor.run(ldpaudit.Inference(plan=judged, regions=False), jobs=1)
    unjudged = result.inference[0].model_copy(update={"id": "other", "plan": other.to_dict()})
    result = result.model_copy(update={"inference": [unjudged, *result.inference]})
    result.save(tmp_path / "saved", ["pdf"])
    pdf = PdfReader(tmp_path / "saved" / "report.pdf")
    plans = {f"plan-{other.hash[:8]}.json": other, "plan.json": judged}
    assert list(pdf.attachments) == [*plans, "result.json"]
    assert pdf.attachments["result.json"] == [(tmp_path / "saved" / "result.json").read_bytes()]
    for name, plan in plans.items():
        (tmp_path / name).write_bytes(*pdf.attachments[name])
        assert ldpaudit.load_plan(tmp_path / name) == plan
    assert {file["/AFRelationship"] for file in pdf.root_object["/AF"]} == {"/Source"}
    assert re.search(rb'pdfaid:part(="|>)3', pdf.root_object["/Metadata"].get_data())


def test_a_template_that_does_not_mention_the_result_does_not_carry_it(tmp_path):
    (tmp_path / "report.html").write_text('{% include "default/summary.html" %}')
    assert not list(PdfReader(io.BytesIO(render_pdf(audits.audit([]), tmp_path))).attachments)


def test_a_stored_result_with_a_tiny_group_is_not_attached(tmp_path):
    pdf = PdfReader(io.BytesIO(render_pdf(ldpaudit.load(unpack("tiny_group", tmp_path)))))
    text = " ".join(" ".join(page.extract_text() for page in pdf.pages).split())
    assert "result.json" not in list(pdf.attachments)
    assert "result.json is not attached" in text
    assert "Zennor" not in text
