"""The report as one web page.

Finds the templates and runs them: the built-in ones, under any that a user overrides.

Fills the report's templates. The HTML page and the PDF are both made from them.
"""

import traceback
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import (
    BaseLoader,
    ChoiceLoader,
    Environment,
    FileSystemLoader,
    PrefixLoader,
    StrictUndefined,
)
from jinja2.sandbox import ImmutableSandboxedEnvironment
from markupsafe import Markup
from pydantic import BaseModel

from ldpaudit.errors import InputError, describe, listing
from ldpaudit.report import wording
from ldpaudit.report.advice import describe_recommendation
from ldpaudit.report.page_one import decide
from ldpaudit.report.sections import scope
from ldpaudit.report.sections.accuracy import accuracy_section
from ldpaudit.report.sections.assessment import assessment_section
from ldpaudit.report.sections.plans import plan_section, recommendation_section
from ldpaudit.report.sections.privacy import privacy_section
from ldpaudit.report.sections.scope import check_section
from ldpaudit.report.sections.training import assumed_clean, both_ends_section, stages_section
from ldpaudit.report.sections.utility import surface_picture, utility_section
from ldpaudit.report.small_groups import without_tiny_groups
from ldpaudit.report.tables import format_number
from ldpaudit.schema.findings import SEVERITIES
from ldpaudit.schema.result import Audit
from ldpaudit.text import counted, printable, printable_toml, shortened

_FILTERS: dict[str, Callable[..., Any]] = {
    "candidates": scope.describe_candidates,
    "counted": counted,
    "domain": scope.describe_domain,
    "number": format_number,
    "shortened": shortened,
    "toml": printable_toml,
}


class _Sandbox(ImmutableSandboxedEnvironment):
    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        # Some of pydantic's public methods read files and unpickle them.
        inherited = isinstance(obj, BaseModel) and attr in dir(BaseModel)
        return not inherited and super().is_safe_attribute(obj, attr, value)


def fill(context: Mapping[str, Any], overrides: Path | None) -> str:
    """`report.html`, filled. A file in `overrides` replaces the built-in one of its name."""
    if overrides is None:
        return _built_in().get_template("report.html").render(context)
    folder = Path(overrides).absolute()
    check_overrides(folder)
    own = FileSystemLoader(_own_folder())
    loader = ChoiceLoader([FileSystemLoader(folder), own, PrefixLoader({"default": own})])
    try:
        return _environment(_Sandbox, loader).get_template("report.html").render(context)
    except Exception as error:
        raise InputError(
            f"Cannot use the templates in {overrides}{_place(error, folder)}: {describe(error)}. "
            "Mend the file, or remove it to get the built-in one."
        ) from error


def fill_other(name: str, context: Mapping[str, Any]) -> str:
    """A page other than the report. Those are in subfolders, and cannot be overridden."""
    return _built_in().get_template(name).render(context)


def check_overrides(folder: Path) -> None:
    """A folder that overrides nothing is a mistake, which would otherwise go unnoticed."""
    if not folder.is_dir():
        raise InputError(f"There is no folder of templates at {folder}. Check the path.")
    names = sorted(file.name for file in _own_folder().iterdir() if file.is_file())
    if not any((folder / name).is_file() for name in names):
        raise InputError(
            f"No file in {folder} replaces a template. Name one of them {listing(names, most=30)}."
        )


def _place(error: Exception, folder: Path) -> str:
    """Jinja puts each template's file and line in the traceback."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if Path(frame.filename).is_relative_to(folder) and not frame.filename.endswith(".py"):
            return f" ({Path(frame.filename).name}, line {frame.lineno})"
    return ""


def _own_folder() -> Path:
    package = Path(__file__).resolve().parent.parent
    # A wheel holds the templates inside the package; a checkout keeps them beside it.
    inside = package / "templates"
    return inside if inside.is_dir() else package.parent / "templates"


@cache
def _built_in() -> Environment:
    return _environment(Environment, FileSystemLoader(_own_folder()))


def _shown(value: Any) -> Any:
    """Every value on its way into the page, in a user's templates too."""
    if not isinstance(value, str):
        return value
    return Markup(printable(value)) if isinstance(value, Markup) else printable(value)


def _environment(kind: type[Environment], loader: BaseLoader) -> Environment:
    environment = kind(
        loader=loader,
        autoescape=True,
        finalize=_shown,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(_FILTERS)
    return environment


def render_page(audit: Audit, *, folded_parts: bool, templates: Path | None = None) -> str:
    """The whole report. Paper cannot unfold anything, so the PDF leaves out the `folded_parts`."""
    audit = without_tiny_groups(audit)
    judged, not_judged = scope.split_by_gate(audit)
    sections = [accuracy_section("inference", audit), accuracy_section("training", audit)]
    context = {
        "audit": audit,
        "setup": audit.setup,
        "folded_parts": folded_parts,
        "confidence": f"{100 * audit.setup.confidence:.10g}%",
        "verdict_lines": wording.verdict_lines(audit),
        "deciding": [
            wording.describe_check(c, audit) for c in wording.deciding_checks(audit, most=3)
        ],
        "decision": decide(audit),
        "detailed": scope.detailed_keys(audit),
        "judged": judged,
        "not_judged": not_judged,
        "findings": sorted(audit.findings, key=lambda f: SEVERITIES.index(f.severity)),
        "recommendation_lines": describe_recommendation(audit),
        "recommendation": recommendation_section(audit),
        "privacy": privacy_section(audit),
        "plans": plan_section(audit),
        "surface": surface_picture(audit),
        "stages": stages_section(audit),
        "utility": utility_section(audit),
        "accuracy": [section for section in sections if section],
        "both_ends": both_ends_section(audit),
        "assumed_clean": assumed_clean(audit),
        "checks": check_section(audit),
        "assessment": assessment_section(audit),
        "formulas": scope.formula_table(judged or not_judged),
        "other_formulas": scope.formula_table(not_judged if judged else []),
        "gate_settings": scope.gate_settings(audit),
    }
    return fill(context, templates)


def render_html(audit: Audit, templates: Path | None = None) -> str:
    """A self-contained page, which runs no script and fetches nothing.

    Files in the folder `templates` replace the built-in ones of the same name.
    """
    return render_page(audit, folded_parts=True, templates=templates)
