"""The cells of a plan that asks, with each one's typical values and its share of the people.

A question gives a cell the model's class for its typical values. So within a cell, the model should
give everyone the same class, whatever their public inputs are. Where the domain has few
combinations, each is a cell. Otherwise made-up points are scored beside the public inputs of many
design rows, a regression tree cuts them into small leaves, and leaves that score alike are joined.
A cell can therefore follow a slanted boundary, which a few boxes could not.

The plan is published, so it describes nobody. The points are made up from quantiles, and the cuts
and typical values are those that `cells` allows. Cells of under ten people pool their shares.
"""

import math

import numpy as np
import pandas as pd
from scipy.special import softmax
from sklearn.cluster import KMeans
from sklearn.metrics import pairwise_distances_argmin

from ldpaudit.attach.subject import Subject
from ldpaudit.data.groups import FEW_PEOPLE
from ldpaudit.domains import Categorical, Domain, Numeric
from ldpaudit.models import ScoreKind
from ldpaudit.numerics import Floats, Ints
from ldpaudit.parallel.pool import one_thread
from ldpaudit.plans.parts import Leaf, Node, Split, renumbered
from ldpaudit.search.cells import ResponseMaker, Values, grow_cells, nearest_common, take

_MOST_COMBINATIONS, _MOST_CELLS, _MOST_LEAVES = 256, 256, 1000
_POINTS, _CONTEXTS, _CANDIDATES = 8000, 24, 6
_SCREENED_CONTEXTS, _SCREENING_POINTS = 200, 40
_SHARPNESS = 2


