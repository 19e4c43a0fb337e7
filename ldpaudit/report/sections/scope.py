"""The report's tables of checks.

What the audit covered: columns, candidates, and the rules that they stand for.
"""

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from ldpaudit.report.tables import (
    Cell,
    Column,
    Table,
    by_series,
    candidate_title,
    check_cell,
    total_budget,
)
from ldpaudit.report.wording import figure_name, limit_words, worst_first
from ldpaudit.schema.candidates import Candidate, Stage, TrainingCandidate, served
from ldpaudit.schema.result import Audit, Check, PrivateColumn
from ldpaudit.text import shortened

_MOST_DETAILED = 6


def describe_domain(column: PrivateColumn, most: int) -> str:
    if column.range is not None:
        low, high = column.range
        domain = f"{'whole numbers from ' if column.integer else ''}{low:.12g} to {high:.12g}"
    else:
        domain = shortened(column.categories or [], most)
    if column.one_hot:
        domain += f", one-hot in {shortened(list(filter(None, column.one_hot)), most)}"
    if column.elements > 1:
        shape = column.shape or []
        sides = f" ({' × '.join(map(str, shape))})" if len(shape) > 1 else ""
        domain = f"an array of {column.elements} elements{sides}, each {domain}"
    return f"{domain}; inferred from the data" if column.inferred else domain


def split_by_gate(audit: Audit) -> tuple[list[Candidate], list[Candidate]]:
    """The candidates that have a check that counts, and those that were only audited."""
    judged = {check.candidate_key for check in audit.checks}
    candidates: list[Candidate] = audit.candidates
    return (
        [candidate for candidate in candidates if candidate.key in judged],
        [candidate for candidate in candidates if candidate.key not in judged],
    )


def describe_candidates(candidates: list[Candidate]) -> list[str]:
    """A line for each set of series that share their budgets."""
    series: dict[tuple[str, str], list[Candidate]] = {}
    for candidate in by_series(candidates):
        stage = candidate.stage.capitalize()
        series.setdefault((stage, candidate.series), []).append(candidate)
    names: dict[tuple[str, str], list[str]] = {}
    for (stage, name), members in series.items():
        names.setdefault((stage, _budgets(members)), []).append(_spelled_out(name, members[0]))
    return [
        f"{stage}: {', '.join(alike)} at {budgets}" for (stage, budgets), alike in names.items()
    ]


def _spelled_out(name: str, candidate: Candidate) -> str:
    if isinstance(candidate, TrainingCandidate):
        return f"{candidate.kind} (correction {candidate.correction}{served(candidate.serve)})"
    return name


def _budgets(members: list[Candidate]) -> str:
    def listed(numbers: Iterable[float]) -> str:
        return ", ".join(f"{number:g}" for number in numbers)

    deltas = dict.fromkeys(member.delta_total for member in members if member.delta_total)
    return (
        f"ε = {listed(member.epsilon for member in members)} "
        f"(total {listed(member.epsilon_total for member in members)}"
        f"{f'; δ {listed(deltas)}' if deltas else ''})"
    )


def formula_table(candidates: list[Candidate]) -> Table:
    """Each distinct rule once, with the candidates that use it."""
    users: dict[tuple[float, str, str], dict[str, list[str]]] = {}
    for candidate in sorted(candidates, key=lambda c: c.epsilon):
        name = (
            candidate.series
            if candidate.stage == "inference"
            else f"{candidate.stage} {candidate.kind}"
        )
        for formula in dict.fromkeys(candidate.formulas.values()):
            columns = [name for name, own in candidate.formulas.items() if own == formula]
            by_budget = users.setdefault((candidate.epsilon, shortened(columns, 40), formula), {})
            names = by_budget.setdefault(total_budget(candidate), [])
            if name not in names:
                names.append(name)
    table = Table([Column("ε", 6), Column("Used by", 24), Column("Column", 11), Column("Rule", 80)])
    for (epsilon, column, formula), by_budget in users.items():
        used_by = "; ".join(f"{', '.join(names)} ({budget})" for budget, names in by_budget.items())
        table.rows.append([Cell(f"{epsilon:g}"), Cell(used_by), Cell(column), Cell(formula)])
    return table


def gate_settings(audit: Audit) -> list[str]:
    return [
        f"{key} = {json.dumps(value, ensure_ascii=False, default=str)}"
        for key, value in audit.gate.items()
        if value is not None
    ]


