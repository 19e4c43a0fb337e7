"""Exact class probabilities for any model, where the randomised outputs are few enough to list.

Each test row is predicted once with every possible output, and the outputs' chances are added up by
class. `Enumeration` does that for categories, whole numbers and mechanisms with a grid, and
`Responses` for the responses of a fixed plan and the cells of one that asks.

`Enumeration` lists up to 65,536 outputs per row. It may make 1.5 times the predictions of plain
sampling, or a million; but at most 20 million, or 500 per test row if that is more. A plan may have
4 million combinations of responses, and take 50 million predictions, or again 500 per test row.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import repeat

import numpy as np

from ldpaudit.attach.subject import Subject
from ldpaudit.data.columns import match
from ldpaudit.errors import InputError, listing
from ldpaudit.inference import cells, method
from ldpaudit.inference.cells import Values
from ldpaudit.inference.method import AUDIT_DRAWS, Answer, Answers, ClassProbabilities
from ldpaudit.inference.regions import Regions
from ldpaudit.mechanisms.rule_set import PartRule, QuestionRule, RuleSet
from ldpaudit.mechanisms.rules import NumericRule
from ldpaudit.numerics import Array, Floats, Ints
from ldpaudit.progress import Progress

MOST_OUTPUTS = 65_536
# Enumeration may cost this many predictions in all, or more where sampling would too.
_MOST_PREDICTIONS = 20_000_000

_FREE_PLAN_PREDICTIONS = 50_000_000
_MOST_KEPT = 512
_MOST_SCORES_KEPT = 20_000_000
_CELLS_AT_ONCE = 4_000_000
_STEP = "Inference for the plan"
_Predict = Callable[[Ints, Values], Array]


def _outputs(subject: Subject, rules: Mapping[str, NumericRule]) -> Values | None:
    """List the outputs under these rules, or, given none, under any mechanism.

    The categorical columns come first. Returns None where some column's outputs are continuous.
    """
    categories = cells.Combinations(subject).categories
    outputs: dict[str, Array] = {name: np.arange(size) for name, size in categories.items()}
    for name, domain in subject.numeric.items():
        listed = cells.listed_outputs(domain, rules[name].grid if rules else None, MOST_OUTPUTS)
        if listed is None:
            return None
        outputs[name] = listed
    return outputs


def combinations(parts: Sequence[Values]) -> dict[str, Array]:
    """Each column's value in every combination of responses. The last part's change fastest."""
    sizes = [len(next(iter(part.values()))) for part in parts]
    numbers, columns = np.arange(math.prod(sizes)), dict[str, Array]()
    for position, part in enumerate(parts):
        places = numbers // math.prod(sizes[position + 1 :]) % sizes[position]
        columns |= {name: values[places] for name, values in part.items()}
    return columns


class Enumeration(method.Method):
    """Predicts every possible output. Candidates with the same outputs share the predictions."""

    name = "enumeration"

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._grids: dict[bytes, _Grid] = {}

    def solve(self, rule_sets: Sequence[RuleSet], progress: Progress, draws: int) -> Answers:
        if whole := self.whole(draws, len(rule_sets)):
            return whole.solve(rule_sets, progress, draws)
        outputs = [_outputs(self._subject, rule_set.numeric) for rule_set in rule_sets]
        keys, answers = list(map(_key, outputs)), {}
        for key, listed in dict(zip(keys, outputs, strict=True)).items():
            alike = [rules for rules, its in zip(rule_sets, keys, strict=True) if its == key]
            grid = self._grid(listed, draws, len(alike))
            solved = grid.solve(alike, progress, draws) if isinstance(grid, _Grid) else repeat(grid)
            answers[key] = iter(solved)
        return [next(answers[key]) for key in keys]

    def regions(self, progress: Progress) -> Regions | None:
        return whole.regions(progress) if (whole := self.whole()) else None

    def whole(self, draws: int = AUDIT_DRAWS, candidates: int = 1) -> "_Grid | None":
        """The tables that serve any mechanism, and so prove regions, if they can be listed."""
        grid = self._grid(_outputs(self._subject, {}), draws, candidates)
        return grid if isinstance(grid, _Grid) else None

    def _grid(self, outputs: Values | None, draws: int, candidates: int) -> "_Grid | str":
        """The tables for these outputs, or why there are none. Those made earlier stay in use."""
        if outputs is None:
            return "the outputs are continuous"
        subject, key, size = self._subject, _key(outputs), math.prod(map(len, outputs.values()))
        # A listed output needs no draw, so half as many again cost what plain sampling does.
        plain = 1.5 * method.plain_predictions(subject, draws, candidates)
        most = max(_MOST_PREDICTIONS, draws * len(subject.test))
        budget = min(max(method.FREE_PREDICTIONS, plain), most) // len(subject.patterns[0])
        if key not in self._grids and size > min(MOST_OUTPUTS, budget):
            many = f"{size:,}" if size < 10**12 else "over a trillion"
            return f"{many} outputs per row are too many to list"
        return self._grids.setdefault(key, _Grid(subject, outputs))


def _key(outputs: Values | None) -> bytes:
    return b"|".join(values.tobytes() for values in (outputs or {}).values())


class _Grid(method.Tabulated):
    """Tables of cells with one cell for each possible output."""

    name = Enumeration.name

    def __init__(self, subject: Subject, outputs: Values) -> None:
        super().__init__(subject)
        self._outputs = outputs

    def _build(self) -> Iterator[cells.CellTables]:
        subject, outputs = self._subject, self._outputs
        cuts = {name: outputs[name][None, :-1] for name in subject.numeric}
        size = subject.batch_rows // math.prod(map(len, outputs.values()))
        for leaders, rows, table_of in subject.pattern_batches(size):
            labels = cells.label_outputs(subject, outputs, leaders)
            yield cells.CellTables.of_labels(rows, table_of, cuts, labels)


def response_chances(subject: Subject, parts: Sequence[PartRule]) -> Callable[[Ints], Floats]:
    """Make a function from test rows to their chances of each of the parts' `combinations`."""
    by_part = [(rule.part.chances, rule.cells(cells.private_values(subject))) for rule in parts]
    return lambda rows: cells.joint_chances([table[cell[rows]] for table, cell in by_part])


