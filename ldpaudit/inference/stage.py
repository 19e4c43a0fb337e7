"""The inference stage: the model stays as it is, and its inputs arrive randomised.

It makes a candidate of each mechanism and ε, and of any plan, has an `Evaluator` analyse them
together, and builds their records.

Over 50,000 test rows, each chunk of rows is analysed on its own, possibly by a worker, and reduced
to a `Summary`. Summaries add up, so memory grows with the table but not with rows times candidates.
Only the model's scores, where they are wanted, are passed on by row, for at most a million rows.
Rows that differ only in private columns are put side by side, and share one analysis.

The methods' budgets apply to each chunk, and the result names the weakest method that any chunk
used. Sampled intervals split their error rate over the chunks. Seeds belong to the chunk, so the
result is the same whoever does the work. A worker first predicts up to 1,000 rows, as they are and
randomised, which must match the caller's predictions. A single chunk stays in the calling process.

Each worker reads whole files of a folder on its own. Findings add up over the files, and group
names that differ only in case or spaces are one group across files too. The searches use a seeded
sample of 20,000 rows.
"""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, reduce
from operator import add

import numpy as np
import pandas as pd

from ldpaudit import stage
from ldpaudit.attach.asking import check_classes, check_same_inputs
from ldpaudit.attach.attaching import Parts, attach
from ldpaudit.attach.inspection import merged_over_parts
from ldpaudit.attach.people import REPEATED_PEOPLE
from ldpaudit.attach.provenance import check_same_threshold
from ldpaudit.attach.subject import Subject
from ldpaudit.data.columns import folded
from ldpaudit.data.model_types import dropped_findings
from ldpaudit.data.rows import check_client_reading
from ldpaudit.domains import Domain
from ldpaudit.errors import InputError, Problems, suggestion
from ldpaudit.gate.limits import Gate
from ldpaudit.inference.analysis import Analysis, check_can_ask
from ldpaudit.inference.cells import private_values
from ldpaudit.inference.regions import SAMPLED_ROWS, TOLERANCE, decision_surface
from ldpaudit.inference.sampling import clean_scores, noisy_scores
from ldpaudit.mechanisms import MECHANISMS, Mechanism
from ldpaudit.mechanisms.rule_set import Budget, RuleSet, make_rule_set, plan_rules
from ldpaudit.metrics.measuring import measure_all
from ldpaudit.metrics.ranking import RowScores, ScoredRows, most_scored_rows
from ldpaudit.metrics.registry import SCORES
from ldpaudit.metrics.sums import Sums
from ldpaudit.metrics.tally import CORRECT, Breakdown, Predictions, Tally
from ldpaudit.models import Model, ScoreKind
from ldpaudit.numerics import Floats, Ints, stream
from ldpaudit.parallel.checkpoints import Piece, Work
from ldpaudit.parallel.pool import WorkerCheck, one_thread
from ldpaudit.plans.plan import Plan
from ldpaudit.progress import Progress, silent
from ldpaudit.schema.candidates import InferenceCandidate
from ldpaudit.schema.estimate import AverageAndWorst, Basis, Estimate
from ldpaudit.schema.findings import Finding, FindingKind
from ldpaudit.schema.result import DroppedRows, RegionSummary
from ldpaudit.schema.settings import Inference, Settings
from ldpaudit.stage import StageResult, population_of, rows_to_score

CHUNK_ROWS = 50_000

_SECONDS_PER_CHUNK = 6
_SEARCH_ROWS = 20_000
_PROBED_ROWS = 1_000
_QUANTILES = (0, 0.05, 0.25, 0.5, 0.75, 0.95, 1)
_BASES: list[Basis] = ["exact", "bounded", "sampled", "approximate"]


@dataclass(frozen=True)
class Query:
    """The candidates to analyse, and how."""

    rule_sets: Sequence[RuleSet]
    seed: int
    confidence: float
    sampled_regions: int = SAMPLED_ROWS
    """The rows to sample where regions cannot be proved; 0 for no regions at all."""
    worst: bool = True
    """Whether to sample for the worst row. Otherwise it is only bounded by the average."""
    scored: Sequence[int] = ()
    """The positions of the candidates whose noisy scores are wanted too."""
    total_rows: int = 0
    """The rows of the whole test set, where this query is put to a part of it."""

    def share(self, number: int, count: int) -> "Query":
        """The query for one of `count` chunks: other draws, and a part of the error rate."""
        if count == 1:
            return self
        seed = int(stream(self.seed, "chunk", number).integers(2**62))
        confidence = 1 - (1 - self.confidence) / count
        rows = math.ceil(self.sampled_regions / count)
        return replace(self, seed=seed, confidence=confidence, sampled_regions=rows)


