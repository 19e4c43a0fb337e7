"""Performs single training runs, from the simulated collection to the predictions.

A run collects the training set under a condition's rules, applies its correction, fits a fresh copy
of the model, and predicts the test rows, clean or randomised too. All of its random numbers come
from streams that are named for the run, so the order of runs and the number of workers change
nothing.

A run whose noisy labels have a single class counts as a model that always predicts that class. So
does a run that collects no input at all, with the commonest class.

Under randomized response, each column is a small set of codes, so the training set can be written
as a table of counts. It has one axis for the pattern of the columns that are not randomised, and
one for each randomised column. Where that table is dense, its noisy counts are drawn directly,
which is much faster than drawing for each person and has the same distribution.

The `reconstruct` correction multiplies the noisy table by the inverse of each column's distortion
matrix, which estimates the true table (Carey, Bhaila and Wu, equation 1). The estimate is unbiased
until its negative counts are set to zero, but it is noisy. On a sparse table it gives back the
noisy rows if one column is randomised, and invents rows if several are. Even on a dense one it can
lose to no correction.
"""

import math
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from ldpaudit.attach.subject import Subject
from ldpaudit.data.rows import Rows
from ldpaudit.domains import TRAINING_LEVELS
from ldpaudit.errors import InputError
from ldpaudit.interrupts import interrupts_kept
from ldpaudit.mechanisms import GridResponse, RandomizedResponse
from ldpaudit.mechanisms.rule_set import RuleSet, make_rule_set
from ldpaudit.mechanisms.rules import AnyCategory, CategoricalRule, ColumnRule, NumericRule, Rule
from ldpaudit.mechanisms.standard import nearest_level
from ldpaudit.metrics.ranking import RowScores
from ldpaudit.numerics import Array, Floats, Ints, stream
from ldpaudit.schema.candidates import collected_by
from ldpaudit.schema.findings import Finding, FindingKind
from ldpaudit.schema.options import Serve, Setting
from ldpaudit.stage import candidate_id
from ldpaudit.training.trainer import Fitted, Replaced, Trainer, TrainingSet

UNCOLLECTED = "not collected"
"""The mechanism's name in the baseline that collects no private column."""
_RUNS_PER_BLOCK = 50
_MOST_CELLS_IN_BLOCKS = 2000

_SERVED_FILLED = FindingKind.warning(
    "served_with_fill",
    "A copy that was trained on filled values refuses gaps, so the clean test rows were filled too",
    "A copy that is trained on randomised rows never sees a missing private value, and refuses "
    "one. It was given the same fill in the clean test rows, and must get it when it is served.",
)


@dataclass(frozen=True)
class NoisyData:
    """One collected training set, as lines of codes."""

    rows: Ints
    """For each line, the training row that gives the columns that are not randomised."""
    codes: list[Ints]
    """For each coded column, its code in every line."""
    counts: Ints | None = None
    """How many people each line stands for. None means one each."""
    drawn: dict[str, Array] = field(default_factory=dict)
    """The values of the randomised columns that have no codes."""


def uncollected_rules(subject: Subject, constants: Mapping[str, Any]) -> RuleSet:
    """Build rules that collect no private column: each gets its constant, or else random values."""
    domains = {name: d.with_share(0, constants.get(name)) for name, d in subject.private.items()}
    arrays = subject.layout.wide
    made = make_rule_set(GridResponse, 1, domains, "total", arrays=arrays, levels=TRAINING_LEVELS)
    return RuleSet(UNCOLLECTED, 0.0, made.rules)


def _coded_rules(rule_set: RuleSet) -> dict[str, NumericRule | CategoricalRule]:
    """Find the columns that fit in a table of counts: under `rr`, or not collected."""
    single: dict[str, NumericRule | CategoricalRule] = rule_set.numeric | rule_set.categorical
    rules = ((name, single[name]) for name in rule_set.by_column if name in single)
    return {name: rule for name, rule in rules if rule.mechanism.name == "rr" or not rule.epsilon}


def _response(rule: NumericRule | CategoricalRule) -> RandomizedResponse:
    """Return a coded column's randomized response. A number's codes are the points of its grid."""
    if rule.constant is not None:
        return AnyCategory(size=1, epsilon=0.0)
    if isinstance(rule, CategoricalRule):
        return rule.mechanism
    kind = RandomizedResponse if rule.epsilon else AnyCategory
    return kind(size=rule.mechanism.levels, epsilon=rule.epsilon)