class Responses:
    """Predicts the test rows under a plan's responses.

    Plans that are tried in turn share most responses, so the latest predictions are kept.
    """

    def __init__(self, subject: Subject) -> None:
        self._subject, (self._leaders, self._pattern_of) = subject, subject.patterns
        self._kept: dict[str, dict[bytes, Array]] = {}

    def _under_each(self, predict: _Predict, leaders: Ints, values: Values) -> Array:
        """Predict or score some rows with each response. The result is by response and row."""
        count = len(next(iter(values.values())))
        replaced = {name: np.repeat(values[name], len(leaders)) for name in values}
        answers = predict(np.tile(leaders, count), replaced)
        return answers.reshape(count, len(leaders), *answers.shape[1:])

    def _predict(self, rows: Ints, replaced: Values) -> Ints:
        labels = self._subject.predict(rows, replaced)
        return labels.astype(np.min_scalar_type(self._subject.classes.width))

    def _by_row(self, predict: _Predict, values: Values, most: int) -> Array:
        """Answer by test row and response, and keep the answers to the latest `most` responses."""
        responses = np.column_stack([values[name] for name in self._subject.domains]).astype(float)
        keys, kept = [r.tobytes() for r in responses], self._kept.setdefault(predict.__name__, {})
        new = np.array([i for i, key in enumerate(keys) if key not in kept], dtype=np.intp)
        for part in cells.batches(len(new), self._subject.batch_rows // len(self._leaders)):
            some = {name: values[name][new[part]] for name in values}
            answers = self._under_each(predict, self._leaders, some)
            kept.update(zip((keys[i] for i in new[part]), answers, strict=True))
        answers = np.array([kept[key] for key in keys])
        for key in list(kept)[:-most]:
            del kept[key]
        return answers.swapaxes(0, 1)[self._pattern_of]

    def labels(self, values: Values) -> Ints:
        """The class of every test row under each response, given each column's value in those."""
        most = max(_MOST_KEPT, *map(len, values.values()))
        return self._by_row(self._predict, values, most)

    def class_scores(self, values: Values) -> Floats:
        """Like `labels`, but give the model's scores by row, response and class."""
        most = max(1, _MOST_SCORES_KEPT // (len(self._leaders) * self._subject.classes.width))
        return self._by_row(self._subject.class_scores, values, most)

    def solve(self, parts: Sequence[PartRule], progress: Progress, draws: int) -> Answer:
        """The exact class probabilities under a plan, or the reason that it must be sampled."""
        subject, count = self._subject, math.prod(len(rule.part.responses) for rule in parts)
        rows = len(subject.test)
        budget = max(_FREE_PLAN_PREDICTIONS, draws * rows)
        if count > _CELLS_AT_ONCE or count * len(self._leaders) > budget:
            return "the plan has too many combinations of responses to list"
        chances_of = response_chances(subject, parts)
        values = combinations([rule.responses for rule in parts])
        kept = self.labels(values) if count <= _MOST_KEPT else None
        q = np.zeros((rows, subject.classes.width))
        order = np.argsort(self._pattern_of, kind="stable")
        for part in cells.batches(rows, _CELLS_AT_ONCE // 8 // count, progress, _STEP):
            some = order[part]
            if kept is None:
                patterns, places = np.unique(self._pattern_of[some], return_inverse=True)
                labels = self._under_each(self._predict, self._leaders[patterns], values).T[places]
            else:
                labels = kept[some]
            chances = chances_of(some)
            for label in np.unique(labels):
                q[some, label] = (chances * (labels == label)).sum(axis=1)
        return ClassProbabilities(np.minimum(q, 1.0), np.zeros(rows))

    def solve_questions(self, rule: QuestionRule, progress: Progress) -> ClassProbabilities:
        """The exact class probabilities under a plan that asks, and the rows that it asks."""
        subject, questions, rows = self._subject, rule.questions, len(self._subject.test)
        progress(_STEP, 0, rows)
        # The plan may have the classes in another order, and have some that this model lacks.
        in_plan = np.append(match(subject.classes.values, questions.classes), -1)
        known = np.flatnonzero(in_plan >= 0)
        labels = self.labels(rule.responses)
        true_cells = rule.cells(cells.private_values(subject))
        q, asked = np.zeros((rows, subject.classes.width)), np.zeros(rows, dtype=bool)
        for some in cells.batches(rows, _CELLS_AT_ONCE // 8 // len(rule.tuples), progress, _STEP):
            if (classes := in_plan[labels[some]]).min() < 0:
                raise InputError(
                    "For one of the plan's cells, the model predicts a class that the plan or the "
                    f"test labels lack. The plan has {listing(questions.classes)}. Design a plan "
                    "on rows that have every class."
                )
            possible = questions.possible(questions.class_shares(classes))
            answers = classes[np.arange(len(classes)), true_cells[some]]
            q[some[:, None], known] = questions.probabilities(possible, answers)[:, in_plan[known]]
            asked[some] = possible.sum(axis=1) > 1
        return ClassProbabilities(q, np.zeros(rows), asked)
