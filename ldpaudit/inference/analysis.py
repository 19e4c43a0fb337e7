"""Choosing the best method for each candidate, and running it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ldpaudit.arrays import Floats
from ldpaudit.errors import InputError
from ldpaudit.estimate import Basis, Estimate
from ldpaudit.inference import enumeration
from ldpaudit.inference.cells import weigh
from ldpaudit.inference.enumeration import Outputs
from ldpaudit.inference.proved_regions import prove_regions
from ldpaudit.inference.regions import SAMPLED_ROWS, Regions
from ldpaudit.inference.sampled_regions import sample_regions
from ldpaudit.inference.sampling import Sampler, sample_candidate, sample_rows
from ldpaudit.mechanisms.plan import Plan
from ldpaudit.progress import Progress, silent
from ldpaudit.schema import AverageAndWorst
from ldpaudit.seeds import stream
from ldpaudit.subject import Subject

# Enumeration may cost this many predictions in all, or more where sampling would too.
_FREE_PREDICTIONS = 20_000_000
_DRAWS_PER_ROW_IN_AUDIT = 500
_DRAWS_PER_ROW_ALONE = 20_000


@dataclass(frozen=True)
class Outcome:
    """One candidate's class probabilities by row, and how they were obtained."""

    probabilities: Floats
    utility: AverageAndWorst
    method: str
    note: str | None = None
    slack: float = 0.0


class Analysis:
    """Inference for one subject. Regions are found once and kept."""

    def __init__(self, subject: Subject, seed: int, confidence: float) -> None:
        self._subject, self._seed, self._confidence = subject, seed, confidence
        self.findings: list = []
        self._proved: Regions | None = None
        self._sampled: dict[int, Regions] = {}

    def outcomes(
        self, plans: Sequence[Plan], progress: Progress, *, regions: bool
    ) -> Iterator[tuple[int, Outcome]]:
        """Each plan's position and outcome. With `regions`, the same cells prove those too."""
        shared: dict[bytes, tuple[Outputs, list[int]]] = {}
        sampled = []
        for position, plan in enumerate(plans):
            outputs = self._outputs(plan, _DRAWS_PER_ROW_IN_AUDIT)
            if isinstance(outputs, str):
                sampled.append((position, outputs))
            else:
                shared.setdefault(_key(outputs), (outputs, []))[1].append(position)

        for outputs, positions in shared.values():
            weighed = self._enumerate(outputs, [plans[i] for i in positions], progress, regions)
            for position, q in zip(positions, weighed, strict=True):
                kept = self._utility(q)
                average, worst = Estimate.exact(kept.mean()), Estimate.exact(kept.min())
                yield (
                    position,
                    Outcome(q, AverageAndWorst(average=average, worst=worst), "enumeration"),
                )

        for done, (position, reason) in enumerate(sampled):
            progress("Sampling", done, len(sampled))
            q, average, worst = sample_candidate(self._sampler(plans[position]), self._confidence)
            progress("Sampling", done + 1, len(sampled))
            yield (
                position,
                Outcome(q, AverageAndWorst(average=average, worst=worst), "sampling", reason),
            )

    def utility(self, plan: Plan, precision: float) -> tuple[Floats, Floats, Floats, Basis]:
        """Each row's utility, its limits and their basis."""
        outputs = self._outputs(plan, _DRAWS_PER_ROW_ALONE)
        if isinstance(outputs, str):
            return *sample_rows(self._sampler(plan), self._confidence, precision), "sampled"
        kept = self._utility(self._enumerate(outputs, [plan], silent, False)[0])
        return kept, kept, kept, "exact"

    def regions(self, most_sampled: int = SAMPLED_ROWS, progress: Progress = silent) -> Regions:
        """Proved regions for every row where that can be done, else sampled ones for some."""
        subject = self._subject
        if not subject.repeatable:
            raise InputError(
                "The model's predictions are random, so it has no robustness regions. Fix its "
                "seed or turn its dropout off."
            )
        whole = enumeration.whole_domains(subject)
        if self._proved is None and whole and self._affordable(whole, _DRAWS_PER_ROW_IN_AUDIT):
            self._enumerate(whole, [], progress, True)
        if self._proved is not None:
            return self._proved
        size = min(most_sampled, len(subject.test))
        if size not in self._sampled:
            rng = stream(self._seed, "regions")
            rows = np.sort(rng.choice(len(subject.test), size, replace=False))
            self._sampled[size] = sample_regions(subject, rows, self._confidence, rng, progress)
        return self._sampled[size]

    def _utility(self, q: Floats) -> Floats:
        return q[np.arange(len(q)), self._subject.clean]

    def _sampler(self, plan: Plan) -> Sampler:
        rng = stream(self._seed, "inference", plan.mechanism, plan.epsilon)
        return Sampler(self._subject, plan, rng)

    def _affordable(self, outputs: Outputs, draws_per_row: int) -> bool:
        size, subject = enumeration.count(outputs), self._subject
        allowed = max(_FREE_PREDICTIONS, draws_per_row * len(subject.test))
        return size <= enumeration.MOST_OUTPUTS and size * len(subject.patterns[0]) <= allowed

    def _outputs(self, plan: Plan, draws_per_row: int) -> Outputs | str:
        """The outputs to enumerate, or the reason to sample."""
        if not self._subject.repeatable:
            return "the model's predictions are random"
        whole = enumeration.whole_domains(self._subject)
        own = enumeration.outputs_of(self._subject, plan)
        for outputs in (whole, own):
            if outputs and self._affordable(outputs, draws_per_row):
                return outputs
        if own is None:
            return "the outputs are continuous"
        return f"{enumeration.count(own):,} outputs per row are too many to enumerate"

    def _enumerate(
        self, outputs: Outputs, plans: Sequence[Plan], progress: Progress, prove: bool
    ) -> Floats:
        subject, n = self._subject, len(self._subject.test)
        whole = enumeration.whole_domains(subject)
        regions = None
        if prove and self._proved is None and whole and _key(whole) == _key(outputs):
            regions = Regions.whole(subject, np.arange(n), proved=True)
        q, done = np.zeros((len(plans), n, subject.classes.width)), 0
        progress("Enumerating outputs", done, n)
        for tables in enumeration.enumerate_cells(subject, outputs):
            if plans:
                q[:, tables.rows] = weigh(tables, subject, plans)
            if regions is not None:
                prove_regions(tables, subject, regions)
            done += len(tables.rows)
            progress("Enumerating outputs", done, n)
        self._proved = self._proved or regions
        return q


def _key(outputs: Outputs) -> bytes:
    return b"|".join(values.tobytes() for values in outputs.values())
