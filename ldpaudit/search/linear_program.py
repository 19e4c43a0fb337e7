"""The linear program that gives a plan's best response probabilities, once its cells are fixed.

Each response has a floor w, and its probability in each cell is w + x, where 0 ≤ x ≤ (e^ε − 1)·w.
So no two cells' probabilities differ by more than a factor of e^ε, which is exactly ε-LDP. Each
metric states its limit as constraints, for the ten largest groups of each grouping that must pass;
a training set that lacks the group columns steers without them. The program maximises the margin of
the tightest target, less a penalty for each other constraint that is missed. The average utility
settles ties.

The whole program would be large, so it is built lazily. A response joins when the dual prices say
that it would help (column generation), and a constraint joins when the solution breaks it. A design
solves some hundreds of programs that differ little, so each starts from the basis of the last.

The program only steers. A plan's ε is computed from its whole-number weights, and its figures are
measured on other rows, so neither rests on the solver's tolerances.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, permutations, product

import numpy as np
from highspy import Highs, HighsModelStatus
from scipy import sparse
from scipy.special import softmax
from sklearn.isotonic import IsotonicRegression

from ldpaudit.attach.subject import Subject
from ldpaudit.errors import AuditError
from ldpaudit.gate.judging import BELOW_MAJORITY
from ldpaudit.gate.limits import Gate, binding_groupings
from ldpaudit.metrics.metric import Constraint, DesignSample, Evidence, FromClassScores, Metric
from ldpaudit.metrics.tally import CORRECT, SURVIVED, Predictions, Score
from ldpaudit.models import ScoreKind
from ldpaudit.numerics import Array, Floats, Ints
from ldpaudit.stage import population_of

ResponseScores = dict[Score | FromClassScores, Array]
"""For each score, its value by design row and response."""

_MOST_GROUPS = 10
_TIE_BREAK = 0.01
_NEGLIGIBLE = 0.01
"""A gain or a shortfall that is ignored, in widths."""
_FOR_SIMPLICITY = 0.25
"""The most that is given up for a plan with fewer responses, in widths."""
_MOST_ROUNDS = 12
_MOST_RESPONSES = 40
_OPTIONS = {"output_flag": False, "simplex_strategy": 0, "simplex_dual_edge_weight_strategy": 1}
"""HiGHS chooses between the primal and the dual simplex method, and prices by Devex, since exact
edge weights cost more to set up than the few steps from an earlier basis do."""


def _design_sample(subject: Subject, gate: Gate, evidence: Evidence, judging: int) -> DesignSample:
    """Describe the design rows for the metrics, with the largest groups that must pass."""
    rows = subject.test.labels, subject.clean, subject.weights
    sample = DesignSample(*rows, subject.positive, [], evidence, judging / len(subject.test))
    binding = binding_groupings(gate, [partition.columns for partition in subject.partitions])
    groupings = []
    for codes in (p.codes for p in subject.partitions if frozenset(p.columns) in binding):
        largest = np.argsort(-np.bincount(codes), kind="stable")[:_MOST_GROUPS]
        groupings.append(list(filter(sample.is_full_size, (codes == code for code in largest))))
    return replace(sample, groupings=groupings)


def _class_chances(subject: Subject, scores: Floats) -> Floats:
    """Estimate each design row's probability of truly being in each class, from its clean scores.

    A plan that is fitted to these overfits far less than one that is fitted to the labels. They are
    the scores, calibrated on the labels. Where the model makes no mistake, as on made-up rows or on
    those that it has learnt by heart, the labels show none of its doubt, and it is believed as is.
    """
    labels, weights = subject.test.labels, subject.weights.clip(0)
    if (subject.clean == labels).all():
        return scores if subject.score_kind == ScoreKind.PROBABILITIES else softmax(scores, axis=1)
    calibrated = IsotonicRegression(out_of_bounds="clip").fit_transform
    by_class = [calibrated(s, labels == c, sample_weight=weights) for c, s in enumerate(scores.T)]
    return np.column_stack(by_class)


def _stated_by(metrics: Sequence[Metric], gate: Gate, sample: DesignSample) -> Iterator[Constraint]:
    """Ask these metrics for their constraints: first over all rows, then between groups."""
    for metric in metrics:
        yield from metric.constraints(sample, getattr(gate, metric.key))
    for groups in sample.groupings:
        for _, alike in groupby(metrics, key=lambda metric: metric.steering_order):
            for pair, metric in product(permutations(groups, 2), alike):
                yield from metric.pair_constraints(sample, getattr(gate, metric.key), *pair)


class Constraints:
    """The gate's limits as linear constraints on some design rows, with the targets first."""

    def __init__(
        self, gate: Gate | None, evidence: Evidence, judging_people: int, subject: Subject
    ) -> None:
        """With no gate, or one that has no target, the average utility is the one target."""
        metrics = sorted(gate.metrics("inference") if gate else [], key=lambda m: m.steering_order)
        gate = gate or Gate()
        sample = _design_sample(subject, gate, evidence, judging_people)
        everyone, required = sample.everyone, gate.targets()
        targets = list(_stated_by([m for m in metrics if m in required], gate, sample))
        if targets:
            advisory = [m for m in metrics if m.is_target and m not in required]
            targets += _stated_by(advisory, gate, sample)
            # An accuracy under the majority's is a serious finding, judged on its estimate.
            accuracy = sample.accuracy(everyone)
            if BELOW_MAJORITY.code not in gate.accept and accuracy > sample.majority:
                targets.append(sample.target(CORRECT, everyone, sample.majority, accuracy, 0.5))
        average = Constraint(SURVIVED, sparse.csr_array(sample.mean(everyone)[None]), 0, 0.01)
        others = _stated_by([metric for metric in metrics if not metric.is_target], gate, sample)
        self.all = [*(targets or [average]), *others, replace(average, bound=1, penalty=_TIE_BREAK)]
        """The last asks for a utility of 1 with a slight penalty, and so settles ties."""
        numbers = np.array([(c.bound / c.width, c.width, c.penalty) for c in self.all], float)
        self.bounds, self.widths, self.penalties = numbers.T.copy()
        self.is_target = self.penalties == 0
        self.even_prices = self.is_target / self.is_target.sum()
        """Before any program has been solved, each target counts alike."""
        self._by_score = {}
        for score in dict.fromkeys(constraint.score for constraint in self.all):
            places = [i for i, constraint in enumerate(self.all) if constraint.score == score]
            weights = sparse.vstack([self.all[place].weights for place in places], "coo")
            self._by_score[score] = places, weights
        clean, people = subject.clean, population_of(subject)
        unchanged = Predictions.of_probabilities(clean, np.eye(subject.classes.width)[clean])
        scores = [score for score in self._by_score if isinstance(score, Score)]
        self._wanted = {s: np.array(s.target(people, unchanged)).reshape(-1, 1) for s in scores}
        self._from_class_scores = [s for s in self._by_score if not isinstance(s, Score)]
        if self._from_class_scores:
            clean_scores = subject.class_scores(np.arange(len(clean)), {})
            self._about_rows = subject.weights, _class_chances(subject, clean_scores), clean_scores

    def scores(
        self, predictions: Ints, class_scores: Callable[[], Array] | None = None
    ) -> ResponseScores:
        """Score the classes that the model predicts, which are by row and response.

        `class_scores` gives the model's scores for the same, and is called only if they are needed.
        """
        scores: ResponseScores = {
            score: (predictions == wanted).astype(np.float32)
            for score, wanted in self._wanted.items()
        }
        if class_scores is None:
            return scores
        return scores | {s: s(*self._about_rows, class_scores()) for s in self._from_class_scores}

    def margins(self, scores: ResponseScores) -> Floats:
        """Turn scores by row and option into margins by option and constraint, in widths."""
        one_cell = np.zeros(len(scores[SURVIVED]), np.intp)
        return self.tables(scores, one_cell)[:, 0].T - self.bounds

    def tables(self, scores: ResponseScores, cells: Ints) -> Floats:
        """Return what a cell adds to a margin by always sending one response.

        `cells` has each row's cell. The result is by constraint, cell and response.
        """
        count = cells.max() + 1
        tables = np.empty((len(self.all), count, scores[SURVIVED].shape[1]))
        for score, (places, weights) in self._by_score.items():
            positions = weights.row * count + cells[weights.col], weights.col
            by_cell = sparse.coo_array((weights.data, positions), (len(places) * count, len(cells)))
            tables[places] = (by_cell @ scores[score]).reshape(len(places), count, -1)
        return tables / self.widths[:, None, None]

    def objective(self, margins: Floats) -> Floats:
        """Return the program's objective for each option, given margins as `margins` does."""
        return margins[..., self.is_target].min(axis=-1) + np.minimum(margins, 0) @ self.penalties

    def gains(self, scores: ResponseScores, prices: Floats) -> Floats:
        """Return what each response is worth for each row, at these prices of the constraints."""
        gains, worth = np.zeros(scores[SURVIVED].shape), prices / self.widths
        for score, (places, weights) in self._by_score.items():
            gains += (worth[places] @ weights)[:, None] * scores[score]
        return gains


