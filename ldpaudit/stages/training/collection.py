"""One simulated collection of the training set."""

import math
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from ldpaudit.arrays import Array, Ints
from ldpaudit.data.rows import Rows
from ldpaudit.mechanisms import GridResponse, RandomizedResponse
from ldpaudit.mechanisms.rule_set import RuleSet
from ldpaudit.mechanisms.rules import CategoricalRule, NumericRule, Rule
from ldpaudit.mechanisms.standard.grid import nearest_level
from ldpaudit.mechanisms.uncollected import AnyCategory
from ldpaudit.stages.training.base import TrainingSet


@dataclass(frozen=True)
class RandomisedColumn:
    """A randomised column as codes from 0. A missing value has the code of the column's fill."""

    name: str
    response: RandomizedResponse
    codes: Ints
    grid: Array | None = None
    """What each code stands for, where that is not the category in its place."""

    def values(self, codes: Ints) -> Array:
        return codes if self.grid is None else self.grid[codes]


@dataclass(frozen=True)
class Responses:
    """What was collected: each line's codes, and the row that gives its other columns."""

    rows: Ints
    codes: list[Ints]
    counts: Ints | None = None
    """How many people each line stands for; one, where None."""
    drawn: dict[str, Array] = field(default_factory=dict)
    """The values of the columns that have no codes."""


def is_coded(rule: Rule) -> bool:
    """Whether it is randomized response over one column's values, or collects nothing.

    Only those rules make a table of counts. Any other draws for each person.
    """
    if isinstance(rule, NumericRule):
        return type(rule.mechanism) is GridResponse or not rule.epsilon
    return isinstance(rule, CategoricalRule)


def coded_columns(rule_set: RuleSet) -> list[str]:
    return [name for name, rule in rule_set.by_column.items() if is_coded(rule)]


def _response(rule_set: RuleSet, column: str) -> RandomizedResponse:
    """A number is collected as one of its grid's points."""
    if rule_set.by_column[column].constant is not None:
        return AnyCategory(size=1, epsilon=0.0)
    if rule := rule_set.numeric.get(column):
        kind = RandomizedResponse if rule.epsilon else AnyCategory
        return kind(size=rule.mechanism.levels, epsilon=rule.epsilon)
    return rule_set.categorical[column].response


def draw(rules: Sequence[Rule], rows: Rows, rng: np.random.Generator) -> dict[str, Array]:
    """What each person reports under these rules for private columns."""
    values = {name: column.values for name, column in rows.private.items()}
    return {name: own for rule in rules for name, own in rule.draw(values, rng).items()}


class Collection:
    """The training set under one rule set."""

    def __init__(self, train: Rows, label: str, rule_set: RuleSet) -> None:
        self.train, self.rule_set, self._label = train, rule_set, label
        self.columns: list[RandomisedColumn] = []
        for name in coded_columns(rule_set):
            values: Array = train.labels if name == label else train.private[name].values
            grid = None
            if rule := rule_set.numeric.get(name):
                domain, levels = rule.domain, rule.mechanism.levels
                grid = domain.from_grid(np.arange(levels) / (levels - 1))
                values = nearest_level(domain.to_unit(domain.filled(values)), levels)
            else:
                values = rule_set.categorical[name].domain.filled(values)
            if (column_rule := rule_set.by_column[name]).constant is not None:
                first = dict.fromkeys(column_rule.columns, values[:1])
                grid, values = column_rule.draw(first, np.random.default_rng(0))[name], values * 0
            self.columns.append(RandomisedColumn(name, _response(rule_set, name), values, grid))

    def under(self, rule_set: RuleSet) -> "Collection":
        """Another with the same coded columns, with what has been worked out so far."""
        other = copy(self)
        other.rule_set = rule_set
        other.columns = [replace(a, response=_response(rule_set, a.name)) for a in self.columns]
        return other

    @property
    def drawn_rules(self) -> list[Rule]:
        return [rule for rule in self.rule_set.rules if not is_coded(rule)]

    @property
    def label_noise(self) -> RandomizedResponse | None:
        return next(
            (column.response for column in self.columns if column.name == self._label), None
        )

    @cached_property
    def patterns(self) -> tuple[Ints, Ints]:
        """Rows alike in all that is not randomised: each set's first row, and each row's set."""
        names = [column.name for column in self.columns]
        return self.train.patterns(names, *([] if self._label in names else [self.train.labels]))

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the table of counts: the patterns that occur, then each randomised column."""
        return (len(self.patterns[0]), *(column.response.size for column in self.columns))

    def has_rows_per_cell(self, least: int) -> bool:
        if self.drawn_rules:
            return False
        most_cells = len(self.train) / least
        # The first test spares a search for patterns among images.
        cells_per_pattern = math.prod(column.response.size for column in self.columns)
        return cells_per_pattern <= most_cells and math.prod(self.shape) <= most_cells

    @property
    def is_counted(self) -> bool:
        """Whether the table is dense enough for its noisy counts to be drawn directly."""
        return self.has_rows_per_cell(4)

    def table(self, responses: Responses) -> Ints:
        places = [self.patterns[1][responses.rows], *responses.codes]
        cells = np.ravel_multi_index(places, self.shape)
        counts = np.bincount(cells, responses.counts, math.prod(self.shape))
        return counts.astype(np.int64).reshape(self.shape)

    def from_table(self, counts: Ints) -> Responses:
        pattern, *codes = cells = np.nonzero(counts)
        return Responses(self.patterns[0][pattern], [*codes], counts[cells])

    @cached_property
    def _true_table(self) -> Ints:
        return self.table(
            Responses(np.arange(len(self.train)), [column.codes for column in self.columns])
        )

    def collect(self, rng: np.random.Generator, *, as_counts: bool = True) -> Responses:
        """Randomise every person's values, once: as counts, where asked and the table is dense."""
        if not (as_counts and self.is_counted):
            codes = [column.response.sample(column.codes, rng) for column in self.columns]
            drawn = draw(self.drawn_rules, self.train, rng)
            return Responses(np.arange(len(self.train)), codes, drawn=drawn)
        # Each person keeps a value with the chance `signal`, and else picks any. Counts follow.
        counts = self._true_table.copy()
        for position, column in enumerate(self.columns, start=1):
            size = column.response.size
            answered = counts.swapaxes(position, -1)
            kept = rng.binomial(answered, column.response.signal)
            answered[:] = kept + rng.multinomial((answered - kept).sum(axis=-1), [1 / size] * size)
        return self.from_table(counts)

    def training_set(self, responses: Responses) -> TrainingSet:
        values: dict[str, Array] = {
            column.name: column.values(codes)
            for column, codes in zip(self.columns, responses.codes, strict=True)
        }
        labels = values.pop(self._label, self.train.labels[responses.rows])
        return TrainingSet(responses.rows, values | responses.drawn, labels, responses.counts)
