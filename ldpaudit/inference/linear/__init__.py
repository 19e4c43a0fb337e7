"""Exact or bounded class probabilities for linear models.

With one numeric private column, each class holds a single interval on each segment of that column.
The model's own `predict` finds the ends of those intervals by bisection, ties and all, and they
make a table of cells. With many categories or classes that takes too many predictions, and the
model is treated as a network with no hidden layer.

With several columns, `terms` writes the score as a sum with one term per column, and
finds the chance that the sum exceeds the cut. That needs two classes; with more, the utility is
sampled, though the regions are still proved.

Single precision blurs the boundary by about a millionth of the terms' size. With several columns,
the bounds include that band, and regions always stop short of it.
"""

from collections.abc import Iterator, Sequence
from itertools import starmap

import numpy as np

from ldpaudit.inference import method
from ldpaudit.inference.cells import CellTables, after, cell_ends
from ldpaudit.inference.linear import terms
from ldpaudit.inference.method import AUDIT_DRAWS, Answer, Answers, Method, Tabulated
from ldpaudit.inference.regions import Regions
from ldpaudit.inference.tracing import TracedModel, find_boundaries
from ldpaudit.mechanisms.rule_set import RuleSet
from ldpaudit.models.structure import Layer, Network, Unreadable, dense
from ldpaudit.numerics import Floats, Ints
from ldpaudit.progress import Meter, Progress

_INTERVALS_AT_ONCE = 20_000
_CLEARANCE = 1e-10
_BISECTIONS = 64
_PREDICTION_COST = 40
_WORTH_OF_BOUNDS = 1.3


def linear_method(traced: TracedModel) -> Method:
    """Choose how to analyse a linear model, by the numeric private columns that move its scores."""
    subject, combinations = traced.subject, traced.combinations.count
    ends = [terms.weighted_ends(trace) for trace in traced.traces]
    moving = [name for name in subject.numeric if any(member[name].any() for member in ends)]
    if len(moving) > 1:
        return _SeveralColumns(traced, {name: ends[0][name] for name in moving})
    name = (moving or list(subject.numeric))[0]
    # Each combination of categories is bisected, and then predicted between the cuts of all.
    cuts = combinations * (len(subject.classes.values) - 1)
    predictions = len(subject.patterns[0]) * cuts * (_BISECTIONS + combinations)
    if predictions > max(method.FREE_PREDICTIONS, AUDIT_DRAWS * len(subject.test)):
        if len(traced.traces) == 1:
            from ldpaudit.inference.networks import PiecewiseLinear  # It imports numba.

            return PiecewiseLinear(traced, _as_network(traced), "linear")
        if predictions > method.plain_predictions(subject, AUDIT_DRAWS):
            raise Unreadable("the calibrated models' cuts would cost more to find than sampling")
    return OneColumn(traced, name, [member[name] for member in ends])


def _as_network(traced: TracedModel) -> Network:
    """The linear model as a network with no hidden layer."""
    (trace,), subject, head = traced.traces, traced.subject, traced.scorer
    prepared = trace.prepared(*traced.variants(traced.rows[:1]))
    weights = terms.head_weights(trace).T
    bias = (head.scores(prepared) - dense(prepared) @ weights)[0]
    dtype = "float32" if head.single_precision else "float64"
    return Network.of([Layer(weights, bias, np.ones(len(bias)))], dtype, subject.classes.values)


