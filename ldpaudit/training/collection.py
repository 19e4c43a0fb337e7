"""Simulates collecting the training set under local privacy, and reconstructs the true counts.

Under randomized response, each column is a small set of codes, so the training set can be written
as a table of counts. It has one axis for the pattern of the columns that are not randomised, and
one for each randomised column. Where that table is dense, its noisy counts are drawn directly,
which is much faster than drawing for each person and has the same distribution.

The `reconstruct` correction multiplies the noisy table by the inverse of each column's distortion
matrix, which estimates the true table (Carey, Bhaila and Wu, equation 1).
"""

import math
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from ldpaudit.data.rows import Rows
from ldpaudit.mechanisms import RandomizedResponse
from ldpaudit.mechanisms.base import nearest_level
from ldpaudit.mechanisms.rule_set import RuleSet
from ldpaudit.mechanisms.rules import AnyCategory, Rule
from ldpaudit.numerics import Array, Floats, Ints
from ldpaudit.training.trainer import TrainingSet

UNCOLLECTED = "not collected"
"""The mechanism's name in the baseline that collects no private column."""


@dataclass(frozen=True)
class RandomisedColumn:
    """A column under randomized response, with its true values as codes from 0.

    A missing value has the code of the column's fill.
    """

    name: str
    response: RandomizedResponse
    codes: Ints
    grid: Array | None = None
    """The value that each code stands for. None if the codes are positions among categories."""


@dataclass(frozen=True)
class NoisyData:
    """One collected training set. Each line has a code for each randomised column, and the position
    of a training row that gives its other columns.
    """

    rows: Ints
    codes: list[Ints]
    counts: Ints | None = None
    """How many people each line stands for. None means one each."""
    drawn: dict[str, Array] = field(default_factory=dict)
    """The values of the columns that have no codes."""


def coded_columns(rule_set: RuleSet) -> list[str]:
    """List the columns under plain randomized response, which fit in a table of counts."""
    return [name for name, rule in rule_set.by_column.items() if rule.is_coded]


def _response(rule_set: RuleSet, column: str) -> RandomizedResponse:
    """Return a coded column's randomized response. A number's codes are the points of its grid."""
    if rule_set.by_column[column].constant is not None:
        return AnyCategory(size=1, epsilon=0.0)
    if rule := rule_set.numeric.get(column):
        kind = RandomizedResponse if rule.epsilon else AnyCategory
        return kind(size=rule.mechanism.levels, epsilon=rule.epsilon)
    return rule_set.categorical[column].response


def draw(rules: Sequence[Rule], rows: Rows, rng: np.random.Generator) -> dict[str, Array]:
    """Draw what each person reports under these rules, by private column."""
    values = {name: column.values for name, column in rows.private.items()}
    return {name: reported for rule in rules for name, reported in rule.draw(values, rng).items()}


