"""From a gate's targets to an audited recommendation, or to what stands in its way."""

import math
from collections.abc import Sequence
from dataclasses import replace

from ldpaudit.advice.adoption import adoption_lines
from ldpaudit.advice.search import STEP, Choice, Search
from ldpaudit.estimate import Estimate
from ldpaudit.fairness.figures import accuracy_loss
from ldpaudit.fairness.tally import Answers
from ldpaudit.mechanisms import Domain
from ldpaudit.mechanisms.plan import Plan, make_plan
from ldpaudit.options import Gate, Inference
from ldpaudit.progress import Progress, silent
from ldpaudit.report.wording import figure_name, format_estimate
from ldpaudit.schema import Advice, Check, InferenceCandidate, Option, Recommendation, Setup
from ldpaudit.stages import Stages
from ldpaudit.verdict.gate import TARGETS, judge, unselective

MOST_PER_COLUMN = 20
_EXACT_EVALUATIONS = 500
_OTHER_EVALUATIONS = 60
_MOST_OMISSIONS = 8
_STEP_NAME = "Searching for the least ε"


def advise(
    stages: Stages,
    inference: Inference,
    gate: Gate,
    setup: Setup,
    audited: Sequence[InferenceCandidate],
    progress: Progress,
) -> tuple[Recommendation | None, Advice]:
    if not audited:
        return None, Advice(note="The inference stage did not run.")
    if all(getattr(gate, key) is False for key in TARGETS):
        return None, Advice(note=f"The gate sets no target. Set one of {', '.join(TARGETS)}.")
    return _Recommender(stages, inference, gate, setup).recommend(audited, progress)


def _obstacle(closest: Option, most: float) -> str:
    blocking = [
        c
        for c in closest.checks
        if c.verdict == "fail" or (c.name in TARGETS and c.verdict != "pass")
    ]
    opening = f"Nothing was found that meets the targets, up to a total ε of {most:g}."
    if not blocking:
        return opening
    check = min(blocking, key=_check_slack)
    return (
        f"{opening} The limit in the way is {check.name} = {check.limit:g}. The closest was "
        f"{closest.mechanism} at a total ε of {closest.epsilon_total:g}, where the "
        f"{figure_name(check.figure)} is {format_estimate(check.estimate, limit=check.limit)}."
    )


