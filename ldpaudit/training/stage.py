"""The training stage: performs every run, measures the candidates, and reports what limits them.

Copies of the model learn from randomised rows, and predict the test rows, clean or randomised too.
Each candidate is compared with the baseline, which is the same copies with the same seeds trained
on the clean rows.

A team that collects under LDP trains on noisy rows and serves noisy rows. For such a candidate, the
stage also measures the accuracy with noise at one end only, and the gain over collecting nothing,
paired by row. Its total ε is that of a person in the training set. One who is served spends the
features' part of it, and one who is at both ends spends both, unless the first response is kept.
"""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain, islice

import numpy as np

from ldpaudit import stage
from ldpaudit.attach.subject import Subject
from ldpaudit.errors import InputError
from ldpaudit.gate.limits import Gate
from ldpaudit.mechanisms.encodings import ENCODINGS
from ldpaudit.metrics import intervals
from ldpaudit.metrics.measuring import Fields, measure
from ldpaudit.metrics.ranking import RowScores, most_scored_rows
from ldpaudit.metrics.sums import Sums
from ldpaudit.metrics.tally import CORRECT, Predictions
from ldpaudit.models import ScoreKind
from ldpaudit.numerics import Ints
from ldpaudit.parallel.checkpoints import Piece, Work
from ldpaudit.parallel.payload import WorkerCheck
from ldpaudit.parallel.pool import one_thread
from ldpaudit.schema.candidates import OneEnd, TrainingCandidate
from ldpaudit.schema.findings import Finding, FindingKind
from ldpaudit.schema.options import Serve
from ldpaudit.schema.settings import Settings, Training
from ldpaudit.stage import StageResult
from ldpaudit.training.planning import plan_training
from ldpaudit.training.runs import Condition, Run, Runner

Runs = list[Run]

_KINDS = (Run, Finding, RowScores)
"""The types that a checkpoint of this stage may hold."""
_FEW_RUNS = 10
_SWAMPED = 0.25
_ACCURACY_GAP = 0.02

_BASELINE_DIFFERS = FindingKind(
    "baseline_differs",
    f"The retrained copy differs from your model by over {_ACCURACY_GAP} in accuracy, or on over "
    "10% of rows. It is serious where that gap in accuracy is sure",
    lambda sure, **_: "serious" if sure else "warning",
    "A copy trained on the clean training set has accuracy {retrained:.3f}, the model handed in "
    "{given:.3f}, and they agree on {agreement:.1%} of test rows. The training figures describe "
    "the copy. Check that the training set is the model's own. If the model was fitted in another "
    "way, as with sample weights, give a `recipe` that repeats it, or for a torch module `fit`.",
)
_TOO_FEW_RUNS = FindingKind(
    "few_runs",
    f"Under {_FEW_RUNS} training runs",
    "warning",
    "Each training candidate has only {runs} run(s). An outcome that none of them met is not in "
    "the intervals; use {least} or more.",
)
_ONE_CLASS = FindingKind(
    "one_class_runs",
    "Runs were left with a single class",
    "warning",
    "With {candidate}, {count} of {runs} runs were left with one class. Each counts as a model "
    "that always predicts it.",
)
_RECONSTRUCTION_SWAMPED = FindingKind(
    "reconstruction_swamped",
    "Noise swamps the reconstruction",
    "warning",
    "With {candidate}, noise swamps the reconstruction: the negative counts that were set to zero "
    "add up to {negative_share:.3g} times the rows. Compare the correction `none`.",
)
_NOT_CONVERGED = FindingKind(
    "not_converged",
    "Fits stopped before they converged",
    "info",
    "With {candidate}, fitting stopped before it converged in {count} of {runs} runs.",
)
_STARTING_WEIGHTS = FindingKind(
    "own_weights",
    "Runs start from the module's own weights, and ε does not protect what those learnt",
    "serious",
    "Every run starts from the module's own weights. What they learnt from these people's true "
    "data is not protected by ε, and makes the loss from randomising look smaller. Set `weights` "
    'to "fresh", or accept this finding if they were trained on other people.',
)
_USER_FIT = FindingKind(
    "own_fit",
    "Your function did the training, and the audit cannot see what it used",
    "info",
    "The copies were trained by the user's own function. The audit cannot see whether it used "
    "other data, or chose among models by their test score.",
)
_LABELS_SERVED = FindingKind(
    "labels_served_clean",
    "The setting `labels` randomises no input, so its served rows are clean whatever `serve` is",
    "warning",
    "The setting labels randomises no input, so what it calls served private is scored on the "
    "clean test rows. The settings features and both have noise at both ends.",
)


