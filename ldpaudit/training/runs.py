"""Single training runs: collect, correct, fit a fresh copy, predict the test set."""

import math
import time
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from ldpaudit.attach.subject import Subject
from ldpaudit.errors import InputError
from ldpaudit.interrupts import interrupts_kept
from ldpaudit.mechanisms.rule_set import RuleSet
from ldpaudit.numerics import Ints, stream
from ldpaudit.schema.candidates import collected_by
from ldpaudit.schema.findings import Finding, FindingKind
from ldpaudit.schema.options import Serve, Setting
from ldpaudit.stage import candidate_id
from ldpaudit.training.collection import UNCOLLECTED, Collection, coded_columns, draw, reconstruct
from ldpaudit.training.trainer import Fitted, Replaced, Trainer, TrainingSet

_BLOCK = 50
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
    """What is randomised, how, and what corrects for it. Each `serve` makes it a candidate."""

    setting: Setting
    correction: str
    rule_set: RuleSet
    serve: tuple[Serve, ...] = ("clean",)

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
        """A label is no input, so its rule leaves the served rows as they are."""
        return "private" in self.serve and self.setting != "labels"

    @property
    def serving_key(self) -> str:
        """Conditions that differ in their correction alone are served the same rows."""
        return candidate_id("serving", self.rule_set)


@dataclass(frozen=True)
class Run:
    predictions: Ints
    """For the clean test rows."""
    served: dict[str, Ints]
    """For randomised ones, by `serving_key`."""
    one_class: bool = False
    """Whether the run's labels had a single class, so that its model is a constant."""
    negative_share: float = 0.0
    converged: bool = True
    findings: tuple[Finding, ...] = ()
    seconds: float = 0.0
    precision: str | None = None


def _layout(rule_set: RuleSet) -> list[tuple[str, object, object]]:
    """All that a collection's codes depend on."""
    rules = [(name, rule_set.by_column[name]) for name in coded_columns(rule_set)]
    return [(name, rule.constant, rule_set.fills.get(rule.name)) for name, rule in rules]


