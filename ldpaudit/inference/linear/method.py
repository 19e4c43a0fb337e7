"""Choosing how to analyse a linear model, by the number of private columns that move it.

Linear models whose scores move with a single numeric private column.

Along one segment of that column, each class then holds a single interval. The model's own
`predict` finds the ends of those intervals by bisection, ties and all.

A two-class linear model's class probabilities, with several numeric private columns.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import starmap

import numpy as np

from ldpaudit.attach.subject import Subject
from ldpaudit.inference import method as costs
from ldpaudit.inference.cells import CellTables, after, cell_ends, find_boundaries
from ldpaudit.inference.linear import integration as quadrature
from ldpaudit.inference.linear.integration import (
    WIDTH,
    Convolver,
    TermDistribution,
    distribution_of,
    usual_cost,
)
from ldpaudit.inference.linear.terms import (
    AdditiveScores,
    keeps_direction,
    linear_regions,
    single_rounding,
    weighted_ends,
)
from ldpaudit.inference.method import (
    AUDIT_DRAWS,
    FREE,
    Answers,
    ClassProbabilities,
    Method,
    Tabulated,
    checked,
)
from ldpaudit.inference.networks import by_pieces
from ldpaudit.inference.regions import Regions
from ldpaudit.inference.tracing import Cut, TracedModel
from ldpaudit.mechanisms.rule_set import RuleSet
from ldpaudit.models.structure import (
    Layer,
    LinearHead,
    Network,
    ReadFailure,
    Structure,
    Unreadable,
    dense,
)
from ldpaudit.numerics import Array, Bools, Floats, Ints, spread
from ldpaudit.progress import Meter, Progress

_INTERVALS_AT_ONCE = 20_000
_CLEARANCE = 1e-10


class OneColumn(Tabulated):
    name = "linear"

    def __init__(self, traced: TracedModel, name: str, ends: list[Floats]) -> None:
        """`ends` holds each member's weighted segment ends for the column."""
        super().__init__(traced.subject)
        self._traced, self._name = traced, name
        self._breaks = np.unique(np.concatenate([trace.breaks[name] for trace in traced.traces]))
        if not all(keeps_direction(t, name, e) for t, e in zip(traced.traces, ends, strict=True)):
            raise Unreadable(f"the score both rises and falls with {name}")
        if len(traced.subject.classes.values) > 2 and not traced.structure.plain:
            raise Unreadable("calibration of over two classes does not keep each to one interval")
        self._clearance = _CLEARANCE
        """As a share of the range."""
        if rounding := single_rounding(traced, {name: ends[0]}):
            moves = (ends[0][1] - ends[0][0]).sum(axis=1)
            pairs = np.abs(moves if moves.shape[1] == 1 else moves[:, None] - moves[:, :, None])
            self._clearance += min(1.0, 2 * rounding / pairs.min(where=pairs > 0, initial=np.inf))
        if len(ends) > 1:
            pulls = [
                np.sign((e[1] - e[0]).sum(axis=(1, 2))) * self._pull(i) for i, e in enumerate(ends)
            ]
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
        own = np.clip(subject.test.private[name].values, domain.low, domain.high)
        gap = self._clearance * domain.span + 16 * np.spacing(max(-domain.low, domain.high))
        low, high = regions.low[name], regions.high[name]
        firsts, lasts = cell_ends(self._breaks, domain)
        low[:] = np.where(np.isin(low, firsts), low, np.minimum(low + gap, own))
        high[:] = np.where(np.isin(high, lasts), high, np.maximum(high - gap, own))
        short = regions.radius < 1
        regions.radius[short] = np.maximum(regions.radius[short] - gap / domain.span, 0)
        return regions

    def _build(self) -> Iterator[CellTables]:
        traced = self._traced
        intervals = traced.combinations * (len(self._breaks) + 1)
        size = _INTERVALS_AT_ONCE // (intervals * traced.combinations)
        batches = starmap(self._batch, self._subject.pattern_batches(size))
        # The model's own rounding decides the last bit of a cut, and varies with the batch.
        return checked(batches, self._subject, at_cuts=False)

    def _batch(self, leaders: Ints, rows: Ints, table_of: Ints) -> CellTables:
        traced, name = self._traced, self._name
        subject, domain = traced.subject, traced.subject.numeric[name]
        variants, values = traced.variants(leaders)
        lows, highs = cell_ends(self._breaks, domain)

        def classes(variant: Ints, points: Floats) -> Ints:
            own = {column: line[variant] for column, line in values.items()}
            own[name] = points
            return subject.predict(variants[variant], own)

        interval, found = find_boundaries(
            lambda interval, points: classes(interval // len(lows), points),
            np.tile(lows, len(variants)),
            np.tile(highs, len(variants)),
            integer=domain.integer,
        )
        table = interval // len(lows) // traced.combinations
        counts = np.bincount(table, minlength=len(leaders))
        cuts = np.full((len(leaders), counts.max()), np.inf)
        cuts[table, np.arange(len(table)) - (np.cumsum(counts) - counts)[table]] = found
        cuts = np.sort(np.hstack([cuts, np.tile(self._breaks, (len(leaders), 1))]), axis=1)

        ends = np.minimum(np.hstack([cuts, np.full((len(leaders), 1), np.inf)]), domain.high)
        # At a cut the model's rounding decides, and it varies with the batch. So cells are
        # labelled in the middle.
        starts = np.hstack([np.full((len(leaders), 1), domain.low), after(cuts, domain)])
        middles = (np.minimum(starts, ends) + ends) / 2
        points = np.repeat(np.floor(middles) if domain.integer else middles, traced.combinations, 0)
        labels = classes(np.repeat(np.arange(len(variants)), points.shape[1]), points.ravel())
        shape = [points.shape[1] if column == name else 1 for column in subject.numeric]
        labels = labels.reshape(len(leaders), traced.combinations, *shape)
        lines = {column: cuts if column == name else cuts[:, :0] for column in subject.numeric}
        return CellTables.of_labels(subject, rows, table_of, lines, traced.in_subject_order(labels))


_NUMBERS_AT_ONCE = 100_000
_NEAR = 1e8
_WORTH_OF_EXACTNESS = 2


def chance_above(
    additive: AdditiveScores,
    cut: Cut,
    rule_set: RuleSet,
    budget: float,
    advance: Callable[[float], None],
) -> tuple[Floats, Floats]:
    """For each test row, bounds on the chance of the class above the cut.

    Quadrature is exact, but pays for each combination of categories. One convolution serves all.
    """
    subject = additive.subject
    rows = np.arange(len(subject.test))
    dists = []
    for term in additive.terms:
        rule = rule_set.numeric[term.name]
        dists.append(distribution_of(term, rule, len(rows) * additive.traced.combinations))
    levels = cut.score - additive.offsets(rows)[:, :, 0]
    weights = additive.combination_weights(rows, rule_set)
    margin = additive.rounding + sum(dist.error for dist in dists)
    least = sum(dist.least for dist in dists)
    always = levels < least - margin
    undecided = ~always & (levels <= least + sum(dist.spread for dist in dists) + margin)
    lower = (weights * always).sum(axis=1)
    upper = lower.copy()
    if _integrates(dists, undecided, budget):
        line, combination = np.nonzero(undecided)
        bounds = _integrate(
            additive, cut, dists, line, combination, levels[undecided], margin, advance
        )
        for total, bound in zip((lower, upper), bounds, strict=True):
            total += np.bincount(line, weights[undecided] * bound, len(rows))
    else:
        line = np.flatnonzero(undecided.any(axis=1))
        lower[line], upper[line] = Convolver(budget, advance).exceeds(
            dists, _values(additive, dists, line), levels[line], weights[line], margin
        )
    if np.abs(upper - lower).max() > WIDTH:
        raise Unreadable("too much mass lies on the decision boundary to bound it")
    return np.clip(np.minimum(lower, upper), 0, 1), np.clip(np.maximum(lower, upper), 0, 1)


def _integrates(dists: list[TermDistribution], undecided: Bools, budget: float) -> bool:
    if not quadrature.applies(dists):
        return False
    cost = quadrature.cost(dists) * undecided.sum()
    bounds = usual_cost(2, undecided.shape[1]) * undecided.any(axis=1).sum()
    return len(dists) < 2 or cost <= max(FREE, min(budget, _WORTH_OF_EXACTNESS * bounds))


def _values(additive: AdditiveScores, dists: list[TermDistribution], rows: Ints) -> list[Floats]:
    return [additive.subject.test.private[dist.term.name].values[rows] for dist in dists]


def _integrate(
    additive: AdditiveScores,
    cut: Cut,
    dists: list[TermDistribution],
    rows: Ints,
    combination: Ints,
    levels: Floats,
    margin: float,
    advance: Callable[[float], None],
) -> tuple[Floats, Floats]:
    lower, upper = np.empty(len(rows)), np.empty(len(rows))
    step = max(1, _NUMBERS_AT_ONCE // max([64, *(len(dist.atoms) for dist in dists)]))
    for start in range(0, len(rows), step):
        advance(start / len(rows))
        part = slice(start, start + step)
        values = _values(additive, dists, rows[part])
        lower[part] = upper[part] = quadrature.exceeds(dists, values, levels[part] + margin)
        # Rounding alone holds no mass to speak of, unless a row itself is all but tied.
        own = sum(
            dist.term.at(np.clip(v, dist.term.domain.low, dist.term.domain.high))[:, 0]
            for dist, v in zip(dists, values, strict=True)
        )
        wide = (np.abs(levels[part] - own) < _NEAR * margin) | (margin > additive.rounding)
        if wide.any():
            chosen = [v[wide] for v in values]
            upper[part][wide] = quadrature.exceeds(dists, chosen, levels[part][wide] - margin)
        tied, won = _ties(additive, cut, dists, rows[part], combination[part], levels[part], margin)
        lower[part] += won
        upper[part] += won - tied * wide
    return lower, upper


def _ties(
    additive: AdditiveScores,
    cut: Cut,
    dists: list[TermDistribution],
    rows: Ints,
    combination: Ints,
    levels: Floats,
    margin: float,
) -> tuple[Floats, Floats]:
    """The mass of atoms within the margin of the cut, and the part that `predict` puts above."""
    dists = sorted(dists, key=lambda dist: len(dist.atoms))
    first, second = ([np.zeros(1)] * 2 + [dist.atoms for dist in dists])[-2:]
    order = np.argsort(second)
    wanted = (levels[:, None] - first).ravel()
    start = np.searchsorted(second[order], wanted - margin, side="right")
    counts = np.searchsorted(second[order], wanted + margin, side="right") - start
    if not counts.any():
        return np.zeros(len(rows)), np.zeros(len(rows))
    place, pair = spread(start, counts)
    line, atoms = pair // len(first), [pair % len(first), order[place]][2 - len(dists) :]

    subject, mass = additive.subject, np.ones(len(line))
    points: dict[str, Array] = {n: np.full(len(line), d.low) for n, d in subject.numeric.items()}
    points |= additive.traced.codes(combination[line])
    for dist, values, atom in zip(dists, _values(additive, dists, rows), atoms, strict=True):
        points[dist.term.name] = dist.points[atom]
        mass *= dist.masses(values)[line, atom]
    classes = subject.predict(rows[line], points)
    won = mass * (classes == cut.above)
    tied_by_row, won_by_row = (np.bincount(line, m, len(rows)).astype(float) for m in (mass, won))
    return tied_by_row, won_by_row


_FREE_PREDICTIONS = 1_000_000
_BISECTIONS = 64
_PREDICTION_COST = 40
_WORTH_OF_BOUNDS = 1.3


def linear(subject: Subject, structure: Structure | None) -> Method | None:
    if not (structure and isinstance(structure.members[0].scorer, LinearHead)):
        return None
    traced = TracedModel(subject, structure)
    ends = [weighted_ends(trace) for trace in traced.traces]
    moving = [name for name in subject.numeric if any(own[name].any() for own in ends)]
    if len(moving) > 1:
        return _SeveralColumns(AdditiveScores(traced, {name: ends[0][name] for name in moving}))
    name = (moving or list(subject.numeric))[0]
    # Each combination of categories is bisected, and then predicted between the cuts of all.
    cuts = traced.combinations * (len(subject.classes.values) - 1)
    predictions = len(subject.patterns[0]) * cuts * (_BISECTIONS + traced.combinations)
    if predictions > max(_FREE_PREDICTIONS, AUDIT_DRAWS * len(subject.test)):
        if len(traced.traces) == 1:
            return by_pieces(traced, _as_network(traced), "linear")
        if predictions > max(_FREE_PREDICTIONS, costs.plain_predictions(subject, AUDIT_DRAWS)):
            raise Unreadable("the calibrated models' cuts would cost more to find than sampling")
    return OneColumn(traced, name, [own[name] for own in ends])


def _as_network(traced: TracedModel) -> Network:
    """With no hidden layer."""
    (trace,), subject = traced.traces, traced.subject
    head, prepared = trace.member.scorer, trace.prepared(*traced.variants(np.zeros(1, np.intp)))
    assert isinstance(head, LinearHead)
    bias = (head.scores(prepared) - dense(prepared) @ head.weights.T)[0]
    dtype = "float32" if head.single_precision else "float64"
    layer = Layer(head.weights.T, bias, np.ones(len(bias)))
    return Network.of([layer], dtype, subject.classes.values)


class _SeveralColumns(Method):
    name = "linear"

    def __init__(self, additive: AdditiveScores) -> None:
        self._additive = additive

    def solve(self, rule_sets: Sequence[RuleSet], progress: Progress, draws: int) -> Answers:
        cut, count = self._additive.traced.cut, len(rule_sets)
        if cut is None:
            return [
                "a linear model has over two classes and several numeric private columns"
            ] * count
        answers: list[ClassProbabilities | str] = []
        subject, head = self._additive.subject, self._additive.traced.structure.members[0].scorer
        assert isinstance(head, LinearHead)
        each = costs.draw_cost(subject, head.weights.shape[1]) + _PREDICTION_COST
        budget = _WORTH_OF_BOUNDS * costs.allowance_each(subject, each, draws, count)
        meter = Meter(progress, "Inference by linear", count, len(subject.test))
        for rule_set in rule_sets:
            try:
                lower, upper = chance_above(self._additive, cut, rule_set, budget, meter.advance)
            except ReadFailure:
                raise
            except Unreadable as reason:
                answers.append(str(reason))
                continue
            finally:
                meter.finish()
            q = np.zeros((len(lower), 2))
            q[:, cut.above] += (lower + upper) / 2
            q[:, cut.below] += 1 - (lower + upper) / 2
            answers.append(ClassProbabilities(q, (upper - lower) / 2))
        return answers

    def regions(self, progress: Progress) -> Regions:
        return linear_regions(self._additive, progress)
