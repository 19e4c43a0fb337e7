"""Finds each candidate's class probabilities by the first method that applies, or else by sampling.

For a test row x, a model h and a mechanism M, every inference metric follows from the probabilities
P[h(M(x)) = c] of the classes c, where h is the model's own `predict`. Utility is that probability
at the clean prediction, which is made on the unclipped row, and accuracy is that at the true label.

A method that reads the model's structure (`trees`, `linear` or `networks`) is tried first, and then
enumeration. Each may refuse a model or a candidate, and its reason goes into the result. A plan is
always enumerated or sampled. What a method finds depends on neither the mechanism nor ε, so a
further candidate, as in the search for the least ε, costs little.

A result is `exact` where every row's error bound is negligible, and otherwise `bounded`. That
describes the mathematical mechanism. Above about ε = 70, a stretch of outputs is narrower than the
spacing of floats, so a floating-point sampler can differ for a row that sits exactly on a cut.
"""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np

from ldpaudit.attach.subject import Subject
from ldpaudit.errors import InputError
from ldpaudit.inference.enumeration import Enumeration, Responses
from ldpaudit.inference.linear import linear_method
from ldpaudit.inference.method import AUDIT_DRAWS, Answer, ClassProbabilities, Method
from ldpaudit.inference.regions import SAMPLED_ROWS, Regions
from ldpaudit.inference.sampling import Sampler, sample_regions
from ldpaudit.inference.tracing import Mismatch, TracedModel
from ldpaudit.mechanisms.rule_set import RuleSet
from ldpaudit.models.structure import Network, ReadFailure, TreeEnsemble, Unreadable
from ldpaudit.numerics import Bools, Floats, stream
from ldpaudit.progress import Meter, Progress, silent
from ldpaudit.schema.estimate import Basis, Estimate
from ldpaudit.schema.findings import Finding, FindingKind

_DRAWS_PER_ROW_ALONE = 20_000
_EXACT = 5e-7
_RANDOM = "the model's predictions are random"
_REFUSED = "The model's predictions are random, so {}. Fix its seed or turn its dropout off."
_ABANDONED = "Exact analysis was abandoned, because {reason}. No figure relies on it."
_MISMATCH = FindingKind.warning(
    "self_check_failed", "What was read from the model did not predict as it does", _ABANDONED
)
_NOT_READ = FindingKind.warning(
    "model_not_read", "A step refused the probe rows, or the library was not understood", _ABANDONED
)

T = TypeVar("T")
_Answer = tuple[str, Answer]
"""A method's name, with its probabilities or with the reason to sample instead."""


def _by_structure(subject: Subject) -> Method:
    """Read the model's trees, layers or coefficients, and return the method for those."""
    if not subject.numeric:
        raise Unreadable("no private column is numeric")
    traced = TracedModel(subject)
    # These two import numba, which takes half a second.
    if isinstance(traced.scorer, TreeEnsemble):
        from ldpaudit.inference.trees import Trees

        return Trees(traced)
    if isinstance(traced.scorer, Network):
        from ldpaudit.inference.networks import PiecewiseLinear

        return PiecewiseLinear(traced, traced.scorer, "network")
    return linear_method(traced)


METHODS: list[Callable[[Subject], Method]] = [_by_structure, Enumeration]
"""In order of preference. Each raises `Unreadable` for a model that it cannot handle."""


