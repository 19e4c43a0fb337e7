"""The recommendation: the standard mechanism with the least total ε that meets the gate's targets.

This module proposes two sequences to the fixed-sequence test, each with half of the audit's error
rate, and the cheaper answer wins. In the first, a seeded third of the test rows choose:

1. for each column, the constant that best stands in for it;
2. for each audited mechanism, the least total with an even split, and with the declared one;
3. a split of ε between the columns that gains margin, down to not collecting one;
4. the least total without each column. These options stand beside the answer.

The other rows then judge the chosen split at falling totals, down to collecting nothing. The second
sequence comes from the settings alone, so all rows judge it, which serves small tables better.

Totals go in steps of 0.01, up to 20 for each column or what `max_total_epsilon` leaves for one
collection. Where utility is sampled or bounded, the search is shorter and covers the two best
mechanisms. Over 50,000 test rows, it uses a sample of 20,000. The worst row's utility is about the
test rows themselves, so no rows are held out from a limit on it.

`Trials` splits the rows, and gives a choice's *margin*: by how much it meets the tightest limit,
negative where it misses one. That costs far less than an audit.

`LocalSearch` alternates two moves. Along a fixed split, it finds the least total that works. At
that total, it shifts ε between the columns to gain margin. Utility need not rise with ε, so it
scans the totals from below before it bisects, and returns only a choice that was seen to work. It
is a local search, and proves no minimum. An array counts as one column.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import tomlkit
from scipy.special import ndtr, ndtri

from ldpaudit.attach.people import rare_categories
from ldpaudit.attach.subject import Subject
from ldpaudit.data.rows import rounded_in_range
from ldpaudit.domains import Categorical, Domain
from ldpaudit.gate.judging import breaks_limit, guards_majority, interval_verdict, margin, meets
from ldpaudit.gate.limits import Gate, binding_groupings
from ldpaudit.inference.analysis import Analysis, Outcome
from ldpaudit.inference.sampling import clean_scores, noisy_scores
from ldpaudit.inference.stage import InferenceStage, inference_rules
from ldpaudit.mechanisms import MECHANISMS, Mechanism
from ldpaudit.mechanisms.rule_set import RuleSet
from ldpaudit.metrics.metric import Evidence
from ldpaudit.metrics.ranking import RowScores, ScoredRows
from ldpaudit.metrics.tally import CORRECT, Population, Predictions, Tally
from ldpaudit.numerics import Ints, stream
from ldpaudit.parallel.checkpoints import Work
from ldpaudit.progress import Progress, silent
from ldpaudit.schema.candidates import Candidate, InferenceCandidate
from ldpaudit.schema.estimate import Estimate
from ldpaudit.schema.result import Advice, Direction, Option, Recommendation, Setup
from ldpaudit.search import fixed_sequence
from ldpaudit.search.fixed_sequence import TARGET_KEYS, FixedSequenceTest, Proposal, inline_table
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


_MOST_EPSILON_PER_COLUMN = 20
_EXACT_TRIALS, _SAMPLED_TRIALS = 500, 60
"""About how many choices the local search tries, where trials are exact and where they are not."""
_MOST_OMISSIONS = 8
"""With more private columns than this, leaving each one out is not tried."""
_BATCH_SIZE = 32
"""The choices that are analysed together. Each holds a probability for every row and class."""
_STEP_NAME = "Searching for the least ε"


def advise(
    stage: InferenceStage,
    gate: Gate,
    setup: Setup,
    audited: Sequence[InferenceCandidate],
    work: Work,
) -> tuple[Recommendation | None, Advice]:
    """Return the recommendation, with advice that says why there is none or what else was tried."""
    if not gate.targets():
        return None, Advice(note=f"The gate sets no target. Set one of {TARGET_KEYS}.")
    if not stage.mechanisms:
        return None, Advice(note="Only a plan was audited. Name `mechanisms` to search them too.")
    if stage.evaluator.sample.subject.people < 2:
        return None, Advice(note="One test row cannot both choose and judge. Add test rows.")
    standard = [candidate for candidate in audited if candidate.plan is None]
    quiet = replace(work, progress=silent)
    test = FixedSequenceTest(stage.evaluator, stage.settings, gate, setup, quiet, stage.mechanisms)
    return _Recommender(stage, test, standard).recommend(work.progress)


@dataclass(frozen=True)
class _Shortlist:
    """What the choosing rows picked, before the held-out rows judge it."""

    best: Choice
    """The least total that works or, where none does, the nearest miss."""
    even: Choice | None
    """The least total that works with the same ε for every column."""
    nothing: Choice
    """The best constants, were no column collected."""
    without: dict[str, Choice]
    """For each column, the best choice that does not collect it."""


class _Recommender:
    """Proposes standard mechanisms to the fixed-sequence test, and picks among its answers."""

    def __init__(
        self, stage: InferenceStage, test: FixedSequenceTest, audited: Sequence[InferenceCandidate]
    ) -> None:
        self._stage, self._test, gate, setup = stage, test, test.gate, test.setup
        self._trials = Trials(stage, gate, setup, audited[0])
        # A standard mechanism's scores are always sampled, which makes its trials costly.
        bases = {candidate.utility.average.basis for candidate in audited}
        self._is_exact = bases == {"exact"} and not gate.needs_scores
        most = _MOST_EPSILON_PER_COLUMN * len(stage.evaluator.subject.domains)
        totals = [most, *(candidate.epsilon_total for candidate in audited)]
        self._totals = [max(STEP, min(t, gate.most_epsilon(setup))) for t in totals if t]
        # A mechanism that adds a δ takes part only where the user named it.
        named = "mechanisms" in stage.options.model_fields_set
        self._mechanisms = [kind for kind in stage.mechanisms if named or not kind.uses_delta]
        self._even = (1.0,) * len(stage.domains)
        by_share = stage.budget == "total"
        shares = tuple((d.share if by_share else 1.0) * d.collect for d in stage.domains.values())
        self._declared = shares if any(shares) else self._even

    def recommend(self, progress: Progress) -> tuple[Recommendation | None, Advice]:
        """Test both sequences, and the options without each column that stand beside them."""
        progress(_STEP_NAME, 0, 2)
        shortlist, closest = self._choose(), None
        searched = self._confirm(shortlist.best, shortlist.nothing)
        if searched and not searched.meets_targets and any(map(breaks_limit, searched.checks)):
            # Checks that are no targets cost more to try, so they join only if they are in the way.
            closest, self._trials.metrics = searched, self._test.gate.metrics("inference")
            shortlist = self._choose()
            searched = self._confirm(shortlist.best, shortlist.nothing)
        progress(_STEP_NAME, 1, 2)
        declared = self._test_on(self._trials.whole, self._declared_sequence())

        def confirmed(choice: Choice) -> Option | None:
            return searched if choice == shortlist.best else self._confirm(choice)

        without = {n: confirmed(c) or self._unconfirmed(c) for n, c in shortlist.without.items()}
        evens = [declared if self._declared == self._even else None]
        evens += [confirmed(shortlist.even)] if shortlist.even else []
        progress(_STEP_NAME, 2, 2)

        held_out = self._trials.held_out.people.count
        answers = [option for option in (searched, declared) if option and option.meets_targets]
        if not answers:
            closest = closest or searched or declared or self._unconfirmed(shortlist.best)
            note = fixed_sequence.explain_miss(closest, max(self._totals), held_out)
            return None, Advice(note=note, closest=closest, without_column=without)
        chosen = min(answers, key=lambda option: (option.verdict != "pass", option.epsilon_total))
        for name, option in without.items():
            is_better = not option.meets_targets or chosen.epsilon_total < option.epsilon_total
            if is_better and not chosen.epsilon_by_column[name]:
                without[name] = chosen
        totals = [option.epsilon_total for option in evens if option and option.meets_targets]
        recommendation = Recommendation(
            **dict(self._test.with_scores(chosen)),
            even_split_total=min(totals, default=None),
            held_out_rows=held_out if chosen is searched else None,
        )
        return recommendation, Advice(without_column=without)

    def _promising_mechanisms(self) -> list[type[Mechanism]]:
        """Return all of them, or where trials are costly, the two best at a middling total."""
        if self._is_exact or len(self._mechanisms) <= 2:
            return self._mechanisms
        total, fills = float(np.median(self._totals)), (None,) * len(self._even)
        margins = self._margins([Choice(k, total, self._even, fills) for k in self._mechanisms])
        return [self._mechanisms[i] for i in np.argsort(np.negative(margins), kind="stable")[:2]]

    def _choose(self) -> _Shortlist:
        """Pick the fills, the mechanism and the split, using the choosing rows alone."""
        mechanisms, names = self._promising_mechanisms(), list(self._stage.domains)
        splits = list(dict.fromkeys([self._even, self._declared]))
        sampled = _SAMPLED_TRIALS + 20 * len(splits) * len(mechanisms)
        budget = _EXACT_TRIALS if self._is_exact else sampled
        search = LocalSearch(self._margins, self._totals, budget)
        sample, rows = self._stage.evaluator.sample.subject, self._trials.choosing.rows
        likely = [likely_fills(sample, name, rows) for name in names]
        omissions = range(len(names) if len(names) <= _MOST_OMISSIONS else 0)

        def with_best_fill(choice: Choice, column: int, tried_in: Choice) -> Choice:
            margins = self._margins([tried_in.with_fill(column, fill) for fill in likely[column]])
            return choice.with_fill(column, likely[column][int(np.argmax(np.round(margins, 6)))])

        whole = Choice(mechanisms[0], search.most, splits[0], tuple(fills[0] for fills in likely))
        for column in omissions:
            whole = with_best_fill(whole, column, whole.with_share(column, 0.0))
        nothing = replace(whole, total=STEP, shares=(0.0,) * len(names))
        for column in omissions if len(names) > 1 else ():
            nothing = with_best_fill(nothing, column, nothing)

        starts = [Choice(kind, STEP, split, whole.fills) for split in splits for kind in mechanisms]
        best, unshifted = search.best(starts)
        anchor = best or max(search.seen, key=lambda c: (round(search.seen[c], 6), -c.total))
        without = {}
        for column in omissions:
            choice = anchor.with_share(column, 0.0)
            if not any(choice.shares):
                choice = replace(anchor, shares=self._even).with_share(column, 0.0)
            least = search.least_total(choice, search.most) if any(choice.shares) else None
            without[names[column]] = least or choice
            if least and (best is None or least.total < best.total):
                best = least
        even = unshifted if unshifted and unshifted.shares == self._even else None
        return _Shortlist(best or anchor, even, nothing, without)

    def _ladder(self, choice: Choice, growth: float) -> list[Choice]:
        """Return the choice at rising totals, which lie closest together around its own."""
        if not any(choice.shares):
            return [choice.at(STEP)]
        growth, most = growth if self._is_exact else growth**4, max(self._totals)
        totals, total = {choice.total, most}, choice.total / 4
        while total < most:
            totals.add(min(most, max(STEP, round(total, 2))))
            total *= growth if 0.8 < total / choice.total < 1.3 else growth**8
        return list(map(choice.at, sorted(totals)))

    def _confirm(self, choice: Choice, nothing: Choice | None = None) -> Option | None:
        """Test the choice's split at falling totals on the held-out rows.

        Only the recommendation's sequence ends in collecting `nothing`, and is worth finer steps.
        A total is in the sequence only if the choosing rows find it safer than all lower ones.
        """
        choices = [*filter(None, [nothing]), *self._ladder(choice, 1.012 if nothing else 1.04)]
        margins = np.array(self._margins(choices))
        is_safer = [True, *(margins[1:] > np.maximum.accumulate(margins)[:-1] + 1e-9)]
        return self._test_on(self._trials.held_out, list(compress(choices, is_safer))[::-1])

    def _declared_sequence(self) -> list[Choice]:
        """List the gate's mechanism (or the first) with the declared split at falling totals."""
        kind = min(self._mechanisms, key=lambda kind: kind.name != self._test.gate.mechanism)
        fills = tuple(domain.fill for domain in self._stage.domains.values())
        growth, most = 1.1 if self._is_exact else 1.5, max(self._totals)
        steps = (round(most / growth**i, 2) for i in range(int(math.log(most / 0.1, growth))))
        totals = sorted({*self._totals, *steps}, reverse=True)
        choices = [Choice(kind, total, self._declared, fills) for total in totals]
        return [*choices, Choice(kind, STEP, (0.0,) * len(fills), fills)]

    def _test_on(self, side: TrialRows, choices: Sequence[Choice]) -> Option | None:
        """Have these rows judge a sequence. Few margins are worked out beyond the first miss."""
        proposals = list(map(self._proposal, choices))
        rule_sets = [proposal.rules for proposal in proposals]
        margins = self._trials.margins(rule_sets, side, 4 if self._is_exact else 1)
        return self._test.run(replace(p, margin=m) for p, m in zip(proposals, margins, strict=True))

    def _unconfirmed(self, choice: Choice) -> Option:
        """Audit a choice that the held-out rows did not accept, to show how near it came."""
        return self._test.audit(self._proposal(choice)).model_copy(update={"meets_targets": False})

    def _margins(self, choices: Sequence[Choice]) -> list[float]:
        """Return the choices' margins on the choosing rows."""
        rule_sets = [self._proposal(choice).rules for choice in choices]
        return list(self._trials.margins(rule_sets, self._trials.choosing, _BATCH_SIZE))

    def _proposal(self, choice: Choice) -> Proposal:
        stage, subject = self._stage, self._stage.evaluator.subject
        columns = zip(stage.domains.items(), choice.shares, choice.fills, strict=True)
        # A column that is collected keeps the stage's fill for its missing values.
        domains = {
            name: domain.with_share(share, None if share else fill)
            for (name, domain), share, fill in columns
        }
        delta = stage.options.delta
        rules = inference_rules(subject, choice.mechanism, choice.total, "total", delta, domains)
        return Proposal(rules, partial(adoption_lines, rules, domains, self._test.gate))


def adoption_lines(rule_set: RuleSet, domains: Mapping[str, Domain], gate: Gate) -> str:
    """Write the lines of `audit.toml` that audit this standard mechanism alone."""
    inference, mechanism, total = tomlkit.table(), rule_set.mechanism, rule_set.epsilon
    if mechanism not in MECHANISMS:
        note = "A file cannot name your own mechanism. In Python, give its class here."
        inference.add(tomlkit.comment(note))
    inference.update(mechanisms=[mechanism], epsilons=[total], budget="total")
    inference["shares"] = inline_table({n: float(d.share * d.collect) for n, d in domains.items()})
    # Written even when empty, so that it replaces constants that are already there.
    inference["fill"] = inline_table(rule_set.fills)
    if delta := max(rule.delta for rule in rule_set.rules):
        inference["delta"] = delta
    return fixed_sequence.config_lines(inference, gate, mechanism, total)
