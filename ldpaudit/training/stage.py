"""The training stage: copies of the model learn from randomised rows, and predict the test rows,
clean or randomised too.

Performing every run of the training stage.
"""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np

from ldpaudit.attach.subject import Subject
from ldpaudit.errors import InputError, describe
from ldpaudit.metrics import intervals
from ldpaudit.metrics.sums import Sums
from ldpaudit.metrics.tally import CORRECT, Predictions
from ldpaudit.numerics import Ints
from ldpaudit.parallel.checkpoints import Piece, Work
from ldpaudit.parallel.payload import Probe
from ldpaudit.parallel.pool import one_thread
from ldpaudit.schema.candidates import OneEnd, TrainingCandidate
from ldpaudit.schema.findings import Finding
from ldpaudit.schema.options import Serve
from ldpaudit.schema.settings import Settings, Training
from ldpaudit.stage import (
    Stage,
    StageResult,
    candidate_id,
    candidate_record,
    evidence_of,
    namesake,
    tally_of,
)
from ldpaudit.training.collection import uncollected_rules
from ldpaudit.training.findings import (
    RANDOM_WITHOUT,
    baseline_findings,
    no_gain,
    option_findings,
    own_mechanisms,
    run_findings,
)
from ldpaudit.training.planning import plan_training
from ldpaudit.training.runs import Condition, Run, Runner

_KINDS = (Run, Finding)


def _perform(runner: Runner, task: tuple[Condition | None, range]) -> list[Run]:
    with one_thread() if runner.trainer.single_threaded else nullcontext():
        return runner.perform(*task)


def _first_predictions(condition: Condition | None, runner: Runner) -> Ints:
    return _perform(runner, (condition, range(1)))[0].predictions


def _pieces(runner: Runner, conditions: Sequence[Condition | None], runs: int) -> Iterator[Piece]:
    """Blocks depend on the settings alone, and so not on workers or checkpoints."""
    for condition in conditions:
        name = condition and (condition.name, condition.rule_set.parameters)
        size = runner.block_size(condition)
        for block in (range(runs)[start : start + size] for start in range(0, runs, size)):
            yield Piece(f"runs {block} of {name}", partial(tuple, (condition, block)), len(block))


def sweep(
    step: str, runner: Runner, conditions: Sequence[Condition | None], runs: int, work: Work
) -> Iterator[list[Run]]:
    """Each condition's runs. None stands for the clean baseline."""
    first, *rest = _pieces(runner, conditions, runs)
    total = len(conditions) * runs
    work.progress(step, 0, total)
    # The first run is timed here, to tell whether the others are worth workers.
    if (timed := work.checkpoints.load(first.name, _KINDS)) is None:
        work.checkpoints.save(first.name, timed := _perform(runner, first.task()))

    pool, progress = work.pool, work.progress
    if not runner.trainer.single_threaded:  # One fit already fills the cores, or the GPU.
        pool = replace(pool, jobs=pool.jobs or 1)
    work = replace(
        work, pool=pool, progress=lambda _, done, __: progress(step, done + first.size, total)
    )
    probe = Probe(partial(_first_predictions, conditions[0], runner), timed[0].predictions)
    others = work.perform(
        step, _perform, runner, rest, _KINDS, seconds_each=timed[0].seconds, probe=probe
    )
    every = chain(timed, chain.from_iterable(others))
    while batch := list(islice(every, runs)):
        yield batch


def _predictions(runs: Sequence[Run], served_as: Condition | None = None) -> Ints:
    """By run and test row."""
    if served_as and served_as.serves_noise:
        return np.array([run.served[served_as.serving_key] for run in runs])
    return np.array([run.predictions for run in runs])


