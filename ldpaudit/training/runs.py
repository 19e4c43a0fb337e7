"""Performs single training runs.

A run collects the training set under a condition's rules, applies its correction, fits a fresh copy
of the model, and predicts the test rows, clean or randomised too. All of its random numbers come
from streams that are named for the run, so the order of runs and the number of workers change
nothing.
"""

import math
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from ldpaudit.attach.subject import Subject
from ldpaudit.errors import InputError
from ldpaudit.interrupts import interrupts_kept
from ldpaudit.mechanisms.rule_set import RuleSet
from ldpaudit.metrics.ranking import RowScores
from ldpaudit.numerics import Floats, Ints, stream
from ldpaudit.schema.candidates import collected_by
from ldpaudit.schema.findings import Finding, FindingKind
from ldpaudit.schema.options import Serve, Setting
from ldpaudit.stage import candidate_id
from ldpaudit.training.collection import UNCOLLECTED, Collection, coded_columns, draw, reconstruct
from ldpaudit.training.trainer import Fitted, Replaced, Trainer, TrainingSet

_RUNS_PER_BLOCK = 50
_MOST_CELLS_IN_BLOCKS = 2000


_SERVED_FILLED = FindingKind(
    "served_with_fill",
    "A copy that was trained on filled values refuses gaps, so the clean test rows were filled too",
    "warning",
    "A copy that is trained on randomised rows never sees a missing private value, and refuses "
    "one. It was given the same fill in the clean test rows, and must get it when it is served.",
)


@dataclass(frozen=True)
class Condition:
    """What a run randomises, by which rules, and how it corrects for that.

    Each entry of `serve` makes one candidate of the result. They share the same fitted copies.
    """

    setting: Setting
    correction: str
    rule_set: RuleSet
    serve: tuple[Serve, ...] = ("clean",)
    scored: tuple[Serve, ...] = ()
    """Those of `serve` for which the copies' scores are wanted too."""

    @property
    def name(self) -> str:
        setting = collected_by(self.setting, self.rule_set.mechanism)
        return f"setting {setting}, ε = {self.rule_set.epsilon:g}, correction {self.correction}"

    @property
    def is_without(self) -> bool:
        """Whether it is the baseline that collects no private column."""
        return self.rule_set.mechanism == UNCOLLECTED

    @property
    def serves_noise(self) -> bool:
        """Whether its copies also predict randomised test rows. Noisy labels alone change none."""
        return "private" in self.serve and self.setting != "labels"

    @property
    def serving_key(self) -> str:
        """Names its randomised test rows. Conditions that differ only in correction share them."""
        return candidate_id("serving", self.rule_set)


@dataclass(frozen=True)
class Run:
    """What one run predicted, and what happened in its fit."""

    predictions: Ints
    """The classes predicted for the clean test rows."""
    served: dict[str, Ints]
    """The classes predicted for randomised test rows, by `Condition.serving_key`."""
    one_class: bool = False
    """Whether the run's labels had a single class, so that its model is a constant."""
    negative_share: float = 0.0
    """The negative counts that reconstruction set to zero, as a share of the rows."""
    converged: bool = True
    findings: tuple[Finding, ...] = ()
    seconds: float = 0.0
    precision: str | None = None
    scores: dict[Serve, RowScores] = field(default_factory=dict)
    """The scores of the runner's `scored_rows`, for the ways of serving that want them."""


def _coding(rule_set: RuleSet) -> list[tuple[str, object, object]]:
    """Describe all that a collection's codes depend on. Rule sets that agree share those codes."""
    rules = [(name, rule_set.by_column[name]) for name in coded_columns(rule_set)]
    return [(name, rule.constant, rule_set.fills.get(rule.name)) for name, rule in rules]


@cache
def _model_seed(seed: int, number: int) -> int:
    """Return the model's seed in a run. Every condition shares it, so that runs can be paired."""
    return int(stream(seed, "model", number).integers(2**31 - 1))


