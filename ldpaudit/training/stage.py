"""The training stage: performs every run, measures the candidates, and reports what limits them.

Copies of the model learn from randomised rows, and predict the test rows, clean or randomised too.
Each candidate is compared with the baseline, which is the same copies with the same seeds trained
on the clean rows.

A team that collects under LDP trains on noisy rows and serves noisy rows. For such a candidate, the
stage also measures the accuracy with noise at one end only, and the gain over collecting nothing,
paired by row. Its total ε is that of a person in the training set. One who is served spends the
features' part of it, and one who is at both ends spends both, unless the first response is kept.

A condition is a setting (labels, features or both), the rules that collect them at one ε, and a
correction. Every problem with the settings is raised here, before any model is fitted.

The correction `auto` is resolved for each candidate. It is `reconstruct` where that applies, the
table of counts averages at least ten rows per cell and the served rows are clean. Otherwise it is
`forward` where the labels are noisy and the model allows it, and otherwise `none`. A model that
will be served noisy features must learn how little to trust them, and reconstruction hides that.
The forward loss corrects labels only, so in the setting `features` it is named `none`.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain, islice, product
from typing import Any

import numpy as np

from ldpaudit import stage
from ldpaudit.attach.subject import Subject
from ldpaudit.data.columns import as_text
from ldpaudit.data.rows import check_client_reading
from ldpaudit.domains import TRAINING_LEVELS, Categorical, Domain
from ldpaudit.errors import InputError, Problems, listing
from ldpaudit.gate.limits import Gate
from ldpaudit.mechanisms import ENCODINGS, GridResponse
from ldpaudit.mechanisms.rule_set import Budget, RuleSet, make_rule_set, plan_epsilon, plan_rules
from ldpaudit.metrics import intervals
from ldpaudit.metrics.measuring import Fields, measure
from ldpaudit.metrics.ranking import RowScores, most_scored_rows
from ldpaudit.metrics.sums import Sums
from ldpaudit.metrics.tally import CORRECT, Predictions
from ldpaudit.models import ScoreKind
from ldpaudit.models.preprocessing import PreprocessedModel
from ldpaudit.models.torch.adapter import TorchModel
from ldpaudit.numerics import Ints
from ldpaudit.parallel.checkpoints import Piece, Work
from ldpaudit.parallel.pool import WorkerCheck, one_thread
from ldpaudit.plans.plan import Plan
from ldpaudit.schema.candidates import OneEnd, TrainingCandidate
from ldpaudit.schema.findings import Finding, FindingKind
from ldpaudit.schema.options import Serve, Setting
from ldpaudit.schema.settings import Settings, Training
from ldpaudit.stage import StageResult
from ldpaudit.training.runs import Collection, Condition, Run, Runner
from ldpaudit.training.tabular import TabularTrainer
from ldpaudit.training.trainer import Trainer

_MOST_CELLS = 20_000_000
"""The largest table of counts that is reconstructed."""
_DENSE_ROWS_PER_CELL = 10
"""`auto` reconstructs only a table whose cells average this many rows."""

NO_TRAINING_SET = (
    "Training is asked for, but there is no training set. Give one as `train`, or set `enabled` "
    "to false for training."
)


def plan_training(
    subject: Subject, options: Training, budget: Budget, with_inference: bool
) -> tuple[Trainer, list[Condition]]:
    """Choose the trainer and list every condition, or raise all the problems together."""
    if subject.train is None:
        raise InputError(NO_TRAINING_SET)
    trainer, problems, conditions = trainer_for(subject, options), Problems(), []
    for setting in options.settings:
        served = options.served(setting, with_inference=with_inference)
        with problems.collect():
            for rule_sets in _rule_sets(subject, setting, options, budget):
                collection = Collection(subject.train, subject.label, rule_sets[0])
                # One fit serves both kinds of test rows, where they get the same correction.
                serves: dict[str, dict[Serve, None]] = {}
                for choice, serve in product(options.correction, served):
                    correction = _correction(choice, collection, setting, serve, trainer)
                    serves.setdefault(correction, {})[serve] = None
                for (correction, ways), rule_set in product(serves.items(), rule_sets):
                    conditions.append(Condition(setting, correction, rule_set, tuple(ways)))
    problems.raise_if_any()
    return trainer, conditions


def trainer_for(subject: Subject, options: Training) -> Trainer:
    """Return the trainer for the subject's model, or say why the model cannot be retrained."""
    model = subject.model
    inner = model.inner if isinstance(model, PreprocessedModel) else model
    if isinstance(inner, TorchModel) and not model.recipe:
        from ldpaudit.training.torch.trainer import TorchTrainer

        return TorchTrainer(subject, options)
    if keys := options.torch_keys:
        trained = "a recipe" if model.recipe else model.description
        fault = f"The training keys {listing(keys)} are for torch modules, and not for {trained}"
        raise InputError(f"{fault}. Leave them out.")
    if reason := model.why_not_retrainable():
        raise InputError(
            f"A training set is given, but the model cannot be retrained: {reason}. Give a "
            "scikit-learn, LightGBM or XGBoost estimator or a torch module, give a `recipe` (in a "
            "config, under [model]), leave `train` out, or set `enabled` to false for training."
        )
    return TabularTrainer(subject)


