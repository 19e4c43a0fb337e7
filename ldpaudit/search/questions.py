"""The designer of plans that ask each person one question.

A question gives each cell the model's class for the cell's typical values. So within a cell, the
model should give everyone the same class, whatever their public inputs are. Where the collected
columns have at most 256 combinations of values, each is a cell. Otherwise made-up points are scored
beside the public inputs of many design rows, a regression tree cuts them into small leaves, and
leaves that score alike are joined. A cell can therefore follow a slanted boundary, which a few
boxes could not. Such cells are not exact: a few people's cell has another class than they do, and
no ε gives them their answer. A missing value has cells of its own where ten people have one.

The plan is published, so it describes nobody. The points are made up from quantiles, and the cuts
and typical values are those that `cells` allows. Cells of under ten people pool their shares.

Every plan of the sequence has the same cells, so the model predicts each row in each cell only
once. What is left to choose at each ε is who is not asked. Such a person gets the likeliest class
with no noise, which leaves room to randomise the others more. A grid of values for `cut` and
`class_weights` is scored exactly on the design rows, under the constraints that the gate's metrics
state, and the best is taken.
"""

import math
from bisect import bisect_left
from itertools import product

import numpy as np
import pandas as pd
from scipy.special import expit, softmax
from sklearn.cluster import KMeans
from sklearn.metrics import pairwise_distances_argmin

from ldpaudit.attach.subject import Subject
from ldpaudit.data.groups import FEW_PEOPLE
from ldpaudit.domains import Categorical, Domain, Numeric
from ldpaudit.errors import InputError
from ldpaudit.models import ScoreKind
from ldpaudit.numerics import Floats, Ints
from ldpaudit.parallel.pool import one_thread
from ldpaudit.plans.columns import columns_of
from ldpaudit.plans.parts import Leaf, Node, Split, find_cells, renumbered
from ldpaudit.plans.questions import Questions, answer_weights
from ldpaudit.search.cells import ResponseMaker, Values, grow_cells, size_of, stored, take
from ldpaudit.search.designers import MOST_EPSILON, Designer

_MOST_COMBINATIONS, _MOST_CELLS, _MOST_LEAVES = 256, 256, 1000
_POINTS, _CONTEXTS, _CANDIDATES = 8000, 24, 6
_SCREENED_CONTEXTS, _SCREENING_POINTS = 200, 40
_SHARPNESS = 2
_MOST_ROWS = 4000
_CUTS = [1.0, *expit(np.arange(5, 0, -0.25)).round(3).tolist(), 0.0]
"""From asking everyone who has two classes to asking nobody. The first of equals is taken."""
_LOG_WEIGHTS = [0.25, -0.25, 0.5, -0.5, 0.75, 1, -1, 1.25, 1.5, -1.5, 2, -2, 2.5, 3]
_MOST_FAVOURED = 3
"""How many of the rarest classes are tried with a weight that the others lack."""


def _listed_cells(subject: Subject, maker: ResponseMaker) -> tuple[Node, Values]:
    """Make a cell of each combination of values. Return the tree, and each cell's values."""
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
    for name, rows in maker.draw(dict.fromkeys(maker.common, every_row), _POINTS).items():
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
    size = size_of(points)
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
    """Join made-up points that score alike. Return the tree, and each cell's typical values."""
    points = _made_up_points(subject, maker, rng)
    size = size_of(points)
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
    candidates, cells = maker.rounded(take(points, nearest)), cells[nearest]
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


