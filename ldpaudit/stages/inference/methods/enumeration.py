"""Exact class probabilities for any model: predict each possible output once."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ldpaudit.arrays import Array, Ints
from ldpaudit.mechanisms import Categorical
from ldpaudit.mechanisms.rule_set import RuleSet
from ldpaudit.mechanisms.rules import NumericRule
from ldpaudit.models.structure import Structure
from ldpaudit.parallel.progress import Progress
from ldpaudit.stages.inference.cells import CellTables
from ldpaudit.stages.inference.methods import costs
from ldpaudit.stages.inference.methods.base import AUDIT_DRAWS, Answers, Method, Tabulated
from ldpaudit.stages.inference.regions.base import Regions
from ldpaudit.subject import Subject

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
