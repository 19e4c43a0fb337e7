"""Trying choices on two parts of the test rows: one that chooses, and one that judges.

Judging a way to deploy by the gate's targets, for the recommendation and the design alike.

Fixed-sequence tests: ordering the choices, and picking among those that were confirmed.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeVar

import numpy as np
from scipy.special import ndtr, ndtri

from ldpaudit.gate.findings import guards_majority
from ldpaudit.gate.judging import compare, judge, margin, meets
from ldpaudit.gate.limits import Gate
from ldpaudit.gate.scope import binding_groupings
from ldpaudit.inference.analysis import Analysis, Outcome
from ldpaudit.inference.stage import InferenceStage
from ldpaudit.mechanisms.rule_set import RuleSet
from ldpaudit.metrics.catalogue.utility import WORST_UTILITY
from ldpaudit.metrics.metric import Evidence, Metric
from ldpaudit.metrics.registry import METRICS, TARGETS
from ldpaudit.metrics.tally import CORRECT, Population, Predictions, Tally
from ldpaudit.numerics import Ints, stream
from ldpaudit.progress import silent
from ldpaudit.report.tables import format_estimate, format_limit
from ldpaudit.schema.candidates import Candidate, InferenceCandidate
from ldpaudit.schema.estimate import Estimate
from ldpaudit.schema.result import Check, Option, Setup
from ldpaudit.stage import evidence_of, population_of

TARGET_KEYS = ", ".join(figure.key for figure in TARGETS)


def binding(checks: Sequence[Check]) -> list[Check]:
    """The required checks of the targets, what fails, and advisory checks that block a pass."""
    return [
        check
        for check in checks
        if check.verdict == "fail"
        or (check.verdict != "pass" if check.advisory else METRICS[check.figure].is_target)
    ]


def option_of(candidate: InferenceCandidate, gate: Gate, setup: Setup, toml: str) -> Option:
    judged = judge(gate.unselective(), setup, [candidate])
    findings = [finding for finding in judged.findings if finding.blocks]
    return Option(
        **dict(candidate),
        verdict=judged.verdict,
        meets_targets=not findings and all(c.verdict == "pass" for c in binding(judged.checks)),
        checks=judged.checks,
        findings=findings,
        toml=toml,
    )


def obstacle(closest: Option, most: float, held_out: int) -> str:
    """Why nothing was found."""
    opening = f"Nothing was found that meets the targets, up to a total ε of {most:g}."
    nearest = f"The closest was {closest.series} at a total ε of {closest.epsilon_total:g}"
    blocking = [check for check in binding(closest.checks) if check.verdict != "pass"]
    if closest.findings and not blocking:
        return f"{opening} {nearest}. {closest.findings[0].message}"
    if not blocking:
        return (
            f"{opening} {nearest}. It meets them on all rows, but some of those chose it, and the "
            f"other {held_out:,} do not confirm it. Add test rows."
        )
    check = min(
        blocking,
        key=lambda c: (c.advisory, c.verdict != "fail", margin(c.estimate, c.comparison, c.limit)),
    )
    where = f" by {check.grouping}" if check.grouping else ""
    remedy = f" {check.note}" if check.verdict == "inconclusive" else ""
    return (
        f"{opening} The limit in the way is {check.name} = {format_limit(check.limit)}. {nearest}, "
        f"where the {METRICS[check.figure].words}{where} is "
        f"{format_estimate(check.estimate, limit=check.limit)}.{remedy}"
    )


def unmet_targets(option: Option) -> list[Check]:
    """The required checks that keep an option from meeting the targets."""
    return [c for c in binding(option.checks) if c.verdict != "pass" and not c.advisory]


def is_blocked(option: Option) -> bool:
    """Whether an advisory check or a finding stands in its way."""
    return bool(option.findings) or any(c.advisory and c.verdict != "pass" for c in option.checks)


def has_target(gate: Gate | None) -> bool:
    return gate is not None and bool(gate.targets())


T = TypeVar("T")


def safest_first(margins: Sequence[float]) -> list[int]:
    """From the margins of ever dearer choices. A dearer one has a place only if it is safer."""
    positions: list[int] = []
    safest = -math.inf
    for position, spare in enumerate(margins):
        if spare > safest + 1e-9 or not positions:
            positions.insert(0, position)
            safest = spare
    return positions


def cheapest(confirmed: Sequence[T], audit: Callable[[T], Option]) -> Option | None:
    """Of choices from the dearest down: the last that passes, or else that meets the targets."""
    if not confirmed:
        return None
    wishes: list[Callable[[Option], bool]] = [
        lambda option: option.verdict == "pass",
        lambda option: option.meets_targets,
    ]
    for wish in wishes:
        if wish(audit(confirmed[-1])):
            break
        if wish(audit(confirmed[0])):
            good, bad = 0, len(confirmed) - 1
            while bad - good > 1:
                middle = (good + bad) // 2
                good, bad = (middle, bad) if wish(audit(confirmed[middle])) else (good, middle)
            return audit(confirmed[good])
    return audit(confirmed[-1])


# Candidates are analysed together, and each holds a probability per row and class.
_AT_ONCE = 32

_Rule = Literal["must pass", "must not fail", "advisory"]


@dataclass(frozen=True)
class Part:
    rows: Ints
    people: Population
    evidence: Evidence


class Trials:
    """A margin is by how much the tightest limit is met, and negative where one is missed."""

    def __init__(self, stage: InferenceStage, gate: Gate, setup: Setup, like: Candidate) -> None:
        """`like` is any audited candidate."""
        self._sample, self._gate, self._setup, self._like = (
            stage.evaluator.sample,
            gate,
            setup,
            like,
        )
        people, evidence = population_of(self._sample.subject), evidence_of(stage.settings)
        self._binding = binding_groupings(gate, [own.columns for own in people.partitions])
        subject = self._sample.subject
        order = stream(stage.settings.audit.seed, "held out").permutation(subject.people)
        first, rest = (
            subject.rows_of(np.sort(own)) for own in np.split(order, [max(1, len(order) // 3)])
        )
        # The choosing rows foresee the others' verdict, so their intervals are made as narrow.
        size = len(first) / max(1, len(rest))
        alpha = float(2 * ndtr(ndtri(evidence.alpha / 2) * np.sqrt(size)))
        foresight = Evidence(alpha, max(1, round(evidence.min_group_size * size)))
        self.choosing = Part(first, people.only(first), foresight)
        audit = stage.settings.audit
        self._of_choosing = Analysis(self._sample.subject.only(first), audit.seed, audit.confidence)
        self.held_out = Part(rest, people.only(rest), evidence)
        self.whole = Part(np.arange(len(subject.test)), people, evidence)

    def margins(
        self, rule_sets: Sequence[RuleSet], figures: Sequence[Metric], *parts: Part
    ) -> list[list[float]]:
        """By rule set and part. A target must pass, another required figure must not fail, and an
        advisory one must have an estimate that meets its limit."""
        found: dict[int, list[float]] = {}
        # Most trials are for the choosing rows alone, which cost a third.
        alone = parts[0] is self.choosing and len(parts) == 1 and WORST_UTILITY not in figures
        analysis = self._of_choosing if alone else self._sample.analysis
        for start in range(0, len(rule_sets), _AT_ONCE):
            outcomes = analysis.outcomes(
                rule_sets[start : start + _AT_ONCE],
                silent,
                trial=True,
                worst=WORST_UTILITY in figures,
            )
            for position, outcome in outcomes:
                found[start + position] = [
                    min(self._each(outcome, slice(None) if alone else part.rows, figures, part))
                    for part in parts
                ]
        return [found[position] for position in range(len(rule_sets))]

    def _each(
        self, outcome: Outcome, rows: Ints | slice, figures: Sequence[Metric], part: Part
    ) -> Iterator[float]:
        """`rows` are the part's among those of the outcome."""
        people, bound = part.people, outcome.error_bound
        predictions = Predictions.of_probabilities(
            self._sample.subject.clean[part.rows],
            outcome.probabilities[rows],
            None if bound is None else bound[rows],
        )
        sizes = np.bincount(people.labels, people.weights)
        majority = sizes.max() / sizes.sum()
        accuracy = self._like.accuracy.model_copy(update={"majority": majority})
        like = self._like.model_copy(update={"accuracy": accuracy})
        gate = self._gate
        judged = {figure: figure.judged_by(gate.limit(figure), like) for figure in figures}
        if not any(figure.by_groups for figure in figures):
            people = replace(people, partitions=())
        scores = {CORRECT, *(figure.score for figure in judged.values())}
        tally = Tally.of(people, predictions, scores)
        for limited, figure in judged.items():
            limit = figure.threshold(gate.limit(limited), self._setup, like)
            rule: _Rule = "must pass" if limited.is_target else "must not fail"
            rule = "advisory" if gate.is_advisory(limited) else rule
            if figure.overall:
                yield _margin(figure.overall(tally.everyone, part.evidence)[0], figure, limit, rule)
            elif figure is WORST_UTILITY:  # It is about these very rows, so none are held out.
                yield _margin(outcome.worst, figure, limit, rule)
            for sums in tally.groupings if figure.by_groups else ():
                assert figure.by_groups is not None
                # A part may have too few rows of a group. The audit of all rows then judges it.
                if estimate := figure.by_groups(sums, part.evidence)[0]:
                    binds = frozenset(sums.columns) in self._binding
                    yield _margin(estimate, figure, limit, rule if binds else "advisory")
        correct = tally.everyone.by_group(CORRECT)
        clean, private = correct.clean_mean[0], correct.private_mean[0]
        if guards_majority(gate, self._like.accuracy) and private < majority < clean:
            yield private - majority


def _margin(estimate: Estimate | None, figure: Metric, limit: float, rule: _Rule) -> float:
    if rule == "must pass":
        return margin(estimate, figure.comparison, limit)
    if estimate is None or meets(estimate.value, figure.comparison, limit):
        return np.inf
    if rule == "must not fail" and compare(estimate, figure.comparison, limit) != "fail":
        return np.inf
    return -abs(estimate.value - limit)