def _correction(
    choice: str, collection: Collection, setting: Setting, serve: Serve, trainer: Trainer
) -> str:
    """Resolve `auto` to a correction, and refuse a named correction that cannot be applied."""
    if choice == "auto":
        suits = serve != "private" or setting == "labels"
        is_dense = suits and collection.has_rows_per_cell(_DENSE_ROWS_PER_CELL)
        if is_dense and not _why_no_reconstruction(collection, setting):
            return "reconstruct"
        choice = "none" if trainer.why_no_forward else "forward"
    if choice == "forward" and setting == "features":
        return "none"
    if choice == "forward" and trainer.why_no_forward:
        fault = f"correction: `forward` does not apply to this model: {trainer.why_no_forward}"
        raise InputError(f"{fault}. It serves torch, LightGBM and logistic regression. Use `auto`.")
    if choice == "reconstruct" and (reason := _why_no_reconstruction(collection, setting)):
        raise InputError(f"correction: `reconstruct` {reason}. Use `auto`.")
    return choice


def _why_no_reconstruction(collection: Collection, setting: Setting) -> str | None:
    """Say why the true counts cannot be estimated, or return None if they can."""
    if collection.drawn_rules:
        name = collection.rule_set.mechanism
        return f"inverts randomized response column by column, and `{name}` is not that"
    if not all(response.epsilon for response in collection.responses.values()):
        return "cannot bring back a column that is not collected"
    if (cells := math.prod(collection.shape)) <= _MOST_CELLS:
        return None
    size = f"{cells:,}" if cells < 10**18 else f"about 10^{math.log10(cells):.0f}"
    return f"needs {size} cells for {setting!r}, and fewer `levels` to stay within {_MOST_CELLS:,}"


def training_rules(
    subject: Subject, setting: Setting, epsilon: float, budget: Budget, **keys: Any
) -> RuleSet:
    """Build the rules that collect the label, the private columns or both, at one ε.

    `keys` may have a `mechanism` other than `rr`, and its `delta`.
    """
    domains: dict[str, Domain] = {} if setting == "labels" else dict(subject.private)
    if setting != "features":
        domains[subject.label] = Categorical(map(as_text, subject.classes.values))
    mechanism = keys.pop("mechanism", GridResponse)
    keys |= {"arrays": subject.layout.wide, "fills": subject.fills}
    return make_rule_set(mechanism, epsilon, domains, budget, levels=TRAINING_LEVELS, **keys)