def question_cells(
    subject: Subject, maker: ResponseMaker, rng: np.random.Generator
) -> tuple[Node, Values]:
    """Return the tree of cells, and each cell's typical values in all the private columns."""
    domains = [subject.domains[name] for name in maker.common]
    if math.prod(map(_size, domains)) > _MOST_COMBINATIONS:
        return _grown_cells(subject, maker, rng)
    typical: list[dict[str, float]] = []

    def cells_of(chosen: dict[str, float], levels: range | None = None) -> Node:
        """Halve the `levels` of the first column that has no value chosen, or else all of them."""
        name = next((name for name in maker.common if name not in chosen), None)
        if name is None:
            typical.append(maker.usual | chosen)
            return Leaf(cell=len(typical) - 1)
        domain = subject.domains[name]
        if levels is None:
            low = int(domain.low) if isinstance(domain, Numeric) else 0
            present = cells_of(chosen, range(low, low + int(_size(domain))))
            if name not in maker.missing:
                return present
            absent = cells_of(chosen | {name: maker.missing[name]})
            return Split(column=name, missing="no", yes=present, no=absent)
        if len(levels) == 1:
            return cells_of(chosen | {name: levels[0]})
        lower, upper = levels[: len(levels) // 2], levels[len(levels) // 2 :]
        return Split(
            column=name,
            at_most=float(lower[-1]) if isinstance(domain, Numeric) else None,
            among=None if isinstance(domain, Numeric) else domain.categories[: upper[0]],
            missing="yes" if maker.usual[name] < upper[0] else "no",
            yes=cells_of(chosen, lower),
            no=cells_of(chosen, upper),
        )

    tree = cells_of({})
    kinds = {name: float if name in subject.numeric else int for name in subject.domains}
    return tree, {name: np.array([cell[name] for cell in typical], kinds[name]) for name in kinds}


def cell_shares(subject: Subject, cells: Ints, count: int) -> Floats:
    """Return each cell's share of the people, to two digits, given each row's cell.

    The cells of under ten people share alike, with the next smallest if they hold under ten in
    all. No share is 0, since somebody may come who is in that cell.
    """
    persons = subject.persons
    cells = cells if persons is None else cells[np.unique(persons, return_index=True)[1]]
    people = np.bincount(cells, minlength=count).astype(float)
    order = np.argsort(people, kind="stable")
    is_pooled = (people[order] < FEW_PEOPLE) | (people[order].cumsum() - people[order] < FEW_PEOPLE)
    pool = order[is_pooled]
    people[pool] = people[pool].mean()
    return np.array([float(f"{share:.2g}") for share in people / people.sum()])


def _size(domain: Domain) -> float:
    """Count the values that a column can take, apart from the missing one."""
    if isinstance(domain, Categorical):
        return len(domain.categories)
    return domain.span + 1 if domain.integer else math.inf


def _made_up_points(subject: Subject, maker: ResponseMaker, rng: np.random.Generator) -> Values:
    """Draw each column apart from the others, and a number from between quantiles that are ten
    people apart. The outer ones are the domain's ends."""
    every_row = np.arange(len(subject.test))
    points = {}
    for name, rows in maker.draw(dict.fromkeys(maker.common, every_row), subject, _POINTS).items():
        column, points[name] = subject.test.private[name], maker.common[name][rows]
        if isinstance(domain := column.domain, Numeric) and not column.missing.all():
            present = np.sort(column.values[~column.missing].clip(domain.low, domain.high))
            step = math.ceil(FEW_PEOPLE * len(every_row) / subject.people)
            knots = [domain.low, *present[step:-step:step], domain.high]
            first, last = (present.searchsorted(column.values[rows], s) for s in ("left", "right"))
            places = rng.uniform(first - step, last + step) / len(present)
            numbers = np.interp(places, np.linspace(0, 1, len(knots)), knots)
            numbers = numbers if (present % 1).any() else numbers.round()
            points[name] = np.where(column.missing[rows], points[name], numbers)
    return points


def _answers(subject: Subject, contexts: Ints, points: Values) -> Floats:
    """Return the model's answers by point, context and class, as 0 to 1 for each class.

    Scores make them soft near the boundary, which tells the tree about contexts that it never saw.
    """
    size = len(next(iter(points.values())))
    rows, values = np.tile(contexts, size), take(points, np.arange(size).repeat(len(contexts)))
    if not subject.score_kind:
        answers = np.eye(subject.classes.width)[subject.predict(rows, values)]
        return answers.reshape(size, len(contexts), -1)
    scores = subject.class_scores(rows, values)
    if subject.score_kind == ScoreKind.PROBABILITIES:
        if threshold := subject.model.threshold:
            is_positive = np.arange(2) == threshold.positive
            scores = scores * np.where(is_positive, 1 - threshold.value, threshold.value)
        scores = np.log(scores.clip(1e-12))
    return softmax(_SHARPNESS * scores, axis=1).reshape(size, len(contexts), -1)


def _grown_cells(
    subject: Subject, maker: ResponseMaker, rng: np.random.Generator
) -> tuple[Node, Values]:
    points = _made_up_points(subject, maker, rng)
    size = len(next(iter(points.values())))
    points |= {name: np.full(size, maker.usual[name]) for name in maker.usual.keys() - points}
    # Beside many public inputs the class is settled, and those say nothing about the cells.
    contexts = rng.permutation(len(subject.test))[:_SCREENED_CONTEXTS]
    screened = _answers(subject, contexts, take(points, np.arange(_SCREENING_POINTS)))
    spread = screened.std(axis=0).sum(axis=1) + 1e-9
    contexts = rng.choice(contexts, min(_CONTEXTS, len(contexts)), False, spread / spread.sum())
    answers = _answers(subject, contexts, points).reshape(size, -1)
    tree, leaves = grow_cells(subject, list(maker.common), answers, _MOST_LEAVES, points)

    means = pd.DataFrame(answers).groupby(leaves).mean().to_numpy().round(4)
    clusters = KMeans(min(_MOST_CELLS, len(np.unique(means, axis=0))), n_init=1, random_state=0)
    with one_thread():
        joined = pd.factorize(clusters.fit_predict(means, sample_weight=np.bincount(leaves)))[0]
    cells = joined[leaves]
    centres = pd.DataFrame(answers).groupby(cells).mean().to_numpy()

    # A cell's typical values are those of a point near its centre, once they have been rounded.
    order = np.argsort(((answers - centres[cells]) ** 2).sum(axis=1), kind="stable")
    nearest = pd.Series(order).groupby(cells[order]).head(_CANDIDATES).to_numpy()
    candidates, cells = take(points, nearest), cells[nearest]
    for name in subject.numeric.keys() & maker.common:
        common = nearest_common(
            subject.test.private[name], subject.numeric[name], subject.persons, candidates[name]
        )
        candidates[name] = np.where(np.isnan(candidates[name]), np.nan, common)
    rounded = _answers(subject, contexts, candidates).reshape(len(cells), -1)
    is_safe = np.isin(np.arange(len(cells)), maker.unlike_anybody(candidates))
    order = np.lexsort([((rounded - centres[cells]) ** 2).sum(axis=1), ~is_safe, cells])
    chosen = order[np.unique(cells[order], return_index=True)[1]]
    if (unsafe := np.flatnonzero(~is_safe[chosen])).size:
        # All of such a cell's points resemble somebody, so it borrows values that score alike.
        spare = maker.first()
        answered = _answers(subject, contexts, spare)
        rounded = np.vstack([rounded, answered.reshape(len(answered), -1)])
        candidates = {name: np.append(candidates[name], spare[name]) for name in candidates}
        safe = maker.unlike_anybody(candidates)
        chosen[unsafe] = safe[pairwise_distances_argmin(centres[unsafe], rounded[safe])]
    typical = take(candidates, chosen)
    return renumbered(tree, lambda leaf: int(joined[leaf])), typical
