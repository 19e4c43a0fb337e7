"""Judging a finished audit under another gate, from its stored numbers alone.

The checks, the verdict and the findings that depend on the gate are made again. A finding records
that the gate was changed once the numbers were known. The recommendation and the designed plan
came from searches that need the model, so they are dropped if the limits behind them change.

No number is computed again, so the new gate can select only the candidates and groupings that were
audited. The shares of single runs over the limit and the advice on training follow the new gate.
"""

from collections.abc import Iterable, Sequence
from typing import TypeVar

from ldpaudit.errors import InputError
from ldpaudit.gate.judging import GATE_FINDINGS, judge, limits_to_check, with_runs_over_limit
from ldpaudit.gate.limits import SELECTOR_KEYS, Gate, Scope, check_gate
from ldpaudit.gate.rival import NO_GAIN, findings_with_no_gain
from ldpaudit.metrics.measurements import measurement
from ldpaudit.schema.candidates import Candidate, TrainingCandidate
from ldpaudit.schema.findings import Finding, FindingKind
from ldpaudit.schema.result import GATE_VERSION, Advice, Audit, Setup, TrainingAdvice
from ldpaudit.text import as_typed, shortened

AnyAudit = TypeVar("AnyAudit", bound=Audit)

_CHANGED = "The gate was changed after the figures were known"


def _about_changes(verdict: str, changes: dict[str, str]) -> str:
    return f"{_CHANGED}, when the verdict was {verdict}: {'; '.join(changes.values())}."


_JUDGED_AGAIN = FindingKind.warning("judged_again", _CHANGED, _about_changes)
_GAPS_UNPROTECTED = FindingKind.serious(
    "gaps_unprotected",
    "An earlier release's result was judged again, and its rules pass missing values on",
    lambda columns: (
        "The ε of these rules from an earlier release does not cover whether a value is missing "
        f"in {shortened(columns, most=8)}. The figures may rest on that. Run the audit again."
    ),
)
_REMADE = *GATE_FINDINGS, _GAPS_UNPROTECTED, NO_GAIN
_REMADE_CODES = {kind.code for kind in _REMADE} | {"recall_lost", "weak_privacy"}
"""The findings that depend on the gate. Checks have replaced the last two since gate version 1."""
_NOT_STORED = "needs a figure that this result lacks. Run the audit again."
_NO_SCORES = "needs scores, and a plan that asks gives none. Drop it, or audit a fixed plan."
_SEARCH_AGAIN = "The limits were changed, and the search needs the model. Run the audit again."


def stored_gate(audit: Audit) -> Gate:
    """Return the gate that judged a result, without the keys that this release does not know."""
    return Gate(**{key: value for key, value in audit.gate.items() if key in Gate.model_fields})


def later_keys(audit: Audit) -> list[str]:
    """List the stored gate's keys that are in force, and that only a later release knows."""
    in_force = [k for k, value in audit.gate.items() if value is not None and value is not False]
    return [key for key in in_force if key not in Gate.model_fields]


def beside_verdict(findings: Sequence[Finding]) -> list[Finding]:
    """List the findings that even a short summary shows: a changed gate, then the serious ones."""
    changed = [finding for finding in findings if finding.code == _JUDGED_AGAIN.code]
    return changed + [finding for finding in findings if finding.severity == "serious"]


def missing_value_findings(audit: Audit, candidates: Iterable[Candidate]) -> list[Finding]:
    """Find the candidates that leave missing values unprotected in a column that has some."""
    gaps = [f.fields for f in audit.findings if f.code == "missing_private_values"]
    keys: dict[tuple[str, ...], list[str]] = {}
    for candidate in candidates:
        # A finding that names no column or table counts for all of them.
        met = [g for g in gaps if candidate.stage == "training" or g.get("table") != "training"]
        names = candidate.unprotected_missing
        if columns := tuple(n for n in names if any(gap.get("column", n) == n for gap in met)):
            keys.setdefault(columns, []).append(candidate.key)
    return [_GAPS_UNPROTECTED(columns=columns).about(*alike) for columns, alike in keys.items()]


def training_advice(
    gate: Gate, setup: Setup, candidates: Sequence[TrainingCandidate]
) -> list[TrainingAdvice]:
    """Find the smallest audited ε that passes the limits, for each series of candidates."""
    advice: dict[str, TrainingAdvice] = {}
    for candidate in sorted(candidates, key=lambda candidate: candidate.epsilon):
        if candidate.series not in advice or advice[candidate.series].epsilon is None:
            passes = judge(gate.unselective(), setup, [candidate]).verdict == "pass"
            advice[candidate.series] = TrainingAdvice(
                **candidate.model_dump(include={"setting", "correction", "serve"}),
                mechanism=candidate.numbered_mechanism,
                epsilon=candidate.epsilon if passes else None,
                epsilon_total=candidate.epsilon_total if passes else None,
            )
    return list(advice.values())