class Runner:
    """A run depends on the seed, its condition and its number, and on nothing else."""

    def __init__(
        self, subject: Subject, trainer: Trainer, seed: int, conditions: Sequence[Condition]
    ) -> None:
        """The baseline is served the rows of each of the `conditions`."""
        assert subject.train is not None
        self._serving = {c.serving_key: c.rule_set for c in conditions if c.serves_noise}
        self.trainer, self._seed = trainer, seed
        self._train, self._label, self._test = subject.train, subject.label, subject.test
        self._dtype = np.min_scalar_type(subject.classes.width)
        self._latest: Collection | None = None
        self._seeds: dict[int, int] = {}
        self._baseline: tuple[Fitted, Run] | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A worker fits its own baseline, since that is how it is checked."""
        return self.__dict__ | {"_baseline": None}

    @cached_property
    def _clean(self) -> TrainingSet:
        train = self._train
        if not self.trainer.takes_counts:
            return TrainingSet(np.arange(len(train)), {}, train.labels)
        rows, pattern_of = train.patterns([], train.labels)
        return TrainingSet(rows, {}, train.labels[rows], np.bincount(pattern_of))

    def _collection(self, rule_set: RuleSet) -> Collection:
        """Runs come in order, so the latest collection has most of what is needed."""
        latest = self._latest
        if latest is None or _layout(latest.rule_set) != _layout(rule_set):
            latest = Collection(self._train, self._label, rule_set)
        self._latest = latest.under(rule_set)
        return self._latest

    def block_size(self, condition: Condition | None) -> int:
        """How many of its runs are performed together. The baseline is always the model's own fit,
        so that it can refuse its settings or the rows."""
        if not (self.trainer.fits_blocks and condition):
            return 1
        collection = self._collection(condition.rule_set)
        is_small = collection.is_counted and math.prod(collection.shape) <= _MOST_CELLS_IN_BLOCKS
        return _BLOCK if is_small and condition.correction != "forward" else 1

    def _data(self, condition: Condition, numbers: range) -> Iterator[tuple[TrainingSet, float]]:
        collection, negative = self._collection(condition.rule_set), 0.0
        noise = collection.label_noise if condition.correction == "forward" else None
        description = f"randomised rows ({condition.name})"
        # The correction is not in the stream's name, so corrections meet the same noise.
        name = "training", condition.setting, condition.rule_set.epsilon
        for number in numbers:
            rng = stream(self._seed, *name, number)
            responses = collection.collect(rng, as_counts=self.trainer.takes_counts)
            if condition.correction == "reconstruct":
                responses, negative = reconstruct(collection, responses, rng)
            data = replace(
                collection.training_set(responses), label_noise=noise, description=description
            )
            yield (data if self.trainer.takes_counts else data.repeated(rng)), negative

    def _served_rows(self, rule_set: RuleSet, number: int) -> Replaced:
        """Other people than those of the training set, so their noise is their own."""
        rng = stream(self._seed, "serving", rule_set.epsilon, number)
        return draw([rule for rule in rule_set.rules if rule.name != self._label], self._test, rng)

    def _served_clean(
        self, model: Fitted, condition: Condition | None
    ) -> tuple[Ints, list[Finding]]:
        """The copy's classes for the clean test rows.

        A copy whose training rows were filled has never seen a gap. If it refuses one, its owner
        would have to serve it the same fill, so the audit does.
        """
        try:
            return model.predict({}), []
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
        return model.predict(filled), [_SERVED_FILLED()]

    def _only_answer(self, condition: Condition | None, data: TrainingSet) -> int | None:
        """With one class, or with the same inputs for everyone, there is nothing to fit."""
        if (data.labels == data.labels[0]).all():
            return int(data.labels[0])
        if condition and condition.is_without:
            train = self._train
            if set(train.features.columns) <= set(train.columns(train.private)):
                return int(np.bincount(data.labels, data.counts).argmax())
        return None

    def _model_seed(self, number: int) -> int:
        if number not in self._seeds:
            self._seeds[number] = int(stream(self._seed, "model", number).integers(2**31 - 1))
        return self._seeds[number]

    def perform(self, condition: Condition | None, numbers: range) -> list[Run]:
        """A block of runs. With no condition, their baselines on the clean training set."""
        if condition is None:
            return [self._run(None, number, self._clean, 0.0) for number in numbers]
        sets, negatives = zip(*self._data(condition, numbers), strict=True)
        models: Sequence[Fitted | None] = [None] * len(numbers)
        if self.block_size(condition) > 1:
            seeds = list(map(self._model_seed, numbers))
            models = self.trainer.fit_block(sets, seeds)
        return list(map(partial(self._run, condition), numbers, sets, negatives, models))

    def _run(
        self,
        condition: Condition | None,
        number: int,
        data: TrainingSet,
        negative: float,
        model: Fitted | None = None,
    ) -> Run:
        started, serving, earlier = time.perf_counter(), self._serving, None
        if condition:
            serving = {condition.serving_key: condition.rule_set} if condition.serves_noise else {}
        elif self._baseline:
            model, earlier = self._baseline
        if (answer := self._only_answer(condition, data)) is not None:
            same, one_class = np.full(len(self._test), answer, self._dtype), not np.ptp(data.labels)
            return Run(same, dict.fromkeys(serving, same), one_class, negative)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            if not model:
                with interrupts_kept():
                    model = self.trainer.fit(data, self._model_seed(number))
            served = {
                key: model.predict(self._served_rows(rule_set, number)).astype(self._dtype)
                for key, rule_set in serving.items()
            }
            if earlier:
                return replace(earlier, served=served)
            # A copy that never saw a private column may refuse its true values.
            is_blind = condition and condition.is_without
            clean, findings = (
                (next(iter(served.values())), [])
                if is_blind
                else self._served_clean(model, condition)
            )
        converged = all(warning.category.__name__ != "ConvergenceWarning" for warning in caught)
        run = Run(
            clean.astype(self._dtype),
            served,
            negative_share=negative,
            converged=converged,
            findings=(*model.findings, *findings),
            seconds=time.perf_counter() - started,
            precision=model.precision,
        )
        if not condition and self.trainer.ignores_seed:
            self._baseline = model, run
        return run