class TrainingStage(stage.Stage):
    """Runs every training condition and the baselines, and measures each candidate."""

    def __init__(
        self, subject: Subject, settings: Settings, options: Training, *, with_inference: bool
    ) -> None:
        self._subject, self._settings, self._options = subject, settings, options
        self._evidence, budget = stage.evidence_of(settings), settings.audit.budget
        self.trainer, self._conditions = plan_training(subject, options, budget, with_inference)
        self.runs, self.serves_noise = options.runs, any(c.serves_noise for c in self._conditions)
        self._custom = {m.name for c in self._conditions for m in c.rule_set.custom_mechanisms}
        if options.fit or self._custom:
            self.unhashed_code = "your `fit` function" if options.fit else "your own mechanism"
        self.why_no_scores = stage.why_no_scores(subject, self.trainer.score_kind)
        share = most_scored_rows(subject.classes.width, options.runs) / len(subject.test)
        self.scored_rows = stage.rows_to_score(subject, share, settings.audit.seed)

    def run(self, work: Work, earlier: StageResult, scoring: Gate | None) -> StageResult:
        conditions, findings = self._conditions, list(earlier.findings)
        if scoring and not self.why_no_scores and len(self.scored_rows):
            conditions = [_with_scored(condition, scoring) for condition in conditions]
        rows = self.scored_rows if any(condition.scored for condition in conditions) else None
        runner = Runner(self._subject, self.trainer, self._settings.audit.seed, conditions, rows)
        try:
            batches = sweep("Training runs", runner, [None, *conditions], self.runs, work)
            baseline, candidates = next(batches), []
        except InputError as error:
            if self._subject.bad_training_cells:
                raise InputError(*self._subject.bad_training_cells) from error
            raise
        findings += self._baseline_findings(baseline)
        for condition, runs in zip(conditions, batches, strict=True):
            for serve in condition.serve:
                fields = self._fields(condition, serve, runs, baseline)
                if serve == "private" and condition.serves_noise and earlier.without:
                    fields |= self._comparisons(condition, runs, baseline, earlier.without)
                candidates.append(TrainingCandidate(**fields))
            findings += run_findings(condition.name, runs)
        findings += self._setting_findings()
        scores = [run.scores["clean"] for run in baseline if run.scores]
        answers = stage.Answers(_predictions(baseline), scores, self.trainer.score_kind)
        return replace(earlier, findings=findings, training=candidates, baseline=answers)

    def _fields(self, condition: Condition, serve: Serve, runs: Runs, baseline: Runs) -> Fields:
        """Measure a condition's runs against the baseline's, on clean or randomised test rows."""
        subject, rule_set = self._subject, condition.rule_set
        clean = _predictions(baseline)
        private = _predictions(runs, condition if serve == "private" else None)
        choices = {"setting": condition.setting, "correction": condition.correction}
        if serve != "clean":  # Stored ids of clean serving do not hold the choice.
            choices["serve"] = serve
        precisions = {run.precision for run in (*baseline, *runs) if run.precision}
        mechanisms = self._options.audited(condition.setting, any_numeric=bool(subject.numeric))
        tally = stage.tally_of(subject, Predictions.of_runs(clean, private))
        if serve in runs[0].scores:
            tally = tally.with_scores(
                stage.population_of(subject).only(self.scored_rows),
                [run.scores["clean"] for run in baseline],
                {0: [run.scores[serve] for run in runs]},
                trained=True,
                are_probabilities=self.trainer.score_kind is ScoreKind.PROBABILITIES,
            )
        fields = stage.rule_fields(rule_set) | choices
        fields["id"] = stage.candidate_id("training", rule_set, **choices)
        fields["namesake"] = stage.namesake(rule_set, mechanisms)
        fields["precision"] = ", ".join(sorted(precisions)) or None
        fields |= {"runs": len(runs), "collapsed_runs": collapsed_runs(clean, private)}
        return measure(tally, "training", self._evidence, fields)

    def _comparisons(
        self, condition: Condition, runs: Runs, baseline: Runs, without: stage.Answers
    ) -> Fields:
        """Compare a candidate that has noise in both training and serving with its alternatives.

        That gives its accuracy with noise at one end only, and its gain over collecting nothing.
        """
        clean, alpha = _predictions(baseline), self._evidence.alpha
        ends = _predictions(runs), _predictions(baseline, condition)
        training, serving = (intervals.level(self._accuracies(clean, end), alpha) for end in ends)
        paired = self._accuracies(without.classes, _predictions(runs, condition))
        one_end = OneEnd(training=training.estimate(), serving=serving.estimate())
        return {"one_end": one_end, "gain": intervals.change(paired, alpha).estimate()}

    def _accuracies(self, first: Ints, second: Ints) -> Sums:
        """Sum the correct answers of two sets of predictions, paired by run and by test row."""
        predictions = Predictions.of_runs(np.broadcast_to(first, second.shape), second)
        return stage.tally_of(self._subject, predictions).everyone.by_group(CORRECT)

    def _baseline_findings(self, runs: Sequence[Run]) -> Iterator[Finding]:
        """Check that the copies trained on clean rows resemble the user's model."""
        subject, copies = self._subject, _predictions(runs)
        correct = self._accuracies(subject.clean, copies)
        gap = intervals.change(correct, self._evidence.alpha).absolute()
        agreement = (copies == subject.clean)[:, subject.reported].mean()
        if gap.value[0] > _ACCURACY_GAP or agreement < 0.9:
            accuracies = {"retrained": correct.private_mean[0], "given": correct.clean_mean[0]}
            is_sure = gap.lower[0] >= _ACCURACY_GAP
            yield _BASELINE_DIFFERS(**accuracies, agreement=agreement, sure=is_sure)
        if len(runs) < _FEW_RUNS:
            yield _TOO_FEW_RUNS(runs=len(runs), least=_FEW_RUNS)
        yield from run_findings("the clean baseline", runs)

    def _setting_findings(self) -> Iterator[Finding]:
        """Report the settings that limit what the figures show."""
        options = self._options
        yield from (stage.CUSTOM_MECHANISM(mechanism=name) for name in sorted(self._custom))
        if set(options.mechanisms) - {"rr", *ENCODINGS} and not self._subject.numeric:
            yield stage.ONLY_RR()
        if any("private" in c.serve and not c.serves_noise for c in self._conditions):
            yield _LABELS_SERVED()
        if options.weights == "own":
            yield _STARTING_WEIGHTS()
        if options.fit:
            yield _USER_FIT()


