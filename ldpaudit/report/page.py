"""Fills the report's templates. The HTML page and the PDF are both made from them."""

from pathlib import Path

from ldpaudit.report import wording
from ldpaudit.report.advice_words import describe_recommendation
from ldpaudit.report.decision.page_one import decide
from ldpaudit.report.sections import scope
from ldpaudit.report.sections.accuracy import accuracy_section
from ldpaudit.report.sections.assessment import assessment_section
from ldpaudit.report.sections.both_ends import assumed_clean, both_ends_section
from ldpaudit.report.sections.checks import check_section
from ldpaudit.report.sections.plans import plan_section
from ldpaudit.report.sections.privacy import privacy_section
from ldpaudit.report.sections.recommendation import recommendation_section
from ldpaudit.report.sections.stages import stages_section
from ldpaudit.report.sections.surface import surface_picture
from ldpaudit.report.sections.utility import utility_section
from ldpaudit.report.small_groups import without_tiny_groups
from ldpaudit.report.templating import fill
from ldpaudit.schema.findings import SEVERITIES
from ldpaudit.schema.result import Audit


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
