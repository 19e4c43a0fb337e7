"""From a gate's targets to an audited recommendation, or to what stands in its way.

A sequence of choices is judged from the safest to the boldest, up to the first miss. If it was
fixed without the rows that judge it, that is a fixed-sequence test, and the last choice that passed
is wrong no more often than one interval's lower end: half of the audit's error rate. So two
sequences can be tried. One is searched for on a third of the rows and judged on the others. The
other comes from the settings alone and is judged on all rows, which serves small tables better.

The lines of `audit.toml` that adopt a choice. They change the inference stage alone.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

import numpy as np
import tomlkit
from tomlkit.items import InlineTable

from ldpaudit.gate.judging import breaks_limit
from ldpaudit.gate.limits import Gate
from ldpaudit.inference.stage import InferenceStage, inference_rules
from ldpaudit.mechanisms import Domain, Mechanism
from ldpaudit.mechanisms.registry import MECHANISMS
from ldpaudit.mechanisms.rule_set import RuleSet
from ldpaudit.parallel.checkpoints import Work
from ldpaudit.plans.rule import PLAN
from ldpaudit.progress import Progress, silent
from ldpaudit.schema.candidates import InferenceCandidate
from ldpaudit.schema.result import Advice, Option, Recommendation, Setup
from ldpaudit.search.standard import STEP, Choice, Search, likely_fills
from ldpaudit.search.trials import (
    TARGET_KEYS,
    Trials,
    cheapest,
    has_target,
    obstacle,
    option_of,
    safest_first,
)
from ldpaudit.stage import checked


def _inline(values: Mapping[str, Any]) -> InlineTable:
    table = tomlkit.inline_table()
    table.update({key: value for key, value in values.items() if value is not None})
    return table


def adoption_lines(rule_set: RuleSet, domains: Mapping[str, Domain], gate: Gate) -> str:
    inference, mechanism, total = tomlkit.table(), rule_set.mechanism, rule_set.epsilon
    if mechanism not in MECHANISMS:
        note = "A file cannot name your own mechanism. In Python, give its class here."
        inference.add(tomlkit.comment(note))
    inference.update(mechanisms=[mechanism], epsilons=[total], budget="total")
    inference["shares"] = _inline({name: float(d.share * d.collect) for name, d in domains.items()})
    # Written even when empty, so that it replaces constants that are already there.
    inference["fill"] = _inline(rule_set.fills)
    if delta := max(rule.delta for rule in rule_set.rules):
        inference["delta"] = delta
    return _lines(inference, gate, mechanism, total)


def plan_lines(gate: Gate) -> str:
    path = tomlkit.item("plan.json").comment("once it is copied beside audit.toml")
    return _lines({"plan": path}, gate, PLAN, None)


def _lines(inference: Mapping[str, Any], gate: Gate, mechanism: str, total: float | None) -> str:
    epsilon = _inline({"inference": total, "training": gate.selectors("training")["epsilon"]})
    config = {"inference": inference, "gate": {"mechanism": mechanism, "epsilon": epsilon}}
    return "# Put these in place of the same keys.\n" + tomlkit.dumps(config)


MOST_PER_COLUMN = 20
_EXACT_EVALUATIONS = 500
_OTHER_EVALUATIONS = 60
_MOST_OMISSIONS = 8
_STEP_NAME = "Searching for the least ε"


def advise(
    stage: InferenceStage,
    gate: Gate,
    setup: Setup,
    audited: Sequence[InferenceCandidate],
    work: Work,
) -> tuple[Recommendation | None, Advice]:
    if not has_target(gate):
        return None, Advice(note=f"The gate sets no target. Set one of {TARGET_KEYS}.")
    if not stage.mechanisms:
        return None, Advice(note="Only a plan was audited. Name `mechanisms` to search them too.")
    audited = [candidate for candidate in audited if candidate.plan is None]
    if stage.evaluator.sample.subject.people < 2:
        return None, Advice(note="One test row cannot both choose and judge. Add test rows.")
    return _Recommender(stage, gate, setup, audited, work).recommend(work.progress)


@dataclass(frozen=True)
class _Found:
    best: Choice
    """The least total that works or, where none does, the nearest miss."""
    even: Choice | None
    nothing: Choice
    without: dict[str, Choice]


class _Recommender:
    def __init__(
        self,
        stage: InferenceStage,
        gate: Gate,
        setup: Setup,
        audited: Sequence[InferenceCandidate],
        work: Work,
    ) -> None:
        self._stage, self._subject = stage, stage.evaluator.subject
        self._gate, self._setup, self._work = gate, setup, replace(work, progress=silent)
        self._trials = Trials(stage, gate, setup, audited[0])
        self._audited: dict[Choice, Option] = {}
        self._is_exact = all(candidate.utility.average.basis == "exact" for candidate in audited)
        self._names = list(self._subject.private)
        totals = [MOST_PER_COLUMN * len(self._subject.domains), *(c.epsilon_total for c in audited)]
        cap = gate.most_epsilon(setup)
        self._totals = [max(STEP, min(total, cap)) for total in totals if total]
        self._figures = [figure for figure in gate.figures("inference") if figure.is_target]
        named = "mechanisms" in stage.options.model_fields_set
        self._mechanisms = [kind for kind in stage.mechanisms if named or not kind.uses_delta]
        self._even = (1.0,) * len(self._names)
        by_share = stage.budget == "total"
        own = tuple((d.share if by_share else 1.0) * d.collect for d in stage.domains.values())
        self._declared = own if any(own) else self._even

    def recommend(self, progress: Progress) -> tuple[Recommendation | None, Advice]:
        progress(_STEP_NAME, 0, 2)
        found = self._search()
        closest, searched = None, self._settle(found.best, found.nothing)
        if searched and not searched.meets_targets and any(map(breaks_limit, searched.checks)):
            # The other checks cost more to judge, so they join only if they turn out to bind.
            closest, self._figures = searched, self._gate.figures("inference")
            found = self._search()
            searched = self._settle(found.best, found.nothing)
        progress(_STEP_NAME, 1, 2)
        declared = cheapest(list(self._confirmed_on_all_rows()), self._audit)
        without = {name: self._side_option(own) for name, own in found.without.items()}
        evens = [declared if self._declared == self._even else None]
        if found.even:
            evens.append(searched if found.even == found.best else self._settle(found.even))
        progress(_STEP_NAME, 2, 2)

        held_out = self._trials.held_out.people.count
        if not (sound := [own for own in (searched, declared) if own and own.meets_targets]):
            closest = closest or searched or declared or self._unconfirmed(found.best)
            note = obstacle(closest, max(self._totals), held_out)
            return None, Advice(note=note, closest=closest, without_column=without)
        chosen = min(sound, key=lambda own: (own.verdict != "pass", own.epsilon_total))
        for name, own in without.items():
            is_better = not own.meets_targets or chosen.epsilon_total < own.epsilon_total
            if is_better and not chosen.epsilon_by_column[name]:
                without[name] = chosen
        totals = [own.epsilon_total for own in evens if own and own.meets_targets]
        recommendation = Recommendation(
            **dict(chosen),
            even_split_total=min(totals, default=None),
            held_out_rows=held_out if chosen is searched else None,
        )
        return recommendation, Advice(without_column=without)

    def _promising(self) -> list[type[Mechanism]]:
        if self._is_exact or len(self._mechanisms) <= 2:
            return self._mechanisms
        # Each trial is costly, so only the two best at a middling total are searched.
        total, fills = float(np.median(self._totals)), (None,) * len(self._names)
        margins = self._margins([Choice(k, total, self._even, fills) for k in self._mechanisms])
        return [self._mechanisms[i] for i in np.argsort(np.negative(margins), kind="stable")[:2]]

    def _search(self) -> _Found:
        """On the choosing rows alone."""
        mechanisms, count = self._promising(), len(self._names)
        splits = list(dict.fromkeys([self._even, self._declared]))
        evaluations = _OTHER_EVALUATIONS + 20 * len(splits) * len(mechanisms)
        search = Search(
            self._margins, self._totals, _EXACT_EVALUATIONS if self._is_exact else evaluations
        )

        sample, rows = self._stage.evaluator.sample.subject, self._trials.choosing.rows
        likely = [likely_fills(sample, name, rows) for name in self._names]
        whole = Choice(mechanisms[0], search.most, splits[0], tuple(own[0] for own in likely))
        few = range(count if count <= _MOST_OMISSIONS else 0)

        def best_fill(choice: Choice, column: int) -> Any:
            margins = self._margins([choice.with_fill(column, fill) for fill in likely[column]])
            return likely[column][int(np.argmax(np.round(margins, 6)))]

        for column in few:
            whole = whole.with_fill(column, best_fill(whole.with_share(column, 0.0), column))
        nothing = replace(whole, total=STEP, shares=(0.0,) * count)
        for column in few if count > 1 else ():
            nothing = nothing.with_fill(column, best_fill(nothing, column))

        starts = [Choice(kind, STEP, split, whole.fills) for split in splits for kind in mechanisms]
        best, even = search.best(starts)
        anchor = best or max(search.seen, key=lambda c: (round(search.seen[c], 6), -c.total))
        without = {}
        for column in few:
            choice = anchor.with_share(column, 0.0)
            if not any(choice.shares):
                choice = replace(anchor, shares=tuple(float(i != column) for i in range(count)))
            least = search.least_total(choice, search.most) if any(choice.shares) else None
            without[self._names[column]] = least or choice
            if least and (best is None or least.total < best.total):
                best = least
        even = even if even and even.shares == self._even else None
        return _Found(best or anchor, even, nothing, without)

    def _along(self, choice: Choice, growth: float) -> list[Choice]:
        """The choice's split at rising totals, most closely around its own."""
        if not any(choice.shares):
            return [choice.at(STEP)]
        growth, most = growth if self._is_exact else growth**4, max(self._totals)
        totals, total = {choice.total, most}, choice.total / 4
        while total < most:
            totals.add(min(most, max(STEP, round(total, 2))))
            total *= growth if 0.8 < total / choice.total < 1.3 else growth**8
        return [choice.at(total) for total in sorted(totals)]

    def _settle(self, choice: Choice, nothing: Choice | None = None) -> Option | None:
        """The cheapest option that the held-out rows confirm; None where they confirm none.

        Only the recommendation has `nothing`, the best way to collect nothing, and is worth the
        finer steps.
        """
        choices = [*filter(None, [nothing]), *self._along(choice, 1.012 if nothing else 1.04)]
        parts = self._trials.choosing, self._trials.held_out
        margins = self._trials.margins(list(map(self._rules, choices)), self._figures, *parts)
        sequence = safest_first([foreseen for foreseen, _ in margins])
        confirmed = takewhile(lambda position: margins[position][1] >= 0, sequence)
        return cheapest([choices[position] for position in confirmed], self._audit)

    def _confirmed_on_all_rows(self) -> Iterator[Choice]:
        """The gate's mechanism, or else the first, with the declared split, at falling totals."""
        kind = min(self._mechanisms, key=lambda kind: kind.name != self._gate.mechanism)
        fills = tuple(domain.fill for domain in self._stage.domains.values())
        growth, most = 1.1 if self._is_exact else 1.5, max(self._totals)
        steps = (round(most / growth**i, 2) for i in range(int(math.log(most / 0.1, growth))))
        totals = sorted({*self._totals, *steps}, reverse=True)
        choices = [Choice(kind, total, self._declared, fills) for total in totals]
        choices.append(Choice(kind, STEP, (0.0,) * len(fills), fills))
        at_once = 16 if self._is_exact else 1
        for start in range(0, len(choices), at_once):
            batch = choices[start : start + at_once]
            rule_sets = list(map(self._rules, batch))
            margins = self._trials.margins(rule_sets, self._figures, self._trials.whole)
            for choice, (margin,) in zip(batch, margins, strict=True):
                if margin < 0:
                    return
                yield choice

    def _side_option(self, choice: Choice) -> Option:
        return self._settle(choice) or self._unconfirmed(choice)

    def _unconfirmed(self, choice: Choice) -> Option:
        return self._audit(choice).model_copy(update={"meets_targets": False})

    def _domains(self, choice: Choice) -> dict[str, Domain]:
        each = zip(self._stage.domains.items(), choice.shares, choice.fills, strict=True)
        # A column that is collected keeps the stage's fill for its missing values.
        return {
            name: domain.with_share(share, None if share else fill)
            for (name, domain), share, fill in each
        }

    def _rules(self, choice: Choice) -> RuleSet:
        delta, domains = self._stage.options.delta, self._domains(choice)
        return inference_rules(
            self._subject, choice.mechanism, choice.total, "total", delta, domains
        )

    def _margins(self, choices: Sequence[Choice]) -> list[float]:
        rule_sets = list(map(self._rules, choices))
        return [
            own for (own,) in self._trials.margins(rule_sets, self._figures, self._trials.choosing)
        ]

    def _audit(self, choice: Choice) -> Option:
        """On all rows, as an audit that adopts it will."""
        if choice not in self._audited:
            rule_set = checked(self._rules(choice))
            (candidate,), _ = self._stage.audit([rule_set], self._work)
            toml = adoption_lines(rule_set, self._domains(choice), self._gate)
            self._audited[choice] = option_of(candidate, self._gate, self._setup, toml)
        return self._audited[choice]