def detailed_keys(audit: Audit) -> list[str]:
    """Of the candidates whose figures stand in the open: for each stage, the worst judged ones."""
    checks, keys = sorted(audit.checks, key=worst_first), []
    for stage in ("inference", "training"):
        judged = dict.fromkeys(check.candidate_key for check in checks if check.stage == stage)
        keys += [*(judged or (own.key for own in audit.candidates_of(stage)))][:_MOST_DETAILED]
    return keys


_EXPLAINED = 6
_GRID_COLUMNS = 7


@dataclass(frozen=True)
class CheckSection:
    tally: Table
    explained: Table
    """The worst checks that did not pass, with their notes."""
    folded: Table
    """The other checks that did not pass, and the unsettled ones."""
    not_passed: int
    grids: list[Table]
    """Every check that counts."""
    unsettled: list[Table]


def check_section(audit: Audit) -> CheckSection:
    not_passed = sorted((c for c in audit.checks if c.verdict != "pass"), key=worst_first)
    return CheckSection(
        tally=_tally(audit.checks),
        explained=_with_notes(not_passed[:_EXPLAINED], [], audit),
        folded=_with_notes(not_passed[_EXPLAINED:], audit.unsettled, audit),
        not_passed=len(not_passed),
        grids=_grids(audit.checks, audit),
        unsettled=_grids(audit.unsettled, audit),
    )


def _figure(check: Check) -> str:
    return figure_name(check.figure).capitalize()


def _scope(check: Check) -> str:
    where = "overall" if check.grouping is None else f"by {check.grouping}"
    return f"{where} (advisory)" if check.advisory else where


def _tally(checks: list[Check]) -> Table:
    counts: dict[tuple[str, str], Counter[str]] = {}
    for check in checks:
        counts.setdefault((_figure(check), limit_words(check)), Counter())[check.verdict] += 1
    heads = {"fail": "Failed", "inconclusive": "Inconclusive", "pass": "Passed"}
    return Table(
        [Column("Requirement", 4), Column("Limit", 2), *(Column(h, 1.3) for h in heads.values())],
        [
            [Cell(figure), Cell(limit), *(Cell(f"{count[verdict]:,}") for verdict in heads)]
            for (figure, limit), count in counts.items()
        ],
    )


def _with_notes(counting: list[Check], unsettled: list[Check], audit: Audit) -> Table:
    table = Table(
        [Column("Candidate", 22), Column("Check", 22), Column("Result", 19), Column("Note", 37)]
    )
    for index, check in enumerate((*counting, *unsettled)):
        candidate = audit.candidate_of(check)
        total = f"{check.candidate} (total ε = {check.epsilon_total:g} per person)"
        aside = "" if index < len(counting) else "; does not count"
        table.rows.append(
            [
                Cell(candidate_title(candidate) if candidate else total),
                Cell(f"{_figure(check)}, {_scope(check)}", limit_words(check) + aside),
                check_cell(check),
                Cell(check.note),
            ]
        )
    return table


def _grids(checks: list[Check], audit: Audit) -> list[Table]:
    """Candidates down and limits across: a row for each check would run to many pages."""
    stages: list[Stage] = list(dict.fromkeys(c.stage for c in sorted(checks, key=worst_first)))
    tables = []
    for stage in stages:
        by_column: dict[tuple[Column, int], list[Check]] = {}
        seen: Counter[tuple[Column, str]] = Counter()
        for check in (check for check in checks if check.stage == stage):
            column = Column(f"{_figure(check)}, {_scope(check)}", 19, limit_words(check))
            # A second check with the same candidate and head gets a column of its own.
            by_column.setdefault((column, seen[column, check.candidate_key]), []).append(check)
            seen[column, check.candidate_key] += 1
        columns = [(column, found) for (column, _), found in by_column.items()]
        for start in range(0, len(columns), _GRID_COLUMNS):
            tables.append(_grid(stage, columns[start : start + _GRID_COLUMNS], audit))
    return tables


def _grid(stage: Stage, columns: list[tuple[Column, list[Check]]], audit: Audit) -> Table:
    table = Table(
        [Column("Candidate", 27), *(column for column, _ in columns)],
        caption=stage.capitalize(),
    )
    lookups = [{check.candidate_key: check for check in found} for _, found in columns]
    worst: dict[str, Check] = {}
    for check in sorted((check for _, found in columns for check in found), key=worst_first):
        worst.setdefault(check.candidate_key, check)
    for name, check in worst.items():
        candidate = audit.candidate_of(check)
        series = candidate.series if candidate else check.candidate
        total = total_budget(candidate) if candidate else f"total {check.epsilon_total:g}"
        table.rows.append(
            [
                Cell(series, f"ε = {check.epsilon:g} ({total})"),
                *(check_cell(found[name]) if name in found else Cell("–") for found in lookups),
            ]
        )
    return table
