"""Inference over a whole test set: at once, in chunks, or from a folder that the workers read."""

import hashlib
from collections import Counter
from dataclasses import replace
from functools import cached_property, partial, reduce
from operator import add

import numpy as np

from ldpaudit.arrays import Ints
from ldpaudit.data.as_written import check_client_reading
from ldpaudit.data.typed import dropped_findings
from ldpaudit.data.values import folded
from ldpaudit.errors import Problems
from ldpaudit.mechanisms.plans.rule import parts_of
from ldpaudit.models import Model
from ldpaudit.parallel.pieces import Piece, Work
from ldpaudit.parallel.pool import one_thread
from ldpaudit.parallel.probe import Probe
from ldpaudit.parallel.seeds import stream
from ldpaudit.schema.setup import DroppedRows
from ldpaudit.stages.inference import summary
from ldpaudit.stages.inference.analysis import Analysis
from ldpaudit.stages.inference.summary import KINDS, Query, Summary, chunks_of, summarise
from ldpaudit.subject import Subject, attach
from ldpaudit.subject.inspection import merged_over_parts
from ldpaudit.subject.intake import Parts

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
        self.at_once = parts is None and len(subject.test) <= summary.CHUNK_ROWS

    @cached_property
    def sample(self) -> "Evaluator":
        """Few enough rows to search on. It is this evaluator itself where all rows are so few."""
        if self.at_once:
            return self
        whole = self.subject
        count = max(1, min(_SEARCH_ROWS, summary.CHUNK_ROWS) * whole.people // len(whole.test))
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
        seconds = _SECONDS_PER_CHUNK * parts.folder.rows / summary.CHUNK_ROWS / len(pieces)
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
