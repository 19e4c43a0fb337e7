"""Renders the report as one web page, by filling the Jinja templates in `templates/`.

The PDF is printed from the same templates. A user's folder can replace any of them, and the
templates then run in a sandbox. Users' text is escaped and its control characters are spelled out,
in a user's templates too.
"""

import traceback
from collections.abc import Callable, Mapping
from inspect import getmembers, isfunction
from pathlib import Path
from typing import Any

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment
from markupsafe import Markup
from pydantic import BaseModel

from ldpaudit import text
from ldpaudit.errors import InputError, describe, listing
from ldpaudit.report import advice, charts, metric_tables, plans, privacy, rounding, wording
from ldpaudit.report.page_one import write_page_one
from ldpaudit.report.small_groups import has_tiny_groups, without_tiny_groups
from ldpaudit.schema.findings import SEVERITIES
from ldpaudit.schema.result import Audit

# A wheel holds the templates inside the package, and a checkout keeps them beside it.
_PACKAGE = Path(__file__).resolve().parent.parent
_TEMPLATES = (_PACKAGE if (_PACKAGE / "templates").is_dir() else _PACKAGE.parent) / "templates"

_FILTERS: dict[str, Callable[..., Any]] = {
    **dict(getmembers(text, isfunction)),
    **dict(getmembers(wording, isfunction)),
    "toml": text.printable_toml,
    "estimate_parts": rounding.estimate_parts,
    "limit": rounding.format_limit,
    "lower_bound": rounding.format_lower_bound,
    "number": rounding.format_number,
    "percentage": rounding.format_percentage,
    "describe_asking": advice.describe_asking,
    "fill_words": advice.fill_words,
    "formulas": privacy.formulas,
    "check_rows": metric_tables.check_rows,
    "unseen_percentage": metric_tables.unseen_percentage,
}
"""The templates can use every function of `text` and `wording` as a filter, and these others."""


def render_html(audit: Audit, templates: Path | None = None) -> str:
    """Render `report.html`, a self-contained page that runs no script and fetches nothing.

    Files in the folder `templates` replace the built-in ones of the same name.
    """
    return render_page(audit, folded_parts=True, templates=templates)


def render_page(audit: Audit, *, folded_parts: bool, templates: Path | None = None) -> str:
    """Render the report. Paper cannot unfold anything, so the PDF leaves out the `folded_parts`."""
    may_attach, audit = not has_tiny_groups(audit), without_tiny_groups(audit)
    stages = filter(audit.candidates_of, metric_tables.STAGES)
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
        "page_one": write_page_one(audit),
        "privacy": privacy.PrivacySection(audit),
        "plans": [plans.ShownPlan(plan, *role) for plan, role in plans.plan_roles(audit).items()],
        "accuracy": [metric_tables.AccuracySection(stage, audit) for stage in stages],
        "disparity": metric_tables.DisparitySection(audit),
        "both_ends": metric_tables.both_ends_section(audit),
        "utility": audit.inference and metric_tables.UtilitySection(audit),
        "surface": audit.surface and charts.SurfacePicture(audit.surface, audit.setup),
        "not_asking": audit.without and advice.NotAskingSection(audit, audit.without),
        "advice": advice.describe_recommendation(audit),
        "options": advice.OptionSection(audit),
        "assessment": privacy.Assessment(audit),
        "findings": sorted(audit.findings, key=lambda f: SEVERITIES.index(f.severity)),
    }
    if templates is None:
        return fill_built_in("report.html", context)
    return _fill_with_overrides(Path(templates), context)


def fill_built_in(name: str, context: Mapping[str, Any]) -> str:
    """Fill one of the built-in templates, with no overrides."""
    return _BUILT_IN.get_template(name).render(context)


def _fill_with_overrides(folder: Path, context: Mapping[str, Any]) -> str:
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
    environment.filters.update(_FILTERS)
    return environment


def _printable(value: Any) -> Any:
    """Spell out control characters. Jinja calls this on every value on its way into the page."""
    if isinstance(value, Markup):
        return Markup(text.printable(value))
    return text.printable(value) if isinstance(value, str) else value


_BUILT_IN = _environment(jinja2.Environment, jinja2.FileSystemLoader(_TEMPLATES))