class TrainingStage(Stage):
    def __init__(
        self, subject: Subject, settings: Settings, options: Training, *, with_inference: bool
    ) -> None:
        self._subject, self._settings, self._options = subject, settings, options
        self._trainer, self._conditions = plan_training(
            subject, options, settings.audit.budget, with_inference=with_inference
        )
        if options.fit:
            self.unhashed_code = "your `fit` function"
        elif own_mechanisms(self._conditions):
            self.unhashed_code = "your own mechanism"

    def run(self, work: Work, so_far: StageResult) -> StageResult:
        subject, options, conditions = self._subject, self._options, self._conditions
        runner = Runner(subject, self._trainer, self._settings.audit.seed, conditions)
        findings, without = list(so_far.findings), None
        runs_without: list[Run] = []
        try:
            if any("private" in condition.serve for condition in conditions):
                without, runs_without = self._without(runner, work, findings)
            batches = sweep("Training runs", runner, [None, *conditions], options.runs, work)
            baseline, candidates = next(batches), []
        except InputError as error:
            if subject.bad_training_cells:
                raise InputError(*subject.bad_training_cells) from error
            raise
        findings += baseline_findings(subject, baseline, evidence_of(self._settings).alpha)
        for condition, runs in zip(conditions, batches, strict=True):
            for serve in condition.serve:
                more = {}
                if serve == "private" and condition.serves_noise:
                    more = self._both_ends(condition, runs, baseline, runs_without)
                candidates.append(self._candidate(condition, serve, runs, baseline, **more))
            findings += run_findings(condition.name, runs)
        findings += option_findings(subject, options, conditions)
        uncollected = None
        if without:
            uncollected = self._candidate(without, "private", runs_without, baseline)
            findings += run_findings("no private column", runs_without)
            findings += no_gain(candidates, uncollected)
        return replace(so_far, findings=findings, training=candidates, without=uncollected)

    def _without(
        self, runner: Runner, work: Work, findings: list[Finding]
    ) -> tuple[Condition, list[Run]]:
        """A constant is as good as no column, while a model may overfit to random values."""

        def attempt(*, constant: bool) -> tuple[Condition, list[Run]]:
            rule_set = uncollected_rules(self._subject, constant=constant)
            condition = Condition("features", "none", rule_set, ("private",))
            step = "Training without the private columns"
            (runs,) = sweep(step, runner, [condition], self._options.runs, work)
            return condition, runs

        try:
            return attempt(constant=True)
        except InputError as error:
            findings.append(RANDOM_WITHOUT(error=describe(error.__cause__ or error, cells=0)))
        return attempt(constant=False)

    def _both_ends(
        self, condition: Condition, runs: list[Run], baseline: list[Run], without: list[Run]
    ) -> dict[str, Any]:
        def paired(first: Ints, second: Ints) -> Sums:
            tally = tally_of(self._subject, Predictions.of_runs(first, second))
            return tally.everyone.by_group(CORRECT)

        alpha, clean = evidence_of(self._settings).alpha, _predictions(baseline)
        training, serving = (
            intervals.level(paired(clean, own), alpha).estimate()
            for own in (_predictions(runs), _predictions(baseline, condition))
        )
        gain = intervals.change(paired(_predictions(without), _predictions(runs, condition)), alpha)
        return {"one_end": OneEnd(training=training, serving=serving), "gain": gain.estimate()}

    def _candidate(
        self, condition: Condition, serve: Serve, runs: list[Run], baseline: list[Run], **more: Any
    ) -> TrainingCandidate:
        subject, rule_set = self._subject, condition.rule_set
        clean = _predictions(baseline)
        private = _predictions(runs, condition if serve == "private" else None)
        choices = {"setting": condition.setting, "correction": condition.correction}
        if serve != "clean":  # Stored ids of clean serving do not hold the choice.
            choices["serve"] = serve
        precisions = {run.precision for run in (*baseline, *runs) if run.precision}
        mechanisms = self._options.audited(condition.setting, any_numeric=bool(subject.numeric))
        return candidate_record(
            TrainingCandidate,
            rule_set,
            tally_of(subject, Predictions.of_runs(clean, private)),
            self._settings,
            id=candidate_id("training", rule_set, **choices),
            namesake=namesake(rule_set, mechanisms),
            runs=len(runs),
            collapsed_runs=int(
                ((np.ptp(private, axis=1) == 0) & (np.ptp(clean, axis=1) > 0)).sum()
            ),
            precision=", ".join(sorted(precisions)) or None,
            **choices,
            **more,
        )
