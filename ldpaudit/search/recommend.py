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
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress

import numpy as np
import tomlkit

from ldpaudit.domains import Domain
from ldpaudit.gate.judging import breaks_limit
from ldpaudit.gate.limits import Gate
from ldpaudit.inference.stage import InferenceStage, inference_rules
from ldpaudit.mechanisms import MECHANISMS, Mechanism
from ldpaudit.mechanisms.rule_set import RuleSet
from ldpaudit.parallel.checkpoints import Work
from ldpaudit.progress import Progress, silent
from ldpaudit.schema.candidates import InferenceCandidate
from ldpaudit.schema.result import Advice, Option, Recommendation, Setup
from ldpaudit.search import fixed_sequence
from ldpaudit.search.fixed_sequence import TARGET_KEYS, FixedSequenceTest, Proposal, inline_table
from ldpaudit.search.standard import STEP, Choice, LocalSearch, TrialRows, Trials, likely_fills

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