class OneColumn(Tabulated):
    """A linear model whose scores move with a single numeric private column."""

    name = "linear"

    def __init__(self, traced: TracedModel, name: str, ends: list[Floats]) -> None:
        """`ends` holds each member's weighted segment ends for the column."""
        super().__init__(traced.subject)
        self._traced, self._name = traced, name
        self._breaks = np.unique(np.concatenate([trace.breaks[name] for trace in traced.traces]))
        if not all(map(terms.keeps_direction, traced.traces, [name] * len(ends), ends)):
            raise Unreadable(f"the score both rises and falls with {name}")
        if len(traced.subject.classes.values) > 2 and not traced.structure.plain:
            raise Unreadable("calibration of over two classes does not keep each to one interval")
        self._clearance = _CLEARANCE
        """How far regions stay from the boundary, as a share of the range."""
        if rounding := terms.single_rounding(traced, {name: ends[0]}):
            moves = (ends[0][1] - ends[0][0]).sum(axis=1)
            pairs = np.abs(moves if moves.shape[1] == 1 else moves[:, None] - moves[:, :, None])
            self._clearance += min(1.0, 2 * rounding / pairs.min(where=pairs > 0, initial=np.inf))
        if len(ends) > 1:
            pulls = [np.sign((e[1] - e[0]).sum((1, 2))) * self._pull(i) for i, e in enumerate(ends)]
            if np.ptp(np.concatenate(pulls)) > 1:
                raise Unreadable(f"the calibrated models disagree on the direction of {name}")

    def _pull(self, member: int) -> float:
        """Whether a rise in one member's score favours the second class (1) or the first (-1)."""
        scores = [np.zeros((2, 1)) for _ in self._traced.traces]
        scores[member] = np.array([[-1e9], [1e9]])
        merits = self._traced.structure.merits(scores)
        return float(np.sign(np.diff(merits[:, 1] - merits[:, 0])[0]))

    def regions(self, progress: Progress) -> Regions:
        """Sides that lie on the decision boundary are drawn in, as rounding decides there."""
        regions, name, subject = super().regions(progress), self._name, self._subject
        domain = subject.numeric[name]
        if domain.integer:
            return regions
        true = np.clip(subject.test.private[name].values, domain.low, domain.high)
        gap = self._clearance * domain.span + 16 * np.spacing(max(-domain.low, domain.high))
        low, high = regions.low[name], regions.high[name]
        firsts, lasts = cell_ends(self._breaks, domain)
        low[:] = np.where(np.isin(low, firsts), low, np.minimum(low + gap, true))
        high[:] = np.where(np.isin(high, lasts), high, np.maximum(high - gap, true))
        short = regions.radius < 1
        regions.radius[short] = np.maximum(regions.radius[short] - gap / domain.span, 0)
        return regions

    def _build(self) -> Iterator[CellTables]:
        size = _INTERVALS_AT_ONCE // ((len(self._breaks) + 1) * self._traced.combinations.count**2)
        batches = starmap(self._batch, self._subject.pattern_batches(size))
        # The model's own rounding decides the last bit of a cut, and varies with the batch.
        return method.self_checked(batches, self._subject, at_cuts=False)

    def _batch(self, leaders: Ints, rows: Ints, table_of: Ints) -> CellTables:
        """Find the tables of the rows in `leaders`, which `rows` share as `table_of` says."""
        traced, name, combinations = self._traced, self._name, self._traced.combinations.count
        subject, domain = traced.subject, traced.subject.numeric[name]
        variants, values = traced.variants(leaders)
        lows, highs = np.tile(cell_ends(self._breaks, domain), len(variants))
        variant_of = np.arange(len(variants)).repeat(len(self._breaks) + 1)

        def classes(variant: Ints, points: Floats) -> Ints:
            others = {column: values[column][variant] for column in values}
            return subject.predict(variants[variant], others | {name: points})

        interval, changes = find_boundaries(
            lambda interval, x: classes(variant_of[interval], x), lows, highs, domain.integer
        )
        table = variant_of[interval] // combinations
        rank = np.arange(len(table)) - np.searchsorted(table, table)
        cuts = np.full((len(leaders), rank.max(initial=-1) + 1), np.inf)
        cuts[table, rank] = changes
        cuts = np.sort(np.hstack([cuts, np.tile(self._breaks, (len(leaders), 1))]), axis=1)

        ends = np.minimum(np.hstack([cuts, np.full((len(leaders), 1), np.inf)]), domain.high)
        # At a cut the model's rounding decides, and it varies with the batch. So cells are
        # labelled in the middle.
        starts = np.hstack([np.full((len(leaders), 1), domain.low), after(cuts, domain)])
        middles = (np.minimum(starts, ends) + ends) / 2
        points = np.repeat(np.floor(middles) if domain.integer else middles, combinations, 0)
        labels = classes(np.repeat(np.arange(len(variants)), points.shape[1]), points.ravel())
        return CellTables.of_labels(rows, table_of, {name: cuts}, labels.reshape(len(leaders), -1))


class _SeveralColumns(terms.AdditiveScores, Method):
    """A linear model whose scores move with several numeric private columns."""

    name = "linear"

    def solve(self, rule_sets: Sequence[RuleSet], progress: Progress, draws: int) -> Answers:
        traced, subject, count = self.traced, self.subject, len(rule_sets)
        if (cut := traced.cut) is None:
            reason = "a linear model has over two classes and several numeric private columns"
            return [reason] * count
        each = method.draw_cost(subject, terms.head_weights(traced.traces[0]).shape[1])
        budget = method.allowance_each(subject, each + _PREDICTION_COST, draws, count)
        meter = Meter(progress, "Inference by linear", count, len(subject.test))
        answers: list[Answer] = []
        for rule_set in rule_sets:
            chance = terms.ChanceAbove(self, cut, rule_set, _WORTH_OF_BOUNDS * budget)
            try:
                answers.append(chance.probabilities(meter.advance))
            except terms.NoBounds as refusal:
                answers.append(str(refusal))
            meter.finish()
        return answers
