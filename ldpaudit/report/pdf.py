"""Prints the report as a tagged, archival PDF, by running WeasyPrint on the report's HTML.

The PDF is a PDF/A-3, which carries its evidence: `result.json`, byte for byte as it is saved, and
each plan that the report shows. A stored result that describes under ten people is not attached.

WeasyPrint needs the system's Pango library and fonts. When either is lacking, the message gives the
command that installs it on this system.
"""

import gc
import io
import logging
import shutil
import sys
import warnings
from contextlib import redirect_stdout, suppress
from datetime import datetime
from importlib import import_module
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

from ldpaudit.errors import MissingDependencyError, listing
from ldpaudit.report.folder import result_file
from ldpaudit.report.html import render_page
from ldpaudit.report.plans import plan_roles
from ldpaudit.report.small_groups import has_tiny_groups
from ldpaudit.schema.result import Audit

# By package manager: the command that installs Pango, and the one that installs wide fonts.
_COMMANDS = {
    "apt-get": (
        "sudo apt-get install libpango-1.0-0 libpangoft2-1.0-0 libharfbuzz-subset0",
        "sudo apt-get install fonts-noto-core fonts-noto-cjk fonts-noto-color-emoji",
    ),
    "dnf": ("sudo dnf install pango", "sudo dnf install 'google-noto-sans-*-fonts'"),
    "apk": ("apk add pango font-noto", "apk add font-noto-all font-noto-cjk"),
    "pacman": ("sudo pacman -S pango", "sudo pacman -S noto-fonts noto-fonts-cjk"),
    "zypper": ("sudo zypper install libpango-1_0-0", "sudo zypper install noto-fonts"),
}
_MAC_COMMANDS = ("brew install pango", "brew install --cask font-noto-sans font-noto-sans-cjk")
_OTHER_COMMANDS = ("conda install -c conda-forge pango", "the Noto fonts for that script")


def render_pdf(audit: Audit, templates: Path | None = None) -> bytes:
    """Render `report.pdf`, and warn if it has a character that no installed font can draw.

    Raises `MissingDependencyError` when WeasyPrint or Pango is not installed.
    """
    weasyprint = _load_weasyprint()
    page = render_page(audit, folded_parts=False, templates=templates)
    fetcher = weasyprint.URLFetcher(allowed_protocols={"data"})
    document = weasyprint.HTML(string=page, url_fetcher=fetcher)
    attachments = _attachments(audit, weasyprint)
    # WeasyPrint reports the characters that no font has only in its log.
    log, logger = BufferingHandler(sys.maxsize), logging.getLogger("weasyprint")
    level = logger.level
    logger.addHandler(log)
    # An application that silences WeasyPrint must still hear of names that came out as boxes.
    logger.setLevel(min(logger.getEffectiveLevel(), logging.WARNING))
    # Layout makes many objects that all stay alive, so searching them for garbage is wasted.
    collecting = gc.isenabled()
    gc.disable()
    try:
        pdf: bytes = document.write_pdf(pdf_variant="pdf/a-3a", attachments=attachments)
    finally:
        if collecting:
            gc.enable()
        logger.setLevel(level)
        logger.removeHandler(log)
    boxes = (record.args for record in log.buffer if ".notdef" in str(record.msg))
    if missing := sorted({str(args[0]) for args in boxes if isinstance(args, tuple) and args}):
        problem = f"No installed font has {listing(missing)}, so the PDF shows boxes instead."
        remedy = f"Install a font and render it again: {_install_commands()[1]}"
        warnings.warn(f"{problem} {remedy}", stacklevel=2)
    return pdf


def _attachments(audit: Audit, weasyprint: Any) -> list[Any]:
    """Make the attached files, in the order of their names, as a PDF's index of them must be."""
    files = {name: plan.to_json().encode() for plan, (name, _, _) in plan_roles(audit).items()}
    if not has_tiny_groups(audit):
        files["result.json"] = result_file(audit)
    # Dated by the audit, so that rendering a result again gives the same bytes.
    keys: dict[str, object] = {"relationship": "Source"}
    with suppress(ValueError):  # A stored result's time may be any text.
        keys["created"] = keys["modified"] = datetime.fromisoformat(audit.provenance.time)
    return [weasyprint.Attachment(string=files[name], name=name, **keys) for name in sorted(files)]


def _load_weasyprint() -> Any:
    try:
        # Without Pango, WeasyPrint prints advice of its own before it raises.
        with redirect_stdout(io.StringIO()):
            return import_module("weasyprint")
    except ImportError as error:
        message = "The PDF needs WeasyPrint. Install it with: pip install weasyprint"
        raise MissingDependencyError(message) from error
    except OSError as error:
        message = f"The PDF needs the Pango library. Install it with: {_install_commands()[0]}"
        raise MissingDependencyError(message) from error


def _install_commands() -> tuple[str, str]:
    """Give this system's commands to install Pango and to install more fonts."""
    if sys.platform == "darwin":
        return _MAC_COMMANDS
    managers = filter(shutil.which, _COMMANDS if sys.platform == "linux" else ())
    return _COMMANDS.get(next(managers, ""), _OTHER_COMMANDS)
