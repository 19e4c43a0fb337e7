"""Exact class probabilities under a plan: predict each row with each combination of responses.

Exact class probabilities for any model: predict each possible output once.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ldpaudit.attach.subject import Subject
from ldpaudit.inference import method as costs
from ldpaudit.inference.cells import CellTables, joint_chances
from ldpaudit.inference.method import AUDIT_DRAWS, Answers, ClassProbabilities, Method, Tabulated
from ldpaudit.inference.regions import Regions
from ldpaudit.mechanisms import Categorical
from ldpaudit.mechanisms.rule_set import RuleSet
from ldpaudit.mechanisms.rules import NumericRule
from ldpaudit.models.structure import Structure
from ldpaudit.numerics import Array, Ints
from ldpaudit.plans.rule import PartRule
from ldpaudit.progress import Progress

MOST_OUTPUTS = 65_536
# Enumeration may cost this many predictions in all, or more where sampling would too.
_MOST_PREDICTIONS = 20_000_000
_FREE_PREDICTIONS = 1_000_000

Outputs = Mapping[str, Array]
"""Every value that each private column can take, in the subject's order of columns."""


def _outputs(subject: Subject, rules: Mapping[str, NumericRule]) -> Outputs | None:
    """Under these rules, or with none under any mechanism. None where they are continuous."""
    outputs: dict[str, Array] = {}
    for name, domain in subject.domains.items():
        if isinstance(domain, Categorical):
            outputs[name] = np.arange(len(domain.categories))
        elif name in rules and (grid := rules[name].grid) is not None:
            outputs[name] = np.unique(grid)
        elif domain.integer and domain.span < MOST_OUTPUTS:
            outputs[name] = np.arange(domain.low, domain.high + 1)
        else:
            return None
    return outputs


def count(outputs: Outputs) -> int:
    return math.prod(len(values) for values in outputs.values())


def _affordable(subject: Subject, outputs: Outputs, draws: int, candidates: int) -> bool:
    """A listed output needs no draw, so somewhat more of them cost what plain sampling does."""
    plain = max(_FREE_PREDICTIONS, 1.5 * costs.plain_predictions(subject, draws, candidates))
    budget = min(plain, max(_MOST_PREDICTIONS, draws * len(subject.test)))
    return count(outputs) <= MOST_OUTPUTS and count(outputs) * len(subject.patterns[0]) <= budget


def lists_all_outputs(subject: Subject) -> bool:
    """Whether enumeration serves any one candidate, and so proves regions."""
    outputs = _outputs(subject, {})
    return outputs is not None and _affordable(subject, outputs, AUDIT_DRAWS, 1)


def _key(outputs: Outputs) -> bytes:
    return b"|".join(values.tobytes() for values in outputs.values())


def label_outputs(subject: Subject, outputs: Outputs, rows: Ints) -> Ints:
    """For each row, the class of every combination of outputs."""
    size, grids = count(outputs), np.meshgrid(*outputs.values(), indexing="ij")
    replaced = {
        name: np.tile(grid.ravel(), len(rows)) for name, grid in zip(outputs, grids, strict=True)
    }
    labels = subject.predict(np.repeat(rows, size), replaced)
    return labels.reshape(len(rows), *(len(values) for values in outputs.values()))


class Enumeration(Method):
    name = "enumeration"

    def __init__(self, subject: Subject, structure: Structure | None) -> None:
        self._subject = subject
        self._grids: dict[bytes, _Grid] = {}

    def solve(self, rule_sets: Sequence[RuleSet], progress: Progress, draws: int) -> Answers:
        whole = self._grid(_outputs(self._subject, {}), draws, len(rule_sets))
        grids = [whole] * len(rule_sets)
        if isinstance(whole, str):
            each = [_outputs(self._subject, rule_set.numeric) for rule_set in rule_sets]
            sharing = Counter(own and _key(own) for own in each)
            grids = [self._grid(own, draws, sharing[own and _key(own)]) for own in each]
        answers = {}
        for grid in dict.fromkeys(grids):
            if isinstance(grid, _Grid):
                alike = [r for r, own in zip(rule_sets, grids, strict=True) if own is grid]
                answers[grid] = iter(grid.solve(alike, progress, draws))
        return [grid if isinstance(grid, str) else next(answers[grid]) for grid in grids]

    def regions(self, progress: Progress) -> Regions | None:
        whole = self._grid(_outputs(self._subject, {}), AUDIT_DRAWS, 1)
        return None if isinstance(whole, str) else whole.regions(progress)

    def _grid(self, outputs: Outputs | None, draws: int, candidates: int) -> "_Grid | str":
        """One that was worth its cost before stays in use."""
        if outputs is None:
            return "the outputs are continuous"
        subject, key, size = self._subject, _key(outputs), count(outputs)
        if key not in self._grids and not _affordable(subject, outputs, draws, candidates):
            many = f"{size:,}" if size < 10**12 else "over a trillion"
            return f"{many} outputs per row are too many to list"
        return self._grids.setdefault(key, _Grid(subject, outputs))


