"""Chooses what the report says about plans, and about the other options beside the verdict.

A plan sorts people into cells by their true values, and each cell has its chances of sending each
response. The report shows that as a table, with the cells described in words. A chart and a second
table set the plans and the recommendation beside the candidates that were audited.

The chances of a plan that asks depend on the question, so its table shows who is not asked.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ldpaudit.data.groups import FEW_PEOPLE
from ldpaudit.metrics.catalogue.accuracy import ACCURACY_LOSS
from ldpaudit.metrics.catalogue.utility import UTILITY, WORST_UTILITY
from ldpaudit.metrics.metric import Metric
from ldpaudit.metrics.registry import TARGETS
from ldpaudit.plans.parts import Part, leaves
from ldpaudit.plans.plan import Plan
from ldpaudit.plans.shares import CellShares, condition_words, value_words
from ldpaudit.report import charts, wording
from ldpaudit.report.metric_tables import chart_series, limit_of
from ldpaudit.report.privacy import Odds, odds_bound
from ldpaudit.report.rounding import format_limit
from ldpaudit.schema.candidates import Candidate
from ldpaudit.schema.estimate import Estimate
from ldpaudit.schema.result import Audit, Option

_MOST_CELLS, _MOST_RESPONSES, _MOST_PARTS, _MOST_POINTS = 10, 7, 6, 14
_ALWAYS_SHOWN = (ACCURACY_LOSS, UTILITY, WORST_UTILITY)


def _response_words(response: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} {value_words(value)}" for name, value in response.items())


def _collecting_parts(plan: Plan) -> list[Part]:
    """A part with one response gives the model a constant, and sends nothing."""
    return [part for part in plan.parts if len(part.responses) > 1]


def sent_words(plan: Plan, most_names: int = 4) -> str:
    """Say what leaves a person's device under a plan."""
    if plan.questions:
        read = {name for _, path in leaves(plan.questions.cells, plan.columns) for name in path}
        columns = wording.name_list([name for name in plan.columns if name in read], most_names)
        return f"one randomised answer to a question about {columns}" if read else "nothing"
    parts = _collecting_parts(plan)
    columns = wording.name_list([name for part in parts for name in part.columns], most_names)
    if len(parts) == 1:
        return f"a code with {len(parts[0].responses)} possible values in the place of {columns}"
    return f"{len(parts)} short codes in the place of {columns}" if parts else "nothing"


def _evenly_spaced(count: int, most: int) -> list[int]:
    """Pick at most `most` of `count` positions, from the first to the last."""
    return np.unique(np.linspace(0, count - 1, min(count, most)).round().astype(int)).tolist()


class ChanceTable(NamedTuple):
    """Some cells of one part of a plan, with their chances of sending its likeliest responses."""

    part: Part
    responses: dict[int, str]
    """For each response that is shown, what the model gets."""
    cells: list[tuple[list[str], list[float]]]
    """For each cell that is shown, the kinds of people in it, simplest first, and its chances."""


def _chance_table(plan: Plan, part: Part) -> ChanceTable:
    chances = part.chances
    people: list[list[str]] = [[] for _ in chances]
    for cell, path in leaves(part.cells, plan.columns):
        conditions = (condition_words(name, path[name], plan.columns[name]) for name in path)
        people[cell].append(", ".join(conditions) or "everyone")
    cells = sorted(_evenly_spaced(len(chances), _MOST_CELLS), key=lambda c: chances[c].argmax())
    likeliest = np.argsort(-chances[cells].max(axis=0), kind="stable")[:_MOST_RESPONSES]
    responses = sorted(likeliest.tolist())
    return ChanceTable(
        part,
        {number: _response_words(part.responses[number]) for number in responses},
        [(sorted(people[cell], key=len), chances[cell, responses].tolist()) for cell in cells],
    )


class ShownPlan(NamedTuple):
    """One plan as the report explains it."""

    role: str
    plan: Plan
    sends: str
    odds: Odds
    is_joint: bool
    """Whether it randomises several columns together."""
    tables: list[ChanceTable]
    constants: list[str]
    candidate: Candidate
    not_asked: list[tuple[str, int, float]]
    """For a plan that asks: each group that may be shown, its size and its share not asked."""

    @property
    def given_up(self) -> str:
        """Say which statistics of the private columns the collection will not give."""
        if self.plan.questions:
            return "No statistic of the private columns can be estimated from the responses."
        lost: list[str] = []
        kept = []
        for part in self.plan.parts:
            shares = CellShares(part, self.plan.columns)
            name, *others = part.columns
            is_whole = len(shares.words) == len(self.plan.columns[name].categories or ())
            if is_whole and shares.is_identified.all() and not others:
                kept.append(f"each category of {name}")
                continue
            lost += part.columns
            if len(shares.words) > 1 and (known := int(shares.is_identified.sum())):
                cells = f"{known} of the {len(shares.words)} cells"
                kept.append(f"{cells} of {wording.name_list(part.columns, 4)}")
        gives_up = f"the exact distribution and the mean of {wording.name_list(lost, 8)}"
        gives_up = gives_up if lost else "how often a value is missing"
        fixed = f"the share of people in {wording.name_list(kept, 4)}" if kept else "no share"
        return (
            f"The collection gives up {gives_up}. With enough responses, it gives {fixed}"
            f"{', and only bounds for anything finer' * bool(lost)}."
        )

    def chance_of_truth(self, answers: int) -> float:
        """The chance of sending the true one of so many answers, under a plan that asks."""
        assert self.plan.questions
        true, other = self.plan.questions.weights
        return true / (true + (answers - 1) * other)