class Runner:
    """Performs runs. Each depends only on the audit's seed, its condition and its number.

    A condition of None stands for the baseline, which is trained on the clean rows.
    """

    def __init__(
        self,
        subject: Subject,
        trainer: Trainer,
        seed: int,
        conditions: Sequence[Condition],
        scored_rows: Ints | None = None,
    ) -> None:
        """The baseline also predicts the randomised test rows of each of the `conditions`.

        Given `scored_rows`, it scores those test rows, as do the conditions that are `scored`.
        """
        self.scored_rows, self._classes = scored_rows, len(subject.classes.values)
        assert subject.train is not None
        self._serving = {c.serving_key: c.rule_set for c in conditions if c.serves_noise}
        self.trainer, self._seed = trainer, seed
        self._train, self._label, self._test = subject.train, subject.label, subject.test
        self._dtype = np.min_scalar_type(subject.classes.width)
        self._all_private, self._threshold = not subject.unprotected, subject.model.threshold
        self._latest: Collection | None = None
        self._baseline: tuple[Fitted, Run] | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Leave the fitted baseline out of a pickle. A worker is checked by fitting it again."""
        return self.__dict__ | {"_baseline": None}

    @cached_property
    def _clean(self) -> TrainingSet:
        """The true training set, as distinct rows with counts if the trainer takes those."""
        train = self._train
        if not self.trainer.takes_counts:
            return TrainingSet(np.arange(len(train)), {}, train.labels)
        rows, pattern_of = train.patterns([], train.labels)
        return TrainingSet(rows, {}, train.labels[rows], np.bincount(pattern_of))

    def _collection(self, rule_set: RuleSet) -> Collection:
        """Return the rule set's collection, reusing the previous one if its codes agree."""
        latest = self._latest
        if latest is None or _coding(latest.rule_set) != _coding(rule_set):
            latest = Collection(self._train, self._label, rule_set)
        self._latest = latest.under(rule_set)
        return self._latest

    def block_size(self, condition: Condition | None) -> int:
        """Say how many of a condition's runs are fitted together.

        The baseline always uses the estimator's `fit`, which may refuse its settings or the rows.
        """
        if not (self.trainer.fits_blocks and condition):
            return 1
        collection = self._collection(condition.rule_set)
        is_small = collection.is_counted and math.prod(collection.shape) <= _MOST_CELLS_IN_BLOCKS
        return _RUNS_PER_BLOCK if is_small and condition.correction != "forward" else 1

    def _training_sets(
        self, condition: Condition, numbers: range
    ) -> Iterator[tuple[TrainingSet, float]]:
        """Collect and correct each run's training set, and give its `negative_share` too."""
        collection, negative_share = self._collection(condition.rule_set), 0.0
        noise = collection.label_noise if condition.correction == "forward" else None
        description = f"randomised rows ({condition.name})"
        # The correction is not in the stream's name, so corrections meet the same noise.
        name = "training", condition.setting, condition.rule_set.epsilon
        for number in numbers:
            rng = stream(self._seed, *name, number)
            responses = collection.collect(rng, as_counts=self.trainer.takes_counts)
            if condition.correction == "reconstruct":
                responses, negative_share = reconstruct(collection, responses, rng)
            data = replace(
                collection.training_set(responses), label_noise=noise, description=description
            )
            yield (data if self.trainer.takes_counts else data.repeated(rng)), negative_share

    def _served_rows(self, rule_set: RuleSet, number: int) -> Replaced:
        """Randomise the test rows' private columns, independently of the training set's noise."""
        rng = stream(self._seed, "serving", rule_set.epsilon, number)
        return draw([rule for rule in rule_set.rules if rule.name != self._label], self._test, rng)

    def _predict_clean(self, model: Fitted, condition: Condition | None) -> tuple[Ints, Replaced]:
        """Predict the clean test rows, and return any values that had to fill their gaps.

        A copy that was trained on filled values has never seen a gap. If it refuses one, its owner
        would have to serve it the same fill, so the audit does that too.
        """
        try:
            return model.predict({}), {}
        except InputError:
            rule_set = condition.rule_set if condition else None
            filled = {
                name: replace(column.domain, fill=rule_set.fills[rule.name]).filled(column.values)
                for name, column in self._test.private.items()
                if rule_set and (rule := rule_set.by_column.get(name)) and column.missing.any()
                if rule.name in rule_set.fills
            }
            if not filled:
                raise
        return model.predict(filled), filled

    def _constant_answer(self, condition: Condition | None, data: TrainingSet) -> int | None:
        """Return the class to predict for everyone if there is nothing to fit, or else None.

        That is so if the labels have one class, or if no input is collected at all.
        """
        if (data.labels == data.labels[0]).all():
            return int(data.labels[0])
        if condition and condition.is_without and self._all_private:
            counts = np.bincount(data.labels, data.counts, self._classes)
            if self._threshold:
                return int(self._threshold.decide(counts[None] / counts.sum())[0])
            return int(counts.argmax())
        return None

    def _scores(
        self,
        condition: Condition | None,
        score: Callable[[Replaced], Floats],
        filled: Replaced,
        number: int,
    ) -> dict[Serve, RowScores]:
        """Score the test rows in each way of serving that is wanted, with the run's noise."""
        scores: dict[Serve, RowScores] = {}
        wanted: tuple[Serve, ...] = condition.scored if condition else ("clean",)
        for serve in () if self.scored_rows is None else wanted:
            values = filled
            if condition and condition.serves_noise and serve == "private":
                values = self._served_rows(condition.rule_set, number)
            scores[serve] = RowScores.of(score(values)[self.scored_rows])
        return scores

    def perform(self, condition: Condition | None, numbers: range) -> list[Run]:
        """Perform the runs with these numbers."""
        if condition is None:
            return [self._run(None, number, self._clean, 0.0) for number in numbers]
        sets, negative_shares = zip(*self._training_sets(condition, numbers), strict=True)
        models: Sequence[Fitted | None] = [None] * len(numbers)
        if self.block_size(condition) > 1:
            seeds = [_model_seed(self._seed, number) for number in numbers]
            models = self.trainer.fit_block(sets, seeds)
        return list(map(partial(self._run, condition), numbers, sets, negative_shares, models))

    def _run(
        self,
        condition: Condition | None,
        number: int,
        data: TrainingSet,
        negative_share: float,
        model: Fitted | None = None,
    ) -> Run:
        """Fit a copy, unless a fitted `model` is given, and predict the test rows.

        A baseline that ignores its seed is fitted once. Later runs only serve it new noisy rows.
        """
        started, serving, earlier = time.perf_counter(), self._serving, None
        if condition:
            serving = {condition.serving_key: condition.rule_set} if condition.serves_noise else {}
        elif self._baseline:
            model, earlier = self._baseline
        if (answer := self._constant_answer(condition, data)) is not None:
            same, one_class = np.full(len(self._test), answer, self._dtype), not np.ptp(data.labels)
            counts = np.bincount(data.labels, data.counts, self._classes)
            shares = np.broadcast_to(counts / counts.sum(), (len(same), len(counts)))
            scores = self._scores(condition, lambda _: shares, {}, number)
            return Run(same, dict.fromkeys(serving, same), one_class, negative_share, scores=scores)
        with warnings.catch_warnings(record=True, action="always") as caught:
            if not model:
                with interrupts_kept():
                    model = self.trainer.fit(data, _model_seed(self._seed, number))
            served = {
                key: model.predict(self._served_rows(rule_set, number)).astype(self._dtype)
                for key, rule_set in serving.items()
            }
            if earlier:
                return replace(earlier, served=served)
            filled: Replaced = {}
            # A copy that never saw a private column may refuse its true values.
            if condition and condition.is_without:
                clean = served[condition.serving_key]
            else:
                clean, filled = self._predict_clean(model, condition)
            scores = self._scores(condition, model.class_scores, filled, number)
        converged = all(warning.category.__name__ != "ConvergenceWarning" for warning in caught)
        run = Run(
            clean.astype(self._dtype),
            served,
            negative_share=negative_share,
            converged=converged,
            findings=(*model.findings, *([_SERVED_FILLED()] if filled else [])),
            seconds=time.perf_counter() - started,
            precision=model.precision,
            scores=scores,
        )
        if not condition and self.trainer.ignores_seed:
            self._baseline = model, run
        return run
