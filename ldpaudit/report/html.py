"""Renders the report as one web page, by filling the Jinja templates in `templates/`.

The PDF is printed from the same templates. A user's folder can replace any of them, and the
templates then run in a sandbox. Users' text is escaped and its control characters are spelled out,
in a user's templates too.
"""

import traceback
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment
from markupsafe import Markup
from pydantic import BaseModel

from ldpaudit import text
from ldpaudit.errors import InputError, describe, listing
from ldpaudit.report import advice, charts, metric_tables, plans, privacy, rounding, wording
from ldpaudit.report.not_asking import not_asking_section
from ldpaudit.report.page_one import write_page_one
from ldpaudit.report.small_groups import without_tiny_groups
from ldpaudit.schema.findings import SEVERITIES
from ldpaudit.schema.result import Audit

# A wheel holds the templates inside the package, and a checkout keeps them beside it.
_PACKAGE = Path(__file__).resolve().parent.parent
_TEMPLATES = (_PACKAGE if (_PACKAGE / "templates").is_dir() else _PACKAGE.parent) / "templates"

_FILTERS: dict[str, Callable[..., Any]] = {
    "as_typed": text.as_typed,
    "counted": text.counted,
    "shortened": text.shortened,
    "toml": text.printable_toml,
    "estimate_parts": rounding.estimate_parts,
    "limit": rounding.format_limit,
    "lower_bound": rounding.format_lower_bound,
    "number": rounding.format_number,
    "percentage": rounding.format_percentage,
    "candidate_of": wording.candidate_of,
    "candidate_title": wording.candidate_title,
    "check_title": wording.check_title,
    "describe_candidates": wording.describe_candidates,
    "describe_check": wording.describe_check,
    "limit_words": wording.limit_words,
    "metric_words": wording.metric_words,
    "not_asked_words": wording.not_asked_words,
    "total_budget": wording.total_budget,
    "worst_first": wording.worst_first,
    "describe_asking": advice.describe_asking,
    "fill_words": advice.fill_words,
    "formulas": privacy.formulas,
    "check_grids": metric_tables.check_grids,
    "verdict_counts": metric_tables.verdict_counts,
    "unseen_percentage": metric_tables.unseen_percentage,
}


def render_html(audit: Audit, templates: Path | None = None) -> str:
    """Render `report.html`, a self-contained page that runs no script and fetches nothing.

    Files in the folder `templates` replace the built-in ones of the same name.
    """
    return render_page(audit, folded_parts=True, templates=templates)


def render_page(audit: Audit, *, folded_parts: bool, templates: Path | None = None) -> str:
    """Render the report. Paper cannot unfold anything, so the PDF leaves out the `folded_parts`."""
    audit = without_tiny_groups(audit)
    accuracy = (metric_tables.accuracy_section(stage, audit) for stage in metric_tables.STAGES)
    context = {
        "audit": audit,
        "setup": audit.setup,
        "folded_parts": folded_parts,
        "confidence": f"{100 * audit.setup.confidence:.10g}%",
        "inferred": [name for name, column in audit.setup.private.items() if column.inferred],
        "judged": wording.judged_among(audit.candidates, audit),
        "not_judged": [c for c in audit.candidates if not audit.checks_of(c)],
        "detailed": metric_tables.detailed_keys(audit),
        "page_one": write_page_one(audit),
        "privacy": privacy.privacy_section(audit),
        "plans": plans.plan_section(audit),
        "verdict_lines": wording.verdict_lines(audit),
        "deciding_checks": wording.deciding_checks(audit),
        "accuracy": list(filter(None, accuracy)),
        "disparity": metric_tables.disparity_section(audit),
        "both_ends": metric_tables.both_ends_section(audit),
        "utility": metric_tables.utility_section(audit),
        "surface": audit.surface and charts.surface_picture(audit.surface, audit.setup),
        "not_asking": not_asking_section(audit),
        "advice": advice.describe_recommendation(audit),
        "options": plans.option_section(audit),
        "assessment": privacy.assessment_section(audit),
        "findings": sorted(audit.findings, key=lambda f: SEVERITIES.index(f.severity)),
    }
    if templates is None:
        return fill_built_in("report.html", context)
    return _fill_with_overrides(Path(templates), context)


def fill_built_in(name: str, context: Mapping[str, Any]) -> str:
    """Fill one of the built-in templates, with no overrides."""
    return _built_in_environment().get_template(name).render(context)


def _fill_with_overrides(folder: Path, context: Mapping[str, Any]) -> str:
    """Fill `report.html` in the sandbox, preferring the templates in the user's folder."""
    # A folder that replaces nothing is a mistake, which would otherwise go unnoticed.
    names = sorted(file.name for file in _TEMPLATES.iterdir() if file.is_file())
    if not any((folder / name).is_file() for name in names):
        raise InputError(
            f"No file in {folder} replaces a template. Name one of them {listing(names, most=30)}."
        )
    overrides, built_in = map(jinja2.FileSystemLoader, (folder.absolute(), _TEMPLATES))
    loader = jinja2.ChoiceLoader([overrides, built_in, jinja2.PrefixLoader({"default": built_in})])
    try:
        return _environment(_Sandbox, loader).get_template("report.html").render(context)
    except Exception as error:
        raise InputError(
            f"Cannot use the templates in {folder}{_place(error, folder.absolute())}: "
            f"{describe(error)}. Fix the file, or remove it to get the built-in one."
        ) from error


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


@cache
def _built_in_environment() -> jinja2.Environment:
    return _environment(jinja2.Environment, jinja2.FileSystemLoader(_TEMPLATES))


def _environment(kind: type[jinja2.Environment], loader: jinja2.BaseLoader) -> jinja2.Environment:
    environment = kind(
        loader=loader,
        autoescape=True,
        finalize=_printable,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(_FILTERS)
    return environment


def _printable(value: Any) -> Any:
    """Spell out control characters. Jinja calls this on every value on its way into the page."""
    if not isinstance(value, str):
        return value
    return Markup(text.printable(value)) if isinstance(value, Markup) else text.printable(value)
