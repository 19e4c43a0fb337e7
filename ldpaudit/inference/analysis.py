"""Choosing the first method that applies to each candidate, and sampling where none does."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np

from ldpaudit.attach.subject import Subject
from ldpaudit.errors import InputError
from ldpaudit.inference import enumeration as responses
from ldpaudit.inference.enumeration import Enumeration
from ldpaudit.inference.linear.method import linear
from ldpaudit.inference.method import AUDIT_DRAWS, ClassProbabilities, Method
from ldpaudit.inference.networks import networks
from ldpaudit.inference.regions import SAMPLED_ROWS, Regions
from ldpaudit.inference.sampling import Sampler, sample_candidate, sample_regions, sample_rows
from ldpaudit.inference.tracing import Mismatch, spaced_rows
from ldpaudit.inference.trees import trees
from ldpaudit.mechanisms.rule_set import RuleSet
from ldpaudit.models.structure import ReadFailure, Structure, Unreadable
from ldpaudit.numerics import Floats, stream
from ldpaudit.progress import Meter, Progress, silent
from ldpaudit.schema.estimate import Basis, Estimate
from ldpaudit.schema.findings import Finding, FindingKind

METHODS: list[Callable[[Subject, Structure | None], Method | None]] = [
    trees,
    linear,
    networks,
    Enumeration,
]
"""In order of preference. Each gives None for a model that is not of its kind."""

_DRAWS_PER_ROW_ALONE = 20_000
_EXACT = 5e-7
_RANDOM = "the model's predictions are random"
_MISMATCH = FindingKind(
    "self_check_failed",
    "What was read from the model did not predict as it does, so it was not used",
    "warning",
    "Exact analysis was abandoned, because {reason}. No figure relies on it.",
)
_NOT_READ = FindingKind(
    "model_not_read",
    "A step refused the probe rows, or the library's insides were not as expected",
    "warning",
    "Exact analysis was abandoned, because {reason}. No figure relies on it.",
)

T = TypeVar("T")


@dataclass(frozen=True)
class Outcome:
    """One candidate's class probabilities by row, and how they were obtained."""

    probabilities: Floats
    average: Estimate
    worst: Estimate | None
    """None where it was not asked for."""
    method: str
    note: str | None = None
    error_bound: Floats | None = None
    """By row, the most by which its bounded probabilities may be off."""


