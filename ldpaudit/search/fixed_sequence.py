"""The one search: risk control by fixed-sequence testing.

Trying many options on the same rows and keeping the cheapest that passes would give false passes.
So the rows are split. A proposer orders its options from the most ε to the least, using only its
share of the rows. The held-out rows judge them in that order, and the test stops at the first miss.
An option that misses a target can only be accepted if the first such option in the sequence was. So
however long the sequence is, the answer is wrong no more often than one end of one interval, which
is half of the audit's error rate. That leaves the other half for further sequences.

A proposer is any iterable of `Proposal`s. It may be a generator, since the test asks for no
proposal beyond the first miss.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import tomlkit
from tomlkit.items import InlineTable

from ldpaudit.gate.judging import Judgement, breaks_limit, judge, margin, times_the_rows
from ldpaudit.gate.limits import Gate
from ldpaudit.inference.stage import Evaluator, audit_rules
from ldpaudit.mechanisms import Mechanism
from ldpaudit.mechanisms.rule_set import RuleSet
from ldpaudit.metrics.registry import METRICS, TARGETS
from ldpaudit.parallel.checkpoints import Work
from ldpaudit.report.rounding import format_estimate, format_limit
from ldpaudit.schema.candidates import InferenceCandidate
from ldpaudit.schema.result import Check, Option, Setup
from ldpaudit.schema.settings import Settings
from ldpaudit.stage import candidate_id, why_no_scores

TARGET_KEYS = ", ".join(metric.key for metric in TARGETS)
_LEAST_ALLOWANCE = 10
"""A check that lacks rows may come to need this many times the rows before it counts as a miss."""


@dataclass(frozen=True)
class Proposal:
    """One option in a proposer's sequence."""

    rules: RuleSet
    adoption_lines: Callable[[], str]
    """Gives the lines of `audit.toml` that adopt it."""
    margin: float | None = None
    """By how much it meets the tightest limit on the held-out rows, where that was cheaper to
    compute than a whole audit. Without one, the test audits the proposal."""


@dataclass
class FixedSequenceTest:
    """Judges sequences of proposals by the gate's limits, and returns the cheapest that holds."""

    evaluator: Evaluator
    """Proposals are audited on its rows, which must be held out unless they come with margins."""
    settings: Settings
    gate: Gate
    setup: Setup
    work: Work
    mechanisms: Sequence[type[Mechanism]] = ()
    """Those of the audit, among which any that share a name are numbered."""
    _stricter: "FixedSequenceTest | None" = None
    _audited: dict[tuple[str, str], Option] = field(default_factory=dict)
    _rules: dict[tuple[str | None, str], RuleSet] = field(default_factory=dict)

    def shared_by(self, sequences: int) -> "FixedSequenceTest":
        """Return a test for this many sequences, which share the error rate that one would have.

        A proposal must then also meet the targets at a higher confidence (Bonferroni).
        """
        confidence = 1 - (1 - self.settings.audit.confidence) / sequences
        audit = self.settings.audit.model_copy(update={"confidence": confidence})
        evaluator = Evaluator(self.evaluator.subject, audit.seed, confidence, None)
        settings = replace(self.settings, audit=audit)
        stricter = replace(self, evaluator=evaluator, settings=settings, _audited={})
        return replace(self, _stricter=stricter, _audited={})

    def run(self, proposals: Iterable[Proposal]) -> Option | None:
        """Return the last proposal before the first miss, audited; or None if none is accepted.

        If even the first proposal leaves a target inconclusive, the rows are too few to confirm
        anything. The walk then goes on while that target's estimate meets its limit, with enough
        room for a larger test set to settle it, and the answer is marked as inconclusive.
        """
        accepted: list[Proposal] = []
        allowances: dict[tuple[str, str | None], float] = {}
        for position, proposal in enumerate(proposals):
            if proposal.margin is not None:
                is_miss, is_blocked = proposal.margin < 0, False
            else:
                option = self.audit(proposal)
                unmet = unmet_targets(option)
                needed = {(check.name, check.grouping): rows_needed(check) for check in unmet}
                if position == 0:
                    allowances = {key: max(_LEAST_ALLOWANCE, n) for key, n in needed.items()}
                lacks_rows = any(times > allowances.get(key, 0) for key, times in needed.items())
                is_miss = lacks_rows or any(map(breaks_limit, unmet))
                is_blocked = bool(option.findings) or any(c.advisory for c in _blocking(option))
            # Advisory checks promise no error rate, so the first proposals may be passed over.
            if is_miss or (is_blocked and accepted):
                break
            if not is_blocked:
                accepted.append(proposal)
        if not accepted:
            return None
        if accepted[-1].margin is not None:
            return self._last_that_passes(accepted)
        unconfirmed = {"meets_targets": False, "verdict": "inconclusive"} if allowances else {}
        return self.audit(accepted[-1]).model_copy(update=unconfirmed)

    def _last_that_passes(self, accepted: Sequence[Proposal]) -> Option:
        """Bisect for the last proposal whose audit passes, or else meets the targets.

        A margin does not cover every check, so an audit can still refuse an accepted proposal.
        """
        tests: list[Callable[[Proposal], bool]] = [
            lambda proposal: self.audit(proposal).verdict != "pass",
            lambda proposal: not self.audit(proposal).meets_targets,
        ]
        for falls_short in tests:
            if not falls_short(accepted[-1]):
                break
            if not falls_short(accepted[0]):
                return self.audit(accepted[bisect_left(accepted, True, 1, key=falls_short) - 1])
        return self.audit(accepted[-1])

    def audit(self, proposal: Proposal) -> Option:
        """Measure and judge one proposal, as an audit that adopts it will."""
        key = candidate_id("inference", proposal.rules), proposal.adoption_lines()
        if key in self._audited:
            return self._audited[key]
        self._rules[key] = proposal.rules.checked()
        measured = self._measure(self._rules[key], with_scores=self.gate.needs_scores)
        judged = judge(self.gate.unselective(), self.setup, measured)
        findings = [finding for finding in judged.findings if finding.blocks]
        option = Option(
            **dict(measured[0]),
            verdict=judged.verdict,
            meets_targets=not findings and not _blocking(judged),
            checks=judged.checks,
            findings=findings,
            toml=key[1],
        )
        strict = self._stricter.audit(proposal) if self._stricter and option.meets_targets else None
        if strict and not strict.meets_targets:
            # Its values stay those that an audit gives; only the judgement changes.
            judgement = ("meets_targets", "verdict", "checks", "findings")
            option = option.model_copy(update={name: getattr(strict, name) for name in judgement})
        return self._audited.setdefault(key, option)

    def with_scores(self, option: Option) -> Option:
        """Give an audited option the metrics of the model's scores, where they can be measured.

        They cost further predictions, so `audit` leaves them out unless a limit needs them.
        """
        if self.gate.needs_scores or why_no_scores(self.evaluator.subject):
            return option
        (measured,) = self._measure(self._rules[option.id, option.toml], with_scores=True)
        return option.model_copy(update=dict(measured))

    def _measure(self, rules: RuleSet, *, with_scores: bool) -> list[InferenceCandidate]:
        audit = self.evaluator, self.settings, [rules], self.work, self.mechanisms
        return audit_rules(*audit, scored=[0] if with_scores else [])[0]


