"""Robustness regions (Zheng and Hu): per row, a radius and a box that keep the prediction."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from ldpaudit.arrays import Bools, Floats, Ints
from ldpaudit.mechanisms import Categorical
from ldpaudit.mechanisms.rule_set import RuleSet
from ldpaudit.schema.candidates import AverageAndWorst
from ldpaudit.schema.estimate import Estimate
from ldpaudit.subject import Subject

SAMPLED_ROWS = 200
TOLERANCE = 0.01


@dataclass(frozen=True)
class Regions:
    """Closed boxes, in the columns' own units, for some test rows."""

    rows: Ints
    proved: bool
    radius: Floats
    """In unit scale, with categories held at the row's own; 1 where nothing changes it."""
    empty: Bools
    low: dict[str, Floats]
    high: dict[str, Floats]
    allowed: dict[str, Bools]

    @classmethod
    def whole(cls, subject: Subject, rows: Ints, *, proved: bool) -> Self:
        """Each row's box as the whole domain, to be narrowed in place."""
        n = len(rows)
        return cls(
            rows=rows,
            proved=proved,
            radius=np.ones(n),
            empty=np.zeros(n, dtype=bool),
            low={name: np.full(n, domain.low) for name, domain in subject.numeric.items()},
            high={name: np.full(n, domain.high) for name, domain in subject.numeric.items()},
            allowed={
                name: np.ones((n, len(domain.categories)), dtype=bool)
                for name, domain in subject.domains.items()
                if isinstance(domain, Categorical)
            },
        )

    @property
    def radii(self) -> Floats:
        """NaN with no numeric column, where a radius has no meaning."""
        return np.where(self.empty, 0.0, self.radius) if self.low else self.radius * np.nan

    def mass(self, subject: Subject, rule_set: RuleSet) -> Floats:
        """The probability that each randomised row stays in its box."""
        mass = np.where(self.empty, 0.0, 1.0)
        values = {name: column.values[self.rows] for name, column in subject.test.private.items()}
        for name, rule in rule_set.numeric.items():
            mass *= rule.mass(values[name], self.low[name], self.high[name])
        for name, response in rule_set.categorical.items():
            inside = (response.probabilities(values[name]) * self.allowed[name]).sum(axis=1)
            mass *= np.minimum(inside, 1.0)
        return mass

    def mass_summary(self, subject: Subject, rule_set: RuleSet) -> AverageAndWorst:
        mass = self.mass(subject, rule_set)
        estimate = Estimate.exact if self.proved and not subject.copies else Estimate.approximate
        average = np.clip(np.average(mass, weights=subject.weights[self.rows]), 0, 1)
        return AverageAndWorst(average=estimate(float(average)), worst=estimate(mass.min()))

    def to_frame(self, subject: Subject) -> pd.DataFrame:
        table: dict[str, object] = {
            "radius": self.radii,
            "proved": self.proved,
            "empty": self.empty,
        }
        for name, domain in subject.domains.items():
            if isinstance(domain, Categorical):
                table[f"{name}_values"] = [
                    tuple(domain.categories[i] for i in np.flatnonzero(allowed))
                    for allowed in self.allowed[name] & ~self.empty[:, None]
                ]
            else:
                table[f"{name}_lower"] = np.where(self.empty, np.nan, self.low[name])
                table[f"{name}_upper"] = np.where(self.empty, np.nan, self.high[name])
        return pd.DataFrame(table, index=subject.index[self.rows])
