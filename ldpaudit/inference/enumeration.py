"""Exact class probabilities for any model, where the randomised outputs are few enough to list.

Each test row is predicted once with every possible output, and the outputs' chances are added up by
class. `Enumeration` does that for categories, whole numbers and mechanisms with a grid, and
`Responses` for the responses of a fixed plan and the cells of one that asks.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from ldpaudit.attach.subject import Subject
from ldpaudit.data.columns import match
from ldpaudit.errors import InputError, listing
from ldpaudit.inference import cells, method
from ldpaudit.inference.method import AUDIT_DRAWS, Answers, ClassProbabilities, Method, Tabulated
from ldpaudit.inference.regions import Regions
from ldpaudit.mechanisms.rule_set import PartRule, QuestionRule, RuleSet
from ldpaudit.mechanisms.rules import NumericRule
from ldpaudit.numerics import Array, Floats, Ints
from ldpaudit.progress import Progress

MOST_OUTPUTS = 65_536
# Enumeration may cost this many predictions in all, or more where sampling would too.
_MOST_PREDICTIONS = 20_000_000

Outputs = Mapping[str, Array]
"""Every value that each private column can take, with the categorical columns first."""
_FREE_PLAN_PREDICTIONS = 50_000_000
_MOST_KEPT = 512
_MOST_SCORES_KEPT = 20_000_000
_CELLS_AT_ONCE = 4_000_000
_Predict = Callable[[Ints, Mapping[str, Array]], Array]


def _outputs(subject: Subject, rules: Mapping[str, NumericRule]) -> Outputs | None:
    """List the outputs under these rules, or, given none, under any mechanism.

    Returns None where some column's outputs are continuous.
    """
    categories = cells.Combinations(subject).categories
    outputs: dict[str, Array] = {name: np.arange(size) for name, size in categories.items()}
    for name, domain in subject.numeric.items():
        listed = cells.listed_outputs(domain, rules[name].grid if rules else None, MOST_OUTPUTS)
        if listed is None:
            return None
        outputs[name] = listed
    return outputs


def count(outputs: Outputs) -> int:
    """The number of combinations of outputs."""
    return math.prod(len(values) for values in outputs.values())


def _affordable(subject: Subject, outputs: Outputs, draws: int, candidates: int) -> bool:
    """Whether predicting every output fits the budget.

    A listed output needs no draw, so half as many again cost what plain sampling does.
    """
    plain = max(method.FREE_PREDICTIONS, 1.5 * method.plain_predictions(subject, draws, candidates))
    budget = min(plain, max(_MOST_PREDICTIONS, draws * len(subject.test)))
    return count(outputs) <= MOST_OUTPUTS and count(outputs) * len(subject.patterns[0]) <= budget


def lists_all_outputs(subject: Subject) -> bool:
    """Whether enumeration serves any one candidate, and so proves regions."""
    outputs = _outputs(subject, {})
    return outputs is not None and _affordable(subject, outputs, AUDIT_DRAWS, 1)


def _key(outputs: Outputs) -> bytes:
    return b"|".join(values.tobytes() for values in outputs.values())


def combinations(parts: Sequence[Mapping[str, Array]]) -> dict[str, Array]:
    """Each column's value in every combination of responses. The last part's change fastest."""
    sizes = [len(next(iter(part.values()))) for part in parts]
    columns: dict[str, Array] = {}
    inner = math.prod(sizes)
    for part, size in zip(parts, sizes, strict=True):
        inner //= size
        places = np.arange(math.prod(sizes)) // inner % size
        columns |= {name: values[places] for name, values in part.items()}
    return columns


def label_outputs(subject: Subject, outputs: Outputs, rows: Ints) -> Ints:
    """Predict some rows with every combination of outputs. Each column gets an axis."""
    points = combinations([{name: values} for name, values in outputs.items()])
    replaced = {name: np.tile(values, len(rows)) for name, values in points.items()}
    labels = subject.predict(np.repeat(rows, count(outputs)), replaced)
    return labels.reshape(len(rows), *(len(values) for values in outputs.values()))


class Enumeration(Method):
    """Predicts every possible output. Candidates with the same outputs share the predictions."""

    name = "enumeration"

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._grids: dict[bytes, _Grid] = {}

    def solve(self, rule_sets: Sequence[RuleSet], progress: Progress, draws: int) -> Answers:
        whole = self._grid(_outputs(self._subject, {}), draws, len(rule_sets))
        grids = [whole] * len(rule_sets)
        if isinstance(whole, str):
            each = [_outputs(self._subject, rule_set.numeric) for rule_set in rule_sets]
            sharing = Counter(listed and _key(listed) for listed in each)
            grids = [self._grid(listed, draws, sharing[listed and _key(listed)]) for listed in each]
        answers = {}
        for grid in dict.fromkeys(grids):
            if isinstance(grid, _Grid):
                alike = [r for r, its in zip(rule_sets, grids, strict=True) if its is grid]
                answers[grid] = iter(grid.solve(alike, progress, draws))
        return [grid if isinstance(grid, str) else next(answers[grid]) for grid in grids]

    def regions(self, progress: Progress) -> Regions | None:
        whole = self._grid(_outputs(self._subject, {}), AUDIT_DRAWS, 1)
        return None if isinstance(whole, str) else whole.regions(progress)

    def _grid(self, outputs: Outputs | None, draws: int, candidates: int) -> "_Grid | str":
        """The tables for these outputs, or why there are none. Those made earlier stay in use."""
        if outputs is None:
            return "the outputs are continuous"
        subject, key, size = self._subject, _key(outputs), count(outputs)
        if key not in self._grids and not _affordable(subject, outputs, draws, candidates):
            many = f"{size:,}" if size < 10**12 else "over a trillion"
            return f"{many} outputs per row are too many to list"
        return self._grids.setdefault(key, _Grid(subject, outputs))


class _Grid(Tabulated):
    """Tables of cells with one cell for each possible output."""

    name = Enumeration.name

    def __init__(self, subject: Subject, outputs: Outputs) -> None:
        super().__init__(subject)
        self._outputs = outputs

    def _build(self) -> Iterator[cells.CellTables]:
        subject, outputs = self._subject, self._outputs
        cuts = {name: outputs[name][None, :-1] for name in subject.numeric}
        size = subject.batch_rows // count(outputs)
        for leaders, rows, table_of in subject.pattern_batches(size):
            labels = label_outputs(subject, outputs, leaders)
            yield cells.CellTables.of_labels(rows, table_of, cuts, labels)


def response_chances(subject: Subject, parts: Sequence[PartRule]) -> Callable[[Ints], Floats]:
    """Make a function from test rows to their chances of each of the parts' `combinations`."""
    private = {name: column.values for name, column in subject.test.private.items()}
    by_part = [(rule.part.chances, rule.cells(private)) for rule in parts]
    return lambda rows: cells.joint_chances([table[cell[rows]] for table, cell in by_part])