@dataclass(frozen=True)
class Solution:
    """The responses and probabilities that the program found at one ε."""

    epsilon: float
    responses: Ints
    """The positions of the responses that it uses, among all possible ones."""
    chances: Floats
    """By cell, and by each of those responses."""
    margin: float
    """That of the tightest target, in widths. From 0 up, the gate is expected to accept it."""
    objective: float
    prices: Floats
    """The dual price of each constraint."""


class _Solver:
    """The responses and constraints that have joined a program, in one HiGHS model that only grows.

    Its first column is the margin, and its first rows make each cell's probabilities add up to 1. A
    response brings a column x for each cell, its floor w, and a ceiling v on every x. A last row of
    its own ties v to w, so another ε changes only two coefficients for each response.
    """

    def __init__(self, tables: Floats, constraints: Constraints) -> None:
        self._highs = Highs()  # type: ignore[no-untyped-call]
        self._constraints, cells = constraints, tables.shape[1]
        for option, value in _OPTIONS.items():
            self._highs.setOptionValue(option, value)
        self._highs.addCol(-1, -np.inf, np.inf, 0, [], [])
        self._highs.addRows(cells, np.ones(cells), np.ones(cells), 0, [], [], [])
        # A floor is sent from every cell, so it counts as one more cell that holds all the rows.
        self._tables = np.concatenate([tables, tables.sum(axis=1, keepdims=True)], axis=1)
        self.rows: dict[int, int] = {}
        """The row of each constraint that has joined."""
        self._columns: dict[int, Ints] = {}
        """For each response that has joined, the columns of x and w."""
        self._epsilon_rows: dict[int, int] = {}

    def add_constraint(self, place: int) -> None:
        """Add a target, which bounds the margin, or another constraint with its shortfall."""
        highs, columns = self._highs, np.ravel(list(self._columns.values()))
        row = self.rows[place] = highs.getNumRow()
        values = self._tables[place].T[list(self._columns)].ravel()
        highs.addRow(self._constraints.bounds[place], np.inf, len(columns), columns, values)
        if penalty := self._constraints.penalties[place]:
            highs.addCol(penalty, 0, np.inf, 1, [row], [1])
        else:
            highs.changeCoeff(row, 0, -1)

    def _add_response(self, response: int) -> None:
        highs, size = self._highs, self._tables.shape[1]
        columns = self._columns[response] = highs.getNumCol() + np.arange(size)
        sums, zeros = np.column_stack([np.eye(size - 1), np.ones(size - 1)]), np.zeros(size)
        entries = sparse.csc_array(np.vstack([sums, self._tables[list(self.rows), :, response]]))
        rows = np.array([*range(size - 1), *self.rows.values()])[entries.indices]
        highs.addCols(size, zeros, zeros, zeros, entries.nnz, entries.indptr, rows, entries.data)
        highs.addVar(0, np.inf)
        with_ceiling = np.column_stack([columns, np.full(size, columns[-1] + 1)]).ravel()
        starts, signs = 2 * np.arange(size), np.tile([1, -1], size)
        highs.addRows(size, zeros - np.inf, zeros, len(signs), starts, with_ceiling, signs)
        self._epsilon_rows[response] = highs.getNumRow() - 1

    def solve(self, epsilon: float, responses: list[int]) -> tuple[Floats, Floats, Floats]:
        """Solve with these responses alone.

        Return the probabilities by cell and response, the dual price of every constraint, and what
        every possible response would add to the objective, were it to join.
        """
        highs, ratio, places = self._highs, math.exp(-epsilon), list(self.rows)
        for response in responses:
            if response not in self._columns:
                self._add_response(response)
            row, floor = self._epsilon_rows[response], self._columns[response][-1]
            highs.changeCoeff(row, floor, ratio - 1)
            highs.changeCoeff(row, floor + 1, ratio)
        columns = np.ravel(list(self._columns.values()))
        is_free = np.isin(list(self._columns), responses).repeat(self._tables.shape[1])
        highs.changeColsBounds(len(columns), columns, 0 * columns, np.where(is_free, np.inf, 0))
        values, duals = self._run()
        x_and_w = values[[self._columns[response] for response in responses]].T
        chances, prices = np.maximum(x_and_w[:-1] + x_and_w[-1], 0), np.zeros(len(self._tables))
        prices[places] = duals[list(self.rows.values())]
        gain = np.tensordot(prices[places], self._tables[places, :-1], 1)
        gain += duals[: len(chances), None]
        return chances, prices, np.where(gain > 0, gain, ratio * gain).sum(axis=0)

    def _run(self) -> tuple[Floats, Floats]:
        """Return the columns' values and the rows' duals.

        The last basis can be ill-conditioned at another ε, so a second try starts from nothing.
        """
        for _ in range(2):
            self._highs.run()
            if (status := self._highs.getModelStatus()) == HighsModelStatus.kOptimal:
                solution = self._highs.getSolution()
                return np.array(solution.col_value), np.array(solution.row_dual)
            self._highs.clearSolver()
        raise AuditError(f"The design's linear program was not solved: {status.name}.")


