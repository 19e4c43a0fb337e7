"""Noise in training, in serving and in both, beside not collecting the private columns at all.

Disparity in both stages side by side, and how far single training runs stray.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import median

from ldpaudit.report.sections.scope import split_by_gate
from ldpaudit.report.tables import (
    Bar,
    Cell,
    Column,
    Table,
    by_series,
    candidate_cells,
    candidate_columns,
    candidate_title,
    check_cell,
    estimate_cell,
    format_estimate,
    format_figure,
    format_limit,
    format_number,
    limit_of,
    span_of,
    total_budget,
)
from ldpaudit.report.wording import worst_first
from ldpaudit.schema.candidates import Candidate, Stage, TrainingCandidate
from ldpaudit.schema.estimate import Estimate
from ldpaudit.schema.result import Audit

_STAGES: tuple[Stage, ...] = ("inference", "training")
_MOST_RUN_ROWS = 9
_PICKS: tuple[Callable[[list[float]], float], ...] = (min, median, max)


@dataclass(frozen=True)
class StagesSection:
    limit: str | None
    table: Table
    runs: Table
    runs_left_out: int


def stages_section(audit: Audit) -> StagesSection | None:
    names = list(dict.fromkeys(name for c in audit.candidates for name in c.groupings))
    if not names:
        return None
    limit = limit_of("disparity", audit)
    worst = {name: [_worst(name, stage, audit, limit) for stage in _STAGES] for name in names}
    ends = [e.upper or e.value for pair in worst.values() for _, e in pair if e]
    scale = 1.1 * max(0.05, limit or 0.0, *ends)
    table = Table([Column("Groups", 14)])
    for stage in _STAGES:
        table.columns.extend([Column(stage.capitalize(), 28), Column("", 15, "0 is at the left")])
    for name, pair in worst.items():
        row = [Cell(name, "(advisory)" if name in audit.advisory else "")]
        for cell, estimate in pair:
            row += [cell, Cell("", bar=_bar(estimate, limit, scale))]
        table.rows.append(row)
    runs = _runs(audit, limit)
    return StagesSection(
        limit=None if limit is None else format_limit(limit),
        table=table,
        runs=replace(runs, rows=runs.rows[:_MOST_RUN_ROWS]),
        runs_left_out=len(runs.rows[_MOST_RUN_ROWS:]),
    )


def _worst(
    name: str, stage: Stage, audit: Audit, limit: float | None
) -> tuple[Cell, Estimate | None]:
    """A verdict is only ever copied from a check."""
    candidates = audit.candidates_of(stage)
    if not candidates:
        return Cell("not run"), None
    wanted = ("disparity", stage, name)
    checks = [
        c for c in (*audit.checks, *audit.unsettled) if (c.figure, c.stage, c.grouping) == wanted
    ]
    if checks:
        check = min(checks, key=worst_first)
        candidate = audit.candidate_of(check)
        title = _title(candidate) if candidate else check.candidate
        aside = "" if check in audit.checks else "; does not count"
        return _titled(check_cell(check), title + aside), check.estimate
    figures = [(g.disparity, c) for c in candidates if (g := c.groupings.get(name)) and g.disparity]
    if not figures:
        return Cell("groups cannot be compared"), None
    estimate, candidate = max(figures, key=lambda pair: pair[0].value)
    title = f"{_title(candidate)}; largest audited, not judged"
    return _titled(estimate_cell(estimate, limit=limit), title), estimate


def _title(candidate: Candidate) -> str:
    return f"{candidate.series}, ε = {candidate.epsilon:g} ({total_budget(candidate)})"


def _titled(cell: Cell, title: str) -> Cell:
    return replace(cell, text=f"{cell.text} {cell.detail}".strip(), detail=title)


def _bar(estimate: Estimate | None, limit: float | None, scale: float) -> Bar | None:
    if estimate is None:
        return None
    lower, value, upper = (100 * end / scale for end in span_of(estimate))
    mark = None if limit is None else round(100 * limit / scale, 1)
    return Bar(round(lower, 1), round(value, 1), round(upper, 1), mark)


def _runs(audit: Audit, limit: float | None) -> Table:
    judged = [c for c in split_by_gate(audit)[0] if isinstance(c, TrainingCandidate)]
    share_limit = limit_of("runs_over_limit", audit)
    found = [
        (runs, candidate, name, grouping.runs_over_limit)
        for candidate in judged or audit.training
        for name, grouping in candidate.groupings.items()
        if (runs := grouping.run_disparities)
    ]
    return Table(
        [
            Column("Judged candidate" if judged else "Candidate, not judged", 29),
            Column("Groups", 15),
            Column("Runs", 6),
            *(Column(head, 9) for head in ("Smallest", "Median", "Largest")),
            Column("Share of runs over the limit", 23),
        ],
        [
            [
                Cell(_title(candidate)),
                Cell(name),
                Cell(str(len(runs))),
                # Rounded, or float error would put a run that is at the limit over it.
                *(Cell(format_figure(round(pick(runs), 12), limit)) for pick in _PICKS),
                Cell(format_estimate(share, limit=share_limit) if share else "–"),
            ]
            for runs, candidate, name, share in sorted(found, key=lambda item: -max(item[0]))
        ],
    )


_NARROWEST = 0.05
"""A closer view would make trivial differences look large."""


@dataclass(frozen=True)
class BothEnds:
    title: str
    """Of the candidate in the picture."""
    judged: bool
    among: int
    """How many it is the most accurate of."""
    noisy_labels: bool
    picture: Table
    gains: Table


def _has_both_ends(candidate: Candidate) -> bool:
    return isinstance(candidate, TrainingCandidate) and candidate.one_end is not None


def assumed_clean(audit: Audit) -> list[str]:
    """What the judged candidates with noise at one end take for granted about the other."""
    judged, not_judged = split_by_gate(audit)
    stages = {c.stage for c in judged or not_judged if not _has_both_ends(c)}
    said = {
        "inference": "The inference figures assume that the training data was clean.",
        "training": "The training figures assume that the served rows are clean"
        + ", unless they say “served private”" * any(map(_has_both_ends, audit.training))
        + ".",
    }
    return [sentence for stage, sentence in said.items() if stage in stages]


def both_ends_section(audit: Audit) -> BothEnds | None:
    served = [candidate for candidate in audit.training if _has_both_ends(candidate)]
    if not served or audit.without is None:
        return None
    judged = [candidate for candidate in served if audit.checks_of(candidate)]
    best = max(judged or served, key=lambda candidate: candidate.accuracy.private.value)
    return BothEnds(
        title=candidate_title(best),
        judged=bool(judged),
        among=len(judged or served),
        noisy_labels=any(candidate.setting == "both" for candidate in served),
        picture=_picture(best, audit.without.accuracy.private),
        gains=_gains(served, audit),
    )


def _picture(candidate: TrainingCandidate, without: Estimate) -> Table:
    assert candidate.one_end is not None
    rows = {
        ("clean", "clean"): Estimate.approximate(candidate.accuracy.clean),
        ("clean", "randomised"): candidate.one_end.serving,
        ("randomised", "clean"): candidate.one_end.training,
        ("randomised", "randomised"): candidate.accuracy.private,
        ("not collected", "not collected"): without,
    }
    spans = list(map(span_of, rows.values()))
    low, high = min(map(min, spans)), max(map(max, spans))
    width = 1.1 * max(high - low, _NARROWEST)
    left = (low + high - width) / 2

    def place(accuracy: float) -> float:
        return round(100 * (accuracy - left) / width, 1)

    scale = f"{format_number(left)} at the left, {format_number(left + width)} at the right"
    heads = [Column("Trained on", 14), Column("Served", 14), Column("Accuracy", 24)]
    table = Table([*heads, Column("", 48, scale)])
    for (ends, estimate), span in zip(rows.items(), spans, strict=True):
        bare = estimate.lower is None
        figure = Cell(format_number(estimate.value)) if bare else estimate_cell(estimate)
        bar = Bar(*map(place, [*span, without.value]))
        table.rows.append([*map(Cell, ends), figure, Cell("", bar=bar)])
    return table


def _gains(served: list[TrainingCandidate], audit: Audit) -> Table:
    heads = [Column("Accuracy", 22), Column("Gain", 24, "over not collecting"), Column("", 14)]
    table = Table([*candidate_columns("training", audit.setup), *heads])
    for candidate in by_series(list(served)):
        assert isinstance(candidate, TrainingCandidate)
        table.rows.append(
            [
                *candidate_cells(candidate),
                estimate_cell(candidate.accuracy.private),
                estimate_cell(candidate.gain, signed=True, limit=0.0),
                Cell("no sure gain" if candidate.lacks_gain else "surely better"),
            ]
        )
    return table
