"""What to give the model in the place of a column that is not collected.

The search for the least total ε, and its split over the columns.

It alternates two moves: along a fixed split, find the least total that works; at that total, shift
ε between the columns to gain margin. Utility need not rise with ε, so each line is scanned from
below before it is bisected, and only a point that was seen to work is ever returned.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ldpaudit.attach.people import rare_categories
from ldpaudit.attach.subject import Subject
from ldpaudit.data.private import rounded_in_range
from ldpaudit.mechanisms import Categorical, Mechanism
from ldpaudit.numerics import Ints

STEP = 0.01
_SCAN_GROWTH = 1.6
_SHIFTS = (4.0, 2.0, 1.4, 1.15)


@dataclass(frozen=True)
class Choice:
    mechanism: type[Mechanism]
    total: float
    shares: tuple[float, ...]
    """Per private column or array. 0 is not collected."""
    fills: tuple[Any, ...]
    """For each, what the model gets where it is not collected; None for a random value."""

    def at(self, total: float) -> "Choice":
        return replace(self, total=total)

    def with_fill(self, column: int, fill: Any) -> "Choice":
        return replace(self, fills=(*self.fills[:column], fill, *self.fills[column + 1 :]))

    def with_share(self, column: int, share: float) -> "Choice":
        shares = [share if i == column else own for i, own in enumerate(self.shares)]
        largest = max(shares) or 1.0
        return replace(self, shares=tuple(float(f"{own / largest:.3g}") for own in shares))


Margins = Callable[[Sequence[Choice]], list[float]]
"""For each choice, by how much it meets the tightest target; negative where it misses."""


class Search:
    def __init__(self, margin: Margins, totals: Sequence[float], evaluations: int) -> None:
        """`totals` are always scanned, and the greatest ends the search. Shifting ε stops after
        about `evaluations` choices."""
        self._margin, self._left = margin, evaluations
        self.most = max(totals)
        count = math.ceil(math.log(self.most / 0.1, _SCAN_GROWTH))
        self._scan = sorted(
            {STEP, *totals, *(round(0.1 * _SCAN_GROWTH**i, 2) for i in range(count))}
        )
        self.seen: dict[Choice, float] = {}

    def margins(self, choices: Sequence[Choice]) -> list[float]:
        if new := [choice for choice in dict.fromkeys(choices) if choice not in self.seen]:
            self.seen.update(zip(new, self._margin(new), strict=True))
            self._left -= len(new)
        return [self.seen[choice] for choice in choices]

    def least_total(self, choice: Choice, up_to: float) -> Choice | None:
        """Along the choice's split. None where no total scanned, up to the one given, works."""
        totals = [total for total in self._scan if total < up_to] + [up_to]
        margins = self.margins([choice.at(total) for total in totals])
        first = next((i for i, margin in enumerate(margins) if margin >= 0), None)
        if first is None:
            return None
        low, high = totals[max(first - 1, 0)], totals[first]
        while low < (middle := round((low + high) / 2, 2)) < high:
            low, high = (
                (low, middle) if self.margins([choice.at(middle)])[0] >= 0 else (middle, high)
            )
        return choice.at(high)

    def shifted(self, choice: Choice) -> Choice:
        """The split with the most margin that can be reached from this one, at the same total."""
        for factor in _SHIFTS if len(choice.shares) > 1 else ():
            while self._left > 0:
                moves = [
                    choice.with_share(column, new)
                    for column, share in enumerate(choice.shares)
                    for new in ((0.0, share / factor, share * factor) if share else (1 / factor,))
                ]
                moves = [choice, *(move for move in moves if any(move.shares))]
                margins = self.margins(moves)
                if max(margins) <= margins[0] + 1e-6:
                    break
                choice = moves[margins.index(max(margins))]
        return choice

    def best(self, starts: Sequence[Choice]) -> tuple[Choice | None, Choice | None]:
        """The best choice found, and the best with the split of the starts."""
        even = None
        for start in starts:
            found = self.least_total(start, even.total if even else self.most)
            even = found if found and (even is None or found.total < even.total) else even
        best = even
        ceiling = best.total if best else self.most
        margins = self.margins([start.at(ceiling) for start in starts])
        for _, choice in sorted(zip(margins, starts, strict=True), key=lambda pair: -pair[0]):
            for _ in range(3):
                choice = self.shifted(choice.at(best.total if best else self.most))
                found = (
                    self.least_total(choice, choice.total) if self.seen_to_work(choice) else None
                )
                if found is None or (best and found.total >= best.total):
                    break
                best = found
        return best, even

    def seen_to_work(self, choice: Choice) -> bool:
        return self.margins([choice])[0] >= 0


_QUANTILES = (0.5, 0.25, 0.75, 0.1, 0.9)
_MOST_CATEGORIES = 4


def likely_fills(subject: Subject, name: str, rows: Ints) -> list[Any]:
    """The declared constant, the median or the commonest value, some others, and None for a random
    one. Numbers are rounded to about a hundredth of their range."""
    domain, rows = subject.private[name], rows[subject.reported[rows]]
    columns = [subject.test.private[column] for column in subject.layout.columns([name])]
    values = np.concatenate([own.values[rows][~own.missing[rows]] for own in columns])
    fills = [] if domain.fill is None else [domain.fill]
    if isinstance(domain, Categorical):
        counts = np.bincount(values, minlength=len(domain.categories))
        rare = rare_categories(subject, name)  # A fill is published.
        commonest = np.argsort(-counts, kind="stable")[:_MOST_CATEGORIES]
        fills += [domain.categories[code] for code in commonest if code not in rare]
    elif values.size:
        points = np.quantile(np.clip(values, domain.low, domain.high), _QUANTILES)
        fills += rounded_in_range(points, domain).tolist()
    return list(dict.fromkeys([*fills, None]))
