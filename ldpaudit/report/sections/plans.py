"""The report's section on what to deploy, beside the options of collecting less.

The report's section on plans: what the client sends, and what that buys.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from ldpaudit.metrics.catalogue.accuracy import ACCURACY_LOSS
from ldpaudit.metrics.catalogue.utility import UTILITY, WORST_UTILITY
from ldpaudit.metrics.metric import Metric
from ldpaudit.metrics.registry import TARGETS
from ldpaudit.plans.parts import Part
from ldpaudit.plans.plan import Plan
from ldpaudit.report.advice import cell_words, fill_words, response_words, sent_words
from ldpaudit.report.charts import Chart, Pen, Point, legend_of
from ldpaudit.report.sections.privacy import odds_bound, percentage
from ldpaudit.report.tables import (
    Cell,
    Column,
    Table,
    by_series,
    estimate_cell,
    format_limit,
    limit_of,
    total_budget,
)
from ldpaudit.report.topics import some
from ldpaudit.report.wording import describe_check, worst_first
from ldpaudit.schema.candidates import Candidate
from ldpaudit.schema.result import Audit, Option
from ldpaudit.text import counted, shortened

_MOST_CELLS, _MOST_RESPONSES, _MOST_LEAVES, _MOST_PARTS = 10, 7, 2, 6


@dataclass(frozen=True)
class PartPicture:
    """A table of chances, shaded by them."""

    caption: str
    responses: list[Cell]
    cells: list[tuple[Cell, list[tuple[str, float]]]]
    left_out: str


@dataclass(frozen=True)
class ShownPlan:
    role: str
    plan: Plan
    sends: str
    odds: Cell
    is_joint: bool
    pictures: list[PartPicture]
    constants: list[str]


@dataclass(frozen=True)
class PlanSection:
    plans: list[ShownPlan]
    doubts: list[str]
    """The checks that the designed plan did not pass."""
    chart: Chart | None
    legend: list[tuple[str, Pen]]


def plan_section(audit: Audit) -> PlanSection | None:
    judged = {check.candidate_key for check in audit.checks}
    shown: dict[Plan, ShownPlan] = {}
    for candidate in sorted(audit.candidates, key=lambda own: own.key not in judged):
        if candidate.plan and (plan := Plan.model_validate(candidate.plan)) not in shown:
            role = (
                "The plan that was judged"
                if candidate.key in judged
                else "A plan that was audited, not judged"
            )
            shown[plan] = _shown(role, plan)
    plans, doubts = list(shown.values()), []
    if design := audit.design:
        plans.append(
            _shown(
                "A plan designed for this model, which the verdict does not cover",
                Plan.model_validate(design.plan),
            )
        )
        unpassed = sorted((c for c in design.checks if c.verdict != "pass"), key=worst_first)
        doubts = [describe_check(check, audit, design) for check in unpassed[:3]]
    if not (plans or audit.advice.plans):
        return None
    return PlanSection(plans, doubts, *utility_against_epsilon(audit))


def _shown(role: str, plan: Plan) -> ShownPlan:
    collecting = [part for part in plan.parts if len(part.responses) > 1]
    return ShownPlan(
        role=role,
        plan=plan,
        sends=sent_words(plan, partial(some, most=12)),
        odds=odds_bound(plan.epsilon_total),
        is_joint=any(len(part.columns) > 1 for part in collecting),
        pictures=[_picture(plan, part) for part in collecting[:_MOST_PARTS]],
        constants=[
            response_words(part.responses[0]) for part in plan.parts if part not in collecting
        ],
    )


def _spread(count: int, most: int) -> list[int]:
    return np.unique(np.linspace(0, count - 1, min(count, most)).round().astype(int)).tolist()


def _picture(plan: Plan, part: Part) -> PartPicture:
    chances, words = part.chances, cell_words(plan, part)
    cells = _spread(len(chances), _MOST_CELLS)
    likeliest = np.argsort(-chances[cells].max(axis=0), kind="stable")[:_MOST_RESPONSES]
    responses, rows = sorted(likeliest.tolist()), []
    for cell in sorted(cells, key=lambda cell: chances[cell].argmax()):
        rest = len(words[cell]) - _MOST_LEAVES
        who = Cell(
            "; or ".join(words[cell][:_MOST_LEAVES]),
            f"and {counted(rest, 'more case')}" if rest > 0 else "",
        )
        rows.append(
            (who, [(percentage(own), round(own, 2)) for own in chances[cell, responses].tolist()])
        )
    whole = (len(cells), len(responses)) == chances.shape
    return PartPicture(
        caption=f"{', '.join(part.columns)}: ε = {part.epsilon:.4g}",
        responses=[Cell(f"Sends {r}", response_words(part.responses[r])) for r in responses],
        cells=rows,
        left_out=""
        if whole
        else f"Shown are {len(cells)} of {len(chances)} cells and "
        f"{len(responses)} of {len(part.responses)} responses.",
    )


def utility_against_epsilon(audit: Audit) -> tuple[Chart | None, list[tuple[str, Pen]]]:
    """The plans that were tried beside the audited candidates, and collecting nothing."""
    spending: list[Candidate] = [own for own in audit.inference if own.epsilon_total]
    series: dict[str, list[Point]] = {}
    for own in by_series(spending):
        point = Point(own.epsilon_total, own.epsilon_total, UTILITY.read(own))
        series.setdefault(own.series, []).append(point)
    legend, tried = legend_of(spending), [own for own in audit.advice.plans if own.epsilon_total]
    lines = list(map(tuple, series.values()))
    if tried:
        some = [tried[place] for place in _spread(len(tried), 14)]
        lines.append(
            tuple(Point(own.epsilon_total, own.epsilon_total, own.utility) for own in some)
        )
        legend.append(("designed plans", Pen.prominent()))
    nothing = next((own.utility.value for own in audit.advice.plans if not own.epsilon_total), None)
    if not lines:
        return None, []
    chart = Chart(
        "Average utility against total ε",
        tuple(lines),
        limit_of("utility", audit),
        2.3,
        nothing,
        tuple(pen for _, pen in legend),
    )
    return chart, legend


_ALWAYS = (ACCURACY_LOSS, UTILITY, WORST_UTILITY)


@dataclass(frozen=True)
class RecommendationSection:
    targets: list[str]
    options: Table
    doubts: list[str]
    """The checks that the recommended option, or else the closest, did not pass."""
    rules: Table


def recommendation_section(audit: Audit) -> RecommendationSection:
    chosen, advice = audit.recommendation, audit.advice
    options: dict[str, Option | None] = {
        "Recommended": chosen,
        "Closest tried, not recommended": advice.closest,
        **{f"Do not collect {name}": option for name, option in advice.without_column.items()},
    }
    limits = {figure: limit_of(figure.name, audit) for figure in TARGETS}
    # Utility and the loss of accuracy are shown even without a limit.
    limits = {f: limit for f, limit in limits.items() if limit is not None or f in _ALWAYS}
    table = Table(
        [
            Column("Option", 17),
            Column("Mechanism and ε", 25),
            *(Column(figure.words.capitalize(), 15) for figure in limits),
            Column("Meets the targets", 9),
            Column("Its own verdict", 12),
        ],
        [_row(name, option, limits) for name, option in options.items() if option],
    )
    first = chosen or advice.closest
    checks = sorted(first.checks if first else [], key=worst_first)
    formulas = chosen.formulas if chosen else {}
    return RecommendationSection(
        targets=[
            f"{figure.words} {_comparison(figure, audit)} {format_limit(limit)}"
            for figure, limit in limits.items()
            if limit is not None
        ],
        options=table,
        doubts=[describe_check(c, audit, first) for c in checks if c.verdict != "pass"],
        rules=Table(
            [Column("Column", 15), Column("Recommended rule", 85)],
            [[Cell(column), Cell(formula)] for column, formula in formulas.items()],
        ),
    )


def _comparison(figure: Metric, audit: Audit) -> str:
    return next((c.comparison for c in audit.checks if c.name == figure.key), figure.comparison)


def _row(name: str, option: Option, limits: dict[Metric, float | None]) -> list[Cell]:
    split = [
        f"{column}: {epsilon:g}"
        if epsilon
        else f"{column}: not collected, {fill_words(option, column)}"
        for column, epsilon in option.epsilon_by_column.items()
    ]
    return [
        Cell(name),
        Cell(f"{option.series}, {total_budget(option)}", shortened(split, most=12)),
        *(
            estimate_cell(figure.judged_by(limit, option).read(option), limit=limit)
            for figure, limit in limits.items()
        ),
        Cell("yes" if option.meets_targets else "no"),
        Cell("", verdict=option.verdict),
    ]
