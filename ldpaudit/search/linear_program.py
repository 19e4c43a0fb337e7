"""The linear program that gives a plan's best response probabilities, once its cells are fixed.

Each response has a ceiling u, and its probability in each cell is x + u·e^(−ε), where
0 ≤ x ≤ (1 − e^(−ε))·u. So no two cells' probabilities differ by more than a factor of e^ε, which is
exactly ε-LDP. The program maximises the margin of the tightest target, less a penalty for each
other constraint that is missed. The average utility settles ties.

The whole program would be large, so it is built lazily. A response joins when the dual prices say
that it would help (column generation), and a constraint joins when the solution breaks it.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, permutations, product

import numpy as np
from scipy import sparse
from scipy.optimize import linprog
from scipy.special import softmax
from sklearn.isotonic import IsotonicRegression

from ldpaudit.attach.subject import Subject
from ldpaudit.errors import AuditError
from ldpaudit.gate.findings import BELOW_MAJORITY
from ldpaudit.gate.limits import Gate
from ldpaudit.gate.scope import binding_groupings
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
        self.average = Constraint(SURVIVED, sparse.csr_array(sample.mean(everyone)[None]), 0, 0.01)
        others = _stated_by([metric for metric in metrics if not metric.is_target], gate, sample)
        self.all = [*(targets or [self.average]), *others]
        numbers = np.array([(c.bound, c.width, c.penalty) for c in self.all], dtype=float)
        self.bounds, self.widths, self.penalties = numbers.T.copy()
        self.is_target = self.penalties == 0
        self.even_prices = self.is_target / self.is_target.sum()
        """Before any program has been solved, each target counts alike."""
        self._by_score = {}
        for score in dict.fromkeys(constraint.score for constraint in self.all):
            places = [i for i, constraint in enumerate(self.all) if constraint.score == score]
            weights = sparse.vstack([self.all[place].weights for place in places], "csr")
            self._by_score[score] = places, weights
        clean, people = subject.clean, population_of(subject)
        unchanged = Predictions.of_probabilities(clean, np.eye(subject.classes.width)[clean])
        scores = [score for score in (SURVIVED, *self._by_score) if isinstance(score, Score)]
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

    def margins(self, row_scores: ResponseScores) -> Floats:
        """Return each constraint's margin in widths, given one expected score for each row.

        Given scores by row and option, it returns margins by option and constraint.
        """
        sums = np.empty((len(self.all), *row_scores[SURVIVED].shape[1:]))
        for score, (places, weights) in self._by_score.items():
            sums[places] = weights @ row_scores[score]
        return (sums.T - self.bounds) / self.widths

    def objectives(self, row_scores: ResponseScores) -> Floats:
        """Return the program's objective for each option, given scores by row and option."""
        margins, average = self.margins(row_scores), self.average
        tie_break = _TIE_BREAK * (average.weights @ row_scores[SURVIVED])[0] / average.width
        missed = np.maximum(-margins, 0) @ self.penalties
        return margins[:, self.is_target].min(axis=1) - missed + tie_break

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
    worth: Floats
    """What each possible response would add to the objective, were it to join."""


