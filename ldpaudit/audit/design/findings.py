"""What an audit must say of a plan that it was given."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd

from ldpaudit.arrays import Array
from ldpaudit.audit.design.rows import content_hash
from ldpaudit.mechanisms import Domain, Numeric
from ldpaudit.mechanisms.plans.plan import Origin, Plan
from ldpaudit.mechanisms.plans.rule import parts_of, plan_rules
from ldpaudit.schema.candidates import Candidate
from ldpaudit.schema.findings import Finding, FindingKind
from ldpaudit.subject import Subject

_MOST_COVERAGE = 0.5
_FALSE_ALARMS = 1e-6

_SEEN_ROWS = FindingKind(
    "plan_saw_test_rows",
    "The plan was designed on rows of this test set, which flatter it",
    "serious",
    "The plan was designed on {rows:,} rows of this test set, so its figures here may be too good. "
    "Audit it on other rows, or design it on a training set.",
)
_OTHER_MODEL = FindingKind(
    "plan_for_another_model",
    "The plan names another model's hash",
    "warning",
    "The plan was made for another model, or for this one saved in another way: its hash was "
    "{hash}. The figures here are for this model, for which a new design may need less ε.",
)
_DECODED = FindingKind(
    "decoded_rows",
    "Every test row's private values are a response of the audited plan, so they seem to be its "
    "output",
    "serious",
    "In every test row, the private values are a response of the plan {plan}, though its responses "
    "cover little of the domain. The rows seem to be its decoded output, and randomising those "
    "again hides what the plan costs. Audit rows that hold the true values.",
)


def plan_findings(
    candidates: Sequence[Candidate], subject: Subject, hashes: Mapping[str, str | None]
) -> Iterator[Finding]:
    origins = [Origin(**c.plan.get("provenance", {})) for c in candidates if c.plan]
    tested = {hashes["test"], content_hash(subject.as_reported().test)} if origins else set()
    for origin in origins:
        if tested & set(origin.design_tables):
            yield _SEEN_ROWS(rows=origin.design_rows or 0)
        if origin.model and origin.model != hashes["model"]:
            loaded = getattr(origin, "loaded_model", None)
            if loaded is None or loaded != subject.model.fingerprint():
                yield _OTHER_MODEL(hash=origin.model[:12])
    plans = [candidate.plan for candidate in candidates if candidate.plan]
    for plan in (Plan.model_validate(p) for i, p in enumerate(plans) if p not in plans[:i]):
        if _rows_are_decoded(subject.as_reported(), plan):
            yield _DECODED(plan=plan.hash[:12])


def _rows_are_decoded(subject: Subject, plan: Plan) -> bool:
    """Whether every test row holds a response to each part, and true values hardly would."""
    domains, coverage = subject.domains, 1.0
    for rule in parts_of(plan_rules(plan, domains)):
        held = {name: subject.test.private[name].values for name in rule.columns}
        rows, responses = _records(held, domains), _records(rule.responses, domains)
        if len(rows.merge(responses)) < len(rows):
            return False
        size = math.prod(_domain_size(domains[name], rule.responses[name]) for name in held)
        coverage *= min(1, len(responses) / size)
    return coverage <= _MOST_COVERAGE and coverage ** len(subject.test) < _FALSE_ALARMS


def _records(columns: Mapping[str, Array], domains: Mapping[str, Domain]) -> pd.DataFrame:
    """The distinct rows, in single precision as a file may hold them, with one code for a gap."""
    values = {
        name: column if isinstance(domains[name], Numeric) else np.maximum(column, -1)
        for name, column in columns.items()
    }
    return pd.DataFrame(values).astype("float32").drop_duplicates()


def _domain_size(domain: Domain, responses: Array) -> float:
    """A range counts in steps of the responses' last decimal, as true values may be that coarse."""
    if not isinstance(domain, Numeric):
        return len(domain.categories)
    for decimals in range(7):
        if np.allclose(responses, responses.round(decimals), rtol=1e-12, atol=0, equal_nan=True):
            return float(domain.span * 10**decimals + 1)
    return math.inf
