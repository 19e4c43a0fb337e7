"""Choosing a standard mechanism, its total ε and the split of that ε over the columns.

A seeded third of the test rows does the choosing, so that the rest can judge the choice. `Trials`
makes that split, and gives a choice's *margin*: by how much it meets the tightest limit, negative
where it misses one. That costs far less than an audit.

`LocalSearch` alternates two moves. Along a fixed split, it finds the least total that works. At
that total, it shifts ε between the columns to gain margin. Utility need not rise with ε, so it
scans the totals from below before it bisects, and returns only a choice that was seen to work. It
is a local search, and proves no minimum. An array counts as one column.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from scipy.special import ndtr, ndtri

from ldpaudit.attach.people import rare_categories
from ldpaudit.attach.subject import Subject
from ldpaudit.data.rows import rounded_in_range
from ldpaudit.domains import Categorical
from ldpaudit.gate.judging import guards_majority, interval_verdict, margin, meets
from ldpaudit.gate.limits import Gate, binding_groupings
from ldpaudit.inference.analysis import Analysis, Outcome
from ldpaudit.inference.scores import clean_scores, noisy_scores
from ldpaudit.inference.stage import InferenceStage
from ldpaudit.mechanisms import Mechanism
from ldpaudit.mechanisms.rule_set import RuleSet
from ldpaudit.metrics.metric import Evidence
from ldpaudit.metrics.ranking import RowScores, ScoredRows
from ldpaudit.metrics.tally import CORRECT, Population, Predictions, Tally
from ldpaudit.numerics import Ints, stream
from ldpaudit.progress import silent
from ldpaudit.schema.candidates import Candidate
from ldpaudit.schema.estimate import Estimate
from ldpaudit.schema.result import Direction, Setup
from ldpaudit.stage import evidence_of, population_of

STEP = 0.01
"""Totals of ε are multiples of this."""
_SCAN_GROWTH = 1.6
_SHIFT_FACTORS = (4.0, 2.0, 1.4, 1.15)
_SCORED_COPIES, _MOST_SCORED_COPIES = 8, 50_000
"""The noisy copies that a trial scores: for each row, and over all rows. An audit scores more."""
_FILL_QUANTILES = (0.5, 0.25, 0.75, 0.1, 0.9)
_MOST_FILL_CATEGORIES = 4


@dataclass(frozen=True)
class Choice:
    """One way to deploy a standard mechanism. Its tuples have an entry for each private column."""

    mechanism: type[Mechanism]
    total: float
    shares: tuple[float, ...]
    """Each column's relative share of the total ε. A column with 0 is not collected."""
    fills: tuple[Any, ...]
    """What the model gets for a column that is not collected. None is a random value."""

    def at(self, total: float) -> "Choice":
        return replace(self, total=total)

    def with_fill(self, column: int, fill: Any) -> "Choice":
        return replace(self, fills=(*self.fills[:column], fill, *self.fills[column + 1 :]))

    def with_share(self, column: int, share: float) -> "Choice":
        """Change one share, and scale them all so that the largest is 1, to three digits."""
        shares = (*self.shares[:column], share, *self.shares[column + 1 :])
        return replace(self, shares=tuple(float(f"{s / (max(shares) or 1):.3g}") for s in shares))


@dataclass(frozen=True)
class TrialRows:
    """Some of the test rows, with the evidence that is asked of them."""

    name: str
    rows: Ints
    people: Population
    evidence: Evidence