class LinearProgram:
    """The program for one set of cells. It can be solved again and again, at any ε."""

    def __init__(
        self, cells: Ints, scores: ResponseScores, constraints: Constraints, start: Solution | None
    ) -> None:
        """`cells` has each design row's cell. The responses and the binding constraints of `start`,
        an earlier solution, are the first to be tried."""
        self.cells, self._constraints = cells, constraints
        self._tables = constraints.tables(scores, cells)
        self._solver = _Solver(self._tables, constraints)
        constants = constraints.objective(self._tables.sum(axis=1).T - constraints.bounds)
        self._best_constant = int(constants.argmax())
        self._responses = start.responses.tolist() if start else [self._best_constant]
        self._guesses = [1.1 * start.epsilon, start.epsilon / 1.1] if start else []
        binding = np.flatnonzero(start.prices > 0).tolist() if start else []
        for place in sorted({0, len(constraints.all) - 1, *binding}):
            self._solver.add_constraint(place)

    def best(self, epsilon: float) -> Solution:
        """Return the best solution at this ε, over all possible responses.

        At 0 that is the best single response, which collects nothing.
        """
        if not epsilon:
            return self._solve(0.0, [self._best_constant])
        solution = self._solve(epsilon, self._responses, add_responses=True)
        self._responses = solution.responses.tolist()
        return solution

    def simplest(self, epsilon: float) -> Solution:
        """Return nearly the best solution, dropping rare responses while that costs little."""
        solution = best = self.best(epsilon)
        while len(solution.responses) > 1:
            fewer = np.delete(solution.responses, self.use(solution).argmin())
            simpler = self._solve(epsilon, fewer.tolist())
            if simpler.objective < best.objective - _FOR_SIMPLICITY:
                break
            solution = simpler
        return solution

    def use(self, solution: Solution) -> Floats:
        """Return the expected number of design rows that send each of a solution's responses."""
        return np.bincount(self.cells) @ solution.chances

    def least_epsilon(self, most: float) -> Solution:
        """Bisect for about the least ε whose margin is 0. If there is none, solve at `most`.

        It first looks on either side of the ε at which the earlier solution arrived.
        """
        low, high = most / 256, most
        while high > 1.03 * low:
            middle = next((e for e in self._guesses if low < e < high), math.sqrt(low * high))
            low, high = (low, middle) if self.best(middle).margin >= 0 else (middle, high)
        return self.best(high)

    def _solve(self, epsilon: float, responses: list[int], add_responses: bool = False) -> Solution:
        """Solve in rounds, each with the constraints that the last one broke and, if asked, the
        responses that it priced highest."""
        constraints, is_target = self._constraints, self._constraints.is_target
        for _ in range(_MOST_ROUNDS):
            chances, prices, worth = self._solver.solve(epsilon, responses)
            is_used = chances.max(axis=0) > 1e-7
            used, chances = np.array(responses)[is_used], chances[:, is_used]
            chances /= chances.sum(axis=1, keepdims=True)
            margins = np.tensordot(self._tables[..., used], chances) - constraints.bounds
            best = np.argsort(-worth)[:6].tolist() if add_responses else []
            joining = [r for r in best if worth[r] > _NEGLIGIBLE and r not in responses]
            if len(responses) + len(joining) > _MOST_RESPONSES:
                responses, joining = used.tolist(), joining[: max(0, _MOST_RESPONSES - len(used))]
            if not (self._add_broken(margins) or joining):
                break
            responses = responses + joining
        # Missing a constraint with a high penalty means a failed check, whatever the targets do.
        is_failed = (constraints.penalties > 1) & (margins < -_NEGLIGIBLE)
        margin, objective = margins[is_target | is_failed].min(), constraints.objective(margins)
        return Solution(epsilon, used, chances, margin, float(objective), prices)

    def _add_broken(self, margins: Floats) -> int:
        """Add up to 20 of the outside constraints that are missed most, and return how many."""
        inside, is_target = list(self._solver.rows), self._constraints.is_target
        margins = margins - is_target * margins[inside][is_target[inside]].min()
        margins[inside] = 0
        # Equal margins nearly always come from rows that are alike, so one of them is enough.
        values, places = np.unique(margins.round(6), return_index=True)
        for place in (broken := places[values < -_NEGLIGIBLE][:20].tolist()):
            self._solver.add_constraint(place)
        return len(broken)