def _with_scored(condition: Condition, scoring: Gate) -> Condition:
    """Mark the ways of serving a condition whose candidates the gate selects."""
    keys = {"setting": condition.setting, "training_mechanism": condition.rule_set.mechanism}
    selects = partial(scoring.selects, "training", epsilon=condition.rule_set.epsilon)
    scored = [serve for serve in condition.serve if selects(keys | {"serve": serve})]
    return replace(condition, scored=tuple(scored))


def collapsed_runs(clean: Ints, private: Ints) -> int:
    """Count the runs that gave every test row one class, though their baseline did not."""
    return int(((np.ptp(private, axis=1) == 0) & (np.ptp(clean, axis=1) > 0)).sum())


def run_findings(candidate: str, runs: Sequence[Run]) -> Iterator[Finding]:
    """Report what went wrong in a candidate's runs."""
    if count := sum(run.one_class for run in runs):
        yield _ONE_CLASS(candidate=candidate, count=count, runs=len(runs))
    if (negative := np.mean([run.negative_share for run in runs])) > _SWAMPED:
        yield _RECONSTRUCTION_SWAMPED(candidate=candidate, negative_share=negative)
    if count := sum(not run.converged for run in runs):
        yield _NOT_CONVERGED(candidate=candidate, count=count, runs=len(runs))
    yield from dict.fromkeys(finding for run in runs for finding in run.findings)


def _perform(runner: Runner, task: tuple[Condition | None, range]) -> list[Run]:
    """Perform one block of runs. This is the function that workers call."""
    with one_thread() if runner.trainer.single_threaded else nullcontext():
        return runner.perform(*task)


def _pieces(runner: Runner, conditions: Sequence[Condition | None], runs: int) -> Iterator[Piece]:
    """Split the runs into blocks, in a way that does not depend on workers or checkpoints."""
    for condition in conditions:
        name = condition and (condition.name, condition.rule_set.parameters)
        size = runner.block_size(condition)
        for block in (range(runs)[start : start + size] for start in range(0, runs, size)):
            yield Piece(f"runs {block} of {name}", partial(tuple, (condition, block)), len(block))


def sweep(
    step: str, runner: Runner, conditions: Sequence[Condition | None], runs: int, work: Work
) -> Iterator[list[Run]]:
    """Perform all runs of each condition, and yield them by condition. None is the baseline."""
    first, *rest = _pieces(runner, conditions, runs)
    total = len(conditions) * runs
    work.progress(step, 0, total)
    # The first run is timed here, to tell whether the others are worth workers.
    if (timed := work.checkpoints.load(first.name, _KINDS)) is None:
        work.checkpoints.save(first.name, timed := _perform(runner, first.task()))

    def report(_: str, done: int, __: int) -> None:
        work.progress(step, done + first.size, total)

    # Unless it is single-threaded, one fit already fills the cores or the GPU.
    jobs = work.pool.jobs if runner.trainer.single_threaded else work.pool.jobs or 1
    perform = Work(replace(work.pool, jobs=jobs), work.checkpoints, report).perform
    # A worker must reproduce the first run's predictions before it is trusted.
    task, run = (conditions[0], range(1)), timed[0]
    probe = WorkerCheck(lambda: _perform(runner, task)[0].predictions, run.predictions)
    others = perform(step, _perform, runner, rest, _KINDS, seconds_each=run.seconds, probe=probe)
    every = chain(timed, chain.from_iterable(others))
    while batch := list(islice(every, runs)):
        yield batch


def _predictions(runs: Sequence[Run], served_as: Condition | None = None) -> Ints:
    """Stack the predictions by run: for clean test rows, or for those that `served_as` serves."""
    if served_as and served_as.serves_noise:
        return np.array([run.served[served_as.serving_key] for run in runs])
    return np.array([run.predictions for run in runs])