class Trials:
    """Splits the test rows into `choosing` and `held_out`, and computes margins on them."""

    def __init__(self, stage: InferenceStage, gate: Gate, setup: Setup, audited: Candidate) -> None:
        """`audited` is any audited candidate. It supplies what does not depend on the noise."""
        self._sample, self._gate = stage.evaluator.sample, gate
        self.metrics = [metric for metric in gate.metrics("inference") if metric.is_target]
        """Those whose limits make up a margin."""
        self._setup, self._audited, self._seed = setup, audited, stage.settings.audit.seed
        subject, audit = self._sample.subject, stage.settings.audit
        people, evidence = population_of(subject), evidence_of(stage.settings)
        self._binding = binding_groupings(gate, [p.columns for p in people.partitions])
        order = stream(audit.seed, "held out").permutation(subject.people)
        sides = np.split(order, [max(1, len(order) // 3)])
        choosing, held_out = (subject.rows_of(np.sort(side)) for side in sides)
        # The choosing rows predict the held-out rows' verdict, so their intervals are as narrow.
        ratio = len(choosing) / max(1, len(held_out))
        alpha = float(2 * ndtr(ndtri(evidence.alpha / 2) * np.sqrt(ratio)))
        scaled = Evidence(alpha, max(1, round(evidence.min_group_size * ratio)))
        self.choosing = TrialRows("choosing", choosing, people.only(choosing), scaled)
        self.held_out = TrialRows("held out", held_out, people.only(held_out), evidence)
        self.whole = TrialRows("whole", np.arange(len(subject.test)), people, evidence)
        self._choosing_analysis = Analysis(subject.only(choosing), audit.seed, audit.confidence)
        self._clean_scores: dict[str, RowScores] = {}

    def margins(self, rule_sets: Sequence[RuleSet], side: TrialRows, size: int) -> Iterator[float]:
        """Yield each rule set's least margin over the metrics, working out `size` at a time."""
        needs_worst = any(metric.is_worst_row for metric in self.metrics)
        analysis, rows = self._sample.analysis, side.rows
        if side is self.choosing and not needs_worst:  # These rows alone cost a third.
            analysis, rows = self._choosing_analysis, np.arange(len(rows))
        for start in range(0, len(rule_sets), size):
            batch = rule_sets[start : start + size]
            found = analysis.outcomes(batch, silent, trial=True, worst=needs_worst)
            outcomes = [outcome for _, outcome in found]
            yield from np.min(self._by_check(batch, outcomes, rows, side), axis=0).tolist()

    def _scored_rows(self, rule_sets: Sequence[RuleSet], side: TrialRows) -> ScoredRows:
        """Score noisy copies of one side's rows under each rule set.

        Every trial of a side starts from the same random numbers, so that a difference between two
        choices is not mostly noise. No other side shares them, and no audit does.
        """
        subject, count = self._sample.subject.only(side.rows), len(self.whole.rows)
        if side.name not in self._clean_scores:
            self._clean_scores[side.name] = clean_scores(subject)
        copies = min(_SCORED_COPIES * count, _MOST_SCORED_COPIES)
        rng = partial(stream, self._seed, "trial of scores", side.name)
        noisy = [[noisy_scores(subject, rules, rng(), count, copies)] for rules in rule_sets]
        return ScoredRows.of(population_of(subject), [self._clean_scores[side.name]], noisy)

    def _by_check(
        self, batch: Sequence[RuleSet], outcomes: list[Outcome], rows: Ints, side: TrialRows
    ) -> list[list[float]]:
        """Return the margins by check and outcome. `rows` picks the side's rows of an outcome."""
        gate, people, evidence = self._gate, side.people, side.evidence
        class_sizes = np.bincount(people.labels, people.weights)
        majority = class_sizes.max() / class_sizes.sum()
        accuracy = self._audited.accuracy.model_copy(update={"majority": majority})
        candidate = self._audited.model_copy(update={"accuracy": accuracy})
        judged = {metric: gate.threshold(metric, candidate, self._setup) for metric in self.metrics}
        if not any(metric.by_groups for metric in self.metrics):
            people = replace(people, partitions=())

        def predictions(outcome: Outcome) -> Predictions:
            errors = None if outcome.error_bound is None else outcome.error_bound[rows]
            clean = self._sample.subject.clean[side.rows]
            return Predictions.of_probabilities(clean, outcome.probabilities[rows], errors)

        scores = {CORRECT, *(metric.score for metric, _ in judged.values())}
        tally = Tally.of_candidates(people, map(predictions, outcomes), scores)
        # An accuracy that falls under the majority's is a serious finding.
        correct = tally.everyone.by_group(CORRECT)
        is_guarded = guards_majority(gate, self._audited.accuracy)
        falls = is_guarded & (correct.private_mean < majority) & (majority < correct.clean_mean)
        margins = [np.where(falls, correct.private_mean - majority, np.inf).ravel().tolist()]
        scored = self._scored_rows(batch, side) if any(m.of_scores for m in judged) else None
        for limited, (metric, limit) in judged.items():
            is_required = not gate.is_advisory(limited)
            margin_of = partial(_margin, metric.comparison, limit, limited.is_target)
            if metric.overall:
                estimates = metric.overall(tally.everyone, evidence)
                margins.append([margin_of(estimate, is_required) for estimate in estimates])
            elif metric.of_scores and scored:
                estimates = metric.of_scores(scored, evidence)
                margins.append([margin_of(estimate, is_required) for estimate in estimates])
            elif metric.is_worst_row:  # It is about these very rows, so none are held out.
                margins.append([margin_of(outcome.worst, is_required) for outcome in outcomes])
            for sums in tally.groupings:
                binds = is_required and frozenset(sums.columns) in self._binding
                # A side may have too few rows of a group. The audit of all rows then judges it.
                if metric.by_groups:
                    estimates = metric.by_groups(sums, evidence)
                    margins.append([margin_of(e, binds) if e else np.inf for e in estimates])
        return margins


def _margin(
    comparison: Direction, limit: float, is_target: bool, estimate: Estimate | None, required: bool
) -> float:
    """Return one check's margin.

    A required check of a target must pass. Any other check only rules a choice out, if it is
    required and fails, or is advisory and its estimate breaks the limit.
    """
    if is_target and required:
        return margin(estimate, comparison, limit)
    if estimate is None or meets(estimate.value, comparison, limit):
        return np.inf
    is_refused = not required or interval_verdict(estimate, comparison, limit) == "fail"
    return -abs(estimate.value - limit) if is_refused else np.inf


class LocalSearch:
    """Looks for the choice with the least total ε whose margin is not negative."""

    def __init__(
        self, margins: Callable[[list[Choice]], list[float]], totals: Sequence[float], budget: int
    ) -> None:
        """`margins` tries some choices. Every scan includes `totals`, and ends at the greatest.
        The shifting of ε stops once about `budget` choices have been tried."""
        self._try, self._budget, self.most = margins, budget, max(totals)
        count = math.ceil(math.log(self.most / 0.1, _SCAN_GROWTH))
        ladder = (round(0.1 * _SCAN_GROWTH**i, 2) for i in range(count))
        self._scan = sorted({STEP, *totals, *ladder})
        self.seen: dict[Choice, float] = {}
        """The margin of every choice that was tried."""

    def _margins(self, *choices: Choice) -> list[float]:
        if new := [choice for choice in dict.fromkeys(choices) if choice not in self.seen]:
            self.seen.update(zip(new, self._try(new), strict=True))
        return [self.seen[choice] for choice in choices]

    def least_total(self, choice: Choice, up_to: float) -> Choice | None:
        """Return the choice at the least total that works, or None if no scanned total does."""
        totals = [total for total in self._scan if total < up_to] + [up_to]
        margins = self._margins(*map(choice.at, totals))
        first = next((i for i, margin in enumerate(margins) if margin >= 0), None)
        if first is None:
            return None
        low, high = totals[max(first - 1, 0)], totals[first]
        while low < (middle := round((low + high) / 2, 2)) < high:
            works = self._margins(choice.at(middle))[0] >= 0
            low, high = (low, middle) if works else (middle, high)
        return choice.at(high)

    def _shifted(self, choice: Choice) -> Choice:
        """Climb to the split with the most margin at the same total, in ever smaller steps."""
        for factor in _SHIFT_FACTORS if len(choice.shares) > 1 else ():
            while len(self.seen) < self._budget:
                moves = [
                    choice.with_share(column, new)
                    for column, share in enumerate(choice.shares)
                    for new in ((0.0, share / factor, share * factor) if share else (1 / factor,))
                ]
                moves = [choice, *(move for move in moves if any(move.shares))]
                margins = self._margins(*moves)
                if max(margins) <= margins[0] + 1e-6:
                    break
                choice = moves[margins.index(max(margins))]
        return choice

    def best(self, starts: Sequence[Choice]) -> tuple[Choice | None, Choice | None]:
        """Return the best choice that was found, and the best that keeps the split of a start."""
        best = None
        for start in starts:
            least = self.least_total(start, best.total if best else self.most)
            best = least if least and (best is None or least.total < best.total) else best
        unshifted, ceiling = best, best.total if best else self.most
        margins = self._margins(*(start.at(ceiling) for start in starts))
        for _, choice in sorted(zip(margins, starts, strict=True), key=lambda pair: -pair[0]):
            for _ in range(3):
                choice = self._shifted(choice.at(best.total if best else self.most))
                works = self._margins(choice)[0] >= 0
                least = self.least_total(choice, choice.total) if works else None
                if least is None or (best and least.total >= best.total):
                    break
                best = least
        return best, unshifted


def likely_fills(subject: Subject, name: str, rows: Ints) -> list[Any]:
    """List the constants that might stand in for a column that is not collected.

    They are the declared fill, the median or the commonest value of these rows, a few others, and
    None for a random value. A fill is published, so numbers are rounded and no category is rare.
    """
    domain, rows = subject.private[name], rows[subject.reported[rows]]
    columns = [subject.test.private[column] for column in subject.layout.columns([name])]
    values = np.concatenate([column.values[rows][~column.missing[rows]] for column in columns])
    fills = [] if domain.fill is None else [domain.fill]
    if isinstance(domain, Categorical):
        counts = np.bincount(values, minlength=len(domain.categories))
        rare = rare_categories(subject, name)
        commonest = np.argsort(-counts, kind="stable")[:_MOST_FILL_CATEGORIES]
        fills += [domain.categories[code] for code in commonest if code not in rare]
    elif values.size:
        points = np.quantile(np.clip(values, domain.low, domain.high), _FILL_QUANTILES)
        fills += rounded_in_range(points, domain).tolist()
    return list(dict.fromkeys([*fills, None]))
