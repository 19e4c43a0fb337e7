"""Makes and measures the result's `without`: the rival that collects no private column.

The rival is the model refitted with a constant in each private column, which is as good as having
no such column. Where that cannot be done cheaply, or does not reproduce the user's model, it is
that model, given constants. A rule decides which, and never a timer or a test label, so the same
audit always has the same rival, and the choice does not flatter it.

It is made before the training stage, which compares its candidates with it row by row, and measured
afterwards. `gate/rival.py` then compares it with the judged candidates.

A neural network, a search over settings, and a kernel method with over 5,000 training rows are not
cheap to refit. A refit does not reproduce a model that was fitted with sample weights or on
resampled rows, so both forms are compared with the model's own answers on up to 5,000 test rows.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ldpaudit import stage
from ldpaudit.attach.subject import Subject
from ldpaudit.data.groups import FEW_PEOPLE
from ldpaudit.errors import InputError, describe
from ldpaudit.inference.stage import Evaluator, audit_rules
from ldpaudit.mechanisms.rule_set import RuleSet
from ldpaudit.metrics.measuring import measure
from ldpaudit.metrics.ranking import RowScores, most_scored_rows
from ldpaudit.metrics.tally import Predictions
from ldpaudit.models import ScoreKind
from ldpaudit.models.preprocessing import PreprocessedModel
from ldpaudit.models.sklearn import parts
from ldpaudit.models.torch.adapter import TorchModel
from ldpaudit.numerics import Array, Floats, Ints, stream
from ldpaudit.parallel.checkpoints import Work
from ldpaudit.schema.estimate import Estimate
from ldpaudit.schema.findings import Finding, FindingKind
from ldpaudit.schema.result import NotAsking
from ldpaudit.schema.settings import Settings
from ldpaudit.search.recommend import likely_fills
from ldpaudit.stage import Answers
from ldpaudit.training.runs import Condition, Runner, uncollected_rules
from ldpaudit.training.stage import TrainingStage, collapsed_runs, run_findings, sweep
from ldpaudit.training.tabular import TabularTrainer

MOST_TRAINING_ROWS = 100_000
_MOST_KERNEL_ROWS = 5_000
"""A kernel method's fit grows at least with the square of the rows."""
_KERNEL_METHODS = {"SVC", "NuSVC", "GaussianProcessClassifier"}
_TRIAL_ROWS, _FEWEST_TRIAL_ROWS, _MOST_TRIAL_COLUMNS = 500, 100, 8
_COMPARED_ROWS, _CLEAR_LEAD, _CLEAR_SHIFT = 5_000, 0.05, 0.1
"""For the choice between the refit and constants, in `_constants_are_closer`."""
_STEP = "Without the private columns"
_CHOICES = {"setting": "features", "correction": "none", "serve": "private"}

_RANDOM_VALUES = FindingKind.warning(
    "without_random_values",
    "The model refuses constant columns, so `without` has random values in their place",
    "The model could not be refitted with constants in the private columns, so the baseline "
    "without them has random values there. That may lower it, and flatter the gains. {error}",
)
_NOT_REFITTED = FindingKind.warning(
    "without_not_refitted",
    "The model could not be refitted without the private columns, so `without` gives it constants",
    "The model could not be refitted without the private columns, so the figures for not asking "
    "are those of the model given constants. A refitted model would usually do better. {error}",
)