@dataclass
class CandidateSummary:
    """One candidate's utility and region mass over some rows, and the method that gave them.

    The fields have the names of those in the candidate's record.
    """

    utility: AverageAndWorst
    method: str
    method_note: str | None
    region_mass: AverageAndWorst | None = None


@dataclass
class Summary:
    """The analysis of some rows. Across chunks, every field but `candidates` adds up with `+`."""

    rows: int
    weight: float
    tally: Tally
    """Of all candidates together."""
    candidates: list[CandidateSummary]
    findings: list[Finding]
    radii: list[Floats] = field(default_factory=list)
    """By chunk, one per row that has a region; NaN with no numeric column."""
    region_weight: float = 0.0
    proved: int = 0
    empty: int = 0
    """The weight of the rows that have a region, and how many of those are proved, or empty."""
    dropped: list[DroppedRows] = field(default_factory=list)

    def __add__(self, other: "Summary") -> "Summary":
        def joined(first: CandidateSummary, second: CandidateSummary) -> CandidateSummary:
            utility = _joined(first.utility, second.utility, self.weight, other.weight)
            mass, weights = first.region_mass, (self.region_weight, other.region_weight)
            mass = mass and second.region_mass and _joined(mass, second.region_mass, *weights)
            weaker = max(first, second, key=lambda c: _BASES.index(c.utility.average.basis))
            return replace(weaker, utility=utility, region_mass=mass)

        sums = {name: value + getattr(other, name) for name, value in vars(self).items()}
        sums["candidates"] = list(map(joined, self.candidates, other.candidates))
        return Summary(**sums)

    def regions(self) -> RegionSummary | None:
        """The result's record of the regions, if any were found."""
        if not (rows := sum(map(len, self.radii))):
            return None
        radii = np.concatenate(self.radii)
        quantiles = {f"{q:g}": float(np.quantile(radii, q)) for q in _QUANTILES}
        return RegionSummary(
            rows=rows,
            proved_share=self.proved / rows,
            empty_share=self.empty / rows,
            radius_quantiles=None if np.isnan(radii).any() else quantiles,
            tolerance=None if self.proved == rows else TOLERANCE,
        )


_FileSummary = tuple[Summary | None, list[Finding], list[DroppedRows]]
"""One file of a folder. It has no summary if none of its rows has a label."""


_TALLY_KINDS = Tally, Breakdown, Sums, ScoredRows, RowScores
_KINDS = Summary, CandidateSummary, AverageAndWorst, Finding, DroppedRows, *_TALLY_KINDS
"""The classes that a checkpoint of a summary holds."""


def _joined(first: AverageAndWorst, second: AverageAndWorst, *weights: float) -> AverageAndWorst:
    """Combine two chunks. Where the limits of both hold, so do their weighted means and minima."""

    def joined(combine: Callable[..., Floats], *both: Estimate) -> Estimate:
        basis = max((estimate.basis for estimate in both), key=_BASES.index)
        numbers = np.array([[each.value, each.lower, each.upper] for each in both], dtype=float)
        value, lower, upper = combine(numbers, axis=0)
        if basis == "approximate":
            return Estimate.approximate(value)
        return Estimate.between(value, lower, upper, basis)

    return AverageAndWorst(
        average=joined(partial(np.average, weights=weights), first.average, second.average),
        worst=joined(np.min, first.worst, second.worst),
    )


def chunks_of(subject: Subject) -> list[Ints]:
    """Split the test rows into chunks of equal size, keeping rows that share an analysis close."""
    count = min(math.ceil(len(subject.test) / CHUNK_ROWS), subject.people)
    people = np.argsort(subject.as_reported().patterns[1], kind="stable")
    if subject.persons is not None:  # Sums add up only where no person is in two chunks.
        people = pd.unique(subject.persons[subject.reported][people])
    return list(map(subject.rows_of, np.array_split(people, count)))