def rejudge(audit: AnyAudit, gate: Gate) -> AnyAudit:
    """Return the result as this gate judges it. Under its stored gate, it stays as it is."""
    if not (changes := _changes(audit, gate)):
        return audit
    _check_answerable(audit, gate)
    setup = audit.setup.model_copy(update={"collections": audit.collections_per_person})
    training = [with_runs_over_limit(c, gate, setup.confidence) for c in audit.training]
    findings = [
        _JUDGED_AGAIN(verdict=audit.verdict, changes=changes),
        *(finding for finding in audit.findings if finding.code not in _REMADE_CODES),
        *missing_value_findings(audit, filter(gate.judges, audit.candidates)),
    ]
    if audit.inference and not _searches_still_hold(audit, gate, setup, set(changes)):
        dropped = {"recommendation": None, "design": None, "advice": Advice(note=_SEARCH_AGAIN)}
        audit = audit.model_copy(update=dropped)
    advice = audit.advice.model_copy(update={"training": training_advice(gate, setup, training)})
    # The stored command would give the earlier verdict.
    provenance = audit.provenance.model_copy(update={"command": None})
    update = {"gate": gate.model_dump(mode="json"), "gate_version": GATE_VERSION, "setup": setup}
    update |= {"provenance": provenance, "training": training, "advice": advice}
    judgement = judge(gate, setup, [*audit.inference, *training], findings)
    audit = audit.model_copy(update=update | vars(judgement))
    return audit.model_copy(update={"findings": findings_with_no_gain(audit, gate)})


def _changes(audit: Audit, gate: Gate) -> dict[str, str]:
    """Word the change of each key in which the gate differs from the stored one."""
    old, new = audit.gate | stored_gate(audit).model_dump(mode="json"), gate.model_dump(mode="json")
    new |= dict.fromkeys(later_keys(audit))
    pairs = {key: (as_typed(old[key]), as_typed(new[key])) for key in new}
    return {key: f"{key} from {was} to {now}" for key, (was, now) in pairs.items() if was != now}


def _check_answerable(audit: Audit, gate: Gate) -> None:
    """Refuse a gate that an audit would refuse, or that requires a metric the result lacks."""
    stages = dict.fromkeys(candidate.stage for candidate in audit.candidates)
    scope = Scope(
        candidates={s: [(c.choices, c.epsilon) for c in audit.candidates_of(s)] for s in stages},
        groupings=[grouping.columns for grouping in audit.candidates[0].groupings.values()],
        has_positive=audit.setup.positive is not None,
        runs=min((candidate.runs for candidate in audit.training), default=0),
        confidence=audit.setup.confidence,
        codes=[*(finding.code for finding in audit.findings), *stored_gate(audit).accept],
    )
    check_gate(gate, scope)
    lacking = {}
    for candidate in filter(gate.judges, audit.candidates):
        for metric, grouping in limits_to_check(gate, candidate, has_groups=True):
            judged, _ = gate.threshold(metric, candidate, audit.setup)
            is_stored = judged.is_stored_in(measurement(candidate, judged, grouping).record)
            if candidate.asks and metric.needs_scores:
                lacking[metric.key] = f"The gate's {metric.key} {_NO_SCORES}"
            elif not (is_stored or gate.is_advisory(metric)):
                lacking[metric.key] = f"The gate's {metric.key} {_NOT_STORED}"
    if lacking:
        raise InputError(*lacking.values())


def _searches_still_hold(audit: Audit, gate: Gate, setup: Setup, changed: set[str]) -> bool:
    """Return whether the recommendation and the design can stay under the new gate.

    No limit may have changed, other than from off to "auto", and both must keep their verdicts.
    """
    limits = changed - {*SELECTOR_KEYS, "allow_inconclusive", "accept"}
    advisory = {metric.key for metric in gate.metrics() if gate.is_advisory(metric)}
    return all(key in advisory and audit.gate[key] is False for key in limits) and all(
        judge(gate.unselective(), setup, [option], missing_value_findings(audit, [option])).verdict
        == option.verdict
        for option in filter(None, [audit.recommendation, audit.design])
    )