def _blocking(judged: Option | Judgement) -> list[Check]:
    """Return the checks that keep an option from meeting the targets.

    Any failure does. An inconclusive check does if it is a target, or is advisory and counts.
    """
    unpassed = [check for check in judged.checks if check.verdict != "pass"]
    return [c for c in unpassed if c.verdict == "fail" or c.advisory or METRICS[c.figure].is_target]


def _margin(check: Check) -> float:
    return margin(check.estimate, check.comparison, check.limit)


def unmet_targets(option: Option) -> list[Check]:
    """Return the required checks that keep an option from meeting the targets."""
    return [check for check in _blocking(option) if not check.advisory]


def rows_needed(check: Check) -> float:
    """Return how many times the rows would settle a check, if its estimate holds."""
    return times_the_rows(check.estimate, check.limit) if check.estimate else math.inf


def worst_margins(option: Option) -> list[float]:
    """Return the worst margin of the required checks that block it, then of the advisory ones."""
    margins = [(check.advisory, _margin(check)) for check in _blocking(option)]
    return [min((m for kind, m in margins if kind == k), default=0) for k in (False, True)]


def explain_miss(closest: Option, most: float, held_out: int) -> str:
    """Say why nothing up to a total ε of `most` was accepted, and how near `closest` came."""
    opening = f"Nothing was found that meets the targets, up to a total ε of {most:g}."
    nearest = f"The closest was {closest.series} at a total ε of {closest.epsilon_total:g}"
    blocking = _blocking(closest)
    if closest.findings and not blocking:
        return f"{opening} {nearest}. {closest.findings[0].message}"
    if not blocking:
        return (
            f"{opening} {nearest}. It meets them on all rows, but some of those chose it, and the "
            f"other {held_out:,} do not confirm it. Add test rows."
        )
    check = min(blocking, key=lambda c: (c.advisory, c.verdict != "fail", _margin(c)))
    where = f" by {check.grouping}" if check.grouping else ""
    remedy = f" {check.note}" if check.verdict == "inconclusive" else ""
    return (
        f"{opening} The limit in the way is {check.name} = {format_limit(check.limit)}. {nearest}, "
        f"where the {METRICS[check.figure].words}{where} is "
        f"{format_estimate(check.estimate, limit=check.limit)}.{remedy}"
    )


def inline_table(values: Mapping[str, Any]) -> InlineTable:
    """Make a one-line TOML table of the values that are not None."""
    table = tomlkit.inline_table()
    table.update({key: value for key, value in values.items() if value is not None})
    return table


def config_lines(inference: Mapping[str, Any], gate: Gate, name: str, total: float | None) -> str:
    """Write the lines of `audit.toml` that set `[inference]`, and have the gate judge the
    candidate with that mechanism name and total ε. They change nothing about training."""
    epsilon = inline_table({"inference": total, "training": gate.selectors("training")["epsilon"]})
    config = {"inference": inference, "gate": {"mechanism": name, "epsilon": epsilon}}
    return "# Put these in place of the same keys.\n" + tomlkit.dumps(config)
