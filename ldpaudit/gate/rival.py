"""Compares the judged candidates with their rival, the result's `without`, which asks nothing.

Everything here follows from stored numbers and the gate, so it holds when a result is judged again.
None of it changes the verdict, since a team may collect for other reasons than this model.

The comparison is of estimates. A candidate that spends ε has to show a gain, so a lead within the
margins below does not count as one.
"""

from dataclasses import dataclass

from ldpaudit.gate.judging import Judgement, breaks_limit, judge, with_runs_over_limit
from ldpaudit.gate.limits import Gate
from ldpaudit.metrics.catalogue.accuracy import ACCURACY, BALANCED_ACCURACY
from ldpaudit.metrics.catalogue.scores import AUC
from ldpaudit.schema.candidates import Candidate, InferenceCandidate, TrainingCandidate
from ldpaudit.schema.findings import Finding, FindingKind
from ldpaudit.schema.result import Audit, Check
from ldpaudit.text import shortened

_MARGINS = {ACCURACY: 0.005, BALANCED_ACCURACY: 0.01, AUC: 0.005}
"""How far behind a candidate the rival may be, and still do as well. Balanced accuracy keeps a
rival that never answers a rare class from doing as well by its accuracy."""


def _no_gain_words(candidates: list[str], without: float, best: float, unscored: str = "") -> str:
    names = shortened(candidates, most=12)
    opening = f"With the private columns not collected, accuracy is {without:.3f} at ε = 0."
    opening += f" These reach {best:.3f} at best, and do no better on balanced accuracy"
    if unscored:
        return f"{opening} or on the limits, but may still rank better: {names}. {unscored}"
    closing = "so nothing shows that their ε buys anything"
    return f"{opening}, on any AUC or on the limits, {closing}: {names}."


NO_GAIN = FindingKind.warning(
    "no_gain",
    "[Not asking](report.md#not-asking) for the private columns does as well as judged candidates",
    _no_gain_words,
)


@dataclass(frozen=True)
class Rivalry:
    """How not asking fares under the gate, and against the judged candidates."""

    rival: Candidate
    judgement: Judgement
    """Of the rival, by the same limits as any candidate."""
    compared: list[Candidate]
    """The judged candidates to which not asking is an alternative."""
    matched: list[Candidate]
    """Those that are no better in accuracy, balanced accuracy and, if it was measured, AUC."""
    without_gain: list[Candidate]
    """Those of `matched` that keep no limit which the rival breaks."""

    @property
    def passes(self) -> bool:
        return self.judgement.verdict == "pass"

    @property
    def broken(self) -> list[str]:
        """The keys of the limits that the rival's estimates break, and its serious findings."""
        return _broken(self.judgement.checks, self.judgement.findings)


def rivalry(audit: Audit, gate: Gate) -> Rivalry | None:
    """Judge not asking, or return None if it is an alternative to no judged candidate."""
    without, setup = audit.without, audit.setup
    compared = [c for c in audit.candidates if gate.judges(c) and _can_replace(audit, c)]
    if not (without and compared):
        return None
    # With a utility, it was measured against the user's model, as inference candidates are.
    rival: Candidate = with_runs_over_limit(without, gate, setup.confidence)
    if without.utility:
        rival = InferenceCandidate(**dict(without))
    judgement = judge(gate.unselective(), setup, [rival])
    broken = set(_broken(judgement.checks, judgement.findings))

    def broken_by(candidate: Candidate) -> list[str]:
        findings = [finding for finding in audit.findings if candidate.key in finding.candidates]
        return _broken(audit.checks_of(candidate), findings)

    matched = [candidate for candidate in compared if _does_as_well(rival, candidate)]
    without_gain = [candidate for candidate in matched if broken.issubset(broken_by(candidate))]
    return Rivalry(rival, judgement, compared, matched, without_gain)


def _can_replace(audit: Audit, candidate: Candidate) -> bool:
    """Whether the candidate collects a private column, and the rival could take its place."""
    without, setup, spent = audit.without, audit.setup, candidate.epsilon_by_column
    if without is None or not any(spent.get(name) for name in setup.private):
        return False
    if not isinstance(candidate, TrainingCandidate):
        return without.utility is not None
    # A model that is given constants has learnt the true values, and a refit needs true labels.
    return without.method == "refit" and (setup.label not in spent or candidate.gain is not None)


def _does_as_well(rival: Candidate, candidate: Candidate) -> bool:
    """Whether the rival is within the margin on each of those metrics that the candidate has."""
    for metric, margin in _MARGINS.items():
        theirs, ours = metric.read(candidate), metric.read(rival)
        if theirs and (ours is None or ours.value < theirs.value - margin):
            return False
    return True


def unscored_note(audit: Audit, candidates: list[Candidate]) -> str:
    """Say so if the model has scores but these candidates' AUC was not measured, as in a sweep."""
    setup, count = audit.setup, sum(candidate.scored_rows is None for candidate in candidates)
    if not (setup.has_scores and count):
        return ""
    some = f" for {count:,} of them" * (count < len(candidates))
    remedy = "run the audit again with at most four judged candidates"
    if setup.already_randomised.keys() & setup.features:
        remedy = "audit rows whose true values are known"
    return f"AUC was not measured{some}. To compare it, {remedy}."


def _broken(checks: list[Check], findings: list[Finding]) -> list[str]:
    keys = [check.name for check in checks if breaks_limit(check)]
    return list(dict.fromkeys(keys + [finding.code for finding in findings if finding.blocks]))


def findings_with_no_gain(audit: Audit, gate: Gate) -> list[Finding]:
    """Return a judged result's findings, with `no_gain` first among the warnings if it holds."""
    if not (found := rivalry(audit, gate)) or not found.without_gain:
        return audit.findings
    finding = NO_GAIN(
        candidates=[candidate.name for candidate in found.without_gain],
        without=found.rival.accuracy.private.value,
        best=max(candidate.accuracy.private.value for candidate in found.without_gain),
        unscored=unscored_note(audit, found.without_gain),
    ).about(*(candidate.key for candidate in found.without_gain))
    serious = sum(finding.severity == "serious" for finding in audit.findings)
    return [*audit.findings[:serious], finding, *audit.findings[serious:]]
