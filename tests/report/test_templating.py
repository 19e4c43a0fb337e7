import io

import pytest
from pypdf import PdfReader

from ldpaudit.errors import InputError
from ldpaudit.report.pages import render_html, render_pdf
from tests.report import audits


def test_an_override_replaces_one_part_and_still_escapes(tmp_path):
    (tmp_path / "signoff.html").write_text("<p>Board copy of {{ audit.title }}</p>")
    result = audits.audit([], title="<A>")
    page = render_html(result, tmp_path)
    assert "Board copy of &lt;A&gt;" in page
    assert "Signature" not in page
    assert "Verdict: inconclusive" in page
    last = PdfReader(io.BytesIO(render_pdf(result, tmp_path))).pages[-1]
    assert "Board copy of <A>" in last.extract_text()
    assert "Board copy" not in render_html(result)


def test_the_built_in_templates_give_the_same_page_in_the_sandbox(tmp_path):
    (tmp_path / "report.html").write_text('{% include "default/report.html" %}')
    result = audits.advised(audits.audit())
    assert render_html(result, tmp_path) == render_html(result)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("{% if %}", "TemplateSyntaxError"),
        ("{{ audit.titel }}", "titel"),
        ("{{ 1 / 0 }}", "ZeroDivisionError"),
        ("{{ audit.__class__ }}", "SecurityError"),
        ("{{ audit.parse_file('result.json') }}", "SecurityError"),
        ("{{ audit.checks.clear() }}", "SecurityError"),
        ("{% include 'absent.html' %}", "TemplateNotFound"),
    ],
)
def test_a_broken_template_is_an_input_error_with_its_place(tmp_path, text, reason):
    (tmp_path / "summary.html").write_text(f"<p>\n{text}")
    with pytest.raises(InputError, match=rf"summary.html, line 2.*{reason}"):
        render_html(audits.audit([]), tmp_path)


def test_a_folder_that_overrides_nothing_is_refused(tmp_path):
    with pytest.raises(InputError, match="absent replaces a template"):
        render_html(audits.audit([]), tmp_path / "absent")
    (tmp_path / "sumary.html").write_text("")
    with pytest.raises(InputError, match=r"replaces a template.*summary\.html"):
        render_html(audits.audit([]), tmp_path)