def _rule_sets(
    subject: Subject, setting: Setting, options: Training, budget: Budget
) -> list[list[RuleSet]]:
    """List a setting's rule sets: for each mechanism and for any plan, a list over ε."""
    sweeps = []
    for mechanism in options.audited(setting, any_numeric=bool(subject.numeric)):
        make = partial(training_rules, subject, setting, mechanism=mechanism, delta=options.delta)
        sweeps.append([make(epsilon, budget).checked() for epsilon in options.epsilons])
    if plan := options.plan_in(setting):
        plan.require_fixed("Training on a plan")
        stage.refuse_arrays(subject)
        if setting == "both":
            sweeps.append([_plan_and_label(subject, plan, e, budget) for e in options.epsilons])
        else:
            sweeps.append([plan_rules(plan, subject.domains)])
        for rows in filter(None, (subject.train, subject.test)):
            check_client_reading(plan, rows.private)
    return sweeps


def _plan_and_label(subject: Subject, plan: Plan, epsilon: float, budget: Budget) -> RuleSet:
    """Add a rule for the label to a plan's rules.

    The plan's ε is fixed, so the label gets `epsilon`, or what the plan leaves of a total.
    """
    if budget == "total" and epsilon <= plan_epsilon(plan):
        raise InputError(
            f"epsilons: the plan spends {plan_epsilon(plan):g}, so a total of {epsilon:g} leaves "
            "nothing for the label in the setting 'both'. Give larger totals."
        )
    left = epsilon - plan.epsilon_total if budget == "total" else epsilon
    label = training_rules(subject, "labels", left, budget)
    features = plan_rules(plan, subject.domains)
    return replace(features, epsilon=epsilon, rules=features.rules + label.rules)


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
_TOO_FEW_RUNS = FindingKind.warning(
    "few_runs",
    f"Under {_FEW_RUNS} training runs",
    "Each training candidate has only {runs} run(s). An outcome that none of them met is not in "
    "the intervals; use {least} or more.",
)
_ONE_CLASS = FindingKind.warning(
    "one_class_runs",
    "Runs were left with a single class",
    "With {candidate}, {count} of {runs} runs were left with one class. Each counts as a model "
    "that always predicts it.",
)
_RECONSTRUCTION_SWAMPED = FindingKind.warning(
    "reconstruction_swamped",
    "Noise swamps the reconstruction",
    "With {candidate}, noise swamps the reconstruction: the negative counts that were set to zero "
    "add up to {negative_share:.3g} times the rows. Compare the correction `none`.",
)
_NOT_CONVERGED = FindingKind.info(
    "not_converged",
    "Fits stopped before they converged",
    "With {candidate}, fitting stopped before it converged in {count} of {runs} runs.",
)
_STARTING_WEIGHTS = FindingKind.serious(
    "own_weights",
    "Runs start from the module's own weights, and ε does not protect what those learnt",
    "Every run starts from the module's own weights. What they learnt from these people's true "
    "data is not protected by ε, and makes the loss from randomising look smaller. Set `weights` "
    'to "fresh", or accept this finding if they were trained on other people.',
)
_USER_FIT = FindingKind.info(
    "own_fit",
    "Your function did the training, and the audit cannot see what it used",
    "The copies were trained by the user's own function. The audit cannot see whether it used "
    "other data, or chose among models by their test score.",
)
_LABELS_SERVED = FindingKind.warning(
    "labels_served_clean",
    "The setting `labels` randomises no input, so its served rows are clean whatever `serve` is",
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
                    fields |= self._compared(condition, runs, baseline, earlier.without.classes)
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
        fields = stage.rule_fields(rule_set, mechanisms) | choices
        fields["id"] = stage.candidate_id("training", rule_set, **choices)
        fields["precision"] = ", ".join(sorted(precisions)) or None
        fields |= {"runs": len(runs), "collapsed_runs": collapsed_runs(clean, private)}
        return measure(tally, "training", self._evidence, fields)

    def _compared(self, condition: Condition, runs: Runs, baseline: Runs, without: Ints) -> Fields:
        """Compare a candidate that has noise in both training and serving with its alternatives.

        That gives its accuracy with noise at one end only, and its gain over collecting nothing,
        whose predictions are `without`.
        """
        clean, alpha = _predictions(baseline), self._evidence.alpha
        ends = _predictions(runs), _predictions(baseline, condition)
        training, serving = (intervals.level(self._accuracies(clean, end), alpha) for end in ends)
        paired = self._accuracies(without, _predictions(runs, condition))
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
