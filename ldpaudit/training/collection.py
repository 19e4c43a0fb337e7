"""One simulated collection of the training set.

The rules that collect a training set.

Estimating the true table of counts from a randomised one (Carey, Bhaila and Wu, equation 1).
"""

import math
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from ldpaudit.attach.subject import Subject
from ldpaudit.data.columns import as_text
from ldpaudit.data.rows import Rows, check_client_reading
from ldpaudit.errors import InputError
from ldpaudit.mechanisms import (
    Categorical,
    Domain,
    GridResponse,
    Mechanism,
    Numeric,
    RandomizedResponse,
)
from ldpaudit.mechanisms.domains import TRAINING_LEVELS
from ldpaudit.mechanisms.encodings import Encoding
from ldpaudit.mechanisms.rule_set import Budget, RuleSet, encoded, make_rule_set
from ldpaudit.mechanisms.rules import AnyCategory, CategoricalRule, NumericRule, Rule
from ldpaudit.mechanisms.standard.grid import nearest_level
from ldpaudit.numerics import Array, Floats, Ints
from ldpaudit.plans.plan import Plan
from ldpaudit.plans.rule import plan_epsilon, plan_rules
from ldpaudit.schema.options import Setting
from ldpaudit.schema.settings import Training
from ldpaudit.stage import checked, refuse_arrays
from ldpaudit.training.trainer import TrainingSet

UNCOLLECTED = "not collected"
"""In the place of a mechanism's name."""


def training_rules(
    subject: Subject,
    setting: Setting,
    epsilon: float,
    budget: Budget,
    mechanism: type[Mechanism] | type[Encoding] = GridResponse,
    delta: float = 1e-5,
) -> RuleSet:
    if issubclass(mechanism, Encoding):
        return encoded(training_rules(subject, setting, epsilon, budget), mechanism)
    domains: dict[str, Domain] = {} if setting == "labels" else dict(subject.private)
    if setting != "features":
        domains[subject.label] = Categorical(map(as_text, subject.classes.values))
    return make_rule_set(
        mechanism,
        epsilon,
        domains,
        budget,
        arrays=subject.layout.wide,
        fills=subject.fills,
        delta=delta,
        default_levels=TRAINING_LEVELS,
    )


def sweeps(
    subject: Subject, setting: Setting, options: Training, budget: Budget
) -> list[list[RuleSet]]:
    """For each mechanism of a setting, and for the plan, the rule sets by ε."""
    found = [
        [
            checked(training_rules(subject, setting, epsilon, budget, mechanism, options.delta))
            for epsilon in options.epsilons
        ]
        for mechanism in options.audited(setting, any_numeric=bool(subject.numeric))
    ]
    if plan := options.plan_in(setting):
        refuse_arrays(subject)
        found.append(
            [_plan_and_label(subject, plan, epsilon, budget) for epsilon in options.epsilons]
            if setting == "both"
            else [plan_rules(plan, subject.domains)]
        )
        for rows in filter(None, (subject.train, subject.test)):
            check_client_reading(plan, rows.private)
    return found


def _plan_and_label(subject: Subject, plan: Plan, epsilon: float, budget: Budget) -> RuleSet:
    """The plan's ε is fixed, so the label gets ε, or what is left of a total."""
    if budget == "total" and epsilon <= plan_epsilon(plan):
        raise InputError(
            f"epsilons: the plan spends {plan_epsilon(plan):g}, so a total of {epsilon:g} leaves "
            "nothing for the label in the setting 'both'. Give larger totals."
        )
    left = epsilon - plan.epsilon_total if budget == "total" else epsilon
    parts, label = (
        plan_rules(plan, subject.domains),
        training_rules(subject, "labels", left, budget),
    )
    return replace(parts, epsilon=epsilon, rules=parts.rules + label.rules)


def uncollected_rules(subject: Subject, *, constant: bool) -> RuleSet:
    """No private column is collected. The model gets constants, or else random values."""
    domains = {
        name: domain.with_share(0, _usual_value(subject, name) if constant else None)
        for name, domain in subject.private.items()
    }
    rule_set = make_rule_set(
        GridResponse,
        1,
        domains,
        "per_column",
        arrays=subject.layout.wide,
        default_levels=TRAINING_LEVELS,
    )
    return replace(rule_set, mechanism=UNCOLLECTED, epsilon=0.0)


def _usual_value(subject: Subject, name: str) -> object:
    """Any constant tells nothing, but one far from the data would slow a solver."""
    assert subject.train is not None
    domain = subject.private[name]
    if not isinstance(domain, Numeric):
        return domain.categories[-1]
    columns = [subject.train.private[column] for column in subject.layout.columns([name])]
    median = np.median(np.concatenate([own.values[~own.missing] for own in columns]))
    return float(domain.from_grid(domain.to_unit(median).round(2)))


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


MOST_CELLS = 20_000_000
DENSE_ROWS_PER_CELL = 10


def is_dense(collection: Collection) -> bool:
    return (
        collection.has_rows_per_cell(DENSE_ROWS_PER_CELL)
        and math.prod(collection.shape) <= MOST_CELLS
    )


def unbiased_counts(collection: Collection, responses: Responses) -> Floats:
    """Invert each column's matrix along its own axis. Cells may come out negative.

    That equals multiplying by the Kronecker product of the inverses, which is never built.
    """
    counts = collection.table(responses).astype(float)
    for position, column in enumerate(collection.columns, start=1):
        counts = column.response.invert(counts, axis=position)
    return counts


def reconstruct(
    collection: Collection, responses: Responses, rng: np.random.Generator
) -> tuple[Responses, float]:
    """As many people as were collected, and the negative counts cut off, as a share of them."""
    counts, n = unbiased_counts(collection, responses), len(collection.train)
    cumulative = np.cumsum(np.maximum(counts, 0))
    # One shared offset rounds each cell's share up or down without bias, and keeps the total.
    people = np.minimum(np.floor(cumulative / cumulative[-1] * n + rng.random()), n)
    whole = np.diff(people, prepend=0).astype(np.int64).reshape(counts.shape)
    return collection.from_table(whole), float(cumulative[-1] / n - 1)
