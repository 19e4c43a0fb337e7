"""Explains a plan: what a device sends, what each response means, and what is given up.

A plan sorts people into cells by their true values, and each cell has its chances of sending each
response. A list of the cells would be unreadable, so the report draws a map of each part: the
private values, shaded by the response that is likeliest for them. A map is exact, as its axes have
one step between each two cuts of the plan, and one for a missing value.

The chances of a plan that asks depend on the question, so its table shows who is not asked.
"""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from ldpaudit.data.groups import FEW_PEOPLE
from ldpaudit.plans.columns import Column
from ldpaudit.plans.parts import Part, Values, find_cells, leaves
from ldpaudit.plans.plan import Plan
from ldpaudit.plans.shares import CellShares, value_words
from ldpaudit.report import charts
from ldpaudit.report.rounding import format_percentages
from ldpaudit.report.wording import judged_among, name_list
from ldpaudit.schema.candidates import Candidate
from ldpaudit.schema.result import Audit

_MOST_PARTS, _MOST_PANELS, _MOST_RESPONSES, _MOST_TICKS, _MOST_STEPS = 6, 9, 10, 5, 50_000


def _response_words(response: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} {value_words(value)}" for name, value in response.items())


def _collecting_parts(plan: Plan) -> list[Part]:
    """A part with one response gives the model a constant, and sends nothing."""
    return [part for part in plan.parts if len(part.responses) > 1]


def sent_words(plan: Plan, most_names: int = 4) -> str:
    """Say what leaves a person's device under a plan."""
    if plan.questions:
        read = {name for _, path in leaves(plan.questions.cells, plan.columns) for name in path}
        columns = name_list([name for name in plan.columns if name in read], most_names)
        return f"one randomised answer to a question about {columns}" if read else "nothing"
    parts = _collecting_parts(plan)
    columns = name_list([name for part in parts for name in part.columns], most_names)
    if len(parts) == 1:
        return f"one of {len(parts[0].responses)} codes in the place of {columns}"
    return f"{len(parts)} short codes in the place of {columns}" if parts else "nothing"


class _Steps:
    """A column's values that a part can tell apart: a missing one, then categories or intervals."""

    def __init__(self, name: str, column: Column, paths: list[dict[str, Values]]) -> None:
        self.name, self.is_number = name, column.range is not None
        values: list[Any] = list(column.categories or ())
        words = list(map(value_words, values))
        if column.range:
            low, high = column.range
            cuts = {path[name].at_most for path in paths if name in path}
            inside = (math.floor(c) if column.integer else c for c in cuts if low <= c < high)
            values = sorted({*inside, high})  # An interval's upper end lies in it.
            words = [value_words(v if abs(v) >= 1e5 else float(f"{v:.6g}")) for v in values]
        self.values, self.words = column.read([None, *values]), ["missing", *words]

    def axis(self, has_room: bool) -> charts.Axis:
        if not self.is_number:
            return charts.Axis.of_categories(self.name, self.words, has_room)
        count = len(self.words)
        marked = charts.evenly_spaced(count, _MOST_TICKS + 2 * has_room)[1:]
        ticks = [(100 * (step + 1) / count, self.words[step]) for step in marked]
        return charts.Axis(self.name, [(50 / count, "?"), *ticks], is_stepped=True)

    def describe(self, step: int) -> str:
        if not (self.is_number and step):
            return self.words[step]
        return f"over {self.words[step - 1]} and " * (step > 1) + f"up to {self.words[step]}"


class ResponseMap:
    """The likeliest response of one part of a plan, over the three columns that it asks about most.

    Two of them are the axes, and the third has a panel for each set of its values that look alike.
    Any further columns, and those that would make the map too large, are held at the values of the
    first response. The legend is for all cells.
    """

    def __init__(self, part: Part, columns: Mapping[str, Column]) -> None:
        paths = [path for _, path in leaves(part.cells, columns)]
        asked = Counter(name for path in paths for name in path) or Counter(part.columns[:1])
        drawn = [_Steps(name, columns[name], paths) for name, _ in asked.most_common(3)]
        while drawn[1:] and math.prod(len(steps.values) for steps in drawn) > _MOST_STEPS:
            drawn.pop()
        drawn.sort(key=lambda steps: (not steps.is_number, -len(steps.values)))
        held = {name: part.responses[0][name] for name, _ in asked.most_common()[len(drawn) :]}
        self.part, self.held = part, _response_words(held)
        self.panel_column = drawn[2].name if drawn[2:] else None

        mesh = np.meshgrid(*(steps.values for steps in drawn), indexing="ij")
        values = {steps.name: grid.ravel() for steps, grid in zip(drawn, mesh, strict=True)}
        values |= {n: columns[n].read([v]).repeat(mesh[0].size) for n, v in held.items()}
        chances, usual = part.chances, part.chances.argmax(axis=1)
        self.is_relative = len(set(usual)) == 1
        """One code is likeliest everywhere, so the map shows which is likelier than on average."""
        usual = (chances / chances.mean(axis=0)).argmax(axis=1) if self.is_relative else usual
        shape = (*mesh[0].shape, 1, 1)[:3]
        grids = usual[find_cells(part.cells, values, columns)].reshape(shape)
        alike: dict[bytes, list[int]] = {}
        for step in np.roll(range(shape[2]), -1).tolist():  # A missing value comes last.
            alike.setdefault(grids[..., step].tobytes(), []).append(step)

        count, has_room = len(part.responses), len(alike) == 1
        size = charts.STRIP if len(drawn) == 1 else charts.WIDE if has_room else charts.SMALL
        self.axes = [steps.axis(has_room) for steps in drawn[:2]]
        self.panels = [
            (
                [drawn[2].describe(step) for step in steps if self.panel_column],
                charts.ShadedGrid(grids[..., steps[0]], count, size),
            )
            for steps in list(alike.values())[:_MOST_PANELS]
        ]
        """For each panel, the third column's values and the picture."""
        self.left_out = len(alike) - len(self.panels)
        self.legend = [
            (
                number,
                charts.shade(number, count),
                _response_words(part.responses[number]),
                format_percentages(chances[usual == number, number]),
                format_percentages(chances[usual != number, number]),
            )
            for number in charts.evenly_spaced(count, _MOST_RESPONSES)
        ]
        """What the model gets, and the chances of sending it from its patches and from others."""