class _Recommender:
    def __init__(self, stages: Stages, inference: Inference, gate: Gate, setup: Setup) -> None:
        self._stages, self._inference, self._setup = stages, inference, setup
        self._trials = Stages(stages.scanner.sample, stages.options, stages.min_group_size)
        self._audited: dict[Choice, Option] = {}
        self._gate, subject = unselective(gate), stages.subject
        self._columns = subject.layout.gather(subject.domains)
        self._targets = [key for key in TARGETS if getattr(gate, key) is not False]

    def recommend(
        self, audited: Sequence[InferenceCandidate], progress: Progress
    ) -> tuple[Recommendation | None, Advice]:
        subject, inference = self._stages.subject, self._inference
        named = "mechanisms" in inference.model_fields_set
        mechanisms = inference.audited(any_numeric=bool(subject.numeric))
        mechanisms = [mechanism for mechanism in mechanisms if named or not mechanism.uses_delta]
        is_exact = all(candidate.utility.average.basis == "exact" for candidate in audited)
        if not is_exact:  # Each trial is costly, so only the two most promising are searched.
            kept = {
                m: sum(c.utility.average.value for c in audited if c.mechanism == m.name)
                for m in mechanisms
            }
            mechanisms = sorted(mechanisms, key=lambda mechanism: -kept[mechanism])[:2]
        splits = [(1.0,) * len(self._columns)]
        domains = [subject.domains[columns[0]] for columns in self._columns.values()]
        if self._stages.options.budget == "total" or not all(d.collect for d in domains):
            splits.append(tuple(d.share * d.collect for d in domains))
        starts = [Choice(m, STEP, split) for split in dict.fromkeys(splits) for m in mechanisms]
        totals = [c.epsilon_total for c in audited if c.epsilon_total] + [
            MOST_PER_COLUMN * len(subject.domains)
        ]
        evaluations = _EXACT_EVALUATIONS if is_exact else _OTHER_EVALUATIONS + 20 * len(starts)

        progress(_STEP_NAME, 0, 2)
        # The other checks cost more to judge, so they join only if they turn out to bind.
        for slack in (self._target_slack, self._full_slack):
            search = Search(slack, totals, evaluations)
            best, even = search.best(starts)
            confirmed = self._confirmed(best, search.most) if best else None
            if confirmed or not best:
                break
        progress(_STEP_NAME, 1, 2)
        anchor = (
            confirmed
            or best
            or max(search.seen, key=lambda c: (round(search.seen[c], 6), -c.total))
        )
        without = {}
        for column, name in enumerate(
            self._columns if len(self._columns) <= _MOST_OMISSIONS else ()
        ):
            choice, meets = self._without(column, anchor, search)
            without[name] = self._audit(choice)
            if (
                meets
                and any(choice.shares)
                and (confirmed is None or choice.total < confirmed.total)
            ):
                confirmed = choice
        if confirmed and confirmed.total <= STEP:
            nothing = Choice(confirmed.mechanism, STEP, (0.0,) * len(self._columns))
            confirmed = nothing if self._audit(nothing).meets_targets else confirmed
        progress(_STEP_NAME, 2, 2)
        if not confirmed:
            closest = self._audit(anchor)
            return None, Advice(
                note=_obstacle(closest, search.most), closest=closest, without_column=without
            )
        even_total = even.total if even and len(set(even.shares)) == 1 else None
        recommendation = Recommendation(**dict(self._audit(confirmed)), even_split_total=even_total)
        return recommendation, Advice(without_column=without)

    def _without(self, column: int, anchor: Choice, search: Search) -> tuple[Choice, bool]:
        """The least ε with a column left out, or else the anchor's ε for the other columns."""
        choice = anchor.with_share(column, 0.0)
        if not any(choice.shares):
            others = tuple(float(i != column) for i in range(len(choice.shares)))
            choice = Choice(anchor.mechanism, anchor.total, others)
        if any(choice.shares):
            least = search.least_total(choice, search.most)
            if least and (least := self._confirmed(least, search.most)):
                return least, True
        sizes = [len(columns) for columns in self._columns.values()]
        weights = [share * size for share, size in zip(anchor.shares, sizes, strict=True)]
        rest = anchor.total * (1 - weights[column] / (sum(weights) or 1)) or anchor.total
        return choice.at(max(STEP, round(rest, 2))), False

    def _confirmed(self, choice: Choice, most: float) -> Choice | None:
        """The search's own draws and rows favour its answer, so it is audited afresh, and raised a
        little where it falls short."""
        for rise in (0.02, 0.04, 0.08, 0.16, 0.32, 0.64, 0.0):
            option = self._audit(choice)
            if option.meets_targets:
                return choice
            is_final = option.utility.average.basis != "sampled" and self._stages.scanner.at_once
            if choice.total >= most or (is_final and option.verdict == "fail"):
                break
            choice = choice.at(min(most, round(choice.total * (1 + rise) + STEP, 2)))
        return None

    def _domains(self, choice: Choice) -> dict[str, Domain]:
        """By private column or array."""
        domains = {}
        for (name, columns), share in zip(self._columns.items(), choice.shares, strict=True):
            domains[name] = self._stages.subject.domains[columns[0]].with_share(share)
        return domains

    def _plan(self, choice: Choice) -> Plan:
        whole = self._domains(choice)
        domains = {column: whole[name] for name, own in self._columns.items() for column in own}
        return make_plan(
            choice.mechanism, choice.total, domains, "total", delta=self._inference.delta
        )

    def _target_slack(self, choices: Sequence[Choice]) -> list[float]:
        scanner, slacks = self._trials.scanner, [0.0] * len(choices)
        plans, worst = (
            [self._plan(choice) for choice in choices],
            "min_worst_utility" in self._targets,
        )
        for position, outcome in scanner.analysis.outcomes(plans, silent, trial=True, worst=worst):
            figures = {
                "min_utility": outcome.utility.average,
                "min_worst_utility": outcome.utility.worst,
            }
            if "max_accuracy_loss" in self._targets:
                answers = Answers.of_inference(
                    scanner.subject, outcome.probabilities, outcome.slack
                )
                figures["max_accuracy_loss"] = accuracy_loss(answers, self._setup.confidence)
            slacks[position] = min(
                _slack(k, getattr(self._gate, k), figures[k]) for k in self._targets
            )
        return slacks

    def _full_slack(self, choices: Sequence[Choice]) -> list[float]:
        plans = [self._plan(choice) for choice in choices]
        slacks = []
        for candidate in self._trials.survey(plans, trial=True)[0]:
            checks = judge(self._gate, self._setup, [candidate])["checks"]
            binding = [c for c in checks if c.name in TARGETS or c.verdict == "fail"]
            slacks.append(min(map(_check_slack, binding)))
        return slacks

    def _audit(self, choice: Choice) -> Option:
        if choice not in self._audited:
            self._audited[choice] = self._option(choice)
        return self._audited[choice]

    def _option(self, choice: Choice) -> Option:
        plan, stages = self._plan(choice), self._stages
        quiet = replace(stages, work=replace(stages.work, progress=silent))
        (candidate,), _ = quiet.survey([plan])
        judged = judge(self._gate, self._setup, [candidate])
        delta = self._inference.delta if plan.delta_total else None
        return Option(
            **dict(candidate),
            verdict=judged["verdict"],
            meets_targets=judged["verdict"] != "fail"
            and all(c.verdict == "pass" for c in judged["checks"] if c.name in TARGETS),
            checks=judged["checks"],
            toml=adoption_lines(plan.mechanism, choice.total, self._domains(choice), delta),
        )


def _slack(key: str, limit: float, estimate: Estimate) -> float:
    assert estimate.lower is not None and estimate.upper is not None  # noqa: PT018
    return limit - estimate.upper if key.startswith("max") else estimate.lower - limit


def _check_slack(check: Check) -> float:
    assert check.estimate is not None
    slack = _slack(check.name, check.limit, check.estimate)
    return slack if check.verdict == "pass" else min(slack, -math.ulp(1.0))