def _draw(rules: list[Rule], rows: Rows, rng: np.random.Generator) -> dict[str, Array]:
    """Draw what each person reports under these rules, by private column."""
    values = {name: column.values for name, column in rows.private.items()}
    return {name: reported for rule in rules for name, reported in rule.draw(values, rng).items()}


class Collection:
    """The training set under one rule set, ready to be collected many times."""

    def __init__(self, train: Rows, label: str, rule_set: RuleSet) -> None:
        self.train, self._label = train, label
        self._follow(rule_set)
        self._codes: list[Ints] = []
        """Each coded column's true values, as codes from 0. A missing one has its fill's code."""
        self._grids: dict[str, Array] = {}
        """The value that each code stands for, unless the codes are positions among categories."""
        for name, rule in _coded_rules(rule_set).items():
            true: Array = train.labels if name == label else train.private[name].values
            values: Any = rule.domain.filled(true)
            if rule.constant is not None:  # Its one code stands for what anyone reports.
                self._grids[name] = rule.sample(values[:1], np.random.default_rng(0))
                values = np.zeros(len(values), np.intp)
            elif isinstance(rule, NumericRule):
                size = rule.mechanism.levels
                self._grids[name] = rule.domain.from_grid(np.arange(size) / (size - 1))
                values = nearest_level(rule.domain.to_unit(values), size)
            self._codes.append(values)

    def _follow(self, rule_set: RuleSet) -> None:
        """Take the noise from this rule set. `_coding` is all that the true codes depend on."""
        coded, self.rule_set = _coded_rules(rule_set), rule_set
        self.responses = {name: _response(rule) for name, rule in coded.items()}
        self.drawn_rules = [rule for rule in rule_set.rules if rule.columns[0] not in coded]
        self._coding = [(name, coded[name].domain, r.size) for name, r in self.responses.items()]

    def under(self, rule_set: RuleSet) -> "Collection":
        """Switch to another rule set. The caches are kept if its codes agree, as at another ε."""
        (other := copy(self))._follow(rule_set)
        is_alike = other._coding == self._coding
        return other if is_alike else Collection(self.train, self._label, rule_set)

    @cached_property
    def patterns(self) -> tuple[Ints, Ints]:
        """Group the rows that agree on everything that is not randomised.

        This gives each group's first row, and each row's group.
        """
        names = list(self.responses)
        return self.train.patterns(names, *([] if self._label in names else [self.train.labels]))

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the table of counts: the patterns that occur, then each column's codes."""
        return (len(self.patterns[0]), *(response.size for response in self.responses.values()))

    def has_rows_per_cell(self, least: int = 4) -> bool:
        """Say whether there is a table of counts, and its cells average at least this many rows.

        The default is the density from which noisy counts are drawn directly.
        """
        most_cells = len(self.train) / least
        cells_per_pattern = math.prod(response.size for response in self.responses.values())
        if self.drawn_rules or cells_per_pattern > most_cells:
            return False  # This spares a search for patterns among images.
        return math.prod(self.shape) <= most_cells

    def table(self, data: NoisyData) -> Ints:
        """Count the people in each cell of the table."""
        cells = np.ravel_multi_index([self.patterns[1][data.rows], *data.codes], self.shape)
        counts = np.bincount(cells, data.counts, math.prod(self.shape))
        return counts.astype(np.int64).reshape(self.shape)

    def from_table(self, counts: Ints) -> NoisyData:
        """Turn a table of counts into one line for each cell that is not empty."""
        pattern, *codes = cells = np.nonzero(counts)
        return NoisyData(self.patterns[0][pattern], [*codes], counts[cells])

    @cached_property
    def _true_table(self) -> Ints:
        return self.table(NoisyData(np.arange(len(self.train)), self._codes))

    def collect(self, rng: np.random.Generator, *, as_counts: bool = True) -> NoisyData:
        """Randomise every person's values once.

        The result has counts if `as_counts` is set and the table is dense. Otherwise it has one
        line per person.
        """
        responses = self.responses.values()
        if not (as_counts and self.has_rows_per_cell()):
            codes = [r.sample(true, rng) for r, true in zip(responses, self._codes, strict=True)]
            drawn = _draw(self.drawn_rules, self.train, rng)
            return NoisyData(np.arange(len(self.train)), codes, drawn=drawn)
        # Each person keeps their value with probability `signal`, or else picks one uniformly.
        # So a cell keeps a binomial share of its count, and the rest spread multinomially.
        counts = self._true_table.copy()
        for axis, response in enumerate(responses, start=1):
            answered, size = counts.swapaxes(axis, -1), response.size
            kept = rng.binomial(answered, response.signal)
            answered[:] = kept + rng.multinomial((answered - kept).sum(axis=-1), [1 / size] * size)
        return self.from_table(counts)

    def training_set(self, data: NoisyData) -> TrainingSet:
        """Decode the collected codes into the values and labels that a trainer takes."""
        values: dict[str, Array] = dict(zip(self.responses, data.codes, strict=True))
        values |= {name: grid[values[name]] for name, grid in self._grids.items()}
        labels = values.pop(self._label, self.train.labels[data.rows])
        return TrainingSet(data.rows, values | data.drawn, labels, data.counts)

    def unbiased_counts(self, data: NoisyData) -> Floats:
        """Estimate the true table of counts without bias. Cells may come out negative.

        Each column's matrix is inverted along its axis. That equals multiplying by the Kronecker
        product of the inverses, which is never built.
        """
        counts = self.table(data).astype(float)
        for axis, response in enumerate(self.responses.values(), start=1):
            counts = response.invert(counts, axis)
        return counts

    def reconstruct(self, data: NoisyData, rng: np.random.Generator) -> tuple[NoisyData, float]:
        """Build a training set from the estimated true counts, with as many people as there were.

        Negative counts are set to zero. Their sum is returned too, as a share of the people.
        """
        cumulative, total = np.cumsum(np.maximum(self.unbiased_counts(data), 0)), len(self.train)
        # One shared offset rounds each cell's share up or down without bias, and keeps the total.
        people = np.minimum(np.floor(cumulative / cumulative[-1] * total + rng.random()), total)
        whole = np.diff(people, prepend=0).astype(np.int64).reshape(self.shape)
        return self.from_table(whole), float(cumulative[-1] / total - 1)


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