def _is_estimable(shares: CellShares, part: Part, name: str, columns: Mapping[str, Column]) -> bool:
    """Whether enough responses give each value's share. A missing value is not counted."""
    column = columns[name]
    low, high = column.range or (0, len(column.codes) - 1)
    if high - low > len(part.weights) or (column.range and not column.integer):
        return False
    domain = range(math.ceil(low), math.floor(high) + 1)
    held: dict[tuple[int, ...], set[int]] = {weights: set() for weights in part.weights}
    for cell, path in leaves(part.cells, columns):
        reach = path.get(name, Values())
        inside = (value for value in domain if reach.above < value <= reach.at_most)
        held[part.weights[cell]].update(inside if reach.codes is None else reach.codes)
    holds = np.array([[value in values for values in held.values()] for value in domain])
    return all(len(values) < 2 for values in held.values()) and all(shares.identifies(holds))


def given_up(plan: Plan) -> str:
    """Say which statistics of the private columns the responses cannot give, and which they can."""
    if plan.questions:
        return (
            "The responses show how people answer their questions, and promise no other statistic."
        )
    whole, coarse = [], []
    for part in plan.parts:
        known = (shares := CellShares(part, plan.columns)).is_identified
        names = [n for n in part.columns if _is_estimable(shares, part, n, plan.columns)]
        whole += names
        if known.any() and len(known) > 1 and len(names) < len(part.columns):
            coarse.append(
                f"in {known.sum()} of the {len(known)} cells of {name_list(part.columns)}"
            )
    sentences = ["The distribution of each column can still be estimated."]
    if lost := name_list([name for name in plan.columns if name not in whole], 8):
        unknown = f"the distribution of {lost} cannot be found, nor a mean or a median"
        sentences = [f"However many people respond, {unknown}. At best there are bounds."]
    if kept := [f"with each value of {name_list(whole, 8)}"] * bool(whole) + coarse:
        sentences.append(f"Enough responses give the share of people {'; and '.join(kept)}.")
    return " ".join(sentences + ["A missing value may count as another value."] * bool(whole))


class ShownPlan:
    """One plan as the report explains it, with the name under which the PDF holds its file."""

    def __init__(self, plan: Plan, file_name: str, role: str, candidate: Candidate) -> None:
        self.plan, self.file_name, self.role, self.candidate = plan, file_name, role, candidate
        self.parts = _collecting_parts(plan)
        self.maps = [ResponseMap(part, plan.columns) for part in self.parts[:_MOST_PARTS]]
        constant = (part for part in plan.parts if part not in self.parts)
        self.constants = [_response_words(part.responses[0]) for part in constant]
        groupings = sorted(candidate.groupings.items(), key=lambda item: len(item[1].columns))
        self.not_asked = [
            (f"{name}: {group.name}", group.rows, 1 - group.asked)
            for name, grouping in groupings
            for group in grouping.groups
            if group.asked is not None and not group.has_under(FEW_PEOPLE)
        ]
        """For a plan that asks: each group that may be shown, its size and its share not asked."""

    def chance_of_truth(self, answers: int) -> float:
        """The chance of sending the true one of so many answers, under a plan that asks."""
        assert self.plan.questions
        true, other = self.plan.questions.weights
        return true / (true + (answers - 1) * other)


def plan_roles(audit: Audit) -> dict[Plan, tuple[str, str, Candidate]]:
    """Give each distinct plan a file name, its role and its candidate. Judged plans come first."""
    roles: dict[Plan, tuple[str, str, Candidate]] = {}
    for role, candidates in (
        ("The plan that was judged", judged_among(audit.candidates, audit)),
        ("A plan designed for this model, which the verdict does not cover", [audit.design]),
        ("A plan that was audited, not judged", audit.candidates),
    ):
        for candidate in candidates:
            if candidate and candidate.plan:
                plan = Plan.model_validate(candidate.plan)
                name = f"plan-{plan.hash[:8]}.json" if roles else "plan.json"
                roles.setdefault(plan, (name, role, candidate))
    return roles