def _with_scores(tally: Tally, subject: Subject, query: Query, analysis: Analysis) -> Tally:
    """Add the scores that the query asks for: of all rows, or of a sample if they are too many."""
    total = query.total_rows or len(subject.test)
    scored_total = min(total, most_scored_rows(subject.classes.width))
    rows = rows_to_score(subject, scored_total / total, query.seed)
    if not len(rows):
        return tally
    is_whole, private = len(rows) == len(subject.test), {}
    subject = subject if is_whole else subject.only(rows)
    for position in query.scored:
        rule_set = query.rule_sets[position]
        rng = stream(query.seed, "scores", rule_set.mechanism, rule_set.epsilon)
        kept = analysis.responses if is_whole and rule_set.parts else None
        private[position] = [noisy_scores(subject, rule_set, rng, scored_total, kept=kept)]
    are_probabilities = subject.score_kind is ScoreKind.PROBABILITIES
    people, clean = population_of(subject), [clean_scores(subject)]
    return tally.with_scores(people, clean, private, are_probabilities=are_probabilities)


def summarise(
    subject: Subject, query: Query, analysis: Analysis | None = None, progress: Progress = silent
) -> Summary:
    """Analyse all test rows of a subject. An existing `analysis` of it saves repeating work."""
    analysis = analysis or Analysis(subject, query.seed, query.confidence)
    candidates = []
    # Candidates that are tallied together need the same scores.
    any_asks = any(rule_set.question for rule_set in query.rule_sets)
    everyone = np.ones(len(subject.test), dtype=bool) if any_asks else None

    def predictions() -> Iterator[Predictions]:
        """One candidate at a time, as each holds a probability per row and class."""
        for _, outcome in analysis.outcomes(query.rule_sets, progress, worst=query.worst):
            worst = outcome.worst or Estimate.between(0, 0, outcome.average.upper or 0)
            utility = AverageAndWorst(average=outcome.average, worst=worst)
            candidates.append(CandidateSummary(utility, outcome.method, outcome.note))
            q, bound = outcome.probabilities, outcome.error_bound
            asked = everyone if outcome.asked is None else outcome.asked
            yield replace(Predictions.of_probabilities(subject.clean, q, bound), asked=asked)

    with one_thread("blas"):  # The last bits of a matrix product depend on the number of threads.
        tally = Tally.of_candidates(population_of(subject), predictions(), SCORES)
        tally = _with_scores(tally, subject, query, analysis) if query.scored else tally
        wanted = query.sampled_regions and subject.repeatable
        regions = analysis.regions(query.sampled_regions, progress) if wanted else None
    weights = subject.weights
    summary = Summary(subject.row_count, weights.sum(), tally, candidates, list(analysis.findings))
    if regions is None:
        return summary
    for candidate, rule_set in zip(candidates, query.rule_sets, strict=True):
        candidate.region_mass = None if rule_set.plan else regions.mass_summary(subject, rule_set)
    reported = subject.reported[regions.rows]
    summary.radii, summary.region_weight = [regions.radii[reported]], weights[regions.rows].sum()
    summary.proved = int(reported.sum()) * regions.proved
    summary.empty = int(regions.empty[reported].sum())
    return summary


def _probe_predictions(sample: Subject, query: Query) -> Ints:
    """Predict some rows as they are, and then each as randomised by one of the candidates."""
    rows, rng = np.arange(len(sample.test)), stream(query.seed, "probe")
    shares = np.array_split(rows, len(query.rule_sets))
    with one_thread():
        predictions = [sample.predict(rows, {})]
        for rule_set, some in zip(query.rule_sets, shares, strict=True):
            if rule := rule_set.question:  # The model is given the cells' typical values.
                cells = rng.integers(len(rule.tuples), size=len(some))
                values = {name: typical[cells] for name, typical in rule.responses.items()}
            else:
                values = rule_set.sample(private_values(sample, some), rng)
            predictions.append(sample.predict(some, values))
    return np.concatenate(predictions)


def _summarise_chunk(shared: tuple[Model, Query], task: tuple[Subject, int, int]) -> Summary:
    (model, query), (chunk, number, count) = shared, task
    return summarise(replace(chunk, model=model), query.share(number, count))


