"""What the two ways to design have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

import numpy as np

from ldpaudit.arrays import Array, Floats
from ldpaudit.audit.design.constraints import Constraints
from ldpaudit.audit.design.program import Solution
from ldpaudit.audit.design.responses import Responses, as_stored
from ldpaudit.mechanisms.plans.cells import Leaf, Node
from ldpaudit.mechanisms.plans.part import Part
from ldpaudit.mechanisms.plans.weights import whole_weights
from ldpaudit.subject import Subject

MOST_EPSILON = 16.0
"""Of a part. Its weights could hardly state more."""
_MOST_COPIES, _MOST_MADE_UP_ROWS = 8, 12_000


class Designer(ABC):
    """It sees the design rows alone."""

    def __init__(
        self,
        subject: Subject,
        constant: Collection[str],
        steer: Callable[[Subject], Constraints],
        rng: np.random.Generator,
        advance: Callable[[], None],
        *,
        made_up: bool,
    ) -> None:
        """The columns in `constant` have one value in all responses. `steer` gives the constraints
        for some rows, and `advance` follows each long step."""
        self._subject, self._steer, self._rng, self._advance = subject, steer, rng, advance
        self._responses = Responses(subject, constant, rng)
        self._collected = [name for name, domain in subject.domains.items() if domain.collect]
        if made_up:
            self._subject = self._made_up_rows()

    def _made_up_rows(self) -> Subject:
        """The rows, and copies with other common values, all labelled by the model itself.

        A plan can fit the chance in few rows and their labels, above all in labels that the model
        learnt by heart. These rows show it more of the model, and none of that chance.
        """
        subject, count = self._subject, len(self._subject.test)
        rows = np.tile(np.arange(count), np.clip(_MOST_MADE_UP_ROWS // count, 1, _MOST_COPIES))
        persons = np.arange(count) if subject.persons is None else subject.persons
        copies, values = replace(subject, persons=persons).only(rows), {}
        for name, common in self._responses.common.items():
            changed = (self._rng.random(len(rows)) < 0.5) & (np.arange(len(rows)) >= count)
            others = self._rng.choice(common, len(rows))
            values[name] = np.where(changed, others, copies.test.private[name].values)
        copies = copies.with_values(values)
        return replace(copies, test=replace(copies.test, labels=copies.clean))

    @abstractmethod
    def best(self, epsilon: float) -> list[Part]: ...

    @abstractmethod
    def dearest(self, most: float) -> list[Part]:
        """The first of a sequence of plans, which spends no more than that."""

    @abstractmethod
    def cheaper(self, *, finely: bool) -> list[Part]:
        """The next of the sequence, which ends in collecting nothing."""

    def _some_rows(self, most: int) -> Subject:
        return self._subject.only(np.sort(self._rng.permutation(len(self._subject.test))[:most]))

    def _part(self, cells: Node, values: Mapping[str, Array], solution: Solution) -> Part:
        """`values` are those of all possible responses."""
        weights = whole_weights(solution.chances, solution.epsilon)
        return Part.of(
            list(values),
            cells,
            [self._stored(values, r) for r in solution.responses],
            weights.tolist(),
        )

    def _stored(self, values: Mapping[str, Array], response: int) -> dict[str, object]:
        return {
            name: as_stored(own[response], self._subject.domains[name])
            for name, own in values.items()
        }

    def _uncollected(self) -> list[Part]:
        levels = self._responses.levels
        names = [name for name in levels if name not in self._collected]
        return [Part.of([n], Leaf(cell=0), [self._stored({n: levels[n]}, 0)], [[1]]) for n in names]


def even_prices(constraints: Constraints) -> Floats:
    """Before any program has been solved, each target counts alike."""
    return (constraints.penalties == 0) / constraints.count_of_targets
