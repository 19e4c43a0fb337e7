"""Surveying a whole test set: at once, in chunks, or from a folder that the workers read."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from operator import add
from pathlib import Path

import numpy as np

from ldpaudit import survey as surveys
from ldpaudit.data.values import folded
from ldpaudit.errors import Problems
from ldpaudit.inference.analysis import Analysis
from ldpaudit.models import Model
from ldpaudit.schema import DroppedRows, Finding
from ldpaudit.seeds import stream
from ldpaudit.subject import DataOptions, Subject, attach
from ldpaudit.subject.sources import about_sources, read_sources, select_rows
from ldpaudit.survey import KINDS, Request, Survey, chunks_of, survey
from ldpaudit.work.pieces import Piece, Work

_SECONDS_PER_CHUNK = 6
_SEARCH_ROWS = 20_000
# These say something of the whole test set only when every part has them.
_OF_ALL_PARTS = ("constant_predictions", "class_not_in_test")


@dataclass(frozen=True)
class Parts:
    """A folder of Parquet files, with what is needed to attach the model to each."""

    paths: list[Path]
    rows: int
    options: DataOptions
    needed: list[str]
    groups: list[str]


def _survey_chunk(shared: tuple[Model, Request], task: tuple[Subject, int, int]) -> Survey:
    (model, request), (chunk, number, count) = shared, task
    return survey(replace(chunk, model=model), request.share(number, count))


def _survey_part(shared: tuple[Subject, Parts, Request], number: int) -> Survey:
    (like, parts, request), problems = shared, Problems()
    sources = read_sources(
        parts.paths[number], None, parts.options, parts.needed, parts.groups, problems
    )
    problems.raise_if_any()
    table, label = sources.tables["test"], parts.options.label
    if parts.options.drop_unlabelled and table.frame[label].isna().all():
        dropped = DroppedRows(table="test", rows=len(table.frame), reason="they have no label")
        findings = list(about_sources([], [dropped]))
        return Survey(0, [], findings, np.empty(0), dropped=[*sources.dropped, dropped])
    select_rows(sources, parts.options, problems)
    subject = attach(like.model, sources, parts.options, like.domains, problems)
    request, chunks = request.share(number, len(parts.paths)), chunks_of(subject)
    each = (
        survey(subject.only(rows), request.share(i, len(chunks))) for i, rows in enumerate(chunks)
    )
    whole = reduce(add, each)
    return replace(
        whole, findings=[*subject.findings, *dict.fromkeys(whole.findings)], dropped=subject.dropped
    )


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

    def applied(self, found: Survey) -> Survey:
        candidates = []
        for own in found.candidates:
            groupings = [
                replace(g, values=[tuple(map(self._name, g.columns, v)) for v in g.values])
                for g in own.tally.groupings
            ]
            candidates.append(replace(own, tally=replace(own.tally, groupings=groupings)))
        return replace(found, candidates=candidates)


class Scanner:
    def __init__(self, subject: Subject, seed: int, confidence: float, parts: Parts | None) -> None:
        """With `parts`, the subject holds the first of them only."""
        self.subject, self.parts, self._seed, self._confidence = subject, parts, seed, confidence
        self.analysis = Analysis(subject, seed, confidence)
        self.at_once = parts is None and len(subject.test) <= surveys.CHUNK_ROWS

    @cached_property
    def sample(self) -> "Scanner":
        """Few enough rows to search on. It is this scanner itself where all rows are so few."""
        if self.at_once:
            return self
        rows = stream(self._seed, "search").permutation(len(self.subject.test))
        subject = self.subject.only(np.sort(rows[: min(_SEARCH_ROWS, surveys.CHUNK_ROWS)]))
        return Scanner(subject, self._seed, self._confidence, None)

    def scan(self, request: Request, work: Work) -> Survey:
        subject = self.subject
        plans = [(p.mechanism, p.epsilon, p.epsilon_by_column) for p in request.plans]
        name = hashlib.sha256(
            repr((plans, request.sampled_regions, request.trial)).encode()
        ).hexdigest()
        if self.parts:
            return self._scan_parts(self.parts, request, name, work)
        if self.at_once:
            return self._scan_here(request, name, work)
        chunks = chunks_of(subject)

        def task(number: int) -> tuple[Subject, int, int]:
            # The model goes to each worker once, not with every chunk.
            return replace(subject.only(chunks[number]), model=None), number, len(chunks)  # type: ignore[arg-type]

        pieces = [
            Piece(f"{name} chunk {i} of {len(chunks)}", partial(task, i), len(rows))
            for i, rows in enumerate(chunks)
        ]
        shared = subject.model, request
        each = work.perform(
            "Test rows", _survey_chunk, shared, pieces, KINDS, seconds_each=_SECONDS_PER_CHUNK
        )
        return reduce(add, each)

    def _scan_here(self, request: Request, name: str, work: Work) -> Survey:
        """In this process, where what the analysis finds can serve later questions."""
        if (found := work.checkpoints.load(name, KINDS)) is None:
            found = survey(self.subject, request, self.analysis, work.progress)
            work.checkpoints.save(name, found)
        return found

    def _scan_parts(self, parts: Parts, request: Request, name: str, work: Work) -> Survey:
        pieces = [Piece(f"{name} part {i}", partial(int, i)) for i in range(len(parts.paths))]
        shared = self.subject.only(np.arange(1)), parts, request
        seconds = _SECONDS_PER_CHUNK * parts.rows / surveys.CHUNK_ROWS / len(pieces)
        each = work.perform(
            "Parquet files", _survey_part, shared, pieces, KINDS, seconds_each=seconds
        )
        alike: dict[tuple[str, str], list[tuple[Path, Finding]]] = defaultdict(list)
        whole, subject = None, self.subject
        settled = {*subject.domains, *subject.model.vocabularies(subject.test.features)}
        spellings, with_rows = _Spellings(settled), 0
        for path, found in zip(parts.paths, each, strict=True):
            for finding in found.findings:
                alike[finding.code, re.sub(r"(?<!\w)\d[\d,.]*", "", finding.message)].append(
                    (path, finding)
                )
            found, with_rows = spellings.applied(found), with_rows + bool(found.rows)
            whole = whole + found if whole else found
        assert whole is not None
        counts: Counter[tuple[str, str]] = Counter()
        for rows in whole.dropped:
            counts[rows.table, rows.reason] += rows.rows
        dropped = [DroppedRows(table=t, rows=n, reason=reason) for (t, reason), n in counts.items()]
        findings = [f for seen in alike.values() if (f := _for_all_parts(seen, with_rows))]
        return replace(whole, findings=findings, dropped=dropped)


def _for_all_parts(seen: Sequence[tuple[Path, Finding]], parts: int) -> Finding | None:
    path, finding = max(seen, key=lambda pair: pair[1].severity == "serious")
    if len(seen) >= parts and len({own for _, own in seen}) == 1 and finding.code != "rows_dropped":
        return finding if " rows" not in finding.message else _in_part(finding, path, len(seen))
    return None if finding.code in _OF_ALL_PARTS else _in_part(finding, path, len(seen))


def _in_part(finding: Finding, path: Path, files: int) -> Finding:
    others = f", and likewise in {files - 1} other files" if files > 1 else ""
    return finding.model_copy(update={"message": f"In {path.name}{others}: {finding.message}"})