Conditions = Sequence[Condition]


@dataclass(frozen=True)
class Run:
    """What one run predicted, and what happened in its fit."""

    predictions: Ints
    """The classes predicted for the clean test rows."""
    served: dict[str, Ints]
    """The classes predicted for randomised test rows, by `Condition.serving_key`."""
    scores: dict[Serve, RowScores]
    """The scores of the runner's `scored_rows`, for the ways of serving that want them."""
    one_class: bool
    """Whether the run's labels had a single class, so that its model is a constant."""
    negative_share: float
    converged: bool
    findings: tuple[Finding, ...]
    seconds: float
    precision: str | None


@cache
def _model_seed(seed: int, number: int) -> int:
    """Return the model's seed in a run. Every condition shares it, so that runs can be paired."""
    return int(stream(seed, "model", number).integers(2**31 - 1))


class Runner:
    """Performs runs. Each depends only on the audit's seed, its condition and its number.

    A condition of None stands for the baseline, which is trained on the clean rows.
    """

    def __init__(
        self, subject: Subject, trainer: Trainer, seed: int, served: Conditions, scored: Ints | None
    ) -> None:
        """The baseline also predicts the randomised test rows of each condition in `served`.

        `scored` has the test rows that get scores, from the baseline and the conditions that ask.
        """
        self.scored_rows, self._classes = scored, len(subject.classes.values)
        assert subject.train is not None
        self._serving = {c.serving_key: c.rule_set for c in served if c.serves_noise}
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
        latest = self._latest or Collection(self._train, self._label, rule_set)
        self._latest = latest.under(rule_set)
        return self._latest

    def block_size(self, condition: Condition | None) -> int:
        """Say how many of a condition's runs are fitted together.

        The baseline always uses the estimator's `fit`, which may refuse its settings or the rows.
        """
        if not (self.trainer.fits_blocks and condition) or condition.correction == "forward":
            return 1
        table = self._collection(condition.rule_set)
        is_small = table.has_rows_per_cell() and math.prod(table.shape) <= _MOST_CELLS_IN_BLOCKS
        return _RUNS_PER_BLOCK if is_small else 1

    def _training_sets(self, condition: Condition, numbers: range) -> Iterator[TrainingSet]:
        """Collect and correct each run's training set."""
        collection, negative = self._collection(condition.rule_set), 0.0
        noise = collection.responses.get(self._label) if condition.correction == "forward" else None
        words, epsilon = f"randomised rows ({condition.name})", condition.rule_set.epsilon
        for number in numbers:
            # The correction is not in the stream's name, so corrections meet the same noise.
            rng = stream(self._seed, "training", condition.setting, epsilon, number)
            responses = collection.collect(rng, as_counts=self.trainer.takes_counts)
            if condition.correction == "reconstruct":
                responses, negative = collection.reconstruct(responses, rng)
            data = collection.training_set(responses)
            data = replace(data, label_noise=noise, description=words, negative_share=negative)
            yield data if self.trainer.takes_counts else data.repeated(rng)

    def _predict_clean(self, model: Fitted, condition: Condition | None) -> tuple[Ints, Replaced]:
        """Predict the clean test rows, and return any values that had to fill their gaps.

        A copy that was trained on filled values has never seen a gap. If it refuses one, its owner
        would have to serve it the same fill, so the audit does that too.
        """
        try:
            return model.predict({}), {}
        except InputError:
            rules = condition.rule_set.by_column if condition else {}
            filled = {
                name: rule.domain.filled(column.values)
                for name, column in self._test.private.items()
                if isinstance(rule := rules.get(name), ColumnRule)
                if rule.domain.fill is not None and column.missing.any()
            }
            if not filled:
                raise
        return model.predict(filled), filled

    def _constant_model(self, condition: Condition | None, data: TrainingSet) -> Fitted | None:
        """Return the model that answers alike for everyone, if there is nothing to fit.

        That is so if the labels have one class, or if no input is collected at all.
        """
        has_classes = np.ptp(data.labels) > 0
        if has_classes and not (condition and condition.is_without and self._all_private):
            return None
        counts, rows = np.bincount(data.labels, data.counts, self._classes), len(self._test)
        shares, threshold = counts[None] / counts.sum(), self._threshold if has_classes else None
        answer = threshold.decide(shares) if threshold else shares.argmax(axis=1)
        scores = np.broadcast_to(shares, (rows, len(counts)))
        return Fitted(lambda _: answer.repeat(rows), lambda _: scores)

    def perform(self, condition: Condition | None, numbers: range) -> list[Run]:
        """Perform the runs with these numbers."""
        if condition is None:
            return [self._run(None, number, self._clean, None) for number in numbers]
        sets = list(self._training_sets(condition, numbers))
        models: Sequence[Fitted | None] = [None] * len(numbers)
        if self.block_size(condition) > 1:
            models = self.trainer.fit_block(sets, [_model_seed(self._seed, n) for n in numbers])
        return list(map(partial(self._run, condition), numbers, sets, models))

    def _run(
        self, condition: Condition | None, number: int, data: TrainingSet, model: Fitted | None
    ) -> Run:
        """Fit a copy, unless a fitted `model` is given, and predict the test rows.

        A baseline that ignores its seed is fitted once. Later runs only serve it new noisy rows.
        """
        started, serving, earlier = time.perf_counter(), self._serving, None
        if condition:
            serving = {condition.serving_key: condition.rule_set} if condition.serves_noise else {}
        elif self._baseline:
            model, earlier = self._baseline
        with warnings.catch_warnings(record=True, action="always") as caught:
            if not (model := self._constant_model(condition, data) or model):
                with interrupts_kept():
                    model = self.trainer.fit(data, _model_seed(self._seed, number))
            served, noisy = {}, None
            for key, rule_set in serving.items():  # Only the baseline can have several.
                # The test rows' noise is independent of the training set's.
                rng = stream(self._seed, "serving", rule_set.epsilon, number)
                noisy = _draw([r for r in rule_set.rules if r.name != self._label], self._test, rng)
                served[key] = model.predict(noisy).astype(self._dtype)
            if earlier:
                return replace(earlier, served=served)
            filled: Replaced = {}
            # A copy that never saw a private column may refuse its true values.
            if condition and condition.is_without:
                clean = served[condition.serving_key]
            else:
                clean, filled = self._predict_clean(model, condition)
            scores: dict[Serve, RowScores] = {}
            wanted: tuple[Serve, ...] = condition.scored if condition else ("clean",)
            for serve in () if self.scored_rows is None else wanted:
                values = noisy if serve == "private" and noisy is not None else filled
                scores[serve] = RowScores.of(model.class_scores(values)[self.scored_rows])
        run = Run(
            clean.astype(self._dtype),
            served,
            scores,
            one_class=not np.ptp(data.labels),
            negative_share=data.negative_share,
            converged=all(warning.category.__name__ != "ConvergenceWarning" for warning in caught),
            findings=(*model.findings, *([_SERVED_FILLED()] if filled else [])),
            seconds=time.perf_counter() - started,
            precision=model.precision,
        )
        if not condition and self.trainer.ignores_seed:
            self._baseline = model, run
        return run