@dataclass
class Rival:
    """The `answers` of not asking for the test rows, and the `findings` from getting them.

    Training's gains are over these `answers`, which are the refit's wherever there is one.
    """

    evaluator: Evaluator
    settings: Settings
    training: TrainingStage | None
    work: Work
    has_inference: bool
    is_thorough: bool
    """A sweep is not, which spares it the scores and the trial of constants."""

    def __post_init__(self) -> None:
        self._subject, self._seed = self.evaluator.subject, self.settings.audit.seed
        self.findings: list[Finding] = []
        self._fields: dict[str, Any] = dict(_CHOICES)
        self._rows = self._rows_to_score()
        # A stage with noise at both ends fits dozens of copies anyway, and its gains are fair only
        # if the rival has the same rows and runs.
        joined = self.training if self.training and self.training.serves_noise else None
        if not (reason := None if joined else _why_not_refitted(self._subject)):
            try:
                self._refit(joined)
            except InputError as error:
                self.findings.append(_NOT_REFITTED(error=_cause(error)))
                reason = "its fit failed"
        if reason:
            self.answers = self._recorded = self._give_constants(reason)
        elif self.has_inference and self._constants_are_closer():
            self._recorded = self._give_constants("the refit keeps far fewer of its answers")
            self.findings = self.findings if joined else []  # They are about the refit.
        else:
            self._recorded = self.answers

    def _rows_to_score(self) -> Ints:
        """Choose the test rows that get scores, as the stages do."""
        subject = self._subject
        if not self.is_thorough or subject.copies:
            return np.arange(0)
        if self.training:
            return self.training.scored_rows
        share = most_scored_rows(subject.classes.width) / len(subject.test)
        return stage.rows_to_score(subject, share, self._seed)

    def _refit(self, joined: TrainingStage | None) -> None:
        """Refit with constants or, if the model refuses those, with random values.

        Random values come second, since a model may overfit to them.
        """
        subject, seed, train = self._subject, self._seed, self._subject.tables["training"]
        if not joined and len(train) > MOST_TRAINING_ROWS:
            rows = stream(seed, "rows without").permutation(len(train))[:MOST_TRAINING_ROWS]
            subject = replace(subject, train=(train := train.only(np.sort(rows))))
        trainer, count = (joined.trainer, joined.runs) if joined else (TabularTrainer(subject), 1)
        is_scored = trainer.score_kind and len(self._rows)
        runner = Runner(subject, trainer, seed, [], self._rows if is_scored else None)

        def attempt(constants: dict[str, Any]) -> None:
            self._rules = uncollected_rules(subject, constants)
            condition = Condition("features", "none", self._rules, ("private",), ("private",))
            (runs,) = sweep(_STEP, runner, [condition], count, self.work)
            scores = [run.scores["private"] for run in runs if run.scores]
            classes = np.array([run.predictions for run in runs])
            self.answers = Answers(classes, scores, trainer.score_kind)
            precision = ", ".join(sorted({run.precision for run in runs if run.precision})) or None
            self._fields |= {"method": "refit", "train_rows": len(train), "precision": precision}
            self.findings += run_findings("no private column", runs)

        try:
            attempt(dict(subject.fills))
        except InputError as error:
            attempt({})
            self.findings.append(_RANDOM_VALUES(error=_cause(error)))

    def _constants_are_closer(self) -> bool:
        """Whether the model given its fills keeps clearly more of its answers than the refit does.

        That is so for a model that was fitted with weights or on resampled rows. Only a refit can
        be compared with training candidates, so beside them it also has to be skewed against some
        class, and not just differ as two fits of a random learner do.
        """
        subject, rng = self._subject, stream(self._seed, "refit or constants")
        rows = np.sort(rng.permutation(np.flatnonzero(subject.reported))[:_COMPARED_ROWS])
        clean, refit = subject.clean[rows], self.answers.classes[:, rows]
        by_refit = _kept(refit, clean).mean(axis=0)
        if by_refit[1] > 1 - _CLEAR_LEAD:
            return False
        values = _constant_columns(subject, uncollected_rules(subject, subject.fills), rows)
        given = subject.predict(rows, values)[None]
        overall, by_class = _kept(given, clean)[0] - by_refit
        is_skewed = _shortfall(refit, clean) - _shortfall(given, clean) >= _CLEAR_SHIFT
        return bool(overall >= 0 and by_class >= _CLEAR_LEAD and (is_skewed or not self.training))

    def _give_constants(self, reason: str) -> Answers:
        subject, constants = self._subject, dict(self._subject.fills)
        if self.is_thorough:
            constants = _better_constants(subject.as_reported(), self._seed)
        self._rules = uncollected_rules(subject, constants)
        self._fields |= {"method": "constants", "method_note": reason, "precision": None}
        rows = np.arange(len(subject.test))
        values = _constant_columns(subject, self._rules, rows)
        # Rows that agree in their other inputs now get the same answer.
        leaders, pattern_of = subject.patterns if subject.repeatable else (rows, rows)
        classes = subject.predict(leaders, {name: v[leaders] for name, v in values.items()})
        return self._of_model(classes[pattern_of], values)

    def _of_model(self, classes: Ints, values: dict[str, Array]) -> Answers:
        """Add the scores that the user's model gives with these private values, if wanted."""
        subject, rows, scores = self._subject, self._rows, []
        if subject.score_kind and len(rows):
            values = {name: column[rows] for name, column in values.items()}
            scores = [RowScores.of(subject.class_scores(rows, values))]
        return Answers(classes[None], scores, subject.score_kind)

    def record(self, baseline: Answers | None) -> NotAsking:
        """Measure the rival against the training stage's `baseline`, or else the user's model."""
        fields = self._fields | {"runs": len(self._recorded.classes)}
        if self.evaluator.parts:  # The subject is only a sample, so the files are read again.
            asked = self.evaluator, self.settings, [self._rules], self.work
            (whole,), _ = audit_rules(*asked, scored=[0] if self.is_thorough else ())
            return NotAsking(**dict(whole) | fields)
        subject, rival = self._subject, self._recorded
        clean = baseline or self._of_model(subject.clean, {})
        if baseline:
            classes = np.broadcast_to(rival.classes, baseline.classes.shape)
            predictions = Predictions.of_runs(baseline.classes, classes)
            fields["collapsed_runs"] = collapsed_runs(baseline.classes, classes)
        else:
            shares = [(rival.classes == c).mean(axis=0) for c in range(subject.classes.width)]
            predictions = Predictions.of_probabilities(subject.clean, np.column_stack(shares))
        tally = stage.tally_of(subject, predictions)
        if clean.scores and rival.scores:
            count = max(len(clean.scores), len(rival.scores))
            tally = tally.with_scores(
                stage.population_of(subject).only(self._rows),
                clean.scores * (count // len(clean.scores)),
                {0: rival.scores * (count // len(rival.scores))},
                trained=bool(baseline) or count > 1,
                are_probabilities=min(clean.kind, rival.kind) is ScoreKind.PROBABILITIES,
            )
        fields |= stage.rule_fields(self._rules)
        fields["id"] = stage.candidate_id("training", self._rules, **_CHOICES)
        measured_as = "training" if baseline else "inference"
        fields = measure(tally, measured_as, stage.evidence_of(self.settings), fields)
        if not baseline:
            utility, kept = fields["utility"], predictions.chance(subject.clean)
            is_exact = subject.repeatable and not subject.copies
            population = utility["population"]
            utility["average"] = Estimate.exact(population.value) if is_exact else population
            utility["worst"] = (Estimate.exact if is_exact else Estimate.approximate)(kept.min())
        return NotAsking(**fields)


def _cause(error: InputError) -> str:
    return describe(error.__cause__ or error, cells=0)


def _why_not_refitted(subject: Subject) -> str | None:
    """Say why the model cannot be refitted cheaply, as a clause, or return None if it can."""
    model = subject.model
    inner = model.inner if isinstance(model, PreprocessedModel) else model
    if subject.train is None:
        return "there are no training rows"
    if isinstance(inner, TorchModel) and not model.recipe:
        return "a neural network is slow to fit"
    if reason := model.why_not_retrainable():
        return reason
    for part in parts.parts(model.blank(0)[0]):
        names = {kind.__name__ for kind in type(part).__mro__}
        if "MLPClassifier" in names or parts.is_skorch(part):
            return "a neural network is slow to fit"
        if "BaseSearchCV" in names:
            return "a search over settings is slow to fit"
        if names & _KERNEL_METHODS and len(subject.train) > _MOST_KERNEL_ROWS:
            return "a kernel method is slow to fit on so many rows"
    return None


def _constant_columns(subject: Subject, rule_set: RuleSet, rows: Ints) -> dict[str, Array]:
    """Return what the model gets for these rows, under rules that have nothing left to chance."""
    values = {name: column.values[rows] for name, column in subject.test.private.items()}
    return rule_set.sample(values, np.random.default_rng(0))


def _kept(classes: Ints, clean: Ints) -> Floats:
    """For each set of answers, the share of `clean` that it keeps: overall, and by class."""
    sizes = np.bincount(clean)
    by_class = 1 / (sizes[clean] * np.count_nonzero(sizes))
    is_kept = classes == clean
    return np.column_stack([is_kept.mean(axis=1), is_kept @ by_class]).round(9)


def _shortfall(classes: Ints, clean: Ints) -> float:
    """The largest share by which a class is answered less often than in `clean`."""
    return float(max(1 - (classes == c).mean() / (clean == c).mean() for c in np.unique(clean)))


def _better_constants(subject: Subject, seed: int) -> dict[str, Any]:
    """Starting from the fills, choose for one column after another the constant that is best.

    The best keeps most of the model's answers, overall and averaged over the predicted classes, and
    in neither way fewer than before. No label is read, so the choice does not flatter the rival's
    accuracy on the test rows.
    """
    rows = np.sort(stream(seed, "constants").permutation(len(subject.test))[:_TRIAL_ROWS])
    constants, clean = dict(subject.fills), subject.clean[rows]
    persons = rows if subject.persons is None else subject.persons[rows]
    for name in list(constants)[:_MOST_TRIAL_COLUMNS]:
        column = subject.test.private[subject.layout.columns([name])[0]]
        known = persons[~column.missing[rows]]
        if len(known) < _FEWEST_TRIAL_ROWS or len(np.unique(known)) < FEW_PEOPLE:
            continue  # The constants are published, and would come from too few people.
        others = [fill for fill in likely_fills(subject, name, rows) if fill is not None]
        trials = [constants, *(constants | {name: fill} for fill in others)]
        each = [_constant_columns(subject, uncollected_rules(subject, t), rows) for t in trials]
        values = {key: np.concatenate([columns[key] for columns in each]) for key in each[0]}
        classes = subject.predict(np.tile(rows, len(trials)), values).reshape(len(trials), -1)
        kept = _kept(classes, clean)
        constants = trials[int(np.argmax(kept.sum(axis=1) * (kept >= kept[0]).all(axis=1)))]
    return constants