def _not_asked(candidate: Candidate) -> list[tuple[str, int, float]]:
    return [
        (f"{name}: {group.name}", group.rows, 1 - group.asked)
        for name, grouping in sorted(candidate.groupings.items(), key=lambda g: len(g[1].columns))
        for group in grouping.groups
        if group.asked is not None and not group.has_under(FEW_PEOPLE)
    ]


def _shown_plan(role: str, plan: Plan, candidate: Candidate) -> ShownPlan:
    parts = _collecting_parts(plan)
    return ShownPlan(
        role=role,
        plan=plan,
        sends=sent_words(plan, most_names=12),
        odds=odds_bound(plan.epsilon_total),
        is_joint=any(len(part.columns) > 1 for part in parts),
        tables=[_chance_table(plan, part) for part in parts[:_MOST_PARTS]],
        constants=[_response_words(part.responses[0]) for part in plan.parts if part not in parts],
        candidate=candidate,
        not_asked=_not_asked(candidate),
    )


def _checks_not_passed(option: Option | None, audit: Audit) -> list[str]:
    checks = wording.worst_first(option.checks if option else [])
    return [wording.describe_check(c, audit, option) for c in checks if c.verdict != "pass"]


class PlanSection(NamedTuple):
    """The plans that were audited or designed, and the utility that each ε buys."""

    plans: list[ShownPlan]
    not_passed: list[str]
    """The checks that the designed plan did not pass."""
    chart: charts.Chart | None


def plan_section(audit: Audit) -> PlanSection | None:
    """Show each distinct plan of the candidates, the judged ones first, and then the design."""
    roles: dict[Plan, tuple[str, Candidate]] = {}
    for role, candidates in (
        ("The plan that was judged", wording.judged_among(audit.candidates, audit)),
        ("A plan that was audited, not judged", audit.candidates),
    ):
        for candidate in (c for c in candidates if c.plan):
            roles.setdefault(Plan.model_validate(candidate.plan), (role, candidate))
    plans = [_shown_plan(role, plan, candidate) for plan, (role, candidate) in roles.items()]
    if audit.design:
        role = "A plan designed for this model, which the verdict does not cover"
        plans.append(_shown_plan(role, Plan.model_validate(audit.design.plan), audit.design))
    if not (plans or audit.advice.plans):
        return None
    return PlanSection(plans, _checks_not_passed(audit.design, audit), _utility_chart(audit))


def _utility_chart(audit: Audit) -> charts.Chart | None:
    """Chart the plans that the search tried beside the candidates and collecting nothing."""
    series = chart_series((c for c in audit.inference if c.epsilon_total), UTILITY)
    if tried := [plan for plan in audit.advice.plans if plan.epsilon_total]:
        shown = (tried[place] for place in _evenly_spaced(len(tried), _MOST_POINTS))
        points = [charts.Point(p.epsilon_total, p.epsilon_total, p.utility) for p in shown]
        series.append(charts.Series("designed plans", points, prominent=True))
    baseline = next((p.utility.value for p in audit.advice.plans if not p.epsilon_total), None)
    title, limit = "Average utility against total ε", limit_of(UTILITY, audit)
    return charts.line_chart(title, series, limit, unit=None, baseline=baseline)


@dataclass(frozen=True)
class OptionSection:
    """The recommendation beside the options of collecting less, on the targets of the search."""

    limits: dict[Metric, float | None]
    """The metrics that have a column. Utility and the loss of accuracy always have one."""
    targets: list[str]
    rows: list[tuple[str, Option, dict[Metric, Estimate | None]]]
    not_passed: list[str]
    """The checks that the recommended option, or else the closest one, did not pass."""


def option_section(audit: Audit) -> OptionSection:
    advice = audit.advice
    options: dict[str, Option | None] = {
        "Recommended": audit.recommendation,
        "Closest tried, not recommended": advice.closest,
        **{f"Do not collect {name}": option for name, option in advice.without_column.items()},
    }
    limits = {metric: limit_of(metric, audit) for metric in TARGETS}
    limits = {m: limit for m, limit in limits.items() if limit is not None or m in _ALWAYS_SHOWN}
    comparisons = {check.name: check.comparison for check in audit.checks}
    targets = [
        f"{metric.words} {comparisons.get(metric.key, metric.comparison)} {format_limit(limit)}"
        for metric, limit in limits.items()
        if limit is not None
    ]
    rows = [
        (name, option, {m: m.judged_by(limits[m], option).read(option) for m in limits})
        for name, option in options.items()
        if option
    ]
    not_passed = _checks_not_passed(audit.recommendation or advice.closest, audit)
    return OptionSection(limits, targets, rows, not_passed)