class Collection:
    """The training set under one rule set, ready to be collected many times."""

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
                # There is a single code, which stands for what the rule reports for anyone.
                first = dict.fromkeys(column_rule.columns, values[:1])
                grid, values = column_rule.draw(first, np.random.default_rng(0))[name], values * 0
            self.columns.append(RandomisedColumn(name, _response(rule_set, name), values, grid))

    def under(self, rule_set: RuleSet) -> "Collection":
        """Switch to a rule set with the same codes, such as another ε, keeping the caches."""
        other = copy(self)
        other.rule_set = rule_set
        other.columns = [replace(c, response=_response(rule_set, c.name)) for c in self.columns]
        return other

    @property
    def drawn_rules(self) -> list[Rule]:
        return [rule for rule in self.rule_set.rules if not rule.is_coded]

    @property
    def label_noise(self) -> RandomizedResponse | None:
        """The label's randomized response, or None if the labels are true."""
        return {column.name: column.response for column in self.columns}.get(self._label)

    @cached_property
    def patterns(self) -> tuple[Ints, Ints]:
        """Group the rows that agree on everything that is not randomised.

        This gives each group's first row, and each row's group.
        """
        names = [column.name for column in self.columns]
        return self.train.patterns(names, *([] if self._label in names else [self.train.labels]))

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the table of counts: the patterns that occur, then each column's codes."""
        return (len(self.patterns[0]), *(column.response.size for column in self.columns))

    def has_rows_per_cell(self, least: int) -> bool:
        """Say whether there is a table of counts, and its cells average at least this many rows."""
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

    def table(self, data: NoisyData) -> Ints:
        """Count the people in each cell of the table."""
        places = [self.patterns[1][data.rows], *data.codes]
        cells = np.ravel_multi_index(places, self.shape)
        counts = np.bincount(cells, data.counts, math.prod(self.shape))
        return counts.astype(np.int64).reshape(self.shape)

    def from_table(self, counts: Ints) -> NoisyData:
        """Turn a table of counts into one line for each cell that is not empty."""
        pattern, *codes = cells = np.nonzero(counts)
        return NoisyData(self.patterns[0][pattern], [*codes], counts[cells])

    @cached_property
    def _true_table(self) -> Ints:
        codes = [column.codes for column in self.columns]
        return self.table(NoisyData(np.arange(len(self.train)), codes))

    def collect(self, rng: np.random.Generator, *, as_counts: bool = True) -> NoisyData:
        """Randomise every person's values once.

        The result has counts if `as_counts` is set and the table is dense. Otherwise it has one
        line per person.
        """
        if not (as_counts and self.is_counted):
            codes = [column.response.sample(column.codes, rng) for column in self.columns]
            drawn = draw(self.drawn_rules, self.train, rng)
            return NoisyData(np.arange(len(self.train)), codes, drawn=drawn)
        # Each person keeps their value with probability `signal`, or else picks one uniformly.
        # So a cell keeps a binomial share of its count, and the rest spread multinomially.
        counts = self._true_table.copy()
        for position, column in enumerate(self.columns, start=1):
            size = column.response.size
            answered = counts.swapaxes(position, -1)
            kept = rng.binomial(answered, column.response.signal)
            answered[:] = kept + rng.multinomial((answered - kept).sum(axis=-1), [1 / size] * size)
        return self.from_table(counts)

    def training_set(self, data: NoisyData) -> TrainingSet:
        """Decode the collected codes into the values and labels that a trainer takes."""
        values: dict[str, Array] = {
            column.name: codes if column.grid is None else column.grid[codes]
            for column, codes in zip(self.columns, data.codes, strict=True)
        }
        labels = values.pop(self._label, self.train.labels[data.rows])
        return TrainingSet(data.rows, values | data.drawn, labels, data.counts)


def unbiased_counts(collection: Collection, data: NoisyData) -> Floats:
    """Estimate the true table of counts without bias. Cells may come out negative.

    Each column's matrix is inverted along its axis. That equals multiplying by the Kronecker
    product of the inverses, which is never built.
    """
    counts = collection.table(data).astype(float)
    for position, column in enumerate(collection.columns, start=1):
        counts = column.response.invert(counts, axis=position)
    return counts


def reconstruct(
    collection: Collection, data: NoisyData, rng: np.random.Generator
) -> tuple[NoisyData, float]:
    """Build a training set from the estimated true counts, with as many people as were collected.

    Negative counts are set to zero. Their sum is returned too, as a share of the people.
    """
    counts, total = unbiased_counts(collection, data), len(collection.train)
    cumulative = np.cumsum(np.maximum(counts, 0))
    # One shared offset rounds each cell's share up or down without bias, and keeps the total.
    people = np.minimum(np.floor(cumulative / cumulative[-1] * total + rng.random()), total)
    whole = np.diff(people, prepend=0).astype(np.int64).reshape(counts.shape)
    return collection.from_table(whole), float(cumulative[-1] / total - 1)
