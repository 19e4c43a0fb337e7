"""What an audit must say of a plan that it was given."""

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd

from ldpaudit.arrays import Array
from ldpaudit.audit.design.split import obstacle_to
from ldpaudit.data.rows import Rows
from ldpaudit.mechanisms import Domain, Numeric
from ldpaudit.mechanisms.plans.plan import Origin, Plan
from ldpaudit.mechanisms.plans.rule import parts_of, plan_rules
from ldpaudit.schema.candidates import Candidate
from ldpaudit.schema.findings import Finding, FindingKind
from ldpaudit.subject import Subject
from ldpaudit.subject.overlap import ROWS_IN_TRAINING
from ldpaudit.subject.people import PEOPLE_IN_TRAINING

_MOST_COVERAGE = 0.5
_FALSE_ALARMS = 1e-6

HELD_OUT = FindingKind(
    "held_out_rows",
    "The plan was designed on test rows, so the audit uses only [those that it holds "
    "out](plans.md#which-rows-judge-a-plan)",
    "info",
    "Every figure is for the {rows:,} test rows that the plan holds out. The other {left_out:,} "
    "may have designed it. A plan that is designed on a training set is judged on all test rows.",
)
_SPLIT_LOST = FindingKind(
    "plan_split_lost",
    "The audit cannot tell which test rows may have designed the plan",
    "serious",
    "The plan was designed on a test set, and its rows cannot be told from others here: {reason}. "
    "The figures may be too good. Design the plan again with these settings, or accept this "
    "finding if none of these people was in that test set.",
)
_UNCHECKED = FindingKind(
    "design_rows_unchecked",
    "The plan was designed on training rows, and the audit has none to compare the test rows with",
    "warning",
    "The plan was designed on {rows:,} training rows, and holds nothing by which to recognise "
    "them. Give that training set as `train`, so that the audit can check that no test row is one.",
)
_BEATS_THE_MODEL = FindingKind(
    "plan_beats_the_model",
    "A plan from training rows makes the model surely more accurate than true values do, as it "
    "would on the rows that designed it",
    "serious",
    "Under the plan, accuracy is {private:.3f}, and with the true values only {clean:.3f}. That "
    "suggests that these test rows were among the training rows that designed the plan, and that "
    "it fits their labels. Design it again, or accept this finding if none of them was.",
)
_SEEN_ROWS = FindingKind(
    "plan_saw_test_rows",
    "The plan was designed on rows of this test set, which flatter it",
    "serious",
    "The plan was designed on {rows:,} rows of a table that this test set overlaps, so its figures "
    "here may be too good. Audit it on other rows, or design it again.",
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


def tests_on_training_rows(subject: Subject) -> bool:
    """Whether the test set has rows or people of the training set."""
    codes = {ROWS_IN_TRAINING.code, PEOPLE_IN_TRAINING.code}
    return any(finding.code in codes for finding in subject.findings)


def _content_hash(rows: Rows) -> str:
    """Of all labels and private values, as earlier releases wrote it into `design_tables`."""
    table = pd.DataFrame(
        {i: rows.private[name].values for i, name in enumerate(sorted(rows.private))}
    )
    with np.errstate(over="ignore"):  # Numbers near the largest float then count as infinite.
        table = table.round(9)
    each = pd.util.hash_pandas_object(table.assign(label=rows.labels), index=False)
    return hashlib.sha256(np.sort(each.to_numpy()).tobytes()).hexdigest()


def _about_design_rows(
    origin: Origin, subject: Subject, test_hash: str | None, person: str | None
) -> Iterator[Finding]:
    if origin.split:
        if reason := obstacle_to(origin.split, subject, person):
            yield _SPLIT_LOST(reason=reason)
    elif origin.design_tables:
        if {test_hash, _content_hash(subject.as_reported().test)} & set(origin.design_tables):
            yield _SEEN_ROWS(rows=origin.design_rows or 0)
    elif origin.design_rows and subject.train is None:
        yield _UNCHECKED(rows=origin.design_rows)
    elif origin.design_rows and tests_on_training_rows(subject):
        yield _SEEN_ROWS(rows=origin.design_rows)


def _fits_these_labels(candidate: Candidate) -> bool:
    """Whether a plan from training rows surely raises accuracy, and not merely by favouring the
    commonest class. Such a plan has no split, so this is the only sign of its own design rows."""
    if not candidate.plan or candidate.stage != "inference":
        return False
    origin = Origin(**candidate.plan.get("provenance", {}))
    is_from_training_rows = bool(origin.design_rows) and not (origin.split or origin.design_tables)
    raises_recall = sum(recall.loss for recall in candidate.classes.values()) < 0
    return is_from_training_rows and (candidate.accuracy_loss.upper or 0) < 0 and raises_recall


def plan_findings(
    candidates: Sequence[Candidate],
    subject: Subject,
    hashes: Mapping[str, str | None],
    person: str | None,
) -> Iterator[Finding]:
    """`subject` has all the test rows, also those that a plan does not hold out."""
    for candidate in filter(_fits_these_labels, candidates):
        accuracy = candidate.accuracy
        yield _BEATS_THE_MODEL(private=accuracy.private.value, clean=accuracy.clean)
    stored = [candidate.plan for candidate in candidates if candidate.plan]
    for plan in (Plan.model_validate(p) for i, p in enumerate(stored) if p not in stored[:i]):
        origin = plan.provenance
        yield from _about_design_rows(origin, subject, hashes["test"], person)
        if origin.model and origin.model != hashes["model"]:
            loaded = getattr(origin, "loaded_model", None)
            if loaded is None or loaded != subject.model.fingerprint():
                yield _OTHER_MODEL(hash=origin.model[:12])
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