class Responses:
    """Predicts the test rows under a plan's responses.

    Plans that are tried in turn share most responses, so the latest predictions are kept.
    """

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._leaders, self._pattern_of = subject.test.patterns(list(subject.domains))
        self._kept_labels: dict[bytes, Array] = {}
        self._kept_scores: dict[bytes, Array] = {}

    def _under_each(self, predict: _Predict, leaders: Ints, values: Mapping[str, Array]) -> Array:
        """Predict or score some rows with each response. The result is by response and row."""
        count = len(next(iter(values.values())))
        replaced = {name: np.repeat(values[name], len(leaders)) for name in values}
        answers = predict(np.tile(leaders, count), replaced)
        return answers.reshape(count, len(leaders), *answers.shape[1:])

    def _predict(self, rows: Ints, replaced: Mapping[str, Array]) -> Ints:
        labels = self._subject.predict(rows, replaced)
        return labels.astype(np.min_scalar_type(self._subject.classes.width))

    def _by_row(
        self, predict: _Predict, values: Mapping[str, Array], kept: dict[bytes, Array], most: int
    ) -> Array:
        """Answer by test row and response, and keep the answers to the latest `most` responses."""
        responses = np.column_stack([values[name] for name in self._subject.domains]).astype(float)
        keys = [response.tobytes() for response in responses]
        new = np.array([i for i, key in enumerate(keys) if key not in kept], dtype=np.intp)
        step = max(1, self._subject.batch_rows // len(self._leaders))
        for start in range(0, len(new), step):
            some = new[start : start + step]
            answers = self._under_each(predict, self._leaders, {n: values[n][some] for n in values})
            kept.update(zip((keys[i] for i in some), answers, strict=True))
        answers = np.array([kept[key] for key in keys])
        for key in list(kept)[:-most]:
            del kept[key]
        return answers.swapaxes(0, 1)[self._pattern_of]

    def labels(self, values: Mapping[str, Array]) -> Ints:
        """The class of every test row under each response, given each column's value in those."""
        most = max(_MOST_KEPT, *map(len, values.values()))
        return self._by_row(self._predict, values, self._kept_labels, most)

    def class_scores(self, values: Mapping[str, Array]) -> Floats:
        """Like `labels`, but give the model's scores by row, response and class."""
        subject = self._subject
        most = max(1, _MOST_SCORES_KEPT // (len(self._leaders) * subject.classes.width))
        return self._by_row(subject.class_scores, values, self._kept_scores, most)

    def solve(
        self, parts: Sequence[PartRule], progress: Progress, draws: int
    ) -> ClassProbabilities | str:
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
        for start in range(0, rows, step := max(1, _CELLS_AT_ONCE // 8 // count)):
            some = order[start : start + step]
            if kept is None:
                patterns, places = np.unique(self._pattern_of[some], return_inverse=True)
                labels = self._under_each(self._predict, self._leaders[patterns], values).T[places]
            else:
                labels = kept[some]
            chances = chances_of(some)
            for label in np.unique(labels):
                q[some, label] = (chances * (labels == label)).sum(axis=1)
            progress("Inference for the plan", start + len(some), rows)
        return ClassProbabilities(np.minimum(q, 1.0), np.zeros(rows))

    def solve_questions(self, rule: QuestionRule, progress: Progress) -> ClassProbabilities:
        """The exact class probabilities under a plan that asks, and the rows that it asks."""
        subject, questions, rows = self._subject, rule.questions, len(self._subject.test)
        progress("Inference for the plan", 0, rows)
        # The plan may have the classes in another order, and have some that this model lacks.
        in_plan = np.append(match(subject.classes.values, questions.classes), -1)
        known = np.flatnonzero(in_plan >= 0)
        labels = self.labels(rule.responses)
        true_cells = rule.cells({name: c.values for name, c in subject.test.private.items()})
        q, asked = np.zeros((rows, subject.classes.width)), np.zeros(rows, dtype=bool)
        for start in range(0, rows, step := _CELLS_AT_ONCE // 8 // len(rule.tuples)):
            some = slice(start, start + step)
            if (classes := in_plan[labels[some]]).min() < 0:
                raise InputError(
                    "For one of the plan's cells, the model predicts a class that the plan or the "
                    f"test labels lack. The plan has {listing(questions.classes)}. Design a plan "
                    "on rows that have every class."
                )
            possible = questions.possible(questions.class_shares(classes))
            answers = classes[np.arange(len(classes)), true_cells[some]]
            q[some, known] = questions.probabilities(possible, answers)[:, in_plan[known]]
            asked[some] = possible.sum(axis=1) > 1
        progress("Inference for the plan", rows, rows)
        return ClassProbabilities(q, np.zeros(rows), asked)
