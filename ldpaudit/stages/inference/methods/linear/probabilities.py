"""A two-class linear model's class probabilities, with several numeric private columns."""

from collections.abc import Callable

import numpy as np

from ldpaudit.arrays import Array, Bools, Floats, Ints, spread
from ldpaudit.mechanisms.rule_set import RuleSet
from ldpaudit.models.structure import Unreadable
from ldpaudit.stages.inference.methods.costs import FREE
from ldpaudit.stages.inference.methods.linear import quadrature
from ldpaudit.stages.inference.methods.linear.additive import AdditiveScores
from ldpaudit.stages.inference.methods.linear.convolution import WIDTH, Convolver, usual_cost
from ldpaudit.stages.inference.methods.linear.distributions import TermDistribution, distribution_of
from ldpaudit.stages.inference.methods.traced_model import Cut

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