def check_can_ask(subject: Subject) -> None:
    """Refuse a model whose questions would differ from one call to the next."""
    if not subject.repeatable:
        raise InputError(_REFUSED.format("a plan that asks cannot be audited"))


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
    asked: Bools | None = None
    """Under a plan that asks, it marks the rows that are asked."""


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
        answers = self._solve(rule_sets, progress, AUDIT_DRAWS)
        sampled = sum(isinstance(answer, str) for _, answer in answers)
        meter = Meter(progress, "Inference by sampling", sampled, len(subject.test))
        for position, (name, answer) in enumerate(answers):
            if isinstance(answer, str):
                sampler = self._sampler(rule_sets[position], "trial" if trial else "inference")
                sampler.advance = meter.advance
                q, average, lowest = sampler.candidate(self._confidence, worst)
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
            q, bound = answer.probabilities, answer.error_bound
            yield position, Outcome(q, average, least, name, None, bound, answer.asked)

    def utility(self, rule_set: RuleSet, precision: float) -> tuple[Floats, Floats, Floats, Basis]:
        """Each row's utility, its limits and their basis."""
        ((_, answer),) = self._solve([rule_set], silent, _DRAWS_PER_ROW_ALONE)
        if isinstance(answer, str):
            return *self._sampler(rule_set).each_row(self._confidence, precision), "sampled"
        return self._utility(answer)

    def regions(self, most_sampled: int = SAMPLED_ROWS, progress: Progress = silent) -> Regions:
        """Proved regions for every row where that can be done, else sampled ones for some.

        A row with a gap has its box around the fill, and the box keeps the class that the row gets
        with the gap. It is empty where the fill alone changes that class.
        """
        subject = self._subject
        if self._with_gaps:
            return self._without_gaps(subject.fills).regions(most_sampled, progress)
        if not subject.repeatable:
            raise InputError(_REFUSED.format("it has no robustness regions"))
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

    def _utility(self, answer: ClassProbabilities) -> tuple[Floats, Floats, Floats, Basis]:
        bound = answer.error_bound
        value = answer.probabilities[np.arange(len(bound)), self._subject.clean]
        if bound.max() <= _EXACT:
            return value, value, value, "exact"
        return value, np.maximum(value - bound, 0), np.minimum(value + bound, 1), "bounded"

    def _sampler(self, rule_set: RuleSet, purpose: str = "inference") -> Sampler:
        rng = stream(self._seed, purpose, rule_set.mechanism, rule_set.epsilon)
        return Sampler(self._subject, rule_set, rng)

    @cached_property
    def responses(self) -> Responses:
        """The predictions and scores under plans' responses, which later plans reuse."""
        return Responses(self._subject)

    @cached_property
    def _methods(self) -> list[Method]:
        """The methods that are still in use, in order of preference."""
        if not self._subject.repeatable:
            self._reasons.append(_RANDOM)
            return []
        made = (self._attempt(partial(make, self._subject)) for make in METHODS)
        return [method for method in made if method]

    def _solve(self, rule_sets: Sequence[RuleSet], progress: Progress, draws: int) -> list[_Answer]:
        """Answer for each candidate. Those that fill missing values alike are solved together."""
        answers: dict[int, _Answer] = {}
        alike: dict[Analysis, dict[int, RuleSet]] = defaultdict(dict)
        for position, rule_set in enumerate(rule_sets):
            if rule := rule_set.question:
                check_can_ask(self._subject)
                answers[position] = Enumeration.name, self.responses.solve_questions(rule, progress)
            elif rule_set.parts and not self._subject.repeatable:
                answers[position] = "sampling", _RANDOM
            elif parts := rule_set.parts:
                answers[position] = Enumeration.name, self.responses.solve(parts, progress, draws)
            else:  # What a column that is not collected starts from makes no difference.
                fills = {r.name: rule_set.fills[r.name] for r in rule_set.rules if r.epsilon}
                alike[self._without_gaps({**self._subject.fills, **fills})][position] = rule_set
        for analysis, unsolved in alike.items():
            answers.update(analysis._by_methods(unsolved, progress, draws))
        return [answers[position] for position in range(len(rule_sets))]

    @cached_property
    def _with_gaps(self) -> list[str]:
        """The private columns and arrays that some test row lacks."""
        private = self._subject.test.private
        lacking = [name for name, column in private.items() if column.missing.any()]
        return list(self._subject.layout.gather(lacking))

    def _without_gaps(self, fills: Mapping[str, Any]) -> "Analysis":
        """The analysis of the same rows with missing values filled, so no method meets one."""
        if not self._with_gaps:
            return self
        fills = {name: fills[name] for name in self._with_gaps}
        if (key := tuple(fills.values())) not in self._filled:
            self._filled[key] = Analysis(self._subject.filled(fills), self._seed, self._confidence)
            self._filled[key].findings = self.findings
        return self._filled[key]

    def _by_methods(
        self, unsolved: dict[int, RuleSet], progress: Progress, draws: int
    ) -> Iterator[tuple[int, _Answer]]:
        """Offer the candidates to each method in turn, and yield the answers by position."""
        refusals: dict[int, list[str]] = defaultdict(list)
        for method in list(self._methods):
            work = partial(method.solve, list(unsolved.values()), progress, draws)
            answers = self._attempt(work, method) if unsolved else None
            for position, answer in zip(list(unsolved), answers or [], strict=False):
                if isinstance(answer, str):
                    refusals[position].append(answer)
                else:
                    del unsolved[position]
                    yield position, (method.name, answer)
        for position in unsolved:
            yield position, ("sampling", ", and ".join(self._reasons + refusals[position]))

    def _attempt(self, work: Callable[[], T], method: Method | None = None) -> T | None:
        """Run some work. If it raises `Unreadable`, note why, drop the `method`, and return None.

        Any other error is a fault, and must not turn into a fallback.
        """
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