class _Grid(Tabulated):
    name = Enumeration.name

    def __init__(self, subject: Subject, outputs: Outputs) -> None:
        super().__init__(subject)
        self._outputs = outputs

    def _build(self) -> Iterator[CellTables]:
        subject, outputs = self._subject, self._outputs
        cuts = {name: outputs[name][None, :-1] for name in subject.numeric}
        for leaders, rows, table_of in subject.pattern_batches(
            subject.batch_rows // count(outputs)
        ):
            labels = label_outputs(subject, outputs, leaders)
            yield CellTables.of_labels(subject, rows, table_of, cuts, labels)


NAME = "enumeration"
_FREE_PLAN_PREDICTIONS = 50_000_000
_MOST_KEPT = 512
_CELLS_AT_ONCE = 4_000_000


def combinations(parts: Sequence[Mapping[str, Array]]) -> dict[str, Array]:
    """Each column's value in every combination of responses. The last part's change fastest."""
    sizes = [len(next(iter(part.values()))) for part in parts]
    found: dict[str, Array] = {}
    inner = math.prod(sizes)
    for part, size in zip(parts, sizes, strict=True):
        inner //= size
        places = np.arange(math.prod(sizes)) // inner % size
        found |= {name: values[places] for name, values in part.items()}
    return found


class Responses:
    """Plans that are tried in turn share most responses, so their predictions are kept."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._leaders, self._pattern_of = subject.test.patterns(list(subject.domains))
        self._kept: dict[bytes, Ints] = {}

    def _predict(self, leaders: Ints, values: Mapping[str, Array]) -> Ints:
        """By response and leader."""
        count = len(next(iter(values.values())))
        replaced = {name: np.repeat(own, len(leaders)) for name, own in values.items()}
        labels = self._subject.predict(np.tile(leaders, count), replaced)
        return labels.reshape(count, -1).astype(np.min_scalar_type(self._subject.classes.width))

    def labels(self, values: Mapping[str, Array]) -> Ints:
        """By row and response, from each column's value in each response."""
        keys = [
            row.tobytes()
            for row in np.column_stack([values[n] for n in self._subject.domains]).astype(float)
        ]
        new = np.array([i for i, key in enumerate(keys) if key not in self._kept], dtype=np.intp)
        step = max(1, self._subject.batch_rows // len(self._leaders))
        for start in range(0, len(new), step):
            some = new[start : start + step]
            found = self._predict(self._leaders, {name: own[some] for name, own in values.items()})
            self._kept.update(zip((keys[i] for i in some), found, strict=True))
        labels = np.array([self._kept[key] for key in keys])
        self._kept = dict(list(self._kept.items())[-_MOST_KEPT:])
        return labels.T[self._pattern_of]

    def solve(
        self, parts: Sequence[PartRule], progress: Progress, draws: int
    ) -> ClassProbabilities | str:
        subject, count = self._subject, math.prod(len(own.part.responses) for own in parts)
        rows = len(subject.test)
        if count > _CELLS_AT_ONCE or count * len(self._leaders) > max(
            _FREE_PLAN_PREDICTIONS, draws * rows
        ):
            return "the plan has too many combinations of responses to list"
        private = {name: column.values for name, column in subject.test.private.items()}
        by_part = [(own.part.chances, own.cells(private)) for own in parts]
        values = combinations([own.responses for own in parts])
        kept = self.labels(values) if count <= _MOST_KEPT else None
        q = np.zeros((rows, subject.classes.width))
        order = np.argsort(self._pattern_of, kind="stable")
        for start in range(0, rows, step := max(1, _CELLS_AT_ONCE // 8 // count)):
            some = order[start : start + step]
            if kept is None:
                patterns, places = np.unique(self._pattern_of[some], return_inverse=True)
                labels = self._predict(self._leaders[patterns], values).T[places]
            else:
                labels = kept[some]
            chances = joint_chances([table[cells[some]] for table, cells in by_part])
            for label in np.unique(labels):
                q[some, label] = (chances * (labels == label)).sum(axis=1)
            progress("Inference for the plan", start + len(some), rows)
        return ClassProbabilities(np.minimum(q, 1.0), np.zeros(rows))
