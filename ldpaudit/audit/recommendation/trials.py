"""Trying choices on two parts of the test rows: one that chooses, and one that judges."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from scipy.special import ndtr, ndtri

from ldpaudit.arrays import Ints
from ldpaudit.figures.catalogue.utility import WORST_UTILITY
from ldpaudit.figures.figure import Evidence, Figure
from ldpaudit.figures.tally import CORRECT, Population, Predictions, Tally
from ldpaudit.gate.harms import guards_majority
from ldpaudit.gate.judging import compare, margin, meets
from ldpaudit.gate.limits import Gate
from ldpaudit.gate.scope import binding_groupings
from ldpaudit.mechanisms.rule_set import RuleSet
from ldpaudit.parallel.progress import silent
from ldpaudit.parallel.seeds import stream
from ldpaudit.schema.candidates import Candidate
from ldpaudit.schema.estimate import Estimate
from ldpaudit.schema.setup import Setup
from ldpaudit.stages.base import evidence_of, population_of
from ldpaudit.stages.inference.analysis import Analysis, Outcome
from ldpaudit.stages.inference.stage import InferenceStage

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
        self, rule_sets: Sequence[RuleSet], figures: Sequence[Figure], *parts: Part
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
        self, outcome: Outcome, rows: Ints | slice, figures: Sequence[Figure], part: Part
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
                yield _margin(figure.overall(tally.everyone, part.evidence), figure, limit, rule)
            elif figure is WORST_UTILITY:  # It is about these very rows, so none are held out.
                yield _margin(outcome.worst, figure, limit, rule)
            for sums in tally.groupings if figure.by_groups else ():
                assert figure.by_groups is not None
                # A part may have too few rows of a group. The audit of all rows then judges it.
                if estimate := figure.by_groups(sums, part.evidence):
                    binds = frozenset(sums.columns) in self._binding
                    yield _margin(estimate, figure, limit, rule if binds else "advisory")
        correct = tally.everyone.by_group(CORRECT)
        clean, private = correct.clean_mean[0], correct.private_mean[0]
        if guards_majority(gate, self._like.accuracy) and private < majority < clean:
            yield private - majority


def _margin(estimate: Estimate | None, figure: Figure, limit: float, rule: _Rule) -> float:
    if rule == "must pass":
        return margin(estimate, figure.comparison, limit)
    if estimate is None or meets(estimate.value, figure.comparison, limit):
        return np.inf
    if rule == "must not fail" and compare(estimate, figure.comparison, limit) != "fail":
        return np.inf
    return -abs(estimate.value - limit)
