"""Prints the report as a tagged, archival PDF, by running WeasyPrint on the report's HTML.

WeasyPrint needs the system's Pango library and fonts. When either is lacking, the message gives the
command that installs it on this system.
"""

import gc
import io
import logging
import shutil
import sys
import warnings
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path
from typing import Any

from ldpaudit.errors import MissingDependencyError, listing
from ldpaudit.report.html import render_page
from ldpaudit.schema.result import Audit

# By package manager: the command that installs Pango, and the one that installs wide fonts.
_COMMANDS = {
    "apt-get": (
        "sudo apt-get install libpango-1.0-0 libpangoft2-1.0-0 libharfbuzz-subset0",
        "sudo apt-get install fonts-noto-core fonts-noto-cjk fonts-noto-color-emoji",
    ),
    "dnf": (
        "sudo dnf install pango",
        "sudo dnf install 'google-noto-sans-*-fonts'",
    ),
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
    missing = _MissingGlyphs()
    logger = logging.getLogger("weasyprint")
    level = logger.level
    logger.addHandler(missing)
    # An application that silences WeasyPrint must still hear of names that came out as boxes.
    logger.setLevel(min(logger.getEffectiveLevel(), logging.WARNING))
    # Layout makes many objects that all stay alive, so searching them for garbage is wasted.
    collecting = gc.isenabled()
    gc.disable()
    try:
        pdf: bytes = weasyprint.HTML(string=page, url_fetcher=fetcher).write_pdf(
            pdf_variant="pdf/a-2a", pdf_tags=True
        )
    finally:
        if collecting:
            gc.enable()
        logger.setLevel(level)
        logger.removeHandler(missing)
    if missing.characters:
        warnings.warn(
            f"No installed font has {listing(sorted(missing.characters))}, so the PDF shows boxes "
            f"instead. Install a font and render it again: {_install_commands()[1]}",
            stacklevel=2,
        )
    return pdf


def _load_weasyprint() -> Any:
    try:
        # Without Pango, WeasyPrint prints advice of its own before it raises.
        with redirect_stdout(io.StringIO()):
            return import_module("weasyprint")
    except ImportError as error:
        raise MissingDependencyError(
            "The PDF needs WeasyPrint. Install it with: pip install weasyprint"
        ) from error
    except OSError as error:
        raise MissingDependencyError(
            f"The PDF needs the Pango library. Install it with: {_install_commands()[0]}"
        ) from error


def _install_commands() -> tuple[str, str]:
    """Give this system's commands to install Pango and to install more fonts."""
    if sys.platform == "darwin":
        return _MAC_COMMANDS
    if sys.platform == "linux":
        for manager, commands in _COMMANDS.items():
            if shutil.which(manager):
                return commands
    return _OTHER_COMMANDS


class _MissingGlyphs(logging.Handler):
    """Collects the characters that no font has, which WeasyPrint reports only in its log."""

    def __init__(self) -> None:
        super().__init__()
        self.characters: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if ".notdef" in str(record.msg) and isinstance(record.args, tuple) and record.args:
            self.characters.add(str(record.args[0]))
