"""The training stage: copies of the model learn from randomised rows, and predict the test rows,
clean or randomised too."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ldpaudit.arrays import Ints
from ldpaudit.errors import InputError, describe
from ldpaudit.figures import intervals
from ldpaudit.figures.sums import Sums
from ldpaudit.figures.tally import CORRECT, Predictions
from ldpaudit.parallel.pieces import Work
from ldpaudit.schema.candidates import OneEnd, TrainingCandidate
from ldpaudit.schema.findings import Finding
from ldpaudit.schema.options import Serve
from ldpaudit.schema.settings import Settings, Training
from ldpaudit.stages.base import (
    Stage,
    StageResult,
    candidate_id,
    candidate_record,
    evidence_of,
    tally_of,
)
from ldpaudit.stages.mechanism_checks import namesake
from ldpaudit.stages.training.findings import (
    RANDOM_WITHOUT,
    baseline_findings,
    no_gain,
    option_findings,
    own_mechanisms,
    run_findings,
)
from ldpaudit.stages.training.planning import plan_training
from ldpaudit.stages.training.rule_sets import uncollected_rules
from ldpaudit.stages.training.runs import Condition, Run, Runner
from ldpaudit.stages.training.sweep import sweep
from ldpaudit.subject import Subject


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
        fields: dict[str, Any] = {"training": candidates}
        if without:
            fields["without"] = self._candidate(without, "private", runs_without, baseline)
            findings += run_findings("no private column", runs_without)
            findings += no_gain(candidates, fields["without"])
        return StageResult(so_far.fields | fields, findings, so_far.setup)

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
