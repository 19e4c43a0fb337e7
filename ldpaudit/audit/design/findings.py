"""What an audit must say of a plan that it was given."""

from collections.abc import Iterator, Mapping, Sequence

from ldpaudit.audit.design.rows import content_hash
from ldpaudit.mechanisms.plans.plan import Origin
from ldpaudit.schema.candidates import Candidate
from ldpaudit.schema.findings import Finding, FindingKind
from ldpaudit.subject import Subject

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