class LinearProgram:
    """The program for one set of cells. It can be solved again and again, at any ε."""

    def __init__(
        self, cells: Ints, scores: ResponseScores, constraints: Constraints, start: Solution | None
    ) -> None:
        """`cells` has each design row's cell. The responses and the binding constraints of `start`,
        an earlier solution, are the first to be tried."""
        self.cells, self._scores, self._constraints = cells, scores, constraints
        self._members = sparse.csr_array((np.ones(len(cells)), (cells, np.arange(len(cells)))))
        self._tables: dict[int, Floats] = {}
        self._average = self._table(constraints.average)
        best_constant = int(self._average.sum(axis=0).argmax())
        self._responses = start.responses.tolist() if start else [best_constant]
        self._active = sorted({0, *(np.flatnonzero(start.prices > 0).tolist() if start else ())})

    def best(self, epsilon: float) -> Solution:
        """Return the best solution at this ε, over all possible responses."""
        solution = self._solve(epsilon, self._responses, add_responses=True)
        self._responses = solution.responses.tolist()
        return solution

    def simplest(self, epsilon: float) -> Solution:
        """Return nearly the best solution, dropping rare responses while that costs little."""
        if not epsilon:
            return self.constant()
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

    def constant(self) -> Solution:
        """Return the solution with the best single response, which collects nothing."""
        constraints = self._constraints

        def objective(response: int) -> float:
            margins = constraints.margins({s: v[:, response] for s, v in self._scores.items()})
            missed = constraints.penalties @ np.maximum(-margins, 0)
            tie_break = _TIE_BREAK * self._average[:, response].sum()
            return margins[constraints.is_target].min() - missed + tie_break

        return self._solve(0.0, [max(range(self._average.shape[1]), key=objective)])

    def least_epsilon(self, most: float) -> Solution:
        """Bisect for about the least ε whose margin is 0. If there is none, solve at `most`."""
        low, high = most / 256, self.best(most)
        while high.margin >= 0 and high.epsilon > 1.03 * low:
            middle = self.best(math.sqrt(low * high.epsilon))
            low, high = (low, middle) if middle.margin >= 0 else (middle.epsilon, high)
        return high

    def _solve(self, epsilon: float, responses: list[int], add_responses: bool = False) -> Solution:
        """Solve in rounds, each with the constraints that the last one broke and, if asked, the
        responses that it priced highest."""
        for _ in range(_MOST_ROUNDS):
            solution = self._solve_once(epsilon, responses)
            best = np.argsort(-solution.worth)[:6].tolist() if add_responses else []
            joining = [r for r in best if solution.worth[r] > _NEGLIGIBLE and r not in responses]
            if len(responses) + len(joining) > _MOST_RESPONSES:
                responses = solution.responses.tolist()
                joining = joining[: max(0, _MOST_RESPONSES - len(responses))]
            broken = self._broken(solution)
            if not (joining or broken):
                break
            responses, self._active = responses + joining, self._active + broken
        return solution

    def _broken(self, solution: Solution) -> list[int]:
        """Return up to 20 of the constraints outside the program that a solution misses most."""
        chances, used = solution.chances[self.cells], solution.responses
        row_scores = {s: (v[:, used] * chances).sum(axis=1) for s, v in self._scores.items()}
        margins, is_target = self._constraints.margins(row_scores), self._constraints.is_target
        margins[is_target] -= margins[self._active][is_target[self._active]].min()
        margins[self._active] = 0
        # Equal margins nearly always come from rows that are alike, so one of them is enough.
        values, places = np.unique(margins.round(6), return_index=True)
        return places[values < -_NEGLIGIBLE][:20].tolist()

    def _table(self, constraint: Constraint) -> Floats:
        """Return what each cell adds to a constraint's margin by always sending each response."""
        weighted = self._members.multiply(constraint.weights).tocsr()
        return weighted @ self._scores[constraint.score] / constraint.width

    def _solve_once(self, epsilon: float, responses: Sequence[int]) -> Solution:
        """Solve the program over these responses and the active constraints.

        The variables are x by cell and response, u by response, the margin of the tightest target,
        and the shortfall of each constraint that has a penalty.
        """
        constraints, active, floor = self._constraints, self._active, math.exp(-epsilon)
        for place in set(active) - set(self._tables):
            self._tables[place] = self._table(constraints.all[place])
        tables = np.array([self._tables[place] for place in active])
        cells, count = len(self._average), len(responses)
        size, eye = cells * count, sparse.eye_array

        def coefficients(table: Floats) -> Floats:
            """Turn a table by cell and response into the coefficients of x and u."""
            of_x = table[..., responses]
            return np.concatenate([of_x.reshape(*of_x.shape[:-2], -1), floor * of_x.sum(-2)], -1)

        penalties, is_target = constraints.penalties[active], constraints.is_target[active]
        shortfalls = np.eye(len(active))[:, ~is_target]
        rest = 1 + shortfalls.shape[1]
        limits = sparse.csr_array(np.column_stack([-coefficients(tables), is_target, -shortfalls]))
        ceilings = sparse.kron(np.ones((cells, 1)), eye(count)) * (floor - 1)
        privacy = sparse.hstack([eye(size), ceilings, sparse.csr_array((size, rest))])
        # Each cell's probabilities add up to 1.
        sums_of_x = sparse.kron(eye(cells), np.ones((1, count)))
        sums = sums_of_x, np.full((cells, count), floor), np.zeros((cells, rest))
        tie_break = _TIE_BREAK * coefficients(self._average)
        result = linprog(
            np.concatenate([-tie_break, [-1], penalties[~is_target]]),
            A_ub=sparse.vstack([limits, privacy]),
            b_ub=np.append(-(constraints.bounds / constraints.widths)[active], np.zeros(size)),
            A_eq=sparse.hstack(list(map(sparse.csr_array, sums))),
            b_eq=np.ones(cells),
            bounds=[(0, None)] * (size + count) + [(None, None)] + [(0, None)] * (rest - 1),
        )
        if not result.success:
            raise AuditError(f"The design's linear program was not solved: {result.message}")
        x, u, (margin, *missed) = np.split(result.x, [size, size + count])
        chances = np.maximum(x.reshape(cells, count) + floor * u, 0)
        used = chances.max(axis=0) > 1e-7
        chances = chances[:, used] / chances[:, used].sum(axis=1, keepdims=True)
        prices = np.zeros(len(constraints.all))
        prices[active] = -result.ineqlin.marginals[: len(active)]
        gain = np.tensordot(prices[active], tables, 1) + _TIE_BREAK * self._average
        gain += result.eqlin.marginals[:, None]
        worth = np.where(gain > 0, gain, floor * gain).sum(axis=0)
        # Missing a constraint with a high penalty means a failed check, whatever the targets do.
        failure = np.array(missed)[penalties[~is_target] > 1].max(initial=0)
        margin = min(margin, -failure) if failure > _NEGLIGIBLE else margin
        sent = np.array(responses)[used]
        return Solution(epsilon, sent, chances, margin, -result.fun, prices, worth)
