"""Inference over a whole test set: at once, in chunks, or from a folder that the workers read.

Inference over some test rows, boiled down to what adds up across chunks of rows.
"""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, reduce
from operator import add

import numpy as np
import pandas as pd

from ldpaudit.attach.attaching import Parts, attach
from ldpaudit.attach.inspection import merged_over_parts
from ldpaudit.attach.subject import Subject
from ldpaudit.data.columns import folded
from ldpaudit.data.model_types import dropped_findings
from ldpaudit.data.rows import check_client_reading
from ldpaudit.errors import Problems
from ldpaudit.inference.analysis import Analysis
from ldpaudit.inference.regions import SAMPLED_ROWS, TOLERANCE
from ldpaudit.mechanisms.rule_set import RuleSet
from ldpaudit.metrics.sums import Sums
from ldpaudit.metrics.tally import Breakdown, Predictions, Tally
from ldpaudit.models import Model
from ldpaudit.numerics import Floats, Ints, stream
from ldpaudit.parallel.checkpoints import Piece, Work
from ldpaudit.parallel.payload import Probe
from ldpaudit.parallel.pool import one_thread
from ldpaudit.plans.rule import parts_of
from ldpaudit.progress import Progress, silent
from ldpaudit.schema.candidates import AverageAndWorst
from ldpaudit.schema.estimate import Basis, Estimate
from ldpaudit.schema.findings import Finding
from ldpaudit.schema.result import DroppedRows, RegionSummary
from ldpaudit.stage import tally_of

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


_SECONDS_PER_CHUNK = 6
_SEARCH_ROWS = 20_000
_PROBED_ROWS = 1_000


def _probed(few: Subject, query: Query) -> Ints:
    """The rows as they are, then each randomised by one of the candidates."""
    rows, rng = np.arange(len(few.test)), stream(query.seed, "probe")
    with one_thread():
        found = [few.predict(rows, {})]
        for rule_set, own in zip(
            query.rule_sets, np.array_split(rows, len(query.rule_sets)), strict=True
        ):
            values = {name: column.values[own] for name, column in few.test.private.items()}
            found.append(few.predict(own, rule_set.sample(values, rng)))
    return np.concatenate(found)


def _summarise_chunk(shared: tuple[Model, Query], task: tuple[Subject, int, int]) -> Summary:
    (model, query), (chunk, number, count) = shared, task
    return summarise(replace(chunk, model=model), query.share(number, count))


def _summarise_part(shared: tuple[Subject, Parts, Query], number: int) -> Summary:
    (like, parts, query), problems = shared, Problems()
    data = parts.load(number, problems)
    if len(data.tables[0].frame) == 0:  # None of its rows has a label.
        return Summary(0, [], dropped_findings(data.dropped), np.empty(0), dropped=data.dropped)
    subject = replace(attach(like.model, data, like.domains, problems), fills=like.fills)
    for part in (part for rule_set in query.rule_sets for part in parts_of(rule_set)[:1]):
        check_client_reading(part.plan, subject.test.private)
    query, chunks = query.share(number, len(parts.folder.parts)), chunks_of(subject)
    each = (
        summarise(subject.only(rows), query.share(i, len(chunks))) for i, rows in enumerate(chunks)
    )
    whole = reduce(add, each)
    return replace(whole, findings=[*subject.findings, *whole.findings], dropped=subject.dropped)


class _Spellings:
    """Variants of one name are one group across files too, under the first spelling that is met."""

    def __init__(self, settled: set[str]) -> None:
        """The model or the domain has already decided the spellings of the `settled` columns."""
        self._settled = settled
        self._first: dict[tuple[str, str], str] = {}

    def _name(self, column: str, text: str) -> str:
        if column in self._settled:
            return text
        return self._first.setdefault((column, folded(text)), text)

    def applied(self, found: Summary) -> Summary:
        candidates = []
        for own in found.candidates:
            groupings = [
                replace(g, groups=[tuple(map(self._name, g.columns, v)) for v in g.groups])
                for g in own.tally.groupings
            ]
            candidates.append(replace(own, tally=replace(own.tally, groupings=groupings)))
        return replace(found, candidates=candidates)


