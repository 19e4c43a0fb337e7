"""Missing values in the results of earlier releases, whose mechanisms passed them on unchanged."""

from collections.abc import Iterable

from ldpaudit.schema.candidates import Candidate
from ldpaudit.schema.findings import Finding, FindingKind
from ldpaudit.schema.result import Audit
from ldpaudit.schema.setup import Setup
from ldpaudit.text import shortened

GAPS_UNPROTECTED = FindingKind(
    "gaps_unprotected",
    "A result of an earlier release was judged again, and its rules pass missing values on",
    "serious",
    lambda columns: (
        f"An earlier release made these rules, and their ε does not cover whether a value is "
        f"missing in {shortened(columns, most=8)}. The model gets that as it is, and may owe its "
        "figures to it. Run the audit again."
    ),
)


def unprotected_gaps(candidate: Candidate, setup: Setup) -> list[str]:
    """The private columns in which the candidate's stored rules leave a missing value missing.

    Those are the collected columns with no `fill`. The first release stored no rules, and kept the
    gaps even of a column that is not collected.
    """
    planned = candidate.plan["columns"] if candidate.plan else ()
    filled = {rule["name"] for rule in candidate.rules if "fill" in rule or not rule["epsilon"]}
    return [
        name
        for name in candidate.epsilon_by_column
        if name in setup.private and name not in planned and name not in filled
    ]


def gap_findings(audit: Audit, candidates: Iterable[Candidate]) -> list[Finding]:
    """Against those candidates that leave unprotected a column in which the data has gaps."""
    # The first release's findings have no fields, so theirs count for every column and table.
    gaps = [
        finding.fields for finding in audit.findings if finding.code == "missing_private_values"
    ]
    keys: dict[tuple[str, ...], list[str]] = {}
    for candidate in candidates:
        met = [g for g in gaps if candidate.stage == "training" or g.get("table") != "training"]
        columns = tuple(
            name
            for name in unprotected_gaps(candidate, audit.setup)
            if any(gap.get("column", name) == name for gap in met)
        )
        if columns:
            keys.setdefault(columns, []).append(candidate.key)
    return [GAPS_UNPROTECTED(columns=columns).about(*alike) for columns, alike in keys.items()]
