"""The report's tables of checks."""

from collections import Counter
from dataclasses import dataclass

from ldpaudit.report.tables import (
    Cell,
    Column,
    Table,
    candidate_title,
    check_cell,
    total_budget,
)
from ldpaudit.report.wording import figure_name, limit_words, worst_first
from ldpaudit.schema.candidates import Stage
from ldpaudit.schema.checks import Check
from ldpaudit.schema.result import Audit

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