class Evaluator:
    def __init__(self, subject: Subject, seed: int, confidence: float, parts: Parts | None) -> None:
        """With `parts`, the subject holds a sample of their rows."""
        self.subject, self.parts, self._seed, self._confidence = subject, parts, seed, confidence
        self.analysis = Analysis(subject, seed, confidence)
        self.at_once = parts is None and len(subject.test) <= CHUNK_ROWS

    @cached_property
    def sample(self) -> "Evaluator":
        """Few enough rows to search on. It is this evaluator itself where all rows are so few."""
        if self.at_once:
            return self
        whole = self.subject
        count = max(1, min(_SEARCH_ROWS, CHUNK_ROWS) * whole.people // len(whole.test))
        people = stream(self._seed, "search").permutation(whole.people)[:count]
        subject = whole.only(whole.rows_of(np.sort(people)))
        return Evaluator(subject, self._seed, self._confidence, None)

    def evaluate(self, query: Query, work: Work) -> Summary:
        subject = self.subject
        rule_sets = [rule_set.parameters for rule_set in query.rule_sets]
        name = hashlib.sha256(repr((rule_sets, query.sampled_regions)).encode()).hexdigest()
        if self.parts:
            return self._evaluate_parts(self.parts, query, name, work)
        if self.at_once:
            return self._evaluate_here(query, name, work)
        chunks = chunks_of(subject)

        def task(number: int) -> tuple[Subject, int, int]:
            # The model goes to each worker once, not with every chunk.
            return replace(subject.only(chunks[number]), model=None), number, len(chunks)  # type: ignore[arg-type]

        pieces = [
            Piece(f"{name} chunk {i} of {len(chunks)}", partial(task, i), len(rows))
            for i, rows in enumerate(chunks)
        ]
        shared = subject.model, query
        each = work.perform(
            "Test rows",
            _summarise_chunk,
            shared,
            pieces,
            KINDS,
            seconds_each=_SECONDS_PER_CHUNK,
            probe=self._probe(query),
        )
        return reduce(add, each)

    def _probe(self, query: Query) -> Probe | None:
        """None for a model that answers at random, which has a finding of its own."""
        subject = self.subject
        count = max(min(_PROBED_ROWS, subject.batch_rows), len(query.rule_sets))
        rows = stream(self._seed, "probe rows").integers(len(subject.test), size=count)
        return Probe(partial(_probed, subject.only(rows), query)) if subject.repeatable else None

    def _evaluate_here(self, query: Query, name: str, work: Work) -> Summary:
        """In this process, where what the analysis finds can serve later questions."""
        if (found := work.checkpoints.load(name, KINDS)) is None:
            found = summarise(self.subject, query, self.analysis, work.progress)
            work.checkpoints.save(name, found)
        return found

    def _evaluate_parts(self, parts: Parts, query: Query, name: str, work: Work) -> Summary:
        pieces = [
            Piece(f"{name} part {i}", partial(int, i)) for i in range(len(parts.folder.parts))
        ]
        shared = self.subject.only(np.arange(1)), parts, query
        seconds = _SECONDS_PER_CHUNK * parts.folder.rows / CHUNK_ROWS / len(pieces)
        each = work.perform(
            "Parquet files",
            _summarise_part,
            shared,
            pieces,
            KINDS,
            seconds_each=seconds,
            probe=self._probe(query),
        )
        whole, subject, by_part = None, self.subject, []
        known = subject.model.input_values
        spellings = _Spellings({*subject.domains, *(known.vocabularies if known else ())})
        for found in map(spellings.applied, each):
            by_part.append((found.rows, found.findings))
            whole = whole + found if whole else found
        assert whole is not None
        counts: Counter[tuple[str, str]] = Counter()
        for rows in whole.dropped:
            counts[rows.table, rows.reason] += rows.rows
        dropped = [DroppedRows(table=t, rows=n, reason=reason) for (t, reason), n in counts.items()]
        return replace(whole, findings=merged_over_parts(by_part), dropped=dropped)