def _summarise_file(shared: tuple[Subject, Parts, Query], number: int) -> _FileSummary:
    """Read one file of a folder, attach it like the subject that is given, and analyse it."""
    (like, parts, query), problems = shared, Problems()
    data = parts.load(number, problems)
    if len(data.tables[0].frame) == 0:
        return None, dropped_findings(data.dropped), data.dropped
    subject = replace(attach(like.model, data, like.domains, problems), fills=like.fills)
    for plan in filter(None, (rule_set.plan for rule_set in query.rule_sets)):
        check_client_reading(plan, subject.test.private)
    query, chunks = query.share(number, len(parts.folder.parts)), chunks_of(subject)
    each = (summarise(subject.only(c), query.share(i, len(chunks))) for i, c in enumerate(chunks))
    summary = reduce(add, each)
    return summary, [*subject.findings, *summary.findings], subject.dropped


def _joined_files(files: Iterable[_FileSummary], subject: Subject) -> Summary:
    """Add up a folder's files. Variants of a group's name take the first spelling that is met."""
    known = subject.model.input_values
    # The model or the domain has already decided how these columns are spelled.
    settled = {*subject.domains, *(known.vocabularies if known else ())}
    spellings: dict[tuple[str, str], str] = {}

    def spelled(column: str, text: str) -> str:
        return text if column in settled else spellings.setdefault((column, folded(text)), text)

    whole, findings = None, []
    counts: Counter[tuple[str, str]] = Counter()
    for summary, its_findings, its_dropped in files:
        findings.append((summary.rows if summary else 0, its_findings))
        for rows in its_dropped:
            counts[rows.table, rows.reason] += rows.rows
        if summary:
            groupings = [
                replace(sums, groups=[tuple(map(spelled, sums.columns, g)) for g in sums.groups])
                for sums in summary.tally.groupings
            ]
            summary.tally = replace(summary.tally, groupings=groupings)
            whole = whole + summary if whole else summary
    assert whole is not None
    dropped = [DroppedRows(table=t, rows=n, reason=reason) for (t, reason), n in counts.items()]
    return replace(whole, findings=merged_over_parts(findings), dropped=dropped)