class Analysis:
    """Inference for one subject. What does not depend on the candidate is found once and kept."""

    def __init__(self, subject: Subject, seed: int, confidence: float) -> None:
        self._subject, self._seed, self._confidence = subject, seed, confidence
        self.findings: list[Finding] = []
        self._reasons: list[str] = []
        """Why methods are out of use for every candidate."""
        self._proved: Regions | None = None
        self._sampled: dict[int, Regions] = {}
        self._filled: dict[tuple[Any, ...], Analysis] = {}

    def outcomes(
        self,
        rule_sets: Sequence[RuleSet],
        progress: Progress,
        *,
        trial: bool = False,
        worst: bool = True,
    ) -> Iterator[tuple[int, Outcome]]:
        """Yield each candidate's position and outcome, in order.

        A search's `trial` draws other random numbers than the audit does. Without `worst`, no
        draws are spent on finding the worst row.
        """
        subject = self._subject
        answers = sorted(self._solve(rule_sets, progress, AUDIT_DRAWS), key=lambda a: a[0])
        sampled = sum(isinstance(answer, str) for *_, answer in answers)
        meter = Meter(progress, "Inference by sampling", sampled, len(subject.test))
        for position, name, answer in answers:
            if isinstance(answer, str):
                sampler = self._sampler(rule_sets[position], "trial" if trial else "inference")
                sampler.advance = meter.advance
                q, average, lowest = sample_candidate(sampler, self._confidence, worst=worst)
                meter.finish()
                yield position, Outcome(q, average, lowest, "sampling", answer)
                continue
            value, lower, upper, basis = self._utility(answer)
            ends = np.where(subject.weights < 0, [upper, lower], [lower, upper])
            mean, low, high = np.average([value, *ends], 1, subject.weights)
            average = Estimate.between(mean, low, high, basis)
            if subject.copies:  # Any copy may be the true one, and one of each person's is.
                upper, basis = subject.copies.highest(upper), "bounded"
            least = Estimate.between(value.min(), lower.min(), upper.min(), basis)
            yield (
                position,
                Outcome(answer.probabilities, average, least, name, None, answer.error_bound),
            )

    def utility(self, rule_set: RuleSet, precision: float) -> tuple[Floats, Floats, Floats, Basis]:
        """Each row's utility, its limits and their basis."""
        ((_, _, found),) = self._solve([rule_set], silent, _DRAWS_PER_ROW_ALONE)
        if isinstance(found, str):
            return *sample_rows(self._sampler(rule_set), self._confidence, precision), "sampled"
        return self._utility(found)

    def regions(self, most_sampled: int = SAMPLED_ROWS, progress: Progress = silent) -> Regions:
        """Proved regions for every row where that can be done, else sampled ones for some.

        A row with a gap has its box around the fill, and the box keeps the class that the row gets
        with the gap. It is empty where the fill alone changes that class.
        """
        subject = self._subject
        if self._with_gaps:
            return self._without_gaps(subject.fills).regions(most_sampled, progress)
        if not subject.repeatable:
            raise InputError(
                "The model's predictions are random, so it has no robustness regions. Fix its "
                "seed or turn its dropout off."
            )
        for method in list(self._methods):
            self._proved = self._proved or self._attempt(partial(method.regions, progress), method)
        if self._proved is not None:
            return self._proved
        size = max(1, min(most_sampled, subject.row_count) * subject.people // subject.row_count)
        if size not in self._sampled:
            rng = stream(self._seed, "regions")
            rows = subject.rows_of(np.sort(rng.choice(subject.people, size, replace=False)))
            self._sampled[size] = sample_regions(subject, rows, self._confidence, rng, progress)
        return self._sampled[size]

    def _utility(self, found: ClassProbabilities) -> tuple[Floats, Floats, Floats, Basis]:
        value = found.probabilities[np.arange(len(found.error_bound)), self._subject.clean]
        if found.error_bound.max() <= _EXACT:
            return value, value, value, "exact"
        lower, upper = (
            np.maximum(value - found.error_bound, 0),
            np.minimum(value + found.error_bound, 1),
        )
        return value, lower, upper, "bounded"

    def _sampler(self, rule_set: RuleSet, purpose: str = "inference") -> Sampler:
        rng = stream(self._seed, purpose, rule_set.mechanism, rule_set.epsilon)
        return Sampler(self._subject, rule_set, rng)

    @cached_property
    def _responses(self) -> responses.Responses:
        return responses.Responses(self._subject)

    @cached_property
    def _methods(self) -> list[Method]:
        subject, structure = self._subject, None
        if not subject.repeatable:
            self._reasons.append(_RANDOM)
            return []
        if subject.numeric:
            sample = subject.test.inputs(spaced_rows(subject), {})
            structure = self._attempt(partial(subject.model.structure, sample))
        else:
            self._reasons.append("no private column is numeric")
        made = (self._attempt(partial(make, subject, structure)) for make in METHODS)
        return [method for method in made if method]

    def _solve(
        self, rule_sets: Sequence[RuleSet], progress: Progress, draws: int
    ) -> Iterator[tuple[int, str, ClassProbabilities | str]]:
        """Each candidate's position, with a method's name and answer, or the reason to sample."""
        positions = defaultdict(list)
        for position, rule_set in enumerate(rule_sets):
            if not (parts := rule_set.parts):
                # What a column that is not collected starts from makes no difference.
                fills = {r.name: rule_set.fills[r.name] for r in rule_set.rules if r.epsilon}
                positions[self._without_gaps({**self._subject.fills, **fills})].append(position)
            elif self._subject.repeatable:
                yield position, responses.NAME, self._responses.solve(parts, progress, draws)
            else:
                yield position, "", _RANDOM
        for analysis, alike in positions.items():
            answers = analysis._by_methods([rule_sets[i] for i in alike], progress, draws)
            for i, name, answer in answers:
                yield alike[i], name, answer

    @cached_property
    def _with_gaps(self) -> list[str]:
        """The private columns and arrays that some test row lacks."""
        subject = self._subject
        return [
            name
            for name, columns in subject.layout.gather(subject.domains).items()
            if any(subject.test.private[column].missing.any() for column in columns)
        ]

    def _without_gaps(self, fills: Mapping[str, Any]) -> "Analysis":
        """The analysis of the rows as a standard mechanism gets them. No method meets a gap."""
        if not self._with_gaps:
            return self
        fills = {name: fills[name] for name in self._with_gaps}
        if (key := tuple(fills.values())) not in self._filled:
            self._filled[key] = Analysis(self._subject.filled(fills), self._seed, self._confidence)
            self._filled[key].findings = self.findings
        return self._filled[key]

    def _by_methods(
        self, rule_sets: Sequence[RuleSet], progress: Progress, draws: int
    ) -> Iterator[tuple[int, str, ClassProbabilities | str]]:
        unsolved: dict[int, list[str]] = {position: [] for position in range(len(rule_sets))}
        for method in list(self._methods):
            if not unsolved:
                return
            work = partial(method.solve, [rule_sets[i] for i in unsolved], progress, draws)
            for position, answer in zip(
                list(unsolved), self._attempt(work, method) or [], strict=False
            ):
                if isinstance(answer, str):
                    unsolved[position].append(answer)
                else:
                    del unsolved[position]
                    yield position, method.name, answer
        for position, reasons in unsolved.items():
            yield position, "", ", and ".join(self._reasons + reasons)

    def _attempt(self, work: Callable[[], T], method: Method | None = None) -> T | None:
        """Only `Unreadable` is a reason to fall back. The method is then not used again."""
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # The model's own `predict` has given them already.
                return work()
        except Unreadable as reason:
            self._reasons.append(str(reason))
            if kind := {Mismatch: _MISMATCH, ReadFailure: _NOT_READ}.get(type(reason)):
                self.findings.append(kind(reason=str(reason)))
            if method:
                self._methods.remove(method)
            return None