class QuestionDesigner(Designer):
    """Designs the questions for all the collected columns."""

    def _plan_at(self, epsilon: float) -> Questions:
        best, named = self._best_at(epsilon)[0], self._named_classes
        classes = tuple(best.classes[code] for code in named)
        class_weights = tuple(best.class_weights[code] for code in named)
        return Questions(**dict(best) | {"classes": classes, "class_weights": class_weights})

    def _prepare(self, most: float, spends_all: bool) -> float:
        domains = self.subject.domains
        if math.prod(_size(domains[name]) for name in self._collected) <= _MOST_COMBINATIONS:
            self._list_options(*_listed_cells(self.subject, self._maker))
        else:
            self._list_options(*_grown_cells(self.subject, self._maker, self.rng))
        if spends_all:
            return most
        epsilons = np.arange(0, MOST_EPSILON, 0.1).tolist()
        return 0.1 * bisect_left(epsilons, True, key=lambda e: self._best_at(e)[1] >= 0)

    def _list_options(self, tree: Node, values: Values) -> None:
        """Given the cells and their typical values, work out whom each option would ask."""
        subject, width = self.subject, len(self.subject.classes.values)
        self.advance()

        def cells_of(rows: Subject) -> Ints:
            private = {name: column.values for name, column in rows.test.private.items()}
            return find_cells(tree, private, columns_of(rows.domains))

        everyone = Questions(
            cells=tree,
            values=tuple(stored(values, subject.domains)),
            shares=tuple(cell_shares(subject, cells_of(subject), size_of(values)).tolist()),
            weights=(1, 1),
            classes=tuple(subject.classes.values),
            class_weights=(1.0,) * width,
            cut=1.0,
        )
        self._use_rows(_MOST_ROWS)
        classes = self._model.labels(values)
        if (classes >= width).any():
            raise InputError(
                "With other private values, the model gives a class that is no label and that it "
                "gives no test row, so no question can name it. Add test rows with that class."
            )
        # A function's classes come from the labels, and a rare one could describe somebody.
        answered = np.union1d(classes, subject.clean)
        self._named_classes = answered if subject.classes.open else np.arange(width)
        if len(self._named_classes) < 2:
            raise InputError("The model gives everyone one class, so there is nothing to ask.")
        self._answers = classes[np.arange(len(classes)), cells_of(self._rows)]
        self._class_shares = everyone.class_shares(classes)
        self._scores = self._constraints.scores(np.tile(np.arange(width), (len(classes), 1)))
        self._options = [
            everyone.model_copy(update={"cut": cut, "class_weights": tuple(weights)})
            for cut, weights in product(_CUTS, self._class_weights(width).tolist())
        ]
        is_asked, likeliest = [], []
        for option in self._options:
            possible = option.possible(self._class_shares)
            is_asked.append(possible.sum(axis=1) > 1)
            likeliest.append(possible.argmax(axis=1))
        self._is_asked = np.column_stack(is_asked)
        self._unasked_scores = self._constraints.scores(np.column_stack(likeliest))
        self.advance()

    def _class_weights(self, width: int) -> Floats:
        """Return the class weights to try, by option and class, with equal ones first.

        The others favour one class, or each class by its rarity.
        """
        rarity = -np.log1p(np.bincount(self._rows.clean, minlength=width)[:width])
        directions = np.eye(width)[np.argsort(-rarity, kind="stable")[:_MOST_FAVOURED]]
        by_rarity = (rarity - rarity.min()) / (np.ptp(rarity) or 1)
        directions = directions[:1] if width == 2 else np.vstack([directions, by_rarity])
        logs = np.vstack([np.zeros(width), *(size * directions for size in _LOG_WEIGHTS)])
        return np.exp(logs).round(1)

    def _best_at(self, epsilon: float) -> tuple[Questions, float]:
        """Return the best option at this ε, and about the margin of its tightest target."""
        weights = {"weights": answer_weights(epsilon, len(self.subject.classes.values))}
        everyone = self._options[0].model_copy(update=weights)
        chances = everyone.probabilities(self._class_shares > 0, self._answers)
        row_scores = {}
        for score, unasked in self._unasked_scores.items():
            asked = (chances * self._scores[score]).sum(axis=1, keepdims=True)
            row_scores[score] = np.where(self._is_asked, asked, unasked)
        margins = self._constraints.margins(row_scores)
        objectives = self._constraints.objective(margins)
        # An answer that is all noise is not worth asking for.
        is_sensible = [bool(epsilon) or not option.cut for option in self._options]
        best = int(np.where(is_sensible, objectives.round(9), -np.inf).argmax())
        tightest = margins[best, self._constraints.is_target].min()
        return self._options[best].model_copy(update=weights), tightest
