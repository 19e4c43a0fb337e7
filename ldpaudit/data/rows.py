"""A labelled table in the form that the model takes."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ldpaudit.arrays import Array, Ints
from ldpaudit.data.private import PrivateValues


@dataclass(frozen=True)
class Rows:
    features: pd.DataFrame
    labels: Ints
    """Positions among the model's classes."""
    private: Mapping[str, PrivateValues]

    def __len__(self) -> int:
        return len(self.features)

    def inputs(self, rows: Ints, replaced: Mapping[str, Array]) -> pd.DataFrame:
        """The given rows, repeats allowed, with new values in some private columns."""
        frame = self.features.take(rows).reset_index(drop=True)
        for name, values in replaced.items():
            frame[name] = self.private[name].for_model(values)
        return frame

    def patterns(self, without: list[str], *extra: Array) -> tuple[Ints, Ints]:
        """Sort rows into those that agree on all columns but `without`, and on `extra`.

        Returns the first row of each pattern, and each row's pattern.
        """
        key = np.zeros(len(self), dtype=np.int64)
        kept = [self.features[name] for name in self.features.columns if name not in without]
        for column in [*kept, *extra]:
            try:
                codes, distinct = pd.factorize(column)
            except TypeError:  # Cells such as lists cannot be compared: keep the rows apart.
                codes = distinct = np.arange(len(self))
            key = pd.factorize(key * (len(distinct) + 1) + codes + 1)[0]
        return np.unique(key, return_index=True)[1], key