class Evaluator:
    """Answers queries about a test set of any size, and reuses checkpoints.

    Where the test set is a folder, `parts` reads its files and `subject` holds a sample of rows.
    """

    def __init__(self, subject: Subject, seed: int, confidence: float, parts: Parts | None) -> None:
        self.subject, self.parts, self._seed, self._confidence = subject, parts, seed, confidence
        self.analysis = Analysis(subject, seed, confidence)
        self.at_once = parts is None and len(subject.test) <= CHUNK_ROWS

    @cached_property
    def sample(self) -> "Evaluator":
        """An evaluator of few enough rows to search on: this one itself, if it has so few."""
        if self.at_once:
            return self
        whole = self.subject
        count = max(1, min(_SEARCH_ROWS, CHUNK_ROWS) * whole.people // len(whole.test))
        people = stream(self._seed, "search").permutation(whole.people)[:count]
        subject = whole.only(whole.rows_of(np.sort(people)))
        return Evaluator(subject, self._seed, self._confidence, None)

    def evaluate(self, query: Query, work: Work) -> Summary:
        """Analyse all test rows: in this process if they are few, and otherwise by the workers."""
        subject, rule_sets = self.subject, [rule_set.parameters for rule_set in query.rule_sets]
        asked = rule_sets, query.sampled_regions, list(query.scored)
        name = hashlib.sha256(repr(asked).encode()).hexdigest()
        if self.at_once:  # What the analysis finds can then serve later queries.
            if (summary := work.checkpoints.load(name, _KINDS)) is None:
                summary = summarise(subject, query, self.analysis, work.progress)
                work.checkpoints.save(name, summary)
            return summary
        total = self.parts.folder.rows if self.parts else len(subject.test)
        query = replace(query, total_rows=total)
        perform = partial(work.perform, kinds=_KINDS, probe=self._probe(query))
        if parts := self.parts:
            count = len(parts.folder.parts)
            pieces = [Piece(f"{name} part {i}", partial(int, i)) for i in range(count)]
            like = subject.only(np.arange(1)), parts, query
            seconds = _SECONDS_PER_CHUNK * total / CHUNK_ROWS / count
            files = perform("Parquet files", _summarise_file, like, pieces, seconds_each=seconds)
            return _joined_files(files, subject)
        chunks = chunks_of(subject)

        def task(number: int) -> tuple[Subject, int, int]:
            # The model goes to each worker once, not with every chunk.
            return replace(subject.only(chunks[number]), model=None), number, len(chunks)  # type: ignore[arg-type]

        pieces = [
            Piece(f"{name} chunk {i} of {len(chunks)}", partial(task, i), len(rows))
            for i, rows in enumerate(chunks)
        ]
        shared, seconds = (subject.model, query), _SECONDS_PER_CHUNK
        each = perform("Test rows", _summarise_chunk, shared, pieces, seconds_each=seconds)
        return reduce(add, each)

    def _probe(self, query: Query) -> WorkerCheck | None:
        """A test that a worker's copy of the model predicts as this one does.

        There is none for a model that answers at random, which has a finding of its own.
        """
        subject = self.subject
        count = max(min(_PROBED_ROWS, subject.batch_rows), len(query.rule_sets))
        rows = stream(self._seed, "probe rows").integers(len(subject.test), size=count)
        predictions = partial(_probe_predictions, subject.only(rows), query)
        return WorkerCheck(predictions) if subject.repeatable else None


_DEPLOYED_NOT_AUDITED = FindingKind.warning(
    "deployed_not_audited",
    "No candidate gives an input the ε at which it was already randomised",
    "The deployed system collects {column} at ε = {epsilon:g}, and no candidate does. Add that to "
    "the inference stage's `epsilons`.",
)
_DEPLOYED_WITH_GAPS = FindingKind.serious(
    "deployed_with_gaps",
    "An input that was already randomised has missing values, which no candidate would send",
    "The deployed system left {column} missing in some test rows, so its ε does not cover whether "
    "a value is missing. Every candidate replaces such a value by `fill` before the noise, so none "
    "is that system. Make the deployed system do so too.",
)


def inference_rules(
    subject: Subject,
    mechanism: type[Mechanism],
    epsilon: float,
    budget: Budget,
    delta: float,
    domains: Mapping[str, Domain] | None = None,
) -> RuleSet:
    """The rules of one candidate. `domains` replace the subject's, to give other shares of ε."""
    domains, arrays = domains or subject.private, subject.layout.wide
    return make_rule_set(
        mechanism, epsilon, domains, budget, arrays=arrays, fills=subject.fills, delta=delta
    )


def checked_plan_rules(subject: Subject, plan: Plan) -> RuleSet:
    """The rules of a given plan, after checking that its audit would speak for the real system."""
    stage.refuse_arrays(subject)
    rules = plan_rules(plan, subject.domains)
    check_client_reading(plan, subject.test.private)
    if rule := rules.question:
        check_can_ask(subject)
        check_same_threshold(plan.provenance, subject.model)
        check_classes(rule.questions, [] if subject.classes.open else subject.classes.values)
        check_same_inputs(plan, rule.questions, subject, rule.responses)
    return rules


def _with_shares(domains: Mapping[str, Domain], options: Inference) -> dict[str, Domain]:
    """Apply the `shares` and `fill` of the inference settings to the domains."""
    problems, changed = Problems(), dict(domains)
    for name in {**options.shares, **options.fill}:
        with problems.collect(f"{'shares' if name in options.shares else 'fill'}: {name!r}: "):
            if name not in domains:
                raise InputError(f"this is not a private column. {suggestion(name, domains)}")
            share = options.shares.get(name, domains[name].share * domains[name].collect)
            changed[name] = domains[name].with_share(share, options.fill.get(name))
    problems.raise_if_any()
    return changed


def _not_audited(subject: Subject, candidates: Sequence[InferenceCandidate]) -> Iterator[Finding]:
    """Warn where no candidate is the deployed system that already randomised an input."""
    for name, column in subject.collected.items():
        spent = [c.epsilon_by_column.get(name, 0) for c in candidates if not c.plan]
        if name in subject.domains and not any(math.isclose(e, column.epsilon) for e in spent):
            yield _DEPLOYED_NOT_AUDITED(column=name, epsilon=column.epsilon)
        if name in subject.domains and subject.test.private[name].missing.any():
            yield _DEPLOYED_WITH_GAPS(column=name)


def audit_rules(
    evaluator: Evaluator,
    settings: Settings,
    rule_sets: Sequence[RuleSet],
    work: Work,
    mechanisms: Sequence[type[Mechanism]] = (),
    regions: bool = False,
    *,
    worst: bool = True,
    scored: Sequence[int] = (),
) -> tuple[list[InferenceCandidate], Summary]:
    """Analyse some candidates together. Returns their records, and the summary behind them.

    `mechanisms` are all those of the audit, so that two with one name can be numbered. The
    candidates at the positions `scored` get the metrics of scores too, where those can be measured.
    """
    audit = settings.audit
    scored = () if stage.why_no_scores(evaluator.subject) else scored
    scored = [position for position in scored if not rule_sets[position].question]
    query = Query(rule_sets, audit.seed, audit.confidence, SAMPLED_ROWS * regions, worst, scored)
    summary = evaluator.evaluate(query, work)
    fields = [stage.rule_fields(rule_set, mechanisms) for rule_set in rule_sets]
    for record, rule_set, candidate in zip(fields, rule_sets, summary.candidates, strict=True):
        record["id"] = stage.candidate_id("inference", rule_set)
        record.update(vars(candidate), utility=dict(candidate.utility))
    records = measure_all(summary.tally, "inference", stage.evidence_of(settings), fields)
    # Where true values are estimated from responses, even the rows' own average is not exact.
    for record in records if evaluator.subject.copies else ():
        record["utility"]["average"] = record["utility"]["population"]
    return [InferenceCandidate(**record) for record in records], summary


class InferenceStage(stage.Stage):
    """Audits the candidates that the `[inference]` settings describe."""

    def __init__(self, evaluator: Evaluator, settings: Settings, options: Inference) -> None:
        self.evaluator, self.settings, self.options = evaluator, settings, options
        subject, self.budget = evaluator.subject, options.budget or settings.audit.budget
        self.domains = _with_shares(subject.private, options)
        self.mechanisms = options.audited(any_numeric=bool(subject.numeric))
        planned = [
            inference_rules(subject, kind, e, self.budget, options.delta, self.domains).checked()
            for kind in self.mechanisms
            for e in options.epsilons
        ]
        if options.plan:
            planned.append(checked_plan_rules(subject, options.plan))
        self._rule_sets = list({stage.candidate_id("inference", r): r for r in planned}.values())
        self._custom = [kind.name for kind in self.mechanisms if kind.name not in MECHANISMS]
        self.unhashed_code = "your own mechanism" if self._custom else None
        self.why_no_scores = stage.why_no_scores(subject)

    def run(self, work: Work, earlier: StageResult, scoring: Gate | None) -> StageResult:
        subject, options = self.evaluator.subject, self.options
        choices = enumerate(({"mechanism": r.mechanism}, r.epsilon) for r in self._rule_sets)
        scored = [at for at, choice in choices if scoring and scoring.selects("inference", *choice)]
        asked = self._rule_sets, work, self.mechanisms, options.regions
        candidates, summary = audit_rules(self.evaluator, self.settings, *asked, scored=scored)
        setup = earlier.setup.model_copy(update={"inference_budget": options.budget})
        findings = list(earlier.findings)
        if self.evaluator.parts:  # The subject is only a sample of the folder's rows.
            everyone = summary.tally.everyone
            whole = {
                "test_rows": summary.rows,
                "classes": everyone.classes,
                "classes_in_test": int((everyone.by_cell(CORRECT).rows > 0).sum()),
                "dropped_rows": summary.dropped,
            }
            setup = setup.model_copy(update=whole)
            findings = [finding for finding in findings if finding.code == REPEATED_PEOPLE.code]
        findings += [stage.CUSTOM_MECHANISM(mechanism=name) for name in self._custom]
        chosen = "mechanisms" in options.model_fields_set and options.mechanisms != ("rr",)
        findings += [stage.ONLY_RR()] if chosen and not subject.numeric else []
        findings += _not_audited(subject, candidates)
        regions = summary.regions()
        surface = decision_surface(subject.as_reported()) if regions else None
        if surface:  # Other files may have brought more classes.
            places = [*map(setup.classes.index, earlier.setup.classes), len(setup.classes)]
            classes = [[places[label] for label in line] for line in surface.classes]
            surface = surface.model_copy(update={"classes": classes})
        return StageResult(setup, findings + summary.findings, candidates, regions, surface)
