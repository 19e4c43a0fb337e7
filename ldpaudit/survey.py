"""Inference over some test rows, boiled down to what adds up across chunks of rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ldpaudit.arrays import Floats, Ints
from ldpaudit.estimate import Basis, Estimate
from ldpaudit.fairness.sums import Sums
from ldpaudit.fairness.tally import Answers, GroupSums, Tally
from ldpaudit.inference.analysis import Analysis
from ldpaudit.inference.regions import SAMPLED_ROWS, TOLERANCE
from ldpaudit.mechanisms.plan import Plan
from ldpaudit.progress import Progress, silent
from ldpaudit.schema import AverageAndWorst, DroppedRows, Finding, RegionSummary
from ldpaudit.seeds import stream
from ldpaudit.subject import Subject
from ldpaudit.work.pool import one_thread

CHUNK_ROWS = 50_000

_QUANTILES = (0, 0.05, 0.25, 0.5, 0.75, 0.95, 1)
_BASES: list[Basis] = ["exact", "bounded", "sampled", "approximate"]


@dataclass(frozen=True)
class Request:
    """What to find out about some rows."""

    plans: Sequence[Plan]
    seed: int
    confidence: float
    sampled_regions: int = SAMPLED_ROWS
    """The rows to sample where regions cannot be proved; 0 for no regions at all."""
    trial: bool = False

    def share(self, number: int, count: int) -> "Request":
        """For one of several chunks, each with its own draws and its part of the risk."""
        if count == 1:
            return self
        seed = int(stream(self.seed, "chunk", number).integers(2**62))
        confidence, rows = (
            1 - (1 - self.confidence) / count,
            math.ceil(self.sampled_regions / count),
        )
        return Request(self.plans, seed, confidence, rows, self.trial)


@dataclass(frozen=True)
class Surveyed:
    """One candidate."""

    tally: Tally
    utility: AverageAndWorst
    method: str
    note: str | None
    region_mass: AverageAndWorst | None


@dataclass(frozen=True)
class Survey:
    rows: int
    candidates: list[Surveyed]
    findings: list[Finding]
    radii: Floats
    """One per row that has a region; NaN with no numeric column."""
    proved: int = 0
    empty: int = 0
    dropped: list[DroppedRows] = field(default_factory=list)

    def __add__(self, other: "Survey") -> "Survey":
        if not (self.rows and other.rows):
            return replace(self if self.rows else other, dropped=self.dropped + other.dropped)
        candidates = []
        for mine, theirs in zip(self.candidates, other.candidates, strict=True):
            mass = (
                mine.region_mass
                and theirs.region_mass
                and _joined(mine.region_mass, theirs.region_mass, len(self.radii), len(other.radii))
            )
            weaker = max(mine, theirs, key=lambda c: _BASES.index(c.utility.average.basis))
            utility = _joined(mine.utility, theirs.utility, self.rows, other.rows)
            candidates.append(
                Surveyed(mine.tally + theirs.tally, utility, weaker.method, weaker.note, mass)
            )
        return Survey(
            self.rows + other.rows,
            candidates,
            self.findings + other.findings,
            np.concatenate([self.radii, other.radii]),
            self.proved + other.proved,
            self.empty + other.empty,
            self.dropped + other.dropped,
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


KINDS = (Survey, Surveyed, Tally, GroupSums, Sums, AverageAndWorst, Finding, DroppedRows)


def _joined(first: AverageAndWorst, second: AverageAndWorst, *rows: int) -> AverageAndWorst:
    """Where both sides' limits hold, so do their weighted means and their minima."""
    basis = max(first.average.basis, second.average.basis, key=_BASES.index)

    def numbers(one: Estimate, another: Estimate) -> Floats:
        return np.array([[e.value, e.lower, e.upper] for e in (one, another)], dtype=float)

    average = np.average(numbers(first.average, second.average), axis=0, weights=rows)
    both = [
        Estimate.approximate(value)
        if basis == "approximate"
        else Estimate.between(value, lower, upper, basis)
        for value, lower, upper in (average, numbers(first.worst, second.worst).min(axis=0))
    ]
    return AverageAndWorst(average=both[0], worst=both[1])


def chunks_of(subject: Subject) -> list[Ints]:
    """Rows in chunks of equal size, with those that share an analysis side by side."""
    count = math.ceil(len(subject.test) / CHUNK_ROWS)
    return np.array_split(np.argsort(subject.patterns[1], kind="stable"), count)


def survey(
    subject: Subject,
    request: Request,
    analysis: Analysis | None = None,
    progress: Progress = silent,
) -> Survey:
    analysis = analysis or Analysis(subject, request.seed, request.confidence)
    found = {}
    # The last bits of a matrix product depend on the number of threads.
    with one_thread("blas"):
        for position, outcome in analysis.outcomes(request.plans, progress, trial=request.trial):
            answers = Answers.of_inference(subject, outcome.probabilities, outcome.slack)
            found[position] = (
                Tally.of(subject, answers),
                outcome.utility,
                outcome.method,
                outcome.note,
            )
        wanted = request.sampled_regions and subject.repeatable
        regions = analysis.regions(request.sampled_regions, progress) if wanted else None
    candidates = [
        Surveyed(*found[position], regions.mass_summary(subject, plan) if regions else None)
        for position, plan in enumerate(request.plans)
    ]
    rows, findings = len(subject.test), list(analysis.findings)
    if regions is None:
        return Survey(rows, candidates, findings, np.empty(0))
    proved, empty = len(regions.rows) * regions.proved, int(regions.empty.sum())
    return Survey(rows, candidates, findings, regions.radii, proved, empty)
