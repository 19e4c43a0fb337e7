"""Inference over some test rows, boiled down to what adds up across chunks of rows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import pandas as pd

from ldpaudit.arrays import Floats, Ints
from ldpaudit.figures.sums import Sums
from ldpaudit.figures.tally import Breakdown, Predictions, Tally
from ldpaudit.mechanisms.plans.rule import parts_of
from ldpaudit.mechanisms.rule_set import RuleSet
from ldpaudit.parallel.pool import one_thread
from ldpaudit.parallel.progress import Progress, silent
from ldpaudit.parallel.seeds import stream
from ldpaudit.schema.candidates import AverageAndWorst
from ldpaudit.schema.estimate import Basis, Estimate
from ldpaudit.schema.findings import Finding
from ldpaudit.schema.result import RegionSummary
from ldpaudit.schema.setup import DroppedRows
from ldpaudit.stages.base import tally_of
from ldpaudit.stages.inference.analysis import Analysis
from ldpaudit.stages.inference.regions import SAMPLED_ROWS, TOLERANCE
from ldpaudit.subject import Subject

CHUNK_ROWS = 50_000

_QUANTILES = (0, 0.05, 0.25, 0.5, 0.75, 0.95, 1)
_BASES: list[Basis] = ["exact", "bounded", "sampled", "approximate"]


@dataclass(frozen=True)
class Query:
    """What to find out about some rows."""

    rule_sets: Sequence[RuleSet]
    seed: int
    confidence: float
    sampled_regions: int = SAMPLED_ROWS
    """The rows to sample where regions cannot be proved; 0 for no regions at all."""
    worst: bool = True
    """Whether to sample for the worst row. Otherwise it is only bounded by the average."""

    def share(self, number: int, count: int) -> "Query":
        """For one of several chunks, each with its own draws and its part of the error rate."""
        if count == 1:
            return self
        seed = int(stream(self.seed, "chunk", number).integers(2**62))
        confidence, rows = (
            1 - (1 - self.confidence) / count,
            math.ceil(self.sampled_regions / count),
        )
        return replace(self, seed=seed, confidence=confidence, sampled_regions=rows)


@dataclass(frozen=True)
class CandidateSummary:
    """One candidate."""

    tally: Tally
    utility: AverageAndWorst
    method: str
    note: str | None
    region_mass: AverageAndWorst | None


@dataclass(frozen=True)
class Summary:
    rows: int
    candidates: list[CandidateSummary]
    findings: list[Finding]
    radii: Floats
    """One per row that has a region; NaN with no numeric column."""
    proved: int = 0
    empty: int = 0
    dropped: list[DroppedRows] = field(default_factory=list)
    weight: float = 0.0
    region_weight: float = 0.0
    """Of all its rows, and of those that have a region."""

    def __add__(self, other: "Summary") -> "Summary":
        if not (self.rows and other.rows):
            return replace(self if self.rows else other, dropped=self.dropped + other.dropped)
        candidates = []
        for mine, theirs in zip(self.candidates, other.candidates, strict=True):
            mass = (
                mine.region_mass
                and theirs.region_mass
                and _joined(
                    mine.region_mass, theirs.region_mass, self.region_weight, other.region_weight
                )
            )
            weaker = max(mine, theirs, key=lambda c: _BASES.index(c.utility.average.basis))
            utility = _joined(mine.utility, theirs.utility, self.weight, other.weight)
            candidates.append(
                CandidateSummary(
                    mine.tally + theirs.tally, utility, weaker.method, weaker.note, mass
                )
            )
        return Summary(
            self.rows + other.rows,
            candidates,
            self.findings + other.findings,
            np.concatenate([self.radii, other.radii]),
            self.proved + other.proved,
            self.empty + other.empty,
            self.dropped + other.dropped,
            self.weight + other.weight,
            self.region_weight + other.region_weight,
        )

    def regions(self) -> RegionSummary | None:
        if not (rows := len(self.radii)):
            return None
        quantiles = {f"{q:g}": float(np.quantile(self.radii, q)) for q in _QUANTILES}
        return RegionSummary(
            rows=rows,
            proved_share=self.proved / rows,
            empty_share=self.empty / rows,
            radius_quantiles=None if np.isnan(self.radii).any() else quantiles,
            tolerance=None if self.proved == rows else TOLERANCE,
        )


KINDS = (Summary, CandidateSummary, Tally, Breakdown, Sums, AverageAndWorst, Finding, DroppedRows)


def _joined(first: AverageAndWorst, second: AverageAndWorst, *weights: float) -> AverageAndWorst:
    """Where both sides' limits hold, so do their weighted means and their minima."""

    def joined(combine: Callable[..., Floats], *both: Estimate) -> Estimate:
        basis = max((own.basis for own in both), key=_BASES.index)
        numbers = np.array([[own.value, own.lower, own.upper] for own in both], dtype=float)
        value, lower, upper = combine(numbers, axis=0)
        if basis == "approximate":
            return Estimate.approximate(value)
        return Estimate.between(value, lower, upper, basis)

    return AverageAndWorst(
        average=joined(partial(np.average, weights=weights), first.average, second.average),
        worst=joined(np.min, first.worst, second.worst),
    )


def chunks_of(subject: Subject) -> list[Ints]:
    """Rows in chunks of equal size, with those that share an analysis side by side."""
    count = min(math.ceil(len(subject.test) / CHUNK_ROWS), subject.people)
    people = np.argsort(subject.as_reported().patterns[1], kind="stable")
    if subject.persons is not None:  # Sums add up only where no person is in two chunks.
        people = pd.unique(subject.persons[subject.reported][people])
    return list(map(subject.rows_of, np.array_split(people, count)))


def summarise(
    subject: Subject,
    query: Query,
    analysis: Analysis | None = None,
    progress: Progress = silent,
) -> Summary:
    analysis = analysis or Analysis(subject, query.seed, query.confidence)
    found = {}
    # The last bits of a matrix product depend on the number of threads.
    with one_thread("blas"):
        for position, outcome in analysis.outcomes(query.rule_sets, progress, worst=query.worst):
            q, bound = outcome.probabilities, outcome.error_bound
            worst = outcome.worst or Estimate.between(0, 0, outcome.average.upper or 0)
            found[position] = (
                tally_of(subject, Predictions.of_probabilities(subject.clean, q, bound)),
                AverageAndWorst(average=outcome.average, worst=worst),
                outcome.method,
                outcome.note,
            )
        wanted = query.sampled_regions and subject.repeatable
        regions = analysis.regions(query.sampled_regions, progress) if wanted else None
    candidates = [
        CandidateSummary(
            *found[position],
            regions.mass_summary(subject, rule_set) if regions and not parts_of(rule_set) else None,
        )
        for position, rule_set in enumerate(query.rule_sets)
    ]
    rows, weights = subject.row_count, subject.weights
    whole = Summary(rows, candidates, list(analysis.findings), np.empty(0), weight=weights.sum())
    if regions is None:
        return whole
    reported = subject.reported[regions.rows]
    return replace(
        whole,
        radii=regions.radii[reported],
        proved=int(reported.sum()) * regions.proved,
        empty=int(regions.empty[reported].sum()),
        region_weight=weights[regions.rows].sum(),
    )
