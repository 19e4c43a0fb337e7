"""The report as one web page."""

from ldpaudit.report.page import render_page
from ldpaudit.schema import Audit


def render_html(audit: Audit) -> str:
    """A self-contained page, which runs no script and fetches nothing."""
    return render_page(audit, folded_parts=True)
