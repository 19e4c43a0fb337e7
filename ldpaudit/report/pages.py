"""Renders the report as a web page and as a PDF, from the Jinja templates in `templates/`.

A user's folder can replace any of them, and the templates then run in a sandbox. Users' text is
escaped and its control characters are spelled out, in a user's templates too.

WeasyPrint prints the page as a tagged PDF/A-3, which carries its evidence: `result.json`, byte for
byte as it is saved, and each plan that the report shows. A stored result that describes under ten
people is not attached.

WeasyPrint needs the system's Pango library and fonts. When either is lacking, the message gives the
command that installs it on this system.
"""

import gc
import io
import logging
import shutil
import sys
import traceback
import warnings
from contextlib import redirect_stdout, suppress
from datetime import datetime
from importlib import import_module
from inspect import getmembers, isfunction
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment
from markupsafe import Markup
from pydantic import BaseModel

from ldpaudit import text
from ldpaudit.errors import InputError, MissingDependencyError, describe, listing
from ldpaudit.report import advice, charts, metric_tables, plans, privacy, rounding, wording
from ldpaudit.report.folder import result_file
from ldpaudit.report.page_one import PageOne
from ldpaudit.report.small_groups import has_tiny_groups, without_tiny_groups
from ldpaudit.schema.findings import SEVERITIES
from ldpaudit.schema.result import Audit

# A wheel holds the templates inside the package, and a checkout keeps them beside it.
_PACKAGE = Path(__file__).resolve().parent.parent
_TEMPLATES = (_PACKAGE if (_PACKAGE / "templates").is_dir() else _PACKAGE.parent) / "templates"

_FILTER_MODULES = text, wording, rounding, advice, privacy, plans, metric_tables
"""The templates can use every public function of these modules as a filter."""


def render_html(audit: Audit, templates: Path | None = None, *, folded_parts: bool = True) -> str:
    """Render `report.html`, a self-contained page that runs no script and fetches nothing.

    Files in the folder `templates` replace the built-in ones of the same name. Paper cannot unfold
    anything, so the PDF leaves out the `folded_parts`.
    """
    may_attach, audit = not has_tiny_groups(audit), without_tiny_groups(audit)
    stages = filter(audit.candidates_of, metric_tables.STAGES)
    rival = audit.without if any(candidate.one_end for candidate in audit.training) else None
    context = {
        "audit": audit,
        "setup": audit.setup,
        "folded_parts": folded_parts,
        "may_attach": may_attach,
        "confidence": f"{100 * audit.setup.confidence:.10g}%",
        "inferred": [name for name, column in audit.setup.private.items() if column.inferred],
        "judged": (judged := wording.judged_among(audit.candidates, audit)),
        "has_choice": len(judged) > len({candidate.stage for candidate in judged}),
        "not_judged": [c for c in audit.candidates if not audit.checks_of(c)],
        "detailed": metric_tables.detailed_keys(audit),
        "page_one": PageOne(audit),
        "privacy": privacy.PrivacySection(audit),
        "plans": [plans.ShownPlan(plan, *role) for plan, role in plans.plan_roles(audit).items()],
        "accuracy": [metric_tables.AccuracySection(stage, audit) for stage in stages],
        "disparity": metric_tables.DisparitySection(audit),
        "both_ends": rival and metric_tables.BothEndsSection(audit, rival),
        "utility": audit.inference and metric_tables.UtilitySection(audit),
        "surface": audit.surface and charts.SurfacePicture(audit.surface, audit.setup),
        "not_asking": audit.without and advice.NotAskingSection(audit, audit.without),
        "advice": advice.describe_recommendation(audit),
        "options": advice.OptionSection(audit),
        "findings": sorted(audit.findings, key=lambda f: SEVERITIES.index(f.severity)),
    }
    if templates is None:
        return BUILT_IN.get_template("report.html").render(context)
    return _fill_with_overrides(Path(templates), context)


def _fill_with_overrides(folder: Path, context: dict[str, Any]) -> str:
    """Fill `report.html` in the sandbox, preferring the templates in the user's folder."""
    # A folder that replaces nothing is a mistake, which would otherwise go unnoticed.
    names = sorted(file.name for file in _TEMPLATES.iterdir() if file.is_file())
    if not any((folder / name).is_file() for name in names):
        remedy = f"Name one of them {listing(names, most=30)}."
        raise InputError(f"No file in {folder} replaces a template. {remedy}")
    overrides, built_in = map(jinja2.FileSystemLoader, (folder.absolute(), _TEMPLATES))
    loader = jinja2.ChoiceLoader([overrides, built_in, jinja2.PrefixLoader({"default": built_in})])
    try:
        return _environment(_Sandbox, loader).get_template("report.html").render(context)
    except Exception as error:
        problem = f"Cannot use the templates in {folder}{_place(error, folder.absolute())}"
        remedy = "Fix the file, or remove it to get the built-in one."
        raise InputError(f"{problem}: {describe(error)}. {remedy}") from error


def _place(error: Exception, folder: Path) -> str:
    """Find the user's template and line that raised an error. Jinja puts them in the traceback."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if Path(frame.filename).is_relative_to(folder) and not frame.filename.endswith(".py"):
            return f" ({Path(frame.filename).name}, line {frame.lineno})"
    return ""


class _Sandbox(ImmutableSandboxedEnvironment):
    """Keeps a user's template from changing the result or reaching Python's internals."""

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        # Some of pydantic's public methods read files and unpickle them.
        inherited = isinstance(obj, BaseModel) and attr in dir(BaseModel)
        return not inherited and super().is_safe_attribute(obj, attr, value)


def _environment(kind: type[jinja2.Environment], loader: jinja2.BaseLoader) -> jinja2.Environment:
    environment = kind(
        loader=loader,
        autoescape=True,
        finalize=_printable,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        optimized=False,  # A template is filled once or twice, so folding its constants is slower.
    )
    for module in _FILTER_MODULES:
        for name, function in getmembers(module, isfunction):
            if function.__module__ == module.__name__ and not name.startswith("_"):
                environment.filters[name] = function
    return environment


def _printable(value: Any) -> Any:
    """Spell out control characters. Jinja calls this on every value on its way into the page."""
    if isinstance(value, Markup):
        return Markup(text.printable(value))
    return text.printable(value) if isinstance(value, str) else value


BUILT_IN = _environment(jinja2.Environment, jinja2.FileSystemLoader(_TEMPLATES))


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
    page = render_html(audit, templates, folded_parts=False)
    fetcher = weasyprint.URLFetcher(allowed_protocols={"data"})
    document = weasyprint.HTML(string=page, url_fetcher=fetcher)
    attachments = _attachments(audit, page, weasyprint)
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


def _attachments(audit: Audit, page: str, weasyprint: Any) -> list[Any]:
    """Make the attached files, in the order of their names, as a PDF's index of them must be.

    A user's template may leave things out on purpose, so only files that `page` mentions go in.
    """
    files = {name: plan.to_json().encode() for plan, (name, *_) in plans.plan_roles(audit).items()}
    if not has_tiny_groups(audit):
        files["result.json"] = result_file(audit)
    # Dated by the audit, so that rendering a result again gives the same bytes.
    keys: dict[str, object] = {"relationship": "Source"}
    with suppress(ValueError):  # A stored result's time may be any text.
        keys["created"] = keys["modified"] = datetime.fromisoformat(audit.provenance.time)
    names = sorted(name for name in files if f"attached as {name}" in page)
    return [weasyprint.Attachment(string=files[name], name=name, **keys) for name in names]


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
